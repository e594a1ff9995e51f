"""The search: rounds that start afresh or from the archive, each on other rows and with another appetite for size."""

import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from symnet.discovery.archive import Archive, Entry, Problem
from symnet.discovery.diagnosis import dependence, has_pattern
from symnet.discovery.evaluation import Evaluation
from symnet.discovery.network import FREE, Term, columns_of, total
from symnet.discovery.noise import knees
from symnet.discovery.parent import Setting
from symnet.discovery.rounds import P, Round
from symnet.discovery.screening import Screen
from symnet.discovery.starts import fresh_starts
from symnet.discovery.training import Candidate

_MOST_OPEN_COLUMNS = 10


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
            with np.errstate(all="ignore"):
                self._round, starts, patience = self._plan()
            most = math.exp(self._rng.uniform(math.log(P["cmin"]), math.log(min(P["cmax"], 50 + 8 * self._rounds))))
            steps = self._round.run(starts, patience, most)
            while True:
                with np.errstate(all="ignore"):
                    trained = next(steps, None)
                if trained is None:
                    break
                self.evaluations += trained
                yield
            self.collect()
            self._rounds += 1

    def collect(self) -> None:
        """Move the best of the present round to the archive."""
        with np.errstate(all="ignore"):
            for net in self._round.finalists() if self._round else ():
                self.archive.submit(net)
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
        needed = 12 * math.exp(nats / 11) if best.is_exact else 3000 + 300 * math.exp(nats / 9)
        return self._is_noise and self.evaluations - self._improved_at >= needed

    def has_pattern(self, entry: Entry) -> bool:
        table = self.archive.table_for(entry.noise)
        with np.errstate(all="ignore"):
            found = Evaluation(entry.net, table)
            return has_pattern(table.columns, found.value, found.residuals)

    def _plan(self) -> tuple[Round, list[Candidate], int]:
        rng, archive, best = self._rng, self.archive, self.archive.best
        choice = rng.random()
        rows, evidence = P["rows"], math.exp(rng.uniform(math.log(P["emin"]), math.log(P["emax"])))
        patience = rng.choice((P["pat"] // 2, P["pat"], 2 * P["pat"]))
        origin: Entry | None = None
        if self._rounds and ((self._rounds % 2 and best.is_exact) or choice < (0.25 if self._is_noise else 0.1)):
            # Polish the best, with all the evidence that there is.
            origin = best if rng.random() < 0.6 else rng.choice(archive.entries[:6])
            rows = P["rows"] if best.is_exact else 512 if self._is_noise else 128
            evidence, patience = rows, P["pat"] // 2
        elif self._rounds and choice < 1 - P["fresh"]:
            origin = rng.choice(archive.front())
            rows *= rng.choice((1, 2)) if self._is_noise else 1
            evidence *= rows / P["rows"]
        if self._rounds == 0:
            patience = 4

        table = self.problem.table
        knee = best.noise.knee if rng.random() < 0.5 and self._rounds else rng.choice(self._knees)
        if rows > 128 or evidence == rows:
            knee = best.noise.knee
        elif (table.target.min() < 0 < table.target.max()) and rng.random() < 0.8:
            # Near a change of sign, a relative error is huge for all but the right formula.
            knee = max(knee, self._knees[min(2, len(self._knees) - 1)])
        elif not self._rounds:
            knee = self._knees[0]
        left_out = set(best.noise.outliers) if rng.random() < 0.7 or evidence == rows else set()
        available = [row for row in range(len(table)) if row not in left_out]
        table = table.take(np.array(rng.sample(available, min(rows, len(available)))))
        if knee < math.inf:
            table = replace(table, knee=knee, weights=np.ones(len(table)))

        columns = self._columns(origin or best)
        functions = self.problem.functions
        setting = Setting(table, columns, functions, Screen(table, columns, functions, rng), rng)
        if origin:
            starts = [Candidate(origin.net)]
        else:
            starts = [Candidate(net, FREE, FREE) for net in self.problem.starts] or fresh_starts(setting)
        return Round(self.problem, setting, evidence, self._visits), starts, patience

    def _columns(self, entry: Entry) -> list[int]:
        """The columns that a round may bring in: those in use, and the others that its residuals follow most."""
        table = self.archive.table_for(entry.noise)
        if len(table.columns) <= _MOST_OPEN_COLUMNS:
            return list(range(len(table.columns)))
        used, scores = columns_of(entry.net), dependence(table.columns, Evaluation(entry.net, table).residuals)
        ranked = sorted(range(len(scores)), key=lambda c: (c not in used, -scores[c] - 4 * self._rng.expovariate(1)))
        return sorted(ranked[: min(len(used) + self._rng.choice((3, 6, _MOST_OPEN_COLUMNS)), _MOST_OPEN_COLUMNS + 2)])
