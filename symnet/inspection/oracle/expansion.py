"""Determinants, derivatives and the like, written out in the scalars that the oracle has steps for."""

from functools import cache
from typing import Any

import sympy as sp
from sympy.matrices.expressions.matexpr import MatrixElement

from symnet.compiler.frontend.statistics import is_statistic
from symnet.errors import UnsupportedError

_LARGEST_DETERMINANT = 12


class Pivoted(sp.Expr):  # type: ignore[misc, unused-ignore]
    """A matrix entry, then its column. Elimination rounds the entry as if it were the largest there."""

    is_commutative = True


def _by_minors(matrix: sp.MatrixBase) -> sp.Expr:
    """Laplace's expansion, with each minor written once."""
    size = matrix.rows
    if size > _LARGEST_DETERMINANT:
        raise UnsupportedError(f"determinants are checked up to {_LARGEST_DETERMINANT} rows, and this one has {size}")
    rows = [[Pivoted(matrix[row, column], *matrix[:, column]) for column in range(size)] for row in range(size)]

    @cache
    def minor(columns: tuple[int, ...]) -> sp.Expr:
        terms = (
            sp.Mul((-1) ** at, rows[-len(columns)][column], minor(columns[:at] + columns[at + 1 :]), evaluate=False)
            for at, column in enumerate(columns)
        )
        return sp.Add(*terms, evaluate=False) if columns else sp.S.One

    return minor(tuple(range(size)))


def write_out(node: sp.Basic) -> Any:
    """Derivatives, traces and the like in terms of scalars."""
    if isinstance(node, sp.UnevaluatedExpr):
        return node.args[0]
    if isinstance(node, sp.Determinant):
        return _by_minors(node.arg.as_explicit())
    if isinstance(node, sp.Contains):
        return node.args[1].as_relational(node.args[0])
    if isinstance(node, MatrixElement | sp.Trace) and isinstance(node.args[0], sp.MatrixExpr):
        node = node.func(node.args[0].as_explicit(), *node.args[1:])
    if any(map(is_statistic, sp.preorder_traversal(node))):
        raise UnsupportedError("SymPy may never finish working out an expectation. Give verify a closed form, as expr=")
    return node.doit()
