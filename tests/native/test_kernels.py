"""What the kernels compute: every operator, special values, branches and linear algebra."""

import itertools
import math

import mpmath
import pytest
import sympy as sp
import torch

import symnet
from symnet.compiler.operators import OPERATORS
from symnet.compiler.operators.c import SPECIAL_FUNCTIONS
from symnet.compiler.targets.c.templates import vector_form
from symnet.compiler.targets.c.toolchain import vector_symbol
from tests.exactness import assert_matches_sympy
from tests.native.agreement import assert_agree, both, ran_natively, random

x, y, z, k = sp.symbols("x y z k")
pytestmark = pytest.mark.usefixtures("no_torch_backward")

ORDINARY = [-37.5, -2.5, -1.25, -0.625, -1e-3, 1e-3, 0.375, 1.25, 3.5, 41.25]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.0, 1e-30, 1e30, -1e30, math.inf, -math.inf, math.nan]
FUNCTIONS = [
    row.sympy(*(x, y)[: row.arity - len(row.defaults)])
    for row in OPERATORS.values()
    if row.c and row.sympy and not row.is_condition and not SPECIAL_FUNCTIONS.needed_by(row.c)
]
POWERS = [x ** sp.Rational(text) for text in ("1/2", "-1/2", "3/2", "-5/2", "1/3", "2/3", "1/5", "-3", "40")]
BRANCHES = [
    sp.Piecewise((x, condition), (2 * y, True))
    for condition in (x < y, x >= y, sp.Eq(x, y), sp.Ne(x, y), (x > 0) & ~(y > 0), (x > 0) | (y > 0))
]


@pytest.fixture(scope="module")
def every_operator():
    expressions = [*FUNCTIONS, *POWERS, x**y, *BRANCHES]
    return expressions, both(expressions, [x, y], rewrite=False)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_every_operator_agrees_with_torch_at_special_values(every_operator, dtype):
    expressions, nets = every_operator
    points = torch.tensor(list(itertools.product(ORDINARY + SPECIAL, repeat=2)), dtype=dtype)
    native, reference = (net(*points.T).T for net in nets)
    for expression, found, expected in zip(expressions, native, reference, strict=True):
        # torch's vector remainder gives NaN once the quotient overflows.
        kept = (points[:, 0] / points[:, 1]).isfinite() | (not isinstance(expression, sp.Mod))
        wrong = ~torch.isclose(found, expected, 64 * torch.finfo(dtype).eps, torch.finfo(dtype).tiny, True) & kept
        assert not wrong.any(), (expression, points[wrong][:3], found[wrong][:3], expected[wrong][:3])


def test_every_operator_has_the_gradient_of_the_torch_code():
    # An input for each, so that one's NaN cannot hide another's fault.
    expressions = [*FUNCTIONS, *POWERS, x**y, *BRANCHES]
    xs, ys = (sp.symbols(f"{name}:{len(expressions)}") for name in "xy")
    nets = both([e.xreplace({x: a, y: b}) for e, a, b in zip(expressions, xs, ys, strict=True)], [xs, ys])
    points = torch.tensor(list(itertools.product(ORDINARY, repeat=2)), dtype=torch.float64)
    assert_agree(nets, *(column[:, None].repeat(1, len(expressions)) for column in points.T))


def test_values_and_gradients_are_within_the_error_bounds():
    expr = k * x**2 / y + sp.sqrt(y) * sp.sin(x) * sp.cos(x) - sp.exp(-x * y) + sp.log(y) * y ** sp.Rational(5, 2)
    points = [(0.75, value, 0.3 + abs(value)) for value in (-7.3, -1.1, 0.0, 0.4, 2.9)]
    net = symnet.compile(expr, [k, x, y]).fuse("native")
    for dtype in (torch.float64, torch.float32):
        assert_matches_sympy(net, expr, points, dtype=dtype)


def test_products_are_rounded_before_they_are_added():
    native, _ = both("x*y - z", rewrite=False)
    near_one = torch.full((20,), 1 + 2.0**-30, dtype=torch.float64)
    assert not native(near_one, near_one, near_one * near_one).any()


def test_a_row_has_the_same_bits_wherever_it_stands():
    native, _ = both("sin(x)*exp(x) + log(abs(x))")
    batch = random(531)
    whole = native(batch)
    for start, length in ((0, 1), (3, 7), (100, 18), (530, 1)):
        assert torch.equal(native(batch[start : start + length]), whole[start : start + length])
    assert torch.equal(native(batch[::2]), whole[::2])


def test_an_untaken_branch_puts_no_nan_in_a_gradient():
    shared = sp.log(k * x)
    expr = sp.Piecewise((shared * sp.sqrt(y), (x > 0) & (y > 0)), (shared**2, x > 0), (k * y, True))
    native, reference = both(expr + sp.sqrt(sp.Max(0, x - 2)), parameters={k: 1.5})
    a, b = (column.requires_grad_() for column in torch.cartesian_prod(*[torch.tensor([-1.0, 0, 3]).double()] * 2).T)
    assert all(g.isfinite().all() for g in torch.autograd.grad(native(a, b).sum(), (a, b, native.params["k"])))
    assert_agree((native, reference), a, b)


def test_gradients_at_kinks_follow_torch():
    kinks = [sp.atan2(x, y), sp.Abs(x), sp.Max(x, y), sp.Min(x, 0), sp.floor(x) * y, sp.sqrt(sp.Max(0, x - 1))]
    assert_agree(both(kinks), torch.zeros(1, dtype=torch.float64), torch.zeros(1, dtype=torch.float64))


def test_an_unused_result_sends_no_zero_back():
    native, _ = both({"root": sp.sqrt(x) * z, "line": 3 * x + y, "fixed": z}, [x, y, z])
    a, b, c = (torch.zeros(3, dtype=torch.float64, requires_grad=grad) for grad in (True, True, False))
    results = native(a, b, c)
    assert ran_natively(results["line"]) and not results["fixed"].requires_grad
    assert torch.autograd.grad(results["line"].sum(), a, retain_graph=True)[0].tolist() == [3, 3, 3]
    assert torch.autograd.grad(results["root"].sum(), (a, b), allow_unused=True)[1] is None


@pytest.mark.parametrize("dtype", [torch.complex128, torch.complex64, torch.float64])
def test_complex_domain(dtype):
    expr = [sp.exp(sp.I * x) * k / y, sp.Piecewise((sp.log(x), sp.re(y) > 0), (sp.sqrt(y), True))]
    assert_agree(both(expr, parameters={k: 1 + 2j}), random(21, dtype=dtype), random(21, dtype=dtype, seed=1))


def test_tuned_units_and_the_papers_library():
    assert_agree(both("2*x^2*y - 3*x/y", trainable="units"), random(9), random(9, seed=1))
    assert_agree(both("x*y + x", ops="paper"), random(9), random(9, seed=1))


def test_solve_and_determinant_pivot():
    a, b = sp.MatrixSymbol("A", 5, 5), sp.MatrixSymbol("b", 5, 1)
    matrices = random(11, 5, 5)
    matrices[0] = torch.eye(5).flip(0)
    matrices[1, 0, 0] = 1e-200
    assert_agree(both(a.inv() * b), matrices, random(11, 5, 1))
    assert_agree(both(sp.Determinant(a)), matrices)


def test_a_singular_matrix_has_determinant_zero_and_cofactors_for_slopes():
    native, _ = both(sp.Determinant(sp.MatrixSymbol("A", 5, 5)))
    singular = torch.diag(torch.tensor([0.0, 1, 2, 3, 4]).double()).requires_grad_()
    value = native(singular)
    slopes = torch.autograd.grad(value, singular)[0]
    assert value == 0 and slopes[0, 0] == 24 and slopes.count_nonzero() == 1


def test_a_long_formula_is_cut_into_functions():
    terms = [sp.Piecewise((sp.sin(n * x + k), x > sp.Rational(n, 50)), (sp.cos(n * k), True)) for n in range(1, 90)]
    assert_agree(both([sp.Add(*terms), terms[0], k, x, 2], parameters={k: 0.3}), random(50))


def test_many_results_that_are_the_same_in_every_row():
    assert_agree(both([x * y, *(k + n % 7 for n in range(1100)), x], parameters={k: 0.5}), random(9), random(9, seed=1))


def test_templates_become_vector_code_or_else_run_by_lane():
    for name in ("select", "max", "sign", "heaviside", "abs", "floor", "and", "not", "nan_if_negative"):
        assert not vector_form(OPERATORS[name].c, OPERATORS[name].arity, 8).declarations
    assert "by_lane" in vector_form(OPERATORS["mod"].c, 2, 8).expression
    assert (vector_symbol("tan", 1, 8) or "by_lane") in vector_form(OPERATORS["tan"].c, 1, 8).expression
    assert vector_form(OPERATORS["sin"].c, 1, 8).expression.startswith("v_sin")


def test_a_sine_and_a_cosine_computed_together_are_within_two_ulps():
    native, _ = both([sp.sin(x), sp.cos(x)])
    quarter_turns = (
        torch.cat([torch.arange(1.0, 300), torch.arange(63_000.0, 63_800)]).double() * math.pi / 2
    ).tolist()
    spread = (random(1500) * 10 ** (2 * random(1500, seed=1))).tolist()
    points = [*spread, *quarter_turns, 1e5, 99_999.99, -1e22, 1e300, 5e-324, 1e-200]
    results = native(torch.tensor(points, dtype=torch.float64))
    with mpmath.workprec(120):
        for point, pair in zip(points, results.tolist(), strict=True):
            for found, exact in zip(pair, (mpmath.sin(point), mpmath.cos(point)), strict=True):
                assert abs(found - exact) <= (2 if abs(point) < 1e5 else 4) * 2.0**-52 * abs(exact), point
    several, _ = both([f(member) for member in sp.symbols("a:g") for f in (sp.sin, sp.cos)], [sp.symbols("a:g")])
    assert torch.equal(
        several(torch.tensor(points[-700:], dtype=torch.float64).reshape(100, 7)).reshape(700, 2), results[-700:]
    )
    special = native(torch.tensor([-0.0, math.inf, math.nan, points[0]], dtype=torch.float64))
    assert special[0, 0].signbit() and special[1:3].isnan().all() and torch.equal(special[3], results[0])


@pytest.mark.parametrize("function", [sp.exp, sp.log, sp.sin, sp.tan, sp.tanh, sp.atan, sp.asinh, sp.erf, sp.erfc])
def test_the_c_librarys_functions_are_within_four_ulps(function, every_operator):
    expressions, (native, _) = every_operator
    points = random(200).abs() * 5
    results = native(points, points)[:, expressions.index(function(x))]
    with mpmath.workprec(120):
        for point, found in zip(points.tolist(), results.tolist(), strict=True):
            exact = getattr(mpmath, function.__name__)(point)
            assert abs(found - exact) <= 4 * 2.0**-52 * abs(exact), point
