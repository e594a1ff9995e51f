"""For a table that follows no law: the short formula that is nearest to a reference model.

Among thousands of formulas, the one with the least error owes much of its lead to luck, and may run wild just beyond
the rows. An average of several models predicts better, but nobody can read it. So the search ends by fitting formulas
to such an average, on the table's rows and on synthetic rows around them. This is projection predictive selection
(Piironen, Paasiniemi and Vehtari, 2020).
"""

import math
import random
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy import special

from symnet.regression.cross_validation import CrossValidation, Forecast
from symnet.regression.description_length import Description
from symnet.regression.model import Evaluation, Node
from symnet.regression.plausibility import nearby_rows
from symnet.regression.stepwise import Stepwise
from symnet.regression.table import Array, Table
from symnet.statistics.kernel_ridge import KernelRidge

_KERNEL_ROWS, _SYNTHETIC_ROWS = 450, 600
# A formula's weight in the average falls by a factor of e for this many nats, and as many again for each 200 rows.
_TEMPERATURE, _LEAST_WEIGHT = 5.0, 0.005
# The formulas and the kernel model are weighted by this power of one over their errors.
_SHARPNESS = 3
_REWEIGHTINGS, _LARGEST_LOG_ODDS = 3, 8.0
# While searching, each symbol must lower the error by a share of 2/`_EVIDENCE`.
_EVIDENCE = 1000.0
# In the choice, that share is `_PRICE` + 1/rows. The next two are shares of the target's variance: what is added to the
# error, so that tiny gains buy no symbols, and the most that is ever given up for a shorter formula.
_PRICE, _NEGLIGIBLE, _MOST_GIVEN_UP = 0.001, 0.05, 0.006
# The search has settled after this many evaluations with no gain.
_STALLED = 2500


class Reference:
    """A weighted average of the best formulas and of a kernel ridge regression.

    `error` is the lesser of their leave-one-out errors. `has_all_rows` says that the kernel model saw the whole table.
    """

    def __init__(self, validation: CrossValidation) -> None:
        forecasts, self._table, self._loss = validation.best_of_each_size, validation.table, validation.loss
        merits = np.array([validation.merit(forecast) for forecast in forecasts])
        weights = np.exp((merits.min() - merits) / (_TEMPERATURE * (1 + validation.evidence / 200)))
        kept = np.flatnonzero(weights > _LEAST_WEIGHT * weights.sum())
        self._nets, weights = [forecasts[k].net for k in kept], weights[kept] / weights[kept].sum()
        # A formula's cost allows for its luck in being picked, which its error alone does not.
        own_error = float(weights @ np.exp([2 * validation.cost(forecasts[k]) / validation.evidence for k in kept]))
        self._kernel, kernel_error = self._fit_kernel(validation.groups)
        share = 1 / (1 + (kernel_error / own_error) ** _SHARPNESS)
        self._weights, self.error = np.append(weights * (1 - share), share), min(own_error, kernel_error)

    def _fit_kernel(self, groups: Array) -> tuple[KernelRidge, float]:
        """By iteratively reweighted least squares. Replicates enter as their mean, and so are left out together."""
        chosen = np.random.default_rng(0).permutation(groups.max() + 1)[:_KERNEL_ROWS]
        self.has_all_rows, rows = len(chosen) > groups.max(), np.flatnonzero(np.isin(groups, chosen))
        _, first, groups = np.unique(groups[rows], return_index=True, return_inverse=True)
        table, loss = self._table.take(rows), self._loss
        values = np.full(len(table), loss.best_constant(table))
        for _ in range(_REWEIGHTINGS if loss.is_likelihood else 1):
            working = loss.working(table, values)
            roots = abs(working.weights * working.multiplier)
            squares = ((roots / roots.max()) ** 2).clip(min=1e-300)
            totals = np.bincount(groups, squares)
            means = np.bincount(groups, squares * working.target / working.multiplier) / totals
            kernel = KernelRidge(table.columns[:, first], means, np.sqrt(totals))
            # A fit that is reweighted by its own values on the rows would chase them.
            values = self._bounded(kernel.left_out[groups])
        return kernel, float(loss.of_rows(table, values).mean())

    def _bounded(self, values: Array) -> Array:
        """A network's values, kept within what the target makes believable."""
        if self._loss.name == "binomial":
            return values.clip(-_LARGEST_LOG_ODDS, _LARGEST_LOG_ODDS)
        known = self._table.target / self._table.multiplier
        low = known.mean() / 100 if self._loss.name == "poisson" else known.min() - np.ptp(known) / 2
        return values.clip(low, known.max() + np.ptp(known) / 2)

    def __call__(self, table: Table) -> tuple[Array, Array]:
        """The average prediction of each row's target, and the mean loss of the models against it."""
        smooth = self._kernel(table.columns)
        values = np.array([*(Evaluation(net, table).value for net in self._nets), smooth])
        means = self._loss.mean(self._bounded(np.where(np.isfinite(values), values, smooth))) * table.multiplier
        mean = self._weights @ means
        # The working weights turn a difference into a residual. They take log odds in the place of a probability.
        is_binomial = self._loss.name == "binomial"
        working = self._loss.working(table, special.logit(mean) if is_binomial else mean / table.multiplier)
        roots = working.weights / working.unit / (mean * (1 - mean) if is_binomial else 1)
        return mean, self._weights @ (roots * (means - mean)) ** 2


def _reference_table(validation: CrossValidation) -> tuple[Table, float]:
    """The rows with synthetic ones of as much weight, and the error that a formula's loss on them leaves out."""
    reference, own = Reference(validation), validation.table
    sources, columns = nearby_rows(own, validation.problem.indicators, _SYNTHETIC_ROWS)
    synthetic = replace(own.take(sources), columns=columns)
    predicted, disagreement = reference(synthetic)
    # No model can vouch for a value far beyond all that were measured.
    beyond = abs(predicted - predicted.clip(own.target.min(), own.target.max()))
    kept = np.flatnonzero(beyond <= np.ptp(own.target) / 10)
    synthetic, predicted = synthetic.take(kept), predicted[kept]
    # Where the models disagree, a row only keeps the formula from running wild.
    trust = np.sqrt(len(own) / _SYNTHETIC_ROWS / (1 + disagreement[kept] / reference.error))
    table = replace(
        own,
        columns=np.hstack([own.columns, synthetic.columns]),
        # Rows that the kernel model has not seen know more than the reference, so they keep their targets.
        target=np.append(reference(own)[0] if reference.has_all_rows else own.target, predicted),
        weights=np.append(own.weights, trust * synthetic.weights),
        multiplier=np.append(own.multiplier, synthetic.multiplier),
    )
    # The binomial loss against a probability holds the chance in the outcome already.
    share_left_out = 0 if validation.loss.name == "binomial" else 1 if reference.has_all_rows else 0.5
    return table, share_left_out * reference.error * (len(own) + trust @ trust) / len(table)


class Projection(CrossValidation):
    """Ranks formulas by their distance from the reference plus its own error, with a price for each symbol."""

    def __init__(self, validation: CrossValidation, seed: int) -> None:
        """It begins with the formulas of `validation` and with linear models, fitted to the reference."""
        table, self._noise = _reference_table(validation)
        self._price = _PRICE + 1 / (validation.groups.max() + 1)
        super().__init__(validation.problem._replace(table=table), table, validation.loss)
        self.probes, self.weight_of_objections = validation.probes, 1.0
        self._stepwise = Stepwise(self, random.Random(seed))
        self.evaluations = sum(self._stepwise.run(is_linear=True))
        for forecast in validation.front:
            self.submit(forecast.net)

    def _evidence(self, forecast: Forecast) -> float:
        return _EVIDENCE

    def _prior(self, net: Node, description: Description) -> float:
        return description.size

    def judge(self, net: Node) -> Forecast | None:
        forecast = super().judge(net)
        return forecast and forecast._replace(error=forecast.error + self._noise)

    def merit(self, forecast: Forecast) -> float:
        """In symbols. What a formula gives up beyond the limit soon outweighs any length."""
        symbols = math.log(forecast.error + _NEGLIGIBLE * self.null_error) / self._price + forecast.prior
        excess = (forecast.error - self.best.error) / self.null_error - _MOST_GIVEN_UP
        return float(symbols + self.problem.max_size * max(excess / _MOST_GIVEN_UP, 0))

    def run(self) -> Iterator[None]:
        """Stepwise regression, until it has stalled."""
        record, gained_at = math.inf, 0
        while self.evaluations < gained_at + _STALLED:
            for work in self._stepwise.run():
                self.evaluations += work
                yield
            if (cost := self.cost(self.best)) < record - 1:
                record, gained_at = cost, self.evaluations
