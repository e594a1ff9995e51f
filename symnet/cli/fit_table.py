"""The table of `symnet fit`: which names are its columns, and which of its rows are whole."""

import contextlib
import re
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from symnet.cli.data import input_is_piped, opened, whole_columns
from symnet.cli.formula import assigned_numbers, split_equation
from symnet.cli.printing import note
from symnet.data.files.names import missing_column, near_misses
from symnet.data.files.reading import DataFile
from symnet.errors import SymnetTypeError, SymnetValueError

# Shorter names, such as k1 and k2, resemble each other without being misspelt.
_SHORTEST_MISSPELLING = 4
# Among labels, words such as "none", "Na" or "-" may well be levels, so only these mark a missing cell.
_MISSING_LABELS = ("", "NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "NULL", "null")


class FitTable(NamedTuple):
    """`columns` and `headings` are by the names that were asked for."""

    columns: dict[str, Any]
    headings: dict[str, str]
    # The headings that no name has taken.
    spare: list[str]
    lines: Any
    source: str
    rows_left_out: int
    # Which of the rows that were read are kept.
    is_kept: Any

    @property
    def counts(self) -> dict[str, int]:
        return {"rows": len(self.lines), "rows_left_out": self.rows_left_out}

    def in_lines(self, message: str) -> str:
        """`message` with the file's lines in the place of rows."""
        return re.sub(r"\brow (\d+)", lambda row: f"line {self.lines[int(row[1])]} of {self.source}", message)

    @contextlib.contextmanager
    def naming_lines(self) -> Iterator[None]:
        try:
            yield
        except SymnetValueError as error:
            raise type(error)(self.in_lines(str(error))) from error


def target_of(options: Namespace) -> str:
    target: str | None = options.target or split_equation(options.formula)[0]
    if not target:
        raise SymnetTypeError("no column to fit. Give --target HEADING, or write the formula as 'HEADING = …'")
    return target


def finite_numbers(words: Sequence[str], names: Sequence[str], domain: str) -> dict[str, Any]:
    values = assigned_numbers(words, names, domain)
    for name, value in values.items():
        if not np.isfinite(value):
            raise SymnetValueError(f"the value of {name} is {value}. Give a finite number")
    return values


def read_table(
    options: Namespace,
    needed: Sequence[str],
    optional: Sequence[str],
    labels: Sequence[str],
    *,
    other_numbers: bool = False,
    as_it_is: bool = False,
    perhaps: Sequence[str] = (),
    may_be_empty: Sequence[str] = (),
) -> FitTable:
    """The rows in which no column in use is empty. Those of the `optional` names that have no column are parameters.

    A table that is read `as_it_is` keeps its columns of text, and its rows with empty cells, which are NaN or None.
    The names in `perhaps` are read if they have a column, and rows are kept with gaps in those that `may_be_empty`.
    """
    if options.data is None and not input_is_piped(wait=True):
        raise SymnetTypeError("no data to fit. Give --data FILE, or pipe a table in")
    sought = [name for name in optional if name not in needed]
    extra = [name for name in dict.fromkeys(perhaps) if name not in (*needed, *sought, *labels)]
    with opened(options, options.data or "-", needed, [*sought, *extra], labels, other_numbers, as_it_is) as (
        table,
        keys,
    ):
        spare = [heading for index, heading in enumerate(table.header) if index not in table.columns.values()]
        unmatched = [name for name in optional if name not in keys]
        # A formula that reads no column is meant only where it is one name, which is then the mean.
        lacks_columns = bool(unmatched) and unmatched == list(optional)
        lacks_columns = lacks_columns and [split_equation(options.formula)[1].strip()] != unmatched
        _check_parameters(unmatched, table, spare, lacks_columns)
        lines, columns = whole_columns(table, keys)
    for name, column in columns.items():
        if column.dtype.kind == "U" and (as_it_is or name in may_be_empty):
            columns[name] = np.array(
                [None if cell.strip() in _MISSING_LABELS else cell for cell in column.tolist()], object
            )
    full = {name: column for name, column in columns.items() if not (as_it_is or name in may_be_empty)}
    whole = _whole_rows(full, lines, table.source) if full else np.ones(len(lines), bool)
    headings = {name: table.header[table.columns[key]] for name, key in keys.items()}
    for name in (*sought, *extra):
        if keys.get(name) == name and headings[name] != name:
            note(f"{name} is read from the column {headings[name]!r}. If it is a parameter, give {name}=auto")
    kept = {name: column[whole] for name, column in columns.items()}
    return FitTable(kept, headings, spare, lines[whole], table.source, int((~whole).sum()) + table.skipped, whole)


def _check_parameters(names: Sequence[str], table: DataFile, spare: Sequence[str], lacks_columns: bool) -> None:
    """A name with no column becomes a parameter, unless a column was plainly meant."""
    misspelt = [name for name in names if len(name) >= _SHORTEST_MISSPELLING and any(near_misses(name, spare))]
    if misspelt or (names and lacks_columns):
        error = missing_column(misspelt[:1] or names, table.header, table.header_line)
        raise SymnetValueError(f"{table.source}: {error}")


def _whole_rows(columns: Mapping[str, Any], lines: Any, source: str) -> Any:
    gaps = np.array([column == "" if column.dtype.kind == "U" else np.isnan(column) for column in columns.values()])
    whole = ~gaps.any(axis=0)
    if not whole.all():
        row = whole.argmin()
        count = f"{(~whole).sum():,} of {len(lines):,} rows"
        first = f"first on line {lines[row]}, column {list(columns)[gaps[:, row].argmax()]!r}"
        if not whole.any():
            raise SymnetValueError(f"{source}: every row has an empty cell ({first}). Fill in the columns in use")
        note(f"{source}: left out {count} for an empty cell ({first})")
    return whole
