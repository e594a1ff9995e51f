"""The Python side of loop.c and binding.c: loading them, and the plans that tell them about a kernel."""

import array
import ctypes
import enum
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .cache import load
from .toolchain import BuildError

MOST_TRAILING_AXES = 4
_FIRST_PROCESS = os.getpid()

# (a byte per operand, set where it needs a gradient; the results; the operands) -> what the launch gives.
Attach: TypeAlias = Callable[[bytes, tuple[Tensor, ...], tuple[Tensor, ...]], Any]


class Plan(NamedTuple):
    """`encoded` is loop.c's `Plan`. `accepts`, if there is one, is asked about the operands of each large call."""

    encoded: bytes
    attach: Attach | None = None
    accepts: Callable[..., bool] | None = None


# Those of one formula, which differ only in the operands that they take.
Plans: TypeAlias = tuple[Plan, ...]
# (plans, *operands) -> the results by the first plan that fits; None if none does, though one may once the
# operands are converted; False if the call has to go through torch.
Launch: TypeAlias = Callable[..., Any]


class Flag(enum.IntFlag):
    NONE = 0
    # The trailing axes may be longer than the port's shape.
    OPEN_ENDED = 1
    # An operand may be complex; a result is.
    COMPLEX = 2
    # float32 or float64, whichever the kernel computes in.
    ANY_WIDTH = 4
    # No batch axes, so that what depends on such operands alone is computed outside the loop.
    UNBATCHED = 8
    # A result of which the kernel may not write every entry. It starts as zeros.
    SPARSE = 16


class Port(NamedTuple):
    """A tensor that a kernel reads or writes, by its trailing axes. A gradient takes after its operand."""

    shape: tuple[int, ...]
    flags: Flag = Flag.NONE
    gradient_of: int = -1


class Column(NamedTuple):
    """One real number per row: an entry of an operand or of a result, or the imaginary part of one."""

    port: int
    entry: tuple[int, ...]
    imaginary: bool = False


@functools.cache
def c_file(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _openmp_parallel() -> Any:
    """The entry to the OpenMP runtime that torch has loaded. A second pool would fight it for the cores."""
    if not torch.backends.openmp.is_available():
        return None
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def load_driver() -> Launch:
    try:
        objects = _torch_objects()
    except AttributeError as error:
        raise BuildError(f'the native back end cannot work with this torch ({error}). Use fuse("torch")') from error
    connect = load(c_file("loop.c") + c_file("binding.c")).connect_to_torch
    connect.argtypes, connect.restype = (ctypes.py_object, ctypes.c_void_p, ctypes.c_int64), ctypes.py_object
    launch: Launch = connect(objects, _openmp_parallel(), _FIRST_PROCESS)
    return launch


@functools.cache
def _torch_objects() -> tuple[Any, ...]:
    interceptors = (
        torch._C._are_functorch_transforms_active,
        torch._C._len_torch_dispatch_stack,
        torch._C._is_torch_function_mode_enabled,
        torch._C._is_tracing,
    )
    return (
        *(Tensor, torch.nn.Parameter, torch._C._to_dlpack, getattr(Tensor, "__dlpack_c_exchange_api__", None)),
        *(float, int),
        *(Tensor.is_neg, Tensor.is_conj, "requires_grad", torch.is_grad_enabled),
        torch._C._autograd._top_saved_tensors_default_hooks,
        *(interceptors, vars(forward_ad), "_current_level", torch.empty_like, torch.empty, ("dtype", "device")),
        *((torch.float32, torch.float64, torch.complex64, torch.complex128), torch.device("cpu")),
        torch.get_num_threads,
    )


def _padded(numbers: tuple[int, ...]) -> tuple[int, ...]:
    return numbers + (0,) * (MOST_TRAILING_AXES - len(numbers))


def encode_plan(
    header: Sequence[int],
    operands: Sequence[Port],
    results: Sequence[Port],
    reads: Sequence[Column],
    writes: Sequence[Column],
) -> bytes:
    """loop.c's `Plan`. `header` is its fields up to `cost`."""
    words = [*header, len(operands), len(results), len(reads), len(writes)]
    for port in (*operands, *results):
        words += (port.flags, port.gradient_of, len(port.shape), *_padded(port.shape))
    for columns, first_port in ((reads, 0), (writes, len(operands))):
        for column in columns:
            words += (first_port + column.port, column.imaginary, *_padded(column.entry))
    return array.array("q", words).tobytes()
