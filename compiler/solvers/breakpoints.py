"""What an integrand's formula says about where it jumps, bends or peaks, which sampling alone could miss."""

import functools
import itertools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

from ..ir.graph import Node, substitute, walk
from ..ir.loops import Nodes
from ..ir.record import OPERATORS
from ..operators.interpolation import Spline, knots_around

_INVERSES = {"exp": "log", "log": "exp", "tanh": "atanh", "atan": "tan", "sinh": "asinh", "log1p": "expm1"}
_DIFFERENCES = {"lt": True, "le": True, "max": False, "min": False}
# For these and those above: whether the value jumps, or only bends.
_AT_ZERO = {"sign": True, "heaviside": True, "abs": False}
STEPPED = ("floor", "ceil", "frac", "mod")
# Whatever the size of their arguments, these hide nothing between two samples that their breakpoints do not show.
_PLAIN = (*_DIFFERENCES, *_AT_ZERO, *STEPPED, "select", "item", "log", "sin", "cos", "interpolant", "gather")
_MOST_CENTRES = 64


class Switch(NamedTuple):
    """`node` jumps or bends where `level` is 0: at `roots`, which are None if the formula does not give them."""

    node: Node
    level: Node
    jumps: bool
    roots: list[Node] | None


class Features:
    """The features of `outputs` as functions of the leaf `x`. A root that does not exist comes out as NaN."""

    def __init__(self, outputs: Nodes, x: Node) -> None:
        self.outputs, self.x, self._order = outputs, x, walk(outputs)
        self.varying = {x}
        # The coefficients, from degree 0 up, of the nodes that are polynomials of degree 2 at most.
        self._polynomials = {x: [x.graph.constant(0), x.graph.constant(1)]}
        for node in self._order:
            self._note(node)
        self.nodes = [node for node in self._order if node.args and node in self.varying]
        self.switches = [self._switch(node) for node in self.nodes if node.op in _DIFFERENCES or node.op in _AT_ZERO]
        # Those with a row of breakpoints.
        self.stepped = [node for node in self.nodes if node.op in STEPPED or isinstance(node.attr, Spline)]

    def _note(self, node: Node) -> None:
        if self.varying.isdisjoint(node.args):
            return
        self.varying.add(node)
        graph, parts = node.graph, [self._polynomials.get(arg) if arg in self.varying else [arg] for arg in node.args]
        known = [part for part in parts if part]
        if len(known) < len(parts):
            return
        if node.op == "sum":
            columns = itertools.zip_longest(*known, fillvalue=graph.constant(0))
            self._polynomials[node] = [graph.sum(column, node.attr) for column in columns]
        elif node.op == "product":
            factors = [(part, power) for part, power in zip(known, node.attr, strict=True) if len(part) > 1]
            if all(power in (1, 2) for _, power in factors) and sum((len(p) - 1) * n for p, n in factors) <= 2:
                repeated = [part for part, power in factors for _ in range(int(power))]
                self._polynomials[node] = functools.reduce(_times, repeated, [self._rest(node)])

    def _rest(self, node: Node) -> Node:
        """A sum or a product without its varying operands."""
        fixed = [i for i, arg in enumerate(node.args) if arg not in self.varying]
        combine = node.graph.sum if node.op == "sum" else node.graph.product
        return combine([node.args[i] for i in fixed], [node.attr[i] for i in fixed])

    def _switch(self, node: Node) -> Switch:
        level = node.args[0] - node.args[1] if node.op in _DIFFERENCES else node.args[0]
        self._note(level)
        return Switch(node, level, (_DIFFERENCES | _AT_ZERO)[node.op], self.solve(level, node.graph.constant(0)))

    def solve(self, node: Node, target: Node) -> list[Node] | None:
        """Where `node` equals `target`, by undoing one operation after another down to x or a quadratic."""
        targets = [target]
        while node is not self.x:
            moving = [i for i, arg in enumerate(node.args) if arg in self.varying]
            undo = self._inverse(node, moving[0]) if len(moving) == 1 and len(targets) <= 4 else None
            if undo is None:
                coefficients = self._polynomials.get(node)
                return coefficients and [root for value in targets for root in _roots(coefficients, value)]
            node, targets = node.args[moving[0]], [found for value in targets for found in undo(value)]
        return list(dict.fromkeys(targets))

    def _inverse(self, node: Node, position: int) -> Callable[[Node], list[Node]] | None:
        if node.op == "sum":
            return lambda y: [y - self._rest(node) if node.attr[position] == 1 else self._rest(node) - y]
        if node.op == "product":
            power = node.attr[position]
            return lambda y: [y] if y.is_number(0) and power > 0 else _radicals(y / self._rest(node), power)
        if node.op == "abs":
            return lambda y: [y, -y]
        if node.op == "pow":
            base, exponent = node.args
            return lambda y: [y.call("log") / base.call("log") if position else y.call("pow", 1 / exponent)]
        return (lambda y: [y.call(_INVERSES[node.op])]) if node.op in _INVERSES else None

    def breakpoints(self, after: Node, skips_steps: Node | None = None) -> list[Node]:
        """Points at which to cut the range: all the lone ones, and of each row of them the nearest to `after`.

        Where `skips_steps` holds, the endless rows, such as that of floor(x), are left out.
        """
        zero = self.x.graph.constant(0)
        # A difference such as x - mu is where a peak, a pole or a root has its centre. A phase is no such thing.
        used = (arg for node in self.nodes if node.op not in ("sin", "cos") for arg in node.args)
        sums = [arg for arg in dict.fromkeys(used) if arg.op == "sum" and len(arg.args) > 1 and arg in self.varying]
        found = [self.solve(node, zero) for node in sums[:_MOST_CENTRES]]
        found += [switch.roots for switch in self.switches]
        for node in self.stepped:
            for position, arg in enumerate(node.args[:1] if node.op == "mod" else node.args):
                if arg in self.varying and self.solve(arg, zero) is not None:
                    levels = _levels_around(node, position, substitute([arg], {self.x: after})[0])
                    if skips_steps and not isinstance(node.attr, Spline):
                        levels = [skips_steps.select(math.nan, level) for level in levels]
                    found += [self.solve(arg, level) for level in levels]
        return list(dict.fromkeys([zero, *(root for roots in found for root in roots or ())]))

    def polynomial_sums(self) -> list[tuple[Node, list[Node]]]:
        """The sums of several terms that are linear or quadratic in x, each with its coefficients."""
        sums = [node for node in self.nodes if node.op == "sum" and len(node.args) > 1 and node in self._polynomials]
        return [(node, self._polynomials[node]) for node in sums[:_MOST_CENTRES]]

    def knots(self) -> int:
        return sum(len(axis) // 8 for node in self.stepped if isinstance(node.attr, Spline) for axis in node.attr.knots)

    def exponents(self) -> list[Node]:
        """The logarithms of factors that may peak sharply at a place that the formula does not give."""
        zero = self.x.graph.constant(0)
        unsolved = [n for n in self.nodes if n.op in ("exp", "cosh", "sech") and self.solve(n.args[0], zero) is None]
        return [node.args[0] if node.op == "exp" else -node.args[0].call("abs") for node in unsolved]

    def arguments(self) -> list[Node]:
        """Values which, where they are large, make the integrand change within a small part of a panel."""
        calls = (n for n in self.nodes if n.op not in _PLAIN and not OPERATORS[n.op].is_arithmetic)
        numbers = (arg for node in calls if not OPERATORS[node.op].is_condition for arg in node.args)
        return [arg for arg in dict.fromkeys(numbers) if arg in self.varying]

    def cancellations(self) -> list[Node]:
        """For each sum of several varying terms, the condition that they have cancelled."""
        sums = (node for node in self.nodes if node.op == "sum" and len(self.varying.intersection(node.args)) > 1)
        return [node.call("abs") < 1e-5 * node.graph.sum(arg.call("abs") for arg in node.args) for node in sums]

    def unsolved(self) -> list[Switch]:
        return [switch for switch in self.switches if switch.roots is None]

    def envelope(self) -> list[Node]:
        """The integrand with each unsolved switch held to one side, then to the other."""
        held = []
        for side in (-1, 1):
            sides = {}
            for node, *_ in self.unsolved():
                if node.op in ("lt", "le"):
                    sides[node] = node.graph.add("truth", (), side == 1)
                elif node.op != "abs":
                    sides[node] = node.args[side == 1] if node.op in _DIFFERENCES else node.graph.constant(side)
            held += substitute(self.outputs, sides)
        return held

    def at(self, point: Node, nodes: Nodes) -> list[Node]:
        return substitute(nodes, {self.x: point})

    def sample(self, point: Node, tracked: Nodes = ()) -> tuple[list[Node], list[Node]]:
        """The integrand at a node of the quadrature, and some other values there."""
        nodes = self.at(point.call("detach"), [*self.outputs, *tracked])
        return nodes[: len(self.outputs)], nodes[len(self.outputs) :]


def _times(left: list[Node], right: list[Node]) -> list[Node]:
    terms = [(i + j, a * b) for i, a in enumerate(left) for j, b in enumerate(right)]
    return [left[0].graph.sum(term for n, term in terms if n == degree) for degree in range(terms[-1][0] + 1)]


def _radicals(value: Node, power: Fraction | float) -> list[Node]:
    inverse = 1 / power if isinstance(power, float) else 1 / Fraction(power)
    if power % 1 or abs(power) == 1:
        return [value**inverse]
    return [value.call("abs") ** inverse * value.call("sign")] if power % 2 else [value**inverse, -(value**inverse)]


def _roots(coefficients: list[Node], target: Node) -> list[Node]:
    """A quadratic with no real root gives the place where it comes nearest to one."""
    c, b, *leading = coefficients[0] - target, *coefficients[1:]
    if not leading:
        return [-c / b]
    discriminant = b**2 - 4 * leading[0] * c
    q = -(b + (b < 0).select(-1, 1) * discriminant.call("max", 0) ** Fraction(1, 2)) / 2
    return [q / leading[0], (discriminant > 0).select(c / q, math.nan)]


def _levels_around(node: Node, position: int, value: Node) -> list[Node]:
    """The steps on either side of an argument's `value`, and the next ones, in case that it lies on one."""
    if isinstance(node.attr, Spline):
        return knots_around(node.attr, position, value)
    spacing = node.args[1] if node.op == "mod" else 1
    nearest = (value / spacing + Fraction(1, 2)).call("floor")
    return [(nearest + offset) * spacing for offset in (-1, 0, 1)]
