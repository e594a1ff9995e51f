"""`symnet.implicit`."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import sympy

from symnet.compiler.frontend.naming import head
from symnet.compiler.solvers.implicit import MOST_UNKNOWNS, ImplicitRoot
from symnet.errors import LimitError, SymnetTypeError, SymnetValueError

_LISTS = (list, tuple, sympy.Tuple, sympy.MatrixBase, np.ndarray)


def _expression(value: Any, role: str) -> Any:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return sympy.sympify(value, strict=True)
    if not isinstance(value, sympy.Expr):
        text = " In text, write the whole call: compile('implicit(x - cos(x), x, 1)')" * isinstance(value, str)
        raise SymnetTypeError(f"{role} must be a SymPy expression or a number, not a {type(value).__name__}.{text}")
    return value


def _residuals(relation: Any) -> list[Any]:
    if isinstance(relation, _LISTS):
        return [residual for part in relation for residual in _residuals(part)]
    if isinstance(relation, sympy.Eq):
        difference = relation.lhs - relation.rhs
        return _residuals(difference.as_explicit()) if difference.is_Matrix else [difference]
    if isinstance(relation, bool | sympy.logic.boolalg.Boolean) and not isinstance(relation, sympy.Symbol):
        raise SymnetTypeError(
            f"the relation is {head(relation) if isinstance(relation, sympy.Basic) else relation}, not an equation. "
            "Write sympy.Eq(left, right), or left - right"
        )
    return [_expression(relation, "the relation")]


def implicit(relation: Any, unknown: Any, *, guess: Any = None, bracket: Any = None) -> Any:
    """The value of `unknown` at which `relation` holds, as a SymPy expression in the other symbols.

    Args:
        relation: An `Eq`, or an expression that is to be 0. A list of them is a system.
        unknown: A symbol. A list of them gives a tuple of expressions.
        guess: Where the search starts, by default at 1: an expression, or for a system a list or dict of them.
        bracket: `(low, high)`, between which one equation changes sign. They may be expressions, or infinite.

    >>> import symnet, sympy
    >>> E, e, M = sympy.symbols("E e M")
    >>> anomaly = symnet.implicit(sympy.Eq(M, E - e * sympy.sin(E)), E, guess=M)
    >>> round(symnet.compile(anomaly)(e=0.5, M=1).item(), 12)
    1.498701133518
    """
    is_system = isinstance(unknown, _LISTS)
    residuals, unknowns = _residuals(relation), list(unknown) if is_system else [unknown]
    if strangers := [symbol for symbol in unknowns if not isinstance(symbol, sympy.Symbol)]:
        raise SymnetTypeError(f"an unknown must be a SymPy symbol, not {head(strangers[0])}")
    if len(set(unknowns)) != len(residuals) or len(unknowns) != len(residuals) or not unknowns:
        raise SymnetValueError(
            f"there are {len(residuals)} equations for the unknowns {unknowns}. Give one for each, and list each once"
        )
    if len(unknowns) > MOST_UNKNOWNS:
        raise LimitError(f"a system of {len(unknowns)} unknowns is past the limit of {MOST_UNKNOWNS}. Eliminate some")
    free = sympy.Tuple(*residuals).free_symbols
    if missing := [symbol for symbol in unknowns if symbol not in free]:
        raise SymnetValueError(f"the unknown {missing[0]} is not in the equations. Check its name and its assumptions")
    if isinstance(guess, Mapping):
        guess = [guess[symbol] for symbol in unknowns if symbol in guess]
    guesses = [] if guess is None else list(guess) if isinstance(guess, _LISTS) else [guess] * len(unknowns)
    if guess is not None and len(guesses) != len(unknowns):
        raise SymnetValueError(f"there are {len(guesses)} guesses for the unknowns {unknowns}. Give one for each")
    if bracket is not None and (len(unknowns) > 1 or not isinstance(bracket, _LISTS) or len(bracket) != 2):
        raise SymnetValueError("a bracket is a pair, (low, high), for a single unknown. For a system, give guess=")
    guesses = [_expression(value, "a guess") for value in guesses]
    ends = [_expression(value, "an end of the bracket") for value in (() if bracket is None else bracket)]
    parts = [sympy.Tuple(*part) for part in (residuals, unknowns, guesses, ends)]
    roots = tuple(ImplicitRoot(*parts, sympy.Integer(number)) for number in range(len(unknowns)))
    return roots if is_system else roots[0]
