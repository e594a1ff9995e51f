"""Turning a lowered graph into code that runs."""
