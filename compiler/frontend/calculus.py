"""Handlers for whatever binds a variable: sums, products, derivatives, substitutions and users' functions."""

import functools
import inspect
import math
from collections.abc import Sequence
from typing import Any

import sympy
from sympy.core.function import AppliedUndef

from symnet.errors import SymnetTypeError, SymnetValueError

from ..ir.attributes import FunctionOutput
from ..ir.derivative import differentiate
from ..ir.graph import Node, Operand, substitute, walk
from ..ir.limits import check_nodes
from ..operators.logic import decided
from .importer import (
    SUPPLIED,
    Importer,
    Scope,
    Steps,
    Value,
    as_number,
    func_of,
    grid,
    handles,
    import_numbers,
    import_whole_number,
    is_whole,
)
from .leaves import ELEMENTS
from .matrices import matrix_product
from .naming import head, is_small, is_variable
from .refusals import UNEVALUATED_BRANCH
from .supplied import is_built_in
from .vocabulary import is_built_in_name

# After this many terms, the growth of the graph so far foretells its size.
_SAMPLED_TERMS = 16


def _entries(value: Value) -> list[Node]:
    return [value] if isinstance(value, Node) else list(value.flat)


def _shaped_like(value: Value, nodes: Sequence[Node]) -> Value:
    return nodes[0] if isinstance(value, Node) else grid(nodes, value.shape)


def _recaptured(importer: Importer, value: Value, bound: dict[Any, Node]) -> Value:
    """`cse` lifts subexpressions out of a Sum or a Subs, variable and all. This binds the variable there too."""
    escaped = {node: bound[symbol] for symbol, node in importer.leaves.capture(bound)} if importer.met_cse else {}
    return _shaped_like(value, substitute(_entries(value), escaped)) if escaped else value


def _invariants(body: Any, index: Any) -> list[Any]:
    """The largest parts of `body` that do not hold `index`."""
    # Holding a part keeps its id its own.
    parts: dict[int, tuple[Any, tuple[Any, ...]]] = {}
    varies: dict[int, bool] = {}
    found, stack = [], [body]
    while stack:
        part = stack[-1]
        _, args = parts.setdefault(id(part), (part, getattr(part, "args", ())))
        if waiting := [arg for arg in args if id(arg) not in varies]:
            stack += waiting
            continue
        if id(stack.pop()) not in varies:
            varies[id(part)] = (is_variable(part) and part == index) or any(varies[id(arg)] for arg in args)
            found += [arg for arg in args if varies[id(part)] and not varies[id(arg)]]
    return found if varies[id(body)] else [body]


def _bounds(expr: Any, scope: Scope, low: Any, high: Any) -> Steps[tuple[Node, int]]:
    """The first index, and how far the last one lies from it."""
    first, last = yield from import_numbers((low, high), scope, expr)
    if is_whole(first) and is_whole(last):
        return first, last.attr - first.attr
    if not (low.is_Float or high.is_Float) and is_small(low) and is_small(high) and (high - low).is_Integer:
        return first, int(high - low)
    remedy = f"Substitute numbers for the bounds, or call .doit() for a closed form. {UNEVALUATED_BRANCH}"
    start = yield from import_whole_number(low, scope, expr, remedy)
    return first.graph.constant(start), (yield from import_whole_number(high, scope, expr, remedy)) - start


@handles(sympy.Sum, sympy.Product)
def _series(importer: Importer, expr: Any, scope: Scope) -> Steps[Value]:
    graph, is_sum = importer.graph, isinstance(expr, sympy.Sum)
    *inner, (index, low, high) = expr.limits
    # SymPy's constructors walk the whole body.
    body = sympy.Basic.__new__(expr.func, expr.function, *inner) if inner else expr.function
    first, span = yield from _bounds(expr, scope, low, high)
    # SymPy follows Karr: bounds in reverse give the inverse of what lies between them.
    direction, offsets = (1, range(span + 1)) if span >= 0 else (-1, range(span + 1, 0))
    count = offsets.stop - offsets.start
    check_nodes(count * scope.repeats, f"unrolling {head(expr, 1)}")
    terms: list[Any] = []
    growths = []
    shared: dict[int, tuple[Any, Value]] = {}
    for offset in offsets:
        size = len(graph.nodes)
        value = graph.constant(first.attr + offset) if first.is_exact else first + offset if offset else first
        bound = scope.binding({index: value}, count)
        bound.memo.update(shared)
        term = yield body, bound
        if not terms and count > 1:
            shared = {id(part): bound.memo[id(part)] for part in _invariants(body, index) if id(part) in bound.memo}
        terms.append(_recaptured(importer, term, {index: value}))
        growths.append(len(graph.nodes) - size)
        if len(terms) == _SAMPLED_TERMS:
            check_nodes(min(growths) * count, f"unrolling {head(expr, 1)}")
    if not terms and getattr(expr.function, "is_Matrix", False):
        shape = expr.function.shape
        terms = [(yield sympy.ZeroMatrix(*shape) if is_sum else sympy.Identity(shape[0]), scope)]
    if terms and not isinstance(terms[0], Node):
        if is_sum:
            columns = zip(*map(_entries, terms), strict=True)
            return _shaped_like(terms[0], [graph.sum(column, [direction] * len(terms)) for column in columns])
        if direction == 1 or not count:
            product: Value = functools.reduce(functools.partial(matrix_product, graph), terms)
            return product
    combine = graph.sum if is_sum else graph.product
    return combine([as_number(term, expr) for term in terms], [direction] * count)


def _leaf_tangent(importer: Importer, variable: Any, node: Node) -> Node | None:
    """The derivative of an opaque input such as q(t), which has to be an input too."""
    leaf = importer.leaves.met[node.attr[0]] if node.op == "symbol" else None
    if not is_variable(variable) or leaf is None or node.attr[1] or isinstance(leaf, ELEMENTS):
        return None
    if is_variable(leaf) or not leaf.has(variable):
        return None
    is_function = isinstance(leaf, AppliedUndef | sympy.Derivative)
    return importer.leaves.node(leaf.diff(variable) if is_function else sympy.Derivative(leaf, variable))


def _element_of(node: Node) -> tuple[int, Sequence[Operand]] | None:
    """The table that a node reads, and where."""
    if node.op == "gather":
        return node.attr[1], node.args
    return node.attr if node.op == "symbol" and node.attr[1] else None


def _differentiated(importer: Importer, nodes: list[Node], variable: Node, by: Any) -> list[Node]:
    graph, known = importer.graph, importer.tangents.setdefault(variable, {})
    if "gather" in graph.ops and (entry := _element_of(variable)):
        # A[i] is A[j] wherever the indices agree.
        for node in walk(nodes, known):
            if (other := _element_of(node)) and other[0] == entry[0] and "gather" in (node.op, variable.op):
                agree = (decided(graph.call("eq", i, j)) for i, j in zip(entry[1], other[1], strict=True))
                known[node] = functools.reduce(lambda a, b: decided(a & b), agree).select(1, 0)
    leaf_tangent = functools.partial(_leaf_tangent, importer, by)
    tangents = differentiate(nodes, variable, leaf_tangent, is_complex=importer.is_complex, known=known)
    return [tangent or graph.constant(0) for tangent in tangents]


def _derivative_shape(of: tuple[int, ...], by: tuple[int, ...], *, is_matrix_calculus: bool) -> tuple[int, ...]:
    """The variable's axes come first. Between matrix expressions SymPy drops those of length 1, if a matrix is left."""
    if is_matrix_calculus and of and by:
        if of == (1, 1) or by == (1, 1):
            return by if of == (1, 1) else of
        if 1 in of and 1 in by:
            return math.prod(by), math.prod(of)
    return *by, *of


@handles(sympy.Derivative)
def _derivative(importer: Importer, expr: Any, scope: Scope) -> Steps[Value]:
    value: Value = yield expr.expr, scope
    nodes, shape = [as_number(entry, expr) for entry in _entries(value)], getattr(value, "shape", ())
    for by, written_count in expr.variable_count:
        variables = yield by, scope
        count = yield from import_whole_number(written_count, scope, expr, "Substitute a number for the order")
        check_nodes(count, head(expr, 1))
        if any(variable.op == "constant" for variable in _entries(variables)):
            raise SymnetValueError(f"{head(expr)} is taken by {head(by)}, which is a number here. Call .doit() first")
        is_explicit = isinstance(by, sympy.MatrixBase | sympy.NDimArray)
        written = sympy.flatten(by.tolist()) if is_explicit else [by] * len(_entries(variables))
        for _ in range(count):
            check_nodes(len(nodes) * len(written), head(expr, 1))
            pairs = zip(_entries(variables), written, strict=True)
            nodes = [slope for variable, leaf in pairs for slope in _differentiated(importer, nodes, variable, leaf)]
            shape = _derivative_shape(shape, getattr(variables, "shape", ()), is_matrix_calculus=not is_explicit)
    return grid(nodes, shape) if shape else nodes[0]


def _import_at(importer: Importer, body: Any, variables: Any, points: list[Node], scope: Scope) -> Steps[Value]:
    """`body` with `points` for its `variables`, put in last so that a derivative by a variable is a partial one."""
    stand_ins = [importer.placeholder() for _ in points]
    bound: dict[Any, Any] = dict(zip(variables, stand_ins, strict=True))
    value = _recaptured(importer, (yield body, scope.binding(bound)), bound)
    return _shaped_like(value, substitute(_entries(value), dict(zip(stand_ins, points, strict=True))))


@handles(sympy.Subs)
def _subs(importer: Importer, expr: Any, scope: Scope) -> Steps[Value]:
    points = yield from import_numbers(expr.point, scope, expr)
    if all(isinstance(variable, sympy.Symbol) for variable in expr.variables):
        return (yield from _import_at(importer, expr.expr, expr.variables, points, scope))
    value = yield expr.expr, scope
    replaced = yield from import_numbers(expr.variables, scope, expr)
    return _shaped_like(value, substitute(_entries(value), dict(zip(replaced, points, strict=True))))


def _check_arity(function: Any, count: int, call: Any) -> None:
    try:
        inspect.signature(function, follow_wrapped=False).bind(*range(count))
    except TypeError as error:
        raise SymnetTypeError(
            f"the function for {head(call)} cannot take {count} tensors ({error}). It gets one for each argument, "
            "or under a tuple key one for them all"
        ) from None


@handles(SUPPLIED)
def _supplied(importer: Importer, expr: Any, scope: Scope) -> Steps[Value]:
    functions = importer.functions
    supplied = functions.find(func_of(expr))
    assert supplied is not None
    args = yield from import_numbers(expr.args, scope, expr)
    definition = supplied.definition
    if not args and not isinstance(definition, sympy.Lambda):
        raise SymnetValueError(f"{head(expr)} has no arguments. Give it one, or use a parameter in its place")
    if inspect.isfunction(definition):
        _check_arity(definition, 1 if supplied.stacked else len(args), expr)
    if isinstance(definition, sympy.FunctionClass) or definition in (sympy.sqrt, sympy.cbrt):
        variables = sympy.symbols(f"x:{len(args)}", cls=sympy.Dummy)
        definition = sympy.Lambda(variables, definition(*variables))
    if not isinstance(definition, sympy.Lambda):
        return importer.graph.add(
            "function", tuple(args), FunctionOutput(functions.slot_of(supplied), supplied.output, (0,) * len(args))
        )
    if len(definition.variables) != len(args):
        raise SymnetValueError(f"the Lambda for {head(expr)} takes {len(definition.variables)} arguments. Mend either")
    if supplied.names in functions.being_inlined:
        raise SymnetValueError(f"the Lambda for {head(expr)} calls itself. Write it out without recursion")
    functions.being_inlined.add(supplied.names)
    body = definition.expr[supplied.output] if supplied.stacked else definition.expr
    replaces = is_built_in(func_of(expr)) or any(map(is_built_in_name, supplied.names))
    inside = Scope(keeps_built_ins=replaces or scope.keeps_built_ins)
    value = yield from _import_at(importer, body, definition.variables, args, inside)
    functions.being_inlined.remove(supplied.names)
    return value
