"""Running the experiments, and putting their sections together as one page."""

import dataclasses
import json
import os
import platform
import re
import shutil
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.paper import control, formula, identity, libraries, operators, quartic, script, surfaces
from benchmarks.paper.report import Section, table
from benchmarks.paper.study import Study
from symnet.trained_ops.files import replacing

EXPERIMENTS: dict[str, Callable[[Study], Section]] = {
    "libraries": libraries.run,
    "operators": operators.run,
    "script": script.run,
    "control": control.run,
    "formula": formula.run,
    "quartic": quartic.run,
    "surfaces": surfaces.run,
    "identity": identity.run,
}


def run_experiment(study: Study, name: str) -> Section:
    """Run one experiment, training only what is not yet kept, and keep its section."""
    section = EXPERIMENTS[name](study)
    with replacing(study.folder / f"{name}.json") as scratch:
        scratch.write_text(json.dumps(dataclasses.asdict(section)), encoding="utf-8")
    return section


def unfinished(study: Study) -> list[str]:
    """The experiments that have no section yet."""
    return [name for name in EXPERIMENTS if not (study.folder / f"{name}.json").exists()]


def write_page(study: Study, folder: Path, command: str) -> Path:
    """Write `paper.md` and its pictures from the kept sections."""
    sections = [Section(**json.loads((study.folder / f"{name}.json").read_bytes())) for name in EXPERIMENTS]
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for picture in study.folder.glob("paper-*.png"):
        with replacing(folder / "images" / picture.name) as scratch:
            shutil.copyfile(picture, scratch)
    parts = [_opening(study, sections, command), *(section.text for section in sections)]
    with replacing(folder / "paper.md") as scratch:
        scratch.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    return folder / "paper.md"


def _machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    processor = model[1] if model else platform.machine()
    software = f"{platform.system()}, Python {platform.python_version()}, torch {torch.__version__}"
    return f"{processor} ({torch.backends.cpu.get_cpu_capability()}, {os.cpu_count()} cores), {software}"


def _opening(study: Study, sections: list[Section], command: str) -> str:
    recipe = study.recipe
    rates = ", ".join(f"{rate:g}" for rate in recipe.rates)
    return f"""\
# The paper's experiments

symnet follows the CalcNet paper (ICTAI 2019). This page runs its experiments again by its own recipe, and sets the
published figures beside the measured ones. symnet's default library, `"exact"`, does not use that recipe.

## What replicates

{table(["Claim", "Replicates?", "Evidence"], [finding for section in sections for finding in section.findings])}

An error replicates where the median seed is at least as good as the published figure.

## Method

`{command}` wrote this page, on {_machine()}.
It needs the `plot` extra. Each finished batch of seeds or of quartics is kept in `runs/paper/`, so a stopped run
carries on where it was; delete that folder to start afresh. Name experiments to run only those:
{", ".join(f"`{name}`" for name in EXPERIMENTS)}.
`--quick` is a smoke test. The runs are chaotic, so on another processor single seeds will come out differently.

| | From the paper | Chosen here, where the paper is silent |
| --- | --- | --- |
| Network | two layers, 3 hidden units, the gate σ(Gx) | ε = 1e-7; Glorot-uniform start, Keras's default |
| Samples | {recipe.samples:,}; magnitudes for a·b, a / b, a² and √a; no negative targets for a NALU | uniform; \
a NALU gets magnitudes for a + b too, and a ≥ b ≥ 0 for a − b |
| Training | Nadam on the MSE, {recipe.epochs} epochs each at {rates} | batches of {recipe.batch:,}; float32 |
| Testing | the training range, and five times it | {recipe.samples:,} fresh samples, the same for all seeds; float64 |
| Seeds | | {study.seeds.count}, each with its own start and training samples |

ε and the batch size are those of the authors' script, whose start is tried in
[a section of its own](#table-i-by-the-authors-script).
A figure such as 2 (1 to 9) is the median over seeds, then the best and the worst, unless it is called an interval."""
