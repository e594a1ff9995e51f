"""Forms with the functions and parameters that made their data. Every third was kept apart from development."""

from dataclasses import dataclass, field

import numpy as np
import sympy as sp

from benchmarks.discovery.laws import Array, Law, Range

ROWS = 300


@dataclass(frozen=True)
class Case:
    """`truth` has each parameter's value, and each unknown's formula in u, v and w."""

    name: str
    forms: str | list[str]
    truth: dict[str, str | float]
    ranges: dict[str, tuple]
    constraints: list[str] = field(default_factory=list)

    @property
    def laws(self) -> list[Law]:
        """The whole formula of each target. They have one name, and so are drawn on the same rows."""
        symbols = {name: sp.Symbol(name, real=True) for name in self.ranges}
        known: dict = dict(symbols)
        for name, value in self.truth.items():
            body = sp.sympify(value)
            known[name] = sp.Lambda(sp.symbols("u v w")[: len(body.free_symbols)], body) if body.free_symbols else body
        forms = [self.forms] if isinstance(self.forms, str) else self.forms
        ranges = {name: Range(*ends) for name, ends in self.ranges.items()}
        return [Law(self.name, str(sp.sympify(form, locals=known).doit()), ranges) for form in forms]

    def table(self, noise: float, seed: int, rows: int = ROWS) -> tuple[dict[str, Array], list[str]]:
        """The columns with the targets, and the names of those."""
        generator, targets = np.random.default_rng([seed, len(self.name)]), {}
        for position, law in enumerate(self.laws):
            columns, values = law.table(seed=100 + seed, rows=rows)
            targets[f"out{position}"] = values * (1 + noise * generator.standard_normal(len(values)))
        return columns | targets, list(targets)


_X, _XY, _XYZ = (dict.fromkeys(names, (0.5, 4)) for names in ("x", "xy", "xyz"))
_XYZW = _XYZ | {"s": (0.5, 4)}

CASES = [
    Case("product and square", "f(x)*g(y) + c*z^2", {"f": "sin(1.3*u)+2", "g": "u/(0.8+u)", "c": 0.3}, _XYZ),
    Case("sum of two", "f(x) + g(y)", {"f": "3*exp(-0.7*u)", "g": "0.4*u**2"}, _XY),
    Case("sum of three", "f(x) + g(y) + h(z)", {"f": "2*log(u)", "g": "1.5*cos(2.1*u)", "h": "3/u"}, _XYZ),
    Case("product of three", "f(x)*g(y)*h(z)", {"f": "u**2/(2+u**2)", "g": "exp(-0.6*u)", "h": "1+0.5*u"}, _XYZ),
    Case("ratio", "f(x)/g(y)", {"f": "tanh(0.7*u)", "g": "1+0.3*u**3"}, _XY),
    Case("used twice", "f(x)*f(y) + c*z", {"f": "2*u*exp(-0.5*u)", "c": 0.2}, _XYZ),
    Case("difference", "z*(f(x) - f(y))", {"f": "u**3/3 - 2*u"}, _XYZ),
    Case("lattice", "f(x) + f(2*x)/2 + f(3*x)/3", {"f": "5/(1+u**2)"}, _X),
    Case("potential", "f(x) + f(y) + f(x + y)", {"f": "4*exp(-0.8*u)/u"}, _XY),
    Case("single index", "f(x + b*y)", {"f": "3/(1+0.2*u**2)", "b": 1.7}, _XY),
    Case("travelling wave", "f(x - c*t)", {"f": "2*exp(-u**2/3)", "c": 1.4}, {"x": (-2, 6), "t": (0, 3)}),
    Case("scaling collapse", "y^a*f(x/y^b)", {"f": "u/(1+u)**2", "a": 0.7, "b": 1.3}, _XY),
    Case("Bessel outside", "a*besselj(0, f(x))*y", {"f": "0.5*u**2", "a": 2.5}, _XY),
    Case("Bessel beside", "besselj(1, k*x)*f(y)", {"f": "3*exp(-0.4*u**2)", "k": 2.3}, _XY),
    Case("phase", "y*sin(f(x))", {"f": "3*sqrt(u)"}, {"x": (0.5, 9), "y": (1, 3)}),
    Case(
        "Arrhenius",
        "exp(-Ea/(8.314*T))*f(p)",
        {"f": "2e9*u/(1+0.5*u)", "Ea": 6e4},
        {"T": (300, 450), "p": (0.2, 12)},
    ),
    Case("inhibition", "V*x/(f(y) + x)", {"f": "0.6*(1+u**2/1.5)", "V": 7.0}, {"x": (0.2, 12), "y": (0, 4)}),
    Case("logistic", "1/(1 + exp(-f(x, y)))", {"f": "0.8*u*v - 3"}, {"x": (0.5, 3), "y": (0.5, 3)}),
    Case("quadrature", "sqrt(f(x)^2 + g(y)^2)", {"f": "2/u", "g": "0.7*u**1.5"}, _XY),
    Case("two and one", "f(x, y)*g(z)", {"f": "u*v/(u+v)", "g": "exp(-0.5*u)"}, _XYZ),
    Case("three arguments", "f(x, y, z) + c*sin(3*s)", {"f": "u*v**2/(1+w)", "c": 1.2}, _XYZW),
    Case("nested", "f(g(x) + y)", {"f": "u**2", "g": "2*sin(u)+3"}, _XY),
    Case("spiral", ["f(t)*cos(w*t)", "f(t)*sin(w*t)"], {"f": "3/(1+0.4*u)", "w": 1.6}, {"t": (0.2, 8)}),
    Case(
        "competing rates",
        ["f(x)/(f(x) + g(y))", "f(x) + g(y)"],
        {"f": "0.5*u**2", "g": "3*exp(-0.9*u)"},
        _XY,
    ),
    Case("error function", "a*erfc(x/f(t))", {"f": "1.8*sqrt(u)", "a": 5.0}, {"x": (0.1, 3), "t": (0.5, 6)}),
    Case("exponent", "a*x^f(y)", {"f": "2*u/(1+u)", "a": 1.5}, {"x": (0.3, 8), "y": (0.2, 5)}),
    Case(
        "decay rate",
        "A*exp(-t*f(T))",
        {"f": "4e4*exp(-3800/u)", "A": 12.0},
        {"t": (0, 4), "T": (300, 380)},
    ),
    Case("background", "a*exp(-b*x) + f(x)", {"f": "2*exp(-2*(u-5)**2)", "a": 6.0, "b": 0.35}, {"x": (0, 9)}),
    Case("resistors", "1/(1/f(x) + 1/g(y))", {"f": "1+u**2", "g": "6/sqrt(u)"}, _XY),
    Case(
        "drag",
        "rho*U^2*d^2*f(rho*U*d/mu)",
        {"f": "9.4/u + 0.16"},
        {"rho": (800, 1200), "U": (0.01, 0.3), "d": (0.001, 0.005), "mu": (0.002, 0.02)},
    ),
    Case("gamma", "gamma(x)*f(y) + g(z)", {"f": "1/(1+u**2)", "g": "0.5*log(1+u)"}, _XYZ),
    Case("integral", "y*Integral(f(q), (q, 0, x))", {"f": "3*u*exp(-u)"}, _XY),
    Case("shift in argument", "f(x - c*y) + g(y)", {"f": "1.5*sin(1.7*u)", "g": "2+u", "c": 0.6}, _XY),
    Case(
        "lens",
        "f(lam)*(1/r1 - 1/r2)",
        {"f": "0.5 + 6e-15/u**2"},
        {"lam": (2.5e-7, 8e-7), "r1": (0.05, 0.2), "r2": (-0.4, -0.1)},
    ),
    Case("mixture", "p*f(x) + (1 - p)*g(x)", {"f": "4*u/(1+u)", "g": "3*exp(-0.8*u)"}, {"p": (0, 1), "x": (0.1, 5)}),
    Case("saturated", "tanh(x*f(y))*g(z)", {"f": "0.9/u", "g": "2+u**2"}, _XYZ),
    Case("amplitude and rate", "f(x)*exp(-t*g(x))", {"f": "5*u/(2+u)", "g": "0.2*u**2"}, {"x": (0.5, 3), "t": (0, 2)}),
    Case(
        "Lorentzian", "a/((x - f(y))^2 + b^2)", {"f": "1+1.2*log(u)", "a": 2.0, "b": 0.7}, {"x": (-1, 4), "y": (0.5, 6)}
    ),
    Case("weighted sum", "x*f(z) + y*g(z) + c", {"f": "cos(1.5*u)", "g": "u**2/4", "c": 6.0}, _XYZ),
    Case("antisymmetric", "z + f(x, y) - f(y, x)/2", {"f": "u**2/v"}, _XYZ),
    Case("two pairs", "f(x, y) + g(z, s)", {"f": "2*u*exp(-0.5*v)", "g": "u/(1+v**2)"}, _XYZW),
    Case("Lambert", "LambertW(x*f(y))", {"f": "0.5*exp(0.9*u)"}, _XY),
]


def is_kept_apart(case: Case) -> bool:
    return CASES.index(case) % 3 == 2
