"""Time and memory to compile and run very large formulas, and the time to refuse those past a limit.

python -m benchmarks.scale [feynman.jsonl]
"""

import argparse
import functools
import multiprocessing
import resource
import statistics
from collections.abc import Callable

import sympy as sp
import torch

import symnet
from benchmarks.corpus import read_formulas
from benchmarks.timing import machine, once, print_table, race

x, y, i, j = sp.symbols("x y i j")


def chain(depth: int) -> sp.Expr:
    expr = x
    for level in range(depth):
        expr = sp.sin(expr, evaluate=False) if level % 2 else sp.Add(expr, y, evaluate=False)
    return expr


def powers(terms: int) -> sp.Expr:
    return sp.Add(*(x**n / n for n in range(1, terms + 1)), evaluate=False)


def doubling(levels: int) -> sp.Expr:
    expr = x
    for _ in range(levels):
        expr = sp.Add(sp.sin(expr, evaluate=False), sp.cos(expr, evaluate=False), evaluate=False)
    return expr


def _compile_and_run(build: Callable[[int], sp.Expr], size: int) -> tuple[float, float]:
    """Seconds, and the process's peak MB, with Python and torch in it."""
    at = torch.full((256,), 0.5, dtype=torch.float64, requires_grad=True)

    def run(expr: sp.Expr) -> None:
        symnet.compile(expr, [x, y])(at, 1e-3).sum().backward()

    run(build(4))
    seconds = once(functools.partial(run, build(size)))
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def _refused(expr: object) -> None:
    try:
        symnet.compile(expr)
    except symnet.SymnetError:
        return
    raise AssertionError("it compiled")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", nargs="?")
    corpus = parser.parse_args().corpus
    print(machine())
    rows = []
    for title, build, size in (
        ("depth", chain, 5000),
        ("sum of powers", powers, 20_000),
        ("e = sin(e) + cos(e)", doubling, 60),
    ):
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            (small, _), (seconds, memory) = (pool.apply(_compile_and_run, (build, n)) for n in (size // 10, size))
        rows.append([title, f"{size:,}", f"{seconds:.3f}", f"{memory:,.0f}", f"{seconds / small:.1f}"])
    header = ["formula", "size", "seconds", "peak MB", "time / that of a tenth the size"]
    print_table("Compile, then forward and backward at batch 256, each in a fresh process", header, rows)

    past_limits = {
        "9^9^9^9": "9^9^9^9",
        "a Sum to 10^9": sp.Sum(x**i, (i, 1, 10**9)),
        "a double Sum, each to 10^5": sp.Sum(x**i * y**j, (i, 1, 10**5), (j, 1, 10**5)),
        "2 MB of text": "x+" * 10**6 + "x",
    }
    symnet.compile(x)
    times = [[title, f"{once(functools.partial(_refused, expr)) * 1e3:.1f}"] for title, expr in past_limits.items()]
    print_table("Refusals", ["input", "ms"], times)
    if corpus:
        each = [race({"": functools.partial(symnet.compile, row.expr)})[""] * 1e3 for row in read_formulas(corpus)]
        print(f"\nA corpus formula compiles in {statistics.median(each):.2f} ms (median), {max(each):.2f} ms at most.")


if __name__ == "__main__":
    main()
