import json
import math
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import sympy as sp
import torch

import symnet

x, y = sp.symbols("x y")
FX = "a + b/c*sqrt(d) - e + f^2"
POINT = {"a": 1.1, "b": -6, "c": 7, "d": 10, "e": 2, "f": -7.3}


def by_subexpression(explanation):
    return {node.subexpression: node for node in explanation.nodes}


def test_the_papers_table():
    net = symnet.compile(FX, rewrite=False)
    explanation = symnet.explain(net, POINT)
    assert [node.id for node in explanation.nodes] == list(net.dag)
    assert [node.node for node in explanation.nodes if node.kind == "unit"] == [f"T{n}" for n in range(1, 8)]
    nodes = by_subexpression(explanation)
    assert nodes["|b|/|c|"].computed_by == "G-NALU div"
    assert nodes["|b|/|c|"].error == float(abs(Fraction(6 / 7) - Fraction(6, 7)))
    assert (nodes["b/c*sqrt(d)"].kind, nodes["b/c*sqrt(d)"].value) == ("sign", -6 / 7 * math.sqrt(10))
    assert explanation.result.computed == net(POINT).item()
    assert sum(node.share or 0 for node in explanation.nodes) == pytest.approx(1)
    assert not explanation.findings
    assert json.loads(json.dumps(explanation.to_dict()))["nodes"] == explanation.to_records()


def test_shares_weigh_each_error_by_its_effect():
    explanation = symnet.explain(symnet.compile("exp(x*y)"), {"x": 10.1, "y": 30.3})
    nodes = by_subexpression(explanation)
    product, power = nodes["|x|*|y|"], nodes["exp(x*y)"]
    assert power.error > 1e100 * product.error
    assert product.share == pytest.approx(1 / (1 + power.error / (product.error * power.value)))
    assert product.share > 0.9


def test_an_inexact_unit_takes_the_blame():
    explanation = symnet.explain(symnet.compile("sin(x*y) + x", ops="paper"), {"x": 1.5, "y": 0.7})
    assert max(explanation.nodes, key=lambda node: node.share or 0).computed_by.endswith("mul")
    assert explanation.result.ulps > 1e6


@pytest.mark.parametrize(
    ("formula", "column", "kind", "place", "remedy"),
    [
        ("2*sin(sqrt(x - 1))", [2, 0, -1], "nan", "sqrt(x - 1)", 'domain="complex"'),
        ("1 + 1/(x - 1)", [2, 1], "infinity", "1/|x - 1|", "pole"),
        ("sin(x)/x", [2, 0], "nan", "|sin(x)|/|x|", "0/0"),
        ("sin(exp(x))", [2, 800], "infinity", "exp(x)", "overflows"),
        ("x + 1", [2, math.nan], "nan", "x", "data"),
        (sp.Piecewise((sp.log(x), x > 0)), [2, -1], "nan", "log(x) if 0 < x else nan", "(value, True)"),
    ],
)
def test_it_names_where_nan_or_infinity_first_appears(formula, column, kind, place, remedy):
    explanation = symnet.explain(symnet.compile(formula, rewrite=False), {"x": column})
    finding = explanation.findings[0]
    assert (finding.kind, finding.row, explanation.row) == (kind, 1, 1)
    assert finding.node == by_subexpression(explanation)[place].node
    assert remedy in finding.remedy
    assert finding.remedy in " ".join(str(explanation).split())


def test_a_branch_not_taken_is_no_trouble():
    explanation = symnet.explain(symnet.compile(sp.Piecewise((sp.log(x - 2), x > 2), (0, True))), {"x": -1})
    assert not explanation.findings
    assert not by_subexpression(explanation)["log(x - 2)"].used


def test_cancellation_is_found_in_any_row():
    column = np.ones(10_000)
    column[4321] = 1e12
    explanation = symnet.explain(symnet.compile("sqrt(x + 1) - sqrt(x)", rewrite=False), column)
    [finding] = explanation.findings
    assert (finding.kind, finding.row, finding.rows, explanation.row) == ("cancellation", 4321, 1, 4321)
    assert finding.message.startswith("12 digits cancel at T4 = sqrt(x + 1) - sqrt(x)")
    assert explanation.result.exact == pytest.approx(5e-7, rel=1e-12)
    assert not symnet.explain(symnet.compile("x - y"), {"x": 1 + 1e-12, "y": 1}).findings


def test_data_in_any_form():
    net = symnet.compile("x/y")
    forms = [
        {x: [1, 2], y: 3},
        np.array([[1, 3], [2, 3]]),
        pd.DataFrame({"y": [3, 3], "note": ["a", "b"], "x": [1, 2]}),
        {"x": torch.tensor([[1], [2]]), "y": [3]},
    ]
    assert [symnet.explain(net, data, row=-1).result.computed for data in forms] == [2 / 3] * 4
    narrow = symnet.explain(net, {"x": torch.tensor([2.0]), "y": 3}).result
    assert narrow.computed == np.float32(2 / 3) and narrow.ulps <= 0.5
    for data, complaint in [
        ({"x": 1}, "missing input y"),
        (np.ones((2, 3)), "rows, 2"),
        ({"x": [], "y": 1}, "no rows"),
    ]:
        with pytest.raises(symnet.SymnetError, match=complaint):
            symnet.explain(net, data)
    with pytest.raises(symnet.SymnetError, match="no row 2"):
        symnet.explain(net, forms[0], row=2)


@pytest.mark.parametrize(
    "build",
    [
        lambda: symnet.compile(sp.sqrt(x) + sp.I * y),
        lambda: symnet.compile({"u": [x * y, 2], "v": x > y}).fuse("torch"),
        lambda: symnet.compile("k*x^2.5 - y", parameters={"k": 0.1}, trainable="units"),
        lambda: symnet.compile("(10*x)! + besselj(0, y)"),
        lambda: symnet.compile(sp.Inverse(sp.ImmutableMatrix([[x, 1], [y, 2]]))),
    ],
    ids=["complex", "containers", "tuned", "factorial", "inverse"],
)
def test_every_kind_of_module(build):
    with torch.inference_mode():
        explanation = symnet.explain(build(), {"x": [0.3, 1.7], "y": 0.9})
    assert explanation.result.ulps < 100
    assert all(node.ulps < 16 for node in explanation.nodes if node.ulps)
    assert "result is" in str(explanation)


def test_a_users_function_has_a_value_and_no_error():
    explanation = symnet.explain(symnet.compile("f(x*x)", functions={"f": torch.tanh}), {"x": 0.3})
    assert explanation.result is None
    assert (explanation.nodes[-1].value, explanation.nodes[-1].error) == (pytest.approx(math.tanh(0.09)), None)


def test_a_long_table_is_cut_and_names_stay_text():
    name = sp.Symbol("<b>\x1b[2J\n")
    expr = name
    for _ in range(400):
        expr = sp.sin(expr, evaluate=False)
    explanation = symnet.explain(symnet.compile(expr), {name: 1})
    assert len(explanation.to_records()) == 401
    assert len(str(explanation).splitlines()) < 80 and "\x1b" not in str(explanation)
    assert "<b>" not in explanation._repr_html_() and "&lt;b&gt;" in explanation._repr_html_()
