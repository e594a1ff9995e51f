"""Bits that the identities gain or lose against plain float64, at each formula's worst point.

    python -m benchmarks.identities herbie.jsonl [--points 256]

Plain float64 is the formula as SymPy holds it, run by `lambdify` on NumPy. Half of the points are spread evenly in
value and half in exponent. A point's error is log2(1 + ulps), at most 64, where the exact value is a real number
within float64's range.
"""

import argparse
import math

import mpmath
import numpy as np
import sympy as sp
import torch

import symnet
from benchmarks.corpus import Formula, read_formulas
from benchmarks.timing import print_table

# Enough for a difference of numbers near 1e308 that is itself near 1e-308.
_BITS = 2400


def _error_bits(computed: float, exact: mpmath.mpf) -> float:
    ulps = abs(computed - exact) / math.ulp(float(exact)) if math.isfinite(computed) else math.inf
    return min(64.0, float(mpmath.log(1 + ulps, 2)))


def worst_errors(row: Formula, count: int) -> tuple[float, float, int]:
    """The worst error of plain float64 and of symnet, and the number of points that had no exact value."""
    columns = [
        np.concatenate(parts) for parts in zip(row.sample(count // 2), row.sample(count // 2, "exponent"), strict=True)
    ]
    # Printing would cut a Float to 15 digits.
    floats = {number: sp.Dummy() for number in row.expr.atoms(sp.Float)}
    symbols, expr, constants = [*row.symbols, *floats.values()], row.expr.xreplace(floats), list(map(float, floats))
    with np.errstate(all="ignore"):
        plain = np.broadcast_to(sp.lambdify(symbols, expr, "numpy")(*columns, *constants), len(columns[0]))
    ours = symnet.compile(row.expr, row.symbols)(*map(torch.from_numpy, columns)).tolist()
    reference = sp.lambdify(symbols, expr, "mpmath")
    errors = []
    with mpmath.workprec(_BITS):
        for n, point in enumerate(zip(*columns, strict=True)):
            try:
                exact = mpmath.mpmathify(reference(*map(mpmath.mpf, (*point, *constants))))
            except (ZeroDivisionError, TypeError):
                continue
            if not exact.imag and math.isfinite(float(exact.real)):
                errors.append((_error_bits(float(plain[n]), exact.real), _error_bits(ours[n], exact.real)))
    before, after = (max(column) for column in zip(*errors or [(0.0, 0.0)], strict=True))
    return before, after, len(ours) - len(errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("--points", type=int, default=256)
    options = parser.parse_args()
    results = [(row, *worst_errors(row, options.points)) for row in read_formulas(options.corpus)]
    results.sort(key=lambda result: result[2] - result[1])
    changed = [[f"`{row.text[:60]}`", f"{old:.1f}", f"{new:.1f}"] for row, old, new, _ in results if abs(old - new) > 1]
    print_table("Bits of error at the worst point", ["formula", "plain float64", "symnet"], changed)
    gains = [old - new for _, old, new, _ in results]
    print(
        f"\nOf {len(gains)} formulas, {sum(gain >= 10 for gain in gains)} gain 10 bits or more and "
        f"{sum(gain < -2 for gain in gains)} lose more than 2; the largest loss is {max(0, -min(gains)):.1f}. "
        f"{sum(result[3] for result in results)} of {len(gains) * options.points} points had no real value in range."
    )


if __name__ == "__main__":
    main()
