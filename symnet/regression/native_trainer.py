"""The inner loop in C: one library for every network, built once and cached."""

import ctypes
import functools
import math
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.resources import files
from typing import Any

import numpy as np

from symnet.compiler.targets.c.cache import load
from symnet.compiler.targets.c.toolchain import processor, vector_symbol
from symnet.regression import description_length, model, trainer
from symnet.regression.constants import POWERS, WEIGHTS
from symnet.regression.description_length import column_cost
from symnet.regression.model import DEFAULT_FUNCTIONS, FUNCTIONS, Factor, Node, nodes
from symnet.regression.operators import Operator, operators_in
from symnet.regression.table import LOG_OF_ZERO, Array, Table
from symnet.regression.trainer import LONG_STEPS, SHORT_STEPS, Candidate, NumPyTrainer, Shortlist, Trained, trained_term
from symnet.statistics.levenberg_marquardt import HEADER

_NAMES = list(FUNCTIONS)
_CODES = {name: code for code, name in enumerate(_NAMES)}
_RECORD = 1 + 3 * trainer.MOST_NODES + 3 * trainer.MOST_TERMS + 4 * trainer.MOST_FACTORS
# Special functions of a higher order overflow, and are then slow. Training goes there only if the columns do.
_LARGEST_ORDER = 170.0


class _Table(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_long * 4), ("arrays", ctypes.c_void_p * 8), ("numbers", ctypes.c_double * 4))


class _Calls(ctypes.Structure):
    _fields_ = (("pointers", ctypes.c_void_p * 5), ("has_raised", ctypes.c_long))


class _Operators:
    """trainer.c's `Operators`, for a number of rows. Their codes follow those of the built-in functions."""

    def __init__(self, operators: Sequence[Operator], rows: int, largest_order: float) -> None:
        self.names = [*_NAMES, *operators]
        self.codes = {name: code for code, name in enumerate(self.names)}
        most = max(operator.arity for operator in operators)
        self._buffers = arguments, values = np.empty(most * (most + 1) * rows), np.empty((most + 1) * rows)

        def function(operator: Operator) -> Callable[[], None]:
            written = values[: (operator.arity + 1) * rows]
            read = list(arguments[: operator.arity * len(written)].reshape(operator.arity, -1))

            def compute() -> None:
                is_wild = any(abs(read[k]).max() > largest_order for k in operator.orders)
                written[:] = math.nan if is_wild else operator.value(*read)

            return compute

        array_of_objects: Any = ctypes.py_object * len(operators)
        self._functions = array_of_objects(*map(function, operators))
        # Unlike a callback through ctypes, these let an exception through.
        python = [ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p) for name in ("PyObject_CallNoArgs", "Py_DecRef")]
        self.calls = _Calls((*python, ctypes.addressof(self._functions), arguments.ctypes.data, values.ctypes.data))


def _source() -> str:
    shared = {
        model: "FREE PIVOT TYPICAL LOOSE WIDE",
        trainer: "MOST_NODES MOST_TERMS MOST_FACTORS MOST_PARAMETERS",
        description_length: "TERM REAL REAL_POWER ABSOLUTE_VALUE UNUSUAL_POWER",
    }
    constants = {name: getattr(module, name) for module, names in shared.items() for name in names.split()} | {
        "T": "double",
        "I": "long long",
        "BYTES": processor().vector_bytes,
        "EXP": _CODES["exp"],
        "BUILT_IN": len(_NAMES),
        "RECORD": _RECORD,
        "LOG_OF_ZERO": LOG_OF_ZERO,
        "VALUES": " ".join(f"CASE({_CODES[name]}, node->value[i] =, {f.c_value})" for name, f in FUNCTIONS.items()),
        "DERIVATIVES": " ".join(
            f"CASE({_CODES[name]}, adjoint[i] *=, {f.c_derivative})" for name, f in FUNCTIONS.items()
        ),
    }
    lines = ['#pragma GCC optimize("O2", "fp-contract=fast")', HEADER.read_text(encoding="ascii")]
    # Every processor that torch counts as having AVX2 has fused multiply-add too.
    lines[:0] = ['#pragma GCC target("fma")'] * ("-mavx2" in processor().flags)
    lines += [f"#define {name} {value}" for name, value in constants.items()]
    lines.append(files("symnet.compiler.targets.c").joinpath("vectors.h").read_text(encoding="ascii"))
    for name in DEFAULT_FUNCTIONS:
        if symbol := vector_symbol(name, 1, 8):
            lines.append(f'V v_{name}(V) __asm__("{symbol}");')
        else:
            lines.append(f"APART V v_{name}(V x) {{ EACH_LANE x[lane] = {name}(x[lane]); return x; }}")
    for name, costs in (("POWERS", POWERS), ("WEIGHTS", WEIGHTS)):
        pairs = ", ".join(f"{{{value!r}, {cost}}}" for value, cost in costs.items())
        lines.append(f"static const double {name}[][2] = {{{pairs}}};")
    lines += [files(__package__).joinpath(name).read_text(encoding="ascii") for name in ("trainer.c", "rounding.c")]
    return "\n".join(lines)


@functools.cache
def entry_point(*, calls_python: bool = False) -> Any:
    """The C function `train`. It releases the GIL unless it calls Python. Raises BuildError if it cannot be built."""
    pointer, integer = ctypes.c_void_p, ctypes.c_long
    prototype = ctypes.PYFUNCTYPE if calls_python else ctypes.CFUNCTYPE
    signature = prototype(ctypes.c_int, *[pointer] * 4, integer, integer, ctypes.c_double, pointer, pointer)
    return signature(("train", load(_source())))


def _encode(root: Node, codes: Mapping[str, int], columns: int, out: list[float]) -> None:
    sources: dict[Node, int] = {}

    def visit(node: Node) -> int:
        row: list[Any] = [codes[node.function], 0, len(node.terms)]
        for weight, factors, mode in node.terms:
            row += (weight, mode, len(factors))
            for factor in factors:
                row += factor
                if isinstance(base := factor.base, Node):
                    row[-4] = sources.get(base) or visit(base)
        out.extend(row)
        return sources.setdefault(node, columns + len(sources))

    start = len(out)
    out.append(0)
    visit(root)
    out[start] = len(sources)


def _decode(numbers: Iterator[float], names: Sequence[str], columns: int) -> Node:
    sources: list[Any] = list(range(columns))
    for _ in range(int(next(numbers))):
        function, sign, terms = names[int(next(numbers))], int(next(numbers)), []
        for _ in range(int(next(numbers))):
            weight, mode = next(numbers), int(next(numbers))
            factors = [
                Factor(sources[int(next(numbers))], next(numbers), next(numbers) > 0, next(numbers) > 0)
                for _ in range(int(next(numbers)))
            ]
            terms.append(trained_term(weight, tuple(factors), mode))
        sources.append(Node(function, tuple(terms), sign))
    root: Node = sources[-1]
    return root


class NativeTrainer:
    """See `Trainer`."""

    def __init__(self, table: Table, open_columns: Sequence[int] = ()) -> None:
        lanes = processor().vector_bytes // 8
        rows = np.arange(-(-len(table) // lanes) * lanes)
        weights = np.where(rows < len(table), table.weights[rows % len(table)], 0)
        logs, signs, goal, multiplier = (
            part.take(rows, axis=-1, mode="wrap") for part in (table.logs, table.signs, table.goal, table.multiplier)
        )
        integers = [np.array(part, ctypes.c_long) for part in (table.column_signs, open_columns)]
        self._columns, self._in_numpy = len(logs), NumPyTrainer(table, open_columns)
        self._rows, self._logs = len(rows), logs
        self._operators: _Operators | None = None
        self._arrays = [logs, signs, table.centres, goal, weights, multiplier, *integers]
        self._table = _Table(
            (len(rows), len(table), len(logs), len(open_columns)),
            tuple(part.ctypes.data for part in self._arrays),
            (table.asinh_scale, table.unit, table.floor, column_cost(len(logs))),
        )

    def _run(self, source: int, jobs: list[int], steps: int, evidence: float) -> tuple[Array, list[float]]:
        count, packed = len(jobs) // 3, array("l", jobs)
        out, results = np.empty((count, _RECORD)), array("d", bytes(16 * count))
        table, outputs = ctypes.addressof(self._table), (out.ctypes.data, results.buffer_info()[0])
        calls = self._operators and ctypes.addressof(self._operators.calls)
        run = entry_point(calls_python=True) if calls else entry_point()
        if not run(table, calls, source, packed.buffer_info()[0], count, steps, evidence, *outputs):
            raise MemoryError
        return out, results.tolist()

    def train(
        self,
        candidates: Sequence[Candidate],
        evidence: float,
        shortlist: Shortlist | None = None,
        *,
        tolerance: float = 1e-10,
    ) -> list[Trained]:
        numbers: list[float] = []
        jobs: list[int] = []
        names, codes = (self._operators.names, self._operators.codes) if self._operators else (_NAMES, _CODES)
        for net, *modes in candidates:
            jobs += (len(numbers), *modes)
            try:
                _encode(net, codes, self._columns, numbers)
            except KeyError:
                functions = {*codes, *(node.function for each in candidates for node in nodes(each.net))}
                if len(operators := operators_in(functions)) < len(functions) - len(_NAMES):
                    # Any other fixed function may have trained numbers in its node's own terms.
                    return self._in_numpy.train(candidates, evidence, shortlist, tolerance=tolerance)
                largest_order = max(_LARGEST_ORDER, 2 * float(np.exp(self._logs.max(initial=0))))
                self._operators = _Operators(operators, self._rows, largest_order)
                return self.train(candidates, evidence, shortlist, tolerance=tolerance)
        packed = array("d", numbers)
        source = packed.buffer_info()[0]
        if shortlist:
            begun, results = self._run(source, jobs, SHORT_STEPS, 0)
            chosen = [k for k in shortlist(results[::2], results[1::2]) if results[2 * k] < math.inf]
            jobs = [number for k in chosen for number in (k * _RECORD, 0, 0)]
            source = begun.ctypes.data
        out, results = self._run(source, jobs, LONG_STEPS, evidence or -tolerance)
        return [
            Trained(_decode(iter(row.data), names, self._columns), cost)
            for row, cost in zip(out, results[::2], strict=True)
            if cost < math.inf
        ]
