"""`discover` with `time`: decides which kinds of system to search, and shares the budget among them."""

import contextlib
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from symnet.compiler.frontend.naming import name_of
from symnet.errors import SymnetValueError
from symnet.regression.dynamics.conclusion import conclude, rates
from symnet.regression.dynamics.reading import Reading, read_trajectories
from symnet.regression.dynamics.results import SystemResult, equation_text
from symnet.regression.dynamics.state_space import StateSpace
from symnet.regression.dynamics.system_search import SystemSearch
from symnet.regression.model import columns_of
from symnet.regression.running import Progress, available_trainer
from symnet.regression.stages import Options

# The evaluations for each equation in the first round of the search by mutation. Each round doubles them.
_FIRST_ROUND = 2500
# A round's search takes at most this share of the time that is left, so that there is time to fit what it finds.
_SEARCH_SHARE = 0.7
# Kept back for the conclusion.
_RESERVE = 0.1
# What it costs to say that a state has order 2, or that the equations read the time.
_NATS_OF_ORDER, _NATS_OF_TIME = 5.0, 6.0
# An equation is far off if its error is above this share of its rate.
_FAR = 0.25
# With less roughness the estimated slopes are precise, so the search by mutation goes first and gets more.
_PRECISE = 1e-4
# Rows are coarse or noisy if their roughness is above this share of their spread, unless there are many.
_ROUGH, _FEW_ROWS = 0.04, 250


def _read_orders(order: Any, reading: Reading) -> list[int | None]:
    """None leaves a state's order open."""
    names = [symbol.name for symbol in reading.data.symbols[: reading.data.states]]
    by_state = order if isinstance(order, Mapping) else dict.fromkeys(names, order)
    given = {name_of(key): own for key, own in by_state.items()}
    if unknown := sorted(given.keys() - names):
        raise SymnetValueError(f"order names {unknown[0]!r}, which is no state. The states are {', '.join(names)}")
    for own in given.values():
        is_whole = isinstance(own, numbers.Integral) and not isinstance(own, bool)
        if own is not None and not (is_whole and own in (1, 2)):
            raise SymnetValueError(f"order must be 1 or 2, or a dict of those by state, not {own!r:.40}")
    # A column that has a velocity's name may well be that velocity.
    taken = [name for name in names if f"{name}'" in reading.schema.positions]
    if clash := [name for name in taken if given.get(name) == 2]:
        raise SymnetValueError(f"the velocity of {clash[0]} is called {clash[0]}', as a column is. Rename that column")
    return [1 if name in taken else given.get(name) for name in names]


class _Discovery:
    """The first search is of the simplest kind that the user allows. Others join it if it does not explain the data."""

    def __init__(self, reading: Reading, orders: list[int | None], options: Options) -> None:
        self._reading, self._orders, self._options, self._budget = reading, orders, options, options.budget
        self._progress = _SystemProgress(self, options)
        self.searches: list[SystemSearch] = []
        self._has_widened = False
        self._add([order or 1 for order in orders], reading.reads_time)

    def _add(self, orders: list[int], reads_time: bool, *, lightly: bool = False) -> SystemSearch:
        times = self._reading.data.times
        # Counted from a distant origin, such as the year 0, a wave's phase would hang on its frequency's last digits.
        is_distant = abs(times.min()) > np.ptp(times) and not self._reading.reads_time
        origin = (float(times.min()) if is_distant else 0.0) if reads_time else None
        space = StateSpace(self._reading.data, orders, origin, lightly=lightly)
        self.searches.append(SystemSearch(space, self._options, self._is_over))
        return self.searches[-1]

    def _begin(self, search: SystemSearch) -> None:
        """Improve the latest search. On coarse or noisy rows, start it again from lighter smoothing."""
        search.improve()
        space = search.space
        if space.roughness > _ROUGH and len(space.gaps) < _FEW_ROWS and not self._is_over():
            self._add(list(space.orders), space.origin is not None, lightly=True).improve()
            self.searches[-2:] = [min(self.searches[-2:], key=self._length)]

    @property
    def evaluations(self) -> int:
        return sum(search.evaluations for search in self.searches)

    def _is_over(self) -> bool:
        self._progress.update()
        return self._budget.used(0) >= 1 - _RESERVE

    def _length(self, search: SystemSearch) -> float:
        space, fitted = search.space, search.fitted
        reads_time = any(space.clock in columns_of(net) for net in fitted.path.nets)
        return _NATS_OF_ORDER * len(space.positions) + _NATS_OF_TIME * reads_time + search.price(fitted) + fitted.nats

    def _is_far(self, search: SystemSearch) -> bool:
        return any(search.error_share(state) > _FAR for state in search.doubtful)

    def ranked(self) -> list[SystemSearch]:
        """Best first. The error of an equation that is close is smooth, which alone would favour a higher order."""
        first = self.searches[0]
        is_far = self._is_far(first)
        fair = [
            search
            for search in self.searches[1:]
            if is_far or not search.doubtful or search.space.orders == first.space.orders
        ]
        return sorted([first, *fair], key=self._length)

    def _widen(self) -> None:
        """Try order 2 for the states that are not explained, then a forcing, and then both."""
        first, self._has_widened = self.searches[0], True
        low, is_forced = list(first.space.orders), self._reading.reads_time
        high = [order or 1 + (state in first.doubtful) for state, order in enumerate(self._orders)]
        kinds = [(high, is_forced), (low, True), (high, True)]
        for orders, reads_time in kinds:
            best = self.ranked()[0]
            if best.is_plain() or ((orders, reads_time) == kinds[-1] and not best.doubtful):
                return
            tried = [(list(search.space.orders), search.space.origin is not None) for search in self.searches]
            if (orders, reads_time) not in tried and not self._is_over():
                self._begin(self._add(orders, reads_time))

    def _round(self, evaluations: float) -> bool:
        """Search on for the best system, and for the best of a simpler kind. Says whether there was work to do."""
        best, *others = self.ranked()
        simpler = [search for search in others if self.searches.index(search) < self.searches.index(best)]
        # A simpler kind that is far off is no rival of one that explains the data.
        simpler = [search for search in simpler if best.doubtful or not self._is_far(search)]
        jobs = [(search, state) for search in (best, *simpler[:1]) for state in search.unsettled()]
        budget = self._budget
        evaluations = min(evaluations, (budget.evaluations - self.evaluations) / max(len(jobs), 1))
        if not jobs or evaluations <= 0 or self._is_over():
            return False
        seconds = _SEARCH_SHARE * budget.seconds * (1 - _RESERVE - budget.used(0)) / len(jobs)
        for search, state in jobs:
            if search.search(state, max(seconds, 1e-3), evaluations, self._progress) == "interrupted":
                raise KeyboardInterrupt
        for search in (best, *simpler[:1]):
            search.improve()
        return True

    def run(self) -> str:
        """Says why it ended."""
        with contextlib.closing(self._progress):
            if is_precise := self.searches[0].space.roughness < _PRECISE:
                self.searches[0].improve(sweeps=0)
            if not (is_precise and self.searches[0].doubtful):
                self._begin(self.searches[0])
            first, rounds, is_working = self.searches[0], 0, True
            evaluations = _FIRST_ROUND * (4 if first.doubtful and is_precise else 1)
            while is_working:
                # An equation that is close may only need a term that the search by mutation will find.
                may_wait = rounds == 0 or (rounds == 1 and not self._is_far(first) and self._budget.used(0) < 0.25)
                if first.doubtful and not self._has_widened and not may_wait:
                    self._widen()
                is_working = self._round(evaluations * 2**rounds)
                rounds += 1
                if not is_working and first.doubtful and not self._has_widened:
                    self._widen()
                    is_working = True
        return "budget" if self.ranked()[0].unsettled() or self._is_over() else "settled"

    def text(self) -> str:
        """The best system so far."""
        search, time = self.ranked()[0], self._reading.schema.symbols[0]
        space = search.space
        symbols, found = space.symbols(time), rates(space, time, search.fitted.path.nets)
        orders = dict(zip(symbols, space.orders, strict=False))
        return ", ".join(equation_text(symbols[top], found[symbols[top]], orders, 3) for top in space.tops)[:200]


class _SystemProgress(Progress):
    """Shows the whole budget and the best system, whichever equation is being searched."""

    def __init__(self, discovery: _Discovery, options: Options) -> None:
        super().__init__((lambda _: discovery.text()) if options.progress else None)
        self._discovery, self._budget = discovery, options.budget

    def update(self, used: float = 0.0, best: Any = None) -> None:
        super().update(self._budget.used(self._discovery.evaluations), best)


@np.errstate(all="ignore")
def discover_system(
    data: Any, target: Any, time: Any, inputs: Any, options: Options, order: Any = None
) -> SystemResult:
    reading = read_trajectories(data, target, time, inputs)
    orders = _read_orders(order, reading)
    # The first call builds the trainer, which is no part of the search's time.
    available_trainer()
    options.budget.start = options.budget.clock()
    discovery = _Discovery(reading, orders, options)
    try:
        stopped = discovery.run()
    except KeyboardInterrupt:
        stopped = "interrupted"
    return conclude(discovery.ranked()[0], reading, discovery.evaluations, stopped, is_order_given=None not in orders)
