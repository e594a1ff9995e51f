"""The native back end beside lambdify, `torch.compile` and SciPy's special functions; and what a build costs.

python -m benchmarks.kernels [formula] [robots] [bessel] [functions] [builds]
"""

import argparse
import ctypes
import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import mpmath
import numpy as np
import sympy as sp
import torch
from scipy import special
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
BESSEL_ZEROS = special.jn_zeros(0, 20).tolist()
BESSEL_WEIGHTS = [float(2 / (zero * special.j1(zero))) for zero in BESSEL_ZEROS]
# Each beside the fastest function that SciPy has for it.
SPECIAL_FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "besselj(0, x)": special.j0,
    "besselj(5, x)": functools.partial(special.jv, 5),
    "besselj(1/3, x)": functools.partial(special.jv, 1 / 3),
    "bessely(1, x)": special.y1,
    "besseli(0, x)": special.i0,
    "besselk(1, x)": special.k1,
    "jn(3, x)": functools.partial(special.spherical_jn, 3),
    "voigt(x, 2, 1/2)": lambda x: special.voigt_profile(x, 2, 0.5),
    "digamma(x)": special.psi,
    "uppergamma(7/3, x)": lambda x: special.gammaincc(7 / 3, x) * special.gamma(7 / 3),
    "expint(1, x)": special.exp1,
    "Ei(x)": special.expi,
    "Si(x)": lambda x: special.sici(x)[0],
}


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


def _cooling_cylinder(r: Any, t: Any, *, with_gradient: bool) -> list[Any]:
    """The series as one writes it with SciPy by hand, and its derivatives by r and by t."""
    value = by_r = by_t = 0
    for zero, weight in zip(BESSEL_ZEROS, BESSEL_WEIGHTS, strict=True):
        decay, x = weight * np.exp(-zero * zero * t), zero * r
        term = decay * special.j0(x)
        value += term
        if with_gradient:
            by_r -= zero * decay * special.j1(x)
            by_t -= zero * zero * term
    return [value, by_r, by_t] if with_gradient else [value]


def _series_errors(found: Sequence[Any], r: Sequence[float], t: Sequence[float]) -> str:
    """The largest error of the value and of each derivative, against mpmath in 100 rows.

    The unit is that of the functions' stated errors, 2⁻⁵² (|f| + |x f'|), summed over the terms.
    """
    errors = []
    with mpmath.workprec(100):
        for row in range(100):
            exact, size = np.zeros((2, 3), dtype=object)
            for zero, weight in zip(BESSEL_ZEROS, BESSEL_WEIGHTS, strict=True):
                decay, x = weight * mpmath.exp(-mpmath.mpf(zero * zero) * t[row]), mpmath.mpf(zero) * r[row]
                j0, j1, factors = mpmath.j0(x), mpmath.j1(x), np.array([1, -zero, -zero * zero]) * decay
                exact += factors * [j0, j1, j0]
                size += abs(factors) * (abs(np.array([j0, j1, j0])) + abs(np.array([x * j1, x * j0 - j1, x * j1])))
            errors.append(abs([float(own[row]) for own in found] - exact) / size * 2**52)
    return ", ".join(f"{float(error):.1f}" for error in np.max(errors, 0))


def bessel(folder: Path) -> None:
    symbols, rows, errors = sp.symbols("r t"), [], {}
    terms = zip(BESSEL_ZEROS, BESSEL_WEIGHTS, strict=True)
    series = sum(w * sp.besselj(0, zero * symbols[0]) * sp.exp(-zero * zero * symbols[1]) for zero, w in terms)
    native, random = symnet.compile(series, symbols).fuse("native"), np.random.default_rng(0)
    for batch in (128, 1024, 65_536):
        r, t = random.uniform(0, 1, batch), random.uniform(1e-3, 0.1, batch)
        inputs, row = [torch.from_numpy(r), torch.from_numpy(t)], [f"{batch:,}"]
        for backward in (False, True):
            calls = {
                "SciPy": functools.partial(_cooling_cylinder, r, t, with_gradient=backward),
                "native": timed_call(native, inputs, backward=backward),
            }
            seconds = race(calls, 0.005, 9, time.process_time)
            row += [*(f"{each * 1e6:,.0f}" for each in seconds.values()), f"{seconds['SciPy'] / seconds['native']:.1f}"]
        found = {"SciPy": calls["SciPy"](), "native": [native(*inputs), *calls["native"]()[0]]}
        np.testing.assert_allclose(*found.values(), rtol=1e-11, atol=1e-11)
        errors = errors or {name: _series_errors(values, r, t) for name, values in found.items()}
        rows.append(row)
    header = ["batch", "SciPy", "native", "times faster", "SciPy, with gradient", "native", "times faster"]
    print_table("A cooling cylinder: 20 terms of J0 times an exponential, µs of CPU a call", header, rows)
    print(f"\nLargest errors of the value and the two derivatives, in ulps: {errors}")


def functions(folder: Path) -> None:
    x, rows = np.random.default_rng(0).uniform(0.1, 30, 4096), []
    for text, peer in SPECIAL_FUNCTIONS.items():
        native = symnet.compile(text).fuse("native").numpy()
        np.testing.assert_allclose(native(x), peer(x), rtol=1e-11, atol=1e-14, err_msg=text)
        calls = {"SciPy": functools.partial(peer, x), "native": functools.partial(native, x)}
        seconds = race(calls, 0.002, 7, time.process_time)
        times = (f"{each / len(x) * 1e9:.1f}" for each in seconds.values())
        rows.append([f"`{text}`", *times, f"{seconds['SciPy'] / seconds['native']:.1f}"])
    print_table("Functions at 4,096 points from 0.1 to 30, ns of CPU a point", ["", *calls, "times faster"], rows)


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
    parts = {part.__name__: part for part in (formula, robots, bessel, functions, builds)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    torch.set_num_threads(1)
    print(f"{machine()}, float64, one thread")
    with tempfile.TemporaryDirectory() as folder:
        for name in parser.parse_args().parts:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
