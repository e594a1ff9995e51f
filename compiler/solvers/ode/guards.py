"""Events, doses and the jumps of a right-hand side, all as the guards and the one jump of a `System`.

Each gets a state of its own that holds still between events: the side of a comparison, the value of a floor, the time
of the next dose. So a step sees only smooth equations, and one rule gives the derivatives across all of them.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ...ir.body import variables
from ...ir.derivative import dependents
from ...ir.graph import Node, substitute, walk
from ...ir.loops import Nodes, is_finite
from .domain import with_roots_extended
from .reformulation import with_distances_as_states, with_exponents_joined
from .steps import any_of
from .system import Dose, Effort, Equations, Kind, System, as_written, chosen

# The time of the next dose, after the last. It is finite in float32.
_NEVER = 1e36
# A right-hand side with more jumps than this leaves the rest to the control of the error.
MOST_SWITCHES = 200


class _Switch(NamedTuple):
    """A state that holds `level`'s floor, or else whether `level` is positive. `value` is what it stands for."""

    state: Node
    level: Node
    value: Node
    is_floor: bool

    @property
    def guards(self) -> list[Node]:
        if self.is_floor:
            return [self.level - (self.state + 1), self.state - self.level]
        return [(self.state > 0).select(-self.level, self.level)]


class _Freezer:
    """Rewrites nodes so that each comparison and floor that varies reads a switch."""

    def __init__(self, system: System, roots: Nodes) -> None:
        order = walk(roots)
        self.switches: dict[Node, _Switch] = {}
        self.frozen: dict[Node, Node] = {}
        varying, by_states = (dependents(order, set(given)) for given in ((system.time, *system.states), system.states))
        # The frozen forms of Heaviside's function, and of sums of those and constants.
        self._steps: set[Node] = set()
        for node in order:
            args = tuple(self.frozen[arg] for arg in node.args)
            self.frozen[node] = node.graph.rebuild(node, args)
            if not varying.isdisjoint(node.args) and len(self.switches) < MOST_SWITCHES:
                self.frozen[node] = self._rewritten(self.frozen[node], by_states.isdisjoint(node.args))
                is_sum_of_steps = node.op == "sum" and all(arg in self._steps or arg.op == "constant" for arg in args)
                if node.op == "heaviside" or (is_sum_of_steps and not self._steps.isdisjoint(args)):
                    self._steps.add(self.frozen[node])

    def _less(self, a: Node, b: Node, op: str = "lt") -> Node:
        value = a.call(op, b).select(1, 0)
        return self.switches.setdefault(value, _Switch(variables(a.graph, 1)[0], b - a, value, False)).state > 0

    def _floor(self, x: Node) -> Node:
        value = x.call("floor")
        return self.switches.setdefault(value, _Switch(variables(x.graph, 1)[0], x, value, True)).state

    def _rewritten(self, node: Node, is_timed: bool) -> Node:
        x, other, zero = node.args[0], node.args[-1], node.graph.constant(0)
        match node.op:
            case "lt" | "le":
                return self._less(x, other, node.op)
            case "sign" | "heaviside":
                below, between = (-1, zero) if node.op == "sign" else (0, other)
                return self._less(zero, x).select(1, self._less(x, zero).select(below, between))
            # Before a step, what it multiplies may overflow, as exp(-(t - 100)/0.1) does.
            case "product" if steps := [
                x for x, n in zip(node.args, node.attr, strict=True) if x in self._steps and n > 0
            ]:
                return any_of(step.call("eq", 0) for step in steps).select(0, node)
            case "floor":
                return self._floor(x)
            case "ceil":
                return -self._floor(-x)
            case "frac":
                return x - self._floor(x)
            case "mod":
                return x - other * self._floor(x / other)
            # A kink in a state is left to the control of the error: at rest on one, it would cross it without end.
            case "abs" if is_timed:
                return self._less(x, zero).select(-x, x)
            case "max" | "min" if is_timed:
                return self._less(x, other).select(*((other, x) if node.op == "max" else (x, other)))
        return node


def _holds(kind: int, gap: Node) -> Node:
    return gap > 0 if kind == Kind.POSITIVE else gap >= 0


def _next_dose(times: Nodes, are_due: Nodes) -> Node:
    """A chain of selections, since `min` would halve the derivatives of equal times."""
    earliest = times[0].graph.constant(_NEVER)
    for time, is_due in zip(times, are_due, strict=True):
        earliest = (is_due & (time < earliest)).select(time, earliest)
    return earliest


class _Guarded:
    """The guards are numbered in the order of doses, events and switches."""

    def __init__(self, system: System, equations: Equations) -> None:
        graph, self.system, self.events = system.time.graph, system, equations.events
        freezer = _Freezer(system, [*system.rhs, *(event.gap for event in self.events)])
        self.switches = list(freezer.switches.values())
        self.gaps = [freezer.frozen[event.gap] for event in self.events]
        # Times are counted in the direction of the integration.
        self.doses = [Dose([system.direction * time for time in dose.times], dose.amounts) for dose in equations.doses]
        self.next_doses, self.sides = variables(graph, len(self.doses)), variables(graph, len(self.events))
        self.stopped, self.which = variables(graph, 2)
        # Just past its end, a branch may have no value, as sqrt(x) for x > 0.
        pairs = ((freezer.frozen[slope], slope) for slope in system.rhs)
        self.rhs = [new if new is old else is_finite(new).select(new, old) for new, old in pairs]

    def _has_risen(self, guard: int) -> Node:
        return self.which.call("eq", guard)

    def _with(self, nodes: Nodes, states: Nodes, switches: Nodes) -> list[Node]:
        leaves = (*self.system.states, *(switch.state for switch in self.switches))
        return substitute(nodes, dict(zip(leaves, (*states, *switches), strict=False)))

    def _gaps_and_rates(self, states: Nodes, switches: Nodes) -> tuple[list[Node], list[Node]]:
        rates = [self.system.direction * rate for rate in self.system.rates(self.gaps, self.rhs)]
        return self._with(self.gaps, states, switches), self._with(rates, states, switches)

    def _switches_at(self, states: Nodes) -> list[Node]:
        """The switch that has risen moves on. Any whose level has jumped starts afresh."""
        values: list[Node] = []
        guard = len(self.doses) + len(self.events)
        for switch in self.switches:
            state, risen = switch.state, self._has_risen(guard)
            level, fresh = self._with([switch.level, switch.value], states, values)
            if switch.is_floor:
                moved = risen.select(state + 1, self._has_risen(guard + 1).select(state - 1, state))
            else:
                moved = risen.select(1 - state, state)
            values.append(moved if level is switch.level else level.call("eq", switch.level).select(moved, fresh))
            guard += len(switch.guards)
        return values

    def _dosed(self) -> tuple[list[Node], list[Node]]:
        """Backward in time, a dose is taken away."""
        states, following = list(self.system.states), []
        for number, (dose, due) in enumerate(zip(self.doses, self.next_doses, strict=True)):
            count = self.system.direction * due.graph.sum(time.call("eq", due).select(1, 0) for time in dose.times)
            pairs = zip(states, dose.amounts, strict=True)
            after = [state if amount.is_number(0) else state + count * amount for state, amount in pairs]
            states = chosen(self._has_risen(number), after, states)
            later = _next_dose(dose.times, [time > due for time in dose.times])
            following.append(self._has_risen(number).select(later, due))
        return states, following

    def jump(self) -> list[Node]:
        (states, next_doses), stopped = self._dosed(), self.stopped
        numbered = list(enumerate(zip(self.events, self.gaps, self.sides, strict=True), len(self.doses)))

        def happen(after: Nodes, condition: Node) -> tuple[list[Node], Node]:
            if after:
                return chosen(condition, self._with(after, states, ()), states), stopped
            return states, condition.select(1, stopped)

        for guard, (event, _, side) in numbered:
            risen = self._has_risen(guard)
            states, stopped = happen(event.after, risen if event.kind == Kind.ZERO else risen & (side > 0))
        # A jump may carry a state across the threshold of an event.
        for guard, (event, gap, side) in numbered:
            (moved,) = self._with([gap], states, self._switches_at(states))
            if moved is not gap:
                crossed = side * moved >= 0 if event.kind == Kind.ZERO else (side > 0) & _holds(event.kind, moved)
                states, stopped = happen(event.after, crossed & moved.call("ne", gap) & ~self._has_risen(guard))
        switches, sides = self._switches_at(states), []
        gaps, rates = self._gaps_and_rates(states, switches)
        for (guard, (event, gap, side)), moved, rate in zip(numbered, gaps, rates, strict=True):
            # On the threshold, as after a bounce, the side is the one that the state is heading for.
            heading = (rate < 0).select(1, (rate > 0).select(-1, -side))
            unmoved = self._has_risen(guard).select(heading, side)
            sides.append(moved.call("eq", gap).select(unmoved, _side(event.kind, moved, rate)))
        return [*states, *next_doses, *sides, *switches, stopped, self.which]

    def initial(self) -> list[Node]:
        system, zero = self.system, self.which.graph.constant(0)
        switches: list[Node] = []
        for switch in self.switches:
            switches += self._with([switch.value], system.states, switches)
        gaps, rates = self._gaps_and_rates(system.states, switches)
        sides = [_side(event.kind, *own) for event, *own in zip(self.events, gaps, rates, strict=True)]
        past = [
            gap > 0 for event, gap in zip(self.events, gaps, strict=True) if not event.after and event.kind != Kind.ZERO
        ]
        stopped = functools.reduce(operator.or_, past).select(1, 0) if past else zero
        # The initial values are those before a dose at the start.
        start, is_forward = system.direction * system.start, system.direction > 0
        next_doses = [
            _next_dose(dose.times, [(time > start) | (is_forward & time.call("eq", start)) for time in dose.times])
            for dose in self.doses
        ]
        return system.at([*system.states, *next_doses, *sides, *switches, stopped, zero], system.start, system.initial)

    def guarded(self) -> System:
        system, settings = self.system, self.system.settings
        held = [*self.next_doses, *self.sides, *(switch.state for switch in self.switches), self.stopped, self.which]
        return replace(
            system,
            states=[*system.states, *held],
            rhs=[*self.rhs, *[self.which.graph.constant(0)] * len(held)],
            guards=[
                *(system.direction * system.time - due for due in self.next_doses),
                *(side * gap for side, gap in zip(self.sides, self.gaps, strict=True)),
                *(guard for switch in self.switches for guard in switch.guards),
            ],
            jump=self.jump(),
            initial=self.initial(),
            settings=settings._replace(
                atol=settings.atol + (0.0,) * len(held), origins=settings.origins + (-1,) * len(held), is_guarded=True
            ),
        )


def _side(kind: int, gap: Node, rate: Node) -> Node:
    """1 where the gap has yet to rise to 0, and -1 where it has. Leaving 0 is an event only for a strict inequality."""
    on_threshold = 1 if kind == Kind.POSITIVE else (rate > 0).select(-1, 1)
    return (gap < 0).select(1, (gap > 0).select(-1, on_threshold))


def system_of(node: Node, effort: Effort | None = None) -> System:
    """The system of a solver's node. Its first states are the node's own."""
    system, equations = as_written(node)
    system = replace(system, effort=effort)
    if system.settings.is_guarded:
        jump: Sequence[Node] = equations.events[-1].after if equations.events else ()
        return replace(system, guards=[event.gap for event in equations.events], jump=jump)
    system, equations = with_distances_as_states(with_exponents_joined(system), equations)
    guarded = _Guarded(system, equations)
    if guarded.doses or guarded.events or guarded.switches:
        return with_roots_extended(guarded.guarded())
    return with_roots_extended(replace(system, settings=system.settings._replace(is_guarded=True)))
