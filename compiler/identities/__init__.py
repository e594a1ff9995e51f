"""Named rewrites that remove cancellation and overflow from a real formula, and the pass that applies them.

Each keeps the formula's domain and its derivatives. A tuned sum or product is a `unit` node by now, and matches none.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from symnet.compiler.graph import Graph, Node
from symnet.compiler.identities import cancellation, overflow
from symnet.compiler.identities.terms import Reader, paired


class Identity(NamedTuple):
    name: str
    # The operator of the nodes that it is tried on.
    op: str
    # Gives the better form of a node, or None if the precondition does not hold.
    rewrite: Callable[[Reader, Node], Node | None]
    # The graph has to hold one of these operators; none means any graph.
    needs: tuple[str, ...] = ()


DIFFERENCES = (
    Identity("exp(u) - 1", "sum", paired(cancellation.exp_less_one), ("exp",)),
    Identity("1 - cos(u)", "sum", paired(cancellation.versine), ("cos", "cosh")),
    Identity("1 - erf(u)", "sum", paired(cancellation.complement), ("erf", "erfc", "tanh")),
    Identity("difference of exponentials", "sum", paired(cancellation.exp_difference), ("exp",)),
    Identity("difference of logarithms", "sum", paired(cancellation.log_difference), ("log",)),
    Identity("difference of sines", "sum", paired(cancellation.angle_difference), ("sin", "cos", "tan", "atan")),
    Identity("difference of square roots", "sum", paired(cancellation.root_difference)),
    Identity("difference of powers", "sum", paired(cancellation.power_difference)),
)
# These come second, since they hide the logarithms, roots and quotients that the first look for.
COMPOSITIONS = (
    Identity("log-sum-exp and softplus", "log", overflow.log_sum_exp, ("exp",)),
    Identity("log(1 + u)", "log", cancellation.log_one_plus),
    Identity("logarithm of a ratio", "log", cancellation.log_ratio),
    Identity("hypot", "product", overflow.hypot),
    Identity("logistic", "product", overflow.logistic, ("exp",)),
    Identity("softmax", "product", overflow.softmax, ("exp",)),
)


def _apply(graph: Graph, table: Sequence[Identity]) -> Graph:
    usable = [identity for identity in table if not identity.needs or not graph.ops.isdisjoint(identity.needs)]
    reader = Reader(graph)

    def rule(new: Graph, node: Node, args: tuple[Node, ...]) -> Node:
        result = new.rebuild(node, args)
        for identity in usable:
            if result.op == identity.op:
                result = identity.rewrite(reader, result) or result
        return result

    return graph.rewrite(rule)


def apply_identities(graph: Graph) -> Graph:
    return _apply(_apply(graph, DIFFERENCES), COMPOSITIONS) if "sum" in graph.ops else graph
