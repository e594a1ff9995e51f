"""Limits on the step that come from the formula, so that no pulse, knot or crossing falls between its stages.

An error estimate sees only the points at which the equations were evaluated. But every sharp feature of a formula
lies where some part of it, here called a level, takes a known value: the argument of `exp` nears 0, a denominator
has a minimum, a table's argument passes a knot. A level is smooth where the feature is not, so its values and
derivatives at the two ends of a step say whether the step has come near the feature. The levels inside a level are
followed in the same way, which makes that estimate hold for any nesting.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...ir.body import variables
from ...ir.derivative import dependents
from ...ir.graph import Node, substitute, walk
from ...ir.loops import Nodes, increment, is_finite, reduce_range
from ...ir.record import OPERATORS
from ...operators.interpolation import Spline, cell_of, knots_around
from ..breakpoints import STEPPED
from ..problem import body_at, operands_of
from ..series import index_range
from .error_bounds import error_bounds, is_opaque
from .steps import largest, least
from .system import System
from .tolerances import epsilon

# Most of the jumps among these are events already. Those in a long Sum, or past `MOST_SWITCHES`, are not.
_BREAKS_AT_ZERO, _BREAKS_WHERE_EQUAL = ("abs", "sign", "heaviside"), ("max", "min", "lt", "le")
_JUMPS = ("sign", "heaviside", "lt", "le", *STEPPED)
_WAVES = ("sin", "cos", "tan", "cot", "sec", "csc", "sinc", "besselj", "bessely", "jn", "yn")
# These have no scale of their own.
_WITHOUT_FEATURES = ("sum", "select", "log", "Sqrt", "Cbrt", "eq", "ne", "detach")
# Above this exponent, the power of a wave is a train of pulses.
_HIGH_POWER = 8
# A step may change a level by this many times its distance from the feature, and a phase by this many radians.
_MOST_APPROACH, _MOST_RADIANS = 8, 1.5
# Two knots make a step too long. With one at most, the equations are evaluated on every piece.
_EXCESS_PER_KNOT = 0.6
# The trapezoid rule has to give a level's change to within this share of its size.
_MOST_MISS = 0.04
# A stretch of a table needs no steps of its own if a polynomial of this degree matches it to this share of its size.
_SMOOTH_DEGREE, _SMOOTH_WITHIN = 5, 1e-9


class Span(NamedTuple):
    """A level over one step: its values at the two ends, its derivatives there times the step, and its error."""

    start: Node
    end: Node
    first_tangent: Node
    last_tangent: Node
    error: Node

    @property
    def change(self) -> Node:
        return self.end - self.start

    @property
    def distance_from_zero(self) -> Node:
        return self.start.call("min", self.end).call("max", -self.start.call("max", self.end)).call("max", 0)

    @property
    def moves(self) -> Node:
        """Whether the level changes by more than its error."""
        moves: Node = largest(map(abs, (self.change, self.first_tangent, self.last_tangent))) > 2 * self.error
        return moves

    @property
    def turning_point(self) -> tuple[Node, Node]:
        """Where the two tangents meet, as a share of the step, and their value there. It bounds a single turn."""
        share = (self.change - self.last_tangent) / (self.first_tangent - self.last_tangent)
        share = share.call("max", 0).call("min", 1)
        return share, self.start + share * self.first_tangent

    def excess_near(self, distance: Node) -> Node:
        """By what factor the step is too long for a feature at `distance` from the level's values."""
        room = distance + self.error
        curvature = abs(self.first_tangent - self.change).call("max", abs(self.last_tangent - self.change))
        return ((curvature / room) ** 0.5).call("max", abs(self.change) / (_MOST_APPROACH * room))

    def excess_over_parabola(self) -> Node:
        """By what factor the step is too long for the level to turn at most once within it."""
        miss = abs(self.change - 0.5 * (self.first_tangent + self.last_tangent))
        size = abs(self.start) + abs(self.end) + abs(self.first_tangent) + abs(self.last_tangent)
        return (miss / (_MOST_MISS * size + 4 * self.error + 1e-30)) ** 0.5

    def knots_passed(self, knots: Sequence[float], *, is_aimed: bool) -> Node:
        """How many of `knots` the level passes on its way out and back.

        Where the steps are aimed at the knots, one that lies at an end of the step does not count.
        """
        edges = [-math.inf, *knots]

        def between(a: Node, b: Node) -> Node:
            low, high = a.call("min", b), a.call("max", b)
            if is_aimed:
                low, high = low + self.error, high - self.error
            return (cell_of(edges, high) - cell_of(edges, low)).call("max", 0)

        furthest = (self.first_tangent * self.last_tangent < 0).select(self.turning_point[1], self.end)
        return between(self.start, furthest) + between(furthest, self.end)


class End(NamedTuple):
    """One end of a step: the time, all the states, and the derivative of each one that moves, times the step."""

    time: Node
    states: Nodes
    tangents: Sequence[Node | None]


def _rough_knots(spline: Spline, axis: int) -> tuple[float, ...]:
    """The knots of a table, without those inside its smooth stretches. A dense table of a smooth curve has few."""
    knots, values = np.frombuffer(spline.knots[axis]), np.frombuffer(spline.values)
    if len(spline.knots) > 1:
        return tuple(knots.tolist())
    kept, stretches = {0, len(knots) - 1}, [(0, len(knots) - 1)]
    while stretches:
        first, last = stretches.pop()
        x, y = knots[first : last + 1], values[first : last + 1]
        if len(x) <= 2 * _SMOOTH_DEGREE:
            kept.update(range(first, last + 1))
            continue
        polynomial, _ = np.polynomial.Chebyshev.fit(x, y, _SMOOTH_DEGREE, full=True)
        if not abs(polynomial(x) - y).max() <= _SMOOTH_WITHIN * abs(y).max():
            kept.add(middle := (first + last) // 2)
            stretches += [(first, middle), (middle, last)]
    return tuple(knots[sorted(kept)].tolist())


def _needed(roots: Nodes) -> list[Node]:
    """What `roots` need, but for the copy with its jumps left in, which stands in where a slope is not finite."""
    order = walk(roots)
    needed = set(roots)
    for node in reversed(order):
        if node in needed and not OPERATORS[node.op].detaches:
            is_stand_in = node.op == "select" and node.args[0] is is_finite(node.args[1])
            needed.update(node.args[1:2] if is_stand_in else node.args)
    return [node for node in order if node in needed]


def _unique(nodes: Iterable[Node]) -> list[Node]:
    return list(dict.fromkeys(nodes))


def _over_terms(total: Node, index: Node, review: Nodes) -> list[Node]:
    """The `review` of one term of a Sum, as that of all: the largest excess, and the sum of the knots passed."""
    first, count, _, _ = index_range(total)
    return reduce_range(
        count,
        lambda k: substitute(review, {index: increment(first, k)}),
        lambda a, b: [a[0].call("max", b[0]), increment(a[1], b[1])],
        [0, 0],
    )


class _Nodes(NamedTuple):
    """The nodes that some slopes need, by what they read."""

    varying: set[Node]
    by_states: set[Node]
    # Those that vary in a way that the formula shows.
    shown: list[Node]
    # Each Sum that is a loop, with a leaf for its index and its term.
    sums: list[tuple[Node, Node, Nodes]]

    @staticmethod
    def of(system: System, roots: Nodes) -> "_Nodes":
        order, states = _needed(roots), [system.states[i] for i in system.moving]
        varying, by_states = (dependents(order, set(own)) for own in ([system.time, *states], states))
        hidden = dependents(order, {node for node in order if is_opaque(node) and node in varying})
        reading = [node for node in order if not varying.isdisjoint(node.args)]
        shown = [node for node in reading if not is_opaque(node) and hidden.isdisjoint(node.args)]
        sums = [node for node in reading if node.op == "Sum" and varying.isdisjoint(operands_of(node))]
        pairs = zip(sums, variables(system.time.graph, len(sums)), strict=True)
        return _Nodes(varying, by_states, shown, [(node, index, body_at(node, [index])) for node, index in pairs])


def jumps_without_events(system: System, slopes: Nodes) -> list[Node]:
    """What the positions of such jumps in `slopes` depend on."""
    nodes = _Nodes.of(system, slopes)
    inner = (arg for _, _, term in nodes.sums for arg in jumps_without_events(system, term))
    return [*(arg for node in nodes.shown if node.op in _JUMPS for arg in node.args), *inner]


class Features:
    """The levels in some of a system's `slopes`, and in the `guards` whose crossings have to be sought, by kind."""

    def __init__(self, system: System, slopes: Nodes, guards: Nodes = ()) -> None:
        self._system, self._guards = system, _unique(guards)
        self._varying, self._by_states, shown, sums = _Nodes.of(system, [*slopes, *guards])
        # The feature lies within about 1 of the level's zero.
        self._transitions: list[Node] = []
        self._denominators: list[Node] = []
        self._stairs: list[Node] = []
        self._knots: dict[tuple[Node, tuple[float, ...]], None] = {}
        self._timed_tables: list[tuple[Node, Spline, int]] = []
        self._sums = [(node, index, Features(system, term)) for node, index, term in sums]
        for node in shown:
            self._note(node)
        outer = [*self._transitions, *self._denominators, *(level for level, _ in self._knots), *self._guards]
        # The error estimate sees a wave by itself. Inside a level it must be followed, for the level to be.
        inner = set(walk(outer))
        waves = (node.args[-1] for node in shown if node.op in _WAVES and node in inner)
        self._phases = _unique([*waves, *self._stairs])
        self._levels = _unique([*outer, *self._phases])
        read = dependents(walk(self._levels), {system.states[i] for i in system.moving})
        in_sums = {i for _, _, term in self._sums for i in term.states_read}
        # The positions of the moving states that some level reads.
        self.states_read: list[int] = [i for i in system.moving if system.states[i] in read or i in in_sums]

    def _note(self, node: Node) -> None:
        varying = [(position, arg) for position, arg in enumerate(node.args) if arg in self._varying]
        if node.op == "product":
            for position, base in varying:
                self._note_power(base, node.graph.constant(node.attr[position]))
        elif node.op == "pow" and node.args[1] in self._varying:
            self._transitions.append(node.args[1] * node.args[0].call("log"))
        elif node.op == "pow":
            self._note_power(*node.args)
        elif node.op in _BREAKS_AT_ZERO:
            self._knots[node.args[0], (0.0,)] = None
        elif node.op in _BREAKS_WHERE_EQUAL:
            self._knots[node.args[0] - node.args[1], (0.0,)] = None
        elif node.op in STEPPED:
            # Followed like a phase, it takes at least two steps for each stair.
            self._stairs.append(3 * (node.args[0] / node.args[1] if node.op == "mod" else node.args[0]))
        elif isinstance(node.attr, Spline):
            for axis, arg in varying:
                if arg in self._by_states:
                    self._knots[arg, _rough_knots(node.attr, axis)] = None
                else:
                    self._knots[arg, tuple(np.frombuffer(node.attr.knots[axis]).tolist())] = None
                    self._timed_tables.append((arg, node.attr, axis))
        elif node.op == "voigt":
            self._transitions.append(node.args[0] / (node.args[1] + node.args[2]))
        elif node.op not in (*_WITHOUT_FEATURES, *_WAVES) or node.op == "sinc":
            self._transitions += [arg for _, arg in varying]

    def _note_power(self, base: Node, exponent: Node) -> None:
        is_known = exponent.op == "constant"
        if not is_known or exponent.attr < 0:
            self._denominators.append(base)
        has_wave = any(node.op in _WAVES for node in walk([base]))
        if (not is_known or exponent.attr > _HIGH_POWER) and has_wave:
            # Where the base is near 1 in size, this is the logarithm of the power.
            self._transitions.append(0.5 * exponent * (base * base - 1))

    def _spans(self, nodes: Nodes, h: Node, ends: tuple[End, End], errors: Sequence[Node | None]) -> list[Span]:
        """`nodes` over a step of the signed length `h`. `errors` has the tolerance of each state that they read."""
        system, eps = self._system, epsilon(h.graph)
        leaf_errors = {leaf: error for leaf, error in zip(system.states, errors, strict=True) if error}
        bounds = error_bounds(nodes, leaf_errors | {system.time: 4 * eps * abs(system.time)}, eps)
        columns = []
        for end in ends:
            tangents = [tangent or h.graph.constant(0) for tangent in system.tangents(nodes, h, end.tangents)]
            columns += [system.at(own, end.time, end.states) for own in (nodes, tangents, bounds)]
        start, first, start_error, stop, last, end_error = columns
        # Far from a narrow feature, a level's error can be larger than the whole feature.
        rows = zip(start, stop, first, last, map(least, zip(start_error, end_error, strict=True)), strict=True)
        return [Span(*(entry.call("detach") for entry in row)) for row in rows]

    def _excesses(self, spans: dict[Node, Span]) -> Iterator[Node]:
        for span in (spans[level] for level in _unique(self._transitions)):
            yield span.excess_near(1 + span.distance_from_zero)
        for span in (spans[level] for level in _unique(self._denominators)):
            # A denominator that reaches 0 is a pole, which the error estimate sees, or a removable singularity.
            yield (span.distance_from_zero > 0).select(span.excess_near(span.distance_from_zero), 0)
        for span in (spans[level] for level in self._phases):
            turn = largest(map(abs, (span.change, span.first_tangent, span.last_tangent)))
            yield turn / (_MOST_RADIANS + span.error)
        for level in _unique([*(level for level, _ in self._knots), *self._guards]):
            yield spans[level].excess_over_parabola()

    def review(self, h: Node, ends: tuple[End, End], errors: Sequence[Node | None]) -> tuple[Node, Node]:
        """By what factor a step is too long, and how many knots and kinks it passes.

        A level that is not finite, as in a branch that is not taken, sets no limit.
        """
        spans = dict(zip(self._levels, self._spans(self._levels, h, ends, errors), strict=True))
        aimed = {level for level, _, _ in self._timed_tables}
        counts = [(spans[level], spans[level].knots_passed(own, is_aimed=level in aimed)) for level, own in self._knots]
        passed = h.graph.sum(count for _, count in counts)
        # No step can separate the knots that a level passes within its error.
        apart = h.graph.sum(span.moves.select(count, 0) for span, count in counts)
        excesses = [is_finite(own).select(own, 0) for own in self._excesses(spans)]
        for node, index, term in self._sums:
            excess, more = _over_terms(node, index, term.review(h, ends, errors))
            excesses, passed, apart = [*excesses, excess], passed + more, apart + more
        return largest([_EXCESS_PER_KNOT * apart, *excesses]), passed

    def time_to_next_knot(self, time: Node, states: Nodes, shortest: Node) -> Node:
        """For tables of time, whose knots the steps aim at. It is infinite if no knot lies ahead."""
        system, times = self._system, [time.graph.constant(math.inf)]
        for level, spline, axis in self._timed_tables:
            (rate,) = system.rates([level], [time.graph.constant(0)] * len(states))
            value, rate = system.at([level, rate], time, states)
            for knot in knots_around(spline, axis, value):
                left = (knot - value) / (system.direction * rate)
                is_ahead = (left > 4 * shortest) & (abs(knot - value) > 8 * epsilon(time.graph) * abs(knot))
                times.append(is_ahead.select(left, math.inf))
        return least(times).call("detach")
