"""The overflow check: which steps can leave the floats' range, and in which rows that has changed a result."""

import functools
import itertools
import math
import operator
from collections.abc import Collection
from fractions import Fraction
from typing import NamedTuple

from ...ir.expansion import expand_composites
from ...ir.graph import Graph, Node, as_float
from ...ir.record import OPERATORS
from ...operators.elementary_forms import ELEMENTARY_FORMS


class Format(NamedTuple):
    epsilon: float
    smallest: float
    largest: float


FORMATS = {
    4: Format(2.0**-23, 2.0**-126, 2.0**128 - 2.0**104),
    8: Format(2.0**-52, 2.0**-1022, math.ldexp(1 - 2**-53, 1024)),
}
_TOLERATED_ULPS = 8
# A factor of up to 2^this leaves the error of an underflow negligible.
_HARMLESS_BITS = 10


def is_elementwise(node: Node) -> bool:
    """Whether it can be computed in extended range. Solvers, matrix operators and users' functions cannot."""
    record = OPERATORS[node.op]
    if node.op == "item":
        return node.args[0].op == "holomorphic"
    if node.op == "unit":
        return not node.attr.tuned
    return node.op in ("constant", "holomorphic") or not (record.partials is None or record.reads_tensor)


def can_underflow(node: Node) -> bool:
    return is_elementwise(node) and (node.op in ("product", "unit", "item") or OPERATORS[node.op].underflows)


def has_parts_at_risk(graph: Graph) -> bool:
    """Whether the value or a derivative may need the fallback. A parameter may be lost when it is rounded."""
    # An exported program has its gamma function from a region.
    return (
        bool(widths_exceeded(graph))
        or not graph.ops.isdisjoint(ELEMENTARY_FORMS)
        or any(
            can_underflow(arg) or OPERATORS[arg.op].overflows or arg.op in ("sum", "parameter", "apply_sign")
            for node in graph.ordered()
            for arg in node.args
        )
    )


def widths_exceeded(graph: Graph) -> tuple[int, ...]:
    """The widths of float, in bytes, that cannot hold one of the graph's constants."""
    values: dict[Node, float] = {}
    for node in graph.ordered():
        if node.op == "ldexp" and node.args[1].op == "constant":
            return (4, 8)
        if node.op == "constant" and node.attr and abs(node.attr) < math.inf:
            exact = Fraction(node.attr)
            values[node] = math.log2(abs(exact.numerator)) - math.log2(exact.denominator)
            if node.is_exact and not -1022 <= values[node] < 1024:
                return (4, 8)
        elif node.op == "product" and all(arg in values for arg in node.args):
            values[node] = sum(values[arg] * as_float(power) for arg, power in zip(node.args, node.attr, strict=True))
    return () if all(-126 <= bits < 128 for bits in values.values()) else (4,)


def _in_pairs(graph: Graph, node: Node, args: tuple[Node, ...]) -> Node | None:
    """A product as single steps, in the targets' order, since each of them can leave the range."""
    if node.op != "product" or len(args) == 1 or node.attr in ((1, 1), (1, -1)):
        return None
    above, below = (
        [arg ** abs(power) for arg, power in zip(args, node.attr, strict=True) if side * power > 0] for side in (1, -1)
    )
    numerator = functools.reduce(operator.mul, above, graph.constant(1))
    return numerator / functools.reduce(operator.mul, below) if below else numerator


def _magnitudes(nodes: list[Node], top: float) -> dict[Node, float]:
    """An upper bound on log2|value|, given that its operands are below 2^top."""
    bits: dict[Node, float] = {}
    for node in nodes:
        record, sizes = OPERATORS[node.op], [min(bits[arg], top) for arg in node.args]
        if node.op == "constant":
            bits[node] = math.log2(abs(as_float(node.attr)) or FORMATS[8].smallest)
        elif node.op == "sum":
            bits[node] = max(sizes) + math.log2(sum(2 ** (size - max(sizes)) for size in sizes))
        elif node.op == "product":
            powers = zip(node.args, sizes, map(as_float, node.attr), strict=True)
            bits[node] = sum(size * n if n > 0 or arg.op == "constant" else math.inf for arg, size, n in powers)
        elif node.op == "negate":
            bits[node] = sizes[0]
        else:
            overflows = record.overflows or (node.op == "item" and is_elementwise(node))
            bits[node] = math.inf if overflows else min(math.log2(record.bound), top)
    return bits


def _passes_errors_on(node: Node) -> bool:
    """Whether an argument's tiny error stays about as it is, and an infinite argument never gives a finite value."""
    return node.op in ("sum", "negate", "abs", "magnitude", "select", "guard", "detach")


def _sensitive(nodes: list[Node], bits: dict[Node, float]) -> set[Node]:
    """The values in which an error the size of the smallest float can change an ordinary result."""
    sensitive: set[Node] = set()
    for node in reversed(nodes):
        record = OPERATORS[node.op]
        if node.op == "product":
            for position, (arg, power) in enumerate(zip(node.args, node.attr, strict=True)):
                is_magnified = power < 1
                if len(node.args) == 2:
                    other, is_divisor = node.args[1 - position], node.attr[1 - position] < 0
                    gain = (-bits[other] if other.op == "constant" else math.inf) if is_divisor else bits[other]
                    is_magnified |= gain > _HARMLESS_BITS
                sensitive.update([arg] * (is_magnified or node in sensitive))
        elif _passes_errors_on(node) or record.at_zero == 0:
            # Beside an ordinary constant such an error is rounded away.
            is_hidden = node.op == "sum" and any(arg.op == "constant" and bits[arg] > -60 for arg in node.args)
            sensitive.update(node.args if node in sensitive and not is_hidden else ())
        elif record.at_zero is None and is_elementwise(node):
            sensitive.update(node.args)
    return sensitive


def _rows_in_use(nodes: list[Node], outputs: Collection[Node]) -> dict[Node, Node | None]:
    """For a value that only some branches read, the condition under which they are taken."""
    rows: dict[Node, Node | None] = dict.fromkeys(outputs)
    for node in reversed(nodes):
        uses = [rows[node]] * len(node.args)
        if node.op == "select":
            uses[1:] = [side & own if (own := rows[node]) else side for side in (node.args[0], ~node.args[0])]
        for arg, use in zip(node.args, uses, strict=True):
            known = rows.get(arg, use)
            rows[arg] = known if known is use else known and use and known | use
    return rows


def with_check(graph: Graph, width: int, *, is_derivative: bool, rounded: str = "parameter") -> Graph | None:
    """The graph with one more output: whether the row has to be computed again. None if no row can have to be.

    An overflow shows as a value that is not finite, at a result or where a step could hide it, as a division does.
    For underflows, the steps after one are computed a second time, with its value moved by a few of the smallest
    floats. An ordinary number does not notice that, so a result that moves has lost digits. Bounds on the values'
    magnitudes leave out the steps at which neither can happen, or matter. Leaves of the `rounded` kind may have been
    rounded from float64.
    """
    epsilon, smallest, largest = FORMATS[width]
    graph = graph.rewrite(_in_pairs)
    nodes, top = graph.ordered(), math.log2(largest)
    bits = _magnitudes(nodes, top)
    sensitive, rows = _sensitive(nodes, bits), _rows_in_use(nodes, graph.outputs)
    # The nudges differ, so that two of them do not cancel.
    nudges = itertools.cycle(epsilon * smallest * count for count in range(1, 6))
    moved: dict[Node, Node] = {}
    infinite, results = set[Node](), dict.fromkeys(graph.outputs)
    # A table's shape is not that of the rows.
    tables = dependents_of(nodes, [node for node in nodes if node.op == "factorial_factors"])
    tables -= dependents_of(nodes, [node for node in nodes if node.op == "look_up"])
    watched: dict[Node, None] = {}
    # The conditions, by the node that each is about.
    suspects: list[tuple[Node, Node]] = []
    for node in nodes:
        record, is_rounded = OPERATORS[node.op], width < 8 and node.op == rounded
        if node in tables or node.op == "constant":
            continue
        if not is_elementwise(node):
            results |= {arg: None for arg in node.args if not OPERATORS[arg.op].is_condition}
        elif not moved.keys().isdisjoint(node.args):
            moved[node] = graph.rebuild(node, tuple(moved.get(arg, arg) for arg in node.args))
            if record.is_condition and not record.conditions:
                # Values that have underflowed can no longer be told apart.
                suspects.append((node, functools.reduce(operator.and_, (abs(arg) < smallest for arg in node.args))))
        if node in sensitive and (is_rounded or can_underflow(node)):
            moved[node] = moved.get(node, node) + next(nudges)
        for position, arg in enumerate(node.args):
            is_passed = _passes_errors_on(node) or (node.op == "product" and node.attr[position] > 0)
            if arg in infinite and is_elementwise(node):
                infinite.update([node] * is_passed)
                watched |= dict.fromkeys([arg] * (not is_passed))
        infinite.update([node] * (is_rounded or bits[node] > top))
    for result in results:
        # A single step that overflows has the right value. A derivative that is NaN may have a limit.
        is_lost = result in infinite and (len(result.args) > 2 or not infinite.isdisjoint(result.args))
        varying = [arg for arg in result.args if arg.op != "constant"]
        may_have_limit = is_derivative and (len(varying) > 1 or any(arg.args for arg in varying))
        if result.args and is_elementwise(result) and (is_lost or may_have_limit):
            watched[result] = None
        if result in moved:
            size, error = abs(result), abs(moved[result] - result)
            # An error below half the subnormal digits is let be: a Gaussian's tail would be redone in every call.
            allowed = (size * (_TOLERATED_ULPS * epsilon)).call("max", smallest * math.sqrt(epsilon))
            suspects.append((result, ~((error < allowed) | (size + error < smallest))))
    solved = [node for node in nodes if node.op == "item" and OPERATORS[node.args[0].op].has_body]
    after_solvers, found = dependents_of(nodes, solved), []
    for is_after in (False, True):
        own = [condition for node, condition in suspects if (node in after_solvers) == is_after]
        if terms := [node for node in watched if (node in after_solvers) == is_after]:
            total = graph.sum(taken.select(node, 0) if (taken := rows[node]) else node for node in terms)
            own.append(~(abs(total) <= largest))
        if own and is_after and width == 8:
            # Where a solver has failed, no arithmetic can help.
            total = graph.sum(map(abs, solved))
            own = [functools.reduce(operator.or_, own) & total.call("eq", total)]
        found += own
    if width < 8:
        # A solver has a fallback of its own only in float64.
        found += [~(abs(node) <= largest) for node in solved]
    if width in widths_exceeded(graph):
        found = [graph.constant(0).call("detach").call("eq", 0)]
    if not found:
        return None
    graph.outputs = (*graph.outputs, functools.reduce(operator.or_, found))
    return expand_composites(graph)


def dependents_of(nodes: list[Node], sources: Collection[Node]) -> set[Node]:
    """`sources`, and the `nodes` that are computed from them."""
    found = set(sources)
    for node in nodes if found else ():
        found.update(() if found.isdisjoint(node.args) else [node])
    return found
