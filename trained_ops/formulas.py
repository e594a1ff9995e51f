"""A single-layer unit's formula in its two forms: for read-out numbers, and for live weights."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .devices import as_like
from .kernels import power, sign_of
from .layers import sigmoid
from .readout import READ_OUT_TOLERANCE

Kernel = Callable[..., Tensor]

_SUMS: dict[tuple[float, ...], Kernel] = {(1, 1): torch.add, (1, -1): torch.sub}
_PRODUCTS: dict[tuple[float, ...], Kernel] = {(1, 1): torch.mul, (1, -1): torch.div, (0.5,): torch.sqrt}


def sum_kernel(weights: tuple[float, ...]) -> Kernel:
    """The cheapest kernel for Σ wᵢxᵢ."""
    return _SUMS.get(weights) or functools.partial(weighted_sum, weights)


def product_kernel(weights: tuple[float, ...], gate: float) -> Kernel:
    """The cheapest kernel for g·Σ wᵢxᵢ + (1 - g)·Π xᵢ^wᵢ."""
    if gate:
        return functools.partial(gated_product, weights, weights, gate)
    return _PRODUCTS.get(weights) or functools.partial(product_of_powers, weights)


def weighted_sum(weights: Sequence[float | Tensor], *operands: Tensor) -> Tensor:
    terms = [operand * weight for weight, operand in zip(weights, operands, strict=True)]
    return functools.reduce(torch.add, terms)


def product_of_powers(exponents: Sequence[float], *operands: Tensor) -> Tensor:
    """Π xᵢ^wᵢ. Of several operands, those with a fractional exponent count by their magnitudes."""
    if len(operands) == 1:
        return operands[0].clone() if exponents[0] == 1 else power(operands[0], exponents[0])
    above: list[Tensor] = []
    below: list[Tensor] = []
    for exponent, operand in zip(exponents, operands, strict=True):
        base = operand if exponent % 1 == 0 else operand * sign_of(operand)
        # Dividing is exact where a reciprocal would round or overflow.
        (below if exponent < 0 else above).append(power(base, abs(exponent)))
    numerator = functools.reduce(torch.mul, above) if above else below[0].new_ones(())
    return functools.reduce(torch.div, below, numerator)


def gated_product(weights: Sequence[float], exponents: Sequence[float], gate: float, *operands: Tensor) -> Tensor:
    if gate == 1:
        return weighted_sum(weights, *operands)
    product = product_of_powers(exponents, *operands)
    return gate * weighted_sum(weights, *operands) + (1 - gate) * product if gate else product


def live_product(exponents: Tensor, anchors: Sequence[float], *operands: Tensor) -> Tensor:
    """Π xᵢ^wᵢ for a float64 tensor of exponents, which were last read out as the numbers `anchors`.

    `pow` with a tensor exponent has NaN derivatives at 0 and overflows on 1e-310 / 1e-310. So while the
    exponents are still at their anchors r, the product is taken as the equal Π xᵢ^rᵢ · Π |xᵢ|^(wᵢ - rᵢ).
    Both forms run, each on harmless operands where it is not chosen, so that tracers meet no branch.
    """
    like = operands[0]
    drift = torch.stack([exponents[index] - anchor for index, anchor in enumerate(anchors)])
    tolerance = READ_OUT_TOLERANCE * max(1.0, *[abs(anchor) for anchor in anchors])
    anchored = (drift.abs() <= tolerance).all().to(like.device)

    near = [torch.where(anchored, operand, 1.0) for operand in operands]
    product = product_of_powers(anchors, *near)
    logs = [torch.log(torch.where(operand.isfinite() & (operand != 0), operand, 1.0).abs()) for operand in near]
    log_residual = weighted_sum(as_like(drift, like).unbind(), *logs)
    finite = product.isfinite()
    product = torch.where(finite, torch.where(finite, product, 0.0) * torch.exp(log_residual), product)

    far = [torch.where(anchored, 1.0, operand) for operand in operands]
    if len(far) > 1:
        far = [operand * sign_of(operand) for operand in far]
    powers = [
        _live_power(base, exponent) for base, exponent in zip(far, as_like(exponents, like).unbind(), strict=True)
    ]
    return torch.where(anchored, product, functools.reduce(torch.mul, powers))


def _live_power(base: Tensor, exponent: Tensor) -> Tensor:
    # An infinite slope at 0 would turn every weight upstream into NaN, so it counts as 0.
    zero = base == 0
    at_zero = torch.where(exponent == 1, base, torch.pow(base.new_zeros(()), exponent.detach()))
    return torch.where(zero, at_zero, torch.pow(torch.where(zero, 1.0, base), exponent))


def live_gate(logit: Tensor, total: Tensor, product: Tensor) -> Tensor:
    """g·total + (1 - g)·product, where a path with no share adds nothing, even if it is infinite."""
    share, rest = as_like(sigmoid(logit), total), as_like(sigmoid(-logit), total)
    return share * torch.where(share == 0, -0.0, total) + rest * torch.where(rest == 0, -0.0, product)
