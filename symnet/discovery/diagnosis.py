"""Whether what a formula leaves unexplained looks like noise."""

import math

import numpy as np
import scipy.spatial

from symnet.discovery.functions import Array

# In standard deviations. Chance passes it about once in 5,000 tests.
_SIGNIFICANT = 3.5


def _ranks(values: Array) -> Array:
    return np.unique(values, return_inverse=True)[1] / len(values)


def dependence(columns: Array, residuals: Array) -> Array:
    """For each column, a χ² for the residuals or their sizes following it, along a line or a parabola."""

    def standardised(values: Array) -> Array:
        centred = values - values.mean(1, keepdims=True)
        result: Array = centred / (np.linalg.norm(centred, axis=1, keepdims=True) + 1e-300)
        return result

    lines = standardised(columns.argsort(1).argsort(1))
    responses = standardised(np.array([_ranks(residuals), _ranks(abs(residuals))])).T
    scores: Array = len(residuals) * ((lines @ responses) ** 2 + (standardised(lines**2) @ responses) ** 2).sum(1)
    return scores


def has_pattern(columns: Array, predicted: Array, residuals: Array) -> bool:
    """Whether rows that are close, in one column, in all or in the prediction, have like residuals."""
    rows = len(residuals)
    if rows < 5 or not residuals.any():
        return False
    # Clipped, so that a few large residuals decide nothing.
    limit = 3 * np.quantile(abs(residuals), 0.7)
    centred = residuals.clip(-limit, limit) if limit else residuals
    centred = centred - centred.mean()
    centred = centred / (math.sqrt(centred @ centred / rows) or 1)
    shuffle = np.random.default_rng(0).permutation(rows)
    for axis in (*columns, predicted):
        ordered = centred[shuffle[axis[shuffle].argsort(kind="stable")]]
        if ordered[1:] @ ordered[:-1] + 1 > _SIGNIFICANT * math.sqrt(rows):
            return True
    points = np.column_stack([_ranks(column) for column in columns]) if len(columns) > 1 else None
    if points is None or rows < 20:
        return False
    neighbours = scipy.spatial.KDTree(points).query(points, 4)[1]
    pairs = {(min(i, j), max(i, j)) for i, near in enumerate(neighbours.tolist()) for j in near if i != j}
    return bool(centred[np.array(list(pairs))].prod(1).sum() > _SIGNIFICANT * math.sqrt(len(pairs)))
