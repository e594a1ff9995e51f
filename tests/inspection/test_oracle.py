"""The oracle against plain evalf and sympy.diff, and the checker against planted faults."""

import math

import pytest
import sympy as sp
import torch
from mpmath import mp
from sympy.codegen import cfunctions

import symnet
from symnet.inspection.oracle import Oracle
from symnet.inspection.oracle.error_bounds import Reason
from symnet.inspection.oracle.functions import without_c99
from tests.exactness import assert_matches_sympy

x, y = sp.symbols("x y", real=True)
z = sp.Symbol("z")
n = sp.Symbol("n", integer=True)
EPS = 2.0**-52


def answer(expr, *point, inputs=(x, y), **options):
    [only] = Oracle(expr, inputs[: len(point)], **options).at(point)
    return only


def assert_equals_evalf(exact, expr, values):
    expected = without_c99(expr).xreplace(values).evalf(40)._to_mpmath(150)
    with mp.workprec(150):
        assert abs(exact.value - expected) <= abs(expected) * 2.0**-58 + 1e-35


UNARY = [sp.exp, sp.log, sp.sin, sp.tan, sp.sec, sp.asin, sp.acot, sp.tanh, sp.atanh, sp.acsch, sp.sinc, sp.Abs, sp.erf]
UNARY += [sp.erfinv, sp.gamma, sp.factorial, sp.LambertW, sp.airyai, sp.Ei, sp.fresnels, sp.elliptic_k]
UNARY += [cfunctions.log1p, cfunctions.expm1, cfunctions.log2, cfunctions.Cbrt]
FORMULAS = [function(x * y) for function in UNARY] + [
    x**y - x**-3 * y ** sp.Rational(2, 3) + x**0.1,
    sp.pi * x / (y + sp.E) / 3,
    sp.atan2(y, -x) + sp.besselj(2, x) + sp.beta(x, y) + sp.polygamma(1, x) + sp.uppergamma(2.5, x),
    cfunctions.hypot(x, y) + sp.hyper([1, 2], [3], x),
    sp.Max(x, y**2, 0) * sp.Min(x, y),
    sp.Piecewise((sp.log(-x), (x < 0) | (y > 5)), (x * y, sp.Xor(x > 0, y < 0)), (7, True)),
]


@pytest.mark.parametrize("expr", FORMULAS, ids=str)
def test_values_and_gradients_are_sympys(expr):
    values = {x: sp.Rational(0.3), y: sp.Rational(1.7)}
    found = answer(expr, 0.3, 1.7)
    assert_equals_evalf(found.value, expr.xreplace({f: sp.Rational(f) for f in expr.atoms(sp.Float)}), values)
    for exact, symbol in zip(found.gradient, (x, y), strict=True):
        assert_equals_evalf(
            exact, expr.xreplace({f: sp.Rational(f) for f in expr.atoms(sp.Float)}).diff(symbol), values
        )
        assert exact.bound <= 1e-12 * (1 + abs(exact.value))


@pytest.mark.parametrize("point", [0.5 - 2j, -3 + 0.25j])
@pytest.mark.parametrize(
    "expr",
    [sp.sqrt(z) * sp.log(z), z**z, sp.asin(z), sp.Abs(z**2 + 1) * z, sp.conjugate(sp.exp(z) + z) * sp.im(z)],
    ids=str,
)
def test_complex_derivatives_along_both_axes(expr, point):
    values = {x: sp.Rational(point.real), y: sp.Rational(point.imag)}
    in_parts = expr.subs(z, x + sp.I * y)
    found = answer(expr, point, inputs=[z], domain="complex")
    for exact, expected in zip(
        (found.value, *found.gradient), (in_parts, in_parts.diff(x), in_parts.diff(y)), strict=True
    ):
        assert_equals_evalf(exact, expected, values)


def test_a_real_operand_may_lie_on_a_cut_and_a_complex_one_may_not():
    assert complex(answer(sp.sqrt(x * y - 10), 2.0, 3.0, domain="complex").value.value) == 2j
    assert complex(answer(sp.log(z), complex(-1, -0.0), inputs=[z], domain="complex").value.value) == math.pi * 1j
    assert answer(sp.sqrt(z**4), 1 + 1j, inputs=[z], domain="complex").value.reason is Reason.SINGULARITY


def test_a_base_that_may_be_zero_has_no_bound_however_small_its_exponent():
    assert answer((3 * x - 1) ** y, 1 / 3, -1e-88, domain="complex").value.reason is Reason.SINGULARITY


def test_derivatives_that_sympy_leaves_unevaluated():
    found = answer(sp.Mod(x, y) + sp.floor(x) * y, 7.5, 2.0)
    assert [float(exact.value) for exact in found.gradient] == [1, -3 + 7]


def test_structure_needs_no_case_of_its_own():
    q = sp.Function("q")(x)
    table = sp.IndexedBase("A")
    formula = {
        "matrix": sp.Matrix([[q, 2], [table[1], sp.Derivative(y**3, y)]]),
        "list": [sp.Sum(y**n / n, (n, 1, 2)), sp.CRootOf(z**3 - 8 * z + 1, 0).evalf(30) * 0, y > 1],
    }
    found = Oracle(formula, [q, table[1], "y"]).at([5.0, 6.0, 2.0])
    assert [float(each.value.value) for each in found] == [5, 2, 6, 12, 4, 0, 1]
    with pytest.raises(symnet.SymnetError, match="no value for q"):
        Oracle(q, [x])


def test_a_determinant_is_bounded_as_elimination_rounds_it():
    found = answer(sp.Determinant(sp.ImmutableMatrix([[x, 1, 2], [1e-9, y, 0], [3, 1, 1]])), 5.0, 7.0)
    exact = sp.Matrix([[x, 1, 2], [sp.Rational(1e-9), y, 0], [3, 1, 1]]).det()
    for number, expected in zip((found.value, *found.gradient), (exact, exact.diff(x), exact.diff(y)), strict=True):
        assert_equals_evalf(number, expected, {x: sp.S(5), y: sp.S(7)})
    assert answer(sp.Determinant(sp.ImmutableMatrix([[x, 1], [1, 0]])), 1e9).value.bound > 1e8 * EPS


def test_complex_inverse_functions_keep_their_digits_near_zero():
    found = answer(sp.asin(z), 1e-60 + 2e-60j, inputs=[z], domain="complex")
    assert complex(found.value.value) == 1e-60 + 2e-60j


def test_functions_that_mpmath_or_evalf_get_wrong():
    for function in (sp.jn(2, x), sp.yn(2, x)):
        assert_equals_evalf(answer(function, -1.5).value, sp.expand_func(function), {x: sp.Rational(-1.5)})
    found = answer(sp.atan2(z, y), 1 + 2j, 3.0, inputs=[z, y], domain="complex")
    assert_equals_evalf(found.value, sp.atan(z / 3), {z: 1 + 2 * sp.I})


def test_depth_and_sharing():
    expr = x
    for _ in range(3000):
        expr = sp.Mul(sp.S.Half, sp.Add(expr, expr, evaluate=False), evaluate=False)
    found = answer(expr, 3.0)
    assert (found.value.value, found.gradient[0].value) == (3, 1)


@pytest.mark.parametrize(
    ("expr", "point", "expected"),
    [
        (sp.sqrt(x + 1) - sp.sqrt(x), 1e300, 5e-151),
        ((1 - sp.cos(x)) / x**2, 1e-200, 0.5),
        (sp.log(1 + sp.exp(x)), 1e5, 1e5),
        (1 / (sp.exp(x) - 1), 2.0**-200, 2.0**200),
        (sp.sin(sp.pi * x), 3.0, 0),
    ],
    ids=str,
)
def test_precision_adapts(expr, point, expected):
    assert float(answer(expr, point).value.value) == pytest.approx(expected, rel=EPS, abs=0)


def test_the_bound_is_the_documented_one():
    assert answer(-x, 3.0).value.bound == 0
    assert answer(x * y, 3.0, 5.0).value.bound == 15 * EPS
    assert answer(x - y, 3.0, 5.0).value.bound == 8 * EPS
    assert float(answer(x / 3, 6.0).value.bound) == pytest.approx(2 * 2 * EPS, rel=1e-12, abs=0)
    assert answer(x * y, 3.0, 5.0, dtype=torch.float32).value.bound == 15 * 2.0**-23
    carried = answer(sp.exp(x * y), 20.0, 5.0).value
    assert 100 < carried.bound / carried.value / EPS < 105
    assert 0 < answer((x - y) ** 2, 1.0, 1.0).value.bound < 100 * EPS**2


@pytest.mark.parametrize(
    ("expr", "point", "reason"),
    [
        (sp.exp(x) / y, (800.0, 1e300), Reason.OVERFLOW),
        (x * y, (1e-200, 1e-200), Reason.UNDERFLOW),
        (y / x, (0.0, 1.0), Reason.POLE),
        (sp.log(x) + y, (0.0, 1.0), Reason.POLE),
        (sp.gamma(x) + y, (-2.0, 1.0), Reason.POLE),
        (sp.atan2(x, y), (0.0, 0.0), Reason.UNDEFINED),
        (sp.polygamma(1, x) + y, (-1e12 - 0.5, 1.0), Reason.REACH),
        (sp.Mod(x, y), (0.3, 0.0), Reason.UNDEFINED),
        (x + y, (math.inf, 1.0), Reason.INFINITY),
        (1 / (x * y - 1), (3.0, 1 / 3), Reason.SINGULARITY),
        (sp.sqrt(x * y - 1), (3.0, 1 / 3), Reason.SINGULARITY),
        (sp.floor(x * y), (3.0, 1 / 3), Reason.SINGULARITY),
        (sp.sign(x - y), (3.0, 3.0), Reason.SINGULARITY),
        (sp.tan(sp.pi * x * y), (0.25, 2.0), Reason.SINGULARITY),
        (sp.sin(x * y), (1e20, 3.0), Reason.SINGULARITY),
        (sp.Piecewise((1, x * y < 1), (2, True)), (3.0, 1 / 3), Reason.CONDITION),
    ],
    ids=str,
)
def test_it_says_when_no_bound_exists(expr, point, reason):
    assert answer(expr, *point).value.reason is reason


def test_kinks_have_values_and_no_gradients():
    for expr in (sp.Max(x, y), sp.Abs(x - y), sp.floor(x) + y):
        found = answer(expr, 2.0, 2.0)
        assert found.value.reason is None
        assert found.gradient[0].reason is not None
    assert answer(sp.floor(x), 1e100).gradient[0].reason is Reason.KINK


def test_nan_and_branches_not_taken():
    assert mp.isnan(answer(sp.Abs(sp.log(x) + y), -1.0, 1.0).value.value)
    assert mp.isnan(answer(sp.Piecewise((1, x > 0)), -1.0).value.value)
    for expr in (sp.sqrt(sp.Max(0, x)), sp.Piecewise((1 / sp.sqrt(x + 1), x > 0), (0, True))):
        assert answer(expr, -1.0) == ((0, 0, None), ((0, 0, None),))


class WrongSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        return value.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


POINTS = [(0.5, 2.0), (-3.0, 1e-5), (1e-3, 7.0), (2.0, -1.0)]


def test_the_checker_passes_a_right_function():
    values, derivatives = assert_matches_sympy(
        lambda a, b: a.sin() * b.sqrt(), sp.sin(x) * sp.sqrt(y), POINTS, inputs=[x, y]
    )
    assert (len(values.checked), len(derivatives.checked)) == (4, 6)


@pytest.mark.parametrize(
    ("planted", "complaint"),
    [
        (lambda a, b: a.sin() * b.sqrt() * (1 + 1e-13), "value"),
        (lambda a, b: a.sin() * b.abs().sqrt(), "not .nan"),
        (lambda a, b: (a.sin() * b.sqrt()).where(a > 0, math.nan), "is nan"),
        (lambda a, b: a.float().sin() * b.sqrt(), "value"),
        (lambda a, b: WrongSlope.apply(a) * b.sqrt(), "derivative 0"),
        (lambda a, b: a.sin() * b.detach().sqrt(), "derivative 1"),
        (lambda a, b: torch.stack([a.sin() * b.sqrt()] * 2, -1), "2 outputs"),
    ],
)
def test_the_checker_finds_planted_faults(planted, complaint):
    with pytest.raises((AssertionError, symnet.SymnetError), match=complaint):
        assert_matches_sympy(planted, sp.sin(x) * sp.sqrt(y), POINTS, inputs=[x, y])


def test_the_checker_finds_a_conjugated_gradient_and_a_wrong_branch():
    points = [1 + 2j, complex(-4, -0.0)]
    assert_matches_sympy(lambda a: (a + 0j).sqrt(), sp.sqrt(z), points, inputs=[z], domain="complex")
    for planted in (torch.sqrt, lambda a: (a + 0j).detach().sqrt() + ((a - a.detach()).conj() / 2 / (a + 0j).sqrt())):
        with pytest.raises(AssertionError):
            assert_matches_sympy(planted, sp.sqrt(z), points, inputs=[z], domain="complex")


def test_a_check_of_nothing_does_not_pass():
    with pytest.raises(AssertionError, match="1 points have no finite bound"):
        assert_matches_sympy(torch.exp, sp.exp(x), [1000.0], inputs=[x])


def test_a_complex_value_whose_parts_are_far_apart_is_quick():
    exact = answer(sp.log(sp.tan(x)), 1 + 1e12j, domain="complex").value
    assert complex(exact.value) == pytest.approx(complex(sp.log(sp.I)), abs=1e-30)
