"""Random formulas with a part out of range and a result within it."""

import pytest
import torch
from hypothesis import Phase, given, settings

from benchmarks.range_worker import evaluate
from tests.backends import on_all_backends
from tests.range.cases import cases, wrong_numbers


@on_all_backends
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_values_and_gradients_are_right(backend, dtype):
    count, checked = round(settings().max_examples * (0.03 if backend == "native" else 0.2)), []

    @settings(max_examples=count, phases=[Phase.generate])
    @given(cases(dtype))
    def check(case):
        # A formula with a function that C lacks stays with the torch code.
        rows = case.points and evaluate(case.expr, dtype, case.points, "auto" if backend == "native" else backend)
        for point, computed, answers in zip(case.points, rows, case.answers, strict=True):
            assert not wrong_numbers(computed, answers), (point, computed, answers)
            checked.append(point)

    check()
    assert len(checked) > count
