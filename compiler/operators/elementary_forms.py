"""The commonest special functions that leave the floats' range, from elementary ones, for exported programs."""

import math
from collections.abc import Callable

from ..ir.graph import Node
from ..ir.record import define

# Stirling's series is exact to rounding from here on, with these coefficients of 1/z, 1/z³, ... (DLMF 5.11.1).
_STIRLING_FROM = 10
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
# So is erfc's continued fraction (DLMF 7.9.2), from this argument on and with so many terms.
_FRACTION_FROM, _FRACTION_TERMS = 8, 14

# It carries a function of a node, all of whose steps stay within range, so that they need no exponents.
define("in_range", attribute=object, expand=lambda x, function: function(x), is_structural=True)


def _in_range(function: Callable[[Node], Node], x: Node) -> Node:
    return x.graph.add("in_range", (x,), function)


def _shifted(x: Node) -> Node:
    return (abs(x) < _STIRLING_FROM).select(abs(x) + _STIRLING_FROM, abs(x))


def _stirling_factor(x: Node) -> Node:
    """Γ(|x|) over zᶻ e⁻ᶻ, where z is |x| + n. With an n it is Γ(|x| + 1) = Γ(z)/((|x| + 1) ... (|x| + n - 1))."""
    is_small, z = abs(x) < _STIRLING_FROM, _shifted(x)
    small = is_small.select(abs(x), 0)
    # What |x| + n lost to rounding, which Γ would magnify by about log(z).
    lost = is_small.select(small - (z - _STIRLING_FROM), 0)
    series = x.graph.constant(0)
    for coefficient in reversed(_STIRLING):
        series = series / (z * z) + coefficient
    rising = is_small.select(x.graph.product(small + k for k in range(1, _STIRLING_FROM)), 1)
    return (series / z + lost * z.call("log")).call("exp") * (2 * math.pi / z) ** 0.5 / rising


def _sine_of_pi_times(x: Node) -> Node:
    whole = (x + 0.5).call("floor")
    return ((x - whole) * math.pi).call("sin") * (1 - 2 * (whole - 2 * (whole * 0.5).call("floor")))


def _is_pole(x: Node) -> Node:
    return (x < 0) & x.call("eq", x.call("floor"))


def _gamma(x: Node) -> Node:
    """By Stirling's series, and below 0 by the reflection formula, Γ(x) Γ(-x) = -π/(x sin(πx))."""
    z = _in_range(_shifted, x)
    # In two halves, of which the product is in range wherever Γ is.
    root = z.call("pow", _in_range(lambda z: z * 0.5, z))
    direct = (
        root * (-z).call("exp") * root * _in_range(_stirling_factor, x) / (abs(x) < _STIRLING_FROM).select(abs(x), 1)
    )
    value = (x < 0).select(-math.pi / (x * direct * _in_range(_sine_of_pi_times, x)), direct)
    return (_is_pole(x) | x.call("eq", math.inf)).select(math.inf, value)


def _gamma1p(x: Node) -> Node:
    is_exact = (abs(x) <= 1) | _is_pole(x)
    return _gamma(is_exact.select(x + 1, x)) * is_exact.select(1, x)


def _head(x: Node) -> Node:
    """So few digits of x that its square is exact, and enough to keep exp(head² - x²) within range."""
    return (x < 2**14).select((x * 256).call("floor") * (1 / 256), x)


def _erfc_factor(x: Node) -> Node:
    """erfc(x) over exp(-head²)."""
    fraction = x
    for k in range(_FRACTION_TERMS, 0, -1):
        fraction = x + (k / 2) / fraction
    return (x < math.inf).select((_head(x) - x) * (_head(x) + x), 0).call("exp") / (math.sqrt(math.pi) * fraction)


def _erfc(x: Node) -> Node:
    bell = _in_range(lambda x: -(_head(x) ** 2), x).call("exp")
    return (x > _FRACTION_FROM).select(bell * _in_range(_erfc_factor, x), _in_range(lambda x: x.call("erfc"), x))


ELEMENTARY_FORMS: dict[str, Callable[[Node], Node]] = {"gamma": _gamma, "gamma1p": _gamma1p, "erfc": _erfc}
