import itertools

import pytest
import sympy as sp
import torch

import symnet
from symnet import formulas

x, y, s, u, v, A, B, C = sp.symbols("x y s u v A B C")
SYMBOLS = sp.symbols("a b c d e")
BY_DEGREE = {2: formulas.quadratic, 3: formulas.cubic, 4: formulas.quartic}
RESOLVENT = 8 * s**3 - 4 * A * s**2 - 8 * C * s + 4 * A * C - B**2


def expanded(roots, variable=x):
    return sp.expand(sp.prod(variable - root for root in roots))


def test_the_quadratic_formula_multiplies_back():
    a, b, c = SYMBOLS[:3]
    assert sp.expand(a * expanded(formulas.quadratic(a, b, c))) == a * x**2 + b * x + c


@pytest.mark.parametrize(("sign", "side"), list(itertools.product([1, -1], repeat=2)))
def test_the_cube_roots_have_the_given_product_and_sum_of_cubes(monkeypatch, sign, side):
    monkeypatch.setattr(formulas, "_sign", lambda value: sign)
    first, second = formulas._cube_roots(A, B, side)
    second = second.args[-1].expr
    assert first * second == A
    assert sp.simplify(first**3 + second**3 - B) == 0


def test_cardanos_formula_multiplies_back(monkeypatch):
    a, b, c, d = SYMBOLS[:4]
    relations = []

    def any_cube_roots(product, cubes, side):
        relations.extend([u * v - product, u**3 + v**3 - cubes])
        return u, v

    monkeypatch.setattr(formulas, "_cube_roots", any_cube_roots)
    difference = a * expanded(formulas.cubic(a, b, c, d)) - (a * x**3 + b * x**2 + c * x + d)
    assert sp.expand(difference.subs(sp.solve(relations, [c, d]))) == 0


def test_the_shift_depresses_the_quartic():
    b, c, d, e = SYMBOLS[1:]
    shifted = (x**4 + b * x**3 + c * x**2 + d * x + e).subs(x, y - b / 4)
    assert sp.Poly(shifted, y).all_coeffs() == [1, 0, *formulas._depressed(b, c, d, e)]


@pytest.mark.parametrize("sign", [1, -1])
def test_the_chosen_s_solves_the_resolvent(monkeypatch, sign):
    monkeypatch.setattr(formulas, "_sign", lambda value: sign)
    monkeypatch.setattr(formulas, "_cube_roots", lambda product, cubes, side: (u, v))
    product, cubes = formulas._resolvent_invariants(A, B, C)
    value = RESOLVENT.subs(s, (formulas._resolvent_root(A, B, C) + A) / 2)
    assert sp.groebner([u * v - product, u**3 + v**3 - cubes], u, v, A, B, C, domain="QQ").contains(sp.expand(value))


def test_y1_to_y4_multiply_back_when_s_solves_the_resolvent():
    m = sp.Symbol("m")
    difference = expanded(formulas._depressed_roots(A, m, 2 * B / sp.sqrt(m)), y) - (y**4 + A * y**2 + B * y + C)
    assert sp.cancel(difference.subs(m, 2 * s - A) - RESOLVENT / (4 * (2 * s - A))) == 0


def coefficients_of(roots):
    product = torch.ones_like(roots[:, :1])
    for root in roots.split(1, dim=1):
        product = torch.nn.functional.pad(product, (0, 1)) - root * torch.nn.functional.pad(product, (1, 0))
    return product


def assert_solves(roots, rows):
    net = symnet.compile(list(roots), [list(SYMBOLS[: rows.shape[1]])], domain="complex")
    torch.testing.assert_close(coefficients_of(net(rows)), (rows / rows[:, :1]).cdouble(), rtol=0, atol=1e-9)


@pytest.mark.parametrize("degree", [2, 3, 4])
def test_compiled_formulas_solve_every_small_integer_polynomial(degree):
    # Among them are biquadratics with 2s = A, and roots of every multiplicity.
    rows = itertools.product([1, -3], *[range(-4, 7)] * degree)
    assert_solves(BY_DEGREE[degree](SYMBOLS[: degree + 1]), torch.tensor(list(rows), dtype=torch.float64))


@pytest.mark.parametrize("pattern", ["aaa", "aab", "aaaa", "aaab", "aabb"])
def test_compiled_formulas_solve_repeated_roots_whose_coefficients_were_rounded(pattern):
    tenths = torch.arange(-30, 31, dtype=torch.float64) / 10
    a, b, lead = torch.cartesian_prod(tenths, tenths[::3], tenths[31::2]).T
    rows = lead[:, None] * coefficients_of(torch.stack([{"a": a, "b": b}[name] for name in pattern], dim=1))
    assert_solves(BY_DEGREE[len(pattern)](SYMBOLS[: len(pattern) + 1]), rows)


def test_compiled_formulas_are_accurate_beside_a_biquadratic():
    rows = [[1, 0, a, 10.0**-k, c] for a in (-5, -2, 0, 1e-9, 2, 5) for c in (-1, 0, 1, 4) for k in range(1, 20)]
    assert_solves(formulas.quartic(*SYMBOLS), torch.tensor(rows, dtype=torch.float64))


@pytest.mark.parametrize("degree", [3, 4])
def test_the_output_of_sympy_solve_compiles(degree):
    roots = sp.solve(sp.Poly(SYMBOLS[: degree + 1], x).as_expr(), x, simplify=False, check=False)
    rows = [[1, -14, 63, -106, 56], [2, 1, -3, 5, 4], [1, 2, 7, -1, 3], [-1, 0.5, 2, 3, 1]]
    assert_solves(roots, torch.tensor(rows, dtype=torch.float64)[:, : degree + 1])


@pytest.mark.parametrize("chosen", [(-2, -1, 1, 2), (sp.I, sp.I, -sp.I, -sp.I), (3, 3, 3, 3), (0, 0, 1, -1), (1, 1, 4)])
def test_sympy_evaluates_the_formulas_on_numbers(chosen):
    coefficients = sp.Poly(expanded(chosen), x).all_coeffs()
    general = BY_DEGREE[len(chosen)](SYMBOLS[: len(coefficients)])
    substituted = [root.subs(zip(SYMBOLS, coefficients, strict=False)) for root in general]
    for roots in (BY_DEGREE[len(chosen)](*coefficients), substituted):
        found = coefficients_of(torch.tensor([[complex(root) for root in roots]], dtype=torch.complex128))
        assert found[0].tolist() == pytest.approx(list(map(complex, coefficients)), abs=1e-12)


@pytest.mark.parametrize(
    ("coefficients", "message"), [((1, 2), "3 coefficients"), ((0, 1, 2), "is zero"), ((1, "x", 2), "not str")]
)
def test_bad_coefficients_are_a_clear_error(coefficients, message):
    with pytest.raises(symnet.SymnetError, match=message):
        formulas.quadratic(*coefficients)
