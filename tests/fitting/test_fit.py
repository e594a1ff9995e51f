import itertools
import json
import math

import numpy as np
import pandas as pd
import pytest
import sympy as sp
import torch
from scipy.optimize import curve_fit

import symnet
from symnet.fitting import progress
from tests.fitting.problems import PROBLEMS

X = np.linspace(0.1, 4, 40)
NOISE = np.random.default_rng(0).normal(size=40)
DECAY = 3 * np.exp(-0.7 * X) + 0.01 * NOISE


def decay(**options):
    return symnet.compile("a*exp(-k*x)", parameters={"a": 1, "k": 2}, **options)


def values(result):
    return list(result.params.values())


@pytest.mark.parametrize("name", PROBLEMS)
def test_hard_starts_reach_the_minimum_beside_the_truth(name):
    problem = PROBLEMS[name]
    y, symbols = problem.sample(0), sp.symbols(problem.names)
    slopes = sp.lambdify(["x", *symbols], [sp.sympify(problem.text).diff(symbol) for symbol in symbols])

    def jacobian(x, *point):
        return np.stack(np.broadcast_arrays(*slopes(x, *point)), 1)

    expected, covariance = curve_fit(
        problem.function(), problem.x, y, problem.truth, jac=jacobian, ftol=1e-15, xtol=1e-15, maxfev=9999
    )
    net = symnet.compile(problem.text, parameters=dict(zip(problem.names, problem.start, strict=True)))
    result = symnet.fit(net, {"x": problem.x}, y, progress=False)
    assert result.converged
    assert not result.inseparable
    np.testing.assert_allclose(values(result), expected, rtol=1e-6)
    np.testing.assert_allclose(list(result.stderr.values()), np.sqrt(covariance.diagonal()), rtol=1e-4)


def test_the_result_describes_the_changed_module():
    net = decay()
    parameter, before = net.params["a"], np.mean((net(X).detach().numpy() - DECAY) ** 2)
    result = symnet.fit(net, {"x": X, "y": DECAY}, "y")
    assert result.net is net
    assert net.params["a"] is parameter
    assert parameter.item() == result.params["a"]
    assert parameter.grad is None
    np.testing.assert_allclose(result.residuals, DECAY - net(X).detach().numpy(), atol=1e-14)
    assert result.loss == pytest.approx(np.mean(result.residuals**2))
    assert result.history[0] == pytest.approx(before)
    assert result.history[-1] == pytest.approx(result.loss)
    assert all(a >= b for a, b in itertools.pairwise(result.history))
    fitted = net.to_sympy()
    net.params["a"] = 0
    assert result.expr == fitted
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["stderr"] == result.stderr


@pytest.mark.parametrize(
    ("data", "target"),
    [
        (pd.DataFrame({"y": DECAY, "x": X, "label": "a"}, index=range(40, 0, -1)), "y"),
        ({sp.Symbol("x"): X.tolist()}, DECAY.tolist()),
        (X[:, None], DECAY[:, None]),
        (torch.tensor(X, requires_grad=True), pd.Series(DECAY)),
        (np.rec.fromarrays([X, DECAY], names="x,y"), "y"),
        ({"x": X.reshape(5, 8)}, DECAY.reshape(5, 8)),
    ],
)
def test_forms_of_data(data, target):
    np.testing.assert_allclose(values(symnet.fit(decay(), data, target)), values(symnet.fit(decay(), X, DECAY)))


def test_an_array_is_read_in_input_order():
    table = np.stack([X, X**2, np.cos(X)], 1)
    net = symnet.compile("a*u + b*v + w", ["w", ["v", "u"]], parameters={"a": 0, "b": 0})
    for data in (table, dict(zip("wvu", table.T, strict=True))):
        np.testing.assert_allclose(values(symnet.fit(net, data, table @ [1, 2, 3])), [3, 2])


def test_weights_are_inverse_variances():
    sigma = 0.01 * (1 + X)
    expected, covariance = curve_fit(lambda x, a, k: a * np.exp(-k * x), X, DECAY, (3, 1), sigma)
    result = symnet.fit(decay(), {"x": X, "w": sigma**-2}, DECAY, weights="w")
    np.testing.assert_allclose(values(result), expected, rtol=1e-6)
    np.testing.assert_allclose(list(result.stderr.values()), np.sqrt(covariance.diagonal()), rtol=1e-4)
    assert result.loss == pytest.approx(np.mean(result.residuals**2))


def test_a_row_of_weight_zero_is_no_row():
    weighted, cut = symnet.fit(decay(), X, DECAY, weights=X < 2), symnet.fit(decay(), X[X < 2], DECAY[X < 2])
    assert weighted.stderr == pytest.approx(cut.stderr)


def test_bounds_hold():
    result = symnet.fit(decay(), X, DECAY, bounds={"k": (1, None)})
    assert 1 <= result.params["k"] < 1 + 1e-9
    assert result.params["a"] == pytest.approx(np.exp(-X) @ DECAY / np.exp(-2 * X).sum())
    assert result.converged


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_positive_parameter_stays_positive(dtype):
    k, b, x = sp.Symbol("k", positive=True), *sp.symbols("b x")
    net = symnet.compile(k * x + b, parameters={k: 1, b: 0}).to(dtype)
    result = symnet.fit(net, X, 5 - X, starts=3)
    assert 0 < net.params[k] < 1e-8
    assert result.params["b"] == pytest.approx(5 - X.mean())


def test_a_tiny_positive_parameter_keeps_its_digits():
    g, x = sp.Symbol("G", positive=True), sp.Symbol("x")
    result = symnet.fit(symnet.compile(sp.sqrt(g * x), parameters={g: 1e-12}), X, np.sqrt(6.674e-11 * X))
    assert result.params["G"] == pytest.approx(6.674e-11, rel=1e-9, abs=0)


@pytest.mark.parametrize("loss", ["huber", "soft_l1", "cauchy"])
def test_a_robust_loss_resists_outliers(loss):
    spoilt = DECAY + 5 * (np.arange(40) % 10 == 7)
    plain, robust = (symnet.fit(decay(), X, spoilt, loss=kind) for kind in ("linear", loss))
    assert abs(plain.params["k"] - 0.7) > 0.1
    assert abs(robust.params["k"] - 0.7) < 3 * robust.stderr["k"] < 0.02
    assert robust.loss == pytest.approx(np.mean(robust.residuals**2))


@pytest.mark.parametrize("options", [{"starts": 30}, {"starts": 9, "bounds": {"w": (0, 9)}}, {"starts": [{"w": 5}]}])
def test_several_starts_find_what_one_misses(options):
    def frequency(**options):
        return abs(
            symnet.fit(symnet.compile("cos(w*x)", parameters={"w": 1}), X, np.cos(5.2 * X), **options).params["w"]
        )

    assert frequency() != pytest.approx(5.2)
    assert frequency(**options) == pytest.approx(5.2)


def test_several_outputs():
    data = {"x": X, "u": 2 * np.cos(0.9 * X), "v": 2 * np.sin(0.9 * X)}
    both, stacked = ["r*cos(w*x)", "r*sin(w*x)"], np.stack([data["u"], data["v"]], 1)
    for expr, target in (
        (both, ["u", "v"]),
        (both, stacked),
        (sp.Matrix(both), stacked[..., None]),
        (dict(zip("pq", both, strict=True)), {"q": "v", "p": data["u"]}),
        (sp.sympify("r*exp(I*w*x)"), stacked @ [1, 1j]),
    ):
        result = symnet.fit(symnet.compile(expr, parameters={"r": 1, "w": 1}), data, target, weights=1 + X)
        np.testing.assert_allclose(values(result), [2, 0.9])


def test_a_complex_parameter():
    result = symnet.fit(symnet.compile("1/(x + z)", parameters={"z": 1j}), X, 1 / (X + 0.5 + 2j))
    assert result.params["z"] == pytest.approx(0.5 + 2j)


def test_one_parameter_for_each_specimen():
    stiffness, i, x, n = sp.IndexedBase("K"), sp.Symbol("i", integer=True), *sp.symbols("x n")
    net = symnet.compile(stiffness[i] * x**n, parameters={stiffness: torch.ones(4), n: 1})
    specimen = np.arange(40) % 3
    result = symnet.fit(net, {"i": specimen, "x": X}, np.array([2, 5, 9])[specimen] * X**1.5 + 1e-6 * NOISE)
    np.testing.assert_allclose(result.params["K"], [2, 5, 9, 1], rtol=1e-6)
    assert np.isinf(result.stderr["K"]).tolist() == [False, False, False, True]


def test_parameters_that_the_data_cannot_separate_are_flagged():
    result = symnet.fit(symnet.compile("a*b*exp(-k*x)", parameters={"a": 1, "b": 1, "k": 2}), X, DECAY)
    assert result.converged
    assert result.inseparable == ("a", "b")
    assert result.stderr["a"] == math.inf
    assert result.stderr["k"] == pytest.approx(symnet.fit(decay(), X, DECAY).stderr["k"])


def test_fewer_rows_than_parameters():
    result = symnet.fit(decay(), [1.0], [2.0])
    assert result.loss < 1e-20
    assert result.inseparable == ("a", "k")


def test_a_start_with_no_slope_at_all():
    result = symnet.fit(symnet.compile("a*(1 - exp(-k*x))", parameters={"a": 0, "k": 0}), X, 2 - 2 * np.exp(-X))
    np.testing.assert_allclose(values(result), [2, 1])


def test_nothing_to_train_gives_the_loss():
    for expr, predicted in (("x^2", X**2), ("2", 2)):
        result = symnet.fit(symnet.compile(expr, trainable="floats"), {"x": X}, DECAY, starts=3, loss="huber")
        assert result.loss == pytest.approx(np.mean((predicted - DECAY) ** 2))
        assert (result.stderr, result.converged) == ({}, True)


def test_a_constant_fits_the_mean():
    result = symnet.fit(symnet.compile("1.5", trainable="floats"), {"x": X}, DECAY)
    assert result.params["c0"] == pytest.approx(DECAY.mean())
    assert result.stderr["c0"] == pytest.approx(DECAY.std(ddof=1) / 40**0.5)


def test_a_parameter_without_a_gradient_is_held():
    net = decay()
    net.params["k"].requires_grad_(False)
    with torch.inference_mode():
        assert list(symnet.fit(net, X, DECAY).params) == ["a"]
    assert net.params["k"] == 2


def test_it_fits_what_the_module_computes():
    layer = torch.nn.Linear(1, 1, dtype=torch.float64)
    with_function = symnet.compile("exp(f(x))", functions={("f",): layer})
    with torch.no_grad():
        layer.weight.zero_(), layer.bias.zero_()
    for net in (decay(ops="paper"), with_function, decay().fuse("torch"), decay(trainable="units")):
        result = symnet.fit(net, X, DECAY, max_evaluations=60)
        assert result.loss == pytest.approx(np.mean((net(X).detach().numpy() - DECAY) ** 2))
        assert result.loss < result.history[0] / 2
    assert layer.weight.item() == pytest.approx(-0.7, abs=0.01)


def test_steps_out_of_the_domain_and_infinite_slopes():
    x = np.linspace(0, 3, 20)
    net = symnet.compile("sqrt(a*x) + log(b - x)", parameters={"a": 9, "b": 50})
    np.testing.assert_allclose(values(symnet.fit(net, x, np.sqrt(0.1 * x) + np.log(3.01 - x))), [0.1, 3.01])


def test_a_fit_that_runs_out_says_so():
    problem = PROBLEMS["thermistor"]
    net = symnet.compile(problem.text, parameters=dict(zip(problem.names, problem.start, strict=True)))
    result = symnet.fit(net, problem.x, problem.sample(0), max_evaluations=20)
    assert not result.converged
    assert result.loss == min(result.history) < result.history[0]


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_an_interrupted_fit_leaves_its_best_parameters(error):
    losses = []

    def watch(y):
        if len(losses) == 4:
            losses.append(math.inf)
            raise error
        losses.append(float(np.mean((y.detach().numpy() - DECAY) ** 2)))
        return y

    net = symnet.compile("f(a*exp(-k*x))", parameters={"a": 1, "k": 2}, functions={"f": watch})
    with pytest.raises(error):
        symnet.fit(net, X, DECAY)
    assert isinstance(net.params["a"], torch.nn.Parameter)
    net(X)
    assert losses[-1] == pytest.approx(min(losses[:4]))
    assert losses[-1] < losses[0]


def test_only_a_long_run_shows_a_bar(monkeypatch, capsys):
    symnet.fit(decay(), X, DECAY)
    monkeypatch.setattr(progress, "_SECONDS_WITHOUT_BAR", -1)
    symnet.fit(decay(), X, DECAY, progress=False)
    assert not capsys.readouterr().err
    symnet.fit(decay(), X, DECAY)
    assert "evaluations" in capsys.readouterr().err


def test_the_plot_shows_data_fit_and_residuals(tmp_path):
    result = symnet.fit(decay(), X, DECAY)
    upper, lower = result.plot(tmp_path / "fit.png").axes
    np.testing.assert_array_equal(upper.lines[0].get_xydata().T, [X, DECAY])
    np.testing.assert_array_equal(lower.lines[1].get_ydata(), result.residuals)
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")


def spoilt(column, value):
    return np.where(np.arange(40) == 7, value, column)


@pytest.mark.parametrize(
    ("data", "target", "options", "message"),
    [
        ({"x": X[:30], "y": DECAY}, "y", {}, "column 'y' has 40 rows, but column 'x' has 30"),
        ({"x": X[:1]}, DECAY, {}, "the target has 40 rows"),
        ({"t": X}, DECAY, {}, "no column 'x', only t"),
        ({"x": X}, "y", {}, "no column 'y'"),
        (X, "y", {}, "no column 'y'"),
        ({"x": spoilt(X, np.nan)}, DECAY, {}, "column 'x' is NaN in row 7"),
        (spoilt(X, np.inf)[:, None], DECAY, {}, "column 'x' is inf in row 7"),
        (pd.DataFrame({"x": X, "y": spoilt(DECAY, np.nan)}), "y", {}, "column 'y' .* in row 7"),
        (X, np.ma.masked_array(DECAY, np.arange(40) == 7), {}, "the target is NaN in row 7"),
        ({"x": ["a"] * 40}, DECAY, {}, "column 'x' does not hold numbers"),
        ({"x": []}, [], {}, "no rows"),
        (np.ones((40, 2)), DECAY, {}, r"need \(rows, 1\)"),
        (X, np.ones((40, 2)), {}, r"shape \(40, 2\)"),
        (X, DECAY, {"weights": spoilt(X, -1)}, "negative in row 7"),
        (X, DECAY, {"bounds": {"q": (0, 1)}}, "'q'"),
        (X, DECAY, {"bounds": {"k": (0, 1)}}, "'k' starts at 2"),
        (X, DECAY, {"bounds": {"k": (2, 2)}}, "no room"),
        (X, DECAY, {"loss": "l2"}, "'huber'"),
        (X, DECAY, {"starts": 0}, "starts must"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(data, target, options, message):
    net = decay()
    with pytest.raises(symnet.SymnetError, match=message):
        symnet.fit(net, data, target, **options)
    assert [parameter.item() for parameter in net.parameters()] == [1, 2]


@pytest.mark.parametrize(
    ("expr", "message"),
    [
        (
            "1 + a*sqrt(x - b)",
            r"NaN at its start in 9 of 40 rows. In row 0 it comes from sqrt\(-b \+ x\), with x = 0.1",
        ),
        ("a*sin(log(b - x))", r"row 9 it comes from log\(b - x\)"),
        ("Piecewise((log(x - 2), x > 2), (asin(a*x + b), True))", r"from asin\(a\*x \+ b\)"),
        ("x/(a - b)", r"infinite .* from 1/\(a - b\), with a = 1, b = 1"),
    ],
)
def test_a_start_that_is_not_finite_names_the_subexpression(expr, message):
    with pytest.raises(ValueError, match=message):
        symnet.fit(symnet.compile(expr, parameters={"a": 1, "b": 1}), np.arange(1, 41) / 10, DECAY)


@pytest.mark.parametrize("bounds", [None, {"a": (0, None)}])
@pytest.mark.parametrize("size", [6.6e-34, 6e23])
@pytest.mark.parametrize(("text", "others"), [("a*exp(-k*x)", {"k": 0.7}), ("a*x/(k + x)", {"k": 3}), ("x/a", {})])
def test_a_start_on_the_wrong_scale(text, others, size, bounds):
    truth = {"a": size, **others}
    target = symnet.compile(text, parameters=truth)(X).detach()
    result = symnet.fit(symnet.compile(text, parameters=dict.fromkeys(truth, 1)), X, target, bounds=bounds)
    assert result.converged and result.params == pytest.approx(truth, rel=1e-9, abs=0)


@pytest.mark.parametrize("start", [(1e5, 1e5), (1e20, 1e20), (1e30, 1), (1, 1e60)])
@pytest.mark.parametrize("text", ["sqrt(a*x + b)", "log(a*x + b)", "(a*x^2 + b)^(1/3)"])
def test_a_start_from_which_steps_run_into_the_edge_of_the_domain(text, start):
    truth = {"a": 2, "b": 3}
    target = symnet.compile(text, parameters=truth)(X).detach()
    result = symnet.fit(symnet.compile(text, parameters=dict(zip(truth, start, strict=True))), X, target)
    assert result.converged and result.params == pytest.approx(truth, rel=1e-9, abs=0)


def test_a_parameter_that_cannot_move_has_not_converged():
    result = symnet.fit(symnet.compile("x^a", parameters={"a": 2}), X - 2, abs(X - 2) ** 2.5)
    assert (result.params, result.converged) == ({"a": 2}, False)


def test_a_robust_fit_of_exact_data_has_converged():
    result = symnet.fit(symnet.compile("a*x + b", parameters={"a": 1, "b": 1}), X, 1e10 * X, loss="huber")
    assert result.converged and result.params["a"] == pytest.approx(1e10, rel=1e-12)


def test_a_frame_without_names_is_an_array_and_a_seed_may_be_negative():
    net = symnet.compile("a*x + b*y", parameters={"a": 1, "b": 1})
    result = symnet.fit(net, pd.DataFrame(np.stack([X, NOISE], 1)), 2 * X + 3 * NOISE, starts=2, seed=-1)
    assert result.params == pytest.approx({"a": 2, "b": 3})


def test_none_in_a_list_is_named_by_its_row():
    with pytest.raises(symnet.SymnetError, match="column 'x' is NaN in row 1"):
        symnet.fit(decay(), {"x": [1, None, 3]}, [1, 2, 3])


@pytest.mark.parametrize("equation", ["y == a*x", "a*x + 1 == y", sp.Eq(sp.Symbol("y"), sp.Symbol("a"))])
def test_an_equation_is_not_fitted_to_its_own_side(equation):
    with pytest.raises(symnet.SymnetError, match="the target 'y' is a term of the formula"):
        symnet.fit(symnet.compile(equation, parameters={"a": 1}), {"x": X, "y": 2 * X}, "y")
