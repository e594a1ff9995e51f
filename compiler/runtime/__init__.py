"""What a compiled module needs while it runs."""
