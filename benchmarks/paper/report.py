"""Markdown and statistics for the page."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from scipy import stats
from torch import Tensor

LABELS = {"add": "a + b", "sub": "a − b", "mul": "a·b", "div": "a / b", "square": "a²", "sqrt": "√a"}


@dataclass(frozen=True)
class Section:
    """An experiment's part of the page, and its rows of the summary: claim, verdict and evidence."""

    text: str
    findings: list[tuple[str, str, str]] = field(default_factory=list)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A Markdown table."""
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])


def number(value: float | Tensor) -> str:
    """Three digits.

    >>> [number(value) for value in (0.0, 0.308, 1104.4, 3.6e-7, 5.1e5, math.inf)]
    ['0', '0.308', '1,104', '3.6e-7', '5.1e5', '∞']
    """
    value = float(value)
    if not math.isfinite(value):
        return "∞" if value > 0 else "–"
    if value == 0 or 1e-3 <= abs(value) < 1e4:
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    digits, exponent = f"{value:.2e}".split("e")
    return f"{float(digits):g}e{int(exponent)}"


def median(values: Tensor) -> float:
    """The middle value, or the mean of the middle two. Infinite values are allowed."""
    ordered = values.sort().values
    return float(ordered[(len(values) - 1) // 2] + ordered[len(values) // 2]) / 2


def extent(values: Tensor) -> str:
    """The best and the worst seed."""
    return f"{number(values.min())} to {number(values.max())}"


def spread(values: Tensor) -> str:
    """The median, then the best and the worst seed."""
    return f"{number(median(values))} ({extent(values)})"


def tally(successes: Tensor) -> str:
    """How many seeds succeeded."""
    return f"{int(successes.sum())} of {len(successes)}"


def rate(successes: Tensor) -> str:
    """How many seeds succeeded, with Wilson's 95% interval for the rate."""
    interval = stats.binomtest(int(successes.sum()), len(successes)).proportion_ci(method="wilson")
    return f"{tally(successes)} ({interval.low:.0%} to {interval.high:.0%})"


@dataclass(frozen=True)
class Ratio:
    """The median ratio of paired errors, with its 95% interval from order statistics."""

    middle: float
    low: float
    high: float

    @classmethod
    def of(cls, errors: Tensor, others: Tensor) -> "Ratio":
        """Compare seed by seed. Under six pairs give no interval, and so (0, ∞)."""
        ratios = (errors / others).where(errors != others, 1.0).sort().values
        outside = int(stats.binom.ppf(0.025, len(ratios), 0.5))
        if outside == 0:
            return cls(median(ratios), 0.0, math.inf)
        return cls(median(ratios), float(ratios[outside - 1]), float(ratios[-outside]))

    def __str__(self) -> str:
        return f"{number(self.middle)} ({number(self.low)} to {number(self.high)})"


def verdict(held: int, of: int) -> str:
    """Whether a claim held in all, some or none of its cases."""
    return "yes" if held == of else "in part" if held else "no"
