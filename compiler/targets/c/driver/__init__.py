"""The driver, which runs any kernel on tensors or arrays: loading its C files, and the plans that they follow."""

import array
import ctypes
import enum
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ....environment import torch_internals
from ..cache import load
from ..toolchain import BuildError

MOST_BATCH_AXES, MOST_TRAILING_AXES = 8, 4
_FIRST_PROCESS = os.getpid()
_FILES = ("views.c", "batch.c", "python.h", "tensors.c", "arrays.c", "binding.c", "calls.c")
# It is built once, and a small call spends most of its time in it.
OPTIONS = ("-O2",)
# For DLPack's header.
TORCH_HEADERS = Path(torch.__file__).parent / "include"
_SERVICES = ("symnet_interrupted", "symnet_workspace")
_PYTHON_OBJECTS = (None, False, True, 0, RuntimeError, float, int, "plans")
_NUMPY_DTYPES = tuple(map(np.dtype, (np.float32, np.float64, np.complex64, np.complex128)))
_NUMPY_OBJECTS = (np.ndarray, np.float64, np.empty, _NUMPY_DTYPES, ())

# From a `Need` per operand to `(results, *operands) -> the results, recorded for autograd`; or to None, if the gradient
# has no kernel.
Attach: TypeAlias = Mapping[bytes, Callable[..., Any] | None]


class Alarm(enum.IntFlag):
    """What the processor's floating-point status flags say of a launch."""

    NONE = 0
    # Some step of some row overflowed or underflowed.
    OUT_OF_RANGE = 1
    # One made a NaN, or compared one.
    INVALID = 2
    ALWAYS = 4


class Float32(enum.IntEnum):
    """When a float64 kernel takes float32 operands. It then rounds its results to float32."""

    REFUSED = 0
    # When float32 would round another operand, such as the Python number 0.1.
    BESIDE_WIDER_NUMBERS = 1
    TAKEN = 2


class LaunchPlan(NamedTuple):
    """`encoded` is batch.c's `LaunchPlan`. `accepts`, if there is one, is asked about the operands of each large call.

    After a launch that raised one of `alarms`, `recompute(results, operands)` may correct the results in place.
    """

    encoded: bytes
    attach: Attach | None = None
    accepts: Callable[..., bool] | None = None
    recompute: Callable[[tuple[Tensor, ...], tuple[Any, ...]], None] | None = None
    alarms: int = Alarm.NONE
    float32: int = Float32.TAKEN


# Those of one formula, which differ only in the operands that they take.
LaunchPlans: TypeAlias = tuple[LaunchPlan, ...]
# (plans, a tuple of operands, *more operands) -> the results by the first plan that fits; None if none does, though
# one may once the operands are converted; False if the call needs the torch code.
Launch: TypeAlias = Callable[..., Any]


class Shortcut(NamedTuple):
    """What the driver needs to take a module's whole call."""

    # Anything whose `plans` are the module's.
    runner: Any
    # From the module to its operands after the inputs, if it has any.
    held: Callable[[Any], tuple[Any, ...]] | None
    # From a launch's results to the module's, unless that is one tensor.
    arrange: Callable[[tuple[Any, ...]], Any] | None
    # What the shortcut stands in for.
    forward: Callable[..., Any]


class Driver(NamedTuple):
    launch: Launch
    # The same, but it gives None while a transform, tracer or mode of torch's has to see the call.
    launch_eagerly: Launch
    # (a shortcut, its module, a tuple of inputs) -> the module's result; or None if it has a hook or another `forward`,
    # or if no kernel takes the inputs as they are.
    call_module: Callable[..., Any]
    # (a shortcut, its module, otherwise, *inputs) -> NumPy's arrays; by `otherwise(*inputs)` if no kernel takes them.
    call_on_arrays: Callable[..., Any]
    # The addresses of the functions that a kernel may call, by the names of its pointers to them.
    services: dict[str, int | None]


class Need(enum.IntEnum):
    FIXED = 0
    VARYING = 1
    # A Python number, which autograd cannot save.
    NUMBER = 2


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
    # A table that is read at computed positions, or the gradient of one.
    GATHERED = 32


class Role(enum.IntEnum):
    ENTRY = 0
    # A whole table, to gather from.
    TABLE = 1
    # For a table's gradient: an index for each of its axes, and then what to add to that entry.
    INDEX = 2
    ADDEND = 3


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
    role: Role = Role.ENTRY


@functools.cache
def c_file(name: str) -> str:
    """A file of this target, by its path from the target's folder."""
    return (Path(__file__).parent.parent / name).read_text(encoding="utf-8")


def driver_source() -> str:
    return "".join(c_file(f"driver/{name}") for name in _FILES)


def _thread_count() -> int:
    # OpenMP's threads do not survive a fork, and a child that waited for them would hang.
    return torch.get_num_threads() if os.getpid() == _FIRST_PROCESS else 1


def _python_function(name: bytes) -> int | None:
    return ctypes.cast(ctypes.pythonapi[name.decode()], ctypes.c_void_p).value


@functools.cache
def load_driver() -> Driver:
    refusal = 'the native back end cannot work with this torch ({}). Use fuse("torch")'
    try:
        objects = (_PYTHON_OBJECTS, torch_internals.driver_objects(), _NUMPY_OBJECTS, torch_internals.MODULE_OBJECTS)
    except AttributeError as error:
        raise BuildError(refusal.format(error)) from error
    # The OpenMP runtime that torch has loaded. A second pool would fight it for the cores.
    parallel = torch_internals.library_symbol("GOMP_parallel") if torch.backends.openmp.is_available() else None
    library = load(driver_source(), OPTIONS, TORCH_HEADERS)
    connect, pointer, anything = library.symnet_connect, ctypes.c_void_p, ctypes.py_object
    connect.argtypes, connect.restype = (pointer, *[anything] * 4, pointer, anything), anything
    address_of = ctypes.PYFUNCTYPE(pointer, ctypes.c_char_p)(_python_function)
    functions = connect(address_of, *objects, parallel, _thread_count)
    if functions is None:
        raise BuildError(refusal.format("it has another version of DLPack"))
    launch, launch_eagerly, call_module, call_on_arrays = functions
    services = {name: ctypes.cast(library[name], pointer).value for name in _SERVICES}
    return Driver(launch, launch_eagerly, call_module, call_on_arrays, services)


def _padded(numbers: tuple[int, ...]) -> tuple[int, ...]:
    return numbers + (0,) * (MOST_TRAILING_AXES - len(numbers))


def _runs(columns: Sequence[Column], ports: Sequence[Port], *, is_written: bool) -> list[int]:
    """For each column, how many from it on would lie side by side in a contiguous tensor."""

    def place(column: Column) -> int:
        steps = zip(column.entry, ports[column.port].shape, strict=False)
        return functools.reduce(lambda before, step: before * step[1] + step[0], steps, 0)

    runs = [1] * len(columns)
    for number in reversed(range(len(columns) - 1)):
        first, second = columns[number : number + 2]
        if first._replace(entry=second.entry) == second and first.role == Role.ENTRY:
            # Only a result is known to be contiguous from one axis to the next.
            is_dense = is_written and ports[first.port].gradient_of < 0
            if place(first) + 1 == place(second) and (is_dense or first.entry[:-1] == second.entry[:-1]):
                runs[number] += runs[number + 1]
    return runs


def encode_plan(
    header: Sequence[int],
    operands: Sequence[Port],
    results: Sequence[Port],
    reads: Sequence[Column],
    writes: Sequence[Column],
) -> bytes:
    """batch.c's `LaunchPlan`. `header` is its fields up to `cost`."""
    words = [*header, len(operands), len(results), len(reads), len(writes)]
    for port in (*operands, *results):
        words += (port.flags, port.gradient_of, len(port.shape), *_padded(port.shape))
    fields: list[int] = []
    for columns, ports, first_port in ((reads, operands, 0), (writes, results, len(operands))):
        for column, run in zip(columns, _runs(columns, ports, is_written=columns is writes), strict=True):
            fields += (first_port + column.port, column.imaginary, column.role, run, *_padded(column.entry))
    return array.array("q", words).tobytes() + array.array("i", fields).tobytes()
