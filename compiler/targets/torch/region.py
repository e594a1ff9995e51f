"""A region under autograd and `torch.func`: one node, whose derivatives are the calls of other regions."""

import copy
import dataclasses
import functools
import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from symnet.trained_ops.devices import has_float64
from symnet.trained_ops.errors import UnsupportedError

from ...environment import float_flags
from ...environment.float_flags import THREADED, clear, raised
from ...environment.garbage_collection import collector_paused
from ...environment.torch_internals import (
    bare_apply,
    constant_for_dynamo,
    dispatch_modes,
    forward_mode_enabled,
    has_saving_hooks,
    holds_values,
    in_forward_mode,
    is_eager,
    is_exporting_to_onnx,
    is_functionalizing,
    is_legacy_batched,
    is_recorded,
    is_tracing,
    outside_dynamo,
    physical,
)
from ...ir.attributes import Element
from ...ir.derivative import dependents
from ...ir.graph import Graph, Node, walk
from ...ir.record import OPERATORS
from ...lower.passes.overflow_fallback import Region, has_domain
from .exporting import exported
from .overflow_fallback import Code, Fallback, Operands, Results, holds_nan, tensor_code

# Each choice of operands, and of results, has an adjoint of its own. This many are kept.
_MOST_CHOICES = 64
_BY_KEY: "weakref.WeakValueDictionary[int, RegionCall]" = weakref.WeakValueDictionary()
_is_dynamo_compiling, _is_grad_enabled = torch.compiler.is_dynamo_compiling, torch.is_grad_enabled


def _slots_read(roots: Sequence[Node]) -> set[int]:
    return {node.attr.slot for node in walk(roots) if OPERATORS[node.op].reads_tensor}


def _by_key(key: int, like: Tensor, *operands: Tensor) -> tuple[Tensor, ...]:
    return tuple(_BY_KEY[key].call(None, like, None, operands, 0))


@constant_for_dynamo
def _allow_in_graph() -> bool:
    # Only now, because it takes a second to import dynamo.
    return bool(torch.compiler.allow_in_graph(_by_key))


class RegionCall:
    """Calls a region in whatever way torch is computing. `units` are those of `Fallback`."""

    def __init__(self, region: Region, units: Any = None) -> None:
        self.region, self.fallback = region, Fallback(region, units)
        # For tracers, which are given the units' weights as numbers.
        self.folded: RegionCall = RegionCall(region) if units else self
        self.key = id(self.folded)
        _BY_KEY[self.key] = self.folded
        self._has_only_inputs = "parameter" not in region.graph.ops and not region.seeds
        self.pullback = functools.lru_cache(_MOST_CHOICES)(self._derive)
        self.tangent = functools.lru_cache(_MOST_CHOICES)(self._derive_tangent)

    def _derive(self, needs: tuple[bool, ...]) -> "_Pullback | None":
        try:
            with collector_paused():
                return _Pullback(self.fallback, {slot for slot, is_needed in enumerate(needs) if is_needed})
        except UnsupportedError:
            # Autograd raises this only if that gradient is really asked for.
            return None

    def _derive_tangent(self, wanted: tuple[int, ...]) -> tuple["RegionCall", list[int]]:
        with collector_paused():
            region, positions = self.region.tangent(wanted)
        return RegionCall(region), positions

    @functools.cached_property
    def slots_by_output(self) -> list[int]:
        """A bit for each operand that an output depends on."""
        bits: dict[Node, int] = {}
        for node in self.region.graph.ordered():
            own = 1 << node.attr.slot if OPERATORS[node.op].reads_tensor else 0
            bits[node] = functools.reduce(operator.or_, (bits[arg] for arg in node.args), own)
        return [bits[output] for output in self.region.graph.outputs]

    def call(self, module: Any, like: Tensor, first: Tensor | None, operands: Operands, rows: int) -> Results:
        """For about so many `rows`. `first` is `like` if the inputs are plain tensors of its shape and dtype."""
        if first is not None and self._has_only_inputs and is_eager(like) and not dispatch_modes():
            is_plain = like.is_cpu and not in_forward_mode()
        elif _is_dynamo_compiling() and _allow_in_graph():
            return _by_key(self.key, like, *operands)
        else:
            is_plain = like.is_cpu and holds_values(like, *[x for x in operands if x is not None])
        if _is_grad_enabled():
            for x in operands:
                if x is not None and x.requires_grad:
                    return self._recorded(module, like, first, operands, rows, is_plain)
        if not is_plain:
            return self._in_any_mode(module, like, operands)
        fallback = self.fallback
        if first is None or rows >= THREADED or not self._has_only_inputs or fallback.widths_exceeded:
            return fallback.by_flags(module, like, first, operands, rows)
        # The same, written out: in a small call each call of a function counts.
        clear(fallback.alarms)
        results = fallback.flagging(module, like, first, operands)
        return fallback.corrected(module, like, operands, results) if raised(fallback.alarms) else results

    def _recorded(
        self, module: Any, like: Tensor, first: Tensor | None, operands: Operands, rows: int, is_plain: bool
    ) -> Results:
        if pullback := self.pullback(tuple([x is not None and x.requires_grad for x in operands])):
            try:
                # Hooks on saved tensors, as for a checkpoint, are there to see all that is kept.
                if not is_plain or has_saving_hooks():
                    return self._in_any_mode(module, like, operands)
                results: Results = _apply_eagerly((pullback, module, like, first, rows), *operands)
                return results
            except RuntimeError:
                # These cannot be saved, and autograd may not need to.
                if not any(x is not None and x.is_inference() for x in operands):
                    raise
        return self.fallback.stepwise(module, like, None, operands)

    def _in_any_mode(self, module: Any, like: Tensor, operands: Operands) -> Results:
        if self.fallback.widths_exceeded == (like.element_size(),) and has_float64(like.device):
            wide = [x if x is None else x.double() for x in operands]
            return [result.to(like.dtype) for result in self.call(module, like.double(), None, wide, 0)]
        # `functionalize` has no rule for an autograd.Function.
        if torch.compiler.is_exporting() or is_tracing() or is_functionalizing():
            call = exported(self.region, like.dtype, is_exporting_to_onnx())
            return call(
                like, [like.new_zeros(()) if x is None else x for x in operands], getattr(module, "training", False)
            )
        if any(x is not None and is_legacy_batched(x) for x in operands):
            # These hide their values, and whether they need a gradient.
            return self.fallback.stepwise(module, like, None, operands)
        callee = self.folded if is_recorded() else self
        results: Results = _AnyMode.apply(_Call(callee, module, like.dtype, like.device), *operands)  # type: ignore[no-untyped-call]
        return results

    def observed(self, module: Any, like: Tensor, first: Tensor | None, operands: Operands, rows: int) -> Results:
        """For units with hooks, which tracers and autograd have to reach unless a row needs the fallback."""
        if not (torch.compiler.is_compiling() or is_recorded() or like.is_meta):
            mask = self.fallback.suspects(like, operands)
            if mask is not None and physical(mask).any():
                return self.call(module, like, first, operands, rows)
        return self.fallback.stepwise(module, like, None, operands)


class _Pullback:
    """The backward pass to one choice of operands."""

    def __init__(self, fallback: Fallback, wanted: set[int]) -> None:
        self.fallback, self._wanted, region = fallback, wanted, fallback.region
        self._adjoint = functools.lru_cache(_MOST_CHOICES)(self._derive)
        graph = region.graph
        varying = dependents(graph.ordered(), region.leaves(graph, wanted))
        # As in torch, the derivative of a derivative that is flat, such as that of abs, is 0 and not an error.
        self.live = tuple(i for i, output in enumerate(graph.outputs) if output in varying or region.seeds)
        self.outputs, self.constant = len(graph.outputs), [i for i in range(len(graph.outputs)) if i not in self.live]
        self.saved, self.has_shortcut = [False] * region.arity, False
        if self.live:
            _, slots, flat, reads = self._adjoint(self.live)
            # As in torch, operands whose values no gradient depends on may be changed before the backward pass.
            self.saved = reads[: region.arity]
            self.has_shortcut = bool(slots) and not (flat or fallback.widths_exceeded or region.with_kernels)
            # From (None, *the adjoint's results) to what `backward` gives.
            self.arrange = operator.itemgetter(
                0, *(slots.index(i) + 1 if i in slots else 0 for i in range(region.arity))
            )
        self.saves_all = all(self.saved)
        # Otherwise a NaN can only have come in with its row, and can only go back to it.
        self.looks_for_nan = self.outputs > 1 or "parameter" in graph.ops or any(map(has_domain, graph.ordered()))

    def _derive(self, seeded: tuple[int, ...]) -> tuple[RegionCall, list[int], list[int], list[bool]]:
        """The adjoint; the slots that it gives; those whose gradient is all zero; and which operands it reads."""
        region = self.fallback.region
        adjoint, slots = region.adjoint(self._wanted, seeded)
        reached = {region.graph.outputs[position] for position in seeded}
        for node in reversed(region.graph.ordered()):
            if node in reached and (region.seeds or not OPERATORS[node.op].stops_gradients):
                reached.update(node.args)
        leaves = reached & region.leaves(region.graph, self._wanted)
        flat, read = (
            [leaf.attr.slot for leaf in leaves if leaf.attr.slot not in slots],
            _slots_read(adjoint.graph.outputs),
        )
        return RegionCall(adjoint), slots, flat, [slot in read for slot in range(adjoint.arity)]

    @functools.cached_property
    def shortcut(self) -> tuple[Code, Code]:
        """For the usual call, in which nothing leaves the range, and the backward pass reuses the forward's values.

        The first gives the outputs, then the values that are kept. The second takes the operands, seeds and those.
        """
        primal, adjoint = copy.copy(self.fallback.region.graph), self._adjoint(self.live)[0].region
        # A copy, since nodes are added to it.
        graph = adjoint.graph.rewrite(lambda *_: None)
        # The primal's nodes as the adjoint has them, and whether each has the shape of the inputs.
        copies, is_whole = dict[Node, Node](), dict[Node, bool]()
        for node in primal.ordered():
            copies[node] = graph.rebuild(node, tuple(copies[arg] for arg in node.args))
            varying = [is_whole[arg] for arg in node.args if arg in is_whole]
            if varying or OPERATORS[node.op].reads_tensor:
                is_whole[node] = all(varying) and node.op != "parameter"
        # A result is its caller's to overwrite.
        steps = is_whole.keys() - primal.outputs
        shared = {copies[node]: node for node in steps if node.args and not OPERATORS[node.op].several_results}
        kept = list(dict.fromkeys(arg for node in walk(graph.outputs, shared) for arg in node.args if arg in shared))
        slots = {node: slot for slot, node in enumerate(kept, adjoint.arity)}

        def rule(new: Graph, node: Node, args: tuple[Node, ...]) -> Node | None:
            if node not in slots:
                return None
            is_input = is_whole[shared[node]] and not OPERATORS[node.op].is_condition
            return new.add("input" if is_input else "argument", (), Element(slots[node]))

        primal.outputs = (*primal.outputs, *(shared[node] for node in kept))
        return self.fallback.code(primal, sets_flags=True), tensor_code(graph.rewrite(rule), sets_flags=True)

    @outside_dynamo
    def gradients(self, operands: Operands, seeds: Sequence[Any], shapes: Sequence[Any], shape: Any = None) -> Any:
        """What `backward` gives. `shape` is that of the inputs, if they have one.

        A result that was not used sends nothing back, and one with fewer axes must not count once for each row.
        """
        groups: dict[str, list[int]] = defaultdict(list)
        for position in self.live:
            if (seed := seeds[position]) is not None:
                # Symbolic sizes have no hash.
                is_apart = is_legacy_batched(seed) and len(self.live) < _MOST_CHOICES
                groups[f"{position}" if is_apart else f"{seed.shape}{seed.dtype}"].append(position)
        totals: list[Tensor | None] = [None] * len(operands)
        for group in groups.values():
            adjoint, slots, flat, reads = self._adjoint(tuple(group))
            # The seeds of `is_grads_batched` hide their values, so they multiply the gradient for a seed of 1.
            seed = seeds[group[0]]
            is_hidden = len(group) == 1 and is_legacy_batched(seed)
            like = torch.ones(seed.shape, dtype=seed.dtype, device=seed.device) if is_hidden else seed
            given = (*operands, like, *(seeds[position] for position in group[1:]))
            given = tuple([x if is_read else None for x, is_read in zip(given, reads, strict=True)])
            results = (
                adjoint.call(None, like, like if like.shape == shape else None, given, like.numel()) if slots else ()
            )
            for slot, term in (*zip(slots, results, strict=True), *((slot, torch.zeros_like(like)) for slot in flat)):
                term = torch.where((seed == 0) & ~term.isfinite(), 0, term) * seed if is_hidden else term
                term = term.sum_to_size(shapes[slot]) if len(groups) > 1 else term
                totals[slot] = term if (total := totals[slot]) is None else total + term
        return None, *totals


class _Eager(torch.autograd.Function):
    """For plain tensors on the CPU. In a small call each line of Python counts."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *operands: Any) -> tuple[Tensor, ...]:
        pullback, module, like, first, rows = call
        fallback, count, kept = pullback.fallback, pullback.outputs, None
        if pullback.has_shortcut:
            values, flags = float_flags.run(pullback.shortcut[0], module, like, first, operands, rows)
            results = values[:count]
            has_nan = (pullback.looks_for_nan or first is None) and any(map(holds_nan, results))
            if flags & fallback.alarms or (has_nan and fallback.region.seeds):
                results = tuple(fallback.corrected(module, like, operands, results))
            elif not has_nan:
                kept = values[count:]
        else:
            results = tuple(fallback.by_flags(module, like, first, operands, rows))
        # Attributes are set directly, which is all that `save_for_backward` and its like would do.
        ctx.to_save = operands if pullback.saves_all else _saved(operands, pullback.saved)
        ctx.materialize_grads = False
        shapes = count > 1 and [x if x is None else x.shape for x in operands]
        ctx.state = [pullback, kept, None if first is None else like.shape, shapes, like.dtype]
        if pullback.constant:
            ctx.mark_non_differentiable(*[results[position] for position in pullback.constant])
        return results  # type: ignore[return-value]

    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> Any:
        pullback, kept, shape, shapes, dtype = state = ctx.state
        # Autograd would not free what is kept. A second pass does without.
        operands, state[1] = ctx.saved_tensors, None
        live = [seeds[position] for position in pullback.live] if pullback.constant else seeds
        if kept is not None and not torch.is_grad_enabled() and holds_values(*live):
            like = live[0]
            if len(live) == 1 or all(seed.shape == like.shape for seed in live):
                first, given = like if like.shape == shape else None, (*operands, *live, *kept)
                results, flags = float_flags.run(pullback.shortcut[1], None, like, first, given, like.numel())
                if not flags:
                    return pullback.arrange((None, *results))
        return pullback.gradients(_like_seeds(operands, seeds, dtype), seeds, shapes, shape)


def _saved(operands: Operands, reads: Sequence[bool]) -> tuple[Any, ...]:
    return tuple([x if is_read else None for x, is_read in zip(operands, reads, strict=True)])


def _like_seeds(operands: Operands, seeds: Sequence[Any], dtype: torch.dtype) -> Operands:
    """A gradient that was computed again stays in float64, so its own seed is wider than the operands."""
    is_wider = any(seed is not None and seed.dtype is not dtype for seed in seeds)
    return [x if x is None else x.double() for x in operands] if is_wider else operands


@dataclasses.dataclass(frozen=True)
class _Call:
    callee: RegionCall
    module: Any
    dtype: torch.dtype
    device: torch.device

    def like(self) -> Tensor:
        return torch.empty((), dtype=self.dtype, device=self.device)


class _AnyMode(torch.autograd.Function):
    """Takes a call below `torch.func`'s transforms, and tells them and torch.compile of its derivatives."""

    @staticmethod
    def forward(call: _Call, *operands: Any) -> tuple[Tensor, ...]:
        results = call.callee.fallback.values(call.module, call.like(), operands)
        # Autograd needs distinct tensors.
        seen = set(map(id, operands))
        return tuple(x.clone() if id(x) in seen or seen.add(id(x)) else x for x in results)  # type: ignore[func-returns-value]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.call, *operands = inputs
        needs = tuple(ctx.needs_input_grad[1:])
        ctx.pullback = ctx.call.callee.pullback(needs) if True in needs else None
        ctx.shapes, ctx.results = [x if x is None else x.shape for x in operands], [(x.shape, x.dtype) for x in output]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(_saved(operands, ctx.pullback.saved) if ctx.pullback else ()))
        ctx.save_for_forward(*operands)

    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> Any:
        wanted = {slot for slot, is_needed in enumerate(ctx.needs_input_grad[1:]) if is_needed}
        # The second raises the error for a derivative that has no formula.
        pullback = ctx.pullback or _Pullback(ctx.call.callee.fallback, wanted)
        return pullback.gradients(_like_seeds(ctx.saved_tensors, seeds, ctx.call.dtype), seeds, ctx.shapes)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Tensor, ...]:
        wanted = tuple(slot for slot, tangent in enumerate(tangents) if tangent is not None)
        (callee, positions), like = ctx.call.callee.tangent(wanted), ctx.call.like()
        # torch calls this with forward mode off, which would make jacfwd(jacfwd(f)) zero.
        with forward_mode_enabled(True):
            given = [*ctx.saved_tensors, *(tangents[slot] for slot in wanted)]
            unpack: Any = torch.autograd.forward_ad.unpack_dual
            given = [x if x is None or is_legacy_batched(x) else unpack(x, level=0).primal for x in given]
            found = dict(zip(positions, callee.call(None, like, None, given, 0) if positions else (), strict=True))
            return tuple(
                found[i].to(dtype).expand(shape).contiguous() if i in found else like.new_zeros(shape, dtype=dtype)
                for i, (shape, dtype) in enumerate(ctx.results)
            )

    @staticmethod
    def vmap(_: Any, axes: Sequence[Any], call: _Call, *operands: Any) -> tuple[Any, Any]:
        pairs = list(zip(operands, axes[1:], strict=True))
        ranks = [0 if x is None else x.ndim - (axis is not None) for x, axis in pairs]
        # The mapped axis goes before all others, so that it broadcasts with none.
        moved = [
            x if axis is None else x.movedim(axis, 0)[:, *[None] * (max(ranks) - rank)]
            for (x, axis), rank in zip(pairs, ranks, strict=True)
        ]
        results, mapped = list(call.callee.call(call.module, call.like(), None, moved, 0)), []
        for position, bits in enumerate(call.callee.slots_by_output):
            slots = [slot for slot in range(len(pairs)) if bits >> slot & 1]
            mapped.append(0 if any(pairs[slot][1] is not None for slot in slots) else None)
            if mapped[-1] is not None:
                results[position] = results[position].flatten(0, max(ranks) - max(ranks[slot] for slot in slots))
        return tuple(results), tuple(mapped)


_apply_eagerly: Callable[..., Any] = bare_apply(_Eager)
