"""The one check of a compiled formula against SymPy, for values and gradients, within the documented tolerance."""

import numpy as np
import torch

from symnet.inspection.columns import computes_as_written
from symnet.inspection.oracle import Oracle
from symnet.inspection.oracle.comparison import Reference
from symnet.inspection.oracle.error_bounds import TOLERANCE
from symnet.inspection.oracle.out_of_range import judge_out_of_range


def reference_for(expr, inputs, points, *, domain="real", dtype=torch.float64, gradients=True, as_written=False):
    """The oracle's answers, to pass to `assert_within_tolerance` for each of several back ends."""
    if isinstance(points, dict):
        by_name = {str(key): column for key, column in points.items()}
        columns = [np.asarray(by_name[str(leaf)]) for leaf in inputs]
    else:
        columns = [np.asarray(column) for column in zip(*(p if np.ndim(p) else [p] for p in points), strict=True)]
    tensors = [
        torch.tensor(column, dtype=dtype.to_complex() if np.iscomplexobj(column) else dtype) for column in columns
    ]
    oracle = Oracle(expr, inputs, domain=domain, dtype=dtype, gradients=gradients, as_written=as_written)
    return Reference(oracle, tensors, refine=False)


def assert_within_tolerance(function, reference, *, unbounded=0):
    """See `assert_matches_sympy`."""
    values, derivatives = reference.judge(function)
    skipped = {sample.row for sample in values.samples + derivatives.samples if sample.exact.reason}
    if not reference.oracle.as_written:
        rows = range(len(reference.points))
        lost = judge_out_of_range(reference.oracle, reference, (values, derivatives), rows, len(rows))
        assert not lost, f"a part out of range spoils {lost[0]} at {reference.points[lost[0].row]}"
    for tally in (values, derivatives):
        if tally.failures:
            worst = tally.worst
            what = "value" if worst.direction is None else f"derivative {worst.direction}"
            raise AssertionError(
                f"{len(tally.failures)} of {len(tally.checked)} are off by more than {TOLERANCE} bounds. Worst: {what} "
                f"of entry {worst.entry} at {reference.points[worst.row]} is {worst.computed!r}, "
                f"not {complex(worst.exact.value)!r} ({worst.bounds:.3g} bounds of {float(worst.exact.bound):.3g})"
            )
    assert unbounded is None or len(skipped) <= unbounded, (
        f"{len(skipped)} points have no finite bound, where {unbounded} may: "
        f"{dict(values.unbounded + derivatives.unbounded)} at {[reference.points[row] for row in sorted(skipped)][:5]}"
    )
    return values, derivatives


def assert_matches_sympy(net, expr, points, *, inputs=None, unbounded=0, **options):
    """Check `net(*columns)` against `expr`, and return the tallies of its values and its derivatives.

    points: rows in the order of `inputs` (plain numbers for one input), or `{symbol or name: column}`. A column that
        holds a complex number is passed as a complex tensor.
    inputs: `net.inputs` by default; give them if `net` is any other callable.
    unbounded: how many points may have no finite bound (overflow, pole, kink, ...), so that a test cannot pass by
        checking nothing. None allows any number.
    options: `domain="complex"`, `dtype=torch.float32`, `gradients=False`.
    """
    options.setdefault("as_written", not hasattr(net, "compiled") or computes_as_written(net.compiled))
    reference = reference_for(expr, net.inputs if inputs is None else inputs, points, **options)
    return assert_within_tolerance(net, reference, unbounded=unbounded)
