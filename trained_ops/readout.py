"""Reading a layer's raw weights as the numbers that its formula uses."""

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

import torch
from torch import Tensor

from .layers import NALU, Layer, effective_weights, sigmoid

LARGEST_DENOMINATOR = 12
READ_OUT_TOLERANCE = 1e-14
# This folder's one use of private torch API: it may not import the compiler's file of them.
outside_transforms = torch._C._DisableFuncTorch

Weight = Fraction | float
Rows = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class LayerReadout:
    """One layer as plain numbers. A NAC has neither `gate` nor `gate_weights`; a NALU has one of them."""

    weights: tuple[tuple[Weight, ...], ...]
    """The effective W, out × in."""
    gate: tuple[float, ...] | None = None
    """A constant gate: the additive path's share of each output, exactly 0.0 when closed."""
    gate_weights: Rows | None = None
    """An input gate: g = sigmoid(gate_weights @ x), to base e."""
    eps: float = 0.0


@contextlib.contextmanager
def plain_tensors() -> Iterator[None]:
    """Make weights that outlive the caller's mode: those of inference mode or `torch.func` cannot be used after it."""
    with torch.inference_mode(False), outside_transforms():
        yield


def read_weight(learned: float, tolerance: float = READ_OUT_TOLERANCE) -> Weight:
    """Give the small fraction that a learned weight has converged to, or else the weight as it is.

    >>> read_weight(0.33333333333333337), read_weight(0.3333333333)
    (Fraction(1, 3), 0.3333333333)
    """
    if not math.isfinite(learned):
        return learned
    fraction = Fraction(learned).limit_denominator(LARGEST_DENOMINATOR)
    return fraction if abs(learned - fraction) <= tolerance else learned


def read_layer(layer: Layer, scale: float = 1.0, tolerance: float = READ_OUT_TOLERANCE) -> LayerReadout:
    """Read a layer's present raw weights. `scale` multiplies the effective ones first."""
    weights = _read_weights(_rows(layer.W_hat), _rows(layer.M_hat), layer.log_base, scale, tolerance)
    if not isinstance(layer, NALU):
        return LayerReadout(weights)
    if layer.gate == "constant":
        return LayerReadout(weights, gate=_read_gate(tuple(layer.G.tolist()), layer.log_base), eps=layer.eps)
    gate_weights = tuple(tuple(raw * layer.log_base for raw in row) for row in layer.G.tolist())
    return LayerReadout(weights, gate_weights=gate_weights, eps=layer.eps)


def _rows(raw: Tensor) -> Rows:
    return tuple(map(tuple, raw.tolist()))


def _tensor(values: Rows | tuple[float, ...]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64, device="cpu")


# Every compile reads the same few weights, and without these caches would spend most of its time doing so.
@functools.lru_cache(maxsize=256)
def _read_weights(
    w_hat: Rows, m_hat: Rows, log_base: float, scale: float, tolerance: float
) -> tuple[tuple[Weight, ...], ...]:
    learned = scale * effective_weights(_tensor(w_hat), _tensor(m_hat), log_base)
    return tuple(tuple(read_weight(weight, tolerance) for weight in row) for row in learned.tolist())


@functools.lru_cache(maxsize=256)
def _read_gate(logits: tuple[float, ...], log_base: float) -> tuple[float, ...]:
    return tuple(sigmoid(_tensor(logits) * log_base).tolist())
