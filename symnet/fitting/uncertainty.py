"""Standard errors from a Jacobian, and the parameters that have none because the data cannot separate them."""

import math
from typing import NamedTuple

import numpy as np

from symnet.fitting.objective import Objective
from symnet.fitting.samples import Array

# With columns of length 1, a singular value below this is rounding error in an exact dependence.
_SMALLEST_SINGULAR_VALUE = 1e-11


class Factors(NamedTuple):
    """jacobian = left · diag(singular) · right · diag(norms), without the directions that the data do not feel."""

    left: Array
    singular: Array
    right: Array
    norms: Array

    def solve(self, residuals: Array) -> Array:
        step: Array = (self.left.T @ residuals / self.singular) @ self.right / self.norms
        return step


def decompose(jacobian: Array) -> Factors:
    norms = np.abs(jacobian).max(0)
    norms[norms == 0] = 1
    norms *= np.maximum(np.linalg.norm(jacobian / norms, axis=0), 1)
    left, singular, right = np.linalg.svd(jacobian / norms, full_matrices=False)
    rank = np.count_nonzero(singular > _SMALLEST_SINGULAR_VALUE)
    return Factors(left[:, :rank], singular[:rank], right[:rank], norms)


def standard_errors(objective: Objective, point: Array) -> Array:
    """Infinite for a parameter that the data do not fix, and NaN if no data are left over to measure the noise."""
    residuals = objective.residuals(point, record=False)[objective.counted]
    factors = decompose(objective.jacobian(point))
    freedom = len(residuals) - len(factors.singular)
    if freedom <= 0:
        variance = math.nan
    elif objective.loss:
        # Huber's formula for an M-estimate.
        z = (residuals / objective.scale) ** 2
        _, slope, bend = objective.rho(z)
        variance = np.sum((slope * residuals) ** 2) / freedom / np.mean(slope + 2 * z * bend) ** 2
    else:
        variance = residuals @ residuals / freedom
    errors = np.sqrt(variance * ((factors.right.T / factors.singular) ** 2).sum(1)) / factors.norms
    return np.where((factors.right**2).sum(0) < 1 - 1e-10, math.inf, errors)
