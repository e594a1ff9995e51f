"""Sort roots with a network of comparisons, which for four items is far quicker than `torch.sort`."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from symnet.compiler.ir.graph import Node
from symnet.polynomial.kernels import run

_NETWORKS = {1: (), 2: ((0, 1),), 3: ((0, 1), (1, 2), (0, 1)), 4: ((0, 1), (2, 3), (0, 2), (1, 3), (1, 2))}


def in_order(roots: Tensor, dtype: torch.dtype) -> Tensor:
    """Complex roots in the order that they have once rounded to `dtype`. Those too large for it come last, as inf."""
    parts = torch.view_as_real(roots).flatten(1)
    (result,) = run(_sort_complex, parts, parts.to(dtype).to(parts.dtype))
    return torch.view_as_complex(result.unflatten(1, (-1, 2)).contiguous())


def real_in_order(roots: Tensor, dtype: torch.dtype) -> Tensor:
    """The real roots that `dtype` can hold, ascending, then NaN."""
    largest = roots.real.new_full((1, 1), torch.finfo(dtype).max).expand(len(roots), 1)
    return run(_sort_real, torch.view_as_real(roots).flatten(1), largest)[0]


def _sort_complex(parts: Sequence[Node], rounded: Sequence[Node]) -> list[list[Node]]:
    items = []
    for x, y, rounded_x, rounded_y in zip(parts[::2], parts[1::2], rounded[::2], rounded[1::2], strict=True):
        lost = abs(rounded_x).call("eq", math.inf) | abs(rounded_y).call("eq", math.inf)
        items.append([lost.select(math.inf, rounded_x), lost.select(math.inf, x), _unsigned_zero(y, lost)])
    _sort(items, lambda a, b: (a[0] > b[0]) | (a[0].call("eq", b[0]) & (a[2] > b[2])))
    return [[part for _, x, y in items for part in (_unsigned_zero(x), y)]]


def _sort_real(parts: Sequence[Node], largest: Sequence[Node]) -> list[list[Node]]:
    items = [
        [(y.call("eq", 0) & (abs(x) <= largest[0])).select(x, math.inf)]
        for x, y in zip(parts[::2], parts[1::2], strict=True)
    ]
    _sort(items, lambda a, b: a[0] > b[0])
    return [[(x < math.inf).select(_unsigned_zero(x), math.nan) for (x,) in items]]


def _sort(items: list[list[Node]], is_after: Callable[[list[Node], list[Node]], Node]) -> None:
    for left, right in _NETWORKS[len(items)]:
        swap, pairs = is_after(items[left], items[right]), list(zip(items[left], items[right], strict=True))
        items[left], items[right] = [swap.select(b, a) for a, b in pairs], [swap.select(a, b) for a, b in pairs]


def _unsigned_zero(value: Node, or_else: Node | None = None) -> Node:
    is_zero = value.call("eq", 0)
    return (is_zero | or_else if or_else else is_zero).select(0, value)
