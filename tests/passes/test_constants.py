import math

import pytest
import torch

import symnet


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("floor(1000^(1/3))", 10),
        ("sin(pi)", 0),
        ("sqrt(-cos(pi/2))", 0),
        ("sqrt(sqrt(3)^2 - 3)", 0),
        ("sqrt(2)*sqrt(3) - sqrt(6)", 0),
        ("sin(1e-100)", 1e-100),
        ("exp(-200)", math.exp(-200)),
        ("1e300 - 1e300 + 1e-50", 1e-50),
        ("1.5^(10^9999)", math.inf),
        ("0.5^(10.0^9999)", 0),
    ],
)
def test_folding_leaves_no_noise_and_takes_no_small_number_for_it(text, expected):
    net = symnet.compile(text)
    assert (net.domain, net().item()) == ("real", expected)


@pytest.mark.parametrize(("text", "x", "expected"), [("x*1e30*1e30", 1e-35, 1e25), ("x*1e-30*1e-30", 1e35, 1e-25)])
def test_merged_constants_stay_within_float32(text, x, expected):
    assert symnet.compile(text)(torch.tensor(x)).item() == pytest.approx(expected, rel=1e-6, abs=0)
