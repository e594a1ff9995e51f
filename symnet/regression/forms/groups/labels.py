"""The labels of the groups, and the reading of new rows by them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import sympy

from symnet.compiler.frontend.leaves import listing
from symnet.data.columns import Columns
from symnet.errors import SymnetValueError
from symnet.fitting.groups import labels_by_group, read_groups
from symnet.regression.dataset import Dataset, Schema
from symnet.regression.table import Array

# Among the symbols that a schema encodes, this stands for each row's group, counted from 0.
GROUP = sympy.Symbol("group()")


@dataclass(frozen=True)
class Labels:
    """For each column that `by` names, every group's label."""

    columns: Mapping[str, Any]

    @cached_property
    def groups(self) -> list[Any]:
        return labels_by_group(self.columns)

    @cached_property
    def numbers(self) -> dict[Any, int]:
        return {label: number for number, label in enumerate(self.groups)}

    def take(self, groups: Array) -> "Labels":
        return Labels({name: labels[groups] for name, labels in self.columns.items()})

    def codes(self, data: Any) -> Array:
        """Each row's group, or -1 where its label is missing."""
        table = Columns(data)
        if absent := [name for name in self.columns if name not in table]:
            raise SymnetValueError(f"the formula's constants differ by {absent[0]!r}. Give that column too")
        rows = table[next(iter(self.columns))].values.size
        codes, labels = read_groups(table, list(self.columns), rows, has_gaps=True)
        if unseen := [label for label in labels_by_group(labels) if label not in self.numbers]:
            raise SymnetValueError(
                f"the group {unseen[0]!r} is new, so its constants are not known. The groups are "
                f"{listing([repr(label) for label in self.groups])}. To find its constants, give expr to symnet.fit"
            )
        return np.array([*(self.numbers[label] for label in labels_by_group(labels)), -1])[codes]


def with_labels(sets: Sequence[Dataset], data: Any, by: Any) -> tuple[list[Dataset], Array, Labels]:
    """The tables without the rows that have no label, each row's group, and the labels."""
    codes, labels = read_groups(Columns(data), by, len(sets[0].target), has_gaps=True)
    count = int((codes < 0).sum())
    notes = (f"{count} of {len(codes)} rows {'was' if count == 1 else 'were'} left out for a missing label",) * bool(
        count
    )
    sets = [each._replace(complete=each.complete & (codes >= 0), notes=each.notes + notes) for each in sets]
    return sets, codes, Labels(labels)


@dataclass(frozen=True)
class GroupSchema(Schema):
    """The `constants` that differ by group are further inputs of the formula, which are looked up by a row's label."""

    labels: Labels = field(kw_only=True)
    constants: Mapping[sympy.Symbol, Array] = field(kw_only=True)

    @property
    def plain(self) -> Schema:
        return Schema(self.inputs, self.positions, self.units, self.target_name)

    @property
    def symbols(self) -> list[sympy.Symbol]:
        return [*super().symbols, *self.constants]

    def looked_up(self, codes: Array) -> dict[sympy.Symbol, Array]:
        tables = {**self.constants, GROUP: np.arange(len(self.labels.groups))}
        return {symbol: np.append(values, math.nan)[codes] for symbol, values in tables.items()}

    def encode(self, data: Any, symbols: Sequence[sympy.Symbol]) -> Array:
        if getattr(data, "ndim", None) == 1 and hasattr(data, "items"):
            # One row of a DataFrame.
            data = {name: [cell] for name, cell in data.items()}
        own = self.looked_up(self.labels.codes(data))
        read = [each for each in symbols if each not in own]
        own |= dict(zip(read, self.plain.encode(data, read), strict=True))
        if len({len(own[each]) for each in symbols} - {1}) > 1:
            raise SymnetValueError("the labels and the inputs have differing numbers of rows. Give a label to each row")
        return np.array(np.broadcast_arrays(own[GROUP], *(own[each] for each in symbols)))[1:]
