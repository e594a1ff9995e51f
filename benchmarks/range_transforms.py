"""What the overflow fallback costs under torch.func, torch.compile and torch.export.

    python -m benchmarks.range_transforms feynman.jsonl [--every 30] [--batch 4096]

Each formula is timed beside a copy without the fallback, in CPU time on one thread, the C++ compiler's included.
"""

import argparse
import os
import resource
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from statistics import geometric_mean
from typing import Any

import torch

from benchmarks.corpus import read_formulas
from benchmarks.range_speed import twins
from benchmarks.timing import machine, print_table


def cpu_time() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def spent(call: Callable[[], Any], repeats: int = 1) -> float:
    start = cpu_time()
    for _ in range(repeats):
        call()
    return (cpu_time() - start) / repeats


def measure(pair: dict[str, Any], columns: list[torch.Tensor]) -> dict[str, list[float]]:
    """For each way of calling, the seconds with the fallback and without."""
    varying, builds, calls = [x.clone().requires_grad_() for x in columns], defaultdict(list), defaultdict(list)
    for net in pair.values():
        compiled, programs = torch.compile(net, fullgraph=True), []
        mapped, slopes = torch.func.vmap(net), torch.func.vmap(torch.func.grad(net, tuple(range(len(columns)))))
        own = {
            "`vmap`": lambda f=mapped: f(*columns),
            "`vmap(grad)`": lambda f=slopes: f(*columns),
            "`torch.compile`": lambda f=compiled: f(*columns),
            "`torch.compile`, with backward": lambda f=compiled: torch.autograd.grad(f(*varying).sum(), varying),
            "exported program": lambda found=programs: found[0](*columns),
        }
        for name in ("`torch.compile`", "`torch.compile`, with backward"):
            builds[f"{name}: first call"].append(spent(own[name]))
        start = cpu_time()
        programs.append(torch.export.export(net.eval(), tuple(columns)).module())
        builds["`torch.export`: tracing"].append(cpu_time() - start)
        net.train()
        for name, call in own.items():
            call()
            calls[name].append(call)
    # In turns, so that a busy moment slows both.
    turns = {name: [[spent(call, 10) for call in both] for _ in range(7)] for name, both in calls.items()}
    return {name: list(map(min, zip(*rows, strict=True))) for name, rows in turns.items()} | builds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("--every", type=int, default=30, help="take every n-th formula")
    parser.add_argument("--batch", type=int, default=4096)
    options = parser.parse_args()
    torch.set_num_threads(1)
    formulas, seconds = read_formulas(options.corpus)[options.every // 2 :: options.every], defaultdict(list)
    with tempfile.TemporaryDirectory() as cache:
        os.environ |= {"TORCHINDUCTOR_CACHE_DIR": cache, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        # The first use of each tool pays for its imports and headers.
        torch.compile(torch.nn.Tanh())(torch.ones(9, requires_grad=True)).sum().backward()
        torch.export.export(torch.nn.Tanh(), (torch.ones(9),))
        for row in formulas:
            columns = [torch.from_numpy(column) for column in row.sample(options.batch)]
            for name, both in measure(twins(row.expr, row.symbols, "torch", torch.float64), columns).items():
                seconds[name].append(both)
    rows = []
    for name, pairs in seconds.items():
        checked, plain = (geometric_mean(side) for side in zip(*pairs, strict=True))
        rows.append([name, f"{1000 * plain:.3g}", f"{1000 * checked:.3g}", f"{checked / plain:.1f}"])
    title = f"{len(formulas)} formulas, float64, {options.batch:,} rows. {machine()}"
    print_table(title, ["", "ms without", "ms with", "ratio"], rows)


if __name__ == "__main__":
    main()
