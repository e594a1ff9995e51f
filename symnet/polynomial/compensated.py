"""Sums and products that keep their own rounding errors, which about doubles the precision.

These are Knuth's two-sum and Dekker's two-product. Neither needs a fused multiply-add.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from symnet.compiler.ir.graph import Node

EPS = 2.0**-52


@dataclass(frozen=True, eq=False)
class Wide:
    """A value, and what rounding has dropped from it so far."""

    high: Node
    low: Node | None = None

    def __add__(self, other: "Wide") -> "Wide":
        total = self.high + other.high
        taken = total - self.high
        error = (self.high - (total - taken)) + (other.high - taken)
        for low in (self.low, other.low):
            if low is not None:
                error = error + low
        return Wide(total, error)

    def __mul__(self, factor: Node) -> "Wide":
        product = self.high * factor
        (head, tail), (factor_head, factor_tail) = _halves(self.high), _halves(factor)
        error = (head * factor_head - product) + head * factor_tail + tail * factor_head + tail * factor_tail
        return Wide(product, error if self.low is None else error + self.low * factor)

    def rounded(self) -> Node:
        return self.high if self.low is None else self.high + self.low

    def minus(self, other: Node) -> Node:
        """The rounded difference from a number close by."""
        return self.high - other if self.low is None else (self.high - other) + self.low


def _halves(value: Node) -> tuple[Node, Node]:
    """Two numbers of 26 bits that add up to the value, so that their products are exact."""
    spread = value * (2**27 + 1)
    head = spread - (spread - value)
    return head, value - head


def accurate_value(coefficients: Sequence[Node], x: Node) -> Node:
    """The polynomial at a real point."""
    total = Wide(coefficients[0])
    for coefficient in coefficients[1:]:
        total = total * x + Wide(coefficient)
    return total.rounded()


def accurate_complex_value(coefficients: Sequence[Node], x: Node, y: Node) -> tuple[Node, Node]:
    """The real and imaginary parts of the polynomial at x + iy."""
    lead = Wide(coefficients[0])
    real, imaginary = lead * x + Wide(coefficients[1]), lead * y
    for coefficient in coefficients[2:]:
        real, imaginary = real * x + imaginary * -y + Wide(coefficient), real * y + imaginary * x
    return real.rounded(), imaginary.rounded()
