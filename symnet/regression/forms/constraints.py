"""Relations that a formula must keep over a whole box of its inputs: signs, slopes, curvatures, values and limits.

A fit keeps them by penalties at some points. Many more points are then checked, and each that fails joins the first,
which is the exchange method of semi-infinite programming.
"""

import copy
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import scipy.stats
import sympy
from sympy.core.function import AppliedUndef

from symnet.errors import SymnetValueError
from symnet.regression.forms.bodies import Body, Model, Polynomial, values_at
from symnet.regression.forms.form import Form, Penalty, differences
from symnet.regression.forms.program import STEPS, Program, Scope
from symnet.regression.forms.reading import calls_in
from symnet.regression.forms.relations import Relation
from symnet.regression.table import Array
from symnet.statistics.levenberg_marquardt import levenberg_marquardt

# As shares of the size of a relation's sides: what counts as kept, and how far inside an inequality a fit aims.
TOLERANCE, _AIM = 1e-7, 1e-5
# A slight breach of an inequality, and of an equation.
_SLIGHT = (0.01, 0.1)
# An equation outweighs the aim of an inequality that touches it.
_WEIGHT_OF_AN_EQUATION = 30.0
_NEWTON_STEPS = 8
_FITTED_POINTS, _CHECKED_POINTS, _MOST_POINTS = 64, 2048, 256
_ZOOMS, _ZOOMED, _NEIGHBOURS = (0.02, 2e-3, 2e-4, 2e-5, 2e-6), 8, 16


@functools.cache
def _points(dimensions: int, count: int) -> Array:
    """In the unit cube, as (dimensions, points). A breach is most often on a face, so many lie on one."""
    if dimensions < 2:
        return np.linspace(0, 1, count if dimensions else 1)[None][:dimensions]
    inside = scipy.stats.qmc.Sobol(dimensions, seed=0).random(count).T
    corners = np.array(list(itertools.islice(itertools.product((0.0, 1.0), repeat=dimensions), count // 4))).T
    return np.hstack([corners, inside[:, : count // 2], (2 * inside[:, count // 2 :] - 0.5).clip(0, 1)])


class Constraint:
    """One relation, and the points at which fits keep it. Those are in a unit cube that stands for its box."""

    def __init__(self, relation: Relation, form: Form, targets: Sequence[str]) -> None:
        self.text, self.margin, self.kind, self._given = relation
        self.form, self.targets = form, targets
        self.is_strict = self.kind in (sympy.Gt, sympy.Lt)
        self.program = Program(self.margin)
        calls = calls_in(self.margin)
        reached = {call.name for call in calls}
        for name, expr in zip(targets, form.written.exprs, strict=True):
            reached |= {call.name for call in calls_in(expr)} if name in reached else set()
        self.unknowns = {position for position, name in enumerate(form.names) if name in reached}
        self.variables = list(sympy.ordered(self.margin.free_symbols - set(form.written.parameters)))
        # A variable that is no column ranges over the values that the form gives to that argument.
        self._arguments = {
            argument: (form.names.index(call.name), position)
            for call in calls
            for position, argument in enumerate(call.args)
            if call.name in form.names and argument.is_Symbol and argument not in (*form.box, *form.written.parameters)
        }
        if absent := [v for v in self.variables if v not in (*form.box, *self._arguments, *self._given)]:
            raise SymnetValueError(
                f"the constraint {self.text!r} reads {absent[0].name!r}, which is not in the formula. "
                "Correct the name, or give its range in ranges"
            )
        self.points = _points(len(self.variables), _FITTED_POINTS)
        columns = zip(form.written.columns, form.measurements.columns, strict=True)
        self.indicators = {symbol for symbol, column in columns if ((column == 0) | (column == 1)).all()}
        # How far the differences reach from a point, in lengths of each variable.
        self.reaches: dict[sympy.Symbol, float] = {}
        for symbol, order in (pair for each in self.margin.atoms(sympy.Derivative) for pair in each.variable_count):
            self.reaches[symbol] = max(self.reaches.get(symbol, 0), 0.51 * int(order) * STEPS[order])

    def at(self, model: Model) -> "Check":
        """The box and the sizes of the functions may depend on the model."""
        form, arguments = self.form, self.form.arguments(model)
        box = dict(form.box)
        for symbol, (unknown, position) in self._arguments.items():
            box[symbol] = float(arguments[unknown][position].min()), float(arguments[unknown][position].max())
        bodies = zip(form.names, model.bodies, arguments, strict=True)
        sizes = {name: float(np.mean(abs(values_at(body, points)))) or 1.0 for name, body, points in bodies}
        sizes |= dict(zip(self.targets, np.nanmean(abs(form.measurements.values), axis=1), strict=True))
        return Check(self, model, box | self._given, sizes)


class _Recorder(NamedTuple):
    """A body that is just its one number, and that lists the arguments of its `calls`."""

    calls: list[Sequence[Array]]
    start: Array = np.ones(1)

    def values(self, arguments: Sequence[Array], numbers: Array) -> Array:
        self.calls.append(arguments)
        return np.asarray(numbers[0])


class Check(NamedTuple):
    """A constraint for one model, with the `box` of its variables and the typical `sizes` of the functions."""

    constraint: Constraint
    model: Model
    box: Mapping[Any, tuple[float, float]]
    sizes: Mapping[str, float]

    def placed(self, points: Array) -> dict[sympy.Symbol, Array]:
        """The values of the variables at points of the unit cube."""
        values = {}
        for symbol, shares in zip(self.constraint.variables, points, strict=True):
            low, high = self.box[symbol]
            along = low + (high - low) * (shares.round() if symbol in self.constraint.indicators else shares)
            if 0 < 30 * low < high:
                # A range of several decades is covered evenly in its logarithm and, at its upper end, in itself.
                along = np.where(shares < 0.5, low * (high / low / 10) ** (2 * shares), high * (1.8 * shares - 0.8))
            if reach := self.constraint.reaches.get(symbol):
                # The differences stay within the box.
                reach *= Scope({symbol: along}, {}, self.box, {}).length(symbol)
                along = np.clip(along, low + reach, high - reach)
            values[symbol] = along[None]
        return values

    def _scope(self, numbers: Array, placed: Mapping[sympy.Symbol, Array]) -> Scope:
        form = self.constraint.form
        scope = form.scope(self.model, numbers)._replace(box=self.box)
        values = {symbol: scope.values[symbol] for symbol in form.written.parameters} | dict(placed)

        def target(program: Program, arguments: list[Array]) -> Array:
            columns = dict(zip(form.written.columns, arguments, strict=True))
            return program(scope._replace(values=values | columns, calls={}))

        programs = zip(self.constraint.targets, form.programs, strict=True)
        targets = {name: functools.partial(target, program) for name, program in programs}
        return scope._replace(values=values, functions={**scope.functions, **targets})

    def _size(self, expr: Any, scope: Scope) -> Any:
        """What the expression's size would be if nothing in it cancelled."""
        if isinstance(expr, AppliedUndef):
            return self.sizes[expr.name]
        if isinstance(expr, sympy.Derivative):
            return self._size(expr.expr, scope) / math.prod(map(scope.length, expr.variables))
        if isinstance(expr, sympy.Limit | sympy.Subs | sympy.Abs):
            return self._size(expr.args[0], scope)
        if expr.is_Add or expr.is_Mul:
            return (sum if expr.is_Add else math.prod)(self._size(arg, scope) for arg in expr.args)
        if expr.is_Pow and expr.exp.is_number:
            return self._size(expr.base, scope) ** float(expr.exp)
        if expr.is_Symbol:
            return max(map(abs, self.box[expr])) if expr in self.box else 1.0
        return abs(float(expr)) if expr.is_number else 1.0

    def margins(self, numbers: Array, placed: Mapping[sympy.Symbol, Array]) -> Array:
        """(batch, ..., points), as shares of the size of the sides."""
        scope, count = self._scope(numbers, placed), max((each.size for each in placed.values()), default=1)
        size = self._size(self.constraint.margin, scope)
        margins: Array = self.constraint.program(scope) / size + np.zeros((len(numbers), count))
        return np.moveaxis(margins, -2, 0)

    def breaches(self, points: Array) -> Array:
        """By how much the model breaks the constraint at each point. Having no value breaks it."""
        margins = self.margins(self.model.numbers[None], self.placed(points)).reshape(-1, points.shape[1])
        breaches = abs(margins) if self.constraint.kind is sympy.Eq else -margins
        return np.asarray(np.where(np.isnan(breaches), math.inf, breaches).max(0))

    def pinned(self, unknown: int) -> tuple[Array, Array] | None:
        """For an equation that sets an unknown's value at some points: its arguments there, and those values."""
        if self.constraint.kind is not sympy.Eq or self.constraint.reaches:
            return None
        placed, body = self.placed(self.constraint.points), _Recorder([])
        check = self._replace(model=self.model.having(unknown, cast(Body, body)))
        count = self.constraint.points.shape[1]
        numbers = check.model.numbers[None, :, None] + np.zeros((2, 1, count))
        own = check.model.split(np.arange(numbers.shape[1]))[unknown][0]
        numbers[:, own] = size = self.sizes[self.constraint.form.names[unknown]]
        for _ in range(_NEWTON_STEPS):
            numbers[1, own], body.calls[:] = numbers[0, own] + 1e-6 * size, []
            here, beside = check.margins(numbers, placed).reshape(2, -1, count)[:, -1]
            numbers[0, own] -= here * 1e-6 * size / (beside - here)
        if len(body.calls) != 1 or not (is_solved := abs(here) < TOLERANCE).any():
            return None
        # Of the way to a limit, the nearest point will do.
        arguments = [
            np.broadcast_to(each, (*np.shape(each)[:-1], count)).reshape(-1, count)[0] for each in body.calls[0]
        ]
        return np.array(arguments)[:, is_solved], numbers[0, own, is_solved]

    def nearly_holds(self) -> bool:
        """Whether a small change of the numbers is likely to mend any breach."""
        return bool(self.breaches(self.constraint.points).max() < _SLIGHT[self.constraint.kind is sympy.Eq])

    def holds(self) -> bool:
        """Throughout the box. The worst points that it finds elsewhere than at the fitted ones join those."""
        constraint, generator = self.constraint, np.random.default_rng(0)
        breaches = self.breaches(constraint.points)
        # A strict inequality may be an equation at some points, but not at all.
        if breaches.max() > TOLERANCE or (constraint.is_strict and breaches.min() > -TOLERANCE):
            return False
        points = _points(len(constraint.points), _CHECKED_POINTS)
        for reach in _ZOOMS if len(points) else ():
            # Where a slope is steepest there may be a pole, across which the function jumps back.
            worst = points[:, np.roll(np.argsort(self.breaches(points)), _ZOOMED)[: _ZOOMED * 3 // 2]]
            around = worst.repeat(_NEIGHBOURS, axis=1)
            points = np.hstack([worst, (around + reach * generator.standard_normal(around.shape)).clip(0, 1)])
        breaches = self.breaches(points)
        if breaches.max() > TOLERANCE:
            added = constraint.points[:, _FITTED_POINTS:][:, -_MOST_POINTS:], points[:, [breaches.argmax()]]
            constraint.points = np.hstack([constraint.points[:, :_FITTED_POINTS], *added])
        return bool(breaches.max() <= TOLERANCE)


def penalty(checks: Sequence[Check], weight: float, aim: float = _AIM) -> Penalty:
    placed = [check.placed(check.constraint.points) for check in checks]

    def residuals(model: Model, numbers: Array) -> tuple[Array, Array]:
        parts, one_sided = [], []
        for check, values in zip(checks, placed, strict=True):
            margins = check._replace(model=model).margins(numbers, values)
            margins = margins.reshape(len(numbers), math.prod(margins.shape[1:]))
            is_equation = check.constraint.kind is sympy.Eq
            parts.append(margins * _WEIGHT_OF_AN_EQUATION if is_equation else margins - aim)
            one_sided.append(np.full(margins.shape[1], not is_equation))
        return weight * np.hstack(parts), np.hstack(one_sided)

    return residuals


def _can_hold(constraints: Sequence[Constraint], form: Form, model: Model) -> bool:
    """Whether polynomials for the unknowns can keep them all, with no regard for the data."""
    checks = [copy.copy(constraint).at(model) for constraint in constraints]
    for check in checks:
        check.constraint.points = _points(len(check.constraint.points), _CHECKED_POINTS // 4)
    # A strict inequality needs a margin, or else a constant would both rise and fall.
    penalties = [penalty([check], 1.0, 1e-3 * check.constraint.is_strict) for check in checks]

    def signed(numbers: Array) -> tuple[Array, Array]:
        parts = [each(model, numbers) for each in penalties]
        return np.hstack([part[0] for part in parts]), np.hstack([part[1] for part in parts])

    def residuals(points: Array, _: Any) -> Array:
        values, one_sided = signed(points)
        return np.where(one_sided & (values > 0), 0, values)

    def jacobian(points: Array, _: Any) -> Array:
        slopes = differences(lambda numbers: signed(numbers)[0], points[0], form.sizes(model))
        values, one_sided = signed(points)
        return np.where(one_sided & (values > 0), 0, slopes).T[None]

    found = levenberg_marquardt(residuals, jacobian, model.numbers[None], max_steps=100, enough=1e-10)
    return not abs(residuals(found.x, None)).max() > 5e-4


def contradiction(constraints: Sequence[Constraint], form: Form, model: Model) -> list[Constraint]:
    """Constraints that cannot all hold, none of which could be left out; or none. `model` may be any.

    A polynomial cannot do all that a formula can, so this is asked only once a search has found none that keeps them.
    """
    for unknown, arguments in enumerate(form.arguments(model)):
        degree = max(d for d in range(1, 13) if d == 1 or math.comb(d + len(arguments), d) <= 40)
        values = values_at(model.bodies[unknown], arguments)
        body = Polynomial.zero(arguments, degree).through(arguments, values, np.ones(len(values)))
        model = model.having(unknown, body) if body else model
    if _can_hold(needed := list(constraints), form, model):
        return []
    for constraint in constraints:
        if (others := [each for each in needed if each is not constraint]) and not _can_hold(others, form, model):
            needed = others
    return needed
