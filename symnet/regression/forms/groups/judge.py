"""Gives a model's description length on all groups, and shortens it: by common numbers, simple ones and rewritings."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from symnet.regression.constants import POWERS
from symnet.regression.description_length import Description
from symnet.regression.forms.bodies import table_of
from symnet.regression.forms.constraints import Constraint, penalty
from symnet.regression.forms.groups.form import GroupedForm
from symnet.regression.forms.groups.mixed_fit import MixedFit, Summary
from symnet.regression.forms.groups.models import GroupedModel, filled
from symnet.regression.forms.groups.rewriting import rewritings, unfamiliarity
from symnet.regression.forms.groups.scatter import Scatter, best_scatter
from symnet.regression.forms.judge import PENALTIES
from symnet.regression.forms.ranking import Change, shortened
from symnet.regression.model import Evaluation, Term, total
from symnet.regression.plausibility import implausibility
from symnet.regression.simplify import simplify
from symnet.regression.table import EXACT, Array
from symnet.statistics.residuals import Pattern, find_pattern

STEPS, _ROUNDS = 20, 4
# In nats: what it costs to state that a number differs by group, and by how much.
_SPREAD = 4.0
# The estimate of a gain may be too large by this many nats.
_DOUBT = 8.0
# From noisy data, an exponent that costs more than this is simple only by chance.
_RARE_POWER = 4.5
# A model that leaves a smaller share of the degrees of freedom cannot be told from one that interpolates.
_LEAST_FREEDOM = 0.15
# In standard errors.
_CLEAR = 3.5
_GROUPS_FOR_PLAUSIBILITY, _FALSE_ALARMS = 4, 0.002


class JudgedGroups(NamedTuple):
    """A fitted model. `length` is the nats that it takes to state the formula, each group's numbers and the residuals.

    `errors` (groups, numbers) are standard errors, and `misfit` is `length` without the formula's nats.
    """

    length: float
    misfit: float
    model: GroupedModel
    description: Description
    scatter: Scatter
    predicted: Array
    summary: Summary
    errors: Array

    @property
    def is_exact(self) -> bool:
        return all(noise.sigma <= EXACT for noise in self.scatter.noises)

    @property
    def hope(self) -> float:
        """About the length once the numbers that hardly differ are common."""
        return self.length - float((_SPREAD - self.summary.gains[self.model.varies]).clip(0, _SPREAD).sum())


def _nats(model: GroupedModel) -> float:
    """Of the formula, and of saying which of its numbers differ."""
    numbers = model.template.split(model.numbers[0])
    unfamiliar = sum(
        unfamiliarity(filled(body.net, numbers[k].tolist())) for k, body in model.template.networks.items()
    )
    return model.template.description.nats + unfamiliar + _SPREAD * int(model.varies.sum())


class GroupJudge:
    """`work` counts what it has done, in evaluations. `unconstrained` is the best model that broke a constraint."""

    def __init__(self, form: GroupedForm, constraints: Sequence[Constraint], max_size: float) -> None:
        self.form, self.constraints, self._max_size = form, constraints, max_size
        self.work = 0.0
        self.unconstrained: JudgedGroups | None = None

    def on(self, form: GroupedForm) -> "GroupJudge":
        return GroupJudge(form, self.constraints, self._max_size)

    def measured(self, fit: MixedFit) -> JudgedGroups | None:
        form, model, summary, description = self.form, fit.model, fit.summary(), fit.model.template.description
        self.work, fit.work = self.work + fit.work + 4, 0.0
        freedom = form.counts.sum() - summary.used.sum() - (~model.varies).sum()
        if not freedom > max(1.5, _LEAST_FREEDOM * form.counts.sum()):
            return None
        # A weight has left the floats' range.
        if not model.numbers[:, : len(model.varies) - len(model.template.parameters)].all():
            return None
        shares = 1 - summary.used / np.maximum(form.counts, 1)
        scatter = best_scatter(
            form.measurements, form.codes, fit.predicted, shares, len(model.varies), summary.inflation
        )
        misfit = summary.nats + sum(noise.nats for noise in scatter.noises)
        length = _nats(model) + misfit
        errors = abs(fit.units) * np.sqrt(fit.variance * abs(np.einsum("gii->gi", summary.covariance)))
        found = JudgedGroups(length, misfit, model, description, scatter, fit.predicted, summary, errors)
        return found if length < math.inf else None

    def fit(self, model: GroupedModel | None, scatter: Scatter) -> JudgedGroups | None:
        """Fit the numbers and the noise model in turns. None if the model is too large or has no value on some row."""
        if not model or model.template.description.size > self._max_size:
            return None
        fit, found = MixedFit(self.form, model, scatter), None
        for _ in range(_ROUNDS):
            if not (fit.descend(STEPS) and (found := self.measured(fit))):
                return None
            if found.scatter.is_like(fit.scatter):
                return found
            scatter = fit.scatter
            fit.rescatter(found.scatter)
        # The cost of the groups' numbers is that under the fit's noise model, which matters if they are many.
        return found if found and (found.summary.inflation < 1.3 or found.scatter.scales == scatter.scales) else None

    def first_fit(self, model: GroupedModel) -> JudgedGroups | None:
        """For numbers that were fitted under no model of the noise."""
        form, predicted = self.form, self.form.predict(model)[0]
        if not np.isfinite(predicted[~np.isnan(form.measurements.values)]).all():
            return None
        shares = (1 - model.varies.sum() / form.counts).clip(0.2, 1)
        scatter = best_scatter(form.measurements, form.codes, predicted, shares, 0, 1.0)
        # A group that is still far off must not pass for a noisy one.
        noises = tuple(noise._replace(outliers=()) for noise in scatter.noises)
        return self.fit(model, Scatter(noises, np.ones_like(scatter.factors)))

    def under_other_noise(self, found: JudgedGroups) -> JudgedGroups:
        """A fit under one noise model makes the others look bad, so relative and absolute noise each get a start."""
        targets, scatter = self.form.measurements.targets, found.scatter
        for end in (min, max) if not found.is_exact else ():
            pairs = zip(targets, scatter.noises, strict=True)
            noises = tuple(noise._replace(asinh_scale=end(each.models.tables), outliers=()) for each, noise in pairs)
            if (start := Scatter(noises, np.ones_like(scatter.factors))).scales != scatter.scales:
                other = self.fit(found.model, start)
                found = other if other and other.length < found.length else found
        return found

    def broken(self, model: GroupedModel) -> list[Constraint]:
        """The constraints that fail in some group."""
        members = [model.member(group) for group in range(len(self.form) if self.constraints else 0)]
        self.work += 6 * len(members) * len(self.constraints)
        return [each for each in self.constraints if not all(each.at(member).holds() for member in members)]

    def enforce(self, fit: MixedFit) -> bool:
        """Go on with a fit until the constraints hold, and say whether they do."""
        for weight in PENALTIES:
            if not self.broken(fit.model):
                return True
            before, checks = fit.model.numbers, [constraint.at(fit.model.member(0)) for constraint in self.constraints]
            if not fit.descend(STEPS, penalty(checks, weight), learns=False):
                return False
            if weight > PENALTIES[0] and np.array_equal(before, fit.model.numbers):
                return False
        return not self.broken(fit.model)

    def finished(self, found: JudgedGroups) -> JudgedGroups | None:
        """With the constraints enforced, and with the cost of what is implausible in a few of the groups."""
        if self.broken(found.model):
            self.unconstrained = min(self.unconstrained or found, found, key=lambda each: each.length)
            fit = MixedFit(self.form, found.model, found.scatter)
            if not (fit.descend(3) and self.enforce(fit) and (kept := self.measured(fit))):
                return None
            found = kept
        groups, nats = np.argsort(-self.form.sizes, kind="stable")[:_GROUPS_FOR_PLAUSIBILITY].tolist(), 0.0
        for group in () if found.is_exact else groups:
            member = found.model.member(group)
            for unknown, arguments in enumerate(self.form.member(group).arguments(member)):
                nats += implausibility(Evaluation(member.networks[unknown].net, table_of(arguments))) / len(groups)
        return found._replace(length=found.length + nats)

    def _ties(self, found: JudgedGroups) -> Iterator[Change[JudgedGroups]]:
        model, summary = found.model, found.summary
        for k in np.flatnonzero(model.varies & (summary.gains < _SPREAD + _DOUBT)).tolist():
            yield summary.gains[k], k, partial(self.fit, model.tied(k, summary.means[k]), found.scatter)

    def tied(self, found: JudgedGroups) -> JudgedGroups:
        """Make numbers common while that shortens the description."""
        return shortened(found, self._ties)

    def _roundings(self, found: JudgedGroups, *, any_weight: bool = False) -> Iterator[Change[JudgedGroups]]:
        """Simple values that the data should allow for a common number (Wald's test)."""
        model = found.model
        positions = model.template.split(np.arange(len(model.varies)))
        for unknown, body in model.member(0).networks.items():
            for position, value, saving in body.simple_values():
                k = positions[unknown][position]
                number, error = model.numbers[0, k], found.errors[0, k]
                if model.is_exponent[k]:
                    is_simple = found.is_exact or POWERS[value] < _RARE_POWER
                else:
                    is_simple = abs(value := round(value * number, 12)) in (0, 1) or any_weight
                loss = ((value - number) / (error + 1e-9 * abs(number))) ** 2 / 2
                if is_simple and not model.varies[k] and loss < saving + 2:
                    rank = loss - saving + 4 * min(abs(value - number) / model.sizes[k], 1)
                    yield rank, k, partial(self._fixed, found, model.tied(k, value), unknown, position)

    def _fixed(self, found: JudgedGroups, model: GroupedModel, unknown: int, position: int) -> JudgedGroups | None:
        """The normal form may have fewer numbers, but more that differ. So the formula is tried as it stands too."""
        signs, nets = model.template.networks[unknown].table.column_signs, model.nets(unknown, position)
        simpler = self.fit(model.having(unknown, [simplify(net, signs) for net in nets]), found.scatter)
        is_done = (simpler and simpler.length < found.length) or not model.numbers.all()
        return simpler if is_done else self.fit(model.having(unknown, nets), found.scatter)

    def rewritten(self, found: JudgedGroups, seen: set[object]) -> Iterator[JudgedGroups]:
        """The best way so far to write a model in which all numbers differ, after each way that is tried."""
        for _ in range(2 if found.model.varies.sum() > 1 else 0):
            base = found
            for unknown in base.model.template.networks:
                for nets in zip(*map(rewritings, base.model.nets(unknown)), strict=False):
                    if (model := base.model.having(unknown, nets)) and model.key not in seen:
                        seen.add(model.key)
                        other = self.fit(model, base.scatter)
                        found = other if other and other.hope < found.hope - 0.5 else found
                        yield found
            if found is base:
                return

    def familiar(self, found: JudgedGroups) -> JudgedGroups:
        """The usual way to write a model, of those in which no more numbers differ."""
        model = found.model
        for unknown in model.template.networks:
            for nets in zip(*map(rewritings, model.nets(unknown)), strict=False):
                other = model.having(unknown, nets)
                is_plainer = other and _nats(other) < _nats(model) - 0.5 and other.varies.sum() <= model.varies.sum()
                if is_plainer and (fitted := self.fit(other, found.scatter)) and fitted.length < found.length + 1:
                    return fitted._replace(length=min(fitted.length, found.length - 0.01))
        return found

    def simplified(self, found: JudgedGroups) -> JudgedGroups:
        found = self.familiar(shortened(self.tied(found), self._roundings))
        # Otherwise a roundabout way to write an exact 2 would be shorter than a trained weight.
        return shortened(found, partial(self._roundings, any_weight=True)) if found.is_exact else found

    def with_offset(self, found: JudgedGroups) -> JudgedGroups | None:
        """With a common constant term, if that is clearly not 0.

        A small one, such as a blank, may not pay for its nats, and yet biases every group's numbers if it is left out.
        """
        model = found.model
        if found.is_exact or not self.form.form.written.is_whole or model.template.networks[0].constants.any():
            return None
        start = Term(1e-3 * float(np.nanquantile(abs(found.predicted), 0.25)))
        other = self.fit(model.having(0, [total(*net.terms, start) for net in model.nets(0)]), found.scatter)
        if not (other and (other := self.finished(other)) and other.misfit < found.misfit):
            return None
        is_clear = abs(other.model.numbers[0]) > _CLEAR * other.errors[0]
        is_kept = is_clear[other.model.template.networks[0].constants != 0].any()
        return other._replace(length=min(other.length, found.length - 0.01)) if is_kept else None

    def pattern(self, found: JudgedGroups) -> Pattern | None:
        """In the residuals of all groups together, or along a column within the groups."""
        if found.is_exact and not any(noise.outliers for noise in found.scatter.noises):
            return None
        form = self.form
        residuals = form.residuals(found.predicted, found.scatter)
        for target, values, own in zip(form.measurements.targets, found.predicted, residuals, strict=True):
            columns, codes = target.table.columns, form.codes[target.rows]
            within = [codes + column.argsort().argsort() / len(codes) for column in columns[~form.is_fixed]]
            chance = _FALSE_ALARMS / len(residuals)
            if pattern := find_pattern(own[target.rows], columns, [values[target.rows], *within], false_alarms=chance):
                return pattern
        return None
