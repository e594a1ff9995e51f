import math

import pytest
import sympy as sp
import torch
from torch import nn

import symnet
from tests.backends import assert_same, doubles, on_all_backends, on_torch_backends, using
from tests.exactness import assert_matches_sympy

x, y, k = sp.symbols("x y k")
root = sp.sqrt(k * x)
SHARED = sp.Piecewise((root * y, x > 1), (sp.log(-k * x), x < 0), (1 / root, y > 0), (k, True))
NESTED = sp.Piecewise((sp.sin(sp.Piecewise((sp.sqrt(y * x), y > 0), (sp.log(x) / y, True))), x > 0), (k * x, True))
DECIDES_ITSELF = sp.Piecewise((root**3 * y, sp.Gt(root, 1, evaluate=False)), (k * y, True))
POINTS = [(a, b, 1.5) for a in (-2.0, 0.25, 3.0) for b in (-1.0, 2.0)]


@on_all_backends
@pytest.mark.parametrize("expr", [SHARED, NESTED])
def test_values_and_gradients_ignore_untaken_branches(backend, expr):
    assert_matches_sympy(using(backend, symnet.compile(expr, [x, y, k])), expr, POINTS)


@on_all_backends
@pytest.mark.parametrize("expr", [SHARED, NESTED, DECIDES_ITSELF])
@pytest.mark.parametrize("trainable", [(), "units"])
def test_parameters_and_second_derivatives_stay_finite(backend, expr, trainable):
    net = using(backend, symnet.compile(expr, parameters={k: 1.5}, trainable=trainable))
    a, b, _ = (doubles(*column, grad=True) for column in zip(*POINTS, strict=True))
    net(a, b).sum().backward()
    assert all(weight.grad.isfinite().all() for weight in net.parameters())
    assert torch.autograd.gradcheck(net, (a, b), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(net, (a, b))


@on_all_backends
def test_no_true_branch_gives_nan(backend):
    assert_same(using(backend, symnet.compile(sp.Piecewise((x, x > 0))))(doubles(2, -1)), [2, math.nan])


@on_all_backends
@pytest.mark.parametrize("expr", [sp.sqrt(sp.Max(0, x)), y * sp.cbrt(sp.Max(x, 0)) ** 2, sp.sqrt(-sp.Min(0, -x))])
def test_a_clamped_root_is_flat_below_zero(backend, expr):
    net, at = using(backend, symnet.compile(expr.subs(y, 2))), doubles(-3, grad=True)
    assert torch.autograd.grad(net(at), at)[0].item() == 0
    assert torch.func.jacfwd(net)(at).item() == torch.func.hessian(net)(at).item() == 0
    assert symnet.compile(sp.Derivative(expr.subs(y, 2), x))(-3).item() == 0


@on_all_backends
@pytest.mark.parametrize(
    ("base", "domain"),
    [
        (sp.Max(0, x), "complex"),
        (sp.Piecewise((sp.Max(0, x), x > -5), (-x, True)), "real"),
        (sp.Piecewise((0, x < -5), (sp.Max(0, x), True)), "real"),
    ],
)
def test_a_clamp_is_seen_through_a_selection(backend, base, domain):
    net = using(backend, symnet.compile(sp.Pow(base, sp.S.Half, evaluate=False), domain=domain))
    real_part, at = lambda u: net(u).real.sum(), doubles(-3, 4)
    assert_same(torch.func.jacfwd(real_part)(at), [0, 0.25])
    assert_same(torch.func.hessian(real_part)(at), [[0, 0], [0, -1 / 32]])


@on_all_backends
@pytest.mark.parametrize(
    "expr", [sp.Max(sp.log(x), -100), sp.Min(-1, 2 * sp.sqrt(x)) * sp.cos(x), sp.Max(1, sp.cbrt(x), x)]
)
def test_the_loser_of_a_maximum_is_a_branch_not_taken(backend, expr):
    at = doubles(0, grad=True)
    net = using(backend, symnet.compile(expr))
    assert net(at).item() == float(expr.subs(x, 1e-300))
    assert torch.autograd.grad(net(at), at)[0].item() == torch.func.jacfwd(net)(at).item() == 0


@on_torch_backends
def test_a_model_in_an_untaken_branch_gets_no_nan(backend):
    f, model = sp.Function("f"), nn.Linear(1, 1)
    expr = sp.Piecewise((sp.sqrt(f(sp.log(x - 2)) ** 2 + x - 2), x > 2), (0, True))
    using(backend, symnet.compile(expr, functions={(f,): model}))(doubles(-1, 3.5)).sum().backward()
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in model.parameters())


@pytest.mark.parametrize("connective", [sp.And, sp.Or, sp.Xor, sp.Implies, sp.Equivalent, sp.Nand, sp.Nor, sp.ITE])
def test_connectives(connective):
    condition = connective(x > 0, y > 0, *[k > 0] * (connective is not sp.Implies))
    corners = torch.cartesian_prod(*[doubles(-1, 1)] * 3)
    expected = [float(bool(condition.subs(dict(zip((x, y, k), row, strict=True))))) for row in corners.tolist()]
    assert symnet.compile(condition, [[x, y, k]])(corners).tolist() == expected


def test_a_symbol_can_be_a_condition():
    assert symnet.compile(sp.Piecewise((y, x), (-y, True)))(torch.tensor([True, False]), 2).tolist() == [2, -2]


@on_all_backends
def test_an_index_in_a_condition_that_is_not_reached_may_be_out_of_range(backend):
    table, i = sp.IndexedBase("K"), sp.Symbol("i", integer=True)
    expr = sp.Piecewise((0, i > 1), (table[i] * x, table[i] > x), (-x, 2 * table[i] > x), (1, True))
    net = using(backend, symnet.compile(expr, [i, x], parameters={table: [5.0, 3.0]}))
    result = net(torch.tensor([0, 1, 1, 7]), doubles(4, 4, 8, 4))
    assert result.tolist() == [20, -4, 1, 0]
    assert torch.autograd.grad(result.sum(), net.params["K"])[0].tolist() == [4, 0]
    with pytest.raises(symnet.SymnetError, match="index"):
        net(torch.tensor([-9]), 1)


@on_torch_backends
def test_an_index_in_an_untaken_branch_may_be_out_of_range(backend):
    table, i = sp.IndexedBase("K"), sp.Symbol("i", integer=True)
    net = symnet.compile(sp.Piecewise((table[i - 1], i > 0), (0, True)), parameters={table: [5.0]})
    with torch.no_grad():
        assert using(backend, net)(torch.tensor([0, 1])).tolist() == [0, 5]
