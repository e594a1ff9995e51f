"""Functions that a series defines: hypergeometric functions, zeta and the polylogarithm. Also Lambert's W."""

import functools
import math
from typing import Any

import numpy as np
import sympy

from ..ir.graph import Node
from ..ir.record import UNAVAILABLE, Partial
from .arrays import Array, Recipe, is_whole, special
from .bridge import bridged
from .pair import HALF
from .scaled import Scaled, choose
from .scaled_special import scaled_by_recipe

MOST_LOWER_PARAMETERS = 3
_MOST_TERMS = 400
# How much larger than their sum the terms' magnitudes may add up to.
_MOST_CANCELLATION = 8
_FLOAT_RANGE_BITS = 1100
_ZETA_REACH = 1e6
_NEGLIGIBLE = 2.0**-60
# For |z| < 1/2, and for derivatives up to about the eighth.
_POLYLOG_TERMS = 16


def _hypergeometric(p: int, *args: Array) -> Array:
    """The defining series, where it converges soon and its terms do not cancel. SciPy's own are not reliable."""
    *parameters, z = args
    result, rows = np.full_like(z, math.nan), np.arange(len(z))
    term, total, size = np.ones_like(z), np.ones_like(z), np.ones(len(z))
    # Past a negative parameter the terms may grow again.
    settles = -np.min([np.zeros(len(z)), *parameters], axis=0)
    for k in range(_MOST_TERMS):
        if not len(rows):
            break
        term = term * z[rows] / (k + 1)
        for position, parameter in enumerate(parameters):
            term = term * (parameter[rows] + k) if position < p else term / (parameter[rows] + k)
        total, size = total + term, size + abs(term)
        done = ~np.isfinite(size) | (abs(term) <= _NEGLIGIBLE * size) & (k >= settles[rows])
        if p > len(parameters) - p:
            done |= abs(z[rows]) >= 1
        sound = done & (abs(term) <= _NEGLIGIBLE * size) & (size < _MOST_CANCELLATION * abs(total))
        if p > len(parameters) - p:
            sound &= (abs(z[rows]) < 1) | (term == 0)
        result[rows[sound]] = total[sound]
        rows, term, total, size = (each[~done] for each in (rows, term, total, size))
    return result


def _precise_hypergeometric(p: int, mp: Any, *args: Any) -> Any:
    # A polynomial can be exactly 0, which mpmath would otherwise take for a failure to converge.
    options = {"zeroprec": _FLOAT_RANGE_BITS} if any(map(mp.isnpint, args[:p])) else {}
    return mp.hyper(args[:p], args[p:-1], args[-1], **options)


def _define_hypergeometric(p: int, q: int) -> None:
    name, series = f"hyp{p}f{q}", functools.partial(_hypergeometric, p)

    def partials(y: Node, *args: Node) -> list[Partial]:
        *parameters, z = args
        raised = z.graph.call(name, *(parameter + 1 for parameter in parameters), z)
        factor = z.graph.product(parameters, [1] * p + [-1] * q)
        # A polynomial's last derivative is 0, even where the next function has a pole.
        return [*[UNAVAILABLE] * (p + q), factor.call("eq", 0).select(0, factor * raised)]

    bridged(
        name,
        None,
        p + q + 1,
        Recipe(functools.partial(_precise_hypergeometric, p), series, series, orders=range(p + q)),
        meaning=lambda *args: sympy.hyper(args[:p], args[p:-1], args[-1]),
        partials=partials,
        stays_real=p <= q,
        ulps=32,
        rounds_arguments=True,
    )


for _q in range(MOST_LOWER_PARAMETERS + 1):
    for _p in range(_q + 2):
        _define_hypergeometric(_p, _q)


def _zeta(s: Array, a: Array) -> Array:
    hurwitz = np.where((s > 1) & (a > 0), special.zeta(s, np.maximum(a, 0)), math.nan)
    cases = [a == 1, s == 1, (a == math.inf) & (s > 1), (a == math.inf) & (s < 1)]
    return np.select(cases, [special.zeta(s), math.inf, 0, -math.inf], hurwitz)


def _precise_zeta(mp: Any, n: Any, s: Any, a: Any) -> Any:
    # mpmath's Hurwitz zeta is right to an absolute error only, and the value is about a**-s.
    with mp.extraprec(int(min(max(s.real * mp.log(abs(a) + 1, 2), 0), _FLOAT_RANGE_BITS))):
        return mp.zeta(s, a, int(n))


def _zeta_derivative(n: sympy.Expr, s: sympy.Expr, a: sympy.Expr) -> sympy.Expr:
    variable = sympy.Dummy("s")
    return sympy.Subs(sympy.Derivative(sympy.zeta(variable, a), (variable, n)), variable, s)


def _zeta_derivative_partials(y: Node, n: Node, s: Node, a: Node) -> list[Partial]:
    lower = n * (n - 1).call("zeta_derivative", s + 1, a)
    return [UNAVAILABLE, (n + 1).call("zeta_derivative", s, a), -s * n.call("zeta_derivative", s + 1, a) - lower]


bridged(
    "zeta",
    sympy.zeta,
    2,
    Recipe(lambda mp, s, a: _precise_zeta(mp, 0, s, a), _zeta, reach=_ZETA_REACH),
    defaults=(1,),
    meaning=lambda s, a: sympy.zeta(s) if a == 1 else sympy.zeta(s, a),
    partials=lambda y, s, a: (
        s.graph.call("zeta_derivative", 1, s, a),
        s.call("eq", 0).select(-1, -s * (s + 1).call("zeta", a)),
    ),
    stays_real=False,
    ulps=16,
    rounds_arguments=True,
)
bridged(
    "zeta_derivative",
    None,
    3,
    Recipe(_precise_zeta, orders=(0,), reach=_ZETA_REACH),
    meaning=_zeta_derivative,
    partials=_zeta_derivative_partials,
    stays_real=False,
    ulps=1,
)


def _polylog(s: Array, z: Array) -> Array:
    result = np.full_like(z, math.nan)
    near = (abs(z) <= 0.5) & (s >= 0)
    total = np.zeros_like(z[near])
    for k in range(60, 0, -1):
        total = (total + float(k) ** -s[near]) * z[near]
    result[near] = total
    # On the cut SciPy's dilogarithm takes the other side.
    rows = ~near & (s == 2) & ((z.imag != 0) | (z.real <= 1))
    result[rows] = special.spence(1 - z[rows])
    return result


def _precise_polylog(mp: Any, s: Any, z: Any) -> Any:
    value = mp.polylog(s, z)
    return value.real if not s.imag and not z.imag and z <= 1 else value


def _polylog_partials(y: Node, s: Node, z: Node) -> list[Partial]:
    # Near 0 the quotient's derivatives cancel.
    series = z.graph.constant(0)
    for k in range(_POLYLOG_TERMS, 0, -1):
        series = series * z + z.graph.call("pow", k, 1 - s)
    return [UNAVAILABLE, (z.call("abs") < HALF**6).select(series, (s - 1).call("polylog", z) / z)]


bridged(
    "polylog",
    sympy.polylog,
    2,
    Recipe(_precise_polylog, _polylog, _polylog, orders=(0,), leaves_reals=lambda s, x: (x > 1) & (s > 0)),
    partials=_polylog_partials,
    stays_real=False,
    ulps=32,
    rounds_arguments=True,
)


def _lambertw(z: Array, branch: Array) -> Array:
    value = special.lambertw(z, np.nan_to_num(branch).astype(int))
    # SciPy stops its iteration too early near the branch point.
    return np.where(is_whole(branch) & (abs(z + math.exp(-1)) > 1e-3), value, math.nan)


def _lambertw_leaves_reals(x: Array, branch: Array) -> Array:
    leaves: Array = (x < -math.exp(-1)) | (x != 0) & ~((branch == 0) | (branch == -1) & (x < 0))
    return leaves


_LAMBERTW = Recipe(
    lambda mp, z, branch: mp.lambertw(z, int(branch)) if mp.isint(branch) else mp.nan,
    lambda x, branch: _lambertw(x, branch).real,
    _lambertw,
    orders=(1,),
    leaves_reals=_lambertw_leaves_reals,
)


def _scaled_lambertw(x: Scaled, branch: Scaled) -> Scaled:
    """Above the floats' range, W = log(x) - log(W) gains three digits with each pass."""
    w = logarithm = x.log().value
    for _ in range(6):
        w = logarithm - w.call("log")
    is_far = x.value.call("eq", math.inf) & (logarithm < math.inf) & branch.value.call("eq", 0)
    return choose(is_far, Scaled(w), scaled_by_recipe("LambertW", (x, branch))[0])


bridged(
    "LambertW",
    sympy.LambertW,
    2,
    _LAMBERTW,
    scaled=_scaled_lambertw,
    aliases=("lambertw",),
    defaults=(0,),
    # The same as W/(x (1 + W)), and right at 0.
    partials=lambda y, x, branch: (1 / (x + y.call("exp")), UNAVAILABLE),
    stays_real=False,
    ulps=4,
    rounds_arguments=True,
)
