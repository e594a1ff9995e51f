"""A routine as a function of tensors: its kernel for each dtype, and the functions that are its derivatives."""

import functools
import hashlib
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from symnet.trained_ops.errors import SymnetRuntimeError

from ...environment.torch_internals import unobserved
from .adjoint import adjoint_of, varying_nodes
from .driver import Flag, Launch, LaunchPlan, LaunchPlans, load_driver
from .kernel import Kernel
from .overflow_fallback import KernelFallback
from .routine import NoKernel, Routine
from .tensor_code import TensorCode
from .toolchain import BuildError

# Each choice of operands and of results has an adjoint of its own. Past this many, the torch code takes over.
_MOST_ADJOINTS = 32
# An adjoint holds the forward steps, and about two more for each.
_ADJOINT_GROWTH = 4
# The operands whose gradients an adjoint gives, and the results whose gradients it takes.
Choice: TypeAlias = tuple[tuple[int, ...], tuple[int, ...]]

_families: "weakref.WeakValueDictionary[str, Family]" = weakref.WeakValueDictionary()
_functions: "weakref.WeakValueDictionary[str, NativeFunction]" = weakref.WeakValueDictionary()
_serials: "defaultdict[str, itertools.count[int]]" = defaultdict(itertools.count)


def _kernel(routine: Routine, fallback: KernelFallback | None, width: int, most_steps: int) -> Kernel:
    # A call under any transform may be the first to need it, and tables of constants are worked out with torch.
    with unobserved():
        return Kernel(fallback.flagging(width) if fallback else routine, width, most_steps)


class Family:
    """The functions of one routine. Raises NoKernel if C cannot compute it, and BuildError without a driver."""

    def __init__(
        self,
        routine: Routine,
        most_steps: int,
        fallback_for: Callable[[Routine, Launch], KernelFallback | None] = lambda *_: None,
        table_names: Mapping[int, str] | None = None,
    ) -> None:
        self.routine, self.most_steps, self._fallback_for = routine, most_steps, fallback_for
        # By operand, for the message about a wrong index.
        self.table_names = table_names or {}
        self._fallback = fallback_for(routine, lambda *args: self.driver.launch(*args))
        self._kernel = _kernel(routine, self._fallback, 8, most_steps)
        self.driver = load_driver()
        self._variants: dict[tuple[int, bool], NativeFunction] = {}
        # torch.compile keeps graphs on disk, so a name has to mean the same in another process.
        content = f"{self._kernel.source}{routine.operands}{routine.results}{routine.writes}"
        digest = hashlib.sha256(content.encode()).hexdigest()[:16]
        self.name = f"{digest}-{next(_serials[digest])}"
        _families[self.name] = self

    def variant(self, width: int, is_batched: bool) -> "NativeFunction":
        """For floats of `width` bytes. If it `is_batched`, parameters may have batch axes, and cost more work."""
        if (width, is_batched) not in self._variants:
            ports = tuple(
                port._replace(flags=port.flags & ~Flag.UNBATCHED)
                if is_batched and not port.flags & Flag.GATHERED
                else port
                for port in self.routine.operands
            )
            routine = self.routine._replace(operands=ports)
            kernel, fallback = self._kernel, self._fallback
            if (width, routine.operands) != (8, self.routine.operands):
                fallback = self._fallback_for(routine, self.driver.launch)
                kernel = _kernel(routine, fallback, width, self.most_steps)
            self._variants[width, is_batched] = NativeFunction(self, is_batched, (), routine, kernel, fallback)
        return self._variants[width, is_batched]


class NativeFunction:
    """One kernel. It is a variant of its family, or is reached from one by the adjoint for each choice in `path`."""

    def __init__(
        self,
        family: Family,
        is_batched: bool,
        path: tuple[Choice, ...],
        routine: Routine,
        kernel: Kernel,
        fallback: KernelFallback | None,
    ) -> None:
        self.family, self.is_batched, self.path = family, is_batched, path
        self.kernel, self._fallback = kernel, fallback
        # For an adjoint, the operand that each result is the gradient of.
        self.gradient_of = tuple(result.gradient_of for result in routine.results) if path else ()
        # What comes back to a gradient is laid out as its operand is.
        results = tuple(routine.operands[port] for port in self.gradient_of) if path else routine.results
        self.routine = routine._replace(results=results)
        steps = (":".join(",".join(map(str, ports)) for ports in choice) for choice in path)
        self.name = "/".join((family.name, str(kernel.width), str(int(is_batched)), *steps))
        self._adjoints: dict[Choice, NativeFunction | None] = {}
        self._tensor_codes: dict[bool, TensorCode] = {}
        self._live_results: dict[tuple[int, ...], tuple[int, ...]] = {}
        self._dtype = torch.float64 if kernel.width == 8 else torch.float32
        # gradients.py keeps its `Recorder` here.
        self.recorder: Any = None

    @functools.cached_property
    def plans(self) -> LaunchPlans:
        """The plan that launches it and records nothing for autograd; or none, if it cannot be built."""
        try:
            return (self.build(),)
        except BuildError:
            return ()

    def build(self) -> LaunchPlan:
        """Raises BuildError."""
        plan = LaunchPlan(self.kernel.build())
        plan = self._fallback.attached_to(plan, self.kernel.width) if self._fallback else plan
        self.plans = (plan,)
        return plan

    def adjoint(self, choice: Choice, *, insists: bool = False) -> "NativeFunction | None":
        """From the operands and the chosen results' gradients, to the chosen operands'. None if C cannot compute it."""
        if choice not in self._adjoints and (insists or len(self._adjoints) < _MOST_ADJOINTS):
            wanted, seeded = frozenset(choice[0]), choice[1]
            try:
                routine = adjoint_of(self.routine, wanted, seeded)
                fallback = self._fallback and self._fallback.of_adjoint(routine, seeded)
                kernel = _kernel(routine, fallback, self.kernel.width, _ADJOINT_GROWTH * self.family.most_steps)
                adjoint = NativeFunction(self.family, self.is_batched, (*self.path, choice), routine, kernel, fallback)
            except NoKernel:
                adjoint = None
            self._adjoints[choice] = adjoint
        return self._adjoints.get(choice)

    def whole_adjoint(self, wanted: tuple[int, ...]) -> "NativeFunction | None":
        """The adjoint that takes the gradient of every result which depends on the `wanted` operands."""
        if wanted not in self._live_results:
            try:
                varying = varying_nodes(self.routine, wanted)
            except NoKernel:
                return None
            outputs = zip(self.routine.writes, self.routine.graph.outputs, strict=True)
            self._live_results[wanted] = tuple(sorted({column.port for column, node in outputs if node in varying}))
        return self.adjoint((wanted, self._live_results[wanted]))

    def batched(self) -> "NativeFunction | None":
        """The same function for parameters that have batch axes."""
        return _follow(self.family.variant(self.kernel.width, True), self.path)

    def layouts(self, operands: Sequence[Tensor]) -> list[tuple[Sequence[int], torch.dtype]]:
        """The shape and dtype of each result. A gradient has those of its operand."""
        if self.path:
            return [(operands[port].shape, operands[port].dtype) for port in self.gradient_of]
        batch = self.routine.batch_shape(operands)
        return [
            ((*batch, *port.shape), self._dtype.to_complex() if port.flags & Flag.COMPLEX else self._dtype)
            for port in self.routine.results
        ]

    def as_tensors(self, operands: Sequence[Any]) -> list[Tensor]:
        """An eager call's operands, which may be numbers or narrower than the kernel, as the operator takes them."""
        tensors = []
        for x, port in zip(operands, self.routine.operands, strict=True):
            if not isinstance(x, Tensor):
                x = torch.tensor(float(x), dtype=self._dtype, device="cpu")
            elif not port.flags & Flag.ANY_WIDTH:
                x = x.to(self._dtype.to_complex() if x.is_complex() else self._dtype)
            tensors.append(x)
        return tensors

    def by_torch(
        self, operands: Sequence[Tensor], seeds: Mapping[int, Tensor] | None = None, *, checks_overflow: bool = True
    ) -> list[Tensor]:
        """The results by torch's own operations. A gradient is summed only as far as the shape of its seed, if any."""
        checks = checks_overflow and bool(self._fallback)
        if checks not in self._tensor_codes:
            self._tensor_codes[checks] = TensorCode(self.routine, self.family.table_names, checks_overflow=checks)
        layouts = self.layouts(operands)
        for result, seed in (seeds or {}).items():
            layouts[result] = seed.shape, seed.dtype
        return self._tensor_codes[checks](operands, layouts, self._dtype)


def _follow(start: NativeFunction, path: tuple[Choice, ...]) -> NativeFunction | None:
    function: NativeFunction | None = start
    for choice in path:
        function = function and function.adjoint(choice, insists=True)
    return function


def _ports(listed: str) -> tuple[int, ...]:
    return tuple(int(port) for port in listed.split(",") if port)


def function_named(name: str) -> NativeFunction:
    """A graph from torch.compile's cache may name an adjoint that this process has yet to derive."""
    if function := _functions.get(name):
        return function
    family, *steps = name.split("/")
    if family in _families:
        width, is_batched, *steps = steps
        path = tuple((_ports(wanted), _ports(seeded)) for wanted, seeded in (step.split(":") for step in steps))
        function = _follow(_families[family].variant(int(width), is_batched == "1"), path)
    if not function:
        raise SymnetRuntimeError(
            f"this graph calls the native kernel {name!r} of a module that this process does not hold. "
            "To keep a graph, make it with torch.export"
        )
    _functions[name] = function
    return function
