"""Training many single-layer units at once, from random weights to the last bit.

Nadam finds the basin. Its steps are too coarse for the end, and the gradient fades as weights saturate, so
Levenberg-Marquardt finishes the work.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..layers import LOG_GOLDEN_RATIO, effective_weights, sigmoid

NADAM_STEPS = 150
MARQUARDT_STEPS = 120
RECIPE = f"{NADAM_STEPS} Nadam steps, then {MARQUARDT_STEPS} Levenberg-Marquardt steps, in float64"

_LEARNING_RATE = 0.1
# A wider gate lets a - b push a small quotient through 0, and no run gets back across the pole of the logarithm there.
_FIRST_GATE_LOGIT = -30.0
_LONGEST_STEP = 4.0


@dataclass(frozen=True)
class Tasks:
    """A batch of runs, each with its own examples. A run's raw weights are one row: Ŵ, M̂, and a G-NALU's G."""

    inputs: Tensor
    """(runs, examples, arity); magnitudes for a G-NALU."""
    targets: Tensor
    """(runs, examples)."""
    multiplicative: bool
    scales: Tensor = field(default_factory=lambda: torch.ones(1, 1, dtype=torch.float64))
    """(runs, 1): a fixed factor on each run's W, for weights beyond ±1."""

    @property
    def arity(self) -> int:
        return self.inputs.shape[-1]

    def weights(self, raw: Tensor) -> Tensor:
        w_hat, m_hat = raw[..., : self.arity], raw[..., self.arity : 2 * self.arity]
        return self.scales * effective_weights(w_hat, m_hat, LOG_GOLDEN_RATIO)

    def effective(self, raw: Tensor) -> Tensor:
        """The weights W, followed by a G-NALU's gate."""
        return torch.cat([self.weights(raw), sigmoid(raw[..., 2 * self.arity :] * LOG_GOLDEN_RATIO)], dim=-1)

    def residuals(self, effective: Tensor) -> Tensor:
        """Each example's error, for effective weights of shape (runs, 1 or examples, count)."""
        weights = effective[..., : self.arity]
        total = (weights * self.inputs).sum(-1)
        if not self.multiplicative:
            return total - self.targets
        gate = effective[..., -1]
        product = (self.inputs**weights).prod(-1)
        return torch.log(((gate * total + (1 - gate) * product) / self.targets).abs())

    def loss(self, raw: Tensor) -> Tensor:
        """Each run's mean squared residual."""
        return self.residuals(self.effective(raw)[:, None]).square().mean(-1)


def train_runs(tasks: Tasks, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Give each run's raw weights and loss. Some runs stall: start several, and keep the best."""
    runs = len(tasks.inputs)
    raw = torch.randn(runs, 2 * tasks.arity, generator=generator, dtype=torch.float64)
    if tasks.multiplicative:
        raw = torch.cat([raw, raw.new_full((runs, 1), _FIRST_GATE_LOGIT)], dim=1)
    return _marquardt(tasks, _nadam(tasks, raw))


def _nadam(tasks: Tasks, raw: Tensor) -> Tensor:
    """Work on the raw weights times their scale, so that W starts and moves alike at every scale."""
    raw = raw.clone().requires_grad_()
    optimiser = torch.optim.NAdam([raw], lr=_LEARNING_RATE)
    for _ in range(NADAM_STEPS):
        # The logarithm makes the steps independent of the targets' scale.
        (gradient,) = torch.autograd.grad(torch.log(tasks.loss(raw / tasks.scales) + 1e-300).sum(), raw)
        raw.grad = gradient.nan_to_num(0.0, 0.0, 0.0)
        optimiser.step()
    return raw.detach() / tasks.scales


def _marquardt(tasks: Tasks, raw: Tensor) -> tuple[Tensor, Tensor]:
    loss = tasks.loss(raw).nan_to_num(torch.inf, torch.inf)
    damping = torch.full_like(loss, 1e-2)
    for _ in range(MARQUARDT_STEPS):
        trial = raw + _marquardt_step(tasks, raw, damping)
        trial_loss = tasks.loss(trial)
        # Ties count: a saturating weight must cross a plateau before its last bit turns.
        accepted = trial_loss <= loss
        raw = torch.where(accepted[:, None], trial, raw)
        loss = torch.where(accepted, trial_loss, loss)
        damping = torch.where(accepted, damping / 5, damping * 5).clamp(1e-13, 1e6)
    return raw, loss


def _marquardt_step(tasks: Tasks, raw: Tensor, damping: Tensor) -> Tensor:
    """Solve for a step in the effective weights, where the problem is well conditioned, and map it to the raw ones."""
    raw = raw.detach().requires_grad_()
    effective = tasks.effective(raw)
    (slopes,) = torch.autograd.grad(effective.sum(), raw)

    # With a copy of the weights for each example, one backward pass gives the whole Jacobian.
    copies = effective.detach()[:, None].expand(-1, tasks.inputs.shape[1], -1).clone().requires_grad_()
    residuals = tasks.residuals(copies)
    (jacobian,) = torch.autograd.grad(residuals.sum(), copies)
    scale = jacobian.norm(dim=1).clamp_min(1e-300)
    jacobian = jacobian / scale[:, None]
    normal = jacobian.mT @ jacobian + torch.diag_embed(damping[:, None].expand_as(scale))
    change = torch.linalg.solve_ex(normal, -(jacobian * residuals.detach()[..., None]).sum(1)).result / scale

    # Ŵ and M̂ share their weight's change in the way that moves them least.
    arity = tasks.arity
    owner = torch.tensor([*range(arity), *range(arity), arity][: raw.shape[1]])
    reach = torch.zeros_like(change).index_add(1, owner, slopes.square())
    step: Tensor = slopes * (change / reach)[:, owner]
    return step.nan_to_num(0.0).clamp(-_LONGEST_STEP, _LONGEST_STEP)
