"""Reading the rows of an xlsx workbook."""

import contextlib
import datetime
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import IO, Any

import openpyxl

from symnet.errors import DamagedFileError, SymnetValueError
from symnet.tables.cells import StoredNumber
from symnet.tables.layout import HEADER_SEARCH_ROWS, Layout, Request, Row, filled, header_scores


def workbook_layout(file: IO[bytes], request: Request, note: Callable[[str], None]) -> Layout:
    """Take the sheet that was asked for, or else the first that has the requested names."""
    with _guarded():
        values = openpyxl.load_workbook(file, read_only=True, data_only=True)
        formulas = openpyxl.load_workbook(file, read_only=True)
    sheets = sorted(values.worksheets, key=lambda sheet: sheet.sheet_state != "visible")
    titles = [sheet.title for sheet in sheets]
    if request.sheet is not None and request.sheet not in titles:
        raise SymnetValueError(f"no sheet named {request.sheet!r}. Give --sheet one of {', '.join(map(repr, titles))}")
    candidates = []
    for title in titles if request.sheet is None else [request.sheet]:
        rows = filled(_rows(values[title], formulas[title]))
        if sample := list(itertools.islice(rows, HEADER_SEARCH_ROWS)):
            scores = header_scores(sample, request)
            index = scores.index(max(scores))
            header, below = ((1, list(request.header)), 0) if request.header else (sample[index], index + 1)
            rank = (scores[index].required_names, scores[index].optional_names, len(sample) > below)
            candidates.append((rank, title, Layout(header, itertools.chain(sample[below:], rows), None)))
    if not candidates:
        raise SymnetValueError("there is no data in it. Give a table with a header row")
    best, title, layout = max(candidates, key=lambda candidate: candidate[0])
    if rivals := [other for rank, other, _ in candidates if rank == best and other != title]:
        note(f"read sheet {title!r}, though {rivals[0]!r} fits as well (--sheet picks one)")
    return layout


def _rows(values: Any, formulas: Any) -> Iterator[Row]:
    # Some writers store a wrong size, which would cut the sheet short.
    values.reset_dimensions()
    formulas.reset_dimensions()
    rows = enumerate(values.iter_rows(), 1)
    sources = enumerate(formulas.iter_rows(values_only=True), 1)
    while True:
        with _guarded():
            line, cells = next(rows, (0, ()))
            texts = [_text(cell.value) for cell in cells]
            # A formula that was never calculated must not pass for an empty cell. One that gave "" has type "str".
            blank = [i for i, cell in enumerate(cells) if cell.value is None and cell.data_type == "n"]
            if blank:
                source = next(row for number, row in sources if number == line)
                for index in blank:
                    texts[index] = _text(source[index])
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
