"""Networks to and from SymPy expressions."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import sympy
import torch
from sympy.core.function import Application, AppliedUndef

from symnet.api import compile
from symnet.errors import SymnetError, UnsupportedError
from symnet.regression.constants import WEIGHTS, nearby_exponents, recognised
from symnet.regression.model import (
    DEFAULT_FUNCTIONS,
    FREE,
    FUNCTIONS,
    ONE,
    PIVOT,
    Exact,
    Factor,
    FixedFunction,
    Node,
    Term,
    nodes,
    product,
    raised,
    substituted,
    total,
)
from symnet.regression.operators import Operator, operator_of
from symnet.regression.simplify import simplify
from symnet.regression.table import Array

_NAMES = {FUNCTIONS[name].symbolic: name for name in (*DEFAULT_FUNCTIONS, "abs")}


def from_expression(
    expr: sympy.Expr, columns: list[sympy.Expr], *, exact: bool = False, operators: Mapping[str, Operator] | None = None
) -> Node:
    """A formula as a network over `columns`, which are expressions such as symbols.

    By default the network is a start for the search: its floats are trained, thresholds become ramps and steps, and a
    part that the search cannot train raises `UnsupportedError`. With `exact`, it keeps all that was written: numbers
    are `Exact`, other functions are fixed functions, and what is no function of numbers (an integral, a solver) is
    appended to `columns`. The formula may call `operators` by name, and the functions in their definitions.
    """
    return total(*_Importer(columns, exact, operators or {}).terms(expr))


class _Importer:
    def __init__(self, columns: list[sympy.Expr], exact: bool, operators: Mapping[str, Operator]) -> None:
        self._columns, self._exact, self._operators = columns, exact, operators

    def terms(self, expr: Any) -> tuple[Term, ...]:
        return tuple(map(self._term, [expr] if expr.is_number or expr in self._columns else sympy.Add.make_args(expr)))

    def _term(self, expr: Any) -> Term:
        parts = [expr] if expr in self._columns else sympy.Mul.make_args(expr)
        numbers, others = sympy.sift(parts, lambda part: bool(part.is_number), binary=True)
        weight, factors = Exact(sympy.Mul(*numbers)), tuple(map(self._factor, others))
        if self._exact:
            return Term(weight, factors, 0)
        return Term(float(weight), product(factors), 0 if abs(weight) in WEIGHTS else FREE)

    def _factor(self, expr: Any) -> Factor:
        has_exponent = expr.is_Pow and expr.exp.is_number and expr not in self._columns
        base, power = (expr.base, Exact(expr.exp)) if has_exponent else (expr, Exact(1))
        if self._exact:
            return Factor(self._base(base), power, power % 2 == 1)
        if base.func is sympy.sign and not has_exponent:
            return Factor(self._base(base.args[0]), 0.0, odd=True)
        return Factor(self._base(base), float(power), power % 2 == 1, bool(power.expr.is_Float and power % 1))

    def _base(self, expr: Any) -> int | Node:
        if expr in self._columns:
            return self._columns.index(expr)
        if expr.is_Add or expr.is_Mul or (expr.is_Pow and expr.exp.is_number):
            return total(*self.terms(expr))
        if expr.func in _NAMES:
            return Node(_NAMES[expr.func], self.terms(expr.args[0]))
        if expr.is_Pow and not expr.base.is_negative:
            # a^b is exp(b·log(a)).
            first, *others = self.terms(expr.exp)
            exponent = Term(1.0, (Factor(total(first, *others)),), 0) if others else first
            logarithm = Factor(Node("log", self.terms(expr.base)))
            return Node("exp", (exponent._replace(factors=(logarithm, *exponent.factors)),))
        if not self._exact:
            return self._call(expr) or self._threshold(expr)
        if isinstance(expr, Application | sympy.Pow):
            # What cannot be compiled for arbitrary arguments stays whole.
            with contextlib.suppress(SymnetError, TypeError, ValueError, AttributeError):
                return self._fixed_function(expr)
        self._columns.append(expr)
        return len(self._columns) - 1

    def _call(self, expr: Any) -> Node | None:
        if isinstance(expr, AppliedUndef) and (operator := self._operators.get(expr.name)):
            if len(expr.args) != operator.arity:
                raise UnsupportedError(f"{expr} has {len(expr.args)} arguments, but {expr.name} takes {operator.arity}")
            return operator.of(*map(self.terms, expr.args))
        for operator in self._operators.values():
            wild = [sympy.Wild(f"_{k}") for k in range(operator.arity)]
            if (pattern := operator.definition(*wild)).func is expr.func and len(
                found := expr.match(pattern) or ()
            ) == len(wild):
                return operator.of(*(self.terms(found[each]) for each in wild))
        is_part = any(operator.definition.has(expr.func) for operator in self._operators.values())
        if not is_part or not expr.is_Function or isinstance(expr, sympy.Piecewise):
            return None
        # An operator that was written out cannot be recognised, so this part of it becomes one for now.
        template, arguments = _as_template(expr)
        part = operator_of(expr.func.__name__, sympy.Lambda(tuple(arguments), template))
        return part.of(*map(self.terms, arguments.values()))

    def _threshold(self, expr: Any) -> Node:
        if isinstance(expr, sympy.Max | sympy.Min):
            # max(a, b) is a + ramp(b - a).
            first, sign = expr.args[0], 1 if isinstance(expr, sympy.Max) else -1
            ramp = Node("ramp", self.terms(sign * (expr.func(*expr.args[1:]) - first)))
            return total(*self.terms(first), Term(sign, (Factor(ramp),), 0))
        if isinstance(expr, sympy.Piecewise) and hasattr(condition := expr.args[0].cond, "gts") and len(expr.args) > 1:
            # "a if s > 0 else b" is b + (a - b)·step(s), and the step is 0 where s is.
            taken, other = expr.args[0].expr, sympy.Piecewise(*expr.args[1:])
            gap = condition.gts - condition.lts
            if condition.rel_op.endswith("="):
                taken, other, gap = other, taken, -gap
            factors = Factor(total(*self.terms(taken - other))), Factor(Node("step", self.terms(gap)))
            return total(*self.terms(other), Term(1.0, factors, 0))
        cause = "is not a column" if expr.is_Symbol else "is not a function that the search can train"
        raise UnsupportedError(
            f"{expr} {cause}. Take it out of the formula" + ", or give it in functions" * expr.is_Function
        )

    def _fixed_function(self, expr: Any) -> Node:
        template, arguments = _as_template(expr)
        net = compile(template, list(arguments))

        def value(*values: Array) -> Array:
            found = net(*(torch.tensor(each) for each in np.broadcast_arrays(*values))).numpy()
            return np.where(found.imag == 0, found.real, np.nan)

        function = FixedFunction(template)
        function.symbolic = lambda *given: template.xreplace(dict(zip(arguments, given, strict=True)))
        function.value = value
        brackets = (total(*self.terms(argument)) for argument in arguments.values())
        return Node(function, tuple(Term(Exact(1), (Factor(bracket),), PIVOT) for bracket in brackets))


def _as_template(expr: Any) -> tuple[Any, dict[sympy.Symbol, Any]]:
    """A call with a symbol for each numerical argument, and those arguments."""
    arguments: dict[sympy.Symbol, Any] = {}
    has_order = expr.is_Function and not isinstance(expr, sympy.Piecewise | sympy.Mod | sympy.atan2)

    def slot(argument: Any) -> Any:
        # The order of a special function, as in besselj(2, x), is a part of its name.
        if has_order and argument.is_Rational:
            return argument
        arguments[symbol := sympy.Symbol(f"_{len(arguments)}", real=True)] = argument
        return symbol

    return _with_slots(expr, slot), arguments


def _with_slots(expr: Any, slot: Callable[[Any], Any]) -> Any:
    """The call with `slot` applied to each numerical argument, including those inside its conditions."""
    if not expr.args:
        return expr
    return expr.func(*(slot(arg) if isinstance(arg, sympy.Expr) else _with_slots(arg, slot) for arg in expr.args))


def _without_double_fractions(term: Term) -> Term:
    """1/(1 + K/x) as x/(K + x), which is how it is written, and has a value at 0."""
    factors: list[Factor] = []
    for factor in term.factors:
        base = factor.base
        if (
            isinstance(base, Node)
            and base.function == "sum"
            and len(base.terms) == 2
            and factor[1:] == (-1, True, False)
        ):
            below = [f for each in base.terms for f in each.factors]
            if len(below) == 1 and isinstance(below[0].base, int) and below[0].power < 0 and below[0].is_plain:
                above = raised(tuple(below), -1)
                terms = tuple(each._replace(factors=product((*each.factors, *above))) for each in base.terms)
                factor = factor._replace(base=Node("sum", terms))
                factors += above
        factors.append(factor)
    return term._replace(factors=product(factors))


def _as_extremum(terms: Sequence[Term]) -> tuple[Any, Term, tuple[list[Term], list[Term]], list[Term]] | None:
    """A ramp of a sum as Max or Min of two sides, if the sum's other terms can take up what is left over.

    ramp(p - n) is Max(p, n) - n, and also p - Min(p, n). Returns the function, its weight, its sides and the rest.
    """
    options = []
    for term in terms:
        ramp = term.factors[0].base if len(term.factors) == 1 and term.factors[0].power == 1 else None
        if not isinstance(ramp, Node) or ramp.function != "ramp":
            continue
        above = [each for each in ramp.terms if each.weight > 0]
        below = [each._replace(weight=-each.weight) for each in ramp.terms if each.weight < 0]
        for function, sign, left_over in ((sympy.Max, 1, below), (sympy.Min, -1, above)) if above and below else ():
            others = {other.factors: other for other in terms if other is not term}
            if all(each.factors in others for each in left_over):
                for each in left_over:
                    old = others.pop(each.factors)
                    if abs(weight := old.weight - sign * term.weight * each.weight) > 1e-9 * abs(old.weight):
                        others[each.factors] = Term(weight, each.factors)
                options.append((function, term._replace(weight=sign * term.weight), (above, below), [*others.values()]))
    return min(options, key=lambda option: len(option[-1]), default=None)


def _as_pieces(root: Node, column_signs: Sequence[int]) -> tuple[Node, Node, Node] | None:
    """If a network has two steps, on either side of one threshold: the first, and the network on each side."""
    steps = [node for node in nodes(root) if node.function == "step"]
    if len(steps) != 2:
        return None
    first, second = ({term.factors: term.weight for term in step.terms} for step in steps)
    if first.keys() != second.keys() or not all(math.isclose(first[key], -second[key]) for key in first):
        return None
    sides = []
    for on, off in (steps, steps[::-1]):
        sides.append(simplify(substituted(substituted(root, on, total(ONE)), off, total(Term(0.0))), column_signs))
    return (steps[0], sides[0], sides[1]) if sides[0] and sides[1] else None


def to_expression(
    root: Node,
    columns: Sequence[sympy.Expr],
    column_signs: Sequence[int],
    *,
    exact: bool,
    numbers: Mapping[Any, sympy.Expr] | None = None,
) -> sympy.Expr:
    """A network as a formula of `columns`.

    Trained weights are recognised as simple numbers only if the fit is `exact`, since from noisy data they are
    estimates. With `numbers`, which has the value of each `Parameter`, the network is the user's own formula, and is
    not rearranged.
    """
    is_literal = numbers is not None

    def given(number: float) -> sympy.Expr | None:
        return number.expr if isinstance(number, Exact) else (numbers or {}).get(number)

    def write_weight(term: Term) -> sympy.Expr:
        if (number := given(term.weight)) is not None:
            return number
        if abs(term.weight) == 1 and not term.mode & FREE:
            return sympy.Integer(int(term.weight))
        return recognised(term.weight) if exact and math.isfinite(term.weight) else sympy.Float(term.weight)

    def write_factor(factor: Factor) -> sympy.Expr:
        base, power, odd, free = factor
        value, sign = (columns[base], column_signs[base]) if isinstance(base, int) else (write_node(base), base.sign)
        if (exponent := given(power)) is not None:
            if not free or (exponent.is_Integer and exponent % 2 == int(odd)):
                return value**exponent
        elif not free and (near := nearby_exponents(power, 1e-9)):
            exponent = near[0].expr
        else:
            exponent = sympy.Float(float(f"{power:.10g}") if exact else power)
        if sign == 1 or (factor.is_plain and not free):
            return value**exponent
        if sign == -1:
            return (-value) ** exponent * (-1 if odd else 1)
        return sympy.Abs(value) ** exponent * (sympy.sign(value) if odd else 1)

    def write_term(term: Term) -> sympy.Expr:
        if is_literal:
            return sympy.Mul(write_weight(term), *map(write_factor, term.factors))
        number, factors = write_weight(term), sympy.Mul(*map(write_factor, _without_double_fractions(term).factors))
        # SymPy would multiply a lone bracket out, and so copy its weight.
        return sympy.Mul(number, factors, evaluate=False) if factors.is_Add and abs(number) != 1 else number * factors

    def write_condition(step: Node) -> sympy.Expr:
        varying = [term for term in step.terms if term.factors]
        sign = math.copysign(1, varying[0].weight) if varying else 1.0
        threshold = sympy.Float(-sign * sum(term.weight for term in step.terms if not term.factors), 13)
        side = write_sum([term._replace(weight=sign * term.weight) for term in varying])
        return side > threshold if sign > 0 else side < threshold

    def write_sum(terms: Sequence[Term]) -> sympy.Expr:
        extrema = []
        while not is_literal and (found := _as_extremum(terms)):
            function, weight, sides, terms = found
            extrema.append(write_weight(weight) * function(*map(write_sum, sides), evaluate=False))
        return sympy.Add(*extrema, *map(write_term, terms))

    def write_node(found: Node) -> sympy.Expr:
        if isinstance(found.function, FixedFunction):
            return found.function.symbolic(*map(write_term, found.terms))
        if found.function == "step" and not is_literal:
            return sympy.Piecewise((1, write_condition(found)), (0, True))
        if found.function == "ramp":
            return sympy.Max(0, write_sum(found.terms), evaluate=is_literal)
        if found.function != "exp":
            return FUNCTIONS[found.function].symbolic(write_sum(found.terms))
        constant = next((term for term in found.terms if not term.factors and abs(term.weight) > 100), None)
        if constant and len(found.terms) == 2 and not is_literal:
            # SymPy would take exp(constant) out, which is beyond the floats' range. It leaves b^(t - t0) alone.
            (varying,) = (term for term in found.terms if term is not constant)
            shifted = write_term(Term(1.0, varying.factors, 0)) + constant.weight / varying.weight
            return sympy.exp(sympy.Float(varying.weight, 30)) ** shifted
        powers, rest = [], []
        for term in found.terms:
            logs = [f for f in term.factors if f.power == 1 and isinstance(f.base, Node) and f.base.function == "log"]
            if logs and isinstance(inner := logs[0].base, Node):
                exponent = write_term(term._replace(factors=tuple(f for f in term.factors if f is not logs[0])))
                powers.append(sympy.Add(*map(write_term, inner.terms)) ** exponent)
            else:
                rest.append(write_term(term))
        return sympy.Mul(*powers, sympy.exp(sympy.Add(*rest)))

    if not is_literal and (pieces := _as_pieces(root, column_signs)):
        step, where_one, elsewhere = pieces
        return sympy.Piecewise((write_node(where_one), write_condition(step)), (write_node(elsewhere), True))
    return write_node(root)
