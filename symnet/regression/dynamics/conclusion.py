"""From the end of a search to its result."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import sympy

from symnet.regression.dynamics.digits import with_rough_weights_freed, with_short_decimals
from symnet.regression.dynamics.identifiability import Caveat, caveats
from symnet.regression.dynamics.integral_form import Judged
from symnet.regression.dynamics.reading import Reading
from symnet.regression.dynamics.results import FoundSystem, Rates, SystemFront, SystemResult
from symnet.regression.dynamics.simulation import Simulation
from symnet.regression.dynamics.state_space import StateSpace, plain_table
from symnet.regression.dynamics.system_search import SystemSearch
from symnet.regression.dynamics.terms import multiplied_out
from symnet.regression.dynamics.trajectory_fit import PRECISION, Fitted, NetworkPath, fit
from symnet.regression.expression import to_expression
from symnet.regression.model import Evaluation, Node, Term, shape, total
from symnet.regression.radau import STAGES
from symnet.regression.selection import RIVAL_NATS
from symnet.regression.table import Array

_MOST_RIVALS = 3
# A larger misfit gets a remark. It does not decide the status, since the right equation can have one too.
_GOOD_MISFIT = 1.5


def expression(space: StateSpace, time: sympy.Symbol, net: Node) -> sympy.Expr:
    return to_expression(net, space.symbols(time), space.table.column_signs, exact=False)


def rates(space: StateSpace, time: sympy.Symbol, nets: Sequence[Node]) -> Rates:
    symbols, found = space.symbols(time), Rates()
    for state, (top, net) in enumerate(zip(space.tops, nets, strict=True)):
        found |= {symbols[state]: symbols[top], symbols[top]: expression(space, time, net)}
    return found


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


def _size_and_loss(system: Sequence[Judged]) -> tuple[int, float]:
    return sum(each.description.size for each in system), float(np.mean([max(each.mean_square, 0) for each in system]))


def _front(search: SystemSearch, nets: Sequence[Node]) -> tuple[list[Judged], list[list[Judged]]]:
    """The chosen system, and by size each system that leaves less unexplained than all smaller ones."""
    chosen, systems = [], [list[Judged]()]
    for state, net in enumerate(nets):
        best, *others = search.front(state, net)
        chosen.append(best)
        # One that seems shorter than the best did not bear this out when it was fitted.
        options = [best, *(each for each in others if each.length > best.length and _form(each.net) != _form(net))]
        grown = sorted(([*system, each] for system in systems for each in options), key=_size_and_loss)
        systems, least, (chosen_size, chosen_loss) = [], math.inf, _size_and_loss(chosen)
        for system in grown:
            size, loss = _size_and_loss(system)
            # The chosen system is always listed, so one that would put it out of order is not.
            if system == chosen or (
                loss < least and (size > chosen_size or (size < chosen_size and loss > chosen_loss))
            ):
                systems.append(system)
                least = loss
    return chosen, systems


def _misfits(fitted: Fitted) -> Array:
    space = fitted.path.system.space
    floors = (PRECISION * space.spreads[: space.data.states, None]) ** 2
    errors = (fitted.noise.measurement + fitted.noise.of_steps(space) / 2).mean(axis=1)
    return np.asarray(np.sqrt(errors / (space.smoothed.noise[: space.data.states] ** 2 + floors).mean(axis=1)))


def _verdict(search: SystemSearch, misfits: Array, found: list[Caveat]) -> tuple[str, list[str]]:
    """The status, and the sentences that explain it."""
    names, doubtful = [symbol.name for symbol in search.space.data.symbols], search.doubtful
    denials = [caveat.sentence for caveat in found if caveat.denies_consistency]
    if doubtful:
        return "approximate", [f"only approximate for {', '.join(names[state] for state in doubtful)}", *denials]
    if denials:
        return "approximate", ["only approximate, although the solutions follow the trajectories", *denials]
    return "consistent", [
        "consistent with the trajectories, within their noise and sampling",
        *(
            f"The misfit of {names[state]} is {misfits[state]:.2f}, but no pattern was found in its residuals"
            for state in np.flatnonzero(misfits > _GOOD_MISFIT)
        ),
        *(caveat.sentence for caveat in found),
    ]


def conclude(
    search: SystemSearch, reading: Reading, evaluations: int, stopped: str, *, is_order_given: bool
) -> SystemResult:
    space, fitted, time = search.space, with_rough_weights_freed(search.fitted), reading.schema.symbols[0]
    symbols, measured = space.symbols(time), space.data.symbols[: space.data.states]
    path = with_short_decimals(fitted)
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
        nats = sum(each.length - best.length for each, best in zip(system, chosen, strict=True))
        return rates(space, time, [each.net for each in system]), *_size_and_loss(system), nats

    rivals = {
        symbols[top]: [expression(space, time, net) for net in _rivals(search, state)]
        for state, top in enumerate(space.tops)
    }
    misfits = _misfits(fitted)
    status, sentences = _verdict(search, misfits, caveats(fitted, is_order_given=is_order_given))
    sentences += ["Other equations explain them as well"] * any(rivals.values())
    sentences += ["The search was interrupted"] * (stopped == "interrupted")
    return SystemResult(
        *fields(chosen),
        front=SystemFront(FoundSystem(*fields(system), _simulation=simulation) for system in systems),
        status=status,
        message=". ".join([*reading.notes, *sentences]),
        noise=dict(zip(measured, np.sqrt(np.median(fitted.noise.measurement, axis=1)).tolist(), strict=True)),
        misfit=dict(zip(measured, misfits.tolist(), strict=True)),
        rivals=rivals,
        evaluations=evaluations,
        stopped=stopped,
        _simulation=simulation,
    )
