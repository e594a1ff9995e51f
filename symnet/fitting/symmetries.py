"""A formula often fits equally well with a sign flipped, a phase turned or two terms swapped. Here one is chosen."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from symnet.fitting.batched import solve_linear
from symnet.fitting.parameters import Box
from symnet.fitting.problems import Problems
from symnet.fitting.samples import Array
from symnet.fitting.structure import Structure


def _equivalents(structure: Structure, start: Array, points: Array) -> Iterator[tuple[Array, Array]]:
    """Changes that may leave a fit as good as it is, each with the points that it would bring to the usual form.

    It reads `points` as it goes, and so sees the changes that have been made.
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
