"""A module of units that holds a solver, under `torch.compile`, which cannot trace a loop that depends on values.

It is given the native kernel instead. The exact weights are folded into that, so it stands in for the units only while
they are frozen, unchanged and have no hooks.
"""

from collections.abc import Callable
from typing import Any

import torch

from symnet.trained_ops.library import Library

from ...environment.torch_internals import constant_for_dynamo, has_global_hooks, has_hooks
from ..torch.code_writer import CodeWriter
from ..torch.forward import Program
from .forward import native_methods
from .routine import NoKernel
from .toolchain import BuildError


class _NativeForward:
    forward: Callable[..., Any]

    def __init__(self, by_units: Callable[..., Any], folded: Callable[[], Program], units: dict[str, Any]) -> None:
        self._weights = [(name, getattr(unit, "last_weights", None)) for name, unit in units.items()]

        @constant_for_dynamo
        def build() -> bool:
            if not hasattr(self, "forward"):
                try:
                    self.forward = native_methods(folded(), by_units, insists=True).forward
                except (BuildError, NoKernel):
                    self.forward = by_units
            return True

        self._build = build

    def can_stand_in(self, module: Any) -> bool:
        for name, weights in self._weights:
            unit = module.units[name]
            if not unit.frozen or has_hooks(unit) or getattr(unit, "last_weights", ()) != weights:
                return False
        return not has_global_hooks() and self._build()


def with_native_solvers(
    by_units: Callable[..., Any], folded: Callable[[], Program], library: Library, unit_names: list[str]
) -> Callable[..., Any]:
    """`by_units`, or under torch.compile the native `forward` of the program that `folded` gives."""
    writer = CodeWriter(lambda *_: "")
    native = writer.refer(_NativeForward(by_units, folded, {name: library[name] for name in unit_names}))
    detour = (
        f"if {writer.refer(torch.compiler.is_dynamo_compiling)}() and {native}.can_stand_in(self): "
        f"return {native}.forward(self, *inputs, **named)"
    )
    return writer.function(
        "forward", "self, /, *inputs, **named", [detour], f"{writer.refer(by_units)}(self, *inputs, **named)"
    )
