"""The distributions of `sympy.stats`, in forms whose integrals and sums keep their digits at any magnitude."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sympy
from sympy import Piecewise, S, exp, log, loggamma, oo, pi, sqrt
from sympy.codegen.cfunctions import log1p

from ..ir.graph import Node
from .importer import Importer, Scope, Steps, handles, import_numbers

_HIGHEST_PLAIN_POWER = 16
_LONGEST_DIRECT_SUM = 64
_LARGEST_MEAN = 10**10
# Here the density of a standard normal underflows.
NORMAL_REACH = 39


class Variable(NamedTuple):
    """What is averaged over. `kind` is `normal` (the standard one), `integral`, `sum` or `list`."""

    kind: str
    # For a list: a Tuple of (value, probability).
    density: Any
    low: Any = -oo
    high: Any = oo

    @property
    def is_continuous(self) -> bool:
        return self.kind in ("normal", "integral")


class Law(NamedTuple):
    """A random variable is `value`, an expression in `variable`, wherever its parameters are `valid`."""

    value: Any
    variable: Variable
    valid: Any = sympy.true


def standard_normal(z: Any) -> Variable:
    return Variable("normal", exp(-(z**2) / 2) / sqrt(2 * pi))


class PoissonMass(sympy.Function):  # type: ignore[misc]
    """The operator `poisson`."""


@handles(PoissonMass)
def _import(importer: Importer, expr: Any, scope: Scope) -> Steps[Node]:
    return importer.graph.call("poisson", *(yield from import_numbers(expr.args, scope, expr)))


def _poisson(k: Any, mean: Any) -> Any:
    return PoissonMass(k, mean, mean - k)


def _binomial(k: Any, others: Any, p: Any) -> Any:
    n = k + others
    return _poisson(k, n * p) * _poisson(others, n * (1 - p)) / _poisson(n, n)


def _logarithm(factor: Any) -> Any:
    """That of a factor which may leave the floats' range, and None for any other."""
    base, power = factor.as_base_exp()
    if base is S.Exp1:
        return power
    if isinstance(base, sympy.beta | sympy.binomial | sympy.factorial | sympy.gamma):
        parts = (part.as_base_exp() for part in sympy.Mul.make_args(base.rewrite(sympy.gamma)))
        return power * sympy.Add(*(n * (loggamma(*g.args) if isinstance(g, sympy.gamma) else log(g)) for g, n in parts))
    if isinstance(base, sympy.Mul) and not power.is_Integer:
        return power * sympy.Add(*(_logarithm(part) or log(part) for part in base.args))
    return None if power.is_number and abs(power) < _HIGHEST_PLAIN_POWER else power * log(base)


def _in_logarithms(density: Any) -> Any:
    logarithms = {factor: _logarithm(factor) for factor in sympy.Mul.make_args(density)}
    exponent = sympy.Add(*(value for value in logarithms.values() if value is not None))
    plain = sympy.Mul(*(factor for factor, value in logarithms.items() if value is None))
    return plain * exp(exponent, evaluate=False) if exponent != 0 else plain


def _between(a: Any, b: Any, *inside: Any) -> tuple[Any, ...]:
    return a, b - a, *((value - a) / (b - a) for value in inside)


# By the distribution's name, from its arguments: its location, its scale, and the arguments of its standard form.
_STANDARD: dict[str, Callable[..., tuple[Any, ...]]] = {
    **dict.fromkeys(
        ("Normal", "Cauchy", "Laplace", "Logistic", "Moyal", "Levy", "RaisedCosine"), lambda m, s: (m, s, 0, 1)
    ),
    **dict.fromkeys(("Uniform", "Arcsin", "QuadraticU"), lambda a, b: _between(a, b, a, b)),
    **dict.fromkeys(("Rayleigh", "Maxwell", "WignerSemicircle"), lambda s: (0, s, 1)),
    **dict.fromkeys(("Gamma", "GammaInverse", "Lomax"), lambda k, s: (0, s, k, 1)),
    **dict.fromkeys(("Weibull", "Pareto", "LogLogistic"), lambda s, k: (0, s, 1, k)),
    **dict.fromkeys(("Dagum", "Benini"), lambda a, b, s: (0, s, a, b, 1)),
    "Davis": lambda s, n, m: (m, s, 1, n, 0),
    "ExGaussian": lambda m, s, rate: (m, s, 0, 1, rate * s),
    "Exponential": lambda rate: (0, 1 / rate, 1),
    "ExponentialPower": lambda m, s, k: (m, s, 0, 1, k),
    "Frechet": lambda k, s, m: (m, s, k, 1, 0),
    "Gumbel": lambda s, m, is_minimum: (m, s, 1, 0, is_minimum),
    "PowerFunction": lambda k, a, b: (a, b - a, k, 0, 1),
    "Trapezoidal": lambda a, b, c, d: _between(a, d, a, b, c, d),
    "Triangular": lambda a, b, c: _between(a, b, a, b, c),
}
# Functions of another distribution with the same arguments.
_TRANSFORMED = {
    "LogNormal": ("Normal", exp),
    "LogCauchy": ("Cauchy", exp),
    "LogitNormal": ("Normal", lambda x: 1 / (1 + exp(-x))),
}
# Densities whose powers cancel for large shapes.
_DENSITIES: dict[str, Callable[..., Any]] = {
    "Gamma": lambda x, k, _: _poisson(k - 1, x),
    "ChiSquared": lambda x, k: _poisson(k / 2 - 1, x / 2) / 2,
    "Beta": lambda x, a, b: (
        _poisson(a - 1, (a + b) * x) * _poisson(b - 1, (a + b) * (1 - x)) * (a + b) / _poisson(a + b - 1, a + b)
    ),
    "StudentT": lambda x, n: (
        exp(-(n + 1) / 2 * log1p(x**2 / n), evaluate=False)
        / sqrt(2 * pi)
        * _poisson(n / 2 - 1, n / 2)
        / _poisson((n - 1) / 2, n / 2)
    ),
}
# What the arguments of a standard form must satisfy, where that is not to be positive.
_VALID: dict[str, Callable[..., Any]] = {
    "Triangular": lambda a, b, c: (c >= 0) & (c <= 1),
    "Trapezoidal": lambda a, b, c, d: (b >= 0) & (c >= b) & (c <= 1),
    "VonMises": lambda mu, k: k >= 0,
    **dict.fromkeys(("Geometric", "Logarithmic", "FlorySchulz"), lambda p: (p > 0) & (p <= 1)),
    "Zeta": lambda s: s > 1,
    **dict.fromkeys(("ContinuousHandmade", "DiscreteHandmade"), lambda *_: sympy.true),
}


def _is_count(*values: Any) -> Any:
    return sympy.And(*((n >= 0) & sympy.Eq(n, sympy.floor(n)) for n in values))


def _is_probability(p: Any) -> Any:
    return (p >= 0) & (p <= 1)


def _counted(name: str, args: Sequence[Any], k: Any) -> tuple[Any, Any, Any, Any, Any] | None:
    """For the usual counts: the probability of k, the least and greatest k, the mean, and the arguments' validity."""
    if name == "Poisson":
        return _poisson(k, args[0]), 0, oo, args[0], args[0] >= 0
    if name == "Binomial":
        n, p = args[:2]
        is_short = n.is_Integer and n <= _LONGEST_DIRECT_SUM
        mass = sympy.binomial(n, k) * p**k * (1 - p) ** (n - k) if is_short else _binomial(k, n - k, p)
        return mass, 0, n, n * p, _is_count(n) & _is_probability(p)
    if name == "Hypergeometric":
        total, marked, n = args
        mass = _binomial(k, marked - k, n / total) * _binomial(n - k, total - marked - n + k, n / total)
        ends = sympy.Max(0, n + marked - total), sympy.Min(n, marked)
        valid = _is_count(total, marked, n, total - marked, total - n)
        return mass / _binomial(n, total - n, n / total), *ends, n * marked / total, valid
    return None


def _around_mean(k: Any, mass: Any, low: Any, high: Any, mean: Any) -> tuple[Any, Variable]:
    """Summed outwards from the mean, a peak is found however far out it lies."""
    if mean is None or ((high - low).is_Integer and high - low <= _LONGEST_DIRECT_SUM):
        return k, Variable("sum", mass, low, high)
    count = k + sympy.floor(mean)
    inside = (count >= low) & (sympy.true if high is oo else count <= high)
    # A wider one could not be summed, which is best found out at once.
    mass = mass.xreplace({k: count}) * Piecewise((1, abs(mean) <= _LARGEST_MEAN), (sympy.nan, True))
    return count, Variable("sum", Piecewise((mass, inside), (0, True)))


def _finite(name: str, distribution: Any, k: Any) -> Law:
    args = distribution.args
    if name == "Die":
        return Law(k, Variable("sum", 1 / args[0], 1, args[0]), _is_count(args[0] - 1))
    if name == "BetaBinomial":
        valid = _is_count(args[0]) & (args[1] > 0) & (args[2] > 0)
        return Law(k, Variable("sum", _in_logarithms(distribution.pmf(k)), 0, args[0]), valid)
    if name == "IdealSoliton":
        mass = Piecewise((1 / args[0], sympy.Eq(k, 1)), (1 / (k * (k - 1)), True))
        return Law(k, Variable("sum", mass, 1, args[0]), _is_count(args[0] - 1))
    if name == "Bernoulli":
        pairs = [(args[1], args[0]), (args[2], 1 - args[0])]
    elif name == "DiscreteUniform":
        pairs = [(value, S.One / len(args)) for value in args]
    else:
        pairs = [(value, S(p(value)) if isinstance(p, sympy.Lambda) else p) for value, p in distribution.dict.items()]
    return Law(k, Variable("list", sympy.Tuple(*pairs)), sympy.And(*(S(p) >= 0 for _, p in pairs)))


def _valid(name: str, args: Sequence[Any]) -> Any:
    if name in _VALID:
        return _VALID[name](*args)
    return sympy.And(*(arg > 0 for arg in args if isinstance(arg, sympy.Expr) and not arg.is_number))


def _discrete(name: str, distribution: Any, k: Any, *, centre: bool) -> Law:
    args, support = distribution.args, distribution.set
    if isinstance(support, sympy.FiniteSet):
        return Law(k, Variable("list", sympy.Tuple(*((value, distribution.pdf(value)) for value in support))))
    if not isinstance(support, sympy.Range) and support not in (S.Naturals, S.Naturals0, S.Integers):
        raise ValueError(support)
    if name == "NegativeBinomial":
        # SymPy's releases differ in which outcome p is the probability of.
        r, p = args[0], sympy.simplify(distribution.pdf(S.One) / distribution.pdf(S.Zero) / args[0])
        mass = _binomial(k, r, p) * r / (k + r)
        return Law(
            *_around_mean(k, mass, S.Zero, oo, r * p / (1 - p) if centre else None), (r > 0) & (p >= 0) & (p < 1)
        )
    if name == "Skellam":
        return Law(
            *_around_mean(k, _in_logarithms(distribution.pdf(k)), -oo, oo, args[0] - args[1] if centre else None),
            _valid(name, args),
        )
    if (step := abs(getattr(support, "step", 1))) != 1:
        value = support.inf + step * k
        return Law(value, Variable("sum", distribution.pdf(value), 0, (support.sup - support.inf) / step))
    return Law(k, Variable("sum", distribution.pdf(k), support.inf, support.sup), _valid(name, args))


def _continuous(name: str, distribution: Any, z: Any, *, standardise: bool) -> Law:
    if name in _TRANSFORMED and standardise:
        import sympy.stats.crv_types as kinds

        base, transform = _TRANSFORMED[name]
        law = _continuous(base, getattr(kinds, f"{base}Distribution")(*distribution.args), z, standardise=True)
        return law._replace(value=transform(law.value))
    location, scale, *args = map(
        S, _STANDARD[name](*distribution.args) if name in _STANDARD else (0, 1, *distribution.args)
    )
    standard = type(distribution)(*args)
    # SymPy gives this one the range from 0 to infinity.
    support = sympy.Interval(0, 1) if name == "Kumaraswamy" else standard.set
    if not isinstance(support, sympy.Interval):
        raise ValueError(support)
    density = _DENSITIES[name](z, *args) if name in _DENSITIES else standard.pdf(z)
    density = density if name in _DENSITIES or name == "ContinuousHandmade" else _in_logarithms(density)
    valid = (scale >= 0) & (args[1] > 0 if name in _TRANSFORMED else _valid(name, args))
    if not standardise:
        # A formula such as floor(X) would have jumps without end.
        limits = map(S, (-NORMAL_REACH, NORMAL_REACH) if name == "Normal" else (support.start, support.end))
        ends = (end if end.is_infinite else location + scale * end for end in limits)
        return Law(z, Variable("integral", density.xreplace({z: (z - location) / scale}) / scale, *ends), valid)
    variable = standard_normal(z) if name == "Normal" else Variable("integral", density, support.start, support.end)
    return Law(location + scale * z, variable, valid)


def _is_a(distribution: Any, kind: str) -> bool:
    return any(cls.__name__ == f"Single{kind}Distribution" for cls in type(distribution).__mro__)


def is_continuous(distribution: Any) -> bool:
    return _is_a(distribution, "Continuous")


def summands(distribution: Any) -> list[tuple[int, Any]]:
    """The independent distributions, each with a factor, whose sum this is. Most are their own only term."""
    if type(distribution).__name__ == "HermiteDistribution":
        # Its own formula for the probability of k has k/2 terms.
        from sympy.stats.drv_types import PoissonDistribution

        return [(factor, PoissonDistribution(mean)) for factor, mean in enumerate(distribution.args, 1)]
    return [(1, distribution)]


def law_of(distribution: Any, label: str, *, standardise: bool) -> tuple[sympy.Dummy, Law] | None:
    """A new symbol and the law in it; None for a distribution of anything but one number.

    To `standardise` moves a location and a scale out of the density, into the value. For a count, that is its mean.
    """
    name = type(distribution).__name__.replace("Distribution", "")
    z, k = sympy.Dummy(label, real=True), sympy.Dummy(label, integer=True)
    if counted := _counted(name, distribution.args, k):
        mass, low, high, mean, valid = map(S, counted)
        count, variable = _around_mean(k, mass, low, high, mean if standardise else None)
        if name == "Binomial":
            n, _, success, failure = distribution.args
            count = count * success + (n - count) * failure
        return k, Law(count, variable, valid)
    if is_continuous(distribution):
        return z, _continuous(name or "Continuous", distribution, z, standardise=standardise)
    if _is_a(distribution, "Discrete"):
        return k, _discrete(name, distribution, k, centre=standardise)
    if _is_a(distribution, "Finite"):
        symbol = k if name in ("Die", "BetaBinomial", "IdealSoliton") else z
        return symbol, _finite(name, distribution, symbol)
    return None
