"""Files written in format 1. They are never regenerated: every later version has to open them as they are."""

import json
import math
from pathlib import Path

import pytest
import sympy as sp
import torch

import symnet

FIXTURES = Path(__file__).parent.parent / "fixtures" / "format1"
x, y, k = sp.symbols("x y k")


def trained(a, b):
    """What `k*x**2/y - 0.5*sin(x) + y` had been trained to."""
    return 1.25 * 2.5 * abs(a) ** 2.5 * math.copysign(abs(b) ** -1.25, b) - 0.75 * math.sin(a) + 0.5 * b


def test_a_saved_module():
    net = symnet.load(FIXTURES / "trained.symnet")
    assert net(-2, -3).item() == pytest.approx(trained(-2, -3), rel=1e-14)
    assert net.inputs == (x, y) and list(net.params) == ["k", "c0"]


def test_a_state_dict():
    net = symnet.compile(k * x**2 / y - 0.5 * sp.sin(x) + y, parameters={k: 0}, trainable=("floats", "units"))
    net.load_state_dict(torch.load(FIXTURES / "state_dict.pt"))
    assert net(-2, -3).item() == pytest.approx(trained(-2, -3), rel=1e-14)


def test_a_saved_module_with_every_kind_of_node_and_leaf():
    net = symnet.load(FIXTURES / "structure.symnet", functions={"g": torch.sin})
    result = net([0.5, 2], [[1, 2], [3, 4]], 1, 3j)
    assert result["mechanics"].item() == pytest.approx(2 * math.cos(0.5) + math.pi * 10**30)
    assert result["inverse"].flatten().tolist() == pytest.approx([-2, 1, 1.5, -0.5])
    assert result[x].tolist() == pytest.approx([20 * 3j, -2 - 1j, 0.5**1.5 / 3, -0.5 * 4])


def test_every_operator_keeps_its_stored_name():
    expected = json.loads((FIXTURES / "operators.json").read_text())
    net = symnet.load(FIXTURES / "operators.symnet")
    assert {text: value.item() for text, value in net(0.5, 2).items()} == pytest.approx(
        expected, rel=1e-12, nan_ok=True
    )
