"""`symnet.explain`."""

import cmath
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from symnet.compiler.ir.graph import Node
from symnet.errors import SymnetIndexError, UnsupportedError
from symnet.inspection.columns import ColumnFunction
from symnet.inspection.explain.findings import Trouble, find_trouble, operands_of, read_rows
from symnet.inspection.explain.local_errors import Row
from symnet.inspection.explain.report import Explanation, Finding, NodeRecord, Result
from symnet.inspection.formatting import number_text
from symnet.inspection.labels import Label, computed_by, label_nodes
from symnet.inspection.oracle.comparison import Reference, Sample
from symnet.inspection.oracle.error_bounds import Reason
from symnet.module import Net
from symnet.state import require_net, trace

# The rows compared with SymPy, in search of the worst, times the formula's nodes stay under this.
_WORK = 2_000
_MOST_FINDINGS = 20


def explain(net: Net, data: Any, *, row: int | None = None) -> Explanation:
    """The table of a formula's nodes, with their values and errors, and where NaN appears or digits cancel.

    All rows are searched for trouble. The table shows one: `row`, or else the first in which a result is not finite,
    or else the least accurate of a sample. A fused module is explained by the units that it was fused from.

    Args:
        net: What `symnet.compile` gave.
        data: Columns or numbers by name (a dict or a DataFrame), or an array `(rows, inputs)`.
        row: The row to show, counted from 0 through the flattened batch.

    >>> import symnet
    >>> explanation = symnet.explain(symnet.compile("1 + sqrt(x - y)"), {"x": [5, 2], "y": 3})
    >>> [(finding.kind, finding.node, finding.row) for finding in explanation.findings]
    [('nan', 'T2', 1)]
    """
    require_net(net, "explain")
    function = ColumnFunction(net)
    arguments = read_rows(function, data)
    rows = len(arguments[0]) if arguments else 1
    if row is not None and not (isinstance(row, int | np.integer) and -rows <= row < rows):
        raise SymnetIndexError(f"there is no row {row!r} among {rows:,}. Give a whole number that counts from 0")
    troubles = find_trouble(function, arguments, rows)
    shown, result = _worst_result(
        function, arguments, _candidates(net, troubles, rows) if row is None else [int(row) % rows]
    )

    traces = {shown: Row(net, [argument[shown] for argument in arguments])}
    labels = label_nodes(net.compiled.formula, net.compiled.unit_graph)
    findings = []
    for trouble in troubles[:_MOST_FINDINGS]:
        if trouble.row not in traces:
            traces[trouble.row] = Row(net, [argument[trouble.row] for argument in arguments])
        findings.append(_finding(net, trouble, labels, traces[trouble.row], rows))
    return Explanation(shown, rows, result, _records(net, labels, traces[shown], result), tuple(findings))


def _candidates(net: Net, troubles: list[Trouble], rows: int) -> list[int]:
    if not_finite := [trouble.row for trouble in troubles if trouble.harmful and trouble.kind != "cancellation"]:
        return [min(not_finite)]
    count = max(1, min(64, _WORK // len(net.compiled.formula.graph.nodes)))
    spread = np.linspace(0, rows - 1, min(rows, count)).round().astype(int).tolist()
    return list(dict.fromkeys([trouble.row for trouble in troubles[:count]] + spread))


def _worst_result(
    function: ColumnFunction, arguments: list[Tensor], candidates: list[int]
) -> tuple[int, Result | None]:
    """The row and the entry with the largest error in ulps."""
    net = function.net
    columns = function.columns([argument[candidates] for argument in arguments])
    try:
        oracle = function.oracle(columns[0].dtype.to_real() if columns else torch.float64, gradients=False)
    except UnsupportedError:
        return candidates[0], None

    def by_units(*_: Tensor) -> Tensor:
        traced = trace(net, *(argument[candidates] for argument in arguments))[1]
        return torch.stack([traced[output].expand(len(candidates)) for output in net.compiled.unit_graph.outputs], -1)

    def badness(sample: Sample) -> tuple[bool, float]:
        return not cmath.isfinite(sample.computed), sample.ulps if sample.ulps >= 0 else -1

    if not net.compiled.unit_graph.outputs:
        return candidates[0], None
    worst = max(Reference(oracle, columns).judge(by_units)[0].samples, key=badness)
    return candidates[worst.row], Result(worst.entry, worst.computed, worst.expected, worst.ulps)


def _records(net: Net, labels: dict[Node, Label], trace: Row, result: Result | None) -> tuple[NodeRecord, ...]:
    errors = {node: trace.own_error(node) for node in labels}
    outputs = net.compiled.unit_graph.outputs
    output = outputs[result.entry if result else 0] if outputs else None
    shares = {}
    if output and cmath.isfinite(trace.values[output]):
        shares = trace.shares(output, {node: error[0] for node, error in errors.items() if error})
    records = []
    for node, label in labels.items():
        kind, used = net.dag.nodes[node.id]["kind"], bool(trace.used[node])
        value = trace.values.get(node) if used or not node.args else None
        error, ulps = errors[node] or (None, None)
        records.append(
            NodeRecord(node.id, *label, kind, computed_by(net, node), used, value, error, ulps, shares.get(node))
        )
    return tuple(records)


def _finding(net: Net, trouble: Trouble, labels: dict[Node, Label], trace: Row, rows: int) -> Finding:
    node, label = trouble.node, labels[trouble.node]
    place = f"{label.name} = {label.subexpression}" if label.step else f"the {computed_by(net, node)} {label.name}"
    where = f"row {trouble.row}" + f" (one of {trouble.rows:,} such rows in {rows:,})" * (trouble.rows > 1)
    operands = [arg for arg in dict.fromkeys(operands_of(node)) if arg.op != "constant" and trace.used[arg]]
    operands = [arg for arg in operands if arg in trace.values][:4]
    given = ", and ".join(f"{labels[arg].subexpression} is {number_text(trace.values[arg])}" for arg in operands)
    if trouble.kind == "cancellation":
        what = f"{trouble.digits:.0f} digits cancel"
    else:
        what = f"{'NaN' if trouble.kind == 'nan' else 'Infinity'} first appears"
    message = f"{what} at {place}, in {where}{f', where {given}' * bool(given)}."
    message += " The results there are finite." * (not trouble.harmful)
    return Finding(trouble.kind, label.name, trouble.row, trouble.rows, message, _remedy(net, trouble, trace))


def _remedy(net: Net, trouble: Trouble, trace: Row) -> str:
    node = trouble.node
    wider = ", or use float64" * (trace.dtype is not torch.float64)
    if trouble.kind == "cancellation":
        allow = "" if net.compiled.settings.rewrite else ", which rewrite=True does for the common forms"
        return f"Rearrange the formula so that it does not subtract nearly equal numbers{allow}{wider}."
    if node.op == "input":
        return "It is in the data: mend or drop that row."
    if not node.args:
        return "Set it to a finite value."
    if node.op == "select":
        return "No branch of a Piecewise applies, or the one that does is not finite. End it with (value, True)."
    if node.op == "item" and node.args[0].op == "invoke":
        return "It comes from a function that was given in functions=."
    if node.op == "item":
        return "The matrix is singular there. Keep the inputs away from that point."
    if any(math.isinf(abs(trace.values.get(arg, 0))) for arg in node.args):
        return "An operand is infinite: mend that first."
    exact = trace.exact(node)
    if exact is None or exact.reason in (Reason.POLE, Reason.UNDEFINED):
        return "That is a pole or a 0/0. Keep the inputs away from it, or give it a branch of its own with Piecewise."
    if trouble.kind == "infinity":
        return f"The value overflows. Rescale the inputs, or rearrange the formula{wider}."
    if net.domain == "real":
        return 'The value is not real. Compile with domain="complex", or keep the operand within the real domain.'
    return "The function is not defined there. Keep the operand within its domain."
