"""What a formula leaves unexplained, and whether that is noise."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.special

from symnet.discovery.diagnosis import has_pattern
from symnet.discovery.functions import Array
from symnet.discovery.table import Table

# Residuals are not noise if they hold more than this share of the variation, and exceed this median relative error.
_LARGEST_SHARE, _LARGEST_ERROR = 0.25, 0.08
# With few rows a test has to be content with less evidence, or it would never find any.
_FEW_ROWS, _FALSE_ALARM_IF_FEW, _FALSE_ALARM = 40, 5e-3, 2e-5


def _has_trend(axes: list[Array], residuals: Array) -> bool:
    """An F-test of a polynomial in each axis, which sees a smooth curve in fewer rows than their order shows."""
    rows = len(residuals)
    degree, alarm = min(4, rows - 3, rows // 2), _FALSE_ALARM_IF_FEW if rows < _FEW_ROWS else _FALSE_ALARM
    if degree < 1 or not np.ptp(residuals):
        return False
    # Squares of unequal sizes would raise false alarms.
    if rows >= _FEW_ROWS:
        residuals = np.sign(residuals) * np.minimum(abs(residuals), np.quantile(abs(residuals), 0.6))
    places = [np.unique(axis, return_inverse=True)[1] for axis in axes]
    places += [axis - axis.min() for axis in axes] if rows < _FEW_ROWS else []
    scaled = np.array([2 * place / (place.max() or 1) - 1 for place in places])
    bases = np.linalg.qr(scaled[:, :, None] ** np.arange(degree + 1))[0]
    share = ((residuals @ bases) ** 2).sum(1).max() / (residuals @ residuals or 1)
    chance = scipy.special.betainc((rows - degree - 1) / 2, (degree + 1) / 2, max(1 - share, 0))
    return bool(chance * len(axes) < alarm)


@dataclass(frozen=True, eq=False)
class Residuals:
    """Of a formula's `values` on a table. Errors within `allowed` do not count, and relative ones are to `sizes`."""

    table: Table
    values: Array
    allowed: Array
    sizes: Array

    @cached_property
    def _errors(self) -> Array:
        errors: Array = self.values - self.table.target
        return errors

    @cached_property
    def is_exact(self) -> bool:
        return bool((abs(self._errors) <= self.allowed).all())

    @cached_property
    def relative_error(self) -> float:
        """The median, which an outlier does not move."""
        return float(np.median(np.nan_to_num(abs(self._errors) / self.sizes, nan=np.inf)))

    @cached_property
    def is_noise(self) -> bool:
        table = self.table
        if self.is_exact or not np.isfinite(self.values).all():
            return self.is_exact
        residuals = table.residuals(self.values - self._errors.clip(-self.allowed, self.allowed))
        # Clipped, so that outliers decide nothing.
        limit = 4 * np.quantile(abs(residuals), 0.7)
        variation = np.minimum(abs(table.goal - np.median(table.goal)), 30 * limit)
        clipped = residuals.clip(-limit, limit) if limit else residuals
        if clipped @ clipped > _LARGEST_SHARE * variation @ variation and self.relative_error > _LARGEST_ERROR:
            return False
        columns = table.columns[np.ptp(table.columns, axis=1) > 0]
        return not _has_trend([*columns, self.values], clipped) and not has_pattern(columns, self.values, residuals)
