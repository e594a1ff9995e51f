"""Determinants and linear systems, as batched `torch.linalg` calls on a matrix's entries, row by row."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor

from ..ir.graph import Node
from ..ir.record import VARIADIC, define


class System(NamedTuple):
    """The first size² arguments are the matrix, and the next size·columns are the right-hand sides."""

    size: int
    columns: int = 0


def determinant(entries: Sequence[Node], size: int) -> Node:
    return entries[0].graph.add("det", tuple(entries), System(size))


def solve(entries: Sequence[Node], right: Sequence[Node], size: int) -> list[Node]:
    """The entries of M⁻¹F."""
    graph = entries[0].graph
    solution = graph.add("solve", (*entries, *right), System(size, len(right) // size))
    return [graph.add("item", (solution,), position) for position in range(len(right))]


def _matrix(entries: Sequence[Tensor], rows: int) -> Tensor:
    return torch.unflatten(torch.stack(torch.broadcast_tensors(*entries), -1), -1, (rows, -1))


def _det(*args: Any) -> Tensor:
    *entries, system = args
    matrix = _matrix(entries, system.size)
    # One matrix that is not finite would make the derivative's SVD fail for the whole batch.
    finite = matrix.isfinite().all(-1).all(-1)
    return torch.where(finite, torch.linalg.det(torch.where(finite[..., None, None], matrix, 0)), math.nan)


def _solve(*args: Any) -> tuple[Tensor, ...]:
    *entries, system = args
    # One stack gives both sides the same batch shape and dtype.
    stacked = _matrix(entries, 1)[..., 0, :]
    sides = stacked.split([system.size**2, system.size * system.columns], -1)
    matrix, right = (side.unflatten(-1, (system.size, -1)) for side in sides)
    # The `_ex` form gives infinities for a singular matrix, in its row alone, where `solve` raises.
    solution: Tensor = torch.linalg.solve_ex(matrix, right)[0]
    return solution.flatten(-2).unbind(-1)


def _det_meaning(*args: Any) -> sympy.Expr:
    *entries, system = args
    return sympy.Determinant(sympy.ImmutableMatrix(system.size, system.size, entries))


def _solve_meaning(*args: Any) -> tuple[sympy.Expr, ...]:
    """Cramer's rule, left unexpanded."""
    *entries, system = args
    n, columns = system
    matrix, right = entries[: n * n], entries[n * n :]
    return tuple(
        _det_meaning(*(right[k // n * columns + j] if k % n == i else matrix[k] for k in range(n * n)), system)
        / _det_meaning(*matrix, system)
        for i in range(n)
        for j in range(columns)
    )


def _det_tangent(node: Node, tangents: Sequence[Node | None]) -> Node:
    # One row at a time, which also holds where the matrix is singular.
    n, zero = node.attr.size, node.graph.constant(0)
    return node.graph.sum(
        determinant([(tangents[k] or zero) if k // n == row else node.args[k] for k in range(n * n)], n)
        for row in range(n)
        if any(tangents[row * n : (row + 1) * n])
    )


def _solve_tangent(node: Node, tangents: Sequence[Node | None]) -> Node:
    """M dX = dF - dM X."""
    graph, (n, columns) = node.graph, node.attr
    right = []
    for i in range(n):
        for j in range(columns):
            changes = [
                change * graph.add("item", (node,), k * columns + j)
                for k in range(n)
                if (change := tangents[i * n + k])
            ]
            right.append(graph.sum((tangents[n * n + i * columns + j] or 0, *changes), (1, *[-1] * len(changes))))
    return graph.add("solve", (*node.args[: n * n], *right), node.attr)


define(
    "det",
    meaning=_det_meaning,
    kernel=_det,
    tangent=_det_tangent,
    arity=VARIADIC,
    attribute=System,
    takes_complex_tensors=True,
)
define(
    "solve",
    meaning=_solve_meaning,
    kernel=_solve,
    tangent=_solve_tangent,
    arity=VARIADIC,
    attribute=System,
    takes_complex_tensors=True,
    several_results=True,
)
