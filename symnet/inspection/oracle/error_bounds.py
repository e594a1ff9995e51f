"""Arithmetic on exact numbers that carries along the error which floating point could have made."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

from mpmath import mp, mpc, mpf

Number = Any  # an mpmath mpf or mpc
Kernel = Callable[..., Number]

TOLERANCE = 16  # running error bounds
# mpmath reduces an argument by working with as many bits as it has.
LARGEST_ARGUMENT_BITS = 5000
# Its complex logarithm adds the parts' squares exactly, and tan(1e12·i + 1) has parts that are 10¹² bits apart.
_WIDEST_GAP_BITS = 20_000
ZERO, ONE = mpf(0), mpf(1)


class Reason(StrEnum):
    """Why a point has no finite error bound."""

    OVERFLOW = "overflow"
    UNDERFLOW = "underflow"
    POLE = "pole"
    INFINITY = "infinite operand"
    UNDEFINED = "undefined in SymPy"
    REACH = "beyond mpmath's reach"
    CONDITION = "condition within rounding"
    KINK = "kink or jump"
    SINGULARITY = "singularity, jump or cut within rounding"


class NoBound(Exception):
    """Leaves a computation whose error cannot be bounded."""

    def __init__(self, reason: Reason) -> None:
        self.reason = reason


class Estimate(NamedTuple):
    """An exact value, and how far from it a floating-point result may lie."""

    value: Number
    size: mpf
    error: mpf
    # 1 or 1j if floating point keeps the value on that axis, so that a branch cut along it is no danger; else 0.
    axis: complex


NAN = Estimate(mp.nan, mp.nan, ZERO, 1)


def exactly(value: Number) -> Estimate:
    """A number that carries no error."""
    if mp.isnan(value):
        return NAN
    value = _plain(value)
    return Estimate(value, abs(value), ZERO, _axis(value))


TRUE, FALSE = Estimate(ONE, ONE, ZERO, 1), Estimate(ZERO, ZERO, ZERO, 1)


@dataclass(frozen=True)
class Arithmetic:
    """A floating-point format: its significand's bits, the binary exponents of its normal numbers, and its domain."""

    bits: int
    exponents: float
    is_complex: bool

    @cached_property
    def eps(self) -> mpf:
        return mp.ldexp(ONE, 1 - self.bits)

    def in_ulps(self, error: mpf, value: Number) -> float:
        """An error in units of the last place of `value`."""
        if not error or not mp.isfinite(error) or not mp.isfinite(value):
            return math.inf if error else 0.0
        exponent = max(mp.mag(abs(value)), 1 - int(self.exponents))
        return float(mp.ldexp(error, self.bits - exponent))

    def constant(self, value: Number) -> Estimate:
        """A constant, which is rounded once unless the format holds it."""
        exact = exactly(value)
        if exact is NAN or mp.isinf(exact.size):
            return exact
        with mp.workprec(self.bits):
            rounded = +exact.value
        return self._result(exact.value, ZERO if rounded == exact.value else self.eps * exact.size, exact.axis)

    def add(self, terms: Sequence[Estimate]) -> Estimate:
        total = mp.fsum(term.size for term in terms)
        self.check_range(total)  # the order of the terms is free
        axes = {term.axis for term in terms if term.size or term.error}
        error = mp.fsum(term.error for term in terms) + self.eps * total
        return self._result(
            mp.fsum(term.value for term in terms), error, axes.pop() if len(axes) == 1 else int(not axes)
        )

    def multiply(self, factors: Sequence[Estimate], signs: int = 0) -> Estimate:
        """`signs` of the factors are the constant -1 or 1, and cost no rounding."""
        self.check_partial_products([factor.size for factor in factors])
        value, size, error, axis = ONE, ONE, ZERO, 1 + 0j
        for factor in factors:
            # The second-order term is all that is left when two factors cancel to zero.
            error = error * factor.size + (size + TOLERANCE * error) * factor.error
            value, size, axis = value * factor.value, size * factor.size, axis * factor.axis
        error += max(len(factors) - signs - 1, 0) * (1 if axis else 2) * self.eps * size
        return self._result(value, error, 1 if axis.real else 1j if axis.imag else 0)

    def power(self, base: Estimate, exponent: Estimate) -> Estimate:
        if mp.mag(exponent.size) > LARGEST_ARGUMENT_BITS:
            raise NoBound(Reason.OVERFLOW)
        if not exponent.error and mp.isint(exponent.value):
            return self._whole_power(base, int(exponent.value))
        if not self.is_complex and base.value < 0 and _near(exponent, exactly(mp.nint(exponent.value))):
            raise NoBound(Reason.SINGULARITY)  # real at a whole exponent, NaN beside it
        if base.error and _near(base, exactly(ZERO)):
            raise NoBound(Reason.SINGULARITY)  # a tiny exponent makes this branch point too narrow for `apply` to feel
        ulps = mpf(2)
        if self.is_complex and base.size:  # the angle is rounded before its sine is taken
            ulps += 2 * exponent.size * (mp.pi if exponent.axis == 1 else abs(mp.log(base.value)) + 1)
        result = self.apply(mp.power, (base, exponent), ulps)
        on_axis = (
            base.axis == 1 and exponent.axis == 1 and (base.value >= 0 or (exponent.size == 0.5 and not exponent.error))
        )
        return result if result is NAN else result._replace(axis=_axis(result.value) if on_axis else 0)

    def _whole_power(self, base: Estimate, power: int) -> Estimate:
        if power == 0:
            return TRUE
        reach = TOLERANCE * base.error
        if power < 0 and base.size <= 2 * reach:
            raise NoBound(Reason.SINGULARITY if reach else Reason.POLE)
        value = base.value**power
        size = abs(value)
        self.check_partial_products([size])
        worst = (base.size + (reach if power > 0 else -reach)) ** power if reach else size
        roundings = (abs(power) - (power > 0)) * (1 if base.axis else 2)
        error = abs(worst - size) / TOLERANCE + roundings * self.eps * size
        return self._result(value, error, base.axis if power % 2 or not base.axis else 1)

    def apply(self, kernel: Kernel, operands: Sequence[Estimate], ulps: float) -> Estimate:
        """Any function. Its operands' errors are carried through by moving each as far as the tolerance lets it go."""
        values = [operand.value for operand in operands]
        value = self._call(kernel, values)
        error = own = ulps * self.eps * abs(value)
        for position, operand in enumerate(operands):
            if not operand.error:
                continue

            def moved(step: Number, position: int = position) -> Number:
                return self._call(kernel, [*values[:position], values[position] + step, *values[position + 1 :]])

            reach = TOLERANCE * operand.error
            steps = [reach * operand.axis] if operand.axis else [reach, reach * 1j]
            if not mp.isnan(value):
                error += max(self._variation(moved, step, value, own) for step in steps) / TOLERANCE
            elif 4 * reach > operand.size or not (mp.isnan(moved(reach)) and mp.isnan(moved(-reach))):
                raise NoBound(Reason.SINGULARITY)
        if mp.isnan(value):
            return NAN
        real = isinstance(value, mpf) and all(operand.axis == 1 for operand in operands)
        return self._result(value, error, int(real))

    def _variation(self, moved: Kernel, step: Number, value: Number, own: mpf) -> mpf:
        """How far a function moves over ±step, provided that it is nearly straight there."""
        try:
            up, down = moved(step) - value, moved(-step) - value
            variation = max(abs(up), abs(down))
            slack = variation / 4 + TOLERANCE * own
            straight = abs(up + down) <= slack
            if straight and (1024 * variation > abs(value) or 1024 * abs(step) > 1):
                # Three points can line up by chance, across a jump or over many periods.
                straight = abs((moved(step / 2**20) - value) * 2**20 - up) <= slack
        except NoBound:
            straight = False
        if not straight:
            raise NoBound(Reason.SINGULARITY)
        return variation

    def _call(self, kernel: Kernel, values: Sequence[Number]) -> Number:
        try:
            value = _plain(kernel(*values))
        except ZeroDivisionError:
            raise NoBound(Reason.POLE) from None
        if mp.isinf(value):
            raise NoBound(Reason.POLE)
        if mp.isnan(value):
            raise NoBound(Reason.UNDEFINED)
        return value if self.is_complex or isinstance(value, mpf) else mp.nan

    def _result(self, value: Number, error: mpf, axis: complex) -> Estimate:
        value = _plain(value)
        if isinstance(value, mpc) and not self.is_complex:
            return NAN
        size = abs(value)
        self.check_range(size + error)
        return Estimate(value, size, error, axis)

    def check_range(self, size: mpf) -> None:
        """Refuse a magnitude outside the format's normal numbers."""
        if size and mp.mag(size) > self.exponents + 2:
            raise NoBound(Reason.OVERFLOW)
        if size and mp.mag(size) <= -self.exponents:
            raise NoBound(Reason.UNDERFLOW)

    def check_partial_products(self, sizes: Sequence[mpf]) -> None:
        """Refuse factors that leave the range when multiplied, or divided by, in some order."""
        exponents = [mp.mag(size) for size in sizes if size and size != 1]
        if sum(exponent for exponent in exponents if exponent > 0) > self.exponents + 2:
            raise NoBound(Reason.OVERFLOW)
        if sum(exponent - 1 for exponent in exponents if exponent <= 0) < -self.exponents:
            raise NoBound(Reason.UNDERFLOW)


def compare(left: Estimate, right: Estimate) -> Number:
    """left - right, provided that floating point is sure to find the same sign."""
    if (left.error or right.error) and _near(left, right):
        raise NoBound(Reason.CONDITION)
    return ZERO if left.value == right.value else left.value - right.value


def _near(left: Estimate, right: Estimate) -> bool:
    return bool(abs(left.value - right.value) <= TOLERANCE * (left.error + right.error))


def _plain(value: Number) -> Number:
    """An mpf wherever the number is real. A part far below any precision in use keeps only its sign."""
    value = mp.convert(value)
    if not isinstance(value, mpc) or not value.imag:
        return value.real
    if value.real and mp.isfinite(value) and abs(mp.mag(value.real) - mp.mag(value.imag)) > _WIDEST_GAP_BITS:
        least = mp.ldexp(1, mp.mag(value) - _WIDEST_GAP_BITS)
        return mpc(*(mp.sign(part) * max(abs(part), least) for part in (value.real, value.imag)))
    return value


def _axis(value: Number) -> complex:
    return 1 if isinstance(value, mpf) else 0 if value.real else 1j
