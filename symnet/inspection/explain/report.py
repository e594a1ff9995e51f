"""What `explain` gives, and how it reads in a terminal and in Jupyter."""

import html
import textwrap
from dataclasses import asdict, dataclass
from typing import Any

from symnet.compiler.frontend.naming import natural_order
from symnet.inspection.formatting import aligned, number_text, point_text

_MOST_LINES = 60
_HEADINGS = ["node", "step", "subexpression", "computed by", "value", "own error", "ulps", "share"]
_TEXT_COLUMNS = 4


@dataclass(frozen=True)
class NodeRecord:
    """One node of `net.dag`. Its own error is against exact arithmetic on the operands that it was given."""

    id: int
    node: str
    step: str
    subexpression: str
    kind: str
    computed_by: str
    used: bool  # False in a branch that this row does not take
    value: complex | None
    error: float | None
    ulps: float | None
    share: float | None  # of the final error, to first order; the shares add up to 1


@dataclass(frozen=True)
class Finding:
    """`kind` is `nan`, `infinity`, `underflow` or `cancellation`, at `node` in some `rows`, one being `row`."""

    kind: str
    node: str
    row: int
    rows: int
    message: str
    remedy: str


@dataclass(frozen=True)
class Result:
    """The least accurate entry of the result, against SymPy's value."""

    entry: int
    computed: complex
    exact: complex | None
    ulps: float


@dataclass(frozen=True, repr=False)
class Explanation:
    """The `nodes` at one `row` of the data, and the `findings` in all of its `rows`."""

    row: int
    rows: int
    result: Result | None
    nodes: tuple[NodeRecord, ...]
    findings: tuple[Finding, ...]

    def to_records(self) -> list[dict[str, Any]]:
        """A dict for each node, as `pandas.DataFrame` takes them."""
        return [asdict(node) for node in self.nodes]

    def to_dict(self) -> dict[str, Any]:
        """Everything, as plain dicts, lists and numbers."""
        return asdict(self) | {"nodes": self.to_records(), "findings": [asdict(each) for each in self.findings]}

    def __repr__(self) -> str:
        notes = [textwrap.fill(note, 120, subsequent_indent="  ") for note in self._notes()]
        return "\n".join(
            [self._title(), "", *aligned([_HEADINGS, *map(_cells, self._shown())], _TEXT_COLUMNS), "", *notes]
        )

    def _repr_html_(self) -> str:
        marked = {finding.node for finding in self.findings}

        def line(cells: list[str], tag: str, style: str = "") -> str:
            sides = ["left"] * _TEXT_COLUMNS + ["right"] * (len(cells) - _TEXT_COLUMNS)
            written = (
                f'<{tag} style="text-align:{side}">{_html(cell)}</{tag}>'
                for cell, side in zip(cells, sides, strict=True)
            )
            return f"<tr{style}>{''.join(written)}</tr>"

        body = (
            line(_cells(node), "td", ' style="background:#ff000026"' * (node.node in marked)) for node in self._shown()
        )
        table = f"<table><thead>{line(_HEADINGS, 'th')}</thead><tbody>{''.join(body)}</tbody></table>"
        notes = "".join(f"<p>{_html(note)}</p>" for note in self._notes())
        # The classes keep MathJax from reading a $ in a name as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore"><p>{_html(self._title())}</p>{table}{notes}</div>'

    def _title(self) -> str:
        leaves = [node for node in self.nodes if node.kind in ("input", "parameter")]
        given = {node.node: node.value or 0.0 for node in sorted(leaves, key=lambda node: natural_order(node.node))}
        place = f"Row {self.row} of {self.rows:,}:" if self.rows > 1 else "At"
        return f"{place} {point_text(given)}"

    def _steps(self) -> list[NodeRecord]:
        return [node for node in self.nodes if node.step]

    def _shown(self) -> list[NodeRecord]:
        """Of a long table, the nodes with findings and those with the largest shares."""
        marked = {finding.node for finding in self.findings}
        ranked = sorted(self._steps(), key=lambda n: (n.node not in marked, -(n.share or 0), not n.used, -n.id))
        kept = {node.id for node in ranked[:_MOST_LINES]}
        return [node for node in self.nodes if node.id in kept]

    def _notes(self) -> list[str]:
        notes = []
        if (count := len(self._steps())) > _MOST_LINES:
            notes.append(f"These are the {_MOST_LINES} of {count:,} nodes that matter most; to_records() has them all.")
        if result := self.result:
            text = (
                f"{f'Entry {result.entry} of the' if result.entry else 'The'} result is {number_text(result.computed)}"
            )
            if result.exact is not None and result.exact == result.exact:
                text += f"; SymPy's is {number_text(result.exact)}, {result.ulps:.3g} ulps away"
            notes.append(f"{text}.")
        findings = [f"{finding.message} {finding.remedy}" for finding in self.findings]
        return notes + (findings or ["No NaN, infinity or cancellation in any row."])


def _cells(node: NodeRecord) -> list[str]:
    return [
        node.node,
        node.step,
        node.subexpression,
        node.computed_by,
        "not taken" * (not node.used) if node.value is None else number_text(node.value, 10),
        "" if node.error is None else f"{node.error:.2g}",
        "" if node.ulps is None else f"{node.ulps:.2g}",
        f"{node.share:.1%}" if node.share else "",
    ]


def _html(text: str) -> str:
    return html.escape(text, quote=False)
