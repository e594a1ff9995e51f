"""The formulas that a fresh round begins with.

Most come from linear regressions, which reach at once what mutations would need many steps for.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
from scipy.linalg import blas, lapack, solve_triangular

from symnet.regression.model import (
    FREE,
    PIVOT,
    TYPICAL,
    WIDE,
    Evaluation,
    Factor,
    Factors,
    Node,
    Term,
    columns_of,
    nodes,
    power,
    product,
    shape,
    total,
)
from symnet.regression.parent import Context
from symnet.regression.table import PRECISION, Array, logarithm, mean_logarithm

# A stepwise regression has at most this many features, selects at most this many, and then keeps at most this many.
_MAX_MONOMIALS, _MAX_SELECTED, _MAX_KEPT = 300, 44, 10
# How many pairs of calls of operators are trained.
_PAIRS = 8
# The nats that a term of such a regression has to save.
_TERM_NATS = 12
# A feature of length 1 depends on others if no more than this is left of it outside their span.
_DEPENDENT = 1e-12

Bases = Sequence[int | Node]


def _odd_columns(context: Context) -> set[int]:
    """The columns whose signs, multiplied, agree or disagree best with the target's."""
    table = context.table
    signed = [column for column in context.columns if table.column_signs[column] == 0]
    subsets = np.array(list(itertools.product((0, 1), repeat=len(signed))), int)
    signs = 1 - 2 * (subsets @ (table.columns[signed] < 0) % 2)
    agreement = abs(signs @ np.sign(table.target * table.multiplier)) - subsets.sum(1)
    return set(itertools.compress(signed, subsets[agreement.argmax()]))


def power_law(context: Context) -> Node:
    """One product, with exponents from a regression of logarithms."""
    table, columns = context.table, list(context.columns)
    values = table.target / table.multiplier
    rows = np.isfinite(values) & (values != 0) & table.columns[columns].all(0)
    design = np.vstack([table.logs[columns] - table.centres[columns, None], np.ones(len(table))])[:, rows]
    exponents = np.linalg.lstsq(design.T, np.log(abs(values[rows])), rcond=1e-8)[0].clip(-8, 8).tolist()
    odd = _odd_columns(context)
    factors = [
        Factor(column, exponent, column in odd, True)
        for column, exponent in zip(columns, exponents, strict=False)
        if exponent > 0.1 or not table.has_zero[column]
    ]
    return total(Term(math.exp(mean_logarithm(logarithm(values[rows]))), tuple(factors), FREE | TYPICAL))


@functools.cache
def _degrees(columns: int, has_inverses: bool) -> Array:
    """Rows of exponents, by degree."""
    steps = np.vstack([np.eye(columns), *[-np.eye(columns)] * has_inverses])
    rows: dict[tuple[float, ...], None] = {}
    for degree in range(10):
        for chosen in itertools.combinations_with_replacement(range(len(steps)), degree):
            rows[tuple(steps[list(chosen)].sum(0).tolist())] = None
        if len(rows) > _MAX_MONOMIALS:
            break
    return np.array(list(rows))


def _stepwise(features: Array, target: Array, costs: Array, evidence: float, most: int) -> tuple[list[int], Array]:
    """Stepwise regression: forward selection by orthogonal least squares, then backward elimination.

    It selects up to `most` features, well past what is needed, since the right ones are often not the first. It then
    drops each one whose loss, evidence/2 times the rise of the squared error's logarithm, is below the price of a term.
    Gives the positions of the rows of `features` that are left, and their weights.
    """
    lengths = np.linalg.norm(features, axis=1)
    features = np.nan_to_num(features / lengths[:, None], posinf=0, neginf=0)
    rest, missed, discounts = features.copy(), target.copy(), np.exp(-costs)
    chosen: list[int] = []
    floor = PRECISION**2 * (target @ target)
    while len(chosen) < min(most, 0.7 * len(target)) and missed @ missed > floor:
        squares = np.einsum("ij,ij->i", rest, rest)
        gains = np.where(squares > 1e-16, (rest @ missed) ** 2 / squares * discounts, 0)
        if not gains.max() > 0:
            break
        chosen.append(best := int(gains.argmax()))
        direction = rest[best] / math.sqrt(squares[best])
        # In place, rest -= outer(rest @ direction, direction).
        rest = blas.dger(-1.0, direction, rest @ direction, a=rest.T, overwrite_a=True).T
        missed -= (missed @ direction) * direction
    weights = np.zeros(0)
    while chosen:
        triangle = np.asarray(np.linalg.qr(np.vstack([features[chosen], target]).T, mode="r"))[: len(chosen)]
        inverse, _ = lapack.dtrtri(triangle[:, :-1])
        weights = inverse @ triangle[:, -1]
        cost = np.sum((weights @ features[chosen] - target) ** 2) + floor
        losses = evidence / 2 * np.log1p(weights**2 / (inverse**2).sum(1) / cost)
        if len(chosen) == 1 or (len(chosen) <= _MAX_KEPT and losses.min() > _TERM_NATS):
            break
        gone = losses.argsort()[: max(1, (len(chosen) - _MAX_KEPT) // 3)]
        chosen = np.delete(chosen, gone).tolist()
    return chosen, weights / lengths[chosen]


class _Monomials:
    """Low monomials of the variables, alone and times each of `parts`. `values` are over their typical `sizes`."""

    def __init__(self, context: Context, variables: Bases, parts: Bases, degree: int, *, has_inverses: bool) -> None:
        self._bases = [*variables, *parts]
        powers = _degrees(len(variables), has_inverses)
        powers = powers[abs(powers).sum(1) <= degree][: _MAX_MONOMIALS // (1 + len(parts))]
        blocks = [np.hstack([powers, np.tile(row, (len(powers), 1))]) for row in np.eye(len(parts) + 1)[:, 1:]]
        self._exponents = exponents = np.vstack(blocks)
        found = Evaluation(total(Term(1.0, tuple(map(power, self._bases)))), context.table)
        logs = np.array([found.logs[base] for base in self._bases])
        centres = np.array([mean_logarithm(row) for row in logs])
        signs = 1 - 2 * (exponents % 2 @ np.array([found.signs[base] < 0 for base in self._bases]) % 2)
        self.values = signs * np.exp(exponents @ (logs - centres[:, None]))
        self.sizes: list[float] = np.exp(exponents @ centres).tolist()
        self.degrees = abs(exponents).sum(1)
        self.costs = self.degrees * context.rng.choice((0.1, 0.5, 1.5))

    def term(self, row: int, weight: float) -> Term:
        factors = tuple(power(base, p) for base, p in zip(self._bases, self._exponents[row].tolist(), strict=True) if p)
        return Term(weight / self.sizes[row], factors) if self.sizes[row] else Term(0.0)

    def regress(self, context: Context, blocks: Sequence[Array], target: Array, most: int) -> list[list[Term]]:
        """For each block, which is `values` times something, the terms that are chosen from it."""
        table, count = context.table, len(self.sizes)
        weighting = abs(table.derivatives(table.target / table.multiplier) / table.multiplier)
        terms: list[list[Term]] = [[] for _ in blocks]
        if np.isfinite(target * weighting).all():
            features, costs = np.vstack(blocks) * weighting, np.tile(self.costs, len(blocks))
            chosen, weights = _stepwise(features, target * weighting, costs, context.rng.uniform(20, 64), most)
            for row, weight in zip(chosen, weights.tolist(), strict=True):
                terms[row // count].append(self.term(row % count, weight))
        return terms


def _scaled(terms: Sequence[Term], weight: float, factors: Factors = ()) -> list[Term]:
    return [Term(term.weight * weight, product((*term.factors, *factors))) for term in terms]


def _polynomial_or_ratio(
    context: Context, variables: Bases, parts: Sequence[Node], scale: Factors, *, is_ratio: bool
) -> list[Node]:
    """`scale` times P or P/Q, for polynomials P and Q that are linear in `parts`.

    A ratio is a linear problem too, as target·Q = P (Levy's method; implicit SINDy does the same).
    """
    table, rng = context.table, context.rng
    degree = rng.choice((1, 1, 2, 2, 3) if parts else (2, 2, 3, 4, 9))
    monomials = _Monomials(context, variables, parts, degree, has_inverses=rng.chance("negative_powers"))
    outside = Evaluation(total(Term(1.0, scale)), table).value * table.multiplier
    # A trained part is only roughly right, and further terms would do no more than make up for that.
    is_rough = any(term.mode & FREE for part in parts for node in nodes(part) for term in node.terms)
    most = rng.choice((3, 4, 5, 6) if is_rough else (12, 24, _MAX_SELECTED))
    if not is_ratio:
        (above,) = monomials.regress(context, [monomials.values * outside], table.target, most)
        return [total(*_scaled(above, 1, scale))] if above else []
    # One low term of Q gets a weight of 1, and goes to the other side of the equation.
    pivot = rng.choice(np.flatnonzero(monomials.degrees <= rng.choice((0, 0, 1, 2, 2))).tolist())
    moved = -monomials.values * table.target
    target, moved[pivot] = -moved[pivot], 0
    above, rest = monomials.regress(context, [monomials.values * outside, moved], target, most)
    size = monomials.sizes[pivot]
    below = total(Term(1.0, monomials.term(pivot, 1).factors, PIVOT), *_scaled(rest, size))
    return [total(*_scaled(above, size, (*scale, power(below, -1.0))))] if above else []


def _beside_whole_powers(
    context: Context, law: Node, parts: Sequence[Node] = (), divisors: Sequence[Node] = ()
) -> list[Node]:
    """A polynomial or a ratio, with most of the columns whose exponents in `law` are nearly whole outside it."""
    rng = context.rng
    whole = [f for f in law.terms[0].factors if abs(f.power - round(f.power)) < 0.1 and rng.chance("column_outside")]
    inside = [column for column in context.columns if all(f.base != column for f in whole)]
    scale = tuple(power(f.base, float(round(f.power))) for f in whole if round(f.power))
    if divisors and rng.chance("divide_by_part"):
        scale += (power(rng.choice(divisors), -1.0),)
    is_ratio = rng.chance("ratio_of_parts" if parts else "ratio_of_polynomials")
    return _polynomial_or_ratio(context, inside, parts, scale, is_ratio=is_ratio) if inside else []


def polynomial(context: Context, law: Node) -> list[Node]:
    """A sparse polynomial in all the columns."""
    return _polynomial_or_ratio(context, context.columns, (), (), is_ratio=False)


def laurent_polynomial(context: Context, law: Node) -> list[Node]:
    """A sparse sum of products and ratios of up to three columns."""
    table, monomials = context.table, _Monomials(context, context.columns, (), degree=3, has_inverses=True)
    (terms,) = monomials.regress(context, [monomials.values * table.multiplier], table.target, most=25)
    return [total(*terms)] if terms else []


def rational(context: Context, law: Node) -> list[Node]:
    """A sparse polynomial or a ratio of two, times whole powers of the other columns."""
    return _beside_whole_powers(context, law)


def with_simple_functions(context: Context, law: Node) -> list[Node]:
    """The same, with the logarithms of the columns, or their sines and cosines, as further features."""
    parts = []
    family = context.rng.choice((("log",), ("log",), ("sin", "cos")))
    for column, name in itertools.product(context.columns, family):
        values, term = context.table.columns[column], Term(1.0, (Factor(column),), 0)
        if (name == "log" and values.min() > 0) or (name != "log" and 0.3 < abs(values).max() < 30):
            parts.append(Node(name, (term,)))
        if name == "log" and 0.3 < values.max() < 1:
            parts.append(Node(name, (Term(1.0, (), 0), term._replace(weight=-1.0))))
    parts = [part for part in parts if part.function in context.functions]
    return _beside_whole_powers(context, law, parts, context.parts.nodes or parts) if parts else []


def with_known_parts(context: Context, law: Node) -> list[Node]:
    """The same, with one or two nodes of good formulas as further features."""
    rng, known = context.rng, context.parts.nodes
    if not known:
        return []
    # A bracket adds little to a polynomial.
    drawn = rng.choices(known, [1 if node.function == "sum" else 5 for node in known], k=rng.choice((1, 1, 2)))
    return _beside_whole_powers(context, law, list({shape(node): node for node in drawn}.values()), known)


def trigonometric(context: Context, law: Node) -> list[Node]:
    """A polynomial or a ratio in the sine and cosine of one column, and in the other columns."""
    rng, table = context.rng, context.table
    angles = [column for column in context.columns if 1 < abs(table.columns[column]).max() < 7]
    if not (angles and {"sin", "cos"} <= set(context.functions)):
        return []
    waves = [columns_of(node) for node in context.parts.nodes if node.function in ("sin", "cos", "tan")]
    (angle,) = rng.choices(angles, [1 + waves.count({column}) for column in angles])
    variables: list[int | Node] = [Node(name, (Term(1.0, (Factor(angle),), 0),)) for name in ("cos", "sin")]
    variables += [column for column in context.columns if column != angle]
    return _polynomial_or_ratio(context, variables, (), (), is_ratio=rng.chance("ratio_of_polynomials"))


def quadratic_root(context: Context, law: Node) -> list[Node]:
    """Both roots of y² = P·y + Q, which is linear in the polynomials P and Q."""
    table, rng = context.table, context.rng
    monomials = _Monomials(context, context.columns, (), degree=rng.choice((2, 3)), has_inverses=False)
    values = table.target / table.multiplier
    blocks = [monomials.values * table.multiplier * factor for factor in (1, 1 / values)]
    linear, constant = monomials.regress(context, blocks, table.target, _MAX_SELECTED)
    if not (linear and constant) or len(linear) + len(constant) > 6:
        return []
    shared = total(*linear)
    root = power(total(Term(1.0, (power(shared, 2.0),), PIVOT), *_scaled(constant, 4)), 0.5)
    return [total(Term(0.5, (power(shared),)), Term(sign / 2, (root,))) for sign in (1, -1)]


def sum_of_calls(context: Context, law: Node) -> list[Node]:
    """The pairs of calls of the user's operators that fit best, beside a constant and perhaps the columns.

    Every pair is tried, since the best single call is a compromise between the two, and no step towards either.
    """
    table = context.table
    if not (calls := context.screen.calls):
        return []
    plain: list[Factors] = [(), *((Factor(column),) for column in context.columns if context.rng.coin())]
    weighting = abs(table.derivatives(table.target / table.multiplier))
    known = np.array([Evaluation(total(Term(1.0, factors)), table).value for factors in plain]) * weighting
    features, target = (
        np.array([values for _, values, _ in calls]) * weighting,
        table.target / table.multiplier * weighting,
    )
    if not (np.isfinite(known).all() and np.isfinite(target).all()):
        return []
    basis = np.linalg.qr(known.T)[0]
    rest, missed = (values - values @ basis @ basis.T for values in (features, target))
    rest = np.nan_to_num(rest / np.linalg.norm(rest, axis=1, keepdims=True), posinf=0, neginf=0)
    overlaps, single = rest @ rest.T, rest @ missed / np.linalg.norm(missed)
    shares = single[:, None] ** 2 + (single - overlaps * single[:, None]) ** 2 / (1 + 1e-6 - overlaps**2)
    costs = np.array([cost for _, _, cost in calls])
    # The arguments are not trained yet, so a close fit says little, and a simple pair is preferred.
    ranks = 2 * np.log(np.maximum(1 - shares, 1e-12)) + costs + costs[:, None]
    nets = []
    for _ in range(_PAIRS):
        pair = [int(k) for k in np.unravel_index(ranks.argmin(), ranks.shape)]
        # The next pair should be another idea.
        first, second = abs(overlaps[pair]) > 0.99
        ranks[np.ix_(first, second)] = ranks[np.ix_(second, first)] = np.inf
        if np.isfinite(design := np.vstack([known, features[pair]])).all():
            weights = np.linalg.lstsq(design.T, target, rcond=None)[0].tolist()
            nets.append(total(*map(Term, weights, [*plain, *((Factor(calls[k][0]),) for k in pair)])))
    return nets


def product_of_functions(context: Context, law: Node) -> list[Node]:
    """Powers of columns and of simple functions, whose logarithms add up to the target's."""
    table = context.table
    target = np.log(abs(table.target / table.multiplier))
    bases, dictionary = context.screen.logarithms
    if not (bases and np.isfinite(target).all()):
        return []
    plain = np.vstack([np.ones(len(table)), table.logs[[c for c in context.columns if not table.has_zero[c]]]])
    basis = np.linalg.qr(plain.T)[0]
    features, target = (values - values @ basis @ basis.T for values in (dictionary.values, target))
    # What is all but a power of the columns would only fit rounding error.
    features[np.linalg.norm(features, axis=1) < 1e-8] = 0
    most = context.rng.choice((2, 4, 8, 20))
    chosen, weights = _stepwise(features, target, 0.1 * dictionary.costs, evidence=30, most=most)
    exponents = [round(2 * weight) / 2 for weight in weights.tolist()]
    factors = tuple(power(bases[k](), p) for k, p in zip(chosen, exponents, strict=True) if 0 < abs(p) <= 4)
    return [total(Term(law.terms[0].weight, factors, FREE | TYPICAL | WIDE))] if 0 < len(factors) <= 4 else []


# Each takes the round's context and its power law. How many of each a round fits is in settings.py.
REGRESSIONS = {
    each.__name__: each
    for each in (
        *(polynomial, laurent_polynomial, rational, trigonometric),
        *(with_simple_functions, with_known_parts, quadratic_root, product_of_functions, sum_of_calls),
    )
}


def exact_ratio(context: Context, angle: int | None) -> Node | None:
    """P/Q, if the target is exactly a ratio of polynomials in the columns, and in the sine and cosine of an `angle`.

    The monomials and their products with the target are put in order of degree. The first that is a linear combination
    of those before it gives the relation target·Q = P of least degree, as in the Buchberger-Möller algorithm.
    """
    table = context.table
    variables: list[int | Node] = [column for column in context.columns if column != angle]
    waves = [] if angle is None else [Node(name, (Term(1.0, (Factor(angle),), 0),)) for name in ("cos", "sin")]
    # The sine's square is a polynomial in the cosine.
    monomials = _Monomials(context, variables + waves[:1], waves[1:], degree=9, has_inverses=False)
    order = np.argsort(monomials.degrees, kind="stable")[: int(0.4 * len(table))]
    size = math.exp(mean_logarithm(logarithm(table.target)))
    pairs = np.stack([monomials.values[order], monomials.values[order] * table.target / size], axis=1)
    features = pairs.reshape(-1, len(table)) / abs(pairs).max((0, 1))
    lengths = np.linalg.norm(features, axis=1)
    if not (np.isfinite(lengths) & (lengths > 0)).all():
        return None
    triangle = np.asarray(np.linalg.qr((features / lengths[:, None]).T, mode="r"))
    if not (last := int((abs(triangle.diagonal()) < _DEPENDENT).argmax())):
        return None
    weights = np.append(solve_triangular(triangle[:last, :last], triangle[:last, last]), -1)
    kept = np.flatnonzero(abs(weights) > math.sqrt(_DEPENDENT) * abs(weights).max())
    above, below = (
        [monomials.term(order[k // 2], weights[k] / lengths[k]) for k in kept if k % 2 == j] for j in (0, 1)
    )
    if not (above and below) or len(kept) > 2 * _MAX_KEPT:
        return None
    (top, numerator), (bottom, denominator) = map(_monic, (above, below))
    return total(Term(-size * top / bottom, (power(numerator), power(denominator, -1.0))))


def _monic(terms: Sequence[Term]) -> tuple[float, Node]:
    """The first term's weight, and the sum divided by it."""
    first, *rest = terms
    return float(first.weight), total(Term(1.0, first.factors, PIVOT), *_scaled(rest, 1 / first.weight))


def fresh_starts(context: Context, kind: str) -> list[tuple[str, Node]]:
    """The first formulas of a round, each with the name of its source. A sweep begins with "power_laws"."""
    rng, law = context.rng, power_law(context)
    size = law.terms[0].weight
    if kind == "regressions":
        names = [name for name, count in rng.settings.regressions.items() for _ in range(int(count))]
        return [("power_law", law), *((name, net) for name in names for net in REGRESSIONS[name](context, law))]
    if kind == "power_laws":
        seconds = [Term(sign * size / 2, (), FREE | TYPICAL | wide) for sign in (1, -1) for wide in (0, WIDE)]
        nets = [total(*law.terms, second) for second in seconds] if rng.chance("two_power_laws") else [law]
    elif kind == "linear":
        linear = [Term(size / 3, (Factor(column),), FREE | TYPICAL) for column in context.columns]
        nets = [total(Term(size, (), FREE | TYPICAL), *linear)]
    else:

        def random_term() -> Term:
            factors = tuple(power(c, rng.choice((1.0, 1.0, -1.0))) for c in context.columns if rng.coin())
            return Term(size * rng.sign(), factors, FREE | TYPICAL | WIDE)

        nets = [total(*(random_term() for _ in range(rng.choice((2, 2, 3))))) for _ in range(8)]
    return [(kind, net) for net in nets]
