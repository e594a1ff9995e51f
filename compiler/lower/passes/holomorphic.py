"""A special function of complex values as one node from real parts to real parts, which real passes can handle."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...ir.expansion import expand_composites
from ...ir.graph import Graph, Node
from ...ir.record import OPERATORS, VARIADIC, define, no_derivative
from ...operators.bridge import COMPLEX
from ...operators.pair import Pair
from ...operators.scaled_special import scaled_by_recipe
from .complex_split import on_pairs

_PARTS = ("real_part", "imaginary_part")


def holomorphic_source(node: Node) -> Node | None:
    """The call of a complex special function whose real or imaginary part `node` is."""
    source = node.args[0] if node.op in _PARTS else node
    while source.op == "guard":
        source = source.args[1]
    return source if node.op in _PARTS and source.op.startswith(COMPLEX) else None


def _parts_of(whole: Node) -> Sequence[Node]:
    while whole.op == "guard":
        whole = whole.args[1]
    if whole.op == "join":
        return whole.args
    if OPERATORS[whole.op].may_alias or whole.op == "det" or whole.op.startswith(COMPLEX):
        return [_as_item(part) or part for part in map(whole.call, _PARTS)]
    return whole, whole.graph.constant(0)


def _as_item(node: Node) -> Node | None:
    source = holomorphic_source(node)
    if source is None:
        return None
    parts = tuple(part for arg in source.args for part in _parts_of(arg))
    call = node.graph.add("holomorphic", parts, source.op.removeprefix(COMPLEX))
    return node.graph.add("item", (call,), _PARTS.index(node.op))


def with_real_calls(graph: Graph) -> Graph:
    """`graph` with `holomorphic` nodes for its special functions of complex tensors."""
    if not any(op.startswith(COMPLEX) for op in graph.ops):
        return graph
    return graph.rewrite(lambda new, node, args: _as_item(new.rebuild(node, args)))


def _kernel(*args: Any) -> tuple[Tensor, Tensor]:
    *parts, name = args
    parts, kernel = torch.broadcast_tensors(*parts), OPERATORS[COMPLEX + name].kernel
    assert kernel is not None
    value = kernel(*map(torch.complex, parts[::2], parts[1::2]))
    return value.real, value.imag


def _derivative(node: Node, position: int) -> Pair | None:
    closed, partials = Graph(), OPERATORS[node.attr].partials
    assert partials is not None
    partial = partials(*(closed.add("argument", (), i) for i in range(len(node.args) // 2 + 1)))[position]
    if isinstance(partial, str):
        raise no_derivative(node.attr, position)
    if partial is None:
        return None
    closed.outputs = (closed.lift(partial),)
    parts = (*(node.graph.add("item", (node,), part) for part in (0, 1)), *node.args)
    pairs = [Pair(re, None if im.is_number(0) else im) for re, im in zip(parts[::2], parts[1::2], strict=True)]
    return on_pairs(expand_composites(closed, keep_complex_forms=True), pairs)[0]


def _tangents(node: Node, directions: Sequence[Sequence[Node | None]]) -> list[Sequence[Node | None]]:
    found: list[Sequence[Node | None]] = []
    for tangents in directions:
        changes = enumerate(zip(tangents[::2], tangents[1::2], strict=True))
        terms = [
            derivative * Pair(*change) for i, change in changes if any(change) and (derivative := _derivative(node, i))
        ]
        found.append(sum(terms[1:], terms[0]).parts if terms else (None, None))
    return found


# It carries the function's name, and has a real and an imaginary part for each argument and for its value.
define(
    "holomorphic",
    arity=VARIADIC,
    attribute=str,
    kernel=_kernel,
    tangents=_tangents,
    scaled=lambda *args: scaled_by_recipe(args[-1], args[:-1], is_complex=True),
    several_results=True,
    is_structural=True,
)
