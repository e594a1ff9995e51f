"""From a SymPy expression or text to graphs, and from graphs to running code."""

# This fills the operator table, which every stage reads.
from . import operators  # noqa: F401
