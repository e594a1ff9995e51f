"""From a graph back to SymPy."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sympy
from sympy.core.operations import LatticeOp
from sympy.core.parameters import global_parameters

from symnet.trained_ops.library import MEANINGS

from ..ir.attributes import UnitCall
from ..ir.body import Problem
from ..ir.formula import Formula, Layout
from ..ir.graph import Graph, Node, Number
from ..ir.record import OPERATORS
from ..operators.structural import number
from .naming import is_small

# SymPy's automatic simplification recurses, and visits a shared subexpression once per use.
_DEEPEST_EVALUATED = 100
_LARGEST_EVALUATED = 1_000_000
_LARGEST_SEEN = 8


class Values(NamedTuple):
    """The numbers that training can change. A parameter that is left out stays a symbol."""

    # By slot: a SymPy number or Array.
    parameters: Mapping[int, Any]
    # By the name of a tuned unit.
    weights: Mapping[str, Sequence[Number]]


def _function(names: Sequence[str], output: int, orders: Sequence[int], args: Sequence[Any]) -> sympy.Expr:
    function = sympy.Function(names[output])
    if not any(orders):
        return function(*args)
    plain = all(arg.is_Symbol for arg in args) and len(set(args)) == len(args)
    variables = list(args) if plain else [sympy.Dummy("xi") for _ in args]
    derivative = sympy.Derivative(function(*variables), *zip(variables, orders, strict=True))
    return derivative if plain else sympy.Subs(derivative, variables, args)


def _tuned_power(base: sympy.Expr, exponent: sympy.Expr, odd: bool | None) -> sympy.Expr:
    if odd is None or (exponent.is_Integer and exponent.is_odd == odd):
        return base if exponent is sympy.S.One else base**exponent
    return sympy.sign(base) * sympy.Abs(base) ** exponent if odd else sympy.Abs(base) ** exponent


def _unit(call: UnitCall, args: Sequence[Any], values: Values) -> sympy.Expr:
    if call.tuned:
        weights = [number(weight) for weight in values.weights[call.name]]
        if call.multiplicative:
            return sympy.Mul(*map(_tuned_power, args, weights, call.odd))
        return sympy.Add(*(arg if w is sympy.S.One else w * arg for arg, w in zip(args, weights, strict=True)))
    multiplicative, learned = MEANINGS[call.name]
    if multiplicative:
        return sympy.Mul(*(arg ** (number(w) * number(call.gain)) for arg, w in zip(args, learned, strict=True)))
    return sympy.Add(*(w * arg for arg, w in zip(args, learned, strict=True)))


def _solver(formula: Formula, node: Node, args: Sequence[Any], values: Values) -> tuple[Any, ...]:
    problem, rule = node.attr, OPERATORS[node.op].meaning
    assert rule is not None
    operands, captured = problem.split(args)
    graph = problem.body.graph
    # A bound variable is renamed where it would capture a free one.
    taken = {symbol for value in captured for symbol in value.free_symbols}
    bound = [variable.as_dummy() if variable in taken else variable for variable in problem.variables]
    evaluate = global_parameters.evaluate
    expressions = export_nodes(formula, graph, values, evaluate=evaluate, arguments=(*bound, *captured))
    with sympy.evaluate(True):
        return *rule(problem, operands, bound, [expressions[output] for output in graph.outputs]), sympy.S.Zero


def meaning(formula: Formula, node: Node, args: Sequence[Any], values: Values) -> Any:
    """What `node` computes from the SymPy expressions `args`; a tuple where it has several results.

    A library unit means what it was trained to compute.
    """
    op, attr = node.op, node.attr
    operator = OPERATORS[op]
    if op == "weight":
        return number(values.weights[attr.slot][attr.entry[0]])
    if operator.reads_tensor:
        kind, slot, index = (attr.kind, attr.slot, tuple(args)) if args else (op, attr.slot, attr.entry)
        if kind == "parameter" and slot in values.parameters:
            with sympy.evaluate(True):
                return values.parameters[slot][index] if index else values.parameters[slot]
        return formula.slot(kind, slot).element(index)
    if op == "function":
        return _function(formula.functions[attr.slot].names, attr.output, attr.orders, args)
    if op == "invoke":
        names = formula.functions[attr.slot].names
        return tuple(_function(names, output, orders, args) for output, orders in attr.requests)
    if op == "unit":
        return _unit(attr, args, values)
    if type(attr) is Problem:
        return _solver(formula, node, args, values)
    return (operator.meaning or operator.sympy)(*args, *(() if attr is None else (attr,)))


def _fits_evaluation(graph: Graph) -> bool:
    depths: dict[Node, int] = {}
    sizes: dict[Node, int] = {}
    for node in graph.ordered():
        depths[node] = 1 + max((depths[arg] for arg in node.args), default=0)
        sizes[node] = 1 + sum(sizes[arg] for arg in node.args)
        if depths[node] > _DEEPEST_EVALUATED or sizes[node] > _LARGEST_EVALUATED:
            return False
    return True


def _is_large(expr: Any) -> bool:
    return isinstance(expr, sympy.Basic) and not is_small(expr, _LARGEST_SEEN)


def _graft(template: Any, operands: Mapping[Any, Any]) -> Any:
    """A small expression with its stand-ins replaced, past SymPy's constructors."""
    if type(template) is tuple:
        return tuple(_graft(part, operands) for part in template)
    if not operands or not template.args:
        return operands.get(template, template)
    if isinstance(template, sympy.Xor):
        # It sorts its arguments whenever they are read.
        template = sympy.And(sympy.Or(*template.args), sympy.Not(sympy.And(*template.args)))
    args = tuple(_graft(arg, operands) for arg in template.args)
    if all(new is old for new, old in zip(args, template.args, strict=True)):
        return template
    grafted = object.__new__(type(template))
    for cls in type(template).__mro__:
        for slot in cls.__dict__.get("__slots__", ()):
            if hasattr(template, slot):
                setattr(grafted, slot, getattr(template, slot))
    getattr(grafted, "__dict__", {}).update(getattr(template, "__dict__", {}))
    grafted._args, grafted._mhash, grafted._assumptions = args, None, type(template).default_assumptions
    if isinstance(grafted, LatticeOp):
        grafted._argset = frozenset(args)
    hash(grafted)
    return grafted


def export_nodes(
    formula: Formula, graph: Graph, values: Values, *, evaluate: bool = True, arguments: Sequence[Any] = ()
) -> dict[Node, Any]:
    """An expression for each node of `graph`, which is the formula's or one derived from it, or a body."""
    expressions: dict[Node, Any] = {}
    fits = _fits_evaluation(graph)
    with sympy.evaluate(evaluate and fits):
        for node in graph.ordered():
            args = [expressions[arg] for arg in node.args]
            expression = arguments[node.attr] if node.op == "argument" else None
            if expression is None and (fits or node.op in ("item", "gather") or not args):
                # SymPy raises where the module gives NaN, as for Max(nan, x) and Mod(x, 0).
                # Unevaluated, it can also expand without end when it asks about an argument, as of log1p(log1p(x)).
                with contextlib.suppress(ArithmeticError, RecursionError, TypeError, ValueError):
                    expression = meaning(formula, node, args, values)
            if expression is None:
                # Even unevaluated, SymPy's constructors ask about their arguments, all the way down.
                shallow = [
                    sympy.Dummy() if _is_large(arg) or (fits and isinstance(arg, sympy.Basic)) else arg for arg in args
                ]
                deep = {stand_in: arg for stand_in, arg in zip(shallow, args, strict=True) if stand_in is not arg}
                expression = _graft(meaning(formula, node, shallow, values), deep)
            expressions[node] = expression
            # Hashing from the leaves up fills SymPy's caches, so that a later hash does not recurse.
            hash(expressions[node])
    return expressions


def arrange(layout: Layout, outputs: Sequence[Any]) -> Any:
    """The outputs' expressions in the containers that they came in."""
    if layout.kind == "scalar":
        return outputs[layout.start]
    if layout.kind in ("matrix", "array"):
        assert layout.shape is not None
        entries = outputs[layout.start : layout.start + math.prod(layout.shape)]
        return sympy.Matrix(*layout.shape, entries) if layout.kind == "matrix" else sympy.Array(entries, layout.shape)
    parts = [arrange(part, outputs) for part in layout.parts]
    if layout.kind == "dict":
        return dict(zip(layout.keys, parts, strict=True))
    return tuple(parts) if layout.kind == "tuple" else parts
