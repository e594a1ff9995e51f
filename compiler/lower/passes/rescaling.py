"""Determinants, linear systems, long sums and products: their results may be out of range, and then come back."""

import functools
from collections.abc import Callable, Sequence

from ...ir.body import every_node
from ...ir.graph import Graph, Node
from ...ir.record import OPERATORS

# A power from this one up leaves the range for arguments of everyday size.
_STEEP_POWER = 20
# The largest matrices that are written out: cofactors take n! steps.
_LARGEST = {"det": 4, "solve": 3}


def is_steep(node: Node) -> bool:
    """Whether it leaves the floats' range for arguments of everyday size, as exp does."""
    if node.op == "product":
        return any(abs(power) >= _STEEP_POWER for power in node.attr)
    return OPERATORS[node.op].overflows or OPERATORS[node.op].underflows


def coming_back(nodes: Sequence[Node], is_source: Callable[[Node], bool] = is_steep) -> list[Node]:
    """The sources among `nodes` whose loss of range a later step can undo: a logarithm, a root, or another's loss."""
    wild: set[Node] = set()
    returns: set[Node] = set()
    for node in nodes:
        record, count = OPERATORS[node.op], sum(arg in wild for arg in node.args)
        if node.op == "product":
            is_return = count > 1 or any(arg in wild and n % 1 for arg, n in zip(node.args, node.attr, strict=True))
        elif node.op == "unit":
            is_return = node.attr.multiplicative and (count > 1 or node.attr.name in ("sqrt", "cbrt"))
        else:
            is_return = bool(record.scaled and record.ulps) and record.at_zero is None
        returns.update(node.args if is_return and count else ())
        if is_source(node) or is_steep(node) or (count and not record.several_results):
            wild.add(node)
    for node in reversed(nodes):
        returns.update(node.args if node in returns and not OPERATORS[node.op].several_results else ())
    return [node for node in nodes if node in returns and is_source(node)]


def _is_series(node: Node) -> bool:
    """Whether it is the value of a long sum or product that may be out of range."""
    if node.op != "item" or not OPERATORS[node.args[0].op].rescaled or node.attr == node.args[0].attr.results - 1:
        return False
    return not OPERATORS[node.args[0].op].is_linear or any(map(is_steep, node.args[0].attr.body.graph.ordered()))


def series_to_rescale(graph: Graph) -> set[Node]:
    """A product can leave the range on its way, whatever becomes of its value."""
    if not any(OPERATORS[op].rescaled for op in graph.ops):
        return set()
    products = (node for node in graph.ordered() if _is_series(node) and not OPERATORS[node.args[0].op].is_linear)
    return {*products, *coming_back(graph.ordered(), _is_series)}


def has_mantissas_in_loops(graph: Graph) -> bool:
    """Whether a long sum or product of a formula has a fallback that is likely to be needed. It takes float64."""
    bodies = (node.attr.body.graph for node in every_node(graph) if OPERATORS[node.op].rescaled)
    return bool(series_to_rescale(graph)) or any(coming_back(body.ordered()) for body in bodies)


def _by_cofactors(entries: Sequence[Node], size: int) -> Node:
    @functools.cache
    def minor(columns: tuple[int, ...]) -> Node:
        """Of the last rows."""
        row = entries[(size - len(columns)) * size :]
        if len(columns) == 1:
            return row[columns[0]]
        terms = {
            i: row[j] * minor(columns[:i] + columns[i + 1 :]) for i, j in enumerate(columns) if not row[j].is_number(0)
        }
        return row[0].graph.sum(terms.values(), [(-1) ** i for i in terms])

    return minor(tuple(range(size)))


def _by_cramers_rule(system: Node, position: int) -> Node:
    size, columns = system.attr
    matrix, right = system.args[: size**2], system.args[size**2 + position % columns :: columns]
    replaced = [right[k // size] if k % size == position // columns else entry for k, entry in enumerate(matrix)]
    return _by_cofactors(replaced, size) / _by_cofactors(matrix, size)


def rescale(graph: Graph, *, has_matrices: bool) -> Graph:
    """Small matrices with steep entries are written out, and series get an exponent, for the overflow fallback."""
    series = series_to_rescale(graph)
    if not series and graph.ops.isdisjoint(_LARGEST):
        return graph
    wild: set[Node] = set()
    for node in graph.ordered() if has_matrices else ():
        wild.update([node] * (is_steep(node) or not wild.isdisjoint(node.args)))

    def rule(new: Graph, node: Node, args: tuple[Node, ...]) -> Node | None:
        call = node.args[0] if node.op == "item" else node
        if call.op in _LARGEST and call in wild and call.attr.size <= _LARGEST[call.op] and node.op != "solve":
            return _by_cofactors(args, node.attr.size) if node.op == "det" else _by_cramers_rule(args[0], node.attr)
        rescaled = OPERATORS[call.op].rescaled if node in series else None
        return rescaled and rescaled(args[0], node.attr)

    return graph.rewrite(rule)


def with_scaled_determinants(graph: Graph) -> Graph:
    """For tensor code, which does not write determinants out: those that can come back get an exponent."""
    chosen = set(coming_back(graph.ordered(), lambda node: node.op == "det")) if "det" in graph.ops else set()

    def rule(new: Graph, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node not in chosen:
            return None
        parts = new.add("scaled_det", args, node.attr)
        return new.call("ldexp", *(new.add("item", (parts,), position) for position in (0, 1)))

    return graph.rewrite(rule) if chosen else graph
