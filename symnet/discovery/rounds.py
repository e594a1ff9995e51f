"""One round of the search: best-first growth and pruning, on a few rows, until it stops paying."""

import contextlib
import heapq
import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from symnet.discovery.archive import Problem
from symnet.discovery.description_length import Description
from symnet.discovery.functions import FUNCTIONS
from symnet.discovery.growth import GROWTH, Move, best_guesses
from symnet.discovery.network import FREE, LOOSE, WIDE, Node, nodes, shape
from symnet.discovery.parent import Parent, Setting
from symnet.discovery.rewrites import REWRITES
from symnet.discovery.simplify import simplify
from symnet.discovery.training import PRECISION, Candidate

P = dict(  # noqa: C408
    grow=24,
    keep=5,
    rew=8,
    rkeep=3,
    revisit=3.0,
    old=2.0,
    round=2.0,
    par=0.3,
    emin=10,
    emax=64,
    pat=12,
    rows=64,
    fresh=0.65,
    band=10,
    slack=1.1,
    trans=0.4,
    sweep=0.35,
    wide=20,
    maxs=2.5,
    above=3,
    decay=40,
    over=0.3,
    greedy=0.3,
    cmin=40,
    cmax=100,
) | eval(os.environ.get("DP", "{}"))
_MODES = [
    (FREE, FREE),
    (FREE, FREE | WIDE),
    (FREE | WIDE, FREE | WIDE),
    (FREE | WIDE, FREE | WIDE),
    (FREE | LOOSE, FREE | LOOSE | WIDE),
    (FREE | WIDE | LOOSE, FREE | WIDE | LOOSE),
]


@dataclass(order=True)
class Member:
    """`score` is the round's objective, and `priority` that plus a penalty for each time it was a parent."""

    priority: float
    score: float = field(compare=False)
    error: float = field(compare=False)
    net: Node = field(compare=False)
    description: Description = field(compare=False)
    key: object = field(compare=False)
    parent: Parent | None = field(default=None, compare=False)
    visits: int = field(default=0, compare=False)

    @property
    def is_exact(self) -> bool:
        return self.error < 30 * PRECISION


class Round:
    """Minimises a network's nats plus `evidence` times the logarithm of its error.

    With as much evidence as rows that is the description length. With less, a term has to explain more to be kept,
    which stops a round from patching a wrong formula with ever more terms.
    """

    def __init__(self, problem: Problem, setting: Setting, evidence: float, visits: Counter[object]) -> None:
        self._problem, self._setting, self._evidence, self._visits = problem, setting, evidence, visits
        open_columns = [column for column in setting.columns if not setting.table.has_zero[column]]
        self._trainer = problem.trainer(setting.table, open_columns)
        self._floor = len(setting.table) * PRECISION**2
        self._bands: dict[int, list[Member]] = {}
        self._errors: dict[int, float] = {}
        self.members: dict[object, Member] = {}
        self.best: Member | None = None

    def run(self, starts: Sequence[Candidate], patience: int, most_nats: float) -> Iterator[int]:
        """Yields the number of networks trained in each step. Ends after `patience` steps that bring no gain.

        Networks of more than `most_nats` are only rewritten and pruned.
        """
        self._train(starts, 4)
        # However long the shortest start is, it may grow.
        shortest = min((member.description.nats for member in self.members.values()), default=0)
        most_nats = max(most_nats, shortest + P["above"])
        yield len(starts)
        idle, record = 0, math.inf
        for _ in range(int(P["maxs"] * patience)):
            if not self.best or idle >= patience:
                break
            member = self._choose(most_nats)
            self._visits[member.key] += 1
            member.parent = member.parent or Parent(member.net, self._setting)
            may_grow = not member.is_exact and member.description.nats < most_nats
            grown = self._guesses(member.parent) if may_grow and member.visits < 2 else []
            grown += self._draw(member.parent, GROWTH, P["grow"] - len(grown) // 2) if may_grow else []
            member.visits += 1
            rewritten = self._draw(
                member.parent, REWRITES, min(3 * len(member.parent.sites) - 2, P["rew"] * (2 - may_grow))
            )
            self._train(grown, P["keep"])
            self._train(rewritten, 12 if member.is_exact else P["rkeep"] * (2 - may_grow))
            idle += 1
            if self.best.score < record - 1 and (self.best.is_exact or self.best.description.nats < most_nats + 10):
                idle, record = (max(0, patience - 3) if self.best.is_exact else 0), self.best.score
            yield len(grown) + len(rewritten) + 1

    def _choose(self, most_nats: float) -> Member:
        """The first in line of a band of lengths, among the bands that beat all shorter ones."""
        assert self.best
        if self.best.is_exact:
            return self.best
        bands, error = [], math.inf
        for band in sorted(self._bands):
            if self._errors[band] < error * P["slack"]:
                bands.append(band)
                error = min(error, self._errors[band])
        odds = [
            math.exp(-band * P["band"] / P["decay"]) * (1 if band * P["band"] < most_nats else P["over"])
            for band in bands
        ]
        if self._setting.rng.random() < P["greedy"]:
            odds = [
                each * math.exp((self.best.score - self._bands[band][0].priority) / 10) + 1e-30
                for each, band in zip(odds, bands, strict=True)
            ]
        queue = self._bands[self._setting.rng.choices(bands, odds)[0]]
        member = queue[0]
        member.priority += P["revisit"] if self.members[member.key] is member else 1000
        heapq.heapreplace(queue, member)
        return member

    def finalists(self) -> list[Node]:
        """The best by the round's objective, and by objectives that weigh the error more and less."""
        members = list(self.members.values())
        found = heapq.nsmallest(2, members, key=lambda member: member.score)
        for evidence in (3, 10, 30, 100, 400):
            found += heapq.nsmallest(1, members, key=lambda m: m.description.nats + evidence * math.log(m.error))
        return list(dict.fromkeys(member.net for member in found))

    def _is_allowed(self, net: Node) -> bool:
        allowed = self._problem.functions
        return len(allowed) == len(FUNCTIONS) - 1 or all(node.function in ("sum", *allowed) for node in nodes(net))

    def _guesses(self, parent: Parent) -> list[Candidate]:
        with contextlib.suppress(OverflowError, ZeroDivisionError):
            return [Candidate(net, FREE, FREE | WIDE) for net in best_guesses(parent)]
        return []

    def _draw(self, parent: Parent, moves: dict[Move, float], count: int) -> list[Candidate]:
        found: list[Candidate] = []
        # With every exponent free, a large network is slow to train and easily led astray.
        modes = _MODES if len(parent.sites) * len(parent.columns) < P["wide"] else _MODES + 3 * _MODES[:2]
        for move in parent.rng.choices(list(moves), list(moves.values()), k=2 * count):
            # A weight may leave the floats' range on the way.
            with contextlib.suppress(OverflowError, ZeroDivisionError):
                if (net := move(parent)) and self._is_allowed(net):
                    found.append(Candidate(net, *parent.rng.choice(modes)))
            if len(found) == count:
                break
        return found

    def _train(self, candidates: Sequence[Candidate], keep: int) -> None:
        def shortlist(costs: list[float], sizes: list[float]) -> list[int]:
            ranks = [
                self._evidence / 2 * math.log(cost + self._floor) + P["par"] * size
                for cost, size in zip(costs, sizes, strict=True)
            ]
            chosen: list[int] = []
            for k in sorted(range(len(ranks)), key=ranks.__getitem__):
                # Candidates with one cost have most likely reached the same formula.
                if ranks[k] < math.inf and all(
                    abs(costs[k] - costs[j]) > 1e-3 * costs[k] - self._floor for j in chosen
                ):
                    chosen.append(k)
                    if len(chosen) == keep:
                        break
            return chosen

        table = self._setting.table
        for trained, cost in (
            self._trainer.train(candidates, min(P["round"] * self._evidence, len(table)), shortlist)
            if candidates
            else ()
        ):
            net = simplify(trained, table.column_signs)
            if not net or not (description := self._problem.describe(net)):
                continue
            error = max(math.sqrt(cost / max(len(table) - description.parameters, 0.5)), PRECISION)
            score = description.nats + min(self._evidence, len(table) - description.parameters) * math.log(error)
            old = self.members.get(key := shape(net))
            if old and old.score < score + 1:
                continue
            member = Member(score + P["old"] * math.sqrt(self._visits[key]), score, error, net, description, key)
            self.members[key] = member
            band = int(description.nats // P["band"])
            heapq.heappush(self._bands.setdefault(band, []), member)
            if error < self._errors.get(band, math.inf):
                self._errors[band] = error
                if self._setting.parts.share < 0.5:
                    self._setting.parts.take_from(net)
            if not self.best or score < self.best.score:
                self.best = member
