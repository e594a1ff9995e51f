"""The bridge to SciPy goes wherever a torch kernel goes."""

import copy
import math
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import sympy as sp
import torch
from torch.autograd import forward_ad
from torch.func import jacfwd, jacrev, vmap

import symnet
from symnet.errors import UnsupportedError
from tests.exactness import assert_matches_sympy
from tests.operators.cases import column

x, n = sp.symbols("x n")
FORMULA = sp.besselj(1, x) * sp.gamma(x) + sp.LambertW(x) + sp.factorial(x)
POINTS = column([0.25, 1.0, 2.5])


@pytest.fixture(scope="module")
def net():
    return symnet.compile(FORMULA)


def derivative(order):
    return column([float(FORMULA.diff(x, order).evalf(25, subs={x: point})) for point in POINTS.tolist()])


def assert_same(computed, expected):
    torch.testing.assert_close(computed, expected, rtol=1e-13, atol=0)


@pytest.mark.parametrize("outer", [jacfwd, jacrev])
@pytest.mark.parametrize("inner", [jacfwd, jacrev])
def test_every_mix_of_modes_under_vmap(net, outer, inner):
    assert_same(vmap(outer(inner(net)))(POINTS), derivative(2))


def test_forward_mode_with_dual_tensors(net):
    with forward_ad.dual_level():
        assert_same(forward_ad.unpack_dual(net(forward_ad.make_dual(POINTS, torch.ones(3).double())))[1], derivative(1))


def test_vmap_over_one_argument_and_any_axis():
    net, orders, table = symnet.compile("besselk(n, x)"), column([0.0, 1.5]), POINTS * column([[1.0], [2.0]])
    assert_same(vmap(net, in_dims=(None, 1))(orders, table), net(orders, table.T))
    assert_same(vmap(net, in_dims=(0, None))(orders, POINTS), net(orders[:, None], POINTS))


def test_compile_with_a_full_graph(net):
    points = POINTS.clone().requires_grad_()
    values = torch.compile(net, fullgraph=True, backend="aot_eager")(points)
    assert_same(values.detach(), derivative(0))
    assert_same(torch.autograd.grad(values.sum(), points)[0], derivative(1))


@pytest.mark.parametrize("mode", [jacfwd, jacrev])
def test_compiling_a_transform(mode):
    net = symnet.compile("besselj(0, x)")
    slopes = torch.compile(vmap(mode(net)), fullgraph=True, backend="aot_eager")(POINTS)
    assert_same(slopes, -symnet.compile("besselj(1, x)")(POINTS))


def test_export(net):
    exported = torch.export.export(net, (POINTS + 1,)).module()
    assert_same(exported(POINTS), derivative(0))


def test_copies_threads_and_inference_mode(net):
    expected = net(POINTS)
    assert torch.equal(pickle.loads(pickle.dumps(net))(POINTS), expected)
    with torch.inference_mode():
        assert torch.equal(copy.deepcopy(net)(POINTS.repeat_interleave(2)[::2]), expected)
    slow = symnet.compile("uppergamma(-1/3, x)", domain="complex")
    with ThreadPoolExecutor(3) as pool:
        assert all(torch.equal(each, slow(-POINTS)) for each in pool.map(slow, [-POINTS] * 6))


def test_a_branch_that_is_not_taken_leaves_no_nan():
    expr = sp.Piecewise((sp.bessely(0, x) + sp.loggamma(x), x > 0), (sp.erfi(x), True))
    assert_matches_sympy(symnet.compile(expr), expr, [-2.0, -0.5, 0.5, 3.0])


def test_a_derivative_by_an_order_is_refused_only_when_asked_for():
    net = symnet.compile(sp.besselj(n, x))
    order, point = column(1.0).requires_grad_(), column(0.0).requires_grad_()
    assert torch.autograd.grad(net(order, point), point)[0] == 0.5
    assert jacfwd(net, 1)(order, point) == jacrev(net, 1)(order, point) == 0.5
    for ask in (
        lambda: net(order, point).backward(),
        lambda: jacrev(net, 0)(order, point),
        lambda: jacfwd(net, 0)(order, point),
        lambda: jacrev(vmap(net, (0, None)))(order[None], point),
        lambda: symnet.compile(sp.Derivative(sp.besselj(n, x), n)),
    ):
        with pytest.raises(UnsupportedError, match="besselj has no closed-form derivative by its argument 1"):
            ask()


def test_an_order_is_not_trained():
    net = symnet.compile(sp.besselj(0.5, 2.0 * x), trainable="floats")
    net(POINTS).sum().backward()
    assert [value.item() for value in net.parameters()] == [2.0]


def test_scipy_is_imported_only_when_it_is_needed():
    script = "import sys, symnet; symnet.compile('erf(x) + sin(x)')(1.0); assert 'scipy.special' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_binomials_of_whole_numbers_are_correctly_rounded():
    pairs = [(top, k) for top in (-300, -7, -1, 0, 5, 57, 1029, 10**6, 2**53) for k in (-2, 0, 1, 3, 28, 50, 514)]
    computed = symnet.compile("binomial(n, k)", ["n", "k"])(*column(pairs).T)
    assert computed.tolist() == [float(sp.binomial(*pair)) for pair in pairs]
    assert symnet.compile("binomial(n, n/2)")(1e15) == math.inf


@pytest.mark.parametrize("top", [-3.0, -1.0, 0.0, 1.0, 2.0, 7.0])
def test_binomial_is_a_polynomial_where_its_gammas_have_poles(top):
    polynomial, net = sp.expand_func(sp.binomial(x, 3)), symnet.compile(sp.binomial(x, 3))
    for order in (1, 2, 3):
        net = jacrev(net)
        assert net(column(top)).item() == pytest.approx(float(polynomial.diff(x, order).subs(x, top)), abs=1e-13)


def test_a_wild_row_does_not_stall_the_batch():
    wild = column([1.0, 1e300, -1e300])
    assert symnet.compile("airybi(x)")(wild)[1:].tolist() == [math.inf, 0]
    assert symnet.compile("fresnels(x)")(wild)[1:].tolist() == [0.5, -0.5]
    assert symnet.compile("uppergamma(x, x)")(wild)[0].item() == pytest.approx(math.exp(-1))
    assert symnet.compile("besselk(x, 2)")(wild).shape == (3,)


def test_a_terminating_series_can_be_exactly_zero():
    assert symnet.compile(sp.hyper([n, 2], [1], x))(n=-1.0, x=0.5) == 0
    assert symnet.compile(sp.hyper([n], [1], x))(n=-1.0, x=1.0) == 0


def test_the_reciprocal_of_gamma_is_zero_at_its_poles():
    assert symnet.compile("1/gamma(x)")(column([0.0, -1.0, -40.0])).tolist() == [0, 0, 0]
