"""The Voigt profile, which SymPy lacks, with its derivatives of every order."""

import math
from typing import Any

import mpmath
import numpy as np
import sympy

from ..ir.graph import Node
from ..ir.record import UNAVAILABLE, Partial
from .arrays import Array, Recipe, is_whole, special
from .bridge import bridged

# Beyond this many sigmas from the centre, the upward recurrence cancels and the continued fraction converges.
_FAR = 9
# More terms would put a pole of the fraction beyond that distance, but a derivative past the fourth needs them.
_FRACTION_TERMS, _HIGH_ORDER, _HIGH_ORDER_TERMS = 20, 4, 32
_GAUSSIAN_REACH, _HIGHEST_ORDER = 39, 16


class voigt(sympy.Function):  # type: ignore[misc]
    """A Gaussian of standard deviation `sigma` convolved with a Lorentzian of half width `gamma`. Its area is 1.

    It is `scipy.special.voigt_profile`, and even in both widths. Two further arguments, which only derivatives
    have, say how often it is differentiated by `x` and by `gamma`.

    >>> voigt(0.5, 1, 0.25).evalf(6)
    0.298212
    """

    nargs = (3, 5)

    @classmethod
    def eval(cls, x: Any, sigma: Any, gamma: Any, *orders: Any) -> Any:
        return cls(x, sigma, gamma) if orders == (0, 0) else None

    def fdiff(self, argindex: int = 1) -> Any:
        x, sigma, gamma, m, n = (*self.args, 0, 0)[:5]
        if argindex > 3:
            raise sympy.core.function.ArgumentIndexError(self, argindex)
        # The Gaussian makes it a solution of the heat equation.
        more, factor = (((1, 0), 1), ((2, 0), sigma), ((0, 1), 1))[argindex - 1]
        return factor * voigt(x, sigma, gamma, m + more[0], n + more[1])

    def _eval_is_extended_real(self) -> bool | None:
        return all(arg.is_extended_real for arg in self.args) or None

    def _eval_mpmath(self) -> tuple[Any, Any]:
        return _precise, self.args


def _precise(x: Any, sigma: Any, gamma: Any, m: Any = 0, n: Any = 0) -> Any:
    if any(mpmath.im(arg) for arg in (x, sigma, gamma)):
        return mpmath.nan
    order, sigma = int(m + n), abs(sigma)
    # The recurrence cancels far out. And where x and gamma differ much, one part is tiny beside the other.
    far = abs(mpmath.mpc(gamma, x)) / sigma if sigma else 0
    faint = abs(mpmath.mag(x) - mpmath.mag(gamma)) if gamma and x else int(min(far**2, 1500))
    with mpmath.extraprec(40 + 2 * (order + 1) * mpmath.mag(far + 1) + faint):
        rate = mpmath.mpc(abs(gamma), -x)
        if sigma:
            z, previous = rate / sigma, 1
            moment = mpmath.sqrt(mpmath.pi / 2) * mpmath.exp(z**2 / 2) * mpmath.erfc(z / mpmath.sqrt(2))
            for k in range(order):
                previous, moment = moment, max(k, 1) * previous - z * moment
            moment /= sigma ** (order + 1)
        else:
            moment = mpmath.factorial(order) / rate ** (order + 1)
        value = mpmath.re(mpmath.j ** int(m) * (1 if gamma < 0 else -1) ** int(n) * moment) / mpmath.pi
    return +value


def _moment(order: int, rate: Array, sigma: Array) -> Array:
    """The integral of t^order · exp(-rate·t - (sigma·t)²/2) from 0 on."""
    far, moment = abs(rate) > _FAR * sigma, np.zeros_like(rate)
    ratio, distance, variance = 0.0, rate[far], sigma[far] ** 2
    product: Any = 1.0
    terms = _HIGH_ORDER_TERMS if order > _HIGH_ORDER else _FRACTION_TERMS
    for k in range(order + terms if far.any() else 0, -1, -1):
        ratio = max(k, 1) / (distance + variance * ratio)
        product = product * ratio if k <= order else product
    moment[far] = product
    # The continued fraction lacks the Gaussian's own wings, which count where the Lorentzian is faint.
    rows = ~far | ((rate.real < sigma) & (abs(rate) < _GAUSSIAN_REACH * sigma))
    scaled, is_near = rate[rows] / sigma[rows], ~far[rows]
    whole = np.where(is_near, special.wofz(1j * scaled / math.sqrt(2)), np.exp(scaled**2 / 2))
    previous, present = is_near * 1.0, math.sqrt(math.pi / 2) * whole
    for k in range(order):
        previous, present = present, max(k, 1) * previous - scaled * present
    moment[rows] += present / sigma[rows] ** (order + 1)
    return moment


def _values(x: Array, sigma: Array, gamma: Array, m: Array, n: Array) -> Array:
    values, orders = np.full_like(x, math.nan), np.where(is_whole(m) & is_whole(n) & (m >= 0) & (n >= 0), m + n, -1)
    for order in np.unique(orders[(orders >= 0) & (orders <= _HIGHEST_ORDER)]).astype(int):
        k = orders == order
        if order:
            turn = np.array([1, 1j, -1, -1j])[(m[k] + 2 * n[k] * (gamma[k] >= 0)).astype(int) % 4]
            values[k] = (turn * _moment(order, abs(gamma[k]) - 1j * x[k], abs(sigma[k]))).real / math.pi
        else:
            values[k] = special.voigt_profile(x[k], abs(sigma[k]), abs(gamma[k]))
    return np.where(np.isinf(x) & (orders >= 0), 0, values)


def _partials(y: Node, x: Node, sigma: Node, gamma: Node, m: Node, n: Node) -> list[Partial]:
    by_x, twice_by_x, by_gamma = (x.call("voigt", sigma, gamma, m + i, n + j) for i, j in ((1, 0), (2, 0), (0, 1)))
    return [by_x, sigma * twice_by_x, by_gamma, UNAVAILABLE, UNAVAILABLE]


bridged(
    "voigt",
    voigt,
    5,
    Recipe(real=_values, orders=(3, 4)),
    defaults=(0, 0),
    partials=_partials,
    c="voigt({0}, {1}, {2}, {3}, {4})",
    ulps=512,
    rounds_arguments=True,
)
