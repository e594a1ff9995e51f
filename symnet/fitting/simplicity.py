"""What a change costs: -2 log of its chance before the data are seen. Simple values cost less."""

import functools
import math
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import sympy

from symnet.fitting.samples import Array
from symnet.fitting.sites import FACTOR, MISSING, Change, Site

# Keeps the formula as it was written unless the data speak clearly.
_ANY_CHANGE = 5.0
# The chance of each exponent, by its denominator.
_EXPONENTS = {1: 0.07, 2: 0.025, 3: 0.004, 4: 0.004, 5: 0.001, 6: 0.0005, 10: 0.0007, 20: 1e-4, 100: 2e-5}
_CONSTANTS = {
    sympy.S.One: 1.0,
    **dict.fromkeys((sympy.pi, 1 / sympy.pi), 0.1),
    **dict.fromkeys((sympy.sqrt(2), 1 / sympy.sqrt(2 * sympy.pi)), 0.02),
    **dict.fromkeys((sympy.pi**2, sympy.pi**-2, sympy.sqrt(3), sympy.sqrt(2 * sympy.pi)), 0.002),
    **dict.fromkeys((sympy.sqrt(sympy.pi), 1 / sympy.sqrt(sympy.pi)), 0.002),
}
# The density of a value that is not simple: per unit of an exponent, or of a factor's logarithm.
_DENSITY = 0.025
# The cost of a factor of 0.
_NO_TERM = 5.0
# In standard errors, which a handful of rows can understate by much.
_REACH = 20


class Simple(NamedTuple):
    value: float
    exact: Any
    cost: float


def site_cost(change: Change, sites: int) -> float:
    unusual = (change.site.kind == MISSING) + (len(change.site.edges) > 1) + 2 * (change.odd is not None)
    return _ANY_CHANGE + 2 * math.log(sites) + 3 * unusual


def free_cost(error: float) -> float:
    """For a value that the data fix to within `error`: an exponent's, or a factor's relative one."""
    return -2 * math.log(_DENSITY * min(math.sqrt(2 * math.pi) * max(error, 1e-16), 1))


@functools.cache
def _fractions() -> tuple[Array, Array, list[tuple[Fraction, Any]]]:
    """Positive fractions, alone or times a constant: their values, their costs, and their parts."""
    rows = [
        (float(value) * p / q, -2 * math.log(0.1 * chance / (p * q) ** 2), (Fraction(p, q), constant))
        for constant, chance in _CONSTANTS.items()
        for value in (float(constant),)
        for p in range(1, 1025 if chance == 1 else 65)
        for q in range(1, 1 + (1024 if chance == 1 else 64) // p)
        if math.gcd(p, q) == 1
    ]
    values, costs, parts = zip(*rows, strict=True)
    return np.array(values), np.array(costs), list(parts)


@functools.cache
def simplest_factors() -> Array:
    values, costs, _ = _fractions()
    simplest: Array = values[costs < 16]
    return simplest


def _factors(site: Site, value: float, reach: float) -> list[Simple]:
    values, costs, parts = _fractions()
    found = []
    sign, flipped = int(math.copysign(1, value)), value * site.written < 0
    # The new factor may be simple itself, or be the old one times something simple.
    for unit, exact_unit in ((1.0, sympy.S.One), (abs(site.written), abs(site.number))):
        distances = np.log(values * unit / abs(value)) / reach
        rows = np.flatnonzero(abs(distances) < 1)
        for i in rows[np.argsort(costs[rows] + (_REACH * distances[rows]) ** 2)[:2]]:
            exact = sign * exact_unit * sympy.Rational(parts[i][0]) * parts[i][1]
            found.append(Simple(sign * values[i] * unit, exact, costs[i] + 3 * flipped + 2 * exact.is_Float))
    decades = round(math.log10(abs(value / site.written)))
    exact = sign * abs(site.number) * sympy.Integer(10) ** decades
    found.append(Simple(sign * abs(site.written) * 10.0**decades, exact, 11 + 3 * flipped if decades else 2.5))
    near = [simple for simple in found if abs(math.log(simple.value / value)) < reach]
    return [simple._replace(exact=_as_typed(simple.exact)) for simple in near]


def _as_typed(number: Any) -> Any:
    """6.674e-8 / 1000 is not the float 6.674e-11."""
    return sympy.Float(float(f"{float(number):.15g}")) if number.is_Float else number


def _exponent(fraction: Fraction) -> Any:
    """As people write it: 3/2, but 2.6."""
    return sympy.Rational(fraction) if fraction.denominator % 5 else sympy.Float(float(fraction))


def simple_values(change: Change, error: float) -> list[Simple]:
    """Those within reach, the likeliest first."""
    site, value, reach = change.site, change.value, _REACH * min(max(error, 1e-13), 0.2)
    if site.kind == FACTOR and abs(value / site.written) < 0.04 and (error > 0.2 or abs(value / site.written) < 1e-8):
        return [Simple(0.0, sympy.S.Zero, _NO_TERM)]
    if site.kind == FACTOR:
        found = _factors(site, value, reach) if 1e-290 < abs(value / site.written) < 1e290 and value else []
    else:
        fractions = {Fraction(round(value * denominator), denominator) for denominator in _EXPONENTS}
        found = [
            Simple(float(fraction), _exponent(fraction), -2 * math.log(_EXPONENTS[fraction.denominator]))
            for fraction in fractions
            if fraction.denominator in _EXPONENTS and abs(fraction - value) < reach
        ]
    scale = abs(value) if site.kind == FACTOR else 1
    found = [simple for simple in found if simple.value != site.written or change.odd is not None]
    found.sort(key=lambda simple: simple.cost + (_REACH * (simple.value - value) / scale / reach) ** 2)
    return [
        simple
        for position, simple in enumerate(found)
        if not any(math.isclose(simple.value, other.value, rel_tol=1e-13) for other in found[:position])
    ]
