"""Tables that are read at computed indices."""

import pytest
import sympy as sp
import torch

import symnet
from tests.native.agreement import both, ran_natively, random, values_and_gradients

x, y = sp.symbols("x y")
i, j, n = sp.symbols("i j n", integer=True)
w, m = sp.IndexedBase("w"), sp.IndexedBase("m")


@pytest.fixture(scope="module")
def nets():
    expr = w[i] ** 2 * sp.sin(x) + w[i + 1] * w[0] + m[i, j] * x**2
    return both(expr, [x, i, j], parameters={w: random(5), m: random(3, 4).T.clone()})


def inputs(rows, dtype=torch.float64):
    return random(rows, dtype=dtype).requires_grad_(), torch.arange(rows) % 4, torch.arange(rows).int() % 3


@pytest.mark.parametrize("rows, dtype", [(1, torch.float64), (7, torch.float32), (30_001, torch.float64)])
def test_values_and_gradients(nets, rows, dtype, no_torch_backward):
    native, reference = (values_and_gradients(net, *inputs(rows, dtype)) for net in nets)
    assert ran_natively(native[0][0])
    tolerance = 1e-5 if dtype is torch.float32 else 1e-11
    torch.testing.assert_close(native, reference, rtol=tolerance, atol=tolerance)


def curvature(net, **options):
    a, *indices = inputs(9)
    first = torch.autograd.grad(net(a, *indices).sum(), (a, *net.parameters()), create_graph=True)
    total = sum(part.square().sum() for part in first)
    seed = torch.ones(2, dtype=torch.float64) if options else None
    return torch.autograd.grad(total, (a, *net.parameters()), seed, **options)


def test_second_derivatives_stay_native(nets, no_torch_backward):
    torch.testing.assert_close(*map(curvature, nets))


def test_batched_second_derivatives(nets):
    torch.testing.assert_close(*(curvature(net, is_grads_batched=True) for net in nets))


@pytest.mark.parametrize("index", [-1, 4, 0.5, float("nan"), 1e30])
def test_a_wrong_index_is_named(nets, index):
    for call in (nets[0], nets[0].numpy()):
        with pytest.raises(IndexError, match="is no index of"):
            call(random(3), torch.tensor([0, index, 1], dtype=torch.float64), 0)


def test_an_input_table_with_or_without_batch_axes():
    nets = both(w[i] * x, [w, i, x])
    for table in (random(10)[::2], random(6, 5)):
        found = [values_and_gradients(net, table.requires_grad_(), torch.arange(6) % 5, random(6)) for net in nets]
        torch.testing.assert_close(*found)
        assert ran_natively(found[0][0][0]) == (table.ndim == 1)


def test_a_table_in_a_loop():
    nets = both(sp.Sum(w[j] * x**j, (j, 0, n)), [x, n], parameters={w: random(6)})
    a, counts = random(7).requires_grad_(), torch.arange(7) % 6
    torch.testing.assert_close(*(values_and_gradients(net, a, counts) for net in nets))
    nets[0].requires_grad_(False)
    assert ran_natively(nets[0](a, counts))
    torch.testing.assert_close(*(torch.autograd.grad(net(a, counts).sum(), a) for net in nets))
    torch.testing.assert_close(
        *(torch.autograd.functional.jacobian(lambda a, f=f: f(a, counts), a, vectorize=True) for f in nets)
    )


def test_a_complex_table_is_left_to_torch():
    assert symnet.compile(w[i] * sp.I, parameters={w: random(3)}).fuse("native")(1) == 1j * random(3)[1]
