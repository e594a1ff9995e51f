"""One round of the search: a population of formulas is mutated and trained on a few rows, until that stops paying."""

import contextlib
import heapq
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from symnet.regression.archive import Problem
from symnet.regression.model import DEFAULT_FUNCTIONS, FREE, LOOSE, WIDE, Node, nodes, shape
from symnet.regression.mutations import MUTATIONS, screened_children, sweep
from symnet.regression.parent import Context, Parent
from symnet.regression.settings import Weights
from symnet.regression.simplify import simplify
from symnet.regression.table import EXACT
from symnet.regression.trainer import Candidate
from symnet.regression.transforms import Substitution, TransformedTarget

# How many children a step draws, and how many of those are trained to the end after a short training of all.
_GROWN, _GROWN_KEPT = 24, 5
_REWRITTEN, _REWRITTEN_KEPT = 8, 3
_STARTS_KEPT = 4
# In nats: the width of a band of lengths, and the length over which the odds of a band fall by a factor of e.
_BAND, _DECAY = 10, 40
# The nats of priority that a formula loses each time that it is a parent, in this round and in earlier ones.
_VISIT, _EARLIER_VISIT = 3.0, 2.0
# What training sets free in a child's inner terms and in its outermost ones, besides what its mutation did.
_FEW_EXPONENTS = [(FREE, FREE), (FREE, FREE | WIDE)]
_MANY_EXPONENTS = [(FREE | WIDE, FREE | WIDE)] * 2 + [(FREE | LOOSE | wide, FREE | LOOSE | WIDE) for wide in (0, WIDE)]
# A mutation is given up if a weight leaves the floats' range on the way.
_OUT_OF_RANGE = contextlib.suppress(OverflowError, ZeroDivisionError)

# The names of the settings that led to a formula. The ablation benchmark reads them.
History = frozenset[str]


@dataclass(frozen=True, kw_only=True)
class RoundPlan:
    """What one round does.

    Attributes:
        context: The rows, columns and functions that it works with.
        starts: Its first formulas, each with its history.
        evidence: The weight of the error's logarithm against a formula's nats, as a number of rows.
        patience: The number of steps with no gain after which it ends.
        max_nats: The length above which a formula no longer grows.
        sweep: The name of the chance that a step tries every template, if any step does.
        transformed: The function of the target that it fits, if not the target itself.
        substitution: The new columns that it has.
    """

    context: Context
    starts: Sequence[tuple[Candidate, History]]
    evidence: float
    patience: int
    max_nats: float
    sweep: str | None = None
    transformed: TransformedTarget | None = None
    substitution: Substitution | None = None

    def undone(self, net: Node) -> Node:
        """A formula of this round as one of the original columns, for the target itself."""
        net = self.substitution.undone(net) if self.substitution else net
        return self.transformed.undone(net) if self.transformed else net


@dataclass(eq=False)
class _Member:
    """`score` is the round's objective, and `priority` is that plus a penalty for each time that it was a parent."""

    net: Node
    history: History
    key: object
    nats: float
    error: float
    score: float
    priority: float
    visits: int = 0
    parent: Parent | None = field(default=None, repr=False)

    def __lt__(self, other: "_Member") -> bool:
        return self.priority < other.priority


class Round:
    """A best-first search that minimises nats + evidence·log(error).

    With as much evidence as there are rows, that is the description length. With less, a term has to explain more to be
    kept. Formulas compete only within bands of length, so long approximations cannot crowd out short parents. That is
    MAP-Elites (Mouret and Clune, 2015) with length as the one feature.
    """

    def __init__(self, problem: Problem, plan: RoundPlan, visits: Counter[object]) -> None:
        """`visits` counts how often each shape has been a parent, over all rounds."""
        self.plan, self._rng, self._table = plan, plan.context.rng, plan.context.table
        self._problem = problem._replace(table=self._table) if plan.substitution else problem
        self._visits = Counter() if plan.substitution else visits
        columns = [column for column in plan.context.columns if not self._table.has_zero[column]]
        # A real power of a column of both signs can imitate much, and is seldom the law.
        if not all(self._table.column_signs) and not self._rng.chance("real_powers_of_signed"):
            columns = [column for column in columns if self._table.column_signs[column]]
        self._trainer = problem.trainer(self._table, columns)
        self._history = self._rng.take_drawn()
        self._members: dict[object, _Member] = {}
        self._bands: dict[int, list[_Member]] = {}
        self._least_errors: dict[int, float] = {}
        self._best: _Member | None = None

    def run(self) -> Iterator[int]:
        """Yields the number of formulas trained in each step."""
        plan = self.plan
        self._train(plan.starts, _STARTS_KEPT, self._history)
        yield len(plan.starts)
        if not self._best:
            return
        # However long the shortest start is, it may grow.
        max_nats = max(plan.max_nats, min(member.nats for member in self._members.values()) + 3)
        steps_left, record = plan.patience, math.inf
        for _ in range(int(2.5 * plan.patience)):
            yield self._step(self._best if self._best.error < EXACT else self._choose(self._best, max_nats), max_nats)
            best, steps_left = self._best, steps_left - 1
            if best.score < record - 1 and (best.error < EXACT or best.nats < max_nats + _BAND):
                steps_left, record = 3 if best.error < EXACT else plan.patience, best.score
            if not steps_left:
                return

    def finalists(self, best: int = 2) -> dict[Node, History]:
        """The best formulas by the round's objective, and by objectives that weigh the error more and less."""
        members = list(self._members.values())
        if is_feasible := self._problem.is_feasible:
            members = [member for member in members if is_feasible(self.plan.undone(member.net))]
        found = heapq.nsmallest(best, members, key=lambda member: member.score)
        for evidence in (3, 10, 30, 100, 400):
            found += heapq.nsmallest(1, members, key=lambda member: member.nats + evidence * math.log(member.error))
        return {self.plan.undone(member.net): member.history for member in dict.fromkeys(found)}

    def _choose(self, best: _Member, max_nats: float) -> _Member:
        """The first in line of a band, among the bands that are about as good as all shorter ones, or better."""
        odds, error = {}, math.inf
        is_greedy = self._rng.chance("greedy_parent")
        for band, queue in sorted(self._bands.items()):
            if self._least_errors[band] < 1.1 * error:
                error = min(error, self._least_errors[band])
                nats = band * _BAND / _DECAY + is_greedy * (queue[0].priority - best.score) / _BAND
                odds[band] = math.exp(-min(nats, 100)) * (1 if band * _BAND < max_nats else 0.3)
        queue = self._bands[self._rng.choices(list(odds), list(odds.values()))[0]]
        member = queue[0]
        is_superseded = self._members[member.key] is not member
        member.priority += 1000 if is_superseded else _VISIT
        heapq.heapreplace(queue, member)
        return member

    def _step(self, member: _Member, max_nats: float) -> int:
        """Train one batch of longer children of the member, if it may grow, and one of rewritten children."""
        rng, settings = self._rng, self._rng.settings
        parent = member.parent = member.parent or Parent(member.net, self.plan.context)
        self._visits[member.key] += 1
        member.visits += 1
        may_grow = member.error >= EXACT and member.nats < max_nats
        is_sweep = self.plan.sweep and member.nats < max_nats + 2 * _BAND and rng.chance(self.plan.sweep)
        history = member.history | rng.take_drawn()
        grown: list[tuple[Candidate, History]] = []
        if is_sweep:
            with _OUT_OF_RANGE:
                children = sweep(parent, self._visits, may_grow=may_grow)
                grown = [(Candidate(net, FREE, FREE), frozenset([name])) for name, net in children]
            self._train(grown, 2 * _GROWN_KEPT, history)
        elif may_grow:
            with _OUT_OF_RANGE:
                nets = screened_children(parent) if member.visits < 3 else []
                grown = [(Candidate(net, FREE, FREE | WIDE), frozenset()) for net in nets]
            grown += self._mutants(parent, {**settings.growing, **settings.replacing}, _GROWN - len(grown) // 2)
            self._train(grown, _GROWN_KEPT, history)
        weights, effort = (settings.rewriting, 1) if grown else ({**settings.rewriting, **settings.replacing}, 2)
        rewritten = self._mutants(parent, weights, min(3 * len(parent.sites) - 2, effort * _REWRITTEN))
        self._train(rewritten, len(rewritten) if member.error < EXACT else effort * _REWRITTEN_KEPT, history)
        return len(grown) + len(rewritten) + 1

    def _mutants(self, parent: Parent, weights: Weights, count: int) -> list[tuple[Candidate, History]]:
        rng, found = self._rng, []
        # With every exponent free, a large formula is slow to train and easily led astray.
        modes = _MANY_EXPONENTS + _FEW_EXPONENTS * (1 if len(parent.sites) * len(parent.columns) < 20 else 4)
        for _ in range(2 * count):
            rng.drawn.clear()
            with _OUT_OF_RANGE:
                if net := MUTATIONS[rng.draw(weights)](parent):
                    found.append((Candidate(net, *rng.choice(modes)), rng.take_drawn()))
            if len(found) == count:
                break
        rng.drawn.clear()
        return found

    def _train(self, children: Sequence[tuple[Candidate, History]], keep: int, history: History) -> None:
        """Train all the children briefly and the best `keep` to the end, and admit those to the population."""
        allowed = {"sum", *self._problem.functions, *self._problem.thresholds}
        if not allowed.issuperset(DEFAULT_FUNCTIONS):
            children = [(each, names) for each, names in children if {n.function for n in nodes(each.net)} <= allowed]
        floor, evidence = self._table.floor, self.plan.evidence
        chosen: list[int] = []

        def shortlist(costs: list[float], parameters: list[float]) -> list[int]:
            for k in sorted(
                range(len(costs)), key=lambda k: evidence / 2 * math.log(costs[k] + floor) + 0.3 * parameters[k]
            ):
                # Children with one cost have most likely reached the same formula.
                if len(chosen) < keep and all(abs(costs[k] - costs[j]) > 1e-3 * costs[k] - floor for j in chosen):
                    chosen.append(k)
            return chosen

        trained = self._trainer.train([each for each, _ in children], min(2 * evidence, len(self._table)), shortlist)
        # The trainer leaves out what is not finite, which the shortlist ranks last.
        for k, (net, cost) in zip(chosen, trained, strict=False):
            if simple := simplify(net, self._table.column_signs):
                self._admit(simple, cost, history | children[k][1])

    def _admit(self, net: Node, cost: float, history: History) -> None:
        if not (description := self._problem.describe(net)):
            return
        freedom = max(len(self._table) - description.parameters, 0.5)
        error = math.sqrt(cost / freedom + self._table.precision**2)
        score = description.nats + min(self.plan.evidence, freedom) * math.log(error)
        old = self._members.get(key := shape(net))
        if old and old.score < score + 1:
            return
        priority = score + _EARLIER_VISIT * math.sqrt(self._visits[key])
        member = self._members[key] = _Member(net, history, key, description.nats, error, score, priority)
        heapq.heappush(self._bands.setdefault(band := int(member.nats // _BAND), []), member)
        if error < self._least_errors.get(band, math.inf):
            self._least_errors[band] = error
            # A round in which only the starts may grow keeps to the parts that it was given.
            if self.plan.max_nats:
                self.plan.context.parts.take_from(net)
        if not self._best or score < self._best.score:
            self._best = member
