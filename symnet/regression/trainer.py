"""Training: what the search asks of a trainer, and the trainer in NumPy. native_trainer.py is the same in C."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from symnet.regression.constants import POWERS, WEIGHTS
from symnet.regression.description_length import ABSOLUTE_VALUE, REAL, REAL_POWER, TERM, column_cost
from symnet.regression.model import (
    FREE,
    LOOSE,
    PIVOT,
    TYPICAL,
    WIDE,
    Evaluation,
    Factor,
    Factors,
    FixedFunction,
    Node,
    Numbers,
    Parameter,
    Term,
    nodes,
    total,
)
from symnet.regression.table import Array, Table, logarithm, mean_logarithm
from symnet.statistics.levenberg_marquardt import levenberg_marquardt

# Levenberg-Marquardt steps for every candidate, and for those on the shortlist.
SHORT_STEPS, LONG_STEPS = 12, 40
MOST_NODES, MOST_TERMS, MOST_FACTORS, MOST_PARAMETERS = 12, 32, 160, 64


class Candidate(NamedTuple):
    """A network to train. The modes are added to those of its inner and its outermost terms, other than pivots."""

    net: Node
    inner_mode: int = 0
    root_mode: int = 0


class Trained(NamedTuple):
    """`cost` is the sum of squared residuals."""

    net: Node
    cost: float


def trained_term(weight: float, factors: Factors, mode: int) -> Term:
    """A weight that was fixed to a simple number comes back with rounding error, which this removes."""
    if not mode & FREE and abs(weight) not in WEIGHTS:
        weight = next((math.copysign(w, weight) for w in WEIGHTS if abs(abs(weight) - w) < 1e-12), weight)
    return Term(weight, factors, mode)


# Takes the costs and the numbers of parameters after a short training, and gives the positions worth finishing.
Shortlist = Callable[[list[float], list[float]], list[int]]


class Trainer(Protocol):
    """Trains on one table. Wide terms learn an exponent for each of `open_columns`, and for their own of one sign."""

    def __init__(self, table: Table, open_columns: Sequence[int] = ()) -> None: ...

    def train(
        self,
        candidates: Sequence[Candidate],
        evidence: float,
        shortlist: Shortlist | None = None,
        *,
        tolerance: float = 1e-10,
    ) -> list[Trained]:
        """Train, and then fix each number to a simple one if the nats saved outweigh `evidence` times the rise of the
        error's logarithm. With no evidence, nothing is rounded, and training stops when a step would remove less than
        `tolerance` of the cost. Candidates that are not finite are left out.
        """
        ...


# A node's position, a term's, and a factor's or else None for the term's weight.
Place = tuple[int, int, int | None]


class NetworkFit:
    """A network with its trained numbers as a vector: exponents, and weights relative to where they started."""

    def __init__(self, net: Node, table: Table) -> None:
        self._table, self._nodes = table, nodes(net)
        found = Evaluation(net, table)
        bases = {factor.base for node in self._nodes for term in node.terms for factor in term.factors}
        self._centres = {base: mean_logarithm(found.log(base)) for base in bases}
        self.numbers: dict[Place, float] = {}
        for n, node in enumerate(self._nodes):
            for t, term in enumerate(node.terms):
                self.numbers |= {(n, t, None): 1.0} if term.mode & FREE else {}
                self.numbers |= {(n, t, f): factor.power for f, factor in enumerate(term.factors) if factor.free}
        self.free = list(self.numbers)
        self.cost, self.variances = math.inf, np.zeros(0)

    def built(self, numbers: dict[Place, float]) -> list[Node]:
        made: dict[int | Node, Node] = {}
        for n, node in enumerate(self._nodes):
            terms = []
            for t, (weight, old, mode) in enumerate(node.terms):
                factors = []
                for f, (base, start, odd, _) in enumerate(old):
                    power = numbers.get((n, t, f), start)
                    # Centring keeps a change of an exponent from changing the term's typical size.
                    weight *= float(np.exp((start - power) * self._centres[base])) if mode & FREE else 1
                    factors.append(Factor(made.get(base, base), power, odd, (n, t, f) in self.free))
                mode = mode & PIVOT | FREE * ((n, t, None) in self.free)
                terms.append(Term(weight * numbers.get((n, t, None), 1.0), tuple(factors), mode))
            made[node] = Node(node.function, tuple(terms))
        return list(made.values())

    def residuals(self, found: Evaluation) -> Array:
        """What is minimised. A subclass may combine rows linearly, here and in `mixed`."""
        return found.residuals

    def mixed(self, slopes: Array) -> Array:
        """The Jacobian of `residuals`, from that of the table's rows."""
        return slopes

    def slopes(self, x: Array, built: list[Node], found: Evaluation) -> Array:
        """The derivatives of the rows' residuals by the free numbers, whose values `x` gave `built` and `found`."""
        slopes = np.empty((len(found.table), len(self.free)))
        for k, (n, t, f) in enumerate(self.free):
            slope = found.adjoints[built[n]] * found.terms[built[n]][t]
            if f is None:
                slopes[:, k] = slope / x[k]
            else:
                old = self._nodes[n].terms[t]
                centre = self._centres[old.factors[f].base] * (old.mode & FREE)
                slopes[:, k] = slope * (found.log(built[n].terms[t].factors[f].base) - centre)
        return slopes

    def descend(self, steps: int, tolerance: float) -> None:
        built: list[Node] = []
        found: Evaluation

        def residuals(x: Array, _: Array) -> Array:
            nonlocal built, found
            built = self.built(self.numbers | dict(zip(self.free, x[0].tolist(), strict=True)))
            found = Evaluation(built[-1], self._table)
            return self.residuals(found)[None]

        def jacobian(x: Array, _: Array) -> Array:
            return self.mixed(self.slopes(x[0], built, found))[None]

        start, enough = [[self.numbers[place] for place in self.free]], 1e-7 * self._table.floor
        solution = levenberg_marquardt(residuals, jacobian, start, max_steps=steps, tolerance=tolerance, enough=enough)
        self.numbers = self.numbers | dict(zip(self.free, solution.x[0].tolist(), strict=True))
        normal = solution.normal[0]
        self.cost = float(solution.cost[0]) if np.isfinite([solution.cost[0], normal.sum()]).all() else math.inf
        if self.cost < math.inf:
            self.variances = np.linalg.inv(normal + np.diag(1e-12 * normal.diagonal() + 1e-100)).diagonal()

    def roundings(self, place: Place, found: Evaluation, built: list[Node]) -> list[tuple[float, float]]:
        """The simple values near a trained number, each with the nats that it saves."""
        n, t, f = place
        term, x = built[n].terms[t], self.numbers[place]
        if f is None:
            near = [w for w in WEIGHTS if abs(abs(term.weight) - w) < 0.3 * w and not any(f.free for f in term.factors)]
            may_go = sum(other.weight != 0 for other in built[n].terms) > 1
            return [(x * w / abs(term.weight), REAL - WEIGHTS[w]) for w in near] + [(0.0, REAL + TERM)] * may_go
        base, _, odd, _ = term.factors[f]
        is_mixed = np.ptp(found.signs[base]) > 0
        mention = REAL if isinstance(base, Node) else column_cost(len(self._table.columns))
        return [
            (p, REAL_POWER - cost + mention * (p == 0) + ABSOLUTE_VALUE * (is_mixed and p % 2 == odd))
            for p, cost in POWERS.items()
            if abs(p - x) < 0.6 + 0.3 * abs(x)
        ]

    def round(self, evidence: float) -> None:
        floor = self._table.floor
        refused: set[Place] = set()
        while len(refused) < 4:
            built = self.built(self.numbers)
            found, options = Evaluation(built[-1], self._table), []
            for place, variance in zip(self.free, self.variances.tolist(), strict=True):
                for value, saving in () if place in refused else self.roundings(place, found, built):
                    move = abs(value - self.numbers[place])
                    loss = evidence / 2 * math.log1p(move * move / (abs(variance) * (self.cost + floor) + 1e-300))
                    if loss < saving:
                        options.append((loss - saving + 8 * min(move, 1.5), saving, value, place))
            if not options:
                return
            _, saving, value, place = min(options, key=lambda option: option[0])
            before = self.numbers, self.free, self.cost, self.variances
            self.numbers, self.free = self.numbers | {place: value}, [other for other in self.free if other != place]
            self.descend(8, 0.2 / evidence)
            if not evidence / 2 * math.log((self.cost + floor) / (before[2] + floor)) < saving:
                self.numbers, self.free, self.cost, self.variances = before
                refused.add(place)

    def trained(self) -> Trained:
        found = Evaluation(self.built(self.numbers)[-1], self._table)
        signed: dict[int | Node, Node] = {}
        for node, values in found.values.items():
            terms = [
                trained_term(weight, tuple(f._replace(base=signed.get(f.base, f.base)) for f in factors), mode)
                for weight, factors, mode in node.terms
            ]
            signed[node] = Node(node.function, tuple(terms), 1 if values.min() >= 0 else -1 if values.max() <= 0 else 0)
        return Trained(signed[found.root], self.cost)


class NumPyTrainer:
    """See `Trainer`."""

    def __init__(self, table: Table, open_columns: Sequence[int] = ()) -> None:
        self._table, self._open = table, open_columns

    def _is_open(self, column: int) -> bool:
        return column in self._open or self._table.column_signs[column] != 0

    def _prepared(self, node: Node, mode: int, inner_mode: int) -> Node:
        """The network with its modes spelt out: in weights, and in the factors that are free."""
        terms = []
        for weight, old, own in node.terms:
            own |= 0 if own & PIVOT else mode
            factors = [
                Factor(base, power, odd, free or bool(own & LOOSE or (own & WIDE and self._is_open(base))))
                if isinstance(base, int)
                else Factor(
                    self._prepared(base, inner_mode, inner_mode),
                    power,
                    odd,
                    free or bool(own & LOOSE and base.function != "exp"),
                )
                for base, power, odd, free in old
            ]
            factors += [Factor(c, 0.0, False, True) for c in self._open if own & WIDE and all(f.base != c for f in old)]
            if own & TYPICAL:
                values = Evaluation(total(Term(1.0, tuple(factors))), self._table).value
                weight *= float(np.exp(-mean_logarithm(logarithm(values)))) * (1 if np.sign(values).sum() >= 0 else -1)
            terms.append(Term(weight, tuple(factors), own))
        return Node(node.function, tuple(terms))

    def _started(self, candidate: Candidate) -> NetworkFit:
        net = self._prepared(candidate.net, candidate.root_mode, candidate.inner_mode)
        # A relative error cannot be descended through a change of sign, so both signs are tried.
        for k, term in enumerate(net.terms):
            if term.mode & TYPICAL:
                flipped = total(*net.terms[:k], term._replace(weight=-term.weight), *net.terms[k + 1 :])
                net = min(net, flipped, key=lambda each: np.linalg.norm(Evaluation(each, self._table).residuals))
        return NetworkFit(net, self._table)

    def train(
        self,
        candidates: Sequence[Candidate],
        evidence: float,
        shortlist: Shortlist | None = None,
        *,
        tolerance: float = 1e-10,
    ) -> list[Trained]:
        fits = [self._started(candidate) for candidate in candidates]
        if shortlist:
            for fit in fits:
                fit.descend(SHORT_STEPS, 3e-3)
            fits = [fits[k] for k in shortlist([fit.cost for fit in fits], [len(fit.free) for fit in fits])]
        for fit in fits:
            fit.descend(LONG_STEPS, 0.01 / evidence if evidence else tolerance)
            if evidence and fit.cost < math.inf:
                fit.round(evidence)
        return [fit.trained() for fit in fits if fit.cost < math.inf]


class _Start(float):
    """A parameter's starting value, which marks the parameter's place in the network that is trained."""

    parameter: Parameter


class _Folding:
    """Partial evaluation: keeps the nodes between the trained parameters and the root, and makes the rest columns."""

    def __init__(self, known: Evaluation, columns: dict[tuple[Term, ...], int], starts: Numbers) -> None:
        self._known, self._columns, self._starts = known, columns, starts
        self._done: dict[Node, Node | None] = {}

    def _number(self, number: float) -> float:
        if number not in self._starts:
            return float(self._known.numbers.get(number, number))
        start = _Start(self._starts[number])
        start.parameter = number  # type: ignore[assignment]
        return start

    def _column(self, *terms: Term) -> Factor:
        return Factor(self._columns.setdefault(terms, len(self._columns)))

    def _term(self, term: Term) -> Term | None:
        trained, fixed = [], []
        for factor in term.factors:
            base = self.node(factor.base) if isinstance(factor.base, Node) else None
            if base is None and factor.power not in self._starts:
                fixed.append(factor)
                continue
            power = self._number(factor.power)
            odd, free = factor.odd if factor.free else power % 2 == 1, type(power) is _Start
            if power or odd or free:
                trained.append(Factor(base or self._column(Term(1.0, (Factor(factor.base),))).base, power, odd, free))
        if len(fixed) == len(term.factors) and term.weight not in self._starts:
            return None
        if fixed:
            trained.append(self._column(Term(1.0, tuple(fixed))))
        return Term(self._number(term.weight), tuple(trained), FREE if term.weight in self._starts else 0)

    def node(self, node: Node) -> Node | None:
        """None if nothing in it is trained."""
        if node not in self._done:
            pairs = [(term, self._term(term)) for term in node.terms]
            if not any(new for _, new in pairs):
                terms = []
            elif isinstance(node.function, FixedFunction):
                terms = [new or Term(1.0, (self._column(old),), 0) for old, new in pairs]
            else:
                terms, fixed = [new for _, new in pairs if new], [old for old, new in pairs if not new]
                terms += [Term(1.0, (self._column(*fixed),), 0)] if fixed else []
            self._done[node] = Node(node.function, tuple(terms)) if terms else None
        return self._done[node]

    def fits_in_c(self) -> bool:
        kept = [node for node in self._done.values() if node]
        return len(kept) <= MOST_NODES and sum(len(node.terms) for node in kept) <= MOST_TERMS


def _read_parameters(before: Node, after: Node, numbers: Numbers) -> Numbers:
    for old, new in zip(before.terms, after.terms, strict=True):
        if type(old.weight) is _Start:
            numbers[old.weight.parameter] = new.weight
        for first, second in zip(old.factors, new.factors, strict=True):
            if type(first.power) is _Start:
                numbers[first.power.parameter] = second.power
            if isinstance(first.base, Node) and isinstance(second.base, Node):
                _read_parameters(first.base, second.base, numbers)
    return numbers


def train_parameters(
    trainer: type[Trainer], jobs: Sequence[tuple[Node, Numbers]], known: Evaluation, tolerance: float = 1e-10
) -> list[tuple[Numbers, float]]:
    """Train only the given parameters of each network, from the given values, and leave its form as it is.

    `known` has the table, and the values of any other parameters. A network may be of any size, since only the nodes
    above a trained parameter are trained. Each result is the new values and the sum of squared residuals.
    """
    columns: dict[tuple[Term, ...], int] = {}
    foldings = [_Folding(known, columns, starts) for _, starts in jobs]
    nets = [folding.node(net) for folding, (net, _) in zip(foldings, jobs, strict=True)]
    values = np.empty((len(columns), len(known.table)))
    for terms, index in columns.items():
        values[index] = sum(known.product(term.factors, term.weight) for term in terms)
    table = replace(known.table, columns=values, column_signs=tuple((values >= 0).all(1).astype(int).tolist()))
    usual, results = trainer(table), []
    for net, folding, (_, starts) in zip(nets, foldings, jobs, strict=True):
        able = usual if folding.fits_in_c() else NumPyTrainer(table)
        if net and (trained := able.train([Candidate(net)], 0, tolerance=tolerance)):
            results.append((_read_parameters(net, trained[0].net, dict(starts)), trained[0].cost))
        else:
            results.append((starts, math.inf))
    return results
