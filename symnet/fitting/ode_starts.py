"""Other starts for a model of differential equations. All are found with its equations solved roughly."""

import dataclasses
import math

import joblib
import numpy as np

from symnet.fitting.ode_descent import Descent, parts_of
from symnet.fitting.ode_model import OdeModel
from symnet.fitting.parameters import Box
from symnet.fitting.problems import Problems
from symnet.fitting.progress import Progress
from symnet.fitting.samples import Array

# A start with no solution is multiplied by random factors whose logarithms spread this much, in turn.
_SPREADS, _NEIGHBOURS = (0.25, 0.5, 1, 2, 4, 8), 32
# The shares of the time that are fitted one after the other, each with so many steps.
_HORIZONS, _STEPS_PER_HORIZON = (0.15, 0.3, 0.5, 0.75), 3
# So many starts descend together, in one of joblib's tasks.
_STARTS_PER_TASK = 8
# The steps that each start may take. After the first number, the better quarter goes on to the second.
_FIRST_STEPS, _MOST_STEPS = 25, 100


def roughly(problem: Problems) -> Problems:
    """The problem with a model of its own, which counts its evaluations from 0."""
    assert isinstance(problem.model, OdeModel)
    model = problem.model.with_loose_tolerance()
    model.evaluations = 0
    return dataclasses.replace(problem, model=model)


def _descended(problem: Problems, starts: Array, box: Box, steps: int) -> tuple[Array, Array, int]:
    """The ends, their costs, and the number of evaluations."""
    rough = roughly(problem)
    assert isinstance(rough.model, OdeModel)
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


def by_growing_horizon(problem: Problems, start: Array, box: Box) -> Array:
    """Fit the earliest rows first, and then more and more of them.

    An oscillation whose period is slightly off soon drifts out of phase with the data, and a fit to all rows then
    flattens it. Over a short time the phases still agree.
    """
    assert isinstance(problem.model, OdeModel)
    times = problem.model.durations(start, problem.inputs)
    for share in _HORIZONS:
        if len(rows := np.flatnonzero(times <= share * times.max())):
            (end,), _, evaluations = _descended(problem.split(rows[None]), start[None], box, _STEPS_PER_HORIZON)
            start, problem.model.evaluations = end, problem.model.evaluations + evaluations
    return start


def best_of_starts(problem: Problems, starts: Array, box: Box, n_jobs: int | None, progress: Progress) -> Array:
    """The best end of descents from all `starts`. The result does not depend on `n_jobs`."""
    points, costs = starts.copy(), np.full(len(starts), math.inf)
    # The interpreter releases the GIL, and a new process would need seconds to import torch.
    with joblib.Parallel(n_jobs, prefer="threads", return_as="generator") as parallel:

        def descend(numbers: Array, steps: int, title: str) -> None:
            parts = np.array_split(numbers, math.ceil(len(numbers) / _STARTS_PER_TASK))
            progress.doing(title.format(0, len(numbers)))
            tasks = (joblib.delayed(_descended)(problem, points[part], box, steps) for part in parts)
            for done, (part, found) in enumerate(zip(parts, parallel(tasks), strict=True), 1):
                points[part], costs[part], evaluations = found
                problem.model.evaluations += evaluations
                progress.doing(title.format(sum(map(len, parts[:done])), len(numbers)))
                progress.show(problem.model.evaluations)

        descend(np.arange(len(starts)), _FIRST_STEPS, "{} of {} starts")
        descend(costs.argsort()[: math.ceil(len(starts) / 4)], _MOST_STEPS - _FIRST_STEPS, "{} of the {} best starts")
    return np.asarray(points[costs.argmin()])
