"""The usual workflow for a universal differential equation: train an MLP in torchdiffeq, then regress on its values."""

import itertools
import time
from collections.abc import Iterator

import numpy as np
import sympy as sp
import torch

from benchmarks.unknown_terms.cases import Case
from symnet.errors import import_extra

_WIDTH, _RATE = 32, 0.02
# With every state measured, training starts from each measurement and runs for this many intervals.
_WINDOW = 5


class Hybrid(torch.nn.Module):
    """The known equations, with an MLP for the unknown. Its input and output are scaled by the data."""

    def __init__(self, case: Case, measured: list[int]) -> None:
        super().__init__()
        unknown, starts = sp.Symbol("u"), np.array(case.row["inits"], float)
        rates = [rate.replace(sp.cot, lambda x: 1 / sp.tan(x)) for rate in case.rates(unknown)]
        self.known = sp.lambdify([*case.states, unknown], rates, "torch")
        seen = case.noisy[..., measured]
        centre, spread = starts.mean(0), np.maximum(abs(starts).max(0), seen.std((0, 1)).mean())
        centre[measured], spread[measured] = seen.mean((0, 1)), seen.std((0, 1))
        self.centre, self.spread = torch.tensor(centre), torch.tensor(spread)
        self.size = float(np.gradient(seen, case.times, axis=1).std())
        linear, tanh = torch.nn.Linear, torch.nn.Tanh
        layers = linear(len(centre), _WIDTH), tanh(), linear(_WIDTH, _WIDTH), tanh(), linear(_WIDTH, 1)
        torch.nn.init.zeros_(layers[-1].weight)
        torch.nn.init.zeros_(layers[-1].bias)
        self.mlp = torch.nn.Sequential(*layers).double()

    def unknown(self, x: torch.Tensor) -> torch.Tensor:
        return self.size * self.mlp((x - self.centre) / self.spread)[..., 0]

    def forward(self, _: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return torch.stack(self.known(*x.unbind(-1), self.unknown(x)), -1)


def _trained(case: Case, measured: list[int], seconds: float) -> tuple[np.ndarray, np.ndarray]:
    """States along the trajectories, and the MLP's values there. With a hidden state, the horizon grows."""
    odeint = import_extra("torchdiffeq", "bench").odeint
    torch.manual_seed(0)
    model, began = Hybrid(case, measured), time.process_time()
    optimiser = torch.optim.Adam(model.parameters(), _RATE)
    data, times = torch.tensor(case.noisy).transpose(0, 1), torch.tensor(case.times)
    states, is_complete = data, len(measured) == len(case.states)
    while (used := (time.process_time() - began) / seconds) < 1:
        if is_complete:
            goal = data.unfold(0, _WINDOW + 1, 1).permute(3, 0, 1, 2)
            first = goal[0]
        else:
            goal = data[: max(3, round(len(times) * min(1, (1.3 * used) ** 2)))]
            first = torch.tensor(case.row["inits"], dtype=torch.float64)
        try:
            path = odeint(model, first, times[: len(goal)], rtol=1e-4, atol=1e-6, options={"max_num_steps": 200})
        except AssertionError:
            # The solution blows up, so train on the first interval alone.
            goal, path = goal[:2], odeint(model, first, times[:2], method="euler")
        states = data if is_complete else path.detach()
        optimiser.param_groups[0]["lr"] = _RATE * min(1, 2.02 - 2 * used)
        optimiser.zero_grad()
        ((path - goal) / model.spread)[..., measured].square().mean().backward()
        if torch.nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite():
            optimiser.step()
    points = states.flatten(0, 1)
    return points.numpy(), model.unknown(points).detach().numpy()


def formulas(case: Case, measured: list[int], seconds: float) -> Iterator[sp.Expr]:
    """What PySINDy's thresholded least squares makes of the MLP, for each of several libraries and thresholds."""
    points, values = _trained(case, measured, seconds)
    ps = import_extra("pysindy", "bench")
    monomials = [sorted(sp.itermonomials(case.states, degree), key=str) for degree in (1, 2, 3, 4)]
    waves = [wave(state) for state in case.states for wave in (sp.sin, sp.cos)]
    products = [a * b for a, b in itertools.combinations([*case.states, *waves], 2)]
    for terms in (*monomials[1:], monomials[0] + waves, monomials[0] + waves + products):
        library = np.column_stack(np.broadcast_arrays(*sp.lambdify(case.states, terms)(*points.T)))
        norms = np.linalg.norm(library, axis=0) / np.linalg.norm(values)
        for threshold in (0.02, 0.05, 0.1, 0.2, 0.4, 0.7) if np.isfinite(norms).all() else ():
            weights = ps.STLSQ(threshold, alpha=1e-3 * values @ values).fit(library / norms, values).coef_[0] / norms
            yield sp.Add(*(float(weight) * term for weight, term in zip(weights, terms, strict=True) if weight))
