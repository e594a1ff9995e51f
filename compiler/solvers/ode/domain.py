"""Solutions that come to rest at the edge of their equations' domain, as the level of a tank with h' = -sqrt(h) does.

A step that reaches such an edge passes it by up to its error. So a root counts as 0 where its base is negative by
no more than that. Beyond, it is NaN as ever, and a solution that really leaves the reals still fails.
"""

from collections.abc import Iterator

from ...ir.derivative import dependents
from ...ir.graph import Node, walk
from ...ir.loops import Nodes
from .error_bounds import error_bounds, is_opaque
from .system import System
from .tolerances import epsilon, relative_tolerance

# How many tolerances a state may pass the edge by.
_TOLERANCES = 10
# A state that falls to 0 keeps its relative tolerance, and passes 0 by less than this many roundings of its start.
_ROUNDINGS = 256


def _powers(node: Node) -> Iterator[tuple[Node, Node]]:
    """The bases and exponents in `node` of the powers that may be 0 at 0 and have no real value below it."""
    if node.op == "product":
        for base, exponent in zip(node.args, node.attr, strict=True):
            if exponent > 0 and exponent % 1:
                yield base, node.graph.constant(exponent)
    elif node.op == "pow":
        yield node.args[0], node.args[1]


def _is_root(exponent: Node) -> Node:
    return (exponent > 0) & exponent.call("floor").call("ne", exponent)


def _margin(system: System, base: Node) -> Node:
    """How far below 0 the states' errors can take `base`."""
    eps, rtol, errors = epsilon(base.graph), relative_tolerance(system), {}
    for i in system.moving:
        state, size = system.states[i], abs(system.initial[i])
        floor = (_ROUNDINGS * eps) * size.call("eq", 0).select(1, size)
        if system.effort:
            floor = floor + _TOLERANCES * system.effort.floor * size
        errors[state] = _TOLERANCES * (rtol * abs(state) + max(system.settings.atol[i], 0)) + floor
    return error_bounds([base], errors, eps)[0].call("detach")


def _is_at_edge(system: System, base: Node, exponent: Node) -> Node:
    # Detached, so that this is not taken for a jump in the equations.
    value = base.call("detach")
    return (value <= 0) & (value >= -_margin(system, base)) & _is_root(exponent.call("detach"))


def with_roots_extended(system: System) -> System:
    """The same system, with each root of the states 0 just below the edge of its domain."""
    order = walk(system.rhs)
    varying = dependents(order, {system.states[i] for i in system.moving})
    hidden = dependents(order, set(filter(is_opaque, order)))

    def rule(node: Node, rebuilt: Node, new: dict[Node, Node]) -> Node:
        for base, exponent in _powers(node):
            if base in varying and base not in hidden:
                rebuilt = _is_at_edge(system, new[base], new.get(exponent, exponent)).select(0, rebuilt)
        return rebuilt

    return system.with_rhs_rewritten(rule)


def kept_in_domain(system: System, states: Nodes) -> list[Node]:
    """`states`, with 0 for any that is itself the base of a root and has passed 0 by its error."""
    kept = dict(zip(system.states, system.states, strict=True))
    for node in walk(system.rhs):
        for base, exponent in _powers(node):
            if base in kept:
                kept[base] = _is_at_edge(system, base, exponent).select(0, kept[base])
    return system.at(list(kept.values()), system.end, states)
