"""The measurements of `range_accuracy` and `range_speed`, for this symnet or, in a process of its own, for another."""

import contextlib
import functools
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import sympy as sp
import torch

import symnet


def evaluate(expr: Any, dtype: torch.dtype, points: Sequence[Sequence[float]], backend: str) -> list[list[float]]:
    """For each point, the value and the derivatives by x, y, z and w."""
    net = symnet.compile(expr, sp.symbols("x y z w"))
    columns = [column.clone().requires_grad_() for column in torch.tensor(points, dtype=dtype).T]
    values = (net if backend == "units" else net.fuse(backend))(*columns)
    gradients = torch.autograd.grad(values.sum(), columns, materialize_grads=True)
    return torch.stack([values, *gradients], 1).tolist()


@functools.lru_cache(1)
def _module(expr: Any, symbols: tuple[Any, ...], backend: str) -> Callable[..., torch.Tensor]:
    net = symnet.compile(expr, symbols)
    return net if backend == "units" else net.fuse(backend)


def cpu_seconds(expr: Any, symbols: tuple[Any, ...], backend: str, columns: Sequence[Any], backward: bool) -> float:
    """For one call, at best, over a few milliseconds."""
    net, inputs = _module(expr, symbols, backend), [torch.tensor(column, requires_grad=backward) for column in columns]
    seed = torch.ones_like(net(*inputs))

    def spent(repeats: int) -> float:
        start = time.thread_time()
        for _ in range(repeats):
            values = net(*inputs)
            if backward:
                torch.autograd.grad(values, inputs, seed, allow_unused=True)
        return (time.thread_time() - start) / repeats

    spent(1)
    repeats = max(1, int(0.001 / spent(2)))
    return min(spent(repeats) for _ in range(3))


@contextlib.contextmanager
def symnet_in(checkout: Path) -> Iterator[Callable[..., Any]]:
    """Gives `call(function, *arguments)`, which runs a function of this file with the symnet of that checkout."""
    if not (checkout / "symnet" / "__init__.py").exists():
        sys.exit(f"{checkout} is no checkout of symnet")
    command, environment = [sys.executable, "-P", __file__], os.environ | {"PYTHONPATH": str(checkout.resolve())}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as worker:

        def call(function: Callable[..., Any], *arguments: Any) -> Any:
            assert worker.stdin and worker.stdout
            pickle.dump((function.__name__, arguments), worker.stdin)
            worker.stdin.flush()
            return pickle.load(worker.stdout)

        yield call


def _serve() -> None:
    torch.set_num_threads(1)
    functions: dict[str, Callable[..., Any]] = {"evaluate": evaluate, "cpu_seconds": cpu_seconds}
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        name, arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(functions[name](*arguments), sys.stdout.buffer)
        sys.stdout.flush()


if __name__ == "__main__":
    _serve()
