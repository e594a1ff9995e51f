"""A table cut into groups of rows. Groups of similar length are padded alike, and share one batch of problems."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from symnet.compiler.frontend.leaves import listing
from symnet.compiler.frontend.naming import name_of
from symnet.compiler.runtime.axes import is_pandas
from symnet.data.columns import Columns
from symnet.errors import SymnetValueError
from symnet.fitting.batched import chunks
from symnet.fitting.problems import Problems
from symnet.fitting.samples import Array


def _factorised(columns: Columns, name: Any, rows: int, has_gaps: bool) -> tuple[Array, Any]:
    """Each row's number among the distinct labels of a column, and those labels in order."""
    what = f"column {name_of(name)!r}"
    if is_pandas(columns.data):
        # pandas is far quicker at this, and keeps its own kinds of labels, such as periods and time zones.
        codes, labels = columns.data[columns.keys[columns.names.index(name_of(name))]].factorize(sort=True)
    else:
        codes, labels = columns[name].factorize()
        # In nanoseconds, NumPy would turn dates and durations into integers.
        labels = labels.astype(f"{labels.dtype.kind}8[us]") if labels.dtype.kind in "Mm" else labels
    if len(codes := codes.ravel()) != rows:
        raise SymnetValueError(f"{what} has {len(codes)} rows, but the target has {rows}. Give columns of equal length")
    if codes.min() < 0 and not has_gaps:
        raise SymnetValueError(f"{what} has no value in row {codes.argmin()}. Drop that row or fill it in")
    return codes, labels


def read_groups(columns: Columns, by: Any, rows: int, *, has_gaps: bool = False) -> tuple[Array, dict[str, Any]]:
    """Each row's group, and for each column that `by` names, every group's label.

    A missing label is an error, unless the table `has_gaps`. Its row is then in the group -1.
    """
    names = list(by) if isinstance(by, list | tuple) else [by]
    for name in names or [None]:
        if np.ndim(name) or name not in columns:
            known = listing(columns.names) or "none"
            shown = "an array" if np.ndim(name) else repr(name_of(name))
            raise SymnetValueError(f"by names {shown}, which is not a column of the data. Choose from: {known}")
    found = {name_of(name): _factorised(columns, name, rows, has_gaps) for name in names}
    if len(found) == 1:
        return next(iter(found.values()))[0], {name: labels for name, (_, labels) in found.items()}
    table = np.array([codes for codes, _ in found.values()])
    codes, is_labelled = np.full(rows, -1), (table >= 0).all(0)
    distinct, codes[is_labelled] = np.unique(table[:, is_labelled], axis=1, return_inverse=True)
    return codes, {name: labels[own] for (name, (_, labels)), own in zip(found.items(), distinct, strict=True)}


def labels_by_group(labels: Mapping[str, Any]) -> list[Any]:
    """From the labels by column. With several columns, each is a tuple."""
    columns = [each.tolist() for each in labels.values()]
    return list(columns[0] if len(columns) == 1 else zip(*columns, strict=True))


class Groups:
    """Groups are known by their numbers, `ids`. `whole` is the table as a single problem."""

    def __init__(self, whole: Problems, codes: Array) -> None:
        self.whole, self.codes, self.sizes = whole, codes, np.bincount(codes)
        self._order = None if (codes[1:] >= codes[:-1]).all() else np.argsort(codes, kind="stable")
        self._firsts = np.cumsum(self.sizes) - self.sizes
        # Padding wastes less than a half. Where rows act on each other, it would change the values.
        classes = np.ceil(2 * np.log2(self.sizes)) if whole.model.is_row_wise else self.sizes
        self._batch = np.unique(classes, return_inverse=True)[1]
        self._place, self.batches = np.zeros(len(self.sizes), int), []
        for batch in range(self._batch.max() + 1):
            ids = np.flatnonzero(self._batch == batch)
            self._place[ids] = np.arange(len(ids))
            self.batches.append(self._cut(ids))

    def __len__(self) -> int:
        return len(self.sizes)

    def _cut(self, ids: Array) -> Problems:
        sizes = self.sizes[ids, None]
        if len(ids) == len(self) and self._order is None and (sizes == sizes[0]).all():
            return self.whole.split(len(ids))
        return self.whole.split(self.padded_rows(ids, sizes.max()), np.arange(sizes.max()) >= sizes)

    def padded_rows(self, ids: Array, length: int) -> Array:
        """The groups' rows in the table, with each one's last repeated up to `length`."""
        rows = self._firsts[ids, None] + np.minimum(np.arange(length), self.sizes[ids, None] - 1)
        return np.asarray(rows if self._order is None else self._order[rows])

    def rows(self, group: int) -> Array:
        rows: Array = self.padded_rows(np.array([group]), self.sizes[group])[0]
        return rows

    def only(self, group: int) -> Problems:
        """One group as a single problem, with no padding."""
        scale = self.batches[self._batch[group]].scale
        return self.whole.split(self.rows(group)[None]).scaled(scale[self._place[group] % len(scale)])

    @property
    def plain(self) -> "Groups":
        other = copy.copy(self)
        other.whole, other.batches = self.whole.plain, [batch.plain for batch in self.batches]
        return other

    def scaled(self, scale: Any) -> "Groups":
        other, scale = copy.copy(self), np.broadcast_to(scale, len(self))
        other.batches = [batch.scaled(scale[self._batch == number]) for number, batch in enumerate(self.batches)]
        return other

    def each(self, function: Callable[[Problems], Array]) -> Array:
        """One number for each group, from a function that gives one for each data set of a batch."""
        values = np.zeros(len(self))
        for number, batch in enumerate(self.batches):
            values[self._batch == number] = function(batch)
        return values

    def parts(self, ids: Array, *, in_chunks: bool = True) -> Iterator[tuple[Problems, Array, Array]]:
        """Each batch that holds some of `ids`, with their positions in `ids` and their places in the batch."""
        for number, batch in enumerate(self.batches):
            if len(positions := np.flatnonzero(self._batch[ids] == number)):
                for part in chunks(batch, len(positions)) if in_chunks else [slice(None)]:
                    yield batch, positions[part], self._place[ids[positions[part]]]

    def values(self, points: Array, ids: Array) -> Array:
        """The formula's values in the table's rows, by output. They are NaN in groups that are not among `ids`."""
        model = self.whole.model
        values = np.full((model.outputs, len(self.codes)), np.nan)
        for batch, positions, places in self.parts(ids):
            own = ids[positions]
            found = model.values(points[own], batch.inputs.take(places)).reshape(len(own), model.outputs, -1)
            values[:, self.padded_rows(own, found.shape[2])] = found.transpose(1, 0, 2)
        return values

    def map(self, function: Callable[..., Any], points: Array, ids: Array, *, in_chunks: bool = True) -> list[Array]:
        """The arrays that `function(batch, points, places)` gives, joined in the order of `ids`, which is not empty."""
        joined: list[Array] = []
        for batch, positions, places in self.parts(ids, in_chunks=in_chunks):
            results = function(batch, points[positions], places)
            if len(positions) == len(ids):
                return list(results)
            joined = joined or [np.empty((len(ids), *result.shape[1:]), result.dtype) for result in results]
            for whole, result in zip(joined, results, strict=True):
                whole[positions] = result
        return joined
