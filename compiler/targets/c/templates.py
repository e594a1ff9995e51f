"""The operator table's C expressions, which are written for one double, as expressions on whole vectors.

The kernels use the compiler's vector types and not its auto-vectoriser, which gives up on a long loop with
selections, and on the sine and cosine of one value once it has merged them.
"""

import functools
import hashlib
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...operators.c import SPECIAL_FUNCTIONS, Definitions
from .toolchain import vector_symbol

# A function `v_f` in these is the vector form of `f`.
VECTOR_FUNCTIONS = Definitions(
    __package__, "vector_coefficients.h", "vector_math.h", "vector_bessel.h", "vector_voigt.h", beside=SPECIAL_FUNCTIONS
)

_TOKEN = re.compile(r"\{\d+\}|[\d.]+(?:[eE][-+]?\d+)?|\w+|[<>=!]=|&&|\|\||\S")
_CONSTANTS = {"NAN": '__builtin_nan("")', "INFINITY": "__builtin_inf()"}
_OPERATORS = {"!": "~", "&&": "&", "||": "|"} | {sign: sign for sign in (*"+-*/&|^<>", "<=", ">=", "==", "!=")}
# vectors.h defines these.
_INSTRUCTIONS = ("fabs", "copysign", "sqrt", "floor", "ceil")
_COST_OF_CALL, _COST_BY_LANE, _COST_OF_DIVISION = 25, 300, 8
COST_OF_SPECIAL_FUNCTION = 500


class VectorForm(NamedTuple):
    """`cost` is a rough count of additions that would take as long."""

    expression: str
    declarations: tuple[str, ...]
    cost: int


class _ScalarOnly(Exception):
    pass


def definitions_for(code: str) -> tuple[str, ...]:
    """What has to come before some code that calls vector or special functions."""
    needed = VECTOR_FUNCTIONS.needed_by(code)
    return (*["#include <math.h>"] * any(name in SPECIAL_FUNCTIONS for name in needed), *needed.values())


def _nested(tokens: Iterator[str]) -> list[Any]:
    """The tokens up to the closing parenthesis, with a list for each pair of parentheses."""
    items: list[Any] = []
    for token in tokens:
        if token == ")":
            break
        items.append(_nested(tokens) if token == "(" else token)
    return items


def _split(items: list[Any]) -> list[list[Any]]:
    commas = [-1, *(i for i, item in enumerate(items) if item == ","), len(items)]
    return [items[start + 1 : end] for start, end in itertools.pairwise(commas)]


def _translated(items: list[Any], width: int, declarations: list[str]) -> str:
    if "?" in items:
        question = colon = items.index("?")
        while items[question : colon + 1].count("?") > items[question : colon + 1].count(":"):
            colon += 1
        parts = (items[:question], items[question + 1 : colon], items[colon + 1 :])
        return f"BLEND({', '.join(_translated(part, width, declarations) for part in parts)})"
    words = []
    for item, following in zip(items, [*items[1:], None], strict=True):
        if isinstance(item, list):
            words.append(f"({', '.join(_translated(part, width, declarations) for part in _split(item))})")
        elif item in _OPERATORS or item[0] == "{":
            words.append(_OPERATORS.get(item, item))
        elif item in _CONSTANTS or item[0] in "0123456789.":
            words.append(f"ALL({_CONSTANTS.get(item, item)})")
        elif item in _INSTRUCTIONS:
            words.append(f"v_{item}")
        elif f"v_{item}" in VECTOR_FUNCTIONS:
            declarations += definitions_for(f"v_{item}")
            words.append(f"v_{item}")
        elif isinstance(following, list) and (symbol := vector_symbol(item, arity := len(_split(following)), width)):
            declarations.append(f"V {symbol}({', '.join('V' * arity)}) __attribute__((const));")
            words.append(symbol)
        else:
            raise _ScalarOnly
    return " ".join(words)


@functools.cache
def vector_form(template: str, arity: int, width: int) -> VectorForm:
    """What has no vector form, such as a call of tgamma, runs lane by lane in a function of its own."""
    declarations: list[str] = []
    is_special = "Wide" in SPECIAL_FUNCTIONS.needed_by(template)
    try:
        expression = _translated(_nested(iter(_TOKEN.findall(template))), width, declarations)
    except _ScalarOnly:
        name, positions = f"by_lane_{hashlib.sha256(template.encode()).hexdigest()[:16]}", range(arity)
        value = template.format(*(f"((double)x{i}[lane])" for i in positions))
        head = f"APART V {name}({', '.join(f'V x{i}' for i in positions)})"
        return VectorForm(
            f"{name}({', '.join(f'{{{i}}}' for i in positions)})",
            (
                "#include <math.h>",
                *definitions_for(value),
                f"{head} {{ V y; EACH_LANE y[lane] = (T)({value}); return y; }}",
            ),
            COST_OF_SPECIAL_FUNCTION if is_special else _COST_BY_LANE,
        )
    divisions = template.count("/") + template.count("sqrt")
    call = COST_OF_SPECIAL_FUNCTION if is_special else _COST_OF_CALL * bool(declarations)
    return VectorForm(expression, tuple(declarations), 1 + call + _COST_OF_DIVISION * divisions)
