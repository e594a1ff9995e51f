"""Levenberg-Marquardt for models that solve differential equations, whose values are costly and not quite smooth.

- Rate constants span decades, so the coordinates are z = asinh(p/s). That is a logarithm well above s, yet lets a
  parameter reach 0 and change its sign.
- A step is δ = -(JᵀJ + λI)⁻¹·Jᵀr. Trial points need no sensitivities and run side by side, so several λ are tried at
  once. Each is then corrected for the curvature that it has shown, as in the geodesic acceleration of Transtrum and
  Sethna (2012).
- A trial point is given up once it has taken a few times the solver's steps at the present point.
- The equations are solved roughly on the way, and to their own tolerance for the last steps.

Many data sets descend together: each by itself, or with parameters that they share. Those are solved for by the Schur
complement, so the time grows in proportion to the data sets.
"""

import copy
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

import numpy as np

from symnet.compiler.solvers.ode.system import Effort
from symnet.fitting.ode_model import OdeModel
from symnet.fitting.parameters import Box
from symnet.fitting.problems import Problems
from symnet.fitting.samples import Array
from symnet.statistics.levenberg_marquardt import Solution, Status

# From the numbers of some descents to the batches that hold their data sets. With each batch come the positions among
# those numbers, and the places in the batch.
Parts: TypeAlias = Callable[[Array], Iterable[tuple[Problems, Array, Array]]]
# It is told each iteration's points and costs.
Report: TypeAlias = Callable[[Array, Array], None]

_RUNNING = -1
# The factors on λ that are tried together, and the first λ as a share of the largest entry of JᵀJ.
_DAMPINGS, _FIRST_DAMPING = 6.0 ** np.array([-2, -1, 0, 1]), 1e-2
# One step changes a parameter by a factor of 10 at most.
_LONGEST_STEP = math.log(10)
# A descent along a flat valley ends once so many steps together have gained less than this share of the noise's
# variance. A gain of 1 would be a move by one standard error.
_WINDOW, _NEGLIGIBLE = 3, 1e-2
# The s of a parameter, as a share of its start: if its bounds keep its sign, and else if the equations read it.
_SCALE_IF_SIGNED, _SCALE_OF_RATE = 1e-4, 3e-2
# A kink is looked for after so many steps that gain less than this share of what one parameter alone promises.
_MOST_POOR_STEPS, _POOR_GAIN, _SHARES_AT_KINK = 3, 0.05, np.array([1, 1e-1, 1e-2, 1e-3])
# The most steps that a few data sets take by themselves, between two steps of all.
_STEPS_APART = 8
# They do so only once less than this share of the cost is left to gain. Wrong shared values would lead them astray.
_LEFT_FOR_STRAGGLERS = 0.05
# A smaller start or bound stands for 0.
_TINY = 1e-37


def _solve(matrix: Array, right: Array, held: Array, shared: Array) -> Array:
    """Solves a system for each data set, on the axis before the last. `held` unknowns take their values from `right`.

    The `shared` unknowns have one value, for which the data sets' equations are summed.
    """
    matrix = np.where(held[..., None], np.eye(len(shared)), matrix)
    if not shared.any():
        return np.asarray(np.linalg.solve(matrix, right[..., None])[..., 0])
    own, whole = ~shared, np.concatenate([matrix[..., shared], right[..., None]], -1)
    follow = np.linalg.solve(matrix[..., own, :][..., own], whole[..., own, :])
    reduced = (whole[..., shared, :] - matrix[..., shared, :][..., own] @ follow).sum(-3, keepdims=True)
    common = np.linalg.solve(reduced[..., :-1], reduced[..., -1:])
    solution = np.empty_like(right)
    solution[..., shared], solution[..., own] = common[..., 0], follow[..., -1] - (follow[..., :-1] @ common)[..., 0]
    return solution


class _Trials(NamedTuple):
    """The leading axes are (trials, descents). `cost` is infinite where the solver has failed or was given up."""

    z: Array
    cost: Array
    residuals: Array
    solver_steps: Array


class _Slope(NamedTuple):
    """Of the descents `k`: Jᵀr, and the parameters that press against a bound or lie at a kink."""

    k: Array
    gradient: Array
    held: Array


class Descent:
    """A descent from each of `starts`. `box` has a row for each, or one for all. Methods take their numbers, `k`."""

    def __init__(self, model: OdeModel, parts: Parts, starts: Array, box: Box, shared: Array | None = None) -> None:
        self._model, self._parts, (count, size) = model, parts, starts.shape
        self._shared = np.zeros(size, bool) if shared is None else shared
        self._box = box = Box(*(np.broadcast_to(side, starts.shape) for side in box))
        self.points, self.all = np.clip(starts, *box), np.arange(count)
        # The parameters of a noise formula follow the model's own.
        is_rate, nearest = np.pad(model.bytecode.is_rate, (0, size - model.size)), np.maximum(box.low, -box.high)
        shares = np.where(nearest >= 0, _SCALE_IF_SIGNED, np.where(is_rate, _SCALE_OF_RATE, 1))
        self._scale = np.where(abs(self.points) < _TINY, 1, abs(self.points) * shares)
        self._scale = np.where(nearest > _TINY, np.minimum(nearest, self._scale), self._scale)
        self._low, self._high, self._z = (np.arcsinh(own / self._scale) for own in (*box, self.points))
        self.cost, self.status = np.full(count, math.inf), np.full(count, _RUNNING)
        (self.iterations, self._poor_steps), self._damping = np.zeros((2, count), int), np.full(count, math.nan)
        self._effort, self._solver_steps = model.effort, np.zeros(count)
        self._residuals, self._jacobian = np.zeros((count, 0)), np.zeros((count, size, 0))
        self._normal, self._at_kink = np.zeros((count, size, size)), np.zeros((count, size), bool)
        # Of each data set: its values, how many of them count, and the squares of its weighted target.
        self._lengths, counts, squares = np.zeros((3, count))
        self._fits_noise = False
        for batch, positions, places in parts(self.all):
            self._lengths[positions], counts[positions] = batch.target.shape[1], batch.counts[places]
            squares[positions] = batch.target_squares[places]
            self._fits_noise |= batch.noise is not None
        self._squares, self._freedom = squares, np.maximum(counts - (~self._shared).sum(), 1)

    def _total(self, values: Array, axis: int = -1) -> Array:
        """Data sets that share parameters make one problem, so each of them is given the sum."""
        return np.broadcast_to(values.sum(axis, keepdims=True), values.shape) if self._shared.any() else values

    def _point(self, z: Array, k: Array) -> Array:
        low, high = self._box.low[k], self._box.high[k]
        inside = np.where(z <= self._low[k], low, np.where(z >= self._high[k], high, self._scale[k] * np.sinh(z)))
        return np.where(z == self._z[k], self.points[k], np.clip(inside, low, high))

    def _try(self, z: Array, k: Array, most_steps: Array) -> _Trials:
        points, copies = self._point(z, k), len(z)
        residuals, steps = np.zeros((*z.shape[:2], self._residuals.shape[1])), np.zeros(z.shape[:2])
        for batch, positions, places in self._parts(k):
            with self._model.using(self._effort._replace(max_steps=np.tile(most_steps[positions], copies))):
                found = batch.evaluate(points[:, positions].reshape(-1, z.shape[2]), np.tile(places, copies))[1]
            if (more := found.shape[1] - residuals.shape[2]) > 0:
                residuals = np.pad(residuals, ((0, 0), (0, 0), (0, more)))
            residuals[:, positions, : found.shape[1]] = found.reshape(copies, len(places), -1)
            steps[:, positions] = self._model.last_steps.reshape(copies, -1)
        cost = np.einsum("ckr,ckr->ck", residuals, residuals)
        return _Trials(z, np.where(np.isnan(cost), math.inf, cost), residuals, steps)

    def _move(self, k: Array, trials: _Trials, chosen: Array, accepted: Array) -> None:
        j, places = k[accepted], (chosen[accepted], np.flatnonzero(accepted))
        self.points[j] = self._point(trials.z[places], j)
        self._z[j], self.cost[j], self._residuals[j], self._solver_steps[j] = (own[places] for own in trials)

    def _linearise(self, k: Array) -> None:
        for batch, positions, places in self._parts(k):
            j = k[positions]
            # The sensitivities may need far shorter steps than the states.
            with self._model.using(self._effort._replace(max_steps=10 * self._solver_steps[j].max() + 1000)):
                jacobian = batch.evaluate(self.points[j], places, True)[2]
            self._jacobian[j, :, : jacobian.shape[2]] = jacobian * np.hypot(self.points[j], self._scale[j])[..., None]
        self._normal[k] = self._jacobian[k] @ self._jacobian[k].transpose(0, 2, 1)
        self.status[k[~np.isfinite(self._total(self._normal[k].sum((1, 2))))]] = Status.NOT_FINITE

    @property
    def normal(self) -> Array:
        """JᵀJ by the parameters themselves, from before the last step."""
        slopes = np.hypot(self.points, self._scale)
        return np.asarray(self._normal / slopes[:, None] / slopes[:, :, None])

    def _slope(self, k: Array) -> _Slope:
        gradient = (self._jacobian[k] @ self._residuals[k][..., None])[..., 0]
        whole = np.where(self._shared, self._total(gradient, 0), gradient)
        presses = np.where(whole > 0, self._z[k] <= self._low[k], self._z[k] >= self._high[k])
        return _Slope(k, gradient, presses | self._at_kink[k])

    def _gain(self, slope: _Slope, step: Array) -> Array:
        """What the linear model expects a step to save in each data set."""
        return np.asarray(-(step * (2 * slope.gradient + (self._normal[slope.k] @ step[..., None])[..., 0])).sum(-1))

    def _damped_solution(self, k: Array, damping: Array, right: Array, held: Array) -> Array:
        damping = damping[..., None]
        if self._shared.any():
            # One hard data set must not hold back what they all share.
            damping = np.where(self._shared, np.median(damping, -2, keepdims=True), damping)
        diagonal = 1e-13 * np.einsum("kii->ki", self._normal[k]) + damping + 1e-150
        matrix = self._normal[k] + diagonal[..., None] * np.eye(len(self._shared))
        return _solve(matrix, right, held, self._shared & ~held.reshape(-1, len(self._shared)).all(0))

    def _free_gain(self, slope: _Slope, damping: Array) -> Array:
        """The whole gain of a step that no further bound stops."""
        right = np.where(slope.held, 0, -slope.gradient)
        return self._total(self._gain(slope, self._damped_solution(slope.k, damping, right, slope.held)))

    def _room(self, k: Array) -> tuple[Array, Array]:
        """The shortest and the longest step of each parameter."""
        below, above = self._low[k] - self._z[k], self._high[k] - self._z[k]
        return np.maximum(below, -_LONGEST_STEP), np.minimum(above, _LONGEST_STEP)

    def _steps(self, slope: _Slope, dampings: Array, given: Array | float = 0) -> tuple[Array, Array]:
        """A step for each row of `dampings`, and its parameters that ran out of room. The held ones are `given`."""
        step = given + np.zeros((len(dampings), *slope.gradient.shape))
        held, room = np.broadcast_to(slope.held, step.shape), self._room(slope.k)
        for _ in range(4):
            free = self._damped_solution(slope.k, dampings, np.where(held, step, -slope.gradient), held)
            step = np.clip(free, *room)
            if not (stopped := (step != free) & ~held).any():
                break
            held = held | stopped
        return step, held

    def _trials(self, slope: _Slope, dampings: Array, noise: Array) -> _Trials:
        k, common = slope.k, np.zeros(1)
        if self._shared.any():
            # All trials have the same shared values, so that each data set can choose the trial that suits it.
            common = self._steps(slope, dampings[[(len(dampings) - 1) // 2]])[0] * self._shared
        step, held = self._steps(slope._replace(held=slope.held | self._shared), dampings, common)
        most_steps = 3 * self._solver_steps[k] + 200
        first = self._try(self._z[k] + step, k, most_steps)
        saved, expected = self.cost[k] - first.cost.min(0), self._gain(slope, step).max(0)
        if not len(poor := np.flatnonzero(saved < expected - abs(expected) / 4 - 2 * noise)):
            return first
        # What the linear model has missed shows the way back into a curved valley.
        j, step, held = k[poor], step[:, poor], held[:, poor]
        missed = first.residuals[:, poor] - self._residuals[j] - (step[:, :, None] @ self._jacobian[j])[:, :, 0]
        counts = np.isfinite(missed) & (np.arange(missed.shape[2]) < self._lengths[j, None])
        pull = (self._jacobian[j] @ np.where(counts, missed, 0)[..., None])[..., 0]
        bend = self._damped_solution(j, dampings[:, poor], np.where(held, 0, -pull), held)
        share = 0.75 * np.linalg.norm(step, axis=2) / np.linalg.norm(bend, axis=2)
        z = self._z[j] + step + np.nan_to_num(bend * np.minimum(share, 1)[..., None])
        second = self._try(np.clip(z, self._low[j], self._high[j]), j, most_steps[poor])
        trial, place = np.nonzero(second.cost < first.cost[:, poor])
        for old, new in zip(first, second, strict=True):
            old[trial, poor[place]] = new[trial, place]
        return first

    def _lower_damping(self, slope: _Slope, wanted: Array) -> None:
        """Until the step is expected to save what is `wanted`. A shorter one could not be told from noise."""
        k = slope.k
        first = _FIRST_DAMPING * np.einsum("kii->ki", self._normal[k]).max(1)
        self._damping[k] = np.where(np.isnan(self._damping[k]), first, self._damping[k])
        for _ in range(12):
            if not (is_short := self._free_gain(slope, self._damping[k]) < wanted).any():
                break
            self._damping[k[is_short]] /= 10

    def _best_single_step(self, slope: _Slope) -> tuple[Array, Array]:
        """The step in one parameter that is expected to save most, and that gain."""
        own = slope.gradient, np.einsum("kii->ki", self._normal[slope.k])
        gradient, curvature = (np.where(self._shared, self._total(values, 0), values) for values in own)
        steps = np.where(slope.held, 0, np.clip(-gradient / (curvature + 1e-150), *self._room(slope.k)))
        gains = -steps * (2 * gradient + curvature * steps)
        most = np.broadcast_to(gains.max(None if self._shared.any() else 1), len(gains))
        return np.where(gains >= most[:, None], steps, 0), most

    def _get_past_kinks(self, k: Array, step: Array, expected: Array) -> Array:
        """For descents that gain far less than `step`, in one parameter, is `expected` to. Which of them have moved.

        If no share of that step gains either, the parameter is at a kink, as a lag may be at the time of a sample.
        It is held there, so that the others can go on.
        """
        trials = self._try(self._z[k] + _SHARES_AT_KINK[:, None, None] * step, k, 3 * self._solver_steps[k] + 200)
        costs = self._total(trials.cost)
        saved = self._total(self.cost[k]) - costs.min(0)
        self._move(k, trials, costs.argmin(0), saved > 0)
        self._at_kink[k] |= (step != 0) & (saved < _POOR_GAIN * expected)[:, None]
        self._damping[k], self._poor_steps[k] = math.nan, 0
        # The edge of the formula's domain is no minimum.
        self.status[k] = np.where(np.isfinite(costs.min(0)), _RUNNING, Status.STALLED)
        return np.asarray(saved > 0)

    def _resolution(self, k: Array, cost: Array) -> tuple[Array, Array]:
        """How much the solver's errors may change the cost, and a gain that has no statistical weight."""
        size, squares, freedom = np.sqrt(self._total(self._squares[k])), cost, self._total(self._freedom[k])
        if self._fits_noise:
            # Such a cost holds a large constant, and its weights are known only through the Jacobian.
            size, squares = np.sqrt(self._total(np.einsum("kii->ki", self._normal[k]).max(1))), freedom
        error = max(self._effort.rtol, self._model.precision) * size
        return error * (np.sqrt(squares) + error) + 1e-14 * cost, _NEGLIGIBLE * squares / freedom

    def _iterate(self, k: Array, is_fresh: Array, earlier_cost: Array) -> Array:
        """Try to take a step, and set the status of those descents that end. Which of them have moved."""
        cost, slope = self._total(self.cost[k]), self._slope(k)
        noise, negligible = self._resolution(k, cost)
        single_step, single_gain = self._best_single_step(slope)
        is_flat = single_gain < negligible + 100 * noise
        # A Gauss-Newton step whose gain is lost in the solver's errors is still right. It is the last.
        is_last = (possible := self._free_gain(slope, np.zeros(len(k)))) <= noise
        self._lower_damping(slope, np.where(is_fresh, np.minimum(10 * noise, possible / 2), 0))
        dampings = np.where(is_last, 0, _DAMPINGS[: 1 if is_last.all() else None, None] * self._damping[k])
        own_noise = noise / self._total(np.ones(len(k)))
        trials = self._trials(slope, dampings, own_noise)
        chosen, saved = trials.cost.argmin(0), cost - self._total(trials.cost.min(0))
        accepted = saved > np.where(is_last, -noise, 0)
        is_stuck = ~accepted & ~(self._free_gain(slope, dampings[-1]) > noise)
        self._move(k, trials, chosen, accepted)
        factor = np.where(np.ptp(trials.cost, axis=0) < own_noise, 1, _DAMPINGS[chosen])
        self._damping[k] *= np.where(accepted, factor, _DAMPINGS[-1] ** 2 / _DAMPINGS[0])
        self.iterations[k] += 1
        # In a flat valley, the linear model promises far more than any step gives.
        is_slow = accepted & (earlier_cost - cost + saved < negligible + noise) & (possible > 10 * saved)
        # A parameter that is coming back from afar gains more with each step.
        is_slow &= (earlier_cost <= cost) | (saved < 3 * (earlier_cost - cost))
        is_poor = (saved < _POOR_GAIN * single_gain) & (single_gain > 10 * noise)
        self._poor_steps[k] = np.where(is_poor, self._poor_steps[k] + 1, 0)
        is_hindered = is_poor & ((self._poor_steps[k] >= _MOST_POOR_STEPS) | is_slow | is_stuck)
        has_arrived = is_last | (is_flat & (is_slow | is_stuck))
        self.status[k] = np.where(has_arrived, Status.CONVERGED, _RUNNING)
        if (stalls := is_hindered | (is_stuck & ~has_arrived)).any():
            accepted[stalls] |= self._get_past_kinks(k[stalls], single_step[stalls], single_gain[stalls])
        return np.asarray(accepted)

    def _stragglers(self) -> Array:
        """The data sets whose own parameters have most of the gain that is left: a few, or any after a poor step."""
        slope, none = self._slope(self.all), np.zeros(len(self.all))
        held = slope.held | self._shared
        own = self._gain(slope, self._damped_solution(self.all, none, np.where(held, 0, -slope.gradient), held))
        possible, noise = self._free_gain(slope, none)[0], self._resolution(self.all, self._total(self.cost))[0][0]
        if possible > _LEFT_FOR_STRAGGLERS * self.cost.sum():
            return self.all[:0]
        was_poor = bool(self._poor_steps.any())
        worst = np.argsort(-own)[: None if was_poor else math.ceil(len(own) / 4)]
        worst = worst[own[worst] > noise / len(own)]
        return (
            np.sort(worst)
            if possible > noise and own[worst].sum() > (0.5 if was_poor else 0.9) * possible
            else worst[:0]
        )

    def _descend_apart(self, k: Array) -> None:
        """Some steps with the shared parameters held, which cost the other data sets nothing."""
        apart = copy.copy(self)
        apart._shared, apart.status = np.zeros_like(self._shared), np.full(len(self.all), _RUNNING)
        apart._low, apart._high = (np.where(self._shared, self._z, side) for side in (self._low, self._high))
        apart.iterations, apart._poor_steps = np.zeros((2, len(self.all)), int)
        apart._descend(k, np.full(len(self.all), math.inf), _STEPS_APART)
        self._linearise(k)

    def _descend(self, k: Array, earlier: Array, most_iterations: int, report: Report | None = None) -> None:
        """From points whose Jacobians are known. `earlier` stands for the costs before the first step."""
        recent, moved = np.tile(earlier, (_WINDOW, 1)), k
        while len(k := k[self.status[k] == _RUNNING]):
            if self._shared.any() and len(stragglers := self._stragglers()):
                self._descend_apart(stragglers)
            moved = k[self._iterate(k, np.isin(k, moved), recent[0, k])]
            recent[:, moved] = np.vstack([recent[1:, moved], self._total(self.cost[moved])])
            self.status[k[(self.status[k] == _RUNNING) & (self.iterations[k] >= most_iterations)]] = Status.STEP_LIMIT
            if report:
                report(self.points, self.cost)
            if len(moved := moved[self.status[moved] == _RUNNING]):
                self._linearise(moved)

    def _stage(self, effort: Effort, most_iterations: int, report: Report | None) -> None:
        """Go on at one effort, until `most_iterations` have been made in all."""
        self._effort, had_arrived = effort, self.status == Status.CONVERGED
        self._at_kink[:] = False
        first = self._try(self._z[None], self.all, np.broadcast_to(effort.max_steps, len(self.all)))
        self._residuals = np.zeros((len(self.all), first.residuals.shape[2]))
        self._jacobian = np.zeros((*self.points.shape, first.residuals.shape[2]))
        self._move(self.all, first, np.zeros_like(self.all), np.ones(len(self.all), bool))
        self.status = np.where(np.isfinite(self._total(self.cost)), _RUNNING, Status.NOT_FINITE)
        if len(k := np.flatnonzero(self.status == _RUNNING)):
            self._linearise(k)
            # A descent that had arrived at a lower effort need not show again that its steps gain little.
            self._descend(k, np.where(had_arrived, self._total(self.cost), math.inf), most_iterations, report)

    def _holds_at(self, effort: Effort) -> bool:
        """Whether the costs are the same at that effort, to within the solver's errors."""
        noise, self._effort = self._resolution(self.all, self._total(self.cost))[0], effort
        costs = self._try(self._z[None], self.all, np.broadcast_to(effort.max_steps, len(self.all))).cost[0]
        return bool(((costs == self.cost) | (abs(costs - self.cost) < 10 * noise)).all())

    def run(self, most_iterations: int, report: Report | None = None) -> Solution:
        """Descend roughly, and then at the model's own effort, unless that is rough too."""
        model, own = self._model, self._model.effort
        if own.rtol:
            self._stage(own, most_iterations, report)
        else:
            self._stage(model.rough_effort._replace(max_steps=own.max_steps), most_iterations, report)
            model.usual_steps = self._solver_steps[np.isfinite(self.cost)].max(initial=0)
            self._stage(model.fine_effort, most_iterations, report)
            if not self._holds_at(own):
                self._stage(own, most_iterations, report)
        return Solution(self.points, self.cost, self.normal, self.status, self.iterations)


def parts_of(problems: Problems, which: Array) -> Parts:
    """For descents on the data sets `which` of one batch."""
    return lambda k: [(problems, np.arange(len(k)), which[k])]
