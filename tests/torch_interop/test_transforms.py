import pytest
import sympy as sp
import torch
from torch import func

import symnet
from tests.backends import HAS_C_COMPILER, assert_same, doubles, on_all_backends, on_torch_backends, using

x, y, k = sp.symbols("x y k", real=True)
EXPR = k * x**3 / y + sp.Piecewise((sp.sqrt(x), x > 0), (x * y, True)) + sp.exp(-x) * sp.cbrt(y) / 3
POINT = doubles(-1.5, 0.25, 2), doubles(0.5, 3, 7)


def exact(expr, a, b):
    return doubles(*(float(expr.subs({x: p, y: q, k: 1.5})) for p, q in zip(a.tolist(), b.tolist(), strict=True)))


@pytest.fixture
def net(backend):
    return using(backend, symnet.compile(EXPR, parameters={k: 1.5}))


@on_all_backends
def test_torch_func(net):
    assert_same(func.vmap(net)(*POINT), exact(EXPR, *POINT))
    assert_same(func.vmap(net, (0, None))(POINT[0], 2.0), exact(EXPR, POINT[0], doubles(2, 2, 2)))
    for jacobian in (func.jacrev, func.jacfwd):
        assert_same(func.vmap(jacobian(net, 1))(*POINT), exact(EXPR.diff(y), *POINT))
    assert_same(func.vmap(func.hessian(net))(*POINT), exact(EXPR.diff(x, 2), *POINT))

    def at(scale):
        return func.functional_call(net, {"params.k": scale}, POINT)

    assert_same(func.jacrev(at)(doubles(1.5)[0]), exact(EXPR.diff(k), *POINT))
    assert_same(func.vmap(at)(doubles(0, 1.5))[1], exact(EXPR, *POINT))


@on_torch_backends
def test_torch_compile_takes_dozens_of_formulas_whole(backend):
    for n in range(1, 25):
        net = using(backend, symnet.compile([x**n * y - n, sp.sin(x) / n]))
        assert_same(torch.compile(net, fullgraph=True, backend="eager")(*POINT), net(*POINT))


@on_all_backends
def test_torch_compile_takes_every_form_of_call(net):
    compiled = torch.compile(net, fullgraph=True, backend="aot_eager")
    a = POINT[0].clone().requires_grad_()
    assert_same(torch.autograd.grad(compiled(y=POINT[1], x=a).sum(), a)[0], exact(EXPR.diff(x), *POINT))
    assert_same(compiled(a[:, None].detach().float(), 2), net(a[:, None].float(), 2).detach(), rtol=1e-6)
    assert_same(compiled({"x": a, "y": POINT[1][:, None]}), net(a, POINT[1][:, None]).detach())


@pytest.mark.parametrize(
    "build",
    [
        lambda: symnet.compile(sp.sqrt(x + sp.I * y)),
        lambda: symnet.compile(EXPR.subs(k, 2.5), trainable=("floats", "units")),
        lambda: symnet.compile(x * y + x).unfreeze(),
        lambda: symnet.compile(x * y + x, ops="paper"),
        lambda: symnet.compile({"m": sp.Inverse(sp.ImmutableMatrix([[x, 1], [y, 2]]))}),
        lambda: symnet.compile(sp.IndexedBase("K")[sp.floor(y)] * x, parameters={"K": torch.arange(8.0)}),
        lambda: symnet.compile(sp.Function("u")(x, y).diff(x, y), functions={"u": lambda a, b: (a * b).sin()}),
    ],
    ids=["complex", "tuned", "unfrozen", "paper", "inverse", "gather", "derivative"],
)
def test_torch_compile_takes_every_kind_of_node(build):
    net = build()
    torch.testing.assert_close(torch.compile(net, fullgraph=True, backend="eager")(*POINT), net(*POINT))


@pytest.mark.skipif(not HAS_C_COMPILER, reason="inductor needs a compiler")
def test_inductor_keeps_float64_constants():
    fused = symnet.compile(EXPR, parameters={k: 1.5}).fuse("torch")
    with torch.no_grad():
        assert_same(torch.compile(fused, fullgraph=True)(*POINT), exact(EXPR, *POINT))


@on_all_backends
@pytest.mark.parametrize("strict", [False, True])
def test_export(backend, strict):
    # The overflow fallback takes seconds to trace, and is the same on every back end.
    net = using(backend, symnet.compile(EXPR, parameters={k: 1.5}, rewrite=backend == "units" and not strict))
    batch = {0: torch.export.Dim("batch")}
    program = torch.export.export(net, POINT, dynamic_shapes=(batch, batch), strict=strict)
    longer = [column.repeat(2) for column in POINT]
    assert_same(program.module()(*longer), exact(EXPR, *longer))


@on_all_backends
def test_onnx(backend, tmp_path):
    net = using(backend, symnet.compile(EXPR, parameters={k: 1.5}, rewrite=False))
    runtime = pytest.importorskip("onnxruntime")
    batch = {0: torch.export.Dim("batch")}
    torch.onnx.export(
        net.eval(), POINT, tmp_path / "net.onnx", dynamo=True, dynamic_shapes=(batch, batch), verbose=False
    )
    session = runtime.InferenceSession(tmp_path / "net.onnx", providers=["CPUExecutionProvider"])
    longer = [column.repeat(2) for column in POINT]
    (result,) = session.run(None, {i.name: c.numpy() for i, c in zip(session.get_inputs(), longer, strict=True)})
    assert_same(torch.from_numpy(result), exact(EXPR, *longer), rtol=1e-13)


def test_onnx_keeps_tiny_values_and_nan(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    net, at = (
        symnet.compile(["expm1(x)", "log1p(x)", "asec(x)"], rewrite=False).fuse("torch"),
        torch.tensor([1e-12, -1e-4, 0.5, 3]),
    )
    torch.onnx.export(net.eval(), (at,), tmp_path / "net.onnx", dynamo=True, verbose=False)
    session = runtime.InferenceSession(tmp_path / "net.onnx", providers=["CPUExecutionProvider"])
    (result,) = session.run(None, {session.get_inputs()[0].name: at.numpy()})
    assert_same(torch.from_numpy(result), net(at.double()), rtol=2e-6)


@on_all_backends
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_trace_takes_other_batches_and_masks_its_branches(backend):
    net = using(backend, symnet.compile(sp.Piecewise((2.5 * sp.sqrt(x), x > 0), (3 * x, True))))
    traced, at = torch.jit.trace(net, doubles(1, 2)), doubles(-1, 4, 25, grad=True)
    assert_same(traced(at), [-3, 5, 12.5])
    assert_same(torch.autograd.grad(traced(at).sum(), at)[0], [3, 0.625, 0.25])


@on_all_backends
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_scripting_is_refused_with_a_remedy(backend):
    with pytest.raises(symnet.SymnetError, match=r"torch\.export"):
        torch.jit.script(torch.nn.Sequential(using(backend, symnet.compile(x + 1))))


@on_all_backends
@pytest.mark.parametrize("position", [0, 1])
def test_a_sparse_input_is_refused_with_a_remedy(backend, position):
    given = [doubles(0, 2), doubles(3, 0)]
    given[position] = given[position].to_sparse()
    with pytest.raises(symnet.SymnetError, match=f"'{'xy'[position]}'.*to_dense"):
        using(backend, symnet.compile("x + cos(y)"))(*given)
