"""The stages of a fit, which are the same for one data set and for groups.

1. The model's parameters are found by least squares or the loss that was asked for, with the priors.
2. If the result breaks a constraint, that is done again with a penalty on the constraints.
3. If the noise has a formula, all parameters are refined together by maximum likelihood. Groups that have
   priors and share their noise get the restricted likelihood.
4. While a constraint is broken, its penalty is made stiffer.

Most fits need only the first.
"""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from symnet.compiler.frontend.leaves import listing
from symnet.errors import SymnetValueError, UnsupportedError
from symnet.fitting.confidence import estimate_errors, fits_sigma, with_noise_as_free
from symnet.fitting.convergence import fault, not_finite_error
from symnet.fitting.goodness import Setting
from symnet.fitting.graph_model import GraphModel
from symnet.fitting.group_fits import GroupFits, fit_globally, fit_separately, refine_groups, unusable
from symnet.fitting.group_results import GroupedResult
from symnet.fitting.groups import Groups
from symnet.fitting.minimizer import Minimum, Objective, minimise
from symnet.fitting.noise_model import FREEDOM, NoiseFormula, WithNoise
from symnet.fitting.parameters import Box, store
from symnet.fitting.penalties import Penalty
from symnet.fitting.problems import ONLY, Problems, with_limits
from symnet.fitting.progress import Progress
from symnet.fitting.results import FitResult
from symnet.fitting.samples import Array, Samples
from symnet.fitting.strategy import FitOptions, SingleFit
from symnet.state import present_values

# How much stiffer than the data a constraint's penalty is, in the search and then in turn.
_STIFFNESS = (1e1, 1e2, 1e4)
# Before any fit, the noise is taken to be this share of the target.
_GUESSED_NOISE = 0.03
# The geometric mean of the size of standard normal noise.
_TYPICAL_DEVIATION = 0.5298
_MOST_RESTRICTIONS = 20
_ALL_ZERO = "the formula is 0 in every row. If it is a differential equation, it needs initial values or doses"
_SEPARATED = "the formula separates the outcomes completely, so its parameters have no finite best values"


class Task(NamedTuple):
    """What is to be fitted. `problem` lacks the noise and the penalties, but `options` cover the noise's parameters."""

    problem: Problems
    noise: NoiseFormula | None
    penalties: Sequence[Penalty]
    options: FitOptions
    setting: Setting


class Fitter(Protocol):
    """It holds the latest fit. `points` has a row for each data set, which is NaN if it could not be fitted."""

    problem: Problems
    points: Array

    def search(self, problem: Problems, options: FitOptions) -> None:
        """Fit from the user's start, or from one that is found."""

    def refine(self, problem: Problems, points: Array, options: FitOptions) -> None:
        """Descend from these points."""

    def values(self) -> Array:
        """The formula's values in all rows."""

    def sensitivities(self) -> tuple[Array, Array]:
        """For each data set that was fitted: the lengths of the Jacobian's rows, and the cost."""


def _sensitivities(problem: Problems, points: Array, which: Array) -> tuple[Array, Array]:
    jacobian, chi2, _ = problem.information(points, which)
    return np.linalg.norm(jacobian, axis=2), chi2


def _broken(constraints: Sequence[Penalty], points: Array) -> list[Penalty]:
    points = points[np.isfinite(points).all(1)]
    return [constraint for constraint in constraints if not (constraint.formula.values(points) >= 0).all()]


def _stiffened(constraints: Sequence[Penalty], fitter: Fitter, stiffness: float) -> tuple[Penalty, ...]:
    """With weights such that a move against a constraint costs `stiffness`² times what the data charge for it."""
    if not constraints:
        return ()
    points, (lengths, costs) = fitter.points[np.isfinite(fitter.points).all(1)], fitter.sensitivities()
    found = []
    for constraint in constraints:
        margins, gradients = constraint.formula(points)
        weights = 1 / np.linalg.norm(np.where(lengths > 0, gradients / lengths, 0), axis=1)
        # Where the data hardly hold the parameters, the whole cost is the measure.
        sizes = abs(margins) + abs(gradients * points).sum(1)
        weights = np.fmax(np.where(np.isfinite(weights), weights, 0), np.sqrt(costs) / sizes)
        weight = np.median(weights[np.isfinite(weights) & (weights > 0)].tolist() or 1)
        found.append(dataclasses.replace(constraint, weight=stiffness * float(weight)))
    return tuple(found)


def _shifted(constraint: Penalty, fitter: Fitter) -> Penalty:
    """A penalty leaves a constraint broken by a trace. Starting it that much earlier leaves the constraint met."""
    points, costs = fitter.points[np.isfinite(fitter.points).all(1)], fitter.sensitivities()[1]
    margins, gradients = constraint.formula(points)
    rounding = 1e-14 * abs(gradients * points).sum(1).max() + 1e-5 * math.sqrt(costs.max()) / constraint.weight
    return dataclasses.replace(constraint, centre=float(rounding + 2 * np.nan_to_num(-margins).max(initial=0)))


def _with_guessed_noise(problem: Problems, noise: NoiseFormula, options: FitOptions) -> Problems:
    """A problem with known noise that comes near this one."""
    if problem.loss == "negative_binomial":
        return dataclasses.replace(problem, loss="poisson")
    target, point = problem.target[0], options.start.copy()
    point[: problem.model.size] = problem.model.start
    is_used = np.isfinite(target) & (True if problem.weights is None else problem.weights[0] > 0)
    floor = 0.01 * np.median(abs(target[is_used & (target != 0)]).tolist() or 1)
    # A measurement that is near 0 or below it by chance must not outweigh the others.
    values = np.where(target[is_used].sum() < 0, -1, 1) * np.maximum(abs(target), floor)
    covariates = {name: table[0, is_used] for name, table in problem.covariates.items()}
    point = noise.start(point, options.box, values[is_used], covariates, _GUESSED_NOISE * abs(values[is_used]))
    spread = noise.spread(point[None], values[None], problem.covariates)
    is_valid = np.isfinite(spread) & (spread > 0)
    weights = 1 / np.where(is_valid, spread, np.median(spread[is_valid].tolist() or 1))
    return dataclasses.replace(problem, weights=weights * (1 if problem.weights is None else problem.weights))


def _noise_start(
    fitter: Fitter, problem: Problems, noise: NoiseFormula, options: FitOptions, samples: Samples
) -> Array:
    """The latest points, with starts for the noise's own parameters that suit their residuals."""
    size, values, target = fitter.points.shape[1], fitter.values(), problem.target[0]
    places = np.flatnonzero(np.isfinite(values) & (True if problem.weights is None else problem.weights[0] > 0))
    point = np.concatenate([np.nanmedian(fitter.points, 0), options.start[size:]])
    values, errors = values[places], abs(values - target)[places]
    covariates = {name: table[0, places] for name, table in problem.covariates.items()}
    if problem.loss == "negative_binomial":
        by_moments = max((errors**2 - values).sum(), 0.01 * values.sum()) / (values**2).sum()
        point = np.where(np.isnan(point), np.clip(by_moments, *options.box), point)
    else:
        floor = 1e-3 * np.median(errors[errors > 0].tolist() or 1)
        point = noise.start(point, options.box, values, covariates, np.maximum(errors, floor) / _TYPICAL_DEVIATION)
    spread = noise.spread(point[None], values[None], covariates)[0]
    if (bad := ~(np.isfinite(spread) & ((spread > 0) | (problem.loss != "linear") & (spread == 0)))).any():
        first, own = bad.argmax(), [f"{unknown.name} = {point[unknown.span.start]:.3g}" for unknown in noise.own]
        row = samples.describe_row(places[first] % problem.inputs.rows)
        raise SymnetValueError(
            f"{noise.text} is {spread[first]:.3g} in {row}, where "
            f"the formula's value is {values[first]:.3g}{f' and {listing(own)}' if own else ''}. It must be positive: "
            "add a term that is, as in sqrt(s0^2 + (s1*y)^2), or drop that row"
        )
    return np.hstack([fitter.points, np.tile(point[size:], (len(fitter.points), 1))])


def estimate(fitter: Fitter, task: Task) -> None:
    """Run the stages."""
    problem, noise, penalties, options, setting = task
    size, total = problem.model.size, len(options.start)
    priors = tuple(penalty for penalty in penalties if penalty.is_prior)
    constraints = [penalty for penalty in penalties if not penalty.is_prior]
    of_model = [penalty for penalty in penalties if not penalty.formula.reads(total)[size:].any()]
    first = problem if noise is None else _with_guessed_noise(problem, noise, options)
    first = dataclasses.replace(first, penalties=tuple(prior for prior in priors if prior in of_model))
    early = options._replace(
        start=options.start[:size],
        box=Box(options.box.low[:size], options.box.high[:size]),
        others=options.others if isinstance(options.others, int) else options.others[:, :size],
    )
    fitter.search(first, early)
    if not np.isfinite(fitter.points).all(1).any():
        return
    stiff: tuple[Penalty, ...] = ()
    if _broken(early_constraints := [each for each in constraints if each in of_model], fitter.points):
        stiff = _stiffened(early_constraints, fitter, _STIFFNESS[0])
        fitter.search(dataclasses.replace(first, penalties=first.penalties + stiff), early)
    problem = dataclasses.replace(problem, inputs=fitter.problem.inputs, scale=fitter.problem.scale, noise=noise)
    if noise is not None:
        points = _noise_start(fitter, problem, noise, options, setting.samples)
        problem = dataclasses.replace(problem, model=WithNoise(problem.model, noise.own))
        fitter.refine(dataclasses.replace(problem, penalties=priors + stiff), points, options)
        if priors and fits_sigma(problem) and isinstance(fitter, ManyFits) and fitter.shared[size:].all():
            problem = fitter.restrict(dataclasses.replace(problem, penalties=priors + stiff), options)
    if _broken(constraints, fitter.points):
        for stiffness in _STIFFNESS[1:]:
            stiff = _stiffened(constraints, fitter, stiffness)
            fitter.refine(dataclasses.replace(problem, penalties=priors + stiff), fitter.points, options)
        stiff = tuple(_shifted(constraint, fitter) for constraint in stiff)
        fitter.refine(dataclasses.replace(problem, penalties=priors + stiff), fitter.points, options)


def _late_faults(problem: Problems, points: Array, chi2: Any) -> dict[int, str]:
    """By data set, what is wrong with a fit that its optimiser could not see."""
    faults = dict.fromkeys(np.flatnonzero(chi2 < 1e-6).tolist(), _SEPARATED) if _is_yes_or_no(problem) else {}
    fitted = np.flatnonzero(np.isfinite(points).all(1))
    for constraint in (penalty for penalty in problem.penalties if not penalty.is_prior):
        broken = fitted[~(constraint.formula.values(points[fitted]) >= 0)].tolist()
        faults |= dict.fromkeys(broken, f"no point was found that meets {constraint.text} with all else that is asked")
    return faults


def _no_maximum(samples: Samples, row: int) -> str:
    return (
        f"sigma sinks to 0 in {samples.describe_row(row)}, which the formula matches exactly, so the likelihood has no "
        "maximum. Drop such rows, or give the noise a lower bound"
    )


def _is_yes_or_no(problem: Problems) -> bool:
    return problem.loss == "binomial" and bool(problem.model.size) and bool(np.isin(problem.target, (0, 1)).all())


class OneFit:
    """The `Fitter` of a single data set."""

    def __init__(self, problem: Problems, setting: Setting, progress: Progress) -> None:
        self.problem, self.setting, self.progress = problem, setting, progress
        self.points, self._objective = problem.model.start[None], Objective(problem.plain, progress)
        self._notes: list[str] = []
        self._fault: str | None = None

    def search(self, problem: Problems, options: FitOptions) -> None:
        objective = self._objective = Objective(problem.plain, self.progress)
        if not problem.model.is_cheap:
            self.progress.doing("descending")
        if np.isnan(options.start).any() or not objective.is_finite(options.start):
            objective.use((problem := with_limits(problem)).plain)
        strategy = SingleFit(problem, objective, options)
        if not (outcome := strategy.run()):
            _check_penalties(problem, options.start)
            raise not_finite_error(problem, self.setting.samples, was_searched=bool(np.isnan(options.start).any()))
        self._notes = strategy.notes
        self._keep(outcome)

    def refine(self, problem: Problems, points: Array, options: FitOptions) -> None:
        history, self._objective = self._objective.history, Objective(problem, self.progress)
        objective, objective.history, objective.best = self._objective, history, points[0]
        found = (
            minimise(objective, points[0], options.box, options.budget) if points.size else Minimum(points[0], 0, None)
        )
        if points.size and found.cost < math.inf:
            residuals, factors = objective.residuals(found.point), objective.factors(found.point)
            with problem.formula_model.limited():
                reason = fault(problem, found.point, residuals, factors, options.box)
            found = found._replace(fault=reason or found.fault)
        self._keep(found)

    def _keep(self, outcome: Minimum) -> None:
        self._objective.best, self._fault = outcome.point, outcome.fault
        self.problem, self.points = self._objective.problem, outcome.point[None]

    def values(self) -> Array:
        return self._objective.values(self.points[0])

    def sensitivities(self) -> tuple[Array, Array]:
        return _sensitivities(self.problem, self.points, ONLY)

    def store(self) -> None:
        """Leave the best point so far in a module that holds its result."""
        if self.setting.holds_result:
            model = self.problem.formula_model
            store(model.unknowns, self._objective.best[: model.size])

    def result(self) -> FitResult:
        objective, problem, setting, point = self._objective, self.problem, self.setting, self.points[0].copy()
        if problem.noise is not None:
            point = problem.noise.positive(point, setting.box)
        errors = estimate_errors(problem, point, setting.box, (objective.factors(point), objective.cost_at(point)))
        errors = with_noise_as_free(problem, errors, problem.model.size - problem.formula_model.size)
        if not math.isclose(objective.history[-1], loss := problem.mean_square(objective.values(point)), rel_tol=1e-9):
            objective.history.append(loss)
        if not isinstance(problem.formula_model, GraphModel):
            setting = setting._replace(values=present_values(problem.model.net))
        message = _late_faults(problem, point[None], np.array([errors.chi2])).get(0, self._fault)
        if fits_sigma(problem) and (row := problem.vanishing_noise(point[None], ONLY)[0][0]) >= 0:
            message = _no_maximum(setting.samples, row)
        elif fits_sigma(problem) and problem.measured[0] <= problem.formula_model.size:
            message = "there are too few values to fit the noise too. Give sigma as a number"
        elif message and not np.nan_to_num(objective.values(point), nan=1).any():
            message = _ALL_ZERO
        evaluations = problem.model.evaluations
        return FitResult(setting, problem, point, errors, message, objective.history, evaluations, tuple(self._notes))


def _check_penalties(problem: Problems, start: Array) -> None:
    for penalty in problem.penalties if np.isfinite(start).all() else ():
        if not np.isfinite(penalty.formula.values(start[None])).all():
            raise SymnetValueError(f"{penalty.text} is not finite at the start. Start from other values")


class ManyFits:
    """The `Fitter` of groups. `shared` marks the parameters that they have in common, those of the noise included."""

    _fits: GroupFits

    def __init__(self, problem: Problems, setting: Setting, codes: Array, shared: Array, progress: Progress) -> None:
        self.problem, self.setting, self.codes, self.shared, self.progress = problem, setting, codes, shared, progress
        self.points = np.empty((0, problem.model.size))

    def _groups(self, problem: Problems, count: int) -> Groups:
        """A prior on shared parameters alone is split among the `count` groups that take part."""
        shared = self.shared[: problem.model.size]
        penalties = [
            p.among(max(count, 1)) if shared[p.formula.reads(len(shared))].all() else p for p in problem.penalties
        ]
        return Groups(dataclasses.replace(problem, penalties=tuple(penalties)), self.codes)

    def search(self, problem: Problems, options: FitOptions) -> None:
        model, shared, count = problem.model, self.shared[: problem.model.size], int(self.codes.max()) + 1
        assert isinstance(model, GraphModel)
        self.progress.doing("descending")
        if not model.is_row_wise:
            largest = np.flatnonzero(self.codes == np.bincount(self.codes).argmax())
            model.check_functions(model.start, problem.split(largest[None]).inputs)
        groups = self._groups(problem := with_limits(problem), count)
        if shared.any():
            self._keep(fit_globally(groups, shared, options, self.progress))
        else:
            self._keep(fit_separately(groups, options, self.progress))
        if any(prior.share < 1 for prior in groups.whole.priors) and 0 < len(self._fitted) < count:
            self.refine(problem, self.points, options)

    def refine(self, problem: Problems, points: Array, options: FitOptions) -> None:
        groups, shared = self._groups(problem, len(self._fitted)), self.shared[: problem.model.size]
        faults = {group: why for group, why in self._fits.faults.items() if group not in self._fitted}
        faults |= unusable(groups, int((~shared).sum()))
        self._keep(refine_groups(groups, points, faults, shared, options, self.progress))

    def _keep(self, fits: GroupFits) -> None:
        self._fits, self.problem, self.points = fits, fits.groups.whole, fits.points
        self._fitted = np.flatnonzero(np.isfinite(fits.points).all(1))

    def values(self) -> Array:
        return self._fits.groups.values(self.points, self._fitted).ravel()

    def sensitivities(self) -> tuple[Array, Array]:
        lengths, costs = self._fits.groups.map(_sensitivities, self.points[self._fitted], self._fitted)
        return lengths, costs

    def _leverages(self) -> Array:
        """For each value, the share of its own error that the fit follows: the diagonal of the hat matrix."""
        groups, errors, outputs = self._fits.groups, self._fits.errors, self.problem.model.outputs
        leverages = np.zeros((outputs, len(self.codes)))
        for batch, positions, places in groups.parts(self._fitted):
            ids = self._fitted[positions]
            rows = batch.information(self.points[ids], places)[0][..., : batch.target.shape[1]]
            inverse = np.nan_to_num(errors.covariance[ids] / errors.noise[ids, None, None], posinf=0)
            found = (rows * (inverse @ rows)).sum(1).reshape(len(ids), outputs, -1).swapaxes(0, 1)
            np.add.at(leverages.T, groups.padded_rows(ids, found.shape[2]), found.transpose(1, 2, 0))
        return leverages.reshape(1, -1).clip(0, 1)

    def restrict(self, problem: Problems, options: FitOptions) -> Problems:
        """Refit the noise by the restricted likelihood of the linearised model. Returns the problem that does so.

        The groups' own parameters absorb much of the noise, which would make it seem too small, and the priors too
        weak. So a value counts only as 1 minus its leverage (MacKay, "Bayesian interpolation", 1992).
        """
        freedom = np.ones_like(problem.target)
        for _ in range(_MOST_RESTRICTIONS if len(self._fitted) else 0):
            before, freedom = freedom, 1 - self._leverages()
            problem = dataclasses.replace(problem, covariates={**problem.covariates, FREEDOM: freedom})
            self.refine(problem, self.points, options)
            if abs(freedom - before).sum() < 0.005 * freedom.sum():
                break
        return problem

    def result(self, labels: dict[str, Any]) -> GroupedResult:
        fits, problem, setting = self._fits, self.problem, self.setting
        size, shared = problem.formula_model.size, self.shared[: problem.model.size]
        if problem.noise is not None:
            points = problem.noise.positive(fits.points, setting.box)
            signs = np.where(points == fits.points, 1, -1)
            errors = fits.errors._replace(covariance=fits.errors.covariance * signs[:, None] * signs[..., None])
            count = shared[size:].sum() + (~shared[size:]).sum() * (len(self._fitted) if shared.any() else 1)
            fits = fits._replace(points=points, errors=with_noise_as_free(problem, errors, count))
        if fits.faults and len(self._fitted) and not np.nan_to_num(self.values()).any():
            fits = fits._replace(faults=fits.faults | dict.fromkeys(self._fitted.tolist(), _ALL_ZERO))
        chi2 = np.full(len(fits.points), np.nansum(fits.errors.chi2)) if shared.any() else fits.errors.chi2
        fits = fits._replace(faults=fits.faults | _late_faults(problem, fits.points, chi2))
        if fits_sigma(problem) and len(ids := self._fitted):
            rows = fits.groups.map(Problems.vanishing_noise, fits.points[ids], ids)[0]
            pairs = zip(ids[rows >= 0].tolist(), rows[rows >= 0], strict=True)
            lost = {group: _no_maximum(setting.samples, fits.groups.rows(group)[row]) for group, row in pairs}
            if shared[size:].all():
                # Through shared parameters, one such group spoils all.
                spoilt = dict.fromkeys(ids.tolist(), next(iter(lost.values()))) if lost else {}
                fits = fits._replace(faults=fits.faults | spoilt | lost)
            else:
                own = listing([unknown.name for unknown in problem.model.unknowns[size:]])
                few = ids[fits.groups.each(lambda batch: batch.measured)[ids] <= (~shared[:size]).sum()].tolist()
                lost |= dict.fromkeys(few, f"it has too few values to fit its own noise. Share {own}, or give sigma")
                # Their likelihood is as large as one likes, and must not enter the totals.
                fits.points[list(lost)] = fits.errors.covariance[list(lost)] = fits.errors.chi2[list(lost)] = math.nan
                spoilt = (
                    dict.fromkeys(ids.tolist(), "another group's noise could not be fitted")
                    if lost and shared.any()
                    else {}
                )
                fits = fits._replace(faults=fits.faults | spoilt | lost)
        setting = setting._replace(box=Box(*(side[: len(shared)] for side in setting.box)))
        names = [unknown.name for unknown in problem.model.unknowns if shared[unknown.span.start]]
        return GroupedResult(setting, fits, labels, names)


def fit_one(task: Task, *, shows_progress: bool) -> FitResult:
    with contextlib.closing(Progress("evaluations", shown=shows_progress)) as bar:
        fitter = OneFit(task.problem, task.setting, bar)
        try:
            estimate(fitter, task)
        finally:
            fitter.store()
    return fitter.result()


def _check_independent(problem: Problems, codes: Array, samples: Samples) -> None:
    if problem.correlation is not None:
        groups = np.tile(codes, problem.model.outputs)
        if len(pairs := np.argwhere((problem.correlation[0] != 0) & (groups != groups[:, None]))):
            one, other = (samples.describe_row(place % len(codes)) for place in pairs[0])
            raise UnsupportedError(
                f"covariance links {one} with {other}, but the groups of by are fitted as independent. "
                "Leave out by, and give each group its own parameters in the formula"
            )


def fit_many(task: Task, groups: tuple[Array, dict[str, Any]], shared: Array, *, shows_progress: bool) -> GroupedResult:
    """`groups` has each row's group, and the groups' labels."""
    codes, labels = groups
    _check_independent(task.problem, codes, task.setting.samples)
    with contextlib.closing(Progress("groups", int(codes.max()) + 1, shown=shows_progress)) as bar:
        estimate(fitter := ManyFits(task.problem, task.setting, codes, shared, bar), task)
    return fitter.result(labels)
