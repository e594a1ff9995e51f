import math

import pytest
import sympy as sp
import torch
from torch import nn

import symnet
from tests.backends import assert_same, doubles, on_all_backends, on_torch_backends, using
from tests.exactness import assert_matches_sympy

x, y, z = sp.symbols("x y z")
F = "a + b/c*sqrt(d) - e + f^2"


@on_all_backends
def test_the_papers_formula_extrapolates(backend):
    columns = torch.rand(6, 2**14, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) * 200 - 100
    columns[3].abs_()
    a, b, c, d, e, f = columns.numpy().astype("longdouble")
    result = using(backend, symnet.compile(F))(*columns).numpy()
    assert ((result - (a + b / c * d**0.5 - e + f**2)) ** 2).mean() < 1e-18


@on_all_backends
@pytest.mark.parametrize(
    ("expr", "point", "expected"),
    [
        (x * y, (1e300, 1e-300), 1e300 * 1e-300),
        (x * y, (1e-200, 1.0), 1e-200),
        (x / y, (1e-310, 1e-310), 1.0),
        (sp.sqrt(x), (1e300,), 1e150),
        (sp.cbrt(x), (1e300,), 1e100),
        (sp.Float(1e-310) / x, (1e-310,), 1.0),
    ],
)
def test_extreme_magnitudes_are_right_to_an_ulp(backend, expr, point, expected):
    assert abs(using(backend, symnet.compile(expr))(*map(doubles, point)).item() - expected) <= math.ulp(expected)


@on_torch_backends
@pytest.mark.parametrize("zero", [0.0, -0.0])
@pytest.mark.parametrize(
    "expr",
    [3 * x, x**2, x**3, x**4 - 2 * x, x**20 + x, x * sp.sin(x), x / (1 + x), (x - 1) ** 3 * x, x * sp.exp(-x * x)],
)
def test_derivatives_at_zero_up_to_the_fourth(backend, expr, zero):
    at = doubles(zero, grad=True)
    value = using(backend, symnet.compile(expr))(at)
    for order in range(1, 5):
        value = torch.autograd.grad(value.sum() + 0 * at.exp().sum(), at, create_graph=True)[0]
        assert value.item() == pytest.approx(float(expr.diff(x, order).subs(x, 0)), rel=1e-15, abs=0)


@on_torch_backends
def test_a_fractional_power_has_its_derivatives_at_zero(backend):
    net, at = using(backend, symnet.compile(x ** sp.Rational(5, 2))), doubles(0, grad=True)
    (first,) = torch.autograd.grad(net(at), at, create_graph=True)
    assert (first.item(), torch.autograd.grad(first, at)[0].item()) == (0, 0)


@on_all_backends
def test_gradcheck_through_two_modules_and_a_linear_layer(backend):
    torch.manual_seed(0)
    first = using(backend, symnet.compile([x * y - sp.sin(x), x / (2 + y**2)], [[x, y]]))
    second = using(backend, symnet.compile(z * sp.exp(x) * y**3, [[x, y]], parameters={z: -0.5}))
    model = nn.Sequential(first, nn.Linear(2, 2, dtype=torch.float64), second)
    at = doubles([0.3, -1.2], [0.0, 0.7], [-2.0, 0.0], grad=True)
    assert torch.autograd.gradcheck(model, at, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(model, at)


@on_torch_backends
@pytest.mark.parametrize("exponent", [17, 64, 1001, -333, sp.Rational(2, 3), sp.Rational(-7, 5), 2.6, sp.pi, 3.0])
def test_powers(backend, exponent):
    net = using(backend, symnet.compile(x**exponent))
    assert_matches_sympy(net, x**exponent, [0.9, 1.1, 1.7, -0.95, -1.0, -1.3])


@on_all_backends
def test_poles_and_nan_follow_ieee(backend):
    top, bottom = doubles(1, -1, 0, math.inf, math.nan, 6, 1), doubles(0, 0, 0, math.inf, 1, 3, -0.0)
    assert_same(using(backend, symnet.compile(x / y))(top, bottom), top / bottom)
    assert_same(using(backend, symnet.compile(sp.sqrt(x) * y))(doubles(-1, 4), doubles(2, -3)), [math.nan, -6])


def test_a_long_sum_does_not_lose_accuracy_with_its_length():
    terms = sp.symbols("t:5000")
    total = symnet.compile(sp.Add(*terms), [list(terms)])(torch.full((5000,), 0.1, dtype=torch.float64))
    assert total.item() == pytest.approx(math.fsum([0.1] * 5000), rel=4 * 2.0**-52)


def test_text_keeps_its_written_order():
    assert symnet.compile("a + b - a", rewrite=False)(1e17, 1).item() == 0
    assert symnet.compile("a / b / c")(1e300, 1e200, 1e200).item() == 1e300 / 1e200 / 1e200
    assert symnet.compile("x / x")(0).isnan()
    assert symnet.compile("x / 3")(5).item() == 5 / 3


@pytest.mark.parametrize(
    ("expr", "expected"),
    [
        (sp.Integer(2**70 + 1) * x, 2.0**70),
        (sp.Rational(10**400 + 1, 10**399) * x, 10.0),
        (sp.Float("0.1234567890123456789012345678901", 31) * x, 0.1234567890123456789012345678901),
        (sp.Float(0.1 + 0.2) * x, 0.1 + 0.2),
        (sp.sqrt(2 * sp.pi) * x, 2.5066282746310005),
        (sp.EulerGamma * x, 0.5772156649015329),
        (sp.Integer(10**400) * x, math.inf),
        ("x * exp(exp(exp(100)))", math.inf),
        ("x + 1/0", math.inf),
        ("x * 2^(1/2) * 2^(1/2)", 2.0),
    ],
)
def test_constants_are_rounded_once(expr, expected):
    assert symnet.compile(expr)(1).item() == expected


@pytest.mark.parametrize(
    "expr",
    [
        x - 2 * y / (3 * z),
        -sp.pi * x ** sp.Rational(3, 2) + sp.exp(-y) * 0.25,
        x**2.0 + x**2 + y**z,
        sp.Float("1.000000000000000000000001", 30) * x,
        sp.Piecewise((x, x < 0), (y, (x < 1) & (y > 0)), (z, True)),
        sp.Piecewise((x, x < 0)),
        sp.Max(x, y, 0) + sp.Heaviside(x),
        sp.I * x,
        [x, (y, z), {"a": sp.Matrix([[x, 1]])}],
        sp.Array([[x, y]]),
    ],
    ids=str,
)
def test_to_sympy_gives_the_formula_back(expr):
    assert symnet.compile(expr).to_sympy() == expr


def test_a_negated_difference_keeps_the_sign_of_its_zero():
    assert symnet.compile("1/-(x - y)")(1, 1).item() == -math.inf


@on_all_backends
@pytest.mark.parametrize("exponent", [2, 3, 4, 7, 12, 25, sp.Rational(3, 2), sp.Rational(7, 3), 2.6])
@pytest.mark.parametrize("domain", ["real", "complex"])
def test_a_negative_power_has_its_gradient_wherever_that_fits(backend, exponent, domain):
    size = 10.0 ** (285 / float(exponent + 1))
    turns = [1, -1, 0.6 + 0.8j] if domain == "complex" else [1, -1] if exponent % 1 == 0 else [1]
    net = using(backend, symnet.compile(x**-exponent, domain=domain))
    points = [turn * magnitude for turn in turns for magnitude in (size, 1 / size)]
    on_the_cut = 2 if domain == "complex" and exponent % 1 else 0
    assert_matches_sympy(net, x**-exponent, points, domain=domain, unbounded=on_the_cut)
