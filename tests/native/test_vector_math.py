"""The kernels' own elementary functions: their accuracy, and the flags that they set."""

import math

import mpmath
import pytest
import sympy as sp
import torch
from sympy.codegen.cfunctions import expm1

import symnet
from tests.native.agreement import random

a, b, c, d, e = SYMBOLS = sp.symbols("a:e")
EXPRESSIONS = [sp.exp(a), sp.log(b), sp.sin(c), sp.cos(d), sp.sin(e), sp.cos(e), expm1(a), sp.tanh(a)]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_each_is_within_two_ulps_over_its_whole_range(dtype):
    info, native = torch.finfo(dtype), symnet.compile(EXPRESSIONS, SYMBOLS, rewrite=False).fuse("native")
    smallest = info.tiny * info.eps
    powers = torch.linspace(math.log(smallest) - 2, math.log(info.max) - 1e-4, 400, dtype=torch.float64)
    near_one = random(400) * 10 ** -(3 * random(400, seed=1).abs())
    quarter_turns = (10 ** torch.linspace(0, 13, 400, dtype=torch.float64)).round() * math.pi / 2
    exponents, angles = (
        torch.cat([powers, near_one]),
        torch.cat([quarter_turns, random(400) * 10 ** random(400, seed=2)]),
    )
    columns = [each.to(dtype) for each in (exponents, exponents.exp().clamp(min=smallest), *[angles] * 3)]
    results = native(*columns)
    with mpmath.workprec(100):
        for expression, found in zip(EXPRESSIONS, results.T.tolist(), strict=True):
            for point, value in zip(columns[SYMBOLS.index(expression.args[0])].tolist(), found, strict=True):
                exact = getattr(mpmath, expression.func.__name__)(point)
                assert abs(value - exact) <= max(2 * info.eps * abs(exact), smallest), (expression, point)
    # A rare argument in one lane does not change the others.
    order = torch.randperm(800, generator=torch.Generator().manual_seed(0))
    assert torch.equal(native(*(each[order] for each in columns)), results[order])


@pytest.mark.parametrize("dtype, far", [(torch.float64, (709.9, 800, 1e4)), (torch.float32, (88.8, 110, 1e4))])
def test_an_exponential_that_leaves_the_range_is_noticed(dtype, far):
    native = symnet.compile("log(exp(a) + exp(b)*c)").fuse("native")
    for value in (*far, *(-1.04 * each for each in far)):
        at = torch.tensor([0, value], dtype=dtype)
        torch.testing.assert_close(native(at, at, torch.ones_like(at)), at + math.log(2))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_lengths_neither_overflow_nor_underflow(dtype):
    info, native = torch.finfo(dtype), symnet.compile(["sqrt(a^2 + b^2)", "sqrt(a^2 + b^2 + c^2)"]).fuse("native")
    sizes = torch.logspace(math.log10(info.tiny) + 3, math.log10(info.max) - 1, 200, dtype=torch.float64)
    sides = torch.cat([random(200, 3) * sizes[:, None], torch.tensor([[0.0, 0, 0], [0, 0, -2]])]).to(dtype)
    expected = torch.tensor([[math.hypot(*row[:2]), math.hypot(*row)] for row in sides.tolist()], dtype=torch.float64)
    torch.testing.assert_close(native(*sides.T).double(), expected, rtol=2 * info.eps, atol=0)


def test_a_rare_argument_is_right_wherever_it_stands_among_pairs_of_vectors():
    net = symnet.compile("exp(a) + log(b) + sin(c)", rewrite=False)
    native, usual = net.fuse("native"), random(3, 37).abs()
    for row in range(0, 37, 3):
        for place, rare in enumerate((720.0, 1e-310, 1e22)):
            inputs = usual.clone()
            inputs[place, row] = rare
            torch.testing.assert_close(native(*inputs), net(*inputs), rtol=1e-14, atol=1e-14)
