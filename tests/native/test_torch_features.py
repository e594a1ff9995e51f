"""What a native module hands over to the torch code, and how it behaves under autograd."""

import contextlib
import copy
import gc
import pickle
import sys
import weakref

import pytest
import sympy as sp
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import symnet
from symnet.compiler.targets.c import forward
from tests.native.agreement import both, ran_natively, random, values_and_gradients

x, y, k = sp.symbols("x y k")
A, B = random(6), random(6, seed=1)


@pytest.fixture(scope="module")
def nets():
    return both(k * x**2 * sp.sin(y) + x, parameters={k: 1.5})


def tracked(tensor):
    return tensor.clone().requires_grad_()


def forward_mode(net):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(net(forward_ad.make_dual(A, B), B)).tangent


def third_derivative(net):
    a = tracked(A)
    value = net(a, a.exp())
    for _ in range(2):
        (value,) = torch.autograd.grad(value.sum(), a, create_graph=True)
    return torch.autograd.grad(value.sum(), (a, net.params["k"]))


def under(mode):
    def use(net):
        with mode():
            return net(A.float(), B.float())

    return use


USES = {
    "vmap": lambda net: torch.func.vmap(net)(A, B),
    "hessian": lambda net: torch.func.hessian(lambda a: net(a, B).sum())(A),
    "jacrev by parameters": lambda net: torch.func.jacrev(lambda p: torch.func.functional_call(net, p, (A, B)))(
        dict(net.named_parameters())
    ),
    "batched seeds": lambda net: torch.autograd.functional.jacobian(net, (A, B), vectorize=True),
    "batched tangents": lambda net: torch.autograd.functional.jacobian(
        net, (A, B), vectorize=True, strategy="forward-mode"
    ),
    "forward mode": forward_mode,
    "third derivative": third_derivative,
    "make_fx": lambda net: make_fx(net)(A, B)(B, A),
    "jit.trace": lambda net: torch.jit.trace(net, (A, B))(B, A),
    "export": lambda net: torch.export.export(net, (A, B)).module()(B, A),
    "strict export": lambda net: torch.export.export(net, (A, B), strict=True).module()(B, A),
    "checkpoint": lambda net: torch.autograd.grad(checkpoint(net, a := tracked(A), B, use_reentrant=False).sum(), a),
    "autocast": under(lambda: torch.autocast("cpu")),
    "inference mode": under(torch.inference_mode),
    "default device": under(lambda: torch.device("meta")),
    "meta": lambda net: net(A.to("meta"), B.to("meta")).shape,
    "half parameters": lambda net: copy.deepcopy(net).half()(A, B),
    "many axes": lambda net: net(A.reshape(6, *[1] * 13), B),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("use", USES)
def test_gives_what_the_torch_code_gives(nets, use):
    torch.testing.assert_close(*map(USES[use], nets))


def test_many_formulas_compile_whole_in_one_process():
    for n in range(2, 12):
        native, _ = both(f"{n}*x + y")
        compiled = torch.compile(native, fullgraph=True, backend="eager")
        torch.testing.assert_close(compiled(A, y=B), n * A + B)


def test_second_derivatives_of_grouped_complex_and_unread_operands():
    z = sp.Symbol("z")
    native, _ = both([x**2 * y + z, sp.I * x], [[x, y], z])
    members, unread = random(2, 2, dtype=torch.complex128).requires_grad_(), tracked(A[:2])
    assert ran_natively(native(members, unread))
    assert torch.autograd.gradcheck(native, (members, unread))
    assert torch.autograd.gradgradcheck(native, (members, unread))


def test_a_backward_pass_under_compiled_autograd(nets):
    a = tracked(A)
    expected = torch.autograd.grad(nets[1](a, B).sum(), a)[0]
    total = nets[0](a, B).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        total.backward()
    torch.testing.assert_close(a.grad, expected)


def test_an_operand_changed_before_the_backward_pass_raises(nets):
    for net in nets:
        b = tracked(B) * 1
        result = net(tracked(A), b)
        b += 1
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()


def test_an_operand_that_no_gradient_reads_may_change():
    for net in both("3*x - y"):
        start = tracked(A)
        state = start * 1
        state += net(state, B)
        assert torch.autograd.grad(state.sum(), start)[0].tolist() == [4] * 6


def test_an_inference_tensor_that_torch_need_not_save():
    with torch.inference_mode():
        a = A.clone()
    nets = both(k * (x + 1), parameters={k: 2.0})
    torch.testing.assert_close(*(values_and_gradients(net, a) for net in nets))


def test_a_result_is_freed_without_the_garbage_collector(nets):
    gc.disable()
    try:
        result = weakref.ref(nets[0](tracked(A), B))
        assert result() is None
    finally:
        gc.enable()


def test_copies_are_native_and_independent(nets):
    for other in (copy.deepcopy(nets[0]), pickle.loads(pickle.dumps(nets[0]))):
        assert other.backend == "native" and torch.equal(other(A, B), nets[0](A, B))
        other.params["k"] = 0.0
        assert torch.equal(other(A, B), A) and nets[0].params["k"] == 1.5


def test_what_has_no_kernel_runs_in_torch(monkeypatch):
    assert symnet.compile("f(x)", functions={"f": torch.relu}).fuse("native").backend == "torch"
    assert symnet.compile(sp.im(sp.gamma(x)), domain="complex").fuse("native").backend == "torch"
    monkeypatch.setattr(forward, "_MOST_STEPS_UNASKED", 3)
    large = symnet.compile("sin(x)*x + y")
    assert (large.fuse().backend, large.fuse("native").backend) == ("torch", "native")
    assert large.hessian().fuse().backend == "native"
    assert python_frames(large.numpy(), 1.0, 2.0) == python_frames(large.fuse().numpy(), 1.0, 2.0) == []


def test_auto_leaves_to_torch_a_grid_on_which_it_does_far_less_work():
    net = symnet.compile(sum(sp.sin(n * x) for n in range(1, 9)) * y)
    column, row = tracked(random(400, 1)), random(400)
    auto = net.fuse()
    assert not ran_natively(auto(column, row)) and ran_natively(net.fuse("native")(column, row))
    assert ran_natively(auto(column + row, row)) and ran_natively(auto(column[:5], row))


@pytest.mark.parametrize("mode_in_forward", [True, False])
def test_a_checkpoint_that_is_repeated_under_another_mode(mode_in_forward):
    native, _ = both(sp.exp(x) * sp.sin(y))
    modes = [contextlib.nullcontext(), FlopCounterMode(display=False)]
    a, b = tracked(A), tracked(B)
    with modes[mode_in_forward]:
        total = checkpoint(native, a, b, use_reentrant=False).sum()
    with modes[not mode_in_forward]:
        total.backward()
    torch.testing.assert_close((a.grad, b.grad), (A.exp() * B.sin(), A.exp() * B.cos()))


def test_an_operand_frozen_before_the_backward_pass(nets):
    a, b = tracked(A), tracked(B)
    result = nets[0](a, b)
    b.requires_grad_(False)
    assert ran_natively(result)
    (slope,) = torch.autograd.grad(result.sum(), a, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(slope.sum(), a)[0], 3 * B.sin())


def test_an_interrupt_while_auto_weighs_a_call_is_not_lost(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    fast = symnet.compile(sp.exp(x) * sp.sin(y)).fuse()
    monkeypatch.setattr(forward.CostModel, "__call__", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fast(random(1000, 1), random(1000))


def test_hooks_and_replaced_forwards_are_honoured():
    native, _ = both("x + 1")
    hooks = torch.nn.modules.module
    for register, hook, expected in (
        (native.register_forward_hook, lambda _, inputs, result: 2 * result, 2 * (A + 1)),
        (native.register_forward_pre_hook, lambda _, inputs: 2 * inputs[0], 2 * A + 1),
        (hooks.register_module_forward_hook, lambda _, inputs, result: 2 * result, 2 * (A + 1)),
    ):
        with register(hook):
            assert torch.equal(native(A), expected)
        assert torch.equal(native(A), A + 1)
    with native.register_full_backward_hook(lambda _, gradients, seeds: (3 * gradients[0],)):
        assert torch.autograd.grad(native(a := tracked(A)).sum(), a)[0].tolist() == [3] * 6
    native.forward = torch.neg
    assert torch.equal(native(A), -A)


def python_frames(call, *inputs):
    names = []
    sys.setprofile(lambda frame, event, _: names.append(frame.f_code.co_name) if event == "call" else None)
    try:
        call(*inputs)
    finally:
        sys.setprofile(None)
    return names


def test_a_usual_call_runs_little_python():
    native, _ = both("x*y")
    assert python_frames(native, A, B) == ["_wrapped_call_impl", "is_dynamo_compiling"]
    assert python_frames(native.numpy(), A.numpy(), 2.0) == []


def test_a_call_from_a_frame_that_torch_compile_skips(nets):
    graphs = []

    @torch.compiler.disable(recursive=False)
    def skipped(a):
        return nets[0](a, B)

    compiled = torch.compile(lambda a: skipped(a), backend=lambda graph, _: graphs.append(graph) or graph)
    torch.testing.assert_close(compiled(tracked(A)), nets[1](A, B))
    assert len(graphs) == 1


def residual_and_gradients(net, *inputs):
    """A physics-informed loss: derivatives by the inputs, then the gradient of what is made of them."""
    a, b = map(tracked, inputs)
    value = net(a, b)
    by_a, by_b = torch.autograd.grad(value, (a, b), torch.ones_like(value), create_graph=True)
    (twice,) = torch.autograd.grad(by_a.abs().sum(), a, create_graph=True)
    loss = (by_b.abs() ** 2).sum() + (twice.abs() ** 2).sum()
    return twice, torch.autograd.grad(loss, (a, b, net.params["k"]))


@pytest.mark.parametrize("inputs", [(A, B), (A[:, None], B), (A, B[0]), (A.float(), B.float())])
def test_higher_derivatives_stay_native(inputs, no_torch_backward):
    branches = sp.Piecewise((sp.sqrt(x) ** 5 * k, x > 0), (sp.tanh(k * x) * y, True))
    nets = both(branches * sp.exp(-y * x), parameters={k: 1.5})
    for _ in range(2):
        native, reference = (residual_and_gradients(net, *inputs) for net in nets)
        torch.testing.assert_close(native[0], reference[0])
        torch.testing.assert_close(
            native[1], reference[1], **{"rtol": 1e-5, "atol": 0} if inputs[0].itemsize == 4 else {}
        )


def test_a_flat_slope_has_the_derivative_zero(no_torch_backward):
    native, _ = both("abs(x)")
    (slope,) = torch.autograd.grad(native(a := tracked(A)).sum(), a, create_graph=True)
    assert torch.autograd.grad(slope.sum(), a)[0].tolist() == [0] * 6


def test_batched_second_derivatives(nets):
    def hessian(net):
        def total(a, value):
            return torch.func.functional_call(net, {"params.k": value}, (a, 0.5)).square().sum()

        return torch.autograd.functional.hessian(total, (A, B[0]), vectorize=True)

    torch.testing.assert_close(*map(hessian, nets))
