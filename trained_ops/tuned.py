"""A unit of one formula node's own, whose weights start at the pretrained ones and can be trained."""

import functools
from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from .devices import as_like, keeping_float64, narrowing
from .formulas import weighted_sum


def live_power(base: Tensor, exponent: Tensor) -> Tensor:
    """`base ** exponent` for an exponent in training.

    At a base of 0, a derivative of higher order than the exponent is infinite or, in torch, NaN. That would spoil
    every weight upstream, so it counts as 0. The others are those of the polynomial that the power is there.
    """
    singular = (base == 0) & (exponent <= 3)
    x, w = torch.where(singular, base, 0), exponent.detach()
    at_zero = torch.pow(torch.zeros_like(w), w) + x * ((w == 1) + x * ((w == 2) + x * (w == 3)))
    return torch.where(singular, at_zero, torch.pow(torch.where(singular, 1, base), exponent))


class TunedUnit(nn.Module):
    """Σ wᵢxᵢ or Π xᵢ^wᵢ, with w = `start` + `residual`.

    The pretrained weights are saturated and pass on almost no gradient, so training moves a residual on top of
    them. Weight decay then pulls towards the formula as it was written.
    """

    start: Tensor

    def __init__(self, start: Sequence[float], *, multiplicative: bool) -> None:
        super().__init__()
        self.multiplicative = multiplicative
        self.register_buffer("start", torch.tensor(start, dtype=torch.float64))
        self.residual = nn.Parameter(torch.zeros_like(self.start))

    def weights(self) -> Tensor:
        # On a device with no float64, `start` has stayed on the CPU.
        start = self.start if self.start.device == self.residual.device else as_like(self.start, self.residual)
        return start + self.residual

    def forward(self, *operands: Tensor) -> Tensor:
        weights = self.weights().to(operands[0]).unbind(-1)
        if not self.multiplicative:
            return weighted_sum(weights, *operands)
        return functools.reduce(torch.mul, [live_power(x, w) for x, w in zip(operands, weights, strict=True)])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        start = self.start
        super()._apply(narrowing(fn), recurse)  # type: ignore[no-untyped-call, unused-ignore]
        if self.start.dtype != torch.float64:
            self.start = keeping_float64(fn)(start)
        return self

    def extra_repr(self) -> str:
        return f"{'product' if self.multiplicative else 'sum'} of {len(self.start)}"
