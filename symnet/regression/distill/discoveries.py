"""A discovery for each output of a model: by the search, or by rounding the formula that its weights spell."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import sympy
import torch

from symnet.errors import SymnetValueError, UnsupportedError
from symnet.regression.conclusion import conclude
from symnet.regression.dataset import Dataset, read_data
from symnet.regression.design import Design, prepare
from symnet.regression.distill.samples import Model, Samples, rounding_share
from symnet.regression.distill.weights import (
    COARSEST,
    has_layers,
    read_layers,
    read_net,
    rounded,
    training_precision,
)
from symnet.regression.expression import from_expression, to_expression
from symnet.regression.forms.api import discover_form
from symnet.regression.forms.request import Request
from symnet.regression.losses import Loss
from symnet.regression.model import Evaluation, Node, nodes
from symnet.regression.results import DiscoveryResult, FoundFormula
from symnet.regression.running import Budget
from symnet.regression.selection import Choice
from symnet.regression.smooth_error import SmoothError
from symnet.regression.stages import Options, Outcome
from symnet.regression.table import Array, Table, sample
from symnet.regression.table_discovery import discover_formula
from symnet.regression.table_search import Findings, TableSearch

# Any other option shapes the formula, which then cannot be read from the weights alone.
_NEUTRAL = frozenset(("max_time", "max_evaluations", "seed", "n_jobs", "progress", "outliers", "weights", "sigma"))
# A model's rounding error, in units of its dtype's epsilon.
_ROUNDING = 4
# Rounding error that is a larger share of the spread could hide a wrong formula, which then must not pass for exact.
_INVISIBLE = 1e-4
# Beside the chosen one, the front of a compiled formula has it rounded at these precisions.
_PRECISIONS = (1e-6, 1e-3, 0.02, 0.1)
_ROWS_FOR_ROUNDING = 500
# In evaluations.
_SECOND_SEARCH = 2000
_LEAST_SECONDS = 0.1
# The noise that is added to a tuned formula's values, as a share of their spread.
_DITHER = 0.01
# The model's own error is taken to be this many times what rounding changes, if that is less than this share.
_SLACK, _LARGEST_FLOOR = 1.5, 0.15


def _part(budget: Budget, share: float, evaluations: float) -> Budget:
    """With a share of the time that is left."""
    left = budget.seconds - (budget.clock() - budget.start)
    return Budget(max(share * left, _LEAST_SECONDS), evaluations, budget.clock)


def _with_rounding(smooth: SmoothError, values: Array, dtype: torch.dtype) -> SmoothError:
    """In half precision or beside a large offset, rounding is as large as a network's error, and is treated like it."""
    values = values[np.isfinite(values)]
    rounding = _ROUNDING * min(torch.finfo(each).eps for each in (dtype, torch.float32))
    floor = max(smooth.floor, rounding)
    if np.ptp(values) > rounding * abs(values).max():
        rounding = min(rounding, _INVISIBLE * float(np.std(values) / np.sqrt(np.mean(values**2))))
        if (share := rounding_share(values, dtype)) > _INVISIBLE:
            floor = max(floor, min(_SLACK * share, _LARGEST_FLOOR))
    return smooth._replace(rounding=rounding, floor=floor)


class Discoveries:
    """`given` has the options that the user gave, and `options` those of them that every search shares."""

    def __init__(self, model: Model, samples: Samples, options: Options, given: Mapping[str, Any]) -> None:
        self._samples, self._options = samples, options
        self._request = Request(**{name: given.get(name) for name in Request._fields})._replace(loss="linear")
        self.has_form = any(given.get(name) is not None for name in ("form", "constraints", "ranges"))
        if len(samples.targets) > 1 and (self.has_form or self._request.start is not None):
            raise SymnetValueError(
                f"the model has {len(samples.targets)} outputs, and a form, constraints or a start can describe only "
                "one. Distil each by itself, as with lambda x: model(x)[..., 0]"
            )
        is_layered = has_layers(model)
        self._nets = read_layers(model, samples) if is_layered else read_net(model, samples)
        # The layers' gates are only approximated, so their formula is no more than a start.
        self.is_read = bool(self._nets) and not is_layered and all(n in _NEUTRAL or given[n] is None for n in given)
        smooth = SmoothError.on(np.nan_to_num(samples.columns), 0.0)
        # A model that is itself a formula could be matched exactly, with all its weights unrounded.
        smooth = smooth._replace(floor=COARSEST if is_layered or self._nets else 0.0)
        self.errors = [_with_rounding(smooth, values, samples.signature.dtype) for values in samples.targets]

    def within(self, budget: Budget) -> list[DiscoveryResult]:
        """An output that needs less than its share of the time leaves the rest to the next."""
        results: list[DiscoveryResult] = []
        for k in range(count := len(self._samples.targets)):
            is_interrupted = any(each.stopped == "interrupted" for each in results)
            own = _part(budget, 1 / (count - k), 1 if is_interrupted else budget.evaluations / count)
            options = self._options._replace(budget=own, smooth=self.errors[k])
            result = self._read(k, options) if self.is_read else self._first_search(k, options)
            results.append(replace(result, stopped="interrupted") if is_interrupted else result)
        return results

    def again(
        self, tuned: Sequence[Sequence[sympy.Expr]], earlier: Sequence[DiscoveryResult], budget: Budget
    ) -> list[DiscoveryResult]:
        """A short search for each output, on the mean of some tuned formulas in the place of the model."""
        results, columns = [], dict(zip(self._samples.symbols, self._samples.columns, strict=True))
        for k, result in () if self.is_read else enumerate(earlier):
            formulas = [FoundFormula(exprs[k], 0, 0, 0, _schema=result._schema) for exprs in tuned]
            values = np.mean([formula.predict(columns) for formula in formulas], axis=0)
            own = _part(budget, 1 / (2 * len(earlier) - k), min(_SECOND_SEARCH, budget.evaluations))
            options = self._options._replace(budget=own, smooth=self.errors[k])
            if self.has_form:
                # No loss checks what this search finds, so it keeps close to the tuned formula.
                options = options._replace(smooth=self.errors[k]._replace(floor=COARSEST / 10))
            else:
                # On exact values the search would find that formula again, and stop.
                values += _DITHER * np.nanstd(values) * np.random.default_rng(options.seed).normal(size=len(values))
            # The search writes these two in a formula, but cannot start from them.
            start = [each for each in (*result.rivals, *result.front) if not each.expr.has(sympy.sign, sympy.Eq)]
            results.append(self._search(k, values, options, start))
        return results

    def _table(self, output: int, values: Array) -> tuple[dict[Any, Array], str]:
        samples, name = self._samples, f"y{output}" if len(self._samples.targets) > 1 else "y"
        while name in {symbol.name for symbol in samples.symbols}:
            name += "_"
        return dict(zip(samples.symbols, samples.columns, strict=True)) | {name: values}, name

    def _data(self, output: int, values: Array) -> Dataset:
        data = read_data(
            *self._table(output, values), self._samples.symbols, self._request.weights, self._request.sigma
        )
        count = int((~data.complete).sum())
        note = f"{count} of {len(data.target)} rows were left out, since an input or the output is not finite there"
        return data._replace(notes=(note,) * bool(count))

    def _search(self, output: int, values: Array, options: Options, start: Any) -> DiscoveryResult:
        # With physical units the search takes no start but the user's, which it refuses by itself.
        start = self._request.start if self._request.units else start
        if self.has_form:
            request = self._request._replace(start=start)
            return cast(DiscoveryResult, discover_form(*self._table(output, values), request, options))
        design = prepare(self._data(output, values), "linear", self._request.units)
        # An offset that was subtracted has left its rounding error behind.
        precision = max(design.table.precision, self.errors[output].rounding * abs(design.offset) / design.table.unit)
        return discover_formula(design._replace(table=replace(design.table, precision=precision)), options, start)

    def _whole_design(self, output: int, values: Array) -> Design:
        """With every column, as the formula that was read numbers them, even one that does not vary."""
        data = self._data(output, values)
        rows = np.flatnonzero(data.complete if data.weights is None else data.complete & (data.weights > 0))
        table = Table.of(data.columns[:, rows], data.target[rows], None if data.weights is None else data.weights[rows])
        positions = np.full(len(data.target), -1)
        positions[rows] = np.arange(len(rows))
        return Design(data, Loss(), table, positions, list(range(len(data.columns))), 0.0, None)

    def _first_search(self, output: int, options: Options) -> DiscoveryResult:
        start = self._request.start
        if self._nets:
            own, miss = self._pruned(self._nets[output], self._whole_design(output, self._samples.targets[output]))
            start = own if start is None and not self.has_form else start
            # What rounding the weights changes is the model's own error, and no other formula gains by following it.
            if self.errors[output].floor < (floor := _SLACK * miss) < _LARGEST_FLOOR:
                self.errors[output] = self.errors[output]._replace(floor=floor)
        return self._search(output, self._samples.targets[output], options._replace(smooth=self.errors[output]), start)

    def _pruned(self, net: Node, design: Design) -> tuple[sympy.Expr | None, float]:
        """The rounded formula if the search can start from it, and its miss as a share of the output's spread."""
        table = sample(design.table, _ROWS_FOR_ROUNDING, 0)
        net = rounded(net, table, COARSEST)
        miss = float(np.sqrt(np.mean((Evaluation(net, table).value - table.target) ** 2)) / np.std(table.target))
        expr = to_expression(net, design.symbols, table.column_signs, exact=False)
        allowed = {"sum", *self._options.functions, *self._options.thresholds}
        try:
            is_allowed = all(node.function in allowed for node in nodes(from_expression(expr, [*design.symbols])))
        except UnsupportedError:
            is_allowed = False
        return expr if is_allowed else None, miss

    def _read(self, output: int, options: Options) -> DiscoveryResult:
        design, net = self._whole_design(output, self._samples.targets[output]), self._nets[output]
        table = sample(design.table, _ROWS_FOR_ROUNDING, 0)
        # The user's formula may have any size, and any function of a column of zeros and ones.
        problem = options.problem(design.table, weighted=True)._replace(max_size=2**31, indicators=frozenset())
        search, stopped, versions = TableSearch(problem, options.seed, Loss(), Findings()), "settled", []
        try:
            for precision in (training_precision(net), *_PRECISIONS):
                versions.append(rounded(net, table, precision))
                search.evaluations += 1
                if options.budget.used(0) >= 1:
                    break
        except KeyboardInterrupt:
            stopped = "interrupted"
        search.archive.add(filter(None, map(search.archive.judge, (*versions, net))))
        choices = [Choice(each, is_shortest=True, is_projected=True) for each in (*versions[:1], net)]
        return conclude(design, problem, Outcome(search, stopped, np.zeros(0, int), None, choices))
