"""A call's arguments: put in order, checked, and made tensors of one dtype on one device."""

import ctypes
import functools
import math
import numbers
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import sympy
import torch
from torch import Tensor, nn

from symnet.trained_ops.devices import has_float64
from symnet.trained_ops.errors import SymnetError, SymnetTypeError, SymnetValueError

from ..environment.torch_internals import is_eager
from ..frontend.leaves import listing
from ..frontend.naming import name_of
from ..ir.body import every_node
from ..ir.formula import Formula, Slot
from ..ir.record import OPERATORS
from ..lower.passes.rescaling import has_mantissas_in_loops
from .axes import Axes, in_step, is_pandas, is_xarray, select_columns
from .physical_units import without_unit

COMPLEX_OF = {torch.float32: torch.complex64, torch.float64: torch.complex128}
_REAL_OF = {torch.complex32: torch.float16, torch.complex64: torch.float32, torch.complex128: torch.float64}


class _Missing:
    def __repr__(self) -> str:
        return "<input>"


MISSING: Any = _Missing()
_SELF = "<self>"
_UNLABELLED = (Tensor, nn.Parameter, np.ndarray, float, int, list, tuple)
_FLOAT32_COUNTS_TO = 2**24
# The tensors; one with the dtype and device to compute in; the batch shape; the dtype to cast results to, if any.
Prepared = tuple[Sequence[Tensor], Tensor, tuple[int, ...], torch.dtype | None]


def as_tensor(value: Any, name: str) -> tuple[Tensor, bool]:
    """`value` as a tensor, and whether it has a dtype of its own. Python's numbers and lists have not."""
    if isinstance(value, Tensor):
        if value.layout != torch.strided:
            raise SymnetTypeError(f"{name!r} has the layout {value.layout}. Give a dense tensor, as from .to_dense()")
        return value, True
    if isinstance(value, float | complex):
        return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else torch.complex128), False
    try:
        if isinstance(value, int):
            return torch.tensor(float(value), dtype=torch.float64), False
        if isinstance(value, list | tuple) and any(
            isinstance(item, Tensor | list | tuple | np.ma.MaskedArray) or is_pandas(item) or is_xarray(item)
            for item in value
            if type(item) not in (float, int)
        ):
            return _stacked(value, name)
        if type(value) is not np.ndarray:
            value = without_unit(value, repr(name))
            if isinstance(value, Tensor):
                return value, True
            if isinstance(value, np.ndarray) and hasattr(value, "mask"):
                # A masked entry is a missing value.
                is_inexact = value.dtype.kind in "fc"
                missing = np.full((), np.nan, value.dtype if is_inexact else float)
                return as_tensor(np.where(value.mask, missing, np.asarray(value)), name)[0], is_inexact
        array = np.asarray(value)
        if array.dtype == object and all(isinstance(item, numbers.Number | sympy.Expr) for item in array.flat):
            array = array.astype(np.complex128)
            array = array if array.imag.any() else array.real
        if array.dtype.kind in "biufc":
            # torch takes neither read-only memory, negative strides nor another byte order.
            usable = array.flags.writeable and array.dtype.isnative and all(step >= 0 for step in array.strides)
            array = array if usable else array.astype(array.dtype.newbyteorder("="), order="C")
            return torch.from_numpy(array), hasattr(value, "dtype")
    except SymnetError:
        raise
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise SymnetTypeError(
            f"{name!r} cannot be read as numbers ({error}). Give a tensor, array or number"
        ) from error
    if is_pandas(value):
        raise SymnetTypeError(f"{name!r} holds text, dates or physical units. Give plain numbers")
    raise SymnetTypeError(f"{name!r} is a {type(value).__name__}, not numbers. Give a tensor, an array or a number")


def _stacked(values: Sequence[Any], name: str) -> tuple[Tensor, bool]:
    if any(type(value) not in _UNLABELLED for value in values):
        values, _ = in_step(values, [f"{name}[{k}]" for k in range(len(values))], [0] * len(values))
    items = [as_tensor(value, name) for value in values]
    typed = [item for item, has_dtype in items if has_dtype and not _is_whole(item)]
    dtype = functools.reduce(torch.promote_types, [item.dtype for item in typed or [item for item, _ in items]])
    others = [item for item, has_dtype in items if not has_dtype or _is_whole(item)]
    keeps_digits = typed and has_float64(typed[0].device) and not all(map(_fits_float32, others))
    dtype = torch.promote_types(dtype, torch.float64) if keeps_digits else dtype
    device = typed[0].device if typed else None
    stacked = torch.stack([item.to(device, None if item.is_complex() else dtype) for item, _ in items])
    return stacked, bool(typed)


def _fits_float32(tensor: Tensor) -> bool:
    """Whether float32 holds every entry exactly. A traced call cannot look at the values, and goes by the dtype."""
    if tensor.dtype not in (torch.float64, torch.complex128, torch.int64, torch.int32, torch.uint64, torch.uint32):
        return True
    if not is_eager(tensor) or tensor.is_meta:
        return False
    if tensor.dtype in (torch.int64, torch.int32) and tensor.numel():
        low, high = torch.aminmax(tensor)
        if max(-int(low), int(high)) <= _FLOAT32_COUNTS_TO:
            return True
    rounded = tensor.to(torch.complex64 if tensor.is_complex() else torch.float32).to(tensor.dtype)
    return bool(((rounded == tensor) | tensor.isnan()).all())


def matched_by_labels(slots: Sequence[Slot], given: Sequence[Any]) -> tuple[list[Any], Axes | None]:
    """The inputs with each group's columns taken by name, and the labels of the batch. Others must agree."""
    names = [repr(slot.name) for slot in slots]
    values = [
        select_columns(value, [name_of(member) for member in slot.leaf], name)
        if isinstance(slot.leaf, tuple)
        else value
        for value, slot, name in zip(given, slots, names, strict=True)
    ]
    return in_step(values, names, [len(slot.shape) for slot in slots])


def _index_slots(formula: Formula) -> set[int]:
    """The inputs that serve only to pick entries of tables."""
    if "gather" not in formula.graph.ops:
        return set()
    uses = [(node.op, arg) for node in formula.graph.ordered() for arg in node.args]
    uses += [("output", node) for node in formula.graph.outputs]
    return set(range(len(formula.inputs))) - {arg.attr[0] for op, arg in uses if arg.op == "input" and op != "gather"}


def call_with_self(module: nn.Module, /, *args: Any, **named: Any) -> Any:
    """The `__call__` of a module that has an input named `self`, which torch's own would take for the module."""
    return nn.Module.__call__(module, *args, **{_SELF if key == "self" else key: named[key] for key in named})


def _is_whole(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def check_trailing_axes(slot: Slot, shape: Sequence[int]) -> None:
    trailing = shape[len(shape) - len(slot.shape) :] if len(shape) >= len(slot.shape) else None
    if trailing is None or any(
        size < wanted if slot.open_ended else size != wanted for size, wanted in zip(trailing, slot.shape, strict=True)
    ):
        raise SymnetValueError(
            f"{slot.name!r} has shape {tuple(shape)}, but its last axes must be "
            f"{'at least ' * slot.open_ended}{slot.shape}. Put the batch axes first"
        )


class Signature:
    """The inputs of one formula."""

    def __init__(self, formula: Formula, *, is_complex: bool) -> None:
        self._slots = formula.inputs
        self._is_complex = is_complex
        # A user's module has a dtype of its own.
        may_widen = not (is_complex or formula.functions) and any(OPERATORS[op].has_body for op in formula.graph.ops)
        self.widens = may_widen and (
            any(OPERATORS[node.op].needs_doubles for node in every_node(formula.graph))
            or has_mantissas_in_loops(formula.graph)
        )
        self._has_functions, self._index_slots = bool(formula.functions), _index_slots(formula)
        # A random path puts a float32 time on its grid of steps. In float64 the same time would fall between two.
        self.keeps_digits = not (may_widen and any(node.op == "sde" for node in every_node(formula.graph)))
        self._parameters = [slot.name for slot in formula.parameters]
        self._all_scalar = bool(self._slots) and not any(slot.shape for slot in self._slots)
        self._takes_complex = [is_complex and not slot.is_real for slot in self._slots]
        counts = Counter(slot.name for slot in self._slots)
        self._by_name = {slot.name: i for i, slot in enumerate(self._slots) if counts[slot.name] == 1}
        if "self" in self._by_name:
            self._by_name[_SELF] = self._by_name["self"]
        self._by_leaf = {slot.leaf: i for i, slot in enumerate(self._slots)}

    def prepare(
        self, module: nn.Module, given: Sequence[Any], extra: Sequence[Any], named: Mapping[str, Any]
    ) -> Prepared:
        """`given` has an entry per input, MISSING where it was not passed by position."""
        if extra or named or (given and (given[-1] is MISSING or not isinstance(given[0], Tensor))):
            given = self.bind(given, extra, named)
        if self._all_scalar and isinstance(first := given[0], Tensor):
            # Most calls need nothing done, and finding that out is most of what a small call costs.
            dtype, shape, device = first.dtype, first.shape, first.device
            for value in given[1:]:
                if not isinstance(value, Tensor) or value.dtype is not dtype or value.shape != shape:
                    break
                if value.device != device or value.layout != torch.strided:
                    break
            else:
                is_working = dtype is torch.float64 or (dtype is torch.float32 and not self.widens)
                if is_working and first.layout == torch.strided:
                    return given, first, shape, None
        return self._convert(module, given)

    def bind(self, given: Sequence[Any], extra: Sequence[Any], named: Mapping[Any, Any]) -> list[Any]:
        """One value per input, from those passed by position, by name, or in a dict."""
        values, passed = list(given), [value for value in (*given, *extra) if value is not MISSING]
        pairs = list(named.items())
        if len(passed) == 1 and isinstance(passed[0], Mapping):
            values, pairs = [MISSING] * len(given), [*passed[0].items(), *pairs]
        elif extra:
            raise SymnetTypeError(f"{len(passed)} inputs were given, but {self._expected()}")
        for key, value in pairs:
            position = self._by_name.get(key) if isinstance(key, str) else self._by_leaf.get(key)
            position = self._find(key) if position is None else position
            if values[position] is not MISSING:
                raise SymnetTypeError(f"the input {self._slots[position].name!r} was given twice. Give it once")
            values[position] = value
        if missing := [slot.name for slot, value in zip(self._slots, values, strict=True) if value is MISSING]:
            raise SymnetTypeError(f"missing input {listing(missing)}: {self._expected()}")
        return values

    def _expected(self) -> str:
        names = listing([slot.name for slot in self._slots])
        return f"the formula's inputs are {names}. Give each once, by position, by name or in a dict"

    def _find(self, key: Any) -> int:
        name = name_of(key)
        if name in self._by_name and not isinstance(key, sympy.Dummy):
            return self._by_name[name]
        if any(slot.name == name for slot in self._slots):
            raise SymnetTypeError(f"the name {name!r} does not settle which input is meant. Use the symbol as the key")
        if name in self._parameters:
            raise SymnetTypeError(f"{name!r} is a parameter, not an input. Set net.params[{name!r}] instead")
        raise SymnetTypeError(f"unknown input {name!r}: {self._expected()}")

    def _convert(self, module: nn.Module, given: Sequence[Any]) -> Prepared:
        if any(type(value) not in _UNLABELLED for value in given):
            given, _ = matched_by_labels(self._slots, given)
        converted = [as_tensor(value, slot.name) for value, slot in zip(given, self._slots, strict=True)]
        tensors = [tensor for tensor, _ in converted]
        for tensor, slot, takes_complex in zip(tensors, self._slots, self._takes_complex, strict=True):
            if slot.shape:
                check_trailing_axes(slot, tensor.shape)
            if tensor.is_complex() and not takes_complex:
                remedy = "Declare its symbol without real=True" if self._is_complex else 'Compile with domain="complex"'
                raise SymnetTypeError(f"the input {slot.name!r} is complex, but is compiled as real. {remedy}")

        floating = [tensor for tensor, has_dtype in converted if has_dtype and not _is_whole(tensor)]
        # As in torch, a tensor with no axes gives way to those with some.
        deciding = [tensor for tensor in floating if tensor.ndim] or floating
        dtypes = [_REAL_OF.get(tensor.dtype, tensor.dtype) for tensor in deciding] or [torch.float64]
        dtype = dtypes[0]
        for other in dtypes:
            dtype = dtype if other is dtype else torch.promote_types(dtype, other)
        device = self._device(
            module, [t for t, value in zip(tensors, given, strict=True) if value is t or not t.is_cpu]
        )
        dtype = torch.float32 if dtype is torch.float64 and not has_float64(device) else dtype
        # Half precision is computed in float32 and rounded once.
        working = dtype if dtype in COMPLEX_OF else torch.float32
        if (
            working is torch.float32
            and has_float64(device)
            and (self.widens or self._loses_digits(module, given, tensors))
        ):
            working = torch.float64
        tensors = [tensor.to(device, COMPLEX_OF[working] if tensor.is_complex() else working) for tensor in tensors]
        like = torch.empty((), dtype=working, device=device)
        if self._is_complex:
            return tensors, like, self._batch_shape(tensors), None if working is dtype else torch.complex64
        return tensors, like, self._batch_shape(tensors), None if working is dtype else dtype

    def _loses_digits(self, module: Any, given: Sequence[Any], tensors: Sequence[Tensor]) -> bool:
        """Whether float32 would round an input, such as a Python number, before it is combined with the others."""
        if not self.keeps_digits:
            return False
        # A function of the user's may hold float32 tensors. A module is called in its own dtype.
        if self._has_functions and not all(isinstance(each, nn.Module) for each in module.functions.values()):
            return False
        for slot, (value, tensor) in enumerate(zip(given, tensors, strict=True)):
            if isinstance(value, int) and abs(value) <= _FLOAT32_COUNTS_TO:
                continue
            if type(value) is float and is_eager(tensor):
                if ctypes.c_float(value).value != value and not math.isnan(value):
                    return True
            elif not (slot in self._index_slots and _is_whole(tensor)) and not _fits_float32(tensor):
                return True
        return False

    def _device(self, module: nn.Module, tensors: Sequence[Tensor]) -> torch.device:
        devices = [tensor.device for tensor in tensors if tensor.ndim or not tensor.is_cpu]
        for device in devices:
            if device != devices[0]:
                raise SymnetValueError(f"the inputs are on both {devices[0]} and {device}. Move them to one device")
        if devices or tensors:
            return devices[0] if devices else tensors[0].device
        home: torch.device = module.device  # type: ignore[assignment]
        return home

    def _batch_shape(self, tensors: Sequence[Tensor]) -> tuple[int, ...]:
        shapes = [
            tensor.shape[: tensor.ndim - len(slot.shape)] for tensor, slot in zip(tensors, self._slots, strict=True)
        ]
        batch: tuple[int, ...] = ()
        for shape in shapes:
            if not shape or shape == batch:
                continue
            try:
                batch = torch.broadcast_shapes(batch, shape) if batch else shape
            except RuntimeError:
                found = [
                    f"{slot.name} {tuple(shape)}" for slot, shape in zip(self._slots, shapes, strict=True) if shape
                ]
                raise SymnetValueError(
                    f"the inputs' shapes do not broadcast: {listing(found)}. Give them equal sizes, or 1, on each axis"
                ) from None
        return batch
