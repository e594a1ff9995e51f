"""In a long sum or product, an operand that comes n times is taken once: x + x + … is n·x, and x·x·… is xⁿ."""

from collections import Counter
from typing import Any

from ...ir.graph import Graph, Node, users_of

# Shorter ones cost little, and keep the order in which they were written.
_LONG = 32


def collect_repeats(graph: Graph) -> Graph:
    # Text gives a long sum as a chain of sums of this length, each the first term of the next.
    if not any(len(node.args) >= _LONG for node in graph.ordered()):
        return graph
    users = users_of(graph)

    def continues(node: Node) -> bool:
        first = node.args[0]
        return first.op == node.op and len(users[first]) == 1 and type(node.attr[0]) is int and node.attr[0] == 1

    chains = [node for node in graph.ordered() if node.op in ("sum", "product")]
    links = {node.args[0] for node in chains if continues(node)}
    # For the last node of each chain: how often each operand comes with each weight. Signs are counted apart, so
    # that x - x is still NaN for an infinite x.
    counts: dict[Node, Counter[tuple[Node, Any, type]]] = {}
    for last in chains:
        if last in links:
            continue
        node, operands = last, []
        while True:
            inner = continues(node)
            operands += [*zip(node.args, node.attr, map(type, node.attr), strict=True)][inner:][::-1]
            if not inner:
                break
            node = node.args[0]
        # √x·√x is not x where x is negative.
        if len(operands) > _LONG and all(kind is int for _, _, kind in operands):
            counted = Counter(reversed(operands))
            # In x·y·x·y·…, the powers may overflow where the running product does not.
            if len(counted) <= (len(operands) // 2 if last.op == "sum" else 1):
                counts[last] = counted
    if not counts:
        return graph
    rewritten: dict[Node, Node] = {}

    def collect(new: Graph, node: Node, args: tuple[Node, ...]) -> Node:
        if node not in counts:
            result = new.rebuild(node, args)
        elif node.op == "sum":
            terms = [count * rewritten[term] for (term, _, _), count in counts[node].items()]
            result = new.sum(terms, [sign for _, sign, _ in counts[node]])
        else:
            exponents = [count * exponent for (_, exponent, _), count in counts[node].items()]
            result = new.product([rewritten[factor] for factor, _, _ in counts[node]], exponents)
        rewritten[node] = result
        return result

    return graph.rewrite(collect)
