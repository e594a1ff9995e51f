"""The user's own operators: SymPy Lambdas that the search uses as it does a built-in function."""

import functools
import itertools
import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import sympy
import torch
from sympy.core.function import AppliedUndef

from symnet.api import compile
from symnet.regression.model import PIVOT, Factor, FixedFunction, Node, Term, nodes, total
from symnet.regression.table import Array
from symnet.reporting.text import as_text

# The range of sizes at which a new argument starts.
ARGUMENT_SIZES = (0.2, 10.0)
_PROBES, _PROBES_OF_A_SYMMETRY = 3000, 150
# Multiplying by this and subtracting (Veltkamp's splitting) rounds away a float's last 9 bits.
_SPLITTER = 2.0**9 + 1


def _slots(count: int) -> list[sympy.Symbol]:
    return [sympy.Symbol(f"_{k}", real=True) for k in range(count)]


def _agree(first: Array, second: Array) -> bool:
    return np.allclose(first, second, rtol=1e-9, atol=1e-200)


class Operator(FixedFunction):
    """As a string it is its name and definition. Each term of its node is a pivot that holds one argument as a sum.

    `formula` is the definition as text, in the arguments `_0`, `_1` and so on.
    """

    name: str
    definition: sympy.Lambda
    formula: str
    arity: int

    def __new__(cls, name: str, definition: sympy.Lambda) -> Self:
        slots = _slots(len(definition.variables))
        operator = super().__new__(cls, f"{name} = {(formula := as_text(definition(*slots)))}")
        operator.name, operator.definition, operator.formula, operator.arity = name, definition, formula, len(slots)
        operator.symbolic, compiled = definition, compile(definition(*slots), slots).numpy()

        @torch.inference_mode()
        def value(*arguments: Array) -> Array:
            # An argument has passed through a logarithm, and floor(x) must still see a whole number as one.
            found = compiled(*[(split := each * _SPLITTER) - (split - each) for each in arguments])
            return np.where(found.imag == 0, found.real, np.nan) if found.dtype.kind == "c" else found

        operator.value = value
        return operator

    def __reduce__(self) -> tuple[Any, ...]:
        return operator_of, (self.name, self.definition)

    def of(self, *arguments: Iterable[Term]) -> Node:
        """The call, with the sum of some terms for each argument."""
        return Node(self, tuple(Term(1.0, (Factor(total(*terms)),), PIVOT) for terms in arguments))

    def _quiet_value(self, arguments: Iterable[Array]) -> Array:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            return self.value(*arguments)

    @functools.cached_property
    def domain(self) -> Array:
        """Random points with a finite value, as (arguments, points). They have all sizes, and some are whole."""
        generator, shape = np.random.default_rng(0), (self.arity, _PROBES)
        sizes = 10 ** generator.normal(0, generator.choice([0.5, 2, 6], _PROBES), shape)
        points = np.where(generator.random(shape) < 0.2, np.ceil(sizes), sizes) * generator.choice([1, 1, -1], shape)
        return np.compress(np.isfinite(self._quiet_value(points)), points, axis=1)

    @functools.cached_property
    def orders(self) -> list[int]:
        """The positions of the arguments that set the order of a special function, as n does in besselj(n, x)."""
        calls = (call for call in self.definition.atoms(sympy.Function) if ".special." in (call.func.__module__ or ""))
        orders = [order for call in calls if not isinstance(call, sympy.Heaviside) for order in call.args[:-1]]
        return [k for k, each in enumerate(self.definition.variables) if any(order.has(each) for order in orders)]

    @functools.cached_property
    def parities(self) -> list[int]:
        """For each argument, 1 if the function is even in it, -1 if it is odd, and otherwise 0."""
        points = self.domain[:, :_PROBES_OF_A_SYMMETRY]
        values = self._quiet_value(points)
        mirrored = (self._quiet_value(points * signs[:, None]) for signs in 1 - 2 * np.eye(self.arity))
        return [next((sign for sign in (1, -1) if _agree(each, sign * values)), 0) for each in mirrored]

    @functools.cached_property
    @np.errstate(all="ignore")
    def symmetries(self) -> list[list[float]]:
        """Independent rows (a, b, ..., d) for which f(s^a·x, s^b·y, ...) is s^d·f(x, y, ...).

        Each makes one weight needless. Hill's x²/(k² + x²) has (1, 1, 0), so hill(2·x, 6) is hill(x, 3).
        """
        points = self.domain[:, :_PROBES_OF_A_SYMMETRY]
        values = self._quiet_value(points)
        found: list[list[float]] = []
        usable = np.flatnonzero(abs(values) > 1e-200)
        for powers in itertools.product((0, 1, -1, 2), repeat=self.arity) if len(usable) else ():
            if np.linalg.matrix_rank([*(row[:-1] for row in found), powers]) > len(found):
                # Scaling by a power of 2 is exact, so even the rounding errors agree.
                scaled = self._quiet_value(points * np.exp2(powers)[:, None])
                ratio = float(scaled[usable[0]] / values[usable[0]])
                if 0 < ratio < math.inf and _agree(scaled, ratio * values):
                    found.append([*powers, round(math.log2(ratio), 12)])
        return found


@functools.lru_cache(maxsize=64)
def operator_of(name: str, definition: sympy.Lambda) -> Operator:
    """A process compiles each operator once, however many networks bring it in."""
    return Operator(name, definition)


def operators_in(functions: Iterable[str]) -> list[Operator]:
    """Those among the functions, in an order that every process shares."""
    return sorted({each for each in functions if isinstance(each, Operator)})


def arguments_of(call: Node) -> list[Node]:
    """The sums that are an operator's arguments."""
    return [factor.base for term in call.terms for factor in term.factors if isinstance(factor.base, Node)]


def by_name(node: Node) -> Node:
    """The network with its operators left undefined, so that its formula calls them by name."""
    function = defined = node.function
    if isinstance(defined, Operator):
        function = str.__new__(Operator, defined)
        vars(function).update(vars(defined), symbolic=sympy.Function(defined.name))
    terms = []
    for term in node.terms:
        factors = (f._replace(base=by_name(f.base)) if isinstance(f.base, Node) else f for f in term.factors)
        terms.append(term._replace(factors=tuple(factors)))
    return Node(function, tuple(terms), node.sign)


def definitions_in(net: Node) -> dict[str, sympy.Lambda]:
    return {operator.name: operator.definition for operator in operators_in(node.function for node in nodes(net))}


def read_text(text: str, names: Iterable[str] = ()) -> sympy.Expr:
    """A formula whose calls of these names stay calls."""
    # `compile` would write a Lambda out, but keeps the name of a Python function.
    return compile(text, functions=dict.fromkeys(names, lambda first, *_: first), rewrite=False).to_sympy()


class Calls(NamedTuple):
    """A formula that calls operators by name, and their definitions.

    Written out, one trained number can become several, and the operator can no longer be recognised.
    """

    expr: sympy.Expr
    definitions: dict[str, sympy.Lambda]

    def written_out(self) -> sympy.Expr:
        if not self.definitions:
            return self.expr
        return self.expr.replace(
            lambda part: isinstance(part, AppliedUndef), lambda call: self.definitions[call.name](*call.args)
        )

    def to_dict(self) -> dict[str, Any]:
        texts = {name: as_text(each(*_slots(len(each.variables)))) for name, each in self.definitions.items()}
        return {"calls": as_text(self.expr), "operators": texts}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any], allowed: Iterable[str]) -> Self:
        """A definition is taken from the allowed functions if it is there, since text cannot hold a table."""
        known = {operator.formula: operator.definition for operator in operators_in(allowed)}
        for text in set(stored["operators"].values()) - known.keys():
            body = read_text(text)
            known[text] = sympy.Lambda(tuple(sorted(body.free_symbols, key=str)), body)
        definitions = {name: known[text] for name, text in stored["operators"].items()}
        return cls(read_text(stored["calls"], definitions), definitions)

    def operators(self, allowed: Iterable[str]) -> dict[str, Operator]:
        """By name. One that is among the allowed functions under another name is taken from there."""
        known = {operator.formula: operator for operator in operators_in(allowed)}
        own = {name: operator_of(name, definition) for name, definition in self.definitions.items()}
        return {name: known.get(operator.formula, operator) for name, operator in own.items()}
