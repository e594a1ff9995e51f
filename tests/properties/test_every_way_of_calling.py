"""Random formulas against SymPy, through each way of calling. FORMULAS_SCALE=10 takes ten times as many."""

import functools

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import symnet
from symnet.errors import UnsupportedError
from tests import strategies
from tests.exactness import assert_within_tolerance, reference_for
from tests.range.cases import SYMBOLS, cases, wrong_numbers
from tests.range.ways import SCALE, SLOW, WAYS
from tests.strategies import formulas, points

GRAMMARS = strategies.REAL, strategies.BRANCHING, strategies.CANCELLING, strategies.ARITHMETIC
# test_random_formulas.py and tests/range/ have these three.
OTHER_WAYS = [way for way in WAYS if way not in ("eager", "fused", "native")]


def drawn(count, source):
    found = []

    @settings(max_examples=count + 3, phases=[Phase.generate])
    @given(source)
    def collect(example):
        found.append(example)

    collect()
    # The first examples are the simplest.
    return found[::-1][:count]


@functools.cache
def random_formulas():
    """From each grammar in turn, with the oracle's answers."""
    groups = [drawn(2 * SCALE, st.tuples(formulas(grammar), points(float, float, float))) for grammar in GRAMMARS]
    return [
        (expr, grammar.symbols, reference_for(expr, grammar.symbols, rows))
        for group in zip(*groups, strict=True)
        for grammar, (expr, rows) in zip(GRAMMARS, group, strict=True)
    ]


@functools.cache
def formulas_out_of_range():
    """Of each dtype in turn."""
    both = zip(*(drawn(3 * SCALE, cases(dtype)) for dtype in (torch.float64, torch.float32)), strict=True)
    return [case for pair in both for case in pair if case.points]


class Given(torch.autograd.Function):
    """Values whose derivatives are known."""

    @staticmethod
    def forward(ctx, values, slopes, *columns):
        ctx.slopes = slopes
        return values.clone()

    @staticmethod
    def backward(ctx, seed):
        return None, None, *(ctx.slopes * seed).unbind(1)


def results(way, expr, inputs, columns):
    """None if C has no form of a function."""
    try:
        values, slopes = WAYS[way](symnet.compile(expr, inputs), columns)
    except UnsupportedError as error:
        assert way == "to_c" and "C99 has no form" in str(error)
        return None
    return values, slopes[:, 0]


@pytest.mark.parametrize("way", OTHER_WAYS)
def test_random_formulas(way):
    checked = 0
    for expr, inputs, reference in random_formulas()[: SCALE if way in SLOW else None]:
        print(expr)
        if found := results(way, expr, inputs, reference.columns):
            tallies = assert_within_tolerance(functools.partial(Given.apply, *found), reference, unbounded=None)
            checked += sum(len(tally.checked) for tally in tallies)
    assert checked


@pytest.mark.parametrize("way", OTHER_WAYS)
def test_parts_out_of_range(way):
    checked = 0
    for case in formulas_out_of_range()[: SCALE if way in SLOW else None]:
        if found := results(way, case.expr, SYMBOLS, list(torch.tensor(case.points, dtype=case.dtype).T.contiguous())):
            for point, computed, answers in zip(case.points, torch.cat(found, 1).tolist(), case.answers, strict=True):
                assert not wrong_numbers(computed, answers), (case.expr, point, computed, answers)
                checked += 1
    assert checked
