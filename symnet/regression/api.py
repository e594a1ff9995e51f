"""`symnet.discover`."""

import contextlib
import math
import numbers
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import sympy

from symnet.compiler.frontend.naming import head
from symnet.errors import SymnetTypeError, SymnetValueError
from symnet.regression.allowed_functions import read_functions
from symnet.regression.archive import Entry
from symnet.regression.conclusion import conclude
from symnet.regression.dataset import read_data
from symnet.regression.design import Design, prepare
from symnet.regression.dynamics.system import discover_system
from symnet.regression.expression import from_expression
from symnet.regression.forms.api import Request, discover_form
from symnet.regression.losses import LOSSES
from symnet.regression.model import Node
from symnet.regression.operators import Calls, read_text
from symnet.regression.results import DiscoveryResult, FoundFormula
from symnet.regression.running import Budget, Progress
from symnet.regression.stages import Options, search_in_stages
from symnet.reporting.text import short

_DEFAULT_SECONDS = 30.0
# Kept back from the search for the last pass over all rows: a time for each row, and a share of the budget.
_SECONDS_PER_ROW, _RESERVE = 1.5e-6, 0.03


def discover(
    data: Any,
    target: Any = None,
    *,
    form: Any = None,
    constraints: Any = None,
    ranges: Mapping[Any, tuple[float, float]] | None = None,
    time: Any = None,
    inputs: Any = None,
    functions: Iterable[Any] | None = None,
    max_size: int = 60,
    weights: Any = None,
    sigma: Any = None,
    loss: str | None = None,
    outliers: bool = True,
    start: Any = None,
    units: Mapping[Any, Any] | None = None,
    max_time: float | None = None,
    max_evaluations: int | None = None,
    seed: int = 0,
    n_jobs: int | None = None,
    progress: bool = True,
) -> Any:
    """Find a short formula for the target: its law if it has one, and otherwise the formula that predicts it best.

    Ctrl-C returns the best formula so far.

    Args:
        data: Columns by name (a dict or a DataFrame), or an `(n, features)` array, whose columns are `x0`, `x1`, ...
            Columns may hold numbers, Booleans, categories, text, dates and durations. Rows with a missing cell are
            left out, and the message counts them.
        target: A column's name, or an array. With a list of forms, a list of those.
        form: The formula as far as it is known, as text or SymPy, such as `"f(x)*g(z) + c*w^2"`. A call of an undefined
            function is an unknown to be found, and other names that are not columns are parameters. Several targets
            that share unknowns take a list of forms.
        constraints: Relations that the formula must keep, in the name of the target, an unknown or a parameter:
            `"y >= 0"`, `"diff(y, x) >= 0"`, `"diff(y, x, 2) <= 0"`, `"f(0) = 0"` or `"limit(y, x, oo) = 1"`.
        ranges: `(low, high)` by variable, over which the constraints hold. By default it is the range of the data.
        time: The column of times, to find differential equations. The data are then one trajectory or a list of them,
            the targets are the states (by default, all other columns), and the result's `rhs` is what `ode` takes.
        inputs: The columns that the formula may read, or names for an array's. By default, all others.
        functions: Which of exp, log, sin, cos, tan, tanh, sinh, cosh, asin, acos, atan, erf, max, min and piecewise it
            may use. By default, all. Sums, products, powers and roots are always allowed. The list may also hold
            your own operators, as SymPy Lambdas or functions such as `sympy.gamma`. A dict of operators by name adds
            them to all the built-in functions.
        max_size: The largest complexity: the number of columns, numbers and operators in the formula.
        weights: What multiplies each squared error: a column's name, or an array. With neither this nor `sigma`, the
            search finds out whether the noise is absolute or relative.
        sigma: The target's standard deviation: a number, a column's name or an array.
        loss: "linear" for squared errors, "binomial" for a yes/no target, "poisson" for counts, or "huber", "soft_l1"
            or "cauchy" to resist outliers. By default "binomial" if the target holds only 0 and 1, and else "linear".
        outliers: Whether a few gross and isolated errors may be left out of the fit.
        start: Formulas to go on from, as text or SymPy, or an earlier result, or its `to_dict()`. With a form, a dict
            of numbers for parameters and of formulas for unknowns, or an earlier result.
        units: Text such as `"kg*m/s^2"` for each input and for the target, which is `"target"` if it is an array.
            The formula's numbers then have no units.
        max_time: Seconds after which the search stops, if it has not settled. 30, unless `max_evaluations` is given.
        max_evaluations: How many networks to train. With `seed` and `n_jobs`, it reproduces a run.
        seed: Decides the random moves.
        n_jobs: How many joblib workers search at once. -1 is one for each core.
        progress: Whether to show the best formula so far, once the search has taken a second.

    Returns:
        A `DiscoveryResult`. With a form or constraints it is a `FormResult`, with several forms a `JointResult`, and
        with `time` a `SystemResult`.

    >>> import numpy as np, symnet
    >>> m, v = np.random.default_rng(0).uniform(1, 9, (2, 100))
    >>> symnet.discover({"m": m, "v": v, "E": m * v**2 / 2}, "E")
    E = m*v**2/2
    exact: it matches the data to rounding error
    """
    options = read_options(
        functions=functions,
        max_size=max_size,
        outliers=outliers,
        max_time=max_time,
        max_evaluations=max_evaluations,
        seed=seed,
        n_jobs=n_jobs,
        progress=progress,
    )
    if any(option is not None for option in (form, constraints, ranges)):
        if time is not None:
            raise SymnetValueError("time takes no form and no constraints. Write the equations as form=symnet.ode(...)")
        request = Request(form, constraints, ranges, inputs, weights, sigma, checked_loss(loss), units, start)
        return discover_form(data, target, request, options)
    if time is not None:
        if any(option is not None for option in (weights, sigma, units, loss, start)):
            raise SymnetValueError(
                "with time, the noise is estimated, and there are no weights, sigma, loss, start or units"
            )
        return discover_system(data, target, time, inputs, options)
    if target is None:
        raise SymnetTypeError("discover needs a target: a column's name or an array. For trajectories, give time")
    earlier = next((each._schema for each in _listed(start) if isinstance(each, FoundFormula)), None)
    dataset = read_data(data, target, inputs, weights, sigma, like=earlier)
    return discover_formula(prepare(dataset, checked_loss(loss), units), options, start)


@np.errstate(all="ignore")
def discover_formula(design: Design, options: Options, start: Any = None) -> DiscoveryResult:
    table = design.groups.table(design.table) if design.groups else design.table
    problem = options.problem(table, weighted=design.data.weights is not None)
    starts = [_start(formula, design, options) for formula in _formulas(start, options)]
    count, needed = design.table.distinct_rows, 5 + min(len(table.columns), 15)
    if count < needed and np.ptp(table.target) and len(problem.indicators) < max(len(table.columns), 1):
        warnings.warn(
            f"{count}{' different' * (count < int(design.data.complete.sum()))} rows are too few to tell a law from a "
            f"coincidence: many formulas pass through so few points. Give at least {needed}",
            stacklevel=4,
        )
    # The first call builds the trainer, which is no part of the search's time.
    budget = options.budget
    budget.start = budget.clock()
    budget.seconds = (1 - _RESERVE) * max(budget.seconds - len(table) * _SECONDS_PER_ROW, budget.seconds / 2)

    def show(entry: Entry) -> str:
        return short(design.expression(entry), 4)[:200]

    with contextlib.closing(Progress(show if options.progress else None)) as progress:
        outcome = search_in_stages(problem, design.loss, options, starts, progress)
    return conclude(design, problem, outcome)


def _listed(start: Any) -> list[Any]:
    return [] if start is None else list(start) if isinstance(start, list | tuple) else [start]


def _formulas(start: Any, options: Options) -> Iterator[Any]:
    """A result stands for its formula, its rivals and its front."""
    for each in _listed(start):
        if isinstance(each, DiscoveryResult):
            yield from (formula._calls or formula.expr for formula in (each, *each.rivals, *each.front))
        elif isinstance(each, Mapping) and "expr" in each:
            for formula in (each, *each.get("rivals", ()), *each.get("front", ())):
                yield Calls.from_dict(formula, options.functions) if "calls" in formula else formula["expr"]
        else:
            yield each._calls or each.expr if isinstance(each, FoundFormula) else each


def _start(formula: Any, design: Design, options: Options) -> Node:
    if design.groups:
        raise SymnetValueError("with units, the search reads products of the columns, so it takes no start")
    formula, definitions = formula if isinstance(formula, Calls) else (formula, options.operators)
    if not isinstance(formula, str | sympy.Expr | numbers.Real):
        raise SymnetTypeError(f"start takes formulas, as text or SymPy, or an earlier result, not {head(formula)}")
    expr = read_text(formula, definitions) if isinstance(formula, str) else sympy.S(formula)
    # A column that does not vary is only a number here.
    first = design.data.columns[:, design.data.complete.argmax()].tolist()
    known = {symbol.name: value for symbol, value in zip(design.data.schema.symbols, first, strict=True)}
    known |= {symbol.name: symbol for symbol in design.symbols}
    if unknown := sorted({symbol.name for symbol in expr.free_symbols} - known.keys()):
        raise SymnetValueError(f"the start reads {unknown[0]!r}, which is no input. Put a column or a number there")
    expr = expr.xreplace({symbol: sympy.S(known[symbol.name]) for symbol in expr.free_symbols})
    if design.loss.name == "binomial":
        expr = -sympy.expand_log(sympy.log(sympy.together(1 / expr - 1)), force=True)
    operators = Calls(expr, definitions).operators(options.functions)
    return from_expression(expr - design.offset, list(design.symbols), operators=operators)


def checked_loss(loss: Any) -> str | None:
    if loss is not None and loss not in LOSSES:
        raise SymnetValueError(f"there is no loss {head(repr(loss))}. Choose from {', '.join(LOSSES)}")
    return None if loss is None else str(loss)


def read_options(*, functions: Any, outliers: Any, progress: Any, **numeric: Any) -> Options:
    """`numeric` has `max_size`, `max_time`, `max_evaluations`, `seed` and `n_jobs`."""
    _check_numbers(**numeric)
    if not isinstance(outliers, bool | np.bool_):
        raise SymnetTypeError(f"outliers must be True or False, not {head(outliers)}")
    (allowed, thresholds), evaluations = read_functions(functions), numeric["max_evaluations"]
    return Options(
        functions=allowed,
        thresholds=thresholds,
        max_size=numeric["max_size"],
        budget=Budget(numeric["max_time"] or (math.inf if evaluations else _DEFAULT_SECONDS), evaluations or math.inf),
        seed=int(numeric["seed"]),
        n_jobs=numeric["n_jobs"],
        progress=bool(progress),
        outliers=bool(outliers),
    )


def _check_numbers(**options: Any) -> None:
    for name, value in options.items():
        if value is None and name not in ("max_size", "seed"):
            continue
        kind, noun = (numbers.Real, "number of seconds") if name == "max_time" else (numbers.Integral, "whole number")
        if not isinstance(value, kind) or isinstance(value, bool):
            raise SymnetTypeError(f"{name} must be a {noun}, not {head(value)}")
        limit = {"seed": "0 or more", "n_jobs": "other than 0"}.get(name, "above 0")
        if not {"seed": value >= 0, "n_jobs": value != 0}.get(name, value > 0):  # type: ignore[operator]
            raise SymnetValueError(f"{name} must be a {noun} {limit}, not {value}")
