"""Native kernels as a torch operator: under `torch.func`, forward mode, `checkpoint` and `torch.compile`."""

import gc

import pytest
import sympy as sp
import torch
from torch import func
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import symnet
from symnet.compiler.targets.c import forward, function
from symnet.compiler.targets.c.routine import NoKernel
from symnet.compiler.targets.c.torch_operator import kernel
from tests.backends import assert_same, doubles
from tests.native.agreement import both, random

t, x, y, k = sp.symbols("t x y k")
A, B = random(5), random(5, seed=1)
FORMULA = [k * x**2 * sp.sin(y), sp.Piecewise((sp.sqrt(x) ** 3 * k, x > 0), (x * y, True))]


def only_native(formula, inputs=None, **options):
    """A native module whose tensor code cannot stand in for its kernels, and that tensor code as a module."""

    def fail(*_, **__):
        raise AssertionError("the call did not run natively")

    original = forward.native_methods
    net = symnet.compile(formula, inputs, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("symnet.compiler.targets.selection.native_methods", lambda p, _, **o: original(p, fail, **o))
        return net.fuse("native"), net.fuse("torch")


@pytest.fixture(scope="module")
def nets():
    return only_native(FORMULA, parameters={k: 1.5})


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen += [args] * (operator is kernel)
        return operator(*args, **(kwargs or {}))


def with_k(net):
    return lambda value, a=A, b=B: func.functional_call(net, {"params.k": value}, (a, b))


def tracked(tensor):
    return tensor.clone().requires_grad_()


def forward_over_reverse(net):
    with forward_ad.dual_level():
        a = forward_ad.make_dual(tracked(A), B)
        return forward_ad.unpack_dual(torch.autograd.grad(net(a, B).square().sum(), a)[0]).tangent


USES = {
    "vmap": lambda net: func.vmap(net, (1, None))(random(5, 3), B),
    "nested vmap": lambda net: func.vmap(func.vmap(net, (0, None)), (None, 0))(A, B),
    "vmap over a parameter": lambda net: func.vmap(with_k(net))(A[:3]),
    "gradient for each row": lambda net: func.vmap(func.grad(lambda *p: with_k(net)(*p).sum()), (None, 0, 0))(
        A[0], A, B
    ),
    "jacrev of a broadcast input": lambda net: func.jacrev(net)(A[:3, None], B),
    "vjp": lambda net: func.vjp(net, A, B)[1](random(5, 2)),
    "jacfwd": lambda net: func.jacfwd(net)(A, B),
    "hessian by a parameter": lambda net: func.hessian(lambda value: with_k(net)(value).square().sum())(A[0]),
    "jacfwd twice": lambda net: func.jacfwd(func.jacfwd(net))(A[:2], 0.3),
    "jacrev of jacfwd": lambda net: func.jacrev(func.jacfwd(net))(A[:2], B[:2]),
    "forward over reverse": forward_over_reverse,
    "checkpoint": lambda net: torch.autograd.grad(checkpoint(net, a := tracked(A), B, use_reentrant=False).sum(), a),
}


@pytest.mark.parametrize("use", USES)
def test_transforms_keep_the_kernels(nets, use, no_torch_backward):
    torch.testing.assert_close(*map(USES[use], nets))


def test_functionalize_keeps_the_kernel(nets):
    torch.testing.assert_close(func.functionalize(nets[0])(A, B), nets[1](A, B))


def test_a_kernel_with_a_table_of_constants_is_first_needed_under_a_transform():
    native, _ = only_native("a^x*exp(-a)/factorial(x)", ["a", "x"])
    a, n = doubles(150, 2), doubles(145, 3)
    expected = torch.exp(n * a.log() - a - torch.lgamma(n + 1)) * (n / a - 1)
    assert_same(func.vmap(func.grad(native))(a, n), expected, rtol=1e-11)


def test_opcheck_of_values_and_of_both_derivatives(nets):
    a, b = tracked(A[:3, None]), tracked(B)
    with Calls() as calls:
        (slope,) = torch.autograd.grad(nets[0](a, b).square().sum(), a, create_graph=True)
        torch.autograd.grad(slope.sum(), b)
    by_order = {name.count(":"): (name, operands) for name, operands in calls.seen}
    assert set(by_order) == {0, 1, 2}
    for name, operands in by_order.values():
        torch.library.opcheck(kernel, (name, [tracked(operand.detach()) for operand in operands]))


def test_torch_compile_holds_one_operator_for_any_batch(nets):
    graphs = []

    def backend(graph, _):
        graphs.append([node.target for node in graph.graph.nodes])
        return graph

    compiled = torch.compile(nets[0], fullgraph=True, dynamic=True, backend=backend)
    for rows in (3, 4, 5):
        torch.testing.assert_close(compiled(A[:rows].clone(), y=B[:rows].clone()), nets[1](A[:rows], B[:rows]))
    assert len(graphs) == 1 and graphs[0].count(kernel) == 1


@pytest.mark.parametrize("use", ["gradient for each row", "jacfwd"])
def test_torch_compile_of_a_transform(nets, use):
    compiled = torch.compile(lambda: USES[use](nets[0]), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(), USES[use](nets[1]))


def test_a_compiled_backward_pass_outlives_its_module():
    a = tracked(A)
    total = torch.compile(symnet.compile("x^3").fuse("native"), fullgraph=True, backend="aot_eager")(a).sum()
    torch.compiler.reset()
    gc.collect()
    assert_same(torch.autograd.grad(total, a)[0], 3 * A**2)


def test_solvers_keep_their_kernels(no_torch_backward):
    native, _ = only_native(symnet.ode({y: -k * y}, t, initial={y: 1})[y], [t, k])
    times, rates = doubles(0.5, 1, 2), doubles(0.3, 1, 2, grad=True)
    expected = torch.exp(-rates.detach() * times)
    compiled = torch.compile(native, fullgraph=True, backend="aot_eager")(times, rates)
    assert_same(compiled.detach(), expected, rtol=1e-6)
    assert_same(torch.autograd.grad(compiled.sum(), rates)[0], -times * expected, rtol=1e-6)
    assert_same(func.vmap(func.grad(native, 1))(times, rates.detach()), -times * expected, rtol=1e-6)


def test_a_module_of_units_with_a_solver_compiles_whole_until_a_unit_is_observed():
    net, seen = symnet.compile(symnet.implicit(y**3 + y - x, y, bracket=(0, 9))), []
    assert_same(torch.compile(net, fullgraph=True, backend="eager")(doubles(2, 10)), [1, 2], rtol=1e-12)
    net.units["add"].register_forward_hook(lambda *_: seen.append(True))
    # torch does not look for hooks that are added after compiling.
    torch.compiler.reset()
    assert_same(torch.compile(net, backend="eager")(doubles(2, 10)), [1, 2], rtol=1e-12)
    assert seen


TABLE = sp.IndexedBase("w")
INDICES = doubles(0, 2, 2, 1, 0)


def by_table(net):
    def total(table, a, index):
        return func.functional_call(net, {"params.w": table}, (a, index)).square().sum()

    table = random(3)
    return func.vmap(func.grad(total), (None, 0, 0))(table, A, INDICES), func.hessian(total)(table, A, INDICES)


def test_tables():
    nets = only_native(TABLE[sp.floor(y)] * sp.sin(x) + TABLE[0], [x, y], parameters={"w": random(3)})
    torch.testing.assert_close(*map(by_table, nets))
    with pytest.raises(symnet.SymnetError, match="3 is no index of 'w'"):
        func.vmap(nets[0])(A, INDICES + 1)


def test_complex_values():
    native, _ = only_native(sp.exp(sp.I * x) * y, domain="complex")
    z = random(5, dtype=torch.complex128)
    value, tangent = func.jvp(native, (z, z.conj()), (1j * z, 3 * z))
    assert_same(value, torch.exp(1j * z) * z.conj())
    assert_same(tangent, torch.exp(1j * z) * z * (3 - z.conj()))


@pytest.mark.parametrize("order", [1, 2])
def test_a_derivative_with_no_kernel_comes_from_tensor_code(monkeypatch, order):
    nets = both(TABLE[sp.floor(y)] * sp.sin(x) + TABLE[0], [x, y], parameters={"w": random(3)})
    original = function.adjoint_of

    def adjoint_of(routine, *choice):
        if len(routine.operands) >= 2 + order:
            raise NoKernel("this order")
        return original(routine, *choice)

    monkeypatch.setattr(function, "adjoint_of", adjoint_of)
    torch.testing.assert_close(*map(by_table, nets))
    torch.testing.assert_close(*(func.jacfwd(func.jacfwd(net))(A, INDICES) for net in nets))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_holds_no_kernel(strict):
    native, _ = both("x*sin(y)")
    assert "symnet.kernel" not in torch.export.export(native, (A, B), strict=strict).graph_module.code


def test_an_unknown_name_is_an_error():
    with pytest.raises(symnet.SymnetError, match=r"torch\.export"):
        kernel("none", [A])
