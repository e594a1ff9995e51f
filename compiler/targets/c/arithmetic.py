"""A routine's graph in steps of one instruction or call each, so that equal steps are shared."""

import functools
import math
import operator
from collections.abc import Sequence
from fractions import Fraction

from ...ir.body import map_bodies
from ...ir.expansion import expand_composites
from ...ir.graph import Graph, Node, Number, as_float
from ...ir.record import OPERATORS
from ...ir.subroutine import inline_subroutines
from ...lower.passes.decomposition import LONGEST_CHAIN
from .elimination import eliminate
from .routine import NoKernel
from .special_steps import has_c_form, with_special_steps

# Up to here, multiplying is about as accurate as pow().
_HIGHEST_MULTIPLIED_POWER = 4


def template_of(node: Node) -> str:
    if node.op == "C expression":
        return str(node.attr)
    template = OPERATORS[node.op].c
    if template is None:
        raise NoKernel(node.op)
    return template


def _sum(terms: Sequence[tuple[Node, int]]) -> Node:
    if len(terms) > LONGEST_CHAIN:
        return _sum(terms[: len(terms) // 2]).call("+", _sum(terms[len(terms) // 2 :]))
    total = terms[0][0] if terms[0][1] == 1 else terms[0][0].call("negate")
    for term, sign in terms[1:]:
        total = total.call("+" if sign == 1 else "-", term)
    return total


def _times(*factors: Node) -> Node:
    return functools.reduce(lambda a, b: a.call("*", b), factors)


def _power(base: Node, exponent: Number) -> Node:
    size = as_float(exponent)
    if size == 1:
        return base
    if size == 0.5:
        return base.call("square root")
    if size in (1 / 3, 2 / 3):
        root = base.call("abs").call("cube root").call("nan_if_negative", base)
        result = root if size == 1 / 3 else _times(root, root)
    elif size > _HIGHEST_MULTIPLIED_POWER or size % 0.5:
        return base.call("pow", size)
    elif size % 1 == 0:
        return _times(_power(base, size - 1), base)
    else:
        result = _times(_power(base, size - Fraction(1, 2)), base.call("square root")).call("abs")
    # The one point at which pow() differs from a root.
    return base.call("eq", -math.inf).select(math.inf, result)


def _step(graph: Graph, node: Node, args: tuple[Node, ...]) -> Node | None:
    if node.op == "constant":
        return graph.constant(as_float(node.attr))
    if node.op == "sum":
        return _sum(list(zip(args, node.attr, strict=True)))
    if node.op == "product":
        above, below = (
            [_power(arg, abs(exponent)) for arg, exponent in zip(args, node.attr, strict=True) if side(exponent, 0)]
            for side in (operator.gt, operator.lt)
        )
        numerator = _times(*above) if above else graph.constant(1.0)
        return numerator.call("/", _times(*below)) if below else numerator
    if node.op in ("input", "truth", "argument", "loop", "item", "lookup", "gather"):
        return None
    if OPERATORS[node.op].c_function:
        return None
    # An operator that only steers gradients, such as `guard`, has done its work by now.
    template = template_of(node)
    if OPERATORS[node.op].c_applies and not has_c_form(node):
        raise NoKernel(node.op)
    return args[int(template[1])] if len(template) == len("{0}") else None


def in_steps(graph: Graph, *, in_loop: bool = False) -> Graph:
    """Besides leaves and operators with a C template, it leaves `lookup`, `gather`, and `loop` with its `item`s."""
    graph = map_bodies(inline_subroutines(graph), functools.partial(in_steps, in_loop=True))
    graph = eliminate(graph, "solve", in_solver=in_loop or "loop" in graph.ops)
    return expand_composites(with_special_steps(eliminate(graph, "det"))).rewrite(_step)
