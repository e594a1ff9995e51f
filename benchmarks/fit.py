"""`symnet.fit` beside SciPy, lmfit and statsmodels: certified digits, agreement, coverage, robustness and speed.

    python -m benchmarks.fit [nist.jsonl] [--only nist,agreement,coverage,likelihoods,noise,starts,x,speed]
        [--quick] [--threads N]

The NIST table needs the file. Speeds are the least of several runs, after one that compiles the formula.
"""

import argparse
import warnings

import numpy as np
import torch

from benchmarks import fit_nist, fit_robustness, fit_speed, fit_statistics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", nargs="?", help="rows with expr, x, y, starts, certified, stderr and rss")
    parser.add_argument(
        "--only", default="nist,agreement,coverage,likelihoods,noise,starts,x,speed", help="the tables to print"
    )
    parser.add_argument("--quick", action="store_true", help="a tenth of the simulations and of the groups")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    tables = {
        "nist": lambda: fit_nist.table(options.corpus) if options.corpus else ["No NIST file was given."],
        "agreement": fit_statistics.agreement,
        "coverage": lambda: fit_statistics.coverage(200 if options.quick else 2000),
        "likelihoods": lambda: fit_statistics.coverage_of_likelihoods(200 if options.quick else 2000),
        "noise": lambda: fit_robustness.noise_coverage(60 if options.quick else 600),
        "starts": fit_robustness.far_starts,
        "x": lambda: fit_robustness.errors_in_x(15 if options.quick else 150),
        "speed": lambda: fit_speed.table(1000 if options.quick else 10_000),
    }
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in options.only.split(","):
            print(*tables[name](), "", sep="\n", flush=True)


if __name__ == "__main__":
    main()
