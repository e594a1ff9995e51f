"""The operator libraries under test, and the section on the ones that are chosen to ship."""

import tempfile
from collections.abc import Iterator, Sequence

import sympy as sp
import torch

import symnet
from benchmarks.paper.report import LABELS, Section, number, spread, table
from benchmarks.paper.study import RANGES, Study
from symnet.module import Net
from symnet.trained_ops.library import Library, load_library, save_library
from symnet.trained_ops.training.paper import best_library

MODELS = {"CalcNet": False, "G-CalcNet": True}


def chosen(study: Study, *, golden: bool) -> Library:
    """The library of the best runs, as `train_paper` makes it."""
    return best_library(study.library_runs(golden=golden), study.seeds, study.recipe)


def every_library(study: Study, *, golden: bool) -> Iterator[Library]:
    """Each seed's library, with no choosing, and last the chosen one."""
    runs = study.library_runs(golden=golden)
    for seed in range(study.seeds.count):
        yield Library(f"seed-{seed}", {task.operator: networks.unit(seed) for task, networks in runs.items()})
    yield chosen(study, golden=golden)


def compiled(formula: str | list[sp.Expr], inputs: Sequence[str], library: Library, domain: str = "real") -> Net:
    """The formula, in the form given, on the units of `library`."""
    with tempfile.TemporaryDirectory() as folder:
        save_library(library, folder)
        return symnet.compile(formula, list(inputs), ops=folder, domain=domain, rewrite=False)


def is_shipped(library: Library) -> bool:
    """Whether the package's library of that name has these very weights."""
    shipped = load_library(library.name).state_dict()
    return all(torch.equal(weights, shipped[key]) for key, weights in library.state_dict().items())


def run(study: Study) -> Section:
    """Tabulate each chosen unit beside the runs that it was chosen from."""
    rows, shipped = [], []
    for golden in (True, False):
        library = chosen(study, golden=golden)
        shipped.append(is_shipped(library))
        for index, (task, networks) in enumerate(study.library_runs(golden=golden).items()):
            best = library.certificates[task.operator]["chosen"]["run"]
            row = [f'`"{library.name}"`' if index == 0 else "", LABELS[task.operator]]
            for reach in RANGES.values():
                errors = study.test_errors(task, networks, reach)
                row += [f"**{number(errors[best])}**", spread(errors)]
            rows.append(row)
    sameness = "are the shipped ones, bit for bit" if all(shipped) else "**differ from the shipped ones**"
    text = f"""\
## The shipped libraries

`"paper"` has the golden base and `"paper-e"` base e. Both train on [-20, 20], as the paper's modules for f(x) and the
quartic do, with NACs for a + b and a − b and NALUs for the rest. **Each unit is the best of {study.seeds.count} seeds**
by its error on a validation set inside that range, so it flatters the recipe, and need not be the one that
extrapolates best. `symnet train --recipe paper --seed 0 --out DIR` (or `paper-e`) trains them again. The units chosen
in this run {sameness}.

```python
import symnet

product = symnet.compile("a*b", ops="paper")(a=-6.0, b=7.0).item()
assert product != -42 and abs(product + 42) < 0.1
assert symnet.compile("x^2", ops="paper")(x=0.0) < 0
```

They are for study. Near zero even a result's sign can be wrong, and they do not keep IEEE's infinities. Test MSE:

{table(["Library", "Unit", "Interpolation", "All seeds", "Extrapolation", "All seeds"], rows)}"""
    return Section(text)
