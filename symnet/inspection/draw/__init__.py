"""`symnet.draw`: a picture of the graph of units."""
