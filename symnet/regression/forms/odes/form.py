"""Any form that holds differential equations. Each candidate is solved by `symnet.ode`'s own solver, which is slow."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import sympy

from symnet.compiler.solvers.ode.expression import ODESolution
from symnet.errors import UnsupportedError
from symnet.regression.forms.bodies import Model, values_at
from symnet.regression.forms.form import Demand, Fitted, Form, Penalty
from symnet.regression.forms.measurements import Measurements, Noises
from symnet.regression.forms.odes.solver import Solver, written_out
from symnet.regression.forms.reading import Written, calls_in, with_functions
from symnet.regression.table import Array

# Data that a solver made are no better than this, so a formula that misses by less counts as exact.
SOLVER_PRECISION = 1e-6
# In evaluations of the search: what it takes to prepare the solver for a new structure, and one of its steps.
_WORK_OF_A_SOLVER, _WORK_OF_A_STEP = 1000, 0.002
# Two unknowns differ if they are this share of their size apart at this share of the points.
_APART = 0.05
_CELLS = 150


def _refuse(_: Any) -> NoReturn:
    raise UnsupportedError(
        "a constraint cannot read a target that solves differential equations. Constrain the unknown, as in 'f >= 0'"
    )


def _evenly(arguments: Array) -> Array:
    """One point from each cell of a grid. A solution that comes to rest would otherwise put most in one place."""
    if not np.isfinite(arguments).all():
        return arguments
    sizes = np.ptp(arguments, axis=1, keepdims=True) + 1e-300
    # The cells are finer near 0, since a decay may span decades.
    places = arguments / sizes + np.arcsinh(1e3 * arguments / sizes) / 20
    firsts = np.unique(np.floor(_CELLS * places).T, axis=0, return_index=True)[1]
    chosen = np.union1d(firsts, [*arguments.argmin(1), *arguments.argmax(1)])
    return np.asarray(arguments[:, np.resize(chosen, max(len(chosen), _CELLS))])


def _calls_at_rows(exprs: Sequence[Any], known: set[sympy.Symbol]) -> Iterator[Any]:
    """The calls of unknowns. One in the equations is taken at the states and the time at which a row reads them."""
    yield from (call for call in calls_in(*exprs) if call.free_symbols <= known)
    for problem, time in sympy.ordered({each.args[::2] for each in sympy.Tuple(*exprs).atoms(ODESolution)}):
        if problem.free_symbols | time.free_symbols <= known:
            clock, *states = problem.bound_symbols
            there = {state: ODESolution(problem, sympy.Integer(k), time) for k, state in enumerate(states)} | {
                clock: time
            }
            for part in problem.equations.flat():
                inner = [call for call in calls_in(part) if not call.free_symbols <= known]
                yield from (call.xreplace(there) for call in inner if call.free_symbols <= {*known, *there})


class OdeForm(Form):
    """A solver is prepared for each structure of the bodies, and takes their numbers as inputs."""

    draws, patience = (6, 6), 10_000

    def __init__(self, written: Written, measurements: Measurements) -> None:
        super().__init__(written._replace(exprs=()), measurements)
        self.written, self.programs = written, [_refuse] * len(written.exprs)  # type: ignore[list-item]
        self._solvers: dict[tuple[Any, ...], Solver] = {}

    @functools.cached_property
    def _calls(self) -> list[Any]:
        written = self.written
        return list(dict.fromkeys(_calls_at_rows(written.exprs, {*written.columns, *written.parameters})))

    def _solve(self, model: Model, numbers: Array) -> Array:
        """(batch, outputs, rows): the targets, and then the arguments of each call. `numbers` are as for `scope`."""
        *parts, parameters = model.split(np.moveaxis(np.atleast_3d(numbers), 1, 0))
        written = self.written
        inputs = dict(zip(written.columns, self.measurements.columns[:, None], strict=True))
        inputs |= dict(zip(written.parameters, parameters, strict=True))

        def slot(value: Any) -> sympy.Symbol:
            inputs[symbol := _symbol(f"number{len(inputs)}")] = np.zeros((len(numbers), 1)) + value
            return symbol

        functions = {}
        for name, body, part in zip(self.names, model.bodies, parts, strict=True):
            variables = tuple(_symbol(f"argument{k}") for k in range(len(written.arguments(name))))
            functions[name] = sympy.Lambda(variables, written_out(body, variables, part, slot))
        if (key := (len(inputs), *functions.values())) not in self._solvers:
            outputs = [*written.exprs, *(argument for call in self._calls for argument in call.args)]
            exprs = [with_functions(expr, functions) for expr in outputs]
            self._solvers[key] = Solver(exprs, list(inputs), for_search=True)
        return self._solvers[key](list(inputs.values()))

    def predict(self, model: Model, numbers: Array | None = None) -> Array:
        if numbers is not None and not len(numbers):
            return np.empty((0, *self.measurements.values.shape))
        return self._solve(model, model.numbers[None] if numbers is None else numbers)[:, : len(self.written.exprs)]

    def arguments(self, model: Model) -> list[Array]:
        outputs = iter(self._solve(model, model.numbers[None])[0, len(self.written.exprs) :])
        points = [(call.name, [next(outputs) for _ in call.args]) for call in self._calls]
        return self._spread(points)

    def _spread(self, calls: Sequence[tuple[str, Any]]) -> list[Array]:
        """For each unknown, from the name and the arguments of each call."""
        return [_evenly(np.hstack([arguments for own, arguments in calls if own == name])) for name in self.names]

    def _work(self) -> float:
        return sum(_WORK_OF_A_SOLVER + _WORK_OF_A_STEP * solver.steps for solver in self._solvers.values())

    def fit(self, model: Model, noises: Noises, steps: int, penalty: Penalty | None = None) -> Fitted:
        before, fitted = self._work(), super().fit(model, noises, steps, penalty)
        return fitted._replace(work=fitted.work + self._work() - before)

    def demand(self, model: Model, noises: Noises, unknown: int, generator: np.random.Generator) -> Demand:
        return self.flexible_demand(model, noises, unknown, generator)

    def solved(self, model: Model, exprs: Sequence[sympy.Expr]) -> Array:
        return np.asarray(Solver(exprs, self.written.columns)(list(self.measurements.columns[:, None]))[0])

    def differ(self, first: Model, second: Model) -> bool:
        """Whether the unknowns of two models part, on the trajectories or between them."""
        generator = np.random.default_rng(0)
        for arguments, *bodies in zip(self.arguments(first), first.bodies, second.bodies, strict=True):
            points = np.hstack([arguments, generator.permuted(arguments, axis=1)])
            one, other = (values_at(body, points) for body in bodies)
            if np.mean(abs(one - other) > _APART * np.hypot(one, np.nanstd(one))) > _APART:
                return True
        return False


@functools.cache
def _symbol(name: str) -> sympy.Symbol:
    """The same in every call, so that bodies of one structure give one formula."""
    return sympy.Dummy(name, real=True)
