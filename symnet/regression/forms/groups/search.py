"""The search for one formula for all groups.

The ordinary search runs in turns on several tables: one group, all rows as they are, or a group with the residuals of
those most like it laid on its curve. On the last kind, a term that no group can pay for alone stands out. Each formula
that a turn finds is fitted to every group, and judged on all measurements.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from symnet.regression.forms.bodies import Model, Network, table_of
from symnet.regression.forms.constraints import Constraint
from symnet.regression.forms.form import Form
from symnet.regression.forms.groups.covariates import with_covariates
from symnet.regression.forms.groups.form import GroupedForm
from symnet.regression.forms.groups.judge import GroupJudge, JudgedGroups
from symnet.regression.forms.groups.models import GroupedModel, filled, numbers_in
from symnet.regression.forms.groups.rewriting import with_ramps
from symnet.regression.forms.groups.separate_fits import SeparateFits
from symnet.regression.forms.groups.sources import Source, aligned, source_for
from symnet.regression.forms.groups.writing import is_in_range
from symnet.regression.forms.ranking import front
from symnet.regression.forms.search import Start
from symnet.regression.model import Term, shape, total
from symnet.regression.stages import Options
from symnet.regression.table import Array

# The tables of the turns, over and over: one group, a group with the residuals of others, or all rows.
_TABLES = ("one", "aligned", "one", "aligned", "all", "aligned")
# The evaluations of the first turn, the most of a later one, and what it takes to set one up.
_FIRST_TURN, _LONGEST_TURN, _WORK_OF_A_TURN = 600, 3000, 30
# In nats: how far behind the best a model is still worth polishing, and how much more for each group.
_PROMISING, _PER_GROUP = 20.0, 2.0
_FITTED_PER_TURN, _POLISHED_PER_TURN, _LAST_FITTED = 24, 3, 4
# The share of its time after which a search leaves unfinished what it has begun.
_OVERTIME = 1.03
_TURNS_TO_CONFIRM, _TURNS_TO_GIVE_UP = 4, 12
# A smaller group is not searched alone.
_FEWEST_ROWS = 8
# In nats.
_CLOSE = 10.0


def _loosened(model: Model, probe: Form) -> Model:
    """A number that is simple in one group may not be in the next, so each is trained.

    Only a weight of 1 that settles a scale, which the form leaves open, stays as it is.
    """
    for unknown, body in model.networks.items():
        model = model.having(unknown, body.loosened(exponents=True))
    slopes = probe.jacobian(model, probe.measurements.plain_noise())
    directions = slopes / (np.linalg.norm(slopes, axis=1, keepdims=True) + 1e-300)
    is_kept, positions = np.ones(len(slopes), bool), model.split(np.arange(len(slopes)))
    rank = np.linalg.matrix_rank(directions, 1e-6) if len(slopes) else 0
    for unknown, body in model.networks.items():
        net = body.net
        for position, number in reversed(list(enumerate(numbers_in(net)))):
            others = is_kept & (np.arange(len(slopes)) != positions[unknown][position])
            if abs(number) == 1 and others.any() and np.linalg.matrix_rank(directions[others], 1e-6) == rank:
                net, is_kept = filled(net, numbers_in(net), position), others
        model = model.having(unknown, Network(net, body.table))
    return model


class GroupSearch:
    """With no limit of time, a seed and a number of evaluations reproduce a run."""

    def __init__(self, form: GroupedForm, constraints: Sequence[Constraint], options: Options, start: Start) -> None:
        self.form, self.judge = form, GroupJudge(form, constraints, options.max_size)
        self._options, self._start = options, start
        self._generator = np.random.default_rng(options.seed)
        self._fits = SeparateFits(form, self._generator)
        self.best: JudgedGroups | None = None
        # The models in which all numbers differ that are not yet polished, and the polished ones.
        self._waiting: dict[object, JudgedGroups] = {}
        self._found: dict[object, JudgedGroups] = {}
        # By size, the least misfit of the groups' separate fits; and those misfits for the best model.
        self._least: dict[int, float] = {}
        self._misfits = np.full(len(form), math.inf)
        self._tries: Counter[object] = Counter()
        self._polished: dict[object, float] = {}
        self._sources: dict[int | None, Source] = {}
        self._visits = np.zeros(len(form))
        self._present: Source | None = None
        self._polishing: Iterator[None] = iter(())
        self._searched = 0

    @property
    def evaluations(self) -> int:
        return int(self._searched + self.judge.work + self._fits.work)

    @property
    def models(self) -> list[JudgedGroups]:
        """Shortest first."""
        return sorted(self._found.values(), key=lambda each: each.length)

    def _add(self, found: JudgedGroups | None) -> None:
        is_better = found and found.length < getattr(self._found.get(found.model.key), "length", math.inf)
        if found and is_better and is_in_range(found.model):
            self._found[found.model.key] = found
            if not self.best or found.length < self.best.length:
                self.best = found
                self._misfits = self._fits.misfits(found.model, found.model.numbers, np.arange(len(self.form)))

    def run(self) -> Iterator[None]:
        """Yields every few milliseconds, until more work is unlikely to change the best model."""
        if self.form.form.written.is_whole:
            table = table_of(self.form.measurements.columns)
            mean = float(np.nanmean(self.form.measurements.values)) or 1.0
            nets = [total(Term(mean)), *self._start.functions[self.form.form.names[0]]]
            bodies = filter(None, (Network(net, table).tidied(table.columns) for net in nets))
            yield from self._try([Model((body,), np.zeros(0)) for body in bodies])
        turn, quota, record, since, counted = 0, float(_FIRST_TURN), math.inf, 0, 0
        while self.best or not turn or (turn < _TURNS_TO_GIVE_UP and self._options.budget.used(self.evaluations) < 1):
            source = self._present = self._next_source(turn)
            for work in source.run(quota):
                self._searched += work
                yield
            self._present, self._searched = None, self._searched + _WORK_OF_A_TURN
            yield
            yield from self._try(source.models())
            turn, quota = turn + 1, min(1.25 * quota, _LONGEST_TURN)
            if self.best and self.best.length < record - 1:
                record, since, counted = self.best.length, turn, self.evaluations
            if self.best and self._is_settled(self.best, turn - since, self.evaluations - counted):
                return

    def _is_settled(self, best: JudgedGroups, turns: int, evaluations: int) -> bool:
        """After so many turns and evaluations with no gain. The longer a formula is, the more shorter rivals it has."""
        if not self.form.form.names:
            return turns >= _TURNS_TO_CONFIRM or (turns > 0 and not self.judge.pattern(best))
        # Close competitors are a sign that all are approximations.
        is_close = any(
            each.length < best.length + _CLOSE and self.form.differ(best.model, each.model) for each in self.models[1:6]
        )
        nats = min(best.description.nats, 200) + _CLOSE * is_close
        is_confirmed = turns >= (1 if best.is_exact else _TURNS_TO_CONFIRM) and evaluations > 40 * math.exp(nats / 8)
        return is_confirmed and not self.judge.pattern(best)

    def _next_source(self, turn: int) -> Source:
        form, generator, best = self.form, self._generator, self.best
        is_large = form.sizes >= min(_FEWEST_ROWS, 3 + len(form.form.written.parameters) + 5 * len(form.form.names))
        is_large &= form.sums(~np.isnan(form.measurements.values)).all(0)
        options, kind, group = (
            self._options._replace(seed=int(generator.integers(2**62))),
            _TABLES[turn % len(_TABLES)],
            None,
        )
        if kind == "one" and is_large.any():
            # Large groups come first, and then those that the best formula fits worst.
            need = np.sqrt(form.sizes) * (1 + self._misfits.argsort().argsort() / len(form) * (turn > 0))
            group = int(np.argmax(is_large * need * (1 + self._visits) ** -0.3))
            self._visits[group] += 1
        elif kind != "all" and best and turn:
            reference = int(generator.choice(len(form), p=form.sizes / form.sizes.sum()))
            count = len(form) if generator.random() < 0.5 else int(generator.integers(len(form) // 4, len(form))) + 1
            known = [each.model.member(reference) for each in self.models[:6]]
            return source_for(aligned(form, best, reference, count), options, self._start, known)
        if group not in self._sources:
            own = form.form if group is None else form.member(group)
            self._sources[group] = source_for(own, options, self._start, [])
        return self._sources[group]

    def _rough(self, misfits: Array) -> float:
        """In nats."""
        return float(np.nansum(self.form.counts * np.log(misfits))) / 2

    def _fresh(self, candidates: Sequence[Model]) -> Iterator[Model]:
        """A formula that was fitted before seldom ends elsewhere, so it is tried ever more rarely."""
        by_shape: dict[tuple[object, ...], Model] = {}
        for candidate in candidates:
            by_shape.setdefault(tuple(shape(body.net) for body in candidate.networks.values()), candidate)
        for key, candidate in by_shape.items():
            self._tries[key] += 1
            if self._tries[key] in (1, 3, 9) or not key:
                yield candidate

    def _lifted(self, candidate: Model) -> JudgedGroups | None:
        """A model of one table, fitted to all groups. None if its separate fits show it to be of no use."""
        model = GroupedModel.of(_loosened(self.form.adopted(candidate), self.form.probe), len(self.form))
        model, misfits = self._fits.fitted(model, 3 * float(np.median(self._misfits)))
        size = model.template.description.size
        if not np.isnan(misfits).any():
            rough, margin = self._rough(misfits), _PROMISING + 0.15 * self.form.counts.sum()
            is_beaten = any(other <= size and own < rough + 1 for other, own in self._least.items())
            self._least[size] = min(self._least.get(size, math.inf), rough)
            if is_beaten and rough > self._rough(self._misfits) + margin:
                return None
        return self.judge.first_fit(model)

    def _try(self, candidates: Sequence[Model]) -> Iterator[None]:
        for candidate in itertools.islice(self._fresh(candidates), _FITTED_PER_TURN):
            if found := self._lifted(candidate):
                waiting = self._waiting.get(key := found.model.key)
                if found.hope < (waiting.hope if waiting else self._polished.get(key, math.inf) - 3):
                    self._waiting[key] = found
            yield
        for _ in range(_POLISHED_PER_TURN):
            self._polishing = self._polish_next()
            # Unlike `yield from`, this leaves it open for `finish`.
            for _ in self._polishing:
                yield

    def _polish_next(self) -> Iterator[None]:
        if not (found := min(self._waiting.values(), key=lambda each: each.hope, default=None)):
            return
        if self.best and found.hope > self.best.length + _PROMISING + _PER_GROUP * min(len(self.form), 20):
            return
        del self._waiting[key := found.model.key]
        self._polished[key] = found.hope
        judge = self.judge
        found = judge.under_other_noise(found)
        self._add(judge.finished(simplest := judge.simplified(found)))
        yield
        rewritten = found
        for rewritten in judge.rewritten(found, {key}):  # noqa: B007
            yield
        if rewritten is not found:
            self._add(judge.finished(other := judge.simplified(rewritten)))
            simplest = min(simplest, other, key=lambda each: each.length)
        for unknown in found.model.template.networks if "ramp" in self._options.thresholds else ():
            for nets in zip(*map(with_ramps, found.model.nets(unknown)), strict=False):
                if kinked := judge.fit(found.model.having(unknown, nets), found.scatter):
                    self._add(judge.finished(kinked := judge.simplified(kinked)))
                    simplest = min(simplest, kinked, key=lambda each: each.length)
                yield
        if not self.best or simplest.length < self.best.length + _PROMISING:
            yield from self._explain(simplest)

    def _explain(self, found: JudgedGroups) -> Iterator[None]:
        """Try to put a formula of the columns that are constant within groups in the place of a number that differs."""
        judge, best = self.judge, found
        for model, work in with_covariates(self.form, found, self._options):
            self._searched += work
            if (other := judge.fit(model, found.scatter)) and other.hope < found.length + _PROMISING / 2:
                best = min(best, judge.simplified(other), key=lambda each: each.length)
            yield
        if best.length < found.length - 1:
            self._add(judge.finished(best))
            yield from self._explain(best)

    def finish(self) -> None:
        """Take what a turn that was cut short has found, and fill the front with simpler formulas."""
        last = self._try(self._present.models()[:_LAST_FITTED]) if self._present else self._polish_next()
        for _ in itertools.chain(self._polishing, last):
            if self._options.budget.used(0) > _OVERTIME and self.best:
                return
        for found in front([*self._found.values(), *self._waiting.values()]):
            if self.best and found.model.key in self._waiting and found.description.size < self.best.description.size:
                self._add(self.judge.finished(self.judge.tied(found)))
