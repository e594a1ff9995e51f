"""Infinite sums: their nodes, and what their terms' formulas say about where to look."""

import functools
from collections.abc import Sequence
from typing import Any

import sympy

from ..frontend.binding import with_limits
from ..ir.body import Problem, variables
from ..ir.graph import Node
from ..ir.loops import Tangents, is_finite
from ..ir.record import OPERATORS
from .breakpoints import Features
from .full_range import in_full_range, may_overflow
from .oscillation import is_mixed
from .peaks import Search, is_periodic, scores_of
from .problem import body_at, define_solver, linear_tangents, operands_of
from .summation import FAILURES, Landmarks, Series, sum_to_infinity


def _series(output: Node, x: Node, first: Node, direction: str) -> Series:
    """The terms from the index `first` on. `direction` is "+" or "-"."""
    (k,), zero = variables(x.graph, 1), x.graph.constant(0)
    by_index = Features([output], x)
    by_count = Features(by_index.at(first.call(direction, k), [output]), k)
    scores = [*scores_of(by_index), *by_index.exponents()]
    scores = by_index.at(first.call(direction, k), [score for score in scores if not is_periodic(score, by_index)])
    without_steps = Features([output], x)
    without_steps.stepped = []
    centres = without_steps.breakpoints(zero)

    def counted(point: Node) -> Node:
        return ((point - first if direction == "+" else first - point) + 0.5).call("floor")

    def landmarks(low: Node, high: Node, go: Node) -> Landmarks:
        steps = [point for point in by_index.breakpoints(first.call(direction, 3 * low)) if point not in centres]
        peaks = [Search(by_count, score, low, high, x.graph.constant(1)).local(go).call("floor") for score in scores]
        return Landmarks([*map(counted, centres), *peaks], [*map(counted, steps)])

    return Series(
        lambda count: in_full_range([output], [x], [first.call(direction, count)], is_needed=may_overflow([output]))[0],
        landmarks,
        is_mixed=is_mixed(by_index),
        is_costly=any(OPERATORS[node.op].has_body for node in by_index.nodes),
    )


def _build(node: Node) -> list[Node]:
    (low, high), (downwards, upwards), (x,) = operands_of(node), node.attr.options, variables(node.graph, 1)
    starts = [(0, "+"), (-1, "-")] if downwards and upwards else [(low, "+")] if upwards else [(high, "-")]
    values, statuses = [], []
    for output in body_at(node, [x]):
        halves = []
        for start, direction in starts:
            first = node.graph.lift(start)
            value, status = sum_to_infinity(_series(output, x, first, direction), is_finite(first))
            halves.append(value)
            statuses.append(is_finite(first).select(status, 1))
        values.append(node.graph.sum(halves))
    return [*values, functools.reduce(lambda a, b: a.call("max", b), statuses)]


def _tangents(node: Node, directions: Sequence[Tangents]) -> list[Tangents]:
    return [[*linear_tangents(node, direction, direction[0] or direction[1]), None] for direction in directions]


def _meaning(problem: Problem, limits: Sequence[Any], bound: Sequence[Any], terms: Sequence[Any]) -> list[Any]:
    return [with_limits(sympy.Sum, term, (*bound, *limits)) for term in terms]


define_solver(
    "InfiniteSum",
    build=_build,
    tangents=_tangents,
    meaning=_meaning,
    failures=FAILURES,
    is_linear=True,
    needs_doubles=True,
)
