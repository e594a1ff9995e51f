"""The operators that give a formula its structure: leaves, sums, products, and calls of units and users' functions."""

import functools
import math
import numbers
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import sympy
import torch
from torch import Tensor

from symnet.trained_ops.kernels import power

from ..ir.attributes import Element, FunctionCall, FunctionOutput, TableSlot, UnitCall
from ..ir.derivative import chain
from ..ir.graph import Node, as_float
from ..ir.record import VARIADIC, Partial, define, flat
from .scaled import Scaled

# Past this many factors, a product's partial derivatives share running products.
_FEW_FACTORS = 8


def number(value: Any) -> sympy.Expr:
    """A constant's value in SymPy."""
    if isinstance(value, complex):
        return number(value.real) + sympy.I * number(value.imag)
    return sympy.Float(value) if isinstance(value, float) else sympy.Rational(value)


def _is_real(value: Any) -> bool:
    return type(value) in (int, Fraction, float)


def _are_signs(signs: Sequence[Any], count: int) -> bool:
    return 0 < count == len(signs) and all(type(sign) is int and abs(sign) == 1 for sign in signs)


def _are_exponents(exponents: Sequence[Any], count: int) -> bool:
    return 0 < count == len(exponents) and all(_is_real(each) and 0 < abs(each) < math.inf for each in exponents)


def _sum_meaning(*args: Any) -> sympy.Expr:
    *terms, signs = args
    return sympy.Add(*(term if sign == 1 else sympy.Mul(-1, term) for term, sign in zip(terms, signs, strict=True)))


def _sum_kernel(*args: Any) -> Tensor:
    *terms, signs = args
    signed: list[Tensor] = [term if sign == 1 else -term for term, sign in zip(terms, signs, strict=True)]
    return functools.reduce(torch.add, signed)


def _sum_tangent(node: Node, tangents: Sequence[Node | None]) -> Node:
    terms = [(tangent, sign) for tangent, sign in zip(tangents, node.attr, strict=True) if tangent]
    return (
        node.graph.sum(*zip(*terms, strict=True))
        if len(terms) > 1
        else chain(node.graph.lift(terms[0][1]), terms[0][0])
    )


def _product_meaning(*args: Any) -> sympy.Expr:
    powers = zip(args[:-1], map(number, args[-1]), strict=True)
    return sympy.Mul(*(base if exponent is sympy.S.One else sympy.Pow(base, exponent) for base, exponent in powers))


def _product_kernel(*args: Any) -> Tensor:
    *factors, exponents = args
    powers = list(zip(factors, map(as_float, exponents), strict=True))
    if len(powers) == 1 and powers[0][1] < -1:
        # The gradient of 1/xⁿ would overflow sooner.
        return power(*powers[0])
    above = [power(base, exponent) for base, exponent in powers if exponent > 0]
    below = [power(base, -exponent) for base, exponent in powers if exponent < 0]
    numerator: Any = functools.reduce(torch.mul, above) if above else 1
    result: Tensor = numerator / functools.reduce(torch.mul, below) if below else numerator
    return result


def _product_partials(node: Node, *factors: Node) -> list[Partial]:
    graph, exponents = node.graph, node.attr
    if len(factors) > _FEW_FACTORS:
        powers = [factor**exponent for factor, exponent in zip(factors, exponents, strict=True)]
        before, after = [graph.constant(1)], [graph.constant(1)]
        for first, last in zip(powers[:-1], powers[:0:-1], strict=True):
            before.append(before[-1] * first)
            after.append(after[-1] * last)
        return [
            graph.product((exponent, factor, head, tail), (1, exponent - 1, 1, 1))
            for factor, exponent, head, tail in zip(factors, exponents, before, reversed(after), strict=True)
        ]
    return [
        # Dividing the result once more cannot overflow where squaring the divisor would.
        chain(graph.constant(exponent), node / factor)
        if exponent < 0
        else graph.product((exponent, *factors), (1, *exponents[:i], exponent - 1, *exponents[i + 1 :]))
        for i, (factor, exponent) in enumerate(zip(factors, exponents, strict=True))
    ]


def _function_partials(node: Node, *args: Node) -> list[Partial]:
    orders = node.attr.orders
    raised = ((*orders[:i], order + 1, *orders[i + 1 :]) for i, order in enumerate(orders))
    return [node.graph.add(node.op, args, node.attr._replace(orders=higher)) for higher in raised]


def _item_tangent(node: Node, tangents: Sequence[Node | None]) -> Node | None:
    (results,) = tangents
    assert results is not None
    if results.op != "tuple":
        return node.graph.rebuild(node, (results,))
    tangent: Node = results.args[node.attr]
    return None if tangent.is_number(0) else tangent


def _scaled_item(results: Node | Sequence[Scaled], position: int) -> Scaled:
    return Scaled(results.graph.add("item", (results,), position)) if isinstance(results, Node) else results[position]


def _unit_is_nonnegative(node: Node, known: Sequence[bool]) -> bool:
    call = node.attr
    if not call.multiplicative:
        return call.name == "add" and all(known)
    is_square = len(known) == 2 and node.args[0] is node.args[1] and not call.tuned
    return is_square or all(is_known or not odd for is_known, odd in zip(known, call.odd, strict=True))


_structural = functools.partial(define, is_structural=True, stays_real=False, ulps=0)
_leaf = functools.partial(_structural, arity=0, may_alias=True)

# An int, Fraction or float; after folding, also a complex.
_leaf(
    "constant",
    attribute=numbers.Complex,
    accepts=lambda value, count: not count and _is_real(value),
    meaning=number,
    sign_rule=lambda node, known: type(node.attr) is not complex and not node.attr < 0,
)
# What a float would round: pi, I, a Float of other than 53 bits.
_leaf(
    "number", attribute=sympy.Atom, accepts=lambda atom, count: not count and atom.is_number, meaning=lambda atom: atom
)
for _name in ("input", "parameter", "weight"):
    _leaf(_name, attribute=Element, reads_tensor=True)
# These last only while a formula is imported or differentiated.
_leaf("symbol", attribute=Element)
_leaf("float", attribute=int)
_leaf("placeholder", attribute=object)

# It has an index for each axis of its table.
_structural("gather", arity=VARIADIC, attribute=TableSlot, reads_tensor=True, partials=flat)
# It carries a sign, 1 or -1, for each term. Terms are added from left to right.
_structural(
    "sum",
    arity=VARIADIC,
    attribute=tuple,
    accepts=_are_signs,
    meaning=_sum_meaning,
    kernel=_sum_kernel,
    partials=lambda y, *terms: y.attr,
    tangent=_sum_tangent,
    sign_rule=lambda node, known: all(known) and -1 not in node.attr,
    is_arithmetic=True,
    finite_derivatives=True,
    cancels=True,
)
# It carries an exponent for each factor, and is (the factors with positive exponents) / (the rest).
_structural(
    "product",
    arity=VARIADIC,
    attribute=tuple,
    accepts=_are_exponents,
    meaning=_product_meaning,
    kernel=_product_kernel,
    partials=_product_partials,
    sign_rule=lambda node, known: all(k or power % 2 != 1 for k, power in zip(known, node.attr, strict=True)),
    is_arithmetic=True,
)
_structural("function", arity=VARIADIC, attribute=FunctionOutput, partials=_function_partials)
_structural("invoke", arity=VARIADIC, attribute=FunctionCall, several_results=True, takes_complex_tensors=True)
# Elementwise steps with their overflow fallback. It lasts only while tensor code is written.
_structural("region", arity=VARIADIC, attribute=object, several_results=True)
# One result of a node that has several, by its position.
_structural(
    "item",
    attribute=int,
    meaning=lambda results, position: results[position],
    kernel=lambda results, position: results[position],
    tangent=_item_tangent,
    scaled=_scaled_item,
    may_alias=True,
)
_structural("unit", arity=VARIADIC, attribute=UnitCall, sign_rule=_unit_is_nonnegative, kind="unit")
