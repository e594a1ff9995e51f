"""Which values cannot be negative, going by the structure alone and never by a symbol's assumptions."""

from ...ir.graph import Graph, Node
from ...ir.record import OPERATORS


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
        operator, args = OPERATORS[node.op], [self._known[arg.id] for arg in node.args]
        if operator.sign_rule:
            return operator.sign_rule(node, args)
        return operator.nonnegative or (operator.keeps_nonnegative and args[0])
