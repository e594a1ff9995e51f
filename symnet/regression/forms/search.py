"""The search for a form's unknowns, by backfitting.

Polynomials stand in for the unknowns at first. Then each unknown in turn gets a table of the values that the data ask
of it, and the ordinary search runs on that table. What it finds is fitted inside the form, together with all other
numbers, and is judged on the measurements.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from symnet.regression.forms.bodies import Model, Network, table_of
from symnet.regression.forms.constraints import Constraint
from symnet.regression.forms.form import Demand, Form
from symnet.regression.forms.identifiability import other_offsets
from symnet.regression.forms.judge import Judge, Judged
from symnet.regression.forms.ranking import front
from symnet.regression.forms.starts import (
    Starts,
    made_flexible,
    made_stiff,
    with_positive_parameters,
    with_small_phases,
)
from symnet.regression.losses import Loss
from symnet.regression.model import Factor, Node, Term, columns_of, nodes, shape, total
from symnet.regression.running import steps_of
from symnet.regression.stages import Options
from symnet.regression.table import Array
from symnet.regression.table_search import Findings, TableSearch

_DRAWS_TO_GIVE_UP, _DRAWS_FOR_BRANCHES, _BRANCHES = 400, 10, 3
# The evaluations of a turn: of an unknown's first, and the most of a later one.
_FIRST_TURN, _LONGEST_TURN = 500, 2000
# In nats: a gain that makes a table out of date, and how far behind the best a model is still worth rounding.
_GAIN, _PROMISING = 3.0, 30.0
_RUNNERS_UP, _POLISHED = 5, 3
# In nats. A longer formula may be a clumsy way to follow what another start would make simple.
_LONG = 45.0
# While no model explains the data with short formulas, this share of the work goes to further random starts.
_SHARE_OF_STARTS = 0.3
# The share of its time after which a search leaves unfinished what it has begun.
_OVERTIME = 1.03


class Start(NamedTuple):
    """What the user gave to begin with, by name, or what an earlier search has found in so many `evaluations`."""

    parameters: dict[str, float]
    functions: dict[str, list[Node]]
    evaluations: int = 0


@dataclass
class _Track:
    """The search for one unknown. Its table was made from the model `base`, and has the arguments `columns`."""

    base: Judged
    search: TableSearch
    columns: list[int]
    steps: Iterator[None]
    turn: float = _FIRST_TURN
    is_settled: bool = False
    # The shapes that were fitted into that model.
    seen: set[object] = field(default_factory=set)


def renumbered(net: Node, columns: Sequence[int]) -> Node:
    made: dict[int | Node, int | Node] = dict(enumerate(columns))
    for node in nodes(net):
        terms = (t._replace(factors=tuple(Factor(made[f.base], *f[1:]) for f in t.factors)) for t in node.terms)
        made[node] = new = node._replace(terms=tuple(terms))
    return new


def _key(model: Model) -> tuple[object, ...]:
    networks = model.networks
    return tuple(shape(networks[unknown].net) if unknown in networks else None for unknown in range(len(model.bodies)))


class FormSearch:
    """With no limit of time, a seed and a number of evaluations reproduce a run."""

    def __init__(self, form: Form, constraints: Sequence[Constraint], options: Options, start: Start) -> None:
        self.form, self.judge, self._options = form, Judge(form, constraints, options.max_size), options
        self.judge.is_out_of_time = lambda: options.budget.used(0) > _OVERTIME
        self.judge.is_useless = self._is_outdone
        self._generator = np.random.default_rng(options.seed)
        self._given, self._starts = start.functions, Starts(form, start.parameters, self._generator)
        self.best: Judged | None = None
        self._improved_at = 0
        self._found: dict[object, Judged] = {}
        self._tries: Counter[object] = Counter()
        # The length at which each shape was last rounded.
        self._polished: dict[object, float] = {}
        self._tracks: dict[int, _Track] = {}
        self._feasible_tracks: dict[int, _Track] = {}
        # For each unknown, the length of the last model for which other offsets were tried.
        self._offsets_tried: dict[int, float] = {}
        self._searched, self._work_on_starts = start.evaluations, 0.0
        self._explains: tuple[Judged | None, bool] = None, False

    @property
    def evaluations(self) -> int:
        return int(self._searched + self.judge.work + self._starts.judge.work)

    @property
    def models(self) -> list[Judged]:
        """Shortest first, with those in which a polynomial still stands for an unknown."""
        return sorted(self._found.values(), key=lambda each: each.length)

    @property
    def complete(self) -> list[Judged]:
        return [each for each in self.models if each.model.is_complete]

    def add(self, found: Judged | None) -> None:
        if found and found.length < getattr(self._found.get(key := _key(found.model)), "length", math.inf):
            self._found[key] = found
            if not self.best or found.length < self.best.length - _GAIN:
                self._improved_at = self.evaluations
            self.best = self.best if self.best and self.best.length <= found.length else found

    def _is_outdone(self, found: Judged) -> bool:
        """Whether a complete model is far from the best, and has no place on the front either."""
        complete = self.complete
        rivals = (each for each in complete if each.description.size <= found.description.size)
        is_beaten = found.model.is_complete and any(each.misfit < found.misfit for each in rivals)
        return is_beaten and found.length > complete[0].length + _PROMISING

    def explains(self) -> bool:
        """Whether the best formulas leave only noise, and no polynomial does better."""
        best = self.models[0]
        if best is not self._explains[0]:
            self._explains = best, best.model.is_complete and not self.judge.pattern(best)
        return self._explains[1]

    def run(self) -> Iterator[None]:
        """Yields every few milliseconds, until more work is unlikely to change the best model."""
        while not self._found and self._starts.count < _DRAWS_TO_GIVE_UP:
            yield from self._start(self.form.draws[0])
        unknowns = range(len(self.form.names))
        if self.form.written.has_equations and len(self.form.written.parameters) > 1:
            yield from self._other_branches()
        for unknown in unknowns if self.best else ():
            yield from self._try(self.models[0], unknown, self._given.get(self.form.names[unknown], []))
        while self._found:
            for unknown in unknowns:
                yield from self._turn(unknown)
            yield from self._completed(self.models[0])
            if self._is_held_back():
                for unknown in unknowns:
                    yield from self._feasible_turn(unknown)
            if self.explains() and self._is_confirmed():
                return
            is_long = any(body.description.nats > _LONG for body in self.models[0].model.bodies)
            if (is_long or not self.explains()) and self._work_on_starts < _SHARE_OF_STARTS * self.evaluations:
                yield from self._start_afresh()

    def _is_confirmed(self) -> bool:
        nats = min(max((body.description.nats for body in self.models[0].model.bodies), default=0), 200)
        has_waited = self.evaluations - self._improved_at > self.form.patience * (1 + math.exp((nats - 35) / 6.5))
        return has_waited or all(track.is_settled and self._is_current(track) for track in self._tracks.values())

    def _is_held_back(self) -> bool:
        free = self.judge.unconstrained
        return bool(free and free.length < (self.complete[0].length if self.complete else math.inf) - _GAIN)

    def _feasible_turn(self, unknown: int) -> Iterator[None]:
        """The best formulas break the constraints, so a second search keeps only those that all but meet them."""
        base, track = next(iter(self.complete), self.judge.unconstrained), self._feasible_tracks.get(unknown)
        assert base
        if not track or base.misfit < track.base.misfit - _PROMISING:
            track = self._feasible_tracks[unknown] = self._track(base, unknown, track, is_constrained=True)
        yield from self._search(track, unknown)

    def _with_pinned_values(self, demand: Demand, base: Judged, unknown: int) -> Demand:
        """The points at which equations fix the unknown join its table, often enough to be in most samples of it."""
        count, error = len(demand.values) // 10 + 1, np.median(demand.errors) / 3
        for constraint in self.judge.constraints:
            if unknown in constraint.unknowns <= {*base.model.networks, unknown} and (
                pinned := constraint.at(base.model).pinned(unknown)
            ):
                points = self._generator.integers(len(pinned[1]), size=count)
                added = pinned[0][:, points], pinned[1][points], np.full(count, error)
                demand = Demand(*map(np.hstack, zip(demand, added, strict=True)))
        return demand

    def _feasibility(self, base: Judged, unknown: int, columns: Sequence[int]) -> Callable[[Node], bool]:
        table = table_of(self.form.arguments(base.model)[unknown])
        known = {*base.model.networks, unknown}
        checks = [each.at(base.model) for each in self.judge.constraints if unknown in each.unknowns <= known]

        @functools.lru_cache(256)
        def is_feasible(net: Node) -> bool:
            self._searched += 1
            model = base.model.having(unknown, Network(renumbered(net, columns), table))
            return all(check._replace(model=model).nearly_holds() for check in checks)

        return is_feasible

    def _start(self, draws: int) -> Generator[None, None, Judged | None]:
        """A flexible model from the best of some random starts."""
        drawn = []
        for _ in range(draws):
            drawn.append(self._starts.fitted())
            yield
        for rough in sorted(filter(None, drawn), key=lambda each: each.length)[:3]:
            if first := self.judge.fit(rough.model, self.form.measurements.noise(self.form.predict(rough.model)[0], 0)):
                return self._normalised((yield from self._flexible(first)))
        return None

    def _flexible(self, first: Judged) -> Generator[None, None, Judged]:
        beginnings, ends = [first], []
        if len(first.model.parameters) and not self.form.written.has_equations:
            first = with_positive_parameters(first, self.judge)
            beginnings = list(filter(None, [made_stiff(first, self.judge), first]))
        for beginning in beginnings:
            for found in made_flexible(beginning, self.judge):
                self.add(found)
                yield
            ends.append(found)
        least = min(each.length for each in ends)
        return next(each for each in ends if each.length < least + _GAIN)._replace(length=least)

    def _normalised(self, found: Judged) -> Judged:
        """The same fit with the signs and phases that a formula is likeliest to have. It replaces the first."""
        usual = self.judge.with_usual_signs(with_small_phases(found, self.judge))._replace(length=found.length - 1e-6)
        self.add(usual)
        return usual

    def _other_branches(self) -> Iterator[None]:
        """Two rates can often change places in a fit, as absorption and elimination do. Each way gets its proposals."""
        drawn = []
        for _ in range(_DRAWS_FOR_BRANCHES):
            drawn.append(self._starts.fitted())
            yield
        ranked, seen = sorted(filter(None, drawn), key=lambda each: each.length), list[Array]()
        for rough in ranked:
            sizes = np.log(abs(rough.model.parameters))
            is_new = all(abs(sizes - other).max() > 1 for other in seen)
            if not is_new or len(seen) == _BRANCHES or rough.length > ranked[0].length + _PROMISING:
                continue
            seen.append(sizes)
            if base := self.judge.fit(rough.model, self.form.measurements.noise(self.form.predict(rough.model)[0], 0)):
                self.add(base)
                self._tries.clear()
                for unknown in range(len(self.form.names)):
                    yield from self._try(base, unknown, self.form.proposals(base.model, base.noises, unknown))

    def _start_afresh(self) -> Iterator[None]:
        """Other functions may fit as well and be far simpler, as where an outer function folds them over."""
        before, best = self.evaluations, self.models[0]
        found = yield from self._start(self.form.draws[1])
        if found and found.misfit < best.misfit + _PROMISING and found is not self.best:
            yield from self._completed(found, is_searched=True)
        self._work_on_starts += self.evaluations - before

    def _is_current(self, track: _Track) -> bool:
        """Whether the table would be the same if it were made again, but for noise."""
        return track.base.misfit < self.models[0].misfit + _GAIN + len(track.base.model.numbers) / 2 and (
            track.base.model.is_complete or not self.models[0].model.is_complete
        )

    def _track(
        self,
        base: Judged,
        unknown: int,
        earlier: _Track | None,
        offset: tuple[float, Model] | None = None,
        *,
        is_constrained: bool = False,
    ) -> _Track:
        """A search that knows the formulas of an `earlier` one. `offset` is one of `other_offsets`."""
        demand = self.form.demand(base.model, base.noises, unknown, self._generator)
        if offset:
            demand, base = demand._replace(values=demand.values + offset[0]), base._replace(model=offset[1])
        elif len(demand.values):
            demand = self._with_pinned_values(demand, base, unknown)
        if not len(demand.values):
            arguments = self.form.arguments(base.model)[unknown]
            demand = Demand(arguments, np.zeros(arguments.shape[1]), np.ones(arguments.shape[1]))
        columns = [k for k, column in enumerate(demand.arguments) if np.ptp(column)]
        table = demand._replace(arguments=demand.arguments[columns]).table
        problem = self._options.problem(table, weighted=True)
        problem = problem._replace(is_feasible=self._feasibility(base, unknown, columns) if is_constrained else None)
        search = TableSearch(problem, int(self._generator.integers(2**62)), Loss(), Findings())
        known = [each.model.networks[unknown].net for each in self.models[:12] if unknown in each.model.networks]
        known += self._given.get(self.form.names[unknown], [])
        known += self._candidates(earlier) if earlier else []
        places = [columns.index(k) if k in columns else -1 for k in range(len(demand.arguments))]
        for net in {shape(net): net for net in known if columns_of(net) <= set(columns)}.values():
            search.archive.submit(renumbered(net, places))
            self._searched += 5
        steps = steps_of(search, self._options.budget, 1 if is_constrained else self._options.n_jobs)
        return _Track(base, search, columns, steps, earlier.turn if earlier else _FIRST_TURN)

    def _candidates(self, track: _Track) -> list[Node]:
        archive = track.search.archive
        # Where no law is near, long sums from stepwise regression may be the best.
        is_near = track.search.is_close(archive.best) and not archive.has_pattern(archive.best)
        predictive = () if is_near else track.search.findings().predictive[::-1][:12:2]
        nets = (entry.net for entry in (*archive.entries[:_RUNNERS_UP], *archive.front()))
        return [renumbered(net, track.columns) for net in dict.fromkeys([*nets, *predictive])]

    def _turn(self, unknown: int) -> Iterator[None]:
        track = self._tracks.get(unknown)
        if not track or not self._is_current(track):
            track = self._tracks[unknown] = self._track(self.models[0], unknown, track)
        elif track.is_settled and not self.explains():
            # Its table may have been made from a model in the wrong valley.
            base = self.models[int(self._generator.integers(min(len(self._found), 12)))]
            track = self._tracks[unknown] = self._track(base, unknown, track)
        elif (best := self.models[0]).length < self._offsets_tried.get(unknown, math.inf) - _GAIN:
            self._offsets_tried[unknown] = best.length
            for offset in other_offsets(self.form, best, unknown):
                yield from self._search(self._track(best, unknown, None, offset), unknown)
                if self.models[0].length < best.length - _GAIN:
                    return
        yield from self._search(track, unknown)

    def _search(self, track: _Track, unknown: int) -> Generator[None, None, Judged | None]:
        """One turn of a track, and the best model that comes of it."""
        search, counted = track.search, track.search.evaluations
        limit = counted + track.turn
        for _ in track.steps:
            self._searched, counted = self._searched + search.evaluations - counted, search.evaluations
            yield
            if counted >= limit:
                track.turn = min(1.5 * track.turn, _LONGEST_TURN)
                break
        else:
            track.is_settled = True
        return (yield from self._try_new(track, unknown))

    def _try_new(self, track: _Track, unknown: int) -> Generator[None, None, Judged | None]:
        base = track.base
        proposed = () if track.seen else self.form.proposals(base.model, base.noises, unknown)
        fresh = [net for net in (*proposed, *self._candidates(track)) if shape(net) not in track.seen]
        track.seen.update(map(shape, fresh))
        return (yield from self._try(base, unknown, fresh))

    def _try(self, base: Judged, unknown: int, nets: Iterable[Node]) -> Generator[None, None, Judged | None]:
        """Fit each network into a model, round the best of those that are complete, and give the best."""
        table, found = table_of(self.form.arguments(base.model)[unknown]), []
        for net in nets:
            model = base.model.having(unknown, Network(net, table))
            self._tries[key := _key(model)] += 1
            # A formula that was fitted before seldom ends elsewhere, so it is tried ever more rarely.
            if self._tries[key].bit_count() == 1:
                self.add(self.judge.fit(model, base.noises, bar=self.models[0].length))
                yield
            found += [self._found[key]] if key in self._found else []
        found.sort(key=lambda each: each.length)
        for judged in found[:_POLISHED]:
            is_new = self._polished.get(key := _key(judged.model), math.inf) > judged.length + 1
            if judged.model.is_complete and is_new and judged.length < self.complete[0].length + _PROMISING:
                self._polished[key] = judged.length
                self.add(self.judge.polished(judged))
                yield
        return found[0] if found else None

    def _completed(self, found: Judged, *, is_searched: bool = False) -> Iterator[None]:
        """Replace each polynomial of a model in turn: by the best formula that is known, or after a new search."""
        for unknown in range(len(found.model.bodies)):
            if unknown not in found.model.networks:
                track = self._track(found, unknown, None if is_searched else self._tracks.get(unknown))
                constant = total(Term(Loss().best_constant(track.search.problem.table)))
                nets = [*self._candidates(track)[:_POLISHED], constant]
                steps = self._search(track, unknown) if is_searched else self._try(found, unknown, nets)
                found = (yield from steps) or found

    def finish(self) -> None:
        """Complete the best model, and while time is left, take what the searches that were cut short have found."""
        for _ in () if self.best else self._start(_POLISHED):
            if self.best:
                break
        for unknown, track in (*self._tracks.items(), *self._feasible_tracks.items()):
            track.search.collect()
            for _ in self._try_new(track, unknown):
                if self.judge.is_out_of_time() and self.complete:
                    break
        for _ in self._completed(self.best) if self.best else ():
            if self.judge.is_out_of_time() and self.complete:
                break

    def on(self, form: Form) -> "FormSearch":
        """A search that carries on with other rows."""
        options = self._options._replace(seed=self._options.seed + 1)
        other = FormSearch(form, self.judge.constraints, options, Start({}, {}, self.evaluations))
        for found in (*self.models[:3], *self.complete[:_RUNNERS_UP], *front(self.complete)):
            noises = form.measurements.noise(form.predict(found.model)[0], found.description.parameters)
            other.add(other.judge.refit(found.model, noises))
        return other
