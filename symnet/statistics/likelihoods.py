"""Losses, each written as residuals whose squares add up to it, so that least squares can minimise any of them.

A function whose name ends in `_residuals` returns those residuals and their derivatives by the model's values.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from symnet.statistics.least_squares import Array

# The median absolute value of normal noise, in standard deviations.
MEDIAN_DEVIATION = 0.6745


class RobustLoss(NamedTuple):
    """`rho` maps z = (residual / scale)² to the loss and its first two derivatives."""

    rho: Callable[[Array], tuple[Array, Array, Array]]
    # The scale that keeps 95% of the efficiency of least squares on normal noise, in standard deviations.
    scale: float


def _huber(z: Array) -> tuple[Array, Array, Array]:
    root = np.sqrt(np.maximum(z, 1))
    return np.where(z > 1, 2 * root - 1, z), 1 / root, (z > 1) / root**3 / -2


def _soft_l1(z: Array) -> tuple[Array, Array, Array]:
    root = np.sqrt(1 + z)
    return 2 * z / (root + 1), 1 / root, -0.5 / root**3


def _cauchy(z: Array) -> tuple[Array, Array, Array]:
    return np.log1p(z), 1 / (1 + z), -1 / (1 + z) ** 2


ROBUST_LOSSES = {
    "huber": RobustLoss(_huber, 1.345),
    "soft_l1": RobustLoss(_soft_l1, 1.287),
    "cauchy": RobustLoss(_cauchy, 2.385),
}


@np.errstate(all="ignore")
def robust_residuals(loss: str, errors: Array, scale: Any) -> tuple[Array, Array]:
    """Residuals whose squares are scale²·ρ((error / scale)²), for a name in `ROBUST_LOSSES`."""
    z = (errors / scale) ** 2
    rho, derivative, _ = ROBUST_LOSSES[loss].rho(z)
    share = np.where(z > 1e-16, np.sqrt(rho / z), 1)
    return errors * share, derivative / share


def robust_scale(loss: str, errors: Array) -> Any:
    """Where a robust loss should bend, from the median absolute error along the last axis. NaN is skipped."""
    sizes = abs(errors)
    deviation = np.maximum(np.nanmedian(sizes, -1) / MEDIAN_DEVIATION, 1e-12 * np.nanmax(sizes, -1) + 1e-150)
    return ROBUST_LOSSES[loss].scale * deviation


def _curvature_of_log(excess: Array, ratio: Array) -> Array:
    """(excess - log(ratio)) / (excess²/2) for ratio = 1 + excess, by its series where the difference would cancel."""
    series = 1 - excess * (2 / 3 - excess * (1 / 2 - excess * (2 / 5 - excess / 3)))
    return np.where(abs(excess) < 2e-3, series, 2 * (excess - np.log(ratio)) / excess**2)


@np.errstate(all="ignore")
def poisson_residuals(mean: Array, counts: Array, floor: Any = 1e-10) -> tuple[Array, Array]:
    """The deviance residuals ±√(2·(μ - y + y·log(y/μ))), positive where the mean μ is above the count y.

    Below a mean of `floor` they continue as straight lines, which leads an optimiser back to positive means.
    """
    # Where something was counted, a tiny mean is unlikely but allowed, so the floor is far lower there.
    floor = np.where(counts > 0, floor * np.minimum(1, 1e3 * floor) ** 12, floor)
    kept = np.maximum(mean, floor)
    excess = kept / counts - 1
    ratio = _curvature_of_log(excess, kept / counts)
    residuals = np.where(counts > 0, excess * np.sqrt(counts * ratio), np.sqrt(2 * kept))
    derivatives = np.where(counts > 0, np.sqrt(counts / ratio) / kept, 1 / residuals)
    return residuals + derivatives * (mean - kept), derivatives


@np.errstate(all="ignore")
def binomial_residuals(probability: Array, successes: Array, floor: Any = 1e-10) -> tuple[Array, Array]:
    """The deviance residuals of a yes/no target, or of shares between 0 and 1.

    The binomial deviance is the sum of the Poisson deviances of the successes and of the failures.

    >>> residuals, _ = binomial_residuals(np.array([0.8, 0.8]), np.array([1.0, 0.0]))
    >>> np.exp(-residuals**2 / 2).round(6).tolist()
    [0.8, 0.2]
    """
    yes, by_yes = poisson_residuals(probability, successes, floor)
    no, by_no = poisson_residuals(1 - probability, 1 - successes, floor)
    residuals = np.copysign(np.hypot(yes, no), yes - no)
    return residuals, np.where(residuals == 0, np.hypot(by_yes, by_no), (yes * by_yes - no * by_no) / residuals)


# The losses whose noise follows from the mean alone, with their deviance residuals.
COUNT_LOSSES = {"poisson": poisson_residuals, "binomial": binomial_residuals}


def poisson_normaliser(counts: Array) -> Array:
    """For each count, -2·log(likelihood) minus the deviance: the part that no parameter changes."""
    return np.asarray(2 * (special.gammaln(counts + 1) + counts - special.xlogy(counts, counts)))


def binomial_normaliser(shares: Array, trials: Any) -> Array:
    """The same for shares of successes among so many trials."""
    successes = shares * trials
    return np.asarray(
        poisson_normaliser(successes) + poisson_normaliser(trials - successes) - poisson_normaliser(np.asarray(trials))
    )


class Terms(NamedTuple):
    """A likelihood with a spread s that is fitted: -2·log(likelihood) = residual² + 2·log_width + a constant.

    The residual is 0 where the mean equals the observation, so `log_width` does not depend on the mean.
    """

    residual: Array
    by_mean: Array
    by_spread: Array
    log_width: Array
    width_by_spread: Array


@np.errstate(all="ignore")
def normal_terms(mean: Array, observed: Array, sigma: Array) -> Terms:
    """Normal noise whose standard deviation is the spread. The constant is log(2π)."""
    sigma = np.where(sigma > 0, sigma, np.nan)
    residual = (mean - observed) / sigma
    return Terms(residual, 1 / sigma, -residual / sigma, np.log(sigma), 1 / sigma)


@np.errstate(all="ignore")
def _stirling_error(u: Array) -> tuple[Array, Array]:
    """What Stirling's formula leaves of log Γ(1/u), and its derivative by u."""
    x, square = 1 / u, u**2
    exact = special.gammaln(x) - (x - 0.5) * np.log(x) + x - np.log(2 * np.pi) / 2
    series = u * (1 / 12 - square * (1 / 360 - square * (1 / 1260 - square / 1680)))
    exact_slope = (np.log(x) - u / 2 - special.digamma(x)) / square
    series_slope = 1 / 12 - square * (1 / 120 - square * (1 / 252 - square / 240))
    return np.where(u < 0.05, series, exact), np.where(u < 0.05, series_slope, exact_slope)


@np.errstate(all="ignore")
def negative_binomial_terms(mean: Array, counts: Array, dispersion: Array) -> Terms:
    """Counts with the variance μ + α·μ², whose spread is the dispersion α. The constant is `poisson_normaliser`.

    With q = (1 + α·y)/(1 + α·μ), the deviance is the Poisson deviance of y about μ·q, plus 2·(q - 1 - log q)/α. In
    this form nothing cancels as α falls to 0, where the counts are Poisson (Loader, "Fast and accurate computation of
    binomial probabilities", 2000).

    >>> terms = negative_binomial_terms(np.array([4.0]), np.array([2.0]), np.array([0.5]))
    >>> np.exp(-(terms.residual**2 + poisson_normaliser(np.array(2.0))) / 2 - terms.log_width).round(6).item()
    0.148148
    """
    kept = np.maximum(mean, np.where(counts > 0, 1e-90, 1e-10))
    at_mean, at_count = 1 + dispersion * kept, 1 + dispersion * counts
    gap, ratio = (counts - kept) / at_mean, at_count / at_mean
    # 2·(q - 1 - log q)/α², since q - 1 is α·gap.
    square = gap**2 * _curvature_of_log(dispersion * gap, ratio)
    deviance = poisson_residuals(kept * ratio, counts, 1e-300)[0] ** 2 + dispersion * square
    residual = np.copysign(np.sqrt(deviance), -gap)
    is_near = abs(residual) < 1e-7
    by_mean = np.where(is_near & (counts > 0), (kept * at_mean) ** -0.5, -gap / kept / residual)
    (error, slope), (error_at_count, slope_at_count) = map(_stirling_error, (dispersion, dispersion / at_count))
    return Terms(
        # As for Poisson counts, a straight line leads back to positive means.
        residual + by_mean * (mean - kept),
        by_mean,
        np.where(is_near, 0, -square / (2 * residual)),
        np.log1p(dispersion * counts) / 2 + error - error_at_count,
        counts / (2 * at_count) + slope - slope_at_count / at_count**2,
    )


def dispersion_information(mean: Array, counts: Array, dispersion: Array) -> Array:
    """Each negative binomial count's observed information about the dispersion: -∂²log(likelihood)/∂α²."""
    step = 1e-5 * (dispersion + 1 / (1 + np.maximum(mean, counts)))
    low, high = (negative_binomial_terms(mean, counts, dispersion + shift) for shift in (0, step))
    scores = [terms.residual * terms.by_spread + terms.width_by_spread for terms in (low, high)]
    return np.asarray((scores[1] - scores[0]) / step)


def pearson_squares(errors: Array, variance: Array) -> Array:
    """Pearson's (y - μ)²/variance for counts.

    Below a variance of 1 it is damped towards its expected value, 1, so no row can dominate.
    """
    return np.asarray(errors**2 / np.maximum(variance, 1) + 1 - variance.clip(0, 1))


@np.errstate(all="ignore")
def overdispersion(squares: Any, dof: Any) -> Array:
    """The counts' variance over their mean, from the sum of `pearson_squares`. It is 1 unless significantly more."""
    # For small means, a square has a variance of up to 3, where χ² has 2.
    return np.where((dof > 0) & (special.chdtrc(dof * 2 / 3, squares * 2 / 3) < 0.01), np.divide(squares, dof), 1.0)


@np.errstate(all="ignore")
def dispersion_line(mean: Array, counts: Array, counted: Any, dof: Any) -> tuple[Array, Array]:
    """The φ and α of the variance μ·(φ + α·μ) of overdispersed counts, along the last axis. Both keep that axis.

    α is 0, as in the quasi-Poisson model, unless the squared errors clearly grow as they do for a negative binomial.
    The two are chosen by the extended quasi-likelihood (Nelder and Pregibon, Biometrika 74, 1987).
    """

    def total(values: Array) -> Array:
        return np.asarray(np.sum(values, -1, where=counted, keepdims=True))

    mean = np.maximum(mean, 0)
    weights, squares = np.minimum(mean, 1), (counts - mean) ** 2 / np.maximum(mean, 1)
    typical = total(weights * mean) / total(weights)
    shares = np.reshape([0, 0.3, 0.6, 0.8, 0.9, 0.97, 0.995], (-1, *[1] * mean.ndim))
    shapes = 1 - shares + shares * mean / typical
    sizes = total(squares / shapes) / total(weights)
    best = (total(weights * np.log(sizes * shapes)) + 2 * (shares > 0)).argmin(0)
    size = np.take_along_axis(sizes, best[None], 0)[0] * total(np.ones_like(mean)) / np.asarray(dof)[..., None]
    return size * (1 - shares.ravel()[best]), size * shares.ravel()[best] / typical


def information_criteria(misfit: Any, rows: Any, parameters: Any) -> tuple[Any, Any]:
    """AIC and BIC, from -2·log(likelihood)."""
    return misfit + 2 * parameters, misfit + parameters * np.log(np.maximum(rows, 1))
