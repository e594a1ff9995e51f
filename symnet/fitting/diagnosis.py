"""Why a formula has no finite value on a row of the data."""

import copy
from typing import Any

import numpy as np
import torch

from symnet.compiler.frontend.exporter import export_nodes
from symnet.compiler.frontend.leaves import listing
from symnet.compiler.frontend.naming import head
from symnet.compiler.ir.graph import walk
from symnet.compiler.operators.structural import number
from symnet.errors import SymnetValueError
from symnet.fitting.parameters import store
from symnet.fitting.problems import Problems
from symnet.fitting.samples import Samples
from symnet.state import present_values, trace

_LARGEST_WRITTEN_OUT = 12
_SIGN_WORK = ("sign_of", "magnitude", "guard")


def not_finite_error(problem: Problems, samples: Samples, *, was_searched: bool) -> SymnetValueError:
    """Names the innermost subexpression that spoils the first bad row at the start."""
    model = problem.model
    net, unknowns = (
        copy.deepcopy((model.net, model.unknowns)) if not model.net.functions else (model.net, model.unknowns)
    )
    store(unknowns, model.start)
    values = model.tabulate(model.values(model.start[None], problem.inputs))
    bad = ~np.isfinite(values)
    if not bad.any():
        return SymnetValueError("the squared errors overflow at the start. Start nearer, or rescale the data")
    row, output = np.argwhere(bad)[0]
    with torch.no_grad():
        _, traced = trace(net, *(column.to(net.device) for column in samples.inputs))

    def in_row(value: torch.Tensor) -> torch.Tensor:
        return value.expand(samples.batch).reshape(-1)[row]

    def is_bad(value: Any) -> bool:
        parts = value if isinstance(value, list | tuple) else [value]
        return any(not in_row(part).isfinite() for part in parts if part.shape in ((), samples.batch))

    node = net.compiled.unit_graph.outputs[output]
    while True:
        args = node.args
        if node.op == "select":
            args = (args[1] if in_row(traced[args[0]]) else args[2],)
        if not (spoilt := [arg for arg in args if is_bad(traced[arg])]):
            break
        node = spoilt[0]
    formula = net.compiled.formula
    origin = formula.graph.nodes[node.origin]
    expressions = export_nodes(formula, formula.graph, present_values(net, substitute=False))
    expr = expressions[origin]
    if origin.op == "product":
        # A root or a divisor is no node of its own, but a factor with its exponent.
        by_origin = {node.origin: value for node, value in traced.items() if node.op not in _SIGN_WORK}
        for factor, exponent in zip(origin.args, origin.attr, strict=True):
            if factor.id in by_origin and is_bad(by_origin[factor.id] ** float(exponent)):
                origin, expr = factor, expressions[factor] ** number(exponent)
                break
    needed = walk([origin])
    read = {leaf.attr[0] for leaf in needed if leaf.op == "input" and not leaf.attr[1]}
    where = [f"{formula.inputs[slot].name} = {in_row(samples.inputs[slot]).item():.6g}" for slot in sorted(read)]
    for slot in sorted({leaf.attr[0] for leaf in needed if leaf.op == "parameter" and not leaf.attr[1]}):
        if (parameter := net.params.values()[slot]).ndim == 0:
            where.append(f"{formula.parameters[slot].name} = {parameter.item():.6g}")
    start = "every start tried: at the first," if was_searched else "its start"
    return SymnetValueError(
        f"the formula is {'NaN' if np.isnan(values[row, output]) else 'infinite'} at {start} in "
        f"{bad.any(1).sum()} of {len(bad)} rows. In row {row} it comes from "
        f"{expr if len(needed) <= _LARGEST_WRITTEN_OUT else head(expr, 3)}"
        f"{f', with {listing(where)}' if where else ''}. Start from other values, or drop those rows"
    )
