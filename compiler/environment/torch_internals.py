"""The compiler's uses of private torch API: mostly, whether torch is computing plainly, or tracing or transforming."""

import contextlib
import ctypes
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _AutoDispatchBelowAutograd,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn import Module, Parameter
from torch.nn.modules import module as _module
from torch.utils._python_dispatch import _disable_current_modes

_PLAIN_TYPES = (Tensor, Parameter)
_RECORDERS = (torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY)
transforms_active = _are_functorch_transforms_active
is_legacy_batched = torch._C._functorch.is_legacy_batchedtensor
is_tracing = _is_tracing
dispatch_modes = _len_torch_dispatch_stack
below_autograd = _AutoDispatchBelowAutograd
# Lets an operator's autograd kernel apply an autograd.Function at the present level of torch.func's transforms.
single_level_functions = enable_single_level_autograd_function
forward_mode_enabled = forward_ad._set_fwd_grad_enabled
# `at::native::is_neg` and `c10::TensorImpl::requires_grad`.
_FLAG_SYMBOLS = ("_ZN2at6native6is_negERKNS_6TensorE", "_ZNK3c1010TensorImpl13requires_gradEv")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# The native driver's `modules` struct: the entries of a module's `__dict__` that take the place of its class's
# `forward`, its hooks, and those of all modules. Without any, calling a module is calling that `forward`.
MODULE_OBJECTS = (
    "forward",
    "_compiled_call_impl",
    *_HOOKS,
    *(getattr(_module, f"_global{name}") for name in _HOOKS),
)
# torch.compile wraps a generated `__call__` of any other name in one shared function, which may recompile only 8 times.
CALL_NAME = "_wrapped_call_impl"


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def may_hold_tangents() -> bool:
    """Whether forward mode may be on. A graph that torch.compile traces enters it without telling `forward_ad`."""
    return in_forward_mode() or _len_torch_dispatch_stack() > 0


def is_exporting_to_onnx() -> bool:
    # The first test spares ordinary calls the import of `torch.onnx`.
    return torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()


def is_eager(like: Tensor) -> bool:
    """Whether tensors hold real values now, with no tracer or transform in between."""
    return (
        not is_compiling()
        and type(like) in _PLAIN_TYPES
        and not _are_functorch_transforms_active()
        and not _is_tracing()
    )


def is_functionalizing() -> bool:
    """Whether `torch.func.functionalize` is among the transforms."""
    stack = torch._C._functorch.get_interpreter_stack() or ()
    return any(layer.key() == torch._C._functorch.TransformType.Functionalize for layer in stack)


def has_saving_hooks() -> bool:
    """Whether hooks pack what autograd saves, as those of a checkpoint do."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def is_intercepted() -> bool:
    """Whether a dispatch mode must see the plain steps of a call.

    A checkpoint repeats its call, perhaps under another mode, and both have to save the same tensors.
    """
    return _len_torch_dispatch_stack() > 0 and (not has_saving_hooks() or is_recorded())


def holds_values(*tensors: Tensor) -> bool:
    """Whether these are plain tensors whose values can be branched on, with nothing that must see each step."""
    if not is_eager(tensors[0]) or is_intercepted() or forward_ad._current_level >= 0:
        return False
    for tensor in tensors:  # noqa: SIM110 (a generator costs more than this loop)
        if type(tensor) not in _PLAIN_TYPES or is_legacy_batched(tensor):
            return False
    return True


def is_recorded() -> bool:
    """Whether a tracer is writing down this call's operations, to repeat them on other values."""
    return bool(torch.compiler.is_exporting() or _is_tracing() or any(map(torch._C._get_dispatch_mode, _RECORDERS)))


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Plain tensors that no transform, mode or tracer sees, for work that is no part of the call that needed it."""
    with torch._C._DisableFuncTorch(), torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def physical(x: Tensor) -> Tensor:
    """`x` outside all of `torch.func`'s transforms, with an axis more for each `vmap`."""
    while torch._C._functorch.is_functorch_wrapped_tensor(x):
        x = torch._C._functorch.get_unwrapped(x)
    return x


def may_branch_on(x: Tensor) -> bool:
    """Whether an eager tensor's values can be read without waiting for a device, or misleading a recorder."""
    return x.is_cpu and not _len_torch_dispatch_stack()


def child_code(container: str, key: str) -> str:
    """Code for a grandchild of `self`. It reads the dicts, since Module.__getattr__ costs as much as a small kernel."""
    return f"self._modules[{container!r}]._modules[{key!r}]"


def parameters_code(container: str) -> str:
    """Code for the dict of parameters of a child of `self`, which is also where `functional_call` puts its tensors."""
    return f"self._modules[{container!r}]._parameters"


def outside_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which torch.compile then never traces. Unlike torch.compiler.disable, this does not import dynamo."""
    disabled = torch._disable_dynamo(function)  # type: ignore[attr-defined, unused-ignore]

    def call(*args: Any) -> Any:
        return (disabled if is_compiling() or "torch._dynamo" in sys.modules else function)(*args)

    return call


def constant_for_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """As torch.compiler.assume_constant_result, which takes a second to import dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its search for torch.func's transforms and wrappers, which the caller has ruled out."""
    # The class made for the graph's nodes would look `backward` up anew on every call.
    function._backward_cls.apply = function.backward  # type: ignore[attr-defined, unused-ignore]
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


def materialized(tensor: Tensor) -> Tensor:
    """`tensor` with its values in memory: torch negates, conjugates and makes zero gradients lazily."""
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.resolve_conj().resolve_neg()


def library_symbol(name: str) -> int | None:
    """The address of a function of libtorch, or of a library that it has loaded."""
    return ctypes.cast(getattr(ctypes.CDLL(torch._C.__file__), name, 0), ctypes.c_void_p).value


def libtorch_entries() -> bytes:
    """The native driver's `struct Libtorch`: zeros if this torch lacks a symbol, or lays its tensors out otherwise."""
    entries = [object.__basicsize__, *map(library_symbol, _FLAG_SYMBOLS)]
    with unobserved():
        tensor = torch.empty(0, device="cpu")
    is_usable = all(entries) and ctypes.c_void_p.from_address(id(tensor) + object.__basicsize__).value == tensor._cdata
    return bytes((ctypes.c_void_p * len(entries))(*entries if is_usable else ()))


def driver_objects() -> tuple[Any, ...]:
    """The native driver's `torch` struct. Raises AttributeError if this torch lacks one of them."""
    return (
        *(Tensor.__dlpack_c_exchange_api__, libtorch_entries(), Tensor, Parameter),
        *(Tensor.is_neg, Tensor.is_conj, "requires_grad", torch.is_grad_enabled),
        torch._C._autograd._top_saved_tensors_default_hooks,
        *(transforms_active, _is_tracing, _len_torch_dispatch_stack, torch._C._is_torch_function_mode_enabled),
        *(vars(forward_ad), "_current_level", torch.empty, ("dtype", "device")),
        *((torch.float32, torch.float64, torch.complex64, torch.complex128), torch.device("cpu")),
    )


def has_hooks(module: Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def has_global_hooks() -> bool:
    """Whether any hook observes all modules."""
    forward = _module._global_forward_hooks or _module._global_forward_pre_hooks
    return bool(forward or _module._global_backward_hooks or _module._global_backward_pre_hooks)
