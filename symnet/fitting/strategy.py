"""The strategy of a single fit.

1. Where no start was given, a global search finds one.
2. A local minimiser descends from each start, on the plain sum of squares.
3. While the best end is no sound minimum, the retries in `SingleFit._least_squares` are made in turn.
4. If another loss was asked for, it is minimised from there.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from symnet.fitting.batched import solve
from symnet.fitting.convergence import ALIAS, NO_MINIMUM, alias_zones, fault
from symnet.fitting.global_search import best_jump, canonical, has_flipped, resampled_start, scan_jump, search, thinned
from symnet.fitting.graph_model import GraphModel
from symnet.fitting.minimizer import Minimum, Objective, minimise, rescaled
from symnet.fitting.model import Model
from symnet.fitting.ode_model import OdeModel
from symnet.fitting.ode_starts import best_of_starts, by_growing_horizon, finite_neighbour
from symnet.fitting.parameters import Box, scattered
from symnet.fitting.problems import ONLY, Problems
from symnet.fitting.samples import Array
from symnet.statistics.likelihoods import COUNT_LOSSES, ROBUST_LOSSES
from symnet.statistics.residuals import find_pattern, serial_correlation

# The least means that a Poisson loss takes as they are. With the first, a start may be negative in places.
_POISSON_FLOORS = (1e-2, 1e-10)
_MOST_RESCALINGS, _MOST_SCANS = 20, 8
# A smaller budget leaves no room for a search.
_EVALUATIONS_OF_A_SEARCH = 1000
# In the interpreter's words of code: a Jacobian that takes about a millisecond.
_CHEAP_JACOBIAN = 1e6
_OFF_SCALE, _STRONG_PATTERN = 1e4, 0.4
_LOCAL = 'this is a local minimum, and start="auto" finds a far better one'
_RECOVERED = "the equations have no solution at the start, so a start near it was used"
_NOT_SEARCHED = "no other start was tried. With search=True, fit looks for a better minimum"
_SEARCHED = "the start led to no good minimum, so a start was found from the data"


class FitOptions(NamedTuple):
    """How to look for the minimum."""

    # NaN where the start is to be found.
    start: Array
    box: Box
    # How many random starts to try besides, or the further starts.
    others: int | Array
    seed: int
    budget: int
    loss_scale: float | None
    # Whether a true minimum near the start is kept even if a far better one is known.
    stays_local: bool
    # Whether to look beyond the start. None means: if the fit looks poor, and a search is cheap.
    search: bool | None = None
    n_jobs: int | None = None

    def further_starts(self, first: Array, random: np.random.Generator, model: Model) -> Array:
        if isinstance(self.others, int):
            # With a negative rate, a solution most often blows up.
            return scattered(first, self.box, self.others, random, keeps_signs=isinstance(model, OdeModel))
        return np.where(np.isnan(self.others), first, self.others)

    def scales(self, loss: str, estimate: Callable[[], Any]) -> Iterator[Any]:
        """The values of `Problems.scale` that lead from a plain fit to one with this loss. Refit after each.

        `estimate` gives the scale of a robust loss for the latest fit.
        """
        if loss not in ROBUST_LOSSES:
            yield from _POISSON_FLOORS if loss in (*COUNT_LOSSES, "negative_binomial") else [1]
            return
        scale = np.array(math.inf)
        for _ in range(_MOST_RESCALINGS):
            previous, scale = scale, np.asarray(self.loss_scale or estimate())
            if not (abs(scale / previous - 1) > 0.01).any():
                return
            yield scale


class SingleFit:
    """`objective` has the plain form of `problem` at first, and the problem itself in the end."""

    def __init__(self, problem: Problems, objective: Objective, options: FitOptions) -> None:
        self.problem, self.objective, self.options = problem, objective, options
        self.model, self.box, self.start = problem.model, options.box, options.start
        self.notes: list[str] = []
        self._lacks_start = bool(np.isnan(options.start).any())
        self._generator: np.random.Generator | None = None

    @property
    def random(self) -> np.random.Generator:
        self._generator = self._generator or np.random.default_rng(abs(self.options.seed))
        return self._generator

    def run(self) -> Minimum | None:
        """None if the formula is finite at no start."""
        if not self.model.size:
            if self.problem.loss not in ROBUST_LOSSES:
                self.objective.use(self.problem.scaled(_POISSON_FLOORS[-1]))
            return Minimum(self.start, 0, None) if self.objective.is_finite(self.start) else None
        if self._lacks_start:
            found = self._from_ones() if isinstance(self.model, OdeModel) and not self.options.search else None
            if found is None and (found := self._search(self.start)) is None:
                return None
            self.start = found
        starts = [self.start, *self._best_further_start()]
        best = self._with_equations(starts) if isinstance(self.model, OdeModel) else self._least_squares(starts)
        if best and not self.problem.is_plain:
            best = self._with_own_loss(best.point, starts)
        if best and best.fault is None and alias_zones(self.problem, best.point[None], ONLY).any():
            self.notes.append(ALIAS)
        return best

    def _least_squares(self, starts: list[Array]) -> Minimum | None:
        model, objective, budget = self.model, self.objective, self.options.budget
        may_search = self._may_search
        # A start that is slow to arrive is more often bad than far, so a search gets its turn early.
        local = _EVALUATIONS_OF_A_SEARCH if may_search else budget
        best = self._best_from(starts, local * 3 // 4)
        if best and isinstance(model, GraphModel) and not model.check_functions(best.point, self.problem.inputs):
            best = self._best_from(starts, local * 3 // 4)
        if best is None:
            return None
        stays = self.options.stays_local and best.fault is None

        # First retry: a start on the data's scale. Other plateaus are left to the search, where the model has one.
        if best.fault and (best.fault == NO_MINIMUM or self._is_off_scale() or not isinstance(model, GraphModel)):
            best = self._better(best, self._descend(rescaled(objective, self.start, self.box), local // 8))
        # Second retry: a start that is found from the data alone.
        if may_search and (best.fault or self.options.search):
            best = self._after_search(best, stays and not self.options.search)
        elif may_search and self._looks_poor(best, stays):
            best = self._after_search(best, stays) if model.is_cheap else self._without_search(best)
        # Last retry: more time for a descent that was cut short.
        if best.fault and not best.has_arrived:
            best = self._better(best, self._descend(best.point, budget - local * 3 // 4))
        return best

    def _from_ones(self) -> Array | None:
        """The end of a descent with 1 for each missing start, if it explains the data. That spares a long search."""
        with self.model.limited():
            found = self._descend(np.clip(np.nan_to_num(self.start, nan=1), *self.box), _EVALUATIONS_OF_A_SEARCH // 2)
        if found is None or found.fault or self.problem.loss in ROBUST_LOSSES or self._looks_poor(found, False):
            self.objective.history.clear()
            self.objective.use(self.objective.problem)
            return None
        return found.point

    def _with_equations(self, starts: list[Array]) -> Minimum | None:
        """`_least_squares` for differential equations. Their search takes long, so a poor fit is no reason for one."""
        model, objective, options, plain = self.model, self.objective, self.options, self.objective.problem
        assert isinstance(model, OdeModel)
        needs_other = options.search is not False and not objective.is_finite(starts[0])
        if needs_other and (neighbour := finite_neighbour(plain, starts[0], self.box, self.random)) is not None:
            starts[0] = neighbour
            self.notes.append(_RECOVERED)
        best = self._best_from(starts, options.budget)
        if best is None or not self._may_search:
            return best
        stays = options.stays_local and best.fault is None

        def leaves(minimum: Minimum, share: float) -> bool:
            """Whether more than that share of the data's variation is left, and more than their noise explains."""
            is_noise = plain.is_absolute and minimum.cost < plain.counts[0]
            return minimum.cost > share * plain.total_squares[0] and not is_noise and self._looks_poor(minimum, stays)

        if leaves(best, 0.1) and not stays and objective.is_finite(self.start) and self._is_off_scale():
            with model.limited():
                start = rescaled(objective, self.start, self.box)
            best = self._better(best, self._descend(start, options.budget))
        if options.search or (leaves(best, 0.1) and not stays):
            start, cost = by_growing_horizon(plain, starts[0], self.box)
            best = self._better(best, self._descend(start, options.budget)) if cost < 0.99 * best.cost else best
        has_failed = best.fault == NO_MINIMUM or leaves(best, 0.1 if best.fault else 0.5)
        if options.search or (has_failed and model.cost_of_jacobian(plain.inputs) < _CHEAP_JACOBIAN):
            return self._after_search(best, stays and not options.search)
        return self._without_search(best) if has_failed or leaves(best, 0) else best

    @property
    def _may_search(self) -> bool:
        wanted = self.options.budget >= _EVALUATIONS_OF_A_SEARCH if self.options.search is None else self.options.search
        return wanted and isinstance(self.model, GraphModel) and not self._lacks_start

    def _without_search(self, best: Minimum) -> Minimum:
        if isinstance(self.options.others, int) and not self.options.others:
            self.notes.append(_NOT_SEARCHED)
        return best

    def _is_off_scale(self) -> bool:
        """Whether the formula's size at the start is far from the data's."""
        ratio = abs(self.problem.target).max() / abs(self.objective.values(self.start)).max()
        return not 1 / _OFF_SCALE < ratio < _OFF_SCALE

    def _after_search(self, best: Minimum, stays: bool) -> Minimum:
        history, first_start = list(self.objective.history), self.start
        if (start := self._search(np.full(self.model.size, math.nan))) is not None:
            self.start = start
            other = self._descend(start, self.options.budget)
            # Fitting noise can lower a cost a little, so a sound minimum gives way only to a far better one.
            is_far_better = other and other.cost < best.cost * min(0.8, math.exp(-30 / self.problem.counts[0]))
            is_choosy = not (best.fault or self.options.search)
            if other and (is_far_better if is_choosy else self._better(best, other) is other):
                if not stays:
                    self.notes.append(_SEARCHED)
                    return other
                best = best._replace(fault=_LOCAL)
        self.start, self.objective.history = first_start, history
        return best

    def _looks_poor(self, best: Minimum, stays: bool) -> bool:
        """Whether the fit leaves half of the data's variation, or residuals that are more pattern than noise."""
        plain = self.objective.problem
        if self.problem.loss in ROBUST_LOSSES or best.cost <= plain.rounding_cost[0] or plain.linear.all():
            return False
        if best.cost > plain.total_squares[0] / 2:
            return True
        if stays:
            return False
        columns = [column[0].real for column in plain.inputs.columns if column.ndim == 2]
        columns = [np.arange(plain.inputs.rows), *columns]
        # A faint pattern is no reason for a search, and measuring its strength is far quicker than testing it.
        return any(
            max(serial_correlation(residuals[column.argsort(kind="stable")]) for column in columns) > _STRONG_PATTERN
            and find_pattern(residuals, columns[1:], columns[:1], robust=False, zero_mean=True)
            for residuals in self.objective.residuals(best.point)[: plain.target.size].reshape(self.model.outputs, -1)
        )

    def _with_own_loss(self, plain_point: Array, starts: list[Array]) -> Minimum:
        problem, objective, budget = self.problem, self.objective, self.options.budget
        best = Minimum(plain_point, math.inf, NO_MINIMUM)
        # Outliers or errors in x may have led the plain fit astray, so the starts are tried again beside it.
        # Least squares on yes/no data may even run off to a step.
        may_stray = problem.loss in (*ROBUST_LOSSES, "binomial") or (problem.x_sigma and not self._lacks_start)
        others = list(starts) if may_stray else []

        def robust_scale() -> Any:
            return problem.robust_scale(best.point[None], ONLY)[0]

        for scale in self.options.scales(problem.loss, robust_scale):
            objective.use(problem.scaled(scale))
            if others and self._lacks_start and (found := self._search(self.options.start)) is not None:
                others.append(found)
            best, others = self._best_from([best.point, *others], budget) or best._replace(fault=NO_MINIMUM), []
        if problem.x_sigma and (best.fault or problem.may_have_other_minima(np.array([best.cost]), ONLY)[0]):
            start = resampled_start(thinned(objective.problem, self.random), plain_point[None], ONLY, self.box)[0]
            other = self._descend(start, budget)
            # A curve that has run off is no rival to a sound minimum that explains the data.
            if other and (best.fault or not other.fault or best.cost > 2 * problem.counts[0]):
                best = self._better(best, other)
        return best

    def _search(self, given: Array) -> Array | None:
        assert isinstance(self.model, GraphModel)
        problem = self.objective.problem
        self.objective.progress.doing("searching for a start")
        self.model.check_functions(np.where(np.isnan(given), self.model.start, given), problem.inputs)
        found = search(problem, given, self.box, self.random)
        self.objective.progress.doing("descending")
        return None if found is None else canonical(problem, found[None], ONLY, self.box, self.options.start)[0]

    def _best_further_start(self) -> list[Array]:
        """The best end of the starts besides the first, which are tried together; or nothing if there are none."""
        if isinstance(self.options.others, int) and not self.options.others:
            return []
        if isinstance(self.model, GraphModel):
            self.model.check_functions(self.start, self.problem.inputs)
        points, steps = self.options.further_starts(self.start, self.random, self.model), min(self.options.budget, 200)
        if isinstance(self.model, OdeModel):
            random, progress = self.random if isinstance(self.options.others, int) else None, self.objective.progress
            return [best_of_starts(self.objective.problem, points, self.box, self.options.n_jobs, progress, random)]
        self.objective.progress.doing(f"trying {len(points) + 1} starts")
        found = solve(
            self.objective.problem, points, ONLY, self.box, max_steps=steps, tolerance=1e-9, zero_bad_derivatives=True
        )
        return [found.x[found.cost.argmin()]]

    def _better(self, old: Minimum, new: Minimum | None) -> Minimum:
        """The one with the lower cost. At nearly the same cost, a sound minimum is preferred."""
        if new is None:
            return old
        slack = 1e-6 * new.cost + self.objective.problem.rounding_cost[0]
        preference = (new.fault is None) - (old.fault is None) or (new.has_arrived - old.has_arrived) / 2
        return new if new.cost - preference * slack < old.cost * (1 - 1e-9) else old

    def _best_from(self, starts: list[Array], budget: int) -> Minimum | None:
        best = None
        for found in (self._descend(start, budget) for start in starts):
            best = self._better(best, found) if best else found
        return best

    def _descend(self, start: Array, budget: int) -> Minimum | None:
        """The nearest minimum, with the signs of the start, and with its fault if it has one."""
        objective, problem = self.objective, self.objective.problem
        if not objective.is_finite(start):
            return None
        best = minimise(objective, start, self.box, budget)
        if isinstance(self.model, GraphModel):
            if problem.structure.jumps.any():
                best = self._with_jumps(best, budget)
            if problem.is_plain and has_flipped(problem, best.point, self.start):
                point = canonical(problem, best.point[None], ONLY, self.box, self.start)[0]
                best = minimise(objective, point, self.box, budget) if (point != best.point).any() else best
        point = best.point
        residuals, factors = objective.residuals(point), objective.factors(point)
        with self.model.limited():
            reason = fault(problem, point, residuals, factors, self.box) or best.fault
        if reason is None and (zones := alias_zones(problem, np.array([point, self.start]), ONLY))[0].any():
            # An alias that the start or the bounds asked for stands.
            reason = ALIAS if (zones[0] != zones[1]).any() else None
        return best._replace(fault=reason)

    def _with_jumps(self, best: Minimum, budget: int) -> Minimum:
        """Scan the place of each jump and refit the other parameters, in turn, until that gains nothing."""
        objective, problem = self.objective, self.objective.problem
        for _ in range(_MOST_SCANS):
            point, cost = best.point, best.cost
            for position in np.flatnonzero(problem.structure.jumps).tolist():
                trial = best_jump(problem, *scan_jump(problem, point, position, self.box))
                slack = problem.rounding_cost[0] + cost * 1e-9
                point = trial if objective.cost_at(trial) <= objective.cost_at(point) + slack else point
            best = minimise(objective, point, self.box, budget)
            if not best.cost < cost * (1 - 1e-9):
                return best
        return best._replace(fault=NO_MINIMUM)
