"""A state at a time as a SymPy expression, and as a solver's node."""

import functools
from collections.abc import Sequence
from typing import Any

import sympy
from sympy import Tuple

from ...frontend.binding import import_body
from ...frontend.importer import Importer, Scope, Steps, handles, import_numbers
from ...ir.body import Problem
from ...ir.graph import Node
from ..problem import define_solver, pose
from .guards import system_of
from .integration import FAILURES, integrate
from .sensitivity import tangents
from .system import Dose, Equations, Event, Settings


def _as_sympy(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return Tuple(*map(_as_sympy, value))
    return sympy.Integer(value) if isinstance(value, int) else sympy.Float(value) if isinstance(value, float) else value


def _as_plain(value: Any) -> Any:
    return (
        tuple(map(_as_plain, value)) if isinstance(value, Tuple) else int(value) if value.is_Integer else float(value)
    )


# A formula holds the whole problem once for each state that it reads.
@functools.lru_cache(64)
def _free_symbols(problem: Any) -> frozenset[Any]:
    inside, outside = Tuple(*problem.args[1:4]), Tuple(*problem.args[4:6])
    return frozenset((inside.free_symbols - set(problem.args[0])) | outside.free_symbols)


class InitialValueProblem(sympy.Basic):  # type: ignore[misc, unused-ignore]
    """`InitialValueProblem(variables, rhs, events, doses, start, initial, settings)`. Time is the first variable."""

    @staticmethod
    def of(
        variables: Sequence[Any], equations: Equations, start: Any, initial: Sequence[Any], settings: Settings
    ) -> Any:
        return InitialValueProblem(*_as_sympy((variables, *equations, start, initial, settings)))

    @property
    def equations(self) -> Equations:
        _, rhs, events, doses = self.args[:4]
        return Equations(
            rhs.args,
            [Event(int(kind), gap, after.args) for kind, gap, after in events],
            [Dose(times.args, amounts.args) for times, amounts in doses],
        )

    @property
    def settings(self) -> Settings:
        return Settings(*_as_plain(self.args[6]))

    @property
    def bound_symbols(self) -> list[Any]:
        return list(self.args[0])

    @property
    def free_symbols(self) -> set[Any]:
        return set(_free_symbols(self))

    def _eval_subs(self, old: Any, new: Any) -> Any:
        """Neither the variables nor the counts and settings are the user's to replace."""
        variables, _, _, _, start, initial, _ = self.args
        equations = self.equations
        if old.free_symbols.isdisjoint(variables):
            renamed = {
                variable: sympy.Dummy(variable.name, real=True) for variable in new.free_symbols & set(variables)
            }
            changed = (entry.xreplace(renamed)._subs(old, new) for entry in equations.flat())
            variables, equations = variables.xreplace(renamed), Equations.of(equations.layout(), changed)
        return self.of(variables.args, equations, start._subs(old, new), initial._subs(old, new).args, self.settings)


class ODESolution(sympy.Expr):  # type: ignore[misc, unused-ignore]
    """`ODESolution(problem, number, time)`: one of a problem's states."""

    is_commutative = is_real = True

    @property
    def is_number(self) -> bool:
        # SymPy would try to compare it, and cannot evaluate it.
        return False

    def _eval_subs(self, old: Any, new: Any) -> Any:
        problem, number, time = self.args
        return self.func(problem._subs(old, new), number, time._subs(old, new))

    def _eval_derivative(self, symbol: Any) -> None:
        """It stays a Derivative, which the compiler takes."""

    def _as_call(self) -> Any:
        problem, number, time = self.args
        variables, rhs, events, doses, start, initial, _ = problem.args
        named = {variable: sympy.Symbol(variable.name) for variable in variables}
        clock, *states = named.values()
        functions = [sympy.Function(state.name) for state in states]
        sides = [sympy.Symbol(f"{state.name}'") for state in states], [function(start) for function in functions]
        equal = functools.partial(sympy.Eq, evaluate=False)
        parts = [Tuple(*map(equal, *pair)) for pair in zip(sides, (rhs.xreplace(named), initial), strict=True)]
        for name, entries in (("events", events), ("doses", doses)):
            parts += [sympy.Function(name)(*entries.xreplace(named))] if entries else []
        return sympy.Function("ode")(functions[number](time), *parts, *[clock] * (time != clock))

    def _sympystr(self, printer: Any) -> Any:
        return printer._print(self._as_call())

    _latex = _pretty = _sympystr


def _build(node: Node) -> list[Node]:
    states, status, _ = integrate(system_of(node))
    return [*states[: node.attr.results - 1], status]


def _meaning(problem: Problem, operands: Sequence[Any], variables: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
    (layout, settings), (end, start, *initial) = problem.options, operands
    posed = InitialValueProblem.of(variables, Equations.of(layout, outputs), start, initial, Settings(*settings))
    return [ODESolution(posed, sympy.Integer(number), end) for number in range(len(initial))]


define_solver(
    "ode", build=_build, tangents=tangents, meaning=_meaning, failures=FAILURES, runs_long=True, needs_doubles=True
)


@handles(InitialValueProblem)
def _problem(importer: Importer, expr: Any, scope: Scope) -> Steps[Any]:
    """All but the time, so that it is imported once for all the states."""
    given = yield from import_numbers((expr.args[4], *expr.args[5]), scope, expr)
    return given, *(yield from import_body(importer, expr.equations.flat(), expr.bound_symbols, scope, expr)), {}


@handles(ODESolution)
def _solution(importer: Importer, expr: Any, scope: Scope) -> Steps[Node]:
    problem, number, time = expr.args
    given, bound, outputs, solved = yield problem, scope
    (end,) = yield from import_numbers([time], scope, expr)
    if end not in solved:
        options = problem.equations.layout(), tuple(problem.settings)
        solved[end] = pose(
            "ode", (end, *given), bound, outputs, problem.bound_symbols, values=len(given) - 1, options=options
        )
    state: Node = solved[end][int(number)]
    return state
