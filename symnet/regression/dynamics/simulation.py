"""Solves a system that was found, with `symnet.ode`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy

from symnet.api import compile
from symnet.compiler.frontend.leaves import listing
from symnet.compiler.frontend.naming import head, name_of
from symnet.data.columns import Column, Columns
from symnet.errors import SymnetTypeError, SymnetValueError
from symnet.module import Net
from symnet.regression.dataset import Schema
from symnet.regression.dynamics.reading import is_held, split_runs, tables_of
from symnet.regression.table import Array
from symnet.solvers.initial_value import ode
from symnet.solvers.interpolation import interpolant


@dataclass(frozen=True)
class Simulation:
    """What a simulation needs besides the equations.

    `schema` reads the time, the measured states and the inputs, and `tables` has those columns for each trajectory.
    `initial` has a row of `states` for each trajectory, which holds at its time in `starts`.
    """

    schema: Schema
    orders: dict[sympy.Symbol, int]
    states: list[sympy.Symbol]
    starts: Array
    initial: Array
    tables: list[Array] | None

    def kept_tables(self) -> list[Array]:
        if self.tables is None:
            raise SymnetValueError(
                "a result that was pickled or copied does not keep the data. Give simulate the times, in a table with "
                "the inputs if there are any"
            )
        return self.tables

    def fitted_start(self, trajectory: int) -> tuple[float, Array]:
        return float(self.starts[trajectory]), self.initial[trajectory]

    def read_initial(self, initial: Any) -> Array:
        names = [state.name for state in self.states]
        if not isinstance(initial, Mapping):
            raise SymnetTypeError(f"give initial as a dict, such as {{{names[0]!r}: 1}}, not {head(initial)}")
        given = {name_of(key): value for key, value in initial.items()}
        if given.keys() != set(names):
            raise SymnetValueError(f"initial needs a value for each of {listing(names)}, and for nothing else")
        columns = [Column.of(given[name], f"the initial value of {name}") for name in names]
        values = [column.to(self.schema.units.get(name)).numbers() for name, column in zip(names, columns, strict=True)]
        if any(value.size != 1 or not np.isfinite(value).all() for value in values):
            raise SymnetValueError("each initial value must be one finite number")
        return np.array([value.item() for value in values])


def _between_rows(name: str, times: Array, values: Array) -> Callable[[Any], Any]:
    is_present = ~np.isnan(times + values)
    times, first = np.unique(times[is_present], return_index=True)
    values = values[is_present][first]
    if len(times) < 2:
        raise SymnetValueError(f"the input {name!r} needs values at two times or more")
    if is_held(values):
        times = np.sort(np.append(times, times[1:] - 1e-4 * np.diff(times)))
        return interpolant(times, values.repeat(2)[:-1], outside="clamp")  # type: ignore[no-any-return]
    return interpolant(times, values, kind="cubic" if len(times) > 3 else "linear", outside="clamp")  # type: ignore[no-any-return]


class Solver:
    def __init__(self, rhs: Mapping[sympy.Symbol, sympy.Expr], simulation: Simulation) -> None:
        self._rhs, self._simulation = rhs, simulation
        symbols, read = simulation.schema.symbols, sympy.Tuple(*rhs.values()).free_symbols
        self._time, first_input = symbols[0], 1 + len(simulation.orders)
        # By their rows in a table, the inputs that the equations read.
        self._inputs = {row: symbol for row, symbol in enumerate(symbols) if row >= first_input and symbol in read}
        self._nets: dict[bytes, Net] = {}

    def _net(self, table: Array) -> Net:
        """The states, from the time, the start and the initial values."""
        if (key := table[[0, *self._inputs]].tobytes() if self._inputs else b"") not in self._nets:
            time, states = self._time, self._simulation.states
            curves = {
                symbol: _between_rows(symbol.name, *table[[0, row]])(time) for row, symbol in self._inputs.items()
            }
            start, *initial = sympy.symbols(f"start:{1 + len(states)}", cls=sympy.Dummy)
            rhs = {state: self._rhs[state].xreplace(curves) for state in states}
            solution = ode(rhs, time, initial=initial, start=start)
            self._nets[key] = compile(sympy.Array([solution[state] for state in states]), [time, start, *initial])
        return self._nets[key]

    def solve(self, times: Array, start: float, initial: Array, table: Array) -> Array:
        """A row for each state. The inputs are those of `table`."""
        is_known = ~np.isnan(times)
        low, high = np.nanmin(np.append(times, start)), np.nanmax(np.append(times, start))
        if self._inputs and not np.nanmin(table[0]) <= low <= high <= np.nanmax(table[0]):
            raise SymnetValueError(
                f"the equations need {listing([symbol.name for symbol in self._inputs.values()])} from {low:g} to "
                f"{high:g}. Give a table with the time and the inputs that spans this"
            )
        found = np.full((len(initial), len(times)), np.nan)
        if is_known.any():
            found[:, is_known] = self._net(table)(times[is_known], start, *initial.tolist()).numpy().T
        return found

    def _read(self, data: Any) -> tuple[Array, bool]:
        """Columns as in the simulation's tables, and whether they have the inputs."""
        schema, tables = self._simulation.schema, tables_of(data, self._time)
        is_table = Columns(tables[0]).named
        rows = [0, *self._inputs] if is_table else [0]
        tables = tables if is_table else [{self._time.name: data}]
        values = np.hstack([schema.encode(table, [schema.symbols[row] for row in rows]) for table in tables])
        columns = np.full((len(schema.symbols), values.shape[1]), np.nan)
        columns[rows] = values
        return columns, is_table

    def simulate(self, data: Any, initial: Any, trajectory: int | None) -> dict[str, Array]:
        simulation, count = self._simulation, len(self._simulation.starts)
        if trajectory is not None and trajectory not in range(count):
            raise SymnetValueError(
                f"there is no trajectory {trajectory!r:.40}. They are numbered from 0 to {count - 1}"
            )
        numbers = range(count) if trajectory is None else [int(trajectory)]
        if data is None:
            runs, has_inputs = [simulation.kept_tables()[number] for number in numbers], True
        else:
            columns, has_inputs = self._read(data)
            runs = split_runs(columns) if len(numbers) > 1 and initial is None else [columns]
        needs_own = initial is None or (self._inputs and not has_inputs)
        if needs_own and len(runs) != len(numbers):
            raise SymnetValueError(f"there were {count} trajectories. Say which to take, as in trajectory=0")
        given, parts = None if initial is None else simulation.read_initial(initial), []
        for run, number in zip(runs, numbers, strict=False):
            start, values = simulation.fitted_start(number)
            if given is not None:
                start, values = np.fmin.reduce(run[0], initial=np.inf), given
            table = run if has_inputs or not self._inputs else simulation.kept_tables()[number]
            parts.append(self.solve(run[0], start, values, table))
        return dict(zip((state.name for state in simulation.states), np.hstack(parts), strict=True))
