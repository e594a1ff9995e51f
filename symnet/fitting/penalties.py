"""Priors and constraints: formulas of the parameters alone, whose residuals join those of the data."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import sympy
import torch

from symnet.api import compile
from symnet.compiler.frontend.leaves import listing
from symnet.compiler.frontend.naming import name_of
from symnet.compiler.frontend.supplied import SuppliedFunctions
from symnet.compiler.frontend.text import ParsedCall, parse
from symnet.compiler.frontend.vocabulary import callees
from symnet.compiler.runtime.physical_units import split_unit
from symnet.errors import SymnetTypeError, SymnetValueError, UnsupportedError
from symnet.fitting.parameters import Unknown, by_name
from symnet.fitting.samples import Array
from symnet.module import Net


@functools.lru_cache(256)
def _compiled(expr: Any) -> Net:
    return compile(expr, domain="real")


class ParameterFormula:
    """One number that depends on the parameters. `what` is what messages call it."""

    def __init__(self, expr: Any, unknowns: Sequence[Unknown], fixed: Mapping[str, Any], what: str) -> None:
        self._net = _compiled(expr) if isinstance(expr, str | sympy.Basic) else compile(expr, domain="real")
        formula, real = self._net.compiled.formula, [u for u in unknowns if not u.parameter.is_complex()]
        self._names = [slot.name for slot in formula.inputs]
        known = [*fixed, *(unknown.name for unknown in real)]
        if absent := [name for name in self._names if name not in known]:
            raise SymnetValueError(
                f"the fit has no real parameter {listing(absent)} for {what}. Use only: {listing(known)}. "
                "To scale a parameter by a column, write that into the model, as in cl*weight"
            )
        if formula.layout.kind != "scalar":
            raise SymnetValueError(f"{what} is one number. Give each in turn")
        self.unknowns = [unknown for unknown in real if unknown.name in self._names]
        self._fixed = {name: torch.as_tensor(fixed[name], dtype=torch.float64) for name in self._names if name in fixed}
        self.is_parameter = (
            len(self.unknowns) == 1 and formula.graph.outputs[0].op == "input" and not formula.inputs[0].shape
        )

    def reads(self, size: int) -> Array:
        """Which entries of a point it depends on."""
        mask = np.zeros(size, bool)
        for unknown in self.unknowns:
            mask[unknown.span] = True
        return mask

    def _run(self, vector: torch.Tensor) -> torch.Tensor:
        values = dict(self._fixed)
        for unknown in self.unknowns:
            values[unknown.name] = vector[..., unknown.span].reshape((*vector.shape[:-1], *unknown.parameter.shape))
        result: torch.Tensor = self._net(*(values[name] for name in self._names))
        return result.expand(vector.shape[:-1])

    def values(self, points: Array) -> Array:
        """At `points`, (..., size)."""
        if self.is_parameter and not self.unknowns[0].parameter.ndim:
            return points[..., self.unknowns[0].span.start]
        with torch.no_grad():
            return self._run(torch.tensor(points)).numpy()

    def __call__(self, points: Array) -> tuple[Array, Array]:
        """The values and the gradients."""
        if self.is_parameter and not self.unknowns[0].parameter.ndim:
            return self.values(points), np.broadcast_to(self.reads(points.shape[-1]), points.shape) * 1.0
        with torch.inference_mode(False), torch.enable_grad():
            result = self._run(vector := torch.tensor(points, requires_grad=True))
            gradient = (
                torch.autograd.grad(result.sum(), vector)[0] if result.requires_grad else torch.zeros_like(vector)
            )
        return result.numpy(force=True), gradient.numpy()


@dataclass(frozen=True)
class Penalty:
    """The residual (formula - centre)·weight.

    For a normal prior, the weight is 1 over its standard deviation. For a constraint, which asks that the formula be
    0 or more, the centre is 0 or a trace more, and the residual counts only where it is negative: the quadratic
    penalty method (Nocedal and Wright, Numerical Optimization, section 17.1).
    """

    text: str
    formula: ParameterFormula
    centre: float
    weight: float
    # How many measurements it is worth in each data set: 0 for a constraint, and less than 1 for a prior on
    # parameters that several groups share, so that it counts once in all.
    share: float

    @property
    def is_prior(self) -> bool:
        return self.share > 0

    def among(self, groups: int) -> Self:
        return replace(self, share=1 / groups) if self.is_prior else self

    def residuals(self, points: Array, with_gradients: bool) -> tuple[Array, Array]:
        """One for each point, and their gradients, which are 0 unless they are asked for."""
        values, gradients = self.formula(points) if with_gradients else (self.formula.values(points), 0 * points)
        weight = self.weight * (math.sqrt(self.share) if self.is_prior else ~(values >= self.centre))
        return (values - self.centre) * weight, np.nan_to_num(gradients, posinf=0, neginf=0) * np.reshape(
            weight, (-1, 1)
        )


def _on_parameters(expr: Any, unknowns: Sequence[Unknown], fixed: Mapping[str, Any], what: str) -> ParameterFormula:
    formula = ParameterFormula(expr, unknowns, fixed, what)
    if not formula.unknowns:
        names = listing([unknown.name for unknown in unknowns])
        raise SymnetValueError(f"{what} holds no parameter that is being fitted. Choose from: {names}")
    if arrays := [unknown.name for unknown in formula.unknowns if unknown.parameter.ndim and formula.is_parameter]:
        raise UnsupportedError(f"{arrays[0]!r} has several entries. Write {what} for each entry in turn")
    return formula


def read_priors(given: Any, unknowns: Sequence[Unknown], fixed: Mapping[str, Any]) -> list[Penalty]:
    priors, names = [], {unknown.name for unknown in unknowns}
    for key, pair in by_name(given, "priors").items():
        what = f"the prior on {name_of(key)!r}"
        if split_unit(pair, what)[1]:
            raise SymnetValueError(f"{what} has a physical unit. Give numbers in the data's units")
        try:
            mean, deviation = map(float, () if isinstance(pair, str) else pair)
        except (TypeError, ValueError):
            mean = deviation = math.nan
        if not (math.isfinite(mean) and 0 < deviation < math.inf):
            raise SymnetValueError(
                f"{what} must be (mean, standard deviation) with a deviation above 0, not {pair!r}. "
                "Give a value that is known exactly in fixed"
            )
        formula = _on_parameters(sympy.Symbol(name_of(key)) if name_of(key) in names else key, unknowns, fixed, what)
        priors.append(Penalty(name_of(key), formula, mean, 1 / deviation, 1))
    return priors


def _margins(relation: Any, text: str) -> list[Any]:
    """For inequalities that are joined by And: what is 0 or more where each holds."""
    kind = getattr(relation, "func", None)
    if kind is sympy.And:
        return [margin for part in relation.args for margin in _margins(part, text)]
    if kind is sympy.Eq:
        raise UnsupportedError(
            f"the constraint {text!r} is an equation. To tie a parameter to others, write that into the formula, "
            "such as c1 + 5 in the place of c2"
        )
    if kind not in (sympy.Gt, sympy.Ge, sympy.Lt, sympy.Le):
        settled = " SymPy may have settled it from a symbol's assumptions." * (relation in (True, False))
        raise SymnetTypeError(f"the constraint {text!r} is no inequality. Write it as c2 > c1 or a + b <= 1.{settled}")
    larger, smaller = relation.args if kind in (sympy.Gt, sympy.Ge) else relation.args[::-1]
    return [ParsedCall(sympy.Add, (larger, ParsedCall(sympy.Mul, (sympy.S.NegativeOne, smaller))))]


def read_constraints(given: Any, unknowns: Sequence[Unknown], fixed: Mapping[str, Any]) -> list[Penalty]:
    """Their weights are yet to be set."""
    constraints = []
    for item in [] if given is None else given if isinstance(given, list | tuple) else [given]:
        relation, text = item, str(item)
        if isinstance(item, str):
            is_equation = "=" in item and not set(item) & set("<>≤≥!")
            relation = ParsedCall(sympy.Eq, ()) if is_equation else parse(item, callees(SuppliedFunctions(None)))
        for margin in _margins(relation, text):
            constraints.append(
                Penalty(text, _on_parameters(margin, unknowns, fixed, f"the constraint {text!r}"), 0, 0, 0)
            )
    return constraints
