"""The search: rounds that start afresh or from the archive, each on other rows and with another appetite for size."""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from symnet.discovery.archive import Archive, Entry, Problem
from symnet.discovery.diagnosis import dependence, has_pattern
from symnet.discovery.evaluation import Evaluation
from symnet.discovery.network import FREE, Node, Term, columns_of, total
from symnet.discovery.noise import knees
from symnet.discovery.parent import Setting
from symnet.discovery.parts import Parts
from symnet.discovery.rounds import P, Round
from symnet.discovery.screening import Screen
from symnet.discovery.starts import fresh_starts
from symnet.discovery.table import Table
from symnet.discovery.training import Candidate
from symnet.discovery.transforms import transforms_for

_MOST_OPEN_COLUMNS = 10


def _log_uniform(rng: random.Random, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


class Search:
    """Nothing here reads a clock, so a seed and a number of evaluations reproduce a run."""

    def __init__(self, problem: Problem, seed: int, entries: Sequence[Entry] = ()) -> None:
        """With `entries`, it carries on from what another search has found."""
        self.problem, self.archive = problem, Archive(problem)
        self.evaluations = 0
        self._rng = random.Random(seed)
        self._visits: Counter[object] = Counter()
        self._knees = knees(problem.table.target)
        self._rounds = 10 if entries else 0
        self._record, self._improved_at, self._is_noise = math.inf, 0, False
        self._round: Round | None = None
        self._transforms = transforms_for(problem.table, problem.functions)
        self._undo: Callable[[Node], Node] = lambda net: net
        self.archive.add(entries)
        table = problem.table
        with np.errstate(all="ignore"):
            values = table.target / table.multiplier
            mean = np.average(values, weights=table.weights**2) if np.ptp(values) else values[0]
            for net in () if entries else (total(Term(float(np.nan_to_num(mean)))), *problem.starts):
                self.archive.submit(net)

    def new_seed(self) -> int:
        return self._rng.getrandbits(63)

    def run(self) -> Iterator[None]:
        """Yields every few milliseconds. Ends when more work is unlikely to change the best formula."""
        while not self.is_settled():
            self._round, steps = self._next_round()
            for trained in steps:
                self.evaluations += trained
                yield
            self.collect()
            self._rounds += 1

    def collect(self) -> None:
        """Move the best of the present round to the archive."""
        for net in self._round.finalists() if self._round else ():
            self.archive.submit(self._undo(net))
        self._round = None

    def is_settled(self) -> bool:
        best = self.archive.best
        if not len(self.problem.table.columns) or (best.is_exact and not columns_of(best.net)):
            return True
        if best.length < self._record - 1:
            self._record, self._improved_at = best.length, self.evaluations
            self._is_noise = best.is_exact or not self.has_pattern(best)
        # The longer a formula is, the more others there are that are shorter and might fit as well.
        nats = min(best.description.nats, 200)
        needed = 12 * math.exp(nats / 11) if best.is_exact else 1000 + 100 * math.exp(nats / 9)
        return self._is_noise and self.evaluations - self._improved_at >= needed

    def has_pattern(self, entry: Entry) -> bool:
        table = self.archive.table_for(entry.noise)
        with np.errstate(all="ignore"):
            found = Evaluation(entry.net, table)
            return has_pattern(table.columns, found.value, found.residuals)

    def _next_round(self) -> tuple[Round, Iterator[int]]:
        rng, archive, best = self._rng, self.archive, self.archive.best
        rows, evidence = P["rows"], _log_uniform(rng, P["emin"], P["emax"])
        patience = rng.choice((P["pat"] // 2, P["pat"], 2 * P["pat"])) if self._rounds else 4
        most_nats = _log_uniform(rng, P["cmin"], min(P["cmax"], 50 + 4 * self._rounds))
        if self._is_noise:
            # Only a shorter formula can do better.
            most_nats = min(most_nats, best.description.nats - rng.uniform(0, 15))
        origin, choice = None, rng.random() if self._rounds else 1
        # A long formula that leaves only noise may be the law with a part too many, or written clumsily.
        is_promising = self._is_noise and best.description.nats < (130 if best.is_exact else 70)
        is_new = self._improved_at == self.evaluations and self._rounds > 0
        if is_polish := choice < (0.05 if not is_promising else 1.01 if is_new else 0.3 if best.is_exact else 0.15):
            origin = best if rng.random() < 0.7 else rng.choice(archive.entries[:6])
            rows = P["rows"] if best.is_exact else 256 if self._is_noise else 128
            evidence, patience, most_nats = rows, 4, origin.description.nats + 3
        elif choice < 1 - P["fresh"]:
            origin = rng.choice(
                [entry for entry in archive.front() if entry.description.nats < most_nats + 30] or [best]
            )
        # Long approximations have shown which products matter: try many functions of those, in short formulas.
        if is_sweep := self._rounds > 1 and not origin and rng.random() < P["sweep"]:
            most_nats = 0
        if self._is_noise and not best.is_exact and not is_polish and rng.random() < 0.5:
            rows, evidence = 2 * rows, 2 * evidence

        table, self._undo = self.problem.table, lambda net: net
        if (
            not origin
            and not self.problem.starts
            and self._transforms
            and self._rounds
            and rng.random() < P["trans"] / (1 + is_sweep)
        ):
            transform, sign, target = rng.choices(self._transforms, [each[0].odds for each in self._transforms])[0]
            table, self._undo = Table.of(table.columns, target), partial(transform.undone, sign=sign)
            knee = rng.choice(knees(target)[3 if transform.function == "exp" else 0 :])
            most_nats *= 1.2
        else:
            knee = best.noise.knee if is_polish or (self._rounds and rng.random() < 0.4) else rng.choice(self._knees)
            knee = knee if self._rounds else self._knees[0]
        if not is_polish and table.target.min() < 0 < table.target.max() and rng.random() < 0.8:
            # Near a change of sign, a relative error is huge for all but the right formula.
            knee = max(knee, knees(table.target)[2])
        left_out = set(best.noise.outliers) if is_polish or rng.random() < 0.5 else set()
        available = [row for row in range(len(table)) if row not in left_out]
        table = table.take(np.array(rng.sample(available, min(rows, len(available)))))
        if knee < math.inf:
            table = replace(table, knee=knee, weights=np.ones(len(table)))

        columns, functions = self._columns(origin or best), self.problem.functions
        parts = Parts(0.8 if is_sweep else 0.25)
        for entry in archive.entries[:4] if is_sweep else archive.front()[:: rng.choice((1, -1))]:
            parts.take_from(entry.net)
        setting = Setting(table, columns, functions, Screen(table, columns, functions, rng), parts, rng)
        if origin:
            starts = [Candidate(origin.net)]
        else:
            starts = [Candidate(net, FREE, FREE) for net in self.problem.starts] or fresh_starts(setting, is_sweep)
        found = Round(self.problem, setting, evidence, self._visits)
        return found, found.run(starts, patience, most_nats)

    def _columns(self, entry: Entry) -> list[int]:
        """The columns that a round may bring in: those in use, and the others that its residuals follow most."""
        table = self.archive.table_for(entry.noise)
        if len(table.columns) <= _MOST_OPEN_COLUMNS:
            return list(range(len(table.columns)))
        used, scores = columns_of(entry.net), dependence(table.columns, Evaluation(entry.net, table).residuals)
        ranked = sorted(range(len(scores)), key=lambda c: (c not in used, -scores[c] - 4 * self._rng.expovariate(1)))
        return sorted(ranked[: min(len(used) + self._rng.choice((3, 6, _MOST_OPEN_COLUMNS)), _MOST_OPEN_COLUMNS + 2)])
