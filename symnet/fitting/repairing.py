"""`symnet.repair`."""

import contextlib
import math
from typing import Any

import numpy as np
import sympy
import torch
from torch import Tensor
from tqdm.auto import tqdm

from symnet.api import compile
from symnet.compiler.frontend.naming import name_of
from symnet.compiler.ir.formula import Formula
from symnet.compiler.ir.graph import Node
from symnet.errors import LimitError, SymnetError, SymnetTypeError, SymnetValueError, UnsupportedError
from symnet.fitting.repair_result import RepairResult
from symnet.fitting.samples import Columns, Samples, read_samples
from symnet.fitting.search import Search
from symnet.fitting.sites import MISSING, Sites
from symnet.module import Net

_LARGEST_FORMULA, _DEEPEST_FORMULA = 1000, 100
_MOST_ROWS, _FEWEST_ROWS = 4000, 3
_MOST_SPARE_COLUMNS = 20


def repair(
    expr: Any,
    data: Any,
    target: Any,
    *,
    inputs: Any = None,
    max_changes: int = 3,
    tolerance: float = 1e-10,
    progress: bool = True,
) -> RepairResult:
    """Find the fewest changes to a formula's exponents, signs and factors that explain the data.

    The noise, relative or absolute, is estimated. A formula that is right comes back as it is, and so does one
    that cannot be repaired: `status` and `message` say which.

    Args:
        expr: A SymPy expression or a string, with one real result; or `Eq(target, expression)`.
        data: Columns by name (a dict or a DataFrame), or an `(n, features)` array in input order.
        target: A column's name, or an array.
        inputs: The variables that the result may use, in the order of an array's columns. By default the formula's
            own, and any other named column that turns out to be missing from it.
        max_changes: The most changes to try together.
        tolerance: The relative error that does not count, for data that no formula is expected to match fully.
        progress: Whether to show a bar once the search has taken two seconds.

    >>> import symnet
    >>> data = {"m": [1, 2, 3, 4, 5], "v": [3, 1, 4, 1, 5], "energy": [4.5, 1, 24, 2, 62.5]}
    >>> result = symnet.repair("m*v^3/2", data, "energy")
    >>> result.expr, result.changes
    (m*v**2/2, ['exponent of v: 3 -> 2'])
    """
    if isinstance(expr, Net):
        raise SymnetTypeError("repair takes a formula, not a module. Give it net.to_sympy()")
    if not isinstance(max_changes, int) or max_changes < 0:
        raise SymnetValueError(f"max_changes must be a whole number, 0 or more, not {max_changes!r}")
    if not 0 <= tolerance < 1:
        raise SymnetValueError(f"tolerance is a relative error, at least 0 and below 1, not {tolerance!r}")
    if isinstance(expr, sympy.Equality):
        expr = _other_side(expr, target)
    net = compile(expr, inputs)
    formula = net.compiled.formula
    _check_size(formula)
    samples = read_samples(formula, data, target)
    if formula.layout.kind != "scalar":
        raise UnsupportedError("repair takes a formula with one result. Repair its entries one by one")
    if np.iscomplexobj(samples.target) or any(column.is_complex() for column in samples.inputs):
        raise UnsupportedError('repair takes real data. For complex data, compile with trainable="units" and use fit')
    if len(samples.target) < _FEWEST_ROWS:
        raise SymnetValueError(f"repair needs at least {_FEWEST_ROWS} rows to tell a fault from noise. Give more")

    spare = {} if inputs is not None else _spare_columns(formula, Columns(data), samples)
    leaves, shapes = [*net.inputs, *spare], [*(slot.shape for slot in formula.inputs), *[()] * len(spare)]
    tensors = [*samples.inputs, *spare.values()]
    columns = [_by_row(tensor, samples.batch, len(shape)) for tensor, shape in zip(tensors, shapes, strict=True)]
    sites = Sites(formula, {slot: leaf for slot, leaf in enumerate(leaves) if not shapes[slot]})
    rows = _distinct_rows(columns, samples)
    bar = tqdm(desc="repair", unit=" rounds", leave=False, delay=2, disable=not progress)
    with bar, torch.no_grad(), np.errstate(all="ignore"):
        search = Search(sites, [c[rows] for c in columns], samples.target[rows, 0], max(tolerance, 1e-14), bar.update)
        search.run(min(max_changes, len(rows) - 2))
        status = "failed" if not search.is_explained() else "repaired" if search.best.changes else "unchanged"
        changes = [sites.describe(change) for change in search.best.changes]
        message = _message(status, changes, search, max_changes)

    if status == "repaired":
        expr = sites.expression(search.best.changes)
        added = {change.site.column for change in search.best.changes if change.site.kind == MISSING}
        used = sorted(added.union(range(len(net.inputs))))
        net = compile(expr, [leaves[slot] for slot in used])
        samples = Samples(tuple(tensors[slot] for slot in used), samples.batch, samples.target, None)
    else:
        expr, changes = expr if isinstance(expr, sympy.Expr) else net.to_sympy(), []
    with torch.no_grad(), np.errstate(all="ignore"):
        predicted = net(*samples.inputs).expand(samples.batch).reshape(-1, 1).numpy()
        loss = float(np.mean(abs(predicted - samples.target) ** 2))
    return RepairResult(
        net, loss, expr, changes, status, message, search.evaluations, _samples=samples, _predicted=predicted
    )


def _other_side(equation: sympy.Equality, target: Any) -> Any:
    """The side that predicts the target."""
    name = name_of(target) if isinstance(target, str | sympy.Symbol) else None
    for side, other in (equation.args, equation.args[::-1]):
        if isinstance(side, sympy.Symbol) and side.name == name:
            return other
    raise SymnetTypeError("neither side of the equation is the target column. Give the side that predicts the target")


def _check_size(formula: Formula) -> None:
    sizes: dict[Node, int] = {}
    depths: dict[Node, int] = {}
    for node in formula.graph.ordered():
        sizes[node] = 1 + sum(sizes[arg] for arg in node.args)
        depths[node] = 1 + max((depths[arg] for arg in node.args), default=0)
        if sizes[node] > _LARGEST_FORMULA or depths[node] > _DEEPEST_FORMULA:
            raise LimitError(
                f"repair is limited to formulas of {_LARGEST_FORMULA:,} nodes and {_DEEPEST_FORMULA} levels, written "
                'out. Compile this one with trainable="units" and use fit'
            )


def _spare_columns(formula: Formula, columns: Columns, samples: Samples) -> dict[sympy.Symbol, Tensor]:
    """Columns of numbers that the formula does not read: an exponent may have been wrong by being 0."""
    in_use = {slot.name for slot in formula.inputs}
    in_use |= {name_of(member) for slot in formula.inputs if isinstance(slot.leaf, tuple) for member in slot.leaf}
    symbols = [slot.leaf for slot in formula.inputs if isinstance(slot.leaf, sympy.Symbol)]
    spare: dict[sympy.Symbol, Tensor] = {}
    for key in columns.keys:
        if isinstance(key, str | sympy.Symbol) and name_of(key) not in in_use and len(spare) < _MOST_SPARE_COLUMNS:
            with contextlib.suppress(SymnetError):
                column = columns.read(key)
                if column.shape != samples.batch or column.is_complex() or _repeats_target(column, samples):
                    continue
                # A new symbol is declared as the user's others are.
                positive = bool(symbols) and all(s.is_positive for s in symbols) and bool((column > 0).all())
                real = bool(symbols) and all(s.is_real for s in symbols)
                declared = {"positive": True} if positive else {"real": True} if real else {}
                spare[sympy.Symbol(key, **declared) if isinstance(key, str) else key] = column
    return spare


def _repeats_target(column: Tensor, samples: Samples) -> bool:
    """The target itself, or a multiple of it such as its error bar, would explain anything."""
    x, y = column.numpy().ravel(), samples.target[:, 0]
    largest = np.argmax(abs(y))
    return bool(np.allclose(abs(x) * abs(y[largest]), abs(y) * abs(x[largest]), rtol=1e-6, atol=0))


def _by_row(tensor: Tensor, batch: tuple[int, ...], axes: int) -> Tensor:
    shape = tensor.shape[tensor.ndim - axes :]
    return tensor.expand((*batch, *shape)).reshape(math.prod(batch), *shape)


def _distinct_rows(columns: list[Tensor], samples: Samples) -> Any:
    """A row that is there twice would count its noise as a pattern."""
    count = len(samples.target)
    rows = np.random.default_rng(0).choice(count, _MOST_ROWS, replace=False) if count > _MOST_ROWS else np.arange(count)
    table = np.hstack([samples.target[rows], *(column[rows].reshape(len(rows), -1).numpy() for column in columns)])
    return rows[np.sort(np.unique(table, axis=0, return_index=True)[1])]


def _message(status: str, changes: list[str], search: Search, max_changes: int) -> str:
    def error(values: Any) -> str:
        if bad := np.count_nonzero(~np.isfinite(values)):
            return f"no finite value in {bad} of {len(values)} rows"
        return f"a median relative error of {search.noise.relative_error(values):.2g}"

    if status == "unchanged":
        return f"the formula explains the data as it stands, with {error(search.best.values)}"
    if status == "repaired":
        return f"repaired by {len(changes)} change{'s' * (len(changes) > 1)}, to {error(search.best.values)}"
    nearest = f" The nearest try ({'; '.join(changes)}) has {error(search.best.values)}." if changes else ""
    return (
        f"the formula cannot be repaired by up to {max_changes} changes of exponents, signs and factors: what is left "
        f"over is not noise. It has {error(search.written.values)}.{nearest} To accept such an error, raise tolerance"
    )
