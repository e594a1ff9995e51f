import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import symnet
from symnet.polynomial.closed_form import closed_form
from symnet.polynomial.kernels import run
from tests.polynomial.reference import exact_roots, from_roots, is_right

signs = st.sampled_from([-1, 1])
few = settings(max_examples=settings().max_examples // 3)


def sizes(low, high):
    return st.builds(lambda sign, exponent: sign * 10.0**exponent, signs, st.floats(low, high))


@st.composite
def polynomials(draw, real_root, pair):
    degree = draw(st.sampled_from([4, 4, 4, 3, 3, 2, 1]))
    pairs = [draw(pair) for _ in range(draw(st.integers(0, degree // 2)))]
    return from_roots([draw(real_root) for _ in range(degree - 2 * len(pairs))], pairs, draw(sizes(-3, 3)))


@st.composite
def clusters(draw):
    centres = st.sampled_from(draw(st.lists(sizes(-4, 4), min_size=1, max_size=2)))
    near = st.builds(lambda centre, offset: centre * (1 + offset), centres, sizes(-10, -1))
    return draw(polynomials(near, st.builds(lambda x, height: (x, x * height), near, sizes(-10, -1))))


def check(coefficients):
    found = symnet.roots(coefficients).tolist()
    assert is_right(coefficients, found)
    parts = [(z.real, z.imag) for z in found]
    assert parts == sorted(parts) == sorted((x, -y) for x, y in parts)
    real = symnet.real_roots(coefficients)
    assert real[~real.isnan()].tolist() == [x for x, y in parts if y == 0]
    # Only the rule for nearly double roots may add real ones, and nothing may lose any.
    extra = sum(y == 0 for _, y in parts) - sum(z.imag == 0 for z in exact_roots(tuple(coefficients)))
    assert extra == 0 or (extra > 0 and len(set(found)) < len(found))


def test_the_check_rejects_wrong_and_doubled_roots():
    coefficients = from_roots([1, 2, 4, 7])
    assert is_right(coefficients, [7, 4, 2, 1])
    assert not is_right(coefficients, [1 + 1e-13, 2, 4, 7])
    assert not is_right(coefficients, [1, 1, 4, 7])


@few
@given(polynomials(sizes(-1, 1), st.tuples(sizes(-1, 1), sizes(-1, 1))))
def test_ordinary_roots(coefficients):
    check(coefficients)


@few
@given(polynomials(sizes(-30, 30), st.tuples(sizes(-30, 30), sizes(-30, 30))))
def test_roots_spread_over_sixty_decades(coefficients):
    check(coefficients)


@few
@given(clusters())
def test_clustered_roots(coefficients):
    check(coefficients)


@few
@given(sizes(-2, 2), sizes(-2, 2), sizes(-16, -2), sizes(-16, -2))
def test_nearly_double_complex_pairs(x, y, dx, dy):
    check(from_roots(pairs=[(x, y), (x * (1 + dx), y * (1 + dy))]))


@few
@given(st.lists(st.fractions(-20, 20, max_denominator=9), min_size=2, max_size=2), st.data())
def test_exact_repeated_roots_are_real_equal_and_accurate(values, data):
    chosen = sorted(data.draw(st.lists(st.sampled_from(values), min_size=2, max_size=4)))
    found = symnet.real_roots(from_roots(chosen, lead=math.prod(x.denominator for x in chosen))).tolist()
    assert found == pytest.approx([float(x) for x in chosen], rel=1e-10, abs=0)
    assert len(set(found)) == len(set(chosen))


@pytest.mark.parametrize("chosen", [[0.1, 0.1], [0.3, 0.3, 5], [0.7] * 3, [-3, 0.1, 0.1, 0.1], [0.1, 0.1, 1e9, 1e9]])
def test_repeated_roots_survive_the_rounding_of_coefficients(chosen):
    assert symnet.real_roots(from_roots(chosen, lead=1.7)).tolist() == pytest.approx(chosen, rel=1e-14)


@pytest.mark.parametrize("others", [[], [3], [-2, 5]])
def test_the_rule_for_nearly_double_roots(others):
    def near_one(height_squared):
        found = symnet.real_roots(from_roots(others, [(1, math.sqrt(height_squared))]))
        return int(((found - 1).abs() < 1e-6).sum())

    assert near_one(2.0**-51) == 2
    assert near_one(2.0**-46) == 0


def test_a_complex_pair_above_a_real_root_stays_complex():
    assert symnet.roots(from_roots([1, 5], [(1, 2)])).tolist() == [1 - 2j, 1, 1 + 2j, 5]


def test_a_double_root_does_not_hide_a_close_pair_elsewhere():
    row = [-0.18903640047251763, -0.3766655377365665, -0.22710650973370458, -0.0393278204181299, -0.0020607884949123112]
    assert symnet.real_roots(row)[2:].tolist() == pytest.approx([-0.11901899624809603, -0.1190189792703124], rel=1e-15)


def test_a_nearly_triple_root_does_not_disturb_the_fourth():
    row = [1, 5.541440842686977e17, 1.0230245741505006e35, 6.281646526799485e51, -1.9150838566057057e66]
    assert symnet.real_roots(row)[3].item() == pytest.approx(303368428551484.94, rel=1e-15)


def test_a_double_complex_pair_is_exact():
    assert symnet.roots(from_roots(pairs=[(1, 2), (1, 2)], lead=3)).tolist() == [1 - 2j, 1 - 2j, 1 + 2j, 1 + 2j]


def test_small_integer_roots_are_exact():
    chosen = torch.combinations(torch.arange(-6, 7), 4, with_replacement=True).tolist()
    assert symnet.real_roots([from_roots(row, lead=3) for row in chosen]).tolist() == chosen


@pytest.mark.parametrize(
    "coefficients",
    [
        [1.7e308, -1.1e308, 1.3e308, 0.9e308, -1.6e308],
        [3e-323, -7e-323, 1e-322, 5e-324, -2e-323],
        [1e-300, 0, 0, 0, -1e300],
        [1e300, 1, 1, 1e-300],
        [1e-150, 1, 1e150, 1, 1e-150],
        [1e-308, 0, 1e307],
        [1, 1e200, 1],
        [1e-310, 1e-5],
        from_roots([Fraction(2) ** -500] * 2 + [Fraction(2) ** 500] * 2),
    ],
)
def test_coefficients_near_overflow_and_underflow(coefficients):
    assert is_right(coefficients, symnet.roots(coefficients).tolist())


@pytest.mark.parametrize("degree", [2, 3, 4])
def test_random_rows_hardly_ever_leave_the_closed_form(degree):
    coefficients = torch.randn(20_000, degree + 1, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    parts, trusted = run(closed_form, coefficients)
    assert (trusted == 0).sum() <= 2
    sums = parts[:, ::2].sum(dim=1) * coefficients[:, 0]
    assert torch.allclose(sums, -coefficients[:, 1], rtol=0, atol=1e-13)
