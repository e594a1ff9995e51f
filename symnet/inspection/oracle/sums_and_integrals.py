"""The reference methods of definite integrals, and of sums and products that are too long to unroll."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import sympy as sp

from symnet.errors import UnsupportedError
from symnet.inspection.oracle.error_bounds import (
    NAN,
    TOLERANCE,
    TRUE,
    Arithmetic,
    Estimate,
    Kernel,
    Magnitude,
    NoBound,
    Number,
    Reason,
)
from symnet.inspection.oracle.forward import Evaluation
from symnet.inspection.oracle.numerical import Solve, reference_method
from symnet.inspection.oracle.oracle import OUT_OF_RANGE
from symnet.inspection.oracle.precision import mp
from symnet.inspection.oracle.reader import Reader
from symnet.inspection.oracle.steps import Kind

MOST_TERMS = 1_000_000
# What a compiled integral may be off by, as a part of the integral of |f|.
INTEGRAL_RTOL = 1e-9
_MOST_BY_MPMATH = 2000
_SAMPLED = 64
_LEVIN_TERMS = (16, 20)
_MOST_BISECTIONS = 60
_DEGREE = 3


def values_of(expr: sp.Expr, variables: Sequence[sp.Symbol], arithmetic: Arithmetic) -> Kernel:
    """`expr` as an mpmath function. It gives NaN outside the format's domain, and raises `NoBound` at a pole."""
    estimate = estimates_of(expr, variables, arithmetic, Arithmetic(0, math.inf, arithmetic.is_complex))
    return lambda *values: estimate(*values).value


def estimates_of(
    expr: sp.Expr, variables: Sequence[sp.Symbol], tested: Arithmetic, arithmetic: Arithmetic
) -> Callable[..., Estimate]:
    steps = Reader(tested)
    [output] = steps.read([expr], {name: steps.add(Kind.INPUT, (), at) for at, name in enumerate(variables)})
    return lambda *values: Evaluation(steps, values, arithmetic).known(output)


def _outermost(expr: Any) -> tuple[sp.Expr, sp.Symbol, sp.Expr, sp.Expr]:
    *inner, (variable, low, high) = expr.limits
    return expr.func(expr.function, *inner) if inner else expr.function, variable, low, high


@reference_method(sp.Sum, sp.Product)
def _series(expr: Any, operands: tuple[sp.Dummy, ...], arithmetic: Arithmetic) -> Solve:
    """Term by term, with each term's own error bound."""
    body, index, *limits = _outermost(expr)
    if any(limit.is_infinite for limit in limits):
        return _infinite_sum(expr, operands, arithmetic)
    ends = [values_of(limit, operands, arithmetic) for limit in limits]
    variables, is_sum = [*operands, index], isinstance(expr, sp.Sum)
    in_range = estimates_of(body, variables, arithmetic, arithmetic)
    in_any_range = estimates_of(body, variables, arithmetic, replace(arithmetic, exponents=math.inf))
    on_arrays = cache(lambda: sp.lambdify(variables, body, ["scipy", "numpy"]))

    def term_at(*values: Number) -> Estimate:
        try:
            return in_range(*values)
        except NoBound as failure:
            if failure.reason not in OUT_OF_RANGE:
                raise
        # The late terms of most series leave the range. One that is computed by its logarithm has that one's rounding.
        term = in_any_range(*values)
        error = arithmetic.magnitude(term.error + 64 * arithmetic.eps * term.size)
        return term if term is NAN else term._replace(size=arithmetic.magnitude(term.value), error=error)

    def solve(*values: Number) -> tuple[Number, Number]:
        first, last = (end(*values) for end in ends)
        if not (mp.isint(first) and mp.isint(last)):
            raise NoBound(Reason.UNDEFINED)
        if abs(last - first) > MOST_TERMS:
            raise NoBound(Reason.REACH)
        indices = range(int(first), int(last) + 1) if last >= first else range(int(last) + 1, int(first))
        if is_sum:
            value, size, error = _add_up(term_at, on_arrays, values, indices)
            # Added one by one, the roundings grow like a random walk.
            error += arithmetic.eps * size * (1 + math.sqrt(len(indices)) / TOLERANCE)
            return value if last >= first else -value, TOLERANCE * error
        total = TRUE
        for at in indices:
            if (term := term_at(*values, at)) is NAN:
                return mp.nan, 0
            total = arithmetic.multiply([total, term])
        total = total if last >= first else arithmetic.power(total, arithmetic.exactly(-1))
        return total.value, TOLERANCE * total.error

    return solve


def _infinite_sum(expr: Any, operands: tuple[sp.Dummy, ...], arithmetic: Arithmetic) -> Solve:
    if not isinstance(expr, sp.Sum):
        raise UnsupportedError("an infinite product has no reference value. Give verify its closed form, as expr=")
    body, index, low, high = _outermost(expr)
    halves = [(low, 1)] if not low.is_infinite else [(high, -1)] if not high.is_infinite else [(0, 1), (-1, -1)]
    starts = [(values_of(sp.S(start), operands, arithmetic), step) for start, step in halves]
    term = values_of(body, [*operands, index], arithmetic)

    def solve(*values: Number) -> tuple[Number, Number]:
        def half(first: Number, step: int) -> tuple[Number, Number]:
            return _limit_of_series(cache(lambda count: term(*values, first + step * count)))

        sums, sizes = zip(*(half(start(*values), step) for start, step in starts), strict=True)
        return mp.fsum(sums), max(INTEGRAL_RTOL, 100 * arithmetic.eps) * mp.fsum(sizes)

    return solve


def _limit_of_series(term: Kernel) -> tuple[Number, Number]:
    """The sum and its size, where the terms fall, and Levin's transformation gives the same from 16 and 20 of them."""
    terms = [term(count) for count in range(_LEVIN_TERMS[1])]
    while (size := mp.fsum(map(abs, terms))) and len(terms) < _MOST_BY_MPMATH and abs(terms[-1]) > 1e-25 * size:
        if abs(terms[-1]) > abs(term(4 * len(terms))) > 1e-6 * abs(terms[-1]) or not mp.isfinite(size):
            break
        terms += map(term, range(len(terms), 2 * len(terms)))
    far = [abs(term(len(terms) * 4**power + power)) * len(terms) * 4**power for power in range(1, 6)]
    if max(*far, *map(abs, terms[-4:])) <= 1e-18 * size:
        return mp.fsum(terms), size
    # The transformation would give a divergent series a value too.
    alternates = mp.re(terms[-1] * terms[-2]) < 0 and far[-1] < 3.9 * far[-2]
    if all(terms[1:]) and (alternates or far[-1] < 0.99 * far[-2]):
        with mp.workprec(mp.prec + 80):
            rough, fine = (mp.levin("levin", "u").update(terms[1:count])[0] + terms[0] for count in _LEVIN_TERMS)
        if abs(rough - fine) <= INTEGRAL_RTOL / 10 * size:
            return fine, size
    raise NoBound(Reason.REACH)


def _add_up(
    term_at: Callable[..., Estimate], on_arrays: Callable[[], Kernel], values: Sequence[Number], indices: range
) -> tuple[Number, Magnitude, Magnitude]:
    """The sums of the terms' values, sizes and error bounds.

    Many terms are taken from NumPy, if it agrees with mpmath at a sample of them, which also gives the bounds.
    """
    if len(indices) > _MOST_BY_MPMATH:
        count = len(indices)
        places = np.unique(np.r_[np.geomspace(1, count, _SAMPLED) - 1, np.linspace(0, count - 1, _SAMPLED)].astype(int))
        sample = [term_at(*values, indices[place]) for place in places]
        with (
            np.errstate(all="ignore"),
            contextlib.suppress(ArithmeticError, NameError, NotImplementedError, TypeError, ValueError),
        ):
            fast = on_arrays()(*map(np.longdouble, map(float, values)), np.array(indices, dtype=np.longdouble))
            fast = np.broadcast_to(fast, count)
            exact, errors = np.array([(float(term.value), term.error) for term in sample]).T
            if np.isfinite(fast).all() and (abs(fast[places] - exact) <= errors + abs(np.spacing(exact))).all():
                bounds = np.diff(places) @ np.maximum(errors[1:], errors[:-1])
                return mp.convert(float(fast.sum())), float(abs(fast).sum()), float(bounds)
    terms = [term_at(*values, at) for at in indices]
    return mp.fsum(term.value for term in terms), sum(term.size for term in terms), sum(term.error for term in terms)


@reference_method(sp.Integral)
def _integral(expr: Any, operands: tuple[sp.Dummy, ...], arithmetic: Arithmetic) -> Solve:
    body, variable, *limits = _outermost(expr)
    ends = [values_of(limit, operands, arithmetic) for limit in limits]
    integrand = values_of(body, [*operands, variable], arithmetic)
    rtol = max(INTEGRAL_RTOL, 100 * arithmetic.eps)

    def solve(*values: Number) -> tuple[Number, Number]:
        low, high = (end(*values) for end in ends)
        if mp.isnan(low) or mp.isnan(high):
            return mp.nan, 0
        value, size = _quadrature(lambda at: integrand(*values, at), low, high, rtol / 100)
        return value, rtol * size

    return solve


def _quadrature(function: Kernel, low: Number, high: Number, rtol: float) -> tuple[Number, Number]:
    """The integrals of f and |f| by the tanh-sinh rule, splitting the worst piece until its parts agree with it."""

    @cache
    def rule(low: Number, high: Number) -> tuple[Number, Number]:
        # mpmath stops at an absolute error, so the integrand is scaled to make the integral about 1.
        remembered = cache(lambda at: function(at) if at != low and at != high else 0)
        size = abs(mp.quad(lambda at: abs(remembered(at)), [low, high], maxdegree=2))
        if not mp.isfinite(size):
            return mp.nan, mp.nan
        scale = size or 1
        return scale * mp.quad(lambda at: remembered(at) / scale, [low, high], maxdegree=_DEGREE), size

    def piece(low: Number, high: Number) -> tuple[Number, Number, Number, Number, Number, Number]:
        middle = _split_point(low, high)
        (left, left_size), (right, right_size) = rule(low, middle), rule(middle, high)
        return -abs(left + right - rule(low, high)[0]), low, middle, high, left + right, left_size + right_size

    pieces = [piece(low, high)]
    for _ in range(_MOST_BISECTIONS):
        error, value, size = (mp.fsum(each[part] for each in pieces) for part in (0, 4, 5))
        if mp.isnan(value) or -error <= rtol * size:
            return value, size
        _, low, middle, high, _, _ = pieces.pop(min(range(len(pieces)), key=lambda at: pieces[at][0]))
        pieces += [piece(low, middle), piece(middle, high)]
    raise NoBound(Reason.REACH)


def _split_point(low: Number, high: Number) -> Number:
    """Off centre, so that a symmetric integrand cannot fool both parts alike."""
    if mp.isfinite(low) and mp.isfinite(high):
        return low + (high - low) * 0.47
    end, infinity = (low, high) if mp.isfinite(low) else (high, low) if mp.isfinite(high) else (0, 0.3)
    return end + mp.sign(infinity) * (1.1 + 2 * abs(end))
