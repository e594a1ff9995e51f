"""Comparing a native module with the torch code of the same formula."""

import torch
from torch.utils._pytree import tree_leaves

import symnet


def both(expr, inputs=None, **options):
    net = symnet.compile(expr, inputs, **options)
    native = net.fuse("native")
    assert native.backend == "native"
    return native, net.fuse("torch")


def random(*shape, dtype=torch.float64, seed=0):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed + sum(shape)))


def ran_natively(result):
    return type(result.grad_fn).__name__ == "NativeKernelBackward"


def values_and_gradients(net, *inputs):
    results = tree_leaves(net(*inputs))
    seeds = [random(*result.shape, dtype=result.dtype, seed=7) for result in results]
    wanted = [tensor for tensor in (*inputs, *net.parameters()) if tensor.requires_grad]
    return results, torch.autograd.grad(results, wanted, seeds, allow_unused=True)


def assert_agree(nets, *inputs):
    """Values, gradients, shapes and dtypes agree, and a kernel computed them."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    native, reference = (values_and_gradients(net, *inputs) for net in nets)
    # A first call goes the long way round, and builds what later ones launch directly.
    torch.testing.assert_close(values_and_gradients(nets[0], *inputs), native, rtol=0, atol=0, equal_nan=True)
    assert all(map(ran_natively, native[0]))
    tolerance = 1e4 * torch.finfo(native[0][0].dtype).eps if native[0][0].real.element_size() == 8 else 1e-4
    torch.testing.assert_close(native, reference, rtol=tolerance, atol=tolerance, equal_nan=True)
