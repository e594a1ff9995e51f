"""Reverse-mode derivatives of a routine, as another routine."""

import math
from collections import Counter
from collections.abc import Collection, Sequence

from symnet.errors import UnsupportedError

from ...ir.derivative import dependents, pull_back
from ...ir.graph import Graph, Node
from .driver import Column, Flag, Port
from .elimination import eliminate
from .routine import NoKernel, Routine


def _wanted_inputs(graph: Graph, wanted: Collection[int]) -> set[Node]:
    return {node for node in graph.ordered() if type(node.attr) is Column and node.attr.port in wanted}


def varying_nodes(graph: Graph, wanted: Collection[int]) -> set[Node]:
    """The nodes that would require a gradient in the torch code, if the `wanted` operands did."""
    return dependents(graph.ordered(), _wanted_inputs(graph, wanted))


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
    seed_ports = {result: port for port, result in enumerate(seeded, len(routine.operands))}
    seeds = [
        (output, graph.add("input", (), column._replace(port=seed_ports[column.port])))
        for column, output in zip(routine.writes, graph.outputs, strict=True)
        if column.port in seed_ports
    ]
    try:
        gradients = {leaf.attr: value for leaf, value in pull_back(seeds, _wanted_inputs(graph, wanted)).items()}
    except UnsupportedError as error:
        raise NoKernel(str(error)) from None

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
