"""Fits a model inside its form, rounds its numbers, and gives its description length on the measurements."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import sympy

from symnet.regression.description_length import Description
from symnet.regression.forms.bodies import Model, values_at
from symnet.regression.forms.constraints import Constraint, penalty
from symnet.regression.forms.form import DIFFERENCE_STEP, Fitted, Form, pseudo_inverse
from symnet.regression.forms.measurements import Noises
from symnet.regression.forms.ranking import Change, shortened
from symnet.regression.model import Evaluation
from symnet.regression.plausibility import implausibility
from symnet.regression.table import EXACT, Array
from symnet.statistics.residuals import Pattern, find_pattern

STEPS = 25
# In nats: how far behind the best a model is still fitted under another noise model too.
_NEAR = 25.0
# The weights of the penalties, in turn, until the constraints hold. A residual of the data has a weight of about 1.
PENALTIES = (10.0, 1e3, 1e5, 1e5, 1e5, 1e7)
_GENTLE_PENALTIES = (0.01, 0.1, 1.0, 10.0)
_MOST_FLIPS = 60
_FALSE_ALARMS = 0.002


class Judged(NamedTuple):
    """A fitted model. `length` is the nats that it takes to state the model and then its residuals."""

    length: float
    model: Model
    description: Description
    noises: Noises
    predicted: Array
    normal: Array

    @property
    def misfit(self) -> float:
        """The nats of the residuals."""
        return sum(noise.nats for noise in self.noises)

    @property
    def is_exact(self) -> bool:
        return all(noise.sigma <= EXACT for noise in self.noises)


class Judge:
    """`work` counts what it has done, in evaluations. `unconstrained` is the best model that broke a constraint."""

    def __init__(self, form: Form, constraints: Sequence[Constraint] = (), max_size: float = math.inf) -> None:
        self.form, self.constraints, self._max_size = form, constraints, max_size
        self.work = 0.0
        self.unconstrained: Judged | None = None
        self.is_out_of_time: Callable[[], bool] = lambda: False
        # Constraints can only make a model worse, so one that is useless without them is given up.
        self.is_useless: Callable[[Judged], bool] = lambda _: False

    def _measured(self, fitted: Fitted) -> Judged | None:
        model, predicted, normal, work = fitted
        self.work += work
        description = model.description
        if description.size > self._max_size or description.parameters > max(1, self.form.measurements.count - 2):
            return None
        noises = self.form.measurements.noise(predicted, description.parameters)
        found = Judged(description.nats, model, description, noises, predicted, normal)
        length = description.nats + found.misfit
        if not length < math.inf:
            return None
        for body in () if found.is_exact else model.networks.values():
            length += implausibility(Evaluation(body.net, body.table))
        return found._replace(length=length)

    def tidied(self, model: Model) -> Model | None:
        """With each formula in its normal form, for the arguments that it now gets."""
        for unknown, arguments in enumerate(self.form.arguments(model) if model.networks else ()):
            if unknown in model.networks:
                if not (np.isfinite(arguments).all() and (body := model.networks[unknown].tidied(arguments))):
                    return None
                model = model.having(unknown, body)
        return model

    def fit(self, model: Model, noises: Noises, steps: int = STEPS, bar: float = math.inf) -> Judged | None:
        """Fit the numbers and the noise model in turns, and then enforce the constraints.

        None if the model is too large, has no value on some row, or cannot keep the constraints. A model that is far
        longer than `bar` gets less care.
        """
        found = None
        for _ in range(3):
            if not (found := self._measured(self.form.fit(model, noises, steps))):
                return None
            ratios = [new.sigma / old.sigma for new, old in zip(found.noises, noises, strict=True)]
            is_same = all(new[1::2] == old[1::2] for new, old in zip(found.noises, noises, strict=True))
            model, noises = found.model, found.noises
            if (is_same and max(ratios) < 1.3 * min(ratios)) or found.length > bar + self.form.measurements.count / 2:
                break
        if found and self.form.written.has_equations and model.is_complete and found.length < bar + _NEAR < math.inf:
            # A fit under absolute noise ignores the tail of a decay, and so never shows that the noise is relative.
            relative = self.form.measurements.relative_noise(noises)
            other = self._measured(self.form.fit(model, relative, steps)) if relative != noises else None
            found = other if other and other.length < found.length else found
        return found and self._constrained(found)

    def _applicable(self, model: Model) -> list[Constraint]:
        """The constraints whose unknowns all have a formula."""
        return [each for each in self.constraints if each.unknowns <= model.networks.keys()]

    def broken(self, model: Model) -> list[Constraint]:
        return [constraint for constraint in self._applicable(model) if not constraint.at(model).holds()]

    def with_usual_signs(self, found: Judged) -> Judged:
        """Where the form leaves signs open, as in a product: those that the constraints ask for, or else positive."""
        form, model = self.form, found.model
        arguments, owners = form.arguments(model), range(len(model.bodies) + len(model.parameters))

        def oddness(model: Model) -> float:
            signs = [np.mean(np.sign(values_at(*pair))) for pair in zip(model.bodies, arguments, strict=True)]
            leading = [body.net.terms[0].weight for body in model.networks.values()]
            return float(-np.sum(signs) + 1.8 * np.sum(model.parameters < 0) + 0.5 * np.sum(np.less(leading, 0)))

        def breach(model: Model) -> float:
            worst = [each.at(model).breaches(each.points).max() for each in self._applicable(model)]
            return round(float(np.clip(worst, 0, 10).sum()), 3)

        least = breach(model), oddness(model)
        for flipped in itertools.islice(itertools.combinations_with_replacement(owners, 2), _MOST_FLIPS):
            low, high = form.bounds(other := model.negated(flipped))
            score = breach(other), oddness(other)
            is_better = score < least and ((low <= other.numbers) & (other.numbers <= high)).all()
            if is_better and np.allclose(form.predict(other)[0], found.predicted, rtol=1e-9, atol=0, equal_nan=True):
                model, least = other, score
        if model is found.model:
            return found
        return self._measured(form.fit(self.tidied(model) or model, found.noises, 1)) or found

    def equation_slopes(self, model: Model, like: Model, weight: float) -> Array:
        """The Jacobian (numbers, points) of the constraints that are equations, with the sizes that `like` has."""
        checks = [each.at(like) for each in self.constraints if each.kind is sympy.Eq]
        if not checks or not len(model.numbers):
            return np.zeros((len(model.numbers), 0))
        # The steps must not grow where they show nothing, since a limit does not depend on most numbers.
        residuals, steps = penalty(checks, weight), np.diag(DIFFERENCE_STEP * self.form.sizes(model))
        above, below = (residuals(model, model.numbers + sign * steps)[0] for sign in (1, -1))
        return np.asarray(np.nan_to_num((above - below) / (2 * steps.diagonal()[:, None]), posinf=0, neginf=0))

    def _constrained(self, free: Judged) -> Judged | None:
        if not (applicable := self._applicable(free.model)):
            return free
        if self.is_useless(free):
            return None
        found: Judged | None = free
        for attempt, weight in enumerate(PENALTIES):
            if not found or not self.broken(found.model):
                return found
            if not attempt:
                found = self.with_usual_signs(free)
                if found is not free and not self.broken(found.model):
                    return found
                self.unconstrained = min(found, self.unconstrained or found, key=lambda each: each.length)
            checks = [constraint.at(found.model) for constraint in applicable]
            before, found = (
                found,
                self._measured(self.form.fit(found.model, free.noises, STEPS, penalty(checks, weight))),
            )
            if found and weight > PENALTIES[0] and np.array_equal(found.predicted, before.predicted):
                return None
        return None if found and self.broken(found.model) else found

    def held_by(self, constraint: Constraint, free: Judged) -> Judged | None:
        """The model, made to nearly keep a constraint where the data are."""
        check = constraint.at(free.model)
        check = check._replace(box={**check.box, **self.form.box})
        fitted = self.form.fit(free.model, free.noises, STEPS)
        # Many points break it at once, which a fit can mend only under a penalty that rises slowly.
        for weight in _GENTLE_PENALTIES:
            fitted = self.form.fit(fitted.model, free.noises, 2 * STEPS, penalty([check], weight))
        return self._measured(fitted)

    def _roundings(self, found: Judged) -> Iterator[Change[Judged]]:
        """Simple values that the data should allow (Wald's test)."""
        model, measurements = found.model, self.form.measurements
        # Differences leave a trace of information even in a direction that is open.
        variance = max(measurements.level(found.noises), 1e-3) ** 2
        if smooth := measurements.smooth:
            variance *= max(measurements.count / smooth.evidence, 1)
        covariance, numbers = pseudo_inverse(found.normal, ridge=1e-12), model.numbers
        positions = model.split(np.arange(len(numbers)))
        for unknown, body in () if self.is_out_of_time() else model.networks.items():
            for position, value, saving in body.simple_values():
                k = positions[unknown][position]
                move = value - numbers[k] if body.is_exponent[position] or not value else math.log(value / numbers[k])
                if not value and abs(constant := body.constants[position]) > 3:
                    # Inside a sine, a constant of whole periods has no effect.
                    move *= math.remainder(constant, 2 * math.pi) / constant
                if (loss := move**2 / (2 * variance * abs(covariance[k, k]))) < saving:
                    rank = loss - saving + 8 * min(abs(move), 1.5 if body.is_exponent[position] else 0.3)
                    following = covariance[k] / covariance[k, k]
                    yield rank, (k, value == 0), partial(self._with_value, found, unknown, position, value, following)

    def _with_value(self, found: Judged, unknown: int, position: int, value: float, following: Array) -> Judged | None:
        """The other numbers follow along a straight line, or along one in their logarithms if that fits better.

        Where the form leaves a scale open, the second is exact, however far it goes.
        """
        model, numbers = found.model, found.model.numbers
        k = model.split(np.arange(len(numbers)))[unknown][position]
        ways = [numbers + following * (value - numbers[k])]
        if value / numbers[k] > 0:
            is_scale = ~np.concatenate([*(body.is_exponent for body in model.networks.values()), model.parameters == 0])
            change = following * numbers[k] * math.log(value / numbers[k])
            ways.append(np.where(is_scale, numbers * np.exp(change / numbers), numbers + change))
        ways.append(np.where(np.arange(len(numbers)) == k, value, numbers))
        costs = np.nan_to_num((self.form.residuals(model, found.noises, np.array(ways)) ** 2).sum(1), nan=math.inf)
        best = ways[int(costs.argmin())]
        best[k] = value
        body = model.networks[unknown].moved(model.split(best)[unknown], fixed=position)
        return self.refit(model.moved(best).having(unknown, body), found.noises, 10)

    def refit(self, model: Model | None, noises: Noises, steps: int = STEPS) -> Judged | None:
        """`fit`, from the normal form."""
        model = model and self.tidied(model)
        return model and self.fit(model, noises, steps)

    def rounded(self, found: Judged) -> Judged:
        """Fix numbers of a complete model to simple ones, or drop their terms, while that shortens the description."""
        return shortened(found, self._roundings)

    def polished(self, found: Judged) -> Judged:
        """Numbers that were rounded while the rest of the model was held are set free, and all are rounded together."""
        found = self.rounded(self.refit(found.model, found.noises) or found)
        bodies = tuple(body.loosened(exponents=True) for body in found.model.networks.values())
        loose = found.model._replace(bodies=bodies)
        if len(loose.numbers) == len(found.model.numbers) or self.is_out_of_time():
            return found
        freed = self.fit(loose, found.noises)
        return min(found, self.rounded(freed), key=lambda each: each.length) if freed else found

    def pattern(self, found: Judged) -> Pattern | None:
        """In the residuals of any target. Outliers count, since they may be a region where the model is wrong."""
        if found.is_exact and not any(noise.outliers for noise in found.noises):
            return None
        measurements = self.form.measurements
        for target, values, noise in zip(measurements.targets, found.predicted, found.noises, strict=True):
            share = noise.sigma / target.models.spreads[noise.asinh_scale]
            if measurements.smooth and measurements.smooth.is_enough(found.description.nats, share):
                continue
            residuals = target.residuals(values[target.rows], noise._replace(outliers=()))
            chance = _FALSE_ALARMS / len(measurements.targets)
            if pattern := find_pattern(residuals, target.table.columns, [values[target.rows]], false_alarms=chance):
                return pattern
        return None
