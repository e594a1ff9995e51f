"""The passes from a formula to its graph of units, in order."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

from symnet.trained_ops.library import Library

from ..ir.expansion import expand_composites
from ..ir.formula import Formula, Layout
from ..ir.graph import Graph
from ..ir.masking import mask_branches
from .identities import apply_identities
from .passes.calls import gather_calls
from .passes.clamps import lift_clamps, switch_terms
from .passes.common_pairs import absorb_negations, share_pairs
from .passes.complex_split import real_nodes, split_complex
from .passes.constant_folding import fold_constants
from .passes.decomposition import decompose
from .passes.polynomials import factor_polynomials
from .passes.repeated_terms import collect_repeats
from .passes.rescaling import rescale
from .passes.solvers import Subroutines, lower_solvers
from .passes.tuning import TunedNode, opened, tune


@dataclass(frozen=True)
class Settings:
    """What, besides the formula and the library, decides the graph."""

    is_complex: bool = False
    # Slots of the parameters whose values are complex.
    complex_parameters: frozenset[int] = frozenset()
    rewrite: bool = True
    tuned: bool = False
    # The outputs are derivatives, so where a zero makes one NaN, its limit is meant.
    is_derivative: bool = False


class Lowered(NamedTuple):
    """`graph` calls the units on signed values: `insert_signs` or `fold_weights` makes it ready to run."""

    graph: Graph
    tuned: dict[str, TunedNode]


def lower(formula: Formula, settings: Settings, library: Library, *, exact: bool, live_units: bool = False) -> Lowered:
    """Identities and regrouping hold only for `exact` units. `live_units` are unfrozen, and take gradients."""
    graph, tuned = tune(formula.graph, is_complex=settings.is_complex) if settings.tuned else (formula.graph, {})
    return Lowered(_passes(graph, formula, settings, library, exact=exact, live_units=live_units), tuned)


def simplified(graph: Graph) -> Graph:
    """A new real graph, after those passes that keep digits or keep a value finite. It has no units yet."""
    graph = apply_identities(fold_constants(graph, is_complex=False, regroup=True))
    return switch_terms(graph).rewrite(lambda *_: None)


def lower_as_steps(closed: Graph, library: Library) -> Graph:
    """A closed real graph, lowered for exact units as a solver's steps are: with no overflow fallback and no guards."""
    formula = Formula(closed, Layout("list", 0, None), (), (), ())
    return _passes(closed, formula, Settings(), library, exact=True, live_units=False, in_subroutine=True)


def _passes(
    graph: Graph,
    formula: Formula,
    settings: Settings,
    library: Library,
    *,
    exact: bool,
    live_units: bool,
    in_subroutine: bool = False,
    subroutines: Subroutines | None = None,
    is_long: bool = False,
) -> Graph:
    """In the steps of a solver that runs long, the passes that only save operations cost more time than they save."""
    regroup = settings.rewrite and exact
    graph = collect_repeats(factor_polynomials(graph)) if regroup and not is_long else graph
    graph = fold_constants(graph, is_complex=settings.is_complex, regroup=regroup)
    graph = gather_calls(graph)
    if regroup:
        find_real = functools.partial(real_nodes, formula=formula, complex_parameters=settings.complex_parameters)
        graph = apply_identities(graph, find_real if settings.is_complex else None)
    if settings.is_complex:
        graph = opened(graph) if settings.tuned else graph
        graph = expand_composites(graph, keep_complex_forms=True)
        graph = split_complex(graph, formula, settings.complex_parameters)
    if regroup and not in_subroutine:
        graph = rescale(graph, has_matrices=not settings.is_complex)
    graph = lift_clamps(switch_terms(graph) if regroup else graph)
    graph = expand_composites(graph)
    graph = fold_constants(graph, is_complex=False, regroup=False)
    real = replace(settings, is_complex=False)
    lower_body = functools.partial(
        _passes, formula=formula, settings=real, library=library, exact=exact, live_units=live_units, is_long=is_long
    )
    graph = lower_solvers(graph, lower_body, in_subroutine=in_subroutine, known=subroutines)
    if regroup and not is_long:
        graph = absorb_negations(share_pairs(graph))
    graph = decompose(graph, library)
    # Autograd enters a subroutine only for the sake of weights. Guards would also double each loop in a condition.
    is_entered = not graph.ops.isdisjoint(("gather", "invoke")) or (live_units and "loop" not in graph.ops)
    return mask_branches(graph, live_units=live_units) if is_entered or not in_subroutine else graph
