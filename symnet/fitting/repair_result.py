"""What `repair` gives back."""

import os
from dataclasses import dataclass, field
from typing import Any

from symnet.fitting.comparison import plot_module, residuals_of
from symnet.fitting.report import plain
from symnet.fitting.samples import Array, Samples
from symnet.module import Net


@dataclass(eq=False, repr=False)
class RepairResult:
    """`status` is `"unchanged"`, `"repaired"` or `"failed"`. Unless it is `"repaired"`, `expr` is the one given."""

    net: Net
    # The plain mean squared error.
    loss: float
    expr: Any
    changes: list[str]
    status: str
    message: str
    evaluations: int
    _samples: Samples = field(kw_only=True)
    _predicted: Array = field(kw_only=True)

    @property
    def ok(self) -> bool:
        """Whether `expr` explains the data."""
        return self.status != "failed"

    @property
    def residuals(self) -> Array:
        """Target minus formula, for each sample."""
        return residuals_of(self._samples, self._predicted)

    def plot(self, path: str | os.PathLike[str] | None = None, *, log: str | None = None) -> Any:
        """A matplotlib figure of the formula above its residuals, which is also saved if a `path` is given."""
        return plot_module(self.net, self._samples, self._predicted, path, log)

    def to_dict(self) -> dict[str, Any]:
        """The result in the types of JSON."""
        fields = ("loss", "changes", "status", "ok", "message")
        return {"expr": str(self.expr)} | {name: plain(getattr(self, name)) for name in fields}

    def __repr__(self) -> str:
        return "\n".join((self.message, *self.changes, f"formula: {self.expr}", f"loss {self.loss:.6g}"))
