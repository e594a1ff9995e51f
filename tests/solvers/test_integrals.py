import math

import mpmath
import pytest
import sympy as sp
import torch
from sympy import Abs, Heaviside, Integral, Piecewise, cos, exp, log, oo, pi, sin, sqrt

import symnet
from symnet.errors import UnsupportedError
from tests.backends import assert_same, doubles, on_all_backends, using

x, y, a, b, k = sp.symbols("x y a b k")
NAN, ROOT_PI = math.nan, math.sqrt(math.pi)
PROMISED, PROMISED_IN_FLOAT32 = 1e-8, 2e-4


def pendulum(angle):
    return mpmath.sqrt(2) * mpmath.ellipk(mpmath.sin(angle / 2) ** 2)


# Each has an integrand, its limits, and the integral at some values of a.
CLOSED_FORMS = {
    "scales": (exp(-((x / a) ** 2)) / a, -oo, oo, {1: ROOT_PI, 1e-40: ROOT_PI, 1e40: ROOT_PI}),
    "far peak": (exp(-((x - a) ** 2) * 10**6), 0, oo, dict.fromkeys((1, 1000, 5e14), ROOT_PI / 1000)),
    "peak on a background": (1 + 10**5 * exp(-((x - a) ** 2) * 10**10), 0, 1, {0.3137: 1 + ROOT_PI}),
    "hidden algebraic peak": (1 + 1 / (1 + x**2) ** 3, 0, a, {1e6: 1e6 + 3 * math.pi / 16}),
    "resonance": (x * a / ((x**2 - 25) ** 2 + a**2), 0, oo, {1e-4: (math.pi - 4e-6) / 2}),
    "peak with no formula": (exp(a * log(x) - x - sp.loggamma(a + 1)), 0, oo, {3: 1, 1e4: 1}),
    "several such": (exp(-a * sin(x) ** 2), 1, 1 + 4 * pi, {1e6: 4e-3 * ROOT_PI * (1 + 2.5e-7)}),
    "singular at 0": (x**a, 0, 1, {-0.5: 2, -0.99: 100, 2.5: 1 / 3.5, -1: NAN, -2: NAN}),
    "singular at 1": ((1 - x) ** a, 0, 1, {-0.5: 2, -0.99: 100, -1: NAN}),
    "slow tail": (x**-a, 1, oo, {2: 1, 1.01: 100, 1: NAN, 0.5: NAN}),
    "tail that overflows": (a * x**3 / (1 + x**4), 0, oo, {1: NAN}),
    "integrand that overflows": (
        x**4 * exp(x) / (exp(x) - 1) ** 2,
        0,
        a,
        dict.fromkeys((2e3, math.inf), math.pi**4 / 3.75),
    ),
    "density whose parts overflow": (x**a * exp(-x) / sp.gamma(a + 1), 0, oo, {3: 1, 160: 1, 1e4: 1}),
    "0/0 at both ends": ((x**a - 1) / log(x), 0, 1, {3: math.log(4)}),
    "pendulum": (1 / sqrt(cos(x) - cos(a)), 0, a, {1: pendulum(1), 3: pendulum(3)}),
    "logarithm inside": (log(Abs(x - a)), 0, 1, {0.5: -math.log(2) - 1}),
    "pole inside": (1 / (x - a), 0, 1, {0.5: NAN, 0.3: NAN, 2: -math.log(2)}),
    "not real": (sqrt(1 - x), 0, a, {1: 2 / 3, 2: NAN, -3: -14 / 3, 0: 0, NAN: NAN}),
    "oscillation": (1 + sin(a * x), 0, 1, {500: 1 + (1 - math.cos(500)) / 500}),
    "endless oscillation": (sin(x) / x**a, 0, oo, {1: math.pi / 2, 0.5: math.sqrt(math.pi / 2), 0: NAN}),
    "steps": (sp.floor(x), 0, a, {30.5: 450}),
    "endless steps": (sp.floor(x) * exp(-a * x), 0, oo, {1: 1 / math.expm1(1)}),
    "steps that underflow": (sp.frac(x) * exp(-a * x), 0, oo, {1e3: 1e-6}),
    "narrow window": (Piecewise((1, (x - 7) ** 2 < a), (0, True)), -oo, oo, {1e-6: 2e-3, -1: 0}),
    "windows with no formula": (Piecewise((1, sin(x) > a), (0, True)), 0, 4 * pi, {0.999: 4 * math.acos(0.999)}),
}


@pytest.mark.parametrize("name", CLOSED_FORMS)
def test_it_meets_its_tolerance_or_gives_nan(name):
    integrand, low, high, wanted = CLOSED_FORMS[name]
    net = symnet.compile(Integral(integrand, (x, low, high)), [a])
    assert_same(net(doubles(*wanted)), [float(value) for value in wanted.values()], PROMISED)


def test_each_failure_has_its_reason():
    net = symnet.compile(Integral(sqrt(b - x) / x**a, (x, 0, 1)), [a, b])
    good, divergent, unreal = symnet.why_nan(net, [0.5, 1, 0], [1, 1, 0.5])
    assert not good and "diverges" in divergent and "real number" in unreal


@on_all_backends
def test_leibniz_rule_on_every_back_end_in_both_precisions(backend):
    net = using(backend, symnet.compile(Integral(x * exp(-a * x), (x, 1, b)), [a, b]))
    assert net.backend == backend
    exact = sp.integrate(x * exp(-a * x), (x, 1, b), conds="none")
    rates, ends = doubles(0.5, 2, 40, grad=True), doubles(3, 0.25, 1e3, grad=True)

    def wanted(expr):
        return [float(expr.subs({a: p, b: q})) for p, q in zip(rates.tolist(), ends.tolist(), strict=True)]

    value = net(rates, ends)
    by_rate, by_end = torch.autograd.grad(value.sum(), (rates, ends), create_graph=True)
    second = torch.autograd.grad(by_rate.sum(), (rates, ends))
    for got, by in zip((value, by_rate, by_end, *second), ([(a, 0)], [a], [b], [a, a], [a, b]), strict=True):
        assert_same(got, wanted(exact.diff(*by)), 1e-11)
    assert_same(net(rates.detach().float(), ends.detach().float()), wanted(exact), 2e-7)


@pytest.mark.parametrize(
    ("integral", "exact"),
    [
        (Integral(Heaviside(x - a) * exp(-x), (x, 0, oo)), lambda a: mpmath.exp(-a)),
        (Integral(Piecewise((x, x**2 < a), (3, x**2 >= a)), (x, 2, 0)), lambda a: 3 * mpmath.sqrt(a) - a / 2 - 6),
        (Integral(Piecewise((x, x <= a), (7, True)), (x, 0, a)), lambda a: a**2 / 2),
        (Integral(Abs(x - a) * x, (x, 0, 2)), lambda a: a**3 / 3 - 2 * a + mpmath.mpf(8) / 3),
        (Integral(x / sqrt(a - x), (x, 0, a)), lambda a: 4 * a**1.5 / 3),
    ],
    ids=["jump", "two conditions", "jump at a limit", "kink", "singular end"],
)
def test_derivatives_follow_what_moves(integral, exact):
    at = doubles(0.7, grad=True)
    value = symnet.compile(integral)(at)
    for order in (1, 2):
        (value,) = torch.autograd.grad(value.sum(), at, create_graph=True)
        assert_same(value, [float(mpmath.diff(exact, 0.7, order))], 1e-8)


def test_plancks_law_in_si_units_and_float32():
    h, c, boltzmann = 6.62607015e-34, 299792458, 1.380649e-23
    net = symnet.compile(Integral(2 * h * c**2 / x**5 / (exp(h * c / (x * boltzmann * a)) - 1), (x, 0, oo)))
    at, factor = torch.tensor([2.75, 5800, 1e7], requires_grad=True), 5.670374419e-8 / math.pi
    value, exact = net(at), at.detach().double()
    assert value.dtype is torch.float32
    assert_same(value, factor * exact**4, 2e-7)
    assert_same(torch.autograd.grad(value.sum(), at)[0], 4 * factor * exact**3, 2e-7)


def test_the_slope_by_a_limit_at_which_the_integrand_overflows():
    at = doubles(428, 2000, grad=True)
    value = symnet.compile(Integral(x**4 * exp(x) / (exp(x) - 1) ** 2, (x, 0, a)))(at)
    assert_same(torch.autograd.grad(value.sum(), at)[0], [428**4 * math.exp(-428), 0], 1e-12)


def test_what_cannot_be_done_is_refused():
    with pytest.raises(UnsupportedError, match="DiracDelta"):
        symnet.compile(Integral(sp.DiracDelta(x - a), (x, 0, 1)))
    with pytest.raises(UnsupportedError, match="jumps at places that move"):
        symnet.compile(Integral(Heaviside(x + sin(x) - a), (x, 0, 1))).jacobian()
    with pytest.raises(UnsupportedError, match="two limits"):
        symnet.compile("Integral(x, x)")


def test_nested_complex_and_matrix_integrands():
    assert_same(symnet.compile(Integral(exp(x + y), (y, 0, x), (x, 0, a)))(1.5), (math.exp(1.5) - 1) ** 2 / 2, 1e-12)
    transform = symnet.compile(Integral(exp(-Abs(x - 1) + sp.I * a * x), (x, -oo, oo)))
    assert_same(transform(2), 0.4 * complex(math.cos(2), math.sin(2)), 1e-10)
    assert_same(symnet.compile(sp.Matrix([1, x]).applyfunc(lambda f: Integral(f, (x, 0, a))))(4), [[4], [8]])


def test_a_module_in_the_integrand_is_trained():
    f, model = sp.Function("f"), torch.nn.PReLU(init=0.25).double()
    net = symnet.compile(Integral(f(x), (x, a, 1)), functions={f: model})
    net(-2).backward()
    assert_same(model.weight.grad, [-2], 1e-9)
    assert_same(net.float()(torch.tensor(-4.0)), -1.5, PROMISED_IN_FLOAT32)


INFINITE_SUMS = {
    "powers": (1 / k**a, 1, {2: math.pi**2 / 6, 1.1: mpmath.zeta(1.1), 1: NAN, -1: NAN}),
    "geometric": (a**k / k, 1, {0.5: math.log(2), -1: -math.log(2), 0.999: math.log(1000), 0: 0, 1: NAN, -2: NAN}),
    "factorials": (a**k / sp.factorial(k), 0, {0: 1, 1: math.e, 50: math.exp(50), 400: math.exp(400)}),
    "late peak": (exp(k * log(a) - a - sp.loggamma(k + 1)), 0, {3: 1, 2e4: 1}),
    "fourier": (sin(k * a) / k, 1, {1: (math.pi - 1) / 2, 0.01: (math.pi - 0.01) / 2}),
    "logarithm": (log(k) / k**a, 1, {2: -mpmath.zeta(2, derivative=1)}),
    "both ways": (1 / (k**2 + a**2), -oo, {1: math.pi / math.tanh(math.pi), 100: math.pi / 100}),
    "no limit": ((-1) ** k * a, 0, {1: NAN}),
    "power law that ends": (exp(-((k / a) ** 4)) / k**2, 1, {3e4: math.pi**2 / 6 - math.gamma(0.75) / 3e4}),
}


@pytest.mark.parametrize("name", INFINITE_SUMS)
def test_an_infinite_sum_meets_its_tolerance_or_gives_nan(name):
    term, low, wanted = INFINITE_SUMS[name]
    net = symnet.compile(sp.Sum(term, (k, low, oo)), [a])
    assert_same(net(doubles(*wanted)), [float(value) for value in wanted.values()], PROMISED)


@on_all_backends
def test_an_infinite_sum_is_differentiated(backend):
    at = doubles(0.5, 3, grad=True)
    value = using(backend, symnet.compile(sp.Sum(1 / (k + a) ** 2, (k, 0, oo))))(at)
    assert_same(value, [float(mpmath.psi(1, p)) for p in at.tolist()], 1e-9)
    assert_same(torch.autograd.grad(value.sum(), at)[0], [float(mpmath.psi(2, p)) for p in at.tolist()], 1e-9)
