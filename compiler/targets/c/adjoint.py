"""Reverse-mode derivatives of a routine, as another routine. Every rule comes from the operator table."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from ...ir.derivative import chain, partials
from ...ir.graph import Graph, Node, walk
from ...ir.record import Partial
from ...operators import OPERATORS
from .driver import Column, Flag, Port
from .elimination import eliminate
from .routine import NoKernel, Routine

# torch's graph ends at these, as it does at a condition.
_DETACHED = ("detach", "sign_of")


def _passes_gradient(node: Node) -> bool:
    return node.op not in _DETACHED and not (node.op in OPERATORS and OPERATORS[node.op].is_condition)


def varying_nodes(graph: Graph, wanted: Collection[int]) -> set[Node]:
    """The nodes that would require a gradient in the torch code, if the `wanted` operands did."""
    varying: set[Node] = set()
    for node in graph.ordered():
        if node.attr.port in wanted if node.op == "input" else not varying.isdisjoint(node.args):
            varying.update([node] * _passes_gradient(node))
    return varying


def _partials(node: Node, varying: Collection[Node]) -> Sequence[Partial]:
    operator = OPERATORS.get(node.op)
    if not operator or operator.partials or not operator.tangent:
        return partials(node)
    one, positions = node.graph.constant(1), range(len(node.args))
    return [
        operator.tangent(node, [one if j == i else None for j in positions]) if node.args[i] in varying else None
        for i in positions
    ]


def _pulled_back(partial: Node, change: Node) -> Node:
    # One division rounds once, and cannot overflow where the reciprocal would.
    if partial.op == "product" and partial.attr == (-1,):
        return change / partial.args[0]
    return chain(partial, change)


def _gradient_port(operand: Port, number: int, written: int) -> Port:
    entries = math.prod(operand.shape) * (2 if operand.flags & Flag.COMPLEX else 1)
    is_whole = written == entries and not operand.flags & Flag.OPEN_ENDED
    return Port(operand.shape, Flag.NONE if is_whole else Flag.SPARSE, number)


def adjoint_of(routine: Routine, wanted: Collection[int], seeded: Sequence[int]) -> Routine:
    """From the operands and the gradients of the `seeded` results, to the gradients of the `wanted` operands.

    It computes the forward values again, which costs less than keeping them in memory. An operand that those
    results do not depend on has no gradient among the results. A branch's `guard` nodes stop whatever comes back
    from the rows where it is not taken, just as they do in the torch code.
    """
    # A copy, since nodes are added to it.
    graph = eliminate(routine.graph, "solve").rewrite(lambda *_: None)
    varying = varying_nodes(graph, wanted)
    seed_ports = {result: port for port, result in enumerate(seeded, len(routine.operands))}
    terms: dict[Node, list[Node]] = defaultdict(list)
    for column, output in zip(routine.writes, graph.outputs, strict=True):
        if column.port in seed_ports and output in varying:
            terms[output].append(graph.add("input", (), column._replace(port=seed_ports[column.port])))

    gradients: dict[Column, Node] = {}
    reached = walk(list(terms), set(graph.ordered()) - varying)
    for node in reversed(reached):
        if node.op == "input":
            gradients[node.attr] = graph.sum(terms[node])
        elif node in terms:
            change = graph.sum(terms[node])
            for arg, partial in zip(node.args, _partials(node, varying), strict=True):
                if arg in varying and isinstance(partial, str):
                    raise NoKernel(f"the derivative of {node.op}")
                if arg in varying and partial is not None and not isinstance(partial, str):
                    terms[arg].append(_pulled_back(graph.lift(partial), change))

    entries = Counter(column.port for column in gradients)
    ports = {port: result for result, port in enumerate(sorted(entries))}
    columns = sorted(gradients)
    graph.outputs = tuple(gradients[column] for column in columns)
    return Routine(
        graph,
        (*routine.operands, *(routine.results[result] for result in seeded)),
        tuple(_gradient_port(routine.operands[port], port, entries[port]) for port in ports),
        tuple(column._replace(port=ports[column.port]) for column in columns),
    )
