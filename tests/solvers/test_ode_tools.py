"""A solution and a matrix's exponential in other formulas, and in the rest of the library."""

import ctypes
import math
import pickle
import subprocess

import numpy as np
import pytest
import sympy as sp
import torch
from numpy.testing import assert_allclose

import symnet
from symnet import ode
from symnet.compiler.targets.c.toolchain import find_compiler
from symnet.formulas import expm

x, y, t, a, b, k = sp.symbols("x y t a b k")
DECAY = ode({x: -k * x}, t, initial={x: a}, method="explicit")[x]
CHAIN = expm(sp.Matrix([[-k, 0], [k, -a]]) * t)[1, 0]
CLOSED_FORMS = {DECAY: a * sp.exp(-k * t), CHAIN: k * (sp.exp(-k * t) - sp.exp(-a * t)) / (a - k)}
POINT = 2.0, 0.5, 1.0


@pytest.fixture(scope="module", params=CLOSED_FORMS, ids=["ode", "expm"])
def case(request):
    return request.param, symnet.compile(request.param), symnet.compile(CLOSED_FORMS[request.param])


def test_round_trips(case, tmp_path):
    expr, net, exact = case
    symnet.save(net, tmp_path / "net")
    for other in (symnet.load(tmp_path / "net"), pickle.loads(pickle.dumps(net)), symnet.compile(symnet.to_dag(expr))):
        assert other.to_sympy() == expr
        assert_allclose(other.fuse("torch")(*POINT), exact(*POINT), rtol=1e-8)
    assert str(expr) in repr(net) and "k" in sp.latex(expr)
    assert expr.subs({a: 1, t: 2}).free_symbols == {k}


def test_exported_c(case, tmp_path):
    _, net, exact = case
    (tmp_path / "f.c").write_text(symnet.to_c(net, name="f"))
    subprocess.run(
        [*find_compiler(), "-std=c99", "-shared", "-fPIC", "f.c", "-o", "f.so", "-lm"], cwd=tmp_path, check=True
    )
    result = ctypes.c_double()
    ctypes.CDLL(str(tmp_path / "f.so")).f((ctypes.c_double * 3)(*POINT), ctypes.byref(result))
    assert_allclose([result.value, net.numpy()(*POINT)], exact(*POINT).item(), rtol=1e-8)


def test_propagate(case):
    values = dict(zip("akt", POINT, strict=True))
    found, expected = (symnet.propagate(net, values, std={"k": 0.01, "a": 0.1}) for net in case[1:])
    assert_allclose([found.mean, found.std], [expected.mean, expected.std], rtol=1e-7)


def test_verify_passes_it_and_tells_it_from_a_neighbour(case):
    expr, net, _ = case
    options = {"ranges": (0.5, 2), "samples": 2, "beyond": False}
    assert symnet.verify(net, **options).ok
    assert not symnet.verify(net, expr=expr.subs(k, 1.0001 * k), **options).ok


def test_verify_follows_events_and_doses():
    options = {"events": {x < 1: {x: 2}}, "doses": {1: {x: 1}}, "method": "explicit"}
    net = symnet.compile(ode({x: -x}, t, initial={x: 2}, **options)[x]).fuse("torch")
    report = symnet.verify(net, (2.5, 2.6), samples=1, beyond=False)
    assert report.ok and report.values.checked and not report.values.unbounded


def test_solvers_nest():
    root = symnet.implicit(y**3 - x**3, y, guess=x + 1)
    nested = [
        sp.Integral(DECAY, (t, 0, 1)),
        symnet.implicit(DECAY - 1, t, guess=1),
        ode({y: DECAY}, t, initial={y: 0}, method="explicit")[y],
        ode({x: -root}, t, initial={x: DECAY}, method="explicit")[x],
    ]
    area = 4 * (1 - math.exp(-0.5))
    found = symnet.compile(sp.Array(nested)).fuse("torch")(*POINT)
    assert_allclose(found, [area, 2 * math.log(2), area, 2 * math.exp(-1.5)], rtol=1e-7)


def test_a_fit_with_no_start():
    times = np.linspace(0, 4e6, 30)
    growth = ode({x: k * x * (1 - x / b)}, t, initial={x: a}, method="explicit")[x]
    found = symnet.fit(growth, {"t": times, "n": 5e8 / (1 + 99 * np.exp(-2e-6 * times))}, "n")
    assert found.converged
    assert_allclose([found.params[name] for name in "abk"], [5e6, 5e8, 2e-6], rtol=1e-6)


def test_what_discover_finds_is_solved():
    times = np.linspace(0, 4, 40)
    found = symnet.discover({"t": times, "n": 3 * np.exp(-times / 2)}, time="t", max_evaluations=100, progress=False)
    (state,) = ode(found.rhs, t, initial={"n": 3}, method="explicit").values()
    assert_allclose(symnet.compile(state).fuse("torch")(times), 3 * np.exp(-times / 2), rtol=1e-5)


def test_the_exponential_of_a_matrix_symbol_and_its_gradient():
    sizes = torch.tensor([0, 0.01, 1, 10.0])[:, None, None]
    matrices = (sizes * torch.randn(4, 3, 3, generator=torch.Generator().manual_seed(0))).double().requires_grad_()
    found, expected = symnet.compile(sp.exp(sp.MatrixSymbol("A", 3, 3)))(matrices), torch.linalg.matrix_exp(matrices)
    torch.testing.assert_close(found, expected, rtol=1e-11, atol=0)
    gradients = (torch.autograd.grad(own[:, 0, 1].sum(), matrices) for own in (found, expected))
    torch.testing.assert_close(*gradients, rtol=1e-11, atol=0)


def test_the_exponential_keeps_its_digits_for_stiff_and_for_equal_rates():
    net = symnet.compile(CHAIN).fuse("torch")
    assert_allclose(net([1, 50], [1e9, 50], 1), [math.exp(-1) / (1 - 1e-9), 50 * math.exp(-50)], rtol=1e-13)
    assert "not a finite number" in symnet.why_nan(net, math.inf, 1, 1)


def test_the_exponential_of_a_complex_matrix():
    turn = symnet.compile(expm(-sp.I * t * sp.Matrix([[0, 1], [1, 0]]))[0, 1]).fuse("torch")
    assert_allclose([turn(2.0), turn.jacobian()(2.0)[0]], [-1j * math.sin(2), -1j * math.cos(2)], rtol=1e-14)
