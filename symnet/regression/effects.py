"""The figure of a discovery: the fit, the effect of each input, and the front.

An input's effect is its partial dependence (Friedman, 2001): the formula's mean over the rows when that input alone is
set to a value. Each row is drawn at its own effect plus its residual, as in a partial residual plot.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import sympy

from symnet.regression.dataset import Input, Schema
from symnet.regression.standard_errors import Rows
from symnet.regression.table import Array
from symnet.reporting.figures import FrontPanel, Panel, Series, draw, save_figure

_MOST_POINTS, _MOST_INPUTS, _ROWS_AVERAGED, _GRID = 5000, 7, 100, 120

# A panel of an input's effect comes with the labels of a category's levels, or with [] for numbers.
LabelledPanel = tuple[Panel, list[str] | None]


def _label(each: Input) -> str:
    return each.legend(()).replace(" is in ", ", in ") if each.kind in ("date", "duration") else each.name


def _effect(
    each: Input, read: list[sympy.Symbol], columns: Array, residuals: Array, values: Callable[[Array], Array]
) -> tuple[Series, list[str]]:
    """The series, and the names of a category's levels."""
    own = [read.index(symbol) for symbol in each.symbols if symbol in read]
    labels = []
    if each.kind == "category":
        # The levels that the formula does not tell apart are drawn as one.
        labels = [str(level) for level, symbol in zip(each.marked, each.symbols, strict=True) if symbol in read]
        rest = [str(level) for level in each.levels if str(level) not in labels]
        labels += rest if len(rest) < 2 else ["others"]
        settings, grid = np.eye(len(own), len(labels)), np.arange(len(labels), dtype=float)
        x = np.where(columns[own].any(0), columns[own].argmax(0), len(own)).astype(float)
    else:
        x = columns[own[0]]
        grid = np.union1d(np.quantile(x, np.linspace(0, 1, _GRID)), np.linspace(x.min(), x.max(), _GRID))
        settings = grid[None]
    some = columns[:, :: -(-len(x) // _ROWS_AVERAGED)]
    changed = np.repeat(some[:, None], len(grid), axis=1)
    changed[own] = settings[:, :, None]
    means = np.ma.masked_invalid(values(changed.reshape(len(read), -1))).reshape(len(grid), -1).mean(1).filled(np.nan)
    effect = np.interp(x, grid, means)
    if not labels:
        return Series(effect + residuals, effect, x, lambda along: [np.interp(along, grid, means)]), labels
    # Each level has a cloud of points with a short bar through it.
    x = x + np.random.default_rng(0).uniform(-0.25, 0.25, len(x))

    def bars(along: Array) -> list[Array]:
        return [np.where(abs(along - along.round()) < 0.3, means[along.round().astype(int)], np.nan)]

    return Series(effect + residuals, effect, x, bars), labels


def discovery_panels(
    schema: Schema,
    read: list[sympy.Symbol],
    rows: Rows,
    values: Callable[[Array], Array],
    band: Callable[[Array], Sequence[Array]],
) -> list[LabelledPanel]:
    """`rows`, `values` and `band` have a column for each symbol that is `read`."""
    shown = np.flatnonzero(np.isfinite(rows.residuals))
    shown = shown[:: -(-len(shown) // _MOST_POINTS)]
    columns, target, residuals = rows.columns[:, shown], rows.target[shown], rows.residuals[shown]
    inputs, name, levels = schema.reading(read), schema.target_name, {}
    if len(inputs) == 1 and inputs[0].kind != "category":
        series = Series(target, target - residuals, columns[0], lambda x: [values(x[None]), *band(x[None])])
        panels = [Panel([series], _label(inputs[0]), name, "auto", False, band_label="95% confidence band")]
    elif not inputs:
        series = Series(target, target - residuals, columns[0])
        panels = [Panel([series], str(schema.symbols[0]), name, residuals=False)]
    else:
        is_wide = 0 < 50 * min(target.min(), (target - residuals).min()) < target.max()
        series = Series(target, target - residuals)
        panels = [Panel([series], "formula", name, "xy" if is_wide else None, residuals=False)]
        effects = [(each, *_effect(each, read, columns, residuals, values)) for each in inputs]
        for each, series, labels in sorted(effects, key=lambda item: -np.nanstd(item[1].predicted))[:_MOST_INPUTS]:
            levels[len(panels)] = labels
            panels.append(Panel([series], _label(each), f"{name}, other inputs averaged", residuals=False))
    return [(panel, levels.get(position)) for position, panel in enumerate(panels)]


def plot_discovery(
    panels: Sequence[LabelledPanel], front: list[tuple[int, float]], title: str, path: str | os.PathLike[str] | None
) -> Any:
    """The chosen formula leads `front`, which is not drawn if it is empty."""
    fronts = [FrontPanel(front[1:], front[0])] if front else []
    figure = draw([*(panel for panel, _ in panels), *fronts], title=title)
    for position, (_, labels) in enumerate(panels):
        if labels == []:
            figure.axes[position].locator_params("x", nbins=6, steps=[1, 2, 5, 10])
        elif labels:
            figure.axes[position].set_xticks(
                range(len(labels)), labels, parse_math=False, rotation=30 * (len(labels) > 4)
            )
    return save_figure(figure, path)
