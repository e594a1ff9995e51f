"""Conditions, and the rows that only the compiler puts into a graph."""

import math

import pytest
import sympy as sp
import torch
from hypothesis import given
from hypothesis import strategies as st
from mpmath import mp

import symnet
from symnet.compiler.operators import OPERATORS
from tests.exactness import assert_matches_sympy
from tests.operators.cases import CONDITIONS, FEW, INTERNAL, SOME, between, column, x, y

EDGES = st.sampled_from([0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan])


@pytest.mark.parametrize("name", CONDITIONS)
def test_conditions(name):
    text, holds = CONDITIONS[name]
    net = symnet.compile(f"Piecewise((1, {text}), (0, 0 < 1))", ["x", "y"])
    assert name == "truth" or name in net.compiled.formula.graph.ops

    @SOME
    @given(st.lists(st.tuples(EDGES | st.floats(), EDGES | st.floats()), min_size=8, max_size=8))
    def check(rows):
        assert net(*column(rows).T).tolist() == [holds(*row) for row in rows]

    check()


@pytest.mark.parametrize("names", INTERNAL)
def test_rows_that_the_compiler_adds(names):
    expr, options = INTERNAL[names]
    net = symnet.compile(expr, [x, y], **options)
    assert set(names.split()) <= net.compiled.unit_graph.ops | net.compiled.formula.graph.ops

    @FEW
    @given(st.lists(st.tuples(between(-2, 2), between(-2, 2)), min_size=3, max_size=3))
    def check(rows):
        rows += [(0.75, -1.25), (-1.0, 2.0)]
        assert_matches_sympy(net, expr.doit(), rows, domain=net.domain, unbounded=3)

    check()


def test_dirac_delta():
    points = column([-2.0, -0.0, 0.0, 1e-300, math.inf, math.nan]).requires_grad_()
    values = symnet.compile([sp.DiracDelta(x), sp.DiracDelta(x, 1)])(points)
    expected = [[0, 0], [math.inf, math.nan], [math.inf, math.nan], [0, 0], [0, 0], [math.nan, math.nan]]
    torch.testing.assert_close(values.detach(), column(expected), equal_nan=True)
    assert torch.autograd.grad(values[0].sum(), points)[0][0] == 0
    assert symnet.compile("DiracDelta(x)").to_sympy() == sp.DiracDelta(x)


def test_nan_if_negative():
    result = OPERATORS["nan_if_negative"].kernel(column([2.0, 2.0, 2.0]), column([-1e-300, -0.0, 4.0]))
    torch.testing.assert_close(result, column([math.nan, 2, 2]), equal_nan=True)


@pytest.mark.parametrize("s", [2.5, 0.5 + 3j])
def test_mixed_derivatives_of_zeta(s):
    expr = sp.Derivative(sp.zeta(x, y), x, 2, y)
    net = symnet.compile(expr, domain="complex" if s.imag else "real")
    assert net(s, 1.5).item() == pytest.approx(complex(mp.diff(lambda a: mp.zeta(s, a, 2), 1.5)), rel=1e-13)
