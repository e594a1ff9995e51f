"""Roots, integrals, infinite sums and tables go wherever a formula does."""

import ctypes
import pickle
import subprocess

import numpy as np
import pytest
import sympy as sp
import torch

import symnet
from symnet.errors import LimitError, UnsupportedError
from tests.backends import HAS_C_COMPILER, assert_same, doubles

x, y, a, b, k, n = sp.symbols("x y a b k n")
CURVE = symnet.interpolant([0, 1, 2.5, 4, 6], [1, 1.5, 1.7, 3, 3.2], kind="cubic")
GRID = symnet.interpolant(([0, 1, 2, 4], [0, 1, 3]), np.arange(12).reshape(4, 3) ** 1.5)
FORMULAS = {
    "root": symnet.implicit(x - b * sp.sin(x) - a, x, bracket=(a - 1, a + 1)),
    "system": symnet.implicit([x**3 + y - a - 1, y - b * x], [x, y])[1],
    "integral": sp.Integral(x**3 / (sp.exp(b * x) - 1), (x, 0, a)),
    "infinite sum": sp.Sum(b**k / (k + a), (k, 0, sp.oo)),
    "tables": b * CURVE(a) + GRID(a, b),
}
AT = doubles(0.7, 1.3), doubles(0.4, 0.6)


@pytest.fixture(scope="module", params=FORMULAS)
def compiled(request):
    expr = FORMULAS[request.param]
    net = symnet.compile(expr, [a, b])
    return expr, net, net(*AT)


def test_it_survives_every_round_trip(compiled, tmp_path):
    expr, net, value = compiled
    symnet.save(net, tmp_path / "net")
    assert pickle.loads(pickle.dumps(expr)) == expr
    for twin in (symnet.load(tmp_path / "net"), symnet.compile(symnet.to_dag(expr, [a, b]))):
        assert twin.to_sympy() == expr
        assert_same(twin(*AT), value)
    assert_same(value, net.numpy()(*(axis.numpy() for axis in AT)))


def test_it_is_inspected(compiled, tmp_path):
    expr, net, value = compiled
    assert str(expr)[:20] in repr(net)
    symnet.draw(net, tmp_path / "net.dot")
    assert "digraph" in (tmp_path / "net.dot").read_text()
    assert f"{value[0]:.10g}"[:-1] in str(symnet.explain(net, {"a": 0.7, "b": 0.4}))
    ranges = {a: (0.3, 2), b: (0.2, 0.7)}
    report = symnet.verify(net, ranges, samples=1, beyond=False)
    assert report.ok and report.values.checked and report.gradients.checked
    assert not symnet.verify(net, ranges, samples=1, beyond=False, expr=expr.subs(b, b * 1.00001)).ok


def test_its_jacobian_is_its_slope_and_it_is_fitted(compiled):
    expr, net, _ = compiled
    slopes = [(net(AT[0] + da, AT[1] + db) - net(AT[0] - da, AT[1] - db)) / 2e-5 for da, db in 1e-5 * np.eye(2)]
    assert_same(net.jacobian()(*AT), torch.stack(slopes, -1), 1e-7)
    rows = np.linspace(0.3, 2, 8)
    result = symnet.fit(expr, {"a": rows, "y": net(rows, 0.5).numpy()}, "y", start={"b": 0.4})
    assert result.params["b"] == pytest.approx(0.5, rel=1e-8)


@pytest.mark.skipif(not HAS_C_COMPILER, reason="no C compiler")
def test_it_is_exported_to_c(compiled, tmp_path):
    _, net, value = compiled
    (tmp_path / "f.c").write_text(symnet.to_c(net, name="f"))
    subprocess.run(["cc", "-std=c99", "-shared", "-fPIC", "f.c", "-o", "f.so", "-lm"], cwd=tmp_path, check=True)
    out = (ctypes.c_double * 1)()
    ctypes.CDLL(str(tmp_path / "f.so")).f((ctypes.c_double * 2)(0.7, 0.4), out)
    assert out[0] == pytest.approx(value[0].item(), rel=1e-12)


def test_text_writes_roots_and_integrals():
    assert symnet.compile("implicit(x - b*sin(x) - a, x, a - 1, a + 1)", [a, b]).to_sympy() == FORMULAS["root"]
    assert_same(symnet.compile("implicit(x^2 == a, x, -1)")(4), -2)
    assert_same(symnet.compile("integrate(exp(-a*x), (x, 0, oo))")(4), 0.25, 1e-10)


@pytest.mark.parametrize(
    ("series", "written_out"),
    [
        (lambda A: sp.Sum(A[k] ** 2 * a**k, (k, 0, n)), lambda A: A[0] ** 2 + A[1] ** 2 * a),
        (
            lambda A: symnet.implicit(sp.Sum(A[k] * x ** (k + 1), (k, 0, n)) - a, x),
            lambda A: (sp.sqrt(A[0] ** 2 + 4 * A[1] * a) - A[0]) / (2 * A[1]),
        ),
    ],
    ids=["sum", "sum in a root"],
)
def test_derivatives_by_the_entries_of_a_table_in_a_body(series, written_out):
    A = sp.IndexedBase("A")
    net, twin = (symnet.compile(form(A), [a, n], parameters={A: [1.5, 2]}) for form in (series, written_out))
    assert_same(net.jacobian([A])(0.5, 1), twin.jacobian([A])(0.5, 1).detach(), 1e-12)
    assert_same(net.hessian([a, A])(0.5, 1), twin.hessian([a, A])(0.5, 1).detach(), 1e-12)
    at = doubles(0.5, grad=True)
    (slope,) = torch.autograd.grad(net(at, 1), net.params["A"], create_graph=True)
    with pytest.raises(UnsupportedError, match="other order"):
        torch.autograd.grad(slope.sum(), at)
    with pytest.raises(LimitError, match="autograd"):
        symnet.compile(series(A), [a, n], parameters={A: np.ones(100)}).jacobian([A])


def test_a_module_in_an_equation_has_its_second_derivatives():
    f, model = sp.Function("f"), torch.nn.PReLU(init=0.25).double()
    value = symnet.compile(symnet.implicit(f(x) - a, x), functions={f: model})(-2)
    for wanted in (2 / 0.25**2, -4 / 0.25**3):
        (value,) = torch.autograd.grad(value.sum(), model.weight, create_graph=True)
        assert_same(value, [wanted])
