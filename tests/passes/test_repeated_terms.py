import math

import pytest

import symnet
from tests.backends import doubles


@pytest.mark.parametrize(
    ("text", "value", "slope"),
    [
        ("+".join("x" * 5000), 5000, 5000),
        ("y" + "+x-y-2*sin(x-1)-x+x" * 500, 3 - 1000, -500),
        ("*".join("x" * 5000), 1, 5000),
    ],
    ids=["sum", "mixed sum", "product"],
)
def test_the_graph_does_not_grow_with_the_repeats(text, value, slope):
    net, x = symnet.compile(text, ["x", "y"]), doubles(1, grad=True)
    (result := net(x, 3)).backward()
    assert (result.item(), x.grad.item()) == (value, slope) and len(net.dag) < 40


def test_a_partial_sum_that_is_used_elsewhere_keeps_its_value():
    part = "+".join("x" * 64)
    assert symnet.compile([part, f"{part}+{part}", f"y-({part})"])(1, 100).tolist() == [64, 128, 36]


def test_repeats_are_left_where_collecting_would_change_the_result():
    assert symnet.compile("*".join("xy" * 40))(2.0**600, 2.0**-600) == 1
    assert symnet.compile("x-x+" * 40 + "1")(math.inf).isnan()
    assert len(symnet.compile("+".join("x" * 100), rewrite=False).dag) == 100
