"""The methods' coefficients. Each row has an entry for each earlier stage."""

import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

Rows: TypeAlias = Sequence[Sequence[float]]


class RungeKutta(NamedTuple):
    """An explicit method whose last stage is the slope at the step's end, at the same time as the one before it."""

    nodes: Sequence[float]
    matrix: Rows
    # The weights of the two estimates that make up the error, which falls with this power of the step.
    errors: Rows
    error_order: int


class Rosenbrock(NamedTuple):
    """A stiffly accurate method, in the variables of Hairer and Wanner's Solving ODEs II, (IV.7.25).

    The last stage is both the error and what the solution adds to that stage's point.
    """

    gamma: float
    nodes: Sequence[float]
    matrix: Rows
    coupling: Rows
    time_weights: Sequence[float]
    error_order: int


@functools.cache
def dop853() -> RungeKutta:
    """Dormand and Prince's method of order 8, with Hairer and Wanner's error estimate, as SciPy holds it."""
    from scipy.integrate import DOP853

    rows = [row[:stage] for stage, row in enumerate(DOP853.A.tolist())]
    return RungeKutta(
        [*DOP853.C.tolist(), 1.0], [*rows, DOP853.B.tolist()], [DOP853.E5.tolist(), DOP853.E3.tolist()], 8
    )


_FINAL = (-7.502846399306121, 2.561846144803919, -11.627539656261098, -0.18268767659942256, 0.030198172008377946)

# Gerd Steinebach's Rodas5P (2023), of order 5, with the values published in OrdinaryDiffEq.jl.
# fmt: off
RODAS5P = Rosenbrock(
    gamma=0.21193756319429014,
    nodes=(0, 0.6358126895828704, 0.4095798393397535, 0.9769306725060716, 0.4288403609558664, 1, 1, 1),
    matrix=(
        (),
        (3,),
        (2.849394379747939, 0.45842242204463923),
        (-6.954028509809101, 2.489845061869568, -10.358996098473584),
        (2.8029986275628964, 0.5072464736228206, -0.3988312541770524, -0.04721187230404641),
        _FINAL,
        (*_FINAL, 1),
        (*_FINAL, 1, 1),
    ),
    coupling=(
        (),
        (-14.155112264123755,),
        (-17.97296035885952, -2.859693295451294),
        (147.12150275711716, -1.41221402718213, 71.68940251302358),
        (165.43517024871676, -0.4592823456491126, 42.90938336958603, -5.961986721573306),
        (24.854864614690072, -3.0009227002832186, 47.4931110020768, 5.5814197821558125, -0.6610691825249471),
        (30.91273214028599, -3.1208243349937974, 77.79954646070892, 34.28646028294783, -19.097331116725623,
         -28.087943162872662),
        (37.80277123390563, -3.2571969029072276, 112.26918849496327, 66.9347231244047, -40.06618937091002,
         -54.66780262877968, -9.48861652309627),
    ),
    time_weights=(
        0.21193756319429014, -0.42387512638858027, -0.3384627126235924, 1.8046452872882734, 2.325825639765069, 0, 0, 0
    ),
    error_order=5,
)
# fmt: on
