"""How many units in the last place each function may be off by. This is all that the oracle takes from the compiler."""

from functools import cache

from symnet.compiler.operators import OPERATORS
from symnet.inspection.functions import Function

# For a function with no row of its own, such as one that turns up only in SymPy's formula for a derivative.
_DEFAULT_ULPS = 4


@cache
def stated_ulps(function: Function) -> float:
    stated = (row.ulps for row in OPERATORS.values() if row.sympy is function.template.func)
    ulps = max(stated, default=_DEFAULT_ULPS)
    # A complex result is measured by its modulus, and each of its parts takes several real operations.
    return 2 * max(ulps, 1) if function.is_complex else ulps
