"""Operators that are defined by others are replaced by their definitions."""

from symnet.compiler.graph import Graph, Node
from symnet.compiler.operators import OPERATORS


def expand_composites(graph: Graph, *, keep_complex_forms: bool = False) -> Graph:
    """Expand until only operators with kernels are left, or with a complex form if those are kept."""

    def expands(op: str) -> bool:
        operator = OPERATORS.get(op)
        return bool(operator and operator.expand and not (keep_complex_forms and operator.complex))

    def rule(new: Graph, node: Node, args: tuple[Node, ...]) -> Node | None:
        expand = OPERATORS[node.op].expand if expands(node.op) else None
        return expand and expand(*args)

    while any(map(expands, graph.ops)):
        graph = graph.rewrite(rule)
    return graph


def lift_clamps(graph: Graph) -> Graph:
    """Take a root of Max(0, u) inside the selection.

    Otherwise forward mode multiplies the clamp's zero slope by the root's infinite one.
    """

    def root(base: Node, exponent: float) -> Node | None:
        if base.op != "max" or not 0 < exponent < 1:
            return None
        floor, u = sorted(base.args, key=lambda arg: not arg.is_number(0))
        return (u < 0).select(0, base**exponent) if floor.is_number(0) else None

    def rule(new: Graph, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op != "product":
            return None
        lifted = [root(arg, exponent) for arg, exponent in zip(args, node.attr, strict=True)]
        if not any(lifted):
            return None
        powers = zip(lifted, args, node.attr, strict=True)
        return new.product(
            *zip(*((done, 1) if done else (arg, exponent) for done, arg, exponent in powers), strict=True)
        )

    return graph.rewrite(rule) if "max" in graph.ops else graph
