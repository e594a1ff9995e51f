"""The reader of corpus files: JSON lines, one formula or one data set to a line.

A formula row has `name`, `expr` (SymPy source) and `vars` (`{name: [low, high]}`), and may have a `note`. `expr` goes
through `sympify`, which runs it as Python: read only files that you trust.
"""

import json
import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import sympy as sp
from numpy.typing import NDArray

from symnet.inspection.verify.sampling import Spacing, spread


@dataclass(frozen=True)
class Formula:
    """One formula row."""

    name: str
    text: str
    ranges: dict[str, tuple[float, float]]
    note: str = ""

    @cached_property
    def symbols(self) -> tuple[sp.Symbol, ...]:
        """The variables, real, in the order of `ranges`."""
        return tuple(sp.Symbol(name, real=True) for name in self.ranges)

    @cached_property
    def expr(self) -> sp.Expr:
        return sp.sympify(self.text, locals=dict(zip(self.ranges, self.symbols, strict=True)))

    def sample(self, count: int, spacing: Spacing = "value", *, seed: int = 0) -> list[NDArray[np.float64]]:
        """One column for each of `symbols`, spread over its range. The same call gives the same points."""
        generator = np.random.default_rng([seed, zlib.crc32(self.name.encode())])
        return [spread(low, high, count, spacing, generator) for low, high in self.ranges.values()]


def read_rows(path: str | Path) -> list[dict[str, Any]]:
    """The rows of any corpus file, as they stand."""
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines() if line.strip()]


def read_formulas(path: str | Path) -> list[Formula]:
    """The rows of a file of formulas."""
    return [
        Formula(
            row["name"],
            row["expr"],
            {name: (float(low), float(high)) for name, (low, high) in row["vars"].items()},
            row.get("note", ""),
        )
        for row in read_rows(path)
    ]
