"""Reference values and derivatives from mpmath, with running error bounds.

It has an evaluator and a differentiator of its own, so that it cannot share the compiler's mistakes.
"""

from symnet.inspection.oracle import solvers, stochastic, trajectories  # noqa: F401
from symnet.inspection.oracle.numerical import reference_method
from symnet.inspection.oracle.oracle import Exact, Oracle, format_of
from symnet.inspection.oracle.sums_and_integrals import values_of

__all__ = ["Exact", "Oracle", "format_of", "reference_method", "values_of"]
