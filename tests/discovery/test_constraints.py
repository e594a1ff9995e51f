import numpy as np
import pytest
import sympy as sp

import symnet

generator = np.random.default_rng(0)
x, z = generator.uniform(0.5, 4, (2, 60))
noise = generator.normal(1, 0.01, 60)
X, Z, Y = sp.symbols("x z y")
RISING = {"x": x, "z": z, "y": x / (1 + x) * z**2 * noise}


def discover(data, constraints, evaluations=1500, **options):
    return symnet.discover(data, "y", constraints=constraints, max_evaluations=evaluations, progress=False, **options)


def along(formula, low, high):
    return sp.lambdify(X, formula.expr)(grid := np.linspace(low, high, 20_001)) + 0 * grid


def test_a_value_at_a_point_holds_although_the_data_suggest_another():
    result = discover({"x": x, "y": (2 + 3 * x**2) * noise}, ["y(0) = 2.01", "subs(diff(y, x), x, 0) = 0"])
    for formula in (result, *result.front, *result.rivals):
        assert float(formula.expr.subs(X, 0)) == pytest.approx(2.01, rel=1e-6)
        assert float(formula.expr.diff(X).subs(X, 0)) == pytest.approx(0, abs=1e-6)
    assert result.predict({"x": [10]}) == pytest.approx([302], rel=0.01)


def test_a_sign_holds_between_the_rows():
    # The parabola through the rows dips below 0 in the gap between them.
    ends = np.append(np.linspace(0, 1, 15), np.linspace(3, 4, 15))
    data = {"x": ends, "y": (ends - 2) ** 2 - 0.3 + generator.normal(0, 0.02, 30)}
    assert along(symnet.discover(data, "y", max_evaluations=750), 0, 4).min() < -0.1
    result = discover(data, Y >= 0)
    assert min(along(formula, 0, 4).min() for formula in (result, *result.front, *result.rivals)) > -1e-6
    assert result.loss < 0.01


def test_a_slope_holds_over_a_wider_range():
    data = {"x": x, "y": (x - x**2 / 9) * noise}
    result = discover(data, sp.Derivative(Y, X) >= 0, 4000, ranges={"x": (0.1, 20)})
    assert np.diff(along(result, 0.1, 20)).min() > -1e-9 and result.loss < 0.003


def test_a_limit_decides_what_the_data_cannot():
    early = x / 10
    result = discover({"x": early, "y": (1 - np.exp(-early)) * noise**3}, "limit(y, x, oo) = 1", 2500)
    assert result.predict({"x": [1e9]}) == pytest.approx([1]) and result.status == "consistent"


def test_values_that_are_pinned_steer_the_search_and_have_no_error():
    t = np.linspace(1, 50, 30)
    data = {"x": t, "y": 20 + 60 * np.exp(-t / 40) + np.random.default_rng(0).normal(0, 0.3, 30)}
    result = discover(data, ["limit(y, x, oo) = 20", "y(0) = 80"], 3500)
    low, high = result.band({"x": [0, 1e6, 30]})
    assert [*low[:2], *high[:2]] == pytest.approx([80, 20, 80, 20], abs=1e-3) and high[2] - low[2] > 0.1


def test_a_pole_breaks_a_slope():
    ends = np.append(np.linspace(0, 4, 20), np.linspace(6, 10, 20))
    result = discover({"x": ends, "y": noise[:40] / (5 - ends)}, "diff(y, x) >= 0", 1000)
    assert np.diff(along(result, 0, 10)).min() > -1e-9 and result.status == "approximate"


def test_a_true_constraint_is_not_blamed_when_the_search_falls_short():
    grid = np.linspace(0, 10, 100)
    steps = 1 / (1 + np.exp(7.5 - 3 * grid)) + 2 / (1 + np.exp(28 - 4 * grid))
    result = discover({"x": grid, "y": steps + np.random.default_rng(0).normal(0, 0.03, 100)}, "diff(y, x) >= 0", 1000)
    assert "contradict" not in result.message and result.functions == result.params == {}


def test_constraints_settle_what_a_form_leaves_open():
    result = discover(RISING, ["g(2) = 1", "f(u) >= 0", "diff(f, x, 2) <= 0"], 2500, form="f(x)*g(z)")
    assert float(result.functions["g"](2)) == pytest.approx(1) and "leaves open" not in result.message
    assert float(result.functions["f"](9)) == pytest.approx(3.6, rel=0.01)


def test_a_parameter_can_be_constrained():
    result = discover(RISING, "p <= 1.999", 800, form="f(x)*z^p")
    assert result.params["p"] == pytest.approx(1.999, abs=1e-4) and result.params["p"] <= 1.999
    assert "contradict the constraint 'p <= 1.5'" in discover(RISING, "p <= 1.5", 800, form="f(x)*z^p").message


def test_with_physical_units():
    data = {"L": x, "g": 9.81, "a": z, "y": np.sqrt(x / 9.81) * (6 + z) * noise}
    result = discover(data, "subs(y, a, 0) = 6.02*sqrt(L/g)", units={"L": "m", "g": "m/s^2", "a": "", "y": "s"})
    assert result.predict({"L": [4], "g": [1], "a": [0]}) == pytest.approx([12.04], rel=1e-6)


def test_a_probability():
    dose = np.linspace(0, 10, 200)
    cured = np.random.default_rng(1).random(200) < 1 / (1 + np.exp(4 - dose))
    result = discover({"x": dose, "y": cured}, ["y(4) = 0.5", "diff(y, x) >= 0"], 800)
    assert result.predict({"x": [4, 6]}) == pytest.approx([0.5, 0.88], abs=0.08)
    assert result.predict({"x": [4]}) == pytest.approx([0.5], abs=1e-6)


def test_the_data_can_contradict_a_constraint():
    result = discover(RISING, ["y >= 0", "diff(y, x) <= 0"], form="f(x)*z^2")
    assert result.status == "approximate" and "the data contradict the constraint 'diff(y, x) <= 0':" in result.message
    assert np.diff(result.predict({"x": np.linspace(x.min(), x.max(), 999), "z": np.ones(999)})).max() < 1e-9


@pytest.mark.parametrize(
    ("constraints", "message"),
    [
        (["y >= 1", "f(x) <= 9", "y <= 0"], "the constraints 'y >= 1' and 'y <= 0' contradict each other"),
        (["diff(y, x) > 0", "diff(y, x) < 0"], "contradict each other"),
        (["f(1) = 1", "f(2) = 0", "diff(f, x) >= 0"], r"'f\(2\) = 0' and 'diff\(f, x\) >= 0' contradict"),
        ("q >= 0", "must speak of one of f, y"),
        ("y >= q", "reads 'q', which is not in the formula"),
        ("diff(y, w) >= 0", "does not depend on w"),
        ("y(0) = 0", r"takes the arguments y\(x, z\)"),
        ("h(x) > 0", "calls 'h', but it can only speak of f, y"),
        ("y + 1", "no equation or inequality"),
        (sp.diff(Y, X) >= 0, "already evaluated"),
    ],
)
def test_a_bad_constraint_is_named(constraints, message):
    with pytest.raises(symnet.SymnetError, match=message):
        discover(RISING, constraints, 300, form="f(x)*z^2")


@pytest.mark.parametrize(
    ("constraints", "ranges", "message"),
    [
        (None, {"x": (0, 1)}, "Give constraints too"),
        ("y >= 0", {"t": (0, 1)}, "ranges names 't'"),
        ("y >= 0", {"x": (0, np.inf)}, "two finite numbers"),
    ],
)
def test_bad_ranges_are_named(constraints, ranges, message):
    with pytest.raises(ValueError, match=message):
        discover(RISING, constraints, ranges=ranges)
