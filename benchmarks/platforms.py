"""Builds all of symnet's C for other platforms with zig, and runs the Arm build of a corpus of formulas under qemu.

    python -m benchmarks.platforms feynman.jsonl [--parts cross arm]

`arm` needs `qemu-aarch64` and the C library for Arm: on Debian, `apt install qemu-user libc6-arm64-cross`.
"""

import argparse
import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import mpmath
import numpy as np
import sympy as sp
import torch
from numpy.typing import NDArray

import symnet
from benchmarks.corpus import Formula, read_formulas
from benchmarks.timing import print_table
from symnet.compiler.targets.c import cache, toolchain
from symnet.compiler.targets.c.driver import TORCH_HEADERS
from symnet.compiler.targets.c.kernel import Kernel
from symnet.compiler.targets.c.routine import routine_of
from symnet.state import folded_graph, program_of

ARM = "aarch64-linux-gnu.2.28"
TARGETS = (ARM, "aarch64-macos", "x86_64-windows-gnu")
FUNCTIONS = "besselj(2, x) + exp(x)*sin(x)*cos(x) + log(x) + tan(x) + asin(x/4) + erf(x) + gamma(x) + tanh(x) + x^x"
ROWS = 32
# `runner LIBRARY FUNCTION INPUTS`, from rows of doubles on standard input to a double for each on standard output.
RUNNER = f"""
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
int main(int count, char **words) {{
    void *function = dlsym(dlopen(words[1], RTLD_NOW), words[2]);
    int inputs = atoi(words[3]);
    static _Alignas(64) double given[64 * {ROWS}], results[{ROWS}], scratch[4096], *columns[65];
    if (!function || fread(given, 8, inputs * {ROWS}, stdin) != inputs * {ROWS}) return 1;
    if (strcmp(words[2], "kernel")) {{
        for (int row = 0; row < {ROWS}; row++)
            ((void (*)(double *, double *))function)(given + row * inputs, results + row);
    }} else {{
        for (int k = 0; k <= inputs; k++) columns[k] = k < inputs ? given + k * {ROWS} : results;
        ((void (*)(long long, double **, double *))function)({ROWS} / 2, columns, scratch);
    }}
    return fwrite(results, 8, {ROWS}, stdout) != {ROWS};
}}
"""


def cross_build(source: str, target: str, folder: Path, options: Sequence[str] = ()) -> bytes:
    """The library, built as symnet builds it there. Raises BuildError."""
    compiler = toolchain.zig_compiler(target)
    assert compiler, "ziglang is not installed"
    return toolchain.build((*compiler, *toolchain.OPTIONS, *options, f"-I{TORCH_HEADERS}"), source, folder)


def _uses() -> dict[str, Any]:
    """Between them, these build every C file."""
    x, y, t, k = sp.symbols("x y t k")
    points = np.linspace(1, 2, 200_000)
    grouped = {"x": points, "y": np.exp(-points), "group": np.arange(len(points)) % 10_000}
    few, decay = points[::1000], symnet.ode({y: -k * y**2}, t, initial={y: 1})[y]

    def with_gradient(formula: Any, dtype: torch.dtype = torch.float64) -> None:
        net = symnet.compile(formula).fuse("native")
        net(*[torch.ones(3, dtype=dtype, requires_grad=True) for _ in net.inputs]).sum().backward()

    return {
        "the driver, and a kernel with its gradient": lambda: with_gradient("x*y/(1 + x)"),
        "functions in both widths": lambda: with_gradient(FUNCTIONS, torch.float32),
        "a differential equation": lambda: with_gradient(decay),
        "a root": lambda: with_gradient(symnet.implicit(sp.exp(y) + y - x, y, bracket=(-9, 9))),
        "fits of many groups": lambda: symnet.fit("a*exp(-k*x)", grouped, target="y", by="group"),
        "a fit of a differential equation": lambda: symnet.fit(decay, {"t": few, "y": 1 / (1 + few)}, "y"),
        "the search": lambda: symnet.discover(
            {"x": few, "y": 2 * few}, "y", max_evaluations=100, n_jobs=1, progress=False
        ),
    }


def cross(_: Sequence[Formula], folder: Path) -> None:
    sources: dict[str, list[str]] = {}
    for name, use in _uses().items():
        with mock.patch.object(cache, "build", wraps=cache.build) as build:
            use()
        sources[name] = [call.args[1] for call in build.call_args_list]
        assert sources[name], f"{name} built nothing"
    sources["exported C"] = [symnet.to_c(symnet.compile(FUNCTIONS), dtype=dtype) for dtype in ("float64", "float32")]
    rows = [
        [name, *(sum(bool(cross_build(source, target, folder)) for source in found) for target in TARGETS)]
        for name, found in sources.items()
    ]
    print_table("Libraries compiled and linked", ["source", *TARGETS], rows)


def _on_arm(folder: Path, function: str, given: NDArray[np.float64]) -> NDArray[np.float64]:
    command = ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "runner", "./arm.so", function, str(given.size // ROWS))
    return np.frombuffer(subprocess.check_output(command, cwd=folder, input=given.tobytes()))


def _error(formula: Formula, columns: NDArray[np.float64], found: NDArray[np.float64]) -> float:
    """The largest difference from mpmath's values, over the largest value. A NaN counts as infinite."""
    function = sp.lambdify(formula.symbols, formula.expr, "mpmath")
    with mpmath.workdps(40):
        expected = np.array([float(function(*map(mpmath.mpf, row))) for row in columns.T])
    return float(np.nan_to_num(np.abs(found - expected), nan=np.inf).max() / np.abs(expected).max())


def arm(formulas: Sequence[Formula], folder: Path) -> None:
    (folder / "runner.c").write_text(RUNNER)
    zig = (*(toolchain.zig_compiler(ARM) or ()), "runner.c", "-o", "runner", "-ldl")
    subprocess.run(zig, cwd=folder, check=True, env=os.environ | {"ZIG_GLOBAL_CACHE_DIR": str(folder)})
    formulas = [*formulas, Formula("functions", FUNCTIONS.replace("^", "**"), {"x": (0.1, 1.5)})]
    errors: dict[str, list[float]] = {"exported C": [], "native kernel": []}
    for formula in formulas:
        net, columns = symnet.compile(formula.expr, formula.symbols), np.array(formula.sample(ROWS))
        (folder / "arm.so").write_bytes(cross_build(symnet.to_c(net), ARM, folder))
        errors["exported C"].append(_error(formula, columns, _on_arm(folder, "formula", columns.T)))
        kernel = Kernel(routine_of(program_of(net, folded_graph(net)))[0], 8, 10_000)
        (folder / "arm.so").write_bytes(cross_build(kernel.source, ARM, folder))
        read = columns[[column.port for column in kernel.reads]]
        errors["native kernel"].append(_error(formula, columns, _on_arm(folder, "kernel", read)))
    rows = [[name, len(found), f"{np.median(found):.1e}", f"{max(found):.1e}"] for name, found in errors.items()]
    title = f"Under qemu-aarch64: largest difference from mpmath on {ROWS} rows, over the largest value"
    print_table(title, ["code", "formulas", "median formula", "worst formula"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (cross, arm)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    # Sources are written as on Arm: for vectors of 16 bytes, and with no functions from glibc's libmvec.
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, SYMNET_CACHE_DIR=folder),
        mock.patch.object(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT"),
        mock.patch.object(toolchain, "_vector_library", lambda: None),
    ):
        for name in options.parts:
            parts[name](read_formulas(options.corpus), Path(folder))


if __name__ == "__main__":
    main()
