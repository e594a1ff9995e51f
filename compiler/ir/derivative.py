"""Derivatives on the graph, from the operator table."""

from collections.abc import Callable, Sequence

from ..operators import OPERATORS
from .graph import Node, substitute, walk
from .record import UNAVAILABLE, Partial, no_derivative

# Past this many factors, a product's partial derivatives share running products.
_FEW_FACTORS = 8


def chain(partial: Node, change: Node) -> Node:
    """`partial * change`, staying exactly 0 where either is a selection of 0, whatever the other is there."""
    for gate, other in ((partial, change), (change, partial)):
        if gate.op == "select":
            condition, if_true, if_false = gate.args
            if if_false.is_number(0):
                return condition.select(if_true * other, if_false)
            if if_true.is_number(0):
                return condition.select(if_true, if_false * other)
    if partial.is_number(-1):
        return -change
    return partial * change


def _product_partials(node: Node) -> list[Partial]:
    graph, factors, exponents = node.graph, node.args, node.attr
    if len(factors) > _FEW_FACTORS:
        powers = [factor**exponent for factor, exponent in zip(factors, exponents, strict=True)]
        before, after = [graph.constant(1)], [graph.constant(1)]
        for first, last in zip(powers[:-1], powers[:0:-1], strict=True):
            before.append(before[-1] * first)
            after.append(after[-1] * last)
        return [
            graph.product((exponent, factor, head, tail), (1, exponent - 1, 1, 1))
            for factor, exponent, head, tail in zip(factors, exponents, before, reversed(after), strict=True)
        ]
    return [
        # Dividing the result once more cannot overflow where squaring the divisor would.
        chain(graph.constant(exponent), node / factor)
        if exponent < 0
        else graph.product((exponent, *factors), (1, *exponents[:i], exponent - 1, *exponents[i + 1 :]))
        for i, (factor, exponent) in enumerate(zip(factors, exponents, strict=True))
    ]


def partials(node: Node) -> Sequence[Partial]:
    """The derivative of `node` by each of its arguments, built in its graph. None is zero."""
    graph = node.graph
    if node.op == "sum":
        return tuple(node.attr)
    if node.op == "product":
        return _product_partials(node)
    if node.op == "gather":
        return (None,) * len(node.args)
    if node.op == "function":
        slot, output, orders = node.attr
        raised = ((*orders[:i], order + 1, *orders[i + 1 :]) for i, order in enumerate(orders))
        return [graph.add("function", node.args, (slot, output, higher)) for higher in raised]
    operator = OPERATORS[node.op]
    if operator.partials:
        return operator.partials(node, *node.args)
    if not operator.expand:
        return (UNAVAILABLE,) * len(node.args)
    # Stand-ins keep equal arguments apart, as in fma(x, x, y).
    stand_ins = [graph.add("placeholder", (), (node.id, i)) for i in range(len(node.args))]
    expansion = operator.expand(*stand_ins)
    slopes = [differentiate([expansion], stand_in)[0] for stand_in in stand_ins]
    return [slope and substitute([slope], dict(zip(stand_ins, node.args, strict=True)))[0] for slope in slopes]


def _tangent(node: Node, tangents: Sequence[Node | None], is_complex: bool) -> Node | None:
    graph, operator = node.graph, OPERATORS.get(node.op)
    if node.op == "item":
        return tangents[0] and graph.rebuild(node, (tangents[0],))
    if node.op == "select":
        return node.args[0].select(tangents[1] or 0, tangents[2] or 0)
    if node.op == "sum" and sum(map(bool, tangents)) > 1:
        return graph.sum(*zip(*((t, sign) for t, sign in zip(tangents, node.attr, strict=True) if t), strict=True))
    if operator and (rule := (is_complex and operator.complex_tangent) or operator.tangent):
        return rule(node, tangents)
    terms = []
    for position, (partial, tangent) in enumerate(zip(partials(node), tangents, strict=True)):
        if partial is not None and tangent:
            if isinstance(partial, str):
                raise no_derivative(node.op, position)
            terms.append(chain(graph.lift(partial), tangent))
    return graph.sum(terms) if terms else None


def differentiate(
    roots: Sequence[Node],
    variable: Node,
    leaf_tangent: Callable[[Node], Node | None] = lambda leaf: None,
    *,
    is_complex: bool = False,
    known: dict[Node, Node | None] | None = None,
) -> list[Node | None]:
    """The derivative of each root by `variable`; None is zero.

    `leaf_tangent` answers for the other leaves. `known` keeps results between calls for one variable.
    """
    known = {} if known is None else known
    known[variable] = variable.graph.constant(1)
    for node in walk(roots, known):
        tangents = [known[arg] for arg in node.args]
        if not node.args:
            known[node] = leaf_tangent(node)
        else:
            known[node] = _tangent(node, tangents, is_complex) if any(tangents) else None
    return [known[root] for root in roots]
