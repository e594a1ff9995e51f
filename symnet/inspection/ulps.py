"""How many units in the last place each function may be off by."""

from symnet.inspection.functions import Function

_ELEMENTARY_ULPS = 2
_SPECIAL_ULPS = 16


def stated_ulps(function: Function) -> float:
    elementary = type(function.template).__module__.startswith(("sympy.functions.elementary", "sympy.codegen"))
    return (_ELEMENTARY_ULPS if elementary else _SPECIAL_ULPS) * (2 if function.is_complex else 1)
