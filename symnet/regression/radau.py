"""Differential equations as algebraic ones: collocation at the three Radau IIA points of each step of a mesh.

In each step the states follow a cubic, which begins where the last step ended. Its *defects* are the differences
between its slopes and the rates at the three points, times the step's length. With no defects, this is an L-stable
method of order 5 (Hairer and Wanner, Solving Ordinary Differential Equations II, section IV.5).

States, rates and defects are arrays of (points, states), with the three points of each step in turn.
"""

import functools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.linalg import lapack

from symnet.regression.table import Array

STAGES = 3
_NODES = np.array([0, (4 - math.sqrt(6)) / 10, (4 + math.sqrt(6)) / 10, 1])
# From a cubic's values at the nodes to its coefficients, and to its slopes at the last three.
_COEFFICIENTS = np.linalg.inv(np.vander(_NODES, increasing=True))
_SLOPES = np.vander(_NODES[1:], STAGES, increasing=True) * [1, 2, 3] @ _COEFFICIENTS[1:]
# Each point's share of a step, in the method's quadrature.
SHARES = np.array([16 - math.sqrt(6), 16 + math.sqrt(6), 4]) / 36


@dataclass(frozen=True)
class Mesh:
    """The steps of several runs, one run after the other.

    States jump in a step of no length. Each run begins with one, in which they jump from 0 to their initial values.
    `measured` has, for each measurement, the step at whose end it was made.
    """

    runs: Array
    starts: Array
    ends: Array
    measured: Array

    def __len__(self) -> int:
        return len(self.runs)

    @cached_property
    def lengths(self) -> Array:
        return np.asarray(self.ends - self.starts)

    @cached_property
    def goes_on(self) -> Array:
        """For each step, whether it is not the first of its run."""
        return np.asarray(np.diff(self.runs, prepend=-1) == 0)

    @cached_property
    def times(self) -> Array:
        """Of the points. The last of a step lies just inside it, since the rates may jump at its end."""
        times = self.starts[:, None] + self.lengths[:, None] * _NODES[1:]
        times[:, -1] = np.nextafter(self.ends, self.starts)
        return np.asarray(times.ravel())

    @cached_property
    def measured_points(self) -> Array:
        return np.asarray(STAGES * self.measured + STAGES - 1)

    def at_nodes(self, values: Array) -> Array:
        """Values at the points as (steps, 4, ...): at the end of the step before, and at the step's own points."""
        own = values.reshape(len(self), STAGES, -1)
        found = np.concatenate([np.roll(own[:, -1:], 1, axis=0), own], axis=1)
        found[~self.goes_on, 0] = 0
        return found

    def defects(self, states: Array, rates: Array, jumps: Array | float = 0.0) -> Array:
        """`jumps` has a row for each step of no length."""
        nodes = self.at_nodes(states)
        nodes[self.lengths == 0, 0] += jumps
        return np.asarray((_SLOPES @ nodes).reshape(states.shape) - self.increments(rates))

    def increments(self, rates: Array) -> Array:
        """Rates times the lengths of their steps. Further axes come first."""
        lengths = self.lengths.repeat(STAGES)[:, None]
        return np.where(lengths == 0, 0, lengths * rates)

    def defects_by_numbers(self, rates: Array, jumps: Array) -> Array:
        """The derivatives of the defects from those of the rates and of the jumps. The numbers are the first axis."""
        found = -self.increments(rates)
        points = STAGES * np.flatnonzero(self.lengths == 0)[:, None] + np.arange(STAGES)
        found[:, points] += _SLOPES[:, :1] * jumps[:, :, None]
        return found

    def errors(self, rates: Array) -> Array:
        """For each step and state, about h⁴ times the fourth derivative."""
        errors = 6 * self.lengths[:, None] * (_COEFFICIENTS[-1] @ self.at_nodes(rates))
        return np.asarray(np.nan_to_num(errors * self.goes_on[:, None], posinf=0, neginf=0))

    def refined(self, parts: Array, states: Array) -> tuple[Self, Array]:
        """The mesh with each step cut into equal parts, and the same states on it."""
        parts = np.where(self.lengths == 0, 1, parts)
        old, last = np.arange(len(self)).repeat(parts), parts.cumsum() - 1
        place, count = np.arange(len(old)) - last[old] + parts[old] - 1, parts[old]
        starts = self.starts[old] + self.lengths[old] * place / count
        ends = np.roll(starts, -1)
        ends[last] = self.ends
        shares = (place[:, None] + _NODES[1:]) / count[:, None]
        moved = shares[..., None] ** np.arange(STAGES + 1) @ _COEFFICIENTS @ self.at_nodes(states)[old]
        return type(self)(self.runs[old], starts, ends, last[self.measured]), moved.reshape(-1, states.shape[1])


@functools.cache
def _bands(width: int) -> tuple[Array, Array]:
    """Where a square block has the entries of each column from its diagonal down, and which of those exist."""
    columns, offsets = np.indices((width, width))
    return np.minimum(columns + offsets, width - 1) * width + columns, columns + offsets < width


class DefectJacobian:
    """The derivatives of weighted defects by the states. It has a block for each step, and so is banded.

    `slopes` is (points, rates, states), and `weights` has a matrix for each point, which multiplies its defects.
    Vectors, of defects or of states, are arrays of (vectors, points, states).
    """

    def __init__(self, mesh: Mesh, slopes: Array, weights: Array) -> None:
        steps, size = len(mesh), slopes.shape[-1]
        self._size, self._mesh = size, mesh
        blocks = weights.reshape(steps, STAGES, size, 1, size) * _SLOPES[:, None, :, None]
        own = (weights @ mesh.increments(slopes.reshape(len(slopes), -1)).reshape(slopes.shape)).reshape(
            steps, STAGES, size, size
        )
        for stage in range(STAGES):
            blocks[:, stage, :, stage + 1] -= own[:, stage]
        blocks[~mesh.goes_on, :, :, 0] = 0
        self.blocks = blocks.reshape(steps, STAGES * size, -1)

    def times(self, states: Array) -> Array:
        own = states.reshape(len(states), len(self.blocks), -1)
        nodes = np.concatenate([np.roll(own[..., -self._size :], 1, axis=1), own], axis=2)
        return np.asarray((self.blocks @ nodes.transpose(1, 2, 0)).transpose(2, 0, 1).reshape(states.shape))

    def transposed_times(self, defects: Array) -> Array:
        nodes = defects.reshape(len(defects), len(self.blocks), -1).transpose(1, 0, 2) @ self.blocks
        nodes[:-1, :, -self._size :] += nodes[1:, :, : self._size]
        return np.asarray(nodes[..., self._size :].transpose(1, 0, 2).reshape(defects.shape))

    def normal_bands(self, at_ends: Array) -> Array:
        """JᵀJ plus a matrix for the end of each step, in LAPACK's storage of the lower bands."""
        size, products = self._size, self.blocks.transpose(0, 2, 1) @ self.blocks
        products[:, -size:, -size:] += at_ends
        places, exists = _bands(products.shape[-1])
        columns = products.reshape(len(products), -1).take(places, axis=1) * exists
        columns[:-1, -size:] += columns[1:, :size]
        return np.asarray(columns[:, size:].reshape(-1, columns.shape[-1]).T)

    def solve(self, defects: Array) -> Array:
        """The changes of the states that make these defects."""
        steps, height, width = self.blocks.shape
        below, above = width - 1, height - 1
        rows, columns = np.indices((height, width))
        bands = np.zeros((steps * height + self._size, 2 * below + above + 1))
        firsts = height * np.arange(steps)[:, None, None]
        bands[firsts + columns, below + above + self._size + rows - columns] = self.blocks
        right = defects.reshape(len(defects), -1).T
        *_, found, failure = lapack.dgbsv(below, above, bands[self._size :].T, right, overwrite_ab=True)
        changes: Any = found.T.reshape(defects.shape)
        return np.asarray(changes * math.nan if failure else changes)
