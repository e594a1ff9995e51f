"""Roots of polynomials up to degree four."""
