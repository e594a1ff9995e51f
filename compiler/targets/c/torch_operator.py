"""`torch.ops.symnet.kernel(name, operands)`, which launches any native function where torch has to see the call.

It has a rule for shapes, one for `vmap`, and derivatives of every order in both modes, each of which is again a call
of the operator. So `torch.compile`, `torch.func` and `checkpoint` all keep the kernels.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from symnet.trained_ops.errors import SymnetRuntimeError

from ...environment.torch_internals import (
    bare_apply,
    below_autograd,
    is_eager,
    is_legacy_batched,
    may_hold_tangents,
    single_level_functions,
    transforms_active,
)
from .driver import MOST_BATCH_AXES, Flag, Need
from .function import Family, NativeFunction, function_named
from .gradients import recorder_of

_library = torch.library.Library("symnet", "FRAGMENT")
_library.define(
    "kernel(str name, Tensor[] operands) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout)
)
kernel = torch.ops.symnet.kernel.default
# A compiled graph holds only names, and its backward pass may run after the module is gone.
_compiled: set[Family] = set()


class NativeOperator(torch.autograd.Function):
    """A pullback's node that also gives forward mode the results' tangents, which are already computed."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *operands: Any) -> tuple[Tensor, ...]:
        pullback, results, tangents = call
        # torch wants a tangent for each result that it takes for differentiable.
        ctx.tangents = tuple(
            torch.zeros_like(results[k]) if tangent is None and k not in pullback.constant_results else tangent
            for k, tangent in enumerate(tangents)
        )
        ctx.node = pullback.node
        return tuple(pullback.node.forward(ctx, results, *operands))

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> Any:
        return ctx.node.backward(ctx, *seeds)

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> Any:
        return vars(ctx).pop("tangents")


_tie = bare_apply(NativeOperator)


def _summed(function: NativeFunction, results: Sequence[Tensor], operands: Sequence[Tensor]) -> list[Tensor]:
    """The driver leaves it to autograd to sum a gradient over the axes along which its operand was broadcast."""
    if not function.path:
        return list(results)
    shapes = [operands[port].shape for port in function.gradient_of]
    return [x if x.shape == shape else x.sum_to_size(shape) for x, shape in zip(results, shapes, strict=True)]


def _compute(name: str, operands: list[Tensor]) -> list[Tensor]:
    function = function_named(name)
    results = function.family.driver.launch(function.plans or (function.build(),), tuple(operands))
    if results is False:
        # It is the torch code that says which index is wrong.
        return function.by_torch(operands)
    if results is None:
        found = ", ".join(f"{x.dtype} {tuple(x.shape)}" for x in operands)
        raise SymnetRuntimeError(f"the native kernel {name!r} does not take these operands: {found}")
    return _summed(function, results, operands)


def _shapes(name: str, operands: list[Tensor]) -> list[Tensor]:
    function = function_named(name)
    _compiled.add(function.family)
    return [operands[0].new_empty(shape, dtype=dtype) for shape, dtype in function.layouts(operands)]


def _record(name: str, operands: list[Tensor]) -> list[Tensor]:
    """The operator's autograd kernel. `register_autograd` would serve neither `torch.func` nor forward mode."""
    function = function_named(name)
    # Compiled code calls it so, and a second trip through the dispatcher would cost more than a small kernel.
    if results := function.family.driver.launch_eagerly(recorder_of(function).plans, tuple(operands)):
        return _summed(function, results, operands)
    operands = [x.resolve_conj().resolve_neg() for x in operands]
    duals = [forward_ad.unpack_dual(x, level=0) for x in operands] if may_hold_tangents() else []
    given = {port: dual.tangent for port, dual in enumerate(duals) if dual.tangent is not None}
    needs = bytes(
        Need.VARYING if port in given or (torch.is_grad_enabled() and x.requires_grad) else Need.FIXED
        for port, x in enumerate(operands)
    )
    if not any(needs):
        with below_autograd():
            return list(kernel(name, operands))
    pullback = recorder_of(function).pullback(needs)
    tangents = _tangents(function, [dual.primal for dual in duals], given) if given else []
    # An inference tensor cannot be saved, and the torch code may not need to.
    if pullback is None or tangents is None or (is_eager(operands[0]) and any(x.is_inference() for x in operands)):
        # The overflow fallback is an autograd.Function, which torch.func cannot apply from inside an operator.
        return function.by_torch(operands, checks_overflow=not transforms_active())
    with below_autograd():
        results = kernel(name, operands)
    with single_level_functions():
        return list(_tie((pullback, tuple(results), tangents), *operands))


def _tangents(function: NativeFunction, primals: list[Tensor], given: dict[int, Tensor]) -> list[Tensor | None] | None:
    """The results' tangents, from those `given` for some operands; or None if they have no kernel.

    The adjoint `u -> Jᵀu` is linear in its seeds, so its own adjoint by them is `v -> Jv`, whatever u is.
    """
    # The older vmap of `vectorize=True` takes no rule for an operator.
    if any(map(is_legacy_batched, given.values())) or not (adjoint := function.whole_adjoint(tuple(given))):
        return None
    layouts, live = function.layouts(primals), adjoint.path[-1][1]
    tangents: list[Tensor | None] = [None] * len(layouts)
    if not adjoint.gradient_of:
        return tangents
    seed_ports = tuple(range(len(primals), len(primals) + len(live)))
    transposed = adjoint.adjoint((seed_ports, tuple(range(len(adjoint.gradient_of)))))
    if not (transposed and transposed.plans):
        return None
    seeds = [torch.ones((), dtype=layouts[k][1], device="cpu").expand(layouts[k][0]) for k in live]
    changes = [given[port].to(primals[port].dtype) for port in adjoint.gradient_of]
    computed = kernel(transposed.name, [*primals, *seeds, *changes])
    for port, tangent in zip(transposed.gradient_of, computed, strict=True):
        tangents[live[port - len(primals)]] = tangent
    return tangents


def _vmap(info: Any, axes: tuple[None, Sequence[int | None]], name: str, operands: list[Tensor]) -> tuple[Any, Any]:
    """The mapped axis becomes the first batch axis."""
    function, size = function_named(name), info.batch_size
    ports = function.routine.operands
    moved = [x if axis is None else x.movedim(axis, 0) for x, axis in zip(operands, axes[1], strict=True)]
    mapped = {port for port, axis in enumerate(axes[1]) if axis is not None}
    # Each entry along the axis has a gradient of its own, even by an operand that all share.
    for port in set(function.gradient_of) - mapped:
        moved[port] = moved[port].expand(size, *moved[port].shape)
        mapped.add(port)
    ranks = [x.ndim - (port in mapped) - len(ports[port].shape) for port, x in enumerate(moved)]
    taker = function.batched() if any(ports[port].flags & Flag.UNBATCHED for port in mapped) else function
    has_tables = any(ports[port].flags & Flag.GATHERED for port in mapped)
    if taker and taker.plans and not has_tables and max(ranks) < MOST_BATCH_AXES:
        padded = [x[:, *[None] * (max(ranks) - ranks[k])] if k in mapped else x for k, x in enumerate(moved)]
        results = kernel(taker.name, padded)
        if function.path:
            results = [x.reshape(moved[port].shape) for x, port in zip(results, function.gradient_of, strict=True)]
    else:
        calls = [kernel(name, [x[row] if k in mapped else x for k, x in enumerate(moved)]) for row in range(size)]
        results = [torch.stack(rows) for rows in zip(*calls, strict=True)]
    return results, [0] * len(results)


_library.impl("kernel", _compute, "CPU")
_library.impl("kernel", _record, "Autograd")
torch.library.register_fake(kernel, _shapes, lib=_library)
torch.library.register_vmap(kernel, _vmap, lib=_library)
