"""Solvers become subroutines, whose loops' arithmetic is lowered like any other."""

import functools
from collections.abc import Callable

from ...ir.graph import Graph, Node
from ...ir.record import OPERATORS
from ...ir.subroutine import Subroutine


def lower_solvers(graph: Graph, lower: Callable[..., Graph], *, in_subroutine: bool) -> Graph:
    """`lower` is for closed graphs. A loop outside any solver gets a subroutine too, which differentiates it."""
    if not any(OPERATORS[op].has_body for op in graph.ops):
        return graph
    inside, outside = (functools.partial(lower, in_subroutine=flag) for flag in (True, False))

    def rule(new: Graph, node: Node, args: tuple[Node, ...]) -> Node | None:
        if not OPERATORS[node.op].has_body:
            return None
        if node.op == "loop" and in_subroutine:
            return new.add("loop", args, node.attr.mapped(inside))
        constants = tuple(arg.attr if arg.op == "constant" else None for arg in args)
        return new.add("subroutine", args, Subroutine(node.op, node.attr, constants, inside, outside))

    return graph.rewrite(rule)
