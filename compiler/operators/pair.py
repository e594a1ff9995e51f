"""Complex arithmetic on pairs of real nodes, so that it runs through the same real units."""

import math
from fractions import Fraction
from typing import Any, TypeAlias

import mpmath

from ..ir.graph import Graph, Node, Number
from ..ir.record import OPERATORS

HALF = Fraction(1, 2)
PairLike: TypeAlias = "Pair | Node | Number"
# Past this exponent the polar form is as accurate as repeated multiplication, and shorter.
_LONGEST_POWER_CHAIN = 1024


def direction(x: Node) -> Node:
    """-1 below zero, else 1. SymPy has no negative zero, so -0.0 gives 1."""
    return (x < 0).select(-1, 1)


def is_zero(x: Node) -> Node:
    return x.call("eq", 0)


def _plus(a: Node | None, b: Node | None) -> Node | None:
    return a + b if a and b else a or b


def _minus(a: Node | None, b: Node | None) -> Node | None:
    return (a - b if a else -b) if b else a


def _times(a: Node | None, b: Node | None) -> Node | None:
    return a * b if a and b else None


class Pair:
    """A complex value. A part that is known to be zero is None in `parts`, and costs nothing."""

    __slots__ = ("graph", "parts")

    def __init__(self, re: Node | None, im: Node | None = None) -> None:
        known = re or im
        assert known is not None
        self.graph: Graph = known.graph
        self.parts = (re, im)

    @property
    def re(self) -> Node:
        return self.parts[0] or self.graph.constant(0)

    @property
    def im(self) -> Node:
        return self.parts[1] or self.graph.constant(0)

    @property
    def is_real(self) -> bool:
        return self.parts[1] is None

    @property
    def modulus(self) -> Node:
        re, im = self.parts
        return re.call("hypot", im) if re and im else (re or self.im).call("abs")

    @property
    def phase(self) -> Node:
        return self.im.call("atan2", self.re)

    @property
    def is_zero(self) -> Node:
        return is_zero(self.re) if self.is_real else is_zero(self.re) & is_zero(self.im)

    def lift(self, other: PairLike) -> "Pair":
        return other if isinstance(other, Pair) else Pair(self.graph.lift(other))

    def conjugate(self) -> "Pair":
        return Pair(self.parts[0], _minus(None, self.parts[1]))

    def turned(self, quarters: int) -> "Pair":
        """This value times i (1) or -i (-1)."""
        re, im = self.parts
        return Pair(_minus(None, im), re) if quarters == 1 else Pair(im, _minus(None, re))

    def call(self, op: str, *others: PairLike) -> Any:
        """Apply an operator of the table: a Pair, or a node if it is a condition."""
        args = (self, *map(self.lift, others))
        operator = OPERATORS[op]
        if operator.complex and not (operator.stays_real and all(arg.is_real for arg in args)):
            return operator.complex(*args)
        result = self.graph.call(op, *(arg.re for arg in args))
        for arg in args:
            if not arg.is_real:
                on_axis = is_zero(arg.im)
                result = result & on_axis if operator.is_condition else on_axis.select(result, math.nan)
        return result if operator.is_condition else Pair(result)

    def __add__(self, other: PairLike) -> "Pair":
        return Pair(*map(_plus, self.parts, self.lift(other).parts))

    def __sub__(self, other: PairLike) -> "Pair":
        return Pair(*map(_minus, self.parts, self.lift(other).parts))

    def __rsub__(self, other: Number) -> "Pair":
        return self.lift(other) - self

    def __neg__(self) -> "Pair":
        return Pair(_minus(None, self.parts[0]), _minus(None, self.parts[1]))

    def __mul__(self, other: PairLike) -> "Pair":
        (a, b), (c, d) = self.parts, self.lift(other).parts
        if a and b and a is c and b is d:
            # Not 2·(a·b), whose backward pass doubles the gradient first, and can overflow it.
            return Pair((a - b) * (a + b), a * (2 * b))
        return Pair(_minus(_times(a, c), _times(b, d)), _plus(_times(a, d), _times(b, c)))

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: PairLike) -> "Pair":
        divisor = self.lift(other)
        c, d = divisor.parts
        if d is None:
            return Pair(*(part and part / divisor.re for part in self.parts))
        if c is None:
            return self.turned(-1) / d
        # Scaling keeps c² + d² in range. The quotient does not depend on the scale, so it takes no gradient.
        scale = c.call("detach").call("abs").call("max", d.call("detach").call("abs"))
        c, d = c / scale, d / scale
        # Halving both sides keeps the numerator's sums in range as well.
        return self * Pair(c * HALF, d * -HALF) / ((c**2 + d**2) * HALF) / scale

    def __rtruediv__(self, other: Number) -> "Pair":
        return self.lift(other) / self

    def sqrt(self) -> "Pair":
        """The principal square root."""
        a, b = self.re, self.im
        if self.is_real:
            return Pair((a < 0).select(0, a**HALF), (a < 0).select((-a) ** HALF, 0))
        # The larger part comes without cancellation, and gives the smaller by a division.
        larger = (self.modulus * HALF + a * (direction(a) * HALF)) ** HALF
        smaller = b / (2 * larger)
        root = choose(a < 0, Pair(smaller, larger) * direction(b), Pair(larger, smaller))
        return choose(self.is_zero, self.lift(0), root)

    def __pow__(self, exponent: Number) -> "Pair":
        """The principal power."""
        if self.is_real and exponent % 1 == 0:
            return Pair(self.re**exponent)
        if exponent < -1:
            # The gradient of 1/zⁿ would overflow sooner. On the cut, only whole powers pass through a reciprocal.
            whole, rest = divmod(-exponent, 1)
            return (1 / self) ** whole / self**rest if rest else (1 / self) ** whole
        if exponent < 0:
            return 1 / self**-exponent
        if exponent == HALF:
            return self.sqrt()
        if self.is_real:
            x, turn = self.re, mpmath.expjpi(float(exponent % 2))
            size = (x * direction(x)) ** exponent
            return choose(x < 0, Pair(size * float(turn.real), size * float(turn.imag)), Pair(size))
        if exponent <= _LONGEST_POWER_CHAIN and exponent % 1 == HALF:
            return self.sqrt() * self ** (exponent - HALF)
        if exponent <= _LONGEST_POWER_CHAIN and exponent % 1 == 0:
            result = self if exponent else self.lift(1)
            for bit in bin(int(exponent))[3:]:
                result = result * result * self if bit == "1" else result * result
            return result
        return choose(self.is_zero, self.lift(0), polar(self.modulus**exponent, self.phase * exponent))


def choose(condition: Node, if_true: Pair, if_false: Pair) -> Pair:
    """`Node.select` for pairs."""
    re = condition.select(if_true.re, if_false.re)
    return Pair(re, None if if_true.is_real and if_false.is_real else condition.select(if_true.im, if_false.im))


def polar(size: Node, angle: Node | None) -> Pair:
    return Pair(size * angle.call("cos"), size * angle.call("sin")) if angle else Pair(size)


def split(tensor: Node) -> Pair:
    """The parts of a node whose tensor may be complex."""
    return Pair(tensor.call("real_part"), tensor.call("imaginary_part"))


def joined(z: Pair) -> Node:
    """One node for a kernel that takes a whole tensor. It is real where `z` is, and an input stays as it came."""
    if z.is_real:
        return z.re
    if z.re.op == "real_part" and z.im.op == "imaginary_part" and z.re.args == z.im.args:
        return z.re.args[0]
    return z.re.call("join", z.im)
