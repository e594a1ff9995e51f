"""Noise whose size has parameters: a formula for sigma, or the dispersion of negative binomial counts.

They are fitted with the model's own, by maximum likelihood. A point holds the model's parameters first.
"""

import copy
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import sympy
import torch
from torch import nn

from symnet.api import compile
from symnet.compiler.frontend.naming import name_of, natural_order
from symnet.errors import SymnetValueError
from symnet.fitting.formula import by_names
from symnet.fitting.measurement_errors import VALUE
from symnet.fitting.model import Inputs, Model
from symnet.fitting.parameters import Box, Unknown
from symnet.fitting.samples import Array
from symnet.fitting.structure import Structure
from symnet.module import Net
from symnet.statistics.likelihoods import Terms

# The sizes that are tried as a parameter's start, and at how many values of the target at most.
_SIZES, _MOST_VALUES = np.geomspace(1e-30, 1e30, 181), 300
# A start should change the logarithm of the noise by this much, so that it has a gradient to follow.
_LEAST_EFFECT = 0.3
# In squared standard errors: how near 0 a parameter is where `curvature_at_zero` acts in a descent, and in the errors.
NEAR_ZERO, AT_ZERO = 1e-2, 1e-6
# Among a problem's covariates: each value's share of a degree of freedom, if the likelihood is the restricted one.
FREEDOM = "the degrees of freedom"


@functools.lru_cache(64)
def _compiled(expr: Any, symbols: tuple[Any, ...], variables: tuple[Any, ...]) -> Net:
    return compile([expr, *(sympy.Derivative(expr, variable) for variable in variables)], list(symbols), domain="real")


class NoiseFormula:
    """The spread of each value, as a function of the model's value, of tables like the target, and of parameters.

    Attributes:
        own: The parameters that only this formula has, and that are fitted.
        symbols: The user's symbols for those, by name.
    """

    def __init__(
        self, expr: Any, text: str, covariates: Sequence[str], unknowns: Sequence[Unknown], fixed: Mapping[str, Any]
    ) -> None:
        self.text, named = text, {name_of(symbol): symbol for symbol in sorted(expr.free_symbols, key=natural_order)}
        self.covariates = [name for name in named if name in covariates]
        self.fixed = {name: fixed[name] for name in named if name in fixed}
        others = {VALUE.name, *self.covariates, *self.fixed, *(unknown.name for unknown in unknowns)}
        self.symbols = {name: symbol for name, symbol in named.items() if name not in others}
        first = unknowns[-1].span.stop if unknowns else 0
        self.own = [
            Unknown(name, name, nn.Parameter(torch.ones((), dtype=torch.float64)), slice(place, place + 1), -1)
            for place, name in enumerate(self.symbols, first)
        ]
        read = [unknown for unknown in (*unknowns, *self.own) if unknown.name in named]
        arrays = [u.name for u in read if u.span.stop - u.span.start > 1] + [
            n for n, v in self.fixed.items() if np.ndim(v)
        ]
        if arrays:
            raise SymnetValueError(f"a formula for sigma can read only single real numbers, and {arrays[0]!r} is none")
        self._places = [unknown.span.start for unknown in read]
        real = {
            name: sympy.Symbol(name, real=True)
            for name in (VALUE.name, *(u.name for u in read), *self.covariates, *self.fixed)
        }
        symbols = tuple(real.values())
        self._net = _compiled(by_names(expr, real), symbols, symbols[: 1 + len(read)])
        # Those that the formula squares, so that their sign means nothing.
        self.even = np.array(
            [u.span.start for u in self.own if by_names(expr, real) == by_names(expr, real | {u.name: -real[u.name]})],
            int,
        )
        # Those and the factors, such as s in s·y^p, set the size of the noise or of one of its terms.
        factors = [u.span.start for u in self.own if by_names(expr, real).diff(real[u.name], 2) == 0]
        self.sizes = np.union1d(self.even, factors).astype(int)

    def _run(self, points: Array, values: Array, covariates: Mapping[str, Array]) -> Array:
        columns = [
            values,
            *(points[:, [place]] for place in self._places),
            *(covariates[name] for name in self.covariates),
        ]
        with torch.no_grad():
            tensors = [torch.tensor(column, dtype=torch.float64) for column in (*columns, *self.fixed.values())]
            return np.asarray(self._net(*tensors).numpy())

    def spread(self, points: Array, values: Array, covariates: Mapping[str, Array]) -> Array:
        """`values` and the result are (points, values), and so are the covariates unless they serve all points."""
        return self._run(points, values, covariates)[..., 0]

    def linearise(
        self, points: Array, values: Array, covariates: Mapping[str, Array], jacobian: Array
    ) -> tuple[Array, Array]:
        """The spread and its Jacobian, from the Jacobian of the values."""
        table = self._run(points, values, covariates)
        # sqrt(y) has no finite slope at y = 0, where the model most often has no derivative to multiply it.
        slopes = np.nan_to_num(table[..., 1:], posinf=0, neginf=0).transpose(0, 2, 1)
        total = jacobian * slopes[:, :1]
        total[:, self._places] += slopes[:, 1:]
        return table[..., 0], total

    def start(self, point: Array, box: Box, values: Array, covariates: Mapping[str, Array], goal: Array) -> Array:
        """`point` with values for the own parameters that are NaN, such that the spread is near `goal`.

        Each in turn is scanned over many decades, and takes the best of the sizes at which it has a clear effect.
        """
        kept = np.unique(np.linspace(0, len(values) - 1, _MOST_VALUES).astype(int))
        values, goal, covariates = values[kept], goal[kept], {name: table[kept] for name, table in covariates.items()}
        free = [unknown.span.start for unknown in self.own if np.isnan(point[unknown.span.start])]

        def errors(points: Array) -> Array:
            spread = self.spread(points, np.broadcast_to(values, (len(points), len(values))), covariates)
            return np.asarray(np.nan_to_num(np.log(spread / goal), nan=1e3, posinf=1e3, neginf=1e3))

        found = []
        # From 0, terms are switched on one by one. That fails for a product of parameters, which starts from 1.
        for base in (0.0, 1.0):
            trial = np.clip(np.where(np.isnan(point), base, point), *box)
            for place in free:
                trials = np.tile(trial, (1 + 2 * len(_SIZES), 1))
                trials[1:, place] = np.clip([*_SIZES, *-_SIZES], box.low[place], box.high[place])
                table = errors(trials)
                has_effect = abs(table - table[0]).max(1) > _LEAST_EFFECT
                if has_effect.any():
                    trial = trials[np.where(has_effect, (table**2).mean(1).round(6), math.inf).argmin()]
            found.append(trial)
        sizes = np.sqrt((errors(np.array(found)) ** 2).mean(1))
        return np.asarray(found[int(sizes[1] < sizes[0] - 1)])

    def positive(self, points: Array, box: Box) -> Array:
        """The points with the usual sign for the parameters whose sign means nothing."""
        points = points.copy()
        own = points[..., self.even]
        points[..., self.even] = np.where(abs(own) <= box.high[self.even], abs(own), own)
        return points

    def one_sided(self, box: Box, point: Array) -> Box:
        """The bounds of intervals: those of such parameters end at 0."""
        low = box.low.copy()
        low[self.even] = np.where(np.nan_to_num(point[self.even]) >= 0, np.maximum(low[self.even], 0), low[self.even])
        return Box(low, box.high)

    def curvature_at_zero(self, points: Array, gradient: Array, jacobian: Array, reach: float) -> Array:
        """Rows for a Jacobian, (points, size, even parameters), with curvature that Fisher's information lacks.

        In sqrt(s0² + (s1·y)²), the data may ask for s0 = 0, where no derivative is left. A function of s0² has the
        second derivative gradient/s0 there, which leads an optimiser to 0 and gives s0 a finite error.
        """
        rows, own = np.zeros((*points.shape, len(self.even))), points[:, self.even]
        is_near = own**2 * (jacobian[:, self.even] ** 2).sum(2) < reach
        curvature = np.where(is_near, np.nan_to_num(gradient[:, self.even] / own, posinf=0), 0)
        rows[:, self.even, np.arange(len(self.even))] = np.sqrt(np.maximum(curvature, 0))
        return rows


def likelihood_residuals(terms: Terms, least_log_width: Any, counted: Any, freedom: Any) -> Array:
    """Residuals whose squares add up to -2·log(likelihood) and a constant. They go with `likelihood_jacobian`.

    A logarithm of the noise is no square. So each value gets a second residual of 1, whose row of the Jacobian is the
    gradient of that logarithm, and one last residual with a row of zeros makes up the sum. An optimiser sees only the
    cost, its gradient and JᵀJ. The first two are exact, and for normal noise JᵀJ is on average Fisher's information,
    so the Gauss-Newton method becomes the method of scoring.

    Each logarithm is weighted by `freedom`, which is 1 for the plain likelihood.
    """
    rest = 2 * np.sum(freedom * (terms.log_width - least_log_width), 1, where=counted, keepdims=True)
    ones = np.broadcast_to(counted * np.sqrt(freedom), terms.residual.shape)
    return np.hstack([np.where(counted, terms.residual, 0), ones, np.sqrt(np.where(rest > -1e-9, abs(rest), math.nan))])


def likelihood_jacobian(terms: Terms, counted: Any, freedom: Any, of_values: Array, of_spread: Array) -> Array:
    by_mean, by_spread, width = (
        np.where(counted, slope, 0)[:, None]
        for slope in (terms.by_mean, terms.by_spread, terms.width_by_spread * np.sqrt(freedom))
    )
    last = np.zeros((*of_values.shape[:2], 1))
    return np.concatenate([of_values * by_mean + of_spread * by_spread, of_spread * width, last], 2)


class WithNoise(Model):
    """A model with further parameters, which its values do not depend on."""

    def __init__(self, base: Model, own: Sequence[Unknown]) -> None:
        super().__init__(base.net, [*base.unknowns, *own], base.is_complex)
        self.base, self.start[: base.size] = base, base.start
        self.evaluations, self.by_differences[: base.size] = base.evaluations, base.by_differences
        self.has_cheap_jacobian, self.is_row_wise = base.has_cheap_jacobian, base.is_row_wise
        self.precision = base.precision

    def values(self, points: Array, inputs: Inputs) -> Array:
        self.evaluations += len(points)
        return self.base.values(points[:, : self.base.size], inputs)

    def linearise(self, points: Array, inputs: Inputs) -> tuple[Array, Array]:
        self.evaluations += len(points)
        values, jacobian = self.base.linearise(points[:, : self.base.size], inputs)
        return values, np.pad(jacobian, ((0, 0), (0, self.size - self.base.size), (0, 0)))

    def padded(self, structure: Structure) -> Structure:
        """The base model's structure, as far as a local descent asks about it."""
        other = copy.copy(structure)
        for name in ("jumps", "unused", "linear"):
            setattr(other, name, np.pad(getattr(structure, name), (0, self.size - self.base.size)))
        return other
