"""Table I's G-NALU column again, set up as in the authors' script, which differs from their paper."""

import torch

from benchmarks.paper import published
from benchmarks.paper.report import LABELS, Section, number, spread, table
from benchmarks.paper.study import RANGES, Study
from symnet.trained_ops.training.paper_batch import HIDDEN, Networks
from symnet.trained_ops.training.paper_tasks import OPERATORS, Task


def trained(study: Study, operator: str) -> tuple[Task, Networks]:
    """G-NALUs with normal initial weights, G = 10 and a gate on |x|, trained on signed pairs."""
    arity = OPERATORS[operator][0]
    task = Task(operator, 10, signed=arity == 2)
    generators = study.seeds.generators(f"{operator} script start")
    raw = torch.stack([torch.randn(3, HIDDEN * (arity + 1), generator=generator) for generator in generators])
    raw[:, 2] = 10
    return task, study.trained("script", task, Networks(raw, golden=True, magnitude_gate=True))


def run(study: Study) -> Section:
    """Tabulate the measured errors beside the published ones."""
    rows = []
    for operator in OPERATORS:
        task, networks = trained(study, operator)
        row = [LABELS[operator]]
        for title, reach in RANGES.items():
            row += [number(published.OPERATOR_MSE[title][operator][-1])]
            row += [spread(study.test_errors(task, networks, reach))]
        rows.append(row)
    text = f"""\
## Table I by the authors' script

The authors' [script](https://github.com/ashishrana160796/calcnet-experiments) differs from their paper. Its gate is
σ(G|x|) and starts at G = 10, which is wide open to the additive path. It draws Ŵ and M̂ from N(0, 1), and it trains
a·b and a / b on signed operands. G-NALU, set up that way:

{table(["Task", "Published", "Interpolation", "Published", "Extrapolation"], rows)}

Answering 0 to every signed a·b has an MSE of 10⁴/9 = 1,111."""
    return Section(text)
