"""Starts for each group's numbers: a rough fit of the group by itself, from several points where one is not enough."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from symnet.regression.forms.groups.form import STEP, GroupedForm
from symnet.regression.forms.groups.models import GroupedModel
from symnet.regression.table import Array
from symnet.statistics.levenberg_marquardt import levenberg_marquardt

_MOST_ROWS, _GROUPS_AT_ONCE, _STEPS = 80, 100, 14
# The weight of a pull towards the start, which keeps numbers that a group does not fix from running away.
_PULL = 2e-3
_DRAWS, _DESCENTS, _ROUNDS = 200, 3, 4
# A group gets further starts if its misfit is this many times that of the best fifth, or above this share of all.
_WORSE, _POOR = 8.0, 0.03
_MOST_SIGNS = 7


class SeparateFits:
    """A group's misfit is its mean squared error as a share of its variance, with relative errors if it spans decades.

    That needs no model of the noise, and has no barrier at a change of sign. `work` is counted in evaluations.
    """

    def __init__(self, form: GroupedForm, generator: np.random.Generator) -> None:
        self._form, self._generator, self.work = form, generator, 0.0
        measurements = form.measurements
        self._rows, is_own = form.padded_rows(np.arange(len(form)), _MOST_ROWS)
        values = measurements.values[:, self._rows].swapaxes(0, 1)
        given = np.array([np.ones(len(measurements)) if each is None else each for each in measurements.weights])
        weights = np.where(is_own[:, None] & ~np.isnan(values), given[:, self._rows].swapaxes(0, 1), 0.0)
        values = np.nan_to_num(values)
        peaks = abs(values).max(2, keepdims=True) + 1e-300
        quartiles = np.quantile(abs(values), 0.25, axis=2, keepdims=True)
        is_wide = (values.min(2) * values.max(2) >= 0)[..., None] & (quartiles > 0) & (quartiles < peaks / 4)
        is_wide &= np.array([[each is None] for each in measurements.weights])
        self._scales = np.where(is_wide, quartiles, 100 * peaks)
        self._goal = np.arcsinh(values / self._scales)
        self._counts = (weights > 0).sum((1, 2))
        weights = weights / (weights.sum(2, keepdims=True) + 1e-300)
        means = (weights * self._goal).sum(2, keepdims=True)
        variances = (weights * (self._goal - means) ** 2).sum(2, keepdims=True) + 1e-4 * means**2
        self._weights = np.sqrt(weights / np.where(variances > 0, variances, 1))

    def _compressed(self, model: GroupedModel, numbers: Array, groups: Array) -> Array:
        self.work += 0.5 + len(numbers) * self._rows[groups].size / 4000
        return np.arcsinh(self._form.predict_rows(model, numbers, self._rows[groups]) / self._scales[groups])

    def _residuals(self, compressed: Array, groups: Array) -> Array:
        weights = self._weights[groups]
        return np.where(weights > 0, weights * (compressed - self._goal[groups]), 0).reshape(*compressed.shape[:2], -1)

    def misfits(self, model: GroupedModel, numbers: Array, groups: Array) -> Array:
        """Of `numbers` (sets, numbers), each for its own one of `groups`."""
        squares = (self._residuals(self._compressed(model, numbers[None], groups), groups)[0] ** 2).sum(1)
        counts = self._counts[groups]
        return np.asarray(
            np.nan_to_num(squares * counts / np.maximum(counts - model.varies.sum(), 1), nan=math.inf) + 1e-24
        )

    def _descend(self, model: GroupedModel, starts: Array, groups: Array) -> Array:
        free, sizes = np.flatnonzero(model.varies), model.sizes
        steps = np.eye(len(free) + 1, len(free), -1)[:, None] * STEP

        def batch(points: Array, which: Array) -> Array:
            numbers = np.tile(starts[which], (len(points), 1, 1))
            numbers[..., free] = points * sizes[free]
            pull = _PULL * (np.arcsinh(points) - np.arcsinh(starts[which][:, free] / sizes[free]))
            misses = self._residuals(self._compressed(model, numbers, groups[which]), groups[which])
            return np.concatenate([misses, pull], axis=-1)

        def jacobian(points: Array, which: Array) -> Array:
            found = batch(points + steps, which)
            return np.asarray(np.moveaxis((found[1:] - found[0]) / STEP, 0, -1))

        lower, upper = self._form.form.bounds(model.template)[:, free]
        found = levenberg_marquardt(
            lambda points, which: batch(points[None], which)[0],
            jacobian,
            starts[:, free] / sizes[free],
            lower=lower,
            upper=upper,
            max_steps=_STEPS,
            tolerance=0.01,
        )
        numbers = starts.copy()
        numbers[:, free] = found.x * sizes[free]
        return numbers

    def _drawn(self, model: GroupedModel, known: Array, is_phase: Array) -> Array:
        """Numbers near those of the groups that fit, and far from them."""
        generator, shape = self._generator, (_DRAWS, len(model.varies))
        bases = known[generator.integers(len(known), size=_DRAWS)]
        widths = generator.choice((0, 0.03, 0.3, 1.0), shape, p=(0.35, 0.1, 0.2, 0.35))
        drawn = (
            bases * np.exp(widths * generator.standard_normal(shape)) * generator.choice((1, -1), shape, p=(0.93, 0.07))
        )
        drawn = np.where(is_phase, generator.uniform(-math.pi, math.pi, shape), drawn)
        return np.where(model.varies, drawn.clip(*self._form.form.bounds(model.template)), bases)

    def _restarted(self, model: GroupedModel, drawn: Array, groups: Array) -> tuple[Array, Array]:
        """The best numbers and misfits, from the draws that are nearest to each group or most like it in shape."""
        compressed = self._compressed(model, drawn[:, None].repeat(len(groups), axis=1), groups)
        costs = np.nan_to_num((self._residuals(compressed, groups) ** 2).sum(-1), nan=math.inf)
        weights = self._weights[groups] ** 2

        def standardised(values: Array) -> Array:
            values = values - (weights * values).sum(-1, keepdims=True) / (weights.sum(-1, keepdims=True) + 1e-300)
            return np.asarray(values / np.sqrt((weights * values**2).sum(-1, keepdims=True) + 1e-300))

        likeness = np.nan_to_num((weights * standardised(compressed) * standardised(self._goal[groups])).sum((2, 3)))
        chosen = np.vstack([costs.argmin(0), np.argsort(-likeness, axis=0)[: _DESCENTS - 1]]).ravel()
        each = np.tile(groups, _DESCENTS)
        numbers = self._descend(model, drawn[chosen], each)
        misfits = self.misfits(model, numbers, each).reshape(_DESCENTS, -1)
        return numbers[misfits.argmin(0) * len(groups) + np.arange(len(groups))], misfits.min(0)

    def _symmetries(self, model: GroupedModel) -> tuple[Array, Array, Array]:
        """Which numbers are phases, and the signs and half turns (symmetries, numbers) that change no prediction."""
        numbers, count, rows = model.numbers[0], len(model.varies), self._rows[:1, :12]

        def are_same(others: Array) -> Array:
            own, *found = self._form.predict_rows(model, np.vstack([numbers, others])[:, None], rows)
            return np.asarray((abs(np.array(found) - own) <= 1e-9 * abs(own).max()).all((1, 2, 3)))

        is_phase = are_same(numbers + 2 * math.pi * np.eye(count)) & ~are_same(numbers + np.eye(count))
        flipped = np.flatnonzero(model.varies)[:_MOST_SIGNS]
        turned = np.flatnonzero(is_phase & model.varies)[:2]
        choices = np.array(list(itertools.product((0, 1), repeat=len(flipped) + len(turned))))
        signs, turns = np.ones((len(choices), count)), np.zeros((len(choices), count))
        signs[:, flipped], turns[:, turned] = 1 - 2 * choices[:, : len(flipped)], math.pi * choices[:, len(flipped) :]
        is_symmetry = are_same(signs * numbers + turns) | ~choices.any(1)
        return is_phase & model.varies, signs[is_symmetry], turns[is_symmetry]

    def fitted(self, model: GroupedModel, bar: float = math.inf) -> tuple[GroupedModel, Array]:
        """With the numbers that vary fitted to each group that has more measurements than those, and the misfits.

        There are no further starts for a formula whose misfit in every group is above `bar`.
        """
        numbers, misfits = model.numbers.copy(), np.full(len(self._form), math.nan)
        able = np.flatnonzero(self._counts > model.varies.sum() + 1)
        if not len(able) or not model.varies.any():
            return model, misfits
        for groups in _in_parts(able):
            numbers[groups] = self._descend(model, numbers[groups], groups)
            misfits[groups] = self.misfits(model, numbers[groups], groups)
        is_phase, signs, turns = self._symmetries(model)
        for attempt in range(_ROUNDS if misfits[able].min() < bar else 0):
            is_poor = misfits > min(_WORSE * np.sort(misfits[able])[len(able) // 5], _POOR)
            known, before = numbers[misfits <= max(np.median(misfits[able]), 0)], misfits.copy()
            for groups in _in_parts(np.flatnonzero(is_poor & (misfits > _PULL**2))):
                others, own = self._restarted(model, self._drawn(model, known, is_phase), groups)
                is_better = own < 0.7 * misfits[groups]
                numbers[groups[is_better]], misfits[groups[is_better]] = others[is_better], own[is_better]
            if not (misfits < before / 2).any() and attempt >= is_phase.any():
                break
        numbers[able] = _in_one_convention(numbers[able], is_phase, signs, turns)
        numbers[np.isnan(misfits)] = np.median(numbers[able], axis=0)
        return model._replace(numbers=numbers), misfits


def _in_parts(groups: Array) -> Iterator[Array]:
    return (groups[first : first + _GROUPS_AT_ONCE] for first in range(0, len(groups), _GROUPS_AT_ONCE))


def _in_one_convention(numbers: Array, is_phase: Array, signs: Array, turns: Array) -> Array:
    """Of the numbers that give a group the same curve, those with the fewest negative ones, and with near phases."""
    images = numbers[:, None] * signs + turns
    negatives = ((images < 0) & ~is_phase) @ (1 + 0.01 * np.arange(len(is_phase)))
    numbers = images[np.arange(len(numbers)), negatives.argmin(1)]
    middle = np.angle(np.exp(1j * numbers).sum(0))
    return np.asarray(np.where(is_phase, middle + (numbers - middle + math.pi) % (2 * math.pi) - math.pi, numbers))
