"""All that is needed of a user's function at one point is gathered into one call."""

from collections import defaultdict

from ...ir.graph import Graph, Node


def gather_calls(graph: Graph) -> Graph:
    """Turn `function` nodes into `item`s of one `invoke` per function and arguments."""
    if "function" not in graph.ops:
        return graph
    requests = defaultdict(list)
    for node in graph.ordered():
        if node.op == "function":
            requests[node.attr[0], node.args].append(node.attr[1:])

    def rule(new: Graph, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op != "function":
            return None
        wanted = tuple(requests[node.attr[0], node.args])
        return new.add("item", (new.add("invoke", args, (node.attr[0], wanted)),), wanted.index(node.attr[1:]))

    return graph.rewrite(rule)
