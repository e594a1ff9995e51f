"""A dosing table as inputs of the formula: each row carries the times and amounts of its subject's doses.

So one compiled formula serves all subjects, whatever their doses. A subject with fewer doses than others has the rest
at a time that is never reached.
"""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import sympy

from symnet.compiler.frontend.leaves import listing
from symnet.compiler.frontend.naming import name_of
from symnet.compiler.solvers.ode.expression import InitialValueProblem, ODESolution
from symnet.compiler.solvers.ode.system import DEFAULT_ATOL, Dose
from symnet.data.columns import Columns, PhysicalUnit, is_name
from symnet.data.files.names import loosest
from symnet.errors import LimitError, SymnetTypeError, SymnetValueError, UnsupportedError
from symnet.fitting.formula import as_sympy, by_names
from symnet.fitting.samples import Array, NumericColumns

MOST_DOSES = 1_000
_NEVER = 1e30
# A measurement that is listed before a dose at the same time is moved back by this share of the time.
_JUST_BEFORE = 1e-11


@dataclass(frozen=True)
class Doses:
    """A dosing table for `fit`, with a row for each dose. Its fields name the table's columns.

    Args:
        amount: The amounts.
        into: The state of the model's `symnet.ode` that receives the doses, or a column with that state's name for
            each. Without it, the model is the response to one dose at time 0, and the responses are added up.
        table: The dosing table. By default the doses stand among the measurements, in the rows with an amount above 0.
        time: The times. By default, the column that is named like the model's time.
        subject: The column, or a list of them, that says whose dose or measurement a row is. By default, `fit`'s `by`.
        duration: How long each infusion lasts. A dose with 0 or none is a bolus.
        rate: The amount per unit of time of each infusion, in the place of `duration`.
        repeats: How many more times each dose is given.
        interval: The time between those repeats.
        lag: A delay of every dose, as a number or a formula that may have parameters.
        fraction: The share of every dose that arrives, in the same form.

    >>> import symnet
    >>> data = {"t": [0, 1, 2, 3, 4], "amt": [8, 0, 4, 0, 0], "c": [None, 4.0, None, 3.0, 1.5]}
    >>> result = symnet.fit("amt*2^(-t/half_life)", data, "c", doses=symnet.Doses("amt"))
    >>> round(result.params["half_life"], 6)
    1.0
    """

    amount: Any
    into: Any = None
    _: KW_ONLY
    table: Any = field(default=None, repr=False)
    time: Any = None
    subject: Any = None
    duration: Any = None
    rate: Any = None
    repeats: Any = None
    interval: Any = None
    lag: Any = 0
    fraction: Any = 1


class Route(NamedTuple):
    """Doses that act alike. With no state, their responses are added up."""

    state: str | None
    is_infusion: bool
    lag: Any
    fraction: Any


class Events(NamedTuple):
    """One subject's doses by one route, in order of time. For infusions, `sizes` is the total rate from then on."""

    times: Array
    sizes: Array


# By route and by subject.
Schedule = dict[Route, dict[Any, Events]]


def problems_in(outputs: Sequence[Any]) -> dict[Any, set[Any]]:
    """The initial value problems in some formulas, each with the times at which it is read."""
    found: dict[Any, set[Any]] = {}
    # `atoms` would walk through a problem once for each of its states.
    waiting, seen = list(outputs), set(outputs)
    while waiting:
        if isinstance(part := waiting.pop(), ODESolution):
            found.setdefault(part.args[0], set()).add(part.args[2])
        waiting += [arg for arg in part.args if arg not in seen]
        seen.update(part.args)
    return found


def _states(problem: Any) -> list[str]:
    return [variable.name for variable in problem.bound_symbols[1:]]


def _state_name(state: Any) -> str:
    return str(state.func) if isinstance(state, sympy.core.function.AppliedUndef) else name_of(state)


def row_labels(columns: Columns, names: Sequence[Any], rows: int, needed: Any = True) -> list[Any]:
    """Each row's label in some columns: a tuple if there are several, and None where one is missing."""
    found = []
    for name in names:
        codes, labels = (column := columns[name]).factorize()
        if codes.size not in (1, rows):
            raise SymnetValueError(f"{column.what} has {codes.size} rows, not {rows}. Give columns of equal length")
        codes = np.broadcast_to(codes.ravel(), rows)
        if (bad := (codes < 0) & needed).any():
            raise SymnetValueError(f"{column.what} has no value in row {bad.argmax()}. Drop that row or fill it in")
        labels = labels.astype(f"{labels.dtype.kind}8[us]") if labels.dtype.kind in "Mm" else labels
        known = [*labels.tolist(), None]
        found.append([known[code] for code in codes.tolist()])
    return found[0] if len(found) == 1 else list(zip(*found, strict=True)) if found else [()] * rows


class _Table:
    """The rows of a dosing table that are doses."""

    def __init__(self, doses: Doses, columns: NumericColumns, is_own: bool, time_unit: PhysicalUnit | None) -> None:
        self.columns, self._is_own, self._time_unit = columns, is_own, time_unit
        self._where = "the dosing table" if is_own else "the data"
        self._check_present(doses.amount)
        amounts = np.atleast_1d(columns[doses.amount].numbers())
        self.length, self.rows = len(amounts), np.flatnonzero((amounts != 0) & (is_own | ~np.isnan(amounts)))
        self.amounts = self.numbers(doses.amount, "amount")

    def _check_present(self, name: Any) -> None:
        if not is_name(name) or name not in self.columns:
            shown = repr(name_of(name)) if is_name(name) else f"for a {type(name).__name__}"
            raise SymnetValueError(
                f"Doses finds no column {shown} in {self._where}. Choose from: {listing(self.columns.names)}"
            )

    def labels(self, names: Sequence[Any]) -> list[Any]:
        for name in names:
            self._check_present(name)
        labels = row_labels(self.columns, names, self.length, np.isin(np.arange(self.length), self.rows))
        return [labels[row] for row in self.rows]

    def numbers(self, given: Any, option: str, *, missing: float = math.nan) -> Array:
        """For each dose, a column's value or one number. Only a time may be negative."""
        if is_name(given):
            self._check_present(given)
        column = self.columns.beside(missing if given is None else given, option)
        if option in ("time", "duration", "interval"):
            column = column.to(self._time_unit, difference=option != "time")
        if (values := column.numbers()).shape not in ((), (self.length,)):
            raise SymnetValueError(
                f"{column.what} has shape {values.shape}. Give one value for each row of {self._where}"
            )
        values = np.broadcast_to(np.where(np.isnan(values), missing, values), self.length)[self.rows]
        self.refuse(~np.isfinite(values), f"its {option} is missing or infinite. Fill it in")
        self.refuse((values < 0) & (option != "time"), f"its {option} is negative. Correct it")
        return values

    def refuse(self, bad: Array, fault: str) -> None:
        if bad.any():
            place = f"row {self.rows[bad.argmax()]}" + " of the dosing table" * self._is_own
            raise SymnetValueError(f"the dose in {place} cannot be given: {fault}")


def _events(times: Array, amounts: Array, durations: Array) -> Events:
    """Boluses at one time are added up, and so are the rates of infusions that overlap."""
    if not durations.any():
        distinct, places = np.unique(times, return_inverse=True)
        return Events(distinct, np.bincount(places, amounts))
    changes = np.union1d(times, ends := times + durations)
    return Events(changes, ((times <= changes[:, None]) & (changes[:, None] < ends)) @ (amounts / durations))


@dataclass(frozen=True)
class Dosing:
    """One `Doses`, read for a model. It holds no reference to the user's table."""

    options: Doses
    # Whether the doses stand among the measurements.
    is_inline: bool
    # The model's name for time, and the states that can take a dose.
    time: str
    states: tuple[str, ...]
    subject: tuple[str, ...]
    schedule: Schedule = field(default_factory=dict)
    units: Mapping[str, PhysicalUnit | None] = field(default_factory=dict)

    @staticmethod
    def read(doses: Any, outputs: Sequence[Any], data: NumericColumns, by: Sequence[Any], rows: int) -> "Dosing":
        if not isinstance(doses, Doses):
            raise SymnetTypeError(
                f"doses must say what its columns are, as symnet.Doses('amount', into=state, table=...) does. "
                f"It cannot be a {type(doses).__name__}"
            )
        if doses.duration is not None and doses.rate is not None:
            raise SymnetValueError("duration and rate say the same thing about an infusion. Give only one")
        if (doses.repeats is None) != (doses.interval is None):
            raise SymnetValueError("repeated doses need both repeats and interval")
        table = data if doses.table is None else NumericColumns(doses.table)
        problems = problems_in(outputs)
        time = _model_time(doses, problems, outputs, data, table, by)
        states = tuple(dict.fromkeys(state for problem in problems for state in _states(problem)))
        subject = tuple(map(name_of, _subject(doses, table, by, time)))
        dosing = Dosing(replace(doses, table=None), doses.table is None, time, states, subject)
        schedule = dosing.read_schedule(table, data, rows)
        _check_start(schedule, problems)
        units = {
            f"{name_of(name)} of the doses": table[name].unit for name in (doses.amount, doses.rate) if is_name(name)
        }
        return replace(dosing, schedule=schedule, units=units)

    def read_schedule(self, columns: NumericColumns, data: NumericColumns, rows: int) -> Schedule:
        doses = self.options
        table = _Table(doses, columns, not self.is_inline, data[self.time].unit)
        if len(table.rows) == rows and self.is_inline and not self.schedule:
            raise SymnetValueError(
                f"every row is a dose, since {name_of(doses.amount)!r} is above 0 in all. Give each dose a row of its "
                "own, or give Doses a table with one row for each dose"
            )
        if not len(table.rows) and not self.schedule:
            raise SymnetValueError(f"there is no dose, since no amount in column {name_of(doses.amount)!r} is above 0")
        times, subjects = table.numbers(doses.time or self.time, "time"), table.labels(self.subject)
        durations, states = table.numbers(doses.duration, "duration", missing=0), self._receivers(table)
        if doses.rate is not None:
            rates = table.numbers(doses.rate, "rate", missing=0)
            durations = table.amounts / np.where(rates > 0, rates, math.inf)
        if doses.into is None and durations.any():
            raise UnsupportedError("an infusion needs a model that is a symnet.ode, and the state that it goes into")
        self._check_subjects(table, subjects, times, states, data, rows)
        repeats = table.numbers(doses.repeats, "number of repeats", missing=0)
        intervals = table.numbers(doses.interval, "interval", missing=0)
        table.refuse((repeats % 1 > 0) | (repeats >= MOST_DOSES), f"repeats is no whole number below {MOST_DOSES:,}")
        table.refuse((repeats > 0) & (intervals == 0), "it is repeated, but has no interval. Fill that in")

        given: dict[tuple[Route, Any], list[tuple[float, float, float]]] = {}
        lag, fraction = as_sympy(doses.lag), as_sympy(doses.fraction)
        for k, (subject, state) in enumerate(zip(subjects, states, strict=True)):
            own = given.setdefault((Route(state, bool(durations[k]), lag, fraction), subject), [])
            own += [(times[k] + n * intervals[k], table.amounts[k], durations[k]) for n in range(int(repeats[k]) + 1)]
        schedule: Schedule = {}
        for (route, subject), own in given.items():
            if len(own) > MOST_DOSES:
                raise LimitError(
                    f"{len(own):,} doses for one subject are past the limit of {MOST_DOSES:,}. Drop early ones"
                )
            schedule.setdefault(route, {})[subject] = _events(*np.array(own).T)
        return schedule

    def _receivers(self, table: _Table) -> list[Any]:
        """The state that takes each dose."""
        if (into := self.options.into) is None:
            return [None] * len(table.rows)
        if _state_name(into) in self.states:
            return [_state_name(into)] * len(table.rows)
        if not is_name(into) or into not in table.columns:
            raise SymnetValueError(
                f"the doses go into {name_of(into)!r}, which is neither a column nor a state of a symnet.ode in the "
                f"model. Its states are: {listing(self.states)}"
            )
        states = [str(label) for label in table.labels([into])]
        if (unknown := ~np.isin(states, self.states)).any():
            table.refuse(unknown, f"{states[unknown.argmax()]!r} is no state. Choose from: {listing(self.states)}")
        return states

    def _check_subjects(
        self, table: _Table, subjects: list[Any], times: Array, states: list[Any], data: NumericColumns, rows: int
    ) -> None:
        if self.subject:
            if absent := [name for name in self.subject if name not in data]:
                raise SymnetValueError(f"the doses are by subject, but the data have no column {absent[0]!r}. Add it")
            if self.schedule:
                return
            labels = zip(row_labels(data, self.subject, rows, False), self.dose_rows(data, rows), strict=True)
            known = dict.fromkeys(label for label, is_dose in labels if not is_dose)
            if (unknown := np.array([subject not in known for subject in subjects], bool)).any():
                table.refuse(
                    unknown,
                    f"no subject {subjects[unknown.argmax()]!r} was measured, only {listing(list(map(repr, known)))}. "
                    "Correct the label, or drop the dose",
                )
            dosed = {loosest(label): label for label in subjects if isinstance(label, str)}
            for label in set(known).difference(subjects):
                if isinstance(label, str) and loosest(label) in dosed:
                    raise SymnetValueError(
                        f"subject {label!r} has no dose, but {dosed[loosest(label)]!r} has. If they are one, spell "
                        "them alike. If not, rename one"
                    )
        elif self.options.subject is None:
            # The doses of several subjects would all be given to everybody.
            is_first = np.zeros(len(times), bool)
            is_first[np.unique([f"{state} {time!r}" for state, time in zip(states, times, strict=True)], True)[1]] = (
                True
            )
            remedy = "If the doses are those of several subjects, name their column in subject. If not, give subject=[]"
            table.refuse(
                ~is_first | (np.diff(times, prepend=-math.inf) < 0), f"its time repeats or goes back. {remedy}"
            )

    def dose_rows(self, data: NumericColumns, rows: int) -> Array:
        """Which rows of the data are doses."""
        if not (self.is_inline and self.options.amount in data):
            return np.zeros(rows, bool)
        return np.broadcast_to(data[self.options.amount].numbers() > 0, rows)

    def sampling_times(self, data: NumericColumns, times: Array, subjects: list[Any]) -> Array:
        """The rows' times. A measurement that is listed before a dose at the same time is taken just before it."""
        is_dose, later, times = self.dose_rows(data, len(times)), set(), times.copy()
        for row in range(len(times) - 1, -1, -1) if is_dose.any() else ():
            if is_dose[row]:
                later.add((subjects[row], times[row]))
            elif (subjects[row], times[row]) in later:
                times[row] -= _JUST_BEFORE * (abs(times[row]) or 1e-20)
        return times


def _model_time(
    doses: Doses, problems: Mapping[Any, set[Any]], outputs: Sequence[Any], data: Columns, table: Columns, by: Any
) -> str:
    if doses.into is not None and not problems:
        raise SymnetValueError(
            f"the doses go into {name_of(doses.into)!r}, but the model holds no symnet.ode. For a formula of the "
            "response to one dose, leave out into"
        )
    if doses.into is None and problems:
        states = [state for problem in problems for state in _states(problem)]
        raise SymnetValueError(f"Doses needs into, the state that receives the doses. Choose from: {listing(states)}")
    read = [symbol for times in problems.values() for time in times for symbol in time.free_symbols]
    read = read or [symbol for output in outputs for symbol in output.free_symbols if symbol in table]
    others = {name_of(name) for name in (doses.amount, *by) if is_name(name)}
    names = sorted({name_of(symbol) for symbol in read if symbol in data} - others)
    if is_name(doses.time) and name_of(doses.time) in names:
        return name_of(doses.time)
    if len(names) != 1:
        raise SymnetValueError(
            f"the model's time must be one column of the data, but it could be {listing(names)}. "
            "Name the model's time after its column, and give that name as the time of Doses"
        )
    return names[0]


def _subject(doses: Doses, table: Columns, by: Sequence[Any], time: str) -> Sequence[Any]:
    if doses.subject is not None:
        return [doses.subject] if is_name(doses.subject) else list(doses.subject)
    options = (doses.amount, doses.into, doses.time or time, doses.duration, doses.rate, doses.repeats, doses.interval)
    spare = set(table.names) - {name_of(name) for name in options if is_name(name)}
    # A table with no other column is one regimen for all groups.
    return [name for name in by if name in table] or (by if spare else ())


def _check_start(schedule: Schedule, problems: Collection[Any]) -> None:
    for route, by_subject in schedule.items():
        first = min(events.times[0] for events in by_subject.values())
        for problem in problems:
            if route.state in _states(problem) and (early := problem.args[4] - first - route.lag).is_positive:
                raise SymnetValueError(
                    f"a dose at time {first:g} comes {float(early):g} before the start of the model, and would be "
                    f"lost. Give symnet.ode a start of {first:g}"
                )


class DoseInputs:
    """The inputs that carry the doses of all experiments: so many times and sizes for each route."""

    def __init__(self, dosings: Sequence[Dosing]) -> None:
        self.counts: dict[Route, int] = {}
        for route, by_subject in (item for dosing in dosings for item in dosing.schedule.items()):
            self.counts[route] = max(self.counts.get(route, 0), *(len(events.times) for events in by_subject.values()))

    def names(self, route: Route) -> tuple[list[str], list[str]]:
        position = list(self.counts).index(route)
        doses = [f"dose {n + 1}" + f" by route {position + 1}" * bool(position) for n in range(self.counts[route])]
        return [f"the time of {dose}" for dose in doses], [f"the size of {dose}" for dose in doses]

    @property
    def all_names(self) -> set[str]:
        return {name for route in self.counts for names in self.names(route) for name in names}

    def columns(self, given: Sequence[tuple[Schedule, list[Any]]], rows: int) -> dict[str, Array]:
        """The inputs' values, from schedules that each come with the subject of every row."""
        for route in (route for schedule, _ in given for route in schedule if route not in self.counts):
            raise SymnetValueError(f"the fit had no such doses into {route.state!r}. Fit with one of them in the table")
        found: dict[str, Array] = {}
        for route, count in self.counts.items():
            times, sizes = np.full((count, rows), _NEVER), np.zeros((count, rows))
            for schedule, subjects in given:
                by_subject = schedule.get(route, {})
                numbers = {subject: number for number, subject in enumerate(by_subject)}
                codes = np.array([numbers.get(subject, -1) for subject in subjects])
                table = np.stack([np.full((count, len(numbers) + 1), _NEVER), np.zeros((count, len(numbers) + 1))])
                for number, events in enumerate(by_subject.values()):
                    if len(events.times) > count:
                        raise SymnetValueError(
                            f"a subject has more doses than any that was fitted ({count}). To simulate them, give "
                            "them to symnet.ode as doses"
                        )
                    table[:, : len(events.times), number] = events
                if ((codes >= 0) & (times[0] < _NEVER)).any():
                    raise SymnetValueError(f"two Doses give one subject doses into {route.state!r}. Join their tables")
                times, sizes = np.where(codes >= 0, table[:, :, codes], [times, sizes])
            for names, values in zip(self.names(route), (times, sizes), strict=True):
                found |= dict(zip(names, values, strict=True))
        return found

    def _symbols(self, route: Route) -> list[list[Any]]:
        return [[sympy.Symbol(name, real=True) for name in names] for names in self.names(route)]

    def dosed_problem(self, problem: Any) -> Any:
        """The problem with a dose for each route into one of its states.

        An infusion's rate is a further state, which holds still between the times at which the doses set it.
        """
        variables, (rhs, events, doses), settings = problem.bound_symbols, problem.equations, problem.settings
        states, rhs, initial, changes = _states(problem), list(rhs), list(problem.args[5]), []
        for route in (route for route in self.counts if route.state in states):
            (times, sizes), state = self._symbols(route), states.index(route.state or "")
            # One guard serves all the doses of a route. Which of them is due is told by the clock.
            middles = [(earlier + later) / 2 + route.lag for earlier, later in itertools.pairwise(times)]
            conditions = [*(sympy.Lt(variables[0], middle, evaluate=False) for middle in middles), True]
            size = route.fraction * sympy.Piecewise(*zip(sizes, conditions, strict=True), evaluate=len(sizes) == 1)
            if route.is_infusion:
                index = 1 + max(variable.dummy_index for variable in variables)
                variables.append(rate := sympy.Dummy(f"infusion into {route.state}", dummy_index=index, real=True))
                rhs[state] += rate
                rhs, initial = [*rhs, sympy.S.Zero], [*initial, sympy.S.Zero]
                state, size = len(rhs) - 1, size - rate
            changes.append(([time + route.lag for time in times], state, size))
        if not changes:
            return problem
        rates, zero = variables[1 + len(states) :], sympy.S.Zero
        events = [event._replace(after=[*event.after, *rates] if event.after else ()) for event in events]
        doses = [Dose(dose.times, [*dose.amounts, *[zero] * len(rates)]) for dose in doses]
        doses += [
            Dose(times, [size if i == state else zero for i in range(len(rhs))]) for times, state, size in changes
        ]
        settings = settings._replace(
            atol=settings.atol + (DEFAULT_ATOL,) * len(rates), origins=settings.origins + (-1,) * len(rates)
        )
        equations = problem.equations._replace(rhs=rhs, events=events, doses=doses)
        return InitialValueProblem.of(variables, equations, problem.args[4], initial, settings)

    def superposed(self, response: Any, dosing: Dosing) -> Any:
        """The sum of the responses to all doses, each from its own time on. The model must be linear for that."""
        amount = name_of(dosing.options.amount)
        symbols = {name_of(symbol): symbol for symbol in response.free_symbols}
        if amount not in symbols or response.subs(symbols[amount], 0) != 0 or response.diff(symbols[amount], 2) != 0:
            raise SymnetValueError(
                f"without into, the model is the response to one dose, and must be proportional to {amount!r}, since "
                "the responses are added up. For any other model, use symnet.ode and give into"
            )
        terms, now = [], symbols.get(dosing.time, sympy.Symbol(dosing.time))
        for route in (route for route in self.counts if route.state is None):
            for time, size in zip(*self._symbols(route), strict=True):
                has_begun = sympy.Ge(since := now - time - route.lag, 0, evaluate=False)
                since = sympy.Piecewise((since, has_begun), (0, True), evaluate=False)
                value = by_names(response, {dosing.time: since, amount: route.fraction * size})
                terms.append(sympy.Piecewise((value, has_begun), (0, True), evaluate=False))
        return sympy.Add(*terms)
