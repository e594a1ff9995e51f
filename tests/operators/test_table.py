"""Every function of the operator table, in the real domain."""

import itertools
import math

import pytest
import sympy as sp
import torch
from hypothesis import given
from hypothesis import strategies as st

import symnet
from symnet.compiler.operators import OPERATORS
from tests.operators.cases import EPS, FEW, FUNCTIONS, SOME, column, covered
from tests.operators.reference import derivative_bound, derivatives, value_error

every_function = pytest.mark.parametrize("case", FUNCTIONS.values(), ids=FUNCTIONS)


def test_every_row_has_a_test():
    functions = {name for name, row in OPERATORS.items() if not row.is_structural}
    assert covered() == functions, "name the new row in tests/operators/cases.py"


@every_function
def test_values_are_within_the_stated_ulps(case):
    errors = []

    @SOME
    @given(st.tuples(*case.draws))
    def check(args):
        computed = case.net()(*args).item()
        errors.append(value_error(case, args, computed))
        assert (errors[-1] or 0) <= case.row.ulps, f"{args} {computed} is not {case.exact(*args)}"

    check()
    assert errors.count(None) < 0.75 * len(errors)


def by_autograd(net, args, position):
    """Three derivatives in reverse mode."""
    columns = [column(arg).requires_grad_(i == position) for i, arg in enumerate(args)]
    value = net(*columns)
    for _ in range(3):
        if value.requires_grad:
            [value] = torch.autograd.grad(value, columns[position], create_graph=True, materialize_grads=True)
        else:
            value = torch.zeros(())
        yield value.item()


@every_function
def test_derivatives_by_autograd_and_on_the_graph(case):
    on_graph = {
        position: symnet.compile(
            [sp.Derivative(case.expr, (case.symbols[position], n)) for n in (1, 2, 3)], case.symbols
        )
        for position in case.free
    }

    def check(orders, values):
        args, smooth = case.arguments(orders, values), 0
        for position in case.free:
            if case.name == "pow" and position == 0 and not args[0]:
                continue  # A documented limit: torch gives NaN for the higher derivatives of a whole power there.
            exact = derivatives(case, args, position)
            if exact is None or any(each.imag for each in exact):
                continue
            smooth += 1
            ways = {"autograd": by_autograd(case.net(), args, position), "graph": on_graph[position](*args).tolist()}
            for way, found in ways.items():
                for order, computed in enumerate(found, 1):
                    bound = derivative_bound(case, exact, order, args[position])
                    assert abs(computed - exact[order]) <= bound, (way, args, position, order, computed, exact[order])
        return smooth

    count = len(case.free)
    points = [(1.25, 0.0)] * (count == 2) + [(first, 0.625, 2.0)[:count] for first in (0.375, 0.0, -0.25, 1.5)]
    # mpmath is quick only for Riemann's own zeta.
    points = [(2.5, 1.0)] if case.name == "zeta" else points
    smooth = sum(check(orders, point) for orders in case.orders for point in points[: 2 if case.is_slow else None])
    assert smooth or case.name.startswith("hankel"), "no point was smooth"

    @FEW
    @given(st.sampled_from(case.orders), st.tuples(*[st.integers(-40, 40).map(lambda n: n / 8.125)] * count))
    def check_drawn(orders, values):
        check(orders, values)

    if not case.is_slow:
        check_drawn()


nan, inf = math.nan, math.inf
# Where the answer is not SymPy's, or SymPy has none.
DEPARTURES = {
    # The values on the way there are not real.
    **{(name, -inf): nan for name in ("acosh", "log", "log2", "log10", "log1p", "Chi")},
    **{("bessely", order, -inf): nan for order in (0, 1, -2.5)},
    **{(name, -2.5, 0): nan for name in ("hankel1", "hankel2")},
    ("besselj", -2.5, -inf): nan,
    ("elliptic_k", inf): nan,
    ("elliptic_f", 0.625, inf): nan,
    ("binomial", -inf, 0.625): nan,
    # There is no limit, or not SymPy's.
    ("digamma", -inf): nan,
    ("polygamma", 0, -inf): nan,
    ("airybiprime", -inf): nan,
    ("uppergamma", -0.75, 0): inf,
    ("zeta", inf, 0.625): inf,
    ("zeta", 0.625, inf): -inf,
    # SymPy's formula for a half-integer order gives NaN at these limits.
    ("expint", 2.5, 0): 2 / 3,
    ("expint", 2.5, inf): 0,
    ("lowergamma", 2.5, inf): math.gamma(2.5),
    # As in torch.
    ("arg", 0): 0,
    ("mod", 0.625, inf): 0.625,
    ("mod", 0.625, -inf): -inf,
}


def sympy_says(case, args):
    """A float; "pole"; or None, where SymPy leaves the call as it is or refuses it."""
    try:
        value = case.of(*(sp.Rational(arg) if math.isfinite(arg) else sp.S(arg) for arg in args))
        number = value if value.has(sp.AccumBounds, sp.oo, -sp.oo, sp.zoo) else value.evalf(30)
    except (ZeroDivisionError, ValueError):
        return None
    if number is sp.zoo:
        return "pole"
    if number.is_Number:
        return float(number)
    return nan if number.has(sp.AccumBounds, sp.I) and not number.has(sp.Function) else None


@every_function
def test_special_points(case):
    wrong = []
    points = filter(case.is_quick_at, (0.0, -0.0, 1.0, -1.0, -2.0, inf, -inf))
    for orders, position, point in itertools.product(case.orders, case.free, points):
        args = case.arguments(orders, [point if each == position else 0.625 for each in case.free])
        computed, key = case.net()(*args).item(), (case.name, *args)
        expected = DEPARTURES[key] if key in DEPARTURES else sympy_says(case, args)
        if expected == "pole":
            right = not math.isfinite(computed)
        else:
            tolerance = 4 * case.row.ulps * EPS
            right = expected is None or computed == pytest.approx(expected, rel=tolerance, abs=0, nan_ok=True)
        if not right:
            wrong.append((args, computed, expected))
    assert not wrong, str(wrong)


@every_function
def test_nan_stays_in_its_row(case):
    good = case.arguments(case.orders[0], (0.625, 0.25, 2.0)[: len(case.free)])
    for position in case.free[: 1 if case.name == "heaviside" else None]:
        columns = [column([arg, math.nan if i == position else arg]) for i, arg in enumerate(good)]
        result = case.net()(*columns)
        assert result[1].isnan()
        torch.testing.assert_close(result[0], case.net()(*good), rtol=2.0**-50, atol=0, equal_nan=True)


@every_function
def test_float32_meta_and_empty(case):
    args = case.arguments(case.orders[0], (0.625, 0.25, 2.0)[: len(case.free)])
    narrow = case.net()(*(column([arg], torch.float32) for arg in args))
    torch.testing.assert_close(narrow, case.net()(*args).float()[None], rtol=1e-6, atol=0, equal_nan=True)
    assert case.net()(*(torch.empty(3, 2, device="meta") for _ in args)).shape == (3, 2)
    assert case.net()(*(torch.empty(0, 2) for _ in args)).shape == (0, 2)


def test_hypot_is_exported_in_a_form_that_onnx_has():
    net, sides = FUNCTIONS["hypot"].net(), column([[3e200, 0, 1e-300, inf, -5], [4e200, 0, 1e-300, 1, 12]]).unbind()
    program = torch.export.export(net, tuple(side.clone() for side in sides))
    assert "hypot" not in str([node.target for node in program.graph.nodes])
    torch.testing.assert_close(program.module()(*sides), net(*sides), rtol=2 * EPS, atol=0)


@every_function
def test_to_sympy_and_text_give_the_function_back(case):
    expr = case.of(*case.arguments(map(sp.Rational, case.orders[0]), [case.symbols[i] for i in case.free]))
    assert symnet.compile(expr).to_sympy() == expr
    if case.row.sympy:
        for name in (case.row.sympy.__name__, *case.row.aliases):
            assert symnet.compile(f"{name}({', '.join(map(str, case.symbols))})").to_sympy() == case.expr


@every_function
def test_a_constant_call_equals_a_computed_one(case):
    args = case.arguments(case.orders[0], (0.625, 0.25, 2.0)[: len(case.free)])
    with sp.evaluate(False):
        closed = case.of(*map(sp.Rational, args))
    folded = symnet.compile(closed, domain="real")().item()
    assert (value_error(case, args, folded) or 0) <= max(case.row.ulps, 1)
