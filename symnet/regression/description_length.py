"""What it costs to write a network down, in nats: about the logarithm of how many others are as simple."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from symnet.regression.constants import DEGREE, POWERS, WEIGHTS
from symnet.regression.model import FREE, FUNCTIONS, Node, columns_of
from symnet.regression.operators import Operator, arguments_of

TERM = 1.5
# A trained number, known to two or three digits.
REAL = 7.0
REAL_POWER = REAL + 2.5
ABSOLUTE_VALUE = 7.0
# Brackets and functions are seldom raised to anything but ±1, ±2 or ±1/2, and functions seldom nest.
UNUSUAL_POWER = 2.5
_NESTING = 2.0
_REUSE = 2.5
# The user expects their own operator, so it costs as much as the commonest functions.
_OPERATOR = 2.5
# x^x and its like.
_OWN_POWER = 5.0
_COLUMN_AGAIN = 0.8
# Beside a trained weight, a simple one is more likely a coincidence.
_COINCIDENCE = 3.0


class Description(NamedTuple):
    """`size` counts the columns, numbers and operators of the formula as it is written out."""

    nats: float
    size: int
    parameters: int


def column_cost(columns: int) -> float:
    return 0.7 + 0.7 * math.log(max(columns, 1))


def describe(root: Node, column_signs: Sequence[int]) -> Description:
    sizes: dict[Node, int] = {}
    column = column_cost(len(column_signs))
    seen: set[int] = set()
    nats, parameters = 0.0, 0

    def visit(node: Node, depth: int) -> int:
        nonlocal nats, parameters
        if isinstance(node.function, Operator):
            nats += _OPERATOR + _NESTING * depth
            for argument in arguments_of(node):
                if argument in sizes:
                    nats += _REUSE
                else:
                    sizes[argument] = visit(argument, depth + 1)
                    # An argument needs no brackets.
                    nats -= FUNCTIONS["sum"].cost
            return 1 + sum(sizes[argument] for argument in arguments_of(node))
        is_function = node.function != "sum"
        # A function that the user fixed is not chosen, and so costs nothing.
        if node.function in FUNCTIONS:
            nats += FUNCTIONS[node.function].cost + _NESTING * depth * is_function
        size = is_function - 1
        modes = [term.mode for term in node.terms]
        doubtful = modes.count(0) * (FREE in modes)
        nats, parameters = nats + _COINCIDENCE * doubtful, parameters + doubtful
        for weight, factors, mode in node.terms:
            nats += TERM + (REAL if mode & FREE else WEIGHTS.get(abs(weight), REAL))
            if abs(weight) == DEGREE and node.function in ("sin", "cos", "tan"):
                nats -= 3
            elif abs(weight) == DEGREE or mode & FREE:
                parameters += 1
            size += 2 if mode & FREE or abs(weight) != 1 or not factors else 0
            for base, power, odd, free in factors:
                if isinstance(base, int):
                    nats += column + _COLUMN_AGAIN * (base in seen)
                    seen.add(base)
                    size += 2
                    sign = column_signs[base]
                else:
                    if base in sizes:
                        nats += _REUSE
                    else:
                        sizes[base] = visit(base, depth + is_function)
                    size += 1 + sizes[base]
                    sign = base.sign
                    if free or abs(power) not in (0.5, 1, 2):
                        nats += UNUSUAL_POWER
                    if power % 1 and base.function != "sum":
                        nats += UNUSUAL_POWER
                    if node.function == "exp" and base.function == "log" and power == 1:
                        # Together they are one power.
                        nats -= 2.5 + _NESTING
                        size -= 2
                        nats += _OWN_POWER * any(other.base in columns_of(base) for other in factors)
                nats += REAL_POWER + abs(power) / 2 if free else POWERS.get(power, REAL_POWER)
                parameters += free
                size += 0 if abs(power) == 1 else 1 if abs(power) == 0.5 else 2
                if sign != 1 and power % 2 != odd:
                    nats += ABSOLUTE_VALUE * (1 + odd)
                    size += 1 + 3 * odd
        return size

    size = visit(root, 0)
    return Description(nats, max(size, 1), parameters)
