"""Parameters that move a jump, such as the edge of a step. No slope leads to their best values, so they are scanned."""

import math

import numpy as np

from symnet.fitting.batched import chunks, solve_linear
from symnet.fitting.guesses import Guesses
from symnet.fitting.parameters import Box
from symnet.fitting.problems import ONLY, Problems
from symnet.fitting.samples import Array

_GUESSES, _GRID, _ZOOMS, _NEIGHBOURS = 400, 96, 4, 4


def scan(problem: Problems, point: Array, position: int, box: Box) -> tuple[Array, Array]:
    """Points that differ in one parameter, in its order and densest near the best, and their costs."""
    chosen = np.arange(len(point)) == position
    guesses = Guesses(problem, box, np.random.default_rng(0)).draw(np.where(chosen, math.nan, point), _GUESSES)
    values, points, costs = np.append(guesses[:, position], point[position]), np.empty((0, len(point))), np.empty(0)
    for _ in range(_ZOOMS):
        trials = np.where(chosen, np.setdiff1d(values, points[:, position])[:, None], point)
        if problem.is_plain:
            trials, new = solve_linear(problem, trials, ONLY, box)
        else:
            new = np.concatenate([[], *(problem.cost(trials[part]) for part in chunks(problem, len(trials)))])
        order = np.argsort(np.append(points[:, position], trials[:, position]))
        points, costs = np.vstack([points, trials])[order], np.append(costs, new)[order]
        first, last = _best_run(problem, costs)
        ends = points[[max(first - _NEIGHBOURS, 0), min(last + _NEIGHBOURS, len(costs) - 1)], position]
        values = np.linspace(ends[0], ends[1], _GRID)
    return points, costs


def _best_run(problem: Problems, costs: Array) -> tuple[int, int]:
    """The first and the last of the neighbours that share the least cost."""
    best = int(costs.argmin())
    worse = np.flatnonzero(costs > costs[best] * (1 + 1e-12) + problem.rounding_cost[0])
    return int(worse[worse < best].max(initial=-1)) + 1, int(worse[worse > best].min(initial=len(costs))) - 1


def best_of(problem: Problems, points: Array, costs: Array) -> Array:
    """An edge may lie anywhere between two rows, and is put in the middle."""
    first, last = _best_run(problem, costs)
    middle: Array = (points[first] + points[last]) / 2
    return middle


def variance_of(problem: Problems, point: Array, position: int, box: Box, noise: float) -> float:
    """The variance of a parameter with no slope, from its likelihood. Infinite if that does not fall on both sides."""
    points, costs = scan(problem, point, position, box)
    values = points[:, position]
    likelihood = np.exp((costs.min() - costs) / (2 * (noise + problem.rounding_cost[0] + 1e-300)))
    if max(likelihood[0], likelihood[-1]) > 0.01:
        return math.inf
    cells = np.minimum(likelihood[1:], likelihood[:-1]) * np.diff(values)
    return float(cells @ ((values[1:] + values[:-1]) / 2 - point[position]) ** 2 / cells.sum())
