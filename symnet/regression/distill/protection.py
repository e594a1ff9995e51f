"""Running the user's modules in evaluation mode, and leaving them as they were."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn


def _keep_values(tensor: Tensor | None, undo: contextlib.ExitStack) -> None:
    if tensor is None or nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.layout != torch.strided:
        return
    # Through `data`, so that a graph which the user has yet to call backward() on stays valid.
    data, values = tensor.data, tensor.detach().clone()
    undo.callback(lambda: torch.equal(data, values) or data.copy_(values))


def _keep(module: nn.Module, undo: contextlib.ExitStack) -> None:
    """Its own mode, buffers and gradients come back when `undo` closes."""
    undo.callback(setattr, module, "training", module.training)
    for name, buffer in module.named_buffers(recurse=False):
        undo.callback(module._buffers.__setitem__, name, buffer)
        _keep_values(buffer, undo)
    for parameter in module.parameters(recurse=False):
        if parameter.is_leaf:
            undo.callback(setattr, parameter, "grad", parameter.grad)
            _keep_values(parameter.grad, undo)


@contextlib.contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Turns off dropout and the updates of batch normalisation, in the model and in each module that this thread calls.

    A function or a loss may call modules that nothing else leads to, so a global hook watches for them.
    """
    thread, seen = threading.get_ident(), dict[int, nn.Module]()

    def evaluate(called: nn.Module, _: Any = None) -> None:
        if torch.compiler.is_compiling() or threading.get_ident() != thread:
            return
        for module in called.modules() if called.training or id(called) not in seen else ():
            if id(module) not in seen:
                seen[id(module)] = module
                _keep(module, undo)
            # cuDNN gives a recurrent layer no gradient in evaluation mode, and without dropout the modes agree.
            if not isinstance(module, nn.RNNBase) or module.dropout:
                module.training = False

    with contextlib.ExitStack() as undo, nn.modules.module.register_module_forward_pre_hook(evaluate):
        if isinstance(owner := getattr(model, "__self__", model), nn.Module):
            evaluate(owner)
        yield
