"""The record that defines an operator, and the table of them all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from symnet.errors import UnsupportedError

from .graph import Node, Number, Operand

# A partial derivative with no closed form, such as a Bessel function's by its order.
UNAVAILABLE: Literal["unavailable"] = "unavailable"
Partial: TypeAlias = "Operand | Literal['unavailable'] | None"
TangentRule: TypeAlias = Callable[[Node, Sequence[Node | None]], Node | None]


@dataclass(frozen=True)
class Operator:
    """All that the compiler knows of one operator. It has a `kernel`, or it can `expand` into others."""

    name: str
    # The SymPy class that imports as this operator. Text calls it by that class's name, or by an alias.
    sympy: Any = None
    arity: int = 1
    aliases: tuple[str, ...] = ()
    # Values for the last arguments, where they may be left out.
    defaults: tuple[Number, ...] = ()
    # SymPy arguments (then `attr`, if the node has one) -> expression, where calling `sympy` will not do.
    meaning: Callable[..., Any] | None = None
    # Tensors (then `attr`, if the node has one) -> a tensor, right under autograd to any order. It is a new one,
    # unless `ulps` is 0.
    kernel: Callable[..., Any] | None = None
    # Argument nodes -> the same value from other operators.
    expand: Callable[..., Node] | None = None
    # (result, *arguments) -> a partial derivative per argument; None is zero. Default: those of `expand`.
    partials: Callable[..., Sequence[Partial]] | None = None
    # Positions of arguments that have no useful derivative, such as an order. A Float there is never trained.
    fixed_arguments: tuple[int, ...] = ()
    # (node, its arguments' tangents) -> its tangent, where partial derivatives will not do.
    tangent: TangentRule | None = None
    # The same for the complex domain, where the operator is not holomorphic.
    complex_tangent: TangentRule | None = None
    # Pairs -> Pair, or a condition. Default: `expand`, else NaN unless the arguments are real.
    complex: Callable[..., Any] | None = None
    # A C expression in {0}, {1}, ..., on doubles.
    c: str | None = None
    # The most that the kernel or expansion is off by, in units in the last place.
    ulps: float = 2
    # The arguments, but for the fixed ones, may count as off by `ulps` too: the error does not shrink at a zero.
    rounds_arguments: bool = False
    # Real arguments give a real result, so the complex domain needs no complex work for them.
    stays_real: bool = True
    # The result is never negative; or it is not where the first argument is not.
    nonnegative: bool = False
    keeps_nonnegative: bool = False
    # Whether the result is a truth value, and how many leading arguments are.
    is_condition: bool = False
    conditions: int = 0
    # Any number of arguments import as a chain of this binary operator.
    chains: bool = False
    # How `net.dag` marks the node.
    kind: str = "torch"


OPERATORS: dict[str, Operator] = {}


def define(name: str, *args: Any, **fields: Any) -> None:
    """Add a row to the table."""
    if name in OPERATORS:
        raise AssertionError(f"{name} is defined twice")
    OPERATORS[name] = Operator(name, *args, **fields)


def flat(result: Node, *args: Node) -> tuple[None, ...]:
    """The `partials` of an operator that is constant between its jumps."""
    return (None,) * len(args)


def no_derivative(name: str, position: int) -> UnsupportedError:
    """The error for a partial derivative that is `UNAVAILABLE`. `position` counts from 0."""
    return UnsupportedError(
        f"{name} has no closed-form derivative by its argument {position + 1}. "
        "Keep that argument constant, or supply the derivative with functions="
    )
