"""The autograd node that SYMNET_CPP_AUTOGRAD asks for."""

import gc
import shutil
import sysconfig
import weakref
from pathlib import Path

import pytest
import sympy as sp
import torch

from symnet.compiler.targets.c.gradients import _Pullback
from tests.native.agreement import both, random

x, y, z, k = sp.symbols("x y z k")


@pytest.mark.skipif(
    not (shutil.which("c++") and Path(sysconfig.get_path("include"), "Python.h").exists()),
    reason="needs a C++ compiler and Python's headers",
)
def test_it_does_what_the_python_node_does(monkeypatch):
    """All in one test, so that the node is built in one process only."""
    formula = {"u": k * x**2 * sp.sin(y) + z, "v": sp.sqrt(x), "fixed": sp.Integer(1)}
    reference, _ = both(formula, parameters={k: 1.5})
    monkeypatch.setenv("SYMNET_CPP_AUTOGRAD", "1")
    net, _ = both(formula, parameters={k: 1.5})
    a, b = random(5).requires_grad_(), random(3, 1).requires_grad_()

    def derivatives(net):
        wanted = a, b, net.params["k"]
        first = torch.autograd.grad(net(a, 0.5, b)["u"].square().sum(), wanted, create_graph=True)
        return first, torch.autograd.grad(first[0].square().sum(), wanted)

    torch.testing.assert_close(derivatives(net), derivatives(reference))
    results = net(a, changed := random(5), unread := b * 1)
    assert not isinstance(results["u"].grad_fn, torch.autograd.function.BackwardCFunction)
    assert not results["fixed"].requires_grad
    unread += 1
    results["u"].sum().backward(retain_graph=True)
    changed += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        results["u"].sum().backward()
    (total := net(a, a, a)["u"].sum()).backward()
    with pytest.raises(RuntimeError, match="a second time"):
        total.backward()

    gc.disable()
    freed = weakref.ref(net(a, a, a)["u"])() is None
    gc.enable()
    assert freed

    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(_Pullback, "gradients", interrupted)
    with pytest.raises(KeyboardInterrupt):
        net(a, a, a)["u"].sum().backward()
