"""An attempt at a step: the tolerances that it is held to, and the method that takes it in each row."""

import functools
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

from symnet.errors import UnsupportedError

from ...ir.graph import Node, Operand
from ...ir.loops import Nodes, by_precision, increment, while_loop
from .steps import MOST_OPERATIONS, Field, Linearisation, Point, Step, explicit_step, largest, rosenbrock_step
from .system import METHODS, System
from .tableaus import RODAS5P, dop853

# The step times the largest eigenvalue: above the first the explicit method nears the end of its stability, at 6, and
# below the second it would do better. So many steps have to agree before the method changes.
_STIFF_FROM, _STIFF_DOWN_TO, _VOTES = 2.5, 1.0, 8
# The default atol, in units of rtol times the largest value so far.
_DEFAULT_ATOL = 1e-4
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
    """`peaks` are the largest values so far, one for each group of states."""

    def __init__(self, system: System) -> None:
        self.system, settings = system, system.settings
        self.eps = by_precision(system.time.graph, 2.0**-23, 2.0**-52)
        self._rtol = (8 * self.eps).call("max", settings.rtol)
        # With no state that moves, one has to stand in.
        self.moving = system.moving or [0]
        self.rhs = self.values(system.rhs)
        self._groups = sorted({settings.groups[i] for i in self.moving})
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

    def peaks(self, values: Nodes, earlier: Nodes = ()) -> list[Node]:
        groups = [self.system.settings.groups[i] for i in self.moving]
        return [
            largest(
                [*earlier[k : k + 1], *(abs(value) for value, own in zip(values, groups, strict=True) if own == group)]
            )
            for k, group in enumerate(self._groups)
        ]

    def _weights(self, peaks: Nodes, before: Nodes, after: Nodes) -> list[Node]:
        settings, peaks = self.system.settings, self.peaks(after, peaks)
        share = (_DEFAULT_ATOL * self._rtol).call("max", 4 * self.eps)
        sizes = dict(zip(self._groups, [peaks[0], *(peak.call("max", peaks[0]) for peak in peaks[1:])], strict=True))
        tiny, weights = by_precision(share.graph, 1e-30, 1e-280), []
        for i, old, new in zip(self.moving, before, after, strict=True):
            atol = share * sizes[settings.groups[i]] if settings.atol[i] < 0 else tiny.call("max", settings.atol[i])
            weights.append(1 / (atol + self._rtol * abs(old).call("max", abs(new))))
        return weights

    def attempt(self, time: Node, states: Nodes, slopes: Nodes, h: Node, peaks: Nodes, choice: Choice | None) -> Step:
        """The step's `error` is by what factor it is too long. One of length 0 is not computed."""
        size, zero = len(self.moving), h.graph.constant(0)

        def at(nodes: Nodes, time: Node, values: Nodes) -> list[Node]:
            return self.system.at(nodes, time, self.merged(states, values))

        def take(method: Method, order: int, own: Nodes) -> Nodes:
            time, h, *entries = own
            field = Field(at, self.rhs, functools.partial(self._weights, peaks))
            step = method(field, Point(time, entries[:size], entries[size : 2 * size]), h)
            return [time, h, *step.values, *step.slopes, root(step.error, order), step.stiffness.call("detach")]

        own: Nodes = [time, h, *self.values(states), *slopes, zero, zero]
        for number, method in enumerate(self._methods):
            wanted = h.call("ne", 0) & choice.is_stiff.call("eq", number) if choice else h.call("ne", 0)
            own = where(wanted, functools.partial(take, *method), own)
        return Step(own[2 : 2 + size], own[2 + size : -2], *own[-2:])
