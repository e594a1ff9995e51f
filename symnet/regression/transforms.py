"""Changes of variables that make a law simpler for one round.

A round may fit a function of the target: the square of a root of a sum is only a sum. It may also see 1 - x, x - y or
log x as a column, and so learn its exponent in any product.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.special

from symnet.regression.model import (
    FREE,
    ONE,
    PIVOT,
    Evaluation,
    Factor,
    Factors,
    Node,
    Term,
    columns_of,
    nodes,
    power,
    shape,
    substituted,
    total,
)
from symnet.regression.settings import Sampler, Settings
from symnet.regression.table import Array, Table, signs_of

# How far a trained weight or exponent may be from ±1, and still suggest it.
_NEAR = 0.12
# A column that spans less than this share of its size, as time stamps and years do, may count from a far origin.
_NARROW = 0.1


class Transform(NamedTuple):
    """A function of the target. `applies` tells from the target's least and greatest value whether it is plausible.

    It is undone by inverse(u)^exponent or, with an `outer` weight, by scale·(1 + outer·inverse(u))^exponent.
    """

    forward: Callable[[Array], Array]
    applies: Callable[[float, float], bool]
    inverse: str = "sum"
    exponent: float = 1.0
    outer: float = 0.0
    scale: float = 1.0


def _is_positive(low: float, high: float) -> bool:
    return low > 0


def _is_fraction(low: float, high: float) -> bool:
    return low > 0 and 0.3 < high < 1


def _is_acute_angle(low: float, high: float) -> bool:
    return 0.3 < max(-low, high) < math.pi / 2


# The weights are in settings.py.
TRANSFORMS = {
    "1/y": Transform(np.reciprocal, _is_positive, exponent=-1.0),
    "y^2": Transform(np.square, lambda low, high: low >= 0, exponent=0.5),
    "1/y^2": Transform(lambda y: y**-2.0, _is_positive, exponent=-0.5),
    "log(y)": Transform(np.log, _is_positive, inverse="exp"),
    "log(1 - y)": Transform(lambda y: np.log1p(-y), _is_fraction, inverse="exp", outer=-1),
    "logit(y)": Transform(lambda y: np.log(1 / y - 1), _is_fraction, inverse="exp", exponent=-1.0, outer=1),
    "probit(y)": Transform(lambda y: scipy.special.erfinv(2 * y - 1), _is_fraction, inverse="erf", outer=1, scale=0.5),
    "exp(y)": Transform(np.exp, lambda low, high: high - low > 0.5 and max(-low, high) < 200, inverse="log"),
    "sin(y)": Transform(np.sin, _is_acute_angle, inverse="asin"),
    "tan(y)": Transform(np.tan, _is_acute_angle, inverse="atan"),
}


_IDENTITY = Transform(np.positive, lambda low, high: True)


class TransformedTarget(NamedTuple):
    """`values` are the transform of the target over `divisor`, which holds the values of the term `outside`."""

    transform: Transform
    outside: Term
    divisor: Array
    values: Array

    def applied(self, target: Array) -> Array:
        return self.transform.forward(target / self.divisor)

    def undone(self, net: Node) -> Node:
        transform, outside = self.transform, self.outside
        node = Node(transform.inverse, net.terms)
        if transform.outer:
            node = total(ONE, Term(transform.outer, (power(node),), 0))
        return total(Term(outside.weight * transform.scale, (*outside.factors, power(node, transform.exponent)), 0))


@np.errstate(all="ignore")
def transformed_targets(
    table: Table, functions: Collection[str], settings: Settings, outside: Factors = ()
) -> dict[str, TransformedTarget]:
    """By name, the transforms that apply to the target over the factors `outside`. That quotient itself is "y"."""
    divisor = Evaluation(total(Term(1.0, outside)), table).value
    values = table.target / table.multiplier / divisor
    sign = -1.0 if values.max() <= 0 else 1.0
    values *= sign
    transforms = {name: TRANSFORMS[name] for name, weight in settings.transforms.items() if weight}
    found = {}
    for name, transform in (transforms | ({"y": _IDENTITY} if outside else {})).items():
        if transform.inverse in ("sum", *functions) and transform.applies(values.min(), values.max()):
            target = transform.forward(values)
            if abs(target).max() < 1e150 and np.ptp(target):
                found[name] = TransformedTarget(transform, Term(sign, outside), sign * divisor, target)
    return found


def separable_factors(net: Node, rng: Sampler) -> tuple[Factors, set[int]]:
    """Factors of a formula to divide the target by, and the columns that the quotient should then depend on.

    Those are the columns of all its brackets and functions, or of a long one that is taken to be wrong. This is the
    multiplicative separability of AI Feynman (Udrescu and Tegmark, 2020), read from an approximate formula.
    """
    factors = net.terms[0].factors if len(net.terms) == 1 else ()
    if not (inner := [factor.base for factor in factors if isinstance(factor.base, Node)]):
        return (), set()
    (hardest,) = rng.choices(inner, [sum(len(node.terms) for node in nodes(base)) ** 2 for base in inner])
    inside = set().union(*map(columns_of, inner if rng.coin() else [hardest]))
    outside = [factor for factor in factors if not columns_of(total(Term(1.0, (factor,)))) <= inside]
    rounded = (
        Factor(f.base, round(2 * f.power) / 2, f.odd) if abs(2 * f.power - round(2 * f.power)) < _NEAR else f
        for f in outside
    )
    return tuple(rounded), inside


def _simple(factor: Factor) -> Factor | None:
    """A power of a column, or of a bracket of two terms, with the nearest simple numbers, if they are near."""
    base, exponent = factor.base, round(2 * factor.power) / 2
    if isinstance(base, Node):
        if base.function != "sum" or len(base.terms) != 2 or len(nodes(base)) > 1:
            return None
        terms = []
        for weight, old, _ in base.terms:
            factors = tuple(filter(None, map(_simple, old)))
            if len(factors) < len(old) or abs(abs(weight) - 1) > _NEAR:
                return None
            terms.append(Term(math.copysign(1, weight), factors, 0))
        base = base._replace(terms=tuple(terms))
    return Factor(base, exponent, factor.odd) if exponent and abs(factor.power - exponent) < _NEAR / 2 else None


def exact_factors(net: Node) -> Factors:
    """A formula's factors that may be exactly the law's: they are simple, and no other part reads their columns."""
    factors = net.terms[0].factors if len(net.terms) == 1 else ()
    read = [columns_of(total(Term(1.0, (factor,)))) for factor in factors]
    apart = (factor for factor, own in zip(factors, read, strict=True) if sum(bool(own & each) for each in read) == 1)
    return tuple(filter(None, map(_simple, apart)))


class Substitution(NamedTuple):
    """`nodes` become columns, numbered on from `first`. The round does without the columns in `hidden`."""

    first: int
    nodes: tuple[Node, ...]
    hidden: frozenset[int]

    def table(self, table: Table) -> Table:
        values = np.array([Evaluation(node, table).value for node in self.nodes])
        signs = (*table.column_signs, *signs_of(values))
        return replace(table, columns=np.vstack([table.columns, values]), column_signs=signs)

    def columns(self, columns: Sequence[int]) -> list[int]:
        return [c for c in columns if c not in self.hidden] + list(range(self.first, self.first + len(self.nodes)))

    def undone(self, net: Node) -> Node:
        for column, node in enumerate(self.nodes, self.first):
            net = substituted(net, column, node)
        return net


def _plain(column: int, weight: float = 1.0) -> Term:
    return Term(weight, (Factor(column),), 0)


def _from_least(table: Table, column: int) -> Node | None:
    values = table.columns[column]
    is_narrow = 0 < np.ptp(values) < _NARROW * abs(values).max()
    return total(_plain(column)._replace(mode=PIVOT), Term(-float(values.min()))) if is_narrow else None


def shifted_origins(table: Table) -> Substitution | None:
    """Each narrow column replaced by its distance from its least value."""
    count = len(table.columns)
    found = {column: node._replace(sign=1) for column in range(count) if (node := _from_least(table, column))}
    return Substitution(count, tuple(found.values()), frozenset(found)) if found else None


def _guesses(table: Table, column: int, others: Sequence[int], functions: Collection[str]) -> Iterator[Node]:
    """What a column's range makes plausible."""
    values, own = table.columns[column], _plain(column)
    peak = abs(values).max()
    if shifted := _from_least(table, column):
        yield from [shifted] * 6
    for row in (table.target.argmin(), table.target.argmax(), abs(table.target).argmin()):
        # A well, a peak or a zero inside the range.
        if len(others) < 3 and 0.1 < np.mean(values < values[row]) < 0.9:
            yield total(own._replace(mode=PIVOT), Term(-float(values[row]) * (1 + 1e-6) or 1e-6 * peak))
    if 0.05 < peak < 30:
        yield total(ONE, own)
        yield from [total(ONE, _plain(column, -1.0))] * (3 if 0.3 < peak <= 1 else 1)
        if "log" in functions and values.min() > -1:
            yield Node("log", (Term(1.0, (), 0), own))
    if "log" in functions and values.min() > 0:
        yield from [Node("log", (own,))] * (2 if peak > 30 * values.min() else 1)
    if 0.5 < peak < 7:
        yield from (Node(name, (own,)) for name in ("sin", "cos") if name in functions)
    for other in others:
        if other != column and 0.1 < abs(table.columns[other]).max() / peak <= 1:
            yield total(own._replace(mode=PIVOT), _plain(other, -1.0))


def _suggested(node: Node) -> Iterator[Node]:
    """The brackets of two terms, in one column each or none, that a node of a good formula is close to holding."""
    if node.function in ("log", "sin", "cos") and len(node.terms) == 1 and len(read := columns_of(node)) == 1:
        yield Node(node.function, (_plain(*read),))
    if len(node.terms) != 2 or not all(term.weight for term in node.terms):
        return
    first, second = sorted(node.terms, key=lambda term: -len(term.factors))
    if len(first.factors) > 2 or not all(isinstance(f.base, int) for f in (*first.factors, *second.factors)):
        return
    powers = {f.base: f.power for f in first.factors}
    for f in second.factors:
        powers[f.base] = powers.get(f.base, 0) - f.power
    above, below = ([base for base, p in powers.items() if abs(p - side) < _NEAR] for side in (1, -1))
    rest = [p for base, p in powers.items() if base not in above + below and abs(p) > _NEAR]
    if rest or len(above) > 1 or len(below) > 1 or not (above or below):
        return
    ratio = second.weight / first.weight if above else first.weight / second.weight
    above, below = (above, below) if above else (below, above)
    is_unit = abs(abs(ratio) - 1) < _NEAR
    other = Term(float(np.sign(ratio)) if is_unit else ratio, tuple(map(Factor, below)), 0 if is_unit else FREE)
    terms = (Term(1.0, (Factor(above[0]),), PIVOT), other)
    yield total(*terms)
    if node.function in ("sin", "cos", "log") and abs(abs(first.weight) - 1) < _NEAR:
        yield Node(node.function, (terms[0]._replace(mode=0), other))


def random_substitution(
    table: Table, columns: Sequence[int], functions: Collection[str], nets: Sequence[Node], rng: Sampler
) -> Substitution | None:
    """A few new columns, from what the good formulas `nets` hold and from guesses."""
    held = [found for net in nets for node in nodes(net) for found in _suggested(node)]
    held = [node for node in held if columns_of(node) <= set(columns)]
    guessed = [found for column in columns for found in _guesses(table, column, columns, functions)]
    chosen: dict[object, Node] = {}
    for _ in range(rng.choice((1, 2, 2, 3, 4)) if len(columns) > 1 else 1):
        if pool := (held if held and rng.coin() else guessed):
            node = rng.choice(pool)
            values = Evaluation(node, table).value
            if np.isfinite(values).all() and np.ptp(values):
                chosen[shape(node)] = node._replace(sign=signs_of(values[None])[0])
    hidden: set[int] = set()
    for node in chosen.values():
        if rng.coin():
            read = sorted(columns_of(node))
            hidden.update(read if rng.coin() else [rng.choice(read)])
    return Substitution(len(table.columns), tuple(chosen.values()), frozenset(hidden)) if chosen else None
