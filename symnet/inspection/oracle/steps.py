"""A SymPy expression as a flat list of steps, for the oracle. It shares nothing with the compiler's own reading."""

from collections.abc import Hashable, Sequence
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

import sympy as sp
from sympy.core.function import AppliedUndef
from sympy.core.relational import Relational
from sympy.logic.boolalg import BooleanAtom, BooleanFunction
from sympy.matrices.expressions.matexpr import MatrixElement

from symnet.errors import UnsupportedError
from symnet.inspection.oracle.functions import function_of


class Kind(Enum):
    INPUT = auto()
    CONSTANT = auto()
    SUM = auto()
    PRODUCT = auto()
    POWER = auto()
    FUNCTION = auto()
    SLOPE = auto()  # a derivative for which SymPy has no formula
    PIVOTED = auto()
    EXTREMUM = auto()
    PIECEWISE = auto()
    RELATION = auto()
    LOGIC = auto()


class Step(NamedTuple):
    kind: Kind
    operands: tuple[int, ...]
    detail: Any = None


class _Pivoted(sp.Expr):  # type: ignore[misc, unused-ignore]
    """A matrix entry, then its column. Elimination rounds the entry as if it were the largest there."""

    is_commutative = True


_LARGEST_DETERMINANT = 12
_KINDS = (
    (_Pivoted, Kind.PIVOTED),
    (sp.Add, Kind.SUM),
    (sp.Mul, Kind.PRODUCT),
    (sp.Pow, Kind.POWER),
    ((sp.Max, sp.Min), Kind.EXTREMUM),
    (sp.Piecewise, Kind.PIECEWISE),
    (Relational, Kind.RELATION),
    (BooleanFunction, Kind.LOGIC),
    (sp.Function, Kind.FUNCTION),
)


class Steps:
    """Steps in the order of evaluation. Equal steps are stored once."""

    def __init__(self, is_complex: bool) -> None:
        self.is_complex = is_complex
        self.all: list[Step] = []
        self.varies: list[bool] = []
        self._places: dict[Hashable, int] = {}

    def add(self, kind: Kind, operands: Sequence[int] = (), detail: Any = None) -> int:
        step = Step(kind, tuple(operands), detail)
        if step not in self._places:
            self._places[step] = len(self.all)
            self.all.append(step)
            self.varies.append(kind is Kind.INPUT or any(self.varies[operand] for operand in operands))
        return self._places[step]

    def read(self, roots: Sequence[sp.Basic], leaves: dict[sp.Basic | str, int]) -> list[int]:
        """Add the steps of some expressions, whose leaves (or their names) are steps already."""
        leaf_types = {type(leaf) for leaf in leaves}
        places: dict[int, int] = {}
        parts: dict[int, tuple[sp.Basic, Kind | None, Sequence[sp.Basic]]] = {}  # keeps each id's object alive
        stack = list(roots)
        while stack:
            node = stack[-1]
            if id(node) in places:
                stack.pop()
            elif id(node) in parts:
                _, kind, operands = parts[id(node)]
                places[id(node)] = self._join(node, kind, [places[id(operand)] for operand in operands])
            else:
                key = node if type(node) in leaf_types and node in leaves else node.name if node.is_Symbol else None
                if key in leaves:
                    parts[id(node)], places[id(node)] = (node, None, ()), leaves[key]
                else:
                    parts[id(node)] = (node, *_split(node))
                    stack.extend(parts[id(node)][2])
        return [places[id(root)] for root in roots]

    def _join(self, node: sp.Basic, kind: Kind | None, operands: list[int]) -> int:
        if kind is None:
            return operands[0]
        if kind is Kind.CONSTANT:
            return self.add(kind, (), sp.Integer(bool(node)) if isinstance(node, BooleanAtom) else node)
        if kind is Kind.FUNCTION:
            fixed = tuple(argument if _is_fixed(argument) else None for argument in node.args)
            return self.add(kind, operands, function_of(node.func, fixed, self.is_complex))
        return self.add(kind, operands, node.func if kind in (Kind.EXTREMUM, Kind.RELATION, Kind.LOGIC) else None)


def entries(expr: Any) -> list[sp.Basic]:
    """The scalar expressions in a formula, list, dict, matrix or array, in row-major order."""
    if isinstance(expr, dict):
        expr = list(expr.values())
    if isinstance(expr, sp.MatrixExpr) and not isinstance(expr, sp.MatrixBase):
        expr = expr.as_explicit()
    if isinstance(expr, sp.MatrixBase | sp.NDimArray):
        expr = expr.tolist()
    if isinstance(expr, list | tuple | sp.Tuple):
        return [entry for part in expr for entry in entries(part)]
    return [expr if isinstance(expr, sp.Basic) else sp.sympify(expr, strict=True)]


def _is_fixed(argument: sp.Basic) -> bool:
    """An order, a degree or a table of them: exact, and no operand."""
    if argument.is_Rational:
        return bool(argument.q <= 2 and abs(argument.p) <= 1000)
    return not isinstance(argument, sp.Expr)


def _split(node: sp.Basic) -> tuple[Kind | None, Sequence[sp.Basic]]:
    """A node's kind and operands; or no kind, and one expression that means the same."""
    if isinstance(node, sp.Indexed) and isinstance(node.base, sp.NDimArray):
        return None, [_look_up(node.base, node.indices)]
    if isinstance(node, sp.Symbol | sp.Indexed | AppliedUndef):
        raise UnsupportedError(
            f"SymPy has no value for {node.name}, so there is nothing exact to compare with. "
            "Give verify the formula that is meant, as expr="
        )
    if isinstance(node, BooleanAtom) or (node.is_Atom and node.is_number):
        return Kind.CONSTANT, ()
    if isinstance(node, sp.UnevaluatedExpr):
        return None, node.args
    if isinstance(node, sp.Determinant):
        return None, [_by_minors(node.arg.as_explicit())]
    if isinstance(node, sp.Contains):
        return None, [node.args[1].as_relational(node.args[0])]
    kind = next((kind for types, kind in _KINDS if isinstance(node, types)), None)
    if kind is Kind.PIECEWISE:
        return kind, [part for branch in node.args for part in branch.args]
    if kind is Kind.FUNCTION:
        operands = [argument for argument in node.args if not _is_fixed(argument)]
        return (kind, operands) if operands else (Kind.CONSTANT, ())
    if kind:
        return kind, node.args
    written_out = _write_out(node)
    if written_out != node:
        return None, [written_out]
    if node.is_number:
        return Kind.CONSTANT, ()
    raise UnsupportedError(
        f"SymPy cannot evaluate this {type(node).__name__}, so there is nothing exact to compare with"
    )


def _by_minors(matrix: sp.MatrixBase) -> sp.Expr:
    """Laplace's expansion, with each minor written once."""
    size = matrix.rows
    if size > _LARGEST_DETERMINANT:
        raise UnsupportedError(f"determinants are checked up to {_LARGEST_DETERMINANT} rows, and this one has {size}")
    rows = [[_Pivoted(matrix[row, column], *matrix[:, column]) for column in range(size)] for row in range(size)]

    @cache
    def minor(columns: tuple[int, ...]) -> sp.Expr:
        terms = (
            sp.Mul((-1) ** at, rows[-len(columns)][column], minor(columns[:at] + columns[at + 1 :]), evaluate=False)
            for at, column in enumerate(columns)
        )
        return sp.Add(*terms, evaluate=False) if columns else sp.S.One

    return minor(tuple(range(size)))


def _look_up(table: sp.NDimArray, indices: Sequence[sp.Expr]) -> sp.Expr:
    if not indices:
        return table
    first, *rest = indices
    cases = [(_look_up(table[place], rest), sp.Eq(first, place, evaluate=False)) for place in range(table.shape[0])]
    return sp.Piecewise(*cases, evaluate=False)


def _write_out(node: sp.Basic) -> sp.Basic:
    """Sums, derivatives, traces and the like in terms of scalars."""
    if isinstance(node, sp.Sum | sp.Product):
        index, low, high = node.limits[-1]
        if low.is_Integer and high.is_Integer and low <= high:
            body = node.func(node.function, *node.limits[:-1]) if node.limits[:-1] else node.function
            combine = sp.Add if isinstance(node, sp.Sum) else sp.Mul
            return combine(*(body.subs(index, value) for value in range(low, high + 1)), evaluate=False)
    if isinstance(node, MatrixElement | sp.Trace) and isinstance(node.args[0], sp.MatrixExpr):
        node = node.func(node.args[0].as_explicit(), *node.args[1:])
    return node.doit()
