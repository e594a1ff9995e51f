import math

import pytest
import sympy as sp
import torch
from hypothesis import given, settings

import symnet
from tests import strategies
from tests.backends import assert_same, doubles, on_all_backends, using
from tests.exactness import assert_matches_sympy

x, y, z, k = sp.symbols("x y z k")
POINT = doubles(0.5, -1.25), doubles(2, 0.75), doubles(-3, 1.5)


class _Compiled(torch.autograd.Function):
    """A module's value with another module as its derivative, so that the oracle can judge that one."""

    @staticmethod
    def forward(ctx, value, slopes, *columns):
        ctx.slopes = slopes(*columns)
        return value(*columns)

    @staticmethod
    def backward(ctx, seed):
        seed = seed[..., None]
        terms = torch.where(seed == 0, 0, seed * ctx.slopes)
        return None, None, *terms.reshape(len(terms), -1, terms.shape[-1]).sum(1).unbind(-1)


@pytest.mark.parametrize("backend, thinning", [("units", 3), ("native", 8)])
@pytest.mark.parametrize("grammar", [strategies.REAL, strategies.BRANCHING, strategies.CANCELLING])
def test_jacobians_of_random_formulas_are_the_oracles(grammar, backend, thinning):
    checked = []

    @settings(max_examples=settings().max_examples // thinning)
    @given(strategies.formulas(grammar), strategies.points(float, float, float))
    def check(expr, rows):
        net = symnet.compile(expr, grammar.symbols, domain="real")
        slopes = using(backend, net.jacobian())
        function = lambda *columns: _Compiled.apply(net, slopes, *columns)  # noqa: E731
        checked.extend(assert_matches_sympy(function, expr, rows, inputs=net.inputs, unbounded=None)[1].checked)

    check()
    assert len(checked) > 300 // thinning


@pytest.mark.parametrize("backend, thinning", [("units", 4), ("native", 8)])
def test_hessians_of_random_formulas_are_the_oracles(backend, thinning):
    checked = []

    @settings(max_examples=settings().max_examples // thinning)
    @given(strategies.formulas(strategies.REAL), strategies.points(float, float, float, decades=(0.5, 1, 1, 2)))
    def check(expr, rows):
        net = symnet.compile(expr, strategies.SYMBOLS, domain="real")
        slopes, curvatures = net.jacobian(), using(backend, net.hessian())
        function = lambda *columns: _Compiled.apply(slopes, curvatures, *columns)  # noqa: E731
        gradient = list(slopes.to_sympy(evaluate=False))
        checked.extend(assert_matches_sympy(function, gradient, rows, inputs=net.inputs, unbounded=None)[1].checked)

    check()
    assert len(checked) > 400 // thinning


@on_all_backends
def test_shapes_values_and_back_end(backend):
    f = sp.Matrix([x * sp.sin(y) / z, sp.exp(x) + z**2])
    net = using(backend, symnet.compile(list(f)))
    first, second = net.jacobian(), net.hessian()
    assert first.backend == second.backend == backend
    assert_same(first(*POINT), symnet.compile(f.jacobian([x, y, z]), [x, y, z])(*POINT))
    wanted = symnet.compile([sp.hessian(entry, [x, y, z]) for entry in f], [x, y, z])(*POINT)
    assert wanted.shape == (2, 2, 3, 3)
    assert_same(second(*POINT), wanted)
    assert_same(first.jacobian()(*POINT), wanted)
    assert second.sparsity().tolist() == (wanted != 0).any(0).tolist()


@on_all_backends
def test_parameters_are_live_and_a_saved_jacobian_loads(backend, tmp_path):
    net = using(backend, symnet.compile({"f": k**2 * x * y}, [[x, y]], parameters={k: 2}))
    slopes = net.jacobian([k, "y"])
    net.params["k"] = 3
    assert_same(slopes(doubles(5, 7))["f"], [210, 45])
    slopes(doubles(5, 7))["f"].sum().backward()
    assert net.params["k"].grad == 100
    symnet.save(slopes, tmp_path / "j")
    assert_same(symnet.load(tmp_path / "j")(doubles(5, 7))["f"], [210, 45])
    assert list(slopes.to_sympy(substitute=False)["f"]) == [2 * k * x * y, k**2 * x]


def test_tuned_weights_are_live(tmp_path):
    net = symnet.compile(x**2 / y + z, trainable="units")
    slopes = net.jacobian()
    with torch.no_grad():
        for parameter in net.parameters():
            parameter += 0.25
    columns = [column.clone().requires_grad_() for column in POINT]
    wanted = torch.stack(torch.autograd.grad(net(*columns).sum(), columns), -1)
    symnet.save(slopes, tmp_path / "j")
    for module in (
        slopes,
        slopes.fuse("torch"),
        symnet.load(tmp_path / "j"),
        symnet.compile(slopes.to_sympy(), [x, y, z]),
    ):
        assert_same(module(*POINT), wanted)


def test_tables_matrices_functions_and_complex_values():
    K, i, M = sp.IndexedBase("K"), sp.Symbol("i"), sp.MatrixSymbol("M", 2, 2)
    net = symnet.compile(K[i] ** 2 * K[0], parameters={K: [2.0, 3.0, 5.0]})
    assert net.jacobian(K)(doubles(0, 2)).tolist() == [[12, 0, 0], [25, 0, 20]]
    assert net.hessian([K[0], "K[2]"])(doubles(0, 2)).tolist() == [[[12, 0], [0, 0]], [[0, 10], [10, 4]]]
    matrix = doubles([2, 1], [5, 3])
    assert_same(symnet.compile(sp.Determinant(M)).jacobian()(matrix), [3, -5, -1, 2])
    trace = symnet.compile(sp.Trace(sp.Inverse(M)))
    assert_same(trace.jacobian()(matrix), torch.func.grad(trace)(matrix).flatten(), rtol=1e-13)
    assert_same(symnet.compile("f(x*y)", functions={"f": torch.exp}).hessian()(0, 2), [[4, 1], [1, 0]])
    assert_same(symnet.compile(sp.I * x**2).jacobian()(1 + 1j), [2j - 2])


@on_all_backends
def test_a_branch_that_is_not_taken_and_a_form_that_cancels(backend):
    root = sp.sqrt(x * y * z)
    net = using(backend, symnet.compile(sp.Piecewise((root + sp.log(root), x > 0), (x * y, True))))
    assert net.jacobian()(-1, 2, 3).tolist() == [2, -1, 0]
    assert net.hessian()(-1, 2, 3).tolist() == [[0, 1, 0], [1, 0, 0], [0, 0, 0]]
    assert_same(using(backend, symnet.compile("log(1 + exp(x))")).jacobian()(800), [1])


@on_all_backends
@pytest.mark.parametrize("rate", [2.0, 2 + 1j])
def test_a_jacobian_that_is_mostly_zeros(backend, rate):
    u = sp.symbols("u:20")
    ring = {"ring": [k * u[n - 1] + u[n] ** 2 for n in range(20)], "fixed": [k] * 5}
    slopes = using(backend, symnet.compile(ring, [u], parameters={k: rate})).jacobian()
    for shape in ((20,), (2, 7, 20)):
        state = torch.linspace(-1, 2, math.prod(shape), dtype=torch.float64).reshape(shape).requires_grad_()
        found = slopes(state)
        assert torch.equal(found["ring"], torch.diag_embed(2 * state) + rate * torch.eye(20).roll(-1, 1))
        assert found["fixed"].shape == (*shape[:-1], 5, 20) and not found["fixed"].any()
        by_state, by_rate = torch.autograd.grad(found["ring"].real.sum(), (state, slopes.params["k"]))
        assert (by_state == 2).all() and by_rate == state.numel()
    mapped = torch.func.vmap(slopes)(state)
    assert torch.equal(mapped["ring"], found["ring"])


@on_all_backends
def test_a_power_where_the_exponent_is_zero(backend):
    net = using(backend, symnet.compile(x**y))
    for found in (net.hessian()(2, 0), torch.autograd.functional.hessian(lambda p: net(*p), doubles(2, 0))):
        assert_same(found, [[0, 0.5], [0.5, math.log(2) ** 2]])
    assert net.jacobian([x])(doubles(0, 5e-324, -2, math.inf), 0).tolist() == [[0]] * 4


def test_a_derivative_that_sympy_would_expand_for_ever():
    (slope,) = symnet.compile("log(log(x + 1) + 1)").jacobian().to_sympy(evaluate=False)
    assert float(slope.subs(x, 1)) == pytest.approx(1 / (2 + 2 * math.log(2)))


def test_the_cheaper_mode_is_taken():
    xs, state = sp.symbols("x:60"), z
    for control in xs:
        state = sp.sin(state * control, evaluate=False)
    fan_in = symnet.compile(state).jacobian()
    fan_out = symnet.compile([state * (n + 2) + x for n in range(60)], parameters=dict.fromkeys(xs, 1)).jacobian()
    assert len(fan_in.compiled.formula.graph.nodes) < 700 > len(fan_out.compiled.formula.graph.nodes)


def test_an_unknown_name_is_refused():
    with pytest.raises(symnet.SymnetError, match=r"'w'.*x, y"):
        symnet.compile(x * y).jacobian(["w"])
