"""The native back end on three workloads, beside lambdify with and without `torch.compile`; and what a build costs.

python -m benchmarks.kernels [formula] [robots] [builds]
"""

import argparse
import ctypes
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import sympy as sp
import torch
from torch import Tensor

import symnet
from benchmarks.mechanisms import arm_jacobian, pendulum_dynamics
from benchmarks.peers import contender, timed_call
from benchmarks.timing import machine, once, print_table, race

SYMBOLS = a, b, c, d, e, f = sp.symbols("a:f")
FORMULA = a + b / c * sp.sqrt(d) - e + f**2
PEERS = ("lambdify", "lambdify+compile")
PLAIN_C = """
#include <math.h>
void f(long n, const double *a, const double *b, const double *c, const double *d, const double *e, const double *f,
       double *restrict y) {
    for (long i = 0; i < n; i++) y[i] = a[i] + b[i] / c[i] * sqrt(d[i]) - e[i] + f[i] * f[i];
}
"""


def plain_c(folder: Path) -> Callable[..., Tensor]:
    """The limit: the paper's f(x) as one C loop, with no checks."""
    (folder / "f.c").write_text(PLAIN_C)
    flags = ["-O3", "-march=native", "-fno-math-errno", "-ffp-contract=off", "-shared", "-fPIC"]
    subprocess.run(["cc", *flags, "-o", folder / "f.so", folder / "f.c", "-lm"], check=True)
    kernel = ctypes.CDLL(str(folder / "f.so")).f
    kernel.argtypes = [ctypes.c_long, *[ctypes.c_void_p] * 7]

    def call(*inputs: Tensor) -> Tensor:
        result = torch.empty_like(inputs[0])
        kernel(len(result), *[tensor.data_ptr() for tensor in inputs], result.data_ptr())
        return result

    return call


def _race(functions: dict[str, Any], inputs: Sequence[Tensor], *, backward: bool) -> dict[str, float]:
    for function in functions.values():
        torch.testing.assert_close(function(*inputs), functions["lambdify"](*inputs))
    return race({name: timed_call(f, inputs, backward=backward) for name, f in functions.items()}, 0.02, 9)


def _row(seconds: dict[str, float]) -> list[str]:
    speedup = min(seconds[peer] for peer in PEERS) / seconds["native"]
    return [*(f"{time * 1e6:,.1f}" for time in seconds.values()), f"{speedup:.2f}"]


def formula(folder: Path) -> None:
    functions = {name: contender(name, FORMULA, SYMBOLS) for name in (*PEERS, "native")} | {"C": plain_c(folder)}
    rows = []
    for batch in (1_000_000, 65_536, 1024, 16):
        seconds = _race(functions, [torch.rand(batch, dtype=torch.float64) + 1 for _ in SYMBOLS], backward=False)
        rows.append([f"{batch:,}", *_row(seconds), f"{seconds['native'] / seconds['C']:.2f}"])
    print_table("The paper's f(x), forward, µs a call", ["batch", *functions, "times faster", "time / C's"], rows[::-1])


def robots(folder: Path) -> None:
    rows = []
    for title, (matrix, symbols) in {"7-joint arm": arm_jacobian(7), "5-link pendulum": pendulum_dynamics(5)}.items():
        functions = {name: contender(name, matrix, symbols) for name in (*PEERS, "native")}
        inputs = [torch.rand(64, dtype=torch.float64) for _ in symbols]
        for backward in (False, True):
            rows.append(
                [title, "with backward" if backward else "forward", *_row(_race(functions, inputs, backward=backward))]
            )
    print_table("Batch 64, µs a call", ["workload", "pass", *functions, "times faster"], rows)


def _first_call(name: str) -> None:
    """Print the seconds to a first result, then to one with a gradient. A fresh process runs this."""
    inputs = [torch.rand(1024, dtype=torch.float64) for _ in SYMBOLS]
    net, peer = symnet.compile(FORMULA), contender("lambdify", FORMULA, SYMBOLS)
    # The first backward pass of a process imports much of torch, whoever makes it.
    timed_call(peer, inputs, backward=True)()
    built: list[Any] = []

    def build() -> None:
        built.append(net.fuse("native") if name == "native" else torch.compile(peer))
        built[0](*inputs)

    print(once(build), once(lambda: timed_call(built[0], inputs, backward=True)()))


def builds(folder: Path) -> None:
    caches = {"SYMNET_CACHE_DIR": str(folder / "symnet"), "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor")}
    rows = []
    for cache in ("empty", "filled"):
        for name in ("native", "torch.compile"):
            command = [sys.executable, "-c", f"from benchmarks.kernels import _first_call; _first_call({name!r})"]
            printed = subprocess.run(
                command, env=os.environ | caches, capture_output=True, text=True, check=True
            ).stdout
            rows.append([name, cache, *(f"{float(seconds) * 1e3:,.1f}" for seconds in printed.split())])
    print_table("f(x) in a fresh process, ms", ["build", "cache", "to the first result", "then to a gradient"], rows)

    fused, inputs = symnet.compile(FORMULA).fuse("native"), [torch.rand(10**5, dtype=torch.float64) for _ in SYMBOLS]
    with torch.profiler.profile(profile_memory=True) as profile:
        result = fused(*inputs)
    allocated = sum(max(0, event.self_cpu_memory_usage) for event in profile.events())
    print(f"\nA forward call allocates {allocated:,} bytes of tensors, for a result of {result.nbytes:,}.")


def main() -> None:
    parts = {part.__name__: part for part in (formula, robots, builds)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    torch.set_num_threads(1)
    print(f"{machine()}, float64, one thread")
    with tempfile.TemporaryDirectory() as folder:
        for name in parser.parse_args().parts:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
