"""The time of many fits beside a loop of `curve_fit`, how it grows, and the time of one small fit beside lmfit."""

import math
import time
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import lmfit
import numpy as np
import pandas as pd
from scipy.optimize import curve_fit

import symnet

TEXT, START, POINTS = "a*exp(-k*t) + c", {"a": 1.0, "k": 1.0, "c": 0.0}, 40


def decay(t: Any, a: Any, k: Any, c: Any) -> Any:
    return a * np.exp(-k * t) + c


def decays(count: int) -> Any:
    random, t = np.random.default_rng(0), np.linspace(0, 5, POINTS)
    truth = (random.uniform(*ends, (count, 1)) for ends in ((1, 5), (0.4, 2), (0, 1)))
    y = decay(t, *truth) + 0.03 * random.normal(size=(count, POINTS))
    return pd.DataFrame({"curve": np.repeat(np.arange(count), POINTS), "t": np.tile(t, count), "y": y.ravel()})


def seconds(run: Callable[[], Any], repeats: int) -> float:
    run()
    least = math.inf
    for _ in range(repeats):
        started = time.perf_counter()
        run()
        least = min(least, time.perf_counter() - started)
    return least


def peak_bytes(run: Callable[[], Any]) -> int:
    """Of Python's and NumPy's memory. The C code holds only one group's rows for each thread."""
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def many(count: int) -> Iterator[str]:
    frame, large = decays(count), decays(10 * count)
    # The loop is given plain arrays, so that pandas costs it nothing.
    curves, started = (
        frame[["t", "y"]].to_numpy().reshape(count, POINTS, 2).transpose(0, 2, 1).copy(),
        time.perf_counter(),
    )
    expected, covariances = zip(*(curve_fit(decay, t, y, list(START.values())) for t, y in curves), strict=True)
    loop, stderr = time.perf_counter() - started, np.sqrt(np.einsum("kii->ki", np.array(covariances)))
    yield (
        f"| {count:,} decays of {POINTS} points | ms | times as fast as the loop | largest difference, in standard "
        "errors | ten times the groups: time, memory |\n|---|---|---|---|---|"
    )
    yield f"| a loop of `curve_fit` | {loop * 1e3:,.0f} | 1 | | |"
    for label, options in (("the same start", {"start": START}), ("no start", {}), ('`shared="c"`', {"shared": "c"})):

        def run(data: Any = frame, options: Any = options) -> Any:
            return symnet.fit(TEXT, data, "y", by="curve", progress=False, **options).to_frame()

        own, found = seconds(run, 5), run()
        assert found["converged"].all()
        growth = f"{seconds(lambda: run(large), 2) / own:.1f}, {peak_bytes(lambda: run(large)) / peak_bytes(run):.1f}"
        versus = f"{loop / own:.0f} | {abs((found[list(START)].to_numpy() - expected) / stderr).max():.1g}"
        yield f"| `fit`, {label} | {own * 1e3:.0f} | {'|' if 'shared' in options else versus} | {growth} |"


def one() -> Iterator[str]:
    t, y = decays(1)[["t", "y"]].to_numpy().T.copy()
    data, net = {"t": t, "y": y}, symnet.compile(TEXT, parameters=START)
    model, parameters = lmfit.Model(decay), lmfit.create_params(**START)
    runs = {
        "`fit` of a compiled formula": lambda: symnet.fit(net, data, "y", START),
        "`fit` of text": lambda: symnet.fit(TEXT, data, "y", START),
        "`fit` of text, six starts": lambda: symnet.fit(TEXT, data, "y", START, starts=6),
        "`fit` of text, no start": lambda: symnet.fit(TEXT, data, "y"),
        "`lmfit.Model.fit`": lambda: model.fit(y, parameters, t=t),
        "`lmfit.minimize`": lambda: lmfit.minimize(lambda p: decay(t, **p.valuesdict()) - y, parameters),
        "`curve_fit`": lambda: curve_fit(decay, t, y, list(START.values())),
    }
    yield f"| one decay of {POINTS} points | ms |\n|---|---|"
    for label, run in runs.items():
        yield f"| {label} | {seconds(run, 100) * 1e3:.2f} |"


def table(count: int) -> Iterator[str]:
    yield from (*many(count), "", *one())
