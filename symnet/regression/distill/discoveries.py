"""A discovery for each output of a model: by the search, or by rounding the formula that its weights spell."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import sympy
import torch

from symnet.errors import UnsupportedError
from symnet.regression.api import discover_formula
from symnet.regression.conclusion import conclude
from symnet.regression.dataset import Dataset, read_data
from symnet.regression.design import Design, prepare
from symnet.regression.distill.samples import Model, Samples
from symnet.regression.distill.weights import COARSEST, has_layers, read_layers, read_net, rounded, training_precision
from symnet.regression.expression import from_expression, to_expression
from symnet.regression.losses import Loss
from symnet.regression.model import Evaluation, Node, nodes
from symnet.regression.results import DiscoveryResult
from symnet.regression.running import Budget
from symnet.regression.selection import Choice
from symnet.regression.smooth_error import SmoothError
from symnet.regression.stages import Options, Outcome
from symnet.regression.table import Table, sample
from symnet.regression.table_search import Findings, TableSearch

# Any other option shapes the formula, which then cannot be read from the weights alone.
_NEUTRAL = frozenset(("max_time", "max_evaluations", "seed", "n_jobs", "progress", "outliers", "weights", "sigma"))
# A model's rounding error, in units of its dtype's epsilon.
_ROUNDING = 4
# Beside the chosen one, the front of a compiled formula has it rounded at these precisions.
_PRECISIONS = (1e-6, 1e-3, 0.02, 0.1)
_ROWS_FOR_ROUNDING = 500
# The model's own error is taken to be this many times what rounding changes, if that is less than this share.
_SLACK, _LARGEST_FLOOR = 1.5, 0.15


class Discoveries:
    """`given` has the options that the user gave, and `options` those of them that every search shares."""

    def __init__(self, model: Model, samples: Samples, options: Options, given: Mapping[str, Any]) -> None:
        self._samples, self._options, self._given = samples, options, given
        # Rounding error in half precision is as large as a network's error, and is treated like it.
        self._precision = _ROUNDING * min(torch.finfo(each).eps for each in (samples.signature.dtype, torch.float32))
        is_layered = has_layers(model)
        self._nets = read_layers(model, samples) if is_layered else read_net(model, samples)
        # The layers' gates are only approximated, so their formula is no more than a start.
        self.is_read = bool(self._nets) and not is_layered and given.keys() <= _NEUTRAL
        smooth = SmoothError.on(np.nan_to_num(samples.columns), self._precision)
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

    def _data(self, output: int) -> Dataset:
        samples, name = self._samples, f"y{output}" if len(self._samples.targets) > 1 else "y"
        while name in {symbol.name for symbol in samples.symbols}:
            name += "_"
        table = dict(zip(samples.symbols, samples.columns, strict=True)) | {name: samples.targets[output]}
        return read_data(table, name, samples.symbols, self._given.get("weights"), self._given.get("sigma"))

    def _with_precision(self, design: Design) -> Design:
        # The table's precision is a share of its target, from which an offset may have been taken.
        scale = 1 + abs(design.offset) / design.table.unit
        return design._replace(
            table=replace(design.table, precision=max(design.table.precision, scale * self._precision))
        )

    def _whole_design(self, data: Dataset) -> Design:
        """With every column, as the formula that was read numbers them, even one that does not vary."""
        rows = np.flatnonzero(data.complete if data.weights is None else data.complete & (data.weights > 0))
        table = Table.of(data.columns[:, rows], data.target[rows], None if data.weights is None else data.weights[rows])
        positions = np.full(len(data.target), -1)
        positions[rows] = np.arange(len(rows))
        return self._with_precision(Design(data, Loss(), table, positions, list(range(len(data.columns))), 0.0, None))

    def _searched(self, output: int, options: Options) -> DiscoveryResult:
        data, start, units = self._data(output), self._given.get("start"), self._given.get("units")
        if self._nets:
            own, miss = self._from_the_weights(self._nets[output], self._whole_design(data))
            start = own if start is None and units is None else start
            # What rounding the weights changes is the model's own error, and no other formula gains by following it.
            if COARSEST < (floor := _SLACK * miss) < _LARGEST_FLOOR:
                self.errors[output] = self.errors[output]._replace(floor=floor)
        design = self._with_precision(prepare(data, "linear", units))
        return discover_formula(design, options._replace(smooth=self.errors[output]), start)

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
        choices = [Choice(each, is_shortest=False, is_projected=True) for each in (*versions[:1], net)]
        return conclude(design, problem, Outcome(search, stopped, np.zeros(0, int), None, choices))
