"""Every function of the operator table, in the complex domain."""

import itertools
import math

import numpy as np
import pytest
import sympy as sp
import torch
from hypothesis import given
from hypothesis import strategies as st
from mpmath import mp

import symnet
from tests.backends import on_all_backends, using
from tests.exactness import assert_matches_sympy
from tests.operators.cases import FEW, FUNCTIONS, between, column
from tests.operators.reference import derivative_bound, derivatives, stated, value_error


def functions(kind):
    chosen = {name: case for name, case in FUNCTIONS.items() if case.complex == kind}
    return pytest.mark.parametrize("case", chosen.values(), ids=chosen)


# Every cut lies on an axis. These are on each stretch of both, with either zero, and just to either side.
ON_AND_BESIDE_CUTS = [
    point
    for along, across in itertools.product((-2.5, -0.25, 0.25, 2.5), (0.0, -0.0, 1e-9, -1e-9))
    for point in (complex(along, across), complex(across, along))
]
POINTS = st.builds(complex, between(-5, 5), between(-5, 5))


def points_for(case, z):
    """`z` in the place of each free argument in turn."""
    for orders, position in itertools.product(case.orders[-2:], case.free):
        yield position, case.arguments(orders, [z if each == position else 0.625 for each in case.free])


def assert_values(case, rows):
    columns = [column(each, torch.complex128) for each in zip(*rows, strict=True)]
    # Each part of a complex result takes several real operations.
    allowed = 2 * max(stated(case, "complex").ulps, 2)
    for args, computed in zip(rows, case.net("complex")(*columns).tolist(), strict=True):
        assert (value_error(case, args, computed, "complex") or 0) <= allowed, (args, computed, case.exact(*args))


@functions("holomorphic")
def test_values_on_both_sides_of_every_cut(case):
    points = [z for z in ON_AND_BESIDE_CUTS[:: 3 if case.is_slow else 1] if case.is_quick_at(z)]
    assert_values(case, [args for z in points for _, args in list(points_for(case, z))[-len(case.free) :]])


@functions("holomorphic")
def test_values_and_derivatives_in_the_plane(case):
    slopes = {
        position: symnet.compile(sp.Derivative(case.expr, case.symbols[position]), case.symbols, domain="complex")
        for position in case.free
    }

    def check(z):
        smooth = 0
        for position, args in points_for(case, z):
            assert_values(case, [args])
            if (exact := derivatives(case, args, position)) is None:
                continue
            smooth += 1
            point = column(z, torch.complex128).requires_grad_()
            value = case.net("complex")(*args[:position], point, *args[position + 1 :])
            # For a holomorphic function, the gradient of the real part is the conjugate of the derivative.
            [first] = torch.autograd.grad(value.real, point, create_graph=True)
            [second] = torch.autograd.grad(first.real + 0 * point.real, point)
            for order, computed in ((1, first.conj()), (2, second.conj()), (1, slopes[position](*args))):
                bound = derivative_bound(case, exact, order, z, "complex")
                assert abs(computed.item() - exact[order]) <= bound, (args, position, order, computed, exact[order])
        return smooth

    assert check(0.3 - 0.4j)
    if case.is_slow:
        return
    for on_axis in (0j, -2.5 + 0j, 2.5 + 0j):
        check(on_axis)

    @FEW
    @given(POINTS.filter(lambda z: z.real and z.imag))
    def check_drawn(z):
        check(z)

    check_drawn()


@functions("holomorphic")
def test_a_symbol_declared_real_gives_the_same_values(case):
    symbols = sp.symbols(f"r:{case.row.arity}", real=True)
    with sp.evaluate(False):
        expr = case.of(*symbols)
    net = symnet.compile(expr, symbols, domain="complex")
    rows = [args for z in (-2.5, -0.25, 0.25, 2.5) if case.is_quick_at(z) for _, args in points_for(case, z)]
    columns = [column(each) for each in zip(*rows, strict=True)]
    torch.testing.assert_close(net(*columns), case.net("complex")(*columns), rtol=1e-13, atol=0, equal_nan=True)


u, v = sp.symbols("u v")


@pytest.mark.parametrize(
    ("expr", "point"),
    [
        (sp.atan(u), (-0.33 + 3.226e11j, 0j)),
        (sp.atan2(u, v), (1e-9 - 5e-8j, 3.5 - 2e-4j)),
        (sp.atanh(u), (-1.3e29 + 0j, 0j)),
        (sp.log(u), (1e-170 + 1e-170j, 0j)),
        (sp.log(u), (1e200 - 1e200j, 0j)),
        (u**v, (1 + 3.5e-5j, 1.5 + 0j)),
        (u**v, (6 + 1e184j, 0.83j)),
    ],
    ids=str,
)
def test_gradients_keep_their_digits_far_out_and_near_the_unit_circle(expr, point):
    net, args = symnet.compile(expr, [u, v], domain="complex"), column(point, torch.complex128).requires_grad_()
    [gradient] = torch.autograd.grad(net(*args).real, args)
    for symbol, computed in zip((u, v), gradient.conj().tolist(), strict=True):
        exact = complex(sp.lambdify((u, v), expr.diff(symbol), "mpmath")(*map(mp.mpc, point)))
        assert computed == pytest.approx(exact, rel=1e-12 if v in expr.free_symbols else 1e-14, abs=0)


@functions("parts")
def test_functions_of_the_parts(case):
    @FEW
    @given(st.lists(st.tuples(*[POINTS] * case.row.arity), min_size=3, max_size=3))
    def check(rows):
        rows.append((0.3 - 0.4j, 1.25 + 0.5j)[: case.row.arity])
        assert_matches_sympy(case.net("complex"), case.expr, rows, domain="complex", unbounded=3)

    check()


@functions("real")
def test_functions_of_real_arguments_are_nan_off_the_axis(case):
    for z in (0.25 + 0j, 0.25 + 1j):
        args = case.arguments(case.orders[0], (z, 0.625)[: len(case.free)])
        value = case.net("complex")(*args).item()
        assert math.isnan(value.real) if z.imag else value == case.net()(*(arg.real for arg in args)).item()


def test_slopes_survive_where_a_factor_alone_leaves_the_range():
    u, v = sp.symbols("u v")
    assert_matches_sympy(
        symnet.compile(sp.acosh(u), domain="complex"), sp.acosh(u), [1.58e70 + 2.95e186j], domain="complex"
    )
    assert_matches_sympy(symnet.compile(u**v, domain="complex"), u**v, [(-3 + 1j, 700 + 290j)], domain="complex")


@on_all_backends
@pytest.mark.parametrize("outer", [sp.sqrt, sp.log, sp.atan])
def test_a_power_that_lands_on_an_axis_takes_sympys_side_of_the_cut(backend, outer):
    z, w = sp.symbols("z w")
    net = using(backend, symnet.compile(outer(sp.Pow(z, w, evaluate=False)), [z, w], domain="complex"))
    for base, halves in itertools.product((-3, sp.Rational(-1, 3), 2 * sp.I, -sp.I / 2), range(-7, 8)):
        exact = complex(outer(sp.expand_complex(base ** sp.Rational(halves, 2))).evalf(30))
        assert net(complex(base), complex(halves / 2)).item() == pytest.approx(exact, rel=1e-13, abs=1e-15)


def test_the_slope_of_a_power_on_an_axis_leaves_the_axis():
    z, w = sp.symbols("z w")
    points = [(-3 + 0j, 3.0), (-3 + 0j, 0.5), (2j, -2.0), (2j, 1.0)]
    base, exponent = (
        column.requires_grad_() for column in map(torch.from_numpy, map(np.array, zip(*points, strict=True)))
    )
    net = symnet.compile(z**w, [z, w], domain="complex")
    assert torch.autograd.gradcheck(lambda e: net(base.detach(), e), exponent, check_forward_ad=True)
    slope = symnet.compile(sp.Derivative(z**w, w), [z, w], domain="complex")(base, exponent)
    torch.testing.assert_close(slope, base**exponent * base.log(), rtol=1e-13, atol=0)


@on_all_backends
def test_a_symbolic_power_of_one_is_its_base(backend):
    net = using(backend, symnet.compile("z^w", ["z", "w"], domain="complex"))
    bases = torch.tensor([0.1218 - 2.2409j, -3, 1e200j, -1e-9 + 7e9j], dtype=torch.complex128)
    assert torch.equal(net(bases, 1), bases)


@on_all_backends
def test_the_gradient_of_a_square_does_not_overflow_before_it_has_to(backend):
    u, v = sp.symbols("u v")
    expr = v * sp.exp(u**-2)
    net = using(backend, symnet.compile(expr, domain="complex"))
    assert_matches_sympy(net, expr, [(1e62 + 1e50j, 1 + 1.7e308j)], domain="complex")


@on_all_backends
@pytest.mark.parametrize(("function", "turn"), [(sp.atanh, 1), (sp.atan, 1j)])
def test_values_and_slopes_right_beside_a_branch_point(backend, function, turn):
    net = using(backend, symnet.compile(function(sp.Symbol("z")), domain="complex"))
    for side, gap in itertools.product((1, -1), (1e-207, -1e-160, 1e-9, 0.49, 0.51)):
        w = complex(side, gap)
        at = torch.tensor(turn * w, dtype=torch.complex128, requires_grad=True)
        with mp.workdps(600):
            exact = complex(turn * mp.atanh(w))
        assert net(at).item() == pytest.approx(exact, rel=1e-15)
        slope = torch.autograd.grad(net(at).real, at)[0].item().conjugate()
        assert slope == pytest.approx(1 / (1 - w) / (1 + w), rel=1e-14)
