import math
from fractions import Fraction

import numpy as np
import pytest
import sympy as sp
import torch

import symnet
from symnet.polynomial import kernels
from tests.polynomial.reference import from_roots

INF, NAN = math.inf, math.nan
both = pytest.mark.parametrize("solver", [symnet.roots, symnet.real_roots])


def assert_same(found, expected):
    torch.testing.assert_close(found, torch.as_tensor(expected, dtype=found.dtype), rtol=0, atol=0, equal_nan=True)


@both
@pytest.mark.parametrize("batch", [(), (1,), (2, 3), (0,), (3, 0)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_shape_dtype_and_device_follow_the_input(solver, batch, dtype, device):
    coefficients = torch.ones(*batch, 4, dtype=dtype, device=device, requires_grad=True)
    found = solver(coefficients)
    assert (found.shape, found.real.dtype, found.device.type) == ((*batch, 3), dtype, device)
    assert found.is_complex() == (solver is symnet.roots)
    assert torch.autograd.grad(found.real.sum(), coefficients)[0].shape == coefficients.shape


@pytest.mark.parametrize(
    "coefficients",
    [
        (1, -3, 2),
        [0.1 * 2**60, -0.1 * 2**60, -0.2 * 2**60],
        np.array([2.0, -3.0, 1.0])[::-1],
        np.array([1, -3, 2], dtype=">i4"),
        torch.tensor([1, -3, 2]),
        [Fraction(1, 2), sp.Rational(-3, 2), 1],
        [2**70, -3 * 2**70, 2**71],
    ],
)
def test_other_containers_give_float64(coefficients):
    found = symnet.real_roots(coefficients)
    assert found.dtype == torch.float64
    assert found[1] == 2


def test_a_list_of_scalar_tensors_keeps_their_gradient():
    square = torch.tensor(4.0, requires_grad=True)
    symnet.real_roots([1, 0, -square])[1].backward()
    assert square.grad == 0.25


def test_leading_zeros_lower_the_degree():
    rows = [[0, 1, -6, 11, -6], [0, 0, 1, 0, 4], [0, 0, 0, 2, 3], [0, 0, 0, 0, 5], [0, 0, 1, 0, 0]]
    lost = [[1, 2, 3, INF], [-2j, 2j, INF, INF], [-1.5, INF, INF, INF], [INF] * 4, [0, 0, INF, INF]]
    assert_same(symnet.roots(rows), lost)
    padded = [[1, 2, 3, NAN], [NAN] * 4, [-1.5, NAN, NAN, NAN], [NAN] * 4, [0, 0, NAN, NAN]]
    assert_same(symnet.real_roots(rows), padded)


@both
@pytest.mark.parametrize("width", [2, 3, 4, 5])
def test_a_bad_row_is_nan_and_touches_no_other(solver, width):
    good = from_roots(range(1, width))
    bad = [[*good[:place], value, *good[place + 1 :]] for place in range(width) for value in (NAN, INF, -INF)]
    rows = torch.tensor([good, *bad, [0] * width], dtype=torch.float64, requires_grad=True)
    found = solver(rows)
    assert found[0].tolist() == list(range(1, width))
    assert found[1:].real.isnan().all()
    found.real.sum().backward()
    assert rows.grad[0].any()
    assert (rows.grad[1:] == 0).all()


@pytest.mark.parametrize(("dtype", "tiny"), [(torch.float32, 1e-30), (torch.float64, 1e-300)])
def test_a_root_too_large_for_the_dtype_is_lost(dtype, tiny):
    coefficients = torch.tensor([tiny, 1 / tiny, -2 / tiny], dtype=dtype)
    assert_same(symnet.roots(coefficients), [2, INF])
    assert_same(symnet.real_roots(coefficients), [2, NAN])


def test_float32_is_sorted_after_rounding():
    # The two pairs' real parts differ in float64 and are equal in float32.
    rows = torch.tensor([from_roots(pairs=[(1.7, k), (1.7, 3 * k)]) for k in range(5, 300)], dtype=torch.float32)
    found, wide = symnet.roots(rows), symnet.roots(rows.double())
    assert (found != wide.to(found.dtype)).any()
    for row, wide_row in zip(found.tolist(), wide.to(found.dtype).tolist(), strict=True):
        assert row == sorted(wide_row, key=lambda z: (z.real, z.imag))


@both
def test_strides_batch_size_and_back_end_do_not_matter_and_the_input_is_kept(solver, monkeypatch):
    columns = torch.randint(-3, 4, (5, 17_000), generator=torch.Generator().manual_seed(0)).double()
    before = columns.clone()
    found = solver(columns.T)
    assert torch.equal(columns, before)
    torch.testing.assert_close(found[-50:], solver(columns.T[-50:].contiguous()), equal_nan=True)
    monkeypatch.setattr(kernels, "BACKEND", "torch")
    torch.testing.assert_close(solver(columns.T), found, rtol=1e-14, atol=1e-14, equal_nan=True)


@both
@pytest.mark.parametrize(
    ("coefficients", "error", "message"),
    [
        (torch.ones(6), ValueError, "degree 1 to 4"),
        (torch.ones(4, 1), ValueError, r"shape \(4, 1\)"),
        (3.0, ValueError, "last axis"),
        ([], ValueError, "last axis"),
        (torch.ones(3, dtype=torch.complex64), TypeError, "symnet.formulas"),
        ([1, 2j], TypeError, "complex"),
        (torch.ones(3, dtype=torch.float16), TypeError, "float16"),
        (torch.ones(3, dtype=torch.bool), TypeError, "bool"),
        ([torch.ones(3), torch.ones(3)], TypeError, "torch.stack"),
        ([[1, 2], [1, 2, 3]], TypeError, "numbers"),
        (["1", "2"], TypeError, "numbers"),
        ([1, sp.Symbol("x")], TypeError, "numbers"),
        ([1, None], TypeError, "numbers"),
        ([1, 10**400], TypeError, "too large"),
    ],
)
def test_bad_input_is_a_clear_error(solver, coefficients, error, message):
    with pytest.raises(error, match=message) as caught:
        solver(coefficients)
    assert isinstance(caught.value, symnet.SymnetError)


def test_a_first_call_from_a_thread_that_outlives_the_main_one(monkeypatch):
    # What Python sets when the main thread ends, before it waits for the others.
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
    monkeypatch.setattr(kernels, "compiled", kernels.compiled.__wrapped__)
    assert symnet.real_roots([2, -1]).tolist() == [0.5]
