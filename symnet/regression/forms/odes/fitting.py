"""The fit of one model by collocation: loosely at first, and then more and more tightly."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from symnet.regression.collocation import Linearised, Objective, Path, descend, solved
from symnet.regression.forms.bodies import Model
from symnet.regression.forms.form import Penalty
from symnet.regression.forms.measurements import Measurements, Noises, Target
from symnet.regression.forms.odes.equations import Experiments
from symnet.regression.forms.odes.system import Call, System
from symnet.regression.noise import Noise
from symnet.regression.radau import STAGES, Mesh
from symnet.regression.table import PRECISION, Array


class Stage(NamedTuple):
    """The tightness of the known parts of the equations, and that of the unknowns."""

    known: float
    unknown: float


# A fit goes through these. At the last, the defects take up less than one degree of freedom.
_FROM_A_GUESS, LOOSE, _FIRM, _TIGHT = (Stage(0.01, 0.01), Stage(0.1, 0.01)), Stage(1, 0.03), 2.0, 20.0
_STEPS_PER_STAGE, _ROUGH_TOLERANCE = 10, 0.02
# In a loose fit, errors are absolute below this share of the largest value.
_LOOSE_FLOOR, _LEAST_VARIATION, _LEAST_SEED = 0.05, 1e-3, 1e-7
# The error of a step as a share of the noise, and the most that a mesh grows: by a factor, and by steps besides.
_STEP_ERROR, _MOST_GROWTH, _REFINEMENTS = 1e-3, (4, 2000), 4
# An exact solution may cost this much more in χ² than a tight fit before the numbers are fitted to it.
_NEGLIGIBLE = 3.0


class Trajectory(NamedTuple):
    """The `state` of a fitted model, with the noise under which it was fitted."""

    experiments: Experiments
    mesh: Mesh
    states: Array
    noises: Noises
    is_positive: Array | bool


def _linear(measurements: Measurements, noises: Noises, floor: float) -> Callable[[Array, Array], Array]:
    """Residuals that are linear in the predictions. Those are easier to fit from far away than logarithms."""
    weights, level = np.zeros(measurements.values.shape), measurements.level(noises)
    for own, (rows, table, *_), noise in zip(weights, measurements.targets, noises, strict=True):
        scale = max(noise.asinh_scale, floor * abs(table.target).max())
        own[rows] = replace(table, asinh_scale=scale).derivatives(table.target) * level / max(noise.sigma, level)
        own[rows[list(noise.outliers)]] = 0
    goal = np.nan_to_num(measurements.values)
    return lambda predicted, _: np.where(weights, weights * (predicted - goal), 0).reshape(len(predicted), -1)


def _finest(target: Target, noise: Noise) -> float:
    """The least noise of a row, as a share of the most."""
    table = target.table
    return float(min(noise.asinh_scale / abs(table.target).max(), table.weights.min() / table.weights.max()))


def _floors(states: Array, share: float) -> Array:
    """A state that is still 0 throughout is taken to be of the size of the others."""
    peaks = abs(states).max(0)
    return np.asarray(share * np.where(peaks > 0, peaks, np.median(peaks[peaks > 0]) if peaks.any() else 1.0))


def _loosened(objective: Objective, mesh: Mesh, calls: list[Call], factor: float) -> Objective:
    """With defects that are `factor` times cheaper if other values of an unknown would explain them."""
    weights = objective.defects
    for call in calls:
        along = weights @ mesh.increments(call.effects)[..., None]
        squares = (along**2).sum(1, keepdims=True)
        if squares.any():
            shrinking = 1 - (1 + factor**2 * np.minimum(squares / np.median(squares[squares > 0]), 1)) ** -0.5
            weights = weights - shrinking / np.where(squares, squares, 1) * along * (along.transpose(0, 2, 1) @ weights)
    return objective._replace(defects=weights)


def _guess(system: System) -> Array:
    """On the first mesh. A state that is measured follows the data, and any other keeps its initial value."""
    equations, experiments, numbers = system.equations, system.experiments, system.model.numbers
    runs = experiments.mesh.runs.repeat(STAGES)
    states = system.jumps(numbers)[np.equal(experiments.jumps, 0)][runs]
    for expr, (rows, table, *_) in zip(equations.targets, system.form.measurements.targets, strict=True):
        for run in np.unique(experiments.runs[rows]).tolist() if expr in equations.states else ():
            own = experiments.runs[rows] == run
            values = experiments.interpolated(run, experiments.times[rows][own], table.target[own])
            states[runs == run, equations.states.index(expr)] = values
    # Noise may have taken a state below 0, where the rates have no value.
    is_real = np.isfinite(system.rates(experiments.mesh, states, numbers)).all(1, keepdims=True)
    return np.where(is_real, states, abs(states) + 1e-3 * abs(states).max(0))


def _first_states(system: System) -> tuple[Mesh, Array]:
    """The model's own trajectory, which may be one of other rows."""
    experiments, earlier = system.experiments, system.model.state
    if earlier and earlier.experiments is experiments:
        return earlier.mesh, earlier.states
    mesh, states = experiments.mesh, _guess(system)
    for old, key in enumerate(earlier.experiments.keys if earlier else ()):
        points = earlier.mesh.runs.repeat(STAGES) == old
        for run in np.flatnonzero((experiments.keys == key).all(1)).tolist():
            moved = [experiments.interpolated(run, earlier.mesh.times[points], x) for x in earlier.states[points].T]
            states[mesh.runs.repeat(STAGES) == run] = np.transpose(moved)
    return mesh, states


class Fit:
    """The methods move `path`, and leave in `objective` what they minimised. With `held`, only the states move."""

    objective: Objective

    def __init__(self, system: System, noises: Noises, *, held: bool = False) -> None:
        self.system, self._noises, self._measurements = system, noises, system.form.measurements
        (mesh, states), numbers = _first_states(system), system.model.numbers
        self._is_positive = system.model.state.is_positive if system.model.state else False
        free, sizes = np.arange(0 if held else len(numbers)), system.form.sizes(system.model)
        self.path = Path(system, mesh, states, _floors(states, _LOOSE_FLOOR), numbers, free, sizes)

    @property
    def has_values(self) -> bool:
        return bool(np.isfinite(self.path.defects).all())

    def _compare(self, compare: Callable[[Array, Array], Array], floor: float, *, is_loose: bool = False) -> None:
        """Penalties count as measurements that read no state."""
        path, count = self.path, self._measurements.values.size
        self.system.compare = compare
        further = len(self.system.residuals(path.measured_states[:count], path.numbers)) - count
        mesh = replace(path.mesh, measured=np.pad(path.mesh.measured[:count], (0, further)))
        # For a state that varies little, such as a temperature in kelvin, errors count relative to that variation.
        ceilings = math.inf if is_loose else np.ptp(path.states, axis=0) + _floors(path.states, _LEAST_VARIATION)
        floors = _floors(path.states, floor)
        if not is_loose:
            # What grows from a small seed magnifies the errors that it had while it was small.
            seeds = abs(self.system.jumps(path.numbers))
            floors = np.clip(np.where(seeds > 0, seeds, math.inf).min(0), _LEAST_SEED * floors, floors)
        self.path = replace(path, mesh=mesh, floors=floors, ceilings=ceilings, is_positive=self._is_positive)

    def _is_near(self, tightness: float) -> bool:
        """Whether the defects would cost little more than the residuals do."""
        path = self.path
        return bool(Objective.at(path, tightness).cost(path) < 4 * path.residuals @ path.residuals)

    def _descend(
        self, objective: Objective, steps: int = _STEPS_PER_STAGE, tolerance: float = _ROUGH_TOLERANCE
    ) -> None:
        self.objective, self.path = objective, descend(self.path, objective, steps, tolerance)[0]

    def scatter(self, generator: np.random.Generator, *, keeps_signs: bool) -> None:
        """Hidden states leave their initial values by a random share of their size.

        With `keeps_signs`, those that start at 0 or above stay there in all but the last stage, as amounts do.
        """
        path, equations = self.path, self.system.equations
        is_hidden = np.array([state not in equations.targets for state in equations.states])
        self._is_positive = (path.states >= 0).all(0) & is_hidden & keeps_signs
        signs = np.where(self._is_positive, 1, generator.choice((1, -1), len(is_hidden)))
        changes = is_hidden * signs * 10 ** -generator.exponential(2, len(is_hidden)) * _floors(path.states, 1.0)
        self.path = replace(path, states=path.states + path.mesh.goes_on.repeat(STAGES)[:, None] * changes)

    def loosely(self, stage: Stage) -> None:
        self._compare(_linear(self._measurements, self._noises, _LOOSE_FLOOR), _LOOSE_FLOOR, is_loose=True)
        objective, calls = Objective.at(self.path, stage.known), self.system.calls(self.path)
        self._descend(_loosened(objective, self.path.mesh, calls, stage.known / stage.unknown))

    def _refine(self) -> bool:
        """Whether the mesh was too coarse for the noise."""
        path = self.path
        sensitivities = path.by_states[1] * path.scales[path.mesh.measured_points]
        noise = np.linalg.norm(path.residuals) / (np.linalg.norm(sensitivities) + 1e-300)
        most = _MOST_GROWTH[0] * len(self.system.experiments.mesh) + _MOST_GROWTH[1]
        self.path = path.refined(float(np.clip(_STEP_ERROR * noise, 1e-9, 1e-3)), most)
        return self.path is not path

    def tightly(self, steps: int, penalty: Penalty | None = None, *, linear: bool = False) -> None:
        """Goes through the stages that are needed. With `linear`, the noise may be that of other rows."""
        measurements, noises = self._measurements, self._noises

        def residuals(predicted: Array, numbers: Array) -> Array:
            found = measurements.residuals(predicted, noises).reshape(len(predicted), -1)
            if not penalty:
                return found
            further, is_one_sided = penalty(self.system.model, numbers)
            further = np.where(is_one_sided & (further > 0), 0, further)
            return np.hstack([found, np.broadcast_to(further, (len(found), further.shape[1]))])

        floor = min(_LOOSE_FLOOR, *map(_finest, measurements.targets, noises))
        self._compare(_linear(measurements, noises, 0), floor)
        if not self._is_near(_TIGHT):
            if not self._is_near(_FIRM):
                for stage in (LOOSE,) if self.system.model.state else (*_FROM_A_GUESS, LOOSE):
                    self.loosely(stage)
                self._compare(_linear(measurements, noises, 0), floor)
            self._descend(Objective.at(self.path, _FIRM))
        if not linear:
            self._compare(residuals, floor)
        self.path = replace(self.path, is_positive=False)
        self._refine()
        for left in reversed(range(_REFINEMENTS)):
            self._descend(Objective.at(self.path, _TIGHT), steps, 0.05 / measurements.count)
            if not (left and self._refine()):
                break

    def exactly(self) -> None:
        """After a tight fit. A chaotic system needs many more digits of its numbers if it is to have no defects."""
        enough = self.objective.cost(self.path) * (1 + _NEGLIGIBLE / self._measurements.count)
        for _ in range(_REFINEMENTS):
            self.path = self.path.cut(np.full(len(self.path.mesh), 2))
            exact = solved(self.path, refit=False)
            if exact and exact.residuals @ exact.residuals <= enough:
                return
            for tightness in (_TIGHT, 10 * _TIGHT, 100 * _TIGHT):
                self._descend(Objective.at(self.path, tightness), tolerance=0.05 / self._measurements.count)
            if not (exact := solved(self.path, refit=True)):
                return
            self.path, enough = exact, exact.residuals @ exact.residuals * (1 + _NEGLIGIBLE / self._measurements.count)

    @property
    def model(self) -> Model:
        path, noises = self.path, tuple(noise._replace(outliers=()) for noise in self._noises)
        mesh = replace(path.mesh, measured=path.mesh.measured[: self._measurements.values.size])
        moved = self.system.model.moved(self.system.within_bounds(path.numbers))
        return moved._replace(state=Trajectory(self.system.experiments, mesh, path.states, noises, self._is_positive))

    def predicted(self) -> Array:
        """The misses are magnified by the cost of the defects, and by Occam's factor for them.

        Both are slight, unless the model is wrong or tiny defects can steer the measured states.
        """
        path, values = self.path, self._measurements.values
        predicted = self.system.predicted(path.measured_states, path.numbers)[0]
        factor = math.sqrt(
            (self.objective.cost(path) + PRECISION**2) / (path.residuals @ path.residuals + PRECISION**2)
        )
        factor *= np.exp(np.maximum(Linearised(path, self.objective).log_volume(), 0) / self._measurements.count)
        return np.asarray(predicted + np.where(np.isnan(values), 0, (predicted - values) * (factor - 1)))

    def jacobian(self) -> Array:
        """Of the defects and then the residuals, by each number."""
        numbers = self.system.within_bounds(self.path.numbers)
        return Linearised(replace(self.path, numbers=numbers, free=np.arange(len(numbers))), self.objective).jacobian
