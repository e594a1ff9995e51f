"""Floats: as constants, and as the parameters that `trainable="floats"` makes of them."""

import math
from collections.abc import Hashable
from typing import Any

import sympy

from ..ir.graph import Graph, Node
from ..lower.passes.tuning import reached_by_gradients


def float_constant(graph: Graph, number: sympy.Float) -> Node:
    """A Float with all its digits."""
    value = float(number)
    if number._prec == 53 and math.isfinite(value) and number._mpf_ == sympy.Float(value)._mpf_:
        return graph.constant(value)
    return graph.add("number", (), number)


def written_float(expr: Any) -> sympy.Float | None:
    """`expr` if it is just a Float. Text keeps the minus of a negative one outside it."""
    args: Any = getattr(expr, "args", ())
    if getattr(expr, "func", None) is sympy.Mul and len(args) == 2 and args[0] is sympy.S.NegativeOne:
        return -args[1] if isinstance(args[1], sympy.Float) else None
    return expr if isinstance(expr, sympy.Float) else None


class FloatPromoter:
    """Gives each Float a `float` node by its place: the subexpression that holds it, and its position there."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._numbers: dict[Hashable, int] = {}
        self.values: list[sympy.Float] = []
        self._shapes: dict[Hashable, int] = {}
        self._shape_by_id: dict[int, tuple[Any, int]] = {}

    def candidate(self, number: sympy.Float, place: tuple[Any, int] | None) -> Node:
        key = object() if place is None else (self._shape(place[0]), place[1], number)
        if key not in self._numbers:
            self._numbers[key] = len(self.values)
            self.values.append(number)
        return self._graph.add("float", (), self._numbers[key])

    def _shape(self, root: Any) -> int:
        """A number that equal subexpressions share, found without SymPy's recursive comparison."""
        stack = [root]
        while stack:
            expr = stack[-1]
            args = () if isinstance(expr, sympy.Atom | sympy.MatrixBase) else getattr(expr, "args", ())
            if id(expr) in self._shape_by_id:
                stack.pop()
            elif waiting := [arg for arg in args if id(arg) not in self._shape_by_id]:
                stack += waiting
            else:
                key: Any = (expr.func, *(self._shape_by_id[id(arg)][1] for arg in args)) if args else id(expr)
                if isinstance(expr, sympy.Atom):
                    key = (type(expr), expr)
                self._shape_by_id[id(expr)] = (expr, self._shapes.setdefault(key, len(self._shapes)))
        return self._shape_by_id[id(root)][1]

    def trainable(self) -> list[int]:
        """The candidates that a gradient can reach: not those that stand only in conditions, floors and indices."""
        return sorted(node.attr for node in reached_by_gradients(self._graph) if node.op == "float")
