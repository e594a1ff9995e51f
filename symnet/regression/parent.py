"""What a mutation works with: the formula that it changes, the round's rows, and parts of other good formulas."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from symnet.regression.model import (
    FREE,
    PIVOT,
    TYPICAL,
    WIDE,
    Evaluation,
    Factor,
    Factors,
    Node,
    Term,
    is_call,
    nodes,
    power,
    product,
    raised,
    substituted,
    total,
)
from symnet.regression.operators import arguments_of, operators_in
from symnet.regression.screening import Residuals, Screen
from symnet.regression.settings import Sampler
from symnet.regression.table import Array, Table, logarithm, mean_logarithm

T = TypeVar("T")
_MAX_PARTS = 60
_MAX_TERMS_IN_PART = 4


def simplest_power(factors: Factors) -> Factors:
    """The product's exponents in their ratio, as small halves: x^2.9/y^1.4 gives x²/y."""
    largest = max((abs(factor.power) for factor in factors), default=0)
    kept = [factor for factor in factors if abs(factor.power) > 0.15 * largest]
    unit = min((abs(factor.power) for factor in kept), default=1)
    return tuple(power(factor.base, round(2 * factor.power / unit) / 2) for factor in kept)


def _is_power(trained: Factors, simple: Factors) -> bool:
    """Whether exponents are so nearly in a simple ratio that it is unlikely to be by chance."""
    powers = {factor.base: factor.power for factor in simple}
    scale = next(f.power / powers[f.base] for f in trained if f.base in powers)
    return all(abs(f.power / scale - powers.get(f.base, 0)) < 0.03 for f in trained)


def _is_small(node: Node) -> bool:
    return sum(len(inner.terms) for inner in nodes(node) if not is_call(inner)) <= _MAX_TERMS_IN_PART


class Parts:
    """The latest products and small nodes of good formulas, for crossover. A common part is listed many times.

    A long approximation seldom prunes down to the law, but the products and brackets inside it are often the law's own.
    """

    def __init__(self, nets: Iterable[Node] = ()) -> None:
        self.products: list[Factors] = []
        self.nodes: list[Node] = []
        for net in nets:
            self.take_from(net)

    def take_from(self, net: Node) -> None:
        found = nodes(net)
        arguments = [argument for node in found if is_call(node) for argument in arguments_of(node)]
        for node in found:
            if node is not net and node not in arguments and _is_small(node):
                self.nodes.append(node)
            if is_call(node):
                continue
            varying = [term._replace(mode=FREE) for term in node.terms if term.factors]
            if node is not net and len(varying) == 2 and len(nodes(node)) == 1:
                # A function's argument may be a sum.
                self.products.append((power(total(varying[0]._replace(mode=PIVOT), varying[1])),))
            # In a sum, only the ratios of the terms mean anything.
            below = raised(node.terms[0].factors, -1) if node.function == "sum" and node not in arguments else ()
            for term in node.terms:
                factors = simplest_power(trained := product((*term.factors, *below)))
                if factors and all(isinstance(f.base, int) or _is_small(f.base) for f in factors):
                    self.products += [factors] * (3 if len(factors) > 1 and _is_power(trained, factors) else 1)
        del self.products[:-_MAX_PARTS], self.nodes[:-_MAX_PARTS]


class Context(NamedTuple):
    """What stays the same through one round. `crossover` names the chance that a new product comes from `parts`."""

    table: Table
    columns: Sequence[int]
    functions: Collection[str]
    screen: Screen
    parts: Parts
    rng: Sampler
    crossover: str = "crossover"


class Site(NamedTuple):
    """A term of a node or, with no position, the node's whole sum."""

    node: Node
    position: int | None = None

    @property
    def term(self) -> Term:
        return self.node.terms[self.position or 0]


class Nested(NamedTuple):
    """A factor of the site's term whose base is the node `node`."""

    site: Site
    factor: Factor
    node: Node

    @property
    def others(self) -> Factors:
        return tuple(factor for factor in self.site.term.factors if factor is not self.factor)


class Parent:
    """A formula that is about to be mutated. It caches its values and score tests for all its children."""

    def __init__(self, net: Node, context: Context) -> None:
        self.net = net
        self.table, self.columns, self.functions, self.screen, self.parts, self.rng, self.crossover = context
        self.nodes = nodes(net)
        self.operators = operators_in(self.functions)
        self._sums = [node for node in self.nodes if not is_call(node)]
        self.sites = [Site(node, position) for node in self._sums for position in range(len(node.terms))]
        self.factors = [(site, factor) for site in self.sites for factor in site.term.factors]
        self._typical: dict[Site, float] = {}
        self._winners: dict[tuple[object, Site], list[Any]] = {}

    @cached_property
    def evaluation(self) -> Evaluation:
        return Evaluation(self.net, self.table)

    def random_site(self) -> Site:
        if self.rng.chance("outermost_term"):
            return Site(self.net, self.rng.randrange(len(self.net.terms)))
        return self.rng.choice(self.sites)

    def random_nested(self, *functions: str) -> Nested | None:
        """A factor whose base is a node, with one of the given functions if there are any."""
        found = [Nested(site, factor, factor.base) for site, factor in self.factors if isinstance(factor.base, Node)]
        found = [each for each in found if not functions or each.node.function in functions]
        return self.rng.choice(found) if found else None

    def random_sum(self) -> Node | None:
        """A node of more than one term."""
        found = [node for node in self._sums if len(node.terms) > 1]
        return self.rng.choice(found) if found else None

    def values(self, site: Site) -> Array:
        evaluation = self.evaluation
        return evaluation.sums[site.node] if site.position is None else evaluation.terms[site.node][site.position]

    def typical(self, site: Site) -> float:
        """The geometric mean of the site's values, with their usual sign."""
        if site not in self._typical:
            values = self.values(site)
            sign = 1 if 2 * np.count_nonzero(values < 0) <= len(values) else -1
            self._typical[site] = sign * math.exp(min(mean_logarithm(logarithm(values)), 700))
        return self._typical[site]

    def winners(self, test: Callable[[Residuals, Array], list[T]], site: Site) -> list[T]:
        """What a score test ranks highest: as factors of a copy of the site's term, or as new terms of its sum."""
        if (test, site) not in self._winners:
            scale = abs(self.typical(site)) if site.position is None else self.values(site)
            self._winners[test, site] = test(self.residuals, self.evaluation.adjoints[site.node] * scale)
        return self._winners[test, site]

    def random_winner(self, test: Callable[[Residuals, Array], list[T]], site: Site) -> T | None:
        winners = self.winners(test, site)
        return self.rng.early_choice(winners) if winners else None

    @cached_property
    def residuals(self) -> Residuals:
        evaluation, table = self.evaluation, self.table
        by_weight, by_exponent = [], []
        for node in reversed(self._sums):
            for term, value in zip(node.terms, evaluation.terms[node], strict=True):
                by_weight.append(derivative := evaluation.adjoints[node] * value)
                wide = self.columns if node is self.net else [f.base for f in term.factors if isinstance(f.base, int)]
                by_exponent += [derivative * table.logs[column] for column in wide if not table.has_zero[column]]
        jacobian = np.array((by_weight + by_exponent)[: max(1, len(table) // 3)])
        return Residuals.outside(np.nan_to_num(jacobian, posinf=0, neginf=0), evaluation.residuals)

    def new_term(self, typical: float, factors: Factors, *, wide: bool | None = None) -> Term:
        """A term with the given typical value. A wide one, drawn by default, trains an exponent for every column."""
        wide = self.rng.chance("train_all_exponents") if wide is None else wide
        return Term(typical, factors, FREE | TYPICAL | (WIDE if wide else 0))

    def with_terms(self, site: Site, *terms: Term) -> Node:
        """The formula with these terms in place of the site's term, or of its whole sum."""
        node, position = site
        if position is not None:
            terms = (*node.terms[:position], *terms, *node.terms[position + 1 :])
        return substituted(self.net, node, Node(node.function, terms))

    def with_factors(self, site: Site, *factors: Factor, wide: bool | None = None) -> Node:
        """The formula with the product of these factors at the site, scaled to the typical value that was there."""
        return self.with_terms(site, self.new_term(self.typical(site), product(factors), wide=wide))

    def with_added(self, site: Site, size: float, factors: Factors, *, wide: bool | None = None) -> Node:
        """The formula with a new term, `size` times as large as the site: the factors, times the site's term if any."""
        if site.position is None:
            added = self.new_term(size * abs(self.typical(site)), factors, wide=wide)
            return self.with_terms(site, *site.node.terms, added)
        added = self.new_term(size * self.typical(site), product((*site.term.factors, *factors)), wide=wide)
        return self.with_terms(site, site.term, added)
