"""One law for many groups."""
