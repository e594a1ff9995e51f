import math

import pytest
import sympy as sp
from sympy import stats

import symnet
from tests.backends import assert_same, doubles
from tests.sympy_outputs.comparing import assert_agrees

x, a, t = sp.symbols("x a t")
k = sp.Symbol("k", integer=True)
sigma = sp.Symbol("sigma", positive=True)
HALF_TURN, THIRD = sp.exp_polar(sp.I * sp.pi), sp.Rational(1, 3)


def test_densities_and_distribution_functions():
    normal = stats.Normal("X", 1, sigma)
    assert symnet.compile(stats.density(normal))(1, 2).item() == pytest.approx((8 * math.pi) ** -0.5, rel=1e-15)
    assert symnet.compile(stats.cdf(normal))(1, 2).item() == 0.5
    assert symnet.compile(stats.cdf(normal), parameters={sigma: 2})(1).item() == 0.5
    assert_same(symnet.compile(stats.density(stats.Die("D")))(doubles(0, 2, 2.5, 7)), [0, 1 / 6, 0, 0])
    assert symnet.compile(normal**2 + x)(X=3, x=1).item() == 10


@pytest.mark.parametrize(
    "members",
    [
        sp.Interval.Lopen(0, a),
        sp.Union(sp.Interval.open(0, 1), sp.FiniteSet(3, a)),
        sp.Complement(sp.Reals, sp.FiniteSet(a)),
        sp.Intersection(sp.Integers, sp.Interval(a, 5), evaluate=False),
        sp.ConditionSet(t, t**2 > 2, sp.Integers),
        sp.Naturals,
        sp.Range(0, 10, 3),
    ],
    ids=range(7),
)
def test_membership(members):
    points = [-3, 0, 0.5, 1, 2, 3]
    expected = [float(bool(members.xreplace({a: sp.S(2)}).contains(sp.Rational(point)))) for point in points]
    assert symnet.compile(sp.Contains(x, members, evaluate=False), [x, a])(points, 2).tolist() == expected


@pytest.mark.parametrize(
    "name", ["positive", "negative", "nonnegative", "nonpositive", "nonzero", "integer", "even", "odd"]
)
def test_predicates(name):
    predicate, points = getattr(sp.Q, name), [-3, 0, 0.5, 2]
    expected = [float(sp.ask(predicate(sp.Rational(point)))) for point in points]
    assert symnet.compile(sp.Piecewise((1, predicate(x)), (0, True)))(points).tolist() == expected


def test_solutions_that_hold_for_some_inputs():
    for domain in ("real", "complex"):
        roots = symnet.compile(sp.solveset(t**2 - a, t, sp.Reals), domain=domain)([4, -4]).real
        assert sorted(roots[0].tolist()) == [-2, 2] and roots[1].isnan().all()
    assert_same(symnet.compile(sp.Complement(sp.FiniteSet(a), sp.FiniteSet(x)))([1, 2], 2), [[1], [math.nan]])
    assert symnet.compile(sp.EmptySet)().shape == (0,)


@pytest.mark.parametrize(
    "expr",
    [
        sp.RootSum(t**3 + t + 1, sp.Lambda(t, t * sp.log(x - t))),
        sp.solve(t**3 + x * t + 1, t),
        sp.hyper([THIRD, 1], [4 * THIRD], x**3 * HALF_TURN),
        sp.Ei(x * HALF_TURN),
        sp.lerchphi(x / 2 * HALF_TURN, 2, THIRD),
        sp.lowergamma(THIRD, x**2 * HALF_TURN),
        (x * sp.exp_polar(2 * sp.I * sp.pi)) ** THIRD,
        sp.polar_lift(x) ** THIRD,
        sp.meijerg([[1], []], [[sp.S.Half], [0]], x**2),
    ],
    ids=range(9),
)
def test_what_integrate_and_solve_leave(expr):
    assert_agrees(expr, [x], [(0.375,), (-0.625,), (1.75,)], domain="complex")


def test_polar_numbers_keep_count_of_their_turns():
    wound = x * sp.exp_polar(3 * sp.I * sp.pi)
    assert symnet.compile(sp.log(wound))(2).item() == pytest.approx(complex(math.log(2), 3 * math.pi), rel=1e-15)
    assert symnet.compile(HALF_TURN * x).domain == "real"
    angle = sp.periodic_argument(sp.polar_lift(x) ** 3, 4 * sp.pi, evaluate=False)
    assert symnet.compile(angle)(-1).item() == pytest.approx(-math.pi, rel=1e-15)
    with pytest.raises(symnet.SymnetError, match="principal branch"):
        symnet.compile(sp.Ci(wound, evaluate=False))


def test_cse_may_lift_a_term_out_of_its_sum():
    total = sp.Sum((x + k) ** 2 + sp.sin(x + k), (k, 0, 2))
    assert sp.cse([total])[0] and symnet.compile(sp.cse([total])).inputs == (x,)
    assert_agrees(sp.cse([total + k]), [k, x], [(7, 0.5)], expected=total.doit() + k)


@pytest.mark.parametrize(
    ("expr", "remedy"),
    [
        (sp.Interval(0, a), "Interval.*Contains"),
        (sp.RootSum(t**3 + a * t + 1, sp.Lambda(t, sp.log(x - t)), t), "Substitute numbers"),
        (sp.SeqFormula(k**2, (k, 0, 3)), "slice"),
        (sp.Quaternion(x, a, 1, 1), "to_Matrix"),
        (stats.Expectation(stats.PoissonProcess("N", sigma)(2)), r"Expectation.*doit\(\)"),
        (sp.bell(10**9, evaluate=False), "bell"),
    ],
    ids=range(6),
)
def test_the_rest_is_refused_with_a_remedy(expr, remedy):
    with pytest.raises(symnet.SymnetError, match=remedy):
        symnet.compile(expr)
