"""An integrand where a part of it overflows, as in exp(x)/(exp(x) - 1)²: computed on mantissas and exponents."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import sympy

from ..ir.body import Problem, close, inline, variables
from ..ir.graph import Graph, Node, substitute, walk
from ..ir.loops import Nodes, Tangents, by_precision, is_finite, while_loop
from ..ir.record import OPERATORS
from ..lower.passes.expansion import expand_composites
from ..lower.passes.scaling import scale_portably
from .problem import body_at, define_solver, linear_tangents, operands_of, pose

_MOST_NODES, _LARGEST_GAMMA = 200, 170


def is_elementwise(nodes: Nodes) -> bool:
    """Whether they hold no solver, table of weights or user's function, so that a second copy costs little."""
    return not any(OPERATORS[n.op].several_results or n.op in ("gather", "function") for n in nodes)


def may_overflow(outputs: Nodes) -> bool:
    nodes = walk(outputs)
    return len(nodes) <= _MOST_NODES and is_elementwise(nodes) and any(OPERATORS[n.op].overflows for n in nodes)


def constants_at_risk(outputs: Nodes, x: Node) -> list[Node]:
    """The parts that may overflow and do not hold `x`, such as a density's gamma(a). They have to stay in the body."""
    nodes = walk(outputs) if may_overflow(outputs) else []
    varying = {x}
    for node in nodes:
        varying.update(() if varying.isdisjoint(node.args) else [node])
    return [node for node in nodes if OPERATORS[node.op].overflows and node not in varying]


def is_lost(value: Node) -> Node:
    """Whether a value may have left the range."""
    return ~is_finite(value) | value.call("eq", 0)


def _by_logarithm(graph: Graph, node: Node, args: tuple[Node, ...]) -> Node | None:
    if OPERATORS[node.op].sympy not in (sympy.gamma, sympy.factorial):
        return None
    x = args[0] if OPERATORS[node.op].sympy is sympy.gamma else args[0] + 1
    return (x > _LARGEST_GAMMA).select(x.call("loggamma").call("exp"), graph.rebuild(node, args))


def recomputed(rows: Iterable[Node], values: Nodes, outputs: Nodes, leaves: Nodes, point: Nodes) -> list[Node]:
    """`values`, but where any of `rows` holds, `outputs` in full range with `point` for their `leaves`."""
    graph, (body, captured) = values[0].graph, close(outputs, leaves, hoist="leaves")
    scaled = scale_portably(expand_composites(body.graph.rewrite(_by_logarithm)))

    def again(state: tuple[Node, ...]) -> Nodes:
        at = state[1 : 1 + len(point)]
        return graph.constant(0), *at, *inline(scaled, graph, (*at, *captured))

    # Mantissas need float64.
    first = (functools.reduce(operator.or_, rows).select(by_precision(graph, 0, 1), 0), *point, *values)
    return list(while_loop(graph, lambda state: state[0] > 0, again, first)[1 + len(point) :])


def value_at(output: Node, x: Node, point: Node, symbols: Sequence[Any]) -> Node:
    """`output` with `point` for the leaf `x`, as a node that has derivatives of any order."""
    if may_overflow([output]):
        return pose("Subs", [point], [x], [output], symbols, hoist=not constants_at_risk([output], x))[0]
    return substitute([output], {x: point})[0]


def _build(node: Node) -> list[Node]:
    leaves, point = variables(node.graph, 1), operands_of(node)
    values = body_at(node, point)
    again = recomputed(map(is_lost, values), values, body_at(node, leaves), leaves, point)
    return [
        *(new.call("eq", new).select(new, old) for new, old in zip(again, values, strict=True)),
        node.graph.constant(0),
    ]


def _tangents(node: Node, directions: Sequence[Tangents]) -> list[Tangents]:
    return [[*linear_tangents(node, direction, direction[0]), None] for direction in directions]


def _meaning(problem: Problem, point: Sequence[Any], bound: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
    return [output.xreplace({bound[0]: point[0]}) for output in outputs]


define_solver("Subs", build=_build, tangents=_tangents, meaning=_meaning, failures=(), is_linear=True)
