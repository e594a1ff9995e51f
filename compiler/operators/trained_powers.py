"""Powers whose exponent is being trained, and so may not stay whole."""

import sympy

from symnet.trained_ops.tuned import live_power

from ..ir.graph import Node
from ..ir.record import define
from .pair import is_zero
from .scaled import Scaled


def _by_exponent(y: Node, x: Node) -> Node:
    return is_zero(x).select(0, y * x.call("abs").call("log"))


define(
    "live_power",
    arity=2,
    meaning=sympy.Pow,
    kernel=live_power,
    partials=lambda y, x, w: ((is_zero(x) & (w < 1)).select(0, w * x.call("pow", w - 1)), _by_exponent(y, x)),
    complex=lambda z, w: z.call("pow", w),
    scaled=Scaled.to_the,
    overflows=True,
    underflows=True,
    c="pow({0}, {1})",
    keeps_nonnegative=True,
    stays_real=False,
    real_from_zero_up=True,
)
# |x|^w, times the sign of x if the exponent started odd.
define(
    "even_power",
    arity=2,
    meaning=lambda x, w: sympy.Abs(x) ** w,
    expand=lambda x, w: x.call("magnitude").call("live_power", w),
    partials=lambda y, x, w: (w * x.call("odd_power", w - 1), _by_exponent(y, x)),
)
define(
    "odd_power",
    arity=2,
    meaning=lambda x, w: sympy.sign(x) * sympy.Abs(x) ** w,
    expand=lambda x, w: x.call("even_power", w).call("apply_sign", x.call("sign_of")),
    partials=lambda y, x, w: (w * x.call("even_power", w - 1), _by_exponent(y, x)),
)
