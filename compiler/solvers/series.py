"""Long sums and products, and those whose limits are known only when the formula is called."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import sympy

from ..frontend.binding import with_limits
from ..ir.body import Problem, inline, items, variables
from ..ir.derivative import push_forward
from ..ir.graph import Graph, Node, substitute
from ..ir.limits import MAX_TERMS
from ..ir.loops import Nodes, Tangents, by_precision, increment, is_finite, reduce_range, sum_range
from ..lower.passes.scaling import without_exponents
from ..operators.scaled import FARTHEST, STEP, Scaled
from .full_range import in_full_range, may_overflow, scaled_body, suspects
from .problem import body_at, body_tangents, define_solver, first_failure, linear_tangents, operands_of, pose

_FLOAT32_COUNTS_TO = 2**24
_FAILURES = (
    "its limits are not a whole number apart",
    f"it has more than {MAX_TERMS:,} terms, or in float32 an index past {_FLOAT32_COUNTS_TO:,}",
)


def index_range(node: Node) -> tuple[Node, Node, Node, Node]:
    """The first index, the number of terms, whether the limits are reversed, and the status."""
    low, high = operands_of(node)
    count = increment(high.call("-", low))
    # SymPy follows Karr: limits in reverse give the inverse of what lies between them.
    is_reversed, count = count < 0, count.call("abs")
    reach = low.call("abs").call("max", high.call("abs")).call("max", count)
    is_long = (count > MAX_TERMS) | (reach >= by_precision(node.graph, _FLOAT32_COUNTS_TO, 2**53))
    status = first_failure(count.call("ne", count.call("floor")), is_long)
    return is_reversed.select(increment(high), low), status.call("eq", 0).select(count, 0), is_reversed, status


def _sum(node: Node) -> list[Node]:
    first, count, is_reversed, status = index_range(node)
    totals = sum_range(count, lambda k: body_at(node, [increment(first, k)]), node.attr.results - 1)
    (x,) = variables(node.graph, 1)
    if may_overflow(terms := body_at(node, [x])):
        is_suspect = functools.reduce(operator.or_, suspects(totals, terms, x))
        again = sum_range(
            is_suspect.select(count, 0),
            lambda k: in_full_range(terms, [x], [increment(first, k)], is_needed=True),
            len(terms),
        )
        totals = [is_suspect.select(*both) for both in zip(again, totals, strict=True)]
    return [*(is_reversed.select(-total, total) for total in totals), status]


def _sum_tangents(node: Node, directions: Sequence[Tangents]) -> list[Tangents]:
    # The indices move with the lower limit.
    return [[*linear_tangents(node, direction, direction[0]), None] for direction in directions]


def _product(node: Node) -> list[Node]:
    first, count, is_reversed, status = index_range(node)
    (product,) = reduce_range(count, lambda k: body_at(node, [increment(first, k)]), lambda a, b: [a[0] * b[0]], [1])
    return [is_reversed.select(1 / product, product), status]


def _product_tangents(node: Node, directions: Sequence[Tangents]) -> list[Tangents]:
    """Through the iterations: the sum of f'/f would fail where a factor is 0."""
    # Stand-ins keep equal arguments apart.
    stand_ins = variables(node.graph, len(node.args))
    product, status = _product(node.graph.rebuild(node, tuple(stand_ins)))
    value, args = status.call("eq", 0).select(product, float("nan")), dict(zip(stand_ins, node.args, strict=True))
    found: list[Tangents] = []
    for direction in directions:
        derivative = push_forward([value], dict(zip(stand_ins, direction, strict=True)))[0]
        derivative = derivative and substitute([derivative], args)[0]
        if derivative:
            # Where that is out of range, it is the product times the sum of f'/f after all.
            product = items(node)[0]
            is_far = ~(_is_ordinary(product) & is_finite(derivative)) & product.call("ne", 0)
            growth = _growth(node, _limits_where(is_far, node), direction)
            derivative = is_far.select(product * growth, derivative) if growth else derivative
        found.append([derivative, None])
    return found


def _is_ordinary(value: Node) -> Node:
    return (abs(value) > 1e-290) & (abs(value) < 1e290)


def _limits_where(rows: Node, node: Node) -> Nodes:
    """The node's limits, but with no terms between them outside `rows`."""
    low, high = operands_of(node)
    return low, rows.select(high, low.call("-", 1))


def _growth(node: Node, limits: Nodes, direction: Tangents) -> Node | None:
    """The sum of f'/f."""
    bound = variables(node.graph, 1)
    (factor,), (change,) = body_at(node, bound), body_tangents(node, bound, direction[:1], direction)
    return change and pose("Sum", limits, bound, [change / factor], node.attr.variables)[0]


def _scaled_series(op: str, limits: Nodes, bound: Nodes, term: Node, symbols: Sequence[Any]) -> list[Node]:
    return pose("ScaledSeries", limits, bound, [term], symbols, values=2, options=(op,), hoist=False)


def _rescaled(node: Node, position: int) -> Node:
    """A sum or product that has left the range is computed again, on mantissas and exponents."""
    value, bound = items(node)[position], variables(node.graph, 1)
    # Mantissas need float64.
    is_lost = ~_is_ordinary(value) & (by_precision(node.graph, 0, 1) > 0)
    term = body_at(node, bound)[position]
    mantissa, exponent = _scaled_series(node.op, _limits_where(is_lost, node), bound, term, node.attr.variables)
    # A factor of 0 leaves the mantissa without a derivative.
    is_better = is_lost & (mantissa.call("ne", 0) | value.call("ne", value))
    return is_better.select(mantissa, value).call("ldexp", is_better.select(exponent, 0))


def _build_scaled(node: Node) -> list[Node]:
    first, count, is_reversed, status = index_range(node)
    is_sum, closed = node.attr.options == ("Sum",), Graph()
    body = scaled_body(node.attr.body.graph, keeps_exponents=True)
    a, b = (Scaled(closed.add("argument", (), k), closed.add("argument", (), k + 1), STEP / 2) for k in (0, 2))
    merged = (a + b if is_sum else a * b).normalized()
    closed.outputs = merged.mantissa, merged.shift.call("max", -FARTHEST)
    merge, captured = closed.rewrite(without_exponents), node.attr.split(node.args)[1]
    mantissa, exponent = reduce_range(
        count,
        lambda k: inline(body, node.graph, (increment(first, k), *captured)),
        lambda left, right: inline(merge, node.graph, (*left, *right)),
        (0, -FARTHEST) if is_sum else (1, 0),
    )
    inverse = (-mantissa, exponent) if is_sum else (1 / mantissa, -exponent)
    return [*map(is_reversed.select, inverse, (mantissa, exponent)), status]


def _scaled_tangents(node: Node, directions: Sequence[Tangents]) -> list[Tangents]:
    """Those of the mantissa, with the exponent held fixed."""
    (mantissa, exponent, _), bound, limits = items(node), variables(node.graph, 1), operands_of(node)

    def tangent(direction: Tangents) -> Node | None:
        if node.attr.options == ("Product",):
            growth = _growth(node, _limits_where(mantissa.call("ne", 0), node), direction)
            return growth and mantissa * growth
        if not (change := body_tangents(node, bound, direction[:1], direction)[0]):
            return None
        own, shift = _scaled_series("Sum", limits, bound, change, node.attr.variables)
        return own.call("ldexp", shift - exponent)

    return [[tangent(direction), None, None] for direction in directions]


def _scaled_meaning(problem: Problem, *parts: Any) -> Any:
    return [*_meaning(getattr(sympy, problem.options[0]), problem, *parts), sympy.S.Zero]


def _meaning(kind: Any, problem: Problem, limits: Sequence[Any], bound: Sequence[Any], terms: Sequence[Any]) -> Any:
    return [with_limits(kind, term, (*bound, *limits)) for term in terms]


define_solver(
    "Sum",
    build=_sum,
    tangents=_sum_tangents,
    meaning=lambda *parts: _meaning(sympy.Sum, *parts),
    failures=_FAILURES,
    is_linear=True,
    rescaled=_rescaled,
)
define_solver(
    "Product",
    build=_product,
    tangents=_product_tangents,
    meaning=lambda *parts: _meaning(sympy.Product, *parts),
    failures=_FAILURES,
    rescaled=_rescaled,
)
# Only lowering makes it. Its results are a mantissa and an exponent, and it fails only where its original does.
define_solver("ScaledSeries", build=_build_scaled, tangents=_scaled_tangents, meaning=_scaled_meaning, failures=())
