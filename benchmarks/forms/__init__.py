"""Benchmarks of `discover` with a `form` or with `constraints`."""
