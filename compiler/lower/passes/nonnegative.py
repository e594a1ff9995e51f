"""Which values cannot be negative, going by the structure alone and never by a symbol's assumptions."""

from ...ir.graph import Graph, Node
from ...operators import OPERATORS


class Nonnegative:
    """Answers for the nodes of one real graph, which may still be growing. NaN counts as not negative."""

    def __init__(self, graph: Graph) -> None:
        self._nodes = graph.nodes
        self._known: list[bool] = []

    def __call__(self, node: Node) -> bool:
        while len(self._known) <= node.id:
            self._known.append(self._judge(self._nodes[len(self._known)]))
        return self._known[node.id]

    def _judge(self, node: Node) -> bool:
        op, args = node.op, [self._known[arg.id] for arg in node.args]
        if op == "constant":
            return type(node.attr) is not complex and not node.attr < 0
        if op == "sum":
            return all(args) and -1 not in node.attr
        if op == "product":
            return all(known or exponent % 2 != 1 for known, exponent in zip(args, node.attr, strict=True))
        if op == "unit":
            call = node.attr
            if not call.multiplicative:
                return call.name == "add" and all(args)
            is_square = len(args) == 2 and node.args[0] is node.args[1] and not call.tuned
            return is_square or all(known or not odd for known, odd in zip(args, call.odd, strict=True))
        if op in ("select", "guard"):
            return all(args[1:])
        if op in ("max", "min"):
            return any(args) if op == "max" else all(args)
        operator = OPERATORS.get(op)
        return operator is not None and (operator.nonnegative or (operator.keeps_nonnegative and args[0]))
