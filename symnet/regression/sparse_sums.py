"""Sparse regression: a library of simple terms, and a beam search for the shortest sums of them.

It serves problems in which the data see a function only through a linear map of its values, as they do through a
differential equation. The search by mutation needs the values themselves.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from symnet.regression.description_length import describe
from symnet.regression.model import ONE, Evaluation, Factor, Factors, Node, Term, power, product, total
from symnet.regression.table import Array, Table

_MOST_MONOMIALS, _MOST_PRODUCTS = 400, 2500
_BEAM = 20


def _monomials(table: Table, degree: int) -> Iterator[Factors]:
    """Lowest degree first."""
    columns = [column for column, values in enumerate(table.columns) if np.ptp(values)]
    for count in range(degree + 1):
        yield from (product(map(power, chosen)) for chosen in itertools.combinations_with_replacement(columns, count))


def _call(function: str, *terms: Term) -> Factor:
    return power(Node(function, terms))


def _functions_of(table: Table, column: int, functions: Collection[str]) -> Iterator[Factor]:
    """Where a function has a scale, a few values of it span the column's range. A fit finds the rest."""
    x, alone = table.columns[column], (power(column),)
    peak, sign = float(abs(x).max()), table.column_signs[column]
    plain = Term(1.0, alone, 0)
    yield from [power(column, -1.0), power(column, -2.0)] * bool(sign and x.all())
    yield from [power(column, 0.5)] if x.min() >= 0 else [Factor(column, 1.0, odd=False)] * bool(x.max() > 0)
    yield from [_call("log", plain), _call("log", Term(2 / peak, alone))] * bool("log" in functions and x.min() > 0)
    if "tan" in functions and peak > 0.3:
        yield from (power(Node("tan", (plain,)), exponent) for exponent in (1.0, -1.0))
    for scale in peak * np.array([0.03, 0.1, 0.3, 1.0]):
        for exponent in (1.0, 2.0, 4.0)[bool(x.min() < -scale / 2) :]:
            yield power(total(ONE, Term(float(scale**-exponent), (power(column, exponent),))), -1.0)
    if "exp" in functions:
        yield from (_call("exp", Term(rate, alone, 0)) for rate in (1.0, -1.0) if 0.3 < peak < 30)
        yield from (_call("exp", Term(rate / peak, alone)) for rate in (-10, -3, 3))
        for middle in np.quantile(x, [0.15, 0.5, 0.85]) if peak < 30 * x.std() else ():
            for rate in np.array([1.5, -1.5]) / x.std():
                rise = Term(math.exp(-rate * middle), (_call("exp", Term(float(rate), alone)),))
                yield power(total(ONE, rise), -1.0)


def _waves(table: Table, functions: Collection[str]) -> tuple[list[Factor], list[Factor]]:
    """Of the columns that may be angles, and of their differences."""
    names = sorted({"sin", "cos"}.intersection(functions))
    angles = [Term(1.0, (power(k),), 0) for k, x in enumerate(table.columns) if 0.3 < np.ptp(x) < 300]
    pairs = [(first, second._replace(weight=-1.0)) for first, second in itertools.combinations(angles, 2)]
    return [_call(name, a) for a in angles for name in names], [_call(name, *pair) for pair in pairs for name in names]


class Library:
    """Monomials, monomials times one function, and products of sines and cosines: those that are finite on a table."""

    def __init__(self, table: Table, functions: Collection[str], others: Iterable[Factors] = ()) -> None:
        varying = [column for column, values in enumerate(table.columns) if np.ptp(values)]
        waves, of_differences = _waves(table, functions)
        features = [*waves, *of_differences, *(f for k in varying for f in _functions_of(table, k, functions))]
        several = (chosen for count in (2, 3) for chosen in itertools.combinations_with_replacement(waves, count))
        mixed = ((*monomial, feature) for monomial in _monomials(table, 4) for feature in features)
        terms = (
            *others,
            *itertools.islice(_monomials(table, 5), _MOST_MONOMIALS),
            *itertools.islice(several, _MOST_MONOMIALS),
            *itertools.islice(mixed, _MOST_PRODUCTS),
        )
        products = dict.fromkeys(map(product, terms))
        factors = dict.fromkeys(factor for term in products for factor in term)
        self._values = {factor: Evaluation(total(Term(1.0, (factor,))), table).value for factor in factors}
        self._ones, self._signs = np.ones(len(table)), table.column_signs
        finite = {factor for factor, values in self._values.items() if abs(values).max() < 1e50}
        self.terms = [term for term in products if finite.issuperset(term)]

    def values(self, term: Factors) -> Array:
        return math.prod((self._values[factor] for factor in term), start=self._ones)

    def prices(self) -> Array:
        """The nats of each term, with a fitted weight."""
        return np.array([describe(total(Term(1.0, term)), self._signs).nats for term in self.terms])


class Subset(NamedTuple):
    """`length` is the nats of the chosen terms and of what they leave."""

    length: float
    chosen: tuple[int, ...]
    weights: Array


def best_subsets(
    design: Array, target: Array, prices: Array, nats: Callable[[Array], Array], most_terms: int, patience: int = 100
) -> list[list[Subset]]:
    """For each number of terms from 1 up, the best subsets of the design's columns, shortest first.

    `nats` prices sums of squared residuals. It stops early once `patience` more terms have brought nothing shorter.
    """
    norms = np.linalg.norm(design, axis=0)
    is_usable = np.isfinite(norms) & (norms > 0)
    design = np.where(is_usable, design / np.where(is_usable, norms, 1), 0)
    found: list[list[Subset]] = []
    beam: list[tuple[int, ...]] = [()]
    for _ in range(most_terms):
        grown: dict[tuple[int, ...], float] = {}
        for subset in beam:
            basis = np.linalg.qr(design[:, list(subset)])[0]
            left = target - basis @ (target @ basis)
            sizes = is_usable - ((basis.T @ design) ** 2).sum(0)
            new = np.flatnonzero(sizes > 1e-12)
            costs = np.maximum(left @ left - (left @ design)[new] ** 2 / sizes[new], 0)
            lengths = nats(costs) + prices[new] + prices[list(subset)].sum()
            grown |= {tuple(sorted((*subset, int(new[k])))): float(lengths[k]) for k in lengths.argsort()[:_BEAM]}
        beam = sorted(grown, key=grown.__getitem__)[:_BEAM]
        weights = (np.linalg.lstsq(design[:, list(subset)], target)[0] / norms[list(subset)] for subset in beam)
        found.append([Subset(grown[subset], subset, own) for subset, own in zip(beam, weights, strict=True)])
        if not beam or np.argmin([subsets[0].length for subsets in found]) + patience < len(found):
            break
    return found
