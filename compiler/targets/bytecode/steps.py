"""A graph that has not been lowered, as blocks of primitive steps.

A solver's graph is long, but has few kinds of node: a sum of three terms with these signs, a square over a product.
So one node of each kind goes through the passes, the neural units and their weights, and the steps that come out
serve as a template for all the others.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from ...ir.graph import Graph, Node, as_float
from ...ir.record import OPERATORS
from ...ir.subroutine import built
from ..c.routine import NoKernel

# Past this many steps, the interpreter's memory would no longer fit the processor's caches.
_MOST_STEPS = 600_000
_ALL_BITS = "true"


class Step(NamedTuple):
    """Values are known by their numbers. Only a `lookup` has a `table`."""

    op: str
    result: int
    args: tuple[int, ...]
    table: bytes = b""


class Repeat(NamedTuple):
    """A loop. Its variables are assigned by the `(variable, value)` pairs of `first`, and after each iteration by those
    of `after`. It goes on while the first variable holds in any lane."""

    first: list[tuple[int, int]]
    body: list["Step | Repeat"]
    after: list[tuple[int, int]]


class Steps(NamedTuple):
    """The arguments are the values from 0 up. `lasting` has those that outlive a row, with what they are at first."""

    block: list[Step | Repeat]
    arguments: int
    lasting: dict[int, float | str]
    outputs: list[int]


def _is_primitive(node: Node) -> bool:
    record = OPERATORS[node.op]
    # A constant exponent makes a power the work of a unit.
    is_power = node.op == "pow" and node.args[1].op == "constant"
    return bool(record.c) and not (record.expand or record.has_body or record.c_applies or is_power)


def _kind(node: Node) -> Hashable:
    if OPERATORS[node.op].is_arithmetic:
        return node.op, node.attr
    return node.op, node.attr, tuple(repr(arg.attr) if arg.op == "constant" else None for arg in node.args)


class _Block:
    def __init__(self, go: int) -> None:
        # The lanes for which this block runs.
        self.go = go
        self.steps: list[Step | Repeat] = []
        self.known: dict[Hashable, int] = {}


class _Writer:
    def __init__(self, graph: Graph, arguments: int, lower: Callable[[Graph], Graph]) -> None:
        self._numbers = itertools.count(arguments)
        self.lasting: dict[int, float | str] = {}
        self._constants: dict[str, int] = {}
        self._solvers: dict[Hashable, Graph] = {}
        self._templates = self._lowered_kinds(graph, lower)

    def _closed(self, solver: Node) -> Graph:
        """The loops of a solver that is too long to go through the passes."""
        if (kind := _kind(solver)) not in self._solvers:
            graph = self._solvers[kind] = Graph()
            graph.outputs = tuple(built(self._example(graph, solver)))
        return self._solvers[kind]

    @staticmethod
    def _example(graph: Graph, node: Node) -> Node:
        keeps_constants = not OPERATORS[node.op].is_arithmetic
        args = (
            graph.constant(arg.attr) if keeps_constants and arg.op == "constant" else graph.add("argument", (), i)
            for i, arg in enumerate(node.args)
        )
        return graph.rebuild(node, tuple(args))

    def _lowered_kinds(self, graph: Graph, lower: Callable[[Graph], Graph]) -> dict[Hashable, Graph]:
        examples, results, waiting = Graph(), dict[Hashable, list[Node]](), [graph]
        while waiting:
            for node in waiting.pop().ordered():
                record = OPERATORS[node.op]
                if node.op in ("constant", "truth", "argument", "tuple", "lookup") or _is_primitive(node):
                    continue
                if node.op == "item":
                    whole = node.args[0]
                    if whole.op not in ("loop", "tuple") and not OPERATORS[whole.op].runs_long:
                        own, example = results[_kind(whole)], self._example(examples, whole)
                        own += [examples.add("item", (example,), place) for place in range(len(own), node.attr + 1)]
                elif node.op == "loop":
                    waiting.append(node.attr.body.graph)
                elif record.runs_long:
                    waiting.append(self._closed(node))
                elif record.reads_tensor or node.op in ("function", "gather"):
                    raise NoKernel(node.op)
                elif (kind := _kind(node)) not in results:
                    results[kind] = [] if record.several_results else [self._example(examples, node)]
        examples.outputs = tuple(node for own in results.values() for node in own)
        lowered, templates = iter(lower(examples).outputs), {}
        for kind, own in results.items():
            templates[kind] = template = Graph()
            template.outputs = tuple(itertools.islice(lowered, len(own)))
        return templates

    def variable(self, first: float | str | None = None) -> int:
        """A new value. With `first`, it outlives the row."""
        number = next(self._numbers)
        if first is not None:
            self.lasting[number] = first
        return number

    def constant(self, value: float | str) -> int:
        if (key := repr(value)) not in self._constants:
            self._constants[key] = self.variable(value)
        return self._constants[key]

    def step(self, block: _Block, op: str, *args: int) -> int:
        key = op, args
        if (result := block.known.get(key)) is None:
            result = block.known[key] = next(self._numbers)
            block.steps.append(Step(op, result, args))
            if result > _MOST_STEPS:
                raise NoKernel(f"over {_MOST_STEPS:,} steps")
        return result

    def write(self, block: _Block, graph: Graph, args: Sequence[int], *, is_lowered: bool = False) -> list[int]:
        """The outputs of a closed graph."""
        values: dict[Node, Any] = {}
        for node in graph.ordered():
            op, given = node.op, [values[arg] for arg in node.args]
            if op == "argument":
                value: Any = args[node.attr]
            elif op == "constant":
                value = self.constant(as_float(node.attr))
            elif op == "truth":
                value = self.constant(_ALL_BITS if node.attr else 0.0)
            elif op == "item":
                value = given[0][node.attr]
            elif op == "tuple":
                value = given
            elif op == "lookup":
                block.steps.append(Step(op, value := self.variable(), tuple(given), node.attr))
            elif op == "loop":
                value = self._loop(block, node, given, is_lowered)
            elif is_lowered or _is_primitive(node):
                if (template := OPERATORS[op].c) is None:
                    raise NoKernel(op)
                # An operator that only steers gradients, such as `detach`, passes an argument on.
                value = given[int(template[1])] if len(template) == len("{0}") else self.step(block, op, *given)
            elif OPERATORS[op].runs_long:
                value = self.write(block, self._closed(node), given)
            else:
                value = self.write(block, self._templates[_kind(node)], given, is_lowered=True)
                value = value if OPERATORS[op].several_results else value[0]
            values[node] = value
        return [values[output] for output in graph.outputs]

    def _loop(self, block: _Block, node: Node, given: Sequence[int], is_lowered: bool) -> list[int]:
        loop, step = node.attr, self.step
        first = [step(block, "and", block.go, step(block, "ne", given[0], self.constant(0.0)))]
        first, captured = [*first, *given[1 : 1 + loop.carried]], given[1 + loop.carried :]
        variables = [self.variable() for _ in first]
        go, *state = variables
        body = _Block(go)
        again, *outputs = self.write(body, loop.body.graph, [*state, *captured], is_lowered=is_lowered)
        after = [
            old if new == old else step(body, "select", go, new, old) for new, old in zip(outputs, state, strict=True)
        ]
        after.insert(0, step(body, "and", go, again))
        more_first, more_after = self._resumed(block, body, first, captured, state, after) if loop.resumes else ([], [])
        changes = [(variable, new) for variable, new in zip(variables, after, strict=True) if new != variable]
        block.steps.append(Repeat([*zip(variables, first, strict=True), *more_first], body.steps, changes + more_after))
        return state

    def _resumed(
        self, block: _Block, body: _Block, first: list[int], captured: Sequence[int], state: list[int], after: list[int]
    ) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
        """Lets a lane go on from where its last row was, if the two differ only in their ends. `Loop` says why it may.

        This changes `first`, and gives the further assignments before the loop and after each iteration.
        """
        step, (reach, end, *_), place_of_end = self.step, state, 2
        key = list(dict.fromkeys([*first[:place_of_end], *first[place_of_end + 1 :], *captured]))
        last_key = [self.variable(0.0) for _ in key]
        matches = [step(block, "same", new, old) for new, old in zip(key, last_key, strict=True)]
        while len(matches) > 1:
            matches = [*matches[2:], step(block, "and", *matches[:2])]
        # The reach before the iteration whose results are saved.
        saved_from = self.variable(math.inf)
        known_from = step(block, "select", matches[0], saved_from, self.constant(math.inf))
        resumes = step(block, "lt", known_from, first[place_of_end])
        is_early = step(body, "and", body.go, step(body, "lt", reach, end))
        saving = [(saved_from, step(body, "select", is_early, reach, saved_from))]
        for place in (place for place in range(len(first)) if place != place_of_end):
            saved = self.variable(0.0)
            first[place] = step(block, "select", resumes, saved, first[place])
            saving.append((saved, step(body, "select", is_early, after[place], saved)))
        return [*zip(last_key, key, strict=True), (saved_from, known_from)], saving


def steps_of(graph: Graph, arguments: int, lower: Callable[[Graph], Graph]) -> Steps:
    """`graph` is closed. `lower` takes a closed graph to primitive steps and loops."""
    writer = _Writer(graph, arguments, lower)
    block = _Block(writer.constant(_ALL_BITS))
    outputs = writer.write(block, graph, range(arguments))
    return Steps(block.steps, arguments, writer.lasting, outputs)
