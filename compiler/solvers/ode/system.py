"""An initial value problem as nodes, and its passage into and out of a solver's node."""

import enum
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import sympy

from ...ir.body import variables
from ...ir.derivative import dependents, push_forward
from ...ir.graph import Graph, Node, substitute, walk
from ...ir.loops import Nodes, Tangents
from ..full_range import in_full_range, may_come_back
from ..problem import body_at, operands_of, pose

METHODS = ("auto", "explicit", "stiff")
DEFAULT_ATOL = -1.0


class Kind(enum.IntEnum):
    """When an event happens, in terms of its gap."""

    POSITIVE = 0
    NOT_NEGATIVE = 1
    ZERO = 2
    # As `System.guards` has it.
    GUARD = 3


class Event(NamedTuple):
    """`after` holds every state's new value. It is empty for an event that stops the solution."""

    kind: int
    gap: Any
    after: Sequence[Any]


class Dose(NamedTuple):
    times: Sequence[Any]
    amounts: Sequence[Any]


class Settings(NamedTuple):
    rtol: float
    # For each state. Any negative number but DEFAULT_ATOL stands for that share of the state's largest size so far.
    atol: tuple[float, ...]
    # For each state: -1, or for a derivative the position of the state that it is one of.
    origins: tuple[int, ...]
    method: int
    max_steps: int
    max_step: float
    # Whether the jumps of the right-hand side are events already.
    is_guarded: bool = False


class Effort(NamedTuple):
    """How much less exactly than its settings a system is solved. These are nodes, so each call may choose anew."""

    # The least relative tolerance.
    rtol: Any
    # The share of a state's largest size so far, below which an error does not count.
    floor: Any
    max_steps: Any


class Equations(NamedTuple):
    """What a body holds, as nodes or as SymPy expressions."""

    rhs: Sequence[Any]
    events: Sequence[Event]
    doses: Sequence[Dose]

    def flat(self) -> list[Any]:
        events = (entry for event in self.events for entry in (event.gap, *event.after))
        return [*self.rhs, *events, *(entry for dose in self.doses for entry in (*dose.times, *dose.amounts))]

    def layout(self) -> tuple[Any, ...]:
        events = tuple((int(event.kind), len(event.after)) for event in self.events)
        return len(self.rhs), events, tuple(len(dose.times) for dose in self.doses)

    @staticmethod
    def of(layout: Sequence[Any], flat: Iterable[Any]) -> "Equations":
        (size, events, doses), entries = layout, iter(flat)

        def take(count: int) -> list[Any]:
            return list(itertools.islice(entries, count))

        return Equations(
            take(size),
            [Event(kind, next(entries), take(count)) for kind, count in events],
            [Dose(take(count), take(size)) for count in doses],
        )


@dataclass(frozen=True)
class System:
    """States that follow `rhs` until a guard rises to 0, and then take the values of `jump`.

    `time` and `states` are leaves, which the other nodes read. With guards, the last state tells `jump` which of them
    has risen, and the solution ends once the state before it is not 0.
    """

    time: Node
    states: Nodes
    rhs: Nodes
    guards: Nodes
    jump: Nodes
    start: Node
    end: Node
    initial: Nodes
    settings: Settings
    effort: Effort | None = None
    # An interpreter needs no time to compile long code, so a method's stages are written out for it.
    is_interpreted: bool = False

    @functools.cached_property
    def moving(self) -> list[int]:
        """The positions of the states that change between events too."""
        return [position for position, slope in enumerate(self.rhs) if not slope.is_number(0)]

    @functools.cached_property
    def timed_guards(self) -> list[int]:
        """The numbers of the guards that are linear in time and read no moving state. A step can aim at them."""
        rates = self.rates(self.guards, [self.time.graph.constant(0)] * len(self.states))
        order = walk([*self.guards, *rates])
        by_time = dependents(order, {self.time})
        by_states = dependents(order, {self.states[i] for i in self.moving})
        pairs = enumerate(zip(self.guards, rates, strict=True))
        return [number for number, (guard, rate) in pairs if guard not in by_states and rate not in by_time]

    @property
    def own_rhs(self) -> list[Node]:
        """The slopes of the states that move, without those of their sensitivities."""
        return [self.rhs[position] for position in self.moving if self.settings.origins[position] < 0]

    @property
    def direction(self) -> Node:
        return (self.end < self.start).select(-1, 1)

    def at(self, nodes: Nodes, time: Node, states: Nodes) -> list[Node]:
        return substitute(nodes, dict(zip((self.time, *self.states), (time, *states), strict=True)))

    def slopes_at(self, nodes: Nodes, time: Node, states: Nodes) -> list[Node]:
        """As `at`, for an iteration: with the overflow fallback, and not to be differentiated."""
        if self.is_interpreted:
            # The fallback would make a fit's bytecode five times as long, and a trial point that overflows is given up.
            return self.at(nodes, time, states)
        return in_full_range(nodes, (self.time, *self.states), (time, *states), is_needed=may_come_back(self.own_rhs))

    def tangents(
        self, nodes: Nodes, time: Node | None, states: Tangents, others: dict[Node, Node | None] | None = None
    ) -> list[Node | None]:
        given = dict(zip((self.time, *self.states), (time, *states), strict=True))
        return push_forward(nodes, (others or {}) | given)

    def rates(self, nodes: Nodes, slopes: Nodes) -> list[Node]:
        """How fast `nodes` change in time, where the states do at `slopes`."""
        graph, changes = self.time.graph, [None if slope.is_number(0) else slope for slope in slopes]
        return [rate or graph.constant(0) for rate in self.tangents(nodes, graph.constant(1), changes)]

    def with_rhs_rewritten(self, rule: Callable[[Node, Node, dict[Node, Node]], Node]) -> "System":
        """`rule(old node, that node on its new arguments, the new nodes so far)` gives each new node of `rhs`."""
        new: dict[Node, Node] = {}
        for node in walk(self.rhs):
            new[node] = rule(node, node.graph.rebuild(node, tuple(new[arg] for arg in node.args)), new)
        return replace(self, rhs=[new[slope] for slope in self.rhs])

    def solved(self) -> list[Node]:
        """The states at the end, from a new solver node."""
        last = len(self.guards) - 1
        events = [Event(Kind.GUARD, guard, self.jump if j == last else ()) for j, guard in enumerate(self.guards)]
        equations, bound = Equations(self.rhs, events, ()), (self.time, *self.states)
        return pose(
            "ode",
            (self.end, self.start, *self.initial),
            bound,
            equations.flat(),
            [sympy.Dummy(f"y{i}" if i else "t", dummy_index=i, real=True) for i in range(len(bound))],
            values=len(self.states),
            options=(equations.layout(), tuple(self.settings)),
        )


def chosen(condition: Node, if_true: Nodes, if_false: Nodes) -> list[Node]:
    return [new if new is old else condition.select(new, old) for new, old in zip(if_true, if_false, strict=True)]


def as_written(node: Node) -> tuple[System, Equations]:
    """A solver node's equations, and its system without their events and doses."""
    layout, settings = node.attr.options
    time, *states = bound = variables(node.graph, len(node.attr.variables))
    equations, (end, start, *initial) = Equations.of(layout, body_at(node, bound)), operands_of(node)
    return System(time, states, equations.rhs, (), (), start, end, initial, Settings(*settings)), equations


def roughened(graph: Graph, rtol: float, max_steps: int) -> Graph:
    """`graph` with its differential equations solved less finely, and given up sooner. Each dose adds a few steps.

    A decay is followed only to a share of its peak, since a trial rate that is far too high would take it much further.
    """

    def rule(new: Graph, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op != "ode":
            return None
        layout, settings = node.attr.options[0], Settings(*node.attr.options[1])
        most = min(settings.max_steps, max_steps + 10 * sum(layout[2]))
        atol = tuple(-1e-4 * rtol if own == DEFAULT_ATOL else own for own in settings.atol)
        settings = settings._replace(rtol=max(settings.rtol, rtol), atol=atol, max_steps=most)
        return new.add("ode", args, node.attr._replace(options=(layout, tuple(settings))))

    return graph.rewrite(rule)
