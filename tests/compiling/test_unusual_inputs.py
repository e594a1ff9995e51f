import math
import pickle

import mpmath
import numpy as np
import pytest
import torch

import symnet
from tests.backends import assert_same, on_all_backends, using


@on_all_backends
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int64, ">f8"])
def test_a_masked_entry_is_nan(backend, dtype):
    masked = np.ma.masked_equal(np.array([1, -999, 3], dtype=dtype), -999)
    net = using(backend, symnet.compile("x + y"))
    result = net(masked, torch.ones(3, dtype=torch.float32))
    assert_same(result, [2, math.nan, 4])
    assert result.dtype == (torch.float32 if dtype in (np.float32, np.int64) else torch.float64)
    assert_same(net([masked, masked], 1), [[2, math.nan, 4]] * 2)
    assert net(masked[1], 1).isnan() and masked.data[1] == -999


@on_all_backends
@pytest.mark.parametrize("rows", [1, 67])
@pytest.mark.parametrize(("dtype", "edge"), [(torch.float64, 710.25), (torch.float32, 89.25)])
def test_sinh_and_cosh_reach_the_largest_float_in_any_batch(backend, rows, dtype, edge):
    for name, slope in [("sinh", "cosh"), ("cosh", "sinh")]:
        net = using(backend, symnet.compile(f"{name}(x)"))
        for point in (-edge, edge, 40, 0, 2 * edge):
            x = torch.full((rows,), point, dtype=dtype, requires_grad=True)
            (value := net(x)).sum().backward()
            for found, function in [(value.detach(), name), (x.grad, slope)]:
                assert_same(found, [float(getattr(mpmath, function)(point))] * rows, 4 * torch.finfo(dtype).eps)


@on_all_backends
@pytest.mark.parametrize("rows", [1, 67])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_remainder_whose_quotient_overflows_in_any_batch(backend, rows, dtype):
    net, info = using(backend, symnet.compile("Mod(a, b)")), torch.finfo(dtype)
    for pair in [(info.max / 2, 0.5), (-info.max, 0.3), (info.max, -7 * info.tiny), (1e30, info.tiny / 9), (-7, 3)]:
        a, b = (torch.full((rows,), number, dtype=dtype) for number in pair)
        assert_same(net(a, b), [a[0].item() % b[0].item()] * rows, rtol=0)


@on_all_backends
@pytest.mark.parametrize("name", ["self", "module", "args", "named", "extra", "like"])
def test_an_input_may_have_any_name(backend, name):
    net = pickle.loads(pickle.dumps(using(backend, symnet.compile(f"{name} - x", ["x", name]))))
    assert net(1, **{name: 3}) == net(**{name: 3, "x": 1}) == net({name: 3, "x": 1}) == net.forward(1, **{name: 3}) == 2
    assert net.numpy()(1, **{name: 3}) == 2
    with pytest.raises(symnet.SymnetError, match=f"'{name}' was given twice"):
        net(1, 2, **{name: 3})
