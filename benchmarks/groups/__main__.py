"""How many laws `discover(by=)` finds in all groups together, beside searches of one group at a time.

    python -m benchmarks.groups [--corpus groups.jsonl] [--part developed apart corpus] [--singly NAME ...]

A law is found if the formula of each of the first ten groups passes the judge of `benchmarks.discovery`. Its constants
are right if those that differ by group are as few as the law's, and are enough to fit each group. The time is CPU time.
"""

import argparse
import sys
import warnings
from functools import partial
from typing import Any
from unittest.mock import patch

import symnet
from benchmarks.forms.__main__ import cpu_time
from benchmarks.groups.cases import CASES, Case, is_kept_apart, read_cases
from benchmarks.timing import print_table
from symnet.regression import api
from symnet.regression.running import Budget, available_trainer


def together(case: Case, seconds: float, seed: int) -> list[Any]:
    table, start = case.table(seed), cpu_time()
    result = symnet.discover(table, "target", by="group", form=case.form, max_time=seconds, seed=seed, progress=False)
    spent, verdict = cpu_time() - start, case.verdict(seed, result.expr, result.params)
    print(f"{case.name}, {spent:.1f} s, {verdict}:\n{result}\n", file=sys.stderr)
    return [case.name, seed, *("yes" if each else "no" for each in verdict), result.status, f"{spent:.1f}"]


def singly(case: Case, seconds: float, seed: int) -> list[Any]:
    """Each group has `seconds` to itself."""
    table, start, right, confident = case.table(seed), cpu_time(), 0, 0
    for group in range(case.groups):
        own = {name: column[table["group"] == group] for name, column in table.items() if name != "group"}
        result = symnet.discover(own, "target", max_time=seconds, seed=seed, progress=False)
        right += (has_law := case.has_the_law(seed, group, result.expr))
        confident += not has_law and result.status != "approximate"
    return [case.name, seed, f"{right} of {case.groups}", confident, f"{cpu_time() - start:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--corpus", help="a file of further laws")
    parts = ("developed", "apart", "corpus")
    parser.add_argument("--part", nargs="*", choices=parts, default=parts)
    parser.add_argument("--only", nargs="+", help="take the cases whose names hold one of these words")
    parser.add_argument("--singly", nargs="+", default=[], help="search the cases of these names one group at a time")
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--seconds-per-group", type=float, default=3)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    available_trainer()
    cases = {
        "developed": [case for case in CASES if not is_kept_apart(case)],
        "apart": list(filter(is_kept_apart, CASES)),
        "corpus": read_cases(options.corpus) if options.corpus else [],
    }
    with patch.object(api, "Budget", partial(Budget, clock=cpu_time)):
        for part in options.part:
            chosen = [case for case in cases[part] if any(word in case.name for word in options.only or [""])]
            if rows := [together(case, options.seconds, seed) for case in chosen for seed in options.seeds]:
                print_table(part, ["case", "seed", "law", "constants", "status", "seconds"], rows)
        chosen = [case for own in cases.values() for case in own if case.name in options.singly]
        if rows := [singly(case, options.seconds_per_group, seed) for case in chosen for seed in options.seeds]:
            print_table("One group at a time", ["case", "seed", "law", "wrong, yet consistent", "seconds"], rows)


if __name__ == "__main__":
    main()
