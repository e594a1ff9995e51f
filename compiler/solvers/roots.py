"""Finding a root: the quickest method first, then safer ones in the rows that need them."""

import math
from collections.abc import Callable

from ..ir.graph import Node
from ..ir.loops import Nodes, by_precision, increment, is_finite, while_loop
from .bracketing import bracketed, find_bracket
from .newton import damped_newton, plain_newton
from .residuals import EPSILON, HUGE, NOT_FOUND, TINY, Equations, largest
from .root_checks import check_root, check_system

# How far the ends of a bracket are moved inwards at its second and third attempts, as a part of its width.
_INSETS = (1e-25, 1e-100), (1e-4, 1e-8)


def _attempts(
    equations: Equations, quick: tuple[Node, Node], method: Callable[[Node], tuple[Node, Node]], count: int, scale: Node
) -> tuple[Node, Node]:
    """Where `quick` has found no root: `method(0)`, `method(1)`, ... until one does. The other rows pay nothing."""
    graph, (root, is_found) = scale.graph, quick
    scale = ((scale > 0) & is_finite(scale)).select(scale, 1)

    def attempt(state: tuple[Node, ...]) -> Nodes:
        number, _, earlier = state
        x, status = method(number)
        x = (abs(x) < 32 * by_precision(graph, *TINY)).select(0, x)
        status = (status > 0).select(status, check_root(equations, x, scale, status <= 0))
        # The first reason that says anything is kept.
        return increment(number), x, ((status <= 0) | earlier.call("eq", NOT_FOUND)).select(status, earlier)

    first = graph.constant(0), root, is_found.select(0, NOT_FOUND)
    _, root, status = while_loop(graph, lambda state: (state[2] > 0) & (state[0] < count), attempt, first)
    return root, status


def root_in_bracket(equations: Equations, low: Node, high: Node, guess: Node | None) -> tuple[Node, Node]:
    """The root and a status."""
    graph, middle = low.graph, low / 2 + high / 2
    start = ((low < guess) & (guess < high)).select(guess, middle) if guess else middle
    root, is_found = plain_newton(equations, start)
    (at_low,), (at_high,) = (equations([end.call("detach")]).values for end in (low, high))
    is_found &= (low <= root) & (root <= high) & (((at_low <= 0) & (at_high >= 0)) | ((at_low >= 0) & (at_high <= 0)))

    def method(number: Node) -> tuple[Node, Node]:
        # An end is often a pole, which rounding may put on the wrong side, or 0/0.
        huge, reach = by_precision(graph, *HUGE), is_finite(high - low).select(high - low, 1)
        inset = (number > 1).select(*(by_precision(graph, *pair) for pair in reversed(_INSETS))) * reach
        a, b = low.call("max", -huge), high.call("min", huge)
        left, right = ((4 * by_precision(graph, *EPSILON) * abs(end)).call("max", inset) for end in (a, b))
        a, b = (number > 0).select(a + left, a), (number > 0).select(b - 2 * right, b)
        return bracketed(equations, (a <= b).select(a, math.nan), b, (number > 0).select(0.6 * a + 0.4 * b, start))

    return _attempts(equations, (root, is_found), method, 1 + len(_INSETS), largest((low, high)))


def root_from_guess(equations: Equations, guess: Node, bounds: Nodes) -> tuple[Node, Node]:
    """One unknown, with no bracket or an infinite one: where Newton's method fails, look for a bracket."""
    graph = guess.graph
    low, high = bounds or (graph.constant(-math.inf), graph.constant(math.inf))
    root, is_found = plain_newton(equations, guess)

    def method(number: Node) -> tuple[Node, Node]:
        (damped,), status = damped_newton(equations, [guess], bounds, number <= 0)
        start, end = find_bracket(equations, guess, low, high, number > 0)
        searched, own = bracketed(equations, start, end, guess)
        return (number > 0).select(searched, damped), end.call("eq", end).select(own, status)

    is_found = is_found & (low <= root) & (root <= high) if bounds else is_found
    return _attempts(equations, (root, is_found), method, 2, abs(guess))


def root_of_system(equations: Equations, guess: Nodes) -> tuple[Nodes, Node]:
    roots, status = damped_newton(equations, guess)
    return roots, (status > 0).select(status, check_system(equations, roots))
