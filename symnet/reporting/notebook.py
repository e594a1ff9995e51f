"""Results as LaTeX and HTML, for notebooks. Users' names are always escaped, so they stay text."""

import html
import re
from collections.abc import Sequence
from typing import Any

import sympy
from sympy.printing.latex import LatexPrinter, accepted_latex_functions, greek_letters_set

from symnet.reporting.text import rounded

# These escapes work in math mode, in both LaTeX and MathJax.
_ESCAPES = {letter: f"\\{letter}" for letter in "_%&#${} "} | {
    "\\": r"\backslash{}",
    "^": r"{\wedge}",
    "~": r"{\sim}",
    "-": r"\text{-}",
}
# MathJax skips elements of these classes, so a dollar sign in them is only a dollar sign.
_NO_MATH = 'class="tex2jax_ignore mathjax_ignore"'


def latex_name(name: str) -> str:
    r"""A letter or a Greek letter, with its subscript, is set as mathematics. Any other name is set upright.

    >>> print(latex_name("tau_1"), latex_name("cost in $"))
    \tau_{1} \mathrm{cost\ in\ \$}
    """
    match = re.fullmatch(r"([A-Za-z]+)(?:_([A-Za-z0-9]+)|([0-9]+))?", name)
    if match and (len(match[1]) == 1 or match[1].lower() in greek_letters_set):
        subscript = match[2] or match[3]
        return str(sympy.latex(sympy.Symbol(match[1]))) + (f"_{{{subscript}}}" if subscript else "")
    letters = (_ESCAPES.get(letter, letter) if letter.isprintable() else r"\ " for letter in name)
    return rf"\mathrm{{{''.join(letters)}}}"


class _Printer(LatexPrinter):  # type: ignore[misc]
    def _deal_with_super_sub(self, string: str, style: str = "plain") -> str:
        # SymPy sends the name of every symbol and of every undefined function through this method.
        return latex_name(string)

    def _hprint_Function(self, func: str) -> str:
        return f"\\{func}" if func in accepted_latex_functions else latex_name(func)


def latex(expr: Any, digits: int | None = 4, *, name: str | None = None) -> str:
    r"""A formula with its floats rounded to `digits`, as the right side of an equation if it has a `name`.

    >>> print(latex(1.23456 * sympy.Symbol("flow rate"), name="y"))
    y = 1.235 \mathrm{flow\ rate}
    """
    # Side by side, two upright names would read as one.
    words = [symbol for symbol in getattr(expr, "free_symbols", ()) if "mathrm" in latex_name(str(symbol))]
    printer = _Printer({"mul_symbol": "dot" if len(words) > 1 else None})
    body = str(printer.doprint(expr if digits is None else rounded(expr, digits)))
    return body if name is None else f"{latex_name(name)} = {body}"


class Html(str):
    """Markup that this module made. Any other string that is given to it is escaped."""


def _markup(text: Any) -> str:
    return text if isinstance(text, Html) else f"<span {_NO_MATH}>{html.escape(str(text))}</span>"


def html_formula(expr: Any, digits: int | None = 4, *, name: str | None = None) -> Html:
    """A formula for the notebook to typeset. It may be a cell of a table, or a block of a page."""
    return html_math(latex(expr, digits, name=name))


def html_math(code: str) -> Html:
    """LaTeX for the notebook to typeset, or nothing if there is none."""
    return Html(code and rf"$\displaystyle {html.escape(code)}$")


def html_table(headings: Sequence[str], rows: Sequence[Sequence[Any]]) -> Html:
    def line(cells: Sequence[Any], tag: str) -> str:
        return "<tr>" + "".join(f'<{tag} style="text-align:left">{_markup(cell)}</{tag}>' for cell in cells) + "</tr>"

    body = "".join(line(row, "td") for row in rows)
    return Html(f"<table><thead>{line(headings, 'th')}</thead><tbody>{body}</tbody></table>")


def html_page(*blocks: str) -> Html:
    """Formulas, tables and lines of text, one below the other: what a result's `_repr_html_` returns."""
    return Html("".join(f'<div style="margin:0.4em 0">{_markup(block)}</div>' for block in blocks if block))
