"""The code that a fit runs: a formula's values and their derivatives, lowered to the units and folded."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import sympy

from symnet.compiler.compiled import Compiled
from symnet.compiler.ir.attributes import Element
from symnet.compiler.ir.derivative import differentiate
from symnet.compiler.ir.formula import Layout
from symnet.compiler.ir.graph import Graph, Node
from symnet.compiler.lower.passes.masking import drop_guards
from symnet.compiler.lower.passes.weight_folding import fold_weights
from symnet.compiler.lower.pipeline import lower
from symnet.compiler.runtime.tensors import gather
from symnet.compiler.runtime.user_functions import Invocation
from symnet.compiler.targets.torch.code_writer import CodeWriter
from symnet.compiler.targets.torch.forward import Program
from symnet.errors import UnsupportedError
from symnet.fitting.structure import Structure
from symnet.module import Net

_built: "weakref.WeakKeyDictionary[Compiled, dict[Hashable, Programs]]" = weakref.WeakKeyDictionary()


def flat_layout(outputs: int) -> Layout:
    return Layout("list", 0, None, tuple(Layout("scalar", start, ()) for start in range(outputs)))


class Programs:
    """For one formula, choice of parameters and set of weights. A function here maps `(like, inputs, parameters,
    user's functions)` to a tuple of real tensors that broadcast with each other."""

    def __init__(self, net: Net, trained: Sequence[int], complex_inputs: Sequence[bool]) -> None:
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
        self._graph = graph = formula.graph.rewrite(lambda *_: None)
        self._outputs = graph.outputs
        self._variables = [graph.add("parameter", (), Element(slot)) for slot in trained]
        self._slopes = [self._differentiate(variable) for variable in self._variables]
        # Inexact units would compute a derivative's formula wrongly, each with an error of its own.
        self.by_differences = np.array([slopes is None or not self._exact for slopes in self._slopes], bool)
        # For the batched solver: the work done so far in torch, and the C kernel once that is worth building.
        self.work: float = 0
        self.native: Any = None

    @staticmethod
    def of(net: Net, trained: Sequence[int], complex_inputs: Sequence[bool]) -> "Programs":
        weights = tuple(net.units[name].read_out() for name in sorted(net.compiled.graph.library_units()))
        known, key = _built.setdefault(net.compiled, {}), (tuple(trained), tuple(complex_inputs), weights)
        return known.get(key) or known.setdefault(key, Programs(net, trained, complex_inputs))

    def _differentiate(self, variable: Node) -> list[Node] | None:
        try:
            slopes = differentiate(self._outputs, variable, is_complex=self._settings.is_complex)
        except UnsupportedError:
            return None
        return [slope or self._graph.constant(0) for slope in slopes]

    def _program(self, roots: Sequence[Node]) -> Program:
        self._graph.outputs = tuple(roots)
        graph = self._graph.rewrite(lambda *_: None)
        formula = dataclasses.replace(self._formula, graph=graph, layout=flat_layout(len(roots)))
        lowered = lower(formula, self._settings, self._units, exact=self._exact).graph
        return Program(formula, drop_guards(fold_weights(lowered, self._units, {})), self._settings.is_complex, (), ())

    @functools.cached_property
    def jacobian_program(self) -> Program:
        """The values, and then their derivatives by each parameter in turn."""
        zeros = [self._graph.constant(0)] * len(self._outputs)
        return self._program([*self._outputs, *(slope for slopes in self._slopes for slope in slopes or zeros)])

    @functools.cached_property
    def values(self) -> Callable[..., Any]:
        return _function(self._program(self._outputs))

    @functools.cached_property
    def values_and_jacobian(self) -> Callable[..., Any]:
        return _function(self.jacobian_program)

    @functools.cached_property
    def structure(self) -> Structure:
        return Structure(self._outputs, self._variables, self._slopes, is_complex=self._settings.is_complex)

    @functools.cached_property
    def known_parts(self) -> Callable[..., Any]:
        return _function(self._program(self.structure.known_parts))

    @functools.cached_property
    def phases(self) -> Callable[..., Any]:
        return _function(self._program(self.structure.phases))


def _function(program: Program) -> Callable[..., Any]:
    """Not the module's `forward`: on a few rows, checking arguments and shaping results would triple the time."""
    formula = program.formula

    def external(writer: CodeWriter, node: Node, args: list[str]) -> str:
        if node.op == "invoke":
            call = Invocation(formula.functions[node.attr.slot], node.attr.requests, is_complex=program.is_complex)
            return f"{writer.refer(call)}(functions[{node.attr.slot}], like, {', '.join(args)})"
        if node.op == "gather":
            name = writer.refer(formula.slot(*node.attr).name)
            return f"{writer.refer(gather)}({node.attr.kind}s[{node.attr.slot}], {name}, {', '.join(args)})"
        entry = f"[..., {', '.join(str(int(i)) for i in node.attr.entry)}]" if node.attr.entry else ""
        return f"{node.op}s[{node.attr.slot}]{entry}"

    graph: Graph = program.graph.rewrite(lambda *_: None)
    if program.is_complex:
        graph.outputs = tuple(part for output in graph.outputs for part in output.args)
    writer = CodeWriter(external)
    results = "".join(f"{name}, " for name in writer.write(graph))
    return writer.function("fitted", "like, inputs, parameters, functions", (), f"({results})")
