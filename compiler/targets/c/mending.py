"""After a launch that set the processor's flags, a second kernel finds the rows at fault, and those are redone."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ir.attributes import Element
from ...ir.graph import Graph, Node
from ...ir.record import OPERATORS
from ...lower.passes.range_loss import suspect_rows, widths_exceeded
from ...runtime.garbage_collection import collector_paused
from ..torch.adjoint import adjoint_rescue
from ..torch.forward import Program
from ..torch.rescue import Rescue
from ..torch.watch import is_worth_watching
from .driver import Alarm, Column, Launch, Plan, Plans, Port
from .kernel import Kernel
from .routine import Routine
from .toolchain import BuildError

# The kernel that finds the rows computes each step twice, and has a few more for each.
_GROWTH = 6


class _Columns(NamedTuple):
    """A routine as a rescue, with the column for each of its operands and for each of its outputs."""

    rescue: Rescue
    reads: Sequence[Column]
    writes: Sequence[Column]


def column_of(tensor: Tensor, column: Column) -> Tensor:
    entry = tensor
    for axis, position in enumerate(column.entry, -len(column.entry)):
        entry = entry.select(axis, position)
    if column.imaginary:
        return entry.imag if entry.is_complex() else entry.new_zeros(())
    return entry.real


def _columns_of(routine: Routine, *, is_derivative: bool) -> _Columns:
    reads: list[Column] = []

    def rule(graph: Graph, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op == "input":
            reads.append(node.attr)
            return graph.add("input", (), Element(len(reads) - 1))
        return args[1] if node.op == "guard" else None

    graph = routine.graph.rewrite(rule)
    return _Columns(Rescue(graph, len(reads), is_derivative=is_derivative), reads, routine.writes)


def noticing_nan(adjoint: Routine) -> Routine:
    """The same gradients. A NaN that came in as an operand sets no flag until it is compared."""
    graph = adjoint.graph.rewrite(lambda *_: None)
    if graph.outputs:
        first, *others = graph.outputs
        # A compiler may not drop the addition, which turns -0.0 into 0.0.
        graph.outputs = ((graph.sum(graph.outputs) < 0).select(first + 0.0, first), *others)
    return adjoint._replace(graph=graph)


class Mender:
    """Corrects the results of one routine's kernels. All that it needs is built when a launch first does."""

    def __init__(
        self,
        routine: Routine,
        launch: Launch,
        most_steps: int,
        *,
        is_derivative: bool,
        columns: Callable[[], _Columns] | None = None,
    ) -> None:
        self._routine, self._launch, self._most_steps = routine, launch, most_steps
        self._columns = functools.cache(columns or functools.partial(_columns_of, routine, is_derivative=is_derivative))
        self._is_adjoint = columns is not None
        self._alarms = Alarm.OUT_OF_RANGE | Alarm.INVALID if is_derivative else Alarm.OUT_OF_RANGE
        self._widths_exceeded = widths_exceeded(routine.graph)
        self._finder = functools.cache(self._build_finder)

    def of_adjoint(self, adjoint: Routine, wanted: Collection[int], seeded: Sequence[int]) -> "Mender":
        """For what `adjoint_of` made of this routine, from the same arguments."""

        def columns() -> _Columns:
            primal, reads, writes = self._columns()
            outputs = [position for position, column in enumerate(writes) if column.port in seeded]
            slots = [slot for slot, column in enumerate(reads) if column.port in wanted]
            rescue, slots = adjoint_rescue(primal, slots, outputs)
            first_seed = len(self._routine.operands)
            seeds = (writes[i]._replace(port=first_seed + seeded.index(writes[i].port)) for i in outputs)
            results = [result.gradient_of for result in adjoint.results]
            gradients = [reads[slot]._replace(port=results.index(reads[slot].port)) for slot in slots]
            return _Columns(rescue, (*reads, *seeds), gradients)

        return Mender(adjoint, self._launch, self._most_steps, is_derivative=True, columns=columns)

    def watching(self, plan: Plan, width: int) -> Plan:
        alarms = Alarm.ALWAYS if width in self._widths_exceeded else self._alarms
        return plan._replace(mend=functools.partial(self._mend, width), alarms=int(alarms))

    def _build(self, routine: Routine, width: int) -> Plans:
        try:
            with collector_paused():
                return (Plan(Kernel(routine, width, _GROWTH * self._most_steps).build()),)
        except BuildError:
            return ()

    def _build_finder(self, width: int) -> Plans:
        graph = suspect_rows(self._routine.graph, width, None)
        graph.outputs = (graph.outputs[0].select(1, 0),)
        return self._build(self._routine._replace(graph=graph, results=(Port(()),), writes=(Column(0, ()),)), width)

    @functools.cached_property
    def _in_doubles(self) -> Plans:
        routine = noticing_nan(self._routine) if self._is_adjoint else self._routine
        return tuple(self.watching(plan, 8) for plan in self._build(routine, 8))

    def _mend(self, width: int, results: Sequence[Tensor], operands: tuple[Any, ...]) -> None:
        # Without a finder, every row is redone.
        mask = None
        if width not in self._widths_exceeded and (found := self._launch(self._finder(width), operands)):
            if not found[0].any():
                return
            mask = found[0].bool()
        with torch.no_grad():
            wide = tuple(
                x.to(torch.promote_types(x.dtype, torch.float64)) if torch.is_tensor(x) else x for x in operands
            )
            better = self._launch(self._in_doubles, wide) if width == 4 else None
            if not better:
                self._redo(results, wide, mask)
                return
            for result, new, port in zip(results, better, self._routine.results, strict=True):
                # A gradient that is summed over the rows is replaced whole.
                if mask is not None and result.shape[: result.ndim - len(port.shape)] == mask.shape:
                    new = torch.where(mask.reshape(mask.shape + (1,) * len(port.shape)), new, result)
                result.copy_(new)

    def _redo(self, results: Sequence[Tensor], operands: Sequence[Any], mask: Tensor | None) -> None:
        rescue, reads, writes = self._columns()
        like = torch.empty((), dtype=torch.float64, device="cpu")
        tensors = [x if torch.is_tensor(x) else like.new_tensor(float(x)) for x in operands]
        given = [column_of(tensors[column.port], column) for column in reads]
        targets = [column_of(results[column.port], column) for column in writes]
        batch = torch.broadcast_shapes(*(value.shape for value in given)) if mask is None else mask.shape
        if mask is None:
            values = rescue.redo(None, like, given)
        else:
            is_summed = any(target.shape != batch for target in targets)
            plain = rescue.plain(None, like, None, given) if is_summed else targets
            old = [t.double() if t.shape == batch else p.expand(batch) for t, p in zip(targets, plain, strict=True)]
            values = rescue.mend(None, like, given, old, mask)
        for target, value in zip(targets, values, strict=True):
            is_summed = self._is_adjoint and target.numel() == 1
            target.copy_(value.expand(torch.broadcast_shapes(value.shape, batch)).sum() if is_summed else value)


def mender_for(program: Program, routine: Routine, launch: Launch, most_steps: int) -> Mender | None:
    """None for a program that needs no watching, or whose loops or tables a rescue cannot hold."""
    graph, is_derivative = routine.graph, program.is_derivative
    if not (program.rescues and is_worth_watching(program.graph, is_derivative=is_derivative)):
        return None
    if any(OPERATORS[op].has_body for op in graph.ops) or "gather" in program.graph.ops:
        return None
    return Mender(routine, launch, most_steps, is_derivative=is_derivative)
