"""The operator table: one record for each function that is not plain arithmetic."""

# Importing a module adds its rows.
from symnet.compiler.operators import (  # noqa: F401
    bessel,
    elementary,
    elliptic,
    error_functions,
    factorial,
    gamma,
    integrals,
    linear_algebra,
    logic,
    parts,
    series,
    signs,
    stepwise,
    trained_powers,
    trigonometry,
)
from symnet.compiler.operators.record import OPERATORS

__all__ = ["OPERATORS"]
