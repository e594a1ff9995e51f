"""What all solvers share: their records, their nodes, and their bodies' values and tangents."""

from collections.abc import Callable, Sequence
from typing import Any

from ..ir.body import Problem, close, inline, items, variables
from ..ir.derivative import inline_with_tangents
from ..ir.graph import Node, Operand
from ..ir.loops import Nodes, Tangents
from ..ir.record import OPERATORS, VARIADIC, Requirement, define
from .full_range import constants_at_risk, may_come_back


def define_solver(
    name: str,
    *,
    build: Callable[[Node], Sequence[Operand]],
    tangents: Callable[[Node, Sequence[Tangents]], Sequence[Tangents]],
    meaning: Callable[..., Sequence[Any]],
    failures: tuple[str, ...],
    is_linear: bool = False,
    requirements: tuple[Requirement, ...] = (),
    runs_long: bool = False,
    needs_doubles: bool = False,
    rescaled: Callable[[Node, int], Node] | None = None,
) -> None:
    """Add a solver to the operator table. `Operator` says what the fields are."""
    define(
        name,
        arity=VARIADIC,
        attribute=Problem,
        build=build,
        tangents=tangents,
        meaning=meaning,
        failures=failures,
        is_linear=is_linear,
        requirements=requirements,
        runs_long=runs_long,
        needs_doubles=needs_doubles,
        rescaled=rescaled,
        has_body=True,
        several_results=True,
        is_structural=True,
        stays_real=False,
        kind="loop",
    )


def pose(
    op: str,
    operands: Nodes,
    bound: Nodes,
    outputs: Nodes,
    symbols: Sequence[Any],
    *,
    values: int | None = None,
    options: tuple[Any, ...] = (),
    hoist: bool = True,
) -> list[Node]:
    """The values of a new solver node, whose body gives `outputs` from `bound`. By default there is one for each."""
    hoist = hoist and not ((OPERATORS[op].is_linear or may_come_back(outputs)) and constants_at_risk(outputs, *bound))
    body, captured = close(outputs, bound, hoist="outside branches" if hoist else "leaves")
    problem = Problem(body, tuple(symbols), (len(outputs) if values is None else values) + 1, options)
    return items(outputs[0].graph.add(op, (*operands, *captured), problem))[:-1]


def operands_of(node: Node) -> Sequence[Node]:
    operands: Sequence[Node] = node.attr.split(node.args)[0]
    return operands


def body_at(node: Node, point: Nodes) -> list[Node]:
    """The outputs of a solver's body, with `point` for its variables."""
    return inline(node.attr.body.graph, node.graph, (*point, *node.attr.split(node.args)[1]))


def body_tangents(node: Node, point: Nodes, change: Tangents, direction: Tangents | None = None) -> list[Node | None]:
    """The tangents of those outputs, from the point's `change` and from a `direction` of the node's arguments."""
    captured = node.attr.split(node.args)[1]
    moved = node.attr.split(direction)[1] if direction else [None] * len(captured)
    return inline_with_tangents(node.attr.body.graph, (*point, *captured), (*change, *moved))[1]


def linear_tangents(node: Node, direction: Tangents, change: Node | None = None) -> list[Node | None]:
    """For a sum or an integral: the same solver on the body's tangent. `change` is that of its one variable."""
    bound = variables(node.graph, 1)
    return [
        tangent
        and pose(node.op, operands_of(node), bound, [tangent], node.attr.variables, options=node.attr.options)[0]
        for tangent in body_tangents(node, bound, [change], direction)
    ]


def first_failure(*failed: Node) -> Node:
    """A status: the number, from 1, of the first condition that holds, or 0."""
    status = failed[0].graph.constant(0)
    for number, condition in reversed(list(enumerate(failed, 1))):
        status = condition.select(number, status)
    return status
