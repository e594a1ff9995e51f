"""The figure of a fit: which rows form a curve, and which curves share a panel."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from symnet.compiler.frontend.leaves import listing
from symnet.compiler.frontend.naming import name_of
from symnet.compiler.ir.graph import walk
from symnet.errors import SymnetValueError
from symnet.fitting.components import Components
from symnet.fitting.model import Inputs
from symnet.fitting.prediction import Curve, along, axis_of
from symnet.fitting.samples import Array
from symnet.reporting.figures import Panel, Series, draw

MOST_PANELS, MOST_COLOURS = 36, 10
# With more panels than this, the residuals are left out.
_MOST_WITH_RESIDUALS = 6
_MOST_COLUMNS = 6


class PlotOptions(NamedTuple):
    """As `plot` takes them."""

    x: Any
    panels: bool | None
    components: Any
    log: str | None
    band: float | None
    xlabel: str | None
    ylabel: str | Sequence[str] | None


class Piece(NamedTuple):
    """The fit in one group and one experiment, with the values of its parameters by name."""

    title: str
    curve: Curve
    parameters: Mapping[str, Any]


class _Course(NamedTuple):
    """Rows of one output that lie along one curve."""

    piece: Piece
    title: str
    name: str
    output: int
    rows: Array
    axis: int | None = None
    # The inputs along the axis that the curve should reach. None if the rows differ in other inputs too.
    span: Array | None = None


def label_text(label: Any) -> str:
    return ", ".join(map(str, label)) if isinstance(label, tuple) else str(label)


def time_of(curve: Curve) -> tuple[int | None, list[float]]:
    """The input that is the time of the model's differential equations or doses, and its start if that is known."""
    systems = [node for node in curve.formula.graph.ordered() if node.op == "ode"]
    slots = {leaf.attr.slot for leaf in walk([node.args[0] for node in systems]) if leaf.op == "input"}
    if curve.source and curve.source.dosings:
        slots = {n for n, slot in enumerate(curve.formula.inputs) if slot.name == curve.source.dosings[0].time}
    slots = {n for n in slots if not curve.source or curve.formula.inputs[n].name not in curve.source.constants}
    starts = {float(node.args[1].attr) for node in systems if node.args[1].op == "constant"}
    return slots.pop() if len(slots) == 1 else None, list(starts) if len(starts) == 1 else []


def _outputs(piece: Piece) -> Iterator[_Course]:
    """The measured rows of each output, or of each label of a long table."""
    curve, source = piece.curve, piece.curve.source
    measured, keys = curve.samples.measured, (source.layout if source else curve.formula.layout).keys
    width = measured.shape[1]
    names = curve.samples.names or [name_of(key) for key in keys] * (len(keys) == width)
    names = names or ([f"output {number}" for number in range(width)] if width > 1 else ["target"])
    found = [(name, output, measured[:, output]) for output, name in enumerate(names)]
    if source and source.output is not None:
        found = [(name_of(key), 0, measured[:, 0] & (curve.codes == code)) for code, key in enumerate(source.choices)]
    yield from (_Course(piece, "", name, output, np.flatnonzero(rows)) for name, output, rows in found if rows.any())


def _axis(course: _Course, x: Any) -> int | None:
    curve, slots = course.piece.curve, course.piece.curve.formula.inputs
    if x is not None:
        names = [slot.name for slot in slots]
        if name_of(x) not in names or slots[names.index(name_of(x))].shape:
            raise SymnetValueError(
                f"x names {name_of(x)!r}, which is no input of the formula. Choose from: {listing(names)}"
            )
        return names.index(name_of(x))
    time, varying = time_of(curve)[0], axis_of(slots, curve.samples.take(slots, course.rows))
    return time if varying is None else varying


def _split(course: _Course, axis: int | None, is_asked: bool) -> list[_Course]:
    """By subject, and by the values of the other inputs."""
    if axis is None:
        return [course]
    curve, rows, source = course.piece.curve, course.rows, course.piece.curve.source
    inputs, subjects = curve.inputs, np.full(curve.inputs.rows, "", object)
    if source and source.dosings and len(set(own := [source.subjects[0][row] for row in curve.source_rows])) > 1:
        subjects[:] = [f"{', '.join(source.dosings[0].subject)} {label_text(subject)}" for subject in own]
    others = [
        (slot, c[0]) for n, (slot, c) in enumerate(zip(curve.formula.inputs, inputs.columns, strict=True)) if n != axis
    ]
    others = [(slot, column) for slot, column in others if (column[rows] != column[rows[0]]).any()]
    members: dict[Any, list[int]] = {}
    for row in rows.tolist() if others or subjects.any() else ():
        members.setdefault((subjects[row], *(column[row].tobytes() for _, column in others)), []).append(row)
    if len(members) > max(len(set(subjects)), min(MOST_PANELS, len(rows) / 2)):
        return [course._replace(axis=axis if is_asked else None)]
    hidden = source.dose_inputs.all_names if source else ()
    shown = [(slot, column) for slot, column in others if not slot.shape and slot.name not in hidden]
    time, start = time_of(curve)
    found = []
    for own_rows in map(np.array, members.values() or [rows]):
        subject = subjects[own_rows[0]]
        is_named = bool(subject) and len(members) == len(set(subjects[rows]))
        values = [] if is_named else [f"{slot.name} = {column[own_rows[0]]:g}" for slot, column in shown]
        # A time course is drawn from its start, and through the subject's doses.
        span = inputs.columns[axis][0][subjects == subject if axis == time and not values else own_rows]
        span = np.append(span[np.isfinite(span)], start if axis == time else [])
        found.append(
            course._replace(title=", ".join(filter(None, [subject, *values])), rows=own_rows, axis=axis, span=span)
        )
    return found


@np.errstate(all="ignore")
def _series(course: _Course, options: PlotOptions, label: str | None) -> Series:
    curve, rows, axis = course.piece.curve, course.rows, course.axis
    slots, column = curve.formula.inputs, slice(course.output, course.output + 1)
    samples, sigma = curve.samples.take(slots, rows), curve.error_bars
    series = Series(
        samples.target[:, column],
        curve.fitted[rows, column],
        sigma=None if sigma is None else sigma[rows, column],
        label=label,
        is_left_out=None if samples.weights is None else samples.weights[:, course.output] == 0,
    )
    if axis is None:
        if options.components:
            raise SymnetValueError("components need an input to be drawn against, with all others the same. Give x")
        return series
    series = series._replace(x=curve.inputs.columns[axis][0, rows], x_sigma=samples.x_sigma.get(slots[axis].name))
    # Where rows act on each other, the formula means something only on the data's own.
    if course.span is None or not curve.model.is_row_wise:
        return series

    def inputs_at(x: Array) -> Inputs:
        return curve.with_limits(along(slots, samples, axis, x), x.shape)

    def lines(x: Array) -> list[Array]:
        return [table[:, column] for table in curve.with_band(inputs_at(x), options.band)]

    if options.components:
        components = Components(curve, options.components, course.piece.parameters)
        series = series._replace(components=lambda x: components(inputs_at(x)))
    return series._replace(curve=lines, span=course.span)


def _courses(pieces: Sequence[Piece], x: Any) -> list[_Course]:
    wholes = [course for piece in pieces for course in _outputs(piece)]
    axes: dict[Any, int | None] = {}
    # Groups are drawn against the input that suits the largest.
    for course in sorted(wholes, key=lambda course: -len(course.rows)):
        if (key := (id(course.piece.curve.source), course.name)) not in axes:
            axes[key] = _axis(course, x)
    courses = [
        part._replace(title=", ".join(filter(None, (course.piece.title, part.title))))
        for course in wholes
        for part in _split(course, axes[id(course.piece.curve.source), course.name], x is not None)
    ]
    order = {title: place for place, title in enumerate(dict.fromkeys(course.title for course in courses))}
    return sorted(courses, key=lambda course: order[course.title])


def has_time_courses(curve: Curve) -> bool:
    return time_of(curve)[0] is not None or len(curve.samples.sources) > 1


def figure_of(
    pieces: Sequence[Piece],
    path: str | os.PathLike[str] | None,
    options: PlotOptions,
    *,
    legend_title: str | None = None,
    title: str | None = None,
) -> Any:
    """Each output gets a panel. With `panels`, each curve gets its own too, and otherwise its own colour."""
    courses = _courses(pieces, options.x)
    is_apart = (
        has_time_courses(pieces[0].curve) or bool(options.components) if options.panels is None else options.panels
    )
    titles, names = ([*dict.fromkeys(getattr(course, field) for course in courses)] for field in ("title", "name"))
    parts = ("real", "imaginary") if np.iscomplexobj(pieces[0].curve.fitted) else ("",)
    given = [options.ylabel] * len(names) if isinstance(options.ylabel, str) else list(options.ylabel or names)
    if len(given) not in (len(names), len(names) * len(parts)):
        raise SymnetValueError(
            f"ylabel has {len(given)} labels, but the outputs are {listing(names)}. Give one to each"
        )
    ylabels = (
        given if len(given) > len(names) else [f"{y}, {part} part" if part else y for y in given for part in parts]
    )
    together: dict[tuple[str, str, int | None], list[_Course]] = {}
    for course in courses:
        together.setdefault((course.title * is_apart, course.name, course.axis), []).append(course)
    if len(together) * len(parts) > MOST_PANELS:
        title = f"the first {MOST_PANELS} of {len(together) * len(parts):,} panels"
    panels: dict[tuple[str, str, int], Panel] = {}
    is_timed = time_of(pieces[0].curve)[0] is not None
    for (heading, name, axis), members in list(together.items())[: MOST_PANELS // len(parts)]:
        series = [
            _series(course, options, None if is_apart else course.title or None)._replace(
                colour=0 if is_apart else titles.index(course.title)
            )
            for course in members
        ]
        xlabel = "formula" if axis is None else options.xlabel or pieces[0].curve.formula.inputs[axis].name
        for part in range(len(parts)):
            panels[heading, name, len(panels)] = Panel(
                series,
                xlabel,
                ylabels[names.index(name) * len(parts) + part],
                options.log,
                residuals=len(together) * len(parts) <= _MOST_WITH_RESIDUALS,
                output=part,
                band_label=f"{100 * (options.band or 0):g}% confidence band",
                legend_title=None if is_apart else legend_title,
                title=f"{legend_title} {heading}" if legend_title and heading else heading,
                shows_whole_curve=is_timed or bool(options.components),
            )
    # If most curves have the same few outputs, each output keeps to its own column.
    cells = {(heading, name): panel for (heading, name, _), panel in panels.items()}
    grid = [cells.get((heading, name)) for heading in dict.fromkeys(heading for heading, _ in cells) for name in names]
    if 1 < len(names) <= _MOST_COLUMNS and len(names) < len(grid) < 1.5 * len(cells) and len(cells) == len(panels):
        return draw(grid, path, title=title, columns=len(names))
    return draw(list(panels.values()), path, title=title)
