"""A search in stages of more and more rows, of which the last brings in the rows that were held out.

If it finds no law, it ends with a projection.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import sympy

from symnet.regression.archive import Problem
from symnet.regression.losses import Loss
from symnet.regression.model import Evaluation, Node, columns_of
from symnet.regression.operators import operators_in
from symnet.regression.projection import Projection
from symnet.regression.running import Budget, Progress, available_trainer, run
from symnet.regression.selection import VERY_NOISY, Choice, choices, is_linear
from symnet.regression.smooth_error import SmoothError
from symnet.regression.table import Array, Table, sample
from symnet.regression.table_search import CLOSE, Findings, TableSearch
from symnet.statistics.likelihoods import ROBUST_LOSSES

_FIRST_ROWS, _MOST_ROWS = 1000, 10_000
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.2, 2000
# A table with fewer distinct rows cannot spare any.
_FEWEST_TO_HOLD_OUT = 40
# The share of the budget at which each stage ends, by the number of stages. The rest is for the projection.
_ENDS = {1: (0.85,), 2: (0.62, 0.85), 3: (0.42, 0.7, 0.85)}
# Once a search has settled, the next stage has this many evaluations to find a shorter description.
_SECOND_LOOK = 150
# With more rows, luck plays little part in the choice, and the time is better spent on the search.
_MOST_ROWS_TO_PROJECT = 2000
# In symbols: how much better a projection must be to replace a formula that leaves no pattern.
_MARGIN_OF_THE_SHORTEST, _ONE_TERM = 2.0, 4


class Options(NamedTuple):
    """What the user asked of the search. `functions` has the built-in ones by name, and each `Operator`."""

    functions: frozenset[str]
    max_size: int
    budget: Budget
    seed: int
    n_jobs: int | None = None
    progress: bool = False
    thresholds: frozenset[str] = frozenset()
    outliers: bool = True
    smooth: SmoothError | None = None
    # What the progress bar begins with.
    label: str = "discover"

    @property
    def operators(self) -> dict[str, sympy.Lambda]:
        """The user's own operators, by name."""
        return {operator.name: operator.definition for operator in operators_in(self.functions)}

    def problem(self, table: Table, *, weighted: bool) -> Problem:
        """The search of a table with these options."""
        return Problem(
            self.smooth.with_precision(table) if self.smooth else table,
            available_trainer(),
            self.functions,
            self.max_size,
            weighted=weighted,
            thresholds=self.thresholds,
            indicators=frozenset(k for k, column in enumerate(table.columns) if ((column == 0) | (column == 1)).all()),
            outliers=self.outliers,
            stepwise=True,
            smooth=self.smooth,
        )


class Outcome(NamedTuple):
    """`search` is the last stage. `tested` is what was chosen while the rows `held_out` were still unseen.

    `projected` are the formulas of the projection, best first.
    """

    search: TableSearch
    stopped: str
    held_out: Array
    tested: Choice | None
    projected: list[Choice]


def _held_out(table: Table, seed: int) -> Array:
    """A fifth of the settings of the inputs, so that replicates stay together. Of rows, if the settings are few."""
    if len(table) < _FEWEST_TO_HOLD_OUT or not len(table.columns):
        return np.zeros(0, int)
    groups = table.points if table.distinct_rows >= _FEWEST_TO_HOLD_OUT else np.arange(len(table))
    count = round((groups.max() + 1) * min(_HELD_OUT_SHARE, _MOST_HELD_OUT / len(table)))
    return np.flatnonzero(np.isin(groups, np.random.default_rng(seed).permutation(groups.max() + 1)[: max(count, 1)]))


def _stays_settled(search: TableSearch) -> bool:
    """Whether a formula that was settled on fewer rows holds on these, and a short look finds nothing better."""
    best, limit = search.archive.best, search.evaluations + _SECOND_LOOK
    if not search.archive.is_enough(best) and search.archive.has_pattern(best):
        return False
    for _ in () if best.is_exact else search.run():
        if search.evaluations >= limit:
            break
    search.collect()
    return search.archive.best.length > best.length - 1


def _needs_projection(search: TableSearch, choice: Choice) -> bool:
    """Whether no formula comes close, or only one that so much noise cannot tell from luck."""
    # A model's output has no noise to average out.
    if search.problem.smooth or search.loss.name in ROBUST_LOSSES or len(search.problem.table) > _MOST_ROWS_TO_PROJECT:
        return False
    if not choice.is_shortest:
        return search.validation.best.error > CLOSE**2 * search.validation.null_error
    entry = search.archive.judge(choice.net)
    return bool(entry and columns_of(entry.net) and search.archive.noise_share(entry) > VERY_NOISY)


def _project(search: TableSearch, choice: Choice, budget: Budget, progress: Progress) -> list[Choice]:
    """The formulas of the projection, best first. There are none if it bears out a `choice` of the shortest formula."""
    projection, counted = Projection(search.validation, search.new_seed()), search.evaluations
    shortest = projection.judge(choice.net) if choice.is_shortest else None
    for _ in projection.run():
        search.evaluations = counted + projection.evaluations
        progress.update(used := budget.used(search.evaluations), search.archive.best)
        if used >= 1:
            break
    ranked = sorted(projection.front, key=projection.merit)
    if shortest:
        # Further curves would follow the reference's luck, since the rows themselves show no need for them.
        longest = shortest.description.size + _ONE_TERM
        ranked = [each for each in ranked if each.description.size <= longest or is_linear(each.net)]
        if projection.merit(shortest) < projection.merit(ranked[0]) + _MARGIN_OF_THE_SHORTEST:
            return []
    return [Choice(each.net, is_shortest=False, is_projected=True) for each in ranked]


def search_in_stages(
    problem: Problem, loss: Loss, options: Options, starts: Sequence[Node], progress: Progress
) -> Outcome:
    table, seed = problem.table, options.seed
    held_out = _held_out(table, seed)
    training = table.take(np.delete(np.arange(len(table)), held_out))
    tables = [sample(training, _FIRST_ROWS, seed)]
    if len(training) > 1.5 * _FIRST_ROWS:
        tables.append(sample(training, _MOST_ROWS, seed))
    unseen = len(tables)
    if len(held_out) and len(training) < _MOST_ROWS:
        tables.append(table)

    search, stopped, tested = TableSearch(problem._replace(table=tables[0]), seed, loss, Findings()), "budget", None
    search.head_start = min(search.head_start, options.budget.evaluations / 4)
    for net in starts:
        search.start_from(net)
    for stage, (rows, end) in enumerate(zip(tables, _ENDS[len(tables)], strict=True), 1):
        search = search.on(rows) if stage > 1 else search
        try:
            if stopped == "budget" or (stopped == "settled" and not _stays_settled(search)):
                stopped = run(search, options.budget, options.n_jobs, progress, end)
        except KeyboardInterrupt:
            stopped = "interrupted"
        if stage == unseen and len(held_out):
            # As in the end, a formula is passed over if it has no value on some row. Their targets stay unseen.
            hidden = table.take(held_out)
            tested = next(each for each in choices(search) if np.isfinite(Evaluation(each.net, hidden).value).all())
    projected: list[Choice] = []
    try:
        if stopped != "interrupted" and _needs_projection(search, choice := next(choices(search))):
            projected = _project(search, choice, options.budget, progress)
        elif stopped == "budget":
            stopped = run(search, options.budget, options.n_jobs, progress)
    except KeyboardInterrupt:
        stopped = "interrupted"
    return Outcome(search, stopped, held_out, tested, projected)
