"""A user's data as checked float64 tensors: one per input of the formula, the target, and the weights."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy
import torch
from numpy.typing import NDArray
from torch import Tensor

from symnet.compiler.frontend.leaves import listing
from symnet.compiler.frontend.naming import name_of
from symnet.compiler.ir.formula import Formula, Layout, Slot
from symnet.compiler.runtime.arguments import as_tensor, check_trailing_axes
from symnet.errors import SymnetTypeError, SymnetValueError

Array = NDArray[Any]


@dataclass(frozen=True)
class Samples:
    """`target` and `weights` have a row per point of `batch`, and a column per output of the formula's graph."""

    inputs: tuple[Tensor, ...]
    batch: tuple[int, ...]
    target: Array
    weights: Array | None
    # The target's column names, one for each output, if it was given by name.
    names: tuple[str, ...] = ()


class Columns:
    """Data by name (a dict, a DataFrame, a structured array), or one array in input order, which has no names.

    Unless `finite` is false, a value that is missing or infinite is an error.
    """

    def __init__(self, data: Any, *, finite: bool = True) -> None:
        self.finite = finite
        if hasattr(data, "columns") and list(data.columns) == list(range(data.shape[1])):
            # A DataFrame that was made from an array has only its columns' positions for names.
            data = data.to_numpy()
        self._data = data
        fields = getattr(getattr(data, "dtype", None), "names", None)
        self.named = isinstance(data, Mapping) or hasattr(data, "columns") or fields is not None
        self.keys: list[Any] = list(fields or getattr(data, "columns", data)) if self.named else []

    def _key(self, leaf: Any) -> Any:
        same = [key for key in self.keys if not isinstance(key, str) and key == leaf]
        same = same or [key for key in self.keys if name_of(key) == name_of(leaf)]
        if len(same) > 1:
            raise SymnetValueError(f"the data have {len(same)} columns named {name_of(leaf)!r}. Rename all but one")
        return same[0] if same else None

    def __contains__(self, leaf: Any) -> bool:
        return self._key(leaf) is not None

    def labels(self, name: Any) -> Any:
        """A column as it is, which need not hold numbers."""
        return self._data[self._key(name)]

    def read(self, leaf: Any) -> Tensor:
        name = name_of(leaf)
        if (key := self._key(leaf)) is not None:
            return _numbers(self._data[key], f"column {name!r}", finite=self.finite)
        if isinstance(leaf, tuple):
            return _side_by_side({name_of(member): self.read(member) for member in leaf})
        if not self.named:
            raise SymnetValueError(f"the data are an array, which has no column {name!r}. Give the values themselves")
        raise SymnetValueError(
            f"the data have no column {name!r}, only {listing([name_of(key) for key in self.keys]) or 'none'}. "
            "Add the column, or if it is a constant to fit, give it a starting value in parameters"
        )

    def inputs(self, slots: Sequence[Slot]) -> list[Tensor]:
        if self.named:
            return [self.read(slot.leaf) for slot in slots]
        table, widths = _numbers(self._data, "the data", finite=False), [math.prod(slot.shape) for slot in slots]
        if len(slots) == 1 and table.ndim == 1 + len(slots[0].shape):
            parts = [table]
        elif table.ndim == 2 and table.shape[1] == sum(widths):
            pieces = zip(table.split(widths, 1), slots, strict=True)
            parts = [piece.reshape(len(table), *slot.shape).contiguous() for piece, slot in pieces]
        elif slots:
            raise SymnetValueError(
                f"the data have shape {tuple(table.shape)}, but the inputs {listing([s.name for s in slots])} need "
                f"(rows, {sum(widths)}). Give one column to each input, or give the columns by name"
            )
        else:
            return []
        pairs = zip(parts, slots, strict=True)
        return [_numbers(part, f"column {slot.name!r}", finite=self.finite) for part, slot in pairs]


def _numbers(value: Any, what: str, *, finite: bool = True) -> Tensor:
    if isinstance(value, np.ma.MaskedArray):
        value = np.where(value.mask, math.nan, value.data)
    elif isinstance(value, list | tuple):
        value = [math.nan if item is None else item for item in value]
    elif hasattr(value, "isna") and np.any(missing := np.asarray(value.isna())):
        if finite:
            row = np.argwhere(missing)[0][0]
            raise SymnetValueError(f"{what} has no value in row {row}. Drop that row or fill it in")
        value = value.to_numpy(object, na_value=math.nan).tolist()
    try:
        tensor = as_tensor(value, what)[0].detach()
    except SymnetTypeError as error:
        raise SymnetTypeError(f"{what} does not hold numbers alone. Give an array, a tensor or a list") from error
    tensor = tensor.to("cpu", torch.complex128 if tensor.is_complex() else torch.float64, copy=True)
    if finite and not (good := np.isfinite(np.atleast_1d(tensor.numpy()))).all():
        where = tuple(np.argwhere(~good)[0])
        shown = str(np.atleast_1d(tensor.numpy())[where]).replace("nan", "NaN")
        raise SymnetValueError(f"{what} is {shown} in row {where[0]}. Drop that row or fill it in")
    return tensor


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


def _is_name(value: Any) -> bool:
    return isinstance(value, str | sympy.Symbol)


def _parts(layout: Layout, given: Any, columns: Columns, what: str) -> list[tuple[str, Tensor, tuple[int, ...]]]:
    """A description, the values and the trailing shape for each tensor of the formula's result."""
    if layout.shape is None and layout.kind != "scalar":
        if layout.kind == "dict":
            by_name = Columns(given)
            if not by_name.named:
                keys = listing([name_of(key) for key in layout.keys])
                raise SymnetTypeError(f"the formula's result is a dict, so {what} must be one too, with keys {keys}")
            found = {name_of(key): key for key in by_name.keys}
            if missing := [name_of(key) for key in layout.keys if name_of(key) not in found]:
                raise SymnetValueError(f"{what} has nothing for the output {listing(missing)}. Give every output")
            given = [given[found[name_of(key)]] for key in layout.keys]
        if not isinstance(given, list | tuple) or len(given) != len(layout.parts):
            raise SymnetTypeError(f"the formula's result has {len(layout.parts)} parts, so {what} needs as many")
        return [part for pair in zip(layout.parts, given, strict=True) for part in _parts(*pair, columns, what)]
    shape = layout.shape or ()
    if _is_name(given):
        return [(f"column {name_of(given)!r}", columns.read(given), shape)]
    if isinstance(given, list | tuple) and given and all(map(_is_name, given)):
        return [(what, columns.read(tuple(given)), shape)]
    return [(what, _numbers(given, what, finite=columns.finite), shape)]


def _as_rows(what: str, values: Tensor, batch: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    # Axes of size 1 may be there or not. Nothing broadcasts: (n, 1) against (n,) would compare every pair of rows.
    if [size for size in values.shape if size != 1] != [size for size in (*batch, *shape) if size != 1]:
        raise SymnetValueError(
            f"{what} has shape {tuple(values.shape)}, but the formula's result has {(*batch, *shape)}. Give that shape"
        )
    return values.numpy().reshape(math.prod(batch), -1)


def _beside_target(
    layout: Layout, given: Any, columns: Columns, batch: tuple[int, ...], outputs: int, option: str
) -> tuple[str, Array]:
    """A description and a table like the target, from one number, one for each row, or one for each value."""
    by_output = isinstance(given, Mapping)
    parts = _parts(layout if by_output else Layout("scalar", 0, ()), given, columns, option)
    if not by_output:
        what, values, _ = parts[0]
        values = values if values.ndim else values.expand(batch)
        per_row = values.numel() == math.prod(batch) or outputs == 1
        parts = [(what, values, () if per_row else layout.shape or (outputs,))]
    table = np.hstack([_as_rows(what, values, batch, shape) for what, values, shape in parts])
    return parts[0][0], np.broadcast_to(table, (len(table), outputs))


def _weights(layout: Layout, given: Any, columns: Columns, batch: tuple[int, ...], outputs: int) -> Array:
    what, weights = _beside_target(layout, given, columns, batch, outputs, "weights")
    if np.iscomplexobj(weights) or (weights < 0).any() or not weights.any():
        rows = np.argwhere(weights.real < 0)
        fault = f"is negative in row {rows[0][0]}" if len(rows) else "has no weight above zero, or is complex"
        raise SymnetValueError(f"{what} {fault}. A weight is 1/σ² for a row whose standard deviation is σ")
    return weights


def read_sigma(
    layout: Layout, given: Any, columns: Columns, batch: tuple[int, ...], outputs: int, option: str = "sigma"
) -> Array:
    """Standard deviations, in a table like the target. A complex one has those of the real and the imaginary part."""
    what, sigma = _beside_target(layout, given, columns, batch, outputs, option)
    least = np.minimum(sigma.real, sigma.imag) if np.iscomplexobj(sigma) else sigma
    # An input may be known exactly, but a measurement with no error would outweigh all others.
    if (bad := least <= 0 if option == "sigma" else least < 0).any():
        row, output = np.argwhere(bad)[0]
        raise SymnetValueError(
            f"{option if what == option else f'{option} ({what})'} is {sigma[row, output]:g} in row {row}. "
            "A standard deviation must be positive: correct that row or drop it"
        )
    return sigma


def _check_not_an_equation(formula: Formula, target: Any) -> None:
    """y == f(x) compiles to y - f(x), which matches the target y best with f struck out."""
    if formula.layout.kind == "scalar" and _is_name(target) and (output := formula.graph.outputs[0]).op == "sum":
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


def read_samples(formula: Formula, data: Any, target: Any, weights: Any = None, *, finite: bool = True) -> Samples:
    _check_not_an_equation(formula, target)
    columns = Columns(data, finite=finite)
    inputs = columns.inputs(formula.inputs)
    parts = _parts(formula.layout, target, columns, "the target")
    batch = batch_shape(formula.inputs, inputs, {what: len(values) for what, values, _ in parts if values.ndim})
    table = np.hstack([_as_rows(what, values, batch, shape) for what, values, shape in parts])
    if weights is not None:
        weights = _weights(formula.layout, weights, columns, batch, table.shape[1])
    given = target if isinstance(target, list | tuple) else [target]
    names = tuple(map(name_of, given)) if len(given) == table.shape[1] and all(map(_is_name, given)) else ()
    return Samples(tuple(inputs), batch, table, weights, names)
