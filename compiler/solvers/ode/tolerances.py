"""The error that each state may make in a step: tolerance = atol + rtol · |state|.

By default the error is relative only, so a state keeps its digits however far it falls. The default atol covers
just the errors that no step could avoid:

- The rounding of the state's derivative. A state that symmetry holds at 0 consists of nothing else.
- The start of a state that rises from 0 as a high power of time. Its relative error does not fall with the step.
- The end of the floats' range.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...ir.graph import Graph, Node
from ...ir.loops import Nodes, by_precision
from .error_bounds import error_bounds
from .steps import largest, least
from .system import DEFAULT_ATOL, System

# How much an estimate of the error magnifies the rounding of the derivatives.
_ROUNDINGS = 64
# Rounding is followed through this many equations: from a force to a velocity, and on to a position.
_ROUNDING_DEPTH = 2
# While a state rises from 0, its error is relative to at least this share of the other states' size.
_SHARE_WHILE_RISING = 1e-18
# It counts as rising until it grows more slowly than this power of the time since the start.
_RISING_POWER = 4
# A sensitivity is followed down to this share of its state's tolerance.
_SHARE_OF_SENSITIVITY = 1e-4


def epsilon(graph: Graph) -> Node:
    return by_precision(graph, 2.0**-23, 2.0**-52)


def least_tolerance(graph: Graph) -> Node:
    """Close to the smallest normal float."""
    return by_precision(graph, 1e-36, 1e-300)


def relative_tolerance(system: System) -> Node:
    rtol = (8 * epsilon(system.time.graph)).call("max", system.settings.rtol)
    return rtol.call("max", system.effort.rtol) if system.effort else rtol


class History(NamedTuple):
    """For each state that moves: its largest size so far, and 1 if it is still rising from 0."""

    peaks: Nodes
    rising: Nodes

    @staticmethod
    def at_start(values: Nodes, slopes: Nodes) -> "History":
        is_at_rest = (value.call("eq", 0) & slope.call("eq", 0) for value, slope in zip(values, slopes, strict=True))
        return History([abs(value) for value in values], [condition.select(1, 0) for condition in is_at_rest])

    def without_cleared(self, is_event: Node, before: Nodes, after: Nodes) -> "History":
        """A state that an event sets to 0 begins anew. It has not fallen below the floats' range."""
        triples = zip(before, after, self.peaks, strict=True)
        peaks = [(is_event & new.call("eq", 0) & old.call("ne", 0)).select(0, peak) for old, new, peak in triples]
        return self._replace(peaks=peaks)

    def after(self, elapsed: Node, values: Nodes, slopes: Nodes) -> "History":
        peaks = [abs(value).call("max", peak) for value, peak in zip(values, self.peaks, strict=True)]
        rising = [
            flag if flag.is_number(0) else (abs(elapsed * slope) < _RISING_POWER * abs(value)).select(0, flag)
            for flag, value, slope in zip(self.rising, values, slopes, strict=True)
        ]
        return History(peaks, rising)


class Tolerances:
    """The tolerances of the states that move, for a step from `states` at `time`."""

    def __init__(self, system: System, moving: Sequence[int], time: Node, states: Nodes, history: History) -> None:
        self._system, self._moving, self._time, self._states = system, moving, time, states
        self._peaks, self._rising = (dict(zip(moving, own, strict=True)) for own in history)
        self._eps, self._rtol = epsilon(time.graph), relative_tolerance(system)

    def _follows_origin(self, position: int) -> bool:
        """A fit, which gives an effort, needs each derivative only as exactly as the state that it moves."""
        return bool(self._system.effort) and self._system.settings.origins[position] in self._moving

    def _rounding_errors(self, h: Node, decay_rates: Nodes | None) -> dict[int, Node]:
        """What the rounding of its derivative adds to each state in a step. A stiff state forgets most of it."""
        system, one = self._system, h.graph.constant(1)
        rates = dict(zip(self._moving, decay_rates, strict=True)) if decay_rates else {}
        positions = [i for i in self._moving if not self._follows_origin(i)]
        durations = [abs(h) / (1 + abs(h) * rates[i]) if rates else abs(h) for i in positions]
        leaves, slopes = ([own[i] for i in positions] for own in (system.states, system.rhs))
        # In units of eps. The time is off by less than half a unit, and its error does not add up.
        inherent = {system.time: abs(system.time) / 8} | {leaf: abs(leaf) for leaf in leaves}
        errors, added = inherent, []
        for _ in range(_ROUNDING_DEPTH):
            bounds = error_bounds(slopes, errors, one)
            added = [bound if bound.is_number(0) else own * bound for own, bound in zip(durations, bounds, strict=True)]
            errors = inherent | {leaf: inherent[leaf] + more for leaf, more in zip(leaves, added, strict=True)}
        found = system.at(added, self._time, self._states)
        return {i: (_ROUNDINGS * self._eps) * error for i, error in zip(positions, found, strict=True)}

    def _size_of_others(self, after: dict[int, Node]) -> Node:
        """A state that starts from 0 has no size yet. States may have any physical units, so it borrows the least."""
        origins, initial = self._system.settings.origins, self._system.initial
        plain = [i for i in self._moving if origins[i] < 0] or self._moving
        given = (
            initial[i].call("eq", 0).select(math.inf, abs(initial[i])) for i in plain if not initial[i].is_number(0)
        )
        so_far = largest(abs(after[i]).call("max", self._peaks[i]) for i in plain).call("max", _SHARE_WHILE_RISING)
        return least([so_far, *given]).call("min", 1)

    def weights(self, h: Node, before: Nodes, after: Nodes, decay_rates: Nodes | None = None) -> list[Node]:
        """The reciprocal of each state's tolerance. A stiff method gives the rate at which each state relaxes."""
        settings, graph = self._system.settings, h.graph
        ends = dict(zip(self._moving, after, strict=True))
        sizes = {i: abs(old).call("max", abs(ends[i])) for i, old in zip(self._moving, before, strict=True)}
        has_default = any(settings.atol[i] < 0 for i in self._moving)
        roundings = self._rounding_errors(h, decay_rates) if has_default else {}
        while_rising = self._rtol * _SHARE_WHILE_RISING * self._size_of_others(ends)
        tolerances: dict[int, Node] = {}
        for i in self._moving:
            atol, origin = settings.atol[i], settings.origins[i]
            floors = [least_tolerance(graph)]
            if self._follows_origin(i):
                floors = [tolerances[origin], self._rising[i] * while_rising]
            elif atol >= 0:
                floors.append(graph.constant(atol))
            else:
                floors += [roundings[i], self._rising[i] * while_rising]
            if atol < 0 and atol != DEFAULT_ATOL:
                floors.append(-atol * self._peaks[i])
            if effort := self._system.effort:
                floors.append(effort.floor * self._peaks[i])
            if origin >= 0 and atol < 0 and not self._follows_origin(i):
                size = sizes.get(origin) or abs(self._states[origin])
                floors.append((_SHARE_OF_SENSITIVITY * self._rtol) * size)
            elif origin >= 0:
                # A sensitivity can be so much larger than its state that the state's atol is below its rounding.
                floors.append(4 * self._eps * self._peaks[i])
            tolerances[i] = largest(floors) + self._rtol * sizes[i]
        return [1 / tolerance for tolerance in tolerances.values()]
