"""`symnet.explain`: each node's value and rounding error on the user's data."""
