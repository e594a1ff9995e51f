import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import sympy as sp
import torch
from torch import nn

import symnet
from symnet.module import Net
from tests.backends import assert_same, doubles, on_all_backends, using

x, y, k = sp.symbols("x y k")
EXPR = k * x**2 / y + sp.sqrt(y) * sp.sin(x) + sp.Rational(1, 3)
POINT = doubles(-1.5, 0, 2), doubles(0.5, 3, 7)


def reference(a, b, scale=1.5):
    return scale * a**2 / b + b.sqrt() * a.sin() + 1 / 3


@pytest.fixture
def net(backend):
    return using(backend, symnet.compile(EXPR, parameters={k: 1.5}))


def through_torch_save(module):
    torch.save(module, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@on_all_backends
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net)), through_torch_save])
def test_a_copy_is_independent(net, duplicate):
    other = duplicate(nn.Sequential(net))[0]
    net.params["k"] = 4
    assert_same(other(*POINT), reference(*POINT))
    assert_same(net(*POINT), reference(*POINT, scale=4))
    assert (other.backend, other.inputs) == (net.backend, net.inputs)


def test_unfrozen_and_tuned_modules_copy():
    for net in (symnet.compile(EXPR).unfreeze(), symnet.compile(EXPR, trainable="units")):
        other = pickle.loads(pickle.dumps(copy.deepcopy(net)))
        assert_same(other(1.5, *POINT), reference(*POINT))
        assert len(list(other.parameters())) == len(list(net.parameters())) > 0


@on_all_backends
def test_an_optimiser_keeps_working_after_a_load(net):
    optimiser = torch.optim.SGD(net.parameters(), lr=0.5)
    net.load_state_dict(symnet.compile(EXPR, parameters={k: 3}).state_dict())
    net(doubles(2), doubles(1)).backward()
    optimiser.step()
    assert net.params["k"].item() == 1


@on_all_backends
def test_a_state_dict_holds_each_unit_once_and_the_parameters_by_name(net):
    plain = symnet.compile("x", rewrite=False).state_dict()
    assert set(net.state_dict()) == {*plain, "params.k"}
    assert all(key.startswith("units.") for key in plain)


@on_all_backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_casts_do_not_damage_the_units(net, backend, dtype):
    parent = nn.Sequential(net).to(dtype)
    low = [column.to(dtype) for column in POINT]
    result = net(*low)
    assert result.dtype == dtype
    assert_same(result, reference(*POINT), rtol=2 * torch.finfo(dtype).eps)
    fresh = nn.Sequential(using(backend, symnet.compile(EXPR, parameters={k: 0})))
    fresh.load_state_dict(parent.state_dict())
    assert_same(fresh[0](*POINT), reference(*POINT))


@on_all_backends
def test_half_precision_does_not_overflow_on_the_way(backend):
    big = torch.tensor([300.0, 400.0]).half().requires_grad_()
    result = using(backend, symnet.compile("sqrt(x^2 + y^2)"))(big[0], big[1])
    result.backward()
    assert result.item() == 500 and big.grad.dtype == torch.float16


@on_all_backends
def test_autocast_and_inference_mode(net):
    with torch.inference_mode():
        assert_same(net(*(column.float() for column in POINT)), reference(*POINT), rtol=1e-6)
        made_inside = symnet.compile(EXPR, parameters={k: 1.5})
        assert_same(made_inside(*POINT), reference(*POINT))
    with torch.autocast("cpu", torch.bfloat16):
        result = net(*(column.float() for column in POINT))
    assert_same(result, reference(*POINT), rtol=1e-6)
    (result.sum() + made_inside(*POINT).sum()).backward()
    assert net.params["k"].grad.item() == pytest.approx(made_inside.params["k"].grad.item(), rel=1e-6)


@on_all_backends
def test_empty_and_strided_batches(net):
    empty = torch.zeros(0, 3, requires_grad=True)
    net(empty, torch.ones(3)).sum().backward()
    assert empty.grad.shape == (0, 3) and net.params["k"].grad.item() == 0
    block = torch.rand(4, 6, dtype=torch.float64) + 1
    a, b = block.T[::2], block[:3, :1].expand(3, 4)
    assert_same(net(a, b), reference(a, b))


@on_all_backends
@pytest.mark.parametrize(
    "expr", ["x", "x*1", "re(x)", "k", "3", "[x]", {"a": "x*k", "b": "x*k"}, "Piecewise((x, True))", "x^1.0"]
)
def test_inputs_are_unchanged_and_results_are_new(backend, expr):
    net = using(backend, symnet.compile({"result": expr, "k": "k"}, ["x"], parameters={"k": 2}))
    for at in (doubles(1, 2), doubles(1, 2)[0]):
        with torch.no_grad():
            kept, first = at.clone(), copy.deepcopy(net(at))
            results = torch.utils._pytree.tree_leaves(net(at))
            for result in results:
                result += 100
            torch.testing.assert_close([result - 100 for result in results], torch.utils._pytree.tree_leaves(first))
            torch.testing.assert_close((at, net(at)), (kept, first))


@on_all_backends
def test_calls_from_several_threads(net):
    def work(seed):
        dtype = (torch.float32, torch.float64)[seed % 2]
        a = (torch.rand(100 + seed, dtype=dtype) + 1).requires_grad_()
        (slope,) = torch.autograd.grad(net(a, 2.0).sum(), a)
        torch.testing.assert_close(slope, 1.5 * a.detach() + 2**0.5 * a.detach().cos())
        return symnet.compile(f"x + {seed}*sqrt(2)")(0).item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(40))) == pytest.approx([seed * 2**0.5 for seed in range(40)])


@on_all_backends
@pytest.mark.parametrize(
    "device", ["meta", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
)
def test_other_devices(backend, device):
    expr = [EXPR, sp.Piecewise((sp.log(x), x > 0), (2, True)), 1]
    plain = symnet.compile(expr, parameters={k: 1.5}, trainable="units")
    expected, net = plain(*POINT), using(backend, plain).to(device)
    result = net(POINT[0].to(device), POINT[1].to(device))
    result.sum().backward()
    assert {result.device.type, net(1, 2).device.type, net.params["k"].grad.device.type} == {device}
    assert result.shape == (3, 3) and "k" in repr(net)
    if device == "cuda":
        assert_same(result.cpu(), expected)


def test_compiling_under_another_default_device():
    with torch.device("meta"):
        net = symnet.compile(EXPR, parameters={k: 1.5})
    net.to_empty(device="cpu").load_state_dict(symnet.compile(EXPR, parameters={k: 1.5}).state_dict())
    assert_same(net(*POINT), reference(*POINT))


@pytest.mark.filterwarnings("ignore:Casting complex values to real")
def test_a_cast_keeps_a_parameter_complex():
    net = symnet.compile(k * x, parameters={k: 1 + 2j})
    nn.Sequential(net).to(torch.float64)
    assert net(2).item() == 2 + 4j


class Scaled(Net):
    def __init__(self, net, factor):
        super().__init__(net.compiled, net.units, net.params, net.functions, net.tuned, net.fusion)
        self.factor, self.offset = torch.nn.Parameter(doubles(factor)), 1.0

    def forward(self, value):
        return self.factor * super().forward(value) + self.offset


@on_all_backends
def test_a_subclass_keeps_its_class_and_its_forward(backend):
    net = Scaled(using(backend, symnet.compile("x + 1")), 3.0)
    net.load_state_dict(net.state_dict())
    for other in (net, copy.deepcopy(net), net.fuse(), net.freeze()):
        assert type(other) is Scaled and other(doubles(1)).tolist() == [7]
        assert other.numpy()([1.0]).tolist() == [7]
    assert net.fuse().factor is net.factor
    assert_same(torch.compile(net, fullgraph=True, backend="eager")(doubles(1)), [7])


def test_a_class_that_a_wrapper_derives_outlives_a_rebuild():
    net = symnet.compile("x*y")
    net.__class__ = wrapped = type("Wrapped", (type(net),), {})
    net.unfreeze()(2.0, 3.0).backward()
    assert type(net) is wrapped and all(weight.grad is not None for weight in net.parameters())


@on_all_backends
@pytest.mark.parametrize("on_class", [False, True])
def test_a_patched_forward_is_honoured(backend, on_class, monkeypatch):
    net = using(backend, symnet.compile("x + 1"))
    monkeypatch.setattr(type(net) if on_class else net, "forward", lambda *args: -torch.as_tensor(args[-1]))
    assert net(doubles(1)).tolist() == net.numpy()([1.0]).tolist() == net.fuse()(doubles(1)).tolist() == [-1]
