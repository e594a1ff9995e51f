import pytest
import sympy as sp

import symnet
from tests.exactness import assert_matches_sympy

a, b, c, d, e = sp.symbols("a b c d e")


def unit_count(expr, **options):
    return sum(kind == "unit" for _, kind in symnet.compile(expr, **options).dag.nodes(data="kind"))


@pytest.mark.parametrize(
    ("expr", "as_written", "shared"),
    [
        ([a * c * d * e, b * c * d * e], 6, 4),
        ([a + d - e, b - d + e, c + d - e], 6, 4),
        ([a / (c * d), b * c * d], 4, 3),
        ([a**2, a**3, a**4, b / a**2], 4, 4),
        (["a*b", "b*a"], 2, 1),
    ],
    ids=str,
)
def test_common_pairs_and_powers_are_computed_once(expr, as_written, shared):
    assert (unit_count(expr, rewrite=False), unit_count(expr)) == (as_written, shared)
    net = symnet.compile(expr, [a, b, c, d, e])
    assert_matches_sympy(net, net.to_sympy(), [(0.3, -1.7, 2.9, -0.01, 40.0), (0.0, 1.0, -5.0, 3.0, -0.0)], unbounded=1)
