"""Score tests: which of some thousand products, functions and waves would best explain a formula's residuals.

Rao's score test ranks a new term without fitting it. Let r be the residuals and g their derivative by the new term's
weight, both without their projections on the formula's own Jacobian. One Gauss-Newton step would then give the term the
weight -g·r/g·g, and explain the share (g·r)²/(g·g r·r) of the squared residuals. That takes one row of a matrix
product, where training takes many steps. Mutations start from the winners.
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial
from operator import attrgetter, itemgetter
from typing import NamedTuple, Self

import numpy as np

from symnet.regression.constants import POWERS
from symnet.regression.model import FREE, FUNCTIONS, ONE, PIVOT, Factor, Factors, Node, Term, power, total
from symnet.regression.operators import ARGUMENT_SIZES, operators_in
from symnet.regression.settings import Sampler
from symnet.regression.table import Array, Table

_MAX_PRODUCTS, _MAX_FUNCTIONS, _MAX_WAVES, _MAX_CALLS = 700, 500, 600, 400
_WINNERS = 6


class Residuals(NamedTuple):
    """`basis` is orthonormal and spans what the formula's own numbers can change. `rest` is what they cannot."""

    basis: Array
    rest: Array

    @classmethod
    def outside(cls, jacobian: Array, residuals: Array) -> Self:
        """The residuals without their projection on the rows of `jacobian`."""
        basis = np.linalg.qr(jacobian.T)[0]
        return cls(basis, residuals - basis @ (residuals @ basis))


class Wave(NamedTuple):
    """cos(sum of `terms` + `phase`)."""

    terms: tuple[Term, ...]
    phase: float


class _Argument(NamedTuple):
    """A simple sum or product of columns. `cost` is in nats."""

    terms: tuple[Term, ...]
    values: Array
    cost: float


class _Dictionary:
    """The values of many candidate terms, one in each row, and their costs in nats."""

    def __init__(self, values: Array, costs: Array) -> None:
        self.values = np.where((abs(values) < 1e60).all(1, keepdims=True), values, 0)
        self._squares, self.costs = self.values**2, costs

    def test(self, residuals: Residuals, sensitivity: Array) -> tuple[Array, Array]:
        """For each entry times `sensitivity`, the share of the squared residuals that it explains, and its weight."""
        products = self.values @ (np.column_stack([residuals.rest, residuals.basis]) * sensitivity[:, None])
        lengths = self._squares @ sensitivity**2 * (1 + 1e-11) - np.einsum("ij,ij->i", products[:, 1:], products[:, 1:])
        weights = -products[:, 0] / (abs(lengths) + 1e-300)
        return -weights * products[:, 0] / (residuals.rest @ residuals.rest + 1e-300), weights


def _winners(shares: Array, costs: Array) -> list[int]:
    ranks = 24 * np.log(np.maximum(1 - shares, 1e-12)) + 0.5 * costs
    best = np.argpartition(ranks, _WINNERS)[:_WINNERS] if len(ranks) > _WINNERS else np.arange(len(ranks))
    return [int(k) for k in best[ranks[best].argsort()] if ranks[k] < math.inf]


@functools.cache
def _exponents(columns: int) -> tuple[Array, Array]:
    """Rows of exponents and their costs, cheapest first."""
    rows = [np.zeros(columns)]
    generator = np.random.default_rng(0)
    choices = [
        (1, -1, 2, -2, 0.5, -0.5, 3, -3, 4, -4, 1.5, -1.5, 6, -6),
        (1, -1, 2, -2, 0.5, -0.5),
        (1, -1, 2, -2),
        (1, -1),
    ]
    for count in range(1, min(columns, 5) + 1):
        every = list(
            itertools.product(
                itertools.combinations(range(columns), count),
                itertools.product(choices[min(count, 4) - 1], repeat=count),
            )
        )
        for k in generator.permutation(len(every))[:2000]:
            rows.append(np.zeros(columns))
            rows[-1][list(every[k][0])] = every[k][1]
    costs = np.array([sum(1.7 + POWERS[p] for p in row.tolist() if p) for row in rows])
    return np.array(rows), costs


class Screen:
    """The dictionaries for one table. Each holds the simplest entries, and a random share of the others."""

    def __init__(self, table: Table, columns: Sequence[int], functions: Collection[str], rng: Sampler) -> None:
        self._table, self._columns, self._functions, self._rng = table, list(columns), functions, rng

    def products(self, residuals: Residuals, sensitivity: Array) -> list[tuple[Factors, float]]:
        """The best products of columns, each with the typical value that it should have."""
        exponents, dictionary = self._products
        shares, weights = dictionary.test(residuals, sensitivity)
        return [
            (
                tuple(power(c, p) for c, p in zip(self._columns, exponents[k].tolist(), strict=True) if p),
                float(weights[k]),
            )
            for k in _winners(shares, dictionary.costs)
        ]

    def functions(self, residuals: Residuals, sensitivity: Array) -> list[Factor]:
        builders, dictionary = self._simple_functions
        return [builders[k]() for k in _winners(dictionary.test(residuals, sensitivity)[0], dictionary.costs)]

    def powers(self, residuals: Residuals, sensitivity: Array) -> list[Factor]:
        """The best functions to multiply by. Testing a function's logarithm finds its exponent too."""
        bases, dictionary = self.logarithms
        shares, weights = dictionary.test(residuals, sensitivity)
        exponents = np.array([1.0, -1.0, 2.0, -2.0, 0.5, -0.5])
        nearest = exponents[abs(weights[:, None] - exponents).argmin(1)]
        shares = shares * (1 - (1 - nearest / weights) ** 2)
        return [power(bases[k](), float(nearest[k])) for k in _winners(shares, dictionary.costs) if shares[k] > 0]

    def waves(self, residuals: Residuals, sensitivity: Array) -> list[Wave]:
        """The peaks of a periodogram."""
        arguments, frequencies, dictionary = self._waves
        shares, weights = (part.reshape(2, -1) for part in dictionary.test(residuals, sensitivity))
        return [
            Wave(
                tuple(Term(t.weight * frequencies[k], t.factors) for t in arguments[k]),
                -math.atan2(weights[1, k], weights[0, k]),
            )
            for k in _winners(np.minimum(shares.sum(0), 0.5 + shares.max(0) / 2), dictionary.costs)
        ]

    @cached_property
    def _products(self) -> tuple[Array, _Dictionary]:
        table, columns = self._table, self._columns
        exponents, costs = _exponents(len(columns))
        signed = np.array([table.column_signs[c] != 1 for c in columns], bool)
        luck = np.random.default_rng(self._rng.getrandbits(32)).gumbel(size=len(costs))
        ranks = np.where((exponents[:, signed] % 1).any(1), np.inf, costs - 2 * luck)
        kept = np.argsort(ranks)[: min(_MAX_PRODUCTS, np.isfinite(ranks).sum())]
        exponents = exponents[kept]
        values = np.exp(exponents @ (table.logs[columns] - table.centres[columns, None]))
        if signed.any():
            values *= 1 - 2 * ((exponents % 2 == 1) @ (table.signs[columns] < 0).astype(float) % 2)
        return exponents, _Dictionary(values, costs[kept])

    @cached_property
    def _arguments(self) -> list[_Argument]:
        """Powers of one column, products, ratios and differences of two, and some products of three."""
        columns, rng, x = self._columns, self._rng, self._table.columns

        def monomial(cost: float, *factors: Factor) -> _Argument:
            return _Argument((Term(1.0, factors),), np.prod([x[f.base] ** f.power for f in factors], axis=0), cost)

        found = [monomial(cost, power(i, p)) for i in columns for p, cost in {1.0: 0, 2.0: 3, -1.0: 4}.items()]
        for i, j in itertools.combinations(columns, 2):
            found += [monomial(3, power(i, p), power(j, q)) for p, q in ((1.0, 1.0), (1.0, -1.0), (-1.0, 1.0))]
            found.append(_Argument((Term(1.0, (Factor(i),)), Term(-1.0, (Factor(j),))), x[i] - x[j], cost=4))
        for _ in range(min(len(columns) ** 3 // 3, 60) if len(columns) > 2 else 0):
            chosen = sorted(rng.sample(columns, 3))
            found.append(monomial(6, *(power(i, rng.choice((1.0, 1.0, 1.0, -1.0, -1.0, 0.5, -0.5))) for i in chosen)))
        return [argument for argument in found if 0 < np.ptp(argument.values) < math.inf]

    def _shuffled_cost(self, cost: float) -> float:
        """Sorting by this keeps the cheap entries and a random share of the others."""
        return cost + 2 * math.log(self._rng.expovariate(1))

    @cached_property
    def _simple_functions(self) -> tuple[list[Callable[[], Factor]], _Dictionary]:
        entries = []
        for argument in self._arguments:
            terms, peak = argument.terms, float(abs(argument.values).max())
            angles = [1.0, 0.5, 2.0, math.pi, 2 * math.pi] * (0.1 < peak < 400) + [math.pi / 180] * (20 < peak <= 720)
            logs = [1.0] if len(terms) == 1 and terms[0].factors[0].power == 1 else []
            scales = {"sin": angles, "cos": angles, "log": logs, "exp": [k / peak for k in (-10, -3, 3)]}
            for name in (name for name in scales if name in self._functions):
                for rank, scale in enumerate(scales[name]):
                    entries.append((self._shuffled_cost(argument.cost + 2 * bool(rank)), name, scale, rank, argument))
        builders: list[Callable[[], Factor]] = []
        rows, costs = [], []
        for _, name, scale, rank, (terms, values, cost) in sorted(entries, key=itemgetter(0))[:_MAX_FUNCTIONS]:
            builders.append(partial(_applied, name, scale, terms))
            rows.append(FUNCTIONS[name].value(scale * values))
            costs.append(cost + rank)
        for terms, values, _ in self._arguments:
            for exponent in (1.0, 2.0, -1.0) if len(terms) == 2 else ():
                builders.append(partial(power, Node("sum", (terms[0]._replace(mode=PIVOT), terms[1])), exponent))
                rows.append((values / abs(values).max()) ** exponent)
                costs.append(2.0)
        x = self._table.columns
        for i, j in itertools.permutations(self._columns, 2) if {"exp", "log"} <= set(self._functions) else ():
            if self._table.column_signs[i] == 1:
                builders.append(partial(_variable_power, i, j))
                rows.append(x[i] ** x[j] / np.median(x[i] ** x[j]))
                costs.append(4.0)
        for call, values, cost in self.calls:
            builders.append(partial(Factor, call))
            rows.append(values / abs(values).max())
            costs.append(cost)
        return builders, _Dictionary(np.array(rows).reshape(-1, len(self._table)), np.array(costs))

    @cached_property
    def logarithms(self) -> tuple[list[Callable[[], Node]], _Dictionary]:
        """Nodes f(offset + scale·u) for the simple arguments u, and the dictionary of their logarithms."""
        arguments = self._arguments
        values = np.reshape([argument.values for argument in arguments], (-1, len(self._table)))
        argument_costs, peaks = np.array([argument.cost for argument in arguments]), abs(values).max(1)
        every, is_sum = peaks > 0, np.array([len(argument.terms) > 1 for argument in arguments], bool)
        moderate = (peaks > 0.05) & (peaks < 400)
        radians, degrees = moderate & (peaks < 20), moderate & (peaks >= 20)
        angles = {1.0: moderate, 0.5: radians, math.pi: radians, math.pi / 180: degrees}
        # The function, scale and offset, and the arguments that they apply to.
        forms = [("sum", 1.0, 1.0, every), ("sum", -1.0, 1.0, every), ("sum", 1.0, 0.0, is_sum)]
        forms += [("log", 1.0, offset, every) for offset in (0.0, 1.0)]
        forms += [(name, 1.0, 0.0, moderate) for name in ("exp", "tanh")]
        forms += [(name, scale, 0.0, applies) for name in ("sin", "cos", "tan") for scale, applies in angles.items()]
        builders: list[Callable[[], Node]] = []
        rows, costs = [], []
        for name, scale, offset, applies in (form for form in forms if form[0] in ("sum", *self._functions)):
            chosen = np.flatnonzero(applies)
            builders += [partial(_node, name, scale, arguments[k].terms, offset) for k in chosen]
            rows.append(FUNCTIONS[name].value(offset + scale * values[chosen]))
            costs.append(argument_costs[chosen] + (abs(scale) != 1))
            # 1 ± sin and 1 ± cos, of single columns.
            for sign in (1.0, -1.0) if name in ("sin", "cos") and scale != 0.5 else ():
                chosen = np.flatnonzero(applies & (argument_costs == 0))
                builders += [partial(_one_plus, sign, name, scale, arguments[k].terms) for k in chosen]
                rows.append(1 + sign * FUNCTIONS[name].value(scale * values[chosen]))
                costs.append(np.full(len(chosen), 2 + (scale != 1)))
        for call, called, cost in self.calls:
            builders.append(partial(Node, *call))
            rows.append(called)
            costs.append(np.array([cost]))
        return builders, _Dictionary(np.log(abs(np.vstack(rows))), np.concatenate(costs))

    @cached_property
    def calls(self) -> list[tuple[Node, Array, float]]:
        """Calls of the user's operators on random simple arguments, with their values and costs."""
        operators, found = operators_in(self._functions), {}
        for operator in operators if self._arguments else ():
            drawn = [self._random_arguments(operator.arity) for _ in range(_MAX_CALLS // min(len(operators), 4))]
            values = operator.value(*(np.array([each[k].values for each in drawn]) for k in range(operator.arity)))
            for row in np.flatnonzero(np.isfinite(values).all(1) & (np.ptp(values, axis=1) > 0)):
                call = operator.of(*(argument.terms for argument in drawn[row]))
                found[call] = call, values[row], sum(argument.cost for argument in drawn[row])
        return list(found.values())

    def _random_arguments(self, count: int) -> list[_Argument]:
        """One is a simple argument, perhaps scaled and shifted. The others are numbers, or further simple arguments."""
        rng, rows = self._rng, len(self._table)

        def varying() -> _Argument:
            terms, values, cost = min(rng.choices(self._arguments, k=3), key=attrgetter("cost"))
            is_shifted = rng.chance("shifted_argument")
            scale = rng.sign() if is_shifted else -1.0 if rng.chance("negative_argument") else 1.0
            if not rng.chance("unscaled_argument"):
                scale, cost = scale * rng.log_uniform(*ARGUMENT_SIZES) * 3 / float(abs(values).max()), cost + 1
            terms, values = tuple(Term(scale * term.weight, term.factors) for term in terms), scale * values
            if is_shifted and (origin := float(values[rng.randrange(rows)])):
                return _Argument((*terms, Term(-origin)), values - origin, cost + 2)
            return _Argument(terms, values, cost)

        found = [first := varying()]
        for _ in range(count - 1):
            number = rng.size(0.5) * (abs(float(first.values[rng.randrange(rows)])) or 1.0 if rng.coin() else 3.0)
            is_number = rng.chance("constant_argument")
            found.append(_Argument((Term(number),), np.full(rows, number), 0) if is_number else varying())
        rng.shuffle(found)
        return found

    @cached_property
    def _waves(self) -> tuple[list[tuple[Term, ...]], list[float], _Dictionary]:
        arguments: list[tuple[Term, ...]] = []
        frequencies, angles, costs = [], [np.empty((0, len(self._table)))], []
        for terms, values, cost in sorted(self._arguments, key=lambda argument: self._shuffled_cost(argument.cost)):
            if len(arguments) >= _MAX_WAVES:
                break
            distinct = np.unique(values)
            step = 1.5 / (distinct[-1] - distinct[0])
            # On an even grid, a wave above the Nyquist frequency is an alias of a slower one.
            highest = int(math.pi / max(np.diff(distinct).min() * step, 1e-3))
            count = min(highest, 24 if cost else 500 // len(self._columns) ** 2 + 30)
            multiples = np.arange(1, count + 1) + self._rng.random() - 0.5
            arguments += [terms] * count
            frequencies += (step * multiples).tolist()
            angles.append(np.outer(step * multiples, values))
            costs += (cost + np.log(multiples)).tolist()
        every = np.concatenate(angles).astype(np.float32)
        return (
            arguments,
            frequencies,
            _Dictionary(np.concatenate([np.cos(every), np.sin(every)], dtype=float), np.array(costs)),
        )


def _node(function: str, scale: float, terms: tuple[Term, ...], offset: float) -> Node:
    scaled = [Term(term.weight * scale, term.factors, 0) for term in terms]
    first, *rest = [Term(offset, (), 0), *scaled] if offset else scaled
    return Node(function, (first._replace(mode=PIVOT * (function == "sum" or bool(offset))), *rest))


def _one_plus(sign: float, function: str, scale: float, terms: tuple[Term, ...]) -> Node:
    return total(ONE, Term(sign, (Factor(_node(function, scale, terms, offset=0.0)),), 0))


def _applied(function: str, scale: float, terms: tuple[Term, ...]) -> Factor:
    mode = FREE if function in ("exp", "log") else 0
    return Factor(Node(function, tuple(Term(term.weight * scale, term.factors, mode) for term in terms)))


def _variable_power(base: int, exponent: int) -> Factor:
    logarithm = Node("log", (Term(1.0, (Factor(base),)),))
    return Factor(Node("exp", (Term(1.0, (Factor(exponent), Factor(logarithm))),)))
