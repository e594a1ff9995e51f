import pytest
import sympy as sp
import torch
from sympy.codegen.matrix_nodes import MatrixSolve
from sympy.tensor.array import expressions as arrays

import symnet
from tests.backends import doubles
from tests.sympy_outputs.comparing import assert_agrees

x, y = sp.symbols("x y")
i, j, n = sp.symbols("i j n", integer=True)
A, B, v = sp.MatrixSymbol("A", 2, 2), sp.MatrixSymbol("B", 2, 2), sp.MatrixSymbol("v", 2, 1)
K = sp.IndexedBase("K")
POINT = ([[2, 0.5], [-1, 3]], [[0.25, 1], [4, -2]], [[1.5], [-0.5]])


@pytest.mark.parametrize(
    ("expr", "expected"),
    [
        (sp.Derivative(sp.Trace(A * B), A), B.T),
        (sp.Derivative(sp.Determinant(A), A), sp.Matrix([[A[1, 1], -A[1, 0]], [-A[0, 1], A[0, 0]]])),
        (sp.Derivative(v.T * A * v, v), (A + A.T) * v),
        (sp.Derivative(A * v, v), A.T),
        (sp.Product(A + i * B, (i, 1, 2)), (A + B) * (A + 2 * B)),
        (sp.Sum(i * A, (i, 1, 0)), sp.zeros(2, 2)),
        (sp.Piecewise((A, v[0, 0] < 0), (B, True)), B),
        (MatrixSolve(A, v), A.as_explicit().inv() * v),
        (sp.Permanent(A), A[0, 0] * A[1, 1] + A[0, 1] * A[1, 0]),
        (sp.KroneckerProduct(A * B, v), None),
        (arrays.ArrayContraction(arrays.ArrayTensorProduct(A, B), (1, 2)), A * B),
        (arrays.PermuteDims(A, [1, 0]), A.T),
    ],
    ids=range(12),
)
def test_matrix_calculus_and_array_expressions(expr, expected):
    net = assert_agrees(expr, [A, B, v], [POINT], expected=expected)
    assert net(*POINT).shape == getattr(expr if expected is None else expected, "shape", ())


def test_derivatives_by_an_array_put_its_axes_first():
    field, by = sp.Array([x * y, x, y**2]), sp.Array([x, y])
    assert symnet.compile(sp.Derivative(field, by)).to_sympy() == sp.derive_by_array(field, by).tomatrix()


def test_derivatives_by_an_entry_whose_index_is_an_input():
    squares = sp.Sum(K[j] ** 2, (j, 0, 2))
    assert symnet.compile(sp.Derivative(squares, K[i]))([1, 5, 7], [2, 0]).tolist() == [14, 2]
    assert symnet.compile(sp.Derivative(K[j] ** 2, K[i]))([1, 5, 7], 1, [1, 0]).tolist() == [10, 0]


def test_array_symbols_and_entries_by_name(tmp_path):
    table = arrays.ArraySymbol("Z", (2, 1, 2))
    symnet.save(symnet.compile(table[1, 0, 1] * x), tmp_path / "net")
    loaded = symnet.load(tmp_path / "net")
    assert loaded.inputs == (table, x) and loaded(torch.arange(4).reshape(2, 1, 2), 2).item() == 6
    assert symnet.compile(K[0] - K[1], ["K[1]", "K[0]"])(1, 5).item() == 4


def test_bounds_and_indices_that_are_worked_out():
    ring = sp.Sum(K[i] * K[sp.Mod(i + 1, 3)], (i, 0, 2))
    assert symnet.compile(ring, [K[0], K[1], K[2]])(1, 2, 3).item() == 11
    assert_agrees(sp.Sum(x**i, (i, 0, sp.floor(j / 2)), (j, 0, 3)), [x], [(3,)], expected=4 + 2 * x)
    assert symnet.compile(sp.Sum(K[i], (i, n - 1, n + 1)))(doubles(1, 2, 4, 8), [1, 2]).tolist() == [7, 14]
    assert symnet.compile(sp.Sum(x**i, (i, 0.0, 2.0)))(3).item() == 13
