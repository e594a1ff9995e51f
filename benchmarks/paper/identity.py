"""The identity-function experiment of Trask and others' NALU paper: learn y = x on [-5, 5], test on [-20, 20]."""

import dataclasses
import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.paper.mlp import Perceptrons
from benchmarks.paper.pictures import picture
from benchmarks.paper.report import Section, median, spread, table
from benchmarks.paper.study import Study, unit_name
from symnet.trained_ops.training.paper_batch import Networks, optimise

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "ReLU6": functional.relu6,
    "ELU": functional.elu,
    "ReLU": functional.relu,
    "linear": torch.positive,
}
GRID = torch.linspace(-20, 20, 161, dtype=torch.float64)


def measure(study: Study) -> dict[str, Tensor]:
    """Each model's absolute error, `(seeds, points of GRID)`."""
    recipe = dataclasses.replace(study.recipe, samples=min(study.recipe.samples, 1024), batch=64)
    x = (10 * study.seeds.uniform("identity", 1, recipe.samples) - 5).float()
    grid = GRID.expand(study.seeds.count, 1, -1)

    def perceptron(activation: str) -> Tensor:
        model = Perceptrons((1, 8, 8, 8, 1), ACTIVATIONS[activation])
        return model(model.train(study.seeds, x, x, recipe), grid)

    def unit(gated: bool) -> Tensor:
        networks = Networks.start(study.seeds.generators("identity start"), 1, gated=gated, golden=True)
        optimise(networks.raw, networks.gradient, x, x, recipe)
        return networks(grid)

    models = {name: functools.partial(perceptron, name) for name in ACTIVATIONS}
    models |= {unit_name(gated=gated, golden=True): functools.partial(unit, gated) for gated in (False, True)}
    return {name: (study.remembered(f"identity-{name}", model) - grid)[:, 0].abs() for name, model in models.items()}


def run(study: Study) -> Section:
    """Plot and tabulate the error of each kind of network."""
    errors = measure(study)
    with picture(study, "identity", (7.5, 3.6)) as figure:
        axes = figure.subplots()
        axes.axvspan(-5, 5, color="0.92")
        for name, error in errors.items():
            axes.plot(GRID, error.mean(0), "-" if name in ACTIVATIONS else "--", label=name)
        axes.set(xlabel="x (grey: the training range)", ylabel="mean absolute error", xlim=(-20, 20))
        figure.legend(loc="outside right center", frameon=False)
    outside = {name: error[:, GRID.abs() > 5].mean(1) for name, error in errors.items()}
    rows = [[name, spread(error[:, GRID.abs() <= 5].mean(1)), spread(outside[name])] for name, error in errors.items()]
    text = f"""\
## The identity function

The experiment that motivates the units, from Trask and others' "Neural Arithmetic Logic Units" (2018): learn y = x on
[-5, 5] and test on [-20, 20]. The perceptrons have three hidden layers of 8 units, and G-NAC and G-NALU the two layers
used above. All train by the schedule above, on 1,024 samples in batches of 64. The plot is the mean over seeds,
so one G-NALU's pole, where it divides by a value near zero, shows as a spike.

![Error of each network against x](images/paper-identity.png)

{table(["Network", "Mean absolute error inside", "Outside"], rows)}"""
    best_bent = min(median(outside[name]) for name in ACTIVATIONS if name != "linear")
    holds = median(outside["G-NAC"]) < best_bent
    evidence = "see [the identity function](#the-identity-function)"
    claim = "A NAC extrapolates y = x better than nonlinear perceptrons"
    return Section(text, [(claim, "yes" if holds else "no", evidence)])
