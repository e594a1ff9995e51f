"""The error functions with their inverses, and the Fresnel integrals."""

import functools
import math

import numpy as np
import sympy
import torch

from ..ir.graph import Node
from ..ir.record import define
from .arrays import Array, Recipe, direct, extended, in_mpmath, in_scipy, special
from .bridge import bridged
from .scaled import with_tails

_DERIVATIVE_AT_ZERO = 2 / math.sqrt(math.pi)
_SERIES_TERMS = 18


def _complex_erf(z: Array) -> Array:
    # Near 0 SciPy's loses two digits to cancellation.
    series = np.zeros_like(z)
    for k in range(_SERIES_TERMS, -1, -1):
        series = 1 / (2 * k + 1) - series * z * z / (k + 1)
    return np.where(abs(z) < 1, _DERIVATIVE_AT_ZERO * z * series, special.erf(z))


def _complex_fresnel(part: int, z: Array) -> Array:
    """S (part 0) or C (part 1). SciPy's own is accurate near 0, where this sum of two error functions cancels."""
    first, second = (_complex_erf((1 + turn) * math.sqrt(math.pi) / 2 * z) for turn in (1j, -1j))
    turn = -1j if part else 1j
    return np.where(abs(z) < 1, special.fresnel(z)[part], (1 + turn) / 4 * (first - turn * second))


def _logarithmic_erfc(z: Array) -> tuple[Array, Array]:
    # Left of the imaginary axis it is 2 - erfc(-z), and out of range only where the 2 is lost.
    side = np.where(z.real < 0, -1, 1)
    return side * special.erfcx(side * z), -(extended(z) ** 2)


def _logarithmic_erfi(x: Array) -> tuple[Array, Array]:
    return _DERIVATIVE_AT_ZERO * special.dawsn(x), extended(x) ** 2


def _bell(x: Node) -> Node:
    return _DERIVATIVE_AT_ZERO * (-(x**2)).call("exp")


bridged(
    "erf",
    sympy.erf,
    1,
    Recipe(in_mpmath("erf"), in_scipy("erf"), _complex_erf),
    kernel=torch.erf,
    partials=lambda y, x: (_bell(x),),
    scaled=with_tails("erf", _DERIVATIVE_AT_ZERO),
    c="erf({0})",
    c_complex="wide_erf_part({0}, {1}, {2})",
    keeps_nonnegative=True,
    complex_ulps=32,
    bound=1,
    at_zero=0,
)
bridged(
    "erfc",
    sympy.erfc,
    1,
    direct("erfc", "erfc", logarithmic=_logarithmic_erfc, complex_logarithmic=_logarithmic_erfc),
    kernel=torch.erfc,
    partials=lambda y, x: (-_bell(x),),
    underflows=True,
    c="erfc({0})",
    c_scaled="wide_erfc_part({0}, 0, 0)",
    c_complex="wide_erfc_part({0}, {1}, {2})",
    nonnegative=True,
    ulps=4,
    complex_ulps=32,
    bound=2,
    at_zero=1,
)
bridged(
    "erfi",
    sympy.erfi,
    1,
    Recipe(
        in_mpmath("erfi"),
        in_scipy("erfi"),
        lambda z: -1j * _complex_erf(1j * z),
        logarithmic=_logarithmic_erfi,
        complex_logarithmic=_logarithmic_erfi,
    ),
    partials=lambda y, x: (_DERIVATIVE_AT_ZERO * (x**2).call("exp"),),
    # Its real part at x + iy is the imaginary part of erf(y + ix), and the other way round.
    c="erfi({0})",
    c_scaled="wide_erf_part(0, {0}, 1)",
    c_complex="wide_erf_part({1}, {0}, !{2})",
    ulps=32,
    rounds_arguments=True,
    complex_ulps=32,
)
define(
    "erfinv",
    sympy.erfinv,
    kernel=torch.erfinv,
    scaled=with_tails("erfinv", 1 / _DERIVATIVE_AT_ZERO),
    partials=lambda y, x: ((y**2).call("exp") / _DERIVATIVE_AT_ZERO,),
)
bridged(
    "erfcinv",
    sympy.erfcinv,
    1,
    Recipe(real=in_scipy("erfcinv")),
    partials=lambda y, x: (-(y**2).call("exp") / _DERIVATIVE_AT_ZERO,),
    ulps=4,
)
for _part, (_name, _wave) in enumerate((("fresnels", "sin"), ("fresnelc", "cos"))):
    bridged(
        _name,
        getattr(sympy, _name),
        1,
        Recipe(
            in_mpmath(_name), in_scipy("fresnel", _part), functools.partial(_complex_fresnel, _part), limits=(-0.5, 0.5)
        ),
        partials=lambda y, x, wave=_wave: ((x**2 * (math.pi / 2)).call(wave),),
        ulps=4,
        rounds_arguments=True,
        complex_ulps=32,
    )
