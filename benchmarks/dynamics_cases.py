"""Differential equations from positions alone, with a forcing, and from coarse and noisy tables.

    python -m benchmarks.dynamics_cases [--seconds 10] [--part tuning|apart] [--seed 0]

`discover` is told neither the order nor that there is a forcing. A case counts if every equation has the right form, by
the judge of `benchmarks.dynamics`. The cases are model-written, and every third was kept apart during development.
"""

import argparse
import itertools
import sys
import time
import warnings
from typing import NamedTuple

import numpy as np
import sympy as sp
from scipy.integrate import solve_ivp

from benchmarks.dynamics import Equation
from benchmarks.timing import print_table
from symnet.regression.dynamics.results import SystemResult
from symnet.regression.dynamics.system import discover_system
from symnet.regression.model import DEFAULT_FUNCTIONS
from symnet.regression.running import Budget
from symnet.regression.stages import Options

x, y, z, t = sp.symbols("x y z t")
u, v = sp.Symbol("x'"), sp.Symbol("y'")


class Case(NamedTuple):
    """`noise` is a share of each state's spread, or of each value if the states are positive."""

    name: str
    rhs: dict[sp.Symbol, sp.Expr]
    start: tuple[float, ...]
    span: float
    rows: int = 200
    noise: float = 0.01
    # The share of the cells that are empty.
    gaps: float = 0.0
    is_uneven: bool = False
    # The states are disturbed between the rows by this share of their values.
    kicks: float = 0.0


PREDATION = {x: 0.62 * x - 0.031 * x * y, y: 0.019 * x * y - 0.87 * y}
CASES = {
    "positions alone": [
        Case("damped spring", {x: u, u: -2.3 * x - 0.27 * u}, (1.5, 0), 20),
        Case("pendulum", {x: u, u: -4.7 * sp.sin(x)}, (2.4, 0), 15),
        Case("damped pendulum", {x: u, u: -3.1 * sp.sin(x) - 0.23 * u}, (2.8, 0), 20),
        Case("Van der Pol", {x: u, u: 1.7 * u - 1.7 * x**2 * u - x}, (0.3, 0), 25),
        Case("Duffing", {x: u, u: -0.8 * x - 1.3 * x**3 - 0.15 * u}, (2, 0), 25),
        Case("double well", {x: u, u: 1.1 * x - 0.7 * x**3 - 0.12 * u}, (2.6, 0), 30),
        Case("two springs", {x: u, u: -3.1 * x + 1.2 * y, y: v, v: 1.2 * x - 2.4 * y}, (1, 0, -0.2, 0.4), 25),
        Case("hanging spring", {x: u, u: 9.81 - 41 * x - 0.6 * u}, (0.05, 0), 6, noise=0.05, is_uneven=True),
        Case("Rayleigh", {x: u, u: 0.9 * u - 0.4 * u**3 - 1.6 * x}, (0.2, 0), 25),
        Case("air drag", {x: u, u: -5.2 * x - 0.33 * u * abs(u)}, (2, 0), 15),
        Case(
            "orbit about a spring",
            {x: u, u: -1.4 * x - 0.9 * x * y, y: v, v: -2.7 * y - 0.45 * x**2},
            (0.9, 0, 0.3, 0),
            30,
        ),
        Case("sparse spring", {x: u, u: -0.41 * x - 0.06 * u}, (12, 3), 50, rows=40, noise=0.05, gaps=0.1),
    ],
    "forcing": [
        Case("low-pass filter", {x: -0.6 * x + 1.4 * sp.cos(1.2 * t)}, (4,), 25),
        Case("driven spring", {x: u, u: -2.1 * x - 0.3 * u + 0.8 * sp.cos(1.2 * t)}, (1, 0), 40),
        Case("seasonal harvest", {x: 0.9 * x - 0.012 * x**2 - 4 * sp.sin(2.3 * t)}, (15,), 15),
        Case("chaotic Duffing", {x: u, u: x - x**3 - 0.3 * u + 0.5 * sp.cos(1.2 * t)}, (1, 0), 60, rows=400),
        Case("room", {x: 3.8 - 0.21 * x + 1.3 * sp.sin(0.2618 * t + 0.9)}, (5,), 96, rows=97, noise=0.03),
        Case("driven pendulum", {x: u, u: -1.9 * sp.sin(x) - 0.25 * u + 0.6 * sp.sin(0.8 * t)}, (2.2, 0), 40),
        Case("two tones", {x: -0.8 * x + sp.sin(0.7 * t) + 0.6 * sp.cos(2.9 * t)}, (3,), 30),
        Case("seasonal growth", {x: 0.7 * x - 0.05 * x**2 + 0.4 * x * sp.cos(1.7 * t)}, (1,), 20),
        Case(
            "driven Van der Pol",
            {x: u, u: 0.8 * u - 0.8 * x**2 * u - x + 1.1 * sp.cos(2.2 * t)},
            (0.5, 0),
            40,
            rows=300,
        ),
    ],
    "coarse and noisy": [
        Case("predation, 10%", PREDATION, (25, 6), 22, rows=23, noise=0.1),
        Case("predation, 20%", PREDATION, (25, 6), 30, rows=31, noise=0.2),
        Case("predation with gaps", PREDATION, (90, 8), 30, rows=40, noise=0.1, gaps=0.2),
        Case("disturbed predation", PREDATION, (25, 6), 25, rows=26, noise=0.05, kicks=0.1),
        Case("epidemic", {x: -0.0021 * x * y, y: 0.0021 * x * y - 0.46 * y}, (760, 3), 14, rows=15, noise=0.08),
        Case("logistic growth", {x: 0.54 * x - 0.00081 * x**2}, (9.6,), 18, rows=19, noise=0.05),
        Case(
            "chain of decays", {x: -0.7 * x, y: 0.7 * x - 0.23 * y}, (10, 0.5), 10, rows=14, noise=0.05, is_uneven=True
        ),
        Case("Brusselator", {x: 1.2 - 4.1 * x + x**2 * y, y: 3.1 * x - x**2 * y}, (1, 1), 20, rows=50, noise=0.05),
        Case(
            "waning immunity",
            {x: 0.11 * z - 1.6 * x * y, y: 1.6 * x * y - 0.4 * y, z: 0.4 * y - 0.11 * z},
            (0.97, 0.02, 0.01),
            30,
            rows=31,
            noise=0.05,
        ),
    ],
}


def measure(case: Case, seed: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The table, and the true states with the time."""
    generator = np.random.default_rng([seed, *case.name.encode()])
    rates = sp.lambdify([t, list(case.rhs)], list(case.rhs.values()))
    times = np.linspace(0, case.span, case.rows)
    if case.is_uneven:
        times[1:] = np.sort(generator.uniform(0, case.span, case.rows - 1))
    states = [np.array(case.start, float)]
    for span in itertools.pairwise(times):
        end = solve_ivp(rates, span, states[-1], "DOP853", rtol=1e-10, atol=1e-12).y[:, -1]
        states.append(end * np.exp(case.kicks * generator.standard_normal(len(end))))
    table = {"t": times}
    for symbol, values in zip(case.rhs, np.transpose(states), strict=True):
        if symbol not in (u, v):
            errors = case.noise * generator.standard_normal(case.rows)
            noisy = values * np.exp(errors) if np.min(states) > 0 else values + errors * values.std()
            table[symbol.name] = np.where(generator.random(case.rows) < case.gaps, np.nan, noisy)
    return table, np.column_stack([states, times])


def is_right(case: Case, result: SystemResult, truth: np.ndarray) -> bool:
    symbols = [*case.rhs, t]
    return list(result.rhs) == list(case.rhs) and all(
        Equation(expr, symbols, truth).has_form(result.rhs[state]) for state, expr in case.rhs.items()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=10, help="CPU time for each case")
    parser.add_argument("--part", nargs="+", default=["tuning", "apart"])
    parser.add_argument("--only", default="", help="a part of the names of the cases to run")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    table = []
    for (kind, cases), part in itertools.product(CASES.items(), options.part):
        outcomes = []
        for number, case in enumerate(cases, 1):
            if (number % 3 == 0) == (part == "apart") and options.only in case.name:
                data, truth = measure(case, options.seed)
                budget = Budget(options.seconds, clock=time.process_time)
                result = discover_system(data, None, "t", None, Options(frozenset(DEFAULT_FUNCTIONS), 60, budget, 0, 1))
                spent, right = time.process_time() - budget.start, is_right(case, result, truth)
                outcomes.append((right, not right and result.status == "consistent", spent))
                print(f"{case.name}, {spent:.1f} s: {'right' if right else 'WRONG'}\n{result}\n", file=sys.stderr)
        if outcomes:
            rights, misleading, seconds = np.transpose(outcomes)
            table.append(
                [kind, part, f"{rights.sum():.0f} of {len(rights)}", int(misleading.sum()), f"{np.median(seconds):.1f}"]
            )
    print_table("Cases", ["kind", "part", "right form", "wrong and consistent", "median seconds"], table)


if __name__ == "__main__":
    main()
