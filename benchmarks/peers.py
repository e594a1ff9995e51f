"""A formula as each contender runs it: a callable from one tensor per input to the result."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import sympy as sp
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

import symnet
from symnet.errors import import_extra

Contender = Callable[..., Any]


def lambdified(expr: Any, symbols: Sequence[sp.Symbol]) -> nn.Module:
    """`lambdify(..., "torch", cse=True)` in a Module. A matrix gives its entries stacked, as symnet does."""
    entries = list(expr) if isinstance(expr, sp.MatrixBase) else [expr]
    # lambdify writes torch.sqrt(2), which raises, so numbers are worked out for it first.
    numbers = {part for entry in entries for part in entry.atoms(sp.Pow, sp.Function) if part.is_number}
    entries = [entry.xreplace({number: number.evalf(17) for number in numbers}) for entry in entries]
    scope: dict[str, Any] = {"nn": nn, "stack": _stack, "shape": getattr(expr, "shape", ())}
    scope["function"] = sp.lambdify(symbols, entries if scope["shape"] else entries[0], "torch", cse=True)
    result = "stack(function(*inputs), inputs[0], shape)" if scope["shape"] else "function(*inputs)"
    # A class per formula, or torch.compile would give up after eight of them.
    exec(f"class Lambdified(nn.Module):\n  def forward(self, *inputs): return {result}", scope)
    module: nn.Module = scope["Lambdified"]()
    return module


def _stack(entries: Sequence[Any], like: Tensor, shape: tuple[int, ...]) -> Tensor:
    columns = [entry if isinstance(entry, Tensor) else torch.full_like(like, entry) for entry in entries]
    return torch.stack(columns, -1).unflatten(-1, shape)


def sympytorch_module(expr: sp.Expr, symbols: Sequence[sp.Symbol]) -> Contender:
    module = import_extra("sympytorch", "bench").SymPyModule(expressions=[expr]).double().requires_grad_(False)
    names = [symbol.name for symbol in symbols]
    return lambda *inputs: module(**dict(zip(names, inputs, strict=True)))


def contender(name: str, expr: Any, symbols: Sequence[sp.Symbol], device: str = "cpu") -> Contender:
    """`name` is sympytorch, lambdify, units, torch or native, with "+compile" for `torch.compile` on top."""
    base, _, compiled = name.partition("+")
    made: Contender
    if base == "sympytorch":
        made = sympytorch_module(expr, symbols)
    elif base == "lambdify":
        made = lambdified(expr, symbols)
    else:
        net = symnet.compile(expr, symbols).to(device)
        made = net if base == "units" else net.fuse(base)
    # One build then serves every batch size, which keeps a run over many formulas short.
    return torch.compile(made, fullgraph=True, dynamic=True) if compiled else made


def array_evaluator(name: str, entries: Sequence[sp.Expr], symbols: Sequence[sp.Symbol]) -> Callable[..., Any]:
    """For heyoka, symengine or JAX: `(an array with a row per symbol) -> a call`, which gives a row per entry.

    Each gets its inputs beforehand, in the layout that it runs fastest on, and allocates its result as symnet does.
    """
    peer = import_extra(name.lower(), "bench")
    if name == "heyoka":
        peer.set_nthreads(1)
        cache: dict[Any, Any] = {}

        def convert(expr: sp.Expr) -> Any:
            # It refuses fractions that a float would round.
            rounded = {part: sp.Float(float(part)) for part in expr.atoms(sp.Rational) if part.q > 2}
            return peer.from_sympy(expr.xreplace(rounded), cache)

        shared, reduced = sp.cse(entries, order="none")
        for symbol, value in shared:
            cache[symbol] = convert(value)
        function = peer.cfunc(list(map(convert, reduced)), list(map(convert, symbols)))
        return lambda rows: functools.partial(function, rows)
    if name == "symengine":
        function = peer.Lambdify(list(symbols), list(entries), backend="llvm", cse=True)

        def by_symengine(rows: NDArray[np.float64]) -> Callable[[], Any]:
            points = np.ascontiguousarray(rows.T)
            return lambda: function(points).T

        return by_symengine
    peer.config.update("jax_enable_x64", True)
    plain = sp.lambdify(symbols, entries, "jax", cse=True)
    function = peer.jit(lambda rows: peer.numpy.stack(peer.numpy.broadcast_arrays(rows[0], *plain(*rows))[1:]))

    def by_jax(rows: NDArray[np.float64]) -> Callable[[], Any]:
        placed = peer.device_put(rows)
        return lambda: function(placed).block_until_ready()

    return by_jax


def timed_call(function: Contender, inputs: Sequence[Tensor], *, backward: bool) -> Callable[[], Any]:
    """A forward call, or one with the gradient by every input. The result is checked by the caller."""
    wait = torch.cuda.synchronize if inputs[0].is_cuda else lambda: None
    if not backward:
        return (lambda: (function(*inputs), wait())) if inputs[0].is_cuda else functools.partial(function, *inputs)
    leaves = [column.detach().requires_grad_() for column in inputs]
    gradient = torch.ones_like(function(*leaves))
    return lambda: (torch.autograd.grad(function(*leaves), leaves, gradient, allow_unused=True), wait())
