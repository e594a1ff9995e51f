"""The search of `repair`: that of `discover`, opened by a round that tries every edit of the user's formula.

That round is a beam search, which makes one more edit at a time for as long as that shortens the description. If
no listed edit will do, the ordinary rounds follow, with the user's formula as a fixed part.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from symnet.regression.archive import Entry, Problem
from symnet.regression.constants import WEIGHTS, recognised
from symnet.regression.description_length import REAL, TERM, describe
from symnet.regression.model import (
    DEFAULT_FUNCTIONS,
    Evaluation,
    Exact,
    Factor,
    Node,
    Numbers,
    Term,
    columns_of,
    nodes,
    total,
)
from symnet.regression.repair.archive import RepairArchive, Variant, is_allowed
from symnet.regression.repair.edits import EDITS, Kinds
from symnet.regression.repair.sites import ONE, Edit, Sites, Text, Unknown, View, factor, term
from symnet.regression.screening import Screen
from symnet.regression.search import AnyRound, Search
from symnet.regression.settings import Sampler
from symnet.regression.simplify import simplify
from symnet.regression.table import PRECISION, Table
from symnet.regression.trainer import NumPyTrainer, Trainer, train_parameters

# In nats. This keeps the formula as it was written unless the data speak clearly.
_ANY_EDIT = 3.0
# The prior probability that a factor or a term is missing which no listed edit adds, and that the formula is another.
_UNLISTED, _REWRITE = 0.05, 0.02
# An unlisted term or factor with more new numbers than this makes another formula.
_MOST_NEW_NUMBERS = 2
# A repair that costs more nats than this may be standing in for two common edits.
_TWO_EDITS = 18.0
# The rows on which starting values are compared, and on which a formula that is far from the data is trained.
_GRID_ROWS, _TRAINING_ROWS = 32, 160
# From this many rows on, residuals that look like noise leave room only for small changes.
_MANY_ROWS = 40
# Where only noise is left, changes of form are tried only if some small edit gains this many nats.
_SIGN_OF_A_FAULT = 7.0
# A quick fit stops when a step gains less than this share of the cost.
_ROUGH = 1e-4
# The width of the beam, and of that in which two wrong numbers are looked for.
_WIDTH, _WIDTH_FOR_NUMBERS = 5, 16
# The most formulas of one batch that are trained on all rows, and how many nats they may be behind the lead.
_MOST_FINALISTS, _MARGIN = 12, 14.0
# The networks that the ordinary rounds train, in C and in NumPy, and how many of their best may be repairs or rivals.
_EVALUATIONS, _SLOW_EVALUATIONS, _MOST_ENTRIES = 1800, 240, 6
_LARGEST_REWRITE = 26


class Tried(NamedTuple):
    """A variant after a quick fit. `rank` is a rough description length, and `cost` the sum of squared residuals."""

    rank: float
    cost: float
    variant: Variant


_rank = operator.attrgetter("rank")


def _spread(table: Table, rows: int) -> Table:
    """At most so many rows, over the target's whole range."""
    if len(table) <= rows:
        return table
    return table.take(np.argsort(table.target, kind="stable")[np.linspace(0, len(table) - 1, rows).round().astype(int)])


class RepairSearch(Search):
    """At most `most_edits` are made together, and relative errors up to `tolerance` do not count."""

    archive: RepairArchive

    def __init__(self, formula: Node, table: Table, trainer: type[Trainer], most_edits: int, tolerance: float) -> None:
        values = Evaluation(formula, table).value
        own_column = values if np.isfinite(values).all() else np.ones(len(table))
        wider = replace(
            Table.of(np.vstack([table.columns, own_column]), table.target), precision=max(tolerance, PRECISION)
        )
        problem = Problem(wider, trainer, frozenset(DEFAULT_FUNCTIONS), max_size=_LARGEST_REWRITE)
        super().__init__(problem, seed=0, archive=(archive := RepairArchive(problem, formula, tolerance)))
        # A constant column is only a number.
        columns = np.flatnonzero(np.ptp(table.columns, axis=1)).tolist()
        self._edits, self._limit = EditRound(archive, columns, most_edits), math.inf
        self._may_add = bool(columns and most_edits)
        # With few rows, or few values of a column, several formulas may be exact.
        self._is_rich = all(len(np.unique(archive.table.columns[column])) >= 12 for column in columns)

    def rounds(self) -> Iterator[AnyRound]:
        yield self._edits
        is_doubtful = not self._edits.is_plain() or self.archive.has_weak_evidence()
        if self._may_add and is_doubtful and not self.archive.is_exact(self.archive.chosen):
            budget = _SLOW_EVALUATIONS if self.problem.trainer is NumPyTrainer else _EVALUATIONS
            self._limit = self.evaluations + budget
            self.archive.submit(total(Term(float(self.archive.table.target.mean()))))
            self.archive.submit(self.archive.own_values)
            if np.isfinite(self.archive.table.target / self.archive.table.columns[-1]).all():
                yield FactorRound(self.problem, budget // 2)
            yield from super().rounds()

    def run(self) -> Iterator[None]:
        for _ in super().run():
            yield
            if self.evaluations >= self._limit or (self._is_rich and self.archive.is_exact(self.archive.chosen)):
                break
        self.collect()
        for entry in self.archive.entries[:_MOST_ENTRIES]:
            self.archive.consider(_as_edit(entry, self.archive), entry.noise)


class FactorRound:
    """An ordinary search for the target divided by the formula, where a missing factor stands alone."""

    def __init__(self, problem: Problem, budget: int) -> None:
        columns, target = problem.table.columns, problem.table.target
        self._search = Search(problem._replace(table=Table.of(columns[:-1], target / columns[-1])), seed=0)
        self._budget, self._own, self._signs = budget, Factor(len(columns) - 1), problem.table.column_signs

    def run(self) -> Iterator[int]:
        counted = 0
        for _ in self._search.run():
            yield self._search.evaluations - counted
            if (counted := self._search.evaluations) >= self._budget:
                return

    def finalists(self) -> list[Node]:
        self._search.collect()
        factors = [Factor(entry.net) for entry in self._search.archive.entries[:_MOST_ENTRIES]]
        return [net for each in factors if (net := simplify(total(Term(1.0, (self._own, each), 0)), self._signs))]


class EditRound:
    """The beam search over edits. It hands its formulas to the archive as it goes, since they steer the beam."""

    def __init__(self, archive: RepairArchive, columns: Sequence[int], most_edits: int) -> None:
        self.archive, self._columns, self._most_edits = archive, columns, most_edits
        self._screens: dict[object, Screen] = {}
        self._wrong_numbers: list[Tried] = []
        target, scales = archive.table.target, list(archive.models.tables)
        # Near a change of sign, a relative error is huge for all but the right formula.
        scale = scales[min(2 if target.min() <= 0 <= target.max() else 0, len(scales) - 1)]
        self._usual_noise = archive.written.noise._replace(asinh_scale=scale, outliers=())

    def finalists(self) -> list[Node]:
        return []

    def run(self) -> Iterator[int]:
        archive, parents = self.archive, [self.archive.written.variant]
        for count in range(1, self._most_edits + 1):
            if archive.is_exact(archive.chosen):
                return
            tried: list[Tried] = []
            if count == 2 and not self._is_cheap():
                # Two wrong numbers can hide each other, while edits that bend to the data crowd them out of the beam.
                yield from self._edit(_distinct(self._wrong_numbers, _WIDTH_FOR_NUMBERS), EDITS[:1], tried)
            yield from self._edit(parents, EDITS, tried)
            chosen = archive.chosen.variant
            if archive.explains(archive.chosen) and len(chosen.made) < count:
                return
            parents = _distinct(tried, _WIDTH)
            if len(chosen.edits) == count and columns_of(chosen.net):
                parents = [replace(chosen, simple={}), *(each for each in parents if each.net is not chosen.net)]
            parents = parents[: 1 if self._is_cheap() else 2 if self.is_plain() else _WIDTH]

    def is_plain(self) -> bool:
        """Whether the chosen formula explains the data without bending to them."""
        chosen = self.archive.chosen
        return len(chosen.errors) < 2 and len(chosen.variant.made) < 3 and self.archive.explains(chosen)

    def _is_cheap(self) -> bool:
        return self.is_plain() and self.archive.chosen.entry.description.nats < _TWO_EDITS

    def _edit(self, parents: Sequence[Variant], groups: Sequence[Kinds], tried: list[Tried]) -> Iterator[int]:
        """Try every edit of each parent, and hand the best of each group of kinds to the archive."""
        archive = self.archive
        noise = archive.chosen.noise if archive.explains(archive.chosen) else self._usual_noise
        rows = archive.table_for(noise)
        few_rows, grid_rows = _spread(rows, _TRAINING_ROWS), _spread(rows, _GRID_ROWS)
        for parent in parents:
            is_chosen = parent.net is archive.chosen.variant.net
            is_close = is_chosen and len(rows) >= _MANY_ROWS and archive.explains(archive.chosen)
            table = rows if is_close else few_rows
            screen = Screen(table, self._columns, (), Sampler(0))
            screen = self._screens.setdefault((noise.asinh_scale, noise.outliers, len(table)), screen)
            view = View(parent.net, parent.numbers, table, screen)
            grid = None if is_close else View(parent.net, parent.numbers, grid_rows)
            evaluation = Evaluation(parent.net, archive.table, parent.numbers)
            sites = Sites(evaluation, archive.written.variant.net, self._columns, view)
            first = len(tried)
            for kinds in groups:
                if is_close and kinds is EDITS[-1]:
                    least = min((each.cost for each in tried[first:]), default=math.inf)
                    if view.costs(parent.net, {})[0] < least * math.exp(2 * _SIGN_OF_A_FAULT / len(table)):
                        break
                edits = [edit for kind, chance in kinds.items() for edit in _priced(list(kind(sites)), chance)]
                fresh = sorted(self._try(parent, edits, view, grid), key=_rank)
                if kinds is EDITS[0] and not parent.edits:
                    self._wrong_numbers = [each for each in fresh if each.variant.numbers]
                tried += fresh
                lead = min(map(_rank, tried), default=0.0)
                for each in fresh[:_MOST_FINALISTS]:
                    if each is fresh[0] or each.rank < lead + _MARGIN:
                        archive.consider(each.variant, noise)
                yield len(edits)

    def _try(self, parent: Variant, edits: Sequence[Edit], view: View, grid: View | None) -> list[Tried]:
        """Train each edit from its best starting values. With no `grid`, only if a small step would gain something."""
        rows = len(view.table)
        variants, fitted = [], []
        for edit in edits:
            if len(parent.numbers) + len(edit.starts) > rows - 2 or not _keeps(edit.net, parent.numbers):
                continue
            start = (grid.best_start(edit) if grid else view.small_start(edit)) if edit.starts else {}
            if start is None:
                continue
            variant = Variant(edit.net, (*parent.edits, edit), parent.numbers | start)
            if start:
                variants.append(variant)
            elif (cost := float(view.costs(edit.net, {})[0])) < math.inf:
                fitted.append((cost, variant))
        if parent.numbers:
            # These costs allow for refitting the parent's numbers only to first order.
            variants, fitted = variants + [each for _, each in sorted(fitted, key=lambda pair: pair[0])[:6]], []
        fits = train_parameters(
            self.archive.problem.trainer, [(each.net, each.numbers) for each in variants], view.evaluation, _ROUGH
        )
        fitted += [(cost, replace(each, numbers=numbers)) for each, (numbers, cost) in zip(variants, fits, strict=True)]
        floor = rows * view.table.precision**2
        return [
            Tried(variant.nats + 4 * len(variant.numbers) + rows / 2 * math.log(cost + floor), cost, variant)
            for cost, variant in fitted
            if cost < math.inf and is_allowed(variant.numbers)
        ]


def _as_edit(entry: Entry, archive: RepairArchive) -> Variant:
    """What an ordinary round found, as one edit whose trained numbers are unknowns."""
    written = archive.written.variant.net
    numbers: Numbers = {}
    converted: dict[int | Node, Node] = {len(archive.table.columns) - 1: written}

    def number(value: float, kind: str, is_trained: bool) -> float:
        if not is_trained:
            return Exact(recognised(value))
        numbers[unknown := Unknown(kind)] = value
        return unknown

    def convert(old: Factor) -> Factor:
        sign = archive.table.column_signs[old.base] if isinstance(old.base, int) else old.base.sign
        is_magnitude = sign != 1 and (old.free or not old.is_plain)
        return Factor(converted.get(old.base, old.base), number(old.power, "exponent", old.free), old.odd, is_magnitude)

    for node in nodes(entry.net):
        terms = [term(number(w, "coefficient", abs(w) not in WEIGHTS), *map(convert, fs)) for w, fs, _ in node.terms]
        converted[node] = net = Node(node.function, tuple(terms))
    nats = entry.description.nats - REAL * len(numbers) + _ANY_EDIT
    new_numbers = sum(abs(each.weight) != 1 for node in nodes(entry.net) for each in node.terms)
    new_numbers += sum(unknown.kind == "exponent" for unknown in numbers)
    if new_numbers <= _MOST_NEW_NUMBERS and (text := _addition(net, written)):
        nats -= math.log(_UNLISTED) + describe(archive.own_values, archive.table.column_signs).nats
        return Variant(net, (Edit(net, text, nats=nats),), numbers)
    edit = Edit(net, Text("another formula"), nats=nats - math.log(_REWRITE) - TERM)
    return Variant(net, (edit,), numbers, is_rewrite=True)


def _addition(net: Node, written: Node) -> Text | None:
    """Words for what was added, if this is the written formula plus one term, or times one bracket or function."""
    first, terms = net.terms[0], [each for each in net.terms if each != term(ONE, factor(written))]
    factors = [each for each in first.factors if each != factor(written)]
    if len(net.terms) == 2 and len(terms) == 1:
        return Text("term added to the formula: {}", terms[0])
    base = factors[0].base if len(net.terms) == 1 and len(first.factors) == 2 and len(factors) == 1 else None
    # A bracket around one product could cancel the written formula.
    if isinstance(base, Node) and (base.function != "sum" or len(base.terms) > 1):
        return Text("factor added to the formula: {}", term(first.weight, *factors))
    return None


def _priced(edits: list[Edit], chance: float) -> list[Edit]:
    """The edits of one kind share its prior probability, by their odds."""
    odds = max(sum(edit.odds for edit in edits), 1.0)
    return [edit._replace(nats=edit.nats + _ANY_EDIT - math.log(chance * edit.odds / odds)) for edit in edits]


def _distinct(tried: Sequence[Tried], count: int) -> list[Variant]:
    """The best that are not constant. Edits with the same cost have the same effect, so one of them is enough."""
    kept: list[Tried] = []
    for each in sorted(tried, key=_rank):
        if len(kept) < count and all(abs(each.cost - other.cost) > 1e-5 * other.cost for other in kept):
            kept += [each] * any(term.factors for term in each.variant.net.terms)
    return [each.variant for each in kept]


def _keeps(net: Node, numbers: Numbers) -> bool:
    """Whether all the unknowns are still in the network. An edit may not remove what an earlier one added."""
    if not numbers:
        return True
    terms = [each for node in nodes(net) for each in node.terms]
    return numbers.keys() <= {each.weight for each in terms} | {f.power for each in terms for f in each.factors}
