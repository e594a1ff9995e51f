"""Reading the rows of an xlsx workbook."""

import contextlib
import datetime
import itertools
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from typing import IO, Any

import openpyxl

from symnet.errors import DamagedFileError, SymnetValueError
from symnet.tables.cells import StoredNumber, Uncalculated
from symnet.tables.layout import (
    HEADER_SEARCH_ROWS,
    NO_DATA,
    Layout,
    Request,
    first_row_of_numbers,
    has_all_names,
    header_score,
    with_rows_below,
)
from symnet.tables.splitting import Row, filled


def workbook_layout(file: IO[bytes], request: Request, note: Callable[[str], None]) -> Layout:
    """Take the sheet that was asked for, or else the first that has the requested names."""
    with _guarded():
        values = openpyxl.load_workbook(file, read_only=True, data_only=True)
        formulas = openpyxl.load_workbook(file, read_only=True)
        # Not from openpyxl, whose default for this flag is true.
        with zipfile.ZipFile(file) as archive:
            settings = b"".join(archive.read(name) for name in archive.namelist() if name.endswith("/workbook.xml"))
        recalculates = bool(re.search(rb"fullCalcOnLoad=.(1|true)", settings))
    sheets = sorted(values.worksheets, key=lambda sheet: sheet.sheet_state != "visible")
    titles = [sheet.title for sheet in sheets]
    if request.sheet is not None and request.sheet not in titles:
        raise SymnetValueError(f"no sheet named {request.sheet!r}. Give --sheet one of {', '.join(map(repr, titles))}")
    candidates = []
    for title in titles if request.sheet is None else [request.sheet]:
        stale = recalculates and _holds_only_zeros(values[title], formulas[title])
        if found := _sheet_layout(_rows(values[title], formulas[title], stale), request):
            candidates.append((found[0], title, found[1]))
    if not candidates:
        raise SymnetValueError(NO_DATA)
    best, title, layout = max(candidates, key=lambda candidate: candidate[0])
    if rivals := [other for rank, other, _ in candidates if rank == best and other != title]:
        note(f"read sheet {title!r}, though {rivals[0]!r} fits as well (--sheet picks one)")
    return layout


def _sheet_layout(rows: Iterator[Row], request: Request) -> tuple[tuple[int, int, bool], Layout] | None:
    """The table on one sheet, and a rank for how well it answers the request."""
    start: list[Row] = []
    scored = []
    for depth in HEADER_SEARCH_ROWS:
        start += itertools.islice(rows, depth - len(start))
        scored = [(header_score(row[1], below, request), row) for row, below in with_rows_below([*filled(start)])]
        if request.header or any(has_all_names(score, request) for score, _ in scored):
            break
    if not scored:
        return None
    score, header = max(scored, key=lambda pair: pair[0])
    if request.header:
        line = first_row_of_numbers(start)
        header, first = (line, list(request.header)), line
    else:
        first = header[0] + 1
    below = [row for row in start if row[0] >= first]
    above = [row for row in filled(start) if row[0] < header[0]]
    rank = (score.required_names, score.optional_names, any(filled(below)))
    return rank, Layout(header, itertools.chain(below, rows), None, above)


def _holds_only_zeros(values: Any, formulas: Any) -> bool:
    """Whether the first formulas all have the 0 that a writer such as XlsxWriter stores in place of a value."""
    with _guarded():
        rows = zip(values.iter_rows(values_only=True), formulas.iter_rows(), strict=False)
        return not any(
            value and source.data_type == "f"
            for row, sources in itertools.islice(rows, HEADER_SEARCH_ROWS[0])
            for value, source in zip(row, sources, strict=False)
        )


def _rows(values: Any, formulas: Any, stale: bool) -> Iterator[Row]:
    # Some writers store a wrong size, which would cut the sheet short.
    values.reset_dimensions()
    formulas.reset_dimensions()
    rows = enumerate(values.iter_rows(), 1)
    sources = enumerate(formulas.iter_rows(), 1)
    while True:
        with _guarded():
            line, cells = next(rows, (0, ()))
            texts = [_text(cell.value) for cell in cells]
            # A formula that was never calculated must not pass for an empty cell. One that gave "" has type "str".
            doubtful = [
                i
                for i, cell in enumerate(cells)
                if cell.data_type == "n" and cell.value in (None, 0 if stale else None)
            ]
            if doubtful:
                source = next(row for number, row in sources if number == line)
                for index in doubtful:
                    if source[index].data_type == "f":
                        texts[index] = Uncalculated(getattr(source[index].value, "text", source[index].value))
        if not line:
            return
        yield line, texts


def _text(value: object) -> str:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return StoredNumber(value)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return "" if value is None else str(value)


@contextlib.contextmanager
def _guarded() -> Iterator[None]:
    """Silence openpyxl's remarks on styles, and turn its many kinds of failure into one."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        raise DamagedFileError(f"cannot read it as an xlsx workbook ({error}). Save it again as xlsx or CSV") from error
