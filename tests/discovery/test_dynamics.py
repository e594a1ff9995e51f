import numpy as np
import pytest
import sympy as sp
from scipy.integrate import solve_ivp

import symnet

x, y, t = sp.symbols("x y t")
QUICK = {"time": "t", "max_evaluations": 600, "progress": False}


def trajectory(rhs, start, times, noise=0.0, seed=0):
    rates = sp.lambdify([t, list(rhs)], list(rhs.values()))
    states = solve_ivp(rates, times[[0, -1]], start, t_eval=times, rtol=1e-10, atol=1e-12 * max(start)).y
    states = states * (1 + noise * np.random.default_rng(seed).standard_normal(states.shape))
    return {"t": times} | dict(zip(map(str, rhs), states, strict=True))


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


def test_uneven_times_one_table_and_a_driving_input():
    rhs = {x: -0.7 * x + 0.4 * t}
    times = np.sort(np.random.default_rng(1).uniform(0, 6, 70))
    first, second = (trajectory(rhs, [start], times) for start in (3.0, 8.0))
    table = {name: np.concatenate([first[name], second[name]]) for name in first}
    assert_equations(symnet.discover(table, "x", inputs="t", **QUICK).rhs, rhs, 1e-4)


def test_a_hidden_state_is_no_law_and_a_constant_one_has_no_slope():
    times = np.linspace(0, 20, 100)
    result = symnet.discover({"t": times, "x": np.sin(times), "y": np.full(100, 3.0)}, **QUICK)
    assert result.status == "approximate" and "for x" in result.message
    assert result.rhs[y] == 0


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ({"t": np.arange(20.0)[::-1], "x": np.arange(20.0)}, {}, "sort each by time"),
        ({"t": np.arange(5.0), "x": np.arange(5.0)}, {}, "needs 9"),
        ({"t": np.arange(20.0), "x": np.arange(20.0)}, {"target": ["t", "x"]}, "is the time"),
        ({"t": np.arange(20.0), "x": np.arange(20.0)}, {"sigma": 1}, "noise is estimated"),
        ({"s": np.arange(20.0), "x": np.arange(20.0)}, {}, "'t'"),
    ],
)
def test_bad_trajectories(data, options, message):
    with pytest.raises(symnet.SymnetError, match=message):
        symnet.discover(data, **QUICK, **options)
