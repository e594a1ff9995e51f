"""`symnet.fit`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from symnet.errors import SymnetTypeError, SymnetValueError
from symnet.fitting.descent import Box, Minimum
from symnet.fitting.diagnosis import not_finite_error
from symnet.fitting.leaping import minimise
from symnet.fitting.model import Model
from symnet.fitting.objective import LOSSES, Objective
from symnet.fitting.results import FitResult
from symnet.fitting.samples import Array, Samples, read_samples
from symnet.fitting.starts import read_bounds, read_starts
from symnet.fitting.uncertainty import standard_errors
from symnet.module import Net
from symnet.state import present_values

# The median absolute value of Gaussian noise, in standard deviations.
_MEDIAN_DEVIATION = 0.6745
_MOST_RESCALINGS = 20


def fit(
    net: Net,
    data: Any,
    target: Any,
    *,
    weights: Any = None,
    bounds: Mapping[Any, tuple[Any, Any]] | None = None,
    loss: str = "linear",
    loss_scale: float | None = None,
    starts: int | Sequence[Mapping[Any, Any]] = 1,
    seed: int = 0,
    max_evaluations: int = 4000,
    progress: bool = True,
) -> FitResult:
    """Fit everything in `net` that requires a gradient by least squares, and leave the best values in it.

    Args:
        net: A compiled formula.
        data: Columns by name (a dict or a DataFrame), or an `(n, features)` array in input order.
        target: A column's name, a list of names, or an array of the result's shape. For a dict result, a dict of them.
        weights: What multiplies each squared error, 1/σ²: a column's name, or an array by row or like the target.
        bounds: `(low, high)` by parameter, with None for an open end. A symbol's declared sign is a bound too.
        loss: `"linear"` for plain squares; `"huber"`, `"soft_l1"` or `"cauchy"` to resist outliers.
        loss_scale: The weighted residual at which a robust loss bends. By default it follows the median residual.
        starts: How many starts to try, of which all but the module's own are random; or a list of further starts.
        seed: Decides the random starts.
        max_evaluations: About how often the formula may be evaluated from each start.
        progress: Whether to show a bar once the fit has taken two seconds.

    >>> import symnet
    >>> net = symnet.compile("a*exp(-x/tau)", parameters={"a": 1, "tau": 1})
    >>> result = symnet.fit(net, {"x": [0, 1, 2, 3], "y": [8.1, 3.9, 2.0, 1.1]}, "y")
    >>> print(f"tau = {result.params['tau']:.2f} ± {result.stderr['tau']:.2f}")
    tau = 1.43 ± 0.04
    """
    if not isinstance(net, Net):
        raise SymnetTypeError(
            f"fit takes a compiled formula, not a {type(net).__name__}. "
            'Call symnet.compile(expr, parameters={...}) or symnet.compile(expr, trainable="floats") first'
        )
    if loss != "linear" and loss not in LOSSES:
        raise SymnetValueError(f"there is no loss {loss!r}. Choose from 'linear', {', '.join(map(repr, LOSSES))}")
    if loss_scale is not None and not 0 < loss_scale < math.inf:
        raise SymnetValueError(f"loss_scale must be a positive number, not {loss_scale!r}")
    if max_evaluations < 1:
        raise SymnetValueError(f"max_evaluations must be 1 or more, not {max_evaluations!r}")

    with torch.inference_mode(False), torch.enable_grad(), np.errstate(all="ignore"):
        samples = read_samples(net.compiled.formula, data, target, weights)
        model = Model(net, samples)
        box = read_bounds(model, bounds)
        points = read_starts(model, starts, box, seed)
        objective = Objective(model, samples, progress=progress)
        try:
            with model.attached():
                minima = _minima(objective, points, box, max_evaluations)
                if minima and loss != "linear" and model.unknowns:
                    minima = _robust_minima(objective, minima, points, box, max_evaluations, loss, loss_scale)
                best = min(minima, key=lambda minimum: minimum.cost, default=None)
                if best and best.cost <= objective.least_cost * (1 + 1e-9):
                    objective.best = best.point
                values = model.values(objective.best)
                errors = standard_errors(objective, objective.best) if best and model.unknowns else np.zeros(0)
        finally:
            objective.close()
            model.store(objective.best)
        if best is None:
            raise not_finite_error(net, samples, model.tabulate(values))
        return _result(objective, samples, values, errors, best.converged)


def _minima(objective: Objective, points: Sequence[Array], box: Box, budget: int) -> list[Minimum]:
    """One from each start at which the formula is finite."""
    minima = []
    for point in points:
        if objective.is_finite(point):
            minima.append(minimise(objective, point, box, budget) if len(point) else Minimum(point, 0.0, True))
    return minima


def _robust_minima(
    objective: Objective,
    plain: Sequence[Minimum],
    points: Sequence[Array],
    box: Box,
    budget: int,
    loss: str,
    scale: float | None,
) -> list[Minimum]:
    """Outliers may have led the plain fits astray, so the starts are tried again beside them."""
    points = [*(minimum.point for minimum in plain), *points]
    for _ in range(_MOST_RESCALINGS):
        sizes = abs(objective.residuals(objective.best)[objective.counted])
        spread = max(np.median(sizes) / _MEDIAN_DEVIATION, 1e-12 * sizes.max(), 1e-150)
        new_scale = scale or float(LOSSES[loss][1] * spread)
        if objective.loss and abs(new_scale / objective.scale - 1) < 0.01:
            break
        objective.use_loss(loss, new_scale)
        minima = _minima(objective, points, box, budget)
        points = [objective.best]
    return minima


def _result(objective: Objective, samples: Samples, values: Array, errors: Array, converged: bool) -> FitResult:
    model, net = objective.model, objective.model.net
    params, stderr = {}, {}
    for unknown in model.unknowns:
        value, error = unknown.read(objective.best).copy(), unknown.read(errors)
        if unknown.name.startswith("tuned.") and unknown.symbol is None:
            value = net.tuned[unknown.name.removeprefix("tuned.")].weights().numpy(force=True)  # type: ignore[operator]
        params[unknown.name], stderr[unknown.name] = (value, error) if value.ndim else (value.item(), error.item())
    loss = objective.mean_square(values - objective.target)
    return FitResult(
        net,
        loss,
        params,
        stderr,
        inseparable=tuple(name for name, error in stderr.items() if np.isinf(error).any()),
        converged=converged,
        history=objective.history,
        evaluations=model.evaluations,
        _values=present_values(net),
        _samples=samples,
        _predicted=model.tabulate(values),
    )
