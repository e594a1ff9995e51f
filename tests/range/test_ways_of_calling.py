"""A part out of range, with the same answer however the module is called."""

import math
import subprocess
import sys

import mpmath
import pytest
import sympy as sp
import torch
from torch import func

import symnet
from symnet.compiler.environment import float_flags
from symnet.compiler.targets.c.tensor_code import TensorCode
from tests.backends import assert_same, doubles, on_all_backends, using
from tests.range.test_parts_out_of_range import exactly
from tests.range.ways import SLOW, WAYS, in_c, in_onnx

x, y, z, a, t = sp.symbols("x y z a t")
k, n = sp.symbols("k n", integer=True)
POISSON, LEVEL = "a^x*exp(-a)/x!", "6.6e-34^2/(9.1e-31*x^2)"
# A formula, a row in which a part is out of range, and a dtype.
CASES = {
    "overflow": ("log(cosh(x))*y", {"x": 800, "y": 2}, torch.float64),
    "underflow": ("1 + x*y*z", {"x": 1.1e-160, "y": 1.3e-160, "z": 1e308}, torch.float64),
    "float32": (LEVEL, {"x": 2.0**-30}, torch.float32),
}


def assert_right(way, net, expr, point, dtype=torch.float64):
    """In that row, and in an ordinary one beside it."""
    ordinary = {name: 1.5 + place for place, name in enumerate(point)}
    columns = [torch.tensor([point[name], ordinary[name]], dtype=dtype) for name in point]
    found = torch.cat([part.reshape(2, -1) for part in WAYS[way](net, columns)], 1)
    assert found.dtype is dtype
    for row, at in zip(found.tolist(), (point, ordinary), strict=True):
        tolerance = 1e-11 if dtype is torch.float64 else 1e-5
        assert row == pytest.approx(exactly(expr, at), rel=tolerance, abs=torch.finfo(dtype).tiny)


@pytest.mark.parametrize(
    ("case", "way"), [(case, way) for case in CASES for way in WAYS if way not in SLOW or case != "overflow"]
)
def test_values_and_gradients(case, way):
    text, point, dtype = CASES[case]
    net = symnet.compile(text, list(point))
    assert_right(way, net, net.to_sympy(), point, dtype)


@pytest.mark.parametrize("way", ["vmap", "func.grad", "subclass", "compile", "to_c"])
def test_a_poisson_probability(way):
    net = symnet.compile(POISSON, ["a", "x"])
    assert_right(way, net, net.to_sympy(), {"a": 150, "x": 145})


@on_all_backends
@pytest.mark.parametrize("case", ["overflow", "float32"])
def test_trainable_units(case, backend):
    text, point, dtype = CASES[case] if case == "float32" else (POISSON, {"a": 150, "x": 145}, torch.float64)
    net = using(backend, symnet.compile(text, list(point), trainable="units"))
    assert_right("eager", net, symnet.compile(text).to_sympy(), point, dtype)
    net(*(torch.tensor([float(value)], dtype=dtype) for value in point.values())).backward()
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in net.parameters())


def test_second_derivatives_and_limits_under_transforms():
    net, at = symnet.compile("log(cosh(x)*x^3)"), doubles(800, 900)
    for second in (func.hessian(net), func.grad(func.grad(net)), func.jacfwd(func.jacfwd(net))):
        assert_same(func.vmap(second)(at), -3 / at**2, rtol=1e-9)
    assert_same(torch.autograd.functional.jacobian(net, at, vectorize=True), (1 + 3 / at).diag())
    assert_same(func.vmap(func.functionalize(func.grad(net)))(at), 1 + 3 / at)
    compiled = torch.compile(func.vmap(func.grad(net)), fullgraph=True, backend="aot_eager")
    assert_same(compiled(at), 1 + 3 / at)
    for way in ("func.grad", "forward mode", "to_c"):
        assert_same(WAYS[way](symnet.compile("cos(sqrt(x))"), [doubles(0, 0)])[1].flatten(), [-0.5, -0.5])


def test_an_exported_program_runs_without_symnet(tmp_path):
    net, batch = symnet.compile("log(x*y)").eval(), {0: torch.export.Dim("batch")}
    program = torch.export.export(net, (doubles(1, 2), doubles(3, 4)), dynamic_shapes=(batch, batch))
    torch.export.save(program, tmp_path / "net.pt2")
    script = (
        f"import sys, torch; program = torch.export.load({str(tmp_path / 'net.pt2')!r}).module();"
        "x = torch.tensor([1e200, 2, 1e-200], dtype=torch.float64);"
        "print(*program(x, x.clone()).tolist()); assert 'symnet' not in sys.modules"
    )
    printed = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert list(map(float, printed.split())) == pytest.approx([2 * math.log(u) for u in (1e200, 2, 1e-200)], rel=1e-15)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_gamma_and_erfc_are_written_out_for_a_trace_or_an_export():
    net = symnet.compile(["exp(-x)*gamma(x)", "x!/(1 + x^2)^40", "erfc(x)^(1/1024)"])
    # A trace is made of the same steps as an exported program, in a hundredth of the time.
    traced = torch.jit.trace(net, doubles(1, 2), check_trace=False)
    assert "symnet::" not in str(traced.inlined_graph)
    at = doubles(200, 171.5, 30, 9.5, 10, 0.25, 1e-300, 3, -2.5, -7.125, -3, math.nan)
    assert_same(traced(at), net(at), rtol=1e-14)


def test_onnx_keeps_tiny_terms_and_parts_out_of_range():
    pytest.importorskip("onnxruntime")
    net = symnet.compile(["x*y/z + 1e-30", "1.000001*x"], ["x", "y", "z"])
    columns = [torch.tensor(column) for column in ([1e-25, 1e25, 0], [1e-25, 1e25, 1], [1e-25, 1e25, 1])]
    assert_same(torch.from_numpy(in_onnx(net, columns)), net(*(column.double() for column in columns)), rtol=3e-7)


def test_threads_that_cannot_be_asked_for_their_flags(monkeypatch):
    monkeypatch.setattr(float_flags, "_can_ask_threads", lambda: False)
    threads, column = torch.get_num_threads(), torch.ones(300_000, dtype=torch.float64)
    column[-1] = 1e-170
    torch.set_num_threads(2)
    try:
        # The result is an ordinary number with or without the lost term.
        found = symnet.compile("1e-40 + x*y*z")(column, column, torch.full_like(column, 1e300))
    finally:
        torch.set_num_threads(threads)
    assert_same(found[-1], 2e-40)


def test_a_formula_that_cannot_leave_the_range_pays_nothing():
    net, graphs = symnet.compile("y*sin(x)*cos(x) + 1"), []
    program = torch.export.export(net, (doubles(1, 2), doubles(3, 4)))
    assert not any(word in str(program.graph) for word in ("cond", "nonzero", "abs"))
    assert "full_range" not in symnet.to_c(net)

    def compiler(graph, inputs):
        return graphs.append(str(graph.graph)) or graph

    backend = torch._dynamo.backends.common.aot_autograd(fw_compiler=compiler)
    for formula in (net, symnet.compile("x*y*x")):
        torch.compile(formula, backend=backend, fullgraph=True)(doubles(1, 2), doubles(3, 4))
    assert ["recompute" in graph for graph in graphs] == [False, True]


def test_exported_c_can_do_without():
    net, at = symnet.compile("log(cosh(x))"), doubles(800)
    assert "full_range" not in symnet.to_c(net, full_range=False)
    assert in_c(symnet.compile("log(cosh(x))", rewrite=False), [at]) == math.inf


@pytest.mark.parametrize("way", ["eager", "native", "func.grad"])
@pytest.mark.parametrize(
    ("expr", "point", "expected"),
    [
        (x * y / z * sp.Sum(1 / k**2, (k, 1, n)), {x: 1e-200, y: 1e-200, z: 1e-200, n: 1}, [1e-200, 1, 1, -1]),
        (sp.log(sp.Product(k * x, (k, 1, n))), {x: 1, n: 400}, [math.lgamma(401), 400]),
        (sp.log(sp.Sum(sp.exp(k * x), (k, 1, n))), {x: 500, n: 3}, [1500, 3]),
        (symnet.implicit(sp.exp(x) / sp.exp(a) - 1, x, bracket=(0, 1000)), {a: 800}, [800, 1]),
        (sp.Determinant(sp.Matrix([[sp.exp(x), y], [y, 3 * sp.exp(-x)]])), {x: 800, y: 1}, [2, 0, -2]),
    ],
    ids=["beside a sum", "product", "sum", "root", "entries"],
)
def test_around_and_inside_loops_and_matrices(expr, point, expected, way):
    values, slopes = WAYS[way](symnet.compile(expr, list(point)), [doubles(value) for value in point.values()])
    found = [values.item(), *slopes.flatten().tolist()][: len(expected)]
    assert found == pytest.approx(expected, rel=1e-12, abs=0 if all(expected) else 1e-12)


def test_loops_in_exported_c():
    net = symnet.compile(x * y / z * sp.log(sp.Product(k, (k, 1, n))), [x, y, z, n])
    found = in_c(net, [*[doubles(1e-200)] * 3, doubles(400)])
    assert found.item() == pytest.approx(1e-200 * math.lgamma(401), rel=1e-14, abs=0)


@on_all_backends
def test_float32_loops(backend):
    net = symnet.compile([sp.log(sp.Product(k, (k, 1, n))), sp.exp(-x) * sp.Sum(x**k / sp.factorial(k), (k, 0, n))])
    found = using(backend, net)(n=torch.tensor([400.0]), x=torch.tensor([100.0]))
    assert found.dtype is torch.float32
    assert_same(found, [[math.lgamma(401), 1]], rtol=1e-6)


@pytest.mark.parametrize(
    ("size", "dtype", "scale", "way"),
    [
        *((8, torch.float32, 1e-6, way) for way in ("eager", "vmap", "compile")),
        *((3, torch.float64, 1e120, way) for way in ("eager", "native")),
    ],
)
def test_the_logarithm_of_a_determinant(size, dtype, scale, way):
    net = symnet.compile(sp.log(sp.Determinant(x * sp.eye(size) + y * sp.ones(size, size))), [x, y])
    values, slopes = WAYS[way](net, [torch.tensor([scale, 1], dtype=dtype), torch.zeros(2, dtype=dtype)])
    assert_same(values.flatten(), [size * math.log(scale), 0], rtol=1e-6)
    assert_same(slopes.reshape(2, 2), [[size / scale] * 2, [size] * 2], rtol=1e-5)


def test_a_differential_equation():
    u = sp.Symbol("u")
    # The density of the time to the 200th event.
    net = symnet.compile(symnet.ode({u: t**a * sp.exp(-t) / sp.gamma(a + 1)}, t, initial={u: 0})[u], [t, a])
    assert net(210.0, 200.0).item() == pytest.approx(float(mpmath.gammainc(201, 0, 210, regularized=True)), rel=1e-6)


def test_many_rows_out_of_range_stay_in_a_kernel(monkeypatch):
    net = symnet.compile("log(besseli(0, x)) + log(exp(x)^(15/2) + 1)")
    at = torch.linspace(800, 2000, 1001, dtype=torch.float64)
    expected = WAYS["eager"](net, [at])
    monkeypatch.setattr(TensorCode, "__call__", None)
    for found, wanted in zip(WAYS["native"](net, [at]), expected, strict=True):
        assert_same(found, wanted, rtol=1e-12)


def test_half_an_exponent_in_exported_c():
    found = in_c(symnet.compile("log(x^(15/2) + y^(17/2))"), [doubles(2.0**301), doubles(1)])
    assert found.item() == pytest.approx(301 * 7.5 * math.log(2), rel=1e-14)


def test_the_far_tail_of_erfc_in_exported_c():
    at = 57.40165240845867, 57.37984081926538
    with mpmath.workdps(40):
        expected = float(mpmath.erfc(at[0]) / mpmath.erfc(at[1]))
    found = in_c(symnet.compile("erfc(x)/erfc(y)"), [doubles(value) for value in at])
    assert found.item() == pytest.approx(expected, rel=1e-14, abs=0)
