"""A formula that holds differential equations, with its derivative in one direction, as a closed graph of loops.

The direction is an argument, and so is the solver's effort. One graph of about twice the system's size thus serves
every parameter and every tolerance, and a target can take several directions side by side, one in each lane.
"""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ...ir.body import close, inline, variables
from ...ir.derivative import push_forward
from ...ir.graph import Graph, Node, substitute
from ...ir.loops import Tangents
from ...lower.pipeline import simplified
from .guards import system_of
from .integration import Solution
from .sensitivity import solve_along
from .system import Effort, System


def _rows_of_solvers(graph: Graph) -> dict[Node, Node]:
    """For each differential equation that only some branches read, the condition under which one of those is taken."""
    order, solved = graph.ordered(), set[Node]()
    for node in order:
        if node.op == "ode" or not solved.isdisjoint(node.args):
            solved.add(node)
    uses: dict[Node, dict[Node | None, None]] = defaultdict(dict, {output: {None: None} for output in graph.outputs})
    found = {}
    for node in filter(solved.__contains__, reversed(order)):
        rows = None if None in uses[node] else functools.reduce(operator.or_, uses[node])
        branches: Sequence[Node | None] = [rows] * len(node.args)
        if node.op == "select" and node.args[0] not in solved:
            branches = [rows, *(rows & side if rows else side for side in (node.args[0], ~node.args[0]))]
        for arg, branch in zip(node.args, branches, strict=True):
            uses[arg][branch] = None
        if node.op == "ode" and rows:
            found[node] = rows
    return found


def _with_idle_rows(graph: Graph) -> Graph:
    """In the rows that do not read a differential equation, it ends where it starts."""
    rows, new = _rows_of_solvers(graph), dict[Node, Node]()
    for node in graph.ordered():
        args = [new[arg] for arg in node.args]
        if node in rows:
            args[0] = rows[node].select(args[0], args[1])
        new[node] = graph.rebuild(node, tuple(args))
    graph.outputs = tuple(new[output] for output in graph.outputs)
    return graph


def _simplified(system: System) -> System:
    bound = (system.time, *system.states)
    body, captured = close(system.rhs, bound, hoist="leaves")
    return replace(system, rhs=inline(simplified(body.graph), system.time.graph, (*bound, *captured)))


def _solved(node: Node, changes: Tangents, effort: Effort) -> tuple[Solution, Tangents]:
    """The states and their derivatives are NaN where the solver fails."""
    graph, count = node.graph, node.attr.results - 1
    # Stand-ins keep equal arguments apart, and hide from the solver what they are made of.
    args = [arg if arg.op == "constant" else variables(graph, 1)[0] for arg in node.args]
    direction = {arg: variables(graph, 1)[0] for arg, change in zip(args[1:], changes[1:], strict=True) if change}
    actual = dict(zip(args, node.args, strict=True))
    actual |= {direction[arg]: change for arg, change in zip(args[1:], changes[1:], strict=True) if change}
    system = replace(_simplified(system_of(graph.rebuild(node, tuple(args)), effort)), is_interpreted=True)
    (states, status, iterations), slopes = solve_along(system, {**direction}, count, changes[0])
    results = [status.call("eq", 0).select(own or 0, math.nan) for own in (*states, *slopes)]
    status, iterations, *results = substitute([status, iterations, *results], actual)
    return Solution(results[:count], status, iterations), results[count:]


def along(formula: Graph, effort: Sequence[int], direction: dict[int, int]) -> Graph:
    """A graph for the formula's derivatives, if there is a `direction`; its values; the status; and the iterations.

    `formula` is closed. `effort` has the positions of the further arguments that make an `Effort`. `direction` maps
    the positions of some arguments to those of their derivatives.
    """
    graph, formula = Graph(), _with_idle_rows(simplified(formula))

    def argument(position: int) -> Node:
        return graph.add("argument", (), position)

    new: dict[Node, Node] = {}
    changes: dict[Node, Node | None] = {argument(own): argument(change) for own, change in direction.items()}
    status = iterations = graph.constant(0)
    for node in formula.ordered():
        if node.op == "item" and node.args[0].op == "ode":
            new[node] = new[node.args[0]].args[node.attr]
            continue
        new[node] = graph.rebuild(node, tuple(new[arg] for arg in node.args))
        if node.op == "ode":
            given = push_forward(new[node].args, changes)
            solution, slopes = _solved(new[node], given, Effort(*map(argument, effort)))
            changes |= zip(solution.states, slopes if any(given) else [None] * len(slopes), strict=True)
            new[node] = graph.add("tuple", (*solution.states, solution.status))
            status, iterations = status.call("max", solution.status), iterations.call("max", solution.iterations)
    values = [new[output] for output in formula.outputs]
    slopes = [slope or graph.constant(0) for slope in push_forward(values, changes)] if direction else []
    graph.outputs = (*slopes, *values, status, iterations)
    return graph


def spans(formula: Graph) -> Graph:
    """A closed graph for the time from the start to the end, summed over the formula's differential equations.

    Those that depend on another's solution are left out.
    """
    graph, solved, lengths = _with_idle_rows(simplified(formula)), set[Node](), []
    for node in graph.ordered():
        if node.op == "ode" and solved.isdisjoint(node.args[:2]):
            lengths.append(node.args[0] - node.args[1])
        if node.op == "ode" or not solved.isdisjoint(node.args):
            solved.add(node)
    graph.outputs = (graph.sum(lengths),)
    return graph
