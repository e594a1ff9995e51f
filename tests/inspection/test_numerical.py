"""The oracle's reference methods for integrals, long sums and solvers."""

import math

import pytest
import sympy as sp
import torch

import symnet
from symnet.inspection.oracle import Oracle, reference_method, values_of
from symnet.inspection.oracle.error_bounds import Reason
from symnet.inspection.oracle.precision import mp
from tests.exactness import assert_matches_sympy

x, y, t = sp.symbols("x y t")
n, k = sp.symbols("n k", integer=True)


def numbers(expr, inputs, point):
    [(value, gradient)] = Oracle(expr, inputs).at(point)
    return [value, *gradient]


@pytest.mark.parametrize(
    ("integral", "closed"),
    [
        (sp.Integral(sp.exp(-y * t**2), (t, 0, x)), sp.sqrt(sp.pi / y) * sp.erf(x * sp.sqrt(y)) / 2),
        (sp.Integral(1e-40 * x * sp.exp(-y * t) / sp.sqrt(t), (t, 0, sp.oo)), 1e-40 * x * sp.sqrt(sp.pi / y)),
        (sp.Integral(sp.cos(x * y), (x, 0, x)), sp.sin(x * y) / y),
        (sp.Integral(sp.Heaviside(t - x), (t, 0, 1)) * y, y * (1 - x)),
    ],
    ids=["limit", "singular and tiny", "shadowed", "jump"],
)
def test_integrals_and_their_derivatives(integral, closed):
    for found, exact in zip(*(numbers(each, [x, y], [0.7, 1.3]) for each in (integral, closed)), strict=True):
        assert abs(found.value - exact.value) <= 16 * found.bound < 1e-6 * abs(exact.value)


def test_an_integral_that_diverges_or_leaves_the_domain():
    assert Oracle(sp.Integral(x / t, (t, 0, 1)), [x], gradients=False).at([1.0])[0].value.reason is Reason.REACH
    assert mp.isnan(numbers(sp.Integral(sp.sqrt(t), (t, x, 1)), [x], [-1.0])[0].value)


@pytest.mark.parametrize("last", [7, 0, -1, -4])
def test_a_variable_limit_means_what_sympy_means(last):
    for series in (sp.Sum(x**k, (k, 0, n)), sp.Product(x + k, (k, 0, n))):
        closed = series.subs(n, last).doit()
        value, by_x, by_n = numbers(series, [x, n], [0.3, last])
        assert float(value.value) == pytest.approx(float(closed.subs(x, 0.3)), rel=1e-14)
        if isinstance(series, sp.Sum):
            assert float(by_x.value) == pytest.approx(float(closed.diff(x).subs(x, 0.3)), rel=1e-14)
        assert by_n.reason is not None
    assert Oracle(series, [x, n]).indices == {1}


@pytest.mark.parametrize("count", [600, 100_000])
def test_a_long_sum_finds_a_missing_term(count):
    series = sp.Sum(sp.sin(k * x) / k**2, (k, 1, count))

    def up_to(last):
        terms = torch.arange(1, last + 1, dtype=torch.float64)
        return lambda column: ((terms * column[:, None]).sin() / terms**2).sum(-1)

    assert_matches_sympy(up_to(count), series, [0.3], inputs=[x])
    with pytest.raises(AssertionError, match="off by more"):
        assert_matches_sympy(up_to(count - 1), series, [0.3], inputs=[x])


class FixedPoint(sp.Expr):
    """The value of `args[1]` at which it equals `args[0]`."""

    is_commutative = True

    @property
    def free_symbols(self):
        return self.args[0].free_symbols - {self.args[1]}


@reference_method(FixedPoint)
def _fixed_point(expr, operands, arithmetic):
    step = values_of(expr.args[0], [*operands, expr.args[1]], arithmetic)
    return lambda *values: (mp.findroot(lambda at: step(*values, at) - at, 0.5), 1e-10)


def test_a_solver_is_held_to_its_tolerance():
    expr = 2 * FixedPoint(x * sp.exp(-t), t)
    value, slope = numbers(expr, [x], [1.0])
    omega = float(sp.LambertW(1))
    assert float(value.value) == pytest.approx(2 * omega, rel=1e-15) and math.isclose(
        16 * value.bound, 2e-10, rel_tol=0.01
    )
    assert abs(slope.value - 2 * omega / (1 + omega)) <= 16 * slope.bound < 1e-7


def test_a_loop_is_verified_explained_and_drawn():
    net = symnet.compile(sp.Sum(x**k / k**2, (k, 1, n)))
    report = symnet.verify(net, {x: (0.1, 0.9), n: (1, 100_000)}, samples=2, beyond=False)
    assert report.ok and report.values.checked == report.points and report.reference == "source"
    [finding] = symnet.explain(net, {"x": 0.5, "n": [5, 2.5]}).findings
    assert finding.row == 1 and "Sum(" in finding.message and "why_nan" in finding.remedy
    assert "1 loop" in net._repr_svg_()
