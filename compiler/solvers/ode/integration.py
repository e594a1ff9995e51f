"""The loop that integrates a system: the control of the step, and events.

No step depends on the end until one would pass it. So rows that differ only in their ends take the same steps, which
a target need take only once.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...ir.derivative import dependents
from ...ir.graph import Node, walk
from ...ir.loops import Nodes, by_precision, increment, is_finite, while_loop
from .location import Reading, any_of, least, shorter_step, unresolved
from .stepper import Choice, Stepper, where
from .steps import largest
from .system import System, chosen

FAILURES = (
    "a time, an initial value or a slope at the start is not a finite number",
    "the steps became too short: the solution blows up, leaves the reals, or cannot meet so small a tolerance",
    "it needs more than max_steps steps. Raise that, or atol",
    "events follow each other without end, as where a ball comes to rest or a switch chatters",
)
_RUNNING, _DONE, _BAD_START, _STUCK, _TOO_LONG, _ENDLESS_EVENTS = range(-1, 5)
_SAFETY, _MOST_GROWTH, _MOST_SHRINKING = 0.8, 6.0, 0.2
_MOST_EVENTS_AT_ONCE = 20


class _Control(NamedTuple):
    """Times are multiplied by the direction of the integration, so that they rise."""

    # The furthest that any step has aimed.
    reach: Any
    end: Any
    status: Any
    time: Any
    step: Any
    trips: Any


class _Search(NamedTuple):
    """`cap` is the step to the event that is being sought. Each miss doubles `slack`, in case the guard is noisy."""

    cap: Any
    slack: Any
    last_event: Any
    events_at_once: Any


class _State(NamedTuple):
    control: _Control
    # A Choice and a _Search, or () where the system has no use for them.
    choice: Any
    search: Any
    peaks: Nodes
    states: Nodes
    slopes: Nodes

    def flat(self) -> tuple[Any, ...]:
        return tuple(entry for part in self for entry in part)

    def like(self, entries: Sequence[Node]) -> "_State":
        rest = iter(entries)
        parts: list[Any] = [getattr(part, "_make", list)([next(rest) for _ in part]) for part in self]
        return _State(*parts)


class _Events:
    """The part of one trip that concerns guards."""

    def __init__(self, stepper: Stepper, state: _State, shortest: Node) -> None:
        self._stepper, self._system, self._state, self._shortest = stepper, stepper.system, state, shortest
        system, zero = stepper.system, shortest.graph.constant(0)
        rates = system.rates(system.guards, [zero] * len(system.states))
        order = walk([*system.guards, *rates])
        by_time, by_states = (dependents(order, set(own)) for own in ([system.time], stepper.values(system.states)))
        # Some guards swing with time by themselves. Others are linear in time, and so can be aimed at.
        self._swinging = [j for j, rate in enumerate(rates) if rate in by_time]
        self._aimed = [j for j, guard in enumerate(system.guards) if guard not in by_states and j not in self._swinging]
        self._before = self.readings(state.control.time, state.states, state.slopes)
        # An event at the very edge of the equations' domain, as where a tank runs dry, cannot be passed.
        within = (state.control.step <= shortest).select(1024 * shortest, 0)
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
        aims = (self._before[j].time_left.call("max", 0.25 * self._shortest) for j in self._aimed)
        return self.is_due.select(0, least([self._state.control.step, self._state.search.cap, *aims]))

    def errors(self, after: Sequence[Reading], h: Node) -> list[Node]:
        return [unresolved(self._before[j], after[j], h) for j in self._swinging]

    def review(self, after: Sequence[Reading], h: Node, is_good: Node, is_cut: Node) -> tuple[Node, _Search]:
        """Whether a step stands, and the search after it."""
        control, search, eps = self._state.control, self._state.search, self._stepper.eps
        tolerance = search.slack * (self._shortest + eps * h)
        again = is_good.select(shorter_step(self._before, after, h, tolerance), math.inf)
        is_taken = is_good & ~is_finite(again)
        # A step that has stopped short is followed by Newton's, as long as those shrink.
        rest = least(reading.time_left for reading in after).call("max", 0) + 0.25 * tolerance
        cap = is_taken.select((is_finite(search.cap) & (rest < 0.9 * h)).select(rest, math.inf), again)
        slack = is_finite(again).select(2 * search.slack, (is_cut & ~self.is_due).select(search.slack, 1))
        is_soon = control.time - search.last_event <= 4096 * (self._shortest + eps * control.step)
        return is_taken, _Search(
            cap,
            slack.call("min", by_precision(h.graph, 64, 2**26)),
            self.is_due.select(control.time, search.last_event),
            self.is_due.select(is_soon.select(increment(search.events_at_once), 0), search.events_at_once),
        )

    def happen(self, time: Node, states: Nodes, slopes: Nodes) -> tuple[Nodes, Nodes]:
        """The states and their slopes after the first event that is due."""
        system, which = self._system, time.graph.constant(-1)
        for number, is_due in reversed(list(enumerate(self._due))):
            which = is_due.select(number, which)

        def jump(own: Nodes) -> Nodes:
            after = system.at(system.jump, own[0], own[1 : 1 + len(states)])
            return [own[0], *after, *system.at(self._stepper.rhs, own[0], after)]

        _, *entries = where(self.is_due, jump, [system.direction * time, *states[:-1], which, *slopes])
        return entries[: len(states)], entries[len(states) :]


def _shortest(stepper: Stepper, time: Node) -> Node:
    return (4 * stepper.eps * abs(time) + by_precision(time.graph, 1e-30, 1e-200)).call("detach")


def _trip(stepper: Stepper, state: _State) -> _State:
    """One attempt at a step, or one event."""
    (control, choice, search, *_), system = state, stepper.system
    shortest, graph = _shortest(stepper, control.time), control.time.graph
    events = _Events(stepper, state, shortest) if search else None
    h = events.longest_step() if events else control.step
    is_cut, is_shortest = h < control.step, control.step <= shortest
    time = control.time.call("+", h).call("min", control.end).call("detach")
    h, sign = time.call("-", control.time), system.direction
    step = stepper.attempt(sign * control.time, state.states, state.slopes, sign * h, state.peaks, choice)
    states = stepper.merged(state.states, step.values)
    after = events.readings(time, states, step.slopes) if events else []
    error = largest([step.error, *(events.errors(after, h) if events else ())])

    is_sound = is_finite(largest(map(abs, step.slopes))) & (error >= 0)
    # A jump in a slope cannot always be resolved, but over the shortest step it does no harm.
    size = largest(state.peaks)
    is_harmless = is_shortest & ((h * largest(map(abs, step.slopes)) <= stepper.eps**0.5 * size) | size.call("eq", 0))
    is_good = is_taken = is_sound & ((error <= 1) | is_harmless)
    factor = is_sound.select((_SAFETY / error).call("min", _MOST_GROWTH), 0).call("max", _MOST_SHRINKING)
    proposal = (is_good & is_cut).select(control.step, h * factor).call("min", system.settings.max_step)
    is_done, status = time >= control.end, graph.constant(_RUNNING)
    if events:
        is_taken, search = events.review(after, h, is_good, is_cut)
    time, states = is_taken.select(time, control.time), chosen(is_taken, states, state.states)
    slopes = chosen(is_taken, step.slopes, state.slopes)
    if events:
        states, slopes = map(list, events.happen(time, states, slopes))
        is_done = (is_done & ~events.is_due & ~any_of(reading.is_due() for reading in after)) | (states[-2] > 0)
        status = (search.events_at_once > _MOST_EVENTS_AT_ONCE + 2 * len(after)).select(_ENDLESS_EVENTS, status)

    is_stuck, trips, most = is_shortest & ~is_good, increment(control.trips), system.settings.max_steps
    if choice:
        choice, is_stuck = choice.after(step, is_good, ~(is_good & is_cut), is_stuck), is_stuck & (choice.is_stiff > 0)
    proposal = proposal.call("max", _shortest(stepper, time)).call("detach")
    aim = time.call("+", proposal)
    status = (trips >= by_precision(graph, min(most, 2**24), most)).select(_TOO_LONG, status)
    status = (is_taken & is_done).select(_DONE, (is_stuck | ~is_finite(aim)).select(_STUCK, status))
    control = _Control(control.reach.call("max", aim), control.end, status, time, proposal, trips)
    return _State(control, choice, search, stepper.peaks(stepper.values(states), state.peaks), states, slopes)


def _first(stepper: Stepper) -> _State:
    system = stepper.system
    time, end = system.direction * system.start, system.direction * system.end
    slopes = system.at(stepper.rhs, system.start, system.initial)
    peaks = list(map(abs, stepper.values(system.initial)))
    size, speed = largest(peaks), largest(map(abs, slopes))
    step = (size > 0).select((0.05 * size / speed).call("min", 0.01), 1e-4).call("min", system.settings.max_step)
    step = step.call("max", 64 * _shortest(stepper, time)).call("detach")
    is_sound = is_finite(largest([speed, abs(time), size])) & end.call("eq", end)
    status = is_sound.select(
        (system.initial[-2] > 0).select(_DONE, _RUNNING) if system.guards else _RUNNING, _BAD_START
    )
    return _State(
        _Control(time.call("+", step), end, status, time, step, 0),
        Choice(0, 0) if stepper.has_choice else (),
        _Search(math.inf, 1, -math.inf, 0) if system.guards else (),
        peaks,
        system.initial,
        slopes,
    )


def integrate(system: System) -> tuple[Nodes, Node]:
    """The states at the end, and the status."""
    stepper = Stepper(system)
    first = _first(stepper)
    entries = while_loop(
        system.time.graph,
        lambda own: first.like(own).control.status < 0,
        lambda own: _trip(stepper, first.like(own)).flat(),
        first.flat(),
        resumes=True,
    )
    last = first.like(entries)
    return last.states, last.control.status
