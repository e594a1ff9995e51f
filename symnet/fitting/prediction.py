"""A fitted formula as a function of its inputs: its values, its confidence and prediction bands, and its curve."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import special
from torch import Tensor

from symnet.compiler.ir.formula import Slot
from symnet.errors import SymnetValueError, UnsupportedError
from symnet.fitting.confidence import Errors, half_width
from symnet.fitting.experiments import Source
from symnet.fitting.measurement_errors import Outputs, read_sigma, read_trials, read_x_sigma
from symnet.fitting.model import Inputs
from symnet.fitting.problems import Problems
from symnet.fitting.samples import Array, NumericColumns, Samples, batch_shape
from symnet.module import Net
from symnet.reporting.figures import Panel, Series, draw
from symnet.statistics.likelihoods import ROBUST_LOSSES, dispersion_line

_NODES, _ROWS_AT_ONCE, _BISECTIONS = 512, 500, 24
# With more trials than this, a share of successes is taken to be continuous.
_MOST_TRIALS = 1000


def axis_of(slots: Sequence[Slot], samples: Samples) -> int | None:
    """The input to draw the data against: the only one that varies, if that is one real number."""
    columns = {n: column.numpy() for n, column in enumerate(samples.inputs) if column.ndim > len(slots[n].shape)}
    varying = [n for n, column in columns.items() if len(columns) == 1 or (column != column.flat[0]).any()]
    is_line = len(varying) == 1 and not slots[varying[0]].shape and np.isrealobj(columns[varying[0]])
    return varying[0] if is_line else None


def along(slots: Sequence[Slot], samples: Samples, axis: int, x: Array) -> list[torch.Tensor]:
    """The inputs, with `x` for the one that varies."""
    inputs = [c[(0,) * (c.ndim - len(slot.shape))] for slot, c in zip(slots, samples.inputs, strict=True)]
    return [torch.from_numpy(x) if number == axis else column for number, column in enumerate(inputs)]


def residuals_of(samples: Samples, predicted: Array) -> Array:
    residuals: Array = samples.target - predicted
    return residuals[:, 0] if residuals.shape[1] == 1 else residuals


def plot_module(net: Net, samples: Samples, predicted: Array, path: str | os.PathLike[str] | None, log: Any) -> Any:
    """The data, with a module's curve through them."""
    slots = net.compiled.formula.inputs
    series = Series(samples.target, predicted)
    if (axis := axis_of(slots, samples)) is not None:

        def curve(x: Array) -> list[Array]:
            return [net(*along(slots, samples, axis, x)).numpy(force=True).reshape(len(x), -1)]

        series = series._replace(x=samples.inputs[axis].numpy().ravel(), curve=curve)
    outputs, xlabel = samples.target.shape[1], "formula" if axis is None else slots[axis].name
    names = samples.names or ([f"output {number}" for number in range(outputs)] if outputs > 1 else ["target"])
    if np.iscomplexobj(predicted):
        names = [f"{name}, {part} part" for name in names for part in ("real", "imaginary")]
    return draw([Panel([series], xlabel, name, log, output=output) for output, name in enumerate(names[:6])], path)


class Band(NamedTuple):
    """The edges of a band around the fitted curve."""

    low: Array
    high: Array


def _mixture_quantile(means: Array, deviations: Array, reach: float) -> Array:
    """For each row's mixture of normal laws, the value that as much lies below as below `reach` in the standard one.

    Components outside the formula's domain are left out.
    """
    is_inside, ends = np.isfinite(means), means + reach * deviations
    # It lies between the components' own quantiles, and is found by bisection.
    low, high = np.min(ends, 1, where=is_inside, initial=np.inf), np.max(ends, 1, where=is_inside, initial=-np.inf)
    for _ in range(_BISECTIONS):
        middle = np.sinh((np.arcsinh(low) + np.arcsinh(high)) / 2)
        below = np.sum(special.ndtr((middle[:, None] - means) / deviations), 1, where=is_inside)
        is_short = below < special.ndtr(reach) * is_inside.sum(1)
        low, high = np.where(is_short, middle, low), np.where(is_short, high, middle)
    return np.where(is_inside.any(1), high, np.nan)


class _Rows(NamedTuple):
    """Rows to predict. `samples` has their shape, and `outputs` says how options for them are laid out."""

    columns: NumericColumns
    inputs: Inputs
    samples: Samples
    outputs: Outputs
    are_fitted: bool


class Curve:
    """The fit to the rows of one experiment. Tables have a row for each sample and a column for each output."""

    def __init__(self, problem: Problems, samples: Samples, point: Array, errors: Errors) -> None:
        self.problem, self.samples, self.point, self.errors = problem, samples, point, errors
        self.model, self.formula = problem.model, problem.model.net.compiled.formula
        self.source: Source | None = None
        # In a long table, each row's position among the labels.
        self.codes: Array | None = None
        if samples.origins is not None:
            self.source, self.source_rows = samples.sources[samples.origins[0, 0]], samples.origins[:, 1]
            self.codes = None if self.source.codes is None else self.source.codes[self.source_rows]

    @cached_property
    def inputs(self) -> Inputs:
        """Those of the fitted rows. The problem has stand-ins for the missing inputs of rows that measured nothing."""
        if self.samples.gaps is None:
            return self.problem.inputs
        return self.with_limits(self.samples.inputs, self.samples.batch)

    @cached_property
    def _fitted(self) -> Array:
        return self.model.tabulate(self.model.values(self.point[None], self.inputs))

    @cached_property
    def _is_real(self) -> bool:
        """A real formula may go by way of complex numbers, as the size of an impedance does."""
        return np.isrealobj(self.samples.target) and not self._fitted.imag.any()

    @property
    def fitted(self) -> Array:
        """The values at the data."""
        return self._table(self.model.flatten(self._fitted))

    def _table(self, flat: Array) -> Array:
        # Another experiment may have more outputs.
        table = self.model.tabulate(flat)[:, : self.samples.target.shape[1]]
        return table.real if self._is_real else table

    def _flat(self, table: Array) -> Array:
        """A table of errors in the order of the model's values."""
        more = len(self.formula.graph.outputs) - table.shape[1]
        return self.model.flatten_sizes(np.pad(table, ((0, 0), (0, more)), mode="edge"))

    @np.errstate(all="ignore")
    def with_limits(self, tensors: Sequence[Tensor], batch: tuple[int, ...]) -> Inputs:
        return self.model.with_limits(self.point, Inputs.of(self.formula.inputs, tensors, batch))

    def read(self, data: Any) -> _Rows:
        """The rows of `data`, or those that were fitted."""
        source, slots, codes = self.source, self.formula.inputs, self.codes
        columns = NumericColumns({} if data is None else data, units=self.samples.input_units)
        inputs, batch = self.inputs, self.samples.batch
        if data is not None:
            if source is None:
                tensors = columns.inputs(slots)
            else:
                given, codes = source.further_inputs(columns, self.source_rows)
                tensors = [torch.tensor(given[s.name]) if s.name in given else columns.read(s.leaf) for s in slots]
            inputs = self.with_limits(tensors, batch := batch_shape(slots, tensors, {}))
        target = np.zeros((inputs.rows, self.samples.target.shape[1]))
        samples = replace(self.samples, batch=batch, target=target, gaps=self.samples.gaps if data is None else None)
        outputs = Outputs(source.layout, list(source.choices), codes) if source else Outputs(self.formula.layout)
        return _Rows(columns, inputs, samples, outputs, data is None)

    def _shaped(self, flat: Array, rows: _Rows) -> Array:
        outputs, batch = self.samples.target.shape[1], rows.samples.batch
        return self._table(flat).reshape((*batch, outputs) if outputs > 1 else batch)

    def predict(self, data: Any) -> Array:
        rows = self.read(data)
        return self._shaped(self.model.values(self.point[None], rows.inputs), rows)

    @np.errstate(all="ignore")
    def band(self, data: Any, level: float, kind: str, sigma: Any, x_sigma: Any, trials: Any) -> Band:
        if kind not in ("confidence", "prediction"):
            raise SymnetValueError(f'kind must be "confidence" or "prediction", not {kind!r}')
        rows, loss = self.read(data), self.problem.loss
        if trials is not None and loss != "binomial":
            raise SymnetValueError('trials is for a fit with loss="binomial". Leave it out')
        if kind == "confidence":
            edges = self._with_edges(rows.inputs, level)[1:]
        elif loss in ("linear", *ROBUST_LOSSES) or sigma is not None:
            edges = self._measurement_edges(rows, level, sigma, x_sigma)
        elif x_sigma is not None:
            raise SymnetValueError("x_sigma is weighed against the target's errors. Give sigma too")
        else:
            edges = (
                self._share_edges(rows, level, trials) if loss == "binomial" else self._count_edges(rows.inputs, level)
            )
        return Band(*(self._shaped(edge, rows) for edge in edges))

    def _measurement_edges(self, rows: _Rows, level: float, sigma: Any, x_sigma: Any) -> list[Array]:
        problem, slots = self.problem, self.formula.inputs
        if sigma is not None:
            scatter = self._flat(read_sigma(sigma, rows.outputs, rows.columns, rows.samples)) ** 2
        elif problem.noise is not None:
            scatter = self.errors.noise * self._fitted_sigma(rows) ** 2
        else:
            weights = 1 if problem.weights is None else self._as_fitted(problem.weights, rows, "sigma")
            scatter = self.errors.noise / weights**2
        if x_sigma is not None:
            own = [
                slot for slot in slots if not self.source or slot.name in (*rows.columns.names, *self.samples.x_sigma)
            ]
            given = read_x_sigma(x_sigma, own, rows.columns, rows.samples)
            shifts = {n: given[slot.name] for n, slot in enumerate(slots) if slot.name in given}
        else:
            scale = np.sqrt(self.errors.noise)
            shifts = {slot: scale * self._as_fitted(each, rows, "x_sigma") for slot, each in problem.x_sigma.items()}
        if any(each.any() for each in shifts.values()):
            return self._edges_with_x_errors(rows.inputs, level, scatter, shifts)
        return self._with_edges(rows.inputs, level, scatter)[1:]

    def _fitted_sigma(self, rows: _Rows) -> Array:
        """What the formula for sigma gives."""
        noise, covariates = self.problem.noise, {}
        assert noise is not None
        for name in noise.covariates:
            if name in rows.columns:
                column = rows.columns.read(name).numpy().reshape(-1, 1)
                covariates[name] = self._flat(np.broadcast_to(column, rows.samples.target.shape))
            else:
                wanted = f"sigma or the column {name!r}" if name in self.samples.input_units else "sigma"
                covariates[name] = self._as_fitted(self.problem.covariates[name], rows, wanted)
        sigma = noise.spread(self.point[None], self.model.values(self.point[None], rows.inputs), covariates)[0]
        return np.where(sigma >= 0, sigma, np.nan)

    def _as_fitted(self, errors: Array, rows: _Rows, option: str) -> Array:
        """The fitted rows' errors or weights, for `rows`. That needs the same rows, or one value for each output."""
        problem, inputs = self.problem, rows.inputs
        by_output = errors.reshape(-1, problem.inputs.rows)
        counted = (
            np.ones_like(by_output, bool) if problem.weights is None else problem.weights.reshape(by_output.shape) != 0
        )
        are_same = rows.are_fitted or all(map(np.array_equal, inputs.columns, self.inputs.columns))
        old, new = (
            np.zeros(n, int) if c is None else c
            for c, n in ((self.codes, problem.inputs.rows), (rows.outputs.codes, inputs.rows))
        )
        found = np.full((len(by_output), inputs.rows), np.nan)
        for output, code in itertools.product(range(len(by_output)), np.unique(new)):
            if len(distinct := np.unique(by_output[output, counted[output] & (old == code)])) == 1:
                found[output, new == code] = distinct[0]
            elif len(distinct) and not are_same:
                raise SymnetValueError(
                    f"the rows had different errors, so a prediction band needs {option} for the new ones"
                )
        return (np.where(counted, by_output, found) if are_same else found).ravel()

    @cached_property
    @np.errstate(all="ignore")
    def error_bars(self) -> Array | None:
        """The standard deviation of each fitted value, if more is known about it than the residuals show."""
        problem = self.problem
        if not problem.is_absolute or (problem.loss == "binomial" and self.samples.trials is None):
            return None
        if problem.loss == "binomial":
            return np.asarray(np.sqrt(np.maximum(self.fitted * (1 - self.fitted), 0) / self.samples.trials))
        if problem.loss in ("poisson", "negative_binomial"):
            return np.asarray(np.sqrt(self.samples.target * (1 + self._dispersion * self.samples.target)))
        return self._table(
            1 / np.asarray(problem.weights) if problem.noise is None else self._fitted_sigma(self.read(None))
        )

    @property
    def _dispersion(self) -> float:
        noise = self.problem.noise
        return 0 if noise is None else float(noise.spread(self.point[None], np.ones((1, 1)), {})[0, 0])

    def _moments(self, inputs: Inputs) -> tuple[Array, Array]:
        """The formula's values, and the variance that the parameters' errors give them."""
        values, jacobian = self.model.linearise(self.point[None], inputs)
        return values[0], self.errors.propagated(jacobian[0])

    def _with_edges(self, inputs: Inputs, level: float, scatter: Any = 0) -> list[Array]:
        """The values and the edges of a band by linear propagation. `scatter` is a new measurement's variance."""
        (values, variance), loss = self._moments(inputs), self.problem.loss
        width = half_width(self.problem, self.errors, level) * np.sqrt(variance + scatter)
        if loss == "binomial":
            # On the scale of the log odds, the band stays between 0 and 1.
            edges = special.expit(special.logit(values) + np.outer([-1, 1], width / (values * (1 - values))))
            return [
                values,
                *np.where((values > 0) & (values < 1), edges, np.clip(values + np.outer([-1, 1], width), 0, 1)),
            ]
        return [
            values,
            np.maximum(values - width, -np.inf if loss in ("linear", *ROBUST_LOSSES) else 0),
            values + width,
        ]

    def with_band(self, inputs: Inputs, level: float | None) -> list[Array]:
        """Tables of the values, and of the edges of the confidence band if there is one."""
        if level and self.model.size:
            return [self._table(part) for part in self._with_edges(inputs, level)]
        return [self._table(self.model.values(self.point[None], inputs))]

    def _count_edges(self, inputs: Inputs, level: float) -> list[Array]:
        """Quantiles of a Poisson count whose mean is uncertain and gamma distributed, which is a negative binomial."""
        from scipy import stats  # It takes long to import.

        problem, (mean, excess) = self.problem, self._moments(inputs)
        mean, tail = np.maximum(mean, 1e-300), special.ndtr(-half_width(problem, self.errors, level))
        excess = excess + self._dispersion * (mean**2 + excess)
        if self.errors.noise > 1:
            fitted, counted = (
                self.model.flatten(self._fitted),
                True if problem.weights is None else problem.weights[0] > 0,
            )
            dof = max(problem.measured[0] - self.model.size, 1)
            constant, growth = dispersion_line(fitted, problem.target[0], counted, dof)
            excess = excess + mean * np.maximum(constant + growth * mean - 1, 0)
        chance = np.minimum(mean / (mean + excess), 1 - 1e-9)
        edges = [stats.nbinom.ppf(share, mean * chance / (1 - chance), chance) for share in (tail, 1 - tail)]
        return [np.where(np.isinf(excess), limit, edge) for limit, edge in zip((0, np.inf), edges, strict=True)]

    def _share_edges(self, rows: _Rows, level: float, given: Any) -> list[Array]:
        """Quantiles of a share of successes whose probability is uncertain and beta distributed: a beta-binomial."""
        from scipy import stats  # It takes long to import.

        problem, (chance, variance) = self.problem, self._moments(rows.inputs)
        if given is not None:
            trials = self._flat(read_trials(given, rows.outputs, rows.columns, rows.samples))
        else:
            weights = np.ones_like(problem.target) if problem.weights is None else problem.weights
            trials = np.round(self._as_fitted(weights, rows, "trials") ** 2)
        chance, tail = np.clip(chance, 1e-12, 1 - 1e-12), special.ndtr(-half_width(problem, self.errors, level))
        # The correlation between two trials of one row.
        correlation = variance / (chance * (1 - chance)) + (self.errors.noise - 1) / np.maximum(trials - 1, 1)
        exact, smooth = (1 / np.clip(correlation + more, 1e-7, 1 - 1e-7) - 1 for more in (0, 1 / trials))
        few = np.minimum(trials, _MOST_TRIALS)
        return [
            np.where(
                trials > _MOST_TRIALS,
                stats.beta.ppf(share, chance * smooth, (1 - chance) * smooth),
                stats.betabinom.ppf(share, few, chance * exact, (1 - chance) * exact) / few,
            )
            for share in (tail, 1 - tail)
        ]

    def _edges_with_x_errors(self, inputs: Inputs, level: float, scatter: Any, sigmas: dict[int, Array]) -> list[Array]:
        """Quantiles of f(x + δ) + ε. It is a mixture of normal laws over quasi-random errors δ of the inputs.

        Linear propagation would not do: at the top of a peak it sees no effect of δ.
        """
        from scipy import stats  # It takes long to import.

        if self.model.outputs != 1 or not self.model.is_row_wise:
            raise UnsupportedError("x_sigma needs a formula with one real result, whose rows do not act on each other")
        nodes = special.ndtri(stats.qmc.Sobol(len(sigmas), scramble=False).random(_NODES) + 0.5 / _NODES)
        reach, scatter = half_width(self.problem, self.errors, level), np.broadcast_to(scatter, inputs.rows)
        edges = np.empty((2, inputs.rows))
        for rows in np.array_split(np.arange(inputs.rows), 1 + inputs.rows // _ROWS_AT_ONCE):
            many = inputs.at_rows(np.repeat(rows, _NODES))
            shifts = {
                slot: np.outer(sigmas[slot][rows], node).ravel() for slot, node in zip(sigmas, nodes.T, strict=True)
            }
            moments = self._moments(many.replaced({slot: many.columns[slot] + dx for slot, dx in shifts.items()}))
            means, variances = (part.reshape(len(rows), _NODES) for part in moments)
            deviations = np.sqrt(variances + scatter[rows, None])
            edges[:, rows] = -_mixture_quantile(-means, deviations, reach), _mixture_quantile(means, deviations, reach)
        return list(edges)
