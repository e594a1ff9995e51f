"""Standard errors from a Jacobian, and the parameters that have none because the data cannot separate them."""

import math

import numpy as np

from symnet.fitting.objective import Objective
from symnet.fitting.samples import Array


def standard_errors(objective: Objective, point: Array) -> Array:
    """Infinite for a parameter that the data do not fix, and NaN if no data are left over to measure the noise."""
    residuals = objective.residuals(point, record=False)[objective.counted]
    factors = objective.factors(point)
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
