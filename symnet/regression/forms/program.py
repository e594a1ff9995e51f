"""A formula that calls unknown functions, compiled once with the values of those calls as its inputs.

Integrals, derivatives, limits and roots that hold an unknown are worked out here, by fixed rules, so that no candidate
needs a kernel of its own. A rule puts its nodes along a new first axis of the values.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import sympy
from sympy.core.function import AppliedUndef

from symnet.api import compile
from symnet.compiler.solvers.implicit import ImplicitRoot
from symnet.errors import UnsupportedError
from symnet.regression.table import Array

_GAUSS_NODES = 40
# For a derivative of each order, the step as a share of the variable's range.
STEPS = {1: 1e-5, 2: 1e-3, 3: 1e-2}
# Where a limit is looked for, in ranges of the variable: at infinity, and beside a point.
_FAR, _NEAR = (30, 1e2, 1e4, 1e8, 1e30, 1e60), (1e-5, 1e-6, 0.0, 0.0)
_NEWTON_STEPS = 40

Box = Mapping[sympy.Symbol, tuple[float, float]]


class Scope(NamedTuple):
    """The values of symbols and the functions by name. `calls` is filled in with the arguments of each call.

    `box` has the range of each variable by which a derivative or a limit may be taken.
    """

    values: Mapping[sympy.Symbol, Any]
    functions: Mapping[str, Callable[[list[Array]], Array]]
    box: Box
    calls: dict[sympy.Expr, list[Array]]

    def where(self, symbol: sympy.Symbol, value: Any) -> "Scope":
        return self._replace(values={**self.values, symbol: value})

    def nodes(self, offsets: Any) -> Array:
        """Numbers along an axis that comes before those of all values."""
        return np.reshape(offsets, (-1, *[1] * max([2, *map(np.ndim, self.values.values())])))

    def length(self, symbol: sympy.Symbol) -> Any:
        """The distance over which a function of the symbol may change by its own size."""
        low, high = self.box.get(symbol, (0.0, 1.0))
        span = high - low or abs(low) or 1.0
        return np.clip(abs(self.values.get(symbol, span)), min(low, span), span) if low > 0 else span


Evaluator = Callable[[Scope], Array]


class Program:
    """Called with a `Scope`, it gives the formula's values, in the shape to which those of the scope broadcast."""

    def __init__(self, expr: sympy.Expr) -> None:
        slots = {part: sympy.Dummy(real=True) for part in _outermost(expr)}
        self._parts = {slot: _RULES.get(type(part), _call)(part) for part, slot in slots.items()}
        self._outer = expr.xreplace(slots)
        self._reads = list(sympy.ordered(self._outer.free_symbols))

    @functools.cached_property
    def _kernel(self) -> Callable[..., Any]:
        if self._outer.is_Symbol:
            return np.asarray
        if self._outer.is_Number:
            return functools.partial(np.full, (1, 1), float(self._outer))
        return compile(self._outer, self._reads, domain="real").fuse().numpy()

    def __call__(self, scope: Scope) -> Array:
        inputs = (self._parts[each](scope) if each in self._parts else scope.values[each] for each in self._reads)
        return np.asarray(self._kernel(*inputs), float)


def _outermost(expr: sympy.Basic, bound: frozenset[Any] = frozenset()) -> Iterator[Any]:
    """The calls of unknowns and the rules that hold some, other than those inside another."""
    if isinstance(expr, AppliedUndef) or (type(expr) in _RULES and expr.has(AppliedUndef)):
        if variables := bound & expr.free_symbols:
            raise UnsupportedError(
                f"{expr} depends on {min(map(str, variables))}, the variable of a sum or a solver that cannot hold an "
                "unknown function. Write the sum out, or take the function out of the solver"
            )
        yield expr
        return
    for arg in expr.args:
        yield from _outermost(arg, bound | (arg.free_symbols - expr.free_symbols))


def _call(expr: Any) -> Evaluator:
    programs = [None if arg.is_Symbol else Program(arg) for arg in expr.args]

    def evaluate(scope: Scope) -> Array:
        pairs = zip(programs, expr.args, strict=True)
        arguments = scope.calls[expr] = [program(scope) if program else scope.values[arg] for program, arg in pairs]
        return scope.functions[expr.name](arguments)

    return evaluate


def _integral(expr: Any) -> Evaluator:
    """Gauss-Legendre, after a substitution that removes an inverse square root at either end."""
    *inner, (symbol, *ends) = expr.limits
    if len(ends) != 2 or any(end.is_infinite for end in ends):
        raise UnsupportedError(
            f"{expr} holds an unknown function, so it needs two finite limits. End it where the integrand has died out"
        )
    integrand = Program(sympy.Integral(expr.function, *inner) if inner else expr.function)
    limits = list(map(Program, ends))
    points, weights = np.polynomial.legendre.leggauss(_GAUSS_NODES)
    angles = (points + 1) * math.pi / 2

    def evaluate(scope: Scope) -> Array:
        low, high = (limit(scope) for limit in limits)
        values = integrand(scope.where(symbol, low + (high - low) * scope.nodes((1 - np.cos(angles)) / 2)))
        return np.asarray((high - low) * (scope.nodes(weights * np.sin(angles) * math.pi / 4) * values).sum(0))

    return evaluate


def _derivative(expr: Any) -> Evaluator:
    """A central difference. It has the sign of the derivative wherever that keeps one."""
    *others, (symbol, order) = expr.variable_count
    if not symbol.is_Symbol or order not in STEPS:
        raise UnsupportedError(f"{expr} is not a first, second or third derivative by a variable. Write it as one")
    order = int(order)
    inner = Program(sympy.Derivative(expr.expr, *others) if others else expr.expr)
    weights = [(-1) ** (order - k) * math.comb(order, k) for k in range(order + 1)]

    def evaluate(scope: Scope) -> Array:
        step = STEPS[order] * scope.length(symbol)
        values = inner(scope.where(symbol, scope.values[symbol] + step * scope.nodes(np.arange(order + 1) - order / 2)))
        return np.asarray((scope.nodes(weights) * values).sum(0) / step**order)

    return evaluate


def _substitution(expr: Any) -> Evaluator:
    inner, points = Program(expr.expr), list(map(Program, expr.point))

    def evaluate(scope: Scope) -> Array:
        values = {symbol: point(scope) for symbol, point in zip(expr.variables, points, strict=True)}
        return inner(scope._replace(values={**scope.values, **values}))

    return evaluate


def _limit(expr: Any) -> Evaluator:
    """The last two values on the way to the limit that are not NaN, along a new axis. One alone could be chance."""
    function, symbol, point, side = expr.args
    inner = Program(function)

    def evaluate(scope: Scope) -> Array:
        span = max(map(abs, scope.box.get(symbol, (1.0,))))
        if point.is_infinite:
            way = np.multiply(_FAR, math.copysign(span, point))
        else:
            way = float(point) + np.multiply(_NEAR, -span if str(side) == "-" else span)
        values = inner(scope.where(symbol, scope.nodes(way))) + scope.nodes(0 * way)
        return np.take_along_axis(values, np.argsort(~np.isnan(values), axis=0, stable=True)[-2:], axis=0)

    return evaluate


def _root(expr: Any) -> Evaluator:
    """Newton's method, with each step halved while it makes the residual larger."""
    (equation, *others), (symbol, *_), guesses, bracket, _ = expr.args
    if others:
        raise UnsupportedError("a system of implicit equations cannot hold an unknown function. Reduce it to one")
    middle = sum(bracket) / 2 if bracket and all(end.is_finite is not False for end in bracket) else sympy.S.One
    residual, guess, ends = Program(equation), Program(guesses[0] if guesses else middle), list(map(Program, bracket))

    def evaluate(scope: Scope) -> Array:
        low, high = [end(scope) for end in ends] or (-np.inf, np.inf)
        miss = residual(scope.where(symbol, first := guess(scope)))
        root, share, step = first + 0 * miss, np.ones_like(miss), miss
        for _ in range(_NEWTON_STEPS):
            change = 1e-7 * (abs(root) + 1e-3 * abs(first) + (root == 0))
            step = miss * change / (residual(scope.where(symbol, root + change)) - miss)
            if not (abs(step) > 1e-8 * change).any():
                break
            trial = np.clip(root - share * step, low, high)
            is_better = abs(new := residual(scope.where(symbol, trial))) <= abs(miss)
            root, miss = np.where(is_better, trial, root), np.where(is_better, new, miss)
            share = np.where(is_better, 1.0, share / 2)
        # The calls are to be those at the root.
        residual(scope.where(symbol, root))
        return np.where(abs(step) <= 1e-9 * (abs(root) + abs(first)), root, np.nan)

    return evaluate


_RULES: dict[type, Callable[[Any], Evaluator]] = {
    sympy.Integral: _integral,
    sympy.Derivative: _derivative,
    sympy.Subs: _substitution,
    sympy.Limit: _limit,
    ImplicitRoot: _root,
}
