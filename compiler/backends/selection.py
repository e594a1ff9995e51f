"""Which back end runs a fused module."""

from collections.abc import Callable
from typing import Any

from symnet.compiler.backends.forward import Program, build_forward
from symnet.errors import UnsupportedError

BACKENDS = ("auto", "torch", "native")


def fused_forward(program: Program, backend: str) -> tuple[Callable[..., Any], str]:
    """The `forward` for a graph with no units, and the name of the back end that runs it."""
    if backend == "native":
        raise UnsupportedError('there is no native back end. Use fuse("torch")')
    return build_forward(program), "torch"
