"""The share of values and gradients that are right, where a part of the formula leaves the floats' range.

    python -m benchmarks.range_accuracy [--before CHECKOUT] [--formulas 150] [--seed 0]

The formulas come from the Hypothesis strategy of tests/range. Right is within 16 running error bounds of mpmath, for a
format with no limit to its range; a gradient is right if all its entries are. CHECKOUT holds an earlier symnet.
A native module leaves a formula to the torch code if C lacks one of its functions.
"""

import argparse
import importlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks import range_worker
from benchmarks.timing import print_table
from symnet.errors import import_extra

# Each native module takes several runs of the C compiler.
NATIVE_EVERY = 8


def draw_cases(dtype: torch.dtype, count: int, seed: int) -> list[Any]:
    hypothesis, found = import_extra("hypothesis", "dev"), list[Any]()
    strategy = importlib.import_module("tests.range.cases").cases(dtype)
    settings = hypothesis.settings(
        max_examples=count, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
    )

    def collect(case: Any) -> None:
        found.extend([case] * bool(case.points))

    hypothesis.seed(seed)(settings(hypothesis.given(strategy)(collect)))()
    return found


def score(cases: Sequence[Any], results: Sequence[Any]) -> tuple[list[str], list[str]]:
    """The cells of a row of the table, and a line for each point that is wrong."""
    wrong_numbers = importlib.import_module("tests.range.cases").wrong_numbers
    counts, left = Counter[str](), []
    for case, rows in zip(cases, results, strict=True):
        for point, computed, answers in zip(case.points, rows, case.answers, strict=True):
            wrong = wrong_numbers(computed, answers)
            counts.update(points=1, values=int(0 not in wrong), gradients=int(not any(wrong)))
            left += [f"{case.expr} at {point}: {computed[i]} for {answers[i][0]} (number {i})" for i in wrong[:1]]
    shares = (f"{counts[kind] / counts['points']:.1%}" for kind in ("values", "gradients"))
    return [str(len(cases)), str(counts["points"]), *shares], left


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--before", type=Path)
    parser.add_argument("--formulas", type=int, default=150, help="for each dtype")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backends", nargs="+", default=["units", "torch", "native"])
    options = parser.parse_args()
    torch.set_num_threads(1)
    runs = [("before", "units")] * bool(options.before) + [("now", backend) for backend in options.backends]
    rows, left = [], []
    for dtype in (torch.float64, torch.float32):
        every, name = draw_cases(dtype, options.formulas, options.seed), str(dtype).removeprefix("torch.")
        for version, backend in runs:
            cases = every[:: NATIVE_EVERY if backend == "native" else 1]
            # A formula with a function that C lacks stays with the torch code.
            jobs = [(case.expr, dtype, case.points, "auto" if backend == "native" else backend) for case in cases]
            if version == "before":
                with range_worker.symnet_in(options.before) as call:
                    cells, _ = score(cases, [call(range_worker.evaluate, *job) for job in jobs])
            else:
                cells, wrong = score(cases, [range_worker.evaluate(*job) for job in jobs])
                left += [f"- {name}, {backend}: {line}" for line in wrong]
            rows.append([name, f"{version}, {backend}", *cells])
    header = ["dtype", "symnet", "formulas", "points", "values right", "gradients right"]
    print_table("Formulas with a part out of range and a value within it", header, rows)
    print("\nLeft:", *left or ["nothing"], sep="\n")


if __name__ == "__main__":
    main()
