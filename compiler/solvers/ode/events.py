"""The part of one iteration of the solver that concerns guards: aiming at events, and making them happen."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...ir.body import every_node
from ...ir.graph import Node, walk
from ...ir.loops import Nodes, by_precision, increment, is_finite
from .location import Reading, shorter_step
from .stepper import Stepper, where
from .steps import any_of, least
from .system import System

_MOST_EVENTS_AT_ONCE = 20


class Search(NamedTuple):
    """`cap` is the step to the event that is being sought. Each miss doubles `slack`, in case the guard is noisy."""

    cap: Any
    slack: Any
    last_event: Any
    events_at_once: Any


def _reads_weights(system: System) -> bool:
    """Whether autograd may go through the steps, which it does for the weights of a user's module or table."""
    order = walk([*system.rhs, *system.guards, *system.jump])
    inner = every_node(*(graph for node in order for graph in getattr(node.attr, "graphs", ())))
    return any(node.op in ("function", "gather") for node in (*order, *inner))


class Events:
    """The guards at the start of an iteration. Times are multiplied by the direction of the integration."""

    def __init__(
        self, stepper: Stepper, search: Search, time: Node, states: Nodes, slopes: Nodes, step: Node, shortest: Node
    ) -> None:
        self._stepper, self._system, self._search = stepper, stepper.system, search
        self._time, self._step, self._shortest = time, step, shortest
        self._before = self.readings(time, states, slopes)
        # An event at the very edge of the equations' domain cannot be passed.
        within = (step <= shortest).select(1024 * shortest, 0)
        self._due = [reading.is_due(within) for reading in self._before]
        self.is_due = any_of(self._due)

    def readings(self, time: Node, states: Nodes, slopes: Nodes) -> list[Reading]:
        system, zero = self._system, time.graph.constant(0)
        # The slopes are known, and hold no leaf that `at` replaces.
        rates = system.rates(system.guards, self._stepper.merged([zero] * len(states), slopes))
        found = [entry.call("detach") for entry in system.at([*system.guards, *rates], system.direction * time, states)]
        return [
            Reading(value, system.direction * rate) for value, rate in zip(found, found[len(rates) :], strict=False)
        ]

    def longest_step(self) -> Node:
        aims = (self._before[j].time_left.call("max", 0.25 * self._shortest) for j in self._system.timed_guards)
        return self.is_due.select(0, least([self._search.cap, *aims]))

    def review(self, after: Sequence[Reading], h: Node, is_good: Node, is_cut: Node) -> tuple[Node, Search]:
        """Whether a step stands, and the search after it."""
        search, eps = self._search, self._stepper.eps
        tolerance = search.slack * (self._shortest + eps * h)
        again = is_good.select(shorter_step(self._before, after, h, tolerance), math.inf)
        is_taken = is_good & ~is_finite(again)
        # A step that has stopped short is followed by Newton's, as long as those shrink.
        rest = least(reading.time_left for reading in after).call("max", 0) + 0.25 * tolerance
        cap = is_taken.select((is_finite(search.cap) & (rest < 0.9 * h)).select(rest, math.inf), again)
        slack = is_finite(again).select(2 * search.slack, (is_cut & ~self.is_due).select(search.slack, 1))
        is_soon = self._time - search.last_event <= 4096 * (self._shortest + eps * self._step)
        return is_taken, Search(
            cap,
            slack.call("min", by_precision(h.graph, 64, 2**26)),
            self.is_due.select(self._time, search.last_event),
            self.is_due.select(is_soon.select(increment(search.events_at_once), 0), search.events_at_once),
        )

    def are_endless(self, search: Search) -> Node:
        endless: Node = search.events_at_once > _MOST_EVENTS_AT_ONCE + 2 * len(self._due)
        return endless

    def _delay(self, time: Node, states: Nodes, slopes: Nodes) -> Node:
        """Zero, with the gradient of the event's time: by the implicit function theorem, -d(guard) / (its rate)."""
        system, delay = self._system, time.graph.constant(0)
        rates = system.rates(system.guards, self._stepper.merged([delay] * len(states), slopes))
        guards, rates = (system.at(own, time, states) for own in (system.guards, rates))
        for number, (guard, rate) in enumerate(zip(guards, rates, strict=True)):
            has_risen = states[-1].call("eq", number) & rate.call("ne", 0)
            delay = has_risen.select((guard.call("detach") - guard) / rate.call("detach"), delay)
        return delay

    def happen(self, time: Node, states: Nodes, slopes: Nodes) -> tuple[Nodes, Nodes]:
        """The states and their slopes after the first event that is due."""
        stepper, system, which = self._stepper, self._system, time.graph.constant(-1)
        for number, is_due in reversed(list(enumerate(self._due))):
            which = is_due.select(number, which)

        def drifted(states: Nodes, slopes: Nodes, duration: Node) -> list[Node]:
            pairs = zip(stepper.values(states), slopes, strict=True)
            return stepper.merged(states, [value + duration * slope.call("detach") for value, slope in pairs])

        def jump(own: Nodes) -> Nodes:
            time, before, slopes = own[0], own[1 : 1 + len(states)], own[1 + len(states) :]
            if _reads_weights(system):
                # If other weights make the event later, the states follow their old slopes for longer.
                delay = self._delay(time, before, slopes)
                after = system.at(system.jump, time + delay, drifted(before, slopes, delay))
                after = drifted(after, system.at(stepper.rhs, time, after), (after[-2] > 0).select(0, -delay))
            else:
                after = system.at(system.jump, time, before)
            return [time, *after, *system.at(stepper.rhs, time, after)]

        _, *entries = where(self.is_due, jump, [system.direction * time, *states[:-1], which, *slopes])
        return entries[: len(states)], entries[len(states) :]
