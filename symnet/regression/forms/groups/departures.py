"""Finds a group in which a common number has another value, as for one mutant on a plate.

One such group among many does not pay for a number that differs in all, so each is tested by itself (Rao's score test).
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from symnet.regression.forms.groups.mixed_fit import MixedFit
from symnet.regression.table import Array

# For all groups and numbers together, by Bonferroni's rule.
_FALSE_ALARMS = 0.01
_BORROWED_ROWS = (1, 20)
# Below this chance, what another value would leave is no noise.
_TOO_LARGE = 1e-3


class Departure(NamedTuple):
    """The position of a common number, and about its value in one group."""

    position: int
    value: float


def departures(fit: MixedFit, leverages: Array) -> dict[int, Departure]:
    """By group, the number that departs most clearly. The noise is judged without the gain that is tested."""
    steps, gains, squares = fit.scores()
    gains[:, fit.model.varies] = 0
    if not gains.any():
        return {}
    positions, gain = gains.argmax(1), gains.max(1)
    freedoms = fit.form.counts - fit.form.sums(leverages.sum(0))
    own, others = np.maximum(freedoms - 1, 0), np.maximum(freedoms.sum() - freedoms, 1)
    left, typical, borrowed = np.maximum(squares - gain, 0), (squares.sum() - squares) / others, others
    is_explained = (own < 1) | (special.chdtrc(own, left / typical) > _TOO_LARGE)
    if np.ptp(factors := fit.scatter.factors):
        # The more the groups' noise differs, the fewer rows the typical level counts as.
        borrowed = np.minimum(others, np.clip(0.25 / np.log(factors).var(1).max(), *_BORROWED_ROWS))
        typical = typical * (factors / np.median(factors, 1, keepdims=True)).max(0) ** 2
    variances = (borrowed * typical + left) / (borrowed + own)
    chances = special.fdtrc(1, borrowed + own, gain / variances) * len(gain) * (~fit.model.varies).sum()
    values = fit.model.numbers + steps
    found = np.flatnonzero(is_explained & (chances < _FALSE_ALARMS)).tolist()
    return {group: Departure(int(positions[group]), float(values[group, positions[group]])) for group in found}
