"""A form with one system of differential equations, fitted by collocation. No candidate is compiled."""

import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np

from symnet.errors import SymnetValueError
from symnet.fitting.formula import warn
from symnet.regression.forms.bodies import Corrected, Model, Network, Polynomial, table_of, values_at
from symnet.regression.forms.form import Fitted, Penalty
from symnet.regression.forms.measurements import Measurements, Noises
from symnet.regression.forms.odes.equations import Equations, Experiments
from symnet.regression.forms.odes.fitting import LOOSE, Fit, Stage
from symnet.regression.forms.odes.form import OdeForm
from symnet.regression.forms.odes.proposals import grown, proposals, saturating
from symnet.regression.forms.odes.system import System
from symnet.regression.forms.reading import Written
from symnet.regression.model import Node, Term, power, total
from symnet.regression.table import Array

_FEWEST_ROWS, _MOST_GROWN = 600, 8
# A start that lies this many times their span before the rows was probably not meant.
_FAR = 5
# The steps in which the states follow a change of the numbers.
_STEPS_TO_FOLLOW = 4
# A loose fit forgives more of a model's errors, and a firm one tells more terms apart.
_STAGES_TO_PROPOSE = Stage(2, 0.5), LOOSE
# The range of the logarithm of the unknowns' tightness at a start.
_FIRST_TIGHTNESS = -2.3, -0.8
# The share of the starts at which the hidden states do not simply keep their initial values, and the share of those
# at which they keep their signs.
_SCATTERED, _SIGNED = 0.6, 0.6
# The share of the starts of a form with parameters at which each unknown is a product of its arguments, and the
# chance that an argument is a factor.
_MASS_ACTION, _FACTOR = 0.5, 0.9


class CollocationForm(OdeForm):
    """A model's `state` is its trajectory, from which any model that is made from it starts."""

    draws = 3, 4

    def __init__(self, written: Written, measurements: Measurements, functions: Collection[str]) -> None:
        super().__init__(written, measurements)
        self._equations, self._functions = Equations(written), functions
        if idle := sorted(set(self.names) - self._equations.felt()):
            raise SymnetValueError(
                f"the unknown {idle[0]} has no effect on the target, since no measured state depends on the states "
                "that it drives. Measure one of those, or take it out of the form"
            )
        times, varying = self._experiments.times, self._equations.conditions
        if (
            abs(
                times[:, None] - (starts := np.unique(self._experiments.mesh.starts[~self._experiments.mesh.goes_on]))
            ).min()
            > _FAR * np.ptp(times)
            > 0
        ):
            warn(
                f"the initial values are at the time {starts[0]:g}, long before the first row at {times.min():g}. "
                "If they belong to a later time, give it to symnet.ode as start"
            )
        if len(self._experiments.keys) == len(np.unique(times)) == len(times):
            name = max(varying, key=lambda symbol: len(np.unique(self._experiments.conditions[symbol])))
            warn(
                f"{str(name)!r} differs from row to row, so each row counts as an experiment in which it is constant. "
                f"If it varies during one experiment, write symnet.interpolant(times, {name})(t) in its place"
            )

    @cached_property
    def _experiments(self) -> Experiments:
        return Experiments(self._equations, self.written, self.measurements)

    def sample(self, rows: int, seed: int) -> Self:
        """A few rows would save little, since the mesh has to follow the solution between them."""
        return super().sample(max(rows, _FEWEST_ROWS), seed)

    def having(self, measurements: Measurements) -> Self:
        other = super().having(measurements)
        if measurements.columns is not self.measurements.columns:
            vars(other).pop("_experiments", None)
        return other

    def begin(self, model: Model, noises: Noises | None = None, *, held: bool = False) -> Fit:
        """By default, under the noise of the model's last fit."""
        noises = noises or (model.state.noises if model.state else self.measurements.plain_noise())
        return Fit(System(self, self._equations, self._experiments, model), noises, held=held)

    def _nothing(self) -> Array:
        return np.full(self.measurements.values.shape, math.nan)

    def fit(self, model: Model, noises: Noises, steps: int, penalty: Penalty | None = None) -> Fitted:
        if not (fit := self.begin(model, noises)).has_values:
            return Fitted(model, self._nothing(), np.eye(len(model.numbers)), fit.system.work)
        fit.tightly(steps, penalty)
        jacobian = fit.jacobian()
        return Fitted(fit.model, fit.predicted(), jacobian @ jacobian.T, fit.system.work)

    def predict(self, model: Model, numbers: Array | None = None) -> Array:
        if numbers is not None and numbers.ndim > 2:
            # Numbers that differ by group are fitted by differences, which takes the solver's precision.
            return super().predict(model, numbers)
        predicted = []
        for each in [model] if numbers is None else map(model.moved, numbers):
            if (fit := self.begin(each, held=True)).has_values:
                fit.tightly(_STEPS_TO_FOLLOW, linear=True)
            predicted.append(fit.predicted() if fit.has_values else self._nothing())
        return np.array(predicted)

    def jacobian(self, model: Model, noises: Noises) -> Array:
        if not (fit := self.begin(model, noises, held=True)).has_values:
            return np.zeros((len(model.numbers), self.measurements.values.size))
        fit.tightly(_STEPS_TO_FOLLOW)
        return np.nan_to_num(fit.jacobian()[:, fit.path.states.size :][:, : self.measurements.values.size])

    def effects(self, model: Model, noises: Noises, unknown: int) -> Array:
        body = Corrected.of(model.bodies[unknown], self.arguments(model)[unknown], 0)
        shifted = model.having(unknown, body)
        slopes = shifted.split(self.jacobian(shifted, noises))[unknown][1]
        return np.asarray(slopes.reshape(self.measurements.values.shape) / body.correction.size)

    def arguments(self, model: Model) -> list[Array]:
        fit = self.begin(model)
        return self._spread(list(fit.system.arguments(fit.path)))

    def finished(self, model: Model, noises: Noises) -> Model:
        fit = self.begin(model, noises, held=True)
        fit.tightly(_STEPS_TO_FOLLOW)
        fit.path = replace(fit.path, free=np.arange(len(model.numbers)))
        fit.exactly()
        return fit.model

    def _proposed(self, fit: Fit, unknown: int) -> Iterator[Node]:
        path, model = fit.path, fit.system.model
        if calls := [call for call in fit.system.calls(path) if call.name == self.names[unknown]]:
            others = np.setdiff1d(path.free, model.split(path.free)[unknown])
            known = [term.factors for term in model.networks[unknown].net.terms] if unknown in model.networks else []
            yield from proposals(replace(path, free=others), fit.objective, calls, self._functions, known)

    def proposals(self, model: Model, noises: Noises, unknown: int) -> Iterator[Node]:
        fit = self.begin(model, noises)
        parents = [model.networks[unknown].net] if unknown in model.networks else []
        for stage in _STAGES_TO_PROPOSE:
            fit.loosely(stage)
            yield from (nets := list(self._proposed(fit, unknown)))
            parents += nets[:1]
        table = table_of(self.arguments(model)[unknown])
        yield from itertools.islice(saturating(table, values_at(model.bodies[unknown], table.columns)), _MOST_GROWN)
        for parent in parents:
            yield from itertools.islice(grown(parent, table), _MOST_GROWN)

    def _by_mass_action(self, model: Model, generator: np.random.Generator) -> Model:
        """A free function of time could make up for many a parameter, and would then mislead the hidden states."""
        for unknown, arguments in enumerate(self.arguments(model)):
            read = np.flatnonzero(generator.random(len(arguments)) < _FACTOR).tolist()
            size = float(values_at(model.bodies[unknown], arguments)[0] / (abs(arguments[read].prod(0)).max() or 1.0))
            net = total(Term(abs(size), tuple(map(power, read))))
            model = model.having(unknown, Network(net, table_of(np.nan_to_num(arguments))))
        return model

    def started(self, drawn: Model, generator: np.random.Generator) -> Model:
        """Each unknown is first a free function of time, which gives the hidden states a course to start from.

        It then becomes the simple term that follows that function best.
        """
        model = drawn
        for unknown, arguments in enumerate(self.arguments(drawn)):
            size = float(np.nanmedian(values_at(drawn.bodies[unknown], arguments)))
            constant = replace(Polynomial.zero(np.nan_to_num(arguments), 0), start=np.ones(1), size=size)
            model = model.having(unknown, constant)
        if len(model.parameters) and generator.random() < _MASS_ACTION:
            return self._by_mass_action(model, generator)
        tightness = 10 ** generator.uniform(*_FIRST_TIGHTNESS)
        stages = [Stage(known, tightness) for known in (tightness, math.sqrt(tightness), 1.0)]
        for unknown in generator.permutation(len(self.names)).tolist():
            if not (fit := self.begin(model)).has_values:
                return drawn
            if not model.state and generator.random() < _SCATTERED:
                fit.scatter(generator, keeps_signs=generator.random() < _SIGNED)
            for stage in stages[-1:] if model.state else stages:
                fit.loosely(stage)
            net, model = next(self._proposed(fit, unknown), None), fit.model
            body = Network(net, table_of(self.arguments(model)[unknown])) if net else drawn.bodies[unknown]
            model = model.having(unknown, body)
        return model
