"""Fitting and repairing formulas on data."""
