"""Why a fit has failed: its end is no minimum that the data determine, or the formula has no finite value."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from symnet.compiler.frontend.exporter import export_nodes
from symnet.compiler.frontend.leaves import listing
from symnet.compiler.frontend.naming import head
from symnet.compiler.ir.graph import Node, walk
from symnet.compiler.ir.record import OPERATORS
from symnet.compiler.operators.structural import number
from symnet.errors import SymnetValueError
from symnet.fitting.graph_model import GraphModel
from symnet.fitting.ode_model import OdeModel
from symnet.fitting.parameters import Box, Unknown, names_in, store
from symnet.fitting.problems import ONLY, Problems
from symnet.fitting.samples import Array, Samples
from symnet.fitting.starting_values import Guesses
from symnet.module import Net
from symnet.state import present_values, trace
from symnet.statistics.least_squares import Factors, decompose

NO_MINIMUM = "no minimum was reached"
ALIAS = "the oscillation is faster than the spacing of the data can show, so it is an alias of a slower one"
# A parameter is looked at more closely if doubling it would change the residuals by less than this share.
FAINT = 1e-4
_ILL_CONDITIONED = 1e-4
_LARGEST_WRITTEN_OUT = 12
_SIGN_WORK = ("sign_of", "magnitude", "guard")


def phases_at(problems: Problems, points: Array, which: Array) -> Array:
    """The arguments of the oscillations whose frequency is fitted, as (points, oscillations, rows)."""
    model = problems.model
    if not isinstance(model, GraphModel) or not problems.structure.phases:
        return np.zeros((len(points), 0, problems.inputs.rows))
    return model.run(model.programs.phases, points, problems.inputs.take(which))


def alias_zones(problems: Problems, points: Array, which: Array) -> Array:
    """For each point and oscillation, the half turns that its phase makes between the two closest rows."""
    if not (phases := phases_at(problems, points, which)).size:
        return np.zeros((len(points), 0))
    gaps = np.diff(np.sort(phases, 2), axis=2)
    # Rows with the same inputs have no gap.
    least = np.min(gaps, 2, where=gaps > 1e-9 * gaps.max(2, keepdims=True, initial=0), initial=math.inf)
    return np.floor(np.where(np.isfinite(least), least, 0) / (math.pi * (1 + 1e-9)))


def is_aliased(problems: Problems, points: Array, which: Array) -> Array:
    return np.asarray(alias_zones(problems, points, which).any(1))


def unfixed(unknowns: Sequence[Unknown], mask: Array) -> str:
    return f"the data fix no best value for {listing(list(names_in(unknowns, mask)))}"


def _lost(problem: Problems, point: Array, cost: float, factors: Factors, candidates: Array) -> Array:
    """The parameters that lie on a plateau: a move that should matter leaves the cost as it is."""
    faint = candidates & (factors.vanishes | (factors.norms * abs(point) < FAINT * math.sqrt(cost)))
    if faint.any():
        steps = np.where(factors.vanishes, np.maximum(abs(point) / 2, 1e-3), 0.01 * math.sqrt(cost) / factors.norms)
        moves = np.diag(steps)[faint]
        up, down = problem.cost(np.vstack([point + moves, point - moves])).reshape(2, -1)
        # At a minimum the cost rises alike on both sides.
        faint[faint] = np.minimum(up, down) <= cost * np.where(factors.vanishes[faint], 1 + 1e-9, 1 + 1e-5)
    return np.asarray(faint)


def _usual_rank(problem: Problems, box: Box) -> int:
    """The Jacobian's rank at ordinary points. In a·b·x it is never full, and that is no fault of a fit."""
    model, random = problem.model, np.random.default_rng(0)
    if model.usual_rank is None:
        if isinstance(problem.formula_model, OdeModel):
            # Wild guesses would take the solver long.
            points = np.clip(np.where(model.start, model.start, 1) * random.lognormal(0, 0.3, (2, model.size)), *box)
        elif isinstance(model, GraphModel):
            points = Guesses(problem, box, random).draw(np.full(model.size, math.nan), 16)
        else:
            points = np.clip(random.lognormal(size=(4, model.size)), *box)
        jacobians = np.nan_to_num(problem.plain.evaluate(points, ONLY, True)[2])
        model.usual_rank = max(int((decompose(jacobian).singular > 1e-6).sum()) for jacobian in jacobians)
    return model.usual_rank


def _unused(problem: Problems, point: Array, cost: float, factors: Factors) -> Array:
    """The parameters that are not meant to have a derivative: they are not read, or they move a jump."""
    if isinstance(problem.model, GraphModel):
        return np.asarray(problem.structure.unused | problem.structure.jumps)
    # Entries of an array that no row selects can be NaN to no effect.
    spoilt = np.where(factors.vanishes, math.nan, point)
    return np.asarray(factors.vanishes & (problem.cost(spoilt[None])[0] <= cost * (1 + 1e-9)))


def _is_vertical(problem: Problems, point: Array, cost: float) -> bool:
    """With errors in the inputs: whether the curve is far taller than the data, and doubling that changes nothing."""
    values = problem.model.values(point[None], problem.inputs)
    if not abs(values).max() > 1e3 * abs(problem.target).max():
        return False
    return bool(problem.cost((point * (1 + problem.plain.linear))[None])[0] < cost + 1e-3)


def fault(problem: Problems, point: Array, residuals: Array, factors: Factors, box: Box) -> str | None:
    """Why `point` is not to be trusted, if it is not. `factors` are those of the residuals' Jacobian there."""
    model, cost = problem.model, float(residuals @ residuals)
    is_regular = len(factors.singular) == model.size and factors.singular[-1] > _ILL_CONDITIONED
    is_determined = is_regular and (factors.norms * abs(point) >= FAINT * math.sqrt(cost)).all()
    if is_determined or cost <= problem.rounding_cost[0]:
        return None
    if any(unknown.slot is None for unknown in model.unknowns):
        # A network has many weights that do not matter, so only a fit in which none matters is at fault.
        return None if len(factors.singular) else "the weights ran off to where they have no effect"
    if problem.x_sigma and problem.plain.linear.any() and _is_vertical(problem, point, cost):
        return "the curve ran off to the vertical, since the errors in x are as wide as the data"
    on_bound, linear = box.touches(point), problem.linear
    # A bound may switch a whole term off, which leaves its other parameters without effect.
    excused = _unused(problem, point, cost, factors) | on_bound | (factors.vanishes & on_bound.any())
    if (lost := _lost(problem, point, cost, factors, ~excused & (~linear | factors.vanishes))).any():
        names = names_in(model.unknowns, lost)
        return f"{listing(list(names))} ran off to where {'they have' if len(names) > 1 else 'it has'} no effect"
    if is_regular or on_bound.any() or linear.all() or not len(factors.singular):
        return None
    if (rank := int((factors.singular > 1e-8).sum())) < model.size and rank < _usual_rank(problem, box):
        loose = (factors.right[:rank] ** 2).sum(0) < 0.99
    else:
        step, gain = factors.solve(residuals), np.sum((factors.left.T @ residuals) ** 2)
        loose = (abs(step) > abs(point) / 2) & (gain > 1e-6 * cost) & (factors.singular[-1] < _ILL_CONDITIONED)
    return unfixed(model.unknowns, loose & ~excused) if (loose & ~excused).any() else None


def not_finite_error(problem: Problems, samples: Samples, *, was_searched: bool) -> SymnetValueError:
    """Names the innermost subexpression that spoils the first bad row at the start."""
    model = problem.model
    net, unknowns = (
        copy.deepcopy((model.net, model.unknowns)) if not model.net.functions else (model.net, model.unknowns)
    )
    store(unknowns, model.start)
    values = model.tabulate(model.values(model.start[None], problem.inputs))
    bad = ~np.isfinite(values) & samples.measured
    if not bad.any():
        return SymnetValueError("the squared errors overflow at the start. Start nearer, or rescale the data")
    row, output = np.argwhere(bad)[0]
    start = "every start tried: at the first," if was_searched else "its start"
    formula = net.compiled.formula

    def in_row(value: torch.Tensor) -> torch.Tensor:
        return value.expand(samples.batch).reshape(-1)[row]

    # The first failure is a start that is not finite, whose cause lies outside the solver.
    if isinstance(model, OdeModel) and (status := model.failures(model.start, problem.inputs)[row]) > 1:
        needed, cause = walk(formula.graph.outputs), _failure("ode", status)
    else:
        with torch.no_grad():
            needed, cause = _cause(net, samples, output, in_row)
    read = {leaf.attr[0] for leaf in needed if leaf.op == "input" and not leaf.attr[1]}
    # Experiments and doses add inputs of their own, such as "the time of dose 1".
    read = {slot for slot in read if not formula.inputs[slot].name.startswith("the ")}
    where = [f"{formula.inputs[slot].name} = {in_row(samples.inputs[slot]).item():.6g}" for slot in sorted(read)]
    for slot in sorted({leaf.attr[0] for leaf in needed if leaf.op == "parameter" and not leaf.attr[1]}):
        if (parameter := net.params.values()[slot]).ndim == 0:
            where.append(f"{formula.parameters[slot].name} = {parameter.item():.6g}")
    return SymnetValueError(
        f"the formula is {'NaN' if np.isnan(values[row, output]) else 'infinite'} at {start} in "
        f"{bad.any(1).sum()} of {len(bad)} rows. In {samples.describe_row(row)} it comes from "
        f"{cause}{f', with {listing(where)}' if where else ''}. Start from other values, or drop those rows"
    )


def _failure(solver: str, status: int) -> str:
    what = "the differential equation" if solver == "ode" else f"the {solver}"
    return f"{what} ({OPERATORS[solver].failures[status - 1]})" if status else what


def _cause(
    net: Net, samples: Samples, output: int, in_row: Callable[[torch.Tensor], torch.Tensor]
) -> tuple[list[Node], str]:
    """The innermost part of an output that is not finite in one row: the nodes that it needs, and its name."""
    _, traced = trace(net, *(column.to(net.device) for column in samples.inputs))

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
    if node.op == "subroutine":
        return walk([origin]), _failure(node.attr.op, int(in_row(traced[node][-1])))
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
    return needed, str(expr) if len(needed) <= _LARGEST_WRITTEN_OUT else head(expr, 3)
