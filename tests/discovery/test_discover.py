"""`discover` as users call it. Budgets are in evaluations, so each run is the same on a busy machine."""

import json

import numpy as np
import pandas as pd
import pytest
import sympy as sp
import torch

import symnet
from benchmarks.discovery.judge import is_recovered
from benchmarks.discovery.laws import Law, Range
from symnet.regression import design, running
from symnet.regression.expression import to_expression
from symnet.regression.model import ONE, Factor, Node, Term, power, total
from symnet.regression.native_trainer import entry_point
from symnet.regression.search import Search
from symnet.regression.table import Table

x, y, z = sp.symbols("x y z")


def discover(data, target, **options):
    return symnet.discover(data, target, **({"max_evaluations": 6000, "progress": False} | options))


def columns(rows=200, low=1, high=5, names="xyz"):
    return dict(zip(names, np.random.default_rng(0).uniform(low, high, (len(names), rows)), strict=True))


def noise(rows=200):
    return np.random.default_rng(1).standard_normal(rows)


def recovers(law, result):
    return is_recovered(law, result.expr.subs({sp.Symbol(symbol.name): symbol for symbol in law.symbols}))


@pytest.mark.parametrize("level", [0, 0.01])
@pytest.mark.parametrize(
    ("text", "ranges"),
    [
        ("6.674e-11*m*M/r**2", {"m": (1e-30, 1e-20, "log"), "M": (1e20, 1e30, "log"), "r": (1e3, 1e12, "log")}),
        ("0.023*a**0.83*b**-1.37", {"a": (1e4, 1e6, "log"), "b": (0.7, 160, "log"), "unused": (0, 1)}),
        ("4.1e-3*s/(3.2e-5 + s)", {"s": (1e-6, 1e-3, "log")}),
        ("2.4e13*exp(-E/(8.314*T))", {"E": (4e4, 1.2e5), "T": (280, 700)}),
        ("2.5*a*b**3 - 7.1*c", {"a": (-3, 3), "b": (-2, 2), "c": (-1, 1)}),
        ("a*cos(7.4*t)", {"a": (1, 2), "t": (0, 6)}),
    ],
)
def test_recovers_a_law(text, ranges, level):
    law = Law(text, text, {name: Range(*given) for name, given in ranges.items()})
    result = discover(*law.table(noise=level, rows=300), max_evaluations=2500)
    assert recovers(law, result)
    assert result.status == ("consistent" if level else "exact")
    if level:
        assert (result.noise_kind, result.noise) == ("relative", pytest.approx(level, rel=0.25))


@pytest.mark.parametrize(
    ("text", "ranges"),
    [
        ("(a + b + k - sqrt((a + b + k)**2 - 4*a*b))/2", {"a": (1, 10), "b": (0.5, 30), "k": (0.2, 5)}),
        ("a*(exp(-0.12*t) - exp(-0.32*t))", {"a": (0.1, 2), "t": (0.1, 30)}),
    ],
    ids=["a quadratic's root", "two rates"],
)
def test_recovers_a_law_that_growth_alone_seldom_reaches(text, ranges):
    law = Law(text, text, {name: Range(*given) for name, given in ranges.items()})
    assert recovers(law, discover(*law.table(rows=100), max_evaluations=5000))


def test_an_exact_fit_stops_early_and_reads_out_fractions():
    data = columns()
    result = discover(data, 4 * np.pi / 3 * data["x"] ** 3 / np.sqrt(data["y"]), max_evaluations=10**6)
    assert result.expr == 4 * sp.pi / 3 * x**3 / sp.sqrt(y)
    assert result.stopped == "settled" and result.evaluations < 2000


def test_the_modules_compute_what_the_search_did():
    data = columns(low=-2, high=2, names="xy")
    target = 1.7 * data["x"] ** 3 * abs(data["y"]) ** 0.6 + 0.01 * noise()
    result = discover(data, target, max_evaluations=4000)
    inputs = [torch.tensor(column) for column in data.values()]
    for net in (result.net, symnet.compile(result.expr, ["x", "y"], trainable="units")):
        np.testing.assert_allclose(net(*inputs).detach(), target - result.residuals, rtol=1e-12, atol=np.spacing(0.05))
    assert result.loss == pytest.approx(np.mean(result.residuals**2))
    assert (result.noise_kind, result.noise) == ("absolute", pytest.approx(0.01, rel=0.2))


@pytest.mark.parametrize("decimals", [2, 4])
def test_a_tail_that_was_rounded_to_zero(decimals):
    data = columns(low=0, high=30, names="x")
    result = discover(data, np.round(5 * np.exp(-0.6 * data["x"]), decimals), max_evaluations=1500)
    assert recovers(Law("", "5*exp(-0.6*x)", {"x": Range(0, 30)}), result) and result.status == "consistent"


def test_zeros():
    data = {"x": np.arange(12.0) % 4, "y": np.arange(12.0) - 3}
    assert discover(data, data["x"] ** 2 * data["y"]).expr == x**2 * y


def test_outliers_are_named_and_left_out():
    data = columns()
    target = data["x"] * data["y"] ** 2
    target[[3, 50, 170]] = [1e4, -5, 0]
    result = discover(data, target)
    assert (result.expr, result.outliers) == (x * y**2, [3, 50, 170])
    assert "3 of the rows are outliers" in result.message


def test_six_planets():
    planets = {"a": [0.389, 0.724, 1.0, 1.524, 5.2, 9.51], "P": [87.77, 224.7, 365.25, 686.95, 4332.62, 10759.2]}
    assert discover(planets, "P", max_evaluations=2000).expr.as_coeff_Mul()[1] == sp.Symbol("a") ** sp.Rational(3, 2)


def test_many_rows_are_all_used():
    data = columns(200_000, names="xy")
    result = discover(data, 3.3 * data["x"] / data["y"] * (1 + 0.05 * noise(200_000)), max_evaluations=500)
    number, rest = result.expr.as_coeff_Mul()
    assert rest == x / y and number == pytest.approx(3.3, rel=2e-3) and len(result.residuals) == 200_000


def test_many_rows_reveal_a_term_far_below_the_noise():
    data = columns(20_000, names="xy")
    result = discover(data, 3.3 * data["x"] + 0.09 * np.sin(2 * data["y"]) + noise(20_000) / 2, max_evaluations=9000)
    assert result.expr.has(sp.sin) and result.status == "consistent"


def test_many_columns_that_do_not_matter():
    table = np.random.default_rng(0).uniform(1, 5, (200, 30))
    assert str(discover(table, table[:, 4] * table[:, 27] / table[:, 13]).expr) == "x27*x4/x13"


@pytest.mark.parametrize("value", [0.0, -2.5e-30, 7.25])
def test_a_constant_target(value):
    result = discover(columns(), np.full(200, value))
    assert (float(result.expr), result.status) == (pytest.approx(value, rel=1e-13, abs=0), "constant")


@pytest.mark.parametrize("mean", [0.3, 10])
def test_pure_noise_gives_its_mean(mean):
    result = discover(columns(), mean + noise(), max_evaluations=1500)
    assert (float(result.expr), result.status) == (pytest.approx(mean + noise().mean()), "noise")


@pytest.mark.parametrize("seed", range(4))
def test_a_few_rows_of_noise_give_no_law(seed):
    result = discover({"x": np.arange(1.0, 7)}, np.random.default_rng(seed).standard_normal(6), max_evaluations=500)
    assert (result.status, result.rivals) == ("noise", [])


def test_copies_of_rows_are_no_evidence():
    data = {name: np.repeat(column, 10) for name, column in columns(9, names="xy").items()}
    assert discover(data, np.repeat(noise(9), 10), max_evaluations=500).status == "noise"


def test_a_decay_in_time_stamps():
    t = np.linspace(0, 1e5, 100)
    result = discover({"x": 1.7e9 + t}, 20 + 5 * np.exp(-t / 3e4) + 0.01 * noise(100), max_evaluations=2500)
    assert sp.lambdify(x, result.expr)(1.7e9 + 2e5) == pytest.approx(20.006, abs=0.01)
    assert result.status == "consistent"


def test_a_step_in_years():
    years = np.arange(1950.0, 2025)
    result = discover({"x": years}, 80 / (1 + np.exp((1990 - years) / 7)) + 0.3 * noise(75), max_evaluations=2500)
    assert sp.lambdify(x, result.expr)(2100) == pytest.approx(80, rel=0.01)


def test_the_root_of_a_sum_that_rounds_to_zero_is_real():
    table = Table.of(np.array([[-1e-20, 1.0, 2.0]]), np.zeros(3))
    decay = Node("exp", (Term(-1.0, (Factor(0),), 0),), sign=1)
    rise = Node("sum", (ONE, Term(-1.0, (Factor(decay),), 0)), sign=1)
    with np.errstate(all="ignore"):
        net = design._with_sure_signs(total(Term(1.0, (power(rise, 0.5),), 0)), table)
    values = symnet.compile(to_expression(net, [x], table.column_signs, exact=True))(table.columns[0])
    np.testing.assert_allclose(values, np.sqrt(abs(np.expm1(-table.columns[0]))))


def test_repeated_rows_do_not_make_a_fit_exact():
    with pytest.warns(UserWarning, match="3 different rows"):
        result = discover({"x": np.repeat([1.0, 2, 3], 20)}, np.repeat([3.3, 12.1, 7.7], 20), max_evaluations=500)
    assert result.status != "exact"


def test_says_when_it_only_approximates():
    data = columns(names="x")
    result = discover(data, np.sin(data["x"]) + 2, functions=["exp"], max_size=9, max_evaluations=800)
    assert result.status == "approximate" and not result.expr.has(sp.sin, sp.cos)
    assert all(formula.complexity <= 9 for formula in result.front)


def test_says_when_several_formulas_explain_the_data():
    data = columns(names="xy")
    data["z"] = 2.2 * data["x"]
    result = discover(data, 1.3 * data["x"] * data["y"])
    assert {f.expr.as_coeff_Mul()[1] for f in (result, *result.rivals)} == {x * y, y * z}
    assert "as good" in repr(result)


def test_sigma_weighs_rows_and_is_absolute():
    data = columns(names="x")
    data["s"] = np.where(np.arange(200) % 2, 0.001, 5.0)
    data["y"] = 1.37 * data["x"] ** 2 + data["s"] * noise()
    result = discover(data, "y", sigma="s", max_evaluations=600)
    assert (result.expr / x**2, result.status) == (pytest.approx(1.37, rel=1e-4), "consistent")
    assert discover(data, "y", inputs=["x"], sigma=data["s"] / 2, max_evaluations=600).status == "approximate"


def test_a_weight_of_zero_drops_a_row():
    data = columns(names="x")
    kept = np.arange(200) < 100
    assert discover(data, np.where(kept, data["x"] ** 2, 1), weights=kept * 1.0).expr == x**2


def test_units_decide_what_the_data_cannot():
    length = np.linspace(0.1, 2, 30)
    data = {"L": length, "g": 9.81, "m": 3 * length, "T": 2 * np.pi * np.sqrt(length / 9.81)}
    result = discover(data, "T", units={"L": "m", "g": "m/s^2", "m": "kg", "T": "s"})
    assert result.expr == 2 * sp.pi * sp.sqrt(sp.Symbol("L")) / sp.sqrt(sp.Symbol("g"))


@pytest.mark.parametrize("unit", ["degC", "degF", "celsius"])
def test_a_temperature_with_a_shifted_zero_is_not_taken_for_kelvin(unit):
    data = {"T": np.linspace(10, 90, 20), "k": 1.38e-23, "E": np.linspace(1, 2, 20)}
    with pytest.raises(ValueError, match="Convert the column to kelvin"):
        discover(data, "E", units={"T": unit, "k": "J/K", "E": "J"})


def test_units_with_dimensionless_groups():
    law = Law("", "m*v/sqrt(1 - v**2/c**2)", {"m": Range(1, 5), "v": Range(-2, 2), "c": Range(3, 10)})
    result = discover(*law.table(), units={"m": "kg", "v": "m/s", "c": "m/s", "target": "N*s"})
    assert recovers(law, result)


@pytest.fixture(scope="module")
def hard():
    data = columns()
    return data, np.sin(data["x"] * data["y"]) ** 3 / (data["z"] + np.cos(data["x"]) + 1) + np.floor(data["y"])


@pytest.fixture(scope="module")
def rough(hard):
    return discover(*hard, max_evaluations=700, seed=5)


def test_a_seed_and_a_budget_reproduce_a_run(hard, rough):
    assert discover(*hard, max_evaluations=700, seed=5).to_dict() == rough.to_dict()
    assert discover(*hard, max_evaluations=700, seed=6).to_dict() != rough.to_dict()


def test_the_front(rough, hard, tmp_path):
    frame = rough.to_frame()
    assert len(frame) > 2 and rough.expr in list(frame["expr"])
    assert (frame["complexity"].diff()[1:] > 0).all() and (frame["loss"].diff()[1:] < 0).all()
    for formula in rough.front:
        predicted = formula.net(*map(torch.tensor, hard[0].values())).numpy()
        assert np.mean((predicted - hard[1]) ** 2) == pytest.approx(formula.loss)
    assert len(repr(rough.front).splitlines()) == len(frame) + 1
    assert json.loads(json.dumps(rough.to_dict(), allow_nan=False))["stopped"] == "budget"
    rough.plot(tmp_path / "front.svg")
    assert "<svg" in (tmp_path / "front.svg").read_text()


def test_latex_and_the_users_own_names():
    frame = pd.DataFrame(columns(names="ab")).rename(columns={"a": "mass (kg)", "b": "theta"})
    result = discover(frame, 2.718 * frame["mass (kg)"] / frame["theta"])
    assert result.latex() == r"\frac{2.718 \mathrm{mass\ (kg)}}{\theta}"
    for again in (result.expr, result.to_dict()["expr"]):
        assert symnet.compile(again, list(frame))(3.0, 2.0) == pytest.approx(2.718 * 1.5)


def test_ctrl_c_returns_what_was_found(hard, monkeypatch):
    def interrupted(self, run=Search.run):
        for _ in run(self):
            if self.evaluations > 300:
                raise KeyboardInterrupt
            yield

    monkeypatch.setattr(Search, "run", interrupted)
    result = discover(*hard)
    assert result.stopped == "interrupted" and "interrupted" in result.message
    assert result.loss < np.var(hard[1])


def test_progress_shows_the_best_formula(hard, capsys):
    result = symnet.discover(*hard, max_time=4)
    shown = capsys.readouterr().err
    assert result.stopped == "budget" and "discover" in shown and "y" in shown


def test_without_a_compiler_it_says_so_and_works(monkeypatch, request):
    monkeypatch.setenv("CC", "false")
    entry_point.cache_clear()
    request.addfinalizer(entry_point.cache_clear)
    data = columns(names="xy")
    with pytest.warns(RuntimeWarning, match="NumPy.*false failed"):
        result = discover(data, data["x"] ** 2 / data["y"] + data["y"], max_evaluations=30)
    assert result.expr.expand() == x**2 / y + y


def test_a_dask_cluster_gives_what_threads_give(hard, monkeypatch):
    import joblib
    from distributed import Client

    monkeypatch.setattr(running, "_TASK", 100)
    with joblib.parallel_config("threading"):
        expected = discover(*hard, max_evaluations=500, n_jobs=2)
    options = {"n_workers": 2, "threads_per_worker": 1, "processes": False, "dashboard_address": None}
    with Client(protocol="tcp://", host="127.0.0.1", **options) as client, joblib.parallel_config("dask"):
        result = discover(*hard, max_evaluations=500, n_jobs=2)
        assert sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values()) >= 2
    assert result.to_dict() == expected.to_dict()


def test_too_few_rows_get_a_warning():
    with pytest.warns(UserWarning, match="3 rows are too few to tell a law from a coincidence"):
        assert discover({"x": [1, 2, 3], "y": [2, 8, 18]}, "y").expr == 2 * x**2


GOOD = {"x": np.arange(1.0, 9), "y": np.arange(1.0, 9) ** 2}


@pytest.mark.parametrize(
    ("data", "target", "options", "message"),
    [
        (GOOD, "w", {}, "no column 'w'"),
        (GOOD | {"x": [1, 2, np.inf, 4, 5, 6, 7, 8]}, "y", {}, "'x' is inf in row 2"),
        (GOOD | {"x": [1, 2]}, "y", {}, "rows"),
        (GOOD | {"name": list("abcdefgh")}, "y", {"inputs": ["x", "name"]}, "'name' looks like an identifier.*inputs"),
        (GOOD | {"x": [np.nan] * 8}, "y", {"inputs": "x"}, "every row has a missing cell"),
        ({"x": [*map(str, range(30)), "n/a"], "y": range(31)}, "y", {}, "'x' has the text 'n/a' among its numbers"),
        (GOOD | {"y": list("abcabcab")}, "y", {}, "3 labels.*SymbolicClassifier"),
        (GOOD, "y", {"loss": "absolute"}, "no loss 'absolute'"),
        (GOOD, "y", {"loss": "binomial"}, "is 4 in row 1.*0 or 1"),
        (GOOD | {"y": -GOOD["y"]}, "y", {"loss": "poisson"}, "must be a count"),
        (GOOD, "y", {"start": "k*x"}, "reads 'k', which is no input"),
        (GOOD, "y", {"outliers": "no"}, "True or False"),
        (GOOD | {"x": GOOD["x"] * 1j}, "y", {}, "real numbers"),
        ({"y": GOOD["y"]}, "y", {}, "no column but the target"),
        ({"x": [], "y": []}, "y", {}, "no rows"),
        (GOOD, ["x", "y"], {}, "one formula at a time"),
        (GOOD, "y", {"inputs": ["x", "y"]}, "is the target"),
        (GOOD, "y", {"functions": ["gamma"]}, "no function 'gamma'"),
        (GOOD, "y", {"max_time": 0}, "above 0"),
        (GOOD, "y", {"max_size": 2.5}, "whole number"),
        (GOOD, "y", {"sigma": 1, "weights": 1}, "one of them"),
        (GOOD, "y", {"units": {"x": "m"}}, "nothing for 'y'"),
        (GOOD, "y", {"units": {"x": "m", "y": "flurb"}}, "cannot be read"),
        (GOOD, "y", {"units": {"x": "m", "y": "s"}}, "add it as a column"),
    ],
)
def test_bad_input(data, target, options, message):
    with pytest.raises(symnet.SymnetError, match=message):
        discover(data, target, **options)
