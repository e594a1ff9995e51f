"""Where the formulas for all groups come from: the ordinary search on one table, and the making of such a table."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from symnet.regression.archive import Entry
from symnet.regression.forms.bodies import Model, Network, table_of
from symnet.regression.forms.form import Form
from symnet.regression.forms.groups.form import GroupedForm
from symnet.regression.forms.groups.judge import JudgedGroups
from symnet.regression.forms.ranking import front
from symnet.regression.forms.search import FormSearch, Start, renumbered
from symnet.regression.losses import Loss
from symnet.regression.model import columns_of
from symnet.regression.population import Round
from symnet.regression.running import steps_of
from symnet.regression.stages import Options
from symnet.regression.table_search import Findings, TableSearch

_RUNNERS_UP, _OF_A_ROUND = 6, 10
# In nats: how far behind the best of a table a formula is still handed on.
_NEAR = 25.0
# A group of fewer rows says little about the range over which its formula holds.
_ROWS_FOR_A_RANGE = 8


class Source:
    """The search of a form on one table, which starts from the `known` models. It can be run again and again."""

    def __init__(self, form: Form, options: Options, start: Start, known: Sequence[Model]) -> None:
        self._search = search = FormSearch(form, (), options, start)
        for model in known[:3]:
            search.add(search.judge.refit(model, form.measurements.noise(form.predict(model)[0], 0)))
        self._steps = search.run()

    @property
    def _evaluations(self) -> int:
        return self._search.evaluations

    def run(self, quota: float) -> Iterator[int]:
        """Yields the evaluations of each step."""
        counted = first = self._evaluations
        for _ in self._steps:
            yield self._evaluations - counted
            if (counted := self._evaluations) >= first + quota:
                return

    def models(self) -> list[Model]:
        self._search.finish()
        complete = self._search.complete
        distinct = {id(each): each.model for each in (*complete[:_RUNNERS_UP], *front(complete))}
        return list(filter(None, map(self._search.judge.tidied, distinct.values())))


class _WideSearch(TableSearch):
    """It keeps more of what each round has found, since all groups together rank formulas otherwise than one table."""

    @cached_property
    def others(self) -> list[Entry]:
        return []

    def collect(self) -> None:
        if isinstance(self._round, Round):
            self.others.extend(filter(None, map(self.archive.judge, self._round.finalists(_OF_A_ROUND))))
        super().collect()


class _TableSource(Source):
    """With no form, the table itself can be searched."""

    def __init__(self, form: Form, options: Options, start: Start, known: Sequence[Model]) -> None:
        target = form.measurements.targets[0]
        self._table = table_of(target.table.columns)
        self._columns = [k for k, column in enumerate(target.table.columns) if np.ptp(column)]
        signs = tuple(target.table.column_signs[k] for k in self._columns)
        table = replace(target.table, columns=target.table.columns[self._columns], column_signs=signs)
        problem = options.problem(table, weighted=form.measurements.weights[0] is not None)
        places = [self._columns.index(k) if k in self._columns else -1 for k in range(len(self._table.columns))]
        nets = [*(model.networks[0].net for model in known), *start.functions.get(form.names[0], ())]
        nets = [renumbered(net, places) for net in nets if columns_of(net) <= set(self._columns)]
        is_resumed = any(map(columns_of, nets)) and options.seed % 3 > 0
        self._table_search = search = _WideSearch(problem, options.seed, Loss(), Findings(nets * is_resumed))
        for net in nets:
            search.archive.submit(net)
        self._steps = steps_of(search, options.budget, options.n_jobs)

    @property
    def _evaluations(self) -> int:
        return self._table_search.evaluations

    def models(self) -> list[Model]:
        self._table_search.collect()
        archive = self._table_search.archive
        others = sorted((*archive.entries, *self._table_search.others), key=lambda entry: entry.length)
        others = [entry for entry in others if entry.length < archive.best.length + _NEAR]
        self._table_search.others.clear()
        nets = dict.fromkeys(entry.net for entry in (*archive.entries[:_RUNNERS_UP], *archive.front(), *others))
        return [Model((Network(renumbered(net, self._columns), self._table),), np.zeros(0)) for net in nets]


def source_for(form: Form, options: Options, start: Start, known: Sequence[Model]) -> Source:
    is_table = form.written.is_whole and not Loss(form.measurements.targets[0].loss).is_likelihood
    return (_TableSource if is_table else Source)(form, options, start, known)


def aligned(form: GroupedForm, found: JudgedGroups, reference: int, count: int) -> Form:
    """The rows of the `count` groups whose curves are most like one, as that group would have measured them."""
    model, measurements, own = found.model, form.measurements, form.rows(reference)
    curves = form.predict_rows(model, model.numbers[:, None], own[None, :40])[:, 0].reshape(len(form), -1)
    curves = curves / np.linalg.norm(curves, axis=1, keepdims=True)
    distances = np.linalg.norm(curves - curves[reference], axis=1)
    is_taken = np.isin(form.codes, np.argsort(distances)[:count])
    columns = measurements.columns.copy()
    read = {k for body in model.template.networks.values() for k in columns_of(body.net)}
    for position, column in enumerate(columns):
        if not form.is_fixed[position]:
            is_taken &= (len(own) < _ROWS_FOR_A_RANGE) | ((column >= column[own].min()) & (column <= column[own].max()))
        elif form.form.written.is_whole and position not in read:
            column[:] = column[own[0]]
    curve, values = (
        form.predict(model, np.tile(model.numbers[reference], (1, len(form), 1)))[0],
        measurements.values.copy(),
    )
    for k, (target, noise) in enumerate(zip(measurements.targets, found.scatter.noises, strict=True)):
        # Counts and outcomes stay as they are.
        if not Loss(target.loss).is_likelihood:
            scale = min(noise.asinh_scale, 1e6 * abs(target.table.target).max())
            residuals = np.arcsinh(values[k] / scale) - np.arcsinh(found.predicted[k] / scale)
            values[k] = scale * np.sinh(np.arcsinh(curve[k] / scale) + residuals)
    is_taken &= (
        np.isfinite(curve).all(0) & (found.scatter.factors.min(0) > np.median(found.scatter.factors) / 2.5)[form.codes]
    )
    rows = np.union1d(np.flatnonzero(is_taken), own)
    if np.isnan(values[:, rows]).all(1).any():
        return form.form
    return form.form.having(measurements.having(values, columns).take(rows))
