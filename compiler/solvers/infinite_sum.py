"""Infinite sums.

The terms are taken in blocks of doubling length. Fading out the last block smoothly removes an oscillating tail, such
as that of an alternating series. What a tail that falls as a power leaves is removed by Wynn's extrapolation.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sympy

from ..frontend.binding import with_limits
from ..ir.body import Problem, variables
from ..ir.graph import Node, Operand
from ..ir.loops import Nodes, Tangents, by_precision, increment, is_finite, sum_range, while_loop
from .breakpoints import Features
from .full_range import in_full_range
from .kronrod import size_of, sums_and_maxima
from .problem import body_at, define_solver, first_failure, linear_tangents, operands_of

_MOST_TERMS = 2**22
FAILURES = (
    "a term or a limit is not a finite real number",
    "it diverges",
    f"it has not settled after {_MOST_TERMS:,} terms",
)
_FIRST_BLOCK, _HISTORY = 16, 7
# The terms still to come are probed at growing distances, and more closely while all have been 0.
_FARTHEST, _PROBE_RATIO, _CLOSE_RATIO = (2**23, 2**51), 1.5, 1.01
_OSCILLATING = ("sin", "cos", "tan", "mod", "floor", "ceil", "frac", "besselj", "bessely", "function")
# The fade is erfc over this range, which leaves 1e-14 at its ends.
_FADE = 11


def _extrapolated(sums: Nodes) -> Node:
    """The limit by Wynn's epsilon algorithm, from its highest column that is finite."""
    earlier: Sequence[Operand] = [0] * len(sums)
    column, best = list(sums), sums[-1]
    for order in range(1, len(sums)):
        pairs = zip(earlier[1:], itertools.pairwise(column), strict=False)
        earlier, column = column, [base + 1 / (b - a) for base, (a, b) in pairs]
        best = is_finite(column[-1]).select(column[-1], best) if order % 2 == 0 else best
    return best


class _Far(NamedTuple):
    """What the probes past the terms taken say."""

    # An estimate of the sum of the terms' magnitudes, and the largest of them.
    mass: Node
    largest: Node
    # The last probe that is a number, and the last that is not 0.
    last: Node
    last_nonzero: Node


def _probe(term: Callable[[Node], Node], start: Node, ratio: Node, centres: Nodes = ()) -> _Far:
    farthest = by_precision(start.graph, *_FARTHEST)
    count = ((farthest / start).call("log") / ratio.call("log")).call("ceil").call("min", 4096)

    def terms(k: Node) -> Nodes:
        # Odd and even in turn.
        half = (start * ratio.call("pow", k) / 2).call("ceil")
        index = weight = increment(increment(half, half), k.call("mod", 2))
        for number, centre in enumerate(centres):
            is_this = k.call("eq", increment(count, number))
            index, weight = is_this.select(centre, index), is_this.select(1, weight)
        counts = (index >= start) & (index <= farthest)
        size = size_of([term(counts.select(index, start))])
        counts &= size >= 0
        size = counts.select(size, 0)
        return size * weight, size, counts.select(index, 0), (size > 0).select(index, 0)

    sums, maxima = sums_and_maxima(increment(count, len(centres)), terms, 1, 3)
    return _Far(*sums, *maxima)


def sum_to_infinity(
    term: Callable[[Node], Node], go: Node, centres: Nodes = (), floor: Operand = 0, *, may_oscillate: bool = True
) -> tuple[Node, Node]:
    """term(0) + term(1) + ..., and a status, in the rows where `go` holds. The terms may peak at `centres`.

    The tolerance is relative to `floor` plus the sum of the terms' magnitudes.
    """
    graph = go.graph
    tolerance, lift = by_precision(graph, 2e-6, 1e-11), graph.constant
    pending = lift(-1)
    rest = _probe(term, by_precision(graph, *_FARTHEST) / 3, lift(_PROBE_RATIO))

    def step(state: tuple[Node, ...]) -> Nodes:
        _, _, start, total, size, highest, limit, drift, *history = state
        end = (start > 0).select(increment(start, start), _FIRST_BLOCK)
        length = end.call("-", start)

        def terms(k: Node) -> Nodes:
            value = term(increment(start, k))
            is_number = value.call("eq", value)
            value = is_number.select(value, 0)
            fade = (_FADE * (k / length - 0.5)).call("erfc") / 2
            return value, fade * value, size_of([value]), is_number.select(0, 1)

        block, faded, mass, missing = sum_range(length, terms, 4)
        size, highest, history = size + mass, highest.call("max", mass / length), [*history[1:], total + faded]
        allowed, change = tolerance * (size + floor), history[-1] - history[-2]
        far = _probe(term, end, (size > 0).select(_PROBE_RATIO, _CLOSE_RATIO), centres)
        persists = rest.largest > 0.2 * highest.call("max", far.largest)
        is_negligible = (mass <= allowed) & (far.mass <= allowed)
        falls = (far.largest <= 16 * mass / length) & ~persists & (missing <= 0) & (start > _FIRST_BLOCK)
        oscillates = block.call("abs") < 0.5 * mass
        has_settled = falls & oscillates & (change.call("abs") <= allowed)
        # A tail that ends somewhere is no power law, however much it starts like one.
        is_power = (far.last_nonzero > far.last / 8) & (
            change.call("abs") < 0.99 * (history[-2] - history[-3]).call("abs")
        )
        estimate = history[-1] + size * _extrapolated([(value - history[-1]) / size for value in history])
        error = (estimate - limit).call("abs")
        converges = falls & is_power & (error <= 10 * allowed) & (drift <= 100 * allowed)
        is_endless = (
            persists if may_oscillate else persists | (~oscillates & (rest.mass >= 3 * mass) & (mass > allowed))
        )
        # Past the terms that matter, a NaN is one overflow divided by another.
        is_undefined = ~is_finite(size) | ((missing > 0) & ~(is_negligible & (start > 0) & (missing < length)))
        status = first_failure(is_undefined, is_endless & (start > 64), end >= _MOST_TERMS)
        is_done = ~is_undefined & (is_negligible | has_settled | converges)
        value = is_negligible.select(total + block, has_settled.select(history[-1], estimate))
        status = is_done.select(0, (status > 0).select(status, pending))
        return status, value, end, total + block, size, highest, estimate, error, *history

    first = (go.select(pending, 0), *[lift(0)] * 6, lift(math.inf), *[lift(0)] * _HISTORY)
    status, value, *_ = while_loop(graph, lambda state: state[0] < 0, step, first)
    return value, status


def _build(node: Node) -> list[Node]:
    (low, high), (downwards, upwards), (x,) = operands_of(node), node.attr.options, variables(node.graph, 1)
    features = Features(body_at(node, [x]), x)
    points = features.breakpoints(node.graph.constant(0))
    may_oscillate = any(inner.op in _OSCILLATING for inner in features.nodes)
    starts = [(0, 1), (-1, -1)] if downwards and upwards else [(low, 1)] if upwards else [(high, -1)]
    values, status = [], node.graph.constant(0)
    for output in range(node.attr.results - 1):
        halves = []
        for start, sign in starts:
            first = node.graph.lift(start)

            def term(k: Node, first: Node = first, sign: int = sign, output: int = output) -> Node:
                return in_full_range([features.outputs[output]], x, first.call("+" if sign == 1 else "-", k))[0]

            centres = [(sign * (point - first) + 0.5).call("floor") for point in points]
            value, own = sum_to_infinity(term, is_finite(first), centres, may_oscillate=may_oscillate)
            halves.append(value)
            status = status.call("max", is_finite(first).select(own, 1))
        values.append(node.graph.sum(halves))
    return [*values, status]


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
