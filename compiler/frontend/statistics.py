"""`Expectation`, `Probability` and the moments of `sympy.stats`. Inside them, a random variable is no input."""

from typing import Any

import sympy
from sympy.core.relational import Relational

from ..ir.graph import Node
from .averaging import Averager
from .distributions import Law, is_continuous, law_of, standard_normal, summands
from .importer import SYMPY_FAILURES, Importer, Scope, Steps, Value, as_number, grid, handles, import_numbers, is_whole
from .refusals import refusal

# How many arguments each has before its condition.
_ARITIES = {"Expectation": 1, "Probability": 1, "Variance": 1, "Covariance": 2, "CentralMoment": 2, "Moment": 3}
_RANDOM = ("RandomSymbol", "JointRandomSymbol", "RandomIndexedSymbol", "RandomMatrixSymbol")
_RARE = sympy.Rational(1, 10**15)
_STEPPED = (sympy.floor, sympy.ceiling, sympy.frac, sympy.Mod, sympy.sin, sympy.cos, sympy.tan)


def is_statistic(expr: Any) -> bool:
    """Whether this is an `Expectation` or one of its kin. It goes by name, which saves importing `sympy.stats`."""
    return any(cls.__name__ in _ARITIES and cls.__module__.startswith("sympy.stats") for cls in type(expr).__mro__)


def _is_variable(expr: Any) -> bool:
    return type(expr.base if isinstance(expr, sympy.Indexed) else expr).__name__ in _RANDOM


def _variables_in(expr: Any) -> list[Any]:
    """Each use of a random variable, but for those that an inner expectation averages over."""
    if _is_variable(expr):
        return [expr]
    return [] if is_statistic(expr) else [found for arg in expr.args for found in _variables_in(arg)]


def _has_plain_jumps(expr: Any, variable: Any) -> bool:
    """Whether the quadrature can solve for the places where `expr` jumps, as it must if they move with a parameter."""
    levels = [part.lhs - part.rhs for part in expr.atoms(Relational) if isinstance(part.lhs, sympy.Expr)]
    levels += [part.args[0] for part in expr.atoms(sympy.Heaviside, sympy.sign)]
    levels += expr.atoms(*_STEPPED[:4])
    for level in (level for level in levels if level.has(variable)):
        plain = level.xreplace({variable: (x := sympy.Dummy())})
        is_single = plain.count(x) == 1 and not any(part.has(x) for part in plain.atoms(*_STEPPED))
        if not (is_single or (plain.is_polynomial(x) and sympy.degree(plain, x) <= 2)):
            return False
    return True


class _Reader:
    """Rewrites the arguments of one expectation in the averager's variables, and in symbols for all else."""

    def __init__(self, importer: Importer, expr: Any, scope: Scope) -> None:
        self._floats, self._expr, self._scope = importer.floats, expr, scope
        self.averager, self.valid = Averager(), sympy.true
        self.symbols: dict[Node, Any] = {}
        self.values: dict[Any, Any] = {}

    def read(self, expr: Any, *, is_real: bool = False) -> Steps[Any]:
        """A part that is not random is imported here, once, however often the algebra then repeats it."""
        if _is_variable(expr):
            if expr not in self.values:
                yield from (self._joint(expr) if isinstance(expr, sympy.Indexed) else self._single(expr))
            return self.values[expr]
        if not (variables := _variables_in(expr)):
            if (
                not isinstance(expr, sympy.Expr)
                or expr.is_Rational
                or expr.is_Matrix
                or expr.is_infinite
                or expr is sympy.I
            ):
                return expr
            node = as_number((yield expr, self._scope), self._expr)
            if is_whole(node):
                return sympy.Integer(node.attr)
            return self.symbols.setdefault(node, sympy.Dummy(real=is_real or expr.is_real or None))
        if getattr(expr, "bound_symbols", None) or isinstance(expr, sympy.Derivative):
            for variable in variables:
                yield from self.read(variable)
            return expr.xreplace(self.values)
        args = []
        for arg in expr.args:
            is_exponent = expr.is_Pow and arg is expr.exp and arg.is_Float
            args.append(sympy.Rational(str(arg)) if is_exponent else (yield from self.read(arg, is_real=is_real)))
        return expr.func(*args)

    def distribution(self, variable: Any) -> Steps[Any]:
        space: Any = getattr(variable, "pspace", None)
        if type(variable).__name__ != "RandomSymbol" or not hasattr(space, "distribution"):
            raise self.unknown(variable)
        distribution = space.distribution
        distribution = distribution.args[0] if type(distribution).__name__ == "CompoundDistribution" else distribution
        args = []
        for position, arg in enumerate(distribution.args):
            if isinstance(arg, sympy.Lambda | sympy.Dict | sympy.Set):
                # The Floats of a density or a table are not for training: it would no longer add up to 1.
                args.append(arg.xreplace({number: sympy.Rational(str(number)) for number in arg.atoms(sympy.Float)}))
            else:
                args.append((yield from self._parameter(arg, variable, position)))
        return type(distribution)(*args)

    def _parameter(self, value: Any, variable: Any, position: int) -> Steps[Any]:
        """A Float is trained as one number, however many expectations use its variable."""
        if self._floats and value.is_Float:
            return self.symbols.setdefault(self._floats.candidate(value, (variable, position)), sympy.Dummy(real=True))
        return (yield from self.read(value, is_real=True))

    def unknown(self, variable: Any) -> Exception:
        return refusal(
            self._expr,
            f"{variable} is neither one number with a distribution, nor a multivariate normal's entry. Call .doit()",
        )

    def _single(self, variable: Any) -> Steps[None]:
        averager, total = self.averager, sympy.S.Zero
        for factor, distribution in summands((yield from self.distribution(variable))):
            if is_continuous(distribution):
                standardise = _has_plain_jumps(self._expr, variable)
            else:
                # Rounding a random mean would put jumps into the outer integrand.
                standardise = not averager.is_random(sympy.Tuple(*distribution.args))
            symbol, law = self._law(variable, distribution, standardise=standardise)
            averager.variables[symbol], total, valid = law.variable, total + factor * law.value, sympy.S(law.valid)
            if averager.is_random(valid):
                # A parameter that is random itself may be out of range, but only by a chance that is below rounding.
                valid = averager.named(averager.mean(sympy.S.One, ~valid)) < _RARE
            self.valid &= valid
        self.values[variable] = total

    def _law(self, variable: Any, distribution: Any, *, standardise: bool) -> tuple[Any, Law]:
        try:
            found = law_of(distribution, str(variable), standardise=standardise)
        except SYMPY_FAILURES as error:
            remedy = f"The {type(distribution).__name__} of {variable} has no plain density on one range. Call .doit()"
            raise refusal(self._expr, remedy) from error
        if found is None:
            raise self.unknown(variable)
        return found

    def _joint(self, entry: Any) -> Steps[None]:
        distribution: Any = getattr(entry.base.pspace, "distribution", None)
        if type(distribution).__name__ != "MultivariateNormalDistribution" or not entry.indices[0].is_Integer:
            raise self.unknown(entry)
        means, covariance = (matrix.as_explicit() for matrix in distribution.args)
        named, normals, rows = self.averager.named, [], []
        for i, mean in enumerate(means):
            # Cholesky's factor, a row at a time.
            row: list[Any] = []
            rows.append(row)
            for j in range(i + 1):
                given = yield from self._parameter(covariance[i, j], entry.base, (i + 1) * len(means) + j)
                rest = given - sum(a * b for a, b in zip(row, rows[j], strict=False))
                self.valid &= rest >= 0 if i == j and not self.averager.is_random(rest) else sympy.true
                row.append(named(sympy.sqrt(rest) if i == j else rest / rows[j][j]))
            normals.append(z := sympy.Dummy(str(entry.base), real=True))
            centre = yield from self._parameter(mean, entry.base, i)
            self.averager.variables[z] = standard_normal(z)
            self.values[entry.base[i]] = centre + sum(a * b for a, b in zip(row, normals, strict=True))

    def observe(self, condition: Any) -> Steps[tuple[Any, Any]]:
        """What is left of `condition` once each `Eq(X, value)` on a continuous X is applied, and their likelihood."""
        rest, observed, likelihood = [], [], sympy.S.One
        for part in sympy.And.make_args(condition):
            variable, value = (
                sorted(part.args, key=_is_variable, reverse=True) if isinstance(part, sympy.Eq) else (part, part)
            )
            if _is_variable(variable) and not _variables_in(value) and not isinstance(variable, sympy.Indexed):
                distribution = getattr(variable.pspace, "distribution", None)
                if is_continuous(distribution) or getattr(variable.pspace, "is_Continuous", False):
                    self.values[variable] = yield from self.read(value, is_real=True)
                    observed.append(variable)
                    continue
            rest.append(part)
        for variable in observed:
            if _variables_in(variable.pspace.distribution):
                distribution = yield from self.distribution(variable)
                x, (_, (_, density, low, high), _) = self._law(variable, distribution, standardise=False)
                inside = sympy.Piecewise((density, (x >= low) & (x <= high)), (0, True))
                likelihood *= inside.xreplace({x: self.values[variable]})
        return sympy.And(*rest), likelihood


def _statistic(averager: Averager, kind: str, args: list[Any], condition: Any) -> Any:
    if kind == "Probability":
        return averager.mean(averager.likelihood, args[0] & condition) / averager.mean(averager.likelihood, condition)
    if kind in ("Variance", "Covariance"):
        return averager.covariance(args[0], args[-1], condition)
    if kind == "CentralMoment":
        return averager.central_moment(args[0], args[1], condition)
    return averager.expectation(
        averager.collected((args[0] - args[2]) ** args[1]) if kind == "Moment" else args[0], condition
    )


@handles("ExpectationMatrix", "VarianceMatrix", "CrossCovarianceMatrix")
def _entrywise(importer: Importer, expr: Any, scope: Scope) -> Steps[Value]:
    from sympy.stats import Covariance, Expectation

    given = [arg.as_explicit() for arg in expr.args if arg.is_Matrix]
    condition = expr.args[len(given) :]
    if isinstance(expr, Expectation):
        parts = [Expectation(entry, *condition) for entry in given[0]]
    else:
        parts = [Covariance(a, b, *condition) for a in given[0] for b in given[-1]]
    return grid((yield from import_numbers(parts, scope, expr)), tuple(map(int, expr.shape)))


@handles(*_ARITIES)
def _average(importer: Importer, expr: Any, scope: Scope) -> Steps[Value]:
    kind = next(cls.__name__ for cls in type(expr).__mro__ if cls.__name__ in _ARITIES)
    reader, args = _Reader(importer, expr, scope), []
    averager = reader.averager
    written, averager.likelihood = yield from reader.observe(sympy.And(*expr.args[_ARITIES[kind] :]))
    for arg in (*expr.args[: _ARITIES[kind]], written):
        args.append((yield from reader.read(arg)))
    for position in range(len(parts := list(sympy.And.make_args(args.pop())))):
        if isinstance(part := parts[position], sympy.Eq) and (solved := averager.observe(part.lhs - part.rhs)):
            parts[position] = sympy.true
            args, parts = ([each.xreplace(solved) for each in group] for group in (args, parts))
    *args, condition = map(averager.collected, (*args, sympy.And(*parts)))
    if condition is sympy.false:
        raise refusal(expr, "Its condition never holds")
    result = sympy.Piecewise((_statistic(averager, kind, args, condition), reader.valid), (sympy.nan, True))
    bindings: dict[Any, Value] = {symbol: node for node, symbol in reader.symbols.items()}
    for value, symbol in averager.definitions.items():
        bindings[symbol] = yield value, scope.binding(bindings)
    return as_number((yield result, scope.binding(bindings)), expr)
