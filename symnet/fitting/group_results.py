"""What `fit(by=...)` gives back."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from symnet.compiler.frontend.leaves import listing
from symnet.errors import SymnetKeyError, SymnetValueError, import_extra
from symnet.fitting.confidence import Errors, fits_sigma, linear_interval
from symnet.fitting.goodness import Estimate, Goodness, Setting, misfit, ratio
from symnet.fitting.group_fits import GroupFits
from symnet.fitting.groups import labels_by_group
from symnet.fitting.penalties import ParameterFormula
from symnet.fitting.plots import MOST_COLOURS, MOST_PANELS, PlotOptions, figure_of, has_time_courses, label_text
from symnet.fitting.prediction import residuals_of
from symnet.fitting.problems import Totals
from symnet.fitting.results import FitResult
from symnet.fitting.samples import Array
from symnet.reporting.notebook import html_math, html_page, html_table
from symnet.reporting.text import aligned, plain, with_error
from symnet.statistics.likelihoods import information_criteria

_MOST_PRINTED = 20


class GroupedResult(Goodness):
    """The result of `fit(by=...)`. `result[label]` is one group's own `FitResult`.

    Attributes:
        params: By name, an array with an entry for each of `groups`. A shared parameter is one number.
        stderr: The standard errors, in the same form.
        covariance: An array of shape (groups, parameters, parameters).
        converged: Whether every group has converged. `failures` has those that have not.
        chi2: The total over the groups that were fitted.
        dof: Their degrees of freedom.
        by: The columns that label the groups.
        shared: The parameters that are common to all groups.
        fixed: The values of the parameters that were not fitted.
        evaluations: How often the formula was evaluated on a group.

    >>> import symnet
    >>> data = {"run": ["A", "A", "A", "B", "B"], "x": [1, 2, 3, 1, 2], "y": [2, 4, 6, 5, 10]}
    >>> result = symnet.fit("k*x", data, "y", by="run")
    >>> result.groups, result.params["k"].round(9).tolist()
    (['A', 'B'], [2.0, 5.0])
    """

    def __init__(self, setting: Setting, fits: GroupFits, labels: Mapping[str, Any], shared: Sequence[str]) -> None:
        self._setting, self._fits, self._labels = setting, fits, labels
        self._problem, self._errors, model = fits.groups.whole, fits.errors, fits.groups.whole.model
        self._slots = model.net.compiled.formula.inputs
        self._names = [unknown.name for unknown in model.unknowns]
        self._fitted = np.flatnonzero(np.isfinite(fits.errors.chi2))
        self.by = tuple(labels)
        self.shared, self.fixed, self.evaluations = tuple(shared), dict(setting.fixed), model.evaluations
        self.params, self.stderr = self._by_name(fits.points), self._by_name(self._errors.stderr)
        self.covariance = self._errors.covariance
        self.converged = not fits.faults
        self.chi2, dof = float(self._errors.chi2[self._fitted].sum()), self._errors.dof[self._fitted]
        self.dof = int(dof[:1].sum() if shared else dof.sum())

    def _by_name(self, table: Array) -> dict[str, Any]:
        """A shared parameter is one number."""
        first = self._fitted[0] if len(self._fitted) else 0
        return {
            name: float(c[first]) if name in self.shared else c for name, c in zip(self._names, table.T, strict=True)
        }

    @cached_property
    def groups(self) -> list[Any]:
        """The groups' labels, sorted. With several columns in `by`, each is a tuple."""
        return labels_by_group(self._labels)

    @cached_property
    def _numbers(self) -> dict[Any, int]:
        return {label: number for number, label in enumerate(self.groups)}

    @property
    def failures(self) -> dict[Any, str]:
        """Why a group has not converged, by its label."""
        return {self.groups[group]: self._fits.faults[group] for group in sorted(self._fits.faults)}

    def __len__(self) -> int:
        return len(self._fits.points)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.groups)

    def __getitem__(self, label: Any) -> FitResult:
        if label not in self._numbers:
            raise SymnetKeyError(f"there is no group {label!r}. Choose from: {listing([repr(g) for g in self.groups])}")
        group, samples, fits = self._numbers[label], self._setting.samples, self._fits
        problem, samples = fits.groups.only(group), samples.take(self._slots, fits.groups.rows(group))
        setting = self._setting._replace(samples=samples, is_part=bool(self.shared))
        errors = Errors(*(part[group] for part in self._errors[:4]))
        return FitResult(setting, problem, fits.points[group], errors, fits.faults.get(group), [], self.evaluations)

    @cached_property
    def _residuals(self) -> Array:
        values = self._fits.groups.values(self._fits.points, self._fitted)
        return residuals_of(self._setting.samples, self._problem.model.tabulate(values))

    @property
    def residuals(self) -> Any:
        """Target minus formula, for each row of the table. For experiments, a dict by name.

        It is NaN where nothing was measured, and in a group that could not be fitted.
        """
        samples = self._setting.samples
        if not self._setting.has_experiments or samples.origins is None:
            return self._residuals
        table = self._residuals.reshape(len(samples.target), -1)
        return {
            source.name: table[samples.origins[:, 0] == place, 0 if source.width == 1 else slice(source.width)]
            for place, source in enumerate(samples.sources)
        }

    @property
    def loss(self) -> float:
        """The plain mean squared error of the groups that were fitted."""
        return float(np.nanmean(abs(self._residuals) ** 2)) if len(self._fitted) else math.nan

    @cached_property
    def _sums(self) -> Totals:
        """For each group. NaN in one that could not be fitted."""
        sums, size = np.full((len(Totals._fields), len(self)), math.nan), len(self._names)
        if len(self._fitted):
            # The known χ² travels with each point.
            points = np.column_stack([self._fits.points, self._errors.chi2])[self._fitted]
            sums[:, self._fitted] = self._fits.groups.map(
                lambda batch, points, places: batch.totals(points[:, :size], places, points[:, size]),
                points,
                self._fitted,
            )
        return Totals(*sums)

    @property
    def _totals(self) -> Totals:
        # With one level of noise for all groups, so that the criteria of shared and separate fits can be compared.
        return Totals(*(part[self._fitted].sum() for part in self._sums))

    def _of_sigma(self) -> list[str]:
        return self._names[self._problem.formula_model.size :] if fits_sigma(self._problem) else []

    @property
    def _size(self) -> int:
        counts = self._fits.groups.each(lambda batch: batch.counts)[self._fitted].sum()
        return int(
            round(counts) - self.dof + sum(1 if n in self.shared else len(self._fitted) for n in self._of_sigma())
        )

    @property
    def _fitted_points(self) -> Array:
        return np.asarray(self._fits.points[self._fitted])

    def _counted(self) -> Array:
        is_fitted = np.isin(self._fits.groups.codes, self._fitted)
        return np.asarray(super()._counted() & np.tile(is_fitted, self._problem.model.outputs))

    @property
    def notes(self) -> tuple[str, ...]:
        """What a reader of the numbers should know."""
        return tuple(self._common_notes())

    def interval(self, level: float = 0.95) -> dict[str, tuple[Any, Any]]:
        """`(low, high)` by name, from the standard errors."""
        box, noise = self._setting.box, self._problem.noise
        box = box if noise is None else noise.one_sided(box, self._fitted_points.min(0, initial=0))
        low, high = map(self._by_name, linear_interval(self._problem, self._fits.points, self._errors, box, level))
        return {name: (low[name], high[name]) for name in low}

    def derived(self, expr: Any) -> Estimate:
        """A formula of the parameters in each group, with its error by linear propagation."""
        formula = ParameterFormula(expr, self._problem.model.unknowns, self.fixed, "a derived quantity")
        values, gradients = formula(self._fits.points)
        return Estimate(values, np.sqrt(self._errors.propagated(gradients[..., None])[:, 0]))

    @cached_property
    def _rows(self) -> Array:
        """How many rows of each group have measured something."""
        return np.bincount(self._fits.groups.codes, self._setting.samples.measured.any(1)).astype(int)

    def columns(self) -> dict[str, Any]:
        """The columns of `to_frame`, in a dict."""
        fits, sums = self._fits, self._sums
        chi2, dof = self._errors.chi2, sums.measured if self.shared else self._errors.dof
        converged, messages = np.ones(len(self), bool), np.full(len(self), "", object)
        converged[list(fits.faults)], messages[list(fits.faults)] = False, list(fits.faults.values())
        more = {f"{name}_stderr": column for name, column in zip(self._names, self._errors.stderr.T, strict=True)}
        more |= {"rows": self._rows, "chi2": chi2, "reduced_chi2": ratio(chi2, dof)}
        more["r_squared"] = 1 - ratio(sums.squares, sums.variation)
        if not self.shared:
            sizes = sums.measured + len(self._problem.priors) - dof + len(self._of_sigma())
            more["aic"], more["bic"] = information_criteria(misfit(self._problem, sums), sums.measured, sizes)
        if not self._setting.box.is_open:
            more["on_bound"] = self._setting.box.touches(fits.points).any(1)
        table = dict(zip(self._names, fits.points.T, strict=True))
        for name, column in (more | {"converged": converged, "message": messages}).items():
            table[f"{name}_" if name in table else name] = column
        return table

    def to_frame(self) -> Any:
        """A DataFrame with a row for each group: the parameters, their errors, the statistics, and `converged`."""
        pandas, (name, *others) = import_extra("pandas", "pandas"), self._labels
        if others:
            return pandas.DataFrame(
                self.columns(), pandas.MultiIndex.from_arrays(list(self._labels.values()), names=[name, *others])
            )
        return pandas.DataFrame(self.columns(), pandas.Index(self._labels[name], name=name))

    def to_dict(self) -> dict[str, Any]:
        """The result in the types of JSON. Each of `groups` is a row of `to_frame`, with its label in `group`."""
        fields = "converged params stderr shared fixed chi2 dof reduced_chi2 r_squared log_likelihood aic bic notes"
        labels = [label if isinstance(label, str | int | float | tuple) else str(label) for label in self.groups]
        table = {"group": plain(labels)} | plain(self.columns())
        rows = [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]
        return {name: plain(getattr(self, name)) for name in fields.split()} | {
            "by": list(self._labels),
            "groups": rows,
        }

    def plot(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        groups: Sequence[Any] | None = None,
        x: Any = None,
        panels: bool | None = None,
        components: Any = None,
        log: str | None = None,
        band: float | None = 0.95,
        xlabel: str | None = None,
        ylabel: str | Sequence[str] | None = None,
    ) -> Any:
        """Like a single fit's plot, with a panel or a colour for each of `groups`.

        By default these are the first 36 groups that were fitted, or with colours the first ten.
        """
        chosen, title = [self.groups[group] for group in self._fitted[:MOST_PANELS]] if groups is None else groups, None
        if not len(chosen):
            raise SymnetValueError("there is no fitted group to plot")
        if panels is None:
            panels = bool(components) or has_time_courses(self[chosen[0]]._pieces()[0].curve)
        if groups is None and len(chosen := chosen if panels else chosen[:MOST_COLOURS]) < len(self):
            title = f"{len(chosen)} of {len(self):,} groups"
        pieces = [piece for label in chosen for piece in self[label]._pieces(label_text(label))]
        options = PlotOptions(x, panels, components, log, band, xlabel, ylabel)
        return figure_of(pieces, path, options, legend_title=", ".join(self._labels), title=title)

    def _report_parts(
        self, most: int | None, derived: Mapping[str, Estimate]
    ) -> tuple[list[str], list[Any], list[str]]:
        """The lines above the table of groups, its rows from the headings on, and the lines below."""
        fits, stderr, count = self._fits, self._errors.stderr, len(self)
        own = [j for j, name in enumerate(self._names) if name not in self.shared]
        on_bound = self._setting.box.touches(fits.points)
        rows = [(", ".join(self._labels), *(self._names[j] for j in own), *derived, "rows", "")]
        for group in range(min(count, most or count)):
            cells = [with_error(float(fits.points[group, j]), float(stderr[group, j])) for j in own]
            cells += [with_error(float(values[group]), float(errors[group])) for values, errors in derived.values()]
            flags = [f"NOT converged ({fits.faults[group]})"] if group in fits.faults else []
            flags += ["no degrees of freedom left"] * bool(not flags and np.isnan(self._errors.noise[group]))
            flags += [f"{self._names[j]} on a bound" for j in own if on_bound[group, j]]
            cells = cells if np.isfinite(self._errors.chi2[group]) else [""] * len(cells)
            rows.append((label_text(self.groups[group]), *cells, f"{self._rows[group]:,}", ", ".join(flags)))
        above = [f"{count - len(fits.faults):,} of {count:,} groups converged"]
        for name in self.shared:
            flag = ", on a bound" * bool(on_bound[:, self._names.index(name)].any())
            above.append(f"{name} = {with_error(self.params[name], self.stderr[name])}   shared{flag}")
        above += [f"{name} = {value}   fixed" for name, value in self.fixed.items()]
        below = [f"… and {count - len(rows) + 1:,} more: see to_frame()"] if len(rows) <= count else []
        return above, rows, [*below, *self._statistics_lines(), *(f"note: {note}" for note in self.notes)]

    def report(self, most: int | None = _MOST_PRINTED, *, derived: Mapping[str, Estimate] | None = None) -> str:
        """The text that printing gives, with a line for each of the first `most` groups, and `derived` quantities."""
        above, rows, below = self._report_parts(most, derived or {})
        return "\n".join([*above, *aligned(rows), *below])

    def __repr__(self) -> str:
        return self.report()

    def _repr_html_(self) -> str:
        above, (headings, *rows), below = self._report_parts(_MOST_PRINTED, {})
        return html_page(html_math(self._typeset()), *above, html_table(headings, rows), *below)

    def _repr_latex_(self) -> str | None:
        return f"${formula}$" if (formula := self._typeset()) else None
