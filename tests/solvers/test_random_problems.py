"""Random integrands and equations, in value and gradient, against mpmath."""

import mpmath
import sympy as sp
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import symnet
from tests.backends import doubles

x, a, b = sp.symbols("x a b")
numbers = st.integers(1, 40).map(lambda n: sp.Rational(n, 10))
points = st.floats(0.2, 3)
# Each example compiles a solver, so shrinking would take minutes.
few = settings(max_examples=10, deadline=None, derandomize=True, database=None, phases=[Phase.generate])


def combined(leaves, functions, operations):
    def grown(parts):
        unary = st.builds(lambda f, u: f(u), st.sampled_from(functions), parts)
        return unary | st.builds(lambda f, u, v: f(u, v), st.sampled_from(operations), parts, parts)

    return st.recursive(leaves, grown, max_leaves=4)


smooth = combined(
    st.builds(lambda c, u: c * u, numbers, st.sampled_from([x, a * x, x - a, x + a])),
    [sp.sin, sp.cos, sp.atan, sp.tanh, lambda u: sp.exp(-(u**2)), lambda u: sp.log(1 + u**2), lambda u: 1 / (1 + u**2)],
    [sp.Add, sp.Mul],
)
# Odd and increasing in x, so that an equation has one root at most.
rising = combined(
    st.builds(lambda c, u: c * u, numbers, st.sampled_from([x, a * x, x / a])),
    [sp.atan, sp.tanh, sp.asinh, sp.erf, lambda u: u**3, lambda u: u + sp.sin(u) / 2],
    [sp.Add],
)


def value_and_gradient(expr, at):
    inputs = [doubles(value, grad=True) for value in at]
    value = symnet.compile(expr, [a, b])(*inputs)
    return [value.item(), *(slope.item() for slope in torch.autograd.grad(value, inputs, materialize_grads=True))]


@few
@given(smooth, st.sampled_from([1, 1 / sp.sqrt(x), sp.log(x), x**a]), points, points)
def test_a_random_integral(factor, weight, p, q):
    integrand = sp.S(weight) * factor
    f, slope = (sp.lambdify((x, a), part, "mpmath") for part in (integrand, integrand.diff(a)))
    value, by_a, by_b = value_and_gradient(sp.Integral(integrand, (x, 0, b)), (p, q))
    # With x = u², no end is worse than a logarithm.
    pieces = mpmath.linspace(0, mpmath.sqrt(q), 6)
    for got, g in ((value, f), (by_a, slope)):
        wanted, error = mpmath.quad(lambda u, g=g: 2 * u * g(u * u, p), pieces, error=True)
        size = mpmath.quad(lambda u, g=g: abs(2 * u * g(u * u, p)), pieces, maxdegree=2)
        assert error <= 1e-10 * size + 1e-14 and abs(got - wanted) <= 1e-8 * size
    assert abs(by_b - f(q, p)) <= 1e-11 * (1 + abs(by_b))


@few
@given(rising, st.sampled_from([{}, {"guess": b}, {"bracket": (-50, 50)}]), points, st.floats(-3, 3))
def test_a_random_equation(left, options, p, q):
    residual = left + x / 10 - b
    f, *slopes = (sp.lambdify((x, a, b), part, "mpmath") for part in (residual, *map(residual.diff, (x, a, b))))
    got = value_and_gradient(symnet.implicit(residual, x, **options), (p, q))
    with mpmath.workdps(40):
        # The equation is monotone, so mpmath's only root is this one wherever its search starts.
        root = mpmath.findroot(lambda u: f(u, p, q), got[0], solver="newton", df=lambda u: slopes[0](u, p, q))
        wanted = [root, *(-slope(root, p, q) / slopes[0](root, p, q) for slope in slopes[1:])]
    assert all(abs(mine - exact) <= 1e-11 * abs(exact) + 1e-290 for mine, exact in zip(got, wanted, strict=True))
