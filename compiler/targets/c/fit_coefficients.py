"""Writes the tables of the C functions: python -m symnet.compiler.targets.c.fit_coefficients

Each polynomial is its function's Chebyshev series, cut off after the fewest terms that meet a tolerance.
"""

import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

from mpmath import mp
from numpy.polynomial import Polynomial
from numpy.polynomial.chebyshev import chebval

Function = Callable[[Any], Any]
_HEADING = "/* Written by targets/c/fit_coefficients.py. Polynomials start from the highest power. */"
_DEBYE_TERMS, _BERNOULLI_NUMBERS, _GAUSSIAN_NODES = 20, 12, 28
# The Chebyshev points at which a function is sampled.
_POINTS = 40
# A tenth of a unit in the last place, for doubles and for floats.
_DOUBLE, _FLOAT = 2.0**-52 / 10, 2.0**-23 / 10


def _fit(functions: Sequence[Function], low: Any, high: Any, tolerance: float) -> list[list[Any]]:
    """A polynomial for each function, all of one length."""
    low, high = mp.mpf(low), mp.mpf(high)
    angles = [mp.pi * (k + 0.5) / _POINTS for k in range(_POINTS)]
    series = []
    for function in functions:
        values = [function(low + (high - low) * (1 + mp.cos(angle)) / 2) for angle in angles]
        series.append([2 * mp.fdot(values, [mp.cos(n * angle) for angle in angles]) / _POINTS for n in range(_POINTS)])
    count = next(n for n in range(2, _POINTS) if all(mp.fsum(row[n:], absolute=True) < tolerance for row in series))
    return [_in_powers(row[:count], low, high) for row in series]


def _in_powers(series: Sequence[Any], low: Any, high: Any) -> list[Any]:
    variable = Polynomial([-(high + low) / (high - low), 2 / (high - low)])
    return list(chebval(variable, [series[0] / 2, *series[1:]]).coef[::-1])


def _listed(values: Iterable[Any]) -> str:
    text = ", ".join(repr(float(value)) for value in values)
    return textwrap.fill(text, 116, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False)


def _table(name: str, rows: Sequence[Sequence[Any]], kind: str = "T") -> str:
    if len(rows) == 1:
        return f"static const {kind} {name}[] = {{\n{_listed(rows[0])}}};"
    listed = "}, {\n".join(map(_listed, rows))
    return f"static const {kind} {name}[][{len(rows[0])}] = {{{{\n{listed}}}}};"


def _by_type(in_doubles: str, in_floats: str) -> str:
    return f"#if WIDTH == 8\n{in_doubles}\n#else\n{in_floats}\n#endif"


def _fitted(comment: str, name: str, functions: Sequence[Function], low: Any, high: Any, scale: float = 1) -> str:
    """`scale` is the error in the polynomial that makes a relative error of 1 in the result."""
    tables = (_table(name, _fit(functions, low, high, scale * tolerance)) for tolerance in (_DOUBLE, _FLOAT))
    return f"/* {comment} */\n{_by_type(*tables)}"


def _parts(value: Any, *lengths: int) -> list[list[Any]]:
    """Numbers of so many bits that add up to `value`."""
    parts: list[Any] = []
    for bits in lengths:
        rest = value - mp.fsum(parts)
        with mp.workprec(bits):
            parts.append(+rest)
    return [parts]


def _of_root(function: Function) -> Function:
    return lambda z: function(mp.sqrt(z))


def _elementary_tables() -> Iterator[str]:
    log2_parts = (_table("log2_parts", _parts(mp.log(2), *bits)) for bits in ((40, 53), (15, 24)))
    yield f"/* log(2) in two parts, of which the first has exact multiples. */\n{_by_type(*log2_parts)}"
    fused, plain = (
        _by_type(*(_table("quarter_turn_parts", _parts(mp.pi / 2, *bits)) for bits in lengths))
        for lengths in (((53, 53, 53), (24, 24, 24)), ((33, 33, 33, 53), (12, 12, 12, 24)))
    )
    yield f"/* pi/2 in parts. */\n#if HAS_FMA\n{fused}\n#else\n{plain}\n#endif"
    # The intervals are a little wider than the reductions' own, which round.
    reach = mp.log(2) / 2 * 1.001
    excess = [lambda r: mp.hyp1f1(1, 3, r) / 2]
    yield _fitted("(exp(r) - 1 - r)/r^2, in r.", "exp_coefficients", excess, -reach, reach, 6)
    atanh = [_of_root(lambda s: 2 * (mp.atanh(s) - s) / s**3)]
    yield _fitted("2 (atanh(s) - s)/s^3, in s^2.", "log_coefficients", atanh, 0, 0.0295, 60)
    sine, cosine = _of_root(lambda r: (mp.sin(r) - r) / r**3), _of_root(lambda r: (mp.cos(r) - 1) / r**2)
    yield _fitted("(sin(r) - r)/r^3, in r^2, up to pi/2.", "wave_coefficients", [sine], 0, 1.58**2, 0.5)
    comment = "(sin(r) - r)/r^3 and (cos(r) - 1)/r^2, in r^2, up to pi/4."
    yield _fitted(comment, "sine_and_cosine_coefficients", [sine, cosine], 0, 0.795**2)


def _hankel_factor(n: int, x: Any) -> Any:
    """P + iQ, by which J + iY differs from its leading term."""
    return mp.hyperu(n + 0.5, 2 * n + 1, -2j * x) * (-2j * x) ** (n + 0.5)


def _bessel_tables() -> Iterator[str]:
    def both(function: Callable[[int, Any], Any], x_of: Function) -> list[Function]:
        return [lambda t, n=n: function(n, x_of(t)) for n in (0, 1)]  # type: ignore[misc]

    def regular_y(n: int, x: Any) -> Any:
        return (mp.bessely(n, x) - 2 / mp.pi * (mp.log(x) * mp.besselj(n, x) - n / x)) / x**n

    def regular_k(n: int, x: Any) -> Any:
        return (mp.besselk(n, x) + (-1) ** n * mp.log(x / 2) * mp.besseli(n, x) - n / x) / x**n

    below_eight, beyond = (lambda t: mp.sqrt(32 * (t + 1))), _of_root(lambda inverse: 1 / inverse)
    functions = both(lambda n, x: mp.besselj(n, x) / x**n, below_eight)
    yield _fitted("J(n, x)/x^n, in x^2/32 - 1.", "besselj_near", functions, -1, 1, 0.2)
    comment = "(Y(n, x) - (2/pi) (log(x) J(n, x) - n/x))/x^n, in x^2/32 - 1."
    yield _fitted(comment, "bessely_near", both(regular_y, below_eight), -1, 1, 0.2)
    yield _fitted("P(n, x), in 1/x^2.", "hankel_p", both(lambda n, x: _hankel_factor(n, x).real, beyond), 0, 1 / 64, 2)
    functions = both(lambda n, x: x * _hankel_factor(n, x).imag, beyond)
    yield _fitted("x Q(n, x), in 1/x^2.", "hankel_q", functions, 0, 1 / 64, 16)
    functions = both(lambda n, x: mp.besseli(n, x) / x**n, lambda t: 8 * mp.sqrt(t))
    yield _fitted("I(n, x)/x^n, in x^2/64.", "besseli_near", functions, 0, 1)
    functions = both(lambda n, x: mp.besseli(n, x) * mp.exp(-x) * mp.sqrt(x), lambda t: 16 / (t + 1))
    yield _fitted("I(n, x) exp(-x) sqrt(x), in 16/x - 1.", "besseli_far", functions, -1, 1)
    comment = "(K(n, x) + (-1)^n log(x/2) I(n, x) - n/x)/x^n, in x^2."
    yield _fitted(comment, "besselk_near", both(regular_k, mp.sqrt), 0, 4, 0.5)
    functions = both(lambda n, x: mp.besselk(n, x) * mp.exp(x) * mp.sqrt(x), lambda t: 4 / (t + 1))
    yield _fitted("K(n, x) exp(x) sqrt(x), in 4/x - 1.", "besselk_far", functions, -1, 1, 2)


def _debye_polynomials() -> Iterator[Fraction]:
    """u(k + 1) is p²(1 - p²) u'(k)/2 plus the integral of (1 - 5p²) u(k)/8 (DLMF 10.41.9)."""
    row = [Fraction(1)]
    for k in range(_DEBYE_TERMS + 1):
        yield from reversed(row)
        following = [Fraction(0)] * (k + 2)
        for j, coefficient in enumerate(row):
            power = k + 2 * j
            following[j] += coefficient * (Fraction(power, 2) + Fraction(1, 8 * (power + 1)))
            following[j + 1] -= coefficient * (Fraction(power, 2) + Fraction(5, 8 * (power + 3)))
        row = following


def _auxiliary_tables(name: str, interval: str, x_of: Function) -> Iterator[tuple[str, str, list[Any]]]:
    """The auxiliary functions of the sine and cosine integrals."""

    def both(x: Any) -> Any:
        return mp.e1(1j * x) * mp.expj(x)

    f, g = _fit([lambda t: -x_of(t) * both(x_of(t)).imag, lambda t: x_of(t) ** 2 * both(x_of(t)).real], -1, 1, _DOUBLE)
    yield f"x f(x) {interval}.", f"auxiliary_f_{name}", f
    yield f"x^2 g(x) {interval}.", f"auxiliary_g_{name}", g


def _scalar_tables() -> Iterator[str]:
    [even] = _fit([_of_root(lambda m: ((mp.rgamma(1 + m) + mp.rgamma(1 - m)) / 2 - 1) / m**2)], 0, 0.25, _DOUBLE / 4)
    [odd] = _fit([_of_root(lambda m: (mp.rgamma(1 + m) - mp.rgamma(1 - m)) / (2 * m))], 0, 0.25, _DOUBLE / 4)
    [digamma] = _fit([lambda t: mp.digamma(t + 2.5)], -0.5, 0.5, _DOUBLE)
    excess = _of_root(lambda u: (-mp.log(u) - u / 2 - mp.digamma(1 / u)) / u**2)
    [digamma_far] = _fit([excess], 0, 1 / 144, 100 * _DOUBLE)
    bernoulli = [mp.bernoulli(2 * k + 2) for k in range(_BERNOULLI_NUMBERS)]
    nodes = [mp.exp(-((mp.mpf(k) / 4) ** 2)) if k else 0.5 for k in range(_GAUSSIAN_NODES)]
    for comment, name, values in (
        ("The even part of 1/Gamma(1 + mu), in mu^2, for |mu| up to 1/2.", "reciprocal_gamma_even", [*even, 1]),
        ("The odd part of 1/Gamma(1 + mu), divided by mu, in mu^2, for |mu| up to 1/2.", "reciprocal_gamma_odd", odd),
        ("digamma(x) from 2 to 3, in x - 5/2.", "digamma_from_two", digamma),
        ("(log(x) - 1/(2x) - digamma(x)) x^2 from 12 on, in 1/x^2.", "digamma_far", digamma_far),
        *_auxiliary_tables("near", "from 2 to 6, in 6/x - 2", lambda t: 6 / (t + 2)),
        *_auxiliary_tables("far", "from 6 on, in 12/x - 1", lambda t: 12 / (t + 1)),
        ("The Bernoulli numbers B2, B4, ...", "bernoulli", bernoulli),
        ("exp(-(k/4)^2), halved for k = 0.", "gaussian_nodes", nodes),
        ("U_0, U_1, ..., one after another. U_k has k + 1 terms.", "debye_polynomials", [*_debye_polynomials()]),
    ):
        yield f"/* {comment} */\n{_table(name, [values], 'double')}"


def main() -> None:
    here = Path(__file__).parent
    with mp.workdps(40):
        for path, tables in (
            (here.parents[1] / "operators" / "c" / "coefficients.c", [*_scalar_tables()]),
            (here / "vector_coefficients.h", [*_elementary_tables(), *_bessel_tables()]),
        ):
            path.write_text("\n\n".join((_HEADING, *tables)) + "\n", encoding="ascii")


if __name__ == "__main__":
    main()
