import numpy as np
import pytest
import sympy

from symnet.reporting.figures import FrontPanel, Panel, Series, draw
from symnet.reporting.notebook import html_formula, html_page, html_table, latex

NAME = r"<b>_cost $\frac$ & 5%"


def test_names_stay_text_in_latex_and_html():
    expr = sympy.Symbol("mbar") * sympy.Function("a b")(sympy.Symbol(NAME))
    escaped = r"\mathrm{<b>\_cost\ \$\backslash{}frac\$\ \&\ 5\%}"
    assert all(part in latex(expr) for part in (r"\mathrm{mbar}", r"\mathrm{a\ b}", escaped))
    page = html_page(html_formula(expr, name=NAME), NAME, html_table([NAME], [[NAME]]))
    assert "<b>" not in page and page.count("&lt;b&gt;") == 5


def test_names_stay_text_in_a_figure(tmp_path):
    pytest.importorskip("matplotlib")
    x = np.geomspace(1, 100, 9)
    panel = Panel([Series(x, x, x, label="_" + NAME)], NAME, NAME, log="auto", residuals=False)
    data, front = draw([panel, FrontPanel([(1, 1.0), (3, 0.0)], (3, 0.0))], tmp_path / "a.png", title=NAME).axes
    assert data.get_xscale() == "log" and front.get_xlabel() == "complexity"
    assert [text.get_text()[:4] for text in data.get_legend().get_texts()] == ["_<b>"]


def test_known_functions_are_latex_commands_but_symbols_of_their_names_are_not():
    x = sympy.Symbol("x")
    assert latex(sympy.sin(x) ** 2).startswith(r"\sin^{2}") and latex(sympy.tanh(x)).startswith(r"\tanh")
    assert latex(sympy.Symbol("sin")) == r"\mathrm{sin}"


def test_long_tick_labels_do_not_overlap():
    pytest.importorskip("matplotlib")
    spans = [np.linspace(1900, 1920, 9), np.linspace(0, 0.002, 9)]
    figure = draw([Panel([Series(x, x, x)], "x", "y", residuals=False) for x in spans])
    figure.draw_without_rendering()
    for axes in figure.axes:
        edges = np.ravel([label.get_window_extent().intervalx for label in axes.get_xticklabels()])
        assert len(edges) >= 6 and (np.diff(edges) > 0).all()
