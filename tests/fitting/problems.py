"""Models and hard starts in the shapes of NIST's nonlinear regression sets, with data generated here."""

from typing import NamedTuple

import numpy as np
import sympy as sp


class Problem(NamedTuple):
    text: str
    truth: tuple
    start: tuple
    x: np.ndarray
    noise: float

    @property
    def names(self):
        return [f"b{i + 1}" for i in range(len(self.truth))]

    def function(self):
        return sp.lambdify(["x", *self.names], sp.sympify(self.text))

    def sample(self, seed):
        return self.function()(self.x, *self.truth) + self.noise * np.random.default_rng(seed).normal(size=len(self.x))


def _waves(*periods):
    return "+".join(f"b{c}*cos(2*pi*x/{p})+b{c + 1}*sin(2*pi*x/{p})" for c, p in periods)


PROBLEMS = {
    "saturation": Problem("b1*(1-exp(-b2*x))", (213.8, 0.547), (1, 1), np.array([1.0, 2, 3, 5, 7, 10]), 10),
    "thermistor": Problem("b1*exp(b2/(x+b3))", (5.6e-3, 6181, 345.2), (2, 4e5, 2.5e4), np.arange(50.0, 126, 5), 2.6),
    "two decays": Problem(
        "b1+b2*exp(-x*b4)+b3*exp(-x*b5)",
        (0.3754, 1.936, -1.465, 0.01287, 0.02212),
        (50, 150, -100, 1, 2),
        np.arange(0.0, 321, 10),
        1.4e-3,
    ),
    "three decays": Problem(
        "b1*exp(-b2*x)+b3*exp(-b4*x)+b5*exp(-b6*x)",
        (0.0951, 1, 0.8607, 3, 1.5576, 5),
        (1.2, 0.3, 5.6, 5.5, 6.5, 7.6),
        np.arange(24) * 0.05,
        1e-6,
    ),
    "shifted power": Problem(
        "b1*(b2+x)**(-1/b3)", (-2523.5, 46.74, 0.9322), (-2000, 50, 0.8), np.linspace(7.4, 13, 154), 1.9e-3
    ),
    "narrow peak": Problem(
        "b1/b2*exp(-((x-b3)/b2)**2/2)",
        (1.554, 4.089, 451.5),
        (1, 10, 500),
        np.r_[400:436:5, 436.5:464:1.5, 465:501:5],
        2e-3,
    ),
    "growth": Problem(
        "b1/(1+exp(b2-b3*x))**(1/b4)", (699.6, 5.277, 0.7596, 1.279), (100, 10, 1, 1), np.arange(1.0, 16), 15
    ),
    "logistic": Problem("b1/(1+exp(b2-b3*x))", (72.46, 2.618, 0.06736), (100, 1, 0.1), np.linspace(9, 79, 9), 1.2),
    "cubic ratio": Problem(
        "(b1+b2*x+b3*x**2+b4*x**3)/(1+b5*x+b6*x**2+b7*x**3)",
        (1.0776, -0.12269, 4.0864e-3, -1.4263e-6, -5.761e-3, 2.4054e-4, -1.2314e-7),
        (10, -1, 0.05, -1e-5, -0.05, 1e-3, -1e-6),
        np.geomspace(14, 850, 236),
        0.08,
    ),
    "cycles": Problem(
        "b1+" + _waves((2, 12), (5, "b4"), (8, "b7")),
        (10.51, 3.076, 0.533, 44.31, -1.623, 0.526, 26.89, 0.212, 1.497),
        (11, 3, 0.5, 40, -0.7, -1.3, 25, -0.3, 1.4),
        np.arange(1.0, 169),
        1.0,
    ),
    "two peaks": Problem(
        "b1*exp(-b2*x)+b3*exp(-(x-b4)**2/b5**2)+b6*exp(-(x-b7)**2/b8**2)",
        (98.9, 0.0109, 100.7, 111.6, 23.3, 73.7, 147.8, 19.7),
        (94.9, 0.009, 90.1, 113, 20, 73.8, 140, 20),
        np.arange(1.0, 251),
        2.3,
    ),
    "arctangent": Problem(
        "b1-b2*x-atan(b3/(x-b4))/pi",
        (0.202, -6.195e-6, 1204.5, -181.3),
        (0.1, -1e-5, 1000, -100),
        np.linspace(-4870, -460, 25),
        4.9e-3,
    ),
}
