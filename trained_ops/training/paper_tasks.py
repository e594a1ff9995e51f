"""The paper's six arithmetic tasks: their samples, and a batch of seeds trained and scored on one of them."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .paper_batch import Networks, Recipe, optimise

# Each operator's arity, and what labels its samples.
OPERATORS: dict[str, tuple[int, Callable[..., Tensor]]] = {
    "add": (2, torch.add),
    "sub": (2, torch.sub),
    "mul": (2, torch.mul),
    "div": (2, torch.div),
    "square": (1, torch.square),
    "sqrt": (1, torch.sqrt),
}
ADDITIVE = ("add", "sub")
EXTRAPOLATION = 5.0


@dataclass(frozen=True)
class Seeds:
    """`count` independent runs derived from one `seed`. A run's random numbers do not depend on `count`."""

    seed: int
    count: int

    def generators(self, purpose: str) -> list[torch.Generator]:
        """One generator to a run, independent of those for any other purpose."""
        streams = np.random.SeedSequence([self.seed, zlib.crc32(purpose.encode())]).spawn(self.count)
        return [torch.Generator().manual_seed(int(stream.generate_state(1)[0])) for stream in streams]

    def uniform(self, purpose: str, *shape: int) -> Tensor:
        """`(count, *shape)` float64 numbers in (0, 1]."""
        draws = [torch.rand(shape, generator=generator, dtype=torch.float64) for generator in self.generators(purpose)]
        return 1 - torch.stack(draws)


@dataclass(frozen=True)
class Task:
    """An operator on uniform samples from [-limit, limit], or from their magnitudes."""

    operator: str
    limit: float
    signed: bool

    @classmethod
    def of_paper(cls, operator: str, limit: float, *, gated: bool) -> "Task":
        """The task as the paper sets it: only the NACs' sums and differences see signs."""
        return cls(operator, limit, signed=operator in ADDITIVE and not gated)

    @property
    def arity(self) -> int:
        """The number of operands."""
        return OPERATORS[self.operator][0]

    def examples(self, seeds: Seeds, purpose: str, count: int, reach: float = 1.0) -> tuple[Tensor, Tensor]:
        """Inputs `(seeds, arity, count)` from `reach` times the range, and their targets `(seeds, 1, count)`."""
        x = seeds.uniform(f"{self.operator} {purpose}", self.arity, count)
        if self.signed:
            x = 2 * x - 1
        elif self.operator == "sub":
            # The paper gives its NALUs no negative targets.
            x = x.sort(1, descending=True).values
        x = x * (self.limit * reach)
        return x, OPERATORS[self.operator][1](*x.split(1, 1))

    def start(self, seeds: Seeds, *, gated: bool, golden: bool) -> Networks:
        """Untrained networks. Both bases get the same raw weights, so that their runs can be compared in pairs."""
        return Networks.start(seeds.generators(f"{self.operator} start"), self.arity, gated=gated, golden=golden)

    def train(
        self, networks: Networks, seeds: Seeds, recipe: Recipe, after_epoch: Callable[[], object] = lambda: None
    ) -> None:
        """Train `networks` in place, in float32 as Keras does."""
        x, target = self.examples(seeds, "training", recipe.samples)
        optimise(networks.raw, networks.gradient, x.float(), target.float(), recipe, after_epoch)

    def errors(self, networks: Networks, seeds: Seeds, purpose: str, count: int, reach: float = 1.0) -> Tensor:
        """Each run's mean squared error in float64, infinite if it diverged. All runs get the same samples."""
        x, target = self.examples(Seeds(seeds.seed, 1), purpose, count, reach)
        return mean_squared_error(networks(x.expand(len(networks.raw), -1, -1)), target)


def mean_squared_error(output: Tensor, target: Tensor) -> Tensor:
    """The mean over all axes but the first, with NaN counted as an infinite error."""
    return (output - target).square().flatten(1).mean(1).nan_to_num(nan=torch.inf, posinf=torch.inf)
