"""The picture of a fit above its residuals."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from symnet.errors import SymnetValueError, import_extra
from symnet.fitting.samples import Array
from symnet.trained_ops.files import replacing

_MOST_PANELS, _CURVE_POINTS = 6, 1000
# More points than this are drawn small, without error bars, and as pixels in a vector file.
_MANY_POINTS = 2000


class Series(NamedTuple):
    """Data with their fit. Tables have a row for each sample and a column for each output, and may be complex."""

    target: Array
    predicted: Array
    # The input, if only one varies. Otherwise the data are drawn against the formula's value.
    x: Array | None = None
    # Values of x -> a table of the formula's, followed by those of a band's two edges if there is one.
    curve: Callable[[Array], Sequence[Array]] | None = None
    sigma: Array | None = None
    x_sigma: Array | None = None
    label: str | None = None


def _columns(table: Array, is_complex: bool) -> Array:
    return (np.ascontiguousarray(table, complex).view(float) if is_complex else table).T


def _grid(x: Array, is_log: bool) -> Array:
    shown = x[x > 0] if is_log and (x > 0).any() else x
    spaced = np.geomspace if is_log and shown.min() > 0 else np.linspace
    return np.union1d(spaced(shown.min(), shown.max(), _CURVE_POINTS), shown if len(shown) < _MANY_POINTS else [])


def _literal(text: str) -> str:
    # Between two dollar signs, matplotlib would read a formula.
    return text.replace("$", r"\$")


def _draw(axes: Any, series: Series, colours: tuple[str, str], band: str, is_log: bool) -> None:
    is_complex, is_large = np.iscomplexobj(series.predicted), len(series.target) > _MANY_POINTS
    target, predicted = (_columns(table, is_complex) for table in (series.target, series.predicted))
    grid = _grid(series.x, is_log) if series.x is not None and series.curve else None
    curves = [_columns(table, is_complex) for table in series.curve(grid)] if series.curve and grid is not None else []
    dots = {"color": colours[0], "markersize": 1.5 if is_large else 5, "rasterized": is_large}
    for output, (upper, lower) in enumerate(axes.T):
        x, y = predicted[output] if series.x is None else series.x, target[output]
        upper.plot(x, y, ".", label=_literal(series.label or "data"), **dots)
        along, fitted = (grid, curves[0][output]) if curves else (np.sort(x), predicted[output][np.argsort(x)])
        upper.plot(along, fitted, color=colours[1], linewidth=1.2, label=None if series.label else "formula")
        if len(curves) > 1:
            style = {"color": colours[1], "alpha": 0.25, "linewidth": 0, "label": None if series.label else band}
            upper.fill_between(along, curves[1][output], curves[2][output], **style)
        lower.axhline(0, color="0.4" if series.label else colours[1], linewidth=1)
        lower.plot(x, y - predicted[output], ".", **dots)
        if series.sigma is not None and not is_large:
            sigma, style = _columns(series.sigma, is_complex)[output], {"color": colours[0], "linewidth": 0.7}
            upper.errorbar(x, y, sigma, series.x_sigma, fmt="none", **style)
            lower.errorbar(x, y - predicted[output], sigma, fmt="none", **style)


def plot_fit(
    series: Sequence[Series],
    path: str | os.PathLike[str] | None,
    *,
    xlabel: str,
    ylabels: Sequence[str],
    log: str | None = None,
    band: str = "",
    title: str | None = None,
) -> Any:
    """A matplotlib figure with a column for each real output. `band` and `title` are for the legend."""
    if log not in (None, "x", "y", "xy"):
        raise SymnetValueError(f'log names the logarithmic axes, "x", "y" or "xy", not {log!r}')
    if np.iscomplexobj(series[0].predicted) and len(ylabels) == series[0].predicted.shape[1]:
        ylabels = [f"{label}, {part} part" for label in ylabels for part in ("real", "imaginary")]
    count = min(len(ylabels), _MOST_PANELS)
    figure = import_extra("matplotlib.figure", "plot").Figure(figsize=(1.5 + 4.5 * count, 4.8), layout="constrained")
    axes = figure.subplots(2, count, sharex="col", squeeze=False, height_ratios=(3, 1))
    for number, one in enumerate(series):
        _draw(axes, one, (f"C{number}", f"C{number if one.label else 1}"), band, "x" in (log or ""))
    for (upper, lower), ylabel in zip(axes.T, ylabels, strict=False):
        upper.set(ylabel=_literal(ylabel), **{f"{axis}scale": "log" for axis in log or ""})
        lower.set(xlabel=_literal(xlabel), ylabel="residual")
        if "y" in (log or "") and len(shown := np.concatenate([line.get_ydata() for line in upper.lines[::2]])):
            # The curve's tail may fall by a hundred decades.
            upper.set_ylim(
                bottom=max(upper.get_ylim()[0], shown[shown > 0].min(initial=np.inf) / 10)
                if (shown > 0).any()
                else None
            )
    axes[0, 0].legend(frameon=False, title=title and _literal(title), ncols=1 + len(series) // 7)
    figure.align_ylabels()
    return save_figure(figure, path)


def save_figure(figure: Any, path: str | os.PathLike[str] | None) -> Any:
    """Write the figure, if there is a path, in the format that its ending names."""
    if path is not None:
        kind = Path(path).suffix[1:].lower() or "png"
        if kind not in figure.canvas.get_supported_filetypes():
            raise SymnetValueError(f"a plot cannot be saved as {kind!r}. End the name in .png, .svg or .pdf")
        with replacing(Path(path)) as temporary:
            figure.savefig(temporary, format=kind, dpi=150)
    return figure
