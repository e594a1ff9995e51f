import itertools

import numpy as np
import pytest
import sympy as sp
import torch
from scipy import integrate, special, stats

import symnet
from symnet import formulas

X = np.r_[-300, np.linspace(-9, 9, 37), 200]
FWHM = 8**0.5 * np.log(2) ** 0.5
PEARSON = 1.5 / 2 / np.sqrt((2 ** (1 / 2.5) - 1) * 4)
SHAPES = {
    "gaussian": ((0.7,), stats.norm(0, 0.7).pdf),
    "lorentzian": ((0.7,), stats.cauchy(0, 0.7).pdf),
    "voigt": ((0.7, 0.3), lambda x: special.voigt_profile(x, 0.7, 0.3)),
    "pseudo_voigt": ((1.5, 0.3), lambda x: 0.3 * stats.cauchy.pdf(x, 0, 0.75) + 0.7 * stats.norm.pdf(x, 0, 1.5 / FWHM)),
    "pearson7": ((1.5, 2.5), stats.t(4, 0, PEARSON).pdf),
    "emg": ((0.7, 0.02), stats.exponnorm(0.02 / 0.7, 0, 0.7).pdf),
}


@pytest.mark.parametrize("name", SHAPES)
def test_text_and_sympy_give_scipys_densities(name):
    widths, density = SHAPES[name]
    for expr in (f"{name}(x, {', '.join(map(str, widths))})", getattr(formulas, name)(sp.Symbol("x"), *widths)):
        np.testing.assert_allclose(symnet.compile(expr)(X), density(X), rtol=1e-11)


@pytest.mark.parametrize("name", SHAPES)
def test_a_peak_is_fitted_with_no_start(name):
    widths, density = SHAPES[name]
    if name == "emg":
        widths, density = (0.3, 0.9), stats.exponnorm(3, 0, 0.3).pdf
    x, names = np.linspace(500, 530, 150), ["u", "v"][: len(widths)]
    y = 40 * density(x - 512) + 3 + 0.05 * np.random.default_rng(0).normal(size=150)
    result = symnet.fit(f"area*{name}(x - x0, {', '.join(names)}) + c", {"x": x}, y)
    assert result.converged
    for key, value in {"area": 40, "x0": 512, **dict(zip(names, widths, strict=True))}.items():
        assert abs(result.params[key] - value) < 4 * result.stderr[key] < value / 3


def test_voigt_is_the_convolution():
    expected = integrate.quad(lambda u: stats.norm.pdf(u, 0, 0.7) * stats.cauchy.pdf(1.1 - u, 0, 0.3), -9, 9)[0]
    assert float(formulas.voigt(1.1, 0.7, 0.3)) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(
    "point", [(0.5, 1, 0.25), (0, 2, 0), (8.9, 1, 0.01), (9.1, 1, 0.01), (-3e4, 0.1, 2), (1, 0, 0.5), (2, -1, -0.5)]
)
def test_voigts_derivatives_hold_in_the_core_and_in_the_wings(point):
    symbols = sp.symbols("x s g")
    expr, at = formulas.voigt(*symbols), dict(zip(symbols, map(sp.Rational, point), strict=True))
    net = symnet.compile(expr, [symbols])
    argument = torch.tensor(point, dtype=torch.float64)
    assert net(argument).item() == pytest.approx(float(expr.subs(at)), rel=1e-13)
    slopes = [float(expr.diff(symbol).subs(at)) for symbol in symbols]
    np.testing.assert_allclose(torch.func.grad(net)(argument), slopes, rtol=1e-9)
    if point[2]:
        # Independent of the formulas for the derivatives.
        step = sp.Rational(1, 10**12)
        quotients = [
            (expr.subs(at | {s: at[s] + step}) - expr.subs(at | {s: at[s] - step})) / 2 / step for s in symbols
        ]
        np.testing.assert_allclose(slopes, [float(quotient.evalf(20)) for quotient in quotients], rtol=1e-9, atol=1e-99)
    bends = [float(expr.diff(a, b).subs(at)) for a, b in itertools.product(symbols, repeat=2)]
    np.testing.assert_allclose(net.hessian()(argument).ravel(), bends, rtol=1e-6)


def test_voigt_verifies_saves_and_gives_way_to_the_users_own(tmp_path):
    net = symnet.compile("voigt(x, s, g)")
    assert symnet.verify(net, {"x": (-20, 20), "s": (0.1, 3), "g": (0.01, 3)}, samples=10).ok
    symnet.save(net, tmp_path / "line.symnet")
    assert symnet.load(tmp_path / "line.symnet").to_sympy() == formulas.voigt(*sp.symbols("x s g"))
    assert symnet.compile("voigt(x) + gaussian(x)", functions={"voigt": torch.exp, "gaussian": torch.cos})(0) == 2
