"""Building the interpreter, and running a program on it."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...ir.record import OPERATORS
from ..c.cache import load
from ..c.driver import c_file
from ..c.templates import vector_form
from ..c.toolchain import processor
from .assembly import FIRST_OPERATOR, Program

LANES = 8
# The operators that the table lacks, as expressions on vectors.
_OWN_OPERATORS = {
    "copy": (1, "{0}"),
    "same": (2, "(M){0} == (M){1}"),
    "multiply and add": (3, "{0} + {1} * {2}"),
}
# Words of code that one call may run before Python looks for Ctrl-C, if every iteration ran them all.
_WORDS_PER_CALL = 200_000_000
_POINTERS = ("code", "outputs", "tables", "slots", "lanes", "order", "by_row", "by_lane", "results")
_INTEGERS = ("row_arguments", "lane_arguments", "output_count", "lane_count", "lane", "turn", "place")


class _Job(ctypes.Structure):
    """machine.c's `Job`."""

    _fields_ = (*((name, ctypes.c_void_p) for name in _POINTERS), *((name, ctypes.c_int64) for name in _INTEGERS))


@functools.cache
def _interpreter(operators: tuple[str, ...]) -> Callable[..., int]:
    declarations: dict[str, None] = {}
    cases = []
    for opcode, op in enumerate(operators, FIRST_OPERATOR):
        if op in _OWN_OPERATORS:
            (arity, expression), conditions = _OWN_OPERATORS[op], 0
        else:
            arity, conditions = OPERATORS[op].arity, OPERATORS[op].conditions
            form = vector_form(OPERATORS[op].c or "", arity, 8)
            expression = form.expression
            declarations |= dict.fromkeys(form.declarations)
        args = (f"(({'M' if i < conditions else 'V'})ARGUMENT({i}))" for i in range(arity))
        cases.append(f"CASE({opcode}, {arity}, {expression.format(*args)})")
    source = (
        f"#define T double\n#define I long long\n#define BYTES {processor().vector_bytes}",
        "#define WIDTH 8\n#define ELEMENTARY APART",
        c_file("vectors.h"),
        *declarations,
        f"#define OPERATORS {' '.join(cases)}",
        Path(__file__).with_suffix(".c").read_text("utf-8"),
    )
    # A call through CFUNCTYPE releases the GIL.
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(_Job), ctypes.c_int64)
    return ctypes.cast(load("\n".join(source)).run, signature)


def prepare(program: Program) -> Program:
    """The same program, once its interpreter has been built or loaded."""
    _interpreter(program.operators)
    return program


def _slots(program: Program, arguments: int) -> NDArray[np.int64]:
    """Fresh memory for the program, with each slot on a cache line of its own."""
    memory = np.zeros((program.slots + 1) * LANES, np.int64)
    start = -memory.ctypes.data // 8 % LANES
    slots = memory[start : start + program.slots * LANES].reshape(-1, LANES)
    slots[arguments : arguments + len(program.lasting)] = program.lasting[:, None]
    return slots


def run(
    program: Program,
    by_row: NDArray[Any],
    by_lane: NDArray[Any],
    lanes: NDArray[Any],
    order: NDArray[Any],
    results: NDArray[np.float64],
) -> None:
    """Fill rows of `results`, a contiguous array whose last axis holds the program's outputs.

    The program's arguments are a row of `by_row` and then one of `by_lane`. A lane `(first, count, offset)`
    takes the rows `order[first : first + count]` in turn, and writes each one's results at `offset` plus its number.
    A loop that `resumes` goes on from the lane's last row, so such rows should come in the order of their ends.
    """
    arrays: dict[str, NDArray[Any]] = {
        "code": program.code,
        "outputs": program.outputs,
        "tables": program.tables,
        "slots": _slots(program, by_row.shape[1] + by_lane.shape[1]),
        "lanes": np.ascontiguousarray(lanes, np.int64),
        "order": np.ascontiguousarray(order, np.int64),
        "by_row": np.ascontiguousarray(by_row, np.float64),
        "by_lane": np.ascontiguousarray(by_lane, np.float64),
        "results": results,
    }
    sizes = by_row.shape[1], by_lane.shape[1], len(program.outputs), len(lanes)
    job = _Job(*(arrays[name].ctypes.data for name in _POINTERS), *sizes)
    interpreter = _interpreter(program.operators)
    while not interpreter(job, _WORDS_PER_CALL // len(program.code)):
        pass
