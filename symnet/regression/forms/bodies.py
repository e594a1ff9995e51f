"""What can stand in the place of an unknown function: a network of the search, or a polynomial until one is found."""

import functools
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from symnet.regression.description_length import REAL, Description, describe
from symnet.regression.model import FREE, Evaluation, Factor, Node, Parameter, Term, columns_of, nodes, total
from symnet.regression.simplify import simplify
from symnet.regression.table import Array, Table
from symnet.regression.trainer import NetworkFit

# In nats. A polynomial costs so much at the outset that a short formula which fits as well goes before it.
_POLYNOMIAL, _COEFFICIENT = 30.0, 5.0
# Beyond this many half-widths from the centre of its range, a polynomial keeps its value.
REACH = 2.0


class Body(Protocol):
    """A function with trained numbers. Their values are `start`, and a change of 1 in one of them is a large one."""

    @property
    def start(self) -> Array: ...

    @property
    def description(self) -> Description: ...

    def values(self, arguments: Sequence[Array], numbers: Array) -> Array:
        """`numbers` has an entry for each of `start`. The entries and the arguments broadcast against each other."""
        ...

    def moved(self, numbers: Array) -> "Body":
        """The same function with other numbers."""
        ...

    def negated(self) -> "Body": ...


def table_of(arguments: Array) -> Table:
    return Table.of(arguments, np.zeros(arguments.shape[1]))


class Network(NetworkFit):
    """A formula of the search. `table` has the arguments at which the form calls it."""

    def __init__(self, net: Node, table: Table) -> None:
        super().__init__(net, table)
        self.net, self.table, self._read = net, table, sorted(columns_of(net)) or [0]
        self.start = np.array([self.numbers[place] for place in self.free])

    @functools.cached_property
    def description(self) -> Description:
        return describe(self.net, self.table.column_signs)

    @functools.cached_property
    def _template(self) -> tuple[Node, dict[Any, Parameter]]:
        """The network with a `Parameter` for every weight and each trained exponent, by their places.

        Its columns are only the arguments that it reads.
        """
        made: dict[int | Node, int | Node] = {column: place for place, column in enumerate(self._read)}
        slots: dict[Any, Parameter] = {}
        for n, node in enumerate(self._nodes):
            terms = []
            for t, term in enumerate(node.terms):
                factors = []
                for f, factor in enumerate(term.factors):
                    base, power, odd, free = factor
                    sign = self.table.column_signs[base] if isinstance(base, int) else base.sign
                    # As in the written formula, a root of a base that was positive has no value where it is negative.
                    has_abs = sign != 1 and (free or not factor.is_plain)
                    power = slots.setdefault((n, t, f), Parameter()) if free else power
                    factors.append(Factor(made[base], power, odd, has_abs))
                terms.append(Term(slots.setdefault((n, t, None), Parameter()), tuple(factors)))
            made[node] = template = Node(node.function, tuple(terms))
        return template, slots

    def filled(self, numbers: Array) -> tuple[Node, list[int], dict[Parameter, Any]]:
        """The template, the arguments that are its columns, and the value of each of its parameters."""
        template, slots = self._template
        given = dict(zip(self.free, numbers, strict=True))
        values = {slots[place]: value for place, value in given.items()}
        for n, node in enumerate(self._nodes):
            for t, (weight, factors, mode) in enumerate(node.terms):
                for f, (base, power, _, free) in enumerate(factors):
                    if free and mode & FREE:
                        weight = weight * np.exp((power - given[n, t, f]) * self._centres[base])
                values[slots[n, t, None]] = weight * given.get((n, t, None), 1.0)
        return template, self._read, values

    def values(self, arguments: Sequence[Array], numbers: Array) -> Array:
        template, read, values = self.filled(numbers)
        columns = np.array(np.broadcast_arrays(*(arguments[column] for column in read)))
        rows = np.zeros(columns.shape[-1])
        return Evaluation(template, Table(columns, rows, rows, rows, (), 1.0), values).value

    def moved(self, numbers: Array, fixed: int | None = None) -> "Network":
        """The number at the position `fixed` is no longer trained."""
        fit = NetworkFit(self.net, self.table)
        fit.free = [place for position, place in enumerate(self.free) if position != fixed]
        return Network(fit.built(dict(zip(self.free, numbers.tolist(), strict=True)))[-1], self.table)

    def negated(self) -> "Network":
        return Network(total(*(term._replace(weight=-term.weight) for term in self.net.terms)), self.table)

    def tidied(self, arguments: Array) -> "Network | None":
        """In its normal form for these arguments. None if a weight has left the floats' range."""
        table = table_of(arguments)
        net = simplify(NetworkFit(self.net, table).trained().net, table.column_signs)
        return net and Network(net, table)

    def simple_values(self) -> Iterator[tuple[int, float, float]]:
        """The position of a number, a simple value for it, and the nats that this saves."""
        built = self.built(self.numbers)
        found = Evaluation(built[-1], self.table)
        for position, place in enumerate(self.free):
            yield from ((position, *option) for option in self.roundings(place, found, built))
            # Where the form leaves a scale open, a weight can be 1 however far off it is.
            weight = abs(self._nodes[place[0]].terms[place[1]].weight)
            if place[2] is None and weight and abs(weight - 1) >= 0.3:
                yield position, 1 / weight, REAL

    @property
    def is_exponent(self) -> Array:
        return np.array([factor is not None for _, _, factor in self.free], bool)

    @property
    def constants(self) -> Array:
        """For each number, its value if it is a constant term of the formula, and otherwise 0."""
        root, terms = len(self._nodes) - 1, self.net.terms
        return np.array([terms[t].weight if n == root and not terms[t].factors else 0.0 for n, t, _ in self.free])

    def loosened(self, *, exponents: bool) -> "Network":
        """With its weights trained again, and with `exponents` also its powers, other than whole ones."""
        made: dict[int | Node, Node] = {}
        for node in nodes(self.net):
            terms = []
            for weight, factors, mode in node.terms:
                freed = (
                    Factor(made.get(base, base), power, odd, free or (exponents and bool(power % 1)))
                    for base, power, odd, free in factors
                )
                terms.append(Term(weight, tuple(freed), mode or FREE))
            made[node] = node._replace(terms=tuple(terms))
        return Network(made[self.net], self.table)


@functools.cache
def degrees_of(count: int, degree: int) -> Array:
    """For each term of a polynomial in `count` variables, its degree in each. The constant is first."""
    terms = (each for d in range(degree + 1) for each in itertools.combinations_with_replacement(range(count), d))
    return np.array([np.bincount(np.array(term, int), minlength=count) for term in terms])


@dataclass(frozen=True, eq=False)
class Polynomial:
    """`size` times a Chebyshev series, or times its exponential, in the arguments or in their logarithms."""

    start: Array
    size: float
    degree: int
    is_exponential: bool
    # For each argument: whether its logarithm is taken, and the centre and the half-width of the range of that.
    is_logarithmic: Array
    centres: Array
    widths: Array

    @classmethod
    def zero(cls, arguments: Array, degree: int, *, logarithms: bool = False, is_exponential: bool = False) -> Self:
        """All its coefficients are 0. It takes `logarithms` only of the arguments that are positive."""
        is_logarithmic: Array = (arguments.min(1) > 0) & logarithms
        axes = np.where(is_logarithmic[:, None], np.log(abs(arguments)), arguments)
        centres, widths = (axes.max(1) + axes.min(1)) / 2, np.ptp(axes, axis=1) / 2
        widths = np.where(widths > 0, widths, abs(centres) + 1)
        start = np.zeros(len(degrees_of(len(arguments), degree)))
        return cls(start, 1.0, degree, is_exponential, is_logarithmic, centres, widths)

    @property
    def description(self) -> Description:
        return Description(_POLYNOMIAL + _COEFFICIENT * len(self.start), 0, len(self.start))

    def basis(self, arguments: Sequence[Array]) -> Array:
        """The value of each term, along the last axis."""
        basis: Any = 1.0
        for k, degrees in enumerate(degrees_of(len(arguments), self.degree).T):
            axis = np.log(np.maximum(arguments[k], 0)) if self.is_logarithmic[k] else arguments[k]
            scaled = ((axis - self.centres[k]) / self.widths[k]).clip(-REACH, REACH)
            basis = basis * np.polynomial.chebyshev.chebvander(scaled, self.degree)[..., degrees]
        return np.asarray(basis)

    def values(self, arguments: Sequence[Array], numbers: Array) -> Array:
        series = np.einsum("...t,t...->...", self.basis(arguments), numbers)
        return np.asarray(self.size * (np.exp(series) if self.is_exponential else series))

    def moved(self, numbers: Array) -> Self:
        return replace(self, start=numbers)

    def negated(self) -> Self:
        return replace(self, size=-self.size)

    def through(self, arguments: Array, values: Array, weights: Array) -> Self | None:
        """The polynomial of this kind that is nearest to the values. None for an exponential of both signs."""
        if self.is_exponential:
            size = float(np.median(values))
            if not size or np.mean(values / size <= 0) > 0.05:
                return None
            goal, weights = np.log(np.maximum(values / size, 1e-300)), weights * np.maximum(values / size, 0)
        else:
            size = float(np.median(abs(values))) or float(abs(values).max()) or 1.0
            goal = values / size
        design = self.basis(list(arguments)) * weights[:, None]
        if not (np.isfinite(design).all() and np.isfinite(goal).all()):
            return None
        return replace(self, size=size, start=np.linalg.lstsq(design, goal * weights, rcond=1e-9)[0])


@dataclass(frozen=True, eq=False)
class Corrected:
    """A body with its numbers held, times 1 + `start[0]`, plus a polynomial whose coefficients are the rest."""

    body: Body
    correction: Polynomial
    start: Array

    @classmethod
    def of(cls, body: Body, arguments: Array, degree: int) -> Self:
        """With a correction of 0. Of degree 0, its numbers are the body's scale and its offset."""
        is_wide = bool(((arguments.min(1) > 0) & (arguments.max(1) > 10 * arguments.min(1))).any())
        size = float(np.median(abs(values_at(body, arguments)))) or 1.0
        correction = replace(Polynomial.zero(arguments, degree, logarithms=is_wide), size=size)
        return cls(body, correction, np.zeros(1 + len(correction.start)))

    @property
    def description(self) -> Description:
        own = self.body.description
        return Description(own.nats + _COEFFICIENT * len(self.start), own.size, own.parameters + len(self.start))

    def values(self, arguments: Sequence[Array], numbers: Array) -> Array:
        held = self.body.values(arguments, self.body.start)
        return np.asarray(held * (1 + numbers[0]) + self.correction.values(arguments, numbers[1:]))

    def moved(self, numbers: Array) -> Self:
        return replace(self, start=numbers)

    def negated(self) -> Self:
        return replace(self, body=self.body.negated(), correction=self.correction.negated())


def values_at(body: Body, arguments: Array) -> Array:
    """For arguments of the shape (arguments, points)."""
    return np.broadcast_to(body.values(list(arguments), body.start), arguments.shape[1:])


class Model(NamedTuple):
    """A body for each of a form's unknowns, and a value for each of its parameters.

    `state` is whatever the form wants to start from when it fits a model that was made from this one.
    """

    bodies: tuple[Body, ...]
    parameters: Array
    state: Any = None

    @property
    def numbers(self) -> Array:
        """Those of each body in turn, and then the parameters."""
        return np.concatenate([*(body.start for body in self.bodies), self.parameters])

    def split(self, numbers: Array) -> list[Array]:
        """Along the first axis: the part of each body, and then that of the parameters."""
        ends = [0, *itertools.accumulate(len(body.start) for body in self.bodies), len(numbers)]
        return [numbers[start:end] for start, end in itertools.pairwise(ends)]

    def moved(self, numbers: Array) -> Self:
        *parts, parameters = self.split(numbers)
        bodies = tuple(body.moved(part) for body, part in zip(self.bodies, parts, strict=True))
        return self._replace(bodies=bodies, parameters=parameters)

    def having(self, unknown: int, body: Body) -> Self:
        return self._replace(bodies=(*self.bodies[:unknown], body, *self.bodies[unknown + 1 :]))

    def negated(self, owners: Collection[int]) -> Self:
        """With the opposite sign for some of the unknowns and the parameters, which are counted in that order."""
        bodies = tuple(body.negated() if k in owners else body for k, body in enumerate(self.bodies))
        signs = [-1 if k + len(bodies) in owners else 1 for k in range(len(self.parameters))]
        return self._replace(bodies=bodies, parameters=self.parameters * signs)

    @property
    def networks(self) -> dict[int, Network]:
        """By the position of their unknown."""
        return {unknown: body for unknown, body in enumerate(self.bodies) if isinstance(body, Network)}

    @property
    def is_complete(self) -> bool:
        """Whether every unknown has a formula."""
        return len(self.networks) == len(self.bodies)

    @property
    def description(self) -> Description:
        """The form itself is known, and costs nothing."""
        parts = [body.description for body in self.bodies]
        count = len(self.parameters) + sum(part.parameters for part in parts)
        nats = math.fsum(part.nats for part in parts) + REAL * len(self.parameters)
        return Description(nats, sum(part.size for part in parts), count)
