"""`symnet.verify`."""

import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mpmath import mp

from symnet.errors import SymnetValueError, import_extra
from symnet.inspection.columns import ColumnFunction
from symnet.inspection.formatting import aligned, number_text, point_text, printable
from symnet.inspection.oracle.comparison import Reference, Sample, Tally
from symnet.inspection.oracle.error_bounds import TOLERANCE
from symnet.inspection.verify.points import choose_points, read_ranges
from symnet.module import Net
from symnet.state import require_net
from symnet.trained_ops.files import replacing

_QUANTILES = {"median": 0.5, "90%": 0.9, "99%": 0.99, "max": 1.0}
# By default the number of samples times the formula's nodes stays under this.
_WORK = 50_000


@dataclass(frozen=True)
class Worst:
    """The number that is furthest from the exact one, in running error bounds."""

    inputs: dict[str, complex]
    entry: int  # among the flattened results
    by: str | None  # for a derivative, the input
    computed: complex
    exact: complex | None
    ulps: float
    bounds: float


@dataclass(frozen=True)
class Errors:
    """How the values, or the derivatives, compare. `ulps` holds quantiles of the error within the ranges."""

    checked: int
    failed: int
    nan: int  # of those checked: where SymPy's value is not in the domain
    unbounded: dict[str, int]  # not checked, by reason
    ulps: dict[str, float]
    worst: Worst | None


@dataclass(frozen=True, repr=False)
class Verification:
    """What `verify` found. It is true if `ok`."""

    ok: bool
    points: int
    values: Errors
    gradients: Errors
    _tallies: tuple[Tally, Tally] = field(compare=False)

    @property
    def worst(self) -> Worst | None:
        """The worst value, unless only derivatives fail."""
        return self.gradients.worst if self.gradients.failed and not self.values.failed else self.values.worst

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        """The findings as plain dicts and numbers."""
        return {
            "ok": self.ok,
            "points": self.points,
            "values": asdict(self.values),
            "gradients": asdict(self.gradients),
        }

    def __repr__(self) -> str:
        kinds = {"values": self.values, "derivatives": self.gradients}
        failed = self.values.failed + self.gradients.failed
        if self.ok:
            verdict = f"OK: within {TOLERANCE} running error bounds of SymPy"
        elif failed:
            verdict = f"FAILED: {failed:,} numbers are more than {TOLERANCE} running error bounds from SymPy"
        else:
            verdict = "NOT VERIFIED: no value within the ranges has a finite error bound"
        table = [["", "checked", "failed", "no bound", *(f"{name} ulps" for name in _QUANTILES)]]
        notes = []
        for kind, errors in kinds.items():
            counts = (errors.checked, errors.failed, sum(errors.unbounded.values()))
            table.append(
                [kind, *(f"{n:,}" for n in counts), *(f"{u:.3g}" if u == u else "-" for u in errors.ulps.values())]
            )
            if (worst := errors.worst) and worst.bounds:
                what = "value" if worst.by is None else f"derivative by {printable(worst.by)}"
                notes += [
                    f"Worst {what}{f' (entry {worst.entry})' * bool(worst.entry)}, at {point_text(worst.inputs)}:",
                    f"  {number_text(worst.computed)} for {number_text(worst.exact)}: "
                    f"{worst.ulps:.3g} ulps, {worst.bounds:.3g} bounds",
                ]
        if self.values.nan:
            notes.append(f"{self.values.nan:,} values are not in the formula's domain, and have to be NaN.")
        for kind, errors in kinds.items():
            if errors.unbounded:
                notes.append(
                    f"No finite bound for {kind}: {', '.join(f'{why} {n:,}' for why, n in errors.unbounded.items())}."
                )
        return "\n".join([f"{verdict}, at {self.points:,} points", "", *aligned(table, 1), "", *notes]).rstrip()

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A matplotlib figure of the errors, in ulps and against the tolerance, which is saved if `path` is given."""
        figure = import_extra("matplotlib.figure", "plot").Figure(figsize=(9, 3.6), layout="constrained")
        by_ulps, by_bounds = figure.subplots(1, 2, sharey=True)
        for panel, measure in ((by_ulps, "ulps"), (by_bounds, "bounds")):
            errors = [
                np.log10(np.clip([getattr(sample, measure) for sample in tally.nonzero], 1e-3, 1e20))
                for tally in self._tallies
            ]
            top = max([2.0, *(each.max() for each in errors if each.size)])
            for each, label in zip(errors, ("values", "derivatives"), strict=True):
                panel.hist(
                    10**each, np.logspace(-3.01, top + 0.01, 40), histtype="step", linewidth=1.5, log=True, label=label
                )
            panel.set_xscale("log")
        by_ulps.set(xlabel="error in ulps (exact results at the far left)", ylabel="count")
        by_bounds.set(xlabel="error in running error bounds")
        by_bounds.axvline(TOLERANCE, color="crimson", linestyle="--", label="tolerance")
        figure.legend(*by_bounds.get_legend_handles_labels(), loc="outside right center")
        figure.suptitle(repr(self).partition("\n")[0], fontsize="medium")
        if path is not None:
            suffix = Path(path).suffix.lower().lstrip(".")
            if suffix not in figure.canvas.get_supported_filetypes():
                raise SymnetValueError(
                    f"cannot tell a picture format from {os.fspath(path)!r}. End it in .png, .svg or .pdf"
                )
            with replacing(path) as scratch:
                figure.savefig(scratch, format=suffix)
        return figure


def verify(
    net: Net,
    ranges: Any = (-10, 10),
    *,
    samples: int | None = None,
    beyond: bool = True,
    dtype: torch.dtype = torch.float64,
    expr: Any = None,
    seed: int = 0,
) -> Verification:
    """Check a compiled formula's values, and its derivatives by the inputs, against exact SymPy.

    Args:
        net: What `symnet.compile` or `fuse` gave.
        ranges: `(low, high)` by input name or symbol, or one pair for all. Complex ends are a rectangle's corners.
        samples: How many points to spread evenly over the ranges: by default 200, or fewer for a large formula.
            More are added: by exponent, at the ranges' ends, at zero, and at extreme magnitudes.
        beyond: False leaves out the zeros and extreme magnitudes that lie outside the ranges.
        dtype: `torch.float64` or `torch.float32`.
        expr: The SymPy formula to compare with, by default the module's own. Needed if that calls `functions=`.
        seed: For the choice of points.

    >>> import symnet
    >>> symnet.verify(symnet.compile("x^2/y + sqrt(y)"), {"x": (-100, 100), "y": (0.1, 10)}).ok
    True
    >>> symnet.verify(symnet.compile("x*y", ops="paper"), (1, 5)).ok
    False
    """
    require_net(net, "verify")
    function = ColumnFunction(net)
    if samples is None:
        samples = min(200, max(4, _WORK // len(net.compiled.formula.graph.nodes)))
    if not isinstance(samples, int) or samples < 1:
        raise SymnetValueError(f"samples must be a whole number of at least 1, not {samples!r}")
    if dtype not in (torch.float64, torch.float32):
        raise SymnetValueError(f"dtype must be torch.float64 or torch.float32, not {dtype!r}")
    oracle = function.oracle(dtype, gradients=True, expr=expr)
    with torch.inference_mode(False):
        columns, inside = choose_points(function, read_ranges(function, ranges), samples, dtype, seed, beyond=beyond)
        reference = Reference(oracle, columns, refine="bounded")
        tallies = reference.judge(function)
    directions = function.names + [
        f"im({name})" for name, column in zip(function.names, columns, strict=True) if column.is_complex()
    ]

    def describe(sample: Sample) -> Worst:
        inputs = dict(zip(function.names, reference.points[sample.row], strict=True))
        by = None if sample.direction is None else directions[sample.direction]
        return Worst(inputs, sample.entry, by, sample.computed, sample.expected, sample.ulps, sample.bounds)

    def summarise(tally: Tally, within: Tally) -> Errors:
        worst = (tally if tally.failures and not within.failures else within).worst
        return Errors(
            checked=len(tally.checked),
            failed=len(tally.failures),
            nan=sum(mp.isnan(sample.exact.value) for sample in tally.checked),
            unbounded=dict(tally.unbounded.most_common()),
            ulps=dict(zip(_QUANTILES, within.ulps_at(list(_QUANTILES.values())), strict=True)),
            worst=describe(worst) if worst else None,
        )

    within = [Tally([sample for sample in tally.samples if sample.row < inside]) for tally in tallies]
    values, gradients = map(summarise, tallies, within)
    ok = bool(within[0].checked) and not values.failed and not gradients.failed
    return Verification(ok, len(reference.points), values, gradients, tallies)
