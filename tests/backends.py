"""Running one test on the module of units and on each fused form."""

import shutil

import pytest
import torch

HAS_C_COMPILER = bool(shutil.which("cc"))
on_torch_backends = pytest.mark.parametrize("backend", ["units", "torch"])
on_all_backends = pytest.mark.parametrize("backend", ["units", "torch", *["native"] * HAS_C_COMPILER])


def using(backend, net):
    return net if backend == "units" else net.fuse(backend)


def doubles(*values, grad=False):
    return torch.tensor(values, dtype=torch.float64, requires_grad=grad)


def assert_same(actual, expected, rtol=1e-14):
    torch.testing.assert_close(actual, torch.as_tensor(expected, dtype=actual.dtype), rtol=rtol, atol=0, equal_nan=True)
