"""Fits of differential equations, against fits of their closed forms."""

import math
import pickle
import signal
import time

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose

import symnet
from benchmarks import kinetics
from symnet.compiler.ir.graph import Graph
from symnet.compiler.ir.subroutine import Subroutine
from symnet.compiler.lower.pipeline import simplified
from symnet.compiler.targets.bytecode import cache, machine
from symnet.fitting import batched, graph_model, progress
from symnet.fitting.model import Inputs
from symnet.fitting.ode_model import OdeModel
from symnet.fitting.parameters import unknowns_of

x, y, t, a, b, k, c = sp.symbols("x y t a b k c")
TIMES = np.linspace(0.25, 8, 32)
NOISE = np.random.default_rng(0).normal(size=(12, len(TIMES)))
LOGISTIC = symnet.ode({x: k * x * (1 - x / b)}, t, initial={x: a})[x]
CLOSED = b / (1 + (b / a - 1) * sp.exp(-k * t))
GROWTH = {"t": TIMES, "n": 10 / (1 + 19 * np.exp(-TIMES)) + 0.1 * NOISE[0]}
START = {"a": 1, "b": 5, "k": 0.5}
WAVE = symnet.ode({x: y, y: -k * x}, t, initial={x: a, y: 0}, method="explicit")[x]
SWINGS = {"t": TIMES, "n": 2 * np.cos(3 * TIMES) + 0.05 * NOISE[1]}


def model_of(expr, values):
    net = symnet.compile(expr, parameters=values)
    assert OdeModel.suits(net, unknowns_of(net))
    return OdeModel(net, unknowns_of(net), False, [False] * len(net.inputs))


def assert_same_fit(found, expected, rtol=1e-5):
    for name in expected.params:
        assert_allclose(found.params[name], expected.params[name], rtol=rtol)
        assert_allclose(found.stderr[name], expected.stderr[name], rtol=10 * rtol)


PULSE = sp.exp(-(((t - b) * 1000) ** 2))
DOSED = sum(c * sp.Heaviside(t - start) * sp.exp(-k * (t - start)) for start in (b, 2.6))


@pytest.mark.parametrize(
    ("solved", "closed"),
    [
        # A stiff system, a start and an end that move, and rows before the start.
        (
            symnet.ode({x: -k * x, y: 1e5 * (x - y)}, t, initial=[a, a / (1 - k / 1e5)])[y].subs(t, t + b + 2)
            + symnet.ode({x: c * k * x}, t, initial=[1], start=b, method="explicit")[x],
            a / (1 - k / 1e5) * sp.exp(-k * (t + b + 2)) + sp.exp(c * k * (t - b)),
        ),
        # A dose whose time is fitted, and a pulse that falls between any stages.
        (
            symnet.ode(
                {x: -k * x, y: a * PULSE}, t, initial=[0, 0], doses={(b, 2.6): {x: c}}, method="explicit"
            ).values(),
            [DOSED, a * sp.sqrt(sp.pi) / 2000 * (1 + sp.erf((t - b) * 1000))],
        ),
        # A table, and one solution as the initial value of another, in a branch. The other branch would blow up.
        (
            sp.Piecewise(
                (symnet.ode({x: x**2}, t, initial=[a], method="explicit")[x], t < 0.5),
                (symnet.ode({y: b * symnet.interpolant([-9, 9], [-9, 9])(t)}, t, initial=[WAVE.subs(t, c)])[y], True),
            ),
            sp.Piecewise((a / (1 - a * t), t < 0.5), (a * sp.cos(sp.sqrt(k) * c) + b * t**2 / 2, True)),
        ),
    ],
)
def test_values_and_derivatives_in_any_order_of_rows(solved, closed):
    solved, closed = (list(own) if not isinstance(own, sp.Basic) else [own] for own in (solved, closed))
    points = np.array([[1.3, 0.7, 0.4], [0.9, 1.1, 1.5], [1.3, 0.7, 0.5]])
    model, random = model_of(solved, {a: 1, b: 1, k: 1}), np.random.default_rng(0)
    conditions, times = random.choice([0.5, 1, 2], (3, 40)), random.choice(np.arange(-1, 5, 0.25) + 0.01, (3, 40))
    exact = [[own.diff(p).replace(sp.DiracDelta, lambda _: 0) for own in closed] for p in (a, b, k)]
    formulas = sp.lambdify((a, b, k, c, t), [[own + 0 * t for own in row] for row in (closed, *exact)], ["scipy"])
    # One data set for all points, and one for each.
    for sets in (1, 3):
        values, jacobian = model.linearise(points, Inputs((conditions[:sets], times[:sets]), 40))
        for n, point in enumerate(points):
            with np.errstate(all="ignore"):
                rows = formulas(*point, conditions[n % sets], times[n % sets])
            expected = [np.concatenate([np.broadcast_to(own, 40) for own in row]) for row in rows]
            assert_allclose(values[n], expected[0], rtol=1e-6, atol=1e-10)
            assert_allclose(jacobian[n], expected[1:], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bounds": {"k": (0, 0.9), "b": (1e-3, 1e3)}},
        {"loss": "huber"},
        {"sigma": 0.1, "priors": {"k": (1.2, 0.05)}},
    ],
)
def test_it_gives_what_the_closed_form_does(options):
    found, expected = (symnet.fit(own, GROWTH, "n", START, **options) for own in (LOGISTIC, CLOSED))
    assert found.converged and isinstance(found._problem.formula_model, OdeModel)
    assert_same_fit(found, expected, 1e-3 if "loss" in options else 1e-5)


def test_which_models_the_interpreter_takes():
    hill = symnet.ode(
        {x: k**b / (k**b + x**b) - x * sp.exp(-t / a)}, t, initial=[sp.sqrt(a**2 + b**2)], method="explicit"
    )[x]
    nets = [symnet.compile(own, parameters=START) for own in (sp.log(hill, 10), LOGISTIC * sp.exp(-(t - 1900.0) / 2))]
    assert [OdeModel.suits(net, unknowns_of(net)) for net in nets] == [True, False]
    # Steps in extended range would take several times as long.
    assert "ldexp" not in model_of(sp.log(hill, 10), START).bytecode.derivatives.operators


def test_what_a_result_offers():
    found, expected = (symnet.fit(own, GROWTH, "n", START) for own in (LOGISTIC, CLOSED))
    assert found.evaluations < 100 and found.history[0] > found.history[1] > found.history[-1]
    later = {"t": [0, 20]}
    assert_allclose(pickle.loads(pickle.dumps(found)).predict(later), expected.predict(later), rtol=1e-5)
    assert_allclose(
        found.interval(method="profile")["k"],
        expected.interval(method="profile")["k"],
        rtol=1e-4,
    )


def test_a_fit_does_not_wait_for_the_solver_to_be_lowered(monkeypatch):
    monkeypatch.setattr(Subroutine, "graph", property(lambda _: pytest.fail("the solver was lowered")))
    net = symnet.compile(LOGISTIC, parameters=START)
    assert "converged" in str(symnet.fit(net, GROWTH, "n")) and symnet.fit(2 * LOGISTIC, GROWTH, "n", START).net


def test_parameters_that_act_only_together_have_no_finite_error():
    found = symnet.fit(c * LOGISTIC, GROWTH, "n", START | {"c": 1.5})
    assert math.isinf(found.stderr["c"]) and found.stderr["k"] < 0.1


def test_a_parameter_may_change_its_sign_and_cross_decades():
    decay = {"t": TIMES, "n": 1e4 / (1 + (1e4 / 3 - 1) * np.exp(0.3 * TIMES))}
    found = symnet.fit(LOGISTIC, decay, "n", {"a": 1e-2, "k": 0.5}, fixed={"b": 1e4}, search=False)
    assert found.converged
    assert_allclose([found.params["a"], found.params["k"]], [3, -0.3], rtol=1e-7)


def test_exact_data_get_no_remark_on_the_solvers_errors():
    found = symnet.fit(LOGISTIC, {"t": TIMES, "n": 10 / (1 + 19 * np.exp(-TIMES))}, "n", START)
    assert found.converged and not found.notes
    assert_allclose([found.params[name] for name in "abk"], [0.5, 10, 1], rtol=1e-7)


def test_a_start_on_another_scale():
    data = {"t": TIMES, "n": 1e15 * SWINGS["n"]}
    found = symnet.fit(WAVE, data, "n", {"a": 1, "k": 9.5})
    assert found.converged and found.evaluations < 400
    assert_allclose([found.params["a"], found.params["k"]], [2e15, 9], rtol=0.02)


def test_ones_are_tried_before_a_search():
    found = symnet.fit(WAVE, {"t": TIMES, "n": 2 * np.cos(1.1 * TIMES) + 0.05 * NOISE[1]}, "n")
    assert found.converged and found.evaluations < 100 and found.params["k"] == pytest.approx(1.21, rel=0.02)


def test_a_wrong_model_starts_no_search():
    data = {"t": TIMES, "n": GROWTH["n"] + 0.5 * np.sin(2 * TIMES)}
    found = symnet.fit(LOGISTIC, data, "n", START)
    assert found.converged and found.evaluations < 100 and "search=True" in str(found)


def test_search_looks_beyond_the_start():
    start = {"a": 1, "k": 50}
    local, searched = (symnet.fit(WAVE, SWINGS, "n", start, search=search) for search in (False, True))
    assert local.chi2 > 10 and local.evaluations < 200
    assert_allclose([searched.params["a"], searched.params["k"]], [2, 9], rtol=0.02)


def test_search_may_be_refused_for_any_formula():
    start = {"a": 1, "k": 7}
    local, usual = (symnet.fit("a*cos(k*t)", SWINGS, "n", start, search=search) for search in (False, None))
    assert local.chi2 > 10 and local.evaluations < 100 and usual.chi2 < 1


def test_many_starts_give_the_same_with_any_number_of_workers():
    options = {"bounds": {"a": (1e-2, 1e2), "k": (1e-2, 1e2)}, "starts": 24, "search": False}
    one, two = (symnet.fit(WAVE, SWINGS, "n", {"a": 1, "k": 50}, n_jobs=n, **options) for n in (None, 2))
    assert one.params == two.params and one.evaluations == two.evaluations
    assert_allclose(one.params["k"], 9, rtol=0.02)


def test_a_start_that_blows_up():
    data = {"t": TIMES, "n": 1 / (10 - TIMES)}
    growth = symnet.ode({x: k * x**2}, t, initial={x: 0.1}, method="explicit")[x]
    found = symnet.fit(growth, data, "n", {"k": 3})
    assert found.converged and found.params["k"] == pytest.approx(1) and "no solution at the start" in str(found)
    with pytest.raises(symnet.SymnetError, match=r"the differential equation \(.*blows up.*t = 3.5.*k = 3\."):
        symnet.fit(growth, data, "n", {"k": 3}, search=False)


@pytest.mark.parametrize("shared", [[], ["k"], ["a", "k"]])
def test_groups_give_what_the_closed_form_does(shared, monkeypatch):
    monkeypatch.setattr(batched, "_WORTH_A_BUILD", math.inf)
    sizes = np.linspace(8, 14, 12)[:, None]
    counts = sizes / (1 + (sizes / 0.5 - 1) * np.exp(-TIMES)) + 0.1 * NOISE
    kept = np.arange(len(TIMES)) < 32 - np.arange(12)[:, None]
    data = {"t": (0 * counts + TIMES)[kept], "n": counts[kept], "id": np.nonzero(kept)[0]}
    found, expected = (symnet.fit(own, data, "n", START, by="id", shared=shared) for own in (LOGISTIC, CLOSED))
    assert np.all(found.converged) and found._problem.model.evaluations < 12 * 100
    assert_same_fit(found, expected, 1e-4)


@pytest.mark.parametrize("shared", [[], ["k"]])
def test_a_lag_whose_best_value_is_the_time_of_a_sample(shared):
    ramp = symnet.ode({x: -k * x, y: x}, t, initial=[0, 0], doses={b: {x: a}}, method="explicit")[y]
    counts = 2 * -np.expm1(-np.maximum(TIMES - 1, 0)) + 0.02 * NOISE
    # The sample at the lag is far too low, and no lag gives a value below 0.
    counts[::2, 3] = -0.3
    data = {"t": np.tile(TIMES, 12), "n": counts.ravel(), "id": np.arange(12).repeat(len(TIMES))}
    found = symnet.fit(ramp, data, "n", {"a": 1, "b": 0.6, "k": 0.5}, by="id", shared=shared)
    assert found.converged and np.isclose(found.params["b"], 1, atol=1e-4).any()
    for row, a_found, lag, k_found in np.broadcast(np.arange(12), *(found.params[name] for name in "abk")):
        shape = -np.expm1(-k_found * np.maximum(TIMES - lag, 0)) / k_found
        assert a_found == pytest.approx(shape @ counts[row] / (shape @ shape), rel=1e-4)


def test_the_cache_serves_only_the_same_model(tmp_path, monkeypatch):
    monkeypatch.setenv("SYMNET_CACHE_DIR", str(tmp_path))
    made, make = [], cache._made
    monkeypatch.setattr(cache, "_made", lambda *args: made.append(0) or make(*args))

    def builds(rate, **options):
        graph_model._built.clear()
        before = len(made)
        model = model_of(symnet.ode({x: rate * k}, t, initial=[0], method="explicit", **options)[x], {k: 1})
        assert model.values(np.ones((1, 1)), Inputs((np.ones((1, 1)),), 1)) == pytest.approx(float(rate), rel=1e-14)
        return len(made) > before

    assert [builds(0.5), builds(0.5), builds(0.5 + 1e-12), builds(0.5, rtol=1e-9)] == [True, False, True, True]
    for entry in (tmp_path / "programs").iterdir():
        entry.write_bytes(entry.read_bytes()[:100] + b"?" + entry.read_bytes()[101:])
    assert [builds(0.5), builds(0.5)] == [True, False]
    monkeypatch.setattr(cache, "_compiler_hash", lambda: b"another version")
    assert builds(0.5)


def test_the_interpreter_computes_with_the_weights_of_the_units():
    net, graph, found = symnet.compile("x - y"), Graph(), []
    graph.outputs = (graph.add("argument", (), 0) - graph.add("argument", (), 1),)
    for _ in range(2):
        program, result = cache.program_for(simplified, graph, (), 2, net.units), np.empty(1)
        machine.run(program, np.array([[5.0, 3]]), np.empty((1, 0)), np.array([[0, 1, 0]]), np.zeros(1), result)
        found.append(result.item())
        net.units["sub"].layer_list()[0].W_hat.abs_()
        net.units.freeze()
    assert found == [2, 8]


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer")
def test_ctrl_c_ends_a_long_solve():
    model = model_of(
        symnet.ode({x: y, y: -k * x}, t, initial=[a, 0], method="explicit", max_steps=1e15)[x], {a: 1, k: 1}
    )
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        with pytest.raises(KeyboardInterrupt):
            model.values(np.ones((1, 2)), Inputs((np.full((1, 1), 1e12),), 1))
    finally:
        signal.signal(signal.SIGALRM, previous)


def test_a_bar_says_what_a_silent_step_is_doing(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_SECONDS_WITHOUT_BAR", 0)
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_REFRESHES", 0.001)
    bar, shown, deadline = progress.Progress("evaluations", shown=True), "", time.monotonic() + 30
    bar.doing("searching")
    while "fit, searching" not in shown and time.monotonic() < deadline:
        shown += capsys.readouterr().err
        time.sleep(0.001)
    bar.close()
    assert "fit, searching" in shown


def test_the_judge_of_the_benchmark():
    curve = {"formula": "2*A", "t": [1, 2], "y": [2 * math.exp(-1), 2 * math.exp(-2) + 0.3], "sigma": [1, 0.1]}
    row = {
        "rhs": {"A": "-k*A**n"},
        "initial": {"A": "1"},
        "parameters": {"k": {"low": -5, "high": 5}},
        "experiments": [{"set": {"n": "1"}, "curves": [curve]}],
    }
    assert kinetics.judged(row, {"k": 1}) == pytest.approx(9)
    assert kinetics.judged(row, {"k": 1.1}) > 10
    assert [kinetics.judged(row, wrong) for wrong in ({"k": 6}, {"k": math.nan}, {}, None)] == [math.inf] * 4
