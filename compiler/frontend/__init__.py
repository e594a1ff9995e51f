"""Reading text and SymPy expressions into the formula graph, and writing it back."""
