"""The reference methods of implicit roots and interpolants."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import sympy as sp

from symnet.compiler.operators.interpolation import Interpolant
from symnet.compiler.solvers.implicit import ImplicitRoot
from symnet.inspection.oracle.error_bounds import TOLERANCE, Arithmetic, NoBound, Number, Reason
from symnet.inspection.oracle.numerical import Solve, reference_method
from symnet.inspection.oracle.precision import mp
from symnet.inspection.oracle.sums_and_integrals import estimates_of, values_of

# What a compiled root may be off by, besides the rounding in its equations.
ROOT_RTOL = 1e-10
_PIECES, _BISECTIONS, _MOST_STEPS = 8, 10, 50


def _newton(residuals: Callable[..., Any], start: Sequence[Number]) -> tuple[Any, Any]:
    """The root and the Jacobian's inverse, if the steps shrink: a wilder search may end at another root."""
    point, last = mp.matrix(start), mp.inf
    scales = [abs(x) or 1 for x in point]
    for _ in range(_MOST_STEPS):
        here, columns = residuals(*point), []
        for i, x in enumerate(point):
            shift = mp.eye(len(point))[:, i] * mp.ldexp(abs(x) + 1e-6 * scales[i], -36)
            columns.append(list((residuals(*(point + shift)) - here) / shift[i]))
        try:
            inverse = mp.inverse(mp.matrix(columns).T)
        except (ZeroDivisionError, TypeError, ValueError):
            break
        step = inverse * here
        if not mp.norm(step) <= 0.75 * last:
            break
        point, last = point - step, mp.norm(step)
        if all(abs(dx) <= 1e-13 * abs(x) + 1e-24 * scale for dx, x, scale in zip(step, point, scales, strict=True)):
            return point, inverse
    raise NoBound(Reason.REACH)


def _narrowed(residual: Callable[[Number], Number], low: Number, high: Number) -> tuple[Number, Number] | None:
    """A part of the bracket that holds the root, if a coarse grid shows no second one; None if it shows none."""
    # From just inside, since an end may be a pole; then from just outside, since it may be the root.
    for margin in (1e-18, -1e-18):
        grid = mp.linspace(low + margin * (high - low), high - 1.1 * margin * (high - low), _PIECES + 1)
        signs = [mp.sign(residual(x)) for x in grid]
        if changes := [i for i, (a, b) in enumerate(itertools.pairwise(signs)) if a * b <= 0]:
            break
    else:
        return None
    if len(changes) > 1:
        raise NoBound(Reason.REACH)
    low, high = grid[changes[0] : changes[0] + 2]
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if residual(middle) * signs[changes[0]] > 0 else (low, middle)
    return low, high


@reference_method(ImplicitRoot)
def _root(expr: Any, operands: tuple[sp.Dummy, ...], arithmetic: Arithmetic) -> Solve:
    equations, unknowns, guesses, bracket, number = expr.args
    variables, in_any_range = [*operands, *unknowns], replace(arithmetic, exponents=math.inf)
    parts = [values_of(equation, variables, arithmetic) for equation in equations]
    rounded = [estimates_of(equation, variables, arithmetic, in_any_range) for equation in equations]
    starts, ends = ([values_of(value, operands, arithmetic) for value in group] for group in (guesses, bracket))

    def solve(*values: Number) -> tuple[Number, Number]:
        def residuals(*point: Number) -> Any:
            return mp.matrix([part(*values, *point) for part in parts])

        limits: Sequence[Number] | None = sorted(end(*values) for end in ends)
        start = [guess(*values) for guess in starts] or [1] * len(unknowns)
        if limits and all(map(mp.isfinite, limits)):
            if not (limits := _narrowed(lambda x: residuals(x)[0], *limits)):
                return mp.nan, 0
            start = [mp.fsum(limits) / 2]
        roots, inverse = _newton(residuals, start)
        if limits and not limits[0] <= roots[0] <= limits[1]:
            raise NoBound(Reason.REACH)
        row = int(number)
        blur = mp.fsum(abs(inverse[row, j]) * part(*values, *roots).error for j, part in enumerate(rounded))
        relative = max(ROOT_RTOL, 100 * arithmetic.eps)
        return roots[row], relative * abs(roots[row]) + TOLERANCE * blur + 1e-24 * (abs(start[row]) or 1)

    return solve


@reference_method(Interpolant)
def _interpolant(expr: Any, operands: tuple[sp.Dummy, ...], arithmetic: Arithmetic) -> Solve:
    """By SciPy's B-splines, an axis at a time."""
    from scipy.interpolate import PchipInterpolator, make_interp_spline

    spline, point = expr.args[0].spline, [values_of(x, operands, arithmetic) for x in expr.args[1:]]
    axes = [np.frombuffer(knots) for knots in spline.knots]

    def solve(*values: Number) -> tuple[Number, Number]:
        table = np.frombuffer(spline.values).reshape([len(knots) for knots in axes])
        size = abs(table).max()
        for knots, order, coordinate in zip(axes, spline.orders, point, strict=True):
            x = float(coordinate(*values))
            edge = np.clip(x, knots[0], knots[-1])
            if np.isnan(x) or (x != edge and spline.outside == "nan"):
                return mp.nan, 0
            degree = min(1 if spline.kind == "linear" else 3, len(knots) - 1)
            curve = (
                PchipInterpolator(knots, table) if spline.kind == "pchip" else make_interp_spline(knots, table, degree)
            )
            is_level = spline.outside == "clamp" and x != edge
            table = curve(edge if is_level else x, order) * (not (is_level and order))
            spacing = np.diff(knots).min()
            size *= (1 + abs(x) / spacing) * (1 + abs(x - edge) / spacing) ** (degree - 1) / spacing**order
        return mp.convert(float(table)), 64 * max(arithmetic.eps, 2**-52) * size

    return solve
