"""Equations, integrals and tables inside formulas."""
