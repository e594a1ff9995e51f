"""Factorial. One unit cannot learn it, but the multiplication unit, composed, gives it at every whole number.

The factors 1, 1, 2, ..., 170 are one vector. Multiplying it by itself moved 1, 2, 4, ..., 128 places along leaves the
running products, from which each row takes its own. Gamma gives the other values, and all the derivatives.
"""

import sympy
import torch
from torch import Tensor

from symnet.trained_ops.devices import has_float64

from ..ir.graph import Graph, Node
from ..ir.record import define, flat
from .gamma import digamma
from .pair import Pair, is_zero
from .scaled import choose, on_floats

# The last whose factorial is a float64.
LARGEST = 170
# In SymPy a table is its entry at this place.
PLACE = sympy.Dummy("place", integer=True)


def _factors(like: Tensor) -> Tensor:
    # In a narrower type most of the table would overflow, and put NaN into an unfrozen unit's gradient.
    dtype = torch.float64 if has_float64(like.device) else like.dtype
    return torch.arange(LARGEST + 1, dtype=dtype, device=like.device).clamp(min=1)


def _shifted(table: Tensor, places: int) -> Tensor:
    return torch.cat((table.new_ones(places), table[:-places]))


def _look_up(table: Tensor, n: Tensor, smooth: Tensor) -> Tensor:
    listed = (n >= 0) & (n <= LARGEST) & (n == n.floor()) & smooth.isfinite()
    entry = table.index_select(0, torch.where(listed, n, 0).long().reshape(-1)).reshape(listed.shape)
    # The difference is zero, and has gamma's derivatives.
    return torch.where(listed, entry.to(smooth.dtype) + (smooth - smooth.detach()), smooth)


def _look_up_meaning(table: sympy.Expr, n: sympy.Expr, smooth: sympy.Expr) -> sympy.Expr:
    listed = sympy.And(n >= 0, n <= LARGEST, sympy.Eq(n, sympy.floor(n)))
    return sympy.Piecewise((table.xreplace({PLACE: n}), listed), (smooth, True))


def _table(graph: Graph) -> Node:
    table = graph.call("factorial_factors", 1)
    for step in range(LARGEST.bit_length()):
        table = table * graph.add("shifted", (table,), 2**step)
    return table


def _complex_factorial(z: Pair) -> Pair:
    smooth = z.call("gamma1p")
    return Pair(_table(z.graph).call("look_up", is_zero(z.im).select(z.re, -1), smooth.re), smooth.im)


# The argument gives the device.
define(
    "factorial_factors",
    meaning=lambda like: sympy.Max(PLACE, 1),
    kernel=_factors,
    partials=flat,
    nonnegative=True,
    ulps=0,
)
define(
    "shifted",
    meaning=lambda table, places: table.xreplace({PLACE: PLACE - places}),
    kernel=_shifted,
    partials=flat,
    keeps_nonnegative=True,
    ulps=0,
)
define(
    "look_up",
    arity=3,
    meaning=_look_up_meaning,
    kernel=_look_up,
    scaled=lambda table, n, smooth: choose(smooth.is_ordinary, on_floats("look_up", table, n, smooth), smooth),
    partials=lambda y, table, n, smooth: (None, None, 1),
    ulps=0,
)
define(
    "factorial",
    sympy.factorial,
    expand=lambda n: _table(n.graph).call("look_up", n, n.call("gamma1p")),
    partials=lambda y, n: (n.call("gamma1p") * digamma(n + 1),),
    complex=_complex_factorial,
    ulps=8,
)
