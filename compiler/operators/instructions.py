"""Single machine operations: what the C target makes of sums and products, and what a loop counts with."""

import functools
import operator

import sympy
import torch

from ..ir.record import VARIADIC, define

_instruction = functools.partial(define, is_structural=True, ulps=0.5)
_binary = functools.partial(_instruction, arity=2, file_format=2)

_binary("+", meaning=operator.add, kernel=torch.add, partials=lambda y, a, b: (1, 1), c="{0} + {1}")
_binary("-", meaning=operator.sub, kernel=torch.sub, partials=lambda y, a, b: (1, -1), c="{0} - {1}")
_binary("*", meaning=operator.mul, kernel=torch.mul, partials=lambda y, a, b: (b, a), c="{0} * {1}")
_binary("/", meaning=operator.truediv, kernel=torch.div, partials=lambda y, a, b: (1 / b, -y / b), c="{0} / {1}")
_instruction("square root", meaning=sympy.sqrt, c="sqrt({0})")
_instruction("cube root", meaning=sympy.cbrt, c="cbrt({0})")
# Its `attr` is its C template.
_instruction("C expression", arity=VARIADIC, attribute=str)
