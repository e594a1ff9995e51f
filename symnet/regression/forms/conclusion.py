"""From the finished search of a form to a result."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import sympy

from symnet.compiler.frontend.leaves import listing
from symnet.errors import SymnetValueError
from symnet.regression.constants import recognised
from symnet.regression.expression import to_expression
from symnet.regression.forms.assessment import (
    CONTRADICTED,
    ROWS_FOR_CHECKS,
    against_constraints,
    assessed,
    misfit_unknowns,
    verdicts_of,
)
from symnet.regression.forms.bodies import Model
from symnet.regression.forms.form import Demand, Form
from symnet.regression.forms.identifiability import open_choices
from symnet.regression.forms.judge import Judge, Judged
from symnet.regression.forms.last_fit import LastFit, last_fit, neighbours, refitted
from symnet.regression.forms.measurements import Data, for_other_rows
from symnet.regression.forms.odes.ambiguity import ambiguous
from symnet.regression.forms.ranking import front, rivals_of
from symnet.regression.forms.results import FormResult, FoundForm, JointResult, Ranges, Shown
from symnet.regression.forms.search import FormSearch
from symnet.regression.losses import Loss
from symnet.regression.operators import Calls, by_name, definitions_in
from symnet.regression.results import Front
from symnet.regression.stages import Options
from symnet.regression.table import Array
from symnet.regression.validation import by_leverages

_REFITTED = 4
# A model's weight in the errors falls by a factor of e for this many nats.
_TEMPERATURE = 3.0


def _lambda(variables: tuple[sympy.Symbol, ...], expr: sympy.Expr) -> sympy.Lambda:
    """SymPy's own constructor would turn the identity into one with another variable."""
    return sympy.Expr.__new__(sympy.Lambda, sympy.Tuple(*variables), expr)


def _in_range(expr: sympy.Expr, form: Form, model: Model, target: int) -> sympy.Expr:
    """A probability or a mean count that would leave its range a little beyond the rows is held within it."""
    if (loss := form.measurements.targets[target].loss) not in ("binomial", "poisson") or form.written.has_equations:
        return expr
    values = form.elsewhere().predict(model)[0, target]
    expr = sympy.Max(0, expr, evaluate=False) if (values < 0).any() else expr
    return sympy.Min(1, expr, evaluate=False) if loss == "binomial" and (values > 1).any() else expr


def _formula(form: Form, judged: Judged, data: Data, above: float, target: int | None) -> FoundForm:
    """For one target, or with None for all."""
    written, model, is_exact = form.written, judged.model, judged.is_exact
    number: Any = recognised if is_exact else sympy.Float
    values = dict(zip(written.parameters, map(number, model.parameters.tolist()), strict=True))

    def written_out(expr: sympy.Expr, *, names_operators: bool = False) -> sympy.Expr:
        bodies = []
        for name, body in zip(form.names, model.networks.values(), strict=True):
            variables = tuple(sympy.Dummy() for _ in written.arguments(name))
            net = by_name(body.net) if names_operators else body.net
            bodies.append(
                sympy.Lambda(variables, to_expression(net, variables, body.table.column_signs, exact=is_exact))
            )
        return written.written_out(expr.xreplace(values), bodies)

    errors = (form.predict(model)[0] - form.measurements.values) ** 2
    losses = [float(np.mean(own[each.rows])) for own, each in zip(errors, form.measurements.targets, strict=True)]
    calls, expr = None, written.exprs[target or 0]
    definitions = {name: each for body in model.networks.values() for name, each in definitions_in(body.net).items()}
    if definitions and target is not None and not expr.has(sympy.Derivative):
        calls = Calls(written_out(expr, names_operators=True), definitions)
    exprs = [_in_range(written_out(each), form, model, k) for k, each in enumerate(written.exprs)]
    return FoundForm(
        exprs if target is None else exprs[target],
        judged.description.size,
        float(np.mean(losses)) if target is None else losses[target],
        above,
        _schema=data.sets[target or 0].schema,
        _calls=calls,
        _given=frozenset(expr.atoms(sympy.Float)),
        functions={name: _lambda(each.variables, written_out(each.expr)) for name, each in written.named.items()},
        params={symbol.name: float(value) for symbol, value in values.items()},
    )


def _ranked(search: FormSearch, judge: Judge, skipped: int) -> list[Judged]:
    """The complete models, shortest first. If the judge has more rows than the search had, a few of them on those."""
    ranked = search.complete[skipped:]
    if len(judge.form.measurements) > len(search.form.measurements):
        few = itertools.islice(filter(None, (refitted(judge, each) for each in ranked)), _REFITTED)
        ranked = sorted(few, key=lambda each: each.length)
    if not ranked:
        raise SymnetValueError("no formula that was found has a value on every row. Search for longer")
    return ranked


def _tested_ranges(form: Form, name: str, demand: Demand, values: Array) -> dict[sympy.Expr, tuple[float, float]]:
    """Where the unknown matters: a tenth of the points together would show a change of half its size."""
    sizes = np.maximum(abs(values), np.mean(abs(values)) if len(values) else 0)
    is_tested = demand.errors / math.sqrt(max(len(values) / 10, 1)) <= sizes / 2
    points = zip(form.written.arguments(name), demand.arguments[:, is_tested], strict=True)
    ends = {each: (float(own.min()), float(own.max())) if len(own) else (math.nan,) * 2 for each, own in points}
    return {each: own for each, own in ends.items() if each.free_symbols}


def _about_unknowns(fit: LastFit) -> tuple[dict[str, Shown], Ranges]:
    """By name: what the data ask of each, with its formula's values there; and the ranges that were tested."""
    form, model, generator = fit.judge.form, fit.found.model, np.random.default_rng(0)
    demands = {}
    for unknown, name in enumerate(form.written.named):
        demand = form.demand(model, fit.found.noises, unknown, generator)
        demands[name] = Shown.of(demand, model.bodies[unknown])
    return demands, {name: _tested_ranges(form, name, each.demand, each.values) for name, each in demands.items()}


def _spread(ranked: Sequence[Judged]) -> Array:
    """How far the parameters lie from the chosen ones in models that fit nearly as well, as in model averaging."""
    chosen = ranked[0]
    weights = np.exp([(chosen.length - each.length) / _TEMPERATURE for each in ranked])
    fits = [each.misfit < chosen.misfit + CONTRADICTED and not chosen.is_exact for each in ranked]
    # A form may leave a sign open.
    gaps = [abs(each.model.parameters) - abs(chosen.model.parameters) for each in ranked]
    return np.asarray(np.sqrt((weights * fits) @ np.square(gaps) / weights.sum()))


def _left_open(fit: LastFit, *, fits: bool) -> tuple[list[str], set[str], list[str], list[Judged]]:
    """Sentences, the names whose values are a choice, the unknowns that the data leave open, and models to show it."""
    few = Judge(fit.judge.form.sample(ROWS_FOR_CHECKS, 0), fit.judge.constraints)
    remarks, by_choice = open_choices(few, fit.found._replace(noises=for_other_rows(fit.found.noises)))
    undetermined, others = ambiguous(few, refitted(few, fit.found) if fits and few.form.written.has_equations else None)
    if undetermined:
        remarks.append(
            f"the data do not determine {listing(undetermined)}: quite other functions fit as well, and this formula "
            "is only the shortest. Measure more states, or add experiments"
        )
    return remarks, by_choice, undetermined, others if undetermined else []


def conclude(
    search: FormSearch, form: Form, data: Data, options: Options, stopped: str, skipped: int = 0
) -> FormResult | JointResult:
    """`form` has all rows. The first `skipped` models have turned out to have no value on some."""
    ranked = _ranked(search, judge := Judge(form, search.judge.constraints), skipped)
    found, kept, *_ = fit = last_fit(judge, ranked[0], data, options)
    predicted = form.solved(found.model, _formula(form, found, data, 0.0, None).expr)
    if not np.isfinite(predicted[~np.isnan(kept.measurements.values)]).all():
        return conclude(search, form, data, options, stopped, 2 * skipped + 1)
    assessments = [assessed(form, kept, found.model, data, k, values, options) for k, values in enumerate(predicted)]
    doubts = list(against_constraints(search, found))
    if not doubts and all(each.status != "approximate" for each in assessments):
        doubts = list(misfit_unknowns(fit.judge.form, found))
    fits = not doubts and all(each.status != "approximate" for each in assessments)
    remarks, by_choice, undetermined, others = _left_open(fit, fits=fits)
    if not fits and form.written.parameters and not doubts:
        remarks.append("the form may be wrong, or its parameters may need a start")
    is_estimate = [symbol.name not in by_choice for symbol in form.written.parameters]
    errors = np.hypot(fit.errors, is_estimate * _spread(ranked))
    rivals, (demands, ranges) = rivals_of(ranked, search.form.differ) + others, _about_unknowns(fit)
    sizes = ranked[0].description.size, found.description.size
    points = [each for each in front(search.complete) if each.description.size not in sizes]
    points = [each for each in points if each.description.size < sizes[0] or not found.is_exact]

    def fields(target: int | None) -> dict[str, Any]:
        own = _formula(form, found, data, 0.0, target)
        on_front = (_formula(form, each, data, each.length - search.complete[0].length, target) for each in points)
        finite = [own, *(each for each in on_front if each.loss < math.inf)]
        return {field.name: getattr(own, field.name) for field in dataclasses.fields(own)} | {
            "front": Front(sorted(finite, key=lambda each: each.complexity)),
            "rivals": [_formula(form, each, data, each.length - ranked[0].length, target) for each in rivals],
            "stderr": dict(zip(own.params, errors.tolist(), strict=True)),
            "ranges": ranges,
            "undetermined": undetermined,
            "evaluations": search.evaluations,
            "stopped": stopped,
        }

    *verdicts, joint = verdicts_of(assessments, data, doubts, remarks, stopped, has_rivals=bool(rivals))
    results, nearby = {}, neighbours(fit)
    for k, (assessment, target) in enumerate(zip(assessments, kept.measurements.targets, strict=True)):
        values, leverages = predicted[k, target.rows], fit.leverages[k, target.rows]
        results[name := data.sets[k].schema.target_name] = FormResult(
            **fields(k) | assessment.fields(verdicts[k].status),
            message=verdicts[k].message,
            validation=by_leverages(target.table, Loss(target.loss), values, leverages),
            _demands=demands,
            _neighbours=[_formula(form, each, data, 0.0, k) for each in nearby],
        )
    return results[name] if len(results) == 1 else JointResult(**fields(None), results=results, **joint._asdict())
