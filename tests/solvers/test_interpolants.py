import math

import numpy as np
import pytest
import sympy as sp
import torch
from scipy.interpolate import CubicSpline, PchipInterpolator, RectBivariateSpline, make_interp_spline

import symnet
from symnet import interpolant
from symnet.errors import SymnetError
from tests.backends import assert_same, doubles, on_all_backends, using

x, y, t = sp.symbols("x y t")
KNOTS, VALUES = np.array([250.0, 300, 310, 450, 700, 1200]), np.array([1.003, 1.005, 1.2, 1.21, 1.6, 1.65])
PEERS = {"linear": lambda *table: make_interp_spline(*table, 1), "cubic": CubicSpline, "pchip": PchipInterpolator}


def assert_near(actual, expected):
    np.testing.assert_allclose(actual.detach(), expected, rtol=1e-11, atol=1e-13 * np.abs(expected).max())


@on_all_backends
@pytest.mark.parametrize("kind", PEERS)
def test_values_and_derivatives_are_scipys(kind, backend):
    curve = interpolant(KNOTS, VALUES, kind=kind, outside="extrapolate")
    net, peer = using(backend, symnet.compile(curve(x))), PEERS[kind](KNOTS, VALUES)
    at = doubles(*KNOTS, 200, 299.99, 305, 1000, 1500, grad=True)
    value = net(at)
    assert net.backend == backend
    for order in range(2 if kind == "linear" else 4):
        assert_near(value, peer(at.detach(), order))
        (value,) = torch.autograd.grad(value.sum(), at, create_graph=True) if order < 3 else (None,)


@pytest.mark.parametrize("kind", PEERS)
def test_the_knots_give_the_tables_own_values(kind):
    values = [1e6, 3e-9, 0.1, 7, 1e3, 1e-12]
    assert symnet.compile(interpolant(KNOTS, values, kind=kind)(x))(KNOTS).tolist() == values


@on_all_backends
def test_outside_the_table(backend):
    curves = [interpolant([0, 1, 2], [1, 3, 4], outside=choice)(x) for choice in ("nan", "clamp", "extrapolate")]
    net, at, nan = using(backend, symnet.compile(curves)), doubles(-1, 0, 2, 3, math.nan, grad=True), math.nan
    assert_same(net(at).T, [[nan, 1, 4, nan, nan], [1, 1, 4, 4, nan], [-1, 1, 4, 5, nan]])
    assert torch.autograd.grad(net(at)[:4, 1].sum(), at)[0][:4].tolist() == [0, 2, 1, 0]


@on_all_backends
def test_an_end_of_the_table_is_inside_it_in_float32(backend):
    net = using(backend, symnet.compile(interpolant([0.7, 1, 1.1], [1, 2, 4])(x)))
    assert_same(net(torch.tensor([0.7, 1.1, 1.2])), [1, 4, math.nan], 1e-6)


@on_all_backends
@pytest.mark.parametrize(("kind", "degree"), [("linear", 1), ("cubic", 3)])
def test_a_grid(kind, degree, backend):
    pressures = np.array([1e5, 2e5, 1e6, 3e6, 1e7])
    table = np.sqrt(pressures) / KNOTS[:, None]
    net = using(backend, symnet.compile(interpolant((KNOTS, pressures), table, kind=kind)(x, y), [x, y]))
    peer = RectBivariateSpline(KNOTS, pressures, table, kx=degree, ky=degree)
    at = doubles(250, 333, 1200, 800, grad=True), doubles(1e7, 4e5, 1e5, 5e6, grad=True)
    point, value = [axis.detach() for axis in at], net(*at)
    assert_near(value, peer.ev(*point))
    if kind == "cubic":
        (slope,) = torch.autograd.grad(value.sum(), at[0], create_graph=True)
        assert_near(torch.autograd.grad(slope.sum(), at[1])[0], peer.ev(*point, dx=1, dy=1))
    assert net(300, 2e7).isnan()


def test_it_is_integrated_across_its_knots_and_inverted():
    curve, peer = interpolant(KNOTS, VALUES, kind="pchip"), PchipInterpolator(KNOTS, VALUES).antiderivative()
    enthalpy, at = sp.Integral(curve(t), (t, 250, x)), doubles(250, 305, 1200)
    assert_near(symnet.compile(enthalpy)(at), peer(at))
    assert_near(symnet.compile(symnet.implicit(enthalpy - y, x, bracket=(250, 1200)))(peer([305, 900])), [305, 900])


def test_text_calls_it_and_sympy_evaluates_it():
    curve = interpolant([0, 2], [1, 5], name="f")
    assert symnet.compile("3*cp(T)", functions={"cp": curve})(0.5) == 6
    assert curve(x).subs(x, 1) == 3.0 and str(curve(x).diff(x)) == "f'(x)"


@pytest.mark.parametrize(
    ("table", "options", "words"),
    [
        (([0, 2, 1], [1, 2, 3]), {}, r"x\[1\] is 2 and x\[2\] is 1"),
        (([0, 1, 1], [1, 2, 3]), {}, "repeated"),
        (([0, 1], [1, math.nan]), {}, r"y\[1\] is nan"),
        (([0], [1]), {}, "at least 2"),
        ((([0, 1], [0, 1, 2]), np.ones((3, 2))), {}, "Transpose"),
        ((([0, 1], [0, 1]), np.ones((2, 2))), {"kind": "pchip"}, "one variable"),
        (([0, 1], [1, 2]), {"outside": "wrap"}, "'clamp'"),
    ],
)
def test_a_bad_table_is_named(table, options, words):
    with pytest.raises(SymnetError, match=words):
        interpolant(*table, **options)
