"""A formula that holds one system of differential equations, taken apart as a reader would write it."""

from typing import Any

import sympy

from symnet.compiler.solvers.ode.expression import ODESolution


def _problem(exprs: list[Any]) -> Any:
    problems = {solution.args[0] for expr in exprs for solution in expr.atoms(ODESolution)}
    return problems.pop() if len(problems) == 1 else None


def rates_of(exprs: list[Any]) -> dict[sympy.Symbol, sympy.Expr]:
    """`{state: derivative}`. It is empty unless the formulas hold exactly one system."""
    if (problem := _problem(exprs)) is None:
        return {}
    named = {variable: sympy.Symbol(variable.name) for variable in problem.bound_symbols}
    return dict(zip(list(named.values())[1:], problem.args[1].xreplace(named), strict=True))


def by_state(expr: Any) -> Any:
    """With a call such as I(t) for each solution, if they are of one system."""
    if (problem := _problem([expr])) is None:
        return expr
    functions = [sympy.Function(state.name) for state in problem.bound_symbols[1:]]
    return expr.xreplace({each: functions[each.args[1]](each.args[2]) for each in expr.atoms(ODESolution)})
