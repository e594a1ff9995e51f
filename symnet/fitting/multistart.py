"""A start from the data alone: many guesses at once, the linear parameters solved exactly, and the best refined."""

import dataclasses
import math

import numpy as np

from symnet.fitting.batched import solve, solve_linear
from symnet.fitting.convergence import is_aliased
from symnet.fitting.graph_model import GraphModel
from symnet.fitting.guesses import Guesses
from symnet.fitting.parameters import Box
from symnet.fitting.problems import ONLY, Problems
from symnet.fitting.samples import Array

_MOST_ROWS, _MOST_ROUNDS, _STEPS = 2000, 16, 60
_ORDERS = (0.01, 50)
_GUESSES_PER_PARAMETER, _GUESSES_PER_TERM = 100, 128


def _thinned(problem: Problems, random: np.random.Generator) -> Problems:
    rows = problem.inputs.rows
    if rows <= _MOST_ROWS or not problem.model.is_row_wise:
        return problem
    # Random rows, since every n-th would alias an oscillation.
    return problem.split(np.sort(random.choice(rows, _MOST_ROWS, replace=False))[None])


def search(problem: Problems, given: Array, box: Box, random: np.random.Generator) -> Array | None:
    """The best minimum found from guesses for the entries of `given` that are NaN. None if all were not finite.

    After the first round, each term of the best model so far is guessed anew, while the others stay.
    """
    model = problem.model
    if not (isinstance(model, GraphModel) and problem.structure.systems):
        return _search(problem, given, box, random)
    rough = model.roughened()
    found = _search(dataclasses.replace(problem, model=rough), given, box, random)
    model.evaluations = rough.evaluations
    return found


def _search(problem: Problems, given: Array, box: Box, random: np.random.Generator) -> Array | None:
    problem, structure = _thinned(problem, random), problem.structure
    free = np.isnan(given) & ~structure.linear & ~structure.unused
    # Special functions of a negative or huge order are slow. The final descent may still go there.
    low, high = np.maximum(box.low, _ORDERS[0]), np.minimum(box.high, _ORDERS[1])
    narrowed = structure.orders & np.isnan(given) & (low < high)
    box = Box(np.where(narrowed, low, box.low), np.where(narrowed, high, box.high))
    guesses, size = Guesses(problem, box, random), int(free.sum())
    parts = [[j for j in term if free[j]] for term in structure.terms]
    parts = parts if len(parts) > 1 else [[int(j)] for j in np.flatnonzero(free)]
    parts = [part for part in parts if 0 < len(part) < size]

    def promising(given: Array, count: int, kept: int) -> Array:
        points, costs = solve_linear(problem, guesses.draw(given, count), ONLY, box)
        order = np.argsort(costs)[: np.isfinite(costs).sum()]
        # The best guesses often lie in one valley, so some that are only fair go along.
        ranks = np.geomspace(1, max(len(order) / 2, kept), kept).astype(int) + np.arange(kept) - 1
        return np.asarray(points[order[ranks[ranks < len(order)]]])

    best, least, idle = None, math.inf, 0
    for _ in range(_MOST_ROUNDS):
        starts = [promising(given, 1 + _GUESSES_PER_PARAMETER * size, min(1 + 6 * size, 32))]
        if best is not None:
            guesses.focus(problem.evaluate(best[None], ONLY)[1])
            redrawn = (np.where(np.isin(np.arange(len(best)), part), math.nan, best) for part in parts)
            starts += [best[None], *(promising(point, _GUESSES_PER_TERM, 5) for point in redrawn)]
        found = solve(problem, np.concatenate(starts), ONLY, box, max_steps=_STEPS, tolerance=1e-9, roughly=True)
        costs = found.cost
        if len(costs) and np.isfinite(costs[~(aliased := is_aliased(problem, found.x, ONLY))]).any():
            costs = np.where(aliased, math.inf, costs)
        idle = 0 if costs.min(initial=math.inf) < least * (1 - 1e-3) else idle + 1
        if costs.min(initial=math.inf) < least:
            best, least = found.x[costs.argmin()], costs.min()
        # With one parameter, or none, the first round has covered the whole range.
        if least <= problem.rounding_cost[0] or idle >= (
            4 if best is None else min(size - 1 + bool(structure.phases), 4)
        ):
            break
    return best
