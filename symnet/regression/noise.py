"""How the target's noise is modelled: absolute, relative or between, with outliers set apart."""

import math
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from symnet.regression.table import EXACT, PRECISION, Array, Table

OUTLIER_SIGMAS = 4.5
_MOST_OUTLIERS = 0.12
_MOST_CLASSES = 10
# Nats against an asinh scale inside the target's range, which is one more number to state.
_MIXED = 3.0
# A trained number costs the nats that it takes to state it to its precision, but at most this many more than usual.
_FINEST = 6.0


class Noise(NamedTuple):
    """`nats` is what it costs to state the residuals. `sigma` is their standard deviation, without the outliers."""

    nats: float
    asinh_scale: float
    sigma: float
    outliers: tuple[int, ...]


def asinh_scales(target: Array) -> list[float]:
    """From relative to absolute noise."""
    sizes = abs(target[target != 0])
    if not len(sizes):
        return [math.inf]
    least = max(sizes.min() / 10, sizes.max() * 1e-140) if len(sizes) == len(target) else np.quantile(sizes, 0.01)
    # Slightly apart, so that they differ even where the sizes do not.
    between = np.quantile(sizes, [0.05, 0.25, 0.6]) * [1.001, 1.002, 1.003]
    return [float(least), *between.tolist(), math.inf]


def rounding_steps(target: Array) -> Array:
    """For each value, the unit of its last digit, if all were rounded to some decimals or significant digits.

    It is 0 if they were not, and for a target of a few levels, such as 0 and 1.
    """
    steps, sizes = np.zeros(len(target)), abs(target)
    some = slice(None, None, -(-len(target) // 2000))
    if len(np.unique(target[some])) < 8:
        return steps
    for leading in (np.full(len(target), sizes.max()), np.where(sizes, sizes, sizes[sizes > 0].min())):
        first = 10 ** np.floor(np.log10(leading))
        for digits in range(10):
            multiples = sizes[some] / first[some] * 10**digits
            if (abs(multiples - multiples.round()) <= 1e-14 * multiples).all():
                steps = np.maximum(steps, first / 10**digits)
                break
    return steps


def has_classes(target: Array) -> bool:
    """Whether the target has a few levels, or mostly one value. Its rare values are then a class, and not outliers."""
    counts = np.unique(target[:: -(-len(target) // 5000)], return_counts=True)[1]
    return bool(len(counts) <= min(_MOST_CLASSES, counts.sum() / 4) or 2 * counts.max() > counts.sum())


class NoiseModels:
    def __init__(self, table: Table, choices: list[float], *, outliers: bool = True) -> None:
        self._share_of_outliers = _MOST_OUTLIERS if outliers and not has_classes(table.target) else 0.0
        self.tables = {asinh_scale: replace(table, asinh_scale=asinh_scale) for asinh_scale in choices}
        # Changing variables from the target to the residual costs the logarithm of the slope.
        self._changes = {
            asinh_scale: np.log(np.hypot(table.target, asinh_scale)).sum()
            if asinh_scale < math.inf
            else len(table) * math.log(table.unit)
            for asinh_scale in choices
        }
        # The logarithm of each row's rounding error, as a residual.
        errors = rounding_steps(table.target) / math.sqrt(12) / abs(table.multiplier)
        self._floors = {
            asinh_scale: np.sort(np.log(errors * abs(each.derivatives(each.target / each.multiplier))))
            for asinh_scale, each in self.tables.items()
            if errors.all()
        }
        self.spreads = {
            asinh_scale: min(max(float(np.std(each.weights * each.goal)), PRECISION), 1.0)
            for asinh_scale, each in self.tables.items()
        }

    @cached_property
    def nats_of_a_constant(self) -> float:
        """About what it costs to state the target with no formula."""
        return min(len(table) * math.log(self.spreads[s]) + self._changes[s] for s, table in self.tables.items())

    def best(self, values: Array, parameters: int) -> Noise:
        """The model under which the residuals of these values of a network are cheapest to state."""
        return min(self.under(asinh_scale, values, parameters) for asinh_scale in self.tables)

    def under(self, asinh_scale: float, values: Array, parameters: int, factors: Array | float = 1.0) -> Noise:
        """`factors` multiply the residuals."""
        sizes = abs(self.tables[asinh_scale].residuals(values)) * factors
        rows, spread = len(sizes), self.spreads[asinh_scale]
        precision = self.tables[asinh_scale].precision
        if not sizes.max() < 1e100:
            return Noise(math.inf, asinh_scale, math.inf, ())
        order = sizes.argsort()
        ordered = sizes[order]
        most = min(int(self._share_of_outliers * rows), max(0, rows - 2 * parameters - 6))
        limit = OUTLIER_SIGMAS * max(ordered[(rows + parameters) // 2 % rows] / 0.6745, 10 * precision)
        count = min(most, rows - int(ordered.searchsorted(limit)))
        # With the k largest residuals as outliers, for each k: an outlier is stated by its row and its whole value.
        kept = rows - np.arange(count + 1)
        freedom = np.maximum(kept - parameters, 0.5)
        sigmas = np.maximum(np.sqrt(np.cumsum(ordered**2)[kept - 1] / freedom), PRECISION)
        # The floats themselves may have fewer digits to give.
        sigmas[sigmas < precision] = PRECISION
        apart = np.log(np.maximum(ordered[kept[:-1] - 1], spread) * rows / np.arange(1, count + 1)) + 2
        # The network's length prices a number as if the noise were 3% of the spread. With less it has more digits.
        per_number = np.log(np.clip(spread / 30, sigmas, sigmas * math.exp(_FINEST)))
        nats = freedom * np.log(sigmas) + (kept - freedom) * per_number
        if self._floors:
            # Short of being exact, nothing is gained by following the steps that rounding left.
            floors, logs = self._floors[asinh_scale], np.log(sigmas)
            first = floors.searchsorted(logs)
            above = np.append(np.cumsum(floors[::-1])[::-1], 0)[first] - (rows - first) * logs
            nats += np.where(sigmas > EXACT, above * freedom / rows, 0)
        nats += np.concatenate([[0], 3 + np.cumsum(apart)])
        k = int(nats.argmin())
        is_mixed = asinh_scale not in (math.inf, min(self.tables))
        total = float(nats[k] + self._changes[asinh_scale] + _MIXED * is_mixed)
        return Noise(total, asinh_scale, float(sigmas[k]), tuple(sorted(order[rows - k :].tolist())))
