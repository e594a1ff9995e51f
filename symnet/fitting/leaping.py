"""Leaps in one parameter, for where a trust region stops only because its steps are too short to be felt."""

import numpy as np

from symnet.fitting.descent import Box, Minimum, descend
from symnet.fitting.objective import Objective
from symnet.fitting.samples import Array

# The share of a cost that a leap must save, and the share of the target's squares that is rounding error.
_FELT_SHARE, _ROUNDING_SHARE = 1e-6, 1e-26
# A start is on the wrong scale if the formula's size and the data's differ by this factor.
_WRONG_SCALE = 1e4


def minimise(objective: Objective, start: Array, box: Box, budget: int) -> Minimum:
    """From `start`, and if that is on the wrong scale, as 1 is for Planck's constant, from a rescaled one too."""
    last_evaluation = objective.model.evaluations + budget
    ratio = abs(objective.target).max() / abs(objective.model.values(start)).max()
    best = _descend_and_leap(objective, start, box, last_evaluation)
    if objective.loss or _is_exact(objective, best.point) or not 0 < ratio < np.inf:
        return best
    if max(ratio, 1 / ratio) > _WRONG_SCALE and objective.model.evaluations + 2 * len(start) < last_evaluation:
        leaps = [leap for factor in (ratio, 1 / ratio) for leap in _one_by_one(start, np.clip(start * factor, *box))]
        nearest = min(leaps, key=objective.cost_at)
        if objective.is_finite(nearest):
            other = _descend_and_leap(objective, nearest, box, last_evaluation)
            return other if other.cost < best.cost else best
    return best


def _descend_and_leap(objective: Objective, start: Array, box: Box, last_evaluation: int) -> Minimum:
    while (left := last_evaluation - objective.model.evaluations) > 0:
        best = descend(objective, start, box, left)
        if _is_exact(objective, best.point):
            return best._replace(converged=True)
        if objective.loss or not best.converged or not len(leaps := _promising_leaps(objective, best, box)):
            return best
        start = min(leaps, key=objective.cost_at)
        if not objective.cost_at(start) < best.cost * (1 - _FELT_SHARE):
            # The slopes mislead at a kink, which is a minimum, and where any move is NaN, which is not.
            return best._replace(converged=any(map(objective.is_finite, best.point + 1e-6 * (leaps - best.point))))
    return Minimum(start, objective.cost_at(start), False)


def _is_exact(objective: Objective, point: Array) -> bool:
    residuals = objective.residuals(point)
    target = objective.target if objective.root_weights is None else objective.target * objective.root_weights
    return bool(residuals @ residuals <= _ROUNDING_SHARE * (target @ target) < np.inf)


def _promising_leaps(objective: Objective, minimum: Minimum, box: Box) -> Array:
    """The Gauss-Newton steps in one parameter that should lower the cost. A true minimum has none."""
    point, norms = minimum.point, objective.factors(minimum.point).norms
    slopes = objective.residuals(point) @ (objective.jacobian(point) / norms)
    moved = np.clip(point - slopes / norms, *box)
    leaps: Array = _one_by_one(point, moved)[(point - moved) * norms * slopes > _FELT_SHARE * minimum.cost]
    return leaps


def _one_by_one(point: Array, moved: Array) -> Array:
    """Row i is `point` with parameter i from `moved`."""
    return np.where(np.eye(len(point), dtype=bool), moved, point)
