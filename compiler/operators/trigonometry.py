"""Trigonometric and hyperbolic functions, with their reciprocals and inverses.

The complex inverses follow Kahan, "Branch Cuts for Complex Elementary Functions" (1987). Built on the
principal square root and logarithm, they take the same side of each cut as SymPy.
"""

import math
from collections.abc import Callable
from fractions import Fraction

import sympy
import torch
from torch import Tensor

from ..environment.torch_internals import in_forward_mode, is_exporting_to_onnx, transforms_active
from ..ir.graph import Node
from ..ir.record import define
from .pair import HALF, Pair, choose, direction, is_zero
from .scaled import Scaled, homogeneous, with_tails

# From here on exp(-2|x|) is lost against 1.
_FAR = 20
# Enough for sinc's derivatives up to the eighth, for |x| < 1.
_SINC_TERMS = 13


def _magnitude(x: Node) -> Node:
    """|x|, with derivative 1 at 0."""
    return x * direction(x)


def _rotated(op: str) -> Callable[[Pair], Pair]:
    """-i op(i z), which takes a hyperbolic function to its circular counterpart."""
    return lambda z: z.turned(1).call(op).turned(-1)


def _of_reciprocal(op: str) -> Callable[[Pair], Pair]:
    return lambda z: (1 / z).call(op)


def _complex_tanh(z: Pair) -> Pair:
    # In terms of tanh and sech nothing overflows, and no terms cancel.
    t, s, sin, cos = z.re.call("tanh"), z.re.call("sech"), z.im.call("sin"), z.im.call("cos")
    return Pair(t, sin * cos * s**2) / (t**2 + (cos * s) ** 2)


def _complex_asin(z: Pair) -> Pair:
    below, above = (1 - z).sqrt(), (1 + z).sqrt()
    return Pair(z.re.call("atan2", (below * above).re), (below.conjugate() * above).im.call("asinh"))


def _complex_acos(z: Pair) -> Pair:
    below, above = (1 - z).sqrt(), (1 + z).sqrt()
    return Pair(2 * below.re.call("atan2", above.re), (above.conjugate() * below).im.call("asinh"))


def _complex_acosh(z: Pair) -> Pair:
    below, above = (z - 1).sqrt(), (z + 1).sqrt()
    size = (below.conjugate() * above).re
    # The derivative of asinh squares its argument, which would overflow long before acosh's own derivative underflows.
    re = (size > 1e9).select(size.call("log") + math.log(2), size.call("asinh"))
    return Pair(re, 2 * below.im.call("atan2", above.re))


def _complex_atanh(z: Pair) -> Pair:
    x = _magnitude(z.re)
    distance = (1 - x).call("hypot", z.im)
    # Beside a branch point, the distance's square would underflow.
    near = (1 + x).call("hypot", z.im).call("log") - distance.call("log")
    re = direction(z.re) * (distance < HALF).select(near, (4 * (x / distance) / distance).call("log1p") * HALF) * HALF
    # One angle, since the derivatives of arg(1 + z) - arg(1 - z) cancel for a large z. Scaling avoids overflow.
    side = is_zero(z.im).select(-direction(z.re), direction(z.im))
    scale = distance.call("detach").call("max", 1)
    y = z.im * side / scale
    angle = (2 * y / scale).call("atan2", (1 - x) / scale * ((1 + x) / scale) - y**2)
    return Pair(re, side * angle * HALF)


def _complex_atan2(y: Pair, x: Pair) -> Pair:
    # SymPy's -i log((x + iy)/sqrt(x² + y²)) cancels for a small y/x, so it only settles the multiple of pi.
    rough = ((x + y.turned(1)) / (x * x + y * y).sqrt()).phase.call("detach")
    is_flat = y.modulus < x.modulus
    folded = (choose(is_flat, y, -x) / choose(is_flat, x, y)).call("atan")
    quarters = (((rough - folded.re) * (2 / math.pi)) + HALF).call("floor").call("detach")
    on_axis = is_zero(y.im) & is_zero(x.im)
    re = on_axis.select(y.re.call("atan2", x.re), folded.re + quarters * (math.pi / 2))
    return Pair(re, (y.is_zero & x.is_zero).select(0, folded.im))


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    # Adding zero turns -0.0 into 0.0, which is on SymPy's side of the cut.
    y, x = y + 0.0, x + 0.0
    if is_exporting_to_onnx():
        # The exporter's form of atan2 turns NaN into 0.
        return torch.where(x.isnan() | y.isnan(), math.nan, torch.atan2(y, x))
    if y.requires_grad or x.requires_grad or transforms_active():
        # torch's derivative squares both. A power of two keeps the squares in range, and rounds nothing.
        limit = -math.log2(torch.finfo(y.dtype).tiny)
        scale = 2 ** torch.maximum(y.detach().abs(), x.detach().abs()).log2().floor().clamp(-limit, limit)
        y, x = y / scale, x / scale
    return torch.atan2(y, x)


def _atan2_partials(angle: Node, y: Node, x: Node) -> tuple[Node, Node]:
    radius = x.call("hypot", y)
    # At the origin torch gives 0.
    return is_zero(radius).select(0, x / radius / radius), is_zero(radius).select(0, -y / radius / radius)


def _far_cosh(x: Scaled) -> Scaled:
    return abs(x).exp() * 0.5


def _far_asinh(x: Scaled) -> Scaled:
    return (abs(x) * 2).log() * direction(x.mantissa)


def _tanh(x: Tensor) -> Tensor:
    value = torch.tanh(x)
    if x.is_complex() or not (x.requires_grad or transforms_active() or in_forward_mode()):
        return value
    # torch takes the derivative as 1 - tanh², which has no digits left at 19. The tail is tanh less a constant.
    side = x.detach().sign()
    tail = -2 * side * torch.sigmoid(-2 * side * x)
    return torch.where(x.abs() > 1, value.detach() + (tail - tail.detach()), value)


def _tanh_partials(y: Node, x: Node) -> tuple[Node]:
    decay = (-2 * _magnitude(x)).call("exp")
    return ((_magnitude(x) > 1).select(4 * decay / (1 + decay) ** 2, 1 - y**2),)


def _sech(x: Node) -> Node:
    return (_magnitude(x) > _FAR).select(2 * (-_magnitude(x)).call("exp"), 1 / x.call("cosh"))


def _csch(x: Node) -> Node:
    return (_magnitude(x) > _FAR).select(2 * direction(x) * (-_magnitude(x)).call("exp"), 1 / x.call("sinh"))


def _coth(x: Node) -> Node:
    # The derivative of 1/tanh would come from 1 - tanh², which cancels.
    decay = -2 * _magnitude(x)
    return (_magnitude(x) > 1).select(
        direction(x) * (1 - 2 * decay.call("exp") / decay.call("expm1")), 1 / x.call("tanh")
    )


def _leg(x: Node) -> Node:
    """sqrt(x² - 1), without the rounding of x² or 1/x that ±1 would magnify."""
    return (_magnitude(x) - 1) ** HALF * (_magnitude(x) + 1) ** HALF


def _to_the_last_float(kernel: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """sinh or cosh. torch's loop for long tensors overflows where exp does, a little before the result."""

    def in_two_factors(x: Tensor) -> Tensor:
        if x.is_complex():
            return kernel(x)
        near = x.clamp(-2 * _FAR, 2 * _FAR)
        return kernel(near) * torch.exp((x - near).abs())

    return in_two_factors


def _over_argument(op: str, sign: int, x: Node) -> Node:
    """sin(x)/x (sign -1) or sinh(x)/x (sign 1). The quotient's derivatives cancel near 0; the series' do not."""
    *terms, last = (Fraction(sign**k, math.factorial(2 * k + 1)) for k in range(_SINC_TERMS))
    series = x.graph.constant(last)
    for term in reversed(terms):
        series = series * x**2 + term
    return (x.call("abs") < 1).select(series, x.call(op) / x)


def _sinc(x: Node) -> Node:
    return x.call("isinf").select(0, _over_argument("sin", -1, x))


define(
    "sin",
    sympy.sin,
    kernel=torch.sin,
    partials=lambda y, x: (x.call("cos"),),
    complex=_rotated("sinh"),
    scaled=with_tails("sin", 1),
    c="sin({0})",
    finite_derivatives=True,
    cancels=True,
    bound=1,
    at_zero=0,
)
define(
    "cos",
    sympy.cos,
    kernel=torch.cos,
    partials=lambda y, x: (-x.call("sin"),),
    complex=lambda z: Pair(z.re.call("cos") * z.im.call("cosh"), -(z.re.call("sin") * z.im.call("sinh"))),
    c="cos({0})",
    finite_derivatives=True,
    cancels=True,
    bound=1,
    at_zero=1,
)
define(
    "tan",
    sympy.tan,
    kernel=torch.tan,
    partials=lambda y, x: (1 + y**2,),
    complex=_rotated("tanh"),
    scaled=with_tails("tan", 1),
    c="tan({0})",
    cancels=True,
    at_zero=0,
)
define("cot", sympy.cot, expand=lambda x: 1 / x.call("tan"), partials=lambda y, x: (-1 - y**2,), ulps=3, cancels=True)
define("sec", sympy.sec, expand=lambda x: 1 / x.call("cos"), partials=lambda y, x: (y * x.call("tan"),), ulps=3)
define("csc", sympy.csc, expand=lambda x: 1 / x.call("sin"), partials=lambda y, x: (-y * x.call("cot"),), ulps=3)
define("sinc", sympy.sinc, expand=_sinc, ulps=3)
define("sinhc", meaning=lambda x: sympy.sinc(sympy.I * x), expand=lambda x: _over_argument("sinh", 1, x), ulps=3)

define(
    "sinh",
    sympy.sinh,
    kernel=_to_the_last_float(torch.sinh),
    partials=lambda y, x: (x.call("cosh"),),
    complex=lambda z: Pair(z.re.call("sinh") * z.im.call("cos"), z.re.call("cosh") * z.im.call("sin")),
    scaled=with_tails("sinh", 1, lambda x: _far_cosh(x) * direction(x.mantissa)),
    overflows=True,
    c="sinh({0})",
    at_zero=0,
)
define(
    "cosh",
    sympy.cosh,
    kernel=_to_the_last_float(torch.cosh),
    partials=lambda y, x: (x.call("sinh"),),
    complex=lambda z: z.turned(1).call("cos"),
    scaled=with_tails("cosh", far=_far_cosh),
    overflows=True,
    c="cosh({0})",
    nonnegative=True,
    at_zero=1,
)
define(
    "tanh",
    sympy.tanh,
    kernel=_tanh,
    partials=_tanh_partials,
    complex=_complex_tanh,
    scaled=with_tails("tanh", 1),
    c="tanh({0})",
    bound=1,
    at_zero=0,
)
define(
    "coth",
    sympy.coth,
    expand=_coth,
    partials=lambda y, x: (-(x.call("csch") ** 2),),
    complex=lambda z: 1 / z.call("tanh"),
    ulps=3,
)
define(
    "sech",
    sympy.sech,
    expand=_sech,
    partials=lambda y, x: (-y * x.call("tanh"),),
    complex=lambda z: 1 / z.call("cosh"),
    ulps=3,
)
define(
    "csch",
    sympy.csch,
    expand=_csch,
    partials=lambda y, x: (-y * x.call("coth"),),
    complex=lambda z: 1 / z.call("sinh"),
    ulps=3,
)

define(
    "asin",
    sympy.asin,
    aliases=("arcsin",),
    kernel=torch.asin,
    partials=lambda y, x: (((1 - x) * (1 + x)) ** -HALF,),
    complex=_complex_asin,
    scaled=with_tails("asin", 1),
    c="asin({0})",
    stays_real=False,
    bound=2,
    at_zero=0,
)
define(
    "acos",
    sympy.acos,
    aliases=("arccos",),
    kernel=torch.acos,
    partials=lambda y, x: (-(((1 - x) * (1 + x)) ** -HALF),),
    complex=_complex_acos,
    c="acos({0})",
    stays_real=False,
)
define(
    "atan",
    sympy.atan,
    aliases=("arctan",),
    kernel=torch.atan,
    partials=lambda y, x: (1 / (1 + x**2),),
    complex=_rotated("atanh"),
    scaled=with_tails("atan", 1),
    c="atan({0})",
    bound=2,
    at_zero=0,
)
define(
    "atan2",
    sympy.atan2,
    2,
    aliases=("arctan2",),
    kernel=_atan2,
    partials=_atan2_partials,
    complex=_complex_atan2,
    scaled=homogeneous("atan2", 0),
    c="atan2({0} + 0.0, {1} + 0.0)",
)
define(
    "acot",
    sympy.acot,
    expand=lambda x: direction(x).call("atan2", _magnitude(x)),
    partials=lambda y, x: (-1 / (1 + x**2),),
    complex=lambda z: choose(z.is_zero, z.lift(math.pi / 2), (1 / z).call("atan")),
)
define(
    "asec",
    sympy.asec,
    expand=lambda x: _leg(x).call("atan2", direction(x)),
    partials=lambda y, x: (1 / (x**2 * (1 - x**-2) ** HALF),),
    complex=_of_reciprocal("acos"),
    stays_real=False,
    ulps=4,
)
define(
    "acsc",
    sympy.acsc,
    expand=lambda x: direction(x).call("atan2", _leg(x)),
    partials=lambda y, x: (-1 / (x**2 * (1 - x**-2) ** HALF),),
    complex=_of_reciprocal("asin"),
    stays_real=False,
    ulps=4,
)

define(
    "asinh",
    sympy.asinh,
    aliases=("arcsinh",),
    kernel=torch.asinh,
    partials=lambda y, x: ((1 + x**2) ** -HALF,),
    complex=lambda z: z.turned(-1).call("asin").turned(1),
    scaled=with_tails("asinh", 1, _far_asinh),
    c="asinh({0})",
)
define(
    "acosh",
    sympy.acosh,
    aliases=("arccosh",),
    # torch takes the derivative of acosh from x² - 1, which loses half the digits near 1.
    expand=lambda x: 2 * (((x - 1) * HALF) ** HALF).call("asinh"),
    partials=lambda y, x: (1 / ((x - 1) ** HALF * (x + 1) ** HALF),),
    complex=_complex_acosh,
    stays_real=False,
    ulps=3,
)
define(
    "atanh",
    sympy.atanh,
    aliases=("arctanh",),
    kernel=torch.atanh,
    partials=lambda y, x: (1 / ((1 - x) * (1 + x)),),
    complex=_complex_atanh,
    scaled=with_tails("atanh", 1),
    c="atanh({0})",
    stays_real=False,
)
define(
    "acoth",
    sympy.acoth,
    expand=lambda x: direction(x) * (2 / (_magnitude(x) - 1)).call("log1p") * HALF,
    partials=lambda y, x: (1 / ((1 - x) * (1 + x)),),
    complex=lambda z: choose(z.is_zero, z.lift(math.pi / 2).turned(1), (1 / z).call("atanh")),
    stays_real=False,
    ulps=4,
)
define(
    "asech",
    sympy.asech,
    expand=lambda x: ((1 - x + ((1 - x) * (1 + x)) ** HALF) / (x + 0.0)).call("log1p"),
    partials=lambda y, x: (-1 / (x**2 * (1 / x - 1) ** HALF * (1 / x + 1) ** HALF),),
    complex=_of_reciprocal("acosh"),
    stays_real=False,
    ulps=4,
)
define(
    "acsch",
    sympy.acsch,
    expand=lambda x: (1 / x).call("asinh"),
    partials=lambda y, x: (-1 / (x**2 * (1 + x**-2) ** HALF),),
    ulps=3,
)
