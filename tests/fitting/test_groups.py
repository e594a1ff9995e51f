import json
import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import optimize

import symnet
from symnet.fitting import batched, formula

TEXT = "a*exp(-k*t) + c"


def table(lengths, seed=0):
    """Shuffled rows of decays that differ in height, and have their rate and background in common."""
    random = np.random.default_rng(seed)
    run, t = np.repeat(np.arange(len(lengths)), lengths), np.concatenate([np.linspace(0, 5, n) for n in lengths])
    mean, dy = 40 * (1 + run % 5) * np.exp(-0.7 * t) + 10, random.uniform(1, 2, len(t))
    columns = {"run": run, "t": t, "y": mean + dy * random.normal(size=len(t)), "dy": dy, "n": random.poisson(mean)}
    return pd.DataFrame(columns).sample(frac=1, random_state=seed)


@pytest.fixture(params=["NumPy", "C", "no compiler"])
def solver(request, monkeypatch):
    formula._known_module.cache_clear()
    monkeypatch.setattr(batched, "_WORTH_A_BUILD", math.inf if request.param == "NumPy" else 0)
    if request.param == "no compiler":
        monkeypatch.setenv("CC", "false")
    calls, solve = [], batched.NativeSolver.solve
    monkeypatch.setattr(batched.NativeSolver, "solve", lambda *args: calls.append(1) or solve(*args))
    yield
    assert bool(calls) == (request.param == "C")


def assert_like_single_fits(result, frame, text, target, **options):
    rows = result.to_frame()
    for label, part in frame.groupby("run"):
        single, own = symnet.fit(text, part, target, **options), result[label]
        for name, value in single.params.items():
            assert rows.loc[label, name] == own.params[name] == pytest.approx(value, abs=0.02 * single.stderr[name])
            assert rows.loc[label, f"{name}_stderr"] == pytest.approx(single.stderr[name], rel=0.02)
        expected = (single.chi2, single.r_squared, single.aic)
        assert tuple(rows.loc[label, ["chi2", "r_squared", "aic"]]) == pytest.approx(expected, rel=0.02, nan_ok=True)
        np.testing.assert_allclose(result.residuals[frame["run"] == label], own.residuals, atol=1e-9)


def test_groups_of_any_length_get_the_results_of_single_fits(solver):
    frame = table([40, 7, 37, 12, 5])
    result = symnet.fit(TEXT, frame, "y", by="run", sigma="dy")
    assert result.converged and result.to_frame().index.name == "run"
    for label, part in frame.groupby("run"):
        single = symnet.fit(TEXT, part, "y", sigma="dy")
        assert result[label].params == pytest.approx(single.params, rel=1e-6)
        np.testing.assert_allclose(result.covariance[label], single.covariance, rtol=1e-5)


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("y", {"bounds": {"c": (10.5, None)}}),
        ("y", {"fixed": {"c": 10}, "weights": "n", "starts": 2}),
        ("y", {"loss": "huber"}),
        ("y", {"sigma": "dy", "x_sigma": 0.02}),
        ("n", {"loss": "poisson"}),
    ],
    ids=str,
)
def test_every_option_works_by_group(target, options):
    frame = table([30, 27, 14])
    assert_like_single_fits(symnet.fit(TEXT, frame, target, by="run", **options), frame, TEXT, target, **options)


@pytest.mark.parametrize("solver", ["C"], indirect=True)
def test_the_c_solver_takes_complex_values_constants_and_zeros(solver):
    frame = table([30, 27, 14]).eval("z = y + 1j*n")
    text, options = "a/(1 + (t/w)^p)*(1 + b*1j) + c", {"fixed": {"c": 10 + 10j}}
    result = symnet.fit(text, frame, "z", by="run", **options)
    assert_like_single_fits(result, frame, text, "z", **options)


def test_a_function_that_mixes_rows_gets_each_group_alone():
    frame, functions = table([30, 27]), {"f": lambda t, k: torch.exp(-k[0] * t) / len(t)}
    result = symnet.fit("a*f(t, k) + c", frame, "y", by="run", functions=functions)
    assert_like_single_fits(result, frame, "a*f(t, k) + c", "y", functions=functions)


def test_a_group_that_fails_is_marked_and_spoils_no_other():
    frame = table([30, 2, 30, 30, 30]).sort_values(["run", "t"], ignore_index=True)
    frame.loc[40, "y"], frame.loc[62:91, "y"] = math.nan, np.r_[50, -1, np.zeros(28)]
    result = symnet.fit(TEXT, frame, "y", {"a": 50, "k": 1, "c": 0}, by="run")
    assert not result.converged and result.to_frame()["converged"].tolist() == [True, False, False, False, True]
    assert result.failures == {
        1: "it has 2 values for 3 parameters",
        2: "a value is missing or infinite in row 40",
        3: "k ran off to where it has no effect",
    }
    assert np.isnan(result.params["k"][1:3]).all() and "2 of 5 groups converged" in str(result)
    assert result[4].params == pytest.approx(symnet.fit(TEXT, frame[frame["run"] == 4], "y").params, rel=1e-6)
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["groups"][1]["k"] is None


@pytest.mark.parametrize("start", [None, {"a": 1, "m": 50, "s": 2}])
def test_groups_whose_peaks_lie_apart_are_all_found(start):
    random, x = np.random.default_rng(0), np.linspace(0, 100, 100)
    centres = random.uniform(5, 95, 60)
    y = np.exp(-(((x - centres[:, None]) / 2) ** 2)) + 0.02 * random.normal(size=(60, 100))
    data = {"x": np.tile(x, 60), "pixel": np.repeat(np.arange(60), 100)}
    result = symnet.fit("a*exp(-((x - m)/s)^2)", data, y.ravel(), start, by="pixel")
    assert result.converged and abs(result.params["m"] - centres).max() < 0.2


def test_an_edge_is_scanned_in_each_group():
    x = np.tile(np.arange(20.0), 2)
    result = symnet.fit("a*Heaviside(x - e)", {"x": x, "g": [0] * 20 + [1] * 20}, x > np.repeat([4, 13], 20), by="g")
    assert result.converged and result.params["e"] == pytest.approx([4.5, 13.5], abs=0.01)


@pytest.mark.parametrize("shared", [["k"], ["k", "c"], ["c", "a", "k"]])
@pytest.mark.parametrize("solver", ["NumPy", "C"], indirect=True)
def test_a_global_fit_is_one_large_least_squares_problem(shared, solver):
    frame = table([20, 9, 14, 2])
    # The place in one long vector of each group's a, c and k.
    keys = [[(name, None if name in shared else run) for name in "ack"] for run in range(4)]
    places = np.array([[list(dict.fromkeys(key for row in keys for key in row)).index(k) for k in row] for row in keys])

    def model(_, *vector):
        a, c, k = np.array(vector)[places[frame["run"]]].T
        return a * np.exp(-k * frame["t"]) + c

    start = np.zeros(places.max() + 1)
    start[places] = [100, 10, 0.7]
    vector, covariance = optimize.curve_fit(model, None, frame["y"], start, ftol=1e-15, xtol=1e-15)
    result = symnet.fit(TEXT, frame, "y", by="run", shared=shared)
    assert result.converged and result.dof == 45 - len(vector) and isinstance(result.params["k"], float)
    np.testing.assert_allclose(result.to_frame()[list("ack")], vector[places], rtol=1e-4)
    blocks = [covariance[np.ix_(row, row)] for row in places]
    np.testing.assert_allclose(result.covariance, blocks, rtol=1e-3, atol=1e-9)


def test_a_global_fit_of_counts_is_at_the_maximum_of_their_likelihood():
    frame = table([20, 9, 14])
    result = symnet.fit(TEXT, frame, "n", by="run", shared="c", loss="poisson")
    mean = frame["n"] - result.residuals
    assert result.converged and abs((frame["n"] / mean - 1).sum()) * result.stderr["c"] < 1e-4


def test_a_shared_parameter_that_the_groups_own_make_up_for_has_no_error():
    result = symnet.fit("a*exp(-k*t) + c + d", table([20, 20]), "y", by="run", shared="d")
    assert result.stderr["d"] == math.inf and np.isinf(result.stderr["c"]).all() and (result.stderr["k"] < 0.1).all()


def test_intervals_cover_the_truth_as_often_as_they_say():
    frame = table([25] * 2000)
    for target, options in (("y", {}), ("y", {"sigma": "dy"}), ("n", {"loss": "poisson"})):
        result = symnet.fit(TEXT, frame, target, by="run", **options)
        (low, high), (half, error) = result.interval(0.95)["k"], result.derived("log(2)/k")
        assert 0.93 < np.mean((low < 0.7) & (high > 0.7)) < 0.97
        np.testing.assert_allclose(error / half, result.stderr["k"] / result.params["k"])


@pytest.mark.parametrize("solver", ["C"], indirect=True)
def test_threads_change_nothing(solver, monkeypatch):
    frame, frames = table([25] * 300), []
    monkeypatch.setattr(batched, "_VALUES_PER_CALL", 1000)
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        frames.append(symnet.fit(TEXT, frame, "y", by="run").to_frame())
    pd.testing.assert_frame_equal(*frames, check_exact=True)


def test_labels_may_be_text_or_several_columns_and_a_module_is_left_alone():
    frame = table([9] * 4).eval("day = run // 2").assign(well=lambda f: np.where(f["run"] % 2, "A", "B"))
    net = symnet.compile(TEXT, parameters={"a": 50, "k": 1, "c": 0})
    for data in (frame, frame.to_dict("list")):
        result = symnet.fit(net, data, "y", by=["day", "well"])
        assert result.groups == [(0, "A"), (0, "B"), (1, "A"), (1, "B")] == list(result.to_frame().index)
        assert result[0, "A"].net.params["a"].item() == pytest.approx(80, rel=0.1) and net.params["a"] == 50
    legend = result.plot(groups=result.groups[:2]).axes[0].get_legend()
    assert [text.get_text() for text in legend.get_texts()] == ["0, A", "0, B"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "rum"}, "by names 'rum'"),
        ({"by": "gap"}, "column 'gap' has no value in row 1"),
        ({"by": "run", "shared": ["q"]}, "shared names 'q'"),
        ({"shared": ["k"]}, "Give by too"),
        ({"by": "run", "sigma": "t"}, "is 0 in row"),
    ],
)
def test_bad_input_is_named(options, message):
    frame = table([5, 5]).assign(gap=["A", None, *"AAABBBBB"])
    for data in (frame, frame.to_dict("list")):
        with pytest.raises(symnet.SymnetError, match=message):
            symnet.fit(TEXT, data, "y", **options)


def test_of_two_equal_fits_a_group_takes_the_one_like_the_others():
    random, times = np.random.default_rng(0), np.array([0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24])
    ka, ke = (typical * random.lognormal(0, 0.2, (12, 1)) for typical in (1.5, 0.08))
    measured = 10 * ka / (ka - ke) * (np.exp(-ke * times) - np.exp(-ka * times)) + 0.1 * random.normal(size=(12, 10))
    data = {"t": np.tile(times, 12), "c": measured.ravel(), "id": np.arange(12).repeat(10)}
    found = symnet.fit("5*ka/(V*(ka - CL/V))*(exp(-CL/V*t) - exp(-ka*t))", data, "c", by="id")
    assert found.converged and found.params["V"].max() < 1.2 * found.params["V"].min()
