"""The search of a table: mutations, stepwise regression and a look for pieces take turns, and share what they find."""

import math
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from symnet.regression.archive import Archive, Entry, Problem
from symnet.regression.cross_validation import CrossValidation
from symnet.regression.losses import Loss
from symnet.regression.model import THRESHOLDS, Evaluation, Node, Term, columns_of, nodes, shape, total
from symnet.regression.noise import rounding_steps
from symnet.regression.pieces import find_split, has_kink, joined
from symnet.regression.search import Search
from symnet.regression.stepwise import Stepwise
from symnet.regression.table import Table

# The mutations have this many evaluations to themselves: few on measurements, and more on a computed target, which
# is likelier to follow a law.
_HEAD_STARTS = {"measured": 400, "computed": 3000}
# A formula that misses by less than this share of the target's spread is close to a law.
CLOSE = 0.04
# The share of the work for stepwise regression: while it gains on a table with no close formula, and otherwise.
_LARGE_SHARES, _SMALL_SHARES = {"measured": 0.75, "computed": 0.35}, {"measured": 0.3, "computed": 0.05}
# On a table of more rows, the mutations mostly work on a large part of them, so that an evaluation costs more.
_LARGE_TABLE = 2000
# A table with more columns counts as measured.
_MOST_COLUMNS_OF_A_LAW = 10
# A longer formula is no use as a parent of mutations.
_LONGEST_PARENT = 80
# Stepwise regression has stalled after this many evaluations with no gain, and as many as led to its last gain.
_STALLED = 4000
# Each piece of a law is searched for this many evaluations.
_FOR_PIECES = 800
# A formula of more nats may be a shorter one in disguise. Stepwise regression looks for this many evaluations.
_LONG, _GLANCE = 50, 200
_HANDED_ON = 12
# A network within this many nats of the best may become the best once its numbers are rounded.
_RUNNER_UP = 15


class Findings(NamedTuple):
    """What a search hands on: the networks with the shortest descriptions, and those that predict best."""

    shortest: Sequence[Node] = ()
    predictive: Sequence[Node] = ()
    looked_for_pieces: bool = False


def origin(table: Table) -> str:
    """Measurements have few digits, so they repeat or are rounded. A computed target has all of a double's."""
    target = table.target[:2000]
    has_few_digits = rounding_steps(target).any() or (target.astype(np.float32) == target).all()
    repeats = len(np.unique(target)) < 0.9 * len(target)
    return "measured" if has_few_digits or repeats or len(table.columns) > _MOST_COLUMNS_OF_A_LAW else "computed"


class TableSearch(Search):
    """The archive ranks networks by description length, and `validation` ranks them by leave-one-out error.

    With a likelihood for its loss, the mutations search the least-squares problem that agrees with that loss near the
    best network that stepwise regression has found at the start.
    """

    def __init__(self, problem: Problem, seed: int, loss: Loss, findings: Findings) -> None:
        self.given, self.loss = problem, loss
        self._random = random.Random(seed)
        self._carried = findings.predictive
        self._stepwise: Stepwise | None = None
        self._left_out: tuple[int, ...] = ()
        self._exchanged: set[object] = set()
        self._judged: Entry | None = None
        self._share = self._stepwise_work = self._gained_at = self._allowance = 0.0
        self._origin = "computed" if problem.smooth else origin(problem.table)
        self.head_start: float = 0 if findings.shortest else _HEAD_STARTS[self._origin]
        self._least_cost, self._looked_for_pieces = math.inf, findings.looked_for_pieces
        if loss.is_likelihood:
            # The working problem is only as good as the network that it is taken from.
            stepwise = self._begin_stepwise(())
            for _ in stepwise.run() if len(problem.table.columns) else ():
                pass
            best = min(self.validation.front, key=self.validation.merit)
            working = best.linearisation.found.table
            table = Table.of(working.columns, working.target, working.weights**2, working.multiplier)
            problem = problem._replace(table=table, weighted=True, outliers=False, robust=False)
        judge = Archive(problem).judge if findings.shortest else None
        super().__init__(problem, seed, [entry for net in findings.shortest if judge and (entry := judge(net))])
        self.archive.submit(total(Term(Loss().best_constant(problem.table))))

    def _predictive(self) -> Sequence[Node]:
        return [forecast.net for forecast in self._stepwise.validation.front] if self._stepwise else self._carried

    def findings(self) -> Findings:
        entries = (*self.archive.entries[:_HANDED_ON], *self.archive.front())
        shortest = list(dict.fromkeys(entry.net for entry in entries))
        return Findings(shortest, self._predictive(), self._looked_for_pieces)

    def adopt(self, findings: Findings) -> None:
        """Take what a worker has found on the same rows."""
        self.archive.add(filter(None, map(self.archive.judge, findings.shortest)))
        self._looked_for_pieces |= findings.looked_for_pieces
        for net in findings.predictive:
            self.validation.add(self.validation.judge(net))

    def start_from(self, net: Node) -> None:
        """Take a network from elsewhere, as it is and trained."""
        self.archive.submit(net)
        self.validation.submit(net)

    def on(self, table: Table) -> Self:
        """A search that carries on with other rows."""
        search = type(self)(self.given._replace(table=table), self.new_seed(), self.loss, self.findings())
        for entry in self.archive.entries[: 1 if search.archive.best.is_exact else _HANDED_ON // 3]:
            search.archive.submit(entry.net)
        search.evaluations = self.evaluations
        return search

    @property
    def validation(self) -> CrossValidation:
        """On the rows that are not outliers. It always holds the linear model."""
        stepwise = self._stepwise or self._begin_stepwise(self.archive.outliers(self.archive.best))
        return stepwise.validation

    def _begin_stepwise(self, outliers: tuple[int, ...]) -> Stepwise:
        table, nets = self.given.table, self._predictive()
        table = table.take(np.delete(np.arange(len(table)), outliers)) if outliers else table
        validation = CrossValidation(self.given, table, self.loss)
        self._stepwise, self._left_out, self._exchanged = Stepwise(validation, self._random), outliers, set()
        for net in nets:
            validation.submit(net)
        for _ in self._stepwise.run(is_linear=True) if len(table.columns) else ():
            pass
        validation.rescale()
        return self._stepwise

    def is_close(self, entry: Entry) -> bool:
        """Whether an entry misses by little of the target's spread, on all rows but true outliers."""
        table = self.archive.models.tables[entry.noise.asinh_scale]
        if self.loss.is_likelihood or entry.noise.sigma > CLOSE * min(float(np.std(table.weights * table.goal)), 1.0):
            return entry.is_exact and not self.loss.is_likelihood and not entry.noise.outliers
        residuals = np.delete(Evaluation(entry.net, table).residuals, self.archive.outliers(entry))
        return bool(np.sqrt(np.mean(residuals**2)) <= CLOSE * np.std(table.weights * table.goal))

    def run(self) -> Iterator[None]:
        counted, rows = self.evaluations, len(self.problem.table)
        cost = rows / 200 if rows > _LARGE_TABLE else 1
        for _ in super().run():
            yield
            if not self._looked_for_pieces and self._may_have_pieces():
                self._looked_for_pieces = True
                yield from self._search_pieces()
            share = self._present_share() if self.evaluations > self.head_start else 0.0
            self._allowance += (self.evaluations - counted) * cost * share / (1 - share)
            while self._allowance > 0 and self._present_share():
                yield from self._stepwise_round()
            counted = self.evaluations

    def _may_have_pieces(self) -> bool:
        best = self.archive.best
        if best.is_exact:
            return has_kink(best.net) or best.description.nats > _LONG
        return self.evaluations > 2 * self.head_start and bool(self._present_share())

    def _present_share(self) -> float:
        if not self.problem.stepwise:
            return 0.0
        large, small = _LARGE_SHARES[self._origin], _SMALL_SHARES[self._origin]
        if (best := self.archive.best) is not self._judged:
            self._judged, self._share = best, large
            if self.is_close(best):
                # A long formula that leaves only noise may be a clumsy form of one or two simple terms.
                may_be_clumsy = best.description.nats > _LONG and not best.is_exact and self._stepwise_work < _GLANCE
                self._share = small * (may_be_clumsy or has_kink(best.net) or self.archive.has_pattern(best))
        has_stalled = self._stepwise_work > 2 * self._gained_at + _STALLED
        return min(self._share, small) if has_stalled else self._share

    def _stepwise_round(self) -> Iterator[None]:
        self.settle_outliers()
        validation, stepwise = self.validation, self._stepwise
        assert stepwise
        start = None
        # A new network from the mutations lends its terms, and is grown once.
        fresh = [entry for entry in self.archive.front() if shape(entry.net) not in self._exchanged]
        if fresh and self._random.random() < 0.3:
            entry = self.archive.best if self.archive.best in fresh else self._random.choice(fresh)
            self._exchanged.add(shape(entry.net))
            stepwise.borrow(entry.net)
            start = validation.submit(entry.net)
        for work in stepwise.run(start):
            self.evaluations += work
            self._stepwise_work += work
            self._allowance -= work
            yield
        self.hand_to_archive()
        if self._stepwise_work < 2 * _GLANCE:
            # The share depends on whether that glance is over.
            self._judged = None
        if (cost := validation.cost(validation.best)) < self._least_cost - 2:
            self._gained_at = self._stepwise_work
        self._least_cost = cost

    def settle_outliers(self) -> None:
        """Begin the cross-validation again if the best formula has other outliers than it left out."""
        if self._stepwise and (outliers := self.archive.outliers(self.archive.best)) != self._left_out:
            self._begin_stepwise(outliers)

    def hand_to_archive(self) -> None:
        """Only what could be the shortest description goes there, so that long sums do not crowd out short parents."""
        fresh = [forecast.net for forecast in self.validation.front if shape(forecast.net) not in self._exchanged]
        self._exchanged.update(map(shape, fresh))
        judged = sorted(filter(None, map(self.archive.judge, fresh)), key=lambda entry: entry.length)
        for entry in judged[:2]:
            if entry.length > self.archive.best.length + _RUNNER_UP:
                break
            if self._is_usable(entry):
                self.archive.submit(entry.net)

    def _is_usable(self, entry: Entry) -> bool:
        """Whether a network may be the law, or a parent of it. Long or kinked approximations mislead the mutations."""
        is_computed = self._origin == "computed"
        is_smooth = not any(node.function in THRESHOLDS for node in nodes(entry.net))
        if entry.description.nats < _LONGEST_PARENT and (is_smooth or not is_computed):
            return True
        return entry.is_exact or ((is_computed or self.is_close(entry)) and not self.archive.has_pattern(entry))

    def _search_pieces(self) -> Iterator[None]:
        problem, archive = self.problem, self.archive
        if not problem.thresholds or self.loss.is_likelihood:
            return
        table = problem.table
        columns = range(len(table.columns)) if len(table.columns) <= 6 else sorted(columns_of(archive.best.net))
        if not (split := find_split(table, list(columns), (entry.net for entry in archive.front()))):
            return
        pieces = []
        for rows in (split.below, ~split.below):
            half = problem._replace(table=table.take(np.flatnonzero(rows)), max_size=max(problem.max_size // 2, 1))
            side = Search(half, self.new_seed())
            for _ in side.run():
                yield
                if side.evaluations >= _FOR_PIECES:
                    break
            side.collect()
            self.evaluations += side.evaluations
            # A smooth law that is hard to find can pass for two pieces, but they are then no easier.
            best = side.archive.best
            if self._origin == "computed" and not best.is_exact and side.archive.has_pattern(best):
                return
            # A piece must have a value on the other side too.
            nets = (entry.net for entry in side.archive.entries)
            pieces.append(next(net for net in nets if np.isfinite(Evaluation(net, table).value).all()))
        for net in joined(table, split.axis, *pieces):
            if all(node.function in ("sum", *problem.functions, *problem.thresholds) for node in nodes(net)):
                self.start_from(net)
