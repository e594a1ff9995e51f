"""Finding a root: damped Newton steps, a search for a change of sign, and Newton safeguarded by bisection."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

from ..ir.graph import Node
from ..ir.loops import Nodes, by_precision, increment, is_finite, while_loop
from ..operators.linear_algebra import solve
from .problem import first_failure

FAILURES = (
    "the equation has the same sign at both ends of the bracket",
    "the equation is not a real number at the guess, or somewhere in the bracket",
    "the equation changes sign at a pole or a jump, and not at a root",
    "no root was found from this guess",
)
_NOT_REAL, _NO_ROOT, _NOT_FOUND, _PENDING = 2, 3, 4, -1
# In float32 and float64. Relative to the unknown: a step that is rounding error; one after which that is all that is
# left; how far rounding in the equation may move a root.
_EPSILON, _ROUNDING, _LAST_STEP, _VAGUEST = (2.0**-23, 2.0**-52), (5e-7, 1e-14), (1e-4, 1e-8), (1e-2, 1e-6)
_TINY, _HUGE = (1e-37, 1e-300), (1e37, 1e300)
_MOST_PLAIN_STEPS, _MOST_TRIALS, _MOST_TRIALS_OF_SYSTEM, _MOST_PROBES, _MOST_BISECTIONS = 12, 60, 400, 201, 400


class Residuals(NamedTuple):
    """The equations at a point: their values, the sums of their terms' magnitudes, and their Jacobian by rows."""

    values: Nodes
    sizes: Nodes
    jacobian: Nodes
    # For a single equation, its second derivative, where that is cheap.
    curvature: Node | None = None


Equations = Callable[[Nodes], Residuals]


def _all(conditions: Iterable[Node]) -> Node:
    return functools.reduce(operator.and_, conditions)


def _largest(values: Iterable[Node]) -> Node:
    return functools.reduce(lambda a, b: a.call("max", b), (value.call("abs") for value in values))


def divided(jacobian: Nodes, columns: Sequence[Nodes]) -> list[Nodes]:
    """J⁻¹ times each column."""
    size = len(columns[0])
    if size == 1:
        return [[value / jacobian[0]] for (value,) in columns]
    solution = solve(jacobian, [column[row] for row in range(size) for column in columns], size)
    return [solution[number :: len(columns)] for number in range(len(columns))]


def _is_sharp(blur: Node, points: Nodes) -> Node:
    """Where the equation is flat to within rounding, as tanh(x) = 1 is, a zero means nothing."""
    return blur <= by_precision(blur.graph, *_VAGUEST) * _largest(points).call("max", 1)


class _Plain(NamedTuple):
    x: Node
    trips: Node
    # The lengths of the last two steps, and what the equation was like before the last.
    step: Node
    earlier: Node
    slope: Node
    size: Node


def _plain_newton(equations: Equations, guess: Node, low: Node, high: Node) -> tuple[Node, Node]:
    """Newton's steps for as long as they shrink, with as little else as can be; and whether they found a root."""
    graph = guess.graph

    def step(state: _Plain) -> _Plain:
        x = state.x.call("detach")
        (value,), (size,), (slope,), curvature = equations([x])
        change = newton = value / slope
        if curvature:
            # Halley's step, unless it is far from Newton's.
            bend = value * curvature
            change = (bend.call("abs") < slope**2).select(value * slope / (slope**2 - 0.5 * bend), newton)
        return _Plain(x - change, increment(state.trips), newton.call("abs"), state.step, slope, size)

    def is_settled(state: _Plain) -> Node:
        is_short = state.step <= by_precision(graph, *_LAST_STEP) * state.x.call("abs")
        return is_short & (state.step <= 1e-2 * state.earlier) & (state.trips > 1)

    def goes_on(state: _Plain) -> Node:
        return ~is_settled(state) & (state.step <= state.earlier) & (state.trips < _MOST_PLAIN_STEPS)

    end = while_loop(graph, goes_on, step, _Plain(guess, *map(graph.constant, (0, math.inf, math.inf, 0, 0))))
    blur = by_precision(graph, *_EPSILON) * (end.size / end.slope).call("abs")
    is_inside = (low <= end.x) & (end.x <= high) & is_finite(end.x + end.slope)
    return end.x, is_settled(end) & is_inside & _is_sharp(blur, (end.x, guess))


def damped_newton(equations: Equations, guess: Nodes, bounds: Nodes = ()) -> tuple[Nodes, Node]:
    """The root and a status. Each trip tries a fraction of Newton's step, and keeps it if the residuals shrink."""
    graph, n = guess[0].graph, len(guess)
    epsilon, rounding, last_step = (by_precision(graph, *pair) for pair in (_EPSILON, _ROUNDING, _LAST_STEP))

    def trial(state: tuple[Node, ...]) -> Nodes:
        _, trials, fraction, merit, *rest = state
        base, step, weights = rest[:n], rest[n : 2 * n], rest[2 * n :]
        point = [(x - fraction * dx).call("detach") for x, dx in zip(base, step, strict=True)]
        values, sizes, jacobian, _ = equations(point)
        new, blur = divided(jacobian, [values, [epsilon * size for size in sizes]])
        excess = [f.call("abs") for f in values]
        if n > 1:
            # An equation that is already solved must not hold the others up with its rounding error.
            excess = [(f - 4 * epsilon * size).call("max", 0) for f, size in zip(excess, sizes, strict=True)]
        is_usable = _all(map(is_finite, (*new, *jacobian)))
        if bounds:
            is_usable &= (bounds[0] <= point[0]) & (point[0] <= bounds[1])
        descends = is_usable & (_merit(excess, weights) < merit)

        floor = by_precision(graph, 1e-25, 1e-100) * _largest(point) if n > 1 else None
        scales = [x.call("abs") + floor if floor else x.call("abs") for x in point]

        def is_below(bound: Node) -> Node:
            return _all(dx.call("abs") <= bound * scale for dx, scale in zip(new, scales, strict=True))

        is_quick = descends & (is_below(rounding) | (_largest(new) < 1e-2 * fraction * _largest(step)))
        is_stalled = ~descends & (fraction * _largest(step) <= 100 * last_step * _largest(point))
        is_noise = _all(f.call("abs") <= 4 * epsilon * size for f, size in zip(values, sizes, strict=True))
        # Beside a pole the step is short too, so a short one alone says nothing.
        is_settled = is_below(last_step) & (trials > 0) & (is_quick | is_stalled)
        is_found = is_usable & (is_noise | is_settled) & _is_sharp(_largest(blur), (*point, *guess))
        descends &= (trials > 0) | ~is_below(last_step)

        if n > 1:
            rows = (jacobian[i * n : (i + 1) * n] for i in range(n))
            reach = [graph.sum((entry * dx).call("abs") for entry, dx in zip(row, new, strict=True)) for row in rows]
            fresh = [1 / (size + far + by_precision(graph, *_TINY)) for size, far in zip(sizes, reach, strict=True)]
        else:
            fresh = []
        kept = zip(
            (1, _merit(excess, fresh), *point, *new, *fresh),
            ((trials > 0).select(fraction / 3, 1), *state[3:]),
            strict=True,
        )
        gives_up = (trials >= (_MOST_TRIALS if n == 1 else _MOST_TRIALS_OF_SYSTEM)) | (
            ~descends & (trials > 0) & (fraction < 1e-12)
        )
        status = is_found.select(0, gives_up.select(_NOT_FOUND, _PENDING))
        return status, increment(trials), *((descends | is_found).select(*both) for both in kept)

    # Should the guess itself be singular, the first steps are to points beside it.
    nudges = [-(x.call("eq", 0).select(1, x)) * (0.07 + 0.03 * i) for i, x in enumerate(guess)]
    first = (_PENDING, 0, 0, math.inf, *guess, *nudges, *[1] * (n if n > 1 else 0))
    status, *rest = while_loop(graph, lambda state: state[0] < 0, trial, tuple(map(graph.lift, first)))
    return [x - dx for x, dx in zip(rest[3 : 3 + n], rest[3 + n : 3 + 2 * n], strict=True)], status


def _merit(excess: Nodes, weights: Nodes) -> Node:
    if not weights:
        return excess[0].call("detach")
    return excess[0].graph.sum((f * w) ** 2 for f, w in zip(excess, weights, strict=True)).call("detach")


def _scalar(equations: Equations, x: Node) -> tuple[Node, Node, Node, Node]:
    """The value, its size, its slope, and whether it is a root. A zero that has only underflowed is none."""
    (value,), (size,), (slope,), _ = equations([x.call("detach")])
    return value, size, slope, value.call("eq", 0) & ((size > 0) | (slope.call("abs") > 0) | x.call("eq", 0))


class _Search(NamedTuple):
    probes: Node
    # The first probe at which the equation is a number, its sign there, and a probe of the other sign.
    start: Node
    sign: Node
    end: Node


def find_bracket(equations: Equations, guess: Node, low: Node, high: Node) -> tuple[Node, Node]:
    """Probe ever farther to both sides of the guess, and ever nearer to 0 or a bound. The end is NaN if that fails."""
    graph = guess.graph
    unit, goal = guess.call("eq", 0).select(1, guess.call("abs")), low.call("max", 0).call("min", high)

    def probe(state: _Search) -> _Search:
        count = ((state.probes.call("-", 1)).call("/", 3)).call("floor")
        ray, growth = state.probes.call("-", count.call("*", 3)), (count - 6 + (count / 12) ** 4).call("exp2")
        x = (ray < 3).select(guess + (ray < 2).select(unit, -unit) * growth, goal + (guess - goal) / (1 + growth))
        x = (state.probes <= 0).select(guess, (state.probes >= _MOST_PROBES).select(goal, x))
        x = x.call("max", low).call("min", high)
        value, size, slope, is_root = _scalar(equations, x)
        sign = (is_finite(x) & (value.call("abs") > 0)).select(value.call("sign"), 0)
        is_exact = is_root & ((state.probes <= 0) | x.call("eq", goal) | (slope.call("abs") * unit > 1e-6 * size))
        end = ((sign * state.sign < 0) | is_exact).select(x, math.nan)
        is_first = state.sign.call("eq", 0) | is_exact
        return _Search(increment(state.probes), is_first.select(x, state.start), is_first.select(sign, state.sign), end)

    first = _Search(graph.constant(0), guess, graph.constant(0), graph.constant(math.nan))
    found = while_loop(graph, lambda s: (s.probes <= _MOST_PROBES) & s.end.call("ne", s.end), probe, first)
    return found.start, found.end


class _Bracket(NamedTuple):
    status: Node
    trips: Node
    x: Node
    low: Node
    high: Node
    # The length of the last step: if it was Newton's, and whatever it was.
    last_newton: Node
    last: Node


def _middle(low: Node, high: Node, trips: Node) -> Node:
    """Halfway; or, where a few such steps have not done, halfway in the exponent."""
    small, large = low.call("abs").call("min", high.call("abs")), low.call("abs").call("max", high.call("abs"))
    half, tiny = Fraction(1, 2), by_precision(low.graph, *_TINY)
    geometric = (small.call("max", tiny) ** half).call("detach") * large**half * (low < 0).select(-1, 1)
    is_wide = (trips > 10) & (large > 16 * small.call("max", tiny))
    return ((trips > 10) & (low < 0) & (high > 0)).select(0, is_wide.select(geometric, low / 2 + high / 2))


def bracketed(equations: Equations, a: Node, b: Node, guess: Node | None = None) -> tuple[Node, Node]:
    """The root between `a` and `b`, and a status. No trip is made where either is NaN."""
    graph = a.graph
    epsilon, rounding, last_step, tiny, huge = (
        by_precision(graph, *t) for t in (_EPSILON, _ROUNDING, _LAST_STEP, _TINY, _HUGE)
    )
    low, high = a.call("min", b).call("max", -huge), a.call("max", b).call("min", huge)
    (at_low, *_, is_low), (at_high, *_, is_high) = _scalar(equations, low), _scalar(equations, high)
    # The sign of a zero counts, since an underflow keeps it.
    rising = at_high.call("detach").call("sign_of")
    is_number = at_low.call("eq", at_low) & at_high.call("eq", at_high)
    refused = first_failure(is_number & at_low.call("sign_of").call("eq", rising), ~is_number)

    def step(state: _Bracket) -> _Bracket:
        x = state.x.call("detach")
        value, size, slope, is_root = _scalar(equations, x)
        is_past = value.call("sign_of").call("eq", rising)
        low, high = is_past.select(state.low, x), is_past.select(x, state.high)
        newton, length, scale = x - value / slope, (value / slope).call("abs"), x.call("abs")
        # Beside a pole the step is short too, but the slope has the other sign.
        is_sound = (slope * rising > 0) & is_finite(slope) & (value.call("ne", 0) | is_root)
        takes_newton = is_sound & (low <= newton) & (newton <= high) & (length <= 0.45 * state.last)
        is_near = is_sound & (length <= last_step * scale)
        is_found = is_root | (
            is_near & ((length <= rounding * scale) | (takes_newton & (length < 1e-2 * state.last_newton)))
        )
        is_closed = high - low <= (2 * epsilon * scale).call("max", 32 * tiny)
        is_small = (
            is_near
            | (value.call("abs") <= last_step / 10 * size) & (size > 0)
            | (scale <= 32 * tiny) & (slope * rising >= 0) & (length <= 1e3 * tiny)
        )
        status = is_closed.select(
            is_small.select(0, _NO_ROOT), (state.trips < _MOST_BISECTIONS).select(_PENDING, _NOT_FOUND)
        )
        status = is_found.select(0, value.call("eq", value).select(status, _NOT_REAL))
        after = (is_root | is_closed).select(
            x, (takes_newton | is_found).select(newton, _middle(low, high, state.trips))
        )
        return _Bracket(
            status, increment(state.trips), after, low, high, takes_newton.select(length, 0), (after - x).call("abs")
        )

    start = low / 2 + high / 2
    start = ((low < guess) & (guess < high)).select(guess, start) if guess else start
    root, is_found = _plain_newton(equations, start, low, high)
    status = (is_low | is_high).select(0, (refused > 0).select(refused, is_found.select(0, _PENDING)))
    start = is_found.select(root, start)
    zero = graph.constant(0)
    first = _Bracket(
        status, zero, is_low.select(low, is_high.select(high, start)), low, high, zero, graph.constant(math.inf)
    )
    found = while_loop(graph, lambda state: state.status < 0, step, first)
    return found.x.call("max", low).call("min", high), found.status


def from_guess(equations: Equations, guess: Node, bounds: Nodes) -> tuple[Node, Node]:
    """One unknown, with no bracket or an infinite one: where Newton's method fails, look for a bracket."""
    graph = guess.graph
    low, high = bounds or (graph.constant(-math.inf), graph.constant(math.inf))
    root, is_found = _plain_newton(equations, guess, low, high)

    def damp(start: Node) -> tuple[Node, Node]:
        (root,), status = damped_newton(equations, [start], bounds)
        return _where_failed(search, start, root, status)

    def search(start: Node) -> tuple[Node, Node]:
        ends = find_bracket(equations, start, low, high)
        root, status = bracketed(equations, *ends)
        return root, ends[1].call("eq", ends[1]).select(status, _NOT_FOUND)

    return _where_failed(damp, guess, root, is_found.select(0, _NOT_FOUND))


def _where_failed(
    method: Callable[[Node], tuple[Node, Node]], guess: Node, root: Node, status: Node
) -> tuple[Node, Node]:
    """Try another method, in a loop of one trip at most, so that the other rows pay nothing."""
    first = (status, (status > 0).select(guess, root), status)
    _, root, status = while_loop(guess.graph, lambda state: state[0] > 0, lambda state: (0, *method(state[1])), first)
    return root, status
