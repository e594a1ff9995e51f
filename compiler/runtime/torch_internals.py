"""Whether torch is computing plainly, or tracing or transforming. Shortcuts are for the first case alone."""

from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.compiler import is_compiling
from torch.nn import Parameter

_PLAIN_TYPES = (Tensor, Parameter)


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
