"""The paper's two-layer networks and its optimiser, for many seeds as one batch.

Tensors are `(seeds, features, samples)`. The gradients are written out by hand: a run has 19,200 steps on layers of
three units, where autograd's bookkeeping and temporaries cost more than the arithmetic.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..layers import GNAC, GNALU, NAC, NALU, Layer
from ..unit import StackedUnit

HIDDEN = 3


@dataclass(frozen=True)
class Recipe:
    """How long and how fast to train. The defaults are the paper's."""

    samples: int = 2**16
    batch: int = 1024
    epochs: int = 100
    rates: tuple[float, ...] = (1e-2, 1e-3, 1e-4)


@dataclass(frozen=True)
class Networks:
    """Two-layer networks of one kind, a row of `raw` to each seed.

    `raw` is `(seeds, 2 or 3, weights)`: `W_hat`, `M_hat` and, for NALUs, `G`, each with its first layer first.
    `magnitude_gate` feeds the gate |x|, as the authors' script does, where the paper has x.
    """

    raw: Tensor
    golden: bool
    magnitude_gate: bool = False

    @classmethod
    def start(cls, generators: Sequence[torch.Generator], arity: int, *, gated: bool, golden: bool) -> "Networks":
        """Draw Glorot-uniform weights, Keras's default: the paper names no initialisation."""
        bounds = [math.sqrt(6 / (arity + HIDDEN))] * (HIDDEN * arity) + [math.sqrt(6 / (HIDDEN + 1))] * HIDDEN
        shape = (3 if gated else 2, len(bounds))
        draws = torch.stack([torch.rand(shape, generator=generator, dtype=torch.float32) for generator in generators])
        return cls((2 * draws - 1) * torch.tensor(bounds, dtype=torch.float32), golden)

    @property
    def gated(self) -> bool:
        """Whether the layers are NALUs."""
        return self.raw.shape[1] == 3

    def __call__(self, x: Tensor) -> Tensor:
        """Evaluate `(seeds, arity, samples)` to `(seeds, 1, samples)`, in the dtype of `x`."""
        for weights in _by_layer(self._effective(self.raw.to(x.dtype))[0]):
            x, _ = self._layer(weights, x)
        return x

    def unit(self, seed: int) -> StackedUnit:
        """The network in row `seed`, as a frozen unit."""
        assert not self.magnitude_gate, "the layers have no such gate"
        names = ("W_hat", "M_hat", "G")
        layers = [dict(zip(names, map(torch.clone, raw), strict=False)) for raw in _by_layer(self.raw[seed].double())]
        return StackedUnit(map(self._kind.from_raw, layers))

    def gradient(self, x: Tensor, target: Tensor) -> Tensor:
        """The gradient of each seed's mean squared error with respect to its row of `raw`."""
        effective, tanh, sigmoid = self._effective(self.raw)
        first, second = _by_layer(effective)
        hidden, first_backward = self._layer(first, x)
        output, second_backward = self._layer(second, hidden)
        d_second, d_hidden = second_backward((output - target).mul_(2 / x.shape[-1]), True)
        d_first, _ = first_backward(d_hidden, False)
        d_effective = torch.cat([d_first.flatten(2), d_second.flatten(2)], 2)
        d_gated_tanh = d_effective[:, :1] * sigmoid
        parts = [d_gated_tanh * (1 - tanh * tanh), d_gated_tanh * tanh * (1 - sigmoid), d_effective[:, 1:]]
        return torch.cat(parts, 1).mul_(self._kind.log_base)

    @property
    def _kind(self) -> type[Layer]:
        if self.gated:
            return GNALU if self.golden else NALU
        return GNAC if self.golden else NAC

    def _effective(self, raw: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """W stacked on the base-e gate weights, then the two factors of W."""
        scaled = raw * self._kind.log_base
        tanh, sigmoid = scaled[:, :1].tanh(), scaled[:, 1:2].sigmoid()
        return torch.cat([tanh * sigmoid, scaled[:, 2:]], 1), tanh, sigmoid

    def _layer(self, weights: Tensor, x: Tensor) -> tuple[Tensor, "_Backward"]:
        return _nalu(weights[:, 0], weights[:, 1], x, self.magnitude_gate) if self.gated else _nac(weights[:, 0], x)


def _by_layer(weights: Tensor) -> tuple[Tensor, Tensor]:
    """Split a last axis of all the weights into the two layers' `(out_features, in_features)` matrices."""
    return weights[..., :-HIDDEN].unflatten(-1, (HIDDEN, -1)), weights[..., None, -HIDDEN:]


# From the output's gradient to those of the layer's weights and, where asked for, of its input.
_Backward = Callable[[Tensor, bool], tuple[Tensor, Tensor]]
_NOT_ASKED_FOR = torch.empty(0)


def _nac(W: Tensor, x: Tensor) -> tuple[Tensor, _Backward]:
    def backward(d_y: Tensor, to_input: bool) -> tuple[Tensor, Tensor]:
        return torch.bmm(d_y, x.mT)[:, None], torch.bmm(W.mT, d_y) if to_input else _NOT_ASKED_FOR

    return torch.bmm(W, x), backward


def _nalu(W: Tensor, G: Tensor, x: Tensor, magnitude_gate: bool) -> tuple[Tensor, _Backward]:
    gate_input = x.abs() if magnitude_gate else x
    shifted = x.abs().add_(NALU.eps)
    logs = shifted.log()
    # torch's exp2 is several times cheaper than its exp.
    product = torch.bmm(W / math.log(2), logs).exp2_()
    gate = torch.bmm(G, gate_input).sigmoid_()
    closed = 1 - gate
    total = torch.bmm(W, x)

    def backward(d_y: Tensor, to_input: bool) -> tuple[Tensor, Tensor]:
        d_total = gate.mul_(d_y)
        d_logit = total.sub_(product).mul_(closed).mul_(d_total)
        d_exponent = closed.mul_(d_y).mul_(product)
        d_W = torch.bmm(d_total, x.mT) + torch.bmm(d_exponent, logs.mT)
        d_weights = torch.stack([d_W, torch.bmm(d_logit, gate_input.mT)], 1)
        if not to_input:
            return d_weights, _NOT_ASKED_FOR
        # Only the second layer is asked, and its one output makes these products outer products.
        sign = x.sign()
        d_x = (W.mT * d_exponent).div_(shifted).mul_(sign).addcmul_(W.mT, d_total)
        return d_weights, d_x.addcmul_(G.mT * sign if magnitude_gate else G.mT, d_logit)

    return (gate * total).addcmul_(closed, product), backward


def optimise(
    weights: Tensor,
    gradient: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    target: Tensor,
    recipe: Recipe,
    after_epoch: Callable[[], object] = lambda: None,
) -> None:
    """Train `weights` in place with Keras's Nadam. Its update is elementwise, so one seed never touches another."""
    optimiser = torch.optim.NAdam([weights], eps=1e-7)
    rows = torch.cat([x, target], 1).flatten(0, 1)
    # Each seed has samples of its own, so one order of positions serves all, whichever seeds are in the batch.
    shuffler = torch.Generator().manual_seed(0)
    with _one_thread_without_denormals():
        for rate in recipe.rates:
            optimiser.param_groups[0]["lr"] = rate
            for _ in range(recipe.epochs):
                order = torch.randperm(rows.shape[1], generator=shuffler)
                shuffled = rows.index_select(1, order).unflatten(0, (len(x), -1))
                for batch in shuffled.split(recipe.batch, 2):
                    weights.grad = gradient(batch[:, :-1], batch[:, -1:])
                    optimiser.step()
                after_epoch()
    weights.grad = None


@contextlib.contextmanager
def _one_thread_without_denormals() -> Iterator[None]:
    """Saturated gates make denormals, which are slow. Flushing is per thread, so more threads would change results."""
    threads = torch.get_num_threads()
    was_flushing = bool(torch.tensor(1e-30, dtype=torch.float32) * 1e-10 == 0)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)
        torch.set_num_threads(threads)
