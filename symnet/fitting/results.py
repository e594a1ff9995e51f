"""What `fit` and `repair` give back."""

import math
import os
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from symnet.compiler.frontend.exporter import Values
from symnet.fitting.plotting import plot_fit
from symnet.fitting.samples import Array, Samples
from symnet.module import Net


def _plain(value: Any) -> Any:
    """As JSON holds it: None for a number that is not finite, and a complex one as [re, im]."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, list | tuple | complex):
        return [_plain(item) for item in ((value.real, value.imag) if isinstance(value, complex) else value)]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@dataclass(eq=False, repr=False)
class _Result:
    net: Net
    # The plain mean squared error, whatever was minimised.
    loss: float
    _samples: Samples = field(kw_only=True)
    _predicted: Array = field(kw_only=True)

    @property
    def residuals(self) -> Array:
        """Target minus formula: a row per sample, and a column per output if there are several."""
        residuals: Array = self._samples.target - self._predicted
        return residuals[:, 0] if residuals.shape[1] == 1 else residuals

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A matplotlib figure of the fit above its residuals, which is also saved if a `path` is given."""
        return plot_fit(self.net.compiled.formula, self._samples, self._predicted, path)


@dataclass(eq=False, repr=False)
class FitResult(_Result):
    """`params` and `stderr` are by name. `inseparable` names those that the data do not fix: their error is inf."""

    params: dict[str, Any]
    stderr: dict[str, Any]
    inseparable: tuple[str, ...]
    converged: bool
    # `loss` at the start, and after each step that improved the fit.
    history: list[float]
    evaluations: int
    _values: Values = field(kw_only=True)

    @cached_property
    def expr(self) -> Any:
        """The formula as this fit left it."""
        return self.net.compiled.to_sympy(self._values)

    def to_dict(self) -> dict[str, Any]:
        """The result in the types of JSON."""
        fields = ("loss", "params", "stderr", "inseparable", "converged", "evaluations", "history")
        return {"expr": str(self.expr)} | {name: _plain(getattr(self, name)) for name in fields}

    def __repr__(self) -> str:
        lines = [f"loss {self.loss:.6g}, {'converged' if self.converged else 'not converged'}"]
        for name, value in self.params.items():
            error = self.stderr[name]
            if np.ndim(value):
                value, error = (np.array2string(part, precision=6, threshold=8) for part in (value, error))
                lines.append(f"{name} = {value} ± {error}")
            else:
                lines.append(f"{name} = {value:.9g} ± {error:.3g}")
        if self.inseparable:
            lines.append(f"the data cannot separate {', '.join(self.inseparable)}")
        return "\n".join(lines)


@dataclass(eq=False, repr=False)
class RepairResult(_Result):
    """`status` is `"unchanged"`, `"repaired"` or `"failed"`. Unless it is `"repaired"`, `expr` is the one given."""

    expr: Any
    changes: list[str]
    status: str
    message: str
    evaluations: int

    @property
    def ok(self) -> bool:
        """Whether `expr` explains the data."""
        return self.status != "failed"

    def to_dict(self) -> dict[str, Any]:
        """The result in the types of JSON."""
        fields = ("loss", "changes", "status", "ok", "message")
        return {"expr": str(self.expr)} | {name: _plain(getattr(self, name)) for name in fields}

    def __repr__(self) -> str:
        return "\n".join((self.message, *self.changes, f"formula: {self.expr}", f"loss {self.loss:.6g}"))
