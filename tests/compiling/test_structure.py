import math

import pytest
import sympy as sp
import torch
from sympy.physics import units

import symnet
from tests.backends import assert_same, doubles, on_all_backends, on_torch_backends, using
from tests.exactness import assert_matches_sympy

x, y, t = sp.symbols("x y t", real=True)
i, j = sp.symbols("i j", integer=True)
A, f, q = sp.IndexedBase("A"), sp.Function("f"), sp.Function("q")
M, F = sp.MatrixSymbol("M", 3, 3), sp.MatrixSymbol("F", 3, 2)
POINTS = [(0.7, -1.3), (2.5, 0.4)]


@on_torch_backends
@pytest.mark.parametrize(
    ("expr", "reference"),
    [
        (M * F, lambda m, f: m @ f),
        (2 * F.T * M.T - F.T, lambda m, f: 2 * f.mT @ m.mT - f.mT),
        (M.I * F, torch.linalg.solve),
        (M**-2 + M**3 + sp.Identity(3), lambda m, f: m.matrix_power(-2) + m.matrix_power(3) + torch.eye(3)),
        (sp.Determinant(M) * sp.Trace(F.T * F), lambda m, f: m.det() * (f * f).sum((-1, -2))),
        (sp.HadamardProduct(F, F)[1:, :], lambda m, f: (f * f)[..., 1:, :]),
        (F.applyfunc(sp.sin), lambda m, f: f.sin()),
        (sp.BlockMatrix([[M, F]]), lambda m, f: torch.cat([m, f], -1)),
        ((M * F)[2, 1] + M.I[0, 1], lambda m, f: (m @ f)[..., 2, 1] + m.inverse()[..., 0, 1]),
    ],
)
def test_matrix_expressions(backend, expr, reference):
    torch.manual_seed(0)
    m = (torch.randn(4, 3, 3, dtype=torch.float64) + 3 * torch.eye(3)).requires_grad_()
    right = torch.randn(4, 3, 2, dtype=torch.float64, requires_grad=True)
    net = using(backend, symnet.compile(expr, [M, F]))
    torch.testing.assert_close(net(m, right), reference(m, right), rtol=1e-13, atol=1e-13)
    assert torch.autograd.gradcheck(net, (m, right), fast_mode=True)


@on_torch_backends
def test_a_bad_matrix_spoils_its_own_row_alone(backend):
    net = using(backend, symnet.compile([M.I[0, 0], sp.Determinant(M)]))
    batch = torch.stack([torch.zeros(3, 3), torch.full((3, 3), math.nan), 2 * torch.eye(3)]).requires_grad_()
    result = net(batch)
    assert not result[:2, 0].isfinite().any() and result[2].tolist() == [0.5, 8]
    assert torch.autograd.grad(result.sum(), batch, create_graph=True)[0][2].isfinite().all()


def test_complex_linear_algebra():
    m = torch.randn(2, 3, 3, dtype=torch.complex128, generator=torch.Generator().manual_seed(0))
    result = symnet.compile({"inverse": M.I, "det": sp.Determinant(M), "adjoint": M.adjoint()}, domain="complex")(m)
    torch.testing.assert_close(result, {"inverse": m.inverse(), "det": m.det(), "adjoint": m.mH})


def test_derivatives_of_inverses_and_determinants():
    matrix = sp.ImmutableMatrix([[x, y], [x * y, 2]])
    unexpanded = sp.Determinant(matrix) * sp.Trace(sp.Inverse(matrix))
    net = symnet.compile(sp.Derivative(unexpanded * sp.Determinant(matrix), x, y))
    expected = (matrix.det() ** 2 * matrix.inv().trace()).diff(x, y).subs({x: 0.7, y: -1.3})
    assert net(0.7, -1.3).item() == pytest.approx(float(expected), rel=1e-12)
    assert net.to_sympy().subs({x: 0.7, y: -1.3}).doit() == pytest.approx(float(expected), rel=1e-12)


@on_torch_backends
def test_indexed_inputs_and_parameters(backend):
    net = using(backend, symnet.compile(sp.Sum(A[i] * x**i, (i, 0, 3))))
    assert net.inputs == (A, x) and net(doubles([1, 2, 3, 4], [0, 0, 0, 1]), 2).tolist() == [49, 8]
    with pytest.raises(symnet.SymnetError, match=r"at least \(4,\)"):
        net(doubles(1, 2), 2)
    assert symnet.compile(sp.Sum(i * A[i], (i, 1, 2)), [A[2], A[1]])(10, 1).item() == 21

    net = using(backend, symnet.compile(A[i, j] * x, [i, j, x], parameters={A: [[1, 2], [3, 4]]}))
    result = net(torch.tensor([1, 0, 1]), torch.tensor([0, 1, 0]), 2.0)
    result.sum().backward()
    assert result.tolist() == [6, 4, 6] and net.params["A"].grad.tolist() == [[0, 2], [4, 0]]
    assert net.to_sympy().subs({i: 1, j: 0}) == 3.0 * x
    for index in (2, -1, 0.5):
        with pytest.raises(symnet.SymnetError, match="no index of 'A'"):
            net(index, 0, 1)
    assert symnet.compile(A[i])(doubles([1, 2], [3, 4]), torch.tensor([1, 0])).tolist() == [2, 3]


@on_all_backends
@pytest.mark.parametrize(
    "expr",
    [
        sp.Sum(x**i * y**j / (i + 1), (j, 0, i), (i, 0, 4)),
        sp.Sum(x**i, (i, 5, 1)) + sp.Sum(y, (i, 1, 0)) + sp.Product(x + i, (i, 4, 1)),
        sp.Product(1 - x**2 / (i * sp.pi) ** 2, (i, 1, 20)) * y,
        sp.Sum(sp.Piecewise((x / i, i > 0), (y, True)) * sp.legendre(i, x), (i, 0, 3)),
        sp.Derivative(sp.sin(x * y) / sp.sqrt(x), x, 2, y),
        sp.Derivative(sp.Piecewise((sp.log(y), y > 0), (y**3 * x, True)), y),
        sp.Derivative(sp.Mul(*(x + n * y for n in range(12))), x),
        sp.Subs(sp.Derivative(t**3 * x, t, x), t, x * y),
        sp.Subs(sp.Derivative(t**2 * x**2, x), t, x),
        x * sp.UnevaluatedExpr(1 / x + y),
        sp.Poly(x**3 - 2 * x * y + 1, x),
        sp.CRootOf(t**5 - t - 1, 0) * x + y,
    ],
    ids=lambda expr: str(expr)[:40],
)
def test_what_sympy_can_work_out_agrees_with_it(backend, expr):
    expected = expr.as_expr().doit().xreplace({root: root.evalf(40) for root in expr.as_expr().atoms(sp.CRootOf)})
    assert_matches_sympy(using(backend, symnet.compile(expr, [x, y])), expected, POINTS)


def test_what_solvers_return():
    assert symnet.compile(sp.cse([sp.sin(x + y) + (x + y) ** 2, x + y]))(1, -1).tolist() == [0, 0]
    assert symnet.compile(sp.cse(sp.Matrix([[(x + y) ** 2, x + y]])))(1, 2).tolist() == [[9, 3]]
    assert sorted(symnet.compile(sp.solveset(t**2 - x, t))(4).tolist()) == [-2, 2]
    assert symnet.compile(sp.solve([t + y - x, t - y], [t, y]))(4)[y].item() == 2
    assert symnet.compile(sp.dsolve(f(t).diff(t) - f(t), ics={f(0): 2}))(0).item() == 2
    assert symnet.compile(sp.Eq(x**2, y))(3, 4).item() == 5
    assert symnet.compile(sp.Eq(f(t), t), functions={f: torch.exp})(0).item() == 1
    assert symnet.compile(sp.Eq(sp.Matrix([x, y]), sp.Matrix([y, 1])))(3, 2).tolist() == [[1], [1]]
    assert symnet.compile(sp.CRootOf(t**2 + t + 1, 1, radicals=False))().item() == complex(-0.5, 3**0.5 / 2)


@pytest.mark.parametrize(
    ("quantity", "value"),
    [
        (units.kilogram, 1),
        (units.gram, 1e-3),
        (units.newton * units.km / units.hour, 1000 / 3600),
        (units.farad * units.volt, 1),
        (units.kilo * x, 2000),
        (units.degree, math.pi / 180),
        (units.speed_of_light, 299792458),
        (units.planck, 6.62607015e-34),
        (units.boltzmann_constant, 1.380649e-23),
        (units.electronvolt, 1.602176634e-19),
        (units.gravitational_constant, 6.6743e-11),
        (units.vacuum_permittivity, 1 / (4e-7 * math.pi * 299792458**2)),
    ],
    ids=str,
)
def test_units_are_their_si_numbers(quantity, value):
    net = symnet.compile(quantity, [x], trainable="floats")
    assert net(2).item() == pytest.approx(value, rel=1e-15) and not net.params


def test_functions_of_time_are_opaque_inputs():
    inputs = [q(t), q(t).diff(t), q(t).diff(t, 2)]
    lagrangian = q(t).diff(t) ** 2 * q(t) + sp.cos(q(t))
    unworked = sp.Derivative(sp.Derivative(lagrangian, inputs[1]), t) - sp.Derivative(lagrangian, inputs[0])
    assert_same(symnet.compile(unworked, inputs)(0.5, 3, 7), 9 + 7 + math.sin(0.5))
    with pytest.raises(symnet.SymnetError, match=r"needs Derivative\(q\(t\), \(t, 2\)\)"):
        symnet.compile(unworked, inputs[:2])
    with pytest.raises(symnet.SymnetError, match="q is not supported"):
        symnet.compile(sp.Subs(q(t), t, 0), [q(t)])


def test_the_default_domain():
    assert [symnet.compile(e).domain for e in (sp.sqrt(x), "sqrt(2)*x", "I*x")] == ["real"] * 3
    assert [symnet.compile(e).domain for e in (sp.I * x, x * sp.cbrt(-2), "x*log(-1)", "x*sqrt(-1)")] == ["complex"] * 4
    assert symnet.compile("x*sqrt(-1)", domain="real")(1).isnan()
    assert symnet.compile(x * y, parameters={y: 2j})(3).item() == 6j


def test_real_symbols_cost_no_complex_work():
    expr = x * y / sp.sqrt(x**2 + y**2) + sp.sin(x)
    real, complex_ = (len(symnet.compile(expr, domain=domain).dag) for domain in ("real", "complex"))
    assert complex_ == real + 2
    with pytest.raises(symnet.SymnetError, match="real=True"):
        symnet.compile(expr, domain="complex")(1j, 1)


@on_all_backends
def test_complex_cuts_and_division(backend):
    z, w = sp.symbols("z w")
    below_cut = torch.tensor([complex(-4, -0.0)], dtype=torch.complex128)
    result = using(backend, symnet.compile([sp.sqrt(z), sp.log(z), z ** sp.Rational(1, 3)], domain="complex"))(
        below_cut
    )
    assert_same(result[0], [2j, complex(math.log(4), math.pi), (-4) ** (1 / 3)])
    quotient = using(backend, symnet.compile(z / w, [z, w], domain="complex"))
    assert_same(quotient([1e308 + 1e308j, 3e-300j], [1e308 - 1e308j, 1e-300 + 0j]), [1j, 3j])


def test_float32_does_not_round_an_index():
    table = torch.zeros(1).expand(2**24 + 2)
    with pytest.raises(symnet.SymnetError, match="float64"):
        symnet.compile(A[i], [A, i])(table, torch.tensor([2**24 + 1]))
