"""The arithmetic layers, the trained units made of them, and their training."""
