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
from symnet.regression.model import FREE, Evaluation, Node, Term, nodes, shape, total
from symnet.regression.radau import STAGES
from symnet.regression.selection import RIVAL_NATS
from symnet.regression.table import Array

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


def _with_nets(fitted: Fitted, nets: Sequence[Node]) -> Fitted:
    return replace(fitted, path=fitted.path.with_nets(nets))


def _covariance(fitted: Fitted) -> Array:
    """Of the numbers. Each weight is a multiple of the one that its path was made with."""
    normal = np.nan_to_num(fitted.linear.jacobian @ fitted.linear.jacobian.T, posinf=0, neginf=0)
    return np.asarray(np.linalg.inv(normal + np.diag(1e-12 * normal.diagonal() + 1e-6)))


def _terms_of_numbers(path: NetworkPath) -> list[Term]:
    """For each number, the term that holds it."""
    return [own.built(own.numbers)[n].terms[t] for own in path.system.fits for n, t, _ in own.free]


def _unrounded(fitted: Fitted) -> Fitted:
    """Multiplied out, and with an estimate in the place of each simple weight that the data fix only roughly.

    A rate of 0.9 ± 0.1 per year must not be shown as exactly 1.
    """
    nets = [multiplied_out(net) for net in fitted.path.nets]
    freed = _with_nets(fitted, [total(*(term._replace(mode=FREE) for term in net.terms)) for net in nets])
    errors, ends = np.sqrt(abs(_covariance(freed).diagonal())), freed.path.system.ends
    changed = []
    for net, own, end in zip(nets, freed.path.system.fits, ends, strict=True):
        by_place, root = dict(zip(own.free, errors[end - len(own.free) : end], strict=True)), len(nodes(net)) - 1
        is_rough = [bool(term.weight) and by_place[root, k, None] > 2 * _ROUGH for k, term in enumerate(net.terms)]
        changed.append(
            total(
                *(term._replace(mode=term.mode | FREE * rough) for term, rough in zip(net.terms, is_rough, strict=True))
            )
        )
    found = (
        None if changed == nets else fit(fitted.path.with_nets(changed), fitted.noise, tight=not fitted.has_model_error)
    )
    return found if found and found.has_converged else _with_nets(fitted, nets)


def _rounded(fitted: Fitted) -> NetworkPath:
    """The weights without the digits that the data do not support. Each rounding moves the others to make up for it."""
    fitted = _with_nets(fitted, fitted.path.nets)
    path, covariance = fitted.path, _covariance(fitted)
    # A term with a trained exponent has no weight that stays put.
    weights = {
        k: term.weight
        for k, term in enumerate(_terms_of_numbers(path))
        if term.weight and not any(f.free for f in term.factors)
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


def _initial_values(path: NetworkPath, fitted: Fitted) -> Array:
    """Those from which a solution of the equations, as they stand, follows the measurements best."""
    found = fit(replace(path, free=path.free[:0]), fitted.noise, tight=fitted.has_model_error) or fitted
    return np.asarray(found.path.states[STAGES * np.flatnonzero(~path.mesh.goes_on) + STAGES - 1])


def _form(net: Node) -> set[object]:
    """Its terms, whatever their weights."""
    return {shape(total(Term(1.0, term.factors))) for term in multiplied_out(net).terms}


def _rivals(search: SystemSearch, state: int) -> list[Node]:
    """Those nearly as short as the best that differ from it away from the trajectories."""
    columns = search.space.table.columns
    table = plain_table(np.random.default_rng(0).permuted(columns, axis=1) * np.linspace(0.5, 2, columns.shape[1]))
    best = search.fitted.path.nets[state]
    kept = {best: Evaluation(best, table).value}
    for length, net in search.runners_up(state):
        values = Evaluation(net, table).value
        is_new = all(np.mean(abs(values - known) > 0.05 * np.nanmedian(abs(known))) > 0.05 for known in kept.values())
        if length < RIVAL_NATS and is_new and _form(net) not in map(_form, kept):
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
        options = [best, *(each for each in others if each.length > best.length and _form(each.net) != _form(net))]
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
    space, fitted, time = search.space, _unrounded(search.fitted), reading.schema.symbols[0]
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
