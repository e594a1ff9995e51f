"""All that is needed of a user's function at one point is gathered into one call."""

from collections import defaultdict

from ...ir.attributes import FunctionCall
from ...ir.graph import Graph, Node


def gather_calls(graph: Graph) -> Graph:
    """Turn `function` nodes into `item`s of one `invoke` per function and arguments."""
    if "function" not in graph.ops:
        return graph
    requests = defaultdict(list)
    for node in graph.ordered():
        if node.op == "function":
            requests[node.attr.slot, node.args].append(node.attr[1:])

    def rule(new: Graph, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op != "function":
            return None
        wanted = tuple(requests[node.attr.slot, node.args])
        return new.add(
            "item", (new.add("invoke", args, FunctionCall(node.attr.slot, wanted)),), wanted.index(node.attr[1:])
        )

    return graph.rewrite(rule)
