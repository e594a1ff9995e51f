"""A real graph on mantissas and exponents, in which no part overflows or underflows; and its limits at zeros."""

import functools
import math
import operator
from collections.abc import Collection, Sequence
from typing import Any

from ...ir.attributes import Element
from ...ir.expansion import expand_composites
from ...ir.graph import Graph, Node
from ...ir.record import OPERATORS
from ...operators.scaled import FARTHEST, Scaled, aligned, choose, product, total

# An infinitesimal is 2 to the minus this, or its square: its thousandth root is still below any float.
_DEPTH = 2**21
# An exponent beyond this counts as that of an infinite or an infinitesimal value.
_BEYOND = 2**12
# The sides and the orders from which a zero is approached.
WAYS = ((1.0, 1.0, -1.0, -1.0), (1.0, 2.0, 1.0, 2.0))
_GOLDEN = (math.sqrt(5) - 1) / 2


class _Scaler:
    def __init__(self) -> None:
        self.graph = Graph()

    def translate(self, node: Node, args: Sequence[Any]) -> Any:
        """A Scaled; or a node, for a condition and for several results."""
        record = OPERATORS[node.op]
        if node.op == "constant":
            return Scaled.constant(self.graph, node.attr)
        if record.is_arithmetic:
            return (total if node.op == "sum" else product)(args, node.attr)
        if record.scaled:
            return record.scaled(*args) if node.attr is None else record.scaled(*args, node.attr)
        result = self.graph.rebuild(node, tuple(arg.value if isinstance(arg, Scaled) else arg for arg in args))
        return result if record.is_condition or record.several_results else Scaled(result)

    def run(self, graph: Graph, *, keeps_exponents: bool = False) -> Graph:
        values: dict[Node, Any] = {}
        for node in graph.ordered():
            values[node] = self.translate(node, [values[arg] for arg in node.args])
        outputs = [values[output] for output in graph.outputs]
        pairs = ((x.mantissa, x.shift) for x in map(Scaled.normalized, outputs))
        self.graph.outputs = sum(pairs, ()) if keeps_exponents else tuple(x.value for x in outputs)
        return expand_composites(self.graph)


class _Approacher(_Scaler):
    def __init__(self, inputs: int, exact: Collection[int]) -> None:
        super().__init__()
        self._exact, self._varying = exact, set[Node]()
        self._side, self._order = (self.graph.add("input", (), Element(inputs + slot)) for slot in (0, 1))
        self._depth = self._order * -_DEPTH
        # For each value, the exponent of the largest infinitesimal that it may have rounded away.
        self._lost: dict[Node, Node] = {}

    def translate(self, node: Node, args: Sequence[Any]) -> Any:
        value = super().translate(node, args)
        # What no input moves is exact. It may be a table, too, whose shape is not that of the rows.
        if OPERATORS[node.op].reads_tensor or not self._varying.isdisjoint(node.args):
            self._varying.add(node)
        if not isinstance(value, Scaled) or node not in self._varying:
            return value
        inherited = [self._lost[arg] for arg in node.args if arg in self._lost] or [self._depth]
        lost = functools.reduce(lambda a, b: a.call("max", b), inherited)
        if node.op == "sum" and len(args) > 1:
            value = _unless_infinities_cancel(value, args)
        if rows := self._passing_through_zero(node, value, args):
            # Each zero gets a size of its own, so that a limit which depends on their ratios is seen to.
            size = self._side * (1 + self._order * (node.id * _GOLDEN % 1))
            value = choose(rows, Scaled(size, lost, 2), value)
        exponent = value.normalized().shift
        self._lost[node] = (exponent < -_BEYOND).select(exponent.call("max", lost), lost)
        return value

    def _passing_through_zero(self, node: Node, value: Scaled, args: Sequence[Any]) -> Node | None:
        """Where the value is 0 at this point alone: not for a factor of 0, or a branch that is 0 all around."""
        is_zero, record = value.mantissa.call("eq", 0), OPERATORS[node.op]
        if record.reads_tensor:
            return None if node.attr.slot in self._exact else is_zero
        if node.op == "sum":
            moving: Node = functools.reduce(operator.or_, [arg.mantissa.call("ne", 0) for arg in args])
            return is_zero & moving
        if record.ulps and not record.underflows and node.op != "product" and isinstance(args[0], Scaled):
            return is_zero & args[0].is_ordinary
        return None


def _unless_infinities_cancel(value: Scaled, terms: Sequence[Scaled]) -> Scaled:
    """What is left of such terms was lost in their rounding."""
    mantissas, power = aligned(*terms)
    if power.exponent is None:
        return value
    cancelled = value.mantissa.call("abs") < mantissas[0].call("abs") * 2.0**-30
    return value.with_mantissa((cancelled & (power.shift > _BEYOND)).select(math.nan, value.mantissa))


def scale(graph: Graph, *, keeps_exponents: bool = False) -> Graph:
    """The same outputs in float64, or a mantissa and an exponent for each. `graph` has sums and products, not units."""
    return _Scaler().run(graph, keeps_exponents=keeps_exponents)


def without_exponents(graph: Graph, node: Node, args: tuple[Node, ...]) -> Node | None:
    """A rule for `Graph.rewrite` that leaves a scaled graph with only what C and ONNX have."""
    if node.op != "exponent":
        return None
    size = args[0].call("detach").call("abs")
    nearest = (size.call("log2") / node.attr + 0.5).call("floor") * node.attr
    return size.call("eq", 0).select(-FARTHEST, (size < math.inf).select(nearest, 0))


def approach_zeros(graph: Graph, inputs: int, exact: Collection[int]) -> Graph:
    """Like `scale`, but each input or intermediate that is 0 becomes infinitesimal, save the `exact` inputs.

    Two more inputs choose the way to the point: a side, 1 or -1, and an order, 1 or 2. Where all ways that stay
    in the domain agree, that is the limit, as of a derivative that the chain rule makes 0 times infinity.
    """
    return _Approacher(inputs, exact).run(graph)


def agreed(trials: Sequence[Node], value: Node) -> Node:
    """Where `value` is NaN, the number that all `trials` but the NaNs give, if there are several."""
    valid = [trial.call("eq", trial) for trial in trials]
    low, high = (
        functools.reduce(lambda a, b: a.call(op, b), map(Node.select, valid, trials, [end] * len(trials)))
        for op, end in (("min", math.inf), ("max", -math.inf))
    )
    is_one = low.call("eq", high) | (high - low < 1e-9 * abs(low).call("min", abs(high)))
    are_several = value.graph.sum(is_valid.select(1, 0) for is_valid in valid) > 1
    return (value.call("ne", value) & are_several & is_one).select(low, value)
