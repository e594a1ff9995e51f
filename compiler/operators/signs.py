"""Sign-propagation nodes. A G-NALU sees magnitudes alone, and these carry the signs round it."""

import math

import sympy
import torch
from torch import Tensor

from ..ir.record import define, flat
from ..runtime.torch_internals import is_eager, may_branch_on

# From this many entries on, finding out that all are positive costs little, and saves every pass over their signs.
_WORTH_A_LOOK = 2**16
_SAMPLE_STRIDE = 1021

with torch.inference_mode(False):
    _PLUS_ONE, _MINUS_ONE = (torch.tensor(sign, dtype=torch.int8, device="cpu") for sign in (1, -1))
    _ZERO = torch.zeros((), device="cpu")


def _is_large_and_positive(x: Tensor) -> bool:
    if x.numel() < _WORTH_A_LOOK or not may_branch_on(x):
        return False
    x = x.detach()
    # A sample turns most signed data away without a pass over them.
    return (not x.is_contiguous() or x.view(-1)[::_SAMPLE_STRIDE].amin().item() > 0) and x.amin().item() > 0


def _sign_of(x: Tensor) -> Tensor:
    if type(x) is not Tensor or torch.compiler.is_exporting():
        return 2 * (x > 0).to(x.dtype) - 1
    # One byte a row: on large batches, memory is what the signs cost.
    if not is_eager(x):
        return torch.add(_MINUS_ONE, x > 0, alpha=2)
    return _PLUS_ONE if _is_large_and_positive(x) else torch.add(_MINUS_ONE, x.gt(_ZERO).view(torch.int8), alpha=2)


def _magnitude(x: Tensor) -> Tensor:
    if is_eager(x) and _is_large_and_positive(x):
        return x
    # One kernel each way, which saves nothing for the backward pass but x. ONNX has it in float32 only.
    return x * _sign_of(x) if torch.compiler.is_exporting() else torch.nn.functional.leaky_relu(x, -1.0)


def _times_sign(value: Tensor, sign: Tensor) -> Tensor:
    return value if not torch.compiler.is_compiling() and sign is _PLUS_ONE else value * sign


def _nan_if_negative(value: Tensor, radicand: Tensor) -> Tensor:
    return torch.where(radicand < 0, math.nan, value)


_SIGN = {"kind": "sign", "ulps": 0}
_TIMES = {"arity": 2, "meaning": sympy.Mul, "kernel": _times_sign, "c": "{0} * {1}", **_SIGN}

# Zero counts as negative, in both of these. Their product is then x with the right slope at 0, where abs(x) has none.
define(
    "sign_of",
    meaning=lambda x: sympy.Piecewise((1, x > 0), (-1, True)),
    kernel=_sign_of,
    partials=flat,
    c="{0} > 0 ? 1 : -1",
    **_SIGN,
    detaches=True,
)
define(
    "magnitude",
    meaning=sympy.Abs,
    kernel=_magnitude,
    partials=lambda y, x: (x.call("sign_of"),),
    c="{0} > 0 ? {0} : -{0}",
    nonnegative=True,
    **_SIGN,
    may_alias=True,
)
define("sign_product", partials=flat, **_TIMES)
define("apply_sign", partials=lambda y, x, sign: (sign, None), **_TIMES)
define("negate", meaning=lambda x: -x, kernel=torch.neg, partials=lambda y, x: (-1,), c="-{0}", **_SIGN)
define(
    "nan_if_negative",
    arity=2,
    meaning=lambda value, radicand: sympy.Piecewise((value, radicand >= 0)),
    kernel=_nan_if_negative,
    partials=lambda y, value, radicand: (1, None),
    c="{1} < 0 ? NAN : {0}",
    keeps_nonnegative=True,
    **_SIGN,
)
