"""The search: many short rounds of different kinds, each on a few rows, whose best formulas go to one archive.

No one kind of round finds every law, so they are mixed at random. docs/internals/search.md gives an overview.
"""

import copy
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Protocol, Self

import numpy as np

from symnet.regression.archive import Archive, Entry, Problem
from symnet.regression.model import FREE, Evaluation, Node, Term, columns_of, nodes, shape, total
from symnet.regression.noise import asinh_scales, rounding_steps
from symnet.regression.parent import Context, Parts
from symnet.regression.population import History, Round, RoundPlan
from symnet.regression.screening import Screen
from symnet.regression.settings import DEFAULT, Sampler, Settings
from symnet.regression.starts import exact_ratio, fresh_starts
from symnet.regression.status import dependence
from symnet.regression.table import Array, Table
from symnet.regression.trainer import Candidate
from symnet.regression.transforms import (
    Substitution,
    TransformedTarget,
    exact_factors,
    random_substitution,
    separable_factors,
    shifted_origins,
    transformed_targets,
)

_ROWS, _ROWS_FOR_A_RATIO = 64, 500
_MOST_RATIOS = 60
# The ranges from which a round draws its evidence, its limit of length and its patience. See `RoundPlan`.
_EVIDENCE = (6, 40)
_LOWEST_MAX_NATS, _HIGHEST_MAX_NATS = 40, 100
_PATIENCE = (6, 12, 24)
_MAX_OPEN_COLUMNS = 10
_RUNNERS_UP = 6
_LARGE_TABLE = 2000
# A search that carries on from another's archive counts as having run this many rounds, so it skips the opening.
_ROUNDS_BEFORE_RESUMING = 20
# No test tells a model's own error from a formula's, so the search for a better formula goes on at least this long.
_TO_CONFIRM_IF_SMOOTH = 10_000


class AnyRound(Protocol):
    def run(self) -> Iterator[int]: ...

    def finalists(self) -> Collection[Node]: ...


class Search:
    """Nothing here reads a clock, so a seed and a number of evaluations reproduce a run.

    Candidates overflow all the time, so callers silence NumPy's floating-point warnings.
    """

    def __init__(
        self,
        problem: Problem,
        seed: int,
        entries: Sequence[Entry] = (),
        settings: Settings = DEFAULT,
        archive: Archive | None = None,
    ) -> None:
        """With `entries`, it carries on from what another search has found. The caller seeds a given `archive`."""
        self.problem, self.archive = problem, archive or Archive(problem)
        self.evaluations = 0
        self._rng = Sampler(seed, settings)
        self._visits: Counter[object] = Counter()
        self._rounds = _ROUNDS_BEFORE_RESUMING if entries else 0
        self._record, self._improved_at, self._leaves_noise = math.inf, 0, False
        self._round: AnyRound | None = None
        self.archive.add(entries)
        table = problem.table
        with np.errstate(all="ignore"):
            values = table.target / table.multiplier
            mean = np.average(values, weights=table.weights**2) if np.ptp(values) else values[0]
            for net in () if entries or archive else (total(Term(float(np.nan_to_num(mean)))), *problem.starts):
                self.archive.submit(net)

    @cached_property
    def _planner(self) -> "Planner":
        return Planner(self.problem, self.archive, self._rng)

    @cached_property
    def _ratio_planner(self) -> "Planner":
        """It has its own random numbers, so that tries that find nothing leave the rest of the search as it is."""
        return self._planner.drawing_from(Sampler(self.evaluations, self._rng.settings))

    def new_seed(self) -> int:
        return self._rng.getrandbits(63)

    def rounds(self) -> Iterator[AnyRound]:
        """The rounds to run, until more work is unlikely to change the best formula. A subclass may add its own."""
        while not self.is_settled():
            yield Round(self.problem, self._plan(), self._visits)
            self._rounds += 1

    def run(self) -> Iterator[None]:
        """Runs the rounds, and yields every few milliseconds."""
        for current in self.rounds():
            self._round = current
            for trained in current.run():
                self.evaluations += trained
                yield
            self.collect()

    def collect(self) -> None:
        """Move the best of the present round to the archive."""
        for net in self._round.finalists() if self._round else ():
            self.archive.submit(net)
        self._round = None

    def is_settled(self) -> bool:
        """Whether the best formula leaves only noise, and has stayed the best for long enough."""
        best = self.archive.best
        if not len(self.problem.table.columns) or (best.is_exact and not columns_of(best.net)):
            return True
        if best.length < self._record - 1:
            self._record, self._improved_at = best.length, self.evaluations
            self._leaves_noise = not self.archive.has_pattern(best)
        waited = self.evaluations - self._improved_at
        is_enough = waited >= _TO_CONFIRM_IF_SMOOTH and self.archive.is_enough(best)
        return (self._leaves_noise or is_enough) and waited >= _evaluations_to_confirm(best)

    def _plan(self) -> RoundPlan:
        rng, planner, best = self._rng, self._planner, self.archive.best
        is_constant = not columns_of(best.net)
        # On a large table, the search is after what is too small for a few rows to show.
        if len(self.problem.table) > _LARGE_TABLE and not is_constant and rng.chance("polish_large_table"):
            return planner.polish(leaves_noise=True)
        if not best.is_exact and (plan := planner.opening(self._rounds)):
            return plan
        if not (best.is_exact or self._leaves_noise) and (plan := self._ratio_planner.exact_ratio()):
            return plan
        # A formula that leaves only noise may be the law with a part too many, or written clumsily.
        is_finished = self._leaves_noise and best.description.nats < (130 if best.is_exact else 70)
        is_new = self._improved_at == self.evaluations
        if (is_finished and is_new) or rng.chance("polish_finished" if is_finished else "polish"):
            return planner.polish(leaves_noise=self._leaves_noise)
        return planner.explore(self._rounds, leaves_noise=self._leaves_noise and not is_constant)


def _evaluations_to_confirm(best: Entry) -> float:
    """The longer a formula is, the more others there are that are shorter and might fit as well."""
    nats = min(best.description.nats, 200)
    if best.is_exact:
        return 25 * math.exp(nats / 9.5)
    if not columns_of(best.net):
        # A fast wave looks like noise too.
        return 10_000
    if len(best.net.terms) == len(nodes(best.net)) == 1:
        # One product is seldom a stand-in for something else.
        return 400 + 60 * math.exp(min(nats, 36) / 9)
    return 700 + 60 * math.exp(nats / 6.5)


class Planner:
    """Chooses the rows, the target, the columns and the first formulas of each round."""

    def __init__(self, problem: Problem, archive: Archive, rng: Sampler) -> None:
        self._problem, self._archive, self._rng = problem, archive, rng
        self._asinh_scales = asinh_scales(problem.table.target)
        # A given start is a formula of the original columns, for the target itself.
        self._transformed = (
            {} if problem.starts else transformed_targets(problem.table, problem.functions, rng.settings)
        )
        may_shift = not problem.starts and len(problem.table.columns) <= _MAX_OPEN_COLUMNS
        self._shifted = shifted_origins(problem.table) if may_shift else None
        self._may_be_exact = may_shift and not rounding_steps(problem.table.target).any()
        self._ratios_tried: set[object] = set()

    def drawing_from(self, rng: Sampler) -> Self:
        """This planner with other random numbers. The two share what has been worked out about the table."""
        planner = copy.copy(self)
        planner._rng = rng
        return planner

    def opening(self, number: int) -> RoundPlan | None:
        """The first rounds are short: one for the target and one for each transform, and again with shifted origins."""
        targets = [None, *self._transformed]
        openings = [(name, None) for name in targets] + [(name, self._shifted) for name in targets if self._shifted]
        if self._shifted and number == len(openings):
            return self._shifted_sweep()
        if number >= len(openings):
            return None
        name, shifted = openings[number]
        self._rng.drawn.update([name] if name else [])
        transformed = self._transformed[name] if name else None
        table = self._sample(_ROWS, self._scales_for(transformed)[0], transformed)
        context = self._context(table, self._columns(self._archive.best), shifted)
        return RoundPlan(
            context=context,
            starts=self._starts(context, "regressions"),
            evidence=self._rng.log_uniform(*_EVIDENCE),
            patience=1 if transformed else 4,
            max_nats=_LOWEST_MAX_NATS,
            transformed=transformed,
            substitution=shifted,
        )

    def _shifted_sweep(self) -> RoundPlan:
        """Every template of the shifted columns, from the smallest formula. A narrow column often holds a step."""
        archive = self._archive
        table = self._sample(_ROWS, archive.best.noise.asinh_scale, transformed=None)
        return RoundPlan(
            context=self._context(table, self._columns(archive.best), self._shifted),
            starts=[(Candidate(archive.front()[0].net), History())],
            evidence=max(_EVIDENCE),
            patience=4,
            max_nats=0,
            sweep="sweep_often",
            substitution=self._shifted,
        )

    def exact_ratio(self) -> RoundPlan | None:
        """For a target with no noise: a round from an exact ratio of polynomials, if this try finds one.

        It first divides out the simple factors of a good formula, and may take a function of the quotient.
        """
        rng, problem, archive = self._rng, self._problem, self._archive
        if not self._may_be_exact or len(self._ratios_tried) >= _MOST_RATIOS or not rng.chance("exact_ratio"):
            return None
        outside = exact_factors(rng.early_choice([archive.best, *archive.front()[::-1]]).net)
        outside = tuple(factor for factor in outside if isinstance(factor.base, int) or rng.coin())
        targets = {"y": None} | transformed_targets(problem.table, problem.functions, rng.settings, outside)
        name = "y" if rng.coin() else rng.choice([name for name in targets if not name.startswith("1/")])
        gone = columns_of(total(Term(1.0, outside))) if targets[name] else set()
        columns = [column for column in range(len(problem.table.columns)) if column not in gone]
        angles = [column for column in columns if 1 < abs(problem.table.columns[column]).max() < 7]
        angle = rng.choice([None, *angles]) if {"sin", "cos"} <= problem.functions else None
        if not columns or (key := (shape(total(Term(1.0, outside))), name, angle)) in self._ratios_tried:
            return None
        self._ratios_tried.add(key)
        table = self._sample(_ROWS_FOR_A_RATIO, math.inf, targets[name])
        table = replace(table, target=table.target / table.multiplier, multiplier=np.ones(len(table)))
        if not (net := exact_ratio(self._context(table, columns), angle)):
            return None
        return RoundPlan(
            context=self._context(self._sample(_ROWS, self._scales_for(targets[name])[0], targets[name]), columns),
            starts=[(Candidate(net), History())],
            evidence=max(_EVIDENCE),
            patience=4,
            max_nats=0,
            transformed=targets[name],
        )

    def polish(self, *, leaves_noise: bool) -> RoundPlan:
        """One of the best formulas, on enough rows to tell whether it has a part too many or too few."""
        rng, best = self._rng, self._archive.best
        origin, table = self._one_of_the_best(), self._archive.table_for(best.noise)
        rows = rng.choice((max(256, len(table) // 5), max(512, len(table) // 2))) if leaves_noise else 2 * _ROWS
        rows = _ROWS if best.is_exact else rows
        table = table.take(np.array(rng.sample(range(len(table)), min(rows, len(table)))))
        return RoundPlan(
            context=self._context(table, self._columns(origin)),
            starts=[(Candidate(origin.net), History())],
            evidence=rows,
            patience=4 if rows <= 256 else 2,
            max_nats=origin.description.nats + 3,
            sweep="sweep_sometimes" if rows <= 2 * _ROWS else None,
        )

    def explore(self, number: int, *, leaves_noise: bool) -> RoundPlan:
        """A round of one of the kinds in the table of settings. Later rounds may build longer formulas."""
        rng, archive, best = self._rng, self._archive, self._archive.best
        rows, evidence, patience = _ROWS, rng.log_uniform(*_EVIDENCE), rng.choice(_PATIENCE)
        max_nats = rng.log_uniform(_LOWEST_MAX_NATS, min(_HIGHEST_MAX_NATS, _LOWEST_MAX_NATS + 3 * number))
        denoised = None
        if leaves_noise:
            # Only a shorter formula can do better.
            max_nats = min(max_nats, best.description.nats - rng.uniform(0, 15))
        if leaves_noise and not best.is_exact:
            if len(self._problem.table) > 2 * _ROWS and rng.chance("denoise"):
                denoised = Evaluation(best.net, self._problem.table).value
            else:
                rows, evidence = 2 * rows, 2 * evidence
        kinds = {
            name: weight for name, weight in rng.settings.rounds.items() if leaves_noise or name != "replace_functions"
        }
        kind = rng.draw(kinds)
        transformed, columns = (None, []) if kind in ("resume", "replace_functions") else self._random_target(kind)
        scale = rng.choice(self._scales_for(transformed))
        if kind == "replace_functions" or (not transformed and rng.coin()):
            scale = best.noise.asinh_scale
        table = self._sample(rows, scale, transformed, denoised, evidence)

        origin, substitution, sweep = None, None, "sweep_rarely"
        if kind == "replace_functions":
            origin = self._one_of_the_best()
            patience, max_nats, sweep = 3, origin.description.nats - 5, "sweep_often"
        elif kind == "resume":
            short = [entry for entry in archive.front() if entry.description.nats < max_nats + 30]
            origin, sweep = rng.choice(short or [best]), "sweep_sometimes"
        elif kind == "sweep":
            # It tries many functions, in short formulas, of the products that long approximations hold.
            patience, max_nats, sweep = min(patience, 8), 0, "sweep_often"
        elif kind == "change_variables" and (substitution := self._random_substitution(columns)):
            patience, max_nats = patience // 2, min(max_nats, 50)
        elif transformed:
            max_nats *= 1.2
        context = self._context(table, self._columns(origin) if origin else columns, substitution)
        if kind == "sweep":
            context = context._replace(
                parts=Parts(each.net for each in archive.entries[:4]), crossover="crossover_in_sweep"
            )
        start = "power_laws" if kind == "sweep" else "regressions" if substitution else rng.draw(rng.settings.starts)
        return RoundPlan(
            context=context,
            starts=[(Candidate(origin.net), History())] if origin else self._starts(context, start),
            evidence=evidence,
            patience=patience,
            max_nats=max_nats,
            sweep=sweep,
            transformed=transformed,
            substitution=substitution,
        )

    def _one_of_the_best(self) -> Entry:
        return self._archive.best if self._rng.coin() else self._rng.early_choice(self._archive.entries[:_RUNNERS_UP])

    def _random_target(self, kind: str) -> tuple[TransformedTarget | None, list[int]]:
        """What a round fits, if not the target itself, and the columns that it may use."""
        rng, problem, archive = self._rng, self._problem, self._archive
        targets, columns = self._transformed, self._columns(archive.best)
        if not problem.starts and rng.chance("divide_out"):
            splits = [separable_factors(entry.net, rng) for entry in (*archive.entries[:3], *archive.front()[::-1])]
            if splits := [(outside, inside) for outside, inside in splits if outside and inside]:
                outside, inside = rng.early_choice(splits)
                targets = transformed_targets(problem.table, problem.functions, rng.settings, outside)
                columns = sorted(inside) if targets else columns
        weights = {name: weight for name, weight in rng.settings.transforms.items() if name in targets}
        if weights and rng.chance("transform" if kind == "fresh" else "transform_too"):
            return targets[rng.draw(weights)], columns
        return targets.get("y"), columns

    def _random_substitution(self, columns: list[int]) -> Substitution | None:
        problem, archive = self._problem, self._archive
        if problem.starts or (self._shifted and self._rng.coin()):
            return self._shifted
        nets = [entry.net for entry in (*archive.front(), *archive.entries[:_RUNNERS_UP])]
        return random_substitution(problem.table, columns, problem.functions, nets, self._rng)

    def _scales_for(self, transformed: TransformedTarget | None) -> list[float]:
        """The asinh scales of a round's errors, from relative to absolute. A logarithm's errors are absolute."""
        if not transformed:
            return self._asinh_scales
        scales = asinh_scales(transformed.values)
        return scales[-2:] if transformed.transform.inverse == "exp" else scales

    def _sample(
        self,
        rows: int,
        scale: float,
        transformed: TransformedTarget | None,
        denoised: Array | None = None,
        evidence: float = 1,
    ) -> Table:
        """A few rows at random, with errors on the given asinh scale.

        A formula that leaves only noise is the data with the noise averaged out. On a few of its values, `denoised`,
        other formulas can be told apart about as well as on all the rows.
        """
        rng, table = self._rng, self._problem.table
        if transformed:
            table = Table.of(table.columns, transformed.values)
            denoised = None if denoised is None else transformed.applied(denoised)
        if table.target.min() < 0 < table.target.max() and rng.chance("absolute_near_zero"):
            # Near a change of sign, a relative error is huge for all but the right formula.
            _, _, lower_quartile, *_ = asinh_scales(table.target)
            scale = max(scale, lower_quartile)
        # What looks like an outlier may instead be where the best formula is wrong.
        left_out = set(self._archive.best.noise.outliers) if rng.coin() else set()
        available = [row for row in range(len(table)) if row not in left_out]
        chosen = np.array(rng.sample(available, min(rows, len(available))))
        few = table.take(chosen)
        few = few if scale == math.inf else replace(few, asinh_scale=scale, weights=np.ones(len(few)))
        if denoised is None or not np.isfinite(denoised).all():
            return few
        sigma = float(np.median(abs(few.residuals(denoised[chosen])))) / 0.6745
        # At this precision, the round's objective rises with a small error as the description length on all rows does.
        precision = few.precision + sigma * math.sqrt(evidence / len(table))
        return replace(few, target=denoised[chosen] * few.multiplier, precision=precision)

    def _context(self, table: Table, columns: list[int], substitution: Substitution | None = None) -> Context:
        functions, rng = self._problem.functions, self._rng
        if substitution:
            table, columns, parts = substitution.table(table), substitution.columns(columns), Parts()
        else:
            # Parts keeps the latest, so the order decides whether those of short or of long formulas stay.
            parts = Parts(entry.net for entry in self._archive.front()[:: rng.choice((1, -1))])
        return Context(table, columns, functions, Screen(table, columns, functions, rng), parts, rng)

    def _starts(self, context: Context, kind: str) -> list[tuple[Candidate, History]]:
        given = [(Candidate(net, FREE, FREE), History()) for net in self._problem.starts]
        return given or [(Candidate(net), History([name])) for name, net in fresh_starts(context, kind)]

    def _columns(self, entry: Entry) -> list[int]:
        """The columns that a round may bring in: those in use, and the others that the residuals follow most."""
        rng, count, used = self._rng, len(self._problem.table.columns), columns_of(entry.net)
        if count <= _MAX_OPEN_COLUMNS:
            # Columns that do not matter only dilute the mutations.
            return sorted(used) if used and rng.coin() else list(range(count))
        table = self._archive.table_for(entry.noise)
        scores = dependence(table.columns, Evaluation(entry.net, table).residuals)
        ranked = sorted(range(count), key=lambda c: (c not in used, -scores[c] - 4 * rng.expovariate(1)))
        others = rng.choice((1, 3, 6)) if used else _MAX_OPEN_COLUMNS
        return sorted(ranked[: min(len(used) + others, _MAX_OPEN_COLUMNS + 2)])
