"""Two exact rewritings of a problem, each of which keeps digits that the form as written would lose."""

import math
from dataclasses import replace
from fractions import Fraction

import sympy

from ...ir.body import variables
from ...ir.derivative import dependents, differentiate
from ...ir.graph import Node, substitute, walk
from .system import DEFAULT_ATOL, Dose, Equations, Event, System
from .underflow import vanishes_with

# A factor whose logarithm is larger than this in size is moved into the exponential beside it.
_LARGE_LOGARITHM = 50


def _large_number(node: Node) -> sympy.Expr | None:
    is_number = node.op == "number" or (node.op == "constant" and 0 < abs(node.attr) < math.inf)
    if not is_number:
        return None
    value = sympy.Rational(node.attr) if isinstance(node.attr, int | Fraction) else sympy.N(node.attr)
    return value if value.is_real and abs(sympy.log(abs(sympy.N(value)))) > _LARGE_LOGARITHM else None


def _with_factor_in_exponent(product: Node) -> Node:
    factors, powers = list(product.args), product.attr
    exponentials = [i for i, factor in enumerate(factors) if factor.op == "exp" and powers[i] == 1]
    for i, factor in enumerate(product.args if exponentials else ()):
        if powers[i] == 1 and (value := _large_number(factor)) is not None:
            logarithm = float(sympy.log(abs(sympy.N(value, 30))))
            factors[exponentials[0]] = (factors[exponentials[0]].args[0] + logarithm).call("exp")
            factors[i] = product.graph.constant(1 if value > 0 else -1)
    return product.graph.product(factors, powers)


def with_exponents_joined(system: System) -> System:
    """SymPy turns exp(-(t - 100)/0.1) into 2e434 exp(-10 t). This undoes that, so that both stay in range."""

    def rule(node: Node, rebuilt: Node, _: object) -> Node:
        has_exponential = node.op == "product" and any(arg.op == "exp" for arg in node.args)
        return _with_factor_in_exponent(rebuilt) if has_exponential else rebuilt

    return system.with_rhs_rewritten(rule)


def _distances(system: System, position: int) -> list[tuple[Node, Node]]:
    """The factors of a state's slope that are linear in that state alone, such as 1 - x, each with its derivative.

    There are none if the slope depends on nothing else, since the state then never turns back.
    """
    state, slope = system.states[position], system.rhs[position]
    order = walk([slope])
    others = {system.time, *system.states} - {state}
    if others.isdisjoint(order):
        return []
    by_state, by_others = dependents(order, {state}), dependents(order, others)
    found = []
    for node in order:
        if node.op == "sum" and len(node.args) > 1 and node in by_state and node not in by_others:
            parts = [part for part in walk([node]) if part in by_state and part is not state]
            if all(part.op in ("sum", "product") for part in parts) and vanishes_with(slope, node):
                (derivative,) = differentiate([node], state)
                if derivative and state not in walk([derivative]):
                    found.append((node, derivative))
    return found


def with_distances_as_states(system: System, equations: Equations) -> tuple[System, Equations]:
    """Adds a state for the distance to an equilibrium that another state can come very close to and leave again.

    In x' = r(t) x (1 - x), the float x cannot hold a distance of 1e-20 from 1. A state for 1 - x can.
    """
    settings, rhs, initial = system.settings, list(system.rhs), list(system.initial)
    events, doses, states = list(equations.events), list(equations.doses), list(system.states)
    for i in (i for i in system.moving if settings.atol[i] == DEFAULT_ATOL):
        state = system.states[i]
        for distance, derivative in _distances(system, i)[:1]:
            (added,) = variables(state.graph, 1)
            (rhs[i],) = substitute([rhs[i]], {distance: added})
            states.append(added)
            rhs.append(derivative * rhs[i])
            initial += substitute([distance], {state: initial[i]})
            for j, (kind, gap, after) in enumerate(events):
                if after:
                    new = added if after[i] is state else substitute([distance], {state: after[i]})[0]
                    events[j] = Event(kind, gap, [*after, new])
            doses = [
                Dose(times, [*own, own[i] if own[i].is_number(0) else derivative * own[i]]) for times, own in doses
            ]
    count = len(states) - len(system.states)
    settings = settings._replace(atol=settings.atol + (DEFAULT_ATOL,) * count, origins=settings.origins + (-1,) * count)
    return replace(system, states=states, rhs=rhs, initial=initial, settings=settings), Equations(rhs, events, doses)
