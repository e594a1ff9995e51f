"""Autograd for a `Rescue`: one node, whose backward pass is the rescue of the adjoint graph, and so on to any order."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from symnet.errors import UnsupportedError

from ...ir.attributes import Element
from ...ir.derivative import dependents, pull_back
from ...ir.graph import Graph, Node
from ...ir.record import OPERATORS
from ...lower.passes.expansion import expand_composites
from ...lower.passes.masking import mask_branches
from ...operators.holomorphic import with_real_calls
from ...runtime.garbage_collection import collector_paused
from ...runtime.torch_internals import bare_apply, holds_values, outside_dynamo
from .rescue import Operands, Rescue, Results, slots_read, tensor_code

# Each choice of operands, and of results, has an adjoint of its own. This many are kept.
_MOST_CHOICES = 64


def _leaves(graph: Graph, slots: Collection[int]) -> set[Node]:
    return {node for node in graph.nodes if OPERATORS[node.op].reads_tensor and node.attr.slot in slots}


def _gradients(
    graph: Graph, source: Graph, seeds: dict[int, Node], wanted: Collection[int], *, gated: bool = False
) -> dict[int, Node]:
    """By slot, and built in `graph`. A `gated` seed of 0 sends nothing back, whatever slopes it would meet."""
    copies: dict[Node, Node] = {}
    for node in source.ordered():
        copies[node] = graph.rebuild(node, tuple(copies[arg] for arg in node.args))
    pairs = [
        (copies[source.outputs[position]], seed.call("ne", 0).select(seed, 0) if gated else seed)
        for position, seed in seeds.items()
    ]
    return {leaf.attr.slot: value for leaf, value in pull_back(pairs, _leaves(graph, wanted)).items()}


def adjoint_rescue(primal: Rescue, wanted: Collection[int], seeded: Sequence[int]) -> tuple[Rescue, list[int]]:
    """From the operands and then the `seeded` outputs' gradients, to the gradients of the slots that it lists."""

    def start() -> tuple[Graph, dict[int, Node]]:
        graph = Graph()
        return graph, {
            output: graph.add("input", (), Element(slot)) for slot, output in enumerate(seeded, primal.arity)
        }

    def finish(graph: Graph, gradients: dict[int, Node]) -> Graph:
        graph.outputs = tuple(gradients.get(slot) or graph.constant(0) for slot in slots)
        return with_real_calls(expand_composites(graph))

    def careful() -> Graph:
        graph, seeds = start()
        # The slope by an earlier seed is not 0 where that seed is.
        by_seeds = _gradients(graph, primal.graph, seeds, primal.seeds.intersection(wanted), gated=True)
        return finish(graph, _gradients(graph, primal.careful(), seeds, wanted, gated=True) | by_seeds)

    graph, seeds = start()
    gradients = _gradients(graph, primal.graph, seeds, wanted)
    slots, arity = sorted(gradients), primal.arity + len(seeded)
    every_seed = primal.seeds.union(range(primal.arity, arity))
    return Rescue(finish(graph, gradients), arity, is_derivative=True, seeds=every_seed, careful=careful), slots


class Region:
    """Calls a rescue under autograd."""

    def __init__(self, rescue: Rescue) -> None:
        self.rescue = rescue
        self._pullback = functools.lru_cache(_MOST_CHOICES)(self._derive)

    def _derive(self, needs: tuple[bool, ...]) -> "_Pullback | None":
        try:
            return _Pullback(self.rescue, {slot for slot, is_needed in enumerate(needs) if is_needed})
        except UnsupportedError:
            # Autograd raises this only if that gradient is really asked for.
            return None

    @functools.cached_property
    def traceable(self) -> Callable[..., Results]:
        """The graph as it is, for autograd and for tracers to follow step by step."""
        units = self.rescue.units
        return tensor_code(mask_branches(units.graph if units else self.rescue.graph), units and units.code)

    def __call__(
        self, module: Any, like: Tensor, first: Tensor | None, operands: Operands, rows: int, has_nan: bool = False
    ) -> Results:
        """As `Rescue.compute`."""
        needs = tuple([x is not None and x.requires_grad for x in operands]) if torch.is_grad_enabled() else ()
        if True not in needs:
            return self.rescue.compute(module, like, first, operands, rows, has_nan)
        if pullback := self._pullback(needs):
            try:
                results: Results = _apply((pullback, module, like, first, rows, has_nan), *operands)
                return results
            except RuntimeError:
                # These cannot be saved, and autograd may not need to.
                if not any(x is not None and x.is_inference() for x in operands):
                    raise
        return self.traceable(module, like, None, operands)


class _Pullback:
    """The backward pass to one choice of operands."""

    def __init__(self, rescue: Rescue, wanted: set[int]) -> None:
        self.rescue, self._wanted = rescue, wanted
        self._adjoint = functools.lru_cache(_MOST_CHOICES)(self._derive)
        graph = rescue.graph
        varying = dependents(graph.ordered(), _leaves(graph, wanted))
        # As in torch, the derivative of a slope that is flat, such as that of abs, is 0 and not an error.
        live = tuple(i for i, output in enumerate(graph.outputs) if output in varying or rescue.seeds)
        self.constant = sorted(set(range(len(graph.outputs))).difference(live))
        # As in torch, operands whose values no gradient depends on may be changed before the backward pass.
        read = set(slots_read(self._adjoint(live)[0].rescue.graph))
        self.saved = [slot in read for slot in range(rescue.arity)]

    @outside_dynamo
    def _derive(self, seeded: tuple[int, ...]) -> tuple[Region, list[int], list[int], list[bool]]:
        """The adjoint; the slots that it gives; those whose gradient is all zero; and which operands it reads."""
        with collector_paused():
            adjoint, slots = adjoint_rescue(self.rescue, self._wanted, seeded)
        graph = self.rescue.graph
        reached = {graph.outputs[position] for position in seeded}
        for node in reversed(graph.ordered()):
            if node in reached and (self.rescue.seeds or not OPERATORS[node.op].stops_gradients):
                reached.update(node.args)
        flat = [leaf.attr.slot for leaf in reached & _leaves(graph, self._wanted) if leaf.attr.slot not in slots]
        read = set(slots_read(adjoint.graph))
        return Region(adjoint), slots, flat, [slot in read for slot in range(adjoint.arity)]

    def gradients(self, ctx: Any, operands: Operands, seeded: tuple[int, ...], seeds: Sequence[Tensor]) -> list[Any]:
        """For seeds of one shape and dtype. The gradients have that shape too, and autograd sums them."""
        region, slots, flat, reads = self._adjoint(seeded)
        like, gradients = seeds[0], list[Any]([None] * len(operands))
        operands = [x if is_read else None for x, is_read in zip((*operands, *seeds), reads, strict=True)]
        if like.dtype is not ctx.dtype:
            operands = [x if x is None else x.to(like.dtype) for x in operands]
        if not slots:
            results: Results = ()
        elif holds_values(*seeds):
            results = region(None, like, like if like.shape == ctx.shape else None, operands, like.numel(), ctx.has_nan)
        else:
            results = _followed(region, like, operands)
        for slot, result in zip(slots, results, strict=True):
            gradients[slot] = result
        for slot in flat:
            gradients[slot] = torch.zeros_like(like)
        return gradients

    def by_shape(self, ctx: Any, operands: Operands, seeds: Sequence[Tensor | None]) -> list[Any]:
        """A result that was not used sends nothing back, and one with fewer axes must not count once for each row."""
        groups: dict[Any, list[int]] = defaultdict(list)
        for position, seed in enumerate(seeds):
            if seed is not None:
                groups[seed.shape, seed.dtype].append(position)
        parts = [self.gradients(ctx, operands, tuple(group), [seeds[i] for i in group]) for group in groups.values()]  # type: ignore[misc]
        if len(parts) == 1:
            return parts[0]
        sums = (
            [part[slot].sum_to_size(shape) for part in parts if part[slot] is not None]
            for slot, shape in enumerate(ctx.shapes)
        )
        return [functools.reduce(torch.add, terms) if terms else None for terms in sums]


@outside_dynamo
def _followed(region: Region, like: Tensor, operands: Operands) -> Results:
    return region.traceable(None, like, None, operands)


class Formula(torch.autograd.Function):
    """The backward pass computes the values again, which costs less than recording each step."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *operands: Any) -> tuple[Tensor, ...]:
        pullback, module, like, first, rows, has_nan = call
        results = pullback.rescue.compute(module, like, first, operands, rows, has_nan)
        ctx.pullback, ctx.dtype, ctx.shape = pullback, like.dtype, None if first is None else like.shape
        # Attributes are set directly, which is all that `save_for_backward` and its like would do.
        ctx.to_save = tuple([x if is_saved else None for x, is_saved in zip(operands, pullback.saved, strict=True)])
        ctx.materialize_grads = False
        if len(results) > 1:
            ctx.shapes = [x if x is None else x.shape for x in operands]
        ctx.has_nan = has_nan or (like.is_cpu and math.isnan(sum([result.sum().item() for result in results])))
        if pullback.constant:
            ctx.mark_non_differentiable(*[results[position] for position in pullback.constant])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        if len(seeds) > 1:
            return None, *ctx.pullback.by_shape(ctx, ctx.saved_tensors, seeds)
        if seeds[0] is None:
            return (None,) * len(ctx.needs_input_grad)
        return None, *ctx.pullback.gradients(ctx, ctx.saved_tensors, (0,), seeds)


_apply = bare_apply(Formula)
