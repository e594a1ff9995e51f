import contextlib
import math

import numpy as np
import pytest
import scipy.special
import sympy as sp
import torch
from torch import nn

import symnet
from tests.backends import assert_same, doubles, on_torch_backends, using

x, y = sp.symbols("x y", real=True)
f, u, v = sp.symbols("f u v", cls=sp.Function)
RESIDUAL = u(x, y).diff(x, 2) + u(x, y) * v(x, y).diff(y) + v(x, y).diff(x, y)
KNOWN = {u(x, y): sp.sin(2 * x * y), v(x, y): 2 * x**2 * sp.exp(y)}


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(2.0, dtype=torch.float64))

    def forward(self, points):
        a, b = points.unbind(-1)
        return torch.stack([torch.sin(self.scale * a * b), self.scale * a**2 * b.exp()], -1)


def expected_residual(a, b):
    return sp.lambdify([x, y], RESIDUAL.subs(KNOWN).doit(), "torch")(a, b)


@on_torch_backends
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_derivatives_of_a_model_that_runs_once(backend, mode):
    model, calls = Field(), []
    model.register_forward_hook(lambda *_: calls.append(1))
    net = using(backend, symnet.compile(RESIDUAL, functions={(u, v): model}))
    with mode():
        a, b = doubles([0.3], [-1.1]), doubles(0.5, 0.9, 2)
        result = net(a, b)
    assert_same(result.detach(), expected_residual(a, b), rtol=1e-13)
    assert len(calls) == 1 and result.requires_grad == (mode is contextlib.nullcontext)
    assert not a.requires_grad and list(net.parameters()) == [model.scale]


def test_gradients_reach_the_model_and_the_inputs():
    net = symnet.compile(RESIDUAL, functions={(u, v): Field()})
    (name,) = dict(net.named_parameters())

    def call(scale, a, b):
        return torch.func.functional_call(net, {name: scale}, (a, b))

    args = (
        torch.tensor(2.0, dtype=torch.float64, requires_grad=True),
        doubles(0.3, -1, grad=True),
        doubles(1, 2, grad=True),
    )
    assert torch.autograd.gradcheck(call, args)
    assert_same(torch.func.vmap(net)(*args[1:]).detach(), net(*args[1:]).detach())
    torch.testing.assert_close(torch.func.jacrev(call)(*args), torch.autograd.functional.jacobian(call, args)[0])


def test_arguments_that_are_expressions_or_the_same():
    functions = {"f": lambda a, b: a**2 * b**3}
    assert symnet.compile(f(x, x).diff(x), functions=functions)(2).item() == 80
    assert symnet.compile(sp.Derivative(f(2 * x, 3), x, 3), functions=functions)(2).item() == 0
    assert symnet.compile(f(x**2, y).diff(x), functions=functions)(2, 1).item() == 32


def test_a_float32_model_in_a_float64_call():
    net = symnet.compile(u(x).diff(x), functions={(u,): (model := nn.Linear(1, 1))})
    assert_same(net(doubles(1, 2)).detach(), model.weight.detach().double()[0].expand(2))


def test_a_complex_field_of_real_coordinates():
    net = symnet.compile(sp.I * u(x).diff(x), functions={u: lambda a: torch.exp(2j * a)})
    assert_same(net(doubles(0.3)).detach(), -2 * torch.exp(2j * doubles(0.3)))
    z = sp.Symbol("z")
    assert_same(symnet.compile(u(z).diff(z), domain="complex", functions={u: lambda a: a**3})(1j + 1).detach(), 6j)


def test_lambdas_are_inlined_and_built_ins_can_be_replaced():
    net = symnet.compile(f(x * y).diff(x) + f(1), functions={f: sp.Lambda(x, x**3)})
    assert net(1, 2).item() == 25 and not net.functions
    assert symnet.compile("sin(x) + g(x, 2)", functions={"sin": torch.neg, "g": torch.mul})(3).item() == 3
    assert symnet.compile(f(x), functions={f: sp.exp})(0).item() == 1


PROTECTED = {
    "sqrt": sp.Lambda(x, sp.sqrt(abs(x))),
    "log": sp.Lambda(x, sp.Piecewise((sp.log(abs(x)), abs(x) > 0.001), (0, True))),
}


@pytest.mark.parametrize(
    ("expr", "functions", "expected"),
    [
        (sp.sqrt(x), PROTECTED, 2),
        (3 / sp.sqrt(x) + sp.sqrt(x) ** 3, PROTECTED, 9.5),
        (sp.Derivative(sp.sqrt(x), x), PROTECTED, -0.25),
        (sp.log(sp.sqrt(x)), PROTECTED, math.log(2)),
        ("√x + sqrt(x) + log(log(x + 4) + x)", PROTECTED, 4 + math.log(4)),
        (f(x), {f: sp.Lambda(x, sp.sqrt(x)), **PROTECTED}, 2),
        (sp.sqrt(x), {sp.sqrt: torch.neg}, 4),
        (sp.cbrt(2 * x + 7), {"cbrt": sp.Lambda(x, -sp.cbrt(-x))}, -1),
        (sp.sin(x) + 2 * sp.cos(x), {sp.sin: sp.cos, sp.cos: sp.sin}, math.cos(-4) + 2 * math.sin(-4)),
        (abs(x), {"abs": torch.square}, 16),
        (f(-x), {f: sp.sqrt}, 2),
        # symnet's own formula for a polynomial of any degree holds sqrt(pi).
        (sp.hermite(x + 6, 1), {"sqrt": torch.neg}, 2),
    ],
)
def test_a_replacement_holds_wherever_the_user_wrote_the_function(expr, functions, expected):
    assert symnet.compile(expr, functions=functions)(-4).item() == pytest.approx(expected, rel=1e-14)


@on_torch_backends
@pytest.mark.parametrize("shape", [(), (1,), (5,), (5, 1), (2, 3)])
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_model_of_one_stacked_tensor_needs_no_tuple_key(backend, shape, count, wrapped):
    class Wrapper(nn.Module):
        def forward(self, points):
            return mlp(points)

    mlp = nn.Sequential(nn.Linear(count, 4), nn.Tanh(), nn.Linear(4, 1)).double()
    call = u(*(x, y)[:count])
    net = using(backend, symnet.compile([call, call.diff(x)], functions={u: Wrapper() if wrapped else mlp}))
    points = torch.rand(*shape, count, dtype=torch.float64, requires_grad=True)
    value = mlp(points)[..., 0]
    (slopes,) = torch.autograd.grad(value.sum(), points)
    torch.testing.assert_close(net(*points.detach().unbind(-1)), torch.stack([value, slopes[..., 0]], -1))


@on_torch_backends
def test_a_function_of_numpy_ufuncs_has_derivatives(backend):
    net = symnet.compile(
        f(x) + f(x).diff(x), functions={f: lambda a: np.exp(-np.float64(2) * a) + scipy.special.erf(a)}
    )
    exact = sp.exp(-2 * x) + sp.erf(x)
    a = doubles(0.3, 1, grad=True)
    result = using(backend, net)(a)
    assert type(result) is torch.Tensor
    assert_same(result.detach(), symnet.compile(exact + exact.diff(x))(a.detach()))
    assert torch.autograd.gradcheck(using(backend, net), a)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda a: np.interp(a, [0, 4], [0, 2]), [0.5, 1.5]),
        (lambda a: a.astype(float) / 2, [0.5, 1.5]),
        (lambda a: a / 2 if a > 2 else math.sqrt(a / 4), [0.5, 1.5]),
    ],
)
def test_other_numpy_and_math_functions_give_values_and_refuse_derivatives(function, expected):
    net = symnet.compile("k*f(x)", parameters={"k": 1.0}, functions={"f": function})
    net(doubles(1, 3)).sum().backward()
    assert net.params["k"].grad == sum(expected)
    result = net(doubles(1, 3, grad=True))
    assert_same(result.detach(), expected)
    with pytest.raises(symnet.SymnetError, match="outside torch"):
        result.sum().backward()


def test_a_functions_own_error_passes_through_at_once():
    calls = []

    def refusing(a):
        calls.append(a)
        raise ValueError("out of the table's range")

    with pytest.raises(ValueError, match=r"^out of the table's range$"):
        symnet.compile(f(x), functions={f: refusing})(1)
    assert len(calls) == 1


def test_a_trained_operator_is_a_unit_and_fuses():
    op = symnet.train_op(lambda a, b: a**2 * b, 2, progress=False)
    net = symnet.compile(f(x, y) + 1, functions={f: op})
    assert [kind for _, kind in net.dag.nodes(data="kind")].count("unit") == 2
    fused, calls = net.fuse("torch"), []
    op.register_forward_hook(lambda *_: calls.append(1))
    assert fused(3e20, -2).item() == pytest.approx(-1.8e41, rel=1e-15) and not calls
    assert net(3, -2).item() == -17 and calls


@pytest.mark.parametrize(
    ("expr", "functions", "message"),
    [
        (u(x), {(u, v): nn.Linear(1, 3)}, r"shape \(2, 3\).*\(2, 2\)"),
        (u(x, x), {u: nn.Linear(3, 1)}, r"function for u failed on arguments of shape \(2,\)"),
        (u(x), {u: lambda a: a.no_such_method()}, "function for u failed.*no_such_method"),
        (u(x).diff(x), {u: np.sinc}, "outside torch"),
        (u(x), {u: lambda a: a[:, None]}, r"shape \(2, 1\)"),
        (u(x), {u: lambda a: a * 1j}, 'domain="complex"'),
        (u(x).diff(x), {u: lambda a: a.detach().numpy()}, "autograd cannot"),
        (u(x), {u: sp.Lambda(x, u(x))}, "calls itself"),
        (u(x), {u: sp.Lambda((x, y), x)}, "takes 2 arguments"),
        (u(x), {u: torch.sin, "u": torch.cos}, "twice"),
    ],
)
def test_a_bad_function_is_named(expr, functions, message):
    with pytest.raises(symnet.SymnetError, match=message):
        symnet.compile(expr, functions=functions)(doubles(1, 2))
