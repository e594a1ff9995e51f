"""How residuals are priced when the target is a model's output, whose error is a smooth function of the inputs.

Neighbouring rows then repeat each other's error, and a longer formula can always follow it further. So the residuals
count as a few independent rows, however many there are.
"""

import math
from typing import NamedTuple, Self

import numpy as np
import scipy.spatial

from symnet.regression.table import Array

# A trained model seldom misses its law by more than this share of the spread. A larger residual is mostly the
# formula's fault, and counts as so many further rows.
_LARGE, _FURTHER_EVIDENCE = 0.04, 60
_EVIDENCE_PER_DIMENSION, _MOST_EVIDENCE = 8, 28
_NEIGHBOURS, _MOST_ROWS = 10, 1000


class SmoothError(NamedTuple):
    """`evidence` is the number of independent rows. Nothing is gained below `floor`, a share of the spread."""

    evidence: float
    floor: float = 0.0

    @classmethod
    def on(cls, columns: Array, floor: float) -> Self:
        """An error has more independent parts in more dimensions."""
        return cls(min(_EVIDENCE_PER_DIMENSION * intrinsic_dimension(columns), _MOST_EVIDENCE), floor)

    @property
    def large(self) -> float:
        """The share of the spread above which a residual is mostly the formula's fault."""
        return max(_LARGE, self.floor)

    def nats(self, above_constant: float, rows: int) -> float:
        """The residuals' price, from what they would cost as noise, less what those of a constant would."""
        log_share = above_constant / rows
        floored = float(np.logaddexp(2 * log_share, 2 * math.log(self.floor + 1e-300))) / 2
        return self.evidence * floored + _FURTHER_EVIDENCE * max(log_share - math.log(self.large), 0)


def intrinsic_dimension(columns: Array) -> float:
    """The dimension of the set that the rows lie on, such as 1 for a trajectory (Levina and Bickel, 2004)."""
    points = np.unique(columns[np.ptp(columns, axis=1) > 0].T, axis=0)
    if len(points) <= 2 * _NEIGHBOURS:
        return max(points.shape[1], 1)
    points = np.random.default_rng(0).permutation(points)[:_MOST_ROWS] / points.std(0)
    near, far = scipy.spatial.KDTree(points).query(points, [_NEIGHBOURS + 1, 2 * _NEIGHBOURS + 1])[0].T
    return float(np.clip(math.log(2) / np.log(far / near).mean(), 1, points.shape[1]))
