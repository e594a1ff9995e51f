"""`discover(by=)`: one formula for many groups."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
import sympy as sp

import symnet
from benchmarks.groups.cases import Case
from symnet.errors import SymnetKeyError, SymnetValueError
from symnet.regression.expression import from_expression
from symnet.regression.forms.bodies import Model, Network, table_of
from symnet.regression.forms.groups.models import GroupedModel
from symnet.regression.forms.groups.rewriting import rewritings, with_ramps
from symnet.regression.forms.groups.search import GroupSearch
from symnet.regression.forms.groups.writing import is_in_range
from symnet.regression.model import Evaluation, Factor, Node, Term, total

x, a, b, c = sp.symbols("x a b c")
DECAY = {"a": (1, 5), "b": (0.2, 1)}


def draw(law, own, *, groups=6, rows=15, noise=0.01, is_relative=True, seed=1):
    """A table, and the constants that made it."""
    generator = np.random.default_rng(seed)
    codes = np.repeat(np.arange(groups), rows)
    values = generator.uniform(0.2, 5, len(codes))
    constants = {name: generator.uniform(*ends, groups) for name, ends in own.items()}
    clean = sp.lambdify([x, *map(sp.Symbol, own)], sp.sympify(law))(
        values, *(each[codes] for each in constants.values())
    )
    errors = np.broadcast_to(noise, groups)[codes] * generator.standard_normal(len(codes))
    return pd.DataFrame({"g": codes, "x": values, "y": clean + errors * (clean if is_relative else 1)}), constants


def search(table, target="y", by="g", max_evaluations=1200, **options):
    return symnet.discover(table, target, by=by, max_evaluations=max_evaluations, progress=False, **options)


def misses(result, constants):
    """In standard errors."""
    return np.concatenate([(result.params[name] - own) / result.stderr[name] for name, own in constants.items()])


@pytest.fixture(scope="module")
def decays():
    table, constants = draw("a*exp(-b*x)", DECAY)
    table["g"] = table["g"].map(dict(enumerate("uvwxyz")))
    table.loc[3, "g"] = None
    table.loc[20, "y"] *= 3
    return table, constants, search(table, start="2.1*exp(-0.5*x)")


def test_the_constants_and_their_errors_are_those_of_separate_fits(decays):
    table, constants, result = decays
    assert result.expr == a * sp.exp(-b * x) and result.status == "consistent"
    assert (result.by, result.groups, result.constants) == (("g",), list("uvwxyz"), ["a", "b"])
    assert (result.rows_left_out, result.outliers) == ([3], [20]) and "missing label" in result.message
    kept = table.drop([3, 20])
    separate = symnet.fit(result.expr, kept, "y", by="g", sigma=result.noise * kept["y"].to_numpy())
    for name in constants:
        assert result.params[name] == pytest.approx(separate.params[name], rel=1e-3)
        assert result.stderr[name] == pytest.approx(separate.stderr[name], rel=0.1)


def test_rows_are_predicted_by_their_labels(decays):
    table, _, result = decays
    expected = result.params["a"][1] * np.exp(-result.params["b"][1] * np.array([1.0, 2.0]))
    assert result.predict({"g": "v", "x": [1, 2]}) == pytest.approx(expected)
    assert result["v"].predict({"x": [1, 2]}) == pytest.approx(expected)
    assert result.predict(table) == pytest.approx(table["y"].to_numpy() - result.residuals, nan_ok=True)
    assert np.isnan(result.predict(table)[3]) and np.isfinite(result.front[0].predict(table.iloc[0])).all()
    with pytest.raises(SymnetValueError, match="'new' is new"):
        result.predict({"g": ["new"], "x": [1]})
    with pytest.raises(SymnetValueError, match="differ by 'g'"):
        result.predict({"x": [1]})
    with pytest.raises(SymnetKeyError, match="no group 'new'"):
        result["new"]


def test_the_band_at_zero_is_the_interval_of_the_amplitude(decays):
    _, _, result = decays
    low, high = pickle.loads(pickle.dumps(result)).band({"g": result.groups, "x": np.zeros(6)})
    assert (high - low) / 2 == pytest.approx(1.99 * result.stderr["a"], rel=0.01)


def test_a_result_is_shown_saved_and_resumed(decays, tmp_path):
    table, _, result = decays
    assert result.to_frame().loc["w", "b"] == result.params["b"][2]
    assert "a e^{- b x}" in result.latex() and result._repr_html_().count("<tr>") == 7
    assert len(result.plot(tmp_path / "groups.png").axes[0].lines) == 12
    saved = json.loads(json.dumps(result.to_dict()))
    assert saved["groups"][0]["group"] == "u" and saved["groups"][0]["a"] == result.params["a"][0]
    assert search(table, start=saved, max_evaluations=1).expr == result.expr


@pytest.mark.parametrize(
    ("law", "own", "start", "count"),
    [
        ("a*x/(1.7 + x)", {"a": (1, 5)}, "2.1*x/(1 + 0.6*x)", 1),
        ("3.3*x/(a + x)", {"a": (0.5, 4)}, "2.1*x/(1 + 0.6*x)", 1),
        ("a*(x + 2.7)", {"a": (1, 5)}, "2.1*x + 5.1", 1),
        ("2.7*x**a", {"a": (0.3, 2)}, "2.1*x**1.1", 1),
        ("3.3*exp(-0.4*x)", {}, "2.1*exp(-0.3*x)", 0),
        ("a*cos(b*x + 0.4)", {"a": (1, 2), "b": (1, 6)}, "1.1*cos(2.1*x + 0.3)", 2),
    ],
)
def test_the_fewest_constants_differ(law, own, start, count):
    table, _ = draw(law, own, rows=30, noise=0.02, is_relative=False)
    result = search(table, start=start, max_evaluations=1)
    assert len(result.constants) == count and result.status == "consistent"


def test_exact_data_give_exact_common_numbers():
    table, constants = draw("a*x/(2.5 + x)", {"a": (1, 5)}, noise=0)
    result = search(table)
    assert result.status == "exact" and result.expr == a * x / (x + sp.Rational(5, 2))
    assert result.params["a"] == pytest.approx(constants["a"], rel=1e-8)


def test_a_constant_target_ends_the_search():
    result = search(draw("a*x", {"a": (1, 5)})[0].assign(y=2.0))
    assert (result.expr, result.status, result.stopped) == (2, "constant", "settled")


def test_a_form_with_no_unknown_decides_which_parameters_differ():
    table, constants = draw("A*cos(w*x + 0.4) + 2", {"A": (1, 2), "w": (1, 6)}, rows=40, noise=0.05, is_relative=False)
    result = search(table, form="A*cos(w*x + p) + c", sigma=0.05)
    assert result.constants == ["A", "w"] and abs(misses(result, constants)).max() < 3.5
    assert abs(misses(result, {"p": np.array([0.4]), "c": np.array([2])})).max() < 3


def test_hundreds_of_small_groups_have_honest_errors():
    table, constants = draw("a*exp(-b*x)", DECAY, groups=300, rows=4)
    table = table.drop([0, 1, 2])
    result = search(table, form="a*exp(-b*x)")
    assert result.status == "consistent" and "1 of the groups" in result.message
    assert np.std(misses(result, constants)) == pytest.approx(1, abs=0.12)


def test_each_group_has_its_own_noise():
    noise = np.geomspace(0.003, 0.05, 6)
    table, constants = draw("a*exp(-b*x)", DECAY, rows=40, noise=noise, is_relative=False)
    result = search(table, form="a*exp(-b*x)")
    assert result.status == "consistent" and abs(misses(result, constants)).max() < 3.5
    low, high = result.band({"g": range(6), "x": np.full(6, 3.0)}, kind="prediction")
    assert (high - low) / 4 == pytest.approx(noise, rel=0.4)


def test_a_group_that_does_not_follow_the_law_is_named():
    table, _ = draw("a*exp(-b*x)", DECAY, groups=8)
    table.loc[table["g"] == 3, "y"] *= 1 + 0.2 * np.sin(2 * table["x"])
    result = search(table, form="a*exp(-b*x)")
    assert (result.status, result.exceptions) == ("approximate", [3]) and "group 3" in result.message


@pytest.mark.parametrize(("wells", "rate", "blunder"), [(24, 0.47, 0), (96, 0.55, 0), (24, 0.4, 20)])
def test_one_group_with_another_value_of_a_common_number_is_named(wells, rate, blunder):
    generator, g, t = np.random.default_rng(2), np.arange(wells).repeat(10), np.tile(np.linspace(0, 12, 10), wells)
    y = 5 + generator.uniform(90, 110, wells)[g] * np.exp(-np.where(g == 0, rate, 0.4) * t)
    y += generator.normal(0, 1.5, len(g)) + blunder * (np.arange(len(g)) == 2)
    result = search({"g": g, "t": t, "y": y}, form="B + A*exp(-k*t)", max_evaluations=1)
    if blunder:
        assert (result.status, result.exceptions, result.outliers) == ("consistent", [], [2])
    else:
        assert (result.status, result.exceptions) == ("approximate", [0]) and "k = 0.4" in result.message


def test_a_plateau_that_differs_by_group():
    table, constants = draw("3.3*Min(x, a)", {"a": (1, 4)}, groups=4, rows=30, noise=0.05, is_relative=False)
    result = search(table, start="1.6*x - 1.7*Abs(x - 2.4) + 4.1", max_evaluations=1)
    assert result.expr.as_coeff_Mul()[1] == sp.Min(a, x) and abs(misses(result, constants)).max() < 3.5


@pytest.mark.parametrize("text", ["1.5*x - 0.7*Abs(x - 1.4) + 2.1", "Min(2.5*x, 3.1)", "exp(0.3*Max(x - 1.4, 0))"])
def test_ramps_keep_the_values(text):
    net, table = from_expression(sp.sympify(text), [x]), table_of(np.linspace(0.5, 3, 9)[None])
    others = [Evaluation(other, table).value for other in with_ramps(net)]
    assert len(others) > 1 and np.allclose(others, Evaluation(net, table).value)


@pytest.mark.parametrize(("constant", "is_kept"), [(13.5, True), (1383.5, False)])
def test_a_formula_must_stay_within_the_floats(constant, is_kept):
    net = total(Term(2.5, (Factor(Node("exp", (Term(constant), Term(-constant, (Factor(0),))), 1)),)))
    model = Model((Network(net, table_of(np.linspace(0.99, 1.01, 5)[None])),), np.zeros(0))
    assert is_in_range(GroupedModel.of(model, 2)) == is_kept


def test_an_exact_simple_number_is_not_written_in_a_roundabout_way():
    table, _ = draw("a*x/(2 + x)", {"a": (1, 5)}, groups=4, noise=0)
    starts = ["2.1*x**2/(x**2*(1 + 1/x)**2 - 1)", "2.1*x/(1 + 0.6*x)"]
    assert search(table, start=starts, max_evaluations=1).expr == a * x / (x + 2)


def test_a_small_blank_is_kept_if_it_is_clearly_there():
    for blank, count in ((0.045, 1), (0, 0)):
        table, constants = draw(f"a*x + {blank}", {"a": (1, 2)}, noise=0.05, is_relative=False)
        result = search(table, start="1.5*x", max_evaluations=1)
        assert len(result.numbers) == count and abs(misses(result, constants)).max() < 3


def test_errors_follow_an_equation_and_redundant_parameters_are_named():
    table, _ = draw("a*exp(-b*x) + 2", DECAY, groups=4, noise=0.02, is_relative=False)
    held = search(table, form="a*exp(-b*x) + c", constraints="c = 2", max_evaluations=1)
    known = search(table, form="a*exp(-b*x) + 2", max_evaluations=1)
    assert held.stderr["c"] < 1e-4 and held.stderr["b"] == pytest.approx(known.stderr["b"], rel=0.1)
    assert "do not fix" not in known.message
    assert "do not fix c apart" in search(table, form="a*c*exp(-b*x) + 2", max_evaluations=1).message


def test_noise_on_a_common_grid_is_noise_and_an_empty_group_is_named():
    g = np.arange(7).repeat(10)
    y = np.where(g == 6, np.nan, np.random.default_rng(0).normal(5, 1, 70))
    result = search({"g": g, "x": np.tile(np.arange(1.0, 11), 7), "y": y}, max_evaluations=1)
    assert result.status == "noise" and "No row could be used in group 6" in result.message


def test_a_mistaken_form_or_start_gets_advice():
    table, _ = draw("a*exp(-b*x)", DECAY)
    with pytest.raises(SymnetValueError, match=r"reads no column.*time.*The columns are g, x"):
        search(table, form="a*exp(-b*time)")
    with pytest.raises(SymnetValueError, match="parameters as form"):
        search(table, start=a * sp.exp(-b * x))


def test_chosen_doses_are_plotted_with_their_control():
    g, dose = np.arange(3).repeat(14), np.tile([0, *np.geomspace(1e-3, 1e3, 13)], 3)
    y = 5 + 95 / (1 + dose / (1 + g)) + np.random.default_rng(0).normal(0, 1.5, 42)
    result = search({"g": g, "x": dose, "y": y}, form="b + c/(1 + x/a)", max_evaluations=1)
    (axes,) = result.plot(groups=[2]).axes
    assert (axes.get_xscale(), axes.get_yscale()) == ("symlog", "linear")
    assert [each.get_text() for each in axes.get_legend().get_texts()] == ["2"]


def test_a_dose_explains_a_constant():
    table, constants = draw("a*exp(-b*x)", DECAY, groups=8)
    table["dose"] = 2.7 * constants["a"][table["g"]]
    result = search(table, start="2.1*exp(-0.5*x)", max_evaluations=1)
    assert result.constants == ["a"] and result.expr.has(sp.Symbol("dose"))
    assert result.numbers[0].value == pytest.approx(1 / 2.7, abs=3 * result.numbers[0].stderr)


def test_constraints_hold_in_every_group():
    table, _ = draw("a*x + 2", {"a": (-0.05, 1)}, groups=12, noise=0.2, is_relative=False, seed=3)
    table.loc[table["g"] == 0, "y"] = 2 - 0.02 * table["x"] + 0.2 * np.cos(np.arange(len(table)) * 2.0)
    assert search(table, form="a*x + b").params["a"].min() < 0
    assert search(table, form="a*x + b", constraints="diff(y, x) >= 0", max_evaluations=1).params["a"].min() >= 0
    with pytest.raises(SymnetValueError, match="contradict each other"):
        search(table, constraints=["y >= 1", "y <= 0"], max_evaluations=1)


def test_units_and_counts():
    table, constants = draw("a*x**2", {"a": (5, 20)}, noise=0)
    table["m"] = np.linspace(1, 3, len(table))
    table["y"] = np.random.default_rng(0).poisson(table["y"] * table["m"])
    result = search(table, units={"x": "m/s", "m": "kg", "y": "J"}, loss="poisson", max_evaluations=300)
    assert result.expr == a * sp.Symbol("m") * x**2 and abs(misses(result, constants)).max() < 3.5


def test_several_targets_and_several_columns_of_labels():
    table, constants = draw("a*x**2", {"a": (1, 5)})
    table["z"] = 3 * constants["a"][table["g"]] * table["x"] ** 3 * np.random.default_rng(0).normal(1, 0.02, len(table))
    table["day"] = pd.to_datetime("2024-01-01") + pd.to_timedelta(table["g"] // 2, "D")
    result = search(table, ["y", "z"], ["day", "g"], form=["f(x)", "c*x*f(x)"])
    assert result.functions["f"] == sp.Lambda(x, a * x**2) and result.params["c"] == pytest.approx(3, rel=0.01)
    assert result.predict(table) == pytest.approx(table[["y", "z"]].to_numpy(), rel=0.08)
    assert result.to_frame().index.names == ["day", "g"] and json.dumps(result.to_dict())


def test_ctrl_c_returns_the_best_so_far(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(GroupSearch, "_next_source", interrupt)
    result = search(draw("a*exp(-b*x)", DECAY)[0])
    assert (result.stopped, result.status, result.expr) == ("interrupted", "approximate", a)


@pytest.mark.parametrize(
    ("change", "by", "message"),
    [({}, "run", "'run', which is not a column"), ({"g": 1}, "g", "one group"), ({"g": range(90)}, "g", "has one row")],
)
def test_labels_that_make_no_groups(change, by, message):
    with pytest.raises(SymnetValueError, match=message):
        search(draw("a*x", {"a": (1, 5)})[0].assign(**change), by=by)


@pytest.mark.parametrize("text", ["2.5*x/(1.5 + 0.3*x + x**2)", "1.2 + 3.1*exp(-0.4*x)", "1.3*x**0.7*sin(2.2*x + 0.4)"])
def test_rewritings_keep_the_values(text):
    net, table = from_expression(sp.sympify(text), [x]), table_of(np.linspace(0.5, 3, 9)[None])
    others = list(rewritings(net))
    assert len(others) > 2
    for other in others:
        assert Evaluation(other, table).value == pytest.approx(Evaluation(net, table).value)


def test_the_benchmark_refuses_wrong_answers():
    case = Case("saturation", "V*x/(1.7 + x)", {"x": (0.2, 9), "V": (1, 5)}, ("V",), groups=3)
    heights = np.array([float(law.expr.subs(law.symbols[0], 1.7)) * 2 for law in case.laws(0)])
    assert case.has_the_constants(0, a * x / (1.71 + x), {"a": heights})
    assert not case.has_the_constants(0, a * x / (b + x), {"a": heights, "b": np.full(3, 1.7)})
    assert not case.has_the_constants(0, 3.1 * x / (b + x), {"b": np.full(3, 1.7)})
    assert case.count_right(0, [float(each) * x / (1.71 + x) for each in heights]) == 3
    assert not case.count_right(0, [float(each) * sp.tanh(0.3 * x) for each in heights])
    assert not case.count_right(0, [float(each) * x / (1.7 + x) + 0.001 for each in heights])
