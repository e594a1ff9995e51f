"""A data file as a stream of blocks of rows, with the requested columns as numbers."""

import contextlib
import itertools
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from symnet.errors import FileAccessError, MissingFileError, SymnetValueError
from symnet.tables.cells import Evidence, NumberColumn, certain_mark, is_missing, readings
from symnet.tables.decoding import decoded_lines
from symnet.tables.layout import Layout, Request, Row, filled, text_layout
from symnet.tables.names import column_label, match_columns, missing_column, tidy

BLOCK_CELLS = 50_000
_HEAD_BYTES = 1 << 16
_SAMPLE_ROWS = 1000
_SUMMARY = re.compile(r"((grand )?totals?|sum|mean|average|summe|gesamt|mittelwert|итого|合计|合計):?", re.IGNORECASE)


class Block(NamedTuple):
    """Some consecutive rows: their line numbers, every column's cells, and the requested columns by name."""

    lines: Sequence[int]
    cells: Sequence[Sequence[str]]
    numbers: dict[str, NDArray[np.float64]]


class Table:
    """An open data file. `columns` maps each requested name that was found to its place in `header`."""

    def __init__(self, layout: Layout, request: Request, source: str, note: Callable[[str], None]) -> None:
        self.source, self._note, self._delimiter = source, note, layout.delimiter
        self.header_line, headings = layout.header
        rows = filled(layout.rows)
        sample = list(itertools.islice(rows, _SAMPLE_ROWS))
        self.header = [tidy(heading) for heading in headings]
        if layout.delimiter is None:
            self.header += [""] * (max((len(cells) for _, cells in sample), default=0) - len(headings))
        if all(readings(heading) for heading in self.header if heading):
            raise SymnetValueError(
                f"line {self.header_line} holds numbers, and no header stands above it. "
                "Add a row of column names, or give them as --header x,y"
            )
        names = [*request.required, *request.optional]
        free = ["" if heading in request.reserved and heading not in names else heading for heading in self.header]
        self.columns = match_columns(names, free, self.header_line)
        for name in request.required:
            if name not in self.columns:
                raise missing_column([name], self.header, self.header_line)
        if len(sample) > 1 and self._holds_units(sample[0][1], sample[1][1]):
            note(f"line {sample.pop(0)[0]} is left out, as a row of units")
        self._rows = itertools.chain(sample, rows)

        columns = dict(enumerate(itertools.zip_longest(*(cells for _, cells in sample), fillvalue="")))
        # The columns that have a heading or any content.
        self.occupied = [i for i, name in enumerate(self.header) if name or "".join(columns.get(i, ())).strip()]
        marks = {index: mark for index, cells in columns.items() if (mark := certain_mark(cells))}
        used = {marks[index] for index in self.columns.values() if index in marks}
        evidence = Evidence(layout.delimiter, used, set(marks.values()))
        self._readers = {
            name: NumberColumn(column_label(self.header, index), request.decimal, evidence, note, bool(request.decimal))
            for name, index in self.columns.items()
        }
        commas = used == {","} or (layout.delimiter == ";" and "." not in evidence.all_columns)
        self.decimal = request.decimal or ("," if commas else ".")

    def blocks(self) -> Iterator[Block]:
        """Yield the data rows, a bounded number of cells at a time."""
        size = max(2, BLOCK_CELLS // len(self.header))
        with _naming(self.source):
            rows = list(itertools.islice(self._rows, size))
            while rows:
                following = list(itertools.islice(self._rows, size))
                if len(following) < size:
                    # A row of totals is known by the rows above it, so it must not be a block of its own.
                    rows, following = rows + following, []
                if rows := self._data_rows(rows, last=not following):
                    yield self._block(rows)
                rows = following

    def _block(self, rows: list[Row]) -> Block:
        lines, records = zip(*rows, strict=True)
        cells = list(zip(*records, strict=True))
        numbers = {name: reader.read(cells[self.columns[name]], lines) for name, reader in self._readers.items()}
        return Block(lines, cells, numbers)

    def _data_rows(self, rows: list[Row], last: bool) -> list[Row]:
        width, first_heading = len(self.header), self.header[0]
        kept = []
        for line, cells in rows:
            if (cells[0].startswith(("#", "`", "\x1a", "\ufeff")) or cells[0] == first_heading) and self._is_aside(
                cells
            ):
                continue
            kept.append((line, cells if len(cells) == width else self._fitted(cells, line)))
        if last and len(kept) > 1 and _is_summary(kept[-1][1]) and not any(_is_summary(row) for _, row in kept[:-1]):
            self._note(f"line {kept.pop()[0]} is left out, as a row of totals")
        return kept

    def _is_aside(self, cells: list[str]) -> bool:
        """Whether this is a comment, or the header again where two files were joined."""
        if any(map(readings, cells)):
            return False
        comment = cells[0].startswith(("#", "```", "\x1a")) and not is_missing(cells[0])
        # A label such as #1, in a row of full width, starts a row of empty cells.
        label = len(cells) == len(self.header) > 1 and cells[0][1:2].isalnum()
        return (comment and not label) or list(map(tidy, cells)) == self.header

    def _fitted(self, cells: list[str], line: int) -> list[str]:
        width = len(self.header)
        if self._delimiter and "".join(cells[width:]).strip():
            raise SymnetValueError(
                f"line {line}, column {width + 1}: the row has {len(cells)} cells, but the header has {width}. "
                f"Put quotes round any cell that holds {self._delimiter!r}, or add the missing heading"
            )
        if self._delimiter == " ":
            raise SymnetValueError(
                f"line {line}: the row has {len(cells)} of {width} cells, and spaces do not show which is empty. "
                "Write nan there"
            )
        return cells[:width] + [""] * (width - len(cells))

    def _holds_units(self, cells: list[str], below: list[str]) -> bool:
        """Whether this row has words, and only over columns of numbers."""
        words = [(cell.strip(), under) for cell, under in zip(cells, below, strict=False) if not is_missing(cell)]
        if any(
            re.match(r"[-+−(]?[.,]?\d(?!/)", word) or readings(word) or not readings(under) for word, under in words
        ):
            return False
        return len(words) > 1 or any(word[0] in "([" for word, _ in words)


def _is_summary(cells: list[str]) -> bool:
    return bool(_SUMMARY.fullmatch(next(filter(None, map(str.strip, cells)), "")))


@contextlib.contextmanager
def open_table(path: str, request: Request, note: Callable[[str], None]) -> Iterator[Table]:
    """Open a CSV-like or xlsx file, or standard input for "-". `note` hears of each choice made for the user."""
    source = "standard input" if path == "-" else path

    def remark(text: str) -> None:
        note(f"{source}: {text}")

    with contextlib.ExitStack() as stack:
        with _naming(source):
            stream = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
            table = Table(_layout(stream, request, remark, stack), request, source, remark)
        yield table


def _layout(stream: BinaryIO, request: Request, note: Callable[[str], None], stack: contextlib.ExitStack) -> Layout:
    head = stream.read(_HEAD_BYTES)
    if head.startswith(b"\xd0\xcf\x11\xe0"):
        raise SymnetValueError("this is an old xls workbook, or one with a password. Save it as plain xlsx or CSV")
    if not head.startswith(b"PK\x03\x04"):
        names = [*request.required, *request.optional]
        return text_layout(decoded_lines(head, stream, request.encoding, names, note), request)
    from symnet.tables.workbook import workbook_layout

    if stream.seekable():
        return workbook_layout(stream, request, note)
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    copy.write(head)
    shutil.copyfileobj(stream, copy)
    return workbook_layout(copy, request, note)


@contextlib.contextmanager
def _naming(source: str) -> Iterator[None]:
    """Put the file's name before any error in reading it."""
    try:
        yield
    except SymnetValueError as error:
        raise type(error)(f"{source}: {error}") from error
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileAccessError
        raise kind(f"cannot read {source}: {error.strerror or error}. Give --data the path of a table") from error
