"""`symnet.interpolant`."""

from typing import Any

import numpy as np
import sympy

from symnet.compiler.operators.interpolation import KINDS, OUTSIDE, Interpolant, Spline, SplineTable
from symnet.errors import LimitError, SymnetTypeError, SymnetValueError

_MOST_VALUES, _MOST_AXES = 1_000_000, 3


def _numbers(given: Any, name: str) -> Any:
    given = given.detach().cpu() if hasattr(given, "detach") else given
    try:
        array = np.ma.filled(np.ma.asarray(given).astype(np.complex128), np.nan)
    except (TypeError, ValueError) as error:
        raise SymnetTypeError(f"{name} cannot be read as numbers ({error}). Give an array or a list") from error
    if (bad := np.argwhere(~np.isfinite(array) | (array.imag != 0))).size:
        place = ", ".join(map(str, bad[0]))
        value = array[tuple(bad[0])]
        raise SymnetValueError(f"{name}[{place}] is {value if value.imag else value.real}. Give finite real numbers")
    return array.real


def _knots(given: Any, name: str) -> Any:
    knots = _numbers(given, name)
    if knots.ndim != 1 or len(knots) < 2:
        raise SymnetValueError(
            f"{name} has shape {knots.shape}. Give a list of at least 2 points, or one for each axis"
        )
    if (wrong := np.flatnonzero(np.diff(knots) <= 0)).size:
        i = wrong[0]
        raise SymnetValueError(
            f"{name} is not sorted in strictly increasing order: {name}[{i}] is {knots[i]:g} and {name}[{i + 1}] is "
            f"{knots[i + 1]:g}. Sort the table, and merge repeated points"
        )
    return knots


def interpolant(x: Any, y: Any, *, kind: str = "linear", outside: str = "nan", name: str = "interpolant") -> Any:
    """A function through the points of a table, for use in SymPy expressions or in `functions=`.

    Args:
        x: Increasing numbers; or for a grid, a tuple with such numbers for each axis.
        y: The values. On a grid, `y[i, j]` is that at `(x[0][i], x[1][j])`.
        kind: `"linear"`, `"cubic"` for the not-a-knot spline, or `"pchip"`, which keeps monotone data monotone.
        outside: Past the table: `"nan"`, `"clamp"` to hold the value at the edge, or `"extrapolate"`.
        name: How it prints.

    >>> import symnet, sympy
    >>> heat = symnet.interpolant([300, 400, 600], [1.0, 1.5, 2.0], name="cp")
    >>> 2 * heat(sympy.Symbol("T"))
    2*cp(T)
    >>> symnet.compile(_)([350, 500, 700]).tolist()
    [2.5, 3.5, nan]
    """
    for option, value, choices in (("kind", kind, KINDS), ("outside", outside, OUTSIDE)):
        if not isinstance(value, str) or value not in choices:
            raise SymnetValueError(f"{option} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    is_grid = isinstance(x, list | tuple) and len(x) > 0 and np.ndim(x[0]) > 0
    axes = [_knots(axis, f"x[{i}]") for i, axis in enumerate(x)] if is_grid else [_knots(x, "x")]
    values, shape = _numbers(y, "y"), tuple(map(len, axes))
    if values.shape != shape:
        hint = "Transpose it" if values.shape == shape[::-1] else "Give one value for each point"
        raise SymnetValueError(f"y has shape {values.shape}, but x calls for {shape}. {hint}")
    if values.size > _MOST_VALUES or len(axes) > _MOST_AXES:
        raise LimitError(f"the table is past the limit of {_MOST_VALUES:,} values on {_MOST_AXES} axes. Thin it out")
    if kind == "pchip" and len(axes) > 1:
        raise SymnetValueError('"pchip" is for one variable. On a grid, "linear" keeps monotone data monotone')
    spline = Spline(
        tuple(axis.tobytes() for axis in axes), values.tobytes(), kind, outside, (0,) * len(axes), str(name)
    )
    point = sympy.symbols(f"x:{len(axes)}", cls=sympy.Dummy)
    return sympy.Lambda(point, Interpolant(SplineTable(spline), *point))
