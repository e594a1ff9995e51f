"""Poisson's probabilities, from which those of the binomial, gamma, beta and Student distributions are made too."""

import math
from fractions import Fraction

import sympy

from ..ir.graph import Node
from ..ir.record import define

# From here up, these terms of Stirling's series, in 1/k, 1/k³, ..., are right to rounding.
_STIRLING_FROM = 16
_STIRLING = tuple(Fraction(1, n) for n in (12, -360, 1260, -1680, 1188))


def _poisson(k: Node, mean: Node, excess: Node) -> Node:
    """Near the peak, the logarithm is a small difference of huge terms, which Loader's saddle-point form avoids."""
    series = k.graph.sum(factor * k ** (-1 - 2 * n) for n, factor in enumerate(_STIRLING))
    saddle = k * (excess / k).call("log1p") - excess - series - (math.tau * k).call("log") / 2
    plain = k * mean.call("log") - mean - (k + 1).call("loggamma")
    logarithm = ((k >= _STIRLING_FROM) & (mean > k / 2)).select(saddle, plain)
    return (mean > 0).select(logarithm.call("exp"), k.call("eq", 0).select(1, 0))


def _partials(y: Node, k: Node, mean: Node, excess: Node) -> tuple[Node, Node, None]:
    is_zero = mean.call("eq", 0)
    by_k = is_zero.select(0, y * (mean.call("log") - (k + 1).call("digamma")))
    return by_k, is_zero.select((k - 1).call("poisson", mean, excess + 1) - y, -y * excess / mean), None


# mean^k e^-mean / k!, for any real k above -1. The third argument is mean - k, which shows solvers where the peak is.
define(
    "poisson",
    arity=3,
    expand=_poisson,
    partials=_partials,
    meaning=lambda k, mean, _: mean**k * sympy.exp(-mean) / sympy.gamma(k + 1),
    nonnegative=True,
    is_structural=True,
    file_format=2,
)
