"""A quick, rough look at every site: which one more change is worth a careful fit?"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from symnet.fitting.adjusting import adjust
from symnet.fitting.samples import Array
from symnet.fitting.simplicity import simplest_factors
from symnet.fitting.sites import EXPONENT, FACTOR, MISSING, Change, Site
from symnet.fitting.variants import Variants

# Stands for the residual of a row without a finite value.
_NOT_FINITE = 30.0
_RATIOS = np.concatenate([np.logspace(-1.5, 1.5, 37), np.logspace(-30, -2, 29), np.logspace(2, 30, 29)])
# A term that has been scaled to nothing cannot be adjusted, so a far value has to be much the better.
_FAR, _FAR_HANDICAP = 40, 1.5
_PERIODIC_RATIOS = np.logspace(-1.2, 1.2, 701)
_EXPONENTS, _PERIODIC_EXPONENTS = np.arange(-24, 25) / 6, np.arange(-240, 241) / 60
_MISSING_EXPONENTS = np.array([-4, -3, -2, -1.5, -1, -0.5, 0.5, 1, 1.5, 2, 3, 4])
# Of the many columns that each term lacks, this many get more than a glance.
_MISSING_ADJUSTED = 6


class Sketch(NamedTuple):
    misfit: float
    changes: tuple[Change, ...]


def _grids(site: Site) -> list[Array]:
    """Values to try. A factor cannot pass through 0, so each sign has a grid of its own."""
    if site.kind == FACTOR:
        ratios = np.concatenate([_RATIOS, _PERIODIC_RATIOS]) if site.periodic else _RATIOS
        sizes = np.concatenate([abs(site.written) * ratios, simplest_factors()])
        return [sizes, -sizes]
    if site.kind == MISSING:
        return [_MISSING_EXPONENTS]
    shifts = _PERIODIC_EXPONENTS if site.periodic else _EXPONENTS
    return [np.concatenate([site.written + shifts, [-site.written], _EXPONENTS[::3]])]


def openings(variants: Variants, sites: Sequence[Site], changes: Sequence[Change]) -> Iterator[Change]:
    """Each change that can join `changes`, at its written value."""
    is_negative = variants.negative_bases(changes)
    for site in sites:
        if not any(site.overlaps(change.site) for change in changes):
            for odd in (False, True) if site.kind == EXPONENT and is_negative(site) else (None,):
                yield Change(site, site.written, odd)


class Screen:
    """Compares asinh(value / knee), which is relative above the knee, so a formula may be off by any amount."""

    def __init__(self, variants: Variants, knee: float) -> None:
        self._variants = variants
        self._knee = knee
        self._target = np.arcsinh(variants.target / knee)

    def _residuals(self, values: Array) -> Array:
        residuals: Array = np.arcsinh(values / self._knee) - self._target
        residuals[~np.isfinite(residuals)] = _NOT_FINITE
        return residuals

    def _scanned(self, changes: tuple[Change, ...], change: Change, grid: Array) -> Sketch:
        table = np.empty((len(grid), len(changes) + 1))
        table[:, :-1], table[:, -1] = [known.value for known in changes], grid
        misfits = abs(self._residuals(self._variants.values((*changes, change), table))).mean(1)
        is_far = change.site.kind == FACTOR and abs(np.log(abs(grid / change.site.written))) > math.log(_FAR)
        best = np.argmin(misfits * np.where(is_far, _FAR_HANDICAP, 1))
        return Sketch(float(misfits[best]), (*changes, change._replace(value=float(grid[best]))))

    def _adjusted(self, sketch: Sketch) -> Sketch:
        adjusted = adjust(self._variants, sketch.changes, self._residuals, 3 * len(sketch.changes), 0.02)
        misfit = float(abs(adjusted.residuals).mean())
        return Sketch(misfit, adjusted.changes) if misfit < sketch.misfit else sketch

    def extensions(self, changes: tuple[Change, ...], candidates: Sequence[Change]) -> list[Sketch]:
        """`changes` with each of the candidates, at its best values."""
        sketches = [self._scanned(changes, change, grid) for change in candidates for grid in _grids(change.site)]
        missing = sorted(s.misfit for s in sketches if s.changes[-1].site.kind == MISSING)[:_MISSING_ADJUSTED]
        return [
            self._adjusted(sketch)
            for sketch in sketches
            if sketch.changes[-1].site.kind != MISSING or sketch.misfit <= max(missing, default=math.inf)
        ]
