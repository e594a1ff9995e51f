"""A model inside its differential equations, as the system that collocation fits."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import sympy

from symnet.regression.collocation import Path
from symnet.regression.forms.bodies import Model
from symnet.regression.forms.form import Form
from symnet.regression.forms.odes.equations import Equations, Experiments
from symnet.regression.forms.program import Scope
from symnet.regression.radau import STAGES, Mesh
from symnet.regression.table import Array

# In evaluations of the search: the work that goes with each call of the rates, and with their values.
_WORK_OF_A_CALL, _VALUES_PER_WORK = 2, 4000
# A negative value is a trace below 0 if it is less than this share of the largest.
_TRACE = 1e-4


class Call(NamedTuple):
    """A call of an unknown at the points of a mesh. `effects` are the rates' derivatives (points, states) by it."""

    name: str
    arguments: Array
    values: Array
    effects: Array


class System:
    """`compare` takes predictions (batch, targets, rows) and numbers (batch, numbers), and gives residuals.

    The first of those are the measurements', and any further ones are penalties. `work` is counted in evaluations.
    """

    compare: Callable[[Array, Array], Array]

    def __init__(self, form: Form, equations: Equations, experiments: Experiments, model: Model) -> None:
        self.form, self.equations, self.experiments, self.model = form, equations, experiments, model
        self._bounds, self.work = form.bounds(model), 0.0

    def _scope(self, numbers: Array, values: Mapping[sympy.Symbol, Any]) -> Scope:
        scope = self.form.scope(self.model, self.within_bounds(np.atleast_2d(numbers)))
        functions = {name: functools.partial(_call, function) for name, function in scope.functions.items()}
        return scope._replace(values={**scope.values, **values}, functions=functions)

    def within_bounds(self, numbers: Array) -> Array:
        """A parameter that has a sign is reflected at 0."""
        lower, upper = self._bounds
        return np.where((numbers < lower) | (numbers > upper), -numbers, numbers)

    def _states(self, states: Array) -> dict[sympy.Symbol, Array]:
        columns = np.ascontiguousarray(states.reshape(-1, *states.shape[-2:]).transpose(2, 0, 1))
        return dict(zip(self.equations.states, columns, strict=True))

    def _conditions(self, runs: Array) -> dict[sympy.Symbol, Array]:
        return {symbol: values[None, runs] for symbol, values in self.experiments.conditions.items()}

    def _along(self, mesh: Mesh, states: Array, numbers: Array) -> Scope:
        values = self._conditions(mesh.runs.repeat(STAGES)) | self._states(states)
        values |= dict.fromkeys(self.equations.shifts.values(), np.zeros((1, 1)))
        return self._scope(numbers, values | {self.equations.time: mesh.times[None]})

    def rates(self, mesh: Mesh, states: Array, numbers: Array) -> Array:
        shape = np.broadcast_shapes(states.shape, (*numbers.shape[:-1], 1, 1))
        self.work += _WORK_OF_A_CALL + math.prod(shape) / _VALUES_PER_WORK
        return _stacked(self.equations.rates(self._along(mesh, states, numbers)), shape)

    def jumps(self, numbers: Array) -> Array:
        runs = self.experiments.runs_of_jumps
        scope = self._scope(numbers, self._conditions(runs))
        shape = (*numbers.shape[:-1], len(runs), len(self.equations.states))
        kinds = np.stack([_stacked(program(scope), shape) for program in self.equations.jumps], axis=-2)
        return kinds[..., np.arange(len(runs)), self.experiments.jumps, :]

    def predicted(self, states: Array, numbers: Array) -> Array:
        """(batch, targets, rows), from the states at each measurement."""
        rows, count = len(self.form.measurements), len(self.equations.observed)
        scope = self._scope(numbers, {})
        predicted = np.empty((*np.broadcast_shapes(states.shape[:-2], numbers.shape[:-1], (1,)), count, rows))
        for target, program in enumerate(self.equations.observed):
            own = self._states(states[..., target * rows : (target + 1) * rows, :])
            predicted[:, target] = program(scope._replace(values={**scope.values, **own}))
        return predicted

    def residuals(self, states: Array, numbers: Array) -> Array:
        residuals = self.compare(self.predicted(states, numbers), self.within_bounds(np.atleast_2d(numbers)))
        return residuals if states.ndim > 2 or numbers.ndim > 1 else residuals[0]

    def arguments(self, path: Path) -> Iterator[tuple[str, Array]]:
        """The name and the arguments (arguments, points) of each call: in the rates, the jumps and the targets."""
        rows = self._states(path.measured_states[: len(self.form.measurements)])
        for programs, scope in (
            ([self.equations.rates], self._along(path.mesh, path.states, path.numbers)),
            (self.equations.jumps, self._scope(path.numbers, self._conditions(self.experiments.runs_of_jumps))),
            (self.equations.observed, self._scope(path.numbers, rows)),
        ):
            for program in programs:
                program(scope)
            yield from (
                (call.name, np.vstack(np.broadcast_arrays(*map(_cleaned, own)))) for call, own in scope.calls.items()
            )

    def calls(self, path: Path) -> list[Call]:
        """Those in the rates."""
        scope, found = self._along(path.mesh, path.states, path.numbers), []
        self.equations.rates(scope)
        for call, given in list(scope.calls.items()):
            arguments = np.vstack(np.broadcast_arrays(*map(_cleaned, given), path.mesh.times[None])[:-1])
            values = np.broadcast_to(scope.functions[call.name](list(arguments[:, None])), (1, len(path.states)))[0]
            step = 1e-6 * (float(np.median(abs(values))) or float(abs(values).max()) or 1.0)
            shifted = scope.where(self.equations.shifts[call], np.full((1, 1), step))
            changes = _stacked(self.equations.rates(shifted), path.states.shape) - path.rates
            found.append(Call(call.name, arguments, values, np.nan_to_num(changes / step, posinf=0, neginf=0)))
        return found


def _cleaned(argument: Array) -> Array:
    """An amount that is 0 may be a trace below it in a fit. Roots of it must have a value, as in the solution."""
    return np.maximum(argument, 0) if 0 < -argument.min() < _TRACE * argument.max() else argument


def _call(function: Callable[[list[Array]], Array], arguments: list[Array]) -> Array:
    return function(list(map(_cleaned, arguments)))


def _stacked(values: Array, shape: tuple[int, ...]) -> Array:
    """From what broadcasts to (batch, points, states)."""
    return np.broadcast_to(values, shape if len(shape) > 2 else (1, *shape)).reshape(shape)
