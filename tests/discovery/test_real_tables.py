"""Tables as people have them: no exact law, categories, dates, gaps, counts and classes."""

import copy
import json
import pickle

import numpy as np
import pandas as pd
import pint
import polars as pl
import pytest
import statsmodels.api as sm
import sympy as sp
from sklearn import datasets
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split

import symnet
from benchmarks.real_tables.claims import is_refuted
from symnet.regression import running
from symnet.regression.archive import Problem
from symnet.regression.cross_validation import CrossValidation
from symnet.regression.losses import Loss
from symnet.regression.model import Evaluation, Factor, Node, Term, power, total
from symnet.regression.native_trainer import NativeTrainer, entry_point
from symnet.regression.plausibility import implausibility
from symnet.regression.table import Table
from symnet.regression.table_search import Findings
from symnet.statistics.kernel_ridge import KernelRidge

x, z = sp.symbols("x z")


def discover(data, target, evaluations=600, **options):
    return symnet.discover(data, target, max_evaluations=evaluations, progress=False, **options)


@pytest.fixture
def random():
    return np.random.default_rng(0)


def r_squared(predicted, target):
    return 1 - np.mean((predicted - target) ** 2) / np.var(target)


@pytest.mark.parametrize("loss", [None, "linear"])
def test_rare_ones_are_no_outliers(random, loss):
    values = random.uniform(0, 1, 600)
    target = random.random(600) < 0.35 * values**4
    result = discover({"x": values}, target, loss=loss)
    low, high = result.predict({"x": [0.2, 0.95]})
    assert not result.outliers and low < 0.03 and high > 0.18
    assert result.predict({"x": values}).mean() == pytest.approx(target.mean(), rel=0.1)


def test_a_class_is_not_exact():
    inputs, target = datasets.load_breast_cancer(return_X_y=True)
    result = discover(inputs[::2], target[::2], 300)
    assert result.status != "exact" and not result.outliers
    assert np.mean((result.predict(inputs[1::2]) > 0.5) == target[1::2]) > 0.92


@pytest.mark.parametrize(("name", "target"), [("fair", "affairs"), ("randhie", "mdvis")])
def test_predictions_of_a_skewed_target_estimate_its_mean(name, target):
    table = getattr(sm.datasets, name).load_pandas().data[::8]
    result = discover(table, target)
    assert result.predict(table).mean() == pytest.approx(table[target].mean(), rel=0.05)
    assert result.loss < table[target].var() and len(result.outliers) < 3


def test_relative_noise_does_not_bias_the_mean(random):
    a, b = random.uniform(1, 30, (2, 800))
    result = discover({"x": a, "z": b}, a * b * random.lognormal(0, 0.6, 800))
    assert result.predict({"x": 10, "z": 10})[0] == pytest.approx(100 * np.exp(0.18), rel=0.07)


def test_no_plane_explains_the_residuals_of_the_diabetes_table():
    inputs, target = datasets.load_diabetes(return_X_y=True)
    result = discover(inputs, target, 1200)
    assert sm.OLS(result.residuals, sm.add_constant(inputs)).fit().f_pvalue > 0.05
    assert result.validation.r_squared > result.validation.linear_r_squared - 0.08


@pytest.mark.parametrize("scatter", [0.05, 0.7])
def test_replicates_of_random_means_follow_no_law(random, scatter):
    target = np.repeat(random.normal(size=12), 8) + scatter * random.normal(size=96)
    assert discover({"x": np.repeat(np.arange(1.0, 13), 8)}, target, 2000).status in ("approximate", "noise")


def test_replicates_of_a_few_doses_still_show_their_law(random):
    dose = np.repeat([0.5, 1, 2, 4, 8, 16], 15)
    result = discover({"x": dose}, 9 * dose / (3 + dose) + 0.05 * random.normal(size=90), 1500)
    assert result.status == "consistent" and result.predict({"x": 1000})[0] == pytest.approx(9, rel=0.03)


def test_a_smooth_miss_is_not_called_noise():
    values = np.linspace(0, 10, 30)
    target = np.exp(-((values - 4) ** 2)) + 0.4 * np.exp(-((values - 6) ** 2) / 0.8) + 0.05
    assert discover({"x": values}, target, 1500).status == "approximate"


def test_a_line_far_from_zero(random):
    values = random.uniform(1, 9, 100)
    result = discover({"x": values}, 4.74e14 + 1000 * values)
    assert result.status == "exact" and float(result.expr.diff(x)) == pytest.approx(1000, rel=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_a_drift_in_time_stamps_is_a_line(seed):
    random = np.random.default_rng(seed)
    t = np.sort(random.uniform(0, 3600, 100))
    result = discover({"x": 1.7e9 + t}, 20 + 0.002 * t + 0.3 * random.normal(size=100), 1000, seed=seed)
    assert result.predict({"x": 1.7e9 + 1e8})[0] == pytest.approx(2e5, rel=0.05)


def test_a_saturated_end_is_no_outlier(random):
    values = np.linspace(1, 10, 50)
    result = discover({"x": values}, np.minimum(2 * values, 18.6) + 0.02 * random.normal(size=50), 2500)
    assert not result.outliers and result.predict({"x": [5, 15]}) == pytest.approx([10, 18.6], abs=0.2)


def test_a_heavy_tail_is_no_outlier(random):
    values = random.uniform(1, 9, 500)
    result = discover({"x": values}, 3 * values + 0.2 * random.standard_t(3, 500))
    assert not result.outliers and float(result.expr.diff(x)) == pytest.approx(3, rel=0.01)


def test_wide_relative_noise_has_no_outliers(random):
    values = random.uniform(1, 99, 300)
    assert not discover({"x": values}, values * random.normal(1, 0.3, 300), 200).outliers


@pytest.mark.parametrize("size", [1e-200, 1e200])
def test_a_plane_at_the_ends_of_the_floats_range(random, size):
    table = random.uniform(1, 5, (200, 3))
    result = discover(table, size * (table @ [1.3, -2.6, 0.7] + 0.5 * random.normal(size=200)), 100)
    assert result.predict([[10, 10, 10]])[0] / size == pytest.approx(-6, abs=0.7)
    low, high = result.band([[3, 3, 3]])
    assert 0.05 < (high - low)[0] / size < 0.5
    assert all(0 < number.stderr < abs(number.value) for number in result.numbers)


def test_outliers_come_first_and_can_be_made_to_count(random):
    values = random.uniform(1, 9, 100)
    target = 3 * values + 0.1 * random.normal(size=100) + 200 * (np.arange(100) == 17)
    message = discover({"x": values}, target).message
    assert message.startswith("1 of the rows is an outlier, left out of the fit (row 17)")
    result = discover({"x": values}, target, outliers=False)
    assert not result.outliers and result.residuals.mean() == pytest.approx(0, abs=1)


def test_a_formula_has_a_value_where_it_is_zero_over_zero():
    values = np.linspace(0, 9, 60)
    result = discover({"x": values}, np.sinc(values / np.pi))
    assert result.predict({"x": [0, 20]}) == pytest.approx([1, np.sin(20) / 20])


def test_a_wide_table_of_sums_and_an_interaction(random):
    table = random.normal(size=(1500, 100))
    truth = table[:, :6] @ [1, -1, 0.7, 0.5, -0.5, 0.4] + table[:, 10] * table[:, 0] + 2 * np.maximum(table[:, 1], 0)
    result = discover(table[:500], truth[:500] + 0.5 * random.normal(size=500), 1500)
    assert r_squared(result.predict(table[500:]), truth[500:]) > 0.97
    assert result.validation.r_squared > result.validation.linear_r_squared + 0.1


def test_the_held_out_error_is_not_flattered_by_the_search(random):
    table = random.normal(size=(100, 60))
    assert discover(table, random.normal(size=100), 1000).validation.r_squared < 0.05


def test_laminar_then_turbulent(random):
    reynolds = np.exp(random.uniform(np.log(200), np.log(1e5), 200))
    result = discover({"x": reynolds}, np.where(reynolds < 2300, 64 / reynolds, 0.316 * reynolds**-0.25), 5000)
    assert result.status == "exact" and isinstance(result.expr, sp.Piecewise)
    assert result.predict({"x": [10, 1e8]}) == pytest.approx([6.4, 0.00316])


def test_a_limit_comes_back_as_min(random):
    values = random.uniform(0, 5, 200)
    result = discover({"x": values}, np.minimum(2 * values, 5), 5000)
    assert result.status == "exact" and result.expr.has(sp.Min)
    assert not discover({"x": values}, np.minimum(2 * values, 5), 900, functions=["exp"]).expr.has(sp.Min, sp.Max)


@pytest.mark.parametrize(
    "term",
    [
        Term(1.0, (power(total(Term(1.0, (power(0),)), Term(-4.5)), -1.0),)),
        Term(1.0, (Factor(0, 19.6, False, True),)),
        Term(1e209, (power(0),)),
        Term(1.0, (power(Node("cos", (Term(17.0, (power(0),)),))),)),
    ],
    ids=["a pole", "a large exponent", "a huge weight", "a fast wave"],
)
def test_what_is_implausible_costs_more(term):
    table = Table.of(np.tile(np.arange(1.0, 10), (1, 5)), np.zeros(45))
    assert implausibility(Evaluation(total(term), table)) > 20
    assert implausibility(Evaluation(total(Term(3e-11, (Factor(0, -1.37, False, True),))), table)) == 0


@pytest.fixture(scope="module")
def messy():
    random = np.random.default_rng(0)
    days = random.integers(0, 400, 240)
    table = pd.DataFrame(
        {
            "sample": [f"S{k}" for k in range(240)],
            "flow rate": random.uniform(1, 9, 240),
            "site": random.choice(["north", "south", "west"], 240),
            "heated": random.random(240) < 0.4,
            "date": pd.Timestamp("2021-01-01") + pd.to_timedelta(days, "D"),
        }
    )
    factor = table.site.map({"north": 2.0, "south": 3.5, "west": 2.0})
    truth = factor * table["flow rate"] + 4 * table.heated + 0.02 * days
    table["y"] = truth + 0.3 * random.normal(size=240)
    table.loc[[3, 8], "flow rate"] = np.nan
    return table, truth, discover(table, "y", 1500)


def test_a_messy_table(messy):
    table, truth, result = messy
    assert result.message.startswith("column 'sample' was left out: it looks like an identifier")
    assert "2 of 240 rows were left out" in result.message and result.rows_left_out == [3, 8]
    # The exponential of an indicator is just a factor for that level. Which way is found depends on the processor.
    in_functions = {symbol.name for call in result.expr.atoms(sp.Function) for symbol in call.free_symbols}
    assert result.status == "consistent" and in_functions <= {"site_south"}
    predicted = result.predict(table)
    assert np.flatnonzero(np.isnan(predicted)).tolist() == [3, 8] and np.nanmax(abs(predicted - truth)) < 0.3
    np.testing.assert_allclose(result.residuals, table.y - predicted, atol=1e-9)
    assert "date is in days since 2021-01-0" in repr(result) and "site_south is 1 where site is 'south'" in repr(result)


def test_predict_reads_labels(messy):
    table, _, result = messy
    rows = table[table.site == "south"].dropna()[:5]
    expected = result.predict(table)[rows.index]
    for form in (rows[rows.columns[::-1]], pl.from_pandas(rows), rows.to_dict("list"), rows.astype({"date": str})):
        assert result.predict(form) == pytest.approx(expected)
    with pytest.raises(symnet.SymnetError, match="'site' has the level 'east'"):
        result.predict(rows.assign(site="east"))
    with pytest.raises(symnet.SymnetError, match="no column 'heated'"):
        result.predict(rows.drop(columns="heated"))


def test_it_shows_in_a_notebook_and_in_a_figure(messy):
    result = messy[2]
    assert r"\mathrm{flow\ rate}" in result._repr_html_() and "±" in result._repr_html_()
    assert result.front._repr_html_().count("<tr>") == len(result.front) + 1
    labels = {axes.get_xlabel().partition(",")[0] for axes in result.plot().axes}
    assert labels == {"formula", "flow rate", "site", "heated", "date", "complexity"}


def test_a_pickle_holds_no_rows(messy):
    table, _, result = messy
    stored = pickle.dumps(result)
    for column in (table.y, table["flow rate"], result.residuals):
        assert not any(np.float64(value).tobytes() in stored for value in np.asarray(column)[10:])
    for again in (pickle.loads(stored), copy.deepcopy(result)):
        assert repr(again) == repr(result)
        np.testing.assert_allclose(again.band(table), result.band(table))
        with pytest.raises(symnet.SymnetError, match="does not keep the data"):
            again.plot()


def test_start_goes_on_from_an_earlier_result(messy):
    table, _, result = messy
    for start in (pickle.loads(pickle.dumps(result)), json.loads(json.dumps(result.to_dict()))):
        assert discover(table, "y", 1, start=start).loss < 1.02 * result.loss


def test_start_from_text(random):
    a, b = random.uniform(1, 3, (2, 100))
    target = np.sin(2.2 * a / (b + 0.7)) ** 3 / (1 + 0.4 * a * b)
    result = discover({"x": a, "z": b}, target, 1, start="sin(2.1*x/(z + 0.6))^3/(1 + 0.45*x*z)")
    assert result.status == "exact"


def test_a_target_is_matched_by_its_index(random):
    table = pd.DataFrame({"x": random.uniform(1, 9, 30)})
    assert discover(table, (2 * table.x)[::-1]).expr == 2 * x


def test_predictions_convert_physical_units(random):
    units, lengths = pint.get_application_registry(), random.uniform(1, 9, 30)
    result = discover({"x": lengths * units.km}, 2 * lengths)
    assert result.predict({"x": [500] * units.m}) == pytest.approx([1])
    assert discover({"x": lengths * units.km}, lengths**2, units={"target": "km^2"}).expr == x**2
    with pytest.raises(symnet.SymnetError, match="but units says 's'"):
        discover({"x": lengths * units.km}, 2 * lengths, units={"x": "s", "target": "s"})


def test_errors_and_bands_agree_with_least_squares(random):
    values = random.uniform(-3, 9, 80)
    target = 2.7 * values + 11 + random.normal(size=80)
    result, line = discover({"x": values}, target), sm.OLS(target, sm.add_constant(values)).fit()
    np.testing.assert_allclose(sorted(result.numbers), sorted(zip(line.params, line.bse, strict=True)), rtol=1e-5)
    expected = line.get_prediction([[1, 0], [1, 20]])
    np.testing.assert_allclose(np.transpose(result.band({"x": [0, 20]})), expected.conf_int(), rtol=1e-5)
    found = result.band({"x": [0, 20]}, kind="prediction")
    np.testing.assert_allclose(np.transpose(found), expected.conf_int(obs=True), rtol=1e-5)


def test_a_yes_or_no_target_agrees_with_logistic_regression(random):
    values = random.normal(size=500)
    outcomes = random.random(500) < 1 / (1 + np.exp(1.3 - 1.7 * values))
    result = discover({"x": values, "y": np.where(outcomes, "sick", "healthy")}, "y")
    expected = sm.Logit(outcomes, sm.add_constant(values)).fit(disp=False).predict([[1, -1], [1, 1]])
    low, high = result.band({"x": [-1, 1]})
    assert result.predict({"x": [-1, 1]}) == pytest.approx(expected, abs=0.003)
    assert (low > 0).all() and (low < expected).all() and (expected < high).all()
    assert "probability that y is 'sick'" in repr(result)
    assert discover({"x": values}, outcomes, 1, start=result).loss == pytest.approx(result.loss, rel=1e-3)


def test_counts(random):
    t = np.tile(np.linspace(0, 10, 200), 2)
    counts = random.poisson(40 * np.exp(-0.6 * t))
    result = discover({"x": t[:200]}, counts[:200], loss="poisson")
    assert result.status == "consistent" and result.predict({"x": [0, 8]}) == pytest.approx([40, 0.33], rel=0.15)
    low, high = result.band(kind="prediction")
    assert low.min() == 0 and np.mean((low <= counts[200:]) & (counts[200:] <= high)) > 0.93


@pytest.mark.parametrize("loss", ["huber", "soft_l1", "cauchy"])
def test_a_robust_loss_resists_a_tail(random, loss):
    values = random.uniform(1, 9, 300)
    errors = 0.1 * random.normal(size=300) + (random.random(300) < 0.15) * random.exponential(10, 300)
    result = discover({"x": values}, 3 * values + errors, loss=loss)
    assert result.predict({"x": [2, 8]}) == pytest.approx([6, 24], abs=0.15)


def test_a_worker_without_a_compiler_searches_in_numpy(monkeypatch, request):
    monkeypatch.setenv("CC", "false")
    entry_point.cache_clear()
    request.addfinalizer(entry_point.cache_clear)
    values = np.linspace(1, 9, 20)
    problem = Problem(Table.of(values[None], values**2), NativeTrainer, frozenset())
    findings, _ = running._task(problem, 0, Loss(), Findings(), running.Budget(), 5)
    assert findings.shortest[0].terms[0].factors == (power(0, 2.0),)


def test_the_benchmarks_judge_refutes_wrong_claims(random):
    inputs, noise = random.uniform(0, 1, (2, 200, 3)), random.normal(size=(2, 200))
    assert not is_refuted(inputs[0], noise[0], inputs[1], noise[1])
    bump = 1.5 * (inputs[..., 0] > 0.7) - 0.45
    for fitted, fresh in (noise + bump, (noise[0], noise[1] + 0.5), (noise[0] / 3, noise[1])):
        assert is_refuted(inputs[0], fitted, inputs[1], fresh)


def test_dates_with_the_day_first_are_read_or_refused():
    days = pd.date_range("2023-01-01", periods=40)
    result = discover({"day": list(days.strftime("%d/%m/%Y"))}, 2.0 * np.arange(40))
    assert result.predict({"day": ["20/02/2023"]}) == pytest.approx([100])
    with pytest.raises(symnet.SymnetError, match="day or the month first"):
        discover({"day": list(days[:12].strftime("%d/%m/%Y"))}, np.arange(12.0))


def test_a_mean_count_is_never_negative(random):
    values = random.uniform(0, 9, 300)
    result = discover({"x": values}, random.poisson(50 - 5 * values), loss="poisson")
    near, far = result.predict({"x": [2, 11]})
    assert near == pytest.approx(40, rel=0.05) and far >= 0
    assert np.isfinite(result.band({"x": [2, 11]})).all()


def test_a_classifiers_result_names_its_class(random):
    X = random.uniform(-1, 1, (100, 2))
    model = symnet.SymbolicClassifier(max_evaluations=100).fit(X, np.where(X[:, 0] > 0, "left", "right"))
    assert "is 'right'" in str(model.result_)
    assert model.result_.validation.accuracy > 0.9 and "accuracy on 20 held-out rows" in str(model.result_)


def test_predict_takes_one_row_of_a_frame(messy):
    table, _, result = messy
    assert result.predict(table.iloc[5]) == pytest.approx(result.predict(table)[5:6])


def test_gaps_in_a_column_that_does_not_matter_are_pointed_out(random):
    values, other = random.uniform(1, 9, (2, 60))
    other[:20] = np.nan
    message = discover({"x": values, "other": other}, 2 * values).message
    assert "does not read 'other'" in message and "20 more rows" in message


def test_an_outlier_does_not_shorten_the_front(random):
    table = random.uniform(1, 9, (100, 3))
    result = discover(table, table @ [3.3, 1.7, 0.6] + 0.1 * random.normal(size=100) + 1e4 * (np.arange(100) == 17))
    assert {len(formula.expr.free_symbols) for formula in result.front} >= {2, 3}


def test_a_few_noisy_rows_confirm_no_form(random):
    values = random.uniform(1, 9, 30)
    result = discover({"x": values}, 2 * values + 3 * random.normal(size=30))
    assert result.status == "approximate" and "cannot confirm" in result.message and result.complexity < 8


def test_many_weak_columns_in_few_rows_predict_nearly_as_well_as_ridge_regression():
    scores = []
    for seed in range(3):
        random = np.random.default_rng(seed)
        table = random.normal(size=(1040, 1)) + 0.5 * random.normal(size=(1040, 10))
        target = table.mean(1) + 0.7 * random.normal(size=1040)
        ridge = RidgeCV(np.geomspace(0.01, 1000)).fit(table[:40], target[:40]).score(table[40:], target[40:])
        scores.append(r_squared(discover(table[:40], target[:40], 600).predict(table[40:]), target[40:]) - ridge)
    # The best single column, which has the shortest description, is 0.1 behind.
    assert np.mean(scores) > -0.06


def test_the_kernel_models_left_out_predictions_are_those_of_a_fit_without_the_row(random):
    columns, roots = random.uniform(0, 3, (2, 60)), random.uniform(0.5, 2, 60)
    target = np.sin(2 * columns[0]) + columns[1] + 0.1 * random.normal(size=60) / roots
    left_out = KernelRidge(columns, target, roots).left_out
    without = KernelRidge(columns[:, 1:], target[1:], roots[1:])
    assert without(columns[:, :1])[0] == pytest.approx(left_out[0], abs=0.02)
    assert r_squared(left_out, target) > 0.95


def test_a_small_yes_or_no_table_gives_probabilities_as_good_as_logistic_regression():
    inputs, target = datasets.load_diabetes(return_X_y=True)
    is_high = target > 140
    theirs = LogisticRegression(C=100).fit(inputs[:100], is_high[:100]).predict_proba(inputs[100:])[:, 1]
    ours = discover(inputs[:100], is_high[:100], 1000).predict(inputs[100:])
    assert log_loss(is_high[100:], ours) < 1.1 * log_loss(is_high[100:], theirs)


def test_no_count_above_zero_is_called_impossible():
    table = train_test_split(sm.datasets.cpunish.load_pandas().data, random_state=0)[0]
    result = discover(table, "EXECUTIONS", 3000, loss="poisson")
    assert all((formula.predict(table) > 0.1).all() for formula in (result, *result.rivals))


def test_a_weak_but_clear_trend_is_not_called_noise():
    assert discover(sm.datasets.strikes.load_pandas().data, "duration", loss="poisson").status != "noise"


def test_a_threshold_beyond_all_rows_is_dropped(random):
    values = np.append(0, random.uniform(0, 9, 59))
    table = Table.of(values[None], 2 * values + random.normal(size=60))
    ramps = (Node("ramp", (Term(1.0, (power(0),)), Term(-knot))) for knot in (0.0, 20.0))
    net = total(*(Term(2.0, (power(ramp),)) for ramp in ramps))
    found = CrossValidation(Problem(table, NativeTrainer, frozenset()), table, Loss()).judge(net)
    assert [term.factors for term in found.net.terms] == [(power(0),)]
