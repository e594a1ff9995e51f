"""From one start to the nearest minimum, by SciPy's trust-region methods."""

import itertools
import math
import warnings
from typing import NamedTuple

import numpy as np
from scipy import optimize

from symnet.fitting.convergence import NO_MINIMUM
from symnet.fitting.ode_descent import Descent, parts_of
from symnet.fitting.ode_model import OdeModel
from symnet.fitting.parameters import Box
from symnet.fitting.problems import ONLY, Problems
from symnet.fitting.progress import Progress
from symnet.fitting.samples import Array
from symnet.statistics.least_squares import Factors
from symnet.statistics.levenberg_marquardt import Status

# Stands for a residual that is not finite, so that an optimiser takes a shorter step.
_HUGE = 1e150
_TOLERANCE, _ROUGH_TOLERANCE = 1e-14, 1e-4
_MOST_POLISHING_STEPS = 30
# MINPACK's status.
_OUT_OF_EVALUATIONS = 5
# A step that saves less than this share of a cost is no sign of a better point.
_REAL_GAIN = 1e-6
# With more parameters than this, trying each alone takes too long.
_MOST_RESCALED = 30
# A step of `Descent` tries several points.
_EVALUATIONS_PER_STEP = 8


class Objective:
    """One problem as SciPy's optimisers see it. It remembers the best point that it has been asked about."""

    def __init__(self, problem: Problems, progress: Progress) -> None:
        self.model, self.progress = problem.model, progress
        self.best = self.model.start
        # The plain mean squared error at each point that was the best so far.
        self.history: list[float] = []
        self.use(problem)

    def use(self, problem: Problems) -> None:
        """Go on with another loss."""
        self.problem, self.least_cost = problem, math.inf
        # What is known at the last point. An optimiser asks for the same thing more than once.
        self._key: bytes | None = None
        self._factors: Factors | None = None

    def _move_to(self, point: Array, with_jacobian: bool = False) -> None:
        if (key := point.tobytes()) == self._key and not (with_jacobian and self._jacobian is None):
            return
        with_jacobian = with_jacobian or self.model.has_cheap_jacobian
        values, residuals, jacobian = self.problem.evaluate(point[None], ONLY, with_jacobian)
        self._key, self._factors, self._values, self._residuals = key, None, values[0], residuals[0]
        self._jacobian: Array | None = jacobian[0] if with_jacobian else None
        self._cost = float(self._residuals @ self._residuals)
        if not (self._cost < _HUGE**2 and math.isfinite(sum(point.tolist()))):
            self._residuals, self._cost = np.full_like(self._residuals, _HUGE), math.inf
        elif self._cost < self.least_cost:
            self.best, self.least_cost = point.copy(), self._cost
            self.history.append(self.problem.mean_square(self._values))
        self.progress.show(self.model.evaluations, self.history[-1] if self.history else None)

    def values(self, point: Array) -> Array:
        self._move_to(point)
        return np.asarray(self._values)

    def residuals(self, point: Array) -> Array:
        self._move_to(point)
        # MINPACK writes into the first array that it is given.
        return np.array(self._residuals)

    def cost_at(self, point: Array) -> float:
        self._move_to(point)
        return self._cost

    def is_finite(self, point: Array) -> bool:
        return self.cost_at(point) < math.inf

    def jacobian(self, point: Array) -> Array:
        """With a row for each parameter."""
        self._move_to(point, True)
        return np.array(self._jacobian)

    def factors(self, point: Array) -> Factors:
        self._move_to(point, True)
        if self._factors is None:
            self._factors = self.model.decompose(self.jacobian(point))
        return self._factors


class Minimum(NamedTuple):
    """Where a descent ended."""

    point: Array
    cost: float
    # Why it is no sound minimum. None if it is one.
    fault: str | None
    # Whether the optimiser stopped by its own tolerance, and not for lack of evaluations.
    has_arrived: bool = True


def minimise(objective: Objective, start: Array, box: Box, budget: int) -> Minimum:
    """Descend with about `budget` evaluations."""
    if isinstance(model := objective.problem.formula_model, OdeModel):
        return _minimise_with_solver(objective, model, start, box, budget)
    budget, is_polished = max(budget, 1), False
    if box.is_open and objective.problem.target.size >= len(start):
        last_evaluation = objective.model.evaluations + budget
        point, has_arrived = _levenberg_marquardt(objective, start, budget, _ROUGH_TOLERANCE)
        if has_arrived:
            point, is_polished = _polished(objective, point, box)
        if has_arrived and not is_polished:
            left = max(last_evaluation - objective.model.evaluations, 1)
            point, has_arrived = _levenberg_marquardt(objective, point, left, _TOLERANCE)
    else:
        point, has_arrived = _reflective(objective, start, box, budget)
    if has_arrived and not is_polished:
        point = _polished(objective, _onto_bounds(objective, point, box), box)[0]
    if not (cost := objective.cost_at(point)) < math.inf:
        return Minimum(start, objective.cost_at(start), NO_MINIMUM)
    if cost <= objective.problem.rounding_cost[0]:
        return Minimum(point, cost, None)
    return Minimum(point, cost, None if has_arrived and _is_lowest(objective, point, box) else NO_MINIMUM, has_arrived)


def _minimise_with_solver(objective: Objective, model: OdeModel, start: Array, box: Box, budget: int) -> Minimum:
    problem, path = objective.problem, list[Array]()

    def report(points: Array, costs: Array) -> None:
        if costs[0] < objective.least_cost and not (points[0] == objective.best).all():
            path.append(points[0].copy())
            objective.best = path[-1]
        objective.progress.show(model.evaluations)

    found = Descent(model, parts_of(problem, ONLY), start[None], box).run(budget // _EVALUATIONS_PER_STEP, report)
    if len(path) > 1:
        with model.using(model.rough_effort):
            values = problem.model.values(np.array(path[:-1]), problem.inputs)
        objective.history += filter(math.isfinite, map(problem.mean_square, values))
    point, status = found.x[0], found.status[0]
    if not objective.is_finite(point):
        return Minimum(start, objective.cost_at(start), NO_MINIMUM)
    cost = objective.cost_at(point)
    return Minimum(point, cost, None if status == Status.CONVERGED else NO_MINIMUM, bool(status != Status.STEP_LIMIT))


def _levenberg_marquardt(objective: Objective, start: Array, budget: int, tolerance: float) -> tuple[Array, bool]:
    """MINPACK's method (Moré, 1978), which costs next to nothing per step, but knows no bounds."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        point, status = optimize.leastsq(
            objective.residuals,
            start,
            Dfun=objective.jacobian,
            col_deriv=True,
            ftol=tolerance,
            xtol=max(tolerance**2, _TOLERANCE),
            maxfev=budget,
        )
    return point, status != _OUT_OF_EVALUATIONS


def _reflective(objective: Objective, start: Array, box: Box, budget: int) -> tuple[Array, bool]:
    """The trust-region reflective method (Branch, Coleman and Li, 1999), which keeps within bounds."""
    # SciPy's tolerances and its distance from a bound are absolute, so it is given numbers near 1.
    # Powers of two scale without rounding.
    size = np.exp2(np.round(np.log2(np.where(abs(start) > 1e-300, abs(start), 1))))
    unit = float(np.abs(objective.residuals(start)).max()) or 1.0
    reached = start

    def residuals(z: Array) -> Array:
        if np.isnan(z).any():
            # With no gradient to speak of, SciPy would spend the whole budget on steps that are NaN.
            raise FloatingPointError
        return objective.residuals(np.clip(z * size, *box)) / unit

    def jacobian(z: Array) -> Array:
        nonlocal reached
        return objective.jacobian(reached := np.clip(z * size, *box)).T * (size / unit)

    try:
        found = optimize.least_squares(
            residuals,
            start / size,
            jacobian,
            bounds=(box.low / size, box.high / size),
            x_scale="jac",
            ftol=_TOLERANCE,
            xtol=_TOLERANCE,
            gtol=None,
            max_nfev=budget,
        )
    except FloatingPointError:
        return reached, True
    return np.clip(found.x * size, *box), found.status > 0


def _polished(objective: Objective, point: Array, box: Box) -> tuple[Array, bool]:
    """Gauss-Newton steps from near a minimum, and whether they have converged.

    A cost resolves only half the digits of its minimum, but a step has all. With large residuals such steps converge
    slowly, so each is corrected by the last few (Anderson acceleration).
    """
    residuals = objective.residuals(point)
    cost = float(residuals @ residuals)
    targets: list[Array] = []
    steps: list[Array] = []
    for _ in range(_MOST_POLISHING_STEPS):
        factors = objective.factors(point)
        step = factors.solve(residuals)
        if (abs(step) <= 1e-9 * abs(point)).all():
            return point, True
        targets, steps = [*targets[-len(point) :], point - step], [*steps[-len(point) :], step]
        trials = [targets[-1]]
        effect = factors.singular[:, None] * factors.right * factors.norms
        if len(steps) > 1 and np.isfinite(changes := effect @ (steps[:-1] - step).T).all():
            shares = np.linalg.lstsq(changes, effect @ step, rcond=1e-6)[0]
            trials.insert(0, targets[-1] - shares @ (targets[:-1] - targets[-1]))
        for trial in filter(box.holds, trials):
            residuals = objective.residuals(trial)
            if (new_cost := float(residuals @ residuals)) <= cost * (1 + 1e-11):
                break
        else:
            break
        point, cost = trial, new_cost
    return point, False


def _onto_bounds(objective: Objective, point: Array, box: Box) -> Array:
    """The reflective method stays strictly inside, however hard a parameter presses against its bound."""
    cost, nearest = objective.cost_at(point), np.where(point - box.low < box.high - point, box.low, box.high)
    moved = np.where(abs(point - nearest) * objective.factors(point).norms < 1e-6 * cost**0.5, nearest, point)
    return moved if objective.cost_at(moved) <= cost * (1 + 1e-12) else point


def _is_lowest(objective: Objective, point: Array, box: Box) -> bool:
    """Whether no step in a single parameter lowers the cost. An optimiser also stops when its steps are too short."""
    cost, norms = objective.cost_at(point), objective.factors(point).norms
    gradient = (objective.jacobian(point) / norms[:, None]) @ objective.residuals(point)
    moved = np.clip(point - gradient / norms, *box)
    if not (promising := (point - moved) * norms * gradient > _REAL_GAIN * cost).any():
        return True
    steps = np.diag(moved - point)[promising]
    # The gradient misleads at a kink, which is a minimum, and where any move is NaN, which is not.
    costs = [objective.cost_at(point + share * step) for share in (1, 1e-1, 1e-3, 1e-6) for step in steps]
    return cost * (1 - _REAL_GAIN) <= min(costs) < math.inf


def rescaled(objective: Objective, start: Array, box: Box) -> Array:
    """The start, with parameters multiplied by large factors where that lowers the cost. No sign is changed.

    This corrects a start that is on the wrong scale, as 1 is for Planck's constant.
    """
    # Parameters that multiply each other have no gradient while they are 0.
    point = np.clip(np.where(start == 0, 0.1, start), *box)
    if len(point) > _MOST_RESCALED:
        return point
    # All parameters together, and then each alone.
    groups = np.vstack([np.ones(len(point)), np.eye(len(point))])
    ratio = abs(objective.problem.target).max() / abs(objective.values(point)).max()
    trials = [point * factor**moved for factor in (ratio, 1 / ratio) for moved in groups]
    trials += [np.where(moved, np.sign(point), point) for moved in groups]
    point = min([point, *np.clip(trials, *box)], key=objective.cost_at)
    cost = objective.cost_at(point)
    for moved, factor in itertools.product(groups, (0.5, 2.0)):
        while (new_cost := objective.cost_at(trial := np.clip(point * factor**moved, *box))) < cost:
            point, cost, factor = trial, new_cost, factor * factor
    return point
