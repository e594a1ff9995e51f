"""The model: a candidate formula as an immutable network of alternating products and sums, and its values on a table.

    node = f(term + term + ...)        term = w · Π sign(base)^odd · |base|^p        base = a column or a node

A term has the form of a G-NALU product, and a node's sum that of a G-NAC. The search trains this model itself, and
never calls a pretrained unit. The formula that it finds is then compiled, and so runs on the units.

Equal nodes are one node, and share their weights. What the user wrote is held in three ways: a number is `Exact`, a
part with nothing to change in it is one more column of the table, and any other function is a `FixedFunction`.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.special
import sympy

from symnet.regression.table import LOG_OF_ZERO, Array, Table, logarithm

# Bits of a term's mode. Only FREE and PIVOT outlast training.
FREE = 1  # The weight is trained.
PIVOT = 2  # The term stays as it is: it fixes its sum's scale, which the product around would otherwise share.
TYPICAL = 4  # The weight stands for the term's typical value: its geometric mean over the rows, with its usual sign.
LOOSE = 8  # The exponents that the term has are trained.
WIDE = 16  # The exponents of columns are trained, also of those that the term lacks.

_STEP = 1e-6


class Exact(float):
    """A weight or an exponent that keeps its SymPy form. Its value is NaN if it is not real, and `size` its modulus."""

    expr: sympy.Expr
    size: float

    def __new__(cls, expr: Any) -> Self:
        expr = sympy.S(expr)
        value = float(expr) if expr.is_Number else complex(expr)
        number = super().__new__(cls, math.nan if value.imag else value.real)
        number.expr, number.size = expr, abs(value)
        return number


class Parameter(float):
    """A weight or an exponent whose value is given separately. As a float it is NaN, so no two are equal."""

    def __new__(cls) -> Self:
        return super().__new__(cls, math.nan)


_WRITTEN = (Exact, Parameter)
# The values of parameters.
Numbers = dict[Any, float]


class FixedFunction(str):
    """The name of a function that is not in `FUNCTIONS`. It takes its node's terms as its arguments, not their sum."""

    symbolic: Callable[..., Any]
    value: Callable[..., Array]

    def derivative(self, arguments: list[Array], position: int) -> Array:
        """With respect to the logarithm of one argument, by a central difference."""
        before, argument, after = arguments[:position], arguments[position], arguments[position + 1 :]
        up, down = (self.value(*before, argument * math.exp(step), *after) for step in (_STEP, -_STEP))
        difference: Array = (up - down) / (2 * _STEP)
        return difference


class Factor(NamedTuple):
    """|base|^power, times the sign of the base if `odd`. A base is a column's index or a node.

    `free` says that the power is trained. An `Exact` or a `Parameter` that is not free means what it does in SymPy, so
    its root of a negative base is NaN.
    """

    base: "int | Node"
    power: float = 1.0
    odd: bool = True
    free: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether this is base**power for a negative base too."""
        return self.power % 2 == self.odd


Factors = tuple[Factor, ...]


class Term(NamedTuple):
    weight: float
    factors: Factors = ()
    mode: int = FREE


class Node(NamedTuple):
    """`sign` is 1 or -1 if the node's value kept that sign on the rows it was last trained on, and otherwise 0."""

    function: str
    terms: tuple[Term, ...]
    sign: int = 0


ONE = Term(1.0, (), PIVOT)


def is_call(node: Node) -> bool:
    """Whether the node's terms are a function's arguments, so that they cannot be added to, dropped or reordered."""
    return isinstance(node.function, FixedFunction)


def total(*terms: Term) -> Node:
    return Node("sum", terms)


def power(base: int | Node, exponent: float = 1.0) -> Factor:
    return Factor(base, exponent, exponent % 2 == 1)


def raised(factors: Factors, exponent: float) -> Factors:
    keeps_sign = exponent % 2 == 1
    return tuple(
        power(base, p * exponent)
        if p % 2 == odd and not free and exponent % 1
        else Factor(base, p * exponent, odd and keeps_sign, free)
        for base, p, odd, free in factors
    )


def product(factors: Iterable[Factor]) -> Factors:
    """The same product, with each base once, and with columns first and in order."""
    columns: dict[int | Node, Factor] = {}
    inner: dict[int | Node, Factor] = {}
    for factor in factors:
        found = columns if type(factor.base) is int else inner
        if old := found.get(factor.base):
            exponent = old.power + factor.power
            # Thirds do not add up exactly.
            exponent = round(exponent * 12) / 12 if abs(exponent * 12 - round(exponent * 12)) < 1e-12 else exponent
            factor = Factor(factor.base, exponent, old.odd != factor.odd, old.free or factor.free)
        found[factor.base] = factor
    return tuple([factor for factor in (*sorted(columns.values()), *inner.values()) if factor.power or factor.odd])


def nodes(root: Node) -> list[Node]:
    """Each distinct node, after those that it reads."""
    found: dict[Node, None] = {}

    def visit(node: Node) -> None:
        for term in node.terms:
            for factor in term.factors:
                if isinstance(factor.base, Node) and factor.base not in found:
                    visit(factor.base)
        found[node] = None

    visit(root)
    return list(found)


def columns_of(root: Node) -> set[int]:
    return {f.base for node in nodes(root) for term in node.terms for f in term.factors if isinstance(f.base, int)}


def substituted(root: Node, old: int | Node, new: int | Node) -> Node:
    """The network with `new` wherever it had `old`."""
    if root == old and isinstance(new, Node):
        return new
    terms = []
    for term in root.terms:
        for position, (base, *rest) in enumerate(term.factors):
            changed = new if base == old else substituted(base, old, new) if isinstance(base, Node) else base
            if changed is not base:
                factors = (*term.factors[:position], Factor(changed, *rest), *term.factors[position + 1 :])  # type: ignore[arg-type]
                term = Term(term.weight, factors, term.mode)
        terms.append(term)
    return Node(root.function, tuple(terms), root.sign)


def shape(node: Node) -> frozenset[object]:
    """What two networks have in common if they differ only in trained numbers and in order."""
    terms = [
        (
            None if mode & FREE else weight,
            frozenset(
                [
                    (base if isinstance(base, int) else shape(base), free or p, free, odd)
                    for base, p, odd, free in factors
                ]
            ),
        )
        for weight, factors, mode in node.terms
    ]
    return frozenset((node.function, len(terms), *(enumerate(terms) if is_call(node) else terms)))


class Function(NamedTuple):
    """The derivatives are written in the argument `s` and the value `v`. `cost` is in nats."""

    symbolic: Callable[[Any], Any]
    value: Callable[[Array], Array]
    derivative: Callable[[Array, Array], Array]
    c_value: str
    c_derivative: str
    cost: float


# Training clips the argument of asin and acos, so that it can start from one that is too large.
FUNCTIONS = {
    "sum": Function(lambda s: s, lambda s: s, lambda s, v: np.ones_like(s), "s", "ALL(1)", 1.0),
    "exp": Function(sympy.exp, np.exp, lambda s, v: v, "v_exp(s)", "v", 2.5),
    "log": Function(sympy.log, np.log, lambda s, v: 1 / s, "v_log(s)", "1 / s", 3.0),
    "sin": Function(sympy.sin, np.sin, lambda s, v: np.cos(s), "v_sin(s)", "v_cos(s)", 4.0),
    "cos": Function(sympy.cos, np.cos, lambda s, v: -np.sin(s), "v_cos(s)", "-v_sin(s)", 4.0),
    "tan": Function(sympy.tan, np.tan, lambda s, v: 1 + v * v, "v_tan(s)", "1 + v * v", 5.5),
    "tanh": Function(sympy.tanh, np.tanh, lambda s, v: 1 - v * v, "v_tanh(s)", "1 - v * v", 5.5),
    "sinh": Function(sympy.sinh, np.sinh, lambda s, v: np.cosh(s), "v_sinh(s)", "v_sqrt(1 + v * v)", 6.5),
    "cosh": Function(sympy.cosh, np.cosh, lambda s, v: np.sinh(s), "v_cosh(s)", "v_sinh(s)", 6.5),
    "asin": Function(sympy.asin, np.arcsin, lambda s, v: (1 - s * s) ** -0.5, "v_asin(CLIP(s))", "ARC(s)", 6.0),
    "acos": Function(sympy.acos, np.arccos, lambda s, v: -((1 - s * s) ** -0.5), "v_acos(CLIP(s))", "-ARC(s)", 6.5),
    "atan": Function(sympy.atan, np.arctan, lambda s, v: 1 / (1 + s * s), "v_atan(s)", "1 / (1 + s * s)", 6.0),
    "erf": Function(
        sympy.erf,
        scipy.special.erf,
        lambda s, v: 2 / np.sqrt(np.pi) * np.exp(-s * s),
        "v_erf(s)",
        "M_2_SQRTPI * flushed_exp(-s * s)",
        7.0,
    ),
    "abs": Function(sympy.Abs, np.abs, lambda s, v: np.sign(s), "v_fabs(s)", "v_copysign(ALL(1), s)", 7.0),
    "ramp": Function(
        lambda s: sympy.Max(s, 0),
        lambda s: np.maximum(s, 0.0),
        lambda s, v: np.heaviside(s, 0),
        "BLEND(s < 0, ALL(0), s)",
        "STEP(s)",
        5.5,
    ),
    "step": Function(
        lambda s: sympy.Piecewise((1, s > 0), (0, True)),
        lambda s: np.heaviside(s, 0),
        lambda s, v: np.zeros_like(s),
        "STEP(s)",
        "ALL(0)",
        5.5,
    ),
}
THRESHOLDS = ("abs", "ramp", "step")
# The smooth functions, which mutations bring in.
DEFAULT_FUNCTIONS = tuple(name for name in FUNCTIONS if name not in ("sum", *THRESHOLDS))


class Evaluation:
    """A network's values on a table.

    A product is the exponential of a weighted sum of logarithms, with its sign worked out apart, as in a G-NALU. One
    that the user wrote is multiplied out, since a rounding error would move sqrt(9 - x²) or floor(x) at x = 3.

    `numbers` has the value of each `Parameter`. A value may be an array that broadcasts against the rows, so that a
    column of k values gives k rows of results. Nodes that are `known` from another evaluation are not computed again.
    """

    def __init__(
        self, root: Node, table: Table, numbers: Mapping[Any, Any] | None = None, known: "Evaluation | None" = None
    ) -> None:
        self.root, self.table = root, table
        self.numbers = numbers or {}
        self.logs: dict[int | Node, Array] = known.logs.copy() if known else dict(enumerate(table.logs))
        self.signs: dict[int | Node, Array] = known.signs.copy() if known else dict(enumerate(table.signs))
        self.values: dict[Node, Array] = known.values.copy() if known else {}
        self.terms: dict[Node, list[Array]] = {}
        self.sums: dict[Node, Array] = {}
        self.value = self._evaluate(root)

    @cached_property
    def nodes(self) -> list[Node]:
        return nodes(self.root)

    def _evaluate(self, node: Node) -> Array:
        terms = self.terms[node] = [self.product(term.factors, term.weight) for term in node.terms]
        inner = self.sums[node] = sum(terms[1:], terms[0])
        function = node.function
        value = function.value(*terms) if isinstance(function, FixedFunction) else FUNCTIONS[function].value(inner)
        self.values[node] = value
        return value

    def log(self, base: Any) -> Array:
        """The logarithm of a base's size. This also records its sign."""
        if (logs := self.logs.get(base)) is None:
            value = self._evaluate(base)
            logs = self.logs[base] = self.sums[base] if base.function == "exp" else logarithm(value)
            self.signs[base] = np.where(value < 0, -1.0, 1.0)
        return logs

    def product(self, factors: Factors, weight: float = 1.0) -> Array:
        if not factors or isinstance(weight, _WRITTEN) or isinstance(factors[-1].power, _WRITTEN):
            return self._multiplied_out(factors, weight)
        exponent: Any = math.log(abs(weight)) if weight else -math.inf
        sign: Array | float = math.copysign(1, weight)
        for base, power, odd, _ in factors:
            exponent = exponent + power * self.log(base)
            if odd and not (isinstance(base, int) and self.table.column_signs[base] == 1):
                sign = sign * self.signs[base]
        value: Array = np.exp(exponent) * sign
        return value

    def _multiplied_out(self, factors: Factors, weight: float) -> Array:
        value: Any = self.numbers[weight] if isinstance(weight, Parameter) else float(weight)
        for base, power, odd, free in factors:
            values = self.table.columns[base] if isinstance(base, int) else self.values.get(base)
            if values is None:
                values = self._evaluate(base)  # type: ignore[arg-type]
            exponent = self.numbers[power] if isinstance(power, Parameter) else float(power)
            if free:
                values = abs(values) ** exponent * (np.sign(values) if odd else 1)
            elif power != 1:
                values = values**exponent
            value = value * values
        return np.asarray(value if factors else value + np.zeros(len(self.table)))

    def indeterminate_rows(self) -> Array:
        """Where a term is 0/0. It has a value here, as the logarithms cancel, but none in the written formula."""
        found = np.zeros(len(self.table), bool)
        for term in (term for node in self.nodes for term in node.terms):
            sides = np.zeros((2, len(self.table)), bool)
            for factor in term.factors:
                sides[int(factor.power < 0)] |= self.log(factor.base) == LOG_OF_ZERO
            found |= sides.all(0)
        return np.flatnonzero(found)

    @cached_property
    def residuals(self) -> Array:
        return self.table.residuals(self.value)

    @cached_property
    def adjoints(self) -> dict[Node, Array]:
        """For each node, the derivative of the residuals with respect to its sum."""
        by_log: dict[int | Node, Array] = {}
        adjoints = {}
        for node in reversed(self.nodes):
            if isinstance(node.function, FixedFunction):
                for position, term in enumerate(node.terms):
                    adjoint = by_log[node] * node.function.derivative(self.terms[node], position) / self.values[node]
                    base = term.factors[0].base
                    by_log[base] = by_log.get(base, 0) + np.where(np.isfinite(adjoint), adjoint, 0)
                adjoints[node] = np.zeros(len(self.table))
                continue
            if node is self.root:
                adjoint = self.table.derivatives(self.value)
            elif node.function == "exp":
                adjoint = by_log[node]
            else:
                adjoint = by_log[node] * FUNCTIONS[node.function].derivative(self.sums[node], self.values[node])
                adjoint /= self.values[node]
                adjoint[~np.isfinite(adjoint)] = 0
            adjoints[node] = adjoint
            for term, value in zip(node.terms, self.terms[node], strict=True):
                for base, power, _, _ in term.factors:
                    if isinstance(base, Node):
                        by_log[base] = by_log.get(base, 0) + power * adjoint * value
        return adjoints
