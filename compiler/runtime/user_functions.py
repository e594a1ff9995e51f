"""One call of a user's function, and its derivatives by autograd. Rows are taken to be independent."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from symnet.trained_ops.errors import SymnetTypeError, SymnetValueError
from symnet.trained_ops.trained_op import TrainedOp

from ..environment.torch_internals import transforms_active
from ..ir.formula import FunctionSlot
from .arguments import as_tensor
from .calling_conventions import call_entrywise, call_stacked, is_formula_of_rows
from .tensors import cast

# An output's position, and how often it is differentiated by each argument.
Request: TypeAlias = tuple[int, tuple[int, ...]]
Found: TypeAlias = dict[Request, Tensor]
# (output, the gradient to send into it) -> a gradient per argument.
Backward: TypeAlias = Callable[[Request, Tensor], Sequence[Tensor]]


class Invocation:
    """Runs a function once, and gives the requested outputs and derivatives."""

    def __init__(self, slot: FunctionSlot, requests: Sequence[Request], *, is_complex: bool) -> None:
        self._slot = slot
        self._name = ", ".join(slot.names)
        self._requests = list(requests)
        self._is_complex = is_complex
        # What to differentiate once more, order by order, to reach every request.
        self._steps: list[list[Request]] = [[] for _ in range(max(sum(orders) for _, orders in requests))]
        for output, orders in requests:
            lower = list(orders)
            while any(lower):
                lower[max(i for i, order in enumerate(lower) if order)] -= 1
                if (output, tuple(lower)) not in self._steps[sum(lower)]:
                    self._steps[sum(lower)].append((output, tuple(lower)))

    def __call__(self, function: Callable[..., Any], like: Tensor, *args: Tensor) -> list[Tensor]:
        args = tuple(torch.broadcast_tensors(*args))
        if not self._steps:
            found = self._outputs(function, like, args)
        elif torch.compiler.is_compiling() or transforms_active():
            found = self._by_transforms(function, like, args, len(self._steps))
        else:
            found = self._by_autograd(function, like, args)
        return [found[request] for request in self._requests]

    def _outputs(self, function: Callable[..., Any], like: Tensor, args: Sequence[Tensor]) -> Found:
        batch, names = args[0].shape, self._slot.names
        is_ours = isinstance(function, TrainedOp) or hasattr(function, "compiled")
        if isinstance(function, nn.Module) and not is_ours:
            # A float32 model can then sit in a formula that is called with float64, and the other way round.
            dtypes = [weight.dtype for weight in function.parameters() if weight.is_floating_point()]
            args = [arg.to(dtypes[0]) if dtypes and not arg.is_complex() else arg for arg in args]
        if self._slot.stacked:
            result = call_stacked(function, self._name, args)
            if isinstance(result, tuple | list) and result and all(isinstance(part, Tensor) for part in result):
                result = torch.stack(torch.broadcast_tensors(*result), -1)
        else:
            is_plain = is_ours and not is_formula_of_rows(function, len(args))
            result = function(*args) if is_plain else call_entrywise(function, self._name, args)
        result = cast(as_tensor(result, f"the result of {self._name}")[0], like)
        if result.is_complex() and not self._is_complex:
            raise SymnetTypeError(f'{self._name} gave a complex result in the real domain. Use domain="complex"')
        wanted = (*batch, len(names)) if self._slot.stacked else tuple(batch)
        if result.ndim and result.shape != wanted:
            raise SymnetValueError(f"{self._name} gave shape {tuple(result.shape)}. It has to give {wanted}")
        columns = result.expand(wanted).unbind(-1) if self._slot.stacked else (result.expand(wanted),)
        return {(output, (0,) * len(args)): column for output, column in enumerate(columns)}

    @staticmethod
    def _differentiate(step: Sequence[Request], found: Found, args: Sequence[Tensor], backward: Backward) -> None:
        for request in step:
            output, orders = request
            ones = torch.ones_like(found[request])
            of_real_part = backward(request, ones)
            of_imaginary_part = backward(request, 1j * ones) if ones.is_complex() else None
            for i, arg in enumerate(args):
                # For a complex argument, autograd gives the conjugate of a holomorphic function's derivative.
                derivative = of_real_part[i].conj().resolve_conj() if arg.is_complex() else of_real_part[i]
                if of_imaginary_part is not None and not arg.is_complex():
                    derivative = torch.complex(derivative, of_imaginary_part[i])
                higher = (output, (*orders[:i], orders[i] + 1, *orders[i + 1 :]))
                if higher not in found:
                    found[higher] = derivative

    def _by_autograd(self, function: Callable[..., Any], like: Tensor, args: Sequence[Tensor]) -> Found:
        keeps_graph = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.enable_grad():
            # Copies, so that u(x, x) has two arguments to differentiate by.
            args = [
                arg.clone() if keeps_graph and arg.requires_grad else arg.detach().clone().requires_grad_()
                for arg in args
            ]
            found = self._outputs(function, like, args)

            def backward(request: Request, gradient: Tensor) -> Sequence[Tensor]:
                if found[request].requires_grad:
                    return torch.autograd.grad(
                        found[request], args, gradient, create_graph=True, materialize_grads=True
                    )
                if not any(request[1]):
                    raise SymnetValueError(
                        f"{self._name} gave a result that autograd cannot differentiate. Compute it with torch"
                    )
                return [torch.zeros_like(arg) for arg in args]

            for step in self._steps:
                self._differentiate(step, found, args, backward)
        return found if keeps_graph else {request: value.detach() for request, value in found.items()}

    def _by_transforms(self, function: Callable[..., Any], like: Tensor, args: Sequence[Tensor], order: int) -> Found:
        """The same by nested `vjp`s, since tracers and transforms do not allow `requires_grad_`."""
        if not order:
            return self._outputs(function, like, args)
        keys: list[Request] = []

        def lower_orders(*inner: Tensor) -> tuple[Tensor, ...]:
            lower = self._by_transforms(function, like, inner, order - 1)
            keys.extend(lower)
            return tuple(lower.values())

        values, pull_back = torch.func.vjp(lower_orders, *[arg.clone() for arg in args])[:2]
        found = dict(zip(keys, values, strict=True))

        def backward(request: Request, gradient: Tensor) -> Sequence[Tensor]:
            sent = [
                gradient if key == request else torch.zeros_like(value) for key, value in zip(keys, values, strict=True)
            ]
            gradients: Sequence[Tensor] = pull_back(tuple(sent))
            return gradients

        self._differentiate(self._steps[order - 1], found, args, backward)
        return found
