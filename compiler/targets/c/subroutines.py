"""A solver that takes thousands of iterations, as a kernel of its own inside tensor code.

The units' present weights are folded into it, so it stands in for them only while they are frozen and have no hooks.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...environment.garbage_collection import collector_paused
from ...environment.torch_internals import has_global_hooks, has_hooks
from ...ir.body import every_node
from ...ir.graph import Graph, Node
from ...lower.passes.weight_folding import fold_weights
from .driver import MOST_BATCH_AXES, Column, Port
from .function import Family, NativeFunction
from .routine import NoKernel, Routine
from .toolchain import BuildError
from .torch_operator import kernel

# The compiler needs a minute or two for so many, and tensor code far longer for one solve.
_MOST_STEPS = 600_000


def _built(closed: Graph, width: int) -> tuple[NativeFunction, list[int]]:
    """The kernel, and the positions of the arguments that it reads, as the entries of one operand."""
    read = [node.attr for node in closed.ordered() if node.op == "argument"] or [0]
    columns = {position: Column(0, (number,)) for number, position in enumerate(read)}

    def as_column(graph: Graph, node: Node, _: Any) -> Node | None:
        return graph.add("input", (), columns[node.attr]) if node.op == "argument" else None

    results = len(closed.outputs)
    writes = tuple(Column(0, (position,)) for position in range(results))
    routine = Routine(closed.rewrite(as_column), (Port((len(columns),)),), (Port((results,)),), writes)
    function = Family(routine, _MOST_STEPS).variant(width, False)
    function.build()
    return function, read


class NativeSubroutine:
    """`(module, like, *arguments) -> results`, or None where the tensor code has to run."""

    def __init__(self, closed: Graph) -> None:
        self._graph, self._unit_names = closed, sorted(closed.library_units())
        self._reads_weights = any(node.op in ("gather", "invoke") for node in every_node(closed))
        # For each width of a float: the weights that were last folded, and the kernel if there is one.
        self._built: dict[int, tuple[Any, tuple[NativeFunction, list[int]] | None]] = {}

    def _kernel(self, library: Any, width: int) -> tuple[NativeFunction, list[int]] | None:
        units = [library[name] for name in self._unit_names]
        if units and (has_global_hooks() or any(not unit.frozen or has_hooks(unit) for unit in units)):
            return None
        weights = [unit.read_out() for unit in units]
        if width not in self._built or self._built[width][0] != weights:
            try:
                with collector_paused():
                    graph = fold_weights(self._graph, library, {}) if units else self._graph
                    self._built[width] = weights, _built(graph, width)
            except (NoKernel, BuildError):
                self._built[width] = weights, None
        return self._built[width][1]

    def __call__(self, module: Any, like: Tensor, *args: Tensor) -> Sequence[Tensor] | None:
        if self._reads_weights or not like.is_cpu or like.dtype not in (torch.float32, torch.float64):
            return None
        if not (built := self._kernel(getattr(module, "units", None), like.element_size())):
            return None
        function, read = built
        operand = torch.stack(torch.broadcast_tensors(*(args[position].detach() for position in read)), -1)
        if operand.ndim > MOST_BATCH_AXES + 1:
            return None
        (table,) = kernel(function.name, [operand.to(like.dtype)])
        return [column.clone(memory_format=torch.contiguous_format) for column in table.unbind(-1)]
