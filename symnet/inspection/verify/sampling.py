"""Points spread over a range, evenly in value or evenly in exponent."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

Spacing = Literal["value", "exponent"]


def spread(
    low: float, high: float, count: int, spacing: Spacing, generator: np.random.Generator
) -> NDArray[np.float64]:
    """Draw `count` numbers from [low, high]. By exponent, every float64 in the range is equally likely.

    >>> drawn = spread(-1, 1, 100, "exponent", np.random.default_rng(0))
    >>> bool(abs(drawn).min() < 1e-200 < 1e-50 < abs(drawn).max() <= 1)
    True
    """
    if spacing == "value":
        share = generator.random(count)
        return np.clip(low * (1 - share) + high * share, low, high)  # high - low could overflow
    ranks = generator.integers(_rank(low), _rank(high), count, dtype=np.int64, endpoint=True)
    return np.copysign(np.abs(ranks).view(np.float64), ranks)


def _rank(number: float) -> int:
    """The place of a float64 among all of them, counted from zero."""
    distance = int(np.float64(abs(number)).view(np.int64))
    return -distance if number < 0 else distance
