"""What the user says about the noise: standard deviations, a formula for them, weights, a covariance or trials."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import sympy
from scipy.linalg import lapack

from symnet.compiler.frontend.leaves import listing
from symnet.compiler.frontend.naming import name_of
from symnet.compiler.ir.formula import Layout, Slot
from symnet.compiler.runtime.axes import is_pandas
from symnet.data.columns import Column, is_name
from symnet.data.files.names import near_misses
from symnet.errors import SymnetError, SymnetValueError, UnsupportedError
from symnet.fitting.formula import as_sympy, by_names, choice, warn
from symnet.fitting.samples import SCALAR, Array, NumericColumns, Samples, beside_target
from symnet.statistics.likelihoods import COUNT_LOSSES, ROBUST_LOSSES

LOSSES = ("linear", *COUNT_LOSSES, "negative_binomial", *ROBUST_LOSSES)
# What a formula for the noise reads besides the user's names. No name in a formula has spaces by accident.
VALUE = sympy.Symbol("the formula's value", real=True)
KNOWN_SIGMA, CASE = "the sigma given", "the number of the noise formula"
DISPERSION = sympy.Symbol("dispersion", nonnegative=True)


class NoiseOptions(NamedTuple):
    """As `fit` and `Experiment` take them."""

    sigma: Any = None
    x_sigma: Any = None
    weights: Any = None
    covariance: Any = None
    trials: Any = None

    @property
    def given(self) -> list[str]:
        return [name for name, value in self._asdict().items() if value is not None]

    def check(self, loss: str) -> None:
        """Refuse the options that do not go together."""
        if len(same := [name for name in self.given if name in ("sigma", "weights", "covariance")]) > 1:
            reason = ", as a weight is 1/σ²" if same[:2] == ["sigma", "weights"] else ""
            raise SymnetValueError(f"{same[0]} and {same[1]} say the same thing{reason}. Give only one")
        if self.trials is not None and loss != "binomial":
            raise SymnetValueError('trials is for counts of successes. Give loss="binomial" too')
        if loss not in ("linear", *ROBUST_LOSSES) and (unwanted := set(self.given) - {"trials", "weights"}):
            raise SymnetValueError(f'with loss="{loss}" the counts set their own errors. Leave out {min(unwanted)}')
        if self.covariance is not None and (loss in ROBUST_LOSSES or self.x_sigma is not None):
            other = "x_sigma" if self.x_sigma is not None else f'loss="{loss}"'
            raise UnsupportedError(f"{other} treats each row by itself, so it cannot take a covariance. Give sigma")
        if self.x_sigma is not None and self.sigma is None:
            raise SymnetValueError("x_sigma is weighed against the target's errors. Give sigma too")

    def columns_named(self) -> list[Any]:
        return [name for value in self for name in names_given(value)]

    def formulas(self, columns: NumericColumns) -> list[Any]:
        """The formulas among the values of `sigma`."""
        return [_formula(item, columns) for item in _members(self.sigma) if _is_formula(item, columns)]

    def names_read(self, columns: NumericColumns) -> set[str]:
        """The names that those formulas read."""
        return {name_of(symbol) for formula in self.formulas(columns) for symbol in formula.free_symbols}


def _members(value: Any) -> Any:
    return value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else [value]


def names_given(value: Any) -> list[Any]:
    """The columns that an option names."""
    return [item for item in _members(value) if is_name(item)]


def _is_formula(item: Any, columns: NumericColumns) -> bool:
    if is_name(item):
        return item not in columns
    return isinstance(item, sympy.Expr) and bool(item.free_symbols)


def _formula(item: Any, columns: NumericColumns) -> Any:
    try:
        formula = as_sympy(item)
    except SymnetError as error:
        known = f" (the data have {listing(columns.names)})" if columns.named else ""
        raise SymnetValueError(f"sigma names no column {item!r}{known}, and as a formula it fails: {error}") from error
    if not isinstance(formula, sympy.Expr):
        raise SymnetValueError(f"sigma must be one formula, not {item!r}. For several outputs, give a dict of them")
    return formula


class Outputs(NamedTuple):
    """How an option that has a value for each output is laid out."""

    layout: Layout
    # In a long table: the labels, and the position among them of each row's own.
    labels: Sequence[Any] = ()
    codes: Array | None = None

    def split(self, given: Any, samples: Samples, option: str) -> list[Any] | None:
        """An item for each output or label, if that is how the option was given."""
        count = samples.target.shape[1]
        if isinstance(given, list | tuple):
            is_by_output = len(given) == count > 1 and not any(map(np.ndim, given))
            is_by_output &= count != len(samples.target) or any(isinstance(i, str | sympy.Basic) for i in given)
            return list(given) if is_by_output else None
        if not isinstance(given, Mapping):
            return None
        by_name = {name_of(key): value for key, value in given.items()}
        keys = [name_of(key) for key in self.labels or self.layout.keys]
        if not self.labels and (not keys or (samples.names and set(samples.names) <= set(by_name))):
            keys = list(samples.names)
        if not self.labels and len(keys) != count:
            return None
        needed = keys if self.codes is None else [keys[code] for code in np.unique(self.codes[samples.measured[:, 0]])]
        if missing := [key for key in needed if key not in by_name]:
            raise SymnetValueError(f"{option} has nothing for the output {listing(missing)}. Give every output")
        return [by_name.get(key, 1.0) for key in keys]

    def cases(self, samples: Samples) -> Array:
        """For each value of the target, the position of its item."""
        cases = np.arange(samples.target.shape[1]) if self.codes is None else self.codes[:, None]
        return np.broadcast_to(cases, samples.target.shape)


def _table(
    given: Any, outputs: Outputs, columns: NumericColumns, samples: Samples, option: str, power: int = 1
) -> tuple[str, Array]:
    """A description and a table like the target, in the target's physical unit to that power. It is 1 in the gaps."""
    units = [
        None if not (unit and power) else unit if power == 1 else unit.power(power) for unit in samples.target_units
    ]
    measured = samples.measured
    if (items := outputs.split(given, samples, option)) is None:
        what, table = beside_target(outputs.layout, given, columns, samples.batch, units, option, samples.names)
        columns.check(table, what, measured)
        return what, np.where(measured, table, 1)
    what, table, cases = option, np.ones(measured.shape), outputs.cases(samples)
    for case, item in enumerate(items):
        named, values = beside_target(SCALAR, item, columns, samples.batch, [units[case % len(units)]], option)
        columns.check(values, named, needed := measured & (cases == case))
        table = np.where(needed, values, table)
    return what, table


def _checked_sigma(what: str, sigma: Array, option: str) -> Array:
    least = np.minimum(sigma.real, sigma.imag) if np.iscomplexobj(sigma) else sigma
    # An input may be known exactly, but a measurement with no error would outweigh all others.
    if (bad := least <= 0 if option == "sigma" else least < 0).any():
        row, output = np.argwhere(bad)[0]
        raise SymnetValueError(
            f"{option if what == option else f'{option} ({what})'} is {sigma[row, output]:g} in row {row}. "
            "A standard deviation must be positive: correct that row or drop it"
        )
    return sigma


def read_sigma(given: Any, outputs: Outputs, columns: NumericColumns, samples: Samples) -> Array:
    """Standard deviations, in a table like the target. A complex one has those of the real and the imaginary part."""
    what, table = _table(given, outputs, columns, samples, "sigma")
    if np.iscomplexobj(table):
        table = np.where(samples.measured, table, 1 + 1j)
    return _checked_sigma(what, table, "sigma")


def read_x_sigma(given: Any, slots: Sequence[Slot], columns: NumericColumns, samples: Samples) -> dict[str, Array]:
    """The inputs' standard deviations by name, with one for each row."""
    names = [slot.name for slot in slots if not slot.shape]
    if not isinstance(given, Mapping):
        if len(names) != 1:
            raise SymnetValueError(f"x_sigma must be a dict by input here. Choose from: {listing(names)}")
        given = dict.fromkeys(names, given)
    found, needed = {}, samples.measured.any(1, keepdims=True)
    for key, value in given.items():
        if (name := name_of(key)) not in names:
            raise SymnetValueError(f"x_sigma names {name!r}, which is no input. Choose from: {listing(names)}")
        units = [columns.units.get(name if columns.named else "")]
        what, table = beside_target(SCALAR, value, columns, samples.batch, units, "x_sigma")
        columns.check(table, what, needed)
        found[name] = _checked_sigma(what, np.where(needed, table, 0), "x_sigma")[:, 0]
    return found


def _weights(given: Any, outputs: Outputs, columns: NumericColumns, samples: Samples) -> Array:
    what, weights = _table(given, outputs, columns, samples, "weights", -2)
    if np.iscomplexobj(weights) or (weights < 0).any() or not weights[samples.measured].any():
        rows = np.argwhere(weights.real < 0)
        fault = f"is negative in row {rows[0][0]}" if len(rows) else "has no weight above zero, or is complex"
        raise SymnetValueError(f"{what} {fault}. A weight is 1/σ² for a row whose standard deviation is σ")
    return weights


def read_trials(given: Any, outputs: Outputs, columns: NumericColumns, samples: Samples) -> Array:
    what, trials = _table(given, outputs, columns, samples, "trials", 0)
    if (bad := (trials.real < 0) | (trials.real % 1 > 0) | (trials.imag != 0)).any():
        row, output = np.argwhere(bad)[0]
        raise SymnetValueError(f"{what} is {trials[row, output]:g} in row {row}. A number of trials is a whole number")
    return trials


def _as_counts(samples: Samples, loss: str) -> Samples:
    """Check that the target holds counts. Counts of successes become their shares of the trials."""
    target, trials = samples.target, 1 if samples.trials is None else samples.trials
    if np.iscomplexobj(target):
        raise SymnetValueError(f'loss="{loss}" is for counts, which are real. Use sigma for complex data')
    if samples.weights is not None and not np.isin(samples.weights, (0, 1)).all():
        raise SymnetValueError(
            f'with loss="{loss}" the counts set their own errors. Leave out weights, or give 0 and 1 to choose rows'
        )
    faults = {"counts cannot be negative. Fit the raw counts, with the background as a term of the formula": target < 0}
    if loss == "binomial" and samples.trials is None:
        remedy = "a yes/no target is 0 or 1. For counts of successes, give the number of trials in trials"
        faults = {remedy: (target != 0) & (target != 1) & np.isfinite(target)}
    elif loss == "binomial":
        faults = {"a count of successes lies between 0 and the number of trials": (target < 0) | (target > trials)}
        faults["with trials it counts the successes. Give whole numbers, not shares"] = (
            abs(target - target.round()) > 1e-6
        )
    for fault, bad in faults.items():
        if bad.any():
            row, output = np.argwhere(bad)[0]
            raise SymnetValueError(
                f"{samples.describe_output(output)} is {target[row, output]:g} in row {row}, but {fault}"
            )
    if samples.trials is None:
        return samples
    # No trials are no measurement.
    gaps = ~samples.measured | (trials == 0)
    return replace(samples, target=np.where(gaps, math.nan, target / trials), gaps=gaps if gaps.any() else None)


def _in_order(matrix: Any, columns: NumericColumns) -> Any:
    """A DataFrame's rows and columns are matched with the table's rows by their labels."""
    if not (is_pandas(matrix) and matrix.ndim == 2 and matrix.shape[0] == matrix.shape[1]):
        return matrix
    positions = type(matrix)(np.arange(len(matrix)), matrix.index)
    rows = columns.beside(positions, "covariance").values[:, 0].astype(int)
    # Columns that are labelled otherwise than the rows, as by their numbers, follow the rows.
    is_labelled = matrix.index.is_unique and set(matrix.columns) == set(matrix.index)
    return (matrix[matrix.index] if is_labelled else matrix).iloc[rows, rows]


def _with_covariance(given: Any, columns: NumericColumns, samples: Samples) -> Samples:
    """The covariance as standard deviations and a correlation matrix. Its rows and columns for gaps are not read."""
    measured, size = samples.measured.ravel(), samples.target.size
    if np.iscomplexobj(samples.target):
        raise UnsupportedError("covariance needs a real target. Fit the real and imaginary parts as two outputs")
    column = Column.of(_in_order(given, columns) if size == len(samples.target) else given, "covariance")
    if column.unit is not None and len(set(samples.target_units)) > 1:
        raise SymnetValueError("the outputs differ in their physical units. Give covariance as plain numbers in those")
    matrix = column.to(samples.target_units[0] and samples.target_units[0].power(2), difference=True).numbers()
    if matrix.shape != (size, size) or np.iscomplexobj(matrix):
        raise SymnetValueError(
            f"covariance has shape {matrix.shape}, but must be a real matrix of shape {(size, size)}, with a row and "
            "a column for each value of the target. Give independent errors as sigma"
        )
    matrix = np.where(measured & measured[:, None], matrix, np.eye(size))

    def place(index: Any) -> str:
        row, output = divmod(int(index), samples.target.shape[1])
        return f"row {row}" + (f" of {samples.describe_output(output)}" if size > len(samples.target) else "")

    if (bad := ~np.isfinite(matrix)).any():
        raise SymnetValueError(f"covariance is not finite for {place(bad.any(1).argmax())}. Fill it in")
    if (bad := matrix.diagonal() <= 0).any():
        raise SymnetValueError(
            f"covariance is not positive definite: it gives {place(bad.argmax())} the variance "
            f"{matrix.diagonal()[bad.argmax()]:g}. Correct that entry"
        )
    sigma = np.sqrt(matrix.diagonal())
    correlation = matrix / sigma / sigma[:, None]
    if (skew := abs(correlation - correlation.T)).max() > 1e-6:
        i, j = np.unravel_index(skew.argmax(), skew.shape)
        raise SymnetValueError(
            f"covariance is not symmetric: entry ({i}, {j}) is {matrix[i, j]:g}, but ({j}, {i}) is {matrix[j, i]:g}. "
            "Give the whole matrix"
        )
    factor, failure = lapack.dpotrf(correlation := (correlation + correlation.T) / 2, lower=True)
    # A pivot is the share of a value's variance that the earlier values leave unexplained.
    if failure or factor.diagonal().min() ** 2 < 4 * size * np.finfo(float).eps:
        raise SymnetValueError(
            f"covariance is not positive definite: given the values before it, "
            f"{place(failure - 1 if failure else factor.diagonal().argmin())} has no variance left. "
            "Correct the matrix, or add each value's own variance to its diagonal"
        )
    return replace(samples, sigma=sigma.reshape(samples.target.shape), correlation=correlation)


class Names(NamedTuple):
    """What the names in a formula for the noise may stand for, besides columns."""

    # Those that the user has given a start or a fixed value.
    declared: Collection[str]
    # Those of the model, and of the columns that the fit reads for something else.
    used: Collection[str]
    conditions: Mapping[str, Any]


def _with_value(formula: Any, output: int, columns: NumericColumns, samples: Samples, names: Names) -> Any:
    """The formula with `VALUE` for the name of its own output."""
    own = {samples.names[output % len(samples.names)]} if samples.names else set()
    if "y" not in names.declared and not (samples.names and "y" in columns) and "y" not in names.used:
        own.add("y")
    formula = by_names(formula, {**names.conditions, **dict.fromkeys(own, VALUE)})
    if others := sorted({name_of(symbol) for symbol in formula.free_symbols} & set(samples.names)):
        raise SymnetValueError(
            f"sigma for {samples.describe_output(output)} reads the output {others[0]!r}. "
            "Give a dict with a formula for each output, or write y for each output's own value"
        )
    return formula


def _check_new_names(formulas: Sequence[Any], columns: NumericColumns, samples: Samples, names: Names) -> None:
    """A new name becomes a parameter, which is wrong if it is a column's name misspelt."""
    read = {name_of(symbol) for formula in formulas for symbol in formula.free_symbols}
    spare = [name for name in columns.names if name not in {*names.used, *samples.names, *read}]
    for name in sorted(read - {*names.declared, *names.used, *names.conditions, *columns.names}):
        guess = "".join(f"Did you mean {guess!r}? " for guess in list(near_misses(name, spare))[:1])
        if spare and sympy.Symbol(name) in formulas:
            raise SymnetValueError(
                f"the data have no column {name!r} for sigma, only {listing(columns.names)}. {guess}"
                f"To fit a level of noise of that name, give start={{{name!r}: None}}"
            )
        if guess and name != "y":
            warn(f"{name!r} in sigma is fitted as a parameter. {guess}If not, name it in start")


def _with_noise_formula(
    given: Any, outputs: Outputs, columns: NumericColumns, samples: Samples, names: Names
) -> Samples:
    items = outputs.split(given, samples, "sigma") or [given] * (len(outputs.labels) or samples.target.shape[1])
    if isinstance(items[0], Mapping | list | tuple):
        raise SymnetValueError("sigma must be one formula, or have one for each output. Name the target's columns")
    formulas, cases = [], outputs.cases(samples)
    for case, item in enumerate(items):
        if _is_formula(item, columns):
            formulas.append(_with_value(_formula(item, columns), case, columns, samples, names))
        else:
            formulas.append(sympy.Symbol(KNOWN_SIGMA))
    noise, numbers = choice(formulas, CASE)
    known = [1.0 if _is_formula(item, columns) else item for item in items]
    known_by_key: Any = dict(zip(outputs.labels, known, strict=True)) if outputs.labels else known
    covariates = {CASE: np.array(numbers, float)[cases]}
    if any(formula == sympy.Symbol(KNOWN_SIGMA) for formula in formulas):
        covariates[KNOWN_SIGMA] = read_sigma(known_by_key, outputs, columns, samples)
    for name in sorted({name_of(symbol) for symbol in noise.free_symbols} - {*names.declared, *covariates}):
        if name in columns:
            with columns.unchecked():
                values = np.broadcast_to(columns.read(name).numpy().reshape(-1, 1), samples.target.shape)
            is_read = np.array([name in map(name_of, formula.free_symbols) for formula in formulas])[cases]
            columns.check(values, f"column {name!r}", needed := samples.measured & is_read)
            covariates[name] = np.where(needed | np.isfinite(values), values, 1)
    units = {name: columns.units[name] for name in covariates if name in columns}
    return replace(samples, noise=noise, covariates=covariates, input_units={**samples.input_units, **units})


def with_errors(
    samples: Samples,
    options: NoiseOptions,
    loss: str,
    columns: NumericColumns,
    slots: Sequence[Slot],
    outputs: Outputs,
    names: Names,
) -> Samples:
    """The samples with all that is known about their noise. `slots` are the inputs that were read from `columns`."""
    if formulas := options.formulas(columns):
        _check_new_names(formulas, columns, samples, names)
        if loss in ROBUST_LOSSES or options.x_sigma is not None:
            other = "x_sigma" if options.x_sigma is not None else f'loss="{loss}"'
            raise UnsupportedError(f"{other} has no likelihood by which to fit a formula for sigma. Give numbers")
        samples = _with_noise_formula(options.sigma, outputs, columns, samples, names)
    elif options.sigma is not None:
        samples = replace(samples, sigma=read_sigma(options.sigma, outputs, columns, samples))
    if options.x_sigma is not None:
        samples = replace(samples, x_sigma=read_x_sigma(options.x_sigma, slots, columns, samples))
    if options.weights is not None:
        samples = replace(samples, weights=_weights(options.weights, outputs, columns, samples))
    if options.covariance is not None:
        samples = _with_covariance(options.covariance, columns, samples)
    if options.trials is not None:
        samples = replace(samples, trials=read_trials(options.trials, outputs, columns, samples))
    return samples if loss in ("linear", *ROBUST_LOSSES) else _as_counts(samples, loss)
