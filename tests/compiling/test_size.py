import copy
import math
import pickle

import pytest
import sympy as sp
import torch

import symnet
from tests.backends import doubles, on_torch_backends, using

x, y, i, j = sp.symbols("x y i j")


@on_torch_backends
def test_a_module_5000_deep_pickles_saves_loads_and_differentiates(backend, tmp_path):
    expr, value, slope = x, 0.5, 1.0
    for level in range(5000):
        expr = sp.sin(expr, evaluate=False) if level % 2 else sp.Add(expr, y, evaluate=False)
        value, slope = (math.sin(value), slope * math.cos(value)) if level % 2 else (value + 1e-6, slope)
    net = using(backend, symnet.compile(expr))
    symnet.save(net, tmp_path / "deep")
    for again in (pickle.loads(pickle.dumps(net)), symnet.load(tmp_path / "deep")):
        at = doubles(0.5, grad=True)
        result = again(at, 1e-6)
        assert result.item() == pytest.approx(value, rel=1e-11)
        assert torch.autograd.grad(result, at)[0].item() == pytest.approx(slope, rel=1e-10)
    assert len(repr(copy.deepcopy(net))) < 400
    assert symnet.compile(net.to_sympy())(0.5, 1e-6).item() == result.item()


def test_work_follows_the_distinct_subexpressions():
    expr, value = x, 0.3
    for _ in range(60):
        expr = sp.Add(sp.sin(expr, evaluate=False), sp.cos(expr, evaluate=False), evaluate=False)
        value = math.sin(value) + math.cos(value)
    net = symnet.compile(expr)
    assert len(net.dag) == 181 and net(0.3).item() == pytest.approx(value, rel=1e-14)
    assert len(repr(net)) < 400 and len(symnet.compile(net.to_sympy(), trainable="floats").dag) == 181


def test_an_error_deep_inside_prints_only_a_head():
    expr = x
    for _ in range(3000):
        expr = sp.sin(expr, evaluate=False)
    with pytest.raises(symnet.SymnetError, match="mathieuc") as raised:
        symnet.compile(sp.mathieuc(1, 2, expr, evaluate=False))
    assert len(str(raised.value)) < 300


def test_deep_branches_and_wide_products():
    ladder = "Piecewise(" + ", ".join(f"(sqrt(x - {n}), x > {n})" for n in range(1100, 0, -1)) + ")"
    at = doubles(7.25, grad=True)
    assert torch.autograd.grad(symnet.compile(ladder).fuse("torch")(at), at)[0].item() == 1
    assert symnet.compile(sp.Product((x + i) / i, (i, 1, 1100))).fuse("torch")(1).item() == pytest.approx(1101)


@pytest.mark.parametrize(
    ("expr", "limit"),
    [
        ("9^9^9^9", "10,000 digits"),
        ("x * 10^10000", "10,000 digits"),
        (sp.Integer(10) ** 10000 * x, "10,000 digits"),
        (sp.Sum(x**i, (i, 1, 10**9)), "100,000,000 terms"),
        (sp.Sum(sp.Derivative(sp.sin(x), (x, i)), (i, 1, 2_000_000)), "1,000,000 graph nodes"),
        (sp.Sum(x**i * y**j, (i, 1, 10**5), (j, 1, 10**5)), "100,000,000 terms"),
        (sp.Product(x + i, (i, 1, 10**30)), "100,000,000 terms"),
        (sp.MatrixSymbol("M", 5000, 5000), "1,000,000 graph nodes"),
        (sp.Derivative(sp.sin(x), (x, 10**9)), "1,000,000 graph nodes"),
        ("x+" * 600_000 + "x", "1 MB"),
    ],
    ids=range(10),
)
def test_limits_are_named(expr, limit):
    with pytest.raises(symnet.SymnetError, match=limit):
        symnet.compile(expr)


def test_just_inside_the_limit_on_digits():
    assert symnet.compile("x * (10^9999 / 10^9998)")(2).item() == 20
    assert symnet.compile("x^(10^9000 + 1)")(doubles(-1, 0.5, -2)).tolist() == [-1, 0, -math.inf]
