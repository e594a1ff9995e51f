"""Steps as C statements on vectors, with the functions and tables that loops and lookups need."""

import itertools
import math
from collections.abc import Mapping, Sequence

from ...ir.attributes import TableSlot
from ...ir.body import Loop
from ...ir.graph import Node, as_float
from ...ir.record import OPERATORS
from ...operators.loops import entries
from .arithmetic import template_of
from .driver import c_file
from .gathers import GATHER
from .long_bodies import LONGEST_BODY, LongBody
from .sine_and_cosine import Angles
from .templates import vector_form

# For the cost model: a loop counts as this many iterations, and as no more steps than the second number.
_ITERATIONS, _MOST_COSTS = 30, 20_000
_COST_OF_LOOKUP, _COST_OF_FUNCTION = 8, 200
_ALL_LANES = "(M){0} - 1"
_LOOKUP = """INLINE V lookup(const T *table, long last, V at) {
    V y;
    at = BLEND(at > ALL(0), BLEND(at < ALL(last + 1), at, ALL(last + 1)), ALL(0));
    EACH_LANE y[lane] = table[(long)at[lane] < last ? (long)at[lane] : last];
    return y;
}"""
# `x` holds the carried values, then the captured ones. A lane that has finished keeps its values while others go on.
# Nested loops share `iterations`, so that Ctrl-C is noticed however the iterations are spread among them.
_LOOP = """APART void {name}(M go, V *restrict x, long *iterations) {{
while (any(go)) {{
if (!(++*iterations & 255) && INTERRUPTED()) {{ --*iterations; return; }}
{steps}}}
}}"""
# A few iterations that every lane makes need no masks, and look tables up once for all lanes.
_FIXED_LOOP = """APART void {name}(M go, V *restrict x, long *iterations) {{
if (any(go)) for (long k = 0; k < {count}; k++) {{
{steps}}}
}}"""
_MOST_FIXED_ITERATIONS = 64
_RESUMING_LOOP = """APART M {name}_iteration(M go, V *restrict x, long *iterations) {{
{steps}return go;
}}
INLINE void {name}(M go, V *x, long *iterations) {{
resume({name}_iteration, {loop.carried}, {loop.body.arity}, go, x, iterations);
}}"""


def _literal(value: float) -> str:
    if math.isfinite(value):
        return value.hex()
    return '__builtin_nan("")' if math.isnan(value) else f"{'-' * (value < 0)}__builtin_inf()"


def type_of(node: Node) -> str:
    return "M" if OPERATORS[node.op].is_condition else "V"


def leaf(node: Node) -> str:
    """A constant, a truth value, or an argument of a loop's body."""
    if node.op == "argument":
        return f"x[{int(node.attr)}]"
    return f"(M){{0}} - {int(bool(node.attr))}" if node.op == "truth" else f"ALL({_literal(as_float(node.attr))})"


def _fixed_count(node: Node) -> int | None:
    count = node.args[2 + node.attr.carried] if node.attr.merge else None
    is_fixed = count and count.op == "constant" and count.attr in range(1, _MOST_FIXED_ITERATIONS)
    return int(count.attr) if count and is_fixed else None


class Statements:
    """Writes steps for floats of `width` bytes. `declarations` has to come before them.

    `tables` has the column that holds each table to gather from. `opening` has to run first in the kernel.
    """

    def __init__(self, width: int, tables: Mapping[TableSlot, int]) -> None:
        self._width, self._gathered = width, tables
        self.declarations: dict[str, None] = {}
        self.opening = "".join(f"gathered{column} = (const TableView *)c[{column}]; " for column in tables.values())
        if tables:
            self.declarations[GATHER] = None
            # Loops' bodies read them too, at any depth.
            self.declarations |= {
                f"static __thread const TableView *gathered{column};": None for column in tables.values()
            }
        self._loops: dict[tuple[Loop, int | None], tuple[str, list[int]]] = {}
        self._long_loops = itertools.count()
        self._tables: dict[bytes, str] = {}

    def write(self, node: Node, name: str, args: Sequence[str], *, in_loop: bool = False) -> tuple[str, list[int]]:
        """The statement that defines `name`, and the cost of each step that it takes."""
        if node.op == "loop":
            function, costs = self._loop(node.attr, _fixed_count(node))
            active, iterations = ("go", "iterations") if in_loop else (_ALL_LANES, "&(long){0}")
            call = f"{function}(({active}) & (M)({args[0]} != ALL(0)), {name}, {iterations});"
            return f"V {name}[] = {{{', '.join(args[1:])}}};\n{call}\n", costs
        if defined := OPERATORS[node.op].c_function:
            self.declarations[defined.vector] = None
            return f"V {name}[{defined.results}];\n{node.op}({name}, {', '.join(args)});\n", [_COST_OF_FUNCTION]
        if not node.args:
            expression, costs = leaf(node), []
        elif node.op == "item":
            expression, costs = f"{args[0]}[{int(node.attr)}]", []
        elif node.op == "lookup":
            expression, costs = (
                f"lookup({self._table(node.attr)}, {len(node.attr) // 8 - 1}L, {args[0]})",
                [_COST_OF_LOOKUP],
            )
        elif node.op == "gather":
            table, indices = f"gathered{self._gathered[node.attr]}", f"{len(args)}, (V[]){{{', '.join(args)}}}"
            expression, costs = f"gather({table}, {'go' if in_loop else _ALL_LANES}, {indices})", [_COST_OF_LOOKUP]
        else:
            form = vector_form(template_of(node), len(args), self._width)
            self.declarations.update(dict.fromkeys(form.declarations))
            expression, costs = form.expression.format(*args), [form.cost]
        return f"{type_of(node)} {name} = ({type_of(node)})({expression});\n", costs

    def _table(self, table: bytes) -> str:
        if table not in self._tables:
            name, values = f"table{len(self._tables)}", entries(table)
            self.declarations[_LOOKUP] = None
            self.declarations[f"static const T {name}[] = {{{', '.join(map(_literal, values))}}};"] = None
            self._tables[table] = name
        return self._tables[table]

    def _long_loop(self, loop: Loop) -> tuple[str, list[int]]:
        costs: list[int] = []

        def write(node: Node, name: str, args: Sequence[str]) -> str:
            if node.op == "loop":
                inner, own = self._loop(node.attr, _fixed_count(node))
                statement = f"{inner}(go & (M)({args[0]} != ALL(0)), {name}, iterations);\n"
            else:
                statement, own = self.write(node, name, args, in_loop=True)
            costs.extend(own)
            return statement

        function = f"long_loop{next(self._long_loops)}"
        body = LongBody(loop.body.graph, function, write, _literal)
        closing = f"for (long k = 0; k < {loop.carried}; k++) x[k] = BLEND(go, s[k + 1], x[k]);\ngo &= (M)s[0];\n"
        source = (_RESUMING_LOOP if loop.resumes else _LOOP).format(
            name=function, loop=loop, steps=body.steps + closing
        )
        self.declarations |= dict.fromkeys((*[c_file("resume.h")] * loop.resumes, *body.declarations, source))
        return function, (costs[:_MOST_COSTS] * _ITERATIONS)[:_MOST_COSTS]

    def _loop(self, loop: Loop, count: int | None) -> tuple[str, list[int]]:
        if (loop, count) not in self._loops and len(loop.body.graph.ordered()) > LONGEST_BODY:
            self._loops[loop, count] = self._long_loop(loop)
        if (loop, count) not in self._loops:
            graph, lines, costs = loop.body.graph, [], []
            names = {node: f"v{number}" for number, node in enumerate(graph.ordered())}
            angles, written = Angles([*names], self.declarations), set[Node]()
            for node, name in names.items():
                statement, own = self.write(node, name, [names[arg] for arg in node.args], in_loop=True)
                written.add(node)
                if angles.has(node):
                    first, value = angles.write(node, written.__contains__, names.__getitem__)
                    statement = f"{first}V {name} = {value};\n"
                by_counter = node.op == "lookup" and (node.args[0].op, node.args[0].attr) == ("argument", 0)
                if count and by_counter and 8 * count <= len(node.attr):
                    statement = f"V {name} = ALL({self._table(node.attr)}[k]);\n"
                lines.append(statement)
                costs += own
            again, *after = (names[output] for output in graph.outputs)
            for position, name in enumerate(after):
                lines.append(f"x[{position}] = {name if count else f'BLEND(go, {name}, x[{position}])'};\n")
            function, form = f"loop{len(self._loops)}", _FIXED_LOOP if count else _LOOP
            if loop.resumes:
                self.declarations[c_file("resume.h")], form = None, _RESUMING_LOOP
            lines += [] if count else [f"go &= {again};\n"]
            self.declarations[form.format(name=function, count=count, loop=loop, steps="".join(lines))] = None
            self._loops[loop, count] = function, (costs * (count or _ITERATIONS))[:_MOST_COSTS]
        return self._loops[loop, count]
