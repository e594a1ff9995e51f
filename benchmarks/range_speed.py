"""What it costs to check for values that leave the floats' range, and what it costs when one does.

    python -m benchmarks.range_speed feynman.jsonl [--before CHECKOUT] [--every 3] [--threads 2]

Each formula is timed beside a copy that is compiled from the same graph without the overflow check. With
--before, it is also timed beside the symnet in CHECKOUT, in CPU time on one thread.
"""

import argparse
import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import symnet
from benchmarks.corpus import read_formulas
from benchmarks.peers import timed_call
from benchmarks.range_worker import cpu_seconds, symnet_in
from benchmarks.timing import machine, print_table, race
from symnet.state import program_of

BACKENDS = ("units", "torch", "native")
# What happens, the formula, the range of x, and the dtype.
TROUBLES = (
    ("a tail underflows, harmlessly", "1000*exp(-x^2/2)", (-60, 60), torch.float64),
    ("a constant is beyond float32", "1e-50/x^2", (1e-12, 1e-9), torch.float32),
    ("a tenth of the rows overflow", "log(cosh(x))", (1, 790), torch.float64),
    ("every row overflows", "log(cosh(x))", (800, 900), torch.float64),
    ("one row's slope is 0 times infinity", "cos(sqrt(x))", (0, 9), torch.float64),
)


def twins(expr: Any, inputs: Sequence[Any], backend: str, dtype: torch.dtype) -> dict[str, Callable[..., Tensor]]:
    def build() -> Callable[..., Tensor]:
        net = symnet.compile(expr, inputs)
        net = net if backend == "units" else net.fuse(backend)
        # A kernel for float32 is built on its first call.
        net(*[torch.ones(1, dtype=dtype)] * len(inputs))
        return net

    def without_check(*args: Any) -> Any:
        return dataclasses.replace(program_of(*args), checks_overflow=False)

    with mock.patch("symnet.module.program_of", without_check):
        unchecked = build()
    return {"checked": build(), "unchecked": unchecked}


def ratio(pair: dict[str, Callable[..., Tensor]], columns: list[Tensor], *, backward: bool) -> float:
    seconds = race({name: timed_call(net, columns, backward=backward) for name, net in pair.items()}, 0.001, 5)
    return seconds["checked"] / seconds["unchecked"]


Ratios = dict[tuple[bool, int], dict[str, list[float]]]


def print_ratios(title: str, ratios: Ratios) -> None:
    rows = [
        ["with backward" if backward else "forward", f"{batch:,}", *(f"{geometric_mean(by[b]):.2f}" for b in BACKENDS)]
        for (backward, batch), by in sorted(ratios.items())
    ]
    print_table(f"{title}. {machine()}", ["pass", "batch", *BACKENDS], rows)


def against_checkout(checkout: Path, formulas: Sequence[Any], batches: Sequence[int]) -> Ratios:
    ratios: Ratios = defaultdict(lambda: defaultdict(list))
    with symnet_in(Path(__file__).parents[1]) as now, symnet_in(checkout) as before:
        for row, backend, batch, backward in itertools.product(formulas, BACKENDS, batches, (False, True)):
            job = row.expr, tuple(row.symbols), backend, row.sample(batch), backward
            turns = [(now(cpu_seconds, *job), before(cpu_seconds, *job)) for _ in range(2)]
            new, old = map(min, zip(*turns, strict=True))
            ratios[backward, batch][backend].append(new / old)
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("--before", type=Path)
    parser.add_argument("--batches", type=int, nargs="+", default=[16, 1024, 65_536])
    parser.add_argument("--every", type=int, default=3, help="take every n-th formula")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    formulas = read_formulas(options.corpus)[:: options.every]
    if options.before:
        title = f"{len(formulas)} formulas, float64: time now over time before"
        print_ratios(title, against_checkout(options.before, formulas, options.batches))
    ratios: Ratios = defaultdict(lambda: defaultdict(list))
    for row in formulas:
        columns = [torch.from_numpy(column) for column in row.sample(max(options.batches))]
        for backend in BACKENDS:
            pair = twins(row.expr, row.symbols, backend, torch.float64)
            for batch in options.batches:
                for backward in (False, True):
                    found = ratio(pair, [column[:batch].clone() for column in columns], backward=backward)
                    ratios[backward, batch][backend].append(found)
    print_ratios(f"{len(formulas)} formulas, float64: time with the overflow check over time without", ratios)

    rows = []
    for what, text, (low, high), dtype in TROUBLES:
        x, pairs = torch.linspace(low, high, 4096, dtype=dtype), [twins(text, ["x"], b, dtype) for b in BACKENDS]
        cells = (", ".join(f"{ratio(pair, [x], backward=way):.1f}" for way in (False, True)) for pair in pairs)
        rows.append([what, f"`{text}`", *cells])
    print_table("The same on 4,096 rows in trouble: forward, with backward", ["case", "formula", *BACKENDS], rows)


if __name__ == "__main__":
    main()
