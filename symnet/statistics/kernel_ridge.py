"""Kernel ridge regression, with its kernel and its penalty chosen by leaving one row out.

The kernel is a linear one plus a Matérn 3/2 one, so the model follows smooth curves between the rows, and falls back on
a plane beyond them. It is the mean of a Gaussian process: see Rasmussen and Williams (2006), sections 4.2 and 5.4.2.
"""

import math

import numpy as np
from scipy.spatial.distance import cdist

from symnet.statistics.least_squares import Array

# The length scale and the size of the Matérn part, for standardised columns. With a size of 0 this is ridge regression.
_KERNELS = ((1.0, 0.0), (2.0, 1.0), (2.0, 10.0), (0.7, 1.0), (0.7, 0.1))
# One of several curves often beats the plane by luck, so it must do so by this much.
_NATS_OF_A_CURVE = 2.0
_PENALTIES = np.geomspace(1e-4, 30, 14)[:, None]


class KernelRidge:
    """`columns` has shape (columns, rows), and `roots` multiply the residuals. The time grows as the cube of the rows.

    `left_out` is the model's prediction of each row when it is fitted without that row.

    >>> x = np.linspace(0, 3, 30)
    >>> KernelRidge(x[None], np.sin(x), np.ones(30))(np.array([[1.0]])).round(2).tolist()
    [0.84]
    """

    def __init__(self, columns: Array, target: Array, roots: Array) -> None:
        # Scaled first, so that no square overflows.
        self._peaks, self._peak = abs(columns).max(1, keepdims=True) + 1e-300, abs(target).max() + 1e-300
        columns, target, roots = columns / self._peaks, target / self._peak, roots / roots.max()
        roots = np.maximum(roots / math.sqrt(np.mean(roots**2)), 1e-6)
        self._centres, self._level = columns.mean(1, keepdims=True), np.average(target, weights=roots**2)
        self._spreads = np.where(np.ptp(columns, axis=1), columns.std(1), np.inf)[:, None] * math.sqrt(len(columns))
        self._points = ((columns - self._centres) / self._spreads).T
        least = math.inf
        for kernel in _KERNELS:
            sizes, directions = np.linalg.eigh(self._matrix(self._points, *kernel) * np.outer(roots, roots))
            inverses = 1 / (sizes + _PENALTIES)
            weights = (inverses * (roots * (target - self._level) @ directions)) @ directions.T
            misses = weights / (inverses @ directions.T**2)
            errors = (misses**2).sum(1) * math.exp(2 * _NATS_OF_A_CURVE / len(target) * bool(kernel[1]))
            if errors[best := errors.argmin()] < least:
                least, self._kernel, self._weights = errors[best], kernel, roots * weights[best]
                self.left_out: Array = self._peak * (target - misses[best] / roots)

    def _matrix(self, points: Array, length: float, size: float) -> Array:
        distances = cdist(points, self._points) / length
        return np.asarray(1 + points @ self._points.T + size * (1 + distances) * np.exp(-distances))

    def __call__(self, columns: Array) -> Array:
        points = ((columns / self._peaks - self._centres) / self._spreads).T
        return np.asarray(self._peak * (self._level + self._matrix(points, *self._kernel) @ self._weights))
