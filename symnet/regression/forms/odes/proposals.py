"""Candidates for an unknown in the rates, by sparse regression on the equations linearised around a fit.

Near the fit, the errors are linear in the unknown's values at the points of the mesh, once the states and all other
numbers are left to follow. Thousands of terms then cost one matrix product, where one true fit takes many solves.
"""

import itertools
from collections.abc import Collection, Iterator

import numpy as np

from symnet.regression.collocation import Linearised, Objective, Path
from symnet.regression.forms.bodies import table_of
from symnet.regression.forms.odes.system import Call
from symnet.regression.model import ONE, Evaluation, Factors, Node, Term, power, substituted, total
from symnet.regression.simplify import simplify
from symnet.regression.sparse_sums import Library, best_subsets
from symnet.regression.table import Array, Table

# Along a few curves, the terms of the library span about this many dimensions.
_DIMENSIONS = 80
_TERMS_AT_ONCE = 200
# How many of the best sums of one term are proposed, of two, and so on.
_PROPOSED = (5, 3, 2, 1, 1)
# In nats. A sum of several terms is proposed only if it is not this much longer than one of fewer.
_BEHIND = 15
# Further single terms are chosen at this share of their price.
_DISCOUNT = 0.2
# The share of a sum that a new term begins with.
_SMALL = 0.1


def proposals(
    path: Path,
    objective: Objective,
    calls: list[Call],
    functions: Collection[str],
    known: list[Factors],
) -> Iterator[Node]:
    """For the unknown of these calls, whose own numbers are not free. `known` terms join the library."""
    table = table_of(np.hstack([call.arguments for call in calls]))
    library, linear = Library(table, functions, known), Linearised(path, objective)
    effects = np.array([-path.mesh.increments(call.effects) for call in calls])

    def errors_of(values: Array) -> Array:
        by_call = values.reshape(len(values), len(calls), -1)
        return linear.of_defects(np.einsum("kcp,cpi->kpi", by_call, effects))

    def blocks() -> Iterator[Array]:
        for first in range(0, len(library.terms), _TERMS_AT_ONCE):
            yield np.array(list(map(library.values, library.terms[first : first + _TERMS_AT_ONCE])))

    generator = np.random.default_rng(0)
    mixtures = sum(
        generator.normal(size=(_DIMENSIONS, len(block))) / (np.linalg.norm(block, axis=1) + 1e-300) @ block
        for block in blocks()
    )
    # The errors if the unknown were 0, and an orthonormal basis of what terms can add to them.
    without = objective.errors(path) - errors_of(np.concatenate([call.values for call in calls])[None])
    left = linear.without_states(np.vstack([without, errors_of(np.asarray(mixtures))]))[1]
    if not (np.isfinite(left).all() and np.isfinite(linear.jacobian).all()):
        return
    basis = np.linalg.qr(np.vstack([linear.jacobian, left]).T)[0].T[len(linear.jacobian) :]
    basis = linear.without_states(basis)[1]
    defects = basis[:, : path.states.size].reshape(len(basis), *path.states.shape)
    by_value = np.einsum("kpi,cpi->kcp", defects, np.einsum("pij,cpj->cpi", objective.defects, effects))
    design = np.hstack([by_value.reshape(len(basis), -1) @ block.T for block in blocks()])

    def nats(costs: Array) -> Array:
        return np.asarray(np.count_nonzero(path.residuals) / 2 * np.log(costs + 1e-14 * (left[0] @ left[0])))

    shortest, target, prices, chosen = np.inf, -basis @ left[0], library.prices(), []
    for count, subsets in zip(_PROPOSED, best_subsets(design, target, prices, nats, len(_PROPOSED)), strict=True):
        chosen += [subset for subset in subsets[:count] if subset.length < shortest + _BEHIND]
        shortest = min([shortest, *(subset.length for subset in subsets)])
    # On few rows a term with a scale of its own cannot pay for it here, where that scale is only roughly right.
    chosen += best_subsets(design, target, _DISCOUNT * prices, nats, 1)[0][: _PROPOSED[1]]
    for subset in chosen:
        terms = map(Term, subset.weights.tolist(), (library.terms[k] for k in subset.chosen))
        if net := simplify(total(*terms), table.column_signs):
            yield net


def grown(net: Node, table: Table) -> Iterator[Node]:
    """With one more small term in a denominator or an exponent, as inhibition adds to a rate law.

    The library cannot hold all of those, and the linearised problem would see only the first order of each.
    """
    found = Evaluation(net, table)
    inner = [node for node in found.nodes[:-1] if node.function in ("sum", "exp")]
    for node, exponent, column in itertools.product(inner, (1.0, 2.0), range(len(table.columns))):
        factors = (power(column, exponent),)
        size = 1.0 if node.function == "exp" else float(np.median(found.sums[node]))
        if all(term.factors != factors for term in node.terms) and np.ptp(table.columns[column]):
            term = Term(_SMALL * size / float(abs(table.columns[column]).max()) ** exponent, factors)
            yield substituted(net, node, node._replace(terms=(*node.terms, term)))


def saturating(table: Table, values: Array) -> Iterator[Node]:
    """Mass action that saturates in one amount, scaled to these values. Few rate laws are commoner."""
    amounts = [k for k, column in enumerate(table.columns) if table.column_signs[k] == 1 and np.ptp(column)]
    for column in amounts:
        below = total(ONE, Term(float(4 / table.columns[column].max()), (power(column),)))
        factors = (*map(power, amounts), power(below, -1.0))
        own = Evaluation(total(Term(1.0, factors)), table).value
        if np.isfinite(weight := own @ values / (own @ own)) and weight:
            yield total(Term(float(weight), factors))
