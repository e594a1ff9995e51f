"""Fits a network for each equation to the measurements, all together, by maximum likelihood.

    dx = f(x) dt + q dW        y = x + σ ε

The measurements y have noise σ. The white noise q stands for *model error*: whatever the equations miss. With a large
q the states follow the data whatever the equations, and with none they solve the equations. Both sizes are estimated,
from the likelihood with the states integrated out by Laplace's method. That likelihood is of the measurements
themselves, so it compares systems of any order.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import scipy.ndimage
import scipy.optimize

from symnet.regression.collocation import Linearised, Objective, Path
from symnet.regression.dynamics.state_space import StateSpace, plain_table
from symnet.regression.dynamics.trajectories import noise_shapes
from symnet.regression.model import Evaluation, Node, Term, total
from symnet.regression.radau import SHARES, STAGES, Mesh
from symnet.regression.table import Array, Table
from symnet.regression.trainer import NetworkFit
from symnet.statistics.residuals import serial_correlation

# No measurement is taken to be better than this share of its state's spread, since many come from a solver.
PRECISION = 1e-6
# With no model error, the defects of a whole run may still add up to this share of the noise.
_SLACK = 0.05
# A variance falls by at most this factor in one iteration.
_FASTEST_FALL = 0.02
# A variance that accounts for fewer degrees of freedom is as good as 0.
_NEGLIGIBLE = 0.05
# An equation whose model error accounts for more degrees of freedom is not solved by the path.
SOME_FREEDOM = 0.3
_NATS_OF_MODEL_ERROR = 3.0
_PROBES = 6
_LARGEST_STEP_ERROR = 1e-3
NO_CHANGE = total(Term(0.0, (), 0))


class Equations:
    """The parts of a system that do not change during a fit. Its numbers are the free ones of each network in turn."""

    def __init__(self, space: StateSpace, nets: Sequence[Node], mesh: Mesh, rows: Array) -> None:
        """`rows` has, for each step of the mesh, the row of the data that it leads up to."""
        self.space, self.rows = space, rows
        self.fits = [NetworkFit(net, space.table) for net in nets]
        self.start = np.array([number for fit in self.fits for number in fit.numbers.values()])
        self.ends = np.cumsum([len(fit.free) for fit in self.fits])
        self.inputs, self.input_errors = space.inputs(mesh)

    def jumps(self, numbers: Array) -> Array:
        """The initial values are expected near the first estimates."""
        return np.asarray(self.space.table.columns[: self.space.size, np.unique(self.space.data.first)].T)

    def residuals(self, states: Array, numbers: Array) -> Array:
        return np.asarray(states[np.arange(len(states)), self.space.measured_states] - self.space.measurements)


@dataclass(frozen=True)
class NetworkPath(Path):
    """A path whose rates are networks. They know their own derivatives, so no differences are taken."""

    system: Equations  # type: ignore[assignment]
    # The `step_errors` when the mesh was made. All candidates share them, so that none gains by having larger ones.
    truncation: Array | float = 0.0

    @classmethod
    def of(cls, space: StateSpace, nets: Sequence[Node], mesh: Mesh, rows: Array, states: Array) -> Self:
        system = Equations(space, nets, mesh, rows)
        count = len(system.start)
        return cls(system, mesh, states, space.spreads, system.start, np.arange(count), np.ones(count))

    def with_nets(self, nets: Sequence[Node]) -> Self:
        path = self.of(self.system.space, nets, self.mesh, self.system.rows, self.states)
        return replace(path, truncation=self.truncation)

    @property
    def at_rows(self) -> Array:
        """For each state, its values at the rows of the data."""
        return np.asarray(self.states[STAGES * (np.bincount(self.system.rows).cumsum() - 1) + STAGES - 1].T)

    @cached_property
    def table(self) -> Table:
        # The derivatives by a column are worked out from those by its logarithm.
        columns = np.vstack([self.states.T, self.system.inputs])
        return plain_table(np.where(columns == 0, 1e-30, columns))

    @cached_property
    def _networks(self) -> list[tuple[Array, list[Node], Evaluation]]:
        """For each equation: its numbers, its nodes and their values."""
        found = []
        for fit, numbers in zip(self.system.fits, np.split(self.numbers, self.system.ends[:-1]), strict=True):
            built = fit.built(dict(zip(fit.free, numbers.tolist(), strict=True)))
            found.append((numbers, built, Evaluation(built[-1], self.table)))
        return found

    @cached_property
    def nets(self) -> list[Node]:
        return [NetworkFit(built[-1], self.system.space.table).trained().net for _, built, _ in self._networks]

    @cached_property
    def rates(self) -> Array:
        space, rates = self.system.space, np.empty_like(self.states)
        rates[:, space.positions] = self.states[:, space.data.states :]
        rates[:, space.tops] = np.transpose([found.value for *_, found in self._networks])
        return rates

    @cached_property
    def step_errors(self) -> Array:
        """For each step and state, the error of the collocation as a share of the state's spread."""
        # For exp(λt) the mesh's estimate is (hλ)⁴, and the step's error is (hλ)⁶/7200. Other curves get a margin.
        return np.asarray((abs(self.mesh.errors(self.rates)) / self.system.space.spreads) ** 1.5 / 1000)

    @cached_property
    def by_columns(self) -> Array:
        """The derivatives of the rates, as (points, rates, columns)."""
        space, columns = self.system.space, self.table.columns
        slopes = np.zeros((space.size, *columns.shape))
        for top, (*_, found) in zip(space.tops, self._networks, strict=True):
            for node, adjoint in found.adjoints.items():
                for term, value in zip(node.terms, found.terms[node], strict=True):
                    for base, power, _, _ in term.factors:
                        if isinstance(base, int):
                            slopes[top, base] += power * adjoint * value / columns[base]
        slopes[space.positions, range(space.data.states, space.size)] = 1
        return slopes.transpose(2, 0, 1)

    @cached_property
    def by_states(self) -> tuple[Array, Array]:
        space = self.system.space
        return self.by_columns[..., : space.size], np.eye(space.size)[space.measured_states]

    @cached_property
    def by_numbers(self) -> tuple[Array, Array]:
        system, rates = self.system, np.zeros((len(self.numbers), *self.states.shape))
        for top, fit, end, network in zip(system.space.tops, system.fits, system.ends, self._networks, strict=True):
            rates[end - len(fit.free) : end, :, top] = fit.slopes(*network).T
        return -self.mesh.increments(rates[self.free]), np.zeros((len(self.free), len(self.residuals)))


class Noise(NamedTuple):
    """For each measured state and row: the variance of the measurement, and that of the model error per unit time."""

    measurement: Array
    model: Array

    def scaled(self, factors: Array) -> "Noise":
        """The factors are those of each state's measurements, and then those of each equation."""
        return Noise(*(np.array(self) * factors.reshape(2, -1, 1)))

    def of_steps(self, space: StateSpace) -> Array:
        """The variance that model error adds to each measured state between two rows."""
        gap = space.typical_gap
        return np.asarray(self.model * gap * np.where(np.array(space.orders)[:, None] == 2, gap**2 / 3, 1))

    def is_loose(self, space: StateSpace) -> Array:
        """For each equation, whether its model error is more than nothing beside the noise."""
        return np.asarray((self.of_steps(space) > 1e-6 * self.measurement).any(axis=1))


def _weights(path: NetworkPath, noise: Noise) -> tuple[Objective, Array]:
    """The objective, and each variance's share in each of its errors."""
    system, mesh, space = path.system, path.mesh, path.system.space
    count, spreads = space.data.states, space.spreads
    measurement = noise.measurement + (PRECISION * spreads[:count, None]) ** 2
    # Equations that are held far more tightly than others would make the normal matrix singular.
    slack = scipy.ndimage.maximum_filter1d(_SLACK**2 * measurement, 9) / (space.data.end - space.data.first)
    slack = (slack + 1e-6 * noise.of_steps(space)) / spreads[:count, None] ** 2 / space.typical_gap
    per_time = (slack[[*range(count), *space.positions]].T * spreads**2)[system.rows].repeat(STAGES, 0)
    model = noise.model.T[system.rows].repeat(STAGES, 0)
    per_time[:, space.tops] += model
    if system.input_errors.any():
        effects = path.by_columns[..., space.size :] * system.input_errors.T[:, None]
        per_time += (effects**2).sum(axis=2) * space.gaps[system.rows].repeat(STAGES)[:, None]
    lengths = mesh.lengths.repeat(STAGES)[:, None]
    # Where the mesh is too coarse, its own error must not pass for a missing term. That error is systematic, so it
    # counts for much more than noise of the same size.
    truncation = np.minimum(30 * path.truncation, _LARGEST_STEP_ERROR) * spreads
    per_time += truncation**2 / np.where(lengths > 0, lengths, np.inf)
    variances = np.where(lengths > 0, per_time * lengths, (2 * spreads) ** 2) / np.tile(SHARES, len(mesh))[:, None]

    cells, states = (space.measured_states, space.measured_rows), np.arange(count)
    in_defects, in_residuals = np.zeros((2 * count, *variances.shape)), np.zeros((2 * count, len(cells[0])))
    in_defects[count + states, :, space.tops] = (model / per_time[:, space.tops] * (lengths > 0)).T
    in_residuals[cells[0], np.arange(len(cells[0]))] = noise.measurement[cells] / measurement[cells]
    shares = np.hstack([in_defects.reshape(2 * count, -1), in_residuals, np.zeros((2 * count, len(path.free)))])
    return Objective(variances[..., None] ** -0.5 * np.eye(space.size), measurement[cells] ** -0.5), shares


def _moved(path: NetworkPath, linear: Linearised, objective: Objective) -> tuple[NetworkPath, float, float]:
    """The path after a Gauss-Newton step, its cost, and the cost that the step promised."""
    errors = objective.errors(path)
    cost = float(errors @ errors)
    *changes, promised = linear.step(errors)
    for share in (1, 0.4, 0.1):
        trial = path.moved(*(share * change for change in changes))
        if promised + 0.1 < (trial_cost := objective.cost(trial)) < math.inf and share == 1:
            # The equations curve, and a second step with the same derivatives leads back to them.
            corrected = trial.moved(*linear.step(objective.errors(trial))[:2])
            if (corrected_cost := objective.cost(corrected)) < trial_cost:
                trial, trial_cost = corrected, corrected_cost
        if trial_cost < cost:
            return trial, trial_cost, promised
    return path, cost, promised


def _scoring(linear: Linearised, left: Array, shares: Array) -> tuple[Array, Array, float]:
    """A step of Fisher scoring: a factor for each variance, its degrees of freedom, and the nats to be gained.

    `left` are the errors at the minimum. Traces are estimated with random probes, and the information is the average
    information of Gilmour, Thompson and Cullis (1995).
    """
    probes = np.random.default_rng(0).integers(2, size=(_PROBES, len(left))) * 2.0 - 1
    projected = linear.without_states(np.vstack([probes, shares * left]))[1]
    freedom, squares = shares @ (projected[:_PROBES] ** 2).mean(axis=0), shares @ left**2
    factors, moves = np.ones(len(shares)), (freedom > _NEGLIGIBLE / 10) | (squares > 2 * freedom)
    if not moves.any() or not np.isfinite((projected**2).sum()):
        return factors, freedom, 0.0
    effects = projected[_PROBES:][moves] * np.sqrt(freedom / (squares + 1e-6 * freedom + 1e-300))[moves, None]
    information = effects @ effects.T + np.diag(1e-3 * np.minimum(freedom[moves], 1) ** 2 + 1e-200)
    root, score = np.linalg.cholesky(information * (1 + 1e-9 * np.eye(len(effects)))), (squares - freedom)[moves]
    goal = np.linalg.solve(root, score) + root.T.sum(axis=1) * (1 - _FASTEST_FALL)
    norms = np.linalg.norm(root, axis=1)
    factors[moves] = np.minimum(scipy.optimize.nnls(root.T / norms, goal)[0] / norms + _FASTEST_FALL, 1e4)
    return factors, freedom, float(abs(score * np.log(factors[moves])).sum() / 4)


@dataclass(frozen=True)
class Fitted:
    """`nats` is the negative logarithm of the likelihood, plus a price for each equation with model error.

    `freedom` has the degrees of freedom that each equation's model error accounts for.
    """

    path: NetworkPath
    noise: Noise
    nats: float
    freedom: Array
    # The derivatives of the weighted errors by the numbers, with the states projected out.
    jacobian: Array
    has_converged: bool = False

    @classmethod
    def first(cls, space: StateSpace) -> Self:
        """The smoothed measurements, with rates of 0. Nothing is fitted yet."""
        mesh, rows, states = space.first_guess()
        count = space.data.states
        path = NetworkPath.of(space, [NO_CHANGE] * count, mesh, rows, states)
        model = ((0.1 * space.rate_sizes) ** 2 + (3 * space.truncation) ** 2) * space.typical_gap
        deviations = space.smoothed.noise[:count]
        if space.lightly:
            # The roughness overstates the noise, and says little of its shape. That of an amount is often relative.
            values = space.table.columns[:count]
            shapes = np.array([noise_shapes(own)[bool(own.min() > 0)] for own in values])
            deviations = shapes * np.median(deviations / shapes, axis=1, keepdims=True) / 2
        noise = Noise(deviations**2, model)
        return cls(path, noise, math.inf, np.full(count, math.inf), np.zeros((0, 0)))

    @property
    def has_model_error(self) -> bool:
        return bool((self.freedom > SOME_FREEDOM).any())

    @cached_property
    def objective(self) -> Objective:
        return _weights(self.path, self.noise)[0]

    @cached_property
    def linear(self) -> Linearised:
        return Linearised(self.path, self.objective)

    def residuals(self) -> list[Array]:
        """For each state, the errors of its measurements over their standard deviations."""
        errors, states = self.path.residuals * self.objective.residuals, self.path.system.space.measured_states
        return [errors[states == state] for state in range(len(self.freedom))]

    def correlations(self) -> list[float]:
        """For each equation whose model error outweighs the noise, its correlation from one row to the next."""
        path, space = self.path, self.path.system.space
        defects = self.objective.errors(path)[: path.states.size].reshape(path.states.shape)
        return [
            serial_correlation(np.bincount(path.system.rows.repeat(STAGES), defects[:, top]))
            * bool(freedom > len(space.gaps) / 2)
            for top, freedom in zip(space.tops, self.freedom, strict=True)
        ]

    def usual_noise(self) -> Noise:
        """With model error in proportion to the rates. Where there is little, the residuals show the noise's shape."""
        space, path = self.path.system.space, self.path
        model = space.rate_sizes**2 * np.median(self.noise.model / space.rate_sizes**2, axis=1, keepdims=True)
        measurement = self.noise.measurement.copy()
        values = path.at_rows
        for state in np.flatnonzero(self.freedom < len(space.gaps) / 10):
            own = space.measured_states == state
            rows, squares = (
                space.measured_rows[own],
                path.residuals[own] ** 2 + (1e-3 * PRECISION * space.spreads[state]) ** 2,
            )
            options = [shape**2 * np.mean(squares / shape[rows] ** 2) for shape in noise_shapes(values[state])]
            measurement[state] = min(options, key=lambda variances: np.log(variances[rows]).sum())
        return Noise(measurement, model)

    def refined(self) -> NetworkPath:
        """The path on a mesh that is fine enough for the noise, as far as a limit on its size allows."""
        path, space = self.path, self.path.system.space
        noise = np.median(self.noise.measurement + self.noise.of_steps(space), axis=1) ** 0.5
        tolerances = np.maximum(_SLACK * noise / space.spreads[: len(noise)], PRECISION)
        wanted = (path.step_errors / tolerances[[*range(len(noise)), *space.positions]]).max(axis=1) ** (1 / 6)
        most = len(space.gaps) + min(len(space.gaps) + 200, 3000)
        choices = (np.ceil(wanted / 1.5**coarseness).clip(1, 4).astype(int) for coarseness in range(8))
        if (parts := next((parts for parts in choices if parts.sum() <= most), None)) is not None and parts.max() > 1:
            mesh, states = path.mesh.refined(parts, path.states)
            path = path.of(space, path.nets, mesh, path.system.rows.repeat(parts), states)
        errors = scipy.ndimage.maximum_filter1d(path.step_errors, 3, axis=0)
        return replace(path, truncation=errors.repeat(STAGES, 0))


def _loosened(path: NetworkPath, noise: Noise) -> Noise:
    """With enough model error for the present defects. A tight fit from a poor start would not converge."""
    objective, shares = _weights(path, noise)
    count, tops = len(noise.model), path.system.space.tops
    squares = objective.errors(path)[: path.states.size].reshape(path.states.shape)[:, tops] ** 2
    own = shares[count:, : path.states.size].reshape(count, *path.states.shape).sum(axis=2)
    needed = np.nan_to_num(squares.mean(axis=0) / (own.mean(axis=1) + 1e-300))
    return noise.scaled(np.append(np.ones(count), np.where(squares.mean(axis=0) > 10, needed / 3, 1)))


def fit(path: NetworkPath, noise: Noise, *, bar: float = math.inf, tight: bool = False) -> Fitted | None:
    """Gauss-Newton steps in the states and the numbers, each followed by a step in the sizes of the noise.

    It gives up once it is unlikely to get below `bar`. A `tight` fit takes the model error down to 0 on the way.
    None if the system has no finite values, or if a tight fit does not get there.
    """
    found, count, space, noise = None, len(noise.model), path.system.space, _loosened(path, noise)
    for _ in range(20 if tight else 12):
        objective, shares = _weights(path, noise)
        linear = Linearised(path, objective)
        if not math.isfinite(volume := linear.log_volume()) or not np.isfinite(linear.jacobian).all():
            break
        path, cost, promised = _moved(path, linear, objective)
        if not math.isfinite(cost + promised):
            break
        left = linear.without_states(objective.errors(path)[None])[1][0]
        shares[count:] *= not tight
        factors, freedom, gain = _scoring(linear, left, shares)
        nats = cost / 2 + volume - float(np.log(objective.residuals).sum())
        nats += _NATS_OF_MODEL_ERROR * float(np.minimum(freedom[count:], 1).sum())
        gain += (cost - promised) / 2
        before, found = found, Fitted(path, noise, nats, freedom[count:], linear.jacobian, gain < 2)
        if tight and (is_loose := noise.is_loose(space)).any():
            factors[count:], gain = np.where(is_loose, _FASTEST_FALL, 1), gain + 1
        if cost > promised + len(path.residuals) / 4:
            # The step fell short, so the errors that it was to leave say little.
            factors = np.maximum(factors, np.repeat([1, 1 if tight else 3], count))
        progress = abs(before.nats - nats) if before else math.inf
        is_hopeless = nats - 2 * (gain + progress * (not tight)) > bar
        if gain < 0.2 or (progress < 0.1 and not tight) or is_hopeless:
            break
        noise = noise.scaled(factors)
    return None if tight and found and found.noise.is_loose(space).any() else found
