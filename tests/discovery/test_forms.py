import json
import pickle

import numpy as np
import pandas as pd
import pytest
import sympy as sp
from scipy import optimize, special

import symnet
from benchmarks.forms.__main__ import is_right
from benchmarks.forms.cases import CASES
from symnet.regression.forms.search import FormSearch

generator = np.random.default_rng(0)
x, z, w = generator.uniform(0.5, 4, (3, 150))
noise = generator.normal(1, 0.01, 150)
X, Z, W, U = sp.symbols("x z w u")
PRODUCT = {"x": x, "z": z, "w": w, "y": (x / (1 + x) * z**2 + 0.3 * w**2) * noise}


def discover(data, target="y", evaluations=2000, **options):
    return symnet.discover(data, target, max_evaluations=evaluations, progress=False, **options)


def values(function, *points):
    return sp.lambdify(function.variables, function.expr)(*points)


@pytest.fixture(scope="module")
def product():
    return discover(PRODUCT, form="f(x)*g(z) + c*w^2", evaluations=3000)


def test_a_product_of_unknowns_with_a_parameter(product):
    scale = product.functions["f"].expr.as_coeff_Mul()[0]
    assert scale == pytest.approx(1, abs=0.005)
    assert product.functions == {"f": sp.Lambda(X, scale * X / (1 + X)), "g": sp.Lambda(Z, Z**2)}
    assert product.expr == scale * X * Z**2 / (1 + X) + product.params["c"] * W**2
    assert product.status == "consistent" and product.noise == pytest.approx(0.01, rel=0.15)
    assert "how a scale is shared between f and g" in product.message and "offset" not in product.message
    assert product.ranges["f"] == {X: pytest.approx((x.min(), x.max()))}


def test_the_error_of_a_parameter_is_that_of_a_fit(product):
    known = symnet.fit("a*x/(1 + x)*z^2 + c*w^2", PRODUCT, "y", weights=product.predict(PRODUCT) ** -2.0)
    assert product.params["c"] == pytest.approx(known.params["c"], abs=0.3 * known.stderr["c"])
    assert product.stderr["c"] == pytest.approx(known.stderr["c"], rel=0.05)


def test_the_result_does_what_any_discovery_does(product, tmp_path):
    expected = float(product.functions["f"](2)) * 9 + product.params["c"]
    copied = pickle.loads(pickle.dumps(product))
    assert copied.predict({"x": [2], "z": [3], "w": [1]}) == pytest.approx([expected])
    assert copied.functions == product.functions and "tested for x from" in repr(copied)
    assert product.net(x=2.0, z=3.0, w=1.0).item() == pytest.approx(expected)
    assert product.residuals == pytest.approx(PRODUCT["y"] - product.predict(PRODUCT))
    low, high = product.band(kind="prediction")
    assert 0.9 < np.mean((low < PRODUCT["y"]) & (PRODUCT["y"] < high)) < 0.995
    assert product.front[-1].functions.keys() == {"f", "g"} and product.front[0].loss > product.loss
    assert "f, as the data imply it" in [axes.get_ylabel() for axes in product.plot(tmp_path / "fit.png").axes]
    assert "standard error" in product._repr_html_() and "frac" in product.latex()


def test_a_search_goes_on_from_an_earlier_result(product):
    stored = json.loads(json.dumps(product.to_dict()))
    again = discover(PRODUCT, form="f(x)*g(z) + c*w^2", start=stored, evaluations=1)
    assert again.predict(PRODUCT) == pytest.approx(product.predict(PRODUCT), rel=1e-4)
    with pytest.raises(ValueError, match="start names 'h', which is not in the form"):
        discover(PRODUCT, form="f(x)*g(z)", start={"h": "x"})


def test_data_with_no_noise_give_exact_numbers():
    result = discover({"x": x, "z": z, "y": 2 * np.exp(-x) + z**2 / 3}, form="y = f(x) + g(z)", evaluations=6000)
    assert (result.status, result.expr) == ("exact", 2 * sp.exp(-X) + Z**2 / 3)
    assert "how an offset is shared between f and g" in result.message


def test_an_unknown_that_is_used_twice():
    result = discover({"x": x, "z": z, "y": (x**3 - z**3) * noise}, form="f(x) - f(z)")
    assert values(result.functions["f"], 2.0) == pytest.approx(8, rel=0.01) and result.complexity <= 5


def test_a_parameter_in_an_argument_in_sympy():
    f, speed = sp.Function("f"), sp.Symbol("c", positive=True)
    result = discover({"x": x, "z": z, "y": np.exp(-((x - 0.8 * z) ** 2) / 2) * noise}, form=f(X - speed * Z))
    assert result.params["c"] == pytest.approx(0.8, abs=4 * result.stderr["c"]) and result.stderr["c"] < 0.002
    assert values(result.functions["f"], 3.5) == pytest.approx(np.exp(-(3.5**2) / 2), rel=0.02)
    assert result.functions["f"].variables == (U,)


def test_an_unknown_inside_a_bessel_function():
    result = discover(
        {"x": x, "z": z, "y": z * special.j0(1.5 * x**2) * noise}, form="z*besselj(0, f(x))", evaluations=9000
    )
    assert values(result.functions["f"], 10.0) == pytest.approx(150, rel=0.005)


def test_a_phase_of_many_periods_has_no_spare_constant():
    t = np.linspace(0.01, 8, 250)
    wave = 2 * np.cos(0.8 * t**2) + np.random.default_rng(1).normal(0, 0.02, 250)
    result = discover({"t": t, "y": wave}, form="a*cos(f(t))")
    assert values(result.functions["f"], np.array([0, 20])) == pytest.approx([0, 320], rel=1e-3, abs=0.01)


def test_an_unknown_inside_a_root_and_a_derivative():
    f, roots = (
        sp.Function("f"),
        [optimize.brentq(lambda u, a, b: u + b * u**3 - a, 0, 9, row) for row in zip(x, z, strict=True)],
    )
    result = discover({"x": x, "z": z, "y": roots * noise}, form=symnet.implicit(U + Z * f(U) - X, U, guess=X))
    assert values(result.functions["f"], 10.0) == pytest.approx(1000, rel=0.02) and result.status == "consistent"
    result = discover({"x": x, "z": z, "y": (x**3 + 3 * z * x**2) * noise}, form="f(x) + z*diff(f(x), x)")
    assert result.predict({"x": [10], "z": [1]}) == pytest.approx([1300], rel=0.01)


def test_an_unknown_inside_an_integral():
    result = discover({"x": x[:50], "y": (x**3 * noise)[:50]}, form="Integral(f(u), (u, 0, x))", evaluations=1000)
    assert values(result.functions["f"], 10.0) == pytest.approx(300, rel=0.01) and result.status == "consistent"


def test_targets_that_share_an_unknown_and_have_gaps(tmp_path):
    table = pd.DataFrame({"x": x, "z": z, "a": 2 * z / x * noise, "b": 1e6 * (2 / x + z) * noise[::-1]})
    table.loc[::2, "a"] = table.loc[::3, "b"] = np.nan
    result = discover(table, ["a", "b"], form=["z*f(x)", "k*(f(x) + z)"])
    assert result.predict({"x": [10], "z": [1]}) == pytest.approx(np.array([[0.2, 1.2e6]]), rel=0.005)
    assert result.status == "consistent" and result.results["b"].noise == pytest.approx(0.01, rel=0.2)
    assert result.results["a"].rows_left_out == list(range(0, 150, 2))
    assert pickle.loads(pickle.dumps(result)).expr == result.expr == [each.expr for each in result.results.values()]
    assert len(result.to_dict()["expr"]) == 2 and len(result.plot(tmp_path / "both.png").axes) == 4
    assert "b = " in repr(result) and "b" in result.latex() and "<table" in result._repr_html_()


def test_a_wrong_form_is_not_consistent():
    result = discover({"x": x, "z": z, "y": (x + z) * noise}, form="f(x)*g(z)", evaluations=1000)
    assert result.status == "approximate"


def test_a_parameter_that_an_unknown_could_absorb_is_pointed_out():
    result = discover({"x": x, "y": (np.sin(2 * x) + x**2) * noise}, form="f(x) + c*x^2")
    assert (
        result.params["c"] == pytest.approx(1, rel=0.01)
        and "another f could make up for another c" in result.message.lower()
    )


def test_a_scale_in_an_argument_goes_to_its_parameter():
    result = discover({"x": 1e-9 * x, "y": 7e4 * x / (2 + x) * noise}, form="A*f(x/K)", evaluations=1500)
    assert result.functions["f"](U) == U / (U + 1) and "K could be taken into f" in result.message
    assert (result.params["A"], result.params["K"]) == pytest.approx((7e4, 2e-9), rel=0.02)


def test_a_parameter_of_any_size_needs_no_start():
    data = {"T": 100 * (2 + z), "x": x, "y": x * np.exp(-4.8e-20 / (1.38e-23 * 100 * (2 + z))) * noise}
    result = discover(data, form="exp(-E/(1.38e-23*T))*f(x)", evaluations=800)
    assert result.params["E"] == pytest.approx(4.8e-20, rel=0.01, abs=0)


def test_a_weight_that_is_1_by_chance_does_not_shrink_an_error():
    data = {"x": x, "z": 8 * z, "y": 1.01 * x**2 * (8 * z) ** 1.75 * noise}
    result = discover(data, form="f(x)*z^p", evaluations=800)
    known = symnet.fit("a*x^2*z^p", data, "y", weights=data["y"] ** -2.0)
    assert result.stderr["p"] >= 0.95 * known.stderr["p"]


def test_a_probability_stays_between_0_and_1():
    dose = np.linspace(0.1, 10, 300)
    data = {"x": dose, "y": np.random.default_rng(1).random(300) < 1 / (1 + np.exp(4 - dose))}
    for form in ("f(x)", "x*f(x)"):
        chances = discover(data, form=form, evaluations=600).predict({"x": [0.04, 4, 25]})
        assert chances == pytest.approx([0, 0.5, 1], abs=0.12) and 0 <= chances.min() < chances.max() <= 1


@pytest.mark.parametrize("loss", [None, "cauchy"])
def test_outliers_are_left_out(loss):
    y = x**2 * z * noise * np.where(np.isin(np.arange(150), [5, 17]), 4, 1)
    result = discover({"x": x, "z": z, "y": y}, form="f(x)*z^p", loss=loss, evaluations=1200)
    assert result.outliers == [5, 17] and result.predict({"x": [9], "z": [9]}) == pytest.approx([729], rel=0.02)


def test_counts():
    counts = np.random.default_rng(1).poisson(40 * z * np.exp(-x))
    result = discover({"x": x, "z": z, "y": counts}, form="z*f(x)", loss="poisson")
    assert values(result.functions["f"], 6.0) == pytest.approx(40 * np.exp(-6), rel=0.2)


def test_sigma_that_is_too_small_is_noticed():
    data = {"x": x, "z": z, "y": x**2 * z * noise}
    result = discover(data, form="f(x)*z", sigma=0.002 * data["y"], evaluations=600)
    assert result.status == "approximate" and "times sigma" in result.message


def test_many_rows_of_an_array():
    columns = np.random.default_rng(2).uniform(1, 3, (7000, 2))
    target = columns[:, 0] ** 3 / columns[:, 1] * np.random.default_rng(3).normal(1, 0.05, 7000)
    result = discover(columns, target, form="f(x0)*x1^p", evaluations=1500)
    assert result.params["p"] == pytest.approx(-1, abs=0.006) and result.status == "consistent"
    # The formula estimates the mean, which a fit of logarithms would miss by 0.00125.
    assert np.mean(target / result.predict(columns)) == pytest.approx(1, abs=7e-4)


def test_noise_that_was_estimated_on_all_rows_serves_a_sample_of_them():
    many = np.random.default_rng(4).uniform(0.5, 4, (2, 2500))
    values = many[0] ** 2 * many[1] ** 3
    data = {"x": many[0], "z": many[1], "y": values + np.random.default_rng(5).normal(0, 0.01 * np.hypot(values, 20))}
    result = discover(data, form="f(x)*z^p", evaluations=600)
    assert result.params["p"] == pytest.approx(3, abs=0.01) and "at least" in result.message


def test_physical_units_settle_what_the_data_cannot():
    data = {"L": x, "g": 9.81, "a": z / 4, "T": np.sqrt(x / 9.81) * (6 + z**2 / 8) * noise}
    units = {"L": "m", "g": "m/s^2", "a": "", "T": "s"}
    result = discover(data, "T", form="f(L, g)*h(a)", units=units | {"h": ""}, constraints="h(a) >= 0")
    assert result.predict({"L": [1], "g": [1], "a": [1]}) == pytest.approx([8], rel=0.01)
    with pytest.raises(ValueError, match="does not settle the physical unit of"):
        discover(data, "T", form="f(L, g)*h(a)", units=units)
    with pytest.raises(ValueError, match="cannot be dimensionally correct"):
        discover(data, "T", form="f(a) + L", units=units)


@pytest.mark.parametrize("after", [30, 900])
def test_ctrl_c_returns_the_best_so_far(after, monkeypatch):
    def interrupted(self, run=FormSearch.run):
        for _ in run(self):
            if self.evaluations > after:
                raise KeyboardInterrupt
            yield

    monkeypatch.setattr(FormSearch, "run", interrupted)
    result = discover(PRODUCT, form="f(x)*g(z) + c*w^2", evaluations=10**6)
    assert result.stopped == "interrupted" and "interrupted" in result.message
    assert result.functions.keys() == {"f", "g"} and result.loss < np.var(PRODUCT["y"])


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ("sni(x)*f(z)", "'sni', which is no function. Did you mean sin"),
        (sp.Function("sqr")(X), "'sqr', which is no function. Did you mean sqrt"),
        ("sigmoid(f(x))", "no built-in function"),
        ("site_north*f(x)", "a level of 'site'"),
        ("gamma(x)", "only built-in ones: gamma"),
        ("Exp(x)*f(z)", "Did you mean exp"),
        ("f(x) + f(x, z)", r"differing numbers of arguments, in f\(x\) and f\(x, z\)"),
        ("f(x) - f(x) + g(z)", "f cancels out of the form"),
        ("Piecewise((f(x), x > 9), (g(z), True))", "f has no effect on the target"),
        ("log(x - 2)*f(z)", r"whatever the unknowns are: log\(x - 2\) has none in \d+ rows"),
        ("sqrt(-1 - f(x)^2)", "whatever the unknowns are"),
        ("f(X)", "argument X of the unknown f reads no column. Did you mean 'x'"),
        ("x(z + 1)*f(x)", "'x' is a column, and the form also calls it"),
        ("f(y) + x", "reads the target 'y'"),
        ("a*x + b", "use symnet.fit"),
        ("f(site)", "'site', which does not hold numbers"),
        ("Integral(f(u), (u, x, oo))", "needs two finite limits"),
        (["f(x)", "g(x)"], "2 forms and 1 targets"),
        ("__import__('os').getcwd()*f(x)", "unexpected character"),
    ],
)
def test_a_bad_form_is_named(form, message):
    with pytest.raises(symnet.SymnetError, match=message):
        discover(PRODUCT | {"site": ["north", "south"] * 75}, form=form)


def test_the_benchmark_rejects_wrong_answers():
    case = next(case for case in CASES if case.name == "spiral")
    first, second = (law.expr for law in case.laws)
    assert is_right(case, [first, second])
    assert not is_right(case, [first, first]) and not is_right(case, [first, 1.05 * second])
    assert not is_right(case, [first, second * sp.exp(-1e-4 * case.laws[0].symbols[0])])
