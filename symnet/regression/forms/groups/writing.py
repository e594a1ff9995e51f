"""A model for groups in SymPy, with a symbol for each number that differs by group."""

import itertools
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import sympy

from symnet.regression.constants import recognised
from symnet.regression.expression import to_expression
from symnet.regression.forms.groups.models import GroupedModel, filled
from symnet.regression.forms.reading import Written
from symnet.regression.model import Exact
from symnet.regression.table import Array

# Beyond this, the square of a number, and so its variance, is no float.
_LARGEST = 1e150


class Formulas(NamedTuple):
    """`exprs` and `functions` have a symbol for every number. `values` has the common ones, to be put in their places.

    The `symbols` stand for the model's numbers times `signs`, so that a rate of decay, say, is positive.
    """

    exprs: list[sympy.Expr]
    functions: dict[str, sympy.Lambda]
    symbols: list[sympy.Symbol]
    signs: Array
    values: dict[sympy.Symbol, sympy.Expr]

    def shown(self, expr: Any) -> Any:
        return expr.xreplace(self.values)

    def by_name(self, table: Array) -> dict[str, Any]:
        """From a table (groups, numbers): an array for each number that differs, and one for a common parameter."""
        named = {
            each.name: float(own[0]) if each in self.values else own
            for each, own in zip(self.symbols, table.T, strict=True)
        }
        return {name: named[name] for name in sorted(named) if not name.endswith("()")}


def _names(taken: Collection[str]) -> Iterator[str]:
    names = itertools.chain("abcdghkmnpqrs", (f"a{k}" for k in itertools.count(1)))
    return (name for name in names if name not in taken)


def _marked(value: float, expr: sympy.Expr) -> Exact:
    number = Exact(value)
    number.expr = expr
    return number


def _without_double_fractions(expr: sympy.Expr, variables: Collection[sympy.Symbol]) -> Any:
    """1/(K/x + 1 + x/L) as x/(K + x + x²/L), which is how it is written, and has a value at 0."""

    def cleared(part: Any) -> Any:
        factors = (factor.as_base_exp() for term in part.base.args for factor in sympy.Mul.make_args(term))
        below = [base**-power for base, power in factors if base in variables and power.could_extract_minus_sign()]
        return below[0] / sympy.Add(*(term * below[0] for term in part.base.args)) if len(below) == 1 else part

    return expr.replace(lambda part: part.is_Pow and part.exp == -1 and part.base.is_Add, cleared)


def _with_extrema(expr: sympy.Expr) -> Any:
    """x - Max(0, x - a) as Min(a, x), and x + Max(0, a - x) as Max(a, x)."""

    def joined(part: Any) -> Any:
        for ramp in (each for each in part.atoms(sympy.Max) if len(each.args) == 2 and 0 in each.args):
            for sign, function in ((1, sympy.Max), (-1, sympy.Min)):
                one = part - sign * ramp
                if sign * ramp in part.args and len(sympy.Add.make_args(other := one + sign * sum(ramp.args))) == 1:
                    return function(one, other)
        return part

    return expr.replace(lambda part: part.is_Add, joined)


def is_in_range(model: GroupedModel) -> bool:
    """Whether floats hold the formulas as SymPy writes them, which takes a constant out of an exponential."""
    for group in {int(model.numbers.min(1, initial=0).argmin()), int(model.numbers.max(1, initial=0).argmax())}:
        for body in model.member(group).networks.values():
            signs = body.table.column_signs
            expr = to_expression(body.net, sympy.symbols(f"x:{len(signs)}"), signs, exact=False, numbers={})
            if any(each and not 1 / _LARGEST < abs(each) < _LARGEST for each in expr.atoms(sympy.Float)):
                return False
    return True


def write(written: Written, model: GroupedModel, taken: Collection[str], *, exact: bool) -> Formulas:
    """`taken` are the names of the user's columns."""
    names = _names({*taken, *written.unknowns, *map(str, written.parameters)})
    count = len(model.varies) - len(written.parameters)
    symbols = [*(sympy.Symbol(f"number{k}()") for k in range(count)), *written.parameters]
    positions, bodies = model.template.split(np.arange(len(symbols))), []
    for body, own in zip(model.template.networks.values(), positions, strict=False):
        # The outermost numbers get the first letters.
        for _, k in sorted(zip(body.free, own.tolist(), strict=True), key=lambda pair: -pair[0][0]):
            symbols[k] = sympy.Symbol(next(names)) if model.varies[k] else symbols[k]
    signs = np.where((model.numbers < 0).all(0) & (np.arange(len(symbols)) < count), -1, 1)
    for name, body, own in zip(written.unknowns, model.template.networks.values(), positions, strict=False):
        variables = [sympy.Dummy() for _ in written.arguments(name)]
        net = filled(body.net, [_marked(model.numbers[0, k], int(signs[k]) * symbols[k]) for k in own])
        expr = to_expression(net, variables, body.table.column_signs, exact=exact, numbers={})
        bodies.append(sympy.Lambda(tuple(variables), _with_extrema(_without_double_fractions(expr, variables))))
    functions = {
        name: sympy.Lambda(each.variables, written.written_out(each.expr, bodies))
        for name, each in written.named.items()
    }
    number: Any = recognised if exact else sympy.Float
    values = {symbols[k]: number(float(signs[k] * model.numbers[0, k])) for k in np.flatnonzero(~model.varies)}
    return Formulas([written.written_out(each, bodies) for each in written.exprs], functions, symbols, signs, values)
