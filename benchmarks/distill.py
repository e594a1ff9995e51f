"""Does a network that has learned a law distil to that law, and does the formula then extrapolate better?

    python -m benchmarks.distill feynman.jsonl --cache networks/ [--error 0.01] [--method discover] [--part tuning]

The laws are every fourth row of the file. Every third of those was held apart while `distill` was tuned.
"""

import argparse
import copy
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import sympy as sp
import torch
from torch import Tensor, nn

import symnet
from benchmarks.discovery.judge import is_recovered
from benchmarks.discovery.laws import Law, Range, read_laws
from symnet.regression import api
from symnet.regression.running import Budget
from symnet.reporting.text import short

# A network's error is its root-mean-square miss on fresh rows, as a share of the law's standard deviation.
ERRORS = (0.03, 0.01, 0.001)
_TRAINING_ROWS, _SAMPLE_ROWS, _WIDTH = 2000, 1000, 32
_STEPS_BETWEEN_CHECKS, _MOST_STEPS = 5, 2000


class Network(nn.Module):
    """Two hidden layers, between standardised inputs and a standardised output."""

    def __init__(self, x: Tensor, y: Tensor, activation: type[nn.Module]) -> None:
        super().__init__()
        self.scales = x.mean(0), x.std(0), y.mean(), y.std()
        self.layers = nn.Sequential(
            *(nn.Linear(x.shape[1], _WIDTH), activation(), nn.Linear(_WIDTH, _WIDTH), activation()),
            nn.Linear(_WIDTH, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        x_mean, x_spread, y_mean, y_spread = self.scales
        return y_mean + y_spread * self.layers((x - x_mean) / x_spread)


def rows_of(law: Law, seed: int, rows: int) -> tuple[Tensor, Tensor]:
    data, target = law.table(seed=seed, rows=rows)
    return torch.tensor(np.column_stack(list(data.values()))).float(), torch.tensor(target[:, None]).float()


@torch.no_grad()
def error_of(model: nn.Module, x: Tensor, y: Tensor) -> float:
    return float(((model(x) - y).square().mean().sqrt() / y.std()).nan_to_num(np.inf))


def train(law: Law, network: Network) -> dict[float, dict[str, Tensor]]:
    """The weights when L-BFGS on the squared error first reaches each of `ERRORS`, or else its last weights."""
    (x, y), fresh = rows_of(law, 10, _TRAINING_ROWS), rows_of(law, 11, _SAMPLE_ROWS)
    options = {"tolerance_grad": 0, "tolerance_change": 0, "history_size": 20, "line_search_fn": "strong_wolfe"}
    optimiser = torch.optim.LBFGS(network.parameters(), max_iter=_STEPS_BETWEEN_CHECKS, max_eval=25, **options)

    def closure() -> Tensor:
        optimiser.zero_grad()
        loss = 1e4 * ((network(x) - y) / y.std()).square().mean()
        loss.backward()
        return loss

    reached: dict[float, dict[str, Tensor]] = {}
    for _ in range(_MOST_STEPS // _STEPS_BETWEEN_CHECKS):
        optimiser.step(closure)
        error = error_of(network, *fresh)
        reached = {level: copy.deepcopy(network.state_dict()) for level in ERRORS if error <= level} | reached
        if len(reached) == len(ERRORS):
            break
    return dict.fromkeys(ERRORS, network.state_dict()) | reached


def trained_network(law: Law, position: int, error: float, cache: Path) -> Network:
    """Networks take turns to have tanh and SiLU."""
    torch.manual_seed(position)
    network = Network(*rows_of(law, 10, _TRAINING_ROWS), (nn.Tanh, nn.SiLU)[position % 2])
    if not (path := cache / f"{law.name}.pt").exists():
        cache.mkdir(parents=True, exist_ok=True)
        torch.save(train(law, network), path)
    network.load_state_dict(torch.load(path)[error])
    return network


def rows_outside(law: Law) -> tuple[Tensor, Tensor]:
    """Rows with some input above its training range, by up to that range's width."""
    wide = {name: Range(each.low, 2 * each.high - each.low) for name, each in law.ranges.items()}
    x, y = rows_of(Law(law.name, law.text, wide), 13, _SAMPLE_ROWS)
    is_outside = (x > torch.tensor([each.high for each in law.ranges.values()])).any(1)
    return x[is_outside], y[is_outside]


@torch.no_grad()
def median_relative_error(values: Tensor, y: Tensor) -> float:
    """The median, since some laws have poles beyond their range."""
    return float((values.reshape(y.shape) / y - 1).abs().nan_to_num(np.inf).median())


class Trial(NamedTuple):
    is_recovered: bool
    network_error: float
    network_outside: float
    formula_outside: float
    complexity: int
    seconds: float


def trial(law: Law, network: Network, method: str, seconds: float) -> Trial:
    (x, y), (far, truth) = rows_of(law, 12, _SAMPLE_ROWS), rows_outside(law)
    start = time.process_time()
    with patch.object(api, "Budget", partial(Budget, clock=time.process_time)):
        if method == "distill":
            result = symnet.distill(network, x, max_time=seconds, progress=False)
        else:
            outputs = network(x).detach().double().numpy()[:, 0]
            result = symnet.discover(x.double().numpy(), outputs, max_time=seconds, progress=False)
    seconds = time.process_time() - start
    expr = result.expr.xreplace({sp.Symbol(f"x{k}"): symbol for k, symbol in enumerate(law.symbols)})
    outside = [median_relative_error(each, truth) for each in (network(far), torch.tensor(result.predict(far.numpy())))]
    found = Trial(is_recovered(law, expr), error_of(network, x, y), *outside, result.complexity, seconds)
    print(
        f"{law.name:10} {'law' if found.is_recovered else '-':3} network {found.network_error:6.2%}, outside",
        f"{outside[0]:6.1%} against {outside[1]:7.2%} {seconds:5.1f} s  {short(expr, 4)[:110]}\n    {result.message}",
        flush=True,
    )
    return found


def summarise(name: str, trials: list[Trial]) -> None:
    median = Trial(*np.median(trials, axis=0))
    wins = [each for each in trials if each.formula_outside < each.network_outside]
    print(
        f"{name}: {sum(each.is_recovered for each in trials)} of {len(trials)} laws. Outside the range {len(wins)}",
        f"formulas beat their network, {sum(each.is_recovered for each in wins)} of them laws. Medians: network's",
        f"error {median.network_error:.2%}; outside, network {median.network_outside:.1%} and formula",
        f"{median.formula_outside:.2%}; complexity {median.complexity:g}; {median.seconds:.1f} s",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("laws", type=Path)
    parser.add_argument("--cache", type=Path, required=True, help="a folder for the trained networks")
    parser.add_argument("--error", type=float, choices=ERRORS, default=0.01)
    parser.add_argument("--method", choices=("distill", "discover"), default="distill")
    parser.add_argument("--part", choices=("tuning", "apart"))
    parser.add_argument("--seconds", type=float, default=10.0, help="of CPU time for each law")
    options = parser.parse_args()
    parts: dict[str, list[Trial]] = {}
    for position, law in enumerate(read_laws(options.laws)[::4]):
        if options.part in (None, part := "apart" if position % 3 == 2 else "tuning"):
            network = trained_network(law, position, options.error, options.cache)
            parts.setdefault(part, []).append(trial(law, network, options.method, options.seconds))
    parts["all"] = [each for part in parts.values() for each in part]
    for name, trials in parts.items():
        summarise(name, trials)


if __name__ == "__main__":
    main()
