"""Timing several contenders side by side, and printing the results."""

import math
import platform
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch


def race(
    contenders: Mapping[str, Callable[[], Any]],
    seconds: float = 0.002,
    rounds: int = 3,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """The best seconds per call. The contenders take turns, so that a slow spell of the machine hits all alike."""
    repeats, best = {}, dict.fromkeys(contenders, math.inf)
    for name, call in contenders.items():
        call()
        repeats[name] = max(1, min(1000, int(seconds / once(call))))
    for _ in range(rounds):
        for name, call in contenders.items():
            start = clock()
            for _ in range(repeats[name]):
                call()
            best[name] = min(best[name], (clock() - start) / repeats[name])
    return best


def once(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n{title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    processor = next((line.partition(":")[2].strip() for line in lines if "model name" in line), platform.machine())
    return f"{processor}, Python {platform.python_version()}, torch {torch.__version__}"
