"""The last fit of the chosen model: on all groups, without outliers, and with each group's constants its own."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import sympy

from symnet.regression.forms.assessment import as_a_column
from symnet.regression.forms.constraints import penalty
from symnet.regression.forms.groups.departures import Departure, departures
from symnet.regression.forms.groups.form import GroupedForm
from symnet.regression.forms.groups.judge import STEPS, GroupJudge, JudgedGroups
from symnet.regression.forms.groups.mixed_fit import MixedFit
from symnet.regression.forms.groups.separate_fits import SeparateFits
from symnet.regression.forms.last_fit import given_noises
from symnet.regression.forms.measurements import Data, Measurements, without
from symnet.regression.losses import Loss
from symnet.regression.selection import UNBIASED
from symnet.regression.stages import Options
from symnet.regression.table import Array

# In the last fit, the distribution of a constant counts as ten times as wide, so that it biases no estimate.
_RELEASED = 0.01
# A row of a higher leverage has no residual to speak of.
_MOST_LEVERAGE = 0.95
_ROWS_TO_DECIDE_AGAIN = 50_000


class LastFit(NamedTuple):
    """`mixed` is without the `outliers`, which are rows for each target. Each group has its `covariances`.

    In `evened`, each residual is scaled to a typical group's noise and to no leverage, so that the usual tests apply.
    """

    found: JudgedGroups
    mixed: MixedFit
    outliers: list[Array]
    leverages: Array
    evened: Measurements
    covariances: Array
    freedom: float
    departures: dict[int, Departure]


def on_all_groups(
    judge: GroupJudge, found: JudgedGroups, searched: Array, *, decides: bool = False
) -> JudgedGroups | None:
    """From a model of the groups `searched`. If it `decides`, it finds out again which numbers differ."""
    numbers = np.tile(found.summary.means, (len(judge.form), 1))
    numbers[searched] = found.model.numbers
    model, _ = SeparateFits(judge.form, np.random.default_rng(0)).fitted(found.model._replace(numbers=numbers))
    whole = judge.first_fit(model)
    if whole and decides and len(judge.form.codes) <= _ROWS_TO_DECIDE_AGAIN and not whole.is_exact:
        free = judge.fit(whole.model._replace(varies=np.ones_like(model.varies)), whole.scatter)
        whole = min(whole, judge.tied(free or whole), key=lambda each: each.length)
    return whole and judge.finished(whole)


def _released(judge: GroupJudge, found: JudgedGroups) -> MixedFit:
    """Each group's constants come from its own rows, unless it has too few."""
    fit = MixedFit(judge.form, found.model, found.scatter)
    fit.descend(STEPS)
    fit.precisions = fit.precisions * np.where(judge.form.counts > found.model.varies.sum(), _RELEASED, 1)[:, None]
    if not (fit.descend(3 * STEPS, learns=False) and judge.enforce(fit)):
        fit = MixedFit(judge.form, found.model, found.scatter)
    checks = [each.at(fit.model.member(0)) for each in judge.constraints if each.kind is sympy.Eq]
    fit.equations = penalty(checks, 1e3) if checks else None
    return fit


def _leverages(fit: MixedFit) -> Array:
    return np.asarray(np.einsum("itr,rij,jtr->tr", fit.slopes, fit.summary().covariance[fit.form.codes], fit.slopes))


def _evened(measurements: Measurements, fit: MixedFit, scales: Sequence[float], data: Data) -> Measurements:
    values, leverages = measurements.values.copy(), _leverages(fit)
    for k, (target, scale) in enumerate(zip(measurements.targets, scales, strict=True)):
        if not Loss(target.loss).is_likelihood:
            factors = 1.0 if data.sets[k].has_sigma else fit.scatter.factors[k, fit.form.codes]
            scale = min(scale, 1e6 * abs(target.table.target).max())
            own, predicted = np.arcsinh(values[k] / scale), np.arcsinh(fit.predicted[k] / scale)
            values[k] = scale * np.sinh(predicted + (own - predicted) * factors / np.sqrt(abs(1 - leverages[k])))
            values[k, leverages[k] > max(_MOST_LEVERAGE, np.median(leverages[k, target.rows]))] = math.nan
    return measurements.having(values)


def _variance(fit: MixedFit, data: Data) -> tuple[float, float]:
    """Of the residuals, and its degrees of freedom. A given sigma counts, unless the groups' scatter contradicts it."""
    measurements, noises = fit.form.measurements, fit.scatter.noises
    ratios = [new.sigma / old.sigma for new, old in zip(given_noises(measurements, noises, data), noises, strict=True)]
    if 1 not in ratios and not np.ptp(fit.scatter.factors):
        return float(measurements.level(noises) * np.mean(ratios)) ** 2, math.inf
    return fit.variance, max(measurements.count - float(_leverages(fit).sum()), 1)


def _departures_with_outliers(judge: GroupJudge, found: JudgedGroups, outliers: list[Array]) -> dict[int, Departure]:
    """What looks like an outlier may be the row that shows a group's other value best."""
    pairs = zip(judge.form.measurements.targets, found.scatter.noises, strict=True)
    rows = np.concatenate([*outliers, *(target.rows[list(noise.outliers)] for target, noise in pairs)])
    if not len(rows):
        return {}
    noises = tuple(noise._replace(outliers=()) for noise in found.scatter.noises)
    fit = _released(judge, found._replace(scatter=found.scatter._replace(noises=noises)))
    return {group: each for group, each in departures(fit, _leverages(fit)).items() if group in judge.form.codes[rows]}


def last_fit(judge: GroupJudge, found: JudgedGroups, data: Data, options: Options) -> LastFit:
    """With relative noise it estimates the mean, as for any discovery."""
    form, fit, scatter = judge.form, _released(judge, found), found.scatter
    measurements = form.measurements
    evened = form.form.having(_evened(measurements, fit, scatter.scales, data))
    outliers = [
        target.rows[list(as_a_column(evened, k, fit.predicted[k], options)[1].outliers)]
        for k, target in enumerate(evened.measurements.targets)
    ]
    weights = [
        (scale / np.hypot(values, scale)) ** 2 if scale < math.inf and sigma > UNBIASED else own
        for own, values, (_, scale, sigma, _) in zip(measurements.weights, fit.predicted, scatter.noises, strict=True)
    ]
    departing = _departures_with_outliers(judge, found, outliers)
    judge = judge.on(GroupedForm(form.form.having(without_rows(measurements, outliers, weights)), form.codes))
    if (last := judge.first_fit(found.model)) and (last := judge.finished(last)):
        fit = _released(judge, last)
    variance, freedom = _variance(fit, data)
    covariances = variance * fit.summary().covariance * fit.units[:, None] * fit.units[..., None]
    found = found._replace(model=fit.model, predicted=fit.predicted)
    leverages, values = _leverages(fit), _evened(measurements, fit, scatter.scales, data)
    departing = ({} if found.is_exact else departures(fit, leverages)) | departing
    return LastFit(found, fit, outliers, leverages, values, covariances, freedom, departing)


def without_rows(measurements: Measurements, rows: Sequence[Array], weights: Any = None) -> Measurements:
    places = [np.flatnonzero(np.isin(each.rows, own)) for each, own in zip(measurements.targets, rows, strict=True)]
    return without(measurements, places, weights)
