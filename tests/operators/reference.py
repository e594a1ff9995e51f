"""Exact values and derivatives from mpmath, and the errors that a row's stated ulps allow."""

import sys

from mpmath import mp

from symnet.compiler.operators import OPERATORS
from symnet.compiler.operators.bridge import COMPLEX
from tests.operators.cases import EPS

_STEP = mp.ldexp(1, -36)


def stated(case, domain):
    """The row that states the accuracy in this domain."""
    return OPERATORS.get(COMPLEX + case.name, case.row) if domain == "complex" else case.row


def in_range(value):
    return not value or sys.float_info.min / EPS < abs(value) < sys.float_info.max / 4


def value_error(case, args, computed, domain="real"):
    """The error in the units in which the row states `ulps`. None at a pole and out of range."""
    with mp.workprec(110):
        exact = case.exact(*args)
        if exact is None or not in_range(exact):
            return None
        if domain == "real" and exact.imag:
            return 0 if mp.isnan(computed) else mp.inf
        if computed == exact:
            return 0
        error, scale = abs(computed - exact), abs(exact)
        # The arguments' share costs more evaluations, and only matters for an error that is too large without it.
        if (domain == "complex" or case.row.rounds_arguments) and not error <= case.row.ulps * EPS * scale:
            for position in case.free:
                moved = case.exact(*args[:position], args[position] * (1 - mp.ldexp(1, -70)), *args[position + 1 :])
                scale += 0 if moved is None else mp.ldexp(abs(moved - exact), 70)
        return mp.inf if mp.isnan(error) or not scale else error / (EPS * scale)


def derivatives(case, args, position):
    """The value and four derivatives along the real axis, by differences. None where the function is not smooth."""
    with mp.workprec(180):
        f = [
            case.exact(*args[:position], args[position] + step * _STEP, *args[position + 1 :]) for step in range(-2, 3)
        ]
        if None in f:
            return None
        found = [
            f[2],
            (f[3] - f[1]) / (2 * _STEP),
            (f[3] - 2 * f[2] + f[1]) / _STEP**2,
            (f[4] - 2 * f[3] + 2 * f[1] - f[0]) / (2 * _STEP**3),
            (f[4] - 4 * f[3] + 6 * f[2] - 4 * f[1] + f[0]) / _STEP**4,
        ]
        # Across a kink or a jump, or next to a pole, one of these differences is of the order of 1/step.
        return found if max(map(abs, found[2:])) * mp.sqrt(_STEP) < 1 + abs(f[2]) else None


def derivative_bound(case, exact, order, at, domain="real"):
    """A derivative is a sum of terms of the size of the lower ones, each with the row's error; their number grows."""
    scale = sum(map(abs, exact[: order + 1])) + abs(at * exact[order + 1])
    return 16 * 2**order * max(stated(case, domain).ulps, 2) * EPS * scale + 1e-18
