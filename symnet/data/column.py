"""One column of a user's table: its values, its kind, its missing cells and its physical unit."""

import contextlib
import dataclasses
import datetime
import numbers
from typing import Any, Literal

import narwhals as nw
import numpy as np
import sympy
import torch
from numpy.typing import NDArray

from symnet.compiler.runtime.axes import column_names, in_step, is_pandas, is_xarray
from symnet.compiler.runtime.physical_units import PhysicalUnit, in_unit, split_unit
from symnet.errors import SymnetTypeError, SymnetValueError

Array = NDArray[Any]
Kind = Literal["number", "boolean", "category", "date", "duration"]
_YES = ("yes", "y", "true", "t")
_REMEDIES = {
    "date": "holds dates. Give the time since a start of your choice, as numbers",
    "duration": "holds durations. Divide them by the unit of time that you want, such as an hour",
}


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    """A column. Its arrays have the shape that was given: `(rows,)`, more axes, or none for a single value.

    Attributes:
        what: What messages call it, such as "column 'x'".
        kind: "number", "boolean", "category" (text too), "date" or "duration".
        values: A float64 or complex128 copy, with NaN in the missing cells. A Boolean is 0 or 1, a category is its
            position in `levels`, a date is in seconds since 1970 (UTC), and a duration is in seconds.
        missing: Which cells are None, NaN, NaT, null or masked. An infinite value is not missing.
        cells: The values as they were given, where they are not missing.
        levels: The categories that occur, in the column's declared order if it has one, and otherwise sorted.
        unit: The physical unit of `values`, or None.
    """

    what: str
    kind: Kind
    values: Array
    missing: Array
    cells: Array
    levels: tuple[Any, ...] = ()
    unit: PhysicalUnit | None = None

    @staticmethod
    def of(given: Any, what: str, unit: PhysicalUnit | None = None) -> "Column":
        """Read an array, a tensor, a list, a series or a single value by position. `unit` is that of plain numbers."""
        given, own_unit = split_unit(given, what)
        if is_pandas(given) and given.ndim == 1 and given.dtype.kind == "O":
            # Text has few distinct values, and pandas finds them much faster than a loop over the cells.
            with contextlib.suppress(TypeError):
                codes, distinct = given.factorize(use_na_sentinel=False)
                if len(distinct) < len(given):
                    return Column.of(type(given)(distinct), what, own_unit or unit).take(codes)
        cells, missing, declared = _cells(given, what)
        if cells.dtype == object:
            items, item_unit = split_unit(cells[~missing].tolist(), what)
            own_unit = own_unit or item_unit
            cells = _narrowed(items, missing)
        kind = _KINDS.get(cells.dtype.kind, "category") if declared is None else "category"
        levels: tuple[Any, ...] = ()
        if kind == "category":
            levels, codes = _categories(cells[~missing].tolist(), declared, what)
            values = np.zeros(cells.shape)
            values[~missing] = codes
        elif kind in ("date", "duration"):
            since = cells - np.datetime64(0, "s") if kind == "date" else cells
            values = np.array(since / np.timedelta64(1, "s"))
        else:
            values = cells.astype(np.complex128 if cells.dtype.kind == "c" else np.float64)
        missing = np.asarray(missing | np.isnan(values))
        values[missing] = np.nan
        return Column(what, kind, values, missing, cells, levels, own_unit or unit)

    def take(self, rows: Array) -> "Column":
        """The column's rows at these positions, or where a mask is true. Its levels stay as they are."""
        return dataclasses.replace(self, values=self.values[rows], missing=self.missing[rows], cells=self.cells[rows])

    def numbers(self) -> Array:
        """The values that a formula can compute with. Text, dates and durations are an error."""
        if self.kind in _REMEDIES:
            raise SymnetTypeError(f"{self.what} {_REMEDIES[self.kind]}")
        if self.kind != "category":
            return self.values
        if words := [level for level in self.levels if not _is_number(level)]:
            raise SymnetTypeError(f"{self.what} does not hold numbers alone: it has {words[0]!r}. Give numbers")
        places = np.where(self.missing, -1, self.values).astype(int)
        return np.asarray(np.array([*self.levels, np.nan], float)[places])

    @property
    def has_labels(self) -> bool:
        """Whether it holds categories that are not all numbers."""
        return self.kind == "category" and not all(map(_is_number, self.levels))

    def outcomes(self) -> tuple[Array, tuple[Any, Any]]:
        """A yes/no target of two labels as 0 and 1, and the labels that those stand for.

        The later label is 1, unless the earlier one is a word such as "yes".
        """
        if len(self.levels) != 2:
            raise SymnetTypeError(
                f"{self.what} has {len(self.levels)} labels, but a target holds numbers or two labels. "
                "For more classes, use symnet.SymbolicClassifier"
            )
        if str(self.levels[0]).lower() in _YES:
            return 1 - self.values, (self.levels[1], self.levels[0])
        return self.values, (self.levels[0], self.levels[1])

    def factorize(self) -> tuple[Array, Array]:
        """Each cell's position among the distinct values, or -1 if it is missing, and those values in order."""
        if self.kind == "category":
            labels = np.fromiter(self.levels, object, len(self.levels))
            return np.where(self.missing, -1, self.values).astype(int), labels
        codes = np.full(self.cells.shape, -1)
        labels, codes[~self.missing] = np.unique(self.cells[~self.missing], return_inverse=True)
        return codes, labels

    def to(self, unit: PhysicalUnit | None, *, difference: bool = False) -> "Column":
        """The column in another physical unit. Plain numbers are taken to be in that unit already.

        Args:
            unit: The unit, or None for that of plain numbers, which a quantity cannot be converted to.
            difference: Whether the values are differences, as standard deviations are: 1 K is then 1 °C.
        """
        if self.unit is None or self.unit == unit:
            return self if self.unit == unit else dataclasses.replace(self, unit=unit)
        values = np.asarray(in_unit(self.numbers(), self.unit, unit, self.what, difference=difference))
        return dataclasses.replace(self, values=values, cells=values, unit=unit)


_KINDS: dict[str, Kind] = {"b": "boolean", "M": "date", "m": "duration"} | dict.fromkeys("iufc", "number")  # type: ignore[assignment]


def _is_number(item: Any) -> bool:
    return isinstance(item, numbers.Number | np.bool_) or (isinstance(item, sympy.Expr) and item.is_number)


def _is_missing(item: Any) -> bool:
    if item is None or item is np.ma.masked or type(item).__name__ in ("NAType", "NaTType"):
        return True
    return isinstance(item, numbers.Number | np.generic) and bool(item != item)


def _cells(given: Any, what: str) -> tuple[Array, Array, list[Any] | None]:
    """An array, which cells are known to be missing, and the declared categories if the column has that type."""
    if isinstance(given, torch.Tensor):
        given = given.detach().to_dense().cpu()
        given = (given.double() if given.is_floating_point() else given).numpy(force=True)
    elif is_xarray(given) or (is_pandas(given) and isinstance(getattr(given, "dtype", None), np.dtype)):
        given = given.to_numpy()
    elif getattr(given, "ndim", 2) == 2 and not isinstance(given, np.ndarray) and hasattr(given, "columns"):
        return _frame_cells(given, what)
    elif isinstance(given, list | tuple):
        if given and (is_pandas(given[0]) or is_xarray(given[0])):
            given, _ = in_step(given, [f"{what}[{k}]" for k in range(len(given))], [0] * len(given))
        if any(issubclass(kind, list | tuple | torch.Tensor | np.ndarray) for kind in set(map(type, given))):
            return _stacked([_cells(item, what) for item in given], 0, what)
        array = np.asarray(given)
        # Beside text, NumPy would make text of a number.
        given = array if array.dtype.kind not in "US" else np.array(given, object)
    elif not isinstance(given, np.ndarray | numbers.Number):
        series = nw.from_native(given, allow_series=True, pass_through=True)
        if isinstance(series, nw.Series):
            return _series_cells(series)
    cells, missing = np.asarray(np.ma.getdata(given)), np.ma.getmaskarray(np.ma.asanyarray(given))
    if cells.dtype == object:
        missing = missing | np.array([_is_missing(item) for item in cells.flat], bool).reshape(cells.shape)
    return cells, np.asarray(missing), None


def _series_cells(series: nw.Series[Any]) -> tuple[Array, Array, list[Any] | None]:
    missing, declared = np.asarray(series.is_null().to_numpy(), bool), None
    present = series.drop_nulls()
    if isinstance(dtype := series.dtype, nw.Enum):
        declared = list(dtype.categories)
    elif series.dtype == nw.Categorical:
        # Only pandas lets the user choose the order of these.
        declared = list(getattr(series.to_native().dtype, "categories", ())) if is_pandas(series.to_native()) else []
    if series.dtype in (nw.List, nw.Array):
        return _cells(series.to_list(), "a column of lists")
    if series.dtype.is_integer() or series.dtype.is_float() or series.dtype == nw.Boolean:
        found = np.asarray(present.to_numpy())
    else:
        found = np.fromiter(present.to_list(), object, len(present))
    cells = np.zeros(len(series), found.dtype)
    cells[~missing] = found
    return cells, missing, declared


def _frame_cells(frame: Any, what: str) -> tuple[Array, Array, None]:
    if is_pandas(frame):
        series = [column for _, column in frame.items()]
    else:
        series = [frame[name] for name in column_names(frame) or ()]
    if any(split_unit(column, what)[1] for column in series):
        raise SymnetValueError(f"the columns of {what} have physical units. Give each column by its name")
    return _stacked([_cells(column, what) for column in series], 1, what)


def _stacked(parts: list[tuple[Array, Array, Any]], axis: int, what: str) -> tuple[Array, Array, None]:
    if len({cells.shape for cells, _, _ in parts}) != 1:
        raise SymnetValueError(f"the rows of {what} differ in length. Give one value to each column")
    are_numbers = all(cells.dtype.kind in "biufc" for cells, _, _ in parts)
    stacked = np.stack([cells if are_numbers else cells.astype(object) for cells, _, _ in parts], axis)
    return stacked, np.stack([missing for _, missing, _ in parts], axis), None


def _narrowed(items: list[Any], missing: Array) -> Array:
    """The objects that are not `missing`, in an array of their own type if they all have one."""
    kinds = set(map(type, items))
    found = np.fromiter(items, object, len(items))
    if kinds and all(issubclass(kind, datetime.date | np.datetime64) for kind in kinds):
        found = np.array([_in_utc(item) for item in items], "datetime64[us]")
    elif kinds and all(issubclass(kind, datetime.timedelta | np.timedelta64) for kind in kinds):
        found = np.array(items, "timedelta64[us]")
    elif all(map(_is_number, items)):
        found = np.array(items)
        if found.dtype == object:
            found = found.astype(np.complex128)
            found = found if found.imag.any() else found.real
    cells = np.zeros(missing.shape, found.dtype)
    cells[~missing] = found
    return cells


def _in_utc(moment: Any) -> Any:
    has_zone = getattr(moment, "tzinfo", None) is not None
    return moment.astimezone(datetime.UTC).replace(tzinfo=None) if has_zone else moment


def _categories(items: list[Any], declared: list[Any] | None, what: str) -> tuple[tuple[Any, ...], list[int]]:
    """The levels that occur, and each item's position among them."""
    try:
        distinct = set(items)
    except TypeError as error:
        raise SymnetTypeError(f"{what} holds neither numbers nor labels. Give an array, a tensor or a list") from error
    if declared:
        levels = [level for level in declared if level in distinct]
    else:
        try:
            levels = sorted(distinct)
        except TypeError:
            levels = sorted(distinct, key=lambda level: (isinstance(level, str), str(level)))
    positions = {level: position for position, level in enumerate(levels)}
    return tuple(levels), [positions[item] for item in items]
