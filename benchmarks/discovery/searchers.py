"""The searches that are compared. Each takes a table and seconds of CPU time, and gives formulas as text."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from unittest.mock import patch

import symnet
from benchmarks.discovery.laws import Array
from benchmarks.discovery.operon import operon_front
from symnet.regression import api, stages
from symnet.regression.constants import POWERS
from symnet.regression.model import LOOSE, WIDE, Factor, Node, Term
from symnet.regression.native_trainer import NativeTrainer
from symnet.regression.running import Budget
from symnet.regression.trainer import Candidate, Shortlist, Trained


def discovered(data: dict[str, Array], target: Array, seconds: float) -> list[str]:
    """The one formula that `discover` chooses, with its defaults."""
    with patch.object(api, "Budget", partial(Budget, clock=time.process_time)):
        return [str(symnet.discover(data, target, max_time=seconds, progress=False).expr)]


def _fixed(node: Node) -> Node:
    """An exponent that was to be trained stays as it is, or is dropped if it came from a regression."""
    terms = []
    for weight, factors, mode in node.terms:
        kept = [
            Factor(base if isinstance(base, int) else _fixed(base), power, odd)
            for base, power, odd, free in factors
            if not free or power in POWERS
        ]
        terms.append(Term(weight, tuple(kept), mode & ~(LOOSE | WIDE)))
    return node._replace(terms=tuple(terms))


class FixedExponents(NativeTrainer):
    """Trains only weights, as tree search does. Exponents still change by mutations."""

    def train(
        self, candidates: Sequence[Candidate], evidence: float, shortlist: Shortlist | None = None, **options: float
    ) -> list[Trained]:
        fixed = [Candidate(_fixed(net), *(mode & ~(LOOSE | WIDE) for mode in modes)) for net, *modes in candidates]
        return super().train(fixed, evidence, shortlist)


def with_fixed_exponents(data: dict[str, Array], target: Array, seconds: float) -> list[str]:
    with patch.object(stages, "available_trainer", lambda: FixedExponents):
        return discovered(data, target, seconds)


SEARCHERS: dict[str, Callable[[dict[str, Array], Array, float], list[str]]] = {
    "symnet": discovered,
    "fixed-exponents": with_fixed_exponents,
    "operon": operon_front,
}
