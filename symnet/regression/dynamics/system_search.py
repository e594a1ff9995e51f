"""The search for the equations of one state space: candidates are proposed, ranked, and then fitted one by one."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.stats

from symnet.regression.description_length import describe
from symnet.regression.dynamics.forcing import WaveScan, likely_frequencies, terms_with
from symnet.regression.dynamics.integral_form import IntegralForm, Judge, Judged, saved_nats
from symnet.regression.dynamics.state_space import StateSpace
from symnet.regression.dynamics.terms import LONGEST_LAW, Prices, degree, library_terms, multiplied_out
from symnet.regression.dynamics.trajectory_fit import NO_CHANGE, SOME_FREEDOM, Fitted, fit
from symnet.regression.losses import Loss
from symnet.regression.model import Factors, Node, columns_of, nodes, power, shape
from symnet.regression.radau import STAGES
from symnet.regression.running import Budget, Progress, run
from symnet.regression.selection import RIVAL_NATS
from symnet.regression.stages import Options
from symnet.regression.table import Array, sample
from symnet.regression.table_search import Findings, TableSearch

_ROWS_TO_SEARCH = 300
# How many of the rarer terms are tried at first. Each further round of an equation's search adds so many more.
_FIRST_TERMS, _MORE_TERMS = 30, 120
# How many candidates for one equation are fitted in a sweep, and how many are kept for the next.
_TRIALS, _KEPT = 3, 6
_MOST_SWEEPS, _MOST_IN_A_FULL_SUM, _MOST_SIZES = 8, 15, 10
# How many terms a sum may have. Before anything is fitted, further terms would follow errors of the smoothing.
_FIRST_SUMMANDS, _MOST_SUMMANDS = 4, 8
# The nats of about three terms.
_PLAIN = 40
# Of the test for a pattern. It is stricter with an equation that puts most of a state's variance down to noise.
_FALSE_ALARMS, _FALSE_ALARMS_OF_NOISE = 2e-4, 0.02
# So many rows always count as independent. With fewer, no term could pay for itself.
_FEWEST_INDEPENDENT = 60
# A full sum may be larger than the user allows. Any equation that is allowed then replaces it.
_NATS_OF_TOO_LARGE = 1e6


class Rival(NamedTuple):
    length: float
    net: Node


def _has_pattern(residuals: Array, false_alarms: float) -> bool:
    """The Ljung-Box test. Residuals far below the data's precision are rounding errors, which may be smooth."""
    count, squares = len(residuals), float(residuals @ residuals)
    if squares < 0.3 * count:
        return False
    lags = np.arange(1, min(count // 4, 10) + 1)
    correlations = np.array([residuals[lag:] @ residuals[:-lag] for lag in lags]) / squares
    statistic = count * (count + 2) * (correlations**2 / (count - lags)).sum()
    return bool(scipy.stats.chi2.sf(statistic, len(lags)) < false_alarms)


class SystemSearch:
    """`fitted` is the best system so far, and `rankings` has the latest candidates for each of its equations."""

    def __init__(self, space: StateSpace, options: Options, is_over: Callable[[], bool]) -> None:
        self.space, self._options, self._is_over = space, options, is_over
        self._states = range(space.data.states)
        # Every function of an input with two values is a straight line.
        columns = space.table.columns
        switches = frozenset(k for k in range(space.size, len(columns)) if len(np.unique(columns[k])) == 2)
        problem = options.problem(space.table, weighted=True)
        self._problem = problem._replace(indicators=switches, thresholds=frozenset(), stepwise=False)
        self.fitted = Fitted.first(space)
        self.rankings: list[list[Judged]] = [[] for _ in self._states]
        # By shape, the nats by which each candidate that was fitted lost to the best.
        self.trials: list[dict[object, Rival]] = [{} for _ in self._states]
        self.doubtful = list(self._states)
        self._tested: Fitted | None = None
        self._proposed: list[list[Node]] = [[] for _ in self._states]
        self._by_size: list[dict[int, Node]] = [{} for _ in self._states]
        self._seen: list[set[object]] = [set() for _ in self._states]
        self._searches: dict[int, TableSearch] = {}
        self._stale, self._share = set(self._states), 1.0
        self._common, self._rare = library_terms(self._problem)
        self._terms = [_FIRST_TERMS for _ in self._states]

    @property
    def evaluations(self) -> int:
        return sum(search.evaluations for search in self._searches.values())

    def _nats(self, net: Node) -> float:
        return describe(net, self.space.table.column_signs).nats

    def price(self, fitted: Fitted) -> float:
        """The nats that it takes to state a system."""
        space, nets = self.space, fitted.path.nets
        nats = (Prices(space, k, dict(enumerate(nets[:k])))(net) for k, net in enumerate(nets))
        too_large = sum(self._problem.describe(net) is None for net in nets)
        return sum(nats) - saved_nats(fitted.jacobian) + _NATS_OF_TOO_LARGE * too_large

    def length(self, fitted: Fitted) -> float:
        return self.price(fitted) + self._share * fitted.nats

    def _polynomial(self, top: int) -> list[Factors]:
        """The monomials up to this degree, without the time. The degree is lower if the rows are too few."""
        rows = np.bincount(self.space.measured_states).min()
        terms = [term for term in self._common if degree(term) <= top and all(f.base != self.space.clock for f in term)]
        return (
            terms
            if not top or len(terms) <= min(rows / (1.5 * top), _MOST_IN_A_FULL_SUM)
            else self._polynomial(top - 1)
        )

    def _scan(self, form: IntegralForm, state: int, envelope: Array | float = 1.0) -> WaveScan:
        return WaveScan(form, likely_frequencies(self.space, state), self._options.functions, envelope)

    def _judge(self, form: IntegralForm, state: int) -> tuple[Judge, list[Factors]]:
        """For one equation, and the terms that the other equations suggest."""
        others = {other: net for other, net in enumerate(self.fitted.path.nets) if other != state}
        prices = Prices(self.space, state, others)
        return Judge(form, self._problem._replace(price=prices), self._share), prices.related

    def _rank(self, state: int) -> list[Judged]:
        fitted, space = self.fitted, self.space
        form, present = IntegralForm(fitted, state), fitted.path.nets[state]
        if not form.is_finite:
            return []
        judge, related = self._judge(form, state)
        nets = [present, NO_CHANGE, *(each.net for each in self.rankings[state][:_KEPT]), *self._proposed[state]]
        library = [*self._common, *self._rare[: self._terms[state]], *related]
        if space.clock is not None:
            terms = [term.factors for term in multiplied_out(present).terms]
            waves = [
                node for node in nodes(present) if node.function in ("sin", "cos") and columns_of(node) == {space.clock}
            ]
            found = (
                self._scan(form, state).strongest([*terms, *self._polynomial(1)], 1)
                if fitted.freedom[state] > 1
                else []
            )
            library += [term for wave in (*map(power, waves), *found) for term in terms_with(wave, space.clock)]
        most = min(_MOST_SUMMANDS if fitted.nats < math.inf else _FIRST_SUMMANDS, max(form.rows // 5, 3))
        return judge.choose(nets, library, most)

    def _update_ranking(self, state: int) -> list[Judged]:
        ranking = self._rank(state)
        self._proposed[state], self.rankings[state] = [], ranking
        least = math.inf
        for each in sorted(ranking, key=lambda each: (each.description.size, each.error_nats)):
            if each.error_nats < least:
                self._by_size[state][each.description.size], least = each.net, each.error_nats
        return ranking

    def _adopt(self, fitted: Fitted) -> None:
        """Take a new best system, and suit the mesh and the noise to it."""
        found = fit(fitted.refined(), fitted.usual_noise())
        self.fitted = found if found and (found.has_converged or found.nats < fitted.nats) else fitted
        # Model error is seldom white, and the likelihood then overstates the evidence.
        correlation = min(max(max(self.fitted.correlations()) - 0.2, 0.0), 0.8)
        self._share = max((1 - correlation) / (1 + correlation), min(_FEWEST_INDEPENDENT / len(self.space.gaps), 1))

    def _forced_starts(self, near: Fitted) -> list[list[Node]]:
        """A linear and a cubic polynomial with two waves, and a cubic whose term in the state varies with a wave."""
        starts, linear, cubic = [], self._polynomial(1), self._polynomial(3)
        for state in self._states:
            form = IntegralForm(near, state)
            scan, times_state = self._scan(form, state), self._scan(form, state, form.table.columns[state])
            sums = [[*terms, *((wave,) for wave in scan.strongest(terms, 2))] for terms in (linear, cubic)]
            sums.append([*cubic, *((power(state), wave) for wave in times_state.strongest(cubic, 1))])
            starts.append([form.whole_sum(terms) for terms in sums])
        return [list(nets) for nets in zip(*starts, strict=True)]

    def _begin(self) -> None:
        """Either from the best short sums, or from sums with many terms to spare, which the sweeps then prune."""
        start, is_forced = self.fitted, self.space.clock is not None
        if self.space.lightly or is_forced:
            nets = [IntegralForm(start, state).whole_sum(self._polynomial(3)) for state in self._states]
        else:
            rankings = [self._update_ranking(state) for state in self._states]
            nets = [ranking[0].net if ranking else net for ranking, net in zip(rankings, start.path.nets, strict=True)]
        if not (found := fit(start.path.with_nets(nets), start.noise) or fit(start.path, start.noise)):
            return
        if is_forced and IntegralForm(found, 0).is_finite:
            trials = [fit(found.path.with_nets(nets), found.noise) for nets in self._forced_starts(found)]
            found = min(filter(None, trials), key=lambda each: each.nats + 2 * len(each.jacobian), default=found)
        self._adopt(found)

    def _least_price(self, start: Fitted, net: Node, state: int) -> float:
        """About, for the system with this network in one equation."""
        return sum(self._nats(net if k == state else own) for k, own in enumerate(start.path.nets)) / 2

    def _improve(self, state: int) -> None:
        """Fit the most promising candidates for one equation, and adopt the best."""
        start, nets, ranking = self.fitted, self.fitted.path.nets, self._update_ranking(state)
        present = next((each.length for each in ranking if shape(each.net) == shape(nets[state])), math.inf)
        best, trials = start, self.trials[state]
        lengths: dict[object, Rival] = {shape(nets[state]): Rival(self.length(start), nets[state])}
        # With model error, the ranking is only rough.
        margin = 2 * RIVAL_NATS if start.freedom[state] > 1 else 1.5
        promising = [each for each in ranking if each.length < present + margin]
        for each in [each for each in promising if shape(each.net) not in trials | lengths][:_TRIALS]:
            if best is not start and (
                self._is_over() or best.freedom[state] < 1 or each.length > ranking[0].length + margin
            ):
                break
            path = start.path.with_nets([*nets[:state], each.net, *nets[state + 1 :]])
            bar = (self.length(best) + RIVAL_NATS - self._least_price(start, each.net, state)) / self._share
            found = fit(path, start.noise, bar=bar)
            lengths[shape(each.net)] = (
                Rival(self.length(found), found.path.nets[state]) if found else Rival(math.inf, each.net)
            )
            if found and self.length(found) < self.length(best) - 0.1:
                best = found
        lengths = {key: rival._replace(length=rival.length - self.length(best)) for key, rival in lengths.items()}
        self.trials[state] = trials | lengths if best is start else lengths
        if best is start:
            return
        if (gain := self._share * (start.nats - best.nats)) > 2 * RIVAL_NATS:
            # The rankings were made, and the other equations' candidates lost, beside an equation that was wrong.
            self._stale.update(self._states)
            self.trials = [{} for _ in self._states]
        elif start.freedom[state] > 1 and (abs(gain) > RIVAL_NATS or best.freedom[state] < 1):
            self._stale.add(state)
        if self._nats(best.path.nets[state]) > LONGEST_LAW and best.freedom[state] > 1:
            # More terms would only make a closer imitation. The time is better spent on the search by mutation.
            self._stale.discard(state)
        self._adopt(best)

    def improve(self, sweeps: int = _MOST_SWEEPS) -> None:
        """Go through the equations until none improves, and test the result."""
        try:
            if self.fitted.nats == math.inf:
                self._begin()
            for _ in range(sweeps):
                for state in sorted(self._stale, key=lambda state: -self.fitted.freedom[state]):
                    if not self._is_over() or not self._problem.describe(self.fitted.path.nets[state]):
                        self._stale.discard(state)
                        self._improve(state)
                if not self._stale:
                    self._test()
        finally:
            self._test()

    def _test(self) -> None:
        """Find the equations that need model error, leave a pattern or are too long to be laws."""
        if (loose := self.fitted) is self._tested or loose.nats == math.inf:
            return
        self.doubtful = list(self._states)
        if loose.has_model_error:
            tight = fit(loose.path, loose.noise, bar=loose.nats + 10, tight=True)
            if tight and tight.nats < loose.nats + 2:
                self.fitted, self.trials = tight, [{} for _ in self._states]
                self._stale.update(np.flatnonzero(loose.freedom > 1).tolist())
        fitted = self._tested = self.fitted
        nets, measured = fitted.path.nets, self.space.data.columns[: len(self._states)]
        is_noise = fitted.noise.measurement.mean(axis=1) > np.nanvar(measured, axis=1) / 2
        self.doubtful = [
            state
            for state, residuals in enumerate(fitted.residuals())
            if fitted.freedom[state] > max(SOME_FREEDOM, min(2, fitted.freedom.max() / 2))
            or _has_pattern(residuals, _FALSE_ALARMS_OF_NOISE if is_noise[state] else _FALSE_ALARMS)
            or self._nats(nets[state]) > LONGEST_LAW
        ]

    def runners_up(self, state: int) -> list[Rival]:
        """Shortest first, in nats above the best. A fit counts for more than the ranking."""
        best, ranking = shape(self.fitted.path.nets[state]), self.rankings[state]
        present = next((each.length for each in ranking if shape(each.net) == best), -math.inf)
        ranked = {shape(each.net): Rival(each.length - present, each.net) for each in ranking}
        return sorted((ranked | self.trials[state]).values(), key=lambda rival: rival.length)

    def is_plain(self) -> bool:
        """Whether the equations explain the data, and are too short to be imitating others."""
        return not self.doubtful and max(map(self._nats, self.fitted.path.nets)) < _PLAIN

    def error_share(self, state: int) -> float:
        """The size of an equation's error, as a share of its left side."""
        path, top = self.fitted.path, self.space.tops[state]
        errors, increments = path.defects[:, top], path.mesh.increments(path.rates)[:, top]
        is_step = path.mesh.lengths.repeat(STAGES) > 0
        return float(np.linalg.norm(errors[is_step]) / (np.linalg.norm((errors + increments)[is_step]) + 1e-300))

    def front(self, state: int, chosen: Node) -> list[Judged]:
        """The chosen network as it stands, and the best of each size, for one equation."""
        judge = self._judge(IntegralForm(self.fitted, state), state)[0]
        best = judge.judged(chosen) or Judged(0.0, chosen, describe(chosen, self.space.table.column_signs), 0.0, 1.0)
        nets = [net for _, net in sorted(self._by_size[state].items())]
        return [best._replace(net=chosen), *filter(None, map(judge.judged, nets[:_MOST_SIZES]))]

    def unsettled(self) -> list[int]:
        """The equations for which a search by mutation may yet find something better."""
        found = []
        for state, net in enumerate(self.fitted.path.nets):
            search = self._searches.get(state)
            # The longer a formula is, the more others there are that are shorter and might fit as well.
            enough = math.inf if state in self.doubtful else 60 * math.exp(min(self._nats(net), 38) / 6.5) - 300
            if (search.evaluations if search else 0) < enough and not (search and search.is_settled()):
                found.append(state)
        return found

    def search(self, state: int, seconds: float, evaluations: float, progress: Progress) -> str:
        """Search by mutation for formulas that match an equation's estimated left side. Says why that ended."""
        options = self._options
        if state not in self._searches:
            rows = sample(self.space.slope_table(state), _ROWS_TO_SEARCH, options.seed)
            self._searches[state] = TableSearch(self._problem._replace(table=rows), options.seed, Loss(), Findings())
        else:
            self._terms[state] += _MORE_TERMS
        search = self._searches[state]
        budget = Budget(seconds, search.evaluations + evaluations, options.budget.clock)
        reason = run(search, budget, options.n_jobs, progress)
        short = [
            entry
            for entry in (*search.archive.entries[:10], *search.archive.front())
            if entry.description.nats < LONGEST_LAW
        ]
        nets = [entry.net for entry in (search.archive.best, *short) if shape(entry.net) not in self._seen[state]]
        self._proposed[state] += nets
        self._seen[state].update(map(shape, nets))
        if nets or state in self.doubtful:
            self._stale.add(state)
        return reason
