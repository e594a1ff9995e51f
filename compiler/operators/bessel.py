"""Bessel functions of any order, with their spherical and Hankel forms, and the Airy functions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import sympy

from ..ir.graph import Node
from ..ir.record import UNAVAILABLE, Partial
from .arrays import Array, Recipe, direct, extended, in_mpmath, in_scipy, is_whole, special
from .bridge import bridged
from .pair import HALF

# SciPy's K gives 0 from about 698 on, where the true value is still a normal float.
_EARLY_UNDERFLOW = 600
# Some way beyond this, SciPy's J and Y lose their phase. The first terms of their expansions are exact from here on.
_LOST_PHASE = 1e12


def _neighbours(name: str, below: int, above: int) -> Callable[..., tuple[Partial, Partial]]:
    """The derivative as half a sum of the two neighbouring orders, which holds at 0 too."""

    def partials(y: Node, order: Node, x: Node) -> tuple[Partial, Partial]:
        if order.is_number(0):
            return UNAVAILABLE, x.graph.sum([x.graph.call(name, 1, x)], [above])
        terms = (order - 1).call(name, x), (order + 1).call(name, x)
        return UNAVAILABLE, x.graph.sum(terms, (below, above)) * HALF

    return partials


def _hankel_far_out(order: Array, x: Array) -> Array:
    """J + iY. The angles are turned through one by one, since their sum would be rounded."""
    shift = (order**2 - 0.25) / (2 * x) - (order % 4 / 2 + 0.25) * math.pi
    hankel: Array = math.sqrt(2 / math.pi) / np.sqrt(x) * np.exp(1j * x) * np.exp(1j * shift)
    return hankel


def _checked(name: str) -> Callable[[Array, Array], Array]:
    """SciPy's function, with no answer for tiny arguments and orders, where it gives false infinities."""

    def function(order: Array, x: Array) -> Array:
        value = getattr(special, name)(order, x)
        if name == "kv" and (far := x.real > _EARLY_UNDERFLOW).any():
            decay = np.exp(-x[far])
            value[far] = np.where(decay == 0, value[far], special.kve(order[far], x[far]) * decay)
        if name in ("jv", "yv") and np.isrealobj(x) and (far := (abs(x) > _LOST_PHASE) & (abs(order) < 1e3)).any():
            hankel = _hankel_far_out(order[far], abs(x[far]))
            value[far] = np.sign(x[far]) ** order[far] * (hankel.real if name == "jv" else hankel.imag)
        # For a negative order it multiplies an overflow by a sine or a cosine that should be 0.
        is_false = (abs(x) < 1e-300) | (order < 0) & np.isinf(value)
        return np.where((x != 0) & is_false | (order != 0) & (abs(order) < 1e-300), math.nan, value)

    return function


def _first_kind_leaves_reals(order: Array, x: Array) -> Array:
    leaves: Array = (x < 0) & ~is_whole(order)
    return leaves


def _besseli(order: Array, x: Array) -> Array:
    order = np.where(is_whole(order), abs(order), order)
    is_infinite = np.isinf(x) | (abs(x) > 1e6 * np.maximum(abs(order), 1))
    return np.where(is_infinite, np.sign(x) ** order * math.inf, _checked("iv")(order, x))


_LOGARITHMIC = {
    "besseli": lambda order, x: (special.ive(order, x), extended(abs(x))),
    "besselk": lambda order, x: (special.kve(order, x), -extended(x)),
}


def _logarithmic_airy(part: int) -> Callable[[Array], tuple[Array, Array]]:
    """Ai and its derivative (parts 0 and 1) decay as Bi and its derivative grow."""
    return lambda x: (special.airye(x)[part], (-2 if part < 2 else 2) * extended(x) ** 1.5 / 3)


def _precise_besseli(mp: Any, order: Any, z: Any) -> Any:
    # At a negative whole order mpmath takes a slow limit.
    return mp.besseli(abs(order) if mp.isint(order) else order, z)


for _name, _scipy, _signs, _real, _leaves, _limits, _ulps in (
    ("besselj", "jv", (1, -1), _checked("jv"), _first_kind_leaves_reals, (0, 0), 128),
    ("bessely", "yv", (1, -1), _checked("yv"), lambda order, x: x < 0, (0, 0), 128),
    ("besseli", "iv", (1, 1), _besseli, _first_kind_leaves_reals, None, 16),
    ("besselk", "kv", (-1, -1), _checked("kv"), lambda order, x: x < 0, (math.nan, 0), 128),
):
    bridged(
        _name,
        getattr(sympy, _name),
        2,
        Recipe(
            _precise_besseli if _name == "besseli" else in_mpmath(_name),
            _real,
            _checked(_scipy),
            orders=(0,),
            leaves_reals=_leaves,
            limits=_limits,
            logarithmic=_LOGARITHMIC.get(_name),
        ),
        partials=_neighbours(_name, *_signs),
        c=f"{_name}({{0}}, {{1}})",
        c_scaled=f"wide_{_name}({{0}}, {{1}})",
        stays_real=False,
        ulps=_ulps,
        rounds_arguments=True,
        complex_ulps=128,
    )
for _name in ("hankel1", "hankel2"):
    bridged(
        _name,
        getattr(sympy, _name),
        2,
        Recipe(
            in_mpmath(_name), None, _checked(_name), orders=(0,), leaves_reals=lambda order, x: np.full(len(x), True)
        ),
        partials=_neighbours(_name, 1, -1),
        stays_real=False,
        ulps=128,
        rounds_arguments=True,
    )


def _spherical(name: str, cylindrical: str, scipy_name: str) -> None:
    def precise(mp: Any, order: Any, z: Any) -> Any:
        # One root for each factor keeps a whole order's value single-valued.
        value = mp.sqrt(mp.pi / 2) / mp.sqrt(z) * getattr(mp, cylindrical)(order + 0.5, z)
        return value.real if mp.isint(order) and not z.imag else value

    def vectorised(order: Array, z: Array) -> Array:
        whole = is_whole(order)
        mirrored = whole & (z.real < 0)
        w = np.where(mirrored, -z, z)
        value = np.sqrt(math.pi / 2 / w) * _checked(scipy_name)(order + 0.5, w)
        value = np.where(mirrored & (order % 2 == (name == "jn")), -value, value)
        value = np.where((abs(z) < 1e-100) | ~whole & (z.real < 0), math.nan, value)
        return np.where((z == 0) & (order >= 0), order == 0 if name == "jn" else -math.inf, value)

    def meaning(order: sympy.Expr, z: sympy.Expr) -> sympy.Expr:
        # Left of 0 SymPy's evalf has the wrong sign, which must not get into a folded constant.
        if z.is_Number and z.is_negative and order.is_Number and (order % 1).is_zero:
            return sympy.S.NegativeOne ** (int(order) + (name == "yn")) * getattr(sympy, name)(int(order), -z)
        return getattr(sympy, name)(order, z)

    def partials(y: Node, n: Node, x: Node) -> tuple[Partial, Partial]:
        if n.is_number(0):
            return UNAVAILABLE, -x.graph.call(name, 1, x)
        # At order 0 the lower neighbour has a pole at 0 and a weight of 0, so any other order may stand in for it.
        lower = n.call("eq", 0).select(0, n - 1).call(name, x)
        general = (n * lower - (n + 1) * (n + 1).call(name, x)) / (2 * n + 1)
        return UNAVAILABLE, n.call("eq", -HALF).select(-(n + 1).call(name, x) - y / (2 * x), general)

    bridged(
        name,
        getattr(sympy, name),
        2,
        Recipe(precise, vectorised, vectorised, orders=(0,), leaves_reals=_first_kind_leaves_reals, limits=(0, 0)),
        meaning=meaning,
        partials=partials,
        c=f"spherical_{name[0]}({{0}}, {{1}})",
        c_scaled=f"wide_spherical({{0}}, {{1}}, {int(name == 'yn')})",
        stays_real=False,
        ulps=128,
        rounds_arguments=True,
    )


_spherical("jn", "besselj", "jv")
_spherical("yn", "bessely", "yv")

_AIRY_ACCURACY = {"ulps": 32, "rounds_arguments": True, "complex_ulps": 128}
for _part, _name, _at_infinity in ((0, "airyai", 0), (2, "airybi", math.inf)):
    _derivative = in_scipy("airy", _part + 1)
    bridged(
        _name,
        getattr(sympy, _name),
        1,
        direct(_name, "airy", _part, limits=(0, _at_infinity), logarithmic=_logarithmic_airy(_part)),
        partials=lambda y, x, name=_name: (x.call(f"{name}prime"),),
        c=f"airy({{0}}, {_part})",
        c_scaled=f"wide_airy({{0}}, {_part})",
        **_AIRY_ACCURACY,
    )
    bridged(
        f"{_name}prime",
        getattr(sympy, f"{_name}prime"),
        1,
        Recipe(
            in_mpmath(_name, derivative=1),
            _derivative,
            _derivative,
            limits=(math.nan, _at_infinity),
            logarithmic=_logarithmic_airy(_part + 1),
        ),
        partials=lambda y, x, name=_name: (x * x.call(name),),
        c=f"airy({{0}}, {_part + 1})",
        c_scaled=f"wide_airy({{0}}, {_part + 1})",
        **_AIRY_ACCURACY,
    )
