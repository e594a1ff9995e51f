"""The methods of a native module: one call into C where the arguments allow it, and the torch code where not."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...environment.torch_internals import child_code, parameters_code
from ...ir.formula import Layout
from ...ir.record import OPERATORS
from ...runtime import tensors
from ...runtime.arguments import COMPLEX_OF, MISSING, Signature
from ..torch.code_writer import CodeWriter
from ..torch.forward import Program
from .cost_model import CostModel
from .driver import Flag, LaunchPlan, LaunchPlans, Shortcut, load_driver
from .gradients import Differentiable
from .kernel import Kernel
from .overflow_fallback import fallback_for
from .routine import NoKernel, routine_of
from .toolchain import BuildError

# The largest kernels that are built: the compiler needs a minute or so for the one, and seconds for the other.
_MOST_STEPS, _MOST_STEPS_UNASKED = 250_000, 15_000
_VARIANTS = ((8, False), (4, False), (8, True), (4, True))


class Methods(NamedTuple):
    """What a module's class is given."""

    forward: Callable[..., Any]
    # `(module, otherwise, *inputs)`: the result for NumPy's arrays, by `otherwise(*inputs)` if no kernel takes them.
    call_on_arrays: Callable[..., Any] | None = None


class _Runner:
    """A program's kernels. That for float64 is built at once, and the others when a call first needs them."""

    def __init__(self, program: Program, *, insists: bool) -> None:
        # torch takes a loop one step at a time, and is never the better choice for it.
        insists |= any(OPERATORS[op].has_body for op in program.graph.ops)
        self._program, self._insists = program, insists
        # A Hessian is many times as long as its formula, and is compiled to be called often.
        self._most_steps = _MOST_STEPS if insists or program.is_derivative else _MOST_STEPS_UNASKED
        if len(program.graph.ordered()) > self._most_steps:
            raise NoKernel("so large a graph")
        self._routine, self.held = routine_of(program)
        self.signature = Signature(program.formula, is_complex=program.is_complex)
        kernel = Kernel(self._routine, 8, self._most_steps)
        self.driver = load_driver()
        self.launch = self.driver.launch
        self.plans: LaunchPlans = (self._plan(kernel),)
        # By the width of a float, and whether any parameter has batch axes.
        self._variants: dict[tuple[int, bool], LaunchPlans] = {(8, False): self.plans}

    def _plan(self, kernel: Kernel) -> LaunchPlan:
        fallback = fallback_for(self._program, kernel.routine, self.launch, self._most_steps)
        attach = Differentiable(kernel.routine, kernel.width, self._most_steps, self.launch, fallback).attach
        plan = LaunchPlan(kernel.build(), attach, None if self._insists else CostModel(kernel))
        return fallback.attached_to(plan, kernel.width) if fallback else plan

    def _variant(self, width: int, batched: bool) -> LaunchPlans:
        if (width, batched) not in self._variants:
            routine = self._routine
            if batched:
                ports = tuple(
                    port if port.flags & Flag.GATHERED else port._replace(flags=port.flags & ~Flag.UNBATCHED)
                    for port in routine.operands
                )
                routine = routine._replace(operands=ports)
            try:
                self._variants[width, batched] = (self._plan(Kernel(routine, width, self._most_steps)),)
            except BuildError:
                self._variants[width, batched] = ()
            # Batched ones last, since they also take parameters with no batch axes, and do more work for them.
            self.plans = tuple(plan for key in _VARIANTS for plan in self._variants.get(key, ()))
        return self._variants[width, batched]

    def _held_tensor(self, module: Any, kind: str, slot: Any, like: Tensor) -> Tensor:
        keys = self._program.parameter_keys
        tensor: Tensor = module.tuned[slot].weights() if kind == "weight" else getattr(module.params, keys[slot])
        # The driver reads either width, and sums the gradient before it rounds.
        return tensor if tensor.is_cpu and tensor.dtype.to_real() in COMPLEX_OF else tensors.cast(tensor, like)

    def converted(self, module: nn.Module, given: Sequence[Any]) -> Any:
        """Launch on arguments that no plan takes as they are."""
        inputs, like, _, dtype = self.signature.prepare(module, given, (), {})
        if not like.is_cpu:
            return False
        held = [self._held_tensor(module, kind, slot, like) for kind, slot in self.held]
        operands = [operand.resolve_conj().resolve_neg() for operand in (*inputs, *held)]
        if any(type(operand) not in (Tensor, nn.Parameter) for operand in operands):
            return False
        ports = self._routine.operands[len(inputs) :]
        batched = any(tensor.ndim > len(port.shape) for tensor, port in zip(held, ports, strict=True))
        # A parameter's batch axes widen only those results that depend on it.
        if batched and len(self._routine.results) > 1:
            return False
        results = self.launch(self._variant(like.element_size(), batched), tuple(operands))
        return [result.to(dtype) for result in results] if results and dtype else results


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
        f"if {writer.refer(torch.compiler.is_dynamo_compiling)}(): return {by_torch}(self, {listed}*extra, **named)",
        *_binding(writer, program, runner.signature, listed),
        *lookup,
        f"results = {writer.refer(runner.launch)}({plans}, ({listed}), {held})",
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
    )
    return Methods(forward, functools.partial(runner.driver.call_on_arrays, shortcut))
