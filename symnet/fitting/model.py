"""A module on fixed data, as a function of one vector of unknowns, with its Jacobian."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from symnet.compiler.ir.formula import Layout
from symnet.compiler.lower.passes.weight_folding import fold_weights
from symnet.compiler.targets.torch.forward import build_forward
from symnet.fitting.samples import Array, Samples
from symnet.module import Net
from symnet.state import program_of


class Unknown(NamedTuple):
    """One of the module's trainable tensors, and its `span` of the vector. A complex number takes two places."""

    name: str
    parameter: nn.Parameter
    span: slice
    # The SymPy symbol, if it has one.
    symbol: Any
    # The module and attribute that hold it, if the formula can take a value of it for each row.
    holder: tuple[nn.Module, str] | None

    def read(self, vector: Array) -> Array:
        """Its part of `vector`, in its own shape. The memory is shared."""
        part = vector[self.span]
        return (part.view(np.complex128) if self.parameter.is_complex() else part).reshape(self.parameter.shape)


def _unknowns(net: Net) -> list[Unknown]:
    found: dict[int, tuple[str, Any, tuple[nn.Module, str] | None]] = {}
    for slot, key, parameter in zip(
        net.compiled.formula.parameters, net.params.attribute_names(), net.params.values(), strict=True
    ):
        found[id(parameter)] = (slot.name, slot.leaf, (net.params, key) if parameter.ndim == len(slot.shape) else None)
    for name, unit in net.tuned.items():
        found[id(unit.residual)] = (f"tuned.{name}", None, (unit, "residual"))
    # A parameter that a user's function holds too has to be changed where it lies.
    elsewhere = {id(parameter) for parameter in net.functions.parameters()}
    unknowns, start = [], 0
    for path, parameter in net.named_parameters():
        if parameter.requires_grad and parameter.numel():
            name, symbol, holder = found.get(id(parameter), (path, None, None))
            span = slice(start, start := start + parameter.numel() * (1 + parameter.is_complex()))
            unknowns.append(Unknown(name, parameter, span, symbol, None if id(parameter) in elsewhere else holder))
    return unknowns


def _flat_forward(net: Net) -> Callable[..., Any]:
    """What `net` computes, as a list with a tensor for each output of its graph."""
    # Frozen units give the same with their weights folded in, in a third of the operations.
    graph = fold_weights(net.compiled.graph, net.units, {}) if net.compiled.frozen else net.compiled.unit_graph
    layout = Layout("list", 0, None, tuple(Layout("scalar", start, ()) for start in range(len(graph.outputs))))
    program = dataclasses.replace(
        program_of(net, graph), formula=dataclasses.replace(net.compiled.formula, layout=layout)
    )
    return build_forward(program)


def _real_view(array: Array) -> Array:
    """A complex number becomes two real ones on the last axis."""
    return np.ascontiguousarray(array).view(np.float64) if np.iscomplexobj(array) else array


def _array(tensor: Tensor) -> Array:
    return tensor.numpy(force=True)


class Model:
    """Values are flat: output by output (a complex one is two), and within each row by row.

    Where it can, each row gets its own copy of a parameter. One backward pass then gives every row's derivatives.
    """

    def __init__(self, net: Net, samples: Samples) -> None:
        self.net = net
        self.unknowns = _unknowns(net)
        self.rows = math.prod(samples.batch)
        self.is_complex = net.domain == "complex" or np.iscomplexobj(samples.target)
        self.evaluations = 0
        self._batch = samples.batch
        self._inputs = [column.to(net.device) for column in samples.inputs]
        self._forward = _flat_forward(net)
        self.start = np.zeros(self.unknowns[-1].span.stop if self.unknowns else 0)
        for unknown in self.unknowns:
            unknown.read(self.start)[...] = _array(
                unknown.parameter.to(torch.promote_types(unknown.parameter.dtype, torch.float64))
            )
        self._point = self.start.copy()
        self._by_row = [unknown for unknown in self.unknowns if unknown.holder and unknown.parameter.is_cpu]
        self._shared = [unknown for unknown in self.unknowns if not (unknown.holder and unknown.parameter.is_cpu)]
        # Views of `_point`, so that moving to another point is one copy.
        self._copies = [
            torch.from_numpy(unknown.read(self._point)).expand(*self._batch, *unknown.parameter.shape).requires_grad_()
            for unknown in self._by_row
        ]
        self._ones = torch.ones(self._batch, dtype=torch.float64, device=net.device)
        # What is known at `_point`. An optimiser asks for the same thing more than once.
        self._outputs: list[Tensor] = []
        self._jacobian: Array | None = None

    def flatten(self, table: Array) -> Array:
        """A table with a row per sample and a column per output, in the order of `values`."""
        return _real_view(table.astype(np.complex128) if self.is_complex else table).T.ravel()

    def tabulate(self, flat: Array) -> Array:
        table = np.ascontiguousarray(flat.reshape(-1, self.rows).T)
        return table.view(np.complex128) if self.is_complex else table

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        """Inside, the module reads its parameters from this model."""
        holders = [unknown.holder for unknown in self._by_row if unknown.holder]
        try:
            for (module, key), copies in zip(holders, self._copies, strict=True):
                module._parameters[key] = copies  # type: ignore[assignment]
            yield
        finally:
            for (module, key), unknown in zip(holders, self._by_row, strict=True):
                module._parameters[key] = unknown.parameter
            self._outputs = []

    def store(self, point: Array, unknowns: list[Unknown] | None = None) -> None:
        """Make `point` the module's own parameters."""
        with torch.no_grad():
            for unknown in self.unknowns if unknowns is None else unknowns:
                unknown.parameter.copy_(torch.from_numpy(unknown.read(point)))

    def _move_to(self, point: Array) -> None:
        if self._outputs and point.tobytes() == self._point.tobytes():
            return
        self._outputs, self._jacobian = [], None
        self._point[:] = point
        if self._shared:
            self.store(self._point, self._shared)
        self.evaluations += 1
        outputs = [
            output if output.shape == self._batch else output.expand(self._batch)
            for output in self._forward(self.net, *self._inputs)
        ]
        if self.is_complex:
            outputs = [part for output in outputs for part in torch.view_as_real(output + 0j).unbind(-1)]
        self._outputs = outputs

    def values(self, point: Array) -> Array:
        self._move_to(point)
        return np.concatenate([_array(output) for output in self._outputs], axis=None)

    def jacobian(self, point: Array) -> Array:
        self._move_to(point)
        if self._jacobian is not None:
            return self._jacobian.copy()
        jacobian: Array = np.zeros((len(self._outputs), self.rows, len(point)))
        for block, output in zip(jacobian, self._outputs, strict=True):
            if output.requires_grad and self._copies:
                slopes = torch.autograd.grad(output, self._copies, self._ones, retain_graph=True, allow_unused=True)
                for unknown, slope in zip(self._by_row, slopes, strict=True):
                    if slope is not None:
                        block[:, unknown.span] = _real_view(_array(slope).reshape(self.rows, -1))
        jacobian = jacobian.reshape(-1, len(point))
        if self._shared:
            self._fill_shared(jacobian)
        if not np.isfinite(jacobian).all():
            self._mend(jacobian, point)
            return jacobian
        self._jacobian = jacobian
        return jacobian.copy()

    def _fill_shared(self, jacobian: Array) -> None:
        """The columns of weights that all rows share, such as those of a user's network: a backward pass per row."""
        values = torch.cat([output.reshape(-1) for output in self._outputs])
        if not values.requires_grad:
            return
        parameters = [unknown.parameter for unknown in self._shared]
        columns = np.concatenate([np.arange(unknown.span.start, unknown.span.stop) for unknown in self._shared])

        def pulled_back(sent: Tensor, *, create_graph: bool = False) -> Tensor:
            slopes = torch.autograd.grad(
                values, parameters, sent, retain_graph=True, create_graph=create_graph, materialize_grads=True
            )
            parts = [torch.view_as_real(slope.resolve_conj()) if slope.is_complex() else slope for slope in slopes]
            return torch.cat([part.reshape(-1).to(values) for part in parts])

        if len(columns) < len(values):
            # The backward pass is linear in what is sent into it, and its own backward pass gives whole columns.
            sent = torch.zeros_like(values, requires_grad=True)
            with contextlib.suppress(RuntimeError):
                for column, slope in zip(columns, pulled_back(sent, create_graph=True), strict=True):
                    jacobian[:, column] = _array(torch.autograd.grad(slope, sent, retain_graph=True)[0])
                return
        for row in range(len(values)):
            sent = torch.zeros_like(values)
            sent[row] = 1
            jacobian[row, columns] = _array(pulled_back(sent))

    def _mend(self, jacobian: Array, point: Array) -> None:
        """Difference quotients where the chain rule meets 0·∞, as for sqrt(k·x) in a row with x = 0."""
        here = self.values(point)
        for column in np.flatnonzero(~np.isfinite(jacobian).all(0)):
            slopes = jacobian[:, column]
            for direction in (1, -1):
                if (bad := ~np.isfinite(slopes)).any():
                    moved = point.copy()
                    moved[column] += (step := direction * 1e-8 * (abs(point[column]) or 1))
                    slopes[bad] = ((self.values(moved) - here) / step)[bad]
            slopes[~np.isfinite(slopes)] = 0
