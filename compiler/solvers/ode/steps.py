"""One step of an explicit Runge-Kutta method, and one of a Rosenbrock method."""

import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from symnet.trained_ops.errors import UnsupportedError

from ...ir.graph import Node, Operand, walk
from ...ir.jacobian import jacobian
from ...ir.loops import Nodes, increment, lookup, while_loop
from .sparse_lu import Block, Factors, Matrix, ordering
from .system import System
from .tableaus import Rosenbrock, Rows, RungeKutta

# Up to this many operations, a method's stages are written out. Past it they are a loop, which compiles sooner.
_MOST_UNROLLED, _MOST_UNROLLED_IF_INTERPRETED = 3_000, 60_000
# The most operations in a Jacobian, and in its factorisation: about those of 110 states that all depend on each other.
MOST_OPERATIONS = 40_000


def largest(values: Iterable[Node]) -> Node:
    return functools.reduce(lambda a, b: a.call("max", b), values)


def least(values: Iterable[Node]) -> Node:
    return functools.reduce(lambda a, b: a.call("min", b), values)


def any_of(conditions: Iterable[Node]) -> Node:
    return functools.reduce(operator.or_, conditions)


def operations(roots: Nodes) -> int:
    return sum(max(1, len(node.args) - 1) for node in walk(roots) if node.args)


class Point(NamedTuple):
    """A time, the states that move, and their slopes."""

    time: Node
    values: Nodes
    slopes: Nodes


class Step(NamedTuple):
    """`error` is in tolerances. `stiffness` estimates the step times the largest eigenvalue of the Jacobian."""

    values: Nodes
    slopes: Nodes
    error: Node
    # An estimate that holds where the equations are not smooth within the step.
    error_at_kink: Node
    stiffness: Node
    # The reciprocal of each state's tolerance.
    weights: Nodes


class Field(NamedTuple):
    # (nodes of the system, a time, the states that move) -> those nodes there.
    at: Callable[[Nodes, Node, Nodes], list[Node]]
    rhs: Nodes
    # `Tolerances.weights`.
    weights: Callable[[Node, Nodes, Nodes, Nodes | None], Nodes]
    is_interpreted: bool


def _norm(vector: Iterable[Node], weights: Nodes) -> Node:
    """In tolerances. It is capped so that its square is finite, also in float32."""
    return largest(abs(entry * weight) for entry, weight in zip(vector, weights, strict=True)).call("min", 1e18)


def _combined(coefficients: Sequence[Operand], vectors: Sequence[Nodes]) -> list[Node]:
    terms = [(c, vector) for c, vector in zip(coefficients, vectors, strict=True) if isinstance(c, Node) or c]
    return [entry.graph.sum(c * vector[i] for c, vector in terms) for i, entry in enumerate(vectors[0])]


def _plus(values: Nodes, factor: Operand, changes: Nodes) -> list[Node]:
    return [value + factor * change for value, change in zip(values, changes, strict=True)]


class _Stage(NamedTuple):
    """A stage's number, and the stages before it. In a loop those are always as many, the first ones being 0."""

    number: int | Node
    earlier: Sequence[Nodes]

    def entry(self, column: Sequence[float]) -> Operand:
        return lookup(column, self.number) if isinstance(self.number, Node) else column[self.number]

    def combined(self, rows: Rows) -> list[Node]:
        depth = len(self.earlier)
        padded = [[*[0] * depth, *row][-depth:] for row in rows]
        return _combined([self.entry(column) for column in zip(*padded, strict=True)], self.earlier)


_Rule: TypeAlias = Callable[[_Stage], Nodes]


def _stages(field: Field, first: Nodes, count: int, rule: _Rule, cost: int) -> list[Nodes]:
    """`count` stages. Each after the first comes from `rule`, in about `cost` operations."""
    if count * cost <= (_MOST_UNROLLED_IF_INTERPRETED if field.is_interpreted else _MOST_UNROLLED):
        stages = [first]
        for number in range(1, count):
            stages.append(rule(_Stage(number, stages[:])))
        return stages
    size = len(first)

    def split(entries: Nodes) -> list[Nodes]:
        return [entries[start : start + size] for start in range(0, len(entries), size)]

    def step(state: tuple[Node, ...]) -> list[Node]:
        number, *entries = state
        return [increment(number), *entries[size:], *rule(_Stage(number, split(entries)))]

    graph = first[0].graph
    initial = (graph.constant(1), *[graph.constant(0)] * size * (count - 2), *first)
    return [first, *split(while_loop(graph, lambda state: state[0] < count, step, initial)[1:])]


def explicit_step(method: RungeKutta, field: Field, start: Point, h: Node) -> Step:
    def rule(stage: _Stage) -> Nodes:
        values = _plus(start.values, h, stage.combined(method.matrix))
        return field.at(field.rhs, start.time + h * stage.entry(method.nodes), values)

    count = len(method.nodes)
    stages = _stages(field, start.slopes, count, rule, operations(field.rhs) + count * len(field.rhs))
    before, values = (_plus(start.values, h, _combined(row, stages[: len(row)])) for row in method.matrix[-2:])
    weights = field.weights(h, start.values, values, None)
    fine, coarse = (_norm((h * entry for entry in _combined(row, stages)), weights) for row in method.errors)
    error = fine * fine / (fine * fine + 0.01 * coarse * coarse + 1e-30) ** 0.5
    rise, run = (_norm(map(Node.__sub__, *pair), weights) for pair in (stages[-2:], (before, values)))
    return Step(values, stages[-1], error, fine.call("max", coarse), abs(h) * rise / run, weights)


def _cost_of_jacobian(roots: Nodes, leaves: Nodes) -> int:
    """Forward mode visits each argument of a node once for each leaf below it. A sum only passes its terms on."""
    below = {leaf: 1 << position for position, leaf in enumerate(leaves)}
    cost = 0
    for node in walk(roots, below):
        below[node] = functools.reduce(operator.or_, (below[arg] for arg in node.args), 0)
        visits = sum(below[arg].bit_count() for arg in node.args)
        cost += visits - below[node].bit_count() * (node.op == "sum")
    return cost


class Linearisation(NamedTuple):
    """The derivatives of the slopes of the states that move, by those states and by time."""

    jacobian: Matrix
    by_time: Sequence[Node | None]
    blocks: list[Block]

    @staticmethod
    def of(system: System) -> "Linearisation | None":
        """None if a function has no derivative, or the code would be too long."""
        leaves = [system.states[position] for position in system.moving]
        columns = {leaf: column for column, leaf in enumerate(leaves)}
        # The derivatives' blocks repeat that of the states.
        most = MOST_OPERATIONS * (1 + max(Counter(i for i in system.settings.origins if i >= 0).values(), default=0))
        if _cost_of_jacobian(system.rhs, leaves) > most:
            return None
        try:
            rows = jacobian([system.rhs[position] for position in system.moving], [*leaves, system.time])
        except UnsupportedError:
            return None
        by_time = [row.pop(system.time, None) for row in rows]
        matrix = [{columns[leaf]: entry for leaf, entry in row.items()} for row in rows]
        blocks = ordering(matrix)
        return Linearisation(matrix, by_time, blocks) if sum(block.work for block in blocks) <= most else None

    def at(self, field: Field, point: Point) -> "Linearisation":
        entries = [*(entry for row in self.jacobian for entry in row.values()), *filter(None, self.by_time)]
        there = dict(zip(entries, field.at(entries, point.time, point.values), strict=True))
        matrix = [{column: there[entry] for column, entry in row.items()} for row in self.jacobian]
        return Linearisation(matrix, [entry and there[entry] for entry in self.by_time], self.blocks)

    def decay_rates(self, zero: Node) -> list[Node]:
        """How fast each state relaxes, alone or in an oscillation with another: sqrt(Σⱼ |Jᵢⱼ Jⱼᵢ|), in any units."""
        rates = []
        for i, row in enumerate(self.jacobian):
            loops = [abs(entry * self.jacobian[j][i]) for j, entry in row.items() if i in self.jacobian[j]]
            rates.append(zero.graph.sum(loops) ** 0.5 if loops else zero)
        return rates

    def spectral_bound(self, one: Node) -> Node:
        """From the square of |J|, whose norm does not overrate an oscillator as that of J would."""
        squares = []
        for block in (set(block.rows) for block in self.blocks):
            rows = {i: {j: abs(entry) for j, entry in self.jacobian[i].items() if j in block} for i in block}
            sums = {i: one.graph.sum(row.values()) for i, row in rows.items()}
            squares += [one.graph.sum(entry * sums[j] for j, entry in row.items()) for row in rows.values()]
        return largest(dict.fromkeys(squares)) ** 0.5


def rosenbrock_step(method: Rosenbrock, linear: Linearisation, field: Field, start: Point, h: Node) -> Step:
    linear, one, inverse = linear.at(field, start), h.graph.constant(1), 1 / h
    shift = inverse * (1 / method.gamma)
    matrix = [
        {j: -entry for j, entry in row.items()} | {i: shift - row[i] if i in row else shift}
        for i, row in enumerate(linear.jacobian)
    ]
    factors = Factors(matrix, linear.blocks)

    def solved(right: Nodes, weight: Operand) -> list[Node]:
        pairs = zip(right, linear.by_time, strict=True)
        is_timed = isinstance(weight, Node) or weight
        return factors.solve([entry + (h * weight) * drift if drift and is_timed else entry for entry, drift in pairs])

    def rule(stage: _Stage) -> Nodes:
        values = _plus(start.values, 1, stage.combined(method.matrix))
        slopes = field.at(field.rhs, start.time + h * stage.entry(method.nodes), values)
        return solved(_plus(slopes, inverse, stage.combined(method.coupling)), stage.entry(method.time_weights))

    count, entries = len(method.nodes), sum(map(len, matrix))
    cost = operations(field.rhs) + 2 * count * len(matrix) + 2 * entries
    stages = _stages(field, solved(start.slopes, method.time_weights[0]), count, rule, cost)
    values = _plus(_plus(start.values, 1, _combined(method.matrix[-1], stages[:-1])), 1, stages[-1])
    weights = field.weights(h, start.values, values, linear.decay_rates(h.graph.constant(0)))
    slopes = field.at(field.rhs, start.time + h, values)
    error = _norm(stages[-1], weights)
    return Step(values, slopes, error, error, abs(h) * linear.spectral_bound(one), weights)
