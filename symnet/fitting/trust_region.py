"""From one start to a minimum, by SciPy's two trust-region methods."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import optimize

from symnet.fitting.objective import Objective
from symnet.fitting.parameters import Box
from symnet.fitting.samples import Array

_TOLERANCE, _ROUGH_TOLERANCE = 1e-14, 1e-4
_MOST_POLISHING_STEPS = 30


class Minimum(NamedTuple):
    point: Array
    cost: float
    converged: bool


Method = Callable[[Objective, Array, Box, int], tuple[Array, bool]]


def _levenberg_marquardt(first_step: float, tolerance: float = _TOLERANCE) -> Method:
    """MINPACK's, which costs next to nothing per step, but knows no bounds."""

    def method(objective: Objective, start: Array, box: Box, budget: int) -> tuple[Array, bool]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)
            point, status = optimize.leastsq(
                objective.residuals,
                start,
                Dfun=objective.jacobian,
                col_deriv=True,
                ftol=tolerance,
                xtol=max(tolerance**2, _TOLERANCE),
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
        unit = float(np.abs(objective.residuals(start)).max()) or 1.0
        reached = start

        def residuals(z: Array) -> Array:
            if np.isnan(z).any():
                # With no slope to speak of, SciPy would spend the whole budget on steps that are NaN.
                raise FloatingPointError
            return objective.residuals(np.clip(z * size, *box)) / unit

        def jacobian(z: Array) -> Array:
            nonlocal reached
            return objective.jacobian(reached := np.clip(z * size, *box)).T * (size / unit)

        try:
            found = optimize.least_squares(
                residuals,
                start / size,
                jacobian,
                bounds=(box.low / size, box.high / size),
                x_scale=scaling,
                ftol=_TOLERANCE,
                xtol=_TOLERANCE,
                gtol=None,
                max_nfev=budget,
            )
        except FloatingPointError:
            return reached, not objective.jacobian(reached).any()
        return np.clip(found.x * size, *box), found.status > 0

    return method


def _polished(objective: Objective, point: Array, box: Box) -> Minimum:
    """Gauss-Newton steps from near a minimum. A cost resolves only half the digits of its minimum; a step has all.

    With large residuals such steps converge slowly, so each is corrected by the last few (Anderson acceleration).
    """
    residuals = objective.residuals(point)
    cost = float(residuals @ residuals)
    targets: list[Array] = []
    steps: list[Array] = []
    for _ in range(_MOST_POLISHING_STEPS):
        factors = objective.factors(point)
        step = factors.solve(residuals)
        if (abs(step) <= 1e-9 * abs(point)).all():
            return Minimum(point, cost, True)
        targets, steps = [*targets[-len(point) :], point - step], [*steps[-len(point) :], step]
        trials = [targets[-1]]
        effect = factors.singular[:, None] * factors.right * factors.norms
        if len(steps) > 1 and np.isfinite(changes := effect @ (steps[:-1] - step).T).all():
            shares = np.linalg.lstsq(changes, effect @ step, rcond=1e-6)[0]
            trials.insert(0, targets[-1] - shares @ (targets[:-1] - targets[-1]))
        for trial in filter(box.holds, trials):
            residuals = objective.residuals(trial)
            if (new_cost := float(residuals @ residuals)) <= cost * (1 + 1e-11):
                break
        else:
            break
        point, cost = trial, new_cost
    return Minimum(point, cost, False)


def _onto_bounds(objective: Objective, minimum: Minimum, box: Box) -> Array:
    """The reflective method stays strictly inside, however hard a parameter presses against its bound."""
    point = minimum.point
    nearest = np.where(point - box.low < box.high - point, box.low, box.high)
    effects = abs(point - nearest) * objective.factors(point).norms
    moved = np.where(effects < 1e-6 * minimum.cost**0.5, nearest, point)
    return moved if objective.cost_at(moved) <= minimum.cost * (1 + 1e-12) else point


def descend(objective: Objective, start: Array, box: Box, budget: int) -> Minimum:
    """A method that stalls, or ends on a plateau where a parameter has lost its effect, is followed by another."""
    last_evaluation = objective.model.evaluations + budget
    best = Minimum(start, objective.cost_at(start), False)
    attempts = [(_reflective("jac"), start), (_reflective(1.0), start)]
    if box.is_open and objective.problem.target.size >= len(start):
        near, arrived = _levenberg_marquardt(100, _ROUGH_TOLERANCE)(objective, start, box, max(budget * 3 // 4, 1))
        if arrived and (polished := _polished(objective, near, box)).converged and _is_final(objective, polished):
            return polished
        attempts = [(_levenberg_marquardt(100), near), (_reflective(1.0), start), (_levenberg_marquardt(0.1), start)]
    if not start.all():
        # Parameters that multiply each other have no slope while they are 0.
        attempts.append((_reflective("jac"), np.clip(np.where(start == 0, 0.1, start), *box)))
    for position, (method, point) in enumerate(attempts):
        left = last_evaluation - objective.model.evaluations
        if left <= 0 or not objective.is_finite(point):
            continue
        point, converged = method(objective, point, box, max(left * 3 // 4, 1))
        cost = objective.cost_at(point)
        if cost < best.cost * (1 - 1e-9) or (not position and cost <= best.cost):
            best = Minimum(point, cost, converged)
        elif converged and cost <= best.cost * (1 + 1e-9):
            best = best._replace(converged=True)
        if best.converged and _is_final(objective, best):
            break
    if best.converged:
        best = _polished(objective, _onto_bounds(objective, best, box), box)._replace(converged=True)
    return best


def _is_final(objective: Objective, minimum: Minimum) -> bool:
    """Whether the fit is exact, or the data feel every parameter and every combination of them."""
    if minimum.cost <= 1e-4 * objective.problem.rounding_cost[0]:
        return True
    factors = objective.factors(minimum.point)
    effects = factors.norms * np.maximum(abs(minimum.point), abs(objective.model.start))
    felt = (effects > 1e-7 * effects.max()) | (effects == 0)
    return len(factors.singular) == len(minimum.point) and factors.singular[-1] > 1e-7 and bool(felt.all())
