import math

import mpmath
import numpy as np
import pytest
import sympy as sp
import torch
from scipy.special import wrightomega
from sympy import exp, log, oo, pi, sin, sqrt, tan, tanh

import symnet
from symnet import implicit
from symnet.errors import LimitError, SymnetTypeError, SymnetValueError
from tests.backends import assert_same, doubles, on_all_backends, using

x, y, a, b = sp.symbols("x y a b")
NAN = math.nan
KEPLER = x - b * sin(x) - a
COLEBROOK = 1 / sqrt(x) + 2 * log(1e-4 / 3.7 + 2.51 / (a * sqrt(x)), 10)
VAN_DER_WAALS = 8.314 * 400 / (x - 4.267e-5) - 0.364 / x**2 - a
DIODE = 1e-14 * (exp((a - 1000 * x) / 0.02585) - 1) - x


def bisected(equation, low, high, at):
    residual = sp.lambdify((x, a), equation, "mpmath")
    with mpmath.workdps(40):
        low, high = mpmath.mpf(low), mpmath.mpf(high)
        is_positive = residual(low, at) > 0
        for _ in range(120):
            middle = (low + high) / 2
            low, high = (middle, high) if (residual(middle, at) > 0) == is_positive else (low, middle)
        return float(low)


def diode_current(volts):
    return 0.02585e-3 * wrightomega(math.log(1e-11 / 0.02585) + (volts + 1e-11) / 0.02585) - 1e-14


def in_float32(expr):
    """A formula that calls a module is computed in the dtype of its inputs."""
    same = sp.Function("same")
    return symnet.compile(same(expr), [a], functions={same: torch.nn.Identity()})


# Each has an equation, the options, a range that holds the root, and values of a.
ENGINEERING = {
    "Colebrook with no guess": (COLEBROOK, {}, (1e-3, 1), (2300, 1e6, 1e9)),
    "Kepler near a parabola": (KEPLER.subs(b, 0.999), {"guess": a}, (-1, 8), (1e-9, 1e-3, 0.1, 3, 6.283)),
    "van der Waals beside its pole": (VAN_DER_WAALS, {"bracket": (4.267e-5, oo)}, (4.268e-5, 1e3), (10, 1e7, 1e9)),
    "acidity": (x - 1e-14 / x - a * 1.8e-5 / (1.8e-5 + x), {"bracket": (0, oo)}, (1e-9, 1), (0, 1e-9, 0.1)),
    "an end is 0/0": (100 * (1 - (1 + x) ** -30) / x - a, {"bracket": (0, 1)}, (1e-6, 1), (1000, 2900)),
    "both ends are poles": (x * tan(x) - a, {"bracket": (pi / 2, 3 * pi / 2)}, (1.571, 4.7123), (0.1, 1e3)),
    "triple root": ((x - a) ** 3, {}, (-5, 5), (1.7, -2)),
    "far from the guess": (x * exp(1e19 * x) - a, {}, (0, 1e-18), (1e-19,)),
}


@pytest.mark.parametrize("name", ENGINEERING)
def test_an_engineers_equation(name):
    equation, options, ends, values = ENGINEERING[name]
    net = symnet.compile(implicit(equation, x, **options), [a])
    assert_same(net(doubles(*values)), [bisected(equation, *ends, value) for value in values], 1e-11)


def test_a_steep_exponential_is_not_taken_for_its_root():
    current, volts = implicit(DIODE, x, guess=a / 1000), doubles(-5, 0.3, 0.7, 24, 400)
    wanted = [diode_current(value) for value in volts.tolist()]
    assert_same(symnet.compile(current)(volts), wanted, 1e-11)
    assert_same(in_float32(current)(volts.float()), wanted, 1e-5)


def test_si_constants_in_float32():
    mass, hbar = 9.109e-31, 1.0546e-34
    energy = implicit(sin(1e-9 * sqrt(2 * mass * x) / hbar) - a, x, bracket=(0, 1.5e-20))
    result = symnet.compile(energy)(torch.tensor([0.5]))
    assert result.dtype is torch.float32
    assert_same(result, [(math.pi / 6 * hbar * 1e9) ** 2 / (2 * mass)], 1e-7)


@pytest.mark.parametrize(
    ("equation", "options", "values", "reason"),
    [
        (x**2 + a, {"bracket": (-1, 2)}, (1, 1e-20), "same sign"),
        ((x - 2) ** 2 + a, {}, (1, 1e-20, NAN), "implicit"),
        (1 / (x - a), {"bracket": (-10, 10)}, (1, 0.3), "pole"),
        (x + a * sp.sign(x - 1) - 1 + a / 2, {"bracket": (0, 3)}, (1, 1e-3), "jump"),
        (tanh(a * x) - 1, {"guess": 1 / a}, (1, 1e9), "flat"),
        (exp(-((x - a) ** 2)), {"guess": 0}, (3, 100), "implicit"),
        (x * sqrt(x**2 - a), {"bracket": (-2, 3)}, (1,), "real number"),
    ],
    ids=["no change of sign", "near miss", "pole", "jump", "asymptote", "underflow", "gap"],
)
def test_what_is_no_root_is_nan_with_a_reason(equation, options, values, reason):
    net = symnet.compile(implicit(equation, x, **options), [a])
    assert all(reason in text for text in symnet.why_nan(net, doubles(*values)))


def test_a_root_at_zero_or_at_an_end_is_found():
    at = doubles(1, math.e, 3, grad=True)
    root = symnet.compile(implicit(exp(x) - a, x, bracket=(0, 1)))(at)
    assert_same(root, [0, 1, NAN])
    assert_same(torch.autograd.grad(root[:2].sum(), at)[0][:2], [1, 1 / math.e])
    assert abs(symnet.compile(implicit(exp(x) + x - a, x))(1)) < 1e-15
    assert abs(symnet.compile(implicit(sp.atan(x) - a, x))(2e-309)) < 1e-300


@on_all_backends
def test_derivatives_of_any_order_by_the_implicit_function_theorem(backend):
    net, at = using(backend, symnet.compile(implicit(x * exp(x) - a, x))), doubles(0.3, 40, -0.2, grad=True)
    assert net.backend == backend
    value = net(at)
    for order in range(4):
        assert_same(value, [float(mpmath.diff(mpmath.lambertw, p, order).real) for p in at.tolist()], 1e-12)
        (value,) = torch.autograd.grad(value.sum(), at, create_graph=True)
    assert net(doubles(-1, math.e)).tolist() == pytest.approx([NAN, 1], nan_ok=True)


@on_all_backends
def test_a_system_at_any_scale(backend):
    net = using(backend, symnet.compile(list(implicit([x**2 + y**2 - a, sp.Eq(y, b * x)], [x, y])), [a, b]))
    squares, slopes = doubles(2, 1e-18, 1e18, 4, -1, grad=True), doubles(1, 0.5, 1e3, 0, 1)
    wanted, value = (squares.detach() / (1 + slopes**2)).sqrt(), net(squares, slopes)
    assert_same(value, torch.stack([wanted, slopes * wanted], -1), 1e-13)
    assert_same(torch.autograd.grad(value[:, 0].sum(), squares)[0], wanted / (2 * squares.detach()), 1e-13)


def test_a_large_unknown_does_not_excuse_a_vague_one():
    _, vague = implicit([x**2 - 1e24, tanh(y) - a], [x, y])
    assert_same(symnet.compile(vague)(doubles(0.5, 1)), [math.atanh(0.5), NAN])


def test_sympy_substitutes_and_differentiates_it():
    root = implicit(KEPLER, x, guess=a)
    assert root.free_symbols == {a, b} and root.subs(x, 3) == root
    assert root.diff(a) == 1 / (1 - b * sp.cos(root))
    assert_same(symnet.compile(root.subs(b, x), [a, x])(1, 0.5), symnet.compile(root, [a, b])(1, 0.5))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: implicit(x - a, y), SymnetValueError, "y is not in"),
        (lambda: implicit([x - a], [x, y]), SymnetValueError, "1 equations"),
        (lambda: implicit(x > a, x), SymnetTypeError, "not an equation"),
        (lambda: implicit("x - a", x), SymnetTypeError, "In text"),
        (lambda: implicit(x - a, x, bracket=(0, 1, 2)), SymnetValueError, "pair"),
        (lambda: implicit([x - a, y], [x, y], guess={x: 1}), SymnetValueError, "1 guesses"),
        (lambda: implicit(sp.symbols("u:33"), sp.symbols("u:33")), LimitError, "limit of 32"),
        (lambda: symnet.compile("implicit(a - 1, x)"), SymnetValueError, "x is not in"),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_many_rows_of_keplers_equation():
    random = np.random.default_rng(0)
    mean, eccentricity = random.uniform(-7, 7, 3000), 1 - 10 ** random.uniform(-3, 0, 3000)
    for options in ({"guess": a}, {"bracket": (a - 1, a + 1)}):
        anomaly = symnet.compile(implicit(KEPLER, x, **options), [a, b]).numpy()(mean, eccentricity)
        assert abs(anomaly - eccentricity * np.sin(anomaly) - mean).max() < 4e-15
