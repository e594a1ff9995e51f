"""Graph-to-graph passes, one to a file; `pipeline.py` puts them in order."""
