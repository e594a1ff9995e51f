"""Decides whether a formula is the law. It must pass four tests, on fresh points without noise.

1. It has at most twice the law's size.
2. It is accurate as it stands: its root-mean-square relative error is within the tolerance.
3. It has the law's form: once its floats are refitted it equals the law, and each of them still has an effect.
4. Its exponents are right as they stand: the refit moves none by more than 0.05, or by 5% if that is more.
"""

import numpy as np
import sympy as sp
from scipy.optimize import least_squares

from benchmarks.discovery.laws import Array, Law, lambdified

# The tolerances for a formula that was found from clean data, and from data with 1% noise.
CLEAN, NOISY = 1e-4, 1e-2
_EQUAL, _ROUNDING = 1e-7, 1e-13
# An error within this factor of another is as good.
_AS_GOOD = 100
_EXPONENT_TOLERANCE = 0.05


def size(expr: sp.Expr) -> int:
    """Nodes of the tree, with a constant such as 4*pi as one."""
    if not expr.free_symbols:
        return 1
    varying = [arg for arg in expr.args if arg.free_symbols]
    return 1 + sum(map(size, varying)) + (len(varying) < len(expr.args))


def with_parameters(expr: sp.Expr, found: dict[sp.Symbol, float]) -> sp.Expr:
    if expr.is_Float:
        found[symbol := sp.Symbol(f"_c{len(found)}", real=True)] = float(expr)
        return symbol
    return expr.func(*(with_parameters(arg, found) for arg in expr.args)) if expr.has(sp.Float) else expr


def is_recovered(law: Law, expr: sp.Expr, tolerance: float = NOISY) -> bool:
    if size(expr) > 2 * size(law.expr) or expr.has(sp.nan, sp.zoo, sp.oo, sp.I):
        return False
    data, target = law.table(seed=1, rows=300)
    start: dict[sp.Symbol, float] = {}
    template = with_parameters(expr, start)
    function = lambdified([*law.symbols, *start], template)
    values, scale = np.array(list(start.values())), abs(target) + 1e-3 * np.median(abs(target))

    def errors(ratios: Array) -> Array:
        with np.errstate(all="ignore"):
            relative = (function(*data.values(), *(values * ratios)) - target) / scale
        return np.nan_to_num(relative, nan=1e3).clip(-1e6, 1e6)

    def error(ratios: Array) -> float:
        return float(np.sqrt(np.mean(errors(ratios) ** 2)))

    ratios = np.ones(len(values))
    if not error(ratios) < tolerance:
        return False
    if len(values):
        ratios = least_squares(errors, ratios, method="lm", xtol=1e-15, ftol=1e-15, max_nfev=60 * (len(values) + 1)).x
    exponents = {power.exp for power in template.atoms(sp.Pow)}
    for position, (symbol, value) in enumerate(start.items()):
        refitted = value * ratios[position]
        if symbol in exponents and abs(refitted - value) > _EXPONENT_TOLERANCE * max(1, abs(refitted)):
            return False
        # A float has vanished if the formula is as good without it. A law's own term may be far smaller than `_EQUAL`.
        as_good = min(_EQUAL, _AS_GOOD * error(ratios) + _ROUNDING)
        # One that saturates a function, as in tanh(40*x), is as idle: the formula is as good with twice that float.
        changed = (ratios * np.where(np.arange(len(ratios)) == position, factor, 1) for factor in (0, 2))
        if abs(ratios[position]) < 1e-4 or min(map(error, changed)) < as_good:
            return False
    return error(ratios) < _EQUAL
