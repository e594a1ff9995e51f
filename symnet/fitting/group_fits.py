"""Fits by group: a separate fit for each, or a global fit in which some parameters are common to all groups."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from symnet.compiler.frontend.leaves import listing
from symnet.errors import UnsupportedError
from symnet.fitting.batched import invert, solve, solve_linear
from symnet.fitting.confidence import Errors, estimate_errors, noise_variance, scaled
from symnet.fitting.convergence import ALIAS, FAINT, NO_MINIMUM, alias_zones, fault, is_aliased, unfixed
from symnet.fitting.global_search import canonical, has_flipped, resampled_start, search
from symnet.fitting.groups import Groups
from symnet.fitting.minimizer import Objective
from symnet.fitting.model import Model
from symnet.fitting.ode_descent import Descent
from symnet.fitting.ode_model import OdeModel
from symnet.fitting.ode_starts import finite_neighbour
from symnet.fitting.parameters import Box, names_in
from symnet.fitting.problems import ONLY, Problems
from symnet.fitting.progress import Progress
from symnet.fitting.samples import Array
from symnet.fitting.strategy import FitOptions, SingleFit
from symnet.statistics.least_squares import decompose
from symnet.statistics.levenberg_marquardt import Solution, Status, levenberg_marquardt

NOT_FINITE = "the formula is not finite at any start"
# Below this pivot, JᵀJ has lost too many digits, and the Jacobian itself is decomposed.
LEAST_PIVOT = 1e-8
_MOST_STEPS, _MOST_SHARED_STEPS, _MOST_SEARCHES_IN_A_ROUND = 500, 200, 32
# With errors in x, a descent that takes longer than this is most often running off to the vertical.
_STEPS_BEFORE_RESAMPLING = 20
# Up to this many groups, each gets a search.
_FEW_GROUPS = 12
# In median absolute deviations.
_FAR_FROM_OTHERS = 5


class GroupFits(NamedTuple):
    """A row for each group. `faults` says, by group, why one has not converged."""

    groups: Groups
    points: Array
    errors: Errors
    faults: dict[int, str]


def unusable(groups: Groups, unknowns: int) -> dict[int, str]:
    """The groups that cannot be fitted at all."""
    whole, counts = groups.whole, groups.each(lambda batch: batch.counts)
    faults = {
        int(group): f"it has {counts[group]:.0f} value{'s' * int(counts[group] != 1)} for {unknowns} parameters"
        for group in np.flatnonzero(counts < max(unknowns, 1))
    }
    by_output = [whole.target, *([] if whole.weights is None else [whole.weights]), *whole.x_sigma.values()]
    by_output += whole.covariates.values()
    tables = [table.reshape(-1, whole.inputs.rows).T for table in by_output]
    for table in (*tables, *(column[0] for column in whole.inputs.columns)):
        if not np.isfinite(table.sum()):
            rows = np.flatnonzero(~np.isfinite(table).reshape(len(table), -1).all(1))[::-1]
            faults |= {int(groups.codes[row]): f"a value is missing or infinite in row {row}" for row in rows}
    return faults


def _may_search(model: Model, options: FitOptions) -> bool:
    return model.is_cheap if options.search is None else options.search


def _resampled_starts(groups: Groups, points: Array, ids: Array, box: Box) -> Array:
    return groups.map(lambda batch, points, places: [resampled_start(batch, points, places, box)], points, ids)[0]


class SeparateFits:
    """The best point so far of each group among `ids`.

    A few groups get a search of their own, and what it finds is tried as a start in the others.
    """

    def __init__(self, groups: Groups, ids: Array, options: FitOptions, progress: Progress) -> None:
        self.groups, self.ids, self.options, self.progress = groups, ids, options, progress
        self.model, self.random = groups.whole.model, np.random.default_rng(abs(options.seed))
        count, size = len(groups), self.model.size
        self.points, self.costs = np.full((count, size), math.nan), np.full(count, math.inf)
        self.inverse = np.full((count, size, size), math.nan)
        # Whether the optimiser ended at a minimum; whether that is an alias; and whether it needs no closer look.
        self.arrived, self.aliased, self.trusted = np.zeros((3, count), bool)
        self._lacks_start = bool(np.isnan(options.start).any())

    def _attempt(
        self,
        groups: Groups,
        ids: Array,
        starts: Array,
        *,
        always: bool = False,
        wins_ties: bool = False,
        steps: int = _MOST_STEPS,
    ) -> Array:
        """Descend from a start in each group, and keep what is better. Which groups have clearly gained."""
        box, given = self.options.box, self.options.start

        def descend(batch: Problems, starts: Array, places: Array) -> tuple[Array, ...]:
            found = solve(batch, starts, places, box, max_steps=min(self.options.budget, steps), tolerance=1e-14)
            zones = alias_zones(batch, found.x, places)
            if zones.any() and not self._lacks_start:
                zones = zones * (zones != alias_zones(batch, np.broadcast_to(given, starts.shape), places))
            return found.x, found.cost, found.normal, found.status == Status.CONVERGED, np.asarray(zones.any(1))

        points, costs, normal, arrived, aliased = groups.map(descend, starts, ids, in_chunks=False)
        inverse, pivots = invert(normal)
        has_effect = (np.einsum("kii->ki", normal) * points**2 >= FAINT**2 * costs[:, None]) | box.touches(points)
        trusted = arrived & ~aliased & (pivots > LEAST_PIVOT) & has_effect.all(1)
        rounding = groups.each(lambda batch: batch.rounding_cost)[ids] if self.arrived.any() else 0
        # At nearly one cost, a sound minimum is preferred.
        slack = (trusted * 1.0 - self.trusted[ids]) * (1e-6 * costs + rounding)
        if wins_ties:
            slack = np.where(trusted, 1e-6 * costs + rounding, slack)
        better = (costs - slack < self.costs[ids] * (1 - 1e-9)) | always
        gained = better & ((costs + rounding < self.costs[ids] * 0.99) | (trusted & ~self.trusted[ids]))
        kept = (self.points, self.costs, self.inverse, self.arrived, self.aliased, self.trusted)
        for whole, new in zip(kept, (points, costs, inverse, arrived, aliased, trusted), strict=True):
            whole[ids[better]] = new if better.all() else new[better]
        self.progress.show(int(self.trusted.sum()))
        return np.asarray(gained)

    def descend(self) -> None:
        """Minimise each group's plain sum of squares."""
        plain, options, ids = self.groups.plain, self.options, self.ids
        if not self._lacks_start:
            self._attempt(plain, ids, np.broadcast_to(options.start, (len(ids), len(options.start))))
        first_costs = self.costs.copy()
        if self._lacks_start or _may_search(self.model, options):
            self._search(plain)
        elif options.search is None:
            self._retry(plain)
        if not (isinstance(options.others, int) and not options.others) and self.arrived.any():
            typical = np.where(np.isnan(options.start), np.nanmedian(self.points, 0), options.start)
            for start in options.further_starts(typical, self.random, self.model):
                self._attempt(plain, ids, np.tile(start, (len(ids), 1)))
        if (self.costs != first_costs).any():
            self._towards_others(plain)
        if len(
            moved := np.flatnonzero((self.costs != first_costs) | has_flipped(plain.whole, self.points, options.start))
        ):

            def usual(batch: Problems, points: Array, places: Array) -> list[Array]:
                return [canonical(batch, points, places, options.box, options.start)]

            points = plain.map(usual, self.points[moved], moved, in_chunks=False)[0]
            if (changed := (points != self.points[moved]).any(1)).any():
                self._attempt(plain, moved[changed], points[changed], always=True)

    def _towards_others(self, plain: Groups) -> None:
        """Of two equally good fits, as when two rates can be swapped, a group takes the one like the others'."""
        if len(ids := np.flatnonzero(self.trusted)) < 3:
            return
        # A sample of the groups shows what is typical.
        sample = self.points[ids[:: 1 + len(ids) // 500]]
        typical = np.median(sample, 0)
        is_far = abs(self.points[ids] - typical) > _FAR_FROM_OTHERS * np.median(abs(sample - typical), 0)
        if len(ids := ids[is_far.any(1)]):
            self._attempt(plain, ids, np.tile(typical, (len(ids), 1)), wins_ties=True)

    def _retry(self, plain: Groups) -> None:
        """In the place of a search: groups that look poor start again from the typical end of the others."""
        is_good = self.trusted & (self.costs <= plain.each(lambda batch: batch.total_squares) / 2)
        if not len(ids := self.ids[~is_good[self.ids]]):
            return
        if is_good.any():
            self._attempt(plain, ids, np.tile(np.median(self.points[is_good], 0), (len(ids), 1)))
        else:
            self._search(plain)

    def _search(self, plain: Groups) -> None:
        """Rounds of searches in the groups that look worst, for as long as they bring a gain."""
        self.progress.doing("searching for starts")
        totals, waiting = plain.each(lambda batch: batch.total_squares), self.ids
        given = self.options.start if self._lacks_start else np.full(self.model.size, math.nan)
        count = len(waiting) if len(waiting) <= _FEW_GROUPS else 1 if self._lacks_start else 8
        while True:
            if not (self._lacks_start or self.options.search):
                waiting = waiting[~self.trusted[waiting] | (self.costs[waiting] > totals[waiting] / 2)]
            if not len(waiting):
                return
            chosen = self._worst(waiting, totals, plain.sizes, count)
            waiting = waiting[~np.isin(waiting, chosen)]
            found = {group: search(plain.only(group), given, self.options.box, self.random) for group in chosen}
            pool = np.array([point for point in found.values() if point is not None])
            if len(pool):
                pool = pool[self._attempt(plain, chosen[[point is not None for point in found.values()]], pool)]
            if len(pool) and len(waiting):
                self._attempt(plain, waiting, self._nearest(plain, waiting, pool))
            elif np.isfinite(self.costs).any() or count >= 8:
                return
            count = min(max(2 * count, 3), _MOST_SEARCHES_IN_A_ROUND)

    def _worst(self, ids: Array, totals: Array, sizes: Array, count: int) -> Array:
        """Those that have failed, and in turn those with the most left over, relatively and absolutely."""
        if count >= len(ids):
            return ids
        costs = np.where(self.trusted[ids], self.costs[ids], math.inf)
        if len(failed := ids[np.isinf(costs)]) > count // 2:
            failed = self.random.choice(failed, count if len(failed) == len(ids) else count // 2, replace=False)
        # Taken from among the worst, so that a few hopeless groups cannot hide the others.
        ranks = np.geomspace(1, len(ids) / 8 + count, count).astype(int)[::-1] - 1
        orders = (
            np.argsort(np.where(np.isinf(costs), 0, -costs / by[ids]))[ranks[shift::2]]
            for shift, by in enumerate((totals, sizes))
        )
        return np.unique(np.concatenate([failed, *(ids[order] for order in orders)])) if len(failed) < count else failed

    def _nearest(self, plain: Groups, ids: Array, pool: Array) -> Array:
        """For each group, the member of the pool that fits best once its linear parameters are solved for."""
        starts, least = np.tile(pool[0], (len(ids), 1)), np.full(len(ids), math.inf)
        for point in pool:
            trials = np.broadcast_to(point, starts.shape)
            points, costs = plain.map(
                functools.partial(solve_linear, box=self.options.box), trials, ids, in_chunks=False
            )
            starts, least = np.where((costs < least)[:, None], points, starts), np.minimum(costs, least)
        return starts

    def _robust_scales(self) -> Array:
        scale, points = np.ones(len(self.groups)), self.points[self.ids]
        scale[self.ids] = self.groups.map(lambda batch, *at: [batch.robust_scale(*at)], points, self.ids)[0]
        return scale

    def with_own_loss(self) -> None:
        """Go from the plain fits to those of the loss that was asked for."""
        ids, plain_points = self.ids, self.points.copy()
        steps = _STEPS_BEFORE_RESAMPLING if self.groups.whole.x_sigma else _MOST_STEPS
        for scale in self.options.scales(self.groups.whole.loss, self._robust_scales):
            self.groups = self.groups.scaled(scale)
            self._attempt(self.groups, ids, self.points[ids], always=True, steps=steps)
        if self.groups.whole.x_sigma:
            doubts = self.groups.map(lambda batch, *at: [batch.may_have_other_minima(*at)], self.costs[ids], ids)[0]
            if len(ids := ids[doubts | ~self.trusted[ids]]):
                self._attempt(
                    self.groups, ids, _resampled_starts(self.groups, plain_points[ids], ids, self.options.box)
                )

    def finish(self, faults: dict[int, str]) -> GroupFits:
        groups, box = self.groups, self.options.box
        faults = faults | dict.fromkeys(self.ids[np.isinf(self.costs[self.ids])].tolist(), NOT_FINITE)
        self.ids = ids = self.ids[np.isfinite(self.costs[self.ids])]
        chi2, squares = self.costs.copy(), self.costs.copy()
        if len(ids) and not (groups.whole.is_plain and groups.whole.penalties == groups.whole.priors):

            def information(batch: Problems, points: Array, places: Array) -> tuple[Array, ...]:
                jacobian, chi2, squares = batch.information(points, places)
                return invert(jacobian @ jacobian.transpose(0, 2, 1))[0], chi2, squares

            self.with_own_loss()
            groups = self.groups
            self.inverse[ids], chi2[ids], squares[ids] = groups.map(information, self.points[ids], ids)
        dof = groups.each(lambda batch: batch.counts) - self.model.size
        noise = noise_variance(groups.whole, squares, dof)
        errors = Errors(scaled(self.inverse, noise), chi2, dof, noise)
        for group in ids[~self.trusted[ids]].tolist():
            problem, point = groups.only(group), self.points[group]
            _, residuals, jacobian = (part[0] for part in problem.evaluate(point[None], ONLY, True))
            factors = self.model.decompose(jacobian)
            cost = float(residuals @ residuals)
            reason = ALIAS if self.aliased[group] else fault(problem, point, residuals, factors, box)
            if reason or not (self.arrived[group] or cost <= problem.rounding_cost[0]):
                faults[group] = reason or NO_MINIMUM
            errors.put(group, estimate_errors(problem, point, box, (factors, cost)))
        lost = np.isinf(self.costs)
        self.points[lost] = errors.covariance[lost] = errors.chi2[lost] = math.nan
        return GroupFits(groups, self.points, errors, faults)


def one_by_one(
    groups: Groups, ids: Array, options: FitOptions, progress: Progress, faults: dict[int, str]
) -> GroupFits:
    """For a formula with a jump, which has to be scanned in each group."""
    count, size, faults = len(groups), groups.whole.model.size, dict(faults)
    points, scale = np.full((count, size), math.nan), np.ones(count)
    errors = Errors.blank(count, size)
    for done, group in enumerate(ids.tolist()):
        problem = groups.only(group)
        objective = Objective(problem.plain, Progress("evaluations", shown=False))
        if outcome := SingleFit(problem, objective, options).run():
            points[group], scale[group] = outcome.point, objective.problem.scale[0]
            errors.put(group, estimate_errors(objective.problem, outcome.point, options.box))
        if reason := outcome.fault if outcome else NOT_FINITE:
            faults[group] = reason
        progress.show(done)
    return GroupFits(groups.scaled(scale), points, errors, faults)


def fit_separately(groups: Groups, options: FitOptions, progress: Progress) -> GroupFits:
    model = groups.whole.model
    faults = unusable(groups, model.size)
    ids = np.delete(np.arange(len(groups)), list(faults))
    if not len(ids) or groups.whole.structure.jumps.any():
        return one_by_one(groups, ids, options, progress, faults)
    fits = SeparateFits(groups, ids, options, progress)
    fits.descend()
    return fits.finish(faults)


class _GlobalFit:
    """Variable projection (Golub and Pereyra, 1973). `points` has a row for each of `ids`.

    For given shared values, each group's own parameters are fitted, all groups in one batch. Levenberg-Marquardt moves
    the shared ones on the residuals that are left. Time and memory grow in proportion to the groups.
    """

    def __init__(self, groups: Groups, ids: Array, shared: Array, options: FitOptions, progress: Progress) -> None:
        self.groups, self.ids, self.shared, self.options, self.progress = groups, ids, shared, options, progress
        self.model = groups.whole.model
        self.points, self.arrived = np.full((len(ids), self.model.size), math.nan), np.zeros(len(ids), bool)
        self.has_arrived = False

    def _fit_locals(self, groups: Groups, starts: Array, common: Array) -> Solution:
        starts = starts.copy()
        starts[:, self.shared] = common
        box = self.options.box.holding(self.shared, starts[0])

        def descend(batch: Problems, starts: Array, places: Array) -> Solution:
            if batch.is_plain and not isinstance(self.model, OdeModel):
                starts = solve_linear(batch, starts, places, box)[0]
            return solve(batch, starts, places, box, tolerance=1e-14)

        return Solution(*groups.map(descend, starts, self.ids, in_chunks=False))

    def candidates(self) -> Iterator[Array]:
        """Starts for all groups: the user's, the separate fits, and one fit to all the rows."""
        options, plain, shape = self.options, self.groups.plain, self.points.shape
        if not np.isnan(options.start).any():
            yield np.broadcast_to(options.start, shape)
            if not _may_search(self.model, options):
                return
        if len(large := self.ids[plain.each(lambda batch: batch.counts)[self.ids] > self.model.size]):
            if plain.whole.structure.jumps.any():
                points = one_by_one(plain, large, options, self.progress, {}).points
            else:
                (separate := SeparateFits(plain, large, options, self.progress)).descend()
                points = np.where((separate.trusted | ~separate.trusted.any())[:, None], separate.points, math.nan)
            if np.isfinite(points).any():
                yield np.where(np.isnan(points), np.nanmedian(points, 0), points)[self.ids]
        if np.isnan(options.start).any():
            pooled = plain.whole.split(np.flatnonzero(np.isin(plain.codes, self.ids))[None])
            if (
                point := search(pooled, options.start, options.box, np.random.default_rng(abs(options.seed)))
            ) is not None:
                yield np.broadcast_to(point, shape)

    def begin(self, groups: Groups, candidates: list[Array], quantiles: Sequence[float] = (0.5,)) -> Array:
        """Choose the best start, and drop the groups in which the formula is not finite, which are returned.

        The shared parameters are tried at these `quantiles` of each candidate's values.
        """
        if isinstance(self.model, OdeModel) and len(candidates) == 1 and self._begin_near(groups, candidates[0]):
            return self.ids[:0]
        is_finite, starts, least = np.zeros(len(self.ids), bool), self.points, (math.inf, math.inf)
        for common in (
            row
            for candidate in candidates
            for row in np.unique(np.quantile(candidate[:, self.shared], quantiles, 0), axis=0)
        ):
            found = [self._fit_locals(groups, candidate, common) for candidate in candidates]
            costs = np.min([one.cost for one in found], 0)
            if (score := (np.isinf(costs).sum(), costs[np.isfinite(costs)].sum())) < least:
                best = np.argmin([one.cost for one in found], 0)
                starts = np.array([one.x for one in found])[best, np.arange(len(best))]
                least, is_finite = score, np.isfinite(costs)
        dropped, self.ids, self.points = self.ids[~is_finite], self.ids[is_finite], starts[is_finite]
        return dropped

    def _begin_near(self, groups: Groups, starts: Array) -> bool:
        """Take the only start as it is, or else a neighbour with a solution. Whether that suits all groups."""
        assert isinstance(self.model, OdeModel)
        points = np.where(self.shared, np.median(starts, 0), starts)
        for is_last in (False, True):
            with self.model.using(self.model.rough_effort._replace(max_steps=math.inf)):
                costs = groups.map(lambda batch, *at: [batch.cost(*at)], points, self.ids, in_chunks=False)[0]
            if np.isfinite(costs).all():
                self.points = points
                return True
            k, random = costs.argmax(), np.random.default_rng(abs(self.options.seed))
            if (
                is_last
                or (near := finite_neighbour(groups.only(self.ids[k]), points[k], self.options.box, random)) is None
            ):
                break
            points = np.tile(near, (len(points), 1))
        return False

    def _descend_jointly(self, groups: Groups, model: OdeModel, steps: int) -> None:
        """With differential equations, to fit every group at each trial of the shared values would take too long."""

        def parts(k: Array) -> Iterator[tuple[Problems, Array, Array]]:
            return groups.parts(self.ids[k], in_chunks=False)

        descent = Descent(model, parts, self.points, self.options.box, self.shared)
        found = descent.run(steps, lambda _, costs: self.progress.show(0, costs.sum()))
        self.points, self.arrived = found.x, found.status == Status.CONVERGED
        self.has_arrived = bool(self.arrived.all())

    def _project(self, jacobian: Array, moving: Array) -> tuple[Array, Array, Array, Array]:
        """Project out what each group's own parameters can make up for.

        Returns what is left of the shared parameters' Jacobian; how the own parameters follow the shared ones; and
        the own parameters' (JᵀJ)⁻¹, with its least pivot.
        """
        common, own = jacobian[:, self.shared], (jacobian * moving[..., None])[:, ~self.shared]
        inverse, pivots = invert(own @ own.transpose(0, 2, 1))
        follow = -inverse @ (own @ common.transpose(0, 2, 1))
        return common + follow.transpose(0, 2, 1) @ own, follow, inverse, pivots

    def descend(self, groups: Groups, steps: int = _MOST_SHARED_STEPS) -> None:
        if isinstance(model := groups.whole.formula_model, OdeModel):
            self._descend_jointly(groups, model, min(self.options.budget, steps))
            return
        box, trial = self.options.box, self._fit_locals(groups, self.points, self.points[0, self.shared])

        def residuals(common: Array, _: Array) -> Array:
            nonlocal trial
            trial = self._fit_locals(groups, self.points, common[0])
            parts = (batch.evaluate(trial.x[k], places)[1] for batch, k, places in groups.parts(self.ids))
            self.progress.show(0, trial.cost.sum())
            return np.concatenate(list(parts), axis=None)[None]

        def jacobian(*_: Array) -> Array:
            # It is asked for only at a point that has just been accepted.
            self.points, self.arrived = trial.x, trial.status == Status.CONVERGED
            blocks = [
                self._project(batch.evaluate(trial.x[k], places, True)[2], ~box.touches(trial.x[k]))[0]
                for batch, k, places in groups.parts(self.ids)
            ]
            return _stacked(blocks).T[None]

        exact = groups.each(lambda batch: batch.rounding_cost)[self.ids].sum()
        low, high = box.low[self.shared], box.high[self.shared]
        start = self.points[:1, self.shared]
        found = levenberg_marquardt(
            residuals,
            jacobian,
            start,
            lower=low,
            upper=high,
            max_steps=min(self.options.budget, steps),
            tolerance=max(1e-12, model.precision),
            enough=exact,
        )
        self.has_arrived = found.status[0] == Status.CONVERGED

    def with_own_loss(self) -> Groups:
        """Go from the plain fit to that of the loss that was asked for. Returns the groups with their scale."""
        groups, plain_points = self.groups, self.points

        def robust_scale() -> Any:
            return np.median(groups.map(lambda batch, *at: [batch.robust_scale(*at)], self.points, self.ids)[0])

        for scale in self.options.scales(groups.whole.loss, robust_scale):
            groups = groups.scaled(scale)
            self.descend(groups, _STEPS_BEFORE_RESAMPLING if groups.whole.x_sigma else _MOST_SHARED_STEPS)
        if groups.whole.x_sigma:
            costs = groups.map(lambda batch, *at: [batch.cost(*at)], self.points, self.ids)[0]
            doubts = groups.map(lambda batch, *at: [batch.may_have_other_minima(*at)], costs, self.ids)[0]
            if (doubts.any() or not self.has_arrived) and np.isfinite(costs).all():
                others = _resampled_starts(groups, plain_points, self.ids, self.options.box)
                self.begin(groups, [self.points, others], (0, 0.25, 0.5, 0.75, 1))
                self.descend(groups)
        return groups

    def errors(self, groups: Groups) -> tuple[Errors, dict[int, str]]:
        """Each group's block of the whole covariance, by the Schur complement; and the faults that it shows."""
        shared, own, blocks = np.flatnonzero(self.shared), np.flatnonzero(~self.shared), []

        def measure(batch: Problems, points: Array, places: Array) -> tuple[Array, ...]:
            jacobian, chi2, squares = batch.information(points, places)
            reduced, follow, inverse, pivots = self._project(jacobian, np.ones_like(points))
            blocks.append(reduced)
            for k in np.flatnonzero(pivots < LEAST_PIVOT):
                inverse[k] = decompose(jacobian[k, own]).inverse()
            aliased = is_aliased(batch, points, places)
            return follow, inverse, (jacobian**2).sum(2), chi2, squares, aliased

        follow, inverse, effects, chi2, squares, aliased = groups.map(measure, self.points, self.ids)
        reduced = _stacked(blocks)
        # What is left of a derivative that the groups' own parameters make up for in full is rounding error.
        reduced[(reduced**2).sum(1) < 1e-16 * effects[:, shared].sum(0)] = 0
        common = decompose(reduced).inverse()
        moves = np.zeros((len(self.ids), self.model.size, len(shared)))
        moves[:, shared], moves[:, own] = np.eye(len(shared)), follow
        covariance = moves @ np.nan_to_num(common, posinf=0) @ moves.transpose(0, 2, 1)
        covariance[:, own[:, None], own] += inverse
        is_moved = moves**2 * effects[..., None] > 1e-12 * effects[:, None, shared]
        loose = (is_moved | (moves == 1))[..., np.isinf(common.diagonal())].any(2)
        covariance[loose[..., None] & np.eye(self.model.size, dtype=bool)] = math.inf
        counts = groups.each(lambda batch: batch.counts)[self.ids]
        dof = round(counts.sum()) - len(own) * len(self.ids) - len(shared)
        noise = noise_variance(groups.whole, squares.sum(), dof)

        errors = Errors(scaled(covariance, noise), chi2, dof, noise)
        return errors, self._faults(groups, np.einsum("kii->ki", covariance), chi2, aliased)

    def _faults(self, groups: Groups, inverse_diagonal: Array, chi2: Array, aliased: Array) -> dict[int, str]:
        faults = dict.fromkeys(self.ids[~self.arrived | (not self.has_arrived)].tolist(), NO_MINIMUM)
        structure, start = groups.whole.structure, self.options.start
        if chi2.sum() > groups.each(lambda batch: batch.rounding_cost)[self.ids].sum():
            excused = groups.whole.linear | structure.jumps | self.options.box.touches(self.points)
            # An error that dwarfs its value is no fault where that value is just near 0.
            sizes = np.maximum(abs(self.points), np.median(abs(self.points), 0))
            vague = (inverse_diagonal * chi2.mean() > (sizes / FAINT) ** 2) & ~excused
            for k in np.flatnonzero(vague.any(1)):
                faults[int(self.ids[k])] = unfixed(self.model.unknowns, vague[k])
        if np.isnan(start).any() or not is_aliased(groups.only(self.ids[0]), start[None], ONLY).any():
            faults |= dict.fromkeys(self.ids[aliased].tolist(), ALIAS)
        return faults


def _stacked(blocks: list[Array]) -> Array:
    """(groups, shared, rows) blocks as one (shared, all rows) Jacobian."""
    return np.hstack([block.transpose(1, 0, 2).reshape(block.shape[1], -1) for block in blocks])


def fit_globally(groups: Groups, shared: Array, options: FitOptions, progress: Progress) -> GroupFits:
    model, count = groups.whole.model, len(groups)
    if (edges := shared & groups.whole.structure.jumps).any():
        raise UnsupportedError(
            f"{listing(list(names_in(model.unknowns, edges)))} moves a jump, and so cannot be shared. "
            "Smooth the jump with tanh, or fix its place"
        )
    faults = unusable(groups, int((~shared).sum()))
    fit = _GlobalFit(groups, np.delete(np.arange(count), list(faults)), shared, options, progress)
    if len(fit.ids):
        faults |= dict.fromkeys(fit.begin(groups.plain, list(fit.candidates())).tolist(), NOT_FINITE)
    if len(fit.ids):
        fit.descend(groups.plain)
    return _finished(fit, faults)


def refine_groups(
    groups: Groups, points: Array, faults: dict[int, str], shared: Array, options: FitOptions, progress: Progress
) -> GroupFits:
    """Descend from these points with the groups' own loss, in all groups but those that have `faults`."""
    ids = np.delete(np.arange(len(groups)), list(faults))
    if not shared.any():
        fits = SeparateFits(groups, ids, options, progress)
        if len(ids):
            fits._attempt(groups, ids, points[ids], always=True)
        return fits.finish(faults)
    fit = _GlobalFit(groups, ids, shared, options, progress)
    fit.points = points[ids]
    if len(ids) and groups.whole.is_plain:
        fit.descend(groups)
    return _finished(fit, faults)


def _finished(fit: _GlobalFit, faults: dict[int, str]) -> GroupFits:
    groups, size = fit.groups, fit.model.size
    points, errors = np.full((len(groups), size), math.nan), Errors.blank(len(groups), size)
    if len(fit.ids):
        if not groups.whole.is_plain:
            groups = fit.with_own_loss()
        found, more = fit.errors(groups)
        points[fit.ids], faults = fit.points, faults | more
        errors.put(fit.ids, found)
    return GroupFits(groups, points, errors, faults)
