"""The parameters' errors: their covariance, its linear propagation, and profile-likelihood intervals."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from symnet.errors import SymnetValueError, UnsupportedError
from symnet.fitting.batched import solve
from symnet.fitting.global_search import jump_variance
from symnet.fitting.graph_model import GraphModel
from symnet.fitting.parameters import Box
from symnet.fitting.problems import ONLY, Problems
from symnet.fitting.samples import Array
from symnet.statistics.least_squares import Factors, decompose
from symnet.statistics.likelihoods import COUNT_LOSSES, ROBUST_LOSSES, overdispersion

_MOST_STEPS, _TOLERANCE = 70, 1e-6
# An interval that is still open this many standard errors out has no end.
_FARTHEST = 1e9
_STAGES = np.array([0.5, 0.9, 0.999])


class Errors(NamedTuple):
    """Of one fit; or of many, with a leading axis."""

    covariance: Array
    chi2: Any
    dof: Any
    # The variance of a weighted residual: 1 if the noise is known, and the dispersion of overdispersed counts.
    noise: Any
    # Kept where the covariance is singular, as some functions of the parameters still have a finite error.
    factors: Factors | None = None

    @staticmethod
    def blank(count: int, size: int) -> "Errors":
        """For so many fits, all NaN."""
        return Errors(np.full((count, size, size), math.nan), *np.full((3, count), math.nan))

    def put(self, which: Any, errors: "Errors") -> None:
        """Fill in the errors of some of the fits."""
        self.covariance[which], self.chi2[which], self.dof[which], self.noise[which] = errors[:4]

    @property
    def stderr(self) -> Array:
        return np.asarray(np.sqrt(np.einsum("...ii->...i", self.covariance)))

    @np.errstate(all="ignore")
    def propagated(self, gradients: Array) -> Array:
        """The variances of quantities with these gradients, (..., parameters, quantities)."""
        if self.factors is None:
            # A parameter that is not read must not bring its infinite variance in.
            known, loose = np.isfinite(self.stderr), np.isinf(self.stderr)
            covariance = np.where(known[..., None] & known[..., None, :], self.covariance, 0)
            variances = np.maximum((gradients * (covariance @ gradients)).sum(-2), 0)
            for faulty, mark in ((loose, math.inf), (~known & ~loose, math.nan)):
                variances = np.where(((gradients != 0) & faulty[..., None]).any(-2), mark, variances)
            return np.asarray(variances)
        scaled = gradients / self.factors.norms[:, None]
        projected = self.factors.right @ scaled
        is_fixed = (projected**2).sum(0) >= (1 - 1e-9) * (scaled**2).sum(0)
        return np.where(is_fixed, self.noise * ((projected / self.factors.singular[:, None]) ** 2).sum(0), math.inf)


def knows_noise(problems: Problems) -> bool:
    return problems.is_absolute and problems.loss not in ROBUST_LOSSES and not fits_sigma(problems)


def fits_sigma(problems: Problems) -> bool:
    """Whether a formula for sigma has parameters that are fitted."""
    return problems.loss == "linear" and problems.noise is not None and bool(problems.noise.own)


def noise_variance(problems: Problems, squares: Any, dof: Any) -> Any:
    """The factor by which the noise's variance exceeds that of the weights. NaN if no data are left to measure it."""
    if problems.loss in COUNT_LOSSES:
        return overdispersion(squares, dof)
    return np.ones_like(squares) if knows_noise(problems) else np.where(dof > 0, np.divide(squares, dof), math.nan)


def scaled(inverse: Array, noise: Any) -> Array:
    return np.where(np.isinf(inverse), math.inf, inverse * np.asarray(noise)[..., None, None])


def estimate_errors(problem: Problems, point: Array, box: Box, known: tuple[Factors, float] | None = None) -> Errors:
    """`known` are the factors of the Jacobian and the cost, which are all that plain least squares needs."""
    model = problem.model
    if known and problem.loss == "linear" and problem.noise is None and problem.penalties == problem.priors:
        factors, chi2, squares = known[0], known[1], known[1]
    else:
        jacobian, chi2, squares = (part[0] for part in problem.information(point[None], ONLY))
        factors = model.decompose(jacobian)
    edges: Any = ()
    if isinstance(problem.formula_model, GraphModel) and factors.vanishes.any():
        edges = np.flatnonzero(factors.vanishes & problem.structure.jumps)
    dof = round(problem.counts[0]) - len(factors.singular) - len(edges)
    noise = float(noise_variance(problem, squares, dof))
    covariance = scaled(factors.inverse(), noise)
    for edge in edges:
        covariance[edge] = covariance[:, edge] = 0
        scanned, own = (
            problem if problem.noise is None else problem.with_noise_at(point),
            slice(problem.formula_model.size),
        )
        covariance[edge, edge] = jump_variance(scanned, point[own], edge, Box(box.low[own], box.high[own]), noise)
    is_singular = len(factors.singular) < model.size and not len(edges)
    return Errors(covariance, float(chi2), dof, noise, factors if is_singular else None)


def with_noise_as_free(problems: Problems, errors: Errors, count: Any) -> Errors:
    """Give back the degrees of freedom of `count` parameters of sigma. Least squares takes none for its noise."""
    if not fits_sigma(problems):
        return errors
    if problems.is_restricted:
        # That estimate of the noise needs no correction.
        covariance, noise = scaled(errors.covariance, 1 / errors.noise), np.ones_like(errors.noise)
        return errors._replace(covariance=covariance, dof=errors.dof + count, noise=noise)
    share = errors.dof / (errors.dof + count)
    return errors._replace(
        covariance=scaled(errors.covariance, share), dof=errors.dof + count, noise=errors.noise * share
    )


def half_width(problems: Problems, errors: Errors, level: float) -> Any:
    """Half an interval's width in standard errors: by the normal law if the noise is known, or else by Student's t."""
    if not (isinstance(level, float | int) and 0 < level < 1):
        raise SymnetValueError(f"level must lie between 0 and 1, as 0.95 does, not {level!r}")
    is_known, share = knows_noise(problems) & (errors.noise == 1), (1 + level) / 2
    return (
        special.ndtri(share)
        if np.all(is_known)
        else np.where(is_known, special.ndtri(share), special.stdtrit(errors.dof, share))
    )


@np.errstate(all="ignore")
def linear_interval(problems: Problems, points: Array, errors: Errors, box: Box, level: float) -> Array:
    """The low and the high ends, from the standard errors of one fit or of many.

    The size of the noise has a lopsided distribution. So its interval is taken on the logarithmic scale, unless it
    comes near 0, and about the value that allows for the degrees of freedom that the fit has used.
    """
    widths = np.asarray(half_width(problems, errors, level))[..., None] * errors.stderr
    ends = np.array([points - widths, points + widths])
    if problems.noise is not None:
        sizes, shares = problems.noise.sizes, widths / points
        centres = points * np.sqrt(np.asarray(errors.noise))[..., None]
        logarithmic = np.where((shares > 0) & (shares < 1), centres * np.exp([-shares, shares]), ends)
        ends[..., sizes] = logarithmic[..., sizes]
    return np.asarray(np.clip(ends, *box))


def profile_interval(problem: Problems, point: Array, box: Box, errors: Errors, reach: float) -> tuple[Array, Array]:
    """The ends at which the cost has risen by `reach`² times the noise's variance. All ends are sought together."""
    if problem.loss in ROBUST_LOSSES:
        raise UnsupportedError('a robust loss has no likelihood to profile. Use method="linear"')
    least = problem.cost(point[None])[0]
    with problem.formula_model.limited(20):
        return _profile_ends(problem, point, least, box, errors, reach)


def _profile_ends(
    problem: Problems, point: Array, least: float, box: Box, errors: Errors, reach: float
) -> tuple[Array, Array]:
    size, stderr = len(point), np.tile(errors.stderr, 2)
    # With a solver, each descent is costly, and ends less exactly.
    tolerance, most_steps = (2e-3, 60) if problem.formula_model.precision else (_TOLERANCE, 500)
    held, signs, centre = np.tile(np.eye(size, dtype=bool), (2, 1)), np.repeat([-1.0, 1.0], size), np.tile(point, 2)
    noise = np.full(2 * size, errors.noise)
    if fits_sigma(problem):
        # The rise of -2·log(likelihood) that gives Student's interval for a linear model with one level of noise.
        reach, noise[:] = math.sqrt(problem.counts[0] * math.log1p(reach**2 / errors.dof)), 1
    elif problem.loss in COUNT_LOSSES and errors.noise > 1:
        # Overdispersion widens each parameter's interval by its own factor.
        noise = stderr**2 / np.tile(decompose(problem.evaluate(point[None], ONLY, True)[2][0]).inverse().diagonal(), 2)
    room = np.concatenate([point - box.low, box.high - point])
    # Where the other parameters go as one moves by 1, to first order.
    follow = np.nan_to_num(np.tile(errors.covariance, (2, 1)) / stderr[:, None] ** 2, posinf=0, neginf=0)
    # The farthest distance known to be inside and the nearest known to be outside, with the root of each one's rise.
    inside, outside, low, high = np.zeros(2 * size), np.full(2 * size, math.inf), np.zeros(2 * size), np.zeros(2 * size)
    fitted, distance = np.tile(point, (2 * size, 1)), np.minimum(reach * stderr, room)
    k = np.flatnonzero(np.isfinite(stderr) & (distance > 0) & (least > problem.rounding_cost[0] or problem.is_absolute))
    for step in range(_MOST_STEPS):
        if not len(k):
            break
        # Beyond 0 may lie a pole, and past that good fits of another branch, so the way there is taken in stages.
        stages = -signs[:, None] * centre[:, None] * _STAGES
        distance[k] = np.minimum(distance, np.where(stages > inside[:, None], stages, math.inf).min(1))[k]
        targets = np.where(held[k], (centre + signs * distance)[k, None], fitted[k])
        guesses = np.clip(
            np.where(held[k], targets, targets + follow[k] * (signs * (distance - inside))[k, None]), *box
        )
        starts = np.where((problem.cost(guesses) < problem.cost(targets))[:, None], guesses, targets)
        found = solve(problem, starts, ONLY, box.holding(held[k], starts), max_steps=most_steps, tolerance=1e-11)
        rise = np.sqrt(np.maximum(found.cost - least, 0) / noise[k])
        within, beyond = k[rise <= reach], k[rise > reach]
        inside[within], low[within], fitted[within] = distance[within], rise[rise <= reach], found.x[rise <= reach]
        outside[beyond], high[beyond] = distance[beyond], rise[rise > reach]
        distance[k[(inside > _FARTHEST * stderr)[k]]] = math.inf
        is_open = (inside[k] < np.minimum(room, _FARTHEST * stderr)[k]) & (inside[k] < outside[k] * (1 - tolerance))
        k = k[is_open & (abs(rise / reach - 1) > tolerance)]
        # The root of the rise is nearly straight. Halving now and then copes where it is not.
        share = np.where(np.isfinite(high) & (step % 4 < 3), (reach - low) / (high - low), 0.5)
        onward = np.minimum(inside * np.clip(reach / low * (1.01 + step / 10), 1, 2 + step / 4), room)
        distance[k] = np.where(np.isfinite(outside), inside + share * (outside - inside), onward)[k]
    ends = np.clip((centre + signs * distance).reshape(2, size), *box)
    return ends[0], ends[1]
