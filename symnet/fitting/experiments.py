"""One experiment as it was recorded: its model, its table, its conditions and its doses."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import sympy

from symnet.compiler.frontend.leaves import listing
from symnet.compiler.frontend.naming import name_of
from symnet.compiler.ir.formula import Layout
from symnet.data.columns import Column, PhysicalUnit, is_name
from symnet.data.files.names import near_misses
from symnet.errors import SymnetError, SymnetTypeError, SymnetValueError, UnsupportedError
from symnet.fitting.doses import DoseInputs, Dosing, row_labels
from symnet.fitting.formula import as_sympy, by_names, check_missing, leaves_of
from symnet.fitting.measurement_errors import Names, NoiseOptions, Outputs, names_given, with_errors
from symnet.fitting.model import flat_layout
from symnet.fitting.samples import (
    SCALAR,
    Array,
    NumericColumns,
    check_measured,
    read_rows,
    with_gaps,
)
from symnet.module import Net


@dataclass(frozen=True, eq=False)
class Experiment:
    """One data set with its model. Give `fit` a list of them, or a dict by name, to fit them together.

    Parameters with the same name are shared. An option that is not given here is taken from the call of `fit`.

    Args:
        model: Text or SymPy, or a list or a dict of them for several outputs.
        data: The table, with columns by name.
        target: As for `fit`. A missing value was not measured.
        conditions: Values that some of the model's names have in this experiment: numbers, or formulas of parameters.
        output: As for `fit`.
        doses: As for `fit`.
        sigma: As for `fit`.
        x_sigma: As for `fit`.
        weights: As for `fit`.
        covariance: As for `fit`.
        trials: As for `fit`.

    >>> import symnet
    >>> low = symnet.Experiment("a*2^(-t/h)", {"t": [1, 2], "y": [2, 1]}, "y", conditions={"a": 4})
    >>> high = symnet.Experiment("a*2^(-t/h)", {"t": [3], "y": [5]}, "y")
    >>> {name: round(value, 6) for name, value in symnet.fit([low, high]).params.items()}
    {'a': 40.0, 'h': 1.0}
    """

    model: Any
    data: Any = field(repr=False)
    target: Any = field(repr=False)
    _: KW_ONLY
    conditions: Mapping[Any, Any] | None = None
    output: Any = None
    doses: Any = None
    sigma: Any = field(default=None, repr=False)
    x_sigma: Any = field(default=None, repr=False)
    weights: Any = field(default=None, repr=False)
    covariance: Any = field(default=None, repr=False)
    trials: Any = field(default=None, repr=False)


def experiments_in(given: Any) -> dict[Any, Experiment]:
    """By name or position, the experiments in `fit`'s first argument. Empty if that is a formula."""
    items = (
        given if isinstance(given, Mapping) else dict(enumerate(given if isinstance(given, list | tuple) else [given]))
    )
    found = {name: item for name, item in items.items() if isinstance(item, Experiment)}
    if found and len(found) < len(items):
        raise SymnetTypeError("the first argument mixes experiments with something else. Make each an Experiment")
    return found


@contextlib.contextmanager
def naming(experiment: Any) -> Iterator[None]:
    """Errors say which experiment they are about."""
    try:
        yield
    except SymnetError as error:
        if experiment is None:
            raise
        raise type(error)(f"in experiment {experiment!r}, {error.args[0]}") from error


@dataclass
class Source:
    """What is kept of an experiment, to tell its rows apart and to read further ones. Its name is None if it is the
    only table of the call."""

    name: Any
    # With its doses, in the container that the user gave.
    model: Any
    conditions: Mapping[str, Any]
    layout: Layout
    target_names: tuple[str, ...]
    target_units: tuple[PhysicalUnit | None, ...]
    # The inputs that its table does not give.
    constants: dict[str, float] = field(default_factory=dict)
    # The conditions that further rows cannot change, since they are parameters in some experiment.
    tied: tuple[str, ...] = ()
    # For a long table: the column that names the output, and by label the constants that choose that output.
    output: str | None = None
    choices: dict[Any, dict[str, float]] = field(default_factory=dict)
    dosings: Sequence[Dosing] = ()
    dose_inputs: DoseInputs = field(default_factory=lambda: DoseInputs(()))
    # For each fitted row: its label's position among `choices`, and its subject in each of `dosings`.
    codes: Array | None = None
    subjects: Sequence[list[Any]] = ()

    @property
    def width(self) -> int:
        return len(self.layout.parts) or 1

    def with_values(self, values: Mapping[str, Any]) -> Any:
        """The model under its conditions, with these values for other names."""

        def filled(expr: Any) -> Any:
            return by_names(by_names(expr, self.conditions), values)

        if isinstance(self.model, dict):
            return {key: filled(expr) for key, expr in self.model.items()}
        return list(map(filled, self.model)) if isinstance(self.model, list) else filled(self.model)

    def label_codes(self, columns: NumericColumns, rows: int, needed: Any = True) -> Array:
        """Each row's position among the labels of a long table."""
        assert self.output is not None
        if self.output not in columns:
            raise SymnetValueError(
                f"the data have no column {self.output!r} to say which output a row is, only {listing(columns.names)}"
            )
        return _label_codes(list(self.choices), row_labels(columns, [self.output], rows, needed), self.output, needed)

    def inputs(
        self, columns: NumericColumns, rows: int, codes: Array | None, subjects: Sequence[list[Any]]
    ) -> dict[str, Array]:
        """The inputs that are not plain columns of the table."""
        found = {name: np.full(rows, value) for name, value in self.constants.items() if name not in columns}
        for name in next(iter(self.choices.values()), ()) if codes is not None else ():
            found[name] = np.array([constants[name] for constants in self.choices.values()], float)[codes]
        schedules = []
        for dosing, own in zip(self.dosings, subjects, strict=True):
            has_own = dosing.is_inline and dosing.options.amount in columns
            schedules.append((dosing.read_schedule(columns, columns, rows) if has_own else dosing.schedule, own))
            times = found.get(dosing.time, np.broadcast_to(columns[dosing.time].numbers().ravel(), rows))
            found[dosing.time] = dosing.sampling_times(columns, times, own)
        return found | self.dose_inputs.columns(schedules, rows)

    def further_inputs(self, columns: NumericColumns, fitted: Array) -> tuple[dict[str, Array], Array | None]:
        """The same for rows to predict, with their labels' codes. `fitted` are the rows of the result that is asked."""
        if not columns.named:
            raise SymnetValueError("the data have no column names. Give them in a dict")
        if given := [name for name in self.tied if name in columns]:
            raise SymnetValueError(f"{given[0]!r} is set by the experiment's conditions. Leave that column out")
        rows = max((np.size(columns.as_given(name)) for name in columns.keys), default=1)
        codes, subjects = None, []
        if self.codes is not None:
            only = np.unique(self.codes[fitted])
            is_implied = self.output not in columns and len(only) == 1
            codes = np.repeat(only, rows) if is_implied else self.label_codes(columns, rows)
        for dosing, known in zip(self.dosings, self.subjects, strict=True):
            if dosing.time not in columns:
                raise SymnetValueError(f"the data have no column {dosing.time!r}, only {listing(columns.names)}")
            own = list(dict.fromkeys(known[row] for row in fitted))
            if all(name in columns for name in dosing.subject):
                subjects.append(row_labels(columns, dosing.subject, rows))
            elif len(own) == 1:
                subjects.append(own * rows)
            else:
                raise SymnetValueError(
                    f"the doses differ by subject, so the data need a column {listing(dosing.subject)}"
                )
            strangers = [subject for subject in dict.fromkeys(subjects[-1]) if subject not in set(known)]
            if strangers and not (dosing.is_inline and dosing.options.amount in columns):
                raise SymnetValueError(f"the doses of subject {strangers[0]!r} are not known. Use one that was fitted")
        return self.inputs(columns, rows, codes, subjects), codes


def _label_codes(keys: Sequence[Any], labels: list[Any], column: str, needed: Any) -> Array:
    """A label is a key of the model or its name. The key q(t) also answers to q."""
    known: dict[Any, int] = {str(key.func): n for n, key in enumerate(keys) if isinstance(key, sympy.Function)}
    known |= {name: n for n, key in enumerate(keys) for name in (name_of(key), key)}
    codes = np.array([known.get(label, known.get(str(label), -1)) for label in labels])
    if (bad := (codes < 0) & needed).any():
        label, names = labels[bad.argmax()], [name_of(key) for key in keys]
        guess = "".join(f"Did you mean {name!r}? " for name in list(near_misses(str(label), names))[:1])
        raise SymnetValueError(
            f"column {column!r} has {label!r} in row {bad.argmax()}, for which the model has no output. "
            f"{guess}Choose from: {listing(names)}, or drop those rows"
        )
    return np.asarray(np.maximum(codes, 0))


class Call(NamedTuple):
    """The options of `fit` that bear on how experiments are read."""

    noise: NoiseOptions
    output: Any
    doses: Any
    loss: str
    by: Sequence[Any]
    start: Mapping[str, Any]
    fixed: Mapping[str, Any]
    functions: Any
    has_priors: bool

    @property
    def declared(self) -> set[str]:
        """The names that are parameters even if there is a column of that name."""
        return {*self.start, *self.fixed}


class Reader:
    """One experiment while it is being read. `outputs` has an expression for each output, or for each label."""

    def __init__(self, name: Any, experiment: Experiment, call: Call, units: Mapping[str, PhysicalUnit | None]) -> None:
        self.name, self.call, self.target = name, call, experiment.target
        self.columns = NumericColumns(experiment.data, finite=not call.by, units=units)
        if not self.columns.named:
            raise SymnetValueError("the data have no column names. Give them in a dict")
        if isinstance(experiment.model, Net):
            raise UnsupportedError(
                "experiments, output and doses need the model as text or SymPy. Give net.to_sympy(substitute=False)"
            )
        own = NoiseOptions(*(getattr(experiment, option) for option in NoiseOptions._fields))
        if {"sigma", "weights", "covariance"}.isdisjoint(own.given):
            own = own._replace(sigma=call.noise.sigma, weights=call.noise.weights, covariance=call.noise.covariance)
        self.noise = own._replace(
            **{option: getattr(call.noise, option) for option in ("x_sigma", "trials") if option not in own.given}
        )
        self.noise.check(call.loss)
        self.target, self.successes = (
            self.columns.as_outcomes(self.target) if call.loss == "binomial" else (self.target, ())
        )
        self.conditions = self._read_conditions(experiment.conditions)
        self._read_model(as_sympy(experiment.model, call.functions), experiment.output or call.output)
        doses = call.doses if experiment.doses is None else experiment.doses
        doses = [] if doses is None else doses if isinstance(doses, list | tuple) else [doses]
        rows = len(self.measured)
        self.source.dosings = [Dosing.read(each, self.outputs, self.columns, call.by, rows) for each in doses]
        self._leave_out_doses()
        needed = self.measured.any(1)
        self.source.subjects = [row_labels(self.columns, each.subject, rows, needed) for each in self.source.dosings]
        if self.source.output is not None:
            self.source.codes = self.source.label_codes(self.columns, rows, needed)

    def _read_conditions(self, given: Any) -> dict[str, Any]:
        if not isinstance(given, Mapping | None):
            raise SymnetTypeError(f"conditions must be a dict of values by name, not a {type(given).__name__}")
        found = {}
        for name, value in ((name_of(key), value) for key, value in (given or {}).items()):
            if name in self.columns:
                raise SymnetValueError(f"{name!r} is both a condition and a column of the data. Leave out one")
            if isinstance(value, str | sympy.Basic):
                found[name] = as_sympy(value, self.call.functions)
            else:
                column = Column.of(value, f"the condition {name!r}")
                numbers = column.to(self.columns.units.setdefault(name, column.unit)).numbers()
                found[name] = None if numbers.ndim else sympy.sympify(numbers.item(), strict=True)
            is_expression = isinstance(found[name], sympy.Expr)
            if not is_expression or (found[name].is_number and not found[name].is_real):
                raise SymnetValueError(f"the condition {name!r} is {value!r}. Give one real number, or a formula")
        known = {name: value for name, value in found.items() if value.is_number}
        return {name: by_names(value, known) for name, value in found.items()}

    def _read_model(self, model: Any, output: Any) -> None:
        is_dict = isinstance(model, dict)
        if output is not None and not (is_dict and is_name(output)):
            raise SymnetTypeError(
                "output names the column that says what each row has measured. The model must then be a dict with a "
                "formula for each of its labels"
            )
        if is_dict and output is None and isinstance(self.target, Mapping):
            # Of a solution's states, an experiment may have measured only some.
            wanted = set(map(name_of, self.target))
            model = {key: expr for key, expr in model.items() if name_of(key) in wanted} or model
        self.outputs = list(model.values()) if is_dict else model if isinstance(model, list) else [model]
        if not self.outputs or not all(isinstance(expr, sympy.Expr) for expr in self.outputs):
            raise SymnetTypeError("the model must be one formula, or a flat list or dict of formulas")
        layout = SCALAR
        if output is None and isinstance(model, dict | list):
            layout = flat_layout(len(self.outputs))
            layout = (
                layout._replace(kind="dict", keys=tuple(model)) if is_dict else layout._replace(shape=(len(model),))
            )
        self.samples = read_rows((), layout, self.columns, self.target, may_have_gaps=True)
        self.source = Source(self.name, model, self.conditions, layout, self.samples.names, self.samples.target_units)
        if output is not None:
            self.source.output, self.source.choices = name_of(output), {key: {} for key in model}

    @property
    def measured(self) -> Array:
        return self.samples.measured

    def _leave_out_doses(self) -> None:
        """A row that is a dose is no measurement. Such tables have 0 or nothing for its value."""
        for dosing in self.source.dosings:
            is_dose = dosing.dose_rows(self.columns, len(self.measured))[:, None]
            if (both := is_dose & self.measured & (self.samples.target != 0)).any():
                row, output = np.argwhere(both)[0]
                raise SymnetValueError(
                    f"row {row} has both a dose and a measurement, {self.samples.target[row, output]:g}. The target of "
                    "a dose must be 0 or empty. Give a real measurement a row of its own, or give Doses a table"
                )
            self.samples = with_gaps(self.samples, is_dose | ~self.measured)

    def take_doses(self, inputs: DoseInputs, problems: Mapping[Any, Any]) -> None:
        """Put the doses into the model. Then drop the labels that no row has, if they would add parameters."""
        self.source.dose_inputs = inputs
        self.outputs = [expr.xreplace(problems) for expr in self.outputs]
        if sums := [dosing for dosing in self.source.dosings if dosing.options.into is None]:
            self.outputs = [inputs.superposed(expr, sums[0]) for expr in self.outputs]
        model = self.source.model
        keys = list(model) if isinstance(model, dict) else []
        if (codes := self.source.codes) is not None:
            seen = set(codes[self.measured[:, 0]].tolist())
            names = [set(map(name_of, expr.free_symbols)) for expr in self.outputs]
            read = {name for code in seen for name in names[code]}
            kept = [code for code, own in enumerate(names) if own <= read]
            self.outputs, keys = [self.outputs[code] for code in kept], [keys[code] for code in kept]
            self.source.codes = np.searchsorted(kept, codes).clip(0, len(kept) - 1)
            self.source.choices = {key: {} for key in keys}
        self.source.model = (
            dict(zip(keys, self.outputs, strict=True))
            if keys
            else self.outputs
            if isinstance(model, list)
            else self.outputs[0]
        )

    def read_columns(self, hidden: Collection[str], targets: Collection[str]) -> None:
        """Tell the model's inputs from its parameters, and read those inputs and the errors."""
        call, columns = self.call, self.columns
        written = leaves_of(tuple(dict.fromkeys(self.outputs)), call.functions)
        self.reads = {slot.name for slot in written} - set(hidden)
        formulas = tuple(expr for name, expr in self.conditions.items() if name in self.reads and not expr.is_number)
        slots = [slot for slot in written if slot.name in self.reads and slot.name not in self.conditions]
        slots += leaves_of(formulas, call.functions) if formulas else ()
        self.slots = {slot.name: slot for slot in slots}
        self.inputs = [slot for slot in self.slots.values() if slot.leaf in columns and slot.name not in call.declared]
        self.parameters = [slot for slot in self.slots.values() if slot not in self.inputs]
        if given := [slot.name for slot in self.inputs if slot.name in self.samples.names]:
            raise SymnetValueError(f"the model reads its own target {given[0]!r}. Give only the side that predicts it")

        named = [
            *targets,
            *self.noise.columns_named(),
            *self.noise.names_read(columns),
            *call.by,
            self.source.output or "",
        ]
        for dosing in self.source.dosings:
            named += [*dosing.subject, *names_given(vars(dosing.options))]
        used = {*map(name_of, named), *self.slots}
        missing = [slot for slot in self.parameters if slot.name not in call.declared]
        check_missing(missing, columns, list(used), reads_none=not self.inputs and len(self.slots) > 1)
        samples = read_rows(self.inputs, self.source.layout, columns, self.target, may_have_gaps=True)
        samples = with_gaps(samples, ~self.measured)
        check_measured(self.inputs, columns, samples)
        units = {name: unit for dosing in self.source.dosings for name, unit in dosing.units.items()}
        inputs = {*(slot.name for slot in self.inputs), *self.conditions}
        units |= {name: unit for name, unit in samples.input_units.items() if name in inputs}
        self.samples = with_errors(
            replace(samples, input_units=units),
            self.noise,
            call.loss,
            columns,
            self.inputs,
            Outputs(self.source.layout, list(self.source.choices), self.source.codes),
            Names(call.declared, {name for name in used if name in self.slots or name in columns}, self.conditions),
        )

    def table(self) -> dict[str, Array]:
        """The inputs by name, with a row for each row."""
        rows, found = len(self.measured), {}
        for slot, column in zip(self.inputs, self.samples.inputs, strict=True):
            shape = column.shape[column.ndim - len(slot.shape) :]
            found[slot.name] = np.broadcast_to(column.numpy().reshape(-1, *shape), (rows, *shape))
        given = self.source.inputs(self.columns, rows, self.source.codes, self.source.subjects)
        return {name: np.full(rows, value) for name, value in self.source.constants.items()} | found | given
