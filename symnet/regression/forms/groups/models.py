"""A model whose numbers may differ by group."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from symnet.regression.forms.bodies import Model, Network
from symnet.regression.model import FREE, Factor, Node, Term, nodes, shape
from symnet.regression.table import Array, Table
from symnet.regression.trainer import Place


class Uncentred(Network):
    """A change of an exponent leaves its term's weight alone, so that the one can differ by group and the other not."""

    def __init__(self, net: Node, table: Table) -> None:
        super().__init__(net, table)
        self._centres = defaultdict(float)

    def moved(self, numbers: Array, fixed: int | None = None) -> "Uncentred":
        actual = np.where(self.is_exponent, 1, numbers_in(self.net)) * numbers
        return Uncentred(filled(self.net, actual.tolist(), fixed), self.table)


def _trained(net: Node) -> Iterator[tuple[Place, float]]:
    for n, node in enumerate(nodes(net)):
        for t, term in enumerate(node.terms):
            if term.mode & FREE:
                yield (n, t, None), term.weight
            yield from (((n, t, f), factor.power) for f, factor in enumerate(term.factors) if factor.free)


def numbers_in(net: Node) -> list[float]:
    """The trained weights and exponents, in the order that a `Network` has them in."""
    return [value for _, value in _trained(net)]


def filled(net: Node, numbers: Sequence[float], fixed: int | None = None) -> Node:
    """The network with these for its `numbers_in`. That at the position `fixed` is no longer trained."""
    places = [place for place, _ in _trained(net)]
    given = dict(zip(places, numbers, strict=True))
    held = None if fixed is None else places[fixed]
    made: dict[int | Node, Node] = {}
    for n, node in enumerate(nodes(net)):
        terms = []
        for t, (weight, old, mode) in enumerate(node.terms):
            factors = tuple(
                Factor(made.get(base, base), given.get((n, t, f), power), odd, free and (n, t, f) != held)
                for f, (base, power, odd, free) in enumerate(old)
            )
            terms.append(Term(given.get((n, t, None), weight), factors, 0 if (n, t, None) == held else mode))
        made[node] = node._replace(terms=tuple(terms))
    return made[net]


class GroupedModel(NamedTuple):
    """`numbers` has the shape (groups, numbers): the weights and exponents of each unknown, and then the parameters.

    `varies` says which of them differ by group. The others are equal in all groups. `template` has the formulas, and
    `scales` turns the numbers that its bodies take into these.
    """

    template: Model
    scales: Array
    numbers: Array
    varies: Array

    @classmethod
    def of(cls, model: Model, groups: int) -> Self:
        """All groups start with the numbers of this complete model, and all of those may differ."""
        bodies = tuple(Uncentred(body.net, body.table) for body in model.networks.values())
        numbers = np.concatenate([*(numbers_in(body.net) for body in bodies), model.parameters])
        is_weight = np.concatenate([*(~body.is_exponent for body in bodies), np.zeros(len(model.parameters), bool)])
        scales = np.where(is_weight & (numbers != 0), numbers, 1.0)
        return cls(Model(bodies, model.parameters), scales, np.tile(numbers, (groups, 1)), np.ones(len(numbers), bool))

    @property
    def key(self) -> tuple[object, ...]:
        """What two models have in common if they differ only in their numbers."""
        return tuple(shape(body.net) for body in self.template.networks.values())

    @property
    def is_exponent(self) -> Array:
        parts = (body.is_exponent for body in self.template.networks.values())
        return np.concatenate([*parts, np.zeros(len(self.template.parameters), bool)])

    @property
    def sizes(self) -> Array:
        """For each number, a change that is large."""
        sizes = np.median(abs(self.numbers), axis=0)
        return np.where(self.is_exponent | (sizes == 0), 1.0, sizes)

    def member(self, group: int) -> Model:
        """One group's own model."""
        return self.template.moved(self.numbers[group] / self.scales)

    def nets(self, unknown: int, fixed: int | None = None) -> list[Node]:
        """An unknown's formula in each group, with `fixed` as for `filled`."""
        net = self.template.networks[unknown].net
        return [filled(net, numbers, fixed) for numbers in self.template.split(self.numbers.T)[unknown].T.tolist()]

    def having(self, unknown: int, nets: Sequence[Node | None]) -> Self | None:
        """With another formula for an unknown in each group. None unless those differ only in their numbers."""
        found = [net for net in nets if net]
        if len(found) < len(nets) or len({(shape(net), len(nodes(net))) for net in found}) > 1:
            return None
        parts = self.template.split(self.numbers.T)
        parts[unknown] = np.reshape([numbers_in(net) for net in found], (len(found), -1)).T
        numbers, body = np.vstack(parts).T, self.template.networks[unknown]
        if not np.isfinite(numbers).all():
            return None
        other = self.of(self.template.having(unknown, Network(found[0], body.table)), len(nets))
        varies = np.ptp(numbers, axis=0) > 1e-12 * abs(numbers[0])
        return other._replace(numbers=np.where(varies, numbers, numbers[0]), varies=varies)

    def tied(self, position: int, value: float) -> Self:
        """With one number common to all groups."""
        is_own = np.arange(len(self.varies)) == position
        return self._replace(numbers=np.where(is_own, value, self.numbers), varies=self.varies & ~is_own)
