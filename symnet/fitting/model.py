"""A formula as a function of its unknowns, for many points at once, with its Jacobian."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from symnet.compiler.ir.formula import Slot
from symnet.fitting.parameters import Unknown, present_point
from symnet.fitting.samples import Array
from symnet.module import Net

# The cube root of the floats' precision balances a central difference's two errors.
_RELATIVE_STEP = 6e-6


def take(array: Array, which: Array) -> Array:
    """The entries for some problems. An array with one entry serves them all."""
    return array if len(array) == 1 else array[which]


class Inputs(NamedTuple):
    """An array for each input of the formula, of shape (problems or 1, rows, *its own shape)."""

    columns: tuple[Array, ...]
    rows: int

    @staticmethod
    def of(slots: Sequence[Slot], tensors: Sequence[Tensor], batch: tuple[int, ...]) -> "Inputs":
        rows, columns = math.prod(batch), []
        for slot, tensor in zip(slots, tensors, strict=True):
            shape = tensor.shape[tensor.ndim - len(slot.shape) :]
            whole = tensor if tensor.ndim > len(shape) else tensor.expand((*batch, *shape))
            columns.append(whole.numpy().reshape(1, rows, *shape))
        return Inputs(tuple(columns), rows)

    def take(self, which: Array) -> "Inputs":
        if all(len(column) == 1 for column in self.columns):
            return self
        return Inputs(tuple(take(column, which) for column in self.columns), self.rows)

    def at_rows(self, rows: Array) -> "Inputs":
        return Inputs(tuple(column[:, rows] for column in self.columns), len(rows))

    def replaced(self, columns: dict[int, Array]) -> "Inputs":
        return Inputs(tuple(columns.get(slot, column) for slot, column in enumerate(self.columns)), self.rows)


class Model:
    """Points are (k, size). Values are (k, outputs * rows), output by output, and a complex output counts as two."""

    def __init__(self, net: Net, unknowns: list[Unknown], is_complex: bool) -> None:
        self.net, self.unknowns, self.is_complex = net, unknowns, is_complex
        self.start = present_point(unknowns)
        self.size = len(self.start)
        self.outputs = len(net.compiled.formula.graph.outputs) * (1 + is_complex)
        self.evaluations = 0
        # The parameters by which there is no exact derivative.
        self.by_differences = np.zeros(self.size, bool)
        # Whether the Jacobian costs so little more than the values that it pays to take both at every point.
        self.has_cheap_jacobian = False
        # Whether each row's value is known to depend on that row alone.
        self.is_row_wise = not net.compiled.formula.functions

    def values(self, points: Array, inputs: Inputs) -> Array:
        raise NotImplementedError

    def _linearise(self, points: Array, inputs: Inputs) -> tuple[Array, Array]:
        raise NotImplementedError

    def linearise(self, points: Array, inputs: Inputs) -> tuple[Array, Array]:
        """The values and the Jacobian, (k, size, outputs * rows), which is finite."""
        values, jacobian = self._linearise(points, inputs)
        if (self.has_cheap_jacobian or not self.by_differences.any()) and math.isfinite(jacobian.sum()):
            return values, jacobian
        # The chain rule also meets 0·∞ where the true slope is finite, as for sqrt(k·x) in a row with x = 0.
        jacobian[:, self.by_differences] = math.nan
        bad = ~np.isfinite(jacobian)
        wanted = np.asarray(bad.any(2) & np.isfinite(values).all(1, keepdims=True))
        for column in np.flatnonzero(wanted.any(0)).tolist():
            k = np.flatnonzero(wanted[:, column])
            slopes = self.differences(points[k], inputs.take(k), values[k], column)
            jacobian[k, column] = np.where(bad[k, column], slopes, jacobian[k, column])
        jacobian[~np.isfinite(jacobian)] = 0
        return values, jacobian

    def differences(self, points: Array, inputs: Inputs, values: Array, column: int) -> Array:
        """Central difference quotients by one parameter; one-sided at the edge of the domain."""
        step = _RELATIVE_STEP * abs(points[:, [column]])
        for _ in range(2):
            shift = step * (np.arange(self.size) == column)
            up, down = (self.values(points + sign * shift, inputs) - values for sign in (1, -1))
            slopes: Array = np.where(np.isfinite(up - down), (up - down) / 2, np.where(np.isfinite(up), up, -down))
            # A parameter near 0 says nothing about its own scale.
            faint = (abs(slopes).max(1) <= 1e-9 * abs(values).max(1))[:, None] & (step < _RELATIVE_STEP)
            slopes, step = slopes / step, np.where(faint, _RELATIVE_STEP, step)
            if not faint.any():
                break
        return slopes

    def flatten(self, table: Array) -> Array:
        """A table with a row per sample and a column per output, in the order of `values`."""
        return (np.ascontiguousarray(table, complex).view(float) if self.is_complex else table).T.ravel()

    def flatten_sizes(self, table: Array) -> Array:
        """The same for weights or errors, of which a real one serves both parts of a complex value."""
        return self.flatten(
            table * (1 + 1j) if self.is_complex and np.isrealobj(table) else table if self.is_complex else table.real
        )

    def tabulate(self, flat: Array) -> Array:
        table = np.ascontiguousarray(flat.reshape(self.outputs, -1).T)
        return table.view(complex) if self.is_complex else table

    def with_limits(self, point: Array, inputs: Inputs) -> Inputs:
        """Where an input is 0 and the formula is 0/0 or 0·∞, as sin(x)/x is, that input is moved just above 0.

        This is done only if the formula has a limit there. Otherwise `inputs` itself is returned.
        """
        zeros = {slot: x == 0 for slot, x in enumerate(inputs.columns) if x.ndim == 2 and not x.all()}
        if not zeros:
            return inputs

        def table(inputs: Inputs) -> Array:
            return self.values(point[None], inputs).reshape(self.outputs, -1)

        if self.is_row_wise:
            rows = np.flatnonzero(np.any([each[0] for each in zeros.values()], axis=0))
            if not np.isnan(table(inputs.at_rows(rows))).any():
                return inputs
        values = table(inputs)
        if not (undefined := np.asarray(np.isnan(values).any(0))).any():
            return inputs

        def moved(share: float, rows: Array) -> Inputs:
            columns = {slot: inputs.columns[slot] for slot in zeros}
            steps = {slot: share * (np.nanmax(abs(x)) or 1) for slot, x in columns.items()}
            return inputs.replaced({s: np.where(zeros[s] & rows, steps[s], x) for s, x in columns.items()})

        far, near = table(moved(1e-30, undefined)), table(moved(1e-60, undefined))
        size = abs(values[np.isfinite(values)]).max(initial=0)
        settled = undefined & (abs(far - near) <= 1e-9 * np.maximum(size, abs(far))).all(0)
        return moved(1e-60, settled) if settled.any() else inputs
