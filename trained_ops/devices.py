"""Devices that have no float64, such as Apple's MPS."""

from collections.abc import Callable

import torch
from torch import Tensor

Move = Callable[[Tensor], Tensor]


def has_float64(device: torch.device) -> bool:
    if device.type in ("cpu", "cuda", "mps"):
        return device.type != "mps"
    try:
        torch.zeros((), dtype=torch.float64, device="cpu").to(device)
    except (TypeError, RuntimeError):
        return False
    return True


def destination(move: Move, device: torch.device) -> torch.device:
    """Where the function that `Module.to` applies would take a tensor from `device`."""
    return move(torch.empty(0, dtype=torch.float32, device=device)).device


def narrowing(move: Move) -> Move:
    """`move`, but a tensor on its way to a device with no float64 is rounded to single precision first."""

    def narrow_and_move(tensor: Tensor) -> Tensor:
        if has_float64(destination(move, tensor.device)):
            return move(tensor)
        return move(tensor.to(torch.complex64 if tensor.is_complex() else torch.float32))

    return narrow_and_move


def keeping_float64(move: Move) -> Move:
    """`move` for a tensor that must stay float64, and so stays on the CPU where the device has none."""

    def move_unrounded(tensor: Tensor) -> Tensor:
        moved = narrowing(move)(tensor)
        if moved.dtype == torch.float64:
            return moved
        return tensor.to(moved.device if has_float64(moved.device) else "cpu")

    return move_unrounded


def as_like(tensor: Tensor, like: Tensor) -> Tensor:
    """`tensor.to(like)` in two steps, so that float64 meets the device in neither direction."""
    return tensor.to(like.dtype).to(like.device)
