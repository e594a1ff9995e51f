import json
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import sympy as sp
from scipy.integrate import solve_ivp

import symnet
from benchmarks.unknown_terms.cases import Case
from symnet.data.stacking import Stacked
from symnet.errors import UnsupportedError
from symnet.regression.forms.odes.collocation_form import CollocationForm

t, S, I, g, x, y, z, k, x0 = sp.symbols("t S I g x y z k x0")  # noqa: E741
f = sp.Function("f")


def discover(data, target, form, evaluations=500, **options):
    return symnet.discover(data, target, form=form, max_evaluations=evaluations, progress=False, **options)


def measured(rates, first, times, noise=0.01):
    clean = solve_ivp(rates, (0, times[-1]), first, "LSODA", times, rtol=1e-11, atol=1e-13).y
    return clean * np.random.default_rng(len(times)).normal(1, noise, clean.shape)


def coefficient(result, term, name="f"):
    """It fails unless the unknown is a multiple of the term."""
    return float(result.functions[name].expr / term)


DAYS = np.linspace(0, 60, 41)
INFECTED = measured(lambda _, u: [-0.5 * u[0] * u[1], (0.5 * u[0] - 0.15) * u[1]], [0.99, 0.01], DAYS)[1]
OUTBREAK = {"t": DAYS, "I": INFECTED}


def sir(recovery):
    return symnet.ode({S: -f(S, I), I: f(S, I) - recovery * I}, t, initial={S: 0.99, I: 0.01})[I]


@pytest.fixture(scope="module")
def outbreak():
    return discover(OUTBREAK, "I", sir(0.15), constraints=["diff(f(S, I), I) >= 0"])


def test_a_rate_is_found_with_a_hidden_state(outbreak):
    assert coefficient(outbreak, S * I) == pytest.approx(0.5, rel=0.003)
    assert outbreak.status == "consistent" and not outbreak.undetermined and not outbreak.rivals
    assert outbreak.ranges["f"] == {S: pytest.approx((0.04, 0.99), abs=0.01), I: pytest.approx((0, 0.34), abs=0.01)}
    assert outbreak.rhs[S] == -outbreak.functions["f"](S, I) and "S' = -0." in repr(outbreak)


def test_the_result_predicts_and_has_one_fitted_number(outbreak):
    assert outbreak.predict(OUTBREAK) == pytest.approx(INFECTED, rel=0.04)
    ((value, error),) = outbreak.numbers
    assert abs(abs(value) - 0.5) < 4 * error < 0.005
    assert json.loads(json.dumps(outbreak.to_dict()))["undetermined"] == []
    assert pickle.loads(pickle.dumps(outbreak)).functions == outbreak.functions
    assert outbreak.plot().axes[0].get_xlabel() == "t"


def test_hidden_states_that_can_follow_another_function_are_reported():
    result = discover(OUTBREAK, "I", sir(g), 2000)
    assert coefficient(result, S * I) == pytest.approx(0.5, rel=0.01)
    assert result.params["g"] == pytest.approx(0.15, abs=4 * result.stderr["g"])
    assert result.undetermined == ["f"] and "do not determine f" in result.message
    assert abs(result.rivals[-1].params["g"] - 0.15) > 10 * result.stderr["g"]
    assert result.rivals[-1].loss < 1.5 * result.loss


def test_a_chaotic_system_from_two_states_with_gaps():
    def lorenz(x, y, z, term):
        return [10 * (y - x), 28 * x - y + term, x * y - 8 * z / 3]

    times = np.linspace(0, 6, 120)
    a, b, _ = measured(lambda _, u: lorenz(*u, -1.05 * u[0] * u[2]), [2, 8, 12], times)
    b[::2] = np.nan
    solution = symnet.ode(dict(zip((x, y, z), lorenz(x, y, z, f(x, y, z)), strict=True)), t, initial=[2, 8, 12])
    result = discover({"t": times, "a": a, "b": b}, ["a", "b"], [solution[x], solution[y]])
    assert coefficient(result, x * z) == pytest.approx(-1.05, rel=1e-3) and result.status == "consistent"


def test_clean_data_with_doses_forcing_and_a_list_of_experiments():
    def level(rate):
        inflow = symnet.interpolant([0, 2, 2.01, 2.02, 9], [0, 0, 50, 0, 0])(t)
        return symnet.ode({x: inflow - rate}, t, initial=[x0], doses={(0, 4): {x: 1}}, method="explicit")[x]

    times = np.array([0, 0.5, 1.5, 3, 4, 5, 6.5, 8])
    tables = []
    for first in (1.0, 3.0):
        clean = symnet.compile(level(x**2 / 4), [t, x0]).numpy()(times, first)
        tables.append({"t": times, "x0": first, "y": 2 * clean})
    result = discover(tables, "y", 2 * level(f(x)))
    assert result.functions["f"].expr == x**2 / 4 and result.status == "exact"


def test_a_stiff_system_with_an_unknown_initial_value():
    times = np.geomspace(1e-5, 10, 40)
    slow = measured(lambda _, u: [-0.7 * u[1] ** 2, 1e5 * (u[0] - u[1])], [2, 0], times)[0]
    form = symnet.ode({x: -f(y), y: 1e5 * (x - y)}, t, initial=[x0, 0])[x]
    result = discover({"t": times, "x": slow}, "x", form)
    assert coefficient(result, y**2) == pytest.approx(0.7, rel=0.02)
    assert result.params["x0"] == pytest.approx(2, rel=0.01)


def test_events_go_through_the_solver():
    def height(drag):
        rates = {x: y, y: -9.81 - drag}
        return symnet.ode(rates, t, initial=[5, 0], events={x < 0: {y: -0.8 * y}}, method="explicit")[x]

    times = np.linspace(0, 2, 30)
    data = {
        "t": times,
        "h": symnet.compile(height(0.3 * y)).numpy()(times) + np.random.default_rng(0).normal(0, 0.01, 30),
    }
    result = discover(data, "h", height(f(y)), 3000, start={"f": "y/2"})
    assert coefficient(result, y) == pytest.approx(0.3, rel=0.03) and result.ranges["f"][y][1] > 4


def test_constants_that_differ_by_experiment():
    times, rates, generator = np.linspace(0.2, 5, 15), (0.5, 1.0, 1.7), np.random.default_rng(0)
    tables = [{"t": times, "c": generator.normal(1, 0.01, 15) / (0.5 + rate * times)} for rate in rates]
    result = discover(tables, "c", symnet.ode({x: -f(x)}, t, initial=[2])[x], by="experiment")
    assert (result.functions["f"].expr / x**2).is_Symbol
    assert result.predict({"t": [1.0] * 3, "experiment": [0, 1, 2]}) == pytest.approx(1 / np.add(rates, 0.5), rel=0.02)


def test_an_interrupt_returns_the_best_so_far(monkeypatch):
    def interrupt(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(CollocationForm, "proposals", interrupt)
    result = discover(OUTBREAK, "I", sir(0.15), 100_000)
    assert result.stopped == "interrupted" and coefficient(result, S * I) == pytest.approx(0.5, rel=0.01)


def test_bad_input():
    decay = {"t": DAYS, "y": np.exp(-DAYS / 20), "T": np.cos(DAYS)}
    with pytest.raises(ValueError, match="no measured state depends on"):
        discover(decay, "y", symnet.ode({x: -k * x, z: f(x)}, t, initial=[1, 0])[x])
    with pytest.raises(UnsupportedError, match="Constrain the unknown"):
        discover(decay, "y", symnet.ode({x: -f(x)}, t, initial=[1])[x], constraints=["y >= 0"])
    with (
        pytest.raises(UserWarning, match=r"'T' differs from row to row.*interpolant"),
        warnings.catch_warnings(action="error"),
    ):
        discover(decay, "y", symnet.ode({x: -sp.Symbol("T") * f(x)}, t, initial=[1])[x])
    with pytest.raises(ValueError, match="time, t, is no column"):
        discover({"year": DAYS, "y": decay["y"]}, "y", symnet.ode({x: -f(x)}, t, initial=[1])[x])
    with pytest.raises(UserWarning, match="as start"), warnings.catch_warnings(action="error"):
        discover({"t": DAYS + 1900, "x": decay["y"]}, "x", symnet.ode({x: -f(x), z: x}, t, initial=[1, 0]))
    with pytest.raises(UserWarning, match="the column 'X0' was meant"), warnings.catch_warnings(action="error"):
        discover(decay | {"X0": DAYS * 0}, "y", symnet.ode({x: -f(x)}, t, initial=[x0])[x])
    with pytest.raises(ValueError, match="in table 1, column 't' has the shape"):
        Stacked([{"t": [0, 1]}, {"y": [1, 2, 3], "t": [0, 1]}])["t"]


def test_tables_are_stacked_by_name():
    table = Stacked([pd.DataFrame({"t": [0, 1], "kind": ["a", "b"]}), {"kind": "c", "t": [0.5], "y": [7]}])
    assert {name: column.tolist() for name, column in table.items()} == {
        "t": [0, 1, 0.5],
        "kind": ["a", "b", "c"],
        "y": [None, None, 7],
        "experiment": [0, 0, 1],
    }


def test_the_benchmarks_judge_refuses_wrong_terms():
    row = {"id": 0, "dim": 2, "rhs": ["x0*(1 - 1.5*x1)", "1.5*x0*x1 - x1"], "inits": [[1, 2], [3, 1]]}
    case, (a, b) = Case(row | {"t_span": [0, 5], "n_points": 20}), sp.symbols("x0 x1")
    assert case.rates(z) == [a + z, -b - z] and case.is_found(-1.503 * a * b)
    assert not any(map(case.is_found, (-1.6 * a * b, -1.5 * a * b + 1e-3, -1.5 * a**1.1 * b, 1.5 * a * b)))
