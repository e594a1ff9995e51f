"""Fitting formulas to data."""
