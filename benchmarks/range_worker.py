"""Values and gradients for `range_accuracy`. Run by its path, this file serves any version of symnet."""

import pickle
import sys
from collections.abc import Sequence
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


if __name__ == "__main__":
    torch.set_num_threads(1)
    pickle.dump([evaluate(*job) for job in pickle.load(sys.stdin.buffer)], sys.stdout.buffer)
