"""Is the golden base anything more than a smaller learning rate and a smaller start?"""

import torch
from torch import Tensor

from benchmarks.paper import published
from benchmarks.paper.report import LABELS, Ratio, Section, rate, table
from benchmarks.paper.study import RANGES, Study, unit_name
from symnet.trained_ops.layers import LOG_GOLDEN_RATIO
from symnet.trained_ops.training.paper_tasks import ADDITIVE, OPERATORS

# Base e, with these factors on the learning rate and on the initial weights.
CONTROLS = {
    "rate": (LOG_GOLDEN_RATIO, 1.0),
    "start": (1.0, LOG_GOLDEN_RATIO),
    "both": (LOG_GOLDEN_RATIO, LOG_GOLDEN_RATIO),
}
RIVALS = {"plain": "base e", "rate": "e, rate × ln φ", "start": "e, start × ln φ", "both": "e, both × ln φ"}
SCALING = [operator for operator in OPERATORS if operator not in ADDITIVE]


def measure(study: Study, operator: str) -> dict[str, dict[str, Tensor]]:
    """Each seed's error by range and variant, for the kind of unit that a library has for `operator`."""
    gated = operator not in ADDITIVE
    task, golden = study.by_the_paper(operator, 10, gated=gated, golden=True)
    variants = {"golden": golden, "plain": study.by_the_paper(operator, 10, gated=gated, golden=False)[1]}
    for name, (rate_factor, start_factor) in CONTROLS.items():
        start = task.start(study.seeds, gated=gated, golden=False)
        start.raw.mul_(start_factor)
        variants[name] = study.trained(f"control-{name}", task, start, rate_factor)
    return {
        title: {name: study.test_errors(task, networks, reach) for name, networks in variants.items()}
        for title, reach in RANGES.items()
    }


def run(study: Study) -> Section:
    """Compare the golden base with base e at the same, and at matched, learning rates and starts."""
    errors = {operator: measure(study, operator) for operator in OPERATORS}

    def pooled(title: str, variant: str, operators: list[str]) -> Tensor:
        return torch.cat([errors[operator][title][variant] for operator in operators])

    def against(rival: str, title: str, operators: list[str]) -> Ratio:
        return Ratio.of(pooled(title, "golden", operators), pooled(title, rival, operators))

    groups = {f"{LABELS[name]}, {unit_name(gated=name in SCALING, golden=False)}": [name] for name in OPERATORS}
    groups["**The four NALUs**"] = SCALING
    ratios = [
        [title if index == 0 else "", label, *(str(against(rival, title, operators)) for rival in RIVALS)]
        for title in RANGES
        for index, (label, operators) in enumerate(groups.items())
    ]
    goals = {name: published.OPERATOR_MSE["Extrapolation"][name][-1] for name in SCALING}
    rates = [
        [LABELS[name], *(rate(errors[name]["Extrapolation"][variant] <= goal) for variant in ["golden", *RIVALS])]
        for name, goal in goals.items()
    ]
    text = f"""\
## The golden base, with a control

σφ(x) = σ(x ln φ) and tanhφ(x) = tanh(x ln φ), and Nadam's step does not depend on the gradient's scale. So a golden
unit *is* a base-e unit whose learning rate and initial weights are multiplied by ln φ = {LOG_GOLDEN_RATIO:.3f}.
Only Nadam's ε and rounding tell the two apart, though a long run can magnify either. The control trains base-e units
with one factor, the other, and both, from the same random numbers and on the same samples as the golden ones.

The golden unit's MSE divided by its rival's, seed by seed: the median and its 95% interval, from order statistics.
Below 1, the golden base is better. The intervals are not corrected for the number of comparisons, so a few will miss
1 by chance. Whether a smaller rate and start help depends on the start itself, which the paper does not give. The NACs'
errors are mostly float32 rounding.

{table(["", "Task", *RIVALS.values()], ratios)}

Seeds that extrapolate as well as Table I's G-NALU, with Wilson's 95% interval:

{table(["Task", "golden", *RIVALS.values()], rates)}"""

    def finding(claim: str, rival: str) -> tuple[str, str, str]:
        inside, outside = (against(rival, title, SCALING) for title in RANGES)
        if inside.low > 1 or outside.low > 1:
            answer = "no"
        else:
            answer = "yes" if inside.high < 1 and outside.high < 1 else "not shown"
        evidence = f"its MSE is {inside} times as large in the range and {outside} outside (95% intervals)"
        return claim, answer, evidence

    return Section(
        text,
        [
            finding("G-NALU beats NALU, over a·b, a / b, a² and √a", "plain"),
            finding("G-NALU beats a NALU whose learning rate and start are scaled by ln φ", "both"),
        ],
    )
