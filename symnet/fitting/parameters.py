"""What is fitted: the unknowns as one vector, their bounds, and where they start."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from symnet.compiler.frontend.leaves import listing
from symnet.compiler.frontend.naming import name_of
from symnet.compiler.runtime.physical_units import split_unit
from symnet.errors import SymnetTypeError, SymnetValueError
from symnet.fitting.samples import Array
from symnet.module import Net

# Positive still, in a module that has been cast to float32.
_TINY = float(np.finfo(np.float32).tiny)


class Unknown(NamedTuple):
    """One of the module's trainable tensors, and its `span` of the vector. A complex number takes two places."""

    name: str
    # Its name in `net.named_parameters()`.
    path: str
    parameter: nn.Parameter
    span: slice
    # Its number among the formula's parameters. None for the weights of a unit or of a user's function, and -1 for a
    # parameter of the noise.
    slot: int | None

    def read(self, vector: Array) -> Array:
        """Its part of `vector`, in its own shape. The memory is shared."""
        part = vector[self.span]
        return (part.view(np.complex128) if self.parameter.is_complex() else part).reshape(self.parameter.shape)


class Box(NamedTuple):
    """Bounds, for all problems or with a row for each. Equal bounds hold a parameter fixed."""

    low: Array
    high: Array

    @property
    def is_open(self) -> bool:
        return bool(np.isinf(self.low).all() and np.isinf(self.high).all())

    def holds(self, point: Array) -> bool:
        return bool((self.low <= point).all() and (point <= self.high).all())

    def holding(self, held: Array, points: Array) -> "Box":
        """The same, with the `held` parameters fixed at their values in `points`."""
        return Box(np.where(held, points, self.low), np.where(held, points, self.high))

    def touches(self, points: Array) -> Array:
        """Which values lie on a bound."""
        near: Array = np.minimum(points - self.low, self.high - points) <= 1e-12 * abs(points)
        return near


def unknowns_of(net: Net, fixed: Collection[str] = ()) -> list[Unknown]:
    """Everything that requires a gradient, but for the `fixed` names."""
    known: dict[int, tuple[str, int | None]] = {
        id(parameter): (name, slot) for slot, (name, parameter) in enumerate(net.params.items())
    }
    known |= {id(unit.residual): (f"tuned.{name}", None) for name, unit in net.tuned.items()}
    unknowns, start = [], 0
    for path, parameter in net.named_parameters():
        name, slot = known.get(id(parameter), (path, None))
        if parameter.requires_grad and parameter.numel() and name not in fixed:
            span = slice(start, start := start + parameter.numel() * (1 + parameter.is_complex()))
            unknowns.append(Unknown(name, path, parameter, span, slot))
    return unknowns


def present_point(unknowns: Sequence[Unknown]) -> Array:
    point = np.zeros(unknowns[-1].span.stop if unknowns else 0)
    for unknown in unknowns:
        unknown.read(point)[...] = unknown.parameter.tolist()
    return point


def store(unknowns: Sequence[Unknown], point: Array) -> None:
    """Make `point` the module's own parameters."""
    with torch.no_grad():
        for unknown in unknowns:
            unknown.parameter.copy_(torch.from_numpy(unknown.read(point)))


def names_in(unknowns: Sequence[Unknown], mask: Array) -> tuple[str, ...]:
    """The unknowns of which `mask` marks any entry."""
    return tuple(unknown.name for unknown in unknowns if mask[unknown.span].any()) if mask.any() else ()


def find(unknowns: Sequence[Unknown], key: Any, option: str) -> Unknown:
    for unknown in unknowns:
        if unknown.name == name_of(key):
            return unknown
    raise SymnetValueError(
        f"{option} names {name_of(key)!r}, which is not being fitted. "
        f"Choose from: {listing([unknown.name for unknown in unknowns]) or 'nothing'}"
    )


def by_name(given: Any, option: str) -> Mapping[Any, Any]:
    if not isinstance(given, Mapping | None):
        raise SymnetTypeError(f"{option} must be given in a dict by parameter name, not as {given!r}")
    return given or {}


def _named(unknowns: Sequence[Unknown], given: Any, option: str) -> Iterable[tuple[Unknown, Any]]:
    return ((find(unknowns, key, option), value) for key, value in by_name(given, option).items())


def _assign(unknown: Unknown, vector: Array, value: Any, option: str) -> None:
    if not isinstance(value, float | int) and split_unit(value, option)[1]:
        raise SymnetValueError(f"{option} for {unknown.name!r} has a physical unit. Give a number in the data's units")
    try:
        unknown.read(vector)[...] = value.detach().numpy(force=True) if hasattr(value, "detach") else value
    except (TypeError, ValueError) as error:
        raise SymnetValueError(
            f"{option} for {unknown.name!r} must be numbers of shape {tuple(unknown.parameter.shape)}, not {value!r}"
        ) from error


def read_bounds(symbols: Mapping[str, Any], unknowns: Sequence[Unknown], bounds: Any) -> Box:
    """The user's bounds, narrowed by the signs that the parameters' symbols declare."""
    size = unknowns[-1].span.stop if unknowns else 0
    box = Box(np.full(size, -math.inf), np.full(size, math.inf))
    for unknown, pair in _named(unknowns, bounds, "bounds"):
        if not isinstance(pair, tuple | list) or len(pair) != 2 or unknown.parameter.is_complex():
            raise SymnetValueError(f"bounds for {unknown.name!r} must be (low, high) on a real parameter, not {pair!r}")
        for side, value in zip(box, pair, strict=True):
            if value is not None:
                _assign(unknown, side, value, "bounds")
    for unknown in unknowns:
        low, high = box.low[unknown.span], box.high[unknown.span]
        if unknown.slot is not None and not unknown.parameter.is_complex():
            symbol = symbols[unknown.name]
            least = _TINY if unknown.parameter.element_size() < 8 else 1e-300
            if symbol.is_nonnegative:
                np.maximum(low, least if symbol.is_positive else 0, out=low)
            elif symbol.is_nonpositive:
                np.minimum(high, -least if symbol.is_negative else 0, out=high)
        if not (low < high).all():
            raise SymnetValueError(
                f"the bounds and the declared sign of {unknown.name!r} leave it no room. Widen them, or to hold it "
                f"at one value, give fixed={{{unknown.name!r}: value}}"
            )
    return box


def read_start(unknowns: Sequence[Unknown], given: Any, default: Array, box: Box, option: str = "start") -> Array:
    """`default` with the `given` values. NaN marks a parameter whose start is to be found, which None asks for."""
    point, missing = default.copy(), np.zeros(len(default), bool) if option == "start" else np.isnan(default)
    for unknown, value in _named(unknowns, given, option):
        missing[unknown.span] = value is None
        _assign(unknown, point, math.nan if value is None else value, option)
    if not (inside := missing | ((box.low <= point) & (point <= box.high) & np.isfinite(point))).all():
        first = np.argmin(inside)
        allowed = f"({box.low[first]:g}, {box.high[first]:g})".replace("1e-300", "0")
        raise SymnetValueError(
            f"{names_in(unknowns, ~inside)[0]!r} starts at {point[first]:g}, but its bounds and declared sign allow "
            f"{allowed}. Start it in between"
        )
    return point


def read_starts(unknowns: Sequence[Unknown], starts: Any, first: Array, box: Box) -> int | Array:
    """How many random starts to try besides the first, or the further starts themselves."""
    if isinstance(starts, int | np.integer) and starts >= 1:
        return int(starts) - 1
    if not isinstance(starts, list | tuple):
        raise SymnetValueError(f"starts must be a count of 1 or more, or a list of dicts of values, not {starts!r}")
    return np.array([read_start(unknowns, values, first, box, "a start") for values in starts]) if starts else 0


def scattered(start: Array, box: Box, count: int, random: np.random.Generator, *, keeps_signs: bool = False) -> Array:
    """Even between two bounds, and on a logarithmic scale if those span decades.

    Otherwise up to 30 times larger or smaller, and one time in four of the other sign.
    """
    shape = (count, len(start))
    points = np.where(start == 0, random.normal(size=shape), start) * 30 ** random.uniform(-1, 1, shape)
    points *= np.where(random.random(shape) < (0 if keeps_signs else 0.25), -1, 1)
    points = np.where(points < box.low, 2 * box.low - points, points)
    points = np.where(points > box.high, 2 * box.high - points, points)
    (low, high), share = box, random.random(shape)
    between = np.where((low > _TINY) & (high > 100 * low), low * (high / low) ** share, low + (high - low) * share)
    return np.where(np.isfinite(high - low), np.clip(between, low, high), points)
