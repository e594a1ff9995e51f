"""`net.numpy()`."""

import pickle

import numpy as np
import pytest
import sympy as sp
import torch
from scipy.integrate import solve_ivp
from scipy.optimize import curve_fit, minimize

import symnet
from symnet import numpy_function

t, x, y, z, k = sp.symbols("t x y z k")
LORENZ = [10 * (y - x), x * (k - z) - y, x * y - 8 * z / 3]


@pytest.fixture(params=["units", "unfrozen", "torch", "native", "no compiler"])
def make(request, monkeypatch):
    if request.param == "no compiler":
        monkeypatch.setenv("CC", "false")

    def make(*args, **options):
        net = symnet.compile(*args, **options)
        net = net.unfreeze() if request.param == "unfrozen" else net
        return net.fuse(request.param) if request.param in ("torch", "native") else net

    return make


def test_a_right_hand_side_with_live_parameters(make):
    net = make(LORENZ, [t, [x, y, z]], parameters={k: 28.0})
    function = net.numpy()
    for value in (28.0, 5.0):
        net.params["k"] = value
        peer = sp.lambdify([t, [x, y, z]], [entry.subs(k, value) for entry in LORENZ])
        found, expected = (solve_ivp(f, (0, 0.3), [1, 1, 1]).y[:, -1] for f in (function, peer))
        np.testing.assert_allclose(found, expected, rtol=1e-9)


def test_results_are_numpys_own(make):
    function = make({"a": x * y, "b": ([x, y], x)}).numpy()
    results = function(2, 3.0)
    assert type(results["a"]) is np.float64 and results["a"] == 6
    assert results["b"][0].tolist() == [2, 3] and results["b"][0].flags.writeable
    assert function(y=np.ones(3), x=[1, 2, 3])["a"].tolist() == [1, 2, 3]
    assert function(np.ones(0), 1)["b"][0].shape == (0, 2)


def test_any_array_gives_what_the_module_gives():
    net = symnet.compile(k * x * sp.sin(y), parameters={k: 1.5})
    function, a = net.numpy(), np.linspace(1, 2, 12)
    unaligned = np.frombuffer(b"\0" + a.tobytes(), offset=1)
    others = [
        a[::-1],
        a.reshape(12, 1),
        a.astype(">f8"),
        unaligned,
        np.arange(12),
        np.arange(12, dtype=np.uint8),
        a > 1.5,
    ]
    others += [a.astype(np.float32), a.astype(np.float16), np.float32(2), np.int64(2), np.array(2.0), 2, True, list(a)]
    for first in (a, a.astype(np.float32), 0.5):
        for second in others:
            expected = net(first, second).detach().numpy()
            for _ in range(2):
                found = function(first, second)
                assert found.dtype == expected.dtype and found.shape == expected.shape
                np.testing.assert_allclose(found, expected, rtol=8 * np.finfo(found.dtype).eps)


def test_usual_calls_never_reach_torch(monkeypatch):
    function = symnet.compile(LORENZ, [t, [x, y, z]], parameters={k: 28.0}).numpy()
    monkeypatch.setattr(numpy_function, "_as_arrays", None)
    state = pickle.loads(pickle.dumps(np.array([1.0, 2, 3])))
    for args in (
        (0.0, state),
        (np.float64(0), [1, 2, 3]),
        (0, np.array([1, 2, 3])),
        (np.zeros(()), state[::-1].copy()[::-1]),
    ):
        assert function(*args).tolist() == [10, 23, -6]


def test_complex_arrays():
    function = symnet.compile("sqrt(z)", domain="complex").numpy()
    assert (
        function(np.array([-4, 2j])).tolist() == pytest.approx([2j, 1 + 1j])
        and function(-4.0) == function(-4 + 0j) == 2j
    )


def test_bad_calls_name_their_cause():
    function = symnet.compile(LORENZ, [t, [x, y, z]], parameters={k: 28.0}).numpy()
    for args, message in (((0,), "missing input"), ((0, np.ones(4)), "last axes"), ((0, [1, [2], 3]), "numbers")):
        with pytest.raises(symnet.SymnetError, match=message):
            function(*args)


def test_optimisers_and_other_processes():
    model = symnet.compile("a*exp(-b*t)", ["t", "a", "b"]).numpy()
    times = np.linspace(0, 2, 20)
    assert curve_fit(model, times, 3 * np.exp(-0.5 * times))[0] == pytest.approx([3, 0.5])
    bowl = pickle.loads(
        pickle.dumps(symnet.compile((x - 1) ** 2 + (y + k) ** 2, [[x, y]], parameters={k: 2.0}).numpy())
    )
    assert minimize(bowl, [0, 0]).x == pytest.approx([1, -2], abs=1e-5)


def test_training_shows_through():
    net = symnet.compile("2*x^2", trainable="units")
    function = net.numpy()
    net(torch.tensor(3.0)).backward()
    torch.optim.SGD(net.parameters(), 1e-3).step()
    assert function(3.0) == pytest.approx(net(3.0).item()) and function(3.0) < 17.99
