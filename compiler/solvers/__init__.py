"""Solvers: each is an operator whose node carries a body, with a builder of loops and a rule for its derivatives."""

# Importing a module adds its operators and its handlers.
from . import series  # noqa: F401
