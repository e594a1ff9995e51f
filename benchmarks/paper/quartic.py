"""Table IV: the four roots of a quartic, by its formula, on units that were not trained for it."""

import itertools

import sympy as sp
import torch
from torch import Tensor

from benchmarks.paper import published
from benchmarks.paper.libraries import MODELS, compiled, every_library
from benchmarks.paper.report import Section, median, number, spread, table, tally, verdict
from benchmarks.paper.study import Study
from symnet import formulas
from symnet.trained_ops.library import Library, load_library
from symnet.trained_ops.training.paper import LIBRARY_LIMIT
from symnet.trained_ops.training.paper_tasks import EXTRAPOLATION, Seeds

COEFFICIENTS = ("alpha", "beta", "gamma", "delta", "epsilon")
FAILURES_ALLOWED = 0.001
ORDERS = torch.tensor(list(itertools.permutations(range(4))))


def cases(study: Study) -> Tensor:
    """`(cases, 5)` coefficients: half from the training range, half from five times that."""
    count = study.recipe.samples
    coefficients = (2 * Seeds(study.seeds.seed, 1).uniform("quartic", count, 5)[0] - 1) * LIBRARY_LIMIT
    coefficients[count // 2 :] *= EXTRAPOLATION
    return coefficients


def true_roots(coefficients: Tensor) -> Tensor:
    """`(cases, 4)` eigenvalues of the companion matrices, which owe nothing to the formula."""
    companion = torch.diag(coefficients.new_ones(3), -1).repeat(len(coefficients), 1, 1)
    companion[:, 0] = -coefficients[:, 1:] / coefficients[:, :1]
    roots: Tensor = torch.linalg.eigvals(companion)
    return roots


def distances(found: Tensor, roots: Tensor) -> Tensor:
    """How far each found root is from its own true one, in the pairing with the least squared error."""
    apart = (found[:, :, None] - roots[:, None, :]).abs().nan_to_num(nan=torch.inf, posinf=torch.inf)
    pairings = apart[:, torch.arange(4), ORDERS]
    # A result that is not finite is as far from one root as from another, and leaves the choice to the rest.
    costs = pairings.nan_to_num(posinf=0).square().sum(2)
    return pairings[torch.arange(len(found)), costs.argmin(1)]


def summary(found: Tensor, roots: Tensor) -> Tensor:
    """`(3, 4)`: each root's MSE over its finite results, median absolute error, and share of results not finite."""
    errors = distances(found, roots)
    finite = found.isfinite()
    mse = errors.square().where(finite, torch.nan).nanmean(0).nan_to_num(nan=torch.inf, posinf=torch.inf)
    return torch.stack([mse, errors.median(0).values, (~finite).double().mean(0)])


def run(study: Study) -> Section:
    """Tabulate the measured errors beside the published ones."""
    coefficients = cases(study)
    roots = true_roots(coefficients)
    formula = list(formulas.quartic(*sp.symbols(COEFFICIENTS)))

    def measure(library: Library) -> Tensor:
        net = compiled(formula, COEFFICIENTS, library, "complex").fuse("torch")
        return summary(torch.cat([net(*block.unbind(1)) for block in coefficients.split(8192)]), roots)

    def kept(model: str, library: Library) -> Tensor:
        # The formula has about a thousand units, which makes this as slow as training.
        return study.remembered(f"quartic-{model}-{library.name}", lambda: measure(library))

    exact = measure(load_library("exact"))
    errors = {
        model: torch.stack([kept(model, library) for library in every_library(study, golden=golden)])
        for model, golden in MODELS.items()
    }
    for each in errors.values():
        # A library must not earn a small MSE by failing on the hard cases.
        each[:, 0].masked_fill_(each[:, 2] > FAILURES_ALLOWED, torch.inf)
    zeros = summary(torch.zeros_like(roots), roots)[1].mean()
    rows = []
    for index, label in enumerate(("MSE", "Median absolute error")):
        for root in range(4):
            row = [label if root == 0 else "", f"Y{root + 1}"]
            for model in MODELS:
                goal = "{} ± {}".format(*published.ROOT_MSE[model][root]) if index == 0 else ""
                row += [goal, spread(errors[model][:-1, index, root]), number(errors[model][-1, index, root])]
            rows.append([*row, number(exact[index, root])])
    row = ["Share not finite", "all"]
    for model in MODELS:
        row += ["", spread(errors[model][:-1, 2].mean(1)), number(errors[model][-1, 2].mean())]
    rows.append([*row, number(exact[2].mean())])
    columns = [heading for model in MODELS for heading in (f"{model}, published", "seeds", "shipped")]
    text = f"""\
## Table IV: the quartic

`symnet.formulas.quartic`, compiled in the complex domain and fused, on {len(coefficients):,} quartics:
half with coefficients uniform on [-20, 20] and half on [-100, 100]. The paper does not say how it solved the resolvent
cubic or what it did with complex values, so this is one reading of it. The error is the distance to the companion
matrix's eigenvalues, in the pairing kindest to the result. It is the error of x = y − β/4α, one step after the
paper's y. The MSE is over the finite results, and is given as ∞ where over {FAILURES_ALLOWED:.1%} are not finite.
For scale, answering 0 to every root has a median absolute error of {number(zeros)}.

{table(["", "Root", *columns, '`"exact"`'], rows)}"""
    golden_mse = errors["G-CalcNet"][:-1, 0]
    goals = torch.tensor([goal for goal, _ in published.ROOT_MSE["G-CalcNet"]])
    reached = sum(median(each) <= float(goal) for each, goal in zip(golden_mse.T, goals, strict=True))
    evidence = f"{tally((golden_mse <= goals).all(1))} seeds reach the four figures"
    return Section(text, [("Table IV, G-CalcNet's roots", verdict(reached, len(goals)), evidence)])
