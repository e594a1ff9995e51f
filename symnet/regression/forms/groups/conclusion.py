"""From the finished search of some groups to a result for all."""

import dataclasses
import itertools
from typing import Any

import numpy as np

from symnet.errors import SymnetValueError
from symnet.regression.forms.assessment import verdicts_of
from symnet.regression.forms.groups.assessment import (
    assessed_by_group,
    departures_in_words,
    doubts_of,
    exceptions_of,
    left_open,
    remarks_on,
    validation_of,
)
from symnet.regression.forms.groups.form import GroupedForm
from symnet.regression.forms.groups.judge import GroupJudge, JudgedGroups
from symnet.regression.forms.groups.labels import GroupSchema, Labels
from symnet.regression.forms.groups.last_fit import last_fit, on_all_groups
from symnet.regression.forms.groups.results import GroupedDiscovery, GroupedJointResult, Uncertainty
from symnet.regression.forms.groups.search import GroupSearch
from symnet.regression.forms.groups.writing import Formulas, write
from symnet.regression.forms.measurements import Data
from symnet.regression.forms.ranking import front, rivals_of
from symnet.regression.forms.results import FoundForm, Ranges
from symnet.regression.results import Front
from symnet.regression.selection import RIVAL_NATS
from symnet.regression.stages import Options
from symnet.regression.table import Array

_REFITTED, _MOST_ON_THE_FRONT = 3, 6


def _formulas(form: GroupedForm, found: JudgedGroups, labels: Labels, data: Data) -> Formulas:
    schemas = [each.schema for each in data.sets]
    taken = [*labels.columns, *(each.target_name for each in schemas), *schemas[0].positions]
    return write(form.form.written, found.model, [*taken, *map(str, schemas[0].symbols)], exact=found.is_exact)


def _formula(
    form: GroupedForm, found: JudgedGroups, labels: Labels, data: Data, above: float, target: int | None
) -> FoundForm:
    """For one target, or with None for all."""
    formulas = _formulas(form, found, labels, data)
    params = formulas.by_name(found.model.numbers * formulas.signs)
    symbols = {each.name: each for each in formulas.symbols}
    constants = {symbols[name]: values for name, values in params.items() if np.ndim(values)}
    exprs = list(map(formulas.shown, formulas.exprs))
    losses = np.nanmean((found.predicted - form.measurements.values) ** 2, axis=1)
    return FoundForm(
        exprs if target is None else exprs[target],
        found.description.size,
        float(losses.mean() if target is None else losses[target]),
        above,
        _schema=GroupSchema(**vars(data.sets[target or 0].schema), labels=labels, constants=constants),
        functions={name: formulas.shown(each) for name, each in formulas.functions.items()},
        params=params,
    )


def _ranges(form: GroupedForm, found: JudgedGroups) -> Ranges:
    """Of each unknown's arguments, over all groups."""
    written, ranges = form.form.written, {}
    by_group = [form.member(group).arguments(found.model.member(group)) for group in range(len(form)) if written.named]
    for unknown, name in enumerate(written.named):
        pairs = zip(written.arguments(name), np.hstack([each[unknown] for each in by_group]), strict=True)
        ranges[name] = {each: (float(own.min()), float(own.max())) for each, own in pairs if each.free_symbols}
    return ranges


def _ranked(search: GroupSearch, judge: GroupJudge, searched: Array) -> tuple[list[JudgedGroups], list[JudgedGroups]]:
    """On all groups: the best models, shortest first, and the simpler ones of the front."""
    ranked = search.models
    points = [each for each in front(ranked) if each.description.size < ranked[0].description.size][
        -_MOST_ON_THE_FRONT:
    ]
    if judge.form is search.form:
        return ranked, points
    near = sum(each.length < ranked[0].length + 5 * RIVAL_NATS for each in ranked[:_REFITTED])
    refitted = filter(None, (on_all_groups(judge, each, searched, decides=True) for each in ranked))
    if not (ranked := sorted(itertools.islice(refitted, near), key=lambda each: each.length)):
        raise SymnetValueError("no formula that was found has a value on every row. Search for longer")
    points = [each for each in points if each.description.size < ranked[0].description.size]
    return ranked, list(filter(None, (on_all_groups(judge, each, searched) for each in points)))


def conclude(
    search: GroupSearch, searched: Array, form: GroupedForm, labels: Labels, data: Data, options: Options, stopped: str
) -> GroupedDiscovery | GroupedJointResult:
    """`form` has all rows, and `searched` are the groups of the search."""
    ranked, points = _ranked(search, judge := search.judge.on(form), searched)
    if shifted := judge.with_offset(ranked[0]):
        ranked, points = [shifted, *ranked], [*points, ranked[0]]
    last, rivals = last_fit(judge, ranked[0], data, options), rivals_of(ranked, form.differ)
    found, formulas, ranges = last.found, _formulas(form, last.found, labels, data), _ranges(form, last.found)
    poor = exceptions_of(form, last)
    exceptions = [labels.groups[group] for group in sorted({*poor, *last.departures})]
    squares = np.nansum((found.predicted - form.measurements.values) ** 2, axis=0)

    def fields(target: int | None) -> dict[str, Any]:
        def formula(each: JudgedGroups) -> FoundForm:
            return _formula(form, each, labels, data, each.length - found.length, target)

        own = formula(found)
        return {field.name: getattr(own, field.name) for field in dataclasses.fields(own)} | {
            "front": Front([*map(formula, points), own]),
            "rivals": list(map(formula, rivals)),
            "stderr": formulas.by_name(np.sqrt(abs(np.einsum("gii->gi", last.covariances)))),
            "ranges": ranges,
            "exceptions": exceptions,
            "_statistics": {"rows": form.sizes, "loss": form.sums(squares) / form.counts},
            "evaluations": search.evaluations,
            "stopped": stopped,
        }

    assessments = [assessed_by_group(form, last, data, k, options) for k in range(len(data.sets))]
    unexplained = {labels.groups[group]: ratio for group, ratio in poor.items() if group not in last.departures}
    doubts = list(doubts_of(search, form, last, unexplained))
    remarks = [*remarks_on(form, last, exceptions), *left_open(judge, found)]
    # Noise about each group's mean is noise whatever those means are.
    is_noise = all(each.status == "noise" for each in assessments)
    (remarks if is_noise else doubts).extend(departures_in_words(last, formulas, labels.groups))
    *verdicts, joint = verdicts_of(assessments, data, doubts, remarks, stopped, has_rivals=bool(rivals))
    numbers = found.model.numbers * formulas.signs, last.covariances * np.outer(formulas.signs, formulas.signs)
    results: dict[str, Any] = {}
    for k, assessment in enumerate(assessments):
        results[name := data.sets[k].schema.target_name] = GroupedDiscovery(
            **fields(k) | assessment.fields(verdicts[k].status),
            message=verdicts[k].message,
            validation=validation_of(form, last, k),
            _uncertainty=Uncertainty(formulas.exprs[k], formulas.symbols, *numbers, last.freedom),
            _noise_ratios=1 / last.mixed.scatter.factors[k],
        )
    return (
        results[name] if len(results) == 1 else GroupedJointResult(**fields(None), results=results, **joint._asdict())
    )
