"""The table that is searched, and the way back from its rows and columns to the user's."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import sympy

from symnet.compiler.frontend.naming import head, name_of
from symnet.errors import SymnetTypeError, SymnetValueError
from symnet.regression.archive import Entry
from symnet.regression.dataset import Dataset
from symnet.regression.dimensions import Groups, dimensionless_groups, have_one_dimension
from symnet.regression.expression import to_expression
from symnet.regression.losses import Loss
from symnet.regression.model import Evaluation, Node, Term, columns_of, nodes, power, substituted, total
from symnet.regression.table import LOG_OF_ZERO, PRECISION, Array, Table

# A target that varies by less than this share of its size is searched as the difference from its least value.
_NARROW = 1e-6


class Design(NamedTuple):
    """`table` has the user's rows and `columns` that count, and `offset` was subtracted from its target.

    `positions` gives each of the user's rows its row in the table, or -1. With physical units, the search reads the
    dimensionless `groups` of those columns.
    """

    data: Dataset
    loss: Loss
    table: Table
    positions: Array
    columns: list[int]
    offset: float
    groups: Groups | None

    @property
    def symbols(self) -> list[sympy.Symbol]:
        symbols = self.data.schema.symbols
        return [symbols[k] for k in self.columns]

    def rows_of(self, table_rows: Any) -> list[int]:
        """The user's rows that these rows of the table stand for."""
        return list(np.flatnonzero(np.isin(self.positions, table_rows)).tolist())

    def expanded(self, net: Node) -> Node:
        """A network of the search as one of the table's columns."""
        return (self.groups and self.groups.expanded(net, self.table.column_signs)) or net

    def predictions(self, nets: Iterable[Node], rows: Any = slice(None)) -> Iterator[Array]:
        """Each network's predictions for the user's rows, with NaN where a cell that it reads is missing."""
        columns = self.data.columns[:, rows][self.columns]
        table = Table.of(np.nan_to_num(columns), np.zeros(columns.shape[1]))
        for net in map(self.expanded, nets):
            values = self.loss.mean(Evaluation(net, table).value) + self.offset
            yield np.where(np.isnan(columns[sorted(columns_of(net))]).any(0), np.nan, values)

    def expression(self, entry: Entry) -> sympy.Expr:
        """The formula for the target, in the user's symbols."""
        net = _with_sure_signs(self.expanded(entry.net), self.table)
        if self.offset:
            constant = self.offset + sum(term.weight for term in net.terms if not term.factors)
            net = total(*(term for term in net.terms if term.factors), Term(constant))
        expr = to_expression(net, self.symbols, self.table.column_signs, exact=entry.is_exact and not self.offset)
        expr = _multiplied_out(expr)
        if any(self.table.has_zero) and (at_zero := _without_zero_over_zero(net, self.table)):
            value, zero = (
                to_expression(n, self.symbols, self.table.column_signs, exact=entry.is_exact) for n in at_zero
            )
            expr = sympy.Piecewise((value, sympy.Eq(zero, 0)), (expr, True))
        is_positive = all(term.weight > 0 for term in net.terms) and all(
            (self.table.column_signs[f.base] if isinstance(f.base, int) else f.base.function == "exp") == 1
            for term in net.terms
            for f in term.factors
        )
        if self.loss.name == "poisson" and not is_positive:
            # It is positive on the rows, but a sum can fall below 0 between them.
            return sympy.Max(0, expr, evaluate=not expr.free_symbols)
        if self.loss.name != "binomial":
            return expr
        # Left to itself, SymPy would take the constant out of the exponential, and hide the log odds.
        return 1 / (1 + sympy.exp(-expr, evaluate=not expr.free_symbols))


def _multiplied_out(expr: sympy.Expr) -> sympy.Expr:
    """A linear formula shows each input's effect best without brackets, if that takes no more numbers."""

    def count_numbers(formula: sympy.Expr) -> int:
        return sum(part.is_Number and abs(part) != 1 for part in sympy.preorder_traversal(formula))

    parts = list(sympy.preorder_traversal(expr))
    products = (part for part in parts if part.is_Mul)
    is_linear = all(part.is_Atom or part.is_Add or part.is_Mul for part in parts) and all(
        sum(bool(factor.free_symbols) for factor in product.args) <= 1 for product in products
    )
    expanded = sympy.expand(expr) if is_linear else expr
    return expanded if count_numbers(expanded) <= count_numbers(expr) else expr


def _with_sure_signs(net: Node, table: Table) -> Node:
    """A root needs `Abs` if its base changes sign on some row, or is a sum such as 1 - exp(u) that rounds to 0."""
    rooted = {f.base for node in nodes(net) for term in node.terms for f in term.factors if f.power % 1}
    for node in reversed(nodes(net)):
        if node in rooted and node.sign and node.function != "ramp":
            values = Evaluation(node, table).value
            may_round = len(node.terms) > 1 and len(nodes(node)) > 1
            rows = table.columns[sorted(columns_of(node))].all(0)
            if (node.sign * values < 0).any() or (may_round and not values[rows].all()):
                net = substituted(net, node, node._replace(sign=0))
    return net


def _without_zero_over_zero(net: Node, table: Table) -> tuple[Node, Node] | None:
    """For a network such as sin(x)/x that is 0/0 on some rows: the network that it is there, and its denominator."""
    found = Evaluation(net, table)
    if not len(rows := found.indeterminate_rows()):
        return None
    zeros = {base for base, logs in found.logs.items() if (logs[rows] == LOG_OF_ZERO).all()}
    below = []
    for node in reversed(found.nodes):
        terms = []
        for term in node.terms:
            signs = {factor.power > 0 for factor in term.factors if factor.base in zeros}
            below += [factor.base for factor in term.factors if factor.base in zeros and factor.power < 0]
            kept = tuple(factor for factor in term.factors if len(signs) < 2 or factor.base not in zeros)
            terms.append(term._replace(factors=kept))
        net = substituted(net, node, node._replace(terms=tuple(terms)))
    return (net, total(Term(1.0, (power(below[0]),), 0))) if below else None


def loss_for(data: Dataset, rows: Array, loss: str | None, units: Any) -> str:
    """The loss that was asked for, if it suits the target on these rows, or by default the one that does."""
    target = data.target[rows]
    is_yes_or_no = set(np.unique(target)) == {0, 1} and units is None and not data.has_sigma
    loss = loss or ("binomial" if is_yes_or_no else "linear")
    if loss in ("binomial", "poisson") and data.has_sigma:
        raise SymnetValueError(f"with loss={loss!r} the noise follows from the predictions. Leave sigma out")
    outside = {"binomial": (target < 0) | (target > 1), "poisson": target < 0}.get(loss, np.zeros(0, bool))
    if outside.any():
        wanted = "0 or 1" if loss == "binomial" else "a count"
        raise SymnetValueError(
            f"the target is {target[outside][0]:g} in row {rows[outside][0]}, but with loss={loss!r} it must be "
            + wanted
        )
    return loss if np.ptp(target) else "linear"


def physical_units(data: Dataset, units: Any, loss: str | None) -> dict[str, Any]:
    """By symbol. An indicator has none."""
    if not isinstance(units, Mapping):
        raise SymnetTypeError(f"units must be a dict such as {{'m': 'kg'}}, not {head(units)}")
    if loss == "binomial":
        raise SymnetValueError("a probability has no physical unit. Leave units out, or give loss='linear'")
    by_name = {name_of(key): unit for key, unit in units.items()}
    for each in data.schema.inputs:
        if each.kind != "number":
            by_name |= {symbol.name: "" if each.kind == "category" else each.step for symbol in each.symbols}
    for name, unit in data.schema.units.items():
        if unit and not have_one_dimension(by_name.setdefault(name, unit.text), unit.text, name):
            raise SymnetValueError(f"column {name!r} is in {unit}, but units says {by_name[name]!r}. Correct one")
    return by_name


def prepare(data: Dataset, loss: str | None, units: Any, *, merge_repeats: bool = False) -> Design:
    """With `merge_repeats` a row that is given twice is one row of twice the weight, and the rows are sorted."""
    rows = np.flatnonzero(data.complete if data.weights is None else data.complete & (data.weights > 0))
    if not len(rows):
        raise SymnetValueError("every row with a weight above zero has a missing cell. Fill them in")
    target, weights = data.target[rows], None if data.weights is None else data.weights[rows]
    loss = loss_for(data, rows, loss, units)
    # A constant column is only a number, unless it brings a unit.
    columns = [k for k, column in enumerate(data.columns) if units is not None or np.ptp(column[rows])]
    inputs = data.columns[columns].take(rows, axis=1)

    rounding = float(np.spacing(abs(target).max()))
    is_narrow = 8 * rounding < np.ptp(target) < _NARROW * abs(target).min()
    offset = float(target.min()) if is_narrow and units is None and not Loss(loss).is_likelihood else 0.0
    table, places = Table.of(inputs, target - offset, weights), np.arange(len(rows))
    first = np.unique(table.points, return_index=True)[1]
    # Copies of a row add to its weight, but are no further evidence for a formula.
    if len(first) < len(table) and (target == target[first][table.points]).all() and loss != "binomial":
        places = np.argsort(np.argsort(first))[table.points]
    if merge_repeats:
        merged = np.unique(np.vstack([inputs, target]), axis=1, return_inverse=True)[1].ravel()
        places = merged if weights is not None or merged.max() + 1 < len(rows) else places
    if (places != np.arange(len(rows))).any():
        kept = np.unique(places, return_index=True)[1]
        table = Table.of(inputs[:, kept], table.target[kept], np.bincount(places, weights))
    if offset:
        table = replace(table, precision=max(rounding / table.unit, PRECISION))
    positions = np.full(len(data.target), -1)
    positions[rows] = places

    groups = None
    if units is not None:
        names = [symbol.name for symbol in data.schema.symbols]
        groups = dimensionless_groups(physical_units(data, units, loss), names, data.schema.target_name, table)
    return Design(data, Loss(loss), table, positions, columns, offset, groups)
