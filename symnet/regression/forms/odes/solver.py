"""A model written out in SymPy, and solved by `symnet.ode`'s own solver on the bytecode interpreter."""

import math
from collections.abc import Callable, Sequence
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


def written_out(body: Body, arguments: Sequence[Any], number: Callable[[float], Any]) -> Any:
    """A body as a formula. Each number that a fit may change passes through `number`, always in the same order."""
    if isinstance(body, Corrected):
        correction = written_out(body.correction.moved(body.start[1:]), arguments, number)
        return number(1 + body.start[0]) * written_out(body.body, arguments, number) + correction
    if isinstance(body, Network):
        return _network(body.net, arguments, body.table.column_signs, number)
    assert isinstance(body, Polynomial)
    axes = []
    for argument, takes_log, centre, width in zip(
        arguments, body.is_logarithmic, body.centres, body.widths, strict=True
    ):
        axis = sympy.log(sympy.Max(argument, 1e-300)) if takes_log else argument
        axes.append(
            sympy.Max(-REACH, sympy.Min(REACH, (axis - number(centre)) / number(width), evaluate=False), evaluate=False)
        )
    terms = (math.prod(map(sympy.chebyshevt, degrees.tolist(), axes)) for degrees in degrees_of(len(axes), body.degree))
    series = sum(number(weight) * term for weight, term in zip(body.start, terms, strict=True))
    return number(body.size) * (sympy.exp(series) if body.is_exponential else series)


def _network(node: Node, arguments: Sequence[Any], signs: Sequence[int], number: Callable[[float], Any]) -> Any:
    terms = []
    for weight, factors, _ in node.terms:
        term = number(weight)
        for factor in factors:
            base, power, odd, free = factor
            value, sign = (
                (arguments[base], signs[base])
                if isinstance(base, int)
                else (_network(base, arguments, signs, number), base.sign)
            )
            exponent = number(power) if free else sympy.Rational(power).limit_denominator(1000)
            if sign == 1 or (factor.is_plain and not free):
                term *= value**exponent
            else:
                term *= abs(value) ** exponent * sympy.sign(value) ** odd
        terms.append(term)
    function = node.function
    return (
        function.symbolic(*terms) if isinstance(function, FixedFunction) else FUNCTIONS[function].symbolic(sum(terms))
    )
