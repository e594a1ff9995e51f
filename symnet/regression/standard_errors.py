"""The standard errors of a formula's numbers, and bands around its predictions, by linearisation.

They take the formula's form as given. Where the noise model holds, the covariance is s²·(JᵀJ)⁻¹. Elsewhere, and for
any loss but squares, it is the sandwich estimator HC3 (MacKinnon and White, 1985), which needs no model of the noise.
"""

import math
from collections.abc import Collection
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.stats
import sympy
import torch

from symnet.api import compile
from symnet.module import Net
from symnet.regression.operators import Calls
from symnet.regression.table import Array
from symnet.statistics.least_squares import decompose

_STEP = 1e-6


class Rows(NamedTuple):
    """The user's rows. Those that were `fitted` have `weights`, and weighted noise of the size `scale`."""

    columns: Array
    target: Array
    residuals: Array
    fitted: Array
    weights: Array
    scale: float | None


class Number(NamedTuple):
    """A fitted number of a formula. `stderr` is infinite if the data do not fix it alone, and NaN at a jump."""

    value: float
    stderr: float


class Spread(NamedTuple):
    """The noise of a new measurement: `size`, times hypot(prediction, `scale`) if that is finite."""

    size: float
    scale: float = math.inf

    def at(self, predicted: Array) -> Array:
        return self.size * (np.ones_like(predicted) if self.scale == math.inf else np.hypot(predicted, self.scale))


class Covariance(NamedTuple):
    """The covariance of the numbers' logarithms is `root`·`root`ᵀ."""

    numbers: list[Number]
    root: Array
    freedom: float


class Template:
    """A formula with a symbol in the place of each float, which gives the derivatives by those floats."""

    def __init__(
        self,
        expr: sympy.Expr,
        symbols: list[sympy.Symbol],
        definitions: dict[str, sympy.Lambda] | None = None,
        given: Collection[Any] = (),
    ) -> None:
        """The formula may call the operators in `definitions`, whose floats are not fitted, nor are those `given`.

        A float and its negative are one number, as where one flow leaves a state and enters another.
        """
        self._expr, self._symbols, self._definitions = expr, symbols, definitions or {}
        by_size: dict[Any, Any] = {}
        for part in sympy.preorder_traversal(expr):
            if part.is_Float and part and part not in given and -part not in given:
                by_size.setdefault(abs(part), part)
        self.floats = list(by_size.values())

    @cached_property
    def _net(self) -> Net:
        # Each float is scaled, since some, such as a rate that stands as a base, have more digits than a double.
        factors = [sympy.Dummy(positive=True) for _ in self.floats]
        pairs = [(number, -number) for number in self.floats]
        with sympy.evaluate(False):
            scaled = {number: number * factor for pair, factor in zip(pairs, factors, strict=True) for number in pair}
            template = self._expr.xreplace(scaled)
        return compile(Calls(template, self._definitions).written_out(), [*self._symbols, *factors])

    def jacobian(self, columns: Array) -> Array:
        """By the logarithm of each float, by central differences: (floats, rows)."""
        count, rows = len(self.floats), columns.shape[1]
        if not count:
            return np.zeros((0, rows))
        factors = 1 + _STEP * np.hstack([np.eye(count), -np.eye(count)])[:, :, None]
        values = self._net(*torch.tensor(columns[:, None]), *torch.tensor(factors)).expand(2 * count, rows).numpy()
        return np.asarray((values[:count] - values[count:]) / (2 * _STEP))


def covariance(template: Template, columns: Array, residuals: Array, weights: Array, scale: float | None) -> Covariance:
    """`weights` multiply the residuals. The weighted noise has the size `scale`: NaN to estimate it, None for HC3."""
    jacobian, residuals = np.nan_to_num(template.jacobian(columns) * weights, posinf=0, neginf=0), residuals * weights
    # Scaled, so that no square leaves the floats' range.
    peak = abs(jacobian).max(initial=0) or 1.0
    jacobian, residuals, scale = jacobian / peak, residuals / peak, scale and scale / peak
    factors = decompose(jacobian, by_differences=True)
    freedom = max(len(residuals) - len(factors.singular), 1)
    root = factors.right.T / factors.singular / factors.norms[:, None]
    if scale is None:
        left_out = residuals / np.maximum(1 - (factors.left**2).sum(1), 0.01)
        root = root @ np.asarray(np.linalg.qr(factors.left * left_out[:, None], mode="r")).T
    else:
        root = root * (math.sqrt(residuals @ residuals / freedom) if math.isnan(scale) else scale)
    errors = np.where(np.isinf(factors.inverse().diagonal()), np.inf, np.linalg.norm(root, axis=1))
    errors[factors.vanishes] = np.nan
    numbers = [
        Number(float(each), abs(float(each)) * error)
        for each, error in zip(template.floats, errors.tolist(), strict=True)
    ]
    return Covariance(numbers, root, freedom if scale is None or math.isnan(scale) else math.inf)


def band_edges(
    predicted: Array, errors: Array, noise: Any, loss: str, level: float, freedom: float
) -> tuple[Array, Array]:
    """`errors` are the predictions' standard errors, and `noise` that of a new measurement, or 0 for the mean."""
    reach = scipy.stats.t.ppf((1 + level) / 2, freedom) * np.array([[-1], [1]])
    if loss == "binomial":
        # On the scale of the log odds, so that the band stays between 0 and 1.
        chance = predicted.clip(1e-15, 1 - 1e-15)
        low, high = scipy.special.expit(scipy.special.logit(chance) + reach * errors / (chance * (1 - chance)))
    elif loss == "poisson" and np.any(noise):
        # A negative binomial distribution with the count's mean and variance.
        mean = np.maximum(predicted, 1e-300)
        share = np.minimum(mean / (errors**2 + noise**2 + 1e-300), 1 - 1e-9)
        low, high = scipy.stats.nbinom.ppf([[(1 - level) / 2], [(1 + level) / 2]], mean * share / (1 - share), share)
    else:
        low, high = predicted + reach * np.hypot(errors, noise)
    return np.maximum(low, 0) if loss == "poisson" else low, high
