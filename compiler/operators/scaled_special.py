"""The scaled form of every function that has a `Recipe`: its logarithmic form if it has one, and else mpmath."""

import functools
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..ir.record import VARIADIC, define
from .arrays import Array, Recipe, precisely
from .scaled import FARTHEST, STEP, Scaled

_LOG2 = np.log(np.longdouble(2))
RECIPES: dict[str, Recipe] = {}


class _Call(NamedTuple):
    """The arguments are a mantissa and an exponent for each number, or for each part of a complex one."""

    name: str
    is_complex: bool

    @property
    def recipe(self) -> Recipe:
        return RECIPES[self.name]


def _is_normal(x: Array) -> Array:
    normal: Array = (abs(x) >= sys.float_info.min) & np.isfinite(x)
    return normal


def _from_logarithm(factor: Array, logarithm: Array) -> tuple[Array, Array]:
    exponent = np.clip(np.round(logarithm.real / _LOG2 / STEP) * STEP, -FARTHEST, FARTHEST).astype(float)
    # A large logarithm has no digits left for the mantissa.
    rest = np.where(abs(exponent) < 2.0**60, logarithm - exponent * _LOG2, 0)
    size = np.frexp(abs(factor))[1] // STEP * STEP
    return np.where(abs(exponent) < FARTHEST, factor * np.exp(rest) / np.longdouble(2) ** size, np.nan), exponent + size


def _precise_row(call: _Call, row: Sequence[float]) -> tuple[complex, float]:
    def numbers(mp: Any) -> list[Any]:
        parts = [m and m * mp.power(2, e) for m, e in zip(row[::2], row[1::2], strict=True)]
        return list(map(mp.mpc, parts[::2], parts[1::2])) if call.is_complex else parts

    assert call.recipe.precise is not None
    value = precisely(call.recipe.precise, numbers)
    mp = value.context
    exponent = mp.mag(value) // STEP * STEP if value and mp.isfinite(value) else 0
    if abs(exponent) > FARTHEST:
        return complex(value), 0
    return complex(math.nan if value.imag and not call.is_complex else value * mp.ldexp(1, -exponent)), exponent


def _split_values(call: _Call, columns: Sequence[Array]) -> tuple[Array, Array]:
    recipe, mantissas = call.recipe, columns[::2]
    shifts = [np.clip(exponent, -9999, 9999) for exponent in columns[1::2]]
    args = [np.ldexp(m * np.exp2(e % 1), np.floor(e).astype(int)) for m, e in zip(mantissas, shifts, strict=True)]
    rounded = np.any([(m != 0) & ~_is_normal(arg) for m, arg in zip(mantissas, args, strict=True)], axis=0)
    if call.is_complex:
        args = [np.stack(parts, -1).view(complex)[:, 0] for parts in zip(args[::2], args[1::2], strict=True)]
    value = recipe(args, precise=False)
    exponent = np.zeros(len(value))
    pending = (rounded | ~_is_normal(value)) & np.isfinite(args).all(axis=0)
    if recipe.leaves_reals and not call.is_complex:
        pending &= rounded | ~recipe.leaves_reals(*args)
    if logarithmic := recipe.complex_logarithmic if call.is_complex else recipe.logarithmic:
        rows = np.flatnonzero(pending & ~rounded)
        factor, logarithm = logarithmic(*(arg[rows] for arg in args))
        mantissa, shift = _from_logarithm(factor, logarithm)
        found = _is_normal(factor) & np.isfinite(mantissa)
        value[rows[found]], exponent[rows[found]], pending[rows[found]] = mantissa[found], shift[found], False
    precise_row = functools.cache(functools.partial(_precise_row, call))
    for row in np.flatnonzero(pending & recipe.reaches(args)) if recipe.precise else ():
        number, exponent[row] = precise_row(tuple(column[row].item() for column in columns))
        value[row] = number if call.is_complex else number.real
    return value, exponent


def _values(name: str, is_complex: bool, parts: Tensor) -> Tensor:
    """The arguments lie along the last axis, and so do the results."""
    columns = list(parts.numpy(force=True).reshape(-1, parts.shape[-1]).T)
    with np.errstate(all="ignore"):
        value, exponent = _split_values(_Call(name, is_complex), columns)
    return parts.new_tensor(np.stack((value.real, value.imag, exponent), -1)).reshape(*parts.shape[:-1], 3)


torch.library.define("symnet::scaled_special", "(str name, bool is_complex, Tensor parts) -> Tensor")
torch.library.impl("symnet::scaled_special", "CompositeExplicitAutograd", _values)
torch.library.register_fake("symnet::scaled_special", lambda name, _, parts: parts.new_empty(*parts.shape[:-1], 3))
torch.library.register_vmap(
    "symnet::scaled_special",
    lambda info, axes, *args: (torch.ops.symnet.scaled_special(*args[:2], args[2].movedim(axes[2], 0)), 0),
)


def _kernel(*args: Any) -> tuple[Tensor, ...]:
    *parts, call = args
    results: Tensor = torch.ops.symnet.scaled_special(*call, torch.stack(torch.broadcast_tensors(*parts), -1).detach())
    return results.unbind(-1)


def scaled_by_recipe(name: str, args: Sequence[Scaled], *, is_complex: bool = False) -> tuple[Scaled, Scaled]:
    """The real and imaginary part of the function's value. With `is_complex`, each argument has two parts too."""
    graph = args[0].graph
    operands = tuple(node for arg in args for node in (arg.mantissa, arg.shift))
    results = graph.add("scaled_special", operands, _Call(name, is_complex))
    re, im, exponent = (graph.add("item", (results,), position) for position in range(3))
    return Scaled(re, exponent).parted(), Scaled(im, exponent).parted()


# Its results are the real and the imaginary mantissa, and their exponent.
define(
    "scaled_special", arity=VARIADIC, attribute=_Call, kernel=_kernel, several_results=True, is_structural=True, ulps=0
)
