"""A seeded generator of faults in a SymPy formula. It works on SymPy's tree, not on repair's graph."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import sympy as sp

KINDS = ("exponent", "sign", "factor")
Path = tuple[int, ...]


def _places(expr: Any, path: Path = (), parent: Any = None) -> Iterator[tuple[Path, Any, Any]]:
    """Each subexpression with its path and its parent, but for numbers that are exponents."""
    yield path, expr, parent
    for position, arg in enumerate(expr.args):
        if not (expr.is_Pow and position == 1 and arg.is_number):
            yield from _places(arg, (*path, position), expr)


def _replaced(expr: Any, path: Path, new: Any) -> Any:
    if not path:
        return new
    return expr.func(*(_replaced(arg, path[1:], new) if i == path[0] else arg for i, arg in enumerate(expr.args)))


def _can_hold(kind: str, node: Any, parent: Any) -> bool:
    is_base = parent is not None and parent.is_Pow and parent.exp.is_number
    if kind == "exponent":
        # A written power, or the implicit 1 of a variable, a function or a bracket in a product.
        is_bracket = node.is_Add and parent is not None and parent.is_Mul
        return not node.is_number and (
            node.is_Pow or (not is_base and (node.is_Symbol or node.is_Function or is_bracket))
        )
    # A term, a function's argument, or the whole formula.
    return (
        parent is None or parent.is_Add or parent.is_Function or (is_base and kind == "factor" and not node.is_number)
    )


def plant(expr: Any, kind: str, random: np.random.Generator) -> Any:
    """`expr` with one fault of this kind, in a place drawn evenly from all that can hold it.

    An exponent moves by up to 2: half the time by a multiple of 1/2, which may make it 0, and otherwise by any amount
    from 0.1. A factor is 1.1 to 10 times too large or too small. SymPy may cancel a fault, as in cos(-x).
    """
    places = [(path, node) for path, node, parent in _places(expr) if _can_hold(kind, node, parent)]
    path, node = places[random.integers(len(places))]
    direction = int(random.choice([-1, 1]))
    if kind == "sign":
        return _replaced(expr, path, -node)
    if kind == "factor":
        return _replaced(expr, path, node * sp.Float(np.exp(direction * random.uniform(np.log(1.1), np.log(10)))))
    base, exponent = node.args if node.is_Pow else (node, 1)
    shift = sp.Rational(int(random.integers(1, 5)), 2) if random.random() < 0.5 else sp.Float(random.uniform(0.1, 2))
    return _replaced(expr, path, base ** (exponent + direction * shift))
