"""An attempt at a step, by the method that suits each row."""

import functools
from collections.abc import Callable, Collection, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

from symnet.trained_ops.errors import UnsupportedError

from ...ir.graph import Node, Operand
from ...ir.loops import Nodes, increment, while_loop
from .steps import MOST_OPERATIONS, Field, Linearisation, Point, Step, explicit_step, rosenbrock_step
from .system import METHODS, System
from .tableaus import RODAS5P, dop853
from .tolerances import History, Tolerances, epsilon

# The step times the largest eigenvalue: above the first the explicit method nears the end of its stability, at 6, and
# below the second it would do better. So many steps have to agree before the method changes.
_STIFF_FROM, _STIFF_DOWN_TO, _VOTES = 2.5, 1.0, 8
# The power of the step with which the error falls, roughly, where it spans a kink.
_ORDER_AT_KINK = 4
Method: TypeAlias = Callable[[Field, Point, Node], Step]


class Choice(NamedTuple):
    is_stiff: Any
    votes: Any

    def after(self, step: Step, is_good: Node, counts: Node, is_stuck: Node) -> "Choice":
        """An explicit step that cannot be made short enough may be due to stiffness too."""
        is_stiff = self.is_stiff > 0
        dissents = (is_stiff & is_good & (step.stiffness < _STIFF_DOWN_TO)) | (
            ~is_stiff & (step.stiffness > _STIFF_FROM)
        )
        votes = counts.select(increment(self.votes, dissents.select(1, -1)).call("max", 0), self.votes)
        changes = (votes >= _VOTES) | (is_stuck & ~is_stiff)
        return Choice(changes.select(is_stiff.select(0, 1), self.is_stiff), changes.select(0, votes))


def where(condition: Node, change: Callable[[Nodes], Nodes], values: Sequence[Operand]) -> Nodes:
    """`change(values)` in some rows, and `values` in the others, for which it is not computed."""
    initial: tuple[Any, ...] = (condition.select(1, 0), *values)
    return while_loop(condition.graph, lambda own: own[0] > 0, lambda own: (0, *change(own[1:])), initial)[1:]


def root(value: Node, order: int) -> Node:
    """Square roots cost far less than a power. `detach` keeps them from being merged into one."""
    value = value.call("detach")
    return value if order == 1 else value ** Fraction(1, order) if order % 2 else root(value**0.5, order // 2)


class Stepper:
    """Takes the steps of one system. `weighed` are the positions of the states whose tolerances a step reports."""

    def __init__(self, system: System, weighed: Collection[int]) -> None:
        self.system, self._weighed, settings = system, weighed, system.settings
        self.eps = epsilon(system.time.graph)
        # With no state that moves, one has to stand in.
        self.moving = system.moving or [0]
        self.rhs = self.values(system.rhs)
        method = METHODS[settings.method] if system.moving else "explicit"
        linear = Linearisation.of(system) if method != "explicit" else None
        if method == "stiff" and not linear:
            raise UnsupportedError(
                "the stiff method needs the derivative of every function in the equations, and a Jacobian that takes "
                f"at most {MOST_OPERATIONS:,} operations to compute, and to factorise. Leave `method` out"
            )
        self._methods: list[tuple[Method, int]] = []
        if method != "stiff":
            self._methods.append((functools.partial(explicit_step, dop853()), dop853().error_order))
        if linear:
            self._methods.append((functools.partial(rosenbrock_step, RODAS5P, linear), RODAS5P.error_order))
        self.has_choice = len(self._methods) > 1

    def values(self, states: Nodes) -> list[Node]:
        return [states[i] for i in self.moving]

    def merged(self, states: Nodes, values: Nodes) -> list[Node]:
        moved = dict(zip(self.moving, values, strict=True))
        return [moved.get(i, state) for i, state in enumerate(states)]

    def attempt(self, start: Point, states: Nodes, h: Node, history: History, choice: Choice | None) -> Step:
        """A step from `start`, at which `states` are all the states. One of length 0 is not computed.

        Its errors say by what factor it is too long. It has the `weights` of the states that were `weighed` only.
        """
        size, zero = len(self.moving), h.graph.constant(0)

        def at(nodes: Nodes, time: Node, values: Nodes) -> list[Node]:
            return self.system.slopes_at(nodes, time, self.merged(states, values))

        def take(method: Method, order: int, own: Nodes) -> Nodes:
            time, h, _, _, _, *entries = own
            tolerances = Tolerances(self.system, self.moving, time, self.merged(states, entries[:size]), history)
            field = Field(at, self.rhs, tolerances.weights, self.system.is_interpreted)
            step = method(field, Point(time, entries[:size], entries[size : 2 * size]), h)
            weights = [weight for i, weight in zip(self.moving, step.weights, strict=True) if i in self._weighed]
            estimates = root(step.error, order), root(step.error_at_kink, _ORDER_AT_KINK), step.stiffness.call("detach")
            return [time, h, *estimates, *step.values, *step.slopes, *(weight.call("detach") for weight in weights)]

        own: Nodes = [start.time, h, zero, zero, zero, *start.values, *start.slopes, *[zero] * len(self._weighed)]
        for number, method in enumerate(self._methods):
            wanted = h.call("ne", 0) & choice.is_stiff.call("eq", number) if choice else h.call("ne", 0)
            own = where(wanted, functools.partial(take, *method), own)
        _, _, error, error_at_kink, stiffness, *entries = own
        return Step(entries[:size], entries[size : 2 * size], error, error_at_kink, stiffness, entries[2 * size :])
