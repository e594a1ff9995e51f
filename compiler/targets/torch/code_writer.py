"""A graph as straight-line Python on tensors. No name that a user chose is written but as a string literal."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from symnet.trained_ops.kernels import power

from ...environment import float_flags
from ...environment.torch_internals import is_eager
from ...ir.graph import Graph, Node, as_float
from ...ir.record import OPERATORS
from ...lower.passes.decomposition import LONGEST_CHAIN
from ...lower.passes.range_loss import can_underflow
from ...runtime import tensors
from .in_place import Scratch

_serial = itertools.count()
# Powers that torch works out by multiplying and dividing.
_MULTIPLIED = (2, 3, -2)


def _is_silent(node: Node) -> bool:
    """Whether it can leave the range without setting the processor's flags, as torch's exp and pow do."""
    if node.op == "product":
        return any(abs(power) > 1 and power not in _MULTIPLIED for power in node.attr)
    if node.op == "unit":
        return bool(abs(node.attr.gain) > 2)
    return OPERATORS[node.op].overflows or OPERATORS[node.op].underflows or node.op == "item"


class CodeWriter:
    """Writes the statements for a graph's nodes. `external` gives the code of those that only the caller knows.

    Code that `sets_flags` is for eager calls, and sets the CPU's flags wherever a step leaves the floats' range.
    """

    def __init__(self, external: Callable[["CodeWriter", Node, list[str]], str], *, sets_flags: bool = False) -> None:
        self._external = external
        self._globals: dict[str, Any] = {"torch": torch}
        self._global_names: dict[int, str] = {}
        self._hoisted: dict[str, str] = {}
        self._constants: list[float] = []
        self._preamble: list[str] = []
        self._lines: list[str] = []
        self._sets_flags = sets_flags

    def refer(self, value: Any) -> str:
        """A global name for any object."""
        if id(value) not in self._global_names:
            self._global_names[id(value)] = name = f"g{len(self._global_names)}"
            self._globals[name] = value
        return self._global_names[id(value)]

    def hoist(self, expression: str) -> str:
        """A local name for an expression, which is evaluated once, before the nodes."""
        if expression not in self._hoisted:
            self._hoisted[expression] = name = f"h{len(self._hoisted)}"
            self._preamble.append(f"{name} = {expression}")
        return self._hoisted[expression]

    def eager(self) -> str:
        """Code for whether the call is eager."""
        return "True" if self._sets_flags else self.hoist(f"{self.refer(is_eager)}(like)")

    def _constant(self, value: float) -> str:
        self._constants.append(value)
        return f"c[{len(self._constants) - 1}]"

    def write(
        self, graph: Graph, kept: Sequence[Node] | None = None, *, overwriting: Callable[[], str] | None = None
    ) -> list[str]:
        """Write the graph, and give the names of the `kept` nodes, by default its outputs.

        `overwriting` gives the code for a result of `steps`. With it, dead operands can be overwritten.
        """
        scratch = Scratch(graph) if overwriting else None
        kept = graph.outputs if kept is None else kept
        uses = Counter(itertools.chain(kept, *(node.args for node in graph.ordered())))
        names: dict[Node, str] = {}
        used = {arg for node in graph.ordered() for arg in node.args} if self._sets_flags else ()
        # A variable is used again once its value is dead, which frees that tensor while its memory is in cache.
        free: list[str] = []
        variables = (f"v{number}" for number in itertools.count())
        for node in graph.ordered():
            if node.op == "constant":
                names[node] = self._constant(as_float(node.attr))
                continue
            expression = self._expression(node, [names[arg] for arg in node.args])
            if expression.isidentifier() and not node.args:
                names[node] = expression
                continue
            if node in used and _is_silent(node):
                free_args = (arg for i, arg in enumerate(node.args) if i not in OPERATORS[node.op].fixed_arguments)
                operands = ", ".join(names[arg] for arg in free_args if arg.op != "constant")
                expression = f"{self.refer(float_flags.check)}({expression}, {can_underflow(node)}, {operands})"
            dead = []
            for arg in node.args:
                uses[arg] -= 1
                if not uses[arg] and names[arg][0] == "v":
                    dead.append(names[arg])
            if overwriting and scratch and (step := scratch.step(node, [arg for arg in node.args if not uses[arg]])):
                place, first = step
                chosen = self.hoist(overwriting())
                expression = f"{chosen}[{place}]({names[node.args[first]]}, {names[node.args[1 - first]]})"
            free += dead
            names[node] = free.pop() if free else next(variables)
            self._lines.append(f"{names[node]} = {expression}")
            if dead := [name for name in dead if name != names[node]]:
                self._lines.append(f"del {', '.join(dead)}")
        return [names[node] for node in kept]

    def return_early(self, result: str, condition: str) -> None:
        """Make what has been written so far run only if `condition` holds, and then return `result`."""
        self._lines = [
            f"if {condition}:",
            *(f"    {line}" for line in (*self._lines, f"return {result}")),
        ]

    def _expression(self, node: Node, args: list[str]) -> str:
        if node.op == "sum":
            return self._sum(list(zip(args, node.attr, strict=True)))
        if node.op == "product":
            return self._product(args, node.attr)
        if node.op == "item":
            return f"{args[0]}[{int(node.attr)}]"
        kernel = OPERATORS[node.op].kernel
        if kernel is None:
            return self._external(self, node, args)
        attr = [] if node.attr is None else [str(node.attr) if type(node.attr) is int else self.refer(node.attr)]
        return f"{self.refer(kernel)}({', '.join(args + attr)})"

    def _sum(self, terms: Sequence[tuple[str, int]]) -> str:
        if len(terms) > LONGEST_CHAIN:
            return f"({self._sum(terms[: len(terms) // 2])}) + ({self._sum(terms[len(terms) // 2 :])})"
        return "".join(f" {'+' if sign == 1 else '-'} {term}" for term, sign in terms).removeprefix(" +").lstrip()

    def _product(self, factors: Sequence[str], exponents: Sequence[Any]) -> str:
        if len(factors) == 1 and exponents[0] < -1:
            # The gradient of 1/xⁿ would overflow sooner.
            return f"{self.refer(power)}({factors[0]}, {self.refer(as_float(exponents[0]))})"
        above: list[str] = []
        below: list[str] = []
        for factor, exponent in zip(factors, exponents, strict=True):
            size = as_float(abs(exponent))
            if size == 0.5:
                factor = f"{factor}.sqrt()"
            elif size != 1:
                factor = f"{self.refer(power)}({factor}, {self.refer(size)})"
            (above if exponent > 0 else below).append(factor)
        if len(factors) == 1 and above == list(factors):
            return f"{factors[0]}.clone()"
        numerator = self._times(above) if above else self._constant(1.0)
        return f"{numerator} / ({self._times(below)})" if below else numerator

    def _times(self, factors: Sequence[str]) -> str:
        # Python's own compiler recurses on a long chain of operators.
        if len(factors) > LONGEST_CHAIN:
            return f"({self._times(factors[: len(factors) // 2])}) * ({self._times(factors[len(factors) // 2 :])})"
        return " * ".join(factors)

    def function(self, name: str, parameters: str, opening: Sequence[str], result: str) -> Callable[..., Any]:
        """The function whose body is `opening`, which has to define `like`, then the nodes, then `result`."""
        constants = []
        if self._constants:
            constants = [f"c = {self.refer(tensors.Constants(self._constants))}.like(like, {self.eager()})"]
        body = "\n    ".join((*opening, *self._preamble, *constants, *self._lines, f"return {result}"))
        # torch.compile keeps its caches by code object and its shape history by file name, so each gets its own.
        code = compile(f"def {name}({parameters}):\n    {body}\n", f"<symnet {name} {next(_serial)}>", "exec")
        exec(code, self._globals)
        function: Callable[..., Any] = self._globals[name]
        return function


def plain_function(graph: Graph, arity: int) -> Callable[..., Any]:
    """`(like, *inputs) -> outputs` in plain torch, for a graph of kernels, sums and products on scalar inputs."""
    writer = CodeWriter(lambda writer, node, args: f"x{int(node.attr[0])}")
    outputs = writer.write(graph)
    inputs = "".join(f", x{slot}" for slot in range(arity))
    return writer.function("plain", f"like{inputs}", (), f"({''.join(f'{name}, ' for name in outputs)})")
