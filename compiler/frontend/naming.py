"""Names for leaves, their natural order, and short descriptions of subexpressions for messages."""

import re
from typing import Any

import sympy

_LONGEST = 60
_SMALL = 64


def is_variable(expr: Any) -> bool:
    """Whether this is a symbol, a coordinate of `sympy.vector` or a random variable."""
    return isinstance(expr, sympy.Symbol | sympy.Idx) or type(expr).__name__ in ("BaseScalar", "RandomSymbol")


def name_of(leaf: Any) -> str:
    """The name by which an input or a parameter is given."""
    if isinstance(leaf, str):
        return leaf
    if isinstance(leaf, tuple):
        return f"[{', '.join(map(name_of, leaf))}]"
    if isinstance(leaf, sympy.Symbol | sympy.MatrixSymbol | sympy.IndexedBase | sympy.Idx):
        return str(leaf.name)
    return str(leaf)


def natural_order(leaf: Any) -> tuple[Any, ...]:
    """A sort key that puts x2 before x10, and the older of two Dummy symbols of one name first."""
    name = name_of(leaf)
    pieces = re.split(r"([0-9]+)", name)
    pieces[1::2] = [(len(digits.lstrip("0")), digits.lstrip("0")) for digits in pieces[1::2]]
    return pieces, name, getattr(leaf, "dummy_index", -1)


def is_small(expr: Any, most: int = _SMALL) -> bool:
    """Whether a tree has at most `most` nodes, so that SymPy may safely hash, print or rebuild it."""
    waiting = [expr]
    while waiting and len(waiting) <= most:
        waiting += getattr(waiting.pop(), "args", ())
        most -= 1
    return not waiting


def head(expr: Any, depth: int = 2) -> str:
    """The top of an expression, at a cost that does not depend on its size."""
    if isinstance(expr, sympy.Rational) and max(abs(expr.p), expr.q).bit_length() > 4 * _LONGEST:
        return "a long number"
    if isinstance(expr, sympy.MatrixSymbol | sympy.IndexedBase | sympy.Atom | str | float) or is_variable(expr):
        text = name_of(expr)
        return text if len(text) <= _LONGEST else text[:_LONGEST] + "…"
    if expr is None or (isinstance(expr, int) and expr.bit_length() < _LONGEST):
        return str(expr)
    if not hasattr(expr, "args"):
        kind = type(expr).__name__
        return f"{'an' if kind[0] in 'aeiouAEIOU' else 'a'} {kind}"
    func = getattr(expr, "func", type(expr))
    args = getattr(expr, "args", ())
    args = args if isinstance(args, tuple) else ()
    shown = [head(arg, depth - 1) for arg in args[:3]] if depth else []
    if len(shown) < len(args):
        shown.append("…")
    return f"{getattr(func, '__name__', func)}({', '.join(shown)})"
