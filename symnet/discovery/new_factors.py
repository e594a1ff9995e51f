"""Factors that a growing network may take on. Each is drawn at random, and most start from a score test's winner."""

import math
from collections.abc import Callable

from symnet.discovery.network import (
    FREE,
    ONE,
    PIVOT,
    TYPICAL,
    WIDE,
    Factor,
    Factors,
    Node,
    Term,
    power,
    product,
    raised,
    total,
)
from symnet.discovery.parent import Parent, Site

_BRACKET_POWERS = (1.0, 1.0, 1.0, -1.0, -1.0, -1.0, -1.0, 0.5, -0.5, 2.0, -2.0)
_COLUMN_POWERS = (1.0, 1.0, 1.0, 1.0, -1.0, -1.0, -1.0, 2.0, -2.0, 0.5)


def new_term(parent: Parent, typical: float, factors: Factors, wide: float = 0.7) -> Term:
    return Term(typical, factors, FREE | TYPICAL | (WIDE if parent.rng.random() < wide else 0))


def some_size(parent: Parent, spread: float = 1.2) -> float:
    return math.exp(parent.rng.gauss(-0.4, spread))


def some_sign(parent: Parent) -> float:
    return 1.0 if parent.rng.random() < 0.5 else -1.0


def some_product(parent: Parent, site: Site) -> tuple[Factors, float]:
    """A product that may belong at the site, and its typical size relative to what is there."""
    rng = parent.rng
    choice = rng.random()
    if choice < 0.55 and (found := parent.suggestion(parent.screen.products, site)) and found[0]:
        factors, weight = found
        if rng.random() < 0.4 and 1e-6 < abs(weight) < 3:
            return factors, weight
        if rng.random() < 0.15:
            factors = raised(factors, -1)
        return factors, math.copysign(some_size(parent), weight if rng.random() < 0.8 else -weight)
    if choice < 0.7 and (factors := rng.choice(parent.sites).term.factors):
        factors = raised(factors, rng.choice((1, 1, 1, -1, 2, 0.5)))
    else:
        count = min(len(parent.columns), rng.choice((1, 1, 1, 2, 2, 3)))
        factors = product(power(column, rng.choice(_COLUMN_POWERS)) for column in rng.sample(parent.columns, count))
        if choice > 0.93:
            factors = (*factors[1:], power(difference(parent, rng.choice(parent.columns)), rng.choice((1.0, 2.0))))
    return factors, some_sign(parent) * some_size(parent)


def difference(parent: Parent, column: int) -> Node:
    """The column plus or minus another, or a number of about its own size."""
    rng, table = parent.rng, parent.table
    own = Term(1.0, (Factor(column),), PIVOT)
    others = [other for other in parent.columns if other != column]
    if others and rng.random() < 0.65:
        # Columns of like size are the likeliest to measure the same thing.
        other = min(others, key=lambda c: abs(table.centres[c] - table.centres[column]) + 2 * rng.random())
        return total(own, Term(-1.0 if rng.random() < 0.7 else 1.0, (Factor(other),)))
    value = float(table.columns[column, rng.randrange(len(table))]) or 1.0
    return total(own, Term(value * rng.choice((-1.0, -1.0, -0.3, 0.3, 1.0, 5.0))))


def bracket(parent: Parent, node: Node, choices: tuple[float, ...] = _BRACKET_POWERS) -> Factor:
    exponent = parent.rng.choice(choices)
    return Factor(node, exponent, exponent % 2 == 1, parent.rng.random() < 0.25)


def binomial(parent: Parent, site: Site) -> Factor:
    """(1 + c·m)^p"""
    factors, size = some_product(parent, site)
    outer = bracket(parent, parent.net)
    size /= outer.power
    if size < 0 and outer.power != 1 and parent.rng.random() < 0.8:
        size = _within(parent, factors, size, parent.rng.uniform(0.5, 0.98))
    return outer._replace(base=total(ONE, new_term(parent, size, factors)))


def _within(parent: Parent, factors: Factors, typical: float, limit: float) -> float:
    """The typical value nearest to the given one at which the product never exceeds the limit."""
    if not all(isinstance(factor.base, int) for factor in factors):
        return math.copysign(min(abs(typical), limit / 4), typical)
    table = parent.table
    peak = sum(f.power * (table.logs[f.base] - table.centres[f.base]) for f in factors)  # type: ignore[index]
    return math.copysign(min(abs(typical), limit * math.exp(-peak.max())), typical) if factors else typical  # type: ignore[union-attr]


def shifted_column(parent: Parent, site: Site) -> Factor:
    """(x - y)^p or (x - c)^p"""
    return bracket(parent, difference(parent, parent.rng.choice(parent.columns)), (1.0, 1.0, 1.0, 2.0, 2.0, -1.0, -2.0))


def exponential(parent: Parent, site: Site) -> Factor:
    """exp(c·m)"""
    factors, size = some_product(parent, site)
    return Factor(Node("exp", (new_term(parent, _within(parent, factors, size, 20), factors),)))


def saturation(parent: Parent, site: Site) -> Factor:
    """(1 ± c·exp(c·m))^±1"""
    rng = parent.rng
    factors, size = some_product(parent, site)
    size = _within(parent, factors, abs(size), 30) if rng.random() < 0.35 else -some_size(parent) * 1.5
    growth = (Factor(Node("exp", (new_term(parent, size, factors),))),)
    term = Term(-1.0, growth, 0) if rng.random() < 0.5 else new_term(parent, some_size(parent), growth, 0.3)
    return bracket(parent, total(ONE, term), (1.0, 1.0, -1.0, -1.0, -1.0, 2.0, -2.0))


def logarithm(parent: Parent, site: Site) -> Factor:
    """log(c·m) or log(1 + c·m)"""
    rng = parent.rng
    factors, size = some_product(parent, site)
    choice = rng.random()
    if choice < 0.3:
        terms: tuple[Term, ...] = (Term(1.0, (), 0), new_term(parent, 3 * abs(size), factors))
    else:
        terms = (Term(1.0, factors),) if choice < 0.6 else (new_term(parent, math.exp(rng.gauss(1, 3)), factors),)
    return power(Node("log", terms), rng.choice((1.0, 1.0, 1.0, 1.0, -1.0, -1.0, -2.0)))


def other_function(parent: Parent, site: Site) -> Factor:
    """f(c·m)"""
    rng = parent.rng
    name = rng.choice(
        ("tanh", "tanh", "tanh", "atan", "erf", "asin", "acos", "sinh", "cosh", "cosh", "tan", "sin", "cos")
    )
    factors, size = some_product(parent, site)
    size = _within(parent, factors, abs(size), 0.95 if name in ("asin", "acos", "tan") else 20)
    return power(Node(name, (new_term(parent, size, factors),)), rng.choice((1.0, 1.0, 1.0, -1.0)))


def screened_function(parent: Parent, site: Site) -> Factor | None:
    found = parent.suggestion(parent.screen.functions, site)
    return found and _modulated(parent, found)


def wave(parent: Parent, site: Site) -> Factor | None:
    """A sine or cosine, at a peak of the periodogram."""
    if not (found := parent.suggestion(parent.screen.waves, site)):
        return None
    choice = parent.rng.random()
    if choice < 0.25:
        halved = tuple(Term(term.weight / 2, term.factors) for term in found.terms)
        return power(Node(parent.rng.choice(("sin", "sin", "cos")), halved), 2.0)
    if choice < 0.45:
        return _modulated(parent, Factor(Node("cos", (*found.terms, Term(found.phase)))))
    return _modulated(parent, Factor(Node("cos" if abs(math.cos(found.phase)) > 0.7 else "sin", found.terms)))


def _modulated(parent: Parent, factor: Factor) -> Factor:
    choice = parent.rng.random()
    if choice < 0.6:
        return factor
    if choice < 0.72:
        return power(factor.base, parent.rng.choice((2.0, 2.0, -1.0, -2.0)))
    return bracket(parent, total(ONE, new_term(parent, some_sign(parent) * parent.rng.uniform(0.1, 0.5), (factor,))))


def variable_power(parent: Parent, site: Site) -> Factor:
    """b^(c·x), where b is a column, a ratio of two, or 1 + c·x."""
    rng = parent.rng
    base, exponent, other = (rng.choice(parent.columns) for _ in range(3))
    inside = Term(
        1.0, product([Factor(base), power(other, -1.0)] if other != base and rng.random() < 0.3 else [Factor(base)])
    )
    terms = (Term(1.0, (), 0), inside) if rng.random() < 0.4 else (inside,)
    factors = (power(exponent, rng.choice((1.0, 1.0, 1.0, -1.0))), Factor(Node("log", terms)))
    weight = some_sign(parent)
    found = Factor(
        Node("exp", (Term(weight, factors) if rng.random() < 0.6 else new_term(parent, weight, factors, 0),))
    )
    return found if rng.random() < 0.6 else bracket(parent, total(ONE, Term(some_sign(parent), (found,))), (1.0, -1.0))


def reused(parent: Parent, site: Site) -> Factor | None:
    """A node that the network already has, or another function of the same sum."""
    if not (inner := parent.nodes[: parent.nodes.index(site.node)]):
        return None
    node = parent.rng.choice(inner)
    if node.function in ("sin", "cos") and parent.rng.random() < 0.3:
        node = Node("sin" if node.function == "cos" else "cos", node.terms)
    return power(node, parent.rng.choice((1.0, 1.0, -1.0, -1.0, 2.0, -2.0)))


# How often each is drawn, and the functions of which it needs one.
NEW_FACTORS: list[tuple[Callable[[Parent, Site], Factor | None], float]] = [
    (binomial, 30),
    (shifted_column, 8),
    (exponential, 12),
    (saturation, 9),
    (logarithm, 7),
    (other_function, 6),
    (screened_function, 14),
    (wave, 6),
    (variable_power, 4),
    (reused, 5),
]
