"""Gaps, long tables, several data sets and dosing tables, against SciPy on residuals that are written out by hand."""

import numpy as np
import pandas as pd
import pint
import pytest
import sympy as sp
from scipy.optimize import least_squares

import symnet
from symnet import Doses, Experiment

RANDOM = np.random.default_rng(0)
T = np.linspace(0, 6, 13)
MODEL = {"A": "a*exp(-k*t)", "B": "a*(1 - exp(-k*t)) + c"}
WIDE = pd.DataFrame({"t": T, "A": 3 * np.exp(-0.7 * T), "B": 3.5 - 3 * np.exp(-0.7 * T), "dA": 0.05, "dB": 0.1})
WIDE[["A", "B"]] += RANDOM.normal(size=(13, 2)) * [0.05, 0.1]
WIDE.loc[[2, 5, 9], ["A", "dA"]] = WIDE.loc[[0, 5], ["B", "dB"]] = np.nan
LONG = WIDE.melt("t", ["A", "B"], "species", "y").assign(dy=[*WIDE.dA, *WIDE.dB]).sample(frac=1, random_state=0)
START = {"a": 2, "k": 1, "c": 1}


def assert_agrees(result, residuals, start, *, is_absolute=True):
    """`residuals` takes the parameters by name, and may give NaN for what was not measured."""

    def finite(point):
        values = np.concatenate(residuals(**dict(zip(start, point, strict=True))), axis=None)
        return values[~np.isnan(values)]

    found = least_squares(finite, list(start.values()), "3-point", xtol=1e-14, ftol=1e-14, gtol=1e-14)
    dof = len(found.fun) - len(start)
    variances = np.linalg.inv(found.jac.T @ found.jac).diagonal() * (1 if is_absolute else 2 * found.cost / dof)
    assert result.converged and result.dof == dof and result.chi2 == pytest.approx(2 * found.cost, rel=1e-5)
    assert result.params == pytest.approx(dict(zip(start, found.x, strict=True)), rel=1e-5)
    assert result.stderr == pytest.approx(dict(zip(start, variances**0.5, strict=True)), rel=1e-4)


def two_species(a, k, c):
    return (a * np.exp(-k * T) - WIDE.A) / WIDE.dA, (a * (1 - np.exp(-k * T)) + c - WIDE.B) / WIDE.dB


@pytest.mark.parametrize(
    ("model", "data", "target", "options"),
    [
        (list(MODEL.values()), WIDE, ["A", "B"], {"sigma": ["dA", "dB"]}),
        (list(MODEL.values()), WIDE.assign(t=np.where(T[5] == T, np.nan, T)), ["A", "B"], {"sigma": [0.05, "dB"]}),
        (MODEL, WIDE, {"B": "B", "A": "A"}, {"sigma": {"B": 0.1, "A": "dA"}}),
        (MODEL | {"C": "unmeasured*t"}, LONG, "y", {"sigma": "dy", "output": "species"}),
        (MODEL, LONG.dropna(), "y", {"sigma": {"A": 0.05, "B": 0.1}, "output": "species"}),
        ([Experiment(MODEL[name], WIDE, name, sigma=f"d{name}") for name in "AB"], None, None, {}),
    ],
)
def test_every_way_to_record_gaps_gives_one_fit(model, data, target, options):
    assert_agrees(symnet.fit(model, data, target, START, **options), two_species, START)


def test_gaps_in_results():
    result = symnet.fit(list(MODEL.values()), WIDE, ["A", "B"], sigma=["dA", "dB"])
    np.testing.assert_array_equal(np.isnan(result.residuals), WIDE[["A", "B"]].isna())
    assert result.loss == pytest.approx(np.nanmean(result.residuals**2)) == result.history[-1]
    assert np.isfinite(result.predict()).all() and "21 values (5 missing)" in str(result)
    inner, outer = (result.band({"t": [1.0]}, kind=kind) for kind in ("confidence", "prediction"))
    extra = ((outer.high - outer.low) ** 2 - (inner.high - inner.low) ** 2) ** 0.5
    np.testing.assert_allclose(extra, [[2 * 1.959964 * 0.05, 2 * 1.959964 * 0.1]], rtol=1e-6)


def test_a_formula_may_have_no_value_in_a_gap():
    data = {"t": T, "A": 3 * np.exp(-0.7 * T), "B": np.r_[np.nan, np.log(3 - 3 * np.exp(-0.7 * T[1:]))]}
    result = symnet.fit(["a*exp(-k*t)", "log(a*(1 - exp(-k*t)))"], data, ["A", "B"])
    assert result.converged and result.params == pytest.approx({"a": 3, "k": 0.7})


def test_a_long_table_predicts_by_label_and_by_group():
    result = symnet.fit(MODEL, LONG, "y", output="species", sigma="dy")
    a, c = result.params["a"], result.params["c"]
    np.testing.assert_allclose(result.predict({"t": [0, 0], "species": ["B", "A"]}), [c, a])
    np.testing.assert_allclose(result.residuals, LONG.y - result.predict(LONG))
    assert float(result.expr["B"].subs("t", 0)) == pytest.approx(c)
    low, high = result.band({"t": [2, 2], "species": ["A", "B"]}, kind="prediction")
    assert 1.7 < (high - low)[1] / (high - low)[0] < 2.1
    both = pd.concat([LONG.assign(run=1), LONG.assign(run=2, y=2 * LONG.y, dy=2 * LONG.dy)])
    grouped = symnet.fit(MODEL, both, "y", output="species", sigma="dy", by="run", shared="k")
    np.testing.assert_allclose(grouped.params["a"], [a, 2 * a], rtol=1e-6)
    assert grouped.stderr["k"] == pytest.approx(result.stderr["k"] / 2**0.5, rel=1e-5)


def decay(a, k, rows):
    t = np.linspace(0.2, 4, rows)
    return {"t": t, "y": a * np.exp(-k * t) + 0.02 * np.random.default_rng(rows).normal(size=rows)}


def test_experiments_with_their_own_conditions_and_models():
    one, two, three = decay(3, 0.7, 8), decay(5, 1.4, 11), decay(2, 0.7, 9)
    line = {"x": np.arange(4.0), "z": [0.1, 0.7, 1.4, 2.1], "w": [3, 3.1, np.nan, 2.9]}
    law = "a*exp(-k*dose*t)"
    result = symnet.fit(
        {
            "one": Experiment(law, one, "y", conditions={"dose": 1}),
            "two": Experiment(law, two, "y", conditions={"dose": 2, "a": "a2"}),
            "three": Experiment(law, three | {"dose": np.ones(9)}, "y", conditions={"a": 2}),
            "line": Experiment([sp.Symbol("k", positive=True) * sp.Symbol("x"), "a"], line, ["z", "w"], sigma=0.1),
        },
        sigma=0.02,
    )

    def residuals(a, a2, k):
        pairs = ((a, k, one), (a2, 2 * k, two), (2, k, three))
        curves = [(size * np.exp(-rate * data["t"]) - data["y"]) / 0.02 for size, rate, data in pairs]
        return *curves, (k * line["x"] - line["z"]) / 0.1, (a - np.array(line["w"])) / 0.1

    assert_agrees(result, residuals, {"a": 3, "a2": 5, "k": 1})
    parts, (a2, k) = result.experiments, (result.params["a2"], result.params["k"])
    assert sum(part.chi2 for part in parts.values()) == pytest.approx(result.chi2)
    assert {name: r.shape for name, r in result.residuals.items()} == {
        "one": (8,),
        "two": (11,),
        "three": (9,),
        "line": (4, 2),
    }
    assert result.predict({"two": {"t": [1.0]}})["two"] == pytest.approx(a2 * np.exp(-2 * k))
    assert parts["two"].predict({"t": [1.0], "dose": 3}) == pytest.approx(a2 * np.exp(-3 * k))
    assert float(result.expr["two"].subs("t", 1)) == pytest.approx(a2 * np.exp(-2 * k))
    assert result.band(kind="prediction")["line"].low.shape == (4, 2)
    titles = [axes.get_title() for axes in result.plot().axes if axes.get_title()]
    assert titles == ["one", "two", "three", "line", "line"]
    with pytest.raises(symnet.SymnetError, match="'a' is set by the experiment's conditions"):
        parts["two"].predict({"t": [1.0], "a": 3})


def test_experiments_convert_physical_units_and_take_groups():
    units, one, two = pint.UnitRegistry(), decay(3, 0.7, 8), decay(3, 0.7, 11)
    plain = symnet.fit([Experiment("a*exp(-k*t)", data, "y") for data in (one, two)])
    minutes, seconds = one | {"t": one["t"] * units.min}, two | {"t": 60 * two["t"] * units.s}
    result = symnet.fit([Experiment("a*exp(-k*t)", data, "y") for data in (minutes, seconds)])
    assert result.params == pytest.approx(plain.params)
    tables = [pd.concat([pd.DataFrame(data).assign(run=run) for run in "pq"]) for data in (one, two)]
    grouped = symnet.fit([Experiment("a*exp(-k*t)", table, "y") for table in tables], by="run")
    assert grouped["q"].params == pytest.approx(plain.params) and grouped.residuals[1].shape == (22,)
    np.testing.assert_allclose(grouped["q"].experiments[1].residuals, plain.residuals[1], atol=1e-7)


GOOD = Experiment("a*exp(-k*t)", decay(3, 0.7, 8), "y")


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((MODEL, LONG.replace("B", "b"), "y"), {"output": "species"}, "column 'species' has 'b' in row .*mean 'B'"),
        ((MODEL, LONG, "y"), {"output": "kind"}, "no column 'kind'"),
        (("a*t", LONG, "y"), {"output": "species"}, "must then be a dict"),
        ((MODEL, LONG, "y"), {"output": "species", "sigma": {"A": 1}}, "nothing for the output B"),
        ((list(MODEL.values()), WIDE, ["A", "B"]), {"sigma": ["dB", "dA"]}, "column 'dB' is NaN in row 0"),
        ((list(MODEL.values()), WIDE.assign(t=WIDE.dA), ["A", "B"]), {}, "column 't' is NaN in row 2"),
        (
            ([GOOD, Experiment("a*t", {"t": [1, np.nan], "y": [1, 2]}, "y")],),
            {},
            "experiment 1, column 't' is NaN in row 1",
        ),
        (
            ([GOOD, Experiment("a*t*x", {"x": [1, 2], "y": [1, 2]}, "y")],),
            {},
            "'t' is a column in experiment 0, but not in 1",
        ),
        (([GOOD, Experiment("a*t", GOOD.data, "y", sigma=1)],), {}, "experiment 1 has errors, but 0 has no sigma"),
        (([Experiment("a*t", GOOD.data, "y", conditions={"b": 1})],), {}, "condition 'b' is in no model"),
        (([Experiment("a*t", GOOD.data, "y", conditions={"t": 1})],), {}, "both a condition and a column"),
        (([Experiment("a*b*t", GOOD.data, "y", conditions={"b": np.nan})],), {}, "condition 'b' is nan"),
        (([Experiment("a*b*t", GOOD.data, "y", conditions={"b": 1})],), {"start": {"b": 2}}, "in every experiment"),
        (([GOOD], {"a": 1}), {}, "bring their own data"),
        (([GOOD, "a*t"],), {}, "mixes experiments"),
        (("a*t",), {}, "needs a formula, the data and the target"),
    ],
)
def test_bad_experiments_are_named(arguments, options, message):
    with pytest.raises(symnet.SymnetError, match=message):
        symnet.fit(*arguments, **options)


body, t, k, V = sp.symbols("body t k V")
DRUG = symnet.ode({body: -k * body}, t, initial={body: 0}, method="explicit")[body] / V
DOSES = pd.DataFrame(
    [
        ("a", 0, 100, 0),
        ("a", 6, 50, 0),
        ("a", 6, 10, 0),
        ("b", 1, 80, 4),
        ("b", 3, 30, 0.5),
        ("b", 9, 40, 0),
        ("c", 2, 60, 0),
    ],
    columns=["id", "t", "amount", "hours"],
)
SAMPLES = pd.DataFrame({"id": np.repeat(["b", "a", "c"], 7), "t": np.tile([0.5, 2.5, 3.2, 6, 8, 11, 40], 3)})


def concentration(doses, samples, k, V, lag=0):
    total = np.zeros(len(samples))
    for dose in doses.itertuples():
        since = np.where(samples.id == dose.id, samples.t - dose.t - lag, -1)
        running = np.clip(since, 0, dose.hours)
        infused = -np.expm1(-k * running) / (k * dose.hours) if dose.hours else since >= 0
        total += dose.amount * infused * np.exp(-k * (since - running)) / V
    return total


def test_boluses_and_overlapping_infusions_for_each_subject():
    data = SAMPLES.assign(c=concentration(DOSES, SAMPLES, 0.2, 10) + 0.05 * RANDOM.normal(size=21))
    options = {"start": {"k": 0.3, "V": 8}, "sigma": 0.05}
    doses = Doses("amount", body, table=DOSES, subject="id", duration="hours")
    result = symnet.fit(DRUG, data, "c", doses=doses, **options)
    assert_agrees(result, lambda k, V: [(concentration(DOSES, data, k, V) - data.c) / 0.05], options["start"])
    late = pd.DataFrame({"id": ["b", "a"], "t": [300.0, 7.0]})
    np.testing.assert_allclose(result.predict(late), concentration(DOSES, late, **result.params), rtol=1e-5)
    assert [axes.get_title() for axes in result.plot(band=None).axes[:3]] == ["id b", "id a", "id c"]

    by_rate = Doses("amount", "body", table=DOSES.eval("rate = amount/hours").replace(np.inf, np.nan), rate="rate")
    each = symnet.fit(DRUG, data, "c", doses=by_rate, by="id", shared="k", **options)
    assert each.converged and each.params["k"] == pytest.approx(result.params["k"], rel=0.02)
    expected = concentration(DOSES, late[1:], **each["a"].params)
    np.testing.assert_allclose(each["a"].predict({"t": [7.0]}), expected, rtol=1e-5)
    with pytest.raises(symnet.SymnetError, match="doses of subject 'z' are not known"):
        result.predict({"id": ["z"], "t": [1.0]})


@pytest.mark.parametrize(
    ("row", "message"), [(0, "no subject 'ANN' was measured"), (1, "'ANN' has no dose, but 'Ann'")]
)
def test_a_misspelt_subject_loses_no_dose(row, message):
    table = pd.DataFrame({"id": "Ann", "t": [0, 1, 2, 3], "amount": [8, 0, 4, 0], "c": [0, 4, 0, 3]})
    table.loc[row, "id"] = "ANN"
    with pytest.raises(symnet.SymnetError, match=message):
        symnet.fit("amount*exp(-k*t)", table, "c", doses=Doses("amount", subject="id"))


def test_doses_among_the_measurements_with_a_trough_a_lag_and_repeats():
    rows = [
        (1, 0, 100, 0, 0),
        (1, 2, 0, 1, 0),
        (1, 6, 0, 1, 0),
        (1, 6, 50, 0, 0),
        (1, 6, 0, 1, 0),
        (2, 1, 30, 0, 2),
        (2, 9, 0, 1, 0),
    ]
    table = pd.DataFrame(rows, columns=["id", "t", "amount", "c", "more"]).assign(every=3)
    truth = [0, 10 * np.exp(-0.4), 10 * np.exp(-1.2), 0, 10 * np.exp(-1.2) + 5, 0, 3 * np.exp([-1.6, -1, -0.4]).sum()]
    doses = Doses("amount", subject="id", repeats="more", interval="every")
    result = symnet.fit("amount/V*exp(-k*t)", table.assign(c=truth), "c", doses=doses)
    assert result.params == pytest.approx({"k": 0.2, "V": 10}) and result.dof == 2
    np.testing.assert_array_equal(np.isnan(result.residuals), table.amount > 0)
    assert result.predict({"id": 9, "t": [0, 5], "amount": [10, 0], "more": 0, "every": 0})[1] == pytest.approx(
        np.exp(-1)
    )

    boluses = DOSES.assign(hours=0)
    data = SAMPLES.assign(c=concentration(boluses, SAMPLES, 0.2, 10, lag=0.1))
    doses = Doses("amount", table=boluses, subject="id", lag=0.1, fraction="F")
    result = symnet.fit("amount/20*exp(-k*t)", data, "c", doses=doses)
    assert result.params == pytest.approx({"k": 0.2, "F": 2})


@pytest.mark.parametrize(
    ("model", "doses", "message"),
    [
        (DRUG, {"table": DOSES.replace("c", "d")}, "dose in row 6 .* no subject 'd'"),
        (DRUG, {"table": DOSES.replace(50, -50)}, "dose in row 1 .* amount is negative"),
        (DRUG, {"table": DOSES.replace(9, np.nan)}, "dose in row 5 .* time is missing"),
        (DRUG, {"table": DOSES.replace(9, -2)}, "before the start of the model"),
        (DRUG, {"into": "gut"}, "'gut', which is neither a column nor a state .* body"),
        (DRUG, {"into": None}, "needs into"),
        (DRUG, {"amount": "mg"}, "no column 'mg' in the dosing table"),
        (DRUG, {"subject": None}, "name their column in subject"),
        (DRUG, {"duration": "hours", "rate": "hours"}, "Give only one"),
        (DRUG, {"table": None, "amount": "c"}, "every row is a dose"),
        ("amount*exp(-k*t)", {}, "holds no symnet.ode"),
        ("amount*exp(-k*t) + b", {"into": None}, "must be proportional to 'amount'"),
        ("amount*exp(-k*t)", {"into": None, "duration": "hours"}, "an infusion needs"),
    ],
)
def test_bad_doses_are_named(model, doses, message):
    doses = Doses(**{"amount": "amount", "into": body, "table": DOSES, "subject": "id"} | doses)
    with pytest.raises(symnet.SymnetError, match=message):
        symnet.fit(model, SAMPLES.assign(c=1.0), "c", doses=doses)


def test_components_add_up_and_are_drawn_by_name():
    x = np.linspace(0, 10, 800)
    y = 3 * np.exp(-((x - 4) ** 2) / 2) + 1 + 0.05 * np.cos(1000 * x)
    result = symnet.fit("a*gaussian(x - c, w) + b", {"x": x}, y, {"a": 7, "c": 4, "w": 1, "b": 1})
    parts = result.components()
    assert list(parts) == ["term with a, c, w", "b"]
    np.testing.assert_allclose(sum(parts.values()), result.predict())
    points, curve, peak, baseline = (
        result.plot(components={"peak": "a*gaussian(x - c, w)", "_floor": "b"}).axes[0].lines
    )
    assert (peak.get_label(), baseline.get_label()) == ("peak", "_floor")
    np.testing.assert_allclose(peak.get_ydata() + baseline.get_ydata(), curve.get_ydata())
    assert curve.get_zorder() > points.get_zorder() and points.get_alpha() < 0.5
    with pytest.raises(symnet.SymnetError, match="a component reads 'q'"):
        result.components(components={"peak": "q*x"})


def test_rows_with_other_conditions_get_their_own_curves():
    data = {"t": np.tile(T, 2), "heat": np.repeat([1, 3], 13)}
    result = symnet.fit("a*exp(-k*heat*t)", data, 2 * np.exp(-0.3 * data["heat"] * data["t"]), {"a": 1, "k": 1})
    hot = result.plot(x="t", panels=True, band=None).axes[1]
    assert hot.get_title() == "heat = 3"
    np.testing.assert_allclose(hot.lines[1].get_ydata(), 2 * np.exp(-0.9 * hot.lines[1].get_xdata()))
