"""Autograd for a native call: adjoint kernels, which are differentiable in turn, and the torch code for all else."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...environment.torch_internals import bare_apply, materialized, outside_dynamo
from ...runtime.tensors import gather
from ..torch.code_writer import CodeWriter
from ..torch.loops import subroutine_call
from .adjoint import adjoint_of, port_read, varying_nodes
from .driver import Launch, LaunchPlan, LaunchPlans, Need, Role
from .gathers import gathered
from .kernel import Kernel
from .overflow_fallback import KernelFallback, column_of, noticing_nan
from .routine import NoKernel, Routine
from .toolchain import BuildError

# Each choice of operands, and of results, has an adjoint of its own. Past this many, the torch code takes over.
_MOST_CHOICES = 16
# An adjoint holds the forward steps, and about two more for each.
_ADJOINT_GROWTH = 4
Gradients = Sequence[Tensor | None]
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling


def _entries_at(table: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """As `gather`, in the few operations that batched seeds allow."""
    place = torch.zeros((), dtype=torch.long)
    for index, size in zip(indices, table.shape, strict=True):
        place = place * size + index.long()
    return table.reshape(-1).index_select(0, place.reshape(-1)).reshape(place.shape)


def _splitting(saved: Sequence[int], unsaved: Sequence[int], needs: bytes) -> tuple[Callable[..., Any], ...]:
    """`operands -> (saved, unsaved)` and its inverse. Written out, since loops would cost as much as a small kernel."""
    first = "".join(f"x{port}, " for port in saved)
    second = "".join(f"x{port}, " for port in unsaved)
    # The adjoint still takes its shapes from these. With their history, `x += net(x)` would be a cycle.
    bare = "".join(f"x{port}{'.data' * (needs[port] != Need.NUMBER)}, " for port in unsaved)
    every = "".join(f"x{port}, " for port in range(len(needs)))
    writer = CodeWriter(lambda *_: "")
    return (
        writer.function("split", "operands", [f"{every}= operands"], f"({first}), ({bare})"),
        writer.function("join", "saved, unsaved", [f"({first}), ({second}) = saved, unsaved"], f"({every})"),
    )


class Differentiable:
    """What records the calls of one kernel for autograd."""

    def __init__(
        self, routine: Routine, width: int, most_steps: int, launch: Launch, fallback: KernelFallback | None = None
    ) -> None:
        self.is_adjoint = any(result.gradient_of >= 0 for result in routine.results)
        if self.is_adjoint:
            # What comes back to a gradient is laid out as its operand is.
            routine = routine._replace(results=tuple(routine.operands[port.gradient_of] for port in routine.results))
        self.routine, self.width, self.launch, self.fallback = routine, width, launch, fallback
        self.most_steps = most_steps if self.is_adjoint else _ADJOINT_GROWTH * most_steps
        self._pullbacks: dict[bytes, _Pullback | None] = {}

    def attach(self, needs: bytes, results: tuple[Tensor, ...], operands: tuple[Tensor, ...]) -> Any:
        """`results`, as functions of the operands that need a gradient; or False, to run the torch code instead."""
        pullback = self._pullbacks.get(needs) or self._derive(needs)
        if pullback is None:
            return False
        try:
            return _apply((pullback, results), *operands)
        except RuntimeError:
            # These cannot be saved, and the torch code may not need to.
            if any(isinstance(operand, Tensor) and operand.is_inference() for operand in operands):
                return False
            raise

    def _derive(self, needs: bytes) -> "_Pullback | None":
        if needs not in self._pullbacks and len(self._pullbacks) < _MOST_CHOICES:
            try:
                self._pullbacks[needs] = _Pullback(self, needs)
            except NoKernel:
                self._pullbacks[needs] = None
        return self._pullbacks.get(needs)

    @functools.cached_property
    def torch_code(self) -> Callable[..., Sequence[Tensor]]:
        """`(like, operands) -> a tensor per column written`."""

        def read(writer: CodeWriter, node: Any, args: list[str]) -> str:
            tables = {table: f"x[{port}].to(like.dtype), 'a table'" for table, port in self.routine.tables.items()}
            if node.op == "subroutine":
                ranks = {table: len(self.routine.operands[port].shape) for table, port in self.routine.tables.items()}
                inner = {table: f"({tables[table]}, {ranks[table]})" for table in gathered(*node.attr.graphs)}
                return subroutine_call(writer, node, args, read, tables=inner)
            if node.op == "gather":
                return f"{writer.refer(gather)}({tables[node.attr]}, {', '.join(args)})"
            return f"{writer.refer(column_of)}(x[{node.attr.port}], {writer.refer(node.attr)}).to(like.dtype)"

        writer = CodeWriter(read)
        return writer.function("columns", "like, x", (), f"[{', '.join(writer.write(self.routine.graph))}]")


class _Pullback:
    """The backward pass to one choice of operands."""

    def __init__(self, owner: Differentiable, needs: bytes) -> None:
        wanted = frozenset(port for port, need in enumerate(needs) if need == Need.VARYING)
        self._owner, self._wanted, self.launch = owner, wanted, owner.launch
        # For a single result, once built: its plans, and what arranges `(None, *gradients)` for autograd.
        self.usual: tuple[LaunchPlans, Callable[[Gradients], Gradients]] | None = None
        routine = owner.routine
        varying = varying_nodes(routine, wanted)
        outputs = zip(routine.writes, routine.graph.outputs, strict=True)
        live = tuple(sorted({column.port for column, output in outputs if output in varying}))
        self.constant_results = [result for result in range(len(routine.results)) if result not in live]
        # As in torch, the derivative of a derivative that is flat, such as that of abs, is 0 and not an error.
        self._never_none: set[int] = set()
        if owner.is_adjoint:
            self.constant_results = []
            self._never_none = set(wanted & {port_read(routine, node) for node in routine.graph.ordered()})
        self._kernels: dict[tuple[int, ...], tuple[Kernel, Routine, list[int]]] = {}
        self._built: dict[tuple[int, ...], tuple[LaunchPlans, list[int]]] = {}
        read = {column.port for column in self._kernel(live)[0].reads}
        saved = [port for port, need in enumerate(needs) if port in read and need != Need.NUMBER]
        # Numbers, and operands whose values no gradient depends on. As in torch, those may be changed meanwhile.
        unsaved = [port for port in range(len(needs)) if port not in read or needs[port] == Need.NUMBER]
        self.split: Callable[..., Any] | None = None
        self.join: Callable[..., Any] | None = None
        if unsaved:
            self.split, self.join = _splitting(saved, unsaved, needs)

    def _kernel(self, seeded: tuple[int, ...]) -> tuple[Kernel, Routine, list[int]]:
        if seeded not in self._kernels:
            owner = self._owner
            adjoint = adjoint_of(owner.routine, self._wanted, seeded)
            ports = [result.gradient_of for result in adjoint.results]
            checked = noticing_nan(adjoint) if owner.fallback else adjoint
            self._kernels[seeded] = Kernel(checked, owner.width, owner.most_steps), adjoint, ports
        return self._kernels[seeded]

    def _build(self, seeded: tuple[int, ...]) -> tuple[LaunchPlans, list[int]]:
        if len(self._built) >= _MOST_CHOICES:
            return (), []
        try:
            kernel, adjoint, ports = self._kernel(seeded)
            owner = self._owner
            fallback = owner.fallback and owner.fallback.of_adjoint(adjoint, self._wanted, seeded)
            attach = Differentiable(adjoint, owner.width, owner.most_steps, self.launch, fallback).attach
            plan = LaunchPlan(kernel.build(), attach)
            self._built[seeded] = (fallback.attached_to(plan, owner.width) if fallback else plan,), ports
        except (BuildError, NoKernel):
            self._built[seeded] = (), []
        return self._built[seeded]

    def backward(self, operands: tuple[Any, ...], seeds: Gradients) -> Gradients:
        """None, and then a gradient or None for each operand."""
        if not _is_dynamo_compiling() and self.usual:
            plans, arrange = self.usual
            if computed := self.launch(plans, operands, *seeds):
                return arrange((None, *computed))
        return (None, *self.gradients(operands, seeds))

    @outside_dynamo
    def gradients(self, operands: tuple[Any, ...], seeds: Gradients) -> Gradients:
        """A gradient or None for each operand."""
        # A result that was not used must not send a zero back: it could meet an infinite derivative.
        seeded = tuple([result for result, seed in enumerate(seeds) if seed is not None])
        if not seeded:
            return [None] * len(operands)
        plans, ports = self._built.get(seeded) or self._build(seeded)
        given = [materialized(seed) for seed in seeds if seed is not None]
        computed = self.launch(plans, operands, *given)
        if not isinstance(computed, tuple):
            ports = sorted(self._wanted)
            computed = self._by_torch(operands, seeds, ports)
        elif len(seeds) == 1 and self._never_none.issubset(ports):
            places = [1 + ports.index(port) if port in ports else 0 for port in range(len(operands))]
            self.usual = plans, operator.itemgetter(0, *places)
        by_port = dict(zip(ports, computed, strict=True))
        for port in self._never_none:
            if by_port.get(port) is None:
                by_port[port] = torch.zeros_like(operands[port])
        return [by_port.get(port) for port in range(len(operands))]

    def _by_torch(self, operands: Sequence[Any], gradients: Gradients, ports: Sequence[int]) -> Gradients:
        keeps_graph = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.enable_grad():
            like = torch.empty((), dtype=torch.float64 if self._owner.width == 8 else torch.float32, device="cpu")
            # Views keep apart operands that are one tensor, or of which one was computed from another.
            operands = [x.view_as(x) if isinstance(x, Tensor) else like.new_tensor(float(x)) for x in operands]
            for port in self._wanted:
                # It was not saved, or has been frozen since the forward pass.
                if not operands[port].requires_grad:
                    operands[port] = operands[port].detach().requires_grad_()
            outputs, seeds = [], []
            columns = self._owner.torch_code(like, operands)
            for number, (column, output) in enumerate(zip(self._owner.routine.writes, columns, strict=True)):
                if (
                    output.requires_grad
                    and column.role != Role.INDEX
                    and (gradient := gradients[column.port]) is not None
                ):
                    if column.role == Role.ADDEND:
                        seed = _entries_at(gradient, columns[number - gradient.ndim : number])
                    else:
                        seed = column_of(gradient, column)
                    shape = torch.broadcast_shapes(output.shape, seed.shape)
                    outputs.append(output.expand(shape))
                    seeds.append(seed.expand(shape))
            if not outputs:
                return [None] * len(ports)
            wanted = [operands[port] for port in ports]
            return torch.autograd.grad(outputs, wanted, seeds, create_graph=keeps_graph, allow_unused=True)


class NativeKernel(torch.autograd.Function):
    """Ties results that are already computed to their operands. With `setup_context` a call would cost far more."""

    @staticmethod
    def forward(ctx: Any, call: tuple[_Pullback, tuple[Tensor, ...]], *operands: Any) -> tuple[Tensor, ...]:
        pullback, results = call
        ctx.pullback = pullback
        # Attributes are set directly, which is all that `save_for_backward` and its like would do.
        if pullback.split:
            ctx.to_save, ctx.unsaved = pullback.split(operands)
        else:
            ctx.to_save = operands
        ctx.materialize_grads = False
        if pullback.constant_results:
            ctx.mark_non_differentiable(*[results[result] for result in pullback.constant_results])
        return results

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> Gradients:
        pullback: _Pullback = ctx.pullback
        operands = pullback.join(ctx.saved_tensors, ctx.unsaved) if pullback.join else ctx.saved_tensors
        return pullback.backward(operands, seeds)


_apply = bare_apply(NativeKernel)
