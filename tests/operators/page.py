"""Writes the table of docs/reference/functions.md from the operator table: python -m tests.operators.page"""

import re
from collections import defaultdict
from pathlib import Path

from symnet.compiler.ir.expansion import expand_composites
from symnet.compiler.ir.graph import Graph, walk
from symnet.compiler.operators import OPERATORS
from symnet.compiler.operators.bridge import COMPLEX, RECIPES

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "functions.md"
_TABLE = re.compile(r"^\| function \|.*?\n(?!\|)", re.DOTALL | re.MULTILINE)
_HEADING = "| function | computed by | ulps | complex arguments | native |\n|---|---|---|---|---|\n"


def _steps(row):
    """The operators that a call comes down to."""
    graph = Graph()
    graph.outputs = (graph.call(row.name, *(graph.add("input", (), (slot, ())) for slot in range(row.arity))),)
    return {node.op for node in walk(expand_composites(graph).outputs)} - {"input", "constant"}


def _computed_by(steps):
    kernels = {OPERATORS[op].kernel: op for op in steps if not OPERATORS[op].is_structural}
    bridged = {op for kernel, op in kernels.items() if op in RECIPES and kernel.__module__.endswith("bridge")}
    ways = {"units": steps & {"sum", "product"}, "torch": kernels and not bridged, "bridge": bridged}
    return " and ".join(way for way, used in ways.items() if used) or "nothing, for a real value"


def _takes_complex(row):
    if row.name in RECIPES:
        return bool(RECIPES[row.name].precise)
    return bool(row.complex) or (row.expand is not None and row.name != "delta")


def _cells(row):
    steps, twin = _steps(row), OPERATORS.get(COMPLEX + row.name)
    ulps = f"{row.ulps:g}{'†' * row.rounds_arguments}"
    is_native = row.name == "factorial" or all(OPERATORS[op].is_structural or OPERATORS[op].c for op in steps)
    native = "no" if not is_native else "at a constant whole order" if row.c_applies else "yes"
    complex_cell = "no" if not _takes_complex(row) else f"{twin.ulps:g}†" if twin else "yes"
    return _computed_by(steps), ulps, complex_cell, native


def table():
    names = defaultdict(dict)
    for row in OPERATORS.values():
        if row.is_condition:
            continue
        if row.sympy is not None:
            shared = sum(other.sympy is row.sympy for other in OPERATORS.values()) > 1
            arguments = f"({', '.join(['z', 'm'][-row.arity :])})" if shared else ""
            aliases = "".join(f" (`{alias}`)" for alias in row.aliases)
            names[_cells(row)][f"`{row.sympy.__name__}{arguments}`{aliases}"] = None
        elif re.fullmatch(r"hyp\df\d|pow", row.name):
            names[_cells(row)]["`x**y` (`pow`)" if row.name == "pow" else "`hyper`"] = None
    lines = sorted(names.items(), key=lambda line: ("bridge" in line[0][0], line[0][0], float(line[0][1].strip("†"))))
    return _HEADING + "".join(
        f"| {', '.join(sorted(listed, key=str.lower))} | {' | '.join(cells)} |\n" for cells, listed in lines
    )


def current_page():
    return _TABLE.sub(lambda match: table(), PAGE.read_text(encoding="utf-8"), count=1)


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
