"""Whether the trajectories can tell the equations from others, however well these fit."""

import math
from typing import NamedTuple

import numpy as np
import scipy.optimize

from symnet.regression.dynamics.state_space import StateSpace, velocity_of
from symnet.regression.dynamics.trajectory_fit import Fitted
from symnet.regression.model import Evaluation, Node, Term, columns_of, nodes, power, total
from symnet.regression.table import Array
from symnet.statistics.periodogram import periodogram

# The measurements tell two curves apart if these differ by a larger chi-square.
_CHI_SQUARE = 25
# An input's noise is only estimated from its roughness, so it gets a margin.
_MARGIN = 1.5
# As shares of a column's spread. Less may be an error of the mesh, and more is no noise but a signal that jumps about.
_LEAST_TOLERANCE, _MOST_TOLERANCE = 1e-4, 0.2
_MOST_HARMONICS = 12


class Caveat(NamedTuple):
    sentence: str
    # Otherwise it is only a remark.
    denies_consistency: bool = False


class _Column(NamedTuple):
    """Its `values` at the rows, in units of the error that the noise may hide."""

    name: str
    values: Array


def _scaled(name: str, values: Array, share: float) -> list[_Column]:
    """Nothing if the column is constant."""
    if not np.ptp(values) > 1e-9 * abs(values).max():
        return []
    tolerance = np.clip(share, _LEAST_TOLERANCE, _MOST_TOLERANCE) * values.std()
    return [_Column(name, (values - values.mean()) / tolerance)]


def _states(fitted: Fitted, space: StateSpace) -> list[_Column]:
    """The fitted states and velocities. A velocity is known about as well as its position."""
    values, symbols = fitted.path.at_rows, space.data.symbols[: space.data.states]
    variances = np.median(fitted.noise.measurement, axis=1) * _CHI_SQUARE / np.bincount(space.measured_states)
    shares = np.sqrt(variances) / values[: len(symbols)].std(axis=1)
    symbols += [velocity_of(symbols[state]) for state in space.positions]
    shares = np.append(shares, shares[space.positions])
    return [each for k, symbol in enumerate(symbols) for each in _scaled(symbol.name, values[k], shares[k])]


def _inputs(space: StateSpace) -> list[_Column]:
    data, found = space.data, []
    for k in range(data.states, len(data.columns)):
        values = np.where(np.isnan(data.columns[k]), space.smoothed.values[k], data.columns[k])
        noise = np.sqrt(np.mean(space.smoothed.noise[k] ** 2))
        found += _scaled(data.symbols[k].name, values, _MARGIN * noise / values.std())
    return found


def _waves(fitted: Fitted, space: StateSpace) -> list[_Column]:
    """The sine and the cosine of each wave in the equations, since the phase of a forcing is not known."""
    waves = [
        total(Term(1.0, (power(Node(function, node.terms)),)))
        for net in fitted.path.nets
        for node in nodes(net)
        if node.function in ("sin", "cos") and columns_of(node) == {space.clock}
        for function in ("sin", "cos")
    ]
    return [each for wave in waves for each in _scaled("the forcing", Evaluation(wave, space.table).value, 0.0)]


def _relations(columns: list[_Column]) -> int:
    """How many linear relations hold among the columns and a constant."""
    if not columns:
        return 0
    values = np.array([column.values for column in columns])
    return int((np.linalg.svd(values, compute_uv=False) < math.sqrt(values.shape[1])).sum())


def _dependence(columns: list[_Column]) -> str:
    count = _relations(columns)
    names = [each.name for k, each in enumerate(columns) if _relations(columns[:k] + columns[k + 1 :]) < count]
    *others, last = dict.fromkeys(names if len(set(names)) > 1 else [each.name for each in columns])
    return f"{', '.join(others)} and {last} are linearly dependent along the trajectories"


def _periodic_error(frequency: float, times: Array, values: Array, harmonics: int) -> float:
    """The largest mean square that a Fourier series leaves of any column."""
    angles = np.outer(frequency * (times - times[0]), np.arange(harmonics + 1))
    design = np.hstack([np.cos(angles), np.sin(angles[:, 1:])])
    return float(((values.T - design @ np.linalg.lstsq(design, values.T)[0]) ** 2).mean(axis=0).max())


def _is_steady(space: StateSpace, sinusoids: list[_Column], periodic: list[_Column]) -> bool:
    """Whether, in every trajectory, the `sinusoids` have one frequency and the `periodic` columns repeat with it."""
    frequencies = []
    for run in space.data.runs:
        times, waves = space.data.times[run], np.array([each.values[run] for each in sinusoids])
        grid, powers = periodogram(times, waves[0])
        peak = grid[powers.argmax()]
        # Over less than two periods, nearly any curve is a Fourier series.
        harmonics = min(len(times) // 8, _MOST_HARMONICS) if peak * np.ptp(times) > 4 * math.pi else 1
        parts = [(waves, 1), *((each.values[None, run], harmonics) for each in periodic)]
        best = scipy.optimize.minimize_scalar(
            lambda shift, peak, times, parts: max(_periodic_error(peak + shift, times, *part) for part in parts),
            bounds=np.array([-1, 1]) * 2 / np.ptp(times),
            args=(peak, times, parts),
            options={"xatol": 1e-6 / np.ptp(times)},
        )
        if not best.fun < 1 or (peak + best.x) * np.ptp(times) < 2 * math.pi:
            return False
        frequencies.append(peak + best.x)
    return bool(np.ptp(frequencies) < 0.01 * np.mean(frequencies))


def caveats(fitted: Fitted, *, is_order_given: bool) -> list[Caveat]:
    """What the trajectories leave open. The search does not read these, so they change no equation."""
    space = fitted.path.system.space
    states, inputs, waves = _states(fitted, space), _inputs(space), _waves(fitted, space)
    if not states or not all(np.isfinite(each.values).all() for each in (*states, *inputs, *waves)):
        return []
    drives, verdict = [*inputs, *waves], "The data cannot identify the equations, since"
    remedy = "Record the transient, or trajectories with other drives, such as other frequencies"
    # The gain and the phase of a measured sinusoid do fix an equation that is known to be of first order.
    suspects = waves if is_order_given and not space.positions else drives
    if any(_is_steady(space, [drive], states) for drive in suspects):
        return [Caveat(f"{verdict} they show only the steady response to a drive of one frequency. {remedy}", True)]
    if _relations([*states, *drives]) > _relations(states) + _relations(drives):
        return [Caveat(f"{verdict} {_dependence([*states, *drives])}. {remedy}", True)]
    found = [
        Caveat(f"Since {_dependence(columns)}, the equations are untested where that relation does not hold")
        for columns in (states, inputs)
        if _relations(columns)
    ]
    if not drives and _is_steady(space, states, []):
        found.append(Caveat("The data are a steady sinusoid, which a damped system with a drive would also give"))
    return found
