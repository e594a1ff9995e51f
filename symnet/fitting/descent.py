"""From one start to a minimum, by SciPy's two trust-region methods."""

import math
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import optimize

from symnet.fitting.objective import Objective
from symnet.fitting.samples import Array
from symnet.fitting.uncertainty import decompose

_TOLERANCE = 1e-14
_MOST_POLISHING_STEPS = 30


class Box(NamedTuple):
    low: Array
    high: Array

    @property
    def is_open(self) -> bool:
        return bool(np.isinf(self.low).all() and np.isinf(self.high).all())

    def holds(self, point: Array) -> bool:
        return bool((self.low <= point).all() and (point <= self.high).all())


class Minimum(NamedTuple):
    point: Array
    cost: float
    converged: bool


Method = Callable[[Objective, Array, Box, int], tuple[Array, bool]]


def _levenberg_marquardt(first_step: float) -> Method:
    """MINPACK's, which costs next to nothing per step, but knows neither bounds nor robust losses."""

    def method(objective: Objective, start: Array, box: Box, budget: int) -> tuple[Array, bool]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)
            point, status = optimize.leastsq(
                objective.residuals,
                start,
                Dfun=objective.jacobian,
                ftol=_TOLERANCE,
                xtol=_TOLERANCE,
                maxfev=budget,
                factor=first_step,
            )
        return point, status != 5

    return method


def _reflective(scaling: str | float) -> Method:
    def method(objective: Objective, start: Array, box: Box, budget: int) -> tuple[Array, bool]:
        # SciPy's tolerances and its distance from a bound are absolute, so it is given numbers near 1.
        # Powers of two scale without rounding.
        size = np.exp2(np.round(np.log2(np.where(abs(start) > 1e-300, abs(start), 1))))
        unit = objective.scale if objective.loss else float(np.abs(objective.residuals(start)).max()) or 1.0
        found = optimize.least_squares(
            lambda z: objective.residuals(np.clip(z * size, *box)) / unit,
            start / size,
            lambda z: objective.jacobian(np.clip(z * size, *box)) * (size / unit),
            bounds=(box.low / size, box.high / size),
            x_scale=scaling,
            loss=objective.rho if objective.loss else "linear",
            ftol=_TOLERANCE,
            xtol=_TOLERANCE,
            gtol=None,
            max_nfev=budget,
        )
        return np.clip(found.x * size, *box), found.status > 0

    return method


def _polished(objective: Objective, point: Array, box: Box) -> Array:
    """Gauss-Newton steps while they shrink. A cost resolves only half the digits of its minimum; a step has all."""
    residuals, previous = objective.residuals(point), math.inf
    limit = objective.cost(residuals) * (1 + 1e-10)
    for _ in range(_MOST_POLISHING_STEPS):
        factors = decompose(objective.jacobian(point))
        length = float(np.linalg.norm(factors.left.T @ residuals))
        step = factors.solve(residuals)
        if length > 0.9 * previous or (abs(step) <= 1e-9 * abs(point)).all() or not box.holds(point - step):
            break
        residuals, previous = objective.residuals(point - step), length
        if objective.cost(residuals) > limit:
            break
        point = point - step
    return point


def descend(objective: Objective, start: Array, box: Box, budget: int) -> Minimum:
    """A method that stalls, or ends on a plateau where a parameter has lost its effect, is followed by another."""
    methods = [_reflective("jac"), _reflective(1.0)]
    if box.is_open and not objective.loss and len(objective.target) >= len(start):
        methods = [_levenberg_marquardt(100), _reflective(1.0), _levenberg_marquardt(0.1)]
    best = Minimum(start, objective.cost(objective.residuals(start)), False)
    last_evaluation = objective.model.evaluations + budget
    for position, method in enumerate(methods):
        left = last_evaluation - objective.model.evaluations
        if left <= 0:
            break
        point, converged = method(objective, start, box, left if position else max(left * 3 // 4, 1))
        cost = objective.cost(objective.residuals(point))
        if cost < best.cost * (1 - 1e-9) or (not position and cost <= best.cost):
            best = Minimum(point, cost, converged)
        elif converged and cost <= best.cost * (1 + 1e-9):
            best = best._replace(converged=True)
        exact = best.cost <= 1e-30 * objective.cost(objective.target)
        if best.converged and (exact or _is_isolated(objective, best.point)):
            break
    if best.converged and not objective.loss:
        point = _polished(objective, best.point, box)
        best = Minimum(point, objective.cost(objective.residuals(point)), True)
    return best


def _is_isolated(objective: Objective, point: Array) -> bool:
    """Whether the data feel every parameter, and every combination of them."""
    jacobian = objective.jacobian(point)
    factors = decompose(jacobian)
    effects = factors.norms * np.maximum(abs(point), abs(objective.model.start))
    felt = (effects > 1e-7 * effects.max()) | (effects == 0)
    return len(factors.singular) == len(point) and factors.singular[-1] > 1e-7 and bool(felt.all())
