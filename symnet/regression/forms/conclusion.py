"""From the finished search of a form to a result: the last fit, the status and the errors."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import sympy
from scipy import special

from symnet.compiler.frontend.leaves import listing
from symnet.errors import SymnetValueError
from symnet.regression.archive import Problem
from symnet.regression.conclusion import Assessment, assess, closing_remarks, message_of
from symnet.regression.constants import recognised
from symnet.regression.dataset import Dataset
from symnet.regression.description_length import Description
from symnet.regression.design import Design
from symnet.regression.expression import to_expression
from symnet.regression.forms.bodies import Model, Network, values_at
from symnet.regression.forms.form import Demand, Form
from symnet.regression.forms.identifiability import open_choices
from symnet.regression.forms.judge import Judge, Judged
from symnet.regression.forms.measurements import Measurements, Noises
from symnet.regression.forms.odes.ambiguity import ambiguous
from symnet.regression.forms.reading import with_functions
from symnet.regression.forms.results import FormResult, FoundForm, JointResult
from symnet.regression.forms.search import FormSearch, front
from symnet.regression.losses import Loss
from symnet.regression.model import Factor, Term, total
from symnet.regression.operators import Calls, by_name, definitions_in
from symnet.regression.results import Front
from symnet.regression.selection import RIVAL_NATS, UNBIASED, Choice, Fit, estimated, fit_all_rows
from symnet.regression.stages import Options
from symnet.regression.table import Array, Table
from symnet.regression.validation import by_leverages
from symnet.statistics.least_squares import decompose

_MOST_RIVALS, _REFITTED, _REWEIGHTINGS = 3, 4, 3
# In nats: how much worse the residuals may be for the constraints before the data count as against them.
CONTRADICTED = 12.0
# The chance below which a polynomial that is added to an unknown shows that its formula is wrong.
_FALSE_ALARMS = 0.002
_ROWS_FOR_CHECKS = 2000


class Data(NamedTuple):
    """The user's table, read once for each target, and the positions in it of the form's `rows`."""

    sets: list[Dataset]
    rows: Array


def _found(form: Form, judged: Judged, data: Data, above: float, target: int | None = None) -> FoundForm:
    """For one target, or by default for all."""
    written, model = form.written, judged.model
    bodies: dict[str, sympy.Lambda] = {}
    with_calls: dict[str, sympy.Lambda] = {}
    definitions: dict[str, sympy.Lambda] = {}
    for name, body in zip(form.names, model.networks.values(), strict=True):
        variables = tuple(sympy.Dummy() for _ in written.arguments(name))
        definitions |= definitions_in(body.net)
        for found, net in ((bodies, body.net), (with_calls, by_name(body.net))):
            expr = to_expression(net, variables, body.table.column_signs, exact=judged.is_exact)
            found[name] = sympy.Lambda(variables, expr)
    number: Any = recognised if judged.is_exact else sympy.Float
    values = {
        symbol: number(value) for symbol, value in zip(written.parameters, model.parameters.tolist(), strict=True)
    }

    def written_out(expr: sympy.Expr, bodies: dict[str, sympy.Lambda] = bodies) -> sympy.Expr:
        expr = with_functions(expr, bodies).xreplace(values)
        return expr.replace(lambda part: isinstance(part, sympy.Derivative | sympy.Subs), lambda part: part.doit())

    shown = {name: each for name, each in written.unknowns.items() if not name.endswith("()")}
    exprs, errors = list(map(written_out, written.exprs)), (form.predict(model)[0] - form.measurements.values) ** 2
    target = 0 if len(exprs) == 1 else target
    losses = [float(np.mean(own[each.rows])) for own, each in zip(errors, form.measurements.targets, strict=True)]
    has_calls = definitions and target is not None and not written.exprs[target].has(sympy.Derivative)
    return FoundForm(
        *(exprs, judged.description.size, float(np.mean(losses)), above)
        if target is None
        else (exprs[target], judged.description.size, losses[target], above),
        _schema=data.sets[target or 0].schema,
        _calls=Calls(written_out(written.exprs[target or 0], with_calls), definitions) if has_calls else None,
        functions={name: sympy.Lambda(each.variables, written_out(each.expr)) for name, each in shown.items()},
        params={symbol.name: float(value) for symbol, value in values.items()},
    )


def as_a_column(form: Form, target: int, predicted: Array, options: Options) -> tuple[Problem, Fit]:
    """A target's predictions as one more column of its table, so that the rules for any formula apply to them."""
    rows, table, _, loss = form.measurements.targets[target]
    values = special.logit(predicted[rows].clip(1e-12, 1 - 1e-12)) if loss == "binomial" else predicted[rows]
    weighted = form.measurements.weights[target] is not None
    widened = Table.of(np.vstack([table.columns, values]), table.target, table.weights**2)
    problem = options.problem(dataclasses.replace(widened, precision=table.precision), weighted=weighted)
    net = total(Term(1.0, (Factor(len(table.columns)),), 0))
    problem = problem._replace(indicators=frozenset(), outliers=form.measurements.outliers)
    if not (fit := fit_all_rows(Choice(net, is_shortest=True), problem, Loss(loss))):
        raise SymnetValueError("the best formula that was found has no value on some rows. Search for longer")
    return problem, fit


def without(measurements: Measurements, outliers: Sequence[Any], weights: Any = None) -> Measurements:
    values = measurements.values.copy()
    for own, target, rows in zip(values, measurements.targets, outliers, strict=True):
        own[target.rows[list(rows)]] = math.nan
    losses = [target.loss for target in measurements.targets]
    weights, precision = weights or measurements.weights, measurements.precision
    return Measurements(
        measurements.columns, values, weights, losses, outliers=False, precision=precision, smooth=measurements.smooth
    )


def _refitted(judge: Judge, found: Judged, model: Model | None = None) -> Judged | None:
    """On the rows of this judge."""
    model, form = model or found.model, judge.form
    return judge.fit(model, form.measurements.noise(form.predict(model)[0], found.description.parameters))


def _last_fit(judge: Judge, found: Judged) -> tuple[Judge, Judged]:
    """Simple numbers become estimates again, and the formula is made to estimate the mean, as for any discovery."""
    found = _refitted(judge, found) or found
    if found.is_exact:
        return judge, found
    bodies = tuple(Network(estimated(b.net, b.table.column_signs), b.table) for b in found.model.networks.values())
    freed = _refitted(judge, found, found.model._replace(bodies=bodies))
    # A simple number may be what settles a scale.
    if freed and _redundant(judge, freed) <= _redundant(judge, found):
        found = freed
    measurements, scales = judge.form.measurements, [noise.asinh_scale for noise in found.noises]
    is_biased = any(noise.asinh_scale < math.inf and noise.sigma > UNBIASED for noise in found.noises)
    for _ in range(_REWEIGHTINGS * is_biased):
        pairs = zip(measurements.weights, found.predicted, scales, strict=True)
        weights = [own if scale == math.inf else (scale / np.hypot(values, scale)) ** 2 for own, values, scale in pairs]
        weighted = Judge(judge.form.having(without(measurements, [()] * len(scales), weights)), judge.constraints)
        if unbiased := _refitted(weighted, found):
            judge, found = weighted, unbiased
    return judge, found


def _redundant(judge: Judge, found: Judged) -> int:
    """How many of the numbers neither the data nor the constraints fix."""
    jacobian = judge.form.sample(_ROWS_FOR_CHECKS, 0).jacobian(found.model, _ordinary(found.noises))
    jacobian = np.hstack([jacobian, judge.equation_slopes(found.model, found.model, 1.0)])
    return len(jacobian) - int((decompose(jacobian).singular > 1e-6).sum())


def _ordinary(noises: Any) -> Any:
    """For other rows than those that they were found on."""
    return tuple(noise._replace(outliers=()) for noise in noises)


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


def _misfit_unknowns(judge: Judge, found: Judged) -> list[str]:
    """The unknowns to which a polynomial could be added with a gain that is beyond chance (a score test)."""
    form, names = judge.form.sample(_ROWS_FOR_CHECKS, 0), []
    noises = _ordinary(found.noises)
    residuals = form.measurements.residuals(form.predict(found.model)[0], noises).ravel()
    own = form.jacobian(found.model, noises)
    base = decompose(own, by_differences=True).left
    for unknown, name in enumerate(() if found.is_exact else form.names):
        corrected = form.corrected(found.model, unknown)
        more = corrected.split(form.jacobian(corrected, noises))[unknown]
        wider = decompose(np.vstack([own, more]), by_differences=True).left
        before, after = (float(((residuals - each @ (each.T @ residuals)) ** 2).sum()) for each in (base, wider))
        added, freedom = wider.shape[1] - base.shape[1], form.measurements.count - wider.shape[1]
        if added > 0 < freedom and special.fdtrc(
            added, freedom, (before / after - 1) * freedom / added
        ) < _FALSE_ALARMS / len(form.names):
            names.append(name)
    return names


def _against_constraints(search: FormSearch) -> Iterator[str]:
    """A search may just have missed a formula, so a flexible function must be held back by a constraint too."""
    best, judge = search.complete[0], search.judge
    flexible = next((each for each in search.models if not each.model.networks), None)
    rivals = (each for each in (judge.unconstrained, flexible) if each and each.misfit < best.misfit - CONTRADICTED)
    if not (judge.constraints and (free := min(rivals, key=lambda each: each.length, default=None))):
        return
    broken = [each for each in judge.constraints if not each.at(free.model).holds()]
    # A polynomial says nothing about a limit.
    tested = [each for each in broken if not each.margin.has(sympy.Limit)]
    refuted = [each for each in tested if flexible and judge.cost_of(each, flexible) > CONTRADICTED]
    values = search.form.measurements.values
    kept, left = (math.sqrt(np.nanmean((each.predicted - values) ** 2)) for each in (best, free))
    texts = listing(list(dict.fromkeys(repr(each.text) for each in refuted or broken)))
    misses = f"the formula keeps it and misses by {kept:.2g}, while one that breaks it misses by {left:.2g}"
    if refuted:
        yield f"the data contradict the constraint {texts}: {misses}"
    elif broken and free.model.is_complete and free.length < best.length - CONTRADICTED:
        yield f"the constraint {texts} may not suit the data: {misses}"


def _rivals(form: Form, ranked: Sequence[Judged]) -> list[Judged]:
    found = [ranked[0]]
    for other in ranked[1:]:
        if other.length < ranked[0].length + RIVAL_NATS and all(form.differ(other.model, each.model) for each in found):
            found.append(other)
    return found[1 : _MOST_RIVALS + 1]


def _tested_ranges(form: Form, name: str, demand: Demand, values: Array) -> dict[sympy.Expr, tuple[float, float]]:
    """Where the unknown matters: a tenth of the points together would show a change of half its size."""
    sizes = np.maximum(abs(values), np.mean(abs(values)) if len(values) else 0)
    is_tested = demand.errors / math.sqrt(max(len(values) / 10, 1)) <= sizes / 2
    points = zip(form.written.arguments(name), demand.arguments[:, is_tested], strict=True)
    ends = {each: (float(own.min()), float(own.max())) if len(own) else (math.nan,) * 2 for each, own in points}
    return {each: own for each, own in ends.items() if each.free_symbols}


def assessed(
    whole: Form, kept: Form, model: Model, data: Data, target: int, predicted: Array, options: Options
) -> Assessment:
    """`kept` is the form without the outliers."""
    dataset, own = data.sets[target], whole.measurements.targets[target]
    problem, fit = as_a_column(kept, target, predicted, options)
    share = len(own.rows) / whole.measurements.count
    nats, size, parameters = model.description
    description = Description(share * nats, size, round(share * parameters))
    noise = fit.archive.models.best(problem.table.columns[-1], description.parameters)
    outliers = tuple(np.flatnonzero(~np.isin(own.rows, kept.measurements.targets[target].rows)).tolist())
    fit = fit._replace(entry=fit.entry._replace(description=description, noise=noise), outliers=outliers)
    positions, values = np.full(len(dataset.target), -1), np.full(len(dataset.target), math.nan)
    positions[data.rows[own.rows]], values[data.rows] = np.arange(len(own.rows)), predicted
    design = Design(dataset, Loss(own.loss), own.table, positions, [], 0.0, None)
    parts = [body.net for body in model.networks.values()]
    return assess(design, problem._replace(outliers=options.outliers), fit, values, parts)


def conclude(
    search: FormSearch, form: Form, data: Data, options: Options, stopped: str, skipped: int = 0
) -> FormResult | JointResult:
    """`form` has all rows. The first `skipped` models have turned out to have no value on some."""
    judge, ranked = Judge(form, search.judge.constraints), search.complete[skipped:]
    if len(form.measurements) > len(search.form.measurements):
        refitted = (found for each in ranked if (found := _refitted(judge, each)))
        ranked = sorted(
            (each for each, _ in zip(refitted, range(_REFITTED), strict=False)), key=lambda each: each.length
        )
    if not ranked:
        raise SymnetValueError("no formula that was found has a value on every row. Search for longer")
    found, targets = judge.with_usual_signs(ranked[0]), range(len(data.sets))
    outliers = [as_a_column(form, k, found.predicted[k], options)[1].outliers for k in targets]
    kept = form.having(without(form.measurements, outliers))
    judge, found = _last_fit(Judge(kept, judge.constraints), found)
    errors, leverages = _errors(judge, found, data)
    if not judge.broken(finished := judge.form.finished(found.model, found.noises)):
        found = found._replace(model=finished)
    chosen = _found(form, found, data, 0.0)
    predicted = form.solved(found.model, chosen.expr if isinstance(chosen.expr, list) else [chosen.expr])
    if not np.isfinite(predicted[~np.isnan(kept.measurements.values)]).all():
        return conclude(search, form, data, options, stopped, 2 * skipped + 1)
    assessments = [assessed(form, kept, found.model, data, k, predicted[k], options) for k in targets]

    doubts = list(_against_constraints(search))
    if not doubts and all(each.status != "approximate" for each in assessments):
        wrong = [name.removesuffix("()") for name in _misfit_unknowns(judge, found)]
        doubts = [f"only approximate: a smooth correction to {listing(wrong)} would fit better"] * bool(wrong)
    rivals = _rivals(search.form, ranked)
    few = Judge(judge.form.sample(_ROWS_FOR_CHECKS, 0), judge.constraints)
    remarks = list(open_choices(few, found._replace(noises=_ordinary(found.noises))))
    undetermined, others = ambiguous(few, _refitted(few, found) if form.written.has_equations else None)
    if undetermined:
        rivals += others
        remarks.append(
            f"the data do not determine {listing(undetermined)}: quite other functions fit as well, and this formula "
            "is only the shortest. Measure more states, or add experiments"
        )
    generator = np.random.default_rng(0)
    demands, ranges = {}, {}
    for unknown, name in enumerate(form.names):
        if name in chosen.functions:
            demand = judge.form.demand(found.model, found.noises, unknown, generator)
            demands[name] = demand, values_at(found.model.bodies[unknown], demand.arguments)
            ranges[name] = _tested_ranges(form, name, *demands[name])
    shared = {"stderr": dict(zip(chosen.params, errors.tolist(), strict=True)), "ranges": ranges}
    shared |= {"evaluations": search.evaluations, "stopped": stopped, "undetermined": undetermined}
    others = [
        each
        for each in front(search.complete)
        if each.description.size not in (ranked[0].description.size, found.description.size)
    ]
    others = [each for each in others if each.description.size < ranked[0].description.size or not found.is_exact]

    def formulas(target: int | None) -> dict[str, Any]:
        own = _found(form, found, data, 0.0, target)
        points = [_found(form, each, data, each.length - search.complete[0].length, target) for each in others]
        return {field.name: getattr(own, field.name) for field in dataclasses.fields(own)} | {
            "front": Front(sorted([own, *(p for p in points if p.loss < math.inf)], key=lambda each: each.complexity)),
            "rivals": [_found(form, each, data, each.length - ranked[0].length, target) for each in rivals],
        }

    results, verdicts = {}, []
    for k, assessment in enumerate(assessments):
        name, target = data.sets[k].schema.target_name, kept.measurements.targets[k]
        status = "approximate" if doubts else assessment.status
        verdict = [assessment.verdict] * (not doubts or assessment.status == "approximate")
        verdicts += [f"for {name}, {sentence}" for sentence in (*assessment.set_apart, *verdict)]
        sentences = [
            *assessment.set_apart,
            *doubts,
            *verdict,
            *remarks,
            *closing_remarks(status, stopped, bool(rivals)),
        ]
        validation = by_leverages(target.table, Loss(target.loss), predicted[k, target.rows], leverages[k, target.rows])
        results[name] = FormResult(
            **formulas(k) | shared | assessment.fields(status),
            message=message_of(sentences),
            validation=validation,
            _demands=demands,
        )
    if len(results) == 1:
        return results[name]
    statuses = {each.status for each in results.values()}
    status = "approximate" if "approximate" in statuses else "exact" if statuses == {"exact"} else "consistent"
    message = message_of([*doubts, *verdicts, *remarks, *closing_remarks(status, stopped, bool(rivals))])
    return JointResult(**formulas(None) | shared, results=results, status=status, message=message)
