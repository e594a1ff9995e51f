"""The gamma function and its relatives."""

import math
import sys
from typing import Any

import sympy

from ..ir.graph import Node
from ..ir.record import UNAVAILABLE, define
from . import gamma_arrays
from .arrays import Recipe, in_mpmath, in_scipy, is_pole
from .bridge import bridged
from .pair import HALF


def digamma(x: Node) -> Node:
    return x.graph.call("polygamma", 0, x)


def digamma_step(x: Node, step: Node) -> Node:
    """digamma(x + step) - digamma(x), without cancellation."""
    return x.graph.call("zeta_difference", 1, x, step)


def _precise_polygamma(mp: Any, n: Any, z: Any) -> Any:
    if mp.isint(n) and n >= 0:
        return mp.psi(n, z)
    if n == -1:
        return mp.loggamma(z) - mp.log(2 * mp.pi) / 2
    # Espinosa and Moll's extension to any order, which is the one that SymPy takes.
    return (mp.zeta(n + 1, z, 1) + (mp.euler + mp.digamma(-n)) * mp.zeta(n + 1, z)) * mp.rgamma(-n)


def _precise_beta(mp: Any, a: Any, b: Any) -> Any:
    return mp.gammaprod([a, b], [mp.fadd(a, b, exact=True)])


def _precise_binomial(mp: Any, n: Any, k: Any) -> Any:
    if mp.isint(k) and k < 0:
        return 0
    above, below, rest = (mp.fadd(x, 1, exact=True) for x in (n, k, mp.fsub(n, k, exact=True)))
    return mp.gammaprod([above], [below, rest])


def _is_whole(x: Node) -> Node:
    return x.call("eq", x.call("re").call("floor"))


def _is_count(n: Node) -> bool:
    """Whether this is a whole constant from 0 up, or a sum of such, as the order of a derivative is."""
    if n.op == "sum":
        return min(n.attr) > 0 and all(map(_is_count, n.args))
    return n.op == "constant" and n.attr >= 0 and n.attr % 1 == 0


def _binomial_derivative(y: Node, n: Node, low: Node) -> Node:
    """-y digamma(low + 1). Where y is 0 and digamma has a pole, the reflection formula gives the limit."""
    reflected = -y * digamma(-low) - (n + 1).call("beta", -low) * (low * math.pi).call("cos")
    return (low.call("re") < -HALF).select(reflected, -y * digamma(low + 1))


def _binomial_partials(y: Node, n: Node, k: Node) -> tuple[Node, Node]:
    rest = _binomial_derivative(y, n, n - k)
    # For a whole k this is a polynomial in n, smooth where the gammas have their poles.
    is_polynomial = _is_whole(k) & (n.call("re") < -HALF)
    by_n = (k.call("re") < 0).select(0, -y * digamma_step(-n, k))
    regular = ((n - k).call("re") < -HALF).select(y * digamma(n + 1) + rest, y * digamma_step(n - k + 1, k))
    return is_polynomial.select(by_n, regular), _binomial_derivative(y, n, k) - rest


bridged(
    "gamma",
    sympy.gamma,
    1,
    Recipe(in_mpmath("gamma"), gamma_arrays.gamma, in_scipy("gamma"), logarithmic=gamma_arrays.logarithmic_gamma),
    partials=lambda y, x: (y * digamma(x),),
    c="({0} < 0) & ({0} > -INFINITY) & ({0} == floor({0})) ? INFINITY : tgamma({0})",
    c_scaled="wide_gamma({0})",
    keeps_nonnegative=True,
    ulps=6,
    complex_ulps=32,
)
bridged(
    "gamma1p",
    None,
    1,
    Recipe(
        in_mpmath("factorial"),
        gamma_arrays.gamma1p,
        lambda z: in_scipy("gamma")(z + 1),
        logarithmic=lambda x: gamma_arrays.logarithmic_gamma(x, 1),
    ),
    meaning=lambda x: sympy.gamma(x + 1),
    partials=lambda y, x: (y * digamma(x + 1),),
    c="gamma1p({0})",
    c_scaled="wide_gamma1p({0})",
    keeps_nonnegative=True,
    ulps=8,
    complex_ulps=32,
)
bridged(
    "loggamma",
    sympy.loggamma,
    1,
    Recipe(
        in_mpmath("loggamma"),
        gamma_arrays.loggamma,
        in_scipy("loggamma"),
        leaves_reals=lambda x: (x < 0) & ~is_pole(x),
    ),
    partials=lambda y, x: (digamma(x),),
    c="({0} < 0) & ({0} - floor({0}) != 0) ? NAN : lgamma({0})",
    stays_real=False,
    ulps=4,
    complex_ulps=32,
)
bridged(
    "polygamma",
    sympy.polygamma,
    2,
    Recipe(_precise_polygamma, gamma_arrays.polygamma, gamma_arrays.complex_digamma, orders=(0,), reach=1e5),
    partials=lambda y, n, x: (UNAVAILABLE, (n + 1).call("polygamma", x)),
    c="polygamma({0}, {1})",
    c_scaled="wide_polygamma({0}, {1})",
    c_applies=lambda n, x: _is_count(n),
    ulps=4,
    rounds_arguments=True,
    complex_ulps=16,
)
define("digamma", sympy.digamma, expand=digamma, ulps=4, rounds_arguments=True)
define("trigamma", sympy.trigamma, expand=lambda x: x.graph.call("polygamma", 1, x), ulps=4, rounds_arguments=True)
bridged(
    "beta",
    sympy.beta,
    2,
    Recipe(_precise_beta, gamma_arrays.beta, reach=sys.float_info.max, logarithmic=gamma_arrays.logarithmic_beta),
    partials=lambda y, a, b: (-y * digamma_step(a, b), -y * digamma_step(b, a)),
    ulps=8,
    rounds_arguments=True,
)
bridged(
    "binomial",
    sympy.binomial,
    2,
    Recipe(
        _precise_binomial,
        gamma_arrays.binomial,
        reach=sys.float_info.max,
        logarithmic=gamma_arrays.logarithmic_binomial,
    ),
    partials=_binomial_partials,
    ulps=16,
    rounds_arguments=True,
)
