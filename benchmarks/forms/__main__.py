"""How many forms `discover` completes from 300 rows with 1% noise, beside a search that is not told the form.

    python -m benchmarks.forms [--part developed] [--seconds 20] [--searches form plain] [--only NAME ...]

A case is recovered if the whole formula of each target passes the judge of `benchmarks.discovery`. The time is CPU
time, with that of the C compiler. With several targets, the plain search shares it among them.
"""

import argparse
import os
import statistics
import sys
import time
import warnings
from functools import partial
from unittest.mock import patch

import sympy as sp

import symnet
from benchmarks.discovery.judge import CLEAN, NOISY, is_recovered
from benchmarks.forms.cases import CASES, Case, is_kept_apart
from benchmarks.timing import print_table
from symnet.regression import api
from symnet.regression.running import Budget, available_trainer


def cpu_time() -> float:
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def is_right(case: Case, exprs: list[sp.Expr], tolerance: float = NOISY) -> bool:
    pairs = zip(case.laws, exprs, strict=True)
    return all(is_recovered(law, law.parse(str(expr.doit())), tolerance) for law, expr in pairs)


def search(case: Case, kind: str, seconds: float, noise: float, seed: int) -> tuple[list[sp.Expr], str, str]:
    """The formulas, the status and the whole report."""
    data, targets = case.table(noise, seed)
    with patch.object(api, "Budget", partial(Budget, clock=cpu_time)):
        if kind == "form":
            forms = [case.forms] if isinstance(case.forms, str) else case.forms
            result = symnet.discover(data, targets, form=forms, max_time=seconds, seed=seed, progress=False)
            return result.expr if targets[1:] else [result.expr], result.status, repr(result)
        options = {"inputs": list(case.ranges), "max_time": seconds / len(targets), "seed": seed, "progress": False}
        results = [symnet.discover(data, target, **options) for target in targets]
    return [each.expr for each in results], min(each.status for each in results), "\n".join(map(repr, results))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--part", nargs="+", choices=("developed", "apart"), default=["developed", "apart"])
    parser.add_argument("--searches", nargs="+", choices=("form", "plain"), default=["form", "plain"])
    parser.add_argument("--only", nargs="+", help="take the cases of these names")
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--noise", type=float, default=0.01)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    available_trainer()
    table = []
    for kind in options.searches:
        for part in options.part:
            cases = [case for case in CASES if is_kept_apart(case) == (part == "apart")]
            cases = [case for case in cases if not options.only or case.name in options.only]
            missed, times, confident = [], [], 0
            for case in cases:
                start = cpu_time()
                exprs, status, report = search(case, kind, options.seconds, options.noise, options.seed)
                times.append(cpu_time() - start)
                right = is_right(case, exprs, NOISY if options.noise else CLEAN)
                missed += [case.name] * (not right)
                confident += not right and status != "approximate"
                verdict = "right" if right else f"not {[law.expr for law in case.laws]}:\n{report}"
                print(f"{kind}, {case.name}: {times[-1]:.1f} s, {status}, {verdict}", file=sys.stderr, flush=True)
            if cases:
                count = f"{len(cases) - len(missed)} of {len(cases)}"
                table.append([kind, part, count, confident, f"{statistics.median(times):.1f}", ", ".join(missed)])
    print_table("Forms", ["search", "part", "recovered", "missed, yet consistent", "median seconds", "missed"], table)


if __name__ == "__main__":
    main()
