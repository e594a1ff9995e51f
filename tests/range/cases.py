"""Random formulas with a part out of range and a result within it, and mpmath's answers for them."""

import math
from typing import Any, NamedTuple

import mpmath
import sympy as sp
import torch
from hypothesis import strategies as st

from symnet.inspection.oracle import Oracle
from symnet.inspection.oracle.error_bounds import TOLERANCE
from symnet.inspection.oracle.oracle import OUT_OF_RANGE

SYMBOLS = x, y, z, w = sp.symbols("x y z w")
ROWS = 3


def _by_gamma(size):
    return size / (math.log(size) - 2.5) + 12


# Each function of u, with a u at which its logarithm is about ±size.
PARTS = (
    (sp.exp, lambda size: size),
    (lambda u: sp.exp(-(u**2) / 2), lambda size: (2 * size) ** 0.5),
    (lambda u: sp.exp(u) - 1, lambda size: size),
    (lambda u: sp.exp(-1 / u), lambda size: 1 / size),
    (lambda u: 10**-u, lambda size: size / 2.3),
    (lambda u: u**u, _by_gamma),
    (lambda u: u**12, lambda size: math.exp(size / 12)),
    (lambda u: u ** sp.Rational(-19, 2), lambda size: math.exp(size / 9.5)),
    (lambda u: sp.Float("6.626e-34") * u**10, lambda size: math.exp(-size / 10)),
    (sp.cosh, lambda size: size),
    (sp.sinh, lambda size: size),
    (sp.sech, lambda size: size),
    (sp.gamma, _by_gamma),
    (sp.factorial, _by_gamma),
    (lambda u: sp.binomial(2 * u, u), lambda size: size / 1.3),
    (lambda u: sp.beta(u, 2 * u), lambda size: size / 1.9),
    (sp.erfc, math.sqrt),
    (sp.erfi, lambda size: size**0.5 + 1),
    (lambda u: sp.besseli(0, u), lambda size: size + 5),
    (lambda u: sp.besselk(1, u), lambda size: size),
    (sp.airyai, lambda size: (1.5 * size) ** (2 / 3)),
    (lambda u: sp.expint(1, u), lambda size: size),
    (lambda u: sp.uppergamma(3, u), lambda size: size + 15),
)
# Ways back into range from p and q, the same part of x and of a y close by. exp(z) is of about their size.
RETURNS = (
    lambda p, q: sp.log(p),
    lambda p, q: p / q,
    lambda p, q: p * sp.exp(-z),
    lambda p, q: p / (p + 3 * q),
    lambda p, q: sp.log(p + q),
    lambda p, q: (x * p + y * q) / (p + q),
    lambda p, q: sp.sqrt(p * q) / sp.exp(z),
    lambda p, q: p ** sp.Rational(1, 16),
    lambda p, q: p ** (1 / z),
    lambda p, q: sp.sqrt(p**2 + q**2) / q,
    lambda p, q: sp.atan2(p, q),
    lambda p, q: sp.Max(p, 2 * q) / p,
    lambda p, q: sp.asinh(p + 1 / q),
    lambda p, q: sp.LambertW(p + 1 / p),
)
AROUND = (lambda r: r, lambda r: w * r, lambda r: w / r**2, lambda r: sp.atan(r * w), lambda r: r + sp.sin(w))


class Case(NamedTuple):
    expr: Any
    dtype: torch.dtype
    points: list[tuple[float, ...]]
    # For each point: (exact number, allowed error) for the value and then for each derivative; None if it has none.
    answers: list[list[tuple[float, float] | None]]


def _answers(oracle, point):
    """None unless some part leaves the range, while the value is ordinary and has an error bound."""
    [limited], [true] = oracle.at(point, refine=False), oracle.without_overflow(point)
    tiny, huge = oracle.format.tiny, oracle.format.huge
    if limited.value.reason not in OUT_OF_RANGE or true.value.reason or not tiny < abs(true.value.value) < huge / 2:
        return None
    return [
        None
        if exact.reason or abs(exact.value) + TOLERANCE * exact.bound > huge / 2
        else (float(exact.value), float(TOLERANCE * exact.bound) + tiny)
        for exact in (true.value, *true.gradient)
    ]


@st.composite
def cases(draw, dtype):
    """Up to `ROWS` points, at each of which a part's logarithm is 1.1 to 6 times that of the largest float."""
    # Drawn one by one, Hypothesis would keep to the first few choices.
    random = draw(st.randoms(use_true_random=True))
    (function, argument_for), back, around = map(random.choice, (PARTS, RETURNS, AROUND))
    expr = around(back(function(x), function(y)))
    oracle, points, answers = Oracle(expr, SYMBOLS, dtype=dtype), [], []
    part = sp.lambdify(x, function(x), "mpmath")
    for _ in range(ROWS):
        at = argument_for(math.log(torch.finfo(dtype).max) * random.uniform(1.1, 6))
        size = float(mpmath.log(part(mpmath.mpf(at))))
        row = at, at * (1 + random.uniform(-5, 5) / abs(size)), size + random.uniform(-9, 9), random.uniform(0.2, 3)
        point = tuple(torch.tensor(row, dtype=torch.float64).to(dtype).tolist())
        if found := _answers(oracle, point):
            points.append(point)
            answers.append(found)
    return Case(expr, dtype, points, answers)


def wrong_numbers(computed, answers):
    """The places, 0 for the value, at which a row's numbers are outside the tolerance."""
    pairs = enumerate(zip(computed, answers, strict=True))
    return [place for place, (number, answer) in pairs if answer and not abs(number - answer[0]) <= answer[1]]
