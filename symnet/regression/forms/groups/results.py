"""What `discover` gives back for groups."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import sympy
import torch

from symnet.api import compile
from symnet.compiler.frontend.leaves import listing
from symnet.errors import SymnetKeyError, SymnetValueError, import_extra
from symnet.fitting.plots import MOST_COLOURS, label_text
from symnet.fitting.prediction import Band
from symnet.regression.effects import LabelledPanel, plot_discovery
from symnet.regression.forms.groups.labels import GROUP, GroupSchema
from symnet.regression.forms.results import Estimates, FormResult, FoundForm, JointResult
from symnet.regression.standard_errors import Covariance, Number, band_edges
from symnet.regression.table import Array
from symnet.reporting.figures import Panel, Series
from symnet.reporting.notebook import html_table
from symnet.reporting.text import aligned, plain, with_error

_MOST_PRINTED, _MOST_POINTS, _STEP = 20, 1000, 1e-7
# A smaller relative error is that of the floats.
_ROUNDING = 1e-9


class Uncertainty(NamedTuple):
    """`expr` has `symbols` for all numbers. For each group, there are their `values` and their `covariances`."""

    expr: sympy.Expr
    symbols: list[sympy.Symbol]
    values: Array
    covariances: Array
    freedom: float


@dataclass(eq=False, repr=False)
class _ByGroup(Estimates):
    _schema: GroupSchema = field(kw_only=True)
    exceptions: list[Any] = field(kw_only=True)
    # The columns of the table of groups that follow the constants.
    _statistics: dict[str, Array] = field(kw_only=True)

    @property
    def by(self) -> tuple[str, ...]:
        return tuple(self._schema.labels.columns)

    @property
    def groups(self) -> list[Any]:
        return self._schema.labels.groups

    @property
    def constants(self) -> list[str]:
        return [symbol.name for symbol in self._schema.constants]

    def _number(self, label: Any) -> int:
        if (group := self._schema.labels.numbers.get(label)) is None:
            raise SymnetKeyError(f"there is no group {label!r}. Choose from: {listing([repr(g) for g in self.groups])}")
        return group

    def __getitem__(self, label: Any) -> FoundForm:
        """The formula with one group's constants."""
        group = self._number(label)
        values = {symbol: sympy.Float(own[group]) for symbol, own in self._schema.constants.items()}
        return FoundForm(
            [each.xreplace(values) for each in self.expr]
            if isinstance(self.expr, list)
            else self.expr.xreplace(values),
            *(self.complexity, float(self._statistics["loss"][group]), 0.0),
            _schema=self._schema.plain,
            functions={name: each.xreplace(values) for name, each in self.functions.items()},
            params={name: float(own[group] if np.ndim(own) else own) for name, own in self.params.items()},
        )

    # Without this, Python would take a result for a sequence.
    __iter__ = None

    def _columns(self) -> dict[str, Any]:
        table = {name: self.params[name] for name in self.constants}
        more = {f"{name}_stderr": self.stderr[name] for name in self.constants} | self._statistics
        return table | {name + "_" * (name in table): column for name, column in more.items()}

    def to_frame(self) -> Any:
        """A DataFrame with a row for each group: its constants, their errors, its rows and its mean squared error."""
        pandas, labels = import_extra("pandas", "pandas"), self._schema.labels.columns
        index = pandas.MultiIndex.from_arrays(list(labels.values()), names=self.by)
        return pandas.DataFrame(self._columns(), index if len(labels) > 1 else index.get_level_values(0))

    def to_dict(self) -> dict[str, Any]:
        """In the types of JSON. Each of `groups` is a row of `to_frame`, with its label in `group`."""

        def written(label: Any) -> Any:
            return (
                list(map(written, label))
                if isinstance(label, tuple)
                else label
                if isinstance(label, int | float)
                else str(label)
            )

        table = {"group": list(map(written, self.groups))} | plain(self._columns())
        rows = [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]
        return super().to_dict() | {
            "by": list(self.by),
            "groups": rows,
            "exceptions": list(map(written, self.exceptions)),
        }

    def _table(self, most: int | None) -> tuple[list[Any], list[str]]:
        """The rows from the headings on, and a line for those that are left out."""
        rows = [(", ".join(self.by), *self.constants, "rows", "")]
        for group, label in enumerate(self.groups[:most] if self.constants else ()):
            pairs = ((float(self.params[name][group]), float(self.stderr[name][group])) for name in self.constants)
            cells = [
                f"{value:.10g}" if error < _ROUNDING * abs(value) else with_error(value, error)
                for value, error in pairs
            ]
            count = int(self._statistics["rows"][group])
            flag = "too few rows" * (count <= len(self.constants) and not isinstance(self.expr, list))
            rows.append((label_text(label), *cells, f"{count:,}", "poor fit" if label in self.exceptions else flag))
        left = len(self.groups) + 1 - len(rows)
        return (rows, [f"… and {left:,} more: see to_frame()"] * bool(left)) if self.constants else ([], [])

    def _lines(self) -> list[str]:
        rows, below = self._table(_MOST_PRINTED)
        return [*super()._lines(), *aligned(rows), *below]

    def _html(self) -> list[str]:
        rows, below = self._table(_MOST_PRINTED)
        return [*super()._html(), html_table(rows[0], rows[1:]) if rows else "", *below]


@dataclass(eq=False, repr=False)
class GroupedDiscovery(_ByGroup, FormResult):
    """The result of `discover(by=...)`. `expr` has a symbol for each number that differs by group.

    `result[label]` is the formula with one group's constants, and `to_frame()` is the table of all of them.
    `predict` and `band` take rows with their labels. The inputs of `net` are the columns and then the constants.

    Attributes:
        by: The columns that label the groups.
        groups: The groups' labels, sorted. With several columns in `by`, each is a tuple.
        constants: The names of the numbers that differ by group.
        params: For each of those, an array with an entry for each of `groups`. A form's parameter that is common to all
            groups is one number.
        stderr: The standard errors, in the same form. They take the formula as given.
        exceptions: The labels of the groups that the formula fits poorly, or that need another common number.
        noise: That of a typical group.

    >>> import numpy as np, symnet
    >>> x, run = np.tile(np.arange(1.0, 9), 3), np.repeat([0, 1, 2], 8)
    >>> result = symnet.discover({"x": x, "run": run, "y": np.array([2, 5, 7])[run] * x**2}, "y", by="run")
    >>> result.expr, result.params["a"].round(9).tolist()
    (a*x**2, [2.0, 5.0, 7.0])
    """

    _uncertainty: Uncertainty = field(kw_only=True)
    # By group, the noise as a multiple of a typical group's.
    _noise_ratios: Array = field(kw_only=True)

    @cached_property
    def _read(self) -> list[sympy.Symbol]:
        return [*(symbol for symbol in self._schema.symbols if symbol in self.expr.free_symbols), GROUP]

    def _own_columns(self) -> Array:
        given = self._kept_rows().columns
        columns = dict(zip(self._schema.plain.symbols, given[:-1], strict=True))
        columns |= self._schema.looked_up(given[-1].astype(int))
        return np.array([columns[symbol] for symbol in self._read])

    @cached_property
    def _covariance(self) -> Covariance:
        expr, symbols, values, covariances, freedom = self._uncertainty
        common = [k for k, each in enumerate(symbols) if each not in self._schema.constants and expr.has(each)]
        numbers = [Number(float(values[0, k]), float(np.sqrt(covariances[0, k, k]))) for k in common]
        return Covariance(numbers, np.zeros((0, 0)), freedom)

    def _band(self, columns: Array, level: float, noise: Any = 0.0) -> Band:
        expr, symbols, values, covariances, freedom = self._uncertainty
        inputs = {each: column for each, column in zip(self._read, columns, strict=True) if each not in symbols}
        groups, count = np.nan_to_num(columns[-1]).astype(int), len(symbols)
        steps = _STEP * (abs(values.T) + 1e-3 * np.sqrt(np.einsum("gii->ig", covariances)))[:, groups] + 1e-300
        numbers = values.T[:, None, groups] + np.hstack([np.eye(count), -np.eye(count)])[..., None] * steps[:, None]
        found = compile(expr, [*inputs, *symbols])(*map(torch.tensor, (*inputs.values(), *numbers))).numpy()
        found = np.broadcast_to(found, (2 * count, len(groups)))
        slopes = (found[:count] - found[count:]) / (2 * steps)
        errors = np.sqrt(abs(np.einsum("ir,rij,jr->r", slopes, covariances[groups], slopes)))
        return Band(*band_edges(self._values(columns), errors, noise, self._loss, level, freedom))

    def band(self, data: Any = None, level: float = 0.95, *, kind: str = "confidence", sigma: Any = None) -> Band:
        """As for any discovery. Each row has the errors and the noise of its own group."""
        if kind == "prediction" and sigma is None and self._spread and np.ptp(self._noise_ratios):
            columns = self._own_columns() if data is None else self._schema.encode(data, self._read)
            sigma = self._spread.at(self._values(columns)) * self._noise_ratios[np.nan_to_num(columns[-1]).astype(int)]
        return super().band(data, level, kind=kind, sigma=sigma)

    def plot(self, path: str | os.PathLike[str] | None = None, *, groups: Sequence[Any] | None = None) -> Any:
        """A matplotlib figure of the fit of `groups`, by default the first ten, and of the front."""
        return plot_discovery(self._panels(groups), _points(self), self._title(), path)

    def _panels(self, groups: Sequence[Any] | None = None) -> list[LabelledPanel]:
        """The groups in colours: along the one column that varies within them, or against the formula."""
        rows, columns, name = self._kept_rows(), self._own_columns(), self._schema.target_name
        is_shown = np.isfinite(rows.residuals)
        labels = self.groups[:MOST_COLOURS] if groups is None else [groups] if isinstance(groups, str) else groups
        if not len(labels):
            raise SymnetValueError("there is no group to plot. Give at least one label in groups")
        shown = [np.flatnonzero(is_shown & (columns[-1] == self._number(label))) for label in labels]
        shown = [own[:: -(-len(own) // _MOST_POINTS)] for own in shown if len(own)]
        varying = np.flatnonzero(np.any([np.ptp(columns[:, own], axis=1) for own in shown], axis=0))
        series = []
        for own in shown:

            def curve(along: Array, first: Array = columns[:, own[0]]) -> list[Array]:
                return [self._values(np.where(np.arange(len(first))[:, None] == varying[0], along, first[:, None]))]

            x, drawn = (columns[varying[0], own], curve) if len(varying) == 1 else (None, None)
            label = label_text(self.groups[int(columns[-1, own[0]])])
            series.append(Series(rows.target[own], (rows.target - rows.residuals)[own], x, drawn, label=label))
        title = f"{len(shown)} of {len(self.groups):,} groups" * (len(shown) < len(self.groups))
        along = self._read[varying[0]].name if len(varying) == 1 else "formula"
        return [(Panel(series, along, name, "auto", False, legend_title=", ".join(self.by), title=title), None)]


@dataclass(eq=False, repr=False)
class GroupedJointResult(_ByGroup, JointResult):
    """For several targets and groups: a `JointResult` with the table of groups that a `GroupedDiscovery` has."""

    def plot(self, path: str | os.PathLike[str] | None = None, *, groups: Sequence[Any] | None = None) -> Any:
        """A matplotlib figure of each target's fit in `groups`, by default the first ten, and of the front."""
        results: Any = self.results.values()
        return plot_discovery([each._panels(groups)[0] for each in results], _points(self), self._short(), path)


def _points(result: GroupedDiscovery | GroupedJointResult) -> list[tuple[int, float]]:
    """Of the front, after the chosen formula. There are none if that is all there is."""
    return [(each.complexity, each.loss) for each in (result, *result.front)] * (len(result.front) > 1)
