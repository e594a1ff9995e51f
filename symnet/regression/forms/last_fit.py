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
from symnet.regression.table import EXACT, Array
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
        return judge, _with_zeros(judge.form, found)
    bodies = tuple(Network(estimated(b.net, b.table.column_signs), b.table) for b in found.model.networks.values())
    freed = refitted(judge, found, found.model._replace(bodies=bodies))
    # A simple number may be what settles a scale.
    if freed and _redundant(_slopes(judge, freed.model, found)) <= _redundant(_slopes(judge, found.model, found)):
        found = freed
    if len(found.model.parameters):
        found = refitted(judge, found, _with_weights_that_matter(judge, found)) or found
    measurements, scales = judge.form.measurements, [noise.asinh_scale for noise in found.noises]
    is_biased = any(noise.asinh_scale < math.inf and noise.sigma > UNBIASED for noise in found.noises)
    for _ in range(_REWEIGHTINGS * is_biased):
        pairs = zip(measurements.weights, found.predicted, scales, strict=True)
        weights = [own if scale == math.inf else (scale / np.hypot(values, scale)) ** 2 for own, values, scale in pairs]
        weighted = Judge(judge.form.having(without(measurements, [()] * len(scales), weights)), judge.constraints)
        if unbiased := refitted(weighted, found):
            judge, found = weighted, unbiased
    return judge, found


def _with_zeros(form: Form, found: Judged) -> Judged:
    """In an exact fit, a parameter that is 0 comes out as rounding error."""
    for is_own in np.eye(len(found.model.parameters) * (not form.written.has_equations), dtype=bool):
        model = found.model._replace(parameters=np.where(is_own, 0.0, found.model.parameters))
        if np.allclose(form.predict(model)[0], found.predicted, rtol=EXACT, atol=0):
            found = found._replace(model=model)
    return found


def _slopes(judge: Judge, model: Model, like: Judged) -> Array:
    """Of the residuals, and of the constraints that are equations."""
    jacobian = judge.form.sample(ROWS_FOR_CHECKS, 0).jacobian(model, for_other_rows(like.noises))
    return np.hstack([jacobian, judge.equation_slopes(model, like.model, 1e3)])


def _redundant(slopes: Array) -> int:
    """How many of the numbers neither the data nor the constraints fix."""
    return len(slopes) - int((decompose(slopes).singular > 1e-7).sum())


def _with_weights_that_matter(judge: Judge, found: Judged) -> Model:
    """A weight may be 1 only by chance. It is fitted again if taking it as known would shrink a parameter's error."""
    model = found.model._replace(bodies=tuple(b.loosened(exponents=False) for b in found.model.networks.values()))
    slopes, count = _slopes(judge, model, found), len(model.parameters)
    *own, parameters = model.split(np.arange(len(slopes)))
    is_new = [
        np.array([place not in found.model.networks[k].free for place in body.free], bool)
        for k, body in model.networks.items()
    ]
    kept = [*np.concatenate([rows[~new] for rows, new in zip(own, is_new, strict=True)]), *parameters]

    def variances(rows: list[int]) -> Array:
        return decompose(slopes[rows], by_differences=True).inverse().diagonal()[-count:]

    for unknown, new in enumerate(is_new):
        for position in np.flatnonzero(new)[::-1].tolist():
            wider = [own[unknown][position], *kept]
            if (
                _redundant(slopes[wider]) <= _redundant(slopes[kept])
                and (variances(wider) > 1.3 * variances(kept)).any()
            ):
                kept = wider
            else:
                body = model.networks[unknown]
                model = model.having(unknown, body.moved(body.start, fixed=position))
    return model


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


def neighbours(fit: LastFit) -> list[Judged]:
    """If some constraints are equations: the model moved a little in each direction that they leave open."""
    model = fit.found.model
    sizes = fit.judge.form.sizes(model)
    slopes = fit.judge.equation_slopes(model, model, 1.0) * sizes[:, None]
    if not slopes.size or fit.found.is_exact:
        return []
    directions, strengths, _ = np.linalg.svd(slopes)
    steps = [0 * sizes, *(1e-6 * sizes * directions.T[np.count_nonzero(strengths > 1e-4) :])]
    return [fit.found._replace(model=model.moved(model.numbers + step)) for step in steps]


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
