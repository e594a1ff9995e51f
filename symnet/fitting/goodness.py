"""How well a fit describes its data: what the results of single and of grouped fits have in common."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from symnet.compiler.frontend.exporter import Values
from symnet.compiler.frontend.leaves import listing
from symnet.fitting.confidence import Errors, fits_sigma, knows_noise
from symnet.fitting.parameters import Box
from symnet.fitting.problems import Problems, Totals
from symnet.fitting.samples import Array, Samples
from symnet.reporting.notebook import latex
from symnet.reporting.text import with_error
from symnet.statistics.likelihoods import COUNT_LOSSES, ROBUST_LOSSES, information_criteria

# In nodes of the formula's graph.
_LARGEST_TYPESET = 200


def ratio(above: Any, below: Any) -> Any:
    """NaN where there is nothing to divide by."""
    return above / np.where(below > 0, below, math.nan)


def misfit(problems: Problems, totals: Totals) -> Any:
    """-2·log(likelihood). A robust loss has none."""
    with np.errstate(all="ignore"):
        rest = totals.chi2 if problems.is_absolute else totals.measured * (np.log(totals.chi2 / totals.measured) + 1)
    return (totals.normaliser + rest) * (math.nan if problems.loss in ROBUST_LOSSES else 1)


class Likelihood(NamedTuple):
    """What `compare` needs to know about a fit."""

    # -2·log(likelihood), and the part of it that the weights decide.
    misfit: float
    normaliser: float
    parameters: int
    # The target's values that have counted, sorted.
    values: Array
    loss: str
    # Whether the level of the noise was taken from the residuals, without being one of the parameters.
    hides_noise: bool
    has_x_errors: bool
    has_priors: bool
    is_overdispersed: bool


class Estimate(NamedTuple):
    """A value and its standard error."""

    value: Any
    stderr: Any

    def __repr__(self) -> str:
        return with_error(self.value, self.stderr)


class Setting(NamedTuple):
    """What a fit was given, besides its problems."""

    samples: Samples
    box: Box
    fixed: Mapping[str, Any]
    # The fitted module's numbers for SymPy, unless the model can give them.
    values: Values | None
    # Whether the module holds the result. One that is shared between fits never does.
    holds_result: bool
    # Whether some parameters were fitted to other data too.
    is_part: bool = False
    # Whether it is the part of a fit in one experiment.
    is_experiment: bool = False

    @property
    def has_experiments(self) -> bool:
        return not self.is_experiment and any(source.name is not None for source in self.samples.sources)


class Goodness:
    """The statistics that the results of single and of grouped fits have in common."""

    _setting: Setting
    # All the rows.
    _problem: Problems
    _errors: Errors
    chi2: float
    dof: int

    @property
    def input_units(self) -> Mapping[str, Any]:
        """By name, the physical unit of each input's column, or None if it held plain numbers."""
        return self._setting.samples.input_units

    @property
    def _totals(self) -> Totals:
        raise NotImplementedError

    @property
    def _size(self) -> int:
        """How many numbers the data have determined."""
        raise NotImplementedError

    @property
    def _fitted_points(self) -> Array:
        raise NotImplementedError

    def _counted(self) -> Array:
        """Which values of the target have counted."""
        weights = self._problem.weights
        return np.ones(self._problem.target.size, bool) if weights is None else weights[0] != 0

    @property
    def reduced_chi2(self) -> float:
        """χ² per degree of freedom."""
        return float(ratio(self.chi2, self._totals.measured if self._setting.is_part else self.dof))

    @property
    def r_squared(self) -> float:
        """The share of the data's weighted variation that the formula explains."""
        return float(1 - ratio(self._totals.squares, self._totals.variation))

    @property
    def log_likelihood(self) -> float:
        """The logarithm of the data's likelihood, without any priors. NaN for a robust loss."""
        return float(-misfit(self._problem, self._totals) / 2)

    def _criteria(self) -> tuple[Any, Any]:
        size = math.nan if self._setting.is_part else self._size
        return information_criteria(-2 * self.log_likelihood, self._totals.measured, size)

    @property
    def aic(self) -> float:
        """Akaike's information criterion, from the full likelihood. NaN for a robust loss."""
        return float(self._criteria()[0])

    @property
    def bic(self) -> float:
        """The Bayesian information criterion, from the full likelihood. NaN for a robust loss."""
        return float(self._criteria()[1])

    @property
    def active_constraints(self) -> tuple[str, ...]:
        """The constraints that hold the fit back. The standard errors take no account of them."""
        constraints = (penalty for penalty in self._problem.penalties if not penalty.is_prior)
        active = [each.text for each in constraints if (each.formula.values(self._fitted_points) < each.centre).any()]
        return tuple(dict.fromkeys(active))

    def _likelihood(self) -> Likelihood:
        """What `compare` reads."""
        problem = self._problem
        return Likelihood(
            math.nan if self._setting.is_part else -2 * self.log_likelihood,
            float(self._totals.normaliser),
            self._size,
            np.sort(problem.target[0, self._counted()]),
            problem.loss,
            not problem.is_absolute,
            bool(problem.x_sigma),
            bool(problem.priors),
            problem.loss in COUNT_LOSSES and bool(np.any(self._errors.noise > 1)),
        )

    def _common_notes(self) -> list[str]:
        notes = [
            f"the fit is on the edge of {text}, which its errors take no account of" for text in self.active_constraints
        ]
        notes += [f"the formula is the probability of {label!r}" for label in self._setting.samples.successes]
        for source in () if self._setting.is_part else self._setting.samples.sources:
            dosed = {subject for dosing in source.dosings for by in dosing.schedule.values() for subject in by}
            subjects = dict.fromkeys(subject for own in source.subjects[:1] for subject in own if subject is not None)
            if () not in dosed and (undosed := [str(subject) for subject in subjects if subject not in dosed]):
                notes.append(f"there is no dose for subject {listing(undosed)}")
        return [*notes, *self._noise_notes()]

    def _noise_notes(self) -> list[str]:
        problem, noise = self._problem, np.atleast_1d(self._errors.noise)
        if problem.loss in COUNT_LOSSES and (is_over := noise > 1).any():
            where = "" if is_over.all() else f" in {is_over.sum():,} of {len(noise):,} groups"
            usual, law = ("their mean", "Poisson") if problem.loss == "poisson" else ("the binomial one", "binomial")
            return [
                f"the counts are overdispersed{where}: their variance about the formula is "
                f"{np.median(noise[is_over]):.3g} times {usual}, so the errors and bands are widened to match. "
                f"The formula may be wrong, or the counts not {law}"
            ]
        if fits_sigma(problem) and (factor := np.median(noise[np.isfinite(noise)].tolist() or 1) ** 0.5) > 1.1:
            return [
                f"with so few values for each parameter, maximum likelihood takes the noise for too small. It is about "
                f"{factor:.2f} times as large, which the errors, intervals and bands allow for"
            ]
        if knows_noise(problem) and problem.loss == "linear" and self.dof > 0 and not self._setting.is_part:
            if special.chdtrc(self.dof, self.chi2) < 1e-3:
                suspects = "the formula, the sigmas or the priors" if problem.priors else "the formula or the sigmas"
                return [f"χ² is too large for these sigmas: {suspects} are wrong, and so the errors"]
            if special.chdtr(self.dof, self.chi2) < 1e-3:
                return ["χ² is too small for these sigmas: they overstate the noise, and so do the errors"]
        return []

    def _statistics_lines(self) -> list[str]:
        """The statistics, and where the errors come from."""
        problem, name = self._problem, "χ²" if self._problem.loss in ("linear", *ROBUST_LOSSES) else "deviance"
        if fits_sigma(problem):
            # A fitted sigma makes χ² what it should be.
            parts = [f"log likelihood {self.log_likelihood:.6g}"]
        elif problem.is_absolute or (problem.weights is not None and not np.isin(problem.weights, (0, 1)).all()):
            parts = [f"{name} {self.chi2:.6g}", f"reduced {name} {self.reduced_chi2:.4g}"]
        else:
            parts = [f"sum of squares {self.chi2:.6g}", f"RMS residual {math.sqrt(self.reduced_chi2):.4g}"]
        numbers = {"R²": f"{self.r_squared:.6g}", "AIC": f"{self.aic:.2f}", "BIC": f"{self.bic:.2f}"}
        parts += [f"{label} {text}" for label, text in numbers.items() if text not in ("nan", "-inf")]
        source = "the sigma given" if problem.is_absolute else "the scatter of the residuals"
        if problem.loss in ROBUST_LOSSES:
            source = f"the scatter of the residuals, under the {problem.loss} loss"
        elif problem.loss != "linear":
            law = problem.loss.replace("_", " ").replace("poisson", "Poisson")
            source = "the scatter of the counts" if np.any(self._errors.noise > 1) else f"{law} statistics"
        elif problem.correlation is not None or fits_sigma(problem):
            source = "the fitted noise" if fits_sigma(problem) else "the covariance given"
        source += " and the priors" * bool(problem.priors)
        return [", ".join(parts), *([f"errors are from {source}"] if problem.model.size else [])]

    def _typeset(self, fitted: Callable[[], Any] | None = None) -> str:
        """The formula in LaTeX, with its parameters' names or as `fitted` gives it. Empty if it is very long."""
        net, names = self._problem.model.net, self._setting.samples.names
        if len(net.compiled.formula.graph.nodes) > _LARGEST_TYPESET or self._setting.samples.sources:
            return ""
        expr = fitted() if fitted else net.to_sympy(substitute=False)
        return latex(expr, name=names[0] if len(names) == 1 else None)
