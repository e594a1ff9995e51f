"""A user's tables as trajectories."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from symnet.compiler.frontend.naming import head, name_of
from symnet.compiler.runtime.axes import is_pandas
from symnet.data.columns import Columns, is_name
from symnet.errors import SymnetValueError
from symnet.regression.dataset import Schema, read_data
from symnet.regression.dynamics.trajectories import STENCIL, Trajectories
from symnet.regression.table import Array

# Longer tables are thinned: always to the larger number of rows, and to the smaller if they still follow the curves.
_ENOUGH_ROWS, _MOST_ROWS = 1000, 5000
# They do if nearly all their steps are below this share of the spread, noise apart.
_SMALL_STEP = 0.3


class Reading(NamedTuple):
    """`schema` reads the time, the states and the inputs, in this order.

    `tables` has those columns for each trajectory, with all its rows. `data` may have fewer, since it is thinned.
    """

    schema: Schema
    tables: list[Array]
    data: Trajectories
    # Whether the user listed the time among the inputs.
    reads_time: bool
    notes: list[str]


def _with_time_column(table: Any, time: Any) -> Any:
    """A DataFrame often has the time as its index."""
    is_index = is_pandas(table) and name_of(time) in table.index.names and time not in Columns(table)
    return table.reset_index(name_of(time)) if is_index else table


def tables_of(data: Any, time: Any) -> list[Any]:
    """`data` is a table or a list of them."""
    is_several = isinstance(data, list | tuple) and all(isinstance(x, Mapping) or hasattr(x, "columns") for x in data)
    return [_with_time_column(table, time) for table in (data if is_several and data else [data])]


def split_runs(columns: Array) -> list[Array]:
    """A new trajectory starts wherever the time, which is the first column, does not increase."""
    rows = np.flatnonzero(~np.isnan(columns[0]))
    return np.split(columns, rows[1:][np.diff(columns[0, rows]) <= 0], axis=1)


def _schema(table: Any, keys: Sequence[Any]) -> Schema:
    # Each column is read by itself, since no row need be complete.
    schemas = [read_data(table, 0.0, [key]).schema for key in keys]
    inputs = tuple(schema.inputs[0] for schema in schemas)
    for position, each in enumerate(inputs):
        if each.kind == "category" and not position:
            raise SymnetValueError(f"the time, {each.name!r}, holds text. Give numbers, dates or durations")
        if each.kind != "number" and position:
            raise SymnetValueError(f"column {each.name!r} does not hold numbers. Name the states, and leave it out")
    units = {name: unit for schema in schemas for name, unit in schema.units.items()}
    return Schema(inputs, tuple(map(name_of, keys)), units, "")


def _refuse_replicates(runs: Sequence[Array], schema: Schema) -> None:
    """A repeated time starts a new trajectory, which is a mistake if that leaves one too short."""
    for before, after in itertools.pairwise(runs):
        if min(before.shape[1], after.shape[1]) <= STENCIL and np.nanmax(before[0]) == after[0, 0]:
            raise SymnetValueError(
                f"several rows have the same {schema.inputs[0].name!r}, and a trajectory takes each time once. Average "
                "the replicates at each time, or give a list with a table for each series of measurements"
            )


def _checked(run: Array, schema: Schema, states: int) -> Array:
    """The rows that have a time and a state."""
    if np.isinf(run).any():
        name = schema.inputs[np.isinf(run).any(axis=1).argmax()].name
        raise SymnetValueError(f"column {name!r} has an infinite value. Drop that row, or leave the cell empty")
    if run.shape[1] <= STENCIL:
        raise SymnetValueError(
            f"a trajectory has {run.shape[1]} row{'s' * (run.shape[1] != 1)}, and needs {STENCIL + 1}. A new one "
            f"starts wherever {schema.inputs[0].name!r} does not increase, so sort each by time"
        )
    run = run[:, ~np.isnan(run[0]) & ~np.isnan(run[1 : 1 + states]).all(axis=0)]
    counts = (~np.isnan(run[1:])).sum(axis=1)
    if counts.min() <= STENCIL:
        raise SymnetValueError(
            f"a trajectory has {counts.min()} values of {schema.inputs[1 + counts.argmin()].name!r}, and needs "
            f"{STENCIL + 1}. Fill in its empty cells, or leave out that column or that trajectory"
        )
    return run


def _stride(runs: Sequence[Array]) -> int:
    columns = np.hstack(runs)[1:]

    def large_steps(stride: int) -> Array:
        steps = np.hstack([abs(run[1:, stride:] - run[1:, :-stride]) for run in runs])
        return np.quantile(np.nan_to_num(steps), 0.98, axis=1) if steps.size else np.full(len(columns), np.inf)

    least, limit = math.ceil(columns.shape[1] / _MOST_ROWS), _SMALL_STEP * np.nanstd(columns, axis=1) + large_steps(1)
    strides = np.unique(np.geomspace(least, max(columns.shape[1] // _ENOUGH_ROWS, least), 6).round().astype(int))
    return int(
        max([least, *itertools.takewhile(lambda stride: (large_steps(stride) <= limit).all(), strides.tolist())])
    )


def _thinned(run: Array, stride: int) -> Array:
    """A column with many gaps keeps enough of its values."""
    present = [np.flatnonzero(~np.isnan(column)) for column in run]
    steps = [max(min(stride, len(rows) // (STENCIL + 1)), 1) for rows in present]
    kept = np.arange(0, run.shape[1], steps[0])
    for rows, step in zip(present, steps, strict=True):
        if np.isin(rows, kept).sum() < max(len(rows) / step / 2, STENCIL + 1):
            kept = np.union1d(kept, rows[::step])
    return run[:, kept]


def read_trajectories(data: Any, target: Any, time: Any, inputs: Any) -> Reading:
    states, others = ([] if x is None else [x] if is_name(x) else list(x) for x in (target, inputs))
    if not all(map(is_name, (time, *states, *others))):
        raise SymnetValueError("with time, the data are named columns, and time, the targets and the inputs are names")
    tables, drives = tables_of(data, time), [key for key in others if name_of(key) != name_of(time)]
    if not Columns(tables[0]).named:
        raise SymnetValueError(f"with time, the data are named columns, not {head(data)}. Give a dict or a DataFrame")
    states = states or [key for key in Columns(tables[0]).keys if name_of(key) not in map(name_of, (*others, time))]
    if not states:
        raise SymnetValueError("the data have no column but the time and the inputs. Give at least one state")
    if name_of(time) in map(name_of, states):
        raise SymnetValueError(f"{name_of(time)!r} is the time, so it is no state. List it in inputs if it drives them")
    names = [name_of(key) for key in (*states, *drives)]
    if doubled := [name for name in names if names.count(name) > 1]:
        raise SymnetValueError(f"{doubled[0]!r} is named twice among the states and the inputs. Name it once")
    schema = _schema(tables[0], [time, *states, *drives])
    whole = []
    for table in tables:
        own = split_runs(schema.encode(table, schema.symbols))
        _refuse_replicates(own, schema)
        whole += own
    runs = [_checked(run, schema, len(states)) for run in whole]
    stride = _stride(runs)
    runs = [_thinned(run, stride) for run in runs]
    lengths, columns = [run.shape[1] for run in runs], np.hstack(runs)
    end = np.repeat(np.cumsum(lengths), lengths)
    found = Trajectories(
        schema.symbols[1:], len(states), columns[1:], columns[0], end - np.repeat(lengths, lengths), end
    )
    gaps = sum(int(np.isnan(run).sum()) for run in whole)
    notes = [schema.inputs[0].legend(schema.symbols), f"{gaps} empty cell{'s' * (gaps > 1)} skipped" * bool(gaps)]
    return Reading(schema, whole, found, len(drives) < len(others), [note for note in notes if note])


def is_held(values: Array) -> bool:
    """Whether an input keeps its value from one row until the next, as a switch or a controller does."""
    return bool(np.mean(np.diff(values) == 0) > 0.2)
