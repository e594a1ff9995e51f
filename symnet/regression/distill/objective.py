"""The user's loss as a function of a module, without its penalties on weights."""

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from symnet.compiler.frontend.naming import head
from symnet.errors import SymnetTypeError, SymnetValueError
from symnet.regression.distill.samples import Model, rerouted
from symnet.regression.table import Array

# What an ODE solver or a distribution raises for a formula that runs away.
_FAILURES = (ArithmeticError, AssertionError, RuntimeError, ValueError)
# This share of the fixed terms stays in the loss, so that rounding cannot make it negative.
_KEPT = 1e-5


class Diverged(Exception):
    """The loss failed for these numbers. The cause is the user's own error."""


class Unpenalised(nn.Module):
    """Calls `net`, but has only the parameters `shifts`. They are 0, so a penalty on weights has no hold on them.

    Each is added to one of a formula's `numbers`. An adjoint ODE solver gives gradients to nothing but parameters.
    """

    def __init__(self, net: nn.Module, shifts: Sequence[nn.Parameter], numbers: Sequence[Tensor] = ()) -> None:
        super().__init__()
        vars(self)["_net"] = net
        self.shifts, self.numbers = nn.ParameterList(shifts), tuple(numbers)

    def forward(self, *args: Any, **named: Any) -> Any:
        return self._net(*args, **named)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_"):
                raise
            return getattr(self._net, name)


class _Watched(TorchFunctionMode):
    """Notes the value of each scalar by its node in the autograd graph, and stops a loss that takes a training step."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[Any, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.backward, torch.autograd.backward):
            raise SymnetTypeError("loss calls backward(). It must only return the loss: distill takes the gradients")
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.grad_fn and result.numel() == 1:
            self.values[result.grad_fn] = result.detach().clone()
        return result


def _reaches(start: Any, parameters: Collection[int]) -> bool:
    """Whether a node of the autograd graph depends on a parameter with one of these ids."""
    waiting, seen = [start], {start}
    while waiting:
        if id(getattr(node := waiting.pop(), "variable", None)) in parameters:
            return True
        waiting += (new := {each for each, _ in node.next_functions if each} - seen)
        seen |= new
    return False


def _terms(node: Any) -> Iterator[Any]:
    """The nodes of the autograd graph whose sum this one is."""
    waiting = [node]
    while waiting:
        if (node := waiting.pop()) and node.name() == "AddBackward0" and node._saved_alpha == 1:
            waiting += [each for each, _ in node.next_functions]
        elif node:
            yield node


def takes(function: Callable[..., Any], count: int) -> bool:
    """Whether it can be called with so many arguments. One that has no signature is believed to take any but 0."""
    try:
        inspect.signature(function.forward if isinstance(function, nn.Module) else function).bind(*range(count))
    except (TypeError, ValueError) as error:
        return isinstance(error, ValueError) and count > 0
    return True


class Objective:
    """A loss that takes no argument gets the module in the model's place. `fixed` is subtracted from each value."""

    def __init__(self, loss: Any, model: Model, seed: int) -> None:
        example = "such as lambda net: mse(net(x), y)"
        if not callable(loss):
            raise SymnetTypeError(f"loss must be a function from a module to a tensor, {example}, not {head(loss)}")
        self._loss, self._model, self._seed, self._is_closure = loss, model, seed, not takes(loss, 1)
        if self._is_closure and not takes(loss, 0):
            raise SymnetTypeError(f"loss is given only a module, so it must hold your targets itself, {example}")
        if self._is_closure and not isinstance(model, nn.Module):
            raise SymnetTypeError("the model is no torch module, so loss must take its replacement: loss(net)")
        self.fixed, self._is_checked = 0.0, False

    def __call__(self, net: Model) -> Tensor:
        with contextlib.ExitStack() as stack:
            # A loss that draws a batch draws the same one each time, and the user's random numbers go on unchanged.
            stack.enter_context(torch.random.fork_rng(devices=[]))
            torch.default_generator.manual_seed(self._seed)
            stack.enter_context(torch.enable_grad())
            if self._is_closure and net is not self._model:
                stack.enter_context(rerouted(self._model, net))  # type: ignore[arg-type]
            if not self._is_checked:
                stack.enter_context(_Watched())
            value = self._loss() if self._is_closure else self._loss(net)
        self._is_checked = True
        if not isinstance(value, Tensor):
            raise SymnetTypeError(
                f"loss returned {head(value)}, which has no gradient. Return a scalar tensor, without .item()"
            )
        if value.numel() != 1:
            raise SymnetValueError(f"loss returned a tensor of shape {tuple(value.shape)}. Return its mean or its sum")
        return value

    def put_back(self) -> None:
        """A loss that stores its argument in a larger model is left with the user's own module there."""
        if not self._is_closure:
            self(self._model)

    def of_the_model(self) -> float:
        """As for a formula, without a penalty on the model's own weights."""
        model = self._model
        if not self._is_closure and isinstance(model, nn.Module):
            model = Unpenalised(model, [nn.Parameter(each.new_zeros(())) for each in model.parameters()])
        return self(model).item() - self.fixed

    def leave_out_fixed_terms(self, net: Unpenalised) -> None:
        """A term that no formula changes, such as the decay of other weights, would make all formulas look alike."""
        with contextlib.suppress(*_FAILURES):
            with _Watched() as watched:
                value = self(net)
            shifts = {id(each) for each in net.shifts}
            terms = [each for each in _terms(value.grad_fn) if each in watched.values and not _reaches(each, shifts)]
            self.fixed = (1 - _KEPT) * sum(max(0.0, watched.values[each].item()) for each in terms)

    def with_gradient(self, net: Unpenalised) -> tuple[float, Array]:
        """The gradient is not accumulated, so that of the user's other weights stays as it is."""
        try:
            value = self(net)
        except _FAILURES as error:
            raise Diverged from error
        wanted = [*net.shifts, *net.numbers]
        parts = torch.autograd.grad(value, wanted, allow_unused=True) if value.requires_grad else ()
        if all(part is None for part in parts):
            raise SymnetValueError(
                "the loss has no gradient with respect to the module that it is given. It must call that module, and "
                "use neither torch.no_grad() nor .detach() on the way"
            )
        of_shifts, of_numbers = np.reshape([0.0 if part is None else part.item() for part in parts], (2, -1))
        # A penalty that is the root of a sum of squares has no gradient at 0.
        gradient: Any = np.where(np.isnan(of_shifts), of_numbers, of_shifts)
        return value.item() - self.fixed, gradient
