"""`symnet.discover`."""

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from symnet.compiler.frontend.naming import head
from symnet.errors import SymnetTypeError, SymnetValueError
from symnet.regression.allowed_functions import read_functions
from symnet.regression.dataset import read_data
from symnet.regression.design import prepare
from symnet.regression.dynamics.system import discover_system
from symnet.regression.forms.api import discover_form
from symnet.regression.forms.request import Request
from symnet.regression.losses import LOSSES
from symnet.regression.results import FoundFormula
from symnet.regression.running import Budget
from symnet.regression.stages import Options
from symnet.regression.table_discovery import discover_formula, listed

_DEFAULT_SECONDS = 30.0


def discover(
    data: Any,
    target: Any = None,
    *,
    form: Any = None,
    by: Any = None,
    constraints: Any = None,
    ranges: Mapping[Any, tuple[float, float]] | None = None,
    time: Any = None,
    order: Any = None,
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
        by: A column of labels, or a list of them, to find one formula for all groups of rows. Each of its numbers is
            common or differs by group, whichever describes the data more briefly.
        constraints: Relations that the formula must keep, in the name of the target, an unknown or a parameter:
            `"y >= 0"`, `"diff(y, x) >= 0"`, `"diff(y, x, 2) <= 0"`, `"f(0) = 0"` or `"limit(y, x, oo) = 1"`.
        ranges: `(low, high)` by variable, over which the constraints hold. By default it is the range of the data.
        time: The column of times, to find differential equations. The data are then one trajectory or a list of them,
            the targets are the states (by default, all other columns), and the result's `rhs` is what `ode` takes.
        order: With `time`, the order of the equations: 1, 2, or a dict of those by state. By default 2 is tried for
            the states that no equation of order 1 explains.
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
        A `DiscoveryResult`. With a form or constraints it is a `FormResult`, with several forms a `JointResult`,
        with `by` a `GroupedDiscovery`, and with `time` a `SystemResult`.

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
    if any(option is not None for option in (form, by, constraints, ranges)):
        if time is not None:
            raise SymnetValueError("time takes no form, by or constraints. Write the equations as form=symnet.ode(...)")
        request = Request(form, constraints, ranges, inputs, weights, sigma, checked_loss(loss), units, start, by)
        return discover_form(data, target, request, options)
    if time is not None:
        if any(option is not None for option in (weights, sigma, units, loss, start)):
            raise SymnetValueError(
                "with time, the noise is estimated, and there are no weights, sigma, loss, start or units"
            )
        return discover_system(data, target, time, inputs, options, order)
    if order is not None:
        raise SymnetValueError("order is for differential equations. Name the column of times with time")
    if target is None:
        raise SymnetTypeError("discover needs a target: a column's name or an array. For trajectories, give time")
    earlier = next((each._schema for each in listed(start) if isinstance(each, FoundFormula)), None)
    dataset = read_data(data, target, inputs, weights, sigma, like=earlier)
    return discover_formula(prepare(dataset, checked_loss(loss), units), options, start)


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
