import contextlib

import pytest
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
