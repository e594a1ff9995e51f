"""Measured trajectories, and their smoothing by local polynomials."""

import math
from typing import NamedTuple, Self

import numpy as np
import scipy.interpolate
import sympy

from symnet.regression.table import Array

# The points of a stencil, and the fewest that a trajectory may have.
STENCIL = 8
_WINDOWS = (11, 15, 21, 31, 45, 67, 101, 151)
_DEGREE = 4
# A wider window is taken while its slope agrees with all narrower ones' to this many standard errors.
_AGREEMENT = 1.5


class Trajectories(NamedTuple):
    """`columns` has a row for each of `symbols`, of which the first `states` are the states. A gap is NaN."""

    symbols: list[sympy.Symbol]
    states: int
    columns: Array
    times: Array
    # For each row, where its trajectory starts and ends.
    first: Array
    end: Array

    @property
    def runs(self) -> list[slice]:
        """The rows of each trajectory."""
        return [slice(*pair) for pair in zip(np.unique(self.first).tolist(), np.unique(self.end).tolist(), strict=True)]

    def take(self, columns: list[int], is_kept: Array) -> Self:
        before = np.append(0, is_kept.cumsum())
        return self._replace(
            symbols=[self.symbols[column] for column in columns],
            states=sum(column < self.states for column in columns),
            columns=self.columns[columns][:, is_kept],
            times=self.times[is_kept],
            first=before[self.first[is_kept]],
            end=before[self.end[is_kept]],
        )

    def windows(self, size: int) -> Array:
        """For each row, the `size` nearest rows of its trajectory. A shorter trajectory repeats its last."""
        start = np.maximum(np.minimum(np.arange(len(self.times)) - (size - 1) // 2, self.end - size), self.first)
        rows: Array = np.minimum(start[:, None] + np.arange(size), self.end[:, None] - 1)
        return rows

    def polynomials(self, size: int, degree: int) -> tuple[Array, Array, Array]:
        """Each row's window; the map from its values to a polynomial in (t - the row's time)/width; and that width."""
        rows = self.windows(size)
        offsets = self.times[rows] - self.times[:, None]
        widths = abs(offsets).max(axis=1)
        is_new = np.diff(rows, prepend=-1) > 0
        # Evenly spaced rows have the same few windows again and again.
        mixture = (offsets / widths[:, None]).round(11) @ np.sqrt(np.arange(2, size + 2))
        _, distinct, places = np.unique(mixture, return_index=True, return_inverse=True)
        powers = (offsets / widths[:, None])[distinct, :, None] ** np.arange(degree + 1) * is_new[distinct, :, None]
        return rows, np.linalg.pinv(powers)[places], widths


class Smoothed(NamedTuple):
    """For each column and row."""

    noise: Array
    values: Array
    slopes: Array
    slope_errors: Array
    # The part of a slope's error that comes from sampling too slowly.
    truncation: Array


def noise_shapes(values: Array) -> list[Array]:
    """How noise may vary along a column: not at all, or in proportion to the values, down to some small one."""
    size = math.sqrt(np.mean(values**2)) or 1.0
    # Only values of one sign are known well enough near 0 to say how small their noise is there.
    scales = (0.1, 1e-3, 1e-6) if min(values.max(), -values.min()) < 1e-6 * size else (0.1, 1e-3)
    return [np.full_like(values, size), *(np.hypot(values, asinh_scale * size) for asinh_scale in scales)]


def _noise(values: Array, rows: Array, contrast: Array) -> Array:
    """Each value's standard deviation, from differences that cancel a polynomial."""
    differences = abs((contrast * values[rows]).sum(axis=1))
    found = []
    for shape in noise_shapes(values):
        spread = np.sqrt(((contrast * shape[rows]) ** 2).sum(axis=1))
        scale = max(1.4826 * float(np.median(differences / spread)), 1e-15)
        # Student's t, since fast stretches leave differences that are no noise.
        nats = np.log(scale * spread) + 2.5 * np.log1p((differences / (scale * spread)) ** 2 / 4)
        found.append((float(nats.sum()), scale * shape))
    best: Array = min(found, key=lambda each: each[0])[1]
    return best


def smooth(data: Trajectories, order: int = 1, *, lightly: bool = False) -> Smoothed:
    """The `slopes` are the derivatives of this order. Gaps are filled in from the rows on either side.

    A curve with few rows to each swing can pass for noise, and be smoothed away. Smoothed `lightly`, it stays.
    """
    is_present, by_gaps = ~np.isnan(data.columns), dict[bytes, list[int]]()
    for column, row in enumerate(is_present):
        by_gaps.setdefault(row.tobytes(), []).append(column)
    found = np.empty((len(Smoothed._fields), *data.columns.shape))
    for columns in by_gaps.values():
        part = data.take(columns, is_present[columns[0]])
        estimates = np.array(_smooth_without_gaps(part, order, lightly))
        for run, own in zip(data.runs, part.runs, strict=True):
            line = scipy.interpolate.make_interp_spline(part.times[own], estimates[..., own], 1, axis=-1)
            found[:, columns, run] = line(data.times[run].clip(*part.times[own][[0, -1]]))
    smoothed = Smoothed(*found)
    spreads = smoothed.slopes.std(axis=1, keepdims=True)
    return smoothed._replace(slope_errors=smoothed.slope_errors + spreads * ~is_present)


def _smooth_without_gaps(data: Trajectories, order: int, lightly: bool) -> Smoothed:
    """Each row takes the widest window whose slope agrees with the narrower ones' (Lepski's method)."""
    rows, maps, _ = data.polynomials(STENCIL + 1, STENCIL)
    contrast = maps[:, -1] / np.linalg.norm(maps[:, -1], axis=1, keepdims=True)
    noise = np.array([_noise(values, rows, contrast) for values in data.columns])

    def estimates(size: int, degree: int) -> tuple[Array, Array, Array]:
        rows, maps, widths = data.polynomials(size, degree)
        values, slope = data.columns[:, rows], math.factorial(order) * maps[:, order] / widths[:, None] ** order
        return (maps[:, 0] * values).sum(-1), (slope * values).sum(-1), np.linalg.norm(slope * noise[:, rows], axis=-1)

    if lightly:
        return Smoothed(noise, *estimates(5, 3), np.zeros_like(noise))
    values, slopes, errors = estimates(STENCIL + 1, STENCIL)
    _, rougher, _ = estimates(STENCIL - 1, STENCIL - 2)
    truncation = np.sqrt(np.maximum((slopes - rougher) ** 2 - 4 * errors**2, 0))
    truncation = truncation[:, data.windows(3)].max(axis=-1)
    low, high = np.full_like(slopes, -np.inf), np.full_like(slopes, np.inf)
    for size, degree in ((STENCIL + 1, STENCIL), (STENCIL + 1, _DEGREE + 1), *((size, _DEGREE) for size in _WINDOWS)):
        found = estimates(size, degree)
        low, high = (
            np.maximum(low, found[1] - _AGREEMENT * found[2]),
            np.minimum(high, found[1] + _AGREEMENT * found[2]),
        )
        values, slopes, errors = (
            np.where(low <= high, new, old) for new, old in zip(found, (values, slopes, errors), strict=True)
        )
    return Smoothed(noise, values, slopes, np.hypot(errors, truncation), truncation)
