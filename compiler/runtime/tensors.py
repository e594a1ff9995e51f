"""What generated code calls, besides kernels and units."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from symnet.trained_ops.errors import SymnetIndexError, SymnetValueError

from ..environment.torch_internals import is_eager, is_exporting_to_onnx
from .arguments import COMPLEX_OF

# Halfway from the largest float32 to the next power of two.
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103
_FLOAT32_COUNTS_TO = 2**24


def may_need_gradients(has_weights: bool, like: Tensor, *inputs: Tensor) -> bool:
    if not torch.is_grad_enabled():
        # A trace is run later, in any mode.
        return bool(torch.jit.is_tracing())  # type: ignore[attr-defined, no-untyped-call]
    return has_weights or not is_eager(like) or any(tensor.requires_grad for tensor in inputs)


class Constants:
    """A graph's numbers as tensors with no axes, each rounded once from float64 to the dtype of the call."""

    def __init__(self, values: Sequence[float]) -> None:
        # torch.full raises for a number that overflows its dtype.
        narrow = [math.copysign(math.inf, value) if abs(value) >= _FLOAT32_OVERFLOW else value for value in values]
        self._values = {torch.float64: list(values), torch.float32: narrow}
        self._made: dict[tuple[torch.dtype, torch.device], Sequence[Tensor]] = {}

    def like(self, like: Tensor, eager: bool) -> Sequence[Tensor]:
        dtype, device = like.dtype, like.device
        if not eager:
            fresh = [torch.full((), value, dtype=dtype, device=device) for value in self._values[dtype]]
            if is_exporting_to_onnx():
                # Its optimiser drops a term within 1e-8 of 0 and a factor within 1e-5 of 1, unless it is no constant.
                unknown = like.isnan().any()
                pairs = zip(fresh, self._values[dtype], strict=True)
                return [x.where(unknown, x) if 0 < abs(v) < 1e-7 or 0 < abs(v - 1) < 1e-4 else x for x, v in pairs]
            return fresh
        made = self._made.get((dtype, device))
        if made is None:
            # Made in inference mode, they could not be saved for a later backward pass.
            with torch.inference_mode(False):
                made = self._made[dtype, device] = torch.tensor(
                    self._values[dtype], dtype=dtype, device=device
                ).unbind()
        return made


def cast(parameter: Tensor, like: Tensor) -> Tensor:
    return parameter.to(COMPLEX_OF[like.dtype] if parameter.is_complex() else like.dtype).to(like.device)


def held(parameter: Tensor, name: str, rank: int, like: Tensor, batch: Sequence[int], rounded: bool = True) -> Tensor:
    """A parameter for one call. Axes before its own `rank` last ones broadcast with the batch."""
    if parameter.ndim > rank:
        sizes = zip(parameter.shape[: parameter.ndim - rank][::-1], batch[::-1], strict=False)
        if any(own != size and own != 1 and size != 1 for own, size in sizes):
            raise SymnetValueError(
                f"the parameter {name!r} has shape {tuple(parameter.shape)}, which does not broadcast with the batch, "
                f"{tuple(batch)}. For one value per group, use an IndexedBase and an index input"
            )
    return cast(parameter, like) if rounded or parameter.device != like.device else parameter


def gather(table: Tensor, name: str, *indices: Tensor) -> Tensor:
    """The entries of `table` at `indices` on its last axes. Its other axes broadcast with the indices."""
    sizes = table.shape[-len(indices) :]
    if indices[0].dtype is torch.float32 and max(sizes) > _FLOAT32_COUNTS_TO:
        raise SymnetIndexError(f"{name!r} has more entries than a float32 can count. Call with float64 inputs")
    position, valid = indices[0].new_zeros((), dtype=torch.long), indices[0].new_ones((), dtype=torch.bool)
    for index, size in zip(indices, sizes, strict=True):
        inside = (index >= 0) & (index < size) & (index == index.floor())
        if is_eager(index) and not index.is_meta and not inside.all():
            raise SymnetIndexError(
                f"{index[~inside].flatten()[0].item():g} is no index of {name!r}, whose shape is {tuple(sizes)}. "
                "Give whole numbers that count from 0"
            )
        position, valid = position * size + torch.where(inside, index, 0).long(), valid & inside
    flat = table.flatten(-len(indices))
    if flat.ndim == 1:
        picked = flat.index_select(0, position.reshape(-1)).reshape(position.shape)
    else:
        batch = torch.broadcast_shapes(flat.shape[:-1], position.shape)
        picked = flat.expand(*batch, -1).gather(-1, position.expand(batch).unsqueeze(-1)).squeeze(-1)
    # A traced call cannot raise on a value, and gives NaN in that row.
    return torch.where(valid, picked, math.nan)


def single(value: Tensor, batch: Sequence[int], dtype: torch.dtype | None) -> Tensor:
    """A result with the batch's shape, in memory of its own."""
    if value.shape != batch:
        value = value.expand(torch.broadcast_shapes(value.shape, batch) if value.ndim else batch).clone()
    return value if dtype is None else value.to(dtype)


def stacked(
    values: Sequence[Tensor], shape: tuple[int, ...], like: Tensor, batch: Sequence[int], dtype: torch.dtype | None
) -> Tensor:
    """Results as one tensor, `(*batch, *shape)`."""
    if not values:
        return like.new_empty((*batch, *shape), dtype=dtype)
    for value in values:
        # Only a parameter with axes of its own can widen the batch.
        if value.ndim and value.shape != batch:
            batch = torch.broadcast_shapes(value.shape, batch)
    result = torch.stack([value if value.shape == batch else value.expand(batch) for value in values], -1)
    if len(shape) != 1:
        result = result.reshape((*batch, *shape))
    return result if dtype is None else result.to(dtype)
