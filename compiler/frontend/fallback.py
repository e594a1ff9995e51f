"""Handlers for what has no operator: it is a number, or SymPy can rewrite it, or it is refused by name."""

from collections.abc import Iterator
from typing import Any

import sympy
from sympy.core.function import AppliedUndef

from symnet.compiler.frontend.floats import float_constant
from symnet.compiler.frontend.importer import (
    UNKNOWN,
    Importer,
    Scope,
    Steps,
    Value,
    as_number,
    func_of,
    handler_for,
    handles,
    import_numbers,
)
from symnet.compiler.frontend.naming import head
from symnet.compiler.graph import Node
from symnet.compiler.operators import OPERATORS
from symnet.compiler.passes.constants import DIGITS
from symnet.errors import SymnetValueError, UnsupportedError

_REWRITE_TARGETS = (sympy.Piecewise, sympy.gamma, sympy.erf, sympy.besselj, sympy.Ei, sympy.uppergamma, sympy.exp)


def _closed(importer: Importer, expr: Any) -> Node | None:
    """A number that SymPy can work out, with no Float in it left to train."""
    parts = expr.evalf(DIGITS).as_real_imag()
    if not all(part.is_Float or part.is_zero for part in parts):
        return None
    re, im = (float_constant(importer.graph, sympy.Float(part, DIGITS)) for part in parts)
    if parts[1].is_zero:
        return re
    importer.is_complex = True
    return re + im * importer.graph.add("number", (), sympy.I)


@handles("Quantity", "Prefix")
def _unit(importer: Importer, expr: Any, scope: Scope) -> Steps[Value]:
    from sympy.physics.units import Dimension, mass
    from sympy.physics.units.systems.si import SI

    factor = expr.scale_factor
    if hasattr(expr, "dimension"):
        if factor == 1 and expr.dimension == Dimension(expr.name):
            raise UnsupportedError(f"the unit {expr} has no SI value. Give it a scale factor, or substitute a number")
        # SymPy's scale factors count mass in grams.
        factor /= sympy.Integer(1000) ** SI.get_dimension_system().get_dimensional_dependencies(expr.dimension).get(
            mass, 0
        )
    fixed = {number: sympy.Dummy() for number in factor.atoms(sympy.Float)}
    bindings: dict[Any, Value] = {name: float_constant(importer.graph, number) for number, name in fixed.items()}
    value: Value = yield factor.xreplace(fixed), Scope(bindings)
    return value


@handles(sympy.Poly, sympy.AlgebraicNumber)
def _polynomial(importer: Importer, expr: Any, scope: Scope) -> Steps[Value]:
    value: Value = yield expr.as_expr(), scope
    return value


@handles(sympy.hyper)
def _hypergeometric(importer: Importer, expr: Any, scope: Scope) -> Steps[Node]:
    name = f"hyp{len(expr.ap)}f{len(expr.bq)}"
    if name not in OPERATORS:
        raise _refusal(expr)
    return importer.graph.call(name, *(yield from import_numbers((*expr.ap, *expr.bq, expr.argument), scope, expr)))


@handles(sympy.Tuple)
def _misplaced_list(importer: Importer, expr: Any, scope: Scope) -> Node:
    raise SymnetValueError(f"the list {head(expr)} stands where a number is needed. A list can only be the result")


def _rewritings(call: Any) -> Iterator[Any]:
    yield call
    yield sympy.expand_func(call)
    yield call.doit(deep=False)
    for target in _REWRITE_TARGETS:
        yield call.rewrite(target)


def _has_handlers(expr: Any, refused: Any) -> bool:
    return isinstance(expr, sympy.Basic) and all(
        node.func is not refused and (handler_for(node.func) or isinstance(node, sympy.Tuple))
        for node in sympy.preorder_traversal(expr)
    )


def _refusal(expr: Any) -> UnsupportedError:
    name = getattr(func_of(expr), "__name__", type(expr).__name__)
    if isinstance(expr, sympy.Order):
        remedy = "Call .removeO() on the series first"
    elif isinstance(expr, AppliedUndef):
        remedy = f"Define it with functions={{{name!r}: ...}}, or list {head(expr)} in inputs"
    elif isinstance(expr, sympy.Integral | sympy.Limit) or not isinstance(expr, sympy.Function):
        remedy = "Call .doit() first, or put a function in its place and define that with functions="
    else:
        remedy = f"Supply it with functions={{{name!r}: ...}}, or use .rewrite() to express it in other functions"
    return UnsupportedError(f"{name} is not supported, in {head(expr)}. {remedy}")


@handles(UNKNOWN)
def _unknown(importer: Importer, expr: Any, scope: Scope) -> Steps[Value]:
    if isinstance(expr, sympy.CRootOf) and (number := _closed(importer, expr)):
        return number
    if isinstance(getattr(expr, "_imp_", None), sympy.Lambda):
        return as_number((yield expr._imp_(*expr.args), scope), expr)
    if isinstance(expr, AppliedUndef) or not isinstance(expr, sympy.Function):
        raise _refusal(expr)
    # SymPy sees this one call alone, with exact numbers or stand-ins for its arguments, however deep they are.
    args, bindings = [], {}
    for arg in expr.args:
        node = as_number((yield arg, scope), expr) if isinstance(arg, sympy.Expr) else None
        if node is None or node.is_exact:
            args.append(arg if node is None else sympy.Rational(node.attr))
        else:
            args.append(
                arg if arg.is_Atom and arg.is_number else sympy.Dummy(real=(arg.is_Symbol and arg.is_real) or None)
            )
            bindings[args[-1]] = node
    call = expr.func(*args)
    for rewritten in _rewritings(call):
        if _has_handlers(rewritten, expr.func):
            return as_number((yield rewritten, scope.binding(bindings)), expr)
    if call.is_number and (number := _closed(importer, call)):
        return number
    raise _refusal(expr)
