"""A region's conditional on tensors: by rows where values can be read, and as an operator or a branch for tracers."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from symnet.trained_ops.devices import has_float64

from ...environment import float_flags
from ...environment.garbage_collection import collector_paused
from ...environment.torch_internals import dispatch_modes, holds_values, is_eager, is_recorded
from ...ir.attributes import Element
from ...ir.graph import Graph, Node
from ...ir.masking import mask_branches
from ...lower.passes.overflow_fallback import Region
from ...lower.passes.range_loss import widths_exceeded
from ...lower.passes.scaling import WAYS, agreed
from ...runtime import tensors
from .code_writer import CodeWriter
from .in_place import COPYING, IN_PLACE

# The operands by slot; None for one that is not read.
Operands: TypeAlias = Sequence[Any]
Results: TypeAlias = Sequence[Tensor]
# `(module, like, first, operands) -> outputs`. `first` is `like` if all `input`s have its shape, and else None.
Code: TypeAlias = Callable[..., Results]
# What torch.compile has met. Its graphs name them by their places, and may outlive their modules.
_COMPILED: list["Fallback"] = []


def tensor_code(graph: Graph, unit_code: Any = None, *, sets_flags: bool = False) -> Code:
    """For a graph whose leaves carry slots. A `parameter` is cast, and an `argument` is taken as it is."""

    def external(writer: CodeWriter, node: Node, args: list[str]) -> Any:
        if node.args:
            return unit_code(writer, node, args)
        operand = f"x[{int(node.attr.slot)}]"
        return writer.hoist(operand if node.op != "parameter" else f"{writer.refer(tensors.cast)}({operand}, like)")

    writer = CodeWriter(external, sets_flags=sets_flags)
    with collector_paused():
        steps = f"{writer.refer(_STEPS)}[first is not None]"
        names = writer.write(graph, overwriting=None if unit_code else lambda: steps)
        return writer.function("rows", "self, like, first, x", (), f"({''.join(f'{name}, ' for name in names)})")


_STEPS = (COPYING, IN_PLACE)


def holds_nan(result: Tensor) -> bool:
    # The first is the quicker to call, and the second to run.
    return not torch.equal(result, result) if result.numel() < 4096 else math.isnan(result.sum().item())


def narrowed(whole: Tensor, shape: Sequence[int]) -> Tensor:
    """A result that has fewer axes is the same along the others."""
    if whole.shape == shape:
        return whole
    return whole[(0,) * (whole.ndim - len(shape))][tuple(map(slice, shape))]


def _in_rows(mask: Tensor, operands: Operands, old: Results, compute: Callable[..., Results]) -> Results:
    """`old`, but in the rows of `mask` what `compute` gives from those rows of the operands and of `old`."""
    # A trace or a CUDA graph is run again on other values, and a subclass may not have shapes that depend on values.
    is_blind = is_recorded() or (mask.is_cuda and torch.cuda.is_current_stream_capturing())
    if not (is_blind or mask.any()):
        return old
    mask = torch.broadcast_tensors(mask, *old, *(value for value in operands if value is not None))[0]
    if is_blind or not holds_values(mask, *old) or mask.all():
        merged = [torch.where(mask, *pair) for pair in zip(compute(operands, old), old, strict=True)]
    else:
        rows = mask.nonzero(as_tuple=True)
        some = [[x if x is None or not x.ndim else x.expand(mask.shape)[rows] for x in xs] for xs in (operands, old)]
        pairs = zip(old, compute(*some), strict=True)
        merged = [
            before.expand(mask.shape).to(after.dtype, copy=True).index_put_(rows, after) for before, after in pairs
        ]
    return [narrowed(whole, before.shape) for whole, before in zip(merged, old, strict=True)]


@functools.cache
def _agreement() -> Code:
    graph = Graph()
    value, *trials = (graph.add("input", (), Element(slot)) for slot in range(1 + len(WAYS[0])))
    graph.outputs = (agreed(trials, value),)
    return tensor_code(graph)


def limits(approaching: Code, module: Any, like: Tensor, operands: Operands, values: Results) -> Results:
    """`values`, with their limits in place of NaN. The ways to the point lie along a new first axis."""
    rank = max(value.ndim for value in operands if value is not None)
    ways = [torch.stack([like.new_full((1,) * rank, entry) for entry in way]) for way in WAYS]
    trials = (
        torch.broadcast_tensors(trial, ways[0])[0] for trial in approaching(module, like, None, (*operands, *ways))
    )
    return [_agreement()(None, like, None, (old, *new.unbind()))[0] for old, new in zip(values, trials, strict=True)]


class Fallback:
    """A region's values. Each form of its graph becomes code when a call first needs it.

    With `units`, which are how a graph becomes calls of units and the code for one call, the module's units do the
    arithmetic.
    """

    def __init__(self, region: Region, units: tuple[Callable[[Graph], Graph], Any] | None = None) -> None:
        self.region, self._units = region, units
        self.alarms = float_flags.ANY if region.is_derivative else float_flags.OUT_OF_RANGE
        self.widths_exceeded = widths_exceeded(region.graph)
        self._checked = functools.cache(self._build_checked)

    def code(self, graph: Graph, *, sets_flags: bool = False, masks: bool = False) -> Code:
        graph = self._units[0](graph) if self._units else graph
        unit_code = self._units and self._units[1]
        return tensor_code(mask_branches(graph) if masks else graph, unit_code, sets_flags=sets_flags)

    @functools.cached_property
    def _plain(self) -> Code:
        return self.code(self.region.graph)

    @functools.cached_property
    def flagging(self) -> Code:
        graph, with_kernels = self.region.graph, self.region.with_kernels
        return self.code(with_kernels(graph, self.region.is_derivative) if with_kernels else graph, sets_flags=True)

    @functools.cached_property
    def stepwise(self) -> Code:
        """The graph without a fallback, for autograd to follow step by step."""
        return self.code(self.region.graph, masks=True)

    @functools.cached_property
    def _extended(self) -> Code:
        return self.code(self.region.extended())

    @functools.cached_property
    def _approaching(self) -> Code:
        return self.code(self.region.approaching())

    def _build_checked(self, width: int, with_values: bool) -> Code | None:
        with collector_paused():
            graph = self.region.checked(width)
        if graph and not with_values:
            graph.outputs = graph.outputs[-1:]
        return tensor_code(graph) if graph else None

    def suspects(self, like: Tensor, operands: Operands) -> Tensor | None:
        """The rows to compute again; None if there can be none."""
        check = self._checked(like.element_size(), False)
        return check and check(None, like, None, [x if x is None else x.detach() for x in operands])[0]

    def by_flags(self, module: Any, like: Tensor, first: Tensor | None, operands: Operands, rows: int) -> Results:
        """For about so many `rows` of plain tensors on the CPU, whose flags spare most calls the check."""
        if self.widths_exceeded and like.element_size() in self.widths_exceeded:
            return self._redone(module, like, operands)
        results, flags = float_flags.run(self.flagging, module, like, first, operands, rows)
        # A NaN that comes in as an operand sets no flag.
        if flags & self.alarms or (self.region.seeds and any(map(holds_nan, results))):
            return self.corrected(module, like, operands, results)
        return results

    def values(self, module: Any, like: Tensor, operands: Operands) -> Results:
        """For tensors of any kind, outside autograd and `torch.func`."""
        given = [x for x in operands if x is not None]
        if like.is_cpu and not dispatch_modes() and all(map(is_eager, (like, *given))):
            return self.by_flags(module, like, None, operands, max((x.numel() for x in given), default=0))
        check = None if like.is_meta else self._checked(like.element_size(), True)
        if not check or (self._units and not is_recorded()):
            results = self._plain(module, like, None, operands)
            return self.corrected(module, like, operands, results) if check else results
        *results, mask = check(None, like, None, operands)
        if not is_recorded():
            return self.corrected(module, like, operands, results, mask)
        _COMPILED.extend([self] * (self not in _COMPILED))
        results, operands = [result.clone() for result in results], [like if x is None else x for x in operands]
        torch.ops.symnet.recompute(_COMPILED.index(self), mask, operands, results)
        return results

    def corrected(
        self, module: Any, like: Tensor, operands: Operands, results: Results, mask: Tensor | None = None
    ) -> Results:
        """`results`, with the rows that need it computed again."""
        mask = self.suspects(like, operands) if mask is None else mask
        if mask is None:
            return results
        return _in_rows(mask, operands, results, lambda some, _: self._redone(module, like, some))

    def _redone(self, module: Any, like: Tensor, operands: Operands) -> Results:
        """What float32 cannot hold is tried in float64, and what that cannot on mantissas and exponents."""
        has_doubles = has_float64(like.device)
        wide = torch.empty((), dtype=torch.float64, device=like.device if has_doubles else "cpu")
        operands = [operand if operand is None else operand.to(wide.device).double() for operand in operands]
        if like.dtype is not torch.float64:
            results = self.values(module, wide, operands)
        else:
            results = self._extended(module, wide, None, operands)
            if self.region.is_derivative and self.region.arity:
                is_nan = functools.reduce(torch.logical_or, [result.isnan() for result in results])
                results = _in_rows(
                    is_nan, operands, results, functools.partial(limits, self._approaching, module, wide)
                )
        # Gradients stay in float64, for a parameter that is. Autograd rounds the others.
        dtype = torch.float64 if self.region.seeds and has_doubles else like.dtype
        return [result.to(dtype).to(like.device) for result in results]


def _recompute(key: int, mask: Tensor, operands: list[Tensor], results: list[Tensor]) -> None:
    if mask.any():
        with torch.no_grad():
            better = _COMPILED[key].corrected(None, results[0].new_empty(()), operands, results, mask)
            for result, new in zip(results, better, strict=True):
                result.copy_(new)


# torch.compile builds the check, and calls this for the rest. The extended form would take it ten times as long.
torch.library.define(
    "symnet::recompute",
    "(int key, Tensor mask, Tensor[] operands, Tensor(a!)[] results) -> ()",
    tags=(torch.Tag.cudagraph_unsafe,),
)
torch.library.impl("symnet::recompute", "CompositeExplicitAutograd", _recompute)
torch.library.register_fake("symnet::recompute", lambda *_: None)
