"""The last fit of the model that was chosen for a form: on all rows but the outliers, with standard errors."""

import math
from typing import NamedTuple

import numpy as np

from symnet.regression.forms.assessment import ROWS_FOR_CHECKS, as_a_column
from symnet.regression.forms.bodies import Model, Network
from symnet.regression.forms.form import Form
from symnet.regression.forms.judge import Judge, Judged
from symnet.regression.forms.measurements import Data, Measurements, Noises, for_other_rows, without
from symnet.regression.selection import UNBIASED, estimated
from symnet.regression.stages import Options
from symnet.regression.table import Array
from symnet.statistics.least_squares import decompose

_REWEIGHTINGS = 3


class LastFit(NamedTuple):
    """`kept` is the form without the outliers. The `judge` has it too, with the weights under which it was fitted.

    `errors` are those of the parameters, and `leverages` has the shape (targets, rows).
    """

    found: Judged
    kept: Form
    judge: Judge
    errors: Array
    leverages: Array


def refitted(judge: Judge, found: Judged, model: Model | None = None) -> Judged | None:
    """On the rows of this judge."""
    model, form = model or found.model, judge.form
    return judge.fit(model, form.measurements.noise(form.predict(model)[0], found.description.parameters))


def _as_estimates(judge: Judge, found: Judged) -> tuple[Judge, Judged]:
    """Simple numbers become estimates again, and the formula is made to estimate the mean, as for any discovery."""
    found = refitted(judge, found) or found
    if found.is_exact:
        return judge, found
    bodies = tuple(Network(estimated(b.net, b.table.column_signs), b.table) for b in found.model.networks.values())
    freed = refitted(judge, found, found.model._replace(bodies=bodies))
    # A simple number may be what settles a scale.
    if freed and _redundant(judge, freed) <= _redundant(judge, found):
        found = freed
    measurements, scales = judge.form.measurements, [noise.asinh_scale for noise in found.noises]
    is_biased = any(noise.asinh_scale < math.inf and noise.sigma > UNBIASED for noise in found.noises)
    for _ in range(_REWEIGHTINGS * is_biased):
        pairs = zip(measurements.weights, found.predicted, scales, strict=True)
        weights = [own if scale == math.inf else (scale / np.hypot(values, scale)) ** 2 for own, values, scale in pairs]
        weighted = Judge(judge.form.having(without(measurements, [()] * len(scales), weights)), judge.constraints)
        if unbiased := refitted(weighted, found):
            judge, found = weighted, unbiased
    return judge, found


def _redundant(judge: Judge, found: Judged) -> int:
    """How many of the numbers neither the data nor the constraints fix."""
    jacobian = judge.form.sample(ROWS_FOR_CHECKS, 0).jacobian(found.model, for_other_rows(found.noises))
    jacobian = np.hstack([jacobian, judge.equation_slopes(found.model, found.model, 1.0)])
    return len(jacobian) - int((decompose(jacobian).singular > 1e-6).sum())


def given_noises(measurements: Measurements, found: Noises, data: Data) -> Noises:
    """With the user's sigma in the place of the estimate."""
    noises = list(found)
    for position, (target, given) in enumerate(zip(measurements.targets, measurements.weights, strict=True)):
        if data.sets[position].has_sigma and given is not None and target.loss == "linear":
            known = float(target.table.weights[0] / math.sqrt(given[target.rows[0]]) / target.table.unit)
            # Residuals that are far larger than sigma says must not give errors that are too small.
            is_too_small = noises[position].sigma > known * (1 + 3 / math.sqrt(len(target.rows)))
            noises[position] = noises[position] if is_too_small else noises[position]._replace(sigma=known)
    return tuple(noises)


def _errors(judge: Judge, found: Judged, data: Data) -> tuple[Array, Array]:
    """The parameters' standard errors, and the leverages (targets, rows)."""
    measurements, noises = judge.form.measurements, given_noises(judge.form.measurements, found.noises, data)
    jacobian, level = judge.form.jacobian(found.model, noises), measurements.level(noises)
    if any(target.loss != "linear" for target in measurements.targets):
        residuals = measurements.residuals(found.predicted, noises)
        level = math.sqrt((residuals**2).sum() / max(measurements.count - len(jacobian), 1))
        level = {"binomial": 1.0, "poisson": max(level, 1.0)}.get(measurements.targets[0].loss, level)
    factors = decompose(
        np.hstack([jacobian, judge.equation_slopes(found.model, found.model, 1e3)]), by_differences=True
    )
    errors = level * np.sqrt(factors.inverse().diagonal())
    return found.model.split(errors)[-1], (factors.left[: jacobian.shape[1]] ** 2).sum(1).reshape(found.predicted.shape)


def last_fit(judge: Judge, found: Judged, data: Data, options: Options) -> LastFit:
    """`judge` has all rows."""
    form, found = judge.form, judge.with_usual_signs(found)
    outliers = [as_a_column(form, k, predicted, options)[1].outliers for k, predicted in enumerate(found.predicted)]
    kept = form.having(without(form.measurements, outliers))
    judge, found = _as_estimates(Judge(kept, judge.constraints), found)
    errors, leverages = _errors(judge, found, data)
    if not judge.broken(finished := judge.form.finished(found.model, found.noises)):
        found = found._replace(model=finished)
    return LastFit(found, kept, judge, errors, leverages)
