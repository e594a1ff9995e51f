"""Kepler's equation and the Debye integral on many rows, against SciPy's vectorised solvers.

python -m benchmarks.solvers
"""

import argparse
import time
from collections.abc import Callable, Mapping
from typing import Any

import mpmath
import numpy as np
import sympy
import torch
from scipy import integrate, optimize
from scipy.optimize import elementwise

import symnet

_CHECKED_ROWS = 50


def _kepler(rows: int, random: np.random.Generator) -> tuple[dict[str, Callable[[], Any]], list[float]]:
    e, M = random.uniform(0, 0.9, rows), random.uniform(0, 2 * np.pi, rows)
    anomaly, eccentricity, mean = sympy.symbols("E e M")
    relation = anomaly - eccentricity * sympy.sin(anomaly) - mean
    guessed = symnet.compile(symnet.implicit(relation, anomaly, guess=mean), [eccentricity, mean])
    bracketed = symnet.compile(symnet.implicit(relation, anomaly, bracket=(mean - 1, mean + 1)), [eccentricity, mean])

    def residual(E: Any, e: Any = e, M: Any = M) -> Any:
        return E - e * np.sin(E) - M

    calls = {
        "symnet, native, from a guess": _call(guessed.fuse("native"), e, M),
        "symnet, native, in a bracket": _call(bracketed.fuse("native"), e, M),
        "symnet, units, from a guess": _call(guessed, e, M),
        "scipy newton": lambda: optimize.newton(residual, M, lambda E: 1 - e * np.cos(E)),
        "scipy newton, Halley": lambda: optimize.newton(
            residual, M, lambda E: 1 - e * np.cos(E), fprime2=lambda E: e * np.sin(E)
        ),
        "scipy find_root": lambda: elementwise.find_root(residual, (M - 1, M + 1), args=(e, M)).x,
    }
    exact = [
        mpmath.findroot(lambda E, a=a, b=b: E - a * mpmath.sin(E) - b, (b - 1, b + 1), solver="anderson")
        for a, b in zip(e[:_CHECKED_ROWS], M, strict=False)
    ]
    return calls, [*map(float, exact)]


def _debye(rows: int, random: np.random.Generator) -> tuple[dict[str, Callable[[], Any]], list[float]]:
    limit = random.uniform(0.1, 20, rows)
    net = symnet.compile("Integral(x^3/(exp(x) - 1), (x, 0, b))")

    def integrand(x: Any) -> Any:
        return x * x * x / np.expm1(x)

    calls = {
        "symnet, native": _call(net.fuse("native"), limit),
        "symnet, units": _call(net, limit),
        "scipy quad_vec": lambda: integrate.quad_vec(lambda u: limit * integrand(limit * u), 0, 1, norm="max")[0],
        "scipy cubature": lambda: integrate.cubature(lambda u: limit * integrand(limit * u), [0], [1]).estimate,
        "scipy tanhsinh": lambda: integrate.tanhsinh(integrand, 0, limit, rtol=1e-8).integral,
    }
    return calls, [float(mpmath.quad(lambda x: x**3 / mpmath.expm1(x), [0, b])) for b in limit[:_CHECKED_ROWS]]


def _call(net: Any, *arrays: Any) -> Callable[[], Any]:
    tensors = [torch.from_numpy(array) for array in arrays]
    return lambda: net(*tensors).numpy()


def _report(problem: str, calls: Mapping[str, Callable[[], Any]], exact: list[float], repeats: int) -> None:
    errors = {name: np.abs(call()[: len(exact)] / exact - 1).max() for name, call in calls.items()}
    seconds = dict.fromkeys(calls, np.inf)
    for _ in range(repeats):
        for name, call in calls.items():
            start = time.process_time()
            call()
            seconds[name] = min(seconds[name], time.process_time() - start)
    best_peer = min(taken for name, taken in seconds.items() if name.startswith("scipy"))
    for name, taken in seconds.items():
        print(f"| {problem} | {name} | {1000 * taken:.1f} | {best_peer / taken:.2g} | {errors[name]:.0e} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    random = np.random.default_rng(0)
    print("| problem | solver | ms of CPU | times SciPy's best speed | worst relative error |\n|---|---|---|---|---|")
    with mpmath.workdps(30):
        for problem, make in (("Kepler", _kepler), ("Debye", _debye)):
            _report(problem, *make(options.rows, random), options.repeats)


if __name__ == "__main__":
    main()
