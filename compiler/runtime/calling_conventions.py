"""Calling a user's function in the way that it was written for: tensors, one stacked tensor, arrays or numbers."""

import dis
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from symnet.trained_ops.errors import SymnetRuntimeError, SymnetTypeError, SymnetValueError

from .arguments import as_tensor

# What torch, NumPy and math raise for an argument of the wrong kind or shape. A user's own errors pass through.
_MISFITS = (AttributeError, IndexError, RuntimeError, TypeError, ValueError)
_LIBRARIES = ("numpy", "scipy", "symnet", "torch")
_WRAPPERS = {RuntimeError: SymnetRuntimeError, ValueError: SymnetValueError}
# NumPy's and SciPy's ufuncs that mean the same in torch.
_SAME_IN_TORCH = """add subtract multiply divide negative absolute square sqrt reciprocal sign floor ceil exp exp2
    expm1 log log2 log10 log1p logaddexp sin cos tan sinh cosh tanh arcsin arccos arctan arctan2 arcsinh arccosh
    arctanh hypot maximum minimum less less_equal greater greater_equal erf erfc erfinv"""
_UFUNCS: dict[str, Any] = {name: getattr(torch, name) for name in _SAME_IN_TORCH.split()} | {
    "power": torch.pow,
    "expit": torch.sigmoid,
    "gammaln": torch.lgamma,
}

Function = Callable[..., Any]


def call_entrywise(function: Function, name: str, args: Sequence[Tensor]) -> Any:
    """The function's result for arguments of one shape. The first way of calling that does not fail is taken."""
    ways: tuple[Callable[[Function, str, Sequence[Tensor]], Any], ...] = (_on_tensors,)
    if not isinstance(function, nn.Module):
        ways += (_through_ufuncs, _on_arrays, _on_numbers)
    elif _takes_rows(function, len(args)):
        return _first_fitting((_on_rows,), function, name, args)
    return _first_fitting(ways + (_on_rows,) * (len(args) == 1), function, name, args)


def call_stacked(function: Function, name: str, args: Sequence[Tensor]) -> Any:
    """The result of a function from `(*batch, n_args)` to `(*batch, n_functions)`."""
    ways = (_on_tensors,) if isinstance(function, nn.Module) else (_on_tensors, _through_ufuncs, _on_arrays)
    return _first_fitting(ways, function, name, [torch.stack(list(args), -1)])


def _first_fitting(ways: Sequence[Function], function: Function, name: str, args: Sequence[Tensor]) -> Any:
    errors = []
    for way in ways:
        try:
            return way(function, name, args)
        except _MISFITS as error:
            if type(error) not in _MISFITS or _is_users_own(error):
                raise
            errors.append(error)
    raise _WRAPPERS.get(type(errors[0]), SymnetTypeError)(
        f"the function for {name} failed on arguments of shape {tuple(args[0].shape)} ({errors[0]}). "
        "It must take a tensor for each argument and work entry by entry, or be a module from (*batch, n_args) "
        "to (*batch, 1). Under torch.func it must be written with torch"
    ) from errors[0]


def _is_users_own(error: BaseException) -> bool:
    """Whether it comes from a `raise` in the user's code, and not from a library that refused its arguments."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    assert last is not None
    package = last.tb_frame.f_globals.get("__name__", "").partition(".")[0]
    return package not in _LIBRARIES and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def is_formula_of_rows(function: Function, count: int) -> bool:
    """Whether it is a compiled formula of one `(*batch, count)` tensor, as one that replaces a network is."""
    formula = getattr(getattr(function, "compiled", None), "formula", None)
    return formula is not None and [slot.shape for slot in formula.inputs] == [(count,)]


def _takes_rows(module: nn.Module, count: int) -> bool:
    """Whether the module is plainly a model of one `(*batch, count)` tensor."""
    first = module[0] if isinstance(module, nn.Sequential) and len(module) else module
    if isinstance(first, nn.Linear):
        return bool(count > 1 or first.in_features == 1)
    if is_formula_of_rows(first, count):
        return True
    code = getattr(type(module).forward, "__code__", None)
    return count > 1 and code is not None and code.co_argcount == 2 and not code.co_flags & inspect.CO_VARARGS


def _on_tensors(function: Function, name: str, args: Sequence[Tensor]) -> Any:
    # Copies, since a function may work in place.
    return function(*[arg.clone() for arg in args])


def _on_rows(function: Function, name: str, args: Sequence[Tensor]) -> Any:
    result = function(torch.stack(list(args), -1))
    return result.squeeze(-1) if isinstance(result, Tensor) and result.ndim > args[0].ndim else result


class _UfuncTensor(Tensor):
    """A tensor on which `np.exp` and its kin run in torch, and so keep their derivatives."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or options or ufunc.__name__ not in _UFUNCS:
            return NotImplemented
        return _UFUNCS[ufunc.__name__](*[x if isinstance(x, Tensor) else self.new_tensor(x) for x in inputs])


def _through_ufuncs(function: Function, name: str, args: Sequence[Tensor]) -> Any:
    result = function(*[arg.clone().as_subclass(_UfuncTensor) for arg in args])
    if not isinstance(result, Tensor):
        raise TypeError("the result has left torch")
    return result.as_subclass(Tensor)


def _on_arrays(function: Function, name: str, args: Sequence[Tensor]) -> Tensor:
    result, _ = as_tensor(function(*[arg.numpy(force=True).copy() for arg in args]), f"the result of {name}")
    if not (result.is_floating_point() or result.is_complex()):
        return result
    marked: Tensor = _NoDerivative.apply(name, result, *args)  # type: ignore[no-untyped-call]
    return marked


def _on_numbers(function: Function, name: str, args: Sequence[Tensor]) -> Tensor:
    entrywise = np.frompyfunc(function, len(args), 1)
    return _on_arrays(lambda *arrays: np.asarray(entrywise(*arrays), dtype=object), name, args)


class _NoDerivative(torch.autograd.Function):
    """A result from outside torch. Asking for its derivative is an error, where autograd would take it for 0."""

    @staticmethod
    def forward(ctx: Any, name: str, result: Tensor, *args: Tensor) -> Tensor:
        ctx.function_name = name
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise SymnetValueError(
            f"{ctx.function_name} is computed outside torch, so autograd cannot differentiate it. "
            "Write it with torch or as a sympy.Lambda"
        )

    jvp = backward
