"""Whether a model of a form explains the data, and what speaks against it besides a pattern in the residuals."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import sympy
from scipy import special

from symnet.compiler.frontend.leaves import listing
from symnet.errors import SymnetValueError
from symnet.regression.archive import Problem
from symnet.regression.conclusion import Assessment, assess, closing_remarks, message_of
from symnet.regression.description_length import REAL, Description
from symnet.regression.design import Design
from symnet.regression.forms.bodies import Model
from symnet.regression.forms.constraints import Constraint
from symnet.regression.forms.form import Form
from symnet.regression.forms.judge import Judge, Judged
from symnet.regression.forms.measurements import Data, for_other_rows
from symnet.regression.forms.search import FormSearch
from symnet.regression.forms.starts import more_flexible
from symnet.regression.losses import Loss
from symnet.regression.model import Factor, Term, total
from symnet.regression.selection import Choice, Fit, fit_all_rows
from symnet.regression.stages import Options
from symnet.regression.table import Array, Table
from symnet.statistics.least_squares import decompose

# In nats: how much worse the residuals may be for the constraints before the data count as against them.
CONTRADICTED = 12.0
# They must also be this many times larger, since on real data no model is quite right.
_MUCH_WORSE = 1.5
# The chance below which a polynomial that is added to an unknown shows that its formula is wrong.
_FALSE_ALARMS = 0.002
ROWS_FOR_CHECKS = 2000


def as_a_column(
    form: Form, target: int, predicted: Array, options: Options, *, is_mean: bool = False
) -> tuple[Problem, Fit]:
    """A target's predictions as one more column of its table, so that the rules for any formula apply to them."""
    rows, table, _, loss = form.measurements.targets[target]
    values = special.logit(predicted[rows].clip(1e-12, 1 - 1e-12)) if loss == "binomial" else predicted[rows]
    weighted = form.measurements.weights[target] is not None
    widened = Table.of(np.vstack([table.columns, values]), table.target, table.weights**2)
    problem = options.problem(dataclasses.replace(widened, precision=table.precision), weighted=weighted)
    net = total(Term(1.0, (Factor(len(table.columns)),), 0))
    problem = problem._replace(
        indicators=frozenset([len(table.columns)] * is_mean), outliers=form.measurements.outliers
    )
    if not (fit := fit_all_rows(Choice(net, is_shortest=True), problem, Loss(loss))):
        raise SymnetValueError("the best formula that was found has no value on some rows. Search for longer")
    return problem, fit


def assessed(
    whole: Form,
    kept: Form,
    model: Model,
    data: Data,
    target: int,
    predicted: Array,
    options: Options,
    *,
    is_mean: bool = False,
) -> Assessment:
    """`kept` is the form without the outliers. A model that `is_mean` has no curve that the rows must confirm."""
    dataset, own = data.sets[target], whole.measurements.targets[target]
    problem, fit = as_a_column(kept, target, predicted, options, is_mean=is_mean)
    share = len(own.rows) / whole.measurements.count
    nats, size, parameters = model.description
    # The user's own parameters were not chosen, so they do not make the formula longer.
    description = Description(share * (nats - REAL * len(model.parameters)), size, round(share * parameters))
    noise = fit.archive.models.best(problem.table.columns[-1], description.parameters)
    outliers = tuple(np.flatnonzero(~np.isin(own.rows, kept.measurements.targets[target].rows)).tolist())
    fit = fit._replace(entry=fit.entry._replace(description=description, noise=noise), outliers=outliers)
    positions, values = np.full(len(dataset.target), -1), np.full(len(dataset.target), math.nan)
    positions[data.rows[own.rows]], values[data.rows] = np.arange(len(own.rows)), predicted
    design = Design(dataset, Loss(own.loss), own.table, positions, [], 0.0, None)
    parts = [body.net for body in model.networks.values()]
    return assess(design, problem._replace(outliers=options.outliers), fit, values, parts)


def _gain_is_significant(residuals: Array, narrow: Array, wide: Array, rows: int, chance: float) -> bool:
    """The F test for two orthonormal bases, of which the wide one spans the narrow one."""
    before, after = (float(((residuals - basis @ (basis.T @ residuals)) ** 2).sum()) for basis in (narrow, wide))
    added, freedom = wide.shape[1] - narrow.shape[1], rows - wide.shape[1]
    return bool(added > 0 < freedom and special.fdtrc(added, freedom, (before / after - 1) * freedom / added) < chance)


def misfit_unknowns(form: Form, found: Judged) -> Iterator[str]:
    """A sentence on the unknowns to which a polynomial could be added with a gain that is beyond chance."""
    form, noises, names = form.sample(ROWS_FOR_CHECKS, 0), for_other_rows(found.noises), []
    residuals = form.measurements.residuals(form.predict(found.model)[0], noises).ravel()
    own = form.jacobian(found.model, noises)
    narrow = decompose(own, by_differences=True).left
    for unknown, name in enumerate(() if found.is_exact else form.names):
        corrected = form.corrected(found.model, unknown)
        more = corrected.split(form.jacobian(corrected, noises))[unknown]
        wide = decompose(np.vstack([own, more]), by_differences=True).left
        if _gain_is_significant(residuals, narrow, wide, form.measurements.count, _FALSE_ALARMS / len(form.names)):
            names.append(name if form.written.named else "the formula")
    if names:
        yield f"only approximate: a smooth correction to {listing(names)} would fit better"


def _is_refuted(constraint: Constraint, judge: Judge, free: Judged, flexible: Judged | None) -> bool:
    """Whether even a very flexible function misses the data by far more if it keeps the constraint."""
    if constraint.unknowns:
        # A polynomial says nothing about a limit.
        if not flexible or constraint.margin.has(sympy.Limit):
            return False
        free = more_flexible(flexible, Judge(judge.form))
    held = judge.held_by(constraint, free)
    least = max(CONTRADICTED, judge.form.measurements.count * math.log(_MUCH_WORSE))
    return bool(held and held.misfit > free.misfit + least)


def against_constraints(search: FormSearch, chosen: Judged) -> Iterator[str]:
    """A search may just have missed a formula that keeps them, which says nothing against the constraints."""
    best, judge = search.complete[0], search.judge
    flexible = next((each for each in search.models if not each.model.networks), None)
    rivals = (each for each in (judge.unconstrained, flexible) if each and each.misfit < best.misfit - CONTRADICTED)
    if not (judge.constraints and (free := min(rivals, key=lambda each: each.length, default=None))):
        return
    broken = [each for each in judge.constraints if not each.at(free.model).holds()]
    refuted = [each for each in broken if _is_refuted(each, judge, free, flexible)]
    errors = (search.form.predict(each.model)[0] - search.form.measurements.values for each in (chosen, free))
    kept, left = (math.sqrt(np.nanmean(each**2)) for each in errors)
    texts = listing(list(dict.fromkeys(repr(each.text) for each in refuted or broken)))
    misses = f"misses by {kept:.2g}, while one that breaks it misses by {left:.2g}"
    if refuted:
        yield f"the data contradict the constraint {texts}: the formula keeps it and {misses}"
    elif (
        broken
        and (free.model.is_complete or not all(each.unknowns for each in broken))
        and free.length < best.length - CONTRADICTED
    ):
        yield f"the best formula that was found to keep the constraint {texts} {misses}"


class Verdict(NamedTuple):
    status: str
    message: str


def verdicts_of(
    assessments: Sequence[Assessment],
    data: Data,
    doubts: Sequence[str],
    remarks: Sequence[str],
    stopped: str,
    *,
    has_rivals: bool,
) -> list[Verdict]:
    """For each target, and then for all together. Any of the `doubts` makes them all approximate."""

    def verdict(status: str, *sentences: str) -> Verdict:
        return Verdict(status, message_of([*sentences, *remarks, *closing_remarks(status, stopped, has_rivals)]))

    verdicts, by_target = [], []
    for assessment, dataset in zip(assessments, data.sets, strict=True):
        status = "approximate" if doubts else assessment.status
        own = [assessment.verdict] * (status == assessment.status)
        by_target += [f"for {dataset.schema.target_name}, {sentence}" for sentence in (*assessment.set_apart, *own)]
        verdicts.append(verdict(status, *assessment.set_apart, *doubts, *own))
    statuses = {each.status for each in verdicts}
    status = "approximate" if "approximate" in statuses else "exact" if statuses == {"exact"} else "consistent"
    return [*verdicts, verdict(status, *doubts, *by_target)]
