"""A root of a clamped value, as in sqrt(Max(0, u)), is flat where the clamp holds.

Reverse mode gets that right as it is. Forward mode would multiply the clamp's zero slope by the root's infinite one.
"""

from symnet.compiler.graph import Graph, Node


def _clamped_rows(node: Node, known: dict[Node, Node]) -> Node | None:
    """A condition under which `node` is 0 and stays so nearby."""
    if node.op in ("max", "min"):
        bound, u = sorted(node.args, key=lambda arg: not arg.is_number(0))
        return None if not bound.is_number(0) else u < 0 if node.op == "max" else u > 0
    if node.op == "select":
        condition, if_true, if_false = node.args
        return condition if if_true.is_number(0) else ~condition if if_false.is_number(0) else None
    if node.op == "sum" and len(node.args) == 1:
        return known.get(node.args[0])
    if node.op == "product":
        return next(
            (known[arg] for arg, power in zip(node.args, node.attr, strict=True) if power > 0 and arg in known), None
        )
    return None


def lift_clamps(graph: Graph) -> Graph:
    if graph.ops.isdisjoint(("max", "min", "select")):
        return graph
    clamped: dict[Node, Node] = {}

    def root(base: Node, exponent: float) -> tuple[Node, float]:
        if base not in clamped or not 0 < exponent < 1:
            return base, exponent
        # There the base is its own root: 0, or NaN if another of its factors is not finite.
        return clamped[base].select(base.call("detach"), base**exponent), 1

    def rule(new: Graph, node: Node, args: tuple[Node, ...]) -> Node:
        kept = new.rebuild(node, args)
        rows = _clamped_rows(kept, clamped)
        if node.op == "product" and any(arg in clamped for arg in args):
            kept = new.product(*zip(*map(root, args, node.attr), strict=True))
        if rows:
            clamped[kept] = rows
        return kept

    return graph.rewrite(rule)
