"""Finding the unit that fits a set of examples, without being told whether it adds or multiplies."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..readout import READ_OUT_TOLERANCE, read_weight
from ..trained_op import SignRule, TrainedOp
from ..unit import GNACUnit, GNALUUnit
from .certifying import CLOSED_GATE_LOGIT, largest_relative_error
from .descent import Tasks, train_runs
from .signs import learn_signs

SCALES = (2.0, 16.0, 2.0**10, 2.0**20)
"""W lies inside (-1, 1), so each kind of unit is trained at these scales, and the smallest that fits is kept."""

_READ_OUT_TOLERANCES = (1e-2, 1e-4, 1e-6, 1e-9, READ_OUT_TOLERANCE)


def find_operators(inputs: Tensor, targets: Tensor, tolerance: float, generator: torch.Generator) -> list[TrainedOp]:
    """For each problem, the simplest operator whose error on the examples is within `tolerance`, or else the best.

    `inputs` is (problems, examples, arity) and `targets` is (problems, examples). All train as one batch.
    """
    examples = torch.cat([inputs, targets[..., None]], dim=-1)
    # A sum's examples may be rescaled, which makes large and small ones count alike. A G-NALU whose gate is
    # closed is a G-NAC on logarithms.
    rows = torch.stack([examples / inputs.abs().amax(-1, keepdim=True), examples.abs().log()], dim=1)
    rows = torch.where(rows.isfinite().all(-1, keepdim=True), rows, 0.0)
    rows = rows.flatten(0, 1).repeat_interleave(len(SCALES), dim=0)
    scales = torch.tensor(SCALES, dtype=torch.float64).repeat(2 * len(inputs))[:, None]
    raw, _ = train_runs(Tasks(rows[..., :-1], rows[..., -1], False, scales), generator)
    runs = raw.unflatten(0, (len(inputs), 2, len(SCALES)))
    return [_choose(*problem, tolerance) for problem in zip(runs, inputs, targets, strict=True)]


def error_on(operator: TrainedOp, inputs: Tensor, targets: Tensor) -> float:
    """The largest error on the examples, relative to the target or, for a sum, to the size of its terms."""
    scale = targets.abs()
    if not operator.unit.multiplicative:
        scale = scale.maximum((inputs * inputs.new_tensor(operator.unit.last_weights)).abs().sum(-1))
    return largest_relative_error(operator(*inputs.unbind(-1)), targets, scale)


def _choose(runs: Tensor, inputs: Tensor, targets: Tensor, tolerance: float) -> TrainedOp:
    failed = []
    for operator in _candidates(runs, inputs, targets):
        error = error_on(operator, inputs, targets)
        if error <= tolerance:
            return operator
        failed.append((error, operator))
    return min(failed, key=lambda entry: entry[0])[1]


def _candidates(runs: Tensor, inputs: Tensor, targets: Tensor) -> Iterator[TrainedOp]:
    arity = inputs.shape[-1]
    for multiplicative, kind_runs in zip((False, True), runs, strict=True):
        for scale, raw in zip(SCALES, kind_runs, strict=True):
            w_hat, m_hat = raw[None, :arity].clone(), raw[None, arity:].clone()
            for tolerance in _read_out_tolerances(GNACUnit(w_hat, m_hat, scale).W[0].tolist()):
                if multiplicative:
                    unit = GNALUUnit(w_hat, m_hat, raw.new_full((1,), CLOSED_GATE_LOGIT), scale, tolerance)
                    yield TrainedOp(unit, learn_signs(inputs, targets, unit.last_weights), {})
                else:
                    yield TrainedOp(GNACUnit(w_hat, m_hat, scale, tolerance), SignRule((True,) * arity), {})


def _read_out_tolerances(learned: list[float]) -> list[float]:
    """Rounded or noisy examples leave weights short of their fractions: give the tolerances that would reach them.

    The widest comes first. It is kept only if the fractions then fit the examples.
    """
    gaps = {max(abs(weight - read_weight(weight, wide)) for weight in learned) for wide in _READ_OUT_TOLERANCES}
    return sorted({max(READ_OUT_TOLERANCE, 2 * gap) for gap in gaps}, reverse=True)
