"""Several tables as one, with the rows of each after those of the one before."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from symnet.data.columns import Columns
from symnet.errors import SymnetValueError

# The column that numbers the tables, unless they have one of this name.
NUMBER = "experiment"


def is_several(data: Any) -> bool:
    """Whether the data are a list of tables with named columns."""
    is_list = isinstance(data, list | tuple) and len(data) > 0
    return is_list and all(isinstance(each, Mapping) or hasattr(each, "columns") for each in data)


class Stacked(Mapping[str, Any]):
    """A table that lacks a column has missing cells there, and a single value in a dict stands for all its rows.

    >>> table = Stacked([{"t": [0, 1], "dose": 5, "y": [2, 3]}, {"t": [0], "dose": 9}])
    >>> table["dose"].tolist(), table["y"].tolist(), table["experiment"].tolist()
    ([5, 5, 9], [2, 3, None], [0, 0, 1])
    """

    def __init__(self, tables: Sequence[Any]) -> None:
        self._tables = list(map(Columns, tables))
        self._names = dict.fromkeys([*(name for table in self._tables for name in table.names), NUMBER])
        self._rows = [
            max(map(len, filter(np.ndim, map(table.as_given, table.keys))), default=1) for table in self._tables
        ]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        columns = {number: table[name] for number, table in enumerate(self._tables) if name in table}
        if not columns:
            return np.arange(len(self._rows)).repeat(self._rows)
        if any(column.unit for column in columns.values()):
            if [column.cells.shape for column in columns.values()] != [(rows,) for rows in self._rows]:
                raise SymnetValueError(f"column {name!r} has a physical unit. Give it in every row of every table")
            return np.concatenate([table.as_given(name) for table in self._tables])
        cells = [np.zeros(rows, next(iter(columns.values())).cells.dtype) for rows in self._rows]
        missing = [np.ones(rows, bool) for rows in self._rows]
        for number, column in columns.items():
            rows = column.cells.shape or self._rows[number]
            if rows not in (self._rows[number], (self._rows[number],)):
                raise SymnetValueError(
                    f"in table {number}, {column.what} has the shape {rows}, but another has "
                    f"{self._rows[number]} rows. Give each a value for each row, or a single one"
                )
            cells[number], missing[number] = (np.broadcast_to(part, rows) for part in (column.cells, column.missing))
        return np.ma.MaskedArray(np.concatenate(cells), np.concatenate(missing))
