"""A routine in torch's own operations, for the derivatives that have no kernel and the rows that overflow."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...ir.body import Transform
from ...runtime.tensors import gather
from ..torch.code_writer import CodeWriter
from ..torch.forward import as_regions
from ..torch.loops import subroutine_call
from .driver import Column, Role
from .gathers import gathered
from .routine import Routine


def _column_of(tensor: Tensor, column: Column) -> Tensor:
    entry = tensor
    for axis, position in enumerate(column.entry, -len(column.entry)):
        entry = entry.select(axis, position)
    if column.imaginary:
        return entry.imag if entry.is_complex() else entry.new_zeros(())
    return entry.real


def _columns_code(
    routine: Routine, table_names: Mapping[int, str], fallback: Transform | None
) -> Callable[..., Sequence[Tensor]]:
    """`(like, operands) -> a tensor per column written`."""
    tables = {
        table: f"x[{port}].to(like.dtype), {table_names.get(port, 'a table')!r}"
        for table, port in routine.tables.items()
    }

    def read(writer: CodeWriter, node: Any, args: list[str]) -> str:
        if node.op == "subroutine":
            ranks = {table: len(routine.operands[port].shape) for table, port in routine.tables.items()}
            inner = {table: f"({tables[table]}, {ranks[table]})" for table in gathered(*node.attr.graphs)}
            return subroutine_call(writer, node, args, read, tables=inner, with_fallback=fallback)
        if node.op == "region":
            return f"{writer.refer(node.attr.callee)}.call(None, like, None, [{', '.join(args)}], 0)"
        if node.op == "gather":
            return f"{writer.refer(gather)}({tables[node.attr]}, {', '.join(args)})"
        return f"{writer.refer(_column_of)}(x[{node.attr.port}], {writer.refer(node.attr)}).to(like.dtype)"

    writer, graph = CodeWriter(read), fallback(routine.graph) if fallback else routine.graph
    return writer.function("columns", "like, x", (), f"[{', '.join(writer.write(graph))}]")


def _place(indices: Sequence[Any], shape: Sequence[int]) -> Any:
    """The position of an entry in a flattened tensor."""
    place = 0
    for index, size in zip(indices, shape, strict=True):
        place = place * size + index
    return place


class TensorCode:
    """Gives what the routine's kernel gives."""

    def __init__(
        self, routine: Routine, table_names: Mapping[int, str], *, checks_overflow: bool, is_derivative: bool = False
    ) -> None:
        self._routine = routine
        fallback = functools.partial(as_regions, is_derivative=is_derivative) if checks_overflow else None
        self._columns = _columns_code(routine, table_names, fallback)

    def __call__(
        self, operands: Sequence[Tensor], layouts: Sequence[tuple[Sequence[int], torch.dtype]], dtype: torch.dtype
    ) -> list[Tensor]:
        """The results, computed in `dtype`, and then summed to the shapes and cast to the dtypes of `layouts`."""
        routine, like = self._routine, torch.empty((), dtype=dtype, device="cpu")
        batch = routine.batch_shape(operands)
        values = [value.expand(batch) for value in self._columns(like, operands)]
        # For each result and its imaginary part: entries by their places, and what gathers add to a table's gradient.
        entries: dict[tuple[int, bool], dict[int, Tensor]] = defaultdict(dict)
        addends: dict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        shapes = [
            shape[len(shape) - len(port.shape) :] for (shape, _), port in zip(layouts, routine.results, strict=True)
        ]
        for number, (column, value) in enumerate(zip(routine.writes, values, strict=True)):
            shape = shapes[column.port]
            if column.role == Role.ADDEND:
                indices = [index.long() for index in values[number - len(shape) : number]]
                addends[column.port].append((_place(indices, shape).reshape(-1), value.reshape(-1)))
            elif column.role == Role.ENTRY:
                entries[column.port, column.imaginary][_place(column.entry, shape)] = value

        def part(result: int, imaginary: bool) -> Tensor:
            flat = like.new_zeros((*batch, math.prod(shapes[result])))
            if found := entries[result, imaginary]:
                flat = flat.index_add(-1, torch.tensor(list(found), device="cpu"), torch.stack([*found.values()], -1))
            whole = flat.reshape((*batch, *shapes[result])).sum_to_size(layouts[result][0])
            for places, addend in addends[result]:
                whole = whole.reshape(-1).index_add(0, places, addend).reshape(whole.shape)
            return whole

        return [
            (torch.complex(part(k, False), part(k, True)) if own.is_complex else part(k, False)).to(own)
            for k, (_, own) in enumerate(layouts)
        ]
