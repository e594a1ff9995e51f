import math
import pickle

import numpy as np
import pytest
import sympy as sp
import torch
from scipy import stats as reference
from sympy import stats
from sympy.stats import CentralMoment, Covariance, Expectation, Moment, Probability, Variance

import symnet
from tests.backends import HAS_C_COMPILER, doubles, on_all_backends, using
from tests.native.test_export import assert_exported

m, s, c, k = sp.symbols("m s c k")
X, Y = stats.Normal("X", m, s), stats.Normal("Y", c, k)
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(16)


def close(actual, expected, rtol=1e-9, atol=0):
    np.testing.assert_allclose(torch.as_tensor(actual).detach(), expected, rtol, atol)


def value(expr, **values):
    return symnet.compile(expr)(**values)


def normal_mean(function, mean, std):
    return np.average(function(mean + std * NODES), weights=WEIGHTS)


def normal_variance(function, mean, std):
    return normal_mean(lambda x: (function(x) - normal_mean(function, mean, std)) ** 2, mean, std)


def test_polynomials_in_normals_and_their_tails():
    asked = [Expectation(X**2), Variance(X * Y), Covariance(X * Y, X + Y), CentralMoment(X, 4), Moment(X, 3, 1)]
    close(value(asked, m=1, s=3, c=2, k=4), [10, 10 * 20 - 4, 34, 243, 0])
    tails = [Probability(c < X), Probability(X < Y), Probability((X > 12) | (Y > 12))]
    close(value(tails, m=2, s=0.5, c=12, k=4), [reference.norm.sf(20), reference.norm.cdf(10 / 16.25**0.5), 0.5])


@pytest.mark.parametrize(
    ("name", "arguments", "law"),
    [
        ("Exponential", (1e25,), reference.expon(0, 1e-25)),
        ("Gamma", (1e6, 1e-20), reference.gamma(1e6, 0, 1e-20)),
        ("Beta", (0.5, 2.5), reference.beta(0.5, 2.5)),
        ("StudentT", (4.5,), reference.t(4.5)),
        ("LogNormal", (-50, 0.5), reference.lognorm(0.5, 0, math.exp(-50))),
        ("Poisson", (2.5,), reference.poisson(2.5)),
        ("Binomial", (10**6, 0.3), reference.binom(10**6, 0.3)),
        ("Geometric", (0.3,), reference.geom(0.3)),
        ("Die", (6,), reference.randint(1, 7)),
    ],
)
def test_distributions_with_their_parameters_as_inputs(name, arguments, law):
    Z, threshold = getattr(stats, name)("Z", *(m, s)[: len(arguments)]), law.mean() + 1.1 * law.std()
    net = symnet.compile([Variance(Z), Probability(c < Z)], [c, *(m, s)[: len(arguments)]])
    close(net(threshold, *arguments), [law.var(), law.sf(threshold)], 1e-8)


def test_conditions_and_their_gradients():
    net, law = (
        symnet.compile([Expectation(X, c < X), Variance(X, c < X)], [m, s, c]),
        reference.truncnorm(2, 99, 2, 0.5),
    )
    close(net(2, 0.5, 3), [law.mean(), law.var()])
    slopes = symnet.compile(Expectation(X, c < X), [m, s, c]).jacobian([m, c])(2, 0.5, 3)
    close(slopes, [law.var() / 0.25, 1 - law.var() / 0.25])


def test_observed_values():
    child, pair = stats.Normal("child", X, k), stats.MultivariateNormal("pair", [m, 1], [[4, 0.5], [0.5, 1]])
    asked = [Expectation(X, sp.Eq(X + Y, 13)), Expectation(X, sp.Eq(child, 6)), Expectation(pair[0], sp.Eq(pair[1], 2))]
    close(value(asked, m=1, s=3, c=7, k=4), [2.8, 2.8, 1.5])
    p = stats.Beta("p", m, s)
    close(value(Expectation(p, sp.Eq(stats.Binomial("N", 10, p), 7)), m=2, s=3), 9 / 15)


def test_several_variables():
    A, B, coin, U = stats.Die("A"), stats.Die("B"), stats.Bernoulli("coin", c), stats.Uniform("U", 0, 1)
    dice = [Probability(sp.Eq(A + B, 7)), Expectation(sp.Max(A, B)), Expectation(A, A + B > 10)]
    close(value(dice), [1 / 6, 161 / 36, 17 / 3])
    mixed = [Probability(sp.Eq(coin * X, 0)), Probability(coin * X > 9), Probability(U < X)]

    close(value(mixed, m=0.5, s=0.5, c=0.3), [0.7, 0.3 * reference.norm.sf(9, 0.5, 0.5), 0.5])
    close(value(Variance(sp.Matrix([X, X + Y])), m=1, s=3, c=2, k=4), [[9, 9], [9, 25]])


def test_a_nested_integral_comes_back_as_sympy():
    U, V = stats.Uniform("U", 0, m), stats.Uniform("V", 0, 1)
    net = symnet.compile(Expectation(U, U + V < 1))
    close(symnet.compile(pickle.loads(pickle.dumps(net)).to_sympy())(1), 1 / 3)


@pytest.mark.parametrize(
    ("function", "slope", "numeric"),
    [
        (1 / X**2, lambda x: -2 / x**3, lambda x: x**-2),
        (sp.log(X) * sp.sqrt(X), lambda x: (1 + np.log(x) / 2) / x**0.5, lambda x: np.log(x) * x**0.5),
        (sp.sin(X) + sp.asin(X), lambda x: np.cos(x) + (1 - x * x) ** -0.5, lambda x: np.sin(x) + np.arcsin(x)),
    ],
)
def test_narrow_and_wide_rows_side_by_side(function, slope, numeric):
    expected = [(2.8e-40 * slope(9.1e-31)) ** 2, (1e-13 * slope(0.5)) ** 2, normal_variance(numeric, 0.5, 0.02)]
    close(value(Variance(function), m=[9.1e-31, 0.5, 0.5], s=[2.8e-40, 1e-13, 0.02]), expected)


def test_a_threshold_inside_a_narrow_distribution():
    close(value(Probability(stats.Uniform("U", m, s) > c), m=1, s=1 + 2.0**-30, c=1 + 2.0**-31), 0.5, 1e-13)


def test_what_does_not_exist_is_nan():
    found = value([Expectation(sp.sqrt(X)), Expectation(1 / X)], m=[10, 4, 2, 10], s=[1, 0, 1, -1])
    close(found[:, 0], [normal_mean(np.sqrt, 10, 1), 2, math.nan, math.nan])
    assert found[:, 1].isnan().tolist() == [False, False, True, True]
    assert value(Expectation(stats.Cauchy("Z", m, s)), m=0, s=1).isnan()


def test_the_gradient_at_a_rate_of_zero():
    net = symnet.compile(Probability(stats.Poisson("K", m) <= 1))
    close(net.jacobian()(doubles(0, 2))[:, 0], [0, -2 * math.exp(-2)], atol=1e-15)


def test_a_bare_variable_stays_an_input():
    net = symnet.compile((X - Expectation(X)) / sp.sqrt(Variance(X)))
    assert net.inputs == (X, m, s) and net(5, 1, 2) == 2


@on_all_backends
def test_values_and_gradients_on_every_back_end(backend):
    net = using(backend, symnet.compile(Expectation(sp.exp(X)), [m], parameters={s: 0.5}))
    mean = doubles(-1, 2, grad=True)
    (found := net(mean)).sum().backward()
    expected = np.exp([-0.875, 2.125])
    close(torch.stack([found, mean.grad]), [expected, expected])
    close(net.params["s"].grad, expected.sum() / 2)


def test_a_float_of_a_distribution_is_trained_once():
    Z = stats.Normal("Z", 1.5, 0.25)
    net = symnet.compile([Expectation(Z**2), Variance(Z)], trainable="floats")
    assert sorted(value.item() for value in net.parameters()) == [0.25, 1.5]


def test_it_composes(tmp_path):
    expr = Probability(stats.Gamma("G", k, s) > c)
    net, point = symnet.compile(expr, [c, k, s]), (3, 2.5, 2)
    symnet.save(net, tmp_path / "tail.symnet")
    copies = symnet.load(tmp_path / "tail.symnet"), symnet.compile(symnet.to_dag(expr, net.inputs))
    for copy in (net, *copies, symnet.compile(net.to_sympy(), net.inputs)):
        close(copy(*point), reference.gamma.sf(3, 2.5, 0, 2))
    assert "Integral" in str(net)
    thresholds = np.linspace(1, 12, 6)
    fit = symnet.fit(expr, {"c": thresholds}, reference.gamma.sf(thresholds, 2.5, 0, 2), start={"k": 2, "s": 2.5})
    assert fit.params == pytest.approx({"k": 2.5, "s": 2})


@pytest.mark.skipif(not HAS_C_COMPILER, reason="needs a C compiler")
def test_exported_c():
    net = symnet.compile(Probability(stats.Binomial("N", k, c) <= 3), [k, c])
    assert_exported(net, doubles(5, 40), doubles(0.5, 0.1), tolerance=1e-10)


def test_verify_does_not_wait_for_sympy():
    net = symnet.compile(Variance(stats.Die("D") ** m) + Probability(X > 1))
    report = symnet.verify(net, {"m": (0, 2), "s": (1, 2)}, samples=3, beyond=False)
    assert report.ok and report.reference == "module"


@pytest.mark.parametrize(
    ("expr", "message"),
    [
        (Expectation(stats.WienerProcess("W")(m)), r"W\(m\) is neither"),
        (Expectation(stats.Multinomial("N", 3, 0.5, 0.5)[0]), r"N\[0\] is neither"),
        (Expectation(sp.sqrt(X**2 + Y**2 + stats.Normal("Z", 0, 1) ** 2)), "more than 2 nested"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(expr, message):
    with pytest.raises(symnet.SymnetError, match=message):
        symnet.compile(expr)
