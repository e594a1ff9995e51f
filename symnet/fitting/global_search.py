"""Looking beyond the nearest minimum: a multistart search, a scan for jumps, and a choice among equivalent fits."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import numpy as np

from symnet.fitting.batched import chunks, solve, solve_linear
from symnet.fitting.convergence import is_aliased, phases_at
from symnet.fitting.graph_model import GraphModel
from symnet.fitting.model import Inputs
from symnet.fitting.parameters import Box
from symnet.fitting.problems import ONLY, Problems
from symnet.fitting.samples import Array
from symnet.fitting.starting_values import Guesses
from symnet.fitting.structure import Structure

_MOST_ROWS, _MOST_ROUNDS, _STEPS = 2000, 16, 60
_ORDERS = (0.01, 50)
_GUESSES_PER_PARAMETER, _GUESSES_PER_TERM = 100, 128
_RESAMPLES, _REFINED, _MOST_RESAMPLED_PARAMETERS = 64, 10, 30
_JUMP_GUESSES, _GRID, _ZOOMS, _NEIGHBOURS = 400, 96, 4, 4


def thinned(problem: Problems, random: np.random.Generator) -> Problems:
    """The problem with at most 2,000 of its rows."""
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
    loose = model.with_loose_tolerance()
    found = _search(dataclasses.replace(problem, model=loose), given, box, random)
    model.evaluations = loose.evaluations
    return found


def _search(problem: Problems, given: Array, box: Box, random: np.random.Generator) -> Array | None:
    problem, structure = thinned(problem, random), problem.structure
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
            guesses.focus(problem.evaluate(best[None], ONLY)[1][:, : problem.target.size])
            redrawn = (np.where(np.isin(np.arange(len(best)), part), math.nan, best) for part in parts)
            starts += [best[None], *(promising(point, _GUESSES_PER_TERM, 5) for point in redrawn)]
        found = solve(
            problem, np.concatenate(starts), ONLY, box, max_steps=_STEPS, tolerance=1e-9, zero_bad_derivatives=True
        )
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


def resampled_start(problems: Problems, points: Array, which: Array, box: Box) -> Array:
    """For each data set with errors in its inputs, the best of several minima of the orthogonal distances.

    That cost can have several minima, and often levels off as the curve turns vertical, so a descent from the plain
    fit may miss the best. Other starts are plain fits to a few random rows, whose inputs are moved by their errors:
    the elemental starts of robust regression. `points` are the plain fits.
    """
    model, random, rows = problems.model, np.random.default_rng(0), problems.inputs.rows
    if model.size > _MOST_RESAMPLED_PARAMETERS:
        return points
    assert problems.weights is not None
    best = points.copy()
    for part in chunks(problems, len(points), _RESAMPLES):
        sets, count = np.repeat(which[part], _RESAMPLES), len(which[part])
        weights, columns = problems.weights[sets], [column[sets] for column in problems.inputs.columns]
        for slot, sigma in problems.x_sigma.items():
            columns[slot] = columns[slot] + sigma[sets] * random.normal(size=weights.shape)
        ranks = (random.random(weights.shape) + (weights == 0)).argsort(1).argsort(1)
        # From as many rows as there are parameters up to all of them, but mostly few.
        sizes = model.size * max(rows / model.size, 1) ** random.random((len(sets), 1)) ** 2
        weights = weights * (ranks < sizes.round())
        subsets = Problems(model, Inputs(tuple(columns), rows), problems.target[sets], weights)
        plain = np.repeat(points[part], _RESAMPLES, 0)
        starts = solve(
            subsets, plain, np.arange(len(sets)), box, max_steps=10, tolerance=1e-3, zero_bad_derivatives=True
        ).x
        costs = _unless_faster(problems.cost(starts, sets), problems, starts, plain, sets).reshape(count, -1)
        order = _best_in_each_valley(starts.reshape(count, -1, model.size), costs)[:, :_REFINED]
        kept = (order + _RESAMPLES * np.arange(count)[:, None]).ravel()
        found = solve(problems, starts[kept], sets[kept], box, max_steps=12, tolerance=1e-5)
        costs = _unless_faster(found.cost, problems, found.x, plain[kept], sets[kept]).reshape(count, -1)
        ends = found.x.reshape(count, -1, model.size)[np.arange(count), costs.argmin(1)]
        best[part] = np.where(np.isfinite(costs.min(1, keepdims=True)), ends, points[part])
    return best


def _unless_faster(costs: Array, problems: Problems, points: Array, plain: Array, which: Array) -> Array:
    """The costs, but infinite where an oscillation is half a turn longer than in the plain fit.

    A fast enough wave passes close to every point, so its small orthogonal distances mean nothing.
    """
    new, old = (np.ptp(phases_at(problems, each, which), 2) for each in (points, plain))
    return np.where((new > old + math.pi).any(1), math.inf, costs)


def _best_in_each_valley(points: Array, costs: Array) -> Array:
    """The points of each set in order of promise: first those that are farthest from any point with a lower cost.

    This is nearest-better clustering (Preuss, 2010). Distances are measured in the parameters' ranks.
    """
    ranks = points.argsort(1).argsort(1)
    distances = abs(ranks[:, :, None] - ranks[:, None]).sum(3)
    isolation = np.where(costs[:, None] < costs[:, :, None], distances, math.inf).min(2)
    return np.lexsort((costs, np.where(np.isfinite(costs), -isolation, 0)))


def _equivalents(structure: Structure, start: Array, points: Array) -> Iterator[tuple[Array, Array]]:
    """A formula often fits equally well with a sign flipped, a phase turned or two terms swapped.

    These are changes that may leave a fit as good as it is, each with the points that it would bring to the usual
    form. It reads `points` as it goes, and so sees the changes that have been made.
    """
    nonlinear, unit = np.flatnonzero(~structure.linear).tolist(), np.eye(len(start))
    signs = np.where(start < 0, -1, 1)
    for j in nonlinear:
        yield points * (1 - 2 * unit[j]), points[:, j] * signs[j] < 0
    for phase in structure.phases:
        inside = structure.mask(structure.reads[phase])
        for j in (j for j in nonlinear if phase.op == "sum" and structure.variables[j] in phase.args):
            is_negative = (points * signs)[:, inside & (unit[j] == 0)] < 0
            yield np.where(inside, -points, points), np.asarray(is_negative.all(1))
            for amplitude in np.flatnonzero(structure.amplitudes_of(j)):
                yield points + math.pi * unit[j], points[:, amplitude] * signs[amplitude] < 0
            turns = np.round((points[:, [j]] - np.nan_to_num(start[j])) / (2 * math.pi))
            yield points - 2 * math.pi * turns * unit[j], turns[:, 0] != 0
    for one, other in itertools.combinations(sorted(structure.terms), 2):
        first, second = [j for j in one if j not in other], [j for j in other if j not in one]
        if first and len(first) == len(second):
            swapped = points.copy()
            swapped[:, first + second] = points[:, second + first]
            pairs = list(zip(first, second, strict=True))
            i, j = max(pairs, key=lambda ij: (not np.isnan(start[list(ij)]).all(), structure.centres[ij[0]]))
            if np.isnan(start[[i, j]]).sum() == 1:
                now, then = (np.nansum(abs(p - start)[:, [i, j]], 1) for p in (points, swapped))
                yield swapped, then < now
            else:
                yield swapped, (points[:, i] > points[:, j]) != (start[i] > start[j])


def has_flipped(problems: Problems, points: Array, start: Array) -> Array:
    """Whether a nonlinear parameter has left the sign of its start, as a width or a frequency may to no effect."""
    flipped = points * start < 0
    return np.asarray((flipped & ~problems.structure.linear if flipped.any() else flipped).any(-1))


def canonical(problems: Problems, points: Array, which: Array, box: Box, start: Array) -> Array:
    """Of equally good points, the one with the signs and the order of `start`.

    Where that is NaN: positive widths and amplitudes, phases within ±π, and like terms in ascending order.
    """
    points, plain, structure = points.copy(), problems.plain, problems.structure
    for changed, wanted in _equivalents(structure, start, points):
        is_inside = (box.low <= changed) & (changed <= box.high) | structure.linear
        if len(k := np.flatnonzero(wanted & is_inside.all(1))):
            (_, before), (trials, after) = (solve_linear(plain, p[k], which[k], box) for p in (points, changed))
            same = after <= before * (1 + 1e-7) + 1e4 * plain.rounding_cost[which[k]]
            points[k[same]] = trials[same]
    return points


def scan_jump(problem: Problems, point: Array, position: int, box: Box) -> tuple[Array, Array]:
    """Scan a parameter that moves a jump, since no derivative leads to its best value.

    Returns points in the order of that parameter, densest near the best, and their costs.
    """
    chosen = np.arange(len(point)) == position
    guesses = Guesses(problem, box, np.random.default_rng(0)).draw(np.where(chosen, math.nan, point), _JUMP_GUESSES)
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


def best_jump(problem: Problems, points: Array, costs: Array) -> Array:
    """An edge may lie anywhere between two rows, and is put in the middle."""
    first, last = _best_run(problem, costs)
    middle: Array = (points[first] + points[last]) / 2
    return middle


def jump_variance(problem: Problems, point: Array, position: int, box: Box, noise: float) -> float:
    """The variance of a jump's place, from its likelihood. Infinite if that does not fall on both sides."""
    points, costs = scan_jump(problem, point, position, box)
    values = points[:, position]
    likelihood = np.exp((costs.min() - costs) / (2 * (noise + problem.rounding_cost[0] + 1e-300)))
    if max(likelihood[0], likelihood[-1]) > 0.01:
        return math.inf
    cells = np.minimum(likelihood[1:], likelihood[:-1]) * np.diff(values)
    return float(cells @ ((values[1:] + values[:-1]) / 2 - point[position]) ** 2 / cells.sum())
