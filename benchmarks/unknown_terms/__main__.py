"""How many deleted terms of ODEBench's systems `discover` finds again, beside an MLP and sparse regression.

    python -m benchmarks.unknown_terms odebench.jsonl [--part tuned apart harder] [--tools symnet peer] [--seconds 60]

Each system runs twice: with all states measured, and with one hidden. Times are of the CPU. The peer counts as right
if any of its settings is, which flatters it.
"""

import argparse
import sys
import time
import warnings
from collections import Counter
from typing import Any

import numpy as np
import sympy as sp

import symnet
from benchmarks.corpus import read_rows
from benchmarks.timing import print_table
from benchmarks.unknown_terms import peer
from benchmarks.unknown_terms.cases import TIME, Case, discover, parts


def by_symnet(case: Case, measured: list[int], seconds: float) -> Any:
    """The two experiments are two tables, with their initial values as columns."""
    starts = sp.symbols(f"start:{len(case.states)}")
    rates = dict(zip(case.states, case.rates(sp.Function("f")(*case.states)), strict=True))
    solution, states = symnet.ode(rates, TIME, initial=starts), [case.states[k] for k in measured]
    tables = [
        {"t": case.times}
        | {start.name: value for start, value in zip(starts, first, strict=True)}
        | {state.name: run[:, k] for state, k in zip(states, measured, strict=True)}
        for first, run in zip(case.row["inits"], case.noisy, strict=True)
    ]
    return discover(tables, {state.name: solution[state] for state in states}, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("--part", nargs="+", choices=["tuned", "apart", "harder"], default=["tuned", "apart"])
    parser.add_argument("--tools", nargs="+", choices=["symnet", "peer"], default=["symnet", "peer"])
    parser.add_argument("--seconds", type=float, default=60)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    table = []
    for part in options.part:
        chosen = parts(read_rows(options.corpus))[part]
        for hide in (False, True):
            counts, times = Counter[str](), []
            for case in chosen:
                measured = case.measured(hide=hide)
                if "symnet" in options.tools:
                    began = time.process_time()
                    result = by_symnet(case, measured, options.seconds)
                    times.append(time.process_time() - began)
                    found = result.functions["f"](*case.states)
                    counts["symnet"] += (is_right := case.is_found(found))
                    counts["symnet, but for the coefficient"] += is_right or case.has_the_term(found)
                    report = f"{times[-1]:.0f} s, {result.status}, {len(result.rivals)} rivals: {sp.N(found, 4)}"
                    print(case.row["id"], len(measured), is_right, case.deleted, report, file=sys.stderr)
                if "peer" in options.tools:
                    # The last seconds are for its regressions.
                    formulas = set(peer.formulas(case, measured, options.seconds - 5))
                    counts["peer"] += any(map(case.is_found, formulas))
                    counts["peer, but for the coefficient"] += any(map(case.has_the_term, formulas))
            seconds = [f"{np.median(times):.0f}, {max(times):.0f}"] * bool(times)
            table.append([f"{part}, {len(chosen)}", "one hidden" if hide else "all", *counts.values(), *seconds])
    print_table("Terms recovered", ["systems", "states", *counts, *["median and most seconds"] * bool(times)], table)


if __name__ == "__main__":
    main()
