"""A discovery for each output of a model: by the search, or by rounding the formula that its weights spell."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np
import sympy
import torch

from symnet.errors import SymnetValueError, UnsupportedError
from symnet.regression.api import discover_formula
from symnet.regression.conclusion import conclude
from symnet.regression.dataset import Dataset, read_data
from symnet.regression.design import Design, prepare
from symnet.regression.distill.samples import Model, Samples
from symnet.regression.distill.weights import COARSEST, has_layers, read_layers, read_net, rounded, training_precision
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
from symnet.regression.table_search import Findings, TableSearch

# Any other option shapes the formula, which then cannot be read from the weights alone.
_NEUTRAL = frozenset(("max_time", "max_evaluations", "seed", "n_jobs", "progress", "outliers", "weights", "sigma"))
# A model's rounding error, in units of its dtype's epsilon.
_ROUNDING = 4
# Beside the chosen one, the front of a compiled formula has it rounded at these precisions.
_PRECISIONS = (1e-6, 1e-3, 0.02, 0.1)
_ROWS_FOR_ROUNDING = 500
# The evaluations with which a tuned formula is written in the user's form again.
_TO_REFIT = 1500
# The model's own error is taken to be this many times what rounding changes, if that is less than this share.
_SLACK, _LARGEST_FLOOR = 1.5, 0.15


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
        # Rounding error in half precision is as large as a network's error, and is treated like it.
        rounding = _ROUNDING * min(torch.finfo(each).eps for each in (samples.signature.dtype, torch.float32))
        smooth = SmoothError.on(np.nan_to_num(samples.columns), rounding)
        # For each output. A model that is itself a formula could be matched exactly, with all its weights unrounded.
        self.errors = [smooth._replace(floor=COARSEST) if is_layered or self._nets else smooth] * len(samples.targets)

    def within(self, budget: Budget) -> Iterator[DiscoveryResult]:
        """An output that needs less than its share of the time leaves the rest to the next."""
        count, is_interrupted = len(self._samples.targets), False
        for k in range(count):
            seconds = max(budget.seconds - (budget.clock() - budget.start), 0.01) / (count - k)
            own = Budget(seconds, 1 if is_interrupted else budget.evaluations / count, budget.clock)
            options = self._options._replace(budget=own, smooth=self.errors[k])
            result = self._read(k, options) if self.is_read else self._searched(k, options)
            is_interrupted |= result.stopped == "interrupted"
            yield replace(result, stopped="interrupted") if is_interrupted else result

    def in_the_form(self, expr: sympy.Expr, earlier: DiscoveryResult) -> DiscoveryResult:
        """Tuning knows nothing of the form and the constraints. This is the nearest formula that keeps them."""
        columns = dict(zip(self._samples.symbols, self._samples.columns, strict=True))
        values = FoundFormula(expr, 0, 0, 0, _schema=earlier._schema).predict(columns)
        smooth = self.errors[0]._replace(floor=COARSEST / 10)
        options = self._options._replace(budget=Budget(evaluations=_TO_REFIT), smooth=smooth, progress=False)
        request = self._request._replace(start=[earlier, *earlier.rivals, *earlier.front])
        return cast(DiscoveryResult, discover_form(*self._table(0, values), request, options))

    def _table(self, output: int, values: Array | None = None) -> tuple[dict[Any, Array], str]:
        samples, name = self._samples, f"y{output}" if len(self._samples.targets) > 1 else "y"
        while name in {symbol.name for symbol in samples.symbols}:
            name += "_"
        target = samples.targets[output] if values is None else values
        return dict(zip(samples.symbols, samples.columns, strict=True)) | {name: target}, name

    def _data(self, output: int) -> Dataset:
        data = read_data(*self._table(output), self._samples.symbols, self._request.weights, self._request.sigma)
        count = int((~data.complete).sum())
        note = f"{count} of {len(data.target)} rows were left out, since an input or the output is not finite there"
        return data._replace(notes=(note,) * bool(count))

    def _whole_design(self, data: Dataset) -> Design:
        """With every column, as the formula that was read numbers them, even one that does not vary."""
        rows = np.flatnonzero(data.complete if data.weights is None else data.complete & (data.weights > 0))
        table = Table.of(data.columns[:, rows], data.target[rows], None if data.weights is None else data.weights[rows])
        positions = np.full(len(data.target), -1)
        positions[rows] = np.arange(len(rows))
        return Design(data, Loss(), table, positions, list(range(len(data.columns))), 0.0, None)

    def _searched(self, output: int, options: Options) -> DiscoveryResult:
        data, start, units = self._data(output), self._request.start, self._request.units
        if self._nets:
            own, miss = self._from_the_weights(self._nets[output], self._whole_design(data))
            start = own if start is None and units is None else start
            # What rounding the weights changes is the model's own error, and no other formula gains by following it.
            if COARSEST < (floor := _SLACK * miss) < _LARGEST_FLOOR:
                self.errors[output] = self.errors[output]._replace(floor=floor)
        options = options._replace(smooth=self.errors[output])
        if self.has_form:
            return cast(DiscoveryResult, discover_form(*self._table(output), self._request, options))
        return discover_formula(prepare(data, "linear", units), options, start)

    def _from_the_weights(self, net: Node, design: Design) -> tuple[sympy.Expr | None, float]:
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
        design, net = self._whole_design(self._data(output)), self._nets[output]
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
