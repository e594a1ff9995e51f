"""A formula that holds one system of differential equations, as a reader would write it and draw it."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import sympy

from symnet.compiler.solvers.ode.expression import ODESolution
from symnet.regression.standard_errors import Rows
from symnet.regression.table import Array
from symnet.reporting.figures import Panel, Series

_MOST_EXPERIMENTS = 12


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


def time_course(
    expr: Any, name: str, read: list[sympy.Symbol], rows: Rows, values: Callable[[Array], Array]
) -> Panel | None:
    """The data and the solution of each experiment. `rows` and `values` have a column for each symbol that is `read`.

    None unless one column is the time, and the others make a few experiments.
    """
    clocks = {symbol for solution in expr.atoms(ODESolution) for symbol in solution.args[2].free_symbols}
    if len(clocks) != 1 or (clock := clocks.pop()) not in read:
        return None
    shown, place = np.flatnonzero(np.isfinite(rows.residuals)), read.index(clock)
    others = [symbol for symbol in read if symbol != clock]
    keys, runs = np.unique(np.delete(rows.columns[:, shown], place, axis=0).T, axis=0, return_inverse=True)
    if len(keys) > _MOST_EXPERIMENTS:
        return None

    def curve(key: Array, times: Array) -> list[Array]:
        return [values(np.insert(np.outer(key, np.ones(len(times))), place, times, axis=0))]

    series = []
    for run, key in enumerate(keys):
        own, varies = shown[runs == run], np.ptp(keys, axis=0) > 0
        label = ", ".join(
            f"{symbol} = {value:.3g}" for symbol, value, differs in zip(others, key, varies, strict=True) if differs
        )
        target, times = rows.target[own], rows.columns[place, own]
        series.append(
            Series(target, target - rows.residuals[own], times, functools.partial(curve, key), label=label or None)
        )
    return Panel(series, str(clock), name, residuals=False)
