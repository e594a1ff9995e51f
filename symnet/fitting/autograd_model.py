"""Jacobians by autograd, for unknowns that are not plain numbers of the formula: tensors and modules' weights."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from symnet.compiler.lower.passes.weight_folding import fold_weights
from symnet.compiler.targets.torch.forward import build_forward
from symnet.errors import UnsupportedError
from symnet.fitting.model import Inputs, Model
from symnet.fitting.parameters import Unknown
from symnet.fitting.programs import flat_layout
from symnet.fitting.samples import Array
from symnet.module import Net
from symnet.state import program_of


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
    """Where it can, each row gets its own copy of a parameter. One backward pass then gives every row's slopes."""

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
                slopes = torch.autograd.grad(output.sum(), copies, retain_graph=True, materialize_grads=True)
                for span, slope in zip(spans, slopes, strict=True):
                    jacobian[span, number] = _real(slope).reshape(len(output), -1).T.numpy(force=True)
        shared = [(unknown.span, value) for unknown, value in pairs if unknown.name not in by_row]
        if shared and (values := torch.cat(outputs)).requires_grad:
            columns = np.concatenate([np.arange(span.start, span.stop) for span, _ in shared])
            block = _whole_jacobian(values, [value for _, value in shared], len(columns))
            jacobian[columns] = block.numpy(force=True).reshape(len(columns), *jacobian.shape[1:])


def _whole_jacobian(values: Tensor, weights: list[Tensor], size: int) -> Tensor:
    """(size, values), by weights that all rows share: a backward pass for each weight, or else for each value."""

    def pulled_back(sent: Tensor, *, create_graph: bool = False) -> Tensor:
        slopes = torch.autograd.grad(
            values, weights, sent, retain_graph=True, create_graph=create_graph, materialize_grads=True
        )
        return torch.cat([_real(slope).reshape(-1).to(values) for slope in slopes])

    if size < len(values):
        # The backward pass is linear in what is sent into it, and its own backward pass gives whole columns.
        sent = torch.zeros_like(values, requires_grad=True)
        with contextlib.suppress(RuntimeError):
            slopes = pulled_back(sent, create_graph=True)
            return torch.stack([torch.autograd.grad(slope, sent, retain_graph=True)[0] for slope in slopes])
    positions = torch.arange(len(values), device=values.device)
    return torch.stack([pulled_back((positions == row).to(values)) for row in range(len(values))], 1)
