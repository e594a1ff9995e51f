"""Other starts for a model of differential equations. All are found with its equations solved roughly."""

import dataclasses
import math
from collections.abc import Callable

import joblib
import numpy as np

from symnet.compiler.solvers.ode.system import Effort
from symnet.fitting.ode_descent import Descent, parts_of
from symnet.fitting.ode_model import OdeModel
from symnet.fitting.parameters import Box
from symnet.fitting.problems import Problems
from symnet.fitting.progress import Progress
from symnet.fitting.samples import Array

# A start with no solution is multiplied by random factors whose logarithms spread this much, in turn.
_SPREADS, _NEIGHBOURS = (0.25, 0.5, 1, 2, 4, 8), 32
# The shares of the time that are fitted one after the other, each with so many steps.
_HORIZONS = {0.15: 3, 0.3: 3, 0.5: 3, 0.75: 3, 1: 10}
# So many starts descend together, in one of joblib's tasks.
_STARTS_PER_TASK, _STARTS_PER_ROUND = 4, 16
# The steps that each start may take, and the further steps of the best few.
_FIRST_STEPS, _LAST_STEPS = 25, 50
# The factor on the tolerances for steps that only have to show whether a start is promising.
_COARSE = 30
# How many count as the best, and the share of their parameters that a later start draws anew.
_PARENTS, _SHARE_REDRAWN = 8, 0.25


def roughly(problem: Problems) -> Problems:
    """The problem with a model of its own, which counts its evaluations from 0."""
    assert isinstance(problem.model, OdeModel)
    model = problem.model.with_loose_tolerance()
    model.evaluations = 0
    return dataclasses.replace(problem, model=model)


def _descended(
    problem: Problems, starts: Array, box: Box, steps: int, coarseness: float = 1
) -> tuple[Array, Array, int]:
    """The ends, their costs, and the number of evaluations. `coarseness` multiplies the rough tolerances."""
    rough = roughly(problem)
    assert isinstance(rough.model, OdeModel)
    rtol, floor, max_steps = rough.model.effort
    rough.model.effort = Effort(rtol * coarseness, floor * coarseness, max_steps / coarseness**0.2)
    # Another thread does not inherit NumPy's settings.
    with np.errstate(all="ignore"):
        found = Descent(rough.model, parts_of(rough, np.zeros(len(starts), int)), starts, box).run(steps)
    return found.x, found.cost, rough.model.evaluations


def finite_neighbour(problem: Problems, start: Array, box: Box, random: np.random.Generator) -> Array | None:
    """For a start at which the solution blows up or is not real: the best of the nearest points that have a value."""
    rough = roughly(problem)
    try:
        for spread in _SPREADS:
            # Lower rates more often have a solution, so half of the points lean towards them.
            logs = spread * (random.normal(size=(_NEIGHBOURS, len(start))) - np.arange(_NEIGHBOURS)[:, None] % 2 / 2)
            points = np.clip(np.where(start == 0, 0.1, start) * np.exp(logs), *box)
            if np.isfinite(costs := rough.cost(points)).any():
                return np.asarray(points[costs.argmin()])
        return None
    finally:
        problem.model.evaluations += rough.model.evaluations


def by_growing_horizon(problem: Problems, start: Array, box: Box) -> tuple[Array, float]:
    """Fit the earliest rows first, and then more and more of them. The end, and its cost.

    An oscillation whose period is slightly off soon drifts out of phase with the data, and a fit to all rows then
    flattens it. Over a short time the phases still agree.
    """
    assert isinstance(problem.model, OdeModel)
    times = problem.model.durations(start, problem.inputs)
    cost = math.inf
    for share, steps in _HORIZONS.items():
        if len(rows := np.flatnonzero(times <= share * times.max())):
            (start,), (cost,), evaluations = _descended(problem.split(rows[None]), start[None], box, steps, _COARSE)
            problem.model.evaluations += evaluations
    return start, cost


def _varied(points: Array, costs: Array, fresh: Array, box: Box, random: np.random.Generator) -> Array:
    """For each of the `fresh` starts, one of the best `points` so far, with a few of that start's values."""
    ranks = (min(_PARENTS, np.isfinite(costs).sum()) * random.random(len(fresh)) ** 2).astype(int)
    near = np.clip(points[costs.argsort()[ranks]] * random.lognormal(0, 0.5, fresh.shape), *box)
    return np.where(random.random(fresh.shape) < _SHARE_REDRAWN, fresh, near)


def best_of_starts(
    problem: Problems,
    starts: Array,
    box: Box,
    n_jobs: int | None,
    progress: Progress,
    random: np.random.Generator | None,
) -> Array:
    """The best end of descents from all `starts`. The result does not depend on `n_jobs`.

    With `random`, the later half of the starts is varied from the best ends so far, in rounds: an iterated local
    search. A poor end has most often lost only a few of its parameters, to where they have no effect.
    """
    points, costs = starts.copy(), np.full(len(starts), math.inf)
    # The interpreter releases the GIL, and a new process would need seconds to import torch.
    with joblib.Parallel(n_jobs, prefer="threads", return_as="generator") as parallel:

        def descend(numbers: Array, steps: int, coarseness: float, title: Callable[[int], str]) -> None:
            parts = np.array_split(numbers, math.ceil(len(numbers) / _STARTS_PER_TASK))
            tasks = (joblib.delayed(_descended)(problem, points[part], box, steps, coarseness) for part in parts)
            progress.doing(title(numbers[0]))
            for part, (ends, own, evaluations) in zip(parts, parallel(tasks), strict=True):
                points[part], costs[part] = ends, own
                problem.model.evaluations += evaluations
                progress.doing(title(part[-1] + 1))
                progress.show(problem.model.evaluations)

        first = max(len(starts) // 2, _STARTS_PER_ROUND) if random else len(starts)
        for numbers in np.split(np.arange(len(starts)), range(first, len(starts), _STARTS_PER_ROUND)):
            if random and np.isfinite(costs).any():
                points[numbers] = _varied(points, costs, points[numbers], box, random)
            descend(numbers, _FIRST_STEPS, _COARSE, lambda done: f"{done} of {len(starts)} further starts")
        descend(costs.argsort()[:_PARENTS], _LAST_STEPS, 1, lambda _: "refining the best starts")
    return np.asarray(points[costs.argmin()])
