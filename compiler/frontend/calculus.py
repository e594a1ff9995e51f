"""Handlers for whatever binds a variable: sums, products, derivatives, substitutions and users' functions."""

import functools
from collections.abc import Sequence
from typing import Any

import sympy
from sympy.core.function import AppliedUndef

from symnet.compiler.derivative import differentiate
from symnet.compiler.frontend.importer import (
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
)
from symnet.compiler.frontend.leaves import ELEMENTS
from symnet.compiler.frontend.naming import head
from symnet.compiler.graph import Node, substitute
from symnet.compiler.limits import check_nodes
from symnet.errors import SymnetValueError

# After this many terms, the growth of the graph so far foretells its size.
_SAMPLED_TERMS = 16


def _entries(value: Value) -> list[Node]:
    return [value] if isinstance(value, Node) else list(value.flat)


def _shaped_like(value: Value, nodes: Sequence[Node]) -> Value:
    return nodes[0] if isinstance(value, Node) else grid(nodes, value.shape)


@handles(sympy.Sum, sympy.Product)
def _series(importer: Importer, expr: Any, scope: Scope) -> Steps[Value]:
    graph, is_sum = importer.graph, isinstance(expr, sympy.Sum)
    *inner, (index, low, high) = expr.limits
    # SymPy's constructors walk the whole body.
    body = sympy.Basic.__new__(expr.func, expr.function, *inner) if inner else expr.function
    remedy = "Substitute numbers for the bounds, or call .doit() for a closed form"
    first = yield from import_whole_number(low, scope, expr, remedy)
    last = yield from import_whole_number(high, scope, expr, remedy)
    # SymPy follows Karr: bounds in reverse give the inverse of what lies between them.
    direction, indices = (1, range(first, last + 1)) if last >= first else (-1, range(last + 1, first))
    count = indices.stop - indices.start
    check_nodes(count * scope.repeats, f"unrolling {head(expr, 1)}")
    terms, growths = [], []
    for value in indices:
        size = len(graph.nodes)
        terms.append((yield body, scope.binding({index: graph.constant(value)}, count)))
        growths.append(len(graph.nodes) - size)
        if len(terms) == _SAMPLED_TERMS:
            check_nodes(min(growths) * count, f"unrolling {head(expr, 1)}")
    if is_sum and terms and not isinstance(terms[0], Node):
        columns = zip(*map(_entries, terms), strict=True)
        return _shaped_like(terms[0], [graph.sum(column, [direction] * count) for column in columns])
    combine = graph.sum if is_sum else graph.product
    return combine([as_number(term, expr) for term in terms], [direction] * count)


def _leaf_tangent(importer: Importer, variable: Any, node: Node) -> Node | None:
    """The derivative of an opaque input such as q(t), which has to be an input too."""
    leaf = importer.leaves.met[node.attr[0]] if node.op == "symbol" else None
    if not isinstance(variable, sympy.Symbol) or leaf is None or node.attr[1] or isinstance(leaf, ELEMENTS):
        return None
    if isinstance(leaf, sympy.Symbol | sympy.Idx) or variable not in leaf.free_symbols:
        return None
    is_function = isinstance(leaf, AppliedUndef | sympy.Derivative)
    return importer.leaves.node(leaf.diff(variable) if is_function else sympy.Derivative(leaf, variable))


@handles(sympy.Derivative)
def _derivative(importer: Importer, expr: Any, scope: Scope) -> Steps[Value]:
    value: Value
    if any(isinstance(by, sympy.MatrixBase | sympy.MatrixExpr | sympy.NDimArray) for by, _ in expr.variable_count):
        value = yield expr.doit(), scope
        return value
    value = yield expr.expr, scope
    nodes = [as_number(entry, expr) for entry in _entries(value)]
    for by, written_count in expr.variable_count:
        variable = as_number((yield by, scope), expr)
        count = yield from import_whole_number(written_count, scope, expr, "Substitute a number for the order")
        check_nodes(count, head(expr, 1))
        if variable.op == "constant":
            raise SymnetValueError(f"{head(expr)} is taken by {head(by)}, which is a number here. Call .doit() first")
        for _ in range(count):
            tangents = differentiate(
                nodes,
                variable,
                functools.partial(_leaf_tangent, importer, by),
                is_complex=importer.is_complex,
                known=importer.tangents.setdefault(variable, {}),
            )
            nodes = [tangent or importer.graph.constant(0) for tangent in tangents]
    return _shaped_like(value, nodes)


def _import_at(importer: Importer, body: Any, variables: Any, points: list[Node], scope: Scope) -> Steps[Value]:
    """`body` with `points` for its `variables`, put in last so that a derivative by a variable is a partial one."""
    stand_ins = [importer.placeholder() for _ in points]
    value = yield body, scope.binding(dict(zip(variables, stand_ins, strict=True)))
    return _shaped_like(value, substitute(_entries(value), dict(zip(stand_ins, points, strict=True))))


@handles(sympy.Subs)
def _subs(importer: Importer, expr: Any, scope: Scope) -> Steps[Value]:
    points = yield from import_numbers(expr.point, scope, expr)
    if all(isinstance(variable, sympy.Symbol) for variable in expr.variables):
        return (yield from _import_at(importer, expr.expr, expr.variables, points, scope))
    value = yield expr.expr, scope
    replaced = yield from import_numbers(expr.variables, scope, expr)
    return _shaped_like(value, substitute(_entries(value), dict(zip(replaced, points, strict=True))))


@handles(SUPPLIED)
def _supplied(importer: Importer, expr: Any, scope: Scope) -> Steps[Value]:
    functions = importer.functions
    supplied = functions.find(func_of(expr))
    assert supplied is not None
    args = yield from import_numbers(expr.args, scope, expr)
    definition = supplied.definition
    if isinstance(definition, sympy.FunctionClass):
        variables = sympy.symbols(f"x:{len(args)}", cls=sympy.Dummy)
        definition = sympy.Lambda(variables, definition(*variables))
    if not isinstance(definition, sympy.Lambda):
        return importer.graph.add(
            "function", tuple(args), (functions.slot_of(supplied), supplied.output, (0,) * len(args))
        )
    if len(definition.variables) != len(args):
        raise SymnetValueError(f"the Lambda for {head(expr)} takes {len(definition.variables)} arguments. Mend either")
    if supplied.names in functions.being_inlined:
        raise SymnetValueError(f"the Lambda for {head(expr)} calls itself. Write it out without recursion")
    functions.being_inlined.add(supplied.names)
    body = definition.expr[supplied.output] if supplied.stacked else definition.expr
    value = yield from _import_at(importer, body, definition.variables, args, Scope())
    functions.being_inlined.remove(supplied.names)
    return value
