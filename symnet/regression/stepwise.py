"""Stepwise regression on networks: add the term that a score test favours, drop the one that a Wald test does not.

A new term is a simple function of one column, the *feature*. It may join any sum of the network or multiply any term,
so sums, interactions, thresholds and nested functions all grow by the same step. The products with existing terms
follow Friedman's MARS (1991). With residuals r, a change that moves them along c lowers their sum of squares by
(c·r)²/|c⊥|², where c⊥ is the part of c that the network's present numbers cannot imitate.

The search is an iterated local search: each round drops a few terms from a good network, and grows it again.
"""

import contextlib
import math
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg.blas import dnrm2

from symnet.regression.constants import POWERS
from symnet.regression.cross_validation import CrossValidation, Forecast, Linearisation, Place
from symnet.regression.model import (
    FREE,
    LOOSE,
    ONE,
    PIVOT,
    Evaluation,
    Factor,
    Factors,
    Node,
    Term,
    columns_of,
    is_call,
    nodes,
    power,
    product,
    substituted,
    total,
)
from symnet.regression.simplify import simplify
from symnet.regression.table import Array, Table
from symnet.regression.trainer import Candidate
from symnet.statistics.periodogram import periodogram

# How many of each are screened in one step. The other columns of a wide table enter only linearly.
_CURVED_COLUMNS, _SITES, _THRESHOLDS = 8, 10, 3
# The lengths |c⊥| are estimated from this many rows.
_SCREENED_ROWS = 400
_GROWN, _PRUNED = 4, 2
# The share of the steps that rewrite a network instead of growing it.
_REWRITES, _REWRITES_OF_ONE_TERM = 0.2, 0.5
# A round ends after this many steps with no gain.
_PATIENCE = 2
# A threshold leaves at least this many rows on each side.
_FEWEST_ROWS = 5
_LEVELS_FOR_A_WAVE = 50


class _Feature(NamedTuple):
    """`size` is what it adds to a sum as a term with a weight."""

    factors: Factors
    size: int
    values: Array


class _Site(NamedTuple):
    """Where a feature can enter. Its effect on the residuals is then `effect` times the feature.

    `insert` takes the feature's factors, its weight and its mean. `size` is added to the feature's own.
    """

    effect: Array
    size: int
    insert: Callable[[Factors, float, float], Node]


def _line(column: int, slope: float, origin: float, mode: int = FREE) -> tuple[Term, Term]:
    return Term(slope, (power(column),), mode), Term(-slope * origin)


def _curved_features(table: Table, column: int, allowed: frozenset[str], rng: random.Random) -> Iterator[_Feature]:
    x = table.columns[column]
    ordered, spread = np.sort(x), float(x.std())
    levels = np.unique(ordered)
    if len(levels) < 3:
        return

    def call(function: str, terms: Sequence[Term], size: int, values: Array) -> list[_Feature]:
        return [_Feature((power(Node(function, tuple(terms))),), size, values)] if function in allowed else []

    # Over a narrow range far from 0, all powers look like the column itself.
    if np.ptp(levels) > 0.1 * abs(levels).max():
        yield _Feature((power(column, 2.0),), 6, x * x)
        yield _Feature((power(column, 3.0),), 6, x * x * x)
        if levels[0] >= 0:
            yield _Feature((power(column, 0.5),), 5, np.sqrt(x))
        if levels[0] > 0:
            yield _Feature((power(column, -1.0),), 4, 1 / x)
            yield from call("log", [Term(1.0, (power(column),), 0)], 5, table.logs[column])
    if abs(rate := rng.uniform(0.5, 3) / spread) * abs(levels).max() < 100:
        yield from call("exp", [Term(-rate, (power(column),))], 7, np.exp(-rate * x))
        yield from call("exp", [Term(rate / 3, (power(column),))], 7, np.exp(rate / 3 * x))
    origin = float(levels[0] - spread * 10 ** rng.uniform(-2, 0))
    yield _Feature((power(total(*_line(column, 1.0, origin, PIVOT)), -1.0),), 6, 1 / (x - origin))
    centre = float(x.mean())
    yield _Feature((power(total(*_line(column, 1.0, centre, PIVOT)), 2.0),), 8, (x - centre) ** 2)
    for part in range(_THRESHOLDS if len(x) > 3 * _FEWEST_ROWS else 0):
        position = _FEWEST_ROWS + int((part + rng.random()) / _THRESHOLDS * (len(x) - 2 * _FEWEST_ROWS))
        above = max(int(levels.searchsorted(ordered[position])), 1)
        knot = float(levels[above - 1] + levels[above]) / 2
        slope = 10 ** rng.uniform(0, 0.7) / spread
        yield from call("ramp", _line(column, 1.0, knot, PIVOT), 6, np.maximum(x - knot, 0))
        yield from call("ramp", _line(column, -1.0, knot, PIVOT), 6, np.maximum(knot - x, 0))
        yield from call("step", _line(column, 1.0, knot, PIVOT), 7, np.heaviside(x - knot, 0))
        yield from call("tanh", _line(column, slope, knot), 9, np.tanh(slope * (x - knot)))
        peak = Term(-(slope**2), (power(total(*_line(column, 1.0, knot, PIVOT)), 2.0),))
        yield from call("exp", [peak], 11, np.exp(-((slope * (x - knot)) ** 2)))
    # Half a wave fits almost any curve roughly, and then hides the right term, so it is seldom offered.
    frequency = rng.uniform(1, 3) / spread
    for phase in (centre, centre + math.pi / 2 / frequency) if rng.random() < 0.25 else ():
        yield from call("sin", _line(column, frequency, phase), 9, np.sin(frequency * (x - phase)))


def _wave(table: Table, column: int, residuals: Array) -> Iterator[_Feature]:
    """The strongest wave in the residuals along a column, if it has two periods or more."""
    x = table.columns[column]
    if len(np.unique(x[:500])) < _LEVELS_FOR_A_WAVE:
        return
    frequencies, strengths = periodogram(x, residuals)
    if (frequency := float(frequencies[strengths.argmax()])) * np.ptp(x) > 4 * math.pi:
        origin = (float(np.angle(residuals @ np.exp(1j * frequency * x))) - math.pi / 2) / frequency
        wave = Node("sin", _line(column, frequency, origin))
        yield _Feature((power(wave),), 9, np.sin(frequency * (x - origin)))


def _weighted_mean(values: Array, effect: Array) -> float:
    """Each row counts by the square of its effect on the residuals."""
    return float(np.average(values, weights=(effect / (abs(effect).max() + 1e-300)) ** 2 + 1e-30))


def _with_terms(root: Node, node: Node, terms: Sequence[Term]) -> Node:
    return substituted(root, node, Node(node.function, tuple(terms)))


def _with_term(root: Node, place: Place, *terms: Term) -> Node:
    old = place.node.terms
    return _with_terms(root, place.node, (*old[: place.term], *terms, *old[place.term + 1 :]))


def _shifted(node: Node, terms: Sequence[Term], shift: float) -> list[Term]:
    """The terms with a number added to their constant, if they have a trained one or `node` is an exponential."""
    for position, term in enumerate(terms):
        if not term.factors and term.mode & FREE:
            return [*terms[:position], term._replace(weight=term.weight + shift), *terms[position + 1 :]]
    return [*terms, Term(shift)] if node.function == "exp" else list(terms)


def _add(root: Node, node: Node, partner: Factors, factors: Factors, weight: float, mean: float) -> Node:
    """Add weight·partner·feature to a sum."""
    terms = _shifted(node, node.terms, -weight * mean) if not partner else node.terms
    return _with_terms(root, node, (*terms, Term(weight, product((*partner, *factors)))))


def _multiply(root: Node, place: Place, factors: Factors, weight: float, mean: float) -> Node:
    """Multiply a term by 1 + weight·(feature - mean)."""
    term, scale = place.node.terms[place.term], 1 - weight * mean
    bracket = total(ONE, Term(weight / scale, factors))
    return _with_term(root, place, Term(term.weight * scale, (*term.factors, power(bracket))))


def _multiply_by_exp(root: Node, place: Place, factors: Factors, weight: float, mean: float) -> Node:
    """Multiply a term by exp(weight·(feature - mean)). For a logarithm, that is a power of the column."""
    term, exponential = place.node.terms[place.term], Node("exp", (Term(weight, factors),))
    return _with_term(root, place, Term(term.weight * math.exp(-weight * mean), (*term.factors, power(exponential))))


def _bracketed(root: Node) -> Node:
    """The same function, with all terms but the constant in one bracket, which is the first term."""
    first, *others = (term for term in root.terms if term.factors)
    inside = [Term(1.0, first.factors, PIVOT), *(Term(term.weight / first.weight, term.factors) for term in others)]
    return total(Term(first.weight, (power(total(*inside)),)), *(term for term in root.terms if not term.factors))


class Stepwise:
    """The search. What it finds goes to the front of `validation`."""

    def __init__(self, validation: CrossValidation, rng: random.Random) -> None:
        self.validation, self._rng = validation, rng
        self._table, problem = validation.table, validation.problem
        self._allowed = problem.functions | problem.thresholds
        self._linear = [_Feature((power(k),), 4, column) for k, column in enumerate(self._table.columns)]
        sizes = abs(self._table.columns - self._table.columns.mean(1, keepdims=True))
        self._bends = np.nan_to_num(
            (sizes - sizes.mean(1, keepdims=True)) / sizes.std(1, keepdims=True), posinf=0, neginf=0
        )
        self._curved: dict[int, list[_Feature]] = {}
        # Products from other networks, which may enter as they are or times a feature.
        self._borrowed: list[_Feature] = []

    def borrow(self, net: Node) -> None:
        for term in net.terms:
            # Not a set, whose order would change from one process to the next.
            for factors in filter(None, dict.fromkeys([term.factors, *((factor,) for factor in term.factors)])):
                part = total(Term(1.0, factors))
                values = Evaluation(part, self._table).value
                if (found := self.validation.problem.describe(part)) and abs(values).max() < 1e100:
                    self._borrowed.append(_Feature(factors, found.size + 1, values))
        del self._borrowed[:-12]

    def run(self, start: Forecast | None = None, *, is_linear: bool = False) -> Iterator[int]:
        """One round. Yields the work of each step, as a number of evaluations of the search by mutations.

        A round that `is_linear` starts from the constant, and adds only plain columns.
        """
        validation, rng = self.validation, self._rng
        current = start or (validation.front[0] if is_linear or rng.random() < 0.1 else self._start())
        self._curved.clear()
        for _ in range(0 if start or is_linear else rng.choice((0, 1, 1, 2, 3))):
            current = self._pruned(current, at_random=True) or current
        thrift, record, patience = rng.random(), validation.cost(current), _PATIENCE
        while patience:
            is_single = sum(bool(term.factors) for term in current.net.terms) == 1
            if is_linear or rng.random() > (_REWRITES_OF_ONE_TERM if is_single else _REWRITES):
                changed = self._grown(current, thrift, is_linear)
            else:
                changed = self._best_of(self._rewritten(current), current)
                changed = changed if changed and validation.cost(changed) < validation.cost(current) + 2 else None
            while changed and changed.description.size > validation.problem.max_size:
                yield self._work(changed)
                changed = self._pruned(changed)
            if changed and (smaller := self._pruned(changed, only_weak=True)):
                changed = min(changed, smaller, key=validation.cost)
            current = changed or current
            yield self._work(current)
            patience = _PATIENCE if validation.cost(current) < record - 0.2 else patience - 1
            record = min(record, validation.cost(current))

    def _work(self, forecast: Forecast) -> int:
        return 12 + len(self._table) * (forecast.description.parameters + 4) // 700

    def _start(self) -> Forecast:
        return self.validation.best if self._rng.random() < 0.5 else self._rng.choice(self.validation.front)

    def _best_of(self, candidates: list[Candidate], parent: Forecast, keep: int = 1) -> Forecast | None:
        validation = self.validation
        nets = validation.train(candidates, parent, keep) if candidates else []
        found = [forecast for net in nets if (forecast := validation.judge(net))]
        for forecast in found:
            validation.add(forecast)
        return min(found, key=validation.cost, default=None)

    def _features(self, found: Evaluation) -> list[_Feature]:
        rng, used = self._rng, sorted(columns_of(found.root))
        columns = rng.sample(used, min(len(used), _CURVED_COLUMNS - 2))
        others = [column for column in range(len(self._linear)) if column not in columns]
        if len(others) > _CURVED_COLUMNS:
            # A column whose effect is a V or an arch shows in no linear term.
            bent = abs(self._bends[others] @ found.residuals)
            columns.append(others.pop(int(bent.argmax())))
        columns += rng.sample(others, min(len(others), _CURVED_COLUMNS - len(columns)))
        for column in columns:
            if column not in self._curved or rng.random() < 0.3:
                self._curved[column] = list(_curved_features(self._table, column, self._allowed, rng))
        features = [feature for column in columns for feature in self._curved[column]]
        if "sin" in self._allowed and rng.random() < max(1 / len(columns), 0.15):
            features += _wave(self._table, rng.choice(columns), found.residuals)
        return [*self._linear, *self._borrowed, *features]

    def _sites(self, found: Evaluation) -> list[_Site]:
        """The outermost sum comes first."""
        root, rng = found.root, self._rng
        outer, sites = found.adjoints[root], []
        partners = {feature.factors: feature for feature in rng.sample(self._borrowed, min(len(self._borrowed), 3))}
        for node in found.nodes:
            if node is not root and node.function != "step" and not is_call(node):
                sites.append(_Site(found.adjoints[node], 0, partial(_add, root, node, ())))
            for position, term in enumerate(node.terms):
                if node.function != "step" and term.mode & FREE and (term.factors or len(node.terms) == 1):
                    effect, place = found.adjoints[node] * found.terms[node][position], Place(node, position)
                    sites.append(_Site(effect, 2, partial(_multiply, root, place)))
                    if "exp" in self._allowed and rng.random() < 0.5:
                        sites.append(_Site(effect, 3, partial(_multiply_by_exp, root, place)))
        used = sorted(columns_of(root))
        for column in (*rng.sample(used, min(len(used), 4)), rng.randrange(len(self._linear))):
            partners[self._linear[column].factors] = self._linear[column]
        for factors, size, values in partners.values():
            sites.append(_Site(outer * values, size - 2, partial(_add, root, root, factors)))
        varying = [values for term, values in zip(root.terms, found.terms[root], strict=True) if term.factors]
        if len(varying) > 1:
            whole = _bracketed(root)
            sites.append(_Site(outer * sum(varying), 2, partial(_multiply, whole, Place(whole, 0))))
        return [_Site(outer, 0, partial(_add, root, root, ())), *rng.sample(sites, min(len(sites), _SITES))]

    def _gains(self, linear: Linearisation, effects: Array, features: Array) -> tuple[Array, Array]:
        """For each site and feature, the share of the squared residuals that it would remove, and its best weight."""
        # Scaled, so that no square leaves the floats' range.
        effect_sizes, feature_sizes = (abs(rows).max(1, keepdims=True) + 1e-300 for rows in (effects, features))
        effects, features = effects / effect_sizes, features / feature_sizes
        residuals, basis = linear.found.residuals, linear.basis
        residuals = residuals - basis.T @ (basis @ residuals)
        products = (effects * residuals) @ features.T
        step = -(-len(residuals) // _SCREENED_ROWS)
        if step > 1:
            rows = slice(self._rng.randrange(step), None, step)
            effects, features = effects[:, rows], np.ascontiguousarray(features[:, rows])
            sizes, directions = np.linalg.eigh(basis[:, rows] @ basis[:, rows].T)
            basis = (directions / np.sqrt(np.maximum(sizes, 1e-9))).T @ basis[:, rows]
        whole = effects**2 @ features.T**2
        imitated = (effects[:, None] * basis).reshape(-1, effects.shape[1]) @ features.T
        lengths = whole - (imitated**2).reshape(len(effects), len(basis), len(features)).sum(1)
        lengths = np.where(lengths > 1e-11 * whole, lengths * len(residuals) / effects.shape[1], np.inf)
        weights = -products / lengths / effect_sizes / feature_sizes.T
        return np.nan_to_num(products**2 / lengths / (residuals @ residuals)), weights

    def _grown(self, parent: Forecast, thrift: float, is_linear: bool) -> Forecast | None:
        """With a `thrift` of 0 the largest gain is preferred, and with 1 the largest gain for each symbol."""
        found = parent.linearisation.found
        features = self._linear if is_linear else self._features(found)
        sites = self._sites(found)[: 1 if is_linear else None]
        values = np.array([feature.values for feature in features])
        gains, weights = self._gains(parent.linearisation, np.array([site.effect for site in sites]), values)
        sizes = np.add.outer([site.size for site in sites], [feature.size for feature in features])
        nats = -self.validation.evidence / 2 * np.log(1 - gains.clip(max=0.999))
        scores = (nats - (sizes - 4)) / sizes**thrift
        candidates = []
        for _ in range(1 if is_linear else _GROWN):
            row, column = np.unravel_index(scores.argmax(), scores.shape)
            if not gains[row, column] > 0:
                break
            site, feature = sites[row], features[column]
            # The next candidate should be another idea, and not this one again.
            scores[row] -= 0.3 * abs(scores[row])
            scores[:, column] -= 0.3 * abs(scores[:, column])
            scores[row, column] = -np.inf
            mean = _weighted_mean(feature.values, site.effect)
            # Much of a large change would have to be undone by the other numbers, which may then go astray.
            limit = 2 * np.linalg.norm(found.residuals) / dnrm2(site.effect * (feature.values - mean) + 1e-300)
            with contextlib.suppress(OverflowError, ZeroDivisionError):
                candidates += self._candidate(
                    site.insert(feature.factors, float(weights[row, column].clip(-limit, limit)), mean)
                )
        return self._best_of(candidates, parent, 2)

    def _candidate(self, net: Node) -> list[Candidate]:
        """Only exponentials are simplified before training: a bracket is easier to train as it was made."""
        has_exp = any(node.function == "exp" for node in nodes(net))
        simple = simplify(net, self._table.column_signs) if has_exp else net
        return [Candidate(simple)] if simple else []

    def _pruned(self, parent: Forecast, *, at_random: bool = False, only_weak: bool = False) -> Forecast | None:
        """Without one term, or with one exponent rounded. A Wald test estimates what each such change loses."""
        linear, root = parent.linearisation, parent.net
        found, options = linear.found, []
        scale = self.validation.evidence / 2 / (found.residuals @ found.residuals + 1e-300)
        for place, variance in zip(linear.places, linear.variances.tolist(), strict=True):
            node, term = place.node, place.node.terms[place.term]
            if place.factor is not None:
                base, exponent, odd, _ = term.factors[place.factor]
                for simple in {0.0, min(POWERS, key=lambda p: abs(p - exponent) + 0.03 * POWERS[p])}:
                    typical = math.exp(min(float(np.median(found.logs[base])) * (exponent - simple), 700))
                    rest = [factor for factor in term.factors if factor.base != base]
                    changed = Term(term.weight * typical, product((*rest, Factor(base, simple, odd and bool(simple)))))
                    loss = scale * (exponent - simple) ** 2 / variance
                    options.append((loss / (2 if simple else 4), partial(_with_term, root, place, changed)))
            elif len(node.terms) > 1 and node.function != "step":
                others = [other for other in node.terms if other is not term]
                mean = _weighted_mean(found.terms[node][place.term], found.adjoints[node])
                size = 2 + sum(2 if isinstance(factor.base, int) else 6 for factor in term.factors)
                options.append(
                    (scale / variance / size, partial(_with_terms, root, node, _shifted(node, others, mean)))
                )
        options.sort(key=lambda option: option[0])
        if only_weak:
            options = [option for option in options[:1] if option[0] < 0.7]
        if at_random and options:
            options = [options[int(len(options) * self._rng.random() ** 1.5)]]
            self.borrow(total(self._rng.choice(root.terms)))
        nets = [simplify(make(), self._table.column_signs) for _, make in options[:_PRUNED]]
        smaller = self._best_of([Candidate(net) for net in nets if net], parent)
        is_smaller = smaller and smaller.description[1:] < parent.description[1:]
        return smaller if is_smaller else None

    def _rewritten(self, parent: Forecast) -> list[Candidate]:
        """The network with trained exponents in one term, or with a function around some of its terms."""
        root, rng, found = parent.net, self._rng, parent.linearisation.found
        varying = [position for position, term in enumerate(root.terms) if term.factors]
        if not varying:
            return []
        if rng.random() < 0.3:
            node = rng.choice([node for node in found.nodes if not is_call(node)])
            term = node.terms[position := rng.randrange(len(node.terms))]
            is_loose = term.factors and all(np.ptp(found.signs[factor.base]) == 0 for factor in term.factors)
            loose = term._replace(mode=term.mode | LOOSE)
            return [Candidate(_with_term(root, Place(node, position), loose))] if is_loose else []
        chosen = varying if rng.random() < 0.5 else rng.sample(varying, rng.randint(1, len(varying)))
        inside = [root.terms[position] for position in chosen]
        outside = [term for position, term in enumerate(root.terms) if position not in chosen]
        values = sum(found.terms[root][position] for position in chosen)
        mean, spread = float(np.mean(values)), float(dnrm2(values - np.mean(values))) / math.sqrt(len(self._table))
        if not 1e-290 < spread < 1e290 or spread < 1e-9 * abs(mean):
            return []

        def around(function: str, exponent: float, slope: float, offset: float, value: float, rise: float) -> Candidate:
            """f(slope·(u - mean) + offset), scaled to agree with u at the mean, where f has this `value` and `rise`."""
            inner = [Term(term.weight * slope, term.factors) for term in inside] + [Term(offset - slope * mean)]
            weight = 1 / (rise * slope)
            wrapped = Term(weight, (power(Node(function, tuple(inner)), exponent),))
            return Candidate(simplify(total(*outside, Term(mean - weight * value), wrapped), signs) or root)

        signs, candidates = self._table.column_signs, []
        for slope in (1 / spread, -1 / spread):
            reach = float(np.max(slope * (mean - values)))
            options = {
                "exp": (1.0, slope / 2, 0.0, 1.0, 1.0),
                "tanh": (1.0, slope / 2, 0.3, math.tanh(0.3), 1 - math.tanh(0.3) ** 2),
                "ramp": (1.0, slope, 0.7, 0.7, 1.0),
                "log": (1.0, slope / (2 * reach), 1.0, 0.0, 1.0),
                "sum": (-1.0, slope / (2 * reach), 1.0, 1.0, -1.0) if rng.random() < 0.5 else (2.0, slope / 3, 1, 1, 2),
            }
            functions = sorted(options.keys() & {"sum", *self._allowed})
            # Around a single term, all are cheap to try.
            for function in functions if len(varying) == 1 else [rng.choice(functions)]:
                candidates.append(around(function, *options[function]))
        return candidates
