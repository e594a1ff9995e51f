"""A trained network in its normal form: the same function of the rows, written as briefly as algebra readily allows."""

import math
from collections.abc import Sequence

import numpy as np

from symnet.regression.constants import POWERS, WEIGHTS
from symnet.regression.description_length import REAL_POWER
from symnet.regression.model import (
    FREE,
    FUNCTIONS,
    PIVOT,
    Factor,
    Factors,
    FixedFunction,
    Node,
    Term,
    power,
    product,
    raised,
)
from symnet.regression.operators import Operator, arguments_of

_MENTION = 1.7


def simplify(root: Node, column_signs: Sequence[int]) -> Node | None:
    """None if a weight leaves the floats' range."""
    try:
        return _Simplifier(column_signs).node(root, is_base=False)
    except (OverflowError, ZeroDivisionError):
        return None


def _term(weight: float, factors: Factors, free: int) -> Term:
    if weight and not 1e-300 < abs(weight) < 1e300:
        raise OverflowError
    return Term(weight, factors, FREE if free else 0)


def like_terms_added(terms: Sequence[Term]) -> list[Term]:
    found: dict[frozenset[Factor], Term] = {}
    for term in terms:
        if old := found.get(key := frozenset(term.factors)):
            term = Term(old.weight + term.weight, term.factors, FREE)
        found[key] = term
    return [term for term in found.values() if term.weight]


def _power_cost(exponent: float) -> float:
    return exponent and _MENTION + POWERS.get(exponent, REAL_POWER) + 0.01 * (exponent < 0)


class _Simplifier:
    def __init__(self, column_signs: Sequence[int]) -> None:
        self._column_signs = column_signs
        self._done: dict[Node, Node] = {}

    def _sign(self, base: int | Node) -> int:
        return self._column_signs[base] if isinstance(base, int) else base.sign

    def node(self, node: Node, *, is_base: bool = True) -> Node:
        if isinstance(node.function, Operator):
            return _with_arguments(node, [self.node(argument, is_base=False) for argument in arguments_of(node)])
        if isinstance(node.function, FixedFunction):
            return node
        terms: list[Term] = []
        for old in node.terms:
            if not old.weight:
                continue
            term = self._term(old)
            inner = term.factors[0].base if len(term.factors) == 1 and term.factors[0][1:] == (1, True, False) else None
            # A bracket on its own is opened, unless it lets several terms share one weight.
            if isinstance(inner, Node) and inner.function == "sum":
                is_unit = abs(term.weight) == 1 and not term.mode
                if is_unit or sum(not t.mode & FREE for t in inner.terms) < 2:
                    terms += [
                        _term(term.weight * t.weight, t.factors, (term.mode | t.mode) & FREE) for t in inner.terms
                    ]
                    continue
            terms.append(term)
        terms = like_terms_added(terms) or [Term(0.0)]
        if len(terms) > 1 and not (is_base and node.function == "sum"):
            inside, outside = self._common_factors(terms, Factor(0), (), bracket_cost=4.0)
            if outside:
                terms = [self._term(Term(1.0, (*outside, Factor(Node("sum", tuple(inside)))), 0))]
        return Node(node.function, tuple(terms), node.sign)

    def _term(self, term: Term) -> Term:
        # A pivot's weight was trained before it became one.
        weight, free = term.weight, term.mode & FREE or (term.mode & PIVOT and abs(term.weight) != 1)
        factors: list[Factor] = []
        brackets: list[Factor] = []
        for factor in term.factors:
            base, exponent, odd, is_free = factor
            if not (exponent or odd):
                continue
            if isinstance(base, int):
                factors.append(factor)
                continue
            base = self._done.get(base) or self._done.setdefault(base, self.node(base))
            first = base.terms[0]
            if isinstance(base.function, Operator):
                scale, call = _with_unit_weights(base, base.function)
                weight *= abs(scale) ** exponent * (-1 if odd and scale < 0 else 1)
                free |= abs(scale) != 1
                factors += [Factor(call, exponent, odd, is_free)] if call else []
            elif len(base.terms) == 1 and (base.function == "sum" or not first.factors):
                value = float(FUNCTIONS[base.function].value(np.array(first.weight)))
                if value == 0 and exponent > 0:
                    return Term(0.0)
                weight *= abs(value) ** exponent * (-1 if odd and value < 0 else 1)
                free |= first.mode & FREE or is_free or base.function != "sum"
                factors += [Factor(b, p * exponent, o and odd, f or is_free) for b, p, o, f in first.factors]
            elif base.function == "exp":
                scale, parts = self._exponential(base, exponent, is_free)
                weight, free = weight * scale, free or scale != 1
                factors += parts
            elif base.function in ("ramp", "step"):
                # A positive number can be taken out of either.
                scale, was_free, pivoted = _with_pivot(list(base.terms), 1)
                if base.function == "ramp":
                    weight, free = weight * scale**exponent, free or was_free or scale != 1
                factors.append(Factor(Node(base.function, pivoted.terms, 1), exponent, odd, is_free))
            elif base.function == "log" and len(base.terms) == 1 and (root := self._common_power(first)) != 1:
                # log(x^k) is k·log(x).
                inside = [
                    power(f.base, f.power / root)._replace(free=f.free and abs(f.power) != root) for f in first.factors
                ]
                inner = _term(first.weight ** (1 / root), tuple(inside), first.mode or first.weight != 1)
                weight, free = weight * root**exponent, FREE
                factors.append(Factor(Node("log", (inner,), base.sign), exponent, odd, is_free))
            else:
                (brackets if base.function == "sum" else factors).append(Factor(base, exponent, odd, is_free))
        for bracket in product(brackets):
            assert isinstance(bracket.base, Node)
            remaining, outside = self._common_factors(bracket.base.terms, bracket, product(factors))
            sign = bracket.base.sign * math.prod(self._sign(f.base) for f in outside if f.odd)
            factors += [Factor(b, p * bracket.power, o and bracket.odd, bracket.free) for b, p, o, _ in outside]
            scale, was_free, pivoted = _with_pivot(remaining, sign)
            weight *= abs(scale) ** bracket.power * (-1 if bracket.odd and scale < 0 else 1)
            free |= was_free or (abs(scale) != 1 and bracket.free)
            factors.append(bracket._replace(base=pivoted))
        plain = []
        for factor in product(factors):
            if (sign := self._sign(factor.base)) and factor.odd != (factor.power % 2 == 1):
                weight *= sign
                factor = Factor(factor.base, factor.power, not factor.odd, factor.free)
            if factor.power or factor.odd:
                plain.append(factor)
        return _term(weight, tuple(plain), free or (abs(weight) not in WEIGHTS and weight != term.weight))

    def _common_power(self, term: Term) -> float:
        """The root of a positive product that is shortest to write."""
        sizes = [abs(factor.power) for factor in term.factors]
        if term.weight < 0 or any(self._sign(factor.base) != 1 for factor in term.factors):
            return 1.0
        return min((1.0, *sizes), key=lambda root: sum(_power_cost(size / root) for size in sizes))

    def _exponential(self, node: Node, exponent: float, is_free: bool) -> tuple[float, list[Factor]]:
        """exp(...)**exponent as a number and factors: constants and plain logarithms leave the exponential."""
        scale, kept = 1.0, []
        factors: list[Factor] = []
        for term in node.terms:
            inner = term.factors[0].base if len(term.factors) == 1 and term.factors[0].power == 1 else None
            # In exp(c - t/τ), with t a time stamp, exp(c) alone is out of range.
            if not term.factors and abs(term.weight * exponent) < 300:
                scale *= math.exp(term.weight * exponent)
            elif isinstance(inner, Node) and inner.function == "log":
                moved = Factor(Node("sum", inner.terms, 1), term.weight * exponent, False, bool(term.mode & FREE))
                opened = self._term(Term(1.0, (moved,), 0))
                scale *= opened.weight
                factors += opened.factors
            else:
                kept.append(term)
        # A small whole power stays outside, where it lets exp(x) and exp(-x) share x.
        if is_free or exponent not in (1, -1, 2, -2):
            kept, exponent = [_term(term.weight * exponent, term.factors, FREE) for term in kept], 1.0
        return scale, [*factors, power(Node("exp", tuple(kept), 1), exponent)] if kept else factors

    def _common_factors(
        self, terms: Sequence[Term], bracket: Factor, around: Factors, bracket_cost: float = 0.0
    ) -> tuple[list[Term], Factors]:
        """The terms divided by the product that leaves least to write, inside and `around` them, and that product."""
        powers: dict[int | Node, list[float]] = {}
        unmovable = set()
        for position, term in enumerate(terms):
            for factor in term.factors:
                powers.setdefault(factor.base, [0.0] * len(terms))[position] = factor.power
                if factor.free or not (self._sign(factor.base) == 1 or (factor.is_plain and bracket.is_plain)):
                    unmovable.add(factor.base)
        outer = {factor.base: factor for factor in around}
        common, saved = [], 0.0
        for base, exponents in powers.items():
            if base in unmovable:
                continue
            other = outer.get(base, Factor(base, 0.0))
            costs = {}
            for shift in (0.0, *exponents):
                if shift not in costs:
                    outside = REAL_POWER if shift and bracket.free else _power_cost(other.power + shift * bracket.power)
                    costs[shift] = sum([_power_cost(p - shift) for p in exponents]) + (0 if other.free else outside)
            if shift := min(costs, key=costs.__getitem__):
                common.append(power(base, shift))
                saved += costs[0.0] - costs[shift] + (0 if isinstance(base, int) else _MENTION)
        if saved <= bracket_cost:
            return list(terms), ()
        inverse = raised(tuple(common), -1)
        return [Term(t.weight, product((*t.factors, *inverse)), t.mode) for t in terms], tuple(common)


def _with_pivot(terms: list[Term], sign: int) -> tuple[float, bool, Node]:
    """A bracket as a number, whether that is a trained one, and a sum in which one term has a weight of ±1."""

    def preference(term: Term) -> tuple[bool, bool, bool, int]:
        is_lone_column = len(terms) == 2 and len(term.factors) == 1 and term.factors[0][1:] == (1, True, False)
        is_lone_column = is_lone_column and isinstance(term.factors[0].base, int)
        return bool(term.mode & FREE), abs(term.weight) != 1, not is_lone_column, len(term.factors)

    pivot = min(terms, key=preference)
    scale = math.copysign(pivot.weight, sign or pivot.weight)
    was_free = bool(pivot.mode & FREE)
    scaled = [
        Term(term.weight / scale, term.factors, PIVOT)
        if term is pivot
        else _term(term.weight / scale, term.factors, was_free or term.mode & FREE)
        for term in terms
    ]
    return scale, was_free, Node("sum", tuple(scaled), abs(sign))


def _with_arguments(call: Node, arguments: list[Node]) -> Node:
    return call._replace(terms=tuple(Term(1.0, (Factor(argument),), PIVOT) for argument in arguments))


def _lead(argument: Node) -> Term:
    """The term whose weight should be 1."""
    return min(argument.terms, key=lambda term: (not term.factors, term.mode & FREE))


def _scaled(argument: Node, scale: float) -> Node:
    return argument._replace(terms=tuple(_term(term.weight * scale, term.factors, FREE) for term in argument.terms))


def _with_unit_weights(call: Node, operator: Operator) -> tuple[float, Node | None]:
    """A call as a number times one whose arguments have no weight or sign that a symmetry makes needless.

    A call of constants is only a number.
    """
    arguments, outer = arguments_of(call), 1.0
    order = sorted(range(len(arguments)), key=lambda k: not _lead(arguments[k]).factors)
    if not _lead(arguments[order[0]]).factors:
        return float(operator.value(*(np.array([argument.terms[0].weight]) for argument in arguments))[0]), None
    for k, parity in enumerate(operator.parities):
        if parity and _lead(old := arguments[k]).weight < 0:
            arguments[k] = Node("sum", tuple(term._replace(weight=-term.weight) for term in old.terms), -old.sign)
            call, outer = call._replace(sign=parity * call.sign), parity * outer
    symmetries = [np.array(row) for row in operator.symmetries]
    for k in order:
        if (row := next((row for row in symmetries if abs(row[k]) > 1e-9), None)) is None:
            continue
        # The remaining symmetries must leave this argument alone.
        symmetries = [other - row * other[k] / row[k] for other in symmetries if other is not row]
        position = arguments[k].terms.index(lead := _lead(arguments[k]))
        if (size := abs(lead.weight)) and (size != 1 or lead.mode & FREE):
            *powers, degree = np.round(row / row[k], 12).tolist()
            arguments = [_scaled(each, size**-p) if p else each for each, p in zip(arguments, powers, strict=True)]
            terms = list(arguments[k].terms)
            terms[position] = Term(lead.weight / size, lead.factors, 0)
            arguments[k], outer = arguments[k]._replace(terms=tuple(terms)), outer * size**degree
    return outer, _with_arguments(call, arguments)
