"""Sort roots with a network of comparisons, which for four items is far quicker than `torch.sort`."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from symnet.polynomial.program import Condition, Value, run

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


def _sort_complex(parts: Sequence[Value], rounded: Sequence[Value]) -> list[list[Value]]:
    items = []
    for x, y, rounded_x, rounded_y in zip(parts[::2], parts[1::2], rounded[::2], rounded[1::2], strict=True):
        lost = abs(rounded_x).equals(math.inf) | abs(rounded_y).equals(math.inf)
        items.append([x.choose(lost, math.inf, rounded_x), x.choose(lost, math.inf, x), _unsigned_zero(y, lost)])
    _sort(items, lambda a, b: (a[0] > b[0]) | (a[0].equals(b[0]) & (a[2] > b[2])))
    return [[part for _, x, y in items for part in (_unsigned_zero(x), y)]]


def _sort_real(parts: Sequence[Value], largest: Sequence[Value]) -> list[list[Value]]:
    items = [
        [x.where(y.equals(0) & (abs(x) <= largest[0]), math.inf)] for x, y in zip(parts[::2], parts[1::2], strict=True)
    ]
    _sort(items, lambda a, b: a[0] > b[0])
    return [[_unsigned_zero(x).where(x < math.inf, math.nan) for (x,) in items]]


def _sort(items: list[list[Value]], is_after: Callable[[list[Value], list[Value]], Condition]) -> None:
    for left, right in _NETWORKS[len(items)]:
        swap, pairs = is_after(items[left], items[right]), list(zip(items[left], items[right], strict=True))
        items[left], items[right] = [b.where(swap, a) for a, b in pairs], [a.where(swap, b) for a, b in pairs]


def _unsigned_zero(value: Value, or_else: Condition = False) -> Value:
    return value.choose(value.equals(0) | or_else, 0, value)
