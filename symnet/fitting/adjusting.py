"""Damped Gauss-Newton steps on the values of a few changes. A search takes thousands, so each is one evaluation."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from symnet.fitting.samples import Array
from symnet.fitting.sites import FACTOR, Change
from symnet.fitting.variants import Variants

_DIFFERENCE = 1e-7
_LONGEST_STEP = 2.0


class Adjusted(NamedTuple):
    changes: tuple[Change, ...]
    residuals: Array
    # A row for each change that has not been snapped. A factor counts by its logarithm.
    slopes: Array


def adjust(
    variants: Variants, changes: Sequence[Change], residuals_of: Callable[[Array], Array], steps: int, settled: float
) -> Adjusted:
    """Stops once a step promises less than the share `settled` of the cost."""
    free = [position for position, change in enumerate(changes) if change.exact is None]
    is_factor = np.array([change.site.kind == FACTOR for change in changes], dtype=bool)
    probes = np.zeros((1 + len(free), len(changes)))
    probes[np.arange(1, 1 + len(free)), free] = _DIFFERENCE

    def moved(point: Array, step: Array) -> Array:
        return np.where(is_factor, point * np.exp(step), point + step)

    def measure(point: Array) -> tuple[float, Array, Array]:
        table = residuals_of(variants.values(changes, moved(point, probes)))
        slopes = (table[1:] - table[0]) / _DIFFERENCE
        return float(table[0] @ table[0]), table[0], np.nan_to_num(slopes, nan=0, posinf=0, neginf=0)

    point = np.array([change.value for change in changes])
    (cost, residuals, slopes), damping = measure(point), 1e-9
    step = np.zeros(len(changes))
    for _ in range(steps if free else 0):
        normal, gradient = slopes @ slopes.T, slopes @ residuals
        if not (np.isfinite(normal).all() and np.isfinite(gradient).all()):
            break
        normal.flat[:: len(free) + 1] = normal.diagonal() * (1 + damping) + 1e-300
        step[free] = -np.linalg.solve(normal, gradient)
        longest = abs(step).max()
        if not -gradient @ step[free] > settled * cost or longest < 1e-15:
            break
        trial = moved(point, step * min(1, _LONGEST_STEP / longest))
        measured = measure(trial)
        if measured[0] < cost:
            point, (cost, residuals, slopes), damping = trial, measured, max(damping / 30, 1e-9)
        elif longest < 1e-13:
            break
        else:
            damping = max(damping * 10, 0.1 if len(free) > 1 else 2, longest / _LONGEST_STEP)
    values = point.tolist()
    return Adjusted(tuple(c._replace(value=v) for c, v in zip(changes, values, strict=True)), residuals, slopes)
