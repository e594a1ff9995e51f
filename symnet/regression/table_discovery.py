"""`discover` on a table about which nothing else is known: from the user's starts to a result."""

import contextlib
import numbers
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import sympy

from symnet.compiler.frontend.naming import head
from symnet.errors import SymnetTypeError, SymnetValueError
from symnet.regression.archive import Entry
from symnet.regression.conclusion import conclude
from symnet.regression.design import Design
from symnet.regression.expression import from_expression
from symnet.regression.model import Node
from symnet.regression.operators import Calls, read_text
from symnet.regression.results import DiscoveryResult, FoundFormula
from symnet.regression.running import Progress
from symnet.regression.stages import Options, search_in_stages
from symnet.reporting.text import short

# Kept back from the search for the last pass over all rows: a time for each row, and a share of the budget.
_SECONDS_PER_ROW, _RESERVE = 1.5e-6, 0.03


@np.errstate(all="ignore")
def discover_formula(design: Design, options: Options, start: Any = None) -> DiscoveryResult:
    table = design.groups.table(design.table) if design.groups else design.table
    problem = options.problem(table, weighted=design.data.weights is not None)
    starts = [_start(formula, design, options) for formula in _formulas(start, options)]
    count, needed = design.table.distinct_rows, 5 + min(len(table.columns), 15)
    if count < needed and np.ptp(table.target) and len(problem.indicators) < max(len(table.columns), 1):
        warnings.warn(
            f"{count}{' different' * (count < int(design.data.complete.sum()))} rows are too few to tell a law from a "
            f"coincidence: many formulas pass through so few points. Give at least {needed}",
            stacklevel=4,
        )
    # The first call builds the trainer, which is no part of the search's time.
    budget = options.budget
    budget.start = budget.clock()
    budget.seconds = (1 - _RESERVE) * max(budget.seconds - len(table) * _SECONDS_PER_ROW, budget.seconds / 2)

    def show(entry: Entry) -> str:
        return short(design.expression(entry), 4)[:200]

    with contextlib.closing(Progress(show if options.progress else None, options.label)) as progress:
        outcome = search_in_stages(problem, design.loss, options, starts, progress)
    return conclude(design, problem, outcome)


def listed(start: Any) -> list[Any]:
    return [] if start is None else list(start) if isinstance(start, list | tuple) else [start]


def _formulas(start: Any, options: Options) -> Iterator[Any]:
    """A result stands for its formula, its rivals and its front."""
    for each in listed(start):
        if isinstance(each, DiscoveryResult):
            yield from (formula._calls or formula.expr for formula in (each, *each.rivals, *each.front))
        elif isinstance(each, Mapping) and "expr" in each:
            for formula in (each, *each.get("rivals", ()), *each.get("front", ())):
                yield Calls.from_dict(formula, options.functions) if "calls" in formula else formula["expr"]
        else:
            yield each._calls or each.expr if isinstance(each, FoundFormula) else each


def _start(formula: Any, design: Design, options: Options) -> Node:
    if design.groups:
        raise SymnetValueError("with units, the search reads products of the columns, so it takes no start")
    formula, definitions = formula if isinstance(formula, Calls) else (formula, options.operators)
    if not isinstance(formula, str | sympy.Expr | numbers.Real):
        raise SymnetTypeError(f"start takes formulas, as text or SymPy, or an earlier result, not {head(formula)}")
    expr = read_text(formula, definitions) if isinstance(formula, str) else sympy.S(formula)
    # A column that does not vary is only a number here.
    first = design.data.columns[:, design.data.complete.argmax()].tolist()
    known = {symbol.name: value for symbol, value in zip(design.data.schema.symbols, first, strict=True)}
    known |= {symbol.name: symbol for symbol in design.symbols}
    if unknown := sorted({symbol.name for symbol in expr.free_symbols} - known.keys()):
        raise SymnetValueError(f"the start reads {unknown[0]!r}, which is no input. Put a column or a number there")
    expr = expr.xreplace({symbol: sympy.S(known[symbol.name]) for symbol in expr.free_symbols})
    expr = log_odds(expr) if design.loss.name == "binomial" else expr
    operators = Calls(expr, definitions).operators(options.functions)
    return from_expression(expr - design.offset, list(design.symbols), operators=operators)


def log_odds(probability: sympy.Expr) -> sympy.Expr:
    return -sympy.expand_log(sympy.log(sympy.together(1 / probability - 1)), force=True)
