"""The loop that integrates a system, and the control of its step.

The next step is h · 0.8 / e, where e is the factor by which this one was too long: for its error, the root of the
error in tolerances (Hairer, Nørsett and Wanner, Solving ODEs I, section II.4), and for the formula's features, what
`features` gives. No step depends on the end until one would pass it. So rows that differ only in their ends take
the same steps, which a target need take only once.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...ir.graph import Node
from ...ir.loops import Nodes, by_precision, increment, is_finite, while_loop
from .domain import kept_in_domain
from .events import Events, Search
from .features import End, Features
from .invariants import cancelling_laws, projected
from .poles import is_at_pole
from .stepper import Choice, Stepper
from .steps import Point, Step, any_of, largest, least
from .system import System, chosen
from .tolerances import History
from .underflow import Underflow, has_underflowed

FAILURES = (
    "a time, an initial value or a slope at the start is not a finite number",
    "the steps became too short: the solution blows up, leaves the reals, or cannot meet so small a tolerance",
    "it needs more than max_steps steps. Raise that, or give an atol below which the states do not matter",
    "events follow each other without end, as where a ball comes to rest or a switch chatters",
    "the solution blows up at this time, to within the tolerance",
    "a state fell below the smallest float and then grew back. Solve for its logarithm instead",
)
_RUNNING, _DONE, _BAD_START, _STUCK, _TOO_LONG, _ENDLESS_EVENTS, _AT_POLE, _UNDERFLOWED = range(-1, 7)
_SAFETY, _MOST_GROWTH, _MOST_SHRINKING = 0.8, 6.0, 0.2


class Solution(NamedTuple):
    """At the end. `status` is 0, or the number of one of the `FAILURES`, counted from 1."""

    states: Nodes
    status: Node
    iterations: Node


class _Control(NamedTuple):
    """Times are multiplied by the direction of the integration, so that they rise."""

    # The furthest that any step has aimed.
    reach: Any
    end: Any
    status: Any
    time: Any
    step: Any
    iterations: Any


class _State(NamedTuple):
    control: _Control
    # A Choice and a Search, or () where the system has no use for them.
    choice: Any
    search: Any
    # The two parts of a History. `rising` has entries only for the states that may start from 0.
    peaks: Nodes
    rising: Nodes
    # For each of `Underflow.positions`.
    gains: Nodes
    states: Nodes
    slopes: Nodes

    def flat(self) -> tuple[Any, ...]:
        return tuple(entry for part in self for entry in part)

    def like(self, entries: Sequence[Node]) -> "_State":
        rest = iter(entries)
        parts: list[Any] = [getattr(part, "_make", list)([next(rest) for _ in part]) for part in self]
        return _State(*parts)


class _Integrator:
    def __init__(self, system: System) -> None:
        self._system, self._graph = system, system.time.graph
        # The sensitivities' equations have the same features as the states'.
        self._features = Features(
            system, system.own_rhs, [guard for j, guard in enumerate(system.guards) if j not in system.timed_guards]
        )
        self._stepper = stepper = Stepper(system, self._features.states_read)
        self._laws, self._underflow = cancelling_laws(system), Underflow(system)
        self._may_rise = [
            place
            for place, (i, first) in enumerate(zip(stepper.moving, stepper.values(system.initial), strict=True))
            if system.settings.atol[i] < 0 and (first.op != "constant" or first.is_number(0))
        ]

    def _history(self, state: _State) -> History:
        rising = dict(zip(self._may_rise, state.rising, strict=True))
        return History(state.peaks, [rising.get(place) or self._graph.constant(0) for place in range(len(state.peaks))])

    def _shortest(self, time: Node) -> Node:
        return (4 * self._stepper.eps * abs(time) + by_precision(self._graph, 1e-30, 1e-200)).call("detach")

    def _review(self, start: Point, states: Nodes, h: Node, step: Step) -> tuple[Node, Node]:
        """By what factor a step of the signed length `h` is too long: for its error, and for the formula's features."""
        stepper, errors = self._stepper, dict(zip(self._features.states_read, step.weights, strict=True))
        errors = {i: 1 / weight for i, weight in errors.items()}
        stiffness = is_finite(step.stiffness).select(step.stiffness, 0)
        ends = []
        for point in (start, Point(start.time + h, step.values, step.slopes)):
            tangents: list[Node | None] = [None] * len(states)
            for i, old, new, slope in zip(stepper.moving, start.values, step.values, point.slopes, strict=True):
                if i in errors:
                    # Stiffness magnifies a state's error in its slope. Within that, the chord is the better guess.
                    noise = 4 * stiffness * errors[i]
                    tangents[i] = (new - old).call("max", h * slope - noise).call("min", h * slope + noise)
            ends.append(End(point.time, stepper.merged(states, point.values), tangents))
        excess, kinks = self._features.review(h, (ends[0], ends[1]), [errors.get(i) for i in range(len(states))])
        return (kinks > 0).select(step.error_at_kink, step.error), excess

    def _is_negligible(self, h: Node, slopes: Nodes, history: History) -> Node:
        """Whether a step moves no state by a noticeable share of its size."""
        overall, share = largest(history.peaks), self._stepper.eps**0.5
        sizes = [
            ((rising > 0) | peak.call("eq", 0)).select(overall, peak) for peak, rising in zip(*history, strict=True)
        ]
        return ~any_of((h * abs(slope) > share * size) & (size > 0) for slope, size in zip(slopes, sizes, strict=True))

    def iterate(self, state: _State) -> _State:
        """One attempt at a step, or one event."""
        (control, choice, search, *_), system, stepper = state, self._system, self._stepper
        shortest, sign, history = self._shortest(control.time), system.direction, self._history(state)
        start = Point(sign * control.time, stepper.values(state.states), state.slopes)
        limits = [control.step, self._features.time_to_next_knot(start.time, state.states, shortest)]
        events = None
        if search:
            events = Events(stepper, search, control.time, state.states, state.slopes, control.step, shortest)
            limits.append(events.longest_step())
        h = least(limits)
        is_cut, is_shortest = h < control.step, control.step <= shortest
        time = control.time.call("+", h).call("min", control.end).call("detach")
        h = time.call("-", control.time)
        step = stepper.attempt(start, state.states, sign * h, history, choice)
        states = projected(system, self._laws, stepper.merged(state.states, step.values))
        error, excess = self._review(start, state.states, sign * h, step)
        underflow = None
        if followed := self._underflow.positions:
            peaks = [history.peaks[stepper.moving.index(i)] for i in followed]
            underflow = self._underflow.review([start.time, sign * time], [state.states, states], peaks, state.gains)
            excess, slopes = excess.call("max", underflow.excess), list(step.slopes)
            for i, is_zero in zip(followed, underflow.are_zero, strict=True):
                place = stepper.moving.index(i)
                states[i], slopes[place] = is_zero.select(0, states[i]), is_zero.select(0, slopes[place])
            step = step._replace(slopes=slopes)

        is_sound = is_finite(largest(map(abs, step.slopes))) & (error >= 0)
        # A jump in a slope cannot always be resolved, but over the shortest step it does no harm.
        is_accurate = is_sound & ((error <= 1) | (is_shortest & self._is_negligible(h, step.slopes, history)))
        is_good = is_taken = is_accurate & ((excess <= 1) | is_shortest)
        factor = (_SAFETY / error.call("max", excess)).call("min", _MOST_GROWTH)
        factor = is_sound.select(factor, 0).call("max", _MOST_SHRINKING)
        proposal = (is_good & is_cut).select(control.step, h * factor).call("min", system.settings.max_step)
        is_done, status = time >= control.end, self._graph.constant(_RUNNING)
        if events:
            after = events.readings(time, states, step.slopes)
            is_taken, search = events.review(after, h, is_good, is_cut)
            is_done = is_done & ~events.is_due & ~any_of(reading.is_due() for reading in after)
            status = events.are_endless(search).select(_ENDLESS_EVENTS, status)
        time, states = is_taken.select(time, control.time), chosen(is_taken, states, state.states)
        slopes = chosen(is_taken, step.slopes, state.slopes)
        if events:
            states, slopes = map(list, events.happen(time, states, slopes))
            is_done = is_done | (states[-2] > 0)
            history = history.without_cleared(events.is_due, start.values, stepper.values(states))
        history = history.after(sign * time - system.start, stepper.values(states), slopes)

        is_stuck, iterations, most = is_shortest & ~is_good, increment(control.iterations), system.settings.max_steps
        if choice:
            choice, is_stuck = (
                choice.after(step, is_good, ~(is_good & is_cut), is_stuck),
                is_stuck & (choice.is_stiff > 0),
            )
        proposal = proposal.call("max", self._shortest(time)).call("detach")
        aim = time.call("+", proposal)
        limit = by_precision(self._graph, min(most, 2**24), most)
        limit = limit.call("min", system.effort.max_steps) if system.effort else limit
        status = (iterations >= limit).select(_TOO_LONG, status)
        status = (is_taken & is_done).select(_DONE, (is_stuck | ~is_finite(aim)).select(_STUCK, status))
        gains = chosen(is_taken, underflow.gains, state.gains) if underflow else []
        if underflow:
            status = (is_taken & underflow.is_lost).select(_UNDERFLOWED, status)
        control = _Control(control.reach.call("max", aim), control.end, status, time, proposal, iterations)
        rising = [history.rising[place] for place in self._may_rise]
        return _State(control, choice, search, history.peaks, rising, gains, states, slopes)

    def first(self) -> _State:
        system, stepper = self._system, self._stepper
        time, end = system.direction * system.start, system.direction * system.end
        slopes = system.slopes_at(stepper.rhs, system.start, system.initial)
        history = History.at_start(stepper.values(system.initial), slopes)
        size, speed = largest(history.peaks), largest(map(abs, slopes))
        step = (size > 0).select((0.05 * size / speed).call("min", 0.01), 1e-4).call("min", system.settings.max_step)
        step = step.call("max", 64 * self._shortest(time)).call("detach")
        is_sound = is_finite(largest([speed, abs(time), size])) & end.call("eq", end)
        status = is_sound.select(
            (system.initial[-2] > 0).select(_DONE, _RUNNING) if system.guards else _RUNNING, _BAD_START
        )
        return _State(
            _Control(time.call("+", step), end, status, time, step, 0),
            Choice(0, 0) if stepper.has_choice else (),
            Search(math.inf, 1, -math.inf, 0) if system.guards else (),
            history.peaks,
            [history.rising[place] for place in self._may_rise],
            [self._graph.constant(0)] * len(self._underflow.positions),
            system.initial,
            slopes,
        )

    def result(self, last: _State) -> Solution:
        system, stepper, status = self._system, self._stepper, last.control.status
        time = system.direction * last.control.time
        blows_up = is_at_pole(system, stepper.moving, time, last.states, last.slopes, last.peaks)
        if system.guards:
            # A `stop` on the way to a pole has ended the solution at a known value.
            blows_up = blows_up & ~(last.states[-2] > 0)
        # What a decay leaves below the floats' range is error alone.
        pairs = zip(stepper.values(last.states), last.peaks, strict=True)
        values = [(has_underflowed(value, peak) & (abs(value) < peak)).select(0, value) for value, peak in pairs]
        states = kept_in_domain(system, stepper.merged(last.states, values))
        return Solution(states, (status.call("eq", _DONE) & blows_up).select(_AT_POLE, status), last.control.iterations)


def integrate(system: System) -> Solution:
    integrator = _Integrator(system)
    first = integrator.first()
    entries = while_loop(
        system.time.graph,
        lambda own: first.like(own).control.status < 0,
        lambda own: integrator.iterate(first.like(own)).flat(),
        first.flat(),
        resumes=True,
    )
    return integrator.result(first.like(entries))
