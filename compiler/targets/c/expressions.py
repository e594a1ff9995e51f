"""Steps as readable, scalar C99: nested expressions, named values, and `while` loops."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...ir.graph import Graph, Node, as_float
from ...ir.record import OPERATORS
from ...operators.c import SPECIAL_FUNCTIONS
from .arithmetic import template_of

_ATOM, _PRODUCT, _SUM, _OTHER = range(4)
_BINARY = {"{0} * {1}": _PRODUCT, "{0} / {1}": _PRODUCT, "{0} + {1}": _SUM, "{0} - {1}": _SUM}
# A value that is used once is written where it is used, unless its text is longer than this.
_LONGEST_NESTED = 44


class Expression(NamedTuple):
    """`binding` is how loosely its outermost operator binds."""

    text: str
    binding: int = _ATOM

    def within(self, binding: int) -> str:
        return self.text if self.binding <= binding else f"({self.text})"


class ScalarWriter:
    """Writes the body of a function on `real`, "double" or "float". `call` gives the text of a call of a helper.

    The special functions' names get `prefix`, so that several files can be compiled as one.
    """

    def __init__(self, real: str, call: Callable[[Node, Sequence[str]], str], prefix: str) -> None:
        self._prefix, self._special_calls = prefix, ""
        self._real, self._call = real, call
        self._suffix = "f" * (real == "float")
        self._numbers = itertools.count(1)
        self._depth = 1
        self.lines: list[str] = []

    def literal(self, value: float) -> Expression:
        """The shortest text that reads back as `value`, once that is rounded to the type."""
        with np.errstate(all="ignore"):
            size = np.float32(abs(value)) if self._suffix else abs(value)
        text = "NAN" if math.isnan(size) else "INFINITY" if math.isinf(size) else f"{size!s}{self._suffix}"
        return Expression(f"-{text}", _OTHER) if math.copysign(1, value) < 0 and text != "NAN" else Expression(text)

    def line(self, text: str) -> None:
        self.lines.append(f"{'    ' * self._depth}{text}")

    def _named(self, value: Expression, kind: str, prefix: str = "t") -> Expression:
        name = f"{prefix}{next(self._numbers)}"
        self.line(f"{kind} {name} = {value.text};")
        return Expression(name)

    def _applied(self, template: str, args: Sequence[Expression]) -> Expression:
        if binding := _BINARY.get(template):
            # Floating-point operations do not associate, so a right operand keeps its parentheses.
            return Expression(template.format(args[0].within(binding), args[1].within(binding - 1)), binding)

        def operand(found: re.Match[str]) -> str:
            arg = args[int(found[1])]
            is_alone = found.string[: found.start()].endswith(("(", ", ")) and found.string[found.end() :][:1] in "),"
            return arg.text if is_alone else arg.within(_ATOM)

        # The table joins conditions as vectors need it, of which clang warns.
        template = template.replace(" & ", " && ").replace(" | ", " || ")
        is_call = re.fullmatch(r"\w+\([^()]*\)", template)
        typed = re.sub(
            r"(?<![\w{])\d+(?:\.\d*)?(?:e[-+]?\d+)?", lambda found: self.literal(float(found[0])).text, template
        )
        typed = re.sub(r"\w+(?=\()", rf"\g<0>{self._suffix}", typed)
        return Expression(re.sub(r"\{(\d+)\}", operand, typed), _ATOM if is_call else _OTHER)

    def write(self, graph: Graph, leaves: Mapping[Node, Expression]) -> list[Expression]:
        """Write the statements that `graph` needs, and give its outputs. `leaves` has its inputs or arguments."""
        uses = Counter(graph.outputs)
        for node in graph.ordered():
            template = node.attr if node.op == "C expression" else OPERATORS[node.op].c or ""
            for position, arg in enumerate(node.args):
                uses[arg] += max(1, template.count(f"{{{position}}}"))
        values = dict(leaves)
        results: dict[Node, list[Expression]] = {}
        for node in graph.ordered():
            if node in values:
                continue
            if not node.args:
                is_truth = OPERATORS[node.op].is_condition
                values[node] = Expression(str(int(node.attr))) if is_truth else self.literal(as_float(node.attr))
            elif node.op == "item":
                values[node] = results[node.args[0]][node.attr]
            elif node.op == "loop":
                results[node] = self._loop(node, [values[arg] for arg in node.args])
            elif defined := OPERATORS[node.op].c_function:
                array = f"r{next(self._numbers)}"
                self.line(f"double {array}[{defined.results}];")
                self.line(f"{self._call(node, [array, *(values[arg].text for arg in node.args)])};")
                cast = "(float)" * bool(self._suffix)
                results[node] = [Expression(f"{cast}{array}[{place}]") for place in range(defined.results)]
            else:
                value, record = self._step(node, [values[arg] for arg in node.args]), OPERATORS[node.op]
                is_nested = uses[node] == 1 and len(value.text) <= _LONGEST_NESTED
                kind = f"const {'int' if record.is_condition else self._real}"
                values[node] = value if is_nested else self._named(value, kind)
        return [values[output] for output in graph.outputs]

    def _step(self, node: Node, args: Sequence[Expression]) -> Expression:
        if node.op in ("lookup", "gather"):
            return Expression(self._call(node, [arg.text for arg in args]))
        template = template_of(node)
        if not SPECIAL_FUNCTIONS.needed_by(template):
            return self._applied(template, args)
        # These compute in double, whatever the type is.
        self._special_calls += f"{template};"
        call = SPECIAL_FUNCTIONS.prefixed(template, self._prefix).format(*(arg.within(_ATOM) for arg in args))
        return Expression(f"(float){call}" if self._suffix else call)

    def in_doubles(self) -> "ScalarWriter":
        """A writer for another function of the same file."""
        writer = ScalarWriter("double", self._call, self._prefix)
        writer._special_calls = self._special_calls
        return writer

    def special_functions(self) -> list[str]:
        """The definitions of the special functions that the statements call."""
        needed = SPECIAL_FUNCTIONS.needed_by(self._special_calls).values()
        return [f"{SPECIAL_FUNCTIONS.prefixed(text, self._prefix)}\n" for text in needed]

    def _loop(self, node: Node, args: Sequence[Expression]) -> list[Expression]:
        carried, body = node.attr.carried, node.attr.body.graph
        state = [self._named(value, self._real, "s") for value in args[1 : 1 + carried]]
        captured = [
            value if value.text.isidentifier() else self._named(value, f"const {self._real}")
            for value in args[1 + carried :]
        ]
        arguments = [*state, *captured]
        leaves = {leaf: arguments[leaf.attr] for leaf in body.ordered() if leaf.op == "argument"}
        read = {leaf.attr for leaf in leaves}
        for position, value in enumerate(arguments):
            if position not in read:
                self.line(f"(void){value.text};")
        again = self._named(Expression(f"{args[0].within(_ATOM)} != 0"), "int", "again")
        self.line(f"while ({again.text}) {{")
        self._depth += 1
        condition, *after = self.write(body, leaves)
        self.line(f"{again.text} = {condition.text};")
        # All are worked out before any is changed.
        changes = [(old, new) for old, new in zip(state, after, strict=True) if new != old]
        is_settled = re.compile(r"t\d+").fullmatch
        settled = [new if is_settled(new.text) else self._named(new, f"const {self._real}") for _, new in changes]
        for (old, _), new in zip(changes, settled, strict=True):
            self.line(f"{old.text} = {new.text};")
        self._depth -= 1
        self.line("}")
        for old, new in zip(state, after, strict=True):
            if new == old:
                self.line(f"(void){old.text};")
        return state
