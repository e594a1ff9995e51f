"""An integrand's value at one point, for Leibniz's rule, where a part of it may overflow."""

from collections.abc import Sequence
from typing import Any

from ..ir.body import Problem, variables
from ..ir.graph import Node, substitute
from ..ir.loops import Tangents
from .full_range import is_lost, may_overflow, recomputed, suspects
from .problem import body_at, define_solver, linear_tangents, operands_of, pose


def value_at(output: Node, x: Node, point: Node, symbols: Sequence[Any]) -> Node:
    """`output` with `point` for the leaf `x`, as a node that has derivatives of any order."""
    if may_overflow([output]):
        return pose("Subs", [point], [x], [output], symbols)[0]
    return substitute([output], {x: point})[0]


def _build(node: Node) -> list[Node]:
    leaves, point = variables(node.graph, 1), operands_of(node)
    values, outputs = body_at(node, point), body_at(node, leaves)
    again = recomputed([*map(is_lost, values), *suspects([], outputs, leaves[0])], values, outputs, leaves, point)
    return [
        *(new.call("eq", new).select(new, old) for new, old in zip(again, values, strict=True)),
        node.graph.constant(0),
    ]


def _tangents(node: Node, directions: Sequence[Tangents]) -> list[Tangents]:
    return [[*linear_tangents(node, direction, direction[0]), None] for direction in directions]


def _meaning(problem: Problem, point: Sequence[Any], bound: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
    return [output.xreplace({bound[0]: point[0]}) for output in outputs]


define_solver("Subs", build=_build, tangents=_tangents, meaning=_meaning, failures=(), is_linear=True)
