import pytest
import sympy as sp
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.func import hessian, jacfwd, jacrev, vmap

import symnet
from symnet.polynomial import kernels
from tests.polynomial.reference import from_roots

ROWS = [
    from_roots([0.5], lead=3),
    from_roots([0, 3], lead=-2),
    from_roots([-2], [(0.3, 0.4)], lead=0.7),
    from_roots([-0.5, 3], [(1, 2)], lead=1.5),
]


def tensor(values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def all_parts(coefficients):
    return torch.view_as_real(symnet.roots(coefficients))


def real_parts(coefficients):
    return symnet.real_roots(coefficients).nan_to_num(0.0)


@pytest.mark.parametrize("solver", [symnet.roots, real_parts])
@pytest.mark.parametrize("row", ROWS)
def test_derivatives_match_finite_differences(solver, row):
    assert gradcheck(solver, tensor(row), check_forward_ad=True)
    assert gradgradcheck(solver, tensor(row), check_fwd_over_rev=True)


@pytest.mark.parametrize("solver", [symnet.real_roots, lambda row: symnet.roots(row).real])
def test_every_nesting_of_modes_matches_sympy(solver):
    symbols, point = sp.symbols("a b c"), (2, -3, -5)
    formula = symnet.formulas.quadratic(*symbols)[1]
    second = sp.derive_by_array(sp.derive_by_array(formula, symbols), symbols)
    third = sp.derive_by_array(second, symbols)

    def larger(row):
        return solver(row)[1]

    def exact(array):
        return torch.tensor(sp.lambdify(symbols, array.tolist())(*point), dtype=torch.float64)

    for outer in (jacfwd, jacrev):
        for inner in (jacfwd, jacrev):
            torch.testing.assert_close(outer(inner(larger))(tensor(point)), exact(second), rtol=1e-12, atol=1e-14)
        torch.testing.assert_close(outer(outer(outer(larger)))(tensor(point)), exact(third), rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("solver", [all_parts, real_parts])
def test_vmap_agrees_with_a_loop(solver):
    rows = tensor([ROWS[3], from_roots([1, 2, 4, 7]), from_roots([1, 1, 2, 3]), [0, 0, 1, 2, -3]])

    def first(row):
        return solver(row)[0]

    torch.testing.assert_close(vmap(solver, in_dims=1)(rows.T), solver(rows))
    torch.testing.assert_close(vmap(hessian(first))(rows), torch.stack([hessian(first)(row) for row in rows]))


def test_padding_puts_no_nan_into_gradients():
    rows = tensor([from_roots([2, 3], [(0, 1)]), from_roots(pairs=[(0, 1), (1, 1)]), [0, 0, 0, 2, -1]])
    # Squaring hands the padding a NaN gradient.
    (gradient,) = torch.autograd.grad(symnet.real_roots(rows).square().nansum(), rows)
    assert gradient[1].tolist() == [0] * 5
    assert gradient[2].tolist() == [-1 / 32, -1 / 16, -1 / 8, -1 / 4, -1 / 2]
    assert gradient.isfinite().all()
    assert hessian(lambda row: real_parts(row).square().sum())(rows).isfinite().all()


@pytest.mark.parametrize("jacobian", [jacrev, jacfwd])
def test_a_repeated_root_is_constant_and_spares_the_others(jacobian):
    found = jacobian(symnet.real_roots)(tensor(from_roots([1, 1, 2, 3])))
    assert found[:3].tolist() == [[0] * 5, [0] * 5, [16, 8, 4, 2, 1]]


@pytest.mark.parametrize("jacobian", [jacrev, jacfwd])
def test_derivatives_of_huge_roots_do_not_overflow(jacobian):
    found = jacobian(symnet.real_roots)(tensor(from_roots([1, 2, 3, 1e120])))
    assert found[3, :4].tolist() == pytest.approx([-1e120, -1, -1e-120, -1e-240], rel=1e-14, abs=0)


def test_an_unused_root_with_an_infinite_derivative_adds_nothing():
    row = tensor([1e-200, -1, 2])
    symnet.real_roots(row)[0].backward()
    assert row.grad.tolist() == [4, 2, 1]


def test_float32_gradients_are_computed_in_float64():
    row = torch.tensor(from_roots([1, 1.01, 1.02, 5]), requires_grad=True)
    expected = jacrev(symnet.real_roots)(row.double()).float()
    torch.testing.assert_close(jacrev(symnet.real_roots)(row), expected, rtol=2e-7, atol=0)


def test_torch_compile_calls_the_solver():
    row = tensor(from_roots([1, 2, 4, 7]))
    found = torch.compile(lambda x: 2 * symnet.real_roots(x * 1), backend="eager")(row)
    assert found.tolist() == [2, 4, 8, 14]
    assert torch.autograd.grad(found.sum(), row)[0][1].item() == pytest.approx(-2)


@pytest.mark.parametrize("solver", [symnet.roots, symnet.real_roots])
def test_one_graph_under_torch_compile_and_export(solver):
    class Model(torch.nn.Module):
        def forward(self, rows):
            return torch.real(solver(2 * rows))

    rows = tensor([from_roots([1, 2, 4, 7]), from_roots([-3, 0.5, 5, 6]), from_roots([1, 2, 3, 4])])
    expected = Model()(rows)
    compiled = torch.compile(Model(), fullgraph=True, backend="aot_eager")(rows)
    torch.testing.assert_close(compiled, expected, rtol=0, atol=0)
    torch.testing.assert_close(*(torch.autograd.grad(found[:, 1].sum(), rows) for found in (compiled, expected)))
    exported = torch.export.export(Model(), (rows[:2].detach(),), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    torch.testing.assert_close(exported.module()(rows), expected, rtol=0, atol=0)


def test_graphs_first_built_under_other_modes_work_outside_them():
    def smaller(row):
        return symnet.real_roots(row)[0]

    row = tensor([1, -3, 2])
    kernels.compiled.cache_clear()
    with torch.inference_mode(), torch.device("meta"):
        smaller(row)
    expected = hessian(smaller)(row)
    torch.testing.assert_close(torch.autograd.functional.hessian(smaller, row), expected)
    torch.testing.assert_close(jacfwd(jacfwd(smaller))(row), expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_the_padding_may_be_overwritten_before_the_backward_pass(dtype):
    coefficients = torch.tensor([1, 0, 0, 0, -1], dtype=dtype, requires_grad=True)
    found = symnet.real_roots(coefficients)
    found[found.isnan()] = torch.inf
    found.min().backward()
    assert coefficients.grad.tolist() == [0.25, -0.25, 0.25, -0.25, 0.25]
