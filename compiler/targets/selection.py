"""Which back end runs a fused module."""

from collections.abc import Callable
from typing import Any

from .c.forward import native_forward
from .c.routine import NoKernel
from .c.toolchain import BuildError
from .torch.forward import Program, build_forward

BACKENDS = ("auto", "torch", "native")


def fused_forward(program: Program, backend: str) -> tuple[Callable[..., Any], str]:
    """The `forward` for a graph with no units, and the name of the back end that runs it."""
    torch_forward = build_forward(program)
    if backend != "torch":
        try:
            return native_forward(program, torch_forward, insists=backend == "native"), "native"
        except NoKernel:
            pass
        except BuildError:
            if backend == "native":
                raise
    return torch_forward, "torch"
