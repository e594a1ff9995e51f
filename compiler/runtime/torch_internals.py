"""The compiler's uses of private torch API: mostly, whether torch is computing plainly, or tracing or transforming."""

from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _AutoDispatchBelowAutograd,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn import Parameter

_PLAIN_TYPES = (Tensor, Parameter)
transforms_active = _are_functorch_transforms_active
below_autograd = _AutoDispatchBelowAutograd
forward_mode_enabled = forward_ad._set_fwd_grad_enabled


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_eager(like: Tensor) -> bool:
    """Whether tensors hold real values now, with no tracer or transform in between."""
    return (
        not is_compiling()
        and type(like) in _PLAIN_TYPES
        and not _are_functorch_transforms_active()
        and not _is_tracing()
    )


def may_branch_on(x: Tensor) -> bool:
    """Whether an eager tensor's values can be read without waiting for a device, or misleading a recorder."""
    return x.is_cpu and not _len_torch_dispatch_stack()
