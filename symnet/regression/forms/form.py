"""A form on its measurements: the predictions of a model, its fit, and the values that the data ask of an unknown."""

import copy
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import sympy

from symnet.compiler.solvers.implicit import ImplicitRoot
from symnet.regression.forms.bodies import Corrected, Model, Polynomial, values_at
from symnet.regression.forms.measurements import Measurements, Noises
from symnet.regression.forms.program import Program, Scope
from symnet.regression.forms.reading import Written
from symnet.regression.model import Node
from symnet.regression.table import Array, Table
from symnet.statistics.levenberg_marquardt import levenberg_marquardt

DIFFERENCE_STEP = 1e-6
# Without this damping, the error of the differences would drive a fit along any direction that the form leaves open.
_DAMPING = 1e-5
# A difference of residuals below this is mostly rounding error.
_TOO_SMALL = 1e-11
# A step of a fit takes about as long as the search takes to train this many networks.
_WORK_OF_A_STEP = 3
_MOST_POINTS = 500
# By the number of arguments: the degree of the polynomial that corrects a formula.
_DEGREES = {1: 7, 2: 4, 3: 2}

# Takes a model and vectors of its numbers. Gives further residuals, and which of those count only where negative.
Penalty = Callable[[Model, Array], tuple[Array, Array]]


class Fitted(NamedTuple):
    """`predicted` has the shape (targets, rows), and `normal` is JᵀJ for the model's numbers.

    `work` is counted in evaluations of the search.
    """

    model: Model
    predicted: Array
    normal: Array
    work: float


class Demand(NamedTuple):
    """The `values` that the data ask of an unknown at some `arguments`, as measurements with standard `errors`."""

    arguments: Array
    values: Array
    errors: Array

    @property
    def table(self) -> Table:
        return Table.of(self.arguments, self.values, (self.errors.min() / self.errors) ** 2)


def differences(function: Callable[[Array], Array], point: Array, sizes: Array, *, central: bool = False) -> Array:
    """The Jacobian (numbers, values) of a function that takes a batch of points, with steps in proportion to `sizes`.

    A number that is near 0 by chance has too small a step, so `sizes` is raised in place where a step shows nothing.
    """
    if not len(point):
        return function(point[None])[:0]
    for is_last in (False, True):
        steps = np.diag(DIFFERENCE_STEP * sizes)
        if central:
            above, below = np.split(function(point + np.vstack([steps, -steps])), 2)
        else:
            below, above = np.split(function(point + np.vstack([0 * point, steps])), [1])
        is_weak = abs(above - below).max(1, initial=0) < _TOO_SMALL
        if is_last or not (can_grow := is_weak & (sizes < 1 / DIFFERENCE_STEP)).any():
            break
        sizes[can_grow] /= DIFFERENCE_STEP
    return np.asarray(np.where(is_weak[:, None], 0, above - below) / ((1 + central) * steps.diagonal()[:, None]))


class Form:
    """The form is compiled once. Derivatives are differences, since one call evaluates a whole batch of numbers."""

    # The random starts at first, and in each later attempt.
    draws = 12, 16
    # So many evaluations with no gain confirm short formulas, even if the searches of their tables have not settled.
    patience = math.inf

    def __init__(self, written: Written, measurements: Measurements) -> None:
        self.written, self.measurements, self.names = written, measurements, list(written.unknowns)
        self.programs = list(map(Program, written.exprs))
        columns = zip(written.columns, measurements.columns, strict=True)
        self.box = {symbol: (float(column.min()), float(column.max())) for symbol, column in columns}

    def sample(self, rows: int, seed: int) -> Self:
        """The same form on at most about this many rows."""
        return self if len(self.measurements) <= rows else self.having(self.measurements.sample(rows, seed))

    def having(self, measurements: Measurements) -> Self:
        other = copy.copy(self)
        other.measurements = measurements
        return other

    def scope(self, model: Model, numbers: Array | None = None) -> Scope:
        """On the rows, for vectors of numbers (batch, numbers), or (batch, numbers, rows) if they differ by row."""
        numbers = model.numbers[None] if numbers is None else numbers
        *parts, parameters = model.split(np.moveaxis(np.atleast_3d(numbers), 1, 0))
        values = dict(zip(self.written.columns, self.measurements.columns[:, None], strict=True))
        values |= dict(zip(self.written.parameters, parameters, strict=True))
        bodies = zip(self.names, model.bodies, parts, strict=True)
        functions = {name: functools.partial(body.values, numbers=part) for name, body, part in bodies}
        return Scope(values, functions, self.box, {})

    def predict(self, model: Model, numbers: Array | None = None) -> Array:
        """(batch, targets, rows), with `numbers` as for `scope`."""
        scope = self.scope(model, numbers)
        predicted = np.empty((1 if numbers is None else len(numbers), len(self.programs), len(self.measurements)))
        for position, program in enumerate(self.programs):
            predicted[:, position] = program(scope)
        return predicted

    def solved(self, model: Model, exprs: Sequence[sympy.Expr]) -> Array:
        """The predictions of a complete model, written out as `exprs`, by the solvers that `compile` has."""
        if not any(expr.has(sympy.Integral, ImplicitRoot) for expr in self.written.exprs):
            return np.asarray(self.predict(model)[0])
        scope = self.scope(model)
        return np.vstack([Program(expr)(scope) + np.zeros((1, len(self.measurements))) for expr in exprs])

    def finished(self, model: Model, noises: Noises) -> Model:
        """A fitted model, with the digits that `solved` needs if it is to agree with the fit."""
        return model

    def elsewhere(self) -> Self:
        """On a few rows whose columns are shuffled and scaled. Only its predictions mean anything."""
        generator, measurements = np.random.default_rng(0), copy.copy(self.measurements.sample(200, 0))
        columns = generator.permuted(measurements.columns, axis=1)
        measurements.columns = columns * np.exp(generator.uniform(-1, 1, columns.shape))
        return self.having(measurements)

    def differ(self, first: Model, second: Model) -> bool:
        """Whether two models that agree on the data part elsewhere."""
        elsewhere = self.elsewhere()
        one, other = (elsewhere.predict(model)[0] for model in (first, second))
        sizes = np.hypot(np.minimum(abs(one), abs(other)), np.nanstd(self.measurements.values, axis=1, keepdims=True))
        return bool(np.mean(abs(one - other) > 0.03 * sizes) > 0.02)

    def arguments(self, model: Model) -> list[Array]:
        """For each unknown, the points (arguments, points) at which the form calls it."""
        scope, rows = self.scope(model), np.zeros(len(self.measurements))
        for program in self.programs:
            program(scope)
        points: dict[str, list[Array]] = {name: [] for name in self.names}
        for call, arguments in scope.calls.items():
            points[call.name].append(np.reshape(np.broadcast_arrays(*arguments, rows)[:-1], (len(arguments), -1)))
        return [np.hstack(each) for each in points.values()]

    def residuals(self, model: Model, noises: Noises, numbers: Array) -> Array:
        """(batch, residuals), for a batch of vectors of numbers."""
        return self.measurements.residuals(self.predict(model, numbers), noises).reshape(
            len(numbers), self.measurements.values.size
        )

    def sizes(self, model: Model) -> Array:
        """For each number, a change that is large."""
        sizes = np.maximum(abs(model.numbers), 1)
        sizes[len(sizes) - len(model.parameters) :] = np.where(model.parameters, abs(model.parameters), 1)
        return np.asarray(sizes)

    def jacobian(self, model: Model, noises: Noises) -> Array:
        """Of the residuals by the model's numbers, as (numbers, residuals)."""
        residuals = functools.partial(self.residuals, model, noises)
        slopes = differences(residuals, model.numbers, self.sizes(model), central=True)
        return np.where(np.isfinite(slopes), slopes, 0)

    def bounds(self, model: Model) -> Array:
        """The lower and the upper ones. A parameter keeps the sign that its symbol declares."""
        signs = [
            (-math.inf, 0.0) if each.is_nonpositive else (0.0 if each.is_nonnegative else -math.inf, math.inf)
            for each in self.written.parameters
        ]
        return np.reshape([(-math.inf, math.inf)] * (len(model.numbers) - len(signs)) + signs, (-1, 2)).T

    def fit(self, model: Model, noises: Noises, steps: int, penalty: Penalty | None = None) -> Fitted:
        """Fit all the numbers together, by Levenberg-Marquardt."""
        sizes, one_sided = self.sizes(model), np.zeros(0, bool)

        def signed(numbers: Array) -> Array:
            nonlocal one_sided
            residuals = self.residuals(model, noises, numbers)
            if not penalty:
                return residuals
            further, is_one_sided = penalty(model, numbers)
            one_sided = np.append(np.zeros(residuals.shape[1], bool), is_one_sided)
            return np.hstack([residuals, further])

        def residuals(points: Array, _: Any) -> Array:
            found = signed(points)
            found = np.where(one_sided & (found > 0), 0, found) if penalty else found
            return np.hstack([found, 0 * points])

        def jacobian(points: Array, _: Any) -> Array:
            slopes = differences(signed, points[0], sizes)
            damping = np.diag(_DAMPING * np.linalg.norm(slopes[:, : self.measurements.values.size], axis=1))
            # A step of a difference must not cross the bend of a penalty.
            slopes = np.where(one_sided & (signed(points) > 0), 0, slopes) if penalty else slopes
            return np.hstack([slopes, damping]).T[None]

        if not len(sizes):
            return Fitted(model, self.predict(model)[0], np.zeros((0, 0)), 1)
        lower, upper = self.bounds(model)
        limits = {"max_steps": steps, "tolerance": 0.02 / self.measurements.count, "enough": 1e-28}
        found = levenberg_marquardt(residuals, jacobian, model.numbers[None], lower=lower, upper=upper, **limits)  # type: ignore[arg-type]
        predicted = self.predict(model, found.x)[0]
        return Fitted(model.moved(found.x[0]), predicted, found.normal[0], _WORK_OF_A_STEP * (2 + int(found.steps[0])))

    def corrected(self, model: Model, unknown: int) -> Model:
        """With a polynomial added to one unknown, which is 0 until it is fitted."""
        arguments = self.arguments(model)[unknown]
        degree = _DEGREES.get(len(arguments), 1)
        while degree > 1 and 6 * math.comb(degree + len(arguments), degree) > self.measurements.count:
            degree -= 1
        return model.having(unknown, Corrected.of(model.bodies[unknown], arguments, degree))

    def effects(self, model: Model, noises: Noises, unknown: int) -> Array:
        """The derivatives (targets, rows) of the residuals by a constant that is added to an unknown."""
        body = Corrected.of(model.bodies[unknown], self.arguments(model)[unknown], 0)
        shifted = model.having(unknown, body)
        step = DIFFERENCE_STEP * (
            np.arange(len(shifted.numbers)) == shifted.split(np.arange(len(shifted.numbers)))[unknown][1]
        )
        above, below = self.residuals(shifted, noises, shifted.numbers + np.array([step, -step]))
        return np.asarray(
            (above - below).reshape(-1, len(self.measurements)) / (2 * DIFFERENCE_STEP * body.correction.size)
        )

    def demand(self, model: Model, noises: Noises, unknown: int, generator: np.random.Generator) -> Demand:
        """What the data ask of one unknown while the rest of the model is held.

        An unknown that each row calls once gets the working response of a Gauss-Newton step, as in backfitting.
        Otherwise no row tells its value at one point, so the values are those of a flexible function that was fitted.
        """
        arguments = self.arguments(model)[unknown]
        if arguments.shape[1] != len(self.measurements):
            return self.flexible_demand(model, noises, unknown, generator)
        predicted = self.predict(model)[0]
        measurements, noises = self.measurements.working(predicted, noises)
        effects = self.having(measurements).effects(model, noises, unknown)
        residuals = measurements.residuals(predicted, noises)
        information = (effects**2).sum(0)
        values = values_at(model.bodies[unknown], arguments) - (effects * residuals).sum(0) / information
        return _informative(Demand(arguments, values, measurements.level(noises) / np.sqrt(information)))

    def flexible_demand(self, model: Model, noises: Noises, unknown: int, generator: np.random.Generator) -> Demand:
        """A flexible function's error is smooth, and a search would follow it. So noise of that weight is added."""
        model = model if isinstance(model.bodies[unknown], Polynomial) else self.corrected(model, unknown)
        model, _, normal, _ = self.fit(model, noises, 20)
        body, arguments = model.bodies[unknown], self.arguments(model)[unknown]
        arguments = arguments[:, generator.permutation(arguments.shape[1])[:_MOST_POINTS]]
        own = model.split(np.arange(len(normal)))[unknown]
        values = values_at(body, arguments)

        def at_points(numbers: Array) -> Array:
            return body.values(list(arguments[:, None]), numbers.T[..., None])

        slopes = differences(at_points, body.start, np.ones(len(own)))
        variances = np.einsum("ip,ij,jp->p", slopes, pseudo_inverse(normal[np.ix_(own, own)]), slopes)
        errors = self.measurements.level(noises) * np.sqrt(abs(variances) * len(values) / len(own))
        errors = np.hypot(errors, 1e-12 * np.median(abs(values)) + 1e-300)
        return _informative(Demand(arguments, values + errors * generator.standard_normal(len(values)) / 2, errors))

    def started(self, drawn: Model, generator: np.random.Generator) -> Model:
        """A random model, made ready for its first fit."""
        return drawn

    def proposals(self, model: Model, noises: Noises, unknown: int) -> Iterable[Node]:
        """Candidates for an unknown besides those that the search of its demand finds."""
        return ()


def pseudo_inverse(normal: Array, ridge: float | None = None) -> Array:
    """Of a normal matrix, whatever the scales. With a `ridge`, what it leaves open gets a huge variance and not 0."""
    scales = np.sqrt(np.where(normal.diagonal() > 0, normal.diagonal(), 1.0))
    scaled = np.nan_to_num(normal / scales / scales[:, None], posinf=0, neginf=0)
    inverse = np.linalg.inv(scaled + ridge * np.eye(len(scaled))) if ridge else np.linalg.pinv(scaled, 1e-9, True)
    return np.asarray(inverse / scales / scales[:, None])


def _informative(demand: Demand) -> Demand:
    """Without the points that say next to nothing. Their values may be wild."""
    arguments, values, errors = demand
    kept = np.isfinite(values) & (errors > 0) & (errors < math.inf) & np.isfinite(arguments).all(0)
    if kept.any():
        kept &= errors <= np.maximum(8 * np.median(errors[kept]), 0.05 * abs(values))
    return Demand(arguments[:, kept], values[kept], errors[kept])
