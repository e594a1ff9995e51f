"""Sparse LU factorisation, worked out when the formula is compiled.

Pivots are on the diagonal. That suits I - hJ: where one is too small, the step fails and a shorter one makes it large.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ...ir.graph import Node
from ...ir.loops import Nodes, increment, while_loop

# For each row, its entries that are not zero, by column.
Matrix: TypeAlias = Sequence[Mapping[int, Node]]


# A block that takes more multiplications than this is inverted by a loop instead, if that is shorter.
_MOST_WRITTEN_OUT = 15_000


class Block(NamedTuple):
    """A diagonal block of the block triangular form, in its order of elimination."""

    rows: list[int]
    # The multiplications in its code.
    work: int
    is_inverted: bool


def _components(pattern: Sequence[Iterable[int]]) -> list[list[int]]:
    """The strongly connected components, each after those that it reads."""
    reads = np.eye(len(pattern), dtype=bool)
    for row, columns in enumerate(pattern):
        reads[row, list(columns)] = True
    for via in range(len(pattern)):
        reads[reads[:, via]] |= reads[via]
    blocks = {tuple(np.flatnonzero(row).tolist()): None for row in reads & reads.T}
    return [list(block) for block in sorted(blocks, key=lambda block: reads[block[0]].sum())]


def ordering(pattern: Sequence[Iterable[int]]) -> list[Block]:
    """Markowitz's rule within each block: next comes the pivot that updates the fewest entries."""
    blocks = []
    for block in _components(pattern):
        rows = {i: set(block).intersection(pattern[i]) - {i} for i in block}
        columns = {j: {i for i in block if j in rows[i]} for j in block}
        order, work = [], 0
        while rows:
            pivot = min((len(rows[k]) * len(columns[k]), k) for k in rows)[1]
            right, below = rows.pop(pivot), columns.pop(pivot)
            for i in below:
                rows[i] = (rows[i] | right) - {i, pivot}
            for j in right:
                columns[j] = (columns[j] | below) - {j, pivot}
            order.append(pivot)
            work += len(right) * len(below)
        is_inverted = work > max(_MOST_WRITTEN_OUT, 3 * len(order) ** 2)
        blocks.append(Block(order, 3 * len(order) ** 2 if is_inverted else work, is_inverted))
    return blocks


def _inverse(entries: Nodes, size: int) -> Nodes:
    """Gauss-Jordan elimination. Each trip pivots on the first entry, and moves its row and its column to the end."""

    def sweep(state: tuple[Node, ...]) -> list[Node]:
        (pivot, *top), *rows = (state[start : start + size] for start in range(1, size * size, size))
        reciprocal = 1 / pivot
        top, after = [entry * reciprocal for entry in top], [increment(state[0])]
        for first, *rest in rows:
            after += [*(entry - first * above for entry, above in zip(rest, top, strict=True)), -(first * reciprocal)]
        return [*after, *top, reciprocal]

    graph = entries[0].graph
    return while_loop(graph, lambda state: state[0] < size, sweep, (graph.constant(0), *entries))[1:]


def _less(first: Node | None, pairs: Sequence[tuple[Node, Node]]) -> Node:
    terms = [*([first] if first else []), *(a * b for a, b in pairs)]
    return terms[0].graph.sum(terms, [1] * bool(first) + [-1] * len(pairs))


class Factors:
    """L and U of each diagonal block. Equal blocks, as the sensitivities' are, become the same nodes."""

    def __init__(self, matrix: Matrix, blocks: Sequence[Block]) -> None:
        self._blocks = blocks
        # What forward substitution subtracts: L, and the entries in earlier blocks.
        self._lower: dict[int, dict[int, Node]] = {}
        self._upper: dict[int, dict[int, Node]] = {}
        self._reciprocals: dict[int, Node] = {}
        self._inverses: dict[int, Nodes] = {}
        for rows, _, is_inverted in blocks:
            if is_inverted:
                self._invert(matrix, rows)
                continue
            own = set(rows)
            for position, i in enumerate(rows):
                self._add_row(i, matrix[i], rows[:position], own)

    def _invert(self, matrix: Matrix, rows: Sequence[int]) -> None:
        zero, size, own = matrix[rows[0]][rows[0]].graph.constant(0), len(rows), set(rows)
        entries = _inverse([matrix[i].get(j, zero) for i in rows for j in rows], size)
        for position, i in enumerate(rows):
            self._lower[i] = {j: entry for j, entry in matrix[i].items() if j not in own}
            self._inverses[i] = entries[position * size : (position + 1) * size]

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
        for block, _, is_inverted in self._blocks:
            for i in block:
                x[i] = _less(x[i], [(entry, x[j]) for j, entry in self._lower[i].items()])
            given = [x[i] for i in block]
            for i in reversed(block):
                if is_inverted:
                    x[i] = x[i].graph.sum(map(Node.__mul__, self._inverses[i], given))
                    continue
                x[i] = _less(x[i], [(entry, x[j]) for j, entry in self._upper[i].items()]) * self._reciprocals[i]
        return x
