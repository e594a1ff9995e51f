"""From a SymPy expression or text to graphs, and from graphs to running code."""
