"""What `fit` returns."""

import copy
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from symnet.compiler.frontend.leaves import listing
from symnet.compiler.operators.structural import number
from symnet.errors import SymnetValueError, UnsupportedError, import_extra
from symnet.fitting.components import Components
from symnet.fitting.confidence import Errors, fits_sigma, half_width, linear_interval, profile_interval
from symnet.fitting.experiments import naming
from symnet.fitting.goodness import Estimate, Goodness, Setting
from symnet.fitting.graph_model import GraphModel
from symnet.fitting.parameters import names_in, store
from symnet.fitting.penalties import ParameterFormula
from symnet.fitting.plots import Piece, PlotOptions, figure_of
from symnet.fitting.prediction import Curve, residuals_of
from symnet.fitting.problems import ONLY, Problems, Totals
from symnet.fitting.samples import Array
from symnet.module import Net
from symnet.reporting.notebook import html_math, html_page, html_table
from symnet.reporting.text import aligned, as_range, plain, with_error
from symnet.statistics.likelihoods import ROBUST_LOSSES

_STRONG_CORRELATION, _MOST_CORRELATIONS, _MOST_EXPERIMENTS = 0.9, 6, 20


@dataclass(eq=False, repr=False)
class FitResult(Goodness):
    """The result of `fit`. Printing it gives a report, and a notebook shows it as a formula and a table.

    Attributes:
        params: The fitted values by name.
        stderr: Their standard errors by name.
        fixed: The values of the parameters that were not fitted.
        covariance: The parameters' covariance matrix, in the order of `params`.
        converged: Whether the fit is at a minimum that the data determine.
        message: Why it is not, or None.
        inseparable: The parameters that the data do not fix, such as both of `a*b*x`. Their errors are infinite.
        chi2: The sum of the squared weighted residuals, or for counts the deviance. A prior adds a square.
        dof: The degrees of freedom.
        history: `loss` at the start, and after each step that improved the fit.
        evaluations: How often the formula was evaluated.

    >>> import symnet
    >>> result = symnet.fit("a*exp(-k*t)", {"t": [0, 1, 2, 3], "y": [8.1, 3.9, 2.0, 1.1]}, "y", sigma=0.1)
    >>> result.derived("log(2)/k")
    0.988 ± 0.025
    """

    _setting: Setting
    _problem: Problems
    _point: Array
    _errors: Errors
    message: str | None
    history: list[float]
    evaluations: int
    _notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        model = self._problem.model
        self.converged = self.message is None
        self.covariance, self.chi2, self.dof = self._errors[:3]
        self.fixed, self.stderr = dict(self._setting.fixed), self._by_name(stderr := self._errors.stderr)
        self.params = self._by_name(self._point, are_values=True)
        self.inseparable = names_in(model.unknowns, np.isinf(stderr))

    def _by_name(self, vector: Array, *, are_values: bool = False) -> dict[str, Any]:
        named = {}
        for unknown in self._problem.model.unknowns:
            value = unknown.read(np.ascontiguousarray(vector)).copy()
            if are_values and self._setting.values and unknown.slot is None and unknown.name.startswith("tuned."):
                # What is fitted is a unit's residual, and what is reported is its whole weight.
                weights = self._setting.values.weights[unknown.name.removeprefix("tuned.")]
                value = value - unknown.read(self._point) + np.array(weights, float)
            named[unknown.name] = value if value.ndim else value.item()
        return named

    @cached_property
    def experiments(self) -> dict[Any, "FitResult"]:
        """For a fit to `Experiment`s: by name, the result in each, with its own predictions, residuals and χ²."""
        samples, found = self._setting.samples, {}
        for place, source in enumerate(samples.sources):
            assert samples.origins is not None
            if source.name is not None and len(rows := np.flatnonzero(samples.origins[:, 0] == place)):
                own = samples.take(self._problem.model.net.compiled.formula.inputs, rows, slice(source.width))
                own = replace(own, names=source.target_names, target_units=source.target_units)
                setting, problem = (
                    self._setting._replace(samples=own, is_part=True, is_experiment=True),
                    self._problem.split(rows[None]),
                )
                errors = self._errors._replace(chi2=float(problem.totals(self._point[None], ONLY).chi2[0]))
                found[source.name] = FitResult(
                    setting, problem, self._point, errors, self.message, [], self.evaluations
                )
        return found

    @cached_property
    def curve(self) -> Curve:
        return Curve(self._problem, self._setting.samples, self._point, self._errors)

    def _by_experiment(self, data: Any, function: Callable[["FitResult", Any], Any]) -> dict[Any, Any]:
        if data is not None and not (isinstance(data, Mapping) and all(name in self.experiments for name in data)):
            raise SymnetValueError(
                f"the fit has the experiments {listing(list(map(repr, self.experiments)))}. Give a dict with a table "
                "for some of those, or ask one of result.experiments"
            )
        found = {}
        for name, table in (dict.fromkeys(self.experiments) if data is None else data).items():
            with naming(name):
                found[name] = function(self.experiments[name], table)
        return found

    @cached_property
    def net(self) -> Net:
        """The module, with the fitted values."""
        model = self._problem.formula_model
        if self._setting.holds_result:
            return model.net
        net, unknowns = copy.deepcopy((model.net, model.unknowns))
        store(unknowns, self._point)
        return net

    @cached_property
    def expr(self) -> Any:
        """The formula as this fit left it. For experiments, a dict by name."""
        if self._setting.has_experiments:
            return {name: result.expr for name, result in self.experiments.items()}
        if source := self.curve.source:
            slots, columns = self.curve.formula.inputs, self.curve.inputs.columns
            pairs = [(slot.name, column) for slot, column in zip(slots, columns, strict=True)]
            # One subject's doses are numbers. Those of several stay symbols.
            doses = {name: c.flat[0] for name, c in pairs if name in source.dose_inputs.all_names and not np.ptp(c)}
            values = self.params | self.fixed | doses
            return source.with_values({name: number(float(v)) for name, v in values.items() if isinstance(v, float)})
        model = self._problem.formula_model
        numbers = (
            model.sympy_values(self._point[: model.size]) if isinstance(model, GraphModel) else self._setting.values
        )
        assert numbers is not None
        return model.net.compiled.to_sympy(numbers)

    @property
    def residuals(self) -> Any:
        """Target minus formula: a row per sample, and a column per output if there are several.

        It is NaN where nothing was measured. For experiments, it is a dict by name.
        """
        if self._setting.has_experiments:
            return {name: result.residuals for name, result in self.experiments.items()}
        return residuals_of(self._setting.samples, self.curve.fitted)

    @property
    def loss(self) -> float:
        """The plain mean squared error, whatever was minimised."""
        return self._problem.mean_square(self._problem.model.values(self._point[None], self._problem.inputs)[0])

    @property
    def correlation(self) -> Array:
        """The parameters' correlation matrix, in the order of `params`."""
        with np.errstate(all="ignore"):
            correlation: Array = self.covariance / self._errors.stderr / self._errors.stderr[:, None]
        return correlation

    @property
    def at_bounds(self) -> tuple[str, ...]:
        """The parameters that sit on a bound. Their standard errors take no account of it."""
        return names_in(self._problem.model.unknowns, self._setting.box.touches(self._point))

    @cached_property
    def _totals(self) -> Totals:
        return Totals(*(total[0] for total in self._problem.totals(self._point[None], ONLY, np.array([self.chi2]))))

    @property
    def _size(self) -> int:
        of_sigma = self._problem.model.size - self._problem.formula_model.size if fits_sigma(self._problem) else 0
        return int(round(self._problem.counts[0]) - np.nan_to_num(self.dof) + of_sigma)

    @property
    def _fitted_points(self) -> Array:
        return self._point[None]

    def interval(self, level: float = 0.95, *, method: str = "linear") -> dict[str, tuple[Any, Any]]:
        """`(low, high)` by name: from the standard errors, or with `method="profile"` by profile likelihood."""
        reach, box = float(half_width(self._problem, self._errors, level)), self._setting.box
        box = box if self._problem.noise is None else self._problem.noise.one_sided(box, self._point)
        if method not in ("linear", "profile"):
            raise SymnetValueError(f'method must be "linear" or "profile", not {method!r}')
        if method == "profile" and self._setting.is_part:
            raise UnsupportedError('a fit with shared parameters has no profile intervals. Use method="linear"')
        with np.errstate(all="ignore"):
            if method == "profile":
                ends: Any = profile_interval(self._problem, self._point, box, self._errors, reach)
            else:
                ends = linear_interval(self._problem, self._point, self._errors, box, level)
        low, high = (self._by_name(end, are_values=True) for end in ends)
        return {name: (low[name], high[name]) for name in low}

    def derived(self, expr: Any) -> Estimate:
        """A formula of the parameters, such as `"log(2)/k"`, with its error by linear propagation."""
        value, gradient = ParameterFormula(expr, self._problem.model.unknowns, self.fixed, "a derived quantity")(
            self._point
        )
        return Estimate(float(value), math.sqrt(self._errors.propagated(gradient[:, None])[0]))

    def predict(self, data: Any = None) -> Any:
        """The fitted formula on other data, given as to `fit`, or by default on those that were fitted.

        For experiments, the data and the result are dicts by name.
        """
        return (
            self._by_experiment(data, FitResult.predict) if self._setting.has_experiments else self.curve.predict(data)
        )

    def band(
        self,
        data: Any = None,
        level: float = 0.95,
        *,
        kind: str = "confidence",
        sigma: Any = None,
        x_sigma: Any = None,
        trials: Any = None,
    ) -> Any:
        """The `(low, high)` of a band around the fitted curve, at each row. For experiments, a dict by name.

        Args:
            data: Rows as for `predict`. By default, those that were fitted.
            level: The probability that the band holds at each row.
            kind: `"confidence"` for where the true curve lies, or `"prediction"` for a new measurement.
            sigma: A new measurement's standard deviation. It is needed for new rows if the fitted ones differed in it.
            x_sigma: The same for its inputs. Give 0 for inputs that are known exactly.
            trials: The same for the number of trials behind a new share of successes.
        """

        def band_of(result: FitResult, rows: Any) -> Any:
            return result.curve.band(rows, level, kind, sigma, x_sigma, trials)

        return self._by_experiment(data, band_of) if self._setting.has_experiments else band_of(self, data)

    def components(self, data: Any = None, components: Any = True) -> dict[Any, Any]:
        """By name, the values of the parts of a fitted sum, such as each peak and the baseline.

        Args:
            data: Rows as for `predict`. By default, those that were fitted.
            components: Formulas by name, in the fit's inputs and parameters. By default, the terms of the sum.
        """

        def parts_of(result: FitResult, rows: Any) -> dict[Any, Any]:
            return Components(result.curve, components, self.params | self.fixed)(result.curve.read(rows).inputs)

        return self._by_experiment(data, parts_of) if self._setting.has_experiments else parts_of(self, data)

    def _pieces(self, title: str = "") -> list[Piece]:
        """What `plot` draws."""
        if not self._setting.has_experiments:
            return [Piece(title, self.curve, self.params | self.fixed)]
        names = {name: name if isinstance(name, str) else f"experiment {name}" for name in self.experiments}
        return [
            piece
            for name, result in self.experiments.items()
            for piece in result._pieces(f"{title}, " * bool(title) + names[name])
        ]

    def plot(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        x: Any = None,
        panels: bool | None = None,
        components: Any = None,
        log: str | None = None,
        band: float | None = 0.95,
        xlabel: str | None = None,
        ylabel: str | Sequence[str] | None = None,
    ) -> Any:
        """A matplotlib figure of the fit above its residuals, with a panel for each output.

        Args:
            path: A file to save it in.
            x: The input along the horizontal axis. By default, the only one that varies, or the time of a model that
                has one. Rows that differ in other inputs get curves of their own.
            panels: Whether each experiment, subject or curve gets its own panel, or else its own colour. By default,
                experiments and time courses get panels.
            components: Parts of the formula to draw too: a dict of formulas by name, or True for the terms of a sum.
            log: The logarithmic axes: `"x"`, `"y"` or `"xy"`.
            band: The level of the confidence band, or None for no band.
            xlabel: The label of the horizontal axis.
            ylabel: That of the vertical axis, or one for each output.
        """
        return figure_of(self._pieces(), path, PlotOptions(x, panels, components, log, band, xlabel, ylabel))

    @property
    def notes(self) -> tuple[str, ...]:
        """What a reader of the numbers should know."""
        inseparable = [f"the data cannot separate {listing(list(self.inseparable))}"] if self.inseparable else []
        return (*self._notes, *inseparable, *self._common_notes())

    def to_frame(self) -> Any:
        """A DataFrame with a row for each parameter: `value`, `stderr`, and `low` and `high` of the 95% interval."""
        rows = [(self.params[name], self.stderr[name], *ends) for name, ends in self.interval().items()]
        frame = import_extra("pandas", "pandas").DataFrame(rows, list(self.params), ["value", "stderr", "low", "high"])
        return frame.rename_axis("parameter")

    def to_dict(self) -> dict[str, Any]:
        """The result in the types of JSON."""
        fields = "loss params stderr inseparable converged evaluations history message notes fixed at_bounds"
        fields += " covariance chi2 dof reduced_chi2 r_squared log_likelihood aic bic active_constraints"
        return {"expr": str(self.expr)} | {name: plain(getattr(self, name)) for name in fields.split()}

    def _report_parts(self, level: float, method: str) -> tuple[str, list[tuple[str, ...]], list[str]]:
        """The first line; each parameter's name, value, interval and remark; and the lines that follow."""
        status = "converged" if self.converged else f"NOT converged ({self.message})"
        freedom = f"{self.dof:,.0f} degree{'s' * int(self.dof != 1)} of freedom"
        rows: list[tuple[str, ...]] = []
        for name, ends in self.interval(level, method=method).items():
            value, error, remark = self.params[name], self.stderr[name], "on a bound" if name in self.at_bounds else ""
            rows.append((name, with_error(value, error), as_range(ends, value, error), remark))
        rows += [(name, str(value), "", "fixed") for name, value in self.fixed.items()]
        lines = self._statistics_lines()
        if len(self.params) == len(self._point):
            names, correlation = list(self.params), np.nan_to_num(np.triu(self.correlation, 1))
            pairs = sorted(np.argwhere(abs(correlation) > _STRONG_CORRELATION), key=lambda ij: -abs(correlation[*ij]))
            strong = [f"{names[i]} and {names[j]} {correlation[i, j]:.3f}" for i, j in pairs[:_MOST_CORRELATIONS]]
            lines += [f"strong correlations: {', '.join(strong)}"] if strong else []
        if self._setting.has_experiments:
            lines += self._experiment_lines()
        lines += [f"note: {note}" for note in self.notes]
        values, priors = f"{self._problem.measured[0]:,} values", len(self._problem.priors)
        if not self._setting.samples.sources and (gaps := self._setting.samples.gaps) is not None:
            values += f" ({gaps.sum():,} missing)"
        return f"{status}: {values}{f', {priors} prior' * bool(priors)}{'s' * (priors > 1)}, {freedom}", rows, lines

    def _experiment_lines(self) -> list[str]:
        """Each experiment's share of the misfit."""
        problem, shown = self._problem, list(self.experiments.items())[:_MOST_EXPERIMENTS]
        heading = (
            "deviance" if problem.loss not in ("linear", *ROBUST_LOSSES) else "χ²" if problem.is_absolute else "squares"
        )
        rows = [(str(name), f"{result._problem.measured[0]:,}", f"{result.chi2:.4g}") for name, result in shown]
        more = [f"… and {len(self.experiments) - len(shown):,} more"] * (len(shown) < len(self.experiments))
        return [*aligned([("experiment", "values", heading), *rows]), *more]

    def report(self, level: float = 0.95, *, method: str = "linear") -> str:
        """The text that printing gives, with another level or kind of interval."""
        heading, rows, lines = self._report_parts(level, method)
        kind = f"{100 * level:g}%{' profile' * (method == 'profile')}"
        table = [(f"{name} = {value}", ends and f"{kind}: {ends}", remark) for name, value, ends, remark in rows]
        return "\n".join([heading, *aligned(table), *lines])

    def __repr__(self) -> str:
        return self.report()

    def _repr_html_(self) -> str:
        heading, rows, lines = self._report_parts(0.95, "linear")
        table = html_table(("parameter", "value", "95% interval", ""), rows) if rows else ""
        return html_page(html_math(self._typeset()), heading, table, *lines)

    def _repr_latex_(self) -> str | None:
        return f"${formula}$" if (formula := self._typeset(lambda: self.expr)) else None
