"""A graph with loops as a program for a small interpreter, which is ready to run far sooner than a kernel is.

A solver's graph has tens of thousands of operations. The C compiler needs seconds for those, and this target a tenth
of a second. The interpreter is built once, and serves all graphs. It computes eight lanes at a time, in float64.
"""
