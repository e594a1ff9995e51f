"""Write a straight-line program with Python's operators, and run it as a compiled graph.

Every operation becomes one `(symbol, expression)` step, so SymPy never regroups anything and each rounding falls where
the program puts it.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import sympy as sp
import torch
from torch import Tensor

from symnet.api import compile
from symnet.module import Net

Condition = Any  # A SymPy Boolean; combine them with & and |.
Recipe = Callable[..., Sequence[Sequence["Value"]]]

BACKEND = "auto"
# Tensor code is fastest while its temporaries stay in the processor's cache.
_ROWS_PER_CALL = 16384


class Value:
    """One number for each row of the batch."""

    def __init__(self, steps: list[tuple[sp.Symbol, sp.Expr]], symbol: sp.Symbol) -> None:
        self.steps = steps
        self.symbol = symbol

    def let(self, expression: sp.Expr) -> "Value":
        """Append a step to this value's program."""
        symbol = sp.Symbol(f"t{len(self.steps)}")
        self.steps.append((symbol, expression))
        return Value(self.steps, symbol)

    def apply(self, function: Callable[..., sp.Expr], *others: "Operand") -> "Value":
        return self.let(function(self.symbol, *map(_atom, others), evaluate=False))

    def __add__(self, other: "Operand") -> "Value":
        return self.apply(sp.Add, other)

    def __sub__(self, other: "Operand") -> "Value":
        return self.let(sp.Add(self.symbol, -_atom(other), evaluate=False))

    def __mul__(self, other: "Operand") -> "Value":
        return self.apply(sp.Mul, other)

    __rmul__ = __mul__

    def __truediv__(self, other: "Operand") -> "Value":
        return self.let(self.symbol / _atom(other))

    def __rtruediv__(self, other: float) -> "Value":
        return self.let(_atom(other) / self.symbol)

    def __neg__(self) -> "Value":
        return self.let(-self.symbol)

    def __abs__(self) -> "Value":
        return self.apply(sp.Abs)

    def __lt__(self, other: "Operand") -> Condition:
        return sp.Lt(self.symbol, _atom(other), evaluate=False)

    def __le__(self, other: "Operand") -> Condition:
        return sp.Le(self.symbol, _atom(other), evaluate=False)

    def __gt__(self, other: "Operand") -> Condition:
        return sp.Gt(self.symbol, _atom(other), evaluate=False)

    def equals(self, other: "Operand") -> Condition:
        return sp.Eq(self.symbol, _atom(other), evaluate=False)

    def sqrt(self) -> "Value":
        return self.let(sp.sqrt(self.symbol))

    def where(self, condition: Condition, otherwise: "Operand") -> "Value":
        """This value in the rows where the condition holds, `otherwise` in the rest."""
        return self.choose(condition, self, otherwise)

    def choose(self, condition: Condition, chosen: "Operand", otherwise: "Operand") -> "Value":
        """A selection between two operands, of which neither need be this value."""
        return self.let(sp.Piecewise((_atom(chosen), condition), (_atom(otherwise), True), evaluate=False))

    def signed_as(self, other: "Value") -> "Value":
        """This value, negated where `other` is negative."""
        return (-self).where(other < 0, self)


Operand = Value | float


def _atom(operand: Operand) -> sp.Expr:
    if isinstance(operand, Value):
        return operand.symbol
    return sp.Integer(operand) if isinstance(operand, int) else sp.Float(operand)


def horner(coefficients: Sequence[Value], x: Value) -> Value:
    """The polynomial's value, its coefficients given highest degree first."""
    return functools.reduce(lambda total, coefficient: total * x + coefficient, coefficients)


def derivative(coefficients: Sequence[Value]) -> list[list[Value]]:
    """A recipe for the coefficients of the polynomial's derivative."""
    degree = len(coefficients) - 1
    return [[(degree - place) * coefficient for place, coefficient in enumerate(coefficients[:-1])]]


@functools.cache
def compiled(recipe: Recipe, widths: tuple[int, ...], backend: str, domain: str = "real") -> Net:
    """Compile a recipe, which takes and returns lists of values. Each list is the last axis of one tensor."""
    steps: list[tuple[sp.Symbol, sp.Expr]] = []
    inputs = [[sp.Symbol(f"in{group}_{place}") for place in range(width)] for group, width in enumerate(widths)]
    results = recipe(*([Value(steps, symbol) for symbol in group] for group in inputs))
    program = steps, {f"out{group}": [value.symbol for value in values] for group, values in enumerate(results)}
    net: Future[Net] = Future()

    def build() -> None:
        try:
            net.set_result(compile(program, inputs, domain=domain, rewrite=False).fuse(backend))
        except BaseException as error:
            net.set_exception(error)

    # The graph outlives this call. In a thread of its own, its weights escape the caller's torch.func transforms,
    # inference mode and default device. A thread pool would refuse the work once the main thread has ended.
    threading.Thread(target=build).start()
    return net.result()


def run(recipe: Recipe, *tensors: Tensor) -> list[Tensor]:
    """Run a recipe on tensors of shape `(rows, width)`."""
    on_cpu = tensors[0].device.type == "cpu"
    net = compiled(recipe, tuple(tensor.shape[-1] for tensor in tensors), BACKEND if on_cpu else "torch")
    if net.backend == "native" or not on_cpu or len(tensors[0]) <= _ROWS_PER_CALL:
        return list(net(*tensors).values())
    chunks = zip(*(tensor.split(_ROWS_PER_CALL) for tensor in tensors), strict=True)
    return [torch.cat(parts) for parts in zip(*(net(*chunk).values() for chunk in chunks), strict=True)]
