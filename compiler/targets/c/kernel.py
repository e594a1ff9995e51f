"""A routine as C. The source holds numbers, numbered variables and the operator table's text, and no names."""

import ctypes
import re
from collections import defaultdict
from collections.abc import Sequence

from ...ir.body import every_node
from ...ir.graph import Node
from ...ir.record import OPERATORS
from .arithmetic import in_steps
from .cache import load
from .driver import Column, Flag, Role, c_file, encode_plan, load_driver
from .gathers import gathered
from .routine import NoKernel, Routine
from .sine_and_cosine import Angles
from .statements import Statements, leaf, type_of
from .toolchain import processor
from .tuning import Tuning

# A compiler's time grows faster than a function's length, so a long loop body is cut into functions.
_STEPS_PER_FUNCTION = 500
_PARAMETERS = "Unaligned *const *restrict c, V *restrict s, long i"
_COST_OF_COLUMN = 3


def _waits(node: Node) -> bool:
    """A call spills every live vector to memory, so those that need only operands come first."""
    return any(arg.args for arg in node.args) or not re.match(r"\w+\(", OPERATORS[node.op].c or "")


def _cut(steps: Sequence[Node]) -> list[list[Node]]:
    """Parts of a function's length. A loop's results are taken at once, in the loop's own part."""
    results = defaultdict(list)
    for node in steps:
        if node.op == "item":
            results[node.args[0]].append(node)
    groups = [[node, *results.get(node, ())] for node in steps if node.op != "item"]
    starts = range(0, len(groups), _STEPS_PER_FUNCTION)
    return [[node for group in groups[start : start + _STEPS_PER_FUNCTION] for node in group] for start in starts]


class Kernel:
    """The source of a routine for floats of `width` bytes. In it `c` are the columns and `s` is scratch memory."""

    def __init__(self, routine: Routine, width: int, most_steps: int) -> None:
        self.routine, self.width = routine, width
        self._graph = in_steps(routine.graph)
        nodes = self._graph.ordered()
        if (steps := sum(1 for _ in every_node(self._graph))) > most_steps:
            raise NoKernel(f"{steps:,} steps")
        self.reads: list[Column] = sorted(node.attr for node in nodes if node.op == "input")
        tables = {table: Column(routine.tables[table], (), role=Role.TABLE) for table in gathered(self._graph)}
        self.reads += tables.values()
        self._read_numbers = {column: number for number, column in enumerate(self.reads)}
        self._write_numbers: dict[Node, list[int]] = defaultdict(list)
        self._alarm = self._graph.outputs[-1] if routine.has_alarm else None
        for number, output in enumerate(self._graph.outputs[: len(routine.writes)], len(self.reads)):
            self._write_numbers[output].append(number)
        self._statements = Statements(width, {table: self._read_numbers[column] for table, column in tables.items()})
        self._scratch: dict[Node | None, int] = {None: 0} if routine.has_alarm else {}
        # The nodes that differ from row to row, with a bit for each operand that makes them.
        self._batched: dict[Node, int] = {}
        for node in nodes:
            is_column = node.op == "input" and not routine.operands[node.attr.port].flags & Flag.UNBATCHED
            sources = 1 << node.attr.port if is_column else 0
            for arg in node.args:
                sources |= self._batched.get(arg, 0)
            if sources:
                self._batched[node] = sources
        self.step_costs: list[tuple[int, int]] = []
        self.source = self._source(sorted((node for node in nodes if node.args), key=_waits))
        self.cost = _COST_OF_COLUMN * (len(self.reads) + len(routine.writes)) + sum(cost for _, cost in self.step_costs)

    def _source(self, steps: Sequence[Node]) -> str:
        before, inside = (
            _cut([node for node in steps if (node in self._batched) == looped]) for looped in (False, True)
        )
        parts = [*before, *(inside or [[]])]
        # An output that is a leaf, or the same in every row, still has to be written in the loop.
        copied = [output for output in self._write_numbers if not (output.args and output in self._batched)]
        copies = [(output, column) for output in copied for column in self._write_numbers[output]]
        groups = [copies[start : start + _STEPS_PER_FUNCTION] for start in range(0, len(copies), _STEPS_PER_FUNCTION)]
        parts += [[] for _ in groups[1:]]
        copies_by_part = dict(zip(range(len(parts) - 1, -1, -1), groups, strict=False))
        home = {node: number for number, part in enumerate(parts) for node in part}
        fetched = [arg for node in steps for arg in node.args if arg.args and home[arg] != home[node]]
        for node in (*fetched, *(output for output in copied if output.args)):
            self._scratch.setdefault(node, len(self._scratch))

        functions = []
        for number, part in enumerate(parts):
            linkage = "INLINE" if number == len(before) == len(parts) - 1 else "APART"
            body = self._body(part, copies_by_part.get(number, ()))
            functions.append(f"{linkage} void part{number}({_PARAMETERS}) {{\n{body}}}")
        calls = [f"part{number}(c, s, i);" for number in range(len(parts))]
        is_single = len(parts) - len(before) == 1
        tuning = Tuning(self._graph, body if is_single else None, has_calls=bool(self._statements.declarations))
        opening, closing = ("OWN_FLAGS(s[0]); ", "ALARM_IF(s[0]);") if self._alarm else ("", "")
        real, integer = ("double", "long long") if self.width == 8 else ("float", "int")
        return "\n".join(
            (
                tuning.opening,
                f"#define T {real}\n#define I {integer}\n#define BYTES {processor().vector_bytes}",
                f"#define WIDTH {self.width}",
                c_file("vectors.h"),
                *[c_file("alarm.h")] * bool(self._alarm),
                *self._statements.declarations,
                *functions,
                *tuning.functions,
                "void kernel(long long vectors, Unaligned *const *restrict c, V *restrict s) {",
                f"{opening}{self._statements.opening}long i = 0; {' '.join(calls[: len(before)])}",
                tuning.start,
                f"for (; i < vectors; i++) {{ {' '.join(calls[len(before) :])} }}{closing}\n}}\n",
            )
        )

    def _body(self, part: Sequence[Node], copies: Sequence[tuple[Node, int]]) -> str:
        lines: list[str] = []
        names: dict[Node, str] = {}

        def define(node: Node, expression: str) -> str:
            names[node] = name = f"v{len(names)}"
            lines.append(f"{type_of(node)} {name} = ({type_of(node)})({expression});\n")
            return name

        def name_of(node: Node) -> str:
            return names.get(node) or define(node, self._fetch(node))

        def write(node: Node, column: int) -> None:
            name = name_of(node)
            lines.append(f"c[{column}][i] = {name};\n")

        angles = Angles(part, self._statements.declarations)
        for node in part:
            args, name = [*map(name_of, node.args)], f"v{len(names)}"
            statement, costs = self._statements.write(node, name, args)
            names[node] = name
            if angles.has(node):
                first, value = angles.write(node, lambda angle: angle in names or not angle.args, name_of)
                statement = f"{first}V {name} = {value};\n"
            lines.append(statement)
            if node is self._alarm:
                lines.append(f"s[0] = (V)((M)s[0] | {name});\n")
            if node in self._scratch:
                lines.append(f"s[{self._scratch[node]}] = (V){name};\n")
            if node in self._batched:
                self.step_costs += [(self._batched[node], cost) for cost in costs]
                for column in self._write_numbers.get(node, ()):
                    write(node, column)
        for node, column in copies:
            write(node, column)
        return "".join(lines)

    def _fetch(self, node: Node) -> str:
        if node.op == "input":
            return f"c[{self._read_numbers[node.attr]}][{'i' if node in self._batched else 0}]"
        return f"s[{self._scratch[node]}]" if node.args else leaf(node)

    def build(self) -> bytes:
        """Build the kernel, or take it from the cache, and give the plan that launches it."""
        library = load(self.source)
        for name, service in load_driver().services.items():
            ctypes.c_void_p.in_dll(library, name).value = service
        address = ctypes.cast(library.kernel, ctypes.c_void_p).value
        assert address is not None
        header = (address, self.width, processor().vector_bytes // self.width, len(self._scratch), self.cost)
        routine = self.routine
        return encode_plan(header, routine.operands, routine.results, self.reads, routine.writes)
