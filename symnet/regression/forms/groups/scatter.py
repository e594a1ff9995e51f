"""Noise whose size may differ by group.

The groups' variances are taken to be drawn from one scaled inverse chi-squared distribution, as in Smyth's moderated
statistics (2004). So a group of a few rows borrows its noise level from the others.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from symnet.regression.forms.measurements import Measurements, Noises, Target
from symnet.regression.noise import OUTLIER_SIGMAS, Noise
from symnet.regression.table import EXACT, Array

# The degrees of freedom that are tried for that distribution, and the nats that it takes to state one.
_PRIOR_FREEDOMS, _UNEQUAL = np.array([[2.0], [6.0], [20.0]]), 3.0
_MOST_DISPARITY = 1e3


class Scatter(NamedTuple):
    """`factors` (targets, groups) multiply the residuals, so that all groups have noise of one size."""

    noises: Noises
    factors: Array

    @property
    def scales(self) -> list[float]:
        return [noise.asinh_scale for noise in self.noises]

    def is_like(self, other: "Scatter") -> bool:
        """Whether a fit under the one would end about where a fit under the other did."""
        pairs = list(zip(self.noises, other.noises, strict=True))
        ratios = self.factors / other.factors * np.array([[old.sigma / new.sigma] for new, old in pairs])
        return all(new[1::2] == old[1::2] for new, old in pairs) and bool(ratios.max() < 1.5 * ratios.min())


def _mean_squares(residuals: Array, codes: Array, counts: Array) -> Array:
    """A gross error in one row must not pass for noise in the whole group."""
    sizes, firsts = abs(residuals), np.cumsum(counts) - counts
    typical = sizes[np.lexsort((sizes, codes))][np.minimum(firsts + counts * 2 // 3, len(sizes) - 1)]
    clipped = np.minimum(sizes, OUTLIER_SIGMAS * np.maximum(typical, np.median(sizes))[codes])
    return np.asarray(np.bincount(codes, clipped**2, len(counts)) / np.maximum(counts, 1) + EXACT**2)


def _unequal(residuals: Array, codes: Array, free_shares: Array) -> tuple[Array, float] | None:
    """A factor for each group, and the nats that it takes to state them. None unless they save more than that."""
    counts = np.bincount(codes, minlength=len(free_shares))
    squares, freedoms = _mean_squares(residuals, codes, counts) * counts, counts * free_shares
    known = freedoms > 0.5
    if known.sum() < 2:
        return None
    logs = np.log(squares[known] / 2) - special.digamma(freedoms[known] / 2)
    bias = special.digamma(_PRIOR_FREEDOMS / 2) - np.log(_PRIOR_FREEDOMS / 2)
    prior = _PRIOR_FREEDOMS * np.exp(np.average(logs, weights=np.minimum(freedoms[known], 10)) + bias)
    after = (_PRIOR_FREEDOMS + freedoms) / 2
    nats = after * np.log((prior + squares) / 2) - special.gammaln(after)
    nats = (nats - _PRIOR_FREEDOMS / 2 * np.log(prior / 2) + special.gammaln(_PRIOR_FREEDOMS / 2)).sum(1) + _UNEQUAL

    def given(factors: Array) -> float:
        total = freedoms.sum()
        return float(total / 2 * (1 + np.log(squares @ factors**2 / total)) - freedoms @ np.log(factors))

    if not nats[best := nats.argmin()] < given(np.ones(len(counts))):
        return None
    factors = np.sqrt(after[best] / (prior[best] + squares))
    factors = np.maximum(factors, np.median(factors) / _MOST_DISPARITY)
    factors /= np.exp(counts @ np.log(factors) / counts.sum())
    return factors, max(float(nats[best]) - given(factors), _UNEQUAL)


def _of_target(
    target: Target, values: Array, codes: Array, free_shares: Array, parameters: int, inflation: float
) -> tuple[Noise, Array]:
    equal = np.ones(len(free_shares))
    if target.loss != "linear":
        noise = target.noise(values, parameters)
        return noise._replace(nats=noise.nats + len(values) * math.log(inflation)), equal
    options = []
    for scale, table in target.models.tables.items():
        factors, nats = _unequal(table.residuals(values), codes, free_shares) or (equal, 0.0)
        noise = target.models.under(scale, values, parameters, inflation * factors[codes])
        options.append((noise._replace(nats=noise.nats + nats), factors))
    return min(options, key=lambda option: option[0])


def best_scatter(
    measurements: Measurements, codes: Array, predicted: Array, free_shares: Array, parameters: int, inflation: float
) -> Scatter:
    """The noise model under which the residuals are cheapest to state.

    `free_shares` says what share of each group's measurements its own numbers have not used up, and the residuals count
    as `inflation` times as large to make up for that.
    """
    found = []
    for target, values in zip(measurements.targets, predicted, strict=True):
        own = parameters * len(target.rows) // measurements.count
        found.append(_of_target(target, values[target.rows], codes[target.rows], free_shares, own, inflation))
    return Scatter(tuple(noise for noise, _ in found), np.array([factors for _, factors in found]))
