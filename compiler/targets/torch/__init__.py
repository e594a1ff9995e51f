"""The tensor-code target, with units or with their weights folded in."""
