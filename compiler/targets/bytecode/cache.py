"""Programs, made from graphs or taken from the user's cache.

An entry's key is a hash of all that decides the program: the graph, the units' weights, the versions of the packages
whose numbers go into it, and the text of symnet's own compiler. An entry holds only arrays of numbers and names.
"""

import functools
import hashlib
import io
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any

import mpmath
import numpy as np
import scipy
import sympy

import symnet.trained_ops.library
from symnet.trained_ops.library import Library
from symnet.trained_ops.readout import LayerReadout

from ...environment.garbage_collection import collector_paused
from ...environment.precision import precision_locked
from ...ir.body import Body
from ...ir.graph import Graph
from ...lower.passes.weight_folding import fold_weights
from ...lower.pipeline import lower_as_steps
from ..c.arithmetic import in_steps
from ..c.cache import stored
from .assembly import Program, assemble
from .steps import steps_of


class _Unknown(Exception):
    """A value whose text might not say all about it."""


def _text(value: Any) -> str:
    if isinstance(value, Body):
        return f"Body({value.arity}, {_text(value.graph)})"
    if isinstance(value, Graph):
        numbers = {node: number for number, node in enumerate(value.ordered())}
        rows = (f"{node.op} {[numbers[arg] for arg in node.args]} {_text(node.attr)}" for node in numbers)
        return f"Graph({'; '.join(rows)} -> {[numbers[output] for output in value.outputs]})"
    if isinstance(value, tuple):
        return f"{type(value).__name__}({', '.join(map(_text, value))})"
    if isinstance(value, LayerReadout):
        return _text(vars(value))
    if isinstance(value, dict):
        return _text(tuple(value.items()))
    if isinstance(value, Fraction) or type(value) is int:
        # Python refuses to write very long numbers in decimals.
        return f"{value.numerator:x}/{value.denominator:x}"
    if value is None or isinstance(value, bool | float | complex | str | bytes):
        return repr(value)
    if isinstance(value, sympy.Basic):
        return str(sympy.srepr(value))
    raise _Unknown


@functools.cache
def _compiler_hash() -> bytes:
    digest = hashlib.sha256(repr([package.__version__ for package in (mpmath, np, scipy, sympy)]).encode())
    for folder in (Path(__file__).parents[2], Path(symnet.trained_ops.library.__file__).parent):
        if not (sources := sorted(folder.rglob("*.py"), key=str)):
            raise _Unknown
        for path in sources:
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.digest()


def _made(graph: Graph, arguments: int, library: Library) -> bytes:
    def lowered(closed: Graph) -> Graph:
        return in_steps(fold_weights(lower_as_steps(closed, library), library, {}), in_loop=True)

    program, file = assemble(steps_of(graph, arguments, lowered)), io.BytesIO()
    np.savez(file, **program._asdict())
    return file.getvalue()


def program_for(
    transform: Callable[..., Graph], graph: Graph, options: tuple[Any, ...], arguments: int, library: Library
) -> Program:
    """The program for the closed graph `transform(graph, *options)`, with the weights of an exact library.

    `transform` is a function of the compiler. Raises NoKernel if the graph holds an operator that has no C form.
    """

    def make() -> bytes:
        with collector_paused(), precision_locked():
            return _made(transform(graph, *options), arguments, library)

    try:
        weights = {name: library[name].read_out() for name in library}
        text = _text((transform.__module__, transform.__qualname__, graph, options, arguments, weights))
        entry = stored(hashlib.sha256(_compiler_hash() + text.encode()).hexdigest()[:40], ".bytecode", make)
    except (_Unknown, OSError):
        entry = make()
    with np.load(io.BytesIO(entry), allow_pickle=False) as arrays:
        program = Program(*(arrays[name] for name in Program._fields))
    return program._replace(operators=tuple(map(str, program.operators)), slots=int(program.slots))
