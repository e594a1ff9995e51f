import copy
import json
import pickle

import numpy as np
import pandas as pd
import pytest
import sympy as sp
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

import symnet
from benchmarks.dynamics import Equation
from symnet.regression.dynamics.system_search import SystemSearch

x, y, t = sp.symbols("x y t")
v = sp.Symbol("x'")
QUICK = {"time": "t", "max_evaluations": 200, "progress": False}
PREDATION = {x: 0.62 * x - 0.031 * x * y, y: 0.019 * x * y - 0.87 * y}
SPRING = {x: v, v: -2.37 * x - 0.283 * v}


def solution(rhs, start, times):
    rates = sp.lambdify([t, list(rhs)], list(rhs.values()))
    return solve_ivp(rates, times[[0, -1]], start, t_eval=times, rtol=1e-10, atol=1e-12 * max(start)).y


def trajectory(rhs, start, times, noise=0.0, seed=0):
    """The noise is relative, and a velocity is not measured."""
    states = solution(rhs, start, times)
    states = states * (1 + noise * np.random.default_rng(seed).standard_normal(states.shape))
    return {"t": times} | {state.name: values for state, values in zip(rhs, states, strict=True) if state != v}


def assert_equations(found, rhs, rel):
    assert list(found) == list(rhs)
    for state, expr in rhs.items():
        terms = sp.expand(found[state]).as_coefficients_dict()
        assert dict(terms) == pytest.approx({k: float(v) for k, v in expr.as_coefficients_dict().items()}, rel=rel)


@pytest.mark.parametrize(("noise", "rel"), [(0, 1e-4), (0.01, 0.03)])
def test_predators_and_prey_in_their_own_units(noise, rel):
    rhs = {x: 0.011 * x - 4e-6 * x * y, y: 1.5e-7 * x * y - 0.006 * y}
    times = np.linspace(0, 1500, 120)
    runs = [trajectory(rhs, start, times, noise, seed) for seed, start in enumerate([(2e4, 1e3), (6e4, 4e3)])]
    result = symnet.discover(runs, **QUICK)
    assert_equations(result.rhs, rhs, rel)
    assert result.status == "consistent"


def test_coarse_noisy_rows_with_gaps_in_calendar_years():
    table = trajectory(PREDATION, (25, 6), np.arange(1900.0, 1926), noise=0.12)
    table["x"][[3, 11]], table["y"][[0, 17]] = np.nan, np.nan
    result = symnet.discover(table, **QUICK)
    assert_equations(result.rhs, PREDATION, 0.2)
    assert result.status == "consistent" and "4 empty cells" in result.message
    assert (np.diff([system.loss for system in result.front]) < 0).all()
    assert result.start == [1900] and result.initial[0] == pytest.approx({x: 25, y: 6}, rel=0.2)


def test_a_disturbed_system_is_found_but_is_only_approximate():
    states, kicks = [np.array([25.0, 6])], np.exp(0.1 * np.random.default_rng(0).standard_normal((40, 2)))
    for kick in kicks:
        states.append(solution(PREDATION, states[-1], np.array([0, 1.0]))[:, -1] * kick)
    result = symnet.discover(
        {"t": np.arange(41)} | dict(zip("xy", np.transpose(states), strict=True)), order=1, **QUICK
    )
    assert_equations(result.rhs, PREDATION, 0.2)
    assert result.status == "approximate"


def test_uneven_times_one_table_and_the_time_as_an_input():
    rhs = {x: -0.7 * x + 0.4 * t}
    times = np.sort(np.random.default_rng(1).uniform(0, 6, 70))
    first, second = (trajectory(rhs, [start], times) for start in (3.0, 8.0))
    table = {name: np.concatenate([first[name], second[name]]) for name in first}
    assert_equations(symnet.discover(table, "x", inputs="t", **QUICK).rhs, rhs, 1e-4)


def test_a_switch_drives_the_state():
    times = np.arange(80) / 4
    heater, values = (times % 7 < 3).astype(float), [0.2]
    for level in 2.5 * heater[:-1]:
        values.append(level + (values[-1] - level) * np.exp(-0.6 / 4))
    noise = 0.01 * np.random.default_rng(0).standard_normal(80)
    result = symnet.discover({"t": times, "x": values + noise, "y": heater}, inputs="y", **QUICK)
    assert_equations(result.rhs, {x: 1.5 * y - 0.6 * x}, 0.02)
    assert result.status == "consistent"
    assert_allclose(result.predict()[:, 0], values, atol=0.03)
    always_on = result.simulate({"t": [0, 1, 30], "y": [1, 1, 1]}, {"x": 0})
    assert_allclose(always_on["x"], [0, 2.5 * (1 - np.exp(-0.6)), 2.5], rtol=0.02)
    with pytest.raises(symnet.SymnetError, match="need y from 0 to 50"):
        result.simulate([50])


def test_a_forcing_is_found_without_being_named():
    rhs = {x: v, v: -2.1 * x - 0.3 * v + 0.8 * sp.cos(1.2 * t)}
    times = np.linspace(0, 40, 160)
    result = symnet.discover(trajectory(rhs, (1, 0), times, noise=0.01), **QUICK)
    box = np.column_stack([*solution(rhs, (1, 0), times), times])
    assert result.status == "consistent" and Equation(rhs[v], [x, v, t], box).has_form(result.rhs[v])


@pytest.mark.parametrize("order", [None, 2])
def test_a_steady_response_cannot_identify_a_driven_spring(order):
    times = 60 + np.linspace(0, 20, 60)
    positions = solution({x: v, v: -4 * x - 0.3 * v + sp.cos(1.3 * t)}, (0, 1), np.union1d(0, times))[0, -60:]
    table = {"t": times, "x": positions + np.random.default_rng(0).normal(0, 0.01, 60), "y": np.cos(1.3 * times)}
    result = symnet.discover(table, inputs="y", order=order, **QUICK)
    assert result.status == "approximate" and "steady response" in result.message


@pytest.mark.parametrize(("inputs", "status"), [("y", "approximate"), (None, "consistent")])
def test_a_linear_relation_denies_consistency_only_if_it_holds_an_input(inputs, status):
    table = trajectory({x: -0.7 * x, y: 0.7 * x}, (5, 1), np.linspace(0, 5, 20), noise=0.01)
    result = symnet.discover(table, inputs=inputs, order=1, functions=[], **QUICK | {"max_evaluations": 30})
    assert result.status == status and "x and y are linearly dependent" in result.message


def test_a_consistent_result_names_a_large_misfit(monkeypatch):
    monkeypatch.setattr("symnet.regression.dynamics.conclusion._misfits", lambda _: np.array([1.7]))
    result = symnet.discover(trajectory({x: -0.7 * x}, [5], np.linspace(0, 4, 21), noise=0.01), functions=[], **QUICK)
    assert result.status == "consistent" and "misfit of x is 1.70" in result.message


def test_dates_in_the_index_and_a_weekly_forcing():
    days = np.arange(60.0)
    rhs = {x: -0.2 * x + sp.sin(2 * sp.pi * t / 7)}
    table = pd.DataFrame(trajectory(rhs, [9.0], days), pd.date_range("2024-03-01", periods=60, name="day"))[["x"]]
    result = symnet.discover(table, **QUICK | {"time": "day"})
    assert "day is in days since 2024-03-01" in result.message
    later = result.simulate(["2024-03-01", "2024-06-09"])["x"]
    assert_allclose(later, solution(rhs, [9.0], np.array([0, 100.0]))[0], rtol=1e-3)


def test_a_stated_order_is_kept_and_a_constant_state_has_no_slope():
    times = np.linspace(0, 20, 100)
    table = {"t": times, "x": np.sin(times), "y": np.full(100, 3.0)}
    free = symnet.discover(table, **QUICK)
    assert free.rhs == {x: v, v: -x, y: 0} and free.status == "consistent" and "steady sinusoid" in free.message
    result = symnet.discover(table, order=1, functions=[], **QUICK)
    assert result.status == "approximate" and "for x" in result.message
    assert result.order == {x: 1, y: 1} and result.rhs[y] == 0


def test_noise_has_no_dynamics_and_a_random_walk_has_no_law():
    steps = np.random.default_rng(0).standard_normal(80)
    assert symnet.discover({"t": np.arange(80), "x": 5 + steps}, **QUICK).rhs == {x: 0}
    assert symnet.discover({"t": np.arange(80), "x": steps.cumsum()}, **QUICK).status == "approximate"


@pytest.fixture(scope="module")
def spring():
    times = np.linspace(0, 12, 80)
    runs = [trajectory(SPRING, start, times, 0.01, seed) for seed, start in enumerate([(1.5, 0), (0.2, 2)])]
    return symnet.discover(runs, **QUICK)


def test_a_second_order_equation_from_positions_alone(spring):
    assert_equations(spring.rhs, SPRING, 0.01)
    assert (spring.status, spring.order) == ("consistent", {x: 2})
    assert spring.initial[1] == pytest.approx({x: 0.2, v: 2}, rel=0.02)
    solved = symnet.ode(spring.rhs, t, initial={"x": 1, "x'": 0}, method="explicit")
    times = np.linspace(0, 5, 6)
    assert_allclose(symnet.compile(solved[x])(times), solution(SPRING, (1, 0), times)[0], atol=0.01)


def test_simulations(spring):
    times = np.linspace(0, 12, 80)
    both = np.hstack([solution(SPRING, start, times) for start in [(1.5, 0), (0.2, 2)]])
    assert_allclose(list(spring.simulate().values()), both, atol=0.02)
    assert_allclose(spring.predict({"t": np.tile(times, 2)}), both[:1].T, atol=0.02)
    assert_allclose(spring.predict([12, None, 0], trajectory=1)[:, 0], [both[0, -1], np.nan, 0.2], atol=0.02)
    assert_allclose(spring.predict(times + 7, {x: 0.2, "x'": 2})[:, 0], both[0, 80:], atol=0.02)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([0, 1],), {}, "Say which"),
        (([0, 1],), {"trajectory": 2}, "no trajectory 2"),
        (([0, 1], {"x": 1}), {}, "a value for each of"),
        (([0, 1], {"x": 1, "x'": np.nan}), {}, "finite number"),
        (([0, 1], [1, 0]), {}, "as a dict"),
    ],
)
def test_bad_simulations(spring, arguments, options, message):
    with pytest.raises(symnet.SymnetError, match=message):
        spring.simulate(*arguments, **options)


def test_the_front(spring):
    sizes, losses = zip(*((system.complexity, system.loss) for system in spring.front), strict=True)
    assert len(sizes) > 2 and list(sizes) == sorted(set(sizes)) and losses[0] > 100 * spring.loss
    chosen = min(spring.front, key=lambda system: system.description_length)
    assert (chosen.rhs, chosen.description_length) == (spring.rhs, 0)
    assert "x'' = " in repr(spring.front) and "<table>" in spring.front._repr_html_()
    assert spring.to_frame()["complexity"].tolist() == list(sizes)


def test_text_latex_json_and_a_plot(spring, tmp_path):
    assert repr(spring).startswith("x'' = -2.37*x - 0.28") and "`" not in repr(spring)
    assert spring.latex(2) == "x'' = - 2.4 x - 0.28 {x'}"
    assert "consistent" in spring._repr_html_()
    saved = json.loads(json.dumps(spring.to_dict()))
    assert saved["order"] == {"x": 2} and saved["front"][0]["complexity"] == spring.front[0].complexity
    assert symnet.compile(saved["rhs"]["x'"], ["x", "x'"])(1.0, 0.0).item() == pytest.approx(-2.37, rel=0.01)
    assert len(spring.plot(tmp_path / "spring.png").axes) == 3 and (tmp_path / "spring.png").stat().st_size


def test_a_pickle_keeps_the_equations_but_not_the_rows(spring):
    for other in (pickle.loads(pickle.dumps(spring)), copy.deepcopy(spring)):
        assert other.to_dict() == spring.to_dict()
        with pytest.raises(symnet.SymnetError, match="does not keep the data"):
            other.plot()
    assert_allclose(other.predict([1, 2], trajectory=0), spring.predict([1, 2], trajectory=0))


@pytest.mark.parametrize(("method", "is_found"), [("_begin", False), ("_improve", True), ("search", True)])
def test_ctrl_c_returns_the_best_so_far(monkeypatch, method, is_found):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(SystemSearch, method, interrupt)
    rhs = {x: 0.83 * x - 0.017 * x**2}
    result = symnet.discover(trajectory(rhs, [2.0], np.linspace(0, 10, 60), noise=0.005), **QUICK)
    assert result.stopped == "interrupted" and "interrupted" in result.message
    assert result.status == ("consistent" if is_found else "approximate")
    assert_equations(result.rhs, rhs if is_found else {x: sp.S.Zero}, 0.02)


def test_the_judge_of_forms_refuses_a_term_too_many_or_too_few():
    equation = Equation(PREDATION[x], [x, y], np.array([[1.0, 1], [90, 60]]))
    assert equation.has_form(0.7 * x - 0.03 * x * y) and not equation.is_found(0.7 * x - 0.03 * x * y)
    assert not any(map(equation.has_form, (0.62 * x, PREDATION[x] + 0.01, 0.62 * x - 0.001 * x * y**2)))


ROWS = np.arange(20.0)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ({"t": ROWS[::-1], "x": ROWS}, {}, "sort each by time"),
        ({"t": ROWS.repeat(2), "x": ROWS.repeat(2)}, {}, "Average the replicates"),
        ({"t": ROWS[:5], "x": ROWS[:5]}, {}, "needs 9"),
        ({"t": ROWS, "x": ROWS, "y": np.where(ROWS < 5, 1, np.nan)}, {}, "5 values of 'y'"),
        ({"t": ROWS, "x": np.where(ROWS < 19, 1, np.inf)}, {}, "inf"),
        ({"t": ROWS, "x": ROWS, "site": ["a", "b"] * 10}, {}, "does not hold numbers"),
        ({"t": ["a", "b"] * 10, "x": ROWS}, {}, "holds text"),
        ({"t": ROWS}, {}, "at least one state"),
        (np.ones((20, 2)), {}, "named columns"),
        ({"t": ROWS, "x": ROWS}, {"target": ["t", "x"]}, "is the time"),
        ({"t": ROWS, "x": ROWS}, {"target": "x", "inputs": "x"}, "named twice"),
        ({"t": ROWS, "x": ROWS}, {"sigma": 1}, "noise is estimated"),
        ({"t": ROWS, "x": ROWS}, {"order": 3}, "1 or 2"),
        ({"t": ROWS, "x": ROWS}, {"order": {"y": 2}}, "no state"),
        ({"t": ROWS, "x": ROWS}, {"time": None, "target": "x", "order": 2}, "order is for differential"),
        ({"t": ROWS, "x": ROWS, "x'": ROWS}, {"order": 2}, "Rename"),
        ({"s": ROWS, "x": ROWS}, {}, "'t'"),
    ],
)
def test_bad_trajectories(data, options, message):
    with pytest.raises(symnet.SymnetError, match=message):
        symnet.discover(data, **QUICK | options)
