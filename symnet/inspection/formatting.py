"""Numbers and users' names as they appear in reports and pictures."""

from collections.abc import Mapping

_LONGEST_NAME = 40


def printable(name: str, longest: int = _LONGEST_NAME) -> str:
    """A name on one line, with no control characters, and cut if it is very long."""
    text = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in name[: longest + 1])
    return text if len(name) <= longest else text[:-1] + "…"


def number_text(value: complex | None, digits: int | None = None) -> str:
    """With no `digits`, the shortest text that reads back as the same number."""
    if isinstance(value, complex):
        return (
            f"{number_text(value.real, digits)}{'-' if value.imag < 0 else '+'}{number_text(abs(value.imag), digits)}j"
        )
    return repr(value).removesuffix(".0") if digits is None or isinstance(value, bool) else f"{value:.{digits}g}"


def point_text(point: Mapping[str, complex], most: int = 12) -> str:
    pairs = [f"{printable(name)}={number_text(value)}" for name, value in point.items()]
    return ", ".join(pairs[:most] + ["…"] * (len(pairs) > most)) or "no inputs"


def aligned(rows: list[list[str]], left: int) -> list[str]:
    """A table's lines. The first `left` columns are set to the left, and the rest to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(f"{cell:{'<' if place < left else '>'}{widths[place]}}" for place, cell in enumerate(row)).rstrip()
        for row in rows
    ]
