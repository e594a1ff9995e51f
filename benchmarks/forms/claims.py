"""Whether the statuses and the standard errors of forms are honest, on small tables drawn again and again.

    python -m benchmarks.forms.claims [--repeats 40]

The right form should be called consistent, and its parameter should lie within 1.96 standard errors 95 times in 100.
A wrong form lacks a term that moves the target by about as much as the noise, and should be called approximate.
"""

import argparse

import numpy as np

import symnet
from benchmarks.timing import print_table

_ROWS, _POWER = 150, 1.4


def outcome(noise: float, omitted: float, seed: int) -> tuple[bool, bool]:
    """Whether the status is "consistent", and whether the interval holds the parameter."""
    generator = np.random.default_rng(seed)
    x, z = generator.uniform(0.5, 4, (2, _ROWS))
    # No product of a function of x and one of z has this part. Its standard deviation is about 1.
    interaction = (x - x.mean()) * (z - z.mean())
    y = 3 * x / (1.5 + x) * z**_POWER * (1 + noise * (omitted * interaction + generator.standard_normal(_ROWS)))
    result = symnet.discover({"x": x, "z": z, "y": y}, "y", form="f(x)*z^p", max_evaluations=1500, progress=False)
    return result.status == "consistent", abs(result.params["p"] - _POWER) < 1.96 * result.stderr["p"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=40)
    repeats, table = parser.parse_args().repeats, []
    for noise, omitted in ((0.01, 0), (0.1, 0), (0.01, 1), (0.1, 1)):
        consistent, covered = np.sum([outcome(noise, omitted, seed) for seed in range(repeats)], axis=0)
        table.append(["wrong" if omitted else "right", f"{noise:.0%}", consistent, "" if omitted else covered])
    print_table(f"Of {repeats} tables", ["form", "noise", "called consistent", "parameter covered"], table)


if __name__ == "__main__":
    main()
