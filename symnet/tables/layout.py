"""Finding the table in a file: its separator or sheet, and its header below any title."""

import contextlib
import csv
import itertools
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from symnet.errors import SymnetValueError
from symnet.tables.cells import readings
from symnet.tables.names import loosest

# The line on which a row starts, and its cells.
Row: TypeAlias = tuple[int, list[str]]

HEADER_SEARCH_ROWS = 200
_ROWS_COMPARED = 10
_SPACES = " "


@dataclass(frozen=True)
class Request:
    """What to read: the headings that must be there, those that may be, and what the user said of the file."""

    required: Sequence[str] = ()
    optional: Sequence[str] = ()
    # The formula's other names: a column called `M` is not taken for `m` if `M` is among them.
    reserved: Sequence[str] = ()
    decimal: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    header: Sequence[str] | None = None


class Score(NamedTuple):
    """How much a row looks like the header; the earlier fields count for more."""

    required_names: int
    has_no_numbers: bool
    names_head_numbers: bool
    optional_names: int
    rows_below_fit: bool
    headings: int


class Layout(NamedTuple):
    """A table that has been found: its header, the rows below it, and its separator if it is text."""

    header: Row
    rows: Iterator[Row]
    delimiter: str | None


def filled(rows: Iterable[Row]) -> Iterator[Row]:
    return (row for row in rows if "".join(row[1]).strip())


def header_scores(sample: Sequence[Row], request: Request) -> list[Score]:
    required, optional = set(map(loosest, request.required)), set(map(loosest, request.optional))
    scores = []
    for index, (_, cells) in enumerate(sample):
        words = [cell for cell in cells if cell.strip() and not readings(cell)]
        keys = set(map(loosest, words))
        below = sample[index + 1 : index + 1 + _ROWS_COMPARED]
        fit = not any("".join(other[len(cells) :]).strip() for _, other in below)
        no_numbers = len(words) == sum(bool(cell.strip()) for cell in cells)
        named = [place for place, cell in enumerate(cells) if keys & required and loosest(cell) in required]
        heads = all(any(readings(other[place]) for _, other in below if place < len(other)) for place in named)
        scores.append(Score(len(keys & required), no_numbers, heads, len(keys & optional), fit, len(words)))
    return scores


def text_layout(lines: Iterator[str], request: Request) -> Layout:
    """Try each separator, and take the one that best brings out a header with the requested names."""
    start = list(itertools.islice(lines, HEADER_SEARCH_ROWS))
    declared = re.fullmatch(r'"?sep=([^"\r\n])"?\s*', start[0]) if start else None
    if declared:
        start[0] = "\n"
    samples = {delimiter: _sample(start, delimiter) for delimiter in (declared[1] if declared else ",;\t| ")}
    if not any(samples[delimiter] for delimiter in samples if delimiter != _SPACES or declared):
        raise SymnetValueError("there is no data in it. Give a table with a header row")
    if request.header:
        width = len(request.header)
        delimiter = max(samples, key=lambda one: sum(len(cells) == width for _, cells in samples[one]))
        return Layout((1, list(request.header)), _split(itertools.chain(start, lines), delimiter, 1), delimiter)
    candidates = []
    for delimiter, sample in samples.items():
        scored = list(zip(header_scores(sample, request), sample, strict=True))
        if delimiter == _SPACES and not declared:
            # Any title splits at its spaces, so here a header must be as wide as the numbers, and nearest to them.
            last = sample[-1][1] if sample else []
            tabular = any(map(readings, last)) and not any(re.search("[;|]|,$", cell) for cell in last)
            scored = [(score, row) for score, row in reversed(scored) if tabular and len(row[1]) == len(last)]
        candidates += [(score, delimiter, row[0]) for score, row in scored]
    _, delimiter, line = max(candidates, key=lambda candidate: candidate[0])
    rows = _split(itertools.chain(start[line - 1 :], lines), delimiter, line)
    return Layout(next(rows), rows, delimiter)


def _sample(lines: Sequence[str], delimiter: str) -> list[Row]:
    rows: list[Row] = []
    first_line = 1
    # A title may open a quote that it never closes, so after a failure go on from the next line.
    while first_line <= len(lines):
        with contextlib.suppress(SymnetValueError):
            for row in _split(lines[first_line - 1 :], delimiter, first_line):
                rows.append(row)
                first_line = row[0] + 1
        first_line += 1
    return list(filled(rows))


def _split(lines: Iterable[str], delimiter: str, first_line: int) -> Iterator[Row]:
    if delimiter == _SPACES:
        yield from enumerate(map(_words, lines), first_line)
        return
    latest = ""
    reader = csv.reader((latest := text for text in lines), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = first_line
    while True:
        try:
            for cells in reader:
                yield line, cells
                line = first_line + reader.line_num
            return
        except csv.Error as error:
            # Text after a closing quote does no harm within one line. A quote left open would swallow rows.
            one_line = line + 1 == first_line + reader.line_num and len(latest) < csv.field_size_limit()
            if not one_line or latest.count('"') % 2:
                raise SymnetValueError(
                    f'line {line}: a cell cannot be read ({error}). Close its quotes, and write a quote inside it as ""'
                ) from error
            yield line, next(csv.reader([latest], delimiter=delimiter, skipinitialspace=True))
            line += 1


def _words(line: str) -> list[str]:
    # numpy.savetxt and gnuplot put the header behind a comment sign.
    line = line.lstrip().removeprefix("#") if not re.search(r"\s\d", line) else line
    with contextlib.suppress(ValueError):
        return shlex.split(line) if '"' in line else line.split()
    return line.split()
