"""Autograd for a native call: an adjoint kernel for first derivatives, and the torch code for all else."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..torch.code_writer import CodeWriter
from .adjoint import adjoint_of, varying_nodes
from .driver import Column, Launch, Plan, Plans
from .kernel import Kernel
from .routine import NoKernel, Routine
from .toolchain import BuildError

# Each choice of operands, and of results, has an adjoint of its own. Past this many, the torch code takes over.
_MOST_CHOICES = 16
# An adjoint holds the forward steps, and about two more for each.
_ADJOINT_GROWTH = 4
Gradients = Sequence[Tensor | None]
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling


def _column(tensor: Tensor, column: Column) -> Tensor:
    entry = tensor
    for axis, position in enumerate(column.entry, -len(column.entry)):
        entry = entry.select(axis, position)
    if column.imaginary:
        return entry.imag if entry.is_complex() else entry.new_zeros(())
    return entry.real


class Differentiable:
    """What records the calls of one kernel for autograd."""

    def __init__(self, routine: Routine, width: int, most_steps: int, launch: Launch) -> None:
        self.routine, self.width, self.launch = routine, width, launch
        self.most_steps = _ADJOINT_GROWTH * most_steps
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
            if any(operand.is_inference() for operand in operands):
                return False
            raise

    def _derive(self, needs: bytes) -> "_Pullback | None":
        if needs not in self._pullbacks and len(self._pullbacks) < _MOST_CHOICES:
            try:
                self._pullbacks[needs] = _Pullback(self, frozenset(port for port, need in enumerate(needs) if need))
            except NoKernel:
                self._pullbacks[needs] = None
        return self._pullbacks.get(needs)

    @functools.cached_property
    def torch_code(self) -> Callable[..., Sequence[Tensor]]:
        """`(like, operands) -> a tensor per column written`."""

        def read(writer: CodeWriter, node: Any, args: list[str]) -> str:
            return f"{writer.refer(_column)}(x[{node.attr.port}], {writer.refer(node.attr)}).to(like.dtype)"

        writer = CodeWriter(read)
        return writer.function("columns", "like, x", (), f"[{', '.join(writer.write(self.routine.graph))}]")


class _Pullback:
    """The backward pass to one choice of operands."""

    def __init__(self, owner: Differentiable, wanted: frozenset[int]) -> None:
        self._owner, self._wanted, self.launch = owner, wanted, owner.launch
        # For a single result, once built: its plans, and what arranges `(None, *gradients)` for autograd.
        self.usual: tuple[Plans, Callable[[Gradients], Gradients]] | None = None
        routine = owner.routine
        varying = varying_nodes(routine.graph, wanted)
        outputs = zip(routine.writes, routine.graph.outputs, strict=True)
        live = tuple(sorted({column.port for column, output in outputs if output in varying}))
        self.constant_results = [result for result in range(len(routine.results)) if result not in live]
        self._kernels: dict[tuple[int, ...], tuple[Kernel, list[int]]] = {}
        self._built: dict[tuple[int, ...], tuple[Plans, list[int]]] = {}
        read = {column.port for column in self._kernel(live)[0].reads}
        # Operands whose values no gradient depends on. As in torch, they may be changed before the backward pass.
        self.unread = [port for port in range(len(routine.operands)) if port not in read]
        self.read = [port for port in range(len(routine.operands)) if port in read]

    def _kernel(self, seeded: tuple[int, ...]) -> tuple[Kernel, list[int]]:
        if seeded not in self._kernels:
            owner = self._owner
            adjoint = adjoint_of(owner.routine, self._wanted, seeded)
            ports = [result.gradient_of for result in adjoint.results]
            self._kernels[seeded] = Kernel(adjoint, owner.width, owner.most_steps), ports
        return self._kernels[seeded]

    def _build(self, seeded: tuple[int, ...]) -> tuple[Plans, list[int]]:
        if len(self._built) >= _MOST_CHOICES:
            return (), []
        try:
            kernel, ports = self._kernel(seeded)
            self._built[seeded] = (Plan(kernel.build()),), ports
        except (BuildError, NoKernel):
            self._built[seeded] = (), []
        return self._built[seeded]

    def gradients(self, operands: Sequence[Tensor], seeds: Gradients) -> Gradients:
        """A gradient or None for each operand."""
        # A result that was not used must not send a zero back: it could meet an infinite slope.
        seeded = tuple([result for result, seed in enumerate(seeds) if seed is not None])
        computed = None
        if seeded and not torch.is_grad_enabled() and not _is_dynamo_compiling():
            plans, ports = self._built.get(seeded) or self._build(seeded)
            computed = self.launch(
                plans, *operands, *[seed.resolve_conj().resolve_neg() for seed in seeds if seed is not None]
            )
            if computed and len(seeds) == 1:
                places = [1 + ports.index(port) if port in ports else 0 for port in range(len(operands))]
                self.usual = plans, operator.itemgetter(0, *places)
        if not computed:
            ports = sorted(self._wanted) if seeded else []
            computed = self._by_torch(operands, seeds, ports) if seeded else ()
        by_port = dict(zip(ports, computed, strict=True))
        return [by_port.get(port) for port in range(len(operands))]

    def _by_torch(self, operands: Sequence[Tensor], gradients: Gradients, ports: Sequence[int]) -> Gradients:
        keeps_graph = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.enable_grad():
            # Views keep apart operands that are one tensor, or of which one was computed from another.
            operands = [operand.view_as(operand) for operand in operands]
            for port in self._wanted:
                # It was not saved, or has been frozen since the forward pass.
                if not operands[port].requires_grad:
                    operands[port] = operands[port].detach().requires_grad_()
            like = torch.empty((), dtype=torch.float64 if self._owner.width == 8 else torch.float32, device="cpu")
            outputs, seeds = [], []
            for column, output in zip(self._owner.routine.writes, self._owner.torch_code(like, operands), strict=True):
                if output.requires_grad and (gradient := gradients[column.port]) is not None:
                    seeds.append(_column(gradient, column))
                    outputs.append(output if output.shape == seeds[-1].shape else output.expand(seeds[-1].shape))
            wanted = [operands[port] for port in ports]
            return torch.autograd.grad(outputs, wanted, seeds, create_graph=keeps_graph, allow_unused=True)


class NativeKernel(torch.autograd.Function):
    """Ties results that are already computed to their operands. With `setup_context` a call would cost far more."""

    @staticmethod
    def forward(ctx: Any, call: tuple[_Pullback, tuple[Tensor, ...]], *operands: Tensor) -> tuple[Tensor, ...]:
        pullback, results = call
        ctx.pullback = pullback
        # Attributes are set directly, which is all that `save_for_backward` and its like would do.
        if pullback.unread:
            # The adjoint still takes its shapes from these.
            ctx.unread = [operands[port].detach() for port in pullback.unread]
            ctx.to_save = tuple([operands[port] for port in pullback.read])
        else:
            ctx.to_save = operands
        ctx.materialize_grads = False
        if pullback.constant_results:
            ctx.mark_non_differentiable(*[results[result] for result in pullback.constant_results])
        return results

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> Gradients:
        pullback: _Pullback = ctx.pullback
        operands = ctx.saved_tensors
        if pullback.unread:
            operands = list(operands)
            for port, operand in zip(pullback.unread, ctx.unread, strict=True):
                operands.insert(port, operand)
        if not _is_dynamo_compiling() and pullback.usual and not torch.is_grad_enabled():
            plans, arrange = pullback.usual
            if computed := pullback.launch(plans, *operands, *seeds):
                return arrange((None, *computed))
        return (None, *pullback.gradients(operands, seeds))


# Function.apply first looks for torch.func's transforms and wrappers, which the launch has ruled out.
_apply: Callable[..., Any] = super(torch.autograd.Function, NativeKernel).apply
# The class made for the graph's nodes would look `backward` up anew on every call.
NativeKernel._backward_cls.apply = NativeKernel.backward  # type: ignore[attr-defined, unused-ignore]
