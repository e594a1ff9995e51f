"""Runs a search within a budget: here or through joblib, with progress, until Ctrl-C."""

import math
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import joblib
import numpy as np
from tqdm.auto import tqdm

from symnet.compiler.targets.c.toolchain import BuildError
from symnet.regression.archive import Problem
from symnet.regression.losses import Loss
from symnet.regression.native_trainer import NativeTrainer, entry_point
from symnet.regression.table_search import Findings, TableSearch
from symnet.regression.trainer import NumPyTrainer, Trainer

# Workers pool what they have found after this many evaluations each: about a second's worth.
_TASK = 3000


def available_trainer() -> type[Trainer]:
    try:
        entry_point()
    except BuildError as error:
        warnings.warn(f"the search runs in NumPy, about 60 times more slowly: {error}", RuntimeWarning, stacklevel=3)
        return NumPyTrainer
    return NativeTrainer


@dataclass
class Budget:
    """Counted from when it is made. `clock` is the wall clock, which workers on other machines share."""

    seconds: float = math.inf
    evaluations: float = math.inf
    clock: Callable[[], float] = time.time
    start: float = field(init=False)

    def __post_init__(self) -> None:
        self.start = self.clock()

    def used(self, evaluations: int) -> float:
        """The share of the budget that has gone."""
        return max((self.clock() - self.start) / self.seconds, evaluations / self.evaluations)

    def share(self, share: float) -> "Budget":
        """A part of this budget, counted from the same start."""
        part = Budget(share * self.seconds, share * self.evaluations, self.clock)
        part.start = self.start
        return part


@np.errstate(all="ignore")
def _task(
    problem: Problem, seed: int, loss: Loss, findings: Findings, budget: Budget, quota: float
) -> tuple[Findings, int]:
    """A worker's share. A worker that cannot build the trainer searches in NumPy."""
    if problem.trainer is NativeTrainer:
        with warnings.catch_warnings(action="ignore"):
            problem = problem._replace(trainer=available_trainer())
    search = TableSearch(problem, seed, loss, findings)
    for _ in search.run():
        if search.evaluations >= quota or budget.used(0) >= 1:
            break
    search.collect()
    return search.findings(), search.evaluations


def _in_parallel(search: TableSearch, budget: Budget, n_jobs: int) -> Iterator[None]:
    # An easy law is found before workers could start.
    alone_until = search.evaluations + _TASK
    for _ in search.run():
        yield
        if search.evaluations >= alone_until:
            break
    search.collect()
    with joblib.Parallel(n_jobs, batch_size=1) as parallel:
        while not search.is_settled():
            count = joblib.effective_n_jobs(n_jobs)
            quota = min(_TASK, (budget.evaluations - search.evaluations) / count)
            shared = search.loss, search.findings(), budget, quota
            tasks = [joblib.delayed(_task)(search.given, search.new_seed(), *shared) for _ in range(count)]
            for findings, evaluations in parallel(tasks):
                search.adopt(findings)
                search.evaluations += evaluations
            yield


def steps_of(search: TableSearch, budget: Budget, n_jobs: int | None) -> Iterator[None]:
    """The search, here or with workers, until it has settled. The caller checks the budget at each step."""
    count = joblib.effective_n_jobs(n_jobs)
    return _in_parallel(search, budget, n_jobs or count) if count > 1 else search.run()


class Progress:
    """A bar with the best formula so far, which appears after a second. `show` words the best, if any is shown."""

    def __init__(self, show: Callable[[Any], str] | None, label: str = "discover") -> None:
        layout = label + " {percentage:3.0f}% {elapsed}{postfix}"
        self._bar = tqdm(total=1, delay=1, leave=False, disable=not show, bar_format=layout, mininterval=0.3)
        self._show, self._due = show, time.monotonic() + 0.9

    def update(self, used: float, best: Any) -> None:
        if self._show and time.monotonic() > self._due:
            self._bar.set_postfix_str(self._show(best), refresh=False)
            self._bar.update(min(used, 1) - self._bar.n)
            self._due = time.monotonic() + 0.5

    def close(self) -> None:
        self._bar.close()


@np.errstate(all="ignore")
def run(search: TableSearch, budget: Budget, n_jobs: int | None, progress: Progress, until: float = 1.0) -> str:
    """Search until this share of the budget has gone, and say why it ended: "settled", "budget" or "interrupted"."""
    steps, reason = steps_of(search, budget.share(until), n_jobs), "settled"
    try:
        for _ in steps:
            progress.update(used := budget.used(search.evaluations), search.archive.best)
            if used >= until:
                reason = "budget"
                break
    except KeyboardInterrupt:
        reason = "interrupted"
    search.collect()
    return reason


def run_steps(steps: Iterator[None], search: Any, budget: Budget, progress: Progress, until: float = 1.0) -> str:
    """As `run`, for the steps of a search that has `evaluations`, and goes on until it has a `best`."""
    try:
        for _ in steps:
            progress.update(used := budget.used(search.evaluations), search.best)
            if used >= until and search.best:
                return "budget"
    except KeyboardInterrupt:
        return "interrupted"
    return "settled"
