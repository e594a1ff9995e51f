"""Arithmetic on a mantissa and a power of two, so that a value may lie far outside the floats' range.

The mantissas are ordinary float64 nodes, whose sums and products run through the same units as any others.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import sympy
import torch
from torch import Tensor

from ..ir.graph import Graph, Node, Number, Operand, as_float
from ..ir.record import OPERATORS, VARIADIC, define, flat

# Exponents move in steps of this, so an ordinary number has none that a huge one could round away.
STEP = 256
# The largest exponent. Zero has its negative, and so gives way to any other term of a sum.
FARTHEST = 2.0**1005
# A mantissa within 2^±this may be multiplied by another, or added to one.
_WIDEST_SPREAD = 400
# Beyond this, a power of two takes any mantissa out of range.
LONGEST_SHIFT = 2040
# log(2) in two parts. The first has 32 bits, so that its multiples are exact.
_LOG2_HEAD, _LOG2_TAIL = float.fromhex("0x1.62e42fee00000p-1"), float.fromhex("0x1.a39ef35793c76p-33")
# The largest power of two that one call of pow is asked for.
_WIDEST_POWER = 900
# An exponent from here up is kept apart from the lesser ones, which it could round away.
_FAR = 2.0**53


def _ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    # In two halves, since the power alone may be out of range.
    limit = LONGEST_SHIFT if x.dtype is torch.float64 else 250
    exponent = exponent.detach().clamp(-limit, limit)
    half = (exponent * 0.5).floor()
    return x * half.exp2() * (exponent - half).exp2()


def _exponent(x: Tensor, step: int) -> Tensor:
    return (x.detach().abs().log2_().mul_(1 / step).round_().mul_(step)).nan_to_num_(0.0, 0.0, -FARTHEST)


def _nearest(x: Node, step: float = 1) -> Node:
    return (x * (1 / step) + 0.5).call("floor") * step


def _plus(a: Node | None, b: Node | None) -> Node | None:
    return a + b if a and b else a or b


def _minus(a: Node | None, b: Node | None) -> Node | None:
    return a if not b else a - b if a else -b


def _either(condition: Node, a: Node | None, b: Node | None) -> Node | None:
    return condition.select(a or 0, b or 0) if a or b else None


class Scaled:
    """`mantissa * 2**(exponent + far)`, where None is 0. `spread` bounds |log2 mantissa|.

    Only a value with an `exponent` has a `far` one, which is 0 or enormous, as that of exp(1e20) is.
    """

    __slots__ = ("exponent", "far", "graph", "mantissa", "spread")

    def __init__(
        self, mantissa: Node, exponent: Node | None = None, spread: float = math.inf, far: Node | None = None
    ) -> None:
        self.graph: Graph = mantissa.graph
        self.mantissa, self.exponent, self.spread, self.far = mantissa, exponent, spread, far

    @staticmethod
    def constant(graph: Graph, value: Number) -> "Scaled":
        if not value:
            return Scaled(graph.constant(value), graph.constant(-FARTHEST), 0)
        if isinstance(value, float) and not math.isfinite(value):
            return Scaled(graph.constant(value), None, 0)
        exact = Fraction(value)
        bits = exact.numerator.bit_length() - exact.denominator.bit_length()
        shift = round(bits / STEP) * STEP
        if not shift:
            return Scaled(graph.constant(value), None, abs(bits) + 1)
        return Scaled(graph.constant(float(exact / Fraction(2) ** shift)), graph.constant(shift), STEP / 2 + 1)

    def lift(self, other: "Scaled | Operand") -> "Scaled":
        if isinstance(other, Scaled):
            return other
        return Scaled(other) if isinstance(other, Node) else Scaled.constant(self.graph, other)

    @property
    def value(self) -> Node:
        """The nearest float, which may be 0 or infinite."""
        return self.mantissa.call("ldexp", self.shift) if self.exponent else self.mantissa

    @property
    def shift(self) -> Node:
        """The whole exponent."""
        return _plus(self.exponent, self.far) or self.graph.constant(0)

    def parted(self) -> "Scaled":
        """The same value, with its exponent as the `far` one where that is enormous."""
        is_near = self.shift.call("abs") < _FAR
        return Scaled(self.mantissa, is_near.select(self.shift, 0), self.spread, is_near.select(0, self.shift))

    def normalized(self, step: int = STEP) -> "Scaled":
        """The same value, with a mantissa within 2^±step/2."""
        if self.spread <= step / 2 + 1 and step > 1:
            return self
        taken = self.graph.add("exponent", (self.mantissa,), step)
        return Scaled(self.mantissa.call("ldexp", -taken), _plus(self.exponent, taken), step / 2, self.far)

    def within(self, spread: float = _WIDEST_SPREAD) -> "Scaled":
        return self if self.spread <= spread else self.normalized()

    def with_mantissa(self, mantissa: Node) -> "Scaled":
        """For a function that changes at most the sign."""
        return Scaled(mantissa, self.exponent, self.spread, self.far)

    def __abs__(self) -> "Scaled":
        return self.with_mantissa(self.mantissa.call("abs"))

    def __neg__(self) -> "Scaled":
        return self.with_mantissa(-self.mantissa)

    def __add__(self, other: "Scaled | Operand") -> "Scaled":
        return total((self, self.lift(other)), (1, 1))

    def __mul__(self, other: "Scaled | Operand") -> "Scaled":
        a, b = self.within(), self.lift(other).within()
        return Scaled(a.mantissa * b.mantissa, _plus(a.exponent, b.exponent), a.spread + b.spread, _plus(a.far, b.far))

    def __truediv__(self, other: "Scaled | Operand") -> "Scaled":
        a, b = self.within(), self.lift(other).within()
        exponent, far = _minus(a.exponent, b.exponent), _minus(a.far, b.far)
        return Scaled(a.mantissa / b.mantissa, exponent, a.spread + b.spread, far)

    def __pow__(self, power: Number) -> "Scaled":
        size = abs(as_float(power))
        if power == 1:
            return self
        if size > _WIDEST_POWER:
            return self.to_the(Scaled.constant(self.graph, power))
        base = self.within(_WIDEST_POWER / size) if size * STEP / 2 < _WIDEST_POWER else self.normalized(1)
        result = Scaled(base.mantissa**power, None, base.spread * size + 1)
        if not base.exponent:
            return result
        if power % 0.5 == 0:
            far = base.far and _bounded(base.far * power)
            return Scaled(result.mantissa, _bounded(base.exponent * power), result.spread, far)
        head = Fraction(round(power * 2**20), 2**20)
        result = result * _exp2(base.shift * float(head)) * _exp2(base.shift * float(Fraction(power) - head))
        return result.parted() if base.far else result

    def to_the(self, exponent: "Scaled") -> "Scaled":
        """The power, for an exponent that may differ from row to row."""
        y, base = exponent.value, self.normalized(1)
        sign = base.mantissa.call("sign").call("pow", y)
        size = _mantissa_power(base.mantissa.call("abs"), y) * _exp2_of_product(base.shift, y)
        regular = _is_regular(base.mantissa) & (y.call("abs") < FARTHEST)
        return choose(regular, size * sign, Scaled(self.value.call("pow", y))).parted()

    def exp(self) -> "Scaled":
        u = self.value
        shift = _nearest(_bounded(u * (1 / math.log(2))), STEP)
        head, tail = u - shift * _LOG2_HEAD, shift * _LOG2_TAIL
        rest = head - tail
        mantissa = rest.call("exp") * (1 + (head - rest - tail))
        return _of_logarithm(u, mantissa, shift)

    def log(self, op: str = "log", of_two: float = math.log(2)) -> "Scaled":
        if not self.exponent:
            return Scaled(self.mantissa.call(op))
        x = self.normalized()
        # An exponent that is no multiple of the step could cancel against the mantissa's logarithm.
        return Scaled(self.is_ordinary.select(self.value.call(op), x.mantissa.call(op) + x.shift * of_two))

    @property
    def is_ordinary(self) -> Node:
        """Whether `value` has all the digits."""
        size = self.value.call("abs")
        return (size > 1e-300) & (size < math.inf)


def _is_regular(x: Node) -> Node:
    return (x.call("abs") > 0) & (x.call("abs") < math.inf)


def _bounded(exponent: Node) -> Node:
    return exponent.call("min", FARTHEST).call("max", -FARTHEST)


def _of_logarithm(u: Node, mantissa: Node, shift: Node) -> Scaled:
    """A large logarithm has no digits left for the mantissa, and one past any exponent gives 0 or infinity."""
    size = u.call("abs")
    coarse = (size < FARTHEST / 4).select(1, u.call("exp"))
    return Scaled((size < 2.0**53).select(mantissa, coarse), shift, STEP / 2 + 8).parted()


def _exp2(u: Node) -> Scaled:
    shift = _nearest(_bounded(u), STEP)
    return Scaled((_bounded(u) - shift).call("min", STEP).call("max", -STEP).call("exp2"), shift, STEP)


def _exp2_of_product(whole: Node, y: Node) -> Scaled:
    """2^(whole·y). The head of y has so few digits that its product is exact."""
    head = _nearest(y, 2.0**-20)
    return _exp2(whole * head) * _exp2(whole * (y - head))


def _mantissa_power(m: Node, y: Node) -> Scaled:
    """m^y as (m^(y/n))^n, with the least power of two n that keeps the inner one in range."""
    bits = y * m.call("log2")
    n = (bits.call("abs") * (1 / _WIDEST_POWER)).call("max", 1).call("log2").call("ceil").call("exp2")
    root = Scaled(m.call("pow", y / n)).normalized(1)
    return choose(n < 2 * _WIDEST_POWER, Scaled(root.mantissa.call("pow", n)) * _exp2(root.shift * n), _exp2(bits))


def on_floats(op: str, *args: Scaled) -> Scaled:
    """The operator as it is, on the nearest floats."""
    return Scaled(args[0].graph.call(op, *(arg.value for arg in args)))


def choose(condition: Node, if_true: Scaled, if_false: Scaled) -> Scaled:
    """`Node.select` for scaled values."""
    return Scaled(
        condition.select(if_true.mantissa, if_false.mantissa),
        _either(condition, if_true.exponent, if_false.exponent),
        max(if_true.spread, if_false.spread),
        _either(condition, if_true.far, if_false.far),
    )


def _gap(a: Scaled, b: Scaled) -> Node:
    """The difference of the exponents."""
    return _plus(_minus(a.exponent, b.exponent), _minus(a.far, b.far)) or a.graph.constant(0)


def _higher(a: Scaled, b: Scaled) -> Scaled:
    """Of two powers of two."""
    if a.far or b.far:
        return choose(_gap(a, b) < 0, b, a)
    return Scaled(a.mantissa, a.shift.call("max", b.shift))


def aligned(*values: Scaled) -> tuple[list[Node], Scaled]:
    """Mantissas for one power of two, the largest, and that power."""
    terms, one = [value.within() for value in values], values[0].graph.constant(1)
    powers = {(term.exponent, term.far): Scaled(one, term.exponent, far=term.far) for term in terms}
    top = functools.reduce(_higher, powers.values())
    return [term.mantissa.call("ldexp", _gap(term, top)) if len(powers) > 1 else term.mantissa for term in terms], top


def total(terms: Sequence[Scaled], signs: Sequence[int]) -> Scaled:
    if len(terms) == 1:
        return terms[0] if signs[0] == 1 else -terms[0]
    mantissas, power = aligned(*terms)
    return power.with_mantissa(terms[0].graph.sum(mantissas, signs))


def product(factors: Sequence[Scaled], powers: Sequence[Number]) -> Scaled:
    pairs = list(zip(factors, powers, strict=True))
    above = [factor**power for factor, power in pairs if power > 0] or [factors[0].lift(1)]
    below = [factor**-power for factor, power in pairs if power < 0]
    result: Scaled = functools.reduce(operator.truediv, below, functools.reduce(operator.mul, above))
    return result


# The records' scaled forms, for the kinds of operator that there are several of.


def of_mantissa(op: str) -> Callable[..., Scaled]:
    """For an operator that changes at most the sign of its first argument, going by the signs of all."""
    return lambda x, *others: x.with_mantissa(x.mantissa.call(op, *(other.mantissa for other in others)))


def of_sign(op: str) -> Callable[..., Scaled]:
    """For an operator that sees only the sign of its first argument."""
    return lambda x, *others: Scaled(x.mantissa.call(op, *(other.value for other in others)))


def comparing(op: str) -> Callable[[Scaled, Scaled], Node]:
    return lambda a, b: a.graph.call(op, *(aligned(a, b)[0] if a.exponent or b.exponent else (a.value, b.value)))


def homogeneous(op: str, degree: int = 1) -> Callable[..., Scaled]:
    """For f(ta, tb) = t^degree f(a, b), with a degree of 0 or 1."""

    def rule(*args: Scaled) -> Scaled:
        mantissas, power = aligned(*args)
        result = args[0].graph.call(op, *mantissas)
        return power.with_mantissa(result) if degree else Scaled(result)

    return rule


def with_tails(op: str, derivative: Number = 0, far: Callable[[Scaled], Scaled] | None = None) -> Callable[..., Scaled]:
    """For a function that is `derivative * x` near 0, and `far(x)` where its argument or its value is beyond range."""

    def rule(x: Scaled) -> Scaled:
        result = plain = on_floats(op, x)
        if far:
            result = choose(plain.value.call("abs").call("eq", math.inf), far(x), result)
        return choose(x.value.call("abs") < 1e-30, x * derivative, result) if derivative and x.exponent else result

    return rule


def exp2(x: Scaled) -> Scaled:
    power = _exp2(x.value)
    return _of_logarithm(x.value, power.mantissa, power.shift)


# A constant beyond the range of floats is one of these too.
define(
    "ldexp",
    arity=2,
    meaning=lambda x, exponent: x * sympy.Pow(sympy.Float(2, 30), exponent),
    kernel=_ldexp,
    partials=lambda y, x, exponent: (x.graph.call("ldexp", 1, exponent), None),
    fixed_arguments=(1,),
    scaled=lambda x, exponent: x * Scaled(x.graph.constant(1), exponent.value, 0),
    # A root leaves half an exponent.
    c="ldexp({1} == floor({1}) ? {0} : {0} * exp2({1} - floor({1})), "
    f"fmax(fmin(floor({{1}}), {LONGEST_SHIFT}), -{LONGEST_SHIFT}))",
    keeps_nonnegative=True,
    overflows=True,
    underflows=True,
)
# The multiple of `attr` that is nearest to log2|x|; 0 for infinity and NaN.
define(
    "exponent",
    attribute=int,
    meaning=lambda x, step: step * sympy.floor(sympy.log(abs(x), 2) / step + sympy.S.Half),
    kernel=_exponent,
    partials=flat,
    ulps=0,
)


def _in_float32(*args: Any) -> Tensor:
    *operands, op = args
    kernel = OPERATORS[op].kernel
    assert kernel is not None
    # Two are mantissas, of which only the ratio counts.
    size = torch.maximum(*(x.detach().abs() for x in operands)).clamp(min=1e-300) if operands[1:] else 1
    value: Tensor = kernel(*((x / size).float() for x in operands))
    return value.double()


# The function that it names, for a runtime that has no float64 kernel of it.
define("in_float32", arity=VARIADIC, attribute=str, kernel=_in_float32, is_structural=True)
