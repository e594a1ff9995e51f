"""From a file's bytes to its lines, whichever encoding it was saved in."""

import codecs
import io
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any, BinaryIO

from symnet.errors import SymnetValueError

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_WESTERN = "cp1252"
_CODE_PAGES = f"{_WESTERN} cp1250 cp1251 cp1253 cp1254 cp1255 cp1256 cp1257 cp874 cp932 cp949 gb18030 big5".split()
_CONTROL_BYTES = re.compile(rb"[\x00-\x08\x0e-\x19]")


class _Rejoined(io.RawIOBase):
    """A stream with the bytes that were already read put back before it, since a pipe cannot seek."""

    def __init__(self, head: bytes, rest: BinaryIO) -> None:
        self.head, self.rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self.head.read(len(buffer)) or self.rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def decoded_lines(
    head: bytes, rest: BinaryIO, encoding: str | None, names: Collection[str], note: Callable[[str], None]
) -> Iterator[str]:
    """Yield the lines of `head` and then `rest`. `names`, which the header may hold, help to tell the encoding."""
    encoding = encoding or _encoding(head, names, note)
    stream = io.BufferedReader(_Rejoined(head, rest))
    try:
        if encoding:
            yield from io.TextIOWrapper(stream, encoding, newline="")
            return
        # The first byte that is not UTF-8 may come long after the head, so decide line by line.
        for line in io.TextIOWrapper(stream, "latin-1", newline=""):
            yield line if line.isascii() else _utf8_or_western(line.encode("latin-1"))
    except LookupError:
        raise SymnetValueError(f"unknown encoding {encoding!r}. Give --encoding a name such as cp1252") from None
    except UnicodeError as error:
        raise SymnetValueError(
            f"the text is not valid {encoding} ({error}). Name its encoding with --encoding, or save it as UTF-8"
        ) from error


def _utf8_or_western(line: bytes) -> str:
    try:
        return line.decode()
    except UnicodeDecodeError:
        return line.decode(_WESTERN, errors="replace")


def _encoding(head: bytes, names: Collection[str], note: Callable[[str], None]) -> str | None:
    """The encoding that `head` shows, or None if it could be UTF-8."""
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if abs(even - odd) > len(head) / 4:
        return "utf-16-le" if odd > even else "utf-16-be"
    if len(_CONTROL_BYTES.findall(head[:1000])) > max(2, len(head[:1000]) / 20):
        raise SymnetValueError("this is not a text table or an xlsx workbook. Unpack it, or save it as CSV or xlsx")
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        encoding = _code_page(head, names)
        note(f"not UTF-8, so read as {encoding} (--encoding overrides this)")
        return encoding
    return None


def _code_page(head: bytes, names: Collection[str]) -> str:
    foreign_names = [name.casefold() for name in names if not name.isascii()]
    for page in _CODE_PAGES:
        if foreign_names and any(name in head.decode(page, "replace").casefold() for name in foreign_names):
            return page
    # Western text has an accent here and there; on so little evidence a detector only guesses.
    if not re.search(rb"[\x80-\xff]{3}|(?:[\x81-\x9f][\x40-\x7e]){2}", head):
        return _WESTERN
    import chardet

    words = b" ".join(word for word in re.split(rb'[,;"\t\r\n]', head)[:-1] if not word.isascii())
    return chardet.detect(words or head, include_encodings=_CODE_PAGES)["encoding"] or _WESTERN
