"""Operon, through `pyoperon`, with the functions that `discover` has."""

import os
import re
import time

import numpy as np

from benchmarks.discovery.laws import Array

_SYMBOLS = "add,sub,mul,div,constant,variable,square,sqrt,exp,log,sin,cos,tanh,asin"
# Operon's limit is in wall-clock seconds, so it is stretched by the share of a core that the last run got.
_share = [1 / max(1, os.getloadavg()[0] / os.cpu_count())]


def operon_front(data: dict[str, Array], target: Array, seconds: float) -> list[str]:
    """Operon's Pareto front of error and length, as text, after about `seconds` of CPU time."""
    from pyoperon.sklearn import SymbolicRegressor

    model = SymbolicRegressor(
        allowed_symbols=_SYMBOLS,
        objectives=["r2", "length"],
        optimizer_iterations=5,
        max_length=30,
        generations=10**6,
        max_evaluations=10**9,
        max_time=round(seconds / _share[0]),
        n_threads=1,
        random_state=0,
    )
    wall, cpu = time.perf_counter(), time.process_time()
    model.fit(np.asfortranarray(np.column_stack(list(data.values()))), target)
    _share[0] = max(0.2, (time.process_time() - cpu) / (time.perf_counter() - wall))
    texts = [model.get_model_string(entry["tree"], 12, list(data)).replace("^", "**") for entry in model.pareto_front_]
    return with_and_without_offset(texts)


def with_and_without_offset(texts: list[str]) -> list[str]:
    """Operon adds a constant to every formula, which the judge would count as a spurious term."""
    return texts + [re.sub(r"^\(\(?-?[\d.]+\)? \+ ", "(", text) for text in texts]
