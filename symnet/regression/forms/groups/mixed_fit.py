"""Fits all groups together, as a nonlinear mixed-effects model (Lindstrom and Bates, 1990).

A number that differs by group is taken to be drawn from a normal distribution, or a log-normal one if it has one sign.
Stating a group's value then costs only as many nats as it takes to place it in that distribution, to the precision that
the group's rows give it. A group with too few rows leans on the others. The steps are Levenberg-Marquardt's, with each
group's own numbers eliminated (a Schur complement), so their cost is in proportion to the number of groups.
"""

import math
from typing import NamedTuple

import numpy as np

from symnet.regression.forms.form import Penalty, pseudo_inverse
from symnet.regression.forms.groups.form import STEP, GroupedForm
from symnet.regression.forms.groups.models import GroupedModel
from symnet.regression.forms.groups.scatter import Scatter
from symnet.regression.losses import Loss
from symnet.regression.table import PRECISION, Array

# In nats: a fit ends when a step gains less.
_TOLERANCE = 0.05
# A spread stays above this share of a typical group's standard error.
_LEAST_SPREAD = 0.03
_TRIES = 6
# A smaller share of what a group says about a number is rounding error.
_LEAST_INFORMATION = 1e-6
# A step takes about as long as the search takes to train this many networks.
_WORK_OF_A_STEP = 4


class _Linear(NamedTuple):
    """For each group: JᵀJ, Jᵀr, and rᵀr."""

    normal: Array
    gradient: Array
    squares: Array


class _Solved(NamedTuple):
    """`inverse` is that of each group's own block, and `shared` that of the block of the means and common numbers.

    `following` (groups, numbers, numbers) says how each group's numbers follow a change of those.
    """

    steps: Array
    mean_step: Array
    inverse: Array
    shared: Array
    following: Array


class MixedFit:
    """It works on `points`: the logarithm of a number that varies and has one sign, and else the number over its size.

    `precisions` are the weights of the squared deviations from the means, in the units of the squared residuals.
    `equations` are constraints that the covariances take into account.
    """

    equations: Penalty | None = None

    def __init__(self, form: GroupedForm, model: GroupedModel, scatter: Scatter) -> None:
        self.form, self.model, self.scatter, self.work = form, model, scatter, 0.0
        numbers, self._own = model.numbers, np.flatnonzero(model.varies)
        self._is_log = model.varies & ~model.is_exponent & (numbers * numbers[0] > 0).all(0)
        self._sizes = np.where(self._is_log, np.sign(numbers[0]), model.sizes)
        self._bounds = form.form.bounds(model.template)
        self.points = np.where(self._is_log, np.log(abs(numbers)), numbers / self._sizes)
        self._means = np.median(self.points[:, self._own], axis=0)
        self._linearise()
        self._known_variance = float(any(Loss(target.loss).is_likelihood for target in form.measurements.targets))
        used = np.minimum(form.counts, len(self._own)).sum() + (~model.varies).sum()
        self.variance = self._variance(max(form.counts.sum() - used, form.counts.sum() / 3))
        # A group whose own fit has run away must not set the spread.
        spreads = 1.5 * np.quantile(abs(self._deviations(self.points, self._means)), 0.7, axis=0)
        errors = self.variance / (np.median(np.einsum("gii->gi", self._linear.normal), axis=0)[self._own] + 1e-300)
        is_open = np.median(form.counts) <= len(self._own) + 1 and not spreads.all()
        self.precisions = self.variance / (spreads**2 + np.minimum(4 * errors, 1) + 0.1 * is_open)

    def _variance(self, freedom: float) -> float:
        return max(float(self._linear.squares.sum()) / max(freedom, 0.5), PRECISION**2, self._known_variance)

    def _numbers(self, points: Array) -> Array:
        return np.asarray((np.where(self._is_log, np.exp(points), points) * self._sizes).clip(*self._bounds))

    @property
    def units(self) -> Array:
        """The derivatives (groups, numbers) of the numbers by the points."""
        return np.where(self._is_log, self.model.numbers, self._sizes)

    def _deviations(self, points: Array, means: Array) -> Array:
        return np.asarray(points[:, self._own] - means)

    def _linearise(self) -> None:
        form = self.form
        self.predicted, self.slopes = form.slopes(self.model, self.scatter, self.units)
        residuals = form.residuals(self.predicted, self.scatter)
        normal = form.sums(np.einsum("itr,jtr->ijr", self.slopes, self.slopes)).transpose(2, 0, 1)
        self._linear = _Linear(normal, form.sums((self.slopes * residuals).sum(1)).T, form.sums((residuals**2).sum(0)))
        self.work += _WORK_OF_A_STEP

    def _breaches(self, penalty: Penalty, numbers: Array) -> tuple[Array, Array]:
        """The residuals (batch, groups, residuals) of the constraints, and which of them count."""
        found, is_one_sided = penalty(self.model.template, np.vstack(list(numbers / self.model.scales)))
        found = found.reshape(*numbers.shape[:2], -1)
        return found, ~(is_one_sided & (found[0] > 0))

    def _penalised(self, penalty: Penalty | None) -> _Linear:
        if not penalty:
            return self._linear
        count = len(self._sizes)
        steps = np.eye(count + 1, count, -1)[:, None] * STEP * self.units
        found, counts = self._breaches(penalty, self.model.numbers + steps)
        residuals, slopes = found[0] * counts, np.nan_to_num((found[1:] - found[0]) / STEP * counts)
        more = np.einsum("igr,jgr->gij", slopes, slopes), (slopes * residuals).sum(-1).T, (residuals**2).sum(-1)
        return _Linear(*map(np.add, self._linear, more))

    def _solve(self, linear: _Linear, damping: float = 0.0) -> _Solved:
        own, count, precisions = self._own, len(self._sizes), np.broadcast_to(self.precisions, self._shape)
        is_common, places = ~self.model.varies, np.arange(len(own))
        normal = linear.normal * (1 + (damping + 1e-12) * np.eye(count))
        pulls = precisions * self._deviations(self.points, self._means)
        inverse = np.linalg.inv(normal[:, own][:, :, own] + (precisions + 1e-300)[..., None] * np.eye(len(own)))
        coupling, shared = normal[:, own] * is_common, normal.sum(0) * np.outer(is_common, is_common)
        coupling[:, places, own], shared[own, own] = -precisions, precisions.sum(0)
        gradient = linear.gradient.sum(0)
        gradient[own] = -pulls.sum(0)
        alone, follows = -(inverse @ (linear.gradient[:, own] + pulls)[..., None])[..., 0], -inverse @ coupling
        shared = pseudo_inverse(shared + np.einsum("gvi,gvj->ij", coupling, follows), ridge=1e-11)
        step = -shared @ (gradient + np.einsum("gvi,gv->i", coupling, alone))
        following = np.tile(np.eye(count), (len(normal), 1, 1))
        following[:, own] = follows
        steps = following @ step
        steps[:, own] += alone
        return _Solved(steps, step[own], inverse, shared, following)

    @property
    def _shape(self) -> tuple[int, int]:
        return len(self.form), len(self._own)

    def _pull(self, points: Array, means: Array) -> float:
        return float((self.precisions * self._deviations(points, means) ** 2).sum())

    def _determined(self, solved: _Solved) -> Array:
        """For each group's own number, the share of its value that comes from the group's rows."""
        return np.asarray((1 - np.einsum("gii->gi", solved.inverse) * self.precisions).clip(0, 1))

    def _estimate_spreads(self) -> float:
        """One round of MacKay's fixed-point iteration (1992). It gives about the nats by which they were off."""
        used = self._determined(self._solve(self._linear)).sum(0)
        before = self.variance / self.precisions
        self.variance = self._variance(self.form.counts.sum() - used.sum() - (~self.model.varies).sum())
        variances = (self._deviations(self.points, self._means) ** 2).sum(0) / (used * (1 - 1 / len(self.form)) + 1e-9)
        information = np.median(np.einsum("gii->gi", self._linear.normal), axis=0)[self._own] + 1e-300
        self.precisions = np.minimum(self.variance / (variances + 1e-300), information / _LEAST_SPREAD**2)
        return float(used @ np.log(self.variance / self.precisions / before) ** 2) / 4

    def descend(self, steps: int, penalty: Penalty | None = None, *, learns: bool = True) -> bool:
        """Whether the fit is finite. It estimates the spreads as it goes if it `learns`."""
        damping, off = 1e-4, math.inf if learns else 0.0
        for _ in range(steps):
            linear = self._penalised(penalty)
            cost = before = linear.squares.sum() + self._pull(self.points, self._means)
            if not np.isfinite([cost, linear.normal.sum(), self.precisions.sum()]).all():
                return False
            for _ in range(_TRIES if len(self._sizes) else 0):
                solved = self._solve(linear, damping)
                points, means = self.points + solved.steps, self._means + solved.mean_step
                numbers = self._numbers(points)
                points = np.where(self._is_log, points, numbers / self._sizes)
                squares = (self.form.residuals(self.form.predict(self.model, numbers[None]), self.scatter) ** 2).sum()
                squares += (np.multiply(*self._breaches(penalty, numbers[None])) ** 2).sum() if penalty else 0
                if (trial := squares + self._pull(points, means)) <= before:
                    self.points, self._means, self.model = points, means, self.model._replace(numbers=numbers)
                    cost, damping = trial, damping / 20
                    self._linearise()
                    break
                if trial < before + 0.1 * _TOLERANCE * self.variance:
                    break
                damping = max(30 * damping, 1e-4)
            gain = (before - cost) / (2 * self.variance)
            off = self._estimate_spreads() if learns else 0.0
            if gain < _TOLERANCE * (1 if learns else 0.02) and off < 4 * _TOLERANCE:
                break
        return bool(np.isfinite([self._linear.normal.sum(), self.precisions.sum()]).all())

    def rescatter(self, scatter: Scatter) -> None:
        """Carry on under another noise model, with the same spreads."""
        before, self.scatter = self._linear.squares.sum(), scatter
        self._linearise()
        ratio = 1.0 if self._known_variance else (self._linear.squares.sum() + 1e-300) / (before + 1e-300)
        self.variance, self.precisions = max(self.variance * ratio, PRECISION**2), self.precisions * ratio

    def _covariance(self, solved: _Solved) -> Array:
        covariance = solved.following @ solved.shared @ solved.following.transpose(0, 2, 1)
        covariance[:, self._own[:, None], self._own] += solved.inverse
        return np.asarray(covariance)

    def scores(self) -> tuple[Array, Array, Array]:
        """If a common number were free in one group: its changes and the falls of the squares (groups, numbers).

        The third array has each group's squares.
        """
        normal, gradient, squares = self._linear
        solved, whole = self._solve(self._linear), np.einsum("gii->gi", normal)
        scores = gradient + np.einsum("gij,gj->gi", normal, solved.steps)
        information = whole - np.einsum("gii->gi", normal @ self._covariance(solved) @ normal)
        steps = np.where(information > _LEAST_INFORMATION * whole, -scores / information, 0)
        return steps * self.units, -steps * scores, squares

    def summary(self) -> "Summary":
        solved, deviations = self._solve(self._penalised(self.equations)), self._deviations(self.points, self._means)
        precisions = np.broadcast_to(self.precisions, self._shape)
        own = np.einsum("gii->gi", solved.inverse)
        gains = np.zeros(len(self._sizes))
        # The Savage-Dickey ratio: the density of no deviation at all, before the data and after.
        gains[self._own] = (deviations**2 / (self.variance * own) + np.log(own * precisions)).sum(0) / 2
        means = self.points[0].copy()
        means[self._own] = self._means
        return Summary(
            nats=float(-(np.linalg.slogdet(solved.inverse)[1].sum() + np.log(precisions).sum()) / 2),
            inflation=math.sqrt(1 + self._pull(self.points, self._means) / (self._linear.squares.sum() + 1e-300)),
            used=self._determined(solved).sum(1),
            gains=gains,
            means=self._numbers(means),
            covariance=self._covariance(solved),
        )


class Summary(NamedTuple):
    """What a fit says about the groups' own numbers.

    Attributes:
        nats: What it costs to state them to their precision.
        inflation: What multiplies the residuals' size once their deviations from the means count too.
        used: For each group, how many degrees of freedom they take up.
        gains: For each number, about how many nats are gained by letting it differ.
        means: Each number's typical value.
        covariance: For each group, that of its points, over the variance of the residuals.
    """

    nats: float
    inflation: float
    used: Array
    gains: Array
    means: Array
    covariance: Array
