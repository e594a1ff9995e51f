"""A solution's derivatives, which solve the variational equations and so are held to the tolerance too."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from symnet.trained_ops.errors import UnsupportedError

from ...ir.body import items, variables
from ...ir.derivative import chain, dependents
from ...ir.graph import Node, substitute, walk
from ...ir.jacobian import jacobian
from ...ir.loops import Nodes, Tangents, is_finite
from ..in_turn import in_turn
from .features import jumps_without_events
from .guards import MOST_SWITCHES, system_of
from .integration import Solution, integrate
from .steps import any_of, operations
from .system import System

# Past this many operations for all derivatives together, they are taken one at a time, by the same code.
_MOST_TOGETHER = 6_000
_OPERATIONS_PER_STATE = 40
_MOST_CANCELLATION = 100
Direction = dict[Node, Node | None]


def _total(*terms: Node | None) -> Node | None:
    given = [term for term in terms if term]
    return given[0].graph.sum(given) if given else None


def _drift(slopes: Nodes, delay: Node | None) -> list[Node | None]:
    return [chain(slope, delay) if delay and not slope.is_number(0) else None for slope in slopes]


class _Variation(NamedTuple):
    """For each state, the leaf for its derivative, and that one's slope, first value and value after an event."""

    states: Tangents
    rhs: Tangents
    initial: Tangents
    jump: Tangents


def _jump(system: System, changes: Tangents, direction: Direction) -> list[Node | None]:
    """The event comes later by `delay`, for which time the states follow their old slopes and not their new ones."""
    delay, rates = None, system.rates(system.guards, system.rhs)
    for number, shift in enumerate(system.tangents(system.guards, None, changes, direction)):
        if shift:
            delay = (system.states[-1].call("eq", number) & shift.call("ne", 0)).select(
                -shift / rates[number], delay or 0
            )
    before = list(map(_total, changes, _drift(system.rhs, delay)))
    slopes = [
        slope if slope.is_number(0) else (system.jump[-2] > 0).select(0, slope)
        for slope in system.at(system.rhs, system.time, system.jump)
    ]
    return list(map(_total, system.tangents(system.jump, delay, before, direction), _drift(slopes, delay and -delay)))


def _variation(system: System, direction: Direction) -> _Variation:
    fixed, leaves = [None] * len(system.states), variables(system.time.graph, len(system.states))
    delay, *initial = system.tangents([system.start, *system.initial], None, fixed, direction)
    if delay and system.guards:
        delay = (system.initial[-2] > 0).select(0, delay)
    initial = list(map(_total, initial, _drift(system.at(system.rhs, system.start, system.initial), delay and -delay)))
    # Only the derivatives that can become other than 0 are states.
    changes = [first and leaf for leaf, first in zip(leaves, initial, strict=True)]
    while True:
        rhs = system.tangents(system.rhs, None, changes, direction)
        jump = _jump(system, changes, direction) if system.guards else fixed
        found = [leaf if any(own) else None for leaf, *own in zip(leaves, changes, rhs, jump, strict=True)]
        if found == changes:
            return _Variation(changes, rhs, initial, jump)
        changes = found


def _widened(system: System, variations: Sequence[_Variation]) -> tuple[System, dict[tuple[int, int], int]]:
    """One system that holds all the variations; and by variation and state, the position of each derivative in it."""
    added = [(k, i) for k, variation in enumerate(variations) for i, leaf in enumerate(variation.states) if leaf]
    settings, zero = system.settings, system.time.graph.constant(0)
    # The two states of the events stay last.
    place = len(system.states) - 2 * bool(system.guards)

    def widened(own: Sequence[Any], more: Iterable[Any]) -> tuple[Any, ...]:
        return (*own[:place], *more, *own[place:]) if own else ()

    settings = settings._replace(
        atol=widened(settings.atol, (settings.atol[i] for _, i in added)),
        origins=widened(settings.origins, (i if settings.origins[i] < 0 else settings.origins[i] for _, i in added)),
    )
    parts: dict[str, Any] = {
        name: widened(getattr(system, name), (getattr(variations[k], name)[i] or zero for k, i in added))
        for name in _Variation._fields
    }
    return replace(system, settings=settings, **parts), {pair: position for position, pair in enumerate(added, place)}


def _solved(system: System, variations: Sequence[_Variation]) -> list[Tangents]:
    """Each variation's states at the end."""
    widened, positions = _widened(system, variations)
    ends = widened.solved() if positions else []
    found = {pair: ends[position] for pair, position in positions.items()}
    return [[found.get((k, i)) for i in range(len(system.states))] for k in range(len(variations))]


def _in_turn(system: System, seeds: dict[Node, Node], count: int) -> list[Tangents]:
    """The same for the first `count` states, by a loop over the directions."""

    def row(number: Node) -> Tangents:
        pairs = enumerate(seeds.items())
        direction: Direction = {arg: number.call("eq", k).select(seed, 0) for k, (arg, seed) in pairs}
        return _solved(system, [_variation(system, direction)])[0][:count]

    return in_turn(system.time.graph, len(seeds), count, row)


def _integrated_slopes(system: System, states: Nodes) -> list[Node]:
    """The slopes at the end. In a stiff system their terms cancel and magnify the states' errors, so rows where that
    happens get them from a differential equation of their own, as the other derivatives do."""
    rows, slopes = jacobian(system.rhs, [system.states[i] for i in system.moving]), system.rhs
    graph, leaves = system.time.graph, variables(system.time.graph, len(slopes))
    terms = [graph.sum(abs(entry * state) for state, entry in row.items()) for row in rows]
    slopes, terms = (system.at(own, system.end, states) for own in (slopes, terms))
    cancels = {i: terms[i] > _MOST_CANCELLATION * abs(slopes[i]) for i, row in enumerate(rows) if row}
    if not cancels:
        return slopes
    changes = [leaf if i in system.moving else None for i, leaf in enumerate(leaves)]
    variation = _Variation(
        changes,
        system.tangents(system.rhs, graph.constant(1), changes),
        system.at(system.rhs, system.start, system.initial),
        system.jump and system.at(system.rhs, system.time, system.jump),
    )
    end = any_of(cancels.values()).select(system.end, system.start)
    (found,) = _solved(replace(system, end=end), [variation])
    return [cancels[i].select(found[i] or 0, slope) if i in cancels else slope for i, slope in enumerate(slopes)]


def _by_time(system: System, states: Nodes) -> list[Node | None]:
    # A constant slope would hide that the row has failed.
    slopes = [is_finite(states[0]).select(slope, math.nan) for slope in _integrated_slopes(system, states)]
    return [(states[-2] > 0).select(0, slope) if system.guards else slope for slope in slopes]


def _refuse_moving_jumps(system: System, arguments: Iterable[Node]) -> None:
    """Only an event gives the derivative by the time of a jump. Without it, that part would silently be missing."""
    if dependents(walk(jumps_without_events(system, system.own_rhs)), set(arguments)):
        raise UnsupportedError(
            f"ode has no derivative by the position of a jump that is inside a long Sum, or past the first "
            f"{MOST_SWITCHES} jumps. Write repeated jumps with Mod(t, period) or doses=, or keep that value constant"
        )


def solve_along(system: System, direction: Direction, count: int, delay: Node | None) -> tuple[Solution, Tangents]:
    """The first `count` states, and their derivatives in one direction, by the loops of a single system.

    `delay` is the derivative of the end. Whether the solver has succeeded is left to the caller.
    """
    _refuse_moving_jumps(system, direction)
    widened, positions = _widened(system, [_variation(system, direction)])
    solution = integrate(widened)
    changes = [solution.states[positions[0, i]] if (0, i) in positions else None for i in range(count)]
    if delay:
        states = [state for place, state in enumerate(solution.states) if place not in positions.values()]
        changes = list(map(_total, changes, (slope and chain(slope, delay) for slope in _by_time(system, states))))
    return solution._replace(states=solution.states[:count]), changes


def tangents(node: Node, directions: Sequence[Tangents]) -> list[Tangents]:
    graph, count = node.graph, node.attr.results - 1
    # Stand-ins keep equal arguments apart.
    stand_ins = variables(graph, len(node.args))
    apart = graph.rebuild(node, tuple(stand_ins))
    system = system_of(apart)
    positions = [i for i in range(1, len(node.args)) if any(direction[i] for direction in directions)]
    # A derivative times its argument has the units of the state, and so can take its tolerance.
    seeds = {stand_ins[i]: abs(stand_ins[i]).call("max", 1).call("min", 1e30).call("detach") for i in positions}
    _refuse_moving_jumps(system, seeds)
    size = operations(system.rhs) + _OPERATIONS_PER_STATE * len(system.moving) + operations(system.jump)
    if len(seeds) > 1 and size * len(seeds) > _MOST_TOGETHER:
        scaled = _in_turn(system, seeds, count)
    else:
        scaled = _solved(system, [_variation(system, {arg: seed}) for arg, seed in seeds.items()])
    columns = {
        position: [slope and slope / seed for slope in slopes[:count]]
        for position, slopes, seed in zip(positions, scaled, seeds.values(), strict=True)
    }
    if any(direction[0] for direction in directions):
        columns[0] = _by_time(system, items(apart)[:-1] if len(system.states) == count else system.solved())
    slopes = [slope for column in columns.values() for slope in column if slope]
    actual = dict(zip(slopes, substitute(slopes, dict(zip(stand_ins, node.args, strict=True))), strict=True))

    def tangent(direction: Tangents, i: int) -> Node | None:
        pairs = ((column[i], direction[position]) for position, column in columns.items())
        return _total(*(chain(actual[slope], change) for slope, change in pairs if slope and change))

    return [[*(tangent(direction, i) for i in range(count)), None] for direction in directions]
