"""Sign nodes go round the G-NALUs. Through a run of products, sign and magnitude stay apart."""

import math
from typing import NamedTuple

from ...ir.body import map_bodies
from ...ir.graph import Graph, Node
from .nonnegative import Nonnegative


class _Split(NamedTuple):
    """magnitude × sign, and × -1 if negated. A sign of None is known to be +1."""

    magnitude: Node
    sign: Node | None = None
    negated: bool = False


class _Propagator:
    def __init__(self, old: Graph) -> None:
        self.graph = Graph()
        self.nonnegative = Nonnegative(old)
        # An old node is in one of these at first, and gets into the other when that form is asked for.
        self.values: dict[Node, Node] = {}
        self.splits: dict[Node, _Split] = {}

    def value(self, node: Node) -> Node:
        if node not in self.values:
            user, self.graph.origin = self.graph.origin, node.origin
            magnitude, sign, negated = self.splits[node]
            value = magnitude.call("apply_sign", sign) if sign else magnitude
            self.values[node] = value.call("negate") if negated else value
            self.graph.origin = user
        return self.values[node]

    def split(self, node: Node) -> _Split:
        if node not in self.splits:
            value = self.values[node]
            if node.op == "constant":
                negated = node.attr < 0 or (node.attr == 0 and math.copysign(1, node.attr) < 0)
                self.splits[node] = _Split(self.graph.constant(abs(node.attr)), None, negated)
            elif self.nonnegative(node):
                self.splits[node] = _Split(value)
            else:
                self.splits[node] = _Split(value.call("magnitude"), value.call("sign_of"))
        return self.splits[node]

    def visit(self, node: Node) -> None:
        self.graph.origin = node.origin
        if node.op == "negate" and node.args[0] in self.splits:
            inner = self.splits[node.args[0]]
            self.splits[node] = inner._replace(negated=not inner.negated)
            if node.args[0] in self.values:
                self.values[node] = self.values[node.args[0]].call("negate")
        elif node.op == "unit" and node.attr.multiplicative:
            self.splits[node] = self._through_unit(node)
        else:
            self.values[node] = self.graph.rebuild(node, tuple(map(self.value, node.args)))

    def _through_unit(self, node: Node) -> _Split:
        operands: list[Node] = []
        sign: Node | None = None
        negated = False
        for arg, odd in zip(node.args, node.attr.odd, strict=True):
            part = _Split(self.value(arg)) if odd is None else self.split(arg)
            operands.append(part.magnitude)
            if odd:
                negated ^= part.negated
                if part.sign:
                    sign = None if sign is part.sign else sign.call("sign_product", part.sign) if sign else part.sign
        call = node.attr._replace(odd=(None,) * len(operands))
        return _Split(self.graph.add("unit", tuple(operands), call), sign, negated)


def insert_signs(graph: Graph) -> Graph:
    graph = map_bodies(graph, insert_signs)
    propagator = _Propagator(graph)
    for node in graph.ordered():
        propagator.visit(node)
    propagator.graph.outputs = tuple(map(propagator.value, graph.outputs))
    return propagator.graph
