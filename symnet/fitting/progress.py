"""A bar that appears only once a fit has taken a while."""

import math
import sys
import threading
import time
from typing import Any

from tqdm.auto import tqdm

_SECONDS_WITHOUT_BAR, _SECONDS_BETWEEN_REFRESHES = 2, 0.5


class Progress:
    """`show` gives the count and the loss, and `doing` says what the fit is busy with."""

    def __init__(self, unit: str, total: int | None = None, *, shown: bool) -> None:
        self._options = {"unit": f" {unit}", "total": total, "leave": False}
        self._due = time.monotonic() + _SECONDS_WITHOUT_BAR if shown else math.inf
        self._bar: Any = None
        self._title, self._count, self._loss = "fit", 0, math.nan
        self._lock = threading.Lock()
        self._closed: threading.Event | None = None

    def show(self, count: int, loss: float | None = None) -> None:
        self._count, self._loss = count, self._loss if loss is None else loss
        if time.monotonic() > self._due:
            self._refresh()

    def doing(self, what: str) -> None:
        """From now on a thread keeps the bar going, since such work may not call `show` for a long time."""
        self._title = f"fit, {what}"
        if self._closed is None and self._due < math.inf:
            self._closed = threading.Event()
            threading.Thread(target=self._keep_refreshing, args=(self._closed,), daemon=True).start()

    def _keep_refreshing(self, closed: threading.Event) -> None:
        while not closed.wait(max(self._due - time.monotonic(), _SECONDS_BETWEEN_REFRESHES)):
            self._refresh()

    def _refresh(self) -> None:
        with self._lock:
            if self._due == math.inf:
                return
            if self._bar is None:
                # In a log or a pipe, each refresh adds a line.
                interval = 0.1 if sys.stderr.isatty() else 30
                self._bar = tqdm(
                    **self._options, desc=self._title, initial=self._count, mininterval=interval, miniters=0
                )
            if not math.isnan(self._loss):
                self._bar.set_postfix_str(f"loss {self._loss:.6g}", refresh=False)
            self._bar.set_description_str(self._title, refresh=False)
            self._bar.update(self._count - self._bar.n)

    def close(self) -> None:
        with self._lock:
            self._due = math.inf
            if self._closed:
                self._closed.set()
            if self._bar is not None:
                self._bar.close()
