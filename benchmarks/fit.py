"""`symnet.fit` on NIST's nonlinear regression sets, beside sympytorch with L-BFGS and `scipy.optimize.curve_fit`.

    python -m benchmarks.fit nist.jsonl [--quick]

Digits are those that agree with the certified values, for the worst parameter. symnet and curve_fit run to their own
end. L-BFGS is stopped as soon as it is within a millionth of the certified loss; if it is not within 2,000
evaluations, its time is marked with ">". "symnet, stopped" is stopped by the same rule.
Times are the least of several runs, in float64 on one thread, and leave out building the model.
"""

import argparse
import contextlib
import functools
import math
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import sympy as sp
import sympytorch
import torch
from scipy.optimize import curve_fit

import symnet
from benchmarks.corpus import read_rows
from symnet.fitting import least_squares
from symnet.fitting.objective import Objective

MOST_EVALUATIONS = 2000


class Outcome(NamedTuple):
    values: Mapping[str, float]
    stderr: Mapping[str, float]
    evaluations: int
    reached: bool


class Problem(NamedTuple):
    expr: Any
    start: Mapping[str, float]
    x: Any
    y: Any
    goal: float


def with_symnet(problem: Problem) -> Callable[[], Outcome]:
    net = symnet.compile(problem.expr, parameters=problem.start)

    def run() -> Outcome:
        result = symnet.fit(net, {"x": problem.x}, problem.y, progress=False)
        return Outcome(result.params, result.stderr, result.evaluations, result.loss <= problem.goal)

    return run


def with_symnet_stopped(problem: Problem) -> Callable[[], Outcome]:
    """The same call, set-up included, interrupted at the loss at which L-BFGS is."""
    net = symnet.compile(problem.expr, parameters=problem.start)

    class Stopping(Objective):
        def mean_square(self, errors: Any) -> float:
            if (loss := super().mean_square(errors)) <= problem.goal:
                raise StopIteration(self.model.evaluations)
            return loss

    patch = mock.patch.object(least_squares, "Objective", Stopping)

    def run() -> Outcome:
        try:
            with patch:
                result = symnet.fit(net, {"x": problem.x}, problem.y, progress=False)
        except StopIteration as stop:
            return Outcome({name: value.item() for name, value in net.params.items()}, {}, stop.value, True)
        return Outcome(result.params, {}, result.evaluations, False)

    return run


def with_sympytorch(problem: Problem) -> Callable[[], Outcome]:
    # As inputs, not as Floats: sympytorch would tie two that start equal, and round them to float32.
    module = sympytorch.SymPyModule(expressions=[problem.expr])  # type: ignore[no-untyped-call]
    values = {name: torch.tensor(v, dtype=torch.float64, requires_grad=True) for name, v in problem.start.items()}
    x, y = torch.from_numpy(problem.x), torch.from_numpy(problem.y)
    losses: list[float] = []

    def closure() -> Any:
        for value in values.values():
            value.grad = None
        loss = (module(x=x, **values)[..., 0] - y).square().mean()
        losses.append(loss.item())
        if losses[-1] <= problem.goal or len(losses) >= MOST_EVALUATIONS:
            raise StopIteration
        loss.backward()
        return loss

    def run() -> Outcome:
        optimiser = torch.optim.LBFGS(
            list(values.values()), max_iter=100, tolerance_grad=0, tolerance_change=0, line_search_fn="strong_wolfe"
        )
        with contextlib.suppress(StopIteration):
            while True:
                optimiser.step(closure)
        return Outcome({name: v.item() for name, v in values.items()}, {}, len(losses), losses[-1] <= problem.goal)

    return run


def with_curve_fit(problem: Problem) -> Callable[[], Outcome]:
    names = list(problem.start)
    function = sp.lambdify(["x", *names], problem.expr)

    def run() -> Outcome:
        values, covariance, info, *_ = curve_fit(
            function, problem.x, problem.y, list(problem.start.values()), maxfev=10 * MOST_EVALUATIONS, full_output=True
        )
        by_name = (dict(zip(names, column, strict=True)) for column in (values, np.sqrt(covariance.diagonal())))
        return Outcome(next(by_name), next(by_name), info["nfev"], np.mean(info["fvec"] ** 2) <= problem.goal)

    return run


def timed(build: Callable[[], Callable[[], Outcome]], repeats: int) -> tuple[Outcome, float]:
    least = math.inf
    for _ in range(repeats):
        run = build()
        started = time.perf_counter()
        outcome = run()
        least = min(least, time.perf_counter() - started)
    return outcome, least


def digits(found: Mapping[str, float], certified: Mapping[str, float]) -> str:
    worst = max(abs(found[name] / value - 1) for name, value in certified.items()) if found else math.nan
    return f"{max(-math.log10(max(worst, 1e-11)), 0):.1f}" if math.isfinite(worst) else "-"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", help="rows with expr, x, y, starts, certified, stderr and rss")
    parser.add_argument("--quick", action="store_true", help="one run of each")
    options = parser.parse_args()
    torch.set_num_threads(1)
    fitters = {
        "symnet": with_symnet,
        "symnet, stopped": with_symnet_stopped,
        "sympytorch + L-BFGS": with_sympytorch,
        "curve_fit": with_curve_fit,
    }
    print("| set | start | fitter | digits | digits of errors | evaluations | ms | time / symnet's |")
    print("|---" * 8 + "|")
    for row in read_rows(options.corpus):
        x, y = (np.array(row[column], dtype=float) for column in "xy")
        for number, start in enumerate(row["starts"], 1):
            problem = Problem(sp.sympify(row["expr"]), start, x, y, row["rss"] / len(y) * (1 + 1e-6))
            with np.errstate(all="ignore"):
                results = {
                    name: timed(functools.partial(fitter, problem), 1 if options.quick else 7)
                    for name, fitter in fitters.items()
                }
            for name, (outcome, seconds) in results.items():
                mark = "" if outcome.reached else ">"
                print(
                    f"| {row['name']} | {number} | {name} | {digits(outcome.values, row['certified'])} "
                    f"| {digits(outcome.stderr, row['stderr'])} | {outcome.evaluations} | {mark}{seconds * 1e3:.1f} "
                    f"| {mark}{seconds / results['symnet'][1]:.2f} |"
                )


if __name__ == "__main__":
    main()
