"""The operator table: one record for each function that is not plain arithmetic."""

# Importing a module adds its rows.
from symnet.compiler.operators import (  # noqa: F401
    elementary,
    linear_algebra,
    logic,
    parts,
    signs,
    stepwise,
    trained_powers,
    trigonometry,
)
from symnet.compiler.operators.record import OPERATORS

__all__ = ["OPERATORS"]
