"""How many laws `discover(by=)` finds in all groups together, beside searches of one group at a time.

    python -m benchmarks.groups [--corpus groups.jsonl] [--part developed apart corpus] [--singly NAME ...]

A law is found if each group's formula has its form, by the judge of `benchmarks.discovery`. Its constants are right if
those that differ by group are as few as the law's, and are enough to fit each group. That judge also asks for an error
within 1%, which a group's few rows may not allow. So the groups that pass it are counted, beside those that pass when
the law itself is fitted. The time is CPU time.
"""

import argparse
import math
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pandas as pd

import symnet
from benchmarks.discovery.judge import NOISY, is_recovered
from benchmarks.forms.__main__ import cpu_time
from benchmarks.groups.cases import CASES, JUDGED, Case, is_kept_apart, read_cases
from benchmarks.timing import print_table
from symnet.regression import api
from symnet.regression.running import Budget, available_trainer
from symnet.reporting.text import short


def together(case: Case, seconds: float, seed: int) -> list[Any]:
    table, start = case.table(seed), cpu_time()
    result = symnet.discover(table, "target", by="group", form=case.form, max_time=seconds, seed=seed, progress=False)
    spent, exprs = cpu_time() - start, [result[label].expr for label in result.groups[:JUDGED]]
    has_law = case.count_right(seed, exprs) == len(exprs)
    verdict = has_law, has_law and case.has_the_constants(seed, result.expr, result.params)
    accurate = [f"{case.count_right(seed, each, NOISY)} of {len(exprs)}" for each in (exprs, case.fitted_laws(seed))]
    print(f"{case.name}, seed {seed}: {short(result.expr) if all(verdict) else result}", file=sys.stderr, flush=True)
    return [case.name, seed, *("yes" if each else "no" for each in verdict), *accurate, result.status, f"{spent:.1f}"]


def singly(case: Case, seconds: float, seed: int) -> list[Any]:
    """Each group has `seconds` to itself."""
    table, spent, right, confident = case.table(seed), 0.0, 0, 0
    for group, law in enumerate(case.laws(seed)):
        own = {name: column[table["group"] == group] for name, column in table.items() if name != "group"}
        start = cpu_time()
        result = symnet.discover(own, "target", max_time=seconds, seed=seed, progress=False)
        spent += cpu_time() - start
        right += (has_law := is_recovered(law, law.parse(str(result.expr)), math.inf))
        confident += not has_law and result.status != "approximate"
    return [case.name, seed, f"{right} of {case.groups}", confident, f"{spent:.1f}"]


def subjects(folder: Path, seconds: float) -> None:
    """Real tables, which have no known law. For phenobarbital, the doses become the total so far and the time since."""
    pheno = pd.read_csv(folder / "pheno.csv")
    pheno["total"] = pheno.groupby("ID")["AMT"].cumsum()
    pheno["since"] = pheno["TIME"] - pheno["TIME"].where(pheno["AMT"] > 0).groupby(pheno["ID"]).ffill()
    theoph = pd.read_csv(folder / "theoph.csv")
    for table, target, by, form in (
        (pd.read_csv(folder / "dnase.csv"), "density", "Run", None),
        (theoph, "conc", "Subject", None),
        (theoph, "conc", "Subject", "Dose*a*(exp(-k*Time) - exp(-r*Time))"),
        (pheno.loc[pheno["DV"] > 0, ["ID", "TIME", "WGT", "APGR", "total", "since", "DV"]], "DV", "ID", None),
    ):
        print(symnet.discover(table, target, by=by, form=form, max_time=seconds, progress=False), end="\n\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--corpus", help="a file of further laws")
    parser.add_argument("--subjects", type=Path, help="the folder of dnase.csv, theoph.csv and pheno.csv")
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
                headings = ["case", "seed", "law", "constants", "within 1%", "the law itself", "status", "seconds"]
                print_table(part, headings, rows)
        chosen = [case for own in cases.values() for case in own if case.name in options.singly]
        if rows := [singly(case, options.seconds_per_group, seed) for case in chosen for seed in options.seeds]:
            print_table("One group at a time", ["case", "seed", "law", "wrong, yet consistent", "seconds"], rows)
        if options.subjects:
            subjects(options.subjects, options.seconds)


if __name__ == "__main__":
    main()
