"""The figure of any result: panels of data with a formula through them, and the front of a search."""

import itertools
import math
import os
import textwrap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from symnet.errors import SymnetValueError, import_extra
from symnet.statistics.least_squares import Array
from symnet.trained_ops.files import replacing

_PANELS_IN_A_ROW, _CURVE_POINTS = 3, 1000
# More points than this are drawn small, without error bars, and as pixels in a vector file.
_MANY_POINTS = 2000
# More points than this are drawn smaller and paler, so that the curve shows.
_CROWD = 150


class Series(NamedTuple):
    """Data with their fit. Each array has a row for each sample, and may have a column for each output."""

    target: Array
    predicted: Array
    # Without it, the data are drawn against the formula's value.
    x: Array | None = None
    # Maps values of x to the formula's values, followed by the two edges of a band if there is one.
    curve: Callable[[Array], Sequence[Array]] | None = None
    sigma: Array | None = None
    x_sigma: Array | None = None
    # A series with a label has one colour for its points and its curve.
    label: str | None = None
    # The number of that colour. By default, the series' position in its panel.
    colour: int | None = None
    # The rows of weight 0, which the fit has not used.
    is_left_out: Array | None = None
    # Values of x that the curve should reach, besides those of the data.
    span: Array | None = None
    # Maps values of x to the parts of the formula, by name.
    components: Callable[[Array], Mapping[Any, Array]] | None = None


class Panel(NamedTuple):
    """One output of some series, above its residuals."""

    series: Sequence[Series]
    xlabel: str
    ylabel: str
    # The logarithmic axes: "x", "y" or "xy". With "auto", those whose data are positive and span a factor of 50.
    log: str | None = None
    residuals: bool = True
    # The column to draw. A complex output has two, for its real and its imaginary part.
    output: int = 0
    band_label: str = ""
    legend_title: str | None = None
    title: str = ""
    # Otherwise a curve is cut off where it goes far beyond the data.
    shows_whole_curve: bool = False


class FrontPanel(NamedTuple):
    """The complexity and the error of each formula on a front, and of the one that was chosen."""

    points: Sequence[tuple[int, float]]
    chosen: tuple[int, float]
    ylabel: str = "mean squared error"


def draw(
    panels: Sequence[Panel | FrontPanel | None],
    path: str | os.PathLike[str] | None = None,
    *,
    title: str | None = None,
    columns: int | None = None,
) -> Any:
    """A matplotlib figure with so many `columns` of panels, which is also saved if there is a `path`.

    None leaves a place empty. Labels and titles are drawn as they are, and never read as mathematics.
    """
    width = columns or min(len(panels), max(_PANELS_IN_A_ROW, math.ceil(math.sqrt(len(panels)))))
    height, has_residuals = -(-len(panels) // width), [isinstance(panel, Panel) and panel.residuals for panel in panels]
    # Many panels are drawn smaller.
    is_many = len(panels) > 6 and not any([*has_residuals, *(isinstance(panel, FrontPanel) for panel in panels)])
    shrink = 0.7 if is_many else 1
    size = (1.5 + 4.5 * shrink * width, (4.8 if any(has_residuals) else 3.6) * shrink * height)
    figure = import_extra("matplotlib.figure", "plot").Figure(
        figsize=size, layout="constrained" if shrink == 1 else None
    )
    grid = figure.add_gridspec(2 * height, width, height_ratios=(3, 1) * height)
    if shrink < 1:
        # Solving for the layout of many panels takes seconds, so they get fixed margins, in inches.
        margins = {"left": 0.9 / size[0], "right": 1 - 0.2 / size[0], "bottom": 0.6 / size[1]}
        grid.update(**margins, top=1 - (0.9 if title else 0.4) / size[1], wspace=0.33, hspace=1.5)
    places = [(2 * (number // width), number % width) for number, panel in enumerate(panels) if panel]
    drawn = [panel for panel in panels if panel]
    uppers = [
        figure.add_subplot(grid[row : row + (1 if is_split else 2), column])
        for (row, column), is_split in zip(places, itertools.compress(has_residuals, panels), strict=True)
    ]
    # By label, the first panel that has it and what it looks like.
    entries: dict[str, tuple[Any, Any]] = {}
    for panel, upper, (row, column) in zip(drawn, uppers, places, strict=True):
        if isinstance(panel, FrontPanel):
            _draw_front(upper, panel)
            continue
        _draw_panel(upper, figure.add_subplot(grid[row + 1, column], sharex=upper) if panel.residuals else None, panel)
        for artist in (*upper.lines, *upper.collections):
            if artist.get_gid() == "legend":
                entries.setdefault(artist.get_label(), (upper, artist))
    if entries:
        first = next(iter(entries.values()))[0]
        panel = drawn[uppers.index(first)]
        assert isinstance(panel, Panel)
        # The labels are passed by hand, since matplotlib would hide those that start with an underscore.
        first.legend(
            [artist for _, artist in entries.values()],
            list(entries),
            frameon=False,
            title=panel.legend_title and _literal(panel.legend_title),
            ncols=1 + len(panel.series) // 7,
            fontsize="small" if shrink < 1 else None,
        )
    if title:
        figure.suptitle(_literal(textwrap.fill(title, 20 + 40 * width)))
    if any(has_residuals):
        figure.align_ylabels()
    return save_figure(figure, path)


def _literal(text: str) -> str:
    # Between two dollar signs, matplotlib would read a formula.
    return text.replace("$", r"\$")


def _in_legend(label: str | None) -> dict[str, str]:
    return {"label": _literal(label), "gid": "legend"} if label else {}


def _column(table: Array, series: Series, output: int) -> Array:
    table = np.reshape(table, (len(table), -1))
    is_complex = np.iscomplexobj(series.predicted)
    return (np.ascontiguousarray(table, complex).view(float) if is_complex else table)[:, output]


def _grid(x: Array, is_log: bool) -> Array:
    shown = x[x > 0] if is_log and (x > 0).any() else x
    spaced = np.geomspace if is_log and shown.min() > 0 else np.linspace
    return np.union1d(spaced(shown.min(), shown.max(), _CURVE_POINTS), shown if len(shown) < _MANY_POINTS else [])


def _draw_panel(upper: Any, lower: Any, panel: Panel) -> None:
    if panel.log not in (None, "x", "y", "xy", "auto"):
        raise SymnetValueError(f'log names the logarithmic axes, "x", "y" or "xy", not {panel.log!r}')
    x = np.concatenate([_column(s.predicted, s, panel.output) if s.x is None else s.x for s in panel.series])
    y = np.concatenate([_column(s.target, s, panel.output) for s in panel.series])
    log = panel.log or ""
    if log == "auto":
        # Noise near 0 must not make an axis logarithmic, and a control at a dose of 0 must not keep it from being so.
        fitted = np.concatenate([_column(s.predicted, s, panel.output) for s in panel.series])
        has_control = x.min() == 0 < x.max() and 20 * np.median(np.unique(x)) < x.max()
        log = "x" * bool(has_control or 0 < 50 * x.min() < x.max())
        log += "y" * bool(y.min() > 0 and 0 < 50 * fitted.min() < fitted.max())
    for number, series in enumerate(panel.series):
        _draw_series(upper, lower, panel._replace(log=log), series, number if series.colour is None else series.colour)
    upper.set(ylabel=_literal(panel.ylabel), **{f"{axis}scale": "log" for axis in log})
    if panel.log == "auto" and "x" in log and not x.min():
        upper.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(x[x > 0].min())))
        upper.set_xlim(-x[x > 0].min() / 2, 2 * x.max())
    upper.set_title(_literal(panel.title), fontsize="medium")
    (lower or upper).set_xlabel(_literal(panel.xlabel))
    if "x" not in log:
        _thin_ticks(lower or upper)
    if lower:
        lower.set_ylabel("residual")
        upper.tick_params(labelbottom=False, which="both")
    if panel.shows_whole_curve and "y" not in log:
        # A band that is wide in one place must not flatten the data and the curve.
        lines = np.concatenate([line.get_ydata() for line in upper.lines])
        y = np.append(y, lines)
    # A curve may have a pole between the points, or a tail that falls by a hundred decades.
    y = y[np.isfinite(y) & ((y > 0) | ("y" not in log))]
    if len(y) and ("y" in log or np.ptp(y)):
        room = np.ptp(y) * (0.3 if panel.shows_whole_curve else 1)
        low, high = (y.min() / 10, y.max() * 10) if "y" in log else (y.min() - room, y.max() + room)
        upper.set_ylim(max(upper.get_ylim()[0], low), min(upper.get_ylim()[1], high))


def _thin_ticks(axes: Any) -> None:
    """Matplotlib leaves room for about four digits at each tick, so longer labels, such as years, would overlap."""
    locator, formatter = axes.xaxis.get_major_locator(), axes.xaxis.get_major_formatter()
    points_per_unit = 72 * axes.figure.get_figwidth() * axes.get_position().width / np.ptp(axes.get_xlim())
    digit_width = 0.64 * axes.xaxis.get_major_ticks(1)[0].label1.get_fontsize()
    for bins in range(8, 1, -1):
        ticks = locator()
        if (max(map(len, formatter.format_ticks(ticks))) + 1) * digit_width < (ticks[1] - ticks[0]) * points_per_unit:
            # The layout may yet widen the axes, which must not bring more ticks.
            locator.set_params(nbins=min(bins + 1, max(axes.xaxis.get_tick_space(), 1)))
            return
        locator.set_params(nbins=bins, steps=[1, 2, 5, 10])


def _draw_series(upper: Any, lower: Any, panel: Panel, series: Series, number: int) -> None:
    y, predicted = (_column(table, series, panel.output) for table in (series.target, series.predicted))
    x, is_large = predicted if series.x is None else series.x, len(y) > _MANY_POINTS
    along, fitted, edges = np.sort(x), predicted[np.argsort(x)], []
    if series.x is not None and series.curve:
        along = _grid(x if series.span is None else np.append(x, series.span), "x" in (panel.log or ""))
        fitted, *edges = (_column(table, series, panel.output) for table in series.curve(along))
    used = np.ones(len(y), bool) if series.is_left_out is None else ~series.is_left_out
    point_colour, line_colour = f"C{number}", f"C{number if series.label else 1}"
    crowding = max(len(y) / _CROWD, 1) ** 0.5
    dots = {"color": point_colour, "markersize": max(5 / crowding**0.6, 1.5), "rasterized": is_large}
    dots["alpha"] = max(1 / crowding, 0.3)
    upper.plot(x[used], y[used], ".", **dots, **_in_legend(series.label or "data"))
    line: dict[str, Any] = {"color": line_colour, "linewidth": 1.2 if crowding == 1 else 1.6, "zorder": 3}
    if crowding > 1 and series.label:
        # The curve has the colour of its points, so a white edge sets it off.
        line["path_effects"] = [import_extra("matplotlib.patheffects", "plot").withStroke(linewidth=3, foreground="w")]
    upper.plot(along, fitted, **line, **_in_legend(None if series.label else "formula"))
    if edges:
        legend = _in_legend(None if series.label else panel.band_label)
        upper.fill_between(along, *edges, color=line_colour, alpha=0.25, linewidth=0, zorder=2.5, **legend)
    for place, (name, values) in enumerate(series.components(along).items() if series.components else ()):
        style = {"color": line_colour if series.label else f"C{2 + place % 8}", "linewidth": 1.1, "zorder": 2.7}
        upper.plot(
            along,
            _column(values, series, panel.output),
            "--",
            **style,
            **_in_legend(None if series.label else str(name)),
        )
    if lower:
        lower.axhline(0, color="0.4" if series.label else line_colour, linewidth=1, zorder=3)
        lower.plot(x[used], (y - predicted)[used], ".", **dots)
    if series.sigma is not None and not is_large:
        sigma, x_sigma = _column(series.sigma, series, panel.output)[used], series.x_sigma
        style = {"color": point_colour, "linewidth": 0.7, "alpha": crowding**-2, "zorder": 1}
        upper.errorbar(x[used], y[used], sigma, None if x_sigma is None else x_sigma[used], fmt="none", **style)
        if lower:
            lower.errorbar(x[used], (y - predicted)[used], sigma, fmt="none", **style)
    if not used.all():
        crosses = {"color": "0.55", "markersize": max(5 / crowding**0.6, 2.5), "markeredgewidth": 0.8}
        upper.plot(x[~used], y[~used], "x", **crosses, **_in_legend("weight 0"))


def _draw_front(axes: Any, front: FrontPanel) -> None:
    sizes, losses = np.array(front.points).T
    # An exact formula has an error of 0, which a logarithmic axis cannot show.
    floor = losses[losses > 0].min(initial=1) / 100
    axes.plot(sizes, np.maximum(losses, floor), "o-", drawstyle="steps-post", markersize=4)
    axes.plot(front.chosen[0], max(front.chosen[1], floor), "*", markersize=14, label="chosen")
    axes.set(xlabel="complexity", ylabel=_literal(front.ylabel), yscale="log")
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.legend(frameon=False)


def save_figure(figure: Any, path: str | os.PathLike[str] | None) -> Any:
    """Write the figure, if there is a path, in the format that its ending names."""
    if path is not None:
        kind = Path(path).suffix[1:].lower() or "png"
        if kind not in figure.canvas.get_supported_filetypes():
            raise SymnetValueError(f"a plot cannot be saved as {kind!r}. End the name in .png, .svg or .pdf")
        with replacing(Path(path)) as temporary:
            figure.savefig(temporary, format=kind, dpi=150)
    return figure
