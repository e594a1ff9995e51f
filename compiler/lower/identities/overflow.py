"""Forms in which no intermediate overflows or underflows while the result is an ordinary number."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from ...ir.graph import Node, Number
from ...operators.pair import HALF, direction
from .terms import Power, Reader, in_order, multiply, without_factors

# A coefficient moves into the exponent as its logarithm, whose rounding counts in full. Up to here that is small.
_LARGEST_LOG = 4
# c·exp(u) as (c, u); u is None for a constant term.
Exponential: TypeAlias = tuple[float, Node | None]


def _exponentials(reader: Reader, total: Node) -> list[Exponential] | None:
    """The terms of a sum of two or more positive exponentials and constants."""
    terms = reader.terms(total)
    if len(terms) < 2 or any(t.coefficient < 0 or (t.powers and not (t.alone and t.alone.op == "exp")) for t in terms):
        return None
    return [(term.coefficient, term.alone and term.alone.args[0]) for term in terms]


def _largest(values: Sequence[Node]) -> Node:
    """A scale for the others. It cancels out of the result, and so takes no gradient."""
    return functools.reduce(lambda a, b: a.call("max", b), [value.call("detach") for value in values])


def _log_add_exp(a: Node, b: Node) -> Node:
    high, low = (a < b).select(b, a), (a < b).select(a, b)
    gap = low - high
    if "constant" not in (a.op, b.op):
        gap = (a.call("eq", b) & a.call("abs").call("eq", math.inf)).select(0, gap)
    return high + gap.call("exp").call("log1p")


def log_sum_exp(reader: Reader, node: Node) -> Node | None:
    terms = _exponentials(reader, node.args[0])
    if not terms or any(abs(math.log(c)) > _LARGEST_LOG for c, _ in terms):
        return None
    exponents = [node.graph.constant(math.log(c)) if u is None else u if c == 1 else u + math.log(c) for c, u in terms]
    return functools.reduce(_log_add_exp, exponents)


def _shares(u: Node, constant: float, scale: float) -> tuple[Node, Node]:
    """1 and exp(u), each over constant + scale·exp(u), from an exponential that is at most 1."""
    small = (-u * direction(u)).call("exp")
    one, exponential = (u < 0).select(1, small), (u < 0).select(small, 1)
    total = multiply(u, constant, [(one, 1)]) + multiply(u, scale, [(exponential, 1)])
    return one / total, exponential / total


def logistic_of(x: Node) -> Node:
    return _shares(-x, 1, 1)[0]


def _in_denominators(
    better: Callable[[list[Exponential], Node, Number, dict[Node, Number]], list[Power] | None],
) -> Callable[[Reader, Node], Node | None]:
    """An identity for a product that divides by a sum of exponentials. `better` takes the factors that it uses up."""

    def rewrite(reader: Reader, node: Node) -> Node | None:
        _, powers = reader.factors(node)
        for total, exponent in in_order(powers):
            if exponent < 0 and total.op == "sum" and (terms := _exponentials(reader, total)):
                rest = dict(in_order(powers - {(total, exponent)}))
                if replacement := better(terms, total, -exponent, rest):
                    kept = without_factors(node, {base for base, _ in powers if base not in rest})
                    return multiply(node, 1, [(kept, 1), *replacement])
        return None

    return rewrite


def _take_numerator(terms: list[Exponential], times: Number, rest: dict[Node, Number]) -> Node | None:
    """The exponent of a factor exp(u) that is a term of the denominator too."""
    for _, u in terms:
        if u and times >= 1 and rest.get(u.call("exp")) == 1:
            del rest[u.call("exp")]
            return u
    return None


@_in_denominators
def logistic(terms: list[Exponential], total: Node, times: Number, rest: dict[Node, Number]) -> list[Power] | None:
    if len(terms) != 2:
        return None
    (constant, none), (scale, u) = sorted(terms, key=lambda term: term[1] is not None)
    if none or not u:
        return None
    of_one, of_exponential = _shares(u, constant, scale)
    if _take_numerator(terms, times, rest):
        return [(of_exponential, 1), (of_one, times - 1)]
    return [(of_one, times)]


@_in_denominators
def softmax(terms: list[Exponential], total: Node, times: Number, rest: dict[Node, Number]) -> list[Power] | None:
    numerator = _take_numerator(terms, times, rest) if times == 1 else None
    if numerator is None:
        return None
    exponents = [u or total.graph.constant(0) for _, u in terms]
    largest = _largest(exponents)
    # Subtracting rounds the exponents, so it is done only in rows where the sum as written is out of range.
    in_range = (total < math.inf) & (1 / total < math.inf)
    shift = (in_range | largest.call("abs").call("eq", math.inf)).select(0, largest)
    shifted = [multiply(total, c, [((u - shift).call("exp"), 1)]) for (c, _), u in zip(terms, exponents, strict=True)]
    return [((numerator - shift).call("exp"), 1), (total.graph.sum(shifted), -1)]


def _length(reader: Reader, total: Node) -> Node | None:
    """The square root of a sum of squares."""
    terms = reader.terms(total)
    if len(terms) < 2 or any(t.coefficient < 0 or any(exponent % 2 for _, exponent in t.powers) for t in terms):
        return None
    sides = [
        multiply(total, math.sqrt(t.coefficient), [(b, int(e) // 2) for b, e in in_order(t.powers)]) for t in terms
    ]
    if len(sides) <= 3:
        return sides[0].call("hypot" if len(sides) == 2 else "hypot3", *sides[1:])
    # Nested hypots would have a NaN derivative wherever the inner one is 0.
    largest = _largest([side.call("abs") for side in sides])
    scale = ((largest > 0) & (largest < math.inf)).select(largest, 1)
    return scale * total.graph.sum((side / scale) ** 2 for side in sides) ** HALF


def hypot(reader: Reader, node: Node) -> Node | None:
    powers = list(zip(node.args, node.attr, strict=True))
    lengths = [_length(reader, base) if abs(power) == HALF and base.op == "sum" else None for base, power in powers]
    if not any(lengths):
        return None
    better = [(length, int(2 * power[1])) if length else power for length, power in zip(lengths, powers, strict=True)]
    return node.graph.product(*zip(*better, strict=True))
