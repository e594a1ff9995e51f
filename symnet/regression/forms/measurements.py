"""The measured targets of a form: their noise, and the residuals by which a model is fitted to them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from symnet.regression.dataset import Dataset
from symnet.regression.noise import Noise, NoiseModels, asinh_scales
from symnet.regression.smooth_error import SmoothError
from symnet.regression.table import PRECISION, Array, Table
from symnet.statistics.likelihoods import COUNT_LOSSES, ROBUST_LOSSES, robust_residuals

# One target's residuals never count for more than this many times those of another.
_MOST_DISPARITY = 1e3
# Under a robust loss, models are compared by a t distribution. For normal errors its scale is this share of theirs.
_FREEDOM, _NORMAL_SCALE, _REWEIGHTINGS = 3, 0.8, 12

Noises = tuple[Noise, ...]


def _student(squares: Array) -> tuple[float, float]:
    """The likeliest scale of Student's t for errors with these squares, and the nats that they then take."""
    variance = np.median(squares)
    for _ in range(_REWEIGHTINGS):
        variance = np.mean((_FREEDOM + 1) * squares / (_FREEDOM + squares / variance))
    nats = float(((_FREEDOM + 1) * np.log1p(squares / (_FREEDOM * variance)) + np.log(variance)).sum()) / 2
    return (math.sqrt(variance), nats) if nats < math.inf else (1.0, math.inf)


class Data(NamedTuple):
    """The user's table, read once for each target, and the positions in it of the form's `rows`."""

    sets: list[Dataset]
    rows: Array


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
        if self.loss in ROBUST_LOSSES:
            scale, nats = _student(self.table.residuals(values) ** 2 + self.table.precision**2)
            return Noise(nats, math.inf, ROBUST_LOSSES[self.loss].scale * scale / _NORMAL_SCALE, ())
        noise = Noise(0.0, math.inf, 1.0, ())
        mean_square = float(np.mean(self.residuals(values, noise) ** 2))
        # Counts may scatter more than their distribution says, but not less.
        nats = 1 + math.log(mean_square) if self.loss == "poisson" and mean_square > 1 else mean_square
        return noise._replace(nats=len(values) * nats / 2 if nats < math.inf else math.inf)

    def residuals(self, values: Array, noise: Noise) -> Array:
        if self.loss in COUNT_LOSSES:
            return np.asarray(self.table.weights * COUNT_LOSSES[self.loss](values, self.table.target)[0])
        # The noise may have been estimated on other rows, which offer other scales.
        table = self.models.tables.get(noise.asinh_scale) or replace(self.table, asinh_scale=noise.asinh_scale)
        residuals = table.residuals(values)
        residuals[..., list(noise.outliers)] = 0
        return robust_residuals(self.loss, residuals, noise.sigma)[0] if self.loss in ROBUST_LOSSES else residuals


class Measurements:
    """`columns` has shape (columns, rows), and `values` (targets, rows), with NaN for what was not measured.

    `weights` has 1/σ² for each target, or None to find out whether its noise is absolute or relative.
    """

    def __init__(
        self,
        columns: Array,
        values: Array,
        weights: Sequence[Array | None],
        losses: Sequence[str],
        *,
        outliers: bool,
        precision: float = PRECISION,
        smooth: SmoothError | None = None,
    ) -> None:
        self.columns, self.values, self.weights, self.outliers = columns, values, weights, outliers
        self.precision, self.smooth, self.targets = precision, smooth, []
        for measured, given, loss in zip(values, weights, losses, strict=True):
            rows = np.flatnonzero(~np.isnan(measured))
            table = Table.of(columns[:, rows], measured[rows], None if given is None else given[rows])
            table = replace(table, precision=max(precision, smooth.rounding) if smooth else precision)
            scales = asinh_scales(table.target) if given is None and loss == "linear" else [math.inf]
            self.targets.append(Target(rows, table, NoiseModels(table, scales, outliers=outliers), loss))
        self.count = sum(len(target.rows) for target in self.targets)

    def __len__(self) -> int:
        return int(self.columns.shape[1])

    def having(self, values: Array, columns: Array | None = None) -> "Measurements":
        """Other values on as many rows."""
        columns, losses = self.columns if columns is None else columns, [target.loss for target in self.targets]
        return Measurements(columns, values, self.weights, losses, outliers=self.outliers, precision=self.precision)

    def take(self, rows: Array) -> "Measurements":
        weights = [None if each is None else each[rows] for each in self.weights]
        losses = [target.loss for target in self.targets]
        return Measurements(
            self.columns[:, rows],
            self.values[:, rows],
            weights,
            losses,
            outliers=self.outliers,
            precision=self.precision,
            smooth=self.smooth,
        )

    def sample(self, most: int, seed: int) -> "Measurements":
        """About `most` rows at random, with each target's share of them, and the extremes of each column."""
        if len(self) <= most:
            return self
        generator, share = np.random.default_rng(seed), most // len(self.targets)
        order = generator.permutation(len(self))
        chosen = [order[np.isin(order, target.rows)][: max(share, most // 2)] for target in self.targets]
        return self.take(np.unique(np.concatenate([*chosen, self.columns.argmin(1), self.columns.argmax(1)])))

    def working(self, predicted: Array, noises: Noises) -> tuple["Measurements", Noises]:
        """Counts and outcomes as the least-squares problem of a step of Fisher scoring. Other targets stay."""
        if not any(target.loss in COUNT_LOSSES for target in self.targets):
            return self, noises
        weights, losses = list(self.weights), [target.loss for target in self.targets]
        for k, (mean, target) in enumerate(zip(predicted, self.targets, strict=True)):
            if target.loss in COUNT_LOSSES:
                variances = mean * (1 - mean) if target.loss == "binomial" else mean
                given = self.weights[k]
                weights[k] = (1 if given is None else given) / np.maximum(variances, 1e-3 * np.nanmean(variances))
                losses[k] = "linear"
        squares = Measurements(self.columns, self.values, weights, losses, outliers=False)
        return squares, squares.noise(predicted, 0)

    def plain_noise(self, *, is_relative: bool = False) -> Noises:
        """To begin with. Relative errors are absolute for the smallest quarter of the values."""
        scales = [sorted(target.models.tables) for target in self.targets]
        return tuple(Noise(0.0, each[len(each) // 2 if is_relative else -1], 1.0, ()) for each in scales)

    def relative_noise(self, noises: Noises) -> Noises:
        """The same, but wholly relative for each target that is positive and spans more than a decade."""
        return tuple(
            noise._replace(asinh_scale=least, outliers=())
            if 0 < 10 * each.table.target.min() < each.table.target.max()
            and noise.asinh_scale > (least := min(each.models.tables))
            else noise
            for each, noise in zip(self.targets, noises, strict=True)
        )

    def noise(self, predicted: Array, parameters: int) -> Noises:
        """For predictions of the shape (targets, rows). The targets share the parameters by their numbers of rows."""
        noises = []
        for target, values in zip(self.targets, predicted, strict=True):
            noise = target.noise(values[target.rows], parameters * len(target.rows) // self.count)
            noises.append(self.smooth.priced(noise, target.models, len(target.rows)) if self.smooth else noise)
        return tuple(noises)

    def level(self, noises: Noises) -> float:
        """The standard deviation of `residuals`, if the noise is as given."""
        sigmas = [noise.sigma for noise in noises]
        return max(min(sigmas), max(sigmas) / _MOST_DISPARITY, self.precision)

    def residuals(self, predicted: Array, noises: Noises) -> Array:
        """From (..., targets, rows), in the same shape. They are 0 for outliers and for what was not measured."""
        residuals, level = np.zeros(predicted.shape), self.level(noises)
        for position, (target, noise) in enumerate(zip(self.targets, noises, strict=True)):
            rows = slice(None) if len(target.rows) == len(self) else target.rows
            own = target.residuals(predicted[..., position, rows], noise)
            residuals[..., position, rows] = own * (level / max(noise.sigma, level))
        return residuals


def without(measurements: Measurements, outliers: Sequence[Any], weights: Any = None) -> Measurements:
    values = measurements.values.copy()
    for own, target, rows in zip(values, measurements.targets, outliers, strict=True):
        own[target.rows[list(rows)]] = math.nan
    losses = [target.loss for target in measurements.targets]
    weights, precision = weights or measurements.weights, measurements.precision
    return Measurements(
        measurements.columns, values, weights, losses, outliers=False, precision=precision, smooth=measurements.smooth
    )


def for_other_rows(noises: Noises) -> Noises:
    """Without the outliers, which are known by their positions."""
    return tuple(noise._replace(outliers=()) for noise in noises)
