"""The CalcNet paper's experiments, run again. `python -m benchmarks.paper --help` says how."""
