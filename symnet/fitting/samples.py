"""A user's data as checked float64 tensors: one per input of the formula, and the target."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from symnet.compiler.frontend.leaves import listing
from symnet.compiler.frontend.naming import name_of
from symnet.compiler.ir.formula import Formula, Layout, Slot
from symnet.compiler.runtime.arguments import check_trailing_axes
from symnet.compiler.runtime.axes import column_names
from symnet.data.columns import Column, Columns, PhysicalUnit, check_coherent, is_name
from symnet.errors import SymnetTypeError, SymnetValueError

Array = NDArray[Any]
SCALAR = Layout("scalar", 0, ())
# The fields of `Samples` that are tables like the target.
TABLES = ("target", "gaps", "weights", "sigma", "trials")


@dataclass(frozen=True)
class Samples:
    """`target` and the tables like it have a row per point of `batch`, and a column per output of the formula."""

    inputs: tuple[Tensor, ...]
    batch: tuple[int, ...]
    target: Array
    # The target's column names, one for each output, if it was given by name.
    names: tuple[str, ...] = ()
    # The physical unit or None of each input's column by name, and of each output.
    input_units: Mapping[str, PhysicalUnit | None] = field(default_factory=dict)
    target_units: tuple[PhysicalUnit | None, ...] = ()
    # Which values were not measured, if any. The target is NaN there.
    gaps: Array | None = None
    # The labels that count as 1, if a yes/no target was given as text.
    successes: tuple[Any, ...] = ()

    weights: Array | None = None
    sigma: Array | None = None
    # The inputs' standard deviations by name, with one for each row.
    x_sigma: Mapping[str, Array] = field(default_factory=dict)
    # The number of trials behind each share of successes.
    trials: Array | None = None
    # The measurements' correlation matrix, in the order of `target.ravel()`.
    correlation: Array | None = None
    # The formula for the size of the noise, and by name the tables that it reads.
    noise: Any = None
    covariates: Mapping[str, Array] = field(default_factory=dict)

    # If the rows were joined from experiments: their `Source`s, and for each row its source and its number there.
    sources: tuple[Any, ...] = ()
    origins: Array | None = None

    @property
    def measured(self) -> Array:
        return np.ones(self.target.shape, bool) if self.gaps is None else ~self.gaps

    def describe_row(self, row: int) -> str:
        """What messages call a row."""
        if self.origins is None:
            return f"row {row}"
        source, number = self.origins[row]
        name = self.sources[source].name
        return f"row {number}" if name is None else f"row {number} of experiment {name!r}"

    def describe_output(self, output: int) -> str:
        return f"column {self.names[output]!r}" if self.names else "the target"

    def take(self, slots: Sequence[Slot], rows: Array, outputs: slice = slice(None)) -> "Samples":
        """Some of the rows, and of the outputs. `slots` are those of the inputs."""
        inputs = tuple(
            column.reshape(-1, *column.shape[len(self.batch) :])[rows] if column.ndim > len(slot.shape) else column
            for slot, column in zip(slots, self.inputs, strict=True)
        )
        tables = {name: table[rows, outputs] for name in TABLES if (table := getattr(self, name)) is not None}
        return replace(
            self,
            inputs=inputs,
            batch=rows.shape,
            x_sigma={name: sigma[rows] for name, sigma in self.x_sigma.items()},
            # The problem that was fitted has its own copy.
            correlation=None,
            covariates={name: table[rows, outputs] for name, table in self.covariates.items()},
            origins=None if self.origins is None else self.origins[rows],
            **tables,
        )

    def check_units(self) -> None:
        """Refuse physical units that cannot stand in one formula as they are, such as km beside m."""
        units = {f"column {name!r}" if name else "the data": unit for name, unit in self.input_units.items()}
        names = [f"column {name!r}" for name in self.names] or [
            f"output {n} of the target" for n in range(len(self.target_units))
        ]
        check_coherent(units | dict(zip(names, self.target_units, strict=True)))


class NumericColumns(Columns):
    """A table whose columns are read as tensors. Unless `finite` is false, a missing or infinite value is an error."""

    def __init__(self, data: Any, *, finite: bool = True, units: Mapping[str, Any] | None = None) -> None:
        super().__init__(data, units=units)
        self.finite = finite

    @contextlib.contextmanager
    def unchecked(self) -> Iterator[None]:
        """Read values that may be missing, for a caller that knows which of them are needed."""
        finite, self.finite = self.finite, False
        try:
            yield
        finally:
            self.finite = finite

    def check(self, values: Array, what: str, needed: Any = True) -> None:
        if self.finite and (bad := ~np.isfinite(np.atleast_1d(values)) & needed).any():
            where = tuple(np.argwhere(bad)[0])
            shown = str(np.broadcast_to(values, bad.shape)[where]).replace("nan", "NaN")
            raise SymnetValueError(f"{what} is {shown} in row {where[0]}. Drop that row or fill it in")

    def tensor(self, values: Array, what: str) -> Tensor:
        self.check(values, what)
        return torch.from_numpy(np.asarray(values, order="C"))

    def as_outcomes(self, target: Any) -> tuple[Any, tuple[Any, ...]]:
        """Read a target of two labels as 0 and 1. Gives the target to go on with, and the label that is 1."""
        is_several = isinstance(target, Mapping) or (
            isinstance(target, list | tuple) and all(name in self for name in target if is_name(name))
        )
        if (
            is_several
            or (is_name(target) and target not in self)
            or not (column := self.beside(target, "the target")).has_labels
        ):
            return target, ()
        values, (_, success) = column.outcomes()
        if is_name(target):
            self._columns[self._key(target)] = Column.of(values, column.what)
        return target if is_name(target) else values, (success,)

    def read(self, leaf: Any) -> Tensor:
        if leaf not in self and isinstance(leaf, tuple):
            return _side_by_side({name_of(member): self.read(member) for member in leaf})
        if leaf not in self and self.named:
            raise SymnetValueError(
                f"the data have no column {name_of(leaf)!r}, only {listing(self.names) or 'none'}. "
                "Add the column, or if it is a constant to fit, give it a starting value in parameters"
            )
        column = self[leaf]
        return self.tensor(column.numbers(), column.what)

    def inputs(self, slots: Sequence[Slot]) -> list[Tensor]:
        if self.named or not slots:
            return [self.read(slot.leaf) for slot in slots]
        table, widths = self.whole().numbers(), [math.prod(slot.shape) for slot in slots]
        if len(slots) == 1 and table.ndim == 1 + len(slots[0].shape):
            parts = [table]
        elif table.ndim == 2 and table.shape[1] == sum(widths):
            pieces = zip(np.split(table, np.cumsum(widths)[:-1], 1), slots, strict=True)
            parts = [piece.reshape(len(table), *slot.shape) for piece, slot in pieces]
        else:
            raise SymnetValueError(
                f"the data have shape {table.shape}, but the inputs {listing([s.name for s in slots])} need "
                f"(rows, {sum(widths)}). Give one column to each input, or give the columns by name"
            )
        return [self.tensor(part, f"column {slot.name!r}") for part, slot in zip(parts, slots, strict=True)]


def _check_lengths(lengths: Mapping[str, int]) -> None:
    first = next(iter(lengths), "")
    for name, length in lengths.items():
        if length != lengths[first]:
            raise SymnetValueError(
                f"{name} has {length} rows, but {first} has {lengths[first]}. Give columns of equal length"
            )
        if not length:
            raise SymnetValueError(f"{name} has no rows. Give at least one")


def _side_by_side(columns: Mapping[str, Tensor]) -> Tensor:
    _check_lengths({f"column {name!r}": len(column) for name, column in columns.items() if column.ndim})
    return torch.stack(torch.broadcast_tensors(*columns.values()), min(1, max(c.ndim for c in columns.values())))


class _Part(NamedTuple):
    """What was given for one tensor of the formula's result."""

    what: str
    values: Tensor
    # The axes of that tensor besides the rows.
    shape: tuple[int, ...]
    # One for all entries, or one for each.
    units: tuple[PhysicalUnit | None, ...]


def _parts(layout: Layout, given: Any, columns: NumericColumns, what: str, names: Sequence[str] = ()) -> list[_Part]:
    """A frame whose columns have the outputs' `names` is read by those."""
    if layout.shape is None and layout.kind != "scalar":
        if layout.kind == "dict":
            by_name = Columns(given)
            if not by_name.named:
                keys = listing([name_of(key) for key in layout.keys])
                raise SymnetTypeError(f"the formula's result is a dict, so {what} must be one too, with keys {keys}")
            if missing := [name_of(key) for key in layout.keys if name_of(key) not in by_name.names]:
                raise SymnetValueError(f"{what} has nothing for the output {listing(missing)}. Give every output")
            given = [given[by_name.keys[by_name.names.index(name_of(key))]] for key in layout.keys]
        if not isinstance(given, list | tuple) or len(given) != len(layout.parts):
            raise SymnetTypeError(f"the formula's result has {len(layout.parts)} parts, so {what} needs as many")
        return [part for pair in zip(layout.parts, given, strict=True) for part in _parts(*pair, columns, what)]
    shape = layout.shape or ()
    if is_name(given):
        return [_Part(f"column {name_of(given)!r}", columns.read(given), shape, (columns[given].unit,))]
    if isinstance(given, list | tuple) and given and all(map(is_name, given)):
        return [_Part(what, columns.read(tuple(given)), shape, tuple(columns.units.get(name_of(n)) for n in given))]
    is_by_name = len(names) > 1 and sorted(column_names(given) or (), key=str) == sorted(names)
    column = columns.beside(given, what, names=names if is_by_name else None)
    return [_Part(what, columns.tensor(column.numbers(), what), shape, (column.unit,))]


def _table(parts: Sequence[_Part], batch: tuple[int, ...]) -> tuple[Array, tuple[PhysicalUnit | None, ...]]:
    """The parts side by side, with a row for each sample; and each column's physical unit."""
    for what, values, shape, _ in parts:
        # Axes of size 1 may be there or not. Nothing broadcasts: (n, 1) against (n,) would compare every pair of rows.
        if [size for size in values.shape if size != 1] != [size for size in (*batch, *shape) if size != 1]:
            raise SymnetValueError(
                f"{what} has shape {tuple(values.shape)}, but the formula's result has {(*batch, *shape)}. "
                "Give that shape"
            )
    units = tuple(part.units[n % len(part.units)] for part in parts for n in range(math.prod(part.shape)))
    return np.hstack([part.values.numpy().reshape(math.prod(batch), -1) for part in parts]), units


def beside_target(
    layout: Layout,
    given: Any,
    columns: NumericColumns,
    batch: tuple[int, ...],
    units: Sequence[PhysicalUnit | None],
    option: str,
    names: Sequence[str] = (),
) -> tuple[str, Array]:
    """A description, and a table with a column in each of `units`: from one number, one for each row, or all.

    Missing values are left for the caller to check.
    """
    by_output = isinstance(given, Mapping)
    with columns.unchecked():
        parts = _parts(layout if by_output else SCALAR, given, columns, option, names)
    if not by_output:
        values = parts[0].values if parts[0].values.ndim else parts[0].values.expand(batch)
        per_row = values.numel() == math.prod(batch) or len(units) == 1
        parts = [parts[0]._replace(values=values, shape=() if per_row else layout.shape or (len(units),))]
    (table, own_units), what = _table(parts, batch), parts[0].what
    table = np.broadcast_to(table, (len(table), len(units)))
    if any(own_units):
        found = [Column.of(column, what, own) for column, own in zip(table.T, itertools.cycle(own_units))]
        table = np.stack(
            [column.to(unit, difference=True).values for column, unit in zip(found, units, strict=True)], 1
        )
    return what, table


def check_not_an_equation(formula: Formula, target: Any) -> None:
    """y == f(x) compiles to y - f(x), which matches the target y best with f struck out."""
    if formula.layout.kind == "scalar" and is_name(target) and (output := formula.graph.outputs[0]).op == "sum":
        name = name_of(target)
        if any(term.op == "input" and formula.inputs[term.attr[0]].name == name for term in output.args):
            raise SymnetValueError(
                f"the target {name!r} is a term of the formula, as in an equation. Give only the side that predicts it"
            )


def batch_shape(slots: Sequence[Slot], inputs: Sequence[Tensor], lengths: Mapping[str, int]) -> tuple[int, ...]:
    """The shape that the inputs' rows share. `lengths` are those of further columns, by description."""
    batches = {}
    for slot, column in zip(slots, inputs, strict=True):
        check_trailing_axes(slot, column.shape)
        if column.ndim > len(slot.shape):
            batches[f"column {slot.name!r}"] = tuple(column.shape[: column.ndim - len(slot.shape)])
    _check_lengths({name: shape[0] for name, shape in batches.items()} | dict(lengths))
    if len(set(batches.values())) > 1:
        shapes = listing([f"{name} {shape}" for name, shape in batches.items()])
        raise SymnetValueError(f"the columns differ in shape: {shapes}. Give one value to each row")
    return next(iter(batches.values()), None) or tuple(lengths.values())[:1]


def read_samples(formula: Formula, data: Any, target: Any, *, may_have_gaps: bool = False) -> Samples:
    """`data` is a user's table, or the `NumericColumns` through which the target's errors will be read too."""
    check_not_an_equation(formula, target)
    columns = data if isinstance(data, NumericColumns) else NumericColumns(data)
    return read_rows(formula.inputs, formula.layout, columns, target, may_have_gaps=may_have_gaps)


def read_rows(
    slots: Sequence[Slot], layout: Layout, columns: NumericColumns, target: Any, *, may_have_gaps: bool
) -> Samples:
    """With `may_have_gaps`, a missing value of the target was not measured, and a row with none needs no inputs."""
    with columns.unchecked() if may_have_gaps else contextlib.nullcontext():
        inputs = columns.inputs(slots)
        input_units = dict(columns.units)
        parts = _parts(layout, target, columns, "the target")
    batch = batch_shape(slots, inputs, {part.what: len(part.values) for part in parts if part.values.ndim})
    table, units = _table(parts, batch)
    given = target if isinstance(target, list | tuple) else [target]
    if isinstance(target, Mapping) and layout.kind == "dict":
        by_name = {name_of(key): value for key, value in target.items()}
        given = [by_name[name_of(key)] for key in layout.keys]
    names = tuple(map(name_of, given)) if len(given) == table.shape[1] and all(map(is_name, given)) else ()
    samples = Samples(tuple(inputs), batch, table, names, input_units, units)
    return with_gaps(samples, np.isnan(table)) if may_have_gaps else samples


def with_gaps(samples: Samples, gaps: Array) -> Samples:
    """The samples with these values taken as not measured."""
    return replace(samples, target=np.where(gaps, math.nan, samples.target), gaps=gaps) if gaps.any() else samples


def check_measured(slots: Sequence[Slot], columns: NumericColumns, samples: Samples) -> None:
    """For samples that may have gaps: refuse a measured value that is infinite, or whose row lacks an input."""
    measured = samples.measured
    if not measured.any():
        raise SymnetValueError("every value of the target is missing. Give at least one")
    for output, values in enumerate(samples.target.T):
        columns.check(values, samples.describe_output(output), measured[:, output])
    for slot, column in zip(slots, samples.inputs, strict=True):
        values = column.numpy().reshape(len(measured) if column.ndim > len(slot.shape) else 1, -1)
        columns.check(values, f"column {slot.name!r}", measured.any(1, keepdims=True))
