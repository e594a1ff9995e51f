"""Where a fit may go, and where it starts."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from symnet.compiler.frontend.leaves import listing
from symnet.compiler.frontend.naming import name_of
from symnet.errors import SymnetTypeError, SymnetValueError
from symnet.fitting.descent import Box
from symnet.fitting.model import Model, Unknown
from symnet.fitting.samples import Array

# Positive still, in a module that has been cast to float32.
_TINY = float(np.finfo(np.float32).tiny)


def _named(model: Model, given: Any, option: str) -> Iterable[tuple[Unknown, Any]]:
    if not isinstance(given, Mapping):
        raise SymnetTypeError(f"{option} must be given in a dict by parameter name, not as {given!r}")
    unknowns = {unknown.name: unknown for unknown in model.unknowns}
    for key, value in given.items():
        if name_of(key) not in unknowns:
            raise SymnetValueError(
                f"{option} names {name_of(key)!r}, which is not being fitted. "
                f"Choose from: {listing(list(unknowns)) or 'nothing'}"
            )
        yield unknowns[name_of(key)], value


def _assign(unknown: Unknown, vector: Array, value: Any, option: str) -> None:
    try:
        unknown.read(vector)[...] = value.detach().numpy(force=True) if hasattr(value, "detach") else value
    except (TypeError, ValueError) as error:
        raise SymnetValueError(
            f"{option} for {unknown.name!r} must be numbers of shape {tuple(unknown.parameter.shape)}, not {value!r}"
        ) from error


def read_bounds(model: Model, bounds: Any) -> Box:
    """The user's bounds, narrowed by the signs that the parameters' symbols declare."""
    box = Box(np.full_like(model.start, -math.inf), np.full_like(model.start, math.inf))
    for unknown, pair in _named(model, {} if bounds is None else bounds, "bounds"):
        if not isinstance(pair, tuple | list) or len(pair) != 2 or unknown.parameter.is_complex():
            raise SymnetValueError(f"bounds for {unknown.name!r} must be (low, high) on a real parameter, not {pair!r}")
        for side, value in zip(box, pair, strict=True):
            if value is not None:
                _assign(unknown, side, value, "bounds")
    for unknown in model.unknowns:
        symbol, low, high = unknown.symbol, box.low[unknown.span], box.high[unknown.span]
        if symbol is not None and not unknown.parameter.is_complex():
            least = _TINY if unknown.parameter.element_size() < 8 else 1e-300
            if symbol.is_nonnegative:
                np.maximum(low, least if symbol.is_positive else 0, out=low)
            elif symbol.is_nonpositive:
                np.minimum(high, -least if symbol.is_negative else 0, out=high)
        if not (low < high).all():
            raise SymnetValueError(
                f"the bounds and the declared sign of {unknown.name!r} leave it no room. Widen them, or to hold it "
                f"fixed, call net.params[{unknown.name!r}].requires_grad_(False)"
            )
    return box


def _scattered(start: Array, box: Box, count: int, seed: int) -> list[Array]:
    """Even between two bounds. Otherwise up to 30 times larger or smaller, and one time in four of the other sign."""
    random, shape = np.random.default_rng(seed and abs(seed)), (count, len(start))
    points = np.where(start == 0, random.normal(size=shape), start) * 30 ** random.uniform(-1, 1, shape)
    points *= np.where(random.random(shape) < 0.25, -1, 1)
    points = np.where(points < box.low, 2 * box.low - points, points)
    points = np.where(points > box.high, 2 * box.high - points, points)
    width = box.high - box.low
    return list(np.where(np.isfinite(width), box.low + width * random.random(shape), points))


def _inside(model: Model, point: Array, box: Box) -> Array:
    for unknown in model.unknowns:
        values, low, high = point[unknown.span], box.low[unknown.span], box.high[unknown.span]
        if not (inside := (low <= values) & (values <= high) & np.isfinite(values)).all():
            first = np.argmin(inside)
            allowed = f"({low[first]:g}, {high[first]:g})".replace("1e-300", "0")
            raise SymnetValueError(
                f"{unknown.name!r} starts at {values[first]:g}, but its bounds and declared sign allow {allowed}. "
                "Start it in between"
            )
    return point


def read_starts(model: Model, starts: Any, box: Box, seed: int) -> list[Array]:
    """The module's present parameters, then the other starts."""
    first = _inside(model, model.start, box)
    if isinstance(starts, int | np.integer) and starts >= 1:
        return [first, *(_scattered(first, box, int(starts) - 1, seed) if starts > 1 and len(first) else ())]
    if not isinstance(starts, list | tuple):
        raise SymnetValueError(f"starts must be a count of 1 or more, or a list of dicts of values, not {starts!r}")
    points = [first]
    for values in starts:
        point = first.copy()
        for unknown, value in _named(model, values, "a start"):
            _assign(unknown, point, value, "a start")
        points.append(_inside(model, point, box))
    return points
