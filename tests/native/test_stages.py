"""A formula with a function that C lacks keeps kernels for the rest."""

import pytest
import sympy as sp
import torch

import symnet
from symnet.compiler.targets.c import stages
from symnet.compiler.targets.torch import loops
from tests.native.agreement import both, random, values_and_gradients

FORMULA = "sin(k*x + y)*elliptic_k(-x^2*exp(y)/3) + x/(1 + y^2) + elliptic_e(k/2)*f(cos(x)*y + k)"


@pytest.fixture
def launches(monkeypatch):
    """The shapes of the results of each kernel that runs."""
    found, launch = [], stages._Stage.__call__

    def noted(stage, *operands):
        results = launch(stage, *operands)
        found.append([result.shape for result in results])
        return results

    monkeypatch.setattr(stages._Stage, "__call__", noted)
    monkeypatch.setattr(stages._Stage, "_tensor_code", None)
    return found


@pytest.fixture(scope="module")
def nets():
    return both(FORMULA, ["x", "y"], parameters={"k": 0.7}, functions={"f": torch.nn.PReLU()})


def test_values_and_every_gradient_come_from_kernels(nets, launches):
    x, y = random(7).requires_grad_(), random(3, 1).requires_grad_()
    expected = values_and_gradients(nets[1], x, y)
    assert not launches and len(expected[1]) == 4
    nets[0](x, y)
    forward = len(launches)
    torch.testing.assert_close(values_and_gradients(nets[0], x, y), expected)
    assert len(launches) > 2 * forward > 0
    # The argument of elliptic_e has one value.
    assert any(() in shapes for shapes in launches)


def test_vmap_keeps_the_kernels(nets, launches):
    x, y = random(5), random(5, seed=1)
    torch.testing.assert_close(*(torch.func.vmap(net)(x, y) for net in nets))
    assert launches


def test_a_value_out_of_range_passes_from_one_kernel_to_the_next(launches):
    native = symnet.compile("LambertW(exp(x*y + x)*y)/(exp(y) + x*y)").fuse()
    x, y = torch.tensor([1.0, 500.0], dtype=torch.float64), torch.ones(2, dtype=torch.float64)
    exact = [float(sp.LambertW(sp.exp(2 * value)) / (sp.E + value)) for value in (1, 500)]
    assert native(x, y).tolist() == pytest.approx(exact, rel=1e-14) and len(launches) == 2


def test_a_solver_beside_a_users_function_runs_as_a_kernel(monkeypatch):
    a, u = sp.symbols("a u")
    native = symnet.compile(
        sp.Function("f")(a) * symnet.implicit(u * sp.exp(u) - a, u, guess=1), functions={"f": torch.relu}
    )
    native = native.fuse()
    monkeypatch.setattr(loops._Code, "_on_tensors", None)
    assert native.backend == "native" and native(2.0).item() == pytest.approx(2 * float(sp.LambertW(2)), rel=1e-14)
