"""The error functions with their inverses, and the Fresnel integrals."""

import math

import sympy
import torch

from symnet.compiler.graph import Node
from symnet.compiler.operators.arrays import Recipe, direct, in_scipy
from symnet.compiler.operators.bridge import bridged
from symnet.compiler.operators.record import define

_SLOPE_AT_ZERO = 2 / math.sqrt(math.pi)


def _bell(x: Node) -> Node:
    return _SLOPE_AT_ZERO * (-(x**2)).call("exp")


bridged(
    "erf",
    sympy.erf,
    1,
    direct("erf", "erf"),
    kernel=torch.erf,
    partials=lambda y, x: (_bell(x),),
    c="erf({0})",
    keeps_nonnegative=True,
    complex_ulps=128,
)
bridged(
    "erfc",
    sympy.erfc,
    1,
    direct("erfc", "erfc"),
    kernel=torch.erfc,
    partials=lambda y, x: (-_bell(x),),
    c="erfc({0})",
    nonnegative=True,
    ulps=4,
    complex_ulps=64,
)
bridged(
    "erfi",
    sympy.erfi,
    1,
    direct("erfi", "erfi"),
    partials=lambda y, x: (_SLOPE_AT_ZERO * (x**2).call("exp"),),
    ulps=64,
    rounds_arguments=True,
    complex_ulps=128,
)
define(
    "erfinv",
    sympy.erfinv,
    kernel=torch.erfinv,
    partials=lambda y, x: ((y**2).call("exp") / _SLOPE_AT_ZERO,),
)
bridged(
    "erfcinv",
    sympy.erfcinv,
    1,
    Recipe(real=in_scipy("erfcinv")),
    partials=lambda y, x: (-(y**2).call("exp") / _SLOPE_AT_ZERO,),
    ulps=4,
)
for _part, (_name, _wave) in enumerate((("fresnels", "sin"), ("fresnelc", "cos"))):
    bridged(
        _name,
        getattr(sympy, _name),
        1,
        direct(_name, "fresnel", _part, limits=(-0.5, 0.5)),
        partials=lambda y, x, wave=_wave: ((x**2 * (math.pi / 2)).call(wave),),
        ulps=4,
        rounds_arguments=True,
        complex_ulps=128,
    )
