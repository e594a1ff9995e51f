"""The one bridge from tensors to the functions that torch lacks or gets wrong.

Values come from a `Recipe`, on the CPU and in double precision. Derivatives come from the row's `partials`, run as
plain torch code; as that calls the bridge again, they are right to any order.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..environment import float_flags
from ..environment.torch_internals import below_autograd, forward_mode_enabled
from ..ir.attributes import Element
from ..ir.expansion import expand_composites
from ..ir.graph import Graph, Node
from ..ir.interpreter import interpret, on_tensors
from ..ir.masking import mask_branches
from ..ir.record import OPERATORS, define, no_derivative
from .arrays import Recipe
from .pair import Pair, joined, split
from .scaled_special import RECIPES, scaled_by_recipe

# The row for whole complex tensors is named after the real one.
COMPLEX = "complex_"


def _values(name: str, args: Sequence[Tensor]) -> Tensor:
    like = args[0]
    wide = torch.complex128 if like.is_complex() else torch.float64
    with float_flags.kept():
        result = RECIPES[name]([arg.cpu().to(wide).numpy(force=True).reshape(-1) for arg in args])
    return torch.from_numpy(result.reshape(like.shape)).to(like.dtype).to(like.device)


@functools.cache
def _derivative_graph(name: str, position: int, is_complex: bool) -> Graph | None:
    """A partial derivative, from the result and the arguments as inputs. None if it is zero or has no closed form."""

    def on_complex_tensors(new: Graph, node: Node, args: tuple[Node, ...]) -> Node | None:
        counterpart = "real_part" if node.op == "re" else COMPLEX + node.op
        return new.add(counterpart, args) if counterpart in OPERATORS else None

    operator, graph = OPERATORS[name], Graph()
    assert operator.partials is not None
    partial = operator.partials(*(graph.add("input", (), Element(slot)) for slot in range(operator.arity + 1)))[
        position
    ]
    if partial is None or isinstance(partial, str):
        return None
    graph.outputs = (graph.lift(partial),)
    if is_complex:
        graph = expand_composites(graph.rewrite(on_complex_tensors)).rewrite(on_complex_tensors)
    return mask_branches(expand_composites(graph))


def _derivative(name: str, position: int, result: Tensor, args: Sequence[Tensor]) -> Tensor | None:
    graph = _derivative_graph(name, position, result.is_complex())
    if graph is None:
        return None
    if result.is_complex():
        # On a cut, torch's roots and powers follow the sign of zero, and SymPy's do not.
        args = [arg + 0j for arg in args]
    inputs = {node: (result, *args)[node.attr.slot] for node in graph.ordered() if OPERATORS[node.op].reads_tensor}
    derivative: Tensor = interpret(graph.outputs, on_tensors(result.real), inputs)[graph.outputs[0]]
    return derivative


class _Special(torch.autograd.Function):
    """The derivatives of `symnet::special`, whose arguments have one shape and one dtype."""

    @staticmethod
    def forward(name: str, *args: Tensor) -> Tensor:
        with below_autograd():
            result: Tensor = torch.ops.symnet.special(name, args)
        return result

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.row, *args = inputs
        # An argument with no tangent must not have its derivative, which may be infinite, multiplied by zero.
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(output, *args)
        ctx.save_for_forward(output, *args)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        result, *args = ctx.saved_tensors
        derivatives = (
            _derivative(ctx.row, position, result, args) if needed else None
            for position, needed in enumerate(ctx.needs_input_grad[1:])
        )
        return None, *(None if derivative is None else gradient * derivative.conj() for derivative in derivatives)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Tensor:
        # torch calls this with forward mode off, which would make jacfwd(jacfwd(f)) zero.
        with forward_mode_enabled(True):
            result, *args = (forward_ad.unpack_dual(saved, level=0).primal for saved in ctx.saved_tensors)
            total = torch.zeros_like(result)
            for position, tangent in enumerate(tangents):
                if tangent is not None and (derivative := _derivative(ctx.row, position, result, args)) is not None:
                    total = total + derivative * tangent
            return total

    @staticmethod
    def vmap(info: Any, axes: Any, name: str, *args: Tensor) -> tuple[Tensor, int]:
        aligned = (
            arg.expand(info.batch_size, *arg.shape) if axis is None else arg.movedim(axis, 0)
            for arg, axis in zip(args, axes[1:], strict=True)
        )
        return _Special.apply(name, *aligned), 0  # type: ignore[no-untyped-call]


class _Fixed(torch.autograd.Function):
    """Passes an order on, and raises only if autograd comes back along this very path."""

    generate_vmap_rule = True

    @staticmethod
    def forward(order: Tensor, name: str, position: int) -> Tensor:
        return order.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.place = inputs[1:]

    @staticmethod
    def backward(ctx: Any, *changes: Any) -> Any:
        raise no_derivative(*ctx.place)

    jvp = backward


def _differentiable(name: str, args: Sequence[Tensor]) -> Tensor:
    operands = list(args)
    for position in OPERATORS[name].fixed_arguments:
        operands[position] = _Fixed.apply(operands[position], name, position)  # type: ignore[no-untyped-call]
    result: Tensor = _Special.apply(name, *operands)  # type: ignore[no-untyped-call]
    return result


# Tracers see one opaque operator. `register_autograd` would give it neither forward mode nor `torch.func`.
torch.library.define("symnet::special", "(str name, Tensor[] args) -> Tensor")
torch.library.impl("symnet::special", "CompositeExplicitAutograd", _values)
torch.library.impl("symnet::special", "Autograd", _differentiable)
torch.library.impl("symnet::special", "FuncTorchDynamicLayerFrontMode", _differentiable)
torch.library.register_fake("symnet::special", lambda name, args: args[0].new_empty(args[0].shape))


def _kernel(name: str, *, is_complex: bool) -> Callable[..., Tensor]:
    def kernel(*args: Tensor) -> Tensor:
        dtype = torch.complex64 if is_complex else args[0].dtype
        for arg in args:
            dtype = torch.promote_types(dtype, arg.dtype)
        result: Tensor = torch.ops.symnet.special(name, list(torch.broadcast_tensors(*[arg.to(dtype) for arg in args])))
        return result

    return kernel


def bridged(name: str, sympy_class: Any, arity: int, recipe: Recipe, *, complex_ulps: float = 0, **fields: Any) -> None:
    """Add a row whose values come from `recipe`, and a second one for complex tensors. It may have a real `kernel`."""

    def on_pairs(*args: Pair) -> Pair:
        return split(args[0].graph.call(COMPLEX + name, *map(joined, args)))

    RECIPES[name] = recipe
    fixed = fields["fixed_arguments"] = tuple(recipe.orders)
    if "kernel" not in fields:
        fields |= {"kernel": _kernel(name, is_complex=False), "overflows": True, "underflows": True}
    fields.setdefault("scaled", lambda *args: scaled_by_recipe(name, args)[0])
    define(name, sympy_class, arity, complex=on_pairs, **fields)
    define(
        COMPLEX + name,
        arity=arity,
        meaning=fields.get("meaning", sympy_class),
        kernel=_kernel(name, is_complex=True),
        partials=fields["partials"],
        fixed_arguments=fixed,
        ulps=max(complex_ulps, OPERATORS[name].ulps),
        rounds_arguments=True,
        overflows=True,
        underflows=True,
    )
