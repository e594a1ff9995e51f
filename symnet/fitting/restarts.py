"""Restarts from rescaled parameters, for where a trust region stops because its steps are too short to be felt."""

import itertools

import numpy as np

from symnet.fitting.objective import Objective
from symnet.fitting.parameters import Box
from symnet.fitting.samples import Array
from symnet.fitting.trust_region import Minimum, descend

# The share of a cost that a restart must save.
_FELT_SHARE = 1e-6
# A start is on the wrong scale if the formula's size and the data's differ by this factor.
_WRONG_SCALE = 1e4


def minimise(objective: Objective, start: Array, box: Box, budget: int) -> Minimum:
    """From `start`; and if that fails, or is on the wrong scale as 1 is for Planck's constant, from a rescaled one."""
    last_evaluation = objective.model.evaluations + budget
    ratio = abs(objective.problem.target).max() / abs(objective.values(start)).max()
    best = _descend_and_restart(objective, start, box, last_evaluation)
    if _is_exact(objective, best.point) or not 0 < ratio < np.inf:
        return best
    if best.converged and max(ratio, 1 / ratio) <= _WRONG_SCALE:
        return best
    # The first descent may have spent everything on creeping along the edge of the formula's domain.
    last_evaluation = max(last_evaluation, objective.model.evaluations + budget // 8)
    if objective.model.evaluations + 2 * len(start) + 2 >= last_evaluation:
        return best
    trials = [np.clip(start * factor**moved, *box) for factor in (ratio, 1 / ratio) for moved in _groups(start)]
    nearest = min(trials, key=objective.cost_at)
    if not objective.is_finite(nearest):
        return best
    other = _descend_and_restart(objective, _rescaled(objective, nearest, box, last_evaluation), box, last_evaluation)
    return other if other.cost < best.cost else best


def _descend_and_restart(objective: Objective, start: Array, box: Box, last_evaluation: int) -> Minimum:
    while (left := last_evaluation - objective.model.evaluations) > 0:
        best = descend(objective, start, box, left)
        if _is_exact(objective, best.point):
            return best._replace(converged=True)
        if not best.converged or not len(trials := _coordinate_steps(objective, best, box)):
            return best
        start, felt = min(trials, key=objective.cost_at), best.cost * (1 - _FELT_SHARE)
        if not objective.cost_at(start) < felt:
            start = _rescaled(objective, best.point, box, last_evaluation)
        if not objective.cost_at(start) < felt:
            # The slopes mislead at a kink, which is a minimum, and where any move is NaN, which is not.
            return best._replace(converged=any(map(objective.is_finite, best.point + 1e-6 * (trials - best.point))))
    return Minimum(start, objective.cost_at(start), False)


def _rescaled(objective: Objective, point: Array, box: Box, last_evaluation: int) -> Array:
    """Parameters grown or shrunk by ever larger factors, for as long as that helps. Unlike a step, it flips no sign."""
    cost = objective.cost_at(point)
    for moved, factor in itertools.product(_groups(point), (0.5, 2.0)):
        while objective.model.evaluations < last_evaluation:
            trial = np.clip(point * factor**moved, *box)
            if not (new_cost := objective.cost_at(trial)) < cost:
                break
            point, cost, factor = trial, new_cost, factor * factor
    return point


def _groups(point: Array) -> Array:
    """Rows that mark all the parameters together, and then each alone."""
    return np.vstack([np.ones(len(point)), np.eye(len(point))])


def _is_exact(objective: Objective, point: Array) -> bool:
    return bool(objective.cost_at(point) <= objective.problem.rounding_cost[0])


def _coordinate_steps(objective: Objective, minimum: Minimum, box: Box) -> Array:
    """The Gauss-Newton steps in one parameter that should lower the cost. A true minimum has none."""
    point, norms = minimum.point, objective.factors(minimum.point).norms
    slopes = (objective.jacobian(point) / norms[:, None]) @ objective.residuals(point)
    moved = np.clip(point - slopes / norms, *box)
    promising = (point - moved) * norms * slopes > _FELT_SHARE * minimum.cost
    trials: Array = np.where(np.eye(len(point), dtype=bool), moved, point)[promising]
    return trials
