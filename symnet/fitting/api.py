"""`symnet.fit`."""

import contextlib
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import sympy
import torch

from symnet.compiler.frontend.leaves import listing
from symnet.compiler.frontend.naming import name_of
from symnet.errors import SymnetTypeError, SymnetValueError, UnsupportedError
from symnet.fitting.estimation import Task, fit_many, fit_one
from symnet.fitting.experiments import Call
from symnet.fitting.formula import warn
from symnet.fitting.goodness import Setting
from symnet.fitting.graph_model import GraphModel
from symnet.fitting.groups import read_groups
from symnet.fitting.measurement_errors import (
    LOSSES,
    NoiseOptions,
    names_given,
)
from symnet.fitting.model import Model
from symnet.fitting.noise_model import NoiseFormula
from symnet.fitting.parameters import Box, Unknown, by_name, find, read_bounds, read_start, read_starts, unknowns_of
from symnet.fitting.penalties import Penalty, read_constraints, read_priors
from symnet.fitting.problems import Problems, model_for, read_problem, without_zero_parts
from symnet.fitting.progress import Progress
from symnet.fitting.reading import noise_formula, read_call
from symnet.fitting.samples import Array
from symnet.fitting.strategy import FitOptions
from symnet.module import Net


def fit(
    net: Any,
    data: Any = None,
    target: Any = None,
    start: Mapping[Any, Any] | str | None = None,
    *,
    fixed: Mapping[Any, Any] | None = None,
    bounds: Mapping[Any, tuple[Any, Any]] | None = None,
    constraints: Any = None,
    priors: Mapping[Any, tuple[float, float]] | None = None,
    sigma: Any = None,
    x_sigma: Any = None,
    weights: Any = None,
    covariance: Any = None,
    trials: Any = None,
    loss: str = "linear",
    loss_scale: float | None = None,
    output: Any = None,
    doses: Any = None,
    by: Any = None,
    shared: Any = (),
    functions: Mapping[Any, Any] | None = None,
    starts: int | Sequence[Mapping[Any, Any]] = 1,
    search: bool | None = None,
    n_jobs: int | None = None,
    seed: int = 0,
    max_evaluations: int = 4000,
    progress: bool = True,
) -> Any:
    """Fit a formula's parameters to data. The result is a `FitResult`, or with `by` a `GroupedResult`.

    Args:
        net: Text or SymPy, whose parameters are the names in `start` and those that are not columns. Or a compiled
            formula: all in it that requires a gradient is fitted from its present value, and left at the best one.
            Or a list or a dict of `Experiment`s, which bring their own data and targets.
        data: Columns by name (a dict, or a pandas, Polars, Arrow or xarray table), or an `(n, features)` array in
            input order. Values with an index are matched with the table's rows by their labels.
        target: A column's name, a list of names, or an array of the result's shape. For a dict result, a dict of them.
            With several outputs, a missing value is one that was not measured.
        start: First guesses by name. Those left out or None are found from the data; `"auto"` finds them all.
        fixed: Values by name, for parameters that are not to be fitted.
        bounds: `(low, high)` by parameter, with None for an open end. A symbol's declared sign is a bound too.
        constraints: An inequality between parameters, such as `"c2 > c1"`, or a list of them.
        priors: Normal priors, as `(mean, standard deviation)` by parameter, or by a formula such as `"log(k)"`.
        sigma: The target's standard deviations, taken as absolute: a column's name, a number or an array. Or a formula
            such as `"sqrt(s0^2 + (s1*y)^2)"`, in which the target's name stands for the model's value and new names
            are fitted by maximum likelihood. For several outputs it may be a dict or a list of those.
        x_sigma: The same for the input, or a dict of them by input. The fit is then by orthogonal distances.
        weights: Relative weights, 1/σ², in the place of `sigma`. The errors are then scaled by the residuals.
            A row of weight 0 does not count. Counts take no other weights than 0 and 1.
        covariance: The full covariance matrix of the target's values, row by row, in the place of `sigma`.
        trials: With `loss="binomial"`, the number of trials in which each count of successes was made.
        loss: `"linear"` for squares; `"poisson"` or `"negative_binomial"` for counts; `"binomial"` if the formula is
            the probability of a success; `"huber"`, `"soft_l1"` or `"cauchy"` to resist outliers. If counts scatter
            more than the Poisson or binomial law allows, the result says so and its errors are widened.
        loss_scale: The weighted residual at which a robust loss bends. By default it follows the median residual.
        output: For a long table, the column that says what each row has measured. The formula is then a dict by label.
        doses: The doses that each subject got, as a `Doses` or a list of them.
        by: The column, or a list of them, whose labels split the rows into separate fits.
        shared: The parameters that are common to all groups.
        functions: As for `compile`, if the formula is text or SymPy.
        starts: How many starts to try, of which all but the first are random; or a list of further starts.
        search: Whether to look beyond the start for a better minimum. By default that is done if the fit has failed or
            looks poor, and the formula is quick to evaluate. Starts that are missing are searched for in any case.
        n_jobs: How many joblib workers share the `starts` of a differential equation. -1 is one for each core.
        seed: Decides whatever is random.
        max_evaluations: About how often the formula may be evaluated from a start.
        progress: Whether to show a bar once the fit has taken two seconds.

    >>> import symnet
    >>> result = symnet.fit("a*exp(-x/tau)", {"x": [0, 1, 2, 3], "y": [8.1, 3.9, 2.0, 1.1]}, "y")
    >>> print(f"tau = {result.params['tau']:.2f} ± {result.stderr['tau']:.2f}")
    tau = 1.43 ± 0.04
    """
    noise = NoiseOptions(sigma, x_sigma, weights, covariance, trials)
    _check_loss(loss, loss_scale)
    _check_weights_name(weights, target)
    if search not in (None, True, False):
        raise SymnetValueError(f"search must be True, False or None, not {search!r}")
    if n_jobs is not None and not (isinstance(n_jobs, int | np.integer) and n_jobs):
        raise SymnetValueError(f"n_jobs must be a count of workers, or -1 for one on each core, not {n_jobs!r}")
    if max_evaluations < 1:
        raise SymnetValueError(f"max_evaluations must be 1 or more, not {max_evaluations!r}")
    shared = _listed(() if shared is None else shared)
    if shared and by is None:
        raise SymnetValueError("shared names the parameters that groups have in common. Give by too")
    is_automatic, is_module = isinstance(start, str) and start == "auto", isinstance(net, Net)
    given, held = (
        {name_of(key): value for key, value in by_name(values, option).items()}
        for values, option in ((None if is_automatic else start, "start"), (fixed, "fixed"))
    )
    # A module with no start is refined where it stands, however few the rows: it may hold a whole network.
    is_refined = is_module and start is None
    if is_module and functions is not None:
        raise SymnetTypeError("a compiled formula has its functions already. Give functions to compile")

    with torch.inference_mode(False), np.errstate(all="ignore"):
        call = Call(noise, output, doses, loss, names_given(by), given, held, functions, bool(priors))
        reading = read_call(net, data, target, call)
        net, samples = reading.net, reading.samples
        with _holding(net, reading.fixed if is_module else {}):
            with contextlib.closing(Progress("evaluations", shown=progress)) as bar:
                if "subroutine" in net.compiled.graph.ops:
                    bar.doing("compiling")
                model = model_for(net, unknowns_of(net, reading.fixed), samples)
            problem = read_problem(model, samples, loss)
            constants = _constants(net, held)
            formula = noise_formula(samples, model, constants, loss, sigma)
            unknowns, box, first = _parameters(model, formula, reading.start, bounds, is_automatic)
            penalties = [*read_priors(priors, unknowns, constants), *read_constraints(constraints, unknowns, constants)]
            _check_model(model, first[: model.size], by)
            _check_start(penalties, first)
            if not is_refined and by is None:
                _check_rows(problem, penalties, unknowns)
            model.start = np.where(np.isnan(first[: model.size]), model.start, first[: model.size])
            others = read_starts(unknowns, starts, first, box)
            options = FitOptions(
                first, box, others, seed, max_evaluations, loss_scale, is_refined and by is None, search, n_jobs
            )
            problem = without_zero_parts(problem) if model.is_complex and np.isrealobj(samples.target) else problem
            setting = Setting(samples, box, constants, None, holds_result=not reading.is_kept and by is None)
            task = Task(problem, formula, penalties, options, setting)
            if by is None:
                return fit_one(task, shows_progress=progress)
            # As without priors, groups that share parameters have one level of noise.
            names = [find(unknowns, key, "shared").name for key in shared and [*shared, *reading.level_of_noise]]
            groups = read_groups(reading.groups, by, problem.inputs.rows)
            return fit_many(task, groups, np.array([each.name in names for each in unknowns]), shows_progress=progress)


def _constants(net: Net, fixed: Mapping[str, Any]) -> dict[str, Any]:
    """The values of the module's parameters that are not fitted, and of those of the noise."""
    own = {name: value.tolist() for name, value in net.params.items() if name in fixed or not value.requires_grad}
    return own | {name: value for name, value in fixed.items() if name not in own}


def _parameters(
    model: Model, noise: NoiseFormula | None, start: Mapping[str, Any], bounds: Any, finds_all: bool
) -> tuple[list[Unknown], Box, Array]:
    """All that is fitted, the model's first; their bounds; and their start, which is NaN where it is to be found."""
    of_noise, symbols = (noise.own, noise.symbols) if noise else ([], {})
    unknowns = [*model.unknowns, *of_noise]
    symbols = symbols | {slot.name: slot.leaf for slot in model.net.compiled.formula.parameters}
    box = read_bounds(symbols, unknowns, bounds)
    wanted = dict.fromkeys(unknown.name for unknown in (unknowns if finds_all else of_noise))
    return unknowns, box, read_start(unknowns, {**wanted, **start}, np.pad(model.start, (0, len(of_noise))), box)


def _listed(names: Any) -> list[Any]:
    return [names] if isinstance(names, str | sympy.Basic) else list(names)


@contextlib.contextmanager
def _holding(net: Net, values: Mapping[str, Any]) -> Any:
    """Give a module's fixed parameters their values, which they keep unless the fit is refused."""
    before = {name: net.params[name].detach().clone() for name in values}
    try:
        for name, value in values.items():
            net.params[name] = value
        yield
    except (ValueError, TypeError):
        for name, value in before.items():
            net.params[name] = value
        raise


def _check_model(model: Model, start: Any, by: Any) -> None:
    if not isinstance(model, GraphModel) and (by is not None or np.isnan(start).any()):
        what, remedy = ("finding a start", "Give each a start") if by is None else ("by", "Fit each group in turn")
        raise UnsupportedError(
            f"{what} needs parameters that are single real numbers, on the CPU, with no weights of units or "
            f"functions to train. {remedy}"
        )
    if by is not None and not model.size:
        raise SymnetValueError("the formula has no parameter to fit in each group. Leave out by")


def _check_start(penalties: Sequence[Penalty], start: Array) -> None:
    for constraint in (penalty for penalty in penalties if not penalty.is_prior):
        if (
            np.isfinite(start[constraint.formula.reads(len(start))]).all()
            and constraint.formula.values(start[None])[0] < 0
        ):
            values = listing([f"{u.name} = {u.read(start)}" for u in constraint.formula.unknowns])
            raise SymnetValueError(
                f"the start, {values}, breaks the constraint {constraint.text}. Start where it holds"
            )


def _check_rows(problem: Problems, penalties: Sequence[Penalty], unknowns: Sequence[Unknown]) -> None:
    if unknowns and (rows := problem.counts[0]) + sum(penalty.share for penalty in penalties) < unknowns[-1].span.stop:
        names = listing([unknown.name for unknown in unknowns])
        raise SymnetValueError(f"there are fewer rows ({rows}) than parameters ({names}). Give more rows, or fix some")


def _check_loss(loss: str, loss_scale: float | None) -> None:
    if loss not in LOSSES:
        raise SymnetValueError(f"there is no loss {loss!r}. Choose from {', '.join(map(repr, LOSSES))}")
    if loss_scale is not None and not 0 < loss_scale < math.inf:
        raise SymnetValueError(f"loss_scale must be a positive number, not {loss_scale!r}")


def _check_weights_name(weights: Any, target: Any) -> None:
    if not isinstance(weights, str) or re.search("(?i)weight|inv|1/", weights):
        return
    of_target = re.escape(target) if isinstance(target, str) else "y"
    if re.search(rf"(?i)sigma|σ|std|err|unc|±|(\b|_)(sd|se|sem)\b|^[dsuΔδ]_?{of_target}$", weights):
        remedy = "A weight is 1/σ², so the worst rows would count most. Give such a column as sigma"
        warn(f"the weights {weights!r} are named like standard deviations. {remedy}")
