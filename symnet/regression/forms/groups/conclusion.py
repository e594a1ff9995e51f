"""From the finished search of some groups to a result for all: the last fit, the errors and the status."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import sympy
from scipy import special

from symnet.compiler.frontend.leaves import listing
from symnet.errors import SymnetValueError
from symnet.fitting.plots import label_text
from symnet.regression.conclusion import Assessment, closing_remarks, message_of
from symnet.regression.forms.assessment import CONTRADICTED, as_a_column, assessed
from symnet.regression.forms.groups.form import GroupedForm
from symnet.regression.forms.groups.judge import STEPS, GroupJudge, Judged
from symnet.regression.forms.groups.labels import GroupSchema, Labels
from symnet.regression.forms.groups.mixed_fit import MixedFit
from symnet.regression.forms.groups.results import GroupedDiscovery, GroupedJointResult, Uncertainty
from symnet.regression.forms.groups.search import GroupSearch
from symnet.regression.forms.groups.separate_fits import SeparateFits
from symnet.regression.forms.groups.writing import Formulas, write
from symnet.regression.forms.last_fit import given_noises
from symnet.regression.forms.measurements import Data, Measurements, without
from symnet.regression.forms.results import FoundForm
from symnet.regression.forms.search import front
from symnet.regression.losses import Loss
from symnet.regression.results import Front
from symnet.regression.selection import RIVAL_NATS, UNBIASED
from symnet.regression.stages import Options
from symnet.regression.table import EXACT, Array
from symnet.regression.validation import by_leverages
from symnet.statistics.likelihoods import MEDIAN_DEVIATION
from symnet.statistics.residuals import find_pattern

_REFITTED, _MOST_RIVALS, _MOST_ON_THE_FRONT, _ROWS_TO_DECIDE_AGAIN = 3, 3, 6, 50_000
# In the last fit, the distribution of a constant counts as ten times as wide, so that it biases no estimate.
_RELEASED = 0.01
# A row of a higher leverage has no residual to speak of.
_MOST_LEVERAGE = 0.95
# A group is an exception if it scatters this many times as much as a typical one, by this many deviations among them.
_MORE_SCATTER, _DEVIATIONS = 2.5, 3.5
# For each number of a formula, so many rows must be left over to confirm it.
_SPARE_ROWS = 5
_FALSE_ALARMS, _GROUPS_TESTED = 0.002, 20


def _on_all_groups(judge: GroupJudge, found: Judged, searched: Array, *, decides: bool = False) -> Judged | None:
    """From a model of the groups `searched`. If it `decides`, it finds out again which numbers differ."""
    numbers = np.tile(found.summary.means, (len(judge.form), 1))
    numbers[searched] = found.model.numbers
    model, _ = SeparateFits(judge.form, np.random.default_rng(0)).fitted(found.model._replace(numbers=numbers))
    whole = judge.first_fit(model)
    if whole and decides and len(judge.form.codes) <= _ROWS_TO_DECIDE_AGAIN and not whole.is_exact:
        free = judge.fit(whole.model._replace(varies=np.ones_like(model.varies)), whole.scatter)
        whole = min(whole, judge.tied(free or whole), key=lambda each: each.length)
    return whole and judge.finished(whole)


def _released(judge: GroupJudge, found: Judged) -> MixedFit:
    """Each group's constants come from its own rows, unless it has too few."""
    fit = MixedFit(judge.form, found.model, found.scatter)
    fit.descend(STEPS)
    fit.precisions = fit.precisions * np.where(judge.form.counts > found.model.varies.sum(), _RELEASED, 1)[:, None]
    if not (fit.descend(3 * STEPS, learns=False) and judge.enforce(fit)):
        fit = MixedFit(judge.form, found.model, found.scatter)
    return fit


def _leverages(fit: MixedFit) -> Array:
    return np.asarray(np.einsum("itr,rij,jtr->tr", fit.slopes, fit.summary().covariance[fit.form.codes], fit.slopes))


def _studentised(measurements: Measurements, fit: MixedFit, scales: Sequence[float], data: Data) -> Measurements:
    """With each residual scaled to a typical group's noise and to no leverage, so that the usual tests apply."""
    values, leverages = measurements.values.copy(), _leverages(fit)
    for k, (target, scale) in enumerate(zip(measurements.targets, scales, strict=True)):
        if not Loss(target.loss).is_likelihood:
            factors = 1.0 if data.sets[k].has_sigma else fit.scatter.factors[k, fit.form.codes]
            scale = min(scale, 1e6 * abs(target.table.target).max())
            own, predicted = np.arcsinh(values[k] / scale), np.arcsinh(fit.predicted[k] / scale)
            values[k] = scale * np.sinh(predicted + (own - predicted) * factors / np.sqrt(abs(1 - leverages[k])))
            values[k, leverages[k] > max(_MOST_LEVERAGE, np.median(leverages[k, target.rows]))] = math.nan
    return measurements.having(values)


def _last_fit(judge: GroupJudge, found: Judged, data: Data, options: Options) -> tuple[MixedFit, list[Array]]:
    """Without the outliers, whose rows it gives for each target. It estimates the mean, as for any discovery."""
    form, fit, noises = judge.form, _released(judge, found), found.scatter.noises
    evened = form.form.having(_studentised(form.measurements, fit, [noise.asinh_scale for noise in noises], data))
    outliers = [
        target.rows[list(as_a_column(evened, k, fit.predicted[k], options)[1].outliers)]
        for k, target in enumerate(evened.measurements.targets)
    ]
    weights = [
        (scale / np.hypot(values, scale)) ** 2 if scale < math.inf and sigma > UNBIASED else own
        for own, values, (_, scale, sigma, _) in zip(form.measurements.weights, fit.predicted, noises, strict=True)
    ]
    places = [
        np.searchsorted(target.rows, own) for target, own in zip(form.measurements.targets, outliers, strict=True)
    ]
    judge = judge.on(type(form)(form.form.having(without(form.measurements, places, weights)), form.codes))
    last = judge.first_fit(found.model)
    return _released(judge, last) if last else fit, outliers


def _variance(fit: MixedFit, data: Data) -> tuple[float, float]:
    """Of the residuals, and its degrees of freedom. A given sigma counts, unless the groups' scatter contradicts it."""
    measurements, noises = fit.form.measurements, fit.scatter.noises
    if all(each.has_sigma for each in data.sets) and not np.ptp(fit.scatter.factors):
        given = given_noises(measurements, noises, data)
        if given != noises:
            return float(
                np.mean(
                    [measurements.level(noises) * new.sigma / old.sigma for new, old in zip(given, noises, strict=True)]
                )
                ** 2
            ), math.inf
    return fit.variance, max(measurements.count - float(_leverages(fit).sum()), 1)


def _exceptions(form: GroupedForm, fit: MixedFit, outliers: Sequence[Array]) -> dict[int, float]:
    """The groups that scatter far more than others or show a pattern, with their scatter over a typical one's."""
    residuals = fit.form.measurements.residuals(fit.predicted, fit.scatter.noises)
    freedoms = fit.form.counts - form.sums(_leverages(fit).sum(0))
    sizes = np.sqrt(form.sums((residuals**2).sum(0)) / np.maximum(freedoms, 0.5)) + EXACT
    known = freedoms >= min(2, freedoms.max())
    ratios = sizes / np.sort(sizes[known])[(known.sum() - 1) // 2]
    spread = np.sort(abs(np.log(ratios[known])))[(known.sum() - 1) // 2] / MEDIAN_DEVIATION
    is_apart = known & (freedoms > 0.9) & (ratios > _MORE_SCATTER) & (np.log(ratios) > _DEVIATIONS * spread)
    is_apart &= special.chdtrc(freedoms, freedoms * ratios**2 / 2) < _FALSE_ALARMS / len(form)
    counts = np.bincount(form.codes[np.concatenate(outliers)], minlength=len(form))
    is_apart |= (counts > 2) & (counts > form.counts / 5)
    for group in np.argsort(-ratios)[:_GROUPS_TESTED].tolist():
        for own, values in zip(residuals, fit.form.measurements.values, strict=True) if ratios[group] > 1.2 else ():
            rows = form.rows(group)[~np.isnan(values[form.rows(group)])]
            chance = _FALSE_ALARMS / min(len(form), _GROUPS_TESTED)
            is_apart[group] |= bool(find_pattern(own[rows], form.measurements.columns[:, rows], false_alarms=chance))
    return {group: float(ratios[group]) for group in np.flatnonzero(is_apart).tolist()}


def _doubts(
    search: GroupSearch, form: GroupedForm, found: Judged, exceptions: dict[int, float], labels: Labels
) -> Iterator[str]:
    free, best = search.judge.unconstrained, search.models[0]
    if (
        free
        and free.length < best.length
        and free.misfit < best.misfit - CONTRADICTED
        and search.judge.pattern(best, 0.01)
    ):
        texts = listing(list(dict.fromkeys(repr(each.text) for each in search.judge.broken(free.model))))
        yield f"the data contradict the constraint {texts}: a formula that breaks it fits far better"
    varies = found.model.varies
    spare = int(np.maximum(form.counts - varies.sum(), 0).sum() - (~varies).sum())
    if spare < (3 if found.is_exact else _SPARE_ROWS * len(varies)):
        yield f"not confirmed: the groups' constants leave {max(spare, 0)} rows to test the formula, which is too few"
    elif exceptions:
        names, is_one = listing([label_text(labels.groups[group]) for group in exceptions]), len(exceptions) == 1
        subject = f"group {names}" if is_one else f"groups {names}"
        ratio = f"{'' if is_one else 'up to '}{max(exceptions.values()):.2g}"
        miss = f": it misses by {ratio} times as much as in a typical group" * (max(exceptions.values()) > 1.2)
        yield f"only approximate: the formula may not hold in {subject}{miss}"


def _remarks(form: GroupedForm, found: Judged) -> Iterator[str]:
    if not found.model.varies.any():
        yield "no number differs by group"
    elif count := int((form.counts <= found.model.varies.sum()).sum()):
        yield f"in {count} of the groups there are too few rows, so the other groups help to set the constants"


class _Writer:
    """Makes the formulas of a result from models of all groups."""

    def __init__(self, form: GroupedForm, data: Data, labels: Labels) -> None:
        self._form, self._data, self._labels = form, data, labels

    def formulas(self, found: Judged) -> Formulas:
        schemas = [each.schema for each in self._data.sets]
        taken = [*self._labels.columns, *(each.target_name for each in schemas), *schemas[0].positions]
        return write(
            self._form.form.written, found.model, [*taken, *map(str, schemas[0].symbols)], exact=found.is_exact
        )

    def by_name(self, found: Judged, table: Array) -> dict[str, Any]:
        """The form's parameters and the numbers that differ, from a table (groups, numbers)."""
        columns = zip(self.formulas(found).symbols, found.model.varies, table.T, strict=True)
        named = (
            (each, varies, own) for each, varies, own in columns if varies or each in self._form.form.written.parameters
        )
        return dict(sorted((each.name, own if varies else float(own[0])) for each, varies, own in named))

    def found(self, found: Judged, above: float, target: int | None) -> FoundForm:
        """For one target, or with None for all."""
        formulas, measurements = self.formulas(found), self._form.measurements
        numbers = found.model.numbers * formulas.signs
        constants = {
            each: own for each, own in zip(formulas.symbols, numbers.T, strict=True) if each not in formulas.values
        }
        constants = dict(sorted(constants.items(), key=lambda item: item[0].name))
        exprs, losses = (
            list(map(formulas.shown, formulas.exprs)),
            np.nanmean((found.predicted - measurements.values) ** 2, axis=1),
        )
        return FoundForm(
            exprs if target is None else exprs[target],
            found.description.size,
            float(losses.mean() if target is None else losses[target]),
            above,
            _schema=GroupSchema(**vars(self._data.sets[target or 0].schema), labels=self._labels, constants=constants),
            functions={name: formulas.shown(each) for name, each in formulas.functions.items()},
            params=self.by_name(found, numbers),
        )


def _ranges(form: GroupedForm, found: Judged, functions: Sequence[str]) -> dict[str, dict[sympy.Expr, Any]]:
    """Of each unknown's arguments, over all groups."""
    by_group = [
        form.member(group).arguments(found.model.member(group)) for group in range(len(form) if functions else 0)
    ]
    ranges = {}
    for name in functions:
        points = np.hstack([each[form.form.names.index(name)] for each in by_group])
        pairs = zip(form.form.written.arguments(name), points, strict=True)
        ranges[name] = {each: (float(own.min()), float(own.max())) for each, own in pairs if each.free_symbols}
    return ranges


def _assessments(
    form: GroupedForm, found: Judged, fit: MixedFit, outliers: Sequence[Array], data: Data, options: Options
) -> Iterator[Assessment]:
    """By the rules for any discovery, on the studentised residuals."""
    evened = _studentised(form.measurements, fit, [noise.asinh_scale for noise in found.scatter.noises], data)
    places = [np.flatnonzero(np.isin(target.rows, own)) for target, own in zip(evened.targets, outliers, strict=True)]
    whole, kept = form.form.having(evened), form.form.having(without(evened, places))
    codes = np.full(len(data.sets[0].target), -1)
    codes[data.rows] = form.codes
    for k, dataset in enumerate(data.sets):
        target = dataset.target.copy()
        target[data.rows] = evened.values[k]
        sets = [dataset._replace(target=target)] * len(data.sets)
        assessment = assessed(whole, kept, found.model.member(0), Data(sets, data.rows), k, fit.predicted[k], options)
        residuals = np.full(len(target), math.nan)
        residuals[data.rows] = dataset.target[data.rows] - fit.predicted[k]
        rows = assessment.rows._replace(
            columns=np.vstack([dataset.columns, codes]), target=dataset.target, residuals=residuals
        )
        yield assessment._replace(rows=rows)


def _validation(form: GroupedForm, fit: MixedFit, position: int) -> Any:
    """The linear model gets the mean of a row's group, without that row, as one more column."""
    rows, table, _, loss = fit.form.measurements.targets[position]
    codes = form.codes[rows]
    sums, counts = np.bincount(codes, table.target)[codes], np.bincount(codes)[codes]
    means = np.where(counts > 1, (sums - table.target) / np.maximum(counts - 1, 1), table.target.mean())
    given = form.measurements.weights[position]
    table = type(table).of(np.vstack([table.columns, means]), table.target, None if given is None else given[rows])
    return by_leverages(table, Loss(loss), fit.predicted[position, rows], _leverages(fit)[position, rows])


def conclude(
    search: GroupSearch, searched: Array, form: GroupedForm, labels: Labels, data: Data, options: Options, stopped: str
) -> GroupedDiscovery | GroupedJointResult:
    """`form` has all rows, and `searched` are the groups of the search."""
    judge, ranked, points = search.judge.on(form), search.models, front(search.models)
    points = [each for each in points if each.description.size < ranked[0].description.size][-_MOST_ON_THE_FRONT:]
    if form is not search.form:
        near = [each for each in ranked[:_REFITTED] if each.length < ranked[0].length + 5 * RIVAL_NATS]
        refitted = [whole for each in near if (whole := _on_all_groups(judge, each, searched, decides=True))]
        others = (_on_all_groups(judge, each, searched) for each in ranked[len(near) :])
        if not (refitted := refitted or list(filter(None, [next(filter(None, others), None)]))):
            raise SymnetValueError("no formula that was found has a value on every row. Search for longer")
        ranked = sorted(refitted, key=lambda each: each.length)
        points = [whole for each in points if (whole := _on_all_groups(judge, each, searched))]
    best, rivals = ranked[0], []
    for other in ranked[1:]:
        is_near = other.length < best.length + RIVAL_NATS and len(rivals) < _MOST_RIVALS
        if is_near and all(form.differ(other.model, each.model) for each in (best, *rivals)):
            rivals.append(other)

    fit, outliers = _last_fit(judge, best, data, options)
    found, writer = best._replace(model=fit.model, predicted=fit.predicted), _Writer(form, data, labels)
    formulas, (variance, freedom) = writer.formulas(found), _variance(fit, data)
    units = fit.units * formulas.signs
    covariances = variance * fit.summary().covariance * units[:, None] * units[..., None]
    exceptions = _exceptions(form, fit, outliers)
    doubts, remarks = list(_doubts(search, form, found, exceptions, labels)), list(_remarks(form, found))
    squares = (fit.predicted - form.measurements.values) ** 2
    shared = {
        "stderr": writer.by_name(found, np.sqrt(abs(np.einsum("gii->gi", covariances)))),
        "ranges": _ranges(form, found, list(formulas.functions)),
        "exceptions": [labels.groups[group] for group in exceptions],
        "_statistics": {"rows": form.sizes, "loss": form.sums(np.nansum(squares, axis=0)) / form.counts},
        "evaluations": search.evaluations,
        "stopped": stopped,
    }

    def fields(target: int | None) -> dict[str, Any]:
        own = writer.found(found, 0.0, target)
        simpler = [
            writer.found(each, each.length - best.length, target)
            for each in points
            if each.description.size < own.complexity
        ]
        return (
            {field.name: getattr(own, field.name) for field in dataclasses.fields(own)}
            | shared
            | {
                "front": Front([*simpler, own]),
                "rivals": [writer.found(each, each.length - best.length, target) for each in rivals],
            }
        )

    results, verdicts = {}, []
    for k, assessment in enumerate(_assessments(form, found, fit, outliers, data, options)):
        name, status = data.sets[k].schema.target_name, "approximate" if doubts else assessment.status
        verdict = [assessment.verdict] * (not doubts or assessment.status == "approximate")
        if status == "consistent" and not formulas.exprs[k].has(*form.form.written.columns):
            status, verdict = "noise", ["no formula explains the target better than its mean in each group"]
        ratios = 1 / fit.scatter.factors[k]
        verdict += [f"the noise is {ratios.max() / ratios.min():.2g} times as large in one group as in another"] * bool(
            np.ptp(ratios) and not exceptions
        )
        verdicts += [f"for {name}, {sentence}" for sentence in (*assessment.set_apart, *verdict)]
        results[name] = GroupedDiscovery(
            **fields(k) | assessment.fields(status),
            message=message_of(
                [*assessment.set_apart, *doubts, *verdict, *remarks, *closing_remarks(status, stopped, bool(rivals))]
            ),
            validation=_validation(form, fit, k),
            _uncertainty=Uncertainty(
                formulas.exprs[k], formulas.symbols, fit.model.numbers * formulas.signs, covariances, freedom
            ),
            _noise_ratios=ratios,
        )
    if len(results) == 1:
        return results[name]
    statuses = {each.status for each in results.values()}
    status = "approximate" if "approximate" in statuses else "exact" if statuses == {"exact"} else "consistent"
    message = message_of([*doubts, *verdicts, *remarks, *closing_remarks(status, stopped, bool(rivals))])
    return GroupedJointResult(**fields(None), results=results, status=status, message=message)
