"""Gradients that the chain rule makes 0 times infinity, or 0 times NaN, though the derivative exists."""

import math

import pytest
import sympy as sp
import torch

import symnet
from tests.backends import assert_same, doubles, on_all_backends, using

x, y = sp.symbols("x y")
NAN = math.nan


def gradient(net, **point):
    columns = {name: doubles(value, 0.25, grad=True) for name, value in point.items()}
    return [part[0].item() for part in torch.autograd.grad(net(**columns).sum(), list(columns.values()))]


@on_all_backends
@pytest.mark.parametrize(
    ("text", "point", "expected"),
    [
        ("x*sqrt(x^2+y^2)", {"x": 0, "y": 0}, [0, 0]),
        ("sqrt(x^2+y^2)^2", {"x": 0, "y": 0}, [0, 0]),
        ("exp(-(t/tau)^beta)", {"t": 0, "tau": 2, "beta": 0.5}, [-math.inf, 0, 0]),
        ("cos(sqrt((x-1)^2+(y-2)^2)) + y", {"x": 1, "y": 2}, [0, 1]),
        # The limit need not be 0.
        ("cos(sqrt(x))", {"x": 0}, [-0.5]),
        ("cos(sqrt(1-x^2))", {"x": 1}, [1]),
        ("1/(1/x + 1/y)", {"x": 0, "y": 3}, [1, 0]),
    ],
)
def test_the_gradient_is_its_limit(backend, text, point, expected):
    assert gradient(using(backend, symnet.compile(text)), **point) == pytest.approx(expected, rel=1e-12, abs=0)


@pytest.mark.parametrize(
    ("text", "point"),
    [
        ("sqrt(x^2+y^2) + 2*x", {"x": 0, "y": 0}),
        ("sqrt((x-1)^2) + 2*x", {"x": 1}),
        # These have a derivative, but what decides it is rounded away.
        ("sqrt(x-1)*sqrt(2*x-2)", {"x": 1}),
        ("(sqrt(2+sin(sqrt(x)))*sqrt(2+sqrt(x)) - 2)^2", {"x": 0}),
    ],
)
def test_no_limit_is_made_up(text, point):
    assert not math.isfinite(gradient(symnet.compile(text), **point)[0])


@on_all_backends
def test_a_stretched_exponential_is_fitted_through_time_zero(backend):
    net = using(backend, symnet.compile("exp(-(t/tau)^beta)", parameters={"tau": 2.0, "beta": 0.5}))
    whole, rest = (torch.autograd.grad(net(t).sum(), list(net.parameters())) for t in (doubles(0, 1, 3), doubles(1, 3)))
    assert_same(torch.stack(whole), torch.stack(rest))


@on_all_backends
@pytest.mark.parametrize("bad", [-1, 0, NAN])
def test_one_output_does_not_spoil_the_gradient_of_another(backend, bad):
    net = using(backend, symnet.compile([x**3 + 1, sp.sqrt(y) * x]))
    a, b = doubles(2, 3, grad=True), doubles(bad, 4, grad=True)
    by_x, by_y = torch.autograd.grad(net(a, b)[:, 0].sum(), [a, b], create_graph=True)
    assert (by_x.tolist(), by_y.tolist()) == ([12, 27], [0, 0])
    assert torch.autograd.grad(by_x.sum(), a)[0].tolist() == [12, 18]


@on_all_backends
@pytest.mark.parametrize("bad", [-1, NAN])
def test_a_row_that_the_loss_leaves_out_does_not_spoil_a_parameter(backend, bad):
    net = using(backend, symnet.compile("k^2*log(x)", parameters={"k": 3.0}))
    net(doubles(bad, math.e))[1].backward()
    assert_same(net.params["k"].grad, 6.0)


@on_all_backends
def test_the_slope_by_a_seed_of_zero_is_not_lost(backend):
    net = using(backend, symnet.compile("log(cosh(x))"))
    assert_same(torch.autograd.functional.jvp(net, doubles(800), doubles(2))[1], [2])


@on_all_backends
@pytest.mark.parametrize(
    "text",
    ["x + Heaviside(y)*sqrt(y)*x", "x + (1 - Heaviside(-y))*x*y^x", "x + x*Heaviside(y)*exp(-1000*y)*3"],
)
def test_a_term_that_a_step_switches_off(backend, text):
    net = using(backend, symnet.compile(text))
    assert net(1.5, -1.0).item() == 1.5
    assert gradient(net, x=1.5, y=-1) == [1, 0]
    assert torch.func.grad(net)(doubles(1.5)[0], doubles(-1)[0]) == 1


@on_all_backends
@pytest.mark.parametrize(
    "rows",
    [
        [[1, 2], [2, 4]],
        [[1, 2, 3], [2, 4, 6], [1, 0, 1]],
        [[1, 2, 3], [2, 4, 6], [3, 6, 9]],
        [[2**40, 0, 0], [0, 1, 0], [0, 0, 0]],
    ],
)
def test_the_gradient_of_a_singular_determinant_is_the_cofactors(backend, rows):
    size = len(rows)
    net = using(backend, symnet.compile(sp.Determinant(sp.MatrixSymbol("A", size, size))))
    matrices = doubles(rows, torch.eye(size).tolist(), grad=True)
    values = net(matrices)
    assert values.tolist() == [0, 1]
    cofactors = doubles(sp.Matrix(rows).cofactor_matrix().tolist(), torch.eye(size).tolist())
    for found in (torch.autograd.grad(values.sum(), matrices)[0], torch.func.vmap(torch.func.grad(net))(matrices)):
        torch.testing.assert_close(found, cofactors, rtol=1e-13, atol=1e-12 * max(1, cofactors.abs().max()))


def test_the_second_derivatives_of_a_determinant_at_the_zero_matrix():
    net = symnet.compile(sp.Determinant(sp.MatrixSymbol("A", 2, 2)))
    hessian = torch.autograd.functional.hessian(net, torch.zeros(2, 2, dtype=torch.float64)).reshape(4, 4)
    torch.testing.assert_close(hessian, doubles(1, -1, -1, 1).diag().flip(0))


@on_all_backends
def test_a_compiled_jacobian_takes_limits_too(backend, tmp_path):
    jacobian = using(backend, symnet.compile("x*sqrt(x^2+y^2) + cos(sqrt(y))")).jacobian()
    symnet.save(jacobian, tmp_path / "jacobian.symnet")
    for net in (jacobian, symnet.load(tmp_path / "jacobian.symnet")):
        assert_same(net(doubles(0), doubles(0)), [[0, -0.5]])


def test_a_factorial_beside_a_slope_that_is_nan():
    net = symnet.compile("sqrt(x)*y!")
    a, b = doubles(-1, -2, 4, grad=True), doubles(3, 3, 3)
    assert_same(torch.autograd.grad(net(a, b).sum(), a)[0], [NAN, NAN, 1.5])


def test_a_value_is_never_taken_as_a_limit():
    assert symnet.compile("sin(x)/x + x")(0.0).isnan()
