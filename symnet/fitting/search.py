"""The likeliest explanation of the data: the least sum of deviance and the costs of its changes."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from symnet.fitting.adjusting import adjust
from symnet.fitting.noise import Noise, NoiseModel
from symnet.fitting.samples import Array
from symnet.fitting.screening import Screen, Sketch, openings
from symnet.fitting.simplicity import free_cost, simple_values, site_cost
from symnet.fitting.sites import EXPONENT, FACTOR, Change, Sites
from symnet.fitting.variants import Variants

_SCREENED_ROWS, _GRID_ERROR = 64, 0.03
# How many sets of changes are extended by one more, at first and if that explains nothing.
_NARROW, _WIDE = 3, 24
# How many go on to a careful fit: by their rough misfit, and by the slope of the likelihood.
_FINALISTS, _STEEPEST = 10, 4
# A flipped sign, a whole or half exponent, or a factor of 1 costs less than this, besides its site.
_SIMPLEST_COST = 13


class Explanation(NamedTuple):
    score: float
    changes: tuple[Change, ...]
    values: Array
    noise: Noise
    # For each change, its cost, and its standard error if it has not been snapped.
    costs: tuple[float, ...]
    errors: tuple[float, ...]


def _key(changes: Sequence[Change]) -> frozenset[tuple[int, bool | None, bool]]:
    return frozenset((id(c.site), c.odd, c.site.kind == FACTOR and c.value < 0) for c in changes)


def _distinct(sketches: Iterable[Sketch]) -> list[Sketch]:
    """The best for each set of sites, best first."""
    best: dict[object, Sketch] = {}
    for sketch in sorted(sketches, key=lambda sketch: sketch.misfit):
        best.setdefault(_key(sketch.changes), sketch)
    return list(best.values())


def _unlike(sketches: Sequence[Sketch], count: int) -> list[tuple[Change, ...]]:
    """Several sites may have one and the same effect, which is worth extending once."""
    pairs = zip(sketches, (Sketch(-1, ()), *sketches), strict=False)
    return [sketch.changes for sketch, before in pairs if sketch.misfit > before.misfit * (1 + 1e-6)][:count]


class Search:
    def __init__(
        self, sites: Sites, columns: Sequence[Tensor], target: Array, tolerance: float, tick: Callable[[], object]
    ) -> None:
        self._sites, self._tick = sites, tick
        self.noise = NoiseModel(target, tolerance)
        self._all = Variants(sites.formula, columns, target)
        ranks = np.linspace(0, len(target) - 1, min(len(target), _SCREENED_ROWS)).round().astype(int)
        rows = np.argsort(abs(target), kind="stable")[ranks]
        self._few = Variants(sites.formula, [column[rows] for column in columns], target[rows])
        self._places = [part for column in columns for part in column.numpy().reshape(len(target), -1).T]
        self.written = self.best = self._explain((), ())

    @property
    def evaluations(self) -> int:
        """In whole passes over the data."""
        return math.ceil((self._all.evaluated + self._few.evaluated) / len(self._all.target))

    def is_explained(self) -> bool:
        return self.noise.is_noise(self.best.values, self.best.noise, self._places)

    def run(self, most_changes: int) -> None:
        """Change one site, then two, and so on, until one more is not worth its cost and only noise is left."""
        fine, coarse = Screen(self._few, self.noise.typical), Screen(self._few, self.noise.largest)
        parents: list[tuple[Change, ...]] = [()]
        reserve: list[tuple[Change, ...]] = [()]
        for count in range(1, most_changes + 1):
            if self.best.noise.is_exact:
                return
            sketches = self._extend(fine, parents)
            if count > 1 and not self.is_explained():
                sketches = _distinct(sketches + self._extend(fine, reserve))
            # Noise may drown all but the largest rows.
            if not self.is_explained() or np.median(self.best.noise.spread) > 0.1 * self.noise.typical:
                self._extend(coarse, parents)
            if len(self.best.changes) < count and self.is_explained():
                return
            ranked = _unlike(sketches, _WIDE if count == 1 else 2 * _NARROW)
            champion = tuple(change._replace(exact=None) for change in self.best.changes)
            if len(champion) == count:
                ranked = [champion, *(changes for changes in ranked if _key(changes) != _key(champion))]
            narrow = 1 if self.is_explained() else _NARROW
            parents, reserve = ranked[:narrow], ranked[narrow:]

    def _extend(self, screen: Screen, parents: Sequence[tuple[Change, ...]]) -> list[Sketch]:
        sketches, steep = [], []
        for position, parent in enumerate(parents):
            candidates = list(openings(self._all, self._sites.all, parent))
            sketches += screen.extensions(parent, candidates)
            steep += self._steepest(parent, candidates) if position < _NARROW else []
            self._tick()
        sketches = _distinct(sketches)
        finalists = [sketch.changes for sketch in sketches[:_FINALISTS]]
        for changes in finalists + [changes for changes in steep if _key(changes) not in set(map(_key, finalists))]:
            self._consider(changes)
            if self._is_unbeatable():
                break
        self._drop_needless()
        return sketches

    def _is_unbeatable(self) -> bool:
        """Whether the best is exact, by changes that are about as simple as any can be."""
        simplest = 2 * math.log(len(self._sites.all)) + _SIMPLEST_COST
        return self.best.noise.is_exact and all(cost < simplest for cost in self.best.costs)

    def _weighted(self, noise: Noise) -> Callable[[Array], Array]:
        counted = noise.root_weights > 0
        return lambda values: np.where(counted, (values - self._all.target) * noise.root_weights, 0)

    def _steepest(self, parent: tuple[Change, ...], candidates: Sequence[Change]) -> list[tuple[Change, ...]]:
        """A small fault shows only on all rows together, and there the formula is linear in it."""
        values = self._all.values(parent)[0]
        weighted = self._weighted(self.noise.fit(values))
        known = adjust(self._all, parent, weighted, 0, 0)
        slopes = np.zeros((len(candidates), len(values)))
        for slope, change in zip(slopes, candidates, strict=True):
            probe = change.value * (1 + 1e-6) if change.site.kind == FACTOR else change.value + 1e-6
            slope[:] = weighted(self._all.values((*parent, change._replace(value=probe)))[0]) - known.residuals
        slopes = np.nan_to_num(slopes, nan=0, posinf=0, neginf=0)
        lengths = np.linalg.norm(slopes, axis=1)
        if parent:
            basis = np.linalg.qr(known.slopes.T)[0]
            slopes -= slopes @ basis @ basis.T
        gains = abs(slopes @ known.residuals) / (np.linalg.norm(slopes, axis=1) + 1e-4 * lengths)
        return [(*parent, candidates[i]) for i in np.argsort(-np.nan_to_num(gains))[:_STEEPEST]]

    def _explain(self, changes: Sequence[Change], snap_costs: Sequence[float]) -> Explanation:
        """Fit the values that have not been snapped, and the noise, in turns."""
        values = self._all.values(changes)[0]
        noise, errors = self.noise.fit(values), [0.0] * len(changes)
        free = [position for position, change in enumerate(changes) if change.exact is None]
        for _ in range(4 if free else 0):
            changes, _, slopes = adjust(self._all, changes, self._weighted(noise), 12, 1e-5)
            values, before = self._all.values(changes)[0], noise
            noise = self.noise.fit(values)
            if abs(before.deviance - noise.deviance) < 2:
                break
        if free:
            slopes = adjust(self._all, changes, self._weighted(noise), 0, 0).slopes
            information = np.nan_to_num(slopes @ slopes.T)
            information += np.diag(1 + 1e-14 * information.diagonal())
            for position, variance in zip(free, np.linalg.inv(information).diagonal(), strict=True):
                # A threshold has no slope, and is known as well as the grid that found it.
                errors[position] = math.sqrt(variance) if 0 < variance < 1 - 1e-13 else _GRID_ERROR
        costs = tuple(
            site_cost(change, len(self._sites.all)) + (free_cost(error) if change.exact is None else cost)
            for change, error, cost in zip(changes, errors, snap_costs, strict=True)
        )
        return Explanation(noise.deviance + sum(costs), tuple(changes), values, noise, costs, tuple(errors))

    def _consider(self, changes: Sequence[Change]) -> None:
        """Fit, then snap each value that is likelier simple than not, the best known first."""
        costs = [0.0] * len(changes)
        found = self._explain(changes, costs)
        least = sum(site_cost(change._replace(odd=None), len(self._sites.all)) for change in changes)
        if found.noise.deviance + least > self.best.score:
            return
        for position in np.argsort(found.errors):
            loose = found
            change = loose.changes[position]
            for simple in simple_values(change, loose.errors[position])[:2]:
                is_plain = change.site.kind == EXPONENT and simple.value % 2 == change.odd
                snapped = Change(change.site, simple.value, None if is_plain else change.odd, simple.exact)
                tried = [*costs[:position], simple.cost, *costs[position + 1 :]]
                other = self._explain((*loose.changes[:position], snapped, *loose.changes[position + 1 :]), tried)
                if other.score < found.score:
                    found, costs = other, tried
        # Rounding does not choose between two sites with the same effect.
        if found.score < self.best.score - 1e-3:
            self.best = found

    def _drop_needless(self) -> None:
        loose = [change._replace(exact=None) for change in self.best.changes]
        for position in range(len(loose) if len(loose) > 1 else 0):
            self._consider(loose[:position] + loose[position + 1 :])
