"""The usual model: its unknowns are real numbers, and its Jacobian is differentiated on the formula's graph."""

import contextlib
import copy
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import sympy
import torch
from torch import Tensor

from symnet.compiler.compiled import Compiled
from symnet.compiler.frontend.exporter import Values
from symnet.compiler.ir.attributes import Element
from symnet.compiler.ir.body import items
from symnet.compiler.ir.derivative import differentiate, solver_tangents
from symnet.compiler.ir.graph import Graph, Node, walk
from symnet.compiler.ir.masking import drop_guards
from symnet.compiler.ir.record import OPERATORS
from symnet.compiler.lower.passes.weight_folding import fold_weights
from symnet.compiler.lower.pipeline import lower
from symnet.compiler.operators.structural import number
from symnet.compiler.solvers.ode.system import Settings, roughened
from symnet.compiler.targets.c.subroutines import NativeSubroutine
from symnet.compiler.targets.torch.code_writer import plain_function
from symnet.compiler.targets.torch.forward import Program, build_forward
from symnet.errors import SymnetValueError, UnsupportedError
from symnet.fitting.model import Inputs, Model, flat_layout
from symnet.fitting.parameters import Unknown
from symnet.fitting.samples import Array
from symnet.fitting.structure import Structure
from symnet.module import Net

# The tolerance and the most steps of a differential equation in a search, whose wild guesses would take millions.
_LOOSE = 1e-6, 2000
with torch.inference_mode(False):
    _LIKE = torch.zeros((), dtype=torch.float64, device="cpu")
_built: "weakref.WeakKeyDictionary[Compiled, dict[Hashable, Any]]" = weakref.WeakKeyDictionary()
Built = TypeVar("Built")


def kept_for(net: Net, key: Hashable, make: Callable[[], Built]) -> Built:
    """What `make` gives, which is made once for each formula, `key` and set of weights."""
    known, key = _built.setdefault(net.compiled, {}), (key, *(net.units[name].read_out() for name in _units_of(net)))
    found: Built = known[key] if key in known else known.setdefault(key, make())
    return found


def _units_of(net: Net) -> Iterable[str]:
    # To list the units that a solver calls, it would have to be lowered.
    graph = net.compiled.graph
    return net.units if "subroutine" in graph.ops else sorted(graph.library_units())


class Programs:
    """For one formula, choice of parameters and set of weights.

    If it `shows_structure_only`, a solution stands in for its own derivatives, since it reads the same parameters.
    """

    def __init__(
        self,
        net: Net,
        trained: Sequence[int],
        complex_inputs: Sequence[bool],
        *,
        is_loose: bool = False,
        shows_structure_only: bool = False,
    ) -> None:
        self.trained, self._settings, self._units = trained, net.compiled.settings, net.units.snapshot()
        self._exact = net.compiled.exact and self._units.exact
        formula = net.compiled.formula
        # Real data need no complex arithmetic.
        inputs = tuple(
            slot if is_complex else slot._replace(leaf=sympy.Dummy(real=True))
            for slot, is_complex in zip(formula.inputs, complex_inputs, strict=True)
        )
        self._formula = dataclasses.replace(formula, inputs=inputs)
        # A copy, since the derivatives are added to it.
        self._graph = graph = roughened(formula.graph, *_LOOSE) if is_loose else formula.graph.rewrite(lambda *_: None)
        self._outputs = graph.outputs
        self._variables = [graph.add("parameter", (), Element(slot)) for slot in trained]
        known: list[dict[Node, Node | None]] = [{} for _ in trained]
        if shows_structure_only:
            for node in (node for node in graph.ordered() if node.op == "ode"):
                read = set(walk(node.args))
                for own, variable in zip(known, self._variables, strict=True):
                    own[node] = graph.add("tuple", tuple(items(node))) if variable in read else None
        else:
            with contextlib.suppress(UnsupportedError):
                known = solver_tangents(() if self._settings.is_complex else self._outputs, self._variables)
        self._derivatives = list(map(self._differentiate, self._variables, known))
        # Inexact units would compute a derivative's formula wrongly, each with an error of its own.
        self.by_differences = np.array(
            [derivatives is None or not self._exact for derivatives in self._derivatives], bool
        )
        # For the batched solver: the work done so far in torch, and the C kernel once that is worth building.
        self.work: float = 0
        self.native: Any = None

    @staticmethod
    def of(net: Net, trained: Sequence[int], complex_inputs: Sequence[bool], **options: bool) -> "Programs":
        key = tuple(trained), tuple(complex_inputs), *options.items()
        return kept_for(net, key, lambda: Programs(net, trained, complex_inputs, **options))

    def _differentiate(self, variable: Node, known: dict[Node, Node | None]) -> list[Node] | None:
        try:
            derivatives = differentiate(self._outputs, variable, is_complex=self._settings.is_complex, known=known)
        except UnsupportedError:
            return None
        return [derivative or self._graph.constant(0) for derivative in derivatives]

    def _program(self, roots: Sequence[Node]) -> Program:
        self._graph.outputs = tuple(roots)
        graph = self._graph.rewrite(lambda *_: None)
        formula = dataclasses.replace(self._formula, graph=graph, layout=flat_layout(len(roots)))
        lowered = lower(formula, self._settings, self._units, exact=self._exact).graph
        folded, settings = drop_guards(fold_weights(lowered, self._units, {})), self._settings
        parameters, functions = (
            [f"slot{n}" for n in range(len(slots))] for slots in (formula.parameters, formula.functions)
        )
        return Program(
            formula,
            folded,
            settings.is_complex,
            parameters,
            functions,
            has_weights=False,
            checks_overflow=self._exact and settings.rewrite,
            native=NativeSubroutine,
        )

    @functools.cached_property
    def jacobian_program(self) -> Program:
        """The values, and then their derivatives by each parameter in turn."""
        zeros = [self._graph.constant(0)] * len(self._outputs)
        return self._program(
            [*self._outputs, *(derivative for derivatives in self._derivatives for derivative in derivatives or zeros)]
        )

    @functools.cached_property
    def values(self) -> "Code":
        return Code(self._program(self._outputs))

    @functools.cached_property
    def values_and_jacobian(self) -> "Code":
        return Code(self.jacobian_program)

    @functools.cached_property
    def structure(self) -> Structure:
        return Structure(self._outputs, self._variables, self._derivatives, is_complex=self._settings.is_complex)

    @functools.cached_property
    def known_parts(self) -> "Code":
        return Code(self._program(self.structure.known_parts))

    @functools.cached_property
    def phases(self) -> "Code":
        return Code(self._program(self.structure.phases))


class Code:
    """A program as a function from inputs, parameters and users' functions to real tensors that broadcast."""

    def __init__(self, program: Program) -> None:
        self._program, self._inputs = program, len(program.formula.inputs)
        # On a few rows, a module's checks of its arguments and shaping of its results would double the time.
        self._plain = self._plain_function() if all(map(_is_plain, program.graph.ordered())) else None

    def _plain_function(self) -> Callable[..., Any]:
        def as_input(graph: Graph, node: Node, _: Any) -> Node | None:
            return graph.add("input", (), Element(self._inputs + node.attr.slot)) if node.op == "parameter" else None

        graph = self._program.graph.rewrite(as_input)
        if self._program.is_complex:
            graph.outputs = tuple(part for output in graph.outputs for part in output.args)
        return plain_function(graph, self._inputs + len(self._program.formula.parameters))

    @functools.cached_property
    def _forward(self) -> Callable[..., Any]:
        return build_forward(self._program)

    @property
    def may_lose_range(self) -> bool:
        """Whether a value that is not finite may be found by a call with `fallback`."""
        return self._plain is not None and self._program.checks_overflow

    def __call__(
        self, inputs: Sequence[Tensor], parameters: Sequence[Tensor], functions: Sequence[Any], fallback: bool = False
    ) -> Sequence[Tensor]:
        if self._plain and not fallback:
            with torch.inference_mode():
                results: Sequence[Tensor] = self._plain(_LIKE, *inputs, *parameters)
            return results
        program = self._program
        # What a `forward` reads of its module.
        module = SimpleNamespace(
            _modules={"params": SimpleNamespace(**dict(zip(program.parameter_keys, parameters, strict=True)))},
            functions=SimpleNamespace(**dict(zip(program.function_keys, functions, strict=True))),
            device=_LIKE.device,
            units=None,
        )
        with torch.no_grad():
            results = self._forward(module, *inputs)
        return [part for z in results for part in (z.real, z.imag)] if program.is_complex else results


def _is_plain(node: Node) -> bool:
    if node.op in ("input", "parameter"):
        return not node.attr.entry
    return node.op == "constant" or OPERATORS[node.op].kernel is not None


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
        solvers = [node for node in net.compiled.formula.graph.ordered() if node.op == "ode"]
        if tolerances := [Settings(*node.attr.options[1]).rtol for node in solvers]:
            # At a loose tolerance the error is mostly smooth, and does not hinder a descent.
            self.precision = min(max(*tolerances, 1e-14), 1e-6)
        self._has_differentiated = self._is_checked = not self._functions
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

    def with_loose_tolerance(self) -> "GraphModel":
        """For a search: the same model, with its differential equations solved cheaply."""
        loose = copy.copy(self)
        loose.programs = Programs.of(self.net, self._slots, self._complex_inputs, is_loose=True)
        return loose

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "programs"}

    def run(self, code: Code, points: Array, inputs: Inputs, stride: int = 1, *, fallback: bool = False) -> Array:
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
        results = code(columns, parameters, self._functions, fallback)
        table = np.zeros((count, stride * len(results), inputs.rows))
        for position, result in enumerate(results):
            table[:, stride * position] = (result.detach().resolve_neg() if self._functions else result).numpy()
        return table

    def _with_overflow_fallback(self, values: Array, points: Array, inputs: Inputs) -> Array:
        """As in the module, a value is found even if a part of it leaves the floats' range. That is too slow for a
        batch, in which a point that is not finite is just a bad guess."""
        if len(points) == 1 and not math.isfinite(values.sum()) and self.programs.values.may_lose_range:
            return self.run(self.programs.values, points, inputs, self._stride, fallback=True).reshape(1, -1)
        return values

    def sympy_values(self, point: Array) -> Values:
        numbers = self.constants | dict(zip(self._slots, torch.tensor(point), strict=True))
        arrays = {slot: sympy.Array(list(map(number, v.flatten().tolist())), v.shape) for slot, v in numbers.items()}
        return Values({slot: array if array.shape else array[()] for slot, array in arrays.items()}, {})

    def values(self, points: Array, inputs: Inputs) -> Array:
        self.evaluations += len(points)
        values = self.run(self.programs.values, points, inputs, self._stride).reshape(len(points), -1)
        return self._with_overflow_fallback(values, points, inputs)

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
        return self._with_overflow_fallback(table[:, 0], points, inputs), table[:, 1:]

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
