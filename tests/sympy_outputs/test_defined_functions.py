import math

import mpmath
import pytest
import sympy as sp
import torch
from sympy.codegen import numpy_nodes, scipy_nodes

import symnet
from tests.backends import doubles
from tests.sympy_outputs.comparing import assert_agrees

x, y, n, m = sp.symbols("x y n m")
ALPHA = sp.Rational(3, 4)
FAMILIES = [
    *((family, ()) for family in (sp.legendre, sp.chebyshevt, sp.chebyshevu, sp.laguerre, sp.hermite, sp.hermite_prob)),
    (sp.gegenbauer, (ALPHA,)),
    (sp.assoc_laguerre, (ALPHA,)),
    (sp.assoc_laguerre, (-2,)),
    (sp.jacobi, (ALPHA, 2)),
    (sp.assoc_legendre, (2,)),
]


@pytest.mark.parametrize(("family", "parameters"), FAMILIES, ids=str)
def test_polynomials_of_any_degree_keep_their_digits(family, parameters):
    at, degrees = sp.Rational(7, 8), [2, 3, 30] if family is sp.assoc_legendre else [0, 1, 2, 5, 30]
    expected = [float(family(degree, *parameters, x).subs(x, at)) for degree in degrees]
    by_input = symnet.compile(family(n, *parameters, x))(degrees, at)
    fixed = symnet.compile([family(degree, *parameters, x, evaluate=False) for degree in degrees])(at)
    assert by_input.tolist() == pytest.approx(expected, rel=1e-12) == fixed.tolist()


@pytest.mark.parametrize(("degree", "order"), [(0, 0), (2, 1), (3, -2), (3, -3), (4, 4), (2, 3), (40, 3), (180, 2)])
def test_spherical_harmonics(degree, order):
    with mpmath.workdps(40):
        expected = pytest.approx(complex(mpmath.spherharm(degree, order, 0.7, 0.2)), rel=1e-12)
    assert symnet.compile(sp.Ynm(n, m, x, y), [n, m, x, y])(degree, order, 0.7, 0.2).item() == expected
    assert symnet.compile(sp.Ynm(degree, order, x, y, evaluate=False), [x, y])(0.7, 0.2).item() == expected


@pytest.mark.parametrize("text", ["Max(k, x)", "Piecewise((x, x < k), (1, x >= k))", "Mod(x, 0) + k"])
def test_a_formula_comes_back_where_sympy_would_raise(text):
    back = symnet.compile(text, parameters={"k": math.nan}).to_sympy()
    assert back.has(sp.nan) and symnet.compile(back, [x])(1).isnan()


def test_a_series_of_polynomials_shares_one_recurrence():
    net = symnet.compile(sp.Sum(sp.chebyshevt(n, x), (n, 0, 200)))
    assert len(net.dag) < 2500
    assert net(0.3).item() == pytest.approx(math.fsum(math.cos(k * math.acos(0.3)) for k in range(201)), abs=1e-11)


@pytest.mark.parametrize("function", [sp.rf, sp.ff, sp.Rem, sp.KroneckerDelta])
def test_two_argument_functions_at_whole_numbers_too(function):
    assert_agrees(function(x, y), [x, y], [(5, 3), (-4, 3), (3, 3), (-6, -2), (5, -2), (2.5, 2)])


def test_codegen_functions_keep_what_they_are_for():
    net, at = symnet.compile(numpy_nodes.logaddexp(x, y)), doubles(1000, grad=True)
    assert net(at, 1000).item() == 1000 + math.log(2) and torch.autograd.grad(net(at, 1000), at)[0].item() == 0.5
    assert symnet.compile(numpy_nodes.logaddexp2(x, y))(3, 3).item() == pytest.approx(4, rel=1e-15)
    assert symnet.compile(scipy_nodes.cosm1(x))(1e-10).item() == pytest.approx(-5e-21, rel=1e-15, abs=0)
    assert symnet.compile(scipy_nodes.powm1(x, y))([math.e, -2], [1e-20, 3]).tolist() == [1e-20, -9]
