"""What `discover` gives back."""

import math
import os
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import sympy
import torch

from symnet.api import compile
from symnet.errors import SymnetValueError, import_extra
from symnet.fitting.prediction import Band
from symnet.module import Net
from symnet.regression.dataset import Schema
from symnet.regression.effects import LabelledPanel, discovery_panels, plot_discovery
from symnet.regression.operators import Calls
from symnet.regression.standard_errors import Covariance, Number, Rows, Spread, Template, band_edges, covariance
from symnet.regression.table import Array
from symnet.regression.validation import Validation
from symnet.reporting.notebook import Html, html_formula, html_page, html_table, latex
from symnet.reporting.text import as_text, plain, short, with_error

_ROWS_FOR_ERRORS = 20_000


@dataclass(eq=False, repr=False)
class FoundFormula:
    """A formula that `discover` found.

    Attributes:
        expr: The formula, in SymPy. For a yes/no target it is the probability.
        complexity: The number of columns, numbers and operators. For a probability, those of its log odds.
        loss: The plain mean squared error on all rows.
        description_length: In nats above that of the chosen formula.
    """

    expr: sympy.Expr
    complexity: int
    loss: float
    description_length: float
    _schema: Schema = field(kw_only=True)
    _calls: Calls | None = field(default=None, kw_only=True)
    # The floats that the user wrote, and that were not fitted.
    _given: frozenset[Any] = field(kw_only=True, default=frozenset())
    # From `distill`: it makes a module with the call of the user's model.
    _module_of: Callable[[sympy.Expr], Net] | None = field(default=None, kw_only=True)
    # How it is introduced as a rival.
    _standing: str = field(default="as good", kw_only=True)

    @cached_property
    def net(self) -> Net:
        """The formula as a module, whose inputs are all the input columns in order, with a category's indicators."""
        return self._module_of(self.expr) if self._module_of else compile(self.expr, self._schema.symbols)

    @cached_property
    def _read(self) -> list[sympy.Symbol]:
        return [symbol for symbol in self._schema.symbols if symbol in self.expr.free_symbols]

    @cached_property
    def _predictor(self) -> Net:
        return compile(self.expr, self._read)

    def _values(self, columns: Array) -> Array:
        """From a row for each symbol that the formula reads."""
        values = self._predictor(*torch.tensor(columns)).double().numpy() if self._read else float(self.expr)
        return np.where(np.isnan(columns).any(0), np.nan, values)

    def predict(self, data: Any) -> Array:
        """The formula's value for each row of a table in any form that `discover` takes.

        Columns are matched by name, and only those that the formula reads are needed. A row with a missing cell, or
        outside the formula's domain, gives NaN. A level of a category that the search never saw is an error.

        >>> import symnet
        >>> result = symnet.discover({"x": range(1, 9), "y": [3 * x**2 for x in range(1, 9)]}, "y")
        >>> result.predict({"x": [10, None]}).tolist()
        [300.0, nan]
        """
        return self._values(self._schema.encode(data, self._read))

    def latex(self, digits: int = 4) -> str:
        """The formula in LaTeX, with its numbers rounded to `digits`."""
        return latex(self.expr, digits)

    def to_dict(self) -> dict[str, Any]:
        """In the types of JSON. The formula is text that `symnet.compile` and `start=` can read."""
        numbers = {name: getattr(self, name) for name in ("complexity", "loss", "description_length")}
        return dict(plain({"expr": as_text(self.expr)} | (self._calls.to_dict() if self._calls else {}) | numbers))

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in ("net", "_predictor", "_template")}
        return state | {"expr": pickle.dumps(self.expr), "_calls": pickle.dumps(self._calls)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # SymPy would otherwise rearrange the formula as it reads it.
        with sympy.evaluate(False):
            vars(self).update(state | {name: pickle.loads(state[name]) for name in ("expr", "_calls") if name in state})

    def __repr__(self) -> str:
        return f"{short(self.expr)}  (complexity {self.complexity}, loss {self.loss:.4g})"

    def _short(self) -> str:
        return short(self.expr)

    def _typeset(self) -> Html:
        return html_formula(self.expr)

    def _repr_latex_(self) -> str:
        return f"${latex(self.expr, name=self._schema.target_name)}$"


Found = TypeVar("Found", bound=Any)


class AnyFront(list[Found]):
    """Formulas or systems of equations, simplest first."""

    def to_frame(self) -> Any:
        """A pandas DataFrame with a row for each formula."""
        names = ("complexity", "loss", "description_length", "expr")
        rows = [[getattr(formula, name) for name in names] for formula in self]
        return import_extra("pandas", "pandas").DataFrame(rows, columns=names)

    def __repr__(self) -> str:
        rows = [f"{f.complexity:10}  {f.loss:10.4g}  {f.description_length:8.1f}  {f._short()}" for f in self]
        return "\n".join(["complexity        loss      nats  formula", *rows])

    def _repr_html_(self) -> str:
        rows = [(f.complexity, f"{f.loss:.4g}", f"{f.description_length:.1f}", f._typeset()) for f in self]
        return html_table(("complexity", "loss", "nats", "formula"), rows)


class Front(AnyFront[FoundFormula]):
    """The best formula of each complexity, simplest first. It prints as a table."""

    def __repr__(self) -> str:
        note = "  (nats are above the chosen formula's; one below 0 lost for its error or its implausible form)"
        is_below = any(round(each.description_length, 1) < 0 for each in self)
        return super().__repr__().replace("\n", note * is_below + "\n", 1)


@dataclass(eq=False, repr=False)
class DiscoveryResult(FoundFormula):
    """The chosen formula, and what is known about it.

    A pickled or copied result leaves the user's rows behind, so it has no `residuals` and cannot `plot`.

    Attributes:
        front: The best formula of each complexity.
        status: "exact"; "consistent" if what is left looks like noise; "approximate" if it does not; "constant"; or
            "noise" if no formula beats the mean.
        message: What was left out, and then the status as a sentence.
        rivals: Other formulas that explain the data about as well.
        noise: The residuals' standard deviation.
        noise_kind: "absolute", or "relative" if `noise` is a share of the target.
        outliers: The positions of the rows that were left out of the fit as outliers.
        rows_left_out: The positions of the rows that were left out for a missing cell.
        validation: The error on held-out rows, beside that of a linear model.
        evaluations: How many networks were trained.
        stopped: Why the search ended: "settled", "budget" or "interrupted".
    """

    front: Front
    status: str
    message: str
    rivals: list[FoundFormula]
    noise: float
    noise_kind: str
    outliers: list[int]
    rows_left_out: list[int]
    validation: Validation
    evaluations: int
    stopped: str
    _loss: str
    _spread: Spread | None
    _classes: tuple[Any, ...]
    _rows: Rows | None
    # For `distill`, whose loss may prefer one of them to the formula that matches the model best.
    _runners_up: list[sympy.Expr] = field(default_factory=list, kw_only=True)

    def _kept_rows(self) -> Rows:
        if self._rows is None:
            raise SymnetValueError("a result that was pickled or copied does not keep the data. Use predict on them")
        return self._rows

    @property
    def residuals(self) -> Array:
        """Target minus formula for each row, or NaN where a cell that they need is missing."""
        return self._kept_rows().residuals

    @cached_property
    def _template(self) -> Template:
        return (
            Template(self._calls.expr, self._read, self._calls.definitions, self._given)
            if self._calls
            else Template(self.expr, self._read, given=self._given)
        )

    def _own_columns(self) -> Array:
        return self._kept_rows().columns[[self._schema.symbols.index(symbol) for symbol in self._read]]

    @cached_property
    def _covariance(self) -> Covariance:
        rows = self._kept_rows()
        step = -(-len(rows.fitted) // _ROWS_FOR_ERRORS)
        some = rows.fitted[::step]
        with np.errstate(all="ignore"):
            found = covariance(
                self._template, self._own_columns()[:, some], rows.residuals[some], rows.weights[::step], rows.scale
            )
        shrink = math.sqrt(len(some) / len(rows.fitted))
        numbers = [Number(value, error * shrink) for value, error in found.numbers]
        return found._replace(numbers=numbers, root=found.root * shrink)

    @property
    def numbers(self) -> list[Number]:
        """Each float of the formula as `(value, stderr)`. The errors take the formula's form as given.

        For an operator of your own, they are the numbers in its arguments.
        """
        return self._covariance.numbers

    def _band(self, columns: Array, level: float, noise: Any = 0.0) -> Band:
        with np.errstate(all="ignore"):
            errors = np.hypot.reduce(self._covariance.root.T @ self._template.jacobian(columns), axis=0, initial=0)
            return Band(*band_edges(self._values(columns), errors, noise, self._loss, level, self._covariance.freedom))

    def band(self, data: Any = None, level: float = 0.95, *, kind: str = "confidence", sigma: Any = None) -> Band:
        """Where the formula's curve lies, or with `kind="prediction"` a new measurement, as arrays `(low, high)`.

        The confidence band shows the errors of the numbers alone, so it does not cover what an approximate formula
        misses. The prediction band adds the scatter of the residuals, which includes that.

        Args:
            data: The rows, as for `predict`. By default, those that were given to `discover`.
            level: The chance that the band holds the value, for each row.
            kind: "confidence" or "prediction".
            sigma: A new measurement's standard deviation. It is needed where weights or sigma differed by row.
        """
        if kind not in ("confidence", "prediction") or not 0 < level < 1:
            raise SymnetValueError('kind is "confidence" or "prediction", and level lies between 0 and 1')
        columns = self._own_columns() if data is None else self._schema.encode(data, self._read)
        if kind == "confidence":
            return self._band(columns, level)
        if self._loss == "binomial":
            raise SymnetValueError("a new yes/no outcome is 0 or 1. Ask for the confidence band of its probability")
        if sigma is not None:
            return self._band(columns, level, np.asarray(sigma, float))
        if self._spread is None:
            raise SymnetValueError("the rows had different weights. Give sigma for the new measurements")
        values = self._values(columns)
        noise = self._spread.size * np.sqrt(abs(values)) if self._loss == "poisson" else self._spread.at(values)
        return self._band(columns, level, noise)

    def to_frame(self) -> Any:
        """The front as a pandas DataFrame."""
        return self.front.to_frame()

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A matplotlib figure of the fit, of each input's effect and of the front. It is saved to `path` if given."""
        front = [(formula.complexity, formula.loss) for formula in (self, *self.front)]
        return plot_discovery(self._panels(), front, self._title(), path)

    def _title(self) -> str:
        return f"{self._schema.target_name} = {short(self.expr, 4)}"

    def _panels(self) -> list[LabelledPanel]:
        rows = self._kept_rows()._replace(columns=self._own_columns()) if self._read else self._kept_rows()
        return discovery_panels(self._schema, self._read, rows, self._values, lambda x: self._band(x, 0.95))

    def _legend(self) -> list[str]:
        meanings = [each.legend(self._read) for each in self._schema.reading(self._read)]
        if self._loss == "binomial":
            outcome = repr(self._classes[1]) if self._classes else 1
            meanings.insert(0, f"the formula is the probability that {self._schema.target_name} is {outcome}")
        if self._calls and self._calls.expr.atoms(sympy.Float) != self.expr.atoms(sympy.Float):
            meanings.insert(0, f"in terms of your operators, it is {short(self._calls.expr)}")
        return [meaning for meaning in meanings if meaning]

    def _remarks(self) -> list[str]:
        is_inexact = self.status in ("consistent", "approximate") and not math.isnan(self.validation.r_squared)
        scores = str(self.validation) if is_inexact else ""
        scores = scores.replace("R² on", "R² for the model's outputs on") if self._module_of else scores
        return [*self._legend(), self.message, *[scores] * is_inexact]

    def to_dict(self) -> dict[str, Any]:
        fields = ("status", "message", "noise", "noise_kind", "outliers", "evaluations", "stopped")
        lists = {name: [formula.to_dict() for formula in getattr(self, name)] for name in ("front", "rivals")}
        more = {
            "legend": self._legend(),
            "validation": self.validation._asdict(),
            "numbers": [number._asdict() for number in self.numbers],
        }
        return dict(plain(super().to_dict() | {name: getattr(self, name) for name in fields} | more | lists))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_covariance": self._covariance, "_rows": None}

    def __repr__(self) -> str:
        rivals = [f"{rival._standing}: {short(rival.expr)}" for rival in self.rivals]
        return "\n".join([f"{self._schema.target_name} = {short(self.expr)}", *self._remarks(), *rivals])

    def _repr_html_(self) -> str:
        numbers = [] if self.status == "exact" else [[with_error(*number)] for number in self.numbers]
        rivals: dict[str, list[list[Html]]] = {}
        for rival in self.rivals:
            rivals.setdefault(rival._standing, []).append([html_formula(rival.expr)])
        return html_page(
            html_formula(self.expr, name=self._schema.target_name),
            *self._remarks(),
            html_table(["number ± standard error"], numbers) if numbers else "",
            *(html_table([standing], rows) for standing, rows in rivals.items()),
        )
