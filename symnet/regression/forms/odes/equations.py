"""The differential equations of a form, compiled once, and its rows sorted into experiments on a mesh."""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import sympy
from sympy.core.function import AppliedUndef

from symnet.compiler.operators.interpolation import Interpolant
from symnet.compiler.solvers.ode.expression import ODESolution
from symnet.regression.forms.measurements import Measurements
from symnet.regression.forms.program import Program, Scope
from symnet.regression.forms.reading import Written, calls_in
from symnet.regression.radau import STAGES, Mesh
from symnet.regression.table import Array

# An experiment has at least this many steps, however few its measurements.
_FEWEST_STEPS = 30


class Equations:
    """The one initial value problem of a form. `targets` are the form's formulas in terms of its `states`.

    The rates add a symbol of `shifts` to each call of an unknown, by which they can be differentiated.
    """

    def __init__(self, written: Written) -> None:
        solutions = sympy.Tuple(*written.exprs).atoms(ODESolution)
        problem, _, self.clock = next(iter(solutions)).args
        (self.time, *self.states), self.start, initial = problem.args[0], problem.args[4], problem.args[5]
        rates, _, self.doses = problem.equations
        self.targets = [
            expr.xreplace({each: self.states[each.args[1]] for each in solutions}) for expr in written.exprs
        ]
        self.shifts: dict[Any, sympy.Symbol] = defaultdict(lambda: sympy.Dummy(real=True))
        self.rates = Program(
            sympy.Tuple(*rates).replace(
                lambda part: isinstance(part, AppliedUndef), lambda call: call + self.shifts[call]
            )
        )
        self.jumps = [Program(sympy.Tuple(*values)) for values in (initial, *(dose.amounts for dose in self.doses))]
        self.observed = list(map(Program, self.targets))
        self.conditions = [column for column in written.columns if column in problem.free_symbols]
        self.knots = list(_knots(sympy.Tuple(*rates), self.time, set(self.conditions)))
        self._inside = {
            state: sympy.Tuple(*parts)
            for state, *parts in zip(self.states, rates, initial, *(dose.amounts for dose in self.doses), strict=True)
        }

    def felt(self) -> set[str]:
        """The unknowns on which the targets depend, through any chain of states."""
        read = sympy.Tuple(*self.targets)
        for _ in self.states:
            read = sympy.Tuple(*self.targets, *(parts for state, parts in self._inside.items() if read.has(state)))
        return {call.name for call in calls_in(read)}

    @staticmethod
    def suit(written: Written) -> bool:
        """Whether there is one problem, read at one time, whose states jump only at times that the columns give."""
        solutions = sympy.Tuple(*written.exprs).atoms(ODESolution)
        if not written.has_equations or len({solution.args[::2] for solution in solutions}) != 1:
            return False
        problem, _, clock = next(iter(solutions)).args
        _, events, doses = problem.equations
        times = sympy.Tuple(clock, problem.args[4], *(time for dose in doses for time in dose.times))
        amounts = sympy.Tuple(*(amount for dose in doses for amount in dose.amounts))
        inner = (sympy.Integral, sympy.Derivative, sympy.Sum)
        return (
            not (events or calls_in(times) or amounts.has(*problem.bound_symbols) or problem.has(ODESolution))
            and times.free_symbols.issubset(written.columns)
            and not any(calls_in(part) for part in sympy.Tuple(*written.exprs).atoms(*inner))
        )


def _knots(rates: Any, time: sympy.Symbol, known: set[sympy.Symbol]) -> Iterator[Any]:
    """The times at which a table has a knot or a condition changes, and around those at which a pulse may peak."""
    levels = [(part.lhs - part.rhs, [0.0]) for part in rates.atoms(sympy.core.relational.Relational)]
    levels += [(part.args[0], [0.0]) for part in rates.atoms(sympy.Heaviside, sympy.Abs, sympy.sign)]
    levels += [(part.base, [0.0]) for part in rates.atoms(sympy.Pow)]
    for part in rates.atoms(Interpolant):
        levels += zip(part.args[1:], (np.frombuffer(each).tolist() for each in part.args[0].spline.knots), strict=True)
    for expr, values in levels:
        if expr.has(time) and expr.free_symbols <= known | {time} and not calls_in(expr):
            with contextlib.suppress(sympy.PolynomialError, ValueError):
                slope, offset = sympy.Poly(expr, time).all_coeffs()
                yield from ((value - offset) / slope for value in values)


def _evaluated(exprs: list[Any], columns: Mapping[sympy.Symbol, Array], rows: int) -> Array:
    """(exprs, rows), for expressions of the columns alone."""
    scope = Scope({symbol: column[None] for symbol, column in columns.items()}, {}, {}, {})
    values = (float(expr) if expr.is_number else Program(expr)(scope)[0] for expr in exprs)
    return np.reshape([np.broadcast_to(each, rows) for each in values], (len(exprs), rows))


class Experiments:
    """The rows that agree in all that the equations read are one experiment, and one run of the `mesh`.

    It measures each target in each row. `jumps` has, for each step of no length, its position in `Equations.jumps`.
    """

    def __init__(self, equations: Equations, written: Written, measurements: Measurements) -> None:
        columns = dict(zip(written.columns, measurements.columns, strict=True))
        self.times, starts = _evaluated([equations.clock, equations.start], columns, len(measurements))
        keys = np.array([*(columns[symbol] for symbol in equations.conditions), self.times < starts]).T
        self.keys, self.first_rows, self.runs = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        self.conditions = {symbol: columns[symbol][self.first_rows] for symbol in equations.conditions}
        dose_times = [time for dose in equations.doses for time in dose.times]
        kinds = np.array([1 + k for k, dose in enumerate(equations.doses) for _ in dose.times], int)
        doses, knots = (_evaluated(each, self.conditions, len(self.keys)) for each in (dose_times, equations.knots))
        steps: list[tuple[int, float, float]] = []
        self.jumps: list[int] = []
        measured = np.zeros(len(measurements), int)
        for run, start in enumerate(starts[self.first_rows].tolist()):
            rows = np.flatnonzero(self.runs == run)
            ends = _ends(start, self.times[rows], np.append(doses[:, run], knots[:, run]))
            last_step = {}
            for before, end in itertools.pairwise([start, *ends]):
                given = kinds[doses[:, run] == end].tolist()
                steps += [(run, before, end), *[(run, end, end)] * len(given)]
                self.jumps += [0] * (before == end) + given
                last_step[end] = len(steps) - 1
            measured[rows] = [last_step[time] for time in self.times[rows].tolist()]
        runs, step_starts, step_ends = map(np.array, zip(*steps, strict=True))
        self.mesh = Mesh(runs, step_starts, step_ends, np.tile(measured, len(measurements.targets)))
        self.runs_of_jumps = runs[self.mesh.lengths == 0]

    def interpolated(self, run: int, times: Array, values: Array) -> Array:
        """At the points of one run of the mesh."""
        order = times.argsort(stable=True)
        points = self.mesh.times[self.mesh.runs.repeat(STAGES) == run]
        return np.asarray(np.interp(points, times[order], values[order]))


def _ends(start: float, times: Array, others: Array) -> list[float]:
    """The start, and then the end of each step on the way to the last of the times."""
    last = float(times[abs(times - start).argmax()])
    others = others[(others - start) * (last - others) > 0]
    fixed = sorted({start, *times.tolist(), *others.tolist()}, reverse=last < start)
    parts = ((a, b, math.ceil(_FEWEST_STEPS * (b - a) / (last - start))) for a, b in itertools.pairwise(fixed))
    return [start, *(end for a, b, count in parts for end in np.linspace(a, b, count + 1)[1:].tolist())]
