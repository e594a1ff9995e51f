"""The formula as it was imported: its graph, its inputs and parameters, and the shape of its result."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from .graph import Graph, Number


class Slot(NamedTuple):
    """One tensor that the formula reads: an input or a parameter.

    `leaf` is what SymPy calls it, or nested tuples of leaves that share one tensor. `shape` is that of
    its trailing axes; with `open_ended` (an IndexedBase with no shape) those are the least sizes allowed.
    """

    leaf: Any
    name: str
    shape: tuple[int, ...] = ()
    open_ended: bool = False

    @property
    def is_real(self) -> bool:
        """Whether all of it is declared real."""
        if isinstance(self.leaf, tuple):
            return all(self._replace(leaf=member).is_real for member in self.leaf)
        return bool(self.leaf.is_real)

    def element(self, index: tuple[Any, ...]) -> Any:
        """The SymPy leaf at `index`."""
        if not isinstance(self.leaf, tuple):
            return self.leaf[index] if index else self.leaf
        leaf = self.leaf
        for position in index:
            leaf = leaf[position]
        return leaf


class FunctionSlot(NamedTuple):
    """A function that the user supplied, by the names of its outputs.

    A `stacked` one, given under a tuple key, maps `(*batch, n_args)` to `(*batch, len(names))`.
    """

    names: tuple[str, ...]
    stacked: bool


class TunedNode(NamedTuple):
    """A tuned unit's place: the formula node that it computes, and the signs or exponents written there."""

    origin: int
    multiplicative: bool
    written: tuple[Number, ...]


class Layout(NamedTuple):
    """Where a part of the result lies among the graph's outputs.

    `kind` is `scalar`, `matrix`, `array`, `list`, `tuple` or `dict`. A part with a `shape` is one tensor,
    made of the outputs from `start` on; one without (a dict, or a ragged list) is a container of its `parts`.
    """

    kind: str
    start: int
    shape: tuple[int, ...] | None
    parts: tuple["Layout", ...] = ()
    keys: tuple[Any, ...] = ()

    def contain(self, parts: list[Any]) -> Any:
        """A value for each of its parts, in a container of its kind."""
        if self.kind == "dict":
            return dict(zip(self.keys, parts, strict=True))
        return tuple(parts) if self.kind == "tuple" else parts


@dataclass(frozen=True)
class Formula:
    """What every later stage is derived from. It is never changed."""

    graph: Graph
    layout: Layout
    inputs: tuple[Slot, ...]
    parameters: tuple[Slot, ...]
    functions: tuple[FunctionSlot, ...]
    # In the derivative of a tuned formula: that formula's units, by name, whose weights this one reads.
    weights: tuple[tuple[str, TunedNode], ...] = ()

    def slot(self, kind: str, number: int) -> Slot:
        """The slot that an `input`, `parameter` or `gather` node reads."""
        return (self.inputs if kind == "input" else self.parameters)[number]
