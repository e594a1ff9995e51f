"""Whether a formula is the law.

It is if it has at most twice the law's size, and equals it on fresh clean points once its floats are refitted, with
none of them vanishing in that refit.
"""

import numpy as np
import sympy as sp
from scipy.optimize import least_squares

from benchmarks.discovery.laws import Law

_EQUAL = 1e-7


def size(expr: sp.Expr) -> int:
    """Nodes of the tree, with a constant such as 4*pi as one."""
    if not expr.free_symbols:
        return 1
    varying = [arg for arg in expr.args if arg.free_symbols]
    return 1 + sum(map(size, varying)) + (len(varying) < len(expr.args))


def _with_parameters(expr: sp.Expr, found: dict[sp.Symbol, float]) -> sp.Expr:
    if expr.is_Float:
        found[symbol := sp.Symbol(f"_c{len(found)}", real=True)] = float(expr)
        return symbol
    return expr.func(*(_with_parameters(arg, found) for arg in expr.args)) if expr.has(sp.Float) else expr


def is_recovered(law: Law, expr: sp.Expr) -> bool:
    if size(expr) > 2 * size(law.expr) or expr.has(sp.nan, sp.zoo, sp.oo, sp.I):
        return False
    data, target = law.table(seed=1, rows=300)
    start: dict[sp.Symbol, float] = {}
    template = _with_parameters(expr, start)
    function = sp.lambdify([*law.symbols, *start], template, dummify=True)
    values, scale = np.array(list(start.values())), abs(target) + 1e-3 * np.median(abs(target))

    def misses(ratios: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.nan_to_num((function(*data.values(), *(values * ratios)) - target) / scale, nan=1e3).clip(
                -1e6, 1e6
            )

    def is_equal(ratios: np.ndarray) -> bool:
        return bool(np.sqrt(np.mean(misses(ratios) ** 2)) < _EQUAL)

    ratios = np.ones(len(values))
    if len(values):
        ratios = least_squares(misses, ratios, method="lm", xtol=1e-15, ftol=1e-15, max_nfev=60 * (len(values) + 1)).x
    # A float has vanished if the formula is as good without it.
    vanishes = (abs(ratios[k]) < 1e-4 or is_equal(ratios * (np.arange(len(ratios)) != k)) for k in range(len(ratios)))
    return is_equal(ratios) and not any(vanishes)
