"""The graph, the operators' records, and the transforms that need nothing else."""
