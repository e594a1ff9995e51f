"""The common path: factor by formula, polish the factors, and say whether the result can be trusted.

A row is trusted if its factors multiply back to its coefficients within rounding, and no two roots near the real axis
are close enough to be one double root. Every test is written so that a NaN fails it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import sympy as sp

from symnet.polynomial.compensated import EPS, Wide, accurate_value
from symnet.polynomial.program import Condition, Value, horner

# Within this range no intermediate underflows to any effect, and one that overflows ends in a NaN.
_RANGE = 2.0**250
# Correctly rounded factors leave about two roundings of each term of their product.
_RESIDUAL = 2.5 * EPS
# Well above the rule for repeated roots, so that errors in the factors cannot hide one.
_NEARLY_DOUBLE = 64 * EPS


class _Quadratic(NamedTuple):
    """x² + p·x + q."""

    p: Value
    q: Value

    def at(self, x: Value) -> Value:
        return (x + self.p) * x + self.q

    def minus(self, other: "_Quadratic") -> "_Quadratic":
        return _Quadratic(self.p - other.p, self.q - other.q)

    def where(self, condition: Condition, otherwise: "_Quadratic") -> "_Quadratic":
        return _Quadratic(self.p.where(condition, otherwise.p), self.q.where(condition, otherwise.q))


def closed_form(coefficients: Sequence[Value]) -> tuple[list[Value], list[Value]]:
    """Each root's real and imaginary part, in no order; and 1 if they can be trusted, else 0."""
    lead = coefficients[0]
    parts, checks = (_linear, _quadratic, _cubic, _quartic)[len(coefficients) - 2](coefficients)
    return parts, [lead.choose(sp.And(*checks), 1, 0)]


def _linear(coefficients: Sequence[Value]) -> tuple[list[Value], list[Condition]]:
    a, b = coefficients
    return [-b / a, a.let(sp.S.Zero)], [abs(a) > 0, (a - a).equals(b - b)]


def _quadratic(coefficients: Sequence[Value]) -> tuple[list[Value], list[Condition]]:
    a, b, c = coefficients
    half = b * -0.5
    discriminant = (Wide(half) * half + Wide(a) * -c).rounded()
    real, radical = discriminant > 0, abs(discriminant).sqrt()
    larger, centre, height = half + radical.signed_as(half), half / a, a.choose(real, 0, radical / a)
    parts = [(larger / a).where(real, centre), height, (c / larger).where(real, centre), -height]
    return parts, [*_in_range(coefficients), abs(discriminant) > 4 * _NEARLY_DOUBLE * (half * half)]


def _cubic(coefficients: Sequence[Value]) -> tuple[list[Value], list[Condition]]:
    lead = coefficients[0]
    a, b, c = monic = [coefficient / lead for coefficient in coefficients[1:]]
    x, _ = _cubic_roots(a, b, c)
    # The formula's error is relative to the largest root; the product of the roots gives a small one its own scale.
    others = _Quadratic(a, b).at(x)
    x = (-c / others).where(x * x < abs(others), x)
    x = x - accurate_value(coefficients, x) / (((3 * x + 2 * a) * x + b) * lead)
    q = -c / x
    pair = _Quadratic((a + x).where(x * x <= abs(q), (q - b) / x), q)
    terms = [(pair.p, -x), (q, -(pair.p * x)), (-(q * x),)]
    checks = [*_in_range(coefficients), *_multiplies_back(terms, monic), _is_simple(pair, pair.p * 0.5 + x, monic)]
    return [x, lead.let(sp.S.Zero), *_pair_of_roots(pair)], checks


def _quartic(coefficients: Sequence[Value]) -> tuple[list[Value], list[Condition]]:
    monic = [coefficient / coefficients[0] for coefficient in coefficients[1:]]
    rough = _ferrari(*monic)
    errors = _newton_errors(*rough, coefficients)
    large, small = (factor.minus(error) for factor, error in zip(rough, errors, strict=True))
    p_gap = large.p - small.p
    checks = [
        *_in_range(coefficients),
        *_multiplies_back(_product_terms(large, small), monic),
        # Nearly equal factors may be a double pair of complex roots.
        (p_gap * p_gap > 2.0**-40 * large.q) | (abs(large.q - small.q) > 2.0**-20 * large.q),
        _is_simple(large, small.at(large.p * -0.5), monic),
        _is_simple(small, large.at(small.p * -0.5), monic),
    ]
    parts = []
    for start, error, factor in zip(rough, errors, (large, small), strict=True):
        # Two close roots feel even what rounding has dropped from their factor.
        centre, dropped = factor.p * -0.5, start.minus(factor).minus(error)
        parts += _pair_of_roots(factor, (Wide(centre) * centre).minus(factor.q) - (centre * dropped.p + dropped.q))
    return parts, checks


def double_pair(coefficients: Sequence[Value]) -> tuple[list[Value], list[Value]]:
    """Like `closed_form`, for a scaled quartic that is the square of a quadratic with complex roots."""
    monic = [coefficient / coefficients[0] for coefficient in coefficients[1:]]
    factor = _Quadratic(monic[0] * 0.5, monic[3].sqrt())
    checks = [*_multiplies_back(_product_terms(factor, factor), monic), factor.p * factor.p < 4 * factor.q]
    return _pair_of_roots(factor) * 2, [factor.p.choose(sp.And(*checks), 1, 0)]


def _cubic_roots(a: Value, b: Value, c: Value) -> tuple[Value, Value]:
    """Of the real roots of x³ + a·x² + b·x + c: the one furthest from the other two roots, and the greatest."""
    centre = a * (-1 / 3)
    # With x = centre + t, the cubic is t³ - 3·product·t - 2·half.
    product = centre * centre - b * (1 / 3)
    half = ((centre + a) * centre + b) * centre * -0.5 - c * 0.5
    discriminant = half * half - product * product * product
    three_real, radical = discriminant < 0, abs(discriminant).sqrt()

    cosine = (radical.apply(sp.atan2, abs(half)) * (1 / 3)).apply(sp.cos)
    radius = abs(product).sqrt()
    by_angle = 2 * radius * cosine
    u = (abs(half) + radical).apply(sp.cbrt)
    v = product / u
    # This is u + v, in a form that does not cancel when v is near -u.
    by_radicals = (2 * abs(half) / (u * u - product + v * v)).where(u > 0, 0)
    furthest = by_angle.where(three_real, by_radicals).signed_as(half)
    opposite = radius * (cosine + (3 * abs(cosine * cosine - 1)).sqrt())
    return centre + furthest, centre + opposite.where(three_real & (half < 0), furthest)


def _ferrari(a: Value, b: Value, c: Value, d: Value) -> tuple[_Quadratic, _Quadratic]:
    """Two real factors of x⁴ + a·x³ + b·x² + c·x + d, the one with the larger constant first."""
    # Moving the origin to the roots' mean resolves a cluster, but would drown small roots beside a large one.
    mean = a * -0.25
    origin = mean.where(abs(b - 6 * (mean * mean)) < abs(b), 0)
    first, second = _difference_of_squares(*_shifted([a, b, c, d], origin))
    first, second = (_Quadratic(*_shifted(factor, -origin)) for factor in (first, second))
    in_order = abs(first.q) > abs(second.q)
    large, rough = first.where(in_order, second), second.where(in_order, first)

    # Whichever of p and q is the smaller has suffered cancellation, and is taken from the product's coefficients.
    q = d / large.q
    small_p = ((c - large.p * q) / large.q).where(abs(rough.p) < abs(large.p) * 2.0**-10, rough.p)
    return large, _Quadratic(small_p, q)


def _shifted(monic: Sequence[Value], origin: Value) -> list[Value]:
    """The coefficients, after the leading 1, of the polynomial at x + origin."""
    result = list(monic)
    for length in range(len(result), 0, -1):
        result[0] = result[0] + origin
        for place in range(1, length):
            result[place] = result[place] + result[place - 1] * origin
    return result


def _difference_of_squares(a: Value, b: Value, c: Value, d: Value) -> tuple[_Quadratic, _Quadratic]:
    """Factor the quartic as (x² + a·x/2 + s)² - (e·x + f)². With a = 0 this is the paper's derivation."""
    half_a = a * 0.5
    excess = half_a * half_a - b
    furthest, greatest = _cubic_roots(b * -0.5, a * c * 0.25 - d, excess * d * -0.5 - c * c * 0.125)
    # The root furthest from the others keeps close roots in one factor. The greatest always gives real factors.
    s = furthest.where((excess + 2 * furthest > 0) & (furthest * furthest > d), greatest)
    e_squared, f_squared, ef = excess + 2 * s, s * s - d, half_a * s - c * 0.5
    # Take the root of the square that cancelled less, and the other number from their product.
    from_e = e_squared * (s * s + abs(d)) > f_squared * (half_a * half_a + abs(b) + 2 * abs(s))
    root = abs(e_squared.where(from_e, f_squared)).sqrt()
    quotient = (ef / root).where(root > 0, 0)
    e, f = root.where(from_e, quotient), quotient.where(from_e, root)
    return _Quadratic(half_a + e, s + f), _Quadratic(half_a - e, s - f)


def _newton_errors(
    large: _Quadratic, small: _Quadratic, coefficients: Sequence[Value]
) -> tuple[_Quadratic, _Quadratic]:
    """What a Newton step takes from each factor. Its residual is exact, so that it can reach their last bit."""
    lead, p, q = coefficients[0], Wide(large.p), Wide(large.q)
    product = (p + Wide(small.p), q + Wide(small.q) + p * small.p, p * small.q + q * small.p, q * small.q)
    r3, r2, r1, r0 = ((term * lead).minus(given) / lead for term, given in zip(product, coefficients[1:], strict=True))

    # Modulo the small factor, the residual is that factor's own error times the large factor.
    carried = r2 - r3 * small.p
    slope, constant = r1 - r3 * small.q - carried * small.p, r0 - carried * small.q
    p_gap, q_gap = large.p - small.p, large.q - small.q
    cross, corner = q_gap - p_gap * small.p, p_gap * small.q
    inverse = 1 / (cross * q_gap + corner * p_gap)
    small_p, small_q = (slope * q_gap - constant * p_gap) * inverse, (cross * constant + corner * slope) * inverse
    large_p = r3 - small_p
    large_q = r2 - small_q - small.p * large_p - large.p * small_p
    return _Quadratic(large_p, large_q), _Quadratic(small_p, small_q)


def _pair_of_roots(factor: _Quadratic, discriminant: Value | None = None) -> list[Value]:
    centre = factor.p * -0.5
    discriminant = discriminant or centre * centre - factor.q
    real, radical = discriminant > 0, abs(discriminant).sqrt()
    larger, height = centre + radical.signed_as(centre), centre.choose(real, 0, radical)
    return [larger.where(real, centre), height, (factor.q / larger).where(real, centre), -height]


def _in_range(coefficients: Sequence[Value]) -> list[Condition]:
    lead, *rest = map(abs, coefficients)
    return [lead > 1 / _RANGE, rest[-1] > 1 / _RANGE, sum(rest, lead) < _RANGE]


def _product_terms(f: _Quadratic, g: _Quadratic) -> list[tuple[Value, ...]]:
    return [(f.p, g.p), (f.q, g.q, f.p * g.p), (f.p * g.q, g.p * f.q), (f.q * g.q,)]


def _multiplies_back(terms: Sequence[Sequence[Value]], monic: Sequence[Value]) -> list[Condition]:
    """Whether each coefficient is the sum of its terms, within rounding of their magnitudes."""
    return [
        abs(sum(rest, first) - given) - _RESIDUAL * sum(map(abs, rest), abs(first)) <= 0
        for (first, *rest), given in zip(terms, monic, strict=True)
    ]


def _is_simple(factor: _Quadratic, cofactor_at_centre: Value, monic: Sequence[Value]) -> Condition:
    """Whether the polynomial is clearly not zero midway between the factor's two roots."""
    centre = factor.p * -0.5
    distance = abs(centre)
    magnitudes = horner([distance + abs(monic[0]), *map(abs, monic[1:])], distance)
    return abs((centre * centre - factor.q) * cofactor_at_centre) > _NEARLY_DOUBLE * magnitudes
