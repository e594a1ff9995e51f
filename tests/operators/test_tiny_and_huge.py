"""Values and derivatives at tiny and huge arguments, where the textbook formulas cancel."""

import math

import pytest
import sympy as sp
import torch
from mpmath import mp

import symnet
from symnet.compiler.operators import arrays, scaled_special
from tests.backends import assert_same, doubles, on_all_backends, using
from tests.operators.cases import FUNCTIONS

x, n = sp.symbols("x n")
TINY, HUGE = (1e-20, -1e-20, 1e-9), (1e9 + 0.3, 1e20)


def assert_right(net, function, points, *others):
    """Each within 1e-12, or within what some hundreds of roundings of x would change. Says how many were real."""
    at = doubles(*points, grad=True)
    values = net(at, *others)
    (gradients,), checked = torch.autograd.grad(values.sum(), at), 0
    for point, *computed in zip(points, values.tolist(), gradients.tolist(), strict=True):
        with mp.workprec(260 + 3 * abs(math.frexp(point)[1])):
            step = mp.ldexp(min(abs(point), 1), -50)
            before, here, after = (function(mp.mpf(point) + side * step) for side in (-1, 0, 1))
            if here is None or mp.im(here) or not 1e-280 < abs(here) < 1e280:
                continue
            exact = here, (after - before) / (2 * step), (after - 2 * here + before) / step**2
        for order, got in enumerate(computed):
            allowed = 1e-12 * abs(exact[order]) + 1e-13 * abs(point * exact[order + 1]) + 1e-300
            assert abs(got - exact[order]) <= allowed, (point, order, got, exact[order])
        checked += 1
    return checked


# mpmath is slow for the others at these arguments, or they have jumps.
_SLOW = ("hankel", "hyp", "betainc", "zeta", "polylog", "elliptic_f", "elliptic_e_", "erfcinv", "lowergamma", "fresnel")
SWEPT = [name for name, case in FUNCTIONS.items() if case.complex == "holomorphic" and not name.startswith(_SLOW)]


@pytest.mark.parametrize("name", SWEPT)
def test_the_operator_table(name):
    case, checked = FUNCTIONS[name], 0
    for position in case.free:

        def arguments(value, position=position):
            return case.arguments(case.orders[0], [value if each == position else 0.625 for each in case.free])

        points = (*TINY, 30.3, 1e9 + 0.3)
        checked += assert_right(lambda at: case.net()(*arguments(at)), lambda v: case.exact(*arguments(v)), points)
    assert checked


DEFINED = {
    "rf": (sp.rf(x, n), lambda v: v * (v + 1) * (v + 2), 3, TINY + HUGE),
    "rf of a fraction": (sp.rf(x, n), lambda v: mp.rf(v, 0.625), 0.625, TINY + HUGE),
    "rf of a negative count": (sp.rf(x, n), lambda v: 1 / ((v - 1) * (v - 2)), -2, TINY + HUGE),
    "ff": (sp.ff(x, n), lambda v: v * (v - 1) * (v - 2), 3, (*TINY, *HUGE, -1e9)),
    "beta": (sp.beta(x, n), lambda v: mp.beta(v, 0.625), 0.625, TINY + HUGE),
    "binomial": (sp.binomial(x, n), lambda v: mp.binomial(v, 3), 3, (*TINY, *HUGE, -1e9 - 0.3)),
    "harmonic": (sp.harmonic(x), mp.harmonic, 0, (*TINY, *HUGE, -0.5, -2.3, 7)),
    "harmonic of order 2": (sp.harmonic(x, n), lambda v: mp.zeta(2) - mp.psi(1, v + 1), 2, (*TINY, 3.5, -2.3)),
    "bernoulli": (sp.bernoulli(x), lambda v: -v * mp.zeta(1 - v), 0, (1e-9, -0.015, 0.016, 2.5)),
    "legendre": (sp.legendre(n, x), lambda v: mp.legendre(5, v), 5, (*TINY, 0.01, 0.3)),
    "chebyshevt": (sp.chebyshevt(n, x), lambda v: 8 * v**4 - 8 * v**2 + 1, 4, (*TINY, 0.01, 0.3)),
    "chebyshevu": (sp.chebyshevu(n, x), lambda v: 8 * v**3 - 4 * v, 3, (*TINY, 0.01, 0.3)),
    "bessely": (sp.bessely(n, x), lambda v: mp.besselj(2.5, v), -2.5, (1e-100,)),
}


@pytest.mark.parametrize("name", DEFINED)
def test_functions_that_are_defined_by_others(name):
    expr, function, other, points = DEFINED[name]
    assert assert_right(symnet.compile(expr, [x, n]), function, points, other) == len(points)


@pytest.mark.parametrize(
    ("expr", "value", "derivative"), [(sp.Rem(x, n), 0, 1), (sp.rf(x, n), 0, 2), (sp.harmonic(x), 0, math.pi**2 / 6)]
)
def test_at_zero(expr, value, derivative):
    at = doubles(0, grad=True)
    computed = symnet.compile(expr, [x, n])(at, 3)
    assert_same(computed, [value])
    assert_same(torch.autograd.grad(computed.sum(), at)[0], [derivative])


def test_harmonic_numbers_of_complex_arguments_and_by_their_order():
    points = [1e-12 + 1e-12j, 2 + 1j]
    with mp.workdps(40):
        wanted = [complex(mp.harmonic(z)) for z in points]
    assert_same(symnet.compile(sp.harmonic(x), domain="complex")(points), wanted, 1e-13)
    assert_same(symnet.compile(sp.harmonic(x, n), [x, n]).jacobian([n])(2, 3), [-math.log(2) / 8], 1e-13)


@on_all_backends
def test_the_derivative_of_tanh_in_its_tails(backend):
    for dtype, rtol in ((torch.float64, 1e-14), (torch.float32, 1e-6)):
        at = torch.tensor([-30, -10, 0, 0.5, 2, 20, math.inf], dtype=dtype, requires_grad=True)
        (gradient,) = torch.autograd.grad(using(backend, symnet.compile("tanh(x)"))(at).sum(), at)
        assert_same(gradient, at.detach().double().cosh() ** -2, rtol)


def test_incomplete_gamma_functions_of_a_large_order_need_no_mpmath(monkeypatch):
    points = [(500.5, 480.0), (500.5, 3.25), (500.5, 2500.0), (180.25, 1400.0), (180.25, 0.5), (2e4 + 0.5, 1.5e4)]
    with mp.workprec(120):
        shares = [[mp.gammainc(a, *ends, regularized=True) for ends in ((0, z), (z, mp.inf))] for a, z in points]
        expected = [[*(float(mp.log(share)) for share in row), float(row[1])] for row in shares]
        plain = [
            [float(value) for value in (mp.gammainc(a, 0, z), mp.gammainc(a, z), mp.gammainc(a, z) / mp.mpf(z) ** a)]
            for a, z in points
        ]
    for module in (arrays, scaled_special):
        monkeypatch.setattr(module, "precisely", None)
    columns = torch.tensor(points, dtype=torch.float64).T
    texts = ["log(lowergamma(a,z)/gamma(a))", "log(uppergamma(a,z)/gamma(a))", "uppergamma(a,z)/gamma(a)"]
    found = symnet.compile(texts)(*columns)
    torch.testing.assert_close(found, found.new_tensor(expected), rtol=1e-12, atol=1e-14)
    found = symnet.compile(["lowergamma(a,z)", "uppergamma(a,z)", "expint(1-a,z)"], rewrite=False)(*columns)
    torch.testing.assert_close(found, found.new_tensor(plain), rtol=1e-12, atol=0)
