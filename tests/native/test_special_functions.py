"""The special functions' C forms, in kernels and in exported C, against mpmath."""

import itertools
import math

import numpy as np
import pytest
import sympy as sp
import torch
from mpmath import mp

import symnet
from benchmarks.exported_c import built
from symnet.compiler.operators import OPERATORS
from symnet.compiler.operators.c import SPECIAL_FUNCTIONS
from symnet.formulas import voigt
from tests.native.agreement import assert_agree, both, ran_natively, random, values_and_gradients
from tests.operators.cases import EPS, FUNCTIONS, column
from tests.operators.reference import value_error

pytestmark = pytest.mark.usefixtures("no_torch_backward")
n, x = sp.symbols("n x")
inf, nan = math.inf, math.nan

# Points on both sides of each place where the method changes.
CYLINDER = [
    *itertools.product((0, 1, 2, -3, 0.5, 1.5, 7.5, 20), (1e-7, 0.3, 1.99, 2.01, 7.9, 8.1, 26.2, 61.5)),
    *itertools.product((0.3, -0.5, -2.7, 1 + 1e-9, 24.6), (1e-9, 1.7, 3.1, 24.2, 33.3)),
    *((order, at) for order in (64, 70.25) for at in (0.5, 21.7, 45.1, 69.9, 95.3, 130.7)),
    *((0, 1e-300), (0.9, 1e-310), (3, -4.4), (2, -0.1), (0.5, -1.0), (1, 600.5), (2.25, 1e5), (1, 3e17)),
]
INCOMPLETE = [
    *itertools.product((-25.5, -3, -1 + 1e-9, -0.5, 0, 1e-9, 0.3, 0.5, 0.6, 1, 7.25), (1e-8, 0.99, 1.01, 9.5, 300.5)),
    *((150.5, 140.5), (150.5, 160.5), (0.3, 1e-300), (1, -2.0), (6, -3.5), (6, -30.5), (-4, -2.5), (0.5, -1.0)),
]
ALONE = [
    (0, sign * at) for sign in (1, -1) for at in (1e-200, 1e-9, 0.37, 1.46, 2.01, 5.5, 11.9, 12.1, 41.5, 42.5, 165.25)
]
POINTS = {
    **dict.fromkeys(("besselj", "bessely", "besseli", "besselk", "jn", "yn"), CYLINDER),
    **dict.fromkeys(("expint", "lowergamma", "uppergamma"), INCOMPLETE),
    **dict.fromkeys(("Ei", "li", "Si", "Ci", "Shi", "Chi", "erfi", "digamma", "trigamma", "factorial"), ALONE),
    **dict.fromkeys(("airyai", "airyaiprime", "airybi", "airybiprime"), ALONE),
}
ORDERS = (2, 11)
EXPRESSIONS = [
    *(FUNCTIONS[name].of(*(n, x)[-OPERATORS[name].arity :]) for name in POINTS),
    *(sp.polygamma(order, x) for order in ORDERS),
]


@pytest.fixture(scope="module")
def nets():
    # With no overflow fallback, which would hide a wrong infinity.
    return both(EXPRESSIONS, [n, x], rewrite=False)


@pytest.fixture(scope="module")
def in_c(nets):
    """The kernel and the exported function, each from a list of points to an array."""
    exported = built(symnet.to_c(nets[0]))
    return (
        lambda points: nets[0](*column(points).T).numpy(),
        lambda points: exported(np.array(points, dtype=float), len(EXPRESSIONS)),
    )


def test_every_function_with_such_a_form_is_tested():
    names = {name for name, row in OPERATORS.items() if SPECIAL_FUNCTIONS.needed_by(row.c or "")}
    assert names - set(POINTS) == {"gamma1p", "hypot3", "polygamma", "voigt"}


@pytest.mark.parametrize("name", [*POINTS, *ORDERS])
def test_values_are_within_the_stated_ulps(name, in_c):
    case, points = FUNCTIONS.get(name, FUNCTIONS["polygamma"]), POINTS.get(name) or [(name, at) for _, at in ALONE]
    place, checked = [*POINTS, *ORDERS].index(name), 0
    for point, *found in zip(points, *(compute(points)[:, place].tolist() for compute in in_c), strict=True):
        for value in dict.fromkeys(found):
            error = value_error(case, point[-case.row.arity :], value)
            assert (error or 0) <= case.row.ulps, (point, value)
        checked += error is not None
    assert checked > len(points) / 2


def test_poles_limits_and_nan_are_those_of_the_torch_code(nets, in_c):
    points = list(itertools.product((0, 1, 2, 0.5, 2.5, -0.25, nan), (0.0, -0.0, -1.0, -2.5, 900.0, 1e30, inf, nan)))
    expected = nets[1](*column(points).T).numpy()
    for compute in in_c:
        wrong = np.argwhere(~np.isclose(compute(points), expected, 1e-11, 0, equal_nan=True))
        assert not [(EXPRESSIONS[place], points[row], expected[row, place]) for row, place in wrong]


def test_the_largest_doubles_give_zero_or_infinity(in_c):
    for compute in in_c:
        by_order, by_argument = compute([(1.7e308, 1e-17), (1, 1.7e308)])
        assert by_order[:4].tolist() == [0, -inf, 0, inf]
        assert by_argument[[*POINTS].index("factorial")] == inf


def test_a_row_has_the_same_bits_whatever_its_neighbours_are(in_c):
    whole = in_c[0](CYLINDER)
    np.testing.assert_array_equal(np.concatenate([in_c[0]([point]) for point in CYLINDER]), whole)


def test_floats_are_as_good_as_their_arguments(nets):
    points = column([point for point in CYLINDER + INCOMPLETE if 1e-30 < abs(point[1]) < 1e6], torch.float32).double()
    found = nets[0](*points.float().T).double()
    exact, moved = (nets[0](points[:, 0], points[:, 1] * factor) for factor in (1, 1 + 2.0**-23))
    bound = 16 * (exact.abs() * 2.0**-23 + (moved - exact).abs().nan_to_num(0)) + 2.0**-126
    assert ((found - exact).abs() <= bound)[exact.float().isfinite()].all()
    assert torch.equal(found.isnan(), exact.isnan())


def test_gradients_agree_with_the_torch_code(nets):
    orders, at = column([0.75, 1, 2.5, 3, 0.5]), column([0.05, 0.6, 2.2, 4.7, 9.5]).requires_grad_()
    native, reference = (values_and_gradients(net, orders, at) for net in nets)
    assert ran_natively(native[0][0])
    torch.testing.assert_close(native, reference, rtol=1e-12, atol=0)


def test_the_derivative_at_a_constant_order_of_zero_is_the_general_one():
    general, constant = (
        symnet.compile([e.subs(n, order) for e in EXPRESSIONS[:6]], [n, x]).jacobian([x]) for order in (n, 0)
    )
    torch.testing.assert_close(constant(0, 1.25), general(0, 1.25), rtol=1e-14, atol=0)


def test_the_voigt_profile_and_its_derivatives():
    s, g = sp.symbols("s g")
    expressions = [voigt(x, s, g, *orders) for orders in ((0, 0), (1, 0), (0, 1), (2, 0))]
    native = symnet.compile(expressions, [x, s, g], rewrite=False).fuse("native")
    widths = ((1, 0), (1, 1e-12), (1, 0.3), (-1, -7), (0, 2), (1e-3, 1))
    points = [(at, *pair) for at in (1e-9, 0.18, -2.4, 8.5, 9.4, 30, 1e12) for pair in widths]
    points += [(1e200, 1e200, 1e200), (1e-100, 0, 1e-100)]
    for point, row in zip(points, native(*column(points).T).tolist(), strict=True):
        for order, (expression, found) in enumerate(zip(expressions, row, strict=True)):
            with mp.workprec(80):
                exact = expression._eval_mpmath()[0](*map(mp.mpf, point), *map(int, expression.args[3:]))
            assert found == pytest.approx(float(exact), rel=1e-10 if order else 512 * EPS, abs=0), (point, order)
    assert native(column([inf, 0, nan]), 0, 0)[:, 0].tolist() == pytest.approx([0, inf, nan], nan_ok=True)


def test_the_faddeeva_function_and_the_complex_error_functions():
    names = ("erf", "erfc", "erfi")
    nets = both([*(getattr(sp, name)(x) for name in names), sp.exp(-(x**2)) * sp.erfc(-sp.I * x)], domain="complex")
    assert_agree(nets, random(9, dtype=torch.complex128))
    points = [complex(*pair) for pair in itertools.product((0, 1e-30, -0.4, 1.1, -5.25, 14.5), repeat=2)]
    for point, row in zip(points, nets[0](column(points, torch.complex128)).tolist(), strict=True):
        for name, found in zip(names, row, strict=False):
            assert (value_error(FUNCTIONS[name], (point,), found, "complex") or 0) <= 32, (name, point)


def test_values_beyond_the_range_reach_the_overflow_fallback_and_exported_c():
    parts = [sp.besseli(0, x), sp.besselk(2, x), sp.besselj(x, 2), sp.Ei(x), sp.expint(2, x), sp.erfc(x), sp.erfi(x)]
    parts += [sp.factorial(x), sp.lowergamma(x, x), sp.uppergamma(x, 2 * x), sp.polygamma(200, x / 900)]
    net = symnet.compile([sp.log(abs(part)) for part in parts])
    expected = [float(sp.log(abs(part.subs(x, sp.Float(800.5, 30))))) for part in parts]
    exported = built(symnet.to_c(net, full_range=True))(np.array([[800.5]]), len(parts))
    assert exported[0].tolist() == pytest.approx(expected, rel=1e-14)
    # A kernel has to set the flags, at an underflow and at an overflow.
    order = sp.Symbol("order")
    native = symnet.compile(sp.log(sp.besselk(order, x)), [order, x]).fuse("native")
    for point in ((2, 800.5), (300, 0.5)):
        assert native(*point).item() == pytest.approx(float(mp.log(mp.besselk(*point))), rel=1e-14)


def test_a_factorial_in_c_comes_from_the_units():
    net = symnet.compile("n!")
    counts = torch.arange(172, dtype=torch.float64)
    assert torch.equal(net.fuse("native")(counts), net(counts))
    paper = symnet.compile("n!", ops="paper")
    assert paper.fuse("native")(5.0).item() == pytest.approx(paper(5.0).item(), rel=1e-12)
    assert paper(5.0).item() != 120


def test_two_exported_files_compile_as_one():
    net = symnet.compile("besselj(0, x)")
    source = symnet.to_c(net, name="besselj", dtype="float32") + symnet.to_c(net)
    assert built(source)(np.array([[2.0]]), 1)[0, 0] == pytest.approx(float(mp.besselj(0, 2)), rel=1e-14)


def test_a_large_call_is_not_left_to_scipy():
    at = torch.linspace(0.1, 9, 200_000, dtype=torch.float64, requires_grad=True)
    assert ran_natively(symnet.compile("Ei(x)").fuse()(at))
