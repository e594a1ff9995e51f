"""The first models of a form, with a polynomial for each unknown: fitted from random starts, and then made flexible."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import sympy
from sympy.core.function import AppliedUndef

from symnet.regression.forms.bodies import Body, Model, Polynomial, values_at
from symnet.regression.forms.form import Form
from symnet.regression.forms.judge import Judge, Judged
from symnet.regression.forms.magnitudes import suggested
from symnet.regression.forms.reading import Written
from symnet.regression.table import Array

_ROWS, _STEPS = 120, 10
_WAVES = (sympy.sin, sympy.cos, sympy.tan, sympy.sinc, sympy.besselj, sympy.bessely, sympy.jn, sympy.airyai)
# The shares of the rows to which a wave is fitted in turn.
_SHARES = (0.1, 0.18, 0.3, 0.48, 0.72)
_DEGREES, _MOST_TERMS, _ROWS_PER_TERM = (1, 2, 3, 5, 8, 12, 18, 27), 60, 4


def _phase_columns(written: Written) -> list[int]:
    """The columns in the arguments of waves whose phase is not known."""
    waves = () if written.has_equations else sympy.Tuple(*written.exprs).atoms(*_WAVES)
    read = {symbol for wave in waves if wave.has(AppliedUndef, *written.parameters) for symbol in wave.free_symbols}
    return [position for position, symbol in enumerate(written.columns) if symbol in read]


class Starts:
    """`given` has the user's starts for some parameters, by name."""

    def __init__(self, form: Form, given: Mapping[str, float], generator: np.random.Generator) -> None:
        self._form, self._given, self._generator = form.sample(_ROWS, 0), given, generator
        self.judge, self.count = Judge(self._form), 0
        self._wide, self._phase_columns = form.sample(4 * _ROWS, 0), _phase_columns(form.written)
        measured = np.vstack([form.measurements.values, form.measurements.columns])
        self._logs = np.log([np.median(sizes[sizes > 0]) if (sizes > 0).any() else 1.0 for sizes in abs(measured)])

    def _size(self) -> float:
        """1, or a product of the typical sizes of the targets and the columns, give or take a factor of a few."""
        generator = self._generator
        powers = generator.choice((-1, 1), len(self._logs)) * (
            generator.random(len(self._logs)) < 1.3 / len(self._logs)
        )
        return math.exp(np.clip(powers @ self._logs * (generator.random() < 0.7) + generator.normal(), -600, 600))

    def _parameters(self) -> Array:
        generator, written, values = self._generator, self._form.written, {}
        for symbol in written.parameters:
            is_negative = symbol.is_nonpositive or (not symbol.is_nonnegative and generator.random() < 0.2)
            value = self._size() * (-1 if is_negative else 1) if self.count else 1.0 - 2 * bool(symbol.is_nonpositive)
            if generator.random() < 0.1 and self.count:
                # It may be a position, such as that of a peak.
                value = float(generator.choice(generator.choice(self._form.measurements.columns))) or value
            values[symbol] = value
        # Now and then the user's starts are passed over, since they may be poor.
        given = {each: self._given[each.name] for each in values if each.name in self._given and self.count % 4 != 2}
        if self.count % 2 and values and not written.has_equations:
            rows = generator.choice(self._form.measurements.columns.T, 2).tolist()
            known = [dict(zip(written.columns, row, strict=True)) | given for row in rows]
            return np.array(suggested(written.exprs, known, values, generator))
        return np.array(list((values | given).values()))

    def _polynomial(self, arguments: Array) -> Polynomial:
        """Nearly constant, or a slope of random steepness."""
        generator = self._generator
        most = min(_MOST_TERMS // 4, self._form.measurements.count // (_ROWS_PER_TERM * len(self._form.names)))
        degrees = [d for d in (1, 2, 3, 5, 8) if d == 1 or math.comb(d + len(arguments), d) <= most]
        is_exponential, logarithms = generator.random(2) < 0.4
        body = Polynomial.zero(
            arguments, generator.choice(degrees), logarithms=logarithms, is_exponential=is_exponential
        )
        start = body.start.copy()
        start[0] = not is_exponential
        start[1 : 1 + len(arguments)] = generator.normal(0, generator.choice((0.1, 0.7)), len(arguments))
        size = self._size() * (-1 if generator.random() < 0.2 else 1) if self.count else 1.0
        return replace(body, start=start, size=size)

    def draw(self) -> Model:
        """A model at random. Each unknown comes after those in its arguments, whose values set its range."""
        form = self._form
        blank = (np.zeros((len(form.written.arguments(name)), 1)) for name in form.names)
        model = Model(tuple(Polynomial.zero(arguments, 0) for arguments in blank), self._parameters())
        for unknown in range(len(form.names)):
            model = model.having(unknown, self._polynomial(np.nan_to_num(form.arguments(model)[unknown])))
        self.count += 1
        return model

    def fitted(self) -> Judged | None:
        """A random model after a short fit to a few rows. None if it has no value on some row."""
        noises = self._form.measurements.plain_noise(is_relative=self._generator.random() < 0.4)
        model = self._form.started(self.draw(), self._generator)
        if self._phase_columns and self.count % 2:
            model = self._continued(model)
        return self.judge.fit(model, noises, _STEPS, bar=-math.inf)

    def _continued(self, model: Model) -> Model:
        """Fitted to more and more rows around a random one. A fit to all at once would lose count of the periods."""
        measurements = self._wide.measurements
        ranks = measurements.columns[self._phase_columns].argsort(1).argsort(1)
        order = np.argsort(abs(ranks - ranks[:, [self._generator.integers(len(measurements))]]).max(0))
        for unknown, arguments in enumerate(self._form.arguments(model)):
            # A parabola can be trusted a little beyond its rows.
            values = values_at(model.bodies[unknown], arguments)
            parabola = Polynomial.zero(arguments, 2, logarithms=bool(self._generator.random() < 0.3))
            model = model.having(unknown, parabola.through(arguments, values, np.ones(len(values))) or parabola)
        for share in _SHARES:
            rows = order[: max(round(share * len(order)), 3 * len(model.numbers))]
            if np.isfinite(measurements.values[:, rows]).any(1).all():
                near = self._wide.having(measurements.take(rows))
                model, *_, work = near.fit(model, near.measurements.plain_noise(), _STEPS)
                self.judge.work += work
        return model


def _polynomials(found: Judged, judge: Judge, unknown: int, degree: int, *, any_kind: bool) -> Iterator[Body]:
    """Polynomials of this degree that are near the unknown's present one."""
    body, arguments = found.model.bodies[unknown], judge.form.arguments(found.model)[unknown]
    values = values_at(body, arguments)
    weights = 1 / np.hypot(values, np.median(abs(values)) + 1e-300)
    own = (bool(body.is_logarithmic.any()), body.is_exponential) if isinstance(body, Polynomial) else (False, False)
    kinds = itertools.product({False, bool((arguments > 0).all(1).any())}, (False, True)) if any_kind else [own]
    for logarithms, is_exponential in kinds:
        kind = Polynomial.zero(arguments, degree, logarithms=logarithms, is_exponential=is_exponential)
        if fitted := kind.through(arguments, values, weights):
            yield fitted


def with_positive_parameters(found: Judged, judge: Judge) -> Judged:
    """The sign of a parameter that only scales an argument is open, since a polynomial can be mirrored."""
    form = judge.form
    for position in np.flatnonzero(found.model.parameters < 0).tolist():
        model = found.model.negated([len(form.names) + position])
        pairs = zip(form.arguments(found.model), form.arguments(model), strict=True)
        for unknown, (old, new) in enumerate(pairs):
            body = found.model.bodies[unknown]
            if (
                isinstance(body, Polynomial)
                and not np.array_equal(old, new)
                and np.allclose(abs(old), abs(new), atol=0)
            ):
                kind = Polynomial.zero(new, body.degree, is_exponential=body.is_exponential)
                model = model.having(unknown, kind.through(new, values_at(body, old), np.ones(new.shape[1])) or body)
        is_allowed = not form.written.parameters[position].is_nonpositive and model.bodies != found.model.bodies
        if is_allowed and (other := judge.fit(model, found.noises)) and other.length < found.length + 1:
            found = other
    return found


def with_small_phases(found: Judged, judge: Judge) -> Judged:
    """Inside a sine, a parameter or an unknown's value at 0 is fixed only up to whole periods, or half periods."""
    form = judge.form
    if form.written.has_equations or not any(expr.has(sympy.sin, sympy.cos, sympy.tan) for expr in form.written.exprs):
        return found
    for position, value in enumerate(found.model.parameters.tolist()):
        parameters = found.model.parameters.copy()
        parameters[position] = math.remainder(value, 2 * math.pi)
        if np.allclose(form.predict(model := found.model._replace(parameters=parameters))[0], found.predicted, atol=0):
            found = found._replace(model=model)
    for unknown, arguments in enumerate(form.arguments(found.model)):
        body, weights = found.model.bodies[unknown], np.ones(arguments.shape[1])
        values = values_at(body, arguments)
        parabola = Polynomial.zero(arguments, 2).through(arguments, values, weights) or body
        at_zero = float(values_at(parabola, 0 * arguments[:, :1])[0])
        for period in (math.pi, 2 * math.pi) if isinstance(body, Polynomial) and abs(at_zero) > math.pi / 2 else ():
            kind = Polynomial.zero(arguments, getattr(body, "degree", 2) + 2)
            shifted = kind.through(arguments, values - period * round(at_zero / period), weights) or body
            other = judge.fit(found.model.having(unknown, shifted), found.noises, 5)
            if other and other.misfit < found.misfit + len(shifted.start) / 2:
                found = other._replace(length=found.length)
                break
    return found


def made_stiff(found: Judged, judge: Judge) -> Judged | None:
    """With a line for each unknown. A parameter that a flexible unknown could absorb then takes all that it can."""
    model = found.model
    for unknown in range(len(model.bodies)):
        model = model.having(
            unknown, next(_polynomials(found, judge, unknown, 1, any_kind=False), model.bodies[unknown])
        )
    return judge.fit(model, found.noises)


def made_flexible(found: Judged, judge: Judge) -> Iterator[Judged]:
    """Raise the degree of each unknown in turn, and change its kind, while that shortens the description.

    It yields the best model so far after each fit.
    """
    most = min(_MOST_TERMS, judge.form.measurements.count // _ROWS_PER_TERM)
    failures = [0] * len(found.model.bodies)
    for degree, unknown in itertools.product(_DEGREES[1:], range(len(failures))):
        count = len(judge.form.written.arguments(judge.form.names[unknown]))
        is_raised = degree > getattr(found.model.bodies[unknown], "degree", 0)
        if failures[unknown] >= 3 or math.comb(degree + count, degree) > most or found.is_exact:
            continue
        before = found
        for body in _polynomials(before, judge, unknown, degree, any_kind=degree in (2, 5) or (count > 1 < degree)):
            other = judge.fit(before.model.having(unknown, body), before.noises, 15, bar=found.length)
            found = other if other and other.length < found.length else found
            yield found
        failures[unknown] = 0 if found is not before else failures[unknown] + is_raised
    yield found


def more_flexible(found: Judged, judge: Judge) -> Judged:
    """With up to twice the degree for each polynomial, whether or not that shortens the description."""
    most = judge.form.measurements.count // (2 * len(found.model.bodies))
    for unknown, body in enumerate(found.model.bodies):
        count, own = len(judge.form.written.arguments(judge.form.names[unknown])), getattr(body, "degree", 0)
        degrees = [d for d in range(own + 1, 2 * own + 3) if math.comb(d + count, d) <= min(most, 2 * _MOST_TERMS)]
        for wider in _polynomials(found, judge, unknown, degrees[-1], any_kind=False) if degrees else ():
            found = judge.fit(found.model.having(unknown, wider), found.noises) or found
    return found
