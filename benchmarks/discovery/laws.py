"""Known laws, and the tables that are drawn from them."""

import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import sympy as sp
from numpy.typing import NDArray
from scipy import special

from benchmarks.corpus import read_rows

Array = NDArray[np.float64]
ROWS = 500
# What `lambdify` lacks, or gives as a complex number.
_SPECIAL = {"elliptic_k": special.ellipk, "expint": special.expn, "lambertw": lambda x: special.lambertw(x).real}


def lambdified(symbols: list[sp.Symbol], expr: sp.Expr) -> Any:
    return sp.lambdify(symbols, expr, [_SPECIAL, "scipy", "numpy"], dummify=True)


class Range(NamedTuple):
    """`dist` is "uniform", "loguniform" or "integer". `sign` is "positive" (as drawn), "negative" or "both"."""

    low: float
    high: float
    dist: str = "uniform"
    sign: str = "positive"

    def draw(self, count: int, generator: np.random.Generator) -> Array:
        if self.dist.startswith("log"):
            values = np.exp(generator.uniform(np.log(self.low), np.log(self.high), count))
        elif self.dist.startswith("int"):
            values = generator.integers(int(self.low), int(self.high), count, endpoint=True).astype(float)
        else:
            values = generator.uniform(self.low, self.high, count)
        signs = {"negative": [-1.0], "both": [-1.0, 1.0]}.get(self.sign, [1.0])
        return values * generator.choice(signs, count)


@dataclass(frozen=True)
class Law:
    """`text` goes through `sympify`, which runs it as Python: read only files that you trust."""

    name: str
    text: str
    ranges: dict[str, Range]

    @cached_property
    def symbols(self) -> list[sp.Symbol]:
        return [sp.Symbol(name, real=True) for name in self.ranges]

    @cached_property
    def expr(self) -> sp.Expr:
        return self.parse(self.text)

    def parse(self, text: str) -> sp.Expr:
        return sp.sympify(text, locals=dict(zip(self.ranges, self.symbols, strict=True)))

    def table(self, *, noise: float = 0.0, seed: int = 0, rows: int = ROWS) -> tuple[dict[str, Array], Array]:
        """Rows on which the law is a float32's size or 0, with Gaussian noise relative to each value."""
        generator = np.random.default_rng([seed, zlib.crc32(self.name.encode())])
        columns = [each.draw(40 * rows, generator) for each in self.ranges.values()]
        with np.errstate(all="ignore"):
            values = lambdified(self.symbols, self.expr)(*columns)
        kept = np.flatnonzero((abs(values) < 3.4e38) & (abs(values) > 1.2e-38))[:rows]
        target = values[kept] * (1 + noise * generator.standard_normal(len(kept)))
        return {name: column[kept] for name, column in zip(self.ranges, columns, strict=True)}, target


def _range(given: Any) -> Range:
    if isinstance(given, dict):
        return Range(given["low"], given["high"], given["dist"], given["sign"])
    return Range(*given)


def read_laws(path: str | Path) -> list[Law]:
    """The rows of a corpus file. A variable has `[low, high]`, `[low, high, dist]` or SRSD's record."""
    return [
        Law(row["name"], row["expr"], {name: _range(given) for name, given in row["vars"].items()})
        for row in read_rows(path)
    ]
