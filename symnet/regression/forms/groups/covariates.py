"""A column that is constant within each group, such as a dose, may explain why a number differs by group."""

from collections.abc import Iterator

import numpy as np

from symnet.regression.forms.groups.form import GroupedForm
from symnet.regression.forms.groups.judge import JudgedGroups
from symnet.regression.forms.groups.models import GroupedModel
from symnet.regression.forms.search import renumbered
from symnet.regression.losses import Loss
from symnet.regression.model import Evaluation, Factor, Node, Term, columns_of, nodes, substituted, total
from symnet.regression.simplify import simplify
from symnet.regression.stages import Options
from symnet.regression.table import Array, Table
from symnet.regression.table_search import Findings, TableSearch

_FEWEST_GROUPS, _EVALUATIONS, _MOST_FORMULAS = 4, 150, 3


def _formulas(table: Table, options: Options) -> tuple[list[Node], int]:
    """The ordinary search, with a row for each group. It also gives the evaluations that this took."""
    search = TableSearch(
        options.problem(table, weighted=True)._replace(outliers=False), options.seed, Loss(), Findings()
    )
    for _ in search.run():
        if search.evaluations >= _EVALUATIONS:
            break
    search.collect()
    archive = search.archive
    # A plain proportion is the likeliest, and a few groups are too few to show it by themselves.
    lines = [
        total(Term(1.0, (Factor(k, power),), 0))
        for k, c in enumerate(table.columns)
        if c.all()
        for power in (1.0, -1.0)
    ]
    spread = np.std(np.log(abs(table.target)))
    lines = [net for net in lines if np.std(np.log(abs(table.target / Evaluation(net, table).value))) < spread]
    constant = min((entry.length for entry in archive.entries if not columns_of(entry.net)), default=np.inf)
    found = [entry.net for entry in archive.entries if entry.length < constant + 3 and columns_of(entry.net)]
    return [*lines[:_MOST_FORMULAS], *found[:_MOST_FORMULAS]], search.evaluations


def _times(net: Node, place: tuple[int, int], formula: Node, value: float) -> Node:
    """The network with one term multiplied by a formula, and divided by its value."""
    node = nodes(net)[place[0]]
    terms = [
        Term(t.weight / value, (*t.factors, Factor(formula))) if k == place[1] else t for k, t in enumerate(node.terms)
    ]
    return substituted(net, node, node._replace(terms=tuple(terms)))


def with_covariates(
    form: GroupedForm, found: JudgedGroups, options: Options
) -> Iterator[tuple[GroupedModel | None, int]]:
    """Models in which a weight that differs is multiplied by a formula of such columns, each with the work it took."""
    model = found.model
    if len(form) < _FEWEST_GROUPS or not form.is_fixed.any() or not model.template.bodies:
        return
    positions = model.template.split(np.arange(len(model.varies)))
    by_group = [form.member(group).arguments(model.member(group)) for group in range(len(form))]
    for unknown, body in model.template.networks.items():
        values: Array = np.array([each[unknown][:, 0] for each in by_group]).T
        is_fixed = ~np.any([np.ptp(each[unknown], axis=1) for each in by_group], axis=0)
        if not (columns := np.flatnonzero(is_fixed & (np.ptp(values, axis=1) > 0)).tolist()):
            continue
        nets = model.nets(unknown)
        for (n, t, factor), k in zip(body.free, positions[unknown], strict=True):
            if factor is not None or not model.varies[k]:
                continue
            errors = np.hypot(found.errors[:, k], 0.01 * model.numbers[:, k])
            table = Table.of(values[columns], model.numbers[:, k], errors**-2)
            formulas, work = _formulas(table, options)
            for formula in formulas:
                pairs = zip(nets, Evaluation(formula, table).value.tolist(), strict=True)
                changed = (_times(net, (n, t), renumbered(formula, columns), own or np.nan) for net, own in pairs)
                yield model.having(unknown, [simplify(net, body.table.column_signs) for net in changed]), work
                work = 0
