import pytest

from symnet.compiler.targets.c.function import NativeFunction


@pytest.fixture
def no_torch_backward(monkeypatch):
    """The torch code would give the same gradients, and so hide an adjoint kernel that never ran."""

    def fail(*_):
        raise AssertionError("the backward pass did not run natively")

    monkeypatch.setattr(NativeFunction, "by_torch", fail)
