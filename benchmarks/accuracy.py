"""Values and gradients against exact SymPy, with lambdify beside symnet.

    python -m benchmarks.accuracy CORPUS.jsonl ...    every formula of some corpus files
    python -m benchmarks.accuracy --random            error against depth and input magnitude, on random formulas

The exit status is 1 if symnet is outside the tolerance anywhere.
"""

import argparse
import importlib
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import sympy as sp
import torch
from tqdm import tqdm

import symnet
from benchmarks.corpus import read_formulas
from symnet.errors import import_extra
from symnet.inspection.oracle import Oracle
from symnet.inspection.oracle.comparison import Reference, Tally
from symnet.inspection.verify.sampling import Spacing

Builder = Callable[[sp.Expr, Sequence[sp.Symbol]], Callable[..., Any]]
PEER = "lambdify"
TOOLS: dict[str, Builder] = {
    "units": lambda expr, symbols: symnet.compile(expr, symbols, domain="real"),
    "torch": lambda expr, symbols: symnet.compile(expr, symbols, domain="real").fuse("torch"),
    "native": lambda expr, symbols: symnet.compile(expr, symbols, domain="real").fuse("native"),
    PEER: lambda expr, symbols: sp.lambdify(symbols, expr, "torch"),
}
SPACINGS: tuple[Spacing, ...] = ("value", "exponent")
DEPTHS = (1, 2, 4, 6, 8, 12, 16)
DECADES = (-100, -30, -10, -3, 0, 3, 10, 30, 100)


@dataclass
class Score:
    """How one tool did on a set of formulas."""

    formulas: int = 0
    faults: dict[str, str] = field(default_factory=dict)
    values: Tally = field(default_factory=Tally)
    derivatives: Tally = field(default_factory=Tally)

    def add(self, name: str, build: Callable[[], Callable[..., Any]], reference: Reference) -> None:
        self.formulas += 1
        try:
            values, derivatives = reference.judge(build())
        except Exception as error:  # whatever stops a tool is a result
            self.faults[name] = f"{type(error).__name__}: {str(error).splitlines()[0][:100]}"
            return
        self.values.samples += values.samples
        self.derivatives.samples += derivatives.samples
        if worst := max(values.failures or derivatives.failures, key=lambda sample: sample.bounds, default=None):
            what = "value" if worst.direction is None else "derivative"
            self.faults[name] = f"{what} off by {worst.bounds:.3g} bounds at {reference.points[worst.row]}"

    def cells(self) -> list[str]:
        return [
            f"{self.formulas - len(self.faults)} of {self.formulas}",
            *_cells(self.values),
            *_cells(self.derivatives),
        ]


HEADINGS = ["right"] + [
    f"{kind} {figure}" for kind in ("value", "gradient") for figure in ("ulps 50%", "99%", "worst bounds")
]


def _cells(tally: Tally) -> list[str]:
    median, high = tally.ulps_at((0.5, 0.99))
    return [f"{median:.2g}", f"{high:.3g}", f"{tally.worst.bounds if tally.worst else math.nan:.2g}"]


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in (headings, ["---"] * len(headings), *rows):
        print("| " + " | ".join(row) + " |")
    print()


def score_corpus(path: Path, tools: Sequence[str], count: int) -> dict[str, Score]:
    scores = {tool: Score() for tool in tools}
    unchecked = []
    for formula in tqdm(read_formulas(path), path.name, leave=False, disable=None):
        halves = zip(*(formula.sample(count // 2, spacing) for spacing in SPACINGS), strict=True)
        columns = [torch.tensor(np.concatenate(half)) for half in halves]
        reference = Reference(Oracle(formula.expr, formula.symbols), columns, refine="bounded")
        if all(answer.value.reason for [answer] in reference.answers):
            unchecked.append(formula.name)
            continue
        for tool, score in scores.items():
            score.add(formula.name, partial(TOOLS[tool], formula.expr, formula.symbols), reference)
    print(f"## {path.name}\n")
    print_table(["tool", *HEADINGS], ([tool, *score.cells()] for tool, score in scores.items()))
    first = scores[tools[0]]
    for kind, tally in (("Values", first.values), ("Derivatives", first.derivatives)):
        print(f"{kind} with no finite bound: {tally.unbounded.total()} of {len(tally.samples)} {dict(tally.unbounded)}")
    print(f"Formulas left out, as no point has a bound: {unchecked}")
    for tool, score in scores.items():
        for name, fault in score.faults.items():
            print(f"- {tool}, {name}: {fault}")
    print()
    return scores


def random_formulas(depth: int, count: int) -> list[sp.Expr]:
    """Distinct formulas from the strategy that the property tests use."""
    hypothesis = import_extra("hypothesis", "dev")
    strategies = importlib.import_module("tests.strategies")
    found: dict[sp.Expr, None] = {}
    settings = hypothesis.settings(
        max_examples=4 * count,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )

    def collect(expr: sp.Expr) -> None:
        found[expr] = None

    settings(hypothesis.given(strategies.formulas(depth=depth))(collect))()
    return list(found)[-count:]  # Hypothesis starts with its simplest


def score_random(tools: Sequence[str], formulas: int, count: int) -> dict[tuple[str, int, str], Score]:
    scores: dict[tuple[str, int, str], Score] = defaultdict(Score)
    symbols = sp.symbols("x y z")
    generator = np.random.default_rng(0)
    cases = [("depth", depth, depth, 0) for depth in DEPTHS] + [("magnitude", decade, 4, decade) for decade in DECADES]
    trees = {depth: random_formulas(depth, formulas) for depth in DEPTHS}
    for axis, level, depth, decade in tqdm(cases, "random formulas", leave=False, disable=None):
        for expr in trees[depth]:
            sizes = 10 ** (decade + generator.uniform(-1, 1, (len(symbols), count)))
            columns = torch.tensor(sizes * generator.choice([1, 1, 1, -1], sizes.shape)).unbind()
            reference = Reference(Oracle(expr, symbols), columns, refine="bounded")
            for tool in tools:
                scores[axis, level, tool].add(str(expr), partial(TOOLS[tool], expr, symbols), reference)
    for axis, heading in (("depth", "depth"), ("magnitude", "log10 of inputs")):
        print(f"## Error against {axis}\n")
        print_table(
            [heading, "tool", *HEADINGS, "values with no bound"],
            (
                [
                    str(level),
                    tool,
                    *score.cells(),
                    f"{score.values.unbounded.total() / (len(score.values.samples) or 1):.0%}",
                ]
                for (name, level, tool), score in scores.items()
                if name == axis
            ),
        )
    for (_, _, tool), score in scores.items():
        for name, fault in score.faults.items() if tool != PEER else ():
            print(f"- {tool}, {name}: {fault}")
    return scores


def plot_random(scores: dict[tuple[str, int, str], Score], tools: Sequence[str], path: Path) -> None:
    figure = import_extra("matplotlib.figure", "plot").Figure(figsize=(9, 5.5), layout="constrained")
    panels = figure.subplots(2, 2, sharex="col", sharey=True)
    for row, kind in enumerate(("values", "derivatives")):
        for column, (axis, levels) in enumerate((("depth", DEPTHS), ("magnitude", DECADES))):
            panel = panels[row][column]
            for number, tool in enumerate(tools):
                quantiles = np.array([getattr(scores[axis, level, tool], kind).ulps_at((0.5, 0.9)) for level in levels])
                look = {"color": f"C{number}", **({"markersize": 10, "fillstyle": "none"} if tool == PEER else {})}
                panel.plot(quantiles[:, 0], "o-", linewidth=1, label=f"{tool}, median", **look)
                panel.plot(quantiles[:, 1], "^--", linewidth=1, label=f"{tool}, 90%", **look)
            panel.set_xticks(
                range(len(levels)), [str(level) if axis == "depth" else f"$10^{{{level}}}$" for level in levels]
            )
            panel.set_yscale("symlog", linthresh=1)
            panel.set(ylabel="" if column else f"{kind}: error in ulps")
            panel.grid(alpha=0.3)
    panels[1][0].set_xlabel("depth of the formula (inputs near 1)")
    panels[1][1].set_xlabel("magnitude of the inputs (depth 4)")
    figure.legend(*panels[0][0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=100)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", nargs="*", type=Path)
    parser.add_argument("--random", action="store_true")
    parser.add_argument("--plot", type=Path, help="with --random: a picture to write")
    parser.add_argument("--tools", nargs="+", choices=list(TOOLS), default=list(TOOLS))
    parser.add_argument("--quick", action="store_true", help="a few points only")
    options = parser.parse_args()
    if not (options.corpus or options.random):
        parser.error("give a corpus file, or --random")
    torch.set_num_threads(1)
    results: list[tuple[str, Score]] = []
    for path in options.corpus:
        results += score_corpus(path, options.tools, 4 if options.quick else 100).items()
    if options.random:
        scores = score_random(options.tools, *((3, 2) if options.quick else (50, 10)))
        results += [(tool, score) for (_, _, tool), score in scores.items()]
        if options.plot:
            plot_random(scores, options.tools, options.plot)
    return any(score.faults for tool, score in results if tool != PEER)


if __name__ == "__main__":
    sys.exit(main())
