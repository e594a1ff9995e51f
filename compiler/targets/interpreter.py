"""The interpreter: a graph's values, in whatever numbers the caller computes with."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from ..ir.graph import Node, as_float, walk
from ..ir.record import OPERATORS

Value = TypeVar("Value")


def interpret(
    roots: Sequence[Node], apply: Callable[[Node, list[Value]], Value], known: dict[Node, Value] | None = None
) -> dict[Node, Value]:
    """The value of each node that `roots` need. `apply(node, its arguments' values)` gives those not yet `known`."""
    values = {} if known is None else known
    for node in walk(roots, values):
        values[node] = apply(node, [values[arg] for arg in node.args])
    return values


def on_tensors(like: Tensor) -> Callable[[Node, list[Any]], Any]:
    """`apply` for a graph of constants and operators with kernels, in the dtype and on the device of `like`."""

    def apply(node: Node, args: list[Any]) -> Any:
        if node.op == "constant":
            return like.new_full((), as_float(node.attr))
        kernel = OPERATORS[node.op].kernel
        assert kernel is not None, node
        return kernel(*args) if node.attr is None else kernel(*args, node.attr)

    return apply
