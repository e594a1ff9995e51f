"""`discover` with a `form` or with `constraints`: reads them with the data, checks them, and runs the search."""

import contextlib
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import sympy
from sympy.core.function import AppliedUndef

from symnet.compiler.frontend.leaves import listing
from symnet.compiler.frontend.naming import head, name_of
from symnet.data.columns import Columns, is_name
from symnet.errors import SymnetTypeError, SymnetValueError
from symnet.fitting.formula import as_sympy
from symnet.regression.dataset import Dataset, read_data
from symnet.regression.design import loss_for, physical_units
from symnet.regression.expression import from_expression, to_expression
from symnet.regression.forms.conclusion import Data, conclude
from symnet.regression.forms.constraints import Constraint, contradiction, read_ranges, read_relations
from symnet.regression.forms.form import Form
from symnet.regression.forms.judge import Judged
from symnet.regression.forms.measurements import Measurements
from symnet.regression.forms.physical_units import with_units
from symnet.regression.forms.program import Program
from symnet.regression.forms.reading import Written, read_form, undefined, whole_formula_unknown
from symnet.regression.forms.results import FormResult, JointResult
from symnet.regression.forms.search import FormSearch, Start
from symnet.regression.forms.starts import Starts
from symnet.regression.operators import Operator, operators_in
from symnet.regression.results import FoundFormula
from symnet.regression.running import Progress, available_trainer
from symnet.regression.stages import Options
from symnet.reporting.text import short

# The rows of the first stage and of the second, and the share of the budget at which the first ends if there are two.
_FIRST_ROWS, _MOST_ROWS, _FIRST_SHARE = 600, 5000, 0.7
# Kept back from the search for the last fit: a share of the budget, and a time for each row.
_RESERVE, _SECONDS_PER_ROW = 0.05, 1e-5
_DRAWS_TO_CHECK = 200
# For each unknown. After so many with no formula that keeps the constraints, they are tested for a contradiction.
_EVALUATIONS_TO_KEEP_CONSTRAINTS = 3000
# A derivative of the residuals that is smaller than this is rounding error.
_NO_EFFECT = 1e-8


class Request(NamedTuple):
    """The arguments of `discover` that say what is known."""

    form: Any
    constraints: Any = None
    ranges: Any = None
    inputs: Any = None
    weights: Any = None
    sigma: Any = None
    loss: str | None = None
    units: Any = None
    start: Any = None


def _paired(form: Any, target: Any) -> tuple[list[Any], list[Any]]:
    """A form for each target."""
    if isinstance(form, Mapping):
        return list(form.values()), list(form)
    if target is None:
        raise SymnetTypeError("discover needs a target: a column's name or an array")
    if not isinstance(form, list | tuple | sympy.Tuple | sympy.MatrixBase):
        if isinstance(target, list | tuple) and len(target) > 1 and all(map(is_name, target)):
            raise SymnetValueError(f"there are {len(target)} targets. Give a list with a form for each")
        return [form], [target]
    targets = [target] if is_name(target) else list(target.T if isinstance(target, np.ndarray) else target)
    if len(targets) != len(form) or not targets:
        raise SymnetValueError(f"there are {len(form)} forms and {len(targets)} targets. Give one form for each target")
    return list(form), targets


def _for_each(given: Any, targets: Sequence[str]) -> list[Any]:
    """`sigma` or `weights` by target. It may be a dict by name, or a list of columns' names or of numbers."""
    if isinstance(given, Mapping):
        by_name = {name_of(key): value for key, value in given.items()}
        if strangers := by_name.keys() - set(targets):
            raise SymnetValueError(f"{min(strangers)!r} has a sigma or weights, but is no target. Correct the name")
        return [by_name.get(name) for name in targets]
    return list(given) if isinstance(given, list | tuple) and len(given) == len(targets) > 1 else [given] * len(targets)


def _read(data: Any, target: Any, request: Request, options: Options) -> tuple[Written, list[Dataset]]:
    forms, targets = _paired(request.form, target)
    several = len(targets) > 1
    names = [name_of(each) if is_name(each) else f"target{k if several else ''}" for k, each in enumerate(targets)]
    if len(set(names)) < len(names):
        raise SymnetValueError("a target is named twice. Give each once")
    noise = list(zip(_for_each(request.weights, names), _for_each(request.sigma, names), strict=True))
    if request.form is None:
        dataset = read_data(data, targets[0], request.inputs, *noise[0])
        return whole_formula_unknown(dataset.schema.symbols, dataset.schema.target_name), [dataset]
    table, inputs = Columns(data), [request.inputs] if is_name(request.inputs) else request.inputs
    if table.named:
        offered = [name for name in map(name_of, table.keys if inputs is None else inputs) if name not in names]
    else:
        offered = list(read_data(data, targets[0], inputs).schema.positions)
    written = read_form(forms, names, offered, options.operators)
    if not written.unknowns:
        raise SymnetValueError(
            "the form calls no unknown function, such as f(x). To fit its parameters, use symnet.fit"
        )
    if table.named:
        inputs = written.columns
    else:
        by_name = {symbol.name: symbol for symbol in written.columns}
        inputs = [by_name.get(name, name) for name in offered]
    sets = [read_data(data, each, inputs, *own) for each, own in zip(targets, noise, strict=True)]
    sets = [each._replace(schema=each.schema.named(name)) for each, name in zip(sets, names, strict=True)]
    if absent := [symbol.name for symbol in written.columns if symbol not in sets[0].schema.symbols]:
        raise SymnetValueError(
            f"the form reads {absent[0]!r}, which does not hold numbers. If it names groups, give it as by"
        )
    return written, sets


def _measurements(
    written: Written, sets: Sequence[Dataset], request: Request, options: Options
) -> tuple[Measurements, Data]:
    counted = [each.complete if each.weights is None else each.complete & (each.weights > 0) for each in sets]
    rows = np.flatnonzero(np.any(counted, axis=0))
    columns = sets[0].columns[[sets[0].schema.symbols.index(symbol) for symbol in written.columns]][:, rows]
    values = np.where(counted, [each.target for each in sets], math.nan)[:, rows]
    weights = [None if each.weights is None else each.weights[rows] for each in sets]
    losses = [
        loss_for(each, np.flatnonzero(own), request.loss, request.units)
        for each, own in zip(sets, counted, strict=True)
    ]
    needed = len(written.parameters) + len(written.unknowns) + 3
    if np.sum(counted) < needed:
        raise SymnetValueError(f"{np.sum(counted)} measurements are too few for this form. Give at least {needed}")
    return Measurements(columns, values, weights, losses, outliers=options.outliers), Data(list(sets), rows)


def _undefined_part(form: Form, data: Data, model: Any) -> str:
    """The first part of the form that holds no unknown and no parameter, and yet has no value on some row."""
    written, scope = form.written, form.scope(model)
    for expr, target in zip(written.exprs, form.measurements.targets, strict=True):
        for part in sympy.postorder_traversal(expr):
            is_known = (
                isinstance(part, sympy.Expr)
                and part.free_symbols <= set(written.columns)
                and not part.has(AppliedUndef)
            )
            if is_known and part.args:
                values = (Program(part)(scope) + np.zeros((1, len(form.measurements))))[0, target.rows]
                if len(rows := data.rows[target.rows[~np.isfinite(values)]]):
                    return f": {short(part)} has none in {len(rows)} rows, of which row {rows[0]} is the first"
    return ""


def _check_form(form: Form, data: Data, start: Start) -> None:
    """That the form has a value, and that each unknown has an effect."""
    few = form.sample(_MOST_ROWS, 0)
    starts, noises = Starts(few, start.parameters, np.random.default_rng(0)), few.measurements.plain_noise()
    is_measured, idle, has_value = ~np.isnan(few.measurements.values), set(range(len(form.names))), False
    for _ in range(_DRAWS_TO_CHECK):
        if np.isfinite(few.predict(model := starts.draw())[0][is_measured]).all():
            has_value = True
            slopes = model.split(few.jacobian(model, noises))
            idle = {unknown for unknown in idle if abs(slopes[unknown]).max() < _NO_EFFECT}
            if not idle:
                break
    if not has_value:
        cause = _undefined_part(form, data, model)
        raise SymnetValueError(
            f"the form has no finite value on some rows, whatever the unknowns are{cause}. "
            "Correct the form, or drop those rows"
        )
    if idle:
        raise SymnetValueError(
            f"the unknown {form.names[min(idle)]} has no effect on the target in any row, so the data say nothing "
            "about it. Take it out of the form, or add rows in which it matters"
        )


def _check_constraints(search: FormSearch) -> None:
    """For a search that has found no formula that keeps them."""
    constraints = search.judge.constraints
    if search.best and constraints and (clashing := contradiction(constraints, search.form, search.best.model)):
        *others, last = dict.fromkeys(repr(each.text) for each in clashing)
        fault = f"the constraints {listing(others)} and {last} contradict each other"
        fault = fault if others else f"no function keeps the constraint {last} in this form"
        raise SymnetValueError(f"{fault}. Correct one, or narrow its range with ranges")


def _read_start(given: Any, written: Written, has_units: bool, operators: Sequence[Operator]) -> Start:
    """A dict by name, an earlier result or its `to_dict()`, or a list of those. With no form, formulas too."""
    start, parameters = Start({}, {name: [] for name in written.unknowns}), set(map(str, written.parameters))
    whole = next((name for name in written.unknowns if name.endswith("()")), None)
    for each in [] if given is None else given if isinstance(given, list | tuple) else [given]:
        each = each.to_dict() if isinstance(each, FoundFormula) else each
        if whole:
            each = {whole: each["expr"] if isinstance(each, Mapping) and "expr" in each else each}
        elif not isinstance(each, Mapping):
            raise SymnetTypeError(f"with a form, start is a dict such as {{'c': 2, 'f': 'x^2'}}, not {head(each)}")
        elif isinstance(each.get("functions"), Mapping):
            each = {
                name: value
                for name, value in (each["params"] | each["functions"]).items()
                if name in (*parameters, *written.unknowns)
            }
        for key, value in each.items():
            if (name := getattr(key, "__name__", None) or name_of(key)) in parameters:
                if not isinstance(value, numbers.Real) or not math.isfinite(value):
                    raise SymnetTypeError(f"the start of the parameter {name!r} must be a number, not {head(value)}")
                start.parameters[name] = float(value)
            elif name not in written.unknowns:
                choices = listing([*written.unknowns, *sorted(parameters)])
                raise SymnetValueError(f"start names {name!r}, which is not in the form. Choose from {choices}")
            elif has_units:
                raise SymnetValueError(
                    "with units, the search reads products of the columns, so it takes no formula as a start"
                )
            else:
                start.functions[name].append(_network(value, written.unknowns[name].variables, name, operators))
    return start


def _network(given: Any, variables: Sequence[sympy.Symbol], name: str, operators: Sequence[Operator]) -> Any:
    names = [each.name for each in variables]
    if isinstance(given, sympy.Lambda):
        names, given = list(map(str, given.variables)), given.expr
    elif isinstance(given, Mapping):
        names, given = given["variables"], given["expr"]
    by_name = {operator.name: operator for operator in operators}
    expr = undefined(given, by_name) if isinstance(given, str) else as_sympy(given)
    if len(names) != len(variables) or not set(map(str, expr.free_symbols)) <= set(names):
        wanted = listing([each.name for each in variables])
        raise SymnetValueError(f"the start of {name.removesuffix('()')} must be a formula of {wanted}, with numbers")
    return from_expression(
        expr.xreplace({each: variables[names.index(each.name)] for each in expr.free_symbols}),
        list(variables),
        operators=by_name,
    )


def _shown(form: Form, found: Judged | None) -> str:
    """For the progress bar."""
    parts = []
    for unknown, body in found.model.networks.items() if found else ():
        expr = to_expression(
            body.net, form.written.arguments(form.names[unknown]), body.table.column_signs, exact=False
        )
        parts.append(f"{form.names[unknown].removesuffix('()')} = {short(expr, 4)}")
    return ", ".join(parts)[:200]


def _run(search: FormSearch, options: Options, progress: Progress, until: float) -> str:
    """Search until this share of the budget has gone, and say why it ended."""
    is_checked = False
    try:
        for _ in search.run():
            if not is_checked and search.evaluations > _EVALUATIONS_TO_KEEP_CONSTRAINTS * len(search.form.names):
                is_checked = True
                if not search.complete:
                    _check_constraints(search)
            progress.update(used := options.budget.used(search.evaluations), search.best)
            if used >= until and search.best:
                return "budget"
    except KeyboardInterrupt:
        if not search.best:
            raise
        return "interrupted"
    return "settled"


@np.errstate(all="ignore")
def discover_form(data: Any, target: Any, request: Request, options: Options) -> FormResult | JointResult:
    written, sets = _read(data, target, request, options)
    names = [each.schema.target_name for each in sets]
    measurements, rows = _measurements(written, sets, request, options)
    start = _read_start(request.start, written, request.units is not None, operators_in(options.functions))
    if request.units is not None:
        units = {
            name: unit for each in sets for name, unit in physical_units(each, request.units, request.loss).items()
        }
        written = with_units(written, units, names, measurements.columns)
    form, ranges = Form(written, measurements), read_ranges(request.ranges)
    relations = read_relations(request.constraints, written, names)
    known = {each.name for relation in relations for each in relation.margin.atoms(sympy.Symbol)} | set(
        map(str, written.columns)
    )
    if ranges and not relations:
        raise SymnetValueError("ranges says where the constraints hold. Give constraints too")
    if strangers := sorted(ranges.keys() - known):
        raise SymnetValueError(
            f"ranges names {strangers[0]!r}, which no constraint reads. Choose from {listing(sorted(known))}"
        )
    first = form.sample(_FIRST_ROWS, options.seed) if len(measurements) > 2 * _FIRST_ROWS else form
    constraints = [Constraint(relation, first, names, ranges) for relation in relations]
    available_trainer()
    # The first call builds the trainer, which is no part of the search's time.
    budget = options.budget
    budget.start = budget.clock()
    budget.seconds = (1 - _RESERVE) * max(budget.seconds - len(measurements) * _SECONDS_PER_ROW, budget.seconds / 2)
    _check_form(form, rows, start)

    search = FormSearch(first, constraints, options, start)
    with contextlib.closing(Progress((lambda found: _shown(form, found)) if options.progress else None)) as progress:
        stopped = _run(search, options, progress, 1.0 if first is form else _FIRST_SHARE)
        search.finish()
        if first is not form and stopped != "interrupted" and search.complete:
            search = search.on(form.sample(_MOST_ROWS, options.seed))
            if stopped == "budget" or not search.explains():
                stopped = _run(search, options, progress, 1.0)
                search.finish()
    if not search.complete:
        _check_constraints(search)
        broken = search.judge.broken(search.judge.unconstrained.model) if search.judge.unconstrained else []
        texts = listing(list(dict.fromkeys(repr(each.text) for each in broken)))
        goal = (
            f"keeps the constraint {texts}, which may contradict the data or another"
            if broken
            else "gives the form a value on every row"
        )
        raise SymnetValueError(f"no formula was found that {goal}. Check it, give a start, or search for longer")
    return conclude(search, form, rows, options, stopped)
