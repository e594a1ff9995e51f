"""Whether `discover` finds a rate law that was deleted from a published kinetic model.

    python -m benchmarks.unknown_terms.rate_laws kinetics.jsonl [--seconds 60] [--only NAME ...]

The other parameters keep their published values. Each model runs on its real measurements, and on its own solution at
the same times with 1% noise. Times are of the CPU.
"""

import argparse
import sys
import time
import warnings
from typing import Any

import numpy as np
import sympy as sp

import symnet
from benchmarks.corpus import read_rows
from benchmarks.dynamics import Equation
from benchmarks.kinetics import TIME, equations, parsed
from benchmarks.timing import print_table
from benchmarks.unknown_terms.cases import NOISE, discover

# By first author: the law, its arguments, and a parameter that only it holds. That is replaced so that the law turns
# into f. Elowitz's law stands in four equations, each with its own protein.
LAWS = {
    "Boehm": ("k_imp_hetero*pApB", "pApB", "k_imp_hetero"),
    "Crauste": ("delta_NE*Naive*Pathogen", "Naive Pathogen", "delta_NE"),
    "Bruno": ("kb2*b10", "b10", "kb2"),
    "Sneyd": ("k_3*IPR_S", "IPR_S", "k_3"),
    "Elowitz": ("1/(KM**n_Hill + X_protein**n_Hill)", "X_protein", None),
    "Fiedler": ("1/(K_1 + pERK)", "pERK", None),
    "Borghans": ("Vm2*Z_state**2/(K2**2 + Z_state**2)", "Z_state", "Vm2"),
}


def without_law(rates: list[sp.Expr], states: list[sp.Symbol], law: sp.Expr, arguments: Any, factor: Any) -> list[Any]:
    f = sp.Function("f")
    if factor:
        return [rate.subs(factor, factor * f(*arguments) / law) for rate in rates]
    return [rate.xreplace({law.subs(arguments[0], state): f(state) for state in states}) for rate in rates]


def run(row: dict[str, Any], seconds: float, *, is_real: bool) -> list[Any]:
    text, names, factor = LAWS[row["name"].split("_")[0]]
    law, arguments = parsed(text), sp.symbols(names, seq=True)
    best = {sp.Symbol(name): sp.Float(entry["best"]) for name, entry in row["parameters"].items()}
    states, rates, initial = equations(row)
    whole, holed = (
        symnet.ode(
            {x: rate.xreplace(best) for x, rate in zip(states, own, strict=True)},
            TIME,
            initial=[x.xreplace(best) for x in initial],
        )
        for own in (rates, without_law(rates, states, law, arguments, factor and sp.Symbol(factor)))
    )
    targets: dict[sp.Expr, str] = {}
    tables, generator, published, visited = [], np.random.default_rng(0), 0.0, []
    for experiment in row["experiments"]:
        conditions = {name: float(parsed(value).xreplace(best)) for name, value in experiment["set"].items()}
        for curve in experiment["curves"]:
            observed = parsed(curve["formula"]).xreplace(best)
            name, table = (
                targets.setdefault(observed, f"y{len(targets)}"),
                {"t": np.array(curve["t"], float)} | conditions,
            )
            solved = symnet.compile([each.xreplace(whole) for each in (observed, *arguments)], list(table))
            clean, *points = solved.numpy()(*table.values()).T
            sigma = np.array(curve["sigma"]) if is_real else NOISE * np.hypot(clean, NOISE * abs(clean).max() + 1e-9)
            values = np.array(curve["y"]) if is_real else clean + sigma * generator.standard_normal(len(clean))
            tables.append(table | {name: values, f"sigma_{name}": sigma})
            published += (((clean - values) / sigma) ** 2).sum()
            visited.append(np.transpose(points))
    began, sigmas = time.process_time(), {name: f"sigma_{name}" for name in targets.values()}
    result = discover(tables, {name: expr.xreplace(holed) for expr, name in targets.items()}, seconds, sigma=sigmas)
    spent, found = time.process_time() - began, result.functions["f"](*arguments)
    each = getattr(result, "results", {"y0": result})
    scales = {
        name: np.concatenate([table.get(sigma, np.nan * table["t"]) for table in tables])
        for name, sigma in sigmas.items()
    }
    misfit = sum(np.nansum((each[name].residuals / scale) ** 2) for name, scale in scales.items())
    is_found = Equation(law.xreplace(best), list(arguments), np.vstack(visited)).is_found(found)
    print(result, file=sys.stderr)
    return [
        sp.N(law.xreplace(best), 3),
        sp.N(found, 3),
        is_found,
        f"{misfit:.0f}",
        f"{published:.0f}",
        result.status,
        f"{spent:.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--only", nargs="+", default=list(LAWS))
    parser.add_argument("--data", nargs="+", choices=["simulated", "real"], default=["simulated", "real"])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    rows = {row["name"].split("_")[0]: row for row in read_rows(options.corpus)}
    for kind in options.data:
        table = []
        for name in options.only:
            try:
                table.append([name, *run(rows[name], options.seconds, is_real=kind == "real")])
            except symnet.SymnetError as error:
                table.append([name, "", str(error), False, "", "", "", ""])
        header = ["model", "published", "found", "recovered", "χ²", "published χ²", "status", "seconds"]
        print_table(f"Rate laws from {kind} measurements", header, table)


if __name__ == "__main__":
    main()
