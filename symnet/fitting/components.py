"""The parts of a fitted sum, such as each peak and the baseline."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import sympy
import torch

from symnet.api import compile
from symnet.compiler.frontend.leaves import listing
from symnet.compiler.frontend.naming import name_of, natural_order
from symnet.errors import SymnetTypeError, SymnetValueError
from symnet.fitting.doses import problems_in
from symnet.fitting.formula import as_sympy, by_names
from symnet.fitting.model import Inputs
from symnet.fitting.prediction import Curve
from symnet.fitting.samples import Array
from symnet.reporting.text import short

_LONGEST_NAME = 24


def _terms(expr: Any) -> list[Any]:
    return [term for part in expr.args for term in _terms(part)] if isinstance(expr, sympy.Add) else [expr]


def _named_terms(model: Any, parameters: Mapping[str, Any]) -> dict[str, Any]:
    """A short term is named by its text, and a long one by the parameters that only it has."""
    if not isinstance(model, sympy.Add):
        raise SymnetValueError(
            'the formula is not one sum. Give its components in a dict of formulas by name, as {"baseline": "a + b*x"}'
        )
    terms, named = _terms(model), {}
    reads = [{name_of(symbol) for symbol in term.free_symbols}.intersection(parameters) for term in terms]
    for number, term in enumerate(terms):
        own = sorted(reads[number].difference(*reads[:number], *reads[number + 1 :]), key=natural_order)
        name = short(term.doit(deep=False) if term.is_Mul else term)
        name = name if len(name) <= _LONGEST_NAME else f"term with {listing(own, 4)}" if own else f"term {number + 1}"
        named[f"term {number + 1}" if name in named else name] = term
    return named


class Components:
    """`given` has formulas by name, or is True for the terms of the fitted sum."""

    def __init__(self, curve: Curve, given: Any, parameters: Mapping[str, Any]) -> None:
        net, source, self._slots = curve.model.net, curve.source, curve.formula.inputs
        pairs = zip(curve.formula.functions, net.functions.values(), strict=True)
        functions = {slot.names if slot.stacked else slot.names[0]: function for slot, function in pairs} or None
        if given is True:
            model = source.with_values({}) if source else net.to_sympy(substitute=False, evaluate=False)
            formulas = _named_terms(model, parameters)
        elif isinstance(given, Mapping) and given:
            formulas = as_sympy(given, functions)
            if not all(isinstance(expr, sympy.Expr) for expr in formulas.values()):
                raise SymnetTypeError("each component must be one formula")
            if source:
                dosed = {
                    problem: source.dose_inputs.dosed_problem(problem) for problem in problems_in([*formulas.values()])
                }
                formulas = {name: by_names(expr.xreplace(dosed), source.conditions) for name, expr in formulas.items()}
        else:
            raise SymnetTypeError(f"components must be True, or a dict of formulas by name, not {given!r}")
        # One symbol for each name, since text has no assumptions.
        symbols = {name_of(symbol): symbol for expr in formulas.values() for symbol in expr.free_symbols}
        self._net = compile(
            [by_names(expr, symbols) for expr in formulas.values()], functions=functions, domain=net.domain
        )
        self.names, self._parameters = list(formulas), parameters
        known = [*parameters, *(slot.name for slot in self._slots)]
        if absent := [slot.name for slot in self._net.compiled.formula.inputs if slot.name not in known]:
            raise SymnetValueError(f"a component reads {absent[0]!r}, which the fit lacks. Use only: {listing(known)}")

    def __call__(self, inputs: Inputs) -> dict[Any, Array]:
        values = {slot.name: column[0] for slot, column in zip(self._slots, inputs.columns, strict=True)}
        values |= {name: np.asarray(value) for name, value in self._parameters.items()}
        with torch.no_grad():
            table = self._net(*(torch.tensor(values[slot.name]) for slot in self._net.compiled.formula.inputs)).numpy()
        return dict(zip(self.names, np.broadcast_to(table, (inputs.rows, len(self.names))).T.copy(), strict=True))
