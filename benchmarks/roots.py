"""Accuracy and speed of `symnet.roots` beside companion-matrix eigenvalues and kornia's `solve_quartic`.

    python -m benchmarks.roots [--corpus quartics.jsonl] [--threads 1] [--quick]

A corpus row has `coeffs` (highest degree first), exact `roots` as `[re, im]`, and an absolute `tolerance` for each.
"""

import argparse
import itertools
import math
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import mpmath
import sympy as sp
import torch
from torch import Tensor

import symnet
from benchmarks.corpus import read_rows
from symnet.errors import import_extra
from symnet.polynomial import kernels

Solver = Callable[[Tensor], Tensor]
EIGENVALUES, KORNIA = "torch.linalg.eigvals", "kornia solve_quartic"


def companion_roots(coefficients: Tensor) -> Tensor:
    degree = coefficients.shape[1] - 1
    matrices = torch.diag_embed(coefficients.new_ones(len(coefficients), degree - 1), offset=-1)
    matrices[:, 0] = -coefficients[:, 1:] / coefficients[:, :1]
    eigenvalues: Tensor = torch.linalg.eigvals(matrices)
    return eigenvalues


def on_tensor_code(coefficients: Tensor) -> Tensor:
    """`symnet.roots` as it runs where there is no C compiler."""
    with mock.patch.object(kernels, "BACKEND", "torch"):
        return symnet.roots(coefficients)


def textbook_formulas() -> Solver:
    symbols = list(sp.symbols("a b c d e"))
    return symnet.compile(list(symnet.formulas.quartic(*symbols)), [symbols], domain="complex").fuse("torch")


def passes(found: list[complex], row: dict[str, Any], *, real_only: bool) -> bool:
    """Whether some pairing is within every tolerance. With `real_only`, the padding 0 passes for a complex root."""
    exact = [complex(*parts) for parts in row["roots"]]
    return any(
        all(
            abs(z - root) <= allowed or (real_only and root.imag != 0 and z == 0)
            for z, root, allowed in zip(pairing, exact, row["tolerance"], strict=True)
        )
        for pairing in itertools.permutations(found)
    )


def report_corpus(solvers: dict[str, Solver], path: str) -> None:
    rows = read_rows(path)
    coefficients = torch.tensor([row["coeffs"] for row in rows], dtype=torch.float64)
    print(f"\n| solver | hard cases passed, of {len(rows)} |\n|---|---|")
    for name, solver in solvers.items():
        found = solver(coefficients).tolist()
        passed = sum(passes(roots, row, real_only=name == KORNIA) for roots, row in zip(found, rows, strict=True))
        print(f"| {name} | {passed} |")


def report_errors(solvers: dict[str, Solver], coefficients: Tensor) -> None:
    with mpmath.workprec(120):
        exact = [mpmath.polyroots(row, maxsteps=500, extraprec=120) for row in coefficients.tolist()]
        print(f"\n| solver | relative error in eps, {len(exact)} random quartics: median | worst |\n|---|---|---|")
        for name, solver in solvers.items():
            errors = torch.tensor(
                [
                    float(min(abs(z - root) for z in found) / abs(root)) / 2**-52
                    for found, roots in zip(solver(coefficients).tolist(), exact, strict=True)
                    for root in roots
                    if name != KORNIA or root.imag == 0
                ]
            )
            print(f"| {name} | {errors.median():.2g} | {errors.max():,.1f} |")


def report_speed(solvers: dict[str, Solver], coefficients: Tensor, repeats: int) -> None:
    best = dict.fromkeys(solvers, math.inf)
    # Taking turns shares any drift of the machine among the solvers. The first turn builds what they need.
    for turn, (name, solver) in itertools.product(range(repeats + 1), solvers.items()):
        start = time.perf_counter()
        solver(coefficients)
        if turn:
            best[name] = min(best[name], time.perf_counter() - start)
    print(f"\n{len(coefficients):,} random quartics, {coefficients.dtype}, {torch.get_num_threads()} thread(s)\n")
    print("| solver | µs a quartic | times faster than eigvals | times faster than kornia |\n|---|---|---|---|")
    for name, seconds in best.items():
        ratios = " | ".join(f"{best[peer] / seconds:.1f}" for peer in (EIGENVALUES, KORNIA))
        print(f"| {name} | {seconds / len(coefficients) * 1e6:.3f} | {ratios} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--corpus", help="a file of hard quartics")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--quick", action="store_true", help="a small run, to see that it works")
    parser.add_argument("--no-speed", action="store_true", help="measure accuracy only")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)

    solvers: dict[str, Solver] = {
        "symnet.roots": symnet.roots,
        "symnet.roots, no C compiler": on_tensor_code,
        EIGENVALUES: companion_roots,
        KORNIA: import_extra("kornia.geometry.solvers", "bench").solve_quartic,
    }
    generator = torch.Generator().manual_seed(0)
    coefficients = torch.randn(1000 if options.quick else 100_000, 5, dtype=torch.float64, generator=generator)
    with_formulas = solvers | {"symnet.formulas.quartic": textbook_formulas()}
    if options.corpus:
        report_corpus(with_formulas, options.corpus)
    report_errors(with_formulas, coefficients[: len(coefficients) // 100])
    if not options.no_speed:
        for batch in (coefficients, coefficients.float()):
            report_speed(solvers | {"symnet.real_roots": symnet.real_roots}, batch, 1 if options.quick else 5)


if __name__ == "__main__":
    main()
