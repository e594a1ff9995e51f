"""Whether one formula explains all groups, and which groups it does not."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from symnet.compiler.frontend.leaves import listing
from symnet.fitting.plots import label_text
from symnet.regression.conclusion import Assessment
from symnet.regression.forms.assessment import CONTRADICTED, assessed
from symnet.regression.forms.groups.form import GroupedForm
from symnet.regression.forms.groups.judge import GroupJudge, JudgedGroups
from symnet.regression.forms.groups.last_fit import LastFit, without_rows
from symnet.regression.forms.groups.search import GroupSearch
from symnet.regression.forms.groups.writing import Formulas
from symnet.regression.forms.identifiability import open_choices
from symnet.regression.forms.judge import Judge, Judged
from symnet.regression.forms.measurements import Data, for_other_rows
from symnet.regression.losses import Loss
from symnet.regression.model import columns_of
from symnet.regression.stages import Options
from symnet.regression.table import EXACT, Table
from symnet.regression.validation import Validation, by_leverages
from symnet.statistics.likelihoods import MEDIAN_DEVIATION
from symnet.statistics.residuals import find_pattern

# A group is an exception if it scatters this many times as much as a typical one, by this many deviations among them.
_MORE_SCATTER, _DEVIATIONS = 2.5, 3.5
# For each number of a formula, so many rows must be left over to confirm it.
_SPARE_ROWS = 5
_FALSE_ALARMS, _GROUPS_TESTED = 0.002, 20
_WITH_NO_COLUMN = {
    "exact": ("constant", "the target is constant in each group"),
    "consistent": ("noise", "no formula explains the target better than each group's mean"),
}


def exceptions_of(form: GroupedForm, last: LastFit) -> dict[int, float]:
    """The groups that scatter far more than others or show a pattern, with their scatter over a typical one's."""
    fit = last.mixed
    residuals = fit.form.measurements.residuals(fit.predicted, fit.scatter.noises)
    freedoms = fit.form.counts - form.sums(last.leverages.sum(0))
    sizes = np.sqrt(form.sums((residuals**2).sum(0)) / np.maximum(freedoms, 0.5)) + EXACT
    known = freedoms >= min(2, freedoms.max())
    ratios = sizes / np.sort(sizes[known])[(known.sum() - 1) // 2]
    spread = np.sort(abs(np.log(ratios[known])))[(known.sum() - 1) // 2] / MEDIAN_DEVIATION
    is_apart = known & (freedoms > 0.9) & (ratios > _MORE_SCATTER) & (np.log(ratios) > _DEVIATIONS * spread)
    is_apart &= special.chdtrc(freedoms, freedoms * ratios**2 / 2) < _FALSE_ALARMS / len(form)
    counts = np.bincount(form.codes[np.concatenate(last.outliers)], minlength=len(form))
    is_apart |= (counts > 2) & (counts > form.counts / 5)
    for group in np.argsort(-ratios)[:_GROUPS_TESTED].tolist():
        for own, values in zip(residuals, fit.form.measurements.values, strict=True) if ratios[group] > 1.2 else ():
            rows = form.rows(group)[~np.isnan(values[form.rows(group)])]
            chance = _FALSE_ALARMS / min(len(form), _GROUPS_TESTED)
            is_apart[group] |= bool(find_pattern(own[rows], form.measurements.columns[:, rows], false_alarms=chance))
    return {group: float(ratios[group]) for group in np.flatnonzero(is_apart).tolist()}


def doubts_of(search: GroupSearch, form: GroupedForm, last: LastFit, exceptions: Mapping[Any, float]) -> Iterator[str]:
    """`exceptions` are by label."""
    judge, best, varies = search.judge, search.models[0], last.found.model.varies
    free = judge.unconstrained
    if free and free.length < best.length and free.misfit < best.misfit - CONTRADICTED and judge.pattern(best):
        texts = listing(list(dict.fromkeys(repr(each.text) for each in judge.broken(free.model))))
        errors = (each.predicted - search.form.measurements.values for each in (best, free))
        kept, left = (math.sqrt(np.nanmean(each**2)) for each in errors)
        misses = f"misses by {kept:.2g}, while one that breaks it misses by {left:.2g}"
        yield f"the best formula that was found to keep the constraint {texts} {misses}"
    spare = int(np.maximum(form.counts - varies.sum(), 0).sum() - (~varies).sum())
    if spare < (3 if last.found.is_exact else _SPARE_ROWS * len(varies)):
        yield f"not confirmed: the groups' constants leave {max(spare, 0)} rows to test the formula, which is too few"
    elif exceptions:
        several, ratio = len(exceptions) > 1, max(exceptions.values())
        names = f"group{'s' * several} {listing(list(map(label_text, exceptions)))}"
        miss = f": it misses by {'up to ' * several}{ratio:.2g} times as much as in a typical group" * (ratio > 1.2)
        yield f"only approximate: the formula may not hold in {names}{miss}"


def departures_in_words(last: LastFit, formulas: Formulas, labels: Sequence[Any]) -> Iterator[str]:
    for k in sorted({each.position for each in last.departures.values()}):
        sign, name = formulas.signs[k], formulas.symbols[k].name
        common = f"{sign * last.found.model.numbers[0, k]:.3g}"
        own = [
            f"{sign * value:.3g} in group {label_text(labels[group])}"
            for group, (position, value) in sorted(last.departures.items())
            if position == k
        ]
        number = f"the number {common}" if name.endswith("()") else f"{name} = {common}"
        yield f"{number} does not hold in every group. It is about {listing(own, 5)}"


def left_open(judge: GroupJudge, found: JudgedGroups) -> list[str]:
    """What the form leaves open whatever the data are, which one group's numbers show as well as any."""
    few, noises = Judge(judge.form.probe, judge.constraints), for_other_rows(found.scatter.noises)
    one = Judged(found.length, found.model.member(0), found.description, noises, found.predicted, np.zeros((0, 0)))
    return [] if few.form.written.is_whole else open_choices(few, one)[0]


def remarks_on(form: GroupedForm, last: LastFit, exceptions: Collection[Any]) -> Iterator[str]:
    factors, varies = last.mixed.scatter.factors, last.found.model.varies
    if (ratio := (factors.max(1) / factors.min(1)).max()) > 1 and not exceptions:
        yield f"the noise is {ratio:.2g} times as large in one group as in another"
    if not (varies.any() or last.departures):
        yield "no number differs by group"
    elif count := int((form.counts <= varies.sum()).sum()):
        yield f"in {count} of the groups there are too few rows, so the other groups help to set the constants"


def assessed_by_group(form: GroupedForm, last: LastFit, data: Data, position: int, options: Options) -> Assessment:
    """One target, by the rules for any discovery."""
    dataset, predicted, model = data.sets[position], last.found.predicted[position], last.found.model.member(0)
    whole, kept = form.form.having(last.evened), form.form.having(without_rows(last.evened, last.outliers))
    evened, residuals, codes = (
        dataset.target.copy(),
        np.full(len(dataset.target), math.nan),
        np.full(len(dataset.target), -1),
    )
    evened[data.rows], codes[data.rows] = last.evened.values[position], form.codes
    residuals[data.rows] = dataset.target[data.rows] - predicted
    sets = [dataset._replace(target=evened)] * len(data.sets)
    is_mean = form.form.written.is_whole and not columns_of(model.networks[0].net)
    found = assessed(whole, kept, model, Data(sets, data.rows), position, predicted, options, is_mean=is_mean)
    if is_mean:
        status, verdict = _WITH_NO_COLUMN.get(found.status, found[:2])
        found = found._replace(status=status, verdict=verdict)
    rows = found.rows._replace(columns=np.vstack([dataset.columns, codes]), target=dataset.target, residuals=residuals)
    return found._replace(rows=rows)


def validation_of(form: GroupedForm, last: LastFit, position: int) -> Validation:
    """The linear model gets the mean of a row's group, without that row, as one more column."""
    rows, table, _, loss = last.mixed.form.measurements.targets[position]
    codes, given = form.codes[rows], form.measurements.weights[position]
    sums, counts = np.bincount(codes, table.target)[codes], np.bincount(codes)[codes]
    means = np.where(counts > 1, (sums - table.target) / np.maximum(counts - 1, 1), table.target.mean())
    table = Table.of(np.vstack([table.columns, means]), table.target, None if given is None else given[rows])
    return by_leverages(table, Loss(loss), last.found.predicted[position, rows], last.leverages[position, rows])
