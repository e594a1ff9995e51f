"""Networks ranked by how well they predict rows that were left out of their fit.

Leaving a row out changes its residual from r to r/(1 - h), where h is the row's leverage in the linearised network.
The sum of their squares is Allen's PRESS (1974), and one fit gives it. Rows with the same inputs are left out together.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from symnet.regression.archive import Problem
from symnet.regression.description_length import Description, describe
from symnet.regression.losses import Loss
from symnet.regression.model import FREE, ONE, Evaluation, Node, Term, columns_of, substituted, total
from symnet.regression.plausibility import Probes, awkwardness, implausibility
from symnet.regression.simplify import simplify
from symnet.regression.table import PRECISION, Array, Table
from symnet.regression.trainer import Candidate

# Nats for each symbol that a formula has beyond those of a linear model in the same columns.
_PER_SYMBOL = 1.4
# With fewer distinct settings of the inputs, leaving one out is an extrapolation, so single rows are left out.
_FEWEST_SETTINGS = 8
_REDUNDANT = 5.0
_REWEIGHTINGS = 3
_ROWS_OF_AN_OBJECTION = 500
_NEGLIGIBLE = 3e-3


class Place(NamedTuple):
    """A trained number: a term's weight, or the exponent of its factor at position `factor`."""

    node: Node
    term: int
    factor: int | None = None


class Linearisation:
    """A network's residuals on a least-squares table, and their Jacobian by its trained numbers.

    A weight's row of the Jacobian is by the weight's logarithm.
    """

    def __init__(self, found: Evaluation) -> None:
        self.found, self.places = found, []
        rows = []
        for node in found.nodes:
            for position, (term, values) in enumerate(zip(node.terms, found.terms[node], strict=True)):
                effect = found.adjoints[node] * values
                if term.mode & FREE:
                    self.places.append(Place(node, position))
                    rows.append(effect)
                for index, factor in enumerate(term.factors):
                    if factor.free:
                        self.places.append(Place(node, position, index))
                        rows.append(effect * found.logs[factor.base])
        self.jacobian = np.reshape(rows, (len(rows), len(found.table)))

    @cached_property
    def _decomposed(self) -> tuple[Array, Array, Array]:
        """The eigenvalues and eigenvectors of the normal matrix, with each row of the Jacobian scaled to length 1."""
        normal = self.jacobian @ self.jacobian.T
        lengths = np.sqrt(normal.diagonal()) + 1e-150
        sizes, directions = np.linalg.eigh(normal / lengths / lengths[:, None])
        return sizes, directions, lengths

    @cached_property
    def basis(self) -> Array:
        """Orthonormal rows that span those of the Jacobian."""
        sizes, directions, lengths = self._decomposed
        kept = sizes > 1e-13
        return np.asarray((directions[:, kept] / np.sqrt(sizes[kept]) / lengths[:, None]).T @ self.jacobian)

    @cached_property
    def variances(self) -> Array:
        """The diagonal of the inverse of the normal matrix."""
        sizes, directions, lengths = self._decomposed
        return np.asarray(directions**2 @ (1 / np.maximum(sizes, 1e-14)) / lengths**2)


class Forecast(NamedTuple):
    """A trained network with its leave-one-out `error`, and the nats that its form costs as a `prior`.

    `predictions` are the network's values when each row is left out.
    """

    net: Node
    description: Description
    error: float
    prior: float
    predictions: Array
    linearisation: Linearisation


def _without_threshold(node: Node, arguments: Array) -> Node | None:
    """What a ramp or a step amounts to, if all rows lie on one side of it."""
    if arguments.max() <= 0:
        return total(Term(0.0))
    if node.function == "ramp":
        return node._replace(function="sum") if arguments.min() >= 0 else None
    return total(ONE) if arguments.min() > 0 else None


class CrossValidation:
    """Trains networks under a loss, and keeps the one of each size that is expected to predict best.

    A network's cost is `evidence`/2 times the logarithm of its leave-one-out error, plus its prior. The prior allows
    for the search having tried many forms on the same rows, as the extended BIC does (Chen and Chen, 2008).
    """

    def __init__(self, problem: Problem, table: Table, loss: Loss) -> None:
        self.problem, self.table, self.loss = problem, table, loss
        self.evidence = float(len(table))
        self._front: dict[int, Forecast] = {}
        self.probes = Probes(table, problem.indicators)
        # However many rows there are, what is implausible must lower the error by a noticeable share.
        self.weight_of_objections = max(len(table) / _ROWS_OF_AN_OBJECTION, 1)
        has_numbers = len(problem.indicators) < len(table.columns)
        is_grouped = has_numbers and table.distinct_rows >= _FEWEST_SETTINGS + 2 * len(problem.indicators)
        self.groups = table.points if is_grouped else np.arange(len(table))
        self._trainer = problem.trainer(table)
        constant = total(Term(loss.best_constant(table)))
        if loss.scale == math.inf:
            self.loss = loss.rescaled(table, Evaluation(constant, table).value)
        forecast = self.judge(constant)
        assert forecast
        self.null_error = forecast.error
        self.add(forecast)

    def cost(self, forecast: Forecast) -> float:
        return self.evidence / 2 * math.log(forecast.error) + forecast.prior

    def merit(self, forecast: Forecast) -> float:
        """The cost by which a formula is chosen: the last few thousandths of the target's variance are worth little."""
        return self.evidence / 2 * math.log(forecast.error + _NEGLIGIBLE * self.null_error) + forecast.prior

    def rescale(self) -> None:
        """Let a robust loss bend where the residuals of the best network so far suggest."""
        if self.loss.scale < math.inf:
            self.loss, nets = self.loss.rescaled(self.table, self.best.linearisation.found.value), self.front
            self._front.clear()
            for forecast in nets:
                self.submit(forecast.net)
            self.null_error = self.front[0].error

    @property
    def best_of_each_size(self) -> list[Forecast]:
        return [forecast for _, forecast in sorted(self._front.items())]

    @property
    def front(self) -> list[Forecast]:
        """By size, each forecast with a smaller error than all smaller ones."""
        found: list[Forecast] = []
        for forecast in self.best_of_each_size:
            if not found or forecast.error < found[-1].error:
                found.append(forecast)
        return found

    @property
    def best(self) -> Forecast:
        return min(self._front.values(), key=self.cost)

    def add(self, forecast: Forecast | None) -> None:
        if forecast is None or (size := forecast.description.size) > self.problem.max_size:
            return
        if size not in self._front or self.cost(forecast) < self.cost(self._front[size]):
            self._front[size] = forecast
            if forecast is self.best:
                self.evidence = self._evidence(forecast)

    def _evidence(self, forecast: Forecast) -> float:
        """The number of independent normal errors that would fix the mean loss as precisely as these rows do."""
        losses = self.loss.of_rows(self.table, forecast.predictions)
        scatter = np.bincount(self.groups, losses - losses.mean())
        rows = min(2 * losses.sum() ** 2 / (scatter @ scatter + 1e-300), len(losses))
        rows = math.sqrt(rows * (self.groups.max() + 1)) if rows < self.groups.max() else rows
        return max(float(min(rows, losses.sum()) if self.loss.is_likelihood else rows), 1.0)

    def train(self, candidates: list[Candidate], near: Forecast | None = None, keep: int = 1) -> list[Node]:
        """The `keep` candidates that fit best, trained to convergence. Reweighting starts from the values of `near`."""
        rows = len(self.table)

        def shortlist(costs: list[float], sizes: list[float]) -> list[int]:
            nats = self.evidence / 2 * np.log(np.add(costs, 1e-300)) + 3 * np.array(sizes)
            return list(np.argsort(nats)[:keep].tolist())

        def trained(table: Table, candidates: list[Candidate]) -> list[Node]:
            trainer = self._trainer if table is self.table else self.problem.trainer(table)
            found = trainer.train(candidates, 0, shortlist if len(candidates) > keep else None, tolerance=0.1 / rows)
            return [each.net for each in found]

        if self.loss.name == "linear":
            nets = trained(self.table, candidates)
        else:
            start = near.linearisation.found.value if near else Evaluation(candidates[0].net, self.table).value
            nets = trained(self.loss.working(self.table, start), candidates)
            for position, net in enumerate(nets):
                for _ in range(_REWEIGHTINGS):
                    values = Evaluation(net, self.table).value
                    net, *_ = *trained(self.loss.working(self.table, values), [Candidate(net)]), net
                nets[position] = net
        return [simple for net in nets if (simple := simplify(net, self.table.column_signs))]

    def submit(self, net: Node) -> Forecast | None:
        """Train a network from elsewhere, with all its weights free, and keep it if it is the best of its size."""
        for trained in self.train([Candidate(net, FREE, FREE)]):
            self.add(forecast := self.judge(trained))
            return forecast
        return None

    def judge(self, net: Node) -> Forecast | None:
        """A trained network as it stands. None if it is not allowed, or not finite."""
        table, groups = self.table, self.groups
        description = describe(net, table.column_signs)
        if not self.problem.allows(net) or description.parameters > max(1, groups.max() - 1):
            return None
        found = Evaluation(net, table)
        if not np.isfinite(found.value).all():
            return None
        for node in found.nodes:
            # A threshold that training has moved beyond the rows is none.
            if node.function in ("ramp", "step") and (plain := _without_threshold(node, found.sums[node])):
                straight = simplify(substituted(net, node, plain), table.column_signs)
                return straight and CrossValidation.judge(self, straight)
        if (working := self.loss.working(table, found.value)) is not table:
            found = Evaluation(net, working)
        linear = Linearisation(found)
        if not abs(linear.jacobian).max(initial=0) < 1e150:
            return None
        leverages = np.bincount(groups, (linear.basis**2).sum(0)).clip(max=0.99)
        derivatives = working.derivatives(found.value)
        shares = derivatives / abs(derivatives).max()
        misses = np.bincount(groups, found.residuals * shares) / np.bincount(groups, derivatives * shares)
        misses[~np.isfinite(misses)] = 0
        predictions = found.value + (misses * leverages / (1 - leverages))[groups]
        if self.loss.name == "poisson":
            predictions = np.maximum(predictions, found.value / 10)
        error = float(self.loss.of_rows(table, predictions).mean()) + PRECISION**2
        if not error < math.inf:
            return None
        objections = implausibility(found) + awkwardness(net) + self.probes.wildness(net, found.value)
        # The position of a step has no derivative. Any other number that the rows do not fix is redundant.
        redundant = sum(place.node.function != "step" for place in linear.places) - len(linear.basis)
        objections += _REDUNDANT * redundant
        prior = self._prior(net, description) + objections * self.weight_of_objections
        return Forecast(net, description, error, prior, predictions, linear)

    def _prior(self, net: Node, description: Description) -> float:
        """The logarithm of the number of ways to choose the columns, and a price for whatever is not linear."""
        used, columns = len(columns_of(net)), len(self.table.columns)
        choices = -math.log(columns + 1) - special.betaln(columns - used + 1, used + 1)
        # The fewer rows each number has, the more a lucky form can gain, as in the corrected AIC.
        rows = self.groups.max() + 1
        crowding = rows / max(rows - 2 * description.parameters, rows / 10)
        return float(crowding * (choices + _PER_SYMBOL * max(description.size - 4 * used - 1, 0)))
