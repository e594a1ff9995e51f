"""Tables II and III: f(x) = a + b/c·√d − e + f², step by step and end to end, against three baselines."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.paper import published
from benchmarks.paper.libraries import MODELS, compiled, every_library
from benchmarks.paper.mlp import Perceptrons
from benchmarks.paper.report import Ratio, Section, median, number, spread, table, tally, verdict
from benchmarks.paper.study import RANGES, Study
from symnet.trained_ops.library import Library, load_library
from symnet.trained_ops.training.paper import LIBRARY_LIMIT
from symnet.trained_ops.training.paper_batch import HIDDEN, Networks, optimise
from symnet.trained_ops.training.paper_tasks import Seeds, mean_squared_error

FORMULA = "a + b/c*sqrt(d) - e + f^2"
INPUTS = "abcdef"
STEPS = {
    "T1": ("sqrt(d)", ["d"], torch.sqrt),
    "T2": ("f^2", ["f"], torch.square),
    "T3": ("b/c", ["b", "c"], torch.div),
    "T4": ("T3*T1", ["T3", "T1"], torch.mul),
    "T5": ("a + T4", ["a", "T4"], torch.add),
    "T6": ("T5 - e", ["T5", "e"], torch.sub),
    "T7": ("T6 + T2", ["T6", "T2"], torch.add),
}
BASELINES = ("NALU-MLP", "NAC-MLP", "MLP")


def examples(seeds: Seeds, purpose: str, count: int, reach: float = 1.0) -> dict[str, Tensor]:
    """The inputs and the true value of each step, all `(seeds, 1, count)`."""
    x = (2 * seeds.uniform(f"formula {purpose}", len(INPUTS), count) - 1) * (LIBRARY_LIMIT * reach)
    values = dict(zip(INPUTS, x.split(1, 1), strict=True))
    values["d"] = values["d"].abs()
    for name, (_, operands, function) in STEPS.items():
        values[name] = function(*(values[operand] for operand in operands))  # type: ignore[operator]
    return values


def test_sets(study: Study) -> list[dict[str, Tensor]]:
    """The interpolation samples and the extrapolation samples."""
    return [examples(Seeds(study.seeds.seed, 1), "test", study.recipe.samples, reach) for reach in RANGES.values()]


def end_to_end(output: Tensor, target: Tensor) -> Tensor:
    """`(seeds, 2)`: the mean squared error and the median absolute error. A NaN is an infinite error."""
    distances = (output - target).abs().flatten(1).nan_to_num(nan=torch.inf, posinf=torch.inf)
    return torch.stack([mean_squared_error(output, target), distances.median(1).values], 1)


def library_errors(library: Library, tests: list[dict[str, Tensor]]) -> Tensor:
    """`(tests, 9)`: the MSE of each step on true operands, then the two errors of the whole formula."""
    steps = {name: compiled(text, operands, library) for name, (text, operands, _) in STEPS.items()}
    whole = compiled(FORMULA, INPUTS, library)
    rows = []
    for values in tests:
        row = [mean_squared_error(net(*map(values.get, STEPS[name][1])), values[name]) for name, net in steps.items()]
        rows.append(torch.cat([*row, end_to_end(whole(*map(values.get, INPUTS)), values["T7"])[0]]))
    return torch.stack(rows)


def baseline(study: Study, name: str) -> Callable[[Tensor], Tensor]:
    """One network of the units' shape to a seed, trained on the whole formula."""
    values = examples(study.seeds, "training", study.recipe.samples)
    x, target = torch.cat([values[key] for key in INPUTS], 1).float(), values["T7"].float()
    if name == "MLP":
        model = Perceptrons((len(INPUTS), HIDDEN, 1), torch.positive)
        weights = study.remembered("formula-MLP", lambda: model.train(study.seeds, x, target, study.recipe))
        return functools.partial(model, weights)

    def train() -> Tensor:
        generators = study.seeds.generators("formula start")
        networks = Networks.start(generators, len(INPUTS), gated=name == "NALU-MLP", golden=False)
        optimise(networks.raw, networks.gradient, x, target, study.recipe)
        return networks.raw

    return Networks(study.remembered(f"formula-{name}", train), golden=False)


def baseline_errors(study: Study, name: str, tests: list[dict[str, Tensor]]) -> Tensor:
    """`(seeds, tests, 2)`: the two end-to-end errors."""
    model = baseline(study, name)
    inputs = [torch.cat([values[key] for key in INPUTS], 1).expand(study.seeds.count, -1, -1) for values in tests]
    return torch.stack([end_to_end(model(x), values["T7"]) for x, values in zip(inputs, tests, strict=True)], 1)


def share_rows(title: str, errors: dict[str, Tensor], exact: Tensor) -> list[list[str]]:
    """Table II for one range, from each model's `(seeds and chosen, 9)` errors."""
    rows = []
    for step, (name, (text, _, _)) in enumerate(STEPS.items()):
        row = [title if step == 0 else "", f"{name} = `{text}`"]
        for model in MODELS:
            shares = errors[model][:, step] / errors[model][:, : len(STEPS)].sum(1)
            row += [number(published.STEP_SHARES[title][model][step]), spread(shares[:-1]), number(shares[-1])]
        rows.append([*row, number(exact[step])])
    return rows


def total_rows(title: str, errors: dict[str, Tensor], exact: Tensor) -> list[list[str]]:
    """Table III for one range, with a column to each model."""
    goals = published.FORMULA_MSE[title]
    rows = [[f"**{title}**", "published", *map(number, goals.values()), ""]]
    measures: dict[str, Callable[[Tensor], Tensor]] = {
        "Sum of the steps' MSEs": lambda each: each[..., : len(STEPS)].sum(-1),
        "End-to-end MSE": lambda each: each[..., -2],
        "Median absolute error": lambda each: each[..., -1],
    }
    for index, (label, measure) in enumerate(measures.items()):
        over_seeds = [spread(measure(errors[model][:-1])) for model in MODELS]
        baselines = [spread(measure(errors[name])) if index else "" for name in BASELINES]
        of_chosen = [number(measure(errors[model][-1])) for model in MODELS]
        rows.append([label, "seeds", *over_seeds, *baselines, ""])
        rows.append(["", "shipped", *of_chosen, *[""] * len(BASELINES), number(measure(exact))])
    return rows


def findings(by_range: dict[str, dict[str, Tensor]]) -> list[tuple[str, str, str]]:
    """Whether G-CalcNet has its published shares and sums, and whether it beats the baselines."""
    close, reached, beaten, sums, contests = [], [], [], [], []
    for title, errors in by_range.items():
        steps = errors["G-CalcNet"][:-1, : len(STEPS)]
        totals = steps.sum(1)
        for step, share in zip(steps.T, published.STEP_SHARES[title]["G-CalcNet"], strict=True):
            close.append(share / 2 <= median(step / totals) <= share * 2)
        goal = published.FORMULA_MSE[title]["G-CalcNet"]
        reached.append(median(totals) <= goal)
        sums.append(f"{title.lower()}: {tally(totals <= goal)} seeds reach {goal}")
        ratios = {name: Ratio.of(errors["G-CalcNet"][:-1, -2], errors[name][:, -2]) for name in BASELINES}
        beaten += [ratio.high < 1 for ratio in ratios.values()]
        contests.append(f"{title.lower()}: " + ", ".join(f"{ratio} of {name}'s" for name, ratio in ratios.items()))
    nearness = f"{sum(close)} of the {len(close)} median shares within a factor of 2 of the published ones"
    contest = verdict(sum(beaten), len(beaten)) if any(beaten) else "not shown"
    return [
        ("Table II, G-CalcNet's shares", "yes" if all(close) else "no", nearness),
        ("Table III, G-CalcNet's sum of per-step errors", verdict(sum(reached), len(reached)), "; ".join(sums)),
        ("G-CalcNet beats the baselines in end-to-end MSE", contest, "; ".join(contests) + " (95% intervals)"),
    ]


def run(study: Study) -> Section:
    """Tabulate the measured errors beside the published ones."""
    tests = test_sets(study)
    errors = {name: baseline_errors(study, name, tests) for name in BASELINES}
    for model, golden in MODELS.items():
        errors[model] = torch.stack([library_errors(each, tests) for each in every_library(study, golden=golden)])
    exact = library_errors(load_library("exact"), tests)
    by_range = {title: {name: each[:, index] for name, each in errors.items()} for index, title in enumerate(RANGES)}
    shares, totals = [], []
    for index, title in enumerate(RANGES):
        shares += share_rows(title, by_range[title], exact[index])
        totals += total_rows(title, by_range[title], exact[index])
    columns = [heading for model in MODELS for heading in (f"{model}, published", "seeds", "shipped")]
    text = f"""\
## Tables II and III: f(x)

f(x) = `{FORMULA}`, compiled by symnet with `rewrite=False`. Inputs are uniform on [-20, 20], or on
[-100, 100] for extrapolation, with d ≥ 0. "Seeds" are the libraries of one seed each, with no choosing. A step's error
is its MSE on *true* operands. Those of T4 to T7 often lie outside the units' training range even for interpolation,
and the MSEs are again ruled by the few samples with c near 0.

Table II, each step's share of the summed errors. The exact library's column is the step's MSE itself.

{table(["", "Step", *columns, '`"exact"`'], shares)}

Table III. The paper's figure for CalcNet is a *sum of per-step errors*, which leaves out how one step magnifies
another's error; for the baselines it can only be end to end. Each baseline is one network of two layers and 3 hidden
units, trained on the whole formula by the same recipe. The MLP has linear activations, as the paper says.

{table(["", "", *MODELS, *BASELINES, '`"exact"`'], totals)}"""
    return Section(text, findings(by_range))
