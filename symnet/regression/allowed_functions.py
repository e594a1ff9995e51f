"""Reads `functions=`: the built-in functions that the search may use, and the user's own operators."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import sympy
from sympy.core.function import UndefinedFunction

from symnet.compiler.frontend.naming import head, name_of
from symnet.errors import SymnetError, SymnetTypeError, SymnetValueError
from symnet.regression.model import DEFAULT_FUNCTIONS
from symnet.regression.operators import Operator, operator_of

_ALWAYS = frozenset(("+", "-", "*", "/", "^", "**", "sqrt", "square", "cube", "pow", "inv", "abs"))
_THRESHOLDS = {"max": "ramp", "min": "ramp", "piecewise": "step"}
_BUILT_IN = (*DEFAULT_FUNCTIONS, *_THRESHOLDS)
# Each argument is one of the dozen nodes that a network may have.
_MOST_ARGUMENTS = 5
_EXAMPLE = "sympy.Lambda(x, sympy.besselj(0, x))"


def read_functions(given: Any) -> tuple[frozenset[str], frozenset[str]]:
    """The smooth built-in functions together with the operators, and the thresholds.

    A list names all that is allowed. A dict adds operators to the built-in functions, as it does in `compile`.
    """
    if given is None or isinstance(given, Mapping):
        given = [*_BUILT_IN, given or {}]
    is_list = isinstance(given, Iterable) and not isinstance(given, str | sympy.Basic)
    names, unnamed = set(), []
    named: dict[str, Any] = {}
    for each in given if is_list else [given]:
        if isinstance(each, Mapping):
            for key, definition in each.items():
                if named.setdefault(name := getattr(key, "__name__", None) or name_of(key), definition) != definition:
                    raise SymnetValueError(f"functions has two operators called {head(name)}. Rename one")
        elif (name := _name(each)) in (*_BUILT_IN, *_ALWAYS):
            names.add(name)
        elif isinstance(each, str):
            raise SymnetValueError(
                f"discover has no function {name[:40]!r}. Choose from {', '.join(_BUILT_IN)}, or give your own as a "
                f"SymPy function or Lambda, such as {_EXAMPLE}"
            )
        elif each not in unnamed:
            unnamed.append(each)
    invented = (name for number in itertools.count(1) if (name := f"op{number}") not in named)
    # In a dict, a built-in function may stand under its own name.
    names |= {name for name in _BUILT_IN if name in named and _name(named[name]) == name and named.pop(name)}
    operators = [_operator(name, each, f"the operator {name[:40]!r}") for name, each in named.items()]
    operators += [_operator(next(invented), each, f"the operator {_shown(each)}") for each in unnamed]
    thresholds = frozenset(_THRESHOLDS[name] for name in names & _THRESHOLDS.keys())
    return frozenset([*names.intersection(DEFAULT_FUNCTIONS), *operators]), thresholds


def _name(given: Any) -> str:
    return str(getattr(given, "__name__", given)).lower().replace("arc", "a")


def _shown(given: Any) -> str:
    return str(getattr(given, "__name__", given))[:80]


def _as_lambda(given: Any, what: str) -> sympy.Lambda:
    """A SymPy function stands for its call with the fewest arguments that it takes."""
    if isinstance(given, sympy.Lambda):
        return given
    if isinstance(given, UndefinedFunction):
        raise SymnetValueError(f"{what} has no definition. Give one as a Lambda, such as {_EXAMPLE}")
    if isinstance(given, sympy.FunctionClass) and given.nargs.is_FiniteSet:
        arguments = sympy.symbols(f"x:{min(given.nargs)}", real=True)
        try:
            return sympy.Lambda(arguments, given(*arguments))
        except (TypeError, ValueError) as error:
            raise SymnetTypeError(f"{what} is no function of numbers. Give a Lambda, such as {_EXAMPLE}") from error
    if given in (sympy.sqrt, sympy.cbrt):
        return sympy.Lambda(x := sympy.Symbol("x", real=True), given(x))
    cause = (
        "does not say what its arguments are" if isinstance(given, sympy.Basic) else "cannot be written as a formula"
    )
    raise SymnetTypeError(f"{what} {cause}. Give it as a SymPy Lambda, such as {_EXAMPLE}")


def _operator(name: str, given: Any, what: str) -> Operator:
    if not name.isidentifier():
        raise SymnetValueError(f"{what} needs a name that a formula can call: letters, digits and underscores")
    if name.lower() in (*_BUILT_IN, *_ALWAYS):
        raise SymnetValueError(f"{what} has the name of a function that the search has already. Rename it")
    definition = _as_lambda(given, what)
    arguments, body = definition.variables, definition.expr
    if not 0 < len(arguments) <= _MOST_ARGUMENTS or tuple(definition.signature) != tuple(arguments):
        raise SymnetValueError(f"{what} must have from 1 to {_MOST_ARGUMENTS} arguments, each a plain symbol")
    if not isinstance(body, sympy.Expr) or body.is_Matrix:
        raise SymnetTypeError(f"{what} must give one number. Write a condition as Piecewise((1, condition), (0, True))")
    if others := sorted(map(str, definition.free_symbols)):
        raise SymnetValueError(
            f"{what} reads {others[0]!r}, which is not one of its arguments. Put a number there, or make it an "
            "argument, for which the search then finds a number or a column"
        )
    if unused := [argument for argument in arguments if argument not in body.free_symbols]:
        raise SymnetValueError(f"{what} does not depend on its argument {unused[0]}. Leave that argument out")
    try:
        operator = operator_of(name, _with_private_variables(definition))
        is_real = operator.domain.size > 0
    except SymnetError as error:
        raise SymnetValueError(f"{what} cannot be compiled: {error}") from error
    if not is_real:
        raise SymnetValueError(
            f"{what} is complex, infinite or NaN at every point that was tried. It must have real values: take "
            "sympy.re or sympy.Abs of a complex one"
        )
    return operator


def _with_private_variables(definition: sympy.Lambda) -> sympy.Lambda:
    """A variable of integration or summation is renamed, or it would capture a column that has its name."""
    body = definition.expr.as_dummy()
    bound = sorted(body.atoms(sympy.Symbol) - body.free_symbols, key=str)
    renamed = {symbol: sympy.Symbol(f"_s{k}", **symbol.assumptions0) for k, symbol in enumerate(bound)}
    return sympy.Lambda(definition.variables, body.xreplace(renamed)) if bound else definition
