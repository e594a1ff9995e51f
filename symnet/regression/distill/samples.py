"""A model's inputs and outputs as a table, from inputs that were given or from calls that were recorded."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import sympy
import torch
from torch import Tensor, nn

from symnet.compiler.frontend.leaves import listing
from symnet.compiler.frontend.naming import head, name_of
from symnet.compiler.ir.formula import Slot
from symnet.compiler.runtime.arguments import as_tensor
from symnet.data.columns import Columns, is_name
from symnet.errors import SymnetError, SymnetTypeError, SymnetValueError
from symnet.module import Net
from symnet.regression.distill.replacement import Outputs, Signature
from symnet.regression.table import Array

Model = Callable[..., Any]
# The shape of each argument after its batch axes.
Shapes = list[tuple[int, ...]]

# Errors of a model that was given inputs of the wrong shape or type.
_MISFITS = (IndexError, RuntimeError, TypeError, ValueError)
# As a share of the outputs' size. Another batch size may change the order of a sum, and so its rounding.
_REPEATABLE = 1e-3


class Call(NamedTuple):
    args: list[Tensor]
    result: Any


class Samples(NamedTuple):
    """`columns` has a row for each symbol of the signature, and `targets` one for each output."""

    signature: Signature
    columns: Array
    targets: Array
    largest_batch: int

    @property
    def symbols(self) -> list[sympy.Symbol]:
        return list(self.signature.leaves)


def rounding_share(values: Array, dtype: torch.dtype) -> float:
    """The root-mean-square error of rounding an output to its dtype once, as a share of its spread."""
    values = values[np.isfinite(values)]
    steps = np.ldexp(torch.finfo(dtype).eps, np.frexp(values)[1] - 1) * (values != 0)
    return float(np.sqrt(np.mean((steps / spread) ** 2) / 12)) if (spread := np.std(values)) else 0.0


@contextlib.contextmanager
def rerouted(model: nn.Module, forward: Model) -> Iterator[None]:
    """Every call of the module goes to `forward`, wherever the module is held."""
    own = vars(model).get("forward")
    vars(model)["forward"] = forward
    try:
        yield
    finally:
        del vars(model)["forward"]
        vars(model).update({"forward": own} if own else {})


def _dtype_and_device(model: Model) -> dict[str, Any]:
    """Those of the model's weights. A compiled formula follows its inputs, whatever its weights are."""
    has_weights = isinstance(model, nn.Module) and not isinstance(model, Net)
    weights = [*model.parameters(), *model.buffers()] if has_weights else []  # type: ignore[attr-defined]
    first = next((each for each in weights if each.is_floating_point()), None)
    return {} if first is None else {"dtype": first.dtype, "device": first.device}


def _arguments(model: Model, inputs: Any) -> tuple[list[Tensor], list[Any] | None]:
    """The tensors to call the model with, and their columns' names if they came with any."""
    is_several = isinstance(inputs, tuple) or (isinstance(inputs, list) and isinstance(next(iter(inputs), 0), Tensor))
    slots = model.compiled.formula.inputs if isinstance(model, Net) else ()
    names = None
    if is_several or isinstance(inputs, Tensor) or not (table := Columns(inputs)).named:
        args = [as_tensor(each, "inputs")[0] for each in (inputs if is_several else [inputs])]
    elif slots:
        given = table.given_for(slots)
        args = [as_tensor(given[slot.leaf] if slot.leaf in given else table[slot.leaf], slot.name)[0] for slot in slots]
    else:
        names, columns = table.keys, [table[key] for key in table.keys]
        if measured := [column for column in columns if column.unit]:
            raise SymnetValueError(
                f"{measured[0].what} has a physical unit. Give the plain numbers that the model takes"
            )
        args = [as_tensor([column.numbers() for column in columns], "inputs")[0] if columns else torch.zeros(0, 0)]
        args = [args[0].movedim(0, -1)]
    if not args or not all(arg.numel() for arg in args):
        raise SymnetValueError("inputs is empty. Give sample inputs of the model, with shape (rows, n)")
    if any(arg.is_complex() for arg in args):
        raise SymnetValueError("distill works on real numbers, and the inputs are complex")
    if len(args) == 1 and args[0].ndim > 1 and args[0].shape[-1] == len(slots) and not any(s.shape for s in slots):
        args = list(args[0].unbind(-1))
    place = _dtype_and_device(model)
    return [(arg if arg.is_floating_point() else arg.double()).detach().to(**place) for arg in args], names


def _called(model: Model, args: Sequence[Tensor]) -> Any:
    # Copies, since a model may work in place.
    with torch.no_grad():
        return model(*[arg.clone() for arg in args])


def _tensors(result: Any) -> list[Tensor]:
    parts = result.values() if isinstance(result, Mapping) else result if isinstance(result, tuple | list) else [result]
    if not parts or not all(isinstance(part, Tensor | np.ndarray) for part in parts):
        raise SymnetTypeError(f"the model must return a tensor, or a tuple or dict of tensors, not {head(result)}")
    tensors = [as_tensor(part, "the model's output")[0].detach() for part in parts]
    if any(tensor.is_complex() for tensor in tensors):
        raise SymnetValueError("the model's output is complex. Distil its real and imaginary parts as two outputs")
    return tensors


def _shapes(model: Model, args: Sequence[Tensor], *, is_entrywise: bool) -> Shapes:
    """The last axis holds a row's entries, except in an argument that has fewer axes than another."""
    if isinstance(model, Net):
        pairs = zip(model.compiled.formula.inputs, args, strict=True)
        return [tuple(arg.shape[arg.ndim - len(slot.shape) :]) for slot, arg in pairs]
    most = max(arg.ndim for arg in args)
    return [tuple(arg.shape[-1:]) if arg.ndim == most and not is_entrywise else () for arg in args]


def _table(call: Call, shapes: Shapes) -> tuple[Array, Array, Outputs]:
    """The inputs and the outputs of a call, with a column for each row of its batch."""
    batches = [tuple(arg.shape[: arg.ndim - len(shape)]) for arg, shape in zip(call.args, shapes, strict=True)]
    try:
        batch = np.broadcast_shapes(*batches)
    except ValueError:
        raise SymnetValueError(f"the inputs have the batch shapes {batches}. Give each the same rows") from None
    results, rows = _tensors(call.result), math.prod(batch)
    # `squeeze()` also drops the batch axis of a single row.
    results = [each.reshape(batch) if rows == each.numel() == 1 > each.ndim else each for each in results]
    if wrong := [tuple(each.shape) for each in results if each.shape[: len(batch)] != batch or not each.numel()]:
        raise SymnetValueError(
            f"the model gave an output of shape {wrong[0]} for a batch of shape {batch}. distill needs one output, or "
            "a few, for each row of inputs with shape (rows, n)"
        )

    def side_by_side(tensors: Sequence[Tensor]) -> Array:
        return np.vstack([each.cpu().double().reshape(rows, -1).numpy().T for each in tensors])

    args = [arg.expand((*batch, *shape)) for arg, shape in zip(call.args, shapes, strict=True)]
    is_dict = isinstance(call.result, Mapping)
    outputs = Outputs(
        tuple(tuple(each.shape[len(batch) :]) for each in results),
        dict if is_dict else tuple if isinstance(call.result, tuple | list) else None,
        tuple(call.result) if is_dict else (),
    )
    return side_by_side(args), side_by_side(results), outputs


def _inputs(model: Model, shapes: Shapes, names: Any) -> tuple[tuple[Any, ...], dict[sympy.Symbol, sympy.Expr]]:
    """The signature's `inputs` and `leaves`."""
    if isinstance(model, Net):
        if names is not None:
            raise SymnetValueError("a compiled formula keeps the names of its inputs. Leave names out")
        slots: Sequence[Slot] = model.compiled.formula.inputs
        leaves = [slot.element(at) for slot, shape in zip(slots, shapes, strict=True) for at in np.ndindex(shape)]
        return model.inputs, {
            leaf if isinstance(leaf, sympy.Symbol) else sympy.Symbol(str(leaf)): leaf for leaf in leaves
        }
    count = sum(map(math.prod, shapes))
    names = [f"x{k}" for k in range(count)] if names is None else [names] if is_name(names) else list(names)
    if len(names) != count or len(set(map(name_of, names))) != count:
        sizes = " + ".join(str(math.prod(shape)) for shape in shapes)
        each = f". Every argument counts ({sizes}), even an unused one such as t in f(t, y)" * (len(shapes) > 1)
        given = listing([repr(name_of(name)) for name in names]) or "none"
        raise SymnetValueError(f"the model has {count} inputs, so it needs {count} different names, not {given}{each}")
    symbols = [name if isinstance(name, sympy.Symbol) else sympy.Symbol(name_of(name)) for name in names]
    remaining = iter(symbols)
    inputs = tuple(tuple(next(remaining) for _ in range(*shape)) if shape else next(remaining) for shape in shapes)
    return inputs, dict(zip(symbols, symbols, strict=True))


def _samples(model: Model, calls: Sequence[Call], shapes: Shapes, names: Any) -> Samples:
    columns, targets, outputs = zip(*(_table(call, shapes) for call in calls), strict=True)
    if len(set(outputs)) > 1:
        raise SymnetValueError("the model's output had another shape in each call. Give sample inputs of one shape")
    dtypes = [each.dtype for each in (*calls[0].args, *_tensors(calls[0].result)) if each.is_floating_point()]
    coarsest = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float64)
    signature = Signature(*_inputs(model, shapes, names), outputs[0], coarsest, calls[0].args[0].device)
    finite = [np.where(np.isinf(each), np.nan, each) for each in (np.hstack(columns), np.hstack(targets))]
    samples = Samples(signature, finite[0], finite[1], max(each.shape[1] for each in columns))
    is_complete = ~np.isnan(samples.columns).any(0)
    if not is_complete.any():
        raise SymnetValueError("every row of the inputs holds NaN or an infinite value. Give finite inputs")
    if np.isnan(samples.targets[:, is_complete]).all(1).any():
        raise SymnetValueError(
            "the model's output is NaN or infinite on every row. Check that its training did not diverge, and that "
            "the inputs are like those that it was trained on"
        )
    if not np.ptp(samples.columns[:, is_complete], axis=1).any():
        raise SymnetValueError("the inputs hold only one distinct row. Give many, with shape (rows, n)")
    moments = tuple((float(np.nanmean(each)), float(np.nanstd(each))) for each in samples.targets[:, is_complete])
    return samples._replace(signature=signature._replace(moments=moments))


def _agrees_in_part(model: Model, call: Call, axis: int, count: int) -> bool | None:
    """Whether the first entries along axis 0 or -1 give the same outputs by themselves. None if they are refused."""

    def part(tensor: Tensor, axis: int) -> Tensor:
        return tensor.narrow(axis, 0, min(count, tensor.shape[axis])) if tensor.ndim else tensor

    def agree(new: Tensor, old: Tensor) -> bool:
        tolerance = max(_REPEATABLE, 8 * torch.finfo(old.dtype).eps if old.is_floating_point() else 0)
        new, old = (each.double().nan_to_num(0, 0, 0) for each in (new.reshape(old.shape), old))
        return bool((new - old).abs().max() <= tolerance * old.abs().max())

    # An output may have further axes after those of the batch.
    of_outputs = axis % max(arg.ndim for arg in call.args)
    try:
        results = _tensors(_called(model, [part(arg, axis) for arg in call.args]))
        return all(agree(new, part(old, of_outputs)) for new, old in zip(results, _tensors(call.result), strict=True))
    except (*_MISFITS, AssertionError):
        return None


def _first_call(model: Model, args: list[Tensor]) -> Call:
    """With the inputs as given, or else with a tensor for each column, with a last axis of 1, or in float32."""
    ways = [args]
    if len(args) == 1 and args[0].ndim > 1:
        ways.append(list(args[0].unbind(-1)))
    ways += [[arg[:, None] for arg in way] for way in ways if all(arg.ndim == 1 for arg in way)]
    ways += [[arg.float() for arg in way] for way in ways if way[0].dtype == torch.float64]
    errors = []
    for way in ways:
        try:
            return Call(way, _called(model, way))
        except _MISFITS as error:
            errors.append(error)
    if isinstance(errors[0], SymnetError):
        raise errors[0]
    given = " and ".join(f"{str(arg.dtype).removeprefix('torch.')} of shape {tuple(arg.shape)}" for arg in args)
    advice = "Give a tensor of shape (rows, n), or a tuple with a tensor for each argument"
    if any(arg.ndim == 2 and arg.shape[0] < arg.shape[1] for arg in args):
        advice += ". These have more columns than rows, so they may need transposing"
    elif any(torch.equal(arg, arg.round()) for arg in args):
        advice += ". They must be quantities: a formula cannot read integer labels or indices"
    raise SymnetValueError(f"the model failed on inputs of {given} ({errors[0]}). {advice}") from errors[0]


def given_samples(model: Model, inputs: Any, names: Any) -> Samples:
    """The model's outputs for the user's inputs."""
    args, own_names = _arguments(model, inputs)
    args, _ = call = _first_call(model, args)
    shapes = _shapes(model, args, is_entrywise=max(arg.ndim for arg in args) < 2)
    samples = _samples(model, [call], shapes, own_names if names is None else names)
    rows = max(len(arg) for arg in args if arg.ndim)
    if not isinstance(model, Net) and _agrees_in_part(model, call, 0, max(rows // 2, 2)) is False:
        raise SymnetValueError(
            "the model gives other outputs for the same rows in a second call, so it is random or it mixes its rows. "
            "A formula can stand only for a function of each row"
        )
    return samples


def recorded_samples(model: Model, run: Callable[[Model], Any], names: Any) -> Samples:
    """What the model is given and returns while `run(model)` runs."""
    calls: list[Call] = []
    forward = model.forward if isinstance(model, nn.Module) else model

    def recording(*args: Any, **named: Any) -> Any:
        if named or not args:
            raise SymnetValueError("only arguments that are given by position can be recorded. Give sample inputs")
        tensors = [as_tensor(arg, "the model's argument")[0].detach().clone() for arg in args]
        result = forward(*args)
        kept: Any = [each.clone() for each in _tensors(result)]
        if isinstance(result, Mapping):
            kept = dict(zip(result, kept, strict=True))
        calls.append(Call(tensors, kept if isinstance(result, Mapping | tuple | list) else kept[0]))
        return result

    if isinstance(model, nn.Module):
        with rerouted(model, recording):
            run(model)
    else:
        run(recording)
    if not calls:
        raise SymnetValueError("the model was never called, so there are no inputs to record. Give sample inputs")
    # A vector may be one row, as the state of an ODE is, or one entry of many rows.
    largest = max(calls, key=lambda call: max(arg.numel() for arg in call.args))
    widths = {arg.shape[-1] for arg in largest.args if arg.ndim}
    is_entrywise = not widths or (max(widths) > 1 and bool(_agrees_in_part(model, largest, -1, 1)))
    return _samples(model, calls, _shapes(model, largest.args, is_entrywise=is_entrywise), names)
