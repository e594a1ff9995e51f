"""Exponential and trigonometric integrals, and the incomplete gamma and beta functions."""

import functools
import math
import sys
from typing import Any

import numpy as np
import sympy

from ..ir.graph import Node
from ..ir.record import UNAVAILABLE, Partial, define
from .arrays import Array, Recipe, direct, extended, in_mpmath, in_scipy, is_whole, special
from .bridge import bridged
from .gamma_arrays import beta, gamma, logarithmic_gamma

# Past this order SciPy's expn changes to an expansion that is less accurate.
_HIGHEST_EXPN = 50
_MOST_FRACTION_TERMS, _MOST_SERIES_TERMS, _NEGLIGIBLE = 120, 2000, 2.0**-60


def _unregularised(share: Array, whole: Array) -> Array:
    """No answer where either factor has left the range of floats."""
    return np.where((share >= sys.float_info.min) & np.isfinite(whole), share * whole, math.nan)


def _scaled_expint(order: Array, x: Array) -> Array:
    """exp(x) E(order, x) by its continued fraction, for x and the order from 1 on."""
    tail = np.zeros_like(x)
    for k in range(_MOST_FRACTION_TERMS if len(x) else 0, 0, -1):
        tail = k * (order + k - 1) / (x + order + 2 * k - tail)
    scaled: Array = 1 / (x + order - tail)
    return scaled


def _scaled_lowergamma(a: Array, x: Array) -> Array:
    """exp(x) lowergamma(a, x) / x^a by its series, for x below a. NaN where that converges too slowly."""
    term = total = 1 / a
    for k in range(1, _MOST_SERIES_TERMS):
        if not (term > _NEGLIGIBLE * total).any():
            break
        term = term * x / (a + k)
        total = total + term
    return np.where(term > _NEGLIGIBLE * total, math.nan, total)


def _logarithmic_incomplete(a: Array, x: Array, *, is_upper: bool) -> tuple[Array, Array]:
    """A share of gamma(a); or, in a tail where that share underflows, a multiple of x^a exp(-x)."""
    factor = np.where(a > 0, (special.gammaincc if is_upper else special.gammainc)(a, x), math.nan)
    logarithm = logarithmic_gamma(a)[1]
    tail = ~(factor >= sys.float_info.min) & (
        x > np.maximum(2 * np.sqrt(abs(a)) + a, 1) if is_upper else (x > 0) & (x < a)
    )
    a, x = a[tail], x[tail]
    factor[tail] = _scaled_expint(1 - a, x) if is_upper else _scaled_lowergamma(a, x)
    logarithm[tail] = a * np.log(extended(x)) - x
    return factor, logarithm


def _by_logarithm(result: Array, a: Array, x: Array, *, is_upper: bool, is_scaled: bool = False) -> Array:
    """`result`, with the rows filled in where a factor has left the floats' range. `is_scaled` divides by x^a."""
    rows = np.isnan(result) & (a > 0) & (x > 0)
    if rows.any():
        factor, logarithm = _logarithmic_incomplete(a[rows], x[rows], is_upper=is_upper)
        logarithm = logarithm - is_scaled * a[rows] * np.log(extended(x[rows]))
        result[rows] = np.where(factor > 0, np.exp(logarithm + np.log(extended(factor))), math.nan)
    return result


def _is_far(a: Array, x: Array) -> Array:
    """Whether exp(-x) outweighs the power of x so much that nothing is left of the integral from x on."""
    far: Array = (x == math.inf) | (x > 1e6 * np.maximum(abs(a), 1))
    return far


def _lowergamma(a: Array, x: Array) -> Array:
    result = np.where(a > 0, np.where(x == 0, 0, _unregularised(special.gammainc(a, x), special.gamma(a))), math.nan)
    return np.where(_is_far(a, x), gamma(a), _by_logarithm(result, a, x, is_upper=False))


def _uppergamma(a: Array, x: Array) -> Array:
    result = np.where(a > 0, _unregularised(special.gammaincc(a, x), special.gamma(a)), math.nan)
    rows = (a <= 0) & (x > 0)
    result[rows] = x[rows] ** a[rows] * _expint(1 - a[rows], x[rows])
    return np.select([_is_far(a, x), (x == 0) & (a <= 0)], [0, math.inf], _by_logarithm(result, a, x, is_upper=True))


def _expint(order: Array, x: Array) -> Array:
    result = np.full_like(x, math.nan)
    listed = is_whole(order) & (order >= 0) & (order <= _HIGHEST_EXPN)
    result[listed] = special.expn(order[listed].astype(int), x[listed])
    rows = ~listed & (order >= 1) & (x >= 1)
    result[rows] = _scaled_expint(order[rows], x[rows]) * np.exp(-x[rows])
    rows = ~listed & (order < 1) & (x > 0)
    a = 1 - order[rows]
    result[rows] = _unregularised(special.gammaincc(a, x[rows]), special.gamma(a) / x[rows] ** a)
    result = _by_logarithm(result, 1 - order, x, is_upper=True, is_scaled=True)
    return np.select([_is_far(order, x), x == 0], [0, np.where(order > 1, 1 / (order - 1), math.inf)], result)


def _logarithmic_expint(order: Array, x: Array) -> tuple[Array, Array]:
    return np.where((order >= 0) & (x >= 1), _scaled_expint(order, x), math.nan), -extended(x)


def _logarithmic_ei(x: Array) -> tuple[Array, Array]:
    # The fraction is Ei's asymptotic series too.
    return np.where(abs(x) > 700, -_scaled_expint(np.ones_like(x), -x), math.nan), extended(x)


def _precise_lowergamma(mp: Any, a: Any, z: Any) -> Any:
    return z**a / a * mp.hyp1f1(a, a + 1, -z) if z.real < 0 or z.imag else mp.gammainc(a, 0, z)


def _gamma_integrand(a: Node, x: Node) -> Node:
    return x.call("pow", a - 1) * (-x).call("exp")


def _li(x: Node) -> Node:
    logarithm = x.call("log")
    # The quotient is 1, but for the rounding of the logarithm, which Ei would magnify.
    is_far = (abs(logarithm) > 8) & (abs(logarithm) < 709)
    return logarithm.call("Ei") * is_far.select(x / logarithm.call("exp"), 1)


def _off_the_cut(a: Array, x: Array) -> Array:
    leaves: Array = (x < 0) & ~(is_whole(a) & (a > 0))
    return leaves


def _regularised_beta(a: Array, b: Array, low: Array, high: Array) -> Array:
    """A difference of two values from the nearer end, unless that cancels."""
    from_top = special.betainc(a, b, np.minimum(low, high)) > 0.5
    first, second = (np.where(from_top, -special.betaincc(a, b, x), special.betainc(a, b, x)) for x in (low, high))
    kept = abs(second - first) > np.maximum(abs(first) + abs(second), 1e-290) / 8
    return np.where((a > 0) & (b > 0), np.where(kept, second - first, np.where(low == high, 0, math.nan)), math.nan)


def _betainc_partials(y: Node, a: Node, b: Node, low: Node, high: Node) -> list[Partial]:
    at_low, at_high = (x.call("pow", a - 1) * (1 - x).call("pow", b - 1) for x in (low, high))
    return [UNAVAILABLE, UNAVAILABLE, -at_low, at_high]


def _regularised_partials(y: Node, a: Node, b: Node, low: Node, high: Node) -> list[Partial]:
    derivatives = _betainc_partials(y, a, b, low, high)
    return [
        derivative / a.call("beta", b) if isinstance(derivative, Node) else derivative for derivative in derivatives
    ]


bridged(
    "Ei",
    sympy.Ei,
    1,
    direct("ei", "expi", limits=(0, math.inf), logarithmic=_logarithmic_ei),
    partials=lambda y, x: (x.call("exp") / x,),
    c="exponential_integral({0})",
    c_scaled="wide_ei({0})",
    ulps=8,
    rounds_arguments=True,
    complex_ulps=32,
)
define("li", sympy.li, expand=_li, ulps=8, rounds_arguments=True)
for _name, _scipy, _odd, _even in (("i", "sici", "sinc", "cos"), ("hi", "shichi", "sinhc", "cosh")):
    bridged(
        f"S{_name}",
        getattr(sympy, f"S{_name}"),
        1,
        direct(f"s{_name}", _scipy, 0),
        partials=lambda y, x, op=_odd: (x.call(op),),
        c="sine_integral({0})" if _name == "i" else "sinh_integral({0})",
        c_scaled=None if _name == "i" else "hyperbolic_integral({0}, 1)",
        ulps=4,
        rounds_arguments=_name == "hi",
        complex_ulps=32,
    )
    bridged(
        f"C{_name}",
        getattr(sympy, f"C{_name}"),
        1,
        direct(f"c{_name}", _scipy, 1, leaves_reals=lambda x: x < 0),
        partials=lambda y, x, op=_even: (x.call(op) / x,),
        c="cosine_integral({0})" if _name == "i" else "cosh_integral({0})",
        c_scaled=None if _name == "i" else "hyperbolic_integral({0}, 2)",
        stays_real=False,
        ulps=8,
        rounds_arguments=True,
        complex_ulps=64,
    )

_INCOMPLETE = {"stays_real": False, "ulps": 128, "rounds_arguments": True}
bridged(
    "expint",
    sympy.expint,
    2,
    Recipe(
        in_mpmath("expint"),
        _expint,
        lambda order, z: np.where(order == 1, in_scipy("exp1")(z), math.nan),
        orders=(0,),
        leaves_reals=lambda order, x: _off_the_cut(1 - order, x),
        logarithmic=_logarithmic_expint,
    ),
    partials=lambda y, order, x: (UNAVAILABLE, -(order - 1).call("expint", x)),
    c="expint({0}, {1})",
    c_scaled="wide_expint({0}, {1})",
    **_INCOMPLETE,
)
bridged(
    "lowergamma",
    sympy.lowergamma,
    2,
    Recipe(
        _precise_lowergamma,
        _lowergamma,
        orders=(0,),
        leaves_reals=_off_the_cut,
        logarithmic=functools.partial(_logarithmic_incomplete, is_upper=False),
    ),
    partials=lambda y, a, x: (UNAVAILABLE, _gamma_integrand(a, x)),
    c="lowergamma({0}, {1})",
    c_scaled="wide_lowergamma({0}, {1})",
    **_INCOMPLETE,
)
bridged(
    "uppergamma",
    sympy.uppergamma,
    2,
    Recipe(
        in_mpmath("gammainc"),
        _uppergamma,
        orders=(0,),
        leaves_reals=_off_the_cut,
        logarithmic=functools.partial(_logarithmic_incomplete, is_upper=True),
    ),
    partials=lambda y, a, x: (UNAVAILABLE, -_gamma_integrand(a, x)),
    c="uppergamma({0}, {1})",
    c_scaled="wide_uppergamma({0}, {1})",
    **_INCOMPLETE,
)
bridged(
    "betainc",
    sympy.betainc,
    4,
    Recipe(in_mpmath("betainc"), lambda a, b, *ends: _regularised_beta(a, b, *ends) * beta(a, b), orders=(0, 1)),
    partials=_betainc_partials,
    **_INCOMPLETE,
)
bridged(
    "betainc_regularized",
    sympy.betainc_regularized,
    4,
    Recipe(in_mpmath("betainc", regularized=True), _regularised_beta, orders=(0, 1)),
    partials=_regularised_partials,
    **_INCOMPLETE,
)
