import sys
from xml.etree import ElementTree

import pygraphviz
import pytest
import sympy as sp

import symnet
from symnet.inspection.draw.graphviz import dot, svg

x, y = sp.symbols("x y")
SVG = "{http://www.w3.org/2000/svg}"


def texts(picture):
    return [element.text for element in ElementTree.fromstring(picture).iter(f"{SVG}text")]


def test_a_small_graph_is_drawn_whole_with_its_kinds_told_apart():
    net = symnet.compile("sin(x*y) + k", parameters={"k": 1})
    drawn = pygraphviz.AGraph(string=dot(net))
    assert {edge[:2] for edge in drawn.edges() if edge[1] != "r0"} == {(f"n{a}", f"n{b}") for a, b in net.dag.edges()}
    looks = {
        (kind, drawn.get_node(f"n{node}").attr["shape"], drawn.get_node(f"n{node}").attr["style"])
        for node, kind in net.dag.nodes(data="kind")
    }
    assert len(looks) == len({look[1:] for look in looks}) == 5
    assert {"G-NALU mul", "G-NAC add", "T2 = sin(S6)"} <= set(texts(net._repr_svg_()))


@pytest.mark.parametrize(
    ("name", "start"), [("g.svg", b"<?xml"), ("g.PNG", b"\x89PNG"), ("g.pdf", b"%PDF"), ("g.dot", b"digraph")]
)
def test_formats_need_no_program_on_the_path(name, start, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("PATH", "")
    symnet.draw(symnet.compile("x/y"), tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(start)
    assert capfd.readouterr() == ("", "")


def test_bad_paths(tmp_path):
    with pytest.raises(symnet.SymnetError, match="End it in"):
        symnet.draw(symnet.compile("x"), tmp_path / "graph.txt")
    with pytest.raises(symnet.SymnetError, match="cannot write"):
        symnet.draw(symnet.compile("x"), tmp_path / "missing" / "graph.svg")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "name", ["<script>alert(1)</script>", '"]; a -> b [label="', r"\N\G\theta", "&amp; &#60;", "a]]>--b", "θ₁", "end\\"]
)
def test_names_stay_text(name):
    net = symnet.compile({name: sp.sin(sp.Symbol(name))})
    assert texts(svg(net)).count(name) == 2
    assert len(pygraphviz.AGraph(string=dot(net))) == 3


def test_control_characters_are_spelt_out():
    assert r"a\nb\x00" in texts(svg(symnet.compile(sp.Symbol("a\nb\0") + 1)))


def test_the_quartic_is_drawn_by_its_parts():
    net = symnet.compile(symnet.formulas.quartic(*sp.symbols("a b c d e", real=True)), domain="complex")
    found = texts(svg(net))
    assert "a, b, c, d, e" in found and "result[3]" in found
    assert 10 < sum(text.startswith("P") for text in found) < 60
    counted = [int(text.split()[0]) for text in found if " unit" in text and text[0].isdigit()]
    assert sum(counted) == 2 * sum(
        kind == "unit" for _, kind in net.dag.nodes(data="kind")
    )  # the caption has the total


def test_a_very_large_graph_is_summarised():
    expr = x
    for _ in range(1500):
        expr = sp.sin(sp.Add(expr, y, evaluate=False), evaluate=False)
    found = texts(svg(symnet.compile(expr)))
    assert len(found) < 40
    assert any(text.startswith("1,500 units, 1,500 torch nodes") for text in found)


@pytest.mark.parametrize("formula", ["2", [], [x, x, 1]])
def test_graphs_with_no_operations(formula):
    assert "no operations" in texts(svg(symnet.compile(formula)))


@pytest.mark.parametrize(("terms", "most_nodes"), [(3000, 100), (200, 10**6)])
def test_arrows_too_long_to_lay_out_are_summarised_except_as_dot(terms, most_nodes, tmp_path):
    net = symnet.compile("+".join(f"sin({k}*x)" for k in range(terms)))
    symnet.draw(net, tmp_path / "graph.svg", most_nodes=most_nodes)
    assert any("grouped by" in text for text in texts((tmp_path / "graph.svg").read_text()))
    symnet.draw(net, tmp_path / "graph.dot", most_nodes=most_nodes)
    assert (tmp_path / "graph.dot").read_text().count("->") > min(most_nodes, 3 * terms)


def test_without_graphviz(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    net = symnet.compile("x/y")
    symnet.draw(net, tmp_path / "graph.dot")
    assert net._repr_svg_() is None
    with pytest.raises(symnet.SymnetError, match="'draw' extra"):
        symnet.draw(net, tmp_path / "graph.svg")
    assert [path.name for path in tmp_path.iterdir()] == ["graph.dot"]
