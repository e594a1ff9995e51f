"""What the equations of a system may read, and first estimates of it from the measurements alone."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import scipy.ndimage
import sympy
from scipy.interpolate import make_interp_spline

from symnet.regression.dynamics.reading import is_held
from symnet.regression.dynamics.trajectories import Smoothed, Trajectories, smooth
from symnet.regression.radau import STAGES, Mesh
from symnet.regression.table import Array, Table

_SPLINE_DEGREE = 5


def velocity_of(symbol: sympy.Symbol) -> sympy.Symbol:
    return sympy.Symbol(f"{symbol.name}'")


def plain_table(columns: Array) -> Table:
    """A table on which a network's residuals are its values."""
    return Table.of(columns, np.zeros(columns.shape[1]))


class StateSpace:
    """The columns are the measured states, the velocities of those of order 2, the inputs, and perhaps the time.

    Each measured state has one equation, which gives the rate of the column that `tops` names: its own, or its
    velocity's. The time is a column if there is an `origin` to count it from.
    """

    def __init__(
        self, data: Trajectories, orders: Sequence[int], origin: float | None, *, lightly: bool = False
    ) -> None:
        """`lightly` says how the measurements are smoothed."""
        self.data, self.orders, self.origin, self.lightly = data, tuple(orders), origin, lightly
        self.smoothed = smoothed = smooth(data, lightly=lightly)
        count = data.states
        self.positions = [state for state, order in enumerate(orders) if order == 2]
        self.size = count + len(self.positions)
        self.tops = [count + self.positions.index(state) if order == 2 else state for state, order in enumerate(orders)]
        clock = [] if origin is None else [data.times - origin]
        values = smoothed.values.copy()
        for column in range(count, len(values)):
            is_present = ~np.isnan(data.columns[column])
            if is_held(data.columns[column, is_present]):
                values[column] = data.columns[column, is_present][np.maximum(is_present.cumsum() - 1, 0)]
        self.table = plain_table(np.vstack([values[:count], smoothed.slopes[self.positions], values[count:], *clock]))
        self.clock = None if origin is None else len(self.table.columns) - 1
        states = self.table.columns[: self.size]
        self.spreads = np.array([x.std() if np.ptp(x) > 1e-12 * abs(x).max() else abs(x).max() or 1.0 for x in states])
        # For each measurement, its state and its row.
        self.measured_states, self.measured_rows = np.nonzero(~np.isnan(data.columns[:count]))
        self.measurements = data.columns[self.measured_states, self.measured_rows]
        self.gaps = np.where(np.arange(len(data.times)) == data.first, 0, np.diff(data.times, prepend=0))
        self.typical_gap = float(np.median(self.gaps[self.gaps > 0]))

    def symbols(self, time: sympy.Symbol) -> list[sympy.Expr]:
        measured, count = self.data.symbols, self.data.states
        shift = sympy.Integer(self.origin) if self.origin and self.origin % 1 == 0 else self.origin or 0
        clock = [] if self.origin is None else [time - shift]
        return [*measured[:count], *(velocity_of(measured[k]) for k in self.positions), *measured[count:], *clock]

    @property
    def roughness(self) -> float:
        """The noise that the smoothing sees, as a share of the spread, in the state that has most."""
        count = self.data.states
        spreads = np.nanstd(self.data.columns[:count], axis=1)
        return float((np.median(self.smoothed.noise[:count], axis=1) / np.where(spreads > 0, spreads, np.inf)).max())

    @cached_property
    def _derivatives(self) -> list[Smoothed]:
        """For each equation, the smoothing that estimates its left side."""
        second = smooth(self.data, 2, lightly=self.lightly) if self.positions else self.smoothed
        return [second if order == 2 else self.smoothed for order in self.orders]

    def slope_table(self, state: int) -> Table:
        """The estimated left side of an equation, as the target of a search."""
        slopes, errors = self._derivatives[state].slopes[state], self._derivatives[state].slope_errors[state]
        errors = errors + 1e-7 * np.sqrt(np.mean(slopes**2)) + 1e-300
        return Table.of(self.table.columns, slopes, (errors.min() / np.maximum(errors, np.quantile(errors, 0.25))) ** 2)

    @cached_property
    def rate_sizes(self) -> Array:
        """For each equation and row, about how large the rate is. An equation's error is taken to vary like this."""
        sizes = np.array([abs(own.slopes[state]) for state, own in enumerate(self._derivatives)])
        least = np.median(sizes, axis=1) + 1e-3 * self.spreads[self.tops] / np.ptp(self.data.times)
        return np.asarray(np.hypot(scipy.ndimage.maximum_filter1d(sizes, 3), least[:, None]))

    @property
    def truncation(self) -> Array:
        return np.array([own.truncation[state] for state, own in enumerate(self._derivatives)])

    def first_guess(self) -> tuple[Mesh, Array, Array]:
        """A mesh with a step up to each row, the row of each step, and the smoothed states at its points."""
        data, rows = self.data, np.arange(len(self.gaps))
        runs = np.unique(data.first, return_inverse=True)[1]
        mesh = Mesh(runs, np.where(self.gaps > 0, np.roll(data.times, 1), data.times), data.times, self.measured_rows)
        states = np.empty((STAGES * len(rows), self.size))
        for run in data.runs:
            points, values = slice(STAGES * run.start, STAGES * run.stop), self.table.columns[: self.size, run].T
            # A spline of high degree swings widely across a long gap.
            is_even = self.gaps[run].max() < 3 * self.typical_gap and not np.isnan(data.columns[:, run]).any()
            curve = make_interp_spline(data.times[run], values, _SPLINE_DEGREE if is_even else 1)
            states[points] = curve(mesh.times[points])
        parts = np.ceil(self.gaps / self.typical_gap / 1.5).clip(1, 16).astype(int)
        mesh, states = mesh.refined(parts, states)
        return mesh, rows.repeat(parts), states

    def inputs(self, mesh: Mesh) -> tuple[Array, Array]:
        """The columns that are no states, at the points of a mesh, and their errors."""
        data = self.data
        values, errors = np.zeros((2, len(self.table.columns) - self.size, len(mesh.times)))
        for number, run in enumerate(data.runs):
            points = mesh.runs.repeat(STAGES) == number
            for k, column in enumerate(range(data.states, len(data.columns))):
                is_present = ~np.isnan(data.columns[column, run])
                x, y = data.times[run][is_present], data.columns[column, run][is_present]
                noise = np.interp(mesh.times[points], data.times[run], self.smoothed.noise[column, run])
                values[k, points], errors[k, points] = _interpolated(x, y, mesh.times[points].clip(x[0], x[-1]), noise)
        if self.origin is not None:
            values[-1] = mesh.times - self.origin
        return values, errors


def _interpolated(x: Array, y: Array, times: Array, noise: Array) -> tuple[Array, Array]:
    """An input between its rows, and the error of that."""
    if is_held(y):
        # Nothing tells when it changed between two rows.
        before = (np.searchsorted(x, times, "right") - 1).clip(0, len(x) - 2)
        return y[before], abs(np.diff(y))[before]
    values, rougher = (make_interp_spline(x, y, degree)(times) for degree in (_SPLINE_DEGREE, 3))
    errors = np.hypot(noise, 3 * (values - rougher))
    # Where the splines swing apart, straight lines are safer.
    lines = np.interp(times, x, y)
    return np.where(abs(values - rougher) > abs(rougher - lines), lines, values), errors
