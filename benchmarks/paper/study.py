"""The size of a study, and the folder that keeps each finished batch so that a stopped run can be resumed."""

import dataclasses
import hashlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from symnet.trained_ops.files import replacing
from symnet.trained_ops.training.paper import LIBRARY_LIMIT
from symnet.trained_ops.training.paper_batch import Networks, Recipe
from symnet.trained_ops.training.paper_tasks import ADDITIVE, EXTRAPOLATION, OPERATORS, Seeds, Task

# The two test sets, by how many times the training range they cover.
RANGES = {"Interpolation": 1.0, "Extrapolation": EXTRAPOLATION}


@dataclass(frozen=True)
class Study:
    """What every experiment shares."""

    state: Path
    seeds: Seeds
    recipe: Recipe

    @property
    def folder(self) -> Path:
        """Where this study's batches are kept. Other seeds or another recipe get another folder."""
        digest = hashlib.sha256(repr((self.seeds, self.recipe)).encode()).hexdigest()
        folder = self.state / f"{self.seeds.count}-seeds-{digest[:8]}"
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def remembered(self, name: str, compute: Callable[[], Tensor]) -> Tensor:
        """The tensor kept under `name`, computed first if no earlier run finished it."""
        path = self.folder / f"{name}.safetensors"
        if not path.exists():
            print(f"running {name}", file=sys.stderr, flush=True)
            result = compute().contiguous()
            with replacing(path) as scratch:
                save_file({"result": result}, scratch)
        return load_file(path)["result"]

    def trained(self, name: str, task: Task, start: Networks, rate_factor: float = 1.0) -> Networks:
        """The networks `start` after training on `task`."""

        def train() -> Tensor:
            rates = tuple(rate * rate_factor for rate in self.recipe.rates)
            task.train(start, self.seeds, dataclasses.replace(self.recipe, rates=rates))
            return start.raw

        return dataclasses.replace(start, raw=self.remembered(f"{task.operator}-{task.limit:g}-{name}", train))

    def by_the_paper(self, operator: str, limit: float, *, gated: bool, golden: bool) -> tuple[Task, Networks]:
        """A task, and networks trained on it by the paper's recipe."""
        task = Task.of_paper(operator, limit, gated=gated)
        start = task.start(self.seeds, gated=gated, golden=golden)
        return task, self.trained(unit_name(gated=gated, golden=golden), task, start)

    def library_runs(self, *, golden: bool) -> dict[Task, Networks]:
        """The runs from which `train_paper` chooses a library."""
        return dict(
            self.by_the_paper(operator, LIBRARY_LIMIT, gated=operator not in ADDITIVE, golden=golden)
            for operator in OPERATORS
        )

    def test_errors(self, task: Task, networks: Networks, reach: float) -> Tensor:
        """Each seed's mean squared error on test samples from `reach` times the training range."""
        return task.errors(networks, self.seeds, "test", self.recipe.samples, reach)


def unit_name(*, gated: bool, golden: bool) -> str:
    """The paper's name for a kind of layer."""
    return ("G-" if golden else "") + ("NALU" if gated else "NAC")
