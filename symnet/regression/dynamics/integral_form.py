"""Ranks many right-hand sides for one equation at once, on the measurements.

Near a fitted system, the errors of the whole trajectory fit are linear in the rates along its path. So a candidate is
trained and judged without solving its equations and without differentiating the data, by generalised least squares.
WENDy (Bortz, Messenger and Dukic, 2023) does the same near the measured values.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from symnet.regression.archive import Problem
from symnet.regression.description_length import REAL, Description, describe
from symnet.regression.dynamics.subsets import Subsets
from symnet.regression.dynamics.terms import LONGEST_LAW, degree, loosened, multiplied_out
from symnet.regression.dynamics.trajectory_fit import NO_CHANGE, Fitted
from symnet.regression.model import FREE, Evaluation, Factors, Node, Term, nodes, power, shape, total
from symnet.regression.simplify import simplify
from symnet.regression.table import Array
from symnet.regression.trainer import NetworkFit

_FINALISTS, _MOST_TO_PRUNE = 6, 40
# The nats of a number whose sign and rough size are all that is known.
_ROUGH_NUMBER = 2.5
# The linear approximation cannot show that a candidate leaves less than this share of the present errors.
_LEAST_MEAN_SQUARE = 0.003


def saved_nats(jacobian: Array) -> float:
    """Numbers that the data fix to fewer than three digits are cheaper to state. `jacobian` has a row for each."""
    if not np.isfinite(normal := jacobian @ jacobian.T).all():
        return 0.0
    information = np.linalg.eigvalsh(normal)
    return float((REAL - (1.3 + np.log(np.maximum(information, 1)) / 2).clip(_ROUGH_NUMBER, REAL)).sum())


def _has_inner_number(net: Node) -> bool:
    return any(term.mode & FREE for node in nodes(net)[:-1] for term in node.terms)


class IntegralForm:
    """The errors of a fit as a function of one equation's rates. The states and the other equations adapt."""

    def __init__(self, fitted: Fitted, state: int) -> None:
        path, space = fitted.path, fitted.path.system.space
        self.table, self._linear, self._top = path.table, fitted.linear, space.tops[state]
        is_other = np.searchsorted(path.system.ends, path.free, "right") != state
        self._others = np.linalg.qr(self._linear.jacobian[is_other].T)[0]
        left = self._projected(fitted.objective.errors(path)[None])[0]
        self.target = self.of(path.rates[:, self._top]) - left
        defects, residuals = left[: path.states.size].reshape(path.states.shape), left[path.states.size :]
        own = residuals[np.flatnonzero(space.measured_states == state)]
        self.rows, self.growth, self.has_model_error = len(own), (power(state),), fitted.freedom[state] > 1
        # The part of the cost that is this equation's, and the part that is the others'.
        self.own_cost = float(own @ own + defects[:, self._top] @ defects[:, self._top])
        self.other_cost = float(left @ left) - self.own_cost

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.target @ self.target))

    def _projected(self, errors: Array) -> Array:
        left = self._linear.without_states(errors)[1]
        return np.asarray(left - (left @ self._others) @ self._others.T)

    def of(self, rates: Array) -> Array:
        """The errors that these rates add. They have a row for each point of the mesh, and may have several columns."""
        path = self._linear.path
        defects = np.zeros((rates.size // len(rates), *path.states.shape))
        defects[..., self._top] = -path.mesh.increments(rates.reshape(len(rates), -1)).T
        return self._projected(self._linear.of_defects(defects)).T.reshape(len(self._others), *rates.shape[1:])

    def design(self, terms: Sequence[Factors]) -> Array:
        """The errors that each term adds, as a column. It is 0 for a term that is not finite."""
        every = total(*(Term(1.0, term) for term in terms))
        values = np.array(Evaluation(every, self.table).terms[every])
        design = self.of(values.T)
        return np.where(abs(design).max(axis=0) < 1e140, design, 0)

    def whole_sum(self, terms: Sequence[Factors]) -> Node:
        """All the terms, with the weights that fit best."""
        design = self.design(terms)
        norms = np.linalg.norm(design, axis=0) + 1e-300
        weights = np.linalg.lstsq(design / norms, self.target, rcond=1e-8)[0] / norms
        return total(*(Term(weight or 1e-100, term) for weight, term in zip(weights.tolist(), terms, strict=True)))


class IntegralFit(NetworkFit):
    """Trains a network on an integral form."""

    def __init__(self, net: Node, form: IntegralForm) -> None:
        super().__init__(net, form.table)
        self._form = form
        self.jacobian: Array = np.zeros((0, 0))

    def residuals(self, found: Evaluation) -> Array:
        return np.asarray(self._form.of(found.value) - self._form.target)

    def mixed(self, slopes: Array) -> Array:
        self.jacobian = self._form.of(slopes) if slopes.size else np.zeros((len(self._form.target), 0))
        return self.jacobian


class Judged(NamedTuple):
    """`length` is the nats that it takes to state the network and then its errors, which take `error_nats`."""

    length: float
    net: Node
    description: Description
    error_nats: float
    mean_square: float


class Judge:
    """`share` is the share of the errors that count as independent."""

    def __init__(self, form: IntegralForm, problem: Problem, share: float) -> None:
        self._form, self._problem, self._share = form, problem, share
        self._unit = max(form.own_cost / form.rows, 1.0)
        # Nothing is gained below the data's precision.
        self._least = 1.0 if form.own_cost < 0.3 * form.rows else _LEAST_MEAN_SQUARE

    def _mean_square(self, cost: Array | float) -> Array:
        return np.asarray((cost - self._form.other_cost) / self._form.rows / self._unit)

    def _nats(self, cost: Array | float) -> Array:
        """The size of the errors is estimated anew for each candidate."""
        mean_square = self._mean_square(cost)
        nats = np.log(np.maximum(mean_square, self._least)) + np.minimum(mean_square / self._least, 1)
        return np.asarray(self._share * self._form.rows / 2 * nats)

    def judged(self, net: Node | None, *, rounding: bool = False) -> Judged | None:
        if net is None:
            return None
        fit = IntegralFit(net, self._form)
        fit.descend(20 if rounding else 10, 0.02 / (self._form.rows + self._form.other_cost / self._unit))
        if rounding and fit.cost < math.inf:
            variance = self._unit * max(float(self._mean_square(fit.cost)), self._least)
            fit.round(self._share * fit.cost / variance + 1e-9)
        if fit.cost == math.inf or not (net := simplify(fit.trained().net, self._problem.table.column_signs)):
            return None
        net = net if any(term.weight for term in net.terms) else NO_CHANGE
        if not (description := self._problem.describe(net)):
            return None
        mean_square, nats = float(self._mean_square(fit.cost)), float(self._nats(fit.cost))
        saved = saved_nats(fit.jacobian.T / math.sqrt(self._unit * max(mean_square, _LEAST_MEAN_SQUARE)))
        saved = min(saved, description.parameters * (REAL - _ROUGH_NUMBER))
        return Judged(description.nats - saved + nats, net, description, nats, mean_square)

    def _ranked(self, nets: Iterable[Node | None], *, rounding: bool = False) -> list[Judged]:
        distinct = {shape(net): net for net in reversed(list(nets)) if net}
        found = (self.judged(net, rounding=rounding) for net in distinct.values())
        return sorted(filter(None, found), key=lambda each: each.length)

    def choose(self, nets: Sequence[Node], library: Sequence[Factors], most_terms: int) -> list[Judged]:
        """The networks, and the best sums of their terms and the library's, trained and shortest first.

        The first network is the present one.
        """
        found = self._ranked(nets)
        own = [term.factors for term in multiplied_out(nets[0]).terms]
        terms = [term.factors for each in found[:_FINALISTS] for term in each.net.terms]
        found += self._ranked(self._sums(list(dict.fromkeys([*own, *library, *terms])), len(set(own)), most_terms))
        found.sort(key=lambda each: each.length)
        finalists = [each.net for each in found[: _FINALISTS // 2] if each.description.nats < 1.3 * LONGEST_LAW]
        if self._form.has_model_error:
            # What a short formula with a bracket or a function lacks may lie inside that.
            nested = [
                each.net for each in found if _has_inner_number(each.net) and each.description.nats < 0.6 * LONGEST_LAW
            ]
            finalists += [loosened(net, len(self._form.table.columns)) for net in nested[: _FINALISTS // 2]]
        found += self._ranked(finalists, rounding=True)
        by_shape = {shape(each.net): each for each in sorted(found, key=lambda each: -each.length)}
        return sorted(by_shape.values(), key=lambda each: each.length)

    def _sums(self, terms: list[Factors], own: int, most_terms: int) -> list[Node | None]:
        """So many of the first terms are the present network's `own`."""
        form, signs = self._form, self._problem.table.column_signs
        alone = [total(Term(1.0, term)) for term in terms]
        described = [describe(net, signs) for net in alone]
        prices = np.array([description.nats - 2 for description in described])
        subsets = Subsets(form.design(terms), form.target, prices, self._nats)
        degrees, is_own = np.array([degree(term) for term in terms]), np.arange(len(terms)) < own
        found = subsets.by_beam(np.full(len(terms), True), most_terms, _FINALISTS)
        # Among so many terms, the beam may lose a polynomial, above all one whose terms nearly cancel.
        found += subsets.by_beam(np.isfinite(degrees), most_terms, 2)
        for pool in (is_own, is_own | (degrees <= 2), degrees <= 2, degrees <= 3):
            found += subsets.by_pruning(pool, 2) if pool.sum() <= min(_MOST_TO_PRUNE, form.rows / 2) else []
        # A term with numbers inside it shows its worth only once they are trained.
        families = [shape(net) if own.parameters > 1 else None for net, own in zip(alone, described, strict=True)]
        is_growth = np.array([term == form.growth for term in terms])
        for base in (is_growth, is_growth | (degrees == 0), is_own & np.isfinite(degrees)):
            found += subsets.with_one_of(base, families, 3)
        # Long sums are slow to train, and gain little by it.
        long = sorted({subset.length for subset in found if prices[list(subset.chosen)].sum() > LONGEST_LAW})
        distinct = {
            subset.chosen: subset.weights
            for subset in found
            if subset.length not in long[1:] and len(subset.chosen) <= max(most_terms, form.rows / 10)
        }
        return [
            simplify(total(*map(Term, weights.tolist(), [terms[k] for k in chosen])), signs)
            for chosen, weights in distinct.items()
        ]
