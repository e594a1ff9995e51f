"""How likely a formula makes the data, and whether what it leaves over is noise."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import spatial, special

from symnet.fitting.samples import Array

# Noise is taken to follow Student's t, so that a few outliers decide nothing.
_FREEDOM = 5
# What a row without a finite value adds to the deviance.
_NOT_FINITE = 2000.0
_NEIGHBOURS = 4
# The chance that either test of the residuals takes noise for a pattern.
_FALSE_ALARM = 1e-5
# Residuals are not noise if they hold more than this share of the variation, and are larger than this relative error.
_LARGEST_SHARE, _LARGEST_SCATTER = 0.25, 0.12


class Noise(NamedTuple):
    """-2 log likelihood; each row's standard deviation; and each row's weight in a least-squares step."""

    deviance: float
    spread: Array
    root_weights: Array
    # Whether every row is within the tolerance.
    is_exact: bool


class NoiseModel:
    """A row's standard deviation is σ·√(f² + τ²): relative for a small τ, absolute for a large one.

    Both are estimated for each formula apart. Errors up to `tolerance`, relative, do not count.
    """

    def __init__(self, target: Array, tolerance: float) -> None:
        self.target = target
        sizes = abs(target[target != 0]) if target.any() else np.ones(1)
        self.typical = float(np.median(sizes))
        self.largest = float(np.quantile(sizes, 0.98))
        self._size = np.hypot(target, 0.1 * self.typical)
        self._allowed = tolerance * self._size
        knees = np.quantile(sizes, [0, 0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98, 1])
        self._knees = np.array([0.1 * knees[0], *knees[1:], 100 * knees[-1]])[:, None]

    def _errors(self, values: Array) -> Array:
        errors: Array = values - self.target
        excess: Array = errors - np.clip(errors, -self._allowed, self._allowed)
        return excess

    def fit(self, values: Array) -> Noise:
        finite = abs(values) < 1e100 * self.largest
        values = np.where(finite, values, self.target)
        errors, shapes = self._errors(values), np.hypot(values, self._knees)
        squares = (errors / shapes)[:, finite] ** 2
        variance = np.zeros((len(shapes), 1))
        if squares.any():
            variance = np.maximum(2 * np.median(squares, 1, keepdims=True), 1e-300)
            for _ in range(4):
                weights = 1 / (_FREEDOM + squares / variance)
                variance = np.maximum((weights * squares).sum(1, keepdims=True) / weights.sum(1, keepdims=True), 1e-300)
        spreads = np.maximum(shapes * np.sqrt(variance), self._allowed)
        deviances = 2 * np.log(spreads / self._size) + (_FREEDOM + 1) * np.log1p((errors / spreads) ** 2 / _FREEDOM)
        totals = np.where(finite, np.fmin(deviances, _NOT_FINITE), _NOT_FINITE).sum(1)
        spread = spreads[np.argmin(totals)]
        root_weights = finite * np.sqrt((_FREEDOM + 1) / (_FREEDOM + (errors / spread) ** 2)) / spread
        return Noise(float(totals.min()), spread, root_weights, bool(finite.all() and not errors.any()))

    def relative_error(self, values: Array) -> float:
        """The median, which an outlier does not move."""
        return float(np.median(abs(values - self.target) / self._size))

    def is_noise(self, values: Array, noise: Noise, columns: Sequence[Array]) -> bool:
        """Whether the residuals are small, follow no trend in the inputs, and are unlike their neighbours'."""
        if noise.is_exact or not np.isfinite(values).all():
            return noise.is_exact
        errors = self._errors(values)
        variation = np.minimum(((self.target - np.median(self.target)) / noise.spread) ** 2, 1e4).sum()
        scores = np.clip(errors / noise.spread, -3, 3)
        if scores @ scores > _LARGEST_SHARE * variation and self.relative_error(values) > _LARGEST_SCATTER * 0.6745:
            return False
        places = np.stack([_evened(column) for column in (*columns, values)], 1)
        return not _has_trend(scores, places) and not _follows_neighbours(scores, places)


def _evened(column: Array) -> Array:
    """Ranks from -1 to 1, equal for equal values."""
    distinct, ranks = np.unique(column, return_inverse=True)
    evened: Array = 2 * ranks / max(len(distinct) - 1, 1) - 1
    return evened


# Both tests divide by the scores' own squares, and so hold for symmetric noise of any size in each row.
def _has_trend(scores: Array, places: Array) -> bool:
    terms = np.hstack([np.ones((len(scores), 1)), places, places**2, places**3]) * scores[:, None]
    solution, _, rank, _ = np.linalg.lstsq(terms, np.ones(len(scores)), rcond=1e-8)
    return bool(rank and special.chdtrc(rank, (terms @ solution).sum()) < _FALSE_ALARM)


def _follows_neighbours(scores: Array, places: Array) -> bool:
    """The nearest in all inputs together, or the next along any one of them."""
    count = min(_NEIGHBOURS + 1, len(scores))
    nearest = spatial.KDTree(places).query(places, count)[1].reshape(len(scores), count)
    pairs = np.unique(np.sort(np.stack([np.repeat(np.arange(len(scores)), count), nearest.ravel()], 1)), axis=0)
    along_axes = scores[np.argsort(places, 0, kind="stable")].T
    groups = [scores[pairs[pairs[:, 0] != pairs[:, 1]]].prod(1), *(along_axes[:, 1:] * along_axes[:, :-1])]
    limit = -special.ndtri(_FALSE_ALARM / len(groups))
    return any(products.sum() > limit * math.sqrt(products @ products) for products in groups)
