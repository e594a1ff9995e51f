"""The `forward` of the module of units, which leaves out the sign nodes in calls where nothing could tell.

A unit whose trained exponents are whole gives a signed operand the very sign that the sign nodes would. While that
holds, and no hook observes what the units are given, each is called directly on the signed values.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from symnet.trained_ops.library import Library

from ...environment.garbage_collection import collector_paused
from ...environment.precision import precision_locked
from ...environment.torch_internals import constant_for_dynamo, has_global_hooks, has_hooks
from ...ir.expansion import expand_composites
from ...ir.record import OPERATORS
from ...lower.passes.sign_propagation import insert_signs
from ...lower.passes.tuning import opened
from ...lower.passes.weight_folding import signs_cancel
from .forward import Program, build_forward, with_fallback


def _with_signs(program: Program, library: Library, *, checks_overflow: bool) -> Callable[..., Any]:
    program = with_fallback(program, library, is_observed=True) if checks_overflow else program
    return build_forward(dataclasses.replace(program, graph=insert_signs(program.graph), checks_overflow=False))


class _SignedForward:
    """The forwards with sign nodes, each built when a call first needs it."""

    def __init__(self, program: Program, library: Library) -> None:
        self._tuned = sorted(call.name for call in program.graph.unit_calls() if call.tuned)
        names = program.graph.library_units().union(("add", "mul") if self._tuned else ())
        self._states = [(n, library[n].exponents, getattr(library[n], "last_weights", 0)) for n in sorted(names)]
        self.forwards: dict[bool, Callable[..., Any]] = {}

        @constant_for_dynamo
        def build(checks_overflow: bool) -> bool:
            if checks_overflow not in self.forwards:
                with collector_paused():
                    self.forwards[checks_overflow] = _with_signs(program, library, checks_overflow=checks_overflow)
            return True

        self._build, self._checks_overflow = build, program.checks_overflow and not self._tuned

    def __call__(self, module: Any) -> Callable[..., Any] | None:
        """One of them, if the units have changed or have hooks."""
        units = module._modules["units"]._modules
        is_observed, has_changed = has_global_hooks(), False
        for name, exponents, weights in self._states:
            unit = units[name]
            if (
                getattr(unit, "exponents", ()) != exponents
                or not unit.frozen
                or getattr(unit, "last_weights", 0) != weights
            ):
                has_changed = True
            is_observed = is_observed or has_hooks(unit)
        for name in self._tuned:
            is_observed = is_observed or has_hooks(module._modules["tuned"]._modules[name])
        if not (is_observed or has_changed):
            return None
        # The fallback was derived from the weights as they were.
        checks_overflow = self._checks_overflow and not has_changed
        return self.forwards[checks_overflow] if self._build(checks_overflow) else None


class _DeferredForward:
    """A forward that is built by its first call."""

    forward: Callable[..., Any]

    def __init__(self, make: Callable[[], Callable[..., Any]]) -> None:
        @constant_for_dynamo
        def build() -> bool:
            if not hasattr(self, "forward"):
                with collector_paused(), precision_locked():
                    self.forward = make()
            return True

        self.build = build


def units_forward(program: Program, library: Library, *, frozen: bool) -> Callable[..., Any]:
    """`program` has no sign nodes yet."""
    solvers = (node.attr.op for node in program.graph.ordered() if node.op == "subroutine")
    if not (frozen and any(OPERATORS[solver].runs_long for solver in solvers)):
        return _units_forward(program, library, frozen)
    # Such a solver takes a second to lower, and a module that is only fitted, fused or saved is never called.
    deferred = _DeferredForward(functools.partial(_units_forward, program, library.snapshot(), frozen))

    def forward(self: Any, /, *args: Any, **named: Any) -> Any:
        deferred.build()
        return deferred.forward(self, *args, **named)

    return forward


def _units_forward(program: Program, library: Library, frozen: bool) -> Callable[..., Any]:
    calls = program.graph.unit_calls()
    if not calls:
        return build_forward(with_fallback(program, library))
    is_direct = frozen and all(
        program.checks_overflow if call.tuned else signs_cancel(call, library[call.name].exponents) for call in calls
    )
    if not is_direct:
        return _with_signs(program, library, checks_overflow=program.checks_overflow)
    graph = expand_composites(opened(program.graph)) if any(call.tuned for call in calls) else program.graph
    direct = with_fallback(dataclasses.replace(program, graph=graph), library)
    return build_forward(direct, instead=_SignedForward(program, library))
