"""`discover` with a `form`, with `constraints` or with `by`."""

import contextlib
import math
from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np
import sympy

from symnet.data.stacking import Stacked, is_several
from symnet.errors import UnsupportedError
from symnet.regression.conclusion import RIVALS
from symnet.regression.design import physical_units, prepare
from symnet.regression.expression import from_expression, to_expression
from symnet.regression.forms.bodies import Model, Network, table_of
from symnet.regression.forms.checks import check_constraints, check_form, no_formula
from symnet.regression.forms.conclusion import conclude
from symnet.regression.forms.constraints import Constraint
from symnet.regression.forms.form import Form
from symnet.regression.forms.groups.api import discover_groups
from symnet.regression.forms.groups.labels import with_labels
from symnet.regression.forms.judge import Judged
from symnet.regression.forms.measurements import Measurements
from symnet.regression.forms.odes.collocation_form import CollocationForm
from symnet.regression.forms.odes.equations import Equations
from symnet.regression.forms.odes.form import OdeForm
from symnet.regression.forms.physical_units import with_units
from symnet.regression.forms.reading import Written, whole_formula_unknown
from symnet.regression.forms.relations import Relation, read_relations
from symnet.regression.forms.request import Request, measurements_of, read_start, read_tables
from symnet.regression.forms.results import FormResult, FoundForm, JointResult
from symnet.regression.forms.search import FormSearch, Start
from symnet.regression.model import Node
from symnet.regression.operators import operators_in
from symnet.regression.results import DiscoveryResult, FoundFormula, Front
from symnet.regression.running import Progress, available_trainer, run_steps
from symnet.regression.stages import Options
from symnet.regression.table_discovery import discover_formula, log_odds
from symnet.reporting.text import short

# The rows of the first stage and of the second, and the share of the budget at which the first ends if there are two.
_FIRST_ROWS, _MOST_ROWS, _FIRST_SHARE = 600, 5000, 0.7
# Kept back from the search for the last fit: a share of the budget, and a time for each row.
_RESERVE, _SECONDS_PER_ROW = 0.05, 1e-5
# For each unknown. After so many with no formula that keeps the constraints, they are tested for a contradiction.
_EVALUATIONS_TO_KEEP_CONSTRAINTS = 3000
# With constraints and no form, the ordinary search has this share of the budget.
_UNCONSTRAINED_SHARE = 0.5


def _form(written: Written, measurements: Measurements, options: Options) -> Form:
    if Equations.suit(written):
        return CollocationForm(written, measurements, options.functions)
    return (OdeForm if written.has_equations else Form)(written, measurements)


def _shown(form: Form, found: Judged | None) -> str:
    """For the progress bar."""
    parts = []
    for unknown, body in found.model.networks.items() if found else ():
        expr = to_expression(
            body.net, form.written.arguments(form.names[unknown]), body.table.column_signs, exact=False
        )
        parts.append(f"{form.names[unknown].removesuffix('()')} = {short(expr, 4)}")
    return ", ".join(parts)[:200]


def _steps(search: FormSearch) -> Iterator[None]:
    """A search that finds no formula that keeps the constraints stops once, to test them for a contradiction."""
    limit: float = search.evaluations + _EVALUATIONS_TO_KEEP_CONSTRAINTS * len(search.form.names)
    for _ in search.run():
        if search.evaluations > limit and not search.complete:
            limit = math.inf
            check_constraints(search)
        yield


def _searched(
    form: Form, relations: Sequence[Relation], names: Sequence[str], start: Start, options: Options
) -> tuple[FormSearch, str]:
    """On some rows, and then on more if there are many."""
    first = form.sample(_FIRST_ROWS, options.seed) if len(form.measurements) > 2 * _FIRST_ROWS else form
    search = FormSearch(first, [Constraint(relation, first, names) for relation in relations], options, start)
    show = (lambda found: _shown(form, found)) if options.progress else None
    with contextlib.closing(Progress(show, options.label)) as progress:
        stopped = run_steps(_steps(search), search, options.budget, progress, 1.0 if first is form else _FIRST_SHARE)
        search.finish()
        if first is not form and stopped != "interrupted" and search.complete:
            search = search.on(form.sample(_MOST_ROWS, options.seed))
            if stopped == "budget" or not search.explains():
                stopped = run_steps(_steps(search), search, options.budget, progress, 1.0)
                search.finish()
    if not search.complete:
        check_constraints(search)
        raise no_formula(search)
    return search, stopped


def _network(expr: sympy.Expr, form: Form) -> Node | None:
    with contextlib.suppress(UnsupportedError):
        return from_expression(expr, list(form.written.columns))
    return None


def _within(result: DiscoveryResult, form: Form, relations: Sequence[Relation]) -> DiscoveryResult | None:
    """The result of an ordinary search without the formulas that break a constraint. None if its own does."""
    name, columns = result._schema.target_name, form.measurements.sample(_FIRST_ROWS, 0).columns
    plain = Form(whole_formula_unknown(form.written.columns, name), form.measurements)
    constraints = [Constraint(relation, plain.sample(_FIRST_ROWS, 0), [name]) for relation in relations]

    def keeps(formula: FoundFormula) -> bool:
        net = _network(formula.expr, form)
        body = net and Network(net, table_of(columns)).tidied(columns)
        return bool(body and all(each.at(Model((body,), np.zeros(0))).holds() for each in constraints))

    if not keeps(result):
        return None
    rivals = list(filter(keeps, result.rivals))
    message = result.message if rivals else result.message.replace(f". {RIVALS.capitalize()}", "")
    return _with_no_unknown(replace(result, front=Front(filter(keeps, result.front)), rivals=rivals, message=message))


def _with_no_unknown(result: DiscoveryResult) -> FormResult:
    def fields_of(formula: FoundFormula) -> dict[str, Any]:
        return {each.name: getattr(formula, each.name) for each in fields(formula)} | {"functions": {}, "params": {}}

    front, rivals = ([FoundForm(**fields_of(each)) for each in own] for own in (result.front, result.rivals))
    others: dict[str, Any] = {"front": Front(front), "rivals": rivals, "stderr": {}, "ranges": {}}
    return FormResult(**fields_of(result) | others)


@np.errstate(all="ignore")
def discover_form(data: Any, target: Any, request: Request, options: Options) -> DiscoveryResult | JointResult:
    data = Stacked(data) if (request.form is not None or request.by is not None) and is_several(data) else data
    written, sets = read_tables(data, target, request, options)
    names = [each.schema.target_name for each in sets]
    if request.by is not None:
        sets, codes, labels = with_labels(sets, data, request.by)
    measurements, rows = measurements_of(written, sets, request, options)
    start = read_start(request.start, written, request.units is not None, operators_in(options.functions))
    if request.units is not None:
        units = [physical_units(each, request.units, request.loss) for each in sets]
        written = with_units(written, dict(ChainMap(*units)), names, measurements.columns)
    form = _form(written, measurements, options)
    relations = read_relations(request.constraints, request.ranges, written, names)
    available_trainer()
    # The first call builds the trainer, which is no part of the search's time.
    budget = options.budget
    budget.start = budget.clock()
    budget.seconds = (1 - _RESERVE) * max(budget.seconds - len(measurements) * _SECONDS_PER_ROW, budget.seconds / 2)
    check_form(form, rows, start)
    if request.by is not None:
        return discover_groups(form, relations, start, rows, codes, labels, options)
    if request.form is None:
        # The ordinary search is the better one on a table with no law, and its formula may well keep the constraints.
        shorter = options._replace(budget=budget.share(_UNCONSTRAINED_SHARE))
        free = discover_formula(prepare(sets[0], request.loss, request.units), shorter, request.start)
        if kept := _within(free, form, relations):
            return kept
        exprs = [each.expr for each in (free, *free.rivals, *free.front[::-2]) if request.units is None]
        nets = (_network(log_odds(expr) if free._loss == "binomial" else expr, form) for expr in exprs)
        start = Start({}, {form.names[0]: list(filter(None, nets))}, free.evaluations)
        if free.stopped == "interrupted":
            options = options._replace(budget=replace(budget, evaluations=1))
            search, _ = _searched(form, relations, names, start, options)
            return conclude(search, form, rows, options, free.stopped)
    search, stopped = _searched(form, relations, names, start, options)
    return conclude(search, form, rows, options, stopped)
