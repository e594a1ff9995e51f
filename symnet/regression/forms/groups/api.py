"""`discover` with `by`, once the form and the data have been read."""

import contextlib
from collections.abc import Sequence
from functools import partial

import numpy as np

from symnet.compiler.frontend.leaves import listing
from symnet.errors import SymnetValueError
from symnet.fitting.plots import label_text
from symnet.regression.forms.checks import check_contradiction
from symnet.regression.forms.constraints import Constraint
from symnet.regression.forms.form import Form
from symnet.regression.forms.groups.conclusion import conclude
from symnet.regression.forms.groups.form import GroupedForm
from symnet.regression.forms.groups.judge import JudgedGroups
from symnet.regression.forms.groups.labels import Labels
from symnet.regression.forms.groups.results import GroupedDiscovery, GroupedJointResult
from symnet.regression.forms.groups.search import GroupSearch
from symnet.regression.forms.groups.writing import write
from symnet.regression.forms.measurements import Data
from symnet.regression.forms.reading import Written
from symnet.regression.forms.relations import Relation
from symnet.regression.forms.search import Start
from symnet.regression.running import Progress, run_steps
from symnet.regression.stages import Options
from symnet.regression.table import Array
from symnet.reporting.text import short

# The search works on about this many rows of this many groups, and the last fit on all.
_ROWS, _GROUPS = 800, 16
# Kept back from the search for that fit.
_SECONDS_PER_GROUP = 2e-3


def _shown(written: Written, found: JudgedGroups | None) -> str:
    """For the progress bar."""
    formulas = found and write(written, found.model, list(map(str, written.columns)), exact=False)
    return ", ".join(short(formulas.shown(each), 4) for each in formulas.exprs)[:200] if formulas else ""


def _no_formula(search: GroupSearch) -> SymnetValueError:
    if not (free := search.judge.unconstrained):
        return SymnetValueError(
            "no formula was found that has a value on every row and leaves rows to test it. Check the form, or give "
            "more rows"
        )
    check_contradiction(search.judge.constraints, search.form.probe, free.model.member(0))
    texts = listing(list(dict.fromkeys(repr(each.text) for each in search.judge.broken(free.model))))
    return SymnetValueError(
        f"no formula was found that keeps the constraint {texts} in every group. Check it, or search for longer"
    )


def discover_groups(
    form: Form, relations: Sequence[Relation], start: Start, data: Data, codes: Array, labels: Labels, options: Options
) -> GroupedDiscovery | GroupedJointResult:
    """`codes` has the group of each of the user's rows."""
    present, codes = np.unique(codes[data.rows], return_inverse=True)
    if len(present) < 2:
        raise SymnetValueError(f"all rows are in one group, {labels.take(present).groups[0]!r}. Leave by out")
    if absent := [label_text(labels.groups[k]) for k in np.setdiff1d(range(len(labels.groups)), present)]:
        note = f"no row could be used in group{'s' * (len(absent) > 1)} {listing(absent)}"
        data = data._replace(sets=[each._replace(notes=(*each.notes, note)) for each in data.sets])
    whole = GroupedForm(form, codes)
    if whole.sizes.max() < 2:
        raise SymnetValueError(f"each of the {len(whole)} groups has one row. Give as by a column whose labels repeat")
    options.budget.seconds = max(options.budget.seconds - len(whole) * _SECONDS_PER_GROUP, options.budget.seconds / 2)
    some, searched = whole.sample(_ROWS, _GROUPS, options.seed)
    names = [each.schema.target_name for each in data.sets]
    search = GroupSearch(some, [Constraint(relation, whole.probe, names) for relation in relations], options, start)
    with contextlib.closing(Progress(partial(_shown, form.written) if options.progress else None)) as progress:
        stopped = run_steps(search.run(), search, options.budget, progress)
    if stopped != "interrupted":
        search.finish()
    if not search.best:
        raise KeyboardInterrupt if stopped == "interrupted" else _no_formula(search)
    return conclude(search, searched, whole, labels.take(present), data, options, stopped)
