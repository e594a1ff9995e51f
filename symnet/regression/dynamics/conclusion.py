"""From the end of a search to its result."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import sympy

from symnet.regression.dynamics.integral_form import Judged
from symnet.regression.dynamics.reading import Reading
from symnet.regression.dynamics.results import FoundSystem, Rates, SystemFront, SystemResult
from symnet.regression.dynamics.simulation import Simulation
from symnet.regression.dynamics.state_space import StateSpace, plain_table
from symnet.regression.dynamics.system_search import SystemSearch
from symnet.regression.dynamics.terms import multiplied_out
from symnet.regression.dynamics.trajectory_fit import PRECISION, Fitted, NetworkPath, fit
from symnet.regression.expression import to_expression
from symnet.regression.model import Evaluation, Node, nodes, shape
from symnet.regression.radau import STAGES
from symnet.regression.selection import RIVAL_NATS

_MOST_RIVALS, _MOST_DIGITS = 3, 4
# A weight with a larger relative error is left as it was estimated.
_ROUGH = 0.02


def expression(space: StateSpace, time: sympy.Symbol, net: Node) -> sympy.Expr:
    return to_expression(net, space.symbols(time), space.table.column_signs, exact=False)


def rates(space: StateSpace, time: sympy.Symbol, nets: Sequence[Node]) -> Rates:
    symbols, found = space.symbols(time), Rates()
    for state, (top, net) in enumerate(zip(space.tops, nets, strict=True)):
        found |= {symbols[state]: symbols[top], symbols[top]: expression(space, time, net)}
    return found


def _decimal(value: float, error: float) -> tuple[float, float]:
    """The most probable short decimal near an estimate, and the logarithm of its odds against any other number."""
    options = []
    for digits in range(1, _MOST_DIGITS + 1):
        near, spacing = float(f"{value:.{digits}g}"), 10.0 ** (math.floor(math.log10(abs(value))) + 1 - digits)
        options.append((math.log(spacing / error / math.sqrt(2 * math.pi)) - ((near - value) / error) ** 2 / 2, near))
    return max(options)[::-1]


def _rounded(fitted: Fitted) -> NetworkPath:
    """The weights without the digits that the data do not support. Each rounding moves the others to make up for it."""
    fitted = replace(fitted, path=fitted.path.with_nets([*map(multiplied_out, fitted.path.nets)]))
    path, jacobian = fitted.path, fitted.linear.jacobian
    normal = jacobian @ jacobian.T
    if not np.isfinite(normal).all():
        return path
    covariance = np.linalg.inv(normal + np.diag(1e-12 * normal.diagonal() + 1e-6))
    places = [(nodes(own.built(own.numbers)[-1])[n].terms[t], f) for own in path.system.fits for n, t, f in own.free]
    # A weight is a multiple of its start, unless its term has a trained exponent.
    weights = {
        k: term.weight for k, (term, f) in enumerate(places) if term.weight and not any(x.free for x in term.factors)
    }
    numbers = path.numbers.copy()
    while weights := {k: weight for k, weight in weights.items() if 0 < covariance[k, k] < (_ROUGH * numbers[k]) ** 2}:
        options = {k: _decimal(w * numbers[k], abs(w) * math.sqrt(covariance[k, k])) for k, w in weights.items()}
        k = max(options, key=lambda k: options[k][1])
        if options[k][1] < 0:
            break
        effect = covariance[k] / covariance[k, k]
        numbers += effect * (options[k][0] / weights.pop(k) - numbers[k])
        covariance = covariance - np.outer(effect, covariance[k])
    return replace(path, numbers=numbers)


def _initial_values(path: NetworkPath, fitted: Fitted) -> np.ndarray:
    """Those from which a solution of the equations, as they stand, follows the measurements best."""
    found = fit(replace(path, free=path.free[:0]), fitted.noise, tight=bool((fitted.freedom > 0.3).any())) or fitted
    return np.asarray(found.path.states[STAGES * np.flatnonzero(~path.mesh.goes_on) + STAGES - 1])


def _rivals(search: SystemSearch, state: int) -> list[Node]:
    """Those nearly as short as the best that differ from it away from the trajectories."""
    columns = search.space.table.columns
    table = plain_table(np.random.default_rng(0).permuted(columns, axis=1) * np.linspace(0.5, 2, columns.shape[1]))
    best = search.fitted.path.nets[state]
    kept = {best: Evaluation(best, table).value}
    for length, net in search.runners_up(state):
        values = Evaluation(net, table).value
        is_new = all(np.mean(abs(values - known) > 0.05 * np.nanmedian(abs(known))) > 0.05 for known in kept.values())
        if length < RIVAL_NATS and is_new:
            kept[net] = values
    return list(kept)[1 : 1 + _MOST_RIVALS]


def _size(system: Sequence[Judged]) -> int:
    return sum(each.description.size for each in system)


def _front(search: SystemSearch, nets: Sequence[Node]) -> tuple[list[Judged], list[list[Judged]]]:
    """The chosen system, and by size each system that leaves less unexplained than all smaller ones."""
    chosen, systems = [], [list[Judged]()]
    for state, net in enumerate(nets):
        best, *others = search.front(state, net)
        chosen.append(best)
        # One that seems shorter than the best did not bear this out when it was fitted.
        options = [best, *(each for each in others if each.length > best.length and shape(each.net) != shape(net))]
        grown = [[*system, each] for system in systems for each in options]
        systems, least = [], math.inf
        for nats, system in sorted(
            ((sum(each.error_nats for each in system), system) for system in grown),
            key=lambda pair: (_size(pair[1]), pair[0]),
        ):
            if system == chosen or (nats < least and _size(system) != _size(chosen)):
                systems.append(system)
                least = min(least, nats)
    return chosen, systems


def _message(search: SystemSearch, reading: Reading, has_rivals: bool, stopped: str) -> str:
    space = search.space
    names = [space.data.symbols[state].name for state in search.doubtful]
    verdict = "consistent with the trajectories, within their noise and sampling"
    sentences = [*reading.notes, f"only approximate for {', '.join(names)}" if names else verdict]
    sentences += ["Other equations explain them as well"] * has_rivals
    return ". ".join(sentences + ["The search was interrupted"] * (stopped == "interrupted"))


def conclude(search: SystemSearch, reading: Reading, evaluations: int, stopped: str) -> SystemResult:
    space, fitted, time = search.space, search.fitted, reading.schema.symbols[0]
    symbols, measured = space.symbols(time), space.data.symbols[: space.data.states]
    path = _rounded(fitted)
    simulation = Simulation(
        schema=reading.schema,
        orders=dict(zip(measured, space.orders, strict=True)),
        states=symbols[: space.size],
        starts=space.data.times[np.unique(space.data.first)],
        initial=_initial_values(path, fitted),
        tables=reading.tables,
    )
    chosen, systems = _front(search, path.nets)

    def fields(system: list[Judged]) -> tuple[Rates, int, float, float]:
        loss = float(np.mean([max(each.mean_square, 0) for each in system]))
        nats = sum(each.length - best.length for each, best in zip(system, chosen, strict=True))
        return rates(space, time, [each.net for each in system]), _size(system), loss, nats

    rivals = {
        symbols[top]: [expression(space, time, net) for net in _rivals(search, state)]
        for state, top in enumerate(space.tops)
    }
    floors = (PRECISION * space.spreads[: len(measured), None]) ** 2
    errors = (fitted.noise.measurement + fitted.noise.of_steps(space) / 2).mean(axis=1)
    misfits = np.sqrt(errors / (space.smoothed.noise[: len(measured)] ** 2 + floors).mean(axis=1))
    return SystemResult(
        *fields(chosen),
        front=SystemFront(FoundSystem(*fields(system), _simulation=simulation) for system in systems),
        status="approximate" if search.doubtful else "consistent",
        message=_message(search, reading, any(rivals.values()), stopped),
        noise=dict(zip(measured, np.sqrt(np.median(fitted.noise.measurement, axis=1)).tolist(), strict=True)),
        misfit=dict(zip(measured, misfits.tolist(), strict=True)),
        rivals=rivals,
        evaluations=evaluations,
        stopped=stopped,
        _simulation=simulation,
    )
