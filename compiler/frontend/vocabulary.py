"""The function names that text may use."""

import functools

import sympy

from symnet.compiler.frontend.supplied import SuppliedFunctions
from symnet.compiler.frontend.text import Callee
from symnet.compiler.operators import OPERATORS


@functools.cache
def _built_in() -> dict[str, Callee]:
    names = {}
    for operator in OPERATORS.values():
        if operator.sympy is not None:
            most = None if operator.chains else operator.arity + (operator.name == "log")
            callee = Callee(operator.sympy, operator.arity - len(operator.defaults), most)
            names.update(dict.fromkeys((operator.sympy.__name__, *operator.aliases), callee))
    return names | {
        "sqrt": Callee(sympy.sqrt, 1, 1),
        "cbrt": Callee(sympy.cbrt, 1, 1),
        "root": Callee(sympy.root, 2, 2),
        "real_root": Callee(sympy.real_root, 2, 2),
        "pow": Callee(sympy.Pow, 2, 2),
        "Piecewise": Callee(sympy.Piecewise, 1, None),
    }


def callees(functions: SuppliedFunctions) -> dict[str, Callee]:
    """The built-in names, and the user's, which win."""
    return _built_in() | {name: Callee(name, 1, None) for name in functions.by_name}
