"""A form on groups of rows: its predictions and derivatives for numbers that differ by group."""

import copy
from functools import cached_property
from typing import Self

import numpy as np

from symnet.regression.forms.bodies import Model, Network, table_of
from symnet.regression.forms.form import Form
from symnet.regression.forms.groups.models import GroupedModel
from symnet.regression.forms.groups.scatter import Scatter
from symnet.regression.table import Array

STEP = 1e-7
_ROWS_TO_PROBE = 100


class GroupedForm:
    """`codes` has each row's group, from 0 up with none left out. `counts` are the groups' measurements."""

    def __init__(self, form: Form, codes: Array) -> None:
        self.form, self.measurements, self.codes = form, form.measurements, codes
        self.sizes = np.bincount(codes)
        self._order, self._firsts = np.argsort(codes, kind="stable"), np.cumsum(self.sizes) - self.sizes
        self.counts = self.sums((~np.isnan(self.measurements.values)).sum(0))
        self._members: dict[int, Form] = {}

    def __len__(self) -> int:
        return len(self.sizes)

    def sums(self, values: Array) -> Array:
        """Over each group's rows, which lie along the last axis."""
        return np.add.reduceat(values[..., self._order], self._firsts, axis=-1)

    def rows(self, group: int) -> Array:
        return self._order[self._firsts[group] : self._firsts[group] + self.sizes[group]]

    def padded_rows(self, groups: Array, most: int) -> tuple[Array, Array]:
        """At most `most` rows of each group, as a table that is filled up with copies, and which cells are no copy."""
        sizes = self.sizes[groups, None]
        places = np.arange(width := min(int(sizes.max()), most))
        taken = np.where(sizes > width, places * sizes // width, np.minimum(places, sizes - 1))
        return self._order[self._firsts[groups, None] + taken], places < sizes

    def member(self, group: int) -> Form:
        """The form on one group's rows."""
        if group not in self._members:
            self._members[group] = self.form.having(self.measurements.take(self.rows(group)))
        return self._members[group]

    @cached_property
    def probe(self) -> Form:
        """A few rows, on which to find out about a formula and not about the data."""
        return self.form.sample(_ROWS_TO_PROBE, 0)

    @cached_property
    def is_fixed(self) -> Array:
        """For each column, whether it is constant within every group."""
        columns = self.measurements.columns
        return np.asarray((columns == columns[:, self._order[self._firsts]][:, self.codes]).all(1))

    def sample(self, rows: int, groups: int, seed: int) -> tuple[Self, Array]:
        """On about this many rows, and which groups those are from. Small groups count as a part of one."""
        generator = np.random.default_rng(seed)
        shares = np.minimum(self.sizes / (rows / groups / 2), 1)
        order = np.argsort(-shares * generator.uniform(0.5, 1, len(self)), kind="stable")
        chosen = np.sort(order[np.cumsum(np.maximum(shares[order], 1 / 8)) <= groups])
        most = max(k for k in range(rows + 1) if np.minimum(self.sizes[chosen], k).sum() <= rows)
        kept = np.sort(np.concatenate([generator.permutation(self.rows(group))[:most] for group in chosen]))
        if len(kept) == len(self.codes):
            return self, chosen
        form = self.form.having(self.measurements.take(kept))
        return type(self)(form, np.searchsorted(chosen, self.codes[kept])), chosen

    def adopted(self, model: Model) -> Model:
        """A model of one group, with the arguments that its unknowns get in all."""
        pairs = zip(model.networks.values(), self.probe.arguments(model), strict=True)
        return model._replace(bodies=tuple(Network(body.net, table_of(np.nan_to_num(each))) for body, each in pairs))

    def differ(self, first: GroupedModel, second: GroupedModel) -> bool:
        """As for any form, in the largest group."""
        group = int(self.sizes.argmax())
        return self.member(group).differ(first.member(group), second.member(group))

    def predict(self, model: GroupedModel, numbers: Array | None = None) -> Array:
        """(batch, targets, rows), for `numbers` of the shape (batch, groups, numbers)."""
        numbers = model.numbers[None] if numbers is None else numbers
        return self.form.predict(model.template, (numbers / model.scales).transpose(0, 2, 1)[..., self.codes])

    def predict_rows(self, model: GroupedModel, numbers: Array, rows: Array) -> Array:
        """(batch, sets, targets, width), for sets of `rows` (sets, width) with `numbers` (batch, sets, numbers)."""
        some = copy.copy(self.measurements)
        some.columns = some.columns[:, rows.ravel()]
        by_row = (numbers / model.scales).transpose(0, 2, 1).repeat(rows.shape[1], axis=-1)
        predicted = self.form.having(some).predict(model.template, by_row)
        return predicted.reshape(len(numbers), -1, *rows.shape).swapaxes(1, 2)

    def residuals(self, predicted: Array, scatter: Scatter) -> Array:
        return np.asarray(self.measurements.residuals(predicted, scatter.noises) * scatter.factors[:, self.codes])

    def slopes(self, model: GroupedModel, scatter: Scatter, sizes: Array) -> tuple[Array, Array]:
        """The predictions, and the derivatives (numbers, targets, rows) of the residuals by multiples of `sizes`.

        Each row depends on one group's numbers, so one difference gives a number's derivative in all groups.
        """
        steps = np.eye(sizes.shape[1] + 1, sizes.shape[1], -1)[:, None] * STEP * sizes
        predicted = self.predict(model, model.numbers + steps)
        residuals = self.residuals(predicted, scatter)
        return predicted[0], np.nan_to_num((residuals[1:] - residuals[0]) / STEP, posinf=0, neginf=0)
