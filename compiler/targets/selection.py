"""Which back end runs a fused module."""

import contextlib

from .c.forward import Methods, native_methods
from .c.routine import NoKernel
from .c.stages import staged_program
from .c.toolchain import BuildError
from .torch.forward import Program, build_forward

__all__ = ["BACKENDS", "BuildError", "Methods", "fused_methods"]
BACKENDS = ("auto", "torch", "native")


def fused_methods(program: Program, backend: str) -> tuple[Methods, str]:
    """The methods for a graph with no units, and the name of the back end that runs it."""
    torch_forward = build_forward(program)
    if backend != "torch":
        try:
            with contextlib.suppress(NoKernel):
                return native_methods(program, torch_forward, insists=backend == "native"), "native"
            if staged := staged_program(program, insists=backend == "native"):
                return Methods(build_forward(staged)), "native"
        except BuildError:
            if backend == "native":
                raise
    return Methods(torch_forward), "torch"
