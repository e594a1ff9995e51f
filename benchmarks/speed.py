"""Speed beside sympytorch and lambdify, as geometric means over the formulas of a corpus file.

    python -m benchmarks.speed feynman.jsonl [--compile] [--every 6] [--threads 1 2] [--signed] [--device cuda]

`--compile` adds `torch.compile` on top of lambdify and of `fuse("torch")`. Each of those builds takes seconds, so
`--every` thins the corpus. `--signed` gives the inputs random signs, which denies the sign nodes their shortcut.
"""

import argparse
from collections import defaultdict
from statistics import geometric_mean

import torch

from benchmarks.corpus import Formula, read_formulas
from benchmarks.peers import contender, timed_call
from benchmarks.timing import machine, print_table, race

# (threads, backward, batch) -> for each formula, seconds by contender.
Timings = dict[tuple[int, bool, int], list[dict[str, float]]]


def measure(row: Formula, names: list[str], options: argparse.Namespace, timings: Timings) -> None:
    columns = [torch.from_numpy(column).to(options.device) for column in row.sample(max(options.batches))]
    if options.signed:
        random = torch.Generator().manual_seed(0)
        columns = [c * (2 * torch.randint(2, c.shape, generator=random) - 1).to(c) for c in columns]
    for threads in options.threads:
        torch.set_num_threads(threads)
        torch.compiler.reset()
        functions = {name: contender(name, row.expr, row.symbols, options.device) for name in names}
        # Largest first: torch.compile decides from the first call whether a kernel uses threads.
        for batch in sorted(options.batches, reverse=True):
            inputs = [column[:batch].clone() for column in columns]
            expected = functions["lambdify"](*inputs)
            for name, function in functions.items():
                result = function(*inputs).reshape(expected.shape)
                torch.testing.assert_close(
                    result, expected, rtol=1e-5, atol=1e-5, equal_nan=True, msg=f"{name}: {row.name}"
                )
            for backward in (False, True):
                calls = {name: timed_call(f, inputs, backward=backward) for name, f in functions.items()}
                timings[threads, backward, batch].append(race(calls, rounds=2 if batch > 10**5 else 4))


def report(timings: Timings, names: list[str]) -> None:
    peers = [name for name in names if name.startswith("lambdify")]
    ratios = {
        "units / sympytorch": ("units", ["sympytorch"]),
        'fuse("torch") / lambdify': ("torch", ["lambdify"]),
        "both compiled": ("torch+compile", ["lambdify+compile"]),
        f"native / {'faster lambdify' if len(peers) > 1 else 'lambdify'}": ("native", peers),
    }
    ratios = {title: (ours, theirs) for title, (ours, theirs) in ratios.items() if {ours, *theirs} <= set(names)}
    rows = []
    for (threads, backward, batch), found in sorted(timings.items()):
        times = [f"{geometric_mean(seconds[name] for seconds in found) * 1e6:,.0f}" for name in names]
        speedups = [
            f"{geometric_mean(min(seconds[peer] for peer in theirs) / seconds[ours] for seconds in found):.2f}"
            for ours, theirs in ratios.values()
        ]
        rows.append([threads, "with backward" if backward else "forward", f"{batch:,}", *times, *speedups])
    title = f"{len(found)} formulas, float64: µs a call, then how many times faster. {machine()}"
    print_table(title, ["threads", "pass", "batch", *names, *ratios], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("--batches", type=int, nargs="+", default=[16, 1024, 4096, 65_536, 1_000_000])
    parser.add_argument("--threads", type=int, nargs="+", default=[1])
    parser.add_argument("--every", type=int, default=1, help="take every n-th formula")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--signed", action="store_true")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--without", nargs="+", default=[], help="contenders to leave out")
    options = parser.parse_args()
    names = ["sympytorch", "units", "lambdify", "torch", *["lambdify+compile", "torch+compile"] * options.compile]
    names = [name for name in (*names, *["native"] * (options.device == "cpu")) if name not in options.without]
    timings: Timings = defaultdict(list)
    for row in read_formulas(options.corpus)[:: options.every]:
        measure(row, names, options, timings)
    report(timings, names)


if __name__ == "__main__":
    main()
