"""Sums and products become calls of the units that the library has."""

import functools
from collections.abc import Sequence
from fractions import Fraction

from symnet.trained_ops.library import Library
from symnet.trained_ops.unit import GNALUUnit

from ...ir.attributes import UnitCall
from ...ir.graph import Graph, Node, Number

# Longer sums are added in halves, which keeps the error from growing with their length.
LONGEST_CHAIN = 32
# A power by squaring is off by up to half an ulp per unit of its exponent; past this one a root unit does better.
_HIGHEST_COMPOSED_POWER = 16
# Dividing more often than this costs more than a root unit does.
_MOST_DIVISIONS = 3
# Any higher power of a float64 is 0, 1 or infinite already.
_HIGHEST_POWER = 1e300

_CALLS = {
    "add": UnitCall("add", False, (None, None)),
    "sub": UnitCall("sub", False, (None, None)),
    "mul": UnitCall("mul", True, (True, True)),
    "div": UnitCall("div", True, (True, True)),
    "square": UnitCall("square", True, (False,)),
    # A root is given the signed value, so that a negative one comes out as NaN.
    "sqrt": UnitCall("sqrt", True, (None,)),
    "cbrt": UnitCall("cbrt", True, (None,)),
}


def _unit(name: str, *args: Node) -> Node:
    return args[0].graph.add("unit", args, _CALLS[name])


def _combine(left: tuple[Node, int], right: tuple[Node, int]) -> tuple[Node, int]:
    """Two signed terms as one, with the rounding that they have as written."""
    (a, a_sign), (b, b_sign) = left, right
    if a_sign == b_sign:
        return _unit("add", a, b), a_sign
    return (_unit("sub", a, b) if a_sign == 1 else _unit("sub", b, a)), 1


def _sum(terms: Sequence[tuple[Node, int]]) -> tuple[Node, int]:
    if len(terms) <= LONGEST_CHAIN:
        return functools.reduce(_combine, terms)
    return _combine(_sum(terms[: len(terms) // 2]), _sum(terms[len(terms) // 2 :]))


class _Decomposer:
    def __init__(self, library: Library) -> None:
        self.library = library
        # Only a single-layer unit has a learned exponent for a gain to multiply.
        self.scalable = {name for name in ("sqrt", "cbrt") if name in library and isinstance(library[name], GNALUUnit)}

    def __call__(self, graph: Graph, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op == "sum":
            total, sign = _sum(list(zip(args, node.attr, strict=True)))
            return total if sign == 1 else total.call("negate")
        if node.op != "product":
            return None
        if len(args) == 1 and node.attr[0] < -1 and "sqrt" in self.scalable:
            return self._negative_power(args[0], node.attr[0])
        above: list[Node] = []
        below: list[Node] = []
        for factor, exponent in zip(args, node.attr, strict=True):
            if exponent == 1 and _is_inexact_reciprocal(factor):
                below.append(graph.constant(1 / factor.attr))
            else:
                (above if exponent > 0 else below).append(self._power(factor, abs(exponent)))
        multiply = functools.partial(_unit, "mul")
        numerator = functools.reduce(multiply, above) if above else graph.constant(1)
        return _unit("div", numerator, functools.reduce(multiply, below)) if below else numerator

    def _negative_power(self, base: Node, exponent: Number) -> Node:
        """Not 1/xⁿ, whose gradient passes through 1/x²ⁿ, and overflows long before the true one does."""
        if exponent % 1 or -exponent > _MOST_DIVISIONS:
            return self._scaled_root(base, exponent)
        return functools.reduce(functools.partial(_unit, "div"), [base] * int(-exponent), base.graph.constant(1))

    def _scaled_root(self, base: Node, exponent: Number) -> Node:
        ratio = Fraction(exponent)
        if ratio.denominator == 3 and "cbrt" in self.scalable and abs(ratio) < _HIGHEST_POWER:
            return base.graph.add("unit", (base,), _CALLS["cbrt"]._replace(gain=ratio.numerator))
        gain = 2 * float(max(-_HIGHEST_POWER, min(exponent, _HIGHEST_POWER)))
        odd = bool(exponent % 2) if ratio.denominator == 1 else None
        call = UnitCall("sqrt", True, (odd,), int(gain) if gain % 1 == 0 and abs(gain) < 2**53 else gain)
        return base.graph.add("unit", (base,), call)

    def _power(self, base: Node, exponent: Number) -> Node:
        if exponent % 1 == 0 and (exponent <= _HIGHEST_COMPOSED_POWER or "sqrt" not in self.scalable):
            result = base
            for bit in bin(int(exponent))[3:]:
                result = _unit("square", result) if "square" in self.library else _unit("mul", result, result)
                result = _unit("mul", result, base) if bit == "1" else result
            return result
        ratio = Fraction(exponent)
        if "sqrt" in self.scalable or (ratio.denominator == 3 and "cbrt" in self.scalable):
            return self._scaled_root(base, exponent)
        if ratio.denominator in (2, 4, 8):
            # The paper's layers take |x| themselves, and would give a negative number a root.
            root = _unit("sqrt", base).call("nan_if_negative", base)
            return self._power(root, 2 * ratio)
        return base.call("pow", exponent)


def _is_inexact_reciprocal(node: Node) -> bool:
    """1/3, say: dividing by 3 rounds once, and multiplying by its float twice."""
    if type(node.attr) is not Fraction or node.op != "constant":
        return False
    return abs(node.attr.numerator) == 1 and node.attr.denominator.bit_count() > 1 and node.attr.denominator < 2**53


def decompose(graph: Graph, library: Library) -> Graph:
    return graph.rewrite(_Decomposer(library))
