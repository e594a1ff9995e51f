"""Random starting values on the scale of the data, found by reading the formula.

The rules are those of dimensional analysis. A function's argument is of order 1, the terms of a sum are of one size,
what is subtracted from an input lies among that input's values, and a frequency is a peak of the periodogram.
Each term of a differential equation changes its state some times over in the time that the data cover.
"""

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np

from symnet.compiler.ir.graph import Node, as_float, walk
from symnet.compiler.ir.record import OPERATORS
from symnet.compiler.solvers.ode.system import System
from symnet.fitting.graph_model import GraphModel
from symnet.fitting.parameters import Box
from symnet.fitting.problems import Problems
from symnet.fitting.samples import Array
from symnet.statistics.periodogram import periodogram

# What stands for a column: any length on its scale, one of its values, or one radian of an oscillation along it.
Measure: TypeAlias = Literal["scale", "value", "radian"]
_COMPARISONS = ("lt", "le", "max", "min")
# The rules recurse. Deeper parts of a formula get values near 1.
_DEEPEST = 100


def _chances(weights: Array) -> Array:
    largest = weights.max()
    shares = (weights / largest) ** 2 if 0 < largest < math.inf else np.ones(len(weights))
    return np.cumsum(shares / shares.sum())


class Guesses:
    """Starting values for a single problem."""

    def __init__(self, problem: Problems, box: Box, random: np.random.Generator) -> None:
        model = problem.model
        assert isinstance(model, GraphModel)
        self.structure, self.box, self.random = model.programs.structure, box, random
        self.target = problem.target.reshape(model.outputs, -1)
        table = model.run(model.programs.known_parts, model.start[None], problem.inputs)[0]
        if model.net.domain == "complex":
            table = np.where(table[::2].any(1)[:, None], table[::2], table[1::2])
        self.known = dict(zip(self.structure.known_parts, np.nan_to_num(table, posinf=0, neginf=0), strict=True))
        self.focus(self.target - np.median(self.target, 1)[:, None])

    def focus(self, unexplained: Array) -> None:
        """Look for peaks and oscillations in this part of the target."""
        self.unexplained = unexplained.reshape(self.target.shape)
        self.row_chances = _chances(abs(self.unexplained).max(0))
        self._spectra: dict[bytes, tuple[Array, Array]] = {}

    def spectrum(self, column: Array) -> tuple[Array, Array]:
        """Frequencies, and their cumulative chances."""
        if (key := column.tobytes()) not in self._spectra:
            frequencies, power = periodogram(column, self.unexplained)
            self._spectra[key] = frequencies, _chances(power)
        return self._spectra[key]

    def draw(self, given: Array, count: int) -> Array:
        """`count` points inside the bounds, which differ from `given` where that is NaN."""
        points, (low, high) = _Draw(self, given, count).points(), self.box
        points = np.where(np.isfinite(points), points, 1)
        if self.box.is_open:
            return points
        points = np.where((points < low) | (points > high), -points, points)
        share, width = self.random.random(points.shape), high - low
        # Bounds that span decades were meant on a logarithmic scale.
        between = np.where((low > 0) & (high > 100 * low), low * (high / low) ** share, low + share * width)
        inside = np.where(
            np.isfinite(width), between, np.where(np.isfinite(low), low + abs(points), high - abs(points))
        )
        redrawn = (points < low) | (points > high) | (np.isfinite(width) & (self.random.random(points.shape) < 0.3))
        return np.where(redrawn & np.isnan(given), inside, points)


class _Draw:
    """One pass over the formula, which gives each free parameter `count` values."""

    def __init__(self, guesses: Guesses, given: Array, count: int) -> None:
        self.guesses, self.structure, self.random, self.count = guesses, guesses.structure, guesses.random, count
        pairs = zip(self.structure.variables, given, strict=True)
        self.values = {variable: np.full(count, value) for variable, value in pairs if not math.isnan(value)}
        self.free = sum(1 << int(position) for position in np.flatnonzero(np.isnan(given)))
        self._typical: dict[tuple[Node, Measure], Array] = {}

    def points(self) -> Array:
        structure = self.structure
        nodes = [node for node in structure.nodes if node.args and structure.depth[node] <= _DEEPEST]
        sums = {node: node.attr if node.op == "sum" else (1, -1) for node in nodes if node.op in ("sum", *_COMPARISONS)}
        for node, signs in sums.items():
            self._locate(node.args, signs)
        for phase in structure.phases:
            # The half is for squares, such as sin(w·x)².
            self._aim(phase, self._either(0.8, 1.0, 0.5), measure="radian", signed=True)
        for node, system in structure.systems.items():
            self._aim_system(node, system)
        self._aim_arguments(nodes)
        for output in structure.outputs:
            self._aim(output, self._pick(abs(self.guesses.target).max(0)))
        return np.stack([self.values.get(variable, self._spread(1)) for variable in structure.variables], 1)

    def _aim_arguments(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if not self._is_free(node):
                continue
            if node.op in ("sum", "voigt", *_COMPARISONS):
                self._balance(node.args[:3] if node.op == "voigt" else node.args)
            elif node.op == "pow":
                self._aim(node.args[1], self._spread(0.7 if node.args[1] in self.structure.varying else 0.35))
                if node.args[0] in self.structure.varying:
                    self._aim(node.args[0], self._spread(0.5))
            elif not (OPERATORS[node.op].is_arithmetic or OPERATORS[node.op].conditions or node.op == "abs"):
                for arg in node.args:
                    is_opaque = not arg.args and len(node.args) > 1
                    self._aim(arg, self._any_scale() if is_opaque else self._spread(0.7))

    def _aim_system(self, node: Node, system: System) -> None:
        outputs, target = self.structure.outputs, self.guesses.target
        measured = {out.attr: row for out, row in zip(outputs, target, strict=False) if out.args == (node,)}
        times = self.guesses.known.get(system.end, np.ones(target.shape[1])) - self.guesses.known.get(system.start, 0)
        rate = 10 ** self.random.uniform(0, 1.7, self.count) / (abs(times).max() or 1)
        rate = self._either(0.7, rate, 1 / self._of_column(times, "radian")) if np.ptp(times) else rate
        self.values[system.time] = 1 / rate
        for i, (state, first) in enumerate(zip(system.states, system.initial, strict=True)):
            sizes = abs(measured.get(i, target[0]))
            size = self._either(0.5, sizes.mean(), sizes.max())
            if state in system.rhs[:i]:
                size = rate * self.values[system.states[system.rhs.index(state)]]
            if i in measured:
                earliest = measured[i][abs(times).argmin()]
                self._aim(first, earliest * self._spread(0.05) + 0.02 * size * self._spread(0.5), signed=True)
            else:
                self._aim(first, size * self._spread(0.5))
                given = abs(self._size(first, "value"))
                size = np.where(given > 0, given, size)
            self.values[state] = size
        terms = [(i, term) for i, rhs in enumerate(system.rhs) for term in (rhs.args if rhs.op == "sum" else [rhs])]
        self._aim_arguments([inner for inner in walk(term for _, term in terms) if inner.args])
        # A term that holds its own state tells the most about its rate.
        for i, term in sorted(terms, key=lambda it: (system.states[it[0]] not in walk(it[1:]), it[0] not in measured)):
            self._aim(term, self.values[system.states[i]] * rate * self._spread(0.4))

    def _is_free(self, node: Node) -> bool:
        return bool(self.structure.reads[node] & self.free)

    def _spread(self, decades: float) -> Array:
        return 10 ** self.random.normal(0, decades, self.count)

    def _either(self, chance: float, first: Array | float, second: Array | float) -> Array:
        return np.where(self.random.random(self.count) < chance, first, second)

    def _pick(self, values: Array, chances: Array | None = None) -> Array:
        share = self.random.random(self.count)
        positions = (share * len(values)).astype(int) if chances is None else np.searchsorted(chances, share)
        return values[np.minimum(positions, len(values) - 1)]

    def _any_scale(self) -> Array:
        """For an argument of which nothing is known: it may be a number, a length, a rate or an amount."""
        length = np.ones(self.count)
        for seen, column in enumerate((c for c in self.guesses.known.values() if np.ptp(c)), 1):
            length = self._either(1 / seen, abs(self._of_column(column, "scale")), length)
        amount = self._pick(abs(self.guesses.target).max(0))
        return self._spread(0.5) * self._either(
            0.5, self._either(0.5, 1, amount), self._either(0.5, length, 1 / length)
        )

    def _of_column(self, column: Array, measure: Measure) -> Array:
        values, span = self._pick(column), np.ptp(column)
        if measure == "value" or not span:
            return values
        if measure == "radian":
            frequencies, chances = self.guesses.spectrum(column)
            any_frequency = frequencies[0] * len(frequencies) ** self.random.random(self.count)
            return 1 / self._either(0.75, self._pick(frequencies, chances), any_frequency)
        lengths = span * 10 ** self.random.uniform(-1.5, 0.3, self.count)
        return self._either(0.5, np.where(values == 0, lengths, values), lengths)

    def _column(self, terms: Sequence[Node], signs: Sequence[int]) -> Array | None:
        """The sum of those terms that read no parameter, if it differs from row to row."""
        known = self.guesses.known
        column = sum(sign * known[term] for term, sign in zip(terms, signs, strict=True) if term in known)
        return np.asarray(column) if np.ptp(column) else None

    def _size(self, node: Node, measure: Measure) -> Array:
        """Typical values of a node whose parameters have theirs."""
        if (node, measure) not in self._typical:
            self._typical[node, measure] = self._new_size(node, measure)
        return self._typical[node, measure]

    def _new_size(self, node: Node, measure: Measure) -> Array:
        known, size = self.guesses.known, np.ones(self.count)
        if node in known:
            return self._of_column(known[node], measure)
        if node in self.values or self.structure.depth[node] > _DEEPEST:
            return self.values.get(node, size)
        if node.op == "constant":
            size = size * as_float(node.attr)
        elif node.op == "product":
            for factor, exponent in zip(node.args, node.attr, strict=True):
                size = size * _power(self._size(factor, measure), as_float(exponent))
        elif node.op == "sum":
            column, pairs = self._column(node.args, node.attr), zip(node.args, node.attr, strict=True)
            size = sum((s * self._size(t, measure) for t, s in pairs if column is None or t not in known), 0 * size)
            if column is not None and measure == "radian":
                size = self._of_column(column, measure)
            elif column is not None:
                # The distance from a centre is measured against a peak's width, which may be far below the span.
                is_centred = (column.min() <= -size) & (-size <= column.max()) & (measure == "scale")
                widths = np.ptp(column) * 10 ** self.random.uniform(-2.3, -0.3, self.count)
                size = size + self._pick(column)
                size = np.where(is_centred, self._either(0.8, widths, size), size)
        elif node.op == "abs":
            size = abs(self._size(node.args[0], measure))
        elif node.op == "pow" and node.args[1] not in self.structure.varying:
            size = abs(self._size(node.args[0], measure)) ** self._size(node.args[1], measure)
        return size

    def _locate(self, terms: Sequence[Node], signs: Sequence[int]) -> None:
        """The x0 of x - x0: among the data, just beside them, or anywhere on their scale."""
        offsets = [
            (term, sign)
            for term, sign in zip(terms, signs, strict=True)
            if self._is_free(term) and term not in self.structure.varying
        ]
        if not offsets or (column := self._column(terms, signs)) is None:
            return
        among = self._either(0.6, self._pick(column, self.guesses.row_chances), self._pick(column))
        margin = np.ptp(column) * 10 ** self.random.uniform(-2.5, 1, self.count)
        beside = self._either(0.5, column.min() - margin, column.max() + margin)
        anywhere = -self._of_column(column, "scale") * self._spread(0.7)
        place = self._either(0.6, among, self._either(0.5, beside, anywhere))
        others = (t for t in terms if not self._is_free(t) and t not in self.guesses.known)
        if any(term not in self.structure.varying for term in others):
            # Another parameter is the centre already, so this one is a distance from it.
            place = place - self._pick(column)
        self._aim(offsets[0][0], -offsets[0][1] * place, signed=True)

    def _balance(self, terms: Sequence[Node]) -> None:
        if settled := [term for term in terms if not self._is_free(term)]:
            size = np.max([abs(self._size(term, "scale")) for term in settled], 0)
            for term in terms:
                self._aim(term, size * self._spread(0.5))

    def _aim(self, node: Node, target: Array, *, measure: Measure = "scale", signed: bool = False) -> None:
        """Give the free parameters of `node` such values that it is typically `target`, or unless `signed` ±target."""
        if not self._is_free(node) or self.structure.depth[node] > _DEEPEST:
            return
        if not node.args:
            self.values[node] = target if signed else abs(target) * self._either(0.8, 1, -1)
            self.free &= ~self.structure.reads[node]
        elif node.op == "product":
            self._aim_product(node, target, measure, signed)
        elif node.op == "sum":
            self._aim_sum(node, target, measure, signed)
        elif node.op == "pow":
            self._aim(node.args[0], abs(target) ** (1 / self._size(node.args[1], measure)), signed=True)
        else:
            for arg in node.args:
                self._aim(arg, target, measure=measure)

    def _aim_product(self, node: Node, target: Array, measure: Measure, signed: bool) -> None:
        factors = [(factor, as_float(exponent)) for factor, exponent in zip(node.args, node.attr, strict=True)]
        # One factor makes up the size: if possible, one that the data enter, or else a linear parameter.
        linear = [
            variable for variable, flag in zip(self.structure.variables, self.structure.linear, strict=True) if flag
        ]
        free = [pair for pair in factors if self._is_free(pair[0])]
        last = max(free, key=lambda pair: (pair[0] in linear, pair[0] in self.structure.varying))
        for factor, exponent in factors:
            if factor is not last[0]:
                self._aim(factor, self._spread(0.5), signed=signed)
                # The terms of a difference, as in exp(-a·t) - exp(-b·t), have one typical size, and cancel.
                size = self._size(factor, measure)
                target = target / _power(np.where(size == 0, 1, size), exponent)
        root = _power(target, 1 / last[1]) if last[1] % 2 != 1 else np.sign(target) * abs(target) ** (1 / last[1])
        self._aim(last[0], root, measure=measure, signed=signed)

    def _aim_sum(self, node: Node, target: Array, measure: Measure, signed: bool) -> None:
        terms, varying = list(zip(node.args, node.attr, strict=True)), self.structure.varying
        varying_terms = [(term, sign) for term, sign in terms if term in varying]
        for term, _ in varying_terms:
            self._aim(
                term, target if measure == "radian" else target * self._spread(0.3), measure=measure, signed=signed
            )
        for term, sign in terms:
            if not self._is_free(term):
                continue
            if not varying_terms:
                self._aim(
                    term, sign * target * self.random.dirichlet(np.ones(len(terms)), self.count)[:, 0], signed=signed
                )
            elif measure == "radian":
                self._aim(term, self.random.uniform(-math.pi, math.pi, self.count), signed=True)
            else:
                # In a + b·x, the offset often brings the sum to 0 somewhere among the data.
                crossing = -sign * sum(s * self._size(t, "value") for t, s in varying_terms)
                self._aim(term, self._either(0.5, crossing, abs(target) * self._spread(0.5)), signed=True)


def _power(base: Array, exponent: float) -> Array:
    """Of a negative base, a root is taken as that of its size."""
    power: Array = base**exponent if exponent % 1 == 0 else abs(base) ** exponent
    return power
