"""A region's conditional for kernels: after a launch that set the CPU's flags, a second kernel finds the rows at fault.

Those rows are taken from a kernel in float64 or on mantissas and exponents or, failing that, from the tensor code.
"""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ...environment.garbage_collection import collector_paused
from ...ir.graph import Graph
from ...ir.masking import drop_guards
from ...ir.record import OPERATORS
from ...lower.passes.overflow_fallback import in_extended_range
from ...lower.passes.range_loss import has_parts_at_risk, widths_exceeded, with_check
from ..torch.forward import Program
from .driver import Alarm, Column, Flag, Launch, LaunchPlan, LaunchPlans, Port
from .elimination import eliminate
from .kernel import Kernel
from .routine import NoKernel, Routine
from .special_steps import with_special_steps
from .tensor_code import TensorCode
from .toolchain import BuildError

# The kernel that finds the rows computes most steps twice, and has a few more for each.
_GROWTH = 4
# A kernel on mantissas and exponents takes seconds to build, which only so many rows and so few steps repay.
_MANY_ROWS, _FEW_STEPS = 1000, 300
# A routine in tensor code that autograd can follow: (float64 operands, some results' shapes) -> results.
Results: TypeAlias = Callable[[Sequence[Tensor], Mapping[int, Any]], Sequence[Tensor]]


def _pulled_back(
    code: Results, ports: Sequence[int], seeded: Sequence[int], operands: Sequence[Tensor], shapes: Mapping[int, Any]
) -> Any:
    """The gradients of `ports`, from the operands and then the seeds."""
    keeps_graph, own, seeds = torch.is_grad_enabled(), list(operands[: -len(seeded)]), operands[-len(seeded) :]
    with torch.inference_mode(False), torch.enable_grad():
        # A gradient may be wanted for each row. Copies keep apart operands that are one tensor.
        own = [x.clone() for x in own]
        for position, port in enumerate(ports):
            own[port] = own[port].expand(shapes.get(position, own[port].shape)).clone().requires_grad_()
        results = code(own, {result: seed.shape for result, seed in zip(seeded, seeds, strict=True)})
        total: Any = sum(
            (results[result].conj() * seed.clone()).real.sum() for result, seed in zip(seeded, seeds, strict=True)
        )
        wanted = [own[port] for port in ports]
        if not total.requires_grad:
            return [torch.zeros_like(x) for x in wanted]
        return torch.autograd.grad(total, wanted, create_graph=keeps_graph, materialize_grads=True)


class KernelFallback:
    """Corrects the results of one routine's kernels. All that it needs is built when a launch first does."""

    def __init__(
        self, routine: Routine, launch: Launch, most_steps: int, code: Results, *, is_derivative: bool
    ) -> None:
        self._routine, self._launch, self._most_steps, self._code = routine, launch, most_steps, code
        self._is_derivative, self._widths_exceeded = is_derivative, widths_exceeded(routine.graph)
        self._has_loops = any(OPERATORS[op].has_body for op in routine.graph.ops)
        self._checked, self._finder = functools.cache(self._build_checked), functools.cache(self._build_finder)

    def of_adjoint(self, adjoint: Routine, seeded: Sequence[int]) -> "KernelFallback":
        """For what `adjoint_of` made of this routine, from the same arguments."""
        code = functools.partial(_pulled_back, self._code, [port.gradient_of for port in adjoint.results], seeded)
        return KernelFallback(adjoint, self._launch, self._most_steps, code, is_derivative=True)

    def _build_checked(self, width: int) -> Graph | None:
        graph = eliminate(eliminate(self._routine.graph, "solve", in_solver=self._has_loops), "det")
        # A kernel cannot tell a plain number, which it has rounded, from a tensor.
        return with_check(graph, width, is_derivative=self._is_derivative, rounded="input")

    def flagging(self, width: int) -> Routine:
        """The routine for the first kernel, which sets a flag whenever a row needs the fallback."""
        if self._has_loops:
            # Solvers set the flags for no reason, and cost so much more than the check that it can always run.
            graph = self._checked(width)
            return self._routine._replace(graph=graph, has_alarm=True) if graph else self._routine
        if not any(port.gradient_of >= 0 for port in self._routine.results):
            return self._routine
        # A NaN that came in as an operand sets no flag until it is compared.
        graph = self._routine.graph.rewrite(lambda *_: None)
        if operands := [node for node in graph.ordered() if OPERATORS[node.op].reads_tensor]:
            first, *others = graph.outputs
            # A compiler may not drop the addition, which turns -0.0 into 0.0.
            graph.outputs = ((graph.sum(operands) < 0).select(first + 0.0, first), *others)
        return self._routine._replace(graph=graph)

    def attached_to(self, plan: LaunchPlan, width: int) -> LaunchPlan:
        if self._has_loops and not self._checked(width):
            return plan
        alarms = Alarm.OUT_OF_RANGE | Alarm.INVALID if self._is_derivative else Alarm.OUT_OF_RANGE
        alarms = Alarm.ALWAYS if width in self._widths_exceeded else alarms
        return plan._replace(recompute=functools.partial(self._recompute, width), alarms=int(alarms))

    def _build(self, routine: Routine, width: int) -> LaunchPlans:
        try:
            return (LaunchPlan(Kernel(routine, width, _GROWTH * self._most_steps).build()),)
        except (BuildError, NoKernel):
            return ()

    @collector_paused()
    def _build_finder(self, width: int) -> LaunchPlans | None:
        if not (graph := copy.copy(self._checked(width))):
            return None
        graph.outputs = (graph.outputs[-1].select(1, 0),)
        return self._build(self._routine._replace(graph=graph, results=(Port(()),), writes=(Column(0, ()),)), width)

    @functools.cached_property
    @collector_paused()
    def _in_doubles(self) -> LaunchPlans:
        return tuple(self.attached_to(plan, 8) for plan in self._build(self.flagging(8), 8))

    @functools.cached_property
    @collector_paused()
    def _extended(self) -> LaunchPlans:
        if self._has_loops or len(self._routine.graph.ordered()) > _FEW_STEPS:
            return ()
        graph = with_special_steps(drop_guards(eliminate(eliminate(self._routine.graph, "solve"), "det")))
        return self._build(self._routine._replace(graph=in_extended_range(graph, takes_limits=False)), 8)

    def _better(self, width: int, rows: int, operands: tuple[Tensor, ...], shapes: Mapping[int, Any]) -> Any:
        if width == 4 and (results := self._launch(self._in_doubles, operands)):
            return results
        results = rows >= _MANY_ROWS and self._launch(self._extended, operands)
        # Only the tensor code takes limits, and has special functions of arguments beyond the range.
        return results if results and not any(x.isnan().any() for x in results) else self._code(operands, shapes)

    def _recompute(self, width: int, results: Sequence[Tensor], operands: tuple[Any, ...]) -> None:
        with torch.no_grad():
            # Without a finder, every row is redone.
            plans = () if width in self._widths_exceeded else self._finder(width)
            found = plans and self._launch(plans, operands)
            if plans is None or (found and not found[0].any()):
                return
            wide, shapes = tuple(map(_widened, operands)), dict(enumerate(result.shape for result in results))
            better = self._better(width, int(found[0].sum()) if found else results[0].numel(), wide, shapes)
            for result, new, port in zip(results, better, self._routine.results, strict=True):
                # A gradient that is summed over the rows is replaced whole.
                if found and result.shape[: result.ndim - len(port.shape)] == found[0].shape:
                    new = torch.where(found[0].bool()[..., *[None] * len(port.shape)], new, result)
                result.copy_(new)


def _widened(operand: Any) -> Tensor:
    if not isinstance(operand, Tensor):
        return torch.tensor(
            operand, dtype=torch.complex128 if type(operand) is complex else torch.float64, device="cpu"
        )
    return operand.detach().to(torch.promote_types(operand.dtype, torch.float64))


def fallback_for(program: Program, routine: Routine, launch: Launch, most_steps: int) -> KernelFallback | None:
    """None for a program that needs no overflow check."""
    graph, is_derivative = program.graph, program.is_derivative
    # A solver's derivative has parts of its own.
    is_at_risk = is_derivative or len(graph.outputs) > 1 or "subroutine" in graph.ops or has_parts_at_risk(graph)
    if not (program.checks_overflow and is_at_risk):
        return None
    code = functools.cache(lambda: TensorCode(routine, {}, checks_overflow=True, is_derivative=is_derivative))

    def results(operands: Sequence[Tensor], _: Mapping[int, Any]) -> Sequence[Tensor]:
        batch, dtypes = routine.batch_shape(operands), (torch.float64, torch.complex128)
        layouts = [((*batch, *port.shape), dtypes[bool(port.flags & Flag.COMPLEX)]) for port in routine.results]
        return code()(operands, layouts, torch.float64)

    return KernelFallback(routine, launch, most_steps, results, is_derivative=is_derivative)
