"""The tensor kernels that the units' formulas reduce to. Each is chosen by a number, never by a name."""

import torch
from torch import Tensor

with torch.inference_mode(False):
    _ONES = {dtype: torch.ones((), dtype=dtype, device="cpu") for dtype in (torch.float32, torch.float64)}


def sign_of(x: Tensor) -> Tensor:
    """Give ±1 by the sign bit, with no gradient. It is never 0, so `x * sign_of(x)` keeps its slope at 0.

    >>> sign_of(torch.tensor([-2.0, -0.0, 0.0, 3.0]))
    tensor([-1., -1.,  1.,  1.])
    """
    if torch.compiler.is_exporting():
        # ONNX has no copysign. The reciprocal tells -0.0 from 0.0.
        return 1 - 2 * (x.detach() + x.detach().reciprocal() < 0).to(x.dtype)
    # The shared constant saves an allocation, but suits neither other devices nor tracers' fake tensors.
    one = _ONES.get(x.dtype) if type(x) is Tensor and x.is_cpu else None
    return torch.copysign(x.new_ones(()) if one is None else one, x.detach())


def power(x: Tensor, exponent: float) -> Tensor:
    """Raise `x` to a number with the cheapest accurate kernel. An exponent of 1 gives `x` itself.

    >>> power(torch.tensor(1e300, dtype=torch.float64), 1 / 3).item()
    1e+100
    """
    if exponent == 1:
        return x
    if exponent == 0.5:
        return torch.sqrt(x)
    result = torch.pow(x, exponent)
    if exponent == 1 / 3:
        # The float nearest to 1/3 is off by enough to cost 100 ulps at 1e300; one Newton step repays them.
        root = result.detach()
        result = result + torch.nan_to_num((x.detach() / (root * root) - root) / 3, 0.0, 0.0, 0.0)
    return result
