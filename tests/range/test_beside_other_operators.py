"""Parts out of range around tables, matrices, solvers and users' functions; and what is said where they are left."""

import math

import pytest
import sympy as sp
import torch

import symnet
from tests.backends import assert_same, doubles, on_all_backends, on_torch_backends, using

x, y, t = sp.symbols("x y t")
i = sp.Symbol("i", integer=True)
LOG_COSH = 800 - math.log(2)


def value_and_gradient(net, *point, dtype=torch.float64):
    columns = [torch.tensor([value], dtype=dtype, requires_grad=True) for value in point]
    value = net(*columns)
    return [part.item() for part in (value, *torch.autograd.grad(value, columns))]


@on_all_backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_factor_from_a_table(backend, dtype):
    table = sp.IndexedBase("a", shape=(3,))
    expr = table[i] * sp.log(sp.cosh(x)) + table[0]
    net = using(backend, symnet.compile(expr, [x, i], parameters={table: [1.0, 2.0, 3.0]}))
    column = torch.tensor([800, 1, 800, 800], dtype=dtype, requires_grad=True)
    values, small = net(column, torch.tensor([2, 2, 0, 2])), math.log(math.cosh(1))
    by_x, by_table = torch.autograd.grad(values.sum(), [column, *net.parameters()])
    assert_same(values.detach(), [3 * LOG_COSH + 1, 3 * small + 1, LOG_COSH + 1, 3 * LOG_COSH + 1], rtol=1e-6)
    assert_same(by_x, [3, 3 * math.tanh(1), 1, 3], rtol=1e-6)
    assert_same(by_table, [LOG_COSH + 4, 0, 2 * LOG_COSH + small], rtol=1e-6)


@on_all_backends
@pytest.mark.parametrize(
    "around",
    [
        lambda u: sp.Function("f")(u),
        lambda u: sp.Determinant(sp.diag(u, sp.Matrix([[1, x, 0], [0, 1, y], [0, 0, 1]]))),
        lambda u: sp.Integral(2 * t * sp.sqrt(u**2 + t), (t, 0, 1)),
    ],
    ids=["function", "determinant", "integral"],
)
def test_the_slope_of_a_quotient_in_an_argument(backend, around):
    expr = around(y / x**6)
    if expr.has(sp.Function("f")):
        net = symnet.compile(expr, [x, y], functions={"f": lambda u: u.clone()})
        net = net if backend == "units" else net.fuse("torch")
    else:
        net = using(backend, symnet.compile(expr, [x, y]))
    found = value_and_gradient(net, 2.0**-13, 2.0**-20, dtype=torch.float32)
    assert found == pytest.approx([2.0**58, -6 * 2.0**71, 2.0**78], rel=1e-5)


@on_torch_backends
def test_the_argument_of_a_solver(backend):
    net = using(backend, symnet.compile(symnet.implicit(t**3 - sp.log(sp.cosh(x)), t, guess=1)))
    assert value_and_gradient(net, 800) == pytest.approx([LOG_COSH ** (1 / 3), LOG_COSH ** (-2 / 3) / 3])


@on_torch_backends
def test_a_branch_that_is_not_taken_stays_out_of_the_gradient(backend):
    inside = sp.Determinant(sp.diag(sp.sqrt(x * y) * x, sp.Matrix([[1, x, 0], [0, 1, y], [0, 0, 1]])))
    net = using(backend, symnet.compile(sp.Piecewise((inside, x > 0), (x * y, True))))
    assert value_and_gradient(net, -2, 3) == [-6, 3, -2]


def test_explain_knows_that_a_row_is_redone():
    data = {"a": 150, "x": 145}
    explanation = symnet.explain(symnet.compile("a^x*exp(-a)/x!"), data)
    assert explanation.result.ulps < 16 and "computes such rows again" in explanation.findings[0].remedy
    assert "wrong" in symnet.explain(symnet.compile("a^x*exp(-a)/x!", rewrite=False), data).findings[0].message


def test_a_determinant_that_underflows_is_named():
    net = symnet.compile(sp.log(sp.Determinant(sp.MatrixSymbol("A", 3, 3)) ** 2), rewrite=False)
    findings = symnet.explain(net, {"A": 1e-120 * torch.eye(3, dtype=torch.float64)}).findings
    assert any(each.kind == "underflow" and "wrong" in each.message for each in findings)
    report = symnet.verify(net, (1e-121, 1e-120), samples=2)
    assert not report.ok and "underflows" in report.verdict


def test_the_slopes_of_a_determinant_with_one_huge_entry():
    matrix = doubles([8, 5, 3], [-1e30, -5, -4], [-2, 6, 3], grad=True)
    symnet.compile(sp.Determinant(sp.MatrixSymbol("A", 3, 3)))(matrix).backward()
    assert_same(matrix.grad[:, 0], [9, 3, -5], rtol=1e-13)


def test_verify_names_the_part_that_a_loop_loses():
    net = symnet.compile(sp.Product(sp.cosh(x) / sp.cosh(x + 1 / i), (i, 1, y)), rewrite=False)
    report = symnet.verify(net, {"x": (800, 900), "y": (2, 5)}, samples=2)
    assert not report.ok and "overflows inside the Product" in " ".join(str(report).split())
    assert symnet.verify(symnet.compile(net.to_sympy()), {"x": (800, 900), "y": (2, 5)}, samples=2).ok
