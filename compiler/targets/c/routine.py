"""A program as a function from columns to columns, which is all that a kernel knows."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ir.attributes import TableSlot
from ...ir.formula import Layout, Slot
from ...ir.graph import Graph, Node
from ...ir.record import OPERATORS
from ...lower.passes.holomorphic import with_real_calls
from ..torch.forward import Program, written_entries
from .driver import MOST_TRAILING_AXES, Column, Flag, Port
from .gathers import gathered
from .special_steps import has_c_form


class NoKernel(Exception):
    """The graph holds something that only the torch code can compute."""


class Routine(NamedTuple):
    """`graph`'s leaves are `input` nodes, whose `attr` is a Column of `operands`. Its outputs go to `writes`."""

    graph: Graph
    operands: tuple[Port, ...]
    results: tuple[Port, ...]
    writes: tuple[Column, ...]
    # The operand that each `gather` reads.
    tables: Mapping[TableSlot, int] = MappingProxyType({})
    # Whether the graph has one more output, a condition. The kernel then sets the overflow flag only where it holds.
    has_alarm: bool = False

    def batch_shape(self, operands: Sequence[Tensor]) -> Sequence[int]:
        shapes = [x.shape[: x.ndim - len(port.shape)] for x, port in zip(operands, self.operands, strict=True)]
        batch: Sequence[int] = torch.broadcast_shapes(*shapes)
        return batch


def tensors_of(layout: Layout) -> Iterator[Layout]:
    """The parts of a result that are tensors, in order."""
    if layout.shape is not None:
        yield layout
    else:
        for part in layout.parts:
            yield from tensors_of(part)


def _port(slot: Slot, flags: Flag, is_complex: bool) -> Port:
    flags |= Flag.OPEN_ENDED if slot.open_ended else Flag.NONE
    return Port(tuple(map(int, slot.shape)), flags | Flag.COMPLEX if is_complex else flags)


def _imaginary_part(node: Node) -> Node:
    if node.op == "guard":
        return node.graph.rebuild(node, (node.args[0], _imaginary_part(node.args[1])))
    if node.op == "input":
        return node.graph.add("input", (), node.attr._replace(imaginary=True))
    raise NoKernel(f"a complex {node.op}")


def routine_of(program: Program) -> tuple[Routine, list[tuple[str, Any]]]:
    """The routine, and the `(op, slot)` of each of its operands after the inputs: parameters and tuned weights."""
    formula, is_complex = program.formula, program.is_complex
    operands = [_port(slot, Flag.NONE, is_complex and not slot.is_real) for slot in formula.inputs]
    handled = ("truth", "real_part", "imaginary_part", "join") if is_complex else ("truth", "det", "solve")
    held: dict[tuple[str, Any], int] = {}

    def port_of(kind: str, slot: Any) -> int:
        port: int = slot if kind == "input" else held.setdefault((kind, slot), len(operands))
        if port == len(operands):
            described = formula.parameters[slot] if kind == "parameter" else Slot(None, slot, (0,), open_ended=True)
            operands.append(_port(described, Flag.ANY_WIDTH | Flag.UNBATCHED, is_complex))
        return port

    def leaf(graph: Graph, kind: str, slot: Any, entry: tuple[int, ...]) -> Node:
        port = port_of(kind, slot)
        if kind == "weight":
            operands[port] = operands[port]._replace(shape=(max(operands[port].shape[0], entry[0] + 1),))
        return graph.add("input", (), Column(port, tuple(map(int, entry))))

    def rule(graph: Graph, node: Node, args: tuple[Node, ...]) -> Node | None:
        if OPERATORS[node.op].reads_tensor and not node.args:
            return leaf(graph, node.op, *node.attr)
        if OPERATORS[node.op].takes_complex_tensors and OPERATORS[node.op].is_structural:
            raise NoKernel(node.op)
        if node.op == "holomorphic" and not has_c_form(node):
            raise NoKernel(f"{node.attr} of a complex number")
        if not (has_c_form(node) or OPERATORS[node.op].is_structural) and node.op not in handled:
            raise NoKernel(node.op)
        return args[0] if node.op == "real_part" else _imaginary_part(args[0]) if node.op == "imaginary_part" else None

    graph = with_real_calls(program.graph).rewrite(rule)
    tables = {table: port_of(*table) for table in gathered(graph)}
    for port in tables.values():
        if operands[port].flags & Flag.COMPLEX:
            raise NoKernel("a complex table")
        operands[port] = operands[port]._replace(flags=operands[port].flags | Flag.GATHERED | Flag.UNBATCHED)
    results: list[Port] = []
    written: dict[Column, Node] = {}
    for layout in tensors_of(formula.layout):
        shape = tuple(map(int, layout.shape or ()))
        entries = list(itertools.product(*map(range, shape)))
        outputs = graph.outputs[layout.start : layout.start + len(entries)]
        places = written_entries(outputs)
        for place in places:
            for imaginary, part in enumerate(outputs[place].args if is_complex else (outputs[place],)):
                written[Column(len(results), entries[place], bool(imaginary))] = part
        flags = Flag.SPARSE if len(places) < len(entries) else Flag.NONE
        results.append(Port(shape, flags | Flag.COMPLEX if is_complex else flags))
    if not written or any(len(port.shape) > MOST_TRAILING_AXES for port in (*operands, *results)):
        raise NoKernel(f"a tensor with no entries or with over {MOST_TRAILING_AXES} axes")
    graph.outputs = tuple(written.values())
    return Routine(graph, tuple(operands), tuple(results), tuple(written), tables), list(held)
