"""Differential equations from trajectories."""
