"""Tuning and choosing formulas by the user's own objective, `loss(net)`."""

import contextlib
import functools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize
import sympy
from tqdm.auto import tqdm

from symnet.errors import SymnetValueError
from symnet.regression.description_length import REAL
from symnet.regression.distill.objective import Diverged, Objective, Unpenalised
from symnet.regression.distill.replacement import Parametrised
from symnet.regression.distill.results import description_of
from symnet.regression.distill.samples import Samples
from symnet.regression.results import DiscoveryResult
from symnet.regression.running import Budget
from symnet.regression.selection import RIVAL_NATS
from symnet.regression.table import Array

# The loss is taken for the mean squared error of as many rows as the model gets at once, within these limits. A further
# number must then lower it by 13% to 5%.
_LEAST_EVIDENCE, _MOST_EVIDENCE = 100, 300
# A loss below these shares of the model's and of a constant's is no better: it tells only how far the optimiser got.
_FLOOR, _ROUNDING = 1e-3, 1e-10
_FROM_THE_FRONT, _MOST_STEPS = 5, 60
# The optimiser's first step changes the numbers by about this share. It stops when a step gains fewer nats than this.
_FIRST_STEP, _NEGLIGIBLE = 0.1, 0.01
# A coefficient that was 1, and that tuning has moved by less than this, may be 1 after all.
_NEAR_ONE = 0.1


class Tuned(NamedTuple):
    """A formula for each output, and their loss."""

    exprs: tuple[sympy.Expr, ...]
    loss: float


class Tuner:
    """Tunes formulas, and keeps the one for which the description length plus the logarithm of the loss is least."""

    def __init__(self, objective: Objective, samples: Samples, *, progress: bool) -> None:
        """Refuses a loss that can tune nothing, before a search is spent on it."""
        self._objective, self._samples, self._progress = objective, samples, progress
        self._nats_per_log = min(max(samples.largest_batch, _LEAST_EVIDENCE), _MOST_EVIDENCE) / 2
        self._nats = functools.cache(lambda expr: description_of(expr, samples.symbols, samples.columns).nats)
        self._forms: set[tuple[sympy.Expr, ...]] = set()
        self._tried: list[Tuned] = []
        self._failure: BaseException | None = None
        self.is_interrupted, slight = False, 1e-9 * sympy.Add(*samples.symbols)
        constants = [mean + slight for mean in np.nanmean(samples.targets, axis=1).tolist()]
        trial, of_a_constant = self._module(Parametrised(constants, samples.symbols)), math.nan
        try:
            if not math.isfinite(loss := objective.of_the_model()):
                raise SymnetValueError(f"the loss is {loss} for the model itself. It must be finite")
            objective.leave_out_fixed_terms(trial)
            with contextlib.suppress(Diverged):
                of_a_constant, _ = objective.with_gradient(trial)
        finally:
            objective.put_back()
        self.model_loss = loss - objective.fixed
        self._floor = _FLOOR * abs(self.model_loss) + 1e-300
        # Where the model's loss is all but 0, the floor comes from a constant's, unless that ran away.
        if math.isfinite(of_a_constant):
            self._floor += min(_ROUNDING * abs(of_a_constant), abs(self.model_loss) or math.inf)

    def choose(self, candidates: Sequence[Sequence[sympy.Expr]], budget: Budget) -> Tuned:
        """The best of all that were tried so far. There are `candidates` for each output, the likeliest first.

        Outputs take turns: each tries its other candidates beside the best formulas so far for the rest.
        """
        first = tuple(own[0] for own in candidates)
        others = [(k, expr) for k, own in enumerate(candidates) for expr in own[1:]]
        bar = tqdm(total=len(others) + 1, desc="tune", delay=1, leave=False, disable=not self._progress)
        try:
            if self._may_win(first, budget):
                self._tune(first, budget)
            for k, expr in others:
                bar.update()
                base = self._best().exprs if self._tried else first
                if self._may_win(exprs := (*base[:k], expr, *base[k + 1 :]), budget):
                    self._tune(exprs, budget)
        except KeyboardInterrupt:
            self.is_interrupted = True
        finally:
            bar.close()
            self._objective.put_back()
        if not self._tried and not self.is_interrupted:
            cause = f"failed ({self._failure})" if self._failure else "is not finite"
            raise SymnetValueError(
                f"the loss {cause} for every formula, though not for the model. It may use a part of the model that a "
                "formula lacks, or inputs unlike the samples"
            ) from self._failure
        return self._best() if self._tried else Tuned(first, math.nan)

    def rivals(self, output: int) -> list[tuple[sympy.Expr, float]]:
        """Formulas of another form that do about as well as the best, each with the nats by which it is longer."""
        ranked = self._ranked()
        forms: dict[sympy.Expr, tuple[sympy.Expr, float]] = {}
        for each in ranked:
            expr, above = each.exprs[output], self._length(each) - self._length(ranked[0])
            if above < RIVAL_NATS:
                forms.setdefault(_form(expr), (expr, above))
        return list(forms.values())[1:]

    def closest(self) -> list[tuple[sympy.Expr, ...]]:
        """The formulas whose loss is about the least, whatever their length."""
        misfits = [self._length(each) - sum(map(self._nats, each.exprs)) for each in self._tried]
        return [each.exprs for each, nats in zip(self._tried, misfits, strict=True) if nats < min(misfits) + REAL]

    def loss_of(self, *exprs: sympy.Expr) -> float:
        try:
            net = self._module(Parametrised(exprs, self._samples.symbols))
            return self._objective(net).item() - self._objective.fixed
        finally:
            self._objective.put_back()

    def _module(self, formulas: Parametrised) -> Unpenalised:
        shifts = {symbol: sympy.Symbol(f"shift of {symbol}", real=True) for symbol in formulas.values}
        numbers = {symbol: symbol + shift for symbol, shift in shifts.items()}
        values = formulas.values | dict.fromkeys(shifts.values(), sympy.S.Zero)
        net = self._samples.signature.compiled(formulas, numbers, values).fuse("torch")
        return Unpenalised(net, [net.params[each] for each in shifts.values()], [net.params[each] for each in shifts])

    def _ranked(self) -> list[Tuned]:
        # A formula whose coefficients of ±1 were put back wins a tie with the one that has 1.0 there.
        return sorted(self._tried, key=lambda each: (self._length(each), sum(e.count(sympy.Float) for e in each.exprs)))

    def _best(self) -> Tuned:
        return self._ranked()[0]

    def _may_win(self, exprs: tuple[sympy.Expr, ...], budget: Budget) -> bool:
        """Whether a new form is worth tuning. None is expected to do more than halve the least loss, or the model's."""
        if (forms := tuple(map(_form, exprs))) in self._forms:
            return False
        self._forms.add(forms)
        if not self._tried:
            return True
        best = self._best()
        hope = self._length(Tuned(exprs, min(best.loss, self.model_loss))) - self._nats_per_log * math.log(2)
        return budget.used(0) < 1 and hope < self._length(best)

    def _length(self, tuned: Tuned) -> float:
        """A loss that may be negative, as a log likelihood is, is measured from a little below the least one."""
        nats = sum(map(self._nats, tuned.exprs))
        least = min([self.model_loss, *(each.loss for each in self._tried)])
        zero = 0.0 if least >= 0 else least - max(0.5, -least / 6)
        return nats + self._nats_per_log * math.log(tuned.loss - zero + self._floor)

    def _tune(self, exprs: Sequence[sympy.Expr], budget: Budget) -> None:
        """Tunes every number, and then again with the coefficients that have stayed near ±1 put back."""
        formulas, count = Parametrised(exprs, self._samples.symbols), len(self._tried)
        net = self._module(formulas)
        values = self._descend(net, formulas, formulas.values, (), budget)
        ones = {s: one for s, one in formulas.values.items() if one in (1, -1) and abs(values[s] - one) < _NEAR_ONE}
        is_tuned = len(self._tried) > count
        if ones and is_tuned and self._length(self._tried[-1]) - REAL * len(ones) < self._length(self._best()):
            self._descend(net, formulas, values | ones, ones, budget)

    def _descend(
        self, net: Unpenalised, formulas: Parametrised, start: dict[Any, Any], held: Collection[Any], budget: Budget
    ) -> dict[Any, Any]:
        """BFGS on about the logarithm of the loss. The best numbers are kept even if it is interrupted."""
        free = [symbol for symbol in start if symbol not in held]
        origin = np.array([float(start[symbol]) for symbol in free])
        steps = _FIRST_STEP * np.where(origin, abs(origin), 1)
        scale = max(self._floor, -self.model_loss)
        best, least, history = start, math.inf, [math.inf]

        def nats_and_gradient(moves: Array) -> tuple[float, Array]:
            nonlocal best, least
            values = start | dict(zip(free, map(sympy.Float, origin + steps * moves), strict=True))
            for symbol, value in values.items():
                net.params[symbol] = float(value)
            try:
                loss, gradient = self._objective.with_gradient(net)
            except Diverged as error:
                self._failure, loss, gradient = error.__cause__, math.nan, np.zeros(0)
            if math.isfinite(loss) and loss < least:
                best, least = values, loss
            if not np.isfinite([loss, *gradient]).all():
                return math.inf, np.zeros(len(free))
            gradient = gradient[[symbol not in held for symbol in start]] * steps
            slope = self._nats_per_log / math.hypot(loss, scale)
            return self._nats_per_log * math.asinh(loss / scale), slope * gradient

        def stop_when_done(intermediate_result: Any) -> None:
            history.append(intermediate_result.fun)
            if (len(history) > 3 and history[-4] - history[-1] < _NEGLIGIBLE) or budget.used(0) >= 1:
                raise StopIteration

        try:
            if free:
                options = {"maxiter": _MOST_STEPS, "gtol": _NEGLIGIBLE}
                scipy.optimize.minimize(
                    nats_and_gradient, 0 * origin, jac=True, method="BFGS", callback=stop_when_done, options=options
                )
            else:
                nats_and_gradient(origin)
        finally:
            if least < math.inf:
                self._tried.append(Tuned(tuple(template.xreplace(best) for template in formulas.templates), least))
        return best


def candidates(result: DiscoveryResult) -> list[sympy.Expr]:
    """The chosen formula, those that came next to it, and those of the front that are most like it in complexity."""
    # The model's own error may have led the search to too long a formula, but seldom to too short a one.
    near = sorted(
        result.front, key=lambda each: (each.complexity > result.complexity, abs(each.complexity - result.complexity))
    )
    others = (
        *(each.expr for each in result.rivals),
        *result._runners_up,
        *(each.expr for each in near[:_FROM_THE_FRONT]),
    )
    forms: dict[sympy.Expr, sympy.Expr] = {}
    for expr in (result.expr, *others):
        forms.setdefault(_form(expr), expr)
    return list(forms.values())


def _form(expr: sympy.Expr) -> sympy.Expr:
    """What two formulas have in common if they differ only in their floats."""
    return expr.xreplace({number: sympy.sign(number) * sympy.EulerGamma for number in expr.atoms(sympy.Float)})
