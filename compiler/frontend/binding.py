"""Importing an expression in which some symbols are bound."""

from collections.abc import Sequence
from typing import Any

from ..ir.body import variables
from ..ir.graph import Node, substitute
from .importer import Importer, Scope, Steps, Value, as_number, grid


def entries(value: Value) -> list[Node]:
    return [value] if isinstance(value, Node) else list(value.flat)


def shaped_like(value: Value, nodes: Sequence[Node]) -> Value:
    return nodes[0] if isinstance(value, Node) else grid(nodes, value.shape)


def recaptured(importer: Importer, value: Value, bound: dict[Any, Node]) -> Value:
    """`cse` lifts subexpressions out of a Sum or a Subs, variable and all. This binds the variable there too."""
    escaped = {node: bound[symbol] for symbol, node in importer.leaves.capture(bound)} if importer.met_cse else {}
    return shaped_like(value, substitute(entries(value), escaped)) if escaped else value


def import_body(
    importer: Importer, exprs: Sequence[Any], symbols: Sequence[Any], scope: Scope, user: Any
) -> Steps[tuple[list[Node], list[Node]]]:
    """For a solver: a new variable for each symbol, and `exprs` as numbers in them."""
    bound: dict[Any, Any] = dict(zip(symbols, variables(importer.graph, len(symbols)), strict=True))
    inside, outputs = scope.binding(bound), []
    for expr in exprs:
        outputs.append(as_number(recaptured(importer, (yield expr, inside), bound), user))
    return list(bound.values()), outputs
