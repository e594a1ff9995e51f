"""The new parts that mutations bring in: products of columns, and templates such as 1 - exp(-u) around a product u.

A template is a small piece that many laws share. Its numbers and the exponents in u are trained afterwards.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from symnet.regression.model import (
    FREE,
    ONE,
    PIVOT,
    WIDE,
    Factor,
    Factors,
    Node,
    Term,
    is_call,
    power,
    product,
    raised,
    total,
)
from symnet.regression.operators import ARGUMENT_SIZES, Operator, arguments_of
from symnet.regression.parent import Parent, Site, simplest_power

# Exponents to draw from. One that is listed twice is drawn twice as often.
_BRACKET_POWERS = (1.0, 1.0, 1.0, -1.0, -1.0, -1.0, -1.0, 0.5, -0.5, 2.0, -2.0)
_COLUMN_POWERS = (1.0, 1.0, 1.0, 1.0, -1.0, -1.0, -1.0, 2.0, -2.0, 0.5)
PRODUCT_POWERS = (1.0, 1.0, 1.0, 1.0, -1.0, -1.0, -1.0, 0.5, 2.0)
_OPERATOR_POWERS = (1.0, 1.0, 1.0, 1.0, 1.0, 1.0, -1.0, 2.0)
_MAX_EXP_ARGUMENT = 20
_CALLS_IN_A_SWEEP = 16


def new_product(parent: Parent, site: Site) -> tuple[Factors, float]:
    """A product that may belong at the site, and its typical size relative to what is there."""
    rng = parent.rng
    size = rng.sign() * rng.size()
    if parent.parts.products and rng.chance(parent.crossover):
        return raised(rng.choice(parent.parts.products), rng.choice((*PRODUCT_POWERS, -0.5, -2.0))), size
    source = rng.draw(rng.settings.products)
    if source == "screened_product":
        factors, weight = parent.random_winner(parent.screen.products, site) or ((), 0.0)
        if factors:
            return factors, weight if rng.coin() and 1e-6 < abs(weight) < 3 else math.copysign(size, weight)
    if source == "own_product" and (
        factors := simplest_power(rng.choice((site, rng.choice(parent.sites))).term.factors)
    ):
        return raised(factors, rng.choice(PRODUCT_POWERS)), size
    count = min(len(parent.columns), rng.choice((1, 1, 1, 2, 2, 3)))
    return product(power(column, rng.choice(_COLUMN_POWERS)) for column in rng.sample(parent.columns, count)), size


def bracket(parent: Parent, node: Node, powers: tuple[float, ...] = _BRACKET_POWERS) -> Factor:
    """The node to one of the powers, which may be trained afterwards."""
    return power(node, parent.rng.choice(powers))._replace(free=parent.rng.chance("train_bracket_exponent"))


def log_typical(parent: Parent, factors: Factors) -> float:
    return sum(f.power * parent.table.centres[f.base] for f in factors if isinstance(f.base, int))


def _largest_size(parent: Parent, factors: Factors, limit: float) -> float:
    """The typical value of the product at which its largest value reaches the limit."""
    if not factors or any(isinstance(factor.base, Node) for factor in factors):
        return limit / 4
    logs = [f.power * (parent.table.logs[f.base] - parent.table.centres[f.base]) for f in factors]
    return limit * math.exp(-sum(logs[1:], logs[0]).max())


def _one_minus(factor: Factor) -> Node:
    """1 - f. The first training leaves both weights alone, since the zero of the bracket is what counts."""
    return total(ONE, Term(-1.0, (factor,), PIVOT))


def _one_plus(parent: Parent, weight: float, factor: Factor) -> Node:
    return total(ONE, parent.new_term(weight, (factor,), wide=False))


@dataclass(frozen=True)
class Template:
    """A power of f(v), 1 - f(v) or 1 + k·f(v), where v is sign·u or, with `plus_one`, 1 + sign·u.

    The power is one of `powers`. The product u starts with no value above `limit`.
    """

    function: str
    sign: float = 1.0
    plus_one: bool = False
    outer: Literal["f", "1 - f", "1 + k*f"] = "f"
    powers: tuple[float, ...] = (1.0,)
    limit: float = math.inf

    def __call__(self, parent: Parent, factors: Factors, size: float) -> Factor:
        rng, term = parent.rng, self._argument(parent, factors, size)
        node = Node(self.function, (ONE, term) if self.plus_one else (term,))
        if self.function == "sum" and self.outer == "f":
            return bracket(parent, node, self.powers)
        exponent = rng.choice(self.powers)
        if self.function == "sum":
            return Factor(_one_minus(power(node, exponent)))
        if self.outer == "1 - f":
            return power(_one_minus(Factor(node)), exponent)
        if self.outer == "1 + k*f":
            # A denominator starts with no zero.
            return power(_one_plus(parent, rng.size() * (rng.sign() if exponent > 0 else 1), Factor(node)), exponent)
        if self.function != "exp" and rng.chance("one_plus_function"):
            return Factor(_one_plus(parent, rng.sign() * rng.size(), power(node, exponent)))
        return power(node, exponent)

    def _argument(self, parent: Parent, factors: Factors, size: float) -> Term:
        rng = parent.rng
        if self.function == "log" and not self.plus_one:
            return Term(1.0, factors) if rng.coin() else parent.new_term(rng.lognormvariate(1, 3), factors)
        if abs(log_typical(parent, factors)) < 4 and rng.chance("unit_weight"):
            return Term(self.sign, factors)
        if self.limit < math.inf:
            largest = _largest_size(parent, factors, self.limit * rng.uniform(0.5, 0.98))
            # A function with a short range is told from its neighbours only if u fills that range.
            size = min(size, largest) if self.limit > math.pi else largest
        return parent.new_term(self.sign * size, factors)


def _two_rates(parent: Parent, factors: Factors, size: float) -> Factor:
    """exp(-a·u) - exp(-b·u), or a trained mixture of the two."""
    rng = parent.rng
    rates = (0.6 * size, rng.uniform(2, 5) * size)
    slow, fast = (Factor(Node("exp", (parent.new_term(-rate, factors, wide=False),))) for rate in rates)
    second = Term(-1.0, (fast,), PIVOT) if rng.coin() else Term(rng.sign(), (fast,))
    return Factor(total(Term(1.0, (slow,), PIVOT), second))


def _quotient(parent: Parent, above: Node, below: Term) -> Factor:
    """A ratio of two brackets is one template, since neither bracket alone would bring the formula closer."""
    exponent = parent.rng.choice((1.0, 1.0, 1.0, 0.5))
    return Factor(total(Term(1.0, (power(above, exponent), power(total(ONE, below), -exponent)), PIVOT)))


def _ratio_of_exponentials(parent: Parent, factors: Factors, size: float) -> Factor:
    decay = Factor(Node("exp", (parent.new_term(-size, factors),)))
    below = Term(parent.rng.choice((-0.5, 1.0, 5.0)), (decay,), parent.rng.choice((FREE, FREE | WIDE)))
    return _quotient(parent, _one_minus(decay), below)


def _ratio_of_lines(parent: Parent, factors: Factors, size: float) -> Factor:
    rng = parent.rng
    if rng.coin():
        first, second = rng.sample((-_largest_size(parent, factors, limit=0.8), size, 4 * size), 2)
    else:
        # Both brackets change sign before the data begin.
        second = -1.3 / _largest_size(parent, raised(factors, -1), limit=1)
        first = second * rng.uniform(1, 2)
    return _quotient(parent, total(ONE, parent.new_term(first, factors)), parent.new_term(second, factors))


# Each takes the parent, the product u and its typical size. The weights are in settings.py.
TEMPLATES: dict[str, Callable[[Parent, Factors, float], Factor]] = {
    "1 + u": Template("sum", plus_one=True, powers=_BRACKET_POWERS),
    "1 - u, positive": Template("sum", sign=-1, plus_one=True, powers=_BRACKET_POWERS, limit=1),
    "1 - u": Template("sum", sign=-1, plus_one=True, powers=(1.0, 1.0, 2.0)),
    "1 - (1 + u)^p": Template("sum", plus_one=True, outer="1 - f", powers=(0.5, -0.5, -1.0)),
    "exp(u)": Template("exp", limit=_MAX_EXP_ARGUMENT),
    "exp(-u)": Template("exp", sign=-1, limit=_MAX_EXP_ARGUMENT),
    "1 - exp(-u)": Template("exp", sign=-1, outer="1 - f", powers=(1.0, 1.0, 1.0, -1.0, -1.0, 2.0)),
    "1 - exp(u)": Template("exp", outer="1 - f", powers=(1.0, -1.0), limit=_MAX_EXP_ARGUMENT),
    "1 + k*exp(-u)": Template("exp", sign=-1, outer="1 + k*f", powers=(1.0, -1.0, -1.0)),
    "1 + k*exp(u)": Template("exp", outer="1 + k*f", powers=(1.0, -1.0, -1.0), limit=_MAX_EXP_ARGUMENT),
    "log(u)": Template("log", powers=(1.0, 1.0, 1.0, -1.0, -1.0, -2.0)),
    "log(1 + u)": Template("log", plus_one=True, powers=(1.0, 1.0, -1.0)),
    "1 + k*log(u)": Template("log", outer="1 + k*f", powers=(1.0, -1.0)),
    "log(1 - u)": Template("log", sign=-1, plus_one=True, limit=1),
    "tanh(u)": Template("tanh", powers=(1.0, 1.0, 1.0, 0.5, -1.0)),
    "atan(u)": Template("atan"),
    "erf(u)": Template("erf"),
    "1 + k*erf(u)": Template("erf", outer="1 + k*f"),
    "cosh(u)": Template("cosh", powers=(1.0, -1.0), limit=10),
    "asin(u)": Template("asin", limit=1),
    "tan(u)": Template("tan", powers=(1.0, 1.0, -1.0), limit=1.5),
    "sin(u)": Template("sin", powers=(1.0, 1.0, 2.0, 2.0, -1.0), limit=3),
    "cos(u)": Template("cos", powers=(1.0, 1.0, 2.0, -1.0, -2.0), limit=1.5),
    "exp(-a*u) - exp(-b*u)": _two_rates,
    "(1 - exp(-u))/(1 + k*exp(-u))": _ratio_of_exponentials,
    "(1 + a*u)/(1 + b*u)": _ratio_of_lines,
}


def operator_template(parent: Parent, operator: Operator, factors: Factors) -> Factor:
    """A call with the product in one argument. Each other one is a number, another product, or one that a call has."""
    rng = parent.rng
    is_shifted = rng.chance("shifted_argument")
    sign = rng.sign() if is_shifted else -1.0 if rng.chance("negative_argument") else 1.0
    if rng.chance("unscaled_argument"):
        size, own = math.exp(log_typical(parent, factors)), [Term(sign, factors)]
    else:
        size = rng.log_uniform(*ARGUMENT_SIZES)
        own = [parent.new_term(sign * size, factors)]
    if is_shifted:
        own.append(Term(-sign * size * rng.size()))
    known = [argument.terms for node in parent.nodes if is_call(node) for argument in arguments_of(node)]

    def other() -> Sequence[Term]:
        if known and rng.chance("shared_argument"):
            return rng.choice(known)
        typical = rng.size() * (size if rng.coin() else 2)
        if rng.chance("constant_argument"):
            return [Term(typical)]
        column = (Factor(rng.choice(parent.columns)),)
        return [Term(1.0, column) if rng.coin() else parent.new_term(typical, column)]

    position = rng.randrange(operator.arity)
    call = operator.of(*(own if k == position else other() for k in range(operator.arity)))
    return power(call, rng.choice(_OPERATOR_POWERS))


def random_template(parent: Parent, factors: Factors, size: float | None = None) -> Factor:
    """A template around the product, whose typical value starts at about `size`."""
    rng = parent.rng
    if parent.operators and rng.chance("own_operator"):
        return _maybe_one_plus(parent, operator_template(parent, rng.choice(parent.operators), factors))
    return TEMPLATES[rng.draw(rng.settings.templates)](parent, factors, size or rng.size())


def every_template(parent: Parent, factors: Factors) -> list[tuple[str, Factor]]:
    """Each template around the product, by name: once for each of its powers, or twice if it has no list of them."""
    found = []
    for name, weight in parent.rng.settings.templates.items():
        variants = [template := TEMPLATES[name]] * 2
        if isinstance(template, Template):
            variants = [replace(template, powers=(exponent,)) for exponent in dict.fromkeys(template.powers)]
        found += [(name, variant(parent, factors, parent.rng.size(spread=0.8))) for variant in variants if weight]
    for operator in parent.operators * -(-_CALLS_IN_A_SWEEP // max(len(parent.operators), 1)):
        found.append(("own_operator", operator_template(parent, operator, factors)))
    return found


def maybe_over_argument(parent: Parent, factor: Factor) -> Factors:
    """The factor f(u)^p, or at times (f(u)/u)^p, which changes nothing where u is small if f(0) is 0."""
    node = factor.base
    if isinstance(node, int) or node.function in ("exp", "cos", "cosh", "acos"):
        return (factor,)
    last = arguments_of(node)[0].terms[0] if is_call(node) else node.terms[-1]
    if node.function == "sum":
        if last.mode or len(last.factors) != 1 or isinstance(inner := last.factors[0].base, int) or is_call(inner):
            return (factor,)
        last = inner.terms[-1]
    return (factor, *raised(last.factors, -factor.power)) if parent.rng.chance("divide_by_argument") else (factor,)


def _maybe_one_plus(parent: Parent, factor: Factor) -> Factor:
    """The function f, or at times (1 + k·f)^p."""
    rng = parent.rng
    if not rng.chance("one_plus_function"):
        return factor
    return bracket(parent, total(ONE, parent.new_term(rng.sign() * rng.uniform(0.1, 0.5), (factor,))))


def template(parent: Parent, site: Site) -> Factor:
    """A template around a new product."""
    factors, size = new_product(parent, site)
    return random_template(parent, factors, abs(size))


def screened_function(parent: Parent, site: Site) -> Factor | None:
    """A simple function that the score test ranks highly."""
    found = parent.random_winner(parent.screen.functions, site)
    return found and _maybe_one_plus(parent, found)


def screened_power(parent: Parent, site: Site) -> Factor | None:
    """A power of a simple function that the score test ranks highly."""
    return parent.random_winner(parent.screen.powers, Site(site.node, site.position or 0))


def wave(parent: Parent, site: Site) -> Factor | None:
    """A sine or cosine at a peak of the residuals' periodogram."""
    if not (found := parent.random_winner(parent.screen.waves, site)):
        return None
    form = parent.rng.choice(("plain", "plain", "squared", "with phase"))
    if form == "squared":
        halved = tuple(Term(term.weight / 2, term.factors) for term in found.terms)
        return power(Node(parent.rng.choice(("sin", "sin", "cos")), halved), 2.0)
    if form == "with phase":
        return _maybe_one_plus(parent, Factor(Node("cos", (*found.terms, Term(found.phase)))))
    return _maybe_one_plus(parent, Factor(Node("cos" if abs(math.tan(found.phase)) < 1 else "sin", found.terms)))


def reused_node(parent: Parent, site: Site) -> Factor | None:
    """A node that this formula or another good one has."""
    rng, own = parent.rng, parent.nodes[: parent.nodes.index(site.node)]
    if not (known := own if own and rng.coin() else parent.parts.nodes):
        return None
    node = rng.choice(known)
    return bracket(parent, node) if node.function == "sum" else _maybe_one_plus(parent, power(node, rng.sign()))


FACTORS = {source.__name__: source for source in (template, screened_function, screened_power, wave, reused_node)}


def new_factor(parent: Parent, site: Site) -> Factor | None:
    return FACTORS[parent.rng.draw(parent.rng.settings.factors)](parent, site)
