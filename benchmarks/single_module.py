"""The Single Module Arithmetic task of Mistry, Farrahi and Hare: learn a ∘ b on one range, and test on another.

    python -m benchmarks.single_module [--quick] [--models NAU NMU] [--out FOLDER]

A model's operations, ranges and seeds train together as one batch. A stopped run resumes from its folder.
The baselines' initial weights, regularisers and thresholds are those of github.com/bmistry4/nalm-benchmark.
"""

import argparse
import functools
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from scipy.optimize import brentq
from torch import Tensor
from tqdm import tqdm

from symnet.trained_ops.files import replacing
from symnet.trained_ops.layers import GNALU, NALU, effective_weights
from symnet.trained_ops.training.new_operator import FLOAT64_TOLERANCE
from symnet.trained_ops.training.search import find_operators

OPERATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
}
# Training range to test range. The test range of the one that spans 0 is mirrored: [-6, -2] ∪ [2, 6].
RANGES = {
    (-20, -10): (-40, -20),
    (-2, -1): (-6, -2),
    (-1.2, -1.1): (-6.1, -1.2),
    (-0.2, -0.1): (-2, -0.2),
    (-2, 2): (2, 6),
    (0.1, 0.2): (0.2, 2),
    (1, 2): (2, 6),
    (1.1, 1.2): (1.2, 6),
    (10, 20): (20, 40),
}
BATCH = 128
WEIGHT_ERROR = 1e-5
VALIDATE_EVERY = 1000
OWN_TRAINER = "symnet"


@dataclass(frozen=True)
class Size:
    seeds: int = 25
    steps: int = 50_000
    test_examples: int = 10_000


QUICK = Size(seeds=1, steps=100, test_examples=500)


@dataclass(frozen=True)
class Baseline:
    """A module whose raw weights have shape (rows, 2, operations, ranges, seeds, 1)."""

    operations: tuple[str, ...]
    first_weights: tuple[tuple[float, float], ...]
    """The interval from which each row of raw weights is drawn."""
    forward: Callable[[Tensor, Tensor, Tensor], Tensor]
    limits: tuple[float, float] = (-math.inf, math.inf)
    regulariser: float = 0.0
    """The final weight of the pull towards -1, 0 and 1, which grows from step 20,000 to step 35,000."""


def nalu(log_base: float, raw: Tensor, a: Tensor, b: Tensor) -> Tensor:
    w_a, w_b = effective_weights(raw[0], raw[1], log_base)
    g_a, g_b = raw[2] * log_base
    product = torch.exp(w_a * torch.log(a.abs() + NALU.eps) + w_b * torch.log(b.abs() + NALU.eps))
    return torch.lerp(product, w_a * a + w_b * b, torch.sigmoid(g_a * a + g_b * b))


def nau(raw: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return raw[0, 0] * a + raw[0, 1] * b


def nmu(raw: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return (raw[0, 0] * (a - 1) + 1) * (raw[0, 1] * (b - 1) + 1)


def _nalu_first_weights() -> tuple[tuple[float, float], ...]:
    def variance_of_w(limit: float) -> float:
        raw = torch.linspace(-limit, limit, 10_001)
        return (raw.tanh().square().mean() * raw.sigmoid().square().mean()).item()

    limit = brentq(lambda limit: variance_of_w(limit) - 2 / 5, 1, 10)
    return (-limit, limit), (-limit, limit), (-math.sqrt(2), math.sqrt(2))


BASELINES = {
    "NALU": Baseline(tuple(OPERATIONS), _nalu_first_weights(), functools.partial(nalu, NALU.log_base)),
    "G-NALU": Baseline(tuple(OPERATIONS), _nalu_first_weights(), functools.partial(nalu, GNALU.log_base)),
    "NAU": Baseline(("add", "sub"), ((-0.5, 0.5),), nau, limits=(-1, 1), regulariser=0.01),
    "NMU": Baseline(("mul",), ((0.25, 0.75),), nmu, limits=(0, 1), regulariser=10),
}


def draw(seeds: int, count: int, generator: torch.Generator, *, test: bool = False) -> Tensor:
    """Operands of shape (2, ranges, seeds, count)."""
    low, high = torch.tensor(list(RANGES.values() if test else RANGES)).T[..., None, None]
    operands: Tensor = low + (high - low) * torch.rand(2, len(RANGES), seeds, count, generator=generator)
    if test:
        mirrored = torch.tensor([low < 0 < high for low, high in RANGES])[:, None, None]
        flipped = mirrored & (torch.rand(operands.shape, generator=generator) < 0.5)
        operands = torch.where(flipped, -operands, operands)
    return operands


def succeeded(operation: str, results: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Whether the MSE along the last axis is below that of the true solution with its weights off by 1e-5."""
    a, b = a.double(), b.double()
    truth = OPERATIONS[operation](a, b)
    if operation in ("add", "sub"):
        allowed = WEIGHT_ERROR * (a.abs() + b.abs())
    else:
        worst_b = b * (1 - WEIGHT_ERROR if operation == "mul" else 1 + WEIGHT_ERROR)
        allowed = OPERATIONS[operation](a * (1 - WEIGHT_ERROR), worst_b) - truth
    return (results - truth).square().mean(-1) < allowed.square().mean(-1)


def train_baseline(baseline: Baseline, size: Size, checkpoint: Path) -> Tensor:
    """Adam at 1e-3 on the MSE, in float32. Give each run's weights from its best validation."""

    def mean_squared_error(raw: Tensor, a: Tensor, b: Tensor) -> Tensor:
        targets = torch.stack([OPERATIONS[operation](a, b) for operation in baseline.operations])
        return (baseline.forward(raw, a, b) - targets).square().mean(-1, keepdim=True)

    generator = torch.Generator().manual_seed(0)
    shape = (2, len(baseline.operations), len(RANGES), size.seeds, 1)
    raw = torch.stack([torch.empty(shape).uniform_(*row, generator=generator) for row in baseline.first_weights])
    best, best_error = raw.clone(), torch.full(shape[1:], math.inf)
    validation = draw(1, size.test_examples, generator)
    optimiser = torch.optim.Adam([raw.requires_grad_()], lr=1e-3)
    done = 0
    if checkpoint.exists():
        done, raw.data, best, best_error, adam, random = torch.load(checkpoint, weights_only=True)
        optimiser.load_state_dict(adam)
        generator.set_state(random)

    for step in tqdm(range(done + 1, size.steps + 1), checkpoint.stem, size.steps, initial=done, disable=None):
        loss = mean_squared_error(raw, *draw(size.seeds, BATCH, generator)).sum()
        if pull := baseline.regulariser * min(1, max(0, (step - 20_000) / 15_000)):
            loss = loss + pull * torch.minimum(raw.abs(), 1 - raw.abs()).mean(1).sum()
        # A divisor that is exactly 0 costs a run that one step, and not its weights.
        raw.grad = torch.autograd.grad(loss, raw)[0].nan_to_num(0.0, 0.0, 0.0)
        optimiser.step()
        raw.data.clamp_(*baseline.limits)
        if step % VALIDATE_EVERY == 0 or step == size.steps:
            error = mean_squared_error(raw.data, *validation)
            best, best_error = torch.where(error <= best_error, raw.data, best), error.fmin(best_error)
            with replacing(checkpoint) as scratch:
                torch.save((step, raw.data, best, best_error, optimiser.state_dict(), generator.get_state()), scratch)
    return best


def run_baseline(baseline: Baseline, size: Size, checkpoint: Path) -> dict[str, list[int]]:
    """For each operation, the number of seeds that succeed on each range."""
    a, b = draw(1, size.test_examples, torch.Generator().manual_seed(1), test=True)
    results = baseline.forward(train_baseline(baseline, size, checkpoint), a, b)
    return {
        operation: succeeded(operation, result, a, b).sum(-1).tolist()
        for operation, result in zip(baseline.operations, results, strict=True)
    }


def run_own_trainer(size: Size) -> dict[str, list[int]]:
    """The search behind `train_op`, given one batch of examples for each run and nothing else."""
    generator = torch.Generator().manual_seed(0)
    tests = draw(1, size.test_examples, torch.Generator().manual_seed(1), test=True).double()[:, :, 0]
    successes = {}
    for operation, fn in tqdm(OPERATIONS.items(), OWN_TRAINER, disable=None):
        a, b = draw(size.seeds, BATCH, generator).double().flatten(1, 2)
        operators = find_operators(torch.stack([a, b], dim=-1), fn(a, b), FLOAT64_TOLERANCE, generator)
        successes[operation] = [
            sum(
                bool(succeeded(operation, operator(*test), *test)) for operator in operators[first : first + size.seeds]
            )
            for first, test in zip(range(0, len(operators), size.seeds), tests.unbind(1), strict=True)
        ]
    return successes


def run_model(model: str, size: Size, out: Path) -> dict[str, list[int]]:
    """A model's results: from its file if it has finished, and else by training from where it stopped."""
    path = out / f"{model}-{size.seeds}x{size.steps}.json"
    if not path.exists():
        out.mkdir(parents=True, exist_ok=True)
        if model == OWN_TRAINER:
            measured = run_own_trainer(size)
        else:
            measured = run_baseline(BASELINES[model], size, path.with_suffix(".pt"))
        with replacing(path) as scratch:
            scratch.write_text(json.dumps(measured))
    successes: dict[str, list[int]] = json.loads(path.read_text())
    return successes


def table(results: dict[str, dict[str, list[int]]], seeds: int) -> str:
    rows = [["model", "operation", *(f"[{low}, {high}]" for low, high in RANGES), "all"]]
    rows.append(["---"] * len(rows[0]))
    rows += [
        [model, operation, *map(str, counts), f"{sum(counts)}/{seeds * len(RANGES)}"]
        for model, successes in results.items()
        for operation, counts in successes.items()
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main(argv: Sequence[str] | None = None) -> None:
    models = [*BASELINES, OWN_TRAINER]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="1 seed and 100 steps, to check that it runs")
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--out", type=Path, default=Path("runs/single_module"))
    options = parser.parse_args(argv)
    size = QUICK if options.quick else Size()
    results = {model: run_model(model, size, options.out) for model in options.models}
    own = {OWN_TRAINER: results.pop(OWN_TRAINER)} if OWN_TRAINER in results else {}
    for title, part in (("Baselines, by Adam on the MSE", results), ("symnet's own optimiser and loss", own)):
        if part:
            print(f"{title}: successes in {size.seeds} seeds, by training range\n\n{table(part, size.seeds)}\n")


if __name__ == "__main__":
    # Saturated gates have subnormal gradients, on which a CPU is many times slower.
    torch.set_flush_denormal(True)
    main()
