"""From a SymPy expression, or a parsed text, to the oracle's steps. It shares nothing with the compiler's importer."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import sympy as sp
from sympy.codegen import cfunctions
from sympy.core.function import AppliedUndef
from sympy.core.relational import Relational
from sympy.logic.boolalg import BooleanAtom, BooleanFunction
from sympy.matrices.expressions.matexpr import MatrixElement

from symnet.compiler.solvers.matrix_exponential import written_out
from symnet.errors import UnsupportedError
from symnet.inspection.oracle.error_bounds import Arithmetic
from symnet.inspection.oracle.expansion import Pivoted, write_out
from symnet.inspection.oracle.functions import function_of
from symnet.inspection.oracle.numerical import is_numerical, numerical_of
from symnet.inspection.oracle.steps import ARITHMETIC, Kind, Steps

# The step of each leaf, which may be given by its name.
Scope = Mapping[Any, int]
# A node's operands, and what makes its step of theirs.
Split = tuple[Sequence[Any], Callable[[list[int]], int]]


class Let(NamedTuple):
    """An expression that uses names for subexpressions, as `cse` gives them."""

    steps: Sequence[tuple[sp.Symbol, Any]]
    entries: Sequence[Any]


_LONGEST_UNROLLED = 500
_WIDEST_FOLDED_BITS = 4000
_ROOTS: dict[int, Any] = {2: "sqrt", 3: "cbrt"}
_ELEMENTS = (sp.Indexed, MatrixElement)
# These keep track of a sheet, which an mpmath number cannot.
_POLAR = (sp.exp_polar, sp.polar_lift)
_KINDS = (
    (Pivoted, Kind.PIVOTED),
    (sp.Add, Kind.SUM),
    (sp.Mul, Kind.PRODUCT),
    (sp.Pow, Kind.POWER),
    ((sp.Max, sp.Min), Kind.EXTREMUM),
    (sp.Piecewise, Kind.PIECEWISE),
    (Relational, Kind.RELATION),
    (BooleanFunction, Kind.LOGIC),
    (sp.Function, Kind.FUNCTION),
)


class Reader(Steps):
    """Reads nodes by their `func` and `args`. Only what binds a variable recurses, so any depth can be read."""

    def __init__(self, arithmetic: Arithmetic, definitions: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self.arithmetic = arithmetic
        # The steps that index a table or limit a sum.
        self.indices: set[int] = set()
        self._definitions = dict(definitions or {})
        self._globals: Scope = {}

    def read_formula(self, roots: Sequence[Any], scope: Scope) -> list[int]:
        """Read with the formula's own leaves, which the functions' definitions may use too."""
        self._globals = scope
        places = []
        for root in roots if any(isinstance(root, Let) for root in roots) else [Let((), roots)]:
            let, inner = root if isinstance(root, Let) else Let((), [root]), dict(scope)
            for symbol, definition in let.steps:
                [inner[symbol]] = self.read([definition], inner)
            places += self.read(let.entries, inner)
        self._definitions = {}  # the formulas of derivatives mean what SymPy means
        return places

    def read(self, roots: Sequence[Any], scope: Scope) -> list[int]:
        """Add the steps of some expressions, whose leaves are steps already."""
        leaf_types = set(map(type, scope))
        places: dict[int, int] = {}
        splits: dict[int, tuple[Any, Split]] = {}  # keeps each id's object alive
        stack = list(roots)
        while stack:
            node = stack[-1]
            if id(node) in places:
                stack.pop()
            elif id(node) in splits:
                operands, join = splits[id(node)][1]
                places[id(node)] = join([places[id(operand)] for operand in operands])
            else:
                leaf = _leaf(node, scope) if type(node) in leaf_types or isinstance(node, sp.Symbol) else None
                splits[id(node)] = node, self._split(node, scope) if leaf is None else ((), partial(_given, leaf))
                stack.extend(splits[id(node)][1][0])
        return [places[id(root)] for root in roots]

    def _split(self, node: Any, scope: Scope) -> Split:
        func = node.func
        name = getattr(func, "__name__", func)
        if isinstance(func, str | sp.FunctionClass) and name in self._definitions:
            return node.args, partial(self._call, name)
        if func is sp.Pow and getattr(node.args[1], "is_Rational", False):
            root, power = _ROOTS.get(node.args[1].q), self.constant(node.args[1].p)
            if root in self._definitions:
                return node.args[:1], lambda base: self._arithmetic(Kind.POWER, [self._call(root, base), power])
        if isinstance(getattr(node, "_imp_", None), sp.Lambda):
            return node.args, partial(self._bind, node._imp_.expr, node._imp_.variables, scope)
        if isinstance(node, _ELEMENTS) and isinstance(node.args[0], sp.IndexedBase | sp.MatrixSymbol | sp.NDimArray):
            return node.args[1:], partial(self._look_up, node, scope)
        if getattr(node, "is_Matrix", False) or (isinstance(node, sp.Sum | sp.Product) and node.function.is_Matrix):
            raise UnsupportedError("a matrix stands where the oracle needs a number")
        if isinstance(node, sp.Symbol | AppliedUndef) or isinstance(func, str):
            raise _no_value(getattr(node, "name", name))
        if isinstance(node, BooleanAtom) or (isinstance(node, sp.Atom) and node.is_number):
            return (), partial(_given, self.constant(int(bool(node)) if isinstance(node, BooleanAtom) else node))
        if isinstance(node, sp.Sum | sp.Product) and not any(end.is_infinite for end in node.limits[-1][1:]):
            return node.limits[-1][1:], partial(self._series, node, scope)
        if is_numerical(node):
            return (), partial(_given, self._numerical(node, scope))
        kind = next((kind for types, kind in _KINDS if isinstance(func, type) and issubclass(func, types)), None)
        if kind is Kind.PIECEWISE:
            return [part for branch in node.args for part in branch.args], partial(self.add, kind)
        if kind is Kind.FUNCTION and not issubclass(func, _POLAR):
            return [arg for arg in node.args if _is_operand(arg)], partial(self._function, node)
        if kind in ARITHMETIC:
            return node.args, partial(self._arithmetic, kind)
        if kind and kind is not Kind.FUNCTION:
            return node.args, partial(self.add, kind, detail=func)
        if not isinstance(node, sp.Basic):  # in text: sqrt, root and their like
            return node.args, partial(self._template, func, {})
        if isinstance(node, sp.Subs) and all(variable.is_Symbol for variable in node.variables):
            return node.point, partial(self._bind, node.expr, node.variables, scope)
        written_out = None if kind else write_out(self._inlined(node))
        if isinstance(written_out, sp.Basic) and written_out != node:
            return [written_out], lambda places: places[0]
        if node.is_number and not kind:
            return (), partial(_given, self.constant(node))
        raise UnsupportedError(f"SymPy cannot evaluate this {name}, so there is nothing exact to compare with")

    def _arithmetic(self, kind: Kind, operands: list[int]) -> int:
        """Exact numbers are worked out, as SymPy does: in text, x^-2 has a whole exponent and x^(1/3) a fraction."""
        numbers = [number for operand in operands if (number := self.rational(operand)) is not None]
        if len(numbers) == len(operands):
            bits = sum((abs(number.p) + number.q).bit_length() for number in numbers)
            if kind is Kind.POWER:
                bits = bits * abs(numbers[1]) if numbers[0] and numbers[1].is_Integer else sp.oo
            if bits <= _WIDEST_FOLDED_BITS:
                return self.constant(ARITHMETIC[kind](*numbers))
        return self.add(kind, operands)

    def _fixed(self, place: int, largest_denominator: int = 2) -> sp.Rational | None:
        """An order or a degree: exact, and no operand."""
        number = self.rational(place)
        return number if number is not None and number.q <= largest_denominator and abs(number.p) <= 1000 else None

    def _function(self, node: Any, places: list[int]) -> int:
        given = iter(places)
        fixed = tuple(self._fixed(next(given)) if _is_operand(arg) else arg for arg in node.args)
        operands = [place for place in places if self._fixed(place) is None]
        function = function_of(node.func, fixed, self.arithmetic.is_complex)
        return self.add(Kind.FUNCTION, operands, function) if operands else self.constant(function.template)

    def _bind(self, body: Any, variables: Sequence[Any], scope: Scope, places: list[int]) -> int:
        return self.read([body], {**scope, **dict(zip(variables, places, strict=True))})[0]

    def _template(self, func: Callable[..., Any], scope: Scope, places: list[int]) -> int:
        variables = [sp.Dummy() for _ in places]
        fixed = [self._fixed(place, 1000) for place in places]
        arguments = [
            variable if number is None or not at else number
            for at, (variable, number) in enumerate(zip(variables, fixed, strict=True))
        ]
        return self._bind(func(*arguments), variables, scope, places)

    def _call(self, name: str, places: list[int]) -> int:
        definitions, definition = self._definitions, self._definitions[name]
        if _is_built_in(name):  # within the definition, SymPy's functions have their ordinary meaning
            self._definitions = {other: each for other, each in definitions.items() if not _is_built_in(other)}
        if isinstance(definition, sp.Lambda):
            place = self._bind(definition.expr, definition.variables, self._globals, places)
        else:
            place = self._template(definition, self._globals, places)
        self._definitions = definitions
        return place

    def _inlined(self, node: sp.Basic) -> sp.Basic:
        """With the definitions written in, for SymPy to differentiate."""
        if not self._definitions:
            return node
        if any(map(_is_built_in, self._definitions)):
            raise UnsupportedError("SymPy cannot work this out with its own functions replaced")
        return node.replace(
            lambda part: isinstance(part, AppliedUndef) and part.name in self._definitions,
            lambda call: self._inlined(self._definitions[call.name](*call.args)),
        )

    def _look_up(self, node: Any, scope: Scope, indices: list[int]) -> int:
        table, known = node.args[0], tuple(map(self.rational, indices))
        if None not in known and not isinstance(table, sp.NDimArray) and table[known] in scope:
            return scope[table[known]]
        if isinstance(table, sp.NDimArray):
            elements = dict(zip(np.ndindex(*map(int, table.shape)), self.read(entries(table), scope), strict=True))
        else:
            leaves = (leaf for leaf in scope if isinstance(leaf, _ELEMENTS) and leaf.args[0] == table)
            elements = {leaf.args[1:]: scope[leaf] for leaf in leaves}
        if not elements:
            raise _no_value(table)
        self.indices.update(indices)
        branches = []
        for index, element in elements.items():
            pairs = zip(indices, map(self.constant, index), strict=True)
            branches += [element, self.add(Kind.LOGIC, [self.add(Kind.RELATION, at, sp.Eq) for at in pairs], sp.And)]
        return self.add(Kind.PIECEWISE, branches)

    def _series(self, node: Any, scope: Scope, ends: list[int]) -> int:
        *inner, (index, low, high) = node.limits
        first, last = map(self.rational, ends)
        span = high - low if first is None or last is None else last - first
        if span.is_Float and span == int(span):
            span = sp.Integer(int(span))
        if not span.is_Integer or (abs(span) > _LONGEST_UNROLLED and not node.has(*_ELEMENTS)):
            self.indices.update(ends)
            return self._numerical(node, scope)
        body = node.func(node.function, *inner) if inner else node.function
        values = (
            self._arithmetic(Kind.SUM, [ends[0], self.constant(offset)]) if offset else ends[0]
            for offset in (range(span + 1) if span >= 0 else range(span + 1, 0))
        )
        terms = [self._bind(body, [index], scope, [value]) for value in values]
        is_sum = isinstance(node, sp.Sum)
        total = self._arithmetic(Kind.SUM if is_sum else Kind.PRODUCT, terms)
        # Limits in reverse give the inverse of what lies between them.
        return (
            total if span >= 0 else self._arithmetic(Kind.PRODUCT if is_sum else Kind.POWER, [total, self.constant(-1)])
        )

    def _numerical(self, node: sp.Expr, scope: Scope) -> int:
        node = self._inlined(node)
        parts = dict.fromkeys(sp.preorder_traversal(node))
        leaves = {part: place for part in parts if (place := _leaf(part, scope)) is not None}
        function, used = numerical_of(node, tuple(leaves), self.arithmetic)
        return self.add(Kind.NUMERICAL, [leaves[leaf] for leaf in used], function)


def entries(expr: Any) -> list[Any]:
    """The scalar expressions in a formula, list, dict, matrix or array, in row-major order."""
    if isinstance(expr, Let):
        return [expr]
    if isinstance(expr, sp.Poly):
        return [expr.as_expr()]
    if isinstance(expr, dict):
        expr = list(expr.values())
    if isinstance(expr, sp.MatrixExpr) or _is_matrix_exponential(expr):
        expr = expr.replace(_is_matrix_exponential, _exponential_written_out)
    if isinstance(expr, sp.MatrixExpr) and not isinstance(expr, sp.MatrixBase):
        expr = expr.as_explicit()
    if isinstance(expr, sp.MatrixBase | sp.NDimArray):
        expr = expr.tolist()
    if isinstance(expr, list | tuple | sp.Tuple):
        return [entry for part in expr for entry in entries(part)]
    return [expr if hasattr(expr, "func") else sp.sympify(expr, strict=True)]


def _is_matrix_exponential(expr: Any) -> bool:
    return isinstance(expr, sp.exp) and bool(expr.args[0].is_Matrix)


def _exponential_written_out(expr: Any) -> Any:
    return sp.ImmutableMatrix(*expr.args[0].shape, written_out(entries(expr.args[0])))


def _leaf(node: Any, scope: Scope) -> int | None:
    return scope.get(node, scope.get(node.name) if isinstance(node, sp.Symbol) else None)


def _is_built_in(name: str) -> bool:
    return hasattr(sp.functions, name) or hasattr(cfunctions, name)


def _given(place: int, _: list[int]) -> int:
    return place


def _is_operand(argument: Any) -> bool:
    """Not a table of orders, as `hyper` has."""
    return isinstance(argument, sp.Expr | Relational | BooleanFunction) or not isinstance(argument, sp.Basic)


def _no_value(name: object) -> UnsupportedError:
    return UnsupportedError(
        f"SymPy has no value for {name}, so there is nothing exact to compare with. "
        "Give verify the formula that is meant, as expr="
    )
