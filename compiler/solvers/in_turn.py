"""Derivatives in many directions from the code for one."""

from collections.abc import Callable

from ..ir.graph import Graph, Node
from ..ir.loops import Tangents, increment, while_loop


def in_turn(graph: Graph, count: int, width: int, row: Callable[[Node], Tangents]) -> list[Tangents]:
    """`row(0)`, ..., `row(count - 1)`, each of `width` entries, from a loop. An entry that is None stays None."""
    zero, found = graph.constant(0), list[Node | None]()

    def step(state: tuple[Node, ...]) -> list[Node]:
        found[:] = row(state[0])
        return [increment(state[0]), *state[1 + width :], *(entry or zero for entry in found)]

    _, *table = while_loop(graph, lambda state: state[0] < count, step, (zero,) * (1 + count * width))
    return [[entry and table[k * width + i] for i, entry in enumerate(found)] for k in range(count)]
