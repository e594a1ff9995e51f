"""Finding where a guard rises to 0, by taking the step again with another length.

So the state at an event has the method's full order. Guards and their rates are in the direction of the integration.
"""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...ir.graph import Node


class Reading(NamedTuple):
    """A guard's value at one time, and how fast it changes."""

    value: Node
    rate: Node

    def is_due(self, within: Node | None = None) -> Node:
        return (self.rate > 0) & ((self.value + within * self.rate if within else self.value) >= 0)

    @property
    def time_left(self) -> Node:
        return (self.rate > 0).select(-self.value / self.rate, math.inf)


def any_of(conditions: Iterable[Node]) -> Node:
    return functools.reduce(operator.or_, conditions)


def least(values: Iterable[Node]) -> Node:
    return functools.reduce(lambda a, b: a.call("min", b), values)


def _crossing(before: Reading, after: Reading, h: Node) -> Node:
    """The share of the step at which the guard is 0: by Newton's rule near the end, and else from a parabola."""
    low, slope = before.value.call("min", 0), h * before.rate
    bend = after.value - low - slope
    root = (slope * slope - 4 * bend * low) ** 0.5
    parabola = (slope > 0).select(-2 * low / (slope + root), (root - slope) / (2 * bend))
    back = after.value / (h * after.rate)
    share = ((back > 0) & (back < 0.05)).select(1 - back, parabola)
    return ((share >= 0) & (share < 1)).select(share, 0.5)


def _turning(before: Reading, after: Reading, h: Node) -> Node:
    """The share at which the guard turns back, if Hermite's cubic has it near 0 there; and else infinity."""
    share, rise = before.rate / (before.rate - after.rate), after.value - before.value
    bulge = (1 - share) * (h * before.rate - rise) - share * (h * after.rate - rise)
    peak = before.value + share * (rise + (1 - share) * bulge)
    is_near = (before.rate > 0) & (after.rate < 0) & (2 * peak > before.value.call("max", after.value))
    return is_near.select(share, math.inf)


def shorter_step(before: Sequence[Reading], after: Sequence[Reading], h: Node, tolerance: Node) -> Node:
    """The step to take in place of one that has passed an event, or may have; and else infinity."""
    shares = []
    for first, last in zip(before, after, strict=True):
        has_crossed = last.value > first.value.call("max", 0)
        is_close = last.value <= tolerance * last.rate
        crossing = is_close.select(math.inf, _crossing(first, last, h))
        shares.append(has_crossed.select(crossing, _turning(first, last, h)))
    # It aims just past the event, which is then due.
    step = (h * least(shares) + 0.25 * tolerance).call("max", 0.5 * tolerance)
    return ((h > tolerance) & (step < h)).select(step, math.inf)


def unresolved(before: Reading, after: Reading, h: Node) -> Node:
    """By what factor a step is too long to follow a guard such as sin(t), however little the states move."""
    miss = after.value - before.value - 0.5 * h * (before.rate + after.rate)
    size = abs(before.value) + abs(after.value) + h * (abs(before.rate) + abs(after.rate))
    return (abs(miss) / (0.04 * size + 1e-30)) ** 0.5
