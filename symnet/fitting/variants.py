"""Many changed versions of a formula at once. Only what lies between a change and the result is computed again."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from symnet.compiler.ir.formula import Formula
from symnet.compiler.ir.graph import Graph, Node, as_float
from symnet.compiler.lower.passes.constant_folding import fold_constants
from symnet.compiler.lower.passes.expansion import expand_composites
from symnet.compiler.operators import OPERATORS
from symnet.compiler.targets.torch.code_writer import plain_function
from symnet.errors import UnsupportedError
from symnet.fitting.samples import Array
from symnet.fitting.sites import (
    EXPONENT,
    FACTOR,
    MISSING,
    Change,
    Edge,
    Site,
    changes_by_edge,
    in_product,
    operand,
    written_exponent,
    written_sign,
)
from symnet.trained_ops.kernels import power


def _kernel(node: Node) -> Callable[..., Any]:
    if node.op in ("sum", "product"):
        return lambda *args: functools.reduce(torch.add if node.op == "sum" else torch.mul, args)
    if node.op == "item":
        return lambda results: results[node.attr]
    if OPERATORS[node.op].is_structural:
        raise UnsupportedError(f"repair cannot vary a formula with a {node.op} in it. Compile it and use fit")
    if kernel := OPERATORS[node.op].kernel:
        return kernel if node.attr is None else lambda *args: kernel(*args, node.attr)
    graph = Graph()
    graph.outputs = (graph.rebuild(node, tuple(graph.add("input", (), (i, ())) for i in range(len(node.args)))),)
    function = plain_function(fold_constants(expand_composites(graph), is_complex=False, regroup=False), len(node.args))
    return lambda *args: function(torch.empty((), dtype=torch.float64), *args)[0]


def _leaf(node: Node, columns: Sequence[Tensor]) -> Any:
    if node.op == "input":
        return columns[node.attr[0]][(..., *node.attr[1])]
    if node.op == "truth":
        return torch.tensor(node.attr)
    if node.op == "number":
        return torch.tensor(float(node.attr) if node.attr.is_real else np.nan, dtype=torch.float64)
    return torch.tensor(as_float(node.attr), dtype=torch.float64)


class Variants:
    """A formula on some rows of the data."""

    def __init__(self, formula: Formula, columns: Sequence[Tensor], target: Array) -> None:
        self.target = target
        # Values of the formula, counted row by row.
        self.evaluated = 0
        self._formula = formula
        self._columns = columns
        self._kernels = {node: _kernel(node) for node in formula.graph.ordered() if node.args}
        self._plans: dict[frozenset[Edge], list[Node]] = {}
        self._values: dict[Node, Any] = {}
        self._operands: dict[Edge, Any] = {}
        for node in formula.graph.ordered():
            edges = [(node, position) for position in range(len(node.args))]
            self._operands |= {edge: self._taken(edge, self._values[node.args[edge[1]]], (), {}) for edge in edges}
            args = [self._operands[edge] for edge in edges]
            self._values[node] = self._kernels[node](*args) if args else _leaf(node, columns)

    def _taken(self, edge: Edge, value: Any, changes: Sequence[Change], numbers: dict[int, Tensor]) -> Any:
        """The operand with its sign or exponent, as its user takes it."""
        exponent, sign = as_float(written_exponent(edge)), written_sign(edge)
        if not changes:
            return -value if sign < 0 else value if exponent == 1 else power(value, exponent)

        def raised(base: Tensor) -> Tensor:
            for change in changes:
                if change.site.kind == EXPONENT:
                    tuned = numbers[id(change)] * (exponent / change.site.written)
                    result = torch.pow(base if change.odd is None else base.abs(), tuned)
                    return result * base.sign() if change.odd else result
            return power(base, exponent)

        value = value if in_product(edge) else raised(value)
        for change in changes:
            if change.site.kind == FACTOR:
                value = value * (numbers[id(change)] / change.site.written)
            elif change.site.kind == MISSING:
                value = value * torch.pow(self._columns[change.site.column], numbers[id(change)])
        return raised(value) if in_product(edge) else -value if sign < 0 else value

    def _plan(self, edges: frozenset[Edge]) -> list[Node]:
        if edges not in self._plans:
            users, stale = {user for user, _ in edges}, {}
            for node in self._kernels:
                if node in users or any(arg in stale for arg in node.args):
                    stale[node] = True
            self._plans[edges] = list(stale)
        return self._plans[edges]

    def _run(self, changes: Sequence[Change], table: Array | None) -> tuple[Tensor, dict[Node, Any]]:
        table = np.array([[change.value for change in changes]]) if table is None else table
        numbers = {id(change): torch.from_numpy(table[:, i : i + 1]) for i, change in enumerate(changes)}
        by_edge = changes_by_edge(changes)
        fresh: dict[Node, Any] = {}
        for node in self._plan(frozenset(by_edge)):
            args = []
            for position, arg in enumerate(node.args):
                edge = (node, position)
                if arg in fresh or edge in by_edge:
                    args.append(self._taken(edge, fresh.get(arg, self._values[arg]), by_edge.get(edge, ()), numbers))
                else:
                    args.append(self._operands[edge])
            fresh[node] = self._kernels[node](*args)
        output = self._formula.graph.outputs[0]
        result = self._taken((None, 0), fresh.get(output, self._values[output]), by_edge.get((None, 0), ()), numbers)
        return result.expand(len(table), len(self.target)), fresh

    def values(self, changes: Sequence[Change], table: Array | None = None) -> Array:
        """A row of results for each row of `table`, which has a value for each change. By default, their own."""
        result: Array = self._run(changes, table)[0].numpy()
        self.evaluated += result.size
        return result

    def negative_bases(self, changes: Sequence[Change]) -> Callable[[Site], bool]:
        """A test of whether, after `changes`, a site's operand is negative anywhere."""
        values = self._values | self._run(changes, None)[1]
        return lambda site: any(bool((values[operand(self._formula, edge)] < 0).any()) for edge in site.edges)
