"""The measured targets of a form: their noise, and the residuals by which a model is fitted to them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from symnet.regression.noise import Noise, NoiseModels, asinh_scales
from symnet.regression.table import Array, Table
from symnet.statistics.likelihoods import COUNT_LOSSES, ROBUST_LOSSES, robust_residuals, robust_scale

# One target's residuals never count for more than this many times those of another.
_MOST_DISPARITY = 1e3

Noises = tuple[Noise, ...]


class Target(NamedTuple):
    """`rows` are the positions of the rows in which it was measured, and `table` has those."""

    rows: Array
    table: Table
    models: NoiseModels
    loss: str

    def noise(self, values: Array, parameters: int) -> Noise:
        """The noise model that suits these predictions best. For a robust loss, `sigma` is where it bends."""
        if self.loss == "linear":
            return self.models.best(values, parameters)
        bend = float(robust_scale(self.loss, self.table.residuals(values))) if self.loss in ROBUST_LOSSES else 1.0
        noise = Noise(0.0, math.inf, bend, ())
        mean_square = float(np.mean(self.residuals(values, noise) ** 2)) + 1e-300
        # Counts may scatter more than their distribution says, but not less.
        limit = {"binomial": math.inf, "poisson": 1.0}.get(self.loss, 0.0)
        nats = mean_square if mean_square < limit else 1 + math.log(mean_square)
        return noise._replace(nats=len(values) * nats / 2 if nats < math.inf else math.inf)

    def residuals(self, values: Array, noise: Noise) -> Array:
        if self.loss in COUNT_LOSSES:
            return np.asarray(self.table.weights * COUNT_LOSSES[self.loss](values, self.table.target)[0])
        residuals = self.models.tables[noise.asinh_scale].residuals(values)
        residuals[..., list(noise.outliers)] = 0
        return robust_residuals(self.loss, residuals, noise.sigma)[0] if self.loss in ROBUST_LOSSES else residuals


class Measurements:
    """`columns` has shape (columns, rows), and `values` (targets, rows), with NaN for what was not measured.

    `weights` has 1/σ² for each target, or None to find out whether its noise is absolute or relative.
    """

    def __init__(
        self, columns: Array, values: Array, weights: Sequence[Array | None], losses: Sequence[str], *, outliers: bool
    ) -> None:
        self.columns, self.values, self.weights, self.outliers = columns, values, weights, outliers
        self.targets = []
        for measured, given, loss in zip(values, weights, losses, strict=True):
            rows = np.flatnonzero(~np.isnan(measured))
            table = Table.of(columns[:, rows], measured[rows], None if given is None else given[rows])
            scales = asinh_scales(table.target) if given is None and loss == "linear" else [math.inf]
            self.targets.append(Target(rows, table, NoiseModels(table, scales, outliers=outliers), loss))
        self.count = sum(len(target.rows) for target in self.targets)

    def __len__(self) -> int:
        return self.columns.shape[1]

    def take(self, rows: Array) -> "Measurements":
        weights = [None if each is None else each[rows] for each in self.weights]
        losses = [target.loss for target in self.targets]
        return Measurements(self.columns[:, rows], self.values[:, rows], weights, losses, outliers=self.outliers)

    def sample(self, most: int, seed: int) -> "Measurements":
        """About `most` rows at random, with each target's share of them, and the extremes of each column."""
        if len(self) <= most:
            return self
        generator, share = np.random.default_rng(seed), most // len(self.targets)
        order = generator.permutation(len(self))
        chosen = [order[np.isin(order, target.rows)][: max(share, most // 2)] for target in self.targets]
        return self.take(np.unique(np.concatenate([*chosen, self.columns.argmin(1), self.columns.argmax(1)])))

    def plain_noise(self, *, is_relative: bool = False) -> Noises:
        """To begin with. Relative errors are absolute for the smallest quarter of the values."""
        scales = [sorted(target.models.tables) for target in self.targets]
        return tuple(Noise(0.0, each[len(each) // 2 if is_relative else -1], 1.0, ()) for each in scales)

    def noise(self, predicted: Array, parameters: int) -> Noises:
        """For predictions of the shape (targets, rows). The targets share the parameters by their numbers of rows."""
        return tuple(
            target.noise(values[target.rows], parameters * len(target.rows) // self.count)
            for target, values in zip(self.targets, predicted, strict=True)
        )

    def level(self, noises: Noises) -> float:
        """The standard deviation of `residuals`, if the noise is as given."""
        sigmas = [noise.sigma for noise in noises]
        return max(min(sigmas), max(sigmas) / _MOST_DISPARITY)

    def residuals(self, predicted: Array, noises: Noises) -> Array:
        """From (..., targets, rows), in the same shape. They are 0 for outliers and for what was not measured."""
        residuals, level = np.zeros(predicted.shape), self.level(noises)
        for position, (target, noise) in enumerate(zip(self.targets, noises, strict=True)):
            rows = slice(None) if len(target.rows) == len(self) else target.rows
            own = target.residuals(predicted[..., position, rows], noise)
            residuals[..., position, rows] = own * (level / max(noise.sigma, level))
        return residuals
