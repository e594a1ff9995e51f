"""The formula on a command line, and the NAME=VALUE words after it."""

import contextlib
import re
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import symnet
from symnet.errors import SymnetError, SymnetValueError


def split_equation(text: str) -> tuple[str | None, str]:
    """The name before `=`, if there is one, and the formula, padded so that errors keep their columns.

    >>> split_equation("y = x"), split_equation("y == x")
    (('y', '    x'), (None, 'y == x'))
    """
    found = re.match(r"([^=<>!+*/^-]+)=(?!=)", text)
    if not found or not found[1].strip():
        return None, text
    return found[1].strip(), " " * found.end() + text[found.end() :]


def compile_formula(options: Namespace, **more: Any) -> Any:
    _, formula = split_equation(options.formula)
    return symnet.compile(formula, domain=options.domain, ops=options.ops, rewrite=options.rewrite, **more)


def variables(net: Any) -> list[str]:
    return [str(symbol) for symbol in net.inputs]


def assigned(words: Sequence[str], names: Sequence[str], kind: str = "variable") -> dict[str, str]:
    """Read NAME=TEXT words, each of which must be for another of `names`."""
    texts: dict[str, str] = {}
    for word in words:
        name, _, text = (part.strip() for part in word.partition("="))
        if not name or not text:
            raise SymnetValueError(f"expected NAME=VALUE, not {word!r}. Put a formula that has spaces in quotes")
        if name not in names:
            known = f"Its {kind}s are {listed(names)}" if names else "It has none"
            raise SymnetValueError(f"the formula has no {kind} {name!r}. {known}")
        if name in texts:
            raise SymnetValueError(f"{name!r} is given twice. Give it once")
        texts[name] = text
    return texts


def assigned_numbers(words: Sequence[str], names: Sequence[str], domain: str | None) -> dict[str, Any]:
    texts = assigned(words, names)
    values = {name: number(text, f"the value of {name}") for name, text in texts.items()}
    for name, value in values.items():
        if isinstance(value, complex) and domain != "complex":
            raise SymnetValueError(f"{name}={texts[name]} is complex. Add --domain complex")
    return values


def interval(name: str, text: str) -> tuple[float, float]:
    """LOW:HIGH or LOW..HIGH. One number is both ends, and an end that is left out is infinite."""
    ends = text.replace("..", ":").split(":")
    if len(ends) > 2 or ("," in text and len(ends) == 1):
        raise SymnetValueError(f"{text!r} is not a range. Write {name}=LOW:HIGH, such as {name}=-10:10")
    low, high = ends[0].strip() or "-inf", ends[-1].strip() or "inf"
    return real_number(low, f"the low end of {name}"), real_number(high, f"the high end of {name}")


def real_number(text: str, role: str) -> float:
    value = number(text, role)
    if isinstance(value, complex):
        raise SymnetValueError(f"{role}, {text!r}, is complex. Give a real number")
    return value


def number(text: str, role: str) -> float | complex:
    """A literal such as -1e3, inf or 3+4j, or a formula with no variables such as pi/4."""
    with contextlib.suppress(ValueError):
        return float(text)
    with contextlib.suppress(ValueError):
        if re.search(r"\d", text):
            return complex(re.sub("[iI]$", "j", text))
    with contextlib.suppress(SymnetError):
        net = symnet.compile(text)
        if not net.inputs and net().ndim == 0:
            value: float | complex = net().item()
            return value
    raise SymnetValueError(f"{role}, {text[:40]!r}, is not a number. Write one such as -1.5, 2e-3, 1/3 or pi/4")


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:12]) + (f" and {len(names) - 12} more" if len(names) > 12 else "")
