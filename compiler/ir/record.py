"""The record that defines an operator, and the table of them all."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import NoneType
from typing import Any, Literal, NamedTuple, TypeAlias

from symnet.trained_ops.errors import UnsupportedError

from .graph import Node, Number, Operand

# A partial derivative with no closed form, such as a Bessel function's by its order.
UNAVAILABLE: Literal["unavailable"] = "unavailable"
# The `arity` of an operator that takes any number of arguments.
VARIADIC = -1
Partial: TypeAlias = "Operand | Literal['unavailable'] | None"
TangentRule: TypeAlias = Callable[[Node, Sequence[Node | None]], Node | None]
TangentsRule: TypeAlias = Callable[[Node, Sequence[Sequence[Node | None]]], Sequence[Sequence[Node | None]]]


class CFunction(NamedTuple):
    """The source of `void NAME(results, argument, ...)`: in C99 on doubles, and on the kernels' vectors."""

    scalar: str
    vector: str
    results: int


class Requirement(NamedTuple):
    """What an input must satisfy to be an operator's argument. `text` follows "x is"."""

    position: int
    # A tensor -> a Boolean tensor.
    holds: Callable[[Any], Any]
    text: str


@dataclass(frozen=True)
class Operator:
    """All that the compiler knows of one operator. A function has a `kernel`, or it can `expand` into others."""

    name: str
    # The SymPy class that imports as this operator. Text calls it by that class's name, or by an alias.
    sympy: Any = None
    arity: int = 1
    aliases: tuple[str, ...] = ()
    # The type of what its nodes carry as `attr`.
    attribute: Any = NoneType
    # (`attr`, the number of arguments) -> whether they suit each other, in a node that was read from a file.
    accepts: Callable[[Any, int], bool] | None = None
    # The first format of saved files that can hold it.
    file_format: int = 1
    # How `explain` and `draw` write it, where not as a call: a text in {0}, {1}, ..., or a sign between the arguments.
    notation: str | None = None
    infix: str | None = None
    # In the rows that count it has the value of the argument at this position.
    passes_on: int | None = None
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
    # For several results: (node, its arguments' tangents in each of some directions) -> its results' in each.
    tangents: TangentsRule | None = None
    # `tangent` for the complex domain, where the operator is not holomorphic.
    complex_tangent: TangentRule | None = None
    # Pairs -> Pair, or a condition. Default: `expand`, else NaN unless the arguments are real.
    complex: Callable[..., Any] | None = None
    # Scaled values (then `attr`, if the node has one) -> Scaled, or a condition. Default: the kernel, on floats.
    scaled: Callable[..., Any] | None = None
    # Whether arguments within the floats' range can give a result above it, and one below it.
    overflows: bool = False
    underflows: bool = False
    # No result is larger in magnitude; and the value at 0, where the function's derivative there is at most about 1.
    bound: float = math.inf
    at_zero: float | None = None
    # A C expression in {0}, {1}, ..., on doubles. It may call math.h, and the functions in operators/c/.
    c: str | None = None
    # The same as a `Wide`, which has a mantissa and an exponent; and, as a `Wide`, part {2} of the value at {0} + i{1}.
    c_scaled: str | None = None
    c_complex: str | None = None
    # Argument nodes -> whether the C expressions hold for them, where they do not for all.
    c_applies: Callable[..., bool] | None = None
    # The most that the kernel or expansion is off by, in units in the last place.
    ulps: float = 2
    # The arguments, but for the fixed ones, may count as off by `ulps` too: the error does not shrink at a zero.
    rounds_arguments: bool = False
    # Real arguments give a real result, so the complex domain needs no complex work for them.
    stays_real: bool = True
    # The result is never negative; or it is not where the first argument is not.
    nonnegative: bool = False
    keeps_nonnegative: bool = False
    # (node, which of its arguments are never negative) -> whether it is, where those two will not do.
    sign_rule: Callable[[Node, Sequence[bool]], bool] | None = None
    # Real arguments give a real result if the first is not negative.
    real_from_zero_up: bool = False
    # Its derivatives are finite wherever its arguments are.
    finite_derivatives: bool = False
    # It reaches 0 by cancellation, so a result that is tiny beside the arguments is rounding error.
    cancels: bool = False
    # Autograd's graph ends here, as it does at a condition.
    detaches: bool = False
    # The result may be, or be a view of, a tensor that someone else holds.
    may_alias: bool = False
    # It gives a tuple, whose parts `item` nodes take.
    several_results: bool = False
    # Its `attr` holds closed graphs, and has `graphs`, `mapped` and `results`.
    has_body: bool = False
    # For a solver: its node -> its values and then its status, from loops and other operators.
    build: Callable[[Node], Sequence[Operand]] | None = None
    # For a long sum or product: (its node, a result's position) -> that value, with an exponent where it is lost.
    rescaled: Callable[[Node, int], Node] | None = None
    # Why a solver fails, for each status from 1 up.
    failures: tuple[str, ...] = ()
    # A solver takes so many iterations that tensor code, where it can, calls a native kernel for it.
    runs_long: bool = False
    # A formula that holds this solver is computed in float64 where it can be, and rounded once.
    needs_doubles: bool = False
    # A solver has a value for each output of its body, and is linear in it, so a complex body is two real ones.
    is_linear: bool = False
    # In the complex domain it is given complex tensors, not pairs of real ones.
    takes_complex_tensors: bool = False
    # It is no function of its arguments that users call by name: a leaf, a sum, a product, a call.
    is_structural: bool = False
    # It is a sum or a product, which the units compute.
    is_arithmetic: bool = False
    # It reads an input, a parameter, a tuned unit's weights, or an argument of its body.
    reads_tensor: bool = False
    # Whether the result is a truth value, and how many leading arguments are.
    is_condition: bool = False
    conditions: int = 0
    # Any number of arguments import as a chain of this binary operator.
    chains: bool = False
    # How `net.dag` marks the node.
    kind: str = "torch"
    # In place of `c`, for an operator with several results.
    c_function: CFunction | None = None
    requirements: tuple[Requirement, ...] = ()

    @property
    def stops_gradients(self) -> bool:
        return self.detaches or self.is_condition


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
