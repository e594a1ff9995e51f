"""Digits that agree with NIST's certified values: from both of its starts, from none, and by `curve_fit` from ones."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import sympy as sp
from scipy.optimize import curve_fit

import symnet
from benchmarks.corpus import read_rows

# A set counts as solved with this many digits of every parameter.
SOLVED = 4


def digits(found: Mapping[str, float], certified: Mapping[str, float]) -> float:
    worst = max(abs(found[name] / value - 1) for name, value in certified.items())
    return max(-math.log10(max(worst, 1e-11)), 0) if math.isfinite(worst) else 0


def unlabelled_digits(found: Mapping[str, float], squares: float, row: Mapping[str, Any]) -> float:
    """With no start, like terms may come in any order and a squared width with either sign.

    So at the certified sum of squares, the parameters' sizes are compared in sorted order.
    """
    if not squares <= row["rss"] * (1 + 1e-6) + 1e-20:
        return digits(found, row["certified"])
    found, certified = (dict(zip(found, sorted(map(abs, v.values())), strict=True)) for v in (found, row["certified"]))
    return digits(found, certified)


def from_ones(row: Mapping[str, Any], data: Mapping[str, Any]) -> float:
    names, function = list(row["certified"]), sp.lambdify([list(data), *row["certified"]], sp.sympify(row["expr"]))
    x, y = np.array(list(data.values())), np.array(row["y"])
    try:
        values = curve_fit(function, x, y, np.ones(len(names)), maxfev=20_000)[0]
    except RuntimeError:
        return 0
    return unlabelled_digits(dict(zip(names, values, strict=True)), np.sum((function(x, *values) - y) ** 2), row)


def table(path: str) -> Iterator[str]:
    yield "| set | start 1 | start 2 | no start | `curve_fit` from ones |\n|---|---|---|---|---|"
    scores = []
    for row in read_rows(path):
        data = {name: np.array(values, float) for name, values in row.items() if name.startswith("x")}
        *started, alone = (symnet.fit(row["expr"], data, row["y"], s, progress=False) for s in (*row["starts"], None))
        own = [digits(result.params, row["certified"]) * result.converged for result in started]
        others = [unlabelled_digits(alone.params, alone.chi2, row) * alone.converged, from_ones(row, data)]
        cells = [f"{d:.1f}, {digits(result.stderr, row['stderr']):.1f}" for d, result in zip(own, started, strict=True)]
        yield f"| {row['name']} | {' | '.join(cells)} | {others[0]:.1f} | {others[1]:.1f} |"
        scores.append([*own, *others])
    counts = (np.array(scores) >= SOLVED).sum(0)
    yield f"| {SOLVED} digits or more | {' | '.join(f'{count} of {len(scores)}' for count in counts)} |"
