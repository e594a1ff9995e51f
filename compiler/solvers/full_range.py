"""The overflow fallback inside a solver's iterations, for a part that overflows, as in xᵏ/k!."""

import functools
import operator
from collections.abc import Iterable

from ..ir.body import close, inline
from ..ir.expansion import expand_composites
from ..ir.graph import Graph, Node, substitute, walk
from ..ir.loops import Nodes, by_precision, is_finite, while_loop
from ..ir.record import OPERATORS
from ..lower.passes.range_loss import dependents_of
from ..lower.passes.rescaling import coming_back
from ..lower.passes.scaling import scale, without_exponents

_MOST_NODES = 500


def is_elementwise(nodes: Nodes) -> bool:
    """Whether they hold no solver, table of weights or user's function, so that a second copy costs little."""
    return not any(OPERATORS[n.op].several_results or n.op in ("gather", "function") for n in nodes)


def may_overflow(outputs: Nodes) -> bool:
    nodes = walk(outputs)
    return len(nodes) <= _MOST_NODES and is_elementwise(nodes) and any(OPERATORS[n.op].overflows for n in nodes)


def may_come_back(outputs: Nodes) -> bool:
    """Whether a part may overflow while they do not. Where they do too, a root finder or an ODE needs no help."""
    return may_overflow(outputs) and bool(coming_back(walk(outputs)))


def constants_at_risk(outputs: Nodes, *leaves: Node) -> list[Node]:
    """The parts that may overflow and hold no leaf, such as a density's gamma(a). They have to stay in the body."""
    nodes = walk(outputs) if may_overflow(outputs) else []
    varying = dependents_of(nodes, leaves)
    return [node for node in nodes if OPERATORS[node.op].overflows and node not in varying]


def is_lost(value: Node) -> Node:
    """Whether a value may have left the range."""
    return ~is_finite(value) | value.call("eq", 0)


def suspects(values: Nodes, outputs: Nodes, *leaves: Node) -> list[Node]:
    """Conditions under which the `values` of `outputs` have to be computed again."""
    return [*(~is_finite(value) for value in values), *map(is_lost, constants_at_risk(outputs, *leaves))]


def scaled_body(closed: Graph, *, keeps_exponents: bool = False) -> Graph:
    """`scale`, for a loop's body. A factorial's table is a vector, which a loop cannot carry."""
    graph = expand_composites(closed).rewrite(lambda new, node, args: args[2] if node.op == "look_up" else None)
    return scale(graph, keeps_exponents=keeps_exponents).rewrite(without_exponents)


def recomputed(rows: Iterable[Node], values: Nodes, outputs: Nodes, leaves: Nodes, point: Nodes) -> list[Node]:
    """`values`, but where any of `rows` holds, `outputs` in full range with `point` for their `leaves`.

    The conditional is a loop of at most one iteration.
    """
    graph, (body, captured) = values[0].graph, close(outputs, leaves, hoist="leaves")
    scaled = scaled_body(body.graph)

    def again(state: tuple[Node, ...]) -> Nodes:
        at = state[1 : 1 + len(point)]
        return graph.constant(0), *at, *inline(scaled, graph, (*at, *captured))

    # Mantissas need float64.
    first = (functools.reduce(operator.or_, rows).select(by_precision(graph, 0, 1), 0), *point, *values)
    return list(while_loop(graph, lambda state: state[0] > 0, again, first)[1 + len(point) :])


def in_full_range(outputs: Nodes, leaves: Nodes, point: Nodes, *, is_needed: bool) -> list[Node]:
    """`outputs` with `point` for their `leaves`; if that `is_needed`, computed again where a part has overflowed."""
    values = substitute(outputs, dict(zip(leaves, point, strict=True)))
    return (
        recomputed(suspects(values, outputs, *leaves), values, outputs, leaves, point)
        if is_needed and values
        else values
    )
