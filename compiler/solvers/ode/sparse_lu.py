"""Sparse LU factorisation, worked out when the formula is compiled.

Pivots are on the diagonal. That suits I - hJ: where one is too small, the step fails and a shorter one makes it large.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ...ir.graph import Node

# For each row, its entries that are not zero, by column.
Matrix: TypeAlias = Sequence[Mapping[int, Node]]


class Ordering(NamedTuple):
    """The diagonal blocks of the block triangular form, each in its order of elimination; and the multiplications."""

    blocks: list[list[int]]
    work: int


def _components(pattern: Sequence[Iterable[int]]) -> list[list[int]]:
    """The strongly connected components, each after those that it reads."""
    reads = np.eye(len(pattern), dtype=bool)
    for row, columns in enumerate(pattern):
        reads[row, list(columns)] = True
    for via in range(len(pattern)):
        reads[reads[:, via]] |= reads[via]
    blocks = {tuple(np.flatnonzero(row).tolist()): None for row in reads & reads.T}
    return [list(block) for block in sorted(blocks, key=lambda block: reads[block[0]].sum())]


def ordering(pattern: Sequence[Iterable[int]]) -> Ordering:
    """Markowitz's rule within each block: next comes the pivot that updates the fewest entries."""
    blocks, work = [], 0
    for block in _components(pattern):
        rows = {i: set(block).intersection(pattern[i]) - {i} for i in block}
        columns = {j: {i for i in block if j in rows[i]} for j in block}
        order = []
        while rows:
            pivot = min((len(rows[k]) * len(columns[k]), k) for k in rows)[1]
            right, below = rows.pop(pivot), columns.pop(pivot)
            for i in below:
                rows[i] = (rows[i] | right) - {i, pivot}
            for j in right:
                columns[j] = (columns[j] | below) - {j, pivot}
            order.append(pivot)
            work += len(right) * len(below)
        blocks.append(order)
    return Ordering(blocks, work)


def _less(first: Node | None, pairs: Sequence[tuple[Node, Node]]) -> Node:
    terms = [*([first] if first else []), *(a * b for a, b in pairs)]
    return terms[0].graph.sum(terms, [1] * bool(first) + [-1] * len(pairs))


class Factors:
    """L and U of each diagonal block. Equal blocks, as the sensitivities' are, become the same nodes."""

    def __init__(self, matrix: Matrix, blocks: Sequence[Sequence[int]]) -> None:
        self._blocks = blocks
        # What forward substitution subtracts: L, and the entries in earlier blocks.
        self._lower: dict[int, dict[int, Node]] = {}
        self._upper: dict[int, dict[int, Node]] = {}
        self._reciprocals: dict[int, Node] = {}
        for block in blocks:
            for position, i in enumerate(block):
                self._add_row(i, matrix[i], block[:position], set(block))

    def _add_row(self, i: int, row: Mapping[int, Node], earlier: Sequence[int], block: set[int]) -> None:
        updates: dict[int, list[tuple[Node, Node]]] = {j: [] for j in row if j in block}
        lower = self._lower[i] = {j: entry for j, entry in row.items() if j not in block}
        for k in earlier:
            if k in updates:
                lower[k] = _less(row.get(k), updates.pop(k)) * self._reciprocals[k]
                for j, entry in self._upper[k].items():
                    updates.setdefault(j, []).append((lower[k], entry))
        self._upper[i] = {j: _less(row.get(j), pairs) for j, pairs in updates.items()}
        self._reciprocals[i] = 1 / self._upper[i].pop(i)

    def solve(self, right: Sequence[Node]) -> list[Node]:
        x = list(right)
        for block in self._blocks:
            for i in block:
                x[i] = _less(x[i], [(entry, x[j]) for j, entry in self._lower[i].items()])
            for i in reversed(block):
                x[i] = _less(x[i], [(entry, x[j]) for j, entry in self._upper[i].items()]) * self._reciprocals[i]
        return x
