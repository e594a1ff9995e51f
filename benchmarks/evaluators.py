"""Native code beside the fastest evaluators of other frameworks: one thread, float64, every result checked.

    python -m benchmarks.evaluators feynman.jsonl [--every 4] [--parts formulas arm derivatives lorenz] [--without JAX]

It needs the bench extra. Each ratio is the peer's time over symnet's, so above 1 symnet is faster.
"""

import argparse
import functools
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import geometric_mean
from typing import Any

import numpy as np
import sympy as sp
import torch
from numpy.typing import NDArray
from scipy.integrate import solve_ivp

import symnet
from benchmarks.corpus import read_formulas
from benchmarks.mechanisms import arm_jacobian, arm_pose, control_cost
from benchmarks.peers import array_evaluator, lambdified, timed_call
from benchmarks.timing import machine, print_table, race
from symnet.errors import import_extra

PEERS = ("symengine", "JAX", "heyoka")
RATIOS = (
    ("lambdify", "units"),
    ("lambdify", "native"),
    ("heyoka", "native"),
    ("heyoka", "net.numpy()"),
)
Seconds = dict[str, float]


def _micro(seconds: float) -> str:
    return f"{seconds * 1e6:,.{int(seconds < 1e-4)}f}"


def _race(calls: dict[str, Callable[[], Any]], rounds: int) -> Seconds:
    # Many short turns: the best of them is little moved by whatever else the machine does.
    return race(calls, 0.001, rounds)


class Contest:
    """A formula or a matrix, built by every contender."""

    def __init__(self, expr: Any, symbols: Sequence[sp.Symbol], peers: Sequence[str]) -> None:
        net = symnet.compile(expr, symbols)
        self.modules = {"units": net, "lambdify": lambdified(expr, symbols), "native": net.fuse("native")}
        entries = list(expr) if isinstance(expr, sp.MatrixBase) else [expr]
        self.peers = {name: array_evaluator(name, entries, symbols) for name in peers}

    def forward(self, rows: NDArray[np.float64], rounds: int) -> Seconds:
        columns = [torch.from_numpy(row).clone() for row in rows]
        calls = {name: timed_call(module, columns, backward=False) for name, module in self.modules.items()}
        calls["net.numpy()"] = functools.partial(self.modules["native"].numpy(), *rows)
        calls |= {name: prepare(rows) for name, prepare in self.peers.items()}
        expected = calls["lambdify"]().numpy().reshape(rows.shape[1], -1)
        for name, call in calls.items():
            found = np.asarray(call()).T if name in self.peers else np.asarray(call())
            np.testing.assert_allclose(found.reshape(expected.shape), expected, 1e-8, 1e-11, err_msg=name)
        return _race(calls, rounds)

    def backward(self, rows: NDArray[np.float64], rounds: int) -> Seconds:
        columns = [torch.from_numpy(row).clone() for row in rows]
        calls = {name: timed_call(module, columns, backward=True) for name, module in self.modules.items()}
        for call in calls.values():
            torch.testing.assert_close(call()[0], calls["lambdify"]()[0])
        return _race(calls, rounds)


def _report(title: str, timings: dict[str, list[Seconds]]) -> None:
    means = {
        case: {name: geometric_mean(seconds[name] for seconds in found) for name in found[0]}
        for case, found in timings.items()
    }
    names = list(next(iter(means.values())))
    pairs = [pair for pair in RATIOS if set(pair) <= set(names)]
    rows = [
        [
            case,
            *(_micro(mean[name]) for name in names),
            *(f"{mean[peer] / mean[own]:.2f}" for peer, own in pairs),
        ]
        for case, mean in means.items()
    ]
    print_table(f"{title}, µs a call", ["batch", *names, *map(" / ".join, pairs)], rows)


def formulas(options: argparse.Namespace) -> None:
    timings: dict[str, list[Seconds]] = defaultdict(list)
    backward = []
    chosen = read_formulas(options.corpus)[:: options.every]
    for formula in chosen:
        contest = Contest(formula.expr, formula.symbols, options.peers)
        for batch in (1, 1024, 65_536):
            timings[f"{batch:,}"].append(contest.forward(np.array(formula.sample(batch)), options.rounds))
        backward.append(contest.backward(np.array(formula.sample(1024)), options.rounds))
    _report(f"Geometric means over {len(chosen)} formulas", timings)
    _report("The same with the gradient by every input", {"1,024": backward})


def arm(options: argparse.Namespace) -> None:
    contest, random = Contest(*arm_jacobian(7), options.peers), np.random.default_rng(0)
    timings = {f"{n:,}": [contest.forward(random.uniform(-3, 3, (7, n)), 2 * options.rounds)] for n in (1, 64, 4096)}
    _report("The 6 × 7 Jacobian of a robot arm, written out", timings)


def _casadi_calls(function: Any, points: NDArray[np.float64]) -> dict[str, Callable[[], Any]]:
    """Its ordinary call, and the one on fixed buffers, which converts and allocates nothing."""
    mapped = function.map(len(points)) if len(points) > 1 else function
    given, result = import_extra("casadi", "bench").DM(points.T), np.empty(mapped.nnz_out(0))
    buffer, evaluate = mapped.buffer()
    buffer.set_arg(0, memoryview(points))
    buffer.set_res(0, memoryview(result))
    return {"CasADi": lambda: mapped(given), "CasADi, buffers": lambda: (evaluate(), buffer, result)}


def derivatives(options: argparse.Namespace) -> None:
    casadi, rows = import_extra("casadi", "bench"), []
    for title, size, order in (("Jacobian of the arm's pose", 7, 1), ("Hessian of 30 steps of control", 30, 2)):
        symbols, unknowns = sp.symbols(f"q:{size}", real=True), casadi.SX.sym("q", size)
        if order == 1:
            net = symnet.compile(arm_pose(symbols), [symbols]).fuse("native").jacobian()
            theirs = casadi.jacobian(casadi.vertcat(*arm_pose(casadi.vertsplit(unknowns), casadi)), unknowns).T
        else:
            # SymPy would take minutes to look for simplifications in so deep a formula.
            with sp.evaluate(False):
                cost = control_cost(symbols)
            net = symnet.compile(cost, [symbols]).fuse("native").hessian()
            theirs = casadi.hessian(control_cost(casadi.vertsplit(unknowns), casadi), unknowns)[0]
        function = casadi.Function("f", [unknowns], [theirs], {"cse": True})
        for count in (1, 4096):
            points = np.random.default_rng(0).uniform(-1, 1, (count, size))
            own = points[0] if count == 1 else points
            calls = {"native": functools.partial(net, torch.from_numpy(own))}
            calls |= {"net.numpy()": functools.partial(net.numpy(), own), **_casadi_calls(function, points)}
            expected = calls["CasADi"]().full().T.ravel()
            for name in ("native", "net.numpy()"):
                np.testing.assert_allclose(np.asarray(calls[name]()).ravel(), expected, 1e-8, 1e-10)
            seconds = _race(calls, 4 * options.rounds if count == 1 else 3)
            ratios = (f"{seconds[name] / seconds['native']:.2f}" for name in ("CasADi", "CasADi, buffers"))
            rows.append([title, f"{count:,}", *map(_micro, seconds.values()), *ratios])
    print_table("Compiled derivatives, µs a call", ["", "points", *calls, "CasADi / native", "buffers / native"], rows)


def lorenz(options: argparse.Namespace) -> None:
    t, x, y, z, sigma, rho, beta = sp.symbols("t x y z sigma rho beta")
    rates, values = [sigma * (y - x), x * (rho - z) - y, x * y - beta * z], {sigma: 10.0, rho: 28.0, beta: 8 / 3}
    functions = {
        "lambdify": sp.lambdify([t, [x, y, z]], [rate.subs(values) for rate in rates]),
        "net.numpy()": symnet.compile(rates, [t, [x, y, z]], parameters=values).numpy(),
    }
    state = np.ones(3)
    cases = {"one call": {name: functools.partial(f, 0.0, state) for name, f in functions.items()}}
    for method in ("RK45", "LSODA"):
        solve = functools.partial(solve_ivp, t_span=(0, 1), y0=state, method=method, rtol=1e-6)
        cases[f"solve_ivp, {method}"] = {name: functools.partial(solve, f) for name, f in functions.items()}
        np.testing.assert_allclose(*(solve(f).y[:, -1] for f in functions.values()), rtol=1e-8)
    timings = {case: _race(calls, 10 * options.rounds) for case, calls in cases.items()}
    rows = [[case, *map(_micro, s.values()), f"{s['lambdify'] / s['net.numpy()']:.2f}"] for case, s in timings.items()]
    print_table("The Lorenz system, µs", ["", *functions, "lambdify / net.numpy()"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (formulas, arm, derivatives, lorenz)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("--every", type=int, default=4, help="take every n-th formula")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--without", nargs="+", choices=PEERS, default=[])
    options = parser.parse_args()
    options.peers = [name for name in PEERS if name not in options.without]
    torch.set_num_threads(1)
    # JAX has no setting for one thread, but counts the cores that it may use.
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    print(f"{machine()}, float64, one thread")
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    main()
