"""Native kernels under `torch.compile`; and the system's C compiler beside the one from pip.

    python -m benchmarks.compilers [torch_compile] [c_compilers] [--cpu-time]

Each contender runs in a fresh process with empty caches. `--cpu-time` counts processor time, that of compilers
included, for a machine that is busy with other work.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import sympy as sp
import torch

import symnet
from benchmarks.mechanisms import arm_jacobian
from benchmarks.peers import contender, timed_call
from benchmarks.timing import machine, print_table

BATCH, EVALUATIONS = 4096, 20_000


def _now() -> float:
    if "--cpu-time" not in sys.argv:
        return time.perf_counter()
    return time.process_time() + os.times().children_user + os.times().children_system


def _seconds(call: Callable[[], Any], repeats: int = 1) -> float:
    start = _now()
    for _ in range(repeats):
        call()
    return (_now() - start) / repeats


def _best(calls: dict[str, Callable[[], Any]]) -> dict[str, float]:
    rounds = [{name: _seconds(call, 10) for name, call in calls.items()} for _ in range(60)]
    return {name: min(found[name] for found in rounds) for name in calls}


def _arm() -> tuple[sp.Matrix, tuple[sp.Symbol, ...], list[torch.Tensor]]:
    matrix, symbols = arm_jacobian(7)
    return matrix, symbols, [torch.rand(BATCH, dtype=torch.float64) for _ in symbols]


def _compiled(name: str) -> dict[str, float]:
    matrix, symbols, inputs = _arm()
    made: dict[str, Any] = {}

    found = {"made": _seconds(lambda: made.update(plain=contender(name, matrix, symbols)))}
    # This imports much of torch, whatever the module is.
    made["compiled"] = torch.compile(made["plain"], fullgraph=True)
    found["first"] = _seconds(lambda: made["compiled"](*inputs))
    torch.testing.assert_close(made["compiled"](*inputs), contender("lambdify", matrix, symbols)(*inputs))
    # What torch.compile itself costs a call: the plain module, and then a compiled graph that does next to nothing.
    tiny, square = torch.compile(lambda x: x @ x), torch.eye(2)
    made["least"] = lambda *given: (made["plain"](*given), tiny(square))
    return found | _best({key: timed_call(net, inputs, backward=False) for key, net in made.items()})


def _built(_: str) -> dict[str, float]:
    matrix, symbols, inputs = _arm()
    t, y, z, k = sp.symbols("t y z k")
    formulas = {
        "first build, with the driver, s": ("x + 1", None),
        "a small formula's build, s": ("a*exp(-x/b)*sin(y)", None),
        "an ODE's build, s": (symnet.ode({y: -k * y * z, z: k * y - z**2}, t, initial={y: 1, z: 1})[y], None),
        "the arm's build, s": (matrix, symbols),
    }
    nets = {name: symnet.compile(*formula) for name, formula in formulas.items()}
    found = {name: _seconds(lambda net=net: net.fuse("native")) for name, net in nets.items()}  # type: ignore[misc]
    arm = timed_call(nets["the arm's build, s"].fuse("native"), inputs, backward=False)
    found["the arm at 4,096, µs"] = _best({"": arm})[""] * 1e6
    # No short formula fits, so that the search runs until its budget ends.
    x = np.random.default_rng(0).uniform(1, 3, (3, 300))
    data = {"a": x[0], "b": x[1], "c": x[2], "y": np.sin(3 * x[0] * x[1] + x[2] ** 3) + np.sqrt(x[0] + np.exp(x[1]))}

    def search(evaluations: int) -> float:
        return _seconds(lambda: symnet.discover(data, "y", max_evaluations=evaluations, n_jobs=1, progress=False))

    found["a first short search, s"] = search(100)
    found[f"a search of {EVALUATIONS:,} formulas, s"] = search(EVALUATIONS)
    return found


def _in_fresh_process(measure: Callable[[str], dict[str, float]], name: str, **variables: str) -> dict[str, float]:
    call = f"own.{measure.__name__}({name!r})"
    script = f"import benchmarks.compilers as own; own.torch.set_num_threads(1); print(own.json.dumps({call}))"
    with tempfile.TemporaryDirectory() as folder:
        # torch's pool of compiling processes would hide their time.
        caches = {"SYMNET_CACHE_DIR": folder, "TORCHINDUCTOR_CACHE_DIR": folder, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        command = [sys.executable, "-c", script, *sys.argv[1:]]
        printed = subprocess.check_output(command, env=os.environ | caches | {"CC": ""} | variables)
    found: dict[str, float] = json.loads(printed.splitlines()[-1])
    return found


def torch_compile() -> None:
    found = {name: _in_fresh_process(_compiled, name) for name in ("native", "lambdify")}
    times, builds = ("plain", "compiled", "least"), ("made", "first")
    rows = [
        [name, *(f"{own[key] * 1e6:,.0f}" for key in times), *(f"{own[key]:.1f}" for key in builds)]
        for name, own in found.items()
    ]
    header = [
        "module",
        "plain, µs",
        "compiled, µs",
        "plain and a tiny graph, µs",
        "made in, s",
        "first compiled call, s",
    ]
    print_table(f"A 7-joint arm's Jacobian at {BATCH:,}", header, rows)


def c_compilers() -> None:
    system, zig = _in_fresh_process(_built, "system"), _in_fresh_process(_built, "zig", PATH="")
    rows = [[name, f"{system[name]:.3g}", f"{zig[name]:.3g}", f"{system[name] / zig[name]:.2f}"] for name in system]
    print_table("With the system's compiler, and with an empty PATH", ["", "cc", "zig", "cc / zig"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (torch_compile, c_compilers)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--cpu-time", action="store_true")
    print(f"{machine()}, float64, one thread")
    for name in parser.parse_args().parts:
        parts[name]()


if __name__ == "__main__":
    main()
