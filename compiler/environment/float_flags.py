"""The processor's floating-point status flags, which tell for next to nothing whether any step left the range.

Arithmetic sets them reliably. torch's maths libraries do not, so `check` looks at those functions' results.
"""

import contextlib
import ctypes
import functools
import math
import operator
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .torch_internals import in_forward_mode, library_symbol

_libc = ctypes.PyDLL("ucrtbase" if sys.platform == "win32" else None)
raised: Callable[[int], int] = _libc.fetestexcept
clear: Callable[[int], int] = _libc.feclearexcept
_EVERY_FLAG = 0x1F if sys.platform == "win32" else 0x3F
# From this many entries on, torch shares arithmetic among threads, each of which has flags of its own.
THREADED = 32768
_SMALLEST = {torch.float32: 2.0**-126, torch.float64: sys.float_info.min}


def _flags_of(a: float, b: float) -> int:
    clear(_EVERY_FLAG)
    _ = a * b
    return raised(_EVERY_FLAG)


# Their bits differ among platforms.
_CAUSES = {"overflow": (1e300, 1e300), "underflow": (1e-300, 1e-300), "invalid": (math.inf, 0.0)}
OVERFLOW, UNDERFLOW, INVALID = (_flags_of(*factors) & ~_flags_of(0.1, 0.3) for factors in _CAUSES.values())
OUT_OF_RANGE = OVERFLOW | UNDERFLOW
ANY = OUT_OF_RANGE | INVALID


def set_flags(flags: int) -> None:
    for flag, (a, b) in zip((OVERFLOW, UNDERFLOW, INVALID), _CAUSES.values(), strict=True):
        if flags & flag:
            _ = a * b


@contextlib.contextmanager
def kept() -> Iterator[None]:
    """NumPy clears the flags in every call."""
    before = raised(ANY)
    try:
        yield
    finally:
        clear(ANY)
        set_flags(before)


def check(value: Tensor, underflows: bool, *args: Tensor) -> Tensor:
    """Set the flags for a function's `value`, and give it back. Where one of `args` is 0, a value of 0 is exact."""
    if type(value) is not Tensor or not value.numel():
        return value
    size = value.detach() if value.requires_grad or in_forward_mode() else value
    size = size.abs() if size.is_complex() else size
    low, high = torch.aminmax(size)
    least, most, smallest = low.item(), high.item(), _SMALLEST[size.dtype]
    # A NaN hides both ends.
    if not (-math.inf < least and most < math.inf) and size.isinf().any():
        set_flags(OVERFLOW)
    if underflows and not (least >= smallest or most <= -smallest):
        lost = size.abs() < smallest
        for arg in args:
            lost = lost & (arg != 0)
        if lost.any():
            set_flags(UNDERFLOW)
    return value


_Parallel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
# Runs a function in each of the threads of the OpenMP runtime that torch has loaded.
_in_each_thread = _Parallel((torch.backends.openmp.is_available() and library_symbol("GOMP_parallel")) or 0)
_FIRST_PROCESS = os.getpid()


_report = ctypes.CFUNCTYPE(None, ctypes.py_object)(lambda found: found.append(raised(ANY)))


def run(
    code: Callable[..., Sequence[Tensor]], module: Any, like: Tensor, first: Any, operands: Any, rows: int
) -> tuple[Sequence[Tensor], int]:
    """The results of tensor code on the CPU, for about so many rows, and the flags that it set in any thread.

    Where the threads cannot be asked, every flag counts as set.
    """
    if rows >= THREADED and torch.get_num_threads() > 1 and _can_ask_threads():
        _in_each_thread(clear, ANY, 0, 0)
    clear(ANY)
    results = code(module, like, first, operands)
    flags = raised(ANY)
    if (rows < THREADED and results[0].numel() < THREADED) or torch.get_num_threads() == 1:
        return results, flags
    if not _can_ask_threads():
        return results, ANY
    found = [flags]
    _in_each_thread(_report, id(found), 0, 0)
    return results, functools.reduce(operator.or_, found)


def _can_ask_threads() -> bool:
    # OpenMP's threads do not survive a fork, and a child that waited for them would hang.
    return bool(_in_each_thread) and os.getpid() == _FIRST_PROCESS
