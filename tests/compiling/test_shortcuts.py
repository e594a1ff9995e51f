"""Skipping sign nodes, and overwriting dead values, change no result and no input."""

import math

import pytest
import sympy as sp
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import symnet
from tests import strategies
from tests.backends import assert_same, doubles

x, y = sp.symbols("x y")
LARGE = 2**16 + 8


def positive_columns(count, rows=LARGE):
    return list(torch.rand(count, rows, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) + 0.5)


def kernels_run(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    return {event.name.removeprefix("aten::") for event in profile.events()}


def with_gradients(net, columns):
    leaves = [column.clone().requires_grad_() for column in columns]
    result = net(*leaves)
    return result, *torch.autograd.grad(result.sum(), leaves)


@pytest.mark.parametrize("odd_one", [2.0, -2.0, 0.0, -0.0, math.nan, math.inf])
@pytest.mark.parametrize("row", [0, 5])
def test_a_large_batch_gives_what_a_small_one_does(odd_one, row):
    net, columns = symnet.compile("-3*x*y^3/z"), positive_columns(3)
    columns[0][row] = odd_one
    few = with_gradients(net, [column[:16] for column in columns])
    for large, small in zip(with_gradients(net, columns), few, strict=True):
        assert_same(large[:16], small, rtol=0)


def watched(net):
    for unit in net.units.children():
        unit.register_forward_hook(lambda *_: None)
    return net


def test_sign_nodes_run_only_where_something_could_tell():
    net, (a, b) = symnet.compile(x * y), positive_columns(2, 4)
    assert "copysign" not in kernels_run(lambda: net(a, b - 1))
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert "copysign" in kernels_run(lambda: net(a, b))
    assert "aten.copysign" in make_fx(lambda u, v: watched(net)(u, v))(a, b).code


def test_a_unit_that_is_changed_in_place_gets_its_sign_nodes_back():
    net = symnet.compile(x * y)
    weights = net.units["mul"].state_dict()
    net.units["mul"].load_state_dict(weights | {"M_hat": torch.zeros_like(weights["M_hat"])})
    assert net(-4, 9).item() == pytest.approx(-6)


def test_hooks_are_traced_in_one_graph():
    net = symnet.compile(x * y)
    net.units["mul"].register_forward_hook(lambda unit, args, result: result + 1)
    assert torch.compile(net, fullgraph=True, backend="eager")(doubles(-2), doubles(3)).item() == -7


@given(strategies.formulas(strategies.ARITHMETIC), strategies.points(float, float, float))
def test_sign_nodes_change_no_bit(expr, rows):
    nets = [symnet.compile(expr, strategies.SYMBOLS, domain="real") for _ in range(2)]
    # torch's pow rounds differently on strided tensors.
    columns = doubles(*rows).T.contiguous()
    assert_same(nets[0](*columns), watched(nets[1])(*columns), rtol=0)


def test_results_of_a_positive_batch_share_no_memory():
    columns = positive_columns(2)
    results = symnet.compile({"a": x * y, "b": x * y, "c": -x * y, "d": x, "e": sp.Abs(x)})(*columns)
    assert len({tensor.data_ptr() for tensor in (*results.values(), *columns)}) == 7


@pytest.mark.parametrize("grammar", [strategies.REAL, strategies.BRANCHING, strategies.CANCELLING])
@given(st.data())
def test_overwriting_changes_no_result_and_no_input(grammar, data):
    entries = data.draw(st.lists(strategies.formulas(grammar), min_size=1, max_size=2))
    net = symnet.compile(entries, grammar.symbols, domain="real").fuse("torch")
    table = torch.tensor(data.draw(strategies.points(float, float, float)), dtype=torch.float64).T
    columns = [column.clone() for column in table]
    assert_same(net(*columns), net(*(column.clone().requires_grad_() for column in table)), rtol=0)
    assert_same(torch.stack(columns), table, rtol=0)


def test_values_are_overwritten_only_where_autograd_does_not_record_them():
    net, (a, b) = symnet.compile("(x + y)*x - y", rewrite=False).fuse("torch"), positive_columns(2, 4)
    assert {"mul_", "sub_"} <= kernels_run(lambda: net(a, b))
    assert not {"mul_", "sub_"} & kernels_run(lambda: net(a.requires_grad_(), b))


def test_a_value_that_is_narrower_than_its_result_is_not_overwritten():
    a, b = doubles(1, 2), doubles(3, 4)[:, None]
    assert_same(symnet.compile("(x + 1)*y").fuse("torch")(a, b), (a + 1) * b)
    net = symnet.compile("(x + 1)*k", parameters={"k": b}).fuse("torch")
    with torch.no_grad():
        assert_same(net(a), (a + 1) * b)
    assert_same(torch.vmap(symnet.compile("(x + 1)*y").fuse("torch"), (None, 0))(a, b.expand(2, 2)), (a + 1) * b)


def test_forward_mode_needs_no_gradient_flag():
    net, a, b = symnet.compile("exp(x)*y*x").fuse("torch"), doubles(0, 1), doubles(3, 4)
    with forward_ad.dual_level():
        slope = forward_ad.unpack_dual(net(forward_ad.make_dual(a, torch.ones_like(a)), b)).tangent
    assert_same(slope, a.exp() * b * (a + 1))
