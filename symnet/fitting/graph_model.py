"""The usual model: its unknowns are real numbers in the formula, and its Jacobian is differentiated on the graph."""

import copy
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import sympy
import torch

from symnet.compiler.frontend.exporter import Values
from symnet.compiler.operators.structural import number
from symnet.errors import SymnetValueError
from symnet.fitting.model import Inputs, Model
from symnet.fitting.parameters import Unknown
from symnet.fitting.programs import Code, Programs
from symnet.fitting.samples import Array
from symnet.module import Net


class GraphModel(Model):
    """It never changes the module."""

    def __init__(self, net: Net, unknowns: list[Unknown], is_complex: bool, complex_inputs: Sequence[bool]) -> None:
        super().__init__(net, unknowns, is_complex)
        self._complex_inputs, self._functions = complex_inputs, net.functions.values()
        self._slots = [unknown.slot or 0 for unknown in unknowns]
        # The values of the parameters that are not fitted, by slot.
        self.constants = {
            slot: parameter.detach().to(torch.promote_types(parameter.dtype, torch.float64), copy=True)
            for slot, parameter in enumerate(net.params.values())
            if slot not in self._slots
        }
        self.by_differences = self.programs.by_differences.copy()
        self.has_cheap_jacobian = bool(self.size) and not self.by_differences.any()
        self._has_differentiated = self._is_checked = not self._functions
        # The Jacobian's rank at ordinary points, once that has been measured.
        self.usual_rank: int | None = None
        # A real formula for a complex target gives no imaginary parts, which are then 0.
        self._stride = 2 if is_complex and net.domain == "real" else 1

    @staticmethod
    def suits(net: Net, unknowns: Sequence[Unknown]) -> bool:
        compiled = net.compiled
        own = zip(net.params.values(), compiled.formula.parameters, strict=True)
        return (
            compiled.frozen
            and not compiled.settings.tuned
            and net.device.type == "cpu"
            and all(parameter.ndim == len(slot.shape) for parameter, slot in own)
            and all(u.slot is not None and not u.parameter.ndim and not u.parameter.is_complex() for u in unknowns)
            # A parameter that a user's function holds too acts in ways that the graph does not show.
            and not any(parameter.requires_grad for parameter in net.functions.parameters())
        )

    @functools.cached_property
    def programs(self) -> Programs:
        return Programs.of(self.net, self._slots, self._complex_inputs)

    def roughened(self) -> "GraphModel":
        """For a search: the same model, with its differential equations solved cheaply."""
        rough = copy.copy(self)
        rough.programs = Programs.of(self.net, self._slots, self._complex_inputs, is_rough=True)
        return rough

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "programs"}

    def run(self, code: Code, points: Array, inputs: Inputs, stride: int = 1, *, careful: bool = False) -> Array:
        """The results of one of the `programs`, as (k, results, rows)."""
        count = len(points)
        if count > 1 and not self.is_row_wise:
            each = (self.run(code, points[[k]], inputs.take(np.array([k])), stride) for k in range(count))
            return np.concatenate(list(each))
        # One problem is computed on plain columns, as a user's function expects them.
        columns = [torch.from_numpy(column if count > 1 else column[0]) for column in inputs.columns]
        parameters = list(
            torch.from_numpy(np.array(points.T[..., None] if count > 1 else points[0], order="C")).unbind()
        )
        for slot, constant in self.constants.items():
            parameters.insert(slot, constant)
        results = code(columns, parameters, self._functions, careful)
        table = np.zeros((count, stride * len(results), inputs.rows))
        for position, result in enumerate(results):
            table[:, stride * position] = (result.detach().resolve_neg() if self._functions else result).numpy()
        return table

    def _rescued(self, values: Array, points: Array, inputs: Inputs) -> Array:
        """As in the module, a value is found even if a part of it leaves the floats' range. That is too slow for a
        batch, in which a point that is not finite is just a bad guess."""
        if len(points) == 1 and not math.isfinite(values.sum()) and self.programs.values.may_lose_range:
            return self.run(self.programs.values, points, inputs, self._stride, careful=True).reshape(1, -1)
        return values

    def sympy_values(self, point: Array) -> Values:
        numbers = self.constants | dict(zip(self._slots, torch.tensor(point), strict=True))
        arrays = {slot: sympy.Array(list(map(number, v.flatten().tolist())), v.shape) for slot, v in numbers.items()}
        return Values({slot: array if array.shape else array[()] for slot, array in arrays.items()}, {})

    def values(self, points: Array, inputs: Inputs) -> Array:
        self.evaluations += len(points)
        values = self.run(self.programs.values, points, inputs, self._stride).reshape(len(points), -1)
        return self._rescued(values, points, inputs)

    def _linearise(self, points: Array, inputs: Inputs) -> tuple[Array, Array]:
        if not self.has_cheap_jacobian and self.by_differences.all():
            values = self.values(points, inputs)
            return values, np.zeros((len(points), self.size, values.shape[1]))
        try:
            table = self.run(self.programs.values_and_jacobian, points, inputs, self._stride)
        except (RuntimeError, SymnetValueError):
            if self._has_differentiated:
                raise
            # A user's function that is written in NumPy has values, but nothing for autograd.
            self._take_differences()
            return self._linearise(points, inputs)
        self._has_differentiated = True
        self.evaluations += len(points)
        table = table.reshape(len(points), 1 + self.size, -1)
        return self._rescued(table[:, 0], points, inputs), table[:, 1:]

    def _take_differences(self) -> None:
        self.by_differences[:], self.has_cheap_jacobian = True, False

    def check_functions(self, point: Array, inputs: Inputs) -> bool:
        """Test the user's functions, once. Whether the Jacobians given so far were right.

        Their derivatives assume that rows do not affect each other, which a convolution or `a[0]` breaks.
        """
        if self._is_checked:
            return True
        self._is_checked = True
        points = np.where(point == 0, 0.1, point) * (1 + np.array([[0.0], [1e-3]]))
        values, jacobian = self.linearise(points, inputs)
        differences = np.stack([self.differences(points, inputs, values, j) for j in range(self.size)], 1)
        if not (abs(differences - jacobian).max(2) <= 1e-4 * abs(differences).max(2)).all():
            self._take_differences()
            return False
        self.is_row_wise = True
        # Both points at once, on a few of the rows and in another order.
        rows = np.arange(inputs.rows)[::-2]
        try:
            together = self.values(points, inputs.at_rows(rows))
            apart = values.reshape(2, self.outputs, -1)[..., rows].reshape(2, -1)
            self.is_row_wise = bool(abs(together - apart).max() <= 1e-10 * abs(apart).max())
        except (RuntimeError, ValueError, IndexError, TypeError):
            self.is_row_wise = False
        return True
