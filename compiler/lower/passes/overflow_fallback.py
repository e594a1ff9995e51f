"""The overflow fallback as a transform of the graph.

`with_regions` gathers the elementwise steps into regions. A region stands for one conditional:

    values, is_suspect = region.checked(operands)
    results = region.extended(operands) if is_suspect else values

A target implements that conditional, and nothing else. The derivatives of a region are regions too.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from ...ir.attributes import Element
from ...ir.derivative import pull_back, push_forward
from ...ir.expansion import expand_composites
from ...ir.graph import Graph, Node, walk
from ...ir.loops import Nodes, increment, lookup, while_loop
from ...ir.record import OPERATORS
from ...operators.bridge import COMPLEX
from .holomorphic import with_real_calls
from .range_loss import has_parts_at_risk, is_elementwise, with_check
from .rescaling import with_scaled_determinants
from .scaling import WAYS, agreed, approach_zeros, scale, without_exponents


def applied(closed: Graph, graph: Graph, operands: Sequence[Node] | None = None) -> list[Node]:
    """The outputs of a region's graph at `operands`, built in `graph`. By default its leaves are copied."""
    copies: dict[Node, Node] = {}
    for node in closed.ordered():
        if operands is not None and OPERATORS[node.op].reads_tensor:
            copies[node] = operands[node.attr.slot]
        else:
            copies[node] = graph.rebuild(node, tuple(copies[arg] for arg in node.args))
    return [copies[output] for output in closed.outputs]


def has_domain(node: Node) -> bool:
    """Whether it is NaN for some numbers."""
    if node.op == "product":
        return any(power % 1 for power in node.attr)
    return not (OPERATORS[node.op].stays_real or OPERATORS[node.op].is_structural)


@dataclass(frozen=True, eq=False)
class Region:
    """A real, elementwise function of `arity` operands, whose leaves carry their slots.

    An `input` has the shape and dtype of the call's inputs. A `parameter` is any other operand.
    """

    graph: Graph
    arity: int
    # Where a zero makes a derivative NaN, its limit is meant.
    is_derivative: bool = False
    # The slots of the gradients and tangents that it is linear in.
    seeds: frozenset[int] = frozenset()
    # The same graph, in which a seed of 0 contributes nothing, whatever derivative it meets.
    gated: Callable[[], Graph] | None = None
    # (graph, `is_derivative`) -> the same graph with native kernels in it, for plain tensors on the CPU.
    with_kernels: Callable[[Graph, bool], Graph] | None = None

    @functools.cached_property
    def source(self) -> Graph:
        return self.gated() if self.gated else self.graph

    def checked(self, width: int) -> Graph | None:
        """The outputs in floats of `width` bytes, and then the condition. None if that can never hold."""
        return with_check(self.graph, width, is_derivative=self.is_derivative)

    def extended(self) -> Graph:
        """The outputs in float64, computed on mantissas and exponents."""
        return scale(self.source)

    def approaching(self) -> Graph:
        """For the limits of derivatives. It takes one of the `WAYS` after the operands."""
        return approach_zeros(self.source, self.arity, self.seeds)

    def leaves(self, graph: Graph, slots: Collection[int]) -> set[Node]:
        return {node for node in graph.nodes if OPERATORS[node.op].reads_tensor and node.attr.slot in slots}

    def adjoint(self, wanted: Collection[int], seeded: Sequence[int]) -> tuple["Region", list[int]]:
        """From the operands and the `seeded` outputs' gradients, to the gradients of the slots that it lists."""

        def derive(source: Graph, seeds: Nodes, slots: Collection[int]) -> dict[int, Node]:
            graph = seeds[0].graph
            outputs = applied(source, graph)
            pairs = [(outputs[position], seed) for position, seed in zip(seeded, seeds, strict=True)]
            return {leaf.attr.slot: value for leaf, value in pull_back(pairs, self.leaves(graph, slots)).items()}

        return self._derived(derive, wanted, len(seeded), "input")

    def tangent(self, wanted: Sequence[int]) -> tuple["Region", list[int]]:
        """From the operands and the `wanted` ones' tangents, to the tangents of the outputs that it lists."""

        def derive(source: Graph, seeds: Nodes, slots: Collection[int]) -> dict[int, Node]:
            graph = seeds[0].graph
            outputs = applied(source, graph)
            given = {leaf: seeds[wanted.index(leaf.attr.slot)] for leaf in self.leaves(graph, wanted)}
            return {position: value for position, value in enumerate(push_forward(outputs, dict(given))) if value}

        return self._derived(derive, wanted, len(wanted), "parameter")

    def _derived(
        self, derive: Callable[..., dict[int, Node]], wanted: Collection[int], count: int, kind: str
    ) -> tuple["Region", list[int]]:
        slots = range(self.arity, self.arity + count)

        def new_seeds() -> list[Node]:
            graph = Graph()
            return [graph.add(kind, (), Element(slot)) for slot in slots]

        def finished(graph: Graph, found: dict[int, Node]) -> Graph:
            graph.outputs = tuple(found.get(key) or graph.constant(0) for key in keys)
            return _sharing_quotients(with_real_calls(expand_composites(graph)))

        def gated() -> Graph:
            seeds = [seed.call("ne", 0).select(seed, 0) for seed in new_seeds()]
            # The derivative by an earlier seed is not 0 where that seed is.
            earlier = self.seeds.intersection(wanted)
            by_seeds = derive(self.graph, seeds, earlier) if earlier else {}
            return finished(seeds[0].graph, derive(self.source, seeds, wanted) | by_seeds)

        seeds = new_seeds()
        found = derive(self.graph, seeds, wanted)
        keys = sorted(found)
        graph = finished(seeds[0].graph, found)
        return Region(graph, slots.stop, True, self.seeds.union(slots), gated, self.with_kernels), keys


def _sharing_quotients(adjoint: Graph) -> Graph:
    """The derivatives of y = a/b, times g, are g/b and -(y/b)·g. The second as -y·(g/b) saves a division."""
    quotients = {node.args for node in adjoint.ordered() if node.op == "product" and node.attr == (1, -1)}

    def rule(new: Graph, node: Node, args: tuple[Node, ...]) -> Node | None:
        if (node.op, node.attr) != ("product", (1, 1)) or (node.args[0].op, node.args[0].attr) != ("sum", (-1,)):
            return None
        negated, change = node.args[0].args[0], node.args[1]
        if (negated.op, negated.attr) != ("product", (1, -1)) or (change, negated.args[1]) not in quotients:
            return None
        quotient, divisor = args[0].args[0].args
        return -(quotient * (args[1] / divisor))

    return adjoint.rewrite(rule)


def cut(tips: Nodes, *, keeps_guards: bool = False) -> tuple[Graph, list[Node]]:
    """The graph from the nearest nodes that are not elementwise up to `tips`; and those nodes."""
    inner, copies, operands = Graph(), dict[Node, Node](), list[Node]()

    def copy_of(node: Node) -> Node:
        if node not in copies:
            copies[node] = inner.add("input" if node.op == "input" else "parameter", (), Element(len(operands)))
            operands.append(node)
        return copies[node]

    for node in walk(tips, _NotElementwise()):
        args = tuple(map(copy_of, node.args))
        copies[node] = args[1] if node.op == "guard" and not keeps_guards else inner.rebuild(node, args)
    inner.outputs = tuple(map(copy_of, tips))
    return inner, operands


class _NotElementwise:
    def __contains__(self, node: object) -> bool:
        return isinstance(node, Node) and not is_elementwise(node)


def _is_computed(node: Node) -> bool:
    """Whether it is a real number that a region could give."""
    while node.op == "guard":
        node = node.args[1]
    is_real = not (OPERATORS[node.op].is_condition or node.op.startswith(COMPLEX))
    return bool(node.args) and is_elementwise(node) and is_real


def with_regions(graph: Graph, call: Callable[[Graph, Region, Nodes], Node], *, is_derivative: bool) -> Graph:
    """`graph` with `call(new graph, region, operands)` for each group of elementwise steps that may need the fallback.

    Solvers, matrix operators and users' functions divide the graph into stages. One region gives all the arguments
    of a stage, and the last gives the outputs.
    """
    graph = with_scaled_determinants(with_real_calls(graph))
    stage: dict[Node, int] = {}
    stages: dict[int, list[Node]] = defaultdict(list)
    for node in graph.ordered():
        stage[node] = max((stage[arg] for arg in node.args), default=0) + (not is_elementwise(node))
        if not is_elementwise(node):
            stages[stage[node]].append(node)
    new, copies = Graph(), dict[Node, Node]()

    def computed(wanted: Nodes, *, keeps_guards: bool) -> dict[Node, Node]:
        tips, found = [node for node in dict.fromkeys(wanted) if _is_computed(node)], {}
        inner, operands = cut(tips, keeps_guards=keeps_guards)
        # With several outputs, the NaN of one must stay out of the gradient of another.
        if tips and (is_derivative or len(graph.outputs) > 1 or has_parts_at_risk(inner)):
            results = call(new, Region(inner, len(operands), is_derivative), [copies[node] for node in operands])
            items = (
                results.args if results.op == "tuple" else [new.add("item", (results,), i) for i in range(len(tips))]
            )
            found = dict(zip(tips, items, strict=True))
        for node in walk([node for node in wanted if node not in found], copies):
            copies[node] = new.rebuild(node, tuple(copies[arg] for arg in node.args))
        return {node: found.get(node) or copies[node] for node in wanted}

    for _, nodes in sorted(stages.items()):
        # Inside a region the differentiator keeps a branch's NaN out of the gradient. Between regions, guards do.
        args = computed([arg for node in nodes for arg in node.args], keeps_guards=any(n.op != "join" for n in nodes))
        copies |= {node: new.rebuild(node, tuple(args[arg] for arg in node.args)) for node in nodes}
    new.outputs = tuple(map(computed(graph.outputs, keeps_guards=False).__getitem__, graph.outputs))
    return new


def with_limits(region: Region, operands: Nodes, values: Nodes) -> list[Node]:
    """A derivative's `values`, with their limits in place of NaN. The `WAYS` to the point are the turns of a loop."""
    graph, count = values[0].graph, len(values)
    approaching, turns = region.approaching().rewrite(without_exponents), len(WAYS[0])

    def step(state: tuple[Node, ...]) -> Nodes:
        turn, given, trials = state[0], state[1 : 1 + region.arity], state[1 + region.arity :]
        latest = applied(approaching, graph, [*given, *(lookup(way, turn) for way in WAYS)])
        return increment(turn), *given, *trials[count:], *latest

    total = graph.sum(map(abs, values))
    first = (total.call("eq", total).select(turns, 0), *operands, *[graph.constant(math.nan)] * (turns * count))
    trials = while_loop(graph, lambda state: state[0] < turns, step, first)[1 + region.arity :]
    return [agreed(trials[position::count], value) for position, value in enumerate(values)]


def in_extended_range(graph: Graph, *, takes_limits: bool) -> Graph:
    """For C: the graph with every region on mantissas and exponents."""

    def call(new: Graph, region: Region, operands: Nodes) -> Node:
        values = applied(region.extended(), new, operands)
        if takes_limits and operands and any(map(has_domain, region.graph.ordered())):
            values = with_limits(region, operands, values)
        return new.add("tuple", tuple(values))

    return with_regions(graph, call, is_derivative=takes_limits).rewrite(without_exponents)
