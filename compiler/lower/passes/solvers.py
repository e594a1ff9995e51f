"""Solvers become subroutines, whose loops' arithmetic is lowered like any other."""

import functools
from collections.abc import Callable
from typing import Any

from ...ir.graph import Graph, Node
from ...ir.record import OPERATORS
from ...ir.subroutine import Subroutine


class Subroutines(dict[Any, Subroutine]):
    """Those made so far. An outer solver has many copies of an inner one, which is then lowered only once."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Its members refer back to it, so they could not be hashed while a copy is being made.
        return Subroutines, ()


def lower_solvers(
    graph: Graph, lower: Callable[..., Graph], *, in_subroutine: bool, known: Subroutines | None
) -> Graph:
    """`lower` is for closed graphs. A loop outside any solver gets a subroutine too, which differentiates it."""
    if not any(OPERATORS[op].has_body for op in graph.ops):
        return graph
    made = Subroutines() if known is None else known
    inside, outside = (functools.partial(lower, in_subroutine=flag, subroutines=made) for flag in (True, False))
    long_inside = functools.partial(inside, is_long=True)

    def rule(new: Graph, node: Node, args: tuple[Node, ...]) -> Node | None:
        if not OPERATORS[node.op].has_body:
            return None
        if node.op == "loop" and in_subroutine:
            return new.add("loop", args, node.attr.mapped(inside))
        constants = tuple(arg.attr if arg.op == "constant" else None for arg in args)
        own = long_inside if OPERATORS[node.op].runs_long else inside
        subroutine = Subroutine(node.op, node.attr, constants, own, outside)
        # The types tell 2 from 2.0.
        return new.add("subroutine", args, made.setdefault((subroutine, *map(type, constants)), subroutine))

    return graph.rewrite(rule)
