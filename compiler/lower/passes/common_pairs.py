"""Regrouping that saves work: a pair of terms or factors that several sums or products have is computed once."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, TypeAlias

from ...ir.graph import Graph, Node, users_of
from ...ir.record import OPERATORS

# The pairs of a node grow with the square of its length.
_LONGEST = 16
# Each round can double the length of what is shared.
_ROUNDS = 4
Item: TypeAlias = tuple[Node, Any]


def _pairs(op: str, items: Sequence[Item]) -> Iterator[tuple[Hashable, int, int]]:
    """A key for each pair that could stand alone, and its positions, the older node first."""
    for i, j in itertools.combinations(sorted(range(len(items)), key=lambda k: items[k][0].id), 2):
        (a, first), (b, second) = items[i], items[j]
        if op == "sum":
            yield (op, a, b, first * second), i, j
        elif (first > 0) == (second > 0):
            yield (op, a, b, abs(first), abs(second)), i, j


def _items(node: Node) -> list[Item]:
    is_eligible = OPERATORS[node.op].is_arithmetic and 2 <= len(node.args) <= _LONGEST
    return list(zip(node.args, node.attr, strict=True)) if is_eligible else []


def _share_once(graph: Graph) -> Graph | None:
    pairs = {node: list(_pairs(node.op, items)) for node in graph.ordered() if (items := _items(node))}
    counts = Counter(key for found in pairs.values() for key in {key for key, _, _ in found})
    if not counts or max(counts.values()) < 2:
        return None

    def rule(new: Graph, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node not in pairs:
            return None
        items: list[Item | None] = list(zip(args, node.attr, strict=True))
        taken: set[int] = set()
        for key, i, j in sorted(pairs[node], key=lambda pair: -counts[pair[0]]):
            if counts[key] > 1 and i not in taken and j not in taken:
                sign = 1 if node.attr[i] > 0 else -1
                pair = new.add(node.op, (args[i], args[j]), (sign * node.attr[i], sign * node.attr[j]))
                items[min(i, j)], items[max(i, j)] = (pair, sign), None
                taken |= {i, j}
        combine = new.sum if node.op == "sum" else new.product
        return combine(*zip(*filter(None, items), strict=True)) if taken else None

    return graph.rewrite(rule)


def share_pairs(graph: Graph) -> Graph:
    for _ in range(_ROUNDS):
        if (shared := _share_once(graph)) is None:
            break
        graph = shared
    return graph


def absorb_negations(graph: Graph) -> Graph:
    """-(2·x) as (-2)·x, where nothing else uses the product."""
    negations = [node for node in graph.ordered() if node.op == "sum" and node.attr == (-1,)]
    users = users_of(graph) if negations else {}
    absorbed = {node for node in negations if len(users[node.args[0]]) == 1}

    def rule(new: Graph, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node not in absorbed:
            return None
        (inner,) = args
        if inner.op == "product" and inner.args[0].op == "constant" and inner.attr[0] == 1:
            return new.rebuild(inner, (-inner.args[0], *inner.args[1:]))
        return None

    return graph.rewrite(rule) if absorbed else graph
