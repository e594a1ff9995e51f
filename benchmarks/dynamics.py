"""How many systems of ODEBench `discover` recovers from their two trajectories, beside PySINDy.

    python -m benchmarks.dynamics odebench.jsonl [--noise 0 0.01] [--seconds 3] [--every 1]

Noise is relative. A system is recovered if each right-hand side passes the judge of `benchmarks.discovery`, on points
from the box around the trajectories. It has the right form if it passes all but the judge's test of accuracy. The
systems whose number is a multiple of 3 were kept apart while `discover` was developed. `--seconds` is CPU time for each
equation. PySINDy counts as right if any of its settings is, which flatters it.
"""

import argparse
import itertools
import math
import sys
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy as sp
from scipy.integrate import solve_ivp

from benchmarks.corpus import read_rows
from benchmarks.discovery.judge import NOISY, is_recovered
from benchmarks.timing import print_table
from symnet.errors import import_extra
from symnet.regression.dynamics.system import discover_system
from symnet.regression.model import DEFAULT_FUNCTIONS
from symnet.regression.running import Budget
from symnet.regression.stages import Options
from symnet.reporting.text import short


@dataclass
class Equation:
    """One right-hand side, as the judge takes a law."""

    expr: sp.Expr
    symbols: list[sp.Symbol]
    states: np.ndarray

    def table(self, seed: int, rows: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
        box = np.random.default_rng(seed).uniform(self.states.min(0), self.states.max(0), (rows, len(self.symbols)))
        columns = {symbol.name: column for symbol, column in zip(self.symbols, box.T, strict=True)}
        return columns, sp.lambdify(self.symbols, self.expr)(*box.T)

    def is_found(self, expr: sp.Expr, tolerance: float = NOISY) -> bool:
        # A polynomial counts in whichever form it was written.
        forms = (self.expr, sp.expand(self.expr)) if self.expr.is_polynomial() else (self.expr,)
        return any(is_recovered(Equation(form, self.symbols, self.states), expr, tolerance) for form in forms)

    def has_form(self, expr: sp.Expr) -> bool:
        """The judge without its test of accuracy, which is very strict where a rate crosses 0."""
        return self.is_found(expr, math.inf)


def sindy_models(runs: list[np.ndarray], times: np.ndarray, symbols: list[sp.Symbol]) -> Iterator[list[sp.Expr]]:
    ps = import_extra("pysindy", "bench")
    names = {symbol.name: symbol for symbol in symbols}
    libraries = [ps.PolynomialLibrary(degree) for degree in (1, 2, 3, 5)]
    libraries += [ps.PolynomialLibrary(degree) + ps.FourierLibrary() for degree in (1, 2)]
    methods = (ps.FiniteDifference(order=4), ps.SmoothedFiniteDifference())
    for library, method, threshold in itertools.product(libraries, methods, (0.001, 0.01, 0.05, 0.2, 0.5)):
        model = ps.SINDy(ps.STLSQ(threshold), library, method).fit(runs, t=[times] * len(runs))
        terms = [sp.sympify(name.replace(" ", "*"), locals=names) for name in model.get_feature_names()]
        yield [
            sp.Add(*(float(w) * term for w, term in zip(row, terms, strict=True) if w)) for row in model.coefficients()
        ]


def verdict(row: dict[str, Any], noise: float, tool: str, seconds: float) -> tuple[bool, bool]:
    """Whether the system is recovered, and whether it has the right form."""
    symbols = list(sp.symbols(f"x:{row['dim']}"))
    rhs = [sp.sympify(text) for text in row["rhs"]]
    rates, times = sp.lambdify([sp.Dummy(), symbols], rhs), np.linspace(*row["t_span"], row["n_points"])
    clean = [solve_ivp(rates, row["t_span"], x, "LSODA", times, rtol=1e-10, atol=1e-12).y.T for x in row["inits"]]
    generator = np.random.default_rng(row["id"])
    runs = [run * (1 + noise * generator.standard_normal(run.shape)) for run in clean]
    equations = [Equation(expr, symbols, np.vstack(clean)) for expr in rhs]
    if tool == "PySINDy":
        models = list(sindy_models(runs, times, symbols))
    else:
        tables = [{"t": times[: len(run)]} | dict(zip(symbols, run.T, strict=True)) for run in runs]
        budget = Budget(seconds * row["dim"], clock=time.process_time)
        result = discover_system(tables, symbols, "t", None, Options(frozenset(DEFAULT_FUNCTIONS), 60, budget, 0, 1))
        spent = time.process_time() - budget.start
        is_first_order = sp.Tuple(*result.rhs, *result.rhs.values()).free_symbols == set(symbols)
        models = [list(result.rhs.values())] * is_first_order
    models = [model for model in models if all(map(Equation.has_form, equations, model))]
    found = any(all(map(Equation.is_found, equations, model)) for model in models), bool(models)
    if tool != "PySINDy":
        outcome = "recovered" if found[0] else f"{'right form' if found[1] else 'missed'}, {short(result.rhs, 4)}"
        print(f"noise {noise:g}, system {row['id']}, {spent:.1f} s: {result.status}, {outcome}", file=sys.stderr)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("--noise", type=float, nargs="+", default=[0, 0.01])
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--tools", nargs="+", default=["symnet", "PySINDy"])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    systems, table = read_rows(options.corpus)[:: options.every], []
    for noise, tool in itertools.product(options.noise, options.tools):
        verdicts = np.array([verdict(row, noise, tool, options.seconds) for row in systems])
        is_apart = np.array([row["id"] % 3 == 0 for row in systems])
        counts = [f"{own.sum()} ({own[is_apart].sum()})" for own in verdicts.T]
        table.append([f"{noise:.0%}", tool, *counts])
    title = f"Of {len(systems)} systems, and in brackets of the {is_apart.sum()} that were kept apart"
    print_table(title, ["noise", "tool", "recovered", "right form"], table)


if __name__ == "__main__":
    main()
