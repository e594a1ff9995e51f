"""The causes for which a form or its constraints can have no answer, each with its message."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import sympy
from sympy.core.function import AppliedUndef

from symnet.compiler.frontend.leaves import listing
from symnet.errors import SymnetValueError
from symnet.regression.forms.bodies import Model
from symnet.regression.forms.constraints import Constraint, contradiction
from symnet.regression.forms.form import Form
from symnet.regression.forms.measurements import Data
from symnet.regression.forms.program import Program
from symnet.regression.forms.search import FormSearch, Start
from symnet.regression.forms.starts import Starts
from symnet.reporting.text import short

_ROWS, _DRAWS_TO_CHECK = 5000, 200
# A derivative of the residuals that is smaller than this is rounding error.
_NO_EFFECT = 1e-8


def _undefined_part(form: Form, data: Data, model: Any) -> str:
    """The first part of the form that holds no unknown and no parameter, and yet has no value on some row."""
    written, scope = form.written, form.scope(model)
    for expr, target in zip(written.exprs, form.measurements.targets, strict=True):
        for part in sympy.postorder_traversal(expr):
            is_known = (
                isinstance(part, sympy.Expr)
                and part.free_symbols <= set(written.columns)
                and not part.has(AppliedUndef)
            )
            if is_known and part.args:
                values = (Program(part)(scope) + np.zeros((1, len(form.measurements))))[0, target.rows]
                if len(rows := data.rows[target.rows[~np.isfinite(values)]]):
                    return f": {short(part)} has none in {len(rows)} rows, of which row {rows[0]} is the first"
    return ""


def check_form(form: Form, data: Data, start: Start) -> None:
    """That the form has a value, and that each unknown has an effect."""
    few = form.sample(_ROWS, 0)
    starts, noises = Starts(few, start.parameters, np.random.default_rng(0)), few.measurements.plain_noise()
    is_measured, idle, has_value = ~np.isnan(few.measurements.values), set(range(len(form.names))), False
    for _ in range(_DRAWS_TO_CHECK):
        if np.isfinite(few.predict(model := starts.draw())[0][is_measured]).all():
            has_value = True
            slopes = model.split(few.jacobian(model, noises))
            idle = {unknown for unknown in idle if abs(slopes[unknown]).max() < _NO_EFFECT}
            if not idle:
                break
    if not has_value:
        cause = _undefined_part(form, data, model)
        raise SymnetValueError(
            f"the form has no finite value on some rows, whatever the unknowns are{cause}. "
            "Correct the form, or drop those rows"
        )
    if idle:
        raise SymnetValueError(
            f"the unknown {form.names[min(idle)]} has no effect on the target in any row, so the data say nothing "
            "about it. Take it out of the form, or add rows in which it matters"
        )


def check_constraints(search: FormSearch) -> None:
    """For a search that has found no formula that keeps them."""
    if search.best:
        check_contradiction(search.judge.constraints, search.form, search.best.model)


def check_contradiction(constraints: Sequence[Constraint], form: Form, model: Model) -> None:
    if constraints and (clashing := contradiction(constraints, form, model)):
        *others, last = dict.fromkeys(repr(each.text) for each in clashing)
        fault = f"the constraints {listing(others)} and {last} contradict each other"
        fault = fault if others else f"no function keeps the constraint {last} in this form"
        raise SymnetValueError(f"{fault}. Correct one, or narrow its range with ranges")


def no_formula(search: FormSearch) -> SymnetValueError:
    """For a search that has ended with nothing."""
    broken = search.judge.broken(search.judge.unconstrained.model) if search.judge.unconstrained else []
    texts = listing(list(dict.fromkeys(repr(each.text) for each in broken)))
    goal = f"keeps the constraint {texts}, which may contradict the data or another"
    goal = goal if broken else "gives the form a value on every row"
    return SymnetValueError(f"no formula was found that {goal}. Check it, give a start, or search for longer")
