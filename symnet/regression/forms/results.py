"""What `discover` gives back for a form."""

import os
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import sympy

from symnet.regression.effects import LabelledPanel, plot_discovery
from symnet.regression.forms.bodies import Body, values_at
from symnet.regression.forms.form import Demand
from symnet.regression.forms.odes.display import by_state, rates_of, time_course
from symnet.regression.results import DiscoveryResult, FoundFormula, Front
from symnet.regression.standard_errors import Covariance
from symnet.regression.table import Array
from symnet.reporting.figures import Panel, Series
from symnet.reporting.notebook import Html, html_formula, html_page, html_table, latex
from symnet.reporting.text import as_text, plain, short, with_error

_GREY = 7
Ranges = dict[str, dict[sympy.Expr, tuple[float, float]]]


class Shown(NamedTuple):
    """What the plot shows of an unknown: its demand, its `values` there, and for one argument its `curve` (x, y)."""

    demand: Demand
    values: Array
    curve: tuple[Array, Array] | None

    @classmethod
    def of(cls, demand: Demand, body: Body) -> "Shown":
        arguments, values = demand.arguments, values_at(body, demand.arguments)
        if len(arguments) > 1 or not arguments.size:
            return cls(demand, values, None)
        x = np.union1d(np.linspace(arguments.min(), arguments.max(), 400), arguments[0, :1000])
        return cls(demand, values, (x, values_at(body, x[None])))


def _interpolated(curve: Any, x: Array) -> list[Array]:
    return [np.interp(x, *curve)]


@dataclass(eq=False, repr=False)
class FoundForm(FoundFormula):
    """A form with a formula in the place of each unknown.

    Attributes:
        expr: The whole formula, with numbers for its parameters. For several targets it is a list.
        complexity: The number of variables, numbers and operators in the unknowns' formulas.
        functions: Each unknown by name, as a SymPy `Lambda`.
        params: Each parameter's value by name.
    """

    functions: dict[str, sympy.Lambda] = field(kw_only=True)
    params: dict[str, Any] = field(kw_only=True)

    @cached_property
    def _each(self) -> list[FoundFormula]:
        return [FoundFormula(expr, 0, 0.0, 0.0, _schema=self._schema) for expr in self.expr]

    def predict(self, data: Any) -> Array:
        """As for any formula. For several targets the shape is (rows, targets)."""
        if isinstance(self.expr, list):
            return np.column_stack([each.predict(data) for each in self._each])
        return super().predict(data)

    @property
    def rhs(self) -> dict[sympy.Symbol, sympy.Expr]:
        """For a form with a system of differential equations: `{state: derivative}`, as `symnet.ode` takes it."""
        return rates_of(self.expr if isinstance(self.expr, list) else [self.expr])

    def _definitions(self) -> list[tuple[sympy.Expr, sympy.Expr]]:
        return [(sympy.Function(name)(*each.variables), each.expr) for name, each in self.functions.items()]

    def _short(self) -> str:
        lines = [f"{as_text(call)} = {short(body)}" for call, body in self._definitions()]
        return ", ".join(lines) or short(self.expr)

    def _typeset(self) -> Html:
        equations = [sympy.Eq(*pair, evaluate=False) for pair in self._definitions()]
        return html_formula(equations or self.expr)

    def to_dict(self) -> dict[str, Any]:
        functions = {
            call.name: {"variables": list(map(str, call.args)), "expr": as_text(body)}
            for call, body in self._definitions()
        }
        exprs = {"expr": list(map(as_text, self.expr))} if isinstance(self.expr, list) else {}
        return super().to_dict() | exprs | {"functions": functions, "params": plain(self.params)}


@dataclass(eq=False, repr=False)
class Estimates(FoundForm):
    stderr: dict[str, Any] = field(kw_only=True)
    ranges: Ranges = field(kw_only=True)
    undetermined: list[str] = field(kw_only=True, default_factory=list)

    @property
    def _common(self) -> dict[str, str]:
        """The parameters that are one number, with their errors."""
        return {name: with_error(value, self.stderr[name]) for name, value in self.params.items() if not np.ndim(value)}

    def _tested(self, name: str) -> str:
        if np.isnan(list(self.ranges[name].values())).any():
            return "not tested, since it has too little effect on the target"
        spans = [f"{short(each)} from {low:.4g} to {high:.4g}" for each, (low, high) in self.ranges[name].items()]
        return f"tested for {' and '.join(spans)}" if spans else "as the physical units require"

    def _lines(self) -> list[str]:
        functions = [
            f"{as_text(call)} = {short(body)}, {self._tested(call.name)}" for call, body in self._definitions()
        ]
        rates = [f"{state}' = {short(rate)}" for state, rate in self.rhs.items()]
        return rates + functions + [f"{name} = {value}" for name, value in self._common.items()]

    def _html(self) -> list[str]:
        functions = [
            (html_formula(sympy.Eq(*pair, evaluate=False)), self._tested(pair[0].name)) for pair in self._definitions()
        ]
        params = list(self._common.items())
        return [
            *(html_formula(rate, name=f"{state}'") for state, rate in self.rhs.items()),
            html_table(("unknown", "range"), functions) if functions else "",
            html_table(("parameter", "value ± standard error"), params) if params else "",
        ]

    def to_dict(self) -> dict[str, Any]:
        ranges = {name: {as_text(key): list(ends) for key, ends in own.items()} for name, own in self.ranges.items()}
        return super().to_dict() | dict(
            plain({"stderr": self.stderr, "ranges": ranges, "undetermined": self.undetermined})
        )


@dataclass(eq=False, repr=False)
class FormResult(Estimates, DiscoveryResult):
    """A `DiscoveryResult` for a form or for constraints. The formulas of its front have `functions` and `params` too.

    Attributes:
        functions: Each unknown by name, as a SymPy `Lambda`.
        params: Each parameter's value by name.
        stderr: Each parameter's standard error. It includes the spread among formulas that fit nearly as well.
        ranges: For each unknown, `{variable: (low, high)}`: the range over which the data tested it.
        undetermined: The unknowns in differential equations for which quite other functions would fit as well.
    """

    rivals: list[FoundForm]  # type: ignore[assignment]
    _demands: dict[str, Shown] = field(kw_only=True, default_factory=dict)
    # Under constraints that are equations: the formula, and the same moved a little in each direction that is left.
    _neighbours: list[FoundForm] = field(kw_only=True, default_factory=list)

    @cached_property
    def _covariance(self) -> Covariance:
        free = super()._covariance
        if not self._neighbours or not free.numbers:
            return free
        values = np.array([number.value for number in free.numbers])

        def relative_changes(formula: FoundForm) -> Array:
            floats = (formula._calls.expr if formula._calls else formula.expr).atoms(sympy.Float)
            changes = abs(np.array(list(floats), float)[:, None] / values) - 1
            return np.asarray(changes[abs(changes).argmin(0), range(len(values))])

        directions, strengths, _ = np.linalg.svd(np.transpose(list(map(relative_changes, self._neighbours))))
        forbidden = directions.T[np.count_nonzero(strengths > 1e-10) :] @ free.root
        # The normal distribution of the numbers, given that they keep the constraints.
        root = free.root - free.root @ np.linalg.pinv(forbidden) @ forbidden
        errors = abs(values) * np.linalg.norm(root, axis=1)
        numbers = [
            each._replace(stderr=float(np.where(np.isfinite(each.stderr), error, each.stderr)))
            for each, error in zip(free.numbers, errors, strict=True)
        ]
        return free._replace(numbers=numbers, root=root)

    def _panels(self) -> list[LabelledPanel]:
        return [*self._panels_of_the_fit(), *self._panels_of_unknowns()]

    def _panels_of_the_fit(self) -> list[LabelledPanel]:
        rows = self._kept_rows()._replace(columns=self._own_columns())
        course = time_course(self.expr, self._schema.target_name, self._read, rows, self._values)
        return [(course, None)] if course else super()._panels()

    def _title(self) -> str:
        return self._short() if self.rhs else super()._title()

    def _panels_of_unknowns(self) -> list[LabelledPanel]:
        """Each unknown's formula, beside the values that the data ask of it."""
        panels: list[LabelledPanel] = []
        for name, (demand, values, curve) in self._demands.items():
            variables = list(self.ranges[name])
            x = demand.arguments[0] if curve and variables else None
            series = Series(demand.values, values, x, None if x is None else partial(_interpolated, curve))
            # The first colours are those of the experiments.
            series = series._replace(label=name, colour=_GREY) if self.rhs else series
            label = f"formula for {name}" if x is None else short(variables[0])
            panels.append((Panel([series], label, f"{name}, as the data imply it", residuals=False), None))
        return panels

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_demands": {}, "_neighbours": []}

    def __repr__(self) -> str:
        rivals = [f"as good: {rival._short()}" for rival in self.rivals]
        return "\n".join(
            [f"{self._schema.target_name} = {short(by_state(self.expr))}", *self._lines(), *self._remarks(), *rivals]
        )

    def _repr_html_(self) -> str:
        rivals = [[html_formula(rival.expr)] for rival in self.rivals]
        return html_page(
            html_formula(by_state(self.expr), name=self._schema.target_name),
            *self._html(),
            *self._remarks(),
            html_table(["as good"], rivals) if rivals else "",
        )


@dataclass(eq=False, repr=False)
class JointResult(Estimates):
    """The result for several targets that share unknowns. It has `functions`, `params`, `stderr` and `ranges`.

    Attributes:
        results: For each target by name, a `FormResult` with its residuals, noise, bands and plot.
        status: "approximate" if that of any target is, "exact" if all are, and otherwise "consistent".
        front: The best formulas of each complexity. Their loss is the mean over the targets.
    """

    results: dict[str, FormResult]
    front: Front
    status: str
    message: str
    rivals: list[FoundForm]
    evaluations: int
    stopped: str

    def to_frame(self) -> Any:
        """The front as a pandas DataFrame."""
        return self.front.to_frame()

    def latex(self, digits: int = 4) -> str:
        """One line for each target."""
        return r" \\ ".join(latex(each.expr, digits, name=name) for name, each in self.results.items())

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A matplotlib figure of each target's fit, each unknown and the front. It is saved to `path` if given."""
        fits = [each._panels_of_the_fit()[0] for each in self.results.values()]
        unknowns = next(iter(self.results.values()))._panels_of_unknowns()
        front = [(formula.complexity, formula.loss) for formula in (self, *self.front)]
        return plot_discovery([*fits, *unknowns], front, self._short(), path)

    def to_dict(self) -> dict[str, Any]:
        lists = {name: [each.to_dict() for each in getattr(self, name)] for name in ("front", "rivals")}
        fields = {name: getattr(self, name) for name in ("status", "message", "evaluations", "stopped")}
        return super().to_dict() | fields | lists

    def __repr__(self) -> str:
        formulas = [f"{name} = {short(by_state(each.expr))}" for name, each in self.results.items()]
        return "\n".join([*formulas, *self._lines(), self.message, *(f"as good: {r._short()}" for r in self.rivals)])

    def _repr_html_(self) -> str:
        formulas = [html_formula(by_state(each.expr), name=name) for name, each in self.results.items()]
        return html_page(*formulas, *self._html(), self.message)
