"""A user's table as columns of numbers: categories become indicators, dates become days, and gaps drop their rows."""

import contextlib
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np
import sympy

from symnet.compiler.frontend.leaves import listing
from symnet.compiler.frontend.naming import name_of
from symnet.compiler.runtime.axes import is_pandas
from symnet.data.columns import Column, Columns, PhysicalUnit, is_name
from symnet.errors import SymnetTypeError, SymnetValueError
from symnet.regression.table import Array

_SECONDS_IN = {"days": 86400.0, "hours": 3600.0, "seconds": 1.0}
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?)?")
_LOCAL_DATE = re.compile(r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}")
_LOCAL_FORMATS = ("%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d.%m.%Y", "%Y/%m/%d")
_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")
_IDENTIFIER = re.compile(r"(?i:(.*[_ .])?id|index|row([_ ]?(names?|number))?|unnamed: 0)|.*[a-z]I[Dd]")
# Only the commonest levels of a category get an indicator. The others share the baseline.
_MOST_LEVELS = 100


class Input(NamedTuple):
    """One of the user's columns, and the `symbols` that stand for it in a formula.

    A category has a symbol for each level in `marked`, which is 1 on that level's rows and 0 elsewhere. A date or a
    duration is counted in `step`s, a date from `origin`, which is in seconds since 1970.
    """

    name: str
    kind: str
    symbols: tuple[sympy.Symbol, ...]
    levels: tuple[Any, ...] = ()
    marked: tuple[Any, ...] = ()
    origin: float = 0.0
    step: str = "seconds"

    def encode(self, column: Column) -> Array:
        """A row for each symbol, with NaN where the cell is missing."""
        if self.kind == "category":
            codes, labels = column.factorize()
            if unseen := [label for label in labels.tolist() if label not in self.levels]:
                raise SymnetValueError(
                    f"{column.what} has the level {unseen[0]!r}, which the formula was not fitted to. It knows "
                    f"{listing([repr(level) for level in self.levels])}. Drop those rows, or search again with them"
                )
            marks = [[label == level for label in labels.tolist()] + [math.nan] for level in self.marked]
            return np.array(marks, float)[:, codes]
        if self.kind not in ("date", "duration"):
            return _real_numbers(column)[None]
        if column.kind != self.kind and not column.missing.all():
            raise SymnetTypeError(f"{column.what} held {self.kind}s when the formula was found. Give {self.kind}s")
        return ((column.values - self.origin) / _SECONDS_IN[self.step])[None]

    def legend(self, used: Collection[sympy.Symbol]) -> str:
        """What the symbols that are `used` mean, where that is not plain."""
        if self.kind == "category":
            symbol, level = next(pair for pair in zip(self.symbols, self.marked, strict=True) if pair[0] in used)
            others = ", and likewise for the other levels" * (len(set(used) & set(self.symbols)) > 1)
            return f"{symbol} is 1 where {self.name} is {level!r} and 0 elsewhere{others}"
        since = str(np.datetime64(int(self.origin), "s")).removesuffix("T00:00:00")
        legends = {"date": f"{self.name} is in {self.step} since {since}", "duration": f"{self.name} is in {self.step}"}
        return legends.get(self.kind, "")


@dataclass(frozen=True)
class Schema:
    """How a table is read, so that new rows are read in the same way. It holds no rows.

    `positions` are the names of an array's columns, in order. `units` are the physical units that columns came with.
    """

    inputs: tuple[Input, ...]
    positions: tuple[str, ...]
    units: Mapping[str, PhysicalUnit | None]
    target_name: str

    @property
    def symbols(self) -> list[sympy.Symbol]:
        return [symbol for each in self.inputs for symbol in each.symbols]

    def named(self, target_name: str) -> "Schema":
        return replace(self, target_name=target_name)

    def reading(self, symbols: Collection[sympy.Symbol]) -> list[Input]:
        return [each for each in self.inputs if any(symbol in symbols for symbol in each.symbols)]

    def encode(self, data: Any, symbols: Sequence[sympy.Symbol]) -> Array:
        """A row for each of `symbols`. Only the columns that they stand for need be in a table with names."""
        inputs = self.reading(symbols)
        if is_pandas(data) and data.ndim == 1 and inputs and {each.name for each in inputs} <= set(data.index):
            # One row of a DataFrame.
            data = {name: [cell] for name, cell in data.items()}
        table = Columns(data, units=self.units)
        if not table.named:
            columns = _by_position(table, self.positions)
        else:
            present = [name for name in self.positions if name in table] or table.names
            columns = {name: table[name] for name in [each.name for each in inputs] or present[:1]}
        rows = math.prod(shape := _common_shape(list(columns.values())))
        values: dict[sympy.Symbol, Array] = {}
        for each in inputs:
            values.update(zip(each.symbols, _rows(each.encode(_with_dates(columns[each.name])), shape), strict=True))
        return np.reshape([values[symbol] for symbol in symbols], (len(symbols), rows))


class Dataset(NamedTuple):
    """`columns` has a row for each symbol of the schema, and a missing cell is NaN.

    `weights` are 1/σ², and `has_sigma` says that their scale counts. `complete` marks the rows with no missing cell.
    `notes` say what was left out. `classes` are what 0 and 1 stand for in a yes/no target that was given as labels.
    """

    schema: Schema
    columns: Array
    target: Array
    weights: Array | None
    has_sigma: bool
    complete: Array
    notes: tuple[str, ...] = ()
    classes: tuple[Any, ...] = ()


def _real_numbers(column: Column) -> Array:
    values = column.numbers()
    if np.iscomplexobj(values):
        raise SymnetValueError("discover works on real numbers. Give real and imaginary parts as columns of their own")
    return values


def _by_position(table: Columns, names: Sequence[str] | None) -> dict[str, Column]:
    whole = table.whole()
    width = math.prod(whole.values.shape[1:])
    names = [f"x{k}" for k in range(width)] if names is None else names
    if whole.values.ndim not in (1, 2) or width != len(names):
        raise SymnetValueError(
            f"the data have shape {whole.values.shape}, but the inputs {listing(list(names))} need "
            f"(rows, {len(names)}). Give one column to each input, or give the columns by name"
        )
    cells = np.ma.masked_array(whole.cells, whole.missing).reshape(-1, width)
    return {name: Column.of(cells[:, k], f"column {name!r}", whole.unit) for k, name in enumerate(names)}


def _common_shape(columns: Sequence[Column]) -> tuple[int, ...]:
    """A single value stands for a constant column. Axes of size 1 may be there or not."""
    shaped = [(each.what, each.values.shape) for each in columns if each.values.ndim]
    for what, shape in shaped:
        first, expected = shaped[0]
        if [size for size in shape if size != 1] != [size for size in expected if size != 1]:
            sizes = [f"{each[0]} rows" if len(each) == 1 else f"shape {each}" for each in (shape, expected)]
            raise SymnetValueError(f"{what} has {sizes[0]}, but {first} has {sizes[1]}. Give one value to each row")
    return shaped[0][1] if shaped else ()


def _rows(values: Array, shape: tuple[int, ...]) -> Array:
    """The axes after the first as one axis of rows."""
    return np.broadcast_to(values.reshape(len(values), values[0].size), (len(values), math.prod(shape)))


def _local_dates(column: Column) -> tuple[datetime, ...] | None:
    """The levels as dates such as 31/01/2024, if they can be read in just one way."""
    readings = set()
    for layout in _LOCAL_FORMATS:
        with contextlib.suppress(ValueError):
            readings.add(tuple(datetime.strptime(level, layout) for level in column.levels))
    if len(readings) > 1:
        raise SymnetValueError(
            f"{column.what} has dates such as {column.levels[-1]!r}, which may have the day or the month first. "
            "Write them as 2024-01-31, or convert them with pandas.to_datetime"
        )
    return readings.pop() if readings else None


def _with_dates(column: Column) -> Column:
    """Text such as 2024-03-01 or 31/01/2024 is a date."""

    def all_match(pattern: re.Pattern[str]) -> bool:
        return all(isinstance(level, str) and pattern.fullmatch(level) for level in column.levels)

    levels = column.levels if all_match(_ISO_DATE) else _local_dates(column) if all_match(_LOCAL_DATE) else None
    if not levels:
        return column
    try:
        dates = np.array([*levels, "NaT"], "datetime64[us]")
    except ValueError as error:
        raise SymnetValueError(f"{column.what} has a date that does not exist ({error}). Correct it") from error
    return Column.of(dates[column.factorize()[0]], column.what)


def _names(table: Columns, inputs: Any, taken: list[str]) -> list[Any] | None:
    """The keys of the inputs, or None for all the columns of an array."""
    if inputs is None and not table.named:
        return None
    others = [key for key in table.keys if name_of(key) not in taken]
    keys = others if inputs is None else [inputs] if is_name(inputs) else list(inputs)
    if not keys:
        raise SymnetValueError("the data have no column but the target. Give at least one input")
    names = [name_of(key) for key in keys]
    if taken[0] in names:
        raise SymnetValueError(f"{taken[0]!r} is the target, so it cannot be an input too. Take it out of inputs")
    if doubled := [name for name in names if names.count(name) > 1]:
        raise SymnetValueError(f"{names.count(doubled[0])} inputs are named {doubled[0]!r}. Rename all but one")
    return keys


def _why_unusable(name: str, column: Column) -> str:
    present = column.values[~column.missing]
    if 2 * len(present) < column.values.size:
        return f"is empty in {column.values.size - len(present)} of {column.values.size} rows"
    if column.kind == "category" and len(present) > 2 and 2 * len(column.levels) > len(present):
        return f"looks like an identifier, with {len(column.levels)} different labels in {len(present)} rows"
    if column.kind == "number" and _IDENTIFIER.fullmatch(name) and len(np.unique(present)) == len(present) > 2:
        return "" if (present.real % 1).any() else "looks like an identifier"
    return ""


def _check_not_numbers(column: Column) -> None:
    """Numbers that a stray word has turned into text must not pass for a category."""
    words = [level for level in column.levels if not _NUMBER.fullmatch(str(level))]
    numbers = [level for level in column.levels if level not in words[:20]] if len(words) <= 20 else []
    is_text = any(isinstance(level, str) for level in column.levels)
    if is_text and len(numbers) > max(12, 2 * len(words)):
        cause = f"the text {words[0]!r} among its numbers" if words else "numbers that are stored as text"
        raise SymnetTypeError(f"{column.what} has {cause}. Convert it to numbers, with NaN for a missing cell")


def _input(key: Any, column: Column, taken: set[str]) -> Input:
    """`taken` are the names in use, which an indicator must avoid."""
    name = name_of(key)
    symbol = key if isinstance(key, sympy.Symbol) else sympy.Symbol(name)
    present = column.values[~column.missing]
    if column.kind in ("date", "duration") and len(present):
        step = next((step for step, seconds in _SECONDS_IN.items() if np.ptp(present) >= 2 * seconds), "seconds")
        origin = present.min() // _SECONDS_IN[step] * _SECONDS_IN[step] if column.kind == "date" else 0
        return Input(name, column.kind, (symbol,), origin=float(origin), step=step)
    if column.kind != "category":
        return Input(name, "number", (symbol,))
    commonest = np.sort(np.argsort(-np.bincount(present.astype(int)), kind="stable")[:_MOST_LEVELS])
    marked = [column.levels[k] for k in commonest[len(commonest) == 2 :]]
    symbols = []
    for level in marked:
        label = name + "_" + re.sub(r"\s+", "_", str(level))
        while label in taken:
            label += "_"
        taken.add(label)
        symbols.append(sympy.Symbol(label))
    return Input(name, "category", tuple(symbols), column.levels, tuple(marked))


def _target(column: Column) -> tuple[Array, tuple[Any, ...]]:
    """The values, and the two labels that 0 and 1 stand for if the target is text."""
    if column.kind != "category" or not any(isinstance(level, str) for level in column.levels):
        return _real_numbers(column), ()
    _check_not_numbers(column)
    return column.outcomes()


def _weights(table: Columns, weights: Any, sigma: Any, unit: PhysicalUnit | None) -> tuple[Column, Array] | None:
    if weights is not None and sigma is not None:
        raise SymnetValueError("weights and sigma say the same thing, as weights = 1/sigma². Give one of them")
    if sigma is not None:
        values = _real_numbers(column := table.beside(sigma, "sigma").to(unit, difference=True))
        if len(rows := np.flatnonzero(values <= 0)):
            raise SymnetValueError(
                f"{column.what} is {values.flat[rows[0]]:g} in row {rows[0]}. "
                "A standard deviation must be positive: correct that row or drop it"
            )
        return column, values**-2.0
    if weights is None:
        return None
    values = _real_numbers(column := table.beside(weights, "weights").to(unit and unit.power(-2), difference=True))
    if len(rows := np.flatnonzero(values < 0)) or not (values > 0).any():
        fault = f"is negative in row {rows[0]}" if len(rows) else "has no weight above zero"
        raise SymnetValueError(f"{column.what} {fault}. A weight is 1/σ² for a row whose standard deviation is σ")
    return column, values


def _complete_rows(columns: Sequence[Column], shape: tuple[int, ...]) -> tuple[Array, list[str]]:
    """Which rows have no missing cell, and a note on the others."""
    for column in columns:
        if len(rows := np.flatnonzero(np.isinf(column.values))):
            value = column.values.flat[rows[0]]
            raise SymnetValueError(f"{column.what} is {value} in row {rows[0]}. Drop that row or fill it in")
    gaps = {column.what: _rows(column.missing[None], shape)[0] for column in columns if column.missing.any()}
    complete = ~np.any([np.zeros(math.prod(shape), bool), *gaps.values()], axis=0)
    counts = listing([f"{gap.sum()} in {what}" for what, gap in gaps.items()])
    if not complete.any():
        raise SymnetValueError(f"every row has a missing cell ({counts}). Fill them in, or name fewer inputs")
    count = int((~complete).sum())
    were = "was" if count == 1 else "were"
    return complete, [f"{count} of {len(complete)} rows {were} left out for a missing cell ({counts})"] * bool(count)


def read_data(
    data: Any,
    target: Any,
    inputs: Any = None,
    weights: Any = None,
    sigma: Any = None,
    *,
    like: Schema | None = None,
    by: Any = None,
) -> Dataset:
    """Read a table. With `like`, the schema of an earlier search, dates and physical units keep their meaning.

    The columns in `by` are no inputs, unless `inputs` names them.
    """
    if isinstance(target, list | tuple) and target and all(map(is_name, target)) and len(set(target)) == len(target):
        if len(target) > 1:
            raise SymnetValueError("discover finds one formula at a time. Call it once for each target")
        target = target[0]
    table, target_name = Columns(data, units=like.units if like else None), name_of(target) if is_name(target) else ""
    others = (weights, sigma, *(by if isinstance(by, list | tuple) else [by]))
    keys = _names(table, inputs, [target_name, *(name_of(given) for given in others if is_name(given))])
    if table.named:
        columns = {key: table[key] for key in keys or ()}
    else:
        by_name = _by_position(table, keys and [name_of(key) for key in keys])
        columns = dict(zip(keys or by_name, by_name.values(), strict=True))
    measured = table.beside(target, "the target")
    weighing = _weights(table, weights, sigma, measured.unit)
    beside = [measured, *(weighing or ())[:1]]
    if not (shape := _common_shape([*columns.values(), *beside])):
        raise SymnetValueError("the data are single numbers. Give each column a value for each row")
    if not math.prod(shape):
        raise SymnetValueError(f"{measured.what} has no rows. Give at least one")

    notes, used, taken = [], {}, {target_name, *map(name_of, columns)}
    timed = {each.name: each for each in (like.inputs if like else ()) if each.kind in ("date", "duration")}
    for key, column in columns.items():
        _check_not_numbers(column := _with_dates(column))
        # A column that the user named is used if it can be.
        if (reason := _why_unusable(name_of(key), column)) and (inputs is None or not table.named):
            notes.append(f"{column.what} was left out: it {reason}")
        elif reason and column.kind == "category" and "identifier" in reason:
            raise SymnetValueError(f"{column.what} {reason}. Take it out of inputs")
        else:
            used[timed.get(name_of(key)) or _input(key, column, taken)] = column
    if not used:
        raise SymnetValueError(f"no input is left, since {notes[0]}. Give another column")
    complete, gaps = _complete_rows([*used.values(), *beside], shape)
    values, classes = _target(measured)
    return Dataset(
        Schema(tuple(used), tuple(map(name_of, columns)), table.units, target_name or "target"),
        np.vstack([_rows(each.encode(column), shape) for each, column in used.items()]),
        _rows(values[None], shape)[0],
        weighing and _rows(weighing[1][None], shape)[0],
        sigma is not None,
        complete,
        (*notes, *gaps),
        classes,
    )
