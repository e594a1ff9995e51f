"""`symnet.draw`. Graphviz, which comes inside the pygraphviz wheel, does the layout; DOT needs none."""

import contextlib
import html
import math
import numbers
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from symnet.errors import MissingExtraError, SymnetValueError, import_extra
from symnet.inspection.draw.grouping import Box, Sketch, sketch
from symnet.state import ModuleState, require_net
from symnet.trained_ops.files import replacing

MOST_NODES = 100
# Graphviz lays out a point for each row of boxes that an arrow crosses: 1,500 take it a second, and 5,000 take seven.
MOST_ROWS_CROSSED = 1500
_FORMATS = {".svg": "svg", ".png": "png", ".pdf": "pdf", ".dot": "dot", ".gv": "dot"}
_GREY = "#59636e"
# These have the same widths, so text stays centred on a machine that has only one of them.
_FONTS = "DejaVu Sans,Verdana,sans-serif"
# Each kind has its own shape as well as its own colour: (legend, shape, style, fill, outline).
_LOOKS = {
    "input": ("input", "ellipse", "filled", "#ffffff", "#1f2328"),
    "parameter": ("parameter", "ellipse", "filled,bold", "#f0e3fc", "#8250df"),
    "constant": ("", "plain", "solid", "#ffffff", "#ffffff"),
    "unit": ("trained unit", "box", "filled,rounded", "#d6e8fc", "#1f6feb"),
    "sign": ("sign node", "hexagon", "filled", "#fff3cd", "#bf8700"),
    "torch": ("plain torch function", "box", "filled", "#daf5df", "#1a7f37"),
    "loop": ("loop, with units inside", "box", "filled,bold", "#ffe4d1", "#bc4c00"),
    "group": ("several nodes", "box3d", "filled", "#eef1f4", _GREY),
    "result": ("", "plain", "solid", "#ffffff", "#ffffff"),
}


def draw(net: ModuleState, path: str | os.PathLike[str], *, most_nodes: int = MOST_NODES) -> None:
    """Save a picture of `net.dag` as SVG, PNG, PDF or DOT, by the suffix of `path`.

    A graph of more than `most_nodes` nodes is drawn with a box for each part of the formula; if those are still
    too many, with a box for each stage. So is one whose arrows are too long to lay out in a second or two,
    except as DOT.

    >>> import symnet, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     symnet.draw(symnet.compile("x*y + sin(x)"), f"{folder}/graph.svg")
    ...     "G&#45;NALU mul" in Path(folder, "graph.svg").read_text()
    True
    """
    suffix = Path(path).suffix.lower() if isinstance(path, str | os.PathLike) else None
    if suffix not in _FORMATS:
        raise SymnetValueError(f"cannot tell a picture format from {str(path)!r}. End it in .svg, .png, .pdf or .dot")
    if not isinstance(most_nodes, numbers.Real):
        raise SymnetValueError(f"most_nodes must be a number, not {most_nodes!r}")
    if _FORMATS[suffix] == "dot":
        picture = dot(net, most_nodes=most_nodes, most_crossed=math.inf).encode()
    else:
        picture = _render(dot(net, most_nodes=most_nodes), _FORMATS[suffix])
    with replacing(path) as scratch:
        scratch.write_bytes(picture)


def svg(net: ModuleState) -> str | None:
    """The picture as an `<svg>` element. Without Graphviz it is None, for which Jupyter shows the text."""
    try:
        text = _render(dot(net), "svg").decode()
    except MissingExtraError:
        return None
    return text[text.index("<svg") :]


def dot(net: ModuleState, *, most_nodes: int = MOST_NODES, most_crossed: float = MOST_ROWS_CROSSED) -> str:
    """The picture in Graphviz's language."""
    require_net(net, "draw")
    drawn = sketch(net, most_nodes, most_crossed)
    lines = [
        f'graph [fontname="{_FONTS}", fontsize=10, nodesep=0.22, ranksep=0.3, pad=0.15, label=<{_legend(drawn)}>]',
        f'node [fontname="{_FONTS}", fontsize=12, height=0.32, width=0.4, margin="0.1,0.04"]',
        f'edge [color="{_GREY}", arrowsize=0.6]',
        *(f"{key} [{_attributes(box)}]" for key, box in drawn.boxes.items()),
    ]
    fans = Counter(source for source, _ in drawn.arrows)
    for source, target in drawn.arrows:
        sign = f' [color="{_LOOKS["sign"][4]}", style=dashed]' * drawn.boxes[source].is_bare_sign
        # An input is named wherever it is used, so a sheaf of arrows from it can stay in the background.
        faint = ' [color="#c8ced5"]' * (drawn.boxes[source].kind in ("input", "parameter") and fans[source] > 3)
        lines.append(f"{source} -> {target}{sign or faint}")
    return "digraph formula {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def _escape(text: str) -> str:
    # Graphviz reads \N and its like even in an HTML-like label, and trips over a lone "]".
    return html.escape(text).replace("\\", "\\\\").replace("]", "&#93;") or " "


def _attributes(box: Box) -> str:
    _, shape, style, fill, outline = _LOOKS[box.kind]
    label = f"<b>{_escape(box.title)}</b>" if box.kind == "result" else _escape(box.title)
    label += "".join(f'<br/><font point-size="9" color="{_GREY}">{_escape(note)}</font>' for note in box.notes)
    small = ', fontsize=10, height=0.26, margin="0.02,0.01"' * (box.kind == "sign")
    return f'label=<{label}>, shape={shape}, style="{style}", fillcolor="{fill}", color="{outline}"{small}'


def _legend(drawn: Sketch) -> str:
    kinds = {box.kind for box in drawn.boxes.values()}
    cells = [
        f'<td bgcolor="{fill}" color="{outline}" border="1">{name}</td>'
        for kind, (name, _, _, fill, outline) in _LOOKS.items()
        if name and kind in kinds
    ]
    caption = f'<tr><td colspan="{len(cells) or 1}"><font color="{_GREY}">{_escape(drawn.caption)}</font></td></tr>'
    return (
        f'<table border="0" cellspacing="6" cellpadding="3"><tr>{"".join(cells) or "<td> </td>"}</tr>{caption}</table>'
    )


def _render(source: str, form: str) -> bytes:
    pygraphviz = import_extra("pygraphviz", "draw")
    with _without_font_warnings():
        graph = pygraphviz.AGraph(string=source)
        picture: bytes = graph.draw(format=form, prog="dot")
    return picture


@contextlib.contextmanager
def _without_font_warnings() -> Iterator[None]:
    """The wheel's fontconfig complains, straight to descriptor 2, about settings that are newer than itself."""
    kept = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)
