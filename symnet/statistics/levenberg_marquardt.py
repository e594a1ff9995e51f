"""Levenberg-Marquardt for many small least-squares problems at once, with optional bounds.

`HEADER` holds the same method in C, for one problem. This one serves models that only Python can evaluate.
"""

from collections.abc import Callable
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
# Takes points (k, size) and the indices (k,) of the problems that they belong to.
Model = Callable[[Array, Array], Array]

HEADER = Path(__file__).with_suffix(".h")
_LEAST_DAMPING, _MOST_DAMPING = 1e-14, 1e12


class Status(IntEnum):
    """Why a problem was left. The values are those of the C header."""

    CONVERGED = 0
    STEP_LIMIT = 1
    STALLED = 2
    NOT_FINITE = 3


class Solution(NamedTuple):
    """A row for each problem. `cost` is the sum of squared residuals, and `normal` is JᵀJ where it converged."""

    x: Array
    cost: Array
    normal: Array
    status: Array
    steps: Array


def _step(normal: Array, gradient: Array, scale: Array, damping: Array | float) -> Array:
    """The damped steps. A parameter whose scale is 0 stays where it is."""
    inverse = np.where(scale > 0, scale, np.inf) ** -0.5
    diagonal = np.where(scale > 0, np.reshape(damping, (-1, 1)), 1.0)
    matrix = normal * inverse[:, :, None] * inverse[:, None, :] + diagonal[:, :, None] * np.eye(scale.shape[1])
    step: Array = -inverse * np.linalg.solve(matrix, (gradient * inverse)[..., None])[..., 0]
    return step


def levenberg_marquardt(
    residuals: Model,
    jacobian: Model,
    start: ArrayLike,
    *,
    lower: ArrayLike = -np.inf,
    upper: ArrayLike = np.inf,
    max_steps: int = 200,
    tolerance: float = 1e-12,
    enough: float = 0.0,
) -> Solution:
    """Minimise each problem's sum of squared residuals, from the rows of `start`.

    `residuals(x, which)` gives (k, rows) and `jacobian(x, which)` gives (k, rows, size). A problem has converged when
    a Gauss-Newton step would remove less than `tolerance` of its cost, or when the cost is at most `enough`.

    >>> squares = np.array([[4.0], [9.0]])
    >>> found = levenberg_marquardt(lambda x, k: x**2 - squares[k], lambda x, k: 2 * x[:, None], np.ones((2, 1)))
    >>> found.x.round(9).tolist(), found.status.tolist()
    ([[2.0], [3.0]], [0, 0])
    """
    x = np.clip(np.array(start, float), lower, upper)
    low, high = np.broadcast_to(lower, x.shape), np.broadcast_to(upper, x.shape)
    count, size = x.shape
    normal, gradient, largest = np.zeros((count, size, size)), np.zeros_like(x), np.zeros_like(x)
    damping, growth, steps = np.full(count, 1e-3), np.full(count, 2.0), np.zeros(count, int)
    running = -1

    with np.errstate(all="ignore"):
        errors = np.array(residuals(x, np.arange(count)), float)
        cost = (errors**2).sum(1)
        status = np.where(np.isfinite(cost), running, Status.NOT_FINITE)
        moved, slopes = np.flatnonzero(status == running), np.zeros((*errors.shape, size))
        while True:
            if len(moved):
                fresh = slopes[moved] = jacobian(x[moved], moved)
                normal[moved] = fresh.transpose(0, 2, 1) @ fresh
                gradient[moved] = (errors[moved, None] @ fresh)[:, 0]
                status[moved[~np.isfinite(normal[moved]).all((1, 2))]] = Status.NOT_FINITE
            if not len(k := np.flatnonzero(status == running)):
                return Solution(x, cost, normal, status, steps)

            held = np.where(gradient[k] > 0, x[k] <= low[k], x[k] >= high[k])
            diagonal = np.einsum("kii->ki", normal[k])
            # MINPACK's scaling: a parameter whose effect fades is not thereby freed to run away.
            largest[k] = np.maximum(largest[k], diagonal)
            scale = np.where(held, 0, diagonal)
            # Convergence is judged by the undamped step: damping makes any step short.
            gain = -(gradient[k] * _step(normal[k], gradient[k], scale, 100 * _LEAST_DAMPING)).sum(1)
            length = (scale * x[k] ** 2).sum(1)
            done = (cost[k] <= enough) | (gain <= tolerance * cost[k]) | (gain <= 1e-30 * length)
            # Where no step goes downhill, it is a minimum if rounding is the cause, or if the gradient vanishes.
            stuck = damping[k] > _MOST_DAMPING
            flat = (held | (abs(gradient[k]) <= 1e-7 * np.sqrt(diagonal) * np.sqrt(cost[k, None]))).all(1)
            done |= stuck & (flat | (gain <= 1e-8 * cost[k]) | (gain <= 1e-20 * length))
            reasons = [Status.CONVERGED, Status.STALLED, Status.STEP_LIMIT]
            status[k] = np.select([done, stuck, steps[k] >= max_steps], reasons, running)
            going = status[k] == running
            k, held = k[going], held[going]
            if not len(k):
                return Solution(x, cost, normal, status, steps)

            scale = np.where(held, 0, largest[k])
            step = _step(normal[k], gradient[k], scale, damping[k])
            trial = np.clip(x[k] + step, low[k], high[k])
            step = trial - x[k]
            predicted = -(step * (2 * gradient[k] + (normal[k] @ step[..., None])[..., 0])).sum(1)
            trial_errors = np.array(residuals(trial, k), float)
            trial_cost = (trial_errors**2).sum(1)
            # A step uphill may have left a curved valley. What the linear model missed shows the way back into it.
            up = np.flatnonzero(np.isfinite(trial_cost) & (trial_cost >= cost[k]))
            j = k[up]
            missed = trial_errors[up] - errors[j] - (slopes[j] @ step[up, :, None])[..., 0]
            bend = _step(normal[j], (missed[:, None] @ slopes[j])[:, 0], scale[up], damping[j])
            is_slight = (scale[up] * (bend**2 - step[up] ** 2)).sum(1) < 0
            if len(up := up[is_slight]):
                trial[up] = np.clip(trial[up] + bend[is_slight], low[k[up]], high[k[up]])
                trial_errors[up] = residuals(trial[up], k[up])
                trial_cost[up] = (trial_errors[up] ** 2).sum(1)
            better, ratio = trial_cost < cost[k], (cost[k] - trial_cost) / predicted
            easing = np.where(ratio > 0.75, 0.1, np.where(ratio > 0.25, 0.5, 2.0))
            damping[k] = np.maximum(damping[k] * np.where(better, easing, growth[k]), _LEAST_DAMPING)
            growth[k] = np.where(better, 4, 2 * growth[k])
            steps[k] += 1
            moved = k[better]
            x[moved], cost[moved], errors[moved] = trial[better], trial_cost[better], trial_errors[better]
