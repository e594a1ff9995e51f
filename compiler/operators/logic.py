"""Comparisons, Boolean logic and selection."""

import operator
from collections.abc import Sequence

import sympy
import torch
from sympy.codegen import cfunctions
from sympy.functions.elementary.piecewise import ExprCondPair
from torch import Tensor

from ..ir.graph import Node
from ..ir.record import define, flat
from .scaled import choose, comparing, of_mantissa

_COMPARISONS = {"lt": operator.lt, "le": operator.le, "eq": operator.eq, "ne": operator.ne}


def decided(node: Node) -> Node:
    """`node`, or something simpler if it is a condition that constants settle."""
    graph, args = node.graph, node.args
    if node.op in _COMPARISONS and all(arg.op == "constant" and type(arg.attr) is not complex for arg in args):
        return graph.add("truth", (), _COMPARISONS[node.op](*(arg.attr for arg in args)))
    if node.op == "not" and args[0].op == "truth":
        return graph.add("truth", (), not args[0].attr)
    if node.op in ("and", "or", "xor"):
        for known, other in (args, args[::-1]):
            if known.op == "truth" and node.op == "xor":
                return decided(~other) if known.attr else other
            if known.op == "truth":
                return other if known.attr == (node.op == "and") else known
    return node


def _select_meaning(condition: sympy.Basic, if_true: sympy.Expr, if_false: sympy.Expr) -> sympy.Expr:
    rest = if_false.args if isinstance(if_false, sympy.Piecewise) else [(if_false, sympy.true)]
    cases = [(if_true, condition), *(rest if if_false is not sympy.nan else ())]
    if any(part.has(sympy.Piecewise) for _, holds in cases for part in holds.atoms(sympy.Integral, sympy.Sum)):
        # SymPy's constructor would lift the inner Piecewise out of its integral, variable and all.
        return sympy.Basic.__new__(sympy.Piecewise, *(sympy.Basic.__new__(ExprCondPair, *case) for case in cases))
    return sympy.Piecewise(*cases)


def _guard(taken: Tensor, x: Tensor) -> Tensor:
    return torch.where(taken, x, 1)


def _of_the_values(node: Node, known: Sequence[bool]) -> bool:
    return all(known[1:])


_CONDITION = {"is_condition": True, "partials": flat}
_CONNECTIVE = {**_CONDITION, "conditions": 2, "chains": True}

# `Gt` and `Ge` import as these with their sides swapped.
define("lt", sympy.Lt, 2, kernel=torch.lt, scaled=comparing("lt"), c="{0} < {1}", infix="<", **_CONDITION)
define("le", sympy.Le, 2, kernel=torch.le, scaled=comparing("le"), c="{0} <= {1}", infix="≤", **_CONDITION)
define(
    "eq",
    sympy.Eq,
    2,
    aliases=("Eq",),
    kernel=torch.eq,
    scaled=comparing("eq"),
    complex=lambda a, b: a.re.call("eq", b.re) & a.im.call("eq", b.im),
    c="{0} == {1}",
    infix="==",
    **_CONDITION,
)
define(
    "ne",
    sympy.Ne,
    2,
    aliases=("Ne",),
    kernel=torch.ne,
    scaled=comparing("ne"),
    complex=lambda a, b: ~a.call("eq", b),
    c="{0} != {1}",
    infix="≠",
    **_CONDITION,
)
define("and", sympy.And, 2, kernel=torch.logical_and, c="{0} & {1}", infix="and", **_CONNECTIVE)
define("or", sympy.Or, 2, kernel=torch.logical_or, c="{0} | {1}", infix="or", **_CONNECTIVE)
define("xor", sympy.Xor, 2, kernel=torch.logical_xor, c="{0} ^ {1}", infix="xor", **_CONNECTIVE)
define("not", sympy.Not, kernel=torch.logical_not, c="!{0}", conditions=1, **_CONDITION)
define(
    "isnan",
    getattr(cfunctions, "isnan", None),
    expand=lambda x: x.call("ne", x),
    **_CONDITION,
)
define(
    "isinf",
    getattr(cfunctions, "isinf", None),
    expand=lambda x: x.call("abs").call("eq", float("inf")),
    **_CONDITION,
)
# A constant condition; `attr` is its value.
define("truth", arity=0, meaning=lambda value: sympy.true if value else sympy.false, **_CONDITION, attribute=bool)
define(
    "select",
    arity=3,
    meaning=_select_meaning,
    kernel=torch.where,
    scaled=choose,
    partials=lambda y, condition, a, b: (None, condition.select(1, 0), condition.select(0, 1)),
    c="{0} ? {1} : {2}",
    conditions=1,
    ulps=0,
    tangent=lambda node, tangents: node.args[0].select(tangents[1] or 0, tangents[2] or 0),
    sign_rule=_of_the_values,
)
# Stands between a value and a branch that reads it, and stops the branch's gradient where the branch is not
# taken. Nothing depends on its value there, so the C kernel passes the operand on.
define(
    "guard",
    arity=2,
    meaning=lambda taken, x: _select_meaning(taken, x, sympy.S.One),
    kernel=_guard,
    scaled=lambda taken, x: x,
    partials=lambda y, taken, x: (None, taken.select(1, 0)),
    c="{1}",
    passes_on=1,
    conditions=1,
    ulps=0,
    sign_rule=_of_the_values,
)
# Only ever an intermediate, so it may share its operand's memory.
define(
    "detach",
    meaning=lambda x: x,
    kernel=torch.detach,
    scaled=of_mantissa("detach"),
    partials=flat,
    c="{0}",
    passes_on=0,
    ulps=0,
    detaches=True,
    may_alias=True,
)
