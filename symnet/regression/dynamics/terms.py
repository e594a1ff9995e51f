"""The terms that rate laws are usually made of, and what it costs to state a rate law."""

from collections.abc import Mapping

import numpy as np

from symnet.regression.archive import Problem
from symnet.regression.description_length import REAL, TERM, describe
from symnet.regression.dynamics.state_space import StateSpace, plain_table
from symnet.regression.model import (
    FREE,
    PIVOT,
    Evaluation,
    Factors,
    Node,
    Term,
    columns_of,
    nodes,
    power,
    product,
    shape,
    total,
)
from symnet.regression.sparse_sums import Library
from symnet.regression.trainer import trained_term

# Rate laws seldom hold a fractional power, a wave in a state with a frequency of its own, or the time outside a wave.
# Each can imitate a smooth curve over a short range.
_NATS_OF_AN_IMITATION = 4.0
# A sum of one term costs 2.5 nats, and the rest says which term it is.
_NATS_OF_A_RELATED_TERM = 4.0
# Most terms are of degree 0, 1 or 2, as in the law of mass action.
_NATS_OF_A_HIGH_DEGREE = 1.5
# An added constant is one term among many, and costs as much as naming a column does.
_NATS_OF_AN_OFFSET = 1.7
# The commonest term of all is in proportion to the equation's own state.
_NATS_OF_PLAIN_GROWTH = 1.0
_NATS_OF_LEAVING_THE_POSITIVES = 4.0
_MOST_COMMON, _MOST_TERMS = 250, 800
# A formula of more nats, about eight terms, can follow a few curves without being their law.
LONGEST_LAW = 100


def degree(term: Factors) -> float:
    """Of a monomial. Any other term has an infinite one."""
    is_monomial = all(isinstance(f.base, int) and f.power > 0 and f.is_plain and not f.free for f in term)
    return sum(factor.power for factor in term) if is_monomial else float("inf")


def multiplied_out(net: Node) -> Node:
    """x*(a - b*y) as a*x - b*x*y, which is how rate laws are written. A bracket stays if it saves a number."""
    terms: list[Term] = []
    for term in net.terms:
        brackets = [
            f
            for f in term.factors
            if isinstance(f.base, Node) and f.base.function == "sum" and f[1:] == (1, True, False)
        ]
        parts = [term]
        if len(brackets) == 1 and isinstance(bracket := brackets[0].base, Node):
            rest = [factor for factor in term.factors if factor is not brackets[0]]
            if not term.mode & FREE or sum(not own.mode & FREE for own in bracket.terms) < 2:
                parts = [
                    trained_term(
                        term.weight * own.weight, product((*rest, *own.factors)), (term.mode | own.mode) & FREE
                    )
                    for own in bracket.terms
                ]
        terms += parts
    return total(*terms)


def loosened(node: Node, columns: int, *, is_inner: bool = False) -> Node:
    """With the powers inside brackets set free, as in Hill's law, and with every column inside each exponential."""
    terms, is_bracket = [], is_inner and node.function == "sum"
    for term in node.terms:
        factors = tuple(
            f._replace(base=loosened(f.base, columns, is_inner=True))
            if isinstance(f.base, Node)
            else f._replace(free=f.free or (is_bracket and f.power > 1))
            for f in term.factors
        )
        terms.append(Term(term.weight, factors, term.mode if term.mode & PIVOT else FREE))
    if node.function == "exp":
        absent = (column for column in range(columns) if column not in columns_of(node))
        terms += [Term(1e-3 * node.terms[0].weight, (power(column),)) for column in absent]
    return node._replace(terms=tuple(terms))


def _swapped(node: Node, pairs: Mapping[int, int]) -> Node:
    def factors(term: Term) -> Factors:
        bases = (
            pairs.get(f.base, f.base) if isinstance(f.base, int) else _swapped(f.base, pairs) for f in term.factors
        )
        return product(factor._replace(base=base) for factor, base in zip(term.factors, bases, strict=True))

    return node._replace(terms=tuple(term._replace(factors=factors(term)) for term in node.terms))


def _related_terms(space: StateSpace, state: int, others: Mapping[int, Node]) -> list[Factors]:
    """The terms of other equations, as they are and with the two states exchanged.

    What one state loses, another often gains, and coupled states often obey the same law.
    """
    found = []
    for other, net in others.items():
        pairs = {state: other, other: state}
        if space.orders[state] == space.orders[other]:
            pairs |= {space.tops[state]: space.tops[other], space.tops[other]: space.tops[state]}
        found += [term.factors for term in (*net.terms, *_swapped(net, pairs).terms)]
    return found


def _imitations(net: Node, clock: int | None) -> int:
    count = 0
    for node in nodes(net):
        factors = [factor for term in node.terms for factor in term.factors]
        count += sum(factor.free or bool(factor.power % 0.5) for factor in factors)
        if node.function not in ("sin", "cos", "tan"):
            count += 2 * sum(factor.base == clock for factor in factors)
        elif columns_of(node) != {clock}:
            count += any(term.mode & FREE for term in node.terms)
        else:
            # A phase of exactly 1 or 1/2 is a coincidence.
            count += any(not term.factors and not term.mode & FREE for term in node.terms)
    return count


class Prices:
    """The nats that it takes to state one equation, given some `others`."""

    def __init__(self, space: StateSpace, state: int, others: Mapping[int, Node]) -> None:
        self._space, self.related = space, _related_terms(space, state, others)
        self._known = {shape(total(Term(1.0, term, 0))) for term in self.related}
        self._growth = {(power(state),), (power(space.tops[state]),)}
        columns = space.table.columns[:, :: len(space.table) // 30 + 1].copy()
        measured = space.data.columns[state]
        is_amount = space.orders[state] == 1 and 0 <= np.nanmin(measured) < np.nanmax(measured) / 3
        columns[state] = 1e-9 * space.spreads[state]
        self._near_zero = plain_table(columns) if is_amount else None
        self._tolerance = 1e-3 * space.rate_sizes[state].min()

    def __call__(self, net: Node) -> float:
        signs = self._space.table.column_signs
        if not any(term.weight for term in net.terms):
            return TERM
        nats = describe(net, signs).nats + _NATS_OF_AN_IMITATION * _imitations(net, self._space.clock)
        for term in multiplied_out(net).terms:
            nats += _NATS_OF_AN_OFFSET * (not term.factors and len(net.terms) > 1)
            powers = [factor.power for factor in term.factors if isinstance(factor.base, int)]
            nats += _NATS_OF_A_HIGH_DEGREE * (sum(powers) > 2 or min(powers, default=0) < 0)
            nats -= _NATS_OF_PLAIN_GROWTH * (term.factors in self._growth)
        for alone in (total(Term(1.0, term.factors, 0)) for term in net.terms if self._known):
            if shape(alone) in self._known:
                spelt = describe(alone, signs)
                nats -= max(spelt.nats - REAL * spelt.parameters - _NATS_OF_A_RELATED_TERM, 0)
        # An amount, such as a population or a concentration, cannot go on falling once it is 0.
        if self._near_zero and (Evaluation(net, self._near_zero).value < -self._tolerance).any():
            nats += _NATS_OF_LEAVING_THE_POSITIVES
        return nats


def _is_common(term: Factors) -> bool:
    waves = [
        factor.power for factor in term if isinstance(factor.base, Node) and factor.base.function in ("sin", "cos")
    ]
    is_one_factor = len(term) == 1 and not (waves and waves[0] > 2)
    return degree(term) <= 3 or is_one_factor or waves == [1, 1] == [factor.power for factor in term]


def library_terms(problem: Problem) -> tuple[list[Factors], list[Factors]]:
    """The common terms and the others, cheapest first.

    Low monomials, single functions and products of two waves are common.
    """
    library = Library(problem.table, problem.functions)
    terms = [library.terms[k] for k in library.prices().argsort(kind="stable")]
    terms = [term for term in terms if problem.allows(total(Term(1.0, term)))]
    common = [term for term in terms if _is_common(term)][:_MOST_COMMON]
    taken = set(common)
    return common, [term for term in terms if term not in taken][:_MOST_TERMS]
