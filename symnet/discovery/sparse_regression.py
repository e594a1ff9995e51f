"""Starts from stepwise linear regression, which growth would need many steps to reach."""

import functools
import itertools
import math

import numpy as np

from symnet.discovery.functions import Array
from symnet.discovery.network import FREE, PIVOT, TYPICAL, WIDE, Factors, Node, Term, power, product, total
from symnet.discovery.parent import Setting
from symnet.discovery.table import PRECISION, logarithm, mean_logarithm

_MOST_MONOMIALS, _MOST_CHOSEN, _MOST_KEPT = 300, 44, 10


@functools.cache
def _degrees(columns: int, has_inverses: bool) -> Array:
    """Rows of exponents, by degree."""
    steps = np.vstack([np.eye(columns), *[-np.eye(columns)] * has_inverses])
    rows: dict[tuple[float, ...], None] = {}
    for degree in range(10):
        for chosen in itertools.combinations_with_replacement(range(len(steps)), degree):
            rows[tuple(steps[list(chosen)].sum(0).tolist())] = None
        if len(rows) > _MOST_MONOMIALS:
            break
    return np.array(list(rows))


def _stepwise(features: Array, target: Array, costs: Array, evidence: float, most: int) -> tuple[list[int], Array]:
    """Forward selection well past what is needed, then backward elimination. Gives rows of `features`, and weights."""
    lengths = np.linalg.norm(features, axis=1)
    features = np.nan_to_num(features / lengths[:, None], posinf=0, neginf=0)
    rest, missed, chosen = features.copy(), target.copy(), []
    floor = PRECISION**2 * (target @ target)
    while len(chosen) < min(most, 0.7 * len(target)) and missed @ missed > floor:
        squares = np.einsum("ij,ij->i", rest, rest)
        gains = np.where(squares > 1e-16, (rest @ missed) ** 2 / squares * np.exp(-costs), 0)
        if not gains.max() > 0:
            break
        chosen.append(best := int(gains.argmax()))
        direction = rest[best] / math.sqrt(squares[best])
        rest -= np.outer(rest @ direction, direction)
        missed -= (missed @ direction) * direction
    weights = np.zeros(0)
    while chosen:
        inverse = np.linalg.pinv(features[chosen].T)
        weights = inverse @ target
        cost = np.sum((weights @ features[chosen] - target) ** 2) + floor
        losses = evidence / 2 * np.log1p(weights**2 / (inverse**2).sum(1) / cost)
        if len(chosen) == 1 or (len(chosen) <= _MOST_KEPT and losses.min() > 12):
            break
        gone = losses.argsort()[: max(1, (len(chosen) - _MOST_KEPT) // 3)]
        chosen = np.delete(chosen, gone).tolist()
    return chosen, weights / lengths[chosen]


def polynomial_ratio(setting: Setting, scale: Factors) -> Node | None:
    """`scale` times a polynomial P, or times P/Q, for which target·Q = P is linear too."""
    table, columns, rng = setting.table, list(setting.columns), setting.rng
    exponents = _degrees(len(columns), rng.random() < 0.35)
    exponents = exponents[abs(exponents).sum(1) <= rng.choice((2, 2, 3, 4, 9))][:_MOST_MONOMIALS]
    signs = 1 - 2 * (exponents % 2 @ (table.signs[columns] < 0) % 2)
    monomials = signs * np.exp(exponents @ (table.logs[columns] - table.centres[columns, None]))
    sizes = np.exp(exponents @ table.centres[columns]).tolist()
    outside = math.prod((table.columns[f.base] ** f.power for f in scale), start=table.multiplier)  # type: ignore[index]
    features, target = monomials * outside, table.target
    costs = abs(exponents).sum(1) * rng.choice((0.1, 0.5, 1.5))
    pivot = rng.choice((0, rng.randrange(min(len(columns) + 1, len(exponents)))))
    if is_ratio := rng.random() < 0.5:
        below = -monomials * target
        target, below[pivot] = -below[pivot], 0
        features, costs = np.vstack([features, below]), np.tile(costs, 2)
    weighting = abs(table.slopes(table.target / table.multiplier) / table.multiplier)
    if not np.isfinite(target * weighting).all():
        return None
    chosen, weights = _stepwise(
        features * weighting, target * weighting, costs, rng.uniform(20, 64), rng.choice((12, 24, _MOST_CHOSEN))
    )

    def term(row: int, weight: float) -> Term:
        factors = tuple(power(c, p) for c, p in zip(columns, exponents[row].tolist(), strict=True) if p)
        return Term(weight * sizes[pivot] ** is_ratio / sizes[row], factors) if sizes[row] else Term(0.0)

    pairs = list(zip(chosen, weights.tolist(), strict=True))
    above = [term(row, weight) for row, weight in pairs if row < len(exponents)]
    if not above:
        return None
    if is_ratio:
        rest = [term(row - len(exponents), weight) for row, weight in pairs if row >= len(exponents)]
        scale = (*scale, power(total(Term(1.0, term(pivot, 1).factors, PIVOT), *rest), -1.0))
    return total(*(Term(each.weight, product((*each.factors, *scale))) for each in above))


def product_of_functions(setting: Setting) -> Node | None:
    """Powers of columns and of simple functions, whose logarithms add up to the target's."""
    table, columns = setting.table, list(setting.columns)
    target = np.log(abs(table.target / table.multiplier))
    bases, dictionary = setting.screen.logarithms
    if not (bases and np.isfinite(target).all()):
        return None
    plain = np.vstack([np.ones(len(table)), table.logs[[c for c in columns if not table.has_zero[c]]]])
    basis = np.linalg.qr(plain.T)[0]
    features, target = (values - values @ basis @ basis.T for values in (dictionary.values, target))
    # What is all but a power of the columns would only fit rounding error.
    features[np.linalg.norm(features, axis=1) < 1e-8] = 0
    chosen, weights = _stepwise(features, target, 0.1 * dictionary.costs, 30, setting.rng.choice((2, 4, 8, 20)))
    exponents = [round(2 * weight) / 2 for weight in weights.tolist()]
    factors = tuple(power(bases[k](), p) for k, p in zip(chosen, exponents, strict=True) if 0 < abs(p) <= 4)
    typical = math.exp(mean_logarithm(logarithm(table.target / table.multiplier)))
    return total(Term(typical, factors, FREE | TYPICAL | WIDE)) if 0 < len(factors) <= 4 else None
