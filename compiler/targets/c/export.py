"""A program as one self-contained C99 file, for one row. Users' names reach it only as comments and plain words."""

import functools
import itertools
import math
import re
import textwrap
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from symnet.trained_ops.errors import SymnetValueError, UnsupportedError

from ...frontend.naming import name_of
from ...ir.attributes import FunctionCall
from ...ir.body import every_node
from ...ir.formula import Layout, Slot
from ...ir.graph import Graph, Node, as_float
from ...ir.masking import drop_guards
from ...ir.record import OPERATORS
from ...lower.passes.overflow_fallback import in_extended_range
from ...lower.passes.range_loss import widths_exceeded, with_check
from ...lower.passes.rescaling import has_mantissas_in_loops
from ...operators.loops import entries
from ..torch.forward import Program
from .arithmetic import in_steps
from .driver import Column, Flag, Port
from .elimination import eliminate
from .expressions import Expression, ScalarWriter
from .routine import NoKernel, routine_of
from .special_steps import with_special_steps

_KEYWORDS = """auto break case char const continue default do double else enum extern float for goto if inline int long
register restrict return short signed sizeof static struct switch typedef union unsigned void volatile while main
asm typeof bool true false"""
# math.h's other names, and the commonest of the rest of the library, which compilers know without a header.
_LIBRARY = r"""NAN INFINITY HUGE_VAL[FL]? FP_\w+ MATH_ERR\w+ math_errhandling (float|double)_t fpclassify signbit
is(finite|inf|nan|normal|unordered|greater(equal)?|less(equal|greater)?) l?l?abs abort exit free [cm]alloc realloc
[fs]?(printf|scanf) puts mem(cmp|cpy|move|set) str(cat|cmp|cpy|len) (cabs|carg|cexp|cimag|clog|conj|creal)[fl]?"""
_MATH_FUNCTIONS = """a?(sin|cos|tan)h? atan2 exp(2|m1)? log(10|1p|2|b)? ilogb frexp ldexp modf scalbl?n cbrt fabs hypot
pow sqrt erfc? [lt]?gamma ceil floor nearbyint l?l?(rint|round) trunc fmod remainder remquo copysign nan
next(after|toward) fdim fmax fmin fma [jy][01n]"""
# The comment gives a larger result than this one line, and not one for each entry.
_MOST_LISTED = 64
_RESERVED = re.compile(f"{'|'.join(_KEYWORDS.split() + _LIBRARY.split())}|({'|'.join(_MATH_FUNCTIONS.split())})[fl]?")


def comment_text(text: str) -> str:
    """`text` in ASCII and on one line, with nothing that would end a comment, start one, or be a trigraph."""
    escaped = text.encode("unicode_escape").decode()
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)|(?<=\\)$", " ", escaped)


def _word(label: str) -> str:
    """θ[2] as theta_2."""
    spelled = (
        unicodedata.name(letter, "").lower().rpartition(" ")[2] if "Α" <= letter <= "ω" else letter
        for letter in unicodedata.normalize("NFKD", label)
    )
    return "_".join(re.findall("[A-Za-z0-9]+", "".join(spelled)))[:24]


def _columns(number: int, port: Port) -> Iterator[Column]:
    for entry in itertools.product(*map(range, port.shape)):
        yield Column(number, entry)
        if port.flags & Flag.COMPLEX:
            yield Column(number, entry, imaginary=True)


def _label(name: str, column: Column, is_complex: bool, slot: Slot | None = None) -> str:
    if slot and isinstance(slot.leaf, tuple):
        name = name_of(slot.element(column.entry))
    elif column.entry:
        name = f"{name}{list(column.entry)}"
    return f"{'im' if column.imaginary else 're'}({name})" if is_complex else name


def _result_names(layout: Layout, name: str) -> Iterator[str]:
    if layout.shape is not None:
        yield name
    for key, part in zip(layout.keys or itertools.count(), layout.parts if layout.shape is None else (), strict=False):
        yield from _result_names(part, f"{name}[{key!r}]")


def _output_legend(layout: Layout, results: Sequence[Port]) -> Iterator[str]:
    start = 0
    for name, port in zip(_result_names(layout, "result"), results, strict=True):
        columns, is_complex = list(_columns(0, port)), bool(port.flags & Flag.COMPLEX)
        if len(columns) > _MOST_LISTED:
            parts = ", each entry's real part and then its imaginary part" * is_complex
            yield f"out[{start}] to out[{start + len(columns) - 1}]: {name}, of shape {port.shape}, row by row{parts}"
        else:
            yield from (f"{f'out[{n}]':<8} {_label(name, c, is_complex)}" for n, c in enumerate(columns, start))
        start += len(columns)


def _has_solver(graph: Graph) -> bool:
    return any(OPERATORS[op].has_body for op in graph.ops)


def _is_extreme(sizes: NDArray[np.float64]) -> bool:
    """Whether a float cannot hold the square of one of these numbers, as with most SI constants."""
    return bool((((sizes > 0) & (sizes < 2.0**-63)) | ((sizes > 2.0**63) & np.isfinite(sizes))).any())


class _File:
    def __init__(
        self,
        program: Program,
        held_value: Callable[[str, Any], NDArray[Any]],
        name: str,
        real: str,
        full_range: bool | None,
    ) -> None:
        self._formula, self._name, self._is_derivative = program.formula, name, program.is_derivative
        self._routine, held = routine_of(program)
        self._graph = graph = self._routine.graph
        checks = program.checks_overflow and full_range is None
        exceeded = widths_exceeded(graph) if program.checks_overflow else ()
        self._is_extended, self._checks = bool(full_range) or 8 in exceeded, checks and 8 not in exceeded
        self._slots: list[Slot] = [*self._formula.inputs]
        self._values: dict[int, NDArray[Any]] = {}
        for kind, slot in held:
            self._values[len(self._slots)] = held_value(kind, slot)
            self._slots.append(self._formula.parameters[slot] if kind == "parameter" else Slot(None, f"weight {slot}"))
        numbers = [as_float(node.attr) for node in every_node(graph) if node.op == "constant"]
        sizes = np.abs(np.concatenate([numbers, *(value.ravel() for value in self._values.values())]))
        is_extreme = program.checks_overflow and _is_extreme(sizes) and not _has_solver(graph)
        # As the module does, which would otherwise have to find the rows that a float cannot hold inside a loop.
        has_wide_loops = checks and has_mantissas_in_loops(program.formula.graph)
        is_wide = self._is_extended or exceeded or is_extreme or has_wide_loops
        self._given, self._real = real, "double" if is_wide else real
        ports = self._routine.operands
        for port, value in self._values.items():
            if value.ndim != len(ports[port].shape):
                raise UnsupportedError(
                    f"the parameter {self._slots[port].name!r} has batch axes, and the C function computes one row. "
                    "Give it one value"
                )
        inputs = (column for port in range(len(self._formula.inputs)) for column in _columns(port, ports[port]))
        self._places = {column: place for place, column in enumerate(inputs)}
        self._writer = ScalarWriter(self._real, self._call, f"{name}_")
        self._helpers: dict[Any, tuple[str, str]] = {}

    def _operand_label(self, column: Column) -> str:
        slot, port = self._slots[column.port], self._routine.operands[column.port]
        return _label(slot.name, column, bool(port.flags & Flag.COMPLEX), slot)

    def _array(self, values: Sequence[float]) -> str:
        listed = ", ".join(self._writer.literal(value).text for value in values)
        rows = textwrap.fill(listed, 100, initial_indent=" " * 8, subsequent_indent=" " * 8, break_on_hyphens=False)
        return f"    static const {self._real} table[{len(values)}] = {{\n{rows}\n    }};\n"

    def _lookup(self, values: Sequence[float]) -> tuple[str, str]:
        last = len(values) - 1
        return f"{self._real} i", f"{self._array(values)}    return table[i >= {last} ? {last} : i > 0 ? (long)i : 0];"

    def _gather(self, port: int) -> tuple[str, str]:
        slot, values = self._slots[port], self._values.get(port)
        if values is None and slot.open_ended:
            raise UnsupportedError(
                f"the input {slot.name!r} is a table of unknown length, which C cannot take. "
                "Give its IndexedBase a shape, or make it a parameter"
            )
        shape = slot.shape if values is None else values.shape
        inside = " && ".join(f"i{n} >= 0 && i{n} < {size} && i{n} == (long)i{n}" for n, size in enumerate(shape))
        place = " + ".join(f"(long)i{n} * {math.prod(shape[n + 1 :])}" for n in range(len(shape))).removesuffix(" * 1")
        indices = ", ".join(f"{self._real} i{n}" for n in range(len(shape)))
        body = f"    return {inside} ? table[{place}] : NAN;"
        if values is None:
            return f"const {self._given} *table, {indices}", body
        return (
            indices,
            f"    /* The parameter {comment_text(slot.name)} */\n{self._array(values.ravel().tolist())}{body}",
        )

    def _call(self, node: Node, args: Sequence[str]) -> str:
        if not (defined := OPERATORS[node.op].c_function):
            return self._read_table(node, args)
        name = f"{self._name}_{node.op}"
        self._helpers[node.op] = name, defined.scalar.replace(f" {node.op}(", f" {name}(")
        return f"{name}({', '.join(args)})"

    def _read_table(self, node: Node, args: Sequence[str]) -> str:
        port = self._routine.tables.get(node.attr)
        if (key := (node.attr, self._real)) not in self._helpers:
            parameters, body = self._lookup(entries(node.attr)) if port is None else self._gather(port)
            name = f"{self._name}_table{len(self._helpers) + 1}"
            self._helpers[key] = name, f"static {self._real} {name}({parameters})\n{{\n{body}\n}}\n"
        if port is not None and port not in self._values:
            args = [f"in + {self._places[next(_columns(port, self._routine.operands[port]))]}", *args]
        return f"{self._helpers[key][0]}({', '.join(args)})"

    def _leaves(self, graph: Graph) -> dict[Node, Expression]:
        leaves: dict[Node, Expression] = {}
        taken: set[str] = set()
        for node in sorted((node for node in graph.ordered() if type(node.attr) is Column), key=lambda n: n.attr):
            column, is_input = node.attr, node.attr in self._places
            # With a prefix, no name can be a keyword, a macro or a function.
            name = f"{'in' if is_input else 'par'}_{_word(self._operand_label(column))}".rstrip("_")
            name += f"{'__' * ('_' in name)}{len(leaves)}" if name in taken or "_" not in name else ""
            taken.add(name)
            if is_input:
                value = f"in[{self._places[column]}]"
            else:
                number = complex(self._values[column.port][column.entry])
                value = self._writer.literal(number.imag if column.imaginary else number.real).text
            self._writer.line(f"const {self._real} {name} = {value};")
            leaves[node] = Expression(name)
        return leaves

    def _function(self, name: str, graph: Graph, *, is_checked: bool = False, keeps_old: bool = False) -> str:
        """One that `is_checked` has a last output, which says whether to call the function of the full range."""
        writer, routine, graph = self._writer, self._routine, in_steps(graph)
        leaves = self._leaves(graph)
        if not any(node.attr in self._places for node in leaves):
            writer.line("(void)in;")
        outputs = (column for number, port in enumerate(routine.results) for column in _columns(number, port))
        places = {column: place for place, column in enumerate(outputs)}
        if len(routine.writes) < len(places) and not keeps_old:
            writer.line(f"for (long i = 0; i < {len(places)}; i++) out[i] = 0;")
        written = writer.write(graph, leaves)
        for column, output in zip(routine.writes, written, strict=False):
            place = places[column]
            value = output.text if self._real == self._given else f"({self._given})({output.text})"
            if keeps_old:
                # A special function is NaN for an argument beyond the range.
                writer.line(f"const {self._given} new{place} = {value};")
                value = f"new{place} == new{place} ? new{place} : out[{place}]"
            writer.line(f"out[{place}] = {value};")
        if is_checked:
            writer.line(f"if ({written[-1].text}) {self._name}_full_range(in, out);")
        lines, writer.lines = writer.lines, []
        return "\n".join((f"void {name}(const {self._given} *in, {self._given} *out)", "{", *lines, "}\n"))

    def text(self, description: Sequence[str]) -> str:
        routine, graph, real = self._routine, self._graph, self._real
        written_out = eliminate(
            eliminate(with_special_steps(drop_guards(graph)), "solve", in_solver=_has_solver(graph)), "det"
        )
        extended = functools.partial(in_extended_range, written_out, takes_limits=self._is_derivative)
        width = 8 if real == "double" else 4
        checked = with_check(written_out, width, is_derivative=self._is_derivative) if self._checks else None
        main = checked or (extended() if self._is_extended else graph)
        functions = [self._function(self._name, main, is_checked=bool(checked))]
        if checked:
            self._real, self._writer = "double", self._writer.in_doubles()
            fallback = self._function(f"{self._name}_full_range", extended(), keeps_old=True)
            functions.insert(0, f"/* For rows in which a part leaves the range. */\nstatic {fallback}")
        header = [
            *description,
            *[""] * bool(description),
            *(f"{f'in[{place}]':<8} {self._operand_label(column)}" for column, place in self._places.items()),
            *_output_legend(self._formula.layout, routine.results),
            "",
            *["It computes in double, since a part of the formula may be beyond a float's range."]
            * (real != self._given),
            "The two arrays must not overlap. Link with -lm, and do not use -ffast-math.",
        ]
        comment = "".join(f" * {comment_text(line)}".rstrip() + "\n" for line in header)
        signature = f"void {self._name}(const {self._given} *in, {self._given} *out)"
        parts = (
            f"/* {self._name}: written by symnet.\n *\n{comment} */\n#include <math.h>\n",
            f"{signature};\n",
            *self._writer.special_functions(),
            *(text for _, text in self._helpers.values()),
            *functions,
        )
        return "\n".join(parts)


def export_c(
    program: Program,
    held_value: Callable[[str, Any], NDArray[np.generic]],
    name: str,
    real: str,
    description: Sequence[str],
    *,
    full_range: bool | None,
) -> str:
    """`held_value(kind, slot)` gives a parameter or a tuned unit's weights, and `real` is "double" or "float"."""
    if not isinstance(name, str) or not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name) or _RESERVED.fullmatch(name):
        raise SymnetValueError(
            f"{name!r} cannot name a C function. Use ASCII letters, digits and _, start with a letter, "
            "and avoid C's keywords and the names in its library"
        )
    for node in every_node(program.graph):
        if type(node.attr) is FunctionCall:
            called = ", ".join(program.formula.functions[node.attr.slot].names)
            raise UnsupportedError(f"C cannot call the Python function {called}. Define it by a SymPy Lambda instead")
    try:
        return _File(program, held_value, name, real, full_range).text(description)
    except NoKernel as error:
        remedy = "Write the formula without it, or use an interpolant for it"
        raise UnsupportedError(f"C99 has no form of {error}. {remedy}") from None
