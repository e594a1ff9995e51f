"""What `fit` minimises: weighted residuals under a loss. It remembers the best point that it has been asked about."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from symnet.fitting.factors import Factors, decompose
from symnet.fitting.model import Model
from symnet.fitting.samples import Array, Samples

# z = (residual / scale)² -> the loss and its first two derivatives, and the scale that keeps 95% of the efficiency
# of least squares on Gaussian noise, in standard deviations.
LOSSES: dict[str, tuple[Callable[[Array], tuple[Array, Array, Array]], float]] = {
    "huber": (
        lambda z: (
            np.where(z > 1, 2 * z**0.5 - 1, z),
            np.maximum(z, 1) ** -0.5,
            (z > 1) * np.maximum(z, 1) ** -1.5 / -2,
        ),
        1.345,
    ),
    "soft_l1": (lambda z: (2 * z / ((1 + z) ** 0.5 + 1), (1 + z) ** -0.5, (1 + z) ** -1.5 / -2), 1.287),
    "cauchy": (lambda z: (np.log1p(z), 1 / (1 + z), -1 / (1 + z) ** 2), 2.385),
}
# Stands for a residual that is not finite, so that an optimiser takes a shorter step.
_HUGE = 1e150
_SECONDS_WITHOUT_BAR = 2


class Objective:
    def __init__(self, model: Model, samples: Samples, *, progress: bool) -> None:
        self.model = model
        self.target = model.flatten(samples.target)
        self.root_weights: Array | None = None
        if samples.weights is not None:
            self.root_weights = np.sqrt(
                model.flatten(samples.weights * (1 + 1j) if model.is_complex else samples.weights)
            )
        # The residuals whose weight is not 0.
        self.counted = slice(None) if self.root_weights is None else self.root_weights > 0
        self.loss: str | None = None
        self.scale = 1.0
        self.best, self.least_cost = model.start, math.inf
        # The plain mean squared error at each point that was the best so far.
        self.history: list[float] = []
        self._factors: tuple[bytes, Factors] | None = None
        self._bar: Any = None
        self._bar_due = time.monotonic() + _SECONDS_WITHOUT_BAR if progress else math.inf

    def mean_square(self, errors: Array) -> float:
        return float(errors @ errors) / len(errors) * (1 + self.model.is_complex)

    def use_loss(self, loss: str, scale: float) -> None:
        self.loss, self.scale = loss, scale
        self.least_cost = self.cost(self.residuals(self.best, record=False))

    def rho(self, z: Array) -> Array:
        assert self.loss
        return np.array(LOSSES[self.loss][0](z))

    def cost(self, residuals: Array) -> float:
        if self.loss:
            return float(self.scale**2 * self.rho((residuals / self.scale) ** 2)[0].sum())
        return float(residuals @ residuals)

    def residuals(self, point: Array, *, record: bool = True) -> Array:
        errors = self.model.values(point) - self.target
        residuals = errors if self.root_weights is None else errors * self.root_weights
        cost = self.cost(residuals)
        if not (cost < _HUGE**2 and np.isfinite(point).all()):
            return np.full_like(residuals, _HUGE)
        if record and cost < self.least_cost:
            self.best, self.least_cost = point.copy(), cost
            self.history.append(self.mean_square(errors))
        if time.monotonic() > self._bar_due:
            self._show_progress()
        return residuals

    def cost_at(self, point: Array) -> float:
        return self.cost(self.residuals(point))

    def is_finite(self, point: Array) -> bool:
        return bool(self.residuals(point)[0] != _HUGE)

    def jacobian(self, point: Array) -> Array:
        jacobian = self.model.jacobian(point)
        return jacobian if self.root_weights is None else jacobian * self.root_weights[:, None]

    def factors(self, point: Array) -> Factors:
        if self._factors is None or self._factors[0] != point.tobytes():
            self._factors = point.tobytes(), decompose(self.jacobian(point))
        return self._factors[1]

    def _show_progress(self) -> None:
        if self._bar is None:
            self._bar = tqdm(desc="fit", unit=" evaluations", leave=False)
        if self.history:
            self._bar.set_postfix_str(f"loss {self.history[-1]:.6g}", refresh=False)
        self._bar.update(self.model.evaluations - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
