"""Determinants and linear systems, as batched `torch.linalg` calls on a matrix's entries, row by row."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor

from ..environment.torch_internals import (
    in_forward_mode,
    is_eager,
    is_exporting_to_onnx,
    is_recorded,
    may_branch_on,
    physical,
    transforms_active,
)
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


def _may_be_differentiated(value: Tensor) -> bool:
    """Whether a derivative may be taken, in a call that can look at its values."""
    if torch.compiler.is_compiling() or is_recorded() or value.is_meta:
        return False
    return value.requires_grad or transforms_active() or in_forward_mode()


def _singular_det(matrix: Tensor) -> Tensor:
    """0, with the derivatives of a determinant, which torch gives as 0 for a singular matrix.

    det(A + tP) is a polynomial in t, so det(A) is its mean over the roots of unity. P fills A's null space.
    """
    size, scale = matrix.shape[-1], torch.ones((), dtype=matrix.real.dtype, device=matrix.device)
    for axis in (-1, -2):
        largest = matrix.detach().abs().amax(axis, keepdim=True)
        largest = torch.where(largest > 0, largest, 1)
        matrix, scale = matrix / largest, scale * largest.prod(-1).prod(-1)
    left, spectrum, right = torch.linalg.svd(matrix.detach())
    filling = (left * (spectrum < torch.finfo(spectrum.dtype).eps ** 0.5).unsqueeze(-2)) @ right
    turns = torch.arange(size + 1, dtype=spectrum.dtype, device=matrix.device) * (2j * math.pi / (size + 1))
    mean = torch.linalg.det(matrix.unsqueeze(-3) + turns.exp()[:, None, None] * filling.unsqueeze(-3)).mean(-1)
    change: Tensor = (mean - mean.detach()) * scale
    return change if matrix.is_complex() else change.real


def _transposed(*args: Any) -> Tensor:
    *entries, system = args
    # torch factorises the transpose of what it is given. Pivoting within columns makes their scales harmless.
    return _matrix([entry for column in range(system.size) for entry in entries[column :: system.size]], system.size)


def _scaled_det(*args: Any) -> tuple[Tensor, Tensor]:
    """A mantissa and an exponent, which is 0 unless the determinant is near the ends of the range, or beyond them."""
    matrix = _transposed(*args)
    size, limit = matrix.shape[-1], math.log2(torch.finfo(matrix.dtype).max)
    can_branch = is_eager(matrix) and may_branch_on(matrix)
    value = _det(matrix) if can_branch else torch.linalg.det(matrix.detach())
    is_ordinary = value.detach().abs().log2().abs() < limit - 30
    if can_branch and is_ordinary.all():
        return value, torch.zeros_like(value)
    exponent = torch.zeros_like(value)

    def divided(bits: Tensor) -> Tensor:
        nonlocal exponent
        bits = torch.where(is_ordinary[..., None, None] | ~bits.isfinite(), 0, bits.floor())
        exponent = exponent + bits.sum((-1, -2))
        return matrix * (-(bits * 0.5).floor()).exp2() * (-(bits * 0.5).ceil()).exp2()

    for axis in (-1, -2):
        matrix = divided(matrix.detach().abs().amax(axis, keepdim=True).log2())
    if not is_exporting_to_onnx():
        # What is left is shared among the rows.
        rest = (torch.linalg.slogdet(matrix.detach())[1] / math.log(2)).round()[..., None, None]
        matrix = divided((rest + torch.arange(size, device=matrix.device)[:, None]) / size)
    return _det(matrix), exponent


def _det(matrix: Tensor) -> Tensor:
    # One matrix that is not finite would make the derivative's SVD fail for the whole batch.
    finite = matrix.isfinite().all(-1).all(-1)
    identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    matrix = torch.where(finite[..., None, None], matrix, identity)
    value = torch.linalg.det(matrix)
    if _may_be_differentiated(value) and physical(singular := value == 0).any():
        sides = (torch.where(rows[..., None, None], matrix, identity) for rows in (singular, ~singular))
        value = torch.where(singular, _singular_det(next(sides)), torch.linalg.det(next(sides)))
    return torch.where(finite, value, math.nan)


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


def _accepts(system: System, count: int) -> bool:
    are_counts = all(type(length) is int and length >= 0 for length in system)
    return are_counts and 0 < count == system.size * (system.size + system.columns)


define(
    "det",
    accepts=_accepts,
    meaning=_det_meaning,
    kernel=lambda *args: _det(_transposed(*args)),
    tangent=_det_tangent,
    arity=VARIADIC,
    attribute=System,
    takes_complex_tensors=True,
)
# It lasts only while tensor code is written.
define("scaled_det", kernel=_scaled_det, arity=VARIADIC, attribute=System, several_results=True, is_structural=True)
define(
    "solve",
    accepts=_accepts,
    meaning=_solve_meaning,
    kernel=_solve,
    tangent=_solve_tangent,
    arity=VARIADIC,
    attribute=System,
    takes_complex_tensors=True,
    several_results=True,
)
