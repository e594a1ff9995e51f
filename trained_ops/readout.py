"""Reading a layer's raw weights as the numbers that its formula uses."""

import functools
import math
from dataclasses import dataclass
from fractions import Fraction

import torch

from symnet.trained_ops.layers import NALU, Layer, effective_weights, sigmoid

LARGEST_DENOMINATOR = 12
READ_OUT_TOLERANCE = 1e-14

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


def read_weight(learned: float) -> Weight:
    """Give the small fraction that a learned weight has converged to, or else the weight as it is.

    >>> read_weight(0.33333333333333337), read_weight(0.3333333333)
    (Fraction(1, 3), 0.3333333333)
    """
    if not math.isfinite(learned):
        return learned
    fraction = Fraction(learned).limit_denominator(LARGEST_DENOMINATOR)
    return fraction if abs(learned - fraction) <= READ_OUT_TOLERANCE else learned


def read_layer(layer: Layer) -> LayerReadout:
    """Read a layer's present raw weights."""
    w_hat, m_hat = (tuple(map(tuple, raw.tolist())) for raw in (layer.W_hat, layer.M_hat))
    if not isinstance(layer, NALU):
        return _read_raw(w_hat, m_hat, None, layer.log_base, 0.0)
    gate = layer.G.tolist()
    return _read_raw(
        w_hat, m_hat, tuple(map(tuple, gate)) if layer.gate == "input" else tuple(gate), layer.log_base, layer.eps
    )


# Every compile reads the same few weights, and would spend most of its time doing so.
@functools.lru_cache(maxsize=256)
def _read_raw(
    w_hat: Rows, m_hat: Rows, gate: Rows | tuple[float, ...] | None, log_base: float, eps: float
) -> LayerReadout:
    tensor = functools.partial(torch.tensor, dtype=torch.float64, device="cpu")
    learned = effective_weights(tensor(w_hat), tensor(m_hat), log_base).tolist()
    weights = tuple(tuple(map(read_weight, row)) for row in learned)
    if gate is None:
        return LayerReadout(weights)
    logits = tensor(gate) * log_base
    if logits.ndim == 1:
        return LayerReadout(weights, gate=tuple(sigmoid(logits).tolist()), eps=eps)
    return LayerReadout(weights, gate_weights=tuple(map(tuple, logits.tolist())), eps=eps)
