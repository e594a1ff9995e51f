"""Autograd for a native call: adjoint kernels, which are differentiable in turn, and the torch code for all else."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...environment.torch_internals import bare_apply, is_legacy_batched, outside_dynamo
from ..torch.code_writer import CodeWriter
from .adjoint import port_read
from .driver import LaunchPlans, Need
from .function import NativeFunction

Gradients = Sequence[Tensor | None]
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling


def _splitting(saved: Sequence[int], unsaved: Sequence[int], needs: bytes) -> tuple[Callable[..., Any], ...]:
    """`operands -> (saved, unsaved)` and its inverse. Written out, since loops would cost as much as a small kernel."""
    first = "".join(f"x{port}, " for port in saved)
    second = "".join(f"x{port}, " for port in unsaved)
    # The adjoint still takes its shapes from these. With their history, `x += net(x)` would be a cycle.
    bare = "".join(f"x{port}{'.detach()' * (needs[port] != Need.NUMBER)}, " for port in unsaved)
    every = "".join(f"x{port}, " for port in range(len(needs)))
    writer = CodeWriter(lambda *_: "")
    return (
        writer.function("split", "operands", [f"{every}= operands"], f"({first}), ({bare})"),
        writer.function("join", "saved, unsaved", [f"({first}), ({second}) = saved, unsaved"], f"({every})"),
    )


class Recorder(dict[bytes, Callable[..., Any] | None]):
    """What records the calls of one kernel for autograd. It is the driver's `Attach`."""

    def __init__(self, function: NativeFunction) -> None:
        self._function = function
        self._pullbacks: dict[bytes, Pullback] = {}
        self.plans: LaunchPlans = tuple(plan._replace(attach=self) for plan in function.plans)

    def __missing__(self, needs: bytes) -> Callable[..., Any] | None:
        pullback = self.pullback(needs)
        return self.setdefault(needs, bare_apply(pullback.node)) if pullback else None

    def pullback(self, needs: bytes) -> "Pullback | None":
        """None if the gradient has no kernel."""
        if needs not in self._pullbacks:
            function = self._function
            wanted = tuple(port for port, need in enumerate(needs) if need == Need.VARYING)
            if not (adjoint := function.whole_adjoint(wanted)):
                return None
            self._pullbacks[needs] = Pullback(function, adjoint, needs)
        return self._pullbacks[needs]


def recorder_of(function: NativeFunction) -> Recorder:
    if function.recorder is None:
        function.recorder = Recorder(function)
    recorder: Recorder = function.recorder
    return recorder


class Pullback:
    """The backward pass to one choice of operands."""

    def __init__(self, function: NativeFunction, adjoint: NativeFunction, needs: bytes) -> None:
        self._function, self.launch = function, function.family.driver.launch_eagerly
        self._wanted, live = adjoint.path[-1]
        # For a single result, once built: its plans, and what arranges `(None, *gradients)` for autograd.
        self.usual: tuple[LaunchPlans, Callable[[Gradients], Gradients]] | None = None
        routine = function.routine
        self.constant_results = [result for result in range(len(routine.results)) if result not in live]
        # As in torch, the derivative of a derivative that is flat, such as that of abs, is 0 and not an error.
        self._never_none: set[int] = set()
        if function.path:
            self.constant_results = []
            self._never_none = set(self._wanted) & {port_read(routine, node) for node in routine.graph.ordered()}
        read = {column.port for column in adjoint.kernel.reads}
        saved = [port for port, need in enumerate(needs) if port in read and need != Need.NUMBER]
        # Numbers, and operands whose values no gradient depends on. As in torch, those may be changed meanwhile.
        unsaved = [port for port in range(len(needs)) if port not in read or needs[port] == Need.NUMBER]
        self.split: Callable[..., Any] | None = None
        self.join: Callable[..., Any] | None = None
        if unsaved:
            self.split, self.join = _splitting(saved, unsaved, needs)
        self.node = _node(self)

    @outside_dynamo
    def gradients(self, operands: tuple[Any, ...], seeds: Gradients) -> Gradients:
        """A gradient or None for each operand."""
        # A result that was not used must not send a zero back: it could meet an infinite derivative.
        given = {result: seed for result, seed in enumerate(seeds) if seed is not None}
        if not given:
            return [None] * len(operands)
        adjoint = self._function.adjoint((self._wanted, tuple(given)))
        if adjoint and adjoint.plans and not any(map(is_legacy_batched, given.values())):
            ports, every = adjoint.gradient_of, (*operands, *given.values())
            plans = recorder_of(adjoint).plans
            computed = self.launch(plans, every) if ports else ()
            if not isinstance(computed, tuple):
                computed = torch.ops.symnet.kernel.default(adjoint.name, adjoint.as_tensors(every))
            if len(seeds) == 1 and ports and self._never_none.issubset(ports):
                places = [1 + ports.index(port) if port in ports else 0 for port in range(len(operands))]
                self.usual = plans, operator.itemgetter(0, *places)
        else:
            ports, computed = self._wanted, self._by_torch(operands, given)
        by_port = dict(zip(ports, computed, strict=True))
        for port in self._never_none:
            if by_port.get(port) is None:
                by_port[port] = torch.zeros_like(operands[port])
        return [by_port.get(port) for port in range(len(operands))]

    def _by_torch(self, operands: Sequence[Any], seeds: dict[int, Tensor]) -> Gradients:
        keeps_graph = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.enable_grad():
            # Views keep apart operands that are one tensor, or of which one was computed from another.
            tensors = [x.view_as(x) for x in self._function.as_tensors(operands)]
            for port in self._wanted:
                # It was not saved, or has been frozen since the forward pass.
                if not tensors[port].requires_grad:
                    tensors[port] = tensors[port].detach().requires_grad_()
            results = self._function.by_torch(tensors, seeds)
            used = [result for result in seeds if results[result].requires_grad]
            if not used:
                return [None] * len(self._wanted)
            return torch.autograd.grad(
                [results[result] for result in used],
                [tensors[port] for port in self._wanted],
                [seeds[result] for result in used],
                create_graph=keeps_graph,
                allow_unused=True,
            )


def _node(pullback: Pullback) -> Any:
    """The autograd.Function of a pullback. A class for each spares every call from setting up its context."""
    split, join, constant_results, launch = pullback.split, pullback.join, pullback.constant_results, pullback.launch

    class NativeKernel(torch.autograd.Function):
        """Ties results that are already computed to their operands. `setup_context` would cost far more."""

        @staticmethod
        def forward(ctx: Any, results: tuple[Tensor, ...], *operands: Any) -> tuple[Tensor, ...]:
            # Attributes are set directly, which is all that `save_for_backward` and its like would do.
            if split:
                ctx.to_save, ctx.unsaved = split(operands)
            else:
                ctx.to_save = operands
            ctx.materialize_grads = False
            if constant_results:
                ctx.mark_non_differentiable(*[results[result] for result in constant_results])
            return results

        @staticmethod
        def backward(ctx: Any, *seeds: Tensor | None) -> Gradients:
            operands = join(ctx.saved_tensors, ctx.unsaved) if join else ctx.saved_tensors
            if not _is_dynamo_compiling() and pullback.usual:
                plans, arrange = pullback.usual
                if computed := launch(plans, operands, *seeds):
                    return arrange((None, *computed))
            return (None, *pullback.gradients(operands, seeds))

    return NativeKernel
