"""From text or SymPy to a module whose parameters are the names that are not columns."""

import contextlib
import functools
import itertools
import sys
import traceback
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import sympy

from symnet.api import compile
from symnet.compiler.frontend.exporter import Values, arrange, export_nodes
from symnet.compiler.frontend.leaves import listing
from symnet.compiler.frontend.naming import name_of
from symnet.compiler.frontend.reading import read_formula
from symnet.compiler.ir.formula import Slot
from symnet.data.columns import Columns
from symnet.data.files.names import near_misses
from symnet.errors import SymnetValueError
from symnet.module import Net


def _leaves(expr: Any, functions: Any) -> tuple[Slot, ...]:
    return read_formula(expr, functions=functions).formula.inputs


def _module(expr: Any, functions: Any, parameters: tuple[tuple[Any, Any], ...], fixed: tuple[str, ...]) -> Net:
    net = compile(expr, parameters=dict(parameters), functions=functions)
    for name in fixed:
        net.params[name].requires_grad_(False)
    return net


# A loop of fits compiles its formula once. Such a module is never changed, nor handed out.
_known_leaves = functools.lru_cache(64, typed=True)(_leaves)
_known_module = functools.lru_cache(64, typed=True)(_module)


def _is_hashable(expr: Any) -> bool:
    with contextlib.suppress(TypeError, RecursionError):
        return hash(expr) is not None
    return False


def leaves_of(expr: Any, functions: Any) -> tuple[Slot, ...]:
    """The slots of all the names in a formula."""
    return (_known_leaves if functions is None and _is_hashable(expr) else _leaves)(expr, functions)


def as_sympy(expr: Any, functions: Any = None) -> Any:
    """Text, a number or a container of those, with SymPy expressions in the same containers."""
    if isinstance(expr, Mapping):
        return {key: as_sympy(part, functions) for key, part in expr.items()}
    if isinstance(expr, list | tuple | sympy.Tuple | sympy.MatrixBase):
        return [as_sympy(part, functions) for part in expr]
    if isinstance(expr, sympy.Expr):
        return expr
    formula = read_formula(expr, functions=functions).formula
    nodes = export_nodes(formula, formula.graph, Values({}, {}))
    return arrange(formula.layout, [nodes[output] for output in formula.graph.outputs])


def choice(exprs: Sequence[Any], selector: str) -> tuple[Any, list[int]]:
    """One expression that is any of `exprs`, by the value of the input `selector`; and that value for each."""
    numbers = {expr: number for number, expr in enumerate(dict.fromkeys(exprs))}
    *others, last = numbers
    symbol = sympy.Symbol(selector, real=True)
    branches = [(expr, sympy.Eq(symbol, numbers[expr], evaluate=False)) for expr in others]
    chosen = sympy.Piecewise(*branches, (last, True), evaluate=False) if others else last
    return chosen, [numbers[expr] for expr in exprs]


def by_names(expr: Any, values: Mapping[str, Any]) -> Any:
    """`expr` with values for the symbols of these names, whatever their assumptions."""
    return expr.xreplace({symbol: values[name_of(symbol)] for symbol in expr.free_symbols if name_of(symbol) in values})


def _is_real_number(value: Any) -> bool:
    return value is None or isinstance(value, int | float | np.integer | np.floating)


def module_for(
    expr: Any,
    columns: Columns,
    used: list[Any],
    start: Mapping[str, Any],
    fixed: Mapping[str, Any],
    functions: Any,
    elsewhere: Collection[str] = (),
) -> tuple[Net, dict[str, Any], bool]:
    """The module; the start by name, with None where it is to be found; and whether other fits share the module.

    `used` are the columns that the fit reads for something other than the formula. `start` and `fixed` may also hold
    the names that stand `elsewhere`, in a formula for the noise.
    """
    slots = {slot.name: slot for slot in leaves_of(expr, functions)}
    start, fixed = (
        {name: value for name, value in given.items() if name in slots or name not in elsewhere}
        for given in (start, fixed)
    )
    is_kept = functions is None and _is_hashable(expr) and all(map(_is_real_number, (*start.values(), *fixed.values())))
    for option, given in (("start", start), ("fixed", fixed)):
        if absent := [name for name in given if name not in slots]:
            raise SymnetValueError(
                f"{option} names {absent[0]!r}, which is not in the formula. Choose from: {listing(list(slots))}"
            )
    others = [name for name in slots if name not in start and name not in fixed]
    missing = [name for name in others if slots[name].leaf not in columns] if columns.named else []
    check_missing(
        [slots[name] for name in missing], columns, [*used, *slots], reads_none=missing == others and len(slots) > 1
    )
    start = {name: value for name, value in start.items() if name not in fixed} | dict.fromkeys(missing)
    if not start and not fixed and not columns.named:
        raise SymnetValueError("the data have no column names. Give them in a dict, or name the parameters in start")
    # An ordinary number: at 1, a power is no power and x - 1 is often 0.
    values = {name: 1.25 if _is_real_number(value) else value for name, value in start.items()} | fixed
    build: Callable[..., Any] = _known_module if is_kept else _module
    net = build(expr, functions, tuple((slots[name].leaf, value) for name, value in values.items()), tuple(fixed))
    return net, start, is_kept


def check_missing(missing: list[Slot], columns: Columns, used: list[Any], *, reads_none: bool) -> None:
    """A name with no column becomes a parameter, which is wrong if it is a column's name misspelt."""
    if not missing:
        return
    names, taken = [slot.name for slot in missing], {name_of(name) for name in used}
    spare = [name for name in columns.names if name not in taken]
    guesses = {name: guess for name in names if (guess := next(iter(near_misses(name, spare)), None))}
    if reads_none and spare:
        hint = "".join(f"Did you mean {guess!r} for {name!r}? " for name, guess in guesses.items())
        raise SymnetValueError(
            f"none of {listing(names)} is a column; the data have {listing(columns.names)}. "
            f"{hint}Name the formula's variable after its column"
        )
    if shaped := [slot.name for slot in missing if slot.shape]:
        raise SymnetValueError(f"{shaped[0]!r} has several entries and is no column. Give it an array in start")
    for name, guess in guesses.items():
        remedy = f"If the column {guess!r} was meant, write that; if not, name it in start"
        warn(f"{name!r} is fitted as a parameter. {remedy}")


def warn(message: str) -> None:
    """A warning that points at the user's call of `fit`."""
    frames = [frame.f_globals.get("__package__") for frame, _ in traceback.walk_stack(sys._getframe())]
    warnings.warn(
        message, stacklevel=1 + len(list(itertools.takewhile(lambda package: package == __package__, frames)))
    )
