"""The methods of a native module: one call into C where the arguments allow it, and the torch code where not."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ...environment.torch_internals import (
    CALL_NAME,
    child_code,
    constant_for_dynamo,
    in_forward_mode,
    is_legacy_batched,
    is_recorded,
    parameters_code,
    transforms_active,
)
from ...ir.formula import Layout
from ...ir.record import OPERATORS
from ...runtime import tensors
from ...runtime.arguments import MISSING, Signature
from ..torch.code_writer import CodeWriter
from ..torch.forward import Program
from .cost_model import CostModel
from .driver import MOST_BATCH_AXES, Float32, LaunchPlans, Shortcut
from .function import Family
from .gradients import recorder_of
from .overflow_fallback import fallback_for
from .routine import NoKernel, routine_of
from .torch_operator import kernel

# The largest kernels that are built: the compiler needs a minute or so for the one, and seconds for the other.
_MOST_STEPS, _MOST_STEPS_UNASKED = 250_000, 15_000
_VARIANTS = ((4, False), (8, False), (4, True), (8, True))
_KERNEL_DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)
_PLAIN_TYPES = (Tensor, nn.Parameter)
_FLOAT32_COUNTS_TO = 2**24


class Methods(NamedTuple):
    """What a module's class is given."""

    forward: Callable[..., Any]
    # `(module, otherwise, *inputs)`: the result for NumPy's arrays, by `otherwise(*inputs)` if no kernel takes them.
    call_on_arrays: Callable[..., Any] | None = None
    # A `__call__` that spares a plain call the two frames of `Module.__call__`, which cost as much as a small kernel.
    call: Callable[..., Any] | None = None


def most_steps_for(program: Program, *, insists: bool) -> int:
    # A Hessian is many times as long as its formula, and is compiled to be called often.
    return _MOST_STEPS if insists or program.is_derivative else _MOST_STEPS_UNASKED


class _Runner:
    """A program's kernels. That for float64 is built at once, and the others when a call first needs them."""

    def __init__(self, program: Program, *, insists: bool) -> None:
        # torch takes a loop one step at a time, and is never the better choice for it.
        insists |= any(OPERATORS[op].has_body for op in program.graph.ops)
        self._keys, self._insists = program.parameter_keys, insists
        most_steps = most_steps_for(program, insists=insists)
        if len(program.graph.ordered()) > most_steps:
            raise NoKernel("so large a graph")
        routine, self.held = routine_of(program)
        self.signature = Signature(program.formula, is_complex=program.is_complex)
        self._family = family = Family(
            routine,
            most_steps,
            lambda variant, launch: fallback_for(program, variant, launch, most_steps),
            {port: program.formula.slot(*table).name for table, port in routine.tables.items()},
        )
        self.driver = family.driver
        family.variant(8, False).build()
        # By the width of a float, and whether any parameter has batch axes.
        self._variants: dict[tuple[int, bool], LaunchPlans] = {}
        self.plans: LaunchPlans = self._variant(8, False)
        self._held_shapes = tuple(port.shape for port in routine.operands[len(program.formula.inputs) :])
        self._ranks = tuple(len(port.shape) for port in routine.operands)
        self._tables, self._has_one_result = tuple(routine.tables.values()), len(routine.results) == 1

        @constant_for_dynamo
        def operator_name(width: int, is_batched: bool, needs: tuple[bool, ...]) -> str | None:
            """None if the call or its gradient has no kernel. An exported program has to run without symnet."""
            if torch.compiler.is_exporting():
                return None
            function = family.variant(width, is_batched)
            is_differentiable = not any(needs) or recorder_of(function).pullback(bytes(needs))
            return function.name if is_differentiable and function.plans else None

        self._operator_name = operator_name

    def _variant(self, width: int, is_batched: bool) -> LaunchPlans:
        if (width, is_batched) not in self._variants:
            function = self._family.variant(width, is_batched)
            accepts = None if self._insists else CostModel(function.kernel)
            float32 = Float32.BESIDE_WIDER_NUMBERS if self.signature.keeps_digits else Float32.REFUSED
            float32 = Float32.TAKEN if self.signature.widens else float32
            plans = tuple(plan._replace(accepts=accepts, float32=float32) for plan in recorder_of(function).plans)
            self._variants[width, is_batched] = plans
            # Batched ones last, since they also take parameters with no batch axes, and do more work for them.
            self.plans = tuple(plan for key in _VARIANTS for plan in self._variants.get(key, ()))
        return self._variants[width, is_batched]

    def _held_tensor(self, module: Any, kind: str, slot: Any, like: Tensor) -> Tensor:
        tensor: Tensor = module.tuned[slot].weights() if kind == "weight" else getattr(module.params, self._keys[slot])
        # The driver reads either width, and sums the gradient before it rounds.
        return tensor if tensor.is_cpu and tensor.dtype in _KERNEL_DTYPES else tensors.cast(tensor, like)

    def converted(self, module: nn.Module, given: Sequence[Any]) -> Any:
        """The results for arguments that no plan took as they are, or False. torch.compile traces this."""
        is_compiling = is_dynamo_compiling()
        # Such a trace is kept, and run where this module may not be.
        if not is_compiling and is_recorded():
            return False
        inputs, like, _, dtype = self.signature.prepare(module, given, (), {})
        if not like.is_cpu:
            return False
        held = [self._held_tensor(module, kind, slot, like) for kind, slot in self.held]
        operands = [*inputs, *held]
        if not all(type(operand) in _PLAIN_TYPES for operand in operands):
            return False
        if not is_compiling and any(map(is_legacy_batched, operands)):
            return False
        is_batched = any(tensor.ndim > len(shape) for tensor, shape in zip(held, self._held_shapes, strict=True))
        # A parameter's batch axes widen only those results that depend on it.
        if is_batched and not self._has_one_result:
            return False
        width, results = like.element_size(), None
        if not is_compiling and not transforms_active():
            results = self.driver.launch_eagerly(self._variant(width, is_batched), tuple(operands))
        if results is None and self._fit_operator(operands, width):
            # A transform does not show which operands it differentiates by.
            may_vary = transforms_active() or in_forward_mode()
            needs = tuple([may_vary or (operand.requires_grad and torch.is_grad_enabled()) for operand in operands])
            name = self._operator_name(width, is_batched, needs)
            results = name and kernel(name, operands)
        return [result.to(dtype) for result in results] if results and dtype else results

    def _fit_operator(self, operands: Sequence[Tensor], width: int) -> bool:
        """What the driver asks of operands that `prepare` has not checked. The torch code has the messages."""
        first_held = len(operands) - len(self._held_shapes)
        for tensor, shape in zip(operands[first_held:], self._held_shapes, strict=True):
            if tensor.ndim < len(shape):
                return False
            if any(size < wanted for size, wanted in zip(tensor.shape[tensor.ndim - len(shape) :], shape, strict=True)):
                return False
        for port in self._tables:
            if operands[port].ndim > self._ranks[port] or (width == 4 and operands[port].numel() > _FLOAT32_COUNTS_TO):
                return False
        batches = [x.shape[: x.ndim - rank] for x, rank in zip(operands, self._ranks, strict=True)]
        for batch, other in itertools.product(batches[first_held:], batches):
            if any(a != b and a != 1 and b != 1 for a, b in zip(batch[::-1], other[::-1], strict=False)):
                return False
        return len(operands) > 0 and all(len(batch) <= MOST_BATCH_AXES for batch in batches)


def _arranged(writer: CodeWriter, layout: Layout, numbers: Iterator[int]) -> str:
    if layout.shape is not None:
        return f"results[{next(numbers)}]"
    parts = [_arranged(writer, part, numbers) for part in layout.parts]
    if layout.kind == "dict":
        return f"{{{', '.join(f'{writer.refer(key)}: {part}' for key, part in zip(layout.keys, parts, strict=True))}}}"
    listed = "".join(f"{part}, " for part in parts)
    return f"({listed})" if layout.kind == "tuple" else f"[{listed}]"


def _binding(writer: CodeWriter, program: Program, signature: Signature, listed: str) -> list[str]:
    """Statements that put inputs given by name, or in a dict, in their places."""
    names = [slot.name for slot in program.formula.inputs]
    general = f"({listed}) = {writer.refer(signature.bind)}(({listed}), extra, named)"
    if not names or len(set(names)) < len(names):
        return [f"if extra or named: {general}"]
    by_name = "".join(f"named[{name!r}], " for name in names)
    return [
        "if extra or named or type(x0) is dict:",
        f"    if x0 is {writer.refer(MISSING)} and named.keys() == {writer.refer(set(names))}: {listed}= {by_name}",
        f"    else: {general}",
    ]


def native_methods(program: Program, torch_forward: Callable[..., Any], *, insists: bool) -> Methods:
    """Raises NoKernel for a graph that C cannot compute, and BuildError if its kernel cannot be built.

    Unless the caller `insists`, the torch code also keeps very large graphs, and calls that it does with less work.
    """
    runner = _Runner(program, insists=insists)
    writer = CodeWriter(lambda *_: "")
    inputs = [f"x{slot}" for slot in range(len(program.formula.inputs))]
    listed, by_torch = "".join(f"{name}, " for name in inputs), writer.refer(torch_forward)
    held = "".join(
        f"{child_code('tuned', slot)}.weights(), "
        if kind == "weight"
        else f"parameters.get({program.parameter_keys[slot]!r}), "
        for kind, slot in runner.held
    )
    lookup = [f"parameters = {parameters_code('params')}"] * bool(held)
    # With no inputs, nothing tells the launch which dtype to compute in.
    plans = f"{writer.refer(runner)}.plans" if inputs else "()"
    result = _arranged(writer, program.formula.layout, itertools.count())
    statements = [
        *_binding(writer, program, runner.signature, listed),
        f"if {writer.refer(is_dynamo_compiling)}(): results = None",
        "else:",
        *(f"    {line}" for line in lookup),
        f"    results = {writer.refer(runner.driver.launch_eagerly)}({plans}, ({listed}), {held})",
        "if not results:",
        f"    if results is None: results = {writer.refer(runner)}.converted(self, ({listed}))",
        f"    if not results: return {by_torch}(self, {listed})",
    ]
    parameters = f"self, {''.join(f'{name}={writer.refer(MISSING)}, ' for name in inputs)}/, *extra, **named"
    forward = writer.function("forward", parameters, statements, result)
    if not inputs:
        return Methods(forward)
    shortcut = Shortcut(
        runner,
        writer.function("held", "self", lookup, f"({held})") if held else None,
        writer.function("arrange", "results", (), result) if program.formula.layout.shape is None else None,
        forward,
    )
    direct = [
        f"if not (named or {writer.refer(is_dynamo_compiling)}()):",
        f"    result = {writer.refer(runner.driver.call_module)}({writer.refer(shortcut)}, self, inputs)",
        "    if result is not None: return result",
    ]
    inherited = f"{writer.refer(nn.Module)}.__call__(self, *inputs, **named)"
    call = writer.function(CALL_NAME, "self, /, *inputs, **named", direct, inherited)
    return Methods(forward, functools.partial(runner.driver.call_on_arrays, shortcut), call)
