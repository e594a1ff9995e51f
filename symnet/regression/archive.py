"""The best networks so far, judged on all the search's rows by description length."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from symnet.regression.description_length import Description, describe
from symnet.regression.model import FREE, LOOSE, Evaluation, Node, columns_of, nodes, shape
from symnet.regression.noise import Noise, NoiseModels, asinh_scales, has_classes
from symnet.regression.simplify import simplify
from symnet.regression.smooth_error import SmoothError
from symnet.regression.status import isolated_outliers, residual_pattern
from symnet.regression.table import EXACT, Table
from symnet.regression.trainer import Candidate, Trainer
from symnet.statistics.residuals import Pattern

_MOST_RUNNERS_UP = 24
_FALSE_ALARMS = 0.002
# In nats. A longer formula can follow another smooth curve to ten digits.
_TOO_SHORT_TO_IMITATE = 45


class Problem(NamedTuple):
    """What is searched for.

    `price` gives a network's cost in nats in place of its description length. `thresholds` has "ramp" and "step" if
    formulas may come in pieces. `indicators` are the columns that hold only 0 and 1. `outliers` says whether rows
    may be set apart, and `robust` whether the test for a pattern may clip large residuals. `stepwise` lets stepwise
    regression take turns with the mutations. `smooth` is given if the target is a model's output, and has no noise.
    `is_feasible` tests a network for the user's constraints. One that fails may be a parent, but is no result.
    """

    table: Table
    trainer: type[Trainer]
    functions: frozenset[str]
    max_size: int = 60
    weighted: bool = False
    starts: tuple[Node, ...] = ()
    price: Callable[[Node], float] | None = None
    thresholds: frozenset[str] = frozenset()
    indicators: frozenset[int] = frozenset()
    outliers: bool = True
    robust: bool = True
    stepwise: bool = False
    smooth: SmoothError | None = None
    is_feasible: Callable[[Node], bool] | None = None

    def allows(self, net: Node) -> bool:
        """An indicator may shift or scale other terms, but has no power and is the argument of no function."""
        for node in nodes(net) if self.indicators else ():
            for term in node.terms:
                if any(f.base in self.indicators and (f.power != 1 or f.free) for f in term.factors):
                    return False
            if node.function not in ("sum", "exp") and self.indicators & columns_of(node):
                return False
        return True

    def describe(self, net: Node) -> Description | None:
        """None for a network that is not allowed."""
        found = describe(net, self.table.column_signs)
        if found.size > self.max_size or found.parameters > max(1, len(self.table) - 2) or not self.allows(net):
            return None
        return found._replace(nats=self.price(net)) if self.price else found


class Entry(NamedTuple):
    """`length` is the nats that it takes to state the network and then the residuals."""

    length: float
    net: Node
    description: Description
    noise: Noise

    @property
    def is_exact(self) -> bool:
        return self.noise.sigma <= EXACT


class Archive:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.table = problem, problem.table
        scales = [math.inf] if problem.weighted else asinh_scales(problem.table.target)
        self.models = NoiseModels(problem.table, scales, outliers=problem.outliers)
        self._entries: dict[object, Entry] = {}
        self._tried: dict[object, float] = {}

    @property
    def entries(self) -> list[Entry]:
        """Shortest first."""
        return sorted(self._entries.values(), key=lambda entry: entry.length)

    @property
    def best(self) -> Entry:
        return min(self._entries.values(), key=lambda entry: entry.length)

    def front(self) -> list[Entry]:
        """By size, each entry that leaves less unexplained than all smaller ones."""
        found: list[Entry] = []
        for entry in sorted(self._entries.values(), key=lambda entry: (entry.description.size, entry.length)):
            if not found or (
                entry.description.size > found[-1].description.size and entry.noise.nats < found[-1].noise.nats
            ):
                found.append(entry)
        return found

    def add(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            old = self._entries.get(key := shape(entry.net))
            if old is None or entry.length < old.length:
                self._entries[key] = entry
        if len(self._entries) > 4 * _MOST_RUNNERS_UP:
            kept = {id(entry) for entry in self.entries[:_MOST_RUNNERS_UP] + self.front()}
            self._entries = {key: entry for key, entry in self._entries.items() if id(entry) in kept}

    def judge(self, net: Node, asinh_scale: float | None = None) -> Entry | None:
        """The network as it stands, under the noise model that suits it or under the given one."""
        if not (description := self.problem.describe(net)):
            return None
        if self.problem.is_feasible and columns_of(net) and not self.problem.is_feasible(net):
            return None
        values, count = Evaluation(net, self.table).value, description.parameters
        noise = self.models.under(asinh_scale, values, count) if asinh_scale else self.models.best(values, count)
        if smooth := self.problem.smooth:
            noise = smooth.priced(noise, self.models, len(values))
        return Entry(description.nats + noise.nats, net, description, noise) if noise.nats < math.inf else None

    def outliers(self, entry: Entry) -> tuple[int, ...]:
        """The rows that may be left out. The noise model's own `outliers` may also be a heavy tail, or a region."""
        return isolated_outliers(entry.net, self.models.tables[entry.noise.asinh_scale], entry.noise.outliers)

    def pattern(self, entry: Entry, false_alarms: float = _FALSE_ALARMS) -> Pattern | None:
        """Rounding error may have one too, so a short formula that is exact on every row is believed."""
        if entry.is_exact and not entry.noise.outliers and entry.description.nats < _TOO_SHORT_TO_IMITATE:
            return None
        table = self.models.tables[entry.noise.asinh_scale]
        robust = self.problem.robust and not has_classes(table.target)
        return residual_pattern(entry.net, table, entry.noise.outliers, false_alarms, robust=robust)

    def has_pattern(self, entry: Entry) -> bool:
        """Whether an entry fails to explain the data."""
        return self.pattern(entry) is not None

    def noise_share(self, entry: Entry) -> float:
        """The size of an entry's residuals, as a share of the target's spread under the same noise model."""
        return entry.noise.sigma / self.models.spreads[entry.noise.asinh_scale]

    def is_enough(self, entry: Entry) -> bool:
        """Whether the target is a model's output, and what an entry leaves may be that model's own error."""
        smooth = self.problem.smooth
        return bool(smooth and (entry.is_exact or smooth.is_enough(entry.description.nats, self.noise_share(entry))))

    def table_for(self, noise: Noise) -> Table:
        table = self.models.tables[noise.asinh_scale]
        return table.take(np.delete(np.arange(len(table)), noise.outliers)) if noise.outliers else table

    def submit(self, net: Node) -> None:
        """Train a network on all rows, as it is and with its numbers set free, and keep what comes of it."""
        if not (entry := self.judge(net)):
            return
        key = shape(net)
        if entry.length > self._tried.get(key, math.inf) - 1:
            return
        self._tried[key] = entry.length
        size = entry.description.size
        bar = min((e.noise.nats for e in self._entries.values() if e.description.size < size), default=math.inf)
        self.add([entry])
        if entry.noise.nats > bar + 20 + len(self.table) / 4 and net not in self.problem.starts:
            return
        table = self.table
        columns = [column for column in sorted(columns_of(net)) if not table.has_zero[column]]
        loose = FREE | LOOSE
        for attempt in range(4):
            candidates = [Candidate(entry.net)] + [Candidate(entry.net, loose, loose)] * (attempt < 2)
            trainer = self.problem.trainer(rows := self.table_for(entry.noise), columns)
            freedom, smooth = max(len(rows) - entry.description.parameters, 1), self.problem.smooth
            trained = trainer.train(candidates, min(freedom, 2 * smooth.evidence) if smooth else freedom)
            nets = {shape(new): new for raw, _ in trained if (new := simplify(raw, table.column_signs))}
            self.add(found := [judged for net in nets.values() if (judged := self.judge(net))])
            if not found:
                return
            before, entry = entry, min(found, key=lambda entry: entry.length)
            self._tried[key] = min(self._tried[key], entry.length)
            # Training under one noise model may reveal that another suits better.
            if (entry.noise.asinh_scale, entry.noise.outliers) == (before.noise.asinh_scale, before.noise.outliers):
                return
            if entry.length > self.best.length + len(table) / 2:
                return
