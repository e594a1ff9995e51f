"""From the formula graph to a graph of units."""
