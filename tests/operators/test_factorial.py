"""Factorial's whole values come from the multiplication unit, and the rest from gamma."""

import math

import pytest
import sympy as sp
import torch

import symnet
from symnet.compiler.operators import OPERATORS
from tests.operators.cases import EPS, column

WHOLE = torch.arange(171, dtype=torch.float64)


@pytest.mark.parametrize("backend", [None, "torch", "auto"])
def test_every_whole_value(backend):
    net = symnet.compile("n!")
    values = (net.fuse(backend) if backend else net)(WHOLE).tolist()
    assert values[:23] == [math.factorial(n) for n in range(23)]
    for n, value in enumerate(values):
        assert abs(int(value) - math.factorial(n)) <= OPERATORS["factorial"].ulps * EPS * math.factorial(n)


def test_the_multiplication_unit_is_called_eight_times():
    net, calls = symnet.compile("n!"), []
    net.units["mul"].register_forward_hook(lambda *_: calls.append(1))
    net(WHOLE)
    assert len(calls) == [kind for _, kind in net.dag.nodes(data="kind")].count("unit") == 8


@pytest.mark.parametrize("domain", ["real", "complex"])
def test_other_weights_change_the_whole_values_alone(domain):
    net = symnet.compile("n!", domain=domain).unfreeze()
    points = column([5.0, 5.5])
    before = net(points).detach()
    with torch.no_grad():
        for weight in net.units["mul"].parameters():
            weight.mul_(0.05)
    after = net(points)
    assert abs(after[0] - before[0]) > 1
    assert after[1] == before[1]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_an_unfrozen_unit_gets_a_finite_gradient(dtype):
    net = symnet.compile("n!").unfreeze()
    net(column([3.0, 4.5, 10.0], dtype)).sum().backward()
    gradients = [weight.grad for weight in net.units["mul"].parameters() if weight.grad is not None]
    assert gradients
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_past_the_table_and_at_poles():
    net = symnet.compile("n!")
    assert net(column([171.0, 1e300, math.inf, -1.0, -7.0])).tolist() == [math.inf] * 5
    assert net(column([34.0, 35.0], torch.float32)).tolist() == [pytest.approx(math.factorial(34), rel=1e-7), math.inf]
    assert net(torch.tensor([[3, 4], [0, 5]])).tolist() == [[6, 24], [1, 120]]


def test_derivatives_at_whole_numbers_are_gammas():
    n = sp.Symbol("n")
    points = column([0.0, 1.0, 6.0]).requires_grad_()
    [slopes] = torch.autograd.grad(symnet.compile(sp.factorial(n))(points).sum(), points)
    expected = [float(sp.gamma(n + 1).diff(n).subs(n, k)) for k in (0, 1, 6)]
    assert slopes.tolist() == pytest.approx(expected, rel=16 * EPS)
