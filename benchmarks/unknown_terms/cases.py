"""Systems of ODEBench with one nonlinear term deleted. Every choice follows from a system's number."""

import time
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import sympy as sp
from scipy.integrate import solve_ivp

from benchmarks.discovery.judge import size
from benchmarks.dynamics import Equation
from symnet.regression.forms.api import discover_form
from symnet.regression.forms.request import Request
from symnet.regression.model import DEFAULT_FUNCTIONS
from symnet.regression.running import Budget
from symnet.regression.stages import Options

COUNT, NOISE = 30, 0.01
TIME = sp.Symbol("t")


def discover(tables: list[Any], forms: dict[str, sp.Expr], seconds: float, **request: Any) -> Any:
    """`symnet.discover`, on the clock of the CPU."""
    options = Options(frozenset(DEFAULT_FUNCTIONS), 60, Budget(seconds, clock=time.process_time), 0)
    return discover_form(tables, None, Request(forms, **request), options)


def _terms(expr: sp.Expr) -> list[sp.Expr]:
    """Products are multiplied out, but not denominators or the arguments of functions."""
    if expr.is_Add:
        return [term for part in expr.as_ordered_terms() for term in _terms(part)]
    for factor in expr.args if expr.is_Mul else ():
        if factor.is_Add:
            return [term for part in factor.as_ordered_terms() for term in _terms(expr / factor * part)]
    return [expr]


def _is_nonlinear(term: sp.Expr) -> bool:
    rest = term.as_coeff_Mul()[1]
    return bool(rest.free_symbols) and not rest.is_Symbol


@dataclass
class Case:
    """The unknown is a function of all the states. The initial values and the other constants are known."""

    row: dict[str, Any]
    # The term to delete, in place of the one that the system's number picks.
    chosen: sp.Expr | None = None

    @cached_property
    def states(self) -> list[sp.Symbol]:
        return list(sp.symbols(f"x:{self.row['dim']}"))

    @cached_property
    def terms(self) -> list[list[sp.Expr]]:
        return [_terms(sp.sympify(text)) for text in self.row["rhs"]]

    @cached_property
    def nonlinear(self) -> list[sp.Expr]:
        return [term for terms in self.terms for term in terms if _is_nonlinear(term)]

    @property
    def deleted(self) -> sp.Expr:
        return self.chosen or self.nonlinear[self.row["id"] // self.row["dim"] % len(self.nonlinear)]

    @property
    def hidden(self) -> sp.Symbol:
        return self.states[self.row["id"] % self.row["dim"]]

    def rates(self, unknown: sp.Expr) -> list[sp.Expr]:
        """The term is replaced in every equation that has it, with either sign."""
        replacements = {self.deleted: unknown, -self.deleted: -unknown}
        return [sp.Add(*(replacements.get(term, term) for term in terms)) for terms in self.terms]

    @cached_property
    def times(self) -> np.ndarray:
        return np.linspace(*self.row["t_span"], self.row["n_points"])

    @cached_property
    def clean(self) -> np.ndarray:
        """(experiments, times, states)"""
        rates, span = sp.lambdify([TIME, self.states], self.rates(self.deleted)), self.row["t_span"]
        runs = (
            solve_ivp(rates, span, x, "DOP853", self.times, rtol=1e-12, atol=1e-100, first_step=1e-6)
            for x in self.row["inits"]
        )
        return np.array([run.y.T for run in runs])

    @cached_property
    def noisy(self) -> np.ndarray:
        return self.clean * (1 + NOISE * np.random.default_rng(self.row["id"]).standard_normal(self.clean.shape))

    def measured(self, *, hide: bool) -> list[int]:
        return [k for k, state in enumerate(self.states) if not (hide and state == self.hidden)]

    def is_found(self, expr: sp.Expr) -> bool:
        """The term is judged by itself, which is stricter than judging the equation that holds it."""
        return Equation(self.deleted, self.states, np.vstack(self.clean)).is_found(expr)

    def has_the_term(self, expr: sp.Expr) -> bool:
        """Whether a formula is right but for its coefficient."""
        return not (expr / self.deleted).free_symbols and expr != 0


def parts(rows: list[dict[str, Any]]) -> dict[str, list[Case]]:
    """Evenly spaced among the nonlinear systems that have a state to hide. Every third was kept out of the tuning.

    Most of their terms are monomials. The harder part has the largest other term of each system that has one.
    """
    usable = [Case(row) for row in rows if row["dim"] > 1 and Case(row).nonlinear]
    chosen = [usable[place] for place in np.linspace(0, len(usable) - 1, COUNT).round().astype(int)]
    others = ((case.row, [term for term in case.nonlinear if not term.is_polynomial()]) for case in usable)
    return {
        "tuned": [case for number, case in enumerate(chosen) if number % 3 != 2],
        "apart": chosen[2::3],
        "harder": [Case(row, max(terms, key=size)) for row, terms in others if terms],
    }
