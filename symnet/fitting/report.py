"""Results as text for people, with values rounded to their errors, and as plain types for JSON."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np


def plain(value: Any) -> Any:
    """As JSON holds it: None for a number that is not finite, and a complex one as [re, im]."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, list | tuple | complex):
        return [plain(item) for item in ((value.real, value.imag) if isinstance(value, complex) else value)]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _is_roundable(value: Any, error: Any) -> bool:
    return isinstance(value, float) and math.isfinite(value) and 1e-12 * abs(value) < error < math.inf


def _rounded(numbers: Sequence[float], value: float, error: float) -> tuple[list[str], str]:
    """`numbers` down to the second digit of `error`, and the power of ten that they have in common."""
    last = int(f"{error:.1e}".partition("e")[2]) - 1
    leading = int(f"{max(abs(value), error):e}".partition("e")[2])
    power = 0 if -3 <= leading < 6 and last <= 2 else leading
    scaled = (round(number / 10.0**power, power - last) + 0.0 for number in numbers)
    return [f"{number:.{max(power - last, 0)}f}" for number in scaled], f"e{power}" if power else ""


def with_error(value: Any, error: Any) -> str:
    """A value and its standard error, to two digits of the error.

    >>> with_error(0.701349, 0.008149), with_error(6.67408e-11, 3.1e-15), with_error(48213.0, 370.0)
    ('0.7013 ± 0.0081', '(6.67408 ± 0.00031)e-11', '48210 ± 370')
    """
    if np.ndim(value):
        return " ± ".join(np.array2string(part, precision=6, threshold=8) for part in (value, error))
    if not _is_roundable(value, error):
        return f"{value:.{12 if abs(error) < math.inf else 6}g} ± {error:.2g}"
    (middle, spread), power = _rounded((value, error), value, error)
    return f"({middle} ± {spread}){power}" if power else f"{middle} ± {spread}"


def as_range(ends: tuple[Any, Any], value: Any, error: Any) -> str:
    if not (_is_roundable(value, error) and np.isfinite(ends).all()):
        return ""
    (low, high), power = _rounded(ends, value, error)
    return f"{low}{power} to {high}{power}"


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
