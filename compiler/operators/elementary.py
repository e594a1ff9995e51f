"""Exponentials, logarithms, powers, and the C library's helpers."""

import functools
import math
from fractions import Fraction

import sympy
import torch
from sympy.codegen import cfunctions
from torch import Tensor

from ..environment.torch_internals import is_exporting_to_onnx
from ..ir.graph import Node
from ..ir.record import define
from .pair import HALF, Pair, choose, is_zero, polar
from .scaled import Scaled, exp2, homogeneous, with_tails

_LEAVES_RANGE = {"overflows": True, "underflows": True}


def _expm1(x: Tensor) -> Tensor:
    if is_exporting_to_onnx():
        # ONNX has no expm1, and the exporter would write exp(x) - 1.
        return torch.where(x.abs() < 1, torch.tanh(x / 2) * (torch.exp(x) + 1), torch.exp(x) - 1)
    # torch takes the derivative as expm1(x) + 1, which has no digits left at x = -40.
    return torch.where(x < -1, torch.exp(x.clamp(max=0)) - 1, torch.expm1(x))


def _log1p(x: Tensor) -> Tensor:
    if not is_exporting_to_onnx():
        return torch.log1p(x)
    # ONNX has no log1p. The quotient makes up for the rounding of 1 + x (Goldberg, 1991, Theorem 4).
    rounded = 1 + x
    return torch.where(rounded == 1, x, torch.log(rounded) * torch.where(x < 1, x / (rounded - 1), 1))


def _complex_expm1(z: Pair) -> Pair:
    x, y = z.re, z.im
    re = x.call("expm1") * y.call("cos") - 2 * (y * HALF).call("sin") ** 2
    return Pair(re, x.call("exp") * y.call("sin"))


def _log_modulus(z: Pair, square_less_one: Node) -> Node:
    """log|z|, which near the unit circle has to come from |z|² - 1."""
    size = z.modulus
    return ((size > HALF) & (size < 2)).select(square_less_one.call("log1p") * HALF, size.call("log"))


def _complex_log(z: Pair) -> Pair:
    if z.is_real:
        return Pair(z.modulus.call("log"), z.re.call("arg"))
    return Pair(_log_modulus(z, (z.re - 1) * (z.re + 1) + z.im**2), z.phase)


def _complex_log1p(z: Pair) -> Pair:
    return Pair(_log_modulus(z + 1, z.re * (z.re + 2) + z.im**2), (z + 1).phase)


def _length(*sides: Tensor) -> Tensor:
    largest = functools.reduce(torch.maximum, [side.detach().abs() for side in sides])
    scale = torch.where((largest > 0) & (largest < math.inf), largest, 1)
    return functools.reduce(torch.add, [(side / scale) ** 2 for side in sides]).sqrt() * scale


def _hypot(x: Tensor, y: Tensor) -> Tensor:
    # ONNX has no hypot.
    return _length(x, y) if torch.compiler.is_exporting() else torch.hypot(x, y)


def _pow(base: Tensor, exponent: Tensor) -> Tensor:
    if exponent.requires_grad:
        # At a base of 0, torch's second derivative by the exponent is 0 times log(0).
        exponent = torch.where(base == 0, exponent.detach(), exponent)
        if base.requires_grad:
            # At an exponent of 0, torch takes the derivative by the base for a constant.
            rows = (exponent == 0) & (base > 0) & (base < math.inf)
            through_logarithm = (torch.where(rows, exponent, 0) * torch.where(rows, base, 1).log()).exp()
            return torch.where(rows, through_logarithm, torch.pow(base, exponent))
    return torch.pow(base, exponent)


def _pow_partials(y: Node, base: Node, exponent: Node) -> tuple[Node, Node]:
    lower = base.call("pow", exponent - 1)
    return (
        # Only in place of 0 times infinity: elsewhere this is 0 too, but its derivative by the exponent is not.
        (is_zero(exponent) & ~(lower.call("abs") < math.inf)).select(0, exponent * lower),
        is_zero(base).select(0, y * base.call("log")),
    )


def _complex_pow(base: Pair, exponent: Pair) -> Pair:
    modulus, angle, log = base.modulus, base.phase, base.call("log").re
    size = modulus.call("pow", exponent.re)
    if not base.is_real:
        # Near the unit circle, the rounded modulus has lost the digits of its logarithm.
        size = (log.call("abs") < Fraction(1, 8)).select((log * exponent.re).call("exp"), size)
    if exponent.is_real:
        power = polar(size, angle * exponent.re)
    else:
        growth, decay = log * exponent.re, angle * exponent.im
        # Either factor alone can leave the range. One exponential costs no digits where the decay's rounding rules.
        size = (4 * decay.call("abs") > growth.call("abs")).select(
            (growth - decay).call("exp"), size * (-decay).call("exp")
        )
        power = polar(size, angle * exponent.re + exponent.im * log)
    return choose(base.is_zero, Pair(base.graph.call("pow", 0, exponent.re)), _where_exact(power, base, exponent))


def _where_exact(power: Pair, base: Pair, exponent: Pair) -> Pair:
    """z**1 is z, and (-2)**n is real. The rounding of n·π would put that to one side of the next function's cut."""
    if base.is_real and base.re.op == "constant" and base.re.attr > 0:
        return power
    quarter_turns = is_zero(base.im).select((base.re < 0).select(2, 0), 1) * exponent.re
    is_whole, is_even = (turns.call("floor").call("eq", turns) for turns in (quarter_turns, quarter_turns * HALF))
    on_axis = (is_zero(base.im) | is_zero(base.re)) & is_whole
    is_first = exponent.re.call("eq", 1)

    def corrected(part: Node, of_base: Node, vanishes: Node) -> Node:
        rows = (is_first | (on_axis & vanishes)) & is_zero(exponent.im) & (part.call("abs") < math.inf)
        # Swapping detached values leaves the derivatives.
        return part - rows.select(part.call("detach"), 0) + (rows & is_first).select(of_base.call("detach"), 0)

    return Pair(corrected(power.re, base.re, ~is_even), corrected(power.im, base.im, is_even))


define(
    "exp",
    sympy.exp,
    kernel=torch.exp,
    partials=lambda y, x: (y,),
    complex=lambda z: polar(z.re.call("exp"), z.im),
    scaled=Scaled.exp,
    **_LEAVES_RANGE,
    c="exp({0})",
    nonnegative=True,
    at_zero=1,
)
define(
    "expm1",
    cfunctions.expm1,
    kernel=_expm1,
    partials=lambda y, x: (x.call("exp"),),
    complex=_complex_expm1,
    scaled=with_tails("expm1", 1, Scaled.exp),
    overflows=True,
    c="expm1({0})",
    keeps_nonnegative=True,
    at_zero=0,
)
define(
    "exp2",
    cfunctions.exp2,
    kernel=torch.exp2,
    partials=lambda y, x: (y * math.log(2),),
    complex=lambda z: polar(z.re.call("exp2"), z.im * math.log(2)),
    scaled=exp2,
    **_LEAVES_RANGE,
    c="exp2({0})",
    nonnegative=True,
)
define(
    "log",
    sympy.log,
    aliases=("ln",),
    kernel=torch.log,
    partials=lambda y, x: (1 / x,),
    complex=_complex_log,
    scaled=Scaled.log,
    c="log({0})",
    stays_real=False,
    real_from_zero_up=True,
)
define(
    "log1p",
    cfunctions.log1p,
    kernel=_log1p,
    partials=lambda y, x: (1 / (1 + x),),
    complex=_complex_log1p,
    scaled=with_tails("log1p", 1, lambda x: (x + 1).log()),
    c="log1p({0})",
    keeps_nonnegative=True,
    stays_real=False,
    real_from_zero_up=True,
    at_zero=0,
)
for _base, _kernel in ((2, torch.log2), (10, torch.log10)):
    define(
        f"log{_base}",
        getattr(cfunctions, f"log{_base}"),
        kernel=_kernel,
        partials=lambda y, x, base=_base: (1 / (x * math.log(base)),),
        complex=lambda z, base=_base: z.call("log") / math.log(base),
        scaled=lambda x, base=_base: x.log(f"log{base}", math.log(2, base)),
        c=f"log{_base}({{0}})",
        stays_real=False,
    )
# Only a symbolic exponent gets here: a constant one is part of a product, and runs through the units.
define(
    "pow",
    arity=2,
    meaning=sympy.Pow,
    kernel=_pow,
    partials=_pow_partials,
    complex=_complex_pow,
    scaled=Scaled.to_the,
    **_LEAVES_RANGE,
    c="pow({0}, {1})",
    keeps_nonnegative=True,
    stays_real=False,
    real_from_zero_up=True,
)
define(
    "hypot",
    cfunctions.hypot,
    2,
    kernel=_hypot,
    partials=lambda h, x, y: (x / h, y / h),
    complex=lambda x, y: (x * x + y * y).sqrt(),
    scaled=homogeneous("hypot"),
    overflows=True,
    c="hypot({0}, {1})",
    nonnegative=True,
)
# The length of a vector in space, which a kernel has with no division.
define(
    "hypot3",
    arity=3,
    meaning=lambda *sides: sympy.sqrt(sum(side**2 for side in sides)),
    kernel=_length,
    partials=lambda length, *sides: [side / length for side in sides],
    scaled=homogeneous("hypot3"),
    overflows=True,
    c="hypot3({0}, {1}, {2})",
    nonnegative=True,
    ulps=3,
)
define("Sqrt", cfunctions.Sqrt, expand=lambda x: x**HALF)
define("Cbrt", cfunctions.Cbrt, expand=lambda x: x ** Fraction(1, 3))
define("fma", cfunctions.fma, 3, expand=lambda x, y, z: x * y + z, rounds_arguments=True)
