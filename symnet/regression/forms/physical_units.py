"""Physical units in a form: an unknown becomes a product that has its unit, times a function of pure numbers."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import sympy
from sympy.core.function import AppliedUndef

from symnet.errors import SymnetValueError, UnsupportedError
from symnet.regression.dimensions import dimension_matrix, groups_for
from symnet.regression.forms.bodies import table_of
from symnet.regression.forms.program import Program, Scope
from symnet.regression.forms.reading import Written, calls_in, with_functions
from symnet.regression.model import Factors
from symnet.regression.table import Array


class _Dimensions:
    """The exponent of one base dimension in each part of a formula, in terms of those of the names.

    `equations` are what must be 0 for the formula to be dimensionally correct.
    """

    def __init__(self) -> None:
        self.names: dict[Any, sympy.Dummy] = defaultdict(sympy.Dummy)
        self.equations: list[sympy.Expr] = []

    def common(self, exprs: Any) -> Any:
        found = [self.of(expr) for expr in exprs if expr != 0]
        self.equations += [first - second for first, second in itertools.pairwise(found)]
        return found[0] if found else sympy.S.Zero

    def of(self, expr: Any) -> Any:
        if expr.is_Symbol:
            return self.names[expr.name]
        if isinstance(expr, AppliedUndef):
            self.equations += [self.of(arg) - self.names[expr.name, k] for k, arg in enumerate(expr.args) if arg != 0]
            return self.names[expr.name]
        if not expr.free_symbols:
            return sympy.S.Zero
        if expr.is_Mul:
            return sum(map(self.of, expr.args))
        if expr.is_Pow and expr.exp.is_number:
            return self.of(expr.base) * sympy.nsimplify(expr.exp)
        if isinstance(expr, sympy.Piecewise):
            for relation in expr.atoms(sympy.Rel):
                self.common(relation.args)
            return self.common(piece.expr for piece in expr.args)
        if isinstance(expr, sympy.Add | sympy.Abs | sympy.Max | sympy.Min):
            return self.common(expr.args)
        if isinstance(expr, sympy.Derivative):
            return self.of(expr.expr) - sum(map(self.of, expr.variables))
        if isinstance(expr, sympy.Integral):
            return self.of(expr.function) + sum(map(self.common, expr.limits))
        if not (expr.is_Function or expr.is_Pow):
            raise UnsupportedError(f"physical units cannot be followed through {type(expr).__name__}. Leave units out")
        self.common([sympy.S.One, *expr.args])
        return sympy.S.Zero


def _exponents(written: Written, units: Mapping[str, Any], targets: Sequence[str]) -> dict[Any, list[Any]]:
    """For each unknown, and each of its arguments by position, the exponent of every base dimension."""
    dimensions = _Dimensions()
    for target, expr in zip(targets, written.exprs, strict=True):
        dimensions.common([sympy.Symbol(target), expr])
    given = [*map(str, written.columns), *targets]
    given += [name for name in (*written.unknowns, *map(str, written.parameters)) if name in units]
    found = defaultdict(list)
    for row in dimension_matrix(units, given).tolist():
        known = [dimensions.names[name] - exponent for name, exponent in zip(given, row, strict=True)]
        solutions = sympy.linsolve([*dimensions.equations, *known], list(dimensions.names.values()))
        if not solutions:
            raise SymnetValueError("the form cannot be dimensionally correct with these units. Correct one of the two")
        for key, exponent in zip(dimensions.names, solutions.args[0], strict=True):
            found[key].append(exponent)
    return found


def with_units(written: Written, units: Mapping[str, Any], targets: Sequence[str], columns: Array) -> Written:
    """A parameter or an unknown that `units` leaves out takes the unit that the form gives it."""
    exponents, unknowns = _exponents(written, units, targets), {}
    # Only the signs and the zeros of the arguments matter here.
    values = defaultdict(lambda: np.ones((1, 1)), zip(written.columns, columns[:, None], strict=True))
    scope = Scope(values, defaultdict(lambda: lambda _: np.ones((1, 1))), {}, {})
    for name, unknown in written.unknowns.items():
        variables = unknown.variables
        matrix = sympy.Matrix([*(exponents[name, k] for k in range(len(variables))), exponents[name]]).T
        if matrix.free_symbols:
            raise SymnetValueError(
                f"the form does not settle the physical unit of {name} or of its arguments. In units, give that of "
                f"{name} and of the parameters in its arguments"
            )
        calls = (call for call in calls_in(*written.exprs) if call.name == name)
        arguments = np.hstack([[Program(arg)(scope)[0] + 0 * columns[0] for arg in call.args] for call in calls])
        groups = groups_for(matrix, name.removesuffix("()"), table_of(arguments))

        def product(factors: Factors, variables: Any = variables) -> sympy.Expr:
            return sympy.Mul(*(variables[factor.base] ** sympy.nsimplify(factor.power) for factor in factors))

        rest = sympy.Function(name)(*map(product, groups.dimensionless or [()]))
        unknowns[name] = sympy.Lambda(variables, product(groups.scale) * rest)
    return written._replace(exprs=tuple(with_functions(expr, unknowns) for expr in written.exprs), unknowns=unknowns)
