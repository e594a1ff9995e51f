"""`symnet.sde` against closed forms, its strong orders, and its speed against torchsde.

python -m benchmarks.stochastic
"""

import argparse
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import sympy
import torch
import torchsde

import symnet
from benchmarks.timing import machine, print_table

x, t, mu, sigma, x0, step = sympy.symbols("x t mu sigma x0 step")
path = sympy.Symbol("path", integer=True)
_VALUES = {mu: 0.5, sigma: 0.4, x0: 2.0}
# The drift, the diffusion, and the mean and the variance at t = 1.
_MODELS = {
    "geometric Brownian motion": (
        *(mu * x, sigma * x),
        *(x0 * sympy.exp(mu), x0**2 * sympy.exp(2 * mu) * (sympy.exp(sigma**2) - 1)),
    ),
    "Ornstein-Uhlenbeck": (-mu * x, sigma, x0 * sympy.exp(-mu), sigma**2 * (1 - sympy.exp(-2 * mu)) / (2 * mu)),
}


def _solution(drift: Any, diffusion: Any, length: Any, method: str = "auto", initial: Any = x0) -> Any:
    found = symnet.sde({x: drift}, {x: diffusion}, t, initial={x: initial}, path=path, step=length, method=method)
    return found[x].subs(t, 1)


def _closed_forms(paths: int, steps: int) -> Iterator[list[str]]:
    for name, (drift, diffusion, mean, variance) in _MODELS.items():
        solution = _solution(drift, diffusion, 1 / steps)
        net = symnet.compile([solution, (solution - mean) ** 2], [path, *_VALUES])
        point = torch.arange(paths), *_VALUES.values()
        draws = torch.cat([net(*point).unsqueeze(-1), net.jacobian([mu, sigma])(*point)], -1)
        for row, (label, exact) in enumerate((("mean", mean), ("variance", variance))):
            for column, by in enumerate((None, mu, sigma)):
                own, expected = draws[:, row, column], (exact.diff(by) if by else exact).subs(_VALUES)
                found = f"{own.mean():.4f} ± {own.std() / paths**0.5:.4f}"
                yield [name, f"d {label}/d {by}" if by else label, found, f"{float(expected):.4f}"]


def _strong_order(method: str) -> str:
    """The slope of the mean error against the step, on the exact geometric Brownian motion of the same noise."""
    exact = x0 * sympy.exp(mu - sigma**2 / 2 + sigma * _solution(0, 1, step, initial=0))
    net = symnet.compile(abs(_solution(mu * x, sigma * x, step, method) - exact))
    steps = 2.0 ** -np.arange(6, 12)
    errors = net(_VALUES | {sigma: 0.8, path: torch.arange(10_000), step: steps[:, None]}).mean(1)
    return f"{np.polyfit(np.log(steps), errors.log(), 1)[0]:.3f}"


class _Geometric(torch.nn.Module):
    noise_type, sde_type = "diagonal", "ito"

    def f(self, _: Any, y: Any) -> Any:
        return _VALUES[mu] * y

    def g(self, _: Any, y: Any) -> Any:
        return _VALUES[sigma] * y


def _contenders(method: str, paths: int, steps: int) -> dict[str, Callable[[], Any]]:
    def peer() -> Any:
        # Its Brownian motion is told the step, so that it can prepare its tree of intervals.
        noise = torchsde.BrownianInterval(0, 1, (paths, 1), torch.float64, dt=1 / steps)
        first, ends = torch.full((paths, 1), _VALUES[x0]).double(), torch.tensor([0.0, 1.0]).double()
        return torchsde.sdeint(_Geometric(), first, ends, noise, method, dt=1 / steps)[-1]

    net = symnet.compile(_solution(mu * x, sigma * x, 1 / steps, method), [path, *_VALUES])
    calls = {"torchsde": peer}
    for name, module in (("symnet", net), ("symnet, fused", net.fuse("native"))):
        module(0, *_VALUES.values())
        calls[name] = lambda module=module: module(torch.arange(paths), *_VALUES.values())  # type: ignore[misc]
    return calls


def _speeds(method: str, paths: int, steps: int) -> Iterator[list[str]]:
    seconds = {}
    for name, call in _contenders(method, paths, steps).items():
        start = time.process_time()
        mean = call().mean()
        seconds[name] = time.process_time() - start
        yield [method, name, f"{seconds[name]:.2f}", f"{seconds['torchsde'] / seconds[name]:.1f}", f"{mean:.3f}"]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--paths", type=int, default=100_000)
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    torch.set_num_threads(1)
    size, methods = f"{options.paths:,} paths of {options.steps:,} steps", ("euler", "milstein")
    print_table(size, ["model", "quantity", "simulated", "exact"], _closed_forms(options.paths, options.steps))
    print_table("Strong order", methods, [[*map(_strong_order, methods)]])
    print_table(
        f"{size} of geometric Brownian motion, float64, one thread ({machine()})",
        ["scheme", "solver", "s of CPU", "times as fast", "mean"],
        (row for method in methods for row in _speeds(method, options.paths, options.steps)),
    )


if __name__ == "__main__":
    main()
