"""Checking, explaining and drawing compiled formulas."""
