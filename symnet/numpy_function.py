"""A module as a function of NumPy's arrays, for SciPy and other code that knows nothing of torch."""

import contextlib
import functools
import inspect
import keyword
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


def _as_arrays(result: Any) -> Any:
    if isinstance(result, Tensor):
        return result.numpy(force=True)[()]
    if isinstance(result, dict):
        return {key: _as_arrays(part) for key, part in result.items()}
    return type(result)(map(_as_arrays, result))


def _is_plain(value: Any) -> bool:
    """Whether NumPy would keep all that there is to it. It drops masks, indexes and physical units."""
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return type(value) in (float, int, complex, np.ndarray) or isinstance(value, np.generic)


def _signature(names: Sequence[str]) -> inspect.Signature:
    """SciPy's curve_fit counts a function's arguments."""
    if len(set(names)) < len(names) or not all(name.isidentifier() and not keyword.iskeyword(name) for name in names):
        return inspect.Signature(
            [inspect.Parameter(f"x{n}", inspect.Parameter.POSITIONAL_ONLY) for n in range(len(names))]
        )
    return inspect.Signature([inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names])


class NumpyFunction(functools.partial[Any]):
    """What `net.numpy()` gives. As a partial, it adds no Python frame to a call."""

    _module: Any
    __signature__: inspect.Signature
    __name__ = "formula"

    @classmethod
    def of(cls, module: nn.Module, names: Sequence[str], call_on_arrays: Callable[..., Any] | None) -> "NumpyFunction":
        def by_tensors(*inputs: Any, **named: Any) -> Any:
            with torch.no_grad():
                return _as_arrays(module.forward(*inputs, **named))

        def with_lists_as_arrays(*inputs: Any, **named: Any) -> Any:
            arrays = None
            if call_on_arrays and not named and any(type(value) in (list, tuple) for value in inputs):
                # The module has the better message for what is no array.
                with contextlib.suppress(TypeError, ValueError, RuntimeError):
                    arrays = [
                        np.asarray(value) if _is_plain(value) and type(value) in (list, tuple) else value
                        for value in inputs
                    ]
            if call_on_arrays and arrays:
                return call_on_arrays(module, lambda *_: by_tensors(*inputs), *arrays)
            return by_tensors(*inputs, **named)

        function = cls(call_on_arrays, module, with_lists_as_arrays) if call_on_arrays else cls(by_tensors)
        function._module, function.__signature__ = module, _signature(names)
        return function

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self._module,)

    def __repr__(self) -> str:
        return f"<NumPy function {self.__signature__} of a symnet module>"


def _restored(module: Any) -> Any:
    return module.numpy()
