import math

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
