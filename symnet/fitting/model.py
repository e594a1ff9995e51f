"""A formula as a function of its unknowns, with its Jacobian: the interface, and the general case by autograd."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from symnet.compiler.ir.formula import Layout, Slot
from symnet.compiler.lower.passes.weight_folding import fold_weights
from symnet.compiler.targets.torch.forward import build_forward
from symnet.errors import UnsupportedError
from symnet.fitting.parameters import Unknown, present_point
from symnet.fitting.samples import Array
from symnet.module import Net
from symnet.state import program_of
from symnet.statistics.least_squares import Factors, decompose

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
        # The Jacobian's rank at ordinary points, once that has been measured.
        self.usual_rank: int | None = None
        # The parameters by which there is no exact derivative.
        self.by_differences = np.zeros(self.size, bool)
        # Whether the Jacobian costs so little more than the values that it pays to take both at every point.
        self.has_cheap_jacobian = False
        # Whether an evaluation is so quick that a search may be made unasked. With a solver, it is not.
        self.is_cheap = "subroutine" not in net.compiled.graph.ops
        # The relative error of the values, where a solver makes it larger than rounding does.
        self.precision = 0.0
        # Whether each row's value is known to depend on that row alone.
        self.is_row_wise = not net.compiled.formula.functions

    def values(self, points: Array, inputs: Inputs) -> Array:
        raise NotImplementedError

    def _linearise(self, points: Array, inputs: Inputs) -> tuple[Array, Array]:
        raise NotImplementedError

    def limited(self, times: float = 2) -> contextlib.AbstractContextManager[None]:
        """Within it, a model with a solver gives up points that take over so many `times` the last one's steps."""
        return contextlib.nullcontext()

    def linearise(self, points: Array, inputs: Inputs) -> tuple[Array, Array]:
        """The values and the Jacobian, (k, size, outputs * rows), which is finite."""
        values, jacobian = self._linearise(points, inputs)
        if (self.has_cheap_jacobian or not self.by_differences.any()) and math.isfinite(jacobian.sum()):
            return values, jacobian
        # The chain rule also meets 0·∞ where the true derivative is finite, as for sqrt(k·x) in a row with x = 0.
        jacobian[:, self.by_differences] = math.nan
        bad = ~np.isfinite(jacobian)
        wanted = np.asarray(bad.any(2) & np.isfinite(values).all(1, keepdims=True))
        for column in np.flatnonzero(wanted.any(0)).tolist():
            k = np.flatnonzero(wanted[:, column])
            derivatives = self.differences(points[k], inputs.take(k), values[k], column)
            jacobian[k, column] = np.where(bad[k, column], derivatives, jacobian[k, column])
        jacobian[~np.isfinite(jacobian)] = 0
        return values, jacobian

    def differences(self, points: Array, inputs: Inputs, values: Array, column: int) -> Array:
        """Central difference quotients by one parameter; one-sided at the edge of the domain."""
        step = _RELATIVE_STEP * abs(points[:, [column]])
        for _ in range(2):
            shift = step * (np.arange(self.size) == column)
            up, down = (self.values(points + sign * shift, inputs) - values for sign in (1, -1))
            derivatives: Array = np.where(np.isfinite(up - down), (up - down) / 2, np.where(np.isfinite(up), up, -down))
            # A parameter near 0 says nothing about its own scale.
            faint = (abs(derivatives).max(1) <= 1e-9 * abs(values).max(1))[:, None] & (step < _RELATIVE_STEP)
            derivatives, step = derivatives / step, np.where(faint, _RELATIVE_STEP, step)
            if not faint.any():
                break
        return derivatives

    def decompose(self, jacobian: Array) -> Factors:
        return decompose(jacobian, by_differences=not self.has_cheap_jacobian and bool(self.by_differences.any()))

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


def flat_layout(outputs: int) -> Layout:
    return Layout("list", 0, None, tuple(Layout("scalar", start, ()) for start in range(outputs)))


class _Flat(nn.Module):
    """What `net` computes, as a list with a tensor for each output of its graph."""

    def __init__(self, net: Net) -> None:
        super().__init__()
        self.net, compiled = net, net.compiled
        # Frozen units give the same with their weights folded in, in a third of the operations.
        graph = fold_weights(compiled.graph, net.units, {}) if compiled.frozen else compiled.unit_graph
        formula = dataclasses.replace(compiled.formula, layout=flat_layout(len(graph.outputs)))
        self.run: Callable[..., Any] = build_forward(dataclasses.replace(program_of(net, graph), formula=formula))

    def forward(self, *inputs: Tensor) -> Any:
        return self.run(self.net, *inputs)


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


class AutogradModel(Model):
    """Where it can, each row gets its own copy of a parameter. One backward pass then gives every row's derivatives."""

    @functools.cached_property
    def _module(self) -> _Flat:
        return _Flat(self.net)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_module"}

    def _is_by_row(self, unknown: Unknown) -> bool:
        if unknown.slot is None:
            return self.is_row_wise and unknown.path.startswith("tuned.")
        slot = self.net.compiled.formula.parameters[unknown.slot]
        return self.is_row_wise and unknown.parameter.ndim == len(slot.shape)

    def _run(self, point: Array, inputs: Inputs) -> tuple[list[Tensor], list[Tensor]]:
        """The real outputs, and the tensors that stood in for the unknowns."""
        self.evaluations += 1
        stand_ins = []
        for unknown in self.unknowns:
            value, own = torch.tensor(unknown.read(point), device=unknown.parameter.device), unknown.parameter
            # A user's module may work in its own precision alone.
            value = value.to(own.dtype) if unknown.path.startswith("functions.") else value
            value = value.expand(inputs.rows, *own.shape) if self._is_by_row(unknown) else value
            stand_ins.append(value.requires_grad_())
        named = {f"net.{unknown.path}": value for unknown, value in zip(self.unknowns, stand_ins, strict=True)}
        columns = tuple(torch.from_numpy(column[0]).to(self.net.device) for column in inputs.columns)
        outputs = [output.expand(inputs.rows) for output in torch.func.functional_call(self._module, named, columns)]
        if self.is_complex:
            outputs = [part for output in outputs for part in _real(output + 0j).unbind(-1)]
        return outputs, stand_ins

    def values(self, points: Array, inputs: Inputs) -> Array:
        with torch.no_grad():
            runs = (self._run(point, inputs.take(np.array([k])))[0] for k, point in enumerate(points))
            return np.array([torch.cat(outputs).numpy(force=True) for outputs in runs], float)

    def _linearise(self, points: Array, inputs: Inputs) -> tuple[Array, Array]:
        values = np.zeros((len(points), self.outputs * inputs.rows))
        jacobians = np.zeros((len(points), self.size, self.outputs, inputs.rows))
        with torch.inference_mode(False), torch.enable_grad():
            for k, point in enumerate(points):
                outputs, stand_ins = self._run(point.copy(), inputs.take(np.array([k])))
                values[k] = torch.cat(outputs).numpy(force=True)
                try:
                    self._fill(jacobians[k], outputs, stand_ins)
                except UnsupportedError:
                    self.by_differences[:] = True
        return values, jacobians.reshape(len(points), self.size, values.shape[1])

    def _fill(self, jacobian: Array, outputs: list[Tensor], stand_ins: list[Tensor]) -> None:
        pairs = list(zip(self.unknowns, stand_ins, strict=True))
        by_row = {unknown.name: (unknown.span, value) for unknown, value in pairs if self._is_by_row(unknown)}
        for number, output in enumerate(outputs):
            if output.requires_grad and by_row:
                spans, copies = zip(*by_row.values(), strict=True)
                derivatives = torch.autograd.grad(output.sum(), copies, retain_graph=True, materialize_grads=True)
                for span, derivative in zip(spans, derivatives, strict=True):
                    jacobian[span, number] = _real(derivative).reshape(len(output), -1).T.numpy(force=True)
        shared = [(unknown.span, value) for unknown, value in pairs if unknown.name not in by_row]
        if shared and (values := torch.cat(outputs)).requires_grad:
            columns = np.concatenate([np.arange(span.start, span.stop) for span, _ in shared])
            block = _whole_jacobian(values, [value for _, value in shared], len(columns))
            jacobian[columns] = block.numpy(force=True).reshape(len(columns), *jacobian.shape[1:])


def _whole_jacobian(values: Tensor, weights: list[Tensor], size: int) -> Tensor:
    """(size, values), by weights that all rows share: a backward pass for each weight, or else for each value."""

    def pulled_back(sent: Tensor, *, create_graph: bool = False) -> Tensor:
        derivatives = torch.autograd.grad(
            values, weights, sent, retain_graph=True, create_graph=create_graph, materialize_grads=True
        )
        return torch.cat([_real(derivative).reshape(-1).to(values) for derivative in derivatives])

    if size < len(values):
        # The backward pass is linear in what is sent into it, and its own backward pass gives whole columns.
        sent = torch.zeros_like(values, requires_grad=True)
        with contextlib.suppress(RuntimeError):
            derivatives = pulled_back(sent, create_graph=True)
            return torch.stack(
                [torch.autograd.grad(derivative, sent, retain_graph=True)[0] for derivative in derivatives]
            )
    positions = torch.arange(len(values), device=values.device)
    return torch.stack([pulled_back((positions == row).to(values)) for row in range(len(values))], 1)
