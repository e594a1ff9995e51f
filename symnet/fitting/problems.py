"""Least-squares problems: a model, data sets of equal length, and a loss written as a sum of squared residuals."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from symnet.errors import UnsupportedError
from symnet.fitting.graph_model import GraphModel
from symnet.fitting.model import AutogradModel, Inputs, Model, take
from symnet.fitting.noise_model import (
    AT_ZERO,
    FREEDOM,
    NEAR_ZERO,
    NoiseFormula,
    WithNoise,
    likelihood_jacobian,
    likelihood_residuals,
)
from symnet.fitting.ode_model import OdeModel
from symnet.fitting.orthogonal_distance import nearest_point
from symnet.fitting.parameters import Unknown
from symnet.fitting.penalties import Penalty
from symnet.fitting.samples import Array, Samples
from symnet.fitting.structure import Structure
from symnet.module import Net
from symnet.statistics.likelihoods import (
    COUNT_LOSSES,
    ROBUST_LOSSES,
    Terms,
    binomial_normaliser,
    dispersion_information,
    dispersion_line,
    negative_binomial_terms,
    normal_terms,
    overdispersion,
    pearson_squares,
    poisson_normaliser,
    robust_residuals,
    robust_scale,
)

ONLY = np.zeros(1, int)
# No noise is smaller than this share of its value, which is the size of rounding errors.
_LEAST_NOISE = 1e-16
_AT_THE_EDGE = 1e-7


class Totals(NamedTuple):
    """What the statistics of a fit are made from, for each data set. Priors play no part."""

    measured: Any
    # The weighted squares of the errors, and of the data about their mean.
    squares: Any
    variation: Any
    # -2·log(likelihood) is the sum of these two, if the size of the noise is known or has been fitted.
    chi2: Any
    normaliser: Any


@dataclass(frozen=True)
class Problems:
    """`target` and `weights`, which multiply the residuals, have a row for each data set, like the model's values.

    Methods take `points` and `which`, the data set of each point. A value of weight 0 does not count, even if the
    formula is not finite there. The residuals of `evaluate` begin with one for each value, and more may follow.
    """

    model: Model
    inputs: Inputs
    target: Array
    weights: Array | None = None
    loss: str = "linear"
    # For each data set: where a robust loss bends, or the least mean that a Poisson loss takes as it is.
    scale: Array = field(default_factory=lambda: np.ones(1))
    # Standard deviations of inputs, by slot.
    x_sigma: Mapping[int, Array] = field(default_factory=dict)
    # Whether the size of the noise is known. Otherwise the residuals measure it.
    is_absolute: bool = False
    # Which values were not measured. Their weight is 0, and their target that of a neighbour.
    gaps: Array | None = None
    # For each data set, the correlation matrix of its weighted errors.
    correlation: Array | None = None
    penalties: tuple[Penalty, ...] = ()
    # The formula for the spread of the noise, and the arrays like the target that it reads.
    noise: NoiseFormula | None = None
    covariates: Mapping[str, Array] = field(default_factory=dict)

    @property
    def is_plain(self) -> bool:
        return self.loss == "linear" and not self.x_sigma and self.noise is None

    @property
    def is_bare(self) -> bool:
        """Whether the residuals are just the weighted errors."""
        return self.is_plain and not self.penalties and self.correlation is None

    @property
    def priors(self) -> tuple[Penalty, ...]:
        return tuple(penalty for penalty in self.penalties if penalty.is_prior)

    @property
    def formula_model(self) -> Model:
        """The model without the parameters of the noise."""
        return self.model.base if isinstance(self.model, WithNoise) else self.model

    @property
    def structure(self) -> Structure:
        """Only a model on the graph has one."""
        model = self.formula_model
        assert isinstance(model, GraphModel)
        structure = model.programs.structure
        return self.model.padded(structure) if isinstance(self.model, WithNoise) else structure

    @property
    def linear(self) -> Array:
        """The parameters in which the residuals are known to be linear. With errors in the inputs, none is."""
        if not isinstance(self.model, GraphModel) or self.x_sigma:
            return np.zeros(self.model.size, bool)
        linear = self.structure.linear
        for penalty in self.penalties:
            if not (penalty.is_prior and penalty.formula.is_parameter):
                linear = linear & ~penalty.formula.reads(len(linear))
        return linear

    @functools.cached_property
    def plain(self) -> "Problems":
        """Weighted least squares that comes near this loss, and is a start for it."""
        if self.is_plain:
            return self
        weights = self.weights
        if self.loss in ("poisson", "negative_binomial"):
            weights = (1 if weights is None else weights) / np.sqrt(self.target + 1)
        elif self.loss == "binomial":
            weights = 2 * (np.ones_like(self.target) if weights is None else weights)
        changes: dict[str, Any] = {"loss": "linear", "x_sigma": {}, "is_absolute": False, "noise": None}
        return dataclasses.replace(self, weights=weights, scale=np.ones(1), **changes)

    @functools.cached_property
    def measured(self) -> Array:
        """How many values of each data set have a weight."""
        if self.weights is None:
            return np.full(len(self.target), self.target.shape[1])
        counts: Array = np.count_nonzero(self.weights, axis=1)
        return counts

    @functools.cached_property
    def counts(self) -> Array:
        """The same with the priors, each of which is one more measurement."""
        return np.asarray(self.measured + sum(prior.share for prior in self.priors))

    @functools.cached_property
    def _has_zero_weights(self) -> bool:
        return self.weights is not None and not self.weights.all()

    @functools.cached_property
    def _whitening(self) -> Array:
        """L⁻¹ for the correlation matrix L·Lᵀ. It makes the errors independent: generalised least squares."""
        factors = np.linalg.cholesky(np.asarray(self.correlation))
        return np.array([linalg.lapack.dtrtri(factor, lower=True)[0] for factor in factors])

    @functools.cached_property
    def rounding_cost(self) -> Array:
        """For each data set, a cost so small that the fit is exact."""
        return self.target_squares * max(1e-26, (10 * self.formula_model.precision) ** 2)

    @functools.cached_property
    def target_squares(self) -> Array:
        """For each data set, the sum of the squares of its weighted target."""
        weights = self.plain.weights
        target = self.target if weights is None else self.target * weights
        squares: Array = np.einsum("kr,kr->k", target, target)
        return np.where(np.isfinite(squares), squares, 0)

    @functools.cached_property
    def total_squares(self) -> Array:
        """For each data set, the cost of the best constant for each output, by the weights given."""
        target = self.target.reshape(len(self.target), self.model.outputs, -1)
        if self.weights is None:
            spread = target - target.mean(2, keepdims=True)
        else:
            weights = self.weights.reshape(target.shape)
            totals = (weights**2).sum(2, keepdims=True)
            means = (target * weights**2).sum(2, keepdims=True) / np.where(totals > 0, totals, 1)
            spread = (target - means) * weights
        squares: Array = np.einsum("kor,kor->k", spread, spread)
        return squares

    def scaled(self, scale: Any) -> "Problems":
        return dataclasses.replace(self, scale=np.broadcast_to(scale, len(self.target)))

    def split(self, rows: Array | int, padding: Array | None = None) -> "Problems":
        """Data sets made from the only one: so many equal parts of it, or those with these `rows`, (sets, length).

        `padding` marks the rows that do not count.
        """

        def cut(array: Array) -> Array:
            return array.reshape(rows, -1, *array.shape[1:]) if isinstance(rows, int) else array.take(rows, 0)

        def by_output(array: Array) -> Array:
            parts = [cut(output) for output in array.reshape(self.model.outputs, -1)]
            return np.hstack(parts) if len(parts) > 1 else parts[0]

        target, weights = by_output(self.target), None if self.weights is None else by_output(self.weights)
        if padding is not None and padding.any():
            weights = np.where(np.tile(padding, self.model.outputs), 0.0, 1.0 if weights is None else weights)
        inputs = Inputs(tuple(cut(column[0]) for column in self.inputs.columns), target.shape[1] // self.model.outputs)
        x_sigma = {slot: cut(sigma[0]) for slot, sigma in self.x_sigma.items()}
        correlation = None
        if self.correlation is not None:
            places = by_output(np.arange(self.target.size))
            counted = np.ones(places.shape, bool) if weights is None else weights != 0
            correlation = self.correlation[0][places[:, :, None], places[:, None]]
            correlation = np.where(counted[:, :, None] & counted[:, None], correlation, np.eye(places.shape[1]))
        return dataclasses.replace(
            self,
            inputs=inputs,
            target=target,
            weights=weights,
            x_sigma=x_sigma,
            gaps=None if self.gaps is None else by_output(self.gaps),
            correlation=correlation,
            covariates={name: by_output(array) for name, array in self.covariates.items()},
        )

    def mean_square(self, values: Array) -> float:
        """The plain mean squared error of the only data set."""
        errors = values - self.target[0]
        errors = errors if self.gaps is None else errors[~self.gaps[0]]
        return float(errors @ errors) / max(len(errors), 1) * (1 + self.model.is_complex)

    def _evaluate(self, points: Array, inputs: Inputs, with_jacobian: bool) -> tuple[Array, Any]:
        return self.model.linearise(points, inputs) if with_jacobian else (self.model.values(points, inputs), None)

    def errors(self, points: Array, which: Array, with_jacobian: bool = False) -> tuple[Array, Array, Any]:
        """The values, their weighted errors, and on request the Jacobian of those errors."""
        if self.x_sigma:
            values, errors, jacobian = self._orthogonal_distances(points, which, with_jacobian)
            return values, self._masked(errors, which), jacobian if jacobian is None else np.nan_to_num(jacobian)
        values, jacobian = self._evaluate(points, self.inputs.take(which), with_jacobian)
        errors = values - take(self.target, which)
        if self.weights is not None:
            weights = take(self.weights, which)
            errors, jacobian = (
                self._masked(errors * weights, which),
                jacobian * weights[:, None] if with_jacobian else None,
            )
        if self.correlation is not None:
            whitening = take(self._whitening, which).swapaxes(1, 2)
            errors, jacobian = (errors[:, None] @ whitening)[:, 0], jacobian @ whitening if with_jacobian else None
        return values, errors, jacobian

    def _masked(self, array: Array, which: Array, filler: float = 0) -> Array:
        return np.where(self._counted(which), array, filler) if self._has_zero_weights else array

    def evaluate(self, points: Array, which: Array, with_jacobian: bool = False) -> tuple[Array, Array, Any]:
        """The values, the residuals whose squares are the loss, and on request their Jacobian."""
        if self.noise is not None:
            values, residuals, jacobian = self._with_fitted_noise(points, which, with_jacobian)
        else:
            values, residuals, jacobian = self.errors(points, which, with_jacobian)
        if self.loss != "linear" and self.noise is None:
            scale = take(self.scale, which)[:, None]
            if self.loss in COUNT_LOSSES:
                residuals, factor = COUNT_LOSSES[self.loss](
                    self._masked(values, which, 0.5), take(self.target, which), scale
                )
                residuals = residuals if self.weights is None else residuals * take(self.weights, which)
            else:
                residuals, factor = robust_residuals(self.loss, residuals, scale)
            jacobian = jacobian * factor[:, None] if with_jacobian else None
        return values, *_with_penalties(self.penalties, points, residuals, jacobian)

    def _covariates(self, which: Array) -> dict[str, Array]:
        return {name: take(array, which) for name, array in self.covariates.items()}

    @property
    def is_restricted(self) -> bool:
        """Whether the noise is fitted by the restricted likelihood, which allows for what the model has absorbed."""
        return FREEDOM in self.covariates

    def _freedom(self, which: Array) -> Any:
        return take(self.covariates[FREEDOM], which) if self.is_restricted else 1

    def _likelihood(self, points: Array, which: Array, with_jacobian: bool) -> tuple[Array, Array, Terms, Any, Any]:
        """For noise with parameters: the values, their spread, the terms, and the Jacobians of the first two."""
        assert self.noise is not None
        (values, jacobian), of_spread = self._evaluate(points, self.inputs.take(which), with_jacobian), None
        if with_jacobian:
            spread, of_spread = self.noise.linearise(points, values, self._covariates(which), jacobian)
        else:
            spread = self.noise.spread(points, values, self._covariates(which))
        terms = (normal_terms if self.loss == "linear" else negative_binomial_terms)(
            values, take(self.target, which), spread
        )
        return values, spread, terms, jacobian, of_spread

    @functools.cached_property
    def _least_log_width(self) -> Array:
        if self.loss != "linear":
            return np.zeros((1, 1))
        sizes = abs(self.target)
        return np.asarray(np.log(_LEAST_NOISE * np.maximum(sizes, sizes[sizes > 0].min(initial=1))))

    def with_noise_at(self, point: Array) -> "Problems":
        """Least squares in the model's own parameters, with the noise that this point gives the only data set."""
        values, spread = self._likelihood(point[None], ONLY, False)[:2]
        sigma = spread if self.loss == "linear" else np.sqrt(_off_the_edge(values + spread * values**2))
        return Problems(self.formula_model, self.inputs, self.target, self._masked(1 / sigma, ONLY))

    def vanishing_noise(self, points: Array, which: Array) -> tuple[Array]:
        """For each point, the first row in which a fitted sigma has sunk to the formula's own errors, or -1."""
        terms = self._likelihood(points, which, False)[2]
        margin = max(1e4, 100 * self.model.precision / _LEAST_NOISE)
        is_lost = (terms.log_width < take(self._least_log_width, which) + math.log(margin)) & self._counted(which)
        return (np.where(is_lost.any(1), is_lost.argmax(1) % self.inputs.rows, -1),)

    def _with_fitted_noise(self, points: Array, which: Array, with_jacobian: bool) -> tuple[Array, Array, Any]:
        assert self.noise is not None
        (values, _, terms, *jacobians), counted = self._likelihood(points, which, with_jacobian), self._counted(which)
        residuals = likelihood_residuals(terms, take(self._least_log_width, which), counted, self._freedom(which))
        padded = np.pad(residuals, ((0, 0), (0, len(self.noise.even))))
        if not with_jacobian:
            return values, padded, None
        jacobian = np.nan_to_num(
            likelihood_jacobian(terms, counted, self._freedom(which), *jacobians), posinf=0, neginf=0
        )
        more = self.noise.curvature_at_zero(points, (jacobian @ residuals[..., None])[..., 0], jacobian, NEAR_ZERO)
        return values, padded, np.concatenate([jacobian, more], 2)

    def cost(self, points: Array, which: Array = ONLY) -> Array:
        """Infinite where the formula is not finite."""
        residuals = self.evaluate(points, which)[1]
        cost = np.einsum("kr,kr->k", residuals, residuals)
        return np.where(np.isnan(cost), math.inf, cost)

    def _orthogonal_distances(self, points: Array, which: Array, with_jacobian: bool) -> tuple[Array, Array, Any]:
        assert self.weights is not None
        inputs, target, weights = self.inputs.take(which), take(self.target, which), take(self.weights, which)
        slots, sigma = list(self.x_sigma), np.array([take(sigma, which) for sigma in self.x_sigma.values()])

        def moved(shifts: Array) -> Inputs:
            return inputs.replaced({s: inputs.columns[s] + dx for s, dx in zip(slots, shifts * sigma, strict=True)})

        def error_at(shifts: Array) -> Array:
            return np.asarray((self.model.values(points, moved(shifts)) - target) * weights)

        values = self.model.values(points, inputs)
        foot = nearest_point(error_at, (values - target) * weights, len(slots))
        if not with_jacobian:
            return values, foot.distance, None
        jacobian = self.model.linearise(points, moved(foot.shifts))[1]
        return values, foot.distance, jacobian * (weights / np.sqrt(foot.variance))[:, None]

    def may_have_other_minima(self, costs: Array, which: Array) -> Array:
        """For fits with errors in the inputs: whether those are over 2% of the inputs' range, or χ² is too large."""
        is_wide = [sigma.max(1) > 0.02 * np.ptp(self.inputs.columns[slot], 1) for slot, sigma in self.x_sigma.items()]
        return np.asarray(take(np.any(is_wide, 0), which) | ~(costs < 2 * take(self.counts, which)))

    def _counted(self, which: Array) -> Any:
        return True if self.weights is None else take(self.weights, which) != 0

    def robust_scale(self, points: Array, which: Array) -> Array:
        """Where the loss should bend, from the median error."""
        errors = np.where(self._counted(which), self.errors(points, which)[1], math.nan)
        return np.asarray(robust_scale(self.loss, errors))

    def information(self, points: Array, which: Array) -> tuple[Array, Array, Array]:
        """A Jacobian J whose JᵀJ is the Fisher information; χ²; and the variance times the degrees of freedom.

        Priors count as measurements. Constraints, like bounds, are left out.
        """
        jacobian, chi2, squares = (self._information_of_data if self.noise is None else self._information_with_noise)(
            points, which
        )
        residuals, jacobian = _with_penalties(self.priors, points, np.zeros((len(points), 0)), jacobian)
        more = (residuals**2).sum(1)
        return jacobian, chi2 + more, squares + more if self.noise is None else squares

    def _information_with_noise(self, points: Array, which: Array) -> tuple[Array, Array, Array]:
        """The mean and the spread are orthogonal, so each has rows of its own."""
        assert self.noise is not None
        (values, spread, terms, *jacobians), counted = self._likelihood(points, which, True), self._counted(which)
        if self.loss == "linear":
            of_mean, of_spread = spread**-2.0, 2 * (self._freedom(which) / spread) ** 2
        else:
            means = np.maximum(values, take(self.scale, which)[:, None])
            observed = dispersion_information(means, take(self.target, which), spread)
            # At a dispersion of 0 the observed information may be negative. The other is the expected one there.
            total, expected = (
                np.mean(each, 1, where=counted, keepdims=True) for each in (observed, (1 / means + spread) ** -2 / 2)
            )
            of_mean, of_spread = (
                1 / _off_the_edge(means + spread * means**2),
                np.where((total > 0) & (spread > 0), total, expected),
            )
        factors = (np.sqrt(np.where(counted, each, 0))[:, None] for each in (of_mean, of_spread))
        jacobian = np.concatenate([rows * factor for rows, factor in zip(jacobians, factors, strict=True)], 2)
        residuals = likelihood_residuals(terms, take(self._least_log_width, which), counted, self._freedom(which))
        gradient = (likelihood_jacobian(terms, counted, self._freedom(which), *jacobians) @ residuals[..., None])[
            ..., 0
        ]
        jacobian = np.concatenate([jacobian, self.noise.curvature_at_zero(points, gradient, jacobian, AT_ZERO)], 2)
        # Maximum likelihood takes the noise for too small, by the ratio of the degrees of freedom to the values.
        return jacobian, np.sum(terms.residual**2, 1, where=counted), take(self.counts, which) * np.ones(len(points))

    def _information_of_data(self, points: Array, which: Array) -> tuple[Array, Array, Array]:
        values, errors, jacobian = self.errors(points, which, True)
        chi2 = np.einsum("kr,kr->k", errors, errors)
        if self.loss == "linear":
            return jacobian, chi2, chi2
        scale = take(self.scale, which)[:, None]
        if self.loss in COUNT_LOSSES:
            values, target = self._masked(values, which, 0.5), take(self.target, which)
            trials = 1 if self.weights is None else take(self.weights, which) ** 2
            deviance = (trials * COUNT_LOSSES[self.loss](values, target, scale)[0] ** 2).sum(1)
            if self.loss == "poisson":
                jacobian, squares = self._information_of_counts(np.maximum(values, scale), jacobian, which)
                return jacobian, deviance, squares
            variance = np.maximum(values * (1 - values), scale)
            pearson = pearson_squares((values - target) * trials, variance * trials)
            jacobian = jacobian / np.sqrt(_off_the_edge(variance, trials))[:, None]
            return jacobian, deviance, np.sum(pearson, 1, where=self._counted(which))
        # Huber's formula for an M-estimate.
        z = (errors / scale) ** 2
        _, first, second = ROBUST_LOSSES[self.loss].rho(z)
        bends, counted = first + 2 * z * second, self._counted(which)
        curvature, spread = np.mean(bends, 1, where=counted), np.var(bends, 1, where=counted)
        few_rows = 1 + self.model.size / take(self.counts, which) * spread / curvature**2
        return jacobian, chi2, ((first * errors) ** 2).sum(1) * (few_rows / curvature) ** 2

    def _information_of_counts(self, means: Array, jacobian: Array, which: Array) -> tuple[Array, Array]:
        """Overdispersed counts get the sandwich covariance A⁻¹·B·A⁻¹, with A = JᵀJ and B = Jᵀ·dispersion·J."""
        counts, counted = take(self.target, which), self._counted(which)
        squares = np.sum(pearson_squares(counts - means, means), 1, where=counted)
        jacobian, dof = jacobian / np.sqrt(_off_the_edge(means))[:, None], take(self.counts, which) - self.model.size
        if len(k := np.flatnonzero((noise := overdispersion(squares, dof)) > 1)) and self.model.size:
            constant, growth = dispersion_line(means, counts, counted, dof)
            relative = np.maximum(constant + growth * means, 1)[k] / noise[k, None]
            norms = np.maximum(np.linalg.norm(jacobian[k], axis=2, keepdims=True), 1e-300)
            unit = np.nan_to_num(jacobian[k] / norms)
            inverse = np.linalg.pinv(unit * np.sqrt(np.nan_to_num(relative))[:, None], 1e-11)
            jacobian[k] = norms * (unit @ unit.swapaxes(1, 2) @ inverse.swapaxes(1, 2))
        return jacobian, squares

    def _log_normaliser(self, which: Array) -> Array:
        """The part of -2·log(likelihood) that no parameter changes."""
        counted, target = self._counted(which), take(self.target, which)
        weights = None if self.weights is None else take(self.weights, which)
        if self.loss == "binomial":
            return np.asarray(
                np.sum(binomial_normaliser(target, 1 if weights is None else weights**2), 1, where=counted)
            )
        if self.loss in ("poisson", "negative_binomial"):
            return np.asarray(np.sum(poisson_normaliser(target), 1, where=counted))
        logs = 0 if weights is None else np.log(np.where(counted, weights, 1)).sum(1)
        if self.correlation is not None:
            logs = logs + np.log(np.einsum("kii->ki", take(self._whitening, which))).sum(1)
        normaliser: Array = take(self.measured, which) * math.log(2 * math.pi) - 2 * logs
        return normaliser

    @np.errstate(all="ignore")
    def totals(self, points: Array, which: Array, chi2: Array | None = None) -> Totals:
        """`chi2` is that of `information`, if it is known. It spares plain least squares another evaluation."""
        measured, normaliser = take(self.measured, which), self._log_normaliser(which)
        variation = take(self.total_squares, which)
        if chi2 is not None and self.is_bare:
            squares = chi2
        elif self.noise is None:
            independent = dataclasses.replace(self, x_sigma={}, correlation=None)
            squares = (independent.errors(points, which)[1] ** 2).sum(1)
            if chi2 is None or self.priors:
                chi2 = dataclasses.replace(self, penalties=())._chi2(points, which)
        else:
            (values, spread, terms, *_), counted = self._likelihood(points, which, False), self._counted(which)
            weights = np.where(counted, 1 / spread if self.loss == "linear" else np.ones_like(spread), 0)
            weighted = dataclasses.replace(
                self, target=np.broadcast_to(take(self.target, which), weights.shape), weights=weights
            )
            squares = np.sum(((values - weighted.target) * weights) ** 2, 1, where=counted)
            variation, chi2 = weighted.total_squares, np.sum(terms.residual**2, 1, where=counted)
            normaliser = normaliser + 2 * np.sum(terms.log_width, 1, where=counted)
        return Totals(*(total * np.ones(len(points)) for total in (measured, squares, variation, chi2, normaliser)))

    def _chi2(self, points: Array, which: Array) -> Array:
        residuals = (self.errors if self.loss in ROBUST_LOSSES else self.evaluate)(points, which)[1]
        return np.asarray((residuals**2).sum(1))


def _off_the_edge(variance: Array, trials: Any = 1) -> Array:
    """The variances by which counts inform a fit.

    A fit may press a mean count against 0, or a probability against 0 or 1. Fisher's information is infinite there, but
    the parameters are free to move the other way. Such a row gets the variance of a single count.
    """
    return np.where(variance * trials < _AT_THE_EDGE, 1, variance)


def _with_penalties(
    penalties: tuple[Penalty, ...], points: Array, residuals: Array, jacobian: Any
) -> tuple[Array, Any]:
    if not penalties:
        return residuals, jacobian
    more, gradients = zip(*(penalty.residuals(points, jacobian is not None) for penalty in penalties), strict=True)
    if jacobian is not None:
        jacobian = np.concatenate([jacobian, np.stack(gradients, 2)], 2)
    return np.hstack([residuals, np.stack(more, 1)]), jacobian


def model_for(net: Net, unknowns: list[Unknown], samples: Samples) -> Model:
    is_complex = net.domain == "complex" or np.iscomplexobj(samples.target)
    complex_inputs = [column.is_complex() for column in samples.inputs]
    # The module's own call has the message for complex data in the real domain.
    if GraphModel.suits(net, unknowns) and (net.domain == "complex" or not any(complex_inputs)):
        kind = OdeModel if OdeModel.suits(net, unknowns) else GraphModel
        return kind(net, unknowns, is_complex, complex_inputs)
    return AutogradModel(net, unknowns, is_complex)


def _nearest(is_known: Array) -> Array:
    """For each place along the last axis, the last one up to it that is known, or else the first that is."""
    places = np.maximum.accumulate(np.where(is_known, np.arange(is_known.shape[-1]), -1), -1)
    return np.where(places < 0, is_known.argmax(-1)[..., None], places)


def read_problem(model: Model, samples: Samples, loss: str) -> Problems:
    """The problem as far as its noise is known. A formula for the noise is left for the caller to add."""
    slots, weights, gaps = model.net.compiled.formula.inputs, None, None
    inputs, target = Inputs.of(slots, samples.inputs, samples.batch), model.flatten(samples.target)
    if samples.sigma is not None:
        weights = 1 / model.flatten_sizes(samples.sigma)
        # An infinite sigma is a fault in the data, like any other infinite value.
        weights[weights == 0] = math.nan
    elif factors := [table for table in (samples.weights, samples.trials) if table is not None]:
        weights = np.sqrt(model.flatten_sizes(np.prod(factors, 0)))
    if model.is_complex and loss not in ("linear", *ROBUST_LOSSES):
        raise UnsupportedError(f'loss="{loss}" is for counts, which are real. Use sigma for complex data')
    if model.is_complex and (samples.noise is not None or samples.correlation is not None):
        raise UnsupportedError("a complex formula takes no covariance and no formula for sigma. Give sigma as numbers")
    if samples.x_sigma and model.outputs != 1:
        raise UnsupportedError("x_sigma needs a formula with one real result. Fit its outputs one by one")
    if samples.gaps is not None:
        # Gaps are filled from neighbours, so that whatever looks at the data's scale finds ordinary numbers.
        gaps = model.flatten_sizes(samples.gaps * 1.0) > 0
        by_output = np.take_along_axis(target.reshape(model.outputs, -1), _nearest(~gaps.reshape(model.outputs, -1)), 1)
        target = np.where(gaps & ~np.isfinite(by_output.ravel()), 0, by_output.ravel())
        weights, is_used = np.where(gaps, 0, 1.0 if weights is None else weights), samples.measured.any(1)
        neighbours = inputs.at_rows(_nearest(np.asarray(is_used))).columns
        columns = (
            np.where(np.isfinite(own), own, other) for own, other in zip(inputs.columns, neighbours, strict=True)
        )
        inputs = Inputs(tuple(columns), inputs.rows)
    correlation = samples.correlation
    if correlation is not None:
        places = model.flatten(np.arange(target.size).reshape(samples.target.shape))
        correlation = correlation[np.ix_(places, places)][None]
    names = [slot.name for slot in slots]
    return Problems(
        model,
        inputs,
        target[None],
        None if weights is None else weights[None],
        loss,
        x_sigma={names.index(name): sigma[None] for name, sigma in samples.x_sigma.items()},
        is_absolute=samples.sigma is not None or samples.noise is not None or loss not in ("linear", *ROBUST_LOSSES),
        gaps=None if gaps is None else gaps[None],
        correlation=correlation,
        covariates={name: model.flatten(table)[None] for name, table in samples.covariates.items()},
    )


def with_limits(problem: Problems) -> Problems:
    """The problem with the formula's limit in the rows where it is 0/0 at the start."""
    return dataclasses.replace(problem, inputs=problem.model.with_limits(problem.model.start, problem.inputs))


def without_zero_parts(problem: Problems) -> Problems:
    """For a real target. If the formula is real too, its imaginary parts are no data, and get no weight."""
    model, rows = problem.model, problem.inputs.rows
    if np.nan_to_num(model.values(model.start[None], problem.inputs).reshape(-1, 2, rows)[:, 1]).any():
        return problem
    weights = np.ones_like(problem.target) if problem.weights is None else problem.weights.copy()
    weights.reshape(-1, 2, rows)[:, 1] = 0
    return dataclasses.replace(problem, weights=weights)
