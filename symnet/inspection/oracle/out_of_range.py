"""Judging a number where a part of the formula overflows or underflows, so that it has no error bound."""

import cmath
from collections.abc import Sequence

from symnet.inspection.oracle.comparison import Reference, Sample, Tally, distance
from symnet.inspection.oracle.error_bounds import TOLERANCE, Number
from symnet.inspection.oracle.oracle import OUT_OF_RANGE, Exact, Oracle
from symnet.inspection.oracle.precision import mp, working_precision


def judge_out_of_range(
    oracle: Oracle, reference: Reference, tallies: Sequence[Tally], rows: range, most: int
) -> list[Sample]:
    """Where a part overflows or underflows, compare with the true value in `most` of the rows. Gives the wrong ones.

    A number that is within the tolerance all the same now counts as checked.
    """
    open_samples = [
        (tally, place, sample)
        for tally in tallies
        for place, sample in enumerate(tally.samples)
        if sample.exact.reason in OUT_OF_RANGE and sample.row in rows
    ]
    suspects = sorted((sample for *_, sample in open_samples), key=_looks_ordinary)
    chosen = list(dict.fromkeys(sample.row for sample in suspects))[:most]
    answers = {row: oracle.without_overflow(reference.points[row]) for row in chosen}
    wrong = []
    for tally, place, sample in open_samples:
        exact = sample.counterpart(answers[sample.row]) if sample.row in answers else sample.exact
        if exact.reason or exact.value is None or mp.isnan(exact.value):
            continue
        judged = reference.rejudged(sample, exact)
        if _is_spoilt(sample.computed, exact, oracle):
            wrong.append(judged)
        elif judged.bounds <= TOLERANCE and oracle.format.tiny <= abs(exact.value) < oracle.format.huge:
            tally.samples[place] = judged
    return wrong


def _is_spoilt(computed: complex, exact: Exact, oracle: Oracle) -> bool:
    """Whether a number that the format could hold has lost half its digits, beyond what the tolerance allows."""
    with working_precision(2 * oracle.format.bits):
        value: Number = exact.value
        slack = TOLERANCE * (exact.bound + oracle.format.tiny) + oracle.format.small * abs(value)
        is_held = float(abs(value) + slack) < oracle.format.huge
        return bool(is_held and distance(computed, value) > slack)


def _looks_ordinary(sample: Sample) -> tuple[bool, bool]:
    return cmath.isfinite(sample.computed), bool(sample.computed)
