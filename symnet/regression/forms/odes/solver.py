"""A model written out in SymPy, and solved by `symnet.ode`'s own solver on the bytecode interpreter."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import sympy

from symnet.api import compile
from symnet.fitting.model import Inputs
from symnet.fitting.ode_model import OdeModel
from symnet.regression.forms.bodies import REACH, Body, Corrected, Network, Polynomial, degrees_of
from symnet.regression.forms.program import Program, Scope
from symnet.regression.model import FUNCTIONS, FixedFunction, Node
from symnet.regression.table import Array

# A candidate whose solution needs more steps is given up.
_MOST_STEPS = 5000


class Solver:
    """Evaluates formulas of the `inputs`. For a search, it gives up on long solutions and ignores what has died out."""

    def __init__(
        self, exprs: Sequence[sympy.Expr], inputs: Sequence[sympy.Symbol], *, for_search: bool = False
    ) -> None:
        net, self._inputs = compile(list(exprs), list(inputs), domain="real"), inputs
        self._model = OdeModel(net, [], False, [False] * len(inputs)) if OdeModel.suits(net, []) else None
        self._programs = [] if self._model else list(map(Program, exprs))
        if self._model and for_search:
            self._model.effort = self._model.fine_effort._replace(max_steps=_MOST_STEPS + self._model.rough_effort[-1])
        self.steps = 0.0

    def __call__(self, values: Sequence[Array]) -> Array:
        """(batch, formulas, rows), from a value for each input that broadcasts to (batch, rows)."""
        columns = np.broadcast_arrays(*values)
        batch, rows = columns[0].shape
        if not self._model:
            scope = Scope(dict(zip(self._inputs, columns, strict=True)), {}, {}, {})
            return np.stack([np.broadcast_to(program(scope), (batch, rows)) for program in self._programs], axis=1)
        found = self._model.values(np.empty((batch, 0)), Inputs(tuple(columns), rows))
        self.steps += float(np.nansum(self._model.last_steps))
        return found.reshape(batch, -1, rows)


def written_out(body: Body, arguments: Sequence[Any], numbers: Array, slot: Callable[[Any], sympy.Symbol]) -> Any:
    """A body with these numbers as a formula. `slot` gives the symbol that is to stand for a value."""
    if isinstance(body, Corrected):
        held = written_out(body.body, arguments, body.body.start, slot)
        return slot(1 + numbers[0]) * held + written_out(body.correction, arguments, numbers[1:], slot)
    if isinstance(body, Network):
        template, read, values = body.filled(numbers)
        return _network(template, [arguments[k] for k in read], {key: slot(value) for key, value in values.items()})
    assert isinstance(body, Polynomial)
    axes = []
    for k, argument in enumerate(arguments):
        axis = sympy.log(sympy.Max(argument, 1e-300, evaluate=False)) if body.is_logarithmic[k] else argument
        scaled = (axis - slot(body.centres[k])) / slot(body.widths[k])
        axes.append(sympy.Max(-REACH, sympy.Min(REACH, scaled, evaluate=False), evaluate=False))
    terms = (math.prod(map(sympy.chebyshevt, degrees.tolist(), axes)) for degrees in degrees_of(len(axes), body.degree))
    series = sum(slot(weight) * term for weight, term in zip(numbers, terms, strict=True))
    return slot(body.size) * (sympy.exp(series) if body.is_exponential else series)


def _network(node: Node, columns: Sequence[Any], symbols: Mapping[Any, sympy.Symbol]) -> Any:
    """The template of a `Network`, in which a free factor takes the absolute value of its base."""
    terms = []
    for weight, factors, _ in node.terms:
        term = symbols[weight]
        for base, power, odd, free in factors:
            value = columns[base] if isinstance(base, int) else _network(base, columns, symbols)
            exponent = symbols[power] if power in symbols else sympy.Rational(power).limit_denominator(1000)
            term *= abs(value) ** exponent * sympy.sign(value) ** int(odd) if free else value**exponent
        terms.append(term)
    function = node.function
    if isinstance(function, FixedFunction):
        return function.symbolic(*terms)
    return FUNCTIONS[function].symbolic(sum(terms))
