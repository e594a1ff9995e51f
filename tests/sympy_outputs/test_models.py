import pytest
import sympy as sp
from torch import nn

import symnet
from tests.backends import doubles, on_torch_backends, using

x, y = sp.symbols("x y", real=True)
u, v = sp.symbols("u v", cls=sp.Function)


@on_torch_backends
def test_a_function_that_works_in_place_changes_nothing_else(backend):
    at, functions = doubles(0.5, -1), {u: nn.ReLU(inplace=True)}
    assert using(backend, symnet.compile(u(x) + x, functions=functions))(at).tolist() == [1, -1]
    assert using(backend, symnet.compile(u(x).diff(x) + x, functions=functions))(at).tolist() == [1.5, -1]
    assert at.tolist() == [0.5, -1]


def test_a_model_may_return_its_fields_as_a_tuple():
    net = symnet.compile(u(x) + v(x).diff(x), functions={(u, v): lambda at: (at[..., 0], at[..., 0] ** 2)})
    assert net(doubles(0.5, -1)).tolist() == [1.5, -3]


def test_a_function_of_the_wrong_arity_is_named_at_once():
    with pytest.raises(symnet.SymnetError, match=r"u\(x, y\) cannot take 2"):
        symnet.compile(u(x, y), functions={u: lambda a: a})


@pytest.mark.parametrize("constant", [sp.I, sp.cbrt(-2)])
@pytest.mark.parametrize("trainable", [(), "floats"])
def test_a_derivative_follows_the_domain_that_a_later_constant_selects(constant, trainable):
    slope = sp.Derivative(sp.im(sp.sqrt(1.0 * x), evaluate=False), x)
    assert symnet.compile([slope, constant], trainable=trainable)(-4)[0].item() == -0.25
