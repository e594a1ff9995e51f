"""The error that each state may make in a step."""

import math

from ...ir.graph import Node, walk
from ...ir.loops import Nodes, by_precision
from .location import least
from .steps import largest
from .system import System

# The default atol, in units of rtol times a state's size; and the size of a solution that is still 0.
_DEFAULT_ATOL, _SIZE_OF_ZERO = 1e-4, 1e-18
# How much an estimate of the error magnifies the slopes' rounding.
_ROUNDINGS = 64


def _uncancelled(slopes: Nodes, known: dict[Node, Node]) -> list[Node]:
    """The size of each slope if its terms all had one sign, which is what its rounding follows."""
    sizes = dict(known)
    for node in walk(slopes):
        if node.op == "sum":
            sizes[node] = node.graph.sum(sizes.get(arg) or abs(arg) for arg in node.args)
        elif node.op == "product" and any(arg in sizes for arg in node.args):
            pairs = zip(node.args, node.attr, strict=True)
            sizes[node] = abs(node.graph.product((sizes.get(x, x) if n == 1 else x for x, n in pairs), node.attr))
        elif node.op == "select" and any(arg in sizes for arg in node.args):
            sizes[node] = node.args[0].select(*(sizes.get(arg) or abs(arg) for arg in node.args[1:]))
    return [sizes.get(slope) or slope.graph.constant(0) for slope in slopes]


class Tolerances:
    """For a step of length `h` from `states`. `peaks` are the largest values so far of the states that move."""

    def __init__(self, system: System, moving: list[int], time: Node, states: Nodes, h: Node, peaks: Nodes) -> None:
        self._system, self._moving, self._peaks = system, moving, peaks
        self._eps = by_precision(h.graph, 2.0**-23, 2.0**-52)
        self._rtol = (8 * self._eps).call("max", system.settings.rtol)
        leaves, slopes = ([own[i] for i in moving] for own in (system.states, system.rhs))
        # Twice, since a velocity's rounding reaches its position within the step.
        once = zip(leaves, _uncancelled(slopes, {}), strict=True)
        widened = {leaf: abs(leaf) + abs(h) * size for leaf, size in once if not size.is_number(0)}
        terms = system.at(_uncancelled(slopes, widened), time, states)
        self._roundings = [size if size.is_number(0) else size * (_ROUNDINGS * self._eps * abs(h)) for size in terms]

    def _sizes(self, peaks: dict[int, Node]) -> dict[int, Node]:
        """States may have any units, so each has a size of its own.

        One that starts from 0 has none yet, and borrows the least of the others'. A derivative borrows its state's.
        """
        origins, first = self._system.settings.origins, self._system.initial
        plain = [i for i in peaks if origins[i] < 0]
        given = (first[i].call("eq", 0).select(math.inf, abs(first[i])) for i in plain if not first[i].is_number(0))
        borrowed = least([largest([self._eps.graph.constant(_SIZE_OF_ZERO), *(peaks[i] for i in plain)]), *given])
        sizes = {i: first[i].call("eq", 0).select(peaks[i].call("max", borrowed), peaks[i]) for i in plain}
        return {i: sizes.get(i) or peak.call("max", sizes.get(origins[i], borrowed)) for i, peak in peaks.items()}

    def weights(self, before: Nodes, after: Nodes) -> list[Node]:
        """The reciprocal of each state's tolerance."""
        settings, graph = self._system.settings, self._eps.graph
        peaks = {i: abs(new).call("max", peak) for i, new, peak in zip(self._moving, after, self._peaks, strict=True)}
        share, sizes = (_DEFAULT_ATOL * self._rtol).call("max", 4 * self._eps), self._sizes(peaks)
        loosest, tiny, weights = share * largest(peaks.values()), by_precision(graph, 1e-30, 1e-280), []
        for i, rounding, old, new in zip(self._moving, self._roundings, before, after, strict=True):
            atol = graph.constant(settings.atol[i])
            if settings.atol[i] < 0:
                # A state that symmetry holds at 0 is all rounding error, which no step is short enough to resolve.
                atol = (rounding > share * sizes[i]).select(rounding.call("min", loosest), share * sizes[i])
            elif settings.origins[i] >= 0:
                # A derivative can be so much larger than its state that the state's atol is below its rounding.
                atol = atol.call("max", 4 * self._eps * peaks[i])
            weights.append(1 / (atol.call("max", tiny) + self._rtol * abs(old).call("max", abs(new))))
        return weights
