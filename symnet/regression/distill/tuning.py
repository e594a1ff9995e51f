"""Tuning and choosing formulas by the user's own objective, `loss(net)`."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize
import sympy
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from symnet.compiler.frontend.naming import head
from symnet.errors import SymnetTypeError, SymnetValueError
from symnet.regression.description_length import REAL
from symnet.regression.distill.replacement import Parametrised
from symnet.regression.distill.results import description_of
from symnet.regression.distill.samples import Model, Samples, rerouted
from symnet.regression.results import DiscoveryResult
from symnet.regression.running import Budget
from symnet.regression.table import Array

# The loss is taken for the mean squared error of this many rows: a further number must lower it by 13%.
_EVIDENCE = 100
# A loss below this share of the model's own is no better, since it tells only how far the optimiser got.
_FLOOR = 1e-3
_MOST_CANDIDATES, _MOST_STEPS = 10, 60
# The optimiser's first step changes the numbers by about this share. It stops when a step gains fewer nats than this.
_FIRST_STEP, _NEGLIGIBLE = 0.1, 0.01
# A coefficient that was 1, and that tuning has moved by less than this, may be 1 after all.
_NEAR_ONE = 0.1
# What an ODE solver or a distribution raises for a formula that runs away.
_FAILURES = (ArithmeticError, AssertionError, RuntimeError, ValueError)


def takes_no_arguments(function: Callable[..., Any]) -> bool:
    with contextlib.suppress(ValueError):
        return not inspect.signature(function).parameters
    return False


class Objective:
    """The user's loss as a function of a module. One that takes no argument gets the module in the model's place."""

    def __init__(self, loss: Any, model: Model, seed: int) -> None:
        if not callable(loss):
            raise SymnetTypeError(f"loss must be a function from a module to a scalar tensor, not {head(loss)}")
        self._loss, self._model, self._seed, self._is_closure = loss, model, seed, takes_no_arguments(loss)
        if self._is_closure and not isinstance(model, nn.Module):
            raise SymnetTypeError("the model is no torch module, so loss must take its replacement: loss(net)")

    def __call__(self, net: Model) -> Tensor:
        with contextlib.ExitStack() as stack:
            # A loss that draws a batch draws the same one each time, and the user's random numbers go on unchanged.
            stack.enter_context(torch.random.fork_rng(devices=[]))
            torch.default_generator.manual_seed(self._seed)
            stack.enter_context(torch.enable_grad())
            if self._is_closure and net is not self._model:
                stack.enter_context(rerouted(self._model, net))  # type: ignore[arg-type]
            value = self._loss() if self._is_closure else self._loss(net)
        if not isinstance(value, Tensor):
            raise SymnetTypeError(
                f"loss returned {head(value)}, which has no gradient. Return a scalar tensor, without .item()"
            )
        if value.numel() != 1:
            raise SymnetValueError(f"loss returned a tensor of shape {tuple(value.shape)}. Return its mean or its sum")
        return value.reshape(())

    def of_the_model(self) -> float:
        """A loss that stores its argument in a larger model is left with the user's own module there."""
        return self(self._model).item()

    def with_gradient(self, net: nn.Module, parameters: Sequence[Tensor]) -> tuple[float, Array]:
        """The gradient is not accumulated, so that of the user's other weights stays as it is."""
        try:
            value = self(net)
        except _FAILURES as error:
            raise _Diverged from error
        parts = torch.autograd.grad(value, parameters, allow_unused=True) if value.requires_grad else ()
        if all(part is None for part in parts):
            raise SymnetValueError(
                "the loss has no gradient with respect to the module that it is given. It must call that module, and "
                "use neither torch.no_grad() nor .detach() on the way"
            )
        return value.item(), np.array([0.0 if part is None else part.item() for part in parts])


class _Diverged(Exception):
    """The loss failed for these numbers. The cause is the user's own error."""


class Tuned(NamedTuple):
    """A formula for each output, and their loss."""

    exprs: tuple[sympy.Expr, ...]
    loss: float


class Tuner:
    """Tunes each short formula of the fronts, and keeps the one for which its length plus the log loss is least."""

    def __init__(self, objective: Objective, samples: Samples, budget: Budget, *, has_form: bool) -> None:
        """Refuses a loss that can tune nothing, before a search is spent on it. In a form, only floats are tuned."""
        self._has_form = has_form
        self._objective, self._samples, self._budget = objective, samples, budget
        self._tried: list[Tuned] = []
        self._failure: BaseException | None = None
        self.model_loss, self.is_interrupted = objective.of_the_model(), False
        if not math.isfinite(self.model_loss):
            raise SymnetValueError(f"the loss is {self.model_loss} for the model itself. It must be finite")
        slight = 1e-9 * sympy.Add(*samples.symbols)
        trial = samples.signature(*(mean + slight for mean in np.nanmean(samples.targets, axis=1).tolist()))
        try:
            with contextlib.suppress(_Diverged):
                objective.with_gradient(trial, list(trial.parameters()))
        finally:
            objective.of_the_model()

    def choose(self, results: Sequence[DiscoveryResult], *, progress: bool) -> Tuned:
        """Outputs take turns: each tries its candidates beside the best formulas so far for the others."""
        chosen = tuple(result.expr for result in results)
        others = [(k, expr) for k, result in enumerate(results) for expr in _alternatives(result)]
        bar = tqdm(total=len(others) + 1, desc="tune", delay=1, leave=False, disable=not progress)
        try:
            self._tune(chosen)
            bar.update()
            for k, expr in others:
                best = self._best() if self._tried else Tuned(chosen, math.inf)
                exprs = (*best.exprs[:k], expr, *best.exprs[k + 1 :])
                # Once the loss is as low as the model's, no formula is expected to do more than halve it.
                hope = Tuned(exprs, min(best.loss, self.model_loss) - self._size(min(best.loss, self.model_loss)) / 2)
                if self._budget.used(0) < 1 and (not self._tried or self._length(hope) < self._length(best)):
                    self._tune(exprs)
                bar.update()
        except KeyboardInterrupt:
            self.is_interrupted = True
        finally:
            bar.close()
            self._objective.of_the_model()
        if not self._tried and not self.is_interrupted:
            cause = f"failed ({self._failure})" if self._failure else "is not finite"
            raise SymnetValueError(
                f"the loss {cause} for every formula, though not for the model. It may use a part of the model that a "
                "formula lacks, or inputs unlike the samples"
            ) from self._failure
        return self._best() if self._tried else Tuned(chosen, math.nan)

    def loss_of(self, *exprs: sympy.Expr) -> float:
        try:
            return self._objective(self._samples.signature(*exprs)).item()
        finally:
            self._objective.of_the_model()

    def _best(self) -> Tuned:
        return min(self._tried, key=self._length)

    def _size(self, loss: float) -> float:
        """A loss that may be negative, as a log likelihood is, is measured from a little below the least one."""
        least = min([self.model_loss, *(each.loss for each in self._tried)])
        zero = 0.0 if least >= 0 else least - 0.5
        return max(loss - zero, 0) + _FLOOR * (self.model_loss - zero) + 1e-300

    def _length(self, tuned: Tuned) -> float:
        nats = sum(description_of(expr, self._samples.symbols, self._samples.columns).nats for expr in tuned.exprs)
        return nats + _EVIDENCE / 2 * math.log(self._size(tuned.loss))

    def _tune(self, exprs: Sequence[sympy.Expr]) -> None:
        """Tunes every number, and then again with the coefficients that have stayed near ±1 put back."""
        formulas = Parametrised(exprs, self._samples.symbols)
        net = self._samples.signature.compiled(formulas).fuse("torch")
        exact = [symbol for symbol, written in formulas.values.items() if not written.has(sympy.Float)]
        values = self._descend(net, formulas, formulas.values, held=exact if self._has_form else ())
        ones = [
            s for s, written in formulas.values.items() if written in (1, -1) and abs(values[s] - written) < _NEAR_ONE
        ]
        if (
            ones
            and not self._has_form
            and self._tried
            and self._length(self._tried[-1]) - REAL * len(ones) <= self._length(self._best())
        ):
            self._descend(net, formulas, values | {symbol: formulas.values[symbol] for symbol in ones}, held=ones)

    def _descend(self, net: Any, formulas: Parametrised, start: dict[Any, Any], held: Sequence[Any]) -> dict[Any, Any]:
        """BFGS on the logarithm of the loss. The best numbers are kept even if it is interrupted."""
        free = [symbol for symbol in start if symbol not in held]
        origin = np.array([float(start[symbol]) for symbol in free])
        steps = _FIRST_STEP * np.where(origin, abs(origin), 1)
        best, least, history = start, math.inf, [math.inf]

        def nats_and_gradient(moves: Array) -> tuple[float, Array]:
            nonlocal best, least
            values = start | dict(zip(free, map(sympy.Float, origin + steps * moves), strict=True))
            for symbol, value in values.items():
                net.params[symbol] = float(value)
            try:
                loss, gradient = self._objective.with_gradient(net, [net.params[symbol] for symbol in start])
            except _Diverged as error:
                self._failure, loss, gradient = error.__cause__, math.nan, np.zeros(0)
            if math.isfinite(loss) and loss < least:
                best, least = values, loss
            if not np.isfinite([loss, *gradient]).all():
                return math.inf, np.zeros(len(free))
            gradient = gradient[[symbol not in held for symbol in start]] * steps
            if min(loss, self.model_loss) < 0:
                return _EVIDENCE * loss, _EVIDENCE * gradient
            size = loss + _FLOOR * self.model_loss + 1e-300
            return _EVIDENCE / 2 * math.log(size), _EVIDENCE / 2 * gradient / size

        def stop_when_done(intermediate_result: Any) -> None:
            history.append(intermediate_result.fun)
            if (len(history) > 3 and history[-4] - history[-1] < _NEGLIGIBLE) or self._budget.used(0) >= 1:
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


def _alternatives(result: DiscoveryResult) -> Iterator[sympy.Expr]:
    """The other formulas that describe the model most briefly, shortest first."""
    others = {each.expr: each for each in (*result.rivals, *result.front) if each.expr != result.expr}
    shorter, longer = sympy.sift(others.values(), lambda each: each.complexity <= result.complexity, binary=True)
    # The model's own error may have led the search to too long a formula, but seldom to too short a one.
    ranked = [
        *sorted(shorter, key=lambda each: each.description_length),
        *sorted(longer, key=lambda each: each.complexity),
    ]
    return (each.expr for each in sorted(ranked[:_MOST_CANDIDATES], key=lambda each: each.complexity))
