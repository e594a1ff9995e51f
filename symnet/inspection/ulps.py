"""How far each function may be off. This is all that the oracle takes from the compiler."""

from functools import cache
from typing import NamedTuple

from symnet.compiler.operators import OPERATORS
from symnet.inspection.functions import Function

# For a function with no row of its own, such as one that turns up only in SymPy's formula for a derivative.
_DEFAULT_ULPS = 4


class Accuracy(NamedTuple):
    """The result is within `ulps` of the exact one for operands of which the `rounded` have moved by as many ulps."""

    ulps: float
    rounded: tuple[int, ...] = ()


@cache
def stated_accuracy(function: Function) -> Accuracy:
    row = next((row for row in OPERATORS.values() if row.sympy is function.template.func), None)
    if row and function.is_complex:
        row = OPERATORS.get(f"complex_{row.name}", row)
    ulps = row.ulps if row else _DEFAULT_ULPS
    # A complex result is measured by its modulus, and each of its parts takes several real operations.
    ulps = 2 * max(ulps, 1) if function.is_complex else ulps
    if not (row and row.rounds_arguments):
        return Accuracy(ulps)
    free = [argument for place, argument in enumerate(function.template.args) if place not in row.fixed_arguments]
    return Accuracy(ulps, tuple(place for place, operand in enumerate(function.operands) if operand in free))
