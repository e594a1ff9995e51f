"""The reference method of an SDE: the same scheme on the same noise, from SymPy's derivatives and Python's integers."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import sympy as sp

from symnet.compiler.frontend.statistics import is_statistic
from symnet.compiler.solvers.sde import SDE
from symnet.inspection.oracle.error_bounds import NAN, Arithmetic, NoBound, Number, Reason
from symnet.inspection.oracle.numerical import Solve, is_numerical, reference_method
from symnet.inspection.oracle.precision import mp
from symnet.inspection.oracle.sums_and_integrals import values_of

_MOST_STEPS = 100_000


@lru_cache(maxsize=2**14)
def _normals(path: int, *counter: int) -> tuple[float, ...]:
    (a, b, c, d), (high, low) = (*counter, 0), divmod(path % 2**64, 2**32)
    for _ in range(10):
        (high0, low0), (high1, low1) = divmod(a * 0xD2511F53, 2**32), divmod(c * 0xCD9E8D57, 2**32)
        a, b, c, d = high1 ^ b ^ low, low1, high0 ^ d ^ high, low0
        low, high = (low + 0x9E3779B9) % 2**32, (high + 0xBB67AE85) % 2**32
    pairs = ((math.sqrt(-2 * math.log((u + 0.5) / 2**32)), math.tau * v / 2**32) for u, v in ((a, b), (c, d)))
    return tuple(radius * turn(angle) for radius, angle in pairs for turn in (math.cos, math.sin))


def _increments(path: int, processes: int, intervals: float, length: float) -> list[list[float]]:
    """For each interval, its length and each process's change. The last may be a part of one."""
    whole, part = int(intervals), intervals % 1
    draws = [[_normals(path, k // 4, j, 0)[k % 4] for j in range(processes)] for k in range(whole + 1)]
    bridge = [_normals(path, whole, j, 1)[0] * math.sqrt(part * (1 - part)) for j in range(processes)]
    draws[-1] = [part * z + between for z, between in zip(draws[-1], bridge, strict=True)]
    lengths = [length] * whole + [part * length] * (part > 0)
    return [[h, *(z * math.sqrt(length) for z in row)] for h, row in zip(lengths, draws, strict=False)]


def in_floats(exprs: Sequence[Any], symbols: Sequence[Any], arithmetic: Arithmetic) -> Callable[..., Any]:
    """Thousands of steps are too many for mpmath, which is kept for formulas that hold other solvers."""
    parts = (part for expr in exprs for part in sp.preorder_traversal(expr))
    if not any(is_numerical(part) or is_statistic(part) or isinstance(part, sp.Derivative) for part in parts):
        function: Callable[..., Any] = sp.lambdify(symbols, list(exprs), ["scipy", "numpy"], cse=True)
        return function
    kernels = [values_of(expr, symbols, arithmetic) for expr in exprs]
    return lambda *values: [float(kernel(*map(mp.mpf, values))) for kernel in kernels]


@reference_method(SDE)
def _solution(expr: Any, operands: tuple[sp.Dummy, ...], arithmetic: Arithmetic) -> Solve:
    index, system, initial, *given, (is_milstein, substeps, _) = expr.args
    (time, *states), rows = system.variables, sp.Matrix([list(row) for row in system.expr])
    h, *dW = changes = [sp.Dummy(real=True) for _ in range(rows.cols)]
    second = sp.zeros(len(states), 1)
    for j, k in np.ndindex(len(dW), len(dW)) if is_milstein else ():
        second += rows[:, 1 + k].jacobian(states) * rows[:, 1 + j] * (dW[j] * dW[k] - h * int(j == k)) / 2
    terms = [*(rows * sp.Matrix(changes)), *second.replace(sp.DiracDelta, lambda *_: sp.S.Zero)]
    step = in_floats(terms, [time, *states, *changes, *operands], arithmetic)
    setting = in_floats([*given, *initial], operands, arithmetic)

    def solve(*numbers: Number) -> tuple[Number, Number]:
        values = [np.float64(value.real) for value in numbers]
        t, start, path, length, *first = map(float, setting(*values))
        if not (path.is_integer() and length > 0 and t >= start):
            return NAN, mp.zero
        length /= int(substeps)
        if not (intervals := (t - start) / length) <= _MOST_STEPS:
            raise NoBound(Reason.REACH)
        rounding = 2 * arithmetic.eps * (abs(t) + abs(start)) / length
        intervals = round(intervals) if abs(intervals - round(intervals)) <= rounding else intervals
        increments = np.array(_increments(int(path), len(dW), intervals, length))

        def run(nudge: float) -> tuple[float, float]:
            x, peak = np.array(first), abs(first[index])
            for k in range(0, len(increments), int(substeps)):
                found = step(np.float64(start + k * length), *x, *increments[k : k + substeps].sum(0), *values)
                euler, milstein = np.array(found, float).reshape(2, -1)
                x = (x + euler + np.where(np.isfinite(milstein), milstein, 0)) * (1 + nudge)
                peak = max(peak, abs(x[index]))
            return (x[index] if np.isfinite(x).all() else math.nan), peak

        # How far a rounding error in each step would move the result.
        (value, peak), (nudged, _) = run(0), run(4 * float(arithmetic.eps))
        if math.isnan(value) != math.isnan(nudged):
            raise NoBound(Reason.REACH)
        # Between two steps, the bridge makes much of the time's own rounding.
        part = intervals % 1
        slack = (
            100 * arithmetic.eps + (rounding / math.sqrt(part * (1 - part) * (1 + intervals)) if part else 0)
        ) * peak
        return (NAN, mp.zero) if math.isnan(value) else (mp.mpf(value), mp.mpf(abs(nudged - value) + slack))

    return np.errstate(all="ignore")(solve)
