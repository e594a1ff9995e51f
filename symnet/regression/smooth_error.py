"""How residuals are priced when the target is a model's output, whose error is a smooth function of the inputs.

Neighbouring rows then repeat each other's error, and a longer formula can always follow it further. So the residuals
count as a few independent rows, however many there are.
"""

import math
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import scipy.spatial

from symnet.regression.noise import Noise, NoiseModels
from symnet.regression.table import Array, Table

# A trained model seldom misses its law by more than this share of the spread. A larger residual is mostly the
# formula's fault, and counts as so many further rows.
_LARGE, _FURTHER_EVIDENCE = 0.04, 60
_EVIDENCE_PER_DIMENSION, _MOST_EVIDENCE = 8, 28
# The nats of the longest formula that passes for a law, and as many more for each independent row.
_LAW_NATS, _LAW_NATS_PER_ROW = 30, 1.5
# A formula of half that length may be the law of a poor model, whose error is up to this many times larger.
_POOR = 2.5
# An approximation that misses by less than this share of the spread needs no further terms.
_GOOD = 0.005
_NEIGHBOURS, _MOST_ROWS = 10, 1000


class SmoothError(NamedTuple):
    """`evidence` is the number of independent rows, and `rounding` the relative rounding error of the model's floats.

    Nothing is gained by an error below `floor`, which is a share of the output's spread.
    """

    evidence: float
    rounding: float
    floor: float

    @classmethod
    def on(cls, columns: Array, rounding: float) -> Self:
        """An error has more independent parts in more dimensions."""
        return cls(min(_EVIDENCE_PER_DIMENSION * intrinsic_dimension(columns), _MOST_EVIDENCE), rounding, rounding)

    def with_precision(self, table: Table) -> Table:
        return replace(table, precision=max(table.precision, self.rounding))

    def priced(self, noise: Noise, models: NoiseModels, rows: int) -> Noise:
        """From what the residuals would cost as noise, which gives their size beside those of a constant."""
        log_share = (noise.nats - models.nats_of_a_constant) / rows
        floored = float(np.logaddexp(2 * log_share, 2 * math.log(self.floor))) / 2
        excess = max(log_share - math.log(max(_LARGE, self.floor)), 0)
        return noise._replace(nats=self.evidence * floored + _FURTHER_EVIDENCE * excess)

    def may_be_law(self, nats: float, share: float, *, if_poor: bool = True) -> bool:
        """Whether a formula is short, and misses by no larger a share of the spread than a model's own error is."""
        longest, large = _LAW_NATS + _LAW_NATS_PER_ROW * self.evidence, max(_LARGE, self.floor)
        return (nats < longest and share < large) or (if_poor and nats < longest / 2 and share < _POOR * large)

    def is_enough(self, nats: float, share: float) -> bool:
        """Whether no longer formula is wanted."""
        return share < _GOOD or self.may_be_law(nats, share)


def distance(residuals: Array, target: Array) -> str:
    """How far a formula is from the model, in words."""
    sizes = abs(residuals) / (np.std(target) or 1.0)
    typical, worst = (f"{float(f'{100 * share:.2g}'):g}%" for share in (np.sqrt(np.mean(sizes**2)), sizes.max()))
    return f"it differs from the model by {typical} of the output's spread ({worst} at most)"


def intrinsic_dimension(columns: Array) -> float:
    """The dimension of the set that the rows lie on, such as 1 for a trajectory (Levina and Bickel, 2004)."""
    points = np.unique(columns[np.ptp(columns, axis=1) > 0].T, axis=0)
    if len(points) <= 2 * _NEIGHBOURS:
        return max(points.shape[1], 1)
    points = np.random.default_rng(0).permutation(points)[:_MOST_ROWS] / points.std(0)
    near, far = scipy.spatial.KDTree(points).query(points, [_NEIGHBOURS + 1, 2 * _NEIGHBOURS + 1])[0].T
    return float(np.clip(math.log(2) / np.log(far / near).mean(), 1, points.shape[1]))
