"""Fits differential equations to measurements, with the states at all points of a mesh among the unknowns.

The cost is the squared residuals plus the squared defects of the equations, times a *tightness* squared (Ramsay and
others, "Parameter estimation for differential equations: a generalized smoothing approach", 2007). A loose fit follows
the data whatever the equations, so it cannot blow up or drift out of phase. A tight one is close to a solution.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol, Self

import numpy as np
from scipy.linalg import lapack

from symnet.regression.radau import SHARES, STAGES, DefectJacobian, Mesh
from symnet.regression.table import Array

_DIFFERENCE = 1e-7
_FIRST_DAMPING, _MOST_DAMPING = 1e-4, 1e5
_NEWTON_STEPS, _LEAST_SENSITIVITY = 8, 0.05
# One refinement cuts a step into at most so many parts.
_MOST_PARTS = 4


class System(Protocol):
    """The methods broadcast over leading axes of the states and of the numbers."""

    def rates(self, mesh: Mesh, states: Array, numbers: Array) -> Array:
        """(points, states) from (points, states)."""

    def jumps(self, numbers: Array) -> Array:
        """(steps of no length, states)."""

    def residuals(self, states: Array, numbers: Array) -> Array:
        """(measurements,) from (measurements, states)."""


@dataclass(frozen=True)
class Path:
    """A system with values for its numbers, and for its states at the points of a mesh.

    A state's errors count relative to its value, between its floor and its ceiling. Only the `free` numbers are
    fitted, and `sizes` says what a large change of each number is.
    """

    system: System
    mesh: Mesh
    states: Array
    floors: Array
    numbers: Array
    free: Array
    sizes: Array
    ceilings: Array | float = math.inf
    # For each state, whether a step must leave it positive.
    is_positive: Array | bool = False

    def moved(self, states: Array, numbers: Array | float = 0.0) -> Self:
        changed = self.numbers.copy()
        changed[self.free] += numbers
        least = np.where(self.is_positive, abs(self.states) / 10, -math.inf)
        return replace(self, states=np.maximum(self.states + states, least), numbers=changed)

    @cached_property
    def scales(self) -> Array:
        scales = np.hypot(abs(self.mesh.at_nodes(self.states)).max(1), self.floors)
        return np.asarray(np.minimum(scales, self.ceilings).repeat(STAGES, 0))

    @cached_property
    def rates(self) -> Array:
        return self.system.rates(self.mesh, self.states, self.numbers)

    @cached_property
    def defects(self) -> Array:
        return self.mesh.defects(self.states, self.rates, self.system.jumps(self.numbers))

    @cached_property
    def measured_states(self) -> Array:
        return np.asarray(self.states[self.mesh.measured_points])

    @cached_property
    def residuals(self) -> Array:
        return self.system.residuals(self.measured_states, self.numbers)

    @cached_property
    def by_states(self) -> tuple[Array, Array]:
        """The derivatives of the rates, as (points, rates, states), and of the residuals, as (measurements, states)."""
        steps, points = _DIFFERENCE * self.scales, self.mesh.measured_points
        shifted = self.states + np.eye(len(self.floors))[:, None] * steps
        rates = (self.system.rates(self.mesh, shifted, self.numbers) - self.rates).transpose(1, 2, 0) / steps[:, None]
        residuals = (self.system.residuals(shifted[:, points], self.numbers) - self.residuals).T / steps[points]
        return _finite(rates), _finite(residuals)

    @cached_property
    def by_numbers(self) -> tuple[Array, Array]:
        """The derivatives of the defects and of the residuals, with the free numbers as their first axis."""
        system, count = self.system, len(self.free)
        if not count:
            return np.zeros((0, *self.states.shape)), np.zeros((0, len(self.residuals)))
        steps = _DIFFERENCE * np.maximum(abs(self.numbers), self.sizes)[self.free, None]
        shifted = self.numbers + np.eye(len(self.numbers))[self.free] * steps
        rates = (system.rates(self.mesh, self.states, shifted) - self.rates) / steps[..., None]
        jumps = (system.jumps(shifted) - system.jumps(self.numbers)) / steps[..., None]
        residuals = (system.residuals(self.measured_states, shifted) - self.residuals) / steps
        return _finite(self.mesh.defects_by_numbers(rates, jumps)), _finite(residuals)

    @cached_property
    def weights(self) -> Array:
        """For each point, the matrix that turns its defects into about the relative errors of the states.

        A stiff equation has large defects for a small error, which would otherwise outweigh all the rest.
        """
        scales, lengths = self.scales, self.mesh.lengths.repeat(STAGES)
        slopes = self.by_states[0] * lengths[:, None, None] * scales[:, None] / scales[..., None]
        identity = np.broadcast_to(np.eye(len(self.floors)), slopes.shape)
        # The Cholesky factor of 1 + JJᵀ, without squaring J.
        factor = np.linalg.qr(np.concatenate([slopes.transpose(0, 2, 1), identity], axis=1), mode="r")
        return np.asarray(np.linalg.inv(factor).transpose(0, 2, 1) / scales[:, None])

    def refined(self, tolerance: float, most_steps: int) -> Self:
        """On a mesh with shorter steps wherever the relative error of a step seems to be above the tolerance."""
        errors = abs(self.weights[STAGES - 1 :: STAGES] @ self.mesh.errors(self.rates)[..., None]).max((1, 2))
        # For exp(λt) the estimate is (hλ)⁴, and the step's error is (hλ)⁶/7200.
        parts = np.ceil(_finite(errors**0.25 / (7200 * tolerance) ** (1 / 6))).clip(1, _MOST_PARTS).astype(int)
        if (parts == 1).all() or parts.sum() > most_steps:
            return self
        return self.cut(parts)

    def cut(self, parts: Array) -> Self:
        mesh, states = self.mesh.refined(parts, self.states)
        return replace(self, mesh=mesh, states=states)


def _finite(values: Array) -> Array:
    return values if np.isfinite(values).all() else np.nan_to_num(values, posinf=0, neginf=0)


def _weighted(weights: Array, defects: Array) -> Array:
    """For a stack of defects."""
    return np.asarray((weights @ defects.transpose(1, 2, 0)).transpose(2, 0, 1))


class Objective(NamedTuple):
    """The weights of the defects, of the residuals, and of the numbers themselves, which pull them towards 0."""

    defects: Array
    residuals: Array | float = 1.0
    numbers: Array | float = 0.0

    @classmethod
    def at(cls, path: Path, tightness: float) -> Self:
        """Over a whole run, the defects may add up to about the noise of one measurement over `tightness`."""
        mesh = path.mesh
        sensitivities = np.linalg.norm(path.by_states[1] * path.scales[mesh.measured_points], axis=1)
        typical = np.median(sensitivities[sensitivities > 0]) if sensitivities.any() else 1.0
        # A measurement such as x⁴ is not sensitive at all where x is 0, and the equations must count even then.
        typical = max(typical, _LEAST_SENSITIVITY * math.sqrt(np.mean(sensitivities**2 + path.residuals**2)))
        factors = tightness * typical * np.sqrt(np.bincount(mesh.runs)[mesh.runs, None] * SHARES)
        return cls(factors.reshape(-1, 1, 1) * path.weights)

    def errors(self, path: Path) -> Array:
        defects = np.einsum("pij,pj->pi", self.defects, path.defects).ravel()
        return np.concatenate([defects, self.residuals * path.residuals, (self.numbers * path.numbers)[path.free]])

    def cost(self, path: Path) -> float:
        errors = self.errors(path)
        return cost if (cost := float(errors @ errors)) < math.inf else math.inf


class Linearised:
    """An objective near a path. Its vectors of errors are the rows of a matrix, laid out as `Objective.errors`."""

    def __init__(self, path: Path, objective: Objective) -> None:
        self.path, self._objective = path, objective
        self._defects = DefectJacobian(path.mesh, path.by_states[0], objective.defects)
        self._residuals = path.by_states[1] * np.reshape(objective.residuals, (-1, 1))
        at_ends = np.zeros((len(path.mesh), *path.by_states[0].shape[1:]))
        np.add.at(at_ends, path.mesh.measured, self._residuals[:, :, None] * self._residuals[:, None])
        self._bands = self._defects.normal_bands(at_ends)
        self.damp(0.0)

    def damp(self, damping: float) -> None:
        """Adds to the cost this times the mean square of the relative changes."""
        bands = self._bands.copy(order="F")
        bands[0] = bands[0] * (1 + 1e-14) + (damping / len(self.path.states) + 1e-14) / self.path.scales.ravel() ** 2
        self._damping, (self._factor, failure) = damping, lapack.dpbtrf(bands, lower=1, overwrite_ab=1)
        if failure:
            self._factor *= math.nan
        vars(self).pop("_by_numbers", None)

    def log_volume(self) -> float:
        """What integrating the states out adds to half the cost, in the negative logarithm of the likelihood."""
        own = self._defects.blocks[:, :, len(self.path.floors) :]
        return float(np.log(self._factor[0]).sum() - np.linalg.slogdet(own)[1].sum())

    def of_defects(self, defects: Array, residuals: Array | None = None) -> Array:
        """The errors for a stack of defects."""
        path, count = self.path, len(defects)
        errors = np.zeros((count, path.states.size + len(path.residuals) + len(path.free)))
        errors[:, : path.states.size] = _weighted(self._objective.defects, defects).reshape(count, path.states.size)
        if residuals is not None:
            errors[:, path.states.size :][:, : len(path.residuals)] = self._objective.residuals * residuals
        return errors

    def without_states(self, errors: Array) -> tuple[Array, Array]:
        """The changes of the states that best cancel these errors, and the errors that they leave."""
        shape, points = (len(errors), *self.path.states.shape), self.path.mesh.measured_points
        if not len(errors):
            return np.zeros(shape), errors
        left, size = errors.copy(), self.path.states.size
        defects, residuals = left[:, :size], left[:, size : size + len(points)]
        right = self._defects.transposed_times(defects.reshape(shape))
        np.add.at(right.swapaxes(0, 1), points, residuals.T[..., None] * self._residuals[:, None])
        changes = -lapack.dpbtrs(self._factor, right.reshape(len(errors), -1).T, lower=1)[0].T.reshape(shape)
        defects += self._defects.times(changes).reshape(len(errors), -1)
        residuals += np.einsum("kmi,mi->km", changes[:, points], self._residuals)
        return changes, left

    @cached_property
    def _by_numbers(self) -> tuple[Array, Array]:
        path = self.path
        errors = self.of_defects(*path.by_numbers)
        errors[:, errors.shape[1] - len(errors) :] = np.diag((self._objective.numbers + 0 * path.numbers)[path.free])
        return self.without_states(errors)

    @property
    def jacobian(self) -> Array:
        """The derivatives of the errors by each free number, if the states follow it."""
        return self._by_numbers[1]

    def step(self, errors: Array) -> tuple[Array, Array, float]:
        """The damped Gauss-Newton step of the states and of the numbers, and the cost that it promises."""
        path, (follow, jacobian) = self.path, self._by_numbers
        (states,), (left,) = self.without_states(errors[None])
        root = math.sqrt(self._damping / len(path.states)) / path.scales
        moves = (follow * root).reshape(len(follow), root.size)
        normal = jacobian @ jacobian.T + moves @ moves.T
        normal += np.diag(1e-13 * normal.diagonal() + 0.1 * self._damping / path.sizes[path.free] ** 2 + 1e-300)
        numbers = -np.linalg.solve(normal, jacobian @ left + moves @ (states * root).ravel())
        left = left + numbers @ jacobian
        return states + np.tensordot(numbers, follow, 1), numbers, float(left @ left)


def descend(
    path: Path, objective: Objective, steps: int, tolerance: float, bar: float = math.inf
) -> tuple[Path, float]:
    """Levenberg-Marquardt in the states and the numbers. The end, and its cost.

    It stops when a step gains less than `tolerance` of the cost, or when the steps left could not get below `bar`.
    """
    cost, damping = objective.cost(path), _FIRST_DAMPING
    linear = None
    for step in range(steps if 0 < cost < math.inf else 0):
        linear = linear or Linearised(path, objective)
        linear.damp(damping * cost)
        *changes, promised = linear.step(objective.errors(path))
        if cost - promised < tolerance * cost and damping <= _FIRST_DAMPING:
            break
        trial_cost = objective.cost(trial := path.moved(*changes))
        if (cost + promised) / 2 < trial_cost < math.inf:
            # The equations curve, and a second step with the same derivatives leads back to them.
            corrected = trial.moved(*linear.step(objective.errors(trial))[:2])
            if (corrected_cost := objective.cost(corrected)) < trial_cost:
                trial, trial_cost = corrected, corrected_cost
        if trial_cost < cost:
            ratio = trial_cost / cost
            path, cost, linear, damping = trial, trial_cost, None, damping / 10
            if 1 - ratio < tolerance or cost * ratio ** (steps - step) > bar:
                break
        elif (damping := max(10 * damping, 0.01)) > _MOST_DAMPING:
            break
    return path, cost


def solved(path: Path, *, refit: bool) -> Path | None:
    """The solution near a path, by Newton's method.

    With `refit`, the numbers take Gauss-Newton steps at the same time (Bock's method). None if it does not converge.
    """
    weights, last = path.weights, math.inf
    for _ in range(_NEWTON_STEPS):
        defects, residuals = path.by_numbers
        right = _weighted(weights, np.concatenate([path.defects[None], defects]))
        changes = -DefectJacobian(path.mesh, path.by_states[0], weights).solve(right)
        effects = np.einsum("kmi,mi->km", changes[:, path.mesh.measured_points], path.by_states[1])
        jacobian, left = effects[1:] + residuals, path.residuals + effects[0]
        if not (np.isfinite(jacobian).all() and np.isfinite(left).all()):
            return None
        norms = np.linalg.norm(jacobian, axis=1) + 1e-300
        numbers = refit * -np.linalg.lstsq(jacobian.T / norms, left, rcond=1e-6)[0] / norms
        states = changes[0] + np.tensordot(numbers, changes[1:], 1)
        size, path = float(abs(states / path.scales).max()), path.moved(states, numbers)
        # What is left is about the square of this step.
        if size < 1e-6 + 0.03 * min(math.sqrt(np.mean(left**2)), 0.03):
            return path
        if not size < max(last, 1.0):
            return None
        last = size
    return None
