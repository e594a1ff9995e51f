"""Random values for a form's parameters, of the sizes that the form itself suggests.

The terms of a sum are of one size, and the argument of a function such as exp is near 1. That holds in any physical
units.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import sympy
from sympy.core.function import AppliedUndef


class _Row:
    """The values of the columns in one row, and of the parameters that have been given one so far."""

    def __init__(self, known: Mapping[sympy.Symbol, float], spare: Mapping[sympy.Symbol, float]) -> None:
        self.values, self.spare = dict(known), dict(spare)

    def of(self, expr: sympy.Expr) -> float:
        """NaN for what holds an unknown, or is more than arithmetic."""
        is_plain = all(
            part.is_Atom or part.is_Add or part.is_Mul or part.is_Pow for part in sympy.preorder_traversal(expr)
        )
        value = (
            expr.xreplace({each: sympy.Float(self.values.get(each, math.nan)) for each in expr.free_symbols})
            if is_plain
            else expr
        )
        return float(value) if value.is_Number else math.nan

    def aim(self, expr: sympy.Expr, goal: float, generator: np.random.Generator) -> None:
        """Set the parameters of a product that have no value yet, so that it comes to the goal but for its sign."""
        unset = [each for each in self.spare if each in expr.free_symbols and each not in self.values]
        if not unset or not 0 < abs(goal) < math.inf:
            return
        self.values |= {each: self.spare[each] for each in unset}
        chosen = unset[generator.integers(len(unset))]
        before, self.values[chosen] = self.of(expr), 2 * self.spare[chosen]
        power = np.log2(abs(np.divide(self.of(expr), before)))
        value = self.spare[chosen] * abs(np.divide(goal, before)) ** (1 / power)
        self.values[chosen] = float(value) if abs(power) > 0.1 and 0 < abs(value) < math.inf else self.spare[chosen]


def _takes_a_pure_number(expr: sympy.Basic) -> bool:
    """As its last argument. For a power, that is the exponent."""
    is_known = expr.is_Pow or (expr.is_Function and not isinstance(expr, AppliedUndef))
    return bool(is_known and isinstance(expr.args[-1], sympy.Expr))


def suggested(
    exprs: tuple[sympy.Expr, ...],
    rows: Sequence[Mapping[sympy.Symbol, float]],
    spare: Mapping[sympy.Symbol, float],
    generator: np.random.Generator,
) -> list[float]:
    """Two `rows` have their columns and the user's starts. A parameter that nothing suggests keeps its `spare` value.

    Sums are balanced in the second row, so that they do not cancel in the first.
    """
    row, other = (_Row(known, spare) for known in rows)
    for part in (part for expr in exprs for part in sympy.postorder_traversal(expr)):
        other.values |= {symbol: value for symbol, value in row.values.items() if symbol in spare}
        if part.is_Add:
            # With the factor 1, a parameter that is subtracted from a column becomes a position within its range.
            goal = np.nansum([other.of(term) for term in part.args])
            for term in part.args:
                row.aim(term, goal * math.exp(generator.normal() * (generator.random() < 0.4)), generator)
        elif _takes_a_pure_number(part):
            row.aim(part.args[-1], math.exp(generator.normal(1.0 if part.args[-1].args else 0.0, 1.2)), generator)
    return [row.values.get(symbol, value) for symbol, value in spare.items()]
