"""Finds the frequencies and phases of a periodic forcing."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from symnet.regression.dynamics.integral_form import IntegralForm
from symnet.regression.dynamics.state_space import StateSpace
from symnet.regression.model import Factor, Factors, Node, Term, power
from symnet.regression.table import Array
from symnet.statistics.periodogram import periodogram

_MOST_FREQUENCIES = 250


def likely_frequencies(space: StateSpace, state: int) -> Array:
    """Those at which the state's steps have the most power, since a state oscillates with its forcing."""
    run = max(space.data.runs, key=lambda run: np.ptp(space.data.times[run]))
    times, values = space.data.times[run], space.data.columns[state, run]
    times, values = times[~np.isnan(values)], values[~np.isnan(values)]
    frequencies, powers = (part[::2] for part in periodogram(times[1:], np.diff(values)))
    is_usable = (frequencies * np.ptp(times) > math.pi) & (frequencies * space.typical_gap < 0.9 * math.pi)
    frequencies, powers = frequencies[is_usable], powers[is_usable]
    return np.asarray(frequencies[np.argsort(-powers / frequencies)[:_MOST_FREQUENCIES]])


class WaveScan:
    """A least-squares periodogram of one equation. A plain one cannot tell a forcing from a natural oscillation."""

    def __init__(
        self, form: IntegralForm, frequencies: Array, functions: Collection[str], envelope: Array | float = 1.0
    ) -> None:
        """The waves are multiplied by the `envelope`."""
        self._form, self._frequencies, self._names = form, frequencies, sorted({"cos", "sin"}.intersection(functions))
        self._times, self._envelope = form.table.columns[-1], envelope
        self._pairs = self._errors(frequencies, 1.0)

    def _errors(self, frequencies: Array, envelope: Array | float) -> Array:
        """(frequencies, 2, errors), for the cosine and the sine."""
        angles = frequencies[:, None] * self._times
        waves = self._envelope * envelope * np.stack([np.cos(angles), np.sin(angles)], axis=1)
        return self._form.of(waves.reshape(-1, len(self._times)).T).T.reshape(len(frequencies), 2, -1)

    def _wave(self, frequency: float, phase: float) -> Factor:
        """Of the sine and the cosine, the one with the smaller phase, which may then be rounded to 0."""
        shifts = {name: math.remainder(phase + (name == "sin") * math.pi / 2, math.pi) for name in self._names}
        name = min(shifts, key=lambda name: abs(shifts[name]))
        angle = Term(frequency, (power(len(self._form.table.columns) - 1),))
        return power(Node(name, (angle, Term(shifts[name] or 1e-3))))

    def strongest(self, known: Sequence[Factors], count: int) -> list[Factor]:
        """So many waves, each of which explains the most beside the `known` terms and the waves before it."""
        target, design, chosen = self._form.target, self._form.design(known), []
        others = design
        for _ in range(count if self._names else 0):
            basis = np.linalg.qr(others)[0]
            pairs = self._pairs - (self._pairs @ basis) @ basis.T
            normal, right = pairs @ pairs.transpose(0, 2, 1), pairs @ target
            normal += 1e-9 * (self._pairs**2).sum(axis=2)[..., None] * np.eye(2) + 1e-300 * np.eye(2)
            gains = (np.linalg.solve(normal, right[..., None])[..., 0] * right).sum(axis=1)
            chosen.append(best := int(gains.argmax()))
            # The frequency is a little off, which must not pass for a further wave.
            drift = self._errors(self._frequencies[[best]], self._times - self._times.mean())[0]
            others = np.column_stack([others, *self._pairs[best], *drift])
        design = np.column_stack([*(column for k in chosen for column in self._pairs[k]), design])
        norms = np.linalg.norm(design, axis=0) + 1e-300
        amplitudes = (np.linalg.lstsq(design / norms, target)[0] / norms)[: 2 * len(chosen)].reshape(-1, 2)
        return [
            self._wave(float(self._frequencies[k]), -math.atan2(b, a))
            for k, (a, b) in zip(chosen, amplitudes, strict=True)
        ]


def terms_with(wave: Factor, columns: int) -> list[Factors]:
    """The wave alone, with its phase and without, and times each of the first columns."""
    assert isinstance(wave.base, Node)
    unshifted = wave._replace(base=wave.base._replace(terms=wave.base.terms[:1]))
    return [(wave,), (unshifted,), *((power(column), wave) for column in range(columns))]
