"""The arguments of `discover` for a form, read: the tables, their measurements and the starts."""

import contextlib
import itertools
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import sympy

from symnet.compiler.frontend.leaves import listing
from symnet.compiler.frontend.naming import head, name_of
from symnet.data.columns import Columns, is_name
from symnet.errors import SymnetTypeError, SymnetValueError, UnsupportedError
from symnet.fitting.formula import as_sympy
from symnet.regression.dataset import Dataset, read_data
from symnet.regression.design import loss_for
from symnet.regression.expression import from_expression
from symnet.regression.forms.measurements import Data, Measurements
from symnet.regression.forms.odes.form import SOLVER_PRECISION
from symnet.regression.forms.reading import Written, calls_in, read_form, undefined, whole_formula_unknown
from symnet.regression.forms.search import Start
from symnet.regression.operators import Operator
from symnet.regression.results import FoundFormula
from symnet.regression.stages import Options
from symnet.regression.table import PRECISION
from symnet.regression.table_discovery import log_odds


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
    by: Any = None


def _paired(form: Any, target: Any) -> tuple[list[Any], list[Any]]:
    """A form for each target."""
    if isinstance(form, Mapping):
        # All that `ode` gives may be passed, with the measured states as the targets.
        names = [target] if is_name(target) else target if isinstance(target, list | tuple) else []
        by_name = {name_of(key): value for key, value in form.items()}
        if names and all(is_name(name) and name_of(name) in by_name for name in names):
            return [by_name[name_of(name)] for name in names], list(names)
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


def read_tables(data: Any, target: Any, request: Request, options: Options) -> tuple[Written, list[Dataset]]:
    forms, targets = _paired(request.form, target)
    several = len(targets) > 1
    names = [name_of(each) if is_name(each) else f"target{k if several else ''}" for k, each in enumerate(targets)]
    if len(set(names)) < len(names):
        raise SymnetValueError("a target is named twice. Give each once")
    noise = list(zip(_for_each(request.weights, names), _for_each(request.sigma, names), strict=True))
    if request.form is None:
        dataset = read_data(data, targets[0], request.inputs, *noise[0], by=request.by)
        loss = loss_for(dataset, np.flatnonzero(dataset.complete), request.loss, request.units)
        schema = dataset.schema
        written = whole_formula_unknown(schema.symbols, schema.target_name)
        return written.with_log_odds() if loss == "binomial" else written, [dataset]
    table, inputs = Columns(data), [request.inputs] if is_name(request.inputs) else request.inputs
    if table.named:
        offered = [name for name in map(name_of, table.keys if inputs is None else inputs) if name not in names]
    else:
        offered = list(read_data(data, targets[0], inputs).schema.positions)
    written = read_form(forms, names, offered, options.operators)
    if not written.unknowns and (request.by is None or not written.parameters):
        called = sorted({type(call).__name__ for call in sympy.Tuple(*written.exprs).atoms(sympy.Function)})
        known = f" (it calls only built-in ones: {listing(called)})" * bool(called)
        raise SymnetValueError(
            f"the form calls no unknown function, such as f(x){known}. To fit its parameters, use symnet.fit"
        )
    for symbol, name in itertools.product(written.parameters, offered if table.named else ()):
        if symbol.name.startswith(f"{name}_") and symbol.name[len(name) + 1 :] in table[name].levels:
            raise SymnetValueError(
                f"the form reads {symbol.name!r}, which is a level of {name!r} and no column. Add it as a column of 0 "
                f"and 1, or give by={name!r}"
            )
    if table.named:
        if offered and not written.columns:
            raise SymnetValueError(
                f"the form reads no column, so {listing(written.parameters)} would all be parameters. The columns are "
                f"{listing(offered)}. Correct the name"
            )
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
    if several:
        # A target need not have been measured in every row.
        sets = [each._replace(notes=()) if np.isfinite(each.columns).all() else each for each in sets]
    elif written.unknowns and written.exprs[0] in calls_in(*written.exprs) and request.units is None:
        is_probability = loss_for(sets[0], np.flatnonzero(sets[0].complete), request.loss, None) == "binomial"
        written = written.with_log_odds() if is_probability else written
    return written, sets


def measurements_of(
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
    is_numerical = written.has_equations or any(expr.has(sympy.Derivative, sympy.Integral) for expr in written.exprs)
    precision = SOLVER_PRECISION if is_numerical else PRECISION
    measurements = Measurements(
        columns, values, weights, losses, outliers=options.outliers, precision=precision, smooth=options.smooth
    )
    return measurements, Data(list(sets), rows)


def _of_one_group(result: Any) -> Any:
    """A result for groups with the constants of its first. Anything else stays as it is."""
    params = result.get("params") if isinstance(result, Mapping) else None
    if not isinstance(params, Mapping) or not any(isinstance(value, list) for value in params.values()):
        return result
    first = {name: value[0] if isinstance(value, list) else value for name, value in params.items()}

    def filled(text: str) -> Any:
        expr = as_sympy(text)
        return expr.xreplace({each: sympy.Float(first[each.name]) for each in expr.free_symbols if each.name in first})

    functions = {name: own | {"expr": filled(own["expr"])} for name, own in result["functions"].items()}
    return {"params": first, "functions": functions} | ({} if functions else {"expr": filled(result["expr"])})


def read_start(given: Any, written: Written, has_units: bool, operators: Sequence[Operator]) -> Start:
    """A dict by name, an earlier result or its `to_dict()`, or a list of those. With no form, formulas too."""
    start, parameters = Start({}, {name: [] for name in written.unknowns}), set(map(str, written.parameters))
    whole = next((name for name in written.unknowns if name not in written.named), None)
    for each in [] if given is None else given if isinstance(given, list | tuple) else [given]:
        each = _of_one_group(each.to_dict() if isinstance(each, FoundFormula) else each)
        is_earlier = isinstance(each, Mapping) and "expr" in each
        if whole:
            each = {whole: each["expr"] if is_earlier else each}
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
                # An earlier result may hold what a start cannot, such as a condition for equality.
                with contextlib.suppress(*[UnsupportedError] * is_earlier):
                    start.functions[name].append(_network(value, written, name, operators))
    return start


def _network(given: Any, written: Written, name: str, operators: Sequence[Operator]) -> Any:
    variables = written.unknowns[name].variables
    names = [each.name for each in variables]
    if isinstance(given, sympy.Lambda):
        names, given = list(map(str, given.variables)), given.expr
    elif isinstance(given, Mapping):
        names, given = given["variables"], given["expr"]
    by_name = {operator.name: operator for operator in operators}
    expr = undefined(given, by_name) if isinstance(given, str) else as_sympy(given)
    if len(names) != len(variables) or not set(map(str, expr.free_symbols)) <= set(names):
        wanted = listing([each.name for each in variables])
        advice = ". Give a formula with parameters as form, or an earlier result itself as start"
        raise SymnetValueError(
            f"the start of {name.removesuffix('()')} must be a formula of {wanted}, with numbers"
            + advice * (name not in written.named)
        )
    expr = log_odds(expr) if written.searches_log_odds(name) else expr
    return from_expression(
        expr.xreplace({each: variables[names.index(each.name)] for each in expr.free_symbols}),
        list(variables),
        operators=by_name,
    )
